"""A toy signal, encoder, task and job, defined outside the packages to test the extension points.

Running this module runs the fedmdd command with them registered.
"""

import json
from typing import Literal

import numpy as np
from pydantic import Field

from fedmdd.cli import main
from fedmdd_client.handlers.stage_handler import StageHandler
from fedmdd_common.config.encoders import ENCODERS, Encoder
from fedmdd_common.config.fitted import SPLITS, FittedStudy
from fedmdd_common.config.job_registry import JOBS, JobRegistration
from fedmdd_common.config.tasks import TASKS
from fedmdd_common.jobs.definition import JobDefinition, JobOptions
from fedmdd_common.jobs.stages.stage import Stage
from fedmdd_common.jobs.stages.vector import VectorField
from fedmdd_common.privacy.calibration import Calibration, calibrate_count
from fedmdd_common.settings import Section
from fedmdd_common.signals import SIGNALS
from fedmdd_common.signals.recording import Recording
from fedmdd_common.signals.signal import Features, Signal
from fedmdd_server.jobs.job import JobRunner
from support.toy_task import MarginTask


class StepSettings(Section):
    days: int = 7
    max_windows: int = 10


def read_steps(path, settings, site, diagnostics):
    """Return the hourly step counts in the text file `path` as a recording."""
    steps = np.loadtxt(path, ndmin=2)
    return Recording([steps], rate=1 / 3600, duration_seconds=3600 * steps.size, setup={})


def extract_weekly_windows(recording, settings, diagnostics):
    """Return windows of `settings.days` frames, each the mean and standard deviation of a day's counts."""
    days = recording.segments[0].reshape(-1, settings.days, 24)
    return Features(
        np.stack([days.mean(axis=2), days.std(axis=2)], axis=2).astype(np.float32), recording.duration_seconds
    )


STEPS = Signal(
    name="steps",
    title="step counts",
    settings_class=StepSettings,
    column="pedometer",
    suffixes=(".steps",),
    read=read_steps,
    extract=extract_weekly_windows,
    get_feature_names=lambda settings: ["steps: mean", "steps: deviation"],
    get_frame_count=lambda settings: settings.days,
    encoder="cnn",
)


def build_frozen_dropout_encoder(window, settings, private):
    """Apply a frozen dense layer, dropout and a trainable dense layer, and average over frames."""
    from keras import layers

    frozen = layers.Dense(settings.units, trainable=False)(window)
    return layers.GlobalAveragePooling1D()(layers.Dense(settings.units)(layers.Dropout(0.5)(frozen)))


AGES = Stage(
    "ages",
    "counting",
    lambda request: {
        "subjects": VectorField((), calibrate_count()),
        "years": VectorField((), Calibration(sensitivity=100, cost=25)),
    },
    get_budget_fraction=lambda job: 1,
    needs_count=False,
)


def iter_age_contributions(request, cohort):
    """Yield {"subjects": 1, "years": age} for each subject of `cohort`, in every split.

    These are the contributions that the stage `AGES` sums.
    """
    for split in SPLITS:
        for prepared in cohort.get_subjects(split, request.fitted.study.requested_signals):
            yield {"subjects": 1, "years": prepared.subject.age}


class CensusOptions(JobOptions):
    unit: Literal["years", "months"] = Field("years", description="The unit of the mean age.")


def run_census(federation):
    """Aggregate the subjects' ages, and return the mean as a JSON artifact."""
    total = federation.aggregate_cached(AGES, FittedStudy(study=federation.study))
    scale = 12 if federation.run.job.options["unit"] == "months" else 1
    result = {"run": federation.run.id, "mean_age": scale * float(total["years"] / total["subjects"])}
    return {"census": json.dumps(result).encode()}


CENSUS = JobDefinition(
    title="Take a census",
    summary="Queue the computation of the mean age.",
    options=CensusOptions,
    stages=(AGES,),
)
CENSUS_HANDLERS = {AGES.name: StageHandler(iter_age_contributions)}
CENSUS_RUNNER = JobRunner(
    run_census,
    build_files=lambda run: {"census.json": run.load_artifact("census")},
    format_headline=lambda run: f"The mean age is {json.loads(run.load_artifact('census'))['mean_age']:.1f}.",
)

REGISTRY_ENTRIES = [
    (SIGNALS, "steps", STEPS),
    (ENCODERS, "toy", Encoder(build_frozen_dropout_encoder)),
    (TASKS, "margin", MarginTask),
    (
        JOBS,
        "census",
        JobRegistration(*(f"{__name__}:CENSUS{suffix}" for suffix in ("", "_RUNNER", "_HANDLERS"))),
    ),
]

if __name__ == "__main__":
    for registry, name, entry in REGISTRY_ENTRIES:
        registry[name] = entry
    main()
