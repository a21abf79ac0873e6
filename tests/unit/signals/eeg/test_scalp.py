"""Whole-scalp features of real recordings, under equipment differences and bad electrodes."""

import mne
import numpy as np
import pytest
import soxr
from scipy.linalg import logm

from fedmdd_common.data_settings import DataSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.extraction import extract_eeg_features
from fedmdd_common.signals.eeg.readers.read import read_eeg
from fedmdd_common.signals.eeg.scalp import compute_scalp_features
from fedmdd_common.signals.eeg.settings import TEN_TWENTY_CHANNELS, EegSettings
from fedmdd_common.signals.recording import Diagnostics
from support.hospitals import apply_amplifier_filters, write_eeg
from support.recordings import check_subject_rows


@pytest.fixture(scope="module")
def recordings(real_data):
    """Eight subjects' EEG: microvolts (19, n_samples) at 128 Hz, in the order of `TEN_TWENTY_CHANNELS`."""
    settings, files = (
        EegSettings(channels=TEN_TWENTY_CHANNELS),
        sorted((real_data / "husm-eeg-19/eeg").iterdir())[::7],
    )
    return [
        read_eeg(path, settings, DataSettings(), Diagnostics()).segments[0][:, : 128 * 60] for path in files
    ]


def extract_feature_vector(values, names=TEN_TWENTY_CHANNELS, rate=128):
    """Return the feature vector of the EEG `values`, and its warnings and notes as one string.

    `values` is (n_channels, n_samples) in µV, with the channel `names`, at `rate` Hz. The vector is the mean
    of the window features, followed by the recording's per-band log-covariance features.
    """
    raw = mne.io.RawArray(1e-6 * values, mne.create_info(list(names), rate, "eeg"), verbose="error")
    settings, diagnostics = EegSettings(channels=TEN_TWENTY_CHANNELS), Diagnostics()
    extracted = extract_eeg_features(
        read_eeg(raw, settings, DataSettings(), diagnostics), settings, diagnostics
    )
    return np.append(extracted.windows.mean(axis=(0, 1)), extracted.summary), " ".join(
        diagnostics.warnings + diagnostics.notes
    )


def drop_channels(values, *names):
    """Return `values` and the 10-20 channel names, without the channels in `names`."""
    retained_indices = [index for index, name in enumerate(TEN_TWENTY_CHANNELS) if name not in names]
    return values[retained_indices], [TEN_TWENTY_CHANNELS[index] for index in retained_indices]


def compute_relative_shifts(recordings, transform):
    """Return each subject's feature shift under `transform`, relative to the between-subject spread.

    The spread is the subjects' mean distance from their centroid. `transform` maps a recording to the
    arguments of `extract_feature_vector`.
    """
    before, after = (
        np.array([extract_feature_vector(*arguments)[0] for arguments in argument_tuples])
        for argument_tuples in (zip(recordings), map(transform, recordings))
    )
    return (
        np.linalg.norm(after - before, axis=1) / np.linalg.norm(before - before.mean(axis=0), axis=1).mean()
    )


CZ_INDEX = TEN_TWENTY_CHANNELS.index("Cz")
EQUIPMENT_TRANSFORMS = {
    "average reference": lambda values: (values - values.mean(axis=0),),
    "gain and order": lambda values: (7 * values[::-1], TEN_TWENTY_CHANNELS[::-1]),
    "rate": lambda values: (soxr.resample(values.T, 128, 500).T, TEN_TWENTY_CHANNELS, 500),
    "a low-pass at 40 Hz": lambda values: (apply_amplifier_filters(values, 128, None, 40),),
    "Cz, stored as zeros": lambda values: (values - values[CZ_INDEX],),
    "Cz, absent": lambda values: drop_channels(values - values[CZ_INDEX], "Cz"),
    "Cz, in the names": lambda values: (
        drop_channels(values - values[CZ_INDEX], "Cz")[0],
        [f"{name}-Cz" for name in drop_channels(values, "Cz")[1]],
    ),
}


