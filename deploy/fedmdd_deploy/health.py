"""Polling and logging of the containers' health and the run's output."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from fedmdd_common.errors import FedmddError
from fedmdd_deploy.engine import format_output_tail
from fedmdd_deploy.project import Project

log = logging.getLogger(__name__)
_POLL_INTERVAL_SECONDS = 0.5


class ContainerHealth:
    """A poller of the containers of `project`, which logs each change in their health."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._last_health_summary = ""

    def wait_until_healthy(self, services: Sequence[str]) -> None:
        """Block until the containers of all `services` are healthy.

        Raises `FedmddError` if one of them has been removed, has restarted, or is neither starting nor
        healthy.
        """
        while True:
            containers = self._poll_containers()
            for service in services:
                container = _require_container(containers, service)
                if container.attrs["RestartCount"] or _get_health_status(container) not in (
                    "starting",
                    "healthy",
                ):
                    raise FedmddError(
                        f"{service} did not start. Last log lines:\n{format_output_tail(container.logs())}"
                    )
            if all(_get_health_status(containers[service]) == "healthy" for service in services):
                return
            time.sleep(_POLL_INTERVAL_SECONDS)

    def stream_run_log(self) -> None:
        """Log the output of the `run` container until it exits. Raises `FedmddError` on a nonzero status.

        That container is separate from the server's, so it survives a server crash.
        """
        logged_line_count = 0
        while True:
            run_container = _require_container(self._poll_containers(), "run")
            lines = run_container.logs().decode(errors="replace").splitlines()
            for line in lines[logged_line_count:]:
                log.info("%s", line)
            logged_line_count = len(lines)
            if run_container.status != "running":
                break
            time.sleep(_POLL_INTERVAL_SECONDS)
        if run_container.attrs["State"]["ExitCode"]:
            raise FedmddError("The run container exited before a model was ready. See its output above.")

    def _poll_containers(self) -> dict[str, Any]:
        """Return the containers by service name, and log their health if it has changed."""
        containers = self._project.get_containers()
        health_summary = ", ".join(
            f"{service} {_get_health_status(container)}"
            for service, container in containers.items()
            if service != "run"
        )
        if health_summary != self._last_health_summary:
            self._last_health_summary = health_summary
            log.info("Containers: %s", health_summary)
        return containers


def _require_container(containers: dict[str, Any], service: str) -> Any:
    if service not in containers:
        raise FedmddError(f"The container {service} has been removed.")
    return containers[service]


def _get_health_status(container: Any) -> str:
    """Return the health-check status of `container` if it is running, or else its state."""
    return str(container.health if container.status == "running" else container.status)
