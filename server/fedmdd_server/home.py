"""The server's directory: its settings, its certificate authority and its event store."""

import functools
from contextlib import closing
from pathlib import Path

import tomli_w
from pydantic import Field

from fedmdd_common.config.plan import AnalysisPlan
from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol import certificates, wire
from fedmdd_common.settings import Section, read_toml, validate_settings
from fedmdd_common.storage.files import (
    check_format_version,
    is_locked,
    translate_parse_errors,
    write_atomically,
)
from fedmdd_server.enrolment.authority import CertificateAuthority
from fedmdd_server.enrolment.registry import Registry
from fedmdd_server.store.database import Store
from fedmdd_server.store.plans import set_plan
from fedmdd_server.store.sites import SiteStatus, SiteTable

FORMAT_VERSION = 1


class ServerSettings(Section):
    """The contents of `server.toml`."""

    format: int = FORMAT_VERSION
    address: wire.Address  # the public address that sites connect to
    listen: wire.Address  # the local address that the server binds
    certificate_days: float = Field(365, ge=1, le=3650)


class ServerHome:
    """An open server directory, with its settings, event store, site table and enrolment registry."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        path = directory / "server.toml"
        if not path.exists():
            raise FedmddError(f"{directory} is not a server's directory. Make one with `fedmdd server init`.")
        values = read_toml(path)
        check_format_version(values.get("format"), FORMAT_VERSION, path)
        self.settings = validate_settings(ServerSettings, values, str(path))
        self.store = Store(directory / "store.db")
        self.sites = SiteTable(self.store)
        self.registry = Registry(
            self.store,
            lambda: self.authority,
            address=self.settings.address,
            certificate_days=self.settings.certificate_days,
        )

    @classmethod
    def create(cls, directory: Path, address: str, listen: str | None = None) -> "ServerHome":
        """Initialise `directory` with a new certificate authority, settings and the default plan, and open
        it.

        `address` is the host:port that sites connect to. `listen` defaults to `address` if that is loopback,
        and otherwise to the same port on every interface. Raises FedmddError if `directory` already has a
        server or an address is invalid.
        """
        if (directory / "server.toml").exists():
            raise FedmddError(
                f"{directory} already holds a server. "
                "A new authority would invalidate every site's certificate."
            )
        try:
            host, port = wire.split_address(address)
        except ValueError as error:
            raise FedmddError(f"The address {error}") from error
        listen = listen or (address if wire.is_loopback(host) else f"[::]:{port}")
        settings = validate_settings(ServerSettings, {"address": address, "listen": listen}, "The command")
        directory.mkdir(parents=True, exist_ok=True)
        directory.chmod(0o700)
        key = certificates.generate_private_key()
        write_atomically(
            directory / "authority-key.pem", certificates.serialise_private_key(key), private=True
        )
        write_atomically(
            directory / "authority.pem", CertificateAuthority.create_self_signed(key).certificate
        )
        with closing(Store(directory / "store.db", create=True)) as store:
            set_plan(store, AnalysisPlan(), by="default")
        write_atomically(directory / "server.toml", tomli_w.dumps(settings.model_dump()).encode())
        return cls(directory)

    @functools.cached_property
    def authority(self) -> CertificateAuthority:
        """The certificate authority, loaded from the directory on first access."""
        key_file, certificate_file = self.directory / "authority-key.pem", self.directory / "authority.pem"
        with translate_parse_errors(key_file):
            key = certificates.parse_private_key(key_file.read_bytes())
        return CertificateAuthority(key, certificates.read_authority_certificate(certificate_file))

    def list_site_statuses(self) -> list[SiteStatus]:
        """Return the status of every site. All sites are reported as offline unless a server is running."""
        is_server_running = is_locked(self.directory)  # a killed server cannot mark its sites offline
        return [
            site if is_server_running else site.model_copy(update={"online": False})
            for site in self.sites.list_statuses()
        ]
