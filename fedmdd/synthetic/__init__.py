"""Generating a synthetic cohort. It exercises the software and says nothing about depression."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from fedmdd.arguments import PathLike, validate_arguments
from fedmdd.synthetic.config import SynthesisConfig
from fedmdd.synthetic.hospitals import write_hospital_cohort
from fedmdd.synthetic.modma import write_modma_cohort
from fedmdd_common.datasets.cohort.write import require_new_directory
from fedmdd_common.errors import OptionError
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.subjects import SYNTHETIC_MARKER


@validate_arguments
def synthesize(
    directory: PathLike,
    *,
    subjects: Annotated[int, Field(ge=2, le=19_998)] = 80,
    hospitals: Annotated[int, Field(ge=0, le=1000)] = 0,
    effect: Annotated[float, Field(ge=0, le=10)] = 1.0,
    seed: Annotated[int, Field(ge=0)] = 0,
    eeg_seconds: Annotated[float, Field(ge=0, le=86_400)] = 60,
    audio_files: Annotated[int, Field(ge=0, le=99)] = 3,
    audio_seconds: Annotated[float, Field(gt=0, le=7200)] = 5,
    response_effect: Annotated[float, Field(ge=0, le=10)] | None = None,
    follow_up_effect: Annotated[float, Field(ge=0, le=10)] = 1.0,
    progress: ProgressCallback = ignore_progress,
) -> None:
    """Write a synthetic cohort into `directory`, which must be new or empty.

    `effect` scales the difference between the classes, and 0 removes it. Setting `eeg_seconds` or
    `audio_files` to 0 omits that signal. With `hospitals`, the subjects come from that many hospitals, which
    differ in equipment and prevalence. Otherwise the files are in MODMA's formats.

    With `response_effect`, the patients are treated, and recorded again at week 8. Responders differ from the
    others by that effect at baseline, and by `follow_up_effect` afterwards.
    """
    if not (eeg_seconds or audio_files):
        raise OptionError("eeg_seconds", "it and the number of audio files cannot both be 0.")
    if hospitals > subjects:
        raise OptionError("hospitals", f"each needs a subject, so give at most {subjects}, not {hospitals}.")
    if response_effect is not None and not hospitals:
        raise OptionError("response_effect", "MODMA's formats have no visits, so give hospitals too.")
    directory = Path(directory)
    require_new_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / SYNTHETIC_MARKER).write_text(
        f"Synthetic data from `fedmdd data synth` (effect {effect:g}, seed {seed}). Nobody was recorded.\n"
    )
    config = SynthesisConfig(
        subjects,
        effect,
        seed,
        eeg_seconds,
        audio_files,
        audio_seconds,
        None if response_effect is None else (response_effect, follow_up_effect),
    )
    written_subjects = (
        write_hospital_cohort(directory, config, hospital_count=hospitals)
        if hospitals
        else write_modma_cohort(directory, config)
    )
    for written_count, _ in enumerate(written_subjects, 1):
        progress("Making synthetic recordings", written_count, subjects)
