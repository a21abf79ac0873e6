"""The queue of runs, and each run's record in the store."""

import json
import secrets
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Literal, TypeVar, cast

import safetensors.numpy

from fedmdd_common.arrays import Array
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.study import Study
from fedmdd_common.errors import FedmddError
from fedmdd_common.privacy.mechanism import MAX_UNVERIFIED_SHARES, compute_epsilon
from fedmdd_common.records import Record
from fedmdd_server.store.database import Store
from fedmdd_server.store.events import (
    EventData,
    ModelDelivered,
    NoteAdded,
    RetrainingAdvised,
    RunFailed,
    RunFinished,
    RunQueued,
    RunRestarted,
    RunStopped,
    TestSetEvaluated,
)

TERMINAL_STATES = ("finished", "failed", "stopped")
INPUT_MODEL_NAME = "given model"  # the artifact name of the model that a run scores or warm-starts from
_STATUS_QUERY = (
    f"SELECT *, EXISTS (SELECT 1 FROM events WHERE run = runs.id AND kind = '{RetrainingAdvised.kind}') "
    "AS retrain FROM runs"
)
_ACTIVE_CONDITION = "state IN ('queued', 'running', 'waiting')"


EventT = TypeVar("EventT", bound=EventData)


class RunStatus(Record):
    """A snapshot of a run's state and progress. `created`, `started` and `ended` are Unix times."""

    id: str
    job: str
    study: str  # the study's name
    seed: int
    state: Literal["queued", "running", "waiting", "finished", "failed", "stopped"]
    stage: str  # the phase of the latest aggregation
    round: int
    rounds: int
    detail: str
    awaiting: list[str]  # the sites that are currently slow to reply
    synthetic: bool
    retrain: bool  # whether its model was trained on a patient who has since withdrawn
    privacy_cost: float
    created: float
    started: float | None
    ended: float | None


