"""Tests with real containers. Run `make images` first to fill Docker's cache, which avoids downloads."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import requests
import yaml
from filelock import FileLock

from fedmdd_common.errors import FedmddError
from fedmdd_common.models.file import read_model
from fedmdd_common.protocol.wire import reserve_loopback_address, split_address
from fedmdd_deploy.engine import Engine, connect_to_docker
from fedmdd_deploy.images import get_image_name, write_build_context
from fedmdd_deploy.project import Project
from support.commands import FEDMDD_COMMAND, FULL_SIZE, REPOSITORY, run_fedmdd, skip_or_fail_in_ci, wait_until

BASE_IMAGE = os.environ.get("FEDMDD_BASE_IMAGE", "fedmdd-base")
PROJECT_NAME = f"test-{os.getpid()}"
SITE_NAMES = ["site-1", "site-2", "site-3", "site-4"]
ROUND_COUNT = 60  # enough that the run outlasts the outages
pytestmark = pytest.mark.timeout(1800)
requires_full_size = pytest.mark.skipif(not FULL_SIZE, reason="one of the long checks of `make acceptance`")


@pytest.fixture(scope="module")
def docker():
    (REPOSITORY / "build").mkdir(exist_ok=True)
    try:
        with (
            FileLock(REPOSITORY / "build/images.lock"),
            connect_to_docker() as docker_engine,
        ):  # `make images` may be running
            docker_engine.client.images.get(BASE_IMAGE)
    except FedmddError as error:
        skip_or_fail_in_ci(f"needs Docker and `make images`: {error}")
    with connect_to_docker() as docker_engine:
        yield docker_engine


@pytest.fixture(scope="module")
def wheel_environment(tmp_path_factory):
    """Environment variables that import fedmdd from its unpacked wheel, outside the repository."""
    directory = tmp_path_factory.mktemp("wheel")
    build_command = [
        sys.executable,
        "-m",
        "uv",
        "build",
        "--quiet",
        "--offline",
        "--wheel",
        "--out-dir",
        directory,
        REPOSITORY,
    ]
    subprocess.run([*build_command, "--python", sys.executable], check=True)
    zipfile.ZipFile(next(directory.glob("*.whl"))).extractall(directory / "site")
    environment = os.environ | {"PYTHONPATH": str(directory / "site")}
    print_recipe_command = [
        sys.executable,
        "-c",
        "from fedmdd_deploy import RECIPE_DIRECTORY; print(RECIPE_DIRECTORY)",
    ]
    assert subprocess.check_output(print_recipe_command, env=environment, text=True).startswith(
        str(directory)
    )
    return environment


@pytest.fixture(scope="module")
def federation(docker: Engine, wheel_environment, real_data, tmp_path_factory):
    """The result of `compose up` on real EEG with three injected outages. Its containers stay running."""
    directory = tmp_path_factory.mktemp("compose")
    output_directory, log_path, project = (
        directory / "results: $HOME 'quoted'",
        directory / "up.log",
        Project(docker, PROJECT_NAME),
    )
    (directory / "study.toml").write_text("[federation]\ngather_seconds = 60\ndeadline_seconds = 30\n")
    options = {
        "sites": 4,
        "rounds": ROUND_COUNT,
        "study": "study.toml",
        "out": output_directory,
        "name": PROJECT_NAME,
        "base-image": BASE_IMAGE,
    }
    command = [
        *FEDMDD_COMMAND,
        "compose",
        "up",
        real_data / "husm-eeg",
        *(f"--{name}={value}" for name, value in options.items()),
    ]
    with log_path.open("w") as log_file:
        up_process = subprocess.Popen(
            command, cwd=directory, env=wheel_environment, stdout=log_file, stderr=log_file, umask=0o077
        )
    try:
        _inject_outages(docker, project, up_process, log_path)
        assert up_process.wait(900) == 0
        yield SimpleNamespace(
            project=project, output_directory=output_directory, log_text=log_path.read_text()
        )
    finally:
        up_process.kill()
        up_process.wait()
        print(log_path.read_text())
        run_fedmdd("compose", "down", "--name", PROJECT_NAME, "--no-save")


def _inject_outages(docker: Engine, project, up_process, log_path):
    """During the run, kill site-1, briefly disconnect site-2, then kill and restart the server."""
    log_offset = 0

    def wait_for_log_line(pattern):
        """Wait for a log line that matches `pattern`, after the previous match."""
        nonlocal log_offset

        def search_log():
            assert up_process.poll() is None, "compose up has exited"
            return re.search(pattern, log_path.read_text()[log_offset:], re.MULTILINE)

        log_offset += wait_until(search_log, 1200).end()

    wait_for_log_line(r"^Round \d+: .* 4 sites")
    containers = project.get_containers()
    containers["site-1"].kill()
    wait_for_log_line(r"^Round \d+: .* 3 sites")

    network = docker.client.networks.get(f"{project.name}_site-2")
    network.disconnect(containers["site-2"])
    wait_for_log_line(r"Waiting for .*site-2")
    network.connect(containers["site-2"])
    wait_for_log_line(r"^Round \d+: ")

    containers["server"].kill()
    wait_for_log_line(r"^Containers: server exited")
    containers["server"].start()


def _run_python(container, code, *arguments):
    """Run Python `code` with `arguments` in `container`, and return its exit status and output."""
    status, output = container.exec_run(["python", "-c", code, *arguments])
    return status, output.decode().strip()


def test_compose_up_finishes_run_despite_three_outages(federation):
    model = read_model(federation.output_directory)
    rounds = json.loads((federation.output_directory / "summary.json").read_text())["rounds"]
    assert model.fitted.study.privacy.secure_aggregation
    assert [entry["round"] for entry in rounds] == list(range(1, ROUND_COUNT + 1))
    assert all(entry["sites"] == SITE_NAMES[1:] for entry in rounds)
    assert (model.card.sites, sum("restarted" in note for note in model.card.notes)) == (3, 1)
    assert rounds[-1]["loss"] < rounds[0]["loss"]
    assert re.search(r"has resumed.*^Round \d+: ", federation.log_text, re.DOTALL | re.MULTILINE)
    for site in SITE_NAMES[1:]:
        assert read_model(federation.output_directory / "sites" / site).to_bytes() == model.to_bytes()
    assert all(list((federation.output_directory / "sites" / site).glob("audit.*")) for site in SITE_NAMES)


def test_compose_up_logs_policy_health_and_model_path(federation):
    assert "a policy that fits" in federation.log_text
    assert (
        f"Containers: server healthy, {', '.join(f'{site} healthy' for site in SITE_NAMES)}"
        in federation.log_text
    )
    assert str(federation.output_directory / "model.fedmdd") in federation.log_text
    assert "Traceback" not in federation.log_text


def test_compose_up_publishes_only_dashboard_on_loopback(federation):
    containers = federation.project.get_containers()
    published_bindings = [
        (name, binding["HostIp"])
        for name, container in containers.items()
        for bindings in container.ports.values()
        for binding in bindings or ()
    ]
    assert published_bindings == [("server", "127.0.0.1")]
    link = re.search(r"Dashboard: (http://127\.0\.0\.1:\d+)(\S+)", federation.log_text)
    with requests.Session() as session:
        session.trust_env = False
        assert session.get(link[1], timeout=60).status_code == 401
        assert session.get(link[1] + link[2], timeout=60).status_code == 200


@pytest.mark.parametrize("service", ["server", "site-3"])
def test_containers_are_hardened(federation, service):
    container = federation.project.get_containers()[service]
    process_status = container.exec_run(["cat", "/proc/1/status"]).output.decode()
    status_fields = dict(line.split(":\t") for line in process_status.splitlines() if line.count(":\t") == 1)
    assert status_fields["Uid"].split() == ["10001"] * 4
    assert int(status_fields["CapBnd"], 16) == 0
    assert status_fields["NoNewPrivs"] == "1"
    assert b"Read-only" in container.exec_run(["touch", "/file"], user="0").output
    wait_until(lambda: federation.project.get_containers()[service].health == "healthy")


def test_site_containers_mount_only_their_own_shard(federation):
    containers, project = federation.project.get_containers(), federation.project
    mounts = {site: {mount["Source"] for mount in containers[site].attrs["Mounts"]} for site in SITE_NAMES}
    for site in SITE_NAMES:
        other_mounts = set().union(*(sources for name, sources in mounts.items() if name != site))
        assert mounts[site] & other_mounts == {str(project.directory / "policy.toml")}
    assert b"Read-only" in containers["site-2"].exec_run(["touch", "/data/file"], user="0").output
    tables = [containers[site].exec_run(["cat", "/data/subjects.csv"]).output for site in SITE_NAMES[1:]]
    subject_id_sets = [{row.split(b",")[0] for row in table.splitlines()[1:]} for table in tables]
    assert all(len(ids) > 10 for ids in subject_id_sets)
    assert len(set().union(*subject_id_sets)) == sum(map(len, subject_id_sets))
    assert str(project.directory) not in json.dumps(containers["server"].attrs["Mounts"])
    assert project.directory.stat().st_mode & 0o077 == 0


def test_site_container_cannot_connect_to_another_site(federation, docker: Engine):
    containers = federation.project.get_containers()
    ((network, network_settings),) = containers["site-3"].attrs["NetworkSettings"]["Networks"].items()
    assert docker.client.networks.get(network).attrs["Internal"]
    listen_code = "import socket, time; listener = socket.create_server(('', 9000)); time.sleep(120)"
    containers["site-3"].exec_run(["python", "-c", listen_code], detach=True)
    connect_code = "import socket, sys; socket.create_connection((sys.argv[1], 9000), timeout=3)"
    wait_until(
        lambda: _run_python(containers["server"], connect_code, network_settings["IPAddress"])[0] == 0, 30
    )
    status, output = _run_python(containers["site-4"], connect_code, network_settings["IPAddress"])
    assert status and re.search("timed out|unreachable", output)


def test_server_image_imports_all_modules_and_excludes_heavy_libraries(federation):
    code = """if True:
        import importlib, importlib.util, pkgutil, fedmdd_server
        from fedmdd_common.privacy.mechanism import compute_epsilon
        for module in pkgutil.walk_packages(fedmdd_server.__path__, "fedmdd_server."):
            importlib.import_module(module.name)
        assert compute_epsilon(1.0, 1e-5) > 0
        heavy = ("tensorflow", "keras", "librosa", "mne", "numba", "sklearn", "sqlalchemy")
        print([name for name in heavy if importlib.util.find_spec(name)])"""
    assert _run_python(federation.project.get_containers()["server"], code) == (0, "[]")


def test_node_image_writes_caches_with_read_only_root_filesystem(federation):
    site = federation.project.get_containers()["site-4"]
    script = (
        "fedmdd data synth /tmp/voices --subjects 2 --eeg-seconds 0 --audio-files 1 "
        "&& fedmdd data check /tmp/voices --study kwho-cnn && find /cache -type f"
    )
    status, output = site.exec_run(["sh", "-c", script])
    assert status == 0, output
    assert re.search(rb"/cache/numba/.*\.nbi", output)
    assert re.search(rb"/cache/features/.*\.safetensors", output)


def test_compose_up_rejects_existing_project_and_leaves_it_running(federation, real_data, tmp_path):
    result = run_fedmdd(
        "compose", "up", real_data / "husm-eeg", "--name", PROJECT_NAME, expected_status=1, cwd=tmp_path
    )
    assert f"fedmdd compose down --name {PROJECT_NAME}" in result.stderr
    assert federation.project.get_containers()["server"].status == "running"


def test_sigterm_stops_containers_cleanly(federation):
    containers = federation.project.get_containers()
    for name in ("site-2", "site-3", "site-4", "server"):
        containers[name].stop(timeout=10)  # after the timeout, Docker sends SIGKILL and the status is 137
        assert containers[name].wait()["StatusCode"] == 0, containers[name].logs()
        assert b"Traceback" not in containers[name].logs()


def test_compose_down_saves_unsaved_runs_and_removes_project(federation, docker: Engine):
    project, model = federation.project, (federation.output_directory / "model.fedmdd").read_bytes()
    # Simulate an interrupted `compose up` whose output directory was then reused for another run.
    next(project.directory.glob("saved-*")).unlink()
    shutil.rmtree(federation.output_directory)
    federation.output_directory.mkdir()
    (federation.output_directory / "model.fedmdd").write_bytes(b"another")

    run_fedmdd("compose", "down", "--name", PROJECT_NAME)
    assert (federation.output_directory / "model.fedmdd").read_bytes() == model
    assert [path.read_bytes() for path in federation.output_directory.glob("earlier/*/model.fedmdd")] == [
        b"another"
    ]
    assert not _list_project_resources(docker, project.name)
    assert not project.directory.exists()


def _list_project_resources(docker: Engine, name):
    """Return the containers, networks and volumes of the Compose project `name`."""
    client, label_filter = docker.client, {"label": f"com.docker.compose.project={name}"}
    containers = client.containers.list(all=True, filters=label_filter)
    return containers + client.networks.list(filters=label_filter) + client.volumes.list(filters=label_filter)


@contextmanager
def _open_compose_project(docker: Engine, filename, **variables):
    """Yield a namespace for a temporary Compose project of the file deploy/`filename`.

    It holds the unique project `name`, `run_command(*arguments)` and `get_container(service)`. `variables`
    are added to Compose's environment. On exit, remove the project and assert that none of its resources
    remain.
    """
    name = f"fedmdd-{PROJECT_NAME}-{filename.replace('.', '-')}"
    port = split_address(reserve_loopback_address())[1]
    environment = (
        os.environ | {"FEDMDD_BASE_IMAGE": BASE_IMAGE, "FEDMDD_DASHBOARD_PORT": str(port)} | variables
    )

    def run_compose_command(*arguments):
        command = [*docker.compose_arguments, "--project-name", name, "--file", filename, *arguments]
        result = subprocess.run(
            command, cwd=REPOSITORY / "deploy", env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def get_container(service):
        labels = [f"com.docker.compose.project={name}", f"com.docker.compose.service={service}"]
        return docker.client.containers.list(all=True, filters={"label": labels})[0]

    try:
        yield SimpleNamespace(name=name, run_command=run_compose_command, get_container=get_container)
    finally:
        print(run_compose_command("logs", "--no-color", "--tail", "20"))
        run_compose_command("down", "--volumes")
    assert not _list_project_resources(docker, name)


@pytest.mark.parametrize("filename", ["compose.yaml", "compose.coordinator.yaml", "compose.hospital.yaml"])
def test_compose_files_harden_every_service(docker: Engine, filename):
    variables = {"FEDMDD_ADDRESS": "a:1", "FEDMDD_DATA": "/recordings", "FEDMDD_INVITATION": "/invitation"}
    command = [*docker.compose_arguments, "--file", REPOSITORY / "deploy" / filename, "config"]
    services = yaml.safe_load(subprocess.check_output(command, env=os.environ | variables))["services"]
    assert services
    for service in services.values():
        assert (service["user"], service["read_only"], service["cap_drop"]) == ("10001:10001", True, ["ALL"])
        assert all("127.0.0.1" in str(port) for port in service.get("ports", ()) if "8780" in str(port))


@requires_full_size
def test_demo_compose_file_completes_run_after_up(docker: Engine):
    with _open_compose_project(docker, "compose.yaml") as demo:
        demo.run_command("up", "--build", "--detach")
        run = demo.get_container("run")
        assert run.wait(timeout=1500)["StatusCode"] == 0
        assert re.search(rb"Round 30: .* 4 sites", run.logs())
        assert b"Test (synthetic data)" in run.logs()


@requires_full_size
def test_hospital_compose_file_joins_coordinator_and_receives_model(docker: Engine, real_data, tmp_path):
    """Check that a hospital's container joins a coordinator's, trains, and receives the model.

    A shared Docker network replaces the internet between the coordinator and the hospital.
    """
    invitation_path, policy_path = tmp_path / "an $invitation.toml", tmp_path / "policy.toml"
    policy_path.write_text("min_sites = 1\nrequire_secure_aggregation = false\n")
    policy_path.chmod(0o644)
    coordinator_variables = {
        "FEDMDD_ADDRESS": "coordinator:7443",
        "FEDMDD_PUBLISH": reserve_loopback_address(),
    }
    with _open_compose_project(docker, "compose.coordinator.yaml", **coordinator_variables) as coordinator:

        def run_on_coordinator(script):
            return coordinator.run_command("exec", "-T", "coordinator", "sh", "-ec", script)

        coordinator.run_command("up", "--build", "--detach")
        wait_until(lambda: coordinator.get_container("coordinator").health == "healthy", 300)
        invitation_path.write_text(
            run_on_coordinator("fedmdd site invite North --out /tmp/north >&2; cat /tmp/north")
        )
        invitation_path.chmod(0o640)
        hospital_variables = {
            "FEDMDD_DATA": str(real_data / "husm-eeg"),
            "FEDMDD_INVITATION": str(invitation_path),
            "FEDMDD_APPROVE": "yes",
            "FEDMDD_POLICY": str(policy_path),
            "FEDMDD_GROUP": str(invitation_path.stat().st_gid),
        }
        with _open_compose_project(docker, "compose.hospital.yaml", **hospital_variables) as hospital:
            hospital.run_command("up", "--build", "--no-start")
            docker.client.networks.get(f"{coordinator.name}_coordinator").connect(
                hospital.get_container("hospital")
            )
            hospital.run_command("start")
            wait_until(lambda: hospital.get_container("hospital").health == "healthy", 600)
            hospital.run_command("restart")  # the node joins again, with the already consumed invitation
            run_on_coordinator(
                "printf '[privacy]\nmin_sites = 1\nsecure_aggregation = false\n' >/tmp/alone.toml; "
                "fedmdd run start --study /tmp/alone.toml --rounds 2 --wait; fedmdd run export --out /results"
            )
            status_arguments = ("exec", "-T", "hospital", "fedmdd", "node", "status", "--json")
            wait_until(lambda: json.loads(hospital.run_command(*status_arguments))["models"])


@requires_full_size
def test_server_image_builds_offline_from_wheels(docker: Engine, tmp_path):
    pins_path = REPOSITORY / "requirements" / "server.txt"
    download_arguments = [
        "download",
        "--quiet",
        "--no-deps",
        "--only-binary",
        ":all:",
        "--requirement",
        pins_path,
    ]
    subprocess.run(
        [sys.executable, "-m", "pip", *download_arguments, "--dest", tmp_path / "wheels"], check=True
    )
    write_build_context(tmp_path / "context", "server", tmp_path / "wheels")
    tag, arguments = (
        f"{get_image_name('server')}-{PROJECT_NAME}",
        ["--build-arg=ROLE=server", f"--build-arg=BASE={BASE_IMAGE}"],
    )
    # Python comes from the cache that `make images` filled. An offline machine has it in its base image.
    subprocess.run(
        ["docker", "build", "--network=none", "-t", tag, *arguments, tmp_path / "context"], check=True
    )
    try:
        assert b"fedmdd" in docker.client.containers.run(tag, ["--version"], remove=True, network_mode="none")
    finally:
        docker.client.images.remove(tag)
