"""The public `Model` and `Prediction` classes: inference with the same preprocessing as in training."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedmdd.arguments import PathLike, parse_path_argument, validate_arguments
from fedmdd.subjects import prepare_subject_for_prediction, prepare_usable_subjects
from fedmdd_common.arrays import Array, Floats
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError, OptionError
from fedmdd_common.inference.abstention import find_rejection_reason
from fedmdd_common.inference.decision import decide_label
from fedmdd_common.inference.prediction import (
    build_subject_inputs,
    compute_model_logits,
    list_present_signals,
)
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.batches import SubjectInputs, stack_all_windows
from fedmdd_common.models.explanation import Explanation
from fedmdd_common.models.file import StoredModel, read_model
from fedmdd_common.records import Record, create_optional_field
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.runtime.tensorflow_loader import load_tensorflow
from fedmdd_common.signals import SIGNALS
from fedmdd_common.storage.spreadsheets import encode_records
from fedmdd_common.subjects import Cohort

if TYPE_CHECKING:
    import keras
    import mne

_MAX_STANDARDISED_DISTANCE = 2.0
_MIN_RELIABLE_WINDOW_COUNT = 3
_UNDECIDED_MESSAGE = "The prediction is too close to the decision threshold."
# Models from these versions return a label even when undecided, as those versions did.
_ALWAYS_LABELLING_VERSION_PREFIXES = ("0.1.", "0.2.")
# A path, a list of recordings, or what `soundfile.read` returns: samples, with shape (n_samples,) or with a
# channel axis, and their sample rate in Hz.
AudioInput = PathLike | tuple[Array, float] | list[Any]


class Prediction(Record):
    """A model's output for one subject."""

    label: str | None  # None if the model abstains
    reason: str | None  # why the model abstains
    undecided: bool  # whether the output is too close to the decision threshold
    probabilities: dict[str, float]  # by class; empty for a regression model
    # A regression model's output, in questionnaire points. `label` is then its severity class.
    estimate: float | None = create_optional_field()
    threshold: float | None = create_optional_field()  # in log odds, if the model stores one
    prevalence: float | None = create_optional_field()  # that the probabilities assume
    usable_seconds: dict[str, float]  # by signal
    warnings: list[str]
    synthetic_model: bool
    explanation: Explanation | None = create_optional_field()

    def describe(self) -> list[str]:
        """Return text lines: the result, then any threshold, prevalence, abstention reason and warnings."""
        output_text = ", ".join(
            f"{name} {probability:.2f}" for name, probability in self.probabilities.items()
        )
        output_text = output_text or f"an estimate of {self.estimate:.1f} points"
        durations_text = " and ".join(
            f"{seconds:g} s of {signal}" for signal, seconds in self.usable_seconds.items()
        )
        label = self.label or ("Undecided" if self.undecided else "No label")
        lines = [f"{label} ({output_text}), from {durations_text or 'the table'}"]
        if self.threshold:
            lines.append(f"The label uses the model's threshold, log odds {self.threshold:+.2f}.")
        if self.prevalence:
            lines.append(
                f"The probabilities are for a prevalence of {self.prevalence:g}. It never changes the label."
            )
        if self.reason is not None:
            lines.append(self.reason)
        return [*lines, *self.warnings]


