"""Tables that leave consent, a label or a subject's identity in doubt."""

from datetime import date

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.styles import Font

import fedmdd
from fedmdd_common.datasets.cohort.draft import draft_table
from fedmdd_common.datasets.cohort.items import check_total
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.questionnaires import QUESTIONNAIRES


def read_rows(directory, rows, format_worksheet=None):
    """Write `rows` as CSV, or as a workbook that `format_worksheet` edits. Return subjects and messages."""
    if format_worksheet:
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        format_worksheet(workbook.active)
        workbook.save(directory / "subjects.xlsx")
    else:
        (directory / "subjects.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    cohort = read_cohort(directory)
    return {subject.id: subject for subject in cohort.subjects}, " | ".join(map(str, cohort.problems))


def test_hidden_and_struck_rows_are_left_out_and_a_merged_label_fills_its_rows(tmp_path):
    def format_worksheet(worksheet):
        worksheet.merge_cells("B2:B3")
        worksheet.row_dimensions[4].hidden = True
        worksheet["B5"].font = worksheet["C6"].font = Font(strike=True)

    rows = [
        ["subject", "label", "comment"],
        ["a", "MDD"],
        ["b"],
        ["c", "HC"],
        ["d", "HC"],
        ["e", "HC", "old"],
    ]
    subjects, messages = read_rows(tmp_path, rows, format_worksheet)
    assert {name: subject.label for name, subject in subjects.items()} == {"a": "MDD", "b": "MDD", "e": "HC"}
    assert "row 4 is hidden" in messages and "row 5 is struck through" in messages


@pytest.mark.parametrize("id_row_index", [0, 1])
def test_a_header_of_two_rows_gives_the_total_and_not_the_first_item(tmp_path, id_row_index):
    header = [["", "MADRS", *[""] * 10], ["", *range(1, 11), "Total"]]
    header[id_row_index][0] = "subject"
    subjects, _ = read_rows(tmp_path, [*header, ["a", 0, *[4] * 9, 36]])
    assert subjects["a"].scores == {"madrs": 36}


@pytest.mark.parametrize(
    ("item_header", "total_header", "name"),
    [
        ("phq{}", "", "phq9"),
        ("PHQ8_Q{}", "", "phq8"),
        ("bdi_{:02}", "BDI-II", "bdi2"),
        ("hamd_item{}", "hamd_total", "hamd"),
    ],
)
def test_items_are_summed_and_checked_against_the_total(tmp_path, item_header, total_header, name):
    count = QUESTIONNAIRES[name].item_count
    rows = [
        ["subject", *map(item_header.format, range(1, count + 1)), total_header or "comment"],
        ["complete", 0, *[1] * (count - 1), ""],
        ["incomplete", "", *[1] * (count - 1), count - 1],
        ["coded", 9, *[1] * (count - 1), ""],
        ["contradicted", *[0] * count, 12],
    ]
    subjects, messages = read_rows(tmp_path, rows)
    assert {subject_id: dict(subject.scores) for subject_id, subject in subjects.items()} == {
        "complete": {name: count - 1},
        "incomplete": {},
        "coded": {},
        "contradicted": {} if total_header else {name: 0},
    }
    assert "1 unanswered items" in messages and ("add up to 0" in messages) == bool(total_header)


@given(st.lists(st.integers(0, 3), min_size=9, max_size=9), st.integers(0, 1), st.integers(0, 40))
def test_a_score_is_the_sum_of_the_answers_or_is_missing(answers, offset, total):
    score, doubt = check_total(
        str(total), [str(answer + offset) for answer in answers], offset, QUESTIONNAIRES["phq9"]
    )
    is_consistent = total in (sum(answers), sum(answers) + 9 * offset)
    assert (score, bool(doubt)) == ((str(sum(answers)), False) if is_consistent else ("", True))


def test_missing_codes_are_no_class_and_icd_codes_of_remission_are_not_mdd(tmp_path):
    labels = {
        "F33.2": "MDD",
        "f321": "MDD",
        "Healthy volunteer": "HC",
        "F33.4": "F33.4",
        "MDD (remitted)": "MDD (remitted)",
    }
    labels |= dict.fromkeys(("ASKU", "NI", "Not asked", "refused"))
    subjects, _ = read_rows(tmp_path, [["subject", "label"], *enumerate(labels)])
    assert [subject.label for subject in subjects.values()] == list(labels.values())


@pytest.mark.parametrize(("other_age", "expected"), [(40, None), (93, 99)])
def test_an_age_of_99_is_missing_unless_others_are_as_old(tmp_path, other_age, expected):
    assert read_rows(tmp_path, [["subject", "age"], ["a", 99], ["b", other_age]])[0]["a"].age == expected


def test_ids_that_became_dates_are_left_out(tmp_path):
    rows = [["subject", "label"], [date(2024, 3, 1), "HC"], ["01-Mar", "HC"], ["MAR-01", "HC"]]
    subjects, messages = read_rows(tmp_path, rows, lambda worksheet: None)
    assert list(subjects) == ["MAR-01"] and messages.count("converted the id") == 2


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ("p01_pre p01_post", True),
        ("abcdefgh_s001_t000 abcdefgh_s002_t000", True),
        ("7_EC 7_EO", True),
        ("MDD_S1 MDD_S2", False),
        ("site2_s1 site2_s2", False),
    ],
)
def test_session_suffixes_are_noticed(tmp_path, ids, expected):
    _, messages = read_rows(tmp_path, [["subject", "label"], *([name, "HC"] for name in ids.split())])
    assert ("sessions of one person" in messages) == expected


