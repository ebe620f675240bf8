"""Workloads that time themselves in a process of their own, and print their seconds."""

import copy
import itertools
import sys

import numpy as np

from benchmarks import peers, sets
from benchmarks.harness import choose_sample_size, measure_call
from rotex_cli.arrays import sample_evenly

SEARCH_QUERY_COUNT = 1000


def load_images(directory, count):
    """Decode `count` evenly spaced images of `directory`, in grayscale."""
    from rotex_cli.imaging.image import MaskedImage

    paths = sets.list_files(directory)
    arrays = [peers.read_gray(paths[index]) for index in sample_evenly(len(paths), count)]
    return [MaskedImage(gray, gray.shape[::-1]) for gray in arrays]


def measure_mean_seconds(function, inputs):
    function(inputs[0])  # warms up the cached filters
    return measure_call(lambda: [function(value) for value in inputs]).seconds / len(inputs)


def time_gabor():
    from rotex_cli.features.classical.gabor import Gabor

    method = Gabor()
    return measure_mean_seconds(
        lambda image: method.compute_invariant_features(method.compute_energies(image.gray[None])),
        load_images("small", 1320),
    )


def time_direct_gabor():
    """The same features by one inverse FFT per filter."""
    import scipy.fft

    from rotex_cli.features.classical.gabor import Gabor

    method, images = Gabor(), load_images("small", 40)
    filters = np.einsum("fov,fou->fovu", *method.compute_gains()).astype(np.float32)
    filters[filters < 1e-12] = 0

    def extract_directly(image):
        spectrum = scipy.fft.fft2((image.gray - image.gray.mean()).astype(np.float32))
        energies = (np.abs(scipy.fft.ifft2(spectrum * filters)) ** 2).mean((2, 3))
        return method.compute_invariant_features(energies)

    expected = method.compute_invariant_features(method.compute_energies(images[0].gray[None]))
    np.testing.assert_allclose(extract_directly(images[0]), expected, 1e-3, 1e-4)
    return measure_mean_seconds(extract_directly, images)


def time_texture(directory):
    """From pixels to descriptors, including mask detection, in batches as `index` runs it."""
    from rotex_cli.extraction.tasks import EXTRACTION_BATCH_SIZE
    from rotex_cli.features.texture.method import Texture
    from rotex_cli.parallel.allocator import keep_freed_blocks

    keep_freed_blocks()
    images = load_images(directory, choose_sample_size(55, 10) * EXTRACTION_BATCH_SIZE)
    batches = list(itertools.batched(images, EXTRACTION_BATCH_SIZE, strict=True))
    seconds = measure_mean_seconds(
        lambda batch: Texture().extract_batch([*map(copy.copy, batch)]), batches
    )
    return seconds / EXTRACTION_BATCH_SIZE


def time_lbp(directory):
    images = load_images(directory, choose_sample_size(120, 40))
    return measure_mean_seconds(peers.compute_lbp, [image.gray for image in images])


def time_dinov2(directory):
    images = load_images(directory, choose_sample_size(20, 8))
    return measure_mean_seconds(peers.compute_dinov2, [image.gray for image in images])


def make_query_descriptors():
    """Return random `texture` descriptors, each of a single-level image."""
    from rotex_cli.features.texture.encoding import DIMENSIONS, MAX_WEIGHT, encode_descriptors

    vectors = np.random.default_rng(1).normal(size=(SEARCH_QUERY_COUNT, DIMENSIONS))
    return encode_descriptors(vectors, np.zeros(len(vectors)), np.full(len(vectors), MAX_WEIGHT))


def time_search(index_path):
    from rotex_cli.database.paths import IndexPaths
    from rotex_cli.database.snapshot import Snapshot
    from rotex_cli.parallel.executors import count_available_cores
    from rotex_cli.retrieval.ranking import Ranker

    queries = [{"texture": descriptor[None]} for descriptor in make_query_descriptors()]
    with Snapshot(IndexPaths(index_path)) as snapshot:
        ranker = Ranker(snapshot.get_galleries("texture"), threads=count_available_cores())
        return measure_call(lambda: ranker.search_top_k(queries, 5)).seconds


def time_faiss_search(index_path):
    import faiss
    import h5py

    index = faiss.IndexFlatIP(128)
    with h5py.File(index_path) as file:
        descriptors = file["methods/texture/rows"]
        # Reserve the whole capacity, since growing would double the peak memory.
        index.codes.resize(descriptors.size * 4)
        index.codes.resize(0)
        for start in range(0, len(descriptors), 10_000):
            index.add(descriptors[start : start + 10_000].astype(np.float32))
    queries = make_query_descriptors().astype(np.float32)
    return measure_call(lambda: index.search(queries, 5)).seconds


def time_locate(index_path, crop_directory):
    from rotex_cli import Index

    return measure_mean_seconds(Index(index_path).locate, sets.list_files(crop_directory))


def time_sift(photo_directory, crop_directory):
    """Match each crop to every photograph's precomputed descriptors: ratio test, then RANSAC."""
    import cv2

    detector, matcher = cv2.SIFT_create(), cv2.BFMatcher()

    def extract_sift(path):
        return detector.detectAndCompute(peers.read_gray(path), None)

    references = map(extract_sift, sets.list_files(photo_directory))
    references = [reference for reference in references if len(reference[0]) > 1]

    def locate_crop(path):
        keypoints, descriptors = extract_sift(path)
        for reference_keypoints, reference_descriptors in references if keypoints else ():
            pairs = [
                (keypoints[best.queryIdx].pt, reference_keypoints[best.trainIdx].pt)
                for best, second in matcher.knnMatch(descriptors, reference_descriptors, k=2)
                if best.distance < 0.75 * second.distance
            ]
            if len(pairs) >= 4:
                cv2.estimateAffinePartial2D(*np.float32(pairs).swapaxes(0, 1).copy())

    return measure_mean_seconds(locate_crop, sets.list_files(crop_directory))


def time_pillow_decoding(directory):
    """Return the total for the directory."""
    from PIL import Image

    paths = sets.list_files(directory)
    return measure_mean_seconds(lambda path: Image.open(path).load() is None, paths) * len(paths)


def time_methods(directory, *method_names):
    """Return the seconds for decoding and then for each method, separated by spaces."""
    from rotex_cli.features.registry import create_method
    from rotex_cli.imaging.loader import ImageLoader

    paths = sets.list_files(directory)
    images = [ImageLoader(color=True, full_color=True).load_image(path) for path in paths]
    seconds = [measure_mean_seconds(create_method(name).extract, images) for name in method_names]
    return " ".join(map(str, [measure_mean_seconds(ImageLoader().load_image, paths), *seconds]))


if __name__ == "__main__":
    print(globals()[f"time_{sys.argv[1]}"](*sys.argv[2:]))
