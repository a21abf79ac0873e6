"""`fedmdd.evaluate`: comparing pooled, federated and single-site training with baselines."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field

from fedmdd.arguments import (
    FoldCount,
    PathLike,
    RepeatCount,
    SiteCount,
    StudyLike,
    WorkerCount,
    resolve_study,
    validate_arguments,
)
from fedmdd.evaluation.cross_validation import cross_validate
from fedmdd.evaluation.output import check_output_directory, write_evaluation
from fedmdd.evaluation.results import build_evaluation
from fedmdd.evaluation.variants import ModelVariant, build_model_variants
from fedmdd.simulation.homes import POLICY_NOTICE
from fedmdd.subjects import prepare_usable_cohort
from fedmdd_common.config.cross_validation import (
    DEFAULT_FOLD_COUNT,
    NO_DEMOGRAPHICS_NOTE,
    CrossValidationDesign,
)
from fedmdd_common.config.schemes import PartitionScheme
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.complete import complete_study
from fedmdd_common.datasets.confounds import find_confounds
from fedmdd_common.datasets.description.local import describe_directory
from fedmdd_common.datasets.prepare import PreparedCohort
from fedmdd_common.errors import OptionError
from fedmdd_common.evaluation.results import Evaluation, Mode
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.subjects import Cohort
from fedmdd_common.tasks import get_task

log = logging.getLogger(__name__)
Strategy = Literal["fedavg", "fedprox", "fedadam", "fedavgm"]


@validate_arguments
def evaluate(
    data: PathLike,
    *,
    out: PathLike | None = None,
    sites: SiteCount | None = None,
    modes: Annotated[Sequence[Mode], Field(min_length=1)] = get_args(Mode),
    repeats: RepeatCount = 1,
    folds: FoldCount | None = None,
    scheme: PartitionScheme = "iid",
    strategies: Sequence[Strategy] = (),
    shuffled: bool = False,
    study: StudyLike = None,
    rounds: int | None = None,
    seed: int | None = None,
    workers: WorkerCount | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Cross-validate pooled, federated and single-site training and simple baselines, by subject.

    The defaults are 4 sites and 5 folds. With `scheme="site"`, the sites come from the subject table, and
    each is held out in turn unless `folds` is given. `strategies` adds federated runs with other aggregation
    strategies, and `shuffled` adds shuffled-label controls. With `out`, the report, the CSV tables and the
    JSON are written to that directory.
    """
    if strategies and "federated" not in modes:
        raise OptionError(
            "strategies", f"it requires 'federated' in modes, which has only {', '.join(modes)}."
        )
    if sites and scheme == "site":
        raise OptionError(
            "sites", "omit it, because the scheme 'site' takes the sites from the subject table."
        )
    resolved_study, cohort = resolve_study(study, seed=seed, rounds=rounds), read_cohort(Path(data))
    check_output_directory(out, data=data)
    resolved_study = complete_study(resolved_study, cohort)
    prepared = prepare_usable_cohort(cohort, resolved_study, progress)
    has_age_or_sex = any(
        prepared_subject.subject.age is not None or prepared_subject.subject.sex
        for prepared_subject in prepared.subjects
    )
    design = CrossValidationDesign(
        scheme, sites or 4, folds or (None if scheme == "site" else DEFAULT_FOLD_COUNT), repeats
    )
    variants, pairs = build_model_variants(
        resolved_study,
        modes,
        strategies=strategies,
        shuffled=shuffled,
        has_demographics=has_age_or_sex,
        adapt=design.folds is None and get_task(resolved_study).has_class_logits,
    )
    evaluation = compare_variants(
        cohort, prepared, resolved_study, variants, pairs, design, worker_count=workers, progress=progress
    )
    if not has_age_or_sex:
        evaluation.notes.append(NO_DEMOGRAPHICS_NOTE)
    write_evaluation(evaluation, out)
    return evaluation


def compare_variants(
    cohort: Cohort,
    prepared: PreparedCohort,
    study: Study,
    variants: Sequence[ModelVariant],
    pairs: Sequence[tuple[ModelVariant, ModelVariant]],
    design: CrossValidationDesign,
    *,
    worker_count: int | None,
    progress: ProgressCallback,
) -> Evaluation:
    """Cross-validate the model configurations `variants` by `design`, and return the `Evaluation`.

    It has each variant's metrics, the first's metrics minus the second's for each of `pairs`, and notes on
    confounds and training fallbacks.
    """
    subjects, cohort = prepared.subjects, replace(cohort, settings=prepared.settings)
    if design.scheme == "site":
        design = replace(design, sites=len({prepared_subject.subject.site for prepared_subject in subjects}))
    log.info("%d subjects. %s", len(subjects), POLICY_NOTICE)
    predictions, caveat_messages = cross_validate(
        cohort, subjects, study, variants, design, worker_count=worker_count, progress=progress
    )
    notes = [*map(str, find_confounds(subjects, study)), *caveat_messages]
    if any(variant.adapted for variant in variants):
        notes.append(
            "The adapted model saw the held-out site's recordings and prevalence, but no subject's label."
        )
    if study.has_noise:
        notes.append("Pooled and federated models were trained with privacy noise, and a site alone without.")
    return build_evaluation(
        subjects,
        study,
        predictions,
        pairs,
        describe_directory(prepared, study),
        synthetic=cohort.synthetic,
        design=design,
        policy=POLICY_NOTICE,
        notes=notes,
    )
