"""`fedmdd.forget`: removing a subject who has withdrawn from a node."""

import os
from collections.abc import Callable
from pathlib import Path

import grpc

from fedmdd.arguments import PathLike, validate_arguments
from fedmdd.default_directories import DEFAULT_NODE_HOME, NODE_HOME_VARIABLE
from fedmdd_client.governance import withdrawal
from fedmdd_client.home import NodeHome
from fedmdd_client.node.notices import send_retraining_notices
from fedmdd_common.records import Record


class WithdrawalResult(Record):
    """The result of a subject's withdrawal."""

    models: list[str]  # ids of the runs whose models were trained on the subject and need retraining
    coordinator_told: bool  # if False, the node notifies the coordinator when it next connects
    still_listed: bool  # whether the subject table still has the subject's row


@validate_arguments
def forget(
    subject: str,
    *,
    home: PathLike | None = None,
    by: str = "the Python API",
    confirm: Callable[[list[str]], object] = lambda run_ids: None,
) -> WithdrawalResult:
    """Remove `subject` (an id) from a node's records and cache, and exclude them from all later runs.

    `confirm` is called before anything changes with the ids of the runs whose models were trained on the
    subject, and may raise to cancel. The coordinator is notified of those runs if it is reachable. `home` is
    the node directory, and `by` names the user in the audit log.
    """
    node_home = NodeHome(Path(home or os.environ.get(NODE_HOME_VARIABLE) or DEFAULT_NODE_HOME))
    traces = withdrawal.find_subject_references(node_home, subject)
    confirm(traces.run_ids)
    withdrawal.forget_subject(node_home, traces, requested_by=by)
    try:
        send_retraining_notices(node_home)
    except grpc.RpcError:
        is_coordinator_notified = False
    else:
        is_coordinator_notified = True
    return WithdrawalResult(
        models=traces.run_ids, coordinator_told=is_coordinator_notified, still_listed=traces.is_listed
    )
