"""Detection of changes to a site's data directory."""

import time
from unittest import mock

import pytest

from fedmdd_client.cohort import changes
from fedmdd_common.datasets.cohort.read import read_cohort

TABLE = "subject,label,eeg,iq\na,MDD,a,100\nb,HC,../elsewhere/b.txt,high\nc,HC,c.txt,90\n"
CHANGES = {
    "edited label": lambda directory: (directory / "subjects.csv").write_text(TABLE.replace("MDD", "HC ")),
    "new settings": lambda directory: (directory / "data-settings.toml").write_text("text_rate = 500"),
    "edited recording": lambda directory: (directory / "a/1.txt").write_text("4 5 6"),
    "new recording in a subject's directory": lambda directory: (directory / "a/2.txt").write_text("4 5 6"),
    "missing recording created": lambda directory: (directory / "c.txt").write_text("4 5 6"),
    "external recording deleted": lambda directory: (directory / "../elsewhere/b.txt").unlink(),
}


@pytest.fixture
def data_directory(tmp_path):
    for name, text in {
        "data/subjects.csv": TABLE,
        "data/a/1.txt": "1 2 3",
        "elsewhere/b.txt": "1 2 3",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path / "data"


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_settled", [False, True])
def test_cohort_watcher_detects_change_and_skips_reload_of_settled_files(
    data_directory, monkeypatch, change, is_settled
):
    monkeypatch.setattr(changes, "MIN_STABLE_AGE_SECONDS", 0.02 if is_settled else 3600)
    watcher = changes.CohortWatcher(load_cohort := mock.Mock(side_effect=lambda: read_cohort(data_directory)))
    time.sleep(0.05)
    assert not any(watcher.has_changed() for _ in range(3))
    assert load_cohort.call_count == (2 if is_settled else 4)
    CHANGES[change](data_directory)
    assert watcher.has_changed()


def test_cohort_watcher_ignores_resaved_table_and_unrelated_file(data_directory):
    watcher = changes.CohortWatcher(lambda: read_cohort(data_directory))
    (data_directory / "subjects.csv").write_text(TABLE + "\n")
    (data_directory / "notes.md").write_text("Checked.")
    assert not watcher.has_changed()
