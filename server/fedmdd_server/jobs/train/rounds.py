"""The training round loop. It replaces Flower's `Strategy.start()`, which cannot resume from a checkpoint."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fedmdd_common.arrays import Array, Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import Study
from fedmdd_common.errors import FedmddError
from fedmdd_common.jobs.stages import training as stages
from fedmdd_common.models.architecture import Architecture
from fedmdd_common.models.ensemble import select_head_weights
from fedmdd_common.models.layout import WEIGHT_KINDS, WeightLayout
from fedmdd_common.privacy.gradients import MAX_LOSS, apply_gradient, compute_class_weights
from fedmdd_common.statistics.records import ValidationMetrics
from fedmdd_server.aggregation.federation import Federation, Total
from fedmdd_server.jobs.train.strategy import apply_strategy
from fedmdd_server.store.events import RoundDone
from fedmdd_server.store.runs import RunRecord


@dataclass(frozen=True)
class Checkpoint:
    """The state of the round loop, from which an interrupted run resumes."""

    weights: Floats  # the current global weights
    output_weights: Floats | None = None  # the best round's weights, or the running mean of the last rounds
    round_number: int = 0  # the latest completed round
    best_round: int = 0
    best_loss: float = math.inf
    strategy_state: dict[str, Array] = field(default_factory=dict)
    pending_event: RoundDone | None = None  # the latest round's event, until it has validation metrics

    def to_arrays(self) -> dict[str, Array]:
        """Return the checkpoint as named arrays for storage."""
        scalars = np.array([self.round_number, self.best_round, self.best_loss])
        output_arrays = {} if self.output_weights is None else {"kept": self.output_weights}
        event_bytes = np.frombuffer(
            self.pending_event.model_dump_json().encode() if self.pending_event else b"", np.uint8
        )
        return (
            {"weights": self.weights, "numbers": scalars, "unreported": event_bytes}
            | output_arrays
            | self.strategy_state
        )

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "Checkpoint":
        """Create a checkpoint from the output of `to_arrays`. Modifies `arrays` in place."""
        round_number, best_round, best_loss = arrays.pop("numbers").tolist()
        weights, output_weights, event_json = (
            arrays.pop("weights"),
            arrays.pop("kept", None),
            arrays.pop("unreported").tobytes(),
        )
        pending_event = RoundDone.model_validate_json(event_json) if event_json else None
        return cls(
            weights, output_weights, int(round_number), int(best_round), best_loss, arrays, pending_event
        )


def train_rounds(federation: Federation, fitted: FittedStudy, base_weights: Floats | None = None) -> Floats:
    """Run federated training rounds, and return the final flat weights (n_weights,).

    Training starts from the run's checkpoint if it has one, or else from `base_weights`, or else from seeded
    initial weights. A checkpoint is stored for every round. The result is the best round's weights with early
    stopping, and otherwise the mean over the last rounds.
    """
    run, settings = federation.run, fitted.study.federation
    layout, initial_weights = _get_initial_model(federation, fitted, base_weights)
    checkpoint_arrays = run.load_arrays("checkpoint")
    state = Checkpoint.from_arrays(checkpoint_arrays) if checkpoint_arrays else Checkpoint(initial_weights)
    try:
        while state.pending_event or _should_continue(state, fitted):
            state, round_event = _run_round(federation, fitted, layout, state)
            federation.dispatcher.defer_task(partial(_save_checkpoint, run, state, round_event))
    finally:
        federation.dispatcher.run_deferred_tasks()
    if state.round_number < settings.rounds:
        run.add_note(f"Stopped after round {state.round_number}, keeping the best, round {state.best_round}.")
    return state.weights if state.output_weights is None else state.output_weights


def _should_continue(state: Checkpoint, fitted: FittedStudy) -> bool:
    """Return whether rounds remain and early stopping has not triggered."""
    settings = fitted.study.federation
    return state.round_number < settings.rounds and state.round_number - state.best_round < (
        settings.patience or math.inf
    )


def _run_round(
    federation: Federation, fitted: FittedStudy, layout: WeightLayout, state: Checkpoint
) -> tuple[Checkpoint, RoundDone | None]:
    """Validate the latest round if it awaits validation, train the next round, or do both.

    Both share one aggregation where the study allows. Returns the new state, and the event of a round that is
    now complete, or None if the round that was trained still awaits validation.
    """
    study, pending_event, total = fitted.study, state.pending_event, None
    federation.recorder.begin_round()
    if not pending_event or (
        study.can_validate_with_updates and state.round_number < study.federation.rounds
    ):
        total = federation.aggregate(
            stages.UPDATE,
            fitted,
            round=state.round_number + 1,
            array=state.weights,
            with_validation=bool(pending_event),
        )
    if pending_event:
        validation_total = total or federation.aggregate(
            stages.VALIDATE, fitted, round=state.round_number, array=state.weights
        )
        pending_event = pending_event.model_copy(
            update={
                "validation": select_head_weights(validation_total, fitted, "round")[
                    1
                ].compute_validation_metrics()
            }
        )
        state = _update_best_weights(replace(state, pending_event=None), fitted, pending_event.validation)
    if total and _should_continue(state, fitted):
        state = _apply_update(state, fitted, layout, total)
        loss = _compute_training_loss(total, study)
        round_event = federation.recorder.build_round_event(state.round_number, loss)
        if not (
            study.has_round_validation and (study.federation.patience or federation.run.has_learning_curves)
        ):
            return _update_best_weights(state, fitted, None), round_event
        state = replace(state, pending_event=round_event)
    return state, pending_event


def _save_checkpoint(run: RunRecord, state: Checkpoint, round_event: RoundDone | None) -> None:
    """Store `state`, and record `round_event` if there is one, in one transaction."""
    with run.store.open_transaction():
        run.save_arrays("checkpoint", state.to_arrays())
        if round_event:
            run.update(round=round_event.round)
            run.record_event(round_event)


def _get_initial_model(
    federation: Federation, fitted: FittedStudy, base_weights: Floats | None
) -> tuple[WeightLayout, Floats]:
    """Aggregate the model's weight layout, and return it with the flat initial weights.

    Those are `base_weights` if given, and otherwise the mean of the sites' initial weights. Every site builds
    the same model from the seed, so the mean over the sites equals that model.
    """
    total = federation.aggregate_cached(stages.LAYOUT, fitted)
    layout = WeightLayout((total["sizes"] // total["sites"]).astype(int))
    if fitted.study.has_noise and layout.sizes[WEIGHT_KINDS.index("moving_mean")].any():
        raise FedmddError(
            f"The encoder {fitted.study.model.encoder} has batch normalisation, which cannot be "
            "clipped per subject. "
            "Use another normalisation, or set privacy.noise = false, which each hospital must approve."
        )
    if base_weights is not None:
        return layout, base_weights
    total = federation.aggregate_cached(stages.INITIAL_WEIGHTS, fitted, array=layout.sizes)
    return layout, (total["weights"] / total["sites"]).astype(np.float32)


def _apply_update(state: Checkpoint, fitted: FittedStudy, layout: WeightLayout, total: Total) -> Checkpoint:
    """Return the state after one more round, by applying the strategy to the sites' updates in `total`."""
    study, round_number, trainable = fitted.study, state.round_number + 1, layout.trainable_slice
    velocity_state = {}
    if study.has_noise:
        weights = state.weights.copy()
        weights[trainable], velocity_state["velocity"] = _take_gradient_step(state, fitted, layout, total)
    else:
        weights = layout.compute_average_weights(state.weights, total["change"], total["subjects"])
    # Batch-norm statistics keep the plain mean: a server optimiser could make a variance negative.
    weights[trainable], strategy_state = apply_strategy(
        study.federation, round_number, state.weights[trainable], weights[trainable], state.strategy_state
    )
    return replace(
        state, weights=weights, round_number=round_number, strategy_state=strategy_state | velocity_state
    )