class RunRecord:
    """A run's handle on the store: its study, job, status, events and artifacts (named binary values)."""

    def __init__(self, store: Store, run_id: str) -> None:
        self.store = store
        self.id = run_id
        study_json, job_name, options_json = store.execute(
            "SELECT study, job, options FROM runs WHERE id = ?", run_id
        )[0]
        self.job = JobSettings(**json.loads(options_json) | {"name": job_name})
        self.study = Study.from_stored(json.loads(study_json))

    def get_status(self) -> RunStatus:
        """Return the run's current status."""
        return _parse_status_row(self.store.execute(f"{_STATUS_QUERY} WHERE id = ?", self.id)[0], self.store)

    @property
    def has_learning_curves(self) -> bool:
        """Whether the run reports validation metrics for every round."""
        return self.job.reports

    def has_ended(self) -> bool:
        """Return whether the run has finished, failed or been stopped."""
        return not self.store.execute(f"SELECT 1 FROM runs WHERE id = ? AND {_ACTIVE_CONDITION}", self.id)

    def update(self, **columns: object) -> None:
        """Set `columns` of the run's row. Does nothing once the run has ended, in any process."""
        assignments = ", ".join(f"{column} = ?" for column in columns)
        self.store.execute(
            f"UPDATE runs SET {assignments} WHERE id = ? AND {_ACTIVE_CONDITION}", *columns.values(), self.id
        )

    def record_event(self, data: EventData, site: str | None = None) -> None:
        """Append an event with `data` for this run, and optionally for `site`."""
        self.store.record_event(data, run=self.id, site=site)

    def list_events(self, event_class: type[EventT], *, after: int = 0, limit: int = -1) -> list[EventT]:
        """Return the payloads of the run's `event_class` events since its latest restart, oldest first.

        Only event ids greater than `after` are included. `limit` is the maximum number to return, and -1
        means no limit.
        """
        restart_event_id = max(
            (event.id for event in self.store.list_events(RunRestarted, run=self.id)), default=0
        )
        events = self.store.list_events(
            event_class, run=self.id, after=max(after, restart_event_id), limit=limit
        )
        return [cast(EventT, event.data) for event in events]

    def list_restarts(self) -> list[RunRestarted]:
        """Return the run's restart events, oldest first."""
        return [cast(RunRestarted, event.data) for event in self.store.list_events(RunRestarted, run=self.id)]

    def restart(self, reason: str, dropped_sites: list[str]) -> None:
        """Delete the run's intermediate artifacts and participants, and record a restart for `reason`.

        `dropped_sites` are the sites that dropped out. The input model and the privacy cost are retained.
        """
        with self.store.open_transaction():
            self.store.execute("DELETE FROM saved WHERE run = ? AND name != ?", self.id, INPUT_MODEL_NAME)
            self.store.execute("DELETE FROM participants WHERE run = ?", self.id)
            self.update(round=0)
            self.record_event(RunRestarted(reason=reason, lost=dropped_sites))

    def drop_retraining_advice(self) -> None:
        """Clear the run's retraining flag, unless one of its base models has the flag.

        A restarted run has not trained on any subject, except through a base model.
        """
        if not any(self.store.list_events(RetrainingAdvised, run=run_id) for run_id in self.job.ancestors):
            self.store.execute(
                "DELETE FROM events WHERE run = ? AND kind = ?", self.id, RetrainingAdvised.kind
            )

    def list_notes(self) -> list[str]:
        """Return the run's notes since its latest restart, oldest first."""
        return [note.text for note in self.list_events(NoteAdded)]

    def add_note(self, text: str) -> None:
        """Record `text` for the reader of the results. Duplicates, as from a resumed run, are skipped."""
        if text not in self.list_notes():
            self.record_event(NoteAdded(text=text))

    def record_test_set_evaluation(self) -> None:
        """Record that the run evaluates the test set. Call it before the test subjects are scored.

        A run is counted once, however often it restarts or resumes.
        """
        if not self.store.list_events(TestSetEvaluated, run=self.id):
            self.record_event(TestSetEvaluated())

    def add_privacy_costs(self, costs: Mapping[str, float]) -> None:
        """Add `costs` to the run's privacy cost, once for each key since the latest restart.

        A key identifies one aggregation request. A repeated request costs nothing, because sites reply to it
        with the same bytes.
        """
        with self.store.open_transaction() if costs else nullcontext():
            for step_name, cost in costs.items():
                if self.load_artifact(f"spent on {step_name}") is None:
                    self.save_artifact(f"spent on {step_name}", b"")
                    self.store.execute(
                        "UPDATE runs SET privacy_cost = privacy_cost + ? WHERE id = ?", cost, self.id
                    )

    def compute_epsilon_spent(self) -> float | None:
        """Return the ε of all requested aggregations, across restarts, or None if the run has no noise."""
        return (
            compute_epsilon(self.get_status().privacy_cost, self.study.privacy.delta)
            if self.study.has_noise
            else None
        )

    def save_artifact(self, name: str, content: bytes) -> None:
        """Store `content` as the run's artifact `name`, replacing any previous content."""
        self.store.execute(
            "INSERT INTO saved VALUES (?, ?, ?) ON CONFLICT (run, name) DO UPDATE SET content = ?3",
            self.id,
            name,
            content,
        )

    def load_artifact(self, name: str) -> bytes | None:
        """Return the content of the run's artifact `name`, or None if it does not exist."""
        return cast(bytes | None, self.store.select_from_artifact("content", self.id, name))

    def load_json_keys(self, name: str, *keys: str) -> dict[str, Any] | None:
        """Return the values of the top-level `keys` of the JSON artifact `name`, by key.

        It needs at least two keys. A missing key has the value None, and a missing artifact gives None.
        SQLite extracts the keys faster than Python parses the whole document.
        """
        placeholders = ", ".join("?" * len(keys))
        expression = f"json_extract(CAST(content AS TEXT), {placeholders})"
        values = self.store.select_from_artifact(expression, *(f"$.{key}" for key in keys), self.id, name)
        return dict(zip(keys, json.loads(values), strict=True)) if values else None

    def save_arrays(self, name: str, arrays: dict[str, Array]) -> None:
        """Store `arrays` as the artifact `name`, in the safetensors format."""
        self.save_artifact(name, safetensors.numpy.save(arrays))

    def load_arrays(self, name: str) -> dict[str, Array] | None:
        """Return the arrays of the artifact `name`, or None if it does not exist."""
        content = self.load_artifact(name)
        return None if content is None else safetensors.numpy.load(content)

    def list_participants(self) -> list[str]:
        """Return the sorted names of the sites that participate in the run."""
        return [
            row[0]
            for row in self.store.execute("SELECT site FROM participants WHERE run = ? ORDER BY 1", self.id)
        ]

    def add_participants(self, sites: Iterable[str]) -> None:
        """Register `sites` as participants of the run, skipping those already registered."""
        with self.store.open_transaction():
            for site in sites:
                self.store.execute(
                    "INSERT OR IGNORE INTO participants (run, site) VALUES (?, ?)", self.id, site
                )

    def mark_delivered(self, site: str) -> None:
        """Record that `site` has received the run's model."""
        self.store.execute("UPDATE participants SET has_model = 1 WHERE run = ? AND site = ?", self.id, site)
        self.record_event(ModelDelivered(), site)

    def mark_undelivered(self) -> None:
        """Record that no site has the run's model as it is now, so that it is delivered again."""
        self.store.execute("UPDATE participants SET has_model = 0 WHERE run = ?", self.id)

    def finish(self, results: Mapping[str, bytes], *, end_time: float | None = None) -> None:
        """Replace all of the run's artifacts with `results`, and mark it as finished.

        `end_time` is a Unix time and defaults to now. Does nothing if the run has ended, as after a
        concurrent stop.
        """
        with self.store.open_transaction():
            if not self.has_ended():
                self.store.execute("DELETE FROM saved WHERE run = ?", self.id)
                for name, content in results.items():
                    self.save_artifact(name, content)
                self._set_terminal_state(RunFinished(), end_time)

    def delete_intermediate_artifacts(self) -> None:
        """Remove the totals and checkpoints of a run that has ended from the store's files."""
        if self.get_status().state in ("failed", "stopped"):
            self.store.execute("DELETE FROM saved WHERE run = ?", self.id)
        self.store.truncate_log()

    def fail(self, error: FedmddError) -> None:
        """Mark the run as failed with the message and class name of `error`, unless it has ended."""
        self._set_terminal_state(RunFailed(detail=str(error), error=type(error).__name__))

    def stop(self, *, by: str) -> None:
        """Mark the run as stopped by the user `by`. Raises FedmddError if it has already ended."""
        if self.has_ended():
            raise FedmddError(f"Run {self.id} has already ended: it is {self.get_status().state}.")
        self._set_terminal_state(RunStopped(by=by))

    def _set_terminal_state(
        self, event: RunFinished | RunFailed | RunStopped, end_time: float | None = None
    ) -> None:
        with self.store.open_transaction():
            if not self.has_ended():
                self.update(
                    state=event.kind, detail=event.detail, awaiting="[]", ended=end_time or time.time()
                )
                self.record_event(event)


