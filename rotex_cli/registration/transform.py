"""Plane projective transforms (homographies), with points as complex numbers x + iy.

The origin is the top left corner of the top left pixel, and y points down.
"""

import cmath
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Points = NDArray[np.complex128]
SIMILARITY_DOF, AFFINE_DOF, HOMOGRAPHY_DOF = 4, 6, 8  # degrees of freedom


class Pose(NamedTuple):
    """The local linear part of a query-to-reference transform.

    The query is the reference flipped left to right if `mirrored`, then rotated by `angle`.
    """

    angle: float  # degrees counterclockwise
    scale: float  # the query's magnification
    mirrored: bool
    anisotropy: float  # the ratio of the Jacobian's singular values


def make_rectangle(width: float, height: float) -> Points:
    """Return the top left, top right, bottom right and bottom left corners."""
    return np.array([0, width, complex(width, height), complex(0, height)])


class Transform:
    """Maps (x, y) to (u / w, v / w), where (u, v, w) = matrix @ (x, y, 1) and w > 0."""

    __slots__ = ("matrix",)

    def __init__(self, matrix: ArrayLike = ((1, 0, 0), (0, 1, 0), (0, 0, 1))) -> None:
        self.matrix: NDArray[np.float64] = np.asarray(matrix, float)

    @classmethod
    def from_affine(
        cls, factor: complex, conjugate_factor: complex = 0, offset: complex = 0
    ) -> Transform:
        """Return z -> factor * z + conjugate_factor * conj(z) + offset.

        It is a similarity if either factor is 0, and a mirrored one if that is `factor`.
        """
        x, y = complex(factor + conjugate_factor), 1j * complex(factor - conjugate_factor)
        return cls([[x.real, y.real, offset.real], [x.imag, y.imag, offset.imag], [0, 0, 1]])

    @classmethod
    def fit_similarity(cls, points: Points, targets: Points, mirrored: bool) -> Transform:
        """Return the least-squares similarity from `points` to `targets`."""
        points = points.conj() if mirrored else points
        centered = points - points.mean()
        factor = np.vdot(centered, targets) / np.vdot(centered, centered)
        offset = targets.mean() - factor * points.mean()
        return cls.from_affine(0 if mirrored else factor, factor if mirrored else 0, offset)

    @classmethod
    def fit_homography(cls, points: Points, targets: Points) -> Transform:
        """Return the homography from four `points` to four `targets` (direct linear transform)."""
        sources, zeros = np.column_stack([points.real, points.imag, np.ones(4)]), np.zeros((4, 3))
        x, y = targets.real[:, None], targets.imag[:, None]
        equations = np.block([[sources, zeros, -x * sources], [zeros, sources, -y * sources]])
        matrix = np.linalg.svd(equations)[2][-1].reshape(3, 3)
        return cls(matrix / (matrix[2] @ sources[0]))

    def compute_depth(self, points: Any) -> Any:
        """Return the homogeneous coordinate w, which is negative beyond the horizon."""
        x_weight, y_weight, constant = self.matrix[2].tolist()
        return x_weight * points.real + y_weight * points.imag + constant

    def __call__(self, points: Any) -> Any:
        x, y, offset = map(complex, *self.matrix[:2].tolist(), strict=False)
        return (x * points.real + y * points.imag + offset) / self.compute_depth(points)

    def compose_with(self, outer: Transform) -> Transform:
        """Return the transform that applies this one first, then `outer`."""
        return Transform(outer.matrix @ self.matrix)

    def compute_inverse(self) -> Transform:
        return Transform(np.linalg.inv(self.matrix))

    def rescale_axes(self, source_scale: complex, target_scale: complex) -> Transform:
        """Return the same mapping after enlarging each image by x + iy along its two axes."""
        target_factors = np.array([[target_scale.real], [target_scale.imag], [1]])
        return Transform(self.matrix * target_factors / (source_scale.real, source_scale.imag, 1))

    def _compute_derivative(self, point: complex) -> tuple[complex, complex]:
        """Return the Wirtinger derivatives a and b in dw = a dz + b conj(dz)."""
        u_row, v_row, (x_weight, y_weight, _) = self.matrix.tolist()
        x, y, _ = map(complex, u_row, v_row, strict=False)
        target, depth = complex(self(point)), float(self.compute_depth(point))
        x, y = (x - target * x_weight) / depth, (y - target * y_weight) / depth
        return (x - 1j * y) / 2, (x + 1j * y) / 2

    def linearize_at(self, point: complex) -> Transform:
        """Return the first-order affine approximation at `point`."""
        a, b = self._compute_derivative(point)
        return Transform.from_affine(a, b, self(point) - a * point - b * point.conjugate())

    def compute_scale(self, point: complex) -> float:
        """Return the geometric mean magnification at `point`: sqrt(|det| / w^3)."""
        (a, b, c), (d, e, f), (g, h, i) = self.matrix.tolist()
        determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
        return math.sqrt(abs(determinant / (g * point.real + h * point.imag + i) ** 3)) + 1e-12

    def compute_pose(self, point: complex) -> Pose:
        """Decompose the derivative at `point`: its larger term is the similarity."""
        a, b = self._compute_derivative(point)
        mirrored = abs(b) > abs(a)
        angle = math.degrees(-cmath.phase(-b) if mirrored else cmath.phase(a)) % 360
        major, minor = abs(a) + abs(b), abs(abs(a) - abs(b)) + 1e-12
        return Pose(angle, 1 / math.sqrt(major * minor + 1e-24), mirrored, major / minor)

    def clip_polygon(self, polygon: Points, top_left: complex, bottom_right: complex) -> Points:
        """Return the part of a convex `polygon` that maps into a box (Sutherland-Hodgman).

        Each side of the box is a half-plane, such as u - left * w >= 0. Together they also exclude
        the points beyond the horizon.
        """
        u, v, w = self.matrix
        half_planes = (
            u - top_left.real * w,
            v - top_left.imag * w,
            bottom_right.real * w - u,
            bottom_right.imag * w - v,
        )
        vertices = polygon.tolist()
        for half_plane in half_planes:
            x_weight, y_weight, constant = half_plane.tolist()
            distances = [x_weight * z.real + y_weight * z.imag + constant for z in vertices]
            clipped = []
            for index, (vertex, distance) in enumerate(zip(vertices, distances, strict=True)):
                if (distance >= 0) != (distances[index - 1] >= 0):
                    edge = vertices[index - 1] - vertex
                    clipped.append(vertex + edge * distance / (distance - distances[index - 1]))
                if distance >= 0:
                    clipped.append(vertex)
            vertices = clipped
        return np.array(vertices, complex)


def make_scaling(scale: complex, offset: complex = 0) -> Transform:
    """Return the transform that multiplies x by `scale.real` and y by `scale.imag`, then shifts."""
    return Transform([[scale.real, 0, offset.real], [0, scale.imag, offset.imag], [0, 0, 1]])
