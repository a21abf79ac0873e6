"""The Docker Compose project of one local federation: its host directory and its containers."""

import io
import re
import shutil
import tarfile
from pathlib import PurePosixPath
from typing import Any

from platformdirs import user_data_path

from fedmdd_common.errors import FedmddError
from fedmdd_deploy.engine import Engine, execute_command

_LABEL_PREFIX = "com.docker.compose"
_DEFAULT_NAME = "local"


class Project:
    """The Compose project `fedmdd-<name>`. Construction raises `FedmddError` if `name` is invalid."""

    def __init__(self, engine: Engine, name: str) -> None:
        if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,29}", name):
            raise FedmddError(
                f"--name {name!r:.60} is invalid. "
                "Use up to 30 lowercase letters, digits and hyphens, starting with a letter or digit."
            )
        self._engine = engine
        self._label_filter = {"label": f"{_LABEL_PREFIX}.project=fedmdd-{name}"}
        self.name = f"fedmdd-{name}"
        self.directory = user_data_path("fedmdd") / "compose" / name
        self.compose_path = self.directory / "compose.json"
        self.output_symlink = self.directory / "out"  # symlink to the RUN directory, for `compose down`
        self.down_command = "fedmdd compose down" + ("" if name == _DEFAULT_NAME else f" --name {name}")

    def require_unused(self) -> None:
        """Raise `FedmddError` if the project's directory, or a container or volume of its name, exists."""
        if self.directory.exists():
            raise FedmddError(
                f"The federation {self.name} already exists. Remove it with `{self.down_command}`, "
                "or choose another --name."
            )
        if self.get_containers() or self._engine.client.volumes.list(filters=self._label_filter):
            raise FedmddError(f"Docker already has an unrelated project {self.name}. Choose another --name.")

    def run_compose(self, *arguments: str, failure_message: str = "Docker Compose failed:") -> bytes:
        """Run Docker Compose on this project with `arguments`, and return its standard output.

        Raises `FedmddError` with `failure_message` if the command fails.
        """
        project_options = ("--project-name", self.name, "--file", self.compose_path)
        return execute_command(
            [*self._engine.compose_arguments, *project_options, *arguments], failure_message
        )

    def run_server_script(self, script: str, *arguments: str) -> bytes:
        """Run the shell `script` with `arguments` in a one-off container, and return its standard output.

        The container mounts the server's directory, so this works whether or not the server is running.
        """
        return self.run_compose(
            *("run", "--rm", "--no-deps", "-T", "run", script, "sh", *arguments),
            failure_message="A command on the server's directory failed:",
        )

    def get_containers(self) -> dict[str, Any]:
        """Return the project's current containers, running or not, by service name.

        One-off containers are excluded.
        """
        all_containers = self._engine.client.containers.list(
            all=True, filters=self._label_filter, ignore_removed=True
        )
        containers_by_service = {
            container.labels[f"{_LABEL_PREFIX}.service"]: container
            for container in all_containers
            if container.labels[f"{_LABEL_PREFIX}.oneoff"] == "False"
        }
        return dict(sorted(containers_by_service.items()))

    def remove(self) -> None:
        """Remove the project's containers, networks, volumes and directory."""
        if self.compose_path.exists():
            self.run_compose("down", "--volumes", "--remove-orphans")
        shutil.rmtree(self.directory)


def read_tar_files(archive: bytes) -> dict[PurePosixPath, bytes]:
    """Return the content of each regular file in the tar `archive`, by path."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {
            PurePosixPath(member.name): file.read()
            for member in tar
            if member.isfile() and (file := tar.extractfile(member))
        }
