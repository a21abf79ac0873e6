import os
import subprocess
import sys

import pytest

from fedmdd_common.errors import FedmddError
from fedmdd_common.runtime.resources import build_core_limit_env, get_core_count
from support.commands import run_fedmdd


def test_core_limit_env_divides_tensorflow_threads_among_processes(monkeypatch):
    monkeypatch.setenv("FEDMDD_CORES", "16")
    code = (
        "from fedmdd_common.runtime.process import *; configure_process();"
        "from fedmdd_common.runtime.tensorflow_loader import load_tensorflow; load_tensorflow();"
        "import tensorflow; threads = tensorflow.config.threading;"
        "print(threads.get_inter_op_parallelism_threads(), threads.get_intra_op_parallelism_threads())"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | build_core_limit_env(4), capture_output=True, text=True
    )
    assert result.stdout == "4 4\n"
    assert "oneDNN" not in result.stderr
    assert build_core_limit_env(100) == {"FEDMDD_CORES": "1"}


@pytest.mark.parametrize("value", ["0", "-1", "all", "1.5", "99999"])
def test_get_core_count_rejects_invalid_variable(monkeypatch, value):
    monkeypatch.setenv("FEDMDD_CORES", value)
    with pytest.raises(FedmddError, match="FEDMDD_CORES"):
        get_core_count()


def test_node_start_rejects_invalid_core_count(tmp_path):
    result = run_fedmdd(
        "node", "start", "--home", tmp_path, expected_status=1, env=os.environ | {"FEDMDD_CORES": "all"}
    )
    assert "FEDMDD_CORES" in result.stderr
