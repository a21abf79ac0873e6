"""The stages before training. Each adds statistics of the training subjects to the fitted study."""

import numpy as np

from fedmdd_common.analysis.markers import require_trainable_features
from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import MIN_VARIANCE, SPLITS, FittedStudy
from fedmdd_common.config.learning import TrainingSettings
from fedmdd_common.config.study import Study
from fedmdd_common.errors import FedmddError, TooFewClassesError
from fedmdd_common.formatting import format_name_list
from fedmdd_common.jobs.stages import preprocessing as stages
from fedmdd_common.jobs.stages.stage import Stage
from fedmdd_common.jobs.stages.vector import FieldValues
from fedmdd_common.models.file import format_array_name
from fedmdd_common.selection.swarm import Swarm
from fedmdd_common.tasks import get_task
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.jobs.train.standardisation import estimate_feature_statistics
from fedmdd_server.store.events import SelectionStep, SubjectsCounted


def select_trainable_signals(federation: Federation) -> FittedStudy:
    """Return a new fitted study with the signals that at least `privacy.min_sites` sites can train on.

    With fewer sites, a total would not hide each site's contribution. Adds notes on omitted signals and other
    limitations to the run. Raises TooFewClassesError if no signal is trainable.
    """
    run, study, roster = federation.run, federation.study, federation.roster
    require_trainable_features(study)
    join_responses, min_sites = roster.adverts.values(), study.privacy.min_sites
    single_class_site_count = sum(not join_response.trains for join_response in join_responses)
    fold_clause = " in some fold, since a class has too few subjects" if run.job.folds else ""
    cause = (
        f"At {single_class_site_count} of the sites, the training subjects are of a single "
        f"class{fold_clause}. There a model cannot tell the class from the equipment"
    )
    if not roster.trainable_signals:
        raise TooFewClassesError(
            f"{cause}. That leaves fewer than the {min_sites} sites of an aggregation. "
            "Invite another site that has both classes, or, if all sites share their equipment, "
            "set training.within_sites = false."
        )
    for signal in study.configured_signals:
        training_site_count = sum(signal in join_response.trains for join_response in join_responses)
        if signal not in roster.trainable_signals and (training_site_count or signal in study.signals):
            run.add_note(
                f"The {signal} encoder is left out: {training_site_count} sites can train it, "
                f"and an aggregation needs {min_sites}."
            )
    if single_class_site_count:
        run.add_note(f"{cause}, so those sites contribute only to the feature scaling.")

    if study.has_epsilon and not run.job.test:
        run.add_note(
            "A run with privacy.epsilon has its own test subjects. It may train on those of other runs."
        )
    if study.has_epsilon and study.federation.real_sites:
        run.add_note(
            "With privacy.epsilon, training and scores pool the sites, "
            "so a model can gain from identifying the site."
        )
    if study.has_noise and (unused_settings := _list_unused_settings(study)):
        run.add_note(
            "With noise, each subject takes one gradient step a round, so "
            f"{format_name_list(unused_settings)} had no "
            "effect."
        )
    return FittedStudy(study=study, signals=roster.trainable_signals)


def _list_unused_settings(study: Study) -> list[str]:
    """Return the settings of minibatch training that `study` changes from their defaults."""
    training, defaults = study.training, TrainingSettings()
    is_changed = {
        "training.optimizer": training.optimizer != defaults.optimizer,
        "training.batch_size": training.batch_size != defaults.batch_size,
        "training.local_epochs": training.local_epochs > 1,
        "the proximal term of fedprox": study.federation.strategy == "fedprox",
    }
    return [name for name, changed in is_changed.items() if changed]


def count_federation_subjects(federation: Federation, fitted: FittedStudy) -> FittedStudy:
    """Aggregate the subject counts by split, class and signal, and return `fitted` with them.

    For regression, it also sets the output offset to the mean training target. Records the counts and any
    warnings in the run. Raises TooFewClassesError if a run without `privacy.epsilon` has fewer than two
    training classes.
    """
    study, run = fitted.study, federation.run
    total = federation.aggregate_cached(stages.COUNT, fitted)
    counts_by_split = np.maximum(total["by_role"], 0)
    if not study.has_round_validation:
        counts_by_split[SPLITS.index("validation")] = 0
    if not run.list_events(SubjectsCounted):
        run.record_event(
            SubjectsCounted(
                subjects=dict(zip(SPLITS, counts_by_split.round().astype(int).tolist(), strict=True))
            )
        )

    if not study.has_epsilon:
        testing_site_count, site_count = total["testing_sites"].sum(), len(federation.roster.sites)
        if study.split.test and testing_site_count < site_count:
            run.add_note(
                f"{testing_site_count:.0f} of the {site_count} sites are large enough "
                "to hold out test subjects."
            )
        missing_classes = [
            name
            for name, subject_count in zip(study.classes, counts_by_split[0], strict=True)
            if not subject_count
        ]
        if len(study.classes) - len(missing_classes) < 2:
            raise TooFewClassesError(
                f"Training needs two classes, but no training subject is in {' or '.join(missing_classes)}."
            )
        if missing_classes and get_task(study).has_class_logits:
            run.add_note(
                f"No training subject is in {' or '.join(missing_classes)}, so the model cannot learn it."
            )
    count_fields = {
        "class_counts": tuple(counts_by_split[0].tolist()),
        "signal_counts": tuple(total["by_signal"].tolist()),
    }
    if total["goals"].size:  # regression starts from the mean target of the training subjects
        mean_target = (total["goals"] / counts_by_split[0].sum()).astype(np.float32)
        fitted = fitted.copy_with_arrays(
            {
                format_array_name("offset", signal_set): mean_target
                for signal_set in fitted.list_signal_subsets()
            }
        )
    return fitted.model_copy(update={"subjects": float(counts_by_split.sum()), **count_fields})


