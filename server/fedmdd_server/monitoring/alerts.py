"""Alerts for the coordinator about the server, a run's progress and the sites' certificates."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from fedmdd_common.formatting import format_duration
from fedmdd_common.records import Record
from fedmdd_server.monitoring.history import RunHistory
from fedmdd_server.store.events import RetrainingAdvised, RoundDone
from fedmdd_server.store.runs import TERMINAL_STATES
from fedmdd_server.store.sites import SiteStatus

_DIVERGENCE_RATIO = 1.5  # current loss divided by the best loss so far
_STALL_ROUND_COUNT = 10
_MIN_LOSS_IMPROVEMENT = 0.01  # relative decrease in loss over _STALL_ROUND_COUNT rounds
_MIN_LATE_FRACTION = 0.8
_MIN_LATE_ROUND_COUNT = 5
_CERTIFICATE_WARNING_DAYS = 30


class Alert(Record):
    """A condition that the coordinator should act on. `site` is None unless it applies to one site."""

    kind: str
    site: str | None
    message: str


def list_run_alerts(history: RunHistory) -> list[Alert]:
    """Return the alerts for the run in `history`.

    They report a retraining flag, a pause, a diverging or stalled loss, and sites that are often late.
    """
    retrain_alert = _create_alert("retrain", RetrainingAdvised().describe(history.run.id, None))
    retrain_alerts = [retrain_alert] if history.status.retrain else []
    return [*retrain_alerts, *_check_quorum(history), *_check_loss(history), *_check_late_sites(history)]


def create_server_down_alert(active_history: RunHistory | None) -> Alert:
    """Return the alert that the server is down. It names the run in `active_history`, if there is one."""
    outcome = f"Run {active_history.run.id} resumes" if active_history else "Sites can connect"
    return _create_alert(
        "server-down", f"The server is not running. {outcome} once `fedmdd server start` is running."
    )


def list_certificate_alerts(sites: Sequence[SiteStatus], lifetime_days: float) -> list[Alert]:
    """Return an alert for each enrolled site in `sites` whose certificate has expired or expires soon.

    A node renews its certificate after a third of `lifetime_days`, so one in its last third has missed the
    renewal. The threshold is that third, or `_CERTIFICATE_WARNING_DAYS` if shorter.
    """
    alerts = []
    for site in sites:
        # The expiry is unknown for a site that a restored server enrolled from the sites' signed state.
        if site.state != "enrolled" or site.certificate_expires is None:
            continue
        site_name, remaining_seconds = site.name, site.certificate_expires - time.time()
        if remaining_seconds <= 0:
            message = f"The certificate of {site_name} has expired. Invite the site again."
        elif remaining_seconds < 86_400 * min(_CERTIFICATE_WARNING_DAYS, lifetime_days / 3):
            message = (
                f"The certificate of {site_name} expires in {format_duration(remaining_seconds)}. "
                "Ask the site to start its node, which renews it."
            )
        else:
            continue
        alerts.append(_create_alert("certificate", message, site_name))
    return alerts


def _check_quorum(history: RunHistory) -> Iterator[Alert]:
    """Yield an alert if the run is paused, unless it is in its initial wait for clients."""
    if history.status.state == "waiting" and not history.is_waiting_for_clients:
        yield _create_alert("quorum", f"The run is paused. {history.status.detail}")


def _check_loss(history: RunHistory) -> Iterator[Alert]:
    """Yield at most one alert: that the training or validation loss diverges, or that training stalls."""
    chance_loss = math.log(len(history.run.study.classes))
    training_losses = [round_result.loss for round_result in history.rounds if round_result.loss is not None]
    validation_losses = [
        loss for round_result in history.rounds if (loss := round_result.get_validation_metric("loss"))
    ]
    # The minimum keeps a large relative increase of a near-zero loss from counting as divergence.
    for split, losses, min_diverged_loss, remedy in (
        ("training", training_losses, chance_loss / 2, "Try a lower training.learning_rate."),
        (
            "validation",
            validation_losses,
            chance_loss * _DIVERGENCE_RATIO,
            "Try fewer rounds, or federation.patience.",
        ),
    ):
        if len(losses) < 3:
            continue
        current_loss, best_loss = statistics.median(losses[-3:]), min(*losses, chance_loss)
        if current_loss > max(_DIVERGENCE_RATIO * best_loss, min_diverged_loss):
            details = (
                f"it is {current_loss:.3g}, its best was {min(losses):.3g}, "
                f"and chance level is {chance_loss:.2f}"
            )
            yield _create_alert("diverging", f"The {split} loss is diverging: {details}. {remedy}")
            return
    if len(training_losses) < 2 * _STALL_ROUND_COUNT:
        return
    current_loss = statistics.median(training_losses[-_STALL_ROUND_COUNT:])
    if current_loss < (1 - _MIN_LOSS_IMPROVEMENT) * statistics.median(
        training_losses[-2 * _STALL_ROUND_COUNT : -_STALL_ROUND_COUNT]
    ):
        return
    stall_message = f"The training loss has stalled at {current_loss:.3g} for {_STALL_ROUND_COUNT} rounds"
    if current_loss > 0.9 * chance_loss:
        yield _create_alert(
            "stalled", f"{stall_message}, close to chance level. Check the labels and the learning rate."
        )
    elif (
        history.status.state not in TERMINAL_STATES
        and history.status.rounds - len(training_losses) >= _STALL_ROUND_COUNT
    ):
        yield _create_alert("stalled", f"{stall_message}. The remaining rounds may not improve the model.")


def _check_late_sites(history: RunHistory) -> Iterator[Alert]:
    """Yield an alert for each site that was slow or missed the deadline in most recent rounds.

    The threshold is `_MIN_LATE_FRACTION` of those rounds, and at least `_MIN_LATE_ROUND_COUNT`.
    """
    round_count = len(history.recent_rounds)
    late_counts = Counter(
        site_name for round_result in history.recent_rounds for site_name in _find_late_sites(round_result)
    )
    for site_name, late_count in sorted(late_counts.items()):
        if late_count >= max(_MIN_LATE_ROUND_COUNT, _MIN_LATE_FRACTION * round_count):
            message = (
                f"{site_name} was late in {late_count} of the last {round_count} rounds. "
                "Ask the site to check its machine and its network connection."
            )
            yield _create_alert("late", message, site_name)


def _find_late_sites(round_result: RoundDone) -> set[str]:
    """Return the sites that missed the deadline of `round_result`, or were slow in it.

    A site is slow if it took over twice the median time, and over a second longer than the median.
    """
    median_seconds = statistics.median_low(round_result.site_seconds.values() or [0])
    slow_sites = {
        name
        for name, seconds in round_result.site_seconds.items()
        if seconds > max(2 * median_seconds, median_seconds + 1)
    }
    return slow_sites | {name for name, condition in round_result.absent.items() if condition == "late"}


def _create_alert(kind: str, message: str, site: str | None = None) -> Alert:
    return Alert(kind=kind, site=site, message=message)
