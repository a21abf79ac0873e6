"""Enrolment in a federation with an invitation, and renewal of the site's certificate."""

import logging
import time
from pathlib import Path

import grpc

from fedmdd_client.governance.policy import Policy, write_policy
from fedmdd_client.home import NodeHome, NodeSettings
from fedmdd_client.node import connection
from fedmdd_common.errors import AuthenticationError, FedmddError
from fedmdd_common.protocol import certificates
from fedmdd_common.protocol.wire import INVITATION_FORMAT, Invitation
from fedmdd_common.settings import read_toml
from fedmdd_common.storage.files import check_format_version, write_atomically

log = logging.getLogger(__name__)


def read_invitation(path: Path) -> Invitation:
    """Return the invitation in the file `path`. Raises `FedmddError` if it is invalid or too new."""
    values = read_toml(path)
    try:
        check_format_version(values["format"], INVITATION_FORMAT, path)
        invitation = Invitation.model_validate(values)
        certificates.verify_certificate(invitation.certificate.encode(), invitation.authority.encode())
        certificates.parse_private_key(invitation.key.encode())
    except (KeyError, ValueError):  # the cause is suppressed, because its text could include the private key
        raise FedmddError(
            f"{path} is not an invitation, or it is damaged. Ask the coordinator for one."
        ) from None
    return invitation


def enrol_node(home: NodeHome, invitation: Invitation, data_directory: Path, *, timeout: float = 20) -> None:
    """Exchange `invitation` for a site certificate, and set up `home` with settings and a default policy.

    An unavailable server is retried for `timeout` seconds. On an enrolled node, a new invitation renews the
    certificate, and the same one only updates `data_directory`.
    """
    settings = NodeSettings(name=invitation.name, address=invitation.address, data=data_directory.resolve())
    authority = invitation.authority.encode()
    invitation_identity = certificates.verify_certificate(invitation.certificate.encode(), authority)
    if home.settings_file.exists():
        if (home.settings.name, home.authority) != (invitation.name, authority):
            raise FedmddError(
                f"{home.directory} already holds the node {home.settings.name}. Give another --home."
            )
        if home.read_invitation_fingerprint() == invitation_identity.fingerprint:
            home.save_settings(settings)
            return
    if invitation_identity.is_expired():
        raise FedmddError(
            f"The invitation expired on {invitation_identity.valid_until:%Y-%m-%d at %H:%M} UTC. "
            "Ask for a new one."
        )
    new_paths = [path for path in (home.key_file, home.directory) if not path.exists()]
    try:
        certificate = _redeem_invitation(
            invitation, home.create_signing_request(), time.monotonic() + timeout
        )
    except AuthenticationError:  # after any other failure the server may have enrolled the key
        for path in new_paths:
            (path.rmdir if path.is_dir() else path.unlink)()
        raise
    if not home.policy_file.exists():
        write_policy(home.policy_file, Policy())
    home.save_enrolment(settings, certificate=certificate, authority=authority)
    write_atomically(home.invitation_file, invitation_identity.fingerprint.encode())


def _redeem_invitation(invitation: Invitation, signing_request: bytes, deadline: float) -> bytes:
    """Return the certificate for `signing_request`, retrying until the monotonic time `deadline`.

    Raises `AuthenticationError` if either side rejects the other, and `FedmddError` for any other failure.
    """
    credentials = {name: getattr(invitation, name).encode() for name in ("authority", "key", "certificate")}
    while True:
        try:
            with connection.open_channel(invitation.address, **credentials) as channel:
                return connection.call_rpc(channel, "Enrol", signing_request)
        except grpc.RpcError as error:
            can_retry = error.code() == grpc.StatusCode.UNAVAILABLE and not connection.is_wrong_server(error)
            if not can_retry or time.monotonic() > deadline:
                is_rejected = error.code() in connection.NON_RETRYABLE_CODES or connection.is_wrong_server(
                    error
                )
                error_class = AuthenticationError if is_rejected else FedmddError
                raise error_class(connection.describe_rpc_error(error, invitation.address)) from error
        time.sleep(0.5)


def open_site_channel(home: NodeHome) -> grpc.Channel:
    """Return a channel to the node's server, authenticated with the site's key and certificate."""
    key = certificates.serialise_private_key(home.key)
    return connection.open_channel(
        home.settings.address, authority=home.authority, key=key, certificate=home.read_certificate()
    )


def renew_certificate_if_due(home: NodeHome) -> None:
    """Renew the site's certificate if it is due. A failed call leaves it in place, for a later retry.

    Raises `AuthenticationError` if the certificate has already expired.
    """
    identity = certificates.verify_certificate(home.read_certificate(), home.authority)
    if identity.is_expired():
        raise AuthenticationError(
            f"This site's certificate expired on {identity.valid_until:%Y-%m-%d}, while the node was off. "
            "Ask the coordinator for a new invitation, and run `fedmdd node join` with it."
        )
    if identity.is_due_for_renewal():
        try:
            with open_site_channel(home) as channel:
                certificate = connection.call_rpc(channel, "Renew", home.create_signing_request())
        except grpc.RpcError as error:  # the certificate is still valid; a session reports a persistent error
            if error.code() in connection.NON_RETRYABLE_CODES:
                log.warning("%s", connection.describe_rpc_error(error, home.settings.address))
            return
        write_atomically(home.certificate_file, certificate)
        log.info("Renewed the site's certificate.")
