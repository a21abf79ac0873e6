"""The store's table of sites."""

import time
from typing import Literal

from fedmdd_common.records import Record
from fedmdd_server.store.database import Store
from fedmdd_server.store.events import SiteConnected, SiteDisconnected


class SiteStatus(Record):
    """The status of a site, limited to what the coordinator may see. Times are Unix times."""

    name: str
    state: Literal["invited", "enrolled", "revoked"]
    online: bool
    condition: str  # why its latest reply was not used; empty if it was used
    detail: str
    last_seen: float | None
    release: str | None  # its version of fedmdd
    certificate_expires: float | None
    invitation_expires: float | None


class SiteEnrolment(Record):
    """A site's enrolment state, with the fingerprints of its key and of its latest invitation's key."""

    state: str
    key: str | None
    invitation: str | None
    invitation_used: bool


class SiteTable:
    """Queries and updates of the `sites` table."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, name: str) -> None:
        """Insert the site `name` as invited, unless it already exists."""
        self._store.execute("INSERT OR IGNORE INTO sites (name, state) VALUES (?, 'invited')", name)

    def update(self, name: str, **columns: object) -> None:
        """Set `columns` in the row of the site `name`."""
        assignments = ", ".join(f"{column} = ?" for column in columns)
        self._store.execute(f"UPDATE sites SET {assignments} WHERE name = ?", *columns.values(), name)

    def list_statuses(self) -> list[SiteStatus]:
        """Return the stored status of every site, sorted by name."""
        return [SiteStatus(**row) for row in self._store.execute("SELECT * FROM sites ORDER BY name")]

    def get_enrolment(self, name: str) -> SiteEnrolment | None:
        """Return the enrolment of the site `name`, or None if the site is unknown."""
        rows = self._store.execute("SELECT * FROM sites WHERE name = ?", name)
        return SiteEnrolment(**rows[0]) if rows else None

    def is_enrolled(self, name: str, fingerprint: str) -> bool:
        """Return whether the site `name` is enrolled with the key that has `fingerprint`.

        It reads only one row, because every heartbeat calls it.
        """
        enrolment = self.get_enrolment(name)
        return enrolment is not None and (enrolment.state, enrolment.key) == ("enrolled", fingerprint)

    def get_key_fingerprints(self) -> dict[str, str]:
        """Return the key fingerprint of each enrolled site, by site name."""
        rows = self._store.execute("SELECT name, key FROM sites WHERE state = 'enrolled'")
        return {row["name"]: row["key"] for row in rows}

    def get_key_states(self) -> dict[str, tuple[str | None, float]]:
        """Return (key fingerprint, Unix time of its last change) by site name.

        The fingerprint is None for a revoked site. Sites that have only been invited are omitted.
        """
        rows = self._store.execute("SELECT name, key, changed FROM sites WHERE state != 'invited' OR changed")
        return {row["name"]: (row["key"], row["changed"]) for row in rows}

    def get_expected_sites(self) -> set[str]:
        """Return the names of the sites that are enrolled or have an unexpired invitation."""
        query = "SELECT name FROM sites WHERE state = 'enrolled' OR invitation_expires > ?"
        return {row["name"] for row in self._store.execute(query, time.time())}

    def get_online_site_names(self) -> set[str]:
        """Return the names of the sites that are marked as online."""
        return {row["name"] for row in self._store.execute("SELECT name FROM sites WHERE online")}

    def mark_online(self, name: str, version: str) -> None:
        """Record that the site `name` connected with the fedmdd `version`, and clear its last failure."""
        with self._store.open_transaction():
            self.update(name, online=True, last_seen=time.time(), release=version, condition="", detail="")
            self._store.record_event(SiteConnected(), site=name)

    def mark_offline(self, name: str) -> None:
        """Record that the site `name` disconnected."""
        with self._store.open_transaction():
            self.update(name, online=False, last_seen=time.time())
            self._store.record_event(SiteDisconnected(), site=name)

    def mark_all_offline(self) -> None:
        """Mark every site as offline. A server calls this at startup, since a killed server could not."""
        self._store.execute("UPDATE sites SET online = 0")
