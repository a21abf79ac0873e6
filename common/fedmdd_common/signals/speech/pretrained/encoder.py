"""What the rest of fedmdd needs to know about a pretrained speech encoder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedmdd_common.arrays import Floats
from fedmdd_common.storage.pinned_weights import PinnedWeights


@dataclass(frozen=True, kw_only=True, eq=False)
class PretrainedEncoder:
    """A frozen Keras model whose mean activations over a recording's speech are the recording's summary.

    The server imports every entry, so wrap a function that needs a heavy library in `Lazy`. Both functions
    are called after TensorFlow is loaded, so their module may import Keras at its top.
    """

    name: str  # the value of `speech.embedding` in a study
    weights: PinnedWeights
    sample_rate: int  # in Hz, of the samples that `preprocess` takes
    # From float32 mono samples, 0.2 to about 10 s, to the model's input, without the batch axis.
    preprocess: Callable[[Floats], Floats]
    # From the path of the verified weights to a functional Keras model with one input, whose time axis has
    # size None, and one output (batch, frames, features).
    build_model: Callable[[Path], Any]
    hop_seconds: float  # output frame i is centred i * hop_seconds after the first sample
    feature_names: tuple[str, ...]  # one for each output feature, as "family: detail"
