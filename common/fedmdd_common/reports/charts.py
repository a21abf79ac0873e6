"""Charts as plain plotly.js figures. `charts.js` adds the colours of the light or dark theme.

Plotly interprets HTML tags in labels, so every name from a site or a study goes through `escape_label`.
"""

import html
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from fedmdd_common.statistics.records import RocCurve

Figure = dict[str, Any]
Series = Sequence[float | None]
Curve = tuple[Series, Series]  # x and y
Chart = tuple[str, Figure, str]  # a title, a figure and a caption

# A colour-blind-safe palette that is legible on both light and dark backgrounds.
COLOURS = ("#2f7fd6", "#e07b1a", "#1a9e77", "#c65fa5", "#8a77d8", "#a68f1c", "#3fb0c9", "#8a8f98")
HEATMAP_COLOUR_SCALE = [[0, "rgba(47,127,214,0.07)"], [1, "rgba(47,127,214,0.8)"]]
FRACTION_AXIS = {"range": [-0.03, 1.03]}  # the settings of an axis for values from 0 to 1
_REFERENCE_LINE_STYLE = {"color": "#8a8f98", "width": 1, "dash": "dot"}
_MAX_MARKER_COUNT = 40  # a curve with more points is drawn without markers


def escape_label(label: str) -> str:
    """Return `label` with HTML escaped, so that Plotly shows it literally."""
    return html.escape(label, quote=False)


def create_axis(title: str = "", /, **settings: Any) -> dict[str, Any]:
    """Return a Plotly axis with the escaped `title` and any further `settings`."""
    return {"title": {"text": escape_label(title)}} | settings


def create_integer_axis(title: str, first: int, last: int) -> dict[str, Any]:
    """Return an axis for the rounds or steps from `first` to `last`, with ticks only at integers."""
    return create_axis(title, showgrid=False, **({"dtick": 1} if last - first < 8 else {}))


def create_row_axis(labels: Sequence[str]) -> dict[str, Any]:
    """Return an axis with a row for each of `labels`, starting with row 0 at the top.

    Rows are addressed by index, so a label may repeat or be numeric.
    """
    ticks = {"tickvals": list(range(len(labels))), "ticktext": list(map(escape_label, labels))}
    return create_axis(range=[len(labels) - 0.5, -0.5], showgrid=False, **ticks)


def create_figure(
    traces: list[dict[str, Any]], x_axis: dict[str, Any], y_axis: dict[str, Any], **layout: Any
) -> Figure:
    """Return a Plotly figure of `traces` on the two axes. `layout` adds or overrides layout settings."""
    return {"data": traces, "layout": {"xaxis": x_axis, "yaxis": y_axis, "height": 280} | layout}


def plot_lines(
    curves: Mapping[str, Curve], x_title: str, y_title: str, *, is_fraction: bool = False
) -> Figure:
    """Return a line chart of `curves` over rounds or steps. With `is_fraction`, the y axis spans 0 to 1."""
    steps = [int(step) for x_values, _ in curves.values() for step in x_values if step is not None]
    x_axis = create_integer_axis(x_title, min(steps, default=0), max(steps, default=0))
    y_axis = create_axis(y_title, hoverformat=".4~g", **(FRACTION_AXIS if is_fraction else {}))
    return create_figure(
        _build_traces(curves), x_axis, y_axis, hovermode="x unified", showlegend=len(curves) > 1
    )


def plot_roc_curves(curves: Mapping[str, RocCurve | None]) -> Figure:
    """Return a chart of the ROC `curves`, by name. A curve that is None is omitted."""
    points = {
        name: (curve.false_positive_rate, curve.true_positive_rate) for name, curve in curves.items() if curve
    }
    traces = [trace | {"mode": "lines"} for trace in _build_traces(points)]
    return _plot_unit_square(traces, "False positive rate", "True positive rate")


def plot_calibration_curves(curves: Mapping[str, Curve]) -> Figure:
    """Return a reliability diagram of `curves`, which have each bin's mean prediction and observed rate."""
    return _plot_unit_square(_build_traces(curves), "Predicted probability", "Observed fraction")


def plot_confusion_matrix(counts: Sequence[Sequence[float]], classes: Sequence[str]) -> Figure:
    """Return a heatmap of `counts` (true class, predicted class), shaded by the fraction of each row."""
    heatmap = {
        "type": "heatmap",
        "z": [[count / (sum(row) or 1) for count in row] for row in counts],
        "text": [[f"{round(count, 1):g}" for count in row] for row in counts],
        "texttemplate": "%{text}",
        "textfont": {"size": 16 if len(classes) < 6 else 10},
        "hovertemplate": "%{text} subjects, %{z:.0%} of their class<extra></extra>",
        "colorscale": HEATMAP_COLOUR_SCALE,
        "zmin": 0,
        "zmax": 1,
        "xgap": 3,
        "ygap": 3,
        "showscale": False,
    }
    x_axis = create_row_axis(classes) | create_axis("Predicted", range=[-0.5, len(classes) - 0.5])
    return create_figure([heatmap], x_axis, create_row_axis(classes) | create_axis("True"))


