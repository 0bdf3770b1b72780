"""Blocks of runs, each with an intercept of its own, as further parameters that are of no interest.

If the model has an intercept, it stands for the mean over the blocks, so the blocks' own average to 0. A
Lagrange multiplier holds that for each of the c responses that have one. No other term joins two blocks, so
each block's intercepts are eliminated by themselves, and no matrix grows with the number of blocks.

A run's row has m = r + c + q entries: the model's regressors, zeros for the multipliers, and the regressors
of its own block's intercepts. q is R, or 0 without blocks.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mfldkit._derivatives.functions import PointFunction, Pullback
from mfldkit._support.checks import Array, real_array
from mfldkit_plugins.objectives.design import RowLayout, WhitenedCriterion

# The regressors hold a constant if they fit it this well. Differenced ones are no more exact.
_INTERCEPT_TOLERANCE = 1e-5
# Below rounding. It serves only a block in which a family gives no run any weight.
_NEGLIGIBLE_RIDGE = float(np.finfo(float).eps) ** 2


def block_of_each_run(blocks: ArrayLike | None, n_runs: int) -> Array:
    """From the user's sizes to each run's block, (n,)."""
    if blocks is None:
        return np.zeros(n_runs, dtype=int)
    sizes = real_array("blocks", blocks)
    if sizes.ndim != 1 or (sizes < 1).any() or (sizes % 1).any():
        raise ValueError(f"blocks must list each block's number of runs, such as [4, 4, 2], got {blocks!r}")
    if sizes.sum() != n_runs:
        raise ValueError(
            f"blocks add up to {sizes.sum():.0f} runs, but n_runs is {n_runs}; "
            f"change their sizes, or ask for {sizes.sum():.0f} runs"
        )
    return np.repeat(np.arange(len(sizes)), sizes.astype(int))


class BlockedModel(NamedTuple):
    """One model's criterion, with its weight among the models and its blocks."""

    criterion: WhitenedCriterion
    weight: float
    sizes: Array
    """The number of runs in each block."""
    centring: Array
    """The derivatives of the c mean intercepts in each block's own: (blocks, q, c)."""
    intercepts: PointFunction | None = None
    """The regressors of each response's intercept, with outputs (S, R, R). A family makes them vary."""
    magnitudes: Array | float = 1.0
    """The largest of each, (R,)."""

    @classmethod
    def unblocked(cls, criterion: WhitenedCriterion, weight: float, n_runs: int) -> "BlockedModel":
        """With q = c = 0."""
        return cls(criterion, weight, np.array([n_runs]), np.zeros((1, 0, 0)))

    def with_blocks(self, sizes: Array, intercepts: PointFunction, spread: Array) -> "BlockedModel":
        """For blocks of these `sizes`. The points `spread` show whether the model has an intercept."""
        n_samples, n_responses, _ = self.criterion.layout
        rows = self.criterion.rows(spread)
        shifts = RowLayout(n_samples, n_responses, n_responses).by_sample(intercepts(spread))
        misses = np.abs(rows @ (np.linalg.pinv(rows) @ shifts) - shifts).max(axis=(0, 1))
        magnitudes = np.abs(shifts).max(axis=(0, 1))
        # Runs already made are a block too, and the model's intercept is then theirs.
        is_centred = (misses < _INTERCEPT_TOLERANCE * magnitudes) & (not self.criterion.made.size)
        centring = np.multiply.outer(sizes / sizes.sum(), np.eye(n_responses)[:, is_centred])
        return self._replace(sizes=sizes, centring=centring, intercepts=intercepts, magnitudes=magnitudes)

    @property
    def n_effects(self) -> int:
        """The number of free parameters that the blocks add."""
        n_blocks, n_intercepts, n_centred = self.centring.shape
        return n_blocks * n_intercepts - n_centred

    @property
    def n_shared(self) -> int:
        """r + c."""
        return self.criterion.layout.n_parameters + self.centring.shape[2]

    def widened(self) -> "BlockedModel":
        """The same model, with a criterion that takes matrices of size m."""
        added = (0, sum(self.centring.shape[1:]))
        criterion = dataclasses.replace(
            self.criterion,
            target=np.pad(self.criterion.target, [(0, 0), added, (0, 0)]),
            made=np.pad(self.criterion.made, [(0, 0), (0, 0), added]),
        )
        return self._replace(criterion=criterion)

    def rows(self, points: Array) -> Array:
        """The rows, (S, N, R, m), of runs at `points`."""
        return self._joined(self.criterion.regressors(points), points)

    def rows_with_pullback(self, points: Array) -> tuple[Array, Pullback]:
        """`rows`, and the map to Euclidean gradients from cotangents (S, N, R, r + q), without the zeros."""
        flat, own_pullback = self.criterion.regressors.with_pullback(points)
        size = self.criterion.layout.n_parameters

        def pullback(cotangents: Array) -> Array:
            by_point = cotangents.swapaxes(0, 1)
            gradients = own_pullback(by_point[..., :size].reshape(len(points), -1))
            if self.intercepts is None:
                return gradients
            of_intercepts = by_point[..., size:] / self.magnitudes
            _, intercepts_pullback = self.intercepts.with_pullback(points)
            return np.asarray(gradients + intercepts_pullback(of_intercepts.reshape(len(points), -1)))

        return self._joined(flat, points), pullback

    def borders(self, rows: Array, ridge: float) -> Array:
        """From sheets' rows, (S, B, n, R, m), to the rows of M for the intercepts, (S, B, blocks, q, m)."""
        size = self.criterion.layout.n_parameters
        products = rows[..., self.n_shared :].mT @ rows
        borders = np.add.reduceat(products, self.sizes.cumsum() - self.sizes, axis=2)
        borders[..., size : self.n_shared] = self.centring
        return np.asarray(borders + ridge * np.eye(rows.shape[-1])[self.n_shared :])

    def net_rows(self, rows: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The model's regressors, (S, B, n, R, r), less their least-squares fit by the blocks' intercepts.

        Their squares sum to the information that the blocks leave. The map takes cotangents of that sum back
        to those of `rows_with_pullback`. It may hold the fit still, since the fit minimises the sum.
        """
        if self.intercepts is None:
            return rows, lambda cotangents: cotangents
        size = self.criterion.layout.n_parameters
        borders = self.borders(rows, _NEGLIGIBLE_RIDGE)
        free = np.linalg.solve(borders[..., self.n_shared :], borders[..., : self.n_shared])
        means = (self.centring.mT @ free).sum(axis=2, keepdims=True)
        multipliers = np.linalg.solve(means[..., size:], means[..., :size])
        fits = np.repeat(free[..., :size] - free[..., size:] @ multipliers, self.sizes, axis=2)
        net = rows[..., :size] - rows[..., self.n_shared :] @ fits
        return net, lambda cotangents: np.concatenate([cotangents, -cotangents @ fits.mT], axis=-1)

    def _joined(self, flat: Array, points: Array) -> Array:
        rows = flat.reshape(len(points), *self.criterion.layout)
        if self.intercepts is not None:
            shifts = self.intercepts(points).reshape(*rows.shape[:3], -1) / self.magnitudes
            zeros = np.zeros((*rows.shape[:3], self.centring.shape[2]))
            rows = np.concatenate([rows, zeros, shifts], axis=3)
        return np.ascontiguousarray(rows.swapaxes(0, 1))


def taken_by_blocks(borders: Array) -> Array:
    """What M, (S, B, m, m), loses by eliminating the intercepts of these `borders`, (S, B, blocks, q, m)."""
    *leading, n_blocks, n_intercepts, size = borders.shape
    solved = np.linalg.solve(borders[..., size - n_intercepts :], borders)
    stacked = (*leading, n_blocks * n_intercepts, size)
    return np.asarray(borders.reshape(stacked).mT @ solved.reshape(stacked))
