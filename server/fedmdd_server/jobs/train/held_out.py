"""The steps after training: calibration, held-out evaluation, ablations and out-of-distribution detection."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.datasets.description.records import CohortDescription
from fedmdd_common.evaluation.results import Evaluation
from fedmdd_common.inference.attribution import build_cohort_explanation, reconstruct_attribution_sums
from fedmdd_common.inference.out_of_distribution import (
    LOG_DISTANCE_RANGE,
    compute_limits,
    get_ood_input_name,
)
from fedmdd_common.jobs.stages import held_out as stages
from fedmdd_common.jobs.stages.evaluation import EXPLAIN, LOG_ODDS_MOMENTS
from fedmdd_common.models.ensemble import select_head_weights
from fedmdd_common.models.explanation import Explanation
from fedmdd_common.models.file import format_array_name
from fedmdd_common.statistics.cross_validation import widen_intervals
from fedmdd_common.statistics.operating_point import LogOddsMoments
from fedmdd_common.statistics.records import HeldOutMetrics, SubmoduleMetrics
from fedmdd_common.statistics.summable import SummableStatistics
from fedmdd_common.tasks import get_task
from fedmdd_server.aggregation.dispatcher import format_failures
from fedmdd_server.aggregation.federation import ClientDropoutError, Federation, Total
from fedmdd_server.jobs import model_evaluation

_MIN_SCORED_SUBJECTS = 3
_MIN_RELIABLE_TEST_SUBJECTS = 12


@dataclass(frozen=True)
class HeldOutResults:
    """The results of evaluating a trained model. A field is None or empty if the run did not compute it."""

    test_metrics: HeldOutMetrics | None
    ablations: tuple[SubmoduleMetrics, ...] | None = None
    # For each set of signals, the mean calibrated logits of each class, which `fedmdd adapt` starts from.
    class_logits: dict[str, Array] = field(default_factory=dict)
    cohort: CohortDescription | None = None
    evaluation: Evaluation | None = None  # the full test-set evaluation, with calibration and subgroups
    explanation: Explanation | None = None
    log_odds_moments: LogOddsMoments | None = None


def calibrate_model(
    federation: Federation, fitted: FittedStudy, weights: Floats
) -> tuple[FittedStudy, float]:
    """Select the heads' ensemble weights and the temperature on the validation subjects.

    Returns `fitted` with those weights, and the temperature. A study without validation gives `fitted`
    unchanged and a temperature of 1.
    """
    if not fitted.study.has_round_validation:
        return fitted, 1.0
    return apply_calibration(fitted, federation.aggregate_cached(stages.CALIBRATE, fitted, array=weights))


def apply_calibration(fitted: FittedStudy, total: Total) -> tuple[FittedStudy, float]:
    """Return `fitted` with the ensemble weights from the `total` of `CALIBRATE`, and the temperature."""
    (encoder_weight, linear_weight), statistics = select_head_weights(
        total, fitted, "calibration", total.noise_stds
    )
    weights_by_name = {"encoder_weight": encoder_weight, "linear_weight": linear_weight}
    arrays = {name: np.array([weight], np.float32) for name, weight in weights_by_name.items()}
    return fitted.copy_with_arrays(arrays), statistics.select_temperature()


def aggregate_test_statistics(
    federation: Federation, fitted: FittedStudy, weights: Floats, temperature: float
) -> SummableStatistics:
    """Record a test-set evaluation, and return the model's summed statistics on the test subjects."""
    federation.run.record_test_set_evaluation()
    total = federation.aggregate_cached(stages.TEST, fitted, array=weights, temperature=temperature)
    return get_task(fitted.study).released_statistics.from_total(total, fitted.study, total.noise_stds)


def compute_test_metrics(
    federation: Federation, fitted: FittedStudy, weights: Floats, temperature: float
) -> HeldOutMetrics:
    """Return the model's metrics on the test set. Adds a note if too few subjects make them unreliable."""
    statistics = aggregate_test_statistics(federation, fitted, weights, temperature)
    metrics = statistics.compute_metrics(fitted.study)
    if metrics.compared and metrics.compared < _MIN_RELIABLE_TEST_SUBJECTS:
        federation.run.add_note(
            f"Only {metrics.compared} test subjects could be compared, so the scores are unreliable."
        )
    return metrics


