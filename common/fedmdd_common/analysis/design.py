"""The variables of each marker's regression, and the sums of their products that sites send.

Products that are centred within each site add up to those of a regression with an intercept for each site.
Every variable is scaled to a standard deviation of about 1 and, with noise, clamped to a public range.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedmdd_common.analysis.markers import stack_markers
from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.covariates import BINARY_RANGE
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.description.sums import get_covariate_ranges, stack_covariates
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError
from fedmdd_common.privacy.calibration import MIN_FEATURE_SUBJECTS, Calibration
from fedmdd_common.privacy.standardisation import Step
from fedmdd_common.tasks.task import get_labels

# They estimate each marker's mean and scale. A marker's clamp depends on both, so they have little noise.
MARKER_STEPS = (*(Step("magnitude", 2, 0.5),) * 8, *(Step("mean", 1.2, 0.3), Step("scale", 1, 0.4)) * 8)
_MAX_Z_SCORE, _MAX_REGRESSOR_Z_SCORE = 2.75, 2.5
MAX_SITE_CHI_SQUARE = 8.0

# The noise of each kind of product, as a fraction of its sampling error.
_EFFECT_RATIO, _PREDICTOR_RATIO, _VARIANCE_RATIO, _NUISANCE_RATIO = 0.25, 0.3, 0.5, 0.8
# Beyond this the noise grows instead, so that all stages together fit the default policy's max_run_epsilon.
_MAX_COST = 3200.0


@dataclass(frozen=True)
class Design:
    """The columns of the regression: the predictor, each covariate, any interaction, and then the marker."""

    study: Study

    def validate(self) -> None:
        """Raise FedmddError if the study's `[analysis]` names a column that it cannot use."""
        ranges, analysis = get_covariate_ranges(self.study), self.study.analysis
        if unknown_names := [
            name for name in self.covariates if name not in ranges or name == self.study.target
        ]:
            raise FedmddError(
                f"[analysis] names {unknown_names[0]}, which is the target or is not a covariate. "
                "List it with its range under covariates, in the analysis plan or for local data in the "
                "study."
            )
        if analysis.interaction and ranges[analysis.interaction] != BINARY_RANGE:
            raise FedmddError(
                f"analysis.interaction is {analysis.interaction}; expected sex, or a covariate with the "
                "range [0, 1]."
            )

    @property
    def covariates(self) -> list[str]:
        """What the effects are adjusted for. An outcome adds its baseline score."""
        outcome = self.study.outcome
        return list(
            dict.fromkeys([*self.study.analysis.list_adjustments(), *([outcome.scale] if outcome else [])])
        )

    @property
    def has_binary_predictor(self) -> bool:
        """Whether the predictor is the study's last class against the others, rather than a score."""
        return self.study.target == "label" or len(self.study.target_scale.bands) == 2

    @property
    def is_binary(self) -> Array:
        """Whether the predictor and each covariate (n_regressors,) is yes or no."""
        ranges = get_covariate_ranges(self.study)
        return np.array(
            [self.has_binary_predictor, *(ranges[name] == BINARY_RANGE for name in self.covariates)]
        )

    @property
    def widths(self) -> Floats:
        """The width (n_columns,) of each scaled column's range."""
        widths = np.where(self.is_binary, 2, 2 * _MAX_REGRESSOR_Z_SCORE)
        return np.array([*widths, *widths[: bool(self.study.analysis.interaction)], 2 * _MAX_Z_SCORE])

    def stack_variables(self, subjects: Sequence[PreparedSubject], signals: Sequence[str]) -> Floats:
        """Return the unscaled regressors and markers (n_subjects, n_variables), with NaN if missing."""
        study = self.study
        covariates = dict(zip(get_covariate_ranges(study), stack_covariates(subjects, study), strict=True))
        predictor = (
            get_labels(subjects) == len(study.classes) - 1
            if self.has_binary_predictor
            else np.array([prepared.subject.get_target(study.target) for prepared in subjects], float)
        )
        return np.column_stack(
            [
                predictor,
                *(covariates[name] for name in self.covariates),
                stack_markers(subjects, study, signals)[:, 0],
            ]
        )

    def scale_variables(self, variables: Floats, means: Floats, factors: Floats) -> tuple[Floats, Floats]:
        """Return the regressors (n_subjects, n_columns - 1) and the markers, from `stack_variables`.

        Each variable less its entry in `means` is multiplied by that in `factors`. A factor of 0 omits it.
        """
        scaled = np.where(factors != 0, (variables - means) * factors, 0)
        regressors, markers = np.split(scaled, [len(self.is_binary)], axis=1)
        if self.study.has_noise:
            bounds = self.widths[: len(self.is_binary)] / 2
            regressors, markers = (
                np.clip(regressors, -bounds, bounds),
                np.clip(markers, -_MAX_Z_SCORE, _MAX_Z_SCORE),
            )
        if moderator := self.study.analysis.interaction:
            regressors = np.c_[
                regressors, regressors[:, 0] * regressors[:, 1 + self.covariates.index(moderator)]
            ]
        return regressors, markers

    def compute_noise_stds(self, marker_count: int, subject_count: float) -> Floats:
        """Return the default noise (n_columns, n_columns) of one marker's products.

        Products of two regressors are averaged over the markers, except the predictor's with itself.
        """
        column_count = len(self.widths)
        ratios = np.full((column_count, column_count), _PREDICTOR_RATIO * math.sqrt(marker_count))
        ratios[-1] = ratios[:, -1] = _NUISANCE_RATIO
        ratios[-1, -1] = _VARIANCE_RATIO
        for index in (0, -2) if self.study.analysis.interaction else (0,):
            ratios[index, index], ratios[index, -1], ratios[-1, index] = (
                _PREDICTOR_RATIO,
                _EFFECT_RATIO,
                _EFFECT_RATIO,
            )
        return np.asarray(ratios * math.sqrt(max(subject_count, MIN_FEATURE_SUBJECTS)))

    def calibrate_products(self, marker_count: int, subject_count: float) -> Calibration:
        """Return the calibration of the upper triangles of all markers' products, over `compute_noise_stds`.

        Adding a subject changes a centred product by less than the product of the two columns' widths.
        """
        bounds = np.outer(self.widths, self.widths) / self.compute_noise_stds(marker_count, subject_count)
        cost = marker_count * float(np.square(np.triu(bounds)).sum())
        return Calibration(math.sqrt(cost), min(cost, _MAX_COST), needs_clipping=False)


def centre_within_site(regressors: Floats, markers: Floats) -> tuple[Floats, Array]:
    """Return one site's centred columns (n_markers, n_subjects, n_columns), and each marker's subject count.

    `regressors` is (n_subjects, n_columns - 1) and `markers` (n_subjects, n_markers). For each marker, a
    subject who lacks it or a regressor has a row of zeros.
    """
    columns = np.concatenate(
        [np.broadcast_to(regressors, (markers.shape[1], *regressors.shape)), markers.T[..., None]], axis=2
    )
    is_complete = np.isfinite(columns).all(axis=2, keepdims=True)
    columns, counts = np.where(is_complete, columns, 0), is_complete.sum(axis=1, keepdims=True)
    return (
        columns - columns.sum(axis=1, keepdims=True) / np.maximum(counts, 1)
    ) * is_complete, counts.ravel()
