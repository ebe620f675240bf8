"""A command as an HTTP request: its call of `Index`, its output fields, and its command line."""

import functools
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException

from rotex_cli.api.index import Index
from rotex_cli.errors import InvalidArgumentError
from rotex_cli.imaging.loader import ImageSource
from rotex_cli.parallel.executors import ProgressCallback
from rotex_cli.pipelines.results import QueryResult
from rotex_cli.reports import text
from rotex_cli.web.parameters import Parsers, get_keyword_parsers, parse_flag

IMAGE_COMMANDS = "query", "find", "locate", "classify", "outliers", "segment"
COLLECTION_COMMANDS = "outliers", "dupes", "group", "info"
COMMANDS = tuple(dict.fromkeys(IMAGE_COMMANDS + COLLECTION_COMMANDS))


@functools.cache
def get_command_parsers(command: str) -> Parsers:
    """Return the parser of each of the command's parameters."""
    if command not in COMMANDS:
        raise HTTPException(404, f"unknown command {command!r}; choose from {', '.join(COMMANDS)}")
    parsers = get_keyword_parsers(getattr(Index, command))
    return {**parsers, "audit": parse_flag} if command == "classify" else parsers


def format_shell_command(arguments: Iterable[str]) -> str:
    """Quote `arguments` for Bash, including file names that are not UTF-8."""

    def quote_argument(argument: str) -> str:
        if text.escape_surrogates(argument) == argument:
            return shlex.quote(argument)
        return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(argument)) + "'"

    return " ".join(map(quote_argument, arguments))


@dataclass(frozen=True)
class CommandRequest:
    """A command, and its options by their keywords in the Python API."""

    command: str
    options: Mapping[str, Any]

    @property
    def is_audit(self) -> bool:
        return bool(self.options.get("audit"))

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name != "audit"}

    @property
    def cache_key(self) -> tuple[Any, ...]:
        return self.command, *sorted(self.options.items())

    def check_image(self, has_image: bool) -> None:
        """Raise `InvalidArgumentError` if an image is missing or superfluous."""
        name = "classify with audit" if self.is_audit else self.command
        if has_image and (self.is_audit or self.command not in IMAGE_COMMANDS):
            raise InvalidArgumentError(f"{name} takes no image; send the request without a body")
        if not has_image and not self.is_audit and self.command not in COLLECTION_COMMANDS:
            raise InvalidArgumentError(f"{name} needs an image; POST its bytes as the body")

    def run_on_images(
        self, index: Index, images: Sequence[ImageSource], **keywords: Any
    ) -> list[QueryResult[Any]]:
        """Return the result for each image, failed ones included."""
        return list(getattr(index, f"{self.command}_each")(images, **self.keywords, **keywords))

    def run_on_collection(
        self, index: Index, jobs: int | None, progress: ProgressCallback
    ) -> Sequence[Any]:
        method = getattr(index, "audit" if self.is_audit else self.command)
        return method(**self.keywords, jobs=jobs, progress=progress)

    def make_record(self, row: Any) -> dict[str, Any]:
        """Return the fields of a result tuple that the command prints."""
        angle_fields = () if self.options.get("angles") else ("angle", "period")
        omitted = {"query": angle_fields, "dupes": ("corners", "is_copy", "moved_to")}.get(
            self.command, ()
        )
        return {name: value for name, value in row._asdict().items() if name not in omitted}

    def format_command_line(self, index: Index, *arguments: str) -> str:
        """Return the shell command that prints the same rows from any working directory."""
        options = []
        for name, value in self.options.items():
            option = "-" * min(len(name), 2) + name.replace("_", "-")
            if isinstance(value, bool):
                options += [option] * value
                continue
            for item in value if isinstance(value, tuple) else [value]:
                options += [option, os.path.abspath(item) if name == "under" else str(item)]
        command = ["rotex", self.command, *arguments, *options]
        return format_shell_command([*command, "--index", index.path])
