"""The methods by name. A method's module is imported on first use."""

import importlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from rotex_cli.errors import InvalidArgumentError

if TYPE_CHECKING:
    from rotex_cli.features.base import Method

REGISTRY = {
    "texture": "texture.method:Texture",
    "color": "color:Color",
    "tiles": "tiles.method:Tiles",
    "dino": "dino.method:Dino",
    "regions": "regions.method:Regions",
    "gabor": "classical.gabor:Gabor",
    "edge": "classical.edge:Edge",
    "csar": "classical.csar:Csar",
    "hmm1": "classical.hmm:Hmm1",
    "hmm2": "classical.hmm:Hmm2",
    "vq": "classical.vq:Vq",
    "zernike": "classical.zernike:Zernike",
    "jain": "classical.jain:Jain",
    "invariants": "classical.invariants:Invariants",
}
DEFAULT_METHOD = "texture"
FUSED_WITH_DEFAULT = ("color", "dino")  # part of the default combination whenever stored
COMPANION_METHODS = {"dino": (DEFAULT_METHOD, "color")}  # indexed together with the key
DEFAULT_INDEX_METHODS = (DEFAULT_METHOD, "color", "gabor", "edge", "vq")
ALL_METHODS = "all"


def get_default_method(stored: Collection[str]) -> str:
    """Return the default combination for an index with the `stored` methods."""
    return "+".join([DEFAULT_METHOD, *(name for name in FUSED_WITH_DEFAULT if name in stored)])


def select_learnable_methods(stored: Collection[str]) -> list[str]:
    """Return the `stored` methods that the classifier and graph stages use; never color alone."""
    names = [name for name in (DEFAULT_METHOD, *FUSED_WITH_DEFAULT) if name in stored]
    return [] if names == ["color"] else names


def split_method_names(name: str) -> list[str]:
    """Split a combination such as `texture+color` into unique names, without validation."""
    return list(dict.fromkeys(name.split("+")))


def parse_method_names(name: str) -> list[str]:
    """Split a combination such as `texture+color` into unique, registered names."""
    if not isinstance(name, str) or "," in name:
        raise InvalidArgumentError(
            f"invalid method {name!r}; name one, or join several as in texture+color"
        )
    names = split_method_names(name)
    for part in names:
        if part not in REGISTRY:
            raise InvalidArgumentError(
                f"unknown method {part!r}; choose from {', '.join(REGISTRY)}"
            )
    return names


def create_method(name: str, settings: Mapping[str, Any] | None = None) -> Method:
    """Create the method `name` with `settings`, whose values may be strings."""
    if parse_method_names(name) != [name]:
        raise InvalidArgumentError(f"{name} is several methods; name one of them here")
    module_name, _, class_name = REGISTRY[name].partition(":")
    module = importlib.import_module(f"rotex_cli.features.{module_name}")
    return getattr(module, class_name).from_settings(settings or {})
