"""The pages that list the subjects and show one of them, and a subject's withdrawal."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request, Response

from fedmdd.api.data_check.summary import format_check_overview, make_problem_path_relative
from fedmdd.api.withdrawal import forget
from fedmdd.console.rendering import WorkspaceDependency, render_console_page
from fedmdd.console.workspace import CheckedData
from fedmdd_client.governance.decisions import get_recording_name, read_decisions
from fedmdd_common.errors import FedmddError
from fedmdd_common.subjects import Problem, merge_similar_problems

router = APIRouter()
_PAGE_SIZE = 200
_STATUSES = ("left out", "needs review", "usable")
SubjectIdQuery = Annotated[str, Query(alias="id")]


@dataclass(frozen=True)
class SubjectRow:
    """One subject's result in the data check."""

    id: str
    status: str  # one of `_STATUSES`
    label: str
    usable_seconds: dict[str, float]
    problems: list[Problem]


def list_subject_rows(data: CheckedData) -> list[SubjectRow]:
    """Return a row for every subject who is listed or has a problem, those who need attention first."""
    problems_by_id, usable = (
        defaultdict(list),
        {prepared.subject.id: prepared for prepared in data.check.people},
    )
    for problem in data.check.problems:
        problems_by_id[problem.subject].append(make_problem_path_relative(problem, data.listed.directory))
    labels, rows = {subject.id: subject.label for subject in data.listed.subjects}, []
    for subject_id in dict.fromkeys([*labels, *filter(None, problems_by_id)]):
        prepared, problems = usable.get(subject_id), problems_by_id.get(subject_id, [])
        status = _STATUSES[
            bool(prepared) + bool(prepared and all(problem.severity == "note" for problem in problems))
        ]
        label = (prepared and data.check.get_class_name(prepared)) or labels.get(subject_id) or ""
        rows.append(
            SubjectRow(subject_id, status, label, prepared.usable_seconds if prepared else {}, problems)
        )
    return sorted(rows, key=lambda row: _STATUSES.index(row.status))


@router.get("/")
def render_subjects_page(
    request: Request, workspace: WorkspaceDependency, search: str = "", page: Annotated[int, Query(ge=0)] = 0
) -> Response:
    """Render one `page` of the subjects whose id contains `search`, or the progress of the data check."""
    if not (data := (task := workspace.get_check()).result):
        return render_console_page(request, "checking.html", task=task)
    rows = list_subject_rows(data)
    matching = [row for row in rows if search.casefold() in row.id.casefold()]
    general_problems = merge_similar_problems(
        make_problem_path_relative(problem, data.listed.directory)
        for problem in data.check.problems
        if not problem.subject
    )
    return render_console_page(
        request,
        "subjects.html",
        rows=matching[page * _PAGE_SIZE : (page + 1) * _PAGE_SIZE],
        counts=Counter(row.status for row in rows),
        problems=general_problems,
        overview=format_check_overview(data.check),
        search=search,
        page=page,
        has_next_page=len(matching) > (page + 1) * _PAGE_SIZE,
    )


@router.post("/check")
def restart_check(workspace: WorkspaceDependency) -> dict[str, Any]:
    """Check the data again, after its files have changed."""
    workspace.get_check(restart=True)
    return {"url": "/"}


@router.get("/subject")
def render_subject_page(
    request: Request, workspace: WorkspaceDependency, subject_id: SubjectIdQuery
) -> Response:
    """Render the problems and the recordings of the subject `subject_id`."""
    if not (data := (task := workspace.get_check()).result):
        return render_console_page(request, "checking.html", task=task)
    if not (row := next((row for row in list_subject_rows(data) if row.id == subject_id), None)):
        raise HTTPException(404, f"There is no subject {subject_id!r:.80}.")
    recordings = [
        (signal, get_recording_name(path, data.listed.directory))
        for subject in data.listed.subjects
        if subject.id == subject_id
        for signal, paths in subject.recordings.items()
        for path in paths
    ]
    return render_console_page(
        request,
        "subject.html",
        row=row,
        recordings=recordings,
        excluded=read_decisions(workspace.home).excluded,
    )


@router.post("/withdraw")
def withdraw_subject(workspace: WorkspaceDependency, subject_id: SubjectIdQuery) -> dict[str, Any]:
    """Do what `fedmdd node forget` does for `subject_id`."""
    if not workspace.has_joined:
        raise FedmddError("The node has not joined yet, so it has no records. Mark the subject in the table.")
    forget(subject_id, home=workspace.home.directory, by=workspace.actor)
    workspace.prediction_task = None
    return {"url": "/activity?withdrawn=true"}
