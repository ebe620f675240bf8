"""`Index`, the Python API.

Each method validates its keywords as its command's options class, opens a snapshot, and calls the
command's pipeline. Pipelines are imported on use, which keeps the start-up of a query short.
"""

from __future__ import annotations  # `inspect.signature` must work without the deferred imports

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from rotex_cli.api.arguments import (
    Images,
    Names,
    Path,
    Paths,
    collect_rows,
    get_arguments,
    make_options,
)
from rotex_cli.database.catalog import Catalog
from rotex_cli.database.paths import IndexPaths
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.imaging.loader import ImageSource
from rotex_cli.imaging.region import Region
from rotex_cli.parallel.executors import ProgressCallback
from rotex_cli.pipelines import export
from rotex_cli.pipelines.inputs import wrap_single
from rotex_cli.pipelines.options import CommandOptions
from rotex_cli.pipelines.query import search
from rotex_cli.validation import convert_flag, convert_path

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from rotex_cli.evaluation.perturbations import PerturbationValues
    from rotex_cli.evaluation.results import Evaluation
    from rotex_cli.indexing.summary import Summary
    from rotex_cli.pipelines.dupes.results import Duplicate
    from rotex_cli.pipelines.find import Occurrence
    from rotex_cli.pipelines.outliers.results import Inspection, OperatingPoint
    from rotex_cli.pipelines.results import Location, Match, Member, QueryResult, Verdict
    from rotex_cli.pipelines.segment.results import Segment, Segmentation, SegmentedObject


