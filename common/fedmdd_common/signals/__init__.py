"""The registry of signal types (model inputs). Each has a subpackage and an entry in `SIGNALS`."""

from typing import Annotated, Any

from fedmdd_common.settings import create_choice_validator
from fedmdd_common.signals.eeg import EEG
from fedmdd_common.signals.signal import Signal
from fedmdd_common.signals.speech import SPEECH
from fedmdd_common.signals.table import TABLE

# Insertion order determines the order of a model's branches.
SIGNALS: dict[str, Signal[Any]] = {signal.name: signal for signal in (EEG, SPEECH, TABLE)}

SignalName = Annotated[str, create_choice_validator(SIGNALS)]


def get_default_signals() -> tuple[str, ...]:
    """Return the names of the signals that a study uses, and a policy allows, when it lists none."""
    return tuple(name for name, signal in SIGNALS.items() if signal.enabled_by_default)
