import csv
import json
import re
from contextlib import ExitStack, contextmanager
from xml.etree import ElementTree

import pytest
from flwr.app import Error, Message
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from fedmdd.simulation.workers import Workers
from fedmdd_common.config.load import format_study_toml
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.protocol.messages import ErrorCode
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_common.reports.training import render_training_report
from fedmdd_common.web.endpoint import Endpoint
from fedmdd_server.monitoring.dashboard.launch import Dashboard, read_login_link
from fedmdd_server.store.events import SelectionStep
from fedmdd_server.store.runs import get_next_run
from support import covariates
from support.browser import get_element_text, has_drawn_all_charts, launch_chromium, wait_for_download
from support.commands import run_fedmdd, wait_until
from support.fake_runs import add_round, add_rounds, finish_fake_run, start_fake_run
from support.federations import FAST_STUDY, create_federation, create_federation_from_rows, run_subprocess

HTML_INJECTION_TEXT = "<img src=x onerror=alert(1)><b>no</b> &amp; '\"</script>"


@pytest.fixture(scope="module")
def download_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(download_directory):
    with launch_chromium(download_directory) as browser:
        yield browser


def wait_for_element(browser, selector):
    """Wait for an element that matches the CSS `selector`, and return the first."""
    return wait_until(lambda: browser.find_elements(By.CSS_SELECTOR, selector))[0]


def click_link(browser, link_text):
    browser.find_element(By.LINK_TEXT, link_text).click()


def wait_for_text(browser, selector, text):
    wait_until(lambda: text in get_element_text(browser, selector))


@contextmanager
def assert_no_reload(browser):
    """Assert that the page is not reloaded inside the context."""
    browser.execute_script("window.reloadSentinel = true")
    yield
    assert browser.execute_script("return window.reloadSentinel")


@contextmanager
def run_server_with_dashboard(home, address, log_path):
    """Run `server start` with its dashboard at `address`, and yield the login link from `log_path`."""
    with run_subprocess(
        "server", "start", "--home", home.directory, "--dashboard", address, log_path=log_path
    ):
        wait_until(lambda: "Dashboard: " in log_path.read_text())
        assert "token" not in log_path.read_text()
        yield read_login_link(home.directory)


def start_run(browser, study_path, **study_changes):
    """Start a run through the dashboard's form in `browser`, and wait for the run's page.

    The uploaded study is `FAST_STUDY` with `study_changes`, which is first written to `study_path`.
    """
    study_path.write_text(format_study_toml(FAST_STUDY.copy_with_changes(**study_changes)))
    click_link(browser, "Runs")
    wait_for_element(browser, "#start [name=study]").send_keys(str(study_path))
    wait_for_element(browser, "#start button").click()
    wait_until(lambda: "/runs/" in browser.current_url)


def read_displayed_round(browser):
    """Return the number of completed rounds that the page displays."""
    return int(wait_until(lambda: re.search(r"(\d+) of", get_element_text(browser, "#run-metrics")))[1])


def test_dashboard_invites_site_controls_runs_and_downloads_model(
    browser, download_directory, eeg_cohort, tmp_path
):
    with ExitStack() as stack:
        workers = stack.enter_context(Workers(3))
        local_federation = create_federation(tmp_path, eeg_cohort)
        *other_nodes, replaced_node = (
            local_federation.nodes
        )  # the site invited below uses the last node's data
        local_federation.server.store.execute("DELETE FROM sites WHERE name = ?", replaced_node.settings.name)
        browser.get(
            stack.enter_context(
                run_server_with_dashboard(
                    local_federation.server, reserve_loopback_address(), tmp_path / "server.log"
                )
            )
        )
        workers.start([node.directory for node in other_nodes])

        click_link(browser, "Sites")
        wait_for_element(browser, "#invite [name=name]").send_keys("North", Keys.ENTER)
        wait_for_text(browser, "[id='site:North']", "invited")
        invitation_path = wait_for_download(download_directory, "North.invitation")
        options = [
            "--home",
            tmp_path / "north",
            "--data",
            replaced_node.settings.data,
            "--policy",
            replaced_node.policy_file,
        ]
        north_process = stack.enter_context(
            run_subprocess(
                "node", "join", invitation_path, "--approve", *options, log_path=tmp_path / "north.log"
            )
        )
        wait_until(lambda: get_element_text(browser, "#sites .badge").split() == ["online"] * 4)

        start_run(browser, tmp_path / "long.toml", federation={"rounds": 1000})
        click_link(browser, "Overview")
        with assert_no_reload(browser):
            first_round = wait_until(lambda: read_displayed_round(browser))
            wait_for_text(browser, "[id='site:North']", "training")
            wait_until(lambda: read_displayed_round(browser) > first_round)
            north_process.kill()
            wait_for_text(browser, "[id='site:North']", "offline")
            wait_for_text(browser, ".notice.bad", "paused. Waiting for North")
            wait_for_element(browser, "#stop button").click()
            browser.switch_to.alert.accept()
            wait_for_text(browser, "h1", "stopped")

        start_run(browser, tmp_path / "short.toml", federation={"gather_seconds": 0})
        wait_for_element(browser, "#model").click()
        model_path = wait_for_download(download_directory, "*.fedmdd")
        click_link(browser, "Runs")
        wait_until(lambda: has_drawn_all_charts(browser))
        assert len(set(get_element_text(browser, ".legendtext").splitlines())) == 2
    recording = read_cohort(eeg_cohort).subjects[0].recordings["eeg"][0]
    assert json.loads(run_fedmdd("predict", model_path, "--eeg", recording, "--json").stdout)["label"] in (
        "HC",
        "MDD",
    )


