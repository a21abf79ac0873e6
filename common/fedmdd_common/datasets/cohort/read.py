"""Detection of a DATA directory's layout, and reading of its cohort."""

import os
from pathlib import Path

from fedmdd_common.data_settings import DataSettings, read_data_settings
from fedmdd_common.datasets.cohort.bids import PARTICIPANTS_FILE, read_bids
from fedmdd_common.datasets.cohort.builder import CohortBuilder
from fedmdd_common.datasets.cohort.files import is_system_file
from fedmdd_common.datasets.cohort.modma import is_modma_directory, read_modma
from fedmdd_common.datasets.cohort.sheet import TABLE_SUFFIXES
from fedmdd_common.datasets.cohort.table import read_table
from fedmdd_common.errors import FedmddError
from fedmdd_common.subjects import Cohort

# Unpacking an archive often adds one or two levels of directories.
_MAX_SEARCH_DEPTH = 3


def read_cohort(
    directory: Path, *, settings: DataSettings | None = None, include_excluded: bool = False
) -> Cohort:
    """Return the cohort in the DATA `directory`, sorted by id and with absolute paths. Loads no samples.

    It is read from a subject table, a MODMA download or a BIDS dataset. Raises `FedmddError` if the subjects
    cannot be listed. With `include_excluded`, it keeps those marked as withdrawn or excluded.
    `settings` replace those in the directory.
    """
    if not directory.is_dir():
        cause = "is a file: give the directory that holds it" if directory.exists() else "does not exist"
        raise FedmddError(f"{directory} {cause}.")
    directory = Path(os.path.normpath(directory.absolute()))
    builder = CohortBuilder(settings or read_data_settings(directory), include_excluded=include_excluded)
    tables = find_subject_tables(directory)
    if len(tables) > 1:
        raise FedmddError(
            f"{directory} has both {tables[0].name} and {tables[1].name}. Keep only the current one."
        )
    if tables:
        read_table(tables[0], builder)
    else:
        _read_modma_or_bids(directory, builder)
    return builder.build_cohort(directory)


def find_subject_tables(directory: Path) -> list[Path]:
    """Return the sorted paths of `subjects.csv`, `.tsv` and `.xlsx` in `directory`, in any letter case."""
    names = [f"subjects{suffix}" for suffix in TABLE_SUFFIXES]
    return sorted(path for path in directory.iterdir() if path.name.lower() in names)


def has_subject_list(directory: Path) -> bool:
    """Return whether `directory` itself has a subject table, or is a BIDS set or a MODMA download."""
    return (
        bool(find_subject_tables(directory))
        or (directory / PARTICIPANTS_FILE).is_file()
        or is_modma_directory(directory)
    )


def _read_modma_or_bids(directory: Path, builder: CohortBuilder) -> None:
    """Add the MODMA download or the one BIDS dataset at or below `directory` to `builder`."""
    current_level, candidates = [directory], [directory]
    for _ in range(_MAX_SEARCH_DEPTH):
        current_level = [child for parent in current_level for child in _list_subdirectories(parent)]
        candidates += current_level
    modma_directories = [path for path in candidates if is_modma_directory(path)]
    bids_directories = [path for path in candidates if (path / PARTICIPANTS_FILE).is_file()]
    if modma_directories and directory not in bids_directories:
        read_modma(modma_directories, builder)
        for path in bids_directories:
            builder.report_problem(
                "note", "is a BIDS set whose ids cannot be matched to MODMA's, so it is not used.", path
            )
    elif directory in bids_directories or len(bids_directories) == 1:
        read_bids(bids_directories[0], builder)
    elif bids_directories:
        raise FedmddError(
            f"{directory} holds several BIDS sets. Give one of them, such as {bids_directories[0]}."
        )
    else:
        raise FedmddError(
            f"{directory} has no subjects.csv or subjects.xlsx, and is neither MODMA nor a BIDS set. "
            "Give your table that name, or draft one with `fedmdd data init`."
        )


def _list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted, accessible subdirectories of `directory`, without system directories."""
    _, names, _ = next(os.walk(directory), (directory, [], []))
    return [
        directory / name
        for name in sorted(names)
        if not is_system_file(name) and os.access(directory / name, os.X_OK)
    ]
