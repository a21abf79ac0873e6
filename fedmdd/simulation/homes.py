"""Creating a simulation's server and node directories, enrolled with temporary certificates."""

import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from fedmdd_client.governance.approval import Approval, grant_approval
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy, write_policy
from fedmdd_client.home import NodeHome, NodeSettings
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.write import write_cohort
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.protocol.certificates import verify_certificate
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_common.subjects import Cohort
from fedmdd_server.home import ServerHome
from fedmdd_server.store.plans import set_plan

POLICY_NOTICE = "All the data is yours, so the sites approve this study, under a policy that fits its size."
SEEDED_NOISE_NOTE = (
    "The noise follows from the seed and the data, so that this run can be reproduced. Its ε is that of a "
    "deployment, and is no guarantee for this file."
)


LOCAL_JOB_SETTINGS = JobSettings(find_shared=False)  # duplicates are removed before the cohort is partitioned


def adjust_study_to_shards(study: Study, shards: Sequence[Sequence[PreparedSubject]]) -> Study:
    """Return `study` with its minimum site count and quorum lowered to what `shards` can meet.

    It also waits up to an hour for every site to connect, uses 256 score bins, and stratifies
    metrics by site if the study has noise, as a deployment does, or if the subjects have sites in the subject
    table.
    """
    training_site_counts = [
        sum(_is_guaranteed_to_train(shard, signal, study) for shard in shards) for signal in study.signals
    ]
    is_signal_present = [
        any(signal in prepared.windows for shard in shards for prepared in shard) for signal in study.signals
    ]
    min_sites = max(
        min(study.privacy.min_sites, *itertools.compress(training_site_counts, is_signal_present)), 1
    )
    has_real_sites = any(prepared.subject.site for shard in shards for prepared in shard)
    quorum = study.federation.quorum and min(study.federation.quorum, len(shards))
    return study.copy_with_changes(
        privacy={"min_sites": min_sites, "score_bins": 256},
        federation={
            "quorum": quorum,
            "gather_seconds": 3600,
            "real_sites": has_real_sites or study.has_noise,
        },
    )


def _is_guaranteed_to_train(shard: Sequence[PreparedSubject], signal: str, study: Study) -> bool:
    """Return whether `shard` has training subjects with `signal`, whichever subjects are held out.

    If `study` trains within sites, one site of the subject table must also keep two classes.
    """
    subjects_with_signal = [prepared for prepared in shard if signal in prepared.windows]
    if not study.should_train_within_sites:
        return bool(subjects_with_signal)
    held_out_fraction = study.split.test + study.split.validation
    stratum_sizes = Counter((prepared.subject.site, prepared.label) for prepared in subjects_with_signal)
    # The validation and test splits can each take one more subject of a class than their fraction.
    class_counts_by_site = Counter(
        site for (site, _), size in stratum_sizes.items() if size * (1 - held_out_fraction) > 2
    )
    return max(class_counts_by_site.values(), default=0) > 1


def build_simulation_policy(study: Study) -> Policy:
    """Return a permissive site policy that accepts `study` at any cohort size, for the user's own data."""
    return Policy(
        require_secure_aggregation=study.privacy.secure_aggregation,
        min_sites=study.privacy.min_sites,
        min_federation_subjects=0,
        min_site_subjects=1,
        simulation=True,
        max_run_epsilon=1e9,
        max_score_bins=256,
        signals=study.configured_signals,
        table_columns=tuple(
            column for _, settings in study.signal_tables for column in getattr(settings, "columns", ())
        ),
        encoders=(study.model.encoder,),
        max_memory_gb=1e6,
        max_work=1e30,
        max_rounds=study.federation.rounds,
    )


def enrol_node_locally(
    server_home: ServerHome, site_name: str, directory: Path, data_directory: Path, policy: Policy
) -> NodeHome:
    """Create and return an enrolled node directory at `directory`, for the site `site_name`.

    This is equivalent to `fedmdd site invite` followed by `fedmdd node join --approve`, without the network.
    """
    registry, home, authority = server_home.registry, NodeHome(directory), server_home.authority.certificate
    invitation = registry.invite_site(site_name, by="local")
    invitation_identity = verify_certificate(invitation.certificate.encode(), authority)
    certificate = registry.enrol_site(invitation_identity, home.create_signing_request())
    write_policy(home.policy_file, policy)
    settings = NodeSettings(name=site_name, address=server_home.settings.address, data=data_directory)
    home.save_enrolment(settings, certificate=certificate, authority=authority)
    if invitation.plan and not policy.simulation:
        with closing(Ledger(directory)) as ledger:
            grant_approval(home, ledger, Approval.from_plan(invitation.plan), approver="local")
    return home


def create_federation_homes(
    directory: Path, cohort: Cohort, shards: Sequence[Sequence[PreparedSubject]], study: Study
) -> tuple[ServerHome, list[NodeHome]]:
    """Create a server directory and each shard's enrolled node directory in `directory`, and return them.

    Each node's data is a subject table that references only its shard's recordings, which are not copied.
    """
    server_home, node_homes = ServerHome.create(directory / "server", reserve_loopback_address()), []
    if study.covariates:
        set_plan(
            server_home.store,
            AnalysisPlan(covariates=study.covariates, targets=study.list_target_names()),
            by="local",
        )
    for site_number, shard in enumerate(shards, 1):
        site_name = f"site-{site_number}"
        data_directory = directory / "shards" / site_name
        write_cohort([prepared.subject for prepared in shard], data_directory, source=cohort, copy=False)
        node_homes.append(
            enrol_node_locally(
                server_home, site_name, directory / site_name, data_directory, build_simulation_policy(study)
            )
        )
    return server_home, node_homes
