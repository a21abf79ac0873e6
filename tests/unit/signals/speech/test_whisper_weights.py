"""Downloading and verifying Whisper's weights. Downloads come from a fake Hugging Face hub on loopback."""

import filecmp
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_common.signals.speech.pretrained import PRETRAINED_ENCODERS, SPEAKER_WEIGHTS
from fedmdd_common.storage.files import write_atomically
from fedmdd_common.storage.weight_files import locate_weights
from support.commands import run_fedmdd

WEIGHTS = PRETRAINED_ENCODERS["whisper-tiny"].weights
FILENAME = "model.safetensors"  # in the repository, and at the top of users' weights directories


@pytest.fixture
def fake_hub(tmp_path):
    """A fake Hugging Face hub on loopback that serves Whisper's weights, as a namespace.

    `content` is the served bytes, which a test may replace, and `requests` logs each request. `run_fetch`
    runs `fedmdd data fetch` against the hub with a private cache.
    """
    state = SimpleNamespace(content=locate_weights(WEIGHTS, download=False).read_bytes(), requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.requests.append(f"{self.requestline}\n{self.headers}")
            self.send_response(200)
            self.send_header("X-Repo-Commit", WEIGHTS.revision)
            self.send_header("ETag", WEIGHTS.sha256)
            self.send_header("Content-Length", str(len(state.content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(state.content)

    speaker_path = locate_weights(SPEAKER_WEIGHTS, download=False)

    def run_fetch(*arguments, status=0, **variables):
        # The speaker encoder is not on the hub, so it is put in the cache to prevent its download.
        snapshot = (
            f"models--{SPEAKER_WEIGHTS.repository.replace('/', '--')}/snapshots/{SPEAKER_WEIGHTS.revision}"
        )
        write_atomically(
            Path(variables.get("HF_HOME", tmp_path / "home"), "hub", snapshot, SPEAKER_WEIGHTS.filename),
            speaker_path.read_bytes(),
        )
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_HOME": str(tmp_path / "home"),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "FEDMDD_WEIGHTS": "",
        }
        return run_fedmdd(
            "data", "fetch", *arguments, expected_status=status, env=environment | variables, timeout=20
        )

    state.run_fetch = run_fetch
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield state
        server.shutdown()


def test_data_fetch_downloads_once_and_anonymously(fake_hub, tmp_path):
    assert fake_hub.run_fetch(HF_TOKEN="hf_secret", AI_AGENT="any").stderr.count("Downloading") == 1
    assert all(f"/resolve/{WEIGHTS.revision}/{FILENAME}" in request for request in fake_hub.requests)
    assert not any("hf_secret" in request or "agent/" in request for request in fake_hub.requests)
    fake_hub.requests.clear()
    fake_hub.run_fetch("--out", tmp_path / "copy")
    fake_hub.run_fetch(FEDMDD_WEIGHTS=str(tmp_path / "weights"))
    fake_hub.run_fetch("--out", tmp_path / "copy", HF_HOME=str(tmp_path / "empty"))
    assert fake_hub.requests == []
    assert filecmp.cmp(tmp_path / "copy" / FILENAME, tmp_path / "weights" / FILENAME, shallow=False)


def test_data_fetch_into_weights_directory_bypasses_hub_cache(fake_hub, tmp_path):
    fake_hub.run_fetch(FEDMDD_WEIGHTS=str(tmp_path / "weights"))
    assert {path.name for path in (tmp_path / "weights").rglob("*.*")} == {FILENAME, SPEAKER_WEIGHTS.filename}
    assert not list(tmp_path.glob(f"home/**/{FILENAME}"))


def test_data_fetch_rejects_corrupt_download_and_succeeds_after_its_removal(fake_hub):
    valid_content, fake_hub.content = fake_hub.content, b"something else"
    stderr = fake_hub.run_fetch(status=1).stderr
    Path(stderr.partition("Error: ")[2].partition(" is damaged")[0]).unlink()
    fake_hub.content = valid_content
    fake_hub.run_fetch()


def test_data_fetch_writes_no_corrupt_download_to_weights_directory(fake_hub, tmp_path):
    fake_hub.content = b"something else"
    assert "SHA-256" in fake_hub.run_fetch(status=1, FEDMDD_WEIGHTS=str(tmp_path / "weights")).stderr
    assert not list((tmp_path / "weights").iterdir())


def test_data_fetch_fails_immediately_with_remedy_when_offline(fake_hub):
    for offline_variables in (
        {"HF_ENDPOINT": f"http://{reserve_loopback_address()}"},
        {"HF_HUB_OFFLINE": "1"},
    ):
        stderr = fake_hub.run_fetch(status=1, **offline_variables).stderr
        assert "could not be downloaded" in stderr
        assert "FEDMDD_WEIGHTS" in stderr


def test_locate_weights_reports_missing_file_corrupt_file_and_invalid_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDMDD_WEIGHTS", str(tmp_path))
    with pytest.raises(FedmddError, match=r"are not at .*fedmdd data fetch"):
        locate_weights(WEIGHTS, download=False)
    (tmp_path / FILENAME).write_bytes(b"truncated")
    with pytest.raises(FedmddError, match=r"is damaged.*fedmdd data fetch"):
        locate_weights(WEIGHTS, download=True)
    monkeypatch.setenv("FEDMDD_WEIGHTS", str(tmp_path / FILENAME))
    with pytest.raises(FedmddError, match="cannot be read or stored"):
        locate_weights(WEIGHTS, download=True)
