"""Summable statistics of several models on a site's held-out subjects, and the results of their total.

The first model is the study's own. Only it is evaluated by subgroup, and it is compared with each other one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.description.records import MIN_CELL_COUNT
from fedmdd_common.evaluation.results import Difference, Mode, Result, SubgroupResult
from fedmdd_common.evaluation.subgroups import Subgroup
from fedmdd_common.privacy.calibration import EXACT, Calibration
from fedmdd_common.statistics.summable import NoiseLevels, Purpose, SummableStatistics
from fedmdd_common.tasks import get_task

_LOSS_STEP = 2.0**-7


def round_losses(sums: dict[str, Floats], study: Study) -> dict[str, Floats]:
    """Return `sums` with "losses" quantised, unless `study` has noise.

    Many exact sums could be solved for subjects' outputs.
    """
    return sums if study.has_noise else sums | {"losses": np.round(sums["losses"] / _LOSS_STEP) * _LOSS_STEP}


def stack_statistics(rows: Sequence[Mapping[str, Floats]]) -> dict[str, Floats]:
    """Return the arrays of `rows`, stacked by name along a new first axis."""
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def build_evaluation_result(statistics: SummableStatistics, study: Study, model: str, mode: Mode) -> Result:
    """Return a `Result` with the metrics and curves of `statistics`, without subgroups.

    `model` is the model's name, and `mode` how it was trained: "pooled", "federated" or "alone".
    """
    metadata = {"name": f"{model}, {mode}", "model": model, "mode": mode, "shuffled": False, "groups": []}
    return Result.model_validate(
        dict(statistics.compute_metrics(study)) | dict(statistics.compute_curves(study)) | metadata
    )


@dataclass(frozen=True)
class MetricAccumulator:
    """The sums that each site sends for a federated evaluation, and the results that the server derives."""

    study: Study
    model_count: int
    subgroups: Sequence[Subgroup]

    def get_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array of `compute_sums`, by name."""
        difference_shape = get_task(self.study).released_statistics.get_difference_shape(self.study)
        return {
            f"{purpose} {name}": (row_count, *shape)
            for purpose, row_count in self._get_row_counts().items()
            for name, shape in self._get_statistics_class(purpose).get_shapes(self.study, purpose).items()
        } | {"differences": (self.model_count - 1, *difference_shape)}

    def get_calibrations(self, subject_count: float) -> dict[str, Calibration]:
        """Return the sensitivity and noise of each array of `compute_sums`, for about `subject_count`
        subjects.
        """
        statistics_class = get_task(self.study).released_statistics
        # A subject is in one subgroup of each variable.
        repeat_counts: dict[Purpose, int] = {
            "evaluation": self.model_count,
            "subgroup": len({variable for variable, _ in self.subgroups}),
        }
        calibrations = {
            f"{purpose} {name}": calibration.repeat(count)
            for purpose, count in repeat_counts.items()
            for name, calibration in statistics_class.get_calibrations(
                self.study, purpose, subject_count
            ).items()
        }
        # The site-only baseline depends on nothing but the class counts.
        calibrations |= {name: EXACT for name in self.get_shapes() if name.startswith("test ")}
        if difference := statistics_class.get_calibrations(self.study, "test", subject_count).get(
            "differences"
        ):
            calibrations["differences"] = difference.repeat(self.model_count - 1)
        return calibrations

    def compute_sums(
        self,
        outputs: Floats,
        site_only_outputs: Floats,
        truth: Array,
        sites: Array,
        subgroup_indices: Mapping[Subgroup, Array],
    ) -> dict[str, Floats]:
        """Return a site's summable evaluation statistics, by the names of `get_shapes`.

        They cover each model, the first model's subgroups, its paired difference from each other model and,
        for classification, the site-only baseline. `outputs` is (n_models, n_repeats, n_subjects, n_outputs),
        and `site_only_outputs` (n_subjects, n_outputs). `truth` has each subject's true label, and `sites`
        their site. `subgroup_indices` index those subjects.
        """
        study, statistics_class, all_indices = (
            self.study,
            get_task(self.study).released_statistics,
            np.arange(len(truth)),
        )
        rows: dict[Purpose, list[tuple[Floats, Array]]] = {
            "evaluation": [(repeats, all_indices) for repeats in outputs],
            "subgroup": [
                (outputs[0], subgroup_indices.get(subgroup, all_indices[:0])) for subgroup in self.subgroups
            ],
            "test": [(site_only_outputs[None], all_indices)],
        }
        sums: dict[str, Floats] = {}
        for purpose in self._get_row_counts():
            row_sums = [
                self._get_statistics_class(purpose).average_repeats(
                    repeats[:, indices], [truth[indices]] * len(repeats), sites[indices], study, purpose
                )
                for repeats, indices in rows[purpose]
            ]
            sums |= {
                f"{purpose} {name}": values
                for name, values in round_losses(stack_statistics(row_sums), study).items()
            }
        differences = [
            statistics_class.sum_differences(outputs[0], other, truth, study, sites) for other in outputs[1:]
        ]
        return sums | {"differences": np.reshape(differences, self.get_shapes()["differences"])}

    def compute_results(
        self, total: Mapping[str, Floats], model_names: Sequence[str | None], noise: NoiseLevels | None = None
    ) -> tuple[list[Result], list[Difference]]:
        """Return each model's result, and the first model's metrics minus those of each other one.

        `total` is the sum of `compute_sums` over the sites, with `noise`. A model whose entry in
        `model_names` is None is omitted. Only the first result has subgroups, without any that is empty or
        has one to four subjects of a class (for regression, in total).
        """
        study, model_statistics = self.study, self._unpack_statistics(total, "evaluation", noise)
        first, *others = (
            build_evaluation_result(statistics, study, name, "federated") if name else None
            for statistics, name in zip(model_statistics, model_names, strict=True)
        )
        assert first
        subgroup_results = [
            SubgroupResult.model_validate(
                dict(statistics.compute_metrics(study)) | {"by": variable, "group": category, "pooled": None}
            )
            for (variable, category), statistics in zip(
                self.subgroups, self._unpack_statistics(total, "subgroup", noise), strict=True
            )
            if _is_reportable(statistics.class_counts.round(), study)
        ]
        site_only = (
            self._unpack_statistics(total, "test", None)[0].compute_site_only_metrics(study)
            if first.pooled
            else None
        )
        differences = [
            Difference(
                first=first.name,
                second=other.name,
                **dict(model_statistics[0].compare_with(statistics, sums, study)),
            )
            for other, statistics, sums in zip(
                others, model_statistics[1:], total["differences"], strict=True
            )
            if other
        ]
        return [
            first.model_copy(update={"groups": subgroup_results, "site_only": site_only}),
            *filter(None, others),
        ], differences

    def _get_row_counts(self) -> dict[Purpose, int]:
        """Return the number of sets of statistics that a site sends, by purpose.

        "evaluation" has one for each model, and "subgroup" one for each subgroup. "test" has one for the
        site-only baseline, and is present only for site-stratified classification.
        """
        row_counts: dict[Purpose, int] = {"evaluation": self.model_count, "subgroup": len(self.subgroups)}
        has_baseline = get_task(self.study).has_class_logits and self.study.should_evaluate_within_sites
        row_counts |= {"test": int(has_baseline)}
        return {purpose: row_count for purpose, row_count in row_counts.items() if row_count}

    def _get_statistics_class(self, purpose: Purpose) -> type[SummableStatistics]:
        """Return the class of the rows for `purpose`. The site-only baseline's are always exact."""
        task = get_task(self.study)
        return task.statistics if purpose == "test" else task.released_statistics

    def _unpack_statistics(
        self, total: Mapping[str, Floats], purpose: Purpose, noise: NoiseLevels | None
    ) -> list[SummableStatistics]:
        """Return a statistics object for each row of the arrays in `total` that belong to `purpose`.

        `total` is the sum of `compute_sums` over the sites. A row is a model for "evaluation", a subgroup for
        "subgroup", and the site-only baseline for "test".
        """
        if purpose not in self._get_row_counts():
            return []
        statistics_class = self._get_statistics_class(purpose)
        keys = {name: f"{purpose} {name}" for name in statistics_class.get_shapes(self.study, purpose)}
        return statistics_class.from_rows(
            {name: total[key] for name, key in keys.items()},
            self.study,
            {name: (noise or {}).get(key, 0) for name, key in keys.items()},
        )


def _is_reportable(class_counts: Floats, study: Study) -> bool:
    """Return whether a subgroup with `class_counts` (n_classes,) is large enough to be reported.

    It must be nonempty, and each class that occurs needs `MIN_CELL_COUNT` subjects. For regression, that
    minimum applies to the total.
    """
    cell_counts = np.bincount(get_task(study).cell_indices, class_counts)
    return bool(cell_counts.any() and cell_counts[cell_counts > 0].min() >= MIN_CELL_COUNT)
