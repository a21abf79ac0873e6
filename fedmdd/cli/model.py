"""`fedmdd predict`, `fedmdd adapt`, `fedmdd threshold`, `fedmdd card` and `fedmdd study`."""

from pathlib import Path
from typing import Annotated

import typer

import fedmdd
from fedmdd.cli.options import DataArgument, JsonOption, ModelArgument, NodeHomeOption
from fedmdd.cli.output import print_json, show_progress_bar, stderr, stdout
from fedmdd.default_directories import DEFAULT_NODE_HOME
from fedmdd_common.errors import FedmddError, OptionError
from fedmdd_common.storage.directories import require_outside_data
from fedmdd_common.storage.files import write_atomically

app = typer.Typer()


@app.command("predict")
def predict_labels(
    model: ModelArgument,
    data: Annotated[
        Path | None, typer.Argument(metavar="[DATA]", help="A directory of subjects to classify.")
    ] = None,
    eeg: Annotated[Path | None, typer.Option(metavar="FILE", help="One subject's EEG.")] = None,
    audio: Annotated[Path | None, typer.Option(metavar="FILE_OR_DIR", help="One subject's speech.")] = None,
    prevalence: Annotated[
        float | None, typer.Option(help="Give probabilities for this fraction of patients.")
    ] = None,
    explain: Annotated[
        Path | None, typer.Option(metavar="PAGE.html", help="Write one subject's feature attributions.")
    ] = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE.csv", help="Also write the predictions as CSV.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Classify one subject's recordings, or every subject in DATA."""
    if bool(data) == bool(eeg or audio):
        raise typer.BadParameter("give --eeg, --audio or both, or else DATA.")
    if data and data.is_file():
        raise FedmddError(
            f"{data} is a file. Give one recording with --eeg or --audio, or else a DATA directory."
        )
    if explain and data:
        raise typer.BadParameter("--explain is for one subject. Give --eeg, --audio or both.")
    if output_path and output_path.suffix.lower() != ".csv":
        raise OptionError("out", "give a .csv file to write.")
    if output_path and data:
        require_outside_data(output_path, data)
    loaded_model = fedmdd.load_model(model)
    with show_progress_bar() as progress:
        predictions = (
            loaded_model.predict_folder(data, prevalence=prevalence, progress=progress)
            if data
            else {
                "": loaded_model.predict(
                    eeg=eeg, audio=audio, prevalence=prevalence, explain=explain or False
                )
            }
        )
    if loaded_model.card.synthetic:
        stderr.print("This model was trained on synthetic data: it says nothing about real patients.")
    if output_path:
        write_atomically(output_path, loaded_model.encode_predictions(predictions), private=True)
        stderr.print(f"Wrote {output_path}.")
    identity = {"model": loaded_model.describe_identity()}
    if as_json and data:
        print_json(
            identity
            | {
                "subjects": [
                    {"id": subject_id} | prediction.to_json()
                    for subject_id, prediction in predictions.items()
                ]
            }
        )
    elif as_json:
        print_json(identity | predictions[""].to_json())
    else:
        for subject_id, prediction in predictions.items():
            stdout.print((f"{subject_id}: " if data else "") + "\n  ".join(prediction.describe()))
        if data:
            abstention_count = sum(prediction.label is None for prediction in predictions.values())
            stdout.print(f"{abstention_count} of {len(predictions)} got no label.")


@app.command("adapt")
def adapt_model(
    model: ModelArgument,
    data: DataArgument,
    output_path: Annotated[Path, typer.Option("--out", metavar="MODEL2", help="The model file to write.")],
    prevalence: Annotated[
        float | None, typer.Option(help="The expected fraction of patients in DATA, if it has no labels.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Adapt a model to a new hospital's equipment, from its recordings with labels or a prevalence."""
    from fedmdd_common.inference.adaptation import describe_adaptation

    with show_progress_bar() as progress:
        adapted = fedmdd.adapt(model, data, out=output_path, prevalence=prevalence, progress=progress)
    if as_json:
        print_json(adapted.card.to_json())
    else:
        stdout.print(f"Wrote {output_path}, adapted {describe_adaptation(adapted.card)}")


@app.command("threshold")
def store_threshold(
    model: ModelArgument,
    output_path: Annotated[Path, typer.Option("--out", metavar="MODEL2", help="The model file to write.")],
    sensitivity: Annotated[float | None, typer.Option(help="The target true positive rate.")] = None,
    specificity: Annotated[float | None, typer.Option(help="Or the target true negative rate.")] = None,
    prevalence: Annotated[
        float | None, typer.Option(help="The fraction of patients where the model will be used.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="DATA", help="Labelled subjects, instead of the run's held-out ones."),
    ] = None,
    home: NodeHomeOption = DEFAULT_NODE_HOME,
    as_json: JsonOption = False,
) -> None:
    """Store a threshold for a target sensitivity or specificity with a model, and a prevalence."""
    targets = {"sensitivity": sensitivity, "specificity": specificity, "prevalence": prevalence}
    with show_progress_bar() as progress:
        card = fedmdd.threshold(
            model, out=output_path, **targets, data=data, home=home, progress=progress
        ).card
    assert card.operating_point
    if as_json:
        print_json(card.to_json())
    else:
        stdout.print("\n".join([f"Wrote {output_path}.", *card.operating_point.format_lines()]))


@app.command("card")
def print_card(model: ModelArgument, as_json: JsonOption = False) -> None:
    """Print a model's card: its use, its cohort, its held-out metrics and its limits."""
    card = fedmdd.load_model(model).card
    if as_json:
        print_json(card.to_json())
    else:
        stdout.print(card.text(), end="")


@app.command("study")
def print_study(name: Annotated[str, typer.Argument(metavar="FILE_OR_PRESET")] = "default") -> None:
    """Check a study, and print every setting with its meaning."""
    from fedmdd_common.config.load import load_study
    from fedmdd_common.settings import format_documented_toml

    print(format_documented_toml(load_study(name)), end="")
