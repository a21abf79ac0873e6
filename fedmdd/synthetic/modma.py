"""Writing a synthetic cohort in MODMA's file formats."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import openpyxl
import soundfile
import soxr

from fedmdd.synthetic import eeg, speech
from fedmdd.synthetic.config import SynthesisConfig
from fedmdd.synthetic.subject_generator import SyntheticSubject, generate_subject

_EEG_DIRECTORY = "EEG_3channels_resting_lanzhou_2015"
_AUDIO_DIRECTORY = "audio_lanzhou_2015"
_AUDIO_RATE = 44_100


def write_modma_cohort(directory: Path, config: SynthesisConfig) -> Iterator[SyntheticSubject]:
    """Write alternating patients and controls to `directory`, yielding each after their recordings."""
    rng = np.random.default_rng(config.seed)
    subjects = []
    for index in range(config.subject_count):
        rank, is_control = divmod(index, 2)
        subject_id = f"0{(2020001 if is_control else 2010001) + rank}"
        subjects.append(
            generate_subject(subject_id, is_patient=not is_control, rank=rank, config=config, rng=rng)
        )
    _write_subject_table(directory / _EEG_DIRECTORY, [subject for subject in subjects if subject.has_eeg])
    _write_subject_table(
        directory / _AUDIO_DIRECTORY, [subject for subject in subjects if subject.has_speech]
    )
    for subject in subjects:
        eeg_rng, speech_rng = rng.spawn(2)  # so that the signals are independent given the severity
        if subject.has_eeg:
            traits = subject.sample_traits(config.effect, eeg_rng)
            adc_counts = eeg.generate_frontal_eeg(traits, seconds=config.eeg_seconds, rng=eeg_rng)
            text = "%d\t%d\t%d\n" * adc_counts.shape[1] % tuple((adc_counts.T % 2**32).ravel().tolist())
            (directory / _EEG_DIRECTORY / f"{subject.id}_still.txt").write_text(text)
        if subject.has_speech:
            (audio_directory := directory / _AUDIO_DIRECTORY / subject.id).mkdir()
            for number, waveform in enumerate(speech.generate_utterances(subject, config, speech_rng), 1):
                samples = soxr.resample(waveform, speech.SAMPLE_RATE, _AUDIO_RATE)
                soundfile.write(audio_directory / f"{number:02}.wav", samples, _AUDIO_RATE, "PCM_24")
        yield subject


def _write_subject_table(directory: Path, subjects: list[SyntheticSubject]) -> None:
    """Create `directory` with MODMA's Excel table of `subjects`. Do nothing if there are none."""
    if not subjects:
        return
    workbook = openpyxl.Workbook()
    workbook.active.append(["subject id", "type", "age", "gender", "PHQ-9", "BDI"])
    for subject in subjects:
        workbook.active.append(
            [int(subject.id), subject.label, subject.age, subject.sex, subject.phq9, subject.bdi]
        )
    directory.mkdir()
    workbook.save(directory / f"subjects_information_{directory.name}.xlsx")
