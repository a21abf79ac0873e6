"""Helpers that run the `fedmdd` command and poll for a condition, shared by tests and benchmarks."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
FULL_SIZE = bool(os.environ.get("FEDMDD_FULL_SIZE"))
FEDMDD_COMMAND = [sys.executable, "-m", "fedmdd"]


def skip_or_fail_in_ci(reason):
    """Skip the current test with the message `reason`, or fail it if the variable CI is set.

    It is for a missing prerequisite, such as Docker, a browser or real data.
    """
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def run_fedmdd(*arguments, expected_status=0, command=FEDMDD_COMMAND, **options):
    """Run `command` with `arguments` in a subprocess, and return its `CompletedProcess` with text output.

    Assert that it exits with `expected_status` and prints no traceback. `options` go to `subprocess.run`.
    """
    result = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == expected_status, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def wait_until(condition, timeout_seconds=120, poll_interval=0.05):
    """Call `condition` every `poll_interval` seconds until it returns a truthy value, and return that value.

    Raise `AssertionError` after `timeout_seconds`.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"condition is still false after the timeout of {timeout_seconds} s"
        )
        time.sleep(poll_interval)
    return value
