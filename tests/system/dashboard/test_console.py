"""`fedmdd node console` in a browser: from an unchecked directory to a prediction, and its guards."""

import csv
import os
import re
import shutil
from contextlib import suppress

import edfio
import httpx
import numpy as np
import pytest
import soundfile
from selenium.webdriver.support.ui import Select

import fedmdd
from fedmdd.simulation.homes import enrol_node_locally
from fedmdd_client.governance.policy import Policy
from fedmdd_client.home import NodeHome
from fedmdd_common.protocol.wire import reserve_loopback_address
from fedmdd_common.web.auth_middleware import CSRF_HEADER
from fedmdd_server.home import ServerHome
from support.browser import get_element_text, launch_chromium, wait_for_download
from support.commands import run_fedmdd, wait_until
from support.deployment import Deployment
from support.federations import LocalFederation, read_subject_ids, run_subprocess, write_subject_rows

MARKUP = "<img src=x onerror=alert(1)>"


class Console:
    """A browser that is logged in to the console which printed its link into `log_path`."""

    def __init__(self, browser, log_path):
        self.browser = browser
        self.link = wait_until(lambda: re.search(r"http://\S+", log_path.read_text()))[0]
        browser.get(self.link)

    def wait_for_text(self, text):
        with suppress(AssertionError):
            wait_until(lambda: text in get_element_text(self.browser), 60)
        assert text in get_element_text(self.browser)
        if directory := os.environ.get("FEDMDD_TEST_SCREENSHOTS"):
            self.browser.save_screenshot(f"{directory}/{re.sub(r'[^a-zA-Z0-9]', '-', text)}.png")

    def click(self, text, *, confirm=False):
        find_elements = self.browser.find_elements
        wait_until(lambda: find_elements("xpath", f"//*[self::a or self::button][starts-with(., '{text}')]"))[
            0
        ].click()
        if confirm:
            self.browser.switch_to.alert.accept()

    def choose(self, values):
        for name, value in values.items():
            Select(wait_until(lambda name=name: self.browser.find_elements("name", name))[0]).select_by_value(
                value
            )
        self.click("Preview")


def write_faulty_hospital(directory):
    """Write 40 synthetic subjects with an unknown label column, unknown channel names and a bad recording."""
    fedmdd.synthesize(directory, subjects=40, hospitals=1, effect=2, eeg_seconds=24, audio_files=0, seed=1)
    rows = list(csv.DictReader((directory / "subjects.csv").read_text().splitlines()))
    rng = np.random.default_rng(0)
    for row in rows:
        edf = edfio.read_edf(directory / row["eeg"], lazy_load_data=False)
        next(signal for signal in edf.signals if "O1" in signal.label).label = "Kanal 18"
        for signal in edf.signals if row is rows[2] else ():
            artefact = rng.normal(0, 2000, len(signal.data)) * (
                np.arange(len(signal.data)) < 0.3 * len(signal.data)
            )
            signal.update_data(signal.data + artefact)
        edf.write(directory / row["eeg"])
    table = [
        {
            "subject": row["subject"],
            "Befund": {"HC": "gesund", "MDD": "krank"}[row["label"]],
            "eeg": row["eeg"],
        }
        for row in rows
    ]
    table[5]["subject"] = MARKUP
    write_subject_rows(directory, table)


