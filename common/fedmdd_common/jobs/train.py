"""The definition of the job that trains a model."""

from typing import Any

from pydantic import Field

from fedmdd_common.config.cross_validation import DEFAULT_FOLD_COUNT
from fedmdd_common.jobs.definition import JobDefinition, JobOptions
from fedmdd_common.jobs.stages import evaluation, held_out, one_release, preprocessing, training


class LockableOptions(JobOptions):
    """The option of every job that can leave the test set locked."""

    test: bool = Field(
        True, title="Use the test set", description="Use the test subjects, or leave them for `run test`."
    )


class TrainOptions(LockableOptions):
    """The options of `fedmdd run start`."""

    cross_validate: bool = Field(
        False,
        title="Cross-validate",
        description="Cross-validate, then train on every subject. Best for a small cohort.",
    )

    def to_settings(self) -> dict[str, Any]:
        """Return the fields of `JobSettings`, in which `folds` stands for `cross_validate`."""
        return {"test": self.test, "folds": DEFAULT_FOLD_COUNT if self.cross_validate else None}


# What every fold of a cross-validation may request.
FOLD_STAGES = (
    *preprocessing.ALL[1:],
    *training.ALL,
    *one_release.ALL,
    held_out.CALIBRATE,
    held_out.DISTANCES,
    evaluation.BASELINE_MOMENTS,
    evaluation.BASELINE_STEP,
)
TRAIN = JobDefinition(
    title="Train a model",
    summary="Queue a run that trains a model.",
    options=TrainOptions,
    stages=(
        *preprocessing.ALL,
        *training.ALL,
        *one_release.ALL,
        held_out.CALIBRATE,
        held_out.ABLATION,
        held_out.DISTANCES,
        evaluation.EXPLAIN,
        evaluation.LOG_ODDS_MOMENTS,
        evaluation.DESCRIBE,
        evaluation.DEVIATIONS,
    ),
    test_stages=(held_out.TEST, evaluation.EVALUATE_MODELS),
    fold_stages=(*FOLD_STAGES, held_out.ABLATION, evaluation.EXPLAIN, evaluation.LOG_ODDS_MOMENTS),
    model_source="optional file",
    trains_model=True,
    has_rounds=True,
    can_lock_test_set=True,
)
