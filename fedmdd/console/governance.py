"""The pages of the analysis plan with its approval, and of the node's state and audit log."""

import functools
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from fedmdd.console.rendering import WorkspaceDependency, render_console_page
from fedmdd_client.governance import approval
from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.audit_summary import Activity, summarise_audit_entries
from fedmdd_client.governance.policy import load_policy
from fedmdd_client.governance.sheet import build_sheet
from fedmdd_client.node.status import read_node_status
from fedmdd_common.errors import FedmddError
from fedmdd_common.reports.approval import render_sheet

router = APIRouter()
_MAX_ACTIVITY_COUNT = 200


@router.get("/plan")
def render_plan_page(request: Request, workspace: WorkspaceDependency, printable: bool = False) -> Response:
    """Render what awaits approval, or else the approved plan. `printable` gives the approval sheet alone."""
    if not workspace.has_joined:
        return render_console_page(request, "plan.html", sections=[], pending=[], status=None)
    with workspace.open_ledger() as ledger:
        pending = approval.list_pending_approvals(ledger)
        sections = build_sheet(ledger, load_policy(workspace.home.policy_file), pending)
    if printable:
        return HTMLResponse(render_sheet(f"Approval sheet for {workspace.home.settings.name}", sections))
    return render_console_page(
        request, "plan.html", sections=sections, pending=pending, status=read_node_status(workspace.home)
    )


@router.post("/plan/approve")
def approve_item(workspace: WorkspaceDependency, key: str) -> dict[str, Any]:
    """Approve the waiting item `key`, which the page showed."""
    with workspace.open_ledger() as ledger:
        for item in approval.find_pending_approvals(ledger, key):
            approval.grant_approval(workspace.home, ledger, item, approver=workspace.actor)
    return {}


@router.post("/plan/revoke")
def revoke_approvals(workspace: WorkspaceDependency) -> dict[str, Any]:
    """End all approvals, and leave any active run."""
    with workspace.open_ledger() as ledger:
        approval.revoke_approvals(workspace.home, ledger, requested_by=workspace.actor)
    return {}


@router.get("/activity")
def render_activity_page(
    request: Request, workspace: WorkspaceDependency, withdrawn: bool = False
) -> Response:
    """Render the node's state, and its verified audit log in plain words, newest first."""
    path, error = AuditLog(workspace.home.directory).path, ""
    try:
        activities = (
            _summarise_log(workspace.home.directory, path.stat().st_mtime_ns) if path.exists() else []
        )
    except FedmddError as audit_error:
        activities, error = [], str(audit_error)
    status = read_node_status(workspace.home) if workspace.has_joined else None
    return render_console_page(
        request,
        "activity.html",
        status=status,
        activities=activities[::-1][:_MAX_ACTIVITY_COUNT],
        error=error,
        withdrawn=withdrawn,
    )


@functools.lru_cache(1)  # an open page polls about once a second
def _summarise_log(directory: Path, modification_time: int) -> list[Activity]:
    return summarise_audit_entries(AuditLog(directory).read_entries())
