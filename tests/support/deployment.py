"""A server and its nodes as real processes, with fault injection. The default data is synthetic."""

import resource
import subprocess
from contextlib import ExitStack, contextmanager
from typing import Self

import psutil

from fedmdd_server.store.runs import queue_run
from support import covariates
from support.commands import FEDMDD_COMMAND, wait_until
from support.federations import create_federation_from_rows

STUDY = covariates.TABLE_STUDY.copy_with_changes(federation={"gather_seconds": 60})


class Deployment(ExitStack):
    """The server and node processes of a federation, which are killed when the context exits.

    Logs go to `directory`. By default the federation has three sites with tabular data.
    """

    def __init__(self, directory, local_federation=None):
        super().__init__()
        self.directory, self.processes = directory, {}
        self.local_federation = local_federation or create_federation_from_rows(
            directory, covariates.generate_site_rows(), STUDY, table_columns=covariates.TABLE_COLUMNS
        )
        self.store, self.nodes = (
            self.local_federation.server.store,
            {node.settings.name: node for node in self.local_federation.nodes},
        )

    def start(self, *names) -> Self:
        """Start the processes called `names`, each "server" or a site name. By default, start all of them.

        Output is piped through `cat`, so that the limit of `simulate_full_disk` does not apply to the log
        file.
        """
        for name in names or ("server", *self.nodes):
            command = ["server", "start", "--no-dashboard"] if name == "server" else ["node", "start"]
            home = (
                self.nodes[name].directory if name in self.nodes else self.local_federation.server.directory
            )
            with (self.directory / f"{name}.log").open("a") as log_file:
                log_writer = self.enter_context(
                    subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log_file)
                )
            self.processes[name] = process = psutil.Popen(
                [*FEDMDD_COMMAND, *command, "--home", home], stdout=log_writer.stdin, stderr=log_writer.stdin
            )
            self.callback(_kill_process, process)
        return self

    def kill(self, name):
        """Kill the process called `name` and wait for it to exit."""
        _kill_process(self.processes[name])

    def read_log(self, name):
        """Return the output of the process called `name`, across all its restarts."""
        return (self.directory / f"{name}.log").read_text()

    def submit_run(self, job="train", **overrides):
        """Queue `job` on the federation's study with the settings in `overrides`, and return the run."""
        return queue_run(
            self.store, self.local_federation.study.copy_with_changes(**overrides), by="test", job=job
        )

    def wait_for_success(self, run):
        """Wait for `run` to end, assert that its state is "finished", and return it."""
        wait_until(run.has_ended, 300)
        assert run.get_status().state == "finished", run.get_status().detail
        return run

    def list_online_sites(self):
        """Return the set of names of the sites that are connected to the server."""
        return self.local_federation.server.sites.get_online_site_names()

    @contextmanager
    def simulate_full_disk(self, name, max_file_bytes=0):
        """Simulate a full disk for the process `name`, "server" or a site, inside the context.

        No file that it writes can grow beyond `max_file_bytes`. A longer write is partial or fails.
        """
        self.processes[name].rlimit(resource.RLIMIT_FSIZE, (max_file_bytes, resource.RLIM_INFINITY))
        try:
            yield
        finally:
            self.processes[name].rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def _kill_process(process):
    if process.poll() is None:
        process.kill()
    process.wait()
