"""The report of a training run, as one self-contained page."""

from markupsafe import Markup

from fedmdd_common.config.load import format_study_toml
from fedmdd_common.evaluation.summary import Summary
from fedmdd_common.reports.evaluation import render_findings, render_model_comparison
from fedmdd_common.reports.explanation import render_explanation
from fedmdd_common.reports.methods import format_training_methods
from fedmdd_common.reports.rendering import render_template
from fedmdd_common.reports.training_charts import (
    build_held_out_charts,
    build_learning_charts,
    build_selection_charts,
)


def render_training_findings(summary: Summary) -> Markup:
    """Return the run's baselines, attributions, detailed metrics, cohort and methods as an HTML fragment."""
    evaluation = summary.evaluation
    return Markup().join(
        [
            render_model_comparison(evaluation) if evaluation and evaluation.design else "",
            render_explanation(summary.explanation),
            render_findings(evaluation, summary.cohort, summary.provenance),
            Markup("<h2>Methods</h2>\n<p>{}</p>").format(format_training_methods(summary)),
        ]
    )


def render_training_report(summary: Summary) -> str:
    """Return the run's report as a self-contained HTML page."""
    return render_template(
        "training.html",
        summary=summary,
        study=summary.study,
        findings=render_training_findings(summary),
        study_toml=format_study_toml(summary.study),
        held_out=[] if summary.evaluation else build_held_out_charts(summary.test, summary.classes),
        learning=build_learning_charts(summary.rounds),
        selection=build_selection_charts(summary.selection, summary.families),
    )
