"""A site's governance: its policy, approvals, register, split assignment, ledger and audit log."""
