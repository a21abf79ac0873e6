"""Identification of EEG recordings and their sidecar files."""

import itertools
import os
import re
from pathlib import Path, PureWindowsPath

from fedmdd_common.errors import FedmddError
from fedmdd_common.settings import ENCODINGS, decode_text

SUFFIXES = (
    ".edf",
    ".bdf",
    ".vhdr",
    ".set",
    ".fif",
    ".fif.gz",
    ".raw",
    ".mff",
    ".cnt",
    ".eeg",
    ".mat",
    ".txt",
    ".csv",
)
EXPORT_REMEDY = "Please export it as EDF."
NIHON_KOHDEN_SIGNATURE = re.compile(rb"EEG-[12]\d00|QI-403A|DAE-2100")
_OTHER_FORMATS = {
    ".e": "Nicolet", ".erd": "Natus XLTEK", ".ent": "Natus XLTEK", ".trc": "Micromed", ".cdt": "Curry",
    ".dap": "Curry", ".lay": "Persyst", ".gdf": "GDF", ".xdf": "XDF", ".nwb": "NWB", ".mefd": "MEF3",
    ".nxe": "Nexstim", ".nedf": "Neuroelectrics", ".easy": "Neuroelectrics", ".besa": "BESA", ".dcm": "DICOM",
    ".m00": "Nihon Kohden text", ".rda": "Compumedics", ".ezdata": "Cadwell", ".sig": "Stellate",
}  # fmt: skip
_MAX_HEADER_BYTES = 10**6
# A header line with an electrode name followed by a line of numbers, or OpenBCI's column name.
_EEG_TEXT_PATTERN = (
    rb"(?i)(?<![a-z\d])(fp[12]|af[3478]|[fcp][34z]|o[12])(?![a-z\d])[^\n]*\n"
    rb"[^a-df-z\n]*\d[^a-df-z\n]*\n|EXG Channel"
)
_BIDS_NAME_PATTERN = re.compile(r"(sub-[^_]+(?:_[a-z]+-[^_]+){0,6})_eeg\.\w+")
BIDS_SIDECAR_SUFFIXES = ("eeg.json", "channels.tsv", "events.tsv", "events.json")


def get_format_suffix(path: Path) -> str:
    """Return the lower-case format suffix of `path`, treating ".fif.gz" as one suffix.

    An .mff recording is a directory that its info.xml represents, so that file gives the directory's suffix.
    """
    if path.name == "info.xml":
        return path.parent.suffix.lower()
    return ".fif.gz" if path.name.lower().endswith(".fif.gz") else path.suffix.lower()


def describe_unsupported_format(path: Path) -> str:
    """Return the error message, with a remedy, for a `path` that is not in a supported EEG format."""
    suffix = path.suffix.lower()
    if suffix in (".vmrk", ".fdt", ".eeg"):
        return "is a sidecar file of a recording. Name the .vhdr or .set file in the same directory."
    if suffix in _OTHER_FORMATS:
        return f"is in the {_OTHER_FORMATS[suffix]} format, which is not read. {EXPORT_REMEDY}"
    return (
        f"is not in a supported EEG format ({', '.join(SUFFIXES)}). If it is a recording, export it as EDF."
    )


def is_recording(path: Path) -> bool:
    """Return whether `path`, which has one of `SUFFIXES`, is an EEG recording.

    Only .txt, .csv and .eeg files can fail, by their content, since they are more often notes, tables and
    BrainVision data files. A .txt file is always accepted if it is unreadable or its name starts with seven
    digits.
    """
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".csv", ".eeg") or (suffix == ".txt" and re.match(r"\d{7}", path.name)):
        return True
    if not path.is_file() or not os.access(path, os.R_OK):
        return suffix == ".txt"
    with path.open("rb") as file:
        prefix = file.read(4000)
    if suffix == ".eeg":
        return bool(NIHON_KOHDEN_SIGNATURE.match(prefix))
    if re.search(_EEG_TEXT_PATTERN, prefix):
        return path.stem.lower() != "subjects"
    return suffix == ".txt" and len(re.findall(rb"[A-Za-z\x80-\xff]", prefix[:1000])) <= len(
        re.findall(rb"\d", prefix[:1000])
    )


