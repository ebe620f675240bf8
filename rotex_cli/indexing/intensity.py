"""Fitting an index's intensity scale, and finding the stored files that must be decoded again."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO

from rotex_cli.arrays import sample_evenly
from rotex_cli.database.configuration import get_intensity_scale
from rotex_cli.errors import UnreadableImageError
from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.imaging.decode_errors import translate_decoder_errors
from rotex_cli.imaging.formats import DECODER_VERSION, probe
from rotex_cli.imaging.intensity_scale import IntensityScale, SampleStatistics
from rotex_cli.imaging.loader import measure_samples
from rotex_cli.indexing.updater import IndexUpdater
from rotex_cli.log import logger

# For each file suffix, so that a few TIFFs among many JPEGs are measured too.
MAX_PROBED_FILES, MAX_MEASURED_FILES = 512, 64
INVALID_STAT_SIGNATURE = 0, 0, 0


def _test_header(updater: IndexUpdater, path: bytes, test: Callable[[BinaryIO], bool]) -> bool:
    """Apply `test` to the file. An unreadable file passes, since it may be readable later."""
    try:
        with translate_decoder_errors(), open(updater.index_paths.to_absolute(path), "rb") as file:
            return test(file)
    except UnreadableImageError as error:
        return error.transient


def _measure_items(items: Sequence[WorkItem]) -> list[list[SampleStatistics]]:
    return [measure_samples(item.source) for item in items]


def _measure_files(updater: IndexUpdater, paths: Iterable[bytes]) -> list[SampleStatistics]:
    """Return the statistics of an even sample of the deep files, measured by the workers."""
    paths_by_suffix = defaultdict(list)
    for path in sorted(paths):
        paths_by_suffix[os.path.splitext(path)[1].lower()].append(path)
    items: list[WorkItem] = []
    for group in paths_by_suffix.values():
        candidates = (group[index] for index in sample_evenly(len(group), MAX_PROBED_FILES))
        deep_paths = [path for path in candidates if _test_header(updater, path, probe.may_be_deep)]
        for index in sample_evenly(len(deep_paths), MAX_MEASURED_FILES):
            items.append(WorkItem(len(items), updater.index_paths.to_absolute(deep_paths[index])))
    if not items:
        return []
    results = updater.get_executor().map_unordered(_measure_items, items, len(items), lambda *_: [])
    return list(itertools.chain.from_iterable(results))


def _list_stored_files(updater: IndexUpdater) -> list[bytes]:
    return [
        path for path in updater.transaction.list_files(()) if path not in updater.changes.unread
    ]


def fit_index_scale(updater: IndexUpdater) -> bool:
    """Extend the manifest's intensity scale to the unread files. Return whether it changed."""
    stored_scale = get_intensity_scale(updater.manifest)
    statistics = _measure_files(updater, updater.changes.unread)
    if stored_scale is not None and all(map(stored_scale.suits_image, statistics)):
        return False
    statistics += _measure_files(updater, _list_stored_files(updater))
    scale = (stored_scale or IntensityScale()).refit_ranges(statistics)
    updater.manifest.intensity_scale = scale.to_json()
    return scale != stored_scale


def plan_decoding(updater: IndexUpdater) -> None:
    """Fit the intensity scale, and add to the unread files those that now decode differently."""
    manifest, transaction, changes = updater.manifest, updater.transaction, updater.changes
    has_new_scale = fit_index_scale(updater)
    has_new_decoders = manifest.decoder_version != DECODER_VERSION
    manifest.decoder_version = DECODER_VERSION
    if not (has_new_scale or has_new_decoders):
        return
    is_affected = probe.is_tiff_or_deep if has_new_decoders else probe.may_be_deep
    stale_paths = [p for p in _list_stored_files(updater) if _test_header(updater, p, is_affected)]
    for path in stale_paths:
        image_ids = transaction.find_image_ids(path)
        if path not in changes.unavailable:
            changes.unread[path] = transaction.get_stat_signature(image_ids[0])
        # A checkpoint stores this, so that the next update rereads whatever this one does not.
        transaction.set_stat_signature(image_ids, INVALID_STAT_SIGNATURE)
    if stale_paths:
        cause = "decoders have" if has_new_decoders else "intensity range has"
        count = len(stale_paths)
        logger.info("rereading %d file%s, as the %s changed", count, "s" * (count != 1), cause)
