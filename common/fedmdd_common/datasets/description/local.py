"""The description of the cohort in one local directory, without suppression of small counts."""

from collections.abc import Sequence

from blake3 import blake3

from fedmdd_common.config.study import Study
from fedmdd_common.datasets.description.records import CohortDescription, build_cohort_description
from fedmdd_common.datasets.description.sums import compute_site_sums
from fedmdd_common.datasets.prepare import PreparedCohort
from fedmdd_common.datasets.prepared import PreparedSubject


def describe_directory(
    prepared: PreparedCohort, study: Study, selected_subjects: Sequence[PreparedSubject] | None = None
) -> CohortDescription:
    """Return the description of `selected_subjects`, or of all usable subjects of `prepared` if None."""
    subjects = prepared.subjects if selected_subjects is None else selected_subjects
    flow = prepared.compute_flow_counts() | {"aside": len(prepared.subjects) - len(subjects)}
    sums = compute_site_sums(
        subjects, study, study.signals, flow=flow, digest=compute_cohort_digest(subjects, bytes(32))
    )
    return build_cohort_description(sums, study, study.signals, min_cell_count=1)


def compute_cohort_digest(subjects: Sequence[PreparedSubject], key: bytes) -> bytes:
    """Return a digest of the fingerprints and labels of `subjects`, in any order, under the 32-byte `key`."""
    entries = sorted((sorted(subject.fingerprints), subject.label) for subject in subjects)
    return blake3(repr(entries).encode(), key=key).digest()