def find_sidecar_files(path: Path) -> list[Path]:
    """Return the existing files, other than `path`, that belong to its recording, including BIDS sidecars."""
    suffix, candidates = get_format_suffix(path), []
    if suffix == ".vhdr" and path.is_file():
        header = read_brainvision_header(path)
        candidates = [
            _resolve_referenced_path(path, header, "datafile"),
            _resolve_referenced_path(path, header, "markerfile"),
        ]
    elif suffix == ".mff":
        candidates = [file for file in path.parent.iterdir() if not file.name.startswith(".")]
    sidecar_suffixes = {
        ".vhdr": ".eeg .EEG .dat .vmrk .VMRK",
        ".set": ".fdt",
        ".eeg": ".21E .21e .LOG .log",
    }.get(suffix, "")
    candidates += [path.with_suffix(sidecar_suffix) for sidecar_suffix in sidecar_suffixes.split()]
    return [
        *sorted({file for file in candidates if file != path and (file.is_symlink() or file.is_file())}),
        *find_bids_sidecars(path),
    ]


def find_bids_sidecars(path: Path) -> list[Path]:
    """Return the existing BIDS sidecars of the recording at `path`, the most specific first.

    By BIDS inheritance, a sidecar may be in a parent directory and have fewer entities in its name.
    """
    path = path.parent if path.parent.suffix.lower() == ".mff" else path
    if not (match := _BIDS_NAME_PATTERN.fullmatch(path.name)):
        return []
    entities, directories = match[1].split("_"), [path.parent]
    while (directories[-1].name == "eeg" or directories[-1].name.startswith(("ses-", "sub-"))) and len(
        directories
    ) < 4:
        directories.append(directories[-1].parent)
    subsets = [
        subset for size in range(len(entities), -1, -1) for subset in itertools.combinations(entities, size)
    ]
    candidates = (
        directory / "_".join([*subset, suffix])
        for directory in directories
        for subset in subsets
        for suffix in BIDS_SIDECAR_SUFFIXES
    )
    return [file for file in candidates if file.is_symlink() or file.is_file()]


def read_brainvision_header(path: Path) -> dict[str, str]:
    """Return the `key=value` lines of a BrainVision header or marker file, with lower-case keys."""
    with path.open("rb") as file:
        text, _ = decode_text(file.read(_MAX_HEADER_BYTES), (*ENCODINGS, "latin-1"))
    lines = re.findall(r"^(\w[\w ]*?) *=(.*)$", text, re.MULTILINE)
    return {key.lower(): value.strip() for key, value in reversed(lines)}


def resolve_brainvision_sidecar(path: Path, key: str, suffixes: tuple[str, ...]) -> Path | None:
    """Return the file that `key` names in the BrainVision header at `path`, or None if there is none.

    If the named file is missing, as when the whole set was renamed, return the file with the header's stem
    and one of `suffixes`. Raise FedmddError if both exist and are different files.
    """
    referenced_path = _resolve_referenced_path(path, read_brainvision_header(path), key)
    same_stem_paths = [
        file
        for file in find_sidecar_files(path)
        if file.stem == path.stem and file.suffix.lower() in suffixes
    ]
    if not referenced_path.is_file():
        return same_stem_paths[0] if same_stem_paths else None
    if same_stem_paths and not any(map(referenced_path.samefile, same_stem_paths)):
        raise FedmddError(
            f"names the sidecar file {referenced_path.name}, but {same_stem_paths[0].name} also exists, "
            "so it may refer to another recording. Correct DataFile and MarkerFile in the header."
        )
    return referenced_path


def _resolve_referenced_path(path: Path, header: dict[str, str], key: str) -> Path:
    """Return the path of the file that `header[key]` names, in the directory of the header `path`.

    Any directory in the name is dropped, and "$b" expands to the stem of `path`. The file may not exist.
    """
    return path.parent / PureWindowsPath(header.get(key, "")).name.replace("$b", path.stem)
