import re

import pytest

from fedmdd_common.config.load import PRESETS, format_study_toml, load_study
from fedmdd_common.config.study import Study
from fedmdd_common.errors import FedmddError
from fedmdd_common.models.file import read_model
from fedmdd_common.settings import format_documented_toml
from support.commands import REPOSITORY

CUSTOM_STUDY = Study().copy_with_changes(
    name="unusual",
    model={"encoder": "plugin:gru", "options": {"bidirectional": True}, "dense": [8, 4]},
    table={"columns": ["lab.*"]},
    privacy={"epsilon": 2},
)


@pytest.mark.parametrize(
    ("text", "expected_fragments"),
    [
        ('[model]\nencoder = "gru"', ["model.encoder", "'bilstm'", "'cnn'", "'gru'"]),
        ("[federation]\nround = 3", ["federation.round", "Did you mean rounds?", "quorum"]),
        ("[federation]\nrounds = 0", ["federation.rounds", "greater than or equal to 1"]),
        ("[training]\nlearning_rate = nan", ["training.learning_rate", "finite"]),
        ("[eeg]\nhigh_hz = 60", ["eeg", "sample_rate"]),
        ('[eeg]\nchannels = ["../../etc"]', ["eeg.channels"]),
        ('classes = ["MDD"]', ["classes", "two or more"]),
        ('preset = "kwho"', ["preset", "kwho-cnn"]),
        ('preset = "kwho-cnn"\n[privacy]\nepsilon = 3', ["selection.method", "privacy.epsilon"]),
        ("rounds = ", ["not valid TOML"]),
        ("x = " + "[" * 5000, ["not valid TOML"]),
        ("#" * 200_000, ["limit"]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_load_study_error_names_file_key_and_allowed_values(tmp_path, text, expected_fragments):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(FedmddError) as raised:
        load_study(tmp_path / "mine.toml")
    for fragment in ["mine.toml", *expected_fragments]:
        assert fragment in str(raised.value)


@pytest.mark.parametrize("format_toml", [format_study_toml, format_documented_toml])
@pytest.mark.parametrize("study", [*map(load_study, PRESETS), CUSTOM_STUDY], ids=lambda study: study.name)
def test_study_round_trips_through_toml(tmp_path, study, format_toml):
    (tmp_path / "copy.toml").write_text(format_toml(study))
    assert load_study(tmp_path / "copy.toml").compute_digest() == study.compute_digest()


def test_documented_toml_has_description_above_every_setting():
    entries = [
        entry for entry in format_documented_toml(CUSTOM_STUDY).strip().split("\n\n") if " = " in entry
    ]
    entries = [entry.removeprefix(f"{entry.split()[0]}\n") for entry in entries]  # strip a table header
    assert len(entries) > 70 and all(re.match(r"# [^=\n]+\n", entry) for entry in entries)
    assert "# epsilon = 3.0\n" in format_documented_toml(Study())


def test_load_study_overrides_only_listed_preset_settings(tmp_path):
    (tmp_path / "mine.toml").write_text('preset = "gupta-2024"\n[model]\nunits = 5')
    assert load_study(tmp_path / "mine.toml") == load_study("gupta-2024").copy_with_changes(
        name="mine", model={"units": 5}
    )


@pytest.mark.parametrize("signal", ["eeg", "speech"])
def test_gupta_preset_has_161_values_per_window(signal):
    study = load_study("gupta-2024")
    assert study.get_frame_count(signal) * len(study.get_feature_names(signal)) == 161


def test_study_digest_changes_with_a_setting():
    assert Study().compute_digest() != Study().copy_with_changes(training={"noise": 0.123}).compute_digest()


@pytest.mark.parametrize("preset", ["default", "gupta-2024", "kwho-cnn"])
def test_presets_match_studies_stored_by_version_0_2(preset):
    stored = read_model(REPOSITORY / "tests/released" / "0.2.0" / f"{preset}.fedmdd").fitted.study
    current = load_study("frontal" if preset == "default" else preset)
    current = current.copy_with_changes(eeg={"eyes": "either", "annotations": False})
    for table in ("eeg", "speech", "selection", "model", "training", "split"):
        assert current.model_dump()[table] == stored.model_dump()[table]
