"""Detection of recordings that another site of the roster holds too, so that their subject counts once.

A site tags the prefix hash of each recording under a fresh key, which it encrypts for each peer. The tags
that the server relays are pseudorandom to it. A peer can recognise only a recording that it holds itself.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from blake3 import blake3

from fedmdd_client.governance.content_hashes import compute_prefix_hashes
from fedmdd_client.governance.session import Session
from fedmdd_common.errors import RequestRejectedError
from fedmdd_common.protocol.messages import MatchRequest, Packet, RecordingTags
from fedmdd_common.storage.files import check_format_version, translate_parse_errors, write_atomically
from fedmdd_common.subjects import Cohort

FORMAT_VERSION = 1
_FILE_NAME = "elsewhere.json"
_TAG_BYTES = 8
_MIN_TAG_COUNT = 64


def find_identifying_prefix_hashes(
    cohort: Cohort, subject_ids: Collection[str], signals: Collection[str]
) -> set[str]:
    """Return the hashes of recordings' first samples that at most two subjects have in common.

    It covers the recordings of `signals` of the subjects `subject_ids` in `cohort`. A prefix that more
    subjects share comes from the equipment, such as a calibration signal.
    """
    subjects = (
        replace(
            subject,
            recordings={signal: paths for signal, paths in subject.recordings.items() if signal in signals},
        )
        for subject in cohort.subjects
        if subject.id in subject_ids
    )
    hashes_by_subject = (compute_prefix_hashes(subject, cohort.settings) for subject in subjects)
    counts = Counter(prefix_hash for hashes in hashes_by_subject for prefix_hash in hashes)
    return {prefix_hash for prefix_hash, count in counts.items() if count <= 2}


def build_tag_packet(
    session: Session, site_name: str, *, held_hashes: Iterable[str], seen_hashes: Iterable[str]
) -> Packet:
    """Return a packet of keyed hashes (tags) with which other sites detect duplicate recordings.

    It has a tag for each of `held_hashes`, which identify the site's recordings, and of `seen_hashes`, which
    identify those that the run's model has seen. The list is padded to a power of two to hide their count.
    The header has the tag key, encrypted for each peer.
    """
    tag_key = session.derive_secret(b"tags")
    tags = {
        _compute_tag(tag_key, site_name, kind, recording_hash)
        for kind, hashes in (("held", held_hashes), ("learnt", seen_hashes))
        for recording_hash in hashes
    }
    padded_count = max(_MIN_TAG_COUNT, 1 << len(tags).bit_length())
    tags |= {
        _compute_tag(session.derive_secret(b"padding"), str(index))
        for index in range(padded_count - len(tags))
    }
    encrypted_keys = {
        peer: _apply_one_time_pad(tag_key, pair_key, site_name)
        for peer, pair_key in session.pair_keys.items()
    }
    return RecordingTags(keys=encrypted_keys).to_packet(b"".join(sorted(tags)))


def find_duplicate_hashes(
    session: Session,
    site_name: str,
    held_hashes: Collection[str],
    seen_hashes: Collection[str],
    tag_packets: Sequence[Packet],
) -> set[str]:
    """Return those of the site's recording hashes `held_hashes` that another site uses instead.

    `tag_packets` has each peer's keyed hashes of its recordings. A duplicate is used at the site where the
    run's model has seen it, which for this site means that it is in `seen_hashes`. Ties go to the first site
    by name. Raises `RequestRejectedError` for a packet that is not from a peer or has an invalid key.
    """
    duplicate_hashes = set()
    for packet in tag_packets:
        match = MatchRequest.model_validate_json(packet.head)
        if match.site not in session.pair_keys:
            raise RequestRejectedError(f"match.site is {match.site!r}; expected another site of the roster.")
        if len(match.key) != 32:
            raise RequestRejectedError(
                f"match.key of the site {match.site!r} has {len(match.key)} bytes; expected 32."
            )
        tag_key, body = _apply_one_time_pad(match.key, session.pair_keys[match.site], match.site), packet.body
        tags = {body[start : start + _TAG_BYTES] for start in range(0, len(body), _TAG_BYTES)}
        peer_wins_ties = match.site < site_name
        for prefix_hash in held_hashes:
            if prefix_hash in seen_hashes:
                kinds = ["learnt"] if peer_wins_ties else []
            else:
                kinds = ["learnt", "held"] if peer_wins_ties else ["learnt"]
            if any(_compute_tag(tag_key, match.site, kind, prefix_hash) in tags for kind in kinds):
                duplicate_hashes.add(prefix_hash)
    return duplicate_hashes


def write_duplicate_hashes(directory: Path, prefix_hashes: Collection[str]) -> None:
    """Write the `prefix_hashes` of duplicate recordings to elsewhere.json in the run's `directory`.

    They identify the recordings that another site also holds, and uses instead of this site.
    """
    content = json.dumps({"format": FORMAT_VERSION, "recordings": sorted(prefix_hashes)})
    write_atomically(directory / _FILE_NAME, content.encode(), private=True)


def read_duplicate_hashes(directory: Path) -> set[str]:
    """Return the hashes of the recordings that another site also holds and uses instead.

    They are read from elsewhere.json in the run's `directory`. The set is empty if that file does not exist.
    """
    if not (path := directory / _FILE_NAME).exists():
        return set()
    with translate_parse_errors(path, "Delete it."):
        record = json.loads(path.read_bytes())
        check_format_version(record["format"], FORMAT_VERSION, path)
        return set(record["recordings"])


def _compute_tag(key: bytes, *parts: str) -> bytes:
    """Return the keyed hash of `parts`. With the sender's name among them, no peer can reflect a tag."""
    return blake3("\n".join(parts).encode(), key=key).digest(_TAG_BYTES)


def _apply_one_time_pad(tag_key: bytes, pair_key: bytes, sender: str) -> bytes:
    """Encrypt or decrypt `tag_key` by XOR with a pad derived from `pair_key` and `sender`.

    Pair keys are new in each session, so each pad is used once.
    """
    pad = blake3(b"tags of " + sender.encode(), key=pair_key).digest()
    return bytes(key_byte ^ pad_byte for key_byte, pad_byte in zip(tag_key, pad, strict=True))
