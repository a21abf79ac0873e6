"""The study's `[speech]` table."""

from collections import ChainMap
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedmdd_common.settings import Section, create_choice_validator
from fedmdd_common.signals.speech.pretrained import PRETRAINED_ENCODERS
from fedmdd_common.signals.speech.pretrained.encoder import PretrainedEncoder

HOP_SECONDS = 0.02
# VTLN fits its warp to the mean and the mean square of each of 12 cepstral coefficients.
VOICE_MOMENT_COUNT = 24
# A live view, so it includes encoders that are registered after this module is imported.
_EMBEDDING_CHOICES = ChainMap[str, Any]({"none": None}, PRETRAINED_ENCODERS)


class SpeechSettings(Section):
    """The settings for cleaning speech and extracting its windows and summary."""

    sample_rate: int = Field(16_000, ge=8000, le=48_000, description="Every recording is resampled to this.")
    max_seconds: float = Field(1200, ge=1, le=7200, description="How much of each recording is used.")
    utterances: bool = Field(
        True,
        description="Join the patient's utterances from all of a subject's recordings, each at one level. "
        "If false, each file is analysed alone and whole, whoever speaks.",
    )
    diarisation: bool = Field(
        True, description="With utterances: tell voices apart by a pretrained speaker encoder."
    )
    ica: bool = Field(False, description="Separate two voices, where there are two microphones.")
    patient: Literal["loudest", "first-microphone", "second-microphone"] = Field(
        "loudest", description="Which voice is the patient's."
    )
    nlms: bool = Field(False, description="Reduce noise with an adaptive filter.")
    nlms_taps: int = Field(64, ge=4, le=1024, description="The NLMS filter's number of taps.")
    nlms_step: float = Field(0.1, gt=0, le=1, description="The NLMS filter's step size.")
    noise_channel: int | None = Field(
        None, ge=1, le=64, examples=[2], description="For nlms: the channel, from 1, that records only noise."
    )
    remove_silence: bool = Field(True, description="Drop silent frames.")
    silence_db: float = Field(
        35, ge=15, le=80, description="Anything this far below the loud frames is silent."
    )
    vtln: bool = Field(False, description="Normalise vocal tract length.")
    features: Literal["voice", "mfcc", "all", "biomarkers"] = Field(
        "voice",
        description="To mfcc, voice adds pitch, its change, periodicity, relative energy, spectral change "
        "and pauses. all is the list of the preset kwho-cnn. An analysis sets biomarkers.",
    )
    mfccs: int = Field(20, ge=8, le=40, description="Cepstral coefficients, from 0.")
    window_seconds: float = Field(1.6, ge=0.2, le=30, description="The length of a window.")
    layout: Literal["sequence", "flat", "quantiles"] = Field(
        "sequence",
        description="A window is a sequence of means over time, those in one flat row, or one row of each "
        "feature's quantiles.",
    )
    frames: int = Field(20, ge=1, le=350, description="The number of means or quantiles per window.")
    augmented_copies: int = Field(
        0, ge=0, le=8, description="Augmented copies of each training subject's speech."
    )
    max_windows: int = Field(
        150, ge=1, le=2000, description="Windows per subject, evenly spaced, before augmentation."
    )
    embedding: Annotated[str, create_choice_validator(_EMBEDDING_CHOICES)] = Field(
        "whisper-tiny",
        description=f"The pretrained encoder of a subject's summary. One of {', '.join(_EMBEDDING_CHOICES)}.",
    )

    linear_head: bool = Field(
        False,
        description="With an embedding: also give the windows a linear head, which can learn the microphone.",
    )

    @property
    def uses_speaker_encoder(self) -> bool:
        """Whether extraction needs the pretrained speaker encoder."""
        return self.utterances and self.diarisation

    @property
    def pretrained_encoder(self) -> PretrainedEncoder | None:
        """The encoder that `embedding` names, or None for "none"."""
        return None if self.embedding == "none" else PRETRAINED_ENCODERS[self.embedding]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.frames > round(self.window_seconds / HOP_SECONDS):
            raise ValueError(
                f"frames must be at most {1 / HOP_SECONDS:g} times window_seconds, but "
                f"frames = {self.frames} and window_seconds = {self.window_seconds:g}."
            )
        if self.features == "biomarkers" and not self.utterances:
            raise ValueError("biomarkers need utterances = true.")
        if self.noise_channel and not self.nlms:
            raise ValueError("noise_channel is the reference of NLMS, so it needs nlms = true.")
        return self


def describe_speech_features(settings: SpeechSettings) -> str:
    """Return a phrase for the preprocessing and the features that `settings` select."""
    features = {"voice": " and prosody", "all": " and further acoustic descriptors"}.get(
        settings.features, ""
    )
    embedding = (
        ""
        if settings.embedding == "none"
        else f", and the activations of the pretrained {settings.embedding}"
    )
    return (
        f"{settings.mfccs} MFCCs{features} in windows of {settings.window_seconds:g} s at "
        f"{settings.sample_rate} Hz{embedding}"
        + (", from the patient's utterances" if settings.utterances else "")
    )
