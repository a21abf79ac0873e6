"""The registry of encoders, which maps `model.encoder` to the function that builds the Keras layers."""

import functools
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.runtime.lazy import Lazy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoder:
    """An encoder: `build(window, settings, private)` maps a Keras tensor (frames, features) to a vector.

    `settings` is the study's `[model]` table, and `private` is whether the study uses differential privacy.
    If `build` is None, the model input has only its linear head.
    """

    build: Callable[[Any, Any, bool], Any] | None
    # Whether the flat weight vector orders LSTM gates as input, candidate, forget, output. Model files,
    # checkpoints and ledger digests have that order, whereas Keras has the forget gate second.
    swaps_lstm_gates: bool = False


ENCODERS = {
    "bilstm": Encoder(Lazy("fedmdd_common.models.encoders:build_bilstm"), swaps_lstm_gates=True),
    "lstm": Encoder(Lazy("fedmdd_common.models.encoders:build_lstm"), swaps_lstm_gates=True),
    "cnn": Encoder(Lazy("fedmdd_common.models.encoders:build_cnn")),
    "attention-cnn": Encoder(Lazy("fedmdd_common.models.encoders:build_attention_cnn")),
    "linear": Encoder(None),
}
PLUGIN_PREFIX = "plugin:"  # the prefix of an encoder that another package provides
ENTRY_POINT_GROUP = "fedmdd.encoders"


def validate_encoder_name(name: str) -> str:
    """Return `name` if it is in `ENCODERS` or has the form "plugin:NAME", or else raise ValueError.

    Only the syntax of a plugin's name is checked, because the server has no plugins installed.
    """
    if name not in ENCODERS and not re.fullmatch(rf"{PLUGIN_PREFIX}[\w.-]{{1,60}}", name, re.ASCII):
        raise ValueError(
            f"must be one of {', '.join(map(repr, ENCODERS))} or '{PLUGIN_PREFIX}NAME', not {name!r:.60}."
        )
    return name


def get_encoder(name: str) -> Encoder:
    """Return the built-in or plugin encoder called `name`.

    A plugin is resolved only when its layers are built, which the server never does.
    """
    return ENCODERS[name] if name in ENCODERS else _create_plugin_encoder(name.removeprefix(PLUGIN_PREFIX))


@functools.cache
def find_installed_plugin(name: str) -> Lazy:
    """Return a lazy reference to the build function of the plugin `name`, without importing it.

    Raises RequestRejectedError unless exactly one installed entry point has that name.
    """
    references = {entry_point.value for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name)}
    if len(references) != 1:
        raise RequestRejectedError(
            f"the encoder {name} needs one installed package that provides it, but found {len(references)}."
        )
    return Lazy(references.pop())


@functools.cache
def _create_plugin_encoder(name: str) -> Encoder:
    """Return an encoder that calls the plugin `name`, and raises RequestRejectedError if that fails."""

    def build_encoder(window: Any, settings: Any, private: bool) -> Any:
        build_plugin = find_installed_plugin(name)
        try:
            encoding = build_plugin(window, settings, private)
        except Exception as error:
            log.exception("The encoder %s failed.", name)
            raise RequestRejectedError(
                f"the encoder {name} raised {type(error).__name__} while building its layers."
            ) from error
        if len(getattr(encoding, "shape", ())) != 2:
            raise RequestRejectedError(f"the encoder {name} must return one vector for each window.")
        return encoding

    return Encoder(build_encoder)
