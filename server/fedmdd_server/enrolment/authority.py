"""The federation's certificate authority."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedmdd_common.protocol.certificates import PEM, CertificateKind, PrivateKey, sign_payload

_AUTHORITY_LIFETIME = timedelta(days=30 * 365)
_CLOCK_SKEW = timedelta(hours=1)


class CertificateAuthority:
    """A certificate authority: its private key, and its self-signed PEM `certificate`."""

    def __init__(self, key: PrivateKey, certificate: bytes) -> None:
        self._key = key
        self.certificate = certificate

    @classmethod
    def create_self_signed(cls, key: PrivateKey) -> "CertificateAuthority":
        """Return a new authority for `key`, with a random name and a certificate valid for 30 years."""
        name = _build_x509_name("authority", f"fedmdd {x509.random_serial_number() % 2**32:08x}")
        builder = _create_certificate_builder(name, name, key.public_key(), _AUTHORITY_LIFETIME)
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        return cls(key, builder.sign(key, hashes.SHA256()).public_bytes(PEM))

    def sign_payload(self, payload: bytes) -> bytes:
        """Return the signature of `payload` with the authority's key."""
        return sign_payload(self._key, payload)

    def issue_certificate(
        self, kind: CertificateKind, name: str, key: ec.EllipticCurvePublicKey, lifetime: timedelta
    ) -> bytes:
        """Return a PEM certificate of `kind` for `name` and `key`, valid for `lifetime` from now.

        For the kind "server", `name` is the host. Other kinds allow only client authentication, so a site
        cannot impersonate the server.
        """
        issuer = x509.load_pem_x509_certificate(self.certificate).subject
        usage = ExtendedKeyUsageOID.SERVER_AUTH if kind == "server" else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = (
            _create_certificate_builder(
                _build_x509_name(kind, "server" if kind == "server" else name), issuer, key, lifetime
            )
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
        )
        if kind == "server":
            builder = builder.add_extension(
                x509.SubjectAlternativeName([_build_alternative_name(name)]), critical=False
            )
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)


def _build_x509_name(kind: CertificateKind, name: str) -> x509.Name:
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, kind),
            x509.NameAttribute(NameOID.COMMON_NAME, name),
        ]
    )


def _build_alternative_name(host: str) -> x509.GeneralName:
    """Return `host` as a subject alternative name: an IP address if it is one, and otherwise a DNS name."""
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _create_certificate_builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, lifetime: timedelta
) -> x509.CertificateBuilder:
    """Return a builder for a certificate that is valid from `_CLOCK_SKEW` ago to `lifetime` from now."""
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer, subject, key, x509.random_serial_number(), now - _CLOCK_SKEW, now + lifetime
    )
