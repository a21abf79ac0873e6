"""Tests of the distributed package: built, installed in a new environment, and run outside the checkout."""

import json
import subprocess
import sys
import zipfile

import pytest

from support.commands import FULL_SIZE, REPOSITORY

UV_COMMAND = [sys.executable, "-m", "uv", "--quiet"]


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run([*UV_COMMAND, "build", "--out-dir", directory, REPOSITORY], check=True)
    return next(directory.glob("*.whl"))


def test_wheel_contains_only_fedmdd_packages_with_type_markers(wheel_path):
    names = zipfile.ZipFile(wheel_path).namelist()
    assert all(name.startswith("fedmdd") for name in names)
    assert {"fedmdd/py.typed", "fedmdd_common/py.typed", "fedmdd_server/py.typed"} <= set(names)


@pytest.mark.parametrize("source", ["wheel", "git"] if FULL_SIZE else ["wheel"])
def test_demo_runs_from_installed_package(tmp_path, wheel_path, source):
    subprocess.run([*UV_COMMAND, "venv", "--python", sys.executable, tmp_path / "env"], check=True)
    package = wheel_path if source == "wheel" else f"git+{REPOSITORY.as_uri()}"
    constraint_options = ["--constraint", REPOSITORY / "requirements/dev.txt"]
    subprocess.run(
        [*UV_COMMAND, "pip", "install", "--python", tmp_path / "env", *constraint_options, package],
        check=True,
    )
    result = subprocess.run(
        [tmp_path / "env/bin/fedmdd", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "synthetic" in result.stdout
    summary = json.loads((tmp_path / "fedmdd-demo/summary.json").read_text())
    assert summary["signals"] == ["eeg", "speech"]
    assert summary["test"]["intervals"]["auc"][0] > 0.5
