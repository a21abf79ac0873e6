"""The stage handlers of the one-release private method. Each contribution has an L2 norm of at most 1."""

from collections.abc import Iterator

from fedmdd_client.cohort.site_cohort import SiteCohort
from fedmdd_client.handlers.stage_handler import Contributions
from fedmdd_common.arrays import Floats
from fedmdd_common.inference.out_of_distribution import compute_window_mean
from fedmdd_common.privacy import one_release
from fedmdd_common.protocol.messages import Request


def compute_centring_offsets(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield each training subject's clipped offset from the estimated mean in `request.array`.

    The offset (n_values,) is of the subject's low-dimensional projected features, and is weighted to balance
    the classes. `request.round` selects the clipping radius. The server refines the mean from the noisy sum.
    """
    for _, offset in _compute_offsets(request, cohort, one_release.CENTRING_RADII[request.round]):
        yield {"offsets": offset}


def compute_class_contrasts(request: Request, cohort: SiteCohort) -> Contributions:
    """Yield each training subject's contribution to the differences between the class means.

    It is the outer product (n_classes - 1, n_values) of a unit vector that encodes their class (+1 or -1 for
    two classes) and the clipped offset of their projected features from the mean in `request.array`.
    """
    class_codes = one_release.build_class_codes(len(request.fitted.study.classes))
    for label, offset in _compute_offsets(request, cohort, one_release.CONTRAST_RADIUS):
        yield {"contrasts": class_codes[label, :, None] * offset}


def _compute_offsets(request: Request, cohort: SiteCohort, radius: float) -> Iterator[tuple[int, Floats]]:
    """Yield each training subject's class index, and their features' offset from `request.array`.

    The features (n_values,) are a fixed low-dimensional projection of the subject's mean features. The offset
    is clipped to a root mean square of `radius`, scaled to an L2 norm of at most 1, and weighted to balance
    the classes.
    """
    signal, class_weights = request.required_signal, one_release.compute_balancing_weights(request.fitted)
    coarse_input = one_release.require_coarse_input(request.fitted.study, signal)
    for subject in cohort.get_subjects("training", [signal]):
        label, features = (
            subject.label or 0,
            coarse_input.projection
            @ (compute_window_mean(subject.windows[signal]) - coarse_input.prior_mean),
        )
        yield (
            label,
            class_weights[label]
            * one_release.compute_clipped_offset(features, request.required_array, radius),
        )