def _take_gradient_step(
    state: Checkpoint, fitted: FittedStudy, layout: WeightLayout, total: Total
) -> tuple[Floats, Floats]:
    """Return the trainable weights and their velocity after a step on the clipped, noised gradients in
    `total`.
    """
    training, trainable = fitted.study.training, layout.trainable_slice
    is_linear = Architecture.from_fitted(fitted).get_linear_mask(layout)
    if (subject_counts := total.get("subjects")) is None:
        class_counts = np.maximum(fitted.class_counts, 1)
        mean_weight = np.average(compute_class_weights(class_counts, training), weights=class_counts)
        subject_counts = fitted.get_submodule_subject_counts() * mean_weight
    # Dividing by the count of a rare signal would amplify the noise in its branch.
    subject_counts = np.maximum(subject_counts, max(subject_counts[0] / 2, 1))
    gradient = np.empty(layout.size, np.float32)
    gradient[is_linear], gradient[~is_linear] = total["linear"], total["encoder"]
    gradient = gradient[trainable] / np.repeat(subject_counts, layout.sizes[0])
    rates = stages.get_gradient_sizes(fitted).compute_learning_rates(
        fitted, total.noise_stds["encoder"] / subject_counts[0]
    )
    parts = is_linear[trainable].astype(int)  # 0 for the encoders and 1 for the linear heads
    # An encoder's gradient is normalised, so the linear heads' much stronger penalty never applies to it.
    weight_decays = fitted.compute_weight_decays()[parts]
    velocity = state.strategy_state.get("velocity", 0)
    return apply_gradient(state.weights[trainable], gradient, velocity, rates[parts], weight_decays)


def _compute_training_loss(total: Total, study: Study) -> float | None:
    """Return the mean loss of the training subjects in a round's `total`, or None if it was not released."""
    if "loss" not in total:
        return None
    offset = (
        MAX_LOSS / 2 if study.has_noise else 0
    )  # sites centre a noised loss, which halves its sensitivity
    return max(float(total["loss"] / max(total["subjects"][0], 1)) + offset, 0)


def _update_best_weights(
    state: Checkpoint, fitted: FittedStudy, validation: ValidationMetrics | None
) -> Checkpoint:
    """Return `state` with `output_weights`, which training returns, updated for the latest round.

    With `federation.patience` and a loss in `validation`, they are the weights of the round with the lowest
    validation loss. Otherwise they are the running mean over the last `federation.average_last` fraction of
    the rounds, and the latest round counts as the best.
    """
    settings = fitted.study.federation
    if settings.patience and validation and validation.loss is not None:
        if validation.loss >= state.best_loss:
            return state
        return replace(
            state, output_weights=state.weights, best_round=state.round_number, best_loss=validation.loss
        )
    state = replace(state, best_round=state.round_number)
    averaged_round_count = state.round_number - settings.rounds + int(settings.average_last * settings.rounds)
    if averaged_round_count < 1:
        return state
    mean_weights = (
        state.weights
        if state.output_weights is None
        else state.output_weights + (state.weights - state.output_weights) / np.float32(averaged_round_count)
    )
    return replace(state, output_weights=mean_weights)
