"""The `find` command: the indexed images that contain the material of a patch, and where."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.snapshot import Snapshot
from rotex_cli.features.backbone.filter_bank import CELL_SIZE
from rotex_cli.features.base import Descriptors
from rotex_cli.features.metrics import compute_squared_distances
from rotex_cli.features.regions import encoding, material_descriptors
from rotex_cli.features.regions.feature_maps import FeatureLevel
from rotex_cli.features.regions.method import LAYERS, MATERIAL_LAYERS, Regions
from rotex_cli.features.regions.windows import Windows, compute_box_weights
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.intensity import is_flat
from rotex_cli.imaging.loader import ImageLoader, ImageSource
from rotex_cli.imaging.region import Region
from rotex_cli.parallel.executors import ProgressCallback
from rotex_cli.pipelines.inputs import PageTask, QueryItem, batch_queries, map_query_images
from rotex_cli.pipelines.options import CommandOptions, declare_region
from rotex_cli.pipelines.region_masks import get_region_bounds
from rotex_cli.pipelines.results import QueryResult, round_distance
from rotex_cli.stages import sketches
from rotex_cli.validation import declare_flag, declare_integer, declare_number

PATCH_SCALES = 2 ** (np.arange(1, -9, -1) / 2)
MIN_PATCH_PIXELS = 19  # shorter side of a reduced patch
MAX_PATCH_PIXELS = 256  # side of the central part that is described
CONTEXT_PIXELS = 24  # margin around a region, as input to the filters
MAX_GRAY_CHROMA = 2  # quantized units; a patch with no more chroma matches any color
MIN_SHARE = 0.005
MAX_PENALIZED_OCTAVES = 2
IMAGE_BLOCK_SIZE = 250
QUERY_BATCH_SIZE = 32  # queries for each scan of the index

# Squared distances, in quantized units.
UNIT_AREA_VARIANCE = 2.5e6  # a descriptor's sampling variance, times its patch's area in pixels
MAX_VARIANCE = 3500
OCTAVE_PENALTY = 600  # for each octave of scale between the patch and the image
MATCH_MARGIN = 3000  # a descriptor within this of the best match counts toward `share`,
MAX_MATCH_DISTANCE = 7000  # up to this distance


@dataclass(frozen=True, kw_only=True)
class FindOptions(CommandOptions):
    """See `Index.find`."""

    n: int = declare_integer(5, minimum=1)
    max_distance: float | None = declare_number(None)
    region: Region | None = declare_region()
    exclude_self: bool = declare_flag()


class Occurrence(NamedTuple):
    """One indexed image that contains a material. Fields are in the order of the output."""

    query: str
    rank: int
    path: str
    distance: float
    label: str | None
    box: tuple[int, int, int, int]  # x, y, width and height, in the upright image at full size
    share: float
    page: int | None = None


class PatchDescriptors(NamedTuple):
    """The material descriptor of one patch at S scales."""

    vectors: NDArray[np.float32]  # (S, dimensions)
    log_scales: NDArray[np.float32]  # (S,) log2 of each scale, relative to the original pixels
    variance: float

    @property
    def weights(self) -> NDArray[np.float32]:
        weights = material_descriptors.SEARCH_WEIGHTS.copy()
        if np.abs(self.vectors[:, material_descriptors.CHROMA_COLUMNS]).max() <= MAX_GRAY_CHROMA:
            weights[material_descriptors.CHROMA_COLUMNS] = 0
        return weights

    def compute_distances(
        self, descriptors: Descriptors, log_downscales: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the (N,) squared distances d at the best scale, and the (N,) ranking costs.

        The cost is d - variance * log(share), whose second term is the prior of a Gaussian mixture.
        A small patch is near one of many small areas by chance, so it favors large areas.
        `log_downscales` is log2 of the downscale factor of each descriptor's image.
        """
        weights, layer_scales = self.weights, np.log2([layer.scale for layer in LAYERS], dtype="f4")
        distances = compute_squared_distances(
            self.vectors * weights, descriptors["vector"] * weights
        )
        log_scales = layer_scales[descriptors["layer"]] - log_downscales
        octaves = np.minimum(np.abs(self.log_scales[:, None] - log_scales), MAX_PENALIZED_OCTAVES)
        distances = (distances + octaves * (OCTAVE_PENALTY + self.variance)).min(0).clip(0)
        shares = descriptors["share"] / np.float32(encoding.FIXED_POINT_SCALE)
        return distances, distances - self.variance * np.log(shares.clip(MIN_SHARE, 1))


