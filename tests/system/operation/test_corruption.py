"""Corrupt files are reported by name, and never silently used or recreated. Failures leave no stray files."""

import errno
import os
import resource
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

import fedmdd
from fedmdd_client import app as client
from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.home import NodeHome
from fedmdd_client.node.enrolment import enrol_node
from fedmdd_client.node.status import read_node_status
from fedmdd_common.config.load import load_study
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.errors import FedmddError
from fedmdd_common.models.file import StoredModel
from fedmdd_common.storage import cache
from fedmdd_common.storage.files import hold_directory_lock
from fedmdd_common.storage.scratch import create_scratch_directory
from fedmdd_server.home import ServerHome
from fedmdd_server.monitoring.monitor import Monitor
from fedmdd_server.store.database import Store
from fedmdd_server.store.runs import queue_run
from fedmdd_server.transport.service import run_grpc_server
from support.commands import FEDMDD_COMMAND, run_fedmdd, wait_until
from support.covariates import TABLE_COLUMNS, TABLE_STUDY, generate_site_rows
from support.federations import create_federation_from_rows, run_subprocess


@pytest.fixture(scope="module")
def trained_federation(tmp_path_factory):
    """The directory of a federation after one run, and the bytes of that run's model."""
    directory = tmp_path_factory.mktemp("federation")
    local_federation = create_federation_from_rows(
        directory, generate_site_rows(), TABLE_STUDY, table_columns=TABLE_COLUMNS
    )
    model_bytes = local_federation.run().load_artifact("model")
    client.get_site(str(local_federation.nodes[0].directory)).ledger.close()
    client.get_site.cache_clear()
    local_federation.server.store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return directory, model_bytes


def copy_home(source, parent_directory):
    """Copy the directory `source` into `parent_directory` without SQLite's WAL files, and return the copy."""
    ignore = shutil.ignore_patterns("*-wal", "*-shm")
    return shutil.copytree(source, parent_directory / source.name, ignore=ignore)


@pytest.fixture
def server_directory(trained_federation, tmp_path):
    """A copy of the server's directory after one run."""
    return copy_home(trained_federation[0] / "server", tmp_path)


@pytest.fixture
def node_directory(trained_federation, tmp_path):
    """A copy of the directory of the node "east" after one run."""
    return copy_home(trained_federation[0] / "node-east", tmp_path)


CORRUPTIONS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "stub": lambda path: os.truncate(path, 50),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "zeroed inside": lambda path: path.write_bytes(
        path.read_bytes()[:65536].ljust(path.stat().st_size, b"\0")
    ),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_store_or_ledger_is_reported_by_name_and_not_modified(
    server_directory, node_directory, corruption
):
    for path, open_store in (
        (server_directory / "store.db", lambda: ServerHome(server_directory).store),
        (node_directory / "ledger.db", lambda: Ledger(node_directory)),
    ):
        CORRUPTIONS[corruption](path)
        corrupt_content = path.read_bytes() if path.exists() else None
        with pytest.raises(FedmddError, match=f"{path.name} is .*restore it"):
            open_store().verify_integrity()
        assert (path.read_bytes() if path.exists() else None) == corrupt_content


def test_commands_report_corrupt_store_and_ledger_by_name(server_directory, node_directory):
    for path in (server_directory / "store.db", node_directory / "ledger.db"):
        CORRUPTIONS["halved"](path)
    assert (
        "store.db is damaged"
        in run_fedmdd("server", "start", "--home", server_directory, expected_status=1).stderr
    )
    assert (
        "ledger.db is damaged"
        in run_fedmdd("node", "status", "--home", node_directory, expected_status=1).stderr
    )


@pytest.mark.parametrize("file_name", ["certificate.pem", "authority.pem", "key.pem"])
def test_empty_certificate_or_key_is_reported_by_name(node_directory, file_name):
    (node_directory / file_name).write_bytes(b"")
    with pytest.raises(FedmddError, match=f"{file_name} is damaged"):
        assert read_node_status(home := NodeHome(node_directory)) and home.key


def test_truncated_split_file_is_reported_by_name(node_directory):
    (split_file,) = node_directory.glob("runs/*/roles.json")
    CORRUPTIONS["halved"](split_file)
    with pytest.raises(FedmddError, match=r"roles\.json is damaged"):
        fedmdd.forget("east-patient-0", home=node_directory)


def test_node_status_tolerates_empty_status_file_and_trailing_nuls_in_audit_log(node_directory):
    (node_directory / "status.json").write_bytes(b"")
    entry_count = len(list((audit_log := AuditLog(node_directory)).read_entries()))
    with audit_log.path.open("ab") as file:
        file.write(bytes(20_000))
    assert read_node_status(NodeHome(node_directory))["last_message"]["kind"] == "deliver"
    audit_log.append(event="release")
    assert len(list(audit_log.read_entries())) == entry_count + 1


