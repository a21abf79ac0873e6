"""Feature attributions, of a cohort or of one subject's prediction, as HTML."""

from collections.abc import Mapping, Sequence
from datetime import date

from markupsafe import Markup

from fedmdd_common.models.card import Card
from fedmdd_common.models.explanation import NO_FINDINGS_MESSAGE, Explanation
from fedmdd_common.reports import charts
from fedmdd_common.reports.rendering import format_code_spans, render_report_page, render_template
from fedmdd_common.reports.scalp_maps import NEGATIVE_COLOUR, POSITIVE_COLOUR, get_tick_format, plot_scalp_map
from fedmdd_common.signals import SIGNALS


def render_explanation(explanation: Explanation | None) -> Markup:
    """Return the scalp maps, bar charts and table of `explanation` as HTML, which is empty if it is None."""
    if not explanation:
        return Markup()
    is_individual = explanation.towards is not None
    unit, format_spec = (
        (f"Towards {explanation.towards}", "+.2f")
        if is_individual
        else ("Fraction of class difference", ".1%")
    )
    colour_limit = (
        max((abs(value) for values in explanation.maps.values() for value in values.values()), default=0) or 1
    )
    significant = {(finding.family, finding.place) for finding in explanation.findings if finding.evidence}
    scalp_charts = [
        (family.capitalize(), figure, "")
        for family, values in explanation.maps.items()
        if (
            figure := plot_scalp_map(
                values,
                colour_limit,
                {electrode for name, electrode in significant if name == family},
                format_spec,
            )
        )
    ]
    by_signal = {SIGNALS[signal].title: value for signal, value in explanation.signals.items()}
    by_family = {
        f"{SIGNALS[attribution.signal].title}: {attribution.family}": attribution.value
        for attribution in explanation.families
    }
    bar_charts = [
        (title, _plot_attribution_bars(values, unit, format_spec), "")
        for title, values in (("By signal", by_signal), ("By feature family", by_family))
        if len(values) > 1
    ]
    rows = [
        [
            SIGNALS[finding.signal].title,
            finding.name,
            f"{finding.value:{format_spec}}",
            *filter(None, [finding.evidence]),
        ]
        for finding in explanation.findings
    ]
    header = ["Signal", "Feature group", unit, *([] if is_individual else ["Most significant feature"])]
    return render_template(
        "explanation.html",
        explanation=explanation,
        scalp_charts=scalp_charts,
        bar_charts=bar_charts,
        table_rows=[header, *rows],
        no_findings_message=NO_FINDINGS_MESSAGE,
    )


def _plot_attribution_bars(values: Mapping[str, float], unit: str, format_spec: str) -> charts.Figure:
    figure = charts.plot_stacked_bars(list(values), {unit: list(values.values())}, unit)
    figure["layout"]["xaxis"] |= {"tickformat": get_tick_format(format_spec), "hoverformat": format_spec}
    colours = [POSITIVE_COLOUR if value >= 0 else NEGATIVE_COLOUR for value in values.values()]
    figure["data"][0]["marker"]["color"] = colours
    return figure


def render_prediction_page(
    card: Card, subject_name: str, prediction_lines: Sequence[str], explanation: Explanation | None
) -> str:
    """Return a self-contained page of the `prediction_lines` and `explanation` of `subject_name`."""
    notices = Markup().join(
        Markup('<p class="notice">{}</p>').format(format_code_spans(line)) for line in prediction_lines
    )
    subtitle = Markup('<p class="aside">Predicted on {} by the model of run {}. {}</p>').format(
        date.today(), card.run, card.intended_use
    )
    return render_report_page(
        f"Prediction for {subject_name}",
        subtitle + notices + render_explanation(explanation),
        synthetic=card.synthetic,
    )
