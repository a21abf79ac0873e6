"""KWHO feature selection: its fitness function, its optimiser and the scikit-learn selector."""

from functools import partial

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.feature_selection import SelectFdr, f_classif
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from fedmdd_common.config.selection import SelectionSettings
from fedmdd_common.selection.fitness import Fitness
from fedmdd_common.selection.selector import KwhoSelector
from fedmdd_common.selection.swarm import Swarm

METHODS = ["kwho", "grey-wolf", "krill-herd"]
KWHO = SelectionSettings(method="kwho")
SEEDS = range(10)


def simulate_subjects(rng, informative_indices, subject_count, feature_count=2000):
    """Return the features (3 * subject_count, feature_count), labels and subject index of each row.

    Each synthetic subject has three rows. At the features `informative_indices`, the class means differ by
    0.8 between-subject standard deviations.
    """
    labels = np.arange(subject_count) % 2
    subject_means = rng.standard_normal((subject_count, feature_count), np.float32)
    subject_means[:, informative_indices] += 0.8 * (labels[:, None] - 0.5)
    groups = np.repeat(np.arange(subject_count), 3)
    return (
        subject_means[groups] + 0.5 * rng.standard_normal((3 * subject_count, feature_count), np.float32),
        labels[groups],
        groups,
    )


def evaluate_selectors(seed, selectors, shuffle=False):
    """Return [test accuracy, selected count, selected informative count] for each of `selectors`.

    A selector maps (rows, labels, groups, seed) to a feature mask. It and a logistic regression are fitted on
    120 synthetic subjects and tested on 1,000 others. With `shuffle`, the training labels are permuted.
    """
    rng = np.random.default_rng(seed)
    informative_indices = rng.choice(2000, 30, replace=False)
    rows, labels, groups = simulate_subjects(rng, informative_indices, 120)
    test_rows, test_labels, _ = simulate_subjects(rng, informative_indices, 1000)
    test_rows, test_labels = test_rows.reshape(1000, 3, -1).mean(axis=1), test_labels[::3]
    if shuffle:
        labels = rng.permutation(labels[::3])[groups]
    results = []
    for select_features in selectors:
        mask = select_features(rows, labels, groups, seed)
        model = LogisticRegression().fit(rows[:, mask], labels)
        results.append(
            [model.score(test_rows[:, mask], test_labels), mask.sum(), mask[informative_indices].sum()]
        )
    return results


def select_with_swarm(method, rows, labels, groups, seed):
    return (
        KwhoSelector(SelectionSettings(method=method), random_state=seed).fit(rows, labels, groups).support_
    )


def select_all_features(rows, labels, groups, seed):
    return np.ones(rows.shape[1], bool)


def select_with_random_search(rows, labels, groups, seed):
    """Return the random boolean feature mask (n_features,) with the lowest `Fitness` error.

    It tries as many masks as KWHO evaluates. `groups` holds the subject index of each of `rows`.
    """
    masks = np.random.default_rng([seed, 1]).random((KWHO.population * KWHO.iterations, rows.shape[1])) < 0.5
    return masks[
        Fitness((rows - rows.mean(axis=0)) / rows.std(axis=0), labels, groups).sum_errors(masks).argmin()
    ]