def test_node_status_works_on_read_only_directory(node_directory):
    script = 'mount --bind -o ro "$1" "$1" && shift && exec "$@"'
    read_only_command = [
        "unshare",
        "--mount",
        "--map-root-user",
        "sh",
        "-c",
        script,
        "sh",
        str(node_directory),
        *FEDMDD_COMMAND,
    ]
    assert (
        "east: stopped"
        in run_fedmdd("node", "status", "--home", node_directory, command=read_only_command).stdout
    )


def test_node_status_check_fails_for_invalid_policy(node_directory):
    (node_directory / "status.json").write_text('{"state": "connected"}')
    with hold_directory_lock(node_directory, "node"):
        run_fedmdd("node", "status", "--check", "--home", node_directory)
        (node_directory / "policy.toml").write_text("min_sites =")
        run_fedmdd("node", "status", "--check", "--home", node_directory, expected_status=1)


def test_audit_log_append_is_atomic_on_full_disk(tmp_path):
    audit_log, appended_count = AuditLog(tmp_path), 0
    audit_log.append(event="first")
    for free_bytes in range(0, 400, 7):
        original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (audit_log.path.stat().st_size + free_bytes, original_limits[1])
        )
        try:
            audit_log.append(event="release", padding="x" * 100)
            appended_count += 1
        except OSError:
            pass
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        assert len(list(audit_log.read_entries())) == 1 + appended_count
    assert 0 < appended_count < 57


def test_audit_log_syncs_each_entry_and_tolerates_stale_head_file(tmp_path, monkeypatch):
    audit_log, line_counts_at_sync = AuditLog(tmp_path), []
    monkeypatch.setattr(
        os,
        "fsync",
        lambda file: (
            isinstance(file, int) or line_counts_at_sync.append(audit_log.path.read_bytes().count(b"\n"))
        ),
    )
    audit_log.append(event="release")
    stale_head = (tmp_path / "audit.head").read_bytes()
    for _ in range(3):
        audit_log.append(event="release")
    (tmp_path / "audit.head").write_bytes(stale_head)
    audit_log.append(event="release")
    assert line_counts_at_sync == [1, 2, 3, 4, 5] and len(list(audit_log.read_entries())) == 5


