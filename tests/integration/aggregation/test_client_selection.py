"""The status that a run reports while its sites read their recordings, which can take an hour."""

import pytest
from flwr.app import Error, Message

from fedmdd_common.protocol.messages import ErrorCode, Packet
from fedmdd_common.protocol.roster import RunConfig
from fedmdd_server.serve import execute_next_run
from fedmdd_server.store.events import RunWaiting
from fedmdd_server.store.runs import queue_run
from support.federations import create_disconnect_reply, create_federation, get_message_step, load_run_model


def is_final_offer(message):
    """Return whether `message` is an "offer" request whose `RunConfig` is not preliminary.

    A site reads its recordings when it receives that request.
    """
    is_offer = get_message_step(message) == "offer"
    return (
        is_offer and not RunConfig.model_validate_json(Packet.from_record(message.content).head).preliminary
    )


@pytest.mark.parametrize("cause", ["not yet connected", "disconnected", "unapproved"])
def test_select_clients_clears_waiting_state_before_sites_read_recordings(tmp_path, eeg_cohort, cause):
    local_federation, observed_statuses = create_federation(tmp_path, eeg_cohort), set()
    run = queue_run(local_federation.server.store, local_federation.study, by="test")

    def intercept_message(site, message, get_reply):
        if site == "site-1" and not run.list_events(RunWaiting):
            unapproved_reply = Message(Error(ErrorCode.APPROVAL_PENDING, "it waits."), reply_to=message)
            return unapproved_reply if cause == "unapproved" else create_disconnect_reply(message)
        if is_final_offer(message):
            observed_statuses.add((run.get_status().state, run.get_status().detail))
        return get_reply()

    grid = local_federation.create_grid(intercept_message)
    if cause == "not yet connected":
        all_sites = grid.get_available_sites()
        grid.get_available_sites = lambda: all_sites if run.list_events(RunWaiting) else {}
    execute_next_run(local_federation.server, grid)

    assert load_run_model(run).card.sites == 4
    assert observed_statuses == {("running", "")}


def test_select_clients_records_one_waiting_event_for_repeated_read_failures(tmp_path, eeg_cohort):
    local_federation, failures = create_federation(tmp_path, eeg_cohort), []

    def intercept_message(site, message, get_reply):
        if site == "site-1" and is_final_offer(message) and len(failures) < 3:
            failures.append(site)
            return Message(Error(ErrorCode.INTERNAL_ERROR, "it cannot read."), reply_to=message)
        return get_reply()

    run = local_federation.run(intercept_message, federation={"quorum": 4})

    assert load_run_model(run).card.sites == 4
    assert [event.detail for event in run.list_events(RunWaiting)] == ["Waiting for site-1: it cannot read."]
