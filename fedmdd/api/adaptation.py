"""`fedmdd.adapt`: adapting a trained model to another hospital's recordings."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from fedmdd.api.model import Model
from fedmdd.arguments import PathLike, validate_arguments
from fedmdd.subjects import prepare_usable_subjects
from fedmdd_common.config.study import Study
from fedmdd_common.data_settings import SETTINGS_FILE
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError, OptionError
from fedmdd_common.inference.adaptation import STALE_SCORES_NOTICE, adapt_stored_model
from fedmdd_common.inference.screening import screen_subjects
from fedmdd_common.models.file import StoredModel, read_model
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.statistics.metrics import get_positive_index
from fedmdd_common.storage.directories import require_outside_data
from fedmdd_common.storage.files import write_atomically
from fedmdd_common.tasks import get_task

log = logging.getLogger(__name__)


@validate_arguments
def adapt(
    model: PathLike,
    data: PathLike,
    *,
    out: PathLike,
    prevalence: Annotated[float, Field(ge=0, le=1)] | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Model:
    """Adapt `model` to the hospital whose recordings are in `data`, write it to `out`, and return it.

    The weights are unchanged: only the logit offsets and out-of-distribution limits are refitted. It needs
    some labels, or else the expected fraction of patients as `prevalence`. Recordings, labels or a prevalence
    that were not used are logged as warnings. Raise `FedmddError` if it has neither, if `out` exists, or if
    the model is a regression model.
    """
    stored_model, output_path = read_model(Path(model)), Path(out)
    study, classes = Model(stored_model, Path(model)).study, stored_model.card.classes
    require_outside_data(output_path, Path(data))
    if not get_task(study).has_class_logits:
        raise FedmddError("Only a classification model can be adapted, and this is a regression model.")
    if output_path.exists():
        raise FedmddError(f"{output_path} already exists. Choose another name, or remove it.")
    if prevalence is not None and len(classes) > 2:
        raise OptionError(
            "prevalence",
            f"it needs a model of two classes, and this one has {len(classes)}. "
            "Label some subjects of each class.",
        )
    subjects = prepare_usable_subjects(
        read_cohort(Path(data)), study, progress, require_labels=False, preload_tensorflow=True
    )
    class_fractions = None
    if prevalence is not None:
        class_fractions = np.where(np.arange(2) == get_positive_index(classes), prevalence, 1 - prevalence)
    warnings = _describe_unknown_labels(subjects, study)
    subjects = screen_subjects(subjects, stored_model.fitted, warnings)
    try:
        adapted = adapt_stored_model(stored_model, subjects, class_fractions, warnings)
    finally:  # the warnings also explain an error about too few remaining subjects
        for warning in warnings:
            log.warning("%s", warning)
    description = _format_adaptation_summary(adapted, len(subjects), prevalence) + STALE_SCORES_NOTICE
    adapted = replace(adapted, card=adapted.card.model_copy(update={"adapted": description}))
    write_atomically(output_path, adapted.to_bytes())
    return Model(adapted, output_path.absolute())


def _describe_unknown_labels(subjects: Sequence[PreparedSubject], study: Study) -> list[str]:
    """Return a warning for each distinct label of `subjects` that is not a class of `study`.

    The list is empty if the study's target is a questionnaire.
    """
    unknown_label_counts = Counter(
        prepared.subject.label for prepared in subjects if prepared.label is None and prepared.subject.label
    )
    return [
        f"The label {label!r} is not among the classes ({', '.join(study.classes)}), so it counts as blank "
        f"for {count} of the subjects. Correct it, or give its class under [labels] in {SETTINGS_FILE}."
        for label, count in unknown_label_counts.items()
        if study.target == "label"
    ]


def _format_adaptation_summary(adapted: StoredModel, subject_count: int, prevalence: float | None) -> str:
    """Return the model card's text that follows "adapted": the data that was used, and the logit offsets."""
    classes = adapted.card.classes
    if adapted.labelled_fingerprints or prevalence is None:
        basis_text = "with their labels"
    else:
        basis_text = f"of whom {prevalence:.0%} were expected to be {classes[get_positive_index(classes)]}"
    offsets_text = "; ".join(
        ", ".join(
            f"{name} {offset:+z.2f}"
            for name, offset in zip(classes, adapted.get_offset(signals), strict=True)
        )
        + f" with {' and '.join(signals)}"
        for signals in adapted.fitted.list_signal_subsets()
    )
    return (
        f"to {subject_count} subjects at another hospital, {basis_text}. "
        f"Offset of the logits: {offsets_text}."
    )