@pytest.mark.parametrize("transform_name", EQUIPMENT_TRANSFORMS)
def test_scalp_features_are_invariant_to_equipment(recordings, transform_name):
    assert compute_relative_shifts(recordings, EQUIPMENT_TRANSFORMS[transform_name]).max() < 0.05


@pytest.mark.parametrize("fault", ["flat", "nan", "noise", "clipped", "absent"])
def test_scalp_features_interpolate_one_bad_electrode(recordings, fault):
    def corrupt_c3(values):
        values, channel_index = values.copy(), TEN_TWENTY_CHANNELS.index("C3")
        noise = np.random.default_rng(0).normal(0, 1000, values.shape[1])
        values[channel_index] = {
            "flat": 3,
            "nan": np.nan,
            "noise": noise,
            "clipped": noise.clip(-9, 9),
            "absent": 0,
        }[fault]
        return drop_channels(values, "C3") if fault == "absent" else (values,)

    assert all(
        "no usable signal at C3" in extract_feature_vector(*corrupt_c3(recording))[1]
        for recording in recordings
    )
    assert np.median(compute_relative_shifts(recordings, corrupt_c3)) < 0.35


def test_read_eeg_rejects_too_many_absent_electrodes(recordings):
    with pytest.raises(FedmddError, match="lacks the channel Fp1, Fp2, F7, F8, O1"):
        extract_feature_vector(*drop_channels(recordings[0], "Fp1", "Fp2", "F7", "F8", "O1"))


def test_compute_scalp_features_summary_equals_matrix_logarithm_per_band():
    rng, settings = np.random.default_rng(0), EegSettings(channels=TEN_TWENTY_CHANNELS[:6])
    mixing, centring = rng.normal(size=(6, 6)), np.eye(6) - 1 / 6
    _, summary = compute_scalp_features(
        [mixing @ rng.normal(size=(6, 120_000))], rate=100, settings=settings, diagnostics=Diagnostics()
    )
    covariance = centring @ mixing @ mixing.T @ centring
    expected = logm(6 * covariance / np.trace(covariance) + 0.02 * np.eye(6))[np.triu_indices(6)]
    np.testing.assert_allclose(summary.reshape(4, -1), np.tile(expected, (4, 1)), atol=0.12)


@pytest.mark.parametrize(("incomplete_subject_count", "expected_channel_count"), [(0, 19), (1, 19), (4, 17)])
def test_check_data_selects_electrodes_that_most_subjects_have(
    tmp_path, recordings, incomplete_subject_count, expected_channel_count
):
    rows = [
        (
            index,
            index % 2,
            write_eeg(
                tmp_path / f"{index}.edf",
                *drop_channels(recording, *(("Fp1", "Fp2") if index < incomplete_subject_count else ())),
                128,
            ),
        )
        for index, recording in enumerate(recordings)
    ]
    check = check_subject_rows(tmp_path, rows, eeg={"channels": ()})
    assert (len(check.people), len(check.study.get_signal_settings("eeg").channels)) == (
        8,
        expected_channel_count,
    )


@pytest.mark.parametrize(
    ("suffix", "electrode_count", "feature_type", "has_cz"),
    [
        ("-Cz", 18, "scalp", True),
        ("-Cz", 18, "mfcc", True),
        ("", 18, "scalp", False),
        ("-Cz", 3, "scalp", False),
    ],
)
def test_check_data_counts_reference_in_channel_names_as_recorded(
    tmp_path, recordings, suffix, electrode_count, feature_type, has_cz
):
    rows = []
    for index, recording in enumerate(recordings[:2]):
        values, names = (
            sequence[:electrode_count] for sequence in drop_channels(recording - recording[CZ_INDEX], "Cz")
        )
        rows.append(
            (
                index,
                index,
                write_eeg(tmp_path / f"{index}.edf", values, [name + suffix for name in names], 128),
            )
        )
    check = check_subject_rows(tmp_path, rows, eeg={"channels": (), "features": feature_type})
    assert set(check.study.get_signal_settings("eeg").channels) == {*names, *(["Cz"] if has_cz else [])}
    assert len(check.people) == 2
