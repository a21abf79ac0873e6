"""Building an `Evaluation` from each variant's predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedmdd.evaluation.variants import ModelVariant
from fedmdd_common.arrays import Array
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.description.records import CohortDescription
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.evaluation.results import Difference, Evaluation, Provenance, Result, SubgroupResult
from fedmdd_common.evaluation.subgroups import find_subgroup_indices
from fedmdd_common.statistics.predictions import Predictions
from fedmdd_common.subjects import Subject
from fedmdd_common.tasks import get_task


def get_subject_sites(subjects: Sequence[Subject]) -> Array | None:
    """Return each subject's site name, with shape (n_subjects,), or None if all have the same site."""
    sites = [subject.site or "" for subject in subjects]
    return np.array(sites) if len(set(sites)) > 1 else None


def build_evaluation(
    subjects: Sequence[PreparedSubject],
    study: Study,
    predictions: Mapping[ModelVariant, Predictions],
    pairs: Sequence[tuple[ModelVariant, ModelVariant]],
    cohort_description: CohortDescription,
    **evaluation_fields: Any,
) -> Evaluation:
    """Return an `Evaluation` with the metrics of each of `predictions`, overall and by subgroup.

    For each of `pairs`, it also has the first model's metrics minus the second's. `predictions` index into
    `subjects`. `evaluation_fields` are passed on to the `Evaluation`.
    """
    subgroups = find_subgroup_indices(
        subjects, study.signals, [prepared.subject.site for prepared in subjects]
    )
    return Evaluation.from_study(
        study,
        subjects=len(subjects),
        results=[
            _build_result(variant, variant_predictions, {} if variant.shuffled else subgroups, study)
            for variant, variant_predictions in predictions.items()
        ],
        differences=[
            Difference(
                first=first.name,
                second=second.name,
                **dict(get_task(study).compare_predictions(predictions[first], predictions[second])),
            )
            for first, second in pairs
        ],
        cohort=cohort_description,
        provenance=Provenance(
            study_hash=study.compute_digest(), cohort_fingerprint=cohort_description.fingerprint
        ),
        subject_ids=[prepared.subject.id for prepared in subjects],
        predictions={
            variant.name: variant_predictions for variant, variant_predictions in predictions.items()
        },
        **evaluation_fields,
    )


def _build_result(
    variant: ModelVariant, predictions: Predictions, subgroups: Mapping[tuple[str, str], Array], study: Study
) -> Result:
    """Return the metrics and curves of `variant`, with its metrics in each non-empty subgroup."""
    predictions_by_group = {key: predictions.select_subjects(indices) for key, indices in subgroups.items()}
    group_results = [
        SubgroupResult(by=attribute, group=group, **_compute_metrics(group_predictions, study))
        for (attribute, group), group_predictions in predictions_by_group.items()
        if len(group_predictions.people)
    ]
    curves = dict(get_task(study).compute_curves(predictions))
    variant_fields = {
        "name": variant.name,
        "model": variant.model,
        "mode": variant.mode,
        "shuffled": variant.shuffled,
        "groups": group_results,
        "abstention_rate": predictions.abstention_rate,
    }
    return Result.model_validate(_compute_metrics(predictions, study) | curves | variant_fields)


def _compute_metrics(predictions: Predictions, study: Study) -> dict[str, Any]:
    return {"subjects": len(predictions.people)} | dict(get_task(study).evaluate_predictions(predictions))
