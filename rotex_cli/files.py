"""Atomic writing of output files: each is complete or absent, and a failure keeps the old one."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from typing import BinaryIO

from rotex_cli.errors import OutputError, describe_error


def check_output_path(path: str, kind: str, is_replaceable: Callable[[BinaryIO], bool]) -> None:
    """Raise `OutputError` unless `path` is writable and is absent, empty or an earlier output.

    Args:
        path: The file to be written.
        kind: The type of output, for the error message, such as "report".
        is_replaceable: Returns whether an existing file, open for reading, is such an output.
    """
    directory = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path) or not os.access(directory, os.W_OK):
        raise OutputError(f"cannot write {path}; name a file in a writable directory")
    if not os.path.exists(path):
        return
    if os.path.isfile(path):
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            if not os.path.getsize(path) or is_replaceable(file):
                return
    raise OutputError(f"{path} exists, and is not a rotex {kind}; name another file")


@contextlib.contextmanager
def open_replacement(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a seekable temporary file that replaces `path` when the block exits normally.

    After any exception, `path` is unchanged and the temporary file is removed. A symbolic link is
    followed, and an existing file's permissions are kept.

    Raises:
        OutputError: For an `OSError`, including one raised in the block.
    """
    target = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(target), f".rotex-{os.urandom(8).hex()}.tmp")
    try:
        if os.path.exists(target) and not os.access(target, os.W_OK):
            raise OutputError(f"cannot write {path}: it is read-only; name another file")
        with open(temporary, "x+b") as file:
            with contextlib.suppress(OSError):  # `target` may be absent, or have no modes
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OutputError(
            f"cannot write {path}: {describe_error(error)}; free space or choose another path"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)
