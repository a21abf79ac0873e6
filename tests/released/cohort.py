"""Synthetic recordings from formulas and NumPy's frozen RandomState, identical for every version."""

import numpy as np
import soundfile

SITES = ("north", "south", "west")
# 0.2.0's federation has 8 subjects at each site. Later default policies need more to hold out a test set.
SUBJECTS_PER_SITE = 18


def write_subject_recordings(directory, subject_number):
    """Write one subject's EEG and audio files to `directory`, and return their two paths.

    `subject_number` seeds the generator. Odd numbers are patients, with less alpha power and less pitch
    variation.
    """
    rng, is_patient = np.random.RandomState(subject_number), subject_number % 2
    directory.mkdir(parents=True, exist_ok=True)
    eeg_path, audio_path = directory / f"{subject_number}.txt", directory / f"{subject_number}.wav"
    seconds = np.arange(4000) / 250
    alpha = (4 - 2 * is_patient + rng.rand()) * np.sin(2 * np.pi * (9.5 + rng.rand()) * seconds)
    np.savetxt(eeg_path, 100 * (rng.randn(3, 4000).cumsum(axis=1) + 4 * rng.randn(3, 4000) + alpha).T, "%d")
    seconds = np.arange(48_000) / 16_000
    phase = 2 * np.pi * ((120 + 60 * rng.rand()) * seconds + (3 - 2 * is_patient) * np.sin(5 * seconds))
    spectral_tilt = 1 + 0.3 * is_patient + 0.2 * rng.rand()
    voice = sum(np.sin(harmonic * phase) / harmonic**spectral_tilt for harmonic in range(1, 40))
    soundfile.write(audio_path, 0.2 * voice * np.sin(3 * seconds) ** 2 + 0.001 * rng.randn(48_000), 16_000)
    return eeg_path, audio_path


def write_data_directory(directory, subject_numbers, *, with_scores=False):
    """Write a synthetic data directory with one subject for each of `subject_numbers`.

    It holds their EEG and audio files and subjects.csv, with a PHQ-9 column if `with_scores`. Odd numbers are
    patients. Return `directory`.
    """
    rows = [
        ",".join(
            [
                f"p{number}",
                ["HC", "MDD"][number % 2],
                *(path.name for path in write_subject_recordings(directory, number)),
            ]
        )
        for number in subject_numbers
    ]
    rows = ["subject,label,eeg,audio", *rows]
    if with_scores:
        scores = ["phq9", *(12 * (number % 2) + number * 5 % 9 for number in subject_numbers)]
        rows = [f"{row},{score}" for row, score in zip(rows, scores, strict=True)]
    (directory / "subjects.csv").write_text("\n".join(rows))
    (directory / "SYNTHETIC.txt").write_text("Nobody was recorded.\n")
    return directory


def write_site_directories(directory, subject_count=SUBJECTS_PER_SITE):
    """Write a data directory of `subject_count` subjects under `directory` for each of `SITES`."""
    for index, site in enumerate(SITES):
        write_data_directory(directory / site, range(index * subject_count, (index + 1) * subject_count))


def write_prediction_cases(directory):
    """Write an unseen control and an unseen patient, and return `fedmdd predict` options by case name."""
    cases = {}
    for subject_number in (100, 101):
        eeg_path, audio_path = write_subject_recordings(directory, subject_number)
        cases |= {
            f"eeg {subject_number}": ["--eeg", eeg_path],
            f"speech {subject_number}": ["--audio", audio_path],
            f"both {subject_number}": ["--eeg", eeg_path, "--audio", audio_path],
        }
    return cases
