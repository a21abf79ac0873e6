"""Small test federations: in process, where messages can be inspected and altered, or as subprocesses."""

import csv
import json
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass

from flwr.app import Error, Message

from fedmdd.simulation.homes import create_federation_homes, enrol_node_locally
from fedmdd.simulation.in_process import InProcessGrid
from fedmdd.simulation.shards import partition_subjects
from fedmdd_client.app import app as client_app
from fedmdd_client.governance import approval
from fedmdd_client.governance.ledger import Ledger
from fedmdd_client.governance.policy import Policy
from fedmdd_client.governance.split_assignment import read_participant_entries
from fedmdd_client.home import NodeHome
from fedmdd_common.config.load import load_study
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.complete import complete_study
from fedmdd_common.datasets.prepare import prepare_cohort
from fedmdd_common.models.file import StoredModel
from fedmdd_common.protocol.messages import ErrorCode, Packet, Request
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_server.home import ServerHome
from fedmdd_server.jobs.export import build_run_files
from fedmdd_server.serve import execute_next_run
from fedmdd_server.store.runs import RunRecord, queue_run
from support.commands import FEDMDD_COMMAND

FAST_STUDY = Study().copy_with_changes(
    classes=["HC", "MDD"],
    model={"units": 4},
    training={"windows_per_subject": 4},
    federation={"rounds": 2, "average_last": 0},
)


NO_NOISE = {"noise": False}  # a `[privacy]` table, for tests of exact sums
# A disconnected site is dropped immediately. In-process replies never time out.
SHORT_TIMEOUTS = {"deadline_seconds": 0.01, "gather_seconds": 0}

# For sites too small to have two classes, and for reference computations with one branch per signal.
FAST_FRONTAL_STUDY = load_study("frontal").copy_with_changes(
    classes=["HC", "MDD"],
    model={"units": 4},
    training={"windows_per_subject": 4},
    federation=FAST_STUDY.federation.model_dump(),
)


def get_message_step(message):
    """Return the protocol step of a Flower `message`, such as "offer" or "sum"."""
    return message.metadata.message_type.removeprefix("query.")


def parse_sum_request(message):
    """Return the `Request` in `message` if its step is "sum", and otherwise None."""
    return Request.unpack(Packet.from_record(message.content)) if get_message_step(message) == "sum" else None


def create_disconnect_reply(message):
    """Return the error reply to `message` that a disconnected site produces."""
    return Message(Error(ErrorCode.DISCONNECTED, "its connection ended."), reply_to=message)


def approve_pending(node: NodeHome):
    """Approve all that is waiting at `node`, as `fedmdd node approve --yes` does, and return the kinds."""
    with closing(Ledger(node.directory)) as ledger:
        pending = approval.list_pending_approvals(ledger)
        for item in pending:
            approval.grant_approval(node, ledger, item, approver="staff")
    return [item.kind for item in pending]


@dataclass
class LocalFederation:
    """A server home and node homes whose runs execute in this process."""

    server: ServerHome
    nodes: list[NodeHome]
    study: Study

    def create_grid(self, interceptor=None) -> InProcessGrid:
        """Return an in-process Grid over the nodes.

        If given, `interceptor(site, message, get_reply)` supplies each reply. `get_reply()` calls the site's
        ClientApp and returns its real reply.
        """
        site_names = {str(node.directory): node.settings.name for node in self.nodes}

        def call_interceptor(message, context):
            site = site_names[context.node_config["home"]]
            return interceptor(site, message, lambda: client_app(message, context))

        return InProcessGrid(self.nodes, call_interceptor if interceptor else client_app)

    def approve_and_retry(self, site, message, get_reply):
        """Return the site's reply, after approving whatever it waits for. It is an interceptor."""
        if (reply := get_reply()).has_error() and reply.error.code == ErrorCode.APPROVAL_PENDING:
            approve_pending(next(node for node in self.nodes if node.settings.name == site))
            return get_reply()
        return reply

    def run(self, interceptor=None, job="train", **study_changes) -> RunRecord:
        """Queue and execute a run of `job`, with `study_changes` applied to the study. Return its record."""
        return self.execute_queued_run(
            queue_run(self.server.store, self.study.copy_with_changes(**study_changes), by="test", job=job),
            interceptor,
        )

    def run_without_noise(self, job="train", **study_changes) -> RunRecord:
        """Execute a run like `run`, but with exact sums, which every site approves. Return its record."""
        return self.run(self.approve_and_retry, job, privacy=NO_NOISE, **study_changes)

    def execute_queued_run(self, queued_run: RunRecord, interceptor=None) -> RunRecord:
        """Execute the next queued run, which must be `queued_run`, and return its record."""
        execute_next_run(self.server, self.create_grid(interceptor))
        return queued_run


