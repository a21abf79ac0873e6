"""The names of the built-in metrics of each task, with their display titles."""

CLASSIFICATION_METRICS = {
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Positive predictive value",
    "negative_predictive_value": "Negative predictive value",
    "recall": "Recall",
    "f1": "F1",
    "loss": "Loss",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
}
REGRESSION_METRICS = {
    "mean_absolute_error": "Mean absolute error",
    "baseline_error": "Site-mean baseline error",
    "error_reduction": "Error reduction",
    "correlation": "Correlation",
    "weighted_kappa": "Weighted kappa",
}
METRIC_TITLES = CLASSIFICATION_METRICS | REGRESSION_METRICS


def get_metric_title(metric: str) -> str:
    """Return the title of a built-in metric, or else the metric's name with spaces and a capital."""
    return METRIC_TITLES.get(metric, metric.replace("_", " ").capitalize())
