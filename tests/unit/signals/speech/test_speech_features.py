"""The window features of speech, checked against librosa, closed forms and synthetic signals."""

import subprocess
import sys

import librosa
import numpy as np
import pytest
from scipy.linalg import solve_toeplitz

from fedmdd_common.config.load import load_study
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.speech.cepstra import warp_frequencies
from fedmdd_common.signals.speech.extraction import extract_speech_features
from fedmdd_common.signals.speech.features import POWER_FLOOR, compute_frame_features, compute_window_features
from fedmdd_common.signals.speech.names import get_feature_names
from fedmdd_common.signals.speech.settings import SpeechSettings
from fedmdd_common.signals.speech.spectrogram import get_fft_size, split_into_frames

RATE = 16_000
PRESETS = ["default", "gupta-2024", "kwho-cnn"]


def extract_windows(samples, preset="default", rate=RATE, **overrides):
    settings = load_study(preset).copy_with_changes(speech=overrides).get_signal_settings("speech")
    return extract_speech_features(np.atleast_2d(samples), rate=rate, settings=settings).windows


def get_feature(windows, name):
    return windows[..., get_feature_names(SpeechSettings()).index(name)]


def compute_librosa_features(samples, rate):
    """Return librosa's reference features (n_features, n_frames) of `samples`, by family name.

    A family is one kind of feature, such as "MFCC" or "chroma". `rate` is in Hz.
    """
    fft_length, hop_length = get_fft_size(rate), rate // 50
    spectrum = librosa.stft(
        np.pad(samples, fft_length // 2 - hop_length),
        n_fft=fft_length,
        win_length=2 * hop_length,
        hop_length=hop_length,
        center=False,
    )
    power = np.maximum(np.abs(spectrum) ** 2, POWER_FLOOR)
    feature, spectral_arguments = librosa.feature, {"S": np.sqrt(power), "sr": rate}
    framing_arguments = {
        "y": samples,
        "frame_length": 2 * hop_length,
        "hop_length": hop_length,
        "center": False,
    }
    mel = feature.melspectrogram(S=power, sr=rate, n_mels=40, htk=True)
    mfcc = feature.mfcc(S=librosa.power_to_db(mel, amin=1e-5, top_db=None), n_mfcc=20)
    return {
        "MFCC": mfcc,
        "delta MFCC": feature.delta(mfcc, mode="nearest"),
        "delta-delta MFCC": feature.delta(mfcc, order=2, mode="nearest"),
        "centroid": feature.spectral_centroid(**spectral_arguments) / 1000,
        "bandwidth": feature.spectral_bandwidth(**spectral_arguments) / 1000,
        "roll-off": feature.spectral_rolloff(**spectral_arguments) / 1000,
        "flatness": 10 * np.log10(feature.spectral_flatness(S=np.sqrt(power))),
        "contrast": feature.spectral_contrast(**spectral_arguments, n_bands=5 if rate == 8000 else 6),
        "chroma": feature.chroma_stft(S=power, sr=rate, tuning=0),
        "zero crossings": feature.zero_crossing_rate(**framing_arguments),
        "RMS": feature.rms(**framing_arguments),
    }


def compute_features_by_family(samples, rate=RATE):
    """Return all of fedmdd's frame features (n_features, n_frames) of `samples`, by family name.

    A family is one kind of feature, such as "MFCC" or "chroma". `rate` is in Hz.
    """
    settings = SpeechSettings(features="all", sample_rate=rate)
    frames = split_into_frames(samples, rate=rate)
    values = compute_frame_features(frames, np.zeros(len(frames)), settings=settings)
    families = np.array([name.split(":")[0] for name in get_feature_names(settings)])
    return {family: values[:, families == family].T for family in families}


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
def test_feature_families_match_librosa_on_real_speech(speaker_voices, rate):
    samples = librosa.resample(speaker_voices[0][: 7 * RATE], orig_sr=RATE, target_sr=rate)
    samples /= samples.std()
    actual, expected = compute_features_by_family(samples, rate), compute_librosa_features(samples, rate)
    assert actual.keys() - expected.keys() == {"SDCC", "LPCC"}
    for family, values in expected.items():
        # Contrast uses a band's weakest bins, where float32 error shows. Roll-off is quantized to bins.
        tolerance = {"contrast": 0.05, "roll-off": 0.03}.get(family, 0.002)
        np.testing.assert_allclose(actual[family], values, atol=tolerance, err_msg=family)


def test_sdcc_matches_definition(make_vowel):
    actual = compute_features_by_family(10 * make_vowel())
    cepstra = actual["MFCC"][:7]
    expected = np.concatenate(
        [cepstra[:, 40 + 3 * block + 1] - cepstra[:, 40 + 3 * block - 1] for block in range(7)]
    )
    np.testing.assert_allclose(actual["SDCC"][:, 40], expected, atol=1e-5)


def test_lpcc_matches_cepstrum_of_all_pole_model(make_vowel):
    samples = 10 * make_vowel()
    frame = samples[40 * 320 : 42 * 320] * np.hanning(641)[:-1]
    autocorrelation = np.correlate(frame, frame, "full")[639:653]
    autocorrelation[0] *= 1 + 1e-6
    predictor = solve_toeplitz(autocorrelation[:-1], autocorrelation[1:])
    expected = -2 * np.fft.irfft(np.log(np.abs(np.fft.rfft([1, *-predictor], 16_384))))[1:14]
    np.testing.assert_allclose(compute_features_by_family(samples)["LPCC"][:, 40], expected, atol=1e-3)


def test_flat_and_quantile_layouts_match_feature_names(make_vowel):
    frames = split_into_frames(10 * make_vowel(1.02), rate=RATE)
    pause_fractions, base_settings = np.zeros(50), {"features": "mfcc", "window_seconds": 1, "frames": 5}
    mfcc_3 = compute_frame_features(frames, pause_fractions, settings=SpeechSettings(**base_settings))[:, 3]
    for layout, name, expected in [
        ("flat", "MFCC: 3, frame 2", mfcc_3[10:20].mean()),
        ("quantiles", "MFCC: 3, quantile 0.700", np.quantile(mfcc_3, 0.7, method="higher")),
    ]:
        settings = SpeechSettings(layout=layout, **base_settings)
        window = compute_window_features(frames, pause_fractions, settings=settings)
        assert window[0, get_feature_names(settings).index(name)] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("preset", "expected_shape"), [("default", (20, 26)), ("gupta-2024", (7, 23)), ("kwho-cnn", (1, 16_317))]
)
def test_presets_have_expected_shapes_and_unique_feature_names(make_vowel, preset, expected_shape):
    windows = extract_windows(make_vowel(), preset)
    assert windows.dtype == np.float32
    assert windows.shape[1:] == expected_shape
    assert len(set(get_feature_names(load_study(preset).get_signal_settings("speech")))) == expected_shape[1]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("gain", [10, 1e-6, 2e9])
