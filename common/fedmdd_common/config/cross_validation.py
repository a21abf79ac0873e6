"""The models that a cross-validation compares and their seeds, for both local and federated runs."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedmdd_common.config.load import load_study
from fedmdd_common.config.schemes import PartitionScheme
from fedmdd_common.config.study import Study
from fedmdd_common.settings import Section

MAX_FOLD_COUNT = 50  # the limit on folds times repeats in a federation
DEFAULT_FOLD_COUNT = 5
NO_DEMOGRAPHICS_NOTE = "Nobody's age or sex is known, so there is no demographic baseline."
MAX_PERMUTATION_COUNT = 99
# The study's model, its linear baseline, the demographic baseline, or the study's model of all subjects.
FitKind = Literal["own", "linear", "control", "final"]


@dataclass(frozen=True)
class CrossValidationDesign:
    """How a cohort is partitioned into sites and folds."""

    scheme: PartitionScheme = "iid"
    sites: int = 4  # ignored by the scheme "site", which uses the subject table's site column
    folds: int | None = DEFAULT_FOLD_COUNT  # None holds out one site at a time
    repeats: int = 1


@dataclass(frozen=True)
class PlannedModel:
    """One model that a cross-validation compares."""

    name: str  # the display name in reports
    study: Study


class FoldFit(Section):
    """The identifier of one model fit in a federated cross-validation: its variant, repeat and fold."""

    kind: FitKind
    repeat: int
    fold: int
    site: str | None = None  # the held-out site, in leave-one-site-out cross-validation
    permutation: int = 0  # from 1 if the labels are permuted, for a permutation test


def plan_models(study: Study, *, baselines: bool = True) -> dict[FitKind, PlannedModel]:
    """Return the name and study of each model that a cross-validation compares, by kind.

    "own" is the model of `study`. With `baselines`, "control" is the age-and-sex baseline, and "linear" is
    the linear baseline, which is omitted if it equals `study`.
    """
    encoder, linear = study.model.encoder, build_linear_baseline(study)
    models: dict[FitKind, PlannedModel] = {"own": PlannedModel(encoder, study)}
    if baselines and linear != study:
        models["linear"] = PlannedModel("default linear" if encoder == "linear" else "linear", linear)
    if baselines:
        models["control"] = PlannedModel("severity, age and sex" if study.outcome else "age and sex", study)
    return models


def build_linear_baseline(study: Study) -> Study:
    """Return `study` with a linear model, default training and no selection, on the same features.

    It has noise only if `study` has.
    """
    shared_settings = study.model_dump(exclude={"signal_tables", "selection", "model", "training"})
    shared_settings |= {signal: settings.model_dump() for signal, settings in study.signal_tables}
    baseline = load_study().copy_with_changes(**shared_settings, model={"encoder": "linear"})
    return baseline if study.has_noise else baseline.copy_without_noise()


def compute_repeat_seed(seed: int, repeat: int) -> int:
    """Return the seed of repeat number `repeat`, derived from `seed`.

    It is a hash, because with `seed + repeat` adjacent seeds would share repeats.
    """
    return int(np.random.default_rng([seed, repeat]).integers(2**31))
