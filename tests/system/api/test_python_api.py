"""The Python API: the examples in docs/python.md, import side effects, error messages and type hints."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import fedmdd
from support.commands import FULL_SIZE, REPOSITORY

EXAMPLES = re.findall(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs/python.md").read_text())

EXAMPLE_ASSERTIONS = """
assert prediction.probabilities["MDD"] == pytest.approx(float(probabilities[1]), abs=1e-4)
assert summary.test.subjects == 6 and evaluation.results[0].auc > 0.7  and len(steps) >= 2
assert not {"KERAS_BACKEND", "TF_ENABLE_ONEDNN_OPTS", "OPENBLAS_NUM_THREADS"} & set(os.environ)
print("The examples passed.")
"""


@pytest.fixture
def clean_environment(monkeypatch):
    """An environment without the variables that fedmdd sets for its libraries."""
    for name in [name for name in os.environ if re.match("FLWR_|TF_|KERAS_|GRPC_|OPENBLAS_NUM", name)]:
        monkeypatch.delenv(name)


def run_python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_doc_examples_run_as_script_without_main_guard(tmp_path, clean_environment):
    (tmp_path / "script.py").write_text("\n".join(["import os, pytest", *EXAMPLES, EXAMPLE_ASSERTIONS]))
    assert run_python("script.py", cwd=tmp_path).count("The examples passed.") == 1


def test_doc_examples_run_in_notebook(tmp_path, clean_environment):
    short_assertions = "assert summary.test.subjects == 6; print('The examples passed.')"
    sources = [*EXAMPLES, EXAMPLE_ASSERTIONS] if FULL_SIZE else [*EXAMPLES[:2], short_assertions]
    cells = [nbformat.v4.new_code_cell(source) for source in ("import os, pytest", *sources)]
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=cells)).execute(cwd=tmp_path)
    assert "The examples passed." in notebook.cells[-1].outputs[-1].text


def test_import_is_lazy_and_sets_only_flower_opt_out_variables(clean_environment):
    code = """
import os, sys
before = dict(os.environ)
import fedmdd
assert "numpy" not in sys.modules
for name in ("check", "simulate", "load_model"):
    getattr(fedmdd, name)
print(*sorted(name for name in os.environ if os.environ[name] != before.get(name)))
for name in fedmdd.__all__:
    getattr(fedmdd, name)
assert "tensorflow" not in sys.modules
"""
    assert run_python("-c", code).split() == [
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION",
        "FLWR_DISABLE_UPDATE_CHECK",
        "FLWR_TELEMETRY_ENABLED",
    ]


def test_training_and_keras_export_do_not_reseed_global_generators(eeg_cohort):
    def sample_after_api_calls():
        model = fedmdd.load_model(REPOSITORY / "tests/released/0.2.0/default.fedmdd")
        model.to_keras()
        fedmdd.evaluate(
            eeg_cohort, study={"model": {"units": 2}}, rounds=1, modes=["pooled"], folds=2, workers=1
        )
        return random.random(), np.random.random()

    assert not set(sample_after_api_calls()) & set(sample_after_api_calls())


@pytest.mark.parametrize(
    ("api_call", "expected_message"),
    [
        (lambda: fedmdd.simulate("data", sites=0), "sites: .* 1"),
        (lambda: fedmdd.evaluate("data", scheme="random"), "scheme: .*'iid'"),
        (lambda: fedmdd.evaluate("data", modes="pooled"), "modes: "),
        (lambda: fedmdd.check("data", study={"modle": {}}), "Did you mean model"),
        (lambda: fedmdd.check("~/absent", progress=None), f"^{Path.home()}/absent does not exist"),
        (lambda: fedmdd.load_model("absent"), "absent: No such file"),
        (lambda: fedmdd.load_model(None), "None is not a path"),
    ],
)
def test_api_rejects_invalid_arguments(api_call, expected_message):
    with pytest.raises(fedmdd.FedmddError, match=expected_message):
        api_call()


def test_api_results_have_types_under_mypy(tmp_path):
    (tmp_path / "use.py").write_text(
        "import fedmdd\n"
        "reveal_type(fedmdd.load_model('m').predict(eeg='e').probabilities)\n"
        "reveal_type(fedmdd.simulate('d').rounds[0].seconds)\n"
    )
    stdout = run_python(
        "-m",
        "mypy",
        "--cache-dir",
        REPOSITORY / ".mypy_cache",
        "--config-file",
        REPOSITORY / "pyproject.toml",
        tmp_path / "use.py",
        cwd=REPOSITORY,
    )
    assert re.findall(r'Revealed type is "(.*)"', stdout.replace("builtins.", "")) == [
        "dict[str, float]",
        "float",
    ]


def test_server_imports_no_signal_processing_and_sql_is_only_in_store_and_ledger():
    code = """
import sys, fedmdd_server.serve, fedmdd_server.monitoring.dashboard.app
from fedmdd_common.config.load import PRESETS, load_study
for study in map(load_study, PRESETS):
    for signal in study.configured_signals:
        study.get_feature_names(signal), study.get_frame_count(signal), study.get_reference_size(signal)
print(*{"tensorflow", "keras", "librosa", "mne", "numba", "soxr", "soundfile"} & set(sys.modules))
"""
    assert not run_python("-c", code).strip()
    modules_with_sql = {
        path.parent.name if path.parent.name == "store" else path.name
        for directory in ("fedmdd", "common", "client", "server", "deploy")
        for path in (REPOSITORY / directory).rglob("*.py")
        if re.search(r"\b(SELECT|INSERT|UPDATE \w+ SET|DELETE FROM)\b", path.read_text())
    }
    assert modules_with_sql == {"store", "ledger.py", "row_checksums.py"}
