"""The definition of the job that cross-validates a study."""

from typing import Any, Literal

from pydantic import Field

from fedmdd_common.config.cross_validation import DEFAULT_FOLD_COUNT, MAX_PERMUTATION_COUNT
from fedmdd_common.errors import FedmddError
from fedmdd_common.jobs.definition import JobDefinition
from fedmdd_common.jobs.stages import evaluation
from fedmdd_common.jobs.train import FOLD_STAGES, LockableOptions


class EvaluateOptions(LockableOptions):
    """The options of `fedmdd run evaluate`."""

    scheme: Literal["person", "site"] = Field(
        "person", title="Hold out", description="Hold out folds of subjects, or each site in turn."
    )
    folds: int | None = Field(None, ge=2, description=f"Folds of subjects: {DEFAULT_FOLD_COUNT} by default.")
    repeats: int = Field(1, ge=1, description="The number of repeats, each with new random folds.")
    baselines: bool = Field(True, description="Also fit a linear baseline, and a baseline of age and sex.")
    permutations: int = Field(
        0,
        ge=0,
        le=MAX_PERMUTATION_COUNT,
        description="Cross-validate this often with permuted labels, for a p-value. 19 can give 0.05.",
    )

    def to_settings(self) -> dict[str, Any]:
        """Return the fields of `JobSettings`, in which `folds=None` means that each site is a fold.

        Raises FedmddError if `folds` is combined with the scheme "site".
        """
        if self.scheme == "site" and self.folds:
            raise FedmddError("The scheme site makes each hospital a fold. Leave out the number of folds.")
        folds = None if self.scheme == "site" else self.folds or DEFAULT_FOLD_COUNT
        return self.model_dump(exclude={"scheme"}) | {"folds": folds}


EVALUATE = JobDefinition(
    title="Cross-validate",
    summary="Queue a cross-validation across the hospitals, beside simple baselines.",
    options=EvaluateOptions,
    stages=(evaluation.DESCRIBE, evaluation.DEVIATIONS, evaluation.EVALUATE_MODELS, evaluation.PERMUTATION),
    fold_stages=FOLD_STAGES,
    has_rounds=True,
    is_cross_validation=True,
    can_lock_test_set=True,
)
