"""Maps of signed values by electrode."""

import math
import re
from collections.abc import Mapping

from fedmdd_common.reports import charts
from fedmdd_common.signals.eeg.feature_groups import get_electrode_position

NEGATIVE_COLOUR, POSITIVE_COLOUR = "#2f7fd6", "#e07b1a"
_DIVERGING_COLOUR_SCALE = [[0, NEGATIVE_COLOUR], [0.5, "#eef0f3"], [1, POSITIVE_COLOUR]]
_OUTLINE_STYLE = {"color": "#8a8f98", "width": 1.5}


def get_tick_format(format_spec: str) -> str:
    """Return `format_spec` with as many decimals as a tick needs, so that small ticks do not all read 0."""
    return re.sub(r"\.\d", "~", format_spec)


def plot_scalp_map(
    values: Mapping[str, float], colour_limit: float, highlighted: set[str | None], format_spec: str
) -> charts.Figure | None:
    """Return a map of `values` by electrode, seen from above, or None if no electrode has a standard name.

    The nose is at the top. Colours span ±`colour_limit`, and the `highlighted` electrodes get a ring.
    """
    if not (positions := {name: position for name in values if (position := get_electrode_position(name))}):
        return None
    angles = [2 * math.pi * step / 60 for step in range(61)]
    outline_points = {
        "x": [*map(math.sin, angles), None, -0.1, 0, 0.1],
        "y": [*map(math.cos, angles), None, 0.995, 1.12, 0.995],
    }
    electrodes = {
        "mode": "markers+text",
        "x": [x for x, _ in positions.values()],
        "y": [y for _, y in positions.values()],
        "text": list(map(charts.escape_label, positions)),
        "textfont": {"size": 9, "color": "#1a212b"},
        "hovertemplate": f"%{{text}}: %{{marker.color:{format_spec}}}<extra></extra>",
        "marker": {
            "size": 25 if len(positions) < 30 else 15,
            "color": [values[name] for name in positions],
            "colorscale": _DIVERGING_COLOUR_SCALE,
            "cmin": -colour_limit,
            "cmax": colour_limit,
            "colorbar": {
                "thickness": 8,
                "len": 0.8,
                "outlinewidth": 0,
                "xpad": 2,
                "tickformat": get_tick_format(format_spec),
                "nticks": 5,
            },
            "line": {"color": "#5b2c00", "width": [2 if name in highlighted else 0 for name in positions]},
        },
    }
    hidden_axis = {"visible": False, "range": [-1.05, 1.15]}
    outline = outline_points | {"mode": "lines", "line": _OUTLINE_STYLE, "hoverinfo": "skip"}
    return charts.create_figure(
        [outline, electrodes], hidden_axis, hidden_axis | {"scaleanchor": "x"}, height=220, showlegend=False
    )
