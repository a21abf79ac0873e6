"""The definitions of the jobs that evaluate a trained model."""

from fedmdd_common.jobs.definition import JobDefinition
from fedmdd_common.jobs.stages import evaluation, held_out

_STAGES = (
    evaluation.DESCRIBE,
    evaluation.DEVIATIONS,
    held_out.TEST,
    evaluation.LOG_ODDS_MOMENTS,
    evaluation.EVALUATE_MODELS,
)

SCORE = JobDefinition(
    title="Score a model",
    summary="Queue the scoring of a model on the hospitals' subjects that it was not trained on. "
    "Of --study, it uses only min_sites, the quorum and the deadlines.",
    stages=_STAGES,
    model_source="file",
    scores_model_on="unseen",
)
TEST = JobDefinition(
    title="Open the test set",
    summary="Evaluate a trained model on the test set, and write the metrics into its card.",
    stages=_STAGES,
    model_source="run",
    waits_by_default=True,
    scores_model_on="test",
)
