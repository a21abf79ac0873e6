"""The `survey` job, which describes the federation's data for a study without training a model.

A site is counted under the equipment that three quarters of its subjects have, or else as mixed. A
within-site confound is found by a rank test over all sites. Between sites, Pearson's test compares the class
proportions, and an analysis of variance compares age and sex if the study has no noise.
"""

from fedmdd_common.evaluation.summary import RunListEntry
from fedmdd_common.evaluation.survey import FORMAT, Survey
from fedmdd_common.jobs.stages.evaluation import get_candidate_inputs
from fedmdd_common.reports.survey import build_survey_files, format_survey_headline, render_survey
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.jobs import model_evaluation
from fedmdd_server.jobs.job import JobRunner
from fedmdd_server.jobs.survey.advice import build_survey_advice
from fedmdd_server.jobs.survey.availability import compute_signal_availability
from fedmdd_server.store.results import load_record
from fedmdd_server.store.runs import RunRecord


def run_survey_job(federation: Federation) -> dict[str, bytes]:
    """Describe the cohort and the sites' signals, derive advice, and return the results to store."""
    run, study, roster = federation.run, federation.study, federation.roster
    cohort, total = model_evaluation.aggregate_cohort_description(federation, roster.signals)
    input_site_counts = {
        signal: dict(
            zip((*input_names, ""), total[f"{signal} inputs"].round().astype(int).tolist(), strict=True)
        )
        for signal, input_names in get_candidate_inputs(study).items()
    }
    availability = compute_signal_availability(roster, input_site_counts)
    model_evaluation.add_noise_note(federation)
    result = Survey(
        run=run.id,
        study=study.name,
        synthetic=run.get_status().synthetic,
        subjects=cohort.flow.usable,
        classes=study.classes,
        sites=roster.sites,
        signals=availability,
        cohort=cohort,
        advice=build_survey_advice(cohort, availability, roster),
        notes=run.list_notes(),
        provenance=model_evaluation.build_run_provenance(federation, cohort),
    )
    brief = RunListEntry(cohort_size=result.subjects, scores=None)
    return {"survey": result.model_dump_json().encode(), "brief": brief.model_dump_json().encode()}


def load_survey(run: RunRecord) -> Survey:
    """Return the stored survey of `run`. Raises FedmddError if it is missing or has a newer format."""
    return load_record(run, "survey", Survey, FORMAT)


SURVEY = JobRunner(
    run_survey_job,
    lambda run: build_survey_files(load_survey(run)),
    lambda run: format_survey_headline(load_survey(run)),
    lambda run: render_survey(load_survey(run)),
)
