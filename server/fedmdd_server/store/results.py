"""Reading the stored results of finished runs."""

import json
from typing import TypeVar

from fedmdd_common.errors import FedmddError
from fedmdd_common.evaluation.summary import Summary
from fedmdd_common.records import Record
from fedmdd_common.storage.files import check_format_version
from fedmdd_server.store.runs import RunRecord

RecordT = TypeVar("RecordT", bound=Record)


def load_result(run: RunRecord, name: str) -> bytes:
    """Return the result of `run` that is stored as `name`, such as a training run's "model" or "summary".

    Raises FedmddError if the run has no such result.
    """
    content = run.load_artifact(name)
    if content is None:
        raise FedmddError(
            f"Run {run.id} has no {name}: its job is {run.job.name}, and it is {run.get_status().state}."
        )
    return content


def load_record(run: RunRecord, name: str, record_class: type[RecordT], max_format: int) -> RecordT:
    """Return the JSON result `name` of `run`. Raises FedmddError if it is missing or has a newer format."""
    values = json.loads(load_result(run, name))
    check_format_version(values["format"], max_format, f"The {name} of run {run.id}")
    return record_class.model_validate(values)


def load_summary(run: RunRecord) -> Summary:
    """Return the summary of a finished training `run`. Raises FedmddError if it has none."""
    return Summary.from_bytes(load_result(run, "summary"), f"The summary of run {run.id}")
