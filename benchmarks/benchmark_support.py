"""Paths and result types that all benchmarks share."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
BASELINES_DIRECTORY = REPOSITORY_ROOT / "benchmarks/baselines"
BASELINE_PYTHON = REPOSITORY_ROOT / ".venv-baselines/bin/python"


@dataclass(frozen=True)
class Comparison:
    """The times of fedmdd and of a baseline for the same workload."""

    fedmdd_seconds: float
    baseline_seconds: float
    note: str = ""

    @property
    def ratio(self):
        """The speedup of fedmdd over the baseline."""
        return self.baseline_seconds / self.fedmdd_seconds


def select_median_comparison(comparisons):
    """Return the comparison with the median speedup, with the range of speedups as its note.

    Each of `comparisons` times both sides back to back, since a shared machine's speed drifts within a
    minute.
    """
    comparisons = sorted(comparisons, key=lambda comparison: comparison.ratio)
    note = f"repeats from {comparisons[0].ratio:.1f}x to {comparisons[-1].ratio:.1f}x"
    return replace(comparisons[len(comparisons) // 2], note=note)


def select_worst_comparison(comparisons_by_name):
    """Return the comparison with the lowest speedup, with every name and speedup as its note."""
    note = ", ".join(f"{name} {comparison.ratio:.1f}x" for name, comparison in comparisons_by_name.items())
    return replace(min(comparisons_by_name.values(), key=lambda comparison: comparison.ratio), note=note)


def get_real_data_directory():
    """Return the directory that FEDMDD_TEST_DATA names, or exit if it is not set."""
    if "FEDMDD_TEST_DATA" not in os.environ:
        sys.exit("Set FEDMDD_TEST_DATA to the directory of real recordings: see docs/development.md.")
    return Path(os.environ["FEDMDD_TEST_DATA"]).resolve()