class Index:
    """The index at `path`, else at $ROTEX_INDEX, else at ./rotex.h5.

    Each call sees the latest version of the index. In a `with` block the file stays open between
    calls, which makes them faster. Failures are raised as subclasses of `RotexError`. The `_each`
    methods instead put an image's error in its `QueryResult`, and continue.

    These parameters mean the same in every method:
        images: A path, `FILE#PAGE`, a directory, a file's bytes, an open binary file, a Pillow
            image, or an array of shape (height, width) or (height, width, bands); or several.
        method: A method's name, or several joined by "+". The default is `texture`, with `color`
            and `dino` if they are stored.
        region: X, Y, width and height of the part of each image to use, in pixels or percentages.
        label: Use only the indexed images that have one of these labels.
        under: Use only the indexed images under one of these directories.
        jobs: The number of cores to use; all by default.
        progress: Called with the name of an activity, the completed count and the total count.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._index_paths = IndexPaths(None if path is None else convert_path("path", path))
        self.path = self._index_paths.file
        self._context_depth = 0
        self._cached_snapshot: Snapshot | None = None

    def __repr__(self) -> str:
        return f"Index({self.path!r})"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.path,)

    def __enter__(self) -> Self:
        self._context_depth += 1
        return self

    def __exit__(self, *_: Any) -> None:
        self._context_depth -= 1
        if not self._context_depth:
            self._cached_snapshot = None  # it closes after the last call that uses it

    @contextlib.contextmanager
    def _open_snapshot(self) -> Iterator[Snapshot]:
        if not self._context_depth:
            with Snapshot(self._index_paths) as snapshot:
                yield snapshot
            return
        if (cached := self._cached_snapshot) is None or cached.is_outdated():
            cached = self._cached_snapshot = Snapshot(self._index_paths)
        cached.load_into_memory()
        yield cached

    def update(
        self,
        sources: Paths = (),
        methods: Names = (),
        *,
        settings: Mapping[str, Any] | None = None,
        exclude: Names = (),
        label_pattern: str | None = None,
        labels: Path | None = None,
        prune: bool = False,
        drop: Names = (),
        forget: Paths = (),
        jobs: int | None = None,
        scheduler: str | None = None,
        wait: float = 0,
        progress: ProgressCallback | None = None,
    ) -> Summary:
        """Create the index or add to it, and bring all of it up to date.

        Args:
            sources: Files and directories to add.
            methods: Methods to add. A new index has the default set if none is named.
            settings: Method settings, such as `{"vq.words": 200}`.
            exclude: Glob patterns of paths to skip.
            label_pattern: A regular expression that takes each label from the file name.
            labels: A CSV file of paths and labels.
            prune: Remove missing images even where their drive appears to be unmounted.
            drop: Methods to remove.
            forget: Sources to remove.
            scheduler: The address of a Dask scheduler whose workers extract the descriptors.
            wait: Seconds to wait for another update's lock.
        """
        from rotex_cli.indexing.options import UpdateOptions
        from rotex_cli.indexing.update import update_index

        options = make_options(UpdateOptions, locals())
        self._cached_snapshot = None  # Windows cannot replace an open file
        return update_index(self._index_paths, options, progress)

    def query(
        self,
        images: Images,
        method: str | None = None,
        n: int = 5,
        *,
        metric: str | None = None,
        max_distance: float | None = None,
        region: Region | None = None,
        exclude_self: bool = False,
        angles: bool = False,
        combine: bool = False,
        same_scale: bool = False,
        expand: bool = False,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
    ) -> list[Match]:
        """Return the `n` nearest indexed images for each image, nearest first.

        Args:
            metric: "euclidean", "intersection" or "cosine"; the method's own by default.
            max_distance: Omit matches that are farther than this.
            exclude_self: Omit the query's own file.
            angles: Add the rotation between the dominant orientations of query and match.
            combine: Treat all images as examples of one query.
            same_scale: Compare at one magnification, instead of at the best relative scale.
            expand: Rank by diffusion over the collection's nearest-neighbor graph.
        """
        return collect_rows(self.query_each(**get_arguments(locals())))

    def query_each(
        self,
        images: Images,
        method: str | None = None,
        n: int = 5,
        *,
        metric: str | None = None,
        max_distance: float | None = None,
        region: Region | None = None,
        exclude_self: bool = False,
        angles: bool = False,
        combine: bool = False,
        same_scale: bool = False,
        expand: bool = False,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
    ) -> Iterator[QueryResult[Match]]:
        """Like `query`, but yield a `QueryResult` for each image."""
        options = make_options(search.QueryOptions, locals())
        with self._open_snapshot() as snapshot:
            yield from search.query_images(snapshot, wrap_single(images), options)

    def classify(
        self,
        images: Images,
        method: str | None = None,
        *,
        max_distance: float | None = None,
        min_confidence: float | None = None,
        region: Region | None = None,
        link_into: Path | None = None,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
    ) -> list[Verdict]:
        """Return the predicted label of each image.

        Args:
            max_distance: Give no label to an image that is farther than this from its class.
            min_confidence: Give no label to an image whose confidence is below this.
            link_into: A new or empty directory, in which to make a directory of links per label.
        """
        return collect_rows(self.classify_each(**get_arguments(locals())))

    def classify_each(
        self,
        images: Images,
        method: str | None = None,
        *,
        max_distance: float | None = None,
        min_confidence: float | None = None,
        region: Region | None = None,
        link_into: Path | None = None,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
    ) -> Iterator[QueryResult[Verdict]]:
        """Like `classify`, but yield a `QueryResult` for each image."""
        from rotex_cli.pipelines.classify import ClassifyOptions, classify_images

        options = make_options(ClassifyOptions, locals())
        with self._open_snapshot() as snapshot:
            yield from classify_images(snapshot, wrap_single(images), options)

    def audit(
        self,
        method: str | None = None,
        *,
        max_distance: float | None = None,
        min_confidence: float | None = None,
        region: Region | None = None,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[Verdict]:
        """Return the indexed images whose label the others contradict, most confident first.

        `max_distance` and `min_confidence` omit the rows that `classify` would reject. `region`
        must be None, because the stored descriptors are of whole images. `label` and `under`
        select the images to check, each against all classes.
        """
        from rotex_cli.pipelines.classify import AuditOptions, audit_labels

        options = make_options(AuditOptions, locals())
        with self._open_snapshot() as snapshot:
            return audit_labels(snapshot, options, progress)

    def group(
        self,
        k: int | None = None,
        method: str | None = None,
        *,
        link_into: Path | None = None,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[Member]:
        """Cluster the indexed images into `k` groups, or into an estimated number if it is None.

        `link_into` is a new or empty directory, in which to make a directory of links per group.
        """
        from rotex_cli.pipelines.group import GroupOptions, group_images

        options = make_options(GroupOptions, locals())
        with self._open_snapshot() as snapshot:
            return group_images(snapshot, options, progress)

    def evaluate(
        self,
        methods: Names = (),
        n: int = 5,
        *,
        noise: PerturbationValues = (),
        rotate: PerturbationValues = (),
        scale: PerturbationValues = (),
        crop: PerturbationValues = (),
        shift: PerturbationValues = (),
        settings: Mapping[str, Any] | None = None,
        queries: int | None = None,
        seed: int = 0,
        expand: bool = False,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> Evaluation:
        """Score methods on clean and perturbed queries. The result's `scores` are the rows.

        Args:
            methods: The methods to score; the stored ones by default.
            n: The rank at which precision is measured.
            noise, rotate, scale, crop, shift: Strengths of each perturbation, one or several.
            settings: Method settings, as in `update`.
            queries: The maximum number of query images.
            seed: The seed of all random choices.
            expand: Rank as `query` does with `expand`.
        """
        from rotex_cli.evaluation.run import EvaluateOptions, evaluate_methods

        options = make_options(EvaluateOptions, locals())
        with self._open_snapshot() as snapshot:
            return evaluate_methods(snapshot, options, progress)

    def locate(
        self,
        images: Images,
        n: int = 5,
        *,
        region: Region | None = None,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[Location]:
        """Return up to `n` verified occurrences of each image in the indexed images."""
        return collect_rows(self.locate_each(**get_arguments(locals())))

    def locate_each(
        self,
        images: Images,
        n: int = 5,
        *,
        region: Region | None = None,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[QueryResult[Location]]:
        """Like `locate`, but yield a `QueryResult` for each image."""
        from rotex_cli.pipelines.locate.pipeline import LocateOptions, locate_images

        options = make_options(LocateOptions, locals())
        with self._open_snapshot() as snapshot:
            yield from locate_images(snapshot, wrap_single(images), options, progress)

    def dupes(
        self,
        against: Path | Index | None = None,
        *,
        similar: bool = False,
        redundant: bool = False,
        move_to: Path | None = None,
        min_confidence: float = 0.8,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[Duplicate]:
        """Return the groups of copies. The first image of a group is the one to keep.

        Args:
            against: Another index. Only groups that span both are returned. Implies `similar`.
            similar: Also return near-duplicates: overlapping views, and images that differ locally.
            redundant: Return only the rows whose files can be deleted without loss.
            move_to: A directory to move the redundant files into. Nothing is overwritten.
            min_confidence: The confidence that each image needs as a match of its group's first.
        """
        from rotex_cli.pipelines.dupes.pipeline import DupesOptions, find_duplicates

        options = make_options(DupesOptions, locals())
        with self._open_snapshot() as snapshot:
            if against is None:
                return find_duplicates(snapshot, None, options, progress)
            other_index = against if isinstance(against, Index) else Index(against)
            with other_index._open_snapshot() as other_snapshot:
                return find_duplicates(snapshot, other_snapshot, options, progress)

    def find(
        self,
        patches: Images,
        n: int = 5,
        *,
        max_distance: float | None = None,
        region: Region | None = None,
        exclude_self: bool = False,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[Occurrence]:
        """Return the `n` indexed images that best contain each patch's material, with its box.

        Args:
            patches: Images of one material each, or with a `region` that shows one.
            max_distance: Omit results that are farther than this.
            exclude_self: Omit the patch's own file.
        """
        return collect_rows(self.find_each(**get_arguments(locals(), "patches")))

    def find_each(
        self,
        images: Images,
        n: int = 5,
        *,
        max_distance: float | None = None,
        region: Region | None = None,
        exclude_self: bool = False,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[QueryResult[Occurrence]]:
        """Like `find`, but yield a `QueryResult` for each image."""
        from rotex_cli.pipelines.find import FindOptions, find_material

        options = make_options(FindOptions, locals())
        with self._open_snapshot() as snapshot:
            yield from find_material(snapshot, wrap_single(images), options, progress)

    def segment(
        self,
        images: Images,
        out: Path | None = None,
        *,
        scribbles: ImageSource | None = None,
        names: Names | None = None,
        objects: str | None = None,
        pixel_size: str | None = None,
        region: Region | None = None,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[Segment] | list[SegmentedObject]:
        """Return the area of each class in each image, or the size of each object.

        Args:
            out: A directory for masks. If None, no file is written.
            scribbles: A label image, or a directory of them, to learn from in place of the index.
                It annotates the image with its stem, or else the first of `images`.
            names: The classes of `scribbles`, in ascending order of value.
            objects: The class to split into objects.
            pixel_size: A length such as "7.3nm", in place of each file's own.
        """
        return collect_rows(self.segment_each(**get_arguments(locals())))

    def segment_each(
        self,
        images: Images,
        out: Path | None = None,
        *,
        scribbles: ImageSource | None = None,
        names: Names | None = None,
        objects: str | None = None,
        pixel_size: str | None = None,
        region: Region | None = None,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[QueryResult[Any]]:
        """Like `segment`, but yield a `QueryResult` for each image."""
        from rotex_cli.pipelines.segment.options import SegmentOptions
        from rotex_cli.pipelines.segment.pipeline import segment_images

        options = make_options(SegmentOptions, locals())
        yield from segment_images(self._open_snapshot, wrap_single(images), options, progress)

    def segment_image(
        self,
        image: ImageSource,
        *,
        page: int | None = None,
        scribbles: ImageSource | None = None,
        names: Names | None = None,
        objects: str | None = None,
        pixel_size: str | None = None,
        region: Region | None = None,
        label: Names = (),
        under: Paths = (),
    ) -> Segmentation:
        """Like `segment`, but return the masks of one image or `page` as arrays, with the rows."""
        from rotex_cli.pipelines.segment.options import SegmentOptions
        from rotex_cli.pipelines.segment.pipeline import compute_segmentation

        options = make_options(SegmentOptions, locals())
        return compute_segmentation(self._open_snapshot, image, page, options)

    def outliers(
        self,
        images: Images | None = None,
        out: Path | None = None,
        *,
        threshold: float = 1.0,
        calibrate: Images | None = None,
        area: str = "auto",
        method: str | None = None,
        region: Region | None = None,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[Inspection] | list[OperatingPoint]:
        """Return each image's anomaly score against the indexed references, highest first.

        Args:
            images: The images to score. If None, each indexed image is scored against the others.
            out: A directory for heat maps.
            threshold: Scores above this are flagged.
            calibrate: Known rejects. If given, `images` are the good ones, and the result is an
                `OperatingPoint` for each of a range of thresholds.
            area: "material" ignores a backdrop, "frame" does not, and "auto" decides from the
                references.
            method: "regions" or "regions+dino"; by default the latter where `dino` is stored.
            region: The part of each image, and of each reference, that is inspected.
        """
        arguments = get_arguments(locals())
        from rotex_cli.pipelines.outliers.operating_points import compute_operating_points
        from rotex_cli.pipelines.outliers.results import get_sort_key

        del arguments["calibrate"]
        rows = collect_rows(sorted(self.outliers_each(**arguments), key=get_sort_key))
        if calibrate is None:
            return rows
        arguments["images"] = calibrate
        rejects = collect_rows(self.outliers_each(**arguments))
        return compute_operating_points(rejects, rows, threshold)

    def outliers_each(
        self,
        images: Images | None = None,
        out: Path | None = None,
        *,
        threshold: float = 1.0,
        area: str = "auto",
        method: str | None = None,
        region: Region | None = None,
        label: Names = (),
        under: Paths = (),
        jobs: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[QueryResult[Inspection]]:
        """Like `outliers`, but yield a `QueryResult` for each image."""
        from rotex_cli.pipelines.outliers.options import OutlierOptions
        from rotex_cli.pipelines.outliers.pipeline import find_outliers

        options = make_options(OutlierOptions, locals())
        with self._open_snapshot() as snapshot:
            queries = None if images is None else wrap_single(images)
            yield from find_outliers(snapshot, queries, options, progress)

    def heat_map(
        self,
        image: ImageSource,
        *,
        page: int | None = None,
        area: str = "auto",
        method: str | None = None,
        region: Region | None = None,
        label: Names = (),
        under: Paths = (),
    ) -> NDArray[np.float32]:
        """Return the scores of `outliers` over one image or `page`, at the working resolution."""
        from rotex_cli.pipelines.outliers.options import OutlierOptions
        from rotex_cli.pipelines.outliers.pipeline import compute_heat_map

        options = make_options(OutlierOptions, locals())
        with self._open_snapshot() as snapshot:
            return compute_heat_map(snapshot, image, options)

    def features(
        self, method: str | None = None, *, label: Names = (), under: Paths = ()
    ) -> export.Features:
        """Return one vector an image: `path`, `label`, `vector`, `page` and `pixel_size_um`."""
        return export.concatenate_features(
            list(self.features_each(method, label=label, under=under))
        )

    def features_each(
        self, method: str | None = None, *, label: Names = (), under: Paths = ()
    ) -> Iterator[export.Features]:
        """Like `features`, but yield a few thousand images at a time."""
        options = make_options(CommandOptions, locals())
        with self._open_snapshot() as snapshot:
            yield from export.iter_feature_batches(snapshot, method, options.filter)

    def info(self, check: bool = False, *, label: Names = (), under: Paths = ()) -> dict[str, Any]:
        """Describe the index. With `check`, first verify all of its checksums."""
        options = make_options(CommandOptions, locals())
        with self._open_snapshot() as snapshot:
            if convert_flag("check", check):
                snapshot.reader.verify_checksums()
            return snapshot.get_info(options.filter)

    def paths(self, *, label: Names = (), under: Paths = ()) -> Iterator[str]:
        """Yield the path of each indexed file once."""
        options = make_options(CommandOptions, locals())
        with self._open_snapshot() as snapshot:
            yield from snapshot.iter_display_paths(options.filter)

    @contextlib.contextmanager
    def catalog(self) -> Iterator[Catalog]:
        """Give the server access by image ID to the index as it is when the block starts."""
        with self._open_snapshot() as snapshot:
            yield Catalog(snapshot)
