"""The messages of a run. Each is a JSON head and a binary body inside a Flower record."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Annotated, Literal

import safetensors.numpy
from blake3 import blake3
from flwr.app import ConfigRecord, RecordDict
from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, PlainSerializer, TypeAdapter

from fedmdd_common.arrays import Array
from fedmdd_common.config.cross_validation import FoldFit
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import get_signal_name
from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.protocol.names import RunId, SiteName, StageName
from fedmdd_common.settings import Section

MessageKind = Literal["hello", "offer", "roster", "match", "sum", "sums", "deliver"]
_MAX_BUNDLE_SIZE = 1000


_BUNDLE_HEAD_ADAPTER = TypeAdapter[list[tuple[str, int]]](
    Annotated[list[tuple[str, NonNegativeInt]], Field(min_length=1, max_length=_MAX_BUNDLE_SIZE)]
)


class ErrorCode(IntEnum):
    """The codes of error replies. They do not overlap with Flower's own."""

    REJECTED = 101  # the site's policy or data do not permit the request
    APPROVAL_PENDING = 102  # the site's staff have not yet approved the study
    INTERNAL_ERROR = 103  # an error at the site, whose details are only in the site's log
    DISCONNECTED = 104  # the connection ended
    STATE_CHANGED = 105  # the site's data or state has changed since it joined the run
    DATA_UNAVAILABLE = 106  # the site's recordings cannot be reached at present


@dataclass(frozen=True)
class Packet:
    """The content of a message: a JSON `head` and a binary `body`."""

    head: str = "{}"
    body: bytes = field(default=b"", repr=False)

    @cached_property
    def record(self) -> RecordDict:
        """The packet as the content of a Flower `Message`."""
        return RecordDict({"fedmdd": ConfigRecord({"head": self.head, "body": self.body})})

    @classmethod
    def from_record(cls, content: RecordDict) -> "Packet":
        """Return the packet in the `content` of a Flower message. Raises `ValueError` if it has none."""
        record = content.get("fedmdd")
        head, body = (record.get("head"), record.get("body")) if record is not None else (None, None)
        if not isinstance(head, str) or not isinstance(body, bytes):
            raise ValueError(
                "the content is not a fedmdd message: its record 'fedmdd' has a head of type "
                f"{type(head).__name__} and a body of type {type(body).__name__}; expected str and bytes"
            )
        return cls(head, body)

    @classmethod
    def from_packets(cls, packets: Sequence["Packet"]) -> "Packet":
        """Return one packet that bundles `packets`, so that they need only one round trip."""
        heads = [(packet.head, len(packet.body)) for packet in packets]
        return cls(
            _BUNDLE_HEAD_ADAPTER.dump_json(heads).decode(), b"".join(packet.body for packet in packets)
        )

    def to_packets(self) -> list["Packet"]:
        """Return the packets that `from_packets` bundled. Raises `ValueError` if the head is malformed."""
        heads = _BUNDLE_HEAD_ADAPTER.validate_json(self.head)
        end_offsets = itertools.accumulate(size for _, size in heads)
        return [
            Packet(head, self.body[end - size : end])
            for (head, size), end in zip(heads, end_offsets, strict=True)
        ]

    def __len__(self) -> int:
        return len(self.head) + len(self.body)

    def compute_digest(self) -> bytes:
        """Return the 32-byte BLAKE3 digest of the head and the body.

        A site hashes everything that it receives and sends, and SHA-256 takes five times as long.
        """
        return blake3(self.head.encode()).update(self.body).digest()


