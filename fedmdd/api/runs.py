"""`fedmdd.train`: a run of a deployed federation, from the coordinator's machine."""

import os
from contextlib import closing
from pathlib import Path

from fedmdd.arguments import PathLike, StudyLike, resolve_study, validate_arguments
from fedmdd.default_directories import DEFAULT_SERVER_HOME, SERVER_HOME_VARIABLE
from fedmdd.watch import watch_run
from fedmdd_common.evaluation.summary import Summary
from fedmdd_common.models.file import read_model
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.runtime.user_name import get_user_name
from fedmdd_common.storage.directories import require_writable_directory
from fedmdd_server.home import ServerHome
from fedmdd_server.jobs.export import export_run
from fedmdd_server.jobs.job import RunRequest
from fedmdd_server.jobs.requests import queue_job
from fedmdd_server.store.results import load_summary


@validate_arguments
def train(
    *,
    out: PathLike = "run",
    home: PathLike | None = None,
    study: StudyLike = None,
    rounds: int | None = None,
    seed: int | None = None,
    test: bool = True,
    cross_validate: bool = False,
    start_from: PathLike | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Summary:
    """Queue a training run, wait for it, export its results to the directory `out`, and return its summary.

    `home` is the directory of a running server. `start_from` is a model of an earlier run to warm-start from.
    With `cross_validate`, the model is trained on every subject, and its metrics are cross-validated.
    Raise `FedmddError` if the run ends without finishing.
    """
    server_directory = Path(home or os.environ.get(SERVER_HOME_VARIABLE) or DEFAULT_SERVER_HOME)
    require_writable_directory(Path(out))
    request = build_run_request(study, rounds=rounds, seed=seed, model=start_from)
    run = queue_job(
        ServerHome(server_directory).store,
        "train",
        request,
        {"test": test, "cross_validate": cross_validate},
        by=get_user_name(),
    )
    with closing(run.store):
        watch_run(run, progress, home=ServerHome(server_directory))
        export_run(run, Path(out))
        return load_summary(run)


def build_run_request(
    study: StudyLike = None,
    *,
    rounds: int | None = None,
    seed: int | None = None,
    model: PathLike | None = None,
    model_run_id: str | None = None,
) -> RunRequest:
    """Return the `RunRequest` for queueing a job, loading `study` and the `model` file if given.

    `rounds` and `seed` override the study's. `model_run_id` names an earlier run whose model the job uses.
    """
    return RunRequest(
        None if study is None else resolve_study(study),
        {"seed": seed, "federation": {"rounds": rounds}},
        read_model(Path(model)) if model else None,
        model_run_id,
    )
