"""Measure how fast the dashboard loads a large run, and how much an open page slows rounds. Needs Chromium.

Usage: `PYTHONPATH=tests python benchmarks/dashboard.py [opening] [rounds]`.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from fedmdd.simulation.workers import Workers
from fedmdd.synthetic import synthesize
from fedmdd_common.config.study import Study
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_common.storage.files import hold_directory_lock
from fedmdd_common.web.endpoint import Endpoint
from fedmdd_server.home import ServerHome
from fedmdd_server.monitoring.dashboard.launch import Dashboard
from fedmdd_server.store.events import RoundDone
from fedmdd_server.store.runs import queue_run
from support.browser import launch_chromium
from support.commands import wait_until
from support.fake_runs import add_fake_sites, add_rounds, finish_fake_run, start_fake_run
from support.federations import create_federation

REPEAT_COUNT = 5
PHASES_PER_CONDITION = 12
PHASE_SECONDS = 4
PAGE_TIMING_SCRIPT = """
const done = arguments[0];
const pollCharts = () => document.querySelector(".chart:not(.drawn)") ? setTimeout(pollCharts, 10) : done([
  performance.getEntriesByType("navigation")[0].responseEnd,
  performance.getEntriesByName("first-contentful-paint")[0]?.startTime,
  performance.now(),
]);
pollCharts();
"""


def find_dashboard_process():
    """Return the child process that serves the dashboard."""
    (process,) = (
        child
        for child in psutil.Process().children()
        if "fedmdd_server.monitoring.dashboard" in child.cmdline()
    )
    return process


def get_cpu_seconds(process):
    """Return the user and system CPU time of `process`, including its terminated children."""
    return sum(process.cpu_times()[:4])


def get_browser_cpu_seconds(browser):
    """Return the total CPU time of the Chromium processes of `browser`."""
    return sum(map(get_cpu_seconds, psutil.Process(browser.service.process.pid).children(recursive=True)))


def benchmark_page_load(directory):
    """Print the median load time of a run's page. Each repeat loads a fake run that is not yet cached."""
    home = ServerHome.create(directory / "large", reserve_loopback_address())
    sites, run_ids, measurements = [f"site-{number:03}" for number in range(100)], [], []
    add_fake_sites(home, sites, online=True)
    with (
        hold_directory_lock(home.directory, "server"),
        Dashboard(home.directory, Endpoint(preferred_port=0)) as dashboard,
        launch_chromium() as browser,
    ):
        browser.get(dashboard.link)
        for seed in range(REPEAT_COUNT):
            add_rounds(run := start_fake_run(home, 1000), sites, 1000, seed=seed)
            run_ids.append(finish_fake_run(run).run)
        for run_id in run_ids:
            browser.get("about:blank")
            cpu_before = [get_cpu_seconds(find_dashboard_process()), get_browser_cpu_seconds(browser)]
            browser.get(f"{dashboard.link.partition('login')[0]}runs/{run_id}")
            load_times = [
                milliseconds / 1000 for milliseconds in browser.execute_async_script(PAGE_TIMING_SCRIPT)
            ]
            cpu_after = [get_cpu_seconds(find_dashboard_process()), get_browser_cpu_seconds(browser)]
            measurements.append([*load_times, cpu_after[0] - cpu_before[0], cpu_after[1] - cpu_before[1]])
    response_seconds, paint_seconds, chart_seconds, dashboard_cpu, browser_cpu = map(
        statistics.median, zip(*measurements, strict=True)
    )
    print(
        f"1,000 rounds, 100 sites: response {response_seconds:.2f} s, first paint {paint_seconds:.2f} s, "
        f"charts {chart_seconds:.2f} s"
    )
    print(f"CPU time: dashboard {dashboard_cpu:.2f} s, all of Chromium {browser_cpu:.2f} s")


def benchmark_polling_overhead(directory):
    """Print the round times of one real run, whose page is polled once per second in half of the phases."""
    with Workers(4, with_server=True) as workers:
        synthesize(directory / "cohort", subjects=64, eeg_seconds=40, audio_files=0)
        local_federation = create_federation(directory, directory / "cohort", Study(classes=("HC", "MDD")))
        home, round_seconds = local_federation.server, {False: [], True: []}
        run = queue_run(
            home.store, local_federation.study.copy_with_changes(federation={"rounds": 1000}), by="benchmark"
        )
        workers.start([node.directory for node in local_federation.nodes], home.directory)
        with (
            Dashboard(home.directory, Endpoint(preferred_port=0)) as dashboard,
            httpx.Client(timeout=120, trust_env=False) as client,
        ):
            wait_until(lambda: run.get_status().round > 2)
            page_url = f"{client.get(dashboard.link, follow_redirects=True).url}runs/{run.id}"
            client.get(page_url).raise_for_status()
            cpu_before, request_count = get_cpu_seconds(find_dashboard_process()), 0
            for phase in range(2 * PHASES_PER_CONDITION):
                is_polling, first_round = phase % 4 in (1, 2), run.get_status().round
                for _ in range(PHASE_SECONDS):
                    if is_polling and client.get(page_url).is_success:
                        request_count += 1
                    time.sleep(1)
                round_seconds[is_polling] += [
                    event.seconds for event in run.list_events(RoundDone)[first_round + 1 :]
                ]
            cpu_per_request = (get_cpu_seconds(find_dashboard_process()) - cpu_before) / request_count
    for is_polling, values in round_seconds.items():
        lower_quartile, median, upper_quartile = statistics.quantiles(values)
        print(
            f"Dashboard {'open' if is_polling else 'closed'}: a round takes {median:.3f} s "
            f"(quartiles {lower_quartile:.3f} to {upper_quartile:.3f}, {len(values)} rounds)"
        )
    print(f"One update of the page takes the dashboard {1000 * cpu_per_request:.0f} ms of CPU")


if __name__ == "__main__":
    for name, benchmark in {"opening": benchmark_page_load, "rounds": benchmark_polling_overhead}.items():
        if name in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch_directory:
                os.environ["FEDMDD_CACHE"] = f"{scratch_directory}/cache"
                benchmark(Path(scratch_directory))
            print(f"Load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
