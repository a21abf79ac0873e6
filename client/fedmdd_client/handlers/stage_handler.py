"""The type of a stage handler, which is the client side of a stage."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from numpy.typing import ArrayLike

from fedmdd_client.cohort.site_cohort import SiteCohort
from fedmdd_common.jobs.stages.vector import FieldValues
from fedmdd_common.protocol.messages import Request

# Each contribution has values for some of the stage's fields, which noise clips separately.
# The site's vector is their sum.
Contributions = Iterable[Mapping[str, ArrayLike]]
# The number of subjects behind the metrics of this site alone, and those metrics.
SiteMetrics = tuple[int, dict[str, float]]


@dataclass(frozen=True)
class StageHandler:
    """The functions with which a site responds to one stage."""

    compute_contributions: Callable[[Request, SiteCohort], Contributions]
    # It gets the site's own vector. Its metrics are sent unmasked, and so only if the policy allows them.
    compute_site_metrics: Callable[[Request, SiteCohort, FieldValues], SiteMetrics] | None = None
    # With noise, a handler is called for one subject at a time, unless this is set. It must then yield a
    # separate contribution for each subject in every field that needs clipping, which no other subject's data
    # affects.
    takes_whole_cohort: bool = False
