"""Treatment response and biomarker effects on synthetic hospitals, where the truth is planted."""

import pytest

import fedmdd

STUDY = {"outcome": {"scale": "hamd", "follow_up_visit": "week8"}, "model": {"encoder": "linear"}}


@pytest.mark.parametrize("baseline_effect", [2, 0])
def test_a_response_signal_is_found_only_if_it_is_there_at_baseline(tmp_path, baseline_effect):
    """Responders differ strongly at follow-up in both cases. An AUC of 60 patients has an error of 0.08."""
    fedmdd.synthesize(
        tmp_path,
        subjects=120,
        hospitals=3,
        audio_files=0,
        eeg_seconds=24,
        response_effect=baseline_effect,
        follow_up_effect=3,
    )
    evaluation = fedmdd.evaluate(tmp_path, study=STUDY, modes=["federated"], repeats=1, workers=1)
    own, *_, baseline = evaluation.results
    findings = fedmdd.analyze(tmp_path, study=STUDY).list_findings()
    print(evaluation.subjects, own.auc, baseline.auc, len(findings))
    assert baseline.model == "severity, age and sex" and 40 < evaluation.subjects < 80
    assert (own.auc > 0.75, len(findings) > 1) == (baseline_effect > 0,) * 2


def test_a_change_is_estimated_in_points_and_predicted_without_a_follow_up(tmp_path):
    fedmdd.synthesize(
        data := tmp_path / "data", subjects=120, hospitals=3, audio_files=0, eeg_seconds=24, response_effect=3
    )
    study = STUDY | {"outcome": STUDY["outcome"] | {"kind": "change"}}
    fedmdd.simulate(data, study=study, sites=1, out=tmp_path / "run")
    lines = (data / "subjects.csv").read_text().splitlines()
    (data / "subjects.csv").write_text("\n".join(line for line in lines if "week8" not in line))
    predictions = fedmdd.load_model(tmp_path / "run").predict_folder(data)
    estimates = [predictions[line[:4].strip("'")[:4]].estimate for line in lines if "week8" in line]
    assert len(predictions) == 120 and -14 < sum(estimates) / len(estimates) < -5


def test_hospitals_that_differ_only_in_equipment_and_prevalence_yield_no_finding(tmp_path):
    """Each seed may have a false finding with a probability of 0.05, so one of three is allowed."""
    for seed in range(3):
        fedmdd.synthesize(
            tmp_path / str(seed), subjects=64, hospitals=4, effect=0, seed=seed, eeg_seconds=24, audio_files=1
        )
    analyses = [fedmdd.analyze(tmp_path / str(seed)) for seed in range(3)]
    print([(len(analysis.effects), len(analysis.list_findings())) for analysis in analyses])
    assert all(len(analysis.effects) > 15 for analysis in analyses)
    assert sum(bool(analysis.list_findings()) for analysis in analyses) <= 1
