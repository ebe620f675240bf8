"""The `group` pipeline: cluster a sample, and assign each other image by its nearest neighbors."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.snapshot import Snapshot
from rotex_cli.errors import InsufficientDataError
from rotex_cli.parallel import blas
from rotex_cli.parallel.executors import ProgressCallback, count_available_cores
from rotex_cli.parallel.threads import open_thread_map
from rotex_cli.pipelines.links import check_link_directory, write_link_directories
from rotex_cli.pipelines.options import CommandOptions
from rotex_cli.pipelines.results import Member, round_distance
from rotex_cli.retrieval.clustering import cluster_images
from rotex_cli.retrieval.gallery import find_common_images, split_into_batches
from rotex_cli.retrieval.ranking import Ranker
from rotex_cli.validation import declare_integer, declare_path, declare_string

MAX_CLUSTERED_IMAGES = 4000
MAX_GROUPS = 1000
VOTE_COUNT = 5  # neighbors that assign an image outside the sample
BATCH_SIZE = 512


@dataclass(frozen=True, kw_only=True)
class GroupOptions(CommandOptions):
    """`Index.group` documents the fields."""

    k: int | None = declare_integer(None, minimum=1, maximum=MAX_GROUPS)
    method: str | None = declare_string()
    link_into: str | None = declare_path()


def assign_groups(
    ranker: Ranker, image_ids: NDArray[Any], k: int | None, progress: ProgressCallback | None = None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each image's group index, and its distance from that group's exemplar."""
    sample_ids = np.sort(np.random.default_rng(0).permutation(image_ids)[:MAX_CLUSTERED_IMAGES])
    sample = ranker.load_subset(sample_ids)
    sample_groups, exemplar_ids = cluster_images(sample, k)
    exemplars = sample.load_subset(exemplar_ids)

    def assign_batch(batch: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        queries = ranker.read_queries(batch)
        indices = np.searchsorted(sample_ids, batch) % len(sample_ids)
        groups = sample_groups[indices]
        if len(unsampled := np.flatnonzero(sample_ids[indices] != batch)):
            neighbor_ids, _ = sample.search_top_k([queries[row] for row in unsampled], VOTE_COUNT)
            votes = sample_groups[neighbor_ids]
            vote_counts = (votes[:, None] == votes[:, :, None]).sum(2)
            groups[unsampled] = votes[np.arange(len(votes)), vote_counts.argmax(1)]
        return groups, exemplars.compute_distances(queries)[np.arange(len(batch)), groups]

    outputs = []
    with open_thread_map(ranker.threads) as thread_map:
        for output in thread_map(assign_batch, split_into_batches(image_ids, BATCH_SIZE)):
            outputs.append(output)
            if progress:
                progress("grouping", min(len(image_ids), BATCH_SIZE * len(outputs)), len(image_ids))
    groups, distances = map(np.concatenate, zip(*outputs, strict=True))
    return groups, distances


def _make_member(
    snapshot: Snapshot, image_id: int, number: int | None = None, distance: float | None = None
) -> Member:
    path, page = snapshot.get_display_path(image_id)
    label = snapshot.get_label(image_id)
    return Member(number, path, distance and round_distance(distance), label, page)


def group_images(
    snapshot: Snapshot, options: GroupOptions, progress: ProgressCallback | None
) -> list[Member]:
    """Return the groups by descending size, each exemplar first, then the textureless images."""
    if options.link_into is not None:
        check_link_directory(options.link_into, snapshot)
    is_selected = snapshot.select_images(options.filter)
    threads = options.jobs or count_available_cores()
    ranker = Ranker(snapshot.get_galleries(options.method), threads=threads)
    image_ids = find_common_images(ranker.apply_mask(is_selected).galleries)
    if not len(image_ids):
        raise InsufficientDataError(
            "the index has no textured images to group; add some with `rotex index`"
        )
    if len(image_ids) < (options.k or 1):
        raise InsufficientDataError(
            f"-k is {options.k}, but there are only {len(image_ids)} textured images; lower -k"
        )
    if progress:
        progress("grouping", 0, len(image_ids))
    with blas.limit_to_one_thread():  # makes the groups independent of the core count
        groups, distances = assign_groups(ranker, image_ids, options.k, progress)

    numbers = np.argsort(-np.bincount(groups), kind="stable").argsort()[groups] + 1
    order = np.lexsort((distances, numbers))
    rows = zip(*(column[order].tolist() for column in (image_ids, numbers, distances)), strict=True)
    members = [_make_member(snapshot, *row) for row in rows]
    is_selected[image_ids] = False
    members += [_make_member(snapshot, i) for i in np.flatnonzero(is_selected).tolist()]
    if options.link_into is not None:
        paths_by_group: dict[str | None, list[str]] = defaultdict(list)
        for member in members:
            paths_by_group[str(member.group) if member.group else None].append(member.path)
        write_link_directories(options.link_into, paths_by_group)
    return members
