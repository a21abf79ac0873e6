"""The records of a survey, which describes a federation's data without training a model."""

from fedmdd_common import __version__
from fedmdd_common.datasets.description.records import CohortDescription
from fedmdd_common.evaluation.results import Provenance
from fedmdd_common.records import Record

FORMAT = 1


class SignalAvailability(Record):
    """The sites that have a signal or can train on it, and the inputs of it that the study would use."""

    signal: str
    used: bool
    held_by: list[str]
    trained_by: list[str]
    inputs: tuple[str, ...]  # the study's electrodes or columns
    # For each electrode that the study names or some site has: how many sites with such recordings lack it.
    lacking: dict[str, int]


class Advice(Record):
    """A problem that the survey found, and its remedy."""

    finding: str
    remedy: str


class Survey(Record):
    """The results of a survey: the cohort, the availability of each signal, and the problems found."""

    format: int = FORMAT
    release: str = __version__
    run: str
    study: str  # its name
    synthetic: bool
    subjects: int  # the usable subject count, with cross-site duplicates counted once
    classes: tuple[str, ...]
    sites: list[str]
    signals: list[SignalAvailability]
    cohort: CohortDescription
    advice: list[Advice]  # the exclusions and biases that the study would have
    notes: list[str]
    provenance: Provenance
