"""Deriving an index's sources, methods and stages from the options of an update."""

import os
from collections.abc import Collection, Sequence

from rotex_cli.database import configuration
from rotex_cli.database.paths import IndexPaths
from rotex_cli.errors import InsufficientDataError, InvalidArgumentError, MissingDependencyError
from rotex_cli.features import registry
from rotex_cli.features.base import Method
from rotex_cli.features.protocols import find_missing_dependency
from rotex_cli.imaging.discovery import Exclusions, canonicalize_path
from rotex_cli.indexing.change_detection import ChangeSet, detect_changes
from rotex_cli.indexing.options import UpdateOptions
from rotex_cli.indexing.transaction import IndexTransaction
from rotex_cli.log import logger
from rotex_cli.stages import registry as stages
from rotex_cli.stages.base import Stage
from rotex_cli.storage.schema import INCOMPLETE, Manifest
from rotex_cli.version import VERSION


def plan_labels(options: UpdateOptions, index_paths: IndexPaths, manifest: Manifest) -> None:
    """Record the source of labels in `manifest`. A label file and a pattern replace each other."""
    if options.labels:
        manifest.label_file = index_paths.to_stored_source(canonicalize_path(options.labels))
    elif options.label_pattern or options.labels is not None:
        manifest.label_file = None
    if options.labels or options.label_pattern is not None:
        manifest.label_pattern = options.label_pattern or None


def plan_files(
    options: UpdateOptions, transaction: IndexTransaction, manifest: Manifest
) -> ChangeSet:
    """Record the sources and exclusions in `manifest`, and scan the sources for changes."""
    index_paths = transaction.index_paths
    sources = {canonicalize_path(os.path.join(index_paths.directory, s)) for s in manifest.sources}
    for source in options.sources:
        exists = os.path.isdir(source) or os.path.isfile(source)
        if not exists and canonicalize_path(source) not in sources:
            raise InvalidArgumentError(
                f"there is no directory or image file at {source}; check the path"
            )
    for source in options.forget:
        if canonicalize_path(source) not in sources:
            raise InvalidArgumentError(
                f"--forget {source} is not a source of the index; `rotex info` lists them"
            )
    sources.difference_update(map(canonicalize_path, options.forget))
    sources.update(map(canonicalize_path, options.sources))
    stored_exclusions = [] if "" in options.exclude else manifest.exclude
    manifest.exclude = sorted({*stored_exclusions, *options.exclude} - {""})
    if manifest.rotex_version != VERSION:
        manifest.rotex_version = VERSION
        transaction.skipped = {}  # this version may decode what the other could not
    exclusions = Exclusions(manifest.exclude)
    own_files = [index_paths.file]
    if manifest.label_file:
        own_files.append(index_paths.to_absolute(manifest.label_file))
    changes = detect_changes(transaction, sorted(sources), exclusions, options.prune, own_files)
    manifest.sources = sorted(map(index_paths.to_stored_source, changes.sources))
    if transaction.reader is None and not changes.unread:
        cause = next((f" ({record['reason']})" for record in transaction.skipped.values()), "")
        if changes.unsupported:
            cause += f" (rotex cannot read {', '.join(changes.unsupported)})"
        raise InsufficientDataError(
            f"no images found in {', '.join(options.sources[:3])}{cause}; "
            "name a directory that contains image files"
        )
    return changes


def _select_method_names(options: UpdateOptions, manifest: Manifest, has_labels: bool) -> set[str]:
    """Return the names of the methods that the index has after the update."""
    for name in options.drop:
        is_stage = name in manifest.stages and name in stages.STAGES
        if name not in manifest.methods and not (is_stage and stages.create_stage(name).optional):
            stored = ", ".join(manifest.methods) or "no methods yet"
            raise InvalidArgumentError(f"there is no {name} to drop; the index has {stored}")
    requested = [name for name in options.methods if name not in stages.STAGES]
    resolved = configuration.resolve_method_names(requested, manifest, has_labels, options.settings)
    combined_names = [*manifest.methods, *resolved] or registry.DEFAULT_INDEX_METHODS
    names = {part for name in combined_names for part in registry.split_method_names(name)}
    for name in names - manifest.methods.keys():
        names.update(registry.COMPANION_METHODS.get(name, ()))
    if not (names := names - set(options.drop)):
        raise InvalidArgumentError("an index needs at least one method; add another with -m")
    return names


def reset_method(method: Method, transaction: IndexTransaction, manifest: Manifest) -> None:
    """Record `method` in `manifest`, and discard its descriptors and the models fitted to them."""
    manifest.methods[method.name] = configuration.get_method_signature(method)
    transaction.reset_method(method.name)
    for stage_name, record in manifest.stages.items():
        if method.name in record.get("inputs", ()):
            manifest.stages[stage_name] = {}


def plan_methods(
    options: UpdateOptions,
    transaction: IndexTransaction,
    manifest: Manifest,
    changes: ChangeSet,
) -> list[Method]:
    """Record the methods and the resolution in `manifest`, and discard outdated descriptors."""
    names = _select_method_names(options, manifest, bool(manifest.labels))
    methods = configuration.create_methods(names, manifest, options.settings)
    resolution = configuration.parse_resolution(options.settings, manifest.resolution)
    outdated_names = []
    for method in methods:
        name = method.name
        if dependency := find_missing_dependency(method):
            raise MissingDependencyError(
                f"{name} needs {dependency}; install that, or use --drop {name}"
            )
        if configuration.is_current(method, manifest) and resolution == manifest.resolution:
            manifest.methods[name]["settings"] = method.get_settings()
            manifest.methods[name].pop(INCOMPLETE, None)
            continue
        if name in manifest.methods:
            outdated_names.append(name)
        reset_method(method, transaction, manifest)
    if outdated := ", ".join(outdated_names):
        if changes.unavailable:
            raise InsufficientDataError(
                f"{outdated} must be recomputed, but {len(changes.unavailable)} files are missing; "
                "restore them, or drop them with --prune"
            )
        logger.info("recomputing %s, whose settings or version have changed", outdated)
    manifest.methods = {method.name: manifest.methods[method.name] for method in methods}
    manifest.resolution = resolution
    return methods


def plan_stages(
    manifest: Manifest,
    methods: Sequence[Method],
    requested: Collection[str] = (),
    dropped: Collection[str] = (),
) -> list[Stage]:
    """Record the stages of `methods` in `manifest`, and discard the models that are outdated.

    `requested` and `dropped` may name optional stages; other names in them are ignored.
    """
    selected = stages.select_stages(methods, {*manifest.stages, *requested} - {*dropped})
    for name in {*requested} & {*stages.STAGES} - {stage.name for stage in selected}:
        method_name = stages.create_stage(name).select_inputs(registry.REGISTRY)[0]
        raise InvalidArgumentError(
            f"{name} learns from {method_name}, which the index lacks; add `-m {method_name}`"
        )
    stored_records, manifest.stages = manifest.stages, {}
    for stage in selected:
        signature = stages.get_stage_signature(stage, manifest.methods)
        record = stored_records.get(stage.name, {})
        manifest.stages[stage.name] = record if signature.items() <= record.items() else {}
    return selected
