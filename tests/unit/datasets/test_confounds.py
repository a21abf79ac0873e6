import numpy as np
import pytest
from scipy import signal
from scipy.stats import fisher_exact

from fedmdd_common.datasets.confounds import compute_fisher_p_value
from support.recordings import FRONTAL_CHANNELS, check_subject_rows, generate_eeg, write_edf

# By confound name: a function from a seed to the `write_edf` arguments of a recording with that setup.
PATIENT_SETUPS = {
    "EEG sampling rate": lambda seed: {"values": generate_eeg(seed, rate=500), "rate": 500},
    "EEG channel set": lambda seed: {
        "values": generate_eeg(seed, channels=4),
        "names": (*FRONTAL_CHANNELS, "Cz"),
    },
    "EEG duration": lambda seed: {"values": generate_eeg(seed, seconds=20 + seed)},
    "EEG reference": lambda seed: {
        "values": generate_eeg(seed),
        "names": [f"{name}-LE" for name in FRONTAL_CHANNELS],
    },
    "EEG low-pass filter": lambda seed: {
        "values": signal.sosfilt(signal.butter(8, 30, fs=250, output="sos"), generate_eeg(seed))
    },
}


def find_confound_messages(directory, get_recording_arguments, labels):
    """Check a cohort written to `directory`, and return its confound messages as one string.

    There is one EDF file for each of `labels`. `get_recording_arguments(index)` returns its keyword arguments
    for `write_edf`.
    """
    rows = [
        (index, label, write_edf(directory / f"{index}.edf", **get_recording_arguments(index)))
        for index, label in enumerate(labels)
    ]
    check = check_subject_rows(directory, rows)
    assert len(check.people) == len(labels)
    return " ".join(problem.message for problem in check.problems if problem.message.startswith("Confound"))


@pytest.mark.parametrize("name", PATIENT_SETUPS)
def test_check_reports_setup_as_confound_only_if_it_correlates_with_label(tmp_path, name):
    def get_recording_arguments(seed):
        return PATIENT_SETUPS[name](seed) if seed < 4 else {"values": generate_eeg(seed)}

    assert name in find_confound_messages(tmp_path, get_recording_arguments, ["MDD"] * 4 + ["HC"] * 4)
    assert not find_confound_messages(tmp_path, get_recording_arguments, ["MDD", "HC"] * 4)


def test_check_reports_no_confound_for_random_durations(tmp_path):
    durations = np.random.default_rng(0).integers(8, 30, 20)
    assert not find_confound_messages(
        tmp_path, lambda index: {"values": generate_eeg(index, seconds=durations[index])}, ["MDD", "HC"] * 10
    )


@pytest.mark.parametrize("size", [2, 6, 41, 2000, 20_000])
def test_compute_fisher_p_value_matches_scipy(size):
    rng = np.random.default_rng(size)
    for agreement in (0, 0.5, 0.55, 0.8, 1):
        in_class = np.arange(size) % 3 == 0
        predicted = in_class == (rng.random(size) < agreement)
        table = [
            [np.sum(row & column) for column in (in_class, ~in_class)] for row in (predicted, ~predicted)
        ]
        expected = fisher_exact(table, alternative="greater").pvalue
        assert compute_fisher_p_value(predicted, in_class) == pytest.approx(expected, rel=1e-9, abs=1e-300)