def test_a_file_belongs_to_the_longest_id_that_starts_its_name(tmp_path):
    names = ["P-1_rest_2026-03-01.edf", "P-1-2 EC.edf", "P-10_20260302.edf", "P-100.edf", "P-1/7.wav"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert sorted(row[0] for row in draft_table(tmp_path)[1:]) == ["P-1", "P-1", "P-1-2", "P-10", "P-100"]
    subjects, messages = read_rows(
        tmp_path, [["Study ID", "dx"], *([name, "HC"] for name in ("P-1", "P-1-2", "P-10", "7"))]
    )
    assert {
        name: [path.name for paths in subject.recordings.values() for path in paths]
        for name, subject in subjects.items()
    } == {
        "7": [],
        "P-1": [names[0], "7.wav"],
        "P-1-2": [names[1]],
        "P-10": [names[2]],
    }
    assert "P-100.edf: is not listed" in messages


def test_a_table_without_recordings_gets_one_error(tmp_path):
    read_rows(tmp_path, [["subject", "label", "crp"], *([number, "HC", 1] for number in range(30))])
    (problem,) = fedmdd.check(tmp_path).problems
    assert "30 subjects have no recording" in problem.message and "[table]" in problem.message


def test_grouped_columns_are_read_and_scores_by_visit_are_named(tmp_path):
    header = [
        ["ID", "Dx", "Demographics", "", "HAM-D", "", "BDI-II"],
        ["", "", "Age", "Sex", "Baseline", "Week 8", "Total"],
    ]
    subjects, messages = read_rows(
        tmp_path, [*header, ["a", "HC", 30, "M", 2, 2, 3], ["Mean", "", 30, "", 2, 2, 3]]
    )
    assert [(subject.age, subject.sex, subject.scores) for subject in subjects.values()] == [
        (30, "M", {"bdi2": 3})
    ]
    assert "HAM-D Baseline, HAM-D Week 8 is not read as a score" in messages


def test_a_spreadsheets_day_number_is_a_date(tmp_path):
    subjects, _ = read_rows(tmp_path, [["subject", "recording_date"], ["a", 45365]])
    assert subjects["a"].recording_date == date(2024, 3, 14)
