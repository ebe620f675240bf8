"""Conversion of query-string parameters to the keywords of `Index` methods.

A command's parameters are read from its method's signature. This module converts only their types:
the method constructs the command's options class, which validates the values.
"""

import annotationlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rotex_cli.errors import InvalidArgumentError
from rotex_cli.imaging.region import parse_region
from rotex_cli.validation import make_argument_error

type Parser = Callable[[str], Any]  # raises ValueError with a description of the expected value
type Parsers = Mapping[str, Parser]

MAX_ROW_COUNT = 10_000
REPEATABLE_PARAMETERS = "label", "under", "image"


def make_integer_parser(minimum: int, maximum: int) -> Parser:
    def parse_integer(value: str) -> int:
        if value.isdecimal() and len(value) < 12 and minimum <= int(value) <= maximum:
            return int(value)
        raise ValueError(f"an integer from {minimum} to {maximum}")

    return parse_integer


def make_choice_parser(*choices: str) -> Parser:
    def parse_choice(value: str) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return value

    return parse_choice


def parse_flag(value: str) -> bool:
    """A parameter without a value is true."""
    return make_choice_parser("1", "true", "0", "false")(value.lower() or "1") in ("1", "true")


def _parse_number(value: str) -> float:
    try:
        return float(value)
    except ValueError:
        raise ValueError("a number") from None


def _parse_string(value: str) -> str:
    if not value or "\0" in value:
        raise ValueError("a non-empty string without NUL")
    return value


# Path types are absent, so no request can name a file to read or write.
PARSERS_BY_TYPE: Parsers = {
    "bool": parse_flag,
    "int": make_integer_parser(1, MAX_ROW_COUNT),
    "float": _parse_number,
    "str": _parse_string,
    "Names": _parse_string,
    "Region": lambda value: ",".join(map(str, parse_region(value))),
}
PARSERS_BY_NAME: Mapping[str, Parser | None] = {
    "method": lambda value: value.replace(" ", "+"),  # a query string decodes "+" as a space
    "under": _parse_string,  # only compared with the indexed paths
    "jobs": None,  # set by `rotex serve --jobs`
    "check": None,  # reads the whole index
}


def get_keyword_parsers(method: Callable[..., Any]) -> Parsers:
    """Return a parser for each keyword of an `Index` method that a request may set."""
    signature = inspect.signature(method, annotation_format=annotationlib.Format.STRING)
    parsers = {}
    for name, parameter in signature.parameters.items():
        type_name = str(parameter.annotation).partition(" | ")[0]
        if parser := PARSERS_BY_NAME.get(name, PARSERS_BY_TYPE.get(type_name)):
            parsers[name] = parser
    return parsers


def parse_parameters(pairs: Iterable[tuple[str, str]], parsers: Parsers) -> dict[str, Any]:
    """Return the parsed value of each parameter; a tuple for `REPEATABLE_PARAMETERS`."""
    values: dict[str, Any] = {}
    for raw_name, raw_value in pairs:
        name = raw_name.replace("-", "_")
        if name == "token":
            continue
        if name not in parsers:
            choices = ", ".join(parsers)
            raise InvalidArgumentError(f"unknown parameter {raw_name!r}; choose from {choices}")
        try:
            value = parsers[name](raw_value)
        except ValueError as error:
            raise make_argument_error(name, raw_value, str(error)) from None
        if name in REPEATABLE_PARAMETERS:
            value = (*values.get(name, ()), value)
        elif name in values:
            raise InvalidArgumentError(f"{name} is given twice; give it once")
        values[name] = value
    return values
