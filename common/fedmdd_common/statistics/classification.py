"""A classifier's statistics on held-out subjects, which sites sum, and the metrics of their total."""

from dataclasses import dataclass, replace

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.study import Study
from fedmdd_common.statistics import calibration, paired
from fedmdd_common.statistics.histogram_auc import compute_tie_fraction, sample_histogram_auc
from fedmdd_common.statistics.intervals import (
    BootstrapSamples,
    bootstrap_pooled_metrics,
    summarise_samples,
    summarise_stratified_samples,
)
from fedmdd_common.statistics.metrics import (
    compute_weighted_metrics,
    get_positive_index,
    get_reported_classes,
)
from fedmdd_common.statistics.predictions import Predictions, compute_softmax
from fedmdd_common.statistics.records import Curves, HeldOutMetrics, Metrics, RocCurve, ValidationMetrics
from fedmdd_common.statistics.site_stratified import (
    StratifiedComparisons,
    bootstrap_from_moments,
    get_compared_classes,
    get_stratified_shapes,
)
from fedmdd_common.statistics.summable import Purpose, SummableStatistics

# The loss is summed at each temperature, so that the server can calibrate without any subject's logits.
TEMPERATURES = 2.0 ** np.linspace(-3, 3, 13)
_LOG2_TEMPERATURE_PRIOR_STD = 0.5
_MAX_LOG_ODDS = 8.0
_MAX_LOSS = 20.0
# The metrics that depend only on the confusion matrix.
_CONFUSION_METRICS = (
    "balanced_accuracy",
    "sensitivity",
    "specificity",
    "precision",
    "negative_predictive_value",
    "recall",
    "f1",
)


