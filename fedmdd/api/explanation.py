"""Feature attribution for one subject's prediction, and its HTML page."""

from pathlib import Path

from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import OptionError
from fedmdd_common.formatting import format_name_list
from fedmdd_common.inference.attribution import build_subject_explanation
from fedmdd_common.inference.out_of_distribution import compute_window_mean
from fedmdd_common.inference.prediction import (
    build_subject_inputs,
    compute_calibrated_gradients,
    compute_model_logits,
)
from fedmdd_common.models.card import Card
from fedmdd_common.models.explanation import Explanation
from fedmdd_common.models.file import StoredModel
from fedmdd_common.reports.explanation import render_prediction_page
from fedmdd_common.storage.files import write_atomically
from fedmdd_common.tasks import get_task


def explain_prediction(model: StoredModel, subject: PreparedSubject) -> Explanation:
    """Attribute the model's output for `subject` to its features, as input gradient times window mean.

    The unit is questionnaire points for regression, and log odds for classification: those of the positive
    class or, with more than two classes, of the most likely class against the second.
    """
    fitted = model.fitted
    inputs = build_subject_inputs(subject, fitted)
    outputs = compute_model_logits(model, [inputs])[0]
    contrast, contrast_description = get_task(fitted.study).get_attribution_contrast(outputs)
    input_gradients = compute_calibrated_gradients(fitted, model.weights, model.temperature, [inputs])
    attributions = {
        input_name: contrast @ gradients[0] * compute_window_mean(windows)
        for input_name, gradients, windows in zip(fitted.input_names, input_gradients, inputs, strict=True)
        if windows is not None
    }
    return build_subject_explanation(
        fitted, attributions, score=float(contrast @ outputs), towards=contrast_description
    )


def write_explanation_page(
    path: Path,
    card: Card,
    subject: PreparedSubject,
    prediction_lines: list[str],
    explanation: Explanation | None,
) -> None:
    """Write a prediction and its `explanation` as an HTML page that only its owner can read.

    Raise `OptionError` unless `path` ends in .html or .htm.
    """
    if path.suffix.lower() not in (".html", ".htm"):
        raise OptionError("explain", "give a .html file to write.")
    file_names = [path.name for paths in subject.subject.recordings.values() for path in paths]
    content = render_prediction_page(
        card,
        format_name_list(file_names, 3) if file_names else "the given values",
        prediction_lines,
        explanation,
    )
    write_atomically(path, content.encode(errors="replace"), private=True)
