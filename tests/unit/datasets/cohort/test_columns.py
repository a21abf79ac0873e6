"""Interpretation of a subject table's headers, codes and worksheets."""

import openpyxl
import pytest

from fedmdd.api.data_check.result import check_data
from fedmdd.api.data_check.summary import format_data_check
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.errors import FedmddError
from fedmdd_common.tasks.labels import get_diagnosis


def read_csv_cohort(directory, text, settings=""):
    """Write `text` as subjects.csv and `settings` as data-settings.toml, and return the cohort."""
    (directory / "subjects.csv").write_text(text)
    (directory / "data-settings.toml").write_text(settings or "#")
    return read_cohort(directory)


def get_diagnoses(cohort):
    return {subject.id: get_diagnosis(subject).upper() for subject in cohort.subjects}


def get_warnings(cohort):
    """Return the messages of the cohort's warnings and errors."""
    return [problem.message for problem in cohort.problems if problem.severity != "note"]


@pytest.mark.parametrize(
    "text",
    [
        "id,phq1,phq2,phq9,phq9_total\na,0,0,0,1\nb,3,3,2,26",
        "id,PHQ-9 (item 9),PHQ-9\na,0,1\nb,2,26",
        "record_id,phq_1,phq_2,phq_9,phq_total,phq9_complete\na,0,0,0,1,2\nb,3,3,2,26,2",
        "Participant_ID,PHQ8_Binary,PHQ8_Score\na,0,3\nb,1,16",
        "id,label,group\na,HC,1\nb,MDD,0",
        "id,label,consent_withdrawn\na,HC,no\nb,MDD,\nc,MDD,yes",
        "id,redcap_event_name,phq9,eeg\na,base,1,1.edf\nb,base,,2.edf\nb,base,18,\nb,week8,3,",
        "id,visit,phq9\na,1,1\na,2,3\nb,1,20\nb,2,18",
        "record_id,redcap_event_name,phq9,eeg\na,base,1,1.edf\na,week8,14,\nb,base,20,2.edf\nb,week8,3,",
    ],
)
def test_read_cohort_reads_unambiguous_tables_without_warnings(tmp_path, text):
    cohort = read_csv_cohort(tmp_path, text)
    assert get_diagnoses(cohort) == {"a": "HC", "b": "MDD"} and not get_warnings(cohort)


@pytest.mark.parametrize(
    ("text", "expected_text", "settings"),
    [
        (
            "id,site,hamd_15,hamd_16,hamd_17\na,x,0,1,2",
            "hamd_17 is a single question",
            '[columns]\nhamd = ""',
        ),
        ("id,group,dx\na,1,HC\nb,0,MDD", "column group contradicts it for 2 of 2", '[columns]\nlabel = "DX"'),
        ("id,group,phq9\na,1,1\nb,0,22", "contradicts phq9 for 2 of 2", '[columns]\nlabel = ""'),
        ("id,label,sex\na,HC,1\nb,MDD,2\nc,HC,1", "under [sex]", '[sex]\n1 = "M"\n2 = "F"'),
        ("id,label,iq\na,HC,999\nb,MDD,-99.0", "2 cells of iq hold a code", "missing = [-99]"),
        (
            "id,scid_diagnosis,phq9\na,MDD,7",
            "scid_diagnosis is not read",
            '[columns]\nlabel = "scid_diagnosis"',
        ),
        ("ID,MRN,label\n1,77,HC\n2,77,HC", "share their MRN", '[columns]\nsubject = "MRN"'),
        ("id,who,label\nP1_V1,P1,HC\nP1_V2,P1,HC", "sessions of one person", '[columns]\nsubject = "who"'),
        ("id,label\na,none\nb,MDD", "1 cells of label", '[labels]\nNone = "HC"'),
    ],
)
def test_read_cohort_warns_once_about_an_ambiguity_until_it_is_configured(
    tmp_path, text, expected_text, settings
):
    (warning,) = get_warnings(read_csv_cohort(tmp_path, text))
    assert expected_text in warning
    assert not get_warnings(read_csv_cohort(tmp_path, text, settings))


@pytest.mark.parametrize("empty_content", ["\n", "\ufeff"])
def test_read_cohort_rejects_an_empty_settings_file(tmp_path, empty_content):
    text = "subject,label\na,0\nb,1"
    assert get_diagnoses(read_csv_cohort(tmp_path, text, '[labels]\n0 = "MDD"\n1 = "HC"')) == {
        "a": "MDD",
        "b": "HC",
    }
    with pytest.raises(FedmddError, match=r"data-settings\.toml is empty"):
        read_csv_cohort(tmp_path, text, empty_content)


