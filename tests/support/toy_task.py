"""A task from outside the packages: one signed output under the squared hinge loss, with its own metric."""

from dataclasses import dataclass

import numpy as np

from fedmdd_common.statistics.intervals import compute_normal_samples, summarise_samples
from fedmdd_common.statistics.records import HeldOutMetrics, ValidationMetrics
from fedmdd_common.statistics.summable import SummableStatistics
from fedmdd_common.tasks.task import ReportColumns, Task, get_labels


def sum_moments(values):
    """Return the count, sum and sum of squares of `values`."""
    return np.array([len(values), values.sum(), values @ values])


def compute_margins(outputs, labels):
    """Return the margins (...): `outputs` (..., 1), negated where the binary `labels` are 0.

    A correct prediction has a positive margin.
    """
    return outputs[..., 0] * (2 * labels - 1)


@dataclass(frozen=True)
class MarginStatistics(SummableStatistics):
    counts: np.ndarray
    losses: np.ndarray
    moments: np.ndarray
    signed_fields = ("moments",)

    @staticmethod
    def get_shapes(study, purpose):
        return {"counts": (2,), "losses": (), "moments": (3,)}

    @classmethod
    def from_outputs(cls, outputs, truth, study, sites=None, purpose="test"):
        margins = compute_margins(outputs, truth)
        losses = np.square(np.maximum(1 - margins, 0)).sum() / 4
        return cls(np.bincount(truth, minlength=2), np.array(losses), sum_moments(margins))

    @property
    def class_counts(self):
        return self.counts

    def compute_log_evidence(self):
        return -float(self.losses)

    def compute_validation_metrics(self):
        subject_count = round(self.counts.sum())
        loss = float(self.losses) / max(subject_count, 1)
        return ValidationMetrics(subjects=subject_count, loss=loss, balanced_accuracy=None, auc=None)

    def compute_metrics(self, study):
        metrics = dict(self.compute_difference(self.moments))
        return HeldOutMetrics(**metrics, subjects=round(self.counts.sum()), confusion=[], roc=[])

    @staticmethod
    def get_difference_shape(study):
        return (3,)

    @staticmethod
    def sum_differences(first, second, truth, study, sites):
        return sum_moments(compute_margins(first.mean(axis=0) - second.mean(axis=0), truth))

    @staticmethod
    def compute_difference(total):
        mean, mean_square = total[1:] / max(total[0], 1)
        return summarise_samples(
            {"mean_margin": compute_normal_samples(mean, (mean_square - mean**2) / max(total[0], 1))}
        )


class MarginTask(Task):
    statistics = MarginStatistics
    output_count = 1
    report_columns = ReportColumns(*[["mean_margin"]] * 4, lambda result: {"mean_margin": 0}, "0 is chance.")

    def get_targets(self, subjects):
        return 2 * get_labels(subjects) - 1

    def get_ground_truth(self, subjects, cohort):
        return get_labels(subjects)

    @staticmethod
    def compute_loss(targets, outputs):
        from keras import ops

        return ops.square(ops.relu(1 - targets * outputs[:, 0])) / 4

    def encode_targets(self, targets):
        return targets[:, None]

    def compute_site_adjustments(self, targets, sites):
        return np.zeros((len(targets), 1))

    def predict_without_model(self, subjects):
        return np.zeros(1)

    def format_outputs(self, outputs):
        return {"estimate": float(outputs[0])}

    def predict_label(self, outputs, operating_point):
        return self.study.classes[int(outputs[0] > 0)], False

    def get_attribution_contrast(self, outputs):
        return np.ones(1), "a larger margin"

    def format_prediction_row(self, truth, prediction):
        return int(truth), {"margin": float(prediction[0])}

    def describe_target(self):
        return f"the margin of {self.study.classes[1]}"

    def describe_output(self, index):
        return f"in {self.study.classes[1]}"
