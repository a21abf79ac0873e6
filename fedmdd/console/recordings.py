"""The page of one recording: its EEG traces or its speakers, and the decisions about it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import numpy as np
from fastapi import APIRouter, HTTPException, Query, Request, Response

from fedmdd.console.rendering import WorkspaceDependency, render_console_page
from fedmdd.console.workspace import Workspace
from fedmdd_client.governance import decisions
from fedmdd_common.data_settings import DataSettings
from fedmdd_common.datasets.digests import compute_file_digest
from fedmdd_common.datasets.extraction_result import build_unreadable_result
from fedmdd_common.errors import FedmddError
from fedmdd_common.runtime.lazy import Lazy
from fedmdd_common.signals import SIGNALS
from fedmdd_common.signals.eeg.preview import DISPLAY_RATE, EegPreview
from fedmdd_common.signals.speech.combination import MIN_ENROLLED_SECONDS

router = APIRouter()
_PAGE_SECONDS, _ROW_HEIGHT, _PLOT_WIDTH = 20, 30, 1000
_PREVIEW_BUILDERS = {
    "eeg": Lazy("fedmdd_common.signals.eeg.preview:build_eeg_preview"),
    "speech": Lazy("fedmdd_common.signals.speech.preview:build_speaker_previews"),
}


@router.get("/recording")
def render_recording_page(
    request: Request,
    workspace: WorkspaceDependency,
    name: str,
    start: Annotated[int, Query(ge=0, le=10**6)] = 0,
) -> Response:
    """Render the recording `name`. EEG is shown from the second `start`."""
    if not (task := workspace.get_check()).result:
        return render_console_page(request, "checking.html", task=task)
    subject_id, signal, path = _find_recording(workspace, name)
    try:
        preview, error = _get_preview(workspace, name), ""
    except FedmddError as preview_error:
        preview, error = None, str(preview_error)
    stored = decisions.read_decisions(workspace.home)
    return render_console_page(
        request,
        "recording.html",
        name=name,
        subject_id=subject_id,
        problems=[problem for problem in task.result.check.problems if problem.path == str(path)],
        error=error,
        plot=_build_plot(preview, start) if preview and signal == "eeg" else None,
        speakers=preview if signal == "speech" else None,
        other_speakers=stored.other_speakers.get(name),
        reason=stored.excluded.get(name),
    )


@router.get("/recording/speaker")
def get_speaker_sample(
    workspace: WorkspaceDependency, name: str, speaker: Annotated[int, Query(ge=0)]
) -> Response:
    """Return a WAV file with the first utterances of the `speaker` at that index in the recording `name`."""
    return Response(_get_speakers(workspace, name, speaker)[speaker].wav, media_type="audio/wav")


@router.post("/recording/patient")
def set_patient(
    workspace: WorkspaceDependency, name: str, speaker: Annotated[int | None, Query(ge=0)] = None
) -> dict[str, Any]:
    """Make `speaker` the patient in the recording `name`, and the others interviewers. None means all."""
    speakers = _get_speakers(workspace, name, speaker or 0)
    selectors = [other.selector for index, other in enumerate(speakers) if speaker not in (index, None)]
    if any(
        "end" in selector and selector["end"] - selector["start"] <= MIN_ENROLLED_SECONDS
        for selector in selectors
    ):
        raise FedmddError(
            f"Another speaker has no turn of {MIN_ENROLLED_SECONDS} s, so their voice cannot be enrolled. "
            "Do this in another of their recordings."
        )
    return _store_decision(
        workspace, name, "speaker", lambda stored: stored.other_speakers.update({name: selectors})
    )


@router.post("/recording/exclude")
def exclude_recording(workspace: WorkspaceDependency, name: str, reason: str) -> dict[str, Any]:
    """Leave the recording `name` out of every later run, for `reason`."""
    return _store_decision(
        workspace, name, "exclusion", lambda stored: stored.excluded.update({name: reason})
    )


@router.post("/recording/include")
def include_recording(workspace: WorkspaceDependency, name: str) -> dict[str, Any]:
    """Undo the exclusion of the recording `name`."""
    return _store_decision(workspace, name, "inclusion", lambda stored: stored.excluded.pop(name, None))


def _find_recording(workspace: Workspace, name: str) -> tuple[str, str, Path]:
    """Return the subject id, signal and path of the listed recording `name`. No other file can be opened."""
    cohort = workspace.require_check().listed
    for subject in cohort.subjects:
        for signal, paths in subject.recordings.items():
            if (path := cohort.directory / name) in paths:
                return subject.id, signal, path
    raise HTTPException(404, f"No subject has the recording {name!r:.200}.")


def _store_decision(
    workspace: Workspace, name: str, kind: str, change: Callable[[decisions.Decisions], object]
) -> dict[str, Any]:
    """Apply `change`, a decision about the recording `name`, and return the URL of its subject's page."""
    subject_id = _find_recording(workspace, name)[0]  # first, since a decision restarts the data check
    decisions.update_decisions(workspace.home, change, kind=kind, by=workspace.actor)
    return {"url": f"/subject?{urlencode({'id': subject_id})}"}


