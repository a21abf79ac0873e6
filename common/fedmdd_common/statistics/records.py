"""Records of metrics and curves, as they are stored and shown, and their one-line summaries."""

from typing import Any, Literal

from pydantic import Field, computed_field, model_validator

from fedmdd_common.records import Record, create_optional_field
from fedmdd_common.statistics.titles import METRIC_TITLES, get_metric_title

Interval = tuple[float, float]


class Metrics(Record):
    """Metrics with their 95% intervals over subjects. A metric that cannot be computed is None."""

    balanced_accuracy: float | None = None
    auc: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    precision: float | None = None
    negative_predictive_value: float | None = None
    recall: float | None = None
    f1: float | None = None
    loss: float | None = None
    brier: float | None = None
    calibration_error: float | None = None
    # The regression metrics, for a questionnaire score.
    mean_absolute_error: float | None = create_optional_field()
    baseline_error: float | None = create_optional_field()  # of predicting each site's mean
    error_reduction: float | None = create_optional_field()  # the baseline's error minus the model's
    correlation: float | None = create_optional_field()
    weighted_kappa: float | None = create_optional_field()
    # The metrics of any other task, by name.
    other_metrics: dict[str, float] = Field(default_factory=dict, exclude_if=lambda metrics: not metrics)
    intervals: dict[str, Interval | None] = Field(default_factory=dict)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ci95(self) -> Interval | None:
        """The 95% interval of balanced accuracy."""
        return self.intervals.get("balanced_accuracy")

    @property
    def headline_names(self) -> tuple[str, ...]:
        """The names of the metrics that a one-line summary shows, with the primary one first.

        They are those of `other_metrics` if there are any. Otherwise they are the mean absolute error,
        baseline error and correlation of a regression, or the balanced accuracy and AUC of a classification.
        """
        if self.other_metrics:
            return tuple(self.other_metrics)
        if self.mean_absolute_error is None:
            return ("balanced_accuracy", "auc")
        return ("mean_absolute_error", "baseline_error", "correlation")

    def __getitem__(self, metric: str) -> float | None:
        """Return the value of a built-in or task-specific `metric`, or None if it is unknown."""
        return getattr(self, metric) if metric in METRIC_TITLES else self.other_metrics.get(metric)

    def get_estimate(self, metric: str) -> tuple[float, Interval] | None:
        """Return the value and the 95% interval of `metric`, or None if either is unknown."""
        value, interval = self[metric], self.intervals.get(metric)
        return None if value is None or interval is None else (value, interval)


class StratifiedMetrics(Metrics):
    """Metrics whose `balanced_accuracy` and `auc` are site-stratified if subjects come from real sites."""

    compared: int | None = None  # the number of subjects whose site has both sides of a comparison
    pooled: Metrics | None = None  # balanced accuracy and AUC over all sites together
    site_only: Metrics | None = None  # the pooled metrics of a baseline that predicts from the site alone


class CohortMetrics(StratifiedMetrics):
    """Metrics with the number of subjects that they were computed on."""

    subjects: int
    # The fraction of them whom `predict` would give no label. The metrics count them too.
    abstention_rate: float | None = create_optional_field()


class RocCurve(Record):
    """The points of a ROC curve, starting at (0, 0)."""

    false_positive_rate: list[float]
    true_positive_rate: list[float]


class CalibrationCurve(Record):
    """For each probability bin: the mean prediction, the observed fraction and the subject count."""

    predicted: list[float]
    observed: list[float]
    subjects: list[float]


class Curves(Record):
    """A confusion matrix, and ROC and calibration curves by class name."""

    confusion: list[list[float]]  # (true class, predicted class)
    roc: dict[str, RocCurve]
    calibration: dict[str, CalibrationCurve]


class ValidationMetrics(Record):
    """The metrics on the validation subjects that are computed after each round, without intervals."""

    subjects: int
    loss: float | None
    balanced_accuracy: float | None
    auc: float | None


class SubmoduleMetrics(CohortMetrics):
    """The metrics of a submodule of the model, on the held-out subjects who have its signals."""

    signals: tuple[str, ...]
    path: Literal["both", "linear", "encoder"]  # the heads that are used

    @property
    def name(self) -> str:
        """The submodule's signals and heads, as the label of a table row."""
        suffixes = {"both": "", "linear": ", linear heads only", "encoder": ", encoders only"}
        return " and ".join(self.signals) + suffixes[self.path]


class HeldOutMetrics(CohortMetrics):
    """The metrics, confusion matrix and ROC curves of a run's test subjects."""

    confusion: list[list[int]]  # (true class, predicted class)
    roc: list[RocCurve | None]  # one-vs-rest, for each class

    @model_validator(mode="before")
    @classmethod
    def _upgrade_format(cls, values: Any) -> Any:
        """Copy "ci95" to "intervals" if it is a dictionary, as in format 1 of the model file and summary."""
        is_format_1 = isinstance(values, dict) and isinstance(values.get("ci95"), dict)
        return values | {"intervals": values["ci95"]} if is_format_1 else values


def format_inline_title(metric: str) -> str:
    """Return the title of `metric` for use within a sentence: in lower case, unless it is an acronym."""
    title = get_metric_title(metric)
    return title if title.isupper() else title.lower()


def format_headline_metrics(metrics: Metrics) -> str:
    """Return the known headline metrics with their 95% intervals, joined by commas."""
    return ", ".join(
        f"{format_inline_title(name)} {estimate[0]:.2f} (95% interval "
        f"{estimate[1][0]:.2f} to {estimate[1][1]:.2f})"
        for name in metrics.headline_names
        if (estimate := metrics.get_estimate(name))
    )


def format_metrics_summary(metrics: CohortMetrics | None) -> str:
    """Return one line with the headline `metrics` and the subject count, or with the reason there are none.

    Site-stratified metrics are followed by the balanced accuracy when pooled and of the site-only baseline.
    """
    if metrics and metrics.pooled and metrics.balanced_accuracy is None:
        return "no site has held-out subjects of two classes to compare"
    if not metrics or not metrics.get_estimate(metrics.headline_names[0]):
        return "too few held-out subjects to evaluate"
    abstentions = (
        "" if metrics.abstention_rate is None else f"; {metrics.abstention_rate:.0%} would get no label"
    )
    if not metrics.pooled:
        return f"{format_headline_metrics(metrics)} on {metrics.subjects} held-out subjects{abstentions}"
    total = f" of {metrics.subjects}" if metrics.compared != metrics.subjects else ""
    line = (
        f"{format_headline_metrics(metrics)} on {metrics.compared}{total} held-out subjects, site-stratified"
    )
    references = {"pooled": metrics.pooled, "site-only baseline": metrics.site_only}
    accuracies = ((name, reference.balanced_accuracy) for name, reference in references.items() if reference)
    accuracy_text = ", ".join(f"{name} {value:.2f}" for name, value in accuracies if value is not None)
    return f"{line}{abstentions}; balanced accuracy {accuracy_text}"
