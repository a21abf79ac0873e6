"""The model file: safetensors arrays and one JSON header, so that loading it runs no code."""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from blake3 import blake3
from safetensors import SafetensorError

from fedmdd_common import __version__
from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.table_values import ID_FINGERPRINT_PREFIX
from fedmdd_common.errors import FedmddError
from fedmdd_common.models.card import Card
from fedmdd_common.storage.checksums import compute_checksum
from fedmdd_common.storage.files import check_format_version
from fedmdd_common.tasks import get_task

FORMAT = 3
MAX_MODEL_FILE_BYTES = 1 << 30
# The name suffixes of the arrays that preprocess a model input.
INPUT_ARRAY_SUFFIXES = (".mean", ".scale", ".frame_std", ".logged", ".asinh_unit", ".selected", ".reference")
LABELLED_FINGERPRINTS = "labelled.fingerprints"  # the name of a uint8 array (n_recordings, n_bytes)


def format_array_name(name: str, signals: Sequence[str]) -> str:
    """Return the name of the array `name` for the signal subset `signals`, such as "eeg+speech.offset"."""
    return f"{'+'.join(signals)}.{name}"


def get_output_offset(fitted: FittedStudy, signals: Sequence[str]) -> Floats:
    """Return the offset (n_outputs,) added to the calibrated outputs of a subject with exactly `signals`.

    It comes from `fedmdd adapt`, or for regression is the training subjects' mean target. Otherwise it is
    zero.
    """
    output_count = get_task(fitted.study).output_count
    return fitted.arrays.get(format_array_name("offset", signals), np.zeros(output_count))


def compute_model_digest(fitted: FittedStudy, weights: Floats, temperature: float) -> str:
    """Return the hexadecimal BLAKE3 digest of all that determines a model's outputs.

    That is the flat `weights`, the `temperature`, the preprocessing and offset arrays of `fitted`, and its
    study's task, features and architecture.
    """
    settings = fitted.study.model_dump(mode="json")
    settings = {key: settings[key] for key in ("target", "task", "classes", "model", *fitted.signals)}
    arrays = {
        name: array
        for name, array in fitted.arrays.items()
        if name.endswith((*INPUT_ARRAY_SUFFIXES, ".offset", "encoder_weight", "linear_weight"))
    }
    return _compute_model_checksum(json.dumps([settings, float(temperature)]), arrays | {"weights": weights})


@dataclass(frozen=True)
class StoredModel:
    """The contents of a model file: the fitted study, flat weights, calibration temperature and card."""

    fitted: FittedStudy
    weights: Floats
    temperature: float
    card: Card

    def get_offset(self, signals: Sequence[str]) -> Floats:
        """Return the output offset (n_outputs,) for a subject with exactly `signals`."""
        return get_output_offset(self.fitted, signals)

    def compute_digest(self) -> str:
        """Return the hexadecimal digest by which a site recognises or approves this model."""
        return compute_model_digest(self.fitted, self.weights, self.temperature)

    @property
    def labelled_fingerprints(self) -> set[str]:
        """The fingerprints of the recordings whose labels the model was adapted with.

        The file does not say which digests are of a subject id, so each is given in both forms.
        """
        digests = [row.tobytes().hex() for row in self.fitted.arrays.get(LABELLED_FINGERPRINTS, ())]
        return {prefix + digest for digest in digests for prefix in ("", ID_FINGERPRINT_PREFIX)}

    def to_bytes(self) -> bytes:
        """Return the content of the model file, with a checksum. Equal models give equal bytes."""
        header = {
            "format": FORMAT,
            "release": __version__,
            "fitted": self.fitted.model_dump(mode="json"),
            "temperature": self.temperature,
            "card": self.card.to_json(),
        }
        arrays = self.fitted.arrays | {"weights": self.weights}
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        header_json = json.dumps(header)
        # One metadata entry, since safetensors orders several arbitrarily and the bytes must be reproducible.
        checksummed_json = (
            f'{header_json[:-1]}, "checksum": "{_compute_model_checksum(header_json, arrays)}"}}'
        )
        return safetensors.numpy.save(arrays, {"fedmdd": checksummed_json})

    @classmethod
    def from_bytes(cls, content: bytes, source: str) -> Self:
        """Return the model in the file `content`, which may have this or any earlier format version.

        Raises FedmddError, naming `source`, if it is corrupt, has a newer format, or is not a model file.
        """
        try:
            arrays = safetensors.numpy.load(content)
            (header_length,) = struct.unpack_from("<Q", content)
            header = json.loads(json.loads(content[8 : 8 + header_length])["__metadata__"]["fedmdd"])
            check_format_version(header["format"], FORMAT, source)
            checksum = header.pop("checksum", None)
            if (checksum or header["format"] > 1) and checksum != _compute_model_checksum(
                json.dumps(header), arrays
            ):
                raise ValueError("its checksum is wrong")
            if header["format"] == 1:
                header["fitted"] = header["plan"]
                arrays = {name.replace(".swing", ".frame_std"): array for name, array in arrays.items()}
            weights = arrays.pop("weights")
            fitted = FittedStudy(
                **header["fitted"] | {"study": Study.from_stored(header["fitted"]["study"])}, arrays=arrays
            )
            return cls(fitted, weights, float(header["temperature"]), Card.model_validate(header["card"]))
        except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise FedmddError(f"{source} is not a fedmdd model file, or it is damaged.") from error


def _compute_model_checksum(header: str, arrays: Mapping[str, Array]) -> str:
    """Return the hexadecimal BLAKE3 hash of the JSON `header` and the checksum of each of `arrays`."""
    return blake3(
        json.dumps([header, {name: compute_checksum(arrays[name]) for name in sorted(arrays)}]).encode()
    ).hexdigest()


def read_model(path: Path) -> StoredModel:
    """Return the model in the file `path`, or in `model.fedmdd` if `path` is a run directory.

    Raises FedmddError if the file is larger than 1 GiB or is invalid.
    """
    path = path / "model.fedmdd" if path.is_dir() else path
    if path.stat().st_size > MAX_MODEL_FILE_BYTES:
        raise FedmddError(f"{path} is larger than the limit of 1 GiB for a model file.")
    return StoredModel.from_bytes(path.read_bytes(), str(path))