def queue_run(
    store: Store, study: Study, *, by: str, job: JobSettings | str = "train", model: bytes | None = None
) -> RunRecord:
    """Queue a run of `job` with `study` for the user `by`, and return its record.

    `model` is the content of the model file that the job reads. A study without classes gets the default
    classes of its target.
    """
    if not study.classes:
        study = study.copy_with_changes(classes=study.get_default_classes())
    with store.open_transaction():
        run = add_run(store, f"{time.strftime('%Y%m%d')}-{secrets.token_hex(3)}", study, job)
        if model:
            run.save_artifact(INPUT_MODEL_NAME, model)
        run.record_event(RunQueued(by=by, study=study.compute_digest()))
    return run


def add_run(store: Store, run_id: str, study: Study, job: JobSettings | str = "train") -> RunRecord:
    """Insert a queued run with the id `run_id`, without recording an event, and return its record."""
    job = JobSettings(name=job) if isinstance(job, str) else job
    round_count = study.federation.rounds if job.traits.has_rounds else 0
    store.execute(
        "INSERT INTO runs (id, job, options, study, rounds, created) VALUES (?, ?, ?, ?, ?, ?)",
        *(run_id, job.name, job.model_dump_json(), study.model_dump_json(), round_count, time.time()),
    )
    return RunRecord(store, run_id)


def get_next_run(store: Store) -> RunRecord | None:
    """Return the oldest run that has not ended, or None if there is none."""
    rows = store.execute(f"SELECT id FROM runs WHERE {_ACTIVE_CONDITION} ORDER BY rowid LIMIT 1")
    return RunRecord(store, rows[0]["id"]) if rows else None


