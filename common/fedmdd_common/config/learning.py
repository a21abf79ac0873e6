"""The study's `[model]`, `[training]` and `[split]` tables."""

import math
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    StrictBool,
    StrictFloat,
    StrictInt,
    model_validator,
)

from fedmdd_common.config.encoders import validate_encoder_name
from fedmdd_common.settings import Section

_OptionToken = Annotated[str, Field(pattern=r"^[\w.-]{1,60}$")]  # cannot contain a path separator
_Options = Annotated[
    tuple[tuple[_OptionToken, StrictBool | StrictInt | StrictFloat | _OptionToken], ...],
    BeforeValidator(lambda table: sorted(table.items()) if isinstance(table, dict) else table),
    PlainSerializer(dict),
]


class ModelSettings(Section):
    """The `[model]` table: the network's architecture."""

    encoder: Annotated[str, AfterValidator(validate_encoder_name)] = Field(
        "bilstm", description="One of bilstm, lstm, cnn, attention-cnn, linear, or plugin:NAME."
    )
    # A table in TOML and JSON, and a tuple of (key, value) pairs in Python.
    options: _Options = Field((), max_length=50, description="The settings of a plugin encoder.")
    units: int = Field(
        32, ge=1, le=1024, description="LSTM units per direction. A CNN has twice as many filters."
    )
    layers: int = Field(1, ge=1, le=4, description="The number of encoder layers.")
    dense: tuple[int, ...] = Field(
        (), max_length=4, description="Widths of dense layers after the concatenation."
    )
    dropout: float = Field(0.3, ge=0, lt=1, description="The dropout rate on each encoder's output.")
    linear_path: bool = Field(True, description="Add a linear head on each window's mean and log variance.")
    linear_size: int = Field(
        30,
        ge=0,
        le=1_000_000,
        description="A linear head with more features than this has its inputs scaled down, so that its "
        "prior is as strong as with this many. 0 disables the scaling.",
    )
    encoder_input: Literal["changes", "windows"] = Field(
        "changes",
        description="What the encoder receives if there is a linear head: each window minus its mean "
        "(changes), or the whole window (windows).",
    )

    def compute_linear_scale(self, feature_count: int) -> float:
        """Return the output scale, at most 1, of a linear head with `feature_count` features.

        It gives a head with more than `linear_size` features the prior variance of one with `linear_size`.
        """
        return min(1, math.sqrt(self.linear_size / feature_count)) if self.linear_size else 1

    @model_validator(mode="after")
    def _validate_dense_widths(self) -> Self:
        if not all(1 <= width <= 1024 for width in self.dense):
            raise ValueError("each width in dense must be from 1 to 1024.")
        return self


class TrainingSettings(Section):
    """The `[training]` table: the hyperparameters of local training at each site."""

    optimizer: Literal["sgd", "adam"] = Field(
        "sgd", description="The local optimiser. Adam's state is reset each round."
    )
    learning_rate: float = Field(0.05, gt=0, le=10, description="The local optimiser's learning rate.")
    weight_decay: float = Field(
        4.0,
        ge=0,
        le=1000,
        description="The L2 penalty. It is divided by the federation's number of training subjects.",
    )
    local_epochs: int = Field(1, ge=0, le=100, description="Epochs in each round at each site.")
    batch_size: int = Field(32, ge=1, le=4096, description="Windows per minibatch.")
    windows_per_subject: int = Field(
        32, ge=1, le=1024, description="Windows sampled from each subject per epoch."
    )
    balance_classes: bool = Field(True, description="Balance the classes in the loss.")
    noise: float = Field(
        0.3,
        ge=0,
        le=10,
        description="The standard deviation of the Gaussian offset added to each standardised feature of "
        "a window.",
    )
    signal_dropout: float = Field(
        0.3,
        ge=0,
        le=1,
        description="The probability of dropping one signal from a training row that has several.",
    )
    within_sites: bool = Field(
        True,
        description="Balance the classes within each site. Without it, and with privacy.epsilon, the "
        "loss is weighted by the whole federation's counts.",
    )
    encoder_learning_rate: float = Field(
        0.005,
        ge=0,
        le=10,
        description="Adam's learning rate for the encoders, which then train separately from the linear "
        "heads. With 0, all weights train jointly, using optimizer and weight_decay.",
    )
    encoder_weight_decay: float = Field(
        0.1, ge=0, le=1000, description="The encoders' L2 penalty, if they train separately."
    )


class SplitSettings(Section):
    """The `[split]` table: the fractions of each site's subjects that are held out."""

    validation: float = Field(
        0.15,
        ge=0,
        le=0.5,
        description="The fraction of each site's subjects for learning curves, early stopping and "
        "calibration.",
    )
    test: float = Field(
        0.2,
        ge=0,
        le=0.5,
        description="The fraction of each site's subjects for the final metrics.",
    )

    @model_validator(mode="after")
    def _validate_held_out_fraction(self) -> Self:
        if self.validation + self.test > 0.8:
            raise ValueError(
                f"validation and test together must be at most 0.8, not {self.validation + self.test:g}."
            )
        return self
