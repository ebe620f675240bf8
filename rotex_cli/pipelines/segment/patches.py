"""Training on the labelled images of an index, each of which shows one material."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import sample_evenly
from rotex_cli.database.snapshot import ImageFilter, Snapshot
from rotex_cli.errors import InsufficientDataError, InvalidArgumentError, UnreadableImageError
from rotex_cli.features.regions import encoding
from rotex_cli.features.regions.feature_maps import FeatureLevel
from rotex_cli.features.regions.method import LAYERS, SMALL_POOLING, Regions
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.parallel.threads import open_thread_map
from rotex_cli.pipelines.segment.models import SegmentationModel, find_common_pixel_size
from rotex_cli.pipelines.segment.pixel_classifier import MAX_CLASSES, Example, PixelClassifier
from rotex_cli.pipelines.segment.texture_model import TextureExample, TextureModel

MAX_EXAMPLES_PER_CLASS = 24
MAX_DECODED_EXAMPLES = 96  # in all; each class gets at least one
MIN_TEXTURE_PIXELS = 32  # shorter side of a patch whose descriptors are used
MAX_CROP_PIXELS = 128  # side of the part of a patch whose pixels are sampled


def _read_texture_example(
    snapshot: Snapshot, image_id: int, label: int, scale: float
) -> TextureExample:
    """Return the stored descriptors of the layer whose scale is nearest to `scale`."""
    descriptors = snapshot.get_gallery(Regions.name).get_descriptors(image_id)
    layers = [n for n in np.unique(descriptors["layer"]) if LAYERS[n].pooling == SMALL_POOLING]
    layer = min(layers, key=lambda n: abs(np.log(scale / LAYERS[n].scale)))
    descriptors = encoding.select_layers(descriptors, layer)
    return TextureExample(label, descriptors["vector"], descriptors["share"])


def _crop_span(span: slice) -> slice:
    margin = max(0, span.stop - span.start - MAX_CROP_PIXELS) // 2
    return slice(span.start + margin, span.stop - margin)


def _load_example(
    snapshot: Snapshot, image_id: int, label: int, loader: ImageLoader
) -> Example | None:
    """Return the middle of an indexed file, or `None` if it is unreadable."""
    try:
        image = loader.load_image(*snapshot.get_display_path(image_id))
    except UnreadableImageError:
        return None
    rows, columns = map(_crop_span, image.inscribed_box)
    level = FeatureLevel.from_image(image).crop_level((rows, columns))
    return Example(level, np.full(level.gray.shape, label, np.uint8))


def _select_examples(snapshot: Snapshot, image_filter: ImageFilter) -> dict[str, NDArray[np.intp]]:
    """Return the IDs of the example images of each label."""
    label_ids = snapshot.reader.labels
    is_usable = snapshot.select_images(image_filter) & (label_ids >= 0)
    present = np.unique(label_ids[is_usable])
    if not len(present):
        raise InsufficientDataError(
            "segment learns from labelled images, and the index has none; give --scribbles, or "
            "index a patch of each material in a directory of its name"
        )
    if len(present) > MAX_CLASSES:
        raise InvalidArgumentError(
            f"a mask holds {MAX_CLASSES} classes, and the index has {len(present)} labels; "
            "select some with --label or --under"
        )
    members = (np.flatnonzero(is_usable & (label_ids == label_id)) for label_id in present)
    return {
        snapshot.manifest.labels[label_id]: ids[sample_evenly(len(ids), MAX_EXAMPLES_PER_CLASS)]
        for label_id, ids in zip(present, members, strict=True)
    }


def fit_from_patches(
    snapshot: Snapshot, image_filter: ImageFilter, loader: ImageLoader, thread_count: int
) -> SegmentationModel:
    """Fit to the labelled images that pass `image_filter`, at the coarsest class's indexed scale.

    Texture comes from the stored descriptors, and pixels from the files. If a class has no readable
    file, texture alone separates the classes.
    """
    members = _select_examples(snapshot, image_filter)
    counts = snapshot.get_gallery(Regions.name).counts
    sides = np.minimum(*map(snapshot.get_metadata_column, ("width", "height")))
    factors = np.maximum(1, sides / snapshot.manifest.resolution)
    factor = max(float(np.median(factors[ids])) for ids in members.values())
    decoded_count = max(1, MAX_DECODED_EXAMPLES // len(members))
    tasks = [
        (image_id, label, replace(loader, resolution=max(1, round(sides[image_id] / factor))))
        for label, ids in enumerate(members.values(), 1)
        for image_id in ids[sample_evenly(len(ids), decoded_count)].tolist()
    ]
    with open_thread_map(thread_count) as thread_map:
        loaded = thread_map(lambda task: _load_example(snapshot, *task), tasks)
        examples = [example for example in loaded if example]
    loaded_labels = {int(example.marks.max()) for example in examples}
    unreadable_labels = [name for n, name in enumerate(members, 1) if n not in loaded_labels]
    min_side = 0 if unreadable_labels else MIN_TEXTURE_PIXELS * factor
    texture_examples = [
        _read_texture_example(snapshot, image_id, label, factors[image_id] / factor)
        for label, ids in enumerate(members.values(), 1)
        for image_id in ids[(counts[ids] > 0) & (sides[ids] >= min_side)].tolist()
    ]
    texture = TextureModel.fit(texture_examples) if texture_examples else None
    if not unreadable_labels:
        classifier = PixelClassifier.fit(examples, len(members), texture)
    elif texture and len(np.unique(texture.labels)) == len(members):
        classifier = PixelClassifier.from_texture(texture)
    else:
        raise InsufficientDataError(
            f"no file of the label {unreadable_labels[0]!r} is readable, and some patches are too "
            "small for stored descriptors; restore the files, or run `rotex index`"
        )
    pixel_sizes = snapshot.get_metadata_column("pixel_size")[np.concatenate([*members.values()])]
    return SegmentationModel(
        list(members), classifier, factor, find_common_pixel_size(pixel_sizes.tolist())
    )
