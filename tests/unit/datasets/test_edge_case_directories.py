"""`fedmdd.check` on the shared directories of valid files that are easily misread."""

import pytest

import fedmdd
from fedmdd_common.data_settings import DataSettings
from fedmdd_common.signals.eeg.readers.read import open_source
from fedmdd_common.signals.recording import Diagnostics

HC_MDD = ["HC", "MDD"]
# By directory: the labels of the usable subjects, their durations, and fragments of the problem messages.
EXPECTED_RESULTS = {
    "phq9-is-item-nine": (["HC", "HC", "MDD", "MDD"], {}, ["phq9_total"]),
    "group-is-not-diagnosis": (["HC", "HC", "MDD", "MDD"], {}, ["column dx", "group contradicts"]),
    "xlsx-second-sheet": (["MDD", "HC"] * 3, {}, ["Ward B"]),
    "id-missing-code": (HC_MDD, {}, ["row 4 has no subject", "row 5 has no subject"]),
    "two-visits-two-scores": (["MDD", "HC"], {"eeg_seconds": [12, 12]}, ["Only the first (1) is used"]),
    "daic-phq8": (HC_MDD, {}, ["PHQ8_Binary", "[sex]"]),
    "bids-bad-channel": (["HC"], {}, ["Fp1 as bad"]),
    "bids-eyes-two-tasks": (HC_MDD, {"eeg_seconds": [24, 24]}, ["eyes open"]),
    "bids-eyes-events": (HC_MDD, {"usable_eeg_seconds": [12, 12]}, ["eyes open"]),
    "bids-only-task-is-not-rest": (HC_MDD, {}, ["oddball, is not named as a resting task"]),
    "bids-phenotype": (HC_MDD, {}, []),
    "marked-bad-stretch": (["MDD", "HC", "HC"], {"usable_eeg_seconds": [12] * 3}, ["annotated as bad"]),
    "clinical-protocol": (["MDD", "HC"], {"usable_eeg_seconds": [24, 16]}, ["hyperventilation"]),
    "dead-electrodes": ([], {}, ["only mains hum at Fp1", "one and the same"]),
    "biosemi-bank-names": ([], {}, ["sockets"]),
    "brainvision-reference": (HC_MDD * 4, {}, ["EEG references differ", "Confound"]),
    "common-reference-labels": (["HC", "MDD", "HC", "HC", "MDD", "MDD"], {}, ["AVE, CPZ, CZ, G2, GND, REF"]),
    "edf-unused-header-fields": (["MDD", "HC"], {"eeg_seconds": [24, 24]}, []),
    "eeglab-epochs": ([], {}, ["is cut into epochs"]),
    "text-time-column": ([], {}, ["counts time"]),
    "vendor-formats": ([], {}, [".mff", "Nihon Kohden", "Neuroscan", "CSV", "OpenBCI", "export it as EDF"]),
    "clinician-is-louder": (["MDD"], {}, ["different voices", "patient_channel"]),
    "audio-cut-short": (["MDD", "HC", "HC"], {"audio_seconds": [12] * 3}, []),
    "phone-and-browser-audio": (["HC", "HC", "MDD", "HC", "MDD"], {"audio_seconds": [3] * 5}, []),
    "no-speech": ([], {}, ["nearly silent", "only mains hum"]),
}


@pytest.mark.parametrize("name", EXPECTED_RESULTS)
def test_check_gives_expected_result_for_edge_case_directory(real_data, name):
    directory, (expected_labels, expected_seconds, expected_fragments) = (
        real_data / "faults" / name,
        EXPECTED_RESULTS[name],
    )
    # One of that directory's files chains two speakers' recordings.
    default_study = {"speech": {"diarisation": name != "audio-cut-short"}}
    report = fedmdd.check(directory, study=next(directory.glob("study.toml"), default_study)).to_json()
    assert [subject["label"] for subject in report["subjects"]] == expected_labels
    for key, expected in expected_seconds.items():
        assert [subject[key] for subject in report["subjects"]] == pytest.approx(expected, abs=0.2)
    assert [fragment for fragment in expected_fragments if fragment not in str(report["problems"])] == []


def test_check_reports_mains_hum_confound_in_adhd_dataset(real_data):
    assert "predicted from the EEG mains hum" in str(fedmdd.check(real_data / "adhd-eeg").problems)


