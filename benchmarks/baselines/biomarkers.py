"""One subject's biomarkers by their reference libraries: MNE, specparam, mne-connectivity and Praat.

As in fedmdd, each is computed on all of the recording and on each half, for its split-half reliability.
The baseline does less than fedmdd: no checks of the signals, no blink regression and no diarisation.
"""

import librosa
import mne
import numpy as np
import parselmouth
from mne_connectivity import spectral_connectivity_epochs
from parselmouth.praat import call
from scipy import signal, stats
from specparam import SpectralModel

BANDS_HZ = ((1, 4), (4, 8), (8, 13), (13, 30))
mne.set_log_level("ERROR")


def compute_subject_biomarkers(recordings):
    """Return the markers of the `recordings` by signal of one subject."""
    markers = []
    for path in recordings.get("eeg", ()):
        raw = (
            mne.io.read_raw_edf(path, preload=True)
            .resample(100, method="polyphase")
            .filter(0.5, 40, method="iir")
        )
        windows = mne.make_fixed_length_epochs(raw.set_eeg_reference(), 4).get_data()
        markers += map(measure_eeg, (windows, *np.array_split(windows, 2)))
    if paths := recordings.get("speech"):
        voice = np.concatenate([librosa.load(path, sr=16_000)[0] for path in paths])
        markers += map(measure_speech, (voice, *np.array_split(voice, 2)))
    return markers


def measure_eeg(windows):
    """Return band powers, cordance, spectral fits and wPLI of `windows` (windows, channels, samples)."""
    power, frequencies = mne.time_frequency.psd_array_welch(windows, 100, n_fft=400, window="hann")
    power = power.mean(axis=0)
    bands = np.array(
        [power[:, (low <= frequencies) & (frequencies < high)].sum(axis=1) for low, high in BANDS_HZ]
    )
    relative, parameters = bands / bands.sum(axis=0), []
    for spectrum in (power.mean(axis=0), power[-7:].mean(axis=0)):  # for the exponent, and the posterior peak
        (model := SpectralModel(max_n_peaks=2, verbose=False)).fit(frequencies, spectrum, [2, 30])
        parameters.append(model.get_params("aperiodic"))
    low_hz, high_hz = zip(*BANDS_HZ, strict=True)
    wpli = spectral_connectivity_epochs(
        windows, method="wpli2_debiased", mode="fourier", sfreq=100, fmin=low_hz, fmax=high_hz, faverage=True
    )
    return (
        relative,
        stats.zscore(np.sqrt([bands[1], relative[1]]), axis=1).sum(axis=0),
        parameters,
        wpli.get_data().mean(axis=0),
    )


def measure_speech(voice):
    """Return the pitch, intensity, cepstral prominence, syllable count and pauses of `voice` at 16 kHz."""
    sound = parselmouth.Sound(voice.astype(float), 16_000)
    pitch_hz, intensity = (
        sound.to_pitch(0.02, 65, 500).selected_array["frequency"],
        sound.to_intensity(time_step=0.02),
    )
    cepstrogram = call(sound, "To PowerCepstrogram", 60, 0.02, 5000, 50)
    prominence = call(
        cepstrogram,
        "Get CPPS",
        False,
        0.02,
        0.0005,
        60,
        330,
        0.05,
        "Parabolic",
        0.001,
        0,
        "Straight",
        "Least squares",
    )
    pauses = call(intensity, "To TextGrid (silences)", -25, 0.3, 0.1, "silent", "sounding")
    nuclei = signal.find_peaks(intensity.values[0], prominence=2)[0]
    return (
        np.median(pitch_hz[pitch_hz > 0]),
        intensity.values.std(),
        prominence,
        len(nuclei),
        call(pauses, "Get number of intervals", 1),
    )
