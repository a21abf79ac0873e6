"""Approvals by a site's staff. A node reads no subject's data for a run until it has all that the run needs.

Every run needs the approval of its analysis plan. A study without noise and a model that the site did not
help train each need their own, and a policy can ask for one for each run. All of those end with the plan's.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Literal

from fedmdd_client.governance.audit import AuditLog
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy
from fedmdd_client.home import NodeHome
from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.errors import ApprovalPendingError, FedmddError
from fedmdd_common.models.file import read_model
from fedmdd_common.protocol.roster import RunConfig, compute_roster_fingerprint

ApprovalKind = Literal["plan", "study", "model", "run"]
_POLICY_APPROVER = "policy.toml"  # the recorded approver of a study in the policy's `approved_studies`
_MIN_PREFIX_LENGTH = 12
_TITLES: dict[ApprovalKind, str] = {
    "plan": "the analysis plan",
    "study": "the study without noise",
    "model": "the foreign model",
    "run": "a run of the study",
}


@dataclass(frozen=True)
class Approval:
    """One thing that the staff can approve."""

    kind: ApprovalKind
    key: str  # the digest of all that the approval covers
    digest: str  # that of the plan, the study or the model
    content: str  # the JSON of the plan, or else of the `RunConfig` that needs the approval

    @classmethod
    def from_plan(cls, plan: AnalysisPlan) -> "Approval":
        """Return the approval of `plan`."""
        digest = plan.compute_digest()
        return cls("plan", digest, digest, plan.model_dump_json())

    def describe(self) -> str:
        """Return what is approved, with the start of its digest."""
        return f"{_TITLES[self.kind]} {self.digest[:_MIN_PREFIX_LENGTH]}"


def require_approvals(home: NodeHome, ledger: Ledger, policy: Policy, run_config: RunConfig) -> None:
    """Raise `ApprovalPendingError` unless the staff have approved all that `run_config` needs.

    What is missing is stored for them to review. A simulation needs no approval.
    """
    if policy.simulation:
        return
    missing = []
    with ledger.begin_transaction():
        for alternatives in _list_needed_approvals(home, policy, run_config):
            if not _use_approval(ledger, alternatives, run_config):
                missing.append(alternatives[0])
        if missing and _use_policy_approval(ledger, policy, run_config):
            missing = [approval for approval in missing if approval.kind in ("plan", "model")]
        ledger.delete_pending_approvals(["study", "model", "run"])
        for approval in missing:
            ledger.add_pending_approval(approval.kind, approval.key, approval.digest, approval.content)
    if missing:
        raise ApprovalPendingError(
            f"its staff have yet to approve {' and '.join(approval.describe() for approval in missing)} with "
            "`fedmdd node approve`."
        )


def propose_plan(ledger: Ledger, plan: AnalysisPlan) -> None:
    """Store `plan` for the staff to review in place of any other, unless it is the one that they have
    approved.
    """
    approval = Approval.from_plan(plan)
    with ledger.begin_transaction():
        ledger.delete_pending_approvals(["plan"])
        if not ledger.list_valid_approvals(key=approval.key):
            ledger.add_pending_approval("plan", approval.key, approval.digest, approval.content)


def get_approved_plan(ledger: Ledger) -> AnalysisPlan | None:
    """Return the plan that the staff have approved, or None. It may have expired."""
    rows = ledger.list_valid_approvals("plan")
    return AnalysisPlan.model_validate_json(rows[-1]["proposal"]) if rows else None


def has_ever_approved(ledger: Ledger, plan: AnalysisPlan) -> bool:
    """Return whether the staff have approved `plan`, even if they have revoked or replaced it since."""
    return any(row["approved"] for row in ledger.list_approvals(key=plan.compute_digest()))


def list_pending_approvals(ledger: Ledger) -> list[Approval]:
    """Return what awaits the staff's approval, with any plan first."""
    pending = [
        Approval(row["kind"], row["key"], row["study"], row["proposal"])
        for row in ledger.list_approvals()
        if not row["approved"]
    ]
    return sorted(pending, key=lambda approval: approval.kind != "plan")


def find_pending_approvals(ledger: Ledger, digest_prefix: str) -> list[Approval]:
    """Return the pending approvals whose key or digest starts with `digest_prefix`.

    Raises `FedmddError` if there is none, or if the prefix has fewer than 12 characters.
    """
    matches = [
        approval
        for approval in list_pending_approvals(ledger)
        if any(digest.startswith(digest_prefix.lower()) for digest in (approval.key, approval.digest))
    ]
    if len(digest_prefix) < _MIN_PREFIX_LENGTH or not matches:
        raise FedmddError(
            f"{digest_prefix!r:.80} is not a hash of {_MIN_PREFIX_LENGTH} or more characters of "
            "anything that is "
            "waiting. `fedmdd node approve` lists those."
        )
    return matches


