"""Visits, outcomes and questionnaire versions, from tables as clinics keep them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmdd_common.config.load import load_study
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.cohort.write import write_cohort
from fedmdd_common.datasets.table_values import find_unreadable_covariates
from fedmdd_common.datasets.visits import select_visits
from fedmdd_common.errors import FedmddError
from fedmdd_common.tasks.labels import assign_classes, get_diagnosis
from fedmdd_common.visit_names import get_visit_rank, normalise_visit

LONG = """subject,label,visit,hamd,crp,eeg
a,MDD,baseline,24,1,a1.edf
a,HC,week8,7,5,a2.edf
b,MDD,week8,11,6,b2.edf
b,MDD,baseline,20,2,b1.edf
c,MDD,baseline,22,3,c1.edf
d,HC,baseline,2,4,d1.edf
d,HC,week8,1,4,d2.edf"""
WIDE = """subject,label,hamd_baseline,HAM-D week 8,crp,crp_week8,responder,eeg
a,MDD,24,7,1,5,1,a1.edf
b,MDD,20,11,2,6,0,b1.edf
c,MDD,22,,3,,,c1.edf
d,HC,2,1,4,4,1,d1.edf"""


def read_table(directory, text, settings="# defaults"):
    (directory / "subjects.csv").write_text(text)
    (directory / "data-settings.toml").write_text(settings)
    return read_cohort(directory)


def create_outcome_study(kind="response", **changes):
    study = Study().copy_with_changes(
        outcome={"scale": "hamd", "follow_up_visit": "Week 8", "kind": kind}, **changes
    )
    return study.copy_with_changes(classes=study.get_default_classes())


def list_file_names(cohort):
    return [path.name for subject in cohort.subjects for path in subject.recordings["eeg"]]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        (LONG, "# defaults"),
        (LONG.replace("baseline", "baseline_arm_1").replace("week8", "week_08_arm_1"), "# defaults"),
        (LONG.replace("baseline", "T0").replace("week8", "T1"), '[visits]\nt0 = "baseline"\nt1 = "week8"'),
        (WIDE, "# defaults"),
        (WIDE.replace("hamd_baseline", "hamd"), "# defaults"),
    ],
)
@pytest.mark.parametrize(
    ("kind", "expected"), [("response", [1, 0]), ("remission", [1, 0]), ("change", [-17, -9])]
)
def test_outcome_comes_from_the_follow_up_and_everything_else_from_baseline(
    tmp_path, text, settings, kind, expected
):
    study = create_outcome_study(kind)
    cohort = select_visits(read_table(tmp_path, text, settings), study)
    assert [subject.get_target(study.target) for subject in cohort.subjects] == [*expected, None, None]
    assert list_file_names(cohort) == ["a1.edf", "b1.edf", "c1.edf", "d1.edf"]
    assert set(cohort.subjects[0].get_numeric_values().values()) == {24, 1}
    assert select_visits(cohort, study) == cohort
    problems = []
    assert list(assign_classes(cohort.subjects, study, problems)) == ["a", "b"]
    assert (
        "no hamd score at both baseline and Week 8" in problems[0].message
        and "control" in problems[1].message
    )


def test_follow_up_files_in_a_subjects_directory_are_not_used(tmp_path):
    for name in ("a/baseline/x.edf", "a/week8/x.edf", "b/x_pre.edf", "b/x_wk8.edf", "c/week8.edf"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    cohort = read_table(tmp_path, "subject,hamd,hamd_week8,eeg\na,20,3,a\nb,20,3,b\nc,20,3,c")
    selected = select_visits(cohort, create_outcome_study())
    assert [subject.recordings.get("eeg") for subject in selected.subjects] == [
        (tmp_path / "a/baseline/x.edf",),
        (tmp_path / "b/x_pre.edf",),
        None,
    ]


def test_without_an_outcome_only_the_first_visit_is_used_unless_the_study_pools_them(tmp_path):
    cohort = read_table(tmp_path, LONG)
    first = select_visits(cohort, Study(target="hamd"))
    assert list_file_names(first) == ["a1.edf", "b1.edf", "c1.edf", "d1.edf"]
    assert [(subject.label, subject.scores["hamd"]) for subject in first.subjects[:2]] == [
        ("MDD", 24),
        ("MDD", 20),
    ]
    assert "3 subjects were recorded at several visits. Only the first (baseline)" in str(first.problems)
    pooled = select_visits(cohort, Study(visits="all"))
    assert list_file_names(pooled) == ["b1.edf", "b2.edf", "c1.edf", "d1.edf", "d2.edf"]
    assert "different diagnoses" in str(pooled.problems) and "pools them" in str(pooled.problems)


def test_written_cohort_keeps_visits_and_selected_outcomes(tmp_path):
    (source := tmp_path / "source").mkdir()
    cohort, study = read_table(source, LONG), create_outcome_study()
    expected = select_visits(cohort, study).subjects
    for name, subjects in (("listed", cohort.subjects), ("selected", expected)):
        write_cohort(subjects, tmp_path / name, source=cohort, copy=False)
        assert select_visits(read_cohort(tmp_path / name), study).subjects == expected


def test_unknown_visit_names_the_visits_that_there_are(tmp_path):
    cohort = select_visits(read_table(tmp_path, LONG.replace("week8", "end")), create_outcome_study())
    assert "The visits are baseline" in str(cohort.problems) and "[visits]" in str(cohort.problems)


def test_a_covariate_can_be_the_target_and_is_then_no_input(tmp_path):
    study = Study(target="crp", task="score", covariates={"crp": (0, 8)})
    subject = select_visits(read_table(tmp_path, WIDE), study).subjects[1]
    assert subject.get_target("crp") == 2 and "crp" not in subject.get_numeric_values()
    with pytest.raises(FedmddError, match="target is 'phq', which is none of phq9"):
        Study(target="phq").get_default_classes()


@pytest.mark.parametrize(
    ("header", "name", "highest_control"),
    [
        ("PHQ-9", "phq9", 9),
        ("PHQ8_Score", "phq8", 9),
        ("BDI", "bdi", 16),
        ("BDI-II", "bdi2", 19),
        ("BDI (FastScreen)", "bdifs", 8),
    ],
)
def test_each_questionnaire_version_has_its_own_cutoff(tmp_path, header, name, highest_control):
    subjects = read_table(
        tmp_path, f"subject,{header}\na,{highest_control}\nb,{highest_control + 1}"
    ).subjects
    assert [(get_diagnosis(subject), *subject.scores) for subject in subjects] == [
        ("hc", name),
        ("mdd", name),
    ]


def test_each_questionnaire_version_has_its_own_range(tmp_path):
    cohort = read_table(tmp_path, "subject,HAMD-17,HAMD (24 items),MADRS,QIDS-SR16,BDI-FS\na,60,60,60,27,22")
    assert cohort.subjects[0].scores == {"hamd24": 60, "madrs": 60, "qids": 27}


def test_preset_and_stored_studies_keep_the_papers_bdi_bands():
    assert Study(target="bdi").get_default_classes() == ("minimal", "mild", "moderate", "severe")
    assert "borderline" in load_study("kwho-cnn").copy_with_changes(target="bdi").get_default_classes()
    assert "borderline" in Study.from_stored({"target": "bdi"}).get_default_classes()


def test_unreadable_covariates_are_named(tmp_path):
    cohort = read_table(
        tmp_path, "subject,label,drug,years,notes\na,1,ja,12,x\nb,0,nein,14 years,y z\nc,0,no,99,z"
    )
    study = Study(covariates={"drug": (0, 1), "years": (0, 30), "notes": (0, 1), "other": (0, 1)})
    messages = {name: problem.message for name, problem in find_unreadable_covariates(cohort, study)}
    assert set(messages) == {"years", "notes", "other"} and "for 2 subjects (b" in messages["years"]


def test_visits_sort_chronologically():
    names = ["Screening", "pre", "Week 2", "month 1", "12 weeks", "post"]
    assert sorted(set(names), key=lambda name: get_visit_rank(normalise_visit(name))) == names


@given(st.text(max_size=30))
def test_any_visit_name_has_a_rank(name):
    assert get_visit_rank(normalise_visit(name))[0] in range(4)
