"""Messages between a node and the server outside a run: state reconciliation and retraining notices."""

import json
import logging
from contextlib import closing, suppress
from typing import Annotated

import grpc
from blake3 import blake3
from pydantic import Field, TypeAdapter

from fedmdd_client.governance.approval import get_approved_plan, propose_plan
from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import load_policy
from fedmdd_client.home import NodeHome
from fedmdd_client.node import connection
from fedmdd_client.node.enrolment import open_site_channel
from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol.names import RunId
from fedmdd_common.storage.files import write_atomically

log = logging.getLogger(__name__)
# By run: the privacy cost that it has spent, and whether its model was delivered to this site.
_RUN_COSTS = TypeAdapter(dict[RunId, tuple[Annotated[float, Field(ge=0, allow_inf_nan=False)], bool]])


def save_server_state(home: NodeHome, signed_state: bytes) -> None:
    """Save `signed_state`, the server's signed list of sites, for a server that is restored from backup.

    The analysis plan in it awaits the staff's approval, unless they have given that.
    """
    write_atomically(home.server_state_file, signed_state)
    with suppress(FedmddError, ValueError, KeyError, TypeError), closing(Ledger(home.directory)) as ledger:
        if not load_policy(home.policy_file).simulation:
            propose_plan(
                ledger, AnalysisPlan.model_validate(json.loads(signed_state.partition(b" ")[2])["plan"])
            )


def reconcile_with_server(home: NodeHome, channel: grpc.Channel) -> None:
    """Send the server the signed state that it last sent, and record privacy costs from its reply.

    The ledger adopts the server's higher cost for a run that the node has no record of, or whose delivered
    model it lacks. Both occur after the node's directory is restored from a backup. An invalid reply is
    ignored.
    """
    signed_state = home.server_state_file.read_bytes() if home.server_state_file.exists() else b""
    try:
        run_costs = _RUN_COSTS.validate_json(connection.call_rpc(channel, "Remember", signed_state))
    except ValueError:
        return
    with closing(Ledger(home.directory)) as ledger, ledger.begin_transaction():
        for run_id, (cost, is_delivered) in run_costs.items():
            directory = home.get_run_directory(run_id)
            if not ledger.get_run(run_id) and not directory.exists():
                log.warning(
                    "This site took part in run %s, which its directory has no record of. If the directory "
                    "is from a backup, its splits may be out of date, and later withdrawals must be "
                    "repeated.",
                    run_id,
                )
                ledger.record_run(run_id, "", 0)
            elif not is_delivered or (directory / "card.txt").exists():
                continue
            if cost > (recorded_cost := ledger.get_privacy_cost(run_id=run_id)):
                plan = get_approved_plan(ledger)
                ledger.add_privacy_cost(
                    run_id, plan.compute_digest() if plan else "", cost - recorded_cost, 0
                )


def send_retraining_notices(home: NodeHome, *, resend: bool = False) -> None:
    """Send the server the ids of the runs whose models need retraining, and nothing else about a withdrawal.

    `resend` includes the runs that were already reported, in case the server was restored from a backup.
    Raises `grpc.RpcError` if the call fails.
    """
    with closing(Ledger(home.directory)) as ledger:
        if not (run_ids := sorted(ledger.get_runs_to_retrain(unreported_only=not resend))):
            return
        body = json.dumps(run_ids).encode()
        AuditLog(home.directory).append(
            event="release", kind="retrain", size=len(body), digest=blake3(body).hexdigest()
        )
        with open_site_channel(home) as channel:
            connection.call_rpc(channel, "Retrain", body)
        ledger.mark_runs_reported(run_ids)
