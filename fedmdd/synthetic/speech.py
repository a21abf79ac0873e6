"""Synthetic speech: vowels from a source-filter model, in phrases with pauses, over background noise."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedmdd.synthetic.config import SynthesisConfig
from fedmdd.synthetic.subject_generator import SyntheticSubject
from fedmdd_common.arrays import Floats

SAMPLE_RATE = 16_000
# The first three formants, in hertz, of five vowels.
_VOWEL_FORMANTS = np.array(
    [[730, 1090, 2440], [530, 1840, 2480], [270, 2290, 3010], [570, 840, 2410], [300, 870, 2240]]
)


@dataclass(frozen=True)
class Speaker:
    """The source-filter and timing parameters of one synthetic voice."""

    pitch: float  # Hz
    intonation: float  # standard deviation of log pitch
    formant_scale: float  # scales the formants
    articulation: float  # how far vowels lie from the neutral one
    tilt: float  # exponent of the source spectrum's decay
    aspiration: float  # amplitude of aspiration noise, relative to the voiced source
    syllable_seconds: float
    pause_seconds: float
    peak: float  # peak amplitude, as a fraction of full scale


def generate_utterances(
    subject: SyntheticSubject, config: SynthesisConfig, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yield mono samples at `SAMPLE_RATE` for each file of `subject`, peaking near -40 dBFS like MODMA's."""
    speaker = _generate_speaker(subject.sample_traits(config.effect, rng), sex=subject.sex, rng=rng)
    for _ in range(config.audio_file_count):
        yield _generate_utterance(speaker, seconds=config.audio_seconds, rng=rng)


def _generate_speaker(traits: Floats, *, sex: str, rng: np.random.Generator) -> Speaker:
    """Return the voice parameters of a synthetic speaker with the standardised latent `traits` (6,).

    The traits set intonation, articulation, spectral tilt, aspiration, and syllable and pause lengths. Pitch,
    formant scale and peak amplitude are random and independent of them, and the first two depend on `sex`.
    """
    monotony, vowel_reduction, spectral_tilt, breathiness, slowness, hesitation = traits
    return Speaker(
        pitch=(205 if sex == "F" else 120) * rng.lognormal(0, 0.08),
        intonation=0.08 * np.exp(-0.35 * monotony),
        formant_scale=(1.08 if sex == "F" else 1.0) * rng.lognormal(0, 0.015),
        articulation=1.3 / (1 + np.exp(0.4 * vowel_reduction - 0.3)),
        tilt=1.1 + 0.12 * spectral_tilt,
        aspiration=0.05 * np.exp(0.35 * breathiness),
        syllable_seconds=0.19 * np.exp(0.16 * slowness),
        pause_seconds=0.25 * np.exp(0.3 * hesitation),
        peak=0.01 * rng.lognormal(0, 0.4),
    )


def _generate_utterance(speaker: Speaker, *, seconds: float, rng: np.random.Generator) -> Floats:
    """Return `seconds` of samples: phrases of three syllables, separated by pauses, plus noise."""
    samples = np.zeros(round(seconds * SAMPLE_RATE), np.float32)
    position, syllable_index = int(0.1 * SAMPLE_RATE), int(rng.integers(15))
    while position < len(samples):
        waveform = _generate_syllable(speaker, _VOWEL_FORMANTS[syllable_index % len(_VOWEL_FORMANTS)], rng)[
            : len(samples) - position
        ]
        samples[position : position + len(waveform)] = waveform
        syllable_index += 1
        gap_seconds = speaker.pause_seconds * rng.lognormal(0, 0.15) if syllable_index % 3 == 0 else 0.02
        position += len(waveform) + int(gap_seconds * SAMPLE_RATE)
    samples /= np.abs(samples).max() or 1
    samples += 0.001 * rng.standard_normal(len(samples), np.float32)
    return samples * speaker.peak


def _generate_syllable(speaker: Speaker, vowel_formants: Floats, rng: np.random.Generator) -> Floats:
    """Return the samples of one vowel with the formant frequencies `vowel_formants` (3,), in Hz."""
    # A multiple of 128 samples has a fast FFT.
    sample_count = 128 * max(4, round(speaker.syllable_seconds * rng.lognormal(0, 0.1) * SAMPLE_RATE / 128))
    pitch_offset, pitch_slope = (
        speaker.intonation * rng.standard_normal(),
        speaker.intonation * rng.choice([-1, 1]),
    )
    pitch = speaker.pitch * np.exp(
        np.clip(pitch_offset + pitch_slope * np.linspace(-1, 1, sample_count), -0.6, 0.6)
    )
    cycles = np.cumsum(pitch) / SAMPLE_RATE
    # Each glottal pulse is interpolated between adjacent samples, since rounding its time would add jitter.
    pulses = np.maximum(0, 1 - np.abs(cycles - np.rint(cycles)) * SAMPLE_RATE / pitch)
    frequencies = np.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE)
    voiced = np.fft.rfft(pulses / pulses.std()) * (frequencies > 50) / (1 + frequencies / 300) ** speaker.tilt
    spectrum = voiced + speaker.aspiration * np.fft.rfft(rng.standard_normal(sample_count)) / (
        1 + frequencies / 3000
    )
    neutral_formants = _VOWEL_FORMANTS.mean(axis=0)
    formants = speaker.formant_scale * (
        neutral_formants + speaker.articulation * (vowel_formants - neutral_formants)
    )
    resonance = 0.1 + (1 / (1 + 1j * (frequencies - formants[:, None]) / 60)).sum(axis=0)
    waveform = np.fft.irfft(spectrum * resonance, sample_count)
    tapered_waveform: Floats = (
        waveform / waveform.std() * np.sqrt(np.hanning(sample_count)) * rng.lognormal(0, 0.15)
    )
    return tapered_waveform
