"""Finding, downloading and verifying files of pretrained weights.

deploy/Dockerfile runs this module with only the few modules that its `weights` stage copies.
"""

import hashlib
import logging
import os
import tempfile
from functools import cache
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

from fedmdd_common.errors import FedmddError
from fedmdd_common.storage.files import write_atomically
from fedmdd_common.storage.pinned_weights import PinnedWeights

_REMEDY = (
    "Run `fedmdd data fetch`. Without internet, run `fedmdd data fetch --out DIR` on another machine, "
    "bring DIR here, and set FEDMDD_WEIGHTS to it."
)

_PROBE_TIMEOUT_SECONDS = 60

log = logging.getLogger("fedmdd")


def locate_weights(weights: PinnedWeights, *, download: bool) -> Path:
    """Return the path of the verified file, under FEDMDD_WEIGHTS if set, or else in the Hugging Face cache.

    The network is used only if the file is absent and `download` is true. Raises FedmddError if the file
    cannot be obtained, or does not match `weights`.
    """
    directory = os.environ.get("FEDMDD_WEIGHTS")
    path = Path(directory, weights.relative_path).absolute() if directory else _get_hub_cache_path(weights)
    try:
        if not path.is_file():
            if not download:
                raise FedmddError(f"The weights of {weights.repository} are not at {path}. {_REMEDY}")
            if directory or weights.url:
                _fetch_to_path(weights, path)
            else:
                _download_from_hub(weights, cache_directory=None)
        return _verify_file(weights, path)
    except OSError as error:
        raise FedmddError(
            f"The weights of {weights.repository} cannot be read or stored at {path}: {error.strerror}. "
            "Set FEDMDD_WEIGHTS to a directory that you can write, and run `fedmdd data fetch`."
        ) from error


def copy_weights(weights: PinnedWeights, directory: Path) -> Path:
    """Put a verified copy of `weights` in `directory`, for use as FEDMDD_WEIGHTS, and return its path.

    The file is downloaded only if this machine does not have it.
    """
    path = directory.absolute() / weights.relative_path
    if not path.is_file():
        write_atomically(path, locate_weights(weights, download=True).read_bytes())
    return _verify_file(weights, path)


def _get_hub_cache_path(weights: PinnedWeights) -> Path:
    """Return the path of the file `weights` in the Hugging Face cache, whether or not it exists.

    It is built from the cache's documented layout, since the library's lookup is slow to import.
    """
    from huggingface_hub import constants

    model_directory = f"models--{weights.repository.replace('/', '--')}"
    return Path(constants.HF_HUB_CACHE, model_directory, "snapshots", weights.revision, weights.filename)


def _fetch_to_path(weights: PinnedWeights, path: Path) -> None:
    """Write the verified file to `path`, from the Hugging Face cache or else from a download.

    A download goes to a temporary directory beside `path`, since the user's cache may be read-only.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        source = _get_hub_cache_path(weights)
        if not source.is_file():
            source = (_download_from_url if weights.url else _download_from_hub)(
                weights, cache_directory=temporary_directory
            )
        write_atomically(path, _verify_file(weights, source).read_bytes())


def _download_from_url(weights: PinnedWeights, *, cache_directory: str) -> Path:
    """Download the file from `weights.url` into `cache_directory`, and return its path."""
    assert weights.url
    path, host = Path(cache_directory, weights.filename), urlsplit(weights.url).hostname
    log.info(
        "Downloading the weights of %s (%.0f MB) from %s.", weights.repository, weights.size_bytes / 1e6, host
    )
    try:
        with urlopen(weights.url, timeout=_PROBE_TIMEOUT_SECONDS) as response:
            path.write_bytes(response.read(weights.size_bytes + 1))
    except (OSError, HTTPException) as error:
        raise FedmddError(
            f"The weights of {weights.repository} could not be downloaded from {host}: {error}. {_REMEDY}"
        ) from error
    return path


def _download_from_hub(weights: PinnedWeights, *, cache_directory: str | None) -> Path:
    """Download the file anonymously into `cache_directory`, or the user's cache, and return its path."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    repository, filename, revision = weights.repository, weights.filename, weights.revision
    log.info(
        "Downloading the weights of %s (%.0f MB) from huggingface.co.", repository, weights.size_bytes / 1e6
    )
    # The library has no argument for this, and its environment variable would outlast the download.
    was_disabled, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
    try:
        # This request fails at once when offline, where the download would retry for minutes.
        url = hf_hub_url(repository, filename, revision=revision)
        get_hf_file_metadata(url, token=False, timeout=_PROBE_TIMEOUT_SECONDS)
        return Path(
            hf_hub_download(repository, filename, revision=revision, cache_dir=cache_directory, token=False)
        )
    except Exception as error:  # the library, its HTTP client and its Xet client share no base class
        cause = str(error).strip().rstrip(".") or type(error).__name__
        raise FedmddError(
            f"The weights of {repository} could not be downloaded from huggingface.co: {cause}. {_REMEDY}"
        ) from error
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = was_disabled


@cache
def _verify_file(weights: PinnedWeights, path: Path) -> Path:
    """Return `path` if its size and SHA-256 digest are those of `weights`, or else raise FedmddError."""
    with path.open("rb") as file:
        has_expected_size = path.stat().st_size == weights.size_bytes
        if not has_expected_size or hashlib.file_digest(file, "sha256").hexdigest() != weights.sha256:
            raise FedmddError(
                f"{path.resolve()} is damaged, or is not the weights of {weights.repository}: expected "
                f"{weights.size_bytes:,} bytes with SHA-256 {weights.sha256}. Remove it. {_REMEDY}"
            )
    return path
