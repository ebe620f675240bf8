"""Build an index of up to a million images from the descriptors of real ones.

    python -m benchmarks.large_index DATA/photos large.h5 --images 100000 -m texture,color

The files of IMAGE_DIRECTORY are copied to `large/0000/` and indexed. The other images lie in
`large/0001/` and onwards, as hard links to those files, so that an update has files to scan. Each
has the labels, levels and tile positions of its file, a digest of its own, and descriptors that
blend two real images. Only the images of `large/0000/` can be confirmed against their pixels.
"""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np

from rotex_cli import Index
from rotex_cli.arrays import compute_offsets, rank_within_groups
from rotex_cli.features.texture.encoding import VECTOR_COLUMNS
from rotex_cli.storage.reader import IndexReader
from rotex_cli.storage.schema import FeatureSet, ImageTable
from rotex_cli.storage.writer import write_index

BLEND_WEIGHT_RANGE = 0.2, 0.6  # of the second image
TILE_BLEND_WEIGHT = 0.4


def _blend_unit_vectors(first, second, weights):
    """Return the int8 blend of (rows, D) vectors, with the norms of `first`."""
    first = first.astype(np.float32)
    blend = first + weights * (second - first)
    squared_norms = (np.einsum("ij,ij->i", vectors, vectors) for vectors in (first, blend))
    blend *= np.sqrt(next(squared_norms) / np.maximum(next(squared_norms), 1))[:, None]
    return np.rint(blend, out=blend).clip(-127, 127).astype(np.int8)


class _BlendedDescriptors:
    """A method's descriptors for the large index, generated one slice at a time."""

    def __init__(self, name, seed_features, partner_ids, weights):
        """`partner_ids` and `weights` give each image's second seed image, and its weight."""
        self._name, self._partner_ids, self._weights = name, partner_ids, weights
        self._rows, self._seed_counts = seed_features.descriptors[:], seed_features.counts
        self._seed_offsets = compute_offsets(self._seed_counts)
        self._seed_ids = np.repeat(np.arange(len(self._seed_counts)), self._seed_counts)
        self._ranks = rank_within_groups(self._seed_ids)
        self.counts = np.resize(self._seed_counts, len(partner_ids))
        self.shape, self.dtype = (int(self.counts.sum()), *self._rows.shape[1:]), self._rows.dtype

    def __getitem__(self, row_slice):
        row_numbers = np.arange(*row_slice.indices(self.shape[0]))
        copy_numbers, seed_rows = np.divmod(row_numbers, len(self._rows))
        rows = self._rows.take(seed_rows, 0)
        real_count = np.count_nonzero(copy_numbers == 0)
        image_ids = copy_numbers * len(self._seed_counts) + self._seed_ids[seed_rows]
        if real_count < len(rows):
            self._blend_rows(rows[real_count:], seed_rows[real_count:], image_ids[real_count:])
        return rows

    def _blend_rows(self, rows, seed_rows, image_ids):
        if self._name == "tiles":  # from many images, so that no two images share a geometry
            rng = np.random.default_rng(image_ids[0])
            first, second = self._rows.take(rng.integers(len(self._rows), size=(2, len(rows))))
            rows["vector"] = _blend_unit_vectors(
                first["vector"], second["vector"], TILE_BLEND_WEIGHT
            )
            rows["word"] = first["word"]
            return
        partner_ids, weights = self._partner_ids[image_ids], self._weights[image_ids, None]
        ranks = np.minimum(self._ranks[seed_rows], self._seed_counts[partner_ids] - 1)
        partners = self._rows.take(self._seed_offsets[partner_ids] + ranks, 0)
        if self._name == "texture":
            vector = np.s_[:, VECTOR_COLUMNS]
            rows[vector] = _blend_unit_vectors(rows[vector], partners[vector], weights)
        elif rows.dtype.names:
            rows["vector"] = _blend_unit_vectors(rows["vector"], partners["vector"], weights)
        elif self._seed_counts.max() == 1:
            rows[:] = (1 - weights) * rows + weights * partners


def _link_copies(image_directory, root, image_count):
    """Fill `root` with `image_count` files: copies of the images, and then links to the copies."""
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(image_directory, root / "0000", copy_function=shutil.copyfile)
    files = sorted(os.fspath(p) for p in (root / "0000").rglob("*") if p.is_file())
    for number in range(len(files), image_count):
        copy_number, file_number = divmod(number, len(files))
        link = files[file_number].replace(str(root / "0000"), str(root / f"{copy_number:04}"), 1)
        os.makedirs(os.path.dirname(link), exist_ok=True)
        os.link(files[file_number], link)


def build_large_index(image_directory, path, image_count, methods=()):
    """Write the index `path`, of `image_count` images, with `methods` or the default set.

    `image_directory` holds single-page images and nothing else. The files go in a directory named
    as `path` without its suffix, and are reused by a later call for the same count.
    """
    path = Path(path).absolute()
    root, seed_path = path.with_suffix(""), path.with_suffix(".seed.h5")
    if sum(len(names) for _, _, names in os.walk(root)) != image_count:
        _link_copies(image_directory, root, image_count)
    seed_index = Index(seed_path)
    if seed_path.exists() and methods and set(seed_index.info()["methods"]) != set(methods):
        seed_path.unlink()
    seed_index.update(root / "0000", methods)

    seed, rng = IndexReader(str(seed_path)), np.random.default_rng(0)
    seed_table, manifest = seed.read_table(), seed.manifest
    copy_count = -(-image_count // seed.image_count)
    roots = [f"{root.name}/{number:04}" for number in range(copy_count)]
    suffixes = [stored.removeprefix(os.fsencode(roots[0])) for stored in seed_table.paths]
    paths = [os.fsencode(prefix) + suffix for prefix in roots for suffix in suffixes][:image_count]
    columns = seed_table.pages, seed_table.labels, seed_table.metadata
    table = ImageTable(paths, *(np.resize(column, image_count) for column in columns))
    digests = table.metadata["digest"][seed.image_count :]
    digests[:] = rng.integers(256, size=digests.shape)

    seed_features = {name: seed.open_features(name) for name in manifest.methods}
    usable_ids = np.flatnonzero(np.all([f.counts > 0 for f in seed_features.values()], axis=0))
    partner_ids = rng.choice(usable_ids, image_count)
    weights = rng.uniform(*BLEND_WEIGHT_RANGE, image_count).astype(np.float32)
    features = {}
    for name, feature_set in seed_features.items():
        descriptors = _BlendedDescriptors(name, feature_set, partner_ids, weights)
        features[name] = FeatureSet(descriptors.counts, descriptors, feature_set.model)
    manifest.sources, manifest.label_roots, manifest.stages = [root.name], roots, {}
    write_index(str(path), manifest, table, {}, features, {})
    Index(path).update()  # fits the stages
    return str(path)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("index", type=Path)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("-m", "--methods", type=lambda text: text.split(","), default=())
    arguments = parser.parse_args()
    build_large_index(
        arguments.image_directory, arguments.index, arguments.images, arguments.methods
    )


if __name__ == "__main__":
    main()
