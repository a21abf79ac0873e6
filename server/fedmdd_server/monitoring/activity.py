"""The activity label shown for each site, derived from its status and the active run."""

import time
from typing import Any

from fedmdd_server.monitoring.history import RunHistory
from fedmdd_server.store.sites import SiteStatus

_ACTIVITY_BY_STAGE = {
    "preparing": "preparing data",
    "counting": "preparing data",
    "statistics": "preparing data",
    "selection": "selecting features",
    "training": "training",
    "testing": "testing",
}


class SiteActivity(SiteStatus):
    """A site's status with an `activity` label, such as "offline", "training" or "late"."""

    activity: str


def get_site_activity(site: SiteStatus, active_history: RunHistory | None) -> SiteActivity:
    """Return `site` with its activity label. `active_history` is that of the unfinished run, if any."""
    return SiteActivity(**dict(site) | _compute_activity_fields(site, active_history))


def _compute_activity_fields(site: SiteStatus, active_history: RunHistory | None) -> dict[str, Any]:
    """Return the `activity` field for `site`, and any status fields to override for display."""
    if site.state == "invited" and (site.invitation_expires or 0) < time.time():
        return {"activity": "invited", "detail": "The invitation has expired. Invite the site again."}
    if site.state != "enrolled":
        return {"activity": site.state, "detail": ""}
    if not site.online:
        if active_history and _is_online_by_reply(site, active_history):
            return {"activity": _get_stage_activity(site.name, active_history), "online": True}
        return {"activity": "offline"}
    if site.condition not in ("", "offline"):
        return {"activity": site.condition}
    return {"activity": _get_stage_activity(site.name, active_history) if active_history else "online"}


def _is_online_by_reply(site: SiteStatus, active_history: RunHistory) -> bool:
    """Return whether `site` replied in the latest round of the running run without a recorded connection.

    Flower's runtime does not report connections, so there only a reply shows that a site is online.
    """
    is_connection_unreported = (site.last_seen or 0) < active_history.last_start_time
    return (
        is_connection_unreported
        and active_history.status.state == "running"
        and site.name in active_history.responding_sites
    )


def _get_stage_activity(site_name: str, active_history: RunHistory) -> str:
    """Return a label such as "training" for the phase of the run that `site_name` is working on.

    Returns "online" if the site is idle, the run is in its initial wait for clients, or the phase has no
    label.
    """
    status = active_history.status
    if status.awaiting:
        is_busy = site_name in status.awaiting
    else:
        is_busy = status.state == "running" and (
            not active_history.recent_rounds or site_name in active_history.recent_rounds[-1].site_seconds
        )
    return (
        _ACTIVITY_BY_STAGE.get(status.stage, "online")
        if is_busy and not active_history.is_waiting_for_clients
        else "online"
    )
