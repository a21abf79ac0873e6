"""Finding the local records of the subjects that a saved model was trained or validated on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmdd_client.governance.split_assignment import RECORD_FILE_NAME, read_fingerprints_by_subject
from fedmdd_client.home import NodeHome
from fedmdd_common.models.file import read_model


@dataclass(frozen=True)
class RecordedSubject:
    """A training or validation subject's id, and the fingerprints of their recordings."""

    id: str
    fingerprints: frozenset[str]


def find_split_records(model_path: Path, run_id: str, home: Path) -> list[Path]:
    """Return the resolved paths of the split records (`roles.json`) of the run `run_id`.

    They are looked for beside the model, in a simulation's `sites/` directory, and in the node directory
    `home`.
    """
    directory = model_path if model_path.is_dir() else model_path.parent
    candidates = [directory / RECORD_FILE_NAME, *sorted(directory.glob(f"sites/*/{RECORD_FILE_NAME}"))]
    adjacent_records = [
        path for path in candidates if path.exists() and not _is_from_another_run(path, run_id)
    ]
    node_record = NodeHome(home).get_run_directory(run_id) / RECORD_FILE_NAME
    return list(dict.fromkeys(path.resolve() for path in [*adjacent_records, node_record] if path.exists()))


def read_recorded_subjects(record_paths: Sequence[Path]) -> set[RecordedSubject]:
    """Return the subjects that the split records at `record_paths` list as used to fit the model."""
    records = (read_fingerprints_by_subject(path) for path in record_paths)
    return {RecordedSubject(*entry) for fingerprints_by_id in records for entry in fingerprints_by_id.items()}


def _is_from_another_run(record_path: Path, run_id: str) -> bool:
    """Return whether the model beside `record_path` has another run id. The record itself stores none."""
    model_path = record_path.with_name("model.fedmdd")
    return model_path.exists() and read_model(model_path).card.run != run_id