def _get_speakers(workspace: Workspace, name: str, index: int) -> Any:
    """Return the `SpeakerPreview` list of the recording `name`, or raise a 404 if it lacks `index`."""
    if _find_recording(workspace, name)[1] != "speech" or index >= len(
        speakers := _get_preview(workspace, name)
    ):
        raise HTTPException(404, f"The recording has no speaker {index + 1}.")
    return speakers


def _get_preview(workspace: Workspace, name: str) -> Any:
    """Return the preview of the recording `name`, or None for a signal without one."""
    (_, signal, path), data = _find_recording(workspace, name), workspace.require_check()
    try:
        return signal in _PREVIEW_BUILDERS and _build_cached_preview(
            signal,
            path,
            compute_file_digest(path),
            data.check.study.get_signal_settings(signal),
            data.listed.settings.model_dump_json(),
        )
    except FedmddError:
        raise
    except Exception as error:  # parsers can raise any exception type on a corrupt file
        raise FedmddError(build_unreadable_result(error).error) from error


@functools.lru_cache(2)
def _build_cached_preview(
    signal: str, path: Path, file_digest: str, settings: Any, data_settings_json: str
) -> Any:
    SIGNALS[signal].require_files(settings, True)
    return _PREVIEW_BUILDERS[signal](path, settings, DataSettings.model_validate_json(data_settings_json))


def _build_plot(preview: EegPreview, start: int) -> dict[str, Any]:
    """Return the SVG coordinates of one page of `preview` from the second `start`."""
    sample_count, page_length = len(preview.is_used), _PAGE_SECONDS * DISPLAY_RATE
    shown = slice(start * DISPLAY_RATE, start * DISPLAY_RATE + page_length)
    amplitudes = preview.traces.std(axis=1)
    gain = _ROW_HEIGHT / 6 / (float(np.median(amplitudes)) or float(amplitudes.max()) or 1)
    rows = [
        {
            "name": name,
            "quality": quality,
            "amplitude": float(amplitude),
            "y": (y := (index + 1) * _ROW_HEIGHT),
            "points": " ".join(
                f"{x * _PLOT_WIDTH / page_length:g},{value:.1f}"
                for x, value in enumerate(
                    (y - np.clip(gain * trace[shown], -_ROW_HEIGHT, _ROW_HEIGHT)).tolist()
                )
            ),
        }
        for index, (name, quality, amplitude, trace) in enumerate(
            zip(preview.names, preview.qualities, amplitudes, preview.traces, strict=True)
        )
    ]
    edges = np.flatnonzero(np.diff(np.r_[True, preview.is_used, True])).reshape(-1, 2) / DISPLAY_RATE
    return {
        "rows": rows,
        "width": _PLOT_WIDTH,
        "height": (len(rows) + 1) * _ROW_HEIGHT,
        "start": start,
        "page_seconds": _PAGE_SECONDS,
        "seconds": sample_count / DISPLAY_RATE,
        "used_seconds": preview.is_used.sum() / DISPLAY_RATE,
        "rejected": edges.tolist(),
        "unit": "µV" if preview.is_calibrated else "",
    }
