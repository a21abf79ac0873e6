"""P-256 keys, X.509 certificates and signatures, which authenticate the server and the sites."""

import functools
import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from fedmdd_common.errors import AuthenticationError
from fedmdd_common.storage.files import translate_parse_errors

CertificateKind = Literal["authority", "server", "site", "enrolment"]
PrivateKey = ec.EllipticCurvePrivateKey
PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Identity:
    """The holder, public key and validity period (UTC) of a verified certificate."""

    kind: str  # a `CertificateKind`
    name: str
    key: ec.EllipticCurvePublicKey
    valid_from: datetime
    valid_until: datetime

    @functools.cached_property
    def fingerprint(self) -> str:
        """The fingerprint of the public key, which stays the same when the certificate is renewed."""
        return compute_key_fingerprint(self.key)

    def is_expired(self) -> bool:
        """Return whether the certificate's validity period has ended."""
        return datetime.now(UTC) > self.valid_until

    def is_due_for_renewal(self) -> bool:
        """Return whether more than a third of the certificate's validity period has passed."""
        return datetime.now(UTC) > self.valid_from + (self.valid_until - self.valid_from) / 3

    def has_signed(self, payload: bytes, signature: bytes) -> bool:
        """Return whether `signature` is this identity's signature of `payload`, as from `sign_payload`."""
        try:
            self.key.verify(signature, b"fedmdd " + payload, ec.ECDSA(hashes.SHA256()))
        except InvalidSignature:
            return False
        return True


def sign_payload(key: PrivateKey, payload: bytes) -> bytes:
    """Return the ECDSA SHA-256 signature of `payload`, prefixed with "fedmdd " for domain separation."""
    return key.sign(b"fedmdd " + payload, ec.ECDSA(hashes.SHA256()))


def generate_private_key() -> PrivateKey:
    """Return a new random P-256 private key."""
    return ec.generate_private_key(ec.SECP256R1())


def serialise_private_key(key: PrivateKey) -> bytes:
    """Return `key` as unencrypted PKCS #8 PEM."""
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def parse_private_key(pem: bytes) -> PrivateKey:
    """Return the elliptic-curve private key in `pem`. Raises `ValueError` if it contains none."""
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, PrivateKey):
        raise ValueError(f"the private key has type {type(key).__name__}; expected an elliptic-curve key")
    return key


def compute_key_fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    """Return the hexadecimal SHA-256 digest of the uncompressed curve point of `key`."""
    point = key.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint)
    return hashlib.sha256(point).hexdigest()


def create_signing_request(key: PrivateKey) -> bytes:
    """Return a PEM certificate signing request for `key`.

    Its subject name is empty, because the server takes the site name from the invitation.
    """
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    return request.sign(key, hashes.SHA256()).public_bytes(PEM)


@functools.lru_cache(maxsize=2048)
def verify_certificate(certificate: bytes, authority_certificate: bytes) -> Identity:
    """Return the identity in the PEM `certificate`, without checking its validity period.

    Raises `ValueError` unless the holder of the PEM `authority_certificate` issued it for an elliptic-curve
    key.
    """
    parsed = x509.load_pem_x509_certificate(certificate)
    try:
        parsed.verify_directly_issued_by(x509.load_pem_x509_certificate(authority_certificate))
    except (InvalidSignature, TypeError) as error:
        raise ValueError(
            "the certificate is not signed by this federation's certificate authority"
        ) from error
    key = parsed.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError(
            f"the certificate's key has type {type(key).__name__}; expected an elliptic-curve key"
        )
    kind, name = (
        str(parsed.subject.get_attributes_for_oid(oid)[0].value)
        for oid in (NameOID.ORGANIZATIONAL_UNIT_NAME, NameOID.COMMON_NAME)
    )
    return Identity(kind, name, key, parsed.not_valid_before_utc, parsed.not_valid_after_utc)


def read_authority_certificate(path: Path) -> bytes:
    """Return the certificate authority's self-signed PEM certificate from `path`.

    Raises `FedmddError` if the file is corrupt, and `AuthenticationError` if the certificate has expired.
    """
    with translate_parse_errors(path):
        identity = verify_certificate(certificate := path.read_bytes(), certificate)
    if identity.is_expired():
        raise AuthenticationError(
            f"The federation's authority, {path}, expired on "
            f"{identity.valid_until:%Y-%m-%d}. If this machine's "
            "clock is right, the coordinator must make a new server's directory and invite every site again."
        )
    return certificate


def verify_site_signature(
    certificate: bytes, authority_certificate: bytes, payload: bytes, signature: bytes
) -> Identity:
    """Return the identity of the site that made `signature` over `payload`. Revocation is not checked.

    Raises `ValueError` unless `certificate` is an unexpired site certificate from `authority_certificate`,
    and `signature` matches its key.
    """
    identity = verify_certificate(certificate, authority_certificate)
    if identity.kind != "site":
        raise ValueError(f"the certificate of {identity.name!r} has kind {identity.kind!r}; expected 'site'")
    if identity.is_expired():
        raise ValueError(f"the certificate of {identity.name!r} expired on {identity.valid_until:%Y-%m-%d}")
    if not identity.has_signed(payload, signature):
        raise ValueError(f"the signature does not match the key in the certificate of {identity.name!r}")
    return identity
