"""Real and synthetic voices for the speech tests."""

import csv

import numpy as np
import pytest
import soundfile
from scipy import signal

RATE = 16_000


@pytest.fixture(scope="session")
def speaker_voices(real_data):
    """Each real speaker's five sentences, concatenated, at 16 kHz."""
    directory = real_data / "read-speech"
    rows = list(csv.DictReader((directory / "subjects.csv").read_text().splitlines()))
    return [
        np.concatenate(
            [
                soundfile.read(path, dtype="float32")[0]
                for path in sorted((directory / row["audio"]).iterdir())
            ]
        )
        for row in rows
    ]


@pytest.fixture(scope="session")
def make_vowel():
    """A factory of synthetic vowels at 16 kHz: harmonics and faint noise, filtered by three formants."""

    def synthesize_vowel(seconds=3.0, pitch=120.0, formant_scale=1.0, seed=0):
        time = np.arange(round(seconds * RATE)) / RATE
        samples = sum(np.cos(2 * np.pi * pitch * k * time) for k in range(1, int(7900 / pitch)))
        samples += 0.3 * np.random.default_rng(seed).standard_normal(len(time))
        for formant_hz in (600, 1500, 2500):
            pole = 0.96 * np.exp(2j * np.pi * formant_scale * formant_hz / RATE)
            samples = signal.lfilter([1], np.poly([pole, pole.conjugate()]), np.diff(samples, prepend=0))
        return (0.1 * samples / samples.std()).astype(np.float32)

    return synthesize_vowel
