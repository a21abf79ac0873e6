"""The site's persistent register of subjects, which fixes their splits and hides who joined or left.

Each member has a position between 0 and 1, from which any study's split follows. Class counts are released
without noise, so a change in them must not reveal one subject's class. New subjects therefore enter three or
more at a time, and a subject who leaves retires one of each other class.
"""

import bisect
import json
import secrets
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from fedmdd_client.governance.content_hashes import compute_json_digest
from fedmdd_client.governance.ledger import Ledger
from fedmdd_common.config.learning import SplitSettings
from fedmdd_common.datasets.description.records import MIN_CELL_COUNT
from fedmdd_common.datasets.random_split import hash_to_unit_interval
from fedmdd_common.subjects import Subject
from fedmdd_common.tasks.labels import get_diagnosis

MIN_BATCH_SIZE = 3
# A migrated member's `diagnosis` is this plus their group's series, whose members share site, class and
# signals.
_SERIES_PREFIX = "series "
_WAITING_REASON = f"new subjects enter {MIN_BATCH_SIZE} or more at a time"
_RETIRED_REASON = "their absence hides the class of a subject who left"


class Member(BaseModel):
    """A subject who is or was at the site. Its texts are digests."""

    id: str
    hashes: set[str]  # of the subject's recordings, which identify them under any id
    position: float
    site: str = ""  # in the subject table
    diagnosis: str = ""
    signals: str = ""
    was_counted: bool = False  # whether a run has used the subject
    has_left: bool = False
    retired_for: int | None = None  # the index of the member whose departure this one's absence hides


@dataclass(frozen=True)
class ListedSubject:
    """A row of the subject table, with the hashes of its recordings, and whether the run's study
    can use it.
    """

    subject: Subject
    hashes: set[str]
    is_usable: bool