class Header(Section):
    """The base class of the JSON heads of packets. Fields of type `bytes` are encoded as base64."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", arbitrary_types_allowed=True)

    def to_packet(self, body: bytes = b"") -> Packet:
        """Return a packet with this object as its JSON head, and `body`."""
        return Packet(self.model_dump_json(), body)


_parse_fitted_study = lru_cache(maxsize=256)(FittedStudy.model_validate_json)
# A fitted study is sent as a nested JSON string, so that a site can cache its validation across rounds.
_FittedStudyAsText = Annotated[
    FittedStudy,
    PlainSerializer(lambda fitted: fitted.model_dump_json(), str),
    BeforeValidator(lambda fitted: _parse_fitted_study(fitted) if isinstance(fitted, str) else fitted),
]


class Request(Header):
    """A request for a site's contribution to one stage's sum.

    It includes the fitted study, so a site that restarts needs no earlier request.
    """

    run: RunId
    proposal: bytes = b""  # the digest of the roster's `RunConfig`
    stage: StageName
    fitted: _FittedStudyAsText
    round: int = Field(0, ge=0)
    with_validation: bool = True  # whether an update also validates the weights that it starts from
    view: str | None = None  # the name of a model input: a signal, or its summary
    temperature: float = Field(1.0, gt=0)
    array: Array | None = Field(None, exclude=True)  # the weights, or a population of feature masks
    fit: FoldFit | None = None  # the cross-validation model that the request is for
    # The models to evaluate, each with its weights.
    models: tuple["Request", ...] = Field((), max_length=_MAX_BUNDLE_SIZE)

    @property
    def required_input_name(self) -> str:
        """The model input named by `view`. Raises `RequestRejectedError` unless the fitted study has it."""
        if self.view is None or self.view not in self.fitted.input_names:
            raise RequestRejectedError(
                f"request.view for stage {self.stage!r} is {self.view!r:.80}; "
                f"expected one of {list(self.fitted.input_names)}."
            )
        return self.view

    @property
    def required_signal(self) -> str:
        """The signal of `required_input_name`, with the same validation."""
        return get_signal_name(self.required_input_name)

    @property
    def required_array(self) -> Array:
        """The request's `array`. Raises `RequestRejectedError` if it is None."""
        if self.array is None:
            raise RequestRejectedError(f"request.array for stage {self.stage!r} is None; expected an array.")
        return self.array

    def pack(self) -> Packet:
        """Return the request as a packet, with its arrays and those of `models` as a safetensors body."""
        arrays = self._collect_arrays()
        for index, model in enumerate(self.models):
            arrays |= {f"{index}/{name}": array for name, array in model._collect_arrays().items()}
        return self.to_packet(safetensors.numpy.save(arrays))

    @classmethod
    def unpack(cls, packet: Packet) -> "Request":
        """Return the request, with its arrays, that `pack` encoded as `packet`."""
        request = cls.model_validate_json(packet.head)
        arrays_by_prefix = defaultdict[str, dict[str, Array]](dict)
        for key, array in safetensors.numpy.load(packet.body).items():
            prefix, _, name = key.rpartition("/")
            arrays_by_prefix[prefix][name] = array
        models = tuple(
            model._attach_arrays(arrays_by_prefix[str(index)], ())
            for index, model in enumerate(request.models)
        )
        return request._attach_arrays(arrays_by_prefix[""], models)

    def _collect_arrays(self) -> dict[str, Array]:
        """Return the fitted study's arrays by name, and the request's own, if any, as "array"."""
        return self.fitted.arrays | ({} if self.array is None else {"array": self.array})

    def _attach_arrays(self, arrays: dict[str, Array], models: tuple["Request", ...]) -> "Request":
        """Return a copy with `models` and with `arrays`, named as by `_collect_arrays`. Modifies `arrays`."""
        array = arrays.pop("array", None)
        fitted = self.fitted.model_copy(update={"arrays": arrays})
        return self.model_copy(update={"array": array, "fitted": fitted, "models": models})


class Upload(Header):
    """A site's reply to a `Request`. The body is its encoded vector, and `figures` its unmasked metrics."""

    figures: dict[Annotated[str, Field(max_length=40)], float] = Field(default_factory=dict, max_length=10)


class RecordingTags(Header):
    """A site's reply to the roster. The body has a keyed hash (tag) of each of its recordings.

    `keys` has the key of the tags, encrypted for each peer.
    """

    keys: dict[SiteName, bytes] = Field(default_factory=dict, max_length=1000)


class MatchRequest(Header):
    """A request to compare the tags of `site`, which are the body, with the recipient's own recordings."""

    run: RunId
    proposal: bytes  # the digest of the roster's `RunConfig`
    site: SiteName
    key: bytes  # the key of the tags, encrypted for the recipient


class ChallengeResponse(Header):
    """A site's reply to "hello": its signature of the server's random challenge, and its PEM certificate."""

    signature: bytes
    certificate: bytes


class ModelDelivery(Header):
    """The delivery of the trained model of `run` to a site. The body is the model file."""

    run: RunId
