"""Import of finished RUN directories into an event store, so that the dashboard can show them."""

import hashlib
from pathlib import Path

from jinja2 import UndefinedError
from pydantic import TypeAdapter

from fedmdd_common.config.job import JobSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.results import Evaluation
from fedmdd_common.evaluation.summary import Summary
from fedmdd_common.protocol.names import RunId
from fedmdd_common.reports.evaluation import render_evaluation
from fedmdd_common.reports.training import render_training_report
from fedmdd_server.jobs.evaluate import encode_evaluation_results
from fedmdd_server.monitoring.monitor import Monitor
from fedmdd_server.store.database import Store
from fedmdd_server.store.events import NoteAdded, RoundDone, SelectionStep, SubjectsCounted
from fedmdd_server.store.runs import RunRecord, add_run, list_runs

MAX_RESULT_FILE_BYTES = 500_000_000
_PARSE_ERRORS = (LookupError, RecursionError, TypeError, UndefinedError, ValueError)


def add_run_directory(store: Store, directory: Path) -> None:
    """Import the finished run in `directory` into `store`, unless its id is already there.

    Raises `FedmddError` if summary.json or model.fedmdd is missing or too large, or the summary is corrupt.
    """
    summary_path, model_path = directory / "summary.json", directory / "model.fedmdd"
    if not summary_path.exists() and (directory / "evaluation.json").is_file():
        _add_evaluation(store, directory / "evaluation.json")
        return
    if not (summary_path.is_file() and model_path.is_file()):
        raise FedmddError(
            f"{directory} is neither a server's directory nor a RUN, "
            f"which contains {summary_path.name} and {model_path.name}, or evaluation.json. "
            "`fedmdd simulate`, `fedmdd evaluate` and `fedmdd run export` write one."
        )
    for path in (summary_path, model_path):
        _check_file_size(path)
    try:
        summary = Summary.from_bytes(summary_path.read_bytes(), summary_path)
        run_id = TypeAdapter(RunId).validate_python(summary.run)
        if run_id in (run.id for run in list_runs(store)):
            return
        with store.open_transaction():
            results = {"summary": summary.model_dump_json().encode(), "model": model_path.read_bytes()}
            modified_time = summary_path.stat().st_mtime
            _replay_summary(store, summary, modified_time).finish(results, end_time=modified_time)
        # Read and render the run once, so that a corrupt summary fails here and not in a request.
        Monitor(store).build_overview()
        render_training_report(summary)
    except _PARSE_ERRORS as error:
        raise FedmddError(f"{summary_path} is damaged. Write it again with `fedmdd run export`.") from error


def _replay_summary(store: Store, summary: Summary, modified_time: float) -> RunRecord:
    """Add a run to `store` with the events reconstructed from `summary`, created at `modified_time`."""
    run = add_run(store, summary.run, summary.study, JobSettings(folds=summary.cross_validation_folds))
    run.update(round=len(summary.rounds), synthetic=summary.synthetic, created=modified_time)
    notes = [NoteAdded(text=text) for text in summary.notes]
    for event in (SubjectsCounted(subjects=summary.subjects_by_class), *notes):
        run.record_event(event)
    for step in summary.selection:
        run.record_event(SelectionStep(**dict(step)))
    for round_result in summary.rounds:
        run.record_event(RoundDone(**dict(round_result)))
    return run


def _add_evaluation(store: Store, path: Path) -> None:
    """Import the evaluation in the JSON file `path`. One of local data gets an id from its content."""
    _check_file_size(path)
    content, modified_time = path.read_bytes(), path.stat().st_mtime
    try:
        evaluation = Evaluation.from_bytes(content, path)
        render_evaluation(evaluation)  # so that a corrupt file fails here and not in a request
        local_id = f"local-{hashlib.sha256(content).hexdigest()[:6]}"
        run_id = TypeAdapter(RunId).validate_python(
            (evaluation.provenance and evaluation.provenance.run) or local_id
        )
        design = evaluation.design
        job = JobSettings(name="evaluate") if design else JobSettings(name="score", model_run=evaluation.run)
    except _PARSE_ERRORS as error:
        raise FedmddError(f"{path} is damaged. Export or evaluate again.") from error
    if run_id not in (run.id for run in list_runs(store)):
        with store.open_transaction():
            run = add_run(store, run_id, evaluation.study, job)
            run.update(rounds=0, synthetic=evaluation.synthetic, created=modified_time)
            run.finish(encode_evaluation_results(evaluation), end_time=modified_time)


def _check_file_size(path: Path) -> None:
    if path.stat().st_size > MAX_RESULT_FILE_BYTES:
        raise FedmddError(f"{path} is larger than the limit of {MAX_RESULT_FILE_BYTES:,} bytes.")
