"""BIDS sidecar files of an EEG recording: bad channels, events and the reference."""

import csv
import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedmdd_common import limits
from fedmdd_common.errors import FedmddError
from fedmdd_common.settings import decode_text
from fedmdd_common.signals.eeg.annotations import Annotation, is_understood, parse_eye_state
from fedmdd_common.signals.eeg.readers.channels import parse_channel_name
from fedmdd_common.signals.eeg.readers.files import BIDS_SIDECAR_SUFFIXES, find_bids_sidecars
from fedmdd_common.signals.eeg.readers.source import EegSource, Traces
from fedmdd_common.signals.recording import Diagnostics


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file at `path`. Raise FedmddError if it is invalid or too large."""
    try:
        return dict(json.loads(_read_text(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise FedmddError(f"{path.name} is not valid JSON: {error}.") from error


def apply_bids_sidecars(source: EegSource, path: Path, diagnostics: Diagnostics) -> EegSource:
    """Return `source` with the bad channels, events, eye state and reference from the sidecars of `path`.

    Reading it warns in `diagnostics` if a sidecar's sampling rate differs from the file's by over 1%.
    """
    if not (sidecar_paths := find_bids_sidecars(path)):
        return source
    metadata_paths, channel_paths, event_paths, event_metadata_paths = (
        [file for file in sidecar_paths if file.name.endswith(suffix)] for suffix in BIDS_SIDECAR_SUFFIXES
    )
    metadata = _merge_metadata(metadata_paths)
    channel_rows = [
        row
        for file in channel_paths[:1]
        for row in csv.DictReader(_read_text(file).splitlines(), delimiter="\t")
    ]
    bad_names = {
        (row.get("name") or "").strip().casefold()
        for row in channel_rows
        if (row.get("status") or "").strip().lower() == "bad"
    }
    references = {
        row.get("reference") for row in channel_rows if (row.get("type") or "").upper() == "EEG"
    } - {"n/a"}

    def read_traces(picks: list[int], max_seconds: float) -> Traces:
        traces, stated_rate = source.read(picks, max_seconds), metadata.get("SamplingFrequency")
        if isinstance(stated_rate, int | float) and abs(stated_rate - traces.rate) > 0.01 * traces.rate:
            diagnostics.warnings.append(
                f"is sampled at {traces.rate:g} Hz, though its sidecar says {stated_rate:g} Hz. "
                "The file's own rate is used."
            )
        annotations = traces.annotations + (
            _read_events(event_paths[0], event_metadata_paths) if event_paths else []
        )
        eye_state = parse_eye_state(
            " ".join(str(metadata.get(key, "")) for key in ("TaskName", "TaskDescription", "Instructions"))
        )
        if eye_state and not any(
            map(parse_eye_state, [path.name, *(annotation.text for annotation in annotations)])
        ):
            annotations.insert(0, Annotation(0, 0, f"eyes {eye_state}"))
        return replace(traces, annotations=annotations)

    bad_channels = set[str]()
    for bad_name in sorted(bad_names):
        # A converter often renames "EEG Fp1-REF" in the sidecar, and copies the recording unchanged.
        matches = [name for name in source.channel_names if name.strip().casefold() == bad_name] or [
            name
            for name in source.channel_names
            if parse_channel_name(name)[0] == parse_channel_name(bad_name)[0]
        ]
        bad_channels.update(matches)
        if not matches:
            diagnostics.warnings.append(
                f"has no channel {bad_name!r:.40}, which its channels.tsv marks as bad."
            )
    shared_reference = references.pop() if len(references) == 1 else None
    return EegSource(
        source.channel_names,
        read_traces,
        source.bad_channels | bad_channels,
        source.reference or shared_reference or str(metadata.get("EEGReference", "")),
        source.start_date,
    )


def _read_events(table_path: Path, metadata_paths: list[Path]) -> list[Annotation]:
    """Return the events of the BIDS events.tsv at `table_path` as annotations.

    A numeric code is replaced by its description in its own column's levels in `metadata_paths`. Of an
    event's texts, the first that is understood counts, or else its code.
    """
    metadata, annotations = _merge_metadata(metadata_paths), []
    levels = {
        name: column["Levels"]
        for name, column in metadata.items()
        if isinstance(column, dict) and isinstance(column.get("Levels"), dict)
    }
    for row in csv.DictReader(_read_text(table_path).splitlines(), delimiter="\t", restval="n/a"):
        try:
            onset, duration = (
                float(row.get(name, "0").replace("n/a", "nan") or "nan") for name in ("onset", "duration")
            )
        except ValueError as error:
            raise FedmddError(
                f"has an onset or duration in {table_path.name} that is not a number."
            ) from error
        cells = {
            name: row[name]
            for name in ("value", "trial_type", *levels)
            if row.get(name, "") not in ("", "n/a")
        }
        # Expand only numeric codes. Other events' descriptions are free text that could match anything.
        descriptions = [
            str(levels.get(name, {}).get(cell.removesuffix(".0"), ""))
            for name, cell in cells.items()
            if re.fullmatch(r"\w? *[\d.]+", cell)
        ]
        if cells and math.isfinite(onset):
            text = next(filter(is_understood, [*cells.values(), *descriptions]), next(iter(cells.values())))
            annotations.append(Annotation(onset, duration if math.isfinite(duration) else 0, text))
    return annotations


def _merge_metadata(paths: list[Path]) -> dict[str, Any]:
    """Return the JSON sidecars `paths`, the most specific first, merged by the inheritance principle."""
    return {key: value for path in reversed(paths) for key, value in read_json(path).items()}


def _read_text(path: Path) -> str:
    """Return the decoded text of `path`. Raise FedmddError if it exceeds the table size limit."""
    limits.check_file_size(path, limits.MAX_TABLE_BYTES)
    return decode_text(path.read_bytes())[0]
