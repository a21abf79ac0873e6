"""A survey as a headline, an HTML fragment and files."""

import json

from markupsafe import Markup

from fedmdd_common.evaluation.survey import Survey
from fedmdd_common.reports import cohort_tables
from fedmdd_common.reports.evaluation import build_cohort_files, render_findings
from fedmdd_common.reports.rendering import render_report_page, render_template


def render_survey(survey: Survey) -> Markup:
    """Return the survey's findings as an HTML fragment."""
    return render_template(
        "survey.html", survey=survey, findings=render_findings(None, survey.cohort, survey.provenance)
    )


def build_survey_files(survey: Survey) -> dict[str, bytes]:
    """Return the exported files by name: the JSON, the cohort's tables and the report."""
    return {
        "survey.json": json.dumps(survey.to_json(), indent=2).encode(),
        **build_cohort_files(survey.cohort),
        "report.html": render_report_page(
            f"Survey {survey.run}", render_survey(survey), synthetic=survey.synthetic
        ).encode(),
    }


def format_survey_headline(survey: Survey) -> str:
    """Return a line of subject counts, followed by a line for each piece of advice."""
    flow, noun = survey.cohort.flow, "synthetic subjects" if survey.synthetic else "subjects"
    by_class = ", ".join(
        f"{cohort_tables.format_cell_count(column.subjects)} {column.name}"
        for column in survey.cohort.table_one[:-1]
    )
    totals = f"{flow.usable} of {flow.listed} {noun} are usable at {len(survey.sites)} sites."
    advice_lines = (f"- {advice.finding} {advice.remedy}" for advice in survey.advice)
    return "\n".join([f"{totals} {flow.taking_part} participate: {by_class}.", *advice_lines])
