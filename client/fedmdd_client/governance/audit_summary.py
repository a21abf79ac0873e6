"""The audit log in plain words: one line for each run, and one for each act of the staff."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

_ACTS = {
    ("approval", "plan"): "The analysis plan was approved",
    ("approval", "study"): "A study without noise was approved",
    ("approval", "model"): "A model from elsewhere was approved",
    ("approval", "run"): "One run was approved",
    ("revocation", "approvals"): "All approvals were ended",
    ("forget", "subject"): "A subject was withdrawn",
    ("decision", "table"): "The meaning of the table or the channels was changed",
    ("decision", "speaker"): "The patient was identified in a recording",
    ("decision", "exclusion"): "A recording was excluded",
    ("decision", "inclusion"): "An excluded recording was included again",
    ("decision", "erasure"): "The decisions about a withdrawn subject were deleted",
}


@dataclass
class Activity:
    """A run, or one act of the staff. `time` is that of its last entry, in ISO 8601."""

    time: str
    title: str
    sum_count: int = 0
    sent_bytes: int = 0
    has_model: bool = False
    refusals: dict[str, None] = field(default_factory=dict)  # the distinct reasons

    def describe(self) -> str:
        """Return the activity as sentences."""
        sentences = [f"{self.title}."]
        if self.sum_count:
            sentences.append(
                f"The node contributed to {self.sum_count} sums, and sent {self.sent_bytes / 1e6:,.2f} MB."
            )
        sentences += ["It received the model."] * self.has_model
        return " ".join(
            [
                *sentences,
                *(f"At some point it refused a request, because {reason}" for reason in self.refusals),
            ]
        )


def summarise_audit_entries(entries: Iterable[Mapping[str, Any]]) -> list[Activity]:
    """Return the activities in the audit log's `entries`, oldest first."""
    activities: dict[object, Activity] = {}
    for index, entry in enumerate(entries):
        event, kind, run_id = entry["event"], entry.get("kind", ""), entry.get("run")
        if not run_id:
            if event not in ("request", "release"):
                title = _ACTS.get((event, kind), f"{event.capitalize()} ({kind}):")
                activities[index] = Activity(entry["time"], f"{title} {entry.get('reason', '')}".strip(" ."))
            continue
        activity = activities.setdefault(run_id, Activity(entry["time"], f"Run {run_id}"))
        activity.time = entry["time"]
        if entry.get("by"):
            activity.title = f"Run {run_id} of the job {entry['job']} was requested by {entry['by']}"
        if event == "refusal":
            activity.refusals[entry["reason"]] = None
        elif event == "release":
            activity.sum_count += entry.get("sums", kind == "sum")
            activity.sent_bytes += entry["size"]
            activity.has_model |= kind == "deliver"
    return sorted(activities.values(), key=lambda activity: activity.time)
