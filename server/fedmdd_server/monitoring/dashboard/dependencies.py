"""FastAPI dependencies, which routes request through their parameter annotations."""

from typing import Annotated

from fastapi import Depends, HTTPException, Request

from fedmdd_common.errors import FedmddError
from fedmdd_common.web.users import Role
from fedmdd_server.home import ServerHome
from fedmdd_server.monitoring.monitor import Monitor
from fedmdd_server.store.runs import RunRecord, find_run


async def _get_monitor(request: Request) -> Monitor:
    monitor: Monitor = request.app.state.monitor
    return monitor


MonitorDependency = Annotated[Monitor, Depends(_get_monitor)]


def get_run_or_404(run_id: str, monitor: MonitorDependency) -> RunRecord:
    """Return the run `run_id` from the store of `monitor`. Raises a 404 `HTTPException` if there is none."""
    try:
        return find_run(monitor.store, run_id)
    except FedmddError as error:
        raise HTTPException(404, str(error)) from error


def require_role(request: Request, role: Role) -> None:
    """Raise a 403 `HTTPException` unless the user of `request` may do what `role` may."""
    if not request.user.has_role(role):
        raise HTTPException(
            403, f"This needs the role {role}, and {request.user.name} has the role {request.user.role}."
        )


async def get_writable_home(request: Request, monitor: MonitorDependency) -> ServerHome:
    """Return the server directory for a state-changing route. Raises a 403 `HTTPException` if read-only."""
    if request.app.state.read_only or monitor.home is None:
        raise HTTPException(403, "This dashboard is read-only. Use the dashboard of `fedmdd server start`.")
    require_role(request, "researcher")
    return monitor.home


RunDependency = Annotated[RunRecord, Depends(get_run_or_404)]
WritableHomeDependency = Annotated[ServerHome, Depends(get_writable_home)]
