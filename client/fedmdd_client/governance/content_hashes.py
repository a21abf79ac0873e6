"""Content hashes that identify a subject by their recordings, regardless of their id and file names."""

import json
from contextlib import suppress

import numpy as np
from blake3 import blake3

from fedmdd_common.data_settings import DataSettings
from fedmdd_common.datasets.digests import compute_source_digest
from fedmdd_common.datasets.extraction_result import compute_recording_key, list_recording_files
from fedmdd_common.datasets.prepared import PreparedSubject
from fedmdd_common.datasets.table_values import ID_FINGERPRINT_PREFIX, compute_row_fingerprints
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals import SIGNALS
from fedmdd_common.storage import cache
from fedmdd_common.subjects import Subject


def compute_json_digest(*parts: object) -> str:
    """Return the 16-byte BLAKE3 digest, in hex, of `parts` serialised as JSON."""
    return blake3(json.dumps(parts).encode()).hexdigest(16)


def compute_file_digests(subject: Subject) -> set[str]:
    """Return the file digests of the subject's readable recordings, of all signals."""
    digests = set()
    for signal, paths in subject.recordings.items():
        for path in paths:
            with suppress(FedmddError, OSError):
                digests.add(compute_source_digest(list_recording_files(path, SIGNALS[signal])))
    return digests


def compute_prefix_hashes(subject: Subject, data_settings: DataSettings) -> set[str]:
    """Return a hash of the first samples of each of the subject's recordings, cached on disk.

    Unlike a fingerprint, which covers the samples that a study reads, it does not depend on the study.
    Unreadable and constant prefixes are omitted.
    """
    prefix_hashes = set()
    for signal, paths in subject.recordings.items():
        if not (read_prefix := SIGNALS[signal].read_prefix):
            continue
        for path in paths:
            with suppress(Exception):  # parsers can raise any exception on a corrupt file
                cache_key = compute_recording_key(
                    list_recording_files(path, SIGNALS[signal]), f"opening {data_settings.model_dump_json()}"
                )
                if not (entry := cache.load_entry(cache_key)):
                    prefix = read_prefix(path, data_settings)
                    digest = (
                        prefix.compute_fingerprint()
                        if any(np.ptp(segment, axis=1).any() for segment in prefix.segments)
                        else ""
                    )
                    cache.store_entry(
                        cache_key, entry := {"digest": np.frombuffer(digest.encode(), np.uint8)}
                    )
                prefix_hashes.add(entry["digest"].tobytes().decode())
    return prefix_hashes - {""}  # a flat prefix identifies no subject


def compute_subject_hashes(subject: Subject, data_settings: DataSettings) -> set[str]:
    """Return the subject's file digests, prefix hashes, and row fingerprints that do not use the id."""
    row_hashes = {
        fingerprint
        for fingerprint in compute_row_fingerprints(subject)
        if not fingerprint.startswith(ID_FINGERPRINT_PREFIX)
    }
    return compute_file_digests(subject) | compute_prefix_hashes(subject, data_settings) | row_hashes


def compute_feature_digest(subject: PreparedSubject, signal: str) -> str:
    """Return the 16-byte BLAKE3 digest, in hex, of the subject's feature windows for `signal`."""
    return blake3(subject.windows[signal].tobytes()).hexdigest(16)
