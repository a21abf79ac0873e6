"""The task of estimating a questionnaire's score. Subjects are stratified by its severity classes."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.statistics.noisy_regression import NoisyRegressionStatistics
from fedmdd_common.statistics.operating_point import OperatingPoint
from fedmdd_common.statistics.regression import (
    ERROR_STD,
    RegressionStatistics,
    classify_severity,
    decode_scores,
    get_score_unit,
)
from fedmdd_common.statistics.titles import REGRESSION_METRICS
from fedmdd_common.subjects import Subject
from fedmdd_common.tasks.task import LabelledSubject, ReportColumns, Task


class RegressionTask(Task):
    """Regression with one output, in tenths of the questionnaire's range, and a squared-error loss."""

    statistics = RegressionStatistics
    noisy_statistics = NoisyRegressionStatistics

    def validate_study(self) -> None:
        """Raise ValueError if the study's target is not a questionnaire, or it sets `privacy.epsilon`."""
        if self.study.target == "label":
            raise ValueError("task: to estimate a score, set target to a questionnaire or a covariate.")
        if self.study.has_epsilon:
            raise ValueError("task: a score cannot be estimated with privacy.epsilon. Use classes.")

    def get_score(self, subject: Subject) -> float | None:
        """Return the subject's score on the target questionnaire, in points, or None if it is missing."""
        return subject.get_target(self.study.target)

    def get_stratum_score(self, stratum: int) -> float:
        """Return the middle of the severity class `stratum`. The last counts as wide as the one before it."""
        scale = self.study.target_scale
        minimums = list(scale.bands.values())
        edges = [*minimums, 2 * minimums[-1] - minimums[-2]]
        return (edges[stratum] + edges[stratum + 1] - scale.resolution) / 2

    def get_targets(self, subjects: Sequence[LabelledSubject]) -> Array:
        """Return each subject's `score` (n_subjects,), in tenths of the questionnaire's range."""
        targets: Array = np.array([subject.score for subject in subjects], float) / get_score_unit(self.study)
        return targets

    def get_ground_truth(
        self, subjects: Sequence[LabelledSubject], cohort: Sequence[LabelledSubject]
    ) -> Array:
        """Return (n_subjects, 3): each subject's severity class index, score and site's mean score.

        Scores are in questionnaire points, and the site means are over `cohort`.
        """
        scores = defaultdict(list)
        for prepared in cohort:
            scores[prepared.subject.site].append(prepared.score or 0)
        site_means = {site: fmean(values) for site, values in scores.items()}
        rows = [
            (prepared.label, self.get_score(prepared.subject), site_means[prepared.subject.site])
            for prepared in subjects
        ]
        return np.array(rows, float).reshape(-1, 3)

    @property
    def output_count(self) -> int:
        """The width of the output layer, which is 1: the estimated questionnaire score."""
        return 1

    @staticmethod
    def compute_loss(targets: Any, outputs: Any) -> Any:
        """Return the scaled squared error (n_rows,) of `outputs` (n_rows, 1) and `targets` (n_rows,).

        It is half the square of the error over `ERROR_STD`. That matches the cross-entropy's curvature, so
        that one learning rate suits both tasks.
        """
        return ((outputs[:, 0] - targets) / ERROR_STD) ** 2 / 2

    def encode_targets(self, targets: Array) -> Floats:
        """Return `targets` (n_subjects,) as a column (n_subjects, 1)."""
        return targets[:, None]

    def compute_site_adjustments(self, targets: Array, sites: Array) -> Floats:
        """Return the mean of `targets` (n_subjects,) at each subject's site, as (n_subjects, 1)."""
        site_indices = np.unique(sites, return_inverse=True)[1]
        means: Floats = (np.bincount(site_indices, targets) / np.bincount(site_indices))[site_indices, None]
        return means

    def sum_output_offsets(self, subjects: Sequence[LabelledSubject]) -> Floats:
        """Return the sum (1,) of the targets of `subjects`, from which the mean target is computed."""
        return np.array([self.get_targets(subjects).sum()])

    @property
    def estimated_target(self) -> str | None:
        """The name of the questionnaire whose score the model estimates, such as "phq9"."""
        return self.study.target

    def predict_without_model(self, subjects: Sequence[LabelledSubject]) -> Floats:
        """Return the mean target (1,) of `subjects` as a constant prediction, or 0 if there are none."""
        return self.sum_output_offsets(subjects) / max(len(subjects), 1)

    def format_outputs(self, outputs: Floats) -> dict[str, Any]:
        """Return {"estimate": questionnaire points} for one subject's `outputs` (1,)."""
        return {"estimate": self._convert_to_points(outputs)}

    def predict_label(self, outputs: Floats, operating_point: OperatingPoint | None) -> tuple[str, bool]:
        """Return the severity class of the score that `outputs` (1,) estimates, and False.

        The second value is whether the model abstains, which regression never does. `operating_point` is not
        used.
        """
        return self.study.classes[int(classify_severity(self._convert_to_points(outputs), self.study))], False

    def get_attribution_contrast(self, outputs: Floats) -> tuple[Floats, str]:
        """Return the factor (1,) that converts the output to questionnaire points, and its description."""
        return np.array([get_score_unit(self.study)]), f"a higher {self.study.target}, in points"

    @property
    def report_columns(self) -> ReportColumns:
        """The regression metrics and texts of reports. Models are compared by mean absolute error."""
        metrics = list(REGRESSION_METRICS)
        return ReportColumns(
            metrics=metrics,
            headline=metrics,
            subgroup=metrics,
            compared=("mean_absolute_error",),
            get_references=lambda result: {
                "mean_absolute_error": result.baseline_error or 0,
                "correlation": 0,
            },
            reference_caption="The dotted line is the result of predicting each site's mean.",
            metric_note="Errors are in points. Correlation and kappa, which is quadratic over the severity "
            "classes, are within sites.",
        )

    def format_prediction_row(self, truth: Array, prediction: Floats) -> tuple[int, dict[str, float]]:
        """Return a subject's true severity class index, and their "score" and "estimate" in points.

        `truth` is the subject's row of `get_ground_truth`, and `prediction` (1,) is the model's output.
        """
        return int(truth[0]), {"score": float(truth[1]), "estimate": self._convert_to_points(prediction)}

    def describe_target(self) -> str:
        """Return the phrase "points of <questionnaire>", for a report's heading."""
        return f"points of {self.study.target}"

    def describe_output(self, index: int) -> str:
        """Return the phrase "with a higher <questionnaire>", to follow "is higher". `index` is not used."""
        return f"with a higher {self.study.target}"

    def _convert_to_points(self, outputs: Floats) -> float:
        return float(decode_scores(outputs, self.study))