class Model:
    """A trained model with its `card` and `study`, as `load_model` returns it."""

    def __init__(self, stored_model: StoredModel, path: Path) -> None:
        self._stored_model = stored_model
        self._path = path
        self.card = stored_model.card
        self.study = stored_model.fitted.study.copy_with_changes(signals=stored_model.fitted.signals)

    def describe_identity(self) -> dict[str, str]:
        """Return the `run` that trained the model, and the `digest` of its weights."""
        return {"run": self.card.run, "digest": self._stored_model.compute_digest()}

    def encode_predictions(
        self, predictions: Mapping[str, Prediction], unusable_ids: Sequence[str] = ()
    ) -> bytes:
        """Return `predictions`, by subject id, and a row for each of `unusable_ids`, as a CSV file."""
        identity = {f"model_{key}": value for key, value in self.describe_identity().items()}
        records = [
            {
                "subject": subject_id,
                "label": prediction.label or "",
                **{
                    f"probability {name}": round(value, 6) for name, value in prediction.probabilities.items()
                },
                **({} if prediction.estimate is None else {"estimate": round(prediction.estimate, 3)}),
                "reason": prediction.reason or "",
                "warnings": " ".join(prediction.warnings),
                "synthetic_model": "yes" if prediction.synthetic_model else "no",
                **identity,
            }
            for subject_id, prediction in predictions.items()
        ]
        records += [
            {"subject": subject_id, "reason": "No usable recording.", **identity}
            for subject_id in unusable_ids
        ]
        return encode_records(records)

    def __fspath__(self) -> str:
        """Return the model file's path, so that a `Model` is accepted wherever a path is."""
        return str(self._path)

    def __repr__(self) -> str:
        return f"<fedmdd.Model of run {self.card.run}: {self.card.model}>"

    def predict(
        self,
        *,
        eeg: "PathLike | mne.io.BaseRaw | None" = None,
        audio: AudioInput | None = None,
        prevalence: float | None = None,
        explain: "bool | PathLike" = False,
        **other_signals: object,
    ) -> Prediction:
        """Return the prediction for one subject. Several recordings may be given as a list or a directory.

        Probabilities assume `prevalence`, or else the model's stored one. With `explain`, the prediction has
        feature attributions; if `explain` is a path, they are also written there as an HTML page.
        """
        subject, problems = self._prepare_subject({"eeg": eeg, "audio": audio} | other_signals)
        prediction = self._predict_subject(subject, prevalence, problems)
        if not explain:
            return prediction
        from fedmdd.api.explanation import (  # Jinja is slow to import
            explain_prediction,
            write_explanation_page,
        )

        prediction = prediction.model_copy(
            update={"explanation": explain_prediction(self._stored_model, subject)}
        )
        if explain is not True:
            write_explanation_page(
                parse_path_argument(explain),
                self.card,
                subject,
                prediction.describe(),
                prediction.explanation,
            )
        return prediction

    def predict_folder(
        self, data: PathLike, *, prevalence: float | None = None, progress: ProgressCallback = ignore_progress
    ) -> dict[str, Prediction]:
        """Return a prediction by subject id for each usable subject, labelled or not, in `data`."""
        return self.predict_cohort(
            read_cohort(parse_path_argument(data)), prevalence=prevalence, progress=progress
        )

    def predict_cohort(
        self, cohort: Cohort, *, prevalence: float | None = None, progress: ProgressCallback = ignore_progress
    ) -> dict[str, Prediction]:
        """Return what `predict_folder` does, for a cohort that is already listed."""
        subjects = prepare_usable_subjects(
            cohort,
            self.study,
            progress,
            require_labels=False,
            preload_tensorflow=True,
        )
        return {prepared.subject.id: self._predict_subject(prepared, prevalence) for prepared in subjects}

    def windows(
        self,
        *,
        eeg: "PathLike | mne.io.BaseRaw | None" = None,
        audio: AudioInput | None = None,
        **other_signals: object,
    ) -> dict[str, Floats]:
        """Return one subject's preprocessed windows by model input name, as input for `to_keras()`.

        Each array has shape (n_rows, n_frames, n_features).
        """
        fitted = self._stored_model.fitted
        inputs = build_subject_inputs(
            self._prepare_subject({"eeg": eeg, "audio": audio} | other_signals)[0], fitted
        )
        batch = stack_all_windows([inputs], Architecture.from_fitted(fitted).shapes)
        by_input = zip(fitted.input_names, batch.windows, batch.present[0], strict=True)
        return {input_name: windows for input_name, windows, is_present in by_input if is_present}

    def to_keras(self, signals: Sequence[str] | None = None) -> "keras.Model":
        """Return the network as a Keras model of stock layers.

        It maps `windows()` to calibrated logits (n_rows, n_classes). A subject's probabilities are the
        softmax of the mean over their rows. For subjects who lack a signal, pass the `signals` they have.
        """
        selected_signals = (
            [signals] if isinstance(signals, str) else self.study.signals if signals is None else signals
        )
        if not selected_signals or not set(selected_signals) <= set(self.study.signals):
            raise OptionError("signals", f"the model's signals are {', '.join(self.study.signals)}.")
        load_tensorflow()
        from fedmdd_common.models.export import to_keras

        return to_keras(self._stored_model, selected_signals)

    def _prepare_subject(self, inputs_by_column: Mapping[str, object]) -> tuple[PreparedSubject, list[str]]:
        """Extract one subject's features, and return the subject and warnings about their recordings.

        `inputs_by_column` has the inputs by keyword, such as "eeg" or "audio", and None values are ignored.
        Raise `FedmddError` if there is no input or a keyword is unknown.
        """
        signal_by_column = {signal.column: name for name, signal in SIGNALS.items()}
        provided_inputs = {
            column: recording for column, recording in inputs_by_column.items() if recording is not None
        }
        if not provided_inputs or not provided_inputs.keys() <= signal_by_column.keys():
            unknown_keywords_text = "".join(
                f" There is no keyword {column}."
                for column in provided_inputs.keys() - signal_by_column.keys()
            )
            raise FedmddError(
                f"Give the subject's recordings as one or more of {', '.join(signal_by_column)}."
                f"{unknown_keywords_text}"
            )
        return prepare_subject_for_prediction(
            {signal_by_column[column]: recording for column, recording in provided_inputs.items()}, self.study
        )

    def _predict_subject(
        self, subject: PreparedSubject, prevalence: float | None, problems: Sequence[str] = ()
    ) -> Prediction:
        fitted = self._stored_model.fitted
        inputs = build_subject_inputs(subject, fitted)
        label, is_near_threshold, output_fields = decide_label(
            self._stored_model, compute_model_logits(self._stored_model, [inputs])[0], prevalence
        )
        reason = self._get_abstention_reason(subject, inputs)
        warnings = [*self.card.get_retraining_advice(), *problems]
        is_undecided = is_near_threshold and not reason
        if (
            is_undecided
            and self.card.release.startswith(_ALWAYS_LABELLING_VERSION_PREFIXES)
            and not self.card.operating_point
        ):
            warnings.append(_UNDECIDED_MESSAGE)
        elif is_undecided:
            reason = _UNDECIDED_MESSAGE
        for signal, windows in zip(fitted.input_names, inputs, strict=True):
            if windows is None or signal not in subject.usable_seconds:
                continue
            # A model without `card.parts` has no out-of-distribution limits, so this simpler check applies.
            if (
                self.card.parts is None
                and (distance := _compute_standardised_distance(windows)) > _MAX_STANDARDISED_DISTANCE
            ):
                warnings.append(
                    f"The {signal} is out of distribution: {distance:.1f} standard deviations from the "
                    "training data. Do not trust this prediction."
                )
            if len(windows) < _MIN_RELIABLE_WINDOW_COUNT:
                warnings.append(f"There is little usable {signal}: {subject.usable_seconds[signal]:.1f} s.")
        operating_point = self.card.operating_point
        return Prediction(
            threshold=operating_point.threshold if operating_point else None,
            prevalence=prevalence or (operating_point.prevalence if operating_point else None),
            label=None if reason else label,
            undecided=is_undecided,
            reason=reason,
            **output_fields,
            usable_seconds={signal: round(seconds, 1) for signal, seconds in subject.usable_seconds.items()},
            warnings=warnings,
            synthetic_model=self.card.synthetic,
        )

    def _get_abstention_reason(self, subject: PreparedSubject, inputs: SubjectInputs) -> str | None:
        """Return why `subject` gets no label, or None.

        The model abstains on an implausible recording, out-of-distribution input, or a set of signals on
        which it was never evaluated.
        """
        fitted = self._stored_model.fitted
        if reason := find_rejection_reason(subject, inputs, fitted):
            return reason
        signals = list_present_signals(inputs, fitted)
        evaluated_signal_sets = [
            metrics.signals for metrics in self.card.parts or () if metrics.path == "both"
        ]
        if self.card.parts is None or signals in evaluated_signal_sets:
            return None
        evaluated_text = " or ".join(" with ".join(signal_set) for signal_set in evaluated_signal_sets)
        remedy = (
            f"It was evaluated on {evaluated_text}."
            if evaluated_signal_sets
            else "Train it with more held-out subjects."
        )
        return f"The model was never evaluated on subjects with {' and '.join(signals)} alone. {remedy}"


@validate_arguments
def load_model(path: PathLike) -> Model:
    """Load the model file or RUN directory at `path`, without executing code or importing TensorFlow."""
    return Model(read_model(Path(path)), Path(path).absolute())


def _compute_standardised_distance(windows: Floats) -> float:
    """Return how far `windows` lie from the training data, in standard deviations.

    It is the larger of two root mean squares: of the window means, and of the frames' deviations from those
    means. `windows` (n_windows, n_frames, n_features) are standardised, so training subjects give about 1.
    """
    return float(np.sqrt(max(np.square(windows.mean(axis=1)).mean(), windows.var(axis=1).mean())))
