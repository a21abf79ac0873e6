"""A site's register: stable, stratified splits, and counts that do not show who joined or left."""

import json
import tarfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.register import ListedSubject, Register, read_register
from fedmdd_client.governance.split_assignment import assign_splits, draw_independent_positions
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.subjects import Subject
from released.expected import RELEASED_DIRECTORY

LABELS = ("HC", "MDD", "BD")
label_lists = st.lists(st.integers(0, 2), min_size=3, max_size=120)


def make_subjects(labels, first_index=0):
    return [
        PreparedSubject(
            Subject(f"{index:04}", LABELS[label], {}), label, {}, {}, {}, frozenset({f"hash {index}"})
        )
        for index, label in enumerate(labels, first_index)
    ]


def enrol(register, subjects):
    """Enrol `subjects`, and return the split under the default study of each who takes part, by id."""
    positions = register.enrol_subjects(
        [ListedSubject(prepared.subject, set(prepared.fingerprints), True) for prepared in subjects]
    )
    return {
        participant.prepared.subject.id: participant.split
        for participant in assign_splits(subjects, positions, Study())
    }


def count_classes(subjects, splits):
    return Counter(prepared.label for prepared in subjects if prepared.subject.id in splits)


@given(st.integers(5, 200), st.text(max_size=5))
def test_each_class_is_split_in_the_proportions_of_the_study(class_size, secret):
    counts = Counter(enrol(Register(secret=secret), make_subjects([1] * class_size)).values())
    assert (
        abs(counts["test"] - 0.2 * class_size) <= 0.5 + 1e-9 >= abs(counts["validation"] - 0.15 * class_size)
    )


def test_tiny_classes_are_split_in_those_proportions_on_average():
    counts = Counter(
        split
        for secret in range(2000)
        for split in enrol(Register(secret=str(secret)), make_subjects([0] * 3)).values()
    )
    assert counts["test"] / 6000 == pytest.approx(0.2, abs=0.02)  # five standard errors


def test_secret_decides_who_is_a_test_subject():
    subjects = make_subjects([0, 1] * 20)
    assert (
        enrol(Register(secret="a"), subjects)
        == enrol(Register(secret="a"), subjects[::-1])
        != enrol(Register(secret="b"), subjects)
    )


@given(label_lists, label_lists, st.integers(0, 10))
def test_splits_are_stable_when_others_join_or_leave(labels, later_labels, leaving_count):
    register, subjects = Register(), make_subjects(labels)
    first_splits = enrol(register, subjects)
    register = Register.model_validate_json(register.model_dump_json())
    later_splits = enrol(register, subjects[leaving_count:] + make_subjects(later_labels, len(labels)))
    assert all(first_splits.get(subject_id, split) == split for subject_id, split in later_splits.items())


def test_batches_of_three_keep_the_proportions():
    register, subjects = Register(secret=""), make_subjects([0] * 99)
    for count in range(3, 100, 3):
        counts = Counter(enrol(register, subjects[:count]).values())
    assert counts["test"] == pytest.approx(20, abs=2) and counts["validation"] == pytest.approx(15, abs=2)


def test_new_subjects_wait_until_there_are_three():
    register, subjects = Register(), make_subjects([0, 1] * 8)
    assert [len(enrol(register, subjects[:count])) for count in range(10, 17)] == [10, 10, 10, 13, 13, 13, 16]


@given(st.integers(0, 29), st.booleans())
def test_departure_lowers_every_class_count_by_one(index, is_erased):
    register, subjects = Register(), make_subjects([0, 1, 2] * 10)
    first_splits, leaving = enrol(register, subjects), subjects[index]
    if is_erased:
        register.erase_member([leaving.subject.id], set(leaving.fingerprints))
        assert f'hash {index}"' not in register.model_dump_json()
    remaining = [prepared for prepared in subjects if prepared is not leaving]
    for _ in range(2):  # nobody else is retired at a later run
        later_splits = enrol(register, remaining)
        assert count_classes(subjects, later_splits) == {0: 9, 1: 9, 2: 9}
    assert {first_splits[subject_id] for subject_id in first_splits.keys() - later_splits} == {
        first_splits[leaving.subject.id]
    }
    if not is_erased:
        assert enrol(register, subjects) == first_splits


def test_large_departure_retires_nobody():
    register, subjects = Register(), make_subjects([0] * 10 + [1] * 10)
    enrol(register, subjects)
    assert len(enrol(register, subjects[5:])) == 15


def test_independent_positions_do_not_depend_on_other_subjects():
    subjects = make_subjects([0, 1] * 20)
    positions = draw_independent_positions(subjects, "a")
    assert (
        draw_independent_positions(subjects[5:], "a").items()
        < positions.items()
        != draw_independent_positions(subjects, "b").items()
    )


def test_test_subjects_of_a_stored_node_carry_over(tmp_path):
    with tarfile.open(RELEASED_DIRECTORY / "0.4.2/federation.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    members, records = (
        read_register(Ledger(tmp_path / "north")).members,
        (tmp_path / "north").glob("runs/*/roles.json"),
    )
    entries = [entry for path in records for entry in json.loads(path.read_bytes())["subjects"].values()]
    # A run with privacy.epsilon drew its own test subjects. Its entries lack the prefix hashes.
    grouped_entries = [entry for entry in entries if len(entry["recordings"]) > 1]
    test_hashes = {
        digest for entry in grouped_entries if entry["role"] == "test" for digest in entry["recordings"]
    }
    assert {(bool(member.hashes & test_hashes), member.position < 0.2) for member in members} == {
        (True, True),
        (False, False),
    }


def test_row_whose_recordings_arrive_or_are_removed_alone_reveals_no_class():
    def enrol_recorded(indices):
        listed = [
            ListedSubject(Subject(str(index), LABELS[index % 2], {"eeg": (Path("x"),)}), {str(index)}, True)
            if index in indices
            else ListedSubject(Subject(str(index), LABELS[index % 2], {}), set(), False)
            for index in range(13)
        ]
        return Counter(int(subject_id) % 2 for subject_id in register.enrol_subjects(listed))

    register = Register()
    assert enrol_recorded(range(10)) == enrol_recorded(range(11)) == {0: 5, 1: 5}
    assert enrol_recorded(range(1, 11)) == {0: 4, 1: 4}
    assert enrol_recorded(range(13)) == {0: 7, 1: 6}


def test_departure_just_after_a_migration_lowers_every_class_count(tmp_path):
    ledger, subjects = Ledger(tmp_path), make_subjects([0] * 6 + [1] * 6)
    members = [{"id": "old", "marks": [f"hash {index}"], "rank": index // 3 % 2 + 1} for index in range(12)]
    groups = [{"series": str(start // 6), "members": [start, start + 1, start + 2]} for start in (0, 3, 6, 9)]
    ledger.save_register(json.dumps({"secret": "", "members": members, "groups": groups}))
    assert count_classes(subjects, enrol(read_register(ledger), subjects[1:])) == {0: 5, 1: 5}


def test_late_outcomes_enter_three_at_a_time_and_a_withdrawal_hides_its_outcome():
    register = Register()
    listed = [
        ListedSubject(prepared.subject, set(prepared.fingerprints), True)
        for prepared in make_subjects([0, 1] * 6)
    ]
    register.enrol_subjects(listed)
    assert [len(register.enrol_for_outcome("response", listed[:count])) for count in (8, 9, 10, 11)] == [
        8,
        8,
        8,
        11,
    ]
    register.erase_member(["0000"], set())
    assert len(register.enrol_for_outcome("response", listed[1:11])) == 9 and len(register.waiting) == 1
