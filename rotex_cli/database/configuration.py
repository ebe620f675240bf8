"""An index's methods: their settings, and whether their stored descriptors are current."""

from collections.abc import Iterable, Mapping
from typing import Any

from rotex_cli.errors import (
    InsufficientDataError,
    InvalidArgumentError,
    InvalidIndexError,
    MissingDependencyError,
    RotexError,
)
from rotex_cli.features import registry
from rotex_cli.features.base import Method
from rotex_cli.features.protocols import Downloadable, compute_fingerprint, find_missing_dependency
from rotex_cli.features.settings import parse_setting
from rotex_cli.imaging.intensity_scale import IntensityScale
from rotex_cli.log import logger
from rotex_cli.storage.schema import INCOMPLETE, Manifest

INDEX_SETTING_PREFIX = "index"  # of settings that belong to no method
RESOLUTION_RANGE = 128, 8192


def get_method_signature(method: Method) -> dict[str, Any]:
    """Return what the method's descriptors depend on, apart from the images and its model."""
    return {
        "settings": method.get_settings(),
        "version": method.version,
        "map": compute_fingerprint(method),
    }


def is_current(method: Method, manifest: Manifest) -> bool:
    """Return whether the stored descriptors are those that `method` would extract.

    Weights are compared by fingerprint and not by path, and assumed equal while unavailable.
    """
    stored, expected = manifest.methods.get(method.name, {}), get_method_signature(method)
    stored_settings = stored.get("settings", {})
    if isinstance(method, Downloadable):
        expected["settings"] |= {key: stored_settings.get(key) for key in method.path_settings}
    expected["map"] = expected["map"] or stored.get("map")
    return all(stored.get(key) == value for key, value in expected.items())


def list_stored_methods(manifest: Manifest) -> list[str]:
    """Return the stored methods, except those that a command has not finished adding."""
    return [name for name, record in manifest.methods.items() if INCOMPLETE not in record]


def get_intensity_scale(manifest: Manifest) -> IntensityScale | None:
    record = manifest.intensity_scale
    return None if record is None else IntensityScale.from_json(record)


def group_settings_by_method(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Convert {"vq.words": 50} to {"vq": {"words": 50}}."""
    grouped: dict[str, dict[str, Any]] = {}
    for qualified_key, value in settings.items():
        name, dot, key = qualified_key.partition(".")
        if not dot:
            raise InvalidArgumentError(
                f"the setting {qualified_key!r} names no method; write it as METHOD.KEY=VALUE"
            )
        if name != INDEX_SETTING_PREFIX:
            registry.parse_method_names(name)
        grouped.setdefault(name, {})[key] = value
    return grouped


def parse_resolution(settings: Mapping[str, Any], default: int) -> int:
    """Return the working resolution that `settings` gives, or `default`."""
    index_settings = group_settings_by_method(settings).get(INDEX_SETTING_PREFIX, {})
    if unknown_keys := index_settings.keys() - {"resolution"}:
        raise InvalidArgumentError(
            f"the index has no setting {min(unknown_keys)!r}; it has only index.resolution"
        )
    value = index_settings.get("resolution", default)
    return parse_setting("index.resolution", value, default, RESOLUTION_RANGE)


def create_method(
    name: str, manifest: Manifest, overrides: Mapping[str, Any] | None = None
) -> Method:
    """Return the method `name` with its stored settings, updated by `overrides`."""
    if name not in registry.REGISTRY and name in manifest.methods:
        raise InvalidIndexError(
            f"the index holds {name!r}, a method of a newer version; upgrade rotex"
        )
    defaults = registry.create_method(name).get_settings()
    stored = manifest.methods.get(name, {}).get("settings", {})
    settings = {key: value for key, value in stored.items() if key in defaults}
    return registry.create_method(name, settings | dict(overrides or {}))


def _lacks_labels(method: Method, has_labels: bool) -> bool:
    return method.classifier == "class model" and not has_labels


def find_unmet_requirement(method: Method, has_labels: bool) -> str | None:
    """Describe the labels or the dependency that `method` lacks, if any."""
    if _lacks_labels(method, has_labels):
        return "labels (put each class in its own directory, or use --labels or --label-pattern)"
    return find_missing_dependency(method)


def resolve_method_names(
    names: Iterable[str], manifest: Manifest, has_labels: bool, settings: Mapping[str, Any]
) -> list[str]:
    """Return `names`, with `all` expanded to the methods that can run.

    A method that is named explicitly must be able to run. Only one that is named, in `names` or
    in `settings`, downloads its weights.
    """
    names, overrides = list(names), group_settings_by_method(settings)
    requested = [name for name in names if name != registry.ALL_METHODS]
    explicit = {part for name in requested for part in registry.parse_method_names(name)}
    implied = list(registry.REGISTRY) if registry.ALL_METHODS in names else []
    for name in explicit | overrides.keys() & {*implied, *manifest.methods}:
        if isinstance(method := create_method(name, manifest, overrides.get(name)), Downloadable):
            method.download_weights()
    for name in [*implied, *sorted(explicit - set(implied))]:
        method = create_method(name, manifest, overrides.get(name))
        if requirement := find_unmet_requirement(method, has_labels):
            if name in explicit:
                error_type: type[RotexError] = MissingDependencyError
                if _lacks_labels(method, has_labels):
                    error_type = InsufficientDataError
                raise error_type(f"{name} needs {requirement}")
            logger.warning("leaving out %s, which needs %s", name, requirement)
            implied.remove(name)
    return list(dict.fromkeys([*implied, *requested]))


def create_methods(
    names: Iterable[str], manifest: Manifest, settings: Mapping[str, Any]
) -> list[Method]:
    """Return the methods `names` with `settings` applied, in the registry's order."""
    parts = {part for name in names for part in registry.split_method_names(name)}
    overrides = group_settings_by_method(settings)
    methods = [create_method(name, manifest, overrides.get(name)) for name in parts]
    if unused := overrides.keys() - parts - {INDEX_SETTING_PREFIX}:
        name = min(unused)
        registry.create_method(name, overrides[name])  # an invalid setting is reported first
        raise InvalidArgumentError(
            f"there is a setting for {name}, which is not in use; add `-m {name}`"
        )
    return sorted(methods, key=lambda method: list(registry.REGISTRY).index(method.name))
