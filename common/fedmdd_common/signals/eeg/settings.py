"""The study's `[eeg]` settings, and the standard electrode sets."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedmdd_common.settings import Section

Electrode = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9]{0,9}$")]


TEN_TWENTY_CHANNELS = (
    "Fp1", "Fp2", "F7", "F3", "Fz", "F4", "F8", "T7", "C3", "Cz",
    "C4", "T8", "P7", "P3", "Pz", "P4", "P8", "O1", "O2",
)  # fmt: skip
# The candidates for a study without `channels`. Fpz is used only when there are few others, as in MODMA.
CANDIDATE_CHANNELS = ("Fp1", "Fpz", *TEN_TWENTY_CHANNELS[1:])
# Fewer electrodes than this are neighbours that share one signal, which an average reference would remove.
MIN_AVERAGE_REFERENCE_CHANNELS = 5
# The cutoff ranges of an amplifier's low-pass filter that a recording's spectrum can distinguish.
REFERENCE_SCHEMES = ("common to all channels", "different between channels")
LOW_PASS_FILTERS = ("below 28 Hz", "from 28 to 42 Hz", "none below 42 Hz")


class EegSettings(Section):
    """The study's `[eeg]` settings: electrodes, filtering, windowing and the feature type."""

    channels: tuple[Electrode, ...] = Field(
        (), max_length=256, description="Electrodes. Empty means those that the sites have in common."
    )
    max_seconds: float = Field(
        1200, ge=10, le=7200, description="The maximum duration read from a recording."
    )
    sample_rate: int = Field(
        100, ge=32, le=1000, description="At 100 Hz, resampling also removes 50 and 60 Hz mains."
    )
    low_hz: float = Field(1.0, gt=0, description="The lower edge of the pass band.")
    high_hz: float = Field(20.0, gt=0, description="The upper edge of the pass band.")
    scale: Literal["relative", "microvolts"] = Field(
        "relative",
        description="Keep the amplitude in microvolts only where all sites share calibrated equipment.",
    )
    artefact_limit: float = Field(
        5.0,
        gt=1,
        description="Drop a window whose peak-to-peak amplitude is this many times the channel's median.",
    )
    window_seconds: float = Field(
        4.0, ge=1, le=60, description="The length of a window, which is a sequence of frames."
    )
    frame_seconds: float = Field(
        1.0, ge=0.25, le=10, description="The length of a frame. Frames overlap by half."
    )
    features: Literal["scalp", "bands", "mfcc", "biomarkers"] = Field(
        "scalp",
        description="scalp is each electrode's log power against their average, and their covariance. bands"
        " is the log power of each channel as recorded, and of each left-right difference. mfcc"
        " is the cepstrum of the channels' mean power. An analysis sets biomarkers.",
    )
    bands: int = Field(
        12, ge=2, le=64, description="The number of triangular filters, narrowest at low frequencies."
    )
    max_windows: int = Field(
        60, ge=1, le=2000, description="The maximum number of windows per subject, evenly spaced."
    )
    eyes: Literal["closed", "open", "either"] = Field(
        "closed", description="Segments annotated with the other eye state are excluded."
    )
    annotations: bool = Field(True, description="Exclude segments annotated as bad or as other than rest.")

    remove_blinks: bool = Field(
        False, description="Regress blinks out, as the prefrontal electrodes show them."
    )

    imaginary_coherency: bool = Field(
        False,
        description="For scalp: add each electrode pair's lagged coupling, which volume conduction lacks.",
    )

    @property
    def uses_average_reference(self) -> bool:
        """Whether the electrodes are re-referenced to their average."""
        return (
            self.features in ("scalp", "biomarkers") and len(self.channels) >= MIN_AVERAGE_REFERENCE_CHANNELS
        )

    @property
    def max_interpolated_count(self) -> int:
        """The maximum number of absent or bad electrodes per recording that may be interpolated."""
        return max(1, len(self.channels) // 5) if self.uses_average_reference else 0

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if not self.low_hz < self.high_hz <= 0.45 * self.sample_rate:
            raise ValueError("low_hz must be below high_hz, and high_hz at most 0.45 times sample_rate.")
        if self.frame_seconds > self.window_seconds:
            raise ValueError("frame_seconds must be at most window_seconds.")
        if self.bands > (self.high_hz - self.low_hz) * self.frame_seconds:
            raise ValueError("bands must be at most (high_hz - low_hz) times frame_seconds.")
        if self.features == "scalp" and len(self.channels) > 64:
            raise ValueError("channels may name at most 64 electrodes for the scalp features.")
        if len({channel.lower() for channel in self.channels}) < len(self.channels):
            raise ValueError("channels names an electrode twice.")
        return self


def select_common_channels(shared_candidates: Sequence[str]) -> tuple[str, ...]:
    """Return the electrodes that a study uses, from the `shared_candidates` that every site has.

    Return only those in `TEN_TWENTY_CHANNELS`, which omits Fpz, if there are enough for an average reference.
    Otherwise return all of them.
    """
    standard_channels = tuple(name for name in shared_candidates if name in TEN_TWENTY_CHANNELS)
    return (
        standard_channels
        if len(standard_channels) >= MIN_AVERAGE_REFERENCE_CHANNELS
        else tuple(shared_candidates)
    )


def describe_eeg_features(settings: EegSettings) -> str:
    """Return a phrase for the preprocessing and the features that `settings` select."""
    features = {
        "scalp": f"log power in {settings.bands} bands and the covariance between electrodes",
        "bands": f"log power in {settings.bands} bands",
        "mfcc": "cepstral coefficients",
        "biomarkers": "biomarkers",
    }[settings.features]
    reference = ", re-referenced to the average" if settings.uses_average_reference else ""
    return (
        f"{features}, from {len(settings.channels)} electrodes resampled to {settings.sample_rate} Hz, "
        f"filtered to {settings.low_hz:g} to {settings.high_hz:g} Hz{reference} and cut into windows of "
        f"{settings.window_seconds:g} s"
    )
