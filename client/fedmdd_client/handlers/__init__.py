"""The client side of each stage. `STAGE_HANDLERS` has one for each stage in `fedmdd_common.jobs.stages`."""

import functools
import logging
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np
from blake3 import blake3

from fedmdd_client.cohort.site_cohort import SiteCohort
from fedmdd_client.handlers import analysis, evaluation, held_out, one_release, preprocessing, training
from fedmdd_client.handlers.stage_handler import StageHandler
from fedmdd_common.arrays import Floats
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.job_registry import JOBS
from fedmdd_common.errors import FedmddError
from fedmdd_common.jobs import analyze, stages
from fedmdd_common.jobs.stages import get_stage
from fedmdd_common.privacy.mechanism import GaussianMechanism
from fedmdd_common.protocol.messages import Request
from fedmdd_common.runtime.cancellation import CURRENT_CANCELLATION_TOKEN

log = logging.getLogger(__name__)

_create_handler = functools.partial(StageHandler, takes_whole_cohort=True)
STAGE_HANDLERS = {
    stages.preprocessing.INVENTORY.name: _create_handler(preprocessing.report_available_inputs),
    stages.preprocessing.COUNT.name: _create_handler(
        preprocessing.count_subjects, preprocessing.get_site_subject_count
    ),
    stages.preprocessing.REFERENCE.name: _create_handler(preprocessing.compute_reference_moments),
    stages.preprocessing.REFERENCE_STEP.name: _create_handler(preprocessing.compute_reference_step),
    stages.preprocessing.MAGNITUDE.name: _create_handler(preprocessing.compute_log_magnitudes),
    stages.preprocessing.STATISTICS.name: _create_handler(preprocessing.compute_feature_moments),
    stages.preprocessing.SCALING_STEP.name: _create_handler(preprocessing.compute_scaling_step),
    stages.preprocessing.FITNESS.name: _create_handler(preprocessing.evaluate_feature_masks),
    stages.training.LAYOUT.name: _create_handler(training.report_weight_layout),
    stages.training.INITIAL_WEIGHTS.name: _create_handler(training.compute_initial_weights),
    stages.training.UPDATE.name: _create_handler(
        training.compute_update, held_out.compute_site_validation_metrics
    ),
    stages.training.VALIDATE.name: _create_handler(
        held_out.validate_round, held_out.compute_site_validation_metrics
    ),
    stages.one_release.CENTRE.name: _create_handler(one_release.compute_centring_offsets),
    stages.one_release.CONTRAST.name: _create_handler(one_release.compute_class_contrasts),
    stages.held_out.CALIBRATE.name: _create_handler(held_out.compute_calibration_statistics),
    stages.held_out.TEST.name: _create_handler(held_out.evaluate_test_split),
    stages.held_out.ABLATION.name: _create_handler(held_out.evaluate_ablations),
    stages.held_out.DISTANCES.name: _create_handler(held_out.compute_distance_moments),
    stages.evaluation.BASELINE_MOMENTS.name: _create_handler(evaluation.compute_baseline_moments),
    stages.evaluation.BASELINE_STEP.name: _create_handler(evaluation.compute_baseline_step),
    stages.evaluation.EXPLAIN.name: _create_handler(held_out.sum_attribution_terms),
    stages.evaluation.LOG_ODDS_MOMENTS.name: _create_handler(held_out.sum_log_odds_moments),
    stages.evaluation.DESCRIBE.name: _create_handler(evaluation.describe_cohort),
    stages.evaluation.DEVIATIONS.name: _create_handler(evaluation.compute_covariate_deviations),
    stages.evaluation.EVALUATE_MODELS.name: _create_handler(evaluation.evaluate_models),
    stages.evaluation.PERMUTATION.name: _create_handler(evaluation.evaluate_permutation),
    stages.evaluation.COMPARE_RUNS.name: _create_handler(evaluation.compare_runs),
    analyze.MARKER_SCALING.name: _create_handler(analysis.compute_marker_step),
    analyze.MARKER_PRODUCTS.name: _create_handler(analysis.sum_marker_products),
    analyze.HETEROGENEITY.name: _create_handler(analysis.sum_heterogeneity),
}


def get_stage_handler(stage_name: str, job: JobSettings) -> StageHandler:
    """Return the built-in handler of the stage `stage_name`, or else the one that `job` registers."""
    return STAGE_HANDLERS.get(stage_name) or JOBS[job.name].load("handlers")[stage_name]


def compute_site_vector(
    request: Request, cohort: SiteCohort, mechanism: GaussianMechanism, *, share_count: int, secret: bytes
) -> tuple[Floats, bool]:
    """Return the site's contribution (layout.size,) to the aggregate of `request`, and whether the handler
    failed.

    `mechanism` clips each of the handler's contributions, and adds this site's part of the noise that
    `share_count` sites share. The 32-byte `secret` seeds all that is random. An unexpected exception drops
    only the contributions that the handler had yet to make, because a failure may depend on a subject, so it
    must not decide whether the site responds.
    """
    CURRENT_CANCELLATION_TOKEN.get().raise_if_cancelled()
    layout, handler = (
        get_stage(request).get_vector_layout(request),
        get_stage_handler(request.stage, cohort.job),
    )
    cohort.rng, has_fault = np.random.default_rng(list(blake3(b"samples", key=secret).digest())), False
    cohorts = (
        cohort.iterate_single_subject_cohorts()
        if mechanism.cost and not handler.takes_whole_cohort
        else [cohort]
    )

    def iterate_contributions() -> Generator[Any]:
        nonlocal has_fault
        for part in cohorts:
            try:
                yield from handler.compute_contributions(request, part)
            except (FedmddError, OSError):  # errors of the machine: the site responds once it is fixed
                raise
            except Exception:
                log.exception("Could not compute a contribution to an aggregate. Sending none instead.")
                has_fault = True

    with np.errstate(all="ignore"), closing(iterate_contributions()) as contributions:
        sums = layout.sum_contributions(contributions, mechanism)
    return layout.pack(mechanism.add_noise(sums, share_count=share_count, secret=secret)), has_fault
