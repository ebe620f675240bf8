"""Collection of the warnings that one request or job logs, so that the page can show them."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

from rotex_cli.log import logger

_messages: ContextVar[list[str] | None] = ContextVar("messages", default=None)


def _record_warning(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING and (messages := _messages.get()) is not None:
        messages.append(record.getMessage())
    return True


@contextlib.contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Yield a list that receives this thread's warnings. They still reach the logger's handlers."""
    logger.addFilter(_record_warning)  # idempotent
    messages: list[str] = []
    with _messages.set(messages):
        yield messages
