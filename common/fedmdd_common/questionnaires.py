"""The depression questionnaires, each version with its own range, severity bands and cut-offs."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    """The range of a numeric target, and the classes that stratify it."""

    title: str
    bands: Mapping[str, float]  # each class's minimum, in ascending order
    high: float
    low: float = 0
    resolution: float = 1  # the step between two values, or 0 if the scale is continuous

    @property
    def span(self) -> float:
        """The width of the range. For a change, it is that of the scale that changes."""
        return self.high if self.low == -self.high else self.high - self.low


@dataclass(frozen=True, kw_only=True)
class Questionnaire(Scale):
    """One version of a questionnaire."""

    aliases: tuple[str, ...]  # normalised headers
    max_remission_score: int
    gives_label: bool = False  # whether its score stands in for a missing diagnosis
    item_count: int = 0  # or 0 if the total is not the sum of the items
    max_item_score: int = 3

    @property
    def depression_cutoff(self) -> float:
        """The minimum score of the class "moderate", from which a score counts as depression."""
        return self.bands["moderate"]


def _name_bands(*minimums: int, first: str = "minimal") -> dict[str, float]:
    return dict(zip((first, "mild", "moderate", "severe", "very severe"), (0, *minimums), strict=False))


_PHQ_BANDS = {"minimal": 0, "mild": 5, "moderate": 10, "moderately severe": 15, "severe": 20}
# docs/data.md gives the sources. A label is derived from the first questionnaire that can give one.
QUESTIONNAIRES = {
    "phq9": Questionnaire(
        "PHQ-9", _PHQ_BANDS, 27, aliases=("phq9",), item_count=9, max_remission_score=4, gives_label=True
    ),
    "bdi": Questionnaire(
        "BDI",
        _name_bands(10, 17, 30),
        63,
        aliases=("bdi", "bdiia"),
        item_count=21,
        max_remission_score=9,
        gives_label=True,
    ),
    "hamd": Questionnaire(
        "HAM-D",
        _name_bands(8, 17, 24, first="normal"),
        52,
        aliases=("hamd", "hamd17", "hdrs", "hdrs17", "hrsd", "hrsd17"),
        item_count=17,
        max_item_score=4,
        max_remission_score=7,
    ),
    "phq8": Questionnaire(
        "PHQ-8", _PHQ_BANDS, 24, aliases=("phq8",), item_count=8, max_remission_score=4, gives_label=True
    ),
    "bdi2": Questionnaire(
        "BDI-II",
        _name_bands(14, 20, 29),
        63,
        aliases=("bdiii", "bdi2"),
        item_count=21,
        max_remission_score=12,
        gives_label=True,
    ),
    "bdifs": Questionnaire(
        "BDI-FastScreen",
        _name_bands(4, 9, 13),
        21,
        aliases=("bdifs", "bdifastscreen", "bdipc"),
        item_count=7,
        max_remission_score=3,
        gives_label=True,
    ),
    "hamd24": Questionnaire(
        "HAM-D-24",
        _name_bands(8, 20, 35, first="normal"),
        76,
        aliases=("hamd24", "hdrs24", "hrsd24"),
        item_count=24,
        max_item_score=4,
        max_remission_score=10,
    ),
    "madrs": Questionnaire(
        "MADRS",
        _name_bands(7, 20, 35, first="normal"),
        60,
        aliases=("madrs",),
        item_count=10,
        max_item_score=6,
        max_remission_score=10,
    ),
    "qids": Questionnaire(
        "QIDS",
        _name_bands(6, 11, 16, 21, first="normal"),
        27,
        aliases=("qids", "qids16", "qidssr", "qidssr16", "qidsc", "qidsc16"),
        max_remission_score=5,
    ),
}
# The BDI's classes in the paper of the preset kwho-cnn.
KWHO_BDI_SCALE = Scale("BDI", {"normal": 0, "mild": 11, "borderline": 17, "moderate": 21, "severe": 31}, 63)
