"""The event types of the store. Each is a typed record that can format itself as a message."""

from dataclasses import dataclass
from typing import Any, ClassVar

from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.evaluation.summary import RoundResult, SelectionResult
from fedmdd_common.formatting import format_name_list
from fedmdd_common.models.card import RETRAIN_NOTE_TEMPLATE
from fedmdd_common.protocol.roster import Roster, compute_roster_fingerprint
from fedmdd_common.records import Record


class EventData(Record):
    """The payload of an event. Each subclass is registered under its `kind`."""

    kind: ClassVar[str]  # the stored name of the event type
    # A format string over the fields, `run` and `site`. Empty if the event has no message.
    message_template: ClassVar[str] = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        EVENT_CLASSES_BY_KIND[cls.kind] = cls

    def describe(self, run: str | None, site: str | None) -> str:
        """Return the event's message for the `run` id and `site` name, or an empty string if it has none."""
        return self.message_template.format(run=run, site=site, **dict(self))


EVENT_CLASSES_BY_KIND: dict[str, type[EventData]] = {}


@dataclass(frozen=True)
class Event:
    """A row of the event log."""

    id: int
    time: float  # Unix time
    run: str | None
    site: str | None
    data: EventData

    def describe(self) -> str:
        """Return the event's message, or an empty string if it has none."""
        return self.data.describe(self.run, self.site)

    def to_json(self) -> dict[str, Any]:
        """Return the event and its `kind` as JSON-compatible values."""
        return vars(self) | {"kind": self.data.kind, "data": self.data.to_json()}


class UserAdded(EventData):
    """The user `by` gave the user `name` a token."""

    kind, message_template = "user-added", "Added the user {name} as {role} (by {by})."
    name: str
    role: str
    by: str


class UserRevoked(EventData):
    """The user `by` revoked the token of the user `name`."""

    kind, message_template = "user-revoked", "Revoked the user {name} (by {by})."
    name: str
    by: str


class SiteInvited(EventData):
    """The user `by` created an invitation for a site."""

    kind, message_template = "invited", "Invited {site} (by {by})."
    by: str


class SiteEnrolled(EventData):
    """A site's key was enrolled."""

    kind, message_template = "enrolled", "{site} has enrolled."


class CertificateRenewed(EventData):
    """A site renewed its certificate."""

    kind, message_template = "renewed", "{site} has renewed its certificate."


class SiteRevoked(EventData):
    """The user `by` revoked a site's enrolment."""

    kind, message_template = "revoked", "Revoked {site} (by {by})."
    by: str


class SiteConnected(EventData):
    """A site connected to the server."""

    kind, message_template = "online", "{site} is online."


class SiteDisconnected(EventData):
    """A site disconnected from the server."""

    kind, message_template = "offline", "{site} is offline."


class StoreRolledBack(EventData):
    """The server's directory was restored from a backup, or was detected to come from one."""

    kind = "rolled-back"
    message_template = "The server's directory is from a backup (by {by}). Later runs are lost."
    by: str


class PlanSet(EventData):
    """The user `by` set the analysis plan."""

    kind, message_template = "plan", "The analysis plan was set (by {by})."
    by: str
    plan: AnalysisPlan


class RunQueued(EventData):
    """The user `by` queued a run."""

    kind, message_template = "queued", "Run {run} was requested by {by}."
    by: str
    study: str  # the study's hash


class RunStarted(EventData):
    """The server started a run."""

    kind, message_template = "started", "Run {run} has started."


class RunResumed(EventData):
    """The server resumed an interrupted run."""

    kind, message_template = "resumed", "Run {run} has resumed."


class RunWaiting(EventData):
    """A run is waiting for sites, for the reason in `detail`."""

    kind, message_template = "waiting", "{detail}"
    detail: str


class RunFinished(EventData):
    """A run finished and stored its results."""

    kind, message_template = "finished", "Run {run} has finished."
    detail: str = ""