def test_read_cohort_applies_configured_columns_and_codes(tmp_path):
    text = 'Proband;"PHQ-9 (Woche 8)";"PHQ-9 (Beginn)";Geschlecht;IQ\na;2;20;2;-8'
    settings = 'missing = [-8]\n[sex]\n2 = "F"\n[columns]\nsubject = "Proband"\nsex = "geschlecht"\n'
    with pytest.raises(FedmddError, match=r"two columns named phq9.*\[columns\]"):
        read_csv_cohort(tmp_path, text, settings)
    (subject,) = read_csv_cohort(tmp_path, text, settings + 'phq9 = "PHQ-9 (Beginn)"').subjects
    assert (subject.id, subject.scores["phq9"], subject.sex, subject.values) == ("a", 20, "F", {})
    assert "phq9 from PHQ-9 (Beginn)" in str(check_data(tmp_path, Study()).problems)
    with pytest.raises(FedmddError, match="no table has the column 'Befund'"):
        read_csv_cohort(tmp_path, text, settings + 'phq9 = ""\nlabel = "Befund"')


@pytest.mark.parametrize("code", ["n/a", "NA", "missing", "-99", "#REF!", "None"])
def test_read_cohort_never_reads_a_missing_value_as_a_label_or_id(tmp_path, code):
    cohort = read_csv_cohort(tmp_path, f"id,label\n{code},HC\n{code},HC\n999,{code}\nb,99\nc,1\nd,0")
    assert get_diagnoses(cohort) == {"999": "", "b": "", "c": "MDD", "d": "HC"}


def test_read_cohort_gives_no_label_for_scores_on_both_sides_of_the_cutoff(tmp_path):
    cohort = read_csv_cohort(tmp_path, "id,phq9\na,4\na,14")
    assert get_diagnoses(cohort) == {"a": ""} and "conflicting values of phq9" in get_warnings(cohort)[0]


def test_check_data_reports_a_missing_label_column_once_with_the_headers(tmp_path):
    read_csv_cohort(tmp_path, "id,eeg,dx___1\n" + "".join(f"{index},{index}.edf,1\n" for index in range(30)))
    (error,) = check_data(tmp_path, Study()).problems
    assert "dx___1" in error.message and "[columns]" in error.message


def test_data_check_summary_merges_problems_with_the_same_message(tmp_path):
    read_csv_cohort(tmp_path, "id,label,eeg\n" + "".join(f"{index},HC,{index}.edf\n" for index in range(30)))
    assert format_data_check(check_data(tmp_path, Study())).count("does not exist") == 1


@pytest.mark.parametrize(
    ("title", "subject_id", "settings", "expected_ids", "expects_warning"),
    [
        ("Ward B", "b", "", ["a", "b"], True),
        ("Excluded", "b", "", ["a"], True),
        ("Follow-up", "a", "", ["a"], True),
        ("Excluded", "b", 'sheets = ["excluded"]', ["b"], False),
    ],
)
def test_read_cohort_selects_worksheets_by_title_ids_and_settings(
    tmp_path, title, subject_id, settings, expected_ids, expects_warning
):
    workbook = openpyxl.Workbook()
    for worksheet, row_id in ((workbook.active, "a"), (workbook.create_sheet(title), subject_id)):
        worksheet.append(["subject", "label"])
        worksheet.append([row_id, "HC"])
    workbook.save(tmp_path / "subjects.xlsx")
    (tmp_path / "data-settings.toml").write_text(settings or "#")
    cohort = read_cohort(tmp_path)
    assert (
        list(get_diagnoses(cohort)) == expected_ids
        and (title in str(get_warnings(cohort))) == expects_warning
    )


def test_read_cohort_takes_labels_from_worksheet_titles(tmp_path):
    workbook = openpyxl.Workbook()
    for title, subject_id in (("Controls", "a"), ("MDD patients", "b")):
        for row in (["subject", "phq9"], [subject_id, 7]):
            (workbook[title] if title in workbook else workbook.create_sheet(title)).append(row)
    workbook.save(tmp_path / "subjects.xlsx")
    assert get_diagnoses(read_cohort(tmp_path)) == {"a": "HC", "b": "MDD"}
