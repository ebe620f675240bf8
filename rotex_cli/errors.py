"""The exceptions that rotex raises. Each message is one line: the cause, then the remedy."""

from collections.abc import Sequence


class RotexError(Exception):
    """Base class of the errors that the caller can correct."""


class InvalidArgumentError(RotexError):
    """An option or argument has the wrong type or value, or conflicts with another."""


class IndexNotFoundError(RotexError):
    """No index exists at the path."""


class InvalidIndexError(RotexError):
    """The file is corrupt, is not an index, or has an unsupported format version."""


class IndexLockedError(RotexError):
    """Another process holds the index's write lock."""


class MissingMethodError(RotexError):
    """The index has no current descriptors for `methods`. `Index.update` adds them."""

    def __init__(self, message: str, methods: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.methods = tuple(methods)


class InsufficientDataError(RotexError):
    """The index has too few usable images or labels for the operation."""


class MissingDependencyError(RotexError):
    """An optional library or a model's weights are unavailable or invalid."""


class LabelError(RotexError):
    """A label file or a scribble image is malformed or ambiguous."""


class OutputError(RotexError):
    """The index or an output file cannot be written. An existing file is unchanged."""


class WorkerError(RotexError):
    """A worker process or the Dask scheduler failed."""


class UnreadableImageError(RotexError):
    """An image cannot be decoded or used. `transient` is true if its bytes are not the cause."""

    def __init__(self, reason: str, transient: bool = False) -> None:
        super().__init__(reason)
        self.transient = transient


def describe_error(error: BaseException) -> str:
    """Return another library's exception as a phrase for a one-line message."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(text.split())
