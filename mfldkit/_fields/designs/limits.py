"""A design's constraints as rows, mean φ(x) ≥ 0, ≤ 0 or = 0 over the runs, free of the user's units."""

from typing import NamedTuple

import numpy as np

from mfldkit._model.problem import Problem, constraint_rows
from mfldkit._support.checks import Array

MET = 1e-10
"""A row that is missed by less than this share of its typical size counts as met."""
# Any violation that whole runs can make outweighs a gain in efficiency.
_DISCOUNT = 1e9


class Limits(NamedTuple):
    """The rows at some points. There may be none."""

    table: Array
    """φ, (k, m)."""
    signs: Array
    """(m,): 1 for ≥, −1 for ≤ and 0 for =."""
    leeway: Array | float = 0.0
    """(m,): by how much a row may be missed because its limit was rounded to float32."""

    @classmethod
    def at(cls, problem: Problem, points: Array) -> "Limits":
        """The rows of `problem`."""
        rows = constraint_rows(problem)
        if rows is None:
            return cls(np.zeros((len(points), 0)), np.zeros(0))
        return cls(rows.features.function(points), rows.signs, rows.leeway[:, 0])

    def violation(self, shares: Array) -> float:
        """By how much the design with these `shares`, (k,), misses the rows in all."""
        return float(self.total_violation(shares @ self.table))

    def discounted(self, efficiency: float, shares: Array) -> float:
        """A merit that is the efficiency where the rows are met, and far less elsewhere."""
        return efficiency / (1 + _DISCOUNT * self.violation(shares))

    def broken_parts(self, means: Array) -> Array:
        """The part of each row's mean, (..., m), that breaks it, with its sign."""
        is_met = (self.signs * means > 0) | (np.abs(means) <= self.leeway)
        return np.where(is_met, 0.0, means)

    def total_violation(self, means: Array) -> Array:
        """From the rows' means, (..., m), to the sum of their violations, (...). It is 0 if they are met."""
        misses = np.abs(self.broken_parts(means))
        return np.asarray(np.where(misses > MET, misses, 0.0).sum(axis=-1))
