"""A site's privacy budgets: of a run, of the analysis plan, and of all runs together."""

from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy
from fedmdd_common.config.fitted import FittedStudy
from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.formatting import format_epsilon
from fedmdd_common.jobs.stages.held_out import TEST
from fedmdd_common.privacy.mechanism import compute_cost, compute_study_cost
from fedmdd_common.protocol.roster import RunConfig

_COST_TOLERANCE_FACTOR = 1 + 1e-9  # for the rounding error in a sum of privacy costs
# About what a small cohort's run spends with the default noise: for each feature and each model that it fits,
# and once.
_FEATURE_COST, _MODEL_COST, _RUN_COST = 0.25, 100, 100


def compute_run_allowance(run_config: RunConfig, policy: Policy) -> float:
    """Return the most that the run may spend, as a privacy cost with the noise of all sites.

    With `privacy.epsilon`, a run that evaluates an existing model has only the share of the test stage.
    """
    study, job = run_config.study, run_config.job
    fit_count = max(job.count_fits(study, len(run_config.sites)), 1)
    study_cost = compute_study_cost(study) * (TEST.get_budget_fraction(job) if job.model_run else 1)
    return min(study_cost, fit_count * compute_cost(policy.max_run_epsilon, policy.delta))


def check_run_budget(run_config: RunConfig, policy: Policy, ledger: Ledger) -> None:
    """Raise `RequestRejectedError` if the plan has no run left, or the run could not finish within the
    budgets.

    A run that is refused here spends nothing. Without `privacy.epsilon`, its cost is an estimate.
    """
    plan, study = run_config.plan, run_config.study
    earlier_run_ids = ledger.list_plan_runs(plan.compute_digest()) - {run_config.run}
    if len(earlier_run_ids) >= plan.max_runs and not policy.simulation:
        raise RequestRejectedError(
            f"it has taken part in all {plan.max_runs} runs of the analysis plan (max_runs)."
        )
    if not study.has_noise:
        return
    cost = compute_run_allowance(run_config, policy)
    if not study.has_epsilon:
        signals = () if run_config.preliminary else study.requested_signals
        fitted = FittedStudy(study=study, signals=signals)
        model_cost = _MODEL_COST + _FEATURE_COST * sum(map(fitted.get_feature_count, fitted.input_names))
        cost = min(cost, _RUN_COST + model_cost * run_config.job.count_fits(study, len(run_config.sites)))
    share_count = policy.count_noise_shares(study, len(run_config.sites))
    _check_totals(run_config, policy, ledger, policy.compute_charge(cost, share_count))


def charge_sum(
    run_config: RunConfig, policy: Policy, ledger: Ledger, shared_cost: float, share_count: int
) -> None:
    """Record the cost of one sum, whose noise `share_count` sites share, or raise `RequestRejectedError`.

    `shared_cost` is its cost with the noise of all of them.
    """
    record, cost = ledger.get_run(run_config.run), policy.compute_charge(shared_cost, share_count)
    if shared_cost:
        if (
            not record
            or ledger.get_shared_cost(run_config.run) + shared_cost
            > record["allowance"] * _COST_TOLERANCE_FACTOR
        ):
            epsilon = run_config.study.privacy.epsilon
            limit = (
                f"privacy.epsilon = {epsilon:g}"
                if epsilon
                else f"its policy's max_run_epsilon = {policy.max_run_epsilon:g}"
            )
            raise RequestRejectedError(
                f"the request would take run {run_config.run!r} past its epsilon ({limit})."
            )
        _check_totals(run_config, policy, ledger, cost)
    ledger.add_privacy_cost(run_config.run, run_config.plan.compute_digest(), cost, shared_cost)


def _check_totals(run_config: RunConfig, policy: Policy, ledger: Ledger, cost: float) -> None:
    """Raise `RequestRejectedError` if a further `cost` would exceed the policy's or the plan's budget."""
    plan, budget = run_config.plan, policy.epsilon_budget
    if (
        budget
        and ledger.get_privacy_cost() + cost > compute_cost(budget, policy.delta) * _COST_TOLERANCE_FACTOR
    ):
        raise RequestRejectedError(
            "the run would take it past its privacy budget for all runs together (epsilon_budget = "
            f"{budget:g})."
        )
    plan_cost = ledger.get_privacy_cost(plan_digest=plan.compute_digest()) + cost
    if plan_cost > compute_cost(plan.epsilon, plan.delta) * _COST_TOLERANCE_FACTOR and not policy.simulation:
        raise RequestRejectedError(
            "the run would take it past the analysis plan's privacy budget (epsilon = "
            f"{format_epsilon(plan.epsilon)}). "
            "Set a lower privacy.epsilon in the study, or propose a new plan."
        )
