"""New keys and a new port for a stored federation, whose private keys are not in the repository.

Everything else stays as the released version wrote it.
"""

import hashlib
import re
import sqlite3
import time
import tomllib
from contextlib import closing
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedmdd_common.protocol.wire import reserve_loopback_address
from released.cohort import SITES

PEM = serialization.Encoding.PEM


def _serialize_private_key(key):
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _compute_key_fingerprint(key):
    key_format = serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
    return hashlib.sha256(key.public_key().public_bytes(*key_format)).hexdigest()


def _reissue_certificate(certificate_pem, key, authority_key):
    """Return `certificate_pem` reissued for `key`, valid from now and signed with `authority_key`."""
    original = x509.load_pem_x509_certificate(certificate_pem)
    now, validity_period = datetime.now(UTC), original.not_valid_after_utc - original.not_valid_before_utc
    builder = x509.CertificateBuilder(
        original.issuer,
        original.subject,
        key.public_key(),
        original.serial_number,
        now,
        now + validity_period,
        list(original.extensions),
    )
    return builder.sign(authority_key, hashes.SHA256()).public_bytes(PEM)


def replace_keys(directory):
    """Generate keys for the authority, the sites and the pending invitation of the federation in `directory`.

    Reissue their certificates, and update the fingerprints in the server's database.
    """
    authority_key = ec.generate_private_key(ec.SECP256R1())
    old_root_pem = (directory / "server/authority.pem").read_bytes()
    root_pem = _reissue_certificate(old_root_pem, authority_key, authority_key)
    (directory / "server/authority-key.pem").write_bytes(_serialize_private_key(authority_key))
    for home in ("server", *SITES):
        (directory / home / "authority.pem").write_bytes(root_pem)
    with closing(sqlite3.connect(directory / "server/store.db")) as db, db:
        for site in SITES:
            key, certificate_path = (
                ec.generate_private_key(ec.SECP256R1()),
                directory / site / "certificate.pem",
            )
            (directory / site / "key.pem").write_bytes(_serialize_private_key(key))
            certificate_path.write_bytes(
                _reissue_certificate(certificate_path.read_bytes(), key, authority_key)
            )
            db.execute("UPDATE sites SET key = ? WHERE name = ?", (_compute_key_fingerprint(key), site))
        key, invitation_text = (
            ec.generate_private_key(ec.SECP256R1()),
            (directory / "east.invite").read_text(),
        )
        old_certificate = tomllib.loads(invitation_text)["certificate"]
        invitation_text = invitation_text.replace(
            old_certificate, _reissue_certificate(old_certificate.encode(), key, authority_key).decode()
        )
        invitation_text = invitation_text.replace(old_root_pem.decode(), root_pem.decode())
        (directory / "east.invite").write_text(
            invitation_text.replace('"KEY"', f'"""\n{_serialize_private_key(key).decode()}"""')
        )
        db.execute(
            "UPDATE sites SET invitation = ?, invitation_expires = ? WHERE name = 'east'",
            (_compute_key_fingerprint(key), time.time() + 3600),
        )


def assign_free_port(directory):
    """Set the server address to a free loopback port in the settings and invitation in `directory`."""
    address = reserve_loopback_address()
    for path in (directory / "server/server.toml", directory / "east.invite", *directory.glob("*/node.toml")):
        path.write_text(re.sub(r"127\.0\.0\.1:\d+", address, path.read_text()))
