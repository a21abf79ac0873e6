"""Site-stratified balanced accuracy and AUC, which compare a patient only with controls of the same site.

For each class, each site compares its n1 subjects of that class (positives) with its n0 others (negatives),
and has the Mantel-Haenszel weight n1 n0 / (n1 + n0). A site-only baseline predicts the same for all of a
site's subjects, and so scores at chance. A site with a single class contributes no comparison.
"""

from dataclasses import dataclass

import numpy as np

from fedmdd_common.arrays import Array, Floats

MAX_CONTRAST = 0.5
_SAMPLE_COUNT = 2000
# The pseudo-counts of balanced accuracy and AUC. Positives and negatives both vary an AUC, so each gets half.
_PSEUDO_COUNTS = np.array([1, 0.5])


@dataclass(frozen=True)
class StratifiedComparisons:
    """Each subject's weight and values in the one-vs-rest comparisons of `get_compared_classes`.

    In array shapes, `side` is 0 for the negatives and 1 for the positives, and `metric` is 0 for balanced
    accuracy and 1 for the AUC.
    """

    weights: Floats  # (class, side, subject)
    # (class, metric, subject): whether the class was predicted, and the subject's placement value, which is
    # the fraction of the site's other side that they are ranked correctly against (DeLong et al., 1988).
    values: Floats

    @classmethod
    def from_probabilities(
        cls, labels: Array, probabilities: Floats, sites: Array
    ) -> "StratifiedComparisons":
        """Return each subject's weight and values for site-stratified balanced accuracy and AUC.

        For each class, a site's subjects of that class are compared with its other subjects. `probabilities`
        is (n_subjects, n_classes), and the true `labels` and the `sites` are (n_subjects,).
        """
        class_indices = get_compared_classes(probabilities.shape[1])
        weights, values = np.zeros((2, len(class_indices), 2, len(labels)))
        values[:, 0] = probabilities.argmax(axis=1) == np.array(class_indices)[:, None]
        for site in np.unique(sites):
            indices = np.flatnonzero(sites == site)
            balanced_weights = 1 / np.bincount(labels[indices])[labels[indices]]
            for row, label in enumerate(class_indices):
                is_positive = labels[indices] == label
                if is_positive.all() or not is_positive.any():
                    continue
                side_weights = [
                    balanced_weights * side / balanced_weights[side].sum()
                    for side in (~is_positive, is_positive)
                ]
                weights[row][:, indices] = np.multiply(
                    side_weights, is_positive.sum() * (~is_positive).mean()
                )
                negatives_below, positives_below = (
                    _sum_weights_below(probabilities[indices, label], fractions) for fractions in side_weights
                )
                values[row, 1, indices] = np.where(is_positive, negatives_below, 1 - positives_below)
        return cls(weights, values)

    def compute_moments(self) -> Floats:
        """Return the weighted sums over subjects of `values` to the powers 0, 1 and 2.

        The shape is (compared class, negatives or positives, balanced accuracy or AUC, power). A subject's
        values are whether the class was predicted, and their placement value, whose mean is the AUC.
        """
        powers = self.values[..., None] ** np.arange(3)
        return np.einsum("csp,cmpb->csmb", self.weights, powers)  # type: ignore[no-any-return]

    def sum_squared_weights(self) -> Floats:
        """Return the squared `weights` summed over subjects, as (class, negatives or positives)."""
        return np.square(self.weights).sum(axis=2)  # type: ignore[no-any-return]

    def count_subjects(self) -> int:
        """Return the number of compared subjects: those whose site has more than one class."""
        return int(self.weights.any(axis=(0, 1)).sum())

    def bootstrap_metrics(self, sample_weights: Floats, *, seed: int) -> dict[str, Floats]:
        """Return balanced accuracy and AUC under each row of `sample_weights` (1 + n_samples, n_subjects).

        The first row must be all ones, and gives the point estimate. `seed` is for the pseudo-counts.
        """
        totals = np.einsum("dp,csp->dcs", sample_weights, self.weights)[..., None]
        sums = np.einsum("dp,csp,cmp->dcsm", sample_weights, self.weights, self.values, optimize=True)
        return _compute_metrics(
            sums, totals, _compute_unit_weight(self.weights.sum(axis=2), self.sum_squared_weights()), seed
        )


