"""Process-wide test configuration, and the session fixtures that provide cohorts."""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from fedmdd_common.runtime.process import configure_process
from support.commands import skip_or_fail_in_ci

pytest_plugins = ["support.dashboard_fixtures", "support.evaluation_fixtures"]
configure_process()  # so that an in-process run gives exactly the same weights as the `fedmdd` command
os.environ["HF_HUB_OFFLINE"] = "1"  # `make test` fetches the speech encoder's weights beforehand
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# A background job ignores SIGINT, and the subprocesses that tests interrupt would inherit that disposition.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def isolated_user_directories(tmp_path_factory):
    """Temporary cache and data directories, so that no test or subprocess uses the user's cache or homes."""
    os.environ["FEDMDD_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("user-data"))


@pytest.fixture(scope="session")
def real_data():
    """The directory of real recordings that FEDMDD_TEST_DATA names.

    If the variable is not set, the test is skipped, or fails in CI.
    """
    if "FEDMDD_TEST_DATA" not in os.environ:
        skip_or_fail_in_ci("FEDMDD_TEST_DATA is not set to the directory of real recordings")
    return Path(os.environ["FEDMDD_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def small_cohort(tmp_path_factory):
    """The data directory of 32 synthetic subjects, most with both EEG and speech."""
    from fedmdd.synthetic import synthesize

    directory = tmp_path_factory.mktemp("small") / "data"
    synthesize(directory, subjects=32, effect=2, eeg_seconds=24, audio_files=1, audio_seconds=4)
    return directory


@pytest.fixture(scope="session")
def eeg_cohort(tmp_path_factory):
    """The data directory of 32 synthetic subjects with EEG only."""
    from fedmdd.synthetic import synthesize

    directory = tmp_path_factory.mktemp("eeg") / "data"
    synthesize(directory, subjects=32, effect=2, eeg_seconds=24, audio_files=0)
    return directory
