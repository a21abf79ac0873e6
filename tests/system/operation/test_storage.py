"""Deployed nodes whose recordings are unmounted, that stop cleanly, or that have an old SQLite."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from fedmdd_common.storage import cache
from fedmdd_server.store.events import RunRestarted
from support.commands import run_fedmdd, skip_or_fail_in_ci, wait_until
from support.deployment import Deployment
from support.federations import create_federation


@pytest.fixture
def deployment(tmp_path, eeg_cohort):
    """Three sites, whose recordings are below `tmp_path` / "data"."""
    shutil.copytree(eeg_cohort, tmp_path / "data")
    with Deployment(
        tmp_path, create_federation(tmp_path / "homes", tmp_path / "data", site_count=3)
    ) as deployment:
        yield deployment


def test_unmounted_recordings_pause_a_run_and_a_clean_stop_leaves_no_log(tmp_path, deployment):
    deployment.start().wait_for_success(deployment.submit_run())
    cache_files = set(cache.get_cache_directory().rglob("*.safetensors"))
    for is_started in (False, True):
        if is_started:
            run = deployment.submit_run(federation={"rounds": 100})
            wait_until(lambda run=run: run.get_status().round >= 2)
        (tmp_path / "data").rename(tmp_path / "unmounted")
        run = run if is_started else deployment.submit_run()
        wait_until(
            lambda run=run: "recordings cannot be reached" in run.get_status().detail or run.has_ended()
        )
        assert run.get_status().state == "waiting" and all(map(Path.exists, cache_files))
        (tmp_path / "unmounted").rename(tmp_path / "data")
        assert not deployment.wait_for_success(run).store.list_events(RunRestarted, run=run.id)
    for process in deployment.processes.values():
        process.terminate()
        process.wait(60)
    assert not any(path.stat().st_size for path in (tmp_path / "homes").rglob("*.db-wal"))


def test_a_run_finishes_on_sqlite_3_34(deployment, monkeypatch):
    if not (library_directory := os.environ.get("FEDMDD_TEST_OLD_SQLITE")):
        skip_or_fail_in_ci("FEDMDD_TEST_OLD_SQLITE is not set to a directory with libsqlite3.so.0 of 3.34")
    # Python's module also needs the symbols of serialize(), which fedmdd never calls, so they come from its
    # own SQLite.
    own_library = next(
        region.path for region in psutil.Process().memory_maps() if "libsqlite3" in region.path
    )
    monkeypatch.setenv("LD_PRELOAD", f"{library_directory}/libsqlite3.so.0 {own_library}")
    assert run_fedmdd(
        "-c", "import sqlite3; print(sqlite3.sqlite_version)", command=[sys.executable]
    ).stdout.startswith("3.34")
    deployment.start().wait_for_success(deployment.submit_run())
