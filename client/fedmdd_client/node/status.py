"""A node's status, which another process reads from the node's directory."""

import json
from contextlib import closing
from typing import Any

from fedmdd_client.governance.approval import get_approved_plan, list_pending_approvals
from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy, load_policy
from fedmdd_client.governance.register import read_register
from fedmdd_client.governance.session import Session
from fedmdd_client.home import NodeHome, NodeSettings
from fedmdd_common.errors import FedmddError
from fedmdd_common.formatting import format_epsilon
from fedmdd_common.privacy.mechanism import compute_epsilon
from fedmdd_common.protocol.certificates import verify_certificate
from fedmdd_common.protocol.roster import compute_roster_fingerprint
from fedmdd_common.storage.files import is_disk_full, is_locked


def read_node_status(home: NodeHome) -> dict[str, Any]:
    """Return the node's state, identity, roster, privacy spent and models, as `node status --json` prints."""
    settings = home.settings
    with closing(Ledger(home.directory)) as ledger:
        return _collect_status(home, settings, ledger)


def _collect_status(home: NodeHome, settings: NodeSettings, ledger: Ledger) -> dict[str, Any]:
    try:
        policy, policy_error = load_policy(home.policy_file), None
    except FedmddError as error:  # the node stays connected, and responds again once the file is fixed
        policy, policy_error = Policy(), str(error)
    try:
        status = json.loads(home.status_file.read_bytes())
    except (FileNotFoundError, ValueError):  # the file is not synced, so a crash can leave it empty
        status = {}
    if not is_locked(home.directory) and status.get("state") != "stopped":
        status = {
            "state": "stopped",
            "detail": "The node is still loading, or is not running. It starts with `fedmdd node start`.",
        }
    identity, session_row = verify_certificate(home.read_certificate(), home.authority), ledger.get_session()
    sites = Session.model_validate_json(session_row["content"]).proposal.sites if session_row else None
    return {
        "name": settings.name,
        "identity": identity.fingerprint,
        "roster": sites and {"fingerprint": compute_roster_fingerprint(sites), "sites": sites},
        "waiting": read_register(ledger).waiting,
        "address": settings.address,
        "data": str(settings.data),
        "state": status.get("state", "starting"),
        "detail": status.get("detail", ""),
        "certificate_expires": identity.valid_until.isoformat(),
        "last_message": AuditLog(home.directory).read_last_entry(),
        "awaiting_approval": [approval.digest for approval in list_pending_approvals(ledger)],
        "plan": _describe_plan(ledger),
        "epsilon_spent": compute_epsilon(ledger.get_privacy_cost(), policy.delta),
        "epsilon_budget": policy.epsilon_budget,
        "policy_error": policy_error,
        "disk_full": is_disk_full(home.directory),
        "to_retrain": sorted(ledger.get_runs_to_retrain()),
        "models": sorted(str(path) for path in home.directory.glob("runs/*/model.fedmdd")),
    }


def _describe_plan(ledger: Ledger) -> dict[str, Any] | None:
    """Return the approved plan's hash, expiry and limits, with how much of each is used, or None."""
    if not (plan := get_approved_plan(ledger)):
        return None
    digest = plan.compute_digest()
    return {
        "hash": digest,
        "expires": plan.expires.isoformat(),
        "runs": len(ledger.list_plan_runs(digest)),
        "max_runs": plan.max_runs,
        "epsilon_spent": compute_epsilon(ledger.get_privacy_cost(plan_digest=digest), plan.delta),
        "epsilon": plan.epsilon,
    }


def format_node_status(status: dict[str, Any]) -> str:
    """Return `status`, as `read_node_status` gives it, as lines of text for the terminal."""
    lines = [
        f"{status['name']}: {status['state']}. {status['detail']}",
        f"Data: {status['data']}",
        f"Certificate: valid until {status['certificate_expires'][:10]}",
        f"Identity: {status['identity']}",
    ]
    if roster := status["roster"]:
        lines.append(f"Latest roster: {roster['fingerprint']} ({', '.join(sorted(roster['sites']))})")
    for reason in sorted(set(status["waiting"].values())):
        subject_ids = ", ".join(
            subject_id for subject_id, subject_reason in status["waiting"].items() if subject_reason == reason
        )
        lines.append(f"Held back, since {reason}: {''.join(filter(str.isprintable, subject_ids))}")
    if last_entry := status["last_message"]:
        details = ", ".join(
            f"{key} {last_entry[key]}" for key in ("run", "stage", "round", "reason") if last_entry.get(key)
        )
        lines.append(f"Last {last_entry['event']}: {last_entry['time']}, {details or last_entry['kind']}")
    if plan := status["plan"]:
        lines.append(
            f"Plan {plan['hash'][:12]}, until {plan['expires']}: {plan['runs']} of {plan['max_runs']} runs, "
            f"ε = {format_epsilon(plan['epsilon_spent'])} of {format_epsilon(plan['epsilon'])}"
        )
    else:
        lines.append("No analysis plan is approved, so the node takes part in no run.")
    if status["epsilon_spent"] or status["epsilon_budget"]:
        budget = f" of a budget of {status['epsilon_budget']:g}" if status["epsilon_budget"] else ""
        lines.append(
            f"Privacy spent in all runs with noise: ε = {format_epsilon(status['epsilon_spent'])}{budget}"
        )
    if status["disk_full"]:
        lines.append("The disk of the node's directory is full, so the node answers no request.")
    if status["policy_error"]:
        lines.append(f"The node rejects all requests until this is fixed: {status['policy_error']}")
    lines += [f"Awaiting `fedmdd node approve`: {digest}" for digest in status["awaiting_approval"]]
    lines += [f"To retrain, after a withdrawal: the model of run {run_id}" for run_id in status["to_retrain"]]
    return "\n".join(lines + [f"Model: {path}" for path in status["models"]])
