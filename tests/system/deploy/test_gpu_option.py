"""The pins and the Compose override of the GPU option. These tests need no GPU and no Docker daemon."""

import os
import shutil
import subprocess
from importlib.metadata import requires

import pytest
import yaml
from packaging.requirements import Requirement

from support.commands import REPOSITORY, skip_or_fail_in_ci


def read_pins(name):
    """Return the pinned version of each distribution in requirements/`name`.txt."""
    return dict(pin.split("==") for pin in (REPOSITORY / f"requirements/{name}.txt").read_text().split())


def resolve_hospital_service(compose_command, *filenames):
    """Return the service `hospital` as Compose merges it from the files of deploy/ in `filenames`."""
    variables = {"FEDMDD_DATA": "/data", "FEDMDD_INVITATION": "/invitation", "FEDMDD_GPU": "1"}
    options = [f"--file={REPOSITORY / 'deploy' / filename}" for filename in filenames]
    output = subprocess.check_output([compose_command, *options, "config"], env=os.environ | variables)
    return yaml.safe_load(output)["services"]["hospital"]


def test_cuda_pins_satisfy_tensorflow_extra_and_agree_with_node_pins():
    cuda_pins = read_pins("cuda")
    extra_requirements = [Requirement(text) for text in requires("tensorflow") if "and-cuda" in text]
    assert extra_requirements
    for requirement in extra_requirements:
        assert cuda_pins[requirement.name] in requirement.specifier, "run `make pins`"
    added_pins = cuda_pins.items() - read_pins("node").items()
    assert added_pins == {pin for pin in cuda_pins.items() if pin[0].startswith("nvidia-")}, "run `make pins`"


@pytest.mark.parametrize("version", ["1", "2"])
def test_gpu_override_changes_only_image_and_device_reservation(version):
    command = os.environ.get("FEDMDD_TEST_COMPOSE_V2") if version == "2" else shutil.which("docker-compose")
    if not command:
        skip_or_fail_in_ci(
            "docker-compose is not installed, or FEDMDD_TEST_COMPOSE_V2 does not name Compose v2"
        )
    cpu_service = resolve_hospital_service(command, "compose.hospital.yaml")
    gpu_service = resolve_hospital_service(command, "compose.hospital.yaml", "compose.hospital.gpu.yaml")
    assert gpu_service.pop("deploy")["resources"]["reservations"]["devices"] == [
        {"driver": "nvidia", "device_ids": ["1"], "capabilities": ["gpu"]}
    ]
    assert gpu_service["build"]["args"].pop("GPU") == "true"
    assert gpu_service == cpu_service | {"image": "fedmdd-node-gpu"}
