"""The stage handlers before training: the input inventory, the counts, feature statistics and selection."""

from collections.abc import Iterator

import numpy as np

from fedmdd_client.cohort.site_cohort import SiteCohort
from fedmdd_client.handlers.stage_handler import Contributions, SiteMetrics
from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import SPLITS, compress_values, compute_window_moments
from fedmdd_common.jobs.stages.vector import FieldValues
from fedmdd_common.privacy.standardisation import STEPS, Estimates
from fedmdd_common.protocol.messages import Request
from fedmdd_common.selection.fitness import Fitness
from fedmdd_common.signals import SIGNALS
from fedmdd_common.tasks import get_task


def report_available_inputs(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield, by signal, a flag for each possible electrode: whether nearly all subjects have it.

    A last flag is set if any other is. It covers only the signals whose electrodes the study does not list
    yet.
    """
    open_inventories = request.fitted.study.get_unresolved_inventories()
    common_masks = {
        signal: cohort.get_common_input_mask(signal, signal_inventory)
        for signal, signal_inventory in open_inventories.items()
        if signal_inventory.candidates
    }
    yield {signal: np.append(mask, mask.any()) for signal, mask in common_masks.items()}


def count_subjects(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the subject counts by split and class, and the training subjects' signal counts and target sums.

    Without `privacy.epsilon` it also flags whether the site has a test set.
    """
    fitted, study = request.fitted, request.fitted.study
    task = get_task(study)
    labels_by_split = [
        [subject.label or 0 for subject in cohort.get_subjects(split, fitted.signals)] for split in SPLITS
    ]
    yield {
        "by_role": [
            [labels.count(label) for label in range(len(study.classes))] for labels in labels_by_split
        ],
        "by_signal": [len(cohort.get_subjects("training", [signal])) for signal in fitted.signals],
        "goals": task.sum_output_offsets(
            cohort.coarsen_scores(cohort.get_subjects("training", fitted.signals))
        ),
        "testing_sites": [] if study.has_epsilon else [bool(cohort.get_subjects("test", fitted.signals))],
    }


def get_site_subject_count(request: Request, cohort: SiteCohort, values: FieldValues) -> SiteMetrics:
    """Return the subject count in the site's own `values`, both as the count and as the only metric."""
    subject_count = int(values["by_role"].sum())
    return subject_count, {"subjects": subject_count}


def compute_reference_moments(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield each training subject's count, means and mean squares for a signal's reference.

    The reference is a federation-wide statistic to which each subject's features are adapted, such as in
    vocal tract length normalisation (VTLN).
    """
    for moments in _iterate_reference_moments(request, cohort):
        yield {"subjects": 1, "means": moments[0], "squares": moments[1:]}


def compute_reference_step(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield each training subject's values for one step of estimating a signal's reference with noise."""
    estimates, step = Estimates(*request.required_array), STEPS[request.round]
    for moments in _iterate_reference_moments(request, cohort):
        yield {"values": estimates.compute_contribution(step, np.vstack([moments, 0 * moments[0]]))}


def compute_scaling_step(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield each training subject's values for one step of estimating a model input's standardisation with
    noise.

    In the first step, they also flag the subject's missing table values.
    """
    estimates, step = Estimates(*request.required_array), STEPS[request.round]
    is_compressed = SIGNALS[request.required_signal].extract_from_table and step.refines != "unit"
    for moments in cohort.get_window_moments(request.required_input_name, request.fitted):
        if is_compressed:  # a table has one window of one frame
            moments = compute_window_moments(compress_values(moments[:1, None], estimates.unit))
        yield {"values": estimates.compute_contribution(step, moments)}
        if not request.round:
            yield {"missing": np.isnan(moments[0]).astype(float)}


def _iterate_reference_moments(request: Request, cohort: SiteCohort) -> Iterator[Floats]:
    """Yield each training subject's means and mean squares (2, n_values) for the reference of the request's
    signal.
    """
    study, signal = request.fitted.study, request.required_signal
    adaptation = SIGNALS[signal].adaptation
    assert adaptation  # the stage is requested only for signals that have one
    for subject in cohort.get_subjects("training", [signal]):
        yield adaptation.compute_moments(
            subject.cache_keys[signal], study.get_signal_settings(signal)
        ).reshape(2, -1)


def compute_log_magnitudes(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield each training subject's log absolute table values, and the squares of those logs.

    Each column also has a "nonzero" and a "nonpositive" flag. A zero or missing value has a log of 0.
    """
    for subject in cohort.get_subjects("training", [request.required_signal]):
        values = subject.windows[request.required_signal][0, 0].astype(float)
        log_magnitudes = np.log(np.where(is_nonzero := np.abs(values) > 0, np.abs(values), 1))
        yield {"nonzero": is_nonzero, "nonpositive": values <= 0, "logs": [log_magnitudes, log_magnitudes**2]}


def compute_feature_moments(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield each training subject's statistics for standardising the request's model input.

    For each feature they are a subject count, the mean of the window means, the mean of their squares, and
    the mean variance within a window. A missing table value adds zero to all of them.
    """
    unit = request.fitted.arrays.get(f"{request.required_input_name}.unit", 1)
    for subject in cohort.get_subjects("training", [request.required_signal]):
        moments = compute_window_moments(
            subject.get_adapted_windows(request.required_input_name, request.fitted) / unit
        )
        is_present = np.isfinite(moments[0]) if SIGNALS[request.required_signal].extract_from_table else True
        moments = np.where(is_present, moments, 0)
        yield {"subjects": is_present, "means": moments[0], "squares": moments[1:]}


def evaluate_feature_masks(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield the summed classification error (n_masks,) of each feature subset, and a subject count.

    `request.array` (n_masks, n_features) has the subsets that feature selection compares. Errors are summed
    over the training subjects who have the request's signal. Nothing is yielded if there are none.
    """
    fitted, input_name = request.fitted, request.required_input_name
    if not (subjects := cohort.get_subjects("training", [request.required_signal])):
        return
    if input_name not in cohort.fitness_cache:
        window_means = [
            fitted.standardise_windows(input_name, subject.get_adapted_windows(input_name, fitted)).mean(
                axis=1
            )
            for subject in subjects
        ]
        subject_indices = np.repeat(np.arange(len(window_means)), list(map(len, window_means)))
        labels = np.array([subject.label for subject in subjects])[subject_indices]
        cohort.fitness_cache = {input_name: Fitness(np.concatenate(window_means), labels, subject_indices)}
    scorer = cohort.fitness_cache[input_name]
    yield {"subjects": scorer.subject_count, "errors": scorer.sum_errors(request.required_array)}