@dataclass(frozen=True)
class ClassificationStatistics(SummableStatistics):
    """A classifier's summable confusion matrix, log-odds histograms, losses and optional further sums."""

    confusion: Floats  # (true class, predicted class)
    histogram: Floats  # (class, whether the subject is in it, bin of the log odds for it)
    losses: Floats  # (true class, temperature)
    # Site-stratified sums, from `StratifiedComparisons`. They are None if the metrics are pooled.
    within: Floats | None = None
    within_squares: Floats | None = None
    compared: Floats | None = None
    # From `sum_calibration_statistics`, for the purpose "evaluation" only.
    reliability: Floats | None = None
    errors: Floats | None = None

    @staticmethod
    def get_shapes(study: Study, purpose: Purpose) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array that sites sum for `purpose`, by field name.

        The shapes are the smallest that `purpose` needs, since fine bins reveal individual logits.
        """
        class_count, bin_count = len(study.classes), study.privacy.score_bins

        needs_histogram = (
            purpose in ("ablation", "test", "evaluation") or not study.should_evaluate_within_sites
        )
        shapes: dict[str, tuple[int, ...]] = {
            "confusion": (class_count, class_count),
            "histogram": (class_count, 2, bin_count if needs_histogram else 1),
            "losses": (class_count, len(TEMPERATURES) if purpose == "calibration" else 1),
        }
        shapes |= get_stratified_shapes(class_count) if study.should_evaluate_within_sites else {}
        return shapes | (calibration.get_calibration_shapes(class_count) if purpose == "evaluation" else {})

    @classmethod
    def from_outputs(
        cls,
        logits: Floats,
        labels: Array,
        study: Study,
        sites: Array | None = None,
        purpose: Purpose = "test",
    ) -> "ClassificationStatistics":
        """Build the summable statistics of `logits` (n_subjects, n_classes) against the true `labels`.

        `sites` (n_subjects,) has each subject's site, or is None if they share one. `purpose` determines the
        arrays and their shapes, as in `get_shapes`.
        """
        shapes = cls.get_shapes(study, purpose)
        counts = cls(**{name: np.zeros(shape) for name, shape in shapes.items()})
        counts = replace(
            counts,
            confusion=count_predictions(logits, labels),
            histogram=count_log_odds(logits, labels, shapes["histogram"][2]),
        )
        np.add.at(counts.losses, labels, compute_losses(logits, labels, counts._temperatures, _MAX_LOSS))
        if purpose == "evaluation":
            counts = replace(
                counts, **calibration.sum_calibration_statistics(labels, compute_softmax(logits))
            )
        if not study.should_evaluate_within_sites:
            return counts
        comparisons = StratifiedComparisons.from_probabilities(
            labels, compute_softmax(logits), np.zeros(len(labels)) if sites is None else sites
        )
        return replace(
            counts,
            within=comparisons.compute_moments(),
            within_squares=comparisons.sum_squared_weights(),
            compared=np.array(comparisons.count_subjects()),
        )

    @property
    def class_counts(self) -> Floats:
        """The number of subjects in each true class, as (n_classes,)."""
        counts: Floats = self.confusion.sum(axis=1)
        return counts

    @property
    def _temperatures(self) -> Floats:
        """The temperatures at which `losses` was summed."""
        return TEMPERATURES if self.losses.shape[1] > 1 else np.ones(1)

    def select_temperature(self) -> float:
        """Return the maximum a posteriori temperature, the divisor that calibrates the logits.

        The prior, centred on 1, prevents extreme values for few subjects.
        """
        return float(self._temperatures[np.argmax(self._compute_log_posterior())])

    def compute_log_evidence(self) -> float:
        """Return the log likelihood of the subjects' labels, marginalised over the temperatures."""
        return float(np.logaddexp.reduce(self._compute_log_posterior()))

    def _compute_log_posterior(self) -> Floats:
        """Return each temperature's unnormalised log posterior under the class-balanced loss.

        If a class has no subjects, it is the log prior.
        """
        class_counts = self.confusion.sum(axis=1)
        loss = (
            (self.losses / class_counts[:, None]).mean(axis=0) * class_counts.sum()
            if class_counts.all()
            else 0
        )
        return self._compute_log_prior() - loss

    def _compute_log_prior(self) -> Floats:
        """Return each temperature's unnormalised log prior, which is centred on 1."""
        return -((np.log2(self._temperatures) / _LOG2_TEMPERATURE_PRIOR_STD) ** 2) / 2

    def compute_validation_metrics(self) -> ValidationMetrics:
        """Return the loss, balanced accuracy and AUC, without intervals.

        A metric is None if it needs a class that has no subjects.
        """
        class_counts = self.confusion.sum(axis=1)
        is_present = class_counts > 0
        aucs = [
            _compute_point_estimate(ranking, "auc")
            for ranking in self._build_histogram_predictions().values()
        ]
        metrics = {
            "balanced_accuracy": (
                _compute_point_estimate(self._build_confusion_predictions(), "balanced_accuracy")
                if is_present.sum() > 1
                else None
            ),
            "auc": np.mean(aucs) if aucs else None,
        }
        metrics |= {
            name: None if np.isnan(samples[0]) else samples[0]
            for name, samples in self._bootstrap_stratified_metrics(sample_count=0).items()
        }
        uncalibrated_losses = self.losses[is_present, len(self._temperatures) // 2]  # at temperature 1
        loss = np.mean(uncalibrated_losses / class_counts[is_present]) if self.losses.any() else None
        return ValidationMetrics(subjects=round(class_counts.sum()), loss=loss, **metrics)

    def compute_metrics(self, study: Study, *, has_tied_scores: bool = False) -> HeldOutMetrics:
        """Return the metrics with their 95% intervals, the confusion matrix and each class's ROC curve.

        With `has_tied_scores`, the scores within a bin of the histogram are equal, and not merely unresolved.
        """
        point_estimates, samples = self.compute_validation_metrics(), {}
        if self.confusion.any():
            confusion_noise = self._get_noise_std("confusion")
            # Noise may have reduced a cell that has subjects to 0.
            confusion = self.confusion + 1e-9 * bool(confusion_noise)
            confusion_samples = bootstrap_pooled_metrics(
                _build_weighted_predictions(confusion, np.eye(len(confusion))),
                positive_index=get_positive_index(study.classes),
                noise=confusion_noise,
            )
            samples = {name: confusion_samples[name] for name in _CONFUSION_METRICS}
        if self.histogram.shape[2] > 1 and (aucs := self._sample_pooled_aucs(has_tied_scores)):
            samples["auc"] = np.mean(aucs, axis=0)
        if self.reliability is not None and self.errors is not None:
            samples |= calibration.sample_calibration_metrics(
                self.reliability,
                self.errors,
                get_reported_classes(study.classes),
                self._get_calibration_noise(),
            )
        metrics = summarise_samples(samples, point_estimates.subjects)
        if self.compared is not None:
            metrics = summarise_stratified_samples(
                samples,
                self._bootstrap_stratified_metrics(),
                point_estimates.subjects,
                round(float(self.compared)),
                None,
            )
        return HeldOutMetrics(
            **dict(metrics) | ({} if "loss" in samples else {"loss": point_estimates.loss}),
            subjects=point_estimates.subjects,
            confusion=self.confusion.round().astype(int).tolist(),
            roc=[_compute_roc_curve(histogram) for histogram in self.histogram],
        )

    def _sample_pooled_aucs(self, has_tied_scores: bool) -> list[Floats]:
        """Return the estimate and samples of each one-vs-rest AUC, as in `_build_histogram_predictions`."""
        cells, count_std = self._get_unclamped_histogram()
        return [
            sample_histogram_auc(
                cells[index],
                bootstrap_pooled_metrics(ranking, positive_index=1, seed=index)["auc"],
                cell_std=self._get_noise_std("histogram"),
                count_std=count_std,
                tie_fraction=0 if has_tied_scores else compute_tie_fraction(self.histogram[index]),
            )
            for index, ranking in self._build_histogram_predictions().items()
        ]

    def _get_unclamped_histogram(self) -> tuple[Floats, float]:
        """Return `histogram` as it was summed, and the std of the noise in its class counts."""
        return self.histogram, 0

    def _get_calibration_noise(self) -> calibration.CalibrationNoise:
        """Return the noise in `reliability` and `errors`, of which there is none here."""
        return calibration.CalibrationNoise()

    def compute_curves(self, study: Study) -> Curves:
        """Return the confusion matrix, and the ROC and calibration curves of the reported classes."""
        roc_curves = {
            index: _compute_roc_curve(self.histogram[index]) for index in get_reported_classes(study.classes)
        }
        return Curves(
            confusion=self.confusion.round(2).tolist(),
            roc={study.classes[index]: curve for index, curve in roc_curves.items() if curve},
            calibration={
                study.classes[index]: calibration.compute_calibration_curve(self.reliability, index)
                for index, curve in roc_curves.items()
                if curve and self.reliability is not None
            },
        )

    @staticmethod
    def get_difference_shape(study: Study) -> tuple[int, ...]:
        """Return the shape of `sum_differences`: (compared class, negatives or positives, 7)."""
        return paired.get_paired_difference_shape(len(study.classes))

    @staticmethod
    def sum_differences(first: Floats, second: Floats, labels: Array, study: Study, sites: Array) -> Floats:
        """Return the summable site-stratified differences of two models in balanced accuracy and AUC.

        `first` and `second` are logits (n_repeats, n_subjects, n_classes). See `sum_paired_differences`.
        """
        return paired.sum_paired_differences(first, second, labels, sites)

    @staticmethod
    def compute_difference(total: Floats) -> Metrics:
        """Return the first model's balanced accuracy and AUC minus the second's, with 95% intervals.

        `total` is the sum over sites of `sum_differences`.
        """
        return paired.compute_paired_difference(total)

    def compute_site_only_metrics(self, study: Study) -> Metrics | None:
        """Return the pooled balanced accuracy and AUC, if these are the site-only baseline's statistics.

        That baseline predicts from a subject's site alone. Sites round its log odds to integers, so many are
        ties. So with two classes, each histogram bin is predicted as the class of which it holds the greater
        fraction. The result is None without site-stratified sums.
        """
        if len(study.classes) > 2:
            return self.compute_metrics(study, has_tied_scores=True).pooled
        by_bin = self.histogram[1]
        fractions = by_bin / np.maximum(by_bin.sum(axis=1, keepdims=True), 1e-12)
        return (
            replace(self, confusion=by_bin @ np.eye(2)[fractions.argmax(axis=0)])
            .compute_metrics(study, has_tied_scores=True)
            .pooled
        )

    def _get_noise_std(self, field_name: str) -> float:
        """Return the standard deviation of the privacy noise in each value of a field, which is 0 here."""
        return 0

    def _bootstrap_stratified_metrics(self, **options: int) -> BootstrapSamples:
        """Return bootstrap samples of site-stratified balanced accuracy and AUC, by metric name.

        `options` are passed to `bootstrap_from_moments`. The result is empty without site-stratified sums.
        """
        if self.within is None or self.within_squares is None:
            return {}
        return bootstrap_from_moments(self.within, self.within_squares, **options)

    def _build_confusion_predictions(self) -> Predictions:
        """Return weighted one-hot predictions, with an entry for each nonzero cell of `confusion`."""
        return _build_weighted_predictions(self.confusion, np.eye(len(self.confusion)))

    def _build_histogram_predictions(self) -> dict[int, Predictions]:
        """Return weighted one-vs-rest predictions by class index, with an entry for each nonzero bin.

        With two classes, only the last is returned. A class with no subjects, or with all, is omitted.
        """
        edges = _compute_bin_edges(self.histogram.shape[2])
        bin_probabilities = compute_softmax(np.outer((edges[1:] + edges[:-1]) / 2, [0, 1]))
        return {
            index: _build_weighted_predictions(self.histogram[index], bin_probabilities)
            for index in get_compared_classes(len(self.histogram))
            if self.histogram[index].sum(axis=1).all()
        }


def count_predictions(logits: Floats, labels: Array) -> Floats:
    """Return the confusion matrix (true class, predicted class) of `logits` (n_subjects, n_classes)."""
    confusion = np.zeros((logits.shape[1], logits.shape[1]))
    np.add.at(confusion, (labels, logits.argmax(axis=1)), 1)
    return confusion


def count_log_odds(logits: Floats, labels: Array, bin_count: int) -> Floats:
    """Return the histogram (class, whether the subject is in it, bin) of the log odds for each class."""
    histogram = np.zeros((logits.shape[1], 2, bin_count))
    probabilities = np.clip(compute_softmax(logits), 1e-12, 1 - 1e-12)
    edges = _compute_bin_edges(bin_count)[1:-1]
    for index, column in enumerate(np.digitize(np.log(probabilities / (1 - probabilities)), edges).T):
        np.add.at(histogram[index], ((labels == index).astype(int), column), 1)
    return histogram


def compute_losses(logits: Floats, labels: Array, temperatures: Floats, max_loss: float) -> Floats:
    """Return each subject's cross-entropy at each temperature, (n_subjects, n_temperatures), up to
    `max_loss`.
    """
    probabilities = compute_softmax(logits[:, None] / temperatures[:, None])[
        np.arange(len(labels)), :, labels
    ]
    losses: Floats = -np.log(np.maximum(probabilities, np.exp(-max_loss)))
    return losses


def _compute_bin_edges(bin_count: int) -> Floats:
    """Return the `bin_count` + 1 evenly spaced edges of the log-odds histogram, centred on 0.

    They extend to ±`bin_count` / 4 and at most ±8, so a few bins span only the decision boundary.
    """
    limit = min(_MAX_LOG_ODDS, bin_count / 4)
    return np.linspace(-limit, limit, bin_count + 1)


def _build_weighted_predictions(counts: Floats, probabilities: Floats) -> Predictions:
    """Return an entry for each nonzero cell of `counts` (n_classes, n_columns), weighted by its count.

    `probabilities` (n_columns, n_classes) has the prediction that each column stands for.
    """
    labels, columns = np.nonzero(counts)
    return Predictions(
        np.arange(len(labels)), labels[None], probabilities[columns][None], counts[labels, columns]
    )


def _compute_point_estimate(predictions: Predictions, metric: str) -> float:
    """Return `metric` of the first repeat of `predictions`, with class 1 as the positive class."""
    weights = predictions.get_entry_weights()[None]
    return float(
        compute_weighted_metrics(
            predictions.labels[0], predictions.probabilities[0], weights, positive_index=1
        )[metric][0]
    )


def _compute_roc_curve(histogram: Floats) -> RocCurve | None:
    """Return the ROC curve of `histogram` (negative or positive, bin), or None if either row is empty."""
    if not histogram.sum(axis=1).all():
        return None
    cumulative_counts = histogram[:, histogram.any(axis=0)][:, ::-1].cumsum(axis=1)
    false_positive_rate, true_positive_rate = (
        np.pad(cumulative_counts / cumulative_counts[:, -1:], ((0, 0), (1, 0))).round(4).tolist()
    )
    return RocCurve(false_positive_rate=false_positive_rate, true_positive_rate=true_positive_rate)