def get_next_or_latest_run_id(store: Store) -> str | None:
    """Return the id of the oldest run that has not ended, or else of the latest run, or else None."""
    rows = store.execute(f"SELECT id FROM runs WHERE {_ACTIVE_CONDITION} ORDER BY rowid LIMIT 1")
    rows = rows or store.execute("SELECT id FROM runs ORDER BY rowid DESC LIMIT 1")
    return rows[0]["id"] if rows else None


def list_runs(store: Store) -> list[RunStatus]:
    """Return the status of every run, oldest first."""
    return [_parse_status_row(row, store) for row in store.execute(f"{_STATUS_QUERY} ORDER BY rowid")]


def find_run(store: Store, run_id: str | None) -> RunRecord:
    """Return the run `run_id`, or the latest run if that is None. Raises FedmddError if there is none."""
    rows = store.execute("SELECT id FROM runs WHERE id = coalesce(?, id) ORDER BY rowid DESC LIMIT 1", run_id)
    if not rows and run_id:
        raise FedmddError(f"There is no run {run_id!r:.60}. `fedmdd run list` shows the runs.")
    if not rows:
        raise FedmddError("There are no runs yet. Start one with `fedmdd run start`.")
    return RunRecord(store, rows[0]["id"])


def count_test_set_evaluations(store: Store) -> int:
    """Return how many runs have evaluated the test subjects, who are the same in every run."""
    return int(store.execute("SELECT count(*) FROM events WHERE kind = ?", TestSetEvaluated.kind)[0][0])


def advise_retraining(store: Store, run_ids: Collection[str], site: str) -> None:
    """Flag for retraining the training runs among `run_ids` in which `site` participated.

    Every run that warm-starts from one of them, directly or indirectly, is flagged too.
    """
    query = "SELECT run FROM participants JOIN runs ON id = run WHERE site = ? AND job = 'train'"
    with store.open_transaction():
        affected_run_ids = {row[0] for row in store.execute(query, site)}.intersection(run_ids)
        for run_id, options_json in store.execute("SELECT id, options FROM runs WHERE job = 'train'"):
            lineage = [run_id, *json.loads(options_json).get("ancestors", ())]
            if affected_run_ids.intersection(lineage) and not store.list_events(
                RetrainingAdvised, run=run_id
            ):
                store.record_event(RetrainingAdvised(), run=run_id)


def get_site_privacy_costs(store: Store, site: str) -> dict[str, tuple[float, bool]]:
    """Return (privacy cost, whether the model was delivered) by run id, for each run of `site`.

    The cost is that at a site with the default policy if all other sites withheld their noise.
    """
    query = (
        "SELECT id, privacy_cost, has_model, (SELECT count(*) FROM participants WHERE run = id) "
        "FROM participants JOIN runs ON id = run WHERE site = ?"
    )
    return {
        run_id: (cost * max(1, min(site_count - 1, MAX_UNVERIFIED_SHARES)), bool(has_model))
        for run_id, cost, has_model, site_count in store.execute(query, site)
    }


def count_finished_tests(store: Store) -> int:
    """Return the number of finished runs of the `test` job that evaluated the test set."""
    query = (
        "SELECT count(*) FROM events JOIN runs ON runs.id = run "
        "WHERE kind = ? AND job = 'test' AND state = 'finished'"
    )
    return int(store.execute(query, TestSetEvaluated.kind)[0][0])


def get_pending_deliveries(store: Store) -> dict[str, list[str]]:
    """Return the participating sites that have not received a run's model yet, by run id."""
    sites_by_run: dict[str, list[str]] = {}
    query = "SELECT run, site FROM participants JOIN saved USING (run) WHERE name = 'model' AND NOT has_model"
    for run_id, site in store.execute(query):
        sites_by_run.setdefault(run_id, []).append(site)
    return sites_by_run


def _parse_status_row(row: Any, store: Store) -> RunStatus:
    study = json.loads(row["study"])
    decoded_columns = {"study": study["name"], "seed": study["seed"], "awaiting": json.loads(row["awaiting"])}
    if row["state"] == "running" and store.is_disk_full():  # the server cannot record that itself
        decoded_columns |= {
            "state": "waiting",
            "detail": "The server's disk is full. The run resumes when there is space.",
        }
    return RunStatus(**dict(row) | decoded_columns)
