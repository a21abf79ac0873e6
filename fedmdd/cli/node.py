"""`fedmdd node`: a hospital's commands."""

import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import fedmdd
from fedmdd.cli.approval import approve_pending, offer_invitation_plan
from fedmdd.cli.node_tools import run_console, run_doctor
from fedmdd.cli.options import JsonOption, NodeHomeOption
from fedmdd.cli.output import print_json, print_table, show_progress_bar, start_logging, stderr, stdout
from fedmdd.default_directories import DEFAULT_NODE_HOME
from fedmdd_common.errors import AuthenticationError, FedmddError
from fedmdd_common.runtime.user_name import get_user_name
from fedmdd_common.storage.directories import require_outside_data

if TYPE_CHECKING:
    from fedmdd_client import home as node

app = typer.Typer(no_args_is_help=True, help="Join a federation and run a hospital's node.")


WhenRefusedOption = Annotated[
    Literal["fail", "stop", "wait"],
    typer.Option(help="If the server permanently rejects this node: exit with 1, exit with 0, or stay idle."),
]


@app.command("join")
def join_federation(
    invitation: Annotated[Path, typer.Argument(help="The file from the coordinator.", show_default=False)],
    data: Annotated[Path, typer.Option(metavar="DATA", help="This hospital's directory of recordings.")],
    home: NodeHomeOption = DEFAULT_NODE_HOME,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A policy to use instead of the default.")
    ] = None,
    approve: Annotated[
        bool, typer.Option("--approve", help="Approve the invitation's analysis plan without asking.")
    ] = False,
    run: Annotated[bool, typer.Option(help="Run the node once it has enrolled.")] = True,
    when_refused: WhenRefusedOption = "fail",
) -> None:
    """Enrol with an invitation, check the data, approve the analysis plan, and run the node."""
    from fedmdd_client import home as node
    from fedmdd_client.governance.decisions import read_site_cohort
    from fedmdd_client.governance.policy import load_policy
    from fedmdd_client.node.enrolment import enrol_node, read_invitation
    from fedmdd_common.storage.files import write_atomically

    # Validate the local inputs before the single-use invitation is consumed.
    parsed_invitation, node_home = read_invitation(invitation), node.NodeHome(home)
    read_site_cohort(node_home, data)
    require_outside_data(home, data)
    if policy:
        load_policy(policy)
    enrol_node(node_home, parsed_invitation, data)
    if policy:
        write_atomically(node_home.policy_file, policy.read_bytes())
    stderr.print(
        f"Enrolled as {parsed_invitation.name}. What this site allows is set in {node_home.policy_file}."
    )
    try:
        _print_data_check(node_home)
    except FedmddError as error:  # the site has enrolled, and may yet serve a study that needs less
        stderr.print(f"The default study cannot use this data yet. {error}")
    if parsed_invitation.plan:
        offer_invitation_plan(node_home, parsed_invitation.plan, is_approved=approve)
    if run:
        start_node(home, when_refused)


@app.command("start")
def start_node(home: NodeHomeOption = DEFAULT_NODE_HOME, when_refused: WhenRefusedOption = "fail") -> None:
    """Run an enrolled node until it is stopped. It reconnects by itself."""
    from fedmdd_client import home as node
    from fedmdd_client.governance.policy import load_policy

    node_home = node.NodeHome(home)
    stderr.print(f"Starting the node {node_home.settings.name}.")
    _download_pretrained_weights(node_home, load_policy(node_home.policy_file).signals)

    from fedmdd_client.app import app as client_app
    from fedmdd_client.node.process import Node

    start_logging()
    node_process = Node(node_home, client_app)
    with suppress(KeyboardInterrupt):
        try:
            node_process.run()
        except AuthenticationError as error:
            if when_refused == "fail":
                raise
            stderr.print(f"Error: {error}")
            if when_refused == "wait":  # Docker would restart a container that exits, whatever its status
                threading.Event().wait()
    if node_process.is_busy(timeout=3):  # in a long library call, which a normal exit would wait for
        os._exit(0)


@app.command("status")
def show_status(
    home: NodeHomeOption = DEFAULT_NODE_HOME,
    as_json: JsonOption = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Exit with 1 unless the node is connected, with a valid policy and free disk space.",
        ),
    ] = False,
) -> None:
    """Show whether the node is connected, what it last did, and what it holds."""
    from fedmdd_client import home as node
    from fedmdd_client.node.status import format_node_status, read_node_status

    status = read_node_status(node.NodeHome(home))
    if as_json:
        print_json(status)
    else:
        stdout.print(format_node_status(status))
    sys.exit(
        int(check and (status["state"] != "connected" or bool(status["policy_error"]) or status["disk_full"]))
    )


