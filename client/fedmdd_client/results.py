"""The files that a site saves when a run ends: the model, its card, and a report on its test subjects."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from blake3 import blake3

from fedmdd_client.cohort.site_cohort import SiteCohort
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.limits import check_model
from fedmdd_client.governance.policy import Policy
from fedmdd_client.governance.withdrawal import LOCAL_REPORT_FILE_NAME
from fedmdd_client.home import NodeHome
from fedmdd_common.arrays import Floats
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.job import JobSettings
from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.inference.prediction import compute_calibrated_outputs
from fedmdd_common.models.file import INPUT_ARRAY_SUFFIXES, StoredModel, read_model
from fedmdd_common.protocol.messages import Request
from fedmdd_common.storage.files import write_atomically
from fedmdd_common.tasks import get_task

log = logging.getLogger(__name__)


def compute_weights_digest(fitted: FittedStudy, weights: Floats) -> bytes:
    """Return the BLAKE3 digest of `weights` and of the preprocessing and offset arrays in `fitted`."""
    digest = blake3(weights.tobytes())
    for name in sorted(fitted.arrays):
        if name.endswith((*INPUT_ARRAY_SUFFIXES, ".offset")):
            digest.update(name.encode()).update(fitted.arrays[name].tobytes())
    return digest.digest()


def save_delivered_model(home: NodeHome, run_id: str, content: bytes, ledger: Ledger, policy: Policy) -> None:
    """Save the model file `content` of run `run_id` with its card and, after a test, the local report.

    Raises `RequestRejectedError` unless the model has the run's study and the weights that the site last
    evaluated, and is within the limits of `policy`.
    """
    directory, record = home.get_run_directory(run_id), ledger.get_run(run_id)
    if not directory.exists():
        raise RequestRejectedError(f"delivery.run is {run_id!r}, and it took no part in that run.")
    model, model_path = StoredModel.from_bytes(content, "The delivered model"), directory / "model.fedmdd"
    study, digest = model.fitted.study, compute_weights_digest(model.fitted, model.weights)
    allowed_digests = (digest, None) if study.has_epsilon else (digest,)  # such a run may have had no test
    # A ledger that was migrated from format 1 has no record of earlier runs.
    matches_record = not record or (
        record["study"] == study.compute_digest() and record["weights"] in allowed_digests
    )
    if model.card.run != run_id:
        raise RequestRejectedError(
            f"the delivered model has card.run = {model.card.run!r:.50}; expected {run_id!r}."
        )
    # A later test changes only the card.
    earlier_model = read_model(model_path) if model_path.exists() else None
    is_same_model = (
        not earlier_model or replace(earlier_model, card=model.card).to_bytes() == model.to_bytes()
    )
    if not (matches_record and is_same_model):
        raise RequestRejectedError(
            f"the delivered model is not that of run {run_id!r}; expected the run's study, the weights and "
            "feature statistics that it last evaluated, and the same model as any earlier delivery."
        )
    check_model(model.fitted, policy)
    write_atomically(model_path, content)
    write_atomically(directory / "card.txt", model.card.text().encode())
    if earlier_model or model.card.test_locked or not study.split.test:
        return
    with _suppress_report_errors(run_id):
        cohort = SiteCohort(home, ledger, run_id, study, policy, JobSettings())
        _write_local_report(directory, model.fitted, model.weights, model.temperature, cohort)


def write_test_report(home: NodeHome, request: Request, cohort: SiteCohort) -> None:
    """Write the local report for the model in `request`. Errors are logged, not raised.

    It is for a run that evaluates an earlier run's test set, and so delivers no model.
    """
    with _suppress_report_errors(request.run):
        directory = home.get_run_directory(request.run)
        _write_local_report(directory, request.fitted, request.required_array, request.temperature, cohort)


@contextmanager
def _suppress_report_errors(run_id: str) -> Iterator[None]:
    """Log and suppress any exception. It may depend on a subject, so the coordinator must not see it."""
    try:
        yield
    except Exception as error:
        log.warning("Run %s has no local report: %s", run_id, error)


def _write_local_report(
    directory: Path, fitted: FittedStudy, weights: Floats, temperature: float, cohort: SiteCohort
) -> None:
    """Write the site's test metrics and each test subject's prediction to a private file in `directory`."""
    inputs, labels = cohort.get_labelled_inputs("test", fitted)
    logits = compute_calibrated_outputs(fitted, weights, temperature, inputs)
    report = {
        "test": get_task(fitted.study)
        .statistics.from_outputs(logits, labels, fitted.study, cohort.get_split_sites("test", fitted))
        .compute_metrics(fitted.study)
        .to_json(),
        "subjects": [
            {
                "id": prepared.subject.id,
                "label": fitted.study.classes[prepared.label or 0],
                **get_task(fitted.study).format_outputs(outputs),
            }
            for prepared, outputs in zip(cohort.get_subjects("test", fitted.signals), logits, strict=True)
        ],
    }
    write_atomically(directory / LOCAL_REPORT_FILE_NAME, json.dumps(report, indent=2).encode(), private=True)
