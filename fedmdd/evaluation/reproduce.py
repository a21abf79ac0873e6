"""`fedmdd.reproduce`: the comparison of Gupta et al., Diagnostics 14(1):43, 2024, on any cohort."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from fedmdd.arguments import (
    FoldCount,
    PathLike,
    RepeatCount,
    SiteCount,
    StudyLike,
    WorkerCount,
    resolve_study,
    validate_arguments,
)
from fedmdd.evaluation.evaluate import compare_variants
from fedmdd.evaluation.folds import shuffle_labels
from fedmdd.evaluation.output import check_output_directory, write_evaluation
from fedmdd.evaluation.variants import ModelVariant
from fedmdd.evaluation.window_split import compute_window_split_metrics
from fedmdd.evaluation.worker_pool import run_in_parallel
from fedmdd.subjects import prepare_usable_cohort
from fedmdd_common.config.cross_validation import CrossValidationDesign, compute_repeat_seed
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.complete import complete_study
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.results import Evaluation, LeakageResults, WindowSplitResult
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.signals import SIGNALS
from fedmdd_common.tasks import get_task

LEAK_WARNING = (
    "The window split LEAKS: it trains and tests on windows of the same subjects, so it rewards recognising "
    "a subject, whatever their label. It says nothing about new patients."
)
_ENCODERS = ("bilstm", "lstm", "cnn")


@validate_arguments
def reproduce(
    data: PathLike,
    *,
    out: PathLike | None = None,
    sites: SiteCount = 4,
    repeats: RepeatCount = 1,
    folds: FoldCount = 5,
    scheme: Literal["size-skew", "label-skew"] = "size-skew",
    shuffled: bool = False,
    study: StudyLike = "gupta-2024",
    rounds: int | None = None,
    seed: int | None = None,
    workers: WorkerCount | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Run the comparison of Gupta et al. (2024) on the directory `data`, and return the evaluation.

    Each encoder (BiLSTM, LSTM and CNN) is cross-validated on each signal and on both: pooled, on IID sites,
    and on sites skewed by `scheme`. `shuffled` adds shuffled-label controls. The result's `leaking` field has
    the pooled metrics under a split by window, for comparison. With `out`, the report, the CSV tables and the
    JSON are written to that directory.
    """
    resolved_study, cohort = resolve_study(study, seed=seed, rounds=rounds), read_cohort(Path(data))
    resolved_study = complete_study(resolved_study, cohort)
    _check_study_is_supported(resolved_study)
    check_output_directory(out, data=data)
    prepared = prepare_usable_cohort(cohort, resolved_study, progress)
    subjects = prepared.subjects
    pooled_variants, variants, pairs = (
        _build_pooled_variants(subjects, resolved_study, shuffled=shuffled),
        [],
        [],
    )
    for variant in pooled_variants:
        federated_variants = [
            replace(variant, mode="federated", scheme=site_scheme)
            for site_scheme in ("iid", scheme)
            if not variant.shuffled
        ]
        variants += [variant, *federated_variants]
        pairs += [(federated_variant, variant) for federated_variant in federated_variants]
    design = CrossValidationDesign(scheme, sites, folds, repeats)
    evaluation = compare_variants(
        cohort, prepared, resolved_study, variants, pairs, design, worker_count=workers, progress=progress
    )

    jobs = []
    for variant in pooled_variants:
        assert variant.study
        variant_subjects = (
            shuffle_labels(subjects, compute_repeat_seed(resolved_study.seed, 0))
            if variant.shuffled
            else subjects
        )
        variant_cohort = replace(
            cohort, subjects=tuple(prepared_subject.subject for prepared_subject in variant_subjects)
        )
        jobs.append(partial(compute_window_split_metrics, variant_cohort, variant.study, folds))
    metrics_by_variant = run_in_parallel(
        "Splitting by window, which leaks", jobs, worker_count=workers, progress=progress
    )
    window_split_results = [
        WindowSplitResult(model=variant.model, **metrics)
        for variant, metrics in zip(pooled_variants, metrics_by_variant, strict=True)
    ]
    evaluation = evaluation.model_copy(
        update={"leaking": LeakageResults(warning=LEAK_WARNING, window_split=window_split_results)}
    )
    write_evaluation(evaluation, out)
    return evaluation


def _check_study_is_supported(study: Study) -> None:
    """Raise `FedmddError` if `study` uses a task, input or method outside the paper's comparison."""
    adaptations = ((SIGNALS[signal].adaptation, settings) for signal, settings in study.signal_tables)
    has_adaptation = any(
        adaptation and adaptation.is_enabled(settings) for adaptation, settings in adaptations
    )
    has_summary_input = any(len(study.get_input_names(signal)) > 1 for signal in study.requested_signals)
    if not get_task(study).has_class_logits or any(
        SIGNALS[signal].extract_from_table for signal in study.signals
    ):
        raise FedmddError(
            "The paper's comparison needs a classification study without table inputs. Use `fedmdd evaluate`."
        )
    if has_adaptation or has_summary_input or study.selection.method != "none" or study.has_epsilon:
        raise FedmddError(
            "The paper's comparison has no whole-scalp or pretrained features, feature selection, VTLN, "
            'data augmentation or differential privacy. Use preset = "gupta-2024", or `fedmdd evaluate`.'
        )


def _build_pooled_variants(
    subjects: Sequence[PreparedSubject], study: Study, *, shuffled: bool
) -> list[ModelVariant]:
    """Return a model configuration for pooled training for each encoder and set of signals.

    The encoders are BiLSTM, LSTM and CNN. The sets are all signals of `study` that `subjects` have, and each
    one alone. With `shuffled`, each configuration also has a shuffled-label control.
    """
    available_signals = tuple(
        signal for signal in study.signals if any(signal in subject.windows for subject in subjects)
    )
    variants = [
        ModelVariant(
            f"{encoder} on {' and '.join(SIGNALS[signal].title for signal in signals)}",
            "pooled",
            study.copy_with_changes(signals=signals, model={"encoder": encoder}),
        )
        for signals in dict.fromkeys([available_signals, *((signal,) for signal in available_signals)])
        for encoder in _ENCODERS
    ]
    return variants + [
        replace(variant, model=f"{variant.model}, shuffled labels", shuffled=True)
        for variant in variants
        if shuffled
    ]
