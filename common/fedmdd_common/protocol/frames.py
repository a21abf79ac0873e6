"""The framing of a message on the gRPC stream: one line of JSON, then the binary body.

Flower's own encoding copies a large body five times when sending it, which costs a quarter of a round.
"""

import json

from flwr.app import Error, Message
from pydantic import TypeAdapter

from fedmdd_common.protocol.messages import Packet

# Starts a frame with the signed server state instead of a message. The node stores it and does not reply.
SERVER_STATE_PREFIX = b"memo "
# The message type, the error code or null, and the packet's head or the error's reason.
_JSON_LINE_ADAPTER = TypeAdapter(tuple[str, int | None, str])


def serialise_message(message: Message) -> bytes:
    """Return `message` as a frame.

    Raises `ValueError` if its content is not a `Packet`, such as an `ArrayRecord`.
    """
    has_error = message.has_error()
    packet = Packet(message.error.reason or "") if has_error else Packet.from_record(message.content)
    line = json.dumps([message.metadata.message_type, message.error.code if has_error else None, packet.head])
    return b"".join([line.encode(), b"\n", packet.body])


def build_error_frame(code: int, reason: str) -> bytes:
    """Return an error frame with `code` and `reason`, as the reply to a frame that cannot be parsed."""
    return json.dumps(["query", code, reason]).encode()


def deserialise_message(frame: bytes, *, reply_to: Message | None = None) -> Message:
    """Return the message in `frame`: a reply to `reply_to` if that is given, and otherwise a request.

    A frame names neither its sender nor its request, since the stream determines both. Raises `ValueError` if
    `frame` is malformed.
    """
    line, _, body = frame.partition(b"\n")
    message_type, code, head = _JSON_LINE_ADAPTER.validate_json(line)
    if reply_to is None:
        return Message(Packet(head, body).record, 0, message_type)
    if code is not None:
        return Message(Error(code, head), reply_to=reply_to)
    return Message(Packet(head, body).record, reply_to=reply_to)
