"""Completion of the settings that a study leaves to the data."""

from fedmdd_common.config.study import Study
from fedmdd_common.datasets.inventory import resolve_study_inputs
from fedmdd_common.datasets.visits import select_visits
from fedmdd_common.subjects import Cohort
from fedmdd_common.tasks.labels import infer_classes_and_signals


def complete_study(study: Study, cohort: Cohort) -> Study:
    """Return `study` with any empty `classes`, `signals` and input lists filled in from `cohort`."""
    cohort = select_visits(cohort, study)
    return resolve_study_inputs(infer_classes_and_signals(study, cohort), cohort)
