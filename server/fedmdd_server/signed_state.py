"""Signed server state that the sites store, so that restoring a backup cannot roll it back.

The state covers enrolments, revocations, the analysis plan and the number of test-set evaluations. The server
signs it whenever its sites or runs change, and each node stores the latest version. A node sends that version
when it connects. If the store lacks the event at which the state was signed, the store comes from a backup.
"""

from pydantic import BaseModel

from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol import certificates
from fedmdd_server.home import ServerHome
from fedmdd_server.store import events
from fedmdd_server.store.plans import get_plan
from fedmdd_server.store.runs import TERMINAL_STATES, RunRecord, count_test_set_evaluations, list_runs

STATE_CHANGE_EVENTS = (
    events.PlanSet,
    events.SiteEnrolled,
    events.SiteRevoked,
    events.RosterFormed,
    events.RunFinished,
    events.RunFailed,
    events.RunStopped,
)
_RECONCILIATION_ACTOR = "state reconciliation with the sites"


class SignedServerState(BaseModel):
    """A snapshot of the server's state at its latest state-changing event. The sites store it signed."""

    event: int  # the id of that event
    time: float  # its Unix time
    sites: dict[str, tuple[str | None, float]]  # see `SiteTable.get_key_states`
    test_openings: int = 0  # the number of runs that have evaluated the test set
    plan: AnalysisPlan | None = None  # so that a hospital can approve a new plan before a run waits for it


def build_server_state(home: ServerHome) -> SignedServerState | None:
    """Return a snapshot of the site keys and the test-set evaluation count of `home`.

    It has the id and time of the latest event of `STATE_CHANGE_EVENTS`. Returns None if there is no such
    event.
    """
    plan = get_plan(home.store)
    if not (event := home.store.get_latest_event(*STATE_CHANGE_EVENTS)):
        return None
    test_evaluation_count = count_test_set_evaluations(home.store)
    return SignedServerState(
        event=event.id,
        time=event.time,
        sites=home.sites.get_key_states(),
        test_openings=test_evaluation_count,
        plan=plan,
    )


def sign_server_state(home: ServerHome, state: SignedServerState) -> bytes:
    """Return the authority's hexadecimal signature of `state`, a space, and `state` as JSON."""
    payload = state.model_dump_json().encode()
    return b"%s %s" % (home.authority.sign_payload(b"memo" + payload).hex().encode(), payload)


def reconcile_state(home: ServerHome, content: bytes) -> None:
    """Verify the output of `sign_server_state` that a node sent as `content`, and apply it to `home`.

    Content without a valid signature of the authority is ignored.
    """
    signature, _, payload = content.partition(b" ")
    authority = certificates.verify_certificate(home.authority.certificate, home.authority.certificate)
    try:
        is_authentic = authority.has_signed(b"memo" + payload, bytes.fromhex(signature.decode()))
    except ValueError:
        return
    if is_authentic:
        apply_server_state(home, SignedServerState.model_validate_json(payload), by=_RECONCILIATION_ACTOR)


def apply_server_state(home: ServerHome, state: SignedServerState, *, by: str) -> None:
    """Update the store of `home` from `state`, unless the store already has the event that `state` names.

    Applies newer enrolments and revocations, adds missing test-set evaluations, and records a rollback. The
    events are attributed to `by`.
    """
    stored_events = home.store.list_events(after=state.event - 1, limit=1)
    if stored_events and (stored_events[0].id, stored_events[0].time) == (state.event, state.time):
        return
    with home.store.open_transaction():
        key_states = home.sites.get_key_states()
        for name, (key, change_time) in state.sites.items():
            if change_time > key_states.get(name, (None, 0))[1]:
                home.sites.add(name)
                enrolment_state = "enrolled" if key else "revoked"
                home.sites.update(
                    name,
                    state=enrolment_state,
                    key=key,
                    changed=change_time,
                    invitation=None,
                    invitation_expires=None,
                )
                home.store.record_event(
                    events.SiteEnrolled() if key else events.SiteRevoked(by=by), site=name
                )
        latest_plan_event = home.store.get_latest_event(events.PlanSet)
        is_newer = not latest_plan_event or latest_plan_event.time < state.time
        if state.plan and is_newer and state.plan != get_plan(home.store):
            home.store.record_event(events.PlanSet(by=by, plan=state.plan))
        for _ in range(state.test_openings - count_test_set_evaluations(home.store)):
            home.store.record_event(events.TestSetEvaluated())
        record_rollback(home, state.time, by=by)


def record_rollback(home: ServerHome, lost_until: float, *, by: str) -> None:
    """Record that a restore lost the history up to `lost_until`, and fail the runs that it affects.

    `lost_until` is a Unix time. The event is attributed to `by`, and is skipped if a rollback was recorded
    after that time. The affected runs are the unfinished ones created before `lost_until`. They may have
    continued after the backup, so their model cards would understate ε.
    """
    if not (
        (latest_rollback := home.store.get_latest_event(events.StoreRolledBack))
        and latest_rollback.time > lost_until
    ):
        home.store.record_event(events.StoreRolledBack(by=by))
    for run in list_runs(home.store):
        if run.state not in TERMINAL_STATES and run.created < lost_until:
            cause = (
                "The server's directory is from a backup, and this run may have continued since. "
                "Start a new one."
            )
            RunRecord(home.store, run.id).fail(FedmddError(cause))
