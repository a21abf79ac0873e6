"""The model card: a model's intended use, training cohort, held-out metrics and limitations."""

from pydantic import Field

from fedmdd_common.config.study import Study
from fedmdd_common.formatting import format_epsilon, format_name_list, format_repeat_count
from fedmdd_common.models.explanation import Explanation
from fedmdd_common.records import Record, create_optional_field
from fedmdd_common.statistics.operating_point import LogOddsMoments, OperatingPoint
from fedmdd_common.statistics.records import HeldOutMetrics, SubmoduleMetrics, format_metrics_summary

INTENDED_USE = (
    "Research on classifying groups from resting EEG or speech. "
    "This is not a medical device: do not use it to diagnose, screen or treat anyone."
)
MODEL_LIMITATIONS = (
    "Scores hold for subjects like those at the training sites, recorded in the same way.",
    "A model can learn equipment, age or medication wherever they differ between the classes.",
    "At a hospital with other equipment, run `fedmdd adapt` first.",
    "With balanced classes in training, probabilities take every class to be equally common.",
)

CROSS_VALIDATION_NOTICE = (
    "These are the metrics of the folds' models, each on the subjects that it did not see. "
    "This model was trained in the same way on every subject, and has no test set of its own."
)
# `get_retraining_advice` matches this text against the notes of stored cards, so it must not change.
RETRAIN_NOTE_TEMPLATE = (
    "The model of run {run} should be retrained: it learnt from a patient who has withdrawn."
)


class PrivacyStatement(Record):
    """The privacy settings under which a model was trained."""

    secure_aggregation: bool
    min_sites: int
    epsilon: float | None  # the budget that the run spent; None without noise
    delta: float | None
    # Whether the class counts were released without noise, so that ε holds given them.
    exact_counts: bool = Field(False, exclude_if=lambda is_exact: not is_exact)

    @classmethod
    def from_study(cls, study: Study, epsilon: float | None) -> "PrivacyStatement":
        """Return the statement of a run of `study` that spent `epsilon`, which is None without noise."""
        privacy = study.privacy
        return cls(
            secure_aggregation=privacy.secure_aggregation,
            min_sites=privacy.min_sites,
            epsilon=epsilon,
            delta=None if epsilon is None else privacy.delta,
            exact_counts=epsilon is not None and not study.has_epsilon,
        )

    def format_budget(self) -> str:
        """Return ε and δ as text, with the condition under which they hold, or "none"."""
        if self.epsilon is None:
            return "none"
        condition = ", given the class counts" if self.exact_counts else ""
        return f"ε = {format_epsilon(self.epsilon)}, δ = {self.delta:g}{condition}"


class Ancestor(Record):
    """A base model from which a later model was warm-started."""

    run: str
    sites: int
    subjects: int  # the number of training subjects


class Card(Record):
    """A model card, as stored in the header of the model file."""

    run: str
    release: str  # the fedmdd version that trained the model
    intended_use: str
    synthetic: bool
    model: str
    classes: tuple[str, ...]
    signals: tuple[str, ...]
    sites: int
    subjects: dict[str, int]  # the subject count of each split
    test: HeldOutMetrics | None
    privacy: PrivacyStatement
    notes: tuple[str, ...]
    limits: tuple[str, ...]
    inputs: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # by signal, such as the electrodes
    parts: tuple[SubmoduleMetrics, ...] | None = None  # the ablation metrics, or None if not computed
    parts_in_validation: bool = False  # whether `parts` used the validation split instead of the test split
    adapted: str | None = None  # how `fedmdd adapt` changed it
    estimates: str | None = None  # the target questionnaire of a regression model
    test_locked: bool = False  # whether the model has yet to be evaluated on its test split
    # The number of the federation's runs that had evaluated test subjects when the card was written.
    test_openings: int | None = None

    # If set, the model was trained on every subject, and `test` and `parts` are from this many folds.
    cross_validation_folds: int | None = create_optional_field()
    lineage: tuple[Ancestor, ...] = ()  # oldest first
    explanation: Explanation | None = None
    held_out: LogOddsMoments | None = None  # the held-out log-odds moments, for choosing a threshold
    operating_point: OperatingPoint | None = None

    @property
    def training_run_ids(self) -> tuple[str, ...]:
        """The ids of the runs that trained the model, oldest first, ending with its own."""
        return (*(ancestor.run for ancestor in self.lineage), self.run)

    def get_retraining_advice(self) -> list[str]:
        """Return a list of the card's notes that advise retraining because a subject has withdrawn.

        It is empty unless the model was trained on a subject who withdrew before the model was exported.
        """
        return [note for note in self.notes if note == RETRAIN_NOTE_TEMPLATE.format(run=self.run)]

    @property
    def estimate_title(self) -> str:
        """The name of the estimate that `test` holds: that of a test set, or of a cross-validation."""
        return (
            f"Cross-validation in {self.cross_validation_folds} folds"
            if self.cross_validation_folds
            else "Test"
        )

    def format_test_result(self) -> str:
        """Return the test metrics as one line, or a notice that the test set is locked."""
        return "locked until `fedmdd run test`" if self.test_locked else format_metrics_summary(self.test)

    def text(self) -> str:
        """Return the card as plain text, with one entry per line."""
        subjects_text = ", ".join(
            f"{count} {split}"
            for split, count in self.subjects.items()
            if count or not self.cross_validation_folds
        )
        split_note = ", in validation" if self.parts_in_validation else ""
        lines = [
            f"Model of run {self.run}" + (", trained on SYNTHETIC data" if self.synthetic else ""),
            f"Intended use: {self.intended_use}",
            f"Model: {self.model}",
            f"Estimates: {self.estimates}" if self.estimates else f"Classes: {', '.join(self.classes)}",
            f"Signals: {', '.join(self.signals)}",
            *(f"Inputs of {signal}: {format_name_list(names, 64)}" for signal, names in self.inputs.items()),
            f"Subjects: {subjects_text}, at {self.sites} sites",
            *(
                f"Continues: run {ancestor.run}, of {ancestor.subjects} training subjects "
                f"at {ancestor.sites} sites"
                for ancestor in self.lineage
            ),
            f"{self.estimate_title}: {self.format_test_result()}",
            *([CROSS_VALIDATION_NOTICE] if self.cross_validation_folds else []),
            *(
                []
                if self.test_openings is None or self.cross_validation_folds
                else [f"Test set: opened {format_repeat_count(self.test_openings)} so far"]
            ),
            *(
                f"With {part.name}{split_note}: {format_metrics_summary(part)}"
                for part in self.parts or ()
                if len(self.parts or ()) > 1
            ),
            *(self.operating_point.format_lines() if self.operating_point else ()),
            *([f"Relies on: {self.explanation.format_top_findings()}"] if self.explanation else []),
            *([f"Adapted: {self.adapted}"] if self.adapted else []),
            f"Differential privacy: {self.privacy.format_budget()}",
            *(f"Note: {note}" for note in self.notes),
            *(f"Limit: {limitation}" for limitation in self.limits),
        ]
        return "\n".join(lines) + "\n"
