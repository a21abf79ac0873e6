"""Fixtures that the evaluation tests share."""

import pytest

from fedmdd.evaluation.cross_validation import cross_validate
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.complete import complete_study
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.runtime.progress import ignore_progress


@pytest.fixture(scope="session")
def linear_study():
    """The fastest study that still learns: a linear model with three rounds."""
    return Study().copy_with_changes(model={"encoder": "linear"}, federation={"rounds": 3})


@pytest.fixture(scope="session")
def cohort_loader():
    """A function from (data directory, study) to (cohort, prepared subjects, completed study)."""

    def load_cohort(directory, study):
        cohort = read_cohort(directory)
        study = complete_study(study, cohort)
        return cohort, prepare_cohort(cohort, study).subjects, study

    return load_cohort


@pytest.fixture(scope="session")
def cross_validator():
    """`cross_validate` with one worker, so that it runs in this process and reuses its loaded libraries."""
    return lambda *arguments: cross_validate(*arguments, worker_count=1, progress=ignore_progress)
