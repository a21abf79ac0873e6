"""Stages of deploy/Dockerfile, run in a temporary directory without Docker."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from fedmdd_common.signals.speech.pretrained import list_pinned_weights
from fedmdd_deploy.images import write_build_context


def write_script(path, command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{command}\n")
    path.chmod(0o755)


def run_stage(stage_name, context, root, **build_arguments):
    """Execute the Dockerfile stage `stage_name` without Docker, and return its `CompletedProcess`.

    Its ARG, COPY and single RUN instructions use the build context directory `context`, and `root` as the
    image's root directory. `build_arguments` override the ARG defaults.
    """
    dockerfile = (context / "Dockerfile").read_text().replace("\\\n", "")
    stage = re.search(rf"(?ms)^FROM \w+ AS {stage_name}\n(.*?)^FROM", dockerfile)[1]
    stage = re.sub(r"(?<![\w/])/(fetch|opt|pins)\b", rf"{root}/\1", stage)
    variables = dict(re.findall(r"(?m)^ARG (\w+)=(.*)", stage)) | build_arguments
    for operands in re.findall(r"(?m)^COPY (.*)", stage):
        *patterns, destination = operands.replace("${ROLE}", variables["ROLE"]).split()
        (root / destination).mkdir(parents=True, exist_ok=True)
        sources = [source for pattern in patterns for source in context.glob(pattern)]
        assert sources, operands
        for source in sources:
            if source.is_dir():
                shutil.copytree(source, destination, dirs_exist_ok=True)
            else:
                shutil.copy(source, destination)
    environment = {"PATH": os.defpath, "HF_HUB_OFFLINE": "1", "HF_HOME": str(root / "hub")} | variables
    (command,) = re.findall(r"(?m)^RUN (.*)", stage)
    return subprocess.run(["sh", "-c", command], cwd=root, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("role", ["server", "node"])
def test_weights_stage_installs_registered_weights_for_node_only(tmp_path, role):
    context, root = tmp_path / "context", tmp_path / "root"
    write_build_context(context, role, None)
    # -S skips the editable installation, so only the modules that the stage copies can be imported.
    write_script(
        root / "opt/fedmdd/bin/python",
        f'PYTHONPATH="$PYTHONPATH:{sysconfig.get_path("purelib")}" exec "{sys.executable}" -S "$@"',
    )
    result = run_stage("weights", context, root, ROLE=role)
    assert result.returncode == 0, result.stderr
    directory = root / "opt/weights"
    installed_paths = {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}
    expected_paths = {weights.relative_path for weights in list_pinned_weights()} if role == "node" else set()
    assert installed_paths == expected_paths


@pytest.mark.parametrize(
    ("build_arguments", "expected_status", "expects_install"),
    [
        ({}, 0, False),
        ({"ROLE": "server"}, 0, False),
        ({"GPU": "true"}, 0, True),
        ({"GPU": "yes"}, 1, False),
        ({"GPU": "true", "ROLE": "server"}, 1, False),
    ],
)
def test_cuda_stage_installs_pins_only_for_gpu_node(
    tmp_path, build_arguments, expected_status, expects_install
):
    context, root = tmp_path / "context", tmp_path / "root"
    write_build_context(context, "server", None)
    write_script(root / "opt/fedmdd/bin/pip", 'cat "$3"')  # prints the file after `install --requirement`
    result = run_stage("cuda", context, root, **build_arguments)
    assert result.returncode == expected_status, result.stderr
    assert ("nvidia-cudnn" in result.stdout) == expects_install
