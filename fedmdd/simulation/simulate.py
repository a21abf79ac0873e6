"""`fedmdd.simulate` and `fedmdd.demo`.

Each starts its worker processes before its own slow imports, so that both load in parallel.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from fedmdd.arguments import PathLike, SiteCount, StudyLike, resolve_study, validate_arguments
from fedmdd.simulation.workers import Workers
from fedmdd_common.config.schemes import PartitionScheme
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.storage.directories import require_outside_data
from fedmdd_common.storage.scratch import create_scratch_directory

if TYPE_CHECKING:
    from fedmdd_common.evaluation.summary import Summary

log = logging.getLogger(__name__)


@validate_arguments
def simulate(
    data: PathLike,
    *,
    out: PathLike = "run",
    sites: SiteCount = 4,
    scheme: PartitionScheme = "iid",
    cross_validate: bool = False,
    study: StudyLike = None,
    rounds: int | None = None,
    seed: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> "Summary":
    """Partition the directory `data` into sites, train over gRPC on this machine, and return the summary.

    The model, its card and its report are written to the directory `out`. With `cross_validate`, the model is
    trained on every subject, and its metrics are cross-validated.
    """
    require_outside_data(Path(out), Path(data))
    with Workers(4 if scheme == "site" else sites, with_server=True) as workers:
        from fedmdd.simulation.federation import partition_cohort, run_local_federation

        partition = partition_cohort(
            Path(data), resolve_study(study, seed=seed, rounds=rounds), sites, scheme, progress
        )
        return run_local_federation(partition, Path(out), progress, workers, cross_validate=cross_validate)


@validate_arguments
def demo(
    *,
    out: PathLike = "fedmdd-demo",
    effect: Annotated[float, Field(ge=0, le=10)] = 1,
    study: StudyLike = None,
    rounds: int | None = None,
    seed: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> "Summary":
    """Simulate a federation of four hospitals on synthetic EEG and speech, and return the summary.

    The hospitals differ in equipment and prevalence, and `effect` scales the difference between the classes.
    Results are written to `out`. Without a `study`, the pretrained speech encoders are disabled, so that no
    download is needed.
    """
    with Workers(4, with_server=True) as workers, create_scratch_directory() as scratch_directory:
        from fedmdd.simulation.federation import partition_cohort, run_local_federation
        from fedmdd.synthetic import synthesize

        data_directory = scratch_directory / "data"

        resolved_study = resolve_study(
            study or {"name": "demo", "speech": {"embedding": "none", "diarisation": False}},
            seed=seed,
            rounds=rounds,
        )
        log.warning("The demo's recordings are synthetic: its scores say nothing about real patients.")
        synthesize(
            data_directory,
            subjects=160,
            hospitals=4,
            effect=effect,
            seed=resolved_study.seed,
            progress=progress,
        )
        partition = partition_cohort(Path(data_directory), resolved_study, 4, "site", progress)
        return run_local_federation(partition, Path(out), progress, workers)