# By directory: the labels of the usable subjects, their usable seconds of EEG, and fragments of the messages.
DOUBTFUL_RESULTS = {
    "withdrawn-holds-date": (["MDD", "HC", "HC", "MDD"], None, ["2024-03-01"]),
    "hidden-and-struck-rows": (["MDD", "HC"] * 2, None, ["row 6 is hidden", "row 7 is struck through"]),
    "two-row-header": (["HC", "HC", "MDD", "MDD"], None, ["PHQ-9 Total"]),
    "total-of-blank-items": (HC_MDD, None, ["9 unanswered items", "6 unanswered items"]),
    "items-coded-from-one": (["HC"] * 3 + ["MDD"] * 2, None, ["run from 1 to 4"]),
    "items-without-total": (["HC", "HC", "MDD", "MDD"], None, []),
    "ids-converted-to-dates": (["MDD", "HC"], None, ["converted the id to the date"]),
    "spss-missing-age": (["MDD", "HC"] * 4, None, ["The age 99, in 3 of 8"]),
    "tuh-session-ids": (["MDD", "MDD", "HC", "HC"], None, ["sessions of one person"]),
    "bids-sessions-table": (["MDD", "HC"], [12, 12], ["Only the first"]),
    "bids-renamed-bad-channel": (["HC"], None, ["EEG Fp1-REF as bad"]),
    "mff-json-output": (["MDD"], [4], []),
    "mff-auxiliary-files": (["MDD"], [4], []),
    "cnt-sample-width": (["MDD", "HC", "MDD"], [24] * 3, []),
    "nihon-kohden-1200a": (HC_MDD, [24, 24], []),
    "numeric-eye-markers": (["MDD", "HC"], None, ["S200", "S210", "[markers]"]),
    "shift-jis-annotations": (HC_MDD, None, ["annotation_encoding"]),
    "zero-padded-records": (["HC"], None, ["constant for 74%"]),
    "eeg-wrong-header-rate": (["HC"], None, ["mains line at 25 Hz"]),
    "noise-or-ecg-as-eeg": (["MDD"], None, ["as an ECG", "as that of noise"]),
    "muse-constant-rate": (["MDD"], [12], []),
    "interview-with-transcript": (["MDD", "HC"], None, []),
    "two-voices-mono": (["HC"], None, ["holds two voices"]),
    "audio-wrong-header-rate": (["HC"], None, ["not natural speech"]),
    "bids-events-trial-type": (["MDD", "HC"], [12, 12], []),
    "bids-events-inherited-levels": (["MDD", "HC"], [12, 12], []),
    "bdi-fast-screen": (["HC", "HC", "MDD", "MDD"], None, []),
    "ipsilateral-ear-reference": (HC_MDD, None, ["different references (A1/A2)"]),
    "study-id-header": (["MDD", "HC"] * 2, [12] * 4, []),
    "label-missing-codes": (["HC", "HC", "MDD", "MDD"], None, []),
    "pause-in-edf-and-bdf": (HC_MDD, [20, 20], ["gap"]),
}


@pytest.mark.parametrize("name", DOUBTFUL_RESULTS)
def test_check_fails_closed_for_doubtful_directory(real_data, name, capsys):
    expected_labels, expected_seconds, expected_fragments = DOUBTFUL_RESULTS[name]
    report = fedmdd.check(real_data / "faults-0.4" / name).to_json()
    assert [subject["label"] for subject in report["subjects"]] == expected_labels
    assert expected_seconds in (None, [subject.get("usable_eeg_seconds") for subject in report["subjects"]])
    assert [fragment for fragment in expected_fragments if fragment not in str(report["problems"])] == []
    assert "PkgInfo" not in str(report) and not capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "channel_count", "seconds"),
    [
        ("CNT/scan41_short.cnt", 128, 7.675),
        ("CNT/test_CNT_events_mne_JWoess_clipped.cnt", 2, 90),
        ("NihonKohden/DA001002.EEG", 66, 10),
    ],
)
def test_real_vendor_file_is_read_at_the_amplitude_of_eeg(real_data, name, channel_count, seconds):
    source = open_source(real_data / "faults-0.4/real-vendor-files" / name, DataSettings(), Diagnostics())
    traces = source.read([0, 1], 100)
    assert len(source.channel_names) == channel_count and traces.duration_seconds == seconds
    assert 2 < traces.samples.std(axis=1).min() < 500
