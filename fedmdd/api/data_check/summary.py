"""Formatting a data check as text."""

from collections import Counter
from pathlib import Path

import numpy as np

from fedmdd.api.data_check.result import DataCheck
from fedmdd_client.governance.register import ListedSubject, Register
from fedmdd_client.governance.split_assignment import assign_splits
from fedmdd_common.config.fitted import SPLITS
from fedmdd_common.formatting import align_columns, format_name_list
from fedmdd_common.reports.cohort_tables import build_table_one_rows
from fedmdd_common.signals import SIGNALS
from fedmdd_common.subjects import Problem, merge_similar_problems


def format_check_overview(check: DataCheck) -> list[str]:
    """Return lines with the class counts, the columns, each signal's usable data and the split sizes."""
    noun = "synthetic subjects" if check.cohort.synthetic else "subjects"
    class_counts = Counter(subject.label for subject in check.people)
    class_counts_text = ", ".join(
        f"{class_counts[index]} {name}" for index, name in enumerate(check.study.classes)
    )
    lines = [f"{len(check.people)} usable {noun}: {class_counts_text}."]
    columns_read = (
        key if key == header else f"{key} from {header}" for key, header in check.cohort.columns.items()
    )
    lines.append(f"Columns: {', '.join(columns_read)}.")
    for signal, title in ((signal.name, signal.title) for signal in SIGNALS.values()):
        subjects = [subject for subject in check.people if signal in subject.windows]
        if subjects and SIGNALS[signal].extract_from_table:
            columns = check.study.get_inventory_items(signal)
            missing_fraction = np.mean([np.isnan(subject.windows[signal]).mean() for subject in subjects])
            lines.append(
                f"{len(subjects)} with {title}: {len(columns)} columns ({format_name_list(columns)}), "
                f"{missing_fraction:.1%} missing."
            )
        elif subjects:
            recorded_minutes = sum(subject.recorded_seconds[signal] for subject in subjects) / 60
            usable_minutes = sum(subject.usable_seconds[signal] for subject in subjects) / 60
            setups = [subject.setup[signal] for subject in subjects]
            lines.append(
                f"{len(subjects)} with {title}: "
                f"{usable_minutes:,.1f} of {recorded_minutes:,.1f} minutes usable."
            )
            lines += [
                f"  {key.capitalize()}: {_format_value_counts([setup[key] for setup in setups])}"
                for key in setups[0]
                if key != "reference scheme"  # "reference" shows it, and a mixed one has a warning
            ]
            if used_names := check.study.get_inventory_items(signal):
                lines.append(f"  Used: {' '.join(used_names)}")
    return [*lines, _format_split_sizes(check)] if check.people else lines


def _format_split_sizes(check: DataCheck) -> str:
    """Return the sizes of the splits that the usable subjects would have as one new site."""
    positions = Register(secret="").enrol_subjects(
        [ListedSubject(prepared.subject, set(), True) for prepared in check.people]
    )
    participants = assign_splits(check.people, positions, check.study)
    split_counts = Counter(participant.split for participant in participants)
    return f"As one new site: {', '.join(f'{split_counts[split]} {split}' for split in SPLITS)}."


def _format_value_counts(values: list[str]) -> str:
    """Return the four most common `values` with their subject counts, or just the value if all are equal."""
    counts = Counter(values)
    if len(counts) == 1:
        return values[0]
    remainder_text = f"; and {len(counts) - 4} more" if len(counts) > 4 else ""
    return "; ".join(f"{value} ({count} subjects)" for value, count in counts.most_common(4)) + remainder_text


def format_data_check(check: DataCheck) -> str:
    """Return the text report of `check`. Problems come first, so that the totals stay on the screen."""
    lines = [
        f"{problem.severity}: {make_problem_path_relative(problem, check.cohort.directory)}"
        for problem in merge_similar_problems(check.problems)
    ]
    severity_counts = Counter(problem.severity for problem in check.problems)
    totals_line = f"{severity_counts['error']} error(s), {severity_counts['warning']} warning(s)."
    table_lines = align_columns(build_table_one_rows(check.description))
    printable_lines = (
        "".join(character if character.isprintable() else "?" for character in line)
        for line in [*lines, "", *table_lines, "", *format_check_overview(check), totals_line]
    )
    return "\n".join(printable_lines).lstrip()


def make_problem_path_relative(problem: Problem, directory: Path) -> Problem:
    """Return `problem` with its path relative to `directory`, or unchanged if the path is not inside it."""
    if problem.path and directory in Path(problem.path).parents:
        return Problem(
            str(Path(problem.path).relative_to(directory)), problem.subject, problem.severity, problem.message
        )
    return problem
