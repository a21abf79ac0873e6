"""Helpers that deploy a federation as processes, add network latency and time its rounds."""

import asyncio
import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np

from fedmdd_common.protocol.wire import reserve_loopback_address, split_address
from fedmdd_server.store.events import RoundDone, SiteConnected
from fedmdd_server.store.runs import queue_run
from support.commands import FEDMDD_COMMAND, wait_until
from support.federations import run_server_subprocess, run_subprocess


@contextmanager
def deploy_federation(
    local_federation, *, round_trip_seconds=0, node_command=(*FEDMDD_COMMAND, "node", "start", "--home")
):
    """Run the server and each node as a process for the duration of the context, once all are connected.

    `round_trip_seconds` is the added latency. `node_command` takes a node's directory as its last argument.
    """
    address = start_latency_relay(local_federation.server.settings.address, round_trip_seconds)
    for home in local_federation.nodes:
        home.save_settings(home.settings.model_copy(update={"address": address}))
    previous_event_count = len(local_federation.server.store.list_events(SiteConnected))
    with ExitStack() as stack:
        stack.enter_context(run_server_subprocess(local_federation))
        for home in local_federation.nodes:
            stack.enter_context(
                run_subprocess(
                    home.directory, log_path=home.directory.with_suffix(".log"), command=node_command
                )
            )
        wait_until(
            lambda: (
                len(local_federation.server.store.list_events(SiteConnected))
                >= previous_event_count + len(local_federation.nodes)
            )
        )
        yield


def time_run(local_federation, study, job="train"):
    """Queue `job` on `study`, wait for it to finish, and return the run and its seconds since queueing."""
    start, run = time.perf_counter(), queue_run(local_federation.server.store, study, by="benchmark", job=job)
    wait_until(run.has_ended, 3600)
    assert run.get_status().state == "finished", run.get_status().detail
    return run, time.perf_counter() - start


def compute_median_interval(end_times):
    """Return the median number of seconds between consecutive `end_times`, ignoring the first as warm-up."""
    return float(np.median(np.diff(end_times[1:])))


def compute_round_seconds(run):
    """Return the median duration of a round of `run`, in seconds."""
    return compute_median_interval([event.time for event in run.store.list_events(RoundDone, run=run.id)])


def start_latency_relay(target, round_trip_seconds):
    """Start a loopback relay to `target` that adds half of `round_trip_seconds` each way; return its address.

    Return `target` itself if `round_trip_seconds` is 0.
    """
    if not round_trip_seconds:
        return target

    async def forward_stream(reader, writer):
        while chunk := await reader.read(1 << 20):
            asyncio.get_running_loop().call_later(round_trip_seconds / 2, writer.write, chunk)
        asyncio.get_running_loop().call_later(round_trip_seconds, writer.close)

    async def handle_connection(reader, writer):
        try:
            target_reader, target_writer = await asyncio.open_connection(*split_address(target))
            await asyncio.gather(forward_stream(reader, target_writer), forward_stream(target_reader, writer))
        except OSError:
            writer.close()

    async def serve_relay():
        await (await asyncio.start_server(handle_connection, *split_address(address))).serve_forever()

    address = reserve_loopback_address()
    threading.Thread(target=asyncio.run, args=(serve_relay(),), daemon=True).start()
    return address