def test_bit_flip_in_model_file_is_detected_or_has_no_effect(trained_federation):
    model_bytes, rng, rejected_count = trained_federation[1], np.random.default_rng(0), 0
    for bit_index in rng.integers(8 * len(model_bytes), size=1500):
        corrupt_bytes = bytearray(model_bytes)
        corrupt_bytes[bit_index // 8] ^= 1 << bit_index % 8
        try:
            assert StoredModel.from_bytes(bytes(corrupt_bytes), "The model").to_bytes() == model_bytes
        except FedmddError:
            rejected_count += 1
    assert rejected_count > 1450


def test_corrupt_cache_entry_is_recomputed(eeg_cohort, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMDD_CACHE", str(tmp_path))
    cohort, study = read_cohort(eeg_cohort), Study(classes=("HC", "MDD"), signals=("eeg",))
    original_subjects = prepare_cohort(cohort, study).subjects
    for path in cache.get_cache_directory().rglob("*.safetensors"):
        content = path.read_bytes()
        path.write_bytes(content[: -len(content) // 3].ljust(len(content), b"\0"))
    for original_subject, recomputed_subject in zip(
        original_subjects, prepare_cohort(cohort, study).subjects, strict=True
    ):
        np.testing.assert_array_equal(original_subject.windows["eeg"], recomputed_subject.windows["eeg"])


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGKILL])
def test_scratch_directory_of_killed_simulation_is_removed(tmp_path, eeg_cohort, monkeypatch, signal_number):
    (temporary_directory := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    arguments = ["simulate", eeg_cohort, "--sites", 1, "--rounds", 1000, "--out", tmp_path / "run"]
    with (
        create_scratch_directory() as active_directory,
        run_subprocess(*arguments, log_path=tmp_path / "log") as process,
    ):
        signal.signal(signal.SIGHUP, previous_handler)
        (active_directory / "file").touch()
        wait_until(lambda: list(temporary_directory.rglob("key.pem")))
        process.send_signal(signal_number)
        process.wait(60)
        assert bool(list(temporary_directory.rglob("key.pem"))) == (signal_number == signal.SIGKILL)
        run_fedmdd("study")
        assert list(temporary_directory.glob("fedmdd-*")) == [active_directory]


def test_rejected_invitation_leaves_no_node_directory(server_directory, tmp_path):
    server = ServerHome(server_directory)
    replaced_invitation, _ = (server.registry.invite_site("new", by="test") for _ in range(2))
    with run_grpc_server(server), pytest.raises(FedmddError, match="replaced"):
        enrol_node(NodeHome(tmp_path / "new"), replaced_invitation, tmp_path)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("study_text", ["", " \n", "seed = " + "9" * 5000, "seed = 0x" + "f" * 5000])
def test_empty_study_and_oversized_integer_are_rejected_with_cause(tmp_path, study_text):
    (tmp_path / "study.toml").write_text(study_text)
    with pytest.raises(FedmddError, match=r"study\.toml.*(empty|not valid TOML|invalid settings)"):
        load_study(tmp_path / "study.toml")
    with pytest.raises(FedmddError, match="seed"):
        fedmdd.evaluate(tmp_path, seed=10**5000)


def test_non_ascii_study_name_is_printed_under_ascii_locale(tmp_path):
    (tmp_path / "étude.toml").write_text("seed = 1")
    ascii_environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert 'name = "étude"' in run_fedmdd("study", tmp_path / "étude.toml", env=ascii_environment).stdout


@pytest.mark.parametrize("file_name", ["store.db", "ledger.db"])
def test_bit_flip_in_database_is_detected_or_has_no_effect(server_directory, node_directory, file_name):
    path = (server_directory if file_name == "store.db" else node_directory) / file_name

    def read_records():
        with closing(Store(path) if file_name == "store.db" else Ledger(node_directory)) as database:
            database.verify_integrity()
            tables = [
                row[0]
                for row in database._db.execute(
                    "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB '*sequence' "
                    "AND name != 'checksums'"
                )
            ]
            return [list(map(tuple, database._db.execute(f"SELECT * FROM {table}"))) for table in tables]

    expected, content, rng, detected_count = read_records(), path.read_bytes(), np.random.default_rng(0), 0
    for index in rng.choice(np.flatnonzero(np.frombuffer(content, np.uint8)), 200):
        path.write_bytes(
            content[:index] + bytes([content[index] ^ 1 << rng.integers(8)]) + content[index + 1 :]
        )
        try:
            assert read_records() == expected
        except (FedmddError, sqlite3.Error):
            detected_count += 1
    assert detected_count > 100


def test_a_changed_result_is_neither_read_nor_backed_up(server_directory, tmp_path):
    path = server_directory / "store.db"
    content = path.read_bytes()
    assert b'"balanced_accuracy":0.' in content
    path.write_bytes(content.replace(b'"balanced_accuracy":0.', b'"balanced_accuracy":1.'))
    for arguments in (
        ("server", "backup", "--out", tmp_path / "b.zip"),
        ("run", "export", "--out", tmp_path / "run"),
        ("run", "show"),
    ):
        assert (
            "store.db is damaged"
            in run_fedmdd(*arguments, "--home", server_directory, expected_status=1).stderr
        )


def test_a_ledger_that_is_older_than_the_audit_log_is_refused(node_directory):
    earlier_content = (path := node_directory / "ledger.db").read_bytes()
    fedmdd.forget("east-patient-0", home=node_directory)
    path.write_bytes(earlier_content)
    assert (
        "lacks changes that the audit log records"
        in run_fedmdd("node", "start", "--home", node_directory, expected_status=1).stderr
    )


def test_a_full_disk_fails_the_node_check_and_shows_the_run_as_waiting(
    server_directory, node_directory, monkeypatch
):
    (run := queue_run(ServerHome(server_directory).store, TABLE_STUDY, by="test")).update(
        state="running", started=time.time() + 3600
    )
    monitor = Monitor(run.store)
    assert monitor.build_run_view(monitor.get_history(run.id)).seconds_taken is None  # the clock was set back
    assert run.get_status().state == "running" and not read_node_status(NodeHome(node_directory))["disk_full"]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    assert "disk is full" in run.get_status().detail and run.get_status().state == "waiting"
    assert read_node_status(NodeHome(node_directory))["disk_full"]


def test_only_a_full_disk_is_called_one():
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("PRAGMA max_page_count = 1")
        reasons = []
        for statement in ("CREATE TABLE t (a)", "SELECT FROM"):
            with pytest.raises(sqlite3.OperationalError) as raised:
                db.execute(statement)
            reasons.append(client._sanitize_error(raised.value)[1])
    reasons += [client._sanitize_error(OSError(code, ""))[1] for code in (errno.ENOSPC, errno.EACCES)]
    assert ["disk" in reason for reason in reasons] == [True, False, True, False]


@pytest.mark.parametrize("template", ["{} = 1", "[{}]", "x = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", ' "\\"" '])
def test_a_deeply_nested_key_is_refused(tmp_path, template, part):
    (tmp_path / "study.toml").write_text(template.format(".".join([part] * 10_000)))
    with pytest.raises(FedmddError, match="nested deeper than the limit of 32"):
        load_study(tmp_path / "study.toml")


def test_terminal_escapes_in_a_table_are_printed_as_text(tmp_path):
    (tmp_path / "subjects.csv").write_text(
        "subject,label,eeg\na\x1b]0;x\x07,MDD,a\x9b2J\u202e.edf\nb,HC,b.edf\n"
    )
    for arguments in (
        ("simulate", tmp_path, "--out", tmp_path.with_name("run")),
        ("data", "split", tmp_path, "--sites", 2, "--out", tmp_path.with_name("sites")),
        ("evaluate", tmp_path, "--out", tmp_path.with_name("scores")),
    ):
        result = run_fedmdd(*arguments, expected_status=1)
        assert "a\\x1b]0" in (text := result.stdout + result.stderr) and text.replace("\n", "").isprintable()
