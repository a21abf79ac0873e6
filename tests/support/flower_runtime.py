"""Flower's deployment runtime as real subprocesses."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import tomli_w
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedmdd_common.protocol import certificates
from fedmdd_common.protocol.wire import reserve_loopback_address, split_address
from fedmdd_server.enrolment.authority import CertificateAuthority
from support.commands import wait_until

BIN_DIRECTORY = Path(sys.executable).parent


def write_certificates(directory, address):
    """Write link.pem and link.key for a server at `address` to `directory`. Return the path of ca.pem."""
    authority, key = (
        CertificateAuthority.create_self_signed(certificates.generate_private_key()),
        certificates.generate_private_key(),
    )
    host = split_address(address)[0]
    (directory / "link.pem").write_bytes(
        authority.issue_certificate("server", host, key.public_key(), timedelta(days=1))
    )
    (directory / "link.key").write_bytes(certificates.serialise_private_key(key))
    (directory / "ca.pem").write_bytes(authority.certificate)
    return directory / "ca.pem"


class FlowerRuntime:
    """A SuperLink and its SuperNodes on loopback, set up as docs/flower-runtime.md describes."""

    def __init__(self, directory, exit_stack, bin_directory):
        self.bin_directory = bin_directory
        self.directory, self.exit_stack, self.address = directory, exit_stack, reserve_loopback_address()
        self.processes = []
        host, port = split_address(self.address)
        self.ca_certificate_path = write_certificates(directory, self.address)
        connection = {"address": self.address, "root-certificates": str(self.ca_certificate_path)}
        (directory / "flwr").mkdir()
        (directory / "flwr" / "config.toml").write_text(
            tomli_w.dumps({"superlink": {"default": "consortium", "consortium": connection}})
        )
        self.start_process(
            "superlink",
            *("flower-superlink", "--host", host, "--port", port, "--database", directory / "link.db"),
            *("--ssl-certfile", directory / "link.pem", "--ssl-keyfile", directory / "link.key"),
            *("--ssl-ca-certfile", self.ca_certificate_path, "--enable-supernode-auth"),
        )
        self.wait_until(self._is_listening)

    def add_node(self, home):
        """Register a new key with the SuperLink, and start a SuperNode for the node directory `home`."""
        name, key = home.name, ec.generate_private_key(ec.SECP384R1())
        private_key_path, public_key_path = self.directory / f"{name}.key", self.directory / f"{name}.pub"
        private_key_path.write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
            )
        )
        public_key_path.write_bytes(
            key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
        )
        self.run_flwr("supernode", "register", public_key_path, "consortium")
        self.start_process(
            name,
            *(
                "flower-supernode",
                "--superlink",
                self.address,
                "--root-certificates",
                self.ca_certificate_path,
            ),
            *("--auth-supernode-private-key", private_key_path, "--node-config", f"home='{home}'"),
            *("--host", "127.0.0.1", "--port", split_address(reserve_loopback_address())[1]),
        )

    def run_flwr(self, *arguments):
        """Run the `flwr` command with `arguments`, assert that it succeeds, and return its JSON output."""
        command = [self.bin_directory / "flwr", *map(str, arguments), "--format", "json"]
        result = subprocess.run(command, env=self._build_environment("flwr"), capture_output=True, text=True)
        output = json.loads(result.stdout)
        assert output["success"], result.stdout + result.stderr
        return output

    def start_process(self, name, program, *arguments):
        """Start `program` with `arguments`, logging to `<name>.log`. It is killed when the runtime exits."""
        with (self.directory / f"{name}.log").open("w") as log_file:
            process = psutil.Popen(
                [self.bin_directory / program, *map(str, arguments)],
                env=self._build_environment(name),
                stdout=log_file,
                stderr=log_file,
            )
        self.processes.append(process)
        self.exit_stack.callback(_kill_process_tree, process)

    def wait_until(self, condition, timeout_seconds=120):
        """Return the first truthy result of `condition()`. Fail on timeout or if a Flower process exits."""

        def check_condition():
            assert all(process.poll() is None for process in self.processes), "a Flower process has exited"
            return condition()

        return wait_until(check_condition, timeout_seconds)

    def get_listening_addresses(self):
        """Return the IP addresses that the started processes listen on."""
        return {
            connection.laddr.ip
            for process in self.processes
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        }

    def _build_environment(self, name):
        """Return the environment variables for the process `name`, with its own FLWR_HOME.

        Flower finds its helper programs on PATH. Importing fedmdd has disabled its outbound requests.
        """
        assert os.environ["FLWR_TELEMETRY_ENABLED"] == "0"
        assert os.environ["FLWR_DISABLE_UPDATE_CHECK"] == "1"
        assert os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] == "1"
        search_path = f"{self.bin_directory}{os.pathsep}{os.environ['PATH']}"
        return os.environ | {"PATH": search_path, "FLWR_HOME": str(self.directory / name)}

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(split_address(self.address), timeout=1):
            return True
        return False


def _kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for tree_process in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                tree_process.kill()
    process.wait()


@contextmanager
def start_flower_runtime(directory, bin_directory=BIN_DIRECTORY) -> Iterator[FlowerRuntime]:
    """Yield a `FlowerRuntime` in the new `directory`, with the executables in `bin_directory`.

    Kills its processes on exit, and prints the end of their logs on an exception.
    """
    directory.mkdir()
    with ExitStack() as exit_stack:
        try:
            yield FlowerRuntime(directory, exit_stack, bin_directory)
        except Exception:
            for log_path in sorted(directory.glob("*.log")):
                print(f"--- {log_path.name}\n{log_path.read_text()[-4000:]}")
            raise
