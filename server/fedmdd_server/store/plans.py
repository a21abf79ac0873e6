"""The federation's analysis plan, which is the latest one in the event log."""

from typing import cast

from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_server.store.database import Store
from fedmdd_server.store.events import PlanSet


def get_plan(store: Store) -> AnalysisPlan:
    """Return the current analysis plan. A store without one gets the default plan first."""
    if not (event := store.get_latest_event(PlanSet)):
        with store.open_transaction():
            if not store.get_latest_event(PlanSet):  # another process may have set one meanwhile
                set_plan(store, AnalysisPlan(), by="default")
        event = store.get_latest_event(PlanSet)
    assert event
    return cast(PlanSet, event.data).plan


def set_plan(store: Store, plan: AnalysisPlan, *, by: str) -> None:
    """Make `plan` the current one, as the user `by`."""
    store.record_event(PlanSet(by=by, plan=plan))
