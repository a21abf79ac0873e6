"""The history of one run, built incrementally: each event is read once, so polling a long run is cheap."""

import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field

from fedmdd_server.store.events import (
    Event,
    ModelDeliveryFailed,
    NoteAdded,
    PhaseStarted,
    RoundDone,
    RoundRestarted,
    RunRestarted,
    RunResumed,
    RunStarted,
    RunStopped,
    SelectionStep,
    SiteFailed,
    SiteMetricsReported,
    SubjectsCounted,
)
from fedmdd_server.store.runs import RunRecord

RECENT_ROUND_COUNT = 10
_INCIDENT_TYPES = (SiteFailed, RoundRestarted, RunRestarted, RunResumed, RunStopped, ModelDeliveryFailed)


@dataclass
class MissedRounds:
    """Consecutive rounds, `first` to `last` inclusive, that a site missed with the same `condition`."""

    condition: str
    first: int
    last: int


@dataclass
class SiteParticipation:
    """One site's participation statistics in a run. The field names are keys of the JSON API."""

    rounds: int = 0  # rounds whose aggregate includes the site
    answered: int = 0  # rounds with a response time for the site
    seconds: float = 0  # total of those response times
    slowest: int = 0  # rounds in which it was the slowest site
    absences: list[MissedRounds] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)  # metrics that the site's policy releases

    @property
    def missed_round_count(self) -> int:
        """The total number of rounds that the site missed."""
        return sum(absence.last - absence.first + 1 for absence in self.absences)

    def record_missed_round(self, round_number: int, condition: str) -> None:
        """Add `round_number` to the site's missed rounds, with its failure `condition`, such as "late".

        The latest range in `absences` is extended if it ends at the previous round and has the same
        `condition`. Otherwise a new range starts.
        """
        latest = self.absences[-1] if self.absences else None
        if latest and latest.condition == condition and latest.last == round_number - 1:
            latest.last = round_number
        else:
            self.absences.append(MissedRounds(condition, round_number, round_number))


class RunHistory:
    """The state of one run, accumulated from its events. `refresh` reads the new events."""

    def __init__(self, run: RunRecord) -> None:
        self.run = run
        self.status = run.get_status()
        self._reset_progress()
        self.incidents: deque[Event] = deque(maxlen=50)
        self.bytes_to_sites = self.bytes_from_sites = 0
        self.is_waiting_for_clients = True  # in the initial wait for clients to connect
        self.last_start_time = 0.0  # Unix time of the start or the latest resumption
        self.responding_sites: set[str] = set()  # sites that replied in the latest round since then
        self.last_event_time = 0.0
        self._last_event_id = 0

    def _reset_progress(self) -> None:
        """Reset the state that a run discards when it restarts."""
        self.rounds: list[RoundDone] = []  # with the per-site fields emptied
        self.recent_rounds: deque[RoundDone] = deque(maxlen=RECENT_ROUND_COUNT)  # with all fields
        self.sites: defaultdict[str, SiteParticipation] = defaultdict(SiteParticipation)
        self.selection_steps: list[SelectionStep] = []
        self.subject_counts: dict[str, list[int]] | None = None
        self.notes: list[str] = []
        self._round_event_ids: list[int] = []

    def refresh(self) -> None:
        """Reload the run's status, and apply the events recorded since the previous call."""
        self.status = self.run.get_status()
        for event in self.run.store.list_events(run=self.run.id, after=self._last_event_id):
            self._last_event_id, self.last_event_time = event.id, event.time
            self._apply_event(event)

    def read_full_rounds(self, first_round: int, last_round: int) -> list[RoundDone]:
        """Read rounds `first_round` to `last_round` (1-based, inclusive), with their per-site fields."""
        event_ids = self._round_event_ids[max(first_round, 1) - 1 : max(last_round, 0)]
        return (
            self.run.list_events(RoundDone, after=event_ids[0] - 1, limit=len(event_ids)) if event_ids else []
        )

    def estimate_remaining_seconds(self) -> float | None:
        """Estimate the remaining seconds from the median duration of the recent rounds.

        Round 1 is excluded, because sites trace their training step in it. Returns None unless the run is
        running and has completed two rounds.
        """
        if self.status.state != "running" or len(self.rounds) < 2:
            return None
        median_seconds = statistics.median(
            round_result.seconds for round_result in self.recent_rounds if round_result.round > 1
        )
        return median_seconds * (self.status.rounds - len(self.rounds))

    def _apply_event(self, event: Event) -> None:
        match event.data:
            case RoundDone() as round_result:
                self._round_event_ids.append(event.id)
                self._apply_round(round_result)
            case SelectionStep() as step:
                self.selection_steps.append(step)
            case SubjectsCounted(subjects=subjects):
                self.subject_counts = subjects
            case NoteAdded(text=text):
                self.notes.append(text)
            case SiteMetricsReported(figures=site_metrics):
                self._merge_site_metrics(site_metrics)
            case RunRestarted():
                self._reset_progress()
            case PhaseStarted():
                self.is_waiting_for_clients = False
            case RunStarted() | RunResumed():
                self.last_start_time, self.is_waiting_for_clients, self.responding_sites = (
                    event.time,
                    True,
                    set(),
                )
        if isinstance(event.data, _INCIDENT_TYPES):
            self.incidents.append(event)

    def _apply_round(self, round_result: RoundDone) -> None:
        empty_site_fields: dict[str, object] = {
            "sites": [],
            "site_seconds": {},
            "absent": {},
            "site_figures": {},
        }
        self.rounds.append(round_result.model_copy(update=empty_site_fields))
        self.recent_rounds.append(round_result)
        self.responding_sites = round_result.site_seconds.keys() - round_result.absent.keys()
        self.bytes_to_sites += round_result.bytes_to_sites
        self.bytes_from_sites += round_result.bytes_from_sites
        for site_name in round_result.sites:
            self.sites[site_name].rounds += 1
        for site_name, seconds in round_result.site_seconds.items():
            participation = self.sites[site_name]
            participation.answered += 1
            participation.seconds += seconds
        for site_name, condition in round_result.absent.items():
            self.sites[site_name].record_missed_round(round_result.round, condition)
        if slowest_site := round_result.slowest_site:
            self.sites[slowest_site].slowest += 1
        self._merge_site_metrics(round_result.site_figures)

    def _merge_site_metrics(self, site_metrics: dict[str, dict[str, float]]) -> None:
        for site_name, metrics in site_metrics.items():
            self.sites[site_name].figures |= metrics
