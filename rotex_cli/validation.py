"""Validated option classes.

Each command has one frozen dataclass derived from `ValidatedOptions`, whose fields are declared
with the `declare_*` functions. The command line, the Python API and the server all construct that
class, so they accept and reject the same values.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from rotex_cli.errors import InvalidArgumentError

type Converter = Callable[[str, Any], Any]  # (option name, raw value) -> normalized value


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValidatedOptions:
    """Normalizes each declared field on construction, or raises `InvalidArgumentError`.

    A field accepts `None` only if that is its default.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, convert = getattr(self, field.name), field.metadata.get("convert")
            if convert and not (value is None and field.default is None):
                object.__setattr__(self, field.name, convert(field.name, value))
        self.check_combinations()

    def check_combinations(self) -> None:
        """Raise `InvalidArgumentError` if fields conflict, or if one would be ignored."""


def make_argument_error(name: str, value: Any, expected: str) -> InvalidArgumentError:
    """Return the error for option `name`, whose `value` is not what `expected` describes."""
    text = " ".join(repr(value).split())
    shortened = text if len(text) <= 60 else f"{text[:57]}..."
    return InvalidArgumentError(f"{name} cannot be {shortened}; expected {expected}")


def declare_field(convert: Converter, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that `convert` validates and normalizes. With no `default` it is required."""
    return dataclasses.field(default=default, metadata={"convert": convert})


def declare_integer(default: int | None, minimum: float = 0, maximum: float = math.inf) -> Any:
    """Declare an integer in `[minimum, maximum]`."""
    return declare_field(functools.partial(_convert_number, int, minimum, maximum), default)


def declare_number(default: float | None, minimum: float = 0, maximum: float = math.inf) -> Any:
    """Declare a real number in `[minimum, maximum]`. NaN is rejected."""
    return declare_field(functools.partial(_convert_number, float, minimum, maximum), default)


def declare_flag() -> Any:
    """Declare a Boolean that is false by default."""
    return declare_field(convert_flag, False)


def declare_string(default: str | None = None, choices: Collection[str] = ()) -> Any:
    """Declare a string, which must be in `choices` unless that is empty."""

    def convert_string(name: str, value: Any) -> str:
        if not isinstance(value, str) or (choices and value not in choices):
            expected = f"one of {', '.join(choices)}" if choices else "a string"
            raise make_argument_error(name, value, expected)
        return str(value)

    return declare_field(convert_string, default)


def declare_path(default: Any = None) -> Any:
    """Declare a string or `os.PathLike`, normalized to a string."""
    return declare_field(convert_path, default)


def declare_strings() -> Any:
    """Declare one string or path, or any number of them, normalized to a tuple of strings."""
    return declare_field(convert_strings, ())


def declare_mapping() -> Any:
    """Declare an optional mapping with string keys, normalized to a dictionary."""
    return dataclasses.field(default_factory=dict, metadata={"convert": _convert_mapping})


def convert_flag(name: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise make_argument_error(name, value, "True or False")
    return bool(value)


def convert_path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise make_argument_error(name, value, "a string or a path")
    return os.fsdecode(value)


def convert_strings(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    is_single = isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable)
    return tuple(convert_path(name, item) for item in ([value] if is_single else value))


def _convert_number(
    number_type: type[int | float], minimum: float, maximum: float, name: str, value: Any
) -> float:
    accepted_type, noun = (Integral, "an integer") if number_type is int else (Real, "a number")
    is_number = isinstance(value, accepted_type) and not isinstance(value, bool)
    if is_number and minimum <= value <= maximum:
        return number_type(value)
    if math.isfinite(maximum):
        noun += f" from {minimum:g} to {maximum:g}"
    elif math.isfinite(minimum):
        noun += f" of at least {minimum:g}"
    raise make_argument_error(name, value, noun)


def _convert_mapping(name: str, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise make_argument_error(name, value, "a dictionary with string keys")
    return dict(value)
