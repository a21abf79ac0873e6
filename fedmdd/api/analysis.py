"""`fedmdd.biomarkers` and `fedmdd.analyze`: the biomarkers of one directory, and their adjusted effects."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedmdd.arguments import PathLike, StudyLike, resolve_study, validate_arguments
from fedmdd.evaluation.output import check_output_directory
from fedmdd.simulation.homes import LOCAL_JOB_SETTINGS
from fedmdd.simulation.in_process import run_in_process
from fedmdd.subjects import prepare_usable_cohort
from fedmdd_common.analysis.design import Design
from fedmdd_common.analysis.markers import build_marker_study, list_markers, stack_markers
from fedmdd_common.analysis.results import Analysis
from fedmdd_common.arrays import Floats
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.complete import complete_study
from fedmdd_common.errors import OptionError
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.signals import SIGNALS
from fedmdd_common.storage.directories import require_outside_data
from fedmdd_common.storage.files import write_atomically
from fedmdd_common.storage.spreadsheets import encode_csv
from fedmdd_common.tasks.labels import list_available_signals
from fedmdd_server.jobs.analyze import load_analysis
from fedmdd_server.jobs.export import export_run

_MIN_RELIABILITY_SUBJECTS = 5


@dataclass(frozen=True)
class Biomarkers:
    """The return value of `biomarkers`. A missing value is NaN."""

    values: dict[str, dict[str, float]]  # by subject id, then by marker
    units: dict[str, str]  # by marker
    reliability: dict[str, float]  # by marker: the split-half correlation, by the Spearman-Brown formula

    def list_reliability_rows(self) -> list[list[str]]:
        """Return a header, and each marker's unit, subject count and reliability."""
        rows = [
            [
                *(name, self.units[name], str(sum(math.isfinite(row[name]) for row in self.values.values()))),
                f"{reliability:.2f}" if math.isfinite(reliability) else "",
            ]
            for name, reliability in self.reliability.items()
        ]
        return [["marker", "unit", "subjects", "reliability"], *rows]


@validate_arguments
def biomarkers(
    data: PathLike,
    *,
    out: PathLike | None = None,
    study: StudyLike = None,
    progress: ProgressCallback = ignore_progress,
) -> Biomarkers:
    """Return the biomarkers of every usable subject in the directory `data`, labelled or not.

    With `out`, they are written to that CSV file, and their reliabilities to NAME-reliability.csv beside it.
    """
    if out is not None:
        require_outside_data(Path(out), Path(data))
        if Path(out).suffix.lower() != ".csv":
            raise OptionError("out", "give a .csv file to write.")
    marker_study, cohort = build_marker_study(resolve_study(study)), read_cohort(Path(data))
    signals = [
        name
        for name in marker_study.signals or list_available_signals(marker_study, cohort)
        if SIGNALS[name].biomarkers
    ]
    marker_study = marker_study.copy_with_changes(signals=signals)
    subjects = prepare_usable_cohort(cohort, marker_study, progress, require_labels=False).subjects
    units = {marker.name: marker.unit for _, marker in list_markers(marker_study, signals)}
    values = stack_markers(subjects, marker_study, signals)
    result = Biomarkers(
        {
            prepared.subject.id: dict(zip(units, row.tolist(), strict=True))
            for prepared, row in zip(subjects, values[:, 0], strict=True)
        },
        units,
        dict(zip(units, map(_compute_reliability, values[:, 1:].T), strict=True)),
    )
    if out is not None:
        rows: list[list[str | float]] = [
            [
                prepared.subject.id,
                prepared.subject.label or "",
                *(float(f"{value:.6g}") if math.isfinite(value) else "" for value in row),
            ]
            for prepared, row in zip(subjects, values[:, 0], strict=True)
        ]
        write_atomically(Path(out), encode_csv([["subject", "label", *units], *rows]), private=True)
        write_atomically(
            Path(out).with_stem(f"{Path(out).stem}-reliability"), encode_csv(result.list_reliability_rows())
        )
    return result


@validate_arguments
def analyze(
    data: PathLike,
    *,
    out: PathLike | None = None,
    study: StudyLike = None,
    progress: ProgressCallback = ignore_progress,
) -> Analysis:
    """Return the adjusted effect of the diagnosis, or of the study's target score, on each marker of `data`.

    It runs the job of a federation, with its noise. The sites are those of the subject table. With `out`, the
    report, the CSV tables and the JSON are written to that directory.
    """
    cohort = read_cohort(Path(data))
    check_output_directory(out, data=data)
    marker_study = complete_study(build_marker_study(resolve_study(study)), cohort)
    Design(marker_study).validate()
    prepared = prepare_usable_cohort(cohort, marker_study, progress)
    job = LOCAL_JOB_SETTINGS.model_copy(update={"name": "analyze"})
    with run_in_process(
        replace(cohort, settings=prepared.settings), [prepared.subjects], marker_study, job
    ) as run:
        if out is not None:
            export_run(run, Path(out))
        return load_analysis(run)


def _compute_reliability(halves: Floats) -> float:
    """Return the reliability of a marker from its `halves` (2, n_subjects), or NaN if too few have both."""
    halves = halves[:, np.isfinite(halves).all(axis=0)]
    if halves.shape[1] < _MIN_RELIABILITY_SUBJECTS or not halves.std(axis=1).all():
        return math.nan
    correlation = max(float(np.asarray(np.corrcoef(halves))[0, 1]), 0)
    return 2 * correlation / (1 + correlation)
