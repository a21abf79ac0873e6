"""Local cross-validation: leakage, chance level, unusual sites and model variants. The data is synthetic."""

from dataclasses import replace

import numpy as np
import pytest

from fedmdd.evaluation.fold_training import TrainingSpec, train_and_predict
from fedmdd.evaluation.variants import ModelVariant, build_model_variants
from fedmdd.simulation.in_process import train_in_process
from fedmdd.synthetic import synthesize
from fedmdd_common.config.cross_validation import CrossValidationDesign, build_linear_baseline
from fedmdd_common.config.load import load_study
from fedmdd_common.config.study import Study
from fedmdd_common.statistics.intervals import estimate_difference, estimate_metrics
from support.commands import FULL_SIZE

MODES = ("pooled", "federated", "alone")


def replace_subject_fields(prepared, **changes):
    return replace(prepared, subject=replace(prepared.subject, **changes))


def test_held_out_subject_does_not_leak_into_any_fitted_step(
    small_cohort, linear_study, cohort_loader, cross_validator
):
    """Replacing a subject's recordings, label, age and sex changes no other prediction of the same fold."""
    study_with_all_steps = linear_study.copy_with_changes(
        speech={"vtln": True, "augmented_copies": 1},
        selection={"method": "kwho", "population": 4, "iterations": 2},
        federation={"patience": 1},
    )
    cohort, subjects, study = cohort_loader(small_cohort, study_with_all_steps)
    multimodal_subjects = [prepared for prepared in subjects if len(prepared.windows) == 2]
    subjects = [
        replace_subject_fields(prepared, site="abc"[index % 3])
        for index, prepared in enumerate(multimodal_subjects[:-1])
    ]
    original, replacement = subjects[0], multimodal_subjects[-1]
    assert original.label != replacement.label
    swapped = replace_subject_fields(
        replacement, id=original.subject.id, site="a", age=99, sex="MF"[original.subject.sex == "M"]
    )
    modes = MODES if FULL_SIZE else ["federated"]
    variants = [
        *(ModelVariant("linear", mode, study) for mode in modes),
        ModelVariant("age and sex", "pooled", None),
    ]
    design = CrossValidationDesign(
        "site", folds=None
    )  # only leave-one-site-out folds do not depend on labels
    predictions_before, _ = cross_validator(cohort, subjects, study, variants, design)
    predictions_after, _ = cross_validator(cohort, [swapped, *subjects[1:]], study, variants, design)
    for variant in variants:
        is_different = predictions_before[variant].probabilities != predictions_after[variant].probabilities
        has_changed = is_different.any(axis=(0, 2))
        assert not has_changed[3::3].any(), variant.name
        assert has_changed[1::3].all(), (
            f"{variant.name}: predictions must change in folds that train on the subject"
        )


def test_every_mode_is_at_chance_level_with_shuffled_labels(
    eeg_cohort, linear_study, cohort_loader, cross_validator
):
    cohort, subjects, study = cohort_loader(
        eeg_cohort, Study() if FULL_SIZE else linear_study.copy_with_changes(federation={"rounds": 1})
    )
    repeat_count = 40 if FULL_SIZE else 5
    variants = [ModelVariant("model", mode, study, shuffled=True) for mode in MODES]
    shuffled_predictions, _ = cross_validator(
        cohort, subjects, study, variants, CrossValidationDesign(sites=2, folds=2, repeats=repeat_count)
    )
    # Three standard errors. The AUC of one shuffle varies slightly more than that of independent guesses.
    tolerance = 3 * 0.65 / np.sqrt(len(subjects) * repeat_count)
    for predictions in shuffled_predictions.values():
        assert len(np.unique(predictions.labels, axis=0)) == repeat_count
        metrics = estimate_metrics(predictions, positive_index=1)
        assert [metrics.balanced_accuracy, metrics.auc] == pytest.approx([0.5] * 2, abs=tolerance)
    unshuffled_predictions, _ = cross_validator(
        cohort,
        subjects,
        study,
        [ModelVariant("model", mode, study) for mode in MODES],
        CrossValidationDesign(sites=2, folds=2),
    )
    assert all(
        estimate_metrics(predictions, positive_index=1).intervals["auc"][0] > 0.5 + tolerance
        for predictions in unshuffled_predictions.values()
    )


