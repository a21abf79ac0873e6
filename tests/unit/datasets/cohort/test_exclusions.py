"""Withdrawal and exclusion columns fail closed, in every table format."""

import datetime
import json
import zipfile

import openpyxl
import pytest

from fedmdd.api.data_check.result import check_data
from fedmdd.api.data_check.summary import format_data_check
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.errors import FedmddError

HEADER = ["subject", "label", "withdrawn"]
TABLE_NAMES = ["subjects.csv", "subjects.xlsx", "participants.tsv", "subjects_information_audio.xlsx"]
YES_VALUES = ["yes", " YES ", "Y", "x", "1", "1.0", "1,0", "TRUE", "Checked", "\uff59\uff45\uff53", True, 1]
NO_VALUES = ["no", " No\xa0", "N", "0", "0.0", "FALSE", "Unchecked", "not  withdrawn", "nein", False, 0]
BLANK_VALUES = ["", " ", "n/a", "NA", "NaN", "NULL", "-"]
AMBIGUOUS_VALUES = ["ja", "consent withdrawn", "no longer consents", "2024-03-01", datetime.date(2024, 3, 1)]
AMBIGUOUS_VALUES += ["?", "unknown", "pending", "missing", "#N/A", "#REF!", "=D2>0", 2, -1, 999, -99]


