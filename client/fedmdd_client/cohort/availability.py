"""Telling an outage of a site's storage from a removal of recordings."""

import os

from fedmdd_client.governance.content_hashes import compute_file_digests
from fedmdd_client.governance.decisions import EXCLUSION_NOTE
from fedmdd_client.governance.ledger import Ledger
from fedmdd_common.errors import RecordingsUnavailableError
from fedmdd_common.subjects import Cohort

_MIN_COUNT, _MIN_FRACTION = 3, 0.1


def require_available_recordings(cohort: Cohort, ledger: Ledger) -> Cohort:
    """Return `cohort`, or raise `RecordingsUnavailableError` if many of its subjects have lost their files.

    Subjects whom the table still lists count, if the latest run found files that are now gone. So files that
    were always missing do not stop a run, unless all are.
    """
    is_present = {
        subject.id: [os.access(path, os.F_OK) for paths in subject.recordings.values() for path in paths]
        for subject in cohort.subjects
    }
    incomplete_ids = {subject_id for subject_id, flags in is_present.items() if not (flags and all(flags))}
    incomplete_ids |= {
        problem.subject
        for problem in cohort.problems
        if problem.subject in is_present and problem.severity == "error"
    }
    incomplete_ids -= {
        problem.subject for problem in cohort.problems if problem.message.startswith(EXCLUSION_NOTE)
    }
    if len(incomplete_ids) < max(_MIN_COUNT, _MIN_FRACTION * len(is_present)):
        return cohort
    known_digests = ledger.get_recording_digests()
    lost_count = len(known_digests.difference(*map(compute_file_digests, cohort.subjects)))
    has_none = any(is_present.values()) and not any(map(any, is_present.values()))
    if has_none or lost_count >= max(_MIN_COUNT, _MIN_FRACTION * len(known_digests)):
        raise RecordingsUnavailableError(
            f"{cohort.directory} lists {len(incomplete_ids)} subjects whose recordings cannot be reached. "
            "Runs wait until their "
            "storage is back. If the files were removed on purpose, remove them from the subject table too."
        )
    return cohort