def test_a_data_manager_goes_from_unchecked_data_to_a_prediction(tmp_path):
    write_faulty_hospital(data := tmp_path / "data")
    original_files = {path: path.read_bytes() for path in data.rglob("*.*")}
    server, nodes = ServerHome.create(tmp_path / "server", reserve_loopback_address()), []
    for seed, name in enumerate(("north", "south"), 2):
        fedmdd.synthesize(
            tmp_path / f"{name}-data",
            subjects=12,
            hospitals=1,
            effect=2,
            eeg_seconds=12,
            audio_files=0,
            seed=seed,
        )
        nodes.append(enrol_node_locally(server, name, tmp_path / name, tmp_path / f"{name}-data", Policy()))
    federation = LocalFederation(
        server, nodes, fedmdd.Study(signals=["eeg"], model={"encoder": "linear"}, federation={"rounds": 5})
    )
    run_fedmdd("site", "invite", "ours", "--home", server.directory, "--out", tmp_path / "invite")
    home_option, log_path = ("--home", tmp_path / "ours"), tmp_path / "console.log"
    with (
        Deployment(tmp_path, federation).start() as deployment,
        run_subprocess(
            "node", "join", tmp_path / "invite", "--data", data, *home_option, log_path=tmp_path / "ours.log"
        ),
    ):
        wait_until(lambda: "ours" in deployment.list_online_sites(), 120)
        browser = deployment.enter_context(launch_chromium(tmp_path))
        deployment.enter_context(
            run_subprocess("node", "console", "--port", 0, *home_option, log_path=log_path)
        )
        console = Console(browser, log_path)
        console.wait_for_text("The table has no label for anyone")

        console.click("Table and channels")
        console.choose({"columns.label": "Befund", "channels.Kanal 18": "O1"})
        console.choose({"labels.gesund": "HC", "labels.krank": "MDD"})
        console.wait_for_text("of class MDD")
        console.click("Save these choices")
        console.wait_for_text("Usable, but need review")
        assert re.findall(r"\d+", get_element_text(browser, "#counts"))[
            -1
        ] == "0" and MARKUP in get_element_text(browser)
        assert " O1 " in browser.page_source and not browser.find_elements("tag name", "img")

        console.click("0003")
        console.click("eeg/0003.edf")
        console.wait_for_text("16 of 24 s are usable")
        assert len(browser.find_elements("css selector", "#traces polyline")) == 18
        browser.find_element("name", "reason").send_keys(f"Movement {MARKUP}")
        console.click("Exclude this recording")
        console.wait_for_text(f"was excluded in the console: Movement {MARKUP}")

        console.click("Plan")
        console.wait_for_text("This awaits your approval")
        console.click("Approve the analysis plan", confirm=True)
        console.wait_for_text("Approved until")
        run = deployment.wait_for_success(deployment.submit_run())
        federation.nodes = [NodeHome(tmp_path / "ours")]
        subject_ids = read_subject_ids(federation, run, "training", "validation", "test")
        assert len(subject_ids) == 39 and "0003" not in subject_ids
        wait_until((tmp_path / "ours/runs" / run.id / "card.txt").exists)

        console.click("Subjects")
        console.click(min(read_subject_ids(federation, run, "training")))
        console.click("Withdraw this subject", confirm=True)
        console.wait_for_text("A subject was withdrawn")
        assert re.search(
            f"{run.id} of the job train was requested by test. The node contributed",
            get_element_text(browser),
        )
        assert run.get_status().retrain

        shutil.copytree(tmp_path / "north-data/eeg", tmp_path / "new")
        console.click("Predict")
        wait_until(lambda: browser.find_elements("name", "directory"))[0].send_keys(f"{tmp_path / 'new'}\n")
        console.wait_for_text("Download as CSV")
        console.click("Download as CSV")
        predictions = list(
            csv.DictReader(wait_for_download(tmp_path, "predictions.csv").read_text("utf-8-sig").splitlines())
        )
        assert [row["model_run"] for row in predictions] == [run.id] * 12
        assert not browser.get_log("browser")
    assert {path: path.read_bytes() for path in data.rglob("*.*")} == original_files
    assert not re.search(r"Movement|0003\.edf", (tmp_path / "ours/audit.jsonl").read_text())


@pytest.fixture
def interview_console(tmp_path, real_data):
    """The log of a console, before joining, on one recording in which a man and a woman take turns."""
    subjects = fedmdd.check(
        real_data / "read-speech", study={"speech": {"embedding": "none", "diarisation": False}}
    ).people
    paths = (
        next(item.subject.recordings["speech"] for item in subjects if item.subject.label == sex)
        for sex in ("male", "female")
    )
    clips = [soundfile.read(path)[0] for pair in zip(*paths, strict=True) for path in pair]
    data = write_subject_rows(tmp_path / "data", [{"subject": "p1", "label": "MDD", "audio": "a.wav"}])
    soundfile.write(data / "a.wav", np.concatenate(clips), 16_000)
    with run_subprocess(
        "node", "console", "--port", 0, "--data", data, "--home", tmp_path / "home", log_path=tmp_path / "log"
    ):
        yield tmp_path / "log"


def test_before_joining_the_patient_is_named_by_ear_and_foreign_requests_are_refused(interview_console):
    with launch_chromium() as browser:
        console = Console(browser, interview_console)
        console.wait_for_text("it is unclear which is the patient")
        console.click("p1")
        console.click("a.wav")
        console.wait_for_text("Speaker 2")
        wait_until(
            lambda: browser.execute_script(
                "return [...document.querySelectorAll('audio')].every(a => a.duration > 5)"
            )
        )
        console.click("This is the patient")
        console.wait_for_text("Subject p1 usable")
    with httpx.Client(base_url=console.link.partition("login")[0], trust_env=False) as client:
        assert {
            client.get(path).status_code
            for path in ("/", "/healthz", "/recording/speaker?name=a.wav&speaker=0")
        } == {401}
        client.get(console.link)
        assert client.get("/").status_code == 200 and client.get("/recording?name=../log").status_code == 404
        assert client.get("/", headers={"Host": "attacker.example"}).status_code == 403
        assert client.get("/table", headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
        assert client.post("/check").status_code == 403
        assert (
            client.post("/check", headers={CSRF_HEADER: "1", "Origin": "http://127.0.0.1:1"}).status_code
            == 403
        )
        assert client.post("/check", headers={CSRF_HEADER: "1"}).status_code == 200
