"""The loop over query images: expanding what the caller names, and running a task on each page."""

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rotex_cli.errors import UnreadableImageError
from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.imaging.discovery import list_images, split_page_suffix
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.loader import DecodedImage, ImageLoader, ImageSource
from rotex_cli.parallel.executors import ProgressCallback
from rotex_cli.parallel.selection import AdaptiveExecutor
from rotex_cli.pipelines.results import QueryResult

QUERY_BATCH_SIZE = 1000


@dataclass(frozen=True)
class QueryItem(WorkItem):
    """A query to decode. `key` is its index in the batch, and `name` its name in the output."""

    name: str = ""


class ItemOutput[T](NamedTuple):
    """A task's output for one `QueryItem`: a value for each page, or an error message."""

    key: int
    pages: Sequence[tuple[int | None, T]] = ()  # (page number in a multi-page file, value)
    error: str | None = None


type QueryTask[T] = Callable[[Sequence[QueryItem]], list[ItemOutput[T]]]
type QueryBatch[T] = list[tuple[QueryResult[Any], T | None]]  # None where the query failed


@dataclass(frozen=True)
class PageTask[T]:
    """A `QueryTask` that decodes each page with `loader`, and calls `process_page` on it.

    `process_page` must be picklable, and may raise `UnreadableImageError` to fail one query.
    """

    process_page: Callable[[QueryItem, MaskedImage], T]
    loader: ImageLoader

    def __call__(self, items: Sequence[QueryItem]) -> list[ItemOutput[T]]:
        return [self.process_item(item) for item in items]

    def process_item(self, item: QueryItem) -> ItemOutput[T]:
        try:
            pages = [
                (image.page, self.process_page(item, image))
                for image in self.loader.load_pages(item.source, item.page)
                if item.page in (None, image.page or 1)
            ]
        except UnreadableImageError as error:
            return _make_error_output(item, str(error))
        if not pages:
            return _make_error_output(item, f"the file has no page {item.page}; pages count from 1")
        return ItemOutput(item.key, pages)


def map_query_images[T](
    batches: Iterable[list[QueryResult[Any]]],
    task: QueryTask[T],
    jobs: int | None,
    progress: ProgressCallback | None = None,
    activity: str = "",
    find_cached: Callable[[QueryItem], ItemOutput[T] | None] = lambda _: None,
) -> Iterator[QueryBatch[T]]:
    """Run `task` on every query, in this process or in workers.

    Args:
        batches: Empty results, as `batch_queries` yields them.
        task: A picklable callable, usually a `PageTask`.
        jobs: The maximum number of worker processes; all cores if None.
        progress: Called with `activity`, the number of completed queries, and the total so far.
        find_cached: Returns an item's output if it is known without running `task`.

    Yields:
        For each batch, in input order, one empty result for each page with the task's value.
    """
    done_count = total_count = 0
    with AdaptiveExecutor(jobs) as executor:
        for results in batches:
            items = make_query_items(results)
            outputs = {output.key: output for output in map(find_cached, items) if output}
            items = [item for item in items if item.key not in outputs]
            total_count += len(items)
            for output in executor.map_unordered(task, items, len(items), _make_error_output):
                outputs[output.key] = output
                done_count += 1
                if progress:
                    progress(activity, done_count, total_count)
            batch: QueryBatch[T] = []
            for key, result in enumerate(results):
                result.error = result.error or outputs[key].error
                if result.error:
                    batch.append((result, None))
                else:
                    pages = outputs[key].pages
                    batch += [(make_page_result(result, page), value) for page, value in pages]
            yield batch


def batch_queries(images: Iterable[Any]) -> Iterator[list[QueryResult[Any]]]:
    """Yield an empty result for each query, in batches of at most `QUERY_BATCH_SIZE`.

    An iterator's next item may depend on the previous result, so a batch never spans two of its
    items (each an image, a directory or a list).
    """
    for group in [images] if isinstance(images, Collection) else map(wrap_single, images):
        yield from map(
            list, itertools.batched(expand_queries(group), QUERY_BATCH_SIZE, strict=False)
        )


def wrap_single(images: Any) -> Any:
    """Return one image as a list of one, and an iterable of images unchanged."""
    if isinstance(images, np.ndarray) and images.dtype.kind in "UO":  # such as a column of paths
        return images.ravel().tolist()
    is_file = hasattr(images, "read")
    is_single = is_file or isinstance(images, str | bytes | bytearray | DecodedImage)
    return images if isinstance(images, Iterable) and not is_single else [images]


def expand_queries(images: Iterable[ImageSource]) -> Iterator[QueryResult[Any]]:
    """Yield an empty result for each query. A directory expands to the images under it."""
    for image in images:
        if not isinstance(image, str | os.PathLike):
            yield _make_in_memory_query(image)
            continue
        name, page = split_page_suffix(os.fspath(image))
        paths = list_images(name)
        if not paths:
            yield QueryResult(name, name, error="no images in this directory; check the path")
        for path in paths:
            if os.path.exists(path) and not os.path.isfile(path):  # a pipe can be read only once
                with contextlib.suppress(OSError), open(path, "rb") as pipe:
                    yield QueryResult(path, pipe.read())
                    continue
            yield QueryResult(path if page is None else os.fspath(image), path, page)


def make_page_result(result: QueryResult[Any], page: int | None) -> QueryResult[Any]:
    """Return the result for one page. In a multi-page file its query is named `FILE#PAGE`."""
    if page and result.page is None:
        return QueryResult(f"{result.query}#{page}", result.source, page)
    result.page = page
    return result


def make_query_items(results: Sequence[QueryResult[Any]]) -> list[QueryItem]:
    """Return an item for each result that has no error yet, keyed by its index in `results`."""
    return [
        QueryItem(key, result.source, result.page, name=result.query)
        for key, result in enumerate(results)
        if not result.error
    ]


def _make_in_memory_query(image: Any) -> QueryResult[Any]:
    if hasattr(image, "read"):
        with contextlib.suppress(OSError, AttributeError, ValueError):
            image.seek(0)  # as Pillow does: after a write, the position is the end of the file
        with contextlib.suppress(OSError, ValueError):
            image = data if isinstance(data := image.read(), bytes) else image
    if isinstance(image, bytes | bytearray):
        return QueryResult("-", bytes(image))
    if isinstance(image, DecodedImage):
        return QueryResult("<array>", image)
    expected = "a path, bytes, an open binary file, a numpy array or a Pillow image"
    return QueryResult(f"<{type(image).__name__}>", b"", error=f"not an image; pass {expected}")


def _make_error_output(item: QueryItem, message: str) -> ItemOutput[Any]:
    return ItemOutput(item.key, error=message)
