"""Groups of EEG features for attribution, by frequency band and electrode, and 2-D electrode positions."""

import math
import re

_BAND_LOWER_EDGES_HZ = {"delta": 0, "theta": 4, "alpha": 8, "beta": 13, "gamma": 30}
# The row of each electrode prefix in the 10-10 system, from anterior to posterior.
_ROW_INDICES = {
    "fp": 0,
    "af": 1,
    "f": 2,
    "fc": 3,
    "ft": 3,
    "c": 4,
    "t": 4,
    "cp": 5,
    "tp": 5,
    "p": 6,
    "po": 7,
    "o": 8,
}
_LEGACY_NAMES = {"t3": "t7", "t4": "t8", "t5": "p7", "t6": "p8"}


def get_feature_groups(feature_name: str) -> list[tuple[str, str | None]]:
    """Return a (frequency band, electrode) pair for each electrode that `feature_name` involves.

    A feature that is neither a power nor a covariance gives [(family, None)].
    """
    if power_match := re.fullmatch(r"(\S+) power: ([\d.]+) Hz", feature_name):
        frequency_hz, electrodes = float(power_match[2]), power_match[1].split("-")
    elif covariance_match := re.fullmatch(
        r"([\d.]+)-([\d.]+) Hz (?:covariance|imaginary coherency): (.*)", feature_name
    ):
        frequency_hz = (float(covariance_match[1]) + float(covariance_match[2])) / 2
        electrodes = covariance_match[3].split()
    else:
        return [(feature_name.partition(":")[0], None)]
    band = [name for name, low_hz in _BAND_LOWER_EDGES_HZ.items() if frequency_hz >= low_hz][-1]
    return [(band, electrode) for electrode in electrodes]


def get_electrode_position(electrode: str) -> tuple[float, float] | None:
    """Return the (rightward, forward) position of `electrode` on a head of radius 1, or None if unknown."""
    match = re.fullmatch(r"([a-z]+?)(z|[1-8])", _LEGACY_NAMES.get(electrode.lower(), electrode.lower()))
    if not match or match[1] not in _ROW_INDICES:
        return None
    row, number = _ROW_INDICES[match[1]], 0 if match[2] == "z" else int(match[2])
    angle, midline_y = math.radians(18 * (row + 1)), 0.8 - 0.2 * row
    lateral_fraction = min(number, 1) if row in (0, 8) else math.ceil(number / 2) / 4
    x = lateral_fraction * 0.8 * math.sin(angle) * (-1) ** number
    return round(x, 3), round(midline_y + lateral_fraction * (0.8 * math.cos(angle) - midline_y), 3)
