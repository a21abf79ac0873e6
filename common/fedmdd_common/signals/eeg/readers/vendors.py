"""Readers of the formats that MNE parses: FIF, EEGLAB, EGI, Neuroscan and Nihon Kohden."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedmdd_common import limits
from fedmdd_common.data_settings import DataSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.readers.files import (
    EXPORT_REMEDY,
    NIHON_KOHDEN_SIGNATURE,
    describe_unsupported_format,
    find_sidecar_files,
)
from fedmdd_common.signals.eeg.readers.raw import use_mne, wrap_mne_raw
from fedmdd_common.signals.eeg.readers.source import EegSource
from fedmdd_common.signals.recording import Diagnostics

_MIN_ROUGHNESS_RATIO = 1.15
_EPOCHED_DATA_MESSAGE = "is cut into epochs. Export the continuous recording."


def open_fif(path: Path, data_settings: DataSettings, diagnostics: Diagnostics) -> EegSource:
    """Open the FIF file at `path`. Raise FedmddError if it is epoched or split over several files."""
    if path.name.lower().removesuffix(".gz").endswith(("-epo.fif", "_epo.fif")):
        raise FedmddError(_EPOCHED_DATA_MESSAGE)
    with use_mne() as mne:
        raw = mne.io.read_raw_fif(path)
    if len(raw.filenames) > 1:
        raise FedmddError("is split over several files. Save the resting part as one file.")
    return wrap_mne_raw(raw)


def open_eeglab(path: Path, data_settings: DataSettings, diagnostics: Diagnostics) -> EegSource:
    """Open the EEGLAB .set file at `path`.

    Raise FedmddError if it is epoched, or its data file has another stem or an unexpected size.
    """
    from pymatreader import read_mat

    limits.check_file_size(path, limits.MAX_IN_MEMORY_FILE_BYTES)
    with use_mne() as mne:
        fields = read_mat(path, ["EEG", "trials", "ref"])  # MNE drops the reference
        fields = fields.get("EEG", fields)
        if int(fields.get("trials", 1)) > 1:
            raise FedmddError(_EPOCHED_DATA_MESSAGE)
        raw = mne.io.read_raw_eeglab(path)
    data_path = Path(raw.filenames[0])
    if not any(map(data_path.samefile, [path, *find_sidecar_files(path)])):
        raise FedmddError(
            f"stores its samples in {data_path.name}. If they are its own, rename that {path.stem}.fdt."
        )
    if data_path.suffix == ".fdt" and data_path.stat().st_size != 4 * len(raw.ch_names) * raw.n_times:
        raise FedmddError(f"its data file {data_path.name} is truncated, or belongs to another recording.")
    reference = fields.get("ref")
    return replace(wrap_mne_raw(raw), reference=reference if isinstance(reference, str) else "")


def open_egi(path: Path, data_settings: DataSettings, diagnostics: Diagnostics) -> EegSource:
    """Open the EGI simple binary (.raw) file at `path`, which may store microvolts or ADC counts."""
    with use_mne() as mne:
        raw = mne.io.read_raw_egi(path)
    # For a file of ADC counts, MNE misreads the header's microvolts per count as volts per count.
    is_adc_counts = raw.info["chs"][0]["cal"] > 2e-6
    return wrap_mne_raw(raw, microvolts_per_unit=1 if is_adc_counts else 1e6)


def open_mff(path: Path, data_settings: DataSettings, diagnostics: Diagnostics) -> EegSource:
    """Open the EGI .mff directory that contains `path`, naming its vertex channel Cz.

    Raise FedmddError if MNE cannot read it.
    """

    with _wrap_read_errors("an EGI .mff recording"), use_mne() as mne:
        source = wrap_mne_raw(mne.io.read_raw_egi(path.parent))
    # An EGI net is referenced to the vertex, whose channel is flat unless it has been re-referenced.
    vertex_aliases = {"VREF": "Cz", "Vertex Reference": "Cz"}
    return replace(source, channel_names=[vertex_aliases.get(name, name) for name in source.channel_names])


def open_neuroscan(path: Path, data_settings: DataSettings, diagnostics: Diagnostics) -> EegSource:
    """Open the Neuroscan .cnt file at `path`. Raise FedmddError if it is ANT Neuro's .cnt or unreadable."""
    if _read_signature(path).startswith((b"RIFF", b"RF64")):
        raise FedmddError(f"is in ANT Neuro's .cnt format, which is not read. {EXPORT_REMEDY}")
    with _wrap_read_errors("a Neuroscan .cnt recording"), use_mne() as mne:
        try:
            return wrap_mne_raw(mne.io.read_raw_cnt(path))
        except RuntimeError:  # the header does not settle the sample width
            return wrap_mne_raw(_read_cnt_by_smoothness(mne, path))


def _read_cnt_by_smoothness(mne: Any, path: Path) -> Any:
    """Return the .cnt file at `path` as an `mne.io.Raw` with the sample width that gives the smoother signal.

    A wrong width interleaves channels or skips samples. Raise FedmddError if neither is clearly smoother.
    """
    candidates = []
    for data_format in ("int16", "int32"):
        with suppress(ValueError, RuntimeError):
            raw = mne.io.read_raw_cnt(path, data_format=data_format)
            samples = raw.get_data(stop=min(raw.n_times, 10_000))
            roughness = np.abs(np.diff(samples)).mean(axis=1) / (samples.std(axis=1) + 1e-300)
            candidates.append((float(np.median(roughness)), raw))
    (best_roughness, raw), *others = sorted(candidates, key=lambda candidate: candidate[0])
    if any(roughness < _MIN_ROUGHNESS_RATIO * best_roughness for roughness, _ in others):
        raise FedmddError(
            f"is a Neuroscan .cnt file that does not show whether it has 16 or 32 bits. {EXPORT_REMEDY}"
        )
    return raw


def open_nihon_kohden(path: Path, data_settings: DataSettings, diagnostics: Diagnostics) -> EegSource:
    """Open the Nihon Kohden .EEG file at `path`, warning in `diagnostics` if its .21E sidecar is missing.

    Raise FedmddError if it is unreadable or in another format, such as a BrainVision data file.
    """
    if not NIHON_KOHDEN_SIGNATURE.match(_read_signature(path)):
        if path.with_suffix(".vhdr").exists() or path.with_suffix(".vmrk").exists():
            raise FedmddError(describe_unsupported_format(path))
        raise FedmddError(
            f"is not Nihon Kohden's .EEG, and has no BrainVision .vhdr beside it. {EXPORT_REMEDY}"
        )
    with _wrap_read_errors("a Nihon Kohden recording"), use_mne() as mne:
        raw = mne.io.read_raw_nihon(path, encoding=data_settings.annotation_encoding or "latin-1")
    if not path.with_suffix(".21E").exists():
        diagnostics.warnings.append(
            "has no .21E file beside it, so Nihon Kohden's default channel names are assumed."
        )
    return wrap_mne_raw(raw)


@contextmanager
def _wrap_read_errors(format_description: str) -> Iterator[None]:
    """Re-raise any exception except PermissionError as a FedmddError that names `format_description`.

    A FedmddError passes through unchanged.
    """
    try:
        yield
    except (FedmddError, PermissionError):
        raise
    except Exception as error:  # MNE raises arbitrary exception types on an unknown format variant
        raise FedmddError(
            f"is {format_description} that cannot be read, and may be damaged or incomplete. {EXPORT_REMEDY}"
        ) from error


def _read_signature(path: Path) -> bytes:
    """Return the first 16 bytes of `path`, which identify its format."""
    with path.open("rb") as file:
        return file.read(16)
