"""Simulations that count how often each printed 95% interval holds the value that it estimates.

The true value of a metric is the mean, over the models that were evaluated, of its value on many new
synthetic subjects of the same sites.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np

from fedmdd.simulation.in_process import train_in_process
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.evaluation.accumulator import MetricAccumulator
from fedmdd_common.evaluation.results import Difference, Result
from fedmdd_common.inference.prediction import compute_model_logits
from fedmdd_common.privacy.mechanism import GaussianMechanism
from fedmdd_common.statistics.cross_validation import widen_intervals
from fedmdd_common.statistics.metrics import compute_weighted_metrics
from fedmdd_common.statistics.predictions import Predictions, compute_softmax
from fedmdd_common.subjects import Cohort, Subject
from fedmdd_common.tasks import get_task

SITE_COUNT, FOLD_COUNT, FEATURE_COUNT = 4, 5, 30


def draw_subjects(rng, subject_count, effect):
    """Return synthetic features, labels and sites. The class means are `effect` standard deviations apart."""
    indices = np.arange(subject_count)
    labels, sites = indices % 2, indices // 2 % SITE_COUNT
    features = rng.normal(size=(subject_count, FEATURE_COUNT))
    features[:, ::3] += (labels[:, None] - 0.5) * effect / np.sqrt(FEATURE_COUNT / 3)
    return features, labels, sites


def assign_folds(labels, sites):
    """Return each subject's fold, stratified by class and site."""
    return np.argsort(np.lexsort((sites, labels))) % FOLD_COUNT


def compute_true_metrics(logits_by_model, labels):
    """Return each classification metric by name, as the mean over the models' `logits_by_model`."""
    rows = [
        compute_weighted_metrics(labels, compute_softmax(logits), np.ones((1, len(labels))), positive_index=1)
        for logits in logits_by_model
    ]
    metrics = {name: np.mean([row[name][0] for row in rows]) for name in rows[0]}
    # This error is not a mean over subjects, and a cross-validation measures that of all its predictions.
    pooled = compute_weighted_metrics(
        np.tile(labels, len(rows)),
        compute_softmax(np.concatenate(logits_by_model)),
        np.ones((1, len(rows) * len(labels))),
        positive_index=1,
    )
    return metrics | {"calibration_error": pooled["calibration_error"][0]}


def evaluate_locally(study, outputs, truth, sites, subgroup):
    """Return the first model's metrics, its metrics in `subgroup`, and their difference from the second's."""
    task, indices = get_task(study), np.arange(len(truth))
    first, second = (
        Predictions(indices, truth[None], task.to_predictions(values)[None], sites=sites)
        for values in outputs
    )
    return (
        task.evaluate_predictions(first),
        task.evaluate_predictions(first.select_subjects(subgroup)),
        task.compare_predictions(first, second),
    )


def evaluate_from_sums(study, outputs, truth, sites, subgroup, rng) -> tuple[Result, object, Difference]:
    """Return what `evaluate_locally` does, from a federation's sums with the noise of `study`."""
    accumulator = MetricAccumulator(study, 2, [("sex", "F")])
    sums = accumulator.compute_sums(
        np.array(outputs)[:, None], np.zeros_like(outputs[0]), truth, sites, {("sex", "F"): subgroup}
    )
    calibrations = accumulator.get_calibrations(len(truth)) if study.has_noise else {}
    mechanism = GaussianMechanism.from_calibrations(
        {name: calibrations[name] for name in sums.keys() & calibrations}, None
    )
    total = mechanism.add_noise(sums, share_count=1, secret=rng.bytes(32))
    noise = {name: mechanism.get_noise_std(name) for name in total}
    (first, _), (difference,) = accumulator.compute_results(total, ["first", "second"], noise)
    return first, next(iter(first.groups), None), difference


class CoverageCounter:
    """The fraction of trials in which each interval covered its true value."""

    def __init__(self):
        self.outcomes = defaultdict(list)

    def add_intervals(self, prefix, metrics, true_values):
        """Record whether each interval of `metrics` covers its entry of `true_values`."""
        for name, true_value in true_values.items():
            if metrics and (estimate := metrics.get_estimate(name)):
                self.outcomes[f"{prefix} {name}"].append(estimate[1][0] <= true_value <= estimate[1][1])

    def add_trial(self, prefix, results, first_truth, second_truth, fold_count=None):
        """Record the `results` of `evaluate_locally`, which are corrected for `fold_count` folds if given."""
        first, subgroup, difference = results
        if fold_count:
            first, subgroup = (item and widen_intervals(item, fold_count) for item in (first, subgroup))
            difference = widen_intervals(difference, fold_count, is_difference=True)
        self.add_intervals(prefix, first, first_truth)
        self.add_intervals(f"{prefix} pooled", first.pooled, first_truth)
        self.add_intervals(f"{prefix} subgroup", subgroup, first_truth)
        true_differences = {name: value - second_truth[name] for name, value in first_truth.items()}
        self.add_intervals(f"{prefix} difference", difference, true_differences)

    def get_rates(self):
        """Return the coverage of each interval by name."""
        return {name: float(np.mean(outcomes)) for name, outcomes in self.outcomes.items()}


