"""Exported vectors, as text records or as a NumPy archive."""

import contextlib
import zipfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from rotex_cli import files
from rotex_cli.pipelines.export import Features
from rotex_cli.reports import text

ARCHIVE_COMMENT = b"rotex export"  # marks an archive that a later export may replace


def iter_records(batches: Iterable[Features]) -> Iterator[text.Record]:
    """Yield one record for each image, with its vector rounded to 7 decimals."""
    for batch in batches:
        columns = batch._replace(vector=batch.vector.astype(float).round(7).tolist())
        for row in zip(*columns, strict=True):
            yield dict(zip(Features._fields, row, strict=True))


def _is_export(file: BinaryIO) -> bool:
    with contextlib.suppress(zipfile.BadZipFile):
        return zipfile.ZipFile(file).comment == ARCHIVE_COMMENT
    return False


def check_export_path(path: str) -> None:
    """Raise `OutputError` if `path` is not writable, or holds anything but an export."""
    files.check_output_path(path, "export", _is_export)


def save_archive(path: str, features: Features) -> None:
    """Write arrays that load without pickle: a missing label is "", page 0, pixel size NaN."""
    with files.open_replacement(path) as file:
        np.savez(
            file,
            path=np.array(features.path, str),
            label=np.array([label or "" for label in features.label], str),
            vector=features.vector,
            page=np.array([page or 0 for page in features.page], np.int32),
            pixel_size_um=np.array(features.pixel_size_um, np.float64),
        )
        with zipfile.ZipFile(file, "a") as archive:
            archive.comment = ARCHIVE_COMMENT
