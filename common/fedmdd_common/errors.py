"""The exception classes for expected failures."""


class FedmddError(Exception):
    """A failure that the user can fix. Its message may name local files, so it never leaves a site."""


class RequestRejectedError(FedmddError):
    """A rejected request. Its message names no subject, file or header, so it may be sent to the peer."""


class ApprovalPendingError(RequestRejectedError):
    """The site has not yet approved the run. Unlike other rejections, a later retry can succeed."""


class SiteStateChangedError(RequestRejectedError):
    """The site's data or state has changed since it joined the run. It can rejoin if the run restarts."""


class AuthenticationError(FedmddError):
    """The node cannot authenticate to the server, and restarting the node will not help."""


class RecordingsUnavailableError(FedmddError):
    """Many of a site's recordings cannot be reached, probably for a short time."""


class MissingInputsError(FedmddError):
    """A valid recording lacks an input that the study requires, such as an electrode."""


class TooFewClassesError(FedmddError):
    """A run's training subjects belong to too few classes to train a model."""


class OptionError(FedmddError):
    """An invalid keyword argument of the Python API, which the command line reports as an invalid option."""

    def __init__(self, option: str, cause: str) -> None:
        super().__init__(f"{option}: {cause}")
        self.option, self.cause = option, cause


def describe_os_error(error: OSError) -> str:
    """Return `error` as "filename: reason.", or as its own text if it names no file."""
    return f"{error.filename}: {error.strerror}." if error.filename else str(error)
