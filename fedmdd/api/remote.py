"""`fedmdd.connect`: a coordinator's runs, from Python on another machine."""

import logging
import ssl
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from fedmdd.arguments import PathLike, StudyLike, resolve_study
from fedmdd_common.config.load import format_study_toml
from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol.wire import is_loopback
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_server.jobs.export import write_run_directory
from fedmdd_server.store.runs import TERMINAL_STATES

log = logging.getLogger(__name__)
_POLL_SECONDS, _REQUEST_TIMEOUT_SECONDS, _MAX_OUTAGE_SECONDS = 0.5, 120, 300


class _UnreachableError(FedmddError):
    """The coordinator did not respond."""


class Coordinator:
    """A connection to a coordinator's JSON API, as `connect` returns it."""

    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def start(self, job: str = "train", *, study: StudyLike = None, **options: object) -> "RemoteRun":
        """Queue a run of `job`. `options` are those of its command, such as `rounds` or `cross_validate`."""
        body = format_study_toml(resolve_study(study)).encode()
        return self.queue_run("runs", {"job": job, **options}, body)

    def score(self, model: PathLike) -> "RemoteRun":
        """Queue a run that evaluates the model file `model` on the subjects whom it never saw."""
        return self.queue_run("scores", {}, Path(model).read_bytes())

    def get_run(self, run_id: str) -> "RemoteRun":
        """Return the run `run_id`. Raises FedmddError if there is none."""
        (run := RemoteRun(self, run_id)).get_status()
        return run

    def list_runs(self) -> list[dict[str, Any]]:
        """Return the status of every run, oldest first."""
        return list(self.send_request("GET", "runs").json()["runs"])

    def list_sites(self) -> list[dict[str, Any]]:
        """Return the status of every site."""
        return list(self.send_request("GET", "sites").json()["sites"])

    def queue_run(self, path: str, options: Mapping[str, object], body: bytes = b"") -> "RemoteRun":
        """Post `body` and `options` to `path` under /api, and return the run that this queues."""
        query = {name: value for name, value in options.items() if value is not None}
        return RemoteRun(self, self.send_request("POST", path, params=query, content=body).json()["id"])

    def send_request(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        """Return the response for `path` under /api. Raises FedmddError with the cause of any failure."""
        try:
            response = self._client.request(method, path, **arguments)
        except httpx.TransportError as error:
            raise _UnreachableError(f"No connection to {self._client.base_url}: {error}") from error
        if not response.is_success:
            is_json = response.headers.get("Content-Type") == "application/json"
            cause = response.json().get("error") if is_json else None
            error_class = _UnreachableError if response.is_server_error else FedmddError
            raise error_class(
                cause
                or f"{self._client.base_url} answered {response.status_code}; expected a fedmdd dashboard."
            )
        return response


class RemoteRun:
    """One run at a coordinator."""

    def __init__(self, coordinator: Coordinator, run_id: str) -> None:
        self._coordinator, self.id, self._path = coordinator, run_id, f"runs/{quote(run_id, safe='')}"

    def __repr__(self) -> str:
        return f"<fedmdd run {self.id}>"

    def get_status(self) -> dict[str, Any]:
        """Return the run's `state`, `stage`, `round`, `detail`, `warnings` and more."""
        return dict(self._coordinator.send_request("GET", self._path).json())

    def wait(self, progress: ProgressCallback = ignore_progress) -> "RemoteRun":
        """Wait until the run ends, also through a short outage. Raises FedmddError unless it finished."""
        contact_time, detail = time.monotonic(), ""
        while True:
            try:
                status, contact_time = self.get_status(), time.monotonic()
            except _UnreachableError:
                if time.monotonic() - contact_time > _MAX_OUTAGE_SECONDS:
                    raise
            else:
                progress(status["stage"] or status["state"], status["round"], status["rounds"])
                if status["state"] == "finished":
                    return self
                if status["state"] in TERMINAL_STATES:
                    raise FedmddError(f"Run {self.id} {status['state']}. {status['detail']}".strip())
                if status["state"] == "waiting" and status["detail"] != detail:
                    log.warning("%s", detail := status["detail"])
            time.sleep(_POLL_SECONDS)

    def export(self, out: PathLike) -> dict[str, Path]:
        """Write what `fedmdd run export` does to the directory `out`, and return the paths by file name."""
        names = self._coordinator.send_request("GET", f"{self._path}/files").json()["files"]
        files = {
            Path(name).name: self._coordinator.send_request(
                "GET", f"{self._path}/files/{quote(name, safe='')}"
            ).content
            for name in names
        }
        write_run_directory(Path(out), self.id, files)
        return {name: Path(out, name) for name in files}

    def stop(self) -> None:
        """Stop the run permanently."""
        self._coordinator.send_request("POST", f"{self._path}/stop")

    def start(self, job: str, **options: object) -> "RemoteRun":
        """Queue a `job` on this run's model: "test", "score", or "continue" for a warm start."""
        return self._coordinator.queue_run(f"{self._path}/{quote(job, safe='')}", options)


def connect(url: str, *, token: str, authority: PathLike | None = None) -> Coordinator:
    """Return the coordinator whose dashboard is at `url`, as the user of `token`.

    `authority` is a PEM file to trust for its TLS certificate. Raises FedmddError if the token is refused, or
    would cross a network unencrypted.
    """
    parts = urlsplit(url)
    is_local = is_loopback(parts.hostname or "")
    if not (parts.scheme == "https" or (parts.scheme == "http" and is_local)):
        raise FedmddError(
            "url must start with https://, or with http:// for this machine, as through an SSH tunnel."
        )
    if not (token.strip().isascii() and token.strip().isprintable() and token.strip()):
        raise FedmddError("token must be the text that `fedmdd user add` printed.")
    client = httpx.Client(
        base_url=f"{parts.scheme}://{parts.netloc}/api/",
        headers={"Authorization": f"Bearer {token.strip()}"},
        timeout=_REQUEST_TIMEOUT_SECONDS,
        verify=ssl.create_default_context(cafile=authority),
        trust_env=not is_local,
    )
    (coordinator := Coordinator(client)).list_sites()
    return coordinator
