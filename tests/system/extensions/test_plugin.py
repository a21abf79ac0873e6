"""Encoder plugins, tested with the example encoder as a wheel that is installed beside fedmdd."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

import fedmdd
from fedmdd_client.governance import policy
from fedmdd_client.governance.policy import load_policy, write_policy
from fedmdd_common.config import encoders
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.load import format_study_toml, load_study
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.errors import FedmddError
from fedmdd_common.models.ensemble import has_separately_trained_heads
from support.commands import REPOSITORY
from support.federations import FAST_STUDY, create_federation, load_run_model

EXAMPLE_DIRECTORY = REPOSITORY / "examples" / "fedmdd-gru"
UV_COMMAND = [sys.executable, "-m", "uv", "--quiet"]
STUDY = FAST_STUDY.copy_with_changes(model={"encoder": "plugin:gru", "options": {"bidirectional": True}})


def test_plugin_trains_only_when_installed_and_allowed_by_policy(tmp_path, eeg_cohort, monkeypatch):
    local_federation = create_federation(tmp_path, eeg_cohort, STUDY, site_count=3)
    assert "needs one installed package" in local_federation.run().get_status().detail

    subprocess.run([*UV_COMMAND, "build", "--wheel", "--out-dir", tmp_path, EXAMPLE_DIRECTORY], check=True)
    wheel = next(tmp_path.glob("*.whl"))
    subprocess.run(
        [
            *UV_COMMAND,
            "pip",
            "install",
            "--python",
            sys.executable,
            "--no-deps",
            "--target",
            tmp_path / "site",
            wheel,
        ],
        check=True,
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    importlib.invalidate_caches()
    policy_path = local_federation.nodes[0].policy_file
    write_policy(
        policy_path, (original_policy := load_policy(policy_path)).model_copy(update={"encoders": ()})
    )
    assert "encoders do not include gru" in local_federation.run().get_status().detail

    write_policy(policy_path, original_policy)
    model = fedmdd.Model(load_run_model(local_federation.run()), tmp_path)
    assert '"Bidirectional"' in model.to_keras().to_json()
    eeg_path = read_cohort(eeg_cohort).subjects[0].recordings["eeg"][0]
    logits = model.to_keras()(model.windows(eeg=eeg_path)).numpy().mean(axis=0)
    assert np.log(np.divide(*model.predict(eeg=eeg_path).probabilities.values())) == pytest.approx(
        logits[0] - logits[1], abs=1e-4
    )


def test_server_does_not_need_plugin_installed():
    study = FAST_STUDY.copy_with_changes(model={"encoder": "plugin:absent"})
    assert has_separately_trained_heads(FittedStudy(study=study, signals=("eeg",)).copy_with_unit_scale())


@pytest.mark.parametrize(
    ("name", "build_encoder", "expected_message"),
    [
        ("frames", lambda window, *_: window, "one vector"),
        ("broken", lambda *_: {}["key"], "raised KeyError"),
    ],
)
def test_faulty_plugin_fails_run_with_cause(
    tmp_path, eeg_cohort, monkeypatch, name, build_encoder, expected_message
):
    for module in (encoders, policy):
        monkeypatch.setattr(module, "find_installed_plugin", lambda name: build_encoder)
    status = (
        create_federation(
            tmp_path,
            eeg_cohort,
            FAST_STUDY.copy_with_changes(model={"encoder": f"plugin:{name}"}),
            site_count=3,
        )
        .run()
        .get_status()
    )
    assert status.state == "failed" and expected_message in status.detail


def test_study_accepts_only_plugin_name_and_simple_options(tmp_path):
    (tmp_path / "study.toml").write_text(format_study_toml(STUDY))
    assert load_study(tmp_path / "study.toml") == STUDY
    for model_settings in (
        {"encoder": "plugin:os:system"},
        {"options": {"file": "/etc/passwd"}},
        {"options": {"a": {"b": 1}}},
    ):
        with pytest.raises(FedmddError, match="model"):
            Study().copy_with_changes(model=model_settings)
