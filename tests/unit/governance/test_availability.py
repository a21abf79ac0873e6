"""An outage of the recordings' storage, against their exclusion in the console."""

from contextlib import closing

import pytest

from fedmdd_client.cohort.availability import require_available_recordings
from fedmdd_client.governance.content_hashes import compute_file_digests
from fedmdd_client.governance.decisions import Decisions
from fedmdd_client.governance.ledger import Ledger
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.errors import RecordingsUnavailableError
from support.federations import write_subject_rows


def test_missing_recordings_are_an_outage_and_excluded_ones_are_not(tmp_path):
    names = [f"{index}.edf" for index in range(8)]
    data = write_subject_rows(
        tmp_path / "data", [{"subject": name, "label": "HC", "eeg": name} for name in names]
    )
    for name in names:
        (data / name).write_text(name)
    cohort = read_cohort(data)
    with closing(Ledger(tmp_path)) as ledger:
        ledger.replace_recording_digests(set().union(*map(compute_file_digests, cohort.subjects)))
        remaining = Decisions(excluded=dict.fromkeys(names[:4], "Movement")).exclude_recordings(cohort)
        assert require_available_recordings(remaining, ledger) is remaining
        for name in names[:4]:
            (data / name).unlink()
        with pytest.raises(RecordingsUnavailableError, match="4 subjects"):
            require_available_recordings(cohort, ledger)
