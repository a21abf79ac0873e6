"""The baseline side of each timed computation, implemented idiomatically with the standard tools.

worker.py looks up `set_up_<workload>` by name. Each such function reads its inputs from `input_directory` and
returns the callable to time.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np


def _set_up_bilstm(input_directory, preset, *, xla):
    """Return a callable that trains a Keras Bi-LSTM for an epoch in one execution, which is fastest."""
    import keras

    data, study = (
        np.load(input_directory / f"{preset}.npz"),
        json.loads((input_directory / f"{preset}.json").read_text()),
    )
    windows, labels = np.concatenate(data["windows"]), np.repeat(data["labels"], data["windows"].shape[1])
    model = keras.Sequential(
        [
            keras.Input(windows.shape[1:]),
            keras.layers.Bidirectional(keras.layers.LSTM(study["model"]["units"])),
            keras.layers.Dropout(study["model"]["dropout"]),
            *(keras.layers.Dense(width, activation="relu") for width in study["model"]["dense"]),
            keras.layers.Dense(2, activation="softmax"),
        ]
    )
    batch_size = study["training"]["batch_size"]
    model.compile(
        study["training"]["optimizer"],
        "sparse_categorical_crossentropy",
        jit_compile=xla,
        steps_per_execution=-(-len(windows) // batch_size),
    )
    return lambda: model.fit(windows, labels, batch_size=batch_size, verbose=0).history["loss"][0]


def set_up_bilstm_default(input_directory):
    """Return a callable that trains the default preset's Bi-LSTM for one epoch."""
    return _set_up_bilstm(input_directory, "default", xla=False)


def set_up_bilstm_default_xla(input_directory):
    """Return a callable that trains the default preset's Bi-LSTM for one epoch, with XLA."""
    return _set_up_bilstm(input_directory, "default", xla=True)


def set_up_bilstm_gupta(input_directory):
    """Return a callable that trains the gupta-2024 preset's Bi-LSTM for one epoch."""
    return _set_up_bilstm(input_directory, "gupta-2024", xla=False)


def set_up_bilstm_gupta_xla(input_directory):
    """Return a callable that trains the gupta-2024 preset's Bi-LSTM for one epoch, with XLA."""
    return _set_up_bilstm(input_directory, "gupta-2024", xla=True)


def set_up_speech_features(input_directory):
    """Return a callable that computes the kwho-cnn speech features of voice.npy with librosa."""
    import librosa
    from librosa import feature

    voice, framing_arguments = (
        np.load(input_directory / "voice.npy"),
        {"frame_length": 640, "hop_length": 320},
    )

    def run_workload():
        spectrum = np.abs(librosa.stft(voice, n_fft=1024, win_length=640, hop_length=320, center=False))
        power, spectral_arguments = spectrum**2, {"S": spectrum, "sr": 16_000}
        mel = feature.melspectrogram(S=power, sr=16_000, n_mels=40, htk=True)
        mfcc, centroid = (
            feature.mfcc(S=librosa.power_to_db(mel), n_mfcc=20),
            feature.spectral_centroid(**spectral_arguments),
        )
        deltas = feature.delta(mfcc[:7], width=3)
        frames = librosa.util.frame(voice, axis=0, **framing_arguments) * np.hanning(640).astype(np.float32)
        tracks = [
            *(mfcc, feature.delta(mfcc), feature.delta(mfcc, order=2)),
            *(np.roll(deltas, -3 * block, axis=1) for block in range(7)),
            librosa.lpc(frames, order=13).T[1:],
            centroid,
            feature.spectral_bandwidth(centroid=centroid, **spectral_arguments),
            feature.spectral_rolloff(**spectral_arguments),
            feature.spectral_flatness(S=spectrum),
            feature.spectral_contrast(**spectral_arguments),
            feature.chroma_stft(S=power, sr=16_000, tuning=0.0),
            feature.zero_crossing_rate(voice, center=False, **framing_arguments),
            feature.rms(y=voice, center=False, **framing_arguments),
        ]
        stacked = np.vstack([track[:, : mfcc.shape[1]] for track in tracks])
        return np.quantile(stacked, (np.arange(111) + 0.5) / 111, axis=1).size

    return run_workload


