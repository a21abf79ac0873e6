"""Converting a subject's calibrated outputs to a label, and to probabilities or a regression estimate."""

from typing import Any

import numpy as np

from fedmdd_common.arrays import Floats
from fedmdd_common.errors import OptionError
from fedmdd_common.models.file import StoredModel
from fedmdd_common.statistics.operating_point import compute_prevalence_shift
from fedmdd_common.tasks import get_task


def decide_label(
    model: StoredModel, outputs: Floats, prevalence: float | None
) -> tuple[str, bool, dict[str, Any]]:
    """Return one subject's predicted class name, whether the model abstains, and its output fields.

    The fields, for a `Prediction`, are "probabilities" by class, which for regression is empty and
    accompanied by "estimate". `outputs` (n_outputs,) are the subject's calibrated outputs, to which the
    model's threshold applies.

    `prevalence`, or else the model's stored one, shifts the probabilities and never the label. Raises
    OptionError if it is given for a model without two classes, or is not between 0 and 1.
    """
    study, operating_point = model.fitted.study, model.card.operating_point
    task = get_task(study)
    if prevalence is not None and not (task.positive_class and 0 < prevalence < 1):
        raise OptionError("prevalence", "it must be a fraction between 0 and 1, for a model of two classes.")
    label, is_undecided = task.predict_label(outputs, operating_point)
    if prevalence := prevalence or (operating_point.prevalence if operating_point else None):
        is_positive = np.array(study.classes) == task.positive_class
        class_counts = np.array(model.fitted.class_counts)
        training_prevalence = (
            0.5 if study.training.balance_classes else float(class_counts @ is_positive / class_counts.sum())
        )
        outputs = outputs + is_positive * compute_prevalence_shift(prevalence, training_prevalence)
    return label, is_undecided, {"probabilities": {}} | task.format_outputs(outputs)
