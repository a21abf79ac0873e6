"""`fedmdd.threshold`: storing a decision threshold and a prevalence with a binary model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from fedmdd.api.model import Model, load_model
from fedmdd.arguments import PathLike, Prevalence, validate_arguments
from fedmdd_common.errors import FedmddError, OptionError
from fedmdd_common.models.file import read_model
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.statistics.metrics import get_positive_index
from fedmdd_common.statistics.operating_point import (
    LogOddsMoments,
    compute_log_odds_moments,
    compute_operating_point,
)
from fedmdd_common.storage.directories import require_outside_data
from fedmdd_common.storage.files import write_atomically
from fedmdd_common.tasks import get_task

log = logging.getLogger(__name__)
TargetRate = Annotated[float, Field(ge=0.5, le=0.999)]


@validate_arguments
def threshold(
    model: PathLike,
    *,
    out: PathLike,
    sensitivity: TargetRate | None = None,
    specificity: TargetRate | None = None,
    prevalence: Prevalence | None = None,
    data: PathLike | None = None,
    home: PathLike | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Model:
    """Write to `out`, and return, a copy of `model` with a threshold for `sensitivity` or `specificity`.

    `prevalence` sets the fraction of patients that its probabilities assume. The threshold is estimated from
    the run's held-out subjects, or from the subjects in `data` that were not used to fit the model. `home` is
    the node directory whose records identify those. Raise `FedmddError` if `out` exists.
    """
    stored_model, output_path = read_model(Path(model)), Path(out)
    if data:
        require_outside_data(output_path, Path(data))
    if sensitivity and specificity:
        raise OptionError(
            "specificity", "give sensitivity or specificity, not both: each determines the other."
        )
    if not (sensitivity or specificity or prevalence):
        raise OptionError("sensitivity", "give at least one of sensitivity, specificity and prevalence.")
    if not get_task(stored_model.fitted.study).positive_class:
        raise FedmddError("A threshold and a prevalence are for a model of two classes.")
    if output_path.exists():
        raise FedmddError(f"{output_path} already exists. Choose another name, or remove it.")
    held_out_moments = (
        _compute_held_out_moments(model, data, home, progress) if data else stored_model.card.held_out
    )
    if not held_out_moments:
        raise FedmddError(
            "The model has no held-out scores, as after a run with privacy.epsilon or version 0.2. "
            "Give labelled subjects that it was not trained on as --data."
        )
    previous_point = stored_model.card.operating_point
    point = compute_operating_point(
        held_out_moments,
        sensitivity=sensitivity,
        specificity=specificity,
        prevalence=prevalence or (previous_point.prevalence if previous_point else None),
        threshold=previous_point.threshold if previous_point else 0,
    )
    card = stored_model.card.model_copy(update={"operating_point": point, "held_out": held_out_moments})
    write_atomically(output_path, replace(stored_model, card=card).to_bytes())
    return load_model(output_path)


def _compute_held_out_moments(
    model: PathLike, data: PathLike, home: PathLike | None, progress: ProgressCallback
) -> LogOddsMoments:
    """Return the count, sum and sum of squares of the positive class's log odds, by true class.

    They are from the predictions of `model` for the subjects in `data` that were not used to fit it. `home`
    is the node directory whose records identify the training subjects.
    """
    from fedmdd.evaluation.score import score  # slow to import

    evaluation = score(model, data, alone=False, home=home, progress=progress)
    for note in evaluation.notes:
        log.warning("%s", note)
    predictions = evaluation.predictions[evaluation.results[0].name]
    logits = np.log(np.maximum(predictions.probabilities[0], 1e-300))
    return LogOddsMoments.from_array(
        compute_log_odds_moments(logits, predictions.labels[0], get_positive_index(evaluation.classes))
    )