def set_up_nlms(input_directory):
    """Return a callable that denoises voice.npy with padasip's NLMS filter."""
    import padasip

    voice = np.load(input_directory / "voice.npy").astype(float)
    history = np.lib.stride_tricks.sliding_window_view(voice, 64)[:-1]
    return lambda: len(
        padasip.filters.FilterNLMS(64, mu=0.1, eps=64 * voice.var(), w="zeros").run(voice[64:], history)[0]
    )


def set_up_speech_embedding(input_directory):
    """Return a callable that computes the mean output of Whisper's ONNX encoder for voice.npy.

    The published export takes 30 s of input, whatever the length of the speech.
    """
    import librosa
    import onnxruntime
    from huggingface_hub import hf_hub_download

    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/whisper-tiny", "onnx/encoder_model.onnx"))
    voice = np.load(input_directory / "voice.npy")

    def run_workload():
        mel = librosa.feature.melspectrogram(y=voice, sr=16_000, n_fft=400, hop_length=160, n_mels=80)
        log_mel = np.log10(np.maximum(librosa.util.fix_length(mel, size=3000), 1e-10))
        scaled = (np.maximum(log_mel, log_mel.max() - 8) + 4) / 4
        return (
            session.run(None, {"input_features": scaled[None]})[0][0, : len(voice) // 320].mean(axis=0).size
        )

    return run_workload


def set_up_eeg_edf(input_directory):
    """Return a callable that extracts the features of eeg.edf with MNE and NumPy."""
    from baselines.scalp import extract_edf_features

    return lambda: _get_feature_sizes(*extract_edf_features(input_directory / "eeg.edf"))


def set_up_eeg_text(input_directory):
    """Return a callable that extracts the features of eeg.txt with MNE and NumPy."""
    from baselines.scalp import extract_text_features

    return lambda: _get_feature_sizes(*extract_text_features(input_directory / "eeg.txt"))


def _get_feature_sizes(windows, summary):
    return [windows[0].size, summary.size]


def set_up_cold_cohort(input_directory):
    """Return a callable that extracts all features in a process for each core, after a warm-up."""
    from baselines.cohort import extract_subject_features
    from joblib import Parallel, delayed

    (subjects,) = json.loads((input_directory / "recordings.json").read_text()).values()
    pool = Parallel(-1, batch_size=1)
    pool(
        map(
            delayed(extract_subject_features),
            [subject for subject in subjects if len(subject) == 2][: 2 * os.cpu_count()],
        )
    )
    return lambda: len(pool(map(delayed(extract_subject_features), subjects)))


def set_up_biomarkers(input_directory):
    """Return a callable that computes every subject's biomarkers in a process for each core."""
    from baselines.biomarkers import compute_subject_biomarkers
    from joblib import Parallel, delayed

    cohorts, pool = json.loads((input_directory / "recordings.json").read_text()).values(), Parallel(-1)
    return lambda: [len(pool(map(delayed(compute_subject_biomarkers), subjects))) for subjects in cohorts]


def set_up_kwho(input_directory):
    """Return a callable that runs mealpy's grey wolf optimizer and returns its median seconds per iteration.

    It runs on the pooled subjects, with fedmdd's fitness function.
    """
    from mealpy import GWO, FloatVar

    sys.path.append(str(Path(__file__).parents[2] / "common"))
    from fedmdd_common.selection.fitness import Fitness

    data, search_settings = (
        np.load(input_directory / "subjects.npz"),
        json.loads((input_directory / "search.json").read_text()),
    )
    scorer, feature_count = (
        Fitness(data["rows"], data["labels"], np.arange(len(data["rows"]))),
        data["rows"].shape[1],
    )

    def compute_fitness(position):
        mask = position > 0.5
        return scorer.sum_errors(mask[None])[0] / scorer.subject_count + 0.01 * mask.mean()

    def run_workload():
        bounds = FloatVar(lb=[0.0] * feature_count, ub=[1.0] * feature_count)
        # mealpy evaluates the initial population before its first epoch.
        optimizer = GWO.OriginalGWO(
            epoch=search_settings["iterations"] - 1, pop_size=search_settings["population"]
        )
        optimizer.solve(
            {"obj_func": compute_fitness, "bounds": bounds, "minmax": "min", "log_to": None}, seed=0
        )
        return float(np.median(optimizer.history.list_epoch_time))

    return run_workload
