"""The page that runs a delivered model on new recordings, and the download of its predictions."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from fedmdd.api.model import load_model
from fedmdd.console.rendering import WorkspaceDependency, render_console_page
from fedmdd.console.workspace import PredictionBatch, Workspace
from fedmdd_client.governance.decisions import read_decisions, read_site_cohort
from fedmdd_common.data_settings import SETTINGS_FILE
from fedmdd_common.datasets.cohort.draft import draft_cohort
from fedmdd_common.datasets.cohort.read import has_subject_list, read_cohort
from fedmdd_common.errors import FedmddError
from fedmdd_common.runtime.progress import ProgressCallback
from fedmdd_common.web.pages import create_download_response

router = APIRouter()


@router.get("/predict")
def render_prediction_page(request: Request, workspace: WorkspaceDependency) -> Response:
    """Render the delivered models, and the latest predictions."""
    with workspace.open_ledger() as ledger:
        retrain_ids = ledger.get_runs_to_retrain()
    cards = {
        run_id: path.with_name("card.txt").read_text("utf-8")
        for run_id, path in _find_models(workspace).items()
    }
    return render_console_page(
        request, "predict.html", cards=cards, retrain_ids=retrain_ids, task=workspace.prediction_task
    )


@router.post("/predict")
def start_prediction(workspace: WorkspaceDependency, run: str, directory: str) -> dict[str, Any]:
    """Start predicting every subject in `directory` with the model of `run`."""
    if not (model_path := _find_models(workspace).get(run)):
        raise HTTPException(404, f"This node has no model of run {run!r:.60}.")
    if not (path := Path(directory.strip('"'))).is_dir():
        raise FedmddError(f"{directory} is not a directory on this machine.")
    workspace.prediction_task = workspace.start_task(
        partial(_predict_directory, workspace, model_path, path.resolve())
    )
    return {}


@router.get("/predictions.csv")
def download_predictions(workspace: WorkspaceDependency) -> Response:
    """Download the latest predictions."""
    if not (batch := workspace.prediction_task and workspace.prediction_task.result):
        raise HTTPException(404, "There are no predictions yet.")
    return create_download_response(
        batch.model.encode_predictions(batch.predictions, batch.unusable_ids), "predictions.csv", "text/csv"
    )


def _find_models(workspace: Workspace) -> dict[str, Path]:
    """Return the path of each delivered model by run id, newest first."""
    cards = sorted(workspace.home.directory.glob("runs/*/card.txt"), key=lambda path: -path.stat().st_mtime)
    return {path.parent.name: path.with_name("model.fedmdd") for path in cards}


def _predict_directory(
    workspace: Workspace, model_path: Path, directory: Path, progress: ProgressCallback
) -> PredictionBatch:
    """Return the predictions for `directory`. Unless it has settings of its own, the site's readers apply."""
    if directory == workspace.data_directory:
        cohort = workspace.exclude_withdrawn(read_site_cohort(workspace.home))
    else:
        settings = read_decisions(workspace.home).apply_to_settings(workspace.data_directory)
        cohort = read_cohort(directory) if has_subject_list(directory) else draft_cohort(directory)
        cohort = cohort if (directory / SETTINGS_FILE).exists() else replace(cohort, settings=settings)
    predictions = (model := load_model(model_path)).predict_cohort(cohort, progress=progress)
    with workspace.open_ledger() as ledger:
        if model.card.run in ledger.get_runs_to_retrain():
            warning = "The model was trained on a subject who has withdrawn, and should be replaced."
            predictions = {
                name: prediction.model_copy(update={"warnings": [*prediction.warnings, warning]})
                for name, prediction in predictions.items()
            }
    return PredictionBatch(
        model, predictions, [subject.id for subject in cohort.subjects if subject.id not in predictions]
    )
