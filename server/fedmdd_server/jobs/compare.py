"""The `compare` job: the paired difference of two finished cross-validations.

Each site keeps its subjects' out-of-fold predictions, so nothing is trained again.
"""

import math
from dataclasses import replace

from fedmdd_common.config.cross_validation import CrossValidationDesign
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.results import Evaluation
from fedmdd_common.jobs.stages.evaluation import COMPARE_RUNS, create_comparison_accumulator
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.jobs import model_evaluation
from fedmdd_server.jobs.evaluate import EVALUATE, encode_evaluation_results, load_evaluation
from fedmdd_server.jobs.job import RunPlan, RunRequest
from fedmdd_server.store.database import Store
from fedmdd_server.store.results import load_summary
from fedmdd_server.store.runs import RunRecord, find_run


def plan_comparison(store: Store, request: RunRequest) -> RunPlan:
    """Return the plan of a `compare` run, which has the study of the run with the stronger privacy.

    Raises FedmddError unless the runs are two finished cross-validations of one target on the same folds.
    """
    first, second = (find_run(store, run_id) for run_id in request.settings["compared_runs"])
    for run in (first, second):
        if not run.job.is_cross_validation or run.get_status().state != "finished":
            raise FedmddError(
                f"Run {run.id} is not a finished cross-validation. Give runs of `fedmdd run evaluate` or "
                "`fedmdd run start --cross-validate`."
            )
    if first.id == second.id:
        raise FedmddError(f"Both ids are {first.id}. Give two different runs.")
    first_settings, second_settings = (
        run.study.model_dump(include={"seed", "target", "task", "classes", "outcome"})
        | run.job.model_dump(include={"folds", "repeats", "test"})
        for run in (first, second)
    )
    for name, value in first_settings.items():
        if value != second_settings[name]:
            raise FedmddError(
                f"The runs cannot be paired, because {name} is {value} in {first.id} and "
                f"{second_settings[name]} in {second.id}."
            )
    study = min(
        (first.study, second.study),
        key=lambda study: (not study.has_noise, study.privacy.epsilon or math.inf),
    )
    return RunPlan(study, {"folds": first.job.folds, "repeats": first.job.repeats})


def run_compare_job(federation: Federation) -> dict[str, bytes]:
    """Evaluate both runs' stored predictions on the subjects that they share, and return the results."""
    run, study = federation.run, federation.study
    compared_runs = [RunRecord(run.store, run_id) for run_id in run.job.compared_runs]
    evaluations = list(map(_load_cross_validation, compared_runs))
    for cohort in filter(None, (evaluation.cohort for evaluation in evaluations)):
        model_evaluation.add_confound_notes(federation, cohort)
    subject_count = min(evaluation.subjects for evaluation in evaluations)
    confusion = evaluations[0].results[0].confusion
    class_counts = tuple(map(sum, confusion)) or (subject_count / len(study.classes),) * len(study.classes)
    fitted = FittedStudy(
        study=study, signals=federation.roster.signals, subjects=subject_count, class_counts=class_counts
    )
    total = federation.aggregate_cached(COMPARE_RUNS, fitted)
    names = [f"{compared.study.name} ({compared.id})" for compared in compared_runs]
    results, differences = create_comparison_accumulator(study).compute_results(
        total, names, total.noise_stds
    )
    if not study.has_epsilon and any(
        evaluation.subjects != results[0].subjects for evaluation in evaluations
    ):
        run.add_note(
            f"The runs have {evaluations[0].subjects} and {evaluations[1].subjects} subjects. The "
            f"comparison is paired on the {results[0].subjects} that both still have, whose folds may differ."
        )
    design = CrossValidationDesign("site", len(federation.roster.sites), run.job.folds, run.job.repeats)
    return encode_evaluation_results(
        model_evaluation.build_run_evaluation(
            federation,
            None,
            subjects=results[0].subjects,
            results=results,
            differences=differences,
            design=design,
        )
    )


def _load_cross_validation(run: RunRecord) -> Evaluation:
    return (run.job.trains_after_folds and load_summary(run).evaluation) or load_evaluation(run)


COMPARE = replace(EVALUATE, run=run_compare_job, plan_run=plan_comparison)
