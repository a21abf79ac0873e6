"""The stored and approved settings of one run's job."""

import itertools
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from fedmdd_common.config.cross_validation import (
    MAX_FOLD_COUNT,
    MAX_PERMUTATION_COUNT,
    FoldFit,
    compute_repeat_seed,
    plan_models,
)
from fedmdd_common.config.job_registry import JOBS, JobTraits, get_job_traits
from fedmdd_common.config.study import Study
from fedmdd_common.settings import Section

_RunId = Annotated[str, Field(pattern=r"^[0-9a-z][0-9a-z-]{0,39}$")]


class JobSettings(Section):
    """The name and options of a run's job. Like a study, they are data that a hospital approves."""

    name: str = Field("train", pattern=r"^[a-z][a-z-]{0,39}$")
    test: bool = True  # whether the run may use the test subjects
    folds: int | None = Field(None, ge=2, le=MAX_FOLD_COUNT)  # if None, `evaluate` holds out each site
    repeats: int = Field(1, ge=1, le=MAX_FOLD_COUNT)
    baselines: bool = True  # whether `evaluate` also fits the linear and demographic baselines
    permutations: int = Field(0, ge=0, le=MAX_PERMUTATION_COUNT, exclude_if=lambda count: not count)
    # The cross-validations whose out-of-fold predictions are compared.
    compared_runs: tuple[_RunId, ...] = Field((), max_length=2, exclude_if=lambda run_ids: not run_ids)
    model_run: _RunId | None = None  # the run whose model is evaluated
    # The runs of the base models from which the evaluated or trained model was warm-started, oldest first.
    ancestors: tuple[_RunId, ...] = Field((), max_length=1000)
    # The digest of the model that the job evaluates or warm-starts from. See `compute_model_digest`.
    model_digest: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    reports: bool = True  # whether a training run computes curves, a cohort description and attributions
    find_shared: bool = True  # whether to detect recordings that are duplicated across sites
    # Options that only the job's own code reads.
    options: dict[str, bool | int | float | str | None] = Field(
        default_factory=dict, max_length=50, exclude_if=lambda options: not options
    )

    @model_validator(mode="after")
    def _validate_against_traits(self) -> Self:
        if self.name not in JOBS:  # a node rejects an unknown job at admission
            return self
        if not self.is_cross_validation and (self.folds or self.repeats > 1) and not self.compared_runs:
            raise ValueError(f"the job {self.name} takes no folds or repeats.")
        if self.permutations and not self.traits.is_cross_validation:
            raise ValueError(f"the job {self.name} takes no permutations.")
        if len(self.compared_runs) != 2 * self.traits.compares_runs:
            raise ValueError(
                f"the job {self.name} compares {2 * self.traits.compares_runs} runs, not "
                f"{len(self.compared_runs)}."
            )
        if self.trains_after_folds and (self.ancestors or not self.test):
            raise ValueError(
                "a cross-validated model is trained on every subject from scratch, so it can have neither a "
                "locked test set nor a base model."
            )
        if bool(self.traits.scores_model_on) != bool(self.model_run):
            raise ValueError(
                f"the job {self.name} {'takes no' if self.model_run else 'needs a'} model to score."
            )
        if not (self.test or self.traits.can_lock_test_set):
            raise ValueError(f"the job {self.name} cannot leave the test subjects out.")
        if (self.folds or 1) * self.repeats > MAX_FOLD_COUNT:
            raise ValueError(
                f"folds times repeats must be at most {MAX_FOLD_COUNT}, not "
                f"{(self.folds or 1) * self.repeats}."
            )
        return self

    @property
    def traits(self) -> JobTraits:
        """The traits of the job that `name` refers to."""
        return get_job_traits(self.name)

    @property
    def training_run_ids(self) -> tuple[str, ...]:
        """The ids of the earlier runs that trained the job's model, oldest first."""
        return (*self.ancestors, *filter(None, [self.model_run]))

    @property
    def is_dry_run(self) -> bool:
        """Whether the job only describes the sites, so that a site without usable subjects participates."""
        return self.traits.is_dry_run

    @property
    def is_cross_validation(self) -> bool:
        """Whether the job is a cross-validation."""
        return self.traits.is_cross_validation or self.trains_after_folds

    @property
    def trains_after_folds(self) -> bool:
        """Whether the job cross-validates a study, and also trains a model on every subject."""
        return self.traits.trains_model and self.folds is not None

    @property
    def is_leave_one_site_out(self) -> bool:
        """Whether the job is a cross-validation in which each site is a fold."""
        return self.is_cross_validation and self.folds is None

    @property
    def uses_only_test_subjects(self) -> bool:
        """Whether a model is evaluated only on its own run's test split, rather than all unseen subjects."""
        return self.traits.scores_model_on == "test"

    def should_match_recordings(self, study: Study) -> bool:
        """Return whether sites compare recording fingerprints to find cross-site duplicates.

        False with `privacy.epsilon`, because a match reveals a subject's membership outside the budget.
        """
        return self.find_shared and not study.has_epsilon

    def plan_fold_fits(self, study: Study, sites: Sequence[str]) -> dict[FoldFit, Study]:
        """Return the study to fit for each model, repeat and fold, or {} if not a cross-validation.

        The models are that of `study` and, with `baselines`, the linear and demographic baselines. Each study
        has its repeat's seed and no test split. `sites` names the folds if the job holds out each site. Each
        permutation repeats the first repeat. If the job trains a model too, that is the last fit, and each
        fold's validation split is its held-out subjects.
        """
        if not self.is_cross_validation:
            return {}
        validation = {"validation": 1 / self.folds} if self.trains_after_folds and self.folds else {}
        models = plan_models(
            study.copy_with_changes(split={"test": 0} | validation), baselines=self.baselines
        )
        held_out_sites: Sequence[str | None] = [None] * self.folds if self.folds else sorted(sites)
        fits = {}
        for (kind, model), repeat in itertools.product(models.items(), range(self.repeats)):
            seeded_study = model.study.copy_with_changes(seed=compute_repeat_seed(study.seed, repeat))
            for fold, site in enumerate(held_out_sites):
                fits[FoldFit(kind=kind, repeat=repeat, fold=fold, site=site)] = seeded_study
        first_repeat = [
            (fit, fit_study) for fit, fit_study in fits.items() if (fit.kind, fit.repeat) == ("own", 0)
        ]
        for permutation, (fit, fit_study) in itertools.product(range(1, self.permutations + 1), first_repeat):
            fits[fit.model_copy(update={"permutation": permutation})] = fit_study
        return fits | ({FoldFit(kind="final", repeat=0, fold=0): study} if self.trains_after_folds else {})

    def count_fits(self, study: Study, site_count: int) -> int:
        """Return the number of models that a run of this job with `study` fits at `site_count` sites."""
        if not self.is_cross_validation:
            return int(self.traits.trains_model)
        fits_per_fold = len(plan_models(study, baselines=self.baselines)) * self.repeats + self.permutations
        return fits_per_fold * (self.folds or site_count) + self.trains_after_folds

    def describe(self) -> str:
        """Return a one-line description of the job's name and options."""
        folds = f"{self.folds} folds" if self.folds else "each site held out in turn"
        repeats = f"{self.repeats} repeats" if self.repeats > 1 else "1 repeat"
        details = [
            f"{folds}, {repeats}" if self.is_cross_validation else "",
            f"{self.permutations} permutations" if self.permutations else "",
            " and ".join(f"run {run_id}" for run_id in self.compared_runs),
            f"the model of run {self.model_run}" if self.model_run else "",
            f"from the model of run {self.training_run_ids[-1]}"
            if self.ancestors and not self.model_run
            else "",
            "" if self.test else "without the test subjects",
            "" if self.baselines else "without baselines",
            *(f"{name} = {value!r}" for name, value in self.options.items()),
        ]
        return ", ".join(filter(None, [self.name, *details]))
