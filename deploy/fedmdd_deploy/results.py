"""Export of finished runs from the containers, into a RUN directory like that of `fedmdd simulate`."""

import json
import time
from pathlib import Path, PurePosixPath
from typing import Any

from fedmdd_common.storage.files import write_atomically
from fedmdd_deploy.project import Project, read_tar_files
from fedmdd_server.jobs.export import write_run_directory

_LIST_RUNS_SCRIPT = (
    "if test -f /state/server/server.toml; then fedmdd run list --json; else echo '{\"runs\": []}'; fi"
)
_EXPORT_RUN_SCRIPT = 'fedmdd run export "$1" --out /tmp/run >/dev/null; tar -C /tmp/run -c .'
_DELIVERY_TIMEOUT_SECONDS = 60


def list_unsaved_runs(project: Project) -> list[dict[str, Any]]:
    """Return the `run list --json` entries of the runs in `project` that `save_run` has not saved.

    Unfinished runs are included. The list is empty if the project has no link to an output directory.
    """
    if not project.output_symlink.is_symlink():  # the command that created the project was killed early
        return []
    return [
        run
        for run in json.loads(project.run_server_script(_LIST_RUNS_SCRIPT))["runs"]
        if not _get_saved_marker_path(project, run["id"]).exists()
    ]


def save_run(project: Project, run_id: str) -> Path:
    """Copy the results of `run_id` and each site's records to the project's output directory. Return it.

    Marks the run as saved. Waits up to `_DELIVERY_TIMEOUT_SECONDS` in total for sites to evaluate the model.
    """
    output_directory, exported_files = (
        project.output_symlink.readlink(),
        read_tar_files(project.run_server_script(_EXPORT_RUN_SCRIPT, run_id)),
    )
    write_run_directory(
        output_directory, run_id, {path.name: content for path, content in exported_files.items()}
    )
    deadline = time.monotonic() + _DELIVERY_TIMEOUT_SECONDS
    for service, container in project.get_containers().items():
        if service.startswith("site-"):
            for filename, content in _read_site_records(container, run_id, deadline).items():
                write_atomically(output_directory / "sites" / service / filename, content, private=True)
    _get_saved_marker_path(project, run_id).touch()
    return output_directory


def _read_site_records(container: Any, run_id: str, deadline: float) -> dict[str, bytes]:
    """Return a site's audit log and its files for `run_id` from `container`, by file name.

    If the site is running and took part, waits for its local report until `deadline` (`time.monotonic`).
    """
    run_directory = PurePosixPath("node", "runs", run_id)
    while True:
        files = read_tar_files(b"".join(container.get_archive("/state/node")[0]))
        is_report_pending = (
            run_directory / "roles.json" in files and run_directory / "local-report.json" not in files
        )
        if not is_report_pending or container.status != "running" or time.monotonic() > deadline:
            return {
                path.name: content
                for path, content in files.items()
                if path.parent == run_directory or path.match("node/audit.*")
            }
        time.sleep(0.5)


def _get_saved_marker_path(project: Project, run_id: str) -> Path:
    """Return the path of the empty file whose existence records that `run_id` has been saved."""
    return project.directory / f"saved-{run_id}"
