"""`fedmdd run`: start, follow and export the runs of a server."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedmdd.cli.job_commands import JobCommandGroup
from fedmdd.cli.options import JsonOption, RunDirectoryOption, ServerHomeOption
from fedmdd.cli.output import print_json, print_table, show_progress_bar, stderr, stdout
from fedmdd.default_directories import DEFAULT_SERVER_HOME
from fedmdd_common.formatting import format_time
from fedmdd_common.runtime.user_name import get_user_name

if TYPE_CHECKING:
    from fedmdd_server.store.database import Store
    from fedmdd_server.store.runs import RunRecord


class _RunGroup(JobCommandGroup):
    def follow_run(self, run: "RunRecord", home: Path, *, wait: bool, as_json: bool) -> None:
        """Print that `run` was queued, and warn if the server in `home` is not running.

        With `wait`, watch the run until it ends and print its result. Otherwise print its id, or its status
        if `as_json`.
        """
        stderr.print(
            f"Queued run {run.id} of the study {run.study.name}, whose hash is {run.study.compute_digest()}."
        )
        _warn_if_server_is_down(home)
        if wait:
            watch_and_show_run(run.id, home, as_json)
        elif as_json:
            print_json(run.get_status().to_json())
        else:
            stdout.print(run.id)


app = typer.Typer(cls=_RunGroup, no_args_is_help=True, help="Start, follow and export runs.")
RunIdArgument = Annotated[str | None, typer.Argument(metavar="[ID]", help="The run. Without it, the latest.")]


@app.command("list")
def print_run_list(home: ServerHomeOption = DEFAULT_SERVER_HOME, as_json: JsonOption = False) -> None:
    """List the runs, oldest first."""
    from fedmdd_server.store.runs import list_runs

    runs = list_runs(_open_store(home))
    if as_json:
        print_json({"runs": [run.to_json() for run in runs]})
    else:
        rows = [
            [
                run.id,
                run.job,
                run.study,
                run.seed,
                f"{run.state}, retrain" if run.retrain else run.state,
                f"{run.round}/{run.rounds}" if run.rounds else "",
                format_time(run.created),
            ]
            for run in runs
        ]
        print_table(["Run", "Job", "Study", "Seed", "State", "Round", "Queued"], rows)


@app.command("show")
def show_run(
    run_id: RunIdArgument = None, home: ServerHomeOption = DEFAULT_SERVER_HOME, as_json: JsonOption = False
) -> None:
    """Show a run's status, and its metrics once it has finished."""
    from fedmdd_server.jobs import get_job_runner
    from fedmdd_server.monitoring.monitor import Monitor
    from fedmdd_server.store.events import RetrainingAdvised, RoundDone

    run = _load_run(home, run_id)
    status, notes = run.get_status(), run.list_notes()
    if not run.has_ended():
        _warn_if_server_is_down(home)
    if as_json:
        results, history = Monitor(run.store).get_results(status), run.list_events(RoundDone)
        details = {"study_hash": run.study.compute_digest(), "sites": run.list_participants(), "notes": notes}
        details |= results.model_dump(mode="json", include={"test", "scores", "cohort_size"})
        print_json(status.to_json() | details | {"history": [event.to_json() for event in history]})
        return
    round_text = f", round {status.round} of {status.rounds}" if status.rounds else ""
    lines = [
        f"Run {run.id} of the study {status.study}: {status.state}{round_text}",
        f"Job: {run.job.describe()}",
        status.detail,
        RetrainingAdvised().describe(run.id, None) if status.retrain else "",
        f"Study hash: {run.study.compute_digest()}",
        f"Sites: {', '.join(run.list_participants()) or 'none yet'}",
        *notes,
        get_job_runner(run).format_headline(run) if status.state == "finished" else "",
    ]
    stdout.print("\n".join(filter(None, lines)))


@app.command("watch")
def watch_and_show_run(
    run_id: RunIdArgument = None, home: ServerHomeOption = DEFAULT_SERVER_HOME, as_json: JsonOption = False
) -> None:
    """Follow a run until it ends. Leaving with Ctrl-C does not stop it."""
    from fedmdd.watch import watch_run
    from fedmdd_server import home as server

    run = _load_run(home, run_id)
    with show_progress_bar() as progress:
        watch_run(run, progress, home=server.ServerHome(home))
    show_run(run.id, home, as_json)


@app.command("stop")
def stop_run(
    run_id: RunIdArgument = None, home: ServerHomeOption = DEFAULT_SERVER_HOME, as_json: JsonOption = False
) -> None:
    """Stop a run permanently. Without an id, stop the one in progress."""
    from fedmdd_server.store.runs import get_next_run

    run = (None if run_id else get_next_run(_open_store(home))) or _load_run(home, run_id)
    run.stop(by=get_user_name())
    show_run(run.id, home, as_json)


@app.command("export")
def export_results(
    output_directory: RunDirectoryOption,
    run_id: RunIdArgument = None,
    home: ServerHomeOption = DEFAULT_SERVER_HOME,
    as_json: JsonOption = False,
) -> None:
    """Write a finished run's report and JSON, and its model if it trained one."""
    from fedmdd_server.jobs import get_job_runner
    from fedmdd_server.jobs.export import export_run
    from fedmdd_server.store.events import RetrainingAdvised

    run = _load_run(home, run_id)
    files = export_run(run, output_directory)
    if run.get_status().retrain:
        stderr.print(RetrainingAdvised().describe(run.id, None))
    if as_json:
        print_json(json.loads(next(iter(files.values()))))
    else:
        stdout.print(
            f"{get_job_runner(run).format_headline(run)}\nWrote {', '.join(files)} in {output_directory}."
        )


def _open_store(home: Path) -> "Store":
    from fedmdd_server.home import ServerHome

    return ServerHome(home).store


def _load_run(home: Path, run_id: str | None) -> "RunRecord":
    """Return the run `run_id` from the server directory `home`, or the latest run if it is None."""
    from fedmdd_server.store.runs import find_run

    return find_run(_open_store(home), run_id)


def _warn_if_server_is_down(home: Path) -> None:
    from fedmdd_common.storage.files import is_locked

    if not is_locked(home):
        stderr.print("The server is not running. The run waits until `fedmdd server start` is.")
