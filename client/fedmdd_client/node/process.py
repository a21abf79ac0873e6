"""The node process, which connects to the server and passes each message to a ClientApp that stays loaded."""

import contextlib
import json
import logging
import queue
import random
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import get_args

import grpc
from flwr.app import Context, Message, RecordDict

from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.home import NodeHome
from fedmdd_client.node import connection
from fedmdd_client.node.enrolment import open_site_channel, renew_certificate_if_due
from fedmdd_client.node.notices import reconcile_with_server, save_server_state, send_retraining_notices
from fedmdd_common.errors import AuthenticationError, FedmddError
from fedmdd_common.protocol import flower, frames, wire
from fedmdd_common.protocol.messages import ErrorCode, MessageKind
from fedmdd_common.runtime.cancellation import (
    CURRENT_CANCELLATION_TOKEN,
    CancellationToken,
    OperationCancelled,
)
from fedmdd_common.storage.files import hold_directory_lock, write_atomically

log = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 15.0
# How long to retry while the server reports another connection of this site. It exceeds the time that the
# server takes to detect that a killed predecessor of this process has disconnected.
_DUPLICATE_NODE_TIMEOUT = 40.0
_STORAGE_ERRORS = (OSError, sqlite3.OperationalError)


class Node:
    """A site's long-running client, which passes the server's messages to `app` and returns its replies."""

    def __init__(self, home: NodeHome, app: Callable[[Message, Context], Message]) -> None:
        flower.initialise_flower_runtime()
        self.home = home
        self.app = app
        self.address = home.settings.address
        self.context = Context(0, 0, {"home": str(home.directory), "hosted": True}, RecordDict(), {})
        self._instance_id = secrets.token_hex(8)
        self._last_status_detail = ""
        self._backoff_seconds = 0.1
        self._first_duplicate_time: float | None = None
        # Python runs a signal handler only between native calls, so messages are handled in a worker thread.
        self._executor = ThreadPoolExecutor(1)
        self._futures: list[Future[bytes | None]] = []

    def run(self) -> None:
        """Serve until interrupted, and reconnect with exponential backoff.

        Raises `AuthenticationError` if the server rejects this site permanently.
        """
        stop_event = threading.Event()
        with (
            hold_directory_lock(self.home.directory, "node"),
            contextlib.closing(Ledger(self.home.directory)) as ledger,
        ):
            ledger.verify_integrity()
            self._report_status("starting", f"Connecting to {self.address}.")
            threading.Thread(target=self._run_maintenance_loop, args=(stop_event,), daemon=True).start()
            try:
                while True:
                    self._run_connection()
                    time.sleep(self._backoff_seconds * random.SystemRandom().uniform(0.5, 1))
                    self._backoff_seconds = min(1.5 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
            except FedmddError as error:
                self._write_status("stopped", str(error))
                raise
            finally:
                stop_event.set()
                with contextlib.suppress(*_STORAGE_ERRORS):
                    ledger.truncate_log()

    def is_busy(self, timeout: float) -> bool:
        """Return whether the worker thread is still handling a message after up to `timeout` seconds."""
        return bool(wait(self._futures, timeout).not_done)

    def _run_connection(self) -> None:
        """Connect and serve until the stream ends. Raises `AuthenticationError` if a retry cannot succeed."""
        try:
            with contextlib.suppress(*_STORAGE_ERRORS):
                renew_certificate_if_due(self.home)
            self._serve_stream()
        except grpc.RpcError as error:
            reason = connection.describe_rpc_error(error, self.address)
            is_duplicate = error.code() == grpc.StatusCode.ALREADY_EXISTS
            self._first_duplicate_time = (
                (self._first_duplicate_time or time.monotonic()) if is_duplicate else None
            )
            if error.code() in connection.NON_RETRYABLE_CODES or (
                self._first_duplicate_time
                and time.monotonic() - self._first_duplicate_time > _DUPLICATE_NODE_TIMEOUT
            ):
                raise AuthenticationError(reason) from error
            self._report_status("reconnecting", f"{reason} Trying again.")

    def _serve_stream(self) -> None:
        """Open the gRPC Session stream, and reply to each of the server's messages until it ends.

        The node first reconciles its state with the server. The end of the stream cancels any message in
        progress.
        """
        replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        headers, interruption = (
            (*connection.HEADERS, (wire.INSTANCE_HEADER, self._instance_id)),
            CancellationToken(),
        )
        with open_site_channel(self.home) as channel, connection.send_heartbeats(channel):
            with contextlib.suppress(*_STORAGE_ERRORS):
                reconcile_with_server(self.home, channel)
            stream = channel.stream_stream(f"/{wire.SERVICE_NAME}/Session")(
                iter(replies.get, None), metadata=headers
            )
            stream.add_done_callback(lambda _: interruption.cancel())
            try:
                for frame in self._read_message_frames(stream):
                    self._futures = [self._executor.submit(self._handle_frame, frame, interruption)]
                    replies.put(self._futures[0].result())
            finally:
                interruption.cancel()
                replies.put(None)

    def _read_message_frames(self, stream: Iterator[bytes]) -> Iterator[bytes]:
        """Yield the frames of `stream` that need a reply, and handle the server's control frames."""
        for frame in stream:
            if frame and not frame.startswith(frames.SERVER_STATE_PREFIX):
                yield frame
                continue
            with contextlib.suppress(*_STORAGE_ERRORS):
                if frame:
                    save_server_state(self.home, frame.removeprefix(frames.SERVER_STATE_PREFIX))
                else:  # an empty frame confirms the connection
                    self._backoff_seconds = 0.1
                    self._report_status(
                        "connected", f"Connected to {self.address} as {self.home.settings.name}."
                    )
                    send_retraining_notices(self.home, resend=True)

    def _handle_frame(self, frame: bytes, interruption: CancellationToken) -> bytes | None:
        """Pass the message in `frame` to the app, and return the serialised reply.

        Returns an error frame if the message cannot be parsed or has an unknown type, and None if
        `interruption` cancels it because the stream has ended.
        """
        CURRENT_CANCELLATION_TOKEN.set(interruption)
        try:
            message = frames.deserialise_message(frame)
        except ValueError:
            return self._reject_frame(frame, "it cannot parse the message's frame.")
        message_types = [f"query.{step}" for step in get_args(MessageKind)]
        if message.metadata.message_type not in message_types:
            return self._reject_frame(
                frame,
                f"message_type is {message.metadata.message_type!r:.50}; "
                f"expected one of {', '.join(message_types)}.",
            )
        with contextlib.suppress(OperationCancelled):
            return frames.serialise_message(self.app(message, self.context))
        return None

    def _reject_frame(self, frame: bytes, cause: str) -> bytes:
        """Return an error frame that gives `cause`, and record the rejection of `frame` in the audit log."""
        reason = f"{cause} Check that both sides run the same version."
        log.warning("Refused a request: %s", reason)
        with contextlib.suppress(OSError):
            AuditLog(self.home.directory).append(
                event="refusal", kind="unknown", size=len(frame), reason=reason
            )
        return frames.build_error_frame(ErrorCode.REJECTED, reason)

    def _run_maintenance_loop(self, stop_event: threading.Event) -> None:
        """Renew the certificate if due and send retraining notices, every hour until `stop_event` is set.

        Renewing on connection is not enough, because a connection can outlast a certificate.
        """
        while not stop_event.wait(3600):
            # The next connection retries both.
            with contextlib.suppress(grpc.RpcError, FedmddError, *_STORAGE_ERRORS):
                renew_certificate_if_due(self.home)
                send_retraining_notices(self.home)

    def _report_status(self, state: str, detail: str) -> None:
        """Log `detail` and write the status file, unless `detail` is the same as last time."""
        if detail != self._last_status_detail:
            self._last_status_detail = detail
            log.info("%s", detail)
            self._write_status(state, detail)

    def _write_status(self, state: str, detail: str) -> None:
        """Write `state` and `detail` to the status file: atomically, or in place if the disk is full."""
        content = json.dumps({"state": state, "detail": detail, "since": time.time()}).encode()
        try:
            write_atomically(self.home.status_file, content, durable=False)
        except OSError:
            with contextlib.suppress(OSError), self.home.status_file.open("r+b") as file:
                file.truncate(file.write(content))
