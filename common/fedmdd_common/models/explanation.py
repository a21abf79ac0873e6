"""The stored and displayed records of feature attribution."""

from fedmdd_common.records import Record

NO_FINDINGS_MESSAGE = (
    "No feature that it uses differs between the classes by more than chance, so nothing is claimed."
)


class FeatureAttribution(Record):
    """The attribution of one feature family, such as a frequency band, optionally at one EEG electrode."""

    signal: str
    family: str
    place: str | None  # the electrode
    # For a cohort, its fraction of the output's class difference. For a subject, its contribution to `score`.
    value: float
    evidence: str | None = None  # for a cohort: how its most significant feature differs, if any does

    @property
    def name(self) -> str:
        """The display name: the family, with the electrode if there is one."""
        return f"{self.family} at {self.place}" if self.place else self.family


class Explanation(Record):
    """The feature attributions of a cohort or of one subject.

    For a cohort in which no feature differs significantly between the classes, every field is empty.
    """

    findings: list[FeatureAttribution]  # the largest first
    signals: dict[str, float]  # summed by signal
    families: list[FeatureAttribution]  # summed over electrodes
    maps: dict[str, dict[str, float]]  # by frequency band, then electrode
    # For a subject: the meaning and unit of the values, the output, and its unattributed remainder.
    towards: str | None = None
    score: float | None = None
    rest: float | None = None

    def format_top_findings(self) -> str:
        """Return the five largest findings with their percentages as one line, or `NO_FINDINGS_MESSAGE`."""
        return (
            ", ".join(f"{finding.name} ({finding.value:.0%})" for finding in self.findings[:5])
            or NO_FINDINGS_MESSAGE
        )
