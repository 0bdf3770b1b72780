"""A finite list of points."""

import functools

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

import mfldkit as mk
from mfldkit.interfaces import Array, Coordinates, real_array


class Candidates(mk.Manifold):
    """The distinct rows of `points`, (N, *point_shape). Like levels, they have no tangents."""

    dim = 0

    def __init__(self, points: ArrayLike) -> None:
        listed = real_array("points", points)
        if listed.ndim == 1:
            listed = listed[:, None]
        if listed.ndim < 2 or not listed.size:
            raise ValueError(f"points must have a row for each candidate, got shape {listed.shape}")
        self.points = np.unique(listed, axis=0)
        self.point_shape = listed.shape[1:]

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        return self.points[rng.integers(len(self.points), size=count)]

    def probe(self, rng: np.random.Generator, count: int) -> Array:
        # Every candidate comes once before any comes twice, so that none is missed by chance.
        distinct = rng.choice(len(self.points), min(count, len(self.points)), replace=False)
        return self.points[np.resize(distinct, count)]

    def all_points(self, most: int) -> Array | None:
        if len(self.points) > most:
            return None
        return self.points.copy()

    def project(self, points: Array) -> Array:
        _, nearest = self._tree.query(np.nan_to_num(self._in_ranges(points)))
        return self.points[nearest]

    def gradient(self, points: Array, euclidean: Array) -> Array:
        return np.zeros_like(points)

    def retract(self, points: Array, tangents: Array) -> Array:
        return points.copy()

    def distance(self, points: Array, others: Array) -> Array:
        return np.minimum(np.abs(self._in_ranges(others - points)).max(axis=1), 1.0)

    def tangent_basis(self, points: Array, euclidean: Array | None = None) -> Array:
        return np.zeros((len(points), 0, *self.point_shape))

    def coordinates(self) -> Coordinates:
        return self._coordinates

    @classmethod
    def example(cls, rng: np.random.Generator) -> "Candidates":
        return cls(rng.uniform(-1, 1, (12, 2)))

    @functools.cached_property
    def _coordinates(self) -> Coordinates:
        return Coordinates(self.points.min(axis=0), self.points.max(axis=0), np.zeros(self.point_shape))

    @functools.cached_property
    def _tree(self) -> KDTree:
        return KDTree(self._in_ranges(self.points))

    def _in_ranges(self, points: Array) -> Array:
        """Flat rows in which each coordinate's range counts as 1."""
        ranges = self._coordinates.upper - self._coordinates.lower
        return (points / np.where(ranges > 0, ranges, 1.0)).reshape(len(points), ranges.size)
