"""Delivery of each finished model to every participating site, including any that was offline at the end."""

from fedmdd_common.protocol.messages import ModelDelivery
from fedmdd_server.store.events import ModelDeliveryFailed
from fedmdd_server.store.runs import RunRecord, get_pending_deliveries
from fedmdd_server.transport.exchange import Exchange


def deliver_models(exchange: Exchange, attempted_deliveries: set[tuple[str, int]]) -> None:
    """Send each undelivered model to its online participants, and record each delivery or failure.

    `attempted_deliveries` holds (run id, node id) pairs and is updated in place, so that a site that cannot
    accept a model is tried only once per connection.
    """
    store = exchange.home.store
    for run_id, sites in get_pending_deliveries(store).items():
        node_ids = {name: node_id for name, node_id in exchange.get_online_sites().items() if name in sites}
        node_ids = {
            name: node_id
            for name, node_id in node_ids.items()
            if (run_id, node_id) not in attempted_deliveries
        }
        if not node_ids:
            continue
        attempted_deliveries |= {(run_id, node_id) for node_id in node_ids.values()}
        run = RunRecord(store, run_id)
        packet = ModelDelivery(run=run_id).to_packet(run.load_artifact("model") or b"")
        replies = exchange.query_sites(
            "deliver", dict.fromkeys(node_ids, packet), node_ids, run.study.federation.deadline_seconds
        )
        with store.open_transaction():
            for name in replies.reply_sizes:
                run.mark_delivered(name)
                attempted_deliveries.discard((run_id, node_ids[name]))
            for name, failure in replies.failures.items():
                run.record_event(
                    ModelDeliveryFailed(condition=failure.condition, detail=failure.reason), name
                )
