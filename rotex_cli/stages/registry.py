"""The stages by name, and the function that fits them."""

import importlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from rotex_cli.features.base import FittedMethod, Method, Model
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.stages.base import FileStage, ImageFiles, PreviousFit, Stage
from rotex_cli.stages.method_model import MethodModelStage

STAGES = {
    "classifier": "classifier:ClassifierStage",
    "graph": "graph:GraphStage",
    "references": "references:References",
    "sketches": "sketches:Sketches",
}


def create_stage(name: str) -> Stage:
    module_name, _, class_name = STAGES[name].partition(":")
    return getattr(importlib.import_module(f"rotex_cli.stages.{module_name}"), class_name)()


def create_method_stages(methods: Iterable[Method]) -> list[Stage]:
    """Return a stage for each `FittedMethod` in `methods`."""
    return [MethodModelStage(method) for method in methods if isinstance(method, FittedMethod)]


def select_stages(methods: Collection[Method], enabled: Collection[str] = ()) -> list[Stage]:
    """Return the stages that apply to `methods`; an optional one only if it is in `enabled`."""
    method_names = [method.name for method in methods]
    return create_method_stages(methods) + [
        stage
        for stage in map(create_stage, STAGES)
        if (stage.name in enabled or not stage.optional) and stage.select_inputs(method_names)
    ]


def get_stage_signature(stage: Stage, methods: Collection[str]) -> dict[str, Any]:
    """Return what the model of `stage` depends on, other than descriptors and labels."""
    return {"version": stage.version, "inputs": stage.select_inputs(methods)}


def fit_stages(
    stages: Iterable[Stage],
    galleries: Mapping[str, Gallery],
    labels: NDArray[Any],
    previous: Mapping[str, PreviousFit] | None = None,
    files: ImageFiles | None = None,
) -> dict[str, Model]:
    """Return each stage's model by name.

    `galleries` is keyed by method and `labels` holds (images,) class indices, or -1. A stage that
    has an entry in `previous` is refitted from it.
    """
    models = {}
    for stage in stages:
        inputs = [galleries[name] for name in stage.select_inputs(galleries)]
        previous_fit = (previous or {}).get(stage.name)
        if files and isinstance(stage, FileStage):
            previous_model = previous_fit.model if previous_fit else {}
            models[stage.name] = stage.fit_files(inputs, labels, files, previous_model)
        elif previous_fit:
            models[stage.name] = stage.refit(inputs, labels, previous_fit)
        else:
            models[stage.name] = stage.fit(inputs, labels)
    return models