def _describe_window(
    full_level: FeatureLevel, bounds: NDArray[np.float64], scale: float
) -> NDArray[np.float32]:
    """Return the descriptor at `scale` of the window with `bounds` (left, top, right, bottom)."""
    center = (bounds[:2] + bounds[2:]) / 2
    size = np.minimum(bounds[2:] - bounds[:2], MAX_PATCH_PIXELS / scale)
    radius = size / 2 + CONTEXT_PIXELS / scale
    start, stop = (center - radius).clip(0).astype(int), np.ceil(center + radius).astype(int)
    level = full_level.crop_level(
        (slice(start[1], stop[1]), slice(start[0], stop[0]))
    ).rescale_level(scale)
    center_cells, size_cells = (center - start) * scale / CELL_SIZE, size * scale / CELL_SIZE
    weights = [
        compute_box_weights(center_cells[[axis]], size_cells[axis], cell_count)
        for axis, cell_count in zip((1, 0), level.grid_shape, strict=True)
    ]
    windows = Windows(level, *weights)
    if not windows.coverage.any():  # the patch lies outside the mask, which is then ignored
        windows = Windows(FeatureLevel(level.gray, level.rgb), *weights)
    return np.asarray(material_descriptors.compute_material_vectors(windows)[0, 0])


def extract_patch_descriptors(
    loader: ImageLoader, region: Region | None, item: QueryItem, image: MaskedImage
) -> PatchDescriptors | None:
    """Describe `region` of `image`, or all of it. Return `None` if it has no texture."""
    bounds = get_region_bounds(image, region)
    if region and image.downscale_factor > 1:  # decode the region again, at a higher resolution
        start = (bounds[:2] - CONTEXT_PIXELS).clip(0)
        size = np.minimum(bounds[2:] + CONTEXT_PIXELS, image.size) - start
        context = [*start.tolist(), *size.tolist()]
        loader = replace(loader, resolution=min(image.gray.shape), region=context)
        image, bounds = loader.load_image(item.source, image.page), bounds - np.tile(start, 2)
    level, bounds = FeatureLevel.from_image(image), bounds / image.downscale_factor
    left, top, right, bottom = np.rint(bounds).astype(int).tolist()
    if is_flat(image.gray[top:bottom, left:right]):
        return None
    width, height = right - left, bottom - top
    is_usable = (PATCH_SCALES * min(width, height) >= MIN_PATCH_PIXELS) | (PATCH_SCALES >= 1)
    scales = PATCH_SCALES[is_usable]
    return PatchDescriptors(
        np.array([_describe_window(level, bounds, scale) for scale in scales]),
        np.log2(scales / image.downscale_factor, dtype=np.float32),
        min(MAX_VARIANCE, UNIT_AREA_VARIANCE / (width * height)),
    )


