"""Warm start: training that begins from the weights of a base model."""

from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import Study
from fedmdd_common.errors import FedmddError
from fedmdd_common.models.card import Ancestor
from fedmdd_common.models.file import INPUT_ARRAY_SUFFIXES, StoredModel
from fedmdd_server.jobs.job import RunPlan, RunRequest
from fedmdd_server.store.database import Store
from fedmdd_server.store.events import RetrainingAdvised
from fedmdd_server.store.runs import INPUT_MODEL_NAME, RunRecord, list_runs

# The study settings that the weights depend on, which a warm start therefore cannot change.
_FIXED_STUDY_KEYS = ("target", "task", "classes", "signals", "signal_tables", "selection", "model")


def plan_training(store: Store, request: RunRequest) -> RunPlan:
    """Return the plan of a training run: a warm start from `request.model`, or else new weights.

    A warm start defaults to the study of the run that trained the model, if that run is in `store`. Raises
    FedmddError if the base model is flagged for retraining or conflicts with the study, or if it was trained
    on another server and the study has a test set.
    """
    if not (model := request.model):
        return RunPlan(request.get_study())
    statuses, ancestor_run_ids = (
        {status.id: status for status in list_runs(store)},
        model.card.training_run_ids,
    )
    if flagged_run_ids := [
        run_id for run_id in ancestor_run_ids if run_id in statuses and statuses[run_id].retrain
    ]:
        raise FedmddError(
            f"{RetrainingAdvised().describe(flagged_run_ids[-1], None)} Start a run without --from."
        )
    default_study = RunRecord(store, model.card.run).study if model.card.run in statuses else None
    study = build_warm_start_study(model, request.get_study(default_study))
    if study.split.test and (
        foreign_run_ids := [run_id for run_id in ancestor_run_ids if run_id not in statuses]
    ):
        raise FedmddError(
            f"The model was trained in run {foreign_run_ids[-1]}, which is not this server's. "
            "The hospitals have no record of its training subjects, so it can be continued only without "
            "a test: set split.test = 0."
        )
    return RunPlan(
        study, {"ancestors": ancestor_run_ids, "model_digest": model.compute_digest()}, model.to_bytes()
    )


def build_warm_start_study(model: StoredModel, study: Study) -> Study:
    """Return `study` with the task, features and architecture of the base `model`.

    Raises FedmddError if either sets `privacy.epsilon`, or if `study` sets one of `_FIXED_STUDY_KEYS` to a
    value that is neither the default nor the model's.
    """
    base_study, default_study = model.fitted.study.copy_with_changes(signals=model.fitted.signals), Study()
    if base_study.has_epsilon or study.has_epsilon:
        raise FedmddError(
            "A model cannot be continued from or into a study with privacy.epsilon. Train a new one."
        )
    for key in _FIXED_STUDY_KEYS:
        requested_value = getattr(study.copy_with_empty_inventories(), key)
        if requested_value not in (
            getattr(default_study, key),
            getattr(base_study.copy_with_empty_inventories(), key),
            getattr(model.fitted.study.copy_with_empty_inventories(), key),
        ):
            raise FedmddError(
                f"A continued model keeps its {_find_first_difference(study, base_study, key)}, and "
                "the study has a different value. Remove that setting from the study."
            )
    return study.model_copy(update={key: getattr(base_study, key) for key in _FIXED_STUDY_KEYS})


def _find_first_difference(study: Study, base_study: Study, key: str) -> str:
    """Return the first setting under `key` in which the studies differ, such as `eeg.high_hz`, or `key`."""
    requested_values, base_values = (
        study.copy_with_empty_inventories().model_dump(),
        base_study.copy_with_empty_inventories().model_dump(),
    )
    tables = dict(study.signal_tables) if key == "signal_tables" else [key]
    differing_keys = (
        f"{table}.{name}"
        for table in tables
        if isinstance(requested_values.get(table), dict)
        for name, value in requested_values[table].items()
        if value != base_values.get(table, {}).get(name)
    )
    return next(differing_keys, key)


def load_base_model(run: RunRecord) -> StoredModel | None:
    """Return the model that `run` warm-starts from, or None if it starts from new weights."""
    content = run.load_artifact(INPUT_MODEL_NAME) if run.job.ancestors else None
    return StoredModel.from_bytes(content, "The base model") if content else None


def copy_base_preprocessing(fitted: FittedStudy, base_model: StoredModel) -> FittedStudy:
    """Return `fitted` with the feature scaling and selection of `base_model`, which its weights depend on.

    Raises FedmddError if `base_model` uses a signal that `fitted` lacks.
    """
    if missing_signals := [signal for signal in base_model.fitted.signals if signal not in fitted.signals]:
        raise FedmddError(
            f"The model uses {missing_signals[0]}, and too few sites can train that now. Train a new one."
        )
    return fitted.copy_with_arrays(
        {
            name: array
            for name, array in base_model.fitted.arrays.items()
            if name.endswith(INPUT_ARRAY_SUFFIXES)
        }
    )


def build_lineage(base_model: StoredModel | None) -> tuple[Ancestor, ...]:
    """Return the ancestors of a model that warm-starts from `base_model`, oldest first. None gives ()."""
    if not base_model:
        return ()
    card = base_model.card
    return (*card.lineage, Ancestor(run=card.run, sites=card.sites, subjects=card.subjects["training"]))
