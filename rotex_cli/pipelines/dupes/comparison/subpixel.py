"""Subpixel alignment of two images at full resolution."""

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.pipelines.dupes.comparison.channels import NativeImage
from rotex_cli.pipelines.dupes.comparison.warping import FILTER_MARGIN, ReferenceWarp
from rotex_cli.registration.transform import Transform, make_rectangle, make_scaling

MAX_FIT_PIXELS = 5000
INLIER_QUANTILE = 0.98  # the rest may be a local difference, which must not bias a fit
MAX_ITERATIONS, CONVERGED_PIXELS, MAX_STEP_PIXELS = 6, 0.05, 4
SNAP_PIXELS = 0.2  # a transform this close to an exact one is replaced by it


def select_quantile(values: NDArray, fraction: float) -> NDArray:
    """Return a quantile along the last axis, without the interpolation that slows `np.quantile`."""
    rank = int(fraction * values.shape[-1])
    return np.partition(values, rank)[..., rank]


def solve_trimmed(design: NDArray, targets: NDArray) -> NDArray[np.float64]:
    """Solve `weights @ design = targets` by least squares, then again without the outliers.

    `design` is (features, N) and `targets` is (N,). Returns (features,).
    """
    design = design.astype(float)
    normal, products = design @ design.T, design @ targets
    normal += np.diag(1e-7 * normal.diagonal() + 1e-4 * len(targets) + 1e-9)
    weights = np.linalg.solve(normal, products)
    if not len(targets):
        return weights
    errors = np.abs(weights @ design - targets)
    is_outlier = errors > 2 * select_quantile(errors, INLIER_QUANTILE)
    outliers = design[:, is_outlier]
    return np.linalg.solve(
        normal - outliers @ outliers.T, products - outliers @ targets[is_outlier]
    )


def refine_alignment(
    candidate: NativeImage, reference: NativeImage, transform: Transform
) -> Transform:
    """Refine an affine candidate-to-reference `transform` by Gauss-Newton steps on the luma."""
    if transform.compute_scale(0j) < 0.9:  # the smaller image's grid has the steeper gradients
        return refine_alignment(reference, candidate, transform.compute_inverse()).compute_inverse()
    warp, half_size = ReferenceWarp(candidate, reference, transform), np.divide(candidate.size, 2)
    windows, pixels, targets = warp.select_sample_windows(), [], []
    for window in windows:
        luma = warp.layout.read_channels(candidate, window.slices)[0]
        pixels.append(warp.select_fit_pixels(window, luma, MAX_FIT_PIXELS // len(windows)))
        targets.append(cv2.GaussianBlur(luma, (3, 3), 0)[pixels[-1]])
    for _ in range(MAX_ITERATIONS):
        designs = []
        for window, (rows, columns) in zip(windows, pixels, strict=True):
            luma = cv2.GaussianBlur(warp.warp_window(window, luma_only=True)[0, 0], (3, 3), 0)
            index = rows + FILTER_MARGIN, columns + FILTER_MARGIN
            dx, dy = (
                cv2.Sobel(luma, -1, *order, None, 1, 0.5)[index] for order in ((1, 0), (0, 1))
            )
            x = (columns + window.left + 0.5) / half_size[0] - 1
            y = (rows + window.top + 0.5) / half_size[1] - 1
            # Gain, blur and offset are nuisance parameters.
            nuisance = luma[index], cv2.Laplacian(luma, -1)[index], np.ones_like(x)
            designs.append(np.array([dx * x, dx * y, dx, dy * x, dy * y, dy, *nuisance]))
        weights = solve_trimmed(np.hstack(designs), np.concatenate(targets))
        motion = weights[:6].reshape(2, 3) / max(weights[6], 1e-9)
        if (step_length := np.abs(motion).sum(1).max()) > MAX_STEP_PIXELS:
            break
        to_unit_square = make_scaling(complex(*1 / half_size), -1 - 1j).matrix
        step = Transform(np.eye(3) + np.vstack([motion @ to_unit_square, np.zeros(3)]))
        warp.transform = step.compose_with(warp.transform)
        if step_length < CONVERGED_PIXELS:
            break
    return _snap_transform(warp)


def _snap_transform(warp: ReferenceWarp) -> Transform:
    """Return the whole-pixel or frame-to-frame transform that `warp`'s approximates, or its own."""
    corners = make_rectangle(*warp.candidate.size)
    frames = [make_scaling(complex(*image.size)) for image in (warp.candidate, warp.reference)]
    for source_unit, target_unit in (Transform(), Transform()), frames:
        normalized = source_unit.compose_with(warp.transform).compose_with(
            target_unit.compute_inverse()
        )
        rounded = np.rint(normalized.matrix)
        if np.array_equal(rounded[:2, :2] @ rounded[:2, :2].T, np.eye(2)):
            snapped = (
                source_unit.compute_inverse()
                .compose_with(Transform(rounded))
                .compose_with(target_unit)
            )
            error = np.abs(snapped(corners) - warp.transform(corners)).max()
            if error < SNAP_PIXELS * max(1, warp.steps.max()):
                return snapped
    return warp.transform
