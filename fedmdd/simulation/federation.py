"""A complete federation on this machine: a server and a node for each site, over mutual TLS."""

import logging
import shlex
import shutil
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from fedmdd.simulation.homes import (
    LOCAL_JOB_SETTINGS,
    POLICY_NOTICE,
    SEEDED_NOISE_NOTE,
    adjust_study_to_shards,
    create_federation_homes,
)
from fedmdd.simulation.shards import partition_subjects
from fedmdd.simulation.workers import Workers
from fedmdd.subjects import prepare_usable_cohort
from fedmdd.watch import watch_run
from fedmdd_common.config.cross_validation import DEFAULT_FOLD_COUNT
from fedmdd_common.config.schemes import PartitionScheme
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.complete import complete_study
from fedmdd_common.datasets.confounds import find_confounds
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.summary import Summary
from fedmdd_common.runtime.progress import ProgressCallback
from fedmdd_common.storage.directories import require_writable_directory
from fedmdd_common.storage.scratch import create_scratch_directory
from fedmdd_common.subjects import Cohort, Problem
from fedmdd_common.web.endpoint import Endpoint
from fedmdd_server.home import ServerHome
from fedmdd_server.jobs.export import export_run
from fedmdd_server.jobs.train.cross_validated import build_cross_validated_study
from fedmdd_server.monitoring.dashboard.launch import Dashboard
from fedmdd_server.store.events import ModelDeliveryFailed
from fedmdd_server.store.results import load_summary
from fedmdd_server.store.runs import RunRecord, get_pending_deliveries, queue_run

log = logging.getLogger(__name__)
_DASHBOARD_GRACE_SECONDS = 3.0  # time for an open dashboard page to fetch the result


@dataclass(frozen=True)
class PartitionedCohort:
    """A cohort's usable subjects partitioned into sites, and a study whose minimums those sites can meet."""

    cohort: Cohort
    study: Study
    shards: list[list[PreparedSubject]]
    confounds: list[Problem]  # of the whole cohort: a shard may be too small to show them


def partition_cohort(
    data_directory: Path, study: Study, site_count: int, scheme: PartitionScheme, progress: ProgressCallback
) -> PartitionedCohort:
    """Prepare the cohort in `data_directory`, and partition it into `site_count` sites by `scheme`."""
    cohort = read_cohort(data_directory)
    study = complete_study(study, cohort)
    prepared = prepare_usable_cohort(cohort, study, progress)
    subjects, cohort = prepared.subjects, replace(cohort, settings=prepared.settings)
    shards = partition_subjects(subjects, site_count, scheme, study.seed)
    log.info("%d subjects at %d sites. %s", len(subjects), len(shards), POLICY_NOTICE)
    return PartitionedCohort(
        cohort, adjust_study_to_shards(study, shards), shards, find_confounds(subjects, study)
    )


def run_local_federation(
    partition: PartitionedCohort,
    output_directory: Path,
    progress: ProgressCallback,
    workers: Workers,
    *,
    cross_validate: bool = False,
) -> Summary:
    """Train on `partition` with a server and nodes in `workers`, and return the run's summary.

    The results are exported to `output_directory`, with each site's run files and audit log under `sites/`.
    `workers` is shut down. Raise `FedmddError` if the run, a site or a process fails.
    """
    require_writable_directory(output_directory)
    study, job = partition.study, LOCAL_JOB_SETTINGS
    if cross_validate:
        study, job = build_cross_validated_study(study), job.model_copy(update={"folds": DEFAULT_FOLD_COUNT})
    with create_scratch_directory() as scratch_directory:
        home, node_homes = create_federation_homes(
            scratch_directory, partition.cohort, partition.shards, partition.study
        )
        dashboard = Dashboard(home.directory, Endpoint(preferred_port=0), read_only=True)
        with closing(home.store), workers, dashboard:
            run = queue_run(home.store, study, by="local", job=job)
            for confound in partition.confounds:
                run.add_note(confound.message)
            if partition.study.has_noise and not partition.study.has_epsilon:
                run.add_note(SEEDED_NOISE_NOTE)
            workers.start([node_home.directory for node_home in node_homes], home.directory)
            log.info("Dashboard: %s", dashboard.link)

            def check_health() -> None:
                workers.check_alive()
                _raise_on_site_failure(home, run)

            watch_run(run, progress, check_health)
            export_run(run, output_directory)
            summary = load_summary(run)
            while get_pending_deliveries(home.store):
                check_health()
                time.sleep(0.02)
            time.sleep(_DASHBOARD_GRACE_SECONDS if dashboard.was_opened else 0)
        for node_home in node_homes:
            site_directory = output_directory / "sites" / node_home.settings.name
            shutil.copytree(node_home.get_run_directory(run.id), site_directory)
            for audit_file in node_home.directory.glob("audit.*"):
                shutil.copy(audit_file, site_directory)
    log.info("To look at the run again: fedmdd dashboard %s", shlex.quote(str(output_directory)))
    return summary


def _raise_on_site_failure(home: ServerHome, run: RunRecord) -> None:
    """Raise `FedmddError` if a site failed, sent a malformed reply, or did not receive the model.

    No operator repairs a simulated site, so `run` must fail instead of waiting.
    """
    failures = [
        f"{site.name}: {site.detail}"
        for site in home.sites.list_statuses()
        if site.condition in ("failed", "malformed")
    ]
    failures += [event.describe() for event in run.store.list_events(ModelDeliveryFailed, run=run.id)]
    if failures:
        raise FedmddError(failures[0])
