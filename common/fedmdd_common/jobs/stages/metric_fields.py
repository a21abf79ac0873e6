"""The vector fields of a task's summable statistics, which several stages share."""

from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.jobs.stages.vector import VectorField
from fedmdd_common.models.ensemble import list_candidate_head_weights
from fedmdd_common.statistics.summable import Purpose
from fedmdd_common.tasks import get_task


def estimate_test_size(fitted: FittedStudy) -> float:
    """Return about how many subjects are in the test split, or without one in the validation split."""
    return fitted.subjects * (fitted.study.split.test or fitted.study.split.validation)


def get_metric_fields(
    fitted: FittedStudy, purpose: Purpose, subject_count: float, row_count: int | None = None
) -> dict[str, VectorField]:
    """Return the fields of the statistics for `purpose`, of about `subject_count` subjects.

    With a `row_count`, each field has a leading axis of that many models.
    """
    statistics = get_task(fitted.study).released_statistics
    calibrations = statistics.get_calibrations(fitted.study, purpose, subject_count)
    return {
        name: VectorField(
            (row_count, *shape) if row_count else shape,
            calibrations[name].repeat(row_count or 1) if name in calibrations else None,
            is_non_negative=name not in statistics.signed_fields,
        )
        for name, shape in statistics.get_shapes(fitted.study, purpose).items()
    }


def get_validation_fields(fitted: FittedStudy, purpose: Purpose) -> dict[str, VectorField]:
    """Return the fields of the validation split's statistics, with a row for each candidate
    ensemble weight.
    """
    # The sum of a longer run's rounds costs no more privacy than that of 30 rounds.
    round_factor = max(fitted.study.federation.rounds / 30, 1) if purpose == "round" else 1
    subject_count = max(fitted.subjects * fitted.study.split.validation, 8) * round_factor
    return get_metric_fields(
        fitted, purpose, subject_count, len(list_candidate_head_weights(fitted, purpose))
    )
