"""The expected outputs of each released version for its stored models and directories."""

import json

import pytest

from support.commands import REPOSITORY

RELEASED_DIRECTORY = REPOSITORY / "tests/released"
EXPECTED_BY_VERSION = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(RELEASED_DIRECTORY.glob("*/expected.json"))
}
# Certificates are reissued for each test, and a migration increments the format version.
IGNORED_KEYS = {"certificate_expires", "invitation_expires", "identity", "format"}


def assert_backward_compatible(actual, expected, key_path=""):
    """Assert recursively that the JSON value `actual` has every key and value of `expected`.

    A later version may add keys, but not remove or change any except `IGNORED_KEYS`. `key_path` locates a
    mismatch in the failure message.
    """
    if isinstance(expected, dict):
        for key in expected.keys() - IGNORED_KEYS:
            # Format 1 stores all confidence intervals under the key "ci95".
            actual_key = (
                "intervals"
                if key == "ci95" and isinstance(expected[key], dict) and "intervals" in actual
                else key
            )
            assert_backward_compatible(actual[actual_key], expected[key], f"{key_path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), key_path
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_backward_compatible(actual_item, expected_item, key_path)
    else:
        assert actual == (pytest.approx(expected, rel=1e-12) if isinstance(expected, float) else expected), (
            key_path
        )
