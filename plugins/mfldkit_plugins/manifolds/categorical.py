"""A finite set of levels."""

import numbers
from collections.abc import Hashable, Iterable, Mapping, Set, Sized

import numpy as np

import mfldkit as mk
from mfldkit.interfaces import Array, Atlas, Coordinates, require_memory, whole_number

# A label is a Python object, held in a tuple and, while it is checked, in a set.
_BYTES_PER_LEVEL = 100.0


class Categorical(mk.Manifold):
    """Points of shape (1,) that hold an index into `levels`, given as labels or as their number.

    It has no tangents, so a particle keeps its level. `solve` moves mass between levels.
    """

    point_shape = (1,)
    dim = 0

    def __init__(self, levels: int | Iterable[Hashable]) -> None:
        if isinstance(levels, numbers.Number):
            count = whole_number("levels", levels)
            require_memory(f"levels={count}", _BYTES_PER_LEVEL * count)
            levels = range(count)
        if isinstance(levels, str | bytes | Set | Mapping) or not isinstance(levels, Iterable):
            raise TypeError(f"levels must be a count or a list of labels, got {levels!r}")
        if isinstance(levels, Sized):
            require_memory("levels", _BYTES_PER_LEVEL * len(levels))
        self.levels = tuple(label.item() if isinstance(label, np.generic) else label for label in levels)
        if not self.levels or len(set(self.levels)) < len(self.levels):
            raise ValueError(f"levels must be one or more distinct labels, got {list(self.levels)}")

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        return rng.integers(len(self.levels), size=(count, 1)).astype(float)

    def probe(self, rng: np.random.Generator, count: int) -> Array:
        # Every level comes once before any comes twice, so that none is missed by chance.
        in_turn = np.resize(rng.permutation(len(self.levels)), (count, 1))
        return rng.permutation(in_turn).astype(float)

    def all_points(self, most: int) -> Array | None:
        if len(self.levels) > most:
            return None
        return np.arange(len(self.levels), dtype=float)[:, None]

    def atlas(self, most: int) -> Atlas:
        levels = np.arange(len(self.levels), dtype=float)[:, None]
        return Atlas(levels, levels.copy())

    def project(self, points: Array) -> Array:
        return np.clip(np.round(points), 0, len(self.levels) - 1)

    def gradient(self, points: Array, euclidean: Array) -> Array:
        return np.zeros_like(points)

    def distance(self, points: Array, others: Array) -> Array:
        return np.minimum(np.abs(others - points)[:, 0], 1.0)

    def tangent_basis(self, points: Array, euclidean: Array | None = None) -> Array:
        return np.zeros((len(points), 0, 1))

    def coordinates(self) -> Coordinates:
        return Coordinates(lower=np.zeros(1), upper=np.full(1, len(self.levels) - 1.0), scale=np.zeros(1))

    @classmethod
    def example(cls, rng: np.random.Generator) -> "Categorical":
        return cls(["low", "middle", "high"])
