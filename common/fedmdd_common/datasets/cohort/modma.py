"""Reading of the MODMA dataset, in the directory layout of its download."""

import re
from contextlib import suppress
from pathlib import Path

from fedmdd_common.datasets.cohort.builder import CohortBuilder
from fedmdd_common.datasets.cohort.cells import strip_zero_decimals
from fedmdd_common.datasets.cohort.files import detect_signal, find_recordings
from fedmdd_common.datasets.cohort.sheet import TABLE_SUFFIXES, read_sheet
from fedmdd_common.errors import FedmddError

_DIRECTORY_NAME = re.compile(r"(eeg_\d+channels_\w+|audio)_lanzhou_2015", re.IGNORECASE)


def find_modma_tables(directory: Path) -> list[Path]:
    """Return the sorted paths of the `subjects_information_*` tables in `directory`."""
    return sorted(
        path for path in directory.glob("subjects_information_*") if path.suffix.lower() in TABLE_SUFFIXES
    )


def is_modma_directory(directory: Path) -> bool:
    """Return whether `directory` has the name, or holds a subject table, of a MODMA download."""
    return bool(_DIRECTORY_NAME.fullmatch(directory.name) or find_modma_tables(directory))


def read_modma(directories: list[Path], builder: CohortBuilder) -> None:
    """Add the table rows and recordings of the MODMA `directories` to `builder`.

    Of a directory of task (ERP) recordings, only the exclusions are used.
    """
    for directory in directories:
        if any("_erp_" in path.name.lower() for path in (directory, *find_modma_tables(directory))):
            builder.report_problem("note", "holds a task, not resting EEG, so it is not used.", directory)
            for table in find_modma_tables(directory):  # a withdrawal applies to the other directories too
                with suppress(FedmddError):
                    builder.add_exclusions(read_sheet(table, builder.settings).exclusion_cells)
            continue
        for table in find_modma_tables(directory):
            sheet = builder.load_table(table)
            builder.add_exclusions(sheet.exclusion_cells)
            for row in sheet.rows:
                subject_id = strip_zero_decimals(row.cells.get("subject", ""))
                builder.add_row(row, subject_id.zfill(8) if subject_id.isdigit() else None)
        for path in find_recordings(directory):
            if any(
                other_directory in path.parents and directory in other_directory.parents
                for other_directory in directories
            ):
                continue
            signal = detect_signal(path)
            id_match = re.match(r"\d{7,8}(?!\d)", path.parent.name if signal == "speech" else path.name)
            if signal and id_match:
                builder.add_recordings(id_match[0].zfill(8), signal, [path])
            else:
                builder.report_problem(
                    "warning", "is not named after a subject's 8-digit id, so it is not used.", path
                )