def create_federation_from_rows(directory, rows_by_site, study, **policy_settings) -> LocalFederation:
    """Create a federation in `directory`, with one site for each subject table in `rows_by_site`.

    `policy_settings` override the default policy of every site.
    """
    server, nodes = ServerHome.create(directory / "server", reserve_loopback_address()), []
    for name, rows in rows_by_site.items():
        write_subject_rows(directory / name, rows)
        nodes.append(
            enrol_node_locally(
                server, name, directory / f"node-{name}", directory / name, Policy(**policy_settings)
            )
        )
    return LocalFederation(server, nodes, study)


def write_subject_rows(directory, rows):
    """Write `rows`, one dict per subject, to `directory`/subjects.csv, and return `directory`."""
    directory.mkdir(exist_ok=True, parents=True)
    with (directory / "subjects.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return directory


def read_exported_json(run: RunRecord, file_name):
    """Assert that `run` has finished, and return its export file `file_name` parsed as JSON."""
    assert run.get_status().state == "finished", run.get_status().detail
    return json.loads(build_run_files(run)[file_name])


def load_run_model(run: RunRecord) -> StoredModel:
    """Assert that `run` has finished, and return its model."""
    assert run.get_status().state == "finished", run.get_status().detail
    return StoredModel.from_bytes(run.load_artifact("model"), "the model")


def create_federation(
    directory, data_directory, study=FAST_STUDY, *, site_count=4, partition=None
) -> LocalFederation:
    """Create a federation in `directory` by partitioning the cohort in `data_directory` among sites.

    `partition(subjects)` returns the subjects of each site. The default is an IID partition into
    `site_count` sites.
    """
    cohort = read_cohort(data_directory)
    subjects = prepare_cohort(cohort, complete_study(study, cohort)).subjects
    shards = partition(subjects) if partition else partition_subjects(subjects, site_count, "iid", 0)
    return LocalFederation(
        *create_federation_homes(
            directory, cohort, shards, study.copy_with_changes(federation={"rounds": 1000})
        ),
        study,
    )


@contextmanager
def run_subprocess(*arguments, log_path, command=FEDMDD_COMMAND):
    """Run `command` with `arguments` until the block exits, appending its output to `log_path`."""
    with log_path.open("a") as output:
        process = subprocess.Popen([*command, *map(str, arguments)], stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def run_server_subprocess(local_federation: LocalFederation):
    """Return a context manager that runs the server of `local_federation` without a dashboard."""
    directory = local_federation.server.directory
    return run_subprocess(
        "server", "start", "--home", directory, "--no-dashboard", log_path=directory.parent / "server.log"
    )


def read_subject_ids(local_federation, run, *splits):
    """Return the ids of the subjects that any site assigned to one of `splits` in `run`."""
    paths = (node.get_run_directory(run.id) / "roles.json" for node in local_federation.nodes)
    return {
        subject_id
        for path in paths
        if path.exists()
        for subject_id, record in read_participant_entries(path).items()
        if record["role"] in splits
    }
