"""Export of a finished run to a RUN directory."""

from collections.abc import Mapping
from pathlib import Path

from fedmdd_common.errors import FedmddError
from fedmdd_common.reports.rendering import render_report_page
from fedmdd_common.storage.directories import archive_existing_outputs
from fedmdd_common.storage.files import write_atomically
from fedmdd_server.jobs import get_job_runner
from fedmdd_server.store.runs import RunRecord


def build_run_files(run: RunRecord) -> Mapping[str, bytes]:
    """Return the export files of `run` by file name. Raises FedmddError unless the run has finished."""
    if (state := run.get_status().state) != "finished":
        raise FedmddError(f"Run {run.id} has no model or other result: it is {state}.")
    runner = get_job_runner(run)
    files = dict(runner.build_files(run))
    if "report.html" not in files:
        page = render_report_page(
            f"Run {run.id}", runner.render_results(run), synthetic=run.get_status().synthetic
        )
        files["report.html"] = page.encode()
    return files


def export_run(run: RunRecord, directory: Path) -> Mapping[str, bytes]:
    """Write the export files of the finished `run` to `directory`, and return their contents by file name."""
    run.store.verify_integrity()
    files = build_run_files(run)
    write_run_directory(directory, run.id, files)
    return files


def write_run_directory(directory: Path, run_id: str, files: Mapping[str, bytes]) -> None:
    """Write `files`, the contents by file name of the run `run_id`, to `directory`.

    The results of any other run move into `earlier/` first, so that reusing a directory loses no model.
    """
    json_paths = [directory / name for name in files if name.endswith(".json")]
    if not any(path.exists() and f'"run": "{run_id}"'.encode() in path.read_bytes() for path in json_paths):
        archive_existing_outputs(directory, [*files, "sites"])
    for name, content in files.items():
        write_atomically(directory / name, content)
