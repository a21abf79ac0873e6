"""A model file of each released format version must load, and reproduce its original predictions."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

from fedmdd.api.model import load_model

# Trained on synthetic data. The probabilities are those of the versions that wrote them, 0.1.0 and 0.3.0.
EXPECTED_PROBABILITIES = {
    "format-1.fedmdd": {"eeg": 0.6832, "speech": 0.6526},
    "format-2.fedmdd": {"eeg": 0.9623, "speech": 0.7620},
}


def write_recordings(directory):
    """Write an EEG file and an audio file in `directory`, and return their paths by signal.

    They are computed from closed-form expressions, so they do not depend on `data synth`.
    """
    seconds = np.arange(5000) / 250
    tones = np.sin(
        2 * np.pi * np.sqrt(np.arange(1, 2000, 7))[:, None] * seconds + np.arange(286)[:, None] ** 2
    )
    np.savetxt(directory / "eeg.txt", 100 * np.cos(np.outer([1, 2, 3], np.arange(286))).dot(tones).T, "%d")
    seconds = np.arange(48_000) / 16_000
    phase = 2 * np.pi * (140 * seconds + 2 * np.sin(5 * seconds))
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 50))
    soundfile.write(directory / "voice.wav", 0.2 * voice * np.sin(3 * seconds) ** 2, 16_000, "FLOAT")
    return {"eeg": directory / "eeg.txt", "speech": directory / "voice.wav"}


@pytest.mark.parametrize("name", EXPECTED_PROBABILITIES)
def test_released_model_reproduces_original_predictions(tmp_path, name):
    model, paths = load_model(Path(__file__).parent / "stored" / name), write_recordings(tmp_path)
    predictions = {"eeg": model.predict(eeg=paths["eeg"]), "speech": model.predict(audio=paths["speech"])}
    probabilities = {signal: prediction.probabilities["MDD"] for signal, prediction in predictions.items()}
    assert probabilities == pytest.approx(EXPECTED_PROBABILITIES[name], abs=1e-3)
