"""The Methods paragraph of a report, made from the run's own settings."""

from collections.abc import Iterator, Sequence

from fedmdd_common.config.study import Study
from fedmdd_common.evaluation.results import Evaluation
from fedmdd_common.evaluation.summary import Summary
from fedmdd_common.signals import SIGNALS
from fedmdd_common.tasks import get_task

_ENCODER_TITLES = {
    "bilstm": "a bidirectional LSTM",
    "lstm": "an LSTM",
    "cnn": "a convolutional network",
    "attention-cnn": "a convolutional network with attention",
}
_STRATEGY_TITLES = {"fedavg": "FedAvg", "fedprox": "FedProx", "fedadam": "FedAdam", "fedavgm": "FedAvgM"}


def format_training_methods(summary: Summary) -> str:
    """Return the Methods paragraph of a training run."""
    counts = summary.subjects
    if summary.cross_validation_folds:
        design = (
            f"Performance was estimated by {summary.cross_validation_folds}-fold cross-validation by "
            "subject, in which each fold was calibrated on the other folds' held-out subjects. The final "
            "model was trained on all subjects, and calibrated on the out-of-fold predictions."
        )
    else:
        design = (
            f"Subjects were split within each site: {counts['training']} for training, "
            f"{counts['validation']} for validation and calibration, and {counts['test']} for the test."
        )
    budget = f" The run spent {summary.privacy.format_budget()}." if summary.privacy.epsilon else ""
    sentences = [
        f"We analysed {sum(counts.values())} subjects at {summary.sites} sites with fedmdd "
        f"{summary.release}.",
        *_describe_model(summary.study, summary.signals),
        _describe_training(summary.study) + budget,
        design,
        _describe_intervals(summary.study, is_cross_validated=bool(summary.cross_validation_folds)),
    ]
    return " ".join(sentences)


def format_evaluation_methods(evaluation: Evaluation) -> str:
    """Return the Methods paragraph of a cross-validation, or of the evaluation of a stored model."""
    study, design = evaluation.study, evaluation.design
    signals = evaluation.cohort.table_one[-1].signals if evaluation.cohort else study.signals
    sentences = [f"We analysed {evaluation.subjects} subjects with fedmdd {evaluation.release}."]
    if design and not evaluation.cohort:  # only a comparison of two runs lacks a cohort
        sentences.append("The reports of the two compared runs describe their models.")
    else:
        sentences += _describe_model(study, list(signals))
        sentences += [_describe_training(study)] if design else []
    if design:
        folds = (
            f"{design.folds}-fold cross-validation by subject"
            if design.folds
            else "holding out each site in turn"
        )
        repeats = f", repeated {design.repeats} times" if design.repeats > 1 else ""
        sentences.append(f"Performance was estimated at {design.sites} sites by {folds}{repeats}.")
    sentences.append(_describe_intervals(study, is_cross_validated=bool(design)))
    sentences += [note for note in evaluation.notes if "noise of differential privacy" in note]
    if test := evaluation.permutation_test:
        sentences.append(
            f"The cross-validation was repeated with {len(test.permuted_aucs)} permutations of the labels "
            "within sites (Ojala and Garriga, 2010)."
        )
    return " ".join(sentences)


def _describe_model(study: Study, signals: Sequence[str]) -> Iterator[str]:
    for name in signals:
        signal, input_names = SIGNALS[name], study.get_input_names(name)
        if signal.describe_features:
            yield f"The {signal.title} gave {signal.describe_features(study.get_signal_settings(name))}."
        else:
            feature_count = sum(len(study.get_feature_names(input_name)) for input_name in input_names)
            yield f"The {signal.title} gave {feature_count} features."
    if study.selection.method != "none":
        yield f"Features were selected on the training subjects by the method {study.selection.method}."
    if study.outcome:
        yield f"The outcome was the {study.target_scale.title}, and only the baseline visit gave predictors."
    model = study.model
    network = "a linear model"
    if model.encoder != "linear":
        network = (
            f"{_ENCODER_TITLES.get(model.encoder, f'the encoder {model.encoder}')} of {model.units} units"
        )
        network += " beside a linear head" if model.linear_path else ""
    yield f"The target ({get_task(study).describe_target()}) was predicted by {network}."


def _describe_training(study: Study) -> str:
    if study.uses_one_release:
        return "It was fitted from one release of clipped class contrasts with Gaussian noise."
    strategy, rounds = _STRATEGY_TITLES[study.federation.strategy], study.federation.rounds
    limit = "up to " if study.federation.patience else ""
    balance = ", balancing the classes within each site" if study.should_train_within_sites else ""
    privacy = (
        "Each subject's contribution to every sum was clipped, and Gaussian noise was added (McMahan et "
        "al., 2018)."
        if study.has_noise
        else "No privacy noise was added."
    )
    privacy += (
        " The server saw only sums over sites (secure aggregation)."
        if study.privacy.secure_aggregation
        else ""
    )
    return (
        f"It was trained by {strategy} for {limit}{rounds} rounds with seed {study.seed}{balance}. {privacy}"
    )


def _describe_intervals(study: Study, *, is_cross_validated: bool) -> str:
    method = "a Bayesian bootstrap" if get_task(study).has_class_logits else "a normal approximation"
    correction = ", with the variance correction of Nadeau and Bengio (2003)" if is_cross_validated else ""
    stratification = (
        " Patients were compared with controls of their own site."
        if study.should_evaluate_within_sites and study.target == "label"
        else ""
    )
    noise = ", and include the privacy noise" if study.has_noise else ""
    return f"The 95% intervals are from {method} over subjects{correction}{noise}.{stratification}"
