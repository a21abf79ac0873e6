"""The ServerApp and ClientApp in one process, for cross-validation and tests."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from flwr.app import Context, Message, RecordDict

from fedmdd.simulation.homes import LOCAL_JOB_SETTINGS, adjust_study_to_shards, create_federation_homes
from fedmdd_client import app as client
from fedmdd_client.home import NodeHome
from fedmdd_common.config.job import JobSettings
from fedmdd_common.config.study import Study
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.errors import FedmddError, TooFewClassesError
from fedmdd_common.models.file import StoredModel
from fedmdd_common.protocol.grid import NamedGrid
from fedmdd_common.protocol.messages import ErrorCode
from fedmdd_common.storage.scratch import create_scratch_directory
from fedmdd_common.subjects import Cohort
from fedmdd_server.serve import execute_next_run
from fedmdd_server.store.events import RunFailed
from fedmdd_server.store.results import load_result
from fedmdd_server.store.runs import RunRecord, queue_run


class InProcessGrid(NamedGrid):
    """A Flower Grid that delivers each message by calling `app` synchronously with its node's context."""

    def __init__(
        self, homes: Sequence[NodeHome], app: Callable[[Message, Context], Message] = client.app
    ) -> None:
        super().__init__()
        self._app = app
        self._node_ids = {home.settings.name: node_id for node_id, home in enumerate(homes, 2)}
        self._contexts = {
            node_id: Context(1, node_id, {"home": str(home.directory), "hosted": True}, RecordDict(), {})
            for node_id, home in enumerate(homes, 2)
        }

    def get_available_sites(self) -> dict[str, int]:
        """Return the node id of every site by site name. In-process sites are always available."""
        return dict(self._node_ids)

    def send_message(self, message: Message) -> None:
        """Call the client app with `message` and its destination node's context, and store the reply."""
        self.receive_reply(
            message.metadata.message_id, self._app(message, self._contexts[message.metadata.dst_node_id])
        )


def train_in_process(
    cohort: Cohort, shards: Sequence[Sequence[PreparedSubject]], study: Study
) -> StoredModel:
    """Run a complete training in this process, with a site for each shard, and return the model.

    Pooled training is the case of one shard. Raise `TooFewClassesError` if the training subjects have too few
    classes, and `FedmddError` for any other failure.
    """
    with run_in_process(
        cohort, shards, study, LOCAL_JOB_SETTINGS.model_copy(update={"reports": False})
    ) as run:
        return StoredModel.from_bytes(load_result(run, "model"), "The trained model")


@contextmanager
def run_in_process(
    cohort: Cohort, shards: Sequence[Sequence[PreparedSubject]], study: Study, job: JobSettings
) -> Iterator[RunRecord]:
    """Execute `job` in this process, with a site for each shard, and yield the finished run."""
    study = adjust_study_to_shards(study, shards)
    with create_scratch_directory() as directory:
        server_home, node_homes = create_federation_homes(directory, cohort, shards, study)
        with closing(server_home.store):
            run = queue_run(server_home.store, study, by="local", job=job)
            try:
                execute_next_run(server_home, InProcessGrid(node_homes, _call_client_or_raise))
            finally:
                client.get_site.cache_clear()
            if (status := run.get_status()).state != "finished":
                has_too_few_classes = any(
                    event.error == TooFewClassesError.__name__ for event in run.list_events(RunFailed)
                )
                raise (TooFewClassesError if has_too_few_classes else FedmddError)(
                    f"The run failed. {status.detail}"
                )
            yield run


def _call_client_or_raise(message: Message, context: Context) -> Message:
    """Return the client's reply to `message`, and raise `FedmddError` if the site failed.

    No operator repairs an in-process site, so the run must fail instead of waiting.
    """
    reply = client.app(message, context)
    if reply.has_error() and reply.error.code in (ErrorCode.INTERNAL_ERROR, ErrorCode.DATA_UNAVAILABLE):
        raise FedmddError(f"A site failed: {reply.error.reason}")
    return reply
