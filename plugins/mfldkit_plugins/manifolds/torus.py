"""A flat torus."""

import numpy as np
from numpy.typing import ArrayLike

from mfldkit.interfaces import Array, Atlas, Coordinates, real_array
from mfldkit_plugins.manifolds._flat import Flat


class Torus(Flat):
    """Points of shape (d,) with 0 ≤ w < periods, and the Euclidean metric.

    Functions on it must be periodic, also a little outside that range. pymanopt's ComplexCircle is not
    used, because its points are complex numbers, not coordinates with periods of their own.
    """

    _normalized_length = 0.5  # no two points are more than half a period apart on an axis

    def __init__(self, periods: ArrayLike) -> None:
        self.periods = np.array(real_array("periods", periods, ndim=(0, 1)), ndmin=1)
        if not (self.periods.size and (self.periods > 0).all()):
            raise ValueError(f"periods must be positive, got {self.periods}")
        super().__init__(self.periods)

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        return self.project(self.periods * rng.random((count, self.dim)))

    def project(self, points: Array) -> Array:
        wrapped = points % self.periods
        # A tiny negative number rounds up to the period.
        return np.where(wrapped == self.periods, 0.0, wrapped)

    def distance(self, points: Array, others: Array) -> Array:
        chord = others - points
        chord = chord - self.periods * np.round(chord / self.periods)
        return np.sqrt(self.inner(points, chord, chord))

    def atlas(self, most: int) -> Atlas:
        return Atlas(np.zeros((1, self.dim)), self.periods[None])

    def coordinates(self) -> Coordinates:
        return super().coordinates()._replace(scale=self.periods / 2)

    def axis_periods(self) -> Array:
        return self.periods.copy()

    @classmethod
    def example(cls, rng: np.random.Generator) -> "Torus":
        return cls([2.0, 3.0])
