"""Aligning the boundaries of a label map with the edges of its image."""

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.pipelines.segment.pixel_features import (
    STRIDE,
    blur_map,
    dilate_map,
    downsample_map,
    erode_mask,
    upsample_map,
)

FLAT_ZONE_GRADIENT = 0.25  # fraction of the gradient at class boundaries
FLAT_ZONE_WEIGHT = 2 / 3  # of a zone's mean probability in that of each of its points
MARKER_PROBABILITY = 0.75
LOCAL_MODEL_SIGMA = 3  # grid steps
DENOISING_SIGMA = 0.6  # pixels
VARIANCE_FLOOR = 4  # squared intensity levels


def flood_markers(colors: NDArray[np.float32], markers: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the watershed of (C, h, w) `colors` from (h, w) `markers`; 0 on its ridge lines."""
    image = cv2.merge([cv2.convertScaleAbs(channel) for channel in colors] * (3 // len(colors)))
    # OpenCV overwrites the outermost pixels.
    padded = cv2.copyMakeBorder(image, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    labels = cv2.watershed(padded, np.pad(markers.astype(np.int32), 1))
    return np.asarray(labels[1:-1, 1:-1].clip(0), np.uint8)


def label_flat_zones(gradient: NDArray[np.float32], edge_gradient: float) -> NDArray[np.intp]:
    """Return the (h, w) connected components of low `gradient`, numbered from 1."""
    is_flat = gradient < FLAT_ZONE_GRADIENT * edge_gradient
    return np.asarray(cv2.connectedComponents(is_flat.view(np.uint8), connectivity=4)[1], np.intp)


def average_flat_zones(
    probabilities: NDArray[np.float32], gradient: NDArray[np.float32], edge_gradient: float
) -> NDArray[np.float32]:
    """Pull (K, h, w) `probabilities` toward their mean over each connected low-gradient zone.

    Uneven illumination changes the intensity without an edge, so it does not change the class.
    """
    zones = label_flat_zones(gradient, edge_gradient)
    is_flat = zones > 0
    areas = np.bincount(zones.ravel()).clip(1)
    means = [np.bincount(zones.ravel(), plane.ravel()) / areas for plane in probabilities]
    differences = np.array(means, np.float32).take(zones, axis=1) - probabilities
    return probabilities + np.float32(FLAT_ZONE_WEIGHT) * is_flat * differences


def select_markers(
    probabilities: NDArray[np.float32], gradient: NDArray[np.float32]
) -> NDArray[np.uint8]:
    """Return (h, w) labels from 1 where a class is confident, and 0 elsewhere.

    A thin region is kept only off the gradient's ridges: the transition between a dark and a light
    class has the intensity of a medium one.
    """
    off_edge = gradient < 0.5 * dilate_map(gradient, 5)
    markers = np.zeros(gradient.shape, np.uint8)
    for label, plane in enumerate(probabilities, 1):
        markers[(plane > MARKER_PROBABILITY) & (off_edge | erode_mask(plane > 0.5))] = label
    return markers


def upsample_labels(labels: NDArray[np.uint8], channels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return (H, W) labels from (h, w) `labels` on the grid, in which 0 is undecided.

    Each pixel near a boundary is assigned by its distance to the local mean color of each class in
    the (C, H, W) `channels`. That places a boundary at half of the edge's height.
    """
    shape = channels.shape[1:]
    present = np.flatnonzero(np.bincount(labels.ravel())[1:]).astype(np.uint8) + 1
    if len(present) < 2:
        return np.full(shape, labels.max(), np.uint8)
    masks = [labels == label for label in present]
    interior = labels * np.logical_or.reduce([erode_mask(mask, 5) for mask in masks])
    result = interior.repeat(STRIDE, 0).repeat(STRIDE, 1)[: shape[0], : shape[1]].copy()
    pixels = np.flatnonzero(result == 0)
    rows, columns = np.divmod(pixels, shape[1])
    points = rows // STRIDE * labels.shape[1] + columns // STRIDE
    denoised = [blur_map(channel.astype(np.float32), DENOISING_SIGMA) for channel in channels]
    colors = np.array([channel.take(pixels) for channel in denoised])
    moments = [*map(downsample_map, denoised), downsample_map(sum(np.square(denoised)))]
    priors, distances, variances = np.empty((3, len(present), len(pixels)), np.float32)
    for index, mask in enumerate(masks):
        membership = mask.astype(np.float32)
        priors[index] = upsample_map(blur_map(membership, 0.8), STRIDE, shape)[rows, columns]
        weights = erode_mask(mask) + np.float32(1e-3) * membership
        sums = [blur_map(weights * moment, LOCAL_MODEL_SIGMA).take(points) for moment in moments]
        means = np.array(sums) / (blur_map(weights, LOCAL_MODEL_SIGMA).take(points) + 1e-12)
        distances[index] = np.square(colors - means[:-1]).sum(0)
        variances[index] = means[-1] - np.square(means[:-1]).sum(0)
    is_adjacent = priors > 0
    variance = (variances * is_adjacent).sum(0).clip(0) + VARIANCE_FLOOR
    scores = np.log(priors + 1e-12) - distances / variance - 1e9 * ~is_adjacent
    result.ravel()[pixels] = present[scores.argmax(0)]
    return result
