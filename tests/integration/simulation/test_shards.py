"""Partitioning a cohort into simulated sites."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmdd.simulation.shards import partition_subjects
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError
from fedmdd_common.subjects import Subject


def create_subjects(subject_count):
    """Return `subject_count` prepared subjects with placeholder features, patients first.

    The ids are ordered by label, as MODMA's are. A tenth of the subjects have only EEG, and a tenth only
    speech.
    """
    subjects = []
    for index in range(subject_count):
        signals = {3: ["eeg"], 7: ["speech"]}.get(index % 10, ["eeg", "speech"])
        subject = Subject(f"{index:03}", None, dict.fromkeys(signals, (Path("x"),)))
        subjects.append(
            PreparedSubject(
                subject,
                int(index < subject_count / 2),
                dict.fromkeys(signals, np.zeros(1)),
                {},
                {},
                frozenset(),
            )
        )
    return subjects


def get_subject_ids(shards):
    return [[prepared.subject.id for prepared in site] for site in shards]


@given(
    st.integers(1, 9),
    st.integers(0, 30),
    st.sampled_from(["iid", "label-skew", "size-skew", "modality-skew"]),
    st.integers(0, 1000),
)
def test_partition_assigns_each_subject_to_one_site_and_leaves_no_site_empty(
    site_count, extra_subject_count, scheme, seed
):
    subjects = create_subjects(site_count + extra_subject_count)
    shards = partition_subjects(subjects, site_count, scheme, seed)
    assert len(shards) == site_count and all(shards)
    assert (
        sorted(subject_id for site in get_subject_ids(shards) for subject_id in site)
        == get_subject_ids([subjects])[0]
    )
    assert all(
        prepared.windows and prepared.windows.keys() == prepared.subject.recordings.keys()
        for site in shards
        for prepared in site
    )
    assert get_subject_ids(partition_subjects(subjects, site_count, scheme, seed)) == get_subject_ids(shards)


def test_iid_partition_is_stratified_and_shuffled():
    shards = partition_subjects(create_subjects(40), 4, "iid", 0)
    assert [sorted(prepared.label for prepared in site) for site in shards] == [[0] * 5 + [1] * 5] * 4
    assert all(site != sorted(site) for site in get_subject_ids(shards))
    assert get_subject_ids(partition_subjects(create_subjects(40), 4, "iid", 1)) != get_subject_ids(shards)


def test_skew_schemes_skew_labels_sizes_and_modalities():
    def compute_mean_range(scheme, statistic):
        return np.mean(
            [
                np.ptp(
                    [statistic(site) for site in partition_subjects(create_subjects(200), 4, scheme, seed)]
                )
                for seed in range(10)
            ]
        )

    def compute_patient_fraction(site):
        return np.mean([prepared.label for prepared in site])

    assert (
        compute_mean_range("label-skew", compute_patient_fraction)
        > 0.5
        > compute_mean_range("size-skew", compute_patient_fraction)
    )
    assert compute_mean_range("size-skew", len) > 30
    signals_by_site = [
        {signal for prepared in site for signal in prepared.windows}
        for site in partition_subjects(create_subjects(40), 4, "modality-skew", 0)
    ]
    assert signals_by_site == [{"eeg", "speech"}, {"eeg"}, {"speech"}, {"eeg", "speech"}]


def test_impossible_partition_is_rejected_with_cause():
    with pytest.raises(FedmddError, match=r"fewer usable subjects \(3\) than sites \(4\)"):
        partition_subjects(create_subjects(3), 4, "iid", 0)
    with pytest.raises(FedmddError, match="both EEG and speech"):
        partition_subjects(create_subjects(40)[3::10], 2, "modality-skew", 0)
