"""The Flower ServerApp, which executes the next queued run of the server's directory."""

import logging
import time
from contextlib import closing, nullcontext
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol.grid import NamedGrid
from fedmdd_common.storage.files import hold_directory_lock
from fedmdd_common.storage.sqlite import is_storage_error
from fedmdd_server.aggregation.dispatcher import RunStoppedError
from fedmdd_server.aggregation.federation import Federation
from fedmdd_server.home import ServerHome
from fedmdd_server.jobs import get_job_runner
from fedmdd_server.jobs.delivery import deliver_models
from fedmdd_server.store.events import RunResumed, RunStarted
from fedmdd_server.store.runs import get_next_run
from fedmdd_server.transport.exchange import Exchange

log = logging.getLogger(__name__)
app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Execute or resume the next queued run over `grid`, store its outcome, and deliver pending models.

    `context.run_config["home"]` is the server's directory. An error of the file system propagates and
    leaves the run resumable. Any other error marks the run as failed.
    """
    home = ServerHome(Path(str(context.run_config["home"])))
    # The owner of a NamedGrid already holds the directory lock. On Flower's runtime, acquire it here.
    lock = nullcontext() if isinstance(grid, NamedGrid) else hold_directory_lock(home.directory, "server")
    with closing(home.store), lock:
        run, exchange = get_next_run(home.store), Exchange(home, grid)
        if run is None:
            log.warning("No run is queued. Queue one with `fedmdd run start`.")
            return
        start_time = run.get_status().started
        run.update(state="running", started=start_time or time.time())
        run.record_event(RunResumed() if start_time else RunStarted())
        try:
            run.finish(Federation(run, exchange).run_job(get_job_runner(run).run))
        except RunStoppedError:
            pass
        except FedmddError as error:
            run.fail(error)
        except Exception as error:
            if is_storage_error(error):
                raise  # such as a full disk: the run resumes once that is fixed
            log.exception("Run %s failed with an unexpected error.", run.id)
            run.fail(FedmddError("The server had an unexpected error. See its log for details."))
        deliver_models(exchange, set())
        run.delete_intermediate_artifacts()
