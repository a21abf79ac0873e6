"""The timeline chart: a heat map of response time by site and round, with dropouts and the slowest site."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from fedmdd_common.reports import charts
from fedmdd_server.store.events import RoundDone

_MAX_VISIBLE_SITES = 20  # more need scrolling, so the sites that delay rounds most often are listed first
_DROPOUT_MARKERS = {"late": ("diamond", "#e07b1a"), "offline": ("x", "#d6453d")}
_DEFAULT_DROPOUT_MARKER = ("square", "#c65fa5")


def build_timeline_chart(rounds: Sequence[RoundDone], sites: Sequence[str]) -> charts.Figure:
    """Return a heat map with a column for each of `rounds` (not empty) and a row for each name in `sites`.

    The colour shows how long the round waited for the site. A dot marks the slowest site, and other markers
    show dropouts by condition.
    """
    needs_scrolling = len(sites) > _MAX_VISIBLE_SITES
    if needs_scrolling:
        dropout_counts = Counter(name for round_result in rounds for name in round_result.absent)
        slowest_counts = Counter(round_result.slowest_site for round_result in rounds)
        sites = sorted(sites, key=lambda name: -dropout_counts[name] - slowest_counts[name])
    row_indices = {name: index for index, name in enumerate(sites)}
    round_numbers = [round_result.round for round_result in rounds]
    response_times = [[round_result.site_seconds.get(name) for round_result in rounds] for name in sites]
    sorted_times = sorted(value for row in response_times for value in row if value is not None)
    heatmap = {
        "type": "heatmap",
        "x": round_numbers,
        "y": list(row_indices.values()),
        "z": response_times,
        "zmin": 0,
        # Scale by the 90th percentile, so that a timeout or the slow first round does not dominate.
        "zmax": 1.5 * sorted_times[int(0.9 * len(sorted_times))] if sorted_times else 1,
        "colorscale": charts.HEATMAP_COLOUR_SCALE,
        "colorbar": {"thickness": 8, "outlinewidth": 0, "ticksuffix": " s", "xpad": 4, "ypad": 0}
        | ({"lenmode": "pixels", "len": 200, "y": 1, "yanchor": "top"} if len(sites) > 10 else {}),
        "xgap": 1,
        "ygap": 2,
        "hoverongaps": False,
        "hovertemplate": "%{y}, round %{x}: %{z:.2f} s<extra></extra>",
    }
    marker_points: dict[str, list[tuple[int, int]]] = {"slowest": []}
    for round_result in rounds:
        if (slowest_site := round_result.slowest_site) and slowest_site not in round_result.absent:
            marker_points["slowest"].append((round_result.round, row_indices[slowest_site]))
        for name, condition in round_result.absent.items():
            marker_points.setdefault(condition, []).append((round_result.round, row_indices[name]))
    first_round, last_round = round_numbers[0], round_numbers[-1]
    x_axis = charts.create_integer_axis("Round", first_round, last_round) | {
        "range": [first_round - 0.5, last_round + 0.5]
    }
    if needs_scrolling:
        x_axis["side"] = "top"
    height = 110 + len(sites) * (28 if len(sites) <= 10 else 16)
    traces = [heatmap, *(_create_marker_trace(kind, points) for kind, points in marker_points.items())]
    legend = {"yref": "container", "y": 1, "yanchor": "top"}
    return charts.create_figure(
        traces, x_axis, charts.create_row_axis(sites), height=height, showlegend=True, legend=legend
    )


def _create_marker_trace(kind: str, points: list[tuple[int, int]]) -> dict[str, Any]:
    """Return the scatter trace of `points` (round, row index). `kind` is "slowest" or a dropout condition."""
    symbol, colour = _DROPOUT_MARKERS.get(kind, _DEFAULT_DROPOUT_MARKER)
    slowest_marker = {"color": "#fff", "size": 6, "line": {"color": "#1a212b", "width": 1.5}}
    return {
        "mode": "markers",
        "name": charts.escape_label(kind),
        "x": [round_number for round_number, _ in points],
        "y": [row_index for _, row_index in points],
        "marker": slowest_marker if kind == "slowest" else {"symbol": symbol, "color": colour, "size": 9},
        **({"hoverinfo": "skip"} if kind == "slowest" else {"hovertemplate": "%{y}, round %{x}"}),
    }
