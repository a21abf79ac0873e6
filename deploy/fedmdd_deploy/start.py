"""Startup of a local federation: writes each site's data, then starts the server, the nodes and a run."""

import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmdd_client.governance.policy import Policy, write_policy
from fedmdd_common.config.load import format_study_toml
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.write import write_cohort
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_common.subjects import Cohort
from fedmdd_deploy import RECIPE_DIRECTORY
from fedmdd_deploy.health import ContainerHealth
from fedmdd_deploy.project import Project, read_tar_files
from fedmdd_deploy.services import (
    POLICY_FILENAME,
    SHARED_SERVICES_FILENAME,
    STUDY_FILENAME,
    build_compose_document,
)

log = logging.getLogger(__name__)
_INVITE_SITES_SCRIPT = """mkdir /tmp/invitations; cd /tmp/invitations
for site; do fedmdd site invite "$site" --out "$site.toml" >/dev/null; done
tar -c ."""


@dataclass(frozen=True)
class LocalFederationConfig:
    """The inputs of a local federation: the source cohort, study and policy, and one shard per site."""

    cohort: Cohort
    study: Study
    policy: Policy
    shards: Sequence[Sequence[PreparedSubject]]

    @property
    def site_names(self) -> list[str]:
        """The site names, `site-1` onwards, in the order of `shards`."""
        return [f"site-{number}" for number in range(1, len(self.shards) + 1)]


def start_federation(
    project: Project,
    federation_config: LocalFederationConfig,
    output_directory: Path,
    container_health: ContainerHealth,
) -> None:
    """Create `project`, start and enrol the sites in `federation_config`, and start the run.

    Links the project to `output_directory` for its results, and waits on `container_health` for the server
    and the sites. On failure, removes the project and re-raises.
    """
    site_names = federation_config.site_names
    project.directory.mkdir(mode=0o700, parents=True)
    try:
        _write_project_files(project, federation_config)
        project.output_symlink.symlink_to(output_directory.resolve())
        project.run_compose("up", "--detach", "server")
        container_health.wait_until_healthy(["server"])
        for path, invitation in read_tar_files(
            project.run_server_script(_INVITE_SITES_SCRIPT, *site_names)
        ).items():
            (project.directory / "invitations" / path.name).write_bytes(invitation)
        _make_world_readable(project.directory / "invitations")
        log.info("Dashboard: %s", project.run_server_script("fedmdd server link").decode().strip())
        project.run_compose("up", "--detach", *site_names)
        container_health.wait_until_healthy(site_names)
        project.run_compose("up", "--detach", "run")
    except BaseException:
        project.remove()
        raise


def _write_project_files(project: Project, federation_config: LocalFederationConfig) -> None:
    """Write the shards, the study, the policy and the Compose files to the project's directory."""
    directory = project.directory
    for site, shard in zip(federation_config.site_names, federation_config.shards, strict=True):
        subjects = [prepared.subject for prepared in shard]
        write_cohort(subjects, directory / "shards" / site, source=federation_config.cohort, copy=True)
    (directory / "invitations").mkdir()
    (directory / STUDY_FILENAME).write_text(format_study_toml(federation_config.study), encoding="utf-8")
    write_policy(directory / POLICY_FILENAME, federation_config.policy)
    shutil.copy(RECIPE_DIRECTORY / SHARED_SERVICES_FILENAME, directory)
    document = build_compose_document(federation_config.site_names, reserve_loopback_address())
    project.compose_path.write_text(json.dumps(document, indent=2))
    _make_world_readable(directory)


def _make_world_readable(directory: Path) -> None:
    """Make the contents of `directory` world-readable, because containers run as another user.

    The project's directory itself is owner-only, so other users on the host still have no access.
    """
    for path in directory.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
