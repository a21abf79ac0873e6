"""The Flower ClientApp. It writes every message to the audit log, and keeps local details out of errors."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from pydantic import ValidationError

from fedmdd_client.governance.attempts import track_attempt
from fedmdd_client.site import Site
from fedmdd_common.errors import (
    ApprovalPendingError,
    FedmddError,
    RecordingsUnavailableError,
    RequestRejectedError,
    SiteStateChangedError,
)
from fedmdd_common.protocol.messages import (
    ErrorCode,
    MatchRequest,
    MessageKind,
    ModelDelivery,
    Packet,
    Request,
)
from fedmdd_common.protocol.roster import Roster, RunConfig, compute_roster_fingerprint
from fedmdd_common.runtime.process import configure_process
from fedmdd_common.storage.sqlite import is_disk_full_error, is_storage_error

log = logging.getLogger(__name__)
app = ClientApp()
_LOG_REPEAT_SECONDS = 3600
_FAILURE_CODES: dict[type, ErrorCode] = {
    ApprovalPendingError: ErrorCode.APPROVAL_PENDING,
    SiteStateChangedError: ErrorCode.STATE_CHANGED,
}


@functools.cache
def get_site(home: str) -> Site:
    """Return the `Site` of the node directory `home`, which is created once per process."""
    return Site(Path(home))


@app.lifespan()
def _configure_flower_process(context: Context) -> Iterator[None]:
    """Configure the process that Flower's runtime starts for the app. fedmdd's Grids configure their own."""
    if not context.node_config.get("hosted"):
        configure_process()
    yield


def handle_message(message: Message, context: Context) -> Message:
    """Return the site's reply to `message`, and append the request and its outcome to the audit log.

    An exception becomes an error reply whose reason holds no local details.
    """
    step = message.metadata.message_type.removeprefix("query.")
    audit_fields: dict[str, Any] = {"kind": step}
    site = None
    try:
        site = get_site(str(context.node_config["home"]))
        with contextlib.ExitStack() as exit_stack:
            reply = _dispatch_packet(
                site, step, Packet.from_record(message.content), audit_fields, exit_stack
            )
        site.audit_log.append(
            event="release",
            **audit_fields,
            size=len(reply),
            digest=reply.compute_digest().hex(),
            ledger=site.ledger.get_revision(),
        )
        return Message(reply.record, reply_to=message)
    except Exception as error:  # Flower would send the exception's own text, which may name a subject's file
        failure_code, reason = _sanitize_error(error)
        if site is not None:
            with contextlib.suppress(OSError):
                site.audit_log.append(event="refusal", **audit_fields, reason=reason)
        return Message(Error(failure_code, reason), reply_to=message)


def _dispatch_packet(
    site: Site, step: str, packet: Packet, audit_fields: dict[str, Any], exit_stack: contextlib.ExitStack
) -> Packet:
    """Parse `packet` as a message of protocol `step`, pass it to `site`, and return the reply.

    Adds the run and stage to `audit_fields` as soon as they are parsed, and enters the step's attempt
    counter on `exit_stack`.
    """
    digest = packet.compute_digest()

    def record_request(**fields: Any) -> None:
        audit_fields.update(fields)
        site.audit_log.append(event="request", **audit_fields, size=len(packet), digest=digest.hex())
        exit_stack.enter_context(track_attempt(site.home.directory, audit_fields, len(packet)))

    if step == "hello":
        record_request()
        return site.handle_hello(packet)
    if step == "deliver":
        delivery = ModelDelivery.model_validate_json(packet.head)
        record_request(run=delivery.run)
        return site.handle_delivery(delivery, packet.body)
    if step == "offer":
        run_config = RunConfig.model_validate_json(packet.head)
        record_request(
            run=run_config.run,
            roster=compute_roster_fingerprint(run_config.sites),
            job=run_config.job.name,
            by=run_config.requested_by,
        )
        return site.handle_offer(run_config)
    if step == "roster":
        roster = Roster.model_validate_json(packet.head)
        record_request(run=roster.proposal.run, roster=compute_roster_fingerprint(roster.proposal.sites))
        return site.handle_roster(roster)
    if step == "match":
        tag_packets = packet.to_packets()
        first_match = MatchRequest.model_validate_json(tag_packets[0].head)
        record_request(run=first_match.run)
        return site.handle_match(first_match, tag_packets)
    if step == "sums":
        digests, requests = zip(
            *((subpacket.compute_digest(), Request.unpack(subpacket)) for subpacket in packet.to_packets()),
            strict=True,
        )
        stage_names = " ".join(dict.fromkeys(request.stage for request in requests))
        record_request(run=requests[0].run, stage=stage_names, round=requests[0].round, sums=len(requests))
        return Packet.from_packets(list(map(site.handle_sum, requests, digests)))
    request = Request.unpack(packet)
    record_request(run=request.run, stage=request.stage, round=request.round)
    return site.handle_sum(request, digest)


@functools.lru_cache(maxsize=1)
def _log_message_unless_repeated(level: int, message: str, period_index: int) -> None:
    """Log `message` at `level`, unless the previous call had the same arguments.

    `period_index` numbers the current time interval, so a repeated message is logged once per interval. The
    server retries every few seconds while it waits for an approval or a fix, which would flood the log.
    """
    log.log(level, "%s", message)


def _sanitize_error(error: Exception) -> tuple[ErrorCode, str]:
    """Log `error` locally, and return a failure code and a reason that are safe to send to the server."""
    period_index = int(time.monotonic() // _LOG_REPEAT_SECONDS)
    if isinstance(error, RequestRejectedError):
        _log_message_unless_repeated(logging.WARNING, f"Refused a request: {error}", period_index)
        return _FAILURE_CODES.get(type(error), ErrorCode.REJECTED), str(error)
    if isinstance(error, RecordingsUnavailableError):
        _log_message_unless_repeated(logging.ERROR, str(error), period_index)
        return (
            ErrorCode.DATA_UNAVAILABLE,
            "many of its recordings cannot be reached, as when their storage is disconnected.",
        )
    if isinstance(error, FedmddError):
        _log_message_unless_repeated(logging.ERROR, str(error), period_index)
        return (
            ErrorCode.INTERNAL_ERROR,
            "it cannot read its data or its policy. The node's output at the site says why.",
        )
    if is_storage_error(error):
        _log_message_unless_repeated(logging.ERROR, f"Could not read or write a file: {error}", period_index)
        return ErrorCode.INTERNAL_ERROR, (
            "its disk is full."
            if is_disk_full_error(error)
            else "it cannot read or write its files. The node's output at the site says why."
        )
    log.error("Could not handle a request.", exc_info=error)
    if isinstance(error, ValidationError):
        return (
            ErrorCode.INTERNAL_ERROR,
            "it cannot parse the request. Check that both sides run the same version.",
        )
    return (
        ErrorCode.INTERNAL_ERROR,
        "it raised an unexpected error. The node's output at the site has the traceback.",
    )


for _step in get_args(MessageKind):
    app.query(_step)(handle_message)
