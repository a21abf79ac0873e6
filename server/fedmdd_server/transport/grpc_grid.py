"""The gRPC Grid: one stream per site, over which the site replies to one message at a time."""

import itertools
import queue
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import grpc
from flwr.app import Error, Message

from fedmdd_common.protocol.certificates import Identity
from fedmdd_common.protocol.frames import SERVER_STATE_PREFIX, deserialise_message, serialise_message
from fedmdd_common.protocol.grid import NamedGrid
from fedmdd_common.protocol.messages import ErrorCode
from fedmdd_server.enrolment.registry import REVOKED_MESSAGE
from fedmdd_server.store.sites import SiteTable


@dataclass(eq=False)
class _Session:
    """The state of one site's open stream."""

    site: Identity
    instance_id: str  # distinguishes a reconnecting node from a second node with the same key
    node_id: int
    context: grpc.ServicerContext
    # Frames to send, each with its message if it expects a reply. None ends the stream.
    outbox: queue.SimpleQueue[tuple[Message | None, bytes] | None] = field(default_factory=queue.SimpleQueue)
    pending_request: Message | None = None


class GrpcGrid(NamedGrid):
    """A Grid over the sites' gRPC session streams. It records in the site table which sites are online."""

    def __init__(self, site_table: SiteTable) -> None:
        super().__init__()
        self._site_table = site_table
        self._sessions: dict[int, _Session] = {}
        self._node_ids = itertools.count(2)
        self._lock = threading.RLock()
        self._last_serialised: tuple[Message, bytes] | None = None
        self._server_state_frame = b""

    def get_available_sites(self) -> dict[str, int]:
        """Return the node id of each connected site that has no pending request, by site name.

        A site that timed out is thus omitted until it replies, so it delays a run only once.
        """
        with self._lock:
            return {
                session.site.name: node_id
                for node_id, session in self._sessions.items()
                if session.pending_request is None
            }

    def send_message(self, message: Message) -> None:
        """Queue `message` on its node's stream, or fail it at once if the node is disconnected or busy."""
        with self._lock:
            session = self._sessions.get(message.metadata.dst_node_id)
            if session is None or session.pending_request is not None:
                self._fail_message(message, ErrorCode.DISCONNECTED, "its connection ended.")
            else:
                session.pending_request = message
                session.outbox.put((message, self._serialise_message_cached(message)))

    def serve_session(
        self,
        site: Identity,
        instance_id: str,
        version: str,
        frames: Iterator[bytes],
        context: grpc.ServicerContext,
    ) -> Iterator[bytes]:
        """Yield the frames for the stream of the authenticated `site`, and read its replies from `frames`.

        `version` is the node's fedmdd version. `frames` is read only while a reply is expected. When the
        server closes the session, the call is aborted with PERMISSION_DENIED if the site was revoked, and
        otherwise with UNAVAILABLE.
        """
        session = self._open_session(site, instance_id, version, context)
        try:
            yield b""  # confirms to the node that the session is open
            while outgoing := session.outbox.get():
                message, frame = outgoing
                yield frame
                if message is None:
                    continue
                if (reply_frame := next(frames, None)) is None:
                    return
                self._handle_reply(session, message, reply_frame)
            if not self._site_table.is_enrolled(site.name, site.fingerprint):
                context.abort(grpc.StatusCode.PERMISSION_DENIED, REVOKED_MESSAGE)
            context.abort(grpc.StatusCode.UNAVAILABLE, "The session has ended.")
        finally:
            self._close_session(session)

    def broadcast_server_state(self, signed_state: bytes) -> None:
        """Send `signed_state` to every site for storage, now or when it connects. No reply is expected."""
        with self._lock:
            self._server_state_frame = SERVER_STATE_PREFIX + signed_state
            for session in self._sessions.values():
                session.outbox.put((None, self._server_state_frame))

    def disconnect_busy_sites(self) -> None:
        """Close the sessions that have a pending request, whose reply is not needed once a run has ended.

        A node stops computing when its stream ends.
        """
        with self._lock:
            for session in [
                session for session in self._sessions.values() if session.pending_request is not None
            ]:
                self._close_session(session)

    def disconnect_revoked_sites(self) -> None:
        """Close the sessions whose key is not the enrolled key of their site."""
        with self._lock:
            key_fingerprints = self._site_table.get_key_fingerprints()
            for session in list(self._sessions.values()):
                if key_fingerprints.get(session.site.name) != session.site.fingerprint:
                    self._close_session(session)

    def _serialise_message_cached(self, message: Message) -> bytes:
        """Return the frame of `message`. Consecutive messages with the same content share one copy."""
        if self._last_serialised is None or not _has_same_content(self._last_serialised[0], message):
            self._last_serialised = message, serialise_message(message)
        return self._last_serialised[1]

    def _open_session(
        self, site: Identity, instance_id: str, version: str, context: grpc.ServicerContext
    ) -> _Session:
        """Register and return a new session for `site`, closing its earlier one.

        Aborts the call with ALREADY_EXISTS if another node instance is connected with the same key.
        """
        with self._lock:
            for existing_session in [
                session for session in self._sessions.values() if session.site.name == site.name
            ]:
                if (
                    existing_session.instance_id != instance_id
                    and existing_session.site.fingerprint == site.fingerprint
                ):
                    context.abort(
                        grpc.StatusCode.ALREADY_EXISTS,
                        f"Another node is already connected as {site.name}. Stop one of the two: "
                        "each hospital needs an invitation of its own.",
                    )
                self._close_session(existing_session)
            session = _Session(site, instance_id, next(self._node_ids), context)
            self._sessions[session.node_id] = session
            if self._server_state_frame:
                session.outbox.put((None, self._server_state_frame))
            # A full disk must not leave the session partly initialised.
            with suppress(sqlite3.OperationalError):
                self._site_table.mark_online(site.name, version)
        if not context.add_callback(lambda: self._close_session(session)):
            self._close_session(session)
        return session

    def _close_session(self, session: _Session) -> None:
        """End the stream of `session`, mark its site offline and fail its pending request. Idempotent."""
        with self._lock:
            if self._sessions.pop(session.node_id, None) is None:
                return
            session.outbox.put(None)
            with suppress(sqlite3.OperationalError):
                self._site_table.mark_offline(session.site.name)
            if session.pending_request is not None:
                self._fail_message(session.pending_request, ErrorCode.DISCONNECTED, "its connection ended.")
                session.context.cancel()

    def _handle_reply(self, session: _Session, message: Message, frame: bytes) -> None:
        """Deliver `frame` as the reply to `message`, or an error reply if `frame` is malformed."""
        try:
            reply = deserialise_message(frame, reply_to=message)
        except ValueError:
            reason = "its reply cannot be parsed; expected a first line of JSON [type, error code, head]."
            reply = Message(Error(ErrorCode.INTERNAL_ERROR, reason), reply_to=message)
        with self._lock:
            if session.node_id in self._sessions:
                session.pending_request = None
                self.receive_reply(message.metadata.message_id, reply)

    def _fail_message(self, message: Message, error_code: ErrorCode, reason: str) -> None:
        """Deliver an error reply with `error_code` and `reason` as the reply to `message`."""
        self.receive_reply(message.metadata.message_id, Message(Error(error_code, reason), reply_to=message))


def _has_same_content(first: Message, second: Message) -> bool:
    return first.content is second.content and first.metadata.message_type == second.metadata.message_type
