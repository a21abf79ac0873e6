"""Tests of `fedmdd compose` and the images' pins that need no Docker daemon."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions

import grimp
import pytest
from packaging.utils import canonicalize_name

from fedmdd_common.errors import FedmddError
from fedmdd_deploy.engine import Engine, find_compose_command
from fedmdd_deploy.images import write_build_context
from fedmdd_deploy.project import Project
from support.commands import REPOSITORY, run_fedmdd, skip_or_fail_in_ci

REQUIREMENTS_DIRECTORY = REPOSITORY / "requirements"


def read_pins(name):
    return set((REQUIREMENTS_DIRECTORY / f"{name}.txt").read_text().split())


def write_stub_programs(directory, **exit_statuses):
    """Write stub executables to `directory`, and return the directory as a string for PATH.

    `exit_statuses` maps each program's name, with underscores for hyphens, to the status that it exits with.
    """
    for name, status in exit_statuses.items():
        program = directory / name.replace("_", "-")
        program.write_text(f"#!/bin/sh\nexit {status}\n")
        program.chmod(0o755)
    return str(directory)


def test_image_pins_are_subsets_of_dev_pins():
    assert read_pins("server") <= read_pins("node") <= read_pins("dev"), "run `make pins`"


def test_server_pins_cover_all_imports_and_exclude_heavy_libraries():
    graph = grimp.build_graph(
        "fedmdd_server", "fedmdd_common", include_external_packages=True, cache_dir=None
    )
    # A task imports Keras inside its loss, which only sites call.
    graph.remove_import(importer="fedmdd_common.tasks.classification", imported="keras")
    imported_modules = set().union(*map(graph.find_upstream_modules, graph.find_descendants("fedmdd_server")))
    libraries = {name for name in imported_modules if not name.startswith("fedmdd")} - sys.stdlib_module_names
    pinned_names, distributions = (
        {pin.split("==")[0] for pin in read_pins("server")},
        packages_distributions(),
    )
    assert "grpc" in libraries
    assert {
        name for name in libraries if not pinned_names & set(map(canonicalize_name, distributions[name]))
    } == set()
    assert not pinned_names & {"tensorflow", "keras", "librosa", "mne"}


@pytest.mark.parametrize(
    ("plugin_status", "expected_command"), [(0, ("docker", "compose")), (1, ("docker-compose",))]
)
def test_compose_detection_prefers_plugin_to_standalone_program(
    tmp_path, monkeypatch, plugin_status, expected_command
):
    monkeypatch.setenv("PATH", write_stub_programs(tmp_path, docker=plugin_status, docker_compose=0))
    assert find_compose_command() == expected_command


@pytest.mark.parametrize(
    ("exit_statuses", "expected_message"),
    [
        ({}, "Docker is not installed"),
        ({"docker": 1}, "Compose is not installed"),
        ({"docker": 0}, "Docker daemon is not responding"),
    ],
)
def test_compose_up_names_missing_docker_component(tmp_path, exit_statuses, expected_message):
    variables = {
        "PATH": write_stub_programs(tmp_path, **exit_statuses),
        "DOCKER_HOST": f"unix://{tmp_path}/no.sock",
    }
    result = run_fedmdd(
        "compose", "up", tmp_path / "data", expected_status=1, cwd=tmp_path, env=os.environ | variables
    )
    assert expected_message in result.stderr


def test_compose_up_rejects_output_inside_data_directory(tmp_path):
    assert (
        "never written to"
        in run_fedmdd("compose", "up", tmp_path, "--out", tmp_path / "run", expected_status=1).stderr
    )


@pytest.mark.parametrize("name", ["", "..", "../server", "a b", "$HOME", "-x", "Local", "a\n"])
def test_project_rejects_invalid_name(name):
    with pytest.raises(FedmddError, match=r"--name .* is invalid"):
        Project(Engine(None, ()), name)


def test_write_build_context_rejects_empty_wheel_directory(tmp_path):
    with pytest.raises(FedmddError, match="pip download"):
        write_build_context(tmp_path / "context", "node", tmp_path)


@pytest.mark.parametrize("role", ["server", "node"])
def test_write_build_context_includes_speech_weights_for_node_only(tmp_path, role):
    write_build_context(tmp_path, role, None)
    assert (tmp_path / "requirements/weights/model.safetensors").is_file() == (role == "node")


@pytest.mark.parametrize("version", ["1", "2"])
@pytest.mark.parametrize("name", ["compose", "compose.coordinator", "compose.hospital"])
def test_compose_files_are_valid_for_compose_v1_and_v2(tmp_path, version, name):
    command = os.environ.get("FEDMDD_TEST_COMPOSE_V2") if version == "2" else shutil.which("docker-compose")
    if not command:
        skip_or_fail_in_ci(
            "docker-compose is not installed, or FEDMDD_TEST_COMPOSE_V2 does not name Compose v2"
        )
    variables = {"FEDMDD_DATA": "/data", "FEDMDD_INVITATION": "/invitation", "FEDMDD_ADDRESS": "host:7443"}
    variables |= {"HTTPS_PROXY": "proxy:3128", "FEDMDD_CORES": "3"}
    compose_path = REQUIREMENTS_DIRECTORY.with_name("deploy") / f"{name}.yaml"
    result = subprocess.run(
        [command, "-f", compose_path, "config"], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    has_variables = re.search(r"HTTPS_PROXY: proxy:3128", result.stdout) and re.search(
        r"FEDMDD_CORES: .3.", result.stdout
    )
    assert bool(has_variables) == (name == "compose.hospital")
