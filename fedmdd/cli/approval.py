"""`fedmdd node approve`, and the approval of an invitation's plan during `fedmdd node join`."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedmdd.cli.options import NodeHomeOption
from fedmdd.cli.output import stderr, stdout
from fedmdd.default_directories import DEFAULT_NODE_HOME
from fedmdd_common.errors import FedmddError, OptionError
from fedmdd_common.runtime.user_name import get_user_name

if TYPE_CHECKING:
    from fedmdd_client.home import NodeHome
    from fedmdd_common.config.plan import AnalysisPlan


def approve_pending(
    digest: Annotated[
        str | None, typer.Argument(metavar="[HASH]", help="Approve this. At least its first 12 characters.")
    ] = None,
    home: NodeHomeOption = DEFAULT_NODE_HOME,
    yes: Annotated[bool, typer.Option("--yes", help="Approve all that is waiting.")] = False,
    sheet: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the approval sheet as a printable HTML page.")
    ] = None,
    revoke: Annotated[
        bool, typer.Option("--revoke", help="End all approvals, and leave any active run.")
    ] = False,
) -> None:
    """Show or approve what is waiting: an analysis plan, a study without noise, a foreign model or a run."""
    from fedmdd_client import home as node
    from fedmdd_client.governance import approval
    from fedmdd_client.governance.ledger import Ledger
    from fedmdd_client.governance.policy import load_policy
    from fedmdd_client.governance.sheet import build_sheet
    from fedmdd_common.reports.approval import format_sheet, render_sheet
    from fedmdd_common.storage.files import write_atomically

    if bool(digest) + yes + revoke > 1:
        raise OptionError("revoke" if revoke else "yes", "give only one of HASH, --yes and --revoke.")
    node_home = node.NodeHome(home)
    name, policy = node_home.settings.name, load_policy(node_home.policy_file)
    with closing(Ledger(home)) as ledger:
        if revoke:
            approval.revoke_approvals(node_home, ledger, requested_by=get_user_name())
            stdout.print(f"{name} now takes part in no run, until a plan is approved again.")
            return
        pending = (
            approval.find_pending_approvals(ledger, digest)
            if digest
            else approval.list_pending_approvals(ledger)
        )
        for item in pending if digest or yes else ():
            approval.grant_approval(node_home, ledger, item, approver=get_user_name())
        title, sections = _format_title(name), build_sheet(ledger, policy, pending)
    if sheet and not sections:
        raise FedmddError(
            f"{name} has no plan yet, so there is no sheet. A plan arrives when the node connects."
        )
    if sheet:
        write_atomically(sheet, render_sheet(title, sections).encode())
        stdout.print(f"Wrote {sheet}.")
    elif sections and not digest and (pending or not yes):
        stdout.print(format_sheet(title, sections) + "\n")
    for item in pending:
        command = f"To approve {item.describe()}: fedmdd node approve {item.key[:24]}"
        stdout.print(f"Approved {item.describe()}." if digest or yes else command)
    if not pending:
        stdout.print(f"Nothing awaits the approval of {name}.")


def offer_invitation_plan(home: "NodeHome", plan: "AnalysisPlan", *, is_approved: bool) -> None:
    """Show an invitation's `plan`, and approve it if `is_approved` or if the user at a terminal agrees.

    A plan that the staff approved before is skipped, so that joining again never undoes a later decision.
    """
    from fedmdd_client.governance import approval
    from fedmdd_client.governance.ledger import Ledger
    from fedmdd_client.governance.policy import load_policy
    from fedmdd_client.governance.sheet import build_sheet
    from fedmdd_common.reports.approval import format_sheet

    policy, item = load_policy(home.policy_file), approval.Approval.from_plan(plan)
    with closing(Ledger(home.directory)) as ledger:
        if (
            policy.simulation
            or approval.has_ever_approved(ledger, plan)
            or approval.get_approved_plan(ledger)
        ):
            return
        approval.propose_plan(ledger, plan)
        stderr.print(
            format_sheet(_format_title(home.settings.name), build_sheet(ledger, policy, [item])) + "\n"
        )
        if is_approved or (_is_interactive() and typer.confirm("Approve this plan?", err=True)):
            approval.grant_approval(home, ledger, item, approver=get_user_name())
            stderr.print(f"Approved {item.describe()}.")
        else:
            stderr.print(
                f"The node takes part in no run until you approve: fedmdd node approve {item.key[:24]}"
            )


def _format_title(site_name: str) -> str:
    return f"Approval sheet for {site_name}"


def _is_interactive() -> bool:
    """Return whether a user can answer a prompt. A background job that reads its terminal would be
    suspended.
    """
    try:
        return sys.stdin.isatty() and (
            sys.platform == "win32" or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
        )
    except (OSError, AttributeError, ValueError):  # no terminal, or no standard input
        return False
