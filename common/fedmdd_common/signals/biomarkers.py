"""The interface of a signal's biomarkers: named measurements with a unit, as publications report them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# It rises whenever a definition changes, so that results of different versions can be told apart.
PANEL_VERSION = 1
# The frames of a window of biomarkers: from the whole recording, from its first half and from its second.
BIOMARKER_FRAME_COUNT = 3
FEATURE_TYPE = "biomarkers"  # the value of `features` in a signal's settings


@dataclass(frozen=True)
class Biomarker:
    """One measurement of a subject. docs/biomarkers.md has each definition and its source."""

    name: str
    unit: str
    # For a scalp map: its title, and the electrodes that the marker describes.
    map_title: str = ""
    electrodes: Sequence[str] = ()


@dataclass(frozen=True)
class BiomarkerPanel:
    """A signal's biomarkers, and the settings with which they are extracted as its features."""

    markers: Sequence[Biomarker]
    settings: Mapping[str, Any]