def test_features_are_invariant_to_gain(speaker_voices, preset, gain):
    samples = speaker_voices[1]
    difference = np.abs(
        extract_windows(samples * np.float32(gain), preset) - extract_windows(samples, preset)
    )
    # Rounding accumulates in the NLMS filter, and spectral contrast depends on the weakest bins.
    p99_tolerance, max_tolerance = (1e-3, 0.05) if preset == "kwho-cnn" else (1e-4, 1e-3)
    assert np.quantile(difference, 0.99) < p99_tolerance
    assert difference.max() < max_tolerance


@pytest.mark.parametrize("pitch_hz", [75, 120, 210, 400])
def test_pitch_is_recovered_and_noise_is_aperiodic(make_vowel, pitch_hz):
    windows = extract_windows(make_vowel(pitch=pitch_hz))
    np.testing.assert_allclose(
        55 * 2 ** get_feature(windows, "pitch: octaves above 55 Hz"), pitch_hz, rtol=0.01
    )
    noise = extract_windows(np.random.default_rng(0).standard_normal(RATE, np.float32))
    periodicity = "periodicity: log of harmonics over noise"
    assert get_feature(noise, periodicity).max() < 0 < get_feature(windows, periodicity).min()


@pytest.mark.parametrize("gain", [1, 0.001])
def test_pauses_are_removed_and_measured_at_any_gain(make_vowel, gain):
    samples = make_vowel(12) * (np.arange(12 * RATE) % (2 * RATE) < 1.5 * RATE)
    samples += 0.002 * np.random.default_rng(0).standard_normal(len(samples), np.float32)
    features = extract_speech_features(gain * samples[None], rate=RATE, settings=SpeechSettings())
    assert features.usable_seconds == pytest.approx(9, abs=0.2)
    assert np.median(get_feature(features.windows, "pauses: share of time")) == pytest.approx(0.25, abs=0.02)
    features_with_silence = extract_speech_features(
        samples[None], rate=RATE, settings=SpeechSettings(remove_silence=False)
    )
    assert features_with_silence.usable_seconds == pytest.approx(12, abs=0.05)


