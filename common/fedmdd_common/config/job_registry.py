"""The registry of jobs. The command, the JSON API, the dashboard, the server and the nodes all read it."""

import pkgutil
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class JobTraits:
    """The properties of a job that admission and storage depend on."""

    trains_model: bool = False  # whether it delivers a model, which a withdrawal can invalidate
    has_rounds: bool = False
    is_cross_validation: bool = False
    compares_runs: bool = False  # whether it reads the out-of-fold predictions of two earlier runs
    is_dry_run: bool = False  # it only describes the sites, so one without usable subjects participates
    # The subjects on which it evaluates a trained model: all unseen, or the test split of the model's run.
    scores_model_on: Literal["unseen", "test"] | None = None
    can_lock_test_set: bool = False  # whether it can run without using the test split

    @property
    def uses_model(self) -> bool:
        """Whether the job builds a network."""
        return self.has_rounds or bool(self.scores_model_on)


@dataclass(frozen=True)
class JobRegistration:
    """The import paths of a job's components, each as "module:name".

    The server and a node each import only the components that they run.
    """

    definition: str  # a `fedmdd_common.jobs.definition.JobDefinition`
    runner: str  # a `fedmdd_server.jobs.job.JobRunner`
    handlers: str | None = None  # a `StageHandler` by stage name, for the stages that are not built in
    command: str | None = None  # the subcommand of `fedmdd run`, if it differs from the job's name

    def load(self, component: Literal["definition", "runner", "handlers"]) -> Any:
        """Import and return the job's definition, runner or handlers, as `component` names."""
        return pkgutil.resolve_name(getattr(self, component))


JOBS = {
    "train": JobRegistration(
        "fedmdd_common.jobs.train:TRAIN", "fedmdd_server.jobs.train:TRAIN", command="start"
    ),
    "survey": JobRegistration("fedmdd_common.jobs.survey:SURVEY", "fedmdd_server.jobs.survey:SURVEY"),
    "evaluate": JobRegistration(
        "fedmdd_common.jobs.evaluate:EVALUATE", "fedmdd_server.jobs.evaluate:EVALUATE"
    ),
    "compare": JobRegistration("fedmdd_common.jobs.compare:COMPARE", "fedmdd_server.jobs.compare:COMPARE"),
    "analyze": JobRegistration("fedmdd_common.jobs.analyze:ANALYZE", "fedmdd_server.jobs.analyze:ANALYZE"),
    "score": JobRegistration("fedmdd_common.jobs.score:SCORE", "fedmdd_server.jobs.score:SCORE"),
    "test": JobRegistration("fedmdd_common.jobs.score:TEST", "fedmdd_server.jobs.score:TEST"),
}


def get_job_traits(name: str) -> JobTraits:
    """Return the traits of the job `name`.

    An unregistered job gets the defaults, so that its stored runs can still be listed.
    """
    traits: JobTraits = JOBS[name].load("definition") if name in JOBS else JobTraits()
    return traits
