"""The interface of a job's server side: how it is queued, run and reported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup

from fedmdd_common.config.study import Study
from fedmdd_common.models.file import StoredModel
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.store.database import Store
from fedmdd_server.store.runs import RunRecord


@dataclass(frozen=True)
class RunRequest:
    """The user's input for queueing a run, apart from the job's name and options."""

    study: Study | None = None  # None selects the job's default
    study_changes: Mapping[str, Any] = field(default_factory=dict)  # for `Study.copy_with_changes`
    model: StoredModel | None = None
    model_run_id: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # from `JobOptions.to_settings`

    def get_study(self, default: Study | None = None) -> Study:
        """Return the given study, or else `default` or the default study, with `study_changes` applied."""
        return (self.study or default or Study()).copy_with_changes(**self.study_changes)


@dataclass(frozen=True)
class RunPlan:
    """The study, settings and input model to store for a queued run."""

    study: Study
    settings: Mapping[str, Any] = field(default_factory=dict)  # further fields of `JobSettings`
    model: bytes | None = None  # the model file that the job reads


@dataclass(frozen=True)
class JobRunner:
    """The functions that run a job and present its results."""

    # Aggregates over the sites, and returns the results to store by name. One named "model" is delivered to
    # the sites, and a `RunListEntry` named "brief" goes into the list of runs.
    # A resumed run calls it again from the start, and reads the totals of `aggregate_cached` from the store.
    run: Callable[[Federation], Mapping[str, bytes]]
    # Returns a finished run's files for `run export`, by file name. The first is its JSON document.
    # Without a "report.html", one is made from the findings.
    build_files: Callable[[RunRecord], Mapping[str, bytes]]
    # Returns a short text summary of a finished run.
    format_headline: Callable[[RunRecord], str]
    # Returns a finished run's results as an HTML fragment for its dashboard page. None shows the headline.
    render_findings: Callable[[RunRecord], Markup] | None = None
    # Returns what to store for a new run. Raises FedmddError for a run that could never finish.
    plan_run: Callable[[Store, RunRequest], RunPlan] = lambda store, request: RunPlan(request.get_study())

    def render_results(self, run: RunRecord) -> Markup:
        """Return the findings of a finished run as an HTML fragment, or else its escaped headline."""
        if self.render_findings:
            return self.render_findings(run)
        return Markup('<p class="notice">{}</p>').format(self.format_headline(run))