def test_dashboard_escapes_html_in_site_error_text(browser, eeg_cohort, tmp_path):
    local_federation = create_federation(tmp_path, eeg_cohort)
    local_federation.run(
        lambda site, message, handler: Message(
            Error(ErrorCode.REJECTED, HTML_INJECTION_TEXT), reply_to=message
        )
    )
    with Dashboard(local_federation.server.directory, Endpoint(preferred_port=0)) as dashboard:
        browser.get(dashboard.link)
        assert HTML_INJECTION_TEXT in get_element_text(
            browser, "#failure"
        ) and HTML_INJECTION_TEXT in get_element_text(browser, "[id='site:site-1']")
        click_link(browser, "Details")
        assert HTML_INJECTION_TEXT in get_element_text(browser, "#incidents")
        assert not browser.find_elements(By.CSS_SELECTOR, "main img, main b")


def test_report_renders_offline_and_escapes_html_in_study_text(browser, home, tmp_path):
    run = start_fake_run(
        home, name=HTML_INJECTION_TEXT, classes=["HC", HTML_INJECTION_TEXT], selection={"method": "kwho"}
    )
    run.record_event(SelectionStep(signal="eeg", iteration=1, fitness=0.4, features=3))
    add_rounds(run, ["a"], 3)
    families = [{"signal": "eeg", "family": "alpha", "features": 9, "kept": 3}]
    (report_path := tmp_path / "report.html").write_text(
        render_training_report(finish_fake_run(run, families=families))
    )
    browser.get(report_path.as_uri())
    wait_until(lambda: has_drawn_all_charts(browser))
    assert get_element_text(browser, "figure h3").splitlines() == [
        *("Confusion matrix", "ROC curve", "Loss", "Validation metric"),
        *("Convergence", "Size of the best subset", "Selected features by family: eeg"),
    ]
    assert get_element_text(browser, ".heatmap-label text").split() == ["9", "1", "3", "7"]
    for selector in (".xtick text", ".ytick text", ".legendtext", "main > .aside"):
        assert HTML_INJECTION_TEXT in get_element_text(browser, selector)
    assert "Synthetic data" in get_element_text(browser, ".notice") and "0.61 to 0.93" in get_element_text(
        browser, ".tiles"
    )
    assert not browser.execute_script("return performance.getEntriesByType('resource')")


def test_live_page_survives_server_restart_and_preserves_form_input(browser, home, tmp_path):
    address, run = reserve_loopback_address(), start_fake_run(home)
    with run_server_with_dashboard(home, address, tmp_path / "first.log") as link:
        browser.get(link)
        click_link(browser, "Runs")
        (seed_input := wait_for_element(browser, "#start [name=seed]")).send_keys("42")
    with assert_no_reload(browser):
        wait_until(wait_for_element(browser, "#connection-lost").is_displayed)
        add_round(run, {"a": 1})
        with run_server_with_dashboard(home, address, tmp_path / "second.log"):
            wait_for_text(browser, "#runs", "1 of 100")
            wait_until(lambda: not wait_for_element(browser, "#connection-lost").is_displayed())
    assert (browser.switch_to.active_element, seed_input.get_property("value")) == (seed_input, "42")


def test_dashboard_runs_each_job_and_exports_csv_and_svg(browser, download_directory, tmp_path):
    local_federation = create_federation_from_rows(
        tmp_path,
        covariates.generate_site_rows(),
        covariates.TABLE_STUDY,
        table_columns=covariates.TABLE_COLUMNS,
    )
    (study_path := tmp_path / "study.toml").write_text(format_study_toml(covariates.TABLE_STUDY))

    def run_job_from_form(job, **job_options):
        click_link(browser, "Runs")
        wait_for_element(browser, "#start [name=study]").send_keys(str(study_path))
        for name, value in {"job": job, **job_options}.items():
            Select(wait_for_element(browser, f"#start [name={name}]:enabled")).select_by_value(value)
        wait_for_element(browser, "#start button").click()
        finish_queued_run()

    def finish_queued_run():
        local_federation.execute_queued_run(wait_until(lambda: get_next_run(local_federation.server.store)))
        wait_for_text(browser, "h1", "finished")

    with Dashboard(local_federation.server.directory, Endpoint(preferred_port=0)) as dashboard:
        browser.get(dashboard.link)
        run_job_from_form("survey")
        wait_for_element(browser, "[aria-label='Download Table 1 as CSV']").click()
        table_path = wait_for_download(download_directory, "table-1.csv")
        assert ["Subjects", "53", "55", "108"] in csv.reader(table_path.read_text("utf-8-sig").splitlines())

        run_job_from_form("evaluate", test="false")
        wait_for_element(browser, "[aria-label='Download ROC: MDD as SVG']").click()
        figure_path = wait_for_download(download_directory, "roc-mdd.svg")
        assert "False positive rate" in "".join(ElementTree.parse(figure_path).getroot().itertext())

        run_job_from_form("train", test="false")
        wait_for_element(browser, "#open-test button").click()
        browser.switch_to.alert.accept()
        finish_queued_run()
        click_link(browser, "Runs")
        rows_text = get_element_text(browser, "#runs tbody tr")
        assert re.findall(r"\b(survey|evaluate|train|test)\b", rows_text) == [
            "test",
            "train",
            "evaluate",
            "survey",
        ]
        assert (
            len(re.findall(r"\d\.\d\d \(\d\.\d\d to \d\.\d\d\)\s+balanced accuracy, \d+ subjects", rows_text))
            == 3
        )