def evaluate_held_out(
    federation: Federation, fitted: FittedStudy, weights: Floats, temperature: float
) -> HeldOutResults:
    """Return the model's test metrics, its ablation metrics, and the mean logits of each true class.

    The ablations evaluate each subset of the signals, and the linear and encoder heads separately. The test
    is skipped if the study has no test set or the job locks it. A run with `privacy.epsilon` computes only
    the test metrics, and omits them if a site drops out, since it has no budget for a restart.
    """
    study, test_metrics = fitted.study, None
    if study.split.test and federation.run.job.test:
        try:
            test_metrics = compute_test_metrics(federation, fitted, weights, temperature)
        except ClientDropoutError as error:
            if not study.has_epsilon:
                raise
            federation.run.add_note(
                "The model has no test, and no privacy budget for a restart. "
                f"{format_failures(error.failures)}"
            )
            return HeldOutResults(None)
    if study.has_epsilon:  # the privacy budget covers no further stage
        return HeldOutResults(test_metrics)
    total = federation.aggregate_cached(stages.ABLATION, fitted, array=weights, temperature=temperature)
    return build_ablation_results(fitted, total, test_metrics)


def build_ablation_results(
    fitted: FittedStudy, total: Total, test_metrics: HeldOutMetrics | None, fold_count: int | None = None
) -> HeldOutResults:
    """Return the ablations and class logits in the `total` of `ABLATION`, with the model's `test_metrics`.

    `fold_count` is the number of folds if the total is that of a cross-validation.
    """
    study, task = fitted.study, get_task(fitted.study)
    if test_metrics and test_metrics.pooled and not test_metrics.site_only:
        site_only_total = {
            name: total[stages.SITE_ONLY_PREFIX + name] for name in task.statistics.get_shapes(study, "test")
        }
        site_only_metrics = task.statistics.from_total(site_only_total, study).compute_site_only_metrics(
            study
        )
        test_metrics = test_metrics.model_copy(update={"site_only": site_only_metrics})
    rows = {name: total[name] for name in task.released_statistics.get_shapes(study, "ablation")}
    ablations, class_logits = [], {}
    for index, ((signals, head), statistics) in enumerate(
        zip(
            stages.list_ablations(fitted),
            task.released_statistics.from_rows(rows, study, total.noise_stds),
            strict=True,
        )
    ):
        class_counts = statistics.class_counts.round()
        if class_counts.sum() < _MIN_SCORED_SUBJECTS or np.count_nonzero(class_counts) < 2:
            continue
        metrics = statistics.compute_metrics(study)
        metrics = widen_intervals(metrics, fold_count) if fold_count else metrics
        if test_metrics and (signals, head, metrics.subjects) == (
            fitted.signals,
            "both",
            test_metrics.subjects,
        ):
            metrics = test_metrics  # the same model and subjects, which would otherwise differ by the noise
        ablations.append(SubmoduleMetrics(**dict(metrics) | {"site_only": None}, signals=signals, path=head))
        if head == "both" and class_counts.min() >= _MIN_SCORED_SUBJECTS:
            mean_logits = total["class_logits"][index] / class_counts[:, None]
            class_logits[format_array_name("class_logits", signals)] = mean_logits.astype(np.float32)
    return HeldOutResults(test_metrics, tuple(ablations), class_logits)


def aggregate_log_odds_moments(
    federation: Federation, fitted: FittedStudy, weights: Floats, temperature: float
) -> LogOddsMoments | None:
    """Return the count, sum and sum of squares of the held-out subjects' log odds, by true class.

    Returns None if the task has no positive class or the study sets `privacy.epsilon`.
    """
    if not get_task(fitted.study).positive_class or fitted.study.has_epsilon:
        return None
    return build_log_odds_moments(
        federation.aggregate_cached(LOG_ODDS_MOMENTS, fitted, array=weights, temperature=temperature)
    )


