"""The index's write lock. Readers take no lock."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator

import filelock

from rotex_cli.errors import IndexLockedError
from rotex_cli.log import logger
from rotex_cli.storage.writer import claim_temporary_path, get_sidecar_path, make_write_error

# The errors with which network file systems refuse to lock.
LOCKING_UNSUPPORTED_ERRNOS = frozenset(
    {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, errno.EPERM}
)
POLL_INTERVAL_SECONDS = 0.05
HOLDER_OFFSET = 1  # of the holder's PID in the lock file; Windows locks byte 0 against reads
NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)


def _open_lock_file(path: str) -> int:
    """Return a descriptor of the lock file, creating the file if needed.

    Linux can refuse O_CREAT on another account's file in a sticky directory, and a read-only
    descriptor is enough for `flock`, so weaker modes are tried in turn.
    """
    for flags in os.O_RDWR | os.O_CREAT, os.O_RDWR:
        try:
            descriptor = os.open(path, flags | NO_FOLLOW, 0o666)
        except PermissionError:
            if not os.path.lexists(path):
                raise
        else:
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, 0o666)  # any account that may write the index needs it
            return descriptor
    return os.open(path, os.O_RDONLY | NO_FOLLOW)


def _open_lock_files(index_path: str, resources: contextlib.ExitStack) -> Iterator[int]:
    """Yield the descriptors to lock.

    If another account's lock file is unreadable, a fallback file replaces it. From then on every
    writer locks the fallback too, so that the accounts still exclude each other.
    """
    fallback_path = get_sidecar_path(index_path, "lock2")
    for path in get_sidecar_path(index_path, "lock"), fallback_path:
        try:
            descriptor = _open_lock_file(path)
        except PermissionError:
            if path == fallback_path:
                raise
            continue
        resources.callback(os.close, descriptor)
        yield descriptor
        if not os.path.lexists(fallback_path):
            return


def _record_holder(descriptor: int, holder: str) -> None:
    with contextlib.suppress(OSError):  # the descriptor may be read-only
        os.ftruncate(descriptor, 0)
        os.lseek(descriptor, HOLDER_OFFSET, os.SEEK_SET)
        os.write(descriptor, holder.encode())


def _describe_holder(descriptor: int) -> str:
    os.lseek(descriptor, HOLDER_OFFSET, os.SEEK_SET)
    process_id = os.read(descriptor, 20)
    return f"process {process_id.decode()}" if process_id.isdigit() else "another process"


def _try_acquire(index_path: str, resources: contextlib.ExitStack) -> str | None:
    """Acquire the lock until `resources` closes, and return None; or describe its holder."""
    try:
        for descriptor in _open_lock_files(index_path, resources):
            if not filelock.lock_descriptor(descriptor, blocking=False):
                return _describe_holder(descriptor)
            resources.callback(filelock.unlock_descriptor, descriptor)
            resources.callback(_record_holder, descriptor, "")
            _record_holder(descriptor, str(os.getpid()))
    except OSError as error:
        if error.errno not in LOCKING_UNSUPPORTED_ERRNOS:
            raise
        marker = filelock.SoftFileLock(get_sidecar_path(index_path, "held"))
        try:
            resources.enter_context(marker.acquire(blocking=False))
        except filelock.Timeout:
            return "another process"
    return None


def _check_replaceable(index_path: str) -> None:
    """Raise `OSError` if this account cannot create a temporary file and rename it to the index."""
    if os.path.exists(index_path):
        open(index_path, "r+b").close()  # a rename would bypass a read-only file's protection
        directory_stat = os.stat(os.path.dirname(index_path))
        allowed_users = 0, directory_stat.st_uid, os.stat(index_path).st_uid
        if directory_stat.st_mode & stat.S_ISVTX and os.geteuid() not in allowed_users:
            raise PermissionError(
                errno.EPERM, "only its owner can replace it in a sticky directory"
            )
    temporary_path = claim_temporary_path(index_path)
    open(temporary_path, "x").close()
    os.unlink(temporary_path)


def _acquire_lock(index_path: str, timeout: float) -> contextlib.ExitStack:
    deadline, is_announced = time.monotonic() + timeout, False
    while True:
        with contextlib.ExitStack() as resources:
            if (holder := _try_acquire(index_path, resources)) is None:
                _check_replaceable(index_path)
                return resources.pop_all()
        if time.monotonic() >= deadline:
            raise IndexLockedError(
                f"the index {index_path} is locked: {holder} is updating it; "
                "try again later, or use --wait"
            )
        if not is_announced:
            logger.info("waiting for %s to finish updating the index %s", holder, index_path)
            is_announced = True
        time.sleep(POLL_INTERVAL_SECONDS)


@contextlib.contextmanager
def lock_index(index_path: str, timeout: float) -> Iterator[None]:
    """Hold the write lock, which the system releases if this process dies.

    Raise `IndexLockedError` if it is still held by another process after `timeout` seconds, and
    `OutputError` if the index cannot be replaced.
    """
    try:
        resources = _acquire_lock(index_path, timeout)
    except OSError as error:
        raise make_write_error(index_path, error) from None
    with resources:
        yield
