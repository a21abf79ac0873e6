"""The `DataCheck` result, and computing it for a directory or a cohort."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.files import get_recording_columns
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.confounds import find_confounds
from fedmdd_common.datasets.description.local import describe_directory
from fedmdd_common.datasets.description.records import CohortDescription
from fedmdd_common.datasets.inventory import resolve_study_inputs
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.datasets.visits import select_visits
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.subjects import Cohort, Problem
from fedmdd_common.tasks.labels import infer_classes, list_available_signals

JSON_FORMAT_VERSION = 1
_SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class DataCheck:
    """The usable subjects of a directory, and the problems found in it."""

    cohort: Cohort
    study: Study  # with unset classes and signals inferred from the data, even if there is only one class
    people: list[PreparedSubject]  # the usable subjects
    problems: list[Problem]  # errors first
    description: CohortDescription  # Table 1, the flow of subjects, equipment and confounds

    def __repr__(self) -> str:
        return f"<DataCheck: {len(self.people)} usable subjects, {len(self.problems)} problems>"

    def get_class_name(self, subject: PreparedSubject) -> str | None:
        """Return the name of the class of `subject`, or None if they have no label."""
        return None if subject.label is None else self.study.classes[subject.label]

    def to_json(self) -> dict[str, Any]:
        """Return the dictionary that `fedmdd data check --json` prints."""
        columns = get_recording_columns()
        subjects = [
            {
                "id": prepared.subject.id,
                "label": self.get_class_name(prepared),
                **{
                    f"{column}_seconds": prepared.recorded_seconds.get(signal, 0)
                    for signal, column in columns.items()
                },
                **{
                    f"usable_{column}_seconds": prepared.usable_seconds.get(signal, 0)
                    for signal, column in columns.items()
                },
            }
            for prepared in self.people
        ]
        return {
            "format": JSON_FORMAT_VERSION,
            "synthetic": self.cohort.synthetic,
            "classes": self.study.classes,
            "columns": dict(self.cohort.columns),
            "subjects": subjects,
            "cohort": self.description.to_json(),
            "problems": [vars(problem) for problem in self.problems],
        }


def check_data(directory: Path, study: Study, *, progress: ProgressCallback = ignore_progress) -> DataCheck:
    """Read the cohort in `directory`, and return its usable subjects and its problems for `study`.

    An invalid recording or subject is reported as a problem. Raise `FedmddError` if the cohort as a whole
    cannot be used, as when its subjects cannot be listed.
    """
    return check_cohort(read_cohort(directory), study, progress=progress)


def check_cohort(cohort: Cohort, study: Study, *, progress: ProgressCallback) -> DataCheck:
    """Prepare `cohort` as training would, and return its usable subjects and problems, errors first.

    Classes and signals that `study` leaves unset are inferred. The problems include confounds, a class with
    one subject, and a cohort of a single class.
    """
    cohort = select_visits(cohort, study)
    inferred_settings = {
        "classes": study.classes or infer_classes(study, cohort),
        "signals": study.signals or list_available_signals(study, cohort),
    }
    study = resolve_study_inputs(study.model_copy(update=inferred_settings), cohort)
    prepared = prepare_cohort(cohort, study, download=True, progress=progress)
    problems = prepared.problems + find_confounds(prepared.subjects, study)
    class_counts = Counter(subject.label for subject in prepared.subjects)
    for label, class_name in enumerate(study.classes):
        if class_counts[label] == 1 and len(class_counts) > 2 and study.target == "label":
            problems.append(
                Problem(None, None, "warning", f"The class {class_name} has one subject. Is it misspelt?")
            )
    if len(class_counts) == 1:
        message = (
            "The usable subjects are of a single class. They can join a federation and get its model, "
            "but by default they train nothing."
        )
        problems.append(Problem(None, None, "warning", message))
    problems.sort(key=lambda problem: _SEVERITIES.index(problem.severity))
    return DataCheck(cohort, study, prepared.subjects, problems, describe_directory(prepared, study))
