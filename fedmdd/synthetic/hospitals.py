"""Writing a synthetic cohort from several hospitals as one DATA directory of EDF and WAV files."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import edfio
import numpy as np
import soundfile

from fedmdd.synthetic import speech
from fedmdd.synthetic.config import SynthesisConfig
from fedmdd.synthetic.equipment import Amplifier, Microphone
from fedmdd.synthetic.scalp import generate_scalp_eeg
from fedmdd.synthetic.setups import HOSPITAL_SETUPS, HospitalSetup
from fedmdd.synthetic.subject_generator import SyntheticSubject, generate_subject
from fedmdd.synthetic.treatment import generate_visits
from fedmdd_common.storage.spreadsheets import encode_records

# The four standard bands miss the slowing of alpha and merge two traits, so the effect is scaled up for band
# powers to reach an accuracy of about 0.8 at effect 1.
_EEG_EFFECT_SCALE = 4 / 3


def write_hospital_cohort(
    directory: Path, config: SynthesisConfig, *, hospital_count: int
) -> Iterator[SyntheticSubject]:
    """Write a cohort from `hospital_count` hospitals, yielding each subject after their recordings.

    `subjects.csv` is written when the iterator is exhausted.
    """
    rng = np.random.default_rng(config.seed)
    rows: list[dict[str, str | int]] = []
    for site_name, setup, listed in _generate_subjects(config, hospital_count, rng):
        for subject, visit_cells in generate_visits(listed, config, rng):
            eeg_rng, speech_rng = rng.spawn(2)  # so that the signals are independent given the severity
            name = f"{subject.id}-{visit_cells['visit']}" if visit_cells else subject.id
            eeg_path, audio_path = (
                f"eeg/{name}.edf" if subject.has_eeg else "",
                f"audio/{name}" if subject.has_speech else "",
            )
            if eeg_path:
                _write_eeg(directory / eeg_path, subject, setup.amplifier, config, eeg_rng)
            if audio_path:
                _write_audio(directory / audio_path, subject, setup.microphone, config, speech_rng)
            cells: dict[str, str | int] = {
                "subject": subject.id,
                "label": subject.label,
                "eeg": eeg_path,
                "audio": audio_path,
                "site": site_name,
            }
            rows.append(
                cells | {name: getattr(subject, name) for name in ("age", "sex", "phq9", "bdi")} | visit_cells
            )
        yield listed
    # Written last, so that an incomplete directory is not a valid cohort.
    (directory / "subjects.csv").write_bytes(encode_records(rows))


def _generate_subjects(
    config: SynthesisConfig, hospital_count: int, rng: np.random.Generator
) -> Iterator[tuple[str, HospitalSetup, SyntheticSubject]]:
    """Yield (hospital name, equipment setup, subject) for `config.subject_count` synthetic subjects.

    They are divided evenly between `hospital_count` hospitals, each with the prevalence of its setup. Classes
    are shuffled, so that ids do not reveal labels.
    """
    rank_counters = {True: itertools.count(), False: itertools.count()}
    for number, subject_indices in enumerate(
        np.array_split(np.arange(config.subject_count), hospital_count), 1
    ):
        setup = HOSPITAL_SETUPS[(config.seed + number) % len(HOSPITAL_SETUPS)]
        patient_mask = rng.permutation(len(subject_indices)) < round(setup.prevalence * len(subject_indices))
        for index, is_patient in zip(subject_indices, patient_mask.tolist(), strict=True):
            rank = next(rank_counters[is_patient])
            subject = generate_subject(
                f"{index + 1:04}", is_patient=is_patient, rank=rank, config=config, rng=rng
            )
            yield f"hospital-{number}", setup, subject


def _write_eeg(
    path: Path,
    subject: SyntheticSubject,
    amplifier: Amplifier,
    config: SynthesisConfig,
    rng: np.random.Generator,
) -> None:
    seconds = math.ceil(config.eeg_seconds)  # EDF stores whole data records, here of one second
    traits = subject.sample_traits(_EEG_EFFECT_SCALE * config.effect, rng)
    scalp_potentials = generate_scalp_eeg(traits, seconds=seconds, sample_rate=amplifier.sample_rate, rng=rng)
    prefiltering = "HP:{:g}Hz LP:{:g}Hz".format(*amplifier.passband_hz)
    signals = [
        edfio.EdfSignal(
            microvolts.astype(float),
            amplifier.sample_rate,
            label=label,
            physical_dimension="uV",
            prefiltering=prefiltering,
        )
        for label, microvolts in amplifier.record(scalp_potentials, rng).items()
    ]
    path.parent.mkdir(exist_ok=True)
    edfio.Edf(signals).write(path)


def _write_audio(
    directory: Path,
    subject: SyntheticSubject,
    microphone: Microphone,
    config: SynthesisConfig,
    rng: np.random.Generator,
) -> None:
    directory.mkdir(parents=True)
    for number, waveform in enumerate(speech.generate_utterances(subject, config, rng), 1):
        soundfile.write(
            directory / f"{number:02}.wav", microphone.record(waveform, rng), microphone.sample_rate, "PCM_24"
        )