def build_log_odds_moments(total: Total) -> LogOddsMoments:
    """Return the moments of the log odds by true class, from the `total` of `LOG_ODDS_MOMENTS`."""
    counts, sums = total["counts"], total["sums"] * (total["counts"] > 0)
    # Noise must not make a variance negative, or smaller than it could measure.
    squares = np.maximum(total["squares"], sums**2 / np.maximum(counts, 1) + total.noise_stds["squares"])
    return LogOddsMoments.from_array(np.c_[counts, sums, squares * (counts > 0)])


def add_report_results(
    federation: Federation, fitted: FittedStudy, weights: Floats, temperature: float, results: HeldOutResults
) -> HeldOutResults:
    """Return `results` with feature attributions, log-odds moments, the cohort and the full test evaluation.

    Returns `results` unchanged if the job has no reports, or if the study sets `privacy.epsilon`, which has
    no share for these stages.
    """
    if fitted.study.has_epsilon or not federation.run.job.reports:
        return results
    results = replace(
        results,
        explanation=aggregate_explanation(federation, fitted, weights, temperature),
        log_odds_moments=aggregate_log_odds_moments(federation, fitted, weights, temperature),
    )
    cohort, _ = model_evaluation.aggregate_cohort_description(federation, fitted.signals)
    model_evaluation.add_confound_notes(federation, cohort)
    if not (results.test_metrics and results.test_metrics.subjects):
        return replace(results, cohort=cohort)
    model_request = model_evaluation.build_evaluation_request(federation, fitted, weights, temperature)
    evaluation = model_evaluation.evaluate_models(
        federation,
        fitted,
        [model_request],
        [fitted.study.model.encoder],
        cohort,
        follows_test=True,
        run=federation.run.id,
    )
    test_metrics = results.test_metrics.model_copy(
        update={"abstention_rate": evaluation.results[0].abstention_rate}
    )
    return replace(results, test_metrics=test_metrics, cohort=cohort, evaluation=evaluation)


def fit_ood_detector(federation: Federation, fitted: FittedStudy) -> FittedStudy:
    """Return `fitted` with the out-of-distribution limits of each signal, unless it sets
    `privacy.epsilon`.
    """
    if fitted.study.has_epsilon:
        return fitted
    return apply_ood_limits(fitted, federation.aggregate_cached(stages.DISTANCES, fitted), is_held_out=False)


def apply_ood_limits(fitted: FittedStudy, total: Total, *, is_held_out: bool) -> FittedStudy:
    """Return `fitted` with the limits that follow from the `total` of `DISTANCES` over its training subjects.

    With `is_held_out`, each of them was measured by a model that had not seen them.
    """
    limits = {}
    for signal, subject_count in zip(fitted.signals, fitted.signal_counts, strict=True):
        mean, mean_square = total[signal] / subject_count
        variance = np.maximum(mean_square - mean**2, 2 * total.noise_stds[signal] / subject_count)
        std = np.sqrt(variance * subject_count / max(subject_count - 1, 1))
        limits[f"{get_ood_input_name(fitted, signal)}.limit"] = compute_limits(
            mean + np.mean(LOG_DISTANCE_RANGE), std, math.inf if is_held_out else subject_count
        )
    return fitted.copy_with_arrays(limits)


def aggregate_explanation(
    federation: Federation, fitted: FittedStudy, weights: Floats, temperature: float
) -> Explanation:
    """Return the model's feature attribution, over its training and validation subjects."""
    total = federation.aggregate_cached(EXPLAIN, fitted, array=weights, temperature=temperature)
    attribution_sums = {
        name: reconstruct_attribution_sums(
            total[f"{name} gradients"],
            total[f"{name} contrasts"],
            total[f"{name} variances"],
            total.noise_stds[f"{name} contrasts"],
        )
        if fitted.study.has_noise
        else total[name]
        for name in fitted.input_names
    }
    return build_cohort_explanation(
        fitted, attribution_sums, dict(zip(fitted.input_names, total["people"].tolist(), strict=True))
    )
