"""fedmdd's side of each timed computation. baselines/workloads.py has functions with the same names.

worker.py looks up `set_up_<workload>` by name. Each such function reads its inputs from `input_directory` and
returns the callable to time.
"""

import json
import os
import tempfile
from dataclasses import replace

import numpy as np

import fedmdd
from fedmdd_common.config.load import load_study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepare import prepare_cohort


def _set_up_bilstm(input_directory, preset):
    from fedmdd_common.models.architecture import Architecture
    from fedmdd_common.models.factory import get_trainer, initialize_weights
    from fedmdd_common.models.training_data import TrainingSet

    study, data = load_study(preset), np.load(input_directory / f"{preset}.npz")
    subject_inputs, labels = [[windows] for windows in data["windows"]], data["labels"]
    architecture = Architecture(study.model, (subject_inputs[0][0].shape[1:],), 2, private=False)
    trainer, training_set = get_trainer(architecture, study.training), TrainingSet(subject_inputs, labels)
    weights, rng = initialize_weights(architecture, 0), np.random.default_rng(0)
    return lambda: trainer.train(weights, training_set, weight_decay=0.01, proximal_mu=0, rng=rng)[1]


def set_up_bilstm_default(input_directory):
    """Return a callable that trains the default preset's Bi-LSTM for one epoch."""
    return _set_up_bilstm(input_directory, "default")


def set_up_bilstm_gupta(input_directory):
    """Return a callable that trains the gupta-2024 preset's Bi-LSTM for one epoch."""
    return _set_up_bilstm(input_directory, "gupta-2024")


def set_up_speech_features(input_directory):
    """Return a callable that extracts the kwho-cnn speech features of voice.npy, without cleaning."""
    from fedmdd_common.signals.speech.extraction import extract_speech_features

    voice = np.load(input_directory / "voice.npy")
    overrides = dict.fromkeys(("ica", "nlms", "vtln", "remove_silence"), False) | {"augmented_copies": 0}
    settings = load_study("kwho-cnn").copy_with_changes(speech=overrides).get_signal_settings("speech")
    return lambda: extract_speech_features(voice[None], rate=16_000, settings=settings).windows.size


def set_up_nlms(input_directory):
    """Return a callable that denoises voice.npy with the NLMS line enhancer."""
    from fedmdd_common.signals.speech.nlms import enhance_voice

    voice = np.load(input_directory / "voice.npy")
    return lambda: len(enhance_voice(voice, rate=16_000, tap_count=64, step_size=0.1))


def set_up_speech_embedding(input_directory):
    """Return a callable that computes the mean output of Whisper's encoder for voice.npy."""
    from fedmdd_common.signals.speech.pretrained import PRETRAINED_ENCODERS
    from fedmdd_common.signals.speech.pretrained.inference import encode_samples

    voice, encoder = np.load(input_directory / "voice.npy"), PRETRAINED_ENCODERS["whisper-tiny"]
    # The ONNX export outputs only the last block's 384 features.
    return lambda: encode_samples(encoder, voice)[:, -384:].mean(axis=0).size


def _set_up_eeg_features(input_directory, file_name):
    """Return a callable that prepares `file_name` with a cold cache, including hashing, checks and I/O."""
    from fedmdd_common.subjects import Cohort, Subject

    cohort = Cohort(input_directory, (Subject("1", "HC", {"eeg": (input_directory / file_name,)}),))
    study = load_study().copy_with_changes(classes=["HC", "MDD"], signals=["eeg"])

    def run_workload():
        os.environ["FEDMDD_CACHE"] = tempfile.mkdtemp(dir=input_directory)
        subject = prepare_cohort(cohort, study).subjects[0]
        return [subject.windows["eeg"][0].size, subject.summaries["eeg"].size]

    return run_workload


def set_up_eeg_edf(input_directory):
    """Return a callable that extracts the features of eeg.edf."""
    return _set_up_eeg_features(input_directory, "eeg.edf")


def set_up_eeg_text(input_directory):
    """Return a callable that extracts the features of eeg.txt."""
    return _set_up_eeg_features(input_directory, "eeg.txt")


def set_up_cold_cohort(input_directory):
    """Return a callable that prepares the cohort in data/ with an empty cache, after a warm-up."""
    cohort = read_cohort(input_directory / "data")

    def prepare_subjects(subjects):
        os.environ["FEDMDD_CACHE"] = tempfile.mkdtemp(dir=input_directory)
        study = load_study().copy_with_changes(classes=["HC", "MDD"], signals=["eeg", "speech"])
        return len(prepare_cohort(replace(cohort, subjects=subjects), study).subjects)

    prepare_subjects([subject for subject in cohort.subjects if len(subject.recordings) == 2][:2])
    return lambda: prepare_subjects(cohort.subjects)


def set_up_biomarkers(input_directory):
    """Return a callable that computes the biomarkers of the directories in recordings.json, uncached."""
    directories = json.loads((input_directory / "recordings.json").read_text())

    def run_workload():
        os.environ["FEDMDD_CACHE"] = tempfile.mkdtemp(dir=input_directory)
        return [len(fedmdd.biomarkers(directory).values) for directory in directories]

    return run_workload
