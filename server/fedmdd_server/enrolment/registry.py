"""The registry of the federation's sites: invitation, enrolment, certificate renewal and revocation."""

import re
import time
from collections.abc import Callable
from datetime import timedelta

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from fedmdd_common.errors import FedmddError, RequestRejectedError
from fedmdd_common.protocol import certificates
from fedmdd_common.protocol.certificates import Identity
from fedmdd_common.protocol.names import SITE_NAME_PATTERN
from fedmdd_common.protocol.wire import Invitation
from fedmdd_server.enrolment.authority import CertificateAuthority
from fedmdd_server.store.database import Store
from fedmdd_server.store.events import CertificateRenewed, EventData, SiteEnrolled, SiteInvited, SiteRevoked
from fedmdd_server.store.plans import get_plan
from fedmdd_server.store.sites import SiteTable

INVITATION_HOURS = 72.0
MAX_SITES = 1000
REVOKED_MESSAGE = (
    "The coordinator has revoked this site's certificate. Ask the coordinator for a new invitation."
)


def format_invitation(invitation: Invitation) -> str:
    """Return the TOML text of the invitation file, which contains a private key."""
    heading = (
        "# An invitation to a fedmdd federation. Keep it secret: whoever uses it first becomes the site.\n"
    )
    return heading + tomli_w.dumps(invitation.model_dump(), multiline_strings=True)


class Registry:
    """The operations that change or check a site's enrolment. Each change is recorded as an event.

    A parameter `by` names the user who acted, for the log of administrative actions.
    """

    def __init__(
        self,
        store: Store,
        authority: Callable[[], CertificateAuthority],
        *,
        address: str,
        certificate_days: float,
    ) -> None:
        self._store = store
        self._sites = SiteTable(store)
        self._get_authority = authority
        self._address = address
        self._certificate_lifetime = timedelta(days=certificate_days)

    def invite_site(self, name: str, *, by: str, hours: float = INVITATION_HOURS) -> Invitation:
        """Return an invitation for the site `name`, valid for `hours`, and invalidate any earlier one.

        An enrolled site's key stays valid until the invitation is used. Raises `FedmddError` if `name` is
        invalid, or the federation would exceed `MAX_SITES`.
        """
        if not re.fullmatch(SITE_NAME_PATTERN, name) or len(name.encode()) > 64:
            raise FedmddError(
                f"{name!r:.80} cannot be a site's name. Use up to 48 letters, digits, spaces, dots, hyphens "
                "and underscores, starting and ending with a letter or digit."
            )
        key, authority = certificates.generate_private_key(), self._get_authority()
        certificate = authority.issue_certificate("enrolment", name, key.public_key(), timedelta(hours=hours))
        with self._store.open_transaction():
            if len(self._sites.get_expected_sites() | {name}) > MAX_SITES:
                raise FedmddError(f"A federation has at most {MAX_SITES:,} sites.")
            self._sites.add(name)
            self._sites.update(
                name,
                state="enrolled" if name in self._sites.get_key_fingerprints() else "invited",
                invitation=certificates.compute_key_fingerprint(key.public_key()),
                invitation_expires=time.time() + 3600 * hours,
                invitation_used=False,
            )
            self._store.record_event(SiteInvited(by=by), site=name)
        return Invitation(
            name=name,
            address=self._address,
            authority=authority.certificate.decode(),
            certificate=certificate.decode(),
            key=certificates.serialise_private_key(key).decode(),
            plan=get_plan(self._store),
        )

    def enrol_site(self, invitation: Identity, signing_request: bytes) -> bytes:
        """Enrol the site that `invitation` names with the key in `signing_request`. Return its certificate.

        Raises `RequestRejectedError` if the invitation is not current or was used with another key, or if the
        PEM `signing_request` is invalid.
        """
        key = _parse_requested_key(signing_request)
        with self._store.open_transaction():
            site = self._sites.get_enrolment(invitation.name)
            if (
                not site
                or invitation.kind != "enrolment"
                or site.invitation != invitation.fingerprint
                or invitation.is_expired()
            ):
                raise RequestRejectedError(
                    "This invitation was withdrawn, replaced or has expired. Ask for a new one."
                )
            # A retry with the same key is allowed: the node may have crashed before storing its certificate.
            if site.invitation_used and site.key != certificates.compute_key_fingerprint(key):
                raise RequestRejectedError(
                    "This invitation has already been used. If it was used here, run `fedmdd node start` "
                    "with that node's --home. If not, ask the coordinator to revoke it and invite you again."
                )
            self._sites.update(
                invitation.name,
                state="enrolled",
                invitation_used=True,
                key=certificates.compute_key_fingerprint(key),
                changed=time.time(),
            )
            return self._issue_site_certificate(invitation.name, key, SiteEnrolled())

    def renew_certificate(self, site: Identity) -> bytes:
        """Return a new PEM certificate for the name and key of `site`.

        Raises `RequestRejectedError` unless the site is enrolled and its certificate is due for renewal.
        """
        with self._store.open_transaction():
            self.require_enrolled(site)
            if not site.is_due_for_renewal():
                raise RequestRejectedError(
                    f"The certificate expires on {site.valid_until:%Y-%m-%d} and is not yet due for renewal. "
                    "Check the clock of the node's machine."
                )
            return self._issue_site_certificate(site.name, site.key, CertificateRenewed())

    def require_enrolled(self, site: Identity) -> None:
        """Raise `RequestRejectedError` unless `site` is a site certificate with a currently enrolled key."""
        if site.kind != "site":
            raise RequestRejectedError(
                f"The certificate has kind {site.kind!r}; expected 'site'. An invitation is valid only for "
                "enrolment: run `fedmdd node join` with it."
            )
        if not self._sites.is_enrolled(site.name, site.fingerprint):
            raise RequestRejectedError(REVOKED_MESSAGE)

    def revoke_site(self, name: str, *, by: str) -> None:
        """Invalidate the key and any invitation of the site `name`. Raises `FedmddError` if it is unknown."""
        with self._store.open_transaction():
            if not self._sites.get_enrolment(name):
                site_names = ", ".join(site.name for site in self._sites.list_statuses()) or "none"
                raise FedmddError(f"There is no site {name!r:.80}. The sites are: {site_names}.")
            self._sites.update(
                name, state="revoked", key=None, invitation=None, invitation_expires=None, changed=time.time()
            )
            self._store.record_event(SiteRevoked(by=by), site=name)

    def _issue_site_certificate(self, name: str, key: ec.EllipticCurvePublicKey, event: EventData) -> bytes:
        """Record `event` and the new expiry time, and return a PEM certificate for the site `name`."""
        self._sites.update(name, certificate_expires=time.time() + self._certificate_lifetime.total_seconds())
        self._store.record_event(event, site=name)
        return self._get_authority().issue_certificate("site", name, key, self._certificate_lifetime)


def _parse_requested_key(signing_request: bytes) -> ec.EllipticCurvePublicKey:
    """Return the P-256 key that signed the PEM `signing_request`, or raise `RequestRejectedError`."""
    try:
        request = x509.load_pem_x509_csr(signing_request)
    except ValueError as error:
        raise RequestRejectedError(
            "The signing request cannot be parsed; expected a PKCS #10 request in PEM format."
        ) from error
    key = request.public_key()
    if not (
        isinstance(key, ec.EllipticCurvePublicKey)
        and key.curve.name == "secp256r1"
        and request.is_signature_valid
    ):
        raise RequestRejectedError("The signing request must be signed by its own P-256 key.")
    return key
