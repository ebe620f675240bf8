"""Refinement of a transform by inverse compositional Lucas-Kanade alignment.

With T the band-passed query on a grid and I the band-passed reference, each Gauss-Newton step
solves

    I ~ gain * (T + sum over k of p[k] * grad T . motion[k])

by least squares, and composes the transform with the inverse of the motion p. Only I is resampled
at each step.
"""

import functools
import math
from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.registration.grid import Grid
from rotex_cli.registration.sampling import ImagePair, Samples
from rotex_cli.registration.transform import SIMILARITY_DOF, Transform

# Lengths are in grid pixels.
MAX_ITERATIONS = 10
CONVERGED_STEP = 0.05
MAX_STEP = 2.5  # the linearization is invalid beyond it
LOW_PASS_SIGMA, HIGH_PASS_SIZE = 0.9, 11
MIN_VALID_PIXELS = 64
# Alignment is abandoned if the correlation is under the minimum for its iteration.
MIN_CORRELATION_PER_ITERATION, MAX_CHECKED_ITERATIONS = 0.1, 4
DAMPING = 1e-4  # Levenberg-Marquardt, relative to each parameter's curvature
NON_RIGID_DAMPING = 3e-3  # for shear and perspective, relative to the translations' curvature
# The generators of the motion about the grid's center: scale, rotation and two translations; then
# anisotropic scale and shear; then perspective along each axis.
GENERATORS = np.zeros((8, 3, 3))
GENERATORS[:6, :2] = [
    [[1, 0, 0], [0, 1, 0]],
    [[0, -1, 0], [1, 0, 0]],
    [[0, 0, 1], [0, 0, 0]],
    [[0, 0, 0], [0, 0, 1]],
    [[1, 0, 0], [0, -1, 0]],
    [[0, 1, 0], [1, 0, 0]],
]
GENERATORS[6, 2, 0] = GENERATORS[7, 2, 1] = -1


def _make_band_pass_filter(valid: Samples) -> Callable[[Samples], Samples]:
    """Return a filter that removes noise and shading, and ignores samples where `valid` is 0."""
    size = HIGH_PASS_SIZE, HIGH_PASS_SIZE
    coverage = cv2.blur(valid, size) + np.float32(1e-6)

    def apply_filter(values: Samples) -> Samples:
        local_mean = cv2.blur(values * valid, size) / coverage
        return cv2.GaussianBlur((values - local_mean) * valid, (5, 5), LOW_PASS_SIGMA)

    return apply_filter


def compute_gradients(values: Samples) -> tuple[Samples, Samples]:
    """Return the x and y derivatives, per pixel."""
    return cv2.Scharr(values, -1, 1, 0, scale=1 / 32), cv2.Scharr(values, -1, 0, 1, scale=1 / 32)


@functools.lru_cache(maxsize=256)
def _build_centered_axis(length: int, radius: float) -> NDArray[np.float32]:
    return (np.arange(length, dtype=np.float32) + np.float32(0.5 - length / 2)) / np.float32(radius)


def compute_steepest_descent_images(dx: Samples, dy: Samples, dof: int) -> NDArray[np.float32]:
    """Return the derivative of an image along the first `dof` `GENERATORS`, (dof, pixels).

    `dx` and `dy` are its gradients. A unit motion moves the grid's farthest side by about a pixel.
    """
    (height, width), radius = dx.shape, max(dx.shape) / 2
    x, y = _build_centered_axis(width, radius), _build_centered_axis(height, radius)[:, None]
    xx, yy, xy, yx = dx * x, dy * y, dx * y, dy * x
    images = [radial := xx + yy, yx - xy, dx, dy]
    if dof > SIMILARITY_DOF:
        images += [xx - yy, xy + yx, radial * x, radial * y]
    return np.array(images[:dof]).reshape(dof, -1)


def refine_transform(
    pair: ImagePair, transform: Transform, grid: Grid, dof: int, min_correlation: float = 0
) -> tuple[Transform, float]:
    """Refine `transform` on the query's `grid`, with `dof` degrees of freedom.

    Returns the transform and the correlation of the band-passed images, or 0 if alignment failed.
    It fails early once its rate of progress cannot reach `min_correlation`.
    """
    valid = pair.sample_valid_mask(transform, grid).astype(np.float32)
    interior = cv2.erode(valid, None, borderValue=0)
    if interior.sum() < MIN_VALID_PIXELS:
        return transform, 0
    band_pass = _make_band_pass_filter(valid)
    template = band_pass(query_values := pair.sample_query(transform, grid))
    dx, dy = compute_gradients(template)
    steepest_descent = compute_steepest_descent_images(dx * interior, dy * interior, dof)
    jacobian = np.vstack([steepest_descent, (template * interior).ravel()])
    hessian = (jacobian @ jacobian.T).astype(float)
    damping = DAMPING * hessian.diagonal() + 1e-6
    damping[SIMILARITY_DOF:dof] += NON_RIGID_DAMPING * (hessian[2, 2] + hessian[3, 3]) / 2
    inverse_hessian = np.linalg.inv(hessian + np.diag(damping))
    radius = max(grid.width, grid.height) / 2
    from_unit = Transform.from_affine(radius, 0, grid.center).compose_with(grid.to_image)
    to_unit, correlation = from_unit.compute_inverse(), 0.0
    for iteration in range(MAX_ITERATIONS):
        warped = (
            band_pass(pair.sample_reference(transform, grid, query_values)) * interior
        ).ravel()
        products, previous = jacobian @ warped, correlation
        correlation = float(products[-1] / math.sqrt(hessian[-1, -1] * (warped @ warped) + 1e-9))
        solution = inverse_hessian @ products
        expected = MIN_CORRELATION_PER_ITERATION * min(iteration, MAX_CHECKED_ITERATIONS)
        remaining_gain = max(0, correlation - previous) * (MAX_ITERATIONS - iteration)
        is_stalled = iteration > 0 and correlation + remaining_gain < min_correlation
        if solution[-1] <= 0 or correlation < expected or is_stalled:
            return transform, 0
        motion = solution[:-1] / solution[-1]
        step_length = float(np.hypot(motion[::2], motion[1::2]).sum())
        motion *= min(1, MAX_STEP / (step_length + 1e-9)) / radius
        inverse_motion = np.eye(3) - (motion @ GENERATORS[:dof].reshape(dof, 9)).reshape(3, 3)
        transform = Transform(transform.matrix @ from_unit.matrix @ inverse_motion @ to_unit.matrix)
        if step_length < CONVERGED_STEP:
            break
    return transform, correlation