def test_multimodal_model_outperforms_each_single_signal(
    tmp_path, linear_study, cohort_loader, cross_validator
):
    subject_count = 800 if FULL_SIZE else 240
    synthesize(tmp_path, subjects=subject_count, effect=0.8, eeg_seconds=12, audio_files=1, audio_seconds=3)
    cohort, subjects, study = cohort_loader(tmp_path, Study() if FULL_SIZE else linear_study)
    subjects = [prepared for prepared in subjects if len(prepared.windows) == 2]
    multimodal_variant, *unimodal_variants = variants = [
        ModelVariant(str(signals), "federated", study.copy_with_changes(signals=signals))
        for signals in (["eeg", "speech"], ["eeg"], ["speech"])
    ]
    predictions, _ = cross_validator(
        cohort, subjects, study, variants, CrossValidationDesign(folds=5 if FULL_SIZE else 2)
    )
    for variant in unimodal_variants:
        gain = estimate_difference(predictions[multimodal_variant], predictions[variant], positive_index=1)
        # At the small size the gain is about two standard errors, too little for the interval to exclude 0.
        assert (gain.intervals["auc"][0] if FULL_SIZE else gain.auc) > 0, variant.name


def test_single_site_mode_handles_site_with_one_class_or_missing_signal(
    small_cohort, linear_study, cohort_loader, cross_validator
):
    cohort, subjects, study = cohort_loader(small_cohort, linear_study)
    patients = [prepared for prepared in subjects if prepared.label][:4]
    other_subjects = [
        prepared for prepared in subjects if all(prepared is not patient for patient in patients)
    ]
    subjects = [replace_subject_fields(prepared, site="patients only") for prepared in patients] + [
        replace_subject_fields(
            prepared, site="EEG only", recordings={"eeg": prepared.subject.recordings["eeg"]}
        )
        if "eeg" in prepared.windows and index % 2
        else replace_subject_fields(prepared, site="all")
        for index, prepared in enumerate(other_subjects)
    ]
    variant = ModelVariant("linear", "alone", study)
    predictions, notes = cross_validator(
        cohort, subjects, study, [variant], CrossValidationDesign("site", folds=2)
    )
    eeg_only, _, patients_only = predictions[variant].probabilities
    assert (patients_only[:, 1] >= 0.5).all()
    assert [(row == 0.5).all() for row in eeg_only] == [
        "eeg" not in prepared.windows for prepared in subjects
    ]
    for expected_note in ("all of one class", "had no speech", "got equal probabilities"):
        assert any(expected_note in note for note in notes), notes


def test_site_with_two_subjects_trains_on_both(eeg_cohort, linear_study, cohort_loader):
    cohort, prepared_subjects, study = cohort_loader(eeg_cohort, linear_study)
    subjects = tuple(prepared.subject for prepared in prepared_subjects)
    predictions = train_and_predict(
        cohort, TrainingSpec(study, ((subjects[0], subjects[-1]),), subjects[1:-1])
    )
    assert predictions.probabilities[:, 1].std() > 0


def test_secure_aggregation_does_not_change_weights(eeg_cohort, linear_study, cohort_loader):
    cohort, subjects, study = cohort_loader(eeg_cohort, linear_study)
    shards = [subjects[site_index::3] for site_index in range(3)]
    masked, unmasked = (
        train_in_process(
            cohort, shards, study.copy_with_changes(privacy={"secure_aggregation": enabled, "noise": False})
        )
        for enabled in (True, False)
    )
    assert masked.weights.any() and np.array_equal(masked.weights, unmasked.weights)


def test_each_strategy_trains_distinct_model_on_same_folds(
    eeg_cohort, linear_study, cohort_loader, cross_validator
):
    cohort, subjects, study = cohort_loader(eeg_cohort, linear_study)
    strategies = ["fedavg", "fedprox", "fedadam", "fedavgm"]
    variants, pairs = build_model_variants(
        study, ["federated"], strategies=strategies, shuffled=False, has_demographics=False
    )
    assert [variant.study.federation.strategy for variant in variants] == strategies
    assert pairs == [(variant, variants[0]) for variant in variants[1:]]
    predictions, _ = cross_validator(
        cohort, subjects, study, variants, CrossValidationDesign("label-skew", sites=2, folds=2)
    )
    assert len({prediction.probabilities.tobytes() for prediction in predictions.values()}) == 4


def test_linear_baseline_keeps_study_features_without_selection():
    baseline = build_linear_baseline(
        load_study("kwho-cnn").copy_with_changes(target="bdi", eeg={"channels": ["Cz"]})
    )
    assert (baseline.get_signal_settings("speech"), baseline.selection) == (
        load_study("kwho-cnn").get_signal_settings("speech"),
        Study().selection,
    )
    assert (baseline.model.encoder, baseline.target, baseline.get_signal_settings("eeg").channels) == (
        "linear",
        "bdi",
        ("Cz",),
    )
