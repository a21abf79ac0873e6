"""The AUC of a histogram of scores, corrected for its bins and for privacy noise.

The AUC is bilinear in the two classes' histograms, whose noise is independent. So it is unbiased if it is
computed from the cells as they were summed, whereas clamping negative cells at 0 would pull it towards 0.5.
"""

import numpy as np

from fedmdd_common.arrays import Floats

# Two scores in one bin are ordered correctly more often than by chance, but less often than two scores in
# different bins. For normal scores, the rate is up to this fraction of the way from the first to the second.
_MAX_TIE_CREDIT = 0.8
_MIN_UNTIED_FRACTION = 0.1


def sample_histogram_auc(
    cells: Floats, bootstrap_samples: Floats, *, cell_std: float, count_std: float, tie_fraction: float
) -> Floats:
    """Return the AUC of `cells` (negative or positive, bin), then samples with every source of its error.

    Each row of `cells` adds up to its class's count, which has noise of `count_std`. Each cell has noise of
    `cell_std`, and may be negative. `bootstrap_samples` (1 + n_samples,) of the AUC give the sampling error,
    and `tie_fraction` is the fraction of pairs that share a bin.
    """
    rng, sample_count, bin_count = np.random.default_rng(3), len(bootstrap_samples), cells.shape[1]
    cell_noise = rng.normal(0, cell_std, (sample_count, 2, bin_count))
    cell_noise += rng.normal(0, count_std / bin_count, (sample_count, 2, 1)) - cell_noise.mean(
        2, keepdims=True
    )
    tie_credits = rng.uniform(0, _MAX_TIE_CREDIT, sample_count)
    cell_noise[0], tie_credits[0] = 0, _MAX_TIE_CREDIT / 2
    samples = cells + cell_noise
    fractions = samples / np.maximum(samples.sum(axis=2, keepdims=True), 1)
    orders = np.sign(np.subtract.outer(np.arange(bin_count), np.arange(bin_count)))
    excess = np.vecdot(fractions[:, 1] @ orders.astype(float), fractions[:, 0]) / 2
    excess += bootstrap_samples - bootstrap_samples[0]
    excess *= 1 + tie_credits * tie_fraction / max(1 - tie_fraction, _MIN_UNTIED_FRACTION)
    # Noise can take the estimate beyond 1, and its interval must not shrink to that point.
    excess[1:] += np.clip(excess[0], -0.5, 0.5) - excess[0]
    return np.asarray(np.clip(0.5 + excess, 0, 1))


def compute_tie_fraction(histogram: Floats) -> float:
    """Return the fraction of negative-positive pairs that share a bin of `histogram` (2, n_bins)."""
    return float(histogram.prod(axis=0).sum() / histogram.sum(axis=1).prod())