def fit_feature_statistics(federation: Federation, fitted: FittedStudy) -> FittedStudy:
    """Aggregate the mean and standard deviations that standardise each feature, into `fitted`.

    Returns the updated copy. A signal that is normalised against a federation-wide reference also gets
    "<signal>.reference": the means, then the mean squares. Every training subject has the same weight.
    """
    if fitted.study.has_noise:
        return estimate_feature_statistics(federation, fitted)
    for signal in filter(fitted.study.get_reference_size, fitted.signals):
        mean, mean_square = _aggregate_moments(federation, stages.REFERENCE, fitted, signal)
        fitted = fitted.copy_with_arrays(
            {f"{signal}.reference": np.append(mean, np.maximum(mean_square, mean**2 + MIN_VARIANCE))}
        )
    table_inputs = stages.MAGNITUDE.get_input_names(fitted)
    magnitudes = {
        input_name: federation.aggregate_cached(stages.MAGNITUDE, fitted, view=input_name)
        for input_name in table_inputs
    }
    for input_name in fitted.input_names:
        if input_name in magnitudes:
            fitted = _fit_table_statistics(federation, fitted, input_name, magnitudes[input_name])
        else:
            fitted = fitted.copy_with_statistics(
                input_name, _aggregate_moments(federation, stages.STATISTICS, fitted, input_name)
            )
    return fitted


def _fit_table_statistics(
    federation: Federation, fitted: FittedStudy, input_name: str, magnitude_total: FieldValues
) -> FittedStudy:
    """Return `fitted` with the mean, scale and log-transform flag of each column of `input_name`.

    `magnitude_total` has, per column, the counts of nonzero and nonpositive values, and the sums of the log
    absolute values and of their squares. Columns have arbitrary units, so each is aggregated in units of its
    geometric mean. A positive column is log-transformed if that makes it closer to normal (Box and Cox,
    1964).
    """
    log_mean, log_mean_square = magnitude_total["logs"] / np.maximum(magnitude_total["nonzero"], 1)
    unit = np.exp(log_mean)
    moments = _aggregate_moments(
        federation, stages.STATISTICS, fitted.copy_with_arrays({f"{input_name}.unit": unit}), input_name
    )
    log_mask = (magnitude_total["nonpositive"] == 0) & (
        log_mean_square - log_mean**2 < moments[1] - moments[0] ** 2
    )
    moments[:2] = np.where(log_mask, [log_mean, log_mean_square], moments[:2])
    arrays = fitted.copy_with_statistics(input_name, moments).arrays
    rescaled_arrays = {
        name: arrays[name] * np.where(log_mask, 1, unit)
        for name in (f"{input_name}.mean", f"{input_name}.scale")
    }
    arrays |= {
        name: array.astype(np.float32)
        for name, array in (rescaled_arrays | {f"{input_name}.logged": log_mask}).items()
    }
    return fitted.copy_with_arrays(arrays)


def select_features(federation: Federation, fitted: FittedStudy) -> FittedStudy:
    """Run the study's swarm feature selection, and return `fitted` with each input's selected indices.

    The server updates the population of feature masks, and the sites return the summed error of each mask.
    Returns `fitted` unchanged if the method is "none". Raises FedmddError if no site can evaluate the masks.
    """
    settings, run = fitted.study.selection, federation.run
    if settings.method == "none":
        return fitted
    selected_indices = {}
    for input_name in fitted.input_names:
        swarm = Swarm(len(fitted.arrays[f"{input_name}.mean"]), settings, fitted.study.seed)
        recorded_step_count = sum(event.signal == input_name for event in run.list_events(SelectionStep))
        for step in range(1, settings.iterations + 1):
            total = federation.aggregate_cached(
                stages.FITNESS, fitted, view=input_name, round=step, array=swarm.propose_masks()
            )
            if not total["subjects"]:
                raise FedmddError(
                    f"No site has enough training subjects with {input_name} to score a selection."
                )
            swarm.report_errors(total["errors"] / total["subjects"])
            if step > recorded_step_count:
                selected_count = int(swarm.best_mask.sum())
                run.record_event(
                    SelectionStep(
                        signal=input_name, iteration=step, fitness=swarm.best_fitness, features=selected_count
                    )
                )
        selected_indices[f"{input_name}.selected"] = np.flatnonzero(swarm.best_mask).astype(np.int32)
    return fitted.copy_with_arrays(selected_indices)


def _aggregate_moments(federation: Federation, stage: Stage, fitted: FittedStudy, input_name: str) -> Floats:
    """Aggregate `stage` for `input_name`, and return the feature moments (n_rows, n_features).

    They are averages over subjects. The rows are the means, the mean squares and, for the statistics stage,
    the within-window variances.
    """
    total = federation.aggregate_cached(stage, fitted, view=input_name)
    moments: Floats = np.vstack([total["means"], total["squares"]]) / np.maximum(total["subjects"], 1)
    return moments