@pytest.mark.parametrize("layout", ["sequence", "flat", "quantiles"])
def test_features_of_short_window_do_not_reveal_its_length(make_vowel, layout):
    settings = {"features": "mfcc", "layout": layout, "window_seconds": 7}
    short_windows, full_windows = (
        extract_windows(make_vowel(1), **settings),
        extract_windows(make_vowel(7), **settings),
    )
    assert short_windows.shape == full_windows.shape
    assert np.abs(short_windows - full_windows).max() < 0.02 * np.abs(full_windows).max()


def test_features_are_invariant_to_zero_padding(make_vowel):
    samples = make_vowel() * np.hanning(3 * RATE).astype(np.float32)
    np.testing.assert_allclose(
        extract_windows(np.pad(samples, 20 * RATE)), extract_windows(samples), atol=0.01
    )


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("defect", ["clipped", "brief", "offset", "tone", "gaps", "telephone"])
def test_features_are_finite_for_degraded_recordings(make_vowel, preset, defect):
    samples = {
        "clipped": np.sign(make_vowel()),
        "brief": make_vowel(0.25),
        "offset": make_vowel() + 100,
        "tone": np.sin(np.arange(RATE, dtype=np.float32)),
        "gaps": make_vowel() * (np.arange(3 * RATE) % RATE < RATE / 2),
        "telephone": make_vowel(),
    }[defect]
    windows = extract_windows(
        samples, preset, 8000 if defect == "telephone" else RATE, remove_silence=defect != "gaps"
    )
    assert len(windows)
    assert np.abs(windows).max() < 1000


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    ("samples", "expected_message"),
    [
        (np.zeros(RATE), "is silent"),
        (np.full(RATE, 0.3), "is silent"),
        (np.zeros(0), "is shorter than"),
        (np.sin(np.arange(1000)), "is shorter than"),
        (np.eye(1, RATE, 500), "less than 0.2 s of sound"),
        (np.full(RATE, np.nan), "not finite"),
    ],
)
def test_unusable_samples_are_rejected_with_reason(preset, samples, expected_message):
    with pytest.raises(FedmddError, match=expected_message):
        extract_windows(samples.astype(np.float32), preset)


def test_windows_respect_max_windows_and_span_recording(make_vowel):
    windows = extract_windows(
        np.concatenate([make_vowel(8, pitch=110), make_vowel(8, pitch=220)]), max_windows=2
    )
    np.testing.assert_allclose(
        get_feature(windows, "pitch: octaves above 55 Hz").mean(axis=1), [1, 2], atol=0.02
    )


@pytest.mark.parametrize("warp", [0.8, 1.0, 1.2])
def test_warp_frequencies_scales_low_band_and_preserves_order_and_endpoints(warp):
    warped = warp_frequencies(np.arange(8001.0), warp, nyquist_hz=8000)
    assert (np.diff(warped) > 0).all()
    np.testing.assert_allclose(warped[[0, 1000, 8000]], [0, 1000 * warp, 8000])


def test_extract_speech_features_without_embedding_imports_no_slow_library():
    code = (
        "import sys, numpy; from fedmdd_common.signals.speech.extraction import *;"
        "settings = SpeechSettings(embedding='none');"
        "extract_speech_features(numpy.sin(numpy.arange(9000.))[None], rate=8000, settings=settings);"
        "sys.exit(bool({'librosa', 'numba', 'sklearn', 'tensorflow'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
