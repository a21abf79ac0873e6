"""The stage handlers of the `analyze` job."""

from collections.abc import Iterator

import numpy as np

from fedmdd_client.cohort.site_cohort import SiteCohort, get_table_sites
from fedmdd_client.handlers.stage_handler import Contributions
from fedmdd_common.analysis.design import (
    MARKER_STEPS,
    MAX_SITE_CHI_SQUARE,
    Design,
    centre_within_site,
)
from fedmdd_common.arrays import Array, Floats
from fedmdd_common.jobs.analyze import count_variables
from fedmdd_common.privacy.standardisation import Estimates
from fedmdd_common.protocol.messages import Request
from fedmdd_common.tasks.task import get_labels

_MIN_SUM_OF_SQUARES = 1e-6


def compute_marker_step(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield each participant's values for one step of estimating the markers' means and scales."""
    fitted, estimates = request.fitted, Estimates(*request.required_array)
    subjects = [participant.prepared for participant in cohort.get_all_participants(fitted.signals)]
    for values in Design(fitted.study).stack_variables(subjects, fitted.signals) if subjects else ():
        moments = np.array([values, values**2, 0 * values])
        yield {"values": estimates.compute_contribution(MARKER_STEPS[request.round], moments)}
        if not request.round:
            yield {"missing": np.isnan(values).astype(float)}


def sum_marker_products(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield each site's centred products, in units of their default noise, and its degrees of freedom."""
    fitted, design = request.fitted, Design(request.fitted.study)
    for columns, counts, _ in _iterate_site_columns(request, cohort):
        noise_stds = design.compute_noise_stds(len(counts), fitted.subjects)
        products = (columns.mT @ columns / noise_stds)[:, *np.triu_indices(len(noise_stds))]
        yield {
            "products": products,
            "degrees": np.maximum(counts - 1, 0),
            "sites": [1] if fitted.study.has_noise else counts > 0,
        }


def sum_heterogeneity(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield each site's term of Cochran's Q: its squared, standardised deviation from the pooled effect."""
    study = request.fitted.study
    coefficients = request.required_array[2 * count_variables(request) :].reshape(
        -1, len(Design(study).widths)
    )
    for columns, _, has_contrast in _iterate_site_columns(request, cohort):
        residuals, predictors = np.einsum("msc,mc->ms", columns, coefficients), columns[..., 0]
        is_estimable = (weights := np.square(predictors).sum(axis=1)) > _MIN_SUM_OF_SQUARES
        terms = np.nan_to_num(
            np.vecdot(predictors, residuals) ** 2 / np.maximum(weights, _MIN_SUM_OF_SQUARES)
        )
        terms = np.minimum(terms, MAX_SITE_CHI_SQUARE) if study.has_noise else terms
        yield {
            "excess": (terms - 1) * is_estimable,
            "sites": [has_contrast] if study.has_noise else is_estimable,
        }


def _iterate_site_columns(request: Request, cohort: SiteCohort) -> Iterator[tuple[Floats, Array, bool]]:
    """Yield the results of `centre_within_site` for each table site, and whether it has two classes."""
    design, signals = Design(request.fitted.study), request.fitted.signals
    if not (subjects := [participant.prepared for participant in cohort.get_all_participants(signals)]):
        return
    means, factors = request.required_array[: 2 * count_variables(request)].reshape(2, -1)
    regressors, markers = design.scale_variables(design.stack_variables(subjects, signals), means, factors)
    labels, sites = get_labels(subjects), get_table_sites(subjects)
    for site in np.unique(sites):
        yield (
            *centre_within_site(regressors[sites == site], markers[sites == site]),
            len(set(labels[sites == site])) > 1,
        )
