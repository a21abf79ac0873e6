"""A node's directory: the site's identity, settings, policy and records."""

import functools
from pathlib import Path

import tomli_w

from fedmdd_common.errors import FedmddError
from fedmdd_common.protocol import certificates
from fedmdd_common.protocol.names import SiteName
from fedmdd_common.protocol.wire import Address
from fedmdd_common.settings import Section, read_toml, validate_settings
from fedmdd_common.storage.files import check_format_version, translate_parse_errors, write_atomically

FORMAT_VERSION = 1


class NodeSettings(Section):
    """The content of node.toml: the site's name, the server's address and the site's data directory."""

    format: int = FORMAT_VERSION
    name: SiteName
    address: Address
    data: Path


class NodeHome:
    """The paths in a node's directory, and access to its settings, private key and certificates."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.settings_file = directory / "node.toml"
        self.key_file = directory / "key.pem"
        self.certificate_file = directory / "certificate.pem"
        self.authority_file = directory / "authority.pem"
        self.policy_file = directory / "policy.toml"
        self.invitation_file = directory / "invitation.sha256"
        self.status_file = directory / "status.json"
        self.server_state_file = directory / "memo"

    @functools.cached_property
    def settings(self) -> NodeSettings:
        """The validated content of node.toml. Raises `FedmddError` if it is missing or invalid."""
        if not self.settings_file.exists():
            raise FedmddError(
                f"{self.directory} is not a node's directory. Join first with `fedmdd node join`."
            )
        values = read_toml(self.settings_file)
        check_format_version(values.get("format"), FORMAT_VERSION, self.settings_file)
        return validate_settings(NodeSettings, values, str(self.settings_file))

    @functools.cached_property
    def key(self) -> certificates.PrivateKey:
        """The site's private key."""
        with translate_parse_errors(self.key_file):
            return certificates.parse_private_key(self.key_file.read_bytes())

    @functools.cached_property
    def authority(self) -> bytes:
        """The PEM certificate of the federation's certificate authority."""
        return certificates.read_authority_certificate(self.authority_file)

    def read_certificate(self) -> bytes:
        """Return the site's PEM certificate. Raises `FedmddError` unless the authority issued it."""
        with translate_parse_errors(
            self.certificate_file, "Restore it, or join again with a new invitation."
        ):
            certificates.verify_certificate(certificate := self.certificate_file.read_bytes(), self.authority)
        return certificate

    def read_invitation_fingerprint(self) -> str | None:
        """Return the fingerprint of the invitation that the node last redeemed, or None."""
        return self.invitation_file.read_text() if self.invitation_file.exists() else None

    def get_run_directory(self, run_id: str) -> Path:
        """Return the directory for the files of run `run_id`, whether or not it exists."""
        return self.directory / "runs" / run_id

    def create_signing_request(self) -> bytes:
        """Return a certificate signing request for the site's private key.

        The first call creates the directory and the key, which never leaves it.
        """
        if not self.key_file.exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            self.directory.chmod(0o700)
            write_atomically(
                self.key_file,
                certificates.serialise_private_key(certificates.generate_private_key()),
                private=True,
            )
            vars(self).pop("key", None)
        return certificates.create_signing_request(self.key)

    def save_enrolment(self, settings: NodeSettings, *, certificate: bytes, authority: bytes) -> None:
        """Write `settings`, the site's PEM `certificate` and that of the certificate `authority`."""
        write_atomically(self.authority_file, authority)
        write_atomically(self.certificate_file, certificate)
        self.save_settings(settings)  # last, because node.toml marks the node as enrolled

    def save_settings(self, settings: NodeSettings) -> None:
        """Write `settings` to node.toml, and update the cached property."""
        write_atomically(self.settings_file, tomli_w.dumps(settings.model_dump(mode="json")).encode())
        self.settings = settings
