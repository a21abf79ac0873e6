"""Building the network's inputs, for both training and prediction, and computing calibrated outputs."""

from collections.abc import Sequence

from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import get_signal_name, is_summary_input
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.batches import SubjectInputs
from fedmdd_common.models.ensemble import get_head_weights
from fedmdd_common.models.factory import get_layout, get_predictor
from fedmdd_common.models.file import StoredModel, get_output_offset


def count_weights(fitted: FittedStudy) -> int:
    """Return the length of the model's flat weight vector, without allocating it."""
    return get_layout(Architecture.from_fitted(fitted)).size


def build_subject_inputs(
    subject: PreparedSubject, fitted: FittedStudy, *, augment: bool = False
) -> SubjectInputs:
    """Return the standardised windows of `subject` for each model input, or None for an absent signal.

    `augment` adds the signal's augmented copies, for training.
    """
    return [
        fitted.standardise_windows(
            input_name, subject.get_adapted_windows(input_name, fitted, augment=augment)
        )
        if get_signal_name(input_name) in subject.windows
        else None
        for input_name in fitted.input_names
    ]


def list_present_signals(inputs: SubjectInputs, fitted: FittedStudy) -> tuple[str, ...]:
    """Return the names of the signals that are present in a subject's `inputs`."""
    return tuple(
        input_name
        for input_name, windows in zip(fitted.input_names, inputs, strict=True)
        if windows is not None and not is_summary_input(input_name)
    )


def select_signal_inputs(inputs: SubjectInputs, signals: Sequence[str], fitted: FittedStudy) -> SubjectInputs:
    """Return a subject's `inputs` with None for each model input that is not from one of `signals`."""
    return [
        windows if get_signal_name(input_name) in signals else None
        for input_name, windows in zip(fitted.input_names, inputs, strict=True)
    ]


def compute_model_logits(model: StoredModel, subjects: Sequence[SubjectInputs]) -> Floats:
    """Return the calibrated logits (n_subjects, n_classes), or regression outputs (n_subjects, 1)."""
    return compute_calibrated_outputs(model.fitted, model.weights, model.temperature, subjects)


def compute_calibrated_outputs(
    fitted: FittedStudy, weights: Floats, temperature: float, subjects: Sequence[SubjectInputs]
) -> Floats:
    """Return the calibrated outputs (n_subjects, n_outputs) of the network with the flat `weights`.

    Each subject's mean output over their windows is divided by `temperature`, and then the stored offset for
    their set of signals is added.
    """
    outputs: Floats = compute_outputs_by_head_weights(
        fitted, weights, temperature, subjects, [get_head_weights(fitted)]
    )[0]
    return outputs


def compute_outputs_by_head_weights(
    fitted: FittedStudy,
    weights: Floats,
    temperature: float,
    subjects: Sequence[SubjectInputs],
    head_weights: Sequence[tuple[float, float]],
) -> Floats:
    """Return the calibrated outputs (len(head_weights), n_subjects, n_outputs) of `subjects`.

    Each pair in `head_weights` holds the ensemble weights of the encoder heads and of the linear heads.
    """
    outputs = (
        get_predictor(Architecture.from_fitted(fitted)).compute_logits(weights, subjects, head_weights)
        / temperature
    )
    for index, inputs in enumerate(subjects):
        outputs[:, index] += get_output_offset(fitted, list_present_signals(inputs, fitted))
    return outputs


def compute_calibrated_gradients(
    fitted: FittedStudy, weights: Floats, temperature: float, subjects: Sequence[SubjectInputs]
) -> list[Floats]:
    """Return the derivative of each calibrated output with respect to each feature's window mean.

    There is one array (n_subjects, n_outputs, n_features) for each model input.
    """
    predictor = get_predictor(Architecture.from_fitted(fitted))
    gradients = predictor.compute_input_gradients(weights, subjects, get_head_weights(fitted))
    return [gradient / temperature for gradient in gradients]
