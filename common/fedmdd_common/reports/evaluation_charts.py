"""The charts of an evaluation's report, each as (title, figure, caption)."""

from collections.abc import Mapping, Sequence

from fedmdd_common.evaluation.results import Evaluation
from fedmdd_common.reports import charts
from fedmdd_common.reports.charts import Chart
from fedmdd_common.statistics.records import Interval, Metrics, format_inline_title
from fedmdd_common.statistics.titles import CLASSIFICATION_METRICS, get_metric_title

# More curves would be indistinguishable, and more panels too long a page. The JSON has every result's curves.
_MAX_CURVE_COUNT = 6
_MAX_PANEL_COUNT = 3


def build_comparison_charts(evaluation: Evaluation) -> list[Chart]:
    """Return a forest plot for each of the task's charted metrics, comparing all evaluated models.

    Each is (title, figure, caption), with every result's value and interval, and any reference line. A metric
    that no result has is omitted.
    """
    columns, metric_charts = evaluation.task.report_columns, []
    for name, reference in columns.get_references(evaluation.results[0]).items():
        if rows := _collect_estimates(
            evaluation.results, [result.name for result in evaluation.results], name
        ):
            figure = charts.plot_intervals(rows, get_metric_title(name), reference=reference)
            if not columns.are_fractions:
                del figure["layout"]["xaxis"]["range"]
            metric_charts.append((get_metric_title(name), figure, columns.reference_caption))
    return metric_charts


def build_metric_comparison_charts(metrics_by_run: Mapping[str, Metrics]) -> list[Chart]:
    """Return a forest plot of each headline metric that any run has, with a row for each such run."""
    names = dict.fromkeys(name for metrics in metrics_by_run.values() for name in metrics.headline_names)
    caption = "Overlapping intervals can hide a real difference. The job compare gives the paired one."
    metric_charts = []
    for name in names:
        if rows := _collect_estimates(list(metrics_by_run.values()), list(metrics_by_run), name):
            figure = charts.plot_intervals(
                rows, get_metric_title(name), reference=0.5 if name == "auc" else None
            )
            if name not in CLASSIFICATION_METRICS:
                del figure["layout"]["xaxis"]["range"]
            metric_charts.append((get_metric_title(name), figure, caption))
    return metric_charts


def build_difference_charts(evaluation: Evaluation) -> list[Chart]:
    """Return a chart for each compared metric, with every paired difference and its interval."""
    labels = [
        f"{difference.first} \N{MINUS SIGN} {difference.second}" for difference in evaluation.differences
    ]
    metric_charts = []
    for name in evaluation.task.report_columns.compared:
        if rows := _collect_estimates(evaluation.differences, labels, name):
            figure = charts.plot_intervals(rows, "Difference", reference=0)
            axis_limit = 1.1 * max(abs(bound) for _, _, interval in rows for bound in interval)
            layout = figure["layout"]
            layout["xaxis"]["range"] = [-axis_limit, axis_limit]
            # Wrap each label: a pair's two names on one line would leave no room for the plot.
            ticks = layout["yaxis"]["ticktext"]
            ticks[:] = [tick.replace(" \N{MINUS SIGN}", "<br>\N{MINUS SIGN}") for tick in ticks]
            layout["height"] += 14 * len(rows)
            metric_charts.append((f"Difference in {format_inline_title(name)}", figure, ""))
    return metric_charts


def build_curve_charts(evaluation: Evaluation) -> list[Chart]:
    """Return the ROC and calibration charts of the first results whose labels were not shuffled.

    With two classes, the models share one chart of each kind. With more, each model has its own, with a curve
    for each class.
    """
    results = [result for result in evaluation.results if result.roc and not result.shuffled]

    if positive_class := evaluation.positive_class:
        plotted = results[:_MAX_CURVE_COUNT]
        panels = {
            positive_class: (
                {result.name: result.roc[positive_class] for result in plotted},
                {result.name: result.calibration[positive_class] for result in plotted if result.calibration},
            )
        }
    else:
        panels = {result.name: (result.roc, result.calibration) for result in results[:_MAX_PANEL_COUNT]}
    curve_charts = []
    for name, (roc, calibration) in panels.items():
        points = {label: (curve.predicted, curve.observed) for label, curve in calibration.items()}
        curve_charts += [
            (
                f"ROC: {name}",
                _add_legend_space(charts.plot_roc_curves(roc)),
                "The nearer the top left corner, the better.",
            ),
            (
                f"Calibration: {name}",
                _add_legend_space(charts.plot_calibration_curves(points)),
                "Classes are weighted equally.",
            ),
        ]
    return [chart for chart in curve_charts if chart[1]["data"]]


def build_confusion_charts(evaluation: Evaluation) -> list[Chart]:
    """Return a confusion matrix chart for each of the first three results, skipping any without one."""
    return [
        (f"Confusion: {result.name}", charts.plot_confusion_matrix(result.confusion, evaluation.classes), "")
        for result in evaluation.results[:_MAX_PANEL_COUNT]
        if result.confusion
    ]


def _collect_estimates(
    entries: Sequence[Metrics], labels: list[str], metric: str
) -> list[tuple[str, float, Interval]]:
    """Return the label, value and interval of each of `entries` for which `metric` is known."""
    return [
        (label, *estimate)
        for label, entry in zip(labels, entries, strict=True)
        if (estimate := entry.get_estimate(metric))
    ]


def _add_legend_space(figure: charts.Figure) -> charts.Figure:
    """Return a copy of `figure` that is tall enough for a line of legend for each curve."""
    return figure | {"layout": figure["layout"] | {"height": 360 + 20 * len(figure["data"])}}