class _MaterialSearch:
    """Ranks the images of a snapshot that pass the filter."""

    def __init__(self, snapshot: Snapshot, options: FindOptions) -> None:
        self.snapshot, self.options = snapshot, options
        self.gallery = snapshot.get_gallery(Regions.name)
        is_candidate = snapshot.select_images(options.filter) & (self.gallery.counts > 0)
        self.image_ids = np.flatnonzero(is_candidate)
        self.sizes = np.column_stack([*map(snapshot.get_metadata_column, ("width", "height"))])
        downscale_factors = np.maximum(1, self.sizes.min(1) / snapshot.manifest.resolution)
        self.log_downscales = np.log2(downscale_factors, dtype=np.float32)

    def _read_materials(self, image_ids: NDArray[np.intp]) -> tuple[Descriptors, NDArray[np.intp]]:
        """Return the material descriptors of `image_ids`, and the image ID of each."""
        descriptors = self.gallery.read_descriptors(image_ids)
        is_material = descriptors["layer"] < MATERIAL_LAYERS.stop
        owner_ids = np.repeat(image_ids, self.gallery.counts[image_ids])
        return descriptors[is_material], owner_ids[is_material]

    def _compute_costs(
        self, patches: list[PatchDescriptors], image_ids: NDArray[np.intp]
    ) -> NDArray[np.float32]:
        """Return the (patches, images) minimum costs."""
        costs = np.empty((len(patches), len(image_ids)), np.float32)
        for start in range(0, len(image_ids), IMAGE_BLOCK_SIZE):
            block = slice(start, start + IMAGE_BLOCK_SIZE)
            descriptors, owner_ids = self._read_materials(image_ids[block])
            offsets = np.searchsorted(owner_ids, image_ids[block])
            for patch, row in zip(patches, costs, strict=True):
                _, block_costs = patch.compute_distances(
                    descriptors, self.log_downscales[owner_ids]
                )
                row[block] = np.minimum.reduceat(block_costs, offsets)
        return costs

    def _locate_material(
        self, patch: PatchDescriptors, image_id: int
    ) -> tuple[tuple[int, int, int, int], float]:
        """Return the box around the best match, and the fraction of the image that matches."""
        descriptors, owner_ids = self._read_materials(np.array([image_id]))
        distances, costs = patch.compute_distances(descriptors, self.log_downscales[owner_ids])
        best = costs.argmin()
        limit = min(distances[best] + MATCH_MARGIN, MAX_MATCH_DISTANCE + 2 * patch.variance)
        is_match = distances <= max(limit, distances[best])
        is_match &= descriptors["layer"] == descriptors["layer"][best]
        matches = descriptors[is_match]
        box = encoding.merge_connected_boxes(matches["box"], int(costs[is_match].argmin()))
        share = min(1, float(matches["share"].sum()) / encoding.FIXED_POINT_SCALE)
        return encoding.decode_box(box, self.sizes[image_id]), round(share, 4)

    def _add_occurrences(
        self,
        result: QueryResult[Occurrence],
        patch: PatchDescriptors,
        image_ids: NDArray[np.intp],
        costs: NDArray[np.float32],
    ) -> None:
        snapshot, options = self.snapshot, self.options
        order = np.argsort(costs, kind="stable")
        if options.exclude_self:
            own_ids = snapshot.find_image_ids(result.source, result.page)
            order = order[~np.isin(image_ids[order], own_ids)]
        for rank, index in enumerate(order[: options.n], 1):
            distance = round_distance(
                np.sqrt(costs[index]) / material_descriptors.QUANTIZATION_SCALE
            )
            if options.max_distance is not None and distance > options.max_distance:
                break
            image_id = int(image_ids[index])
            (path, page), label = snapshot.get_display_path(image_id), snapshot.get_label(image_id)
            box, share = self._locate_material(patch, image_id)
            result.results.append(
                Occurrence(result.query, rank, path, distance, label, box, share, page)
            )

    def fill_results(self, queries: list[tuple[QueryResult[Occurrence], PatchDescriptors]]) -> None:
        """Add the best occurrences to each result: by one scan, or by a shortlist for each."""
        shortlist_size = max(sketches.SHORTLIST_SIZE, 10 * self.options.n)
        if len(self.image_ids) <= shortlist_size:
            costs = self._compute_costs([patch for _, patch in queries], self.image_ids)
            for (result, patch), row in zip(queries, costs, strict=True):
                self._add_occurrences(result, patch, self.image_ids, row)
            return
        model = self.snapshot.get_model(sketches.Sketches.name)
        for result, patch in queries:
            shortlist = sketches.select_shortlist(
                model, patch.vectors, self.image_ids, shortlist_size
            )
            (row,) = self._compute_costs([patch], shortlist)
            self._add_occurrences(result, patch, shortlist, row)


def find_material(
    snapshot: Snapshot,
    patches: Iterable[ImageSource],
    options: FindOptions,
    progress: ProgressCallback | None = None,
) -> Iterator[QueryResult[Occurrence]]:
    """Yield the occurrences in `snapshot` of the material of each of `patches`, in order."""
    search = _MaterialSearch(snapshot, options)
    loader = ImageLoader(
        snapshot.manifest.resolution, full_color=True, intensity_scale=snapshot.intensity_scale
    )
    task = PageTask(functools.partial(extract_patch_descriptors, loader, options.region), loader)
    for batch in map_query_images(batch_queries(patches), task, options.jobs, progress, "finding"):
        for group in itertools.batched(batch, QUERY_BATCH_SIZE, strict=False):
            if queries := [(result, patch) for result, patch in group if patch]:
                search.fill_results(queries)
            for result, patch in group:
                result.textureless = not (patch or result.error)
                yield result
