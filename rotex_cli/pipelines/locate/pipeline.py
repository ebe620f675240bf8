"""The `locate` pipeline: shortlist indexed images by their tiles, then verify them on pixels."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.paths import IndexPaths
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.errors import RotexError, UnreadableImageError
from rotex_cli.extraction.tasks import EXTRACTION_BATCH_SIZE
from rotex_cli.features.tiles.method import ImageRegion, Tiles, extract_query_features
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.loader import ImageLoader, ImageSource
from rotex_cli.imaging.region import Region
from rotex_cli.log import logger
from rotex_cli.parallel.executors import ProgressCallback, count_available_cores
from rotex_cli.pipelines.inputs import (
    ItemOutput,
    QueryBatch,
    QueryItem,
    QueryTask,
    batch_queries,
    map_query_images,
)
from rotex_cli.pipelines.locate.occurrences import (
    MIN_COVERAGE,
    Occurrence,
    SamplerLoader,
    find_occurrences,
)
from rotex_cli.pipelines.options import CommandOptions, declare_region
from rotex_cli.pipelines.results import Location, QueryResult
from rotex_cli.registration.flat_regions import extract_flat_regions
from rotex_cli.registration.sampling import ImageSampler
from rotex_cli.retrieval.inverted_file import InvertedFile, Neighbors
from rotex_cli.retrieval.shortlist import Candidate, Shortlists
from rotex_cli.validation import declare_integer

QUERY_TILE_COUNT, FLAT_REGION_TILE_COUNT = 3000, 1200
NPROBE = 8
MAX_TILE_DISTANCE = 0.5
DISTANCE_WEIGHT = 0.1
MAX_SEARCH_DEPTH = 200  # a larger `n` does not widen the search
# Each of these is increased in proportion to `n`.
BASE_NEIGHBOR_COUNT, BASE_CANDIDATE_COUNT = 8, 10
BASE_VOTE_COUNT, VOTES_PER_RESULT = 32, 4
CACHED_IMAGE_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class LocateOptions(CommandOptions):
    """`Index.locate` describes the fields."""

    n: int = declare_integer(5, minimum=1)
    region: Region | None = declare_region()


@dataclass
class PageOutput:
    """The result for one page of a query."""

    is_textureless: bool = False
    locations: list[Location] = field(default_factory=list)  # with an empty `query`
    warnings: list[str] = field(default_factory=list)
    is_outdated: bool = False  # the worker found another version of the index, and did no search


class _PendingQuery(NamedTuple):
    image: MaskedImage
    tiles: NDArray
    output: PageOutput


def _compute_vote_weights(neighbors: Neighbors, k: int) -> NDArray:
    """Weight each neighbor by its margin over the k-th, as in Lowe's ratio test:

        weight = kth_distance - distance + DISTANCE_WEIGHT * (MAX_TILE_DISTANCE - distance)

    A tile on a straight edge is near a thousand others, and so gives little weight to any.
    """
    queries, distances = neighbors["query_index"], neighbors["distance"]
    counts = np.bincount(queries)
    kth_distances = np.where(counts == k, distances[counts.cumsum() - 1], MAX_TILE_DISTANCE)
    return kth_distances[queries] - distances + DISTANCE_WEIGHT * (MAX_TILE_DISTANCE - distances)


def _get_index_version(snapshot: Snapshot) -> tuple[int, ...]:
    status = snapshot.reader.file_stat
    return status.st_ino, status.st_size, status.st_mtime_ns


class LocateTask:
    """A `QueryTask` that searches for several queries per scan of the index.

    A worker process that unpickles it opens the index file again.
    """

    def __init__(self, snapshot: Snapshot, options: LocateOptions, thread_count: int = 1) -> None:
        self._snapshot, self._options = snapshot, options
        (gallery,) = snapshot.get_galleries(Tiles.name, options.filter)
        self._inverted_file = InvertedFile(gallery, thread_count)

    def __reduce__(self) -> tuple[Any, ...]:
        path, version = self._snapshot.index_paths.file, _get_index_version(self._snapshot)
        return _reopen_task, (path, version, self._options)

    def __call__(self, items: Sequence[QueryItem]) -> list[ItemOutput[PageOutput]]:
        outputs: list[ItemOutput[PageOutput]] = []
        warnings: list[str] = []
        load_sampler = functools.lru_cache(CACHED_IMAGE_COUNT)(
            functools.partial(self._load_sampler, warnings)
        )
        queries = (query for item in items for query in self._extract_queries(item, outputs))
        for batch in itertools.batched(queries, EXTRACTION_BATCH_SIZE, strict=False):
            shortlists = self._build_shortlists([query.tiles for query in batch])
            for index, (image, _, output) in enumerate(batch):
                output.locations = self._locate_image(
                    image, shortlists.get(index, []), load_sampler
                )
                output.warnings = warnings
        return outputs

    def _extract_queries(
        self, item: QueryItem, outputs: list[ItemOutput[PageOutput]]
    ) -> Iterator[_PendingQuery]:
        """Yield the pages of `item` that have tiles, and append its output to `outputs`."""
        loader = ImageLoader(self._snapshot.manifest.resolution, region=self._options.region)
        pages = []
        try:
            for image in loader.load_pages(item.source, item.page):
                pages.append((image.page, output := PageOutput(image.is_flat)))
                if not image.is_flat and len(tiles := _extract_tiles(image, QUERY_TILE_COUNT)):
                    yield _PendingQuery(image, tiles, output)
            outputs.append(ItemOutput(item.key, pages))
        except UnreadableImageError as error:
            outputs.append(ItemOutput(item.key, error=str(error)))

    def _build_shortlists(self, tiles_per_query: Sequence[NDArray]) -> dict[int, list[Candidate]]:
        tiles, depth = np.concatenate(tiles_per_query), min(self._options.n, MAX_SEARCH_DEPTH)
        k = BASE_NEIGHBOR_COUNT + depth
        neighbors = self._inverted_file.search_top_k(tiles["vector"], NPROBE, k, MAX_TILE_DISTANCE)
        if not len(neighbors):
            return {}
        query_ids = np.repeat(np.arange(len(tiles_per_query)), list(map(len, tiles_per_query)))
        shortlists = Shortlists(
            neighbors,
            _compute_vote_weights(neighbors, k),
            tiles[neighbors["query_index"]],
            query_ids[neighbors["query_index"]],
            max_votes=BASE_VOTE_COUNT + VOTES_PER_RESULT * depth,
            max_repeats=depth,
        )
        return shortlists.select_candidates(BASE_CANDIDATE_COUNT + depth)

    def _locate_image(
        self, image: MaskedImage, shortlist: Sequence[Candidate], load_sampler: SamplerLoader
    ) -> list[Location]:
        matches = find_occurrences(ImageSampler(image), shortlist, load_sampler, self._options.n)
        if sum(registration.overlaps[0] for _, registration in matches) < MIN_COVERAGE:
            matches += self._find_logos(image, load_sampler, {image_id for image_id, _ in matches})
        matches.sort(key=lambda match: (-round(match[1].confidence, 3), match[0]))
        return [
            self._build_location(rank, image.size, match)
            for rank, match in enumerate(matches[: self._options.n], 1)
        ]

    def _find_logos(
        self, scene: MaskedImage, load_sampler: SamplerLoader, excluded_ids: set[int]
    ) -> list[Occurrence]:
        """Find foreground objects that are drawn directly on `scene`.

        Their stored tiles have a plain background, and so have those of the scene's flat regions.
        """

        def load_foreground_object(image_id: int) -> ImageSampler | None:
            sampler = None if image_id in excluded_ids else load_sampler(image_id)
            return sampler if sampler and sampler.background is not None else None

        if not (flat_regions := extract_flat_regions(scene)):
            return []
        tiles = _extract_tiles(flat_regions, FLAT_REGION_TILE_COUNT)
        shortlist = self._build_shortlists([tiles]).get(0, [])
        query = ImageSampler(flat_regions)
        return find_occurrences(query, shortlist, load_foreground_object, self._options.n)

    def _load_sampler(self, warnings: list[str], image_id: int) -> ImageSampler | None:
        item = self._snapshot.get_item(image_id)
        try:
            loader = ImageLoader(self._snapshot.manifest.resolution)
            return ImageSampler(loader.load_image(item.source, item.page))
        except UnreadableImageError as error:
            path, _ = self._snapshot.get_display_path(image_id)
            warnings.append(f"cannot compare with {path}: {error}")
            return None

    def _build_location(self, rank: int, size: tuple[int, int], match: Occurrence) -> Location:
        image_id, registration = match
        path, page = self._snapshot.get_display_path(image_id)
        (metadata,) = self._snapshot.reader.get_metadata()[image_id : image_id + 1]
        reference_size = int(metadata["width"]), int(metadata["height"])
        return Location(
            *("", rank, path, *registration.round_pose()),
            center=registration.map_points(np.array([complex(*size) / 2]))[0],
            corners=registration.map_corners(*size),
            confidence=round(registration.confidence, 3),
            page=page,
            perspective=registration.perspective,
            query_corners=registration.compute_inverse().map_corners(*reference_size),
        )


def _extract_tiles(image: MaskedImage, count: int) -> NDArray:
    return extract_query_features(ImageRegion.from_image(image), count)


def _reopen_task(
    path: str, version: tuple[int, ...], options: LocateOptions
) -> QueryTask[PageOutput]:
    """Return a worker's task. If the index at `path` is no longer `version`, it does no search."""
    with contextlib.suppress(RotexError):
        if _get_index_version(snapshot := Snapshot(IndexPaths(path))) == version:
            return LocateTask(snapshot, options)
    outdated = [(None, PageOutput(is_outdated=True))]
    return lambda items: [ItemOutput(item.key, outdated) for item in items]


def locate_images(
    snapshot: Snapshot,
    images: Iterable[ImageSource],
    options: LocateOptions,
    progress: ProgressCallback | None = None,
) -> Iterator[QueryResult[Location]]:
    """Yield the verified occurrences of each page of `images`, in order.

    Every result comes from `snapshot`, even if an update replaces the index file meanwhile.
    """
    task = LocateTask(snapshot, options, options.jobs or count_available_cores())
    logged_warnings = set[str]()

    def collect_results(
        batches: Iterable[QueryBatch[PageOutput]],
    ) -> Iterator[QueryResult[Location]]:
        for result, output in itertools.chain.from_iterable(batches):
            if output and output.is_outdated:
                yield from collect_results(map_query_images([[result]], task, jobs=1))
                continue
            if output:
                for warning in sorted(set(output.warnings) - logged_warnings):
                    logger.warning("%s", warning)
                    logged_warnings.add(warning)
                result.textureless = output.is_textureless
                result.results = [row._replace(query=result.query) for row in output.locations]
            yield result

    queries = batch_queries(images)
    yield from collect_results(map_query_images(queries, task, options.jobs, progress, "locating"))
