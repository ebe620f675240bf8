"""Running a command again after adding the methods that it found missing from the index."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import click

from rotex_cli.cli.output import open_progress_bar
from rotex_cli.errors import MissingMethodError

# `dino` downloads weights and changes the default ranking, so only `rotex index -m dino` adds it.
EXPLICIT_METHODS = frozenset({"dino"})
READ_ONLY_COMMANDS = frozenset({"serve"})


class _TrackedIterator[T](Iterator[T]):
    """Records whether an iterator has been advanced."""

    def __init__(self, iterator: Iterator[T]) -> None:
        self._iterator, self.is_started = iterator, False

    def __next__(self) -> T:
        self.is_started = True
        return next(self._iterator)


def run_adding_methods(
    command: Callable[..., int], index_path: str | None, arguments: Mapping[str, Any]
) -> int:
    """Return `command(**arguments)`, adding to the index each method that the command lacks.

    A pipeline opens its galleries before it reads a query or yields a result, so it can simply
    be called again. The error stands if the command has already consumed a streamed argument, or
    if the method cannot be added, as when the index that lacks it is that of `--against`.
    """
    if click.get_current_context().command.name in READ_ONLY_COMMANDS:
        return command(**arguments)
    streams = {
        name: _TrackedIterator(value)
        for name, value in arguments.items()
        if isinstance(value, Generator)
    }
    added_methods: set[str] = set()
    while True:
        try:
            return command(**{**arguments, **streams})
        except MissingMethodError as error:
            is_input_consumed = any(stream.is_started for stream in streams.values())
            if is_input_consumed or (added_methods | EXPLICIT_METHODS).intersection(error.methods):
                raise
            if not _add_methods(index_path, error.methods, arguments.get("jobs")):
                raise
            added_methods.update(error.methods)


def _add_methods(index_path: str | None, names: Sequence[str], jobs: int | None) -> bool:
    from rotex_cli.database.paths import IndexPaths
    from rotex_cli.indexing.method_addition import add_methods

    with open_progress_bar() as progress:
        return add_methods(IndexPaths(index_path), names, jobs, progress)
