"""Detection of Docker and Docker Compose, and execution of their commands."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import docker
from docker.errors import DockerException

from fedmdd_common.errors import FedmddError

_TAIL_LINE_COUNT = 15


@dataclass(frozen=True)
class Engine:
    """A Docker API client, and the command line that runs Docker Compose."""

    client: docker.DockerClient
    compose_arguments: tuple[str, ...]


@contextmanager
def connect_to_docker() -> Iterator[Engine]:
    """Connect to the Docker daemon and yield its `Engine`, closing the client on exit.

    Raises `FedmddError` if Docker or Compose is unavailable, or if a Docker call fails inside the context.
    """
    compose_arguments = find_compose_command()
    try:
        client = docker.from_env(timeout=300)
    except DockerException as error:
        raise FedmddError(
            "The Docker daemon is not responding. Start it, and check that `docker ps` works for this user."
        ) from error
    try:
        with closing(client):
            yield Engine(client, compose_arguments)
    except DockerException as error:
        raise FedmddError(f"Docker failed: {error}") from error


def find_compose_command() -> tuple[str, ...]:
    """Return the command line of Docker Compose, preferring the plugin to standalone docker-compose.

    Raises `FedmddError` if Docker or Compose is not installed.
    """
    if not shutil.which("docker"):
        raise FedmddError(
            "Docker is not installed. Install it, or use `fedmdd simulate`, which does not need it."
        )
    if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
        return ("docker", "compose")
    if shutil.which("docker-compose"):
        return ("docker-compose",)
    raise FedmddError("Docker Compose is not installed. Install its plugin, or docker-compose 1.29.")


def execute_command(command: Sequence[str | Path], failure_message: str) -> bytes:
    """Run `command`, and return its standard output.

    On a nonzero exit status, raises `FedmddError` with `failure_message` and the last lines of the output.
    """
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if result.returncode:
        raise FedmddError(f"{failure_message}\n{format_output_tail(result.stdout + result.stderr)}")
    return result.stdout


def format_output_tail(output: bytes) -> str:
    """Return the last non-blank lines of `output`, decoded and indented for an error message."""
    lines = [line for line in output.decode(errors="replace").splitlines() if line.strip()]
    return "\n".join(f"  {line}" for line in lines[-_TAIL_LINE_COUNT:])
