import os
import re
import subprocess
import sys

import numpy as np
import pytest
from flwr.app import ArrayRecord, Error, Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fedmdd_common.protocol import flower, frames
from fedmdd_common.protocol.messages import Packet
from support.commands import REPOSITORY


@given(st.text(), st.binary())
def test_message_and_error_reply_survive_frame_round_trip(head, body):
    flower.initialise_flower_runtime()
    message = Message(Packet(head, body).record, 7, "query.offer")
    flower.set_message_id(message, "42")
    received = frames.deserialise_message(frames.serialise_message(message))
    assert (received.metadata.message_type, Packet.from_record(received.content)) == (
        "query.offer",
        Packet(head, body),
    )
    reply = frames.deserialise_message(
        frames.serialise_message(Message(Error(101, head), reply_to=received)), reply_to=message
    )
    assert (reply.metadata.reply_to_message_id, reply.metadata.src_node_id) == ("42", 7)
    assert (reply.error.code, reply.error.reason) == (101, head)


@pytest.mark.parametrize(
    "frame", [b"", b"\xff", b"[1, 2, 3]\n", b"[" * 100_000], ids=["empty", "bytes", "types", "deep"]
)
def test_deserialise_message_rejects_malformed_frame(frame):
    with pytest.raises(ValueError, match="validation error"):
        frames.deserialise_message(frame)


def test_serialise_message_rejects_content_other_than_packet():
    flower.initialise_flower_runtime()
    with pytest.raises(ValueError, match="not a fedmdd message"):
        frames.serialise_message(Message(RecordDict({"arrays": ArrayRecord([np.ones(2)])}), 7, "train"))


def test_only_flower_module_imports_private_flower_api():
    public_modules = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"}
    root = REPOSITORY
    importing_files = {
        path.relative_to(root).as_posix()
        for directory in ("fedmdd", "common", "client", "server", "deploy")
        for path in (root / directory).rglob("*.py")
        if set(re.findall(r"(?:from|import) (flwr[\w.]*)", path.read_text())) - public_modules
    }
    assert importing_files == {"common/fedmdd_common/protocol/flower.py"}


@pytest.mark.parametrize("package", ["fedmdd_server.app", "fedmdd_client.node.process", "fedmdd.watch"])
def test_flower_telemetry_is_disabled_regardless_of_environment(package):
    code = f"import {package}; from flwr.supercore import telemetry; print(telemetry.FLWR_TELEMETRY_ENABLED)"
    environment = os.environ | {"FLWR_TELEMETRY_ENABLED": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "0\n"
