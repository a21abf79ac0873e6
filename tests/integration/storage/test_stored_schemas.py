"""The databases that each version stored, once migrated, have the columns of new ones."""

import sqlite3
import tarfile
from contextlib import closing

import pytest

from fedmdd_client.governance.ledger import Ledger
from fedmdd_server.home import ServerHome
from released.expected import EXPECTED_BY_VERSION, RELEASED_DIRECTORY


def read_columns(path):
    """Return the (table, column) names of the SQLite file at `path`."""
    query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
    with closing(sqlite3.connect(path)) as database:
        return set(database.execute(query))


@pytest.mark.parametrize("version", EXPECTED_BY_VERSION)
def test_migrated_databases_have_the_current_columns(tmp_path, home, version):
    stored = tmp_path / "stored"
    with tarfile.open(RELEASED_DIRECTORY / version / "federation.tar.xz") as archive:
        archive.extractall(stored, filter="tar")
    for database in (
        Ledger(stored / "north"),
        Ledger(tmp_path),
        ServerHome(stored / "server").store,
        home.store,
    ):
        database.close()
    assert read_columns(stored / "north/ledger.db") == read_columns(tmp_path / "ledger.db") != set()
    assert read_columns(stored / "server/store.db") == read_columns(home.directory / "store.db") != set()
