"""The `dupes` pipeline: build the match graph, form the groups, and mark the redundant files."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.paths import format_display_path
from rotex_cli.database.snapshot import ImageFilter, Snapshot
from rotex_cli.errors import InvalidArgumentError, RotexError
from rotex_cli.imaging.discovery import get_file_identity
from rotex_cli.log import logger
from rotex_cli.parallel.executors import Executor, ProgressCallback
from rotex_cli.parallel.selection import AdaptiveExecutor
from rotex_cli.pipelines.dupes.collection import Collection, IndexedImage
from rotex_cli.pipelines.dupes.groups import Component, Member, build_groups, find_components
from rotex_cli.pipelines.dupes.moves import LOG_NAME, move_files
from rotex_cli.pipelines.dupes.pairs import PairsItem, register_pairs, shortlist_pairs
from rotex_cli.pipelines.dupes.results import Duplicate
from rotex_cli.pipelines.options import CommandOptions
from rotex_cli.registration.matching import (
    DEFAULT_MIN_CONFIDENCE,
    IDENTITY,
    MatchCriteria,
    Registration,
)
from rotex_cli.validation import declare_flag, declare_number, declare_path, make_argument_error

type Group = list[tuple[IndexedImage, Member]]  # the first is the original


@dataclass(frozen=True, kw_only=True)
class DupesOptions(CommandOptions):
    """`Index.dupes` describes the fields."""

    min_confidence: float = declare_number(DEFAULT_MIN_CONFIDENCE, maximum=1)
    similar: bool = declare_flag()
    redundant: bool = declare_flag()
    move_to: str | None = declare_path()

    def check_combinations(self) -> None:
        path = self.move_to
        if path is not None and (not path or (os.path.lexists(path) and not os.path.isdir(path))):
            raise make_argument_error("move_to", path, "a new or existing directory")


class _MatchGraphBuilder:
    """Finds the matching pairs within one collection, or between two."""

    def __init__(
        self, criteria: MatchCriteria, executor: Executor, progress: ProgressCallback
    ) -> None:
        self._criteria, self._executor, self._progress = criteria, executor, progress
        self.graph: dict[int, dict[int, Registration]] = defaultdict(dict)
        self.images: dict[int, IndexedImage] = {}
        self._tried_pairs = set[frozenset[int]]()

    def _add_edge(self, key: int, other_key: int, registration: Registration) -> None:
        self.graph[key][other_key], self.graph[other_key][key] = (
            registration,
            registration.compute_inverse(),
        )

    def _claim_pair(self, image: IndexedImage, other: IndexedImage) -> bool:
        """Record a pair as tried, and return whether it is new."""
        self.images |= {image.key: image, other.key: other}
        is_new = (keys := frozenset((image.key, other.key))) not in self._tried_pairs
        self._tried_pairs.add(keys)
        return is_new

    def add_identical_pairs(self, own: Collection, foreign: Collection) -> None:
        content_ids = (each.content_ids[each.image_ids] for each in (own, foreign))
        _, own_indices, foreign_indices = np.intersect1d(*content_ids, return_indices=True)
        image_ids = own.image_ids[own_indices].tolist(), foreign.image_ids[foreign_indices].tolist()
        for own_id, foreign_id in zip(*image_ids, strict=True):
            if (image := own.get_image(own_id)) and (other := foreign.get_image(foreign_id)):
                self._claim_pair(image, other)
                self._add_edge(image.key, other.key, IDENTITY)

    def add_matching_pairs(self, queries: Collection, references: Collection) -> None:
        task = functools.partial(register_pairs, self._criteria)
        self._progress("searching", 0, len(queries.snapshot))
        thread_count = self._executor.worker_count
        for shortlists in shortlist_pairs(queries.gallery, references.gallery, thread_count):
            items = []
            for image_id, shortlist in shortlists.items():
                if not (query := queries.get_image(image_id)):
                    continue
                candidates = [
                    (other, candidate.tile_matches)
                    for candidate in shortlist
                    if (other := references.get_image(candidate.image_id))
                    and other.digest != query.digest
                    and self._claim_pair(query, other)
                ]
                if candidates:
                    location = query.key, query.source, query.page, query.weight
                    items.append(PairsItem(*location, query=query, candidates=candidates))
            results = self._executor.map_unordered(
                task, items, len(items), lambda i, _: (i.key, {})
            )
            for done_count, (key, registrations) in enumerate(results, 1):
                self._progress("aligning", done_count, len(items))
                for other_key, registration in registrations.items():
                    self._add_edge(key, other_key, registration)


def _find_groups(
    collections: Sequence[Collection], options: DupesOptions, progress: ProgressCallback
) -> list[Group]:
    """Return the groups in the order of their first paths, with every byte-identical file."""
    criteria, is_cross_index = (
        MatchCriteria(min_confidence=options.min_confidence),
        len(collections) > 1,
    )
    member_lists: list[list[Member]] = []
    with AdaptiveExecutor(options.jobs) as executor:
        builder = _MatchGraphBuilder(criteria, executor, progress)
        if is_cross_index:
            builder.add_identical_pairs(*collections)
        for queries, references in zip(collections, reversed(collections), strict=True):
            builder.add_matching_pairs(queries, references)
        components = find_components(builder.images, builder.graph) if builder.graph else []
        task = functools.partial(build_groups, criteria, options.similar or is_cross_index)
        results = executor.map_unordered(task, components, len(components), _report_lost_component)
        for done_count, component_groups in enumerate(results, 1):
            progress("comparing", done_count, len(components))
            member_lists += component_groups
    grouped_keys = {member.key for members in member_lists for member in members}
    member_lists += [[Member(key)] for key in collections[0].identical_files.keys() - grouped_keys]
    identical_files = {k: files for c in collections for k, files in c.identical_files.items()}
    groups = []
    for members in member_lists:
        first, *others = (
            (image, member)
            for member in members
            for image in identical_files.get(member.key) or [builder.images[member.key]]
        )
        if any(image.is_foreign == is_cross_index for image, _ in others):
            groups.append([first, *sorted(others, key=lambda item: item[0].key)])
    return sorted(groups, key=lambda group: group[0][0].key)


def _report_lost_component(component: Component, reason: str) -> list[list[Member]]:
    path = format_display_path(component.images[component.key].path)
    logger.warning("cannot compare %s with its matches: %s", path, reason)
    return []


def _find_redundant_images(groups: Sequence[Group]) -> Iterator[tuple[IndexedImage, IndexedImage]]:
    """Yield (image, original) for each copy in the same colors that no group's first depends on.

    A first depends on every other name of its file, except on a symlink when it is not one itself.
    """

    def get_identity(image: IndexedImage) -> object:
        with contextlib.suppress(OSError):
            return get_file_identity(image.path)
        return None

    originals = [group[0][0] for group in groups]
    kept_files = {None, *map(get_identity, originals)}
    kept_symlinks = {None, *(get_identity(image) for image in originals if image.is_symlink)}
    for (original, _), *others in groups:
        for image, (_, _, verdict) in others:
            is_kept = get_identity(image) in (kept_symlinks if image.is_symlink else kept_files)
            if verdict.is_copy and verdict.has_same_color and not is_kept:
                yield image, original


def _select_images(snapshot: Snapshot, image_filter: ImageFilter, move_to: str | None) -> NDArray:
    """Return the mask of `image_filter`, without the images that are already in `move_to`."""
    is_selected = snapshot.select_images(image_filter)
    if move_to is None:
        return is_selected
    for source in map(snapshot.index_paths.to_absolute, snapshot.manifest.sources):
        if Path(source).resolve().is_relative_to(Path(move_to).resolve()):
            raise InvalidArgumentError(
                f"--move-to {move_to} contains the indexed path {format_display_path(source)}; "
                "name a separate directory"
            )
    with contextlib.suppress(RotexError):  # raised if no image is under `move_to`
        is_selected &= ~snapshot.select_images(ImageFilter(under=[move_to]))
    return is_selected


def find_duplicates(
    snapshot: Snapshot,
    against: Snapshot | None,
    options: DupesOptions,
    progress: ProgressCallback | None = None,
) -> list[Duplicate]:
    """Return the rows of `dupes` for `snapshot`, or between it and `against`."""
    if against and against.index_paths.file == snapshot.index_paths.file:
        raise InvalidArgumentError(
            f"--against {against.index_paths.given} is the index itself; "
            "omit it to compare within one index"
        )
    collections = [Collection(snapshot, _select_images(snapshot, options.filter, options.move_to))]
    if against:
        is_selected = _select_images(against, ImageFilter(), options.move_to)
        collections.append(Collection(against, is_selected, len(snapshot), is_foreign=True))
    groups = _find_groups(collections, options, progress or (lambda *_: None))
    redundant_pairs, destinations = list(_find_redundant_images(groups)), {}
    if options.move_to is not None:
        by_path = {image.path: (image, original) for image, original in redundant_pairs}
        if destinations := move_files(by_path.values(), options.move_to):
            logger.info(
                "moved %d files, listed in %s; run %s to update the index",
                len(destinations),
                os.path.join(options.move_to, LOG_NAME),
                collections[-1].snapshot.index_paths.format_index_command(),
            )
    redundant_keys = {(image.key, original.key) for image, original in redundant_pairs}
    rows = [
        Duplicate(
            *(number, format_display_path(image.path), *registration.round_pose()),
            corners=registration.map_corners(*image.size),
            page=image.page,
            confidence=round(registration.confidence, 3),
            identical=image.is_identical_to(group[0][0]),
            same_color=verdict.has_same_color,
            width=image.size[0],
            height=image.size[1],
            bytes=image.weight,
            index_path=format_display_path(collections[image.is_foreign].snapshot.index_paths.file),
            redundant=(image.key, group[0][0].key) in redundant_keys,
            overlap=round(verdict.overlap, 3),
            difference=verdict.difference,
            is_copy=verdict.is_copy,
            moved_to=(path := destinations.get(image.path)) and format_display_path(path),
        )
        for number, group in enumerate(groups, 1)
        for image, (_, registration, verdict) in group
    ]
    return [row for row in rows if row.redundant or not options.redundant]
