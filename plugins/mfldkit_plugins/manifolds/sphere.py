"""The unit sphere."""

import numpy as np

import mfldkit as mk
from mfldkit.interfaces import Array, Atlas, require_memory, row_dot, whole_number

# Any use of the space holds a few arrays of floats as large as a point.
_BYTES_PER_COORDINATE = 32.0


class Sphere(mk.Manifold):
    """Unit vectors of shape (ambient_dim,), with the round metric.

    The formulas are those of pymanopt's Sphere, written out for rows. That class takes a stack of points
    for a single point. Its Oblique takes many, but every network is trained on a sphere, and importing
    pymanopt would make each such program wait for any installed PyTorch, JAX or TensorFlow to load.
    """

    def __init__(self, ambient_dim: int) -> None:
        self.point_shape = (whole_number("ambient_dim", ambient_dim),)
        self.dim = self.point_shape[0] - 1
        require_memory(f"ambient_dim={ambient_dim}", _BYTES_PER_COORDINATE * self.point_shape[0])

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        return self.project(rng.standard_normal((count, *self.point_shape)))

    def project(self, points: Array) -> Array:
        return points / np.sqrt(row_dot(points, points))[:, None]

    def atlas(self, most: int) -> Atlas:
        # The faces of a cube, seen from its centre.
        axes = np.eye(self.dim + 1)
        normals = np.concatenate([axes, -axes])
        sides = 1 - np.abs(normals)
        return Atlas(normals - sides, normals + sides, lambda x: x * (x * x).sum(1, keepdims=True) ** -0.5)

    def gradient(self, points: Array, euclidean: Array) -> Array:
        return euclidean - row_dot(points, euclidean)[:, None] * points

    def glide(self, points: Array, tangents: Array) -> tuple[Array, Array]:
        # A turn along the great circle by 2 arctan(speed / 2), which needs no trigonometry.
        squared_speeds = row_dot(tangents, tangents)[:, None]
        shrink = 1 / (1 + squared_speeds / 4)
        cosines = 2 * shrink - 1
        moved = cosines * points + shrink * tangents
        return self.project(moved), cosines * tangents - shrink * squared_speeds * points

    def distance(self, points: Array, others: Array) -> Array:
        # The arc cosine of the dot product would lose half the digits of a small angle.
        apart = points - others
        together = points + others
        return 2 * np.arctan2(np.sqrt(row_dot(apart, apart)), np.sqrt(row_dot(together, together)))

    def tangent_basis(self, points: Array, euclidean: Array | None = None) -> Array:
        # The Householder reflection that takes the first axis to ±point takes the others to its tangents.
        mirror = points.copy()
        mirror[:, 0] += np.copysign(1.0, points[:, 0])
        shifts = mirror[:, 1:, None] * (mirror / np.abs(mirror[:, :1]))[:, None]
        return np.eye(self.dim + 1)[1:] - shifts

    @classmethod
    def example(cls, rng: np.random.Generator) -> "Sphere":
        return cls(3)
