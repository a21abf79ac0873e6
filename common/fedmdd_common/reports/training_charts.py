"""The charts of a training run, for its report and the dashboard, each as (title, figure, caption)."""

from collections.abc import Mapping, Sequence

from fedmdd_common.evaluation.summary import FeatureFamily, RoundResult, SelectionResult
from fedmdd_common.reports import charts
from fedmdd_common.reports.charts import Chart
from fedmdd_common.statistics.metrics import get_positive_index
from fedmdd_common.statistics.records import HeldOutMetrics

Rounds = Sequence[RoundResult]
_EMPTY_CURVE: charts.Curve = ((), ())


def get_round_curve(rounds: Rounds, name: str, *, validation: bool = False) -> charts.Curve:
    """Return the round numbers of `rounds`, and each round's value of the attribute `name`.

    With `validation`, `name` is a validation metric instead. A value that was not computed is None.
    """
    values = [
        result.get_validation_metric(name) if validation else getattr(result, name) for result in rounds
    ]
    return [result.round for result in rounds], values


def drop_empty_curves(curves: dict[str, charts.Curve]) -> dict[str, charts.Curve]:
    """Return `curves` without those whose values are all None, because the study does not compute them."""
    return {name: curve for name, curve in curves.items() if any(value is not None for value in curve[1])}


def build_learning_charts(rounds: Rounds) -> list[Chart]:
    """Return up to three charts over `rounds`: the loss, the validation metrics and the ε spent.

    A chart without values is omitted, and so is the ε chart of a single round.
    """
    losses = {
        "Training": get_round_curve(rounds, "loss"),
        "Validation": get_round_curve(rounds, "loss", validation=True),
    }
    losses = drop_empty_curves(losses)
    metrics = {
        "Balanced accuracy": get_round_curve(rounds, "balanced_accuracy", validation=True),
        "AUC": get_round_curve(rounds, "auc", validation=True),
    }
    epsilons = {"ε": get_round_curve(rounds, "epsilon")}
    candidates = [
        ("Loss" if "Validation" in losses else "Training loss", losses, "Loss", "Lower is better."),
        ("Validation metric", drop_empty_curves(metrics), "Score", "On subjects held out from training."),
        (
            "Privacy spent",
            drop_empty_curves(epsilons),
            "ε",
            "Cumulative ε. Evaluation, and any other folds, spend the rest.",
        ),
    ]
    return [
        (title, charts.plot_lines(curves, "Round", y_title, is_fraction=y_title == "Score"), caption)
        for title, curves, y_title, caption in candidates
        if curves and (y_title != "ε" or len(rounds) > 1)
    ]


def build_held_out_charts(test: HeldOutMetrics | None, classes: Sequence[str]) -> list[Chart]:
    """Return the confusion matrix and ROC charts of the `test` metrics, or none if they are missing."""
    if not test or not test.subjects or not test.confusion:
        return []
    panels = [("Confusion matrix", charts.plot_confusion_matrix(test.confusion, classes), "Test subjects.")]
    curves = dict(zip(classes, test.roc, strict=True))
    if len(classes) == 2:  # the negative class's curve mirrors the positive one's
        del curves[classes[1 - get_positive_index(tuple(classes))]]
    if any(curves.values()):
        panels.append(
            (
                "ROC curve",
                charts.plot_roc_curves(curves),
                "One class against the rest. The dotted line is chance.",
            )
        )
    return panels


def build_selection_charts(
    steps: Sequence[SelectionResult], families: Sequence[FeatureFamily]
) -> list[Chart]:
    """Return the charts of feature selection, or an empty list if there are no `steps`.

    They show the best subset's fitness and size at each iteration, and for each signal the selected and
    dropped feature counts of its `families`.
    """
    steps_by_signal: dict[str, list[SelectionResult]] = {}
    for step in steps:
        steps_by_signal.setdefault(step.signal, []).append(step)
    if not steps_by_signal:
        return []

    def get_signal_curves(attribute: str) -> dict[str, charts.Curve]:
        return {
            signal: (
                [step.iteration for step in signal_steps],
                [getattr(step, attribute) for step in signal_steps],
            )
            for signal, signal_steps in steps_by_signal.items()
        }

    fitness_figure = charts.plot_lines(get_signal_curves("fitness"), "Step", "Fitness")
    size_figure = charts.plot_lines(get_signal_curves("features"), "Step", "Features")
    panels = [
        (
            "Convergence",
            fitness_figure,
            "Error of the best subset, plus a penalty for its size. Lower is better.",
        ),
        ("Size of the best subset", size_figure, "Features in the best subset so far."),
    ]
    for signal in dict.fromkeys(row.signal for row in families):
        rows = sorted((row for row in families if row.signal == signal), key=lambda row: -row.kept)
        selected_counts, dropped_counts = (
            [row.kept for row in rows],
            [row.features - row.kept for row in rows],
        )
        figure = charts.plot_stacked_bars(
            [row.family for row in rows], {"Selected": selected_counts, "Dropped": dropped_counts}, "Features"
        )
        caption = (
            f"{sum(selected_counts)} of {sum(selected_counts) + sum(dropped_counts)} features were selected."
        )
        panels.append((f"Selected features by family: {signal}", figure, caption))
    return panels


def build_run_comparison_charts(runs: Mapping[str, Rounds]) -> list[Chart]:
    """Return the charts of the training and validation loss, with a curve for each of `runs` by name.

    The other per-round metrics have no intervals, so they are omitted.
    """
    panels = []
    for title, validation in (("Training loss", False), ("Validation loss", True)):
        curves = {run: get_round_curve(rounds, "loss", validation=validation) for run, rounds in runs.items()}
        if drop_empty_curves(curves):
            # An empty curve keeps the run's index, and so its colour, but has no legend entry.
            padded_curves = dict.fromkeys(curves, _EMPTY_CURVE) | drop_empty_curves(curves)
            figure = charts.plot_lines(padded_curves, "Round", "Loss")
            figure["layout"]["height"] += 16 * len(runs)  # on a narrow screen, each run is a line of legend
            panels.append((title, figure, ""))
    return panels
