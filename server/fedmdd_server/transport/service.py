"""The gRPC service that the sites connect to. It requires a client certificate, and has no admin methods."""

import json
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Annotated

import grpc
from pydantic import Field, TypeAdapter

from fedmdd_common import __version__
from fedmdd_common.errors import FedmddError, RequestRejectedError
from fedmdd_common.protocol import certificates, wire
from fedmdd_common.protocol.names import RunId
from fedmdd_server import signed_state
from fedmdd_server.enrolment.registry import MAX_SITES
from fedmdd_server.home import ServerHome
from fedmdd_server.store.runs import advise_retraining, get_site_privacy_costs
from fedmdd_server.transport.grpc_grid import GrpcGrid

_MAX_CONCURRENT_CALLS = 3 * MAX_SITES + 50  # per site, one session and up to two heartbeat streams
_RUN_IDS_ADAPTER = TypeAdapter[list[str]](Annotated[list[RunId], Field(max_length=100_000)])


class FederationService:
    """The handlers of the gRPC methods.

    Every method takes a stream of `frames`, so that the caller is authenticated before any of its data is
    read.
    """

    def __init__(self, home: ServerHome, grid: GrpcGrid) -> None:
        self._authority_certificate = home.authority.certificate
        self._registry = home.registry
        self._home, self._store = home, home.store
        self._grid = grid

    def enrol_site(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        """Enrol the caller by its invitation and the signing request in `frames`. Return its certificate."""
        with self._authenticate_caller(context) as (invitation, _):
            return self._registry.enrol_site(invitation, next(frames, b""))

    def renew_certificate(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        """Return a new PEM certificate for the calling site."""
        with self._authenticate_caller(context) as (site, _):
            return self._registry.renew_certificate(site)

    def check_connection(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        """Return the server's version and Unix time as JSON. It does not consume an invitation."""
        with self._authenticate_caller(context) as (caller, _):
            if caller.kind == "site":
                self._registry.require_enrolled(caller)
        return json.dumps({"version": __version__, "time": time.time()}).encode()

    def flag_runs_for_retraining(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        """Record that the runs in `frames`, a JSON list of ids, should be retrained. Return an empty reply.

        The store does not record which site reported them.
        """
        with self._authenticate_caller(context) as (site, _):
            self._registry.require_enrolled(site)
        try:
            run_ids = _RUN_IDS_ADAPTER.validate_json(next(frames, b""))
        except ValueError:
            context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, "The request is not a JSON list of at most 100,000 run ids."
            )
        advise_retraining(self._store, run_ids, site.name)
        return b""

    def synchronise_state(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        """Exchange the state that the server or the node would lose if it were restored from a backup.

        The store is reconciled with the `SignedServerState` in `frames`. The reply is JSON with, for each of
        the site's runs, its privacy cost and whether the site has received its model.
        """
        with self._authenticate_caller(context) as (site, _):
            if site.kind == "site":  # before the enrolment check: a restored store may predate the site
                signed_state.reconcile_state(self._home, next(frames, b""))
            self._registry.require_enrolled(site)
        return json.dumps(get_site_privacy_costs(self._store, site.name)).encode()

    def stream_heartbeats(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Yield an empty frame every `HEARTBEAT_SECONDS` until the call ends."""
        with self._authenticate_caller(context) as (site, _):
            self._registry.require_enrolled(site)
        call_ended = threading.Event()
        if context.add_callback(call_ended.set):
            while not call_ended.wait(wire.HEARTBEAT_SECONDS):
                yield b""

    def serve_session(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Yield the grid's frames for the calling site, and read its replies from `frames`."""
        with self._authenticate_caller(context) as (site, headers):
            self._registry.require_enrolled(site)
        instance_id = headers.get(wire.INSTANCE_HEADER, "")
        yield from self._grid.serve_session(site, instance_id, headers[wire.VERSION_HEADER], frames, context)

    @contextmanager
    def _authenticate_caller(
        self, context: grpc.ServicerContext
    ) -> Iterator[tuple[certificates.Identity, dict[str, str]]]:
        """Yield the identity in the caller's TLS certificate, and the call's metadata headers.

        Aborts with FAILED_PRECONDITION if the caller's version is incompatible, and with PERMISSION_DENIED if
        the block raises `RequestRejectedError`.
        """
        headers = dict(context.invocation_metadata())
        version = headers.get(wire.VERSION_HEADER, "")
        if not (
            re.fullmatch(r"[\w.+]{1,40}", version)
            and headers.get(wire.COMPATIBILITY_HEADER) == wire.COMPATIBILITY
        ):
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"The server runs fedmdd {__version__}, with {wire.COMPATIBILITY}, and this node runs "
                f"{version[:40]!r}. Install fedmdd {__version__} here, and start the node again.",
            )
        try:
            yield (
                certificates.verify_certificate(
                    context.auth_context()["x509_pem_cert"][0], self._authority_certificate
                ),
                headers,
            )
        except RequestRejectedError as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))


class _ServerCertificate:
    """The server's TLS certificate, issued at startup and renewed when due. Its key exists only in memory."""

    def __init__(self, home: ServerHome) -> None:
        self._home = home
        self._identity: certificates.Identity | None = None

    def renew_if_due(self) -> grpc.ServerCertificateConfiguration | None:
        """Return a TLS configuration with a new key and certificate, or None if no renewal is due."""
        if self._identity and not self._identity.is_due_for_renewal():
            return None
        authority, settings, key = (
            self._home.authority,
            self._home.settings,
            certificates.generate_private_key(),
        )
        host, _ = wire.split_address(settings.address)
        certificate = authority.issue_certificate(
            "server", host, key.public_key(), timedelta(days=settings.certificate_days)
        )
        self._identity = certificates.verify_certificate(certificate, authority.certificate)
        chain = [(certificates.serialise_private_key(key), certificate)]
        return grpc.ssl_server_certificate_configuration(chain, authority.certificate)


@contextmanager
def run_grpc_server(home: ServerHome) -> Iterator[GrpcGrid]:
    """Serve gRPC with mutual TLS on the `listen` address of `home` during the block, and yield its grid.

    All sites are first marked offline. Raises `FedmddError` if the address cannot be bound.
    """
    home.sites.mark_all_offline()
    grid = GrpcGrid(home.sites)
    service = FederationService(home, grid)
    methods = {
        "Enrol": grpc.stream_unary_rpc_method_handler(service.enrol_site),
        "Check": grpc.stream_unary_rpc_method_handler(service.check_connection),
        "Renew": grpc.stream_unary_rpc_method_handler(service.renew_certificate),
        "Retrain": grpc.stream_unary_rpc_method_handler(service.flag_runs_for_retraining),
        "Remember": grpc.stream_unary_rpc_method_handler(service.synchronise_state),
        "Heartbeat": grpc.stream_stream_rpc_method_handler(service.stream_heartbeats),
        "Session": grpc.stream_stream_rpc_method_handler(service.serve_session),
    }
    options = (
        *wire.CHANNEL_OPTIONS,
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    )
    handlers = [grpc.method_handlers_generic_handler(wire.SERVICE_NAME, methods)]
    server = grpc.server(
        ThreadPoolExecutor(_MAX_CONCURRENT_CALLS),
        handlers,
        options=options,
        maximum_concurrent_rpcs=_MAX_CONCURRENT_CALLS,
    )
    certificate = _ServerCertificate(home)
    credentials = grpc.dynamic_ssl_server_credentials(
        certificate.renew_if_due(), certificate.renew_if_due, require_client_authentication=True
    )
    try:
        server.add_secure_port(home.settings.listen, credentials)
    except RuntimeError as error:
        raise FedmddError(
            f"Cannot listen on {home.settings.listen}: the port is in use, or the host is not this one. "
            f"Change `listen` in {home.directory / 'server.toml'}."
        ) from error
    server.start()
    try:
        yield grid
    finally:
        server.stop(grace=None).wait()
