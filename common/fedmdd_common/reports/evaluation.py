"""An evaluation as HTML and as exported files, none of which holds a subject id."""

import json

from markupsafe import Markup

from fedmdd_common.config.load import format_study_toml
from fedmdd_common.datasets.description.records import CohortDescription
from fedmdd_common.evaluation.results import Evaluation, Provenance
from fedmdd_common.reports import cohort_tables, evaluation_charts, evaluation_tables
from fedmdd_common.reports.methods import format_evaluation_methods
from fedmdd_common.reports.rendering import render_report_page, render_template
from fedmdd_common.storage.spreadsheets import encode_csv


def build_evaluation_files(evaluation: Evaluation) -> dict[str, bytes]:
    """Return the exported files by name: the JSON, the CSV tables and the report."""
    title = ("Evaluation" if evaluation.design else "Scores") + " by subject"
    return {
        "evaluation.json": json.dumps(evaluation.to_json(), indent=2).encode(),
        "results.csv": encode_csv(evaluation_tables.iter_result_csv_rows(evaluation)),
        "differences.csv": encode_csv(evaluation_tables.iter_difference_csv_rows(evaluation)),
        **build_cohort_files(evaluation.cohort),
        "report.html": render_report_page(
            title, render_evaluation(evaluation), synthetic=evaluation.synthetic
        ).encode(),
    }


def build_cohort_files(cohort: CohortDescription | None) -> dict[str, bytes]:
    """Return Table 1 and the participant flow as CSV files by name, or none if `cohort` is None."""
    if not cohort:
        return {}
    return {
        "table-1.csv": encode_csv(cohort_tables.build_table_one_rows(cohort)),
        "flow.csv": encode_csv(cohort_tables.build_flow_rows(cohort)),
    }


def render_evaluation(evaluation: Evaluation) -> Markup:
    """Return the body of the evaluation's report as an HTML fragment."""
    findings = render_findings(evaluation, evaluation.cohort, evaluation.provenance)
    settings = format_study_toml(evaluation.study)
    return render_template(
        "evaluation.html",
        evaluation=evaluation,
        findings=findings,
        study_toml=settings,
        methods=format_evaluation_methods(evaluation),
        **_TEMPLATE_MODULES,
    )


def render_findings(
    evaluation: Evaluation | None, cohort: CohortDescription | None, provenance: Provenance | None
) -> Markup:
    """Return the HTML sections that all reports share: detailed metrics, subgroups, cohort and provenance.

    The sections of an argument that is None are omitted.
    """
    return render_template(
        "findings.html", evaluation=evaluation, cohort=cohort, provenance=provenance, **_TEMPLATE_MODULES
    )


def render_model_comparison(evaluation: Evaluation) -> Markup:
    """Return the metrics of all models of `evaluation`, and their paired differences, as an HTML fragment."""
    return render_template("comparison.html", evaluation=evaluation, **_TEMPLATE_MODULES)


_TEMPLATE_MODULES = {"charts": evaluation_charts, "tables": evaluation_tables, "cohort_tables": cohort_tables}