class Register(BaseModel):
    """The site's members, and the secret that keys their order."""

    secret: str = Field(default_factory=lambda: secrets.token_hex(32))
    members: list[Member] = Field(default_factory=list)
    waiting: dict[str, str] = Field(default_factory=dict)  # by subject id: why the latest run left them out

    # A register for each outcome, by its key, whose members enter when they have one, and whose class it is.
    outcomes: dict[str, "Register"] = Field(default_factory=dict)

    def enrol_for_outcome(self, key: str, listed: Sequence[ListedSubject]) -> dict[str, float]:
        """Enrol `listed`, whose labels are their outcomes, in the register of the outcome `key`."""
        register = self.outcomes.setdefault(key, Register(secret=self.secret))
        positions, self.waiting = register.enrol_subjects(listed), register.waiting
        return positions

    def enrol_subjects(self, listed: Sequence[ListedSubject]) -> dict[str, float]:
        """Update the register from all `listed` subjects, and return the position of each who may take part,
        by id.
        """
        indices = self._recognise_members(listed)
        self._hide_departures(set(indices.values()))
        usable = [entry for entry in listed if entry.is_usable]
        counted_ids = {subject_id for subject_id, index in indices.items() if self.members[index].was_counted}
        uncounted = [entry for entry in usable if entry.subject.id not in counted_ids]
        if len(uncounted) >= MIN_BATCH_SIZE or not any(member.was_counted for member in self.members):
            indices |= self._add_members([entry for entry in uncounted if entry.subject.id not in indices])
            for entry in uncounted:
                self.members[indices[entry.subject.id]].was_counted = True
        positions, self.waiting = {}, {}
        for subject_id in (entry.subject.id for entry in usable):
            member = self.members[indices[subject_id]] if subject_id in indices else None
            if not (member and member.was_counted):
                self.waiting[subject_id] = _WAITING_REASON
            elif member.retired_for is not None:
                self.waiting[subject_id] = _RETIRED_REASON
            else:
                positions[subject_id] = member.position
        return positions

    def erase_member(self, subject_ids: Collection[str], hashes: set[str]) -> None:
        """Delete what identifies the member who has one of `subject_ids` or `hashes`, who then counts as
        absent.
        """
        for register in self.outcomes.values():
            register.erase_member(subject_ids, hashes)
        id_digests = set(map(self._compute_digest, subject_ids))
        for member in self.members:
            if member.hashes & hashes or member.id in id_digests:
                member.id, member.hashes = "", set()

    def _recognise_members(self, listed: Sequence[ListedSubject]) -> dict[str, int]:
        """Return the member index of each of `listed` who has one, by subject id, and update those members.

        A subject is recognised by their recordings, or else by the id of a member whose recordings are gone.
        A row that has lost all its recordings counts as absent.
        """
        hash_counts = Counter(digest for entry in listed for digest in entry.hashes)
        index_by_hash = {
            digest: index for index, member in enumerate(self.members) for digest in member.hashes
        }
        matches: dict[int, ListedSubject] = {}
        unmatched = []
        for entry in listed:
            found = [
                index_by_hash[digest]
                for digest in entry.hashes & index_by_hash.keys()
                if hash_counts[digest] == 1
            ]
            if not found:
                unmatched.append(entry)
            elif (index := min(found)) in matches:  # one member's recordings are now two subjects'
                self.members.append(Member(id="", hashes=set(), position=self.members[index].position))
                matches[len(self.members) - 1] = entry
            else:
                matches[index] = entry
        index_by_id = {member.id: index for index, member in enumerate(self.members) if index not in matches}
        for entry in unmatched:
            if (id_index := index_by_id.get(self._compute_digest(entry.subject.id))) is not None:
                matches[id_index] = entry
        matches = {
            index: entry for index, entry in matches.items() if not self._has_lost_recordings(index, entry)
        }
        descriptions = {index: self._describe_subject(entry.subject) for index, entry in matches.items()}
        descriptions_by_series = {self.members[index].diagnosis: descriptions[index] for index in matches}
        for index, member in enumerate(self.members):
            if index in matches:
                hashes = member.hashes | {
                    digest for digest in matches[index].hashes if hash_counts[digest] == 1
                }
                self.members[index] = member.model_copy(update=descriptions[index] | {"hashes": hashes})
            elif member.diagnosis.startswith(_SERIES_PREFIX):
                description = descriptions_by_series.get(member.diagnosis, {})
                self.members[index] = member.model_copy(update=description | {"id": member.id})
        return {entry.subject.id: index for index, entry in matches.items()}

    def _has_lost_recordings(self, index: int, entry: ListedSubject) -> bool:
        """Return whether the member at `index` had recordings, and their row `entry` is unusable
        without any.
        """
        had_recordings = self.members[index].signals not in ("", self._compute_digest([]))
        return had_recordings and not (entry.subject.recordings or entry.is_usable)

    def _hide_departures(self, present_indices: set[int]) -> None:
        """Retire a member of each other class for every counted member who has newly left, and undo that on a
        return.

        The retired member resembles the one who left in site, signals and position, so that no count tells
        them apart. Positions are random, so it is a random draw. Nobody is retired if `MIN_CELL_COUNT` or
        more leave at once.
        """
        departed_indices = []
        for index, member in enumerate(self.members):
            if (
                index not in present_indices
                and not member.has_left
                and member.was_counted
                and member.retired_for is None
            ):
                departed_indices.append(index)
            member.has_left = index not in present_indices
            member.retired_for = None if member.retired_for in present_indices else member.retired_for
        for index in departed_indices if len(departed_indices) < MIN_CELL_COUNT else ():
            departed, candidates_by_class = self.members[index], defaultdict(list)
            for member in (self.members[present_index] for present_index in sorted(present_indices)):
                if (
                    member.was_counted
                    and member.retired_for is None
                    and member.diagnosis != departed.diagnosis
                ):
                    candidates_by_class[member.diagnosis].append(member)
            for candidates in candidates_by_class.values():
                min(candidates, key=lambda member: _measure_difference(member, departed)).retired_for = index
        for member in self.members:
            if not member.id:  # erased
                member.site = member.diagnosis = member.signals = ""

    def _add_members(self, newcomers: Sequence[ListedSubject]) -> dict[str, int]:
        """Add `newcomers` in a keyed random order, stratified by site and class. Return their indices by
        subject id.
        """
        strata, indices = defaultdict(list), {}
        hash_counts = Counter(digest for entry in newcomers for digest in entry.hashes)
        for entry in sorted(newcomers, key=lambda entry: self._compute_digest(entry.subject.id)):
            description = self._describe_subject(entry.subject)
            strata[description["site"], description["diagnosis"]].append((entry, description))
        for (site, diagnosis), entries in strata.items():
            taken_positions = [
                member.position
                for member in self.members
                if (member.site, member.diagnosis) == (site, diagnosis) and not member.has_left
            ]
            positions = _spread_positions(
                taken_positions, len(entries), hash_to_unit_interval(self.secret, site)
            )
            for (entry, description), position in zip(entries, positions, strict=True):
                indices[entry.subject.id] = len(self.members)
                hashes = {digest for digest in entry.hashes if hash_counts[digest] == 1}
                self.members.append(Member(**description, hashes=hashes, position=position))
        return indices

    def _describe_subject(self, subject: Subject) -> dict[str, Any]:
        """Return the digests of the id, site, diagnosis and signals of `subject`, as fields of a `Member`."""
        values = {
            "id": subject.id,
            "site": subject.site,
            "diagnosis": get_diagnosis(subject),
            "signals": sorted(subject.recordings),
        }
        return {name: self._compute_digest(value) for name, value in values.items()}

    def _compute_digest(self, value: object) -> str:
        return compute_json_digest(self.secret, value)


