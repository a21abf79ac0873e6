"""The identity of a file of pretrained weights. `weight_files` downloads and verifies the file."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class PinnedWeights:
    """One file in a Hugging Face repository or at a URL, pinned by its revision, SHA-256 digest and size."""

    repository: str  # "owner/name"
    revision: str  # a commit hash, or the version at `url`
    filename: str  # within the repository
    sha256: str
    size_bytes: int
    local_filename: str | None = None  # overrides `relative_path`
    url: str | None = None  # for a file that its makers publish elsewhere. It is cached like the others.

    @property
    def relative_path(self) -> Path:
        """The file's path within a weights directory. By default each repository has a subdirectory."""
        return Path(self.local_filename or f"{self.repository.replace('/', '--')}/{self.filename}")
