"""Sending of requests to sites and collection of their replies within a timeout, on any Flower Grid."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.serverapp import Grid

from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.protocol import certificates
from fedmdd_common.protocol.grid import NamedGrid
from fedmdd_common.protocol.messages import ChallengeResponse, ErrorCode, MessageKind, Packet
from fedmdd_server.home import ServerHome

_CONDITION_BY_ERROR_CODE: dict[int, str] = {
    ErrorCode.REJECTED: "refused",
    ErrorCode.APPROVAL_PENDING: "unapproved",
    ErrorCode.DISCONNECTED: "offline",
    ErrorCode.STATE_CHANGED: "changed",
    ErrorCode.DATA_UNAVAILABLE: "unavailable",
}
_HELLO_TIMEOUT_SECONDS = 120
ReplyCallback = Callable[[str, Packet], object]


@dataclass(frozen=True)
class ClientFailure:
    """The cause of a missing or unusable reply from a site."""

    condition: str  # late, offline, refused, unapproved, changed, unavailable, failed or malformed
    reason: str  # a sentence for the coordinator


@dataclass
class ExchangeResult:
    """The outcome of one exchange. Each dictionary is keyed by site name."""

    reply_sizes: dict[str, int] = field(default_factory=dict)  # in bytes, of each packet received
    failures: dict[str, ClientFailure] = field(default_factory=dict)
    latency_seconds: dict[str, float] = field(
        default_factory=dict
    )  # the timeout, for a site that did not reply


class Exchange:
    """Request-reply messaging with the enrolled sites of the server `home`, over a Flower Grid."""

    def __init__(self, home: ServerHome, grid: Grid) -> None:
        self.home = home

        self._grid = grid
        # None for a node that failed authentication.
        self._identity_by_node: dict[int, certificates.Identity | None] = {}

    def get_online_sites(self) -> dict[str, int]:
        """Return the node id of each enrolled site that is ready for a request, by site name.

        On Flower's runtime it first authenticates new nodes, which can block for `_HELLO_TIMEOUT_SECONDS`.
        """
        key_fingerprints = self.home.sites.get_key_fingerprints()
        if isinstance(self._grid, NamedGrid):
            return {
                name: node_id
                for name, node_id in self._grid.get_available_sites().items()
                if name in key_fingerprints
            }
        node_ids = set(self._grid.get_node_ids())
        self._authenticate_nodes(node_ids - self._identity_by_node.keys())
        identities = {
            node_id: site for node_id, site in self._identity_by_node.items() if site and node_id in node_ids
        }
        return {
            site.name: node_id
            for node_id, site in identities.items()
            if key_fingerprints.get(site.name) == site.fingerprint
        }

    def query_sites(
        self,
        message_kind: MessageKind,
        packets: Mapping[str, Packet],
        node_ids: Mapping[str, int],
        timeout_seconds: float,
        on_reply: ReplyCallback = lambda site, packet: None,
        while_waiting: Callable[[list[str], float], None] = lambda pending_sites, elapsed: None,
    ) -> ExchangeResult:
        """Send each site its packet in `packets`, and wait up to `timeout_seconds` for all replies.

        Returns the reply sizes, failures and latencies by site name. `node_ids` has the node id of each site.
        `on_reply` receives the site name and packet of each valid reply as it arrives, so that the server
        never holds all replies in memory.

        `while_waiting` receives the sites that have not replied and the elapsed seconds, and may raise to
        abort. It is first called as soon as the messages are sent.
        """
        start_time, result = time.monotonic(), ExchangeResult()
        messages = [
            Message(packet.record, node_ids[name], f"query.{message_kind}")
            for name, packet in packets.items()
        ]
        pending_by_message_id = dict(zip(self._grid.push_messages(messages), packets, strict=True))
        while_waiting(sorted(packets), 0)
        while pending_by_message_id:
            new_replies = list(self._grid.pull_messages(list(pending_by_message_id)))
            elapsed_seconds = time.monotonic() - start_time
            for reply in new_replies:
                name = pending_by_message_id.pop(reply.metadata.reply_to_message_id)
                result.latency_seconds[name] = elapsed_seconds
                _record_reply(result, name, reply, on_reply)
            if elapsed_seconds > timeout_seconds:
                break
            if not new_replies:
                while_waiting(sorted(pending_by_message_id.values()), elapsed_seconds)
                time.sleep(0 if isinstance(self._grid, NamedGrid) else 0.2)
        for name in pending_by_message_id.values():
            result.failures[name] = ClientFailure("late", f"it did not answer within {timeout_seconds:g} s.")
            result.latency_seconds[name] = timeout_seconds
        return result

    def _authenticate_nodes(self, node_ids: set[int]) -> None:
        """Challenge the nodes `node_ids` of Flower's runtime to sign a nonce with an enrolled site's key.

        The result is stored for each node. A node that times out has none, so it is challenged again later.
        """
        if not node_ids:
            return
        challenges = {str(node_id): Packet(body=os.urandom(32)) for node_id in node_ids}
        responses: dict[str, Packet] = {}
        result = self.query_sites(
            "hello",
            challenges,
            {str(node_id): node_id for node_id in node_ids},
            _HELLO_TIMEOUT_SECONDS,
            responses.__setitem__,
        )
        self._identity_by_node |= {
            int(node_id): None for node_id, failure in result.failures.items() if failure.condition != "late"
        }
        for node_id, packet in responses.items():
            try:
                response = ChallengeResponse.model_validate_json(packet.head)
                payload = b"hello" + challenges[node_id].body
                authority_certificate = self.home.authority.certificate
                site = certificates.verify_site_signature(
                    response.certificate, authority_certificate, payload, response.signature
                )
                self.home.registry.require_enrolled(site)
                self._identity_by_node[int(node_id)] = site
            except (ValueError, RequestRejectedError):
                self._identity_by_node[int(node_id)] = None


def _record_reply(result: ExchangeResult, site_name: str, reply: Message, on_reply: ReplyCallback) -> None:
    """Record the size or the failure of `reply` in `result`, and pass a valid packet to `on_reply`."""
    if reply.has_error():
        # The site's text is printed on the coordinator's terminal, so it is truncated and sanitised.
        reason = "".join(filter(str.isprintable, (reply.error.reason or "")[:300]))
        result.failures[site_name] = ClientFailure(
            _CONDITION_BY_ERROR_CODE.get(reply.error.code, "failed"), reason
        )
        return
    try:
        packet = Packet.from_record(reply.content)
    except ValueError as error:
        result.failures[site_name] = ClientFailure("malformed", f"its reply was discarded: {error}.")
        return
    result.reply_sizes[site_name] = len(packet)
    on_reply(site_name, packet)
