"""Declaration and parsing of a method's settings, the keys of `--set`."""

import dataclasses
from typing import Any

from rotex_cli.errors import InvalidArgumentError

MAX_TUPLE_LENGTH = 16
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}


def declare_setting[T](default: T, *allowed: Any) -> T:
    """Return a dataclass field. `allowed` is the minimum and maximum, or every valid string."""
    return dataclasses.field(default=default, metadata={"allowed": allowed})


def describe_allowed_values(default: Any, allowed: tuple[Any, ...]) -> str:
    """Describe the valid values of a setting for an error message."""
    if isinstance(default, bool):
        return "true or false"
    if isinstance(default, str):
        return " or ".join(allowed)
    type_names = {
        int: "a whole number",
        float: "a number",
        tuple: f"up to {MAX_TUPLE_LENGTH} comma-separated numbers",
    }
    return f"{type_names[type(default)]} from {allowed[0]} to {allowed[1]}"


def parse_setting(name: str, value: Any, default: Any, allowed: tuple[Any, ...]) -> Any:
    """Convert `value` to the type of `default` and check it against `allowed`."""
    try:
        if isinstance(default, bool):
            return _BOOLEANS[str(value).strip().lower()]
        if isinstance(default, str):
            return allowed[allowed.index(str(value).strip().lower())]
        if isinstance(default, tuple):
            items = value if isinstance(value, list | tuple) else str(value).split(",")
            numbers = tuple(float(item) for item in items)
        else:
            numbers = (type(default)(str(value)),)
        is_in_range = all(allowed[0] <= number <= allowed[1] for number in numbers)
        if is_in_range and 0 < len(numbers) <= MAX_TUPLE_LENGTH:
            return numbers if isinstance(default, tuple) else numbers[0]
    except KeyError, ValueError:
        pass
    raise InvalidArgumentError(
        f"{name} cannot be {value!r}; give {describe_allowed_values(default, allowed)}"
    )
