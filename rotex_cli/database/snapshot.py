"""A read-only view of an index: its images, galleries and stage models."""

import contextlib
import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import sample_evenly
from rotex_cli.database import configuration
from rotex_cli.database.paths import IndexPaths, find_nearest_ancestor, format_display_path
from rotex_cli.errors import InvalidArgumentError, MissingMethodError
from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.features import registry
from rotex_cli.features.base import FittedMethod, Method, Model
from rotex_cli.imaging.discovery import canonicalize_path, get_file_identity, split_page_suffix
from rotex_cli.imaging.intensity_scale import IntensityScale
from rotex_cli.log import logger
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.stages import registry as stages
from rotex_cli.stages.base import Stage
from rotex_cli.stages.method_model import MethodModelStage
from rotex_cli.storage.reader import IndexReader
from rotex_cli.storage.schema import METADATA_DTYPE, PENDING

MOVE_CHECK_SAMPLE_SIZE = 5  # files looked up to detect that the index or its images have moved


class ImageFilter(NamedTuple):
    """Selects the images that have any `label` and lie `under` any path. Empty selects all."""

    label: Sequence[str] = ()
    under: Sequence[str] = ()


class Snapshot:
    """An open index, unaffected by later updates of the file. Threads may share one."""

    def __init__(self, index_paths: IndexPaths) -> None:
        self.index_paths = index_paths
        self.reader = IndexReader(index_paths.file)
        self.manifest = self.reader.manifest
        self._galleries: dict[str, Gallery] = {}
        self._models: dict[str, Model] = {}
        self._metadata_columns: dict[str, NDArray[Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.reader.close()

    def __len__(self) -> int:
        return self.reader.image_count

    def __bool__(self) -> bool:
        return True  # even with no images

    @functools.cached_property
    def intensity_scale(self) -> IntensityScale | None:
        """The mapping to 8 bits that the index's deep images share, if it has one."""
        return configuration.get_intensity_scale(self.manifest)

    def is_outdated(self) -> bool:
        """Return whether the file has been replaced since this snapshot was opened."""
        with contextlib.suppress(OSError):
            file_stats = os.stat(self.index_paths.file), self.reader.file_stat
            return len({(s.st_ino, s.st_size, s.st_mtime_ns) for s in file_stats}) > 1
        return True

    def load_into_memory(self) -> None:
        """Cache the descriptors of the galleries in use, to save reading and verifying them."""
        for gallery in list(self._galleries.values()):
            gallery.descriptors = gallery.load_into_memory().descriptors

    def get_item(self, image_id: int) -> WorkItem:
        """Return a work item with the image's absolute path and page, keyed by `image_id`."""
        path, page = self.reader.read_path_and_page(image_id)
        return WorkItem(image_id, self.index_paths.to_absolute(path), page or None)

    def get_display_path(self, image_id: int) -> tuple[str, int | None]:
        """Return the image's path as the commands print it, and its page."""
        path, page = self.reader.read_path_and_page(image_id)
        return format_display_path(self.index_paths.to_absolute(path)), page or None

    def get_label(self, image_id: int) -> str | None:
        label_id = self.reader.labels[image_id]
        return self.manifest.labels[label_id] if label_id >= 0 else None

    def get_metadata_column(self, name: str) -> NDArray[Any]:
        """Return the (images,) field `name` of METADATA_DTYPE; zeros if the format lacks it."""
        if name not in self._metadata_columns:
            metadata = self.reader.get_metadata()
            if name in (metadata.dtype.names or ()):
                blocks = (block[name].copy() for block in metadata.iter_blocks())
                column = np.concatenate([metadata[:0][name], *blocks])
            else:
                column = np.zeros(len(self), METADATA_DTYPE[name])
            self._metadata_columns[name] = column
        return self._metadata_columns[name]

    def _find_id_range(self, start_path: bytes, stop_path: bytes) -> slice:
        return slice(self.reader.bisect_paths(start_path), self.reader.bisect_paths(stop_path))

    def _find_file_range(self, absolute: str) -> slice:
        stored = self.index_paths.to_stored(absolute)
        return self._find_id_range(stored, stored + b"\0")

    def _find_directory_range(self, stored: bytes) -> slice:
        return self._find_id_range(stored + b"/", stored + b"0")  # "0" is the byte after "/"

    def find_image_ids(self, source: object, page: int | None = None) -> list[int]:
        """Return the IDs of `page` of the file `source`, under any of its names or links."""
        if not isinstance(source, str):
            return []
        image_ids = set(range(len(self))[self._find_file_range(canonicalize_path(source))])
        with contextlib.suppress(OSError):
            file_stat, identity = os.stat(source), get_file_identity(source)
            same_time = np.flatnonzero(
                self.get_metadata_column("mtime_ns") == file_stat.st_mtime_ns
            )
            is_same_size = self.get_metadata_column("size")[same_time] == file_stat.st_size
            for item in map(self.get_item, same_time[is_same_size].tolist()):
                with contextlib.suppress(OSError):
                    if item.page == page and get_file_identity(str(item.source)) == identity:
                        image_ids.add(item.key)
        return sorted(image_id for image_id in image_ids if self.get_item(image_id).page == page)

    def _select_by_label(self, label: str) -> NDArray[np.bool_]:
        if label not in self.manifest.labels:
            import difflib

            similar = difflib.get_close_matches(label, self.manifest.labels, 1)
            hint = f"did you mean {similar[0]!r}?" if similar else "`rotex info` lists them"
            raise InvalidArgumentError(f"the index has no label {label!r}; {hint}")
        return self.reader.labels == self.manifest.labels.index(label)

    def _select_by_path(self, under: str) -> NDArray[np.bool_]:
        path, page = split_page_suffix(under)
        mask = np.zeros(len(self), bool)
        for absolute in {os.path.abspath(path), canonicalize_path(path), os.path.realpath(path)}:
            stored = os.fsencode(self.index_paths.to_stored_source(absolute))
            if find_nearest_ancestor(self.index_paths.directory, {absolute}):
                # It contains the index, so only stored paths with one more ".." lie outside it.
                outside = self._find_directory_range(b"../" * stored.count(b"..") + b"..")
                mask[: outside.start] = mask[outside.stop :] = True
            else:
                mask[self._find_directory_range(stored)] = True
                mask[self._find_file_range(absolute)] = True
        if page:
            mask &= self.reader.read_pages() == page
        if not mask.any():
            raise InvalidArgumentError(f"the index has no images under {under}; check the path")
        return mask

    def select_images(self, image_filter: ImageFilter) -> NDArray[np.bool_]:
        """Return the (images,) mask of `image_filter`."""
        mask = np.ones(len(self), bool)
        if image_filter.label:
            mask &= functools.reduce(np.logical_or, map(self._select_by_label, image_filter.label))
        if image_filter.under:
            mask &= functools.reduce(np.logical_or, map(self._select_by_path, image_filter.under))
        return mask

    def iter_display_paths(self, image_filter: ImageFilter) -> Iterator[str]:
        """Yield the path of each file that `image_filter` selects, once."""
        paths = itertools.compress(self.reader.iter_paths(), self.select_images(image_filter))
        for path, _ in itertools.groupby(paths):
            yield format_display_path(self.index_paths.to_absolute(path))

    def get_method(self, name: str) -> Method:
        return configuration.create_method(name, self.manifest)

    def get_default_method_name(self) -> str:
        return registry.get_default_method(configuration.list_stored_methods(self.manifest))

    def require_methods(self, names: Iterable[str]) -> None:
        """Raise `MissingMethodError`, with all that are missing, unless `names` are stored."""
        stored = configuration.list_stored_methods(self.manifest)
        if missing := [name for name in names if name not in stored]:
            command = self.index_paths.format_index_command("-m", ",".join(missing))
            raise MissingMethodError(
                f"the index {self.index_paths.given} has no {' or '.join(missing)} features; "
                f"add them with {command}",
                missing,
            )

    def get_galleries(
        self, name: str | None, image_filter: ImageFilter | None = None
    ) -> list[Gallery]:
        """Return a gallery for each method in `name`, such as "texture+color"; None is the default.

        Images outside `image_filter` keep their IDs and have no descriptors.
        """
        names = registry.parse_method_names(name or self.get_default_method_name())
        mask = self.select_images(image_filter or ImageFilter())
        self.require_methods(names)
        return [self.get_gallery(part).apply_mask(mask) for part in names]

    def get_gallery(self, name: str) -> Gallery:
        """Return the gallery of method `name`, or raise `MissingMethodError`."""
        if name not in self._galleries:
            gallery = self._open_gallery(name)
            if isinstance(gallery.method, FittedMethod):
                model = self._load_or_fit_model(MethodModelStage(gallery.method), [gallery])
                gallery = gallery.with_model(model)
            self._galleries[name] = gallery
        return self._galleries[name]

    def _open_gallery(self, name: str) -> Gallery:
        method, index_paths = self.get_method(name), self.index_paths
        self.require_methods([name])
        if not configuration.is_current(method, self.manifest):
            raise MissingMethodError(
                f"the {name} features of {index_paths.given} are from another version of the "
                f"method; recompute them with {index_paths.format_index_command()}",
                [name],
            )
        features = self.reader.open_features(name)
        if pending_count := np.count_nonzero(features.counts == PENDING):
            logger.warning(
                "%d of %d images have no %s features yet, and are left out; run %s",
                *(pending_count, len(self), name, index_paths.format_index_command()),
            )
        if not self._galleries:
            self._warn_if_moved()
        return Gallery(method, features)

    def _warn_if_moved(self) -> None:
        image_ids = sample_evenly(len(self), MOVE_CHECK_SAMPLE_SIZE).tolist()
        paths = [str(self.get_item(image_id).source) for image_id in image_ids]
        if paths and not any(map(os.path.exists, paths)):
            logger.warning(
                "the images of %s are not at their stored paths, such as %s; if the index or the "
                "images have moved, move them back or run %s",
                self.index_paths.given,
                format_display_path(paths[0]),
                self.index_paths.format_index_command("DIRECTORY"),
            )

    def get_stored_model(self, stage: Stage, galleries: Sequence[Gallery]) -> Model | None:
        """Return the stage's stored model, if it is current and `galleries` are its full inputs."""
        by_name = {gallery.method.name: gallery for gallery in galleries}
        is_unfiltered = all(g is self._galleries.get(name, g) for name, g in by_name.items())
        signature = stages.get_stage_signature(stage, by_name)
        if not is_unfiltered or len(signature["inputs"]) < len(galleries):
            return None
        if not signature.items() <= self.manifest.stages.get(stage.name, {}).items():
            return None
        return self._models.setdefault(stage.name, self.reader.open_model(stage.name))

    def _load_or_fit_model(self, stage: Stage, galleries: Sequence[Gallery]) -> Model:
        if (model := self.get_stored_model(stage, galleries)) is not None:
            return model
        by_name = {gallery.method.name: gallery for gallery in galleries}
        return stages.fit_stages([stage], by_name, self.reader.labels)[stage.name]

    def get_model(self, name: str, galleries: Sequence[Gallery] | None = None) -> Model:
        """Return the model of stage `name`: the stored one, or else one fitted now.

        `galleries` replaces the stage's default inputs, for other methods or a filtered set.
        """
        stage = stages.create_stage(name)
        input_names = stage.select_inputs(configuration.list_stored_methods(self.manifest))
        input_names = input_names or stage.select_inputs(registry.REGISTRY)[:1]
        if galleries and list(galleries) != [*map(self._galleries.get, input_names)]:
            return self._load_or_fit_model(stage, galleries)
        if name not in self._models:
            inputs = [*map(self.get_gallery, input_names)]
            self._models[name] = self._load_or_fit_model(stage, inputs)
        return self._models[name]

    def get_pixel_sizes_um(self) -> list[float | None]:
        """Return each image's pixel size in micrometers, to 6 digits, or None if unknown."""
        sizes, inverse = np.unique(self.get_metadata_column("pixel_size"), return_inverse=True)
        micrometers = [float(f"{size * 1e6:.6g}") or None for size in sizes.tolist()]
        return [micrometers[position] for position in inverse.tolist()]

    def get_info(self, image_filter: ImageFilter) -> dict[str, Any]:
        """Return the fields of `rotex info`. The counts cover the images of `image_filter`."""
        manifest, mask = self.manifest, self.select_images(image_filter)
        label_counts = np.bincount(self.reader.labels[mask] + 1, minlength=len(manifest.labels) + 1)
        stored = configuration.list_stored_methods(manifest)
        method_names = [name for name in (*registry.REGISTRY, *stored) if name in stored]
        pixel_sizes = Counter(filter(None, itertools.compress(self.get_pixel_sizes_um(), mask)))

        def format_path(stored_path: str) -> str:
            return format_display_path(self.index_paths.to_absolute(stored_path))

        return {
            "images": int(mask.sum()),
            "labels": {
                label: count
                for label, count in zip(manifest.labels, label_counts[1:].tolist(), strict=True)
                if count
            },
            "methods": {name: manifest.methods[name]["settings"] for name in method_names},
            "skipped": [
                {"path": format_path(path), "reason": record["reason"]}
                for path, record in self.reader.read_skipped().items()
            ],
            "format_version": self.reader.format_version,
            "textureless": int(self.get_metadata_column("flat")[mask].sum()),
            "sources": [*map(format_path, manifest.sources)],
            "exclude": manifest.exclude,
            "label_pattern": manifest.label_pattern,
            "resolution": manifest.resolution,
            "bytes": self.reader.file_stat.st_size,
            "label_file": manifest.label_file and format_path(manifest.label_file),
            "stages": sorted(manifest.stages.keys() - manifest.methods.keys()),
            "pixel_sizes": [
                {"pixel_size_um": size, "images": count}
                for size, count in sorted(pixel_sizes.items())
            ],
        }
