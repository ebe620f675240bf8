"""The `query` pipeline: extract each query's descriptors, rank the index, and build the matches."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.snapshot import Snapshot
from rotex_cli.errors import InvalidArgumentError
from rotex_cli.extraction.tasks import PageFeatures
from rotex_cli.features import registry
from rotex_cli.features.protocols import MultiScale
from rotex_cli.imaging.loader import ImageSource
from rotex_cli.imaging.region import Region
from rotex_cli.parallel.executors import count_available_cores
from rotex_cli.pipelines.inputs import QueryBatch
from rotex_cli.pipelines.options import CommandOptions, declare_region
from rotex_cli.pipelines.query_descriptors import extract_query_descriptors
from rotex_cli.pipelines.results import Match, QueryResult, round_distance
from rotex_cli.retrieval.diffusion import NeighborGraph, Ranking
from rotex_cli.retrieval.fusion import ScaleFunction
from rotex_cli.retrieval.ranking import Ranker
from rotex_cli.stages import registry as stages
from rotex_cli.validation import declare_flag, declare_integer, declare_number, declare_string

type ValidQuery = tuple[QueryResult[Match], PageFeatures]

IMAGE_CACHE_SIZE = 2**16


@dataclass(frozen=True, kw_only=True)
class QueryOptions(CommandOptions):
    """`Index.query` documents the fields."""

    method: str | None = declare_string()
    n: int = declare_integer(5, minimum=1)
    metric: str | None = declare_string()  # each method checks it against its own
    max_distance: float | None = declare_number(None)
    region: Region | None = declare_region()
    exclude_self: bool = declare_flag()
    angles: bool = declare_flag()
    combine: bool = declare_flag()
    same_scale: bool = declare_flag()
    expand: bool = declare_flag()

    def check_combinations(self) -> None:
        if self.angles and self.combine:
            raise InvalidArgumentError("--combine has no single query angle; remove --angles")
        if self.expand and self.same_scale:
            raise InvalidArgumentError("--expand links images at any scale; remove --same-scale")


class _IndexedImage(NamedTuple):
    sort_key: tuple[bytes, int]  # breaks ties in distance
    path: str
    page: int | None
    label: str | None
    short_side: int  # of the original, in pixels
    pixel_size: float  # 0 if unknown


def _read_indexed_image(snapshot: Snapshot, image_id: int) -> _IndexedImage:
    path, page = snapshot.get_display_path(image_id)
    metadata = snapshot.reader.get_metadata()[image_id : image_id + 1][0]
    short_side = int(min(metadata["width"], metadata["height"]))
    sort_key, label = (os.fsencode(path), page or 0), snapshot.get_label(image_id)
    return _IndexedImage(sort_key, path, page, label, short_side, float(metadata["pixel_size"]))


class _Searcher:
    def __init__(self, snapshot: Snapshot, options: QueryOptions) -> None:
        self._snapshot, self._options = snapshot, options
        self._method_name = options.method or snapshot.get_default_method_name()
        # An unsupported metric is reported before a method that is not stored.
        for name in registry.parse_method_names(self._method_name):
            snapshot.get_method(name).resolve_metric(options.metric)
        galleries = snapshot.get_galleries(self._method_name)
        if options.same_scale and not any(isinstance(g.method, MultiScale) for g in galleries):
            raise InvalidArgumentError(
                f"--same-scale requires a multi-scale method, but --method is "
                f"{self._method_name!r}; use --method texture"
            )
        ranker = Ranker(galleries, options.metric, options.jobs or count_available_cores())
        self.ranker = ranker.apply_mask(snapshot.select_images(options.filter))
        self._graph = None
        if options.expand:
            has_default_metrics = ranker.metrics == [g.method.metrics[0] for g in galleries]
            model = snapshot.get_stored_model(stages.create_stage("graph"), self.ranker.galleries)
            self._graph = NeighborGraph(self.ranker, model if has_default_metrics else None)
        read_image = functools.partial(_read_indexed_image, snapshot)
        self._get_image = functools.lru_cache(IMAGE_CACHE_SIZE)(read_image)

    def _compute_downscale_factor(self, short_side: Any) -> Any:
        """Return the original pixels per pixel at the working resolution."""
        return np.maximum(1, short_side / self._snapshot.manifest.resolution)

    def _make_scale_function(self, pages: Sequence[PageFeatures]) -> ScaleFunction:
        """Return the scales for `--same-scale`.

        They equalize physical size if both images have a pixel size, and otherwise original pixels.
        """
        get_column = self._snapshot.get_metadata_column
        short_sides = np.minimum(get_column("width"), get_column("height"))
        factors, pixel_sizes = self._compute_downscale_factor(short_sides), get_column("pixel_size")
        query_factors = self._compute_downscale_factor(np.array([[min(p.size)] for p in pages]))
        query_pixel_sizes = np.array([[page.pixel_size or np.nan] for page in pages])

        def compute_scales(block: slice) -> NDArray[Any]:
            ratios = pixel_sizes[block] / query_pixel_sizes
            return np.where(ratios > 0, ratios, 1) * factors[block] / query_factors

        return compute_scales

    def _estimate_zooms(
        self, page: PageFeatures | None, image_ids: NDArray[Any], images: Sequence[_IndexedImage]
    ) -> list[float | None]:
        """Return the query's magnification relative to each image, in original pixels."""
        for gallery in self.ranker.galleries:
            if not (page and images and isinstance(gallery.method, MultiScale)):
                continue
            if self._options.same_scale:
                zooms = [image.pixel_size / (page.pixel_size or np.inf) or 1 for image in images]
            else:
                subset, query = (
                    gallery.load_subset(image_ids),
                    page.descriptors[gallery.method.name],
                )
                scales = gallery.method.estimate_scales(query, subset.descriptors[:], subset.counts)
                factors = self._compute_downscale_factor(np.array([i.short_side for i in images]))
                ratios = self._compute_downscale_factor(min(page.size)) / factors
                zooms = (scales * ratios).tolist()
            return [float(f"{zoom:.3g}") for zoom in zooms]
        return [None] * len(images)

    def _rank_images(self, queries: Sequence[ValidQuery]) -> Iterator[Ranking]:
        """Yield the top `n` images for each query, or once for all of them with `combine`."""
        snapshot, options, pages = self._snapshot, self._options, [page for _, page in queries]
        excluded = [
            snapshot.find_image_ids(result.source, result.page) if options.exclude_self else []
            for result, _ in queries
        ]
        if options.combine:
            excluded = [[image_id for image_ids in excluded for image_id in image_ids]]
        # Exclusion comes last, because the query's own image is the best seed of the diffusion.
        count = options.n + max(map(len, excluded))
        count = max(count, self._graph.shortlist_size if self._graph else 0)
        top_ids, top_distances = self.ranker.search_top_k(
            [page.descriptors for page in pages],
            min(count, len(snapshot)),
            combine=options.combine,
            scales=self._make_scale_function(pages) if options.same_scale else None,
        )
        rankings = [
            (image_ids[image_ids >= 0], distances[image_ids >= 0])
            for image_ids, distances in zip(top_ids, top_distances, strict=True)
        ]
        if self._graph:
            rankings = self._graph.rerank_batch(rankings)
        for (image_ids, distances), excluded_ids in zip(rankings, excluded, strict=True):
            order = distances.argsort(kind="stable")
            order = order[~np.isin(image_ids[order], excluded_ids)][: options.n]
            yield image_ids[order], distances[order]

    def _build_matches(
        self, query: str, page: PageFeatures | None, ranking: Ranking
    ) -> list[Match]:
        """Convert `ranking` to output rows. With no `page` they have no zoom."""
        image_ids, max_distance = ranking[0], self._options.max_distance
        distances = list(map(round_distance, ranking[1].tolist()))
        if max_distance is not None:
            distances = [distance for distance in distances if distance <= max_distance]
            image_ids = image_ids[: len(distances)]
        images = list(map(self._get_image, image_ids.tolist()))
        zooms = self._estimate_zooms(page, image_ids, images)
        rows = sorted(zip(distances, images, zooms, strict=True))
        method = self._method_name
        return [
            Match(
                query, rank, image.path, distance, image.label, method, page=image.page, zoom=zoom
            )
            for rank, (distance, image, zoom) in enumerate(rows, 1)
        ]

    def search_each(
        self, batches: Iterable[QueryBatch[PageFeatures]]
    ) -> Iterator[QueryResult[Match]]:
        """Yield one result per query."""
        for batch in batches:
            if queries := [(result, page) for result, page in batch if page]:
                for (result, page), ranking in zip(
                    queries, self._rank_images(queries), strict=True
                ):
                    result.results = self._build_matches(result.query, page, ranking)
            yield from (result for result, _ in batch)

    def search_combined(
        self, batches: Iterable[QueryBatch[PageFeatures]]
    ) -> Iterator[QueryResult[Match]]:
        """Yield the results of the unusable examples, and then one result for all the others."""
        queries: list[ValidQuery] = []
        for batch in batches:
            queries += [(result, page) for result, page in batch if page]
            yield from (result for result, page in batch if not page)
        if examples := [result for result, _ in queries]:
            name = "+".join(example.query for example in examples)
            (ranking,) = self._rank_images(queries)
            matches = self._build_matches(name, None if queries[1:] else queries[0][1], ranking)
            yield QueryResult(
                name, examples[0].source, examples[0].page, matches, examples=examples
            )


def query_images(
    snapshot: Snapshot, images: Iterable[ImageSource], options: QueryOptions
) -> Iterator[QueryResult[Match]]:
    """Return an iterator over the results for `images`, in input order."""
    searcher, resolution = _Searcher(snapshot, options), snapshot.manifest.resolution
    batches = extract_query_descriptors(
        images, searcher.ranker.galleries, resolution, options.region, options.jobs, snapshot
    )
    results = (searcher.search_combined if options.combine else searcher.search_each)(batches)
    if not options.angles:
        return results
    from rotex_cli.pipelines.query.angles import add_rotation_angles

    return add_rotation_angles(results, resolution, options.region)
