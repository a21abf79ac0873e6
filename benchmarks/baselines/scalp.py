"""The default study's EEG features, implemented idiomatically with MNE and NumPy as a baseline."""

import mne
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SAMPLE_RATE, WINDOW_SAMPLES, FRAME_SAMPLES, FILTER_COUNT = 100, 400, 100, 12
FREQUENCY_BANDS = ((1, 4), (4, 8), (8, 13), (13, 20))
mne.set_log_level("ERROR")


def extract_edf_features(path):
    """Return the output of `compute_eeg_features` for the EDF file at `path`."""
    raw = mne.io.read_raw_edf(path, preload=True)
    return compute_eeg_features(raw.get_data(), raw.info["sfreq"])


def extract_text_features(path):
    """Return the output of `compute_eeg_features` for the MODMA-format text file at `path`, at 250 Hz."""
    samples = np.loadtxt(path, np.int64).T.astype(float)
    samples[samples >= 2**31] -= 2**32
    return compute_eeg_features(samples, 250)


def compute_eeg_features(samples, rate):
    """Return the window features and the summary of `samples` (channels, samples) at `rate` Hz.

    The window features are log power (windows, frames, features). The summary concatenates the upper triangle
    of each frequency band's log covariance.
    """
    samples = mne.filter.resample(samples, SAMPLE_RATE, rate, method="polyphase")
    samples = mne.filter.filter_data(samples, SAMPLE_RATE, 1, 20, method="iir")
    if len(samples) >= 5:
        samples -= samples.mean(axis=0)
    windows = sliding_window_view(samples, WINDOW_SAMPLES, axis=1)[:, ::WINDOW_SAMPLES].transpose(1, 0, 2)
    amplitudes = np.ptp(windows, axis=2)
    windows = windows[(amplitudes < 5 * np.median(amplitudes, axis=0)).all(axis=1)]

    frames = sliding_window_view(windows, FRAME_SAMPLES, axis=2)[:, :, :: FRAME_SAMPLES // 2] * np.hanning(
        FRAME_SAMPLES
    )
    filter_edges = np.linspace(0.5, 20.5, FILTER_COUNT + 2)
    filter_bank = np.array(
        [
            np.interp(np.arange(FRAME_SAMPLES // 2 + 1), filter_edges[index : index + 3], (0, 1, 0))
            for index in range(FILTER_COUNT)
        ]
    )
    power = np.log(np.abs(np.fft.rfft(frames)) ** 2 @ filter_bank.T)
    power = (power - power.mean()).transpose(0, 2, 1, 3).reshape(len(power), power.shape[2], -1)

    spectra, frequencies, summary = (
        np.fft.rfft(windows * np.hanning(WINDOW_SAMPLES)),
        np.fft.rfftfreq(WINDOW_SAMPLES, 1 / SAMPLE_RATE),
        [],
    )
    for low, high in FREQUENCY_BANDS:
        band = spectra[..., (low <= frequencies) & (frequencies < high)]
        window_covariances = (band @ band.conj().mT).real
        eigenvalues, eigenvectors = np.linalg.eigh(
            (window_covariances / np.trace(window_covariances, axis1=1, axis2=2)[:, None, None]).mean(axis=0)
        )
        log_covariance = (eigenvectors * np.log(eigenvalues / eigenvalues.mean() + 0.02)) @ eigenvectors.T
        summary.append(log_covariance[np.triu_indices(len(samples))])
    return power.astype(np.float32), np.concatenate(summary).astype(np.float32)
