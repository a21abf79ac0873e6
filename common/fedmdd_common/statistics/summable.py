"""The interface of the statistics that sites sum about held-out subjects."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, Self

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.study import Study
from fedmdd_common.privacy.calibration import Calibration
from fedmdd_common.statistics.records import Curves, HeldOutMetrics, Metrics, ValidationMetrics

# What the statistics are for. A site sends no more than that needs.
Purpose = Literal["round", "calibration", "subgroup", "ablation", "test", "evaluation"]


# The standard deviation of the privacy noise in each value of a total, by field name.
NoiseLevels = Mapping[str, float]


class SummableStatistics(ABC):
    """Sufficient statistics of a model's performance. A subclass is a dataclass of arrays, with `losses`."""

    signed_fields: ClassVar[tuple[str, ...]] = ()  # a negative value in any other field is rejected

    @staticmethod
    @abstractmethod
    def get_shapes(study: Study, purpose: Purpose) -> dict[str, tuple[int, ...]]:
        """Return the array shape, by field name, of the statistics that sites sum for `purpose`.

        `purpose` is their use, such as validation after a round or the final test.
        """

    @classmethod
    @abstractmethod
    def from_outputs(
        cls,
        outputs: Floats,
        truth: Array,
        study: Study,
        sites: Array | None = None,
        purpose: Purpose = "test",
    ) -> Self:
        """Return the summable statistics of a model's `outputs` (n_subjects, n_outputs).

        `truth` is from `Task.get_ground_truth`. `sites` (n_subjects,) has each subject's site, or is None if
        they share one. `purpose` selects which fields are computed.
        """

    @classmethod
    def sum_outputs(
        cls, outputs: Floats, truth: Array, study: Study, sites: Array, purpose: Purpose
    ) -> dict[str, Floats]:
        """Return the arrays that a site sends, by the names of `get_shapes`. See `from_outputs`."""
        return cls.from_outputs(outputs, truth, study, sites, purpose).to_arrays()

    @staticmethod
    def get_calibrations(study: Study, purpose: Purpose, subject_count: float) -> dict[str, Calibration]:
        """Return the sensitivity and noise of each field of `get_shapes`, for about `subject_count` subjects.

        Only statistics that can be released with noise override it. They also give "differences", for
        `sum_differences`.
        """
        return {}

    @classmethod
    def from_total(cls, total: Mapping[str, Floats], study: Study, noise: NoiseLevels | None = None) -> Self:
        """Build the statistics from the sum over sites of `sum_outputs`, which has the given `noise`."""
        return cls(**total)

    @classmethod
    def from_rows(
        cls, total: Mapping[str, Floats], study: Study, noise: NoiseLevels | None = None
    ) -> list[Self]:
        """Return one statistics object for each model in `total`.

        `total` is the sum over sites of `sum_outputs`, with a leading axis of models in each array.
        """
        rows = zip(*total.values(), strict=True)
        return [cls.from_total(dict(zip(total, row, strict=True)), study, noise) for row in rows]

    def to_arrays(self) -> dict[str, Floats]:
        """Return the fields that are not None, by the names of `get_shapes`."""
        return {name: values for name, values in vars(self).items() if values is not None}

    @property
    @abstractmethod
    def class_counts(self) -> Floats:
        """The number of subjects in each of the study's classes."""

    @abstractmethod
    def compute_log_evidence(self) -> float:
        """Return the log likelihood of the subjects' targets, by which ensemble weights are compared."""

    @abstractmethod
    def compute_validation_metrics(self) -> ValidationMetrics:
        """Return the loss and the other metrics that are shown after each round."""

    @abstractmethod
    def compute_metrics(self, study: Study) -> HeldOutMetrics:
        """Return the metrics with 95% intervals."""

    def select_temperature(self) -> float:
        """Return the temperature by which the model's outputs are divided to calibrate them.

        The default is 1, which leaves them unchanged.
        """
        return 1.0

    def compute_curves(self, study: Study) -> Curves:
        """Return the confusion matrix and the ROC and calibration curves, which are empty by default."""
        return Curves(confusion=[], roc={}, calibration={})

    def compute_site_only_metrics(self, study: Study) -> Metrics | None:
        """Return the pooled (not site-stratified) metrics of these statistics.

        Call it on the statistics of the site-only baseline, which predicts from a subject's site alone.
        """
        return self.compute_metrics(study).pooled

    @staticmethod
    @abstractmethod
    def get_difference_shape(study: Study) -> tuple[int, ...]:
        """Return the shape of the result of `sum_differences`."""

    @staticmethod
    @abstractmethod
    def sum_differences(first: Floats, second: Floats, truth: Array, study: Study, sites: Array) -> Floats:
        """Return the paired differences in performance of two models, summed over subjects.

        `first` and `second` are their outputs (n_repeats, n_subjects, n_outputs), `truth` is from
        `Task.get_ground_truth`, and `sites` is (n_subjects,). The result has the shape
        `get_difference_shape`, and can be summed over sites.
        """

    @staticmethod
    @abstractmethod
    def compute_difference(total: Floats) -> Metrics:
        """Return the first model's metrics minus the second's, from the total of `sum_differences`."""

    def compare_with(self, other: Self, total: Floats, study: Study) -> Metrics:
        """Return these metrics minus those of `other`. `total` is the two models' total of
        `sum_differences`.
        """
        return self.compute_difference(total)

    @classmethod
    def average_repeats(
        cls, outputs: Floats, truths: Sequence[Array], sites: Array, study: Study, purpose: Purpose
    ) -> dict[str, Floats]:
        """Compute the statistics of each cross-validation repeat, and return their mean by field name.

        With a mean, repeats add no subjects. `outputs` is (n_repeats, n_subjects, n_outputs), `truths` has
        the ground truth of each repeat, and `sites` has each subject's site.
        """
        repeats = [
            cls.sum_outputs(*repeat, study, sites, purpose) for repeat in zip(outputs, truths, strict=True)
        ]
        return {name: np.mean([arrays[name] for arrays in repeats], axis=0) for name in repeats[0]}