def write_workbook(path, worksheets, merged_range=None):
    """Write `worksheets`, a dict of rows by title, and merge `merged_range` in the first."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in worksheets.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    if merged_range:
        workbook.worksheets[0].merge_cells(merged_range)
    path.parent.mkdir(exist_ok=True)
    workbook.save(path)


def write_table(path, rows):
    """Write `rows` as xlsx, TSV or semicolon-separated CSV, by the suffix of `path`."""
    if path.suffix == ".xlsx":
        write_workbook(path, {"Subjects": rows})
    else:
        delimiter = "\t" if path.suffix == ".tsv" else ";"
        path.write_text("\n".join(delimiter.join(map(str, row)) for row in rows), encoding="utf-8")


def read_csv_cohort(directory, text, settings="#"):
    """Write `text` as subjects.csv and `settings` as data-settings.toml, and return the cohort."""
    (directory / "subjects.csv").write_text(text)
    (directory / "data-settings.toml").write_text(settings)
    return read_cohort(directory)


def get_ids(cohort):
    return [subject.id for subject in cohort.subjects]


@pytest.mark.parametrize("table_name", TABLE_NAMES)
@pytest.mark.parametrize(
    ("values", "severity"), [(YES_VALUES, "note"), (AMBIGUOUS_VALUES, "error")], ids=["yes", "ambiguous"]
)
def test_read_cohort_excludes_and_reports_every_value_but_blank_or_no(tmp_path, table_name, values, severity):
    rows = [[f"s{index:02}", "MDD", value] for index, value in enumerate(values)]
    write_table(tmp_path / table_name, [HEADER, ["control", "HC", "no"], *rows])
    cohort = read_cohort(tmp_path)
    assert get_ids(cohort) == ["control"]
    assert [(problem.subject, problem.severity) for problem in cohort.problems] == [
        (row[0], severity) for row in rows
    ]


@pytest.mark.parametrize("table_name", TABLE_NAMES)
def test_read_cohort_keeps_subjects_with_blank_or_no(tmp_path, table_name):
    rows = [[f"s{index:02}", "MDD", value] for index, value in enumerate(NO_VALUES + BLANK_VALUES)]
    write_table(tmp_path / table_name, [HEADER, *rows])
    cohort = read_cohort(tmp_path)
    assert get_ids(cohort) == [row[0] for row in rows] and not cohort.problems


def test_data_check_names_the_ambiguous_value_and_the_remedy(tmp_path):
    write_table(tmp_path / "subjects.csv", [HEADER, ["a", "HC", ""], ["b", "MDD", "ja"]])
    assert (
        "error: subjects.csv (b): may be marked in the column withdrawn, and is left out: it holds 'ja', "
        "which is neither yes nor no. To keep the subject, write no or clear the cell."
    ) in format_data_check(check_data(tmp_path, Study()))


@pytest.mark.parametrize(
    "header",
    [
        "EXCLUDE",
        "Exclusion reason",
        "Consent withdrawn?",
        "Withdrawn (date)",
        "Withdrawn Y/N",
        "withdrawal_date",
        "Date of withdrawal",
        "withdrew consent",
        "is_withdrawn",
        "withdrawn___1",
        "withdrawn",
    ],
)
def test_read_cohort_reads_every_exclusion_column(tmp_path, header):
    text = f"id,label,excluded,withdrawn,{header}\na,HC,0,0,0\nb,HC,1,0,0\nc,HC,0,1,0\nd,HC,0,0,2024-03-01"
    cohort = read_csv_cohort(tmp_path, text)
    assert get_ids(cohort) == ["a"] and not cohort.subjects[0].values
    assert header in cohort.problems[-1].message


def test_read_cohort_reports_a_note_when_yes_accompanies_a_date(tmp_path):
    cohort = read_csv_cohort(tmp_path, "id,label,withdrawal_date,withdrawn\na,HC,2024-03-01,yes")
    assert [problem.severity for problem in cohort.problems] == ["note"]


def test_read_cohort_warns_about_a_similar_header_until_it_is_configured(tmp_path):
    text = "id,label,Widerruf,withdrawn\na,HC,,\nb,HC,yes,\nc,HC,,yes"
    cohort = read_csv_cohort(tmp_path, text)
    assert get_ids(cohort) == ["a", "b"]
    assert cohort.problems[0].severity == "warning" and "Widerruf leaves nobody" in cohort.problems[0].message
    assert get_ids(read_csv_cohort(tmp_path, text, '[columns]\nexcluded = "Widerruf"')) == ["a"]
    with pytest.raises(FedmddError, match="no table has the column 'Wideruf'"):
        read_csv_cohort(tmp_path, text, '[columns]\nexcluded = "Wideruf"')


def test_read_cohort_treats_a_withdrawal_symptom_as_a_measurement(tmp_path):
    (subject,) = read_csv_cohort(tmp_path, "id,label,alcohol_withdrawal\na,HC,3").subjects
    assert subject.values == {"alcohol_withdrawal": 3}


def test_read_cohort_notes_an_exclusion_column_that_the_settings_disable(tmp_path):
    cohort = read_csv_cohort(tmp_path, "id,label,withdrawn\na,HC,7", '[columns]\nexcluded = ""')
    assert get_ids(cohort) == ["a"]
    assert [problem.severity for problem in cohort.problems] == ["note"]


@pytest.mark.parametrize(
    ("rows", "expected_text"),
    [
        ("07,HC,no\n07,HC,ja\n07,HC,no", "holds 'ja'"),
        ("07,HC,no\n7.0,HC,yes", "is marked"),
        ("07,HC,no\n07,HC,,yes", "row 4 has more cells than the header. To keep"),
        ("07,HC,no\n,,yes", "row 4, below theirs, holds 'yes' and no id"),
    ],
)
def test_read_cohort_excludes_a_subject_when_any_row_is_marked(tmp_path, rows, expected_text):
    cohort = read_csv_cohort(tmp_path, f"id,label,withdrawn\na,HC,no\n{rows}")
    assert get_ids(cohort) == ["a"] and expected_text in cohort.problems[-1].message


def test_read_cohort_excludes_no_subject_for_a_legend_below_an_empty_row(tmp_path):
    assert get_ids(read_csv_cohort(tmp_path, "id,label,withdrawn\na,HC,0\n,,\n,,1 = withdrawn")) == ["a"]


@pytest.mark.parametrize(
    ("attributes", "value_xml", "recalculate_on_load", "expected_text"),
    [
        ("", "<v/>", False, "formula without a cached value"),
        (' t="str"', "", False, "formula without a cached value"),
        ("", "<v>0</v>", True, "formula without a cached value"),  # as XlsxWriter saves it
        (' t="e"', "<v>#N/A</v>", False, "holds '#N/A'"),
        (' t="b"', "<v>1</v>", False, "is marked"),
        (' t="b"', "<v>0</v>", False, None),
        (' t="str"', "<v></v>", False, None),  # as Excel saves the result ""
    ],
)
def test_read_cohort_uses_only_the_cached_value_of_a_formula(
    tmp_path, attributes, value_xml, recalculate_on_load, expected_text
):
    path = tmp_path / "subjects.xlsx"
    write_table(path, [["Title"], [], HEADER, ["a", "HC"], ["b", "MDD", 12345]])
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, xml in members.items():
            xml = xml.replace(' t="n"><v>12345</v>', f"{attributes}><f>D5</f>{value_xml}")
            archive.writestr(name, xml if recalculate_on_load else xml.replace('fullCalcOnLoad="1"', ""))
    cohort = read_cohort(tmp_path)
    if expected_text:
        assert get_ids(cohort) == ["a"] and expected_text in cohort.problems[0].message
    else:
        assert get_ids(cohort) == ["a", "b"] and not cohort.problems


def test_read_cohort_applies_a_merged_cell_to_all_its_rows(tmp_path):
    rows = [HEADER, ["a", "HC", "yes"], ["b", "HC"], ["c", "HC"]]
    write_workbook(tmp_path / "subjects.xlsx", {"Subjects": rows}, merged_range="C2:C3")
    assert get_ids(read_cohort(tmp_path)) == ["c"]


@pytest.mark.parametrize("settings", ["#", 'sheets = ["Baseline"]'])
def test_read_cohort_applies_exclusions_from_unused_worksheets(tmp_path, settings):
    worksheets = {
        "Baseline": [["subject", "label"], ["a", "HC"], ["b", "MDD"]],
        "Consent": [["subject", "withdrawn"], ["b", "yes"], ["c", "no"]],
    }
    write_workbook(tmp_path / "subjects.xlsx", worksheets)
    (tmp_path / "data-settings.toml").write_text(settings)
    cohort = read_cohort(tmp_path)
    assert get_ids(cohort) == ["a"] and "worksheet 'Consent'" in cohort.problems[-1].message


def test_read_bids_applies_phenotype_exclusions_with_their_levels(tmp_path):
    for name in ("sub-01", "sub-02", "sub-03", "phenotype"):
        (tmp_path / name).mkdir()
    (tmp_path / "participants.tsv").write_text("participant_id\tgroup\nsub-01\tHC\nsub-02\tHC\nsub-03\tHC")
    (tmp_path / "phenotype/consent.tsv").write_text("participant_id\twithdrawn\n1\t2\n2\t1\n3\t3")
    levels = {"1": "Yes", "2": "No", "3": "Asked for time to decide"}
    (tmp_path / "phenotype/consent.json").write_text(json.dumps({"withdrawn": {"Levels": levels}}))
    assert get_ids(read_cohort(tmp_path)) == ["sub-01"]


@pytest.mark.parametrize("name", ["EEG_3channels_resting", "EEG_128channels_ERP"])
def test_read_modma_applies_an_exclusion_to_all_directories(tmp_path, name):
    audio_rows = [["subject id", "type"], ["02010001", "MDD"], ["02010002", "MDD"]]
    write_table(tmp_path / "audio_lanzhou_2015/subjects_information_audio.xlsx", audio_rows)
    write_table(
        tmp_path / f"{name}_lanzhou_2015/subjects_information_eeg.xlsx", [HEADER, [2010002, "MDD", "ja"]]
    )
    assert get_ids(read_cohort(tmp_path)) == ["02010001"]
