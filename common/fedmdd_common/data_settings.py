"""A site's settings for reading its own files, from `data-settings.toml` in the DATA directory."""

import codecs
import os
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator, model_validator

from fedmdd_common.settings import Section, parse_nonempty_toml, read_toml, validate_settings
from fedmdd_common.visit_names import normalise_visit

SETTINGS_FILE = "data-settings.toml"


# The settings that affect only how subjects are listed, and not the features of any recording.
TABLE_SETTING_KEYS = {
    "version",
    "columns",
    "labels",
    "sex",
    "missing",
    "sheets",
    "encoding",
    "bids_task",
    "visits",
}


# The settings on which no single recording's cached result depends.
COHORT_SETTING_KEYS = {*TABLE_SETTING_KEYS, "interviewers", "patient_only"}
MarkerMeaning = Literal[
    "eyes open", "eyes closed", "bad", "pause", "sleep", "hyperventilation", "photic stimulation", "ignore"
]


class InterviewerSample(Section):
    """A file, or a part of one, in which an interviewer speaks."""

    file: str = Field(min_length=1)  # relative to the DATA directory
    start: float = Field(0, ge=0)  # in seconds
    end: float | None = Field(None, gt=0)
    voice: int | None = Field(None, ge=1)  # or else which of the file's voices it is, from 1

    @model_validator(mode="before")
    @classmethod
    def _accept_file_name(cls, values: object) -> object:
        return {"file": values} if isinstance(values, str) else values


class DataSettings(Section):
    """The contents of `data-settings.toml`. docs/data.md describes each key."""

    version: Literal[1] = 1
    channels: dict[str, str] = Field(default_factory=dict)  # electrode by channel name in the files
    labels: dict[str, str] = Field(default_factory=dict)  # class by label in the table
    columns: dict[str, str] = Field(default_factory=dict)  # table header by standard column name
    sex: dict[str, Literal["F", "M"]] = Field(default_factory=dict)  # sex by code in the table
    visits: dict[str, str] = Field(default_factory=dict)  # the study's name by visit name in the data
    missing: tuple[int | str, ...] = (-9999, -999, -99, 999, 9999)  # missing-value codes
    sheets: tuple[str, ...] = ()  # the worksheets to read from a workbook
    encoding: str | None = None
    annotation_encoding: str | None = None
    markers: dict[str, MarkerMeaning] = Field(default_factory=dict)  # by annotation text or event code
    edf_unit: Literal["nV", "uV", "mV", "V"] | None = None  # overrides the unit in EDF and BDF headers
    text_microvolts: float | None = Field(None, gt=0)  # per ADC count
    text_rate: float = Field(250, gt=0, le=100_000)
    text_channels: tuple[str, ...] = Field(("Fp1", "Fpz", "Fp2"), min_length=1)
    bids_task: str | None = None
    patient_channel: int | None = Field(None, ge=1, le=64)  # audio channel, from 1
    patient_track: int | None = Field(None, ge=1, le=64)
    interviewers: tuple[InterviewerSample, ...] = Field((), max_length=100)
    patient_names: tuple[str, ...] = ()  # what transcripts call the patient, beside the usual words
    patient_only: tuple[str, ...] = ()  # audio files in which every voice is the patient's
    single_speaker: bool = False  # whether every audio recording holds only the patient

    def resolve_visit(self, name: str) -> str:
        """Return the normalised name of the visit that the site's data calls `name`."""
        key = normalise_visit(name)
        return next(
            (normalise_visit(new) for old, new in self.visits.items() if normalise_visit(old) == key), key
        )

    @field_validator("interviewers", "patient_names", "patient_only", "sheets", mode="before")
    @classmethod
    def _accept_single_item(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("encoding", "annotation_encoding")
    @classmethod
    def _normalise_encoding(cls, name: str | None) -> str | None:
        try:
            return None if name is None else codecs.lookup(name).name
        except LookupError as error:
            raise ValueError(f"{name} is not a known encoding, such as cp1251 or gb18030.") from error


def read_data_settings(directory: Path) -> DataSettings:
    """Return the data settings of `directory`, or the defaults if it has no settings file.

    The paths of `interviewers` are made absolute. Raises `FedmddError` if the file is empty or invalid.
    """
    path = directory / SETTINGS_FILE
    if not path.is_file():
        return DataSettings()
    return resolve_settings_paths(
        validate_settings(DataSettings, read_toml(path, parse_nonempty_toml), str(path)), directory
    )


def resolve_settings_paths(settings: DataSettings, directory: Path) -> DataSettings:
    """Return `settings` with the files that it names made absolute, from the DATA `directory`."""

    def resolve_path(name: str) -> str:
        return os.path.normpath(directory.absolute() / name.replace("\\", "/"))

    changes = {
        "interviewers": tuple(
            sample.model_copy(update={"file": resolve_path(sample.file)}) for sample in settings.interviewers
        ),
        "patient_only": tuple(map(resolve_path, settings.patient_only)),
    }
    return settings.model_copy(update={key: value for key, value in changes.items() if value})
