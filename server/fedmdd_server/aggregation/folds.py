"""Concurrent training of the models of a cross-validation, so that their aggregations share exchanges.

Each fold runs the code of an ordinary run, in a coroutine that suspends whenever it needs a total.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from fedmdd_common.arrays import Floats
from fedmdd_common.config.cross_validation import FoldFit
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.config.study import Study
from fedmdd_common.jobs.stages.stage import Stage
from fedmdd_common.protocol.messages import Request
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.store.events import EventData, RoundDone
from fedmdd_server.store.runs import RunRecord

T = TypeVar("T")


class FoldRunRecord(RunRecord):
    """One fold's view of a run record, in which artifact names are prefixed with the fold index.

    Only the first fold updates the run's progress, and only its round events are recorded. The other events
    are recorded only for the model of all subjects.
    """

    def __init__(self, run: RunRecord, fold_index: int, *, is_final: bool) -> None:
        vars(self).update(vars(run))  # shallow copy: share the run's store, id, job and study
        self._artifact_prefix, self._is_first_fold = f"fold {fold_index}: ", fold_index == 0
        self._is_final = is_final

    @property
    def has_learning_curves(self) -> bool:
        """Whether this is the first fold of a run that reports validation metrics for every round."""
        return self._is_first_fold and super().has_learning_curves

    def save_artifact(self, name: str, content: bytes) -> None:
        """Store `content` as this fold's artifact `name`."""
        super().save_artifact(self._artifact_prefix + name, content)

    def load_artifact(self, name: str) -> bytes | None:
        """Return this fold's artifact `name`, or None if it does not exist."""
        return super().load_artifact(self._artifact_prefix + name)

    def update(self, **columns: object) -> None:
        """Set `columns` of the run's row if this is the first fold."""
        if self._is_first_fold:
            super().update(**columns)

    def record_event(self, data: EventData, site: str | None = None) -> None:
        """Record `data` if it is a round of the first fold, or any other event of the final model."""
        if self._is_first_fold if isinstance(data, RoundDone) else self._is_final:
            super().record_event(data, site)


class FoldFederation(Federation):
    """One fold's view of a federation. Each aggregation suspends the fold until its total is ready."""

    def __init__(self, federation: Federation, fit: FoldFit, fold_index: int) -> None:
        vars(self).update(vars(federation))  # shallow copy: share the roster, dispatcher and recorder
        self.run = FoldRunRecord(federation.run, fold_index, is_final=fit.kind == "final")
        self.fit, self._scheduler = fit, getcurrent()

    @property
    def study(self) -> Study:
        """The study of this fold's model."""
        return self.roster.proposal.fold_studies[self.fit]

    def _build_request(self, stage: Stage, fitted: FittedStudy, request_fields: dict[str, Any]) -> Request:
        return super()._build_request(stage, fitted, request_fields | {"fit": self.fit})

    def _aggregate_request(self, request: Request) -> Floats:
        total: Floats = self._scheduler.switch(request)
        return total


def run_folds_concurrently(
    federation: Federation, fits: Sequence[FoldFit], run_fold: Callable[[FoldFederation], T]
) -> dict[FoldFit, T]:
    """Call `run_fold` for each of `fits` in its own coroutine, and return the results by fit.

    Pending requests that go to the same sites are aggregated in one exchange.
    """
    indices = {fit: index for index, fit in enumerate(federation.roster.proposal.fold_studies)}
    folds = [FoldFederation(federation, fit, indices[fit]) for fit in fits]
    coroutines = [greenlet(partial(run_fold, fold)) for fold in folds]
    try:
        outputs = [coroutine.switch() for coroutine in coroutines]  # a request, or else the fold's result
        while pending_indices := [index for index, coroutine in enumerate(coroutines) if not coroutine.dead]:
            indices_by_sites = defaultdict(list)
            for index in pending_indices:
                indices_by_sites[tuple(federation.get_request_sites(outputs[index]))].append(index)
            for batch_indices in indices_by_sites.values():
                for index, total in zip(
                    batch_indices,
                    federation.aggregate_batch([outputs[batch_index] for batch_index in batch_indices]),
                    strict=True,
                ):
                    outputs[index] = coroutines[index].switch(total)
        return dict(zip(fits, outputs, strict=True))
    finally:
        # Terminate the unfinished coroutines, so that none saves an artifact after the run has restarted.
        for coroutine in filter(None, coroutines):
            coroutine.throw()
