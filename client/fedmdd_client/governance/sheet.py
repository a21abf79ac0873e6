"""The content of a site's approval sheet: its analysis plan, and whatever else awaits its staff."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedmdd_client.governance.approval import Approval, get_approved_plan
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy
from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.config.study import Study
from fedmdd_common.privacy.mechanism import compute_epsilon
from fedmdd_common.protocol.roster import RunConfig, compute_roster_fingerprint
from fedmdd_common.reports.approval import SheetSection, SiteFacts, build_plan_sections

_MAX_SETTING_LENGTH = 200


def build_sheet(ledger: Ledger, policy: Policy, pending: list[Approval]) -> list[SheetSection]:
    """Return the sections for each of the `pending` approvals or, without any, for the approved plan."""
    if not pending:
        plan = get_approved_plan(ledger)
        return _describe_plan(ledger, policy, plan) if plan else []
    sections = []
    for approval in pending:
        if approval.kind == "plan":
            sections += _describe_plan(ledger, policy, AnalysisPlan.model_validate_json(approval.content))
        else:
            sections.append(_describe_run(ledger, approval))
    return sections


def _describe_plan(ledger: Ledger, policy: Policy, plan: AnalysisPlan) -> list[SheetSection]:
    digest, plan_policy = plan.compute_digest(), policy.restrict_to_plan(plan)
    grants = ledger.list_valid_approvals(key=digest)
    status = (
        f"Approved by {grants[-1]['approver']} on {grants[-1]['approved']} UTC"
        if grants
        else "Awaiting approval"
    )
    site_facts = SiteFacts(
        signals=plan_policy.signals,
        table_columns=plan_policy.table_columns,
        min_sites=policy.min_sites,
        requires_masks=policy.require_secure_aggregation,
        run_count=len(ledger.list_plan_runs(digest)),
        plan_epsilon=compute_epsilon(ledger.get_privacy_cost(plan_digest=digest), plan.delta),
        total_epsilon=compute_epsilon(ledger.get_privacy_cost(), policy.delta),
        epsilon_budget=policy.epsilon_budget,
        status=f"{status}, but it has expired" if plan.is_expired() else status,
    )
    return build_plan_sections(plan, site_facts)


def _describe_run(ledger: Ledger, approval: Approval) -> SheetSection:
    """Return the section for the `approval` of a study without noise, a foreign model or a single run."""
    run_config, known_peers = RunConfig.model_validate_json(approval.content), ledger.get_peers()
    study = run_config.study
    heading, explanation = {
        "study": (
            "A study without noise",
            f"It has no noise because {study.get_noise_obstacle()}. Its sums are exact and outside "
            "the privacy budget. "
            "By comparing them with other exact sums, the coordinator can learn one subject's "
            "features and diagnosis. "
            "The approval covers every run of this exact study, until the plan ends.",
        ),
        "model": (
            "A model that this hospital did not help train",
            "The run would apply it to your subjects. Its weights may have been chosen to single one "
            "of them out, and "
            "this node cannot tell whom it was trained on. Confirm its hash with whoever trained it.",
        ),
        "run": (
            "One run",
            "The policy's require_approval asks for this. It covers this run with these hospitals.",
        ),
    }[approval.kind]
    sites = [
        name
        + (
            ""
            if known_peers.get(name) == identity
            else " (ITS IDENTITY HAS CHANGED)"
            if name in known_peers
            else " (new)"
        )
        for name, identity in sorted(run_config.sites.items())
    ]
    changes = _list_changed_settings(study.model_dump(mode="json"), Study().model_dump(mode="json"))
    facts = [
        ("Run", f"{run_config.run}: {''.join(filter(str.isprintable, run_config.job.describe()))}"),
        ("Hospitals", f"{', '.join(sites)}, with the roster {compute_roster_fingerprint(run_config.sites)}"),
        ("Settings that are not defaults", "; ".join(changes) or "None"),
        ("Hash", approval.digest),
    ]
    if approval.kind == "run":
        facts.append(("Hash for this run alone", approval.key[:24]))
    return SheetSection(heading, facts, [explanation])


def _list_changed_settings(
    values: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    """Yield "table.key = value" for each of the nested `values` that differs from its entry in `defaults`."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _list_changed_settings(value, defaults.get(key, {}), f"{prefix}{key}.")
        elif value != defaults.get(key):
            text = repr(value)
            ellipsis = "..." if len(text) > _MAX_SETTING_LENGTH else ""
            yield f"{prefix}{key} = {text[:_MAX_SETTING_LENGTH]}{ellipsis}"
