"""Detection of changes to a site's subject table, settings or recordings, without reading the recordings."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from fedmdd_common.datasets.cohort.files import walk_files
from fedmdd_common.datasets.digests import MIN_STABLE_AGE_SECONDS
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals import SIGNALS
from fedmdd_common.subjects import Cohort

_FileStat = tuple[int, int, int]  # ctime in ns, size in bytes, mtime in ns


class CohortWatcher:
    """A cohort as `load_cohort` first returned it, and a check of whether its files have changed since."""

    def __init__(self, load_cohort: Callable[[], Cohort]) -> None:
        self._load_cohort, self.cohort = load_cohort, load_cohort()
        self._initial_stats = _stat_files(_list_recording_files(self.cohort))
        # Of all the cohort's files and directories, at the last reload that found no change.
        self._verified_stats: dict[str, _FileStat] = {}

    def has_changed(self) -> bool:
        """Return whether the subjects, settings or recording files differ from those of `cohort`.

        Reloading the cohort is slow, so it is skipped while no file's metadata has changed.
        """
        if self._verified_stats and _stat_files(self._verified_stats) == self._verified_stats:
            return False
        files = {*walk_files(self.cohort.directory), *map(Path, self._initial_stats)}
        now, stats = (
            time.time(),
            _stat_files(map(str, {self.cohort.directory, *files, *(file.parent for file in files)})),
        )
        reloaded = self._load_cohort()
        # Compare by repr, because a NaN cell is not equal to itself.
        if repr((reloaded.subjects, reloaded.settings)) != repr((self.cohort.subjects, self.cohort.settings)):
            return True
        if _stat_files(_list_recording_files(reloaded)) != self._initial_stats:
            return True
        is_settled = all(now - stat[0] / 1e9 > MIN_STABLE_AGE_SECONDS for stat in stats.values())
        self._verified_stats = stats if is_settled else {}
        return False


def _list_recording_files(cohort: Cohort) -> list[str]:
    """Return the paths of all recordings in `cohort` and of their sidecar files."""
    files = []
    for subject in cohort.subjects:
        for signal, paths in subject.recordings.items():
            for path in paths:
                files.append(str(path))
                with suppress(FedmddError, OSError):
                    files += map(str, SIGNALS[signal].find_sidecar_files(path))
    return files


def _stat_files(files: Iterable[str]) -> dict[str, _FileStat]:
    """Return the ctime, size and mtime of each of `files`, or zeros for one that cannot be accessed."""
    stats = {}
    for file in files:
        stats[file] = 0, 0, 0
        with suppress(OSError):
            stat = os.stat(file)  # noqa: PTH116
            stats[file] = stat.st_ctime_ns, stat.st_size, stat.st_mtime_ns
    return stats
