"""Pairwise masks for secure aggregation, as in Bonawitz et al. (CCS 2017).

Every site must reply, so there is no secret sharing for dropout recovery.
"""

import json
from collections.abc import Mapping

import numpy as np
from blake3 import blake3
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedmdd_common.protocol.fixed_point import Words

# Masking a vector in chunks of this size keeps the intermediate arrays in the CPU cache.
_CHUNK_WORD_COUNT = 1 << 15
_ZERO_BYTES = memoryview(bytes(8 * _CHUNK_WORD_COUNT))


def derive_key(secret: bytes, purpose: bytes) -> bytes:
    """Return a 32-byte key derived from `secret` with HKDF-SHA256, distinct for each `purpose`."""
    return HKDF(hashes.SHA256(), length=32, salt=None, info=b"fedmdd " + purpose).derive(secret)


def derive_public_key(secret: bytes) -> bytes:
    """Return the 32-byte X25519 public key that a site's session `secret` determines."""
    return _derive_exchange_key(secret).public_key().public_bytes_raw()


def derive_pair_keys(
    site_name: str, secret: bytes, public_keys: Mapping[str, bytes], config_digest: bytes
) -> dict[str, bytes]:
    """Return the key that `site_name` shares with each other site in `public_keys`, by site name.

    Each key depends on `config_digest`, the digest of the `RunConfig`, and on both site names, so a site that
    copies another's public key does not get that site's masks.
    """
    private_key, keys_by_peer = _derive_exchange_key(secret), {}
    for peer in public_keys.keys() - {site_name}:
        parties = json.dumps(
            [(party, public_keys[party].hex()) for party in sorted((site_name, peer))]
        ).encode()
        keys_by_peer[peer] = derive_key(
            private_key.exchange(X25519PublicKey.from_public_bytes(public_keys[peer])),
            config_digest + parties,
        )
    return keys_by_peer


def apply_masks(
    words: Words, site_name: str, keys_by_peer: Mapping[str, bytes], request_digest: bytes
) -> None:
    """Mask `words` in place with one AES-256-CTR key stream for each peer in `keys_by_peer`.

    Of each pair of sites, the one whose name sorts first adds the stream and the other subtracts it, so the
    masks cancel in the sum. `request_digest` makes the streams unique to a request.
    """
    for peer, key in keys_by_peer.items():
        cipher = Cipher(algorithms.AES(blake3(request_digest, key=key).digest()), modes.CTR(bytes(16)))
        stream, add_or_subtract = cipher.encryptor(), np.add if site_name < peer else np.subtract
        for part in words:
            for start in range(0, len(part), _CHUNK_WORD_COUNT):
                chunk = part[start : start + _CHUNK_WORD_COUNT]
                add_or_subtract(
                    chunk, np.frombuffer(stream.update(_ZERO_BYTES[: chunk.nbytes]), part.dtype), out=chunk
                )


def _derive_exchange_key(secret: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(derive_key(secret, b"exchange key"))
