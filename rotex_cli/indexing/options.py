"""The options of an update."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rotex_cli.errors import InvalidArgumentError
from rotex_cli.features import registry
from rotex_cli.imaging.discovery import split_page_suffix
from rotex_cli.indexing.labels import compile_label_pattern
from rotex_cli.stages.registry import STAGES
from rotex_cli.validation import (
    ValidatedOptions,
    convert_strings,
    declare_field,
    declare_flag,
    declare_integer,
    declare_mapping,
    declare_number,
    declare_path,
    declare_string,
    declare_strings,
)


def _convert_sources(name: str, value: Any) -> tuple[str, ...]:
    """Return the paths without any `#PAGE`: a file is always indexed whole."""
    return tuple(split_page_suffix(path)[0] for path in convert_strings(name, value))


@dataclass(frozen=True, kw_only=True)
class UpdateOptions(ValidatedOptions):
    """The arguments of `Index.update`, which documents them."""

    sources: tuple[str, ...] = declare_field(_convert_sources, ())
    methods: tuple[str, ...] = declare_strings()
    settings: Mapping[str, Any] = declare_mapping()
    exclude: tuple[str, ...] = declare_strings()
    label_pattern: str | None = declare_string()
    labels: str | None = declare_path()
    prune: bool = declare_flag()
    drop: tuple[str, ...] = declare_strings()
    forget: tuple[str, ...] = declare_strings()
    jobs: int | None = declare_integer(None, 1, 1024)
    scheduler: str | None = declare_string()
    wait: float = declare_number(0)

    def check_combinations(self) -> None:
        for name in {*self.methods} - {registry.ALL_METHODS, *STAGES}:
            registry.parse_method_names(name)
        for name in self.drop:
            if name == registry.ALL_METHODS:
                raise InvalidArgumentError(
                    "--drop is 'all', but an index needs at least one method; name those to drop"
                )
            if "+" in name:
                remedy = " ".join(f"--drop {part}" for part in registry.parse_method_names(name))
                raise InvalidArgumentError(f"{name} is several methods; use {remedy}")
            if name in self.methods:
                raise InvalidArgumentError(
                    f"{name} is both added and dropped; leave out -m or --drop"
                )
        if self.labels and self.label_pattern:
            raise InvalidArgumentError(
                "--labels conflicts with --label-pattern; give only one of them"
            )
        compile_label_pattern(self.label_pattern or "")