class RunFailed(EventData):
    """A run failed with the error message in `detail`."""

    kind, message_template = "failed", "Run {run} has failed. {detail}"
    detail: str
    error: str = ""  # the name of the exception's class


class RunStopped(EventData):
    """The user `by` stopped a run."""

    kind, message_template = "stopped", "Run {run} was stopped (by {by})."
    detail: str = ""
    by: str


class PhaseStarted(EventData):
    """A run entered the phase named in `stage`, such as "training"."""

    kind = "stage"
    stage: str


class NoteAdded(EventData):
    """A run added a note for the reader of its results."""

    kind, message_template = "note", "{text}"
    text: str


class SubjectsCounted(EventData):
    """A run aggregated its subject counts."""

    kind = "counted"
    subjects: dict[str, list[int]]  # counts by split, then by class

    def describe(self, run: str | None, site: str | None) -> str:
        """Return a message with the number of subjects in each split."""
        return "Subjects: " + ", ".join(f"{sum(counts)} {split}" for split, counts in self.subjects.items())


class SiteMetricsReported(EventData):
    """Sites reported their own metrics, as far as their policies allow."""

    kind = "site-figures"
    figures: dict[str, dict[str, float]]  # by site, then by metric name


class SiteFailed(EventData):
    """A site gave no usable reply. `condition` and `detail` come from its `ClientFailure`."""

    kind, message_template = "absent", "{site} did not take part ({condition}): {detail}"
    condition: str
    detail: str


class SelectionStep(SelectionResult, EventData):
    """An iteration of feature selection finished."""

    kind = "selection"
    message_template = (
        "Selection for {signal}, step {iteration}: fitness {fitness:.3f} with {features} features"
    )


class RosterFormed(EventData):
    """A run fixed its roster of sites."""

    kind = "roster"
    sites: list[str]
    fingerprint: str

    @classmethod
    def from_roster(cls, roster: Roster) -> "RosterFormed":
        """Create the event for `roster`."""
        return cls(sites=roster.sites, fingerprint=compute_roster_fingerprint(roster.proposal.sites))

    def describe(self, run: str | None, site: str | None) -> str:
        """Return a message with the roster's fingerprint and sites."""
        return f"The roster {self.fingerprint} has {format_name_list(self.sites)}."


class RunRestarted(EventData):
    """A run discarded its intermediate results in order to restart with a new roster."""

    kind, message_template = "started-over", "Run {run} restarts. {reason}"
    reason: str
    lost: list[str]  # the sites that dropped out


class RoundRestarted(EventData):
    """A round restarted without one of its sites. It occurs only in stores of format version 1."""

    kind = "afresh"
    message_template = "Round {round} restarts without a site that its first aggregation included."
    round: int


class RoundDone(RoundResult, EventData):
    """A training round finished."""

    kind = "round"

    def describe(self, run: str | None, site: str | None) -> str:
        """Return a message with the round's available metrics, site count and duration."""
        metrics = {
            "loss": self.loss,
            "validation loss": self.get_validation_metric("loss"),
            "balanced accuracy": self.get_validation_metric("balanced_accuracy"),
            "ε": self.epsilon,
        }
        metrics_text = "".join(
            f"{name} {value:.3f}, " for name, value in metrics.items() if value is not None
        )
        return f"Round {self.round}: {metrics_text}{len(self.sites)} sites, {self.seconds:.2f} s"


class TestSetEvaluated(EventData):
    """A run evaluated the test set. An event without a run id represents a run lost by a restore."""

    kind, message_template = "test-opened", "The run uses the federation's test subjects."


class RetrainingAdvised(EventData):
    """A run's model was trained on a patient who has since withdrawn."""

    kind, message_template = "retrain", RETRAIN_NOTE_TEMPLATE


class ModelDelivered(EventData):
    """A site received a run's model."""

    kind = "delivered"


class ModelDeliveryFailed(EventData):
    """A site did not accept a run's model. `condition` and `detail` come from its `ClientFailure`."""

    kind, message_template = "undelivered", "{site} did not accept the model: {detail}"
    condition: str
    detail: str