def grant_approval(home: NodeHome, ledger: Ledger, approval: Approval, *, approver: str) -> None:
    """Approve `approval` as the user `approver`, and audit that.

    A new plan ends all earlier approvals, and the site's part in any active run.
    """
    AuditLog(home.directory).append(
        event="approval", kind=approval.kind, digest=approval.digest, reason=f"by {approver}"
    )
    with ledger.begin_transaction():
        if approval.kind == "plan":
            ledger.invalidate_approvals()
        _store_grant(ledger, approval, approver)
    if approval.kind == "plan":
        ledger.end_session()


def revoke_approvals(home: NodeHome, ledger: Ledger, *, requested_by: str) -> None:
    """End every approval and the site's part in any active run, and audit that as the user `requested_by`."""
    ledger.invalidate_approvals()
    ledger.end_session()
    AuditLog(home.directory).append(
        event="revocation", kind="approvals", reason=f"by {requested_by}", ledger=ledger.get_revision()
    )


def _store_grant(ledger: Ledger, approval: Approval, approver: str) -> None:
    """Store `approval` in `ledger` as granted now by `approver`."""
    ledger.add_pending_approval(approval.kind, approval.key, approval.digest, approval.content)
    ledger.grant_approval(approval.key, approver=approver)


def _use_approval(ledger: Ledger, alternatives: list[Approval], run_config: RunConfig) -> bool:
    """Return whether one of `alternatives`, of which the first is the most exact, approves `run_config`.

    The approval of a study without noise whose electrodes, columns or signals are open extends to the first
    study that fills them in, and to no other: two such studies could differ by one subject.
    """
    exact = alternatives[0]
    granted = [approval for approval in alternatives if ledger.list_valid_approvals(key=approval.key)]
    if exact in granted or exact.kind != "study" or run_config.preliminary:
        return bool(granted)
    approvers = {row["approver"] for row in ledger.list_valid_approvals("study")}
    for approval in granted:
        if (approver := f"approval {approval.key}") not in approvers:
            _store_grant(ledger, exact, approver)
            return True
    return False


def _list_study_digests(run_config: RunConfig) -> list[str]:
    """Return the digests of the run's study, and of that study before a run filled in its inputs
    and signals.
    """
    open_study = run_config.study.copy_with_empty_inventories()
    studies = (run_config.study, open_study, open_study.model_copy(update={"signals": ()}))
    return [study.compute_digest() for study in studies]


def _create_approval(kind: ApprovalKind, digest: str, run_config: RunConfig) -> Approval:
    """Return the approval of `digest` within the run's plan. That of a "run" also covers its id, roster and
    job.
    """
    scope: list[object] = [kind, digest, run_config.plan.compute_digest()]
    if kind == "run":
        scope += [run_config.run, compute_roster_fingerprint(run_config.sites), run_config.job.model_dump()]
    return Approval(
        kind, hashlib.sha256(json.dumps(scope).encode()).hexdigest(), digest, run_config.model_dump_json()
    )


def _list_needed_approvals(home: NodeHome, policy: Policy, run_config: RunConfig) -> list[list[Approval]]:
    """Return, for each approval that `run_config` needs, the alternatives of which any one is enough."""
    needed, job = [[Approval.from_plan(run_config.plan)]], run_config.job
    study_kinds: dict[ApprovalKind, bool] = {
        "study": not run_config.study.has_noise,
        "run": policy.require_approval,
    }
    for kind in filter(study_kinds.__getitem__, study_kinds):
        needed.append(
            [_create_approval(kind, digest, run_config) for digest in _list_study_digests(run_config)]
        )
    if job.training_run_ids and not _has_delivered_model(home, job.training_run_ids[-1], job.model_digest):
        needed.append([_create_approval("model", job.model_digest or "", run_config)])
    return needed


def _has_delivered_model(home: NodeHome, run_id: str, model_digest: str | None) -> bool:
    """Return whether the site received the model with `model_digest` at the end of the run `run_id`."""
    path = home.get_run_directory(run_id) / "model.fedmdd"
    return path.exists() and read_model(path).compute_digest() == model_digest


def _use_policy_approval(ledger: Ledger, policy: Policy, run_config: RunConfig) -> bool:
    """Return whether an entry of the policy's `approved_studies` covers this run, and use one up if
    needed.
    """
    used_rows = [row for row in ledger.list_approvals("run") if row["approver"] == _POLICY_APPROVER]
    for digest in filter(policy.approved_studies.__contains__, _list_study_digests(run_config)):
        run_ids = [json.loads(row["proposal"])["run"] for row in used_rows if row["study"] == digest]
        if run_config.run in run_ids:
            return True
        if policy.approved_studies.count(digest) > len(run_ids):
            _store_grant(ledger, _create_approval("run", digest, run_config), _POLICY_APPROVER)
            return True
    return False
