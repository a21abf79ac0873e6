"""`fedmdd.check`: validating a directory of recordings."""

from pathlib import Path

from fedmdd.api.data_check.result import DataCheck, check_cohort
from fedmdd.api.data_check.summary import format_check_overview, make_problem_path_relative
from fedmdd.arguments import PathLike, StudyLike, resolve_study, validate_arguments
from fedmdd.subjects import read_local_cohort
from fedmdd_common.errors import OptionError
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.storage.files import write_atomically


@validate_arguments
def check(
    data: PathLike,
    *,
    study: StudyLike = None,
    html: PathLike | None = None,
    home: PathLike | None = None,
    progress: ProgressCallback = ignore_progress,
) -> DataCheck:
    """Prepare the directory `data` as training would, and return its usable subjects and its problems.

    With `html`, also write a page with the recordings' spectra to that path, which must be outside `data`.
    If the node `home` serves `data`, its withdrawals and the decisions in its console apply.
    """
    data_directory, html_path = Path(data), Path(html) if html else None
    if html_path and (
        html_path.suffix.lower() not in (".html", ".htm")
        or html_path.resolve().is_relative_to(data_directory.resolve())
    ):
        raise OptionError("html", "give a .html file outside DATA, which is never written to.")
    resolved_study = resolve_study(study)
    result = check_cohort(read_local_cohort(data_directory, home), resolved_study, progress=progress)
    if html_path:
        from fedmdd_common.reports.data_check import render_data_check  # Jinja is slow to import

        problems = [
            make_problem_path_relative(problem, result.cohort.directory) for problem in result.problems
        ]
        write_atomically(
            html_path,
            render_data_check(result, format_check_overview(result), problems).encode(errors="replace"),
            private=True,
        )
    return result
