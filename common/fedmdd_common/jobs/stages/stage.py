"""The definition of a stage, which the server and the sites share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from fedmdd_common.arrays import Array
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.study import Study
from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.jobs.stages.vector import FieldValues, VectorField, VectorLayout
from fedmdd_common.privacy.mechanism import GaussianMechanism, compute_study_cost
from fedmdd_common.protocol.messages import Request
from fedmdd_common.protocol.roster import RunConfig


def is_non_negative(values: FieldValues) -> bool:
    """Return whether every element of every field in `values` is at least 0."""
    return all((array >= 0).all() for array in values.values())


def accept_any_values(values: object) -> bool:
    """Return True. It is the predicate of a stage whose values are signed, or are checked by their fields."""
    return True


# With `privacy.epsilon`, the folds of a cross-validation share this fraction of the budget. A fold has no
# test, so its stages' fractions add up to the divisor.
_FOLD_BUDGET_FRACTION = 0.8 / 0.85


@dataclass(frozen=True)
class Stage:
    """One type of aggregation: its vector's fields, their validation, its privacy budget and its schedule."""

    name: str
    phase: str  # the run phase that the coordinator is shown, such as "training"
    get_fields: Callable[[Request], Mapping[str, VectorField]]
    is_valid: Callable[[FieldValues], object] = is_non_negative  # validates a noise-free site vector or total
    # The fraction of `privacy.epsilon`'s cost that all sums of the stage share, in a run of the given job.
    get_budget_fraction: Callable[[JobSettings], float] = lambda job: 0
    dtype: DTypeLike = np.float64
    # A site responds once for each combination of these rounds and model inputs.
    get_rounds: Callable[[Study], range] = lambda study: range(1)
    get_input_names: Callable[[FittedStudy], Sequence[str | None]] = lambda fitted: (None,)
    get_array_shape: Callable[[Request], tuple[int, ...]] | None = None  # for `Request.array`, except weights

    is_valid_array: Callable[[Array], object] = accept_any_values  # beyond its shape, and being finite
    is_slow: bool = False  # may process recordings, so its timeout is `federation.preparation_seconds`
    needs_count: bool = True  # if so, a site's policy can reject a federation with too few subjects
    needs_features: bool = True  # if not, a site responds from its subject table and file headers alone
    needs_model: bool = False  # if so, a site's policy can reject a model with too many weights
    takes_weights: bool = False  # whether `Request.array` holds the flat weights
    is_per_round: bool = False  # whether `Request.round` is a training round
    updates_model: bool = False  # if so, a subset of the roster may respond instead of all sites

    def get_vector_layout(self, request: Request) -> VectorLayout:
        """Return the layout of the flat vector that each site sends in response to `request`.

        It has the stage's validation, unless noise is added, since a noised vector can have any values.
        """
        fields, study = self.get_fields(request), request.fitted.study
        is_noised = study.has_noise and any(
            field.calibration
            and field.calibration.cost
            and (study.has_epsilon or not field.calibration.is_count)
            for field in fields.values()
        )
        return VectorLayout(fields, None if is_noised else self.is_valid, self.dtype)

    def get_mechanism(self, request: Request, run_config: RunConfig) -> GaussianMechanism:
        """Return the clipping and noise of the sum for `request`, in the run `run_config`.

        It changes nothing if the study has no noise. Otherwise it raises RequestRejectedError for a field
        without a calibration, or a stage without a fraction of `privacy.epsilon`.
        """
        study, calibrations = request.fitted.study, {}
        if not study.has_noise:
            return GaussianMechanism({})
        for name, field in self.get_fields(request).items():
            if field.calibration is None:
                raise RequestRejectedError(
                    f"the stage {self.name} cannot add noise to its field {name}; it needs "
                    "privacy.noise = false."
                )
            if field.size and field.calibration.cost:
                calibrations[name] = field.calibration
        if not (study.has_epsilon and calibrations):
            return GaussianMechanism.from_calibrations(calibrations, None)
        sum_count = len(self.get_rounds(study)) * len(self.get_input_names(request.fitted))
        if not (fraction := self.get_budget_fraction(run_config.job)) or not sum_count:
            raise RequestRejectedError(f"the study's privacy.epsilon has no share for the stage {self.name}.")
        if request.fit:
            fraction *= _FOLD_BUDGET_FRACTION / len(run_config.fold_studies)
        return GaussianMechanism.from_calibrations(
            calibrations, compute_study_cost(study) * fraction / sum_count
        )
