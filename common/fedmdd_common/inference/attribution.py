"""Feature attribution from a model's input gradients.

An input gradient is the derivative of an output with respect to a feature's window mean. Multiplied by a
subject's window mean, it is the feature's contribution to that subject's output. Multiplied by the
within-site difference between the classes, it is the feature's contribution to the class difference in the
output. Both are exact for the linear heads.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import get_signal_name
from fedmdd_common.models.explanation import Explanation, FeatureAttribution
from fedmdd_common.signals import SIGNALS
from fedmdd_common.statistics.site_stratified import compute_rank_scores
from fedmdd_common.tasks import get_task

# The family-wise error rate: the probability of any finding if no feature is related to the classes.
_SIGNIFICANCE_LEVEL = 0.01
_MAX_ATTRIBUTION_COUNT = 20
_GroupKey = tuple[str, str, str | None]  # (signal, feature family, electrode or None)


def get_attribution_shape(fitted: FittedStudy, input_name: str) -> tuple[int, ...]:
    """Return the shape (4, n_outputs, n_features) of `compute_attribution_sums` for `input_name`."""
    return 4, get_task(fitted.study).output_count, fitted.get_selected_feature_count(input_name)


def compute_attribution_sums(
    gradients: Floats, window_means: Floats, targets: Floats, sites: Array
) -> Floats:
    """Return the summable statistics (4, n_outputs, n_features) of a cohort's feature attribution.

    The rows are the summed `gradients` (n_subjects, n_outputs, n_features), the within-site cross-products of
    `targets` (n_subjects, n_outputs) and `window_means` (n_subjects, n_features), the same for the means'
    ranks, and the variance of those under the null hypothesis. `sites` (n_subjects,) has each subject's site.
    The test uses ranks, because a skewed feature's outliers would otherwise often pass it for a rare class.
    """
    sums = np.zeros((4, *gradients.shape[1:]))
    sums[0] = gradients.sum(axis=0)
    for site in np.unique(sites):
        site_means, centred_targets = (
            window_means[sites == site],
            targets[sites == site] - targets[sites == site].mean(axis=0),
        )
        scores, score_variances = zip(*map(compute_rank_scores, site_means.T), strict=True)
        sums[1] += centred_targets.T @ site_means
        sums[2] += centred_targets.T @ np.transpose(scores)
        square_sums = np.square(centred_targets).sum(axis=0)
        sums[3] += np.outer(square_sums, score_variances) * len(site_means) / max(len(site_means) - 1, 1)
    return sums


def iterate_bounded_contrasts(window_means: Floats, contrasts: Floats) -> Iterator[Floats]:
    """Yield each subject's term (n_rows, n_features) of the within-site cross-products, for a sum with noise.

    `contrasts` (n_subjects, n_rows) is from `compute_site_contrasts`. Each of the standardised `window_means`
    (n_subjects, n_features) is squashed to between -1 and 1, so its variance is known to be at most 1.
    """
    return map(np.outer, contrasts, np.clip(3 * window_means, -1, 1))


def reconstruct_attribution_sums(
    gradients: Floats, contrasts: Floats, variances: Floats, noise_std: float
) -> Floats:
    """Return the array of `compute_attribution_sums`, from the totals that sites release with noise.

    `contrasts` is the total of `iterate_bounded_contrasts`, with `noise_std`, and `variances` (n_rows,) its
    variance factors. With two outputs both have one row, which the first output mirrors.
    """
    contrasts = np.concatenate([-contrasts, contrasts]) if len(gradients) == 2 else contrasts
    return np.stack(np.broadcast_arrays(gradients, contrasts, contrasts, variances[:, None] + noise_std**2))


def build_cohort_explanation(
    fitted: FittedStudy, total: Mapping[str, Floats], subject_counts: Mapping[str, float]
) -> Explanation:
    """Return each feature group's fraction of the class difference in the model's output.

    For each model input, `total` has the sum of `compute_attribution_sums` over sites, and `subject_counts`
    the number of subjects. The explanation is empty unless a feature differs significantly by the
    site-stratified rank test with Bonferroni correction. That test does not use the weights, so a model
    that memorises subjects cannot pass it.
    """
    study, output_count = fitted.study, get_task(fitted.study).output_count
    feature_count = sum(fitted.get_feature_count(input_name) for input_name in fitted.input_names)
    test_count = feature_count * (output_count if output_count > 2 else 1)
    critical_z = NormalDist().inv_cdf(1 - _SIGNIFICANCE_LEVEL / 2 / test_count)
    values_by_input, strongest_evidence = {}, dict[_GroupKey, tuple[float, str]]()
    for input_name in fitted.input_names:
        gradients, cross_products, test_statistics, variances = total[input_name]
        values = (gradients * cross_products).sum(axis=0) / max(subject_counts[input_name], 1)
        values_by_input[input_name] = values
        z_scores = test_statistics / np.sqrt(np.maximum(variances, 1e-3))
        names = _get_selected_feature_names(fitted, input_name)
        for index in np.flatnonzero((np.abs(z_scores).max(axis=0) > critical_z) & (values > 0)):
            output_index = (
                len(z_scores) - 1 if len(z_scores) < 3 else int(np.abs(z_scores[:, index]).argmax())
            )
            z_score = z_scores[output_index, index]
            output_description = get_task(study).describe_output(output_index)
            evidence = f"{names[index]} is {'higher' if z_score > 0 else 'lower'} {output_description}"
            for key in _get_group_keys(input_name, names[index]):
                strongest_evidence[key] = max(strongest_evidence.get(key, (0, "")), (abs(z_score), evidence))
    class_difference = sum(values.sum() for values in values_by_input.values())
    if not strongest_evidence or class_difference <= 0:
        return Explanation(findings=[], signals={}, families=[], maps={})
    group_values = _sum_by_group(
        fitted, {input_name: values / class_difference for input_name, values in values_by_input.items()}
    )
    findings = [
        _create_attribution(key, value, strongest_evidence[key][1])
        for key, value in group_values.items()
        if key in strongest_evidence and value > 0
    ]
    return _build_explanation(group_values, findings)


def build_subject_explanation(
    fitted: FittedStudy, contributions: Mapping[str, Floats], *, score: float, towards: str
) -> Explanation:
    """Return the attribution of one subject's output `score` to feature groups.

    `contributions` has each feature's contribution (n_features,) to `score`, for each model input that the
    subject has. `towards` describes what a higher `score` means, with its unit.
    """
    group_values = _sum_by_group(fitted, contributions)
    explanation = _build_explanation(
        group_values, [_create_attribution(key, value) for key, value in group_values.items()]
    )
    return explanation.model_copy(
        update={"towards": towards, "score": score, "rest": score - sum(group_values.values())}
    )


def _get_selected_feature_names(fitted: FittedStudy, input_name: str) -> list[str]:
    names = fitted.study.get_feature_names(input_name)
    return [names[index] for index in fitted.arrays.get(f"{input_name}.selected", range(len(names)))]


def _get_group_keys(input_name: str, feature_name: str) -> list[_GroupKey]:
    signal = get_signal_name(input_name)
    return [(signal, *group) for group in SIGNALS[signal].get_feature_groups(feature_name)]


def _sum_by_group(fitted: FittedStudy, values: Mapping[str, Floats]) -> dict[_GroupKey, float]:
    """Return per-feature `values` summed by (signal, feature family, electrode or None).

    `values` has an array (n_features,) for each model input. A feature of two electrodes gives half to each.
    """
    group_values = defaultdict[_GroupKey, float](float)
    for input_name, feature_values in values.items():
        for name, value in zip(
            _get_selected_feature_names(fitted, input_name), feature_values.tolist(), strict=True
        ):
            for key in (keys := _get_group_keys(input_name, name)):
                group_values[key] += value / len(keys)
    return group_values


def _create_attribution(key: _GroupKey, value: float, evidence: str | None = None) -> FeatureAttribution:
    return FeatureAttribution(
        signal=key[0], family=key[1], place=key[2], value=round(value, 4), evidence=evidence
    )


def _select_largest_attributions(attributions: Sequence[FeatureAttribution]) -> list[FeatureAttribution]:
    return sorted(attributions, key=lambda attribution: -abs(attribution.value))[:_MAX_ATTRIBUTION_COUNT]


def _build_explanation(
    group_values: Mapping[_GroupKey, float], findings: Sequence[FeatureAttribution]
) -> Explanation:
    """Return an `Explanation` with the `findings` of largest magnitude, and attribution totals.

    `group_values` has the attribution of each (signal, feature family, electrode or None). It gives the
    totals by signal and by family, and each family's values by electrode.
    """
    signals, families = defaultdict[str, float](float), defaultdict[_GroupKey, float](float)
    maps = defaultdict[str, dict[str, float]](dict)
    for (signal, family, electrode), value in group_values.items():
        signals[signal] += value
        families[signal, family, None] += value
        if electrode:
            maps[family][electrode] = round(value, 4)
    return Explanation(
        findings=_select_largest_attributions(findings),
        signals=signals,
        families=_select_largest_attributions(
            [_create_attribution(key, value) for key, value in families.items()]
        ),
        maps=maps,
    )
