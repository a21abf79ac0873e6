"""The fitness function of feature selection: the leave-one-subject-out error of each feature subset.

The error is smooth, and a whole population costs a few matrix products. A site with one class compares it
with the federation's mean, so at such a site, site effects count as differences between the classes.
"""

import numpy as np

from fedmdd_common.arrays import Array, Floats

_EPSILON = 1e-12


class Fitness:
    """The leave-one-subject-out error of a nearest-centroid classifier, for many subsets at once.

    `rows` is (n_rows, n_features), standardised over all sites. `labels` and `groups`, the subject of each
    row, are (n_rows,). `subject_count` is the number of subjects whose class has at least one other subject.
    """

    def __init__(self, rows: Floats, labels: Array, groups: Array) -> None:
        subject_ids, first_rows = np.unique(groups, return_index=True)
        # The classifier is linear, so the mean of a subject's scores is the score of their mean row.
        means = np.array([rows[groups == group].mean(axis=0) for group in subject_ids], np.float32)
        means = means.reshape(-1, rows.shape[1])
        _, classes, class_counts = np.unique(labels[first_rows], return_inverse=True, return_counts=True)
        centroids = (np.eye(len(class_counts))[classes] / class_counts).T.astype(np.float32) @ means
        self._variance = ((means - centroids[classes]) ** 2).sum(axis=0) / max(
            len(means) - len(class_counts), 1
        )
        self._class_counts = class_counts.astype(float)
        if len(class_counts) == 1:
            # With no other class, the second centroid is the mean over all sites, which is the origin.
            centroids, self._class_counts = (
                np.vstack([centroids, 0 * centroids]),
                np.append(self._class_counts, np.inf),
            )
        # Leaving out the only subject of a class would leave the class without a centroid.
        is_evaluated = class_counts[classes] > 1
        self._means, self._classes, self._centroids = means[is_evaluated], classes[is_evaluated], centroids
        self._squared_means = self._means**2
        self.subject_count = int(is_evaluated.sum())

    def sum_errors(self, masks: Array) -> Floats:
        """Return each feature subset's leave-one-out error, summed over subjects, as (n_subsets,).

        `masks` is bool (n_subsets, n_features). A subject's error is 1 minus the probability of their true
        class. The sums are 0 if `subject_count` is 0.
        """
        if not self.subject_count:
            return np.zeros(len(masks))
        logits = -self._compute_distances(masks.astype(np.float32))
        # With a dozen subjects, the 0-1 loss would leave most subsets tied, so the error is a softmax's.
        # Its logits are divided by their std, or else more features would always raise the confidence.
        logits -= logits.mean(axis=2, keepdims=True)
        exponentials = np.exp(logits / (logits.std(axis=(1, 2), keepdims=True) + _EPSILON))
        true_probabilities = exponentials[:, np.arange(self.subject_count), self._classes] / exponentials.sum(
            axis=2
        )
        sums: Floats = (1 - true_probabilities).sum(axis=1)
        return sums

    def _compute_distances(self, masks: Floats) -> Floats:
        """Return each subject's squared distance to each leave-one-out class centroid, for each subset.

        `masks` (n_subsets, n_features) is 1 for the features that a subset uses. The result is (n_subsets,
        n_subjects, n_classes). It is corrected for the centroids' sampling variance, so it may be negative.
        """
        centroids = masks[:, None] * self._centroids
        products = centroids.reshape(-1, masks.shape[1]) @ self._means.T
        distances = (
            (masks @ self._squared_means.T)[:, :, None].astype(float)
            - 2 * products.reshape(len(masks), -1, self.subject_count).transpose(0, 2, 1)
            + (masks @ (self._centroids**2).T)[:, None]
        )
        one_hot = np.eye(len(self._class_counts))[self._classes]
        remaining_counts = self._class_counts - one_hot
        # Leaving a subject out moves their centroid directly away from them. A centroid's sampling variance
        # biases every distance upwards, more so for a small class, and is subtracted.
        unbiased_distances: Floats = (
            distances * (1 + one_hot / remaining_counts) ** 2
            - (masks @ self._variance)[:, None, None] / remaining_counts
        )
        return unbiased_distances
