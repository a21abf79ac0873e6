"""The parameters of a synthetic cohort, independent of its file formats."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SynthesisConfig:
    """The size, class effect, seed and recording lengths of a synthetic cohort."""

    subject_count: int
    effect: float  # scales the difference between the classes; 0 for none
    seed: int
    eeg_seconds: float  # 0 for no EEG
    audio_file_count: int  # per subject; 0 for no speech
    audio_seconds: float
    # With a treatment: how far responders differ at baseline and at follow-up, like `effect`.
    response_effects: tuple[float, float] | None = None
