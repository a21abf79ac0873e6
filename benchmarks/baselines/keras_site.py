"""A long-lived Flower client with the default study's features and model, in stock Keras.

It does less than a fedmdd site: no masks, shared statistics, calibration, test, report or audit log.
"""

import csv
from pathlib import Path

import flwr.client
import keras
import numpy as np
import tensorflow as tf
from baselines.scalp import extract_edf_features
from keras import layers, ops

WINDOWS_PER_SUBJECT = 32


def build_model(window_shape, summary_size):
    """Return a compiled model with a linear head and a Bi-LSTM head, each with its own loss.

    The Bi-LSTM reads each window (frames, features) minus its mean over frames.
    """
    window, summary = keras.Input(window_shape), keras.Input((summary_size,))
    noisy = layers.GaussianNoise(0.3)(window)
    window_mean = ops.mean(noisy, axis=1)
    linear_features = layers.Concatenate()([window_mean, ops.log(ops.var(noisy, axis=1) + 0.1), summary])
    encoded = layers.Bidirectional(layers.LSTM(32, return_sequences=True))(noisy - window_mean[:, None])
    encoded = layers.Dropout(0.3)(layers.GlobalAveragePooling1D()(encoded))
    model = keras.Model([window, summary], [layers.Dense(2)(linear_features), layers.Dense(2)(encoded)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.005), [loss, loss], steps_per_execution=64, jit_compile=False)
    return model


class KerasClient(flwr.client.NumPyClient):
    """A Flower client that trains on the EEG recordings of the data directory `directory`."""

    def __init__(self, directory):
        with Path(directory, "subjects.csv").open(encoding="utf-8-sig") as table:
            rows = list(csv.DictReader(table))
        windows, summaries = zip(
            *(extract_edf_features(Path(directory, row["eeg"])) for row in rows), strict=True
        )
        all_windows, summaries = np.concatenate(windows), np.array(summaries)
        self.windows = [
            (subject_windows - all_windows.mean(axis=(0, 1))) / all_windows.std(axis=(0, 1))
            for subject_windows in windows
        ]
        self.summaries = (summaries - summaries.mean(axis=0)) / summaries.std(axis=0)
        self.labels = np.array([row["label"] == "MDD" for row in rows], int)
        self.model = build_model(all_windows.shape[1:], summaries.shape[1])
        self.rng = np.random.default_rng(0)

    def get_parameters(self, config):
        return self.model.get_weights()

    def fit(self, parameters, config):
        subject_indices = self._split_subjects(config["fold"])[0]
        self.model.set_weights(parameters)
        windows = np.concatenate(
            [self.rng.choice(self.windows[index], WINDOWS_PER_SUBJECT) for index in subject_indices]
        )
        window_subject_indices = np.repeat(subject_indices, WINDOWS_PER_SUBJECT)
        self.model.fit(
            [windows, self.summaries[window_subject_indices]],
            [self.labels[window_subject_indices]] * 2,
            batch_size=32,
            verbose=0,
        )
        return self.model.get_weights(), len(subject_indices), {}

    def evaluate(self, parameters, config):
        subject_indices = self._split_subjects(config["fold"])[1]
        self.model.set_weights(parameters)
        window_subject_indices = np.repeat(
            subject_indices, [len(self.windows[index]) for index in subject_indices]
        )
        inputs = [
            np.concatenate([self.windows[index] for index in subject_indices]),
            self.summaries[window_subject_indices],
        ]
        return (
            float(self.model.test_on_batch(inputs, [self.labels[window_subject_indices]] * 2)[0]),
            len(subject_indices),
            {},
        )

    def _split_subjects(self, fold):
        """Return the training and validation indices of `fold`. A fifth are held out, as in fedmdd."""
        remaining_indices = np.flatnonzero(np.arange(len(self.labels)) % 5 != fold)
        validation_count = round(0.15 * len(self.labels))
        return remaining_indices[validation_count:], remaining_indices[:validation_count]


class PrivateKerasClient(KerasClient):
    """A client that clips each subject's gradient in a loop over a traced function, and adds noise."""

    def __init__(self, directory):
        super().__init__(directory)
        self.compute_clipped_gradient = tf.function(self._compute_clipped_gradient)

    def fit(self, parameters, config):
        subject_indices = self._split_subjects(config["fold"])[0]
        self.model.set_weights(parameters)
        gradients = [
            self.compute_clipped_gradient(
                self.rng.choice(self.windows[index], WINDOWS_PER_SUBJECT),
                np.tile(self.summaries[index], (WINDOWS_PER_SUBJECT, 1)),
                np.full(WINDOWS_PER_SUBJECT, self.labels[index]),
            )
            for index in subject_indices
        ]
        sums = [np.sum(parts, axis=0) for parts in zip(*gradients, strict=True)]
        noisy_means = [(total + self.rng.normal(0, 0.1, total.shape)) / len(gradients) for total in sums]
        weights = [
            (array - 0.1 * mean).astype(np.float32)
            for array, mean in zip(parameters, noisy_means, strict=True)
        ]
        return weights, len(subject_indices), {}

    def _compute_clipped_gradient(self, windows, summaries, labels):
        with tf.GradientTape() as tape:
            loss = self.model.compute_loss(
                y=[labels] * 2, y_pred=self.model([windows, summaries], training=True)
            )
        return tf.clip_by_global_norm(tape.gradient(loss, self.model.trainable_variables), 1.0)[0]
