"""The Compose file of a local federation. Its paths are relative, so it contains no user-supplied text."""

from collections.abc import Sequence
from typing import Any

from fedmdd_common.runtime.resources import build_core_limit_env
from fedmdd_deploy.images import get_image_name

SHARED_SERVICES_FILENAME = "compose.services.yaml"
STUDY_FILENAME = "study.toml"
POLICY_FILENAME = "policy.toml"


def build_compose_document(site_names: Sequence[str], dashboard_address: str) -> dict[str, Any]:
    """Return the Compose document for a server, a container that starts the run, and a node for each site.

    Each name in `site_names` gets an internal network, with no external access, that it shares only with the
    server. `dashboard_address` is the HOST:PORT on this machine where the dashboard is published.
    """
    server_service = _create_service(
        "server",
        "server",
        environment={"FEDMDD_ADDRESS": "server:7443", "FEDMDD_DASHBOARD_URL": f"http://{dashboard_address}"},
        networks=["dashboard", *site_names],
        ports=[f"{dashboard_address}:8780"],
        volumes=["server:/state/server"],
    )
    run_service = _create_service(
        "task",
        "server",
        command=[f"exec fedmdd run start --study /{STUDY_FILENAME} --wait >/dev/null"],
        volumes=["server:/state/server", _create_read_only_mount(STUDY_FILENAME, f"/{STUDY_FILENAME}")],
    )
    volumes = ["server", *site_names, *(f"{site}-cache" for site in site_names)]
    return {
        "services": {"server": server_service, "run": run_service}
        | {site: _create_site_service(site, len(site_names)) for site in site_names},
        "networks": {"dashboard": {}} | {site: {"internal": True} for site in site_names},
        "volumes": {volume: {} for volume in volumes},
    }


def _create_site_service(site: str, site_count: int) -> dict[str, Any]:
    """Return the Compose service definition of the node of `site`, with its volumes and network.

    The node is limited to its fraction of the cores among `site_count` sites.
    """
    volumes = [
        f"{site}:/state/node",
        f"{site}-cache:/cache",
        _create_read_only_mount(f"shards/{site}", "/data"),
        _create_read_only_mount(f"invitations/{site}.toml", "/invitation.toml"),
        _create_read_only_mount(POLICY_FILENAME, f"/{POLICY_FILENAME}"),
    ]
    return _create_service(
        "node", "node", environment=build_core_limit_env(site_count), networks=[site], volumes=volumes
    )


def _create_service(base_service: str, role: str, **settings: Any) -> dict[str, Any]:
    """Return a service that extends `base_service`, with the image for `role` and the extra `settings`."""
    return {
        "extends": {"file": SHARED_SERVICES_FILENAME, "service": base_service},
        "image": get_image_name(role),
        **settings,
    }


def _create_read_only_mount(source: str, target: str) -> dict[str, Any]:
    return {"type": "bind", "source": f"./{source}", "target": target, "read_only": True}