def plot_intervals(
    rows: Sequence[tuple[str, float, Sequence[float]]], x_title: str, *, reference: float | None = None
) -> Figure:
    """Return a forest plot of `rows`, each a label, a value and its interval. The x axis spans 0 to 1.

    A dotted vertical line marks `reference`, unless it is None.
    """
    error_bars = {
        "array": [high - value for _, value, (_, high) in rows],
        "arrayminus": [value - low for _, value, (low, _) in rows],
    }
    points = {
        "mode": "markers",
        "x": [value for _, value, _ in rows],
        "y": list(range(len(rows))),
        "marker": {"color": COLOURS[0], "size": 9},
        "error_x": error_bars | {"color": COLOURS[0], "width": 4},
        "hovertemplate": "%{x:.3f}<extra></extra>",
    }
    reference_line = {
        "type": "line",
        "x0": reference,
        "x1": reference,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": _REFERENCE_LINE_STYLE,
    }
    y_axis, shapes = (
        create_row_axis([label for label, _, _ in rows]),
        [] if reference is None else [reference_line],
    )
    return create_figure(
        [points], create_axis(x_title, **FRACTION_AXIS), y_axis, height=80 + 30 * len(rows), shapes=shapes
    )


def plot_stacked_bars(labels: Sequence[str], segments: Mapping[str, Series], x_title: str) -> Figure:
    """Return a chart with a horizontal stacked bar for each of `labels`.

    `segments` maps each segment's name to its value in every bar. The first segment is blue, and the others
    grey.
    """
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": escape_label(name),
            "x": list(values),
            "y": list(range(len(labels))),
            "marker": {"color": "rgba(138,143,152,0.3)" if index else COLOURS[0]},
            "hovertemplate": "%{x}",
        }
        for index, (name, values) in enumerate(segments.items())
    ]
    return create_figure(
        traces, create_axis(x_title), create_row_axis(labels), barmode="stack", height=110 + 24 * len(labels)
    )


def plot_curve_groups(
    groups: Mapping[str, Mapping[str, Series]], x_values: Series, x_axis: dict[str, Any], y_title: str
) -> Figure:
    """Return a chart of each group's series as thin translucent curves, under a thick curve of their median.

    `groups` maps a group's name to its series by name, each with a value for every element of `x_values`.
    """
    series_traces, median_traces = [], []
    for index, (group, series) in enumerate(groups.items()):
        colour = COLOURS[index % len(COLOURS)]
        style = {"x": list(x_values), "mode": "lines", "legendgroup": str(index)}
        for name, values in series.items():
            line = {"color": colour, "width": 1}
            series_traces.append(
                style
                | {"name": escape_label(name), "y": values, "line": line, "opacity": 0.2, "showlegend": False}
            )
        columns = (
            [value for value in column if value is not None] for column in zip(*series.values(), strict=True)
        )
        median = [statistics.median(column) if column else None for column in columns]
        median_traces.append(
            style | {"name": escape_label(group), "y": median, "line": {"color": colour, "width": 3}}
        )
    return create_figure(series_traces + median_traces, x_axis, create_axis(y_title), height=340)


def _build_traces(curves: Mapping[str, Curve]) -> list[dict[str, Any]]:
    """Return a line trace for each of `curves`. Lines are dashed once the colours start to repeat."""
    return [
        {
            "mode": "lines+markers" if len(x) <= _MAX_MARKER_COUNT else "lines",
            "name": escape_label(name),
            "x": list(x),
            "y": [None if value is None else round(value, 5) for value in y],
            "marker": {"size": 5},
            "line": {
                "color": COLOURS[index % len(COLOURS)],
                "dash": "solid" if index < len(COLOURS) else "dash",
            },
        }
        for index, (name, (x, y)) in enumerate(curves.items())
    ]


def _plot_unit_square(traces: list[dict[str, Any]], x_title: str, y_title: str) -> Figure:
    """Return a figure of `traces` with both axes from 0 to 1, and a dotted diagonal."""
    diagonal = {
        "type": "line",
        "x0": 0,
        "y0": 0,
        "x1": 1,
        "y1": 1,
        "line": _REFERENCE_LINE_STYLE,
        "layer": "below",
    }
    return create_figure(
        traces,
        create_axis(x_title, **FRACTION_AXIS),
        create_axis(y_title, **FRACTION_AXIS),
        shapes=[diagonal],
        showlegend=True,
    )
