"""A binary classifier's decision threshold in log odds, for a requested sensitivity or specificity.

The log odds of held-out subjects are modelled as normal within each class, which needs only their moments.
A new subject's log odds then follow Student's t distribution, so a small held-out set gives a more
conservative threshold.
"""

import math

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.errors import FedmddError
from fedmdd_common.records import Record
from fedmdd_common.statistics.records import Interval

# The model abstains ("undecided") within this distance of the threshold, in log odds. At a threshold of 0,
# that is for probabilities from 0.48 to 0.52.
ABSTENTION_MARGIN = 0.08
MAX_NOISED_LOG_ODDS = 4.0
_MIN_SUBJECTS_PER_CLASS = 5
_SAMPLE_COUNT = 4000


class LogOddsMoments(Record):
    """The count, sum and sum of squares of the positive class's log odds, each as (controls, patients)."""

    subjects: tuple[int, int]
    sums: tuple[float, float]
    squares: tuple[float, float]

    @classmethod
    def from_array(cls, moments: Floats) -> "LogOddsMoments":
        """Build the record from `moments` (2, 3), the result of `compute_log_odds_moments`.

        The rows are controls and patients, and the columns the count, sum and sum of squares of their log
        odds.
        """
        counts, sums, squares = moments.T.tolist()
        return cls.model_validate({"subjects": list(map(round, counts)), "sums": sums, "squares": squares})

    def to_array(self) -> Floats:
        """Return (2, 3): the count, sum and sum of squares of the log odds, for controls then patients."""
        return np.array([self.subjects, self.sums, self.squares], float).T


class OperatingPoint(Record):
    """A decision threshold and its expected metrics. Abstentions lower sensitivity and specificity."""

    threshold: float  # in log odds, at equal class prevalence
    prevalence: float | None  # that probabilities and predictive values assume
    subjects: tuple[int, int]  # the counts of held-out controls and patients that it was estimated from
    sensitivity: float
    specificity: float
    intervals: dict[str, Interval]
    undecided: float  # the expected abstention rate
    positive_predictive_value: float
    negative_predictive_value: float

    def format_lines(self) -> list[str]:
        """Return two lines of text: the threshold with its expected metrics, and the predictive values."""
        expected = ", ".join(
            f"{name} {getattr(self, name):.2f} (95% interval {low:.2f} to {high:.2f})"
            for name, (low, high) in self.intervals.items()
        )
        prevalence = f"a prevalence of {self.prevalence:g}" if self.prevalence else "equal class prevalence"
        return [
            f"Threshold: log odds {self.threshold:+.2f}, from {self.subjects[1]} held-out patients and "
            f"{self.subjects[0]} controls. Expect {expected}",
            f"For {prevalence}: positive predictive value {self.positive_predictive_value:.2f}, negative "
            f"{self.negative_predictive_value:.2f}, {self.undecided:.0%} undecided",
        ]


def compute_log_odds_moments(logits: Floats, labels: Array, positive_index: int) -> Floats:
    """Return the count, sum and sum of squares of the log odds of class `positive_index`.

    `logits` is (n_subjects, 2). The result is (2, 3), with a row for controls and a row for patients.
    """
    log_odds = logits[:, positive_index] - logits[:, 1 - positive_index]
    moments: Floats = np.eye(2)[(labels == positive_index).astype(int)].T @ log_odds[:, None] ** np.arange(3)
    return moments


def bound_log_odds(logits: Floats) -> Floats:
    """Return two-class `logits` (n_subjects, 2) whose log odds are clipped to ±`MAX_NOISED_LOG_ODDS`."""
    log_odds = np.clip(np.nan_to_num(logits[:, 1] - logits[:, 0]), -MAX_NOISED_LOG_ODDS, MAX_NOISED_LOG_ODDS)
    return np.outer(log_odds, [0, 1])


def compute_operating_point(
    held_out: LogOddsMoments,
    *,
    sensitivity: float | None,
    specificity: float | None,
    prevalence: float | None,
    threshold: float = 0,
) -> OperatingPoint:
    """Return the log-odds threshold for a given `sensitivity` or `specificity`, with its metrics.

    The metrics are those expected for new subjects, given the `held_out` subjects' log odds. If both are
    None, `threshold` is evaluated instead. Predictive values assume `prevalence`, or 0.5 if it is None.
    Raises FedmddError if `held_out` has fewer than 5 subjects of either class.
    """
    from scipy.special import ndtr, stdtr, stdtrit  # slow to import

    counts, sums, squares = held_out.to_array().T
    if counts.min() < _MIN_SUBJECTS_PER_CLASS:
        raise FedmddError(
            f"A threshold needs {_MIN_SUBJECTS_PER_CLASS} held-out subjects of each class, and there are "
            f"{counts[0]:.0f} controls and {counts[1]:.0f} patients. "
            "Pass labelled subjects that the model was not trained on as --data."
        )
    mean = sums / counts
    std = np.sqrt(np.maximum(squares - sums * mean, 1e-9) / (counts - 1))
    predictive_scale, direction = std * np.sqrt(1 + 1 / counts), np.array([-1, 1])
    for index, requested in enumerate((specificity, sensitivity)):
        if requested:
            margin = predictive_scale[index] * stdtrit(counts[index] - 1, requested) + ABSTENTION_MARGIN
            threshold = float(mean[index] - direction[index] * margin)
    correct_rates, error_rates = (
        stdtr(counts - 1, (sign * direction * (mean - threshold) - ABSTENTION_MARGIN) / predictive_scale)
        for sign in (1, -1)
    )
    rng, fractions = np.random.default_rng(0), np.array([1 - (prevalence or 0.5), prevalence or 0.5])
    std_samples = std * np.sqrt((counts - 1) / rng.chisquare(counts - 1, (_SAMPLE_COUNT, 2)))
    mean_samples = rng.normal(mean, std_samples / np.sqrt(counts))
    low, high = np.quantile(
        ndtr((direction * (mean_samples - threshold) - ABSTENTION_MARGIN) / std_samples),
        [0.025, 0.975],
        axis=0,
    )
    # The lower bound is at most the Clopper-Pearson bound for classifying every subject correctly.
    low = np.minimum(low, 0.025 ** (1 / counts))
    negative_predictive_value, positive_predictive_value = (
        fractions * correct_rates / (fractions * correct_rates + (fractions * error_rates)[::-1])
    )
    return OperatingPoint(
        threshold=threshold,
        prevalence=prevalence,
        subjects=held_out.subjects,
        sensitivity=correct_rates[1],
        specificity=correct_rates[0],
        intervals={"sensitivity": (low[1], high[1]), "specificity": (low[0], high[0])},
        undecided=fractions @ (1 - correct_rates - error_rates),
        positive_predictive_value=positive_predictive_value,
        negative_predictive_value=negative_predictive_value,
    )


def compute_prevalence_shift(prevalence: float, training_prevalence: float) -> float:
    """Return the offset that converts log odds at `training_prevalence` to `prevalence`, by Bayes' rule."""
    return math.log(prevalence / (1 - prevalence)) - math.log(training_prevalence / (1 - training_prevalence))
