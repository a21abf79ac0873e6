"""Cross-validation folds, label shuffling and subgroup membership."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fedmdd.evaluation.folds import make_folds, shuffle_labels
from fedmdd_common.config.cross_validation import CrossValidationDesign
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.subgroups import find_subgroup_indices
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.signals import SIGNALS
from fedmdd_common.subjects import Subject
from fedmdd_common.tasks.labels import assign_classes


def create_subject(index):
    is_patient = index % 3 == 0
    recordings = dict.fromkeys(SIGNALS, (Path(str(index)),))
    subject = Subject(
        str(index),
        "MDD" if is_patient else "HC",
        recordings,
        site="abcd"[index % 4],
        scores={"phq9": 5 if is_patient else 0},
    )
    return PreparedSubject(subject, int(is_patient), dict.fromkeys(SIGNALS, np.zeros(1)), {}, {}, frozenset())


SUBJECTS = [create_subject(index) for index in range(45)]


@pytest.mark.parametrize("scheme", ["iid", "label-skew", "size-skew", "modality-skew", "site"])
def test_each_subject_is_held_out_once_and_trains_at_one_site(scheme):
    folds = make_folds(SUBJECTS, CrossValidationDesign(scheme), seed=1)
    assert sorted(index for fold in folds for index in fold.held_out) == list(range(45))
    site_assignments = {
        (subject.id, site_index)
        for fold in folds
        for site_index, shard in enumerate(fold.shards)
        for subject in shard
    }
    assert len(site_assignments) == 45
    for fold in folds:
        training_indices = [int(subject.id) for shard in fold.shards for subject in shard]
        assert sorted([*training_indices, *fold.held_out]) == list(range(45))
        # Each site in the table partitions its subjects separately, so each may add one more to a fold.
        held_out_counts = Counter(SUBJECTS[index].label for index in fold.held_out)
        assert held_out_counts == pytest.approx({0: 6, 1: 3}, abs=3)


def test_held_out_subjects_depend_on_seed_and_not_on_scheme():
    def get_held_out_indices(scheme, seed):
        return [fold.held_out for fold in make_folds(SUBJECTS, CrossValidationDesign(scheme), seed)]

    assert (
        get_held_out_indices("iid", 0)
        == get_held_out_indices("label-skew", 0)
        != get_held_out_indices("iid", 1)
    )


def test_leave_one_site_out_holds_out_each_site_and_rotates_the_rest():
    sites_by_fold = [
        (
            "".join({SUBJECTS[index].subject.site for index in fold.held_out}),
            ["".join({subject.site for subject in shard}) for shard in fold.shards],
        )
        for fold in make_folds(SUBJECTS, CrossValidationDesign("site", folds=None), seed=0)
    ]
    assert sites_by_fold == [("a", list("bcd")), ("b", list("cda")), ("c", list("dab")), ("d", list("abc"))]


@pytest.mark.parametrize(
    "study", [Study(classes=("HC", "MDD")), Study(target="phq9", classes=tuple(QUESTIONNAIRES["phq9"].bands))]
)
def test_label_shuffling_also_changes_labels_that_sites_read(study):
    shuffled = shuffle_labels(SUBJECTS, seed=0)
    shuffled_labels, true_labels = (
        [prepared.label for prepared in subjects] for subjects in (shuffled, SUBJECTS)
    )
    assert shuffled_labels != true_labels and sorted(shuffled_labels) == sorted(true_labels)
    assert (
        list(assign_classes([prepared.subject for prepared in shuffled], study, []).values())
        == shuffled_labels
    )
    assert [prepared.subject.recordings for prepared in shuffled] == [
        prepared.subject.recordings for prepared in SUBJECTS
    ]


@pytest.mark.parametrize(
    ("subjects", "design", "remedy"),
    [
        (SUBJECTS[:9], CrossValidationDesign(), "Use --folds 3"),
        (SUBJECTS[:3], CrossValidationDesign(sites=2), "data check"),
        (SUBJECTS[::4], CrossValidationDesign("site"), "needs two sites"),
        (
            [replace(SUBJECTS[0], subject=replace(SUBJECTS[0].subject, site=None))],
            CrossValidationDesign("site"),
            "site column",
        ),
    ],
)
def test_impossible_design_is_rejected_with_remedy(subjects, design, remedy):
    with pytest.raises(FedmddError, match=remedy):
        make_folds(subjects, design, seed=0)


def test_subgroups_exclude_subjects_with_missing_covariates():
    covariates = [(29.5, "F"), (30, None), (None, "F"), (60, "M")]
    subjects = [
        replace(SUBJECTS[0], subject=Subject("", None, {}, age=age, sex=sex)) for age, sex in covariates
    ]
    indices_by_subgroup = find_subgroup_indices(subjects, ["eeg"], [None] * 4)
    assert {name: indices.tolist() for (_, name), indices in indices_by_subgroup.items()} == {
        "F": [0, 2],
        "M": [3],
        "under 30": [0],
        "30 to 44": [1],
        "60 and over": [3],
    }
