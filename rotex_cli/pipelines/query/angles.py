"""`query --angles`: the rotation of each query relative to each of its matches."""

import functools
from collections.abc import Iterable, Iterator

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.imaging.region import Region
from rotex_cli.log import logger
from rotex_cli.pipelines.results import Match, QueryResult
from rotex_cli.registration.orientation import (
    OrientationSpectrum,
    compute_orientation_spectrum,
    estimate_rotation,
)

CACHED_SPECTRA = 1024


def _compute_spectrum(image: MaskedImage) -> OrientationSpectrum:
    return compute_orientation_spectrum(image.gray[image.inscribed_box])


def add_rotation_angles(
    results: Iterable[QueryResult[Match]], resolution: int, region: Region | None
) -> Iterator[QueryResult[Match]]:
    """Fill in `angle` and `period` of each match that shares an orientation with its query.

    `resolution` is the index's working resolution, and `region` the part of each query to use.
    """

    @functools.lru_cache(CACHED_SPECTRA)
    def load_reference_spectrum(path: str, page: int | None) -> OrientationSpectrum | None:
        try:
            return _compute_spectrum(ImageLoader(resolution).load_image(path, page))
        except UnreadableImageError as error:
            logger.warning("no angle for %s: %s", path, error)
            return None

    query_loader = ImageLoader(resolution, region=region)
    for result in results:
        if result.results:
            query = _compute_spectrum(query_loader.load_image(result.source, result.page))
            for index, match in enumerate(result.results):
                reference = load_reference_spectrum(match.path, match.page)
                if reference and (rotation := estimate_rotation(query, reference)):
                    angle, period = rotation
                    angle = round(angle, 1) % period
                    result.results[index] = match._replace(angle=angle, period=period)
        yield result