def add_classification_trial(counter, study, cohort, new_subjects, model_pairs, rng):
    """Record the intervals of a cross-validation on `cohort`, and of its first fold alone as a test set.

    `model_pairs` has two functions from features to logits for each fold of `assign_folds`.
    """
    (features, labels, sites), (new_features, new_labels, _) = cohort, new_subjects
    folds, outputs = assign_folds(labels, sites), np.zeros((2, len(labels), 2))
    for fold, pair in enumerate(model_pairs):
        outputs[:, folds == fold] = [predict(features[folds == fold]) for predict in pair]
    new_logits = np.array([[predict(new_features) for predict in pair] for pair in model_pairs])
    for design, indices, model_count in (
        ("cross-validation", np.arange(len(labels)), FOLD_COUNT),
        ("test set", np.flatnonzero(folds == 0), 1),
    ):
        truths = [compute_true_metrics(new_logits[:model_count, index], new_labels) for index in range(2)]
        subgroup = np.flatnonzero(rng.random(len(indices)) < 0.5)
        arguments = (
            outputs[:, indices],
            labels[indices],
            sites[indices],
            subgroup if len(subgroup) else indices[:1] * 0,
        )
        for source, results in (
            ("local", evaluate_locally(study, *arguments)),
            ("exact sums", evaluate_from_sums(study.copy_without_noise(), *arguments, rng)),
            ("noisy sums", evaluate_from_sums(study, *arguments, rng)),
        ):
            counter.add_trial(f"{design}, {source}:", results, *truths, model_count > 1 and model_count)


def fit_ridge_model(features, labels, sites=None):
    """Return a function from features to logits, by ridge regression on the labels."""
    mean = features.mean(axis=0)
    centred = features - mean
    weights = np.linalg.solve(centred.T @ centred + 30 * np.eye(len(mean)), centred.T @ (labels - 0.5))
    return lambda new_features: np.outer((new_features - mean) @ weights, [0, 6])


def simulate_coverage(study, subject_count, effect, trial_count, fit_model, seed=0):
    """Return a `CoverageCounter` of `trial_count` trials of `fit_model(features, labels, sites)`.

    Each is compared with a ridge model that lacks some of the features.
    """
    rng, counter = np.random.default_rng([seed, subject_count, round(10 * effect)]), CoverageCounter()
    new_subjects, is_used = draw_subjects(rng, 8000, effect), np.arange(FEATURE_COUNT) < FEATURE_COUNT * 0.7
    for _ in range(trial_count):
        cohort = features, labels, sites = draw_subjects(rng, subject_count, effect)
        masks = [assign_folds(labels, sites) != fold for fold in range(FOLD_COUNT)]
        model_pairs = [
            [
                fit_model(features[mask], labels[mask], sites[mask]),
                fit_ridge_model(features[mask] * is_used, labels[mask]),
            ]
            for mask in masks
        ]
        add_classification_trial(counter, study, cohort, new_subjects, model_pairs, rng)
    return counter


def fit_product_model(features, labels, sites):
    """Return a function from features to logits, by a default training run on them as a table."""
    columns = [f"x{index}" for index in range(FEATURE_COUNT)]
    study = Study(
        signals=("table",),
        table={"columns": columns, "found": columns},
        classes=("HC", "MDD"),
        split={"test": 0},
    )
    subjects = tuple(
        Subject(
            f"s{index}",
            study.classes[label],
            {},
            f"site-{site}",
            values=dict(zip(columns, row.tolist(), strict=True)),
        )
        for index, (row, label, site) in enumerate(zip(features, labels, sites, strict=True))
    )
    cohort = Cohort(Path("synthetic"), subjects)
    model = train_in_process(cohort, [prepare_cohort(cohort, study).subjects], study)
    # The model is linear in the standardised features, so its unit vectors determine it.
    unit_inputs = np.eye(FEATURE_COUNT + 1, FEATURE_COUNT, dtype=np.float32)[:, None, None, None]
    *unit_logits, zero_logits = compute_model_logits(model, [list(item) for item in unit_inputs])
    return lambda new_features: (
        zero_logits
        + model.fitted.standardise_windows("table", new_features[:, None])[:, 0] @ (unit_logits - zero_logits)
    )
