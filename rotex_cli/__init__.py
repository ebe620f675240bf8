"""Find images by their texture, at any rotation."""

import importlib
from typing import TYPE_CHECKING, Any

from rotex_cli.errors import (
    IndexLockedError,
    IndexNotFoundError,
    InsufficientDataError,
    InvalidArgumentError,
    InvalidIndexError,
    LabelError,
    MissingDependencyError,
    MissingMethodError,
    OutputError,
    RotexError,
    UnreadableImageError,
    WorkerError,
)
from rotex_cli.version import VERSION

if TYPE_CHECKING:
    from rotex_cli.api.index import Index

__version__ = VERSION
__all__ = [
    "Index",
    "IndexLockedError",
    "IndexNotFoundError",
    "InsufficientDataError",
    "InvalidArgumentError",
    "InvalidIndexError",
    "LabelError",
    "MissingDependencyError",
    "MissingMethodError",
    "OutputError",
    "RotexError",
    "UnreadableImageError",
    "WorkerError",
    "__version__",
]


def __getattr__(name: str) -> Any:
    # `Index` imports numpy and h5py, which would slow down `rotex --help`.
    if name == "Index":
        return importlib.import_module("rotex_cli.api.index").Index
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