@app.command("audit")
def show_audit_log(
    home: NodeHomeOption = DEFAULT_NODE_HOME,
    last: Annotated[int | None, typer.Option(min=1, help="Show only this many entries.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Verify and show the audit log of all requests and replies."""
    from fedmdd_client import home as node
    from fedmdd_client.governance.audit import AuditLog

    name = node.NodeHome(home).settings.name
    entries = deque(enumerate(AuditLog(home).read_entries(), 1), maxlen=last)
    entry_count, head_hash = (entries[-1][0], entries[-1][1]["hash"]) if entries else (0, None)
    if as_json:
        print_json(
            {
                "site": name,
                "verified": True,
                "count": entry_count,
                "head": head_hash,
                "entries": [entry for _, entry in entries],
            }
        )
        return
    columns = ["time", "event", "run", "stage", "round", "kind", "size"]
    rows = [
        [
            *(entry.get(key, "") for key in columns),
            " ".join(
                filter(
                    None,
                    [
                        entry.get("digest", "")[:12],
                        entry.get("reason"),
                        entry.get("by") and f"for {entry['by']}",
                    ],
                )
            ),
        ]
        for _, entry in entries
    ]
    print_table([*map(str.title, columns), "Digest or reason"], rows)
    stdout.print(f"The chain of {entry_count} entries is intact. Its last hash is {head_hash}.")


app.command("approve")(approve_pending)
app.command("doctor")(run_doctor)
app.command("console")(run_console)


@app.command("forget")
def forget_subject(
    subject: Annotated[str, typer.Argument(help="Their id in the subject table.", show_default=False)],
    home: NodeHomeOption = DEFAULT_NODE_HOME,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Honour a withdrawal: remove a patient from this node's records and cache, and from all later runs."""

    def confirm_withdrawal(run_ids: list[str]) -> None:
        question = f"Forget {subject} permanently? {len(run_ids)} model(s) were trained on them."
        if not yes:
            typer.confirm(question, abort=True, err=True)

    result = fedmdd.forget(subject, home=home, by=get_user_name(), confirm=confirm_withdrawal)
    if as_json:
        print_json(result.to_json())
        return
    notification_text = (
        "has been told that" if result.coordinator_told else "will be told, once the node connects, that"
    )
    lines = [
        "The subject is forgotten, and takes part in no later run.",
        *(f"Trained on them: the model of run {run_id}" for run_id in result.models),
        f"The coordinator {notification_text} these should be retrained."
        if result.models
        else "No model was trained on them.",
    ]
    if result.still_listed:
        lines.append("The node never writes to your data: remove their row and recordings there.")
    stdout.print("\n".join(lines))


def _print_data_check(home: "node.NodeHome") -> None:
    """Delete the cached features of removed recordings, and print the default study's data check."""
    from fedmdd.api.data_check.result import check_cohort
    from fedmdd.api.data_check.summary import format_data_check
    from fedmdd_client.governance import withdrawal
    from fedmdd_client.governance.ledger import Ledger
    from fedmdd_common.config.study import Study

    ledger = Ledger(home.directory)
    withdrawal.drop_stale_cache_entries(cohort := withdrawal.read_active_cohort(home, ledger), ledger)
    with show_progress_bar() as progress:
        data_check = check_cohort(cohort, Study(), progress=progress)
    stderr.print(format_data_check(data_check))
    if not data_check.people:
        stderr.print("No subject is usable for the default study, so this site will refuse it.")


def _download_pretrained_weights(home: "node.NodeHome", allowed_signals: Sequence[str]) -> None:
    """Download the weights for the signals of `home` that are in `allowed_signals`, and print any error.

    This is done at start-up, because a node downloads nothing during a run.
    """
    from fedmdd_client.governance.decisions import read_site_cohort
    from fedmdd_common.signals import SIGNALS

    try:
        for signal_name in {
            name for subject in read_site_cohort(home).subjects for name in subject.recordings
        } & set(allowed_signals):
            SIGNALS[signal_name].require_files(SIGNALS[signal_name].settings_class(), True)
    except FedmddError as error:
        stderr.print(str(error))
