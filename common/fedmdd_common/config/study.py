"""The study: every setting that affects training. It is pure data, and cannot refer to a path or code."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    create_model,
    model_serializer,
    model_validator,
)
from pydantic_core import to_json

from fedmdd_common.config.analysis import AnalysisSettings
from fedmdd_common.config.covariates import CovariateRanges
from fedmdd_common.config.federation import FederationSettings, PrivacySettings
from fedmdd_common.config.learning import ModelSettings, SplitSettings, TrainingSettings
from fedmdd_common.config.selection import SelectionSettings
from fedmdd_common.config.targets import OUTCOME_KINDS, OutcomeSettings, get_column_scale
from fedmdd_common.config.tasks import TASKS, validate_task_name
from fedmdd_common.questionnaires import KWHO_BDI_SCALE, QUESTIONNAIRES, Scale
from fedmdd_common.settings import Section, validate_settings
from fedmdd_common.signals import SIGNALS, SignalName, get_default_signals
from fedmdd_common.signals.signal import Inventory
from fedmdd_common.signals.table.columns import ColumnName

DEPRESSION_CLASSES = ("HC", "MDD")

ShortText = Annotated[str, Field(min_length=1, max_length=80, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]


# The settings that version 0.2 lacked, each with the value that reproduces that version's behaviour.
_VERSION_0_2_DEFAULTS: dict[str, dict[str, Any]] = {
    "eeg": {"eyes": "either", "annotations": False, "remove_blinks": False, "imaginary_coherency": False},
    "speech": {"embedding": "none", "utterances": False, "diarisation": True, "linear_head": True},
    "model": {"linear_size": 0, "encoder_input": "windows", "options": {}},
    "training": {"within_sites": False, "encoder_learning_rate": 0.0, "encoder_weight_decay": 0.1},
    "federation": {"real_sites": True},
    "privacy": {"method": "gradient", "score_bins": 8},
}
# The same for the top-level settings.
_TOP_LEVEL_LEGACY_VALUES = {"visits": "all", "bdi_bands": "kwho-cnn"}
_SUMMARY_SUFFIX = "_summary"


class Study(Section):
    """The validated, immutable settings of a study.

    Empty `classes` or `signals` are inferred before training, from the data or the sites' counts. In a file
    or a dump, each entry of `signal_tables` is a top-level table, such as `[eeg]`.
    """

    name: ShortText = Field(
        "default", description="Shown in lists and reports. By default it is the file's name."
    )
    seed: int = Field(
        0,
        ge=0,
        lt=2**31,
        description="Seeds the initial weights and minibatches, and for local data the shards, splits and "
        "noise. On one machine it exactly reproduces a run without privacy.epsilon.",
    )
    target: ColumnName = Field(
        "label",
        description=f"What to predict: label, a questionnaire ({', '.join(QUESTIONNAIRES)}) or one of the "
        "plan's covariates. An [outcome] table sets it.",
    )
    bdi_bands: Literal["published", "kwho-cnn"] = Field(
        "published",
        description="The classes of the target bdi: those of its manual, or of that preset's paper.",
    )
    visits: Literal["first", "all"] = Field(
        "first", description="Without [outcome]: use each subject's first recorded visit, or pool all visits."
    )
    task: Annotated[str, AfterValidator(validate_task_name)] = Field(
        "classes", description="classes for classification, or score for regression on the target's points."
    )
    classes: tuple[ShortText, ...] = Field(
        (),
        max_length=20,
        description="The class names, with the positive class last. Empty means those of the data, or in a "
        "federation HC and MDD.",
    )
    signals: tuple[SignalName, ...] = Field(
        (), description="Any of eeg, speech and table. Empty means those that the data has."
    )
    covariates: CovariateRanges = ()
    signal_tables: tuple[tuple[str, SerializeAsAny[Section]], ...] = ()
    selection: SelectionSettings = SelectionSettings()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    split: SplitSettings = SplitSettings()
    federation: FederationSettings = FederationSettings()
    privacy: PrivacySettings = PrivacySettings()
    analysis: AnalysisSettings = AnalysisSettings()
    outcome: OutcomeSettings | None = Field(None, exclude_if=lambda outcome: outcome is None)

    @classmethod
    def get_key_types(cls) -> dict[str, Any]:
        """Return the type of each allowed key, with a key per signal instead of `signal_tables`."""
        tables = [(name, signal.settings_class) for name, signal in SIGNALS.items()]
        return _inline_signal_tables(super().get_key_types() | {"signal_tables": tables})

    @model_validator(mode="before")
    @classmethod
    def _collect_signal_tables(cls, values: Any) -> Any:
        """Move the signals' tables in `values` into `signal_tables`.

        There is one for each default signal, and for any other signal that `values` lists or configures.
        """
        if not isinstance(values, dict):
            return values
        listed_signals = values.get("signals")
        requested_names = [
            *get_default_signals(),
            *values,
            *(listed_signals if isinstance(listed_signals, list | tuple) else ()),
        ]
        settings_classes: Any = tuple(
            (name, signal.settings_class) for name, signal in SIGNALS.items() if name in requested_names
        )
        tables = _create_tables_model(settings_classes).model_validate(
            {name: values.get(name, {}) for name, _ in settings_classes}
        )
        other_values = {key: value for key, value in values.items() if key not in SIGNALS}
        return other_values | {"signal_tables": tuple(tables)}

    @model_validator(mode="before")
    @classmethod
    def _apply_privacy_method(cls, values: Any) -> Any:
        """Infer `privacy.method`, and replace the default encoder by "linear" for one-release training.

        Raises ValueError if one-release training is combined with another neural encoder.
        """
        if not isinstance(values, dict):
            return values
        values = _infer_privacy_method(values)
        model, privacy = values.get("model", {}), values.get("privacy")
        if not (isinstance(model, dict) and isinstance(privacy, dict) and privacy.get("epsilon")):
            return values
        if privacy.get("method", "one-release") != "one-release":
            return values
        if model.get("encoder", "linear") not in ("linear", ModelSettings().encoder):
            raise ValueError("privacy.method: one-release trains no network. Leave out model.encoder.")
        return values | {"model": model | {"encoder": "linear"}}

    @model_validator(mode="before")
    @classmethod
    def _replace_unused_encoder(cls, values: Any) -> Any:
        """Set `model.encoder` to "linear" if no listed signal uses it, so that results report it as such."""
        signals = values.get("signals") if isinstance(values, dict) else None
        if not (signals and isinstance(signals, list | tuple) and isinstance(values.get("model", {}), dict)):
            return values
        linear_signals = [name for name, signal in SIGNALS.items() if signal.encoder == "linear"]
        if not all(name in linear_signals for name in signals):
            return values
        return values | {"model": values.get("model", {}) | {"encoder": "linear"}}

    @model_validator(mode="before")
    @classmethod
    def _apply_outcome(cls, values: Any) -> Any:
        """Set `target` and `task` from any `[outcome]` table. Raises ValueError if another target is set."""
        if not (isinstance(values, dict) and isinstance(outcome := values.get("outcome"), dict)):
            return values
        if values.get("target", "label") not in ("label", *OUTCOME_KINDS):
            raise ValueError("target: leave this out, since [outcome] sets it.")
        kind = outcome.get("kind", "response")
        return values | {"target": kind, "task": "score" if kind == "change" else "classes"}

    @model_serializer(mode="wrap")
    def _serialize_signal_tables(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return _inline_signal_tables(dump(self))

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if len(self.classes) == 1 or len({name.casefold() for name in self.classes}) < len(self.classes):
            raise ValueError("classes: give two or more different names.")
        if self.target != "label" and self.classes and self.classes != self.get_default_classes():
            raise ValueError(f"classes: leave this out, since the target {self.target} sets the classes.")
        TASKS[self.task](self).validate_study()
        if any(self.target in getattr(settings, "columns", ()) for _, settings in self.signal_tables):
            raise ValueError(f"table.columns: {self.target} is the target, so the model must not see it.")
        if len(set(self.signals)) < len(self.signals):
            raise ValueError("signals: names a signal twice.")
        if self.federation.patience and not self.has_round_validation:
            raise ValueError("federation.patience: needs split.validation above 0, and no privacy.epsilon.")
        if self.has_epsilon and self.selection.method != "none":
            raise ValueError(
                "selection.method: must be 'none' with privacy.epsilon, because one subject changes "
                "the classifier that evaluates all others, so clipping cannot bound their effect on fitness."
            )
        return self

    @property
    def target_scale(self) -> Scale:
        """The scale of a target other than the label. Raises FedmddError if its range is unknown."""
        if self.outcome:
            return self.outcome.build_scale(dict(self.covariates))
        if (self.target, self.bdi_bands) == ("bdi", "kwho-cnn"):
            return KWHO_BDI_SCALE
        return get_column_scale(self.target, dict(self.covariates), "target")

    def list_target_names(self) -> tuple[str, ...]:
        """Return the targets that an analysis plan must allow for this study."""
        return (self.target, self.outcome.scale) if self.outcome else (self.target,)

    def get_default_classes(self) -> tuple[str, ...]:
        """Return HC and MDD for the target "label", and otherwise the classes of `target_scale`."""
        return DEPRESSION_CLASSES if self.target == "label" else tuple(self.target_scale.bands)

    def get_signal_settings(self, signal: str) -> Any:
        """Return the settings table of `signal`, such as `[eeg]`."""
        return dict(self.signal_tables)[signal]

    @property
    def configured_signals(self) -> tuple[str, ...]:
        """The signals that the study has settings for, whether or not it uses them."""
        return tuple(name for name, _ in self.signal_tables)

    @property
    def requested_signals(self) -> tuple[str, ...]:
        """The signals to use if the data has them: `signals`, or every configured one if it is empty."""
        return self.signals or self.configured_signals

    def get_input_names(self, signal: str) -> tuple[str, ...]:
        """Return the names of the model inputs that are computed from `signal`.

        They are `signal` for its windows, then "SIGNAL_summary" if it also has summary features.
        """
        return (
            (signal, signal + _SUMMARY_SUFFIX)
            if SIGNALS[signal].get_summary_names(self.get_signal_settings(signal))
            else (signal,)
        )

    def get_feature_names(self, input_name: str) -> list[str]:
        """Return the name of each feature of the model input `input_name`, as "family: detail"."""
        signal = SIGNALS[get_signal_name(input_name)]
        get_names = signal.get_summary_names if is_summary_input(input_name) else signal.get_feature_names
        return get_names(self.get_signal_settings(signal.name))

    def get_frame_count(self, input_name: str) -> int:
        """Return the number of frames per window of the model input `input_name`, 1 for a summary."""
        return (
            1
            if is_summary_input(input_name)
            else SIGNALS[input_name].get_frame_count(self.get_signal_settings(input_name))
        )

    def get_unresolved_inventories(self) -> dict[str, Inventory]:
        """Return the `Inventory` of each requested signal whose electrodes or columns are not listed.

        The result is keyed by signal. A run fills each such empty list with the items that the sites have in
        common.
        """
        inventories = {signal: SIGNALS[signal].inventory for signal in self.requested_signals}
        return {
            signal: inventory
            for signal, inventory in inventories.items()
            if inventory and not self.get_inventory_items(signal)
        }

    def resolve_inventory(self, signal: str, availability: Iterable[bool]) -> "Study":
        """Return a copy whose electrodes for `signal` are selected from those that are available.

        `availability` has a flag for each possible electrode, in the order of the signal's
        `inventory.candidates`. If none is set, the signal's list of electrodes or columns is empty.
        """
        inventory = SIGNALS[signal].inventory
        assert inventory
        return self.copy_with_inventory_items(
            signal, inventory.select_inputs(list(itertools.compress(inventory.candidates, availability)))
        )

    def copy_with_inventory_items(self, signal: str, names: tuple[str, ...]) -> "Study":
        """Return a copy in which the electrodes or columns of `signal` are `names`, without validation."""
        inventory = SIGNALS[signal].inventory
        assert inventory
        tables = dict(self.signal_tables) | {
            signal: self.get_signal_settings(signal).model_copy(update={inventory.settings_key: names})
        }
        return self.model_copy(update={"signal_tables": tuple(tables.items())})

    def get_inventory_items(self, signal: str) -> tuple[str, ...]:
        """Return the electrodes or columns of `signal`, or () if it has no inventory."""
        inventory = SIGNALS[signal].inventory
        return getattr(self.get_signal_settings(signal), inventory.settings_key) if inventory else ()

    def copy_with_empty_inventories(self) -> "Study":
        """Return a copy with every signal's list of electrodes or columns emptied.

        That is how the study may have been before a run filled them in.
        """
        signals = [signal for signal in self.configured_signals if SIGNALS[signal].inventory]
        return functools.reduce(lambda study, signal: study.resolve_inventory(signal, ()), signals, self)

    def get_reference_size(self, signal: str) -> int:
        """Return the number of federation-wide statistics to which the features of `signal` adapt.

        They form the reference of an adaptation such as vocal tract length normalisation. Returns 0 if the
        signal needs none.
        """
        adaptation = SIGNALS[signal].adaptation
        return adaptation.get_reference_size(self.get_signal_settings(signal)) if adaptation else 0

    @property
    def has_epsilon(self) -> bool:
        """Whether the study sets `privacy.epsilon`, so that its noise meets a budget and covers
        counts too.
        """
        return self.privacy.epsilon is not None

    @property
    def has_noise(self) -> bool:
        """Whether every sum is clipped per subject and noised, which is the default."""
        return self.get_noise_obstacle() is None

    def get_noise_obstacle(self) -> str | None:
        """Return the setting because of which the study runs without noise, or None if it has noise."""
        if not (self.privacy.noise or self.has_epsilon):
            return "privacy.noise is false"
        if self.selection.method != "none":
            return f"selection.method is {self.selection.method}, which cannot be clipped per subject"
        if self.model.encoder == "attention-cnn" and not self.has_epsilon:
            return "model.encoder is attention-cnn, whose batch normalisation cannot be clipped per subject"
        if not TASKS[self.task](self).noisy_statistics:
            return f"the task {self.task} has no metrics that can be clipped per subject"
        return None

    def copy_without_noise(self) -> "Study":
        """Return a copy with `privacy.noise` false and no `privacy.epsilon`."""
        return self.model_copy(
            update={"privacy": self.privacy.model_copy(update={"noise": False, "epsilon": None})}
        )

    @property
    def uses_one_release(self) -> bool:
        """Whether the study trains by the differentially private method "one-release".

        False if any requested signal lacks the fixed low-dimensional projection of its features that the
        method needs.
        """
        coarse_inputs = (
            SIGNALS[signal].build_coarse_input(self.get_signal_settings(signal))
            for signal in self.requested_signals
        )
        return self.has_epsilon and self.privacy.method == "one-release" and all(coarse_inputs)

    @property
    def can_validate_with_updates(self) -> bool:
        """Whether a round's validation can be sent with the next round's update.

        It cannot if only a subset of sites trains in each round, because validation must cover the whole
        roster.
        """
        return self.has_round_validation and self.federation.site_fraction == 1

    @property
    def has_round_validation(self) -> bool:
        """Whether each round is evaluated on the validation split.

        False with `privacy.epsilon`, where it would cost too much of the budget.
        """
        return self.split.validation > 0 and not self.has_epsilon

    @property
    def should_train_within_sites(self) -> bool:
        """Whether the loss balances the classes within each site.

        False with `privacy.epsilon`, where a subject's loss must not depend on the site's class counts.
        """
        return self.training.within_sites and self.training.balance_classes and not self.has_epsilon

    @property
    def should_evaluate_within_sites(self) -> bool:
        """Whether metrics are site-stratified.

        False with `privacy.epsilon`, and for shards of one directory, which do not differ in equipment.
        """
        return self.federation.real_sites and not self.has_epsilon

    @classmethod
    def from_stored(cls, values: dict[str, Any]) -> "Study":
        """Return the study from `values`, a complete dump by this or any earlier version.

        A setting that the dump lacks gets the value that reproduces the behaviour of that version.
        """
        # Before `privacy.noise` existed, only a study with `privacy.epsilon` had noise.
        noise_default = {"privacy": {"noise": values.get("privacy", {}).get("epsilon") is not None}}
        return cls.model_validate(
            merge_settings(
                merge_settings(_VERSION_0_2_DEFAULTS | _TOP_LEVEL_LEGACY_VALUES, noise_default), values
            )
        )

    def compute_digest(self) -> str:
        """Return the hexadecimal SHA-256 of all settings, which is what a hospital approves.

        A setting that version 0.2 lacked is omitted while it has that version's behaviour, so that a study
        stored by 0.2 keeps its digest.
        """
        values = {
            key: value
            for key, value in json.loads(self.model_dump_json()).items()
            if (key, value) not in _TOP_LEVEL_LEGACY_VALUES.items()
        }
        if self.task == "classes":
            del values["task"]
        if self.analysis == AnalysisSettings():
            del values["analysis"]
        if self.has_epsilon or not self.privacy.noise:
            del values["privacy"]["noise"]
        for table_name, legacy_values in _VERSION_0_2_DEFAULTS.items():
            values[table_name] = {
                key: value
                for key, value in values[table_name].items()
                if (key, value) not in legacy_values.items()
            }
        return hashlib.sha256(to_json(values)).hexdigest()

    def copy_with_changes(self, **changes: Any) -> "Study":
        """Return a validated copy with `changes` merged in, such as `seed=1, federation={"rounds": 5}`.

        A value of None leaves its setting unchanged. Raises FedmddError if the result is invalid.
        """
        return validate_settings(
            Study, merge_settings(self.model_dump(), _infer_privacy_method(changes)), "The study"
        )


def _infer_privacy_method(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with `privacy.method` defaulting to "gradient" if they name a neural encoder."""
    model, privacy = values.get("model"), values.get("privacy") or {}
    if (
        isinstance(model, dict)
        and isinstance(privacy, dict)
        and (model.get("encoder") or "linear") != "linear"
    ):
        return values | {"privacy": {"method": "gradient"} | privacy}
    return values


def is_summary_input(input_name: str) -> bool:
    """Return whether the model input `input_name` is a signal's summary, rather than its windows."""
    return input_name.endswith(_SUMMARY_SUFFIX)


def get_signal_name(input_name: str) -> str:
    """Return the name of the signal that the model input `input_name` is computed from."""
    return input_name.removesuffix(_SUMMARY_SUFFIX)


@functools.cache
def _create_tables_model(settings_classes: tuple[tuple[str, type[Section]], ...]) -> type[Section]:
    """Return a pydantic model with a field per signal, so that an error names both the table and the key."""
    fields: dict[str, Any] = dict(settings_classes)
    return create_model("Study", __base__=Section, **fields)


def _inline_signal_tables(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with "signal_tables" replaced in position by its tables, since key order is hashed."""
    inlined: dict[str, Any] = {}
    for key, value in values.items():
        inlined.update(value if key == "signal_tables" else {key: value})
    return inlined


def merge_settings(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` merged in recursively. A value of None in `changes` is ignored."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = merge_settings(base[key], value)
        elif value is not None:
            merged[key] = value
    return merged
