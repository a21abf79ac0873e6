"""The speech signal: its audio formats, and its entry for the `SIGNALS` registry."""

import numpy as np

from fedmdd_common.errors import FedmddError
from fedmdd_common.runtime.lazy import Lazy
from fedmdd_common.signals.signal import Adaptation, Combination, Signal
from fedmdd_common.signals.speech import names
from fedmdd_common.signals.speech.coarse import build_coarse_input
from fedmdd_common.signals.speech.pretrained import SPEAKER_WEIGHTS
from fedmdd_common.signals.speech.settings import VOICE_MOMENT_COUNT, SpeechSettings, describe_speech_features
from fedmdd_common.signals.speech.speakers.transcripts import find_transcripts

_COMMON_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a")
_SUFFIXES = (
    *_COMMON_SUFFIXES,
    ".aac",
    ".aif",
    ".aiff",
    ".amr",
    ".3gp",
    ".caf",
    ".wma",
    ".webm",
    ".mp4",
    ".mov",
    ".mkv",
)


def _require_pretrained_encoder(settings: SpeechSettings, download: bool) -> None:
    """Raise FedmddError if the study has a pretrained encoder that cannot run on this machine."""
    if settings.uses_speaker_encoder:
        try:
            Lazy("fedmdd_common.storage.weight_files:locate_weights")(SPEAKER_WEIGHTS, download=download)
        except FedmddError as error:
            raise FedmddError(
                f"{error} A study with diarisation = false under [speech] needs no speaker encoder."
            ) from error
    if (encoder := settings.pretrained_encoder) is None:
        return
    try:
        Lazy("fedmdd_common.signals.speech.pretrained.inference:require_encoder")(encoder, download=download)
    except FedmddError as error:
        raise FedmddError(
            f'{error} A study with embedding = "none" under [speech] needs no pretrained encoder.'
        ) from error


SPEECH = Signal(
    name="speech",
    title="audio",
    settings_class=SpeechSettings,
    column="audio",
    suffixes=_SUFFIXES,
    read=Lazy("fedmdd_common.signals.speech.extraction:read_speech_recording"),
    extract=Lazy("fedmdd_common.signals.speech.extraction:extract_recording_features"),
    get_feature_names=names.get_feature_names,
    get_frame_count=names.get_frame_count,
    get_summary_names=names.get_summary_names,
    require_files=_require_pretrained_encoder,
    build_coarse_input=build_coarse_input,
    read_prefix=Lazy("fedmdd_common.signals.speech.extraction:read_speech_prefix"),
    describe_features=describe_speech_features,
    standard_setup_values={
        "sampling rate": tuple(f"{rate} Hz" for rate in (8000, 16000, 22050, 32000, 44100, 48000)),
        "channel count": ("1", "2"),
        "file format": _COMMON_SUFFIXES,
    },
    has_recording_content=Lazy("fedmdd_common.signals.speech.containers:has_audio_stream"),
    describe_unsupported_format=lambda path: (
        "holds no audio that FFmpeg can read. If it is a recording, export it as WAV."
    ),
    enabled_by_default=True,
    biomarkers=names.PANEL,
    find_sidecar_files=find_transcripts,
    has_linear_head=lambda settings: settings.linear_head or not settings.pretrained_encoder,
    combination=Combination[SpeechSettings](
        is_enabled=lambda settings: settings.utterances,
        plan_subjects=Lazy("fedmdd_common.signals.speech.combination:plan_subjects"),
    ),
    column_aliases=("audiofile", "audiopath", "speech"),
    spectrum_frequencies_hz=np.geomspace(60, 7500, 120),
    adaptation=Adaptation[SpeechSettings](
        is_enabled=lambda settings: settings.vtln or settings.augmented_copies > 0,
        get_reference_size=lambda settings: VOICE_MOMENT_COUNT // 2 if settings.vtln else 0,
        compute_moments=Lazy("fedmdd_common.signals.speech.adapt:compute_voice_moments"),
        adapt_windows=Lazy("fedmdd_common.signals.speech.adapt:adapt_subject_windows"),
    ),
)