def read_register(ledger: Ledger) -> Register:
    """Return the register in `ledger`, or a new one. A register of groups, from ledger format 2, is
    migrated.
    """
    values = json.loads(ledger.get_register() or "{}")
    return _migrate_groups(values) if "groups" in values else Register.model_validate(values)


def _spread_positions(taken_positions: Sequence[float], count: int, random_offset: float) -> list[float]:
    """Return `count` positions that, together with `taken_positions`, are spread evenly between 0 and 1.

    Each split then gets its fraction of the subjects, rounded. For three or four subjects rounding would be
    biased, so `random_offset` shifts the positions. One or two subjects get middle positions, so that they
    train.
    """
    total = len(taken_positions) + count
    offset = random_offset if total in (3, 4) else 0.5
    free_positions = [(index + offset) / total for index in range(total)]
    for position in sorted(taken_positions):
        index = bisect.bisect(free_positions, position)
        neighbours = free_positions[max(index - 1, 0) : index + 1]
        free_positions.remove(min(neighbours, key=lambda neighbour: abs(neighbour - position)))
    return free_positions


def _measure_difference(member: Member, other: Member) -> tuple[bool, bool, float]:
    """Return a sort key for how much two members differ: in site, then in signals, then in position."""
    return member.site != other.site, member.signals != other.signals, abs(member.position - other.position)


def _migrate_groups(values: dict[str, Any]) -> Register:
    """Return the register for the groups in `values`. Their test subjects stay the test subjects, and no
    others.

    A group's rank gave its position through multiples of the golden ratio. Within each class, the test
    subjects are now spread over the default test split's positions, and the others over the rest.
    """
    register, test_fraction = Register(secret=values["secret"]), SplitSettings().test
    series_by_index = {index: group["series"] for group in values["groups"] for index in group["members"]}
    strata = defaultdict(list)
    for index, member in enumerate(values["members"]):
        position = (member["rank"] - 1) * (5**0.5 - 1) / 2 % 1 if member["rank"] else 0.5
        series = series_by_index.get(index)
        group_fields = {"diagnosis": _SERIES_PREFIX + series, "was_counted": True} if series else {}
        register.members.append(
            Member(id=member["id"], hashes=member["marks"], position=position, **group_fields)
        )
        strata[series, position < test_fraction].append(register.members[-1])
    for (_, is_test), members in strata.items():
        start, end = (0, test_fraction) if is_test else (test_fraction, 1)
        members.sort(key=lambda member: (member.position, member.id))
        for index, member in enumerate(members):
            member.position = start + (end - start) * (index + 0.5) / len(members)
    return register