def select_with_f_test(rows, labels, groups, seed):
    return (
        SelectFdr(f_classif).fit(rows.reshape(len(rows) // 3, 3, -1).mean(axis=1), labels[::3]).get_support()
    )


def test_kwho_outperforms_all_features_and_random_search_on_held_out_subjects():
    selectors = {method: partial(select_with_swarm, method) for method in METHODS}
    selectors |= {
        "all": select_all_features,
        "random": select_with_random_search,
        "univariate": select_with_f_test,
    }
    results = dict(
        zip(
            selectors,
            np.stack([evaluate_selectors(seed, selectors.values()) for seed in SEEDS], axis=1),
            strict=True,
        )
    )
    for name, result in results.items():
        accuracy, selected_count, informative_count = result.mean(axis=0)
        print(
            f"{name}: {accuracy:.3f} ({result[:, 0].std(ddof=1):.3f}), "
            f"{selected_count:.0f} selected, {informative_count:.1f} informative"
        )
    for baseline in ("all", "random"):
        gains = results["kwho"][:, 0] - results[baseline][:, 0]
        standard_error = gains.std(ddof=1) / len(gains) ** 0.5
        print(f"over {baseline}: {gains.mean():.3f}, standard error {standard_error:.3f}")
        assert (
            gains.mean() > 2.26 * standard_error
        )  # the 95% interval of a paired t with 9 degrees of freedom


def test_kwho_is_at_chance_on_shuffled_labels():
    accuracy = np.mean(
        [evaluate_selectors(seed, [partial(select_with_swarm, "kwho")], shuffle=True)[0][0] for seed in SEEDS]
    )
    print(f"shuffled: {accuracy:.3f}")
    assert accuracy == pytest.approx(0.5, abs=0.04)


def test_fitness_matches_explicit_leave_one_subject_out_error():
    rng = np.random.default_rng(0)
    labels = np.array([0, 0, 0, 0, 3, 3, 3, 4, 4, 7])
    rows = rng.standard_normal((10, 2, 40)) + labels[:, None, None] / 5
    masks = rng.random((4, 40)) < 0.5
    fitness = Fitness(rows.reshape(20, 40), labels.repeat(2), np.arange(10).repeat(2))
    assert fitness.subject_count == 9
    for mask, actual in zip(masks, fitness.sum_errors(masks), strict=True):
        means, classes = rows.mean(axis=1)[:, mask], np.unique(labels)
        variance = sum(
            means[labels == label].var(axis=0).sum() * (labels == label).sum() for label in classes
        ) / (10 - 4)
        logits = np.empty((9, 4))
        for subject_index, class_index in np.ndindex(9, 4):
            remaining_means = means[(labels == classes[class_index]) & (np.arange(10) != subject_index)]
            logits[subject_index, class_index] = (
                variance / len(remaining_means)
                - ((means[subject_index] - remaining_means.mean(axis=0)) ** 2).sum()
            )
        logits -= logits.mean(axis=1, keepdims=True)
        exponentials = np.exp(logits / logits.std())
        true_probabilities = (exponentials / exponentials.sum(axis=1, keepdims=True))[
            labels[:9, None] == classes
        ]
        assert actual == pytest.approx((1 - true_probabilities).sum(), rel=1e-4)


def test_fitness_is_at_chance_despite_repeated_rows_and_class_imbalance():
    rng = np.random.default_rng(0)
    groups, errors = np.arange(20).repeat(5), []
    for _ in range(200):
        rows = rng.standard_normal((20, 500))[groups]
        errors.append(Fitness(rows, groups < 5, groups).sum_errors(np.ones((1, 500), bool)) / 20)
    assert np.mean(errors) == pytest.approx(0.5, abs=0.03)


def test_fitness_of_single_class_site_prefers_features_shifted_from_global_mean():
    rows = np.random.default_rng(0).standard_normal((8, 40)) + (np.arange(40) < 20)
    masks = np.array([np.arange(40) < 20, np.arange(40) >= 20])
    shifted_error, unshifted_error = Fitness(rows, np.ones(8), np.arange(8)).sum_errors(masks) / 8
    assert shifted_error < 0.2 < unshifted_error


@pytest.mark.parametrize(
    ("labels", "expected_count"), [([], 0), ([1], 0), ([0, 1], 0), ([1, 1], 2), ([0, 0, 1], 2)]
)
@pytest.mark.parametrize("scale", [0, 1])
def test_sum_errors_is_bounded_for_very_small_sites(labels, expected_count, scale):
    rows = scale * np.random.default_rng(0).standard_normal((len(labels), 5))
    fitness = Fitness(rows, np.array(labels, int), np.arange(len(labels)))
    sums = fitness.sum_errors(np.tri(5, dtype=bool))
    assert fitness.subject_count == expected_count
    assert ((sums >= 0) & (sums <= expected_count)).all()


def test_swarm_selects_informative_features_from_errors_summed_over_sites():
    rng = np.random.default_rng(0)
    sites = [Fitness(*simulate_subjects(rng, np.arange(10), 40, feature_count=200)) for _ in range(4)]
    swarm = Swarm(200, KWHO, 0)
    for _ in range(KWHO.iterations):
        swarm.report_errors(sum(site.sum_errors(swarm.propose_masks()) for site in sites) / 160)
    assert swarm.best_mask[:10].sum() >= 9
    assert swarm.best_mask[10:].mean() < 0.45


@pytest.mark.parametrize("method", METHODS)
def test_swarm_converges_deterministically_to_known_optimum(method):
    target, settings = np.arange(40) % 3 == 0, SelectionSettings(method=method)
    swarms, history = [Swarm(40, settings, 5), Swarm(40, settings, 5)], []
    for _ in range(settings.iterations):
        np.testing.assert_array_equal(swarms[0].propose_masks(), swarms[1].propose_masks())
        for swarm in swarms:
            swarm.report_errors((swarm.propose_masks() != target).mean(axis=1))
        history.append(swarms[0].best_fitness)
    assert (np.diff(history) <= 0).all()
    # Random search with the same budget gets about 10 features wrong.
    assert (swarms[0].best_mask != target).sum() <= 4


@pytest.mark.parametrize("feature_count", [1, 3, 16_000])
def test_swarm_never_proposes_empty_mask_when_errors_tie(feature_count):
    swarm = Swarm(feature_count, SelectionSettings(method="kwho", start_share=0.01, iterations=6), 0)
    for _ in range(6):
        assert swarm.propose_masks().any(axis=1).all()
        swarm.report_errors(np.zeros(30))
    assert swarm.best_mask.any()


def test_kwho_selector_accepts_groups_in_pipeline():
    rows, labels, groups = simulate_subjects(np.random.default_rng(0), np.arange(10), 40, feature_count=100)
    pipeline = clone(make_pipeline(KwhoSelector(), LogisticRegression()))
    pipeline.fit(rows, labels, kwhoselector__groups=groups)
    assert pipeline[1].n_features_in_ == pipeline[0].get_support().sum() < 100
    with pytest.raises(ValueError, match="more than one class"):
        KwhoSelector().fit(rows, 0 * labels, groups)
