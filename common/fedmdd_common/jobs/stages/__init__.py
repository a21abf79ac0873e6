"""The stages, each an aggregation that a run can request. Their handlers are in `fedmdd_client`."""

from fedmdd_common.config.job_registry import JOBS
from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.jobs.stages import evaluation, held_out, one_release, preprocessing, training
from fedmdd_common.jobs.stages.stage import Stage
from fedmdd_common.protocol.messages import Request

# The built-in stages, in the order in which a site accepts them.
STAGES: dict[str, Stage] = {
    stage.name: stage
    for stage in (*preprocessing.ALL, *training.ALL, *one_release.ALL, *held_out.ALL, *evaluation.ALL)
}


def get_stage(request: Request) -> Stage:
    """Return the stage that `request` names, which is built in or declared by a registered job.

    Raises RequestRejectedError for an unknown stage.
    """
    if stage := STAGES.get(request.stage) or _list_stages().get(request.stage):
        return stage
    raise RequestRejectedError(
        f"it does not have the stage {request.stage}. Check that both sides run the same version."
    )


def _list_stages() -> dict[str, Stage]:
    """Return the built-in stages by name, followed by those that only a registered job defines."""
    definitions = [registration.load("definition") for registration in JOBS.values()]
    declared = (stage for job in definitions for stage in (*job.stages, *job.fold_stages, *job.test_stages))
    return STAGES | {stage.name: stage for stage in declared if stage.name not in STAGES}


def get_request_position(request: Request) -> tuple[int, int, int, int]:
    """Return the sort key of `request` within its run: (stage rank, input index, round, stage index).

    Raises RequestRejectedError if the stage has no such model input or round under the request's study.
    """
    stage, stage_names = get_stage(request), list(_list_stages())
    input_names = stage.get_input_names(request.fitted)
    if request.view not in input_names or request.round not in stage.get_rounds(request.fitted.study):
        raise RequestRejectedError(f"the study has no such step of the stage {stage.name}.")
    # Per-round stages alternate, so they share a rank and are ordered by round.
    stage_rank = stage_names.index(training.UPDATE.name if stage.is_per_round else stage.name)
    return stage_rank, input_names.index(request.view), request.round, stage_names.index(stage.name)