def get_compared_classes(class_count: int) -> list[int]:
    """Return the indices of the classes that are compared with the rest. Of two, the last is sufficient."""
    return [1] if class_count == 2 else list(range(class_count))


def get_stratified_shapes(class_count: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the site-stratified fields of `ClassificationStatistics`, by name."""
    row_count = len(get_compared_classes(class_count))
    return {"within": (row_count, 2, 2, 3), "within_squares": (row_count, 2), "compared": ()}


def bootstrap_from_moments(
    moments: Floats, squared_weights: Floats, *, sample_count: int = _SAMPLE_COUNT
) -> dict[str, Floats]:
    """Return the point estimate and `sample_count` bootstrap samples of balanced accuracy and AUC.

    `moments` and `squared_weights` are the totals over sites of `compute_moments` and `sum_squared_weights`.
    Subjects are resampled as if their values were 0, the mean or 1, in the fractions that give the same
    variance.
    """
    weight = moments[..., 0]
    mean, mean_square = (np.clip(moments[..., power] / np.maximum(weight, 1e-12), 0, 1) for power in (1, 2))
    extreme_fraction = np.clip((mean_square - mean**2) / np.maximum(mean - mean**2, 1e-12), 0, 1)
    histograms = (
        np.stack([extreme_fraction * (1 - mean), 1 - extreme_fraction, extreme_fraction * mean], axis=-1)
        * weight[..., None]
    )
    unit_weight = _compute_unit_weight(histograms[:, :, 0].sum(axis=2), squared_weights)[:, :, None, None]
    if len(histograms) > 1:  # the classes are resampled independently, though they use the same subjects
        unit_weight = unit_weight / (1 - 1 / len(histograms))
    counts = np.divide(histograms, unit_weight, out=np.zeros_like(histograms), where=unit_weight > 0)
    samples = np.random.default_rng(0).gamma(counts, size=(1 + sample_count, *counts.shape))
    samples[0] = counts
    samples *= unit_weight
    return _compute_metrics(
        samples[..., 1] * mean + samples[..., 2], samples.sum(axis=4), unit_weight[..., 0, 0], seed=1
    )


def _compute_unit_weight(totals: Floats, squared_weights: Floats) -> Floats:
    """Return one subject's effective weight: `squared_weights` / `totals`, or 0 for a zero total.

    The arguments are the sums of the squared weights and of the weights. The ratio equals `totals` divided by
    Kish's effective sample size.
    """
    return np.divide(squared_weights, totals, out=np.zeros_like(totals), where=totals > 0)


def _compute_metrics(sums: Floats, totals: Floats, unit_weight: Floats, seed: int) -> dict[str, Floats]:
    """Return bootstrap samples (1 + n_samples,) of site-stratified balanced accuracy and AUC.

    The `sums` of weighted values and the `totals` of weights broadcast to (1 + n_samples, class, negatives or
    positives, metric). Random pseudo-counts from `seed` are added to all but the first element, the point
    estimate. They are scaled by one subject's weight, `unit_weight` (class, negatives or positives). Both
    metrics are NaN if no class has positives and negatives.
    """
    if not (is_compared := unit_weight.all(axis=1)).any():
        return {name: np.full(len(sums), np.nan) for name in ("balanced_accuracy", "auc")}
    pseudo_counts = (
        np.random.default_rng(seed).gamma(_PSEUDO_COUNTS / 2, size=(2, *sums.shape)) * unit_weight[..., None]
    )
    pseudo_counts[:, 0] = 0
    positive_rates, placements = np.moveaxis(
        (sums + pseudo_counts[0])[:, is_compared] / (totals + pseudo_counts.sum(axis=0))[:, is_compared], 3, 0
    )
    # Youden's index, rescaled to the range of balanced accuracy: from chance to 1.
    chance = 1 / max(is_compared.sum(), 2)
    accuracy = chance + (1 - chance) * (positive_rates[..., 1] - positive_rates[..., 0]).mean(axis=1)
    # The mean placement value of either side is the AUC, and the two sides' sampling errors add up.
    auc = (placements.sum(axis=2) - placements[0].mean(axis=1)).mean(axis=1)
    return {"balanced_accuracy": np.clip(accuracy, 0, 1), "auc": np.clip(auc, 0, 1)}


def _sum_weights_below(scores: Floats, weights: Floats) -> Floats:
    """Return, for each of `scores`, the sum of the `weights` of all lower scores. A tie counts half."""
    order = np.argsort(scores)
    cumulative_weights = np.append(0, weights[order].cumsum())
    below, below_or_tied = (
        cumulative_weights[np.searchsorted(scores[order], scores, side)] for side in ("left", "right")
    )
    return (below + below_or_tied) / 2  # type: ignore[no-any-return]


def has_class_contrast(labels: Array, sites: Array) -> Array:
    """Return whether each subject's site has more than one class, as a mask (n_subjects,).

    At any other site, the class is confounded with the site's equipment.
    """
    return np.isin(sites, [site for site in np.unique(sites) if len(np.unique(labels[sites == site])) > 1])


def compute_site_contrasts(targets: Floats, sites: Array) -> tuple[Floats, Floats]:
    """Return the weights (n_subjects, n_outputs) of a within-site association test, and its variance factors.

    The weights are `targets` centred within each of `sites`, and scaled there to at most `MAX_CONTRAST`.
    Under the null hypothesis, the weighted sum of a variable has a variance of at most its own times the
    factor (n_outputs,).
    """
    contrasts, variance_factors = np.zeros(targets.shape), np.zeros(targets.shape[1])
    for site in np.unique(sites):
        centred = targets[sites == site] - targets[sites == site].mean(axis=0)
        contrasts[sites == site] = scaled = (
            centred * MAX_CONTRAST / np.maximum(np.abs(centred).max(axis=0), MAX_CONTRAST)
        )
        variance_factors += np.square(scaled).sum(axis=0) * len(scaled) / max(len(scaled) - 1, 1)
    return contrasts, variance_factors


def compute_rank_scores(values: Array) -> tuple[Floats, float]:
    """Return the midranks of `values` (n_subjects,), scaled to ±1, and a bound on their variance.

    The bound is the variance without ties. A weighted sum of the scores has no heavier tails than a normal
    one with that variance, however skewed `values` are.
    """
    sorted_values = np.sort(values)
    rank_sums = np.searchsorted(sorted_values, values, "left") + np.searchsorted(
        sorted_values, values, "right"
    )
    return rank_sums / len(values) - 1, (1 - 1 / len(values) ** 2) / 3


def compute_logit_adjustments(labels: Array, sites: Array, class_count: int) -> Floats:
    """Return the log fraction of each class at each subject's site, as (n_subjects, n_classes).

    Adding these to the model's logits in the loss (Menon et al., 2021) removes any gain from recognising the
    site. Class weights do not: a model memorises the minority class and stays biased towards the majority.
    """
    site_indices = np.unique(sites, return_inverse=True)[1]
    counts = np.zeros((len(labels), class_count))
    np.add.at(counts, (site_indices, labels), 1)
    logits: Floats = np.log(counts[site_indices] / counts[site_indices].sum(axis=1, keepdims=True) + 1e-12)
    return logits


def compute_site_only_logits(site_counts: Floats, total_counts: Floats) -> Floats:
    """Return the site-only baseline's logits: the log ratio of class counts at a site to those at all sites.

    `site_counts` is (..., n_classes) and `total_counts` (n_classes,). Callers count the training subjects for
    a run's own test set, and otherwise the evaluated subjects. A federation rounds the log odds to integers.
    """
    return np.log((site_counts + 0.5) / (total_counts + 0.5))
