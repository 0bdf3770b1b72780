"""The best weights and background for atoms at given positions, by Newton's method.

For a quadratic loss one step is exact. A step that would make a weight negative, where that is not allowed,
stops at 0, and its atom leaves.

Source: Lawson and Hanson, Solving Least Squares Problems (1974), chapter 23, for that rule.
"""

import math
from typing import NamedTuple

import numpy as np

from mfldkit._inference.dense.losses import Expansion
from mfldkit._inference.dense.model import DenseModel, Layout
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

RIDGE = 1e-14
"""The share of its diagonal that a matrix gains. An unknown that the data do not see then stays put."""
TINY = 1e-300

# A negative log-likelihood that a step would lower by less has converged.
_CONVERGED = 1e-10
_MOST_STEPS = 50
# Where a loss is all but straight, Newton's step can be too long by many orders of magnitude.
_STEP_LENGTHS = 0.25 ** np.arange(20)


class Solution(NamedTuple):
    """Atoms with their best weights."""

    model: DenseModel
    layout: Layout
    rows: Array
    """A: the atoms' parts and then the background, (L, n)."""
    coefficients: Array
    """Their factors, (C, L)."""
    expansion: Expansion
    weighted_rows: Array
    """A H, (1 or C, L, n)."""
    gram: Array
    """A H Aᵀ with the ridge, (1 or C, L, L)."""

    @property
    def count(self) -> int:  # type: ignore[override]
        """k."""
        return len(self.layout.points)

    @property
    def value(self) -> float:
        """The loss."""
        return self.expansion.value

    @property
    def atoms(self) -> Array:
        """(k, P, n)."""
        parts = self.model.n_parts
        return self.rows[: self.count * parts].reshape(self.count, parts, self.rows.shape[1])

    @property
    def weights(self) -> Array:
        """(C, k, P)."""
        parts = self.model.n_parts
        return self.coefficients[:, : self.count * parts].reshape(len(self.coefficients), self.count, parts)

    @property
    def background(self) -> Array:
        """Its coefficients, (C, m)."""
        return self.coefficients[:, self.count * self.model.n_parts :]

    @property
    def prediction(self) -> Array:
        """(C, n)."""
        return self.coefficients @ self.rows

    def with_atoms(self, points: Array, weights: Array) -> "Solution":
        """The solution for other atoms, from a start of `weights`, (C, k, P)."""
        start = np.concatenate([weights.reshape(len(weights), -1), self.background], axis=1)
        return solved(self.model, self.layout.at(points), start)

    def with_more(self, points: Array) -> "Solution":
        """The solution with further atoms."""
        zeros = np.zeros((len(self.coefficients), len(points), self.model.n_parts))
        return self.with_atoms(
            np.concatenate([self.layout.points, points]), np.concatenate([self.weights, zeros], axis=1)
        )

    def without(self, indices: Array | int) -> "Solution":
        """The solution with fewer atoms."""
        return self.with_atoms(np.delete(self.layout.points, indices, 0), np.delete(self.weights, indices, 1))

    def with_moved(self, index: int, point: Array) -> "Solution":
        """The solution with one atom elsewhere."""
        points = self.layout.points.copy()
        points[index] = point
        weights = self.weights.copy()
        weights[:, index] = 0
        return self.with_atoms(points, weights)


def solved(model: DenseModel, layout: Layout, coefficients: Array) -> Solution:
    """The solution, from a start of `coefficients`, (C, L). Its value is inf if the start's is."""
    rows = model.atoms(layout).reshape(-1, model.background.shape[1])
    if len(model.background):
        rows = np.concatenate([rows, model.background])
    expansion = model.loss.expansion(coefficients @ rows)
    n_steps = 0
    while True:
        weighted_rows = expansion.weigh(rows[None])
        gram = _with_ridge(weighted_rows @ rows.T, len(layout.points), model.n_parts)
        here = Solution(model, layout, rows, coefficients, expansion, weighted_rows, gram)
        if not expansion.value < math.inf:
            return here
        pulls = expansion.pulls @ rows.T
        step = np.linalg.solve(gram, pulls[:, :, None])[:, :, 0]

        leaving = _first_at_zero(coefficients, step, here.count) if model.nonnegative else None
        if leaving is not None:
            step *= coefficients[0, leaving] / -step[0, leaving]
        elif model.loss.is_quadratic:
            coefficients = coefficients + step
            expansion = model.loss.expansion(coefficients @ rows)
            return Solution(model, layout, rows, coefficients, expansion, weighted_rows, gram)
        elif np.vdot(pulls, step) < _CONVERGED or n_steps >= _MOST_STEPS or is_out_of_time():
            return here

        length, expansion = _descent(here, step)
        if not length:
            return here
        coefficients = coefficients + length * step
        if leaving is not None and length == 1:
            layout = layout.at(np.delete(layout.points, leaving, 0))
            rows = np.delete(rows, leaving, 0)
            coefficients = np.delete(coefficients, leaving, 1)
        else:
            n_steps += 1


def add_ridge(matrices: Array, share: float = 0.0) -> None:
    """Raise the diagonal of one matrix or of a stack by the ridge and that further share, in place."""
    diagonal = np.einsum("...ii->...i", matrices)
    diagonal += (RIDGE + share) * diagonal + TINY


def _with_ridge(gram: Array, count: int, parts: int) -> Array:
    """An atom's parts share one ridge, because the samples may see nothing but rounding of one of them."""
    diagonal = np.einsum("gii->gi", gram)
    sizes = diagonal.copy()
    if parts > 1:
        energies = sizes[:, : count * parts].reshape(len(gram), count, parts).sum(axis=2)
        sizes[:, : count * parts] = energies.repeat(parts, axis=1)
    diagonal += RIDGE * sizes + TINY
    return gram


def _first_at_zero(coefficients: Array, step: Array, count: int) -> int | None:
    """The atom whose weight the step would make negative first, if there is one."""
    weights = coefficients[0, :count]
    changes = step[0, :count]
    crossing = np.flatnonzero(weights + changes < 0)
    if not len(crossing):
        return None
    return int(crossing[np.argmax(weights[crossing] / changes[crossing])])


def _descent(start: Solution, step: Array) -> tuple[float, Expansion]:
    """The longest share of a step that does not raise the loss, and the loss there. It is 0 if none is."""
    for length in _STEP_LENGTHS:
        expansion = start.model.loss.expansion((start.coefficients + length * step) @ start.rows)
        if expansion.value <= start.value or start.model.loss.is_quadratic:
            return length, expansion
    return 0.0, start.expansion
