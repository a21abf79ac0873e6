"""The BrainVision reader, for a header file, a marker file and a headerless data file.

MNE would read any file as the samples, so the data file is validated first.
"""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from fedmdd_common import limits
from fedmdd_common.data_settings import DataSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.eeg.readers.files import read_brainvision_header, resolve_brainvision_sidecar
from fedmdd_common.signals.eeg.readers.raw import use_mne, wrap_mne_raw
from fedmdd_common.signals.eeg.readers.source import EegSource, format_length_mismatch
from fedmdd_common.signals.recording import Diagnostics

# Text, EDF, BDF, WAV, ZIP, PDF, MATLAB, Nihon Kohden (also named .eeg) and Neuroscan.
_OTHER_FORMAT_SIGNATURES = re.compile(
    rb"[\t\r\n -~]{200}|[\t\r\n -~]+\Z|.{0,3}Brain ?Vision|0 {7}|\xffBIOSEMI|RIFF|PK\x03\x04|%PDF|MATLAB"
    rb"|EEG-[12]\d00|Version 3\.0"
)


def open_brainvision(path: Path, data_settings: DataSettings, diagnostics: Diagnostics) -> EegSource:
    """Open the BrainVision recording whose .vhdr header is at `path`.

    Warn in `diagnostics` of a renamed data file, a missing marker file or a length mismatch. Raise
    FedmddError if the header is invalid, or the data file is missing or does not match it.
    """
    limits.check_file_size(path, limits.MAX_TABLE_BYTES)
    header = read_brainvision_header(path)
    if "datafile" not in header:
        raise FedmddError("is not a BrainVision header: it names no DataFile.")
    data_path = resolve_brainvision_sidecar(path, "datafile", (".eeg", ".dat"))
    marker_path = resolve_brainvision_sidecar(path, "markerfile", (".vmrk",))
    if data_path is None:
        raise FedmddError(f"its data file {header['datafile']} is missing. Put it in the header's directory.")
    if data_path.stem == path.stem and not header["datafile"].endswith(
        (data_path.name, f"$b{data_path.suffix}")
    ):
        diagnostics.warnings.append(
            f"names the data file {header['datafile']}; the renamed {data_path.name} was read."
        )
    if marker_path is None and header.get("markerfile"):
        diagnostics.warnings.append(
            f"its marker file {header['markerfile']} is missing, so pauses are unknown."
        )
    _validate_data_file(data_path, header, diagnostics)
    # MNE requires lower-case suffixes, so pass it temporary copies of the header and marker files.
    with use_mne() as mne, TemporaryDirectory() as temporary_directory:
        overrides = {
            "data_fname": str(data_path.absolute()),
            "marker_fname": shutil.copyfile(marker_path, f"{temporary_directory}/copy.vmrk")
            if marker_path
            else False,
        }
        header_copy = shutil.copyfile(path, f"{temporary_directory}/copy.vhdr")
        source = wrap_mne_raw(mne.io.read_raw_brainvision(header_copy, overrides=overrides))
    names, shared_reference = _apply_channel_references(source.channel_names, header)
    return replace(
        source, channel_names=names, reference=shared_reference or header.get("reference channel name", "")
    )


def _apply_channel_references(names: list[str], header: dict[str, str]) -> tuple[list[str], str]:
    """Return the channel names, with "-reference" appended to bipolar ones, and the shared reference or "".

    MNE drops the reference field of a channel's line in `header`. The shared reference is the one that most
    channels have, and a channel with any other is bipolar.
    """
    references = [
        f"{header.get(f'ch{number}', '')},".split(",")[1].strip() for number in range(1, len(names) + 1)
    ]
    shared_reference = next(
        (reference for reference in references if 2 * references.count(reference) > len(names)), ""
    )
    pairs = zip(names, references, strict=True)
    return [
        name if reference in ("", shared_reference) else f"{name}-{reference}" for name, reference in pairs
    ], shared_reference


def _validate_data_file(data_path: Path, header: dict[str, str], diagnostics: Diagnostics) -> None:
    """Raise FedmddError if the data file is too large, is in another format or does not match `header`.

    A length mismatch in multiplexed data is only a warning. ASCII data are checked only for size.
    """
    file_size = data_path.stat().st_size
    limits.check_upper_limit(file_size, limits.MAX_FILE_BYTES, "bytes")
    if header.get("dataformat", "").upper() != "BINARY":
        return
    with data_path.open("rb") as file:
        if _OTHER_FORMAT_SIGNATURES.match(file.read(200)):
            raise FedmddError(
                f"its data file {data_path.name} is another kind of file, not BrainVision samples."
            )
    frame_size = int(header["numberofchannels"]) * (2 if header["binaryformat"].endswith("16") else 4)
    stated_frame_count = int(header.get("datapoints") or file_size // frame_size)
    # Unless the data are multiplexed, each channel is contiguous and a wrong length would misalign them.
    is_readable = (
        stated_frame_count == file_size // frame_size
        or header.get("dataorientation", "").upper() == "MULTIPLEXED"
    )
    if not file_size or file_size % frame_size or not is_readable:
        raise FedmddError(
            f"its data file {data_path.name} does not have the size that the header implies: it is "
            "truncated, or belongs to another recording."
        )
    if stated_frame_count != file_size // frame_size:
        diagnostics.warnings.append(format_length_mismatch(file_size // frame_size, stated_frame_count))
