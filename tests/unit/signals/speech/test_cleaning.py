"""NLMS noise reduction and ICA."""

import numpy as np
import pytest
from scipy import signal

from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.speech.cleaning import clean_voice
from fedmdd_common.signals.speech.nlms import enhance_voice, run_nlms_filter
from fedmdd_common.signals.speech.separation import separate_sources
from fedmdd_common.signals.speech.settings import SpeechSettings
from support.commands import FULL_SIZE

RATE = 16_000
SPEAKER_COUNT = 32 if FULL_SIZE else 8


def clean_channels(channels, **settings):
    return clean_voice(np.array(channels, np.float32), rate=RATE, settings=SpeechSettings(**settings))


def compute_snr_after_nlms(voice, noise):
    settings = SpeechSettings()
    output = enhance_voice(
        voice + noise, rate=RATE, tap_count=settings.nlms_taps, step_size=settings.nlms_step
    )
    return 20 * np.log10(voice.std() / (output - voice).std())


def compute_abs_correlation(first, second):
    return abs(np.corrcoef(first, second)[0, 1])


def test_nlms_matches_textbook_recursion():
    reference, desired = np.split(np.random.default_rng(0).standard_normal(1007), [507])
    weights, expected = np.zeros(8), []
    for sample_index, target in enumerate(desired):
        tap_inputs = reference[sample_index : sample_index + 8]
        expected.append(weights @ tap_inputs)
        weights += 0.3 * (target - expected[-1]) * tap_inputs / (0.5 + tap_inputs @ tap_inputs)
    np.testing.assert_allclose(
        run_nlms_filter(desired, reference, step_size=0.3, epsilon=0.5), expected, atol=1e-5
    )


@pytest.mark.parametrize(("input_snr_db", "min_gain_db"), [(0, 5), (5, 3), (10, 2)])
def test_nlms_raises_snr_of_every_real_voice_in_white_noise(speaker_voices, input_snr_db, min_gain_db):
    rng = np.random.default_rng(0)
    output_snrs_db = [
        compute_snr_after_nlms(
            voice, rng.standard_normal(len(voice), np.float32) * voice.std() * 10 ** (-input_snr_db / 20)
        )
        for voice in speaker_voices[:SPEAKER_COUNT]
    ]
    print(
        f"SNR {input_snr_db} dB becomes {np.mean(output_snrs_db):.1f} dB, at least {min(output_snrs_db):.1f}"
    )
    assert min(output_snrs_db) > input_snr_db + min_gain_db


def test_nlms_preserves_clean_speech(speaker_voices):
    output_snrs_db = [compute_snr_after_nlms(voice, 0) for voice in speaker_voices[:SPEAKER_COUNT]]
    print(f"Change: {np.median(output_snrs_db):.1f} dB below the speech, at least {min(output_snrs_db):.1f}")
    assert min(output_snrs_db) > 25


@pytest.mark.parametrize("delay", [-5, 0, 20])
def test_nlms_cancels_noise_from_reference_channel(make_vowel, delay):
    voice, noise = make_vowel(), np.random.default_rng(1).normal(0, 0.2, 3 * RATE)
    noisy = voice + signal.lfilter([0.8, -0.4, 0.2], 1, np.roll(noise, delay))
    assert compute_abs_correlation(noisy, voice) < 0.6
    assert compute_abs_correlation(clean_channels([noise, noisy], nlms=True, noise_channel=1), voice) > 0.95


def test_clean_voice_rejects_missing_noise_channel(make_vowel):
    with pytest.raises(FedmddError, match="noise_channel"):
        clean_channels([make_vowel()], nlms=True, noise_channel=2)


def test_ica_recovers_both_real_voices_from_two_microphones(speaker_voices):
    voices = np.array(
        [voice[: 8 * RATE] / voice[: 8 * RATE].std() for voice in speaker_voices[:SPEAKER_COUNT]]
    )
    correlations = []
    for pair in voices.reshape(-1, 2, 8 * RATE):
        microphones = np.array([[1, 0.7], [0.6, 0.8]]) @ pair
        assert (
            max(compute_abs_correlation(microphone, voice) for microphone in microphones for voice in pair)
            < 0.9
        )
        for patient, voice_index in [("first-microphone", 0), ("second-microphone", 1), ("loudest", 0)]:
            correlations.append(
                compute_abs_correlation(
                    clean_channels(microphones, ica=True, patient=patient), pair[voice_index]
                )
            )
    print(f"The lowest correlation is {min(correlations):.4f}")
    assert min(correlations) > 0.95


def test_ica_is_skipped_for_mono_or_duplicated_channels(make_vowel):
    voice = make_vowel()
    for channels in ([voice], [voice, voice], [voice, -0.5 * voice], [0 * voice, voice]):
        assert separate_sources(np.array(channels)) is None
        np.testing.assert_allclose(clean_channels(channels, ica=True), clean_channels([voice]), atol=1e-6)


def test_clean_voice_rejects_silent_patient_channel(make_vowel):
    with pytest.raises(FedmddError, match="patient's microphone"):
        clean_channels([make_vowel(), 0 * make_vowel()], patient="second-microphone")


def test_clean_voice_rejects_patient_on_noise_channel(make_vowel):
    channels, settings = np.array([make_vowel()] * 3, np.float32), SpeechSettings(nlms=True, noise_channel=2)
    with pytest.raises(FedmddError, match="patient on channel 2"):
        clean_voice(channels, rate=RATE, settings=settings, patient_channel_index=1)
