"""A product of closed intervals."""

import numpy as np
from numpy.typing import ArrayLike

from mfldkit.interfaces import Array, Atlas, Coordinates
from mfldkit_plugins.manifolds._flat import NEAR_FACE_DECADES, Flat, checked_bounds
from mfldkit_plugins.manifolds._lattices import cartesian_product, finest_levels

# Each probe draws from this range its own chance that a coordinate lies at a bound. The range reaches
# past 0 and 1, so that in any dimension some probes are wholly inside and some are corners.
_CHANCE_OF_BOUND = (-0.7, 1.1)
# The mean number of a corner probe's coordinates that are moved just off their bound. It is below 1,
# so that many corners stay exact.
_NUDGED_COORDINATES = 0.7


class Box(Flat):
    """Points of shape (d,) with lower ≤ w ≤ upper, and the Euclidean metric. The dynamics reflect.

    pymanopt has no such manifold.
    """

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        self.lower, self.upper = checked_bounds(lower, upper)
        if not (self.lower < self.upper).all():
            raise ValueError(f"lower must be below upper on every axis, got {self.lower} and {self.upper}")
        super().__init__(self.upper - self.lower)

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        return self.project(self.lower + self._sizes * rng.random((count, self.dim)))

    def probe(self, rng: np.random.Generator, count: int) -> Array:
        inside = self.sample(rng, count)
        shape = inside.shape
        is_at_bound = rng.random(shape) < rng.uniform(*_CHANCE_OF_BOUND, (count, 1))
        offsets = self._sizes * 10 ** rng.uniform(*NEAR_FACE_DECADES, shape)
        is_nudged = rng.random(shape) < _NUDGED_COORDINATES / self.dim
        offsets = np.where(is_nudged, offsets, 0.0)
        is_lower = rng.random(shape) < 0.5
        at_bounds = np.where(is_lower, self.lower + offsets, self.upper - offsets)
        return np.where(is_at_bound, at_bounds, inside)

    def atlas(self, most: int) -> Atlas:
        return Atlas(self.lower[None], self.upper[None])

    def landmarks(self, most: int) -> Array | None:
        levels = finest_levels(self.dim, most)
        if not levels:
            return None
        return cartesian_product(list(np.linspace(self.lower, self.upper, levels).T))

    def project(self, points: Array) -> Array:
        return np.clip(points, self.lower, self.upper)

    def retract(self, points: Array, tangents: Array) -> Array:
        moved = points + tangents
        # Reflecting at both walls, however often, is a triangle wave whose period is twice the width.
        phase = (moved - self.lower) % (2 * self._sizes)
        reflected = self.upper - np.abs(phase - self._sizes)
        is_outside = (moved < self.lower) | (moved > self.upper)
        return np.where(is_outside, self.project(reflected), moved)

    def advance(self, points: Array, tangents: Array) -> Array:
        return self.project(points + tangents)

    def transport(self, points: Array, moved: Array, tangents: Array) -> Array:
        # Each wall that the move meets reverses that coordinate's velocity, so two of them cancel.
        unreflected = points + tangents
        overshoot = np.maximum(self.lower - unreflected, unreflected - self.upper)
        n_reflections = np.ceil(overshoot.clip(min=0) / self._sizes)
        return np.where(n_reflections % 2 == 1, -tangents, tangents)

    def tangent_basis(self, points: Array, euclidean: Array | None = None) -> Array:
        is_nearer_lower = points - self.lower < self.upper - points
        inward = np.where(is_nearer_lower, self._units, -self._units)
        if euclidean is not None:
            held_at_lower = (points <= self.lower) & (euclidean >= 0)
            held_at_upper = (points >= self.upper) & (euclidean <= 0)
            inward[held_at_lower | held_at_upper] = 0
        return inward[:, :, None] * np.eye(self.dim)

    def coordinates(self) -> Coordinates:
        return Coordinates(self.lower, self.upper, self._sizes)

    @classmethod
    def example(cls, rng: np.random.Generator) -> "Box":
        return cls([-1, 0], [1, 1.5])
