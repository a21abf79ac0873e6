"""Detection of hum-only, bridged and duplicated channels in synthetic EEG."""

import numpy as np
import pytest

from fedmdd_common.signals.eeg.settings import TEN_TWENTY_CHANNELS
from support.recordings import check_single_recording, check_subject_rows, generate_eeg, write_edf

HUM = 300 * np.sin(2 * np.pi * 50.02 * np.arange(3000) / 250)


def test_check_data_rejects_hum_only_channel_but_accepts_hum_over_eeg(tmp_path):
    assert check_single_recording(write_edf(tmp_path / "a.edf", generate_eeg() + HUM))[1] == ""
    values = generate_eeg()
    values[1] = HUM + generate_eeg(1)[0] / 100
    subject, problems = check_single_recording(write_edf(tmp_path / "a.edf", values))
    assert not subject and "only mains hum at Fpz" in problems


def test_check_data_retains_full_montage_with_one_hum_only_channel(tmp_path):
    values = generate_eeg(channels=19)
    values[3] = HUM
    write_edf(tmp_path / "a.edf", values, names=TEN_TWENTY_CHANNELS)
    check = check_subject_rows(tmp_path, [("a", "HC", "a.edf")], eeg={"channels": TEN_TWENTY_CHANNELS})
    assert check.people and "only mains hum at F3" in str(check.problems)


@pytest.mark.parametrize(
    ("channel_indices", "is_usable", "expected_message"),
    [([0, 0, 0], False, "all its channels"), ([0, 1, 1], True, "Fpz with Fp2")],
)
def test_check_data_reports_bridged_electrodes(tmp_path, channel_indices, is_usable, expected_message):
    subject, problems = check_single_recording(
        write_edf(tmp_path / "a.edf", generate_eeg()[channel_indices] + generate_eeg(5) / 1000)
    )
    assert bool(subject) == is_usable and expected_message in problems and "bridged" in problems


@pytest.mark.parametrize(
    ("shared_channel_count", "subject_count", "expected_message"),
    [(1, 2, "same samples as a in Fp1"), (2, 1, "identical recording")],
)
def test_check_data_reports_channels_duplicated_across_subjects(
    tmp_path, shared_channel_count, subject_count, expected_message
):
    write_edf(tmp_path / "a.edf", generate_eeg(1))
    write_edf(
        tmp_path / "b.edf",
        np.vstack([generate_eeg(1)[:shared_channel_count], generate_eeg(2)[shared_channel_count:]]),
    )
    check = check_subject_rows(tmp_path, [("a", "HC", "a.edf"), ("b", "HC", "b.edf")])
    assert len(check.people) == subject_count and expected_message in str(check.problems)


@pytest.mark.parametrize("hum_follows_label", [False, True])
def test_check_data_reports_confound_only_when_hum_follows_label(tmp_path, hum_follows_label):
    for index in range(12):
        write_edf(
            tmp_path / f"{index}.edf",
            generate_eeg(index) + HUM * (index % 2 if hum_follows_label else index // 2 % 2),
        )
    check = check_subject_rows(
        tmp_path, [(index, ("HC", "MDD")[index % 2], f"{index}.edf") for index in range(12)]
    )
    assert ("predicted from the EEG mains hum" in str(check.problems)) == hum_follows_label
