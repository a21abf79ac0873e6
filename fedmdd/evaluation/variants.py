"""The model variants that an evaluation compares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedmdd_common.config.cross_validation import plan_models
from fedmdd_common.config.schemes import PartitionScheme
from fedmdd_common.config.study import Study
from fedmdd_common.evaluation.results import Mode


@dataclass(frozen=True)
class ModelVariant:
    """One model configuration, trained in one mode: pooled, federated or at each site alone."""

    model: str  # the display name
    mode: Mode
    study: Study | None  # None for the demographic baseline, which uses only age and sex
    shuffled: bool = False  # whether labels are permuted between subjects
    scheme: PartitionScheme | None = None  # overrides the design's partition scheme
    adapted: bool = False  # whether it is adapted to the held-out site, without its labels

    @property
    def name(self) -> str:
        """The label in reports, such as "bilstm, federated"."""
        return ", ".join(filter(None, [self.model, self.mode, self.scheme]))


def build_model_variants(
    study: Study,
    modes: Sequence[Mode],
    *,
    strategies: Sequence[str],
    shuffled: bool,
    has_demographics: bool,
    adapt: bool = False,
) -> tuple[list[ModelVariant], list[tuple[ModelVariant, ModelVariant]]]:
    """Return the model configurations that an evaluation trains, and the pairs of them to compare.

    The study's own model comes first, in each of `modes`. Each of `strategies` other than the study's adds a
    federated variant, and linear baselines follow. `has_demographics` adds the demographic baseline,
    `shuffled` adds shuffled-label controls, and `adapt` adds the study's model adapted to the held-out site.
    A pair's difference is the first's metrics minus the second's.
    """
    planned_models = plan_models(study)
    model_name = planned_models["own"].name
    study_variants = {mode: ModelVariant(model_name, mode, study) for mode in modes}
    main_variant = study_variants.get("federated") or study_variants.get("pooled") or study_variants["alone"]
    modified_variants = [
        ModelVariant(
            f"{model_name} with {strategy}",
            "federated",
            study.copy_with_changes(federation={"strategy": strategy}),
        )
        for strategy in strategies
        if strategy != study.federation.strategy
    ]
    linear_baselines = [
        ModelVariant(baseline.name, mode, baseline.study)
        for mode in modes
        if (baseline := planned_models.get("linear")) and (mode != "alone" or main_variant.mode == "alone")
    ]
    demographic_baselines = (
        [ModelVariant(planned_models["control"].name, "pooled", None)] if has_demographics else []
    )
    shuffled_variants = [
        ModelVariant(f"{model_name} on shuffled labels", mode, study, shuffled=True)
        for mode in modes
        if shuffled
    ]
    pairs = [
        (main_variant, other)
        for other in [*study_variants.values(), *linear_baselines, *demographic_baselines]
        if other is not main_variant
    ]
    modified_variants += [replace(main_variant, model=f"{model_name} adapted", adapted=True)] if adapt else []
    pairs += [(variant, main_variant) for variant in modified_variants]
    return [
        *study_variants.values(),
        *modified_variants,
        *linear_baselines,
        *demographic_baselines,
        *shuffled_variants,
    ], pairs
