"""An analysis as text, as HTML and as exported files."""

import json
from collections import defaultdict

from markupsafe import Markup

from fedmdd_common.analysis.results import MAX_FALSE_DISCOVERY_RATE, Analysis, Effect, Estimate
from fedmdd_common.reports import charts
from fedmdd_common.reports.cohort_tables import Rows
from fedmdd_common.reports.evaluation import build_cohort_files, render_findings
from fedmdd_common.reports.rendering import render_report_page, render_template
from fedmdd_common.reports.scalp_maps import plot_scalp_map
from fedmdd_common.signals import SIGNALS
from fedmdd_common.storage.spreadsheets import encode_csv

_MAX_PLOTTED_COUNT, _MAX_HEADLINE_COUNT = 40, 10
_ESTIMATE_FIELDS = ("estimate", "standard_error", "p_value", "q_value", "raw_estimate", "raw_standard_error")


def format_analysis_headline(analysis: Analysis) -> str:
    """Return the number of findings, and a line for each of the strongest."""
    findings = analysis.list_findings()
    heading = (
        f"{len(findings)} of {len(analysis.effects)} markers have q < {MAX_FALSE_DISCOVERY_RATE} in "
        f"{analysis.subjects} subjects{' (SYNTHETIC data)' if analysis.synthetic else ''}, adjusted for "
        f"{', '.join(['site', *analysis.covariates])}. Positive means {analysis.predictor}."
    )
    lines = [
        f"{effect.marker}: {_format_estimate(effect)}, q = {effect.q_value:.2g}"
        + (f"; could be due to the {' or '.join(effect.confounds)}" if effect.confounds else "")
        for effect in findings[:_MAX_HEADLINE_COUNT]
    ]
    return "\n".join([heading, *lines])


def build_analysis_files(analysis: Analysis) -> dict[str, bytes]:
    """Return the exported files by name: the JSON, the CSV tables and the report."""
    estimate_header = ["ci95_low", "ci95_high", *_ESTIMATE_FIELDS]
    header = ["marker", "unit", "subjects", *estimate_header, "i_squared", "confounds", "synthetic"]
    header += [f"interaction_{name}" for name in estimate_header if analysis.interaction]
    rows: list[list[str | float]] = [
        [
            *(effect.marker, effect.unit, effect.subjects),
            *_list_cells(effect),
            "" if effect.i_squared is None else effect.i_squared,
            *("; ".join(effect.confounds), "yes" if analysis.synthetic else "no"),
            *(_list_cells(effect.interaction) if effect.interaction else ()),
        ]
        for effect in analysis.effects
    ]
    page = render_report_page("Biomarker analysis", render_analysis(analysis), synthetic=analysis.synthetic)
    return {
        "analysis.json": json.dumps(analysis.to_json(), indent=2).encode(),
        "effects.csv": encode_csv([header, *rows]),
        **build_cohort_files(analysis.cohort),
        "report.html": page.encode(),
    }


def render_analysis(analysis: Analysis) -> Markup:
    """Return the body of the analysis's report as an HTML fragment."""
    return render_template(
        "analysis.html",
        analysis=analysis,
        forest_charts=_build_forest_charts(analysis),
        scalp_charts=_build_scalp_charts(analysis),
        effect_rows=_build_effect_rows(analysis),
        findings=render_findings(None, analysis.cohort, analysis.provenance),
    )


def _list_cells(estimate: Estimate) -> list[float]:
    return [*estimate.ci95, *(getattr(estimate, name) for name in _ESTIMATE_FIELDS)]


def _format_estimate(estimate: Estimate) -> str:
    return f"{estimate.estimate:+z.2f} ({estimate.ci95[0]:+z.2f} to {estimate.ci95[1]:+z.2f})"


def _build_effect_rows(analysis: Analysis) -> Rows:
    def build_row(effect: Effect) -> list[str]:
        interaction = effect.interaction
        interaction_cells = (
            [_format_estimate(interaction), f"{interaction.q_value:.2g}"] if interaction else ["", ""]
        )
        return [
            *(effect.marker, str(effect.subjects), _format_estimate(effect)),
            *(
                f"{effect.p_value:.2g}",
                f"{effect.q_value:.2g}",
                "n/a" if effect.i_squared is None else f"{effect.i_squared:.0%}",
            ),
            f"{effect.raw_estimate:+.3g} {effect.unit}",
            *(interaction_cells if analysis.interaction else ()),
            ", ".join(effect.confounds),
        ]

    interaction_titles = [f"Interaction with {analysis.interaction}", "Its q"] if analysis.interaction else []
    header = [
        "Marker",
        "Subjects",
        "Effect (95% interval)",
        "p",
        "q",
        "I²",
        "In its unit",
        *interaction_titles,
        "Could be due to",
    ]
    return [header, *map(build_row, analysis.effects)]


def _build_forest_charts(analysis: Analysis) -> list[charts.Chart]:
    """Return a forest plot of the effects, or of those with the smallest p-values if there are many."""
    strongest = sorted(analysis.effects, key=lambda effect: effect.p_value)[:_MAX_PLOTTED_COUNT]
    if not (plotted := [effect for effect in analysis.effects if effect in strongest]):
        return []
    figure = charts.plot_intervals(
        [(effect.marker, effect.estimate, effect.ci95) for effect in plotted],
        "Standardised effect",
        reference=0,
    )
    del figure["layout"]["xaxis"]["range"]
    symbols = ["circle" if effect.q_value < MAX_FALSE_DISCOVERY_RATE else "circle-open" for effect in plotted]
    figure["data"][0]["marker"]["symbol"] = symbols
    scope = (
        "" if len(plotted) == len(analysis.effects) else f" These are the {len(plotted)} with the smallest p."
    )
    return [("Effects", figure, f"A filled point has q < {MAX_FALSE_DISCOVERY_RATE}.{scope}")]


def _build_scalp_charts(analysis: Analysis) -> list[charts.Chart]:
    """Return a map for each group of regional markers, in which each electrode has its region's effect."""
    markers = {
        marker.name: marker
        for signal in SIGNALS.values()
        if signal.biomarkers
        for marker in signal.biomarkers.markers
    }
    maps = defaultdict[str, dict[str, Effect]](dict)
    for effect in analysis.effects:
        if (marker := markers.get(effect.marker)) and marker.electrodes:
            maps[marker.map_title] |= dict.fromkeys(marker.electrodes, effect)
    limit = (
        max((abs(effect.estimate) for values in maps.values() for effect in values.values()), default=0) or 1
    )
    scalp_charts = []
    for title, by_electrode in maps.items():
        ringed: set[str | None] = {
            name for name, effect in by_electrode.items() if effect.q_value < MAX_FALSE_DISCOVERY_RATE
        }
        if figure := plot_scalp_map(
            {name: effect.estimate for name, effect in by_electrode.items()}, limit, ringed, "+.2f"
        ):
            scalp_charts.append((title, figure, ""))
    return scalp_charts
