"""A proven upper bound on the height of a correlation over a box, by branch and bound.

The height is −f if the weights must be non-negative, and |f| otherwise. The box is covered by cells, and
each cell has a ceiling, which the height cannot exceed anywhere in it.

1. The first cells are those of a grid. Their ceilings come from f at the nodes: see `interpolation`.
2. A cell is closed once its ceiling is no more than the highest value seen, or than the level that the
   caller calls enough. Almost all of the grid's cells close at once.
3. Each open cell gets a new ceiling from a quadratic model at one of its points: see `taylor`.
4. If it stays open, its point moves to the model's maximum. Where the model is concave, that alone
   closes the cell in a few rounds, because the ceiling at a maximum is the height itself. Any other
   cell is halved along every axis. Then step 3 is repeated.

The closed and the open cells always cover the box, so once all are closed, the highest of their ceilings
is a bound. That needs only that each ceiling is right: the rules for closing, moving and halving decide
how tight the bound is and how long it takes. The arithmetic is ordinary floating point, so the bound
holds up to the rounding of f. At a limit on time or memory, the open cells are closed as they are, which
gives a looser bound that is still valid.

Source: Adjiman, Dallwig, Floudas and Neumaier, "A Global Optimization Method, αBB, for General
Twice-Differentiable Constrained NLPs", part I, 1998, for the ceilings; Kazazakis and Adjiman,
"Arbitrarily Tight αBB Underestimators of General Non-linear Functions over Sub-optimal Domains", 2018,
introduction, for branch and bound.
"""

import itertools
import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mfldkit.interfaces import Array, is_out_of_time
from mfldkit_plugins.objectives.blasso import taylor
from mfldkit_plugins.objectives.blasso.interpolation import cell_ceilings
from mfldkit_plugins.objectives.blasso.operator import DerivativeBounds, Grid

_logger = logging.getLogger("mfldkit")

_PRECISION = 1e-11  # a ceiling within this share of the highest value seen is tight enough
# These limit time and memory. At either limit, all cells are closed with the ceilings that they have.
_MOST_ROUNDS = 60
_MOST_CELLS = 2_000_000
_HALVING_PERIOD = 4  # in every fourth round all open cells are halved, in case moving does not close them


@dataclass(frozen=True)
class _OpenCells:
    """M boxes low ≤ w ≤ high, each with a point in it and a bound on the fourth derivative over it."""

    low: Array
    high: Array
    points: Array
    fourth: Array
    ceilings: Array
    """The last ceiling found for each cell, or for the cell that it is a part of."""

    def __getitem__(self, rows: slice) -> "_OpenCells":
        return _OpenCells(
            self.low[rows], self.high[rows], self.points[rows], self.fourth[rows], self.ceilings[rows]
        )

    def refined(self, points: Array, ceilings: Array, kept: Array, halved: Array) -> "_OpenCells":
        """The cells `kept`, then the 2^D parts of those `halved`, each with its nearest to `points`."""
        dim = self.low.shape[1]
        low = self.low[halved]
        high = self.high[halved]
        middle = (low + high) / 2
        is_upper_half = np.array(list(itertools.product([False, True], repeat=dim)))[:, None]
        parts_low = np.where(is_upper_half, middle, low).reshape(-1, dim)
        parts_high = np.where(is_upper_half, high, middle).reshape(-1, dim)

        low = np.concatenate([self.low[kept], parts_low])
        high = np.concatenate([self.high[kept], parts_high])
        parents = np.append(np.flatnonzero(kept), np.tile(np.flatnonzero(halved), 2**dim))
        nearest = np.clip(points[parents], low, high)
        return _OpenCells(low, high, nearest, self.fourth[parents], ceilings[parents])


class _CellFindings(NamedTuple):
    """What the quadratic models say about M cells."""

    heights: Array
    """The height at each cell's point."""
    ceilings: Array
    steps: Array
    """From each point to its model's maximum in the cell, in widths, (M, D)."""
    is_concave: Array
    """Whether the model is concave, as it is near a peak."""
    is_worth_moving: Array
    """Whether it stays concave with the cubic term added, and its maximum is not at the point already."""


def supremum(
    grid: Grid,
    values: Array,
    bounds: DerivativeBounds,
    jet_at: taylor.JetFunction,
    widths: Array,
    *,
    nonnegative: bool,
    enough: float,
    cells_at_once: int,
) -> tuple[float, Array]:
    """Bound the height of f over the box that `grid` spans.

    Args:
        grid: The first cells.
        values: f at the nodes, (*grid.shape, q).
        bounds: Bounds on f's derivatives in each cell.
        jet_at: f and its first three derivatives at any points.
        widths: The unit of length of `bounds` along each axis, (D,).
        nonnegative: Whether the height is −f. Otherwise it is |f|.
        enough: The bound is not refined below this level.
        cells_at_once: How many cells are examined between two looks at the deadline.

    Returns:
        The bound, and points (M, D): the highest one seen, then those near peaks that exceed `enough`.
    """
    heights = taylor.heights_of(values, nonnegative)
    best = float(heights.max())
    best_point = grid.nodes(np.array([np.unravel_index(heights.argmax(), grid.shape)]))
    unit = max(enough, abs(best)) or 1.0

    ceilings = cell_ceilings(grid, values, heights, bounds, widths)
    is_open = ceilings > max(enough, best)
    highest_closed = float(ceilings[~is_open].max(initial=best))
    cells = _cells_of(grid, is_open, bounds, ceilings)

    near_peaks = []
    for round_number in range(1, _MOST_ROUNDS + 1):
        if len(cells.points) == 0:
            break
        found = _examine_in_time(cells, cells_at_once, jet_at, widths, unit, nonnegative)
        if found is None:
            _log_loosened("time", len(cells.points), round_number)
            highest_closed = max(highest_closed, float(cells.ceilings.max()))
            break
        near_peaks.append(cells.points[(found.heights > enough) & found.is_concave])
        highest = found.heights.argmax()
        if found.heights[highest] > best:
            best = float(found.heights[highest])
            best_point = cells.points[[highest]]

        is_open = found.ceilings > max(enough, best + _PRECISION * unit)
        n_open = int(is_open.sum())
        if n_open and (round_number == _MOST_ROUNDS or n_open * 2 ** len(widths) > _MOST_CELLS):
            _log_loosened("rounds or cells", n_open, round_number)
            is_open[:] = False
        highest_closed = max(highest_closed, float(found.ceilings[~is_open].max(initial=-np.inf)))

        is_kept = is_open & found.is_worth_moving
        if round_number % _HALVING_PERIOD == 0:
            is_kept[:] = False
        moved = cells.points + found.steps * widths
        # Both ceilings hold, and the new one is the higher where the model fits the cell badly.
        ceilings = np.minimum(found.ceilings, cells.ceilings)
        cells = cells.refined(moved, ceilings, kept=is_kept, halved=is_open & ~is_kept)

    # The points of later rounds are nearer to their peaks, so they come first.
    return max(highest_closed, best), np.concatenate([best_point, *reversed(near_peaks)])


def _log_loosened(limit: str, n_open: int, round_number: int) -> None:
    message = "proof: the limit on %s left %d cells open in round %d, so the bound is looser"
    _logger.debug(message, limit, n_open, round_number)


def _cells_of(grid: Grid, chosen: Array, bounds: DerivativeBounds, ceilings: Array) -> _OpenCells:
    """The `chosen` cells of the grid, with their centres as their points."""
    indices = np.argwhere(chosen)
    low = grid.nodes(indices)
    high = grid.nodes(indices + 1)
    fourth = np.broadcast_to(bounds.fourth, chosen.shape)[chosen]
    return _OpenCells(low, high, (low + high) / 2, fourth, ceilings[chosen])


def _examine_in_time(
    cells: _OpenCells, at_once: int, jet_at: taylor.JetFunction, widths: Array, unit: float, nonnegative: bool
) -> _CellFindings | None:
    """`_examine` in batches of `at_once` cells, or None if the time runs out before the last."""
    batches = []
    for first in range(0, len(cells.points), at_once):
        if is_out_of_time():
            return None
        batches.append(_examine(cells[first : first + at_once], jet_at, widths, unit, nonnegative))
    return _CellFindings(*map(np.concatenate, zip(*batches, strict=True)))


def _examine(
    cells: _OpenCells, jet_at: taylor.JetFunction, widths: Array, unit: float, nonnegative: bool
) -> _CellFindings:
    """Bound each cell by the three steps of `taylor`, working with f / unit."""
    jet = taylor.rescaled_jet(jet_at(cells.points), unit, widths)
    model = taylor.expand_height(jet, nonnegative)
    limits = taylor.StepLimits((cells.low - cells.points) / widths, (cells.high - cells.points) / widths)
    radius = np.linalg.norm(np.maximum(-limits.low, limits.high), axis=1)

    cubic = taylor.cubic_coefficient(jet, cells.fourth / unit, radius, nonnegative)
    shift = 2 * cubic * radius
    top_eigenvalue = taylor.top_eigenvalues(model.hessian)
    rise = taylor.rise_bound(model, top_eigenvalue, shift, limits)
    ceilings = taylor.risen_height(model.height, rise, nonnegative)

    steps, _ = taylor.coordinate_ascent(model.gradient, model.hessian, limits)
    would_move = np.linalg.norm(steps, axis=1) > taylor.NEGLIGIBLE_STEP
    return _CellFindings(
        heights=unit * model.height,
        ceilings=unit * ceilings,
        steps=steps,
        is_concave=top_eigenvalue < 0,
        is_worth_moving=would_move & (top_eigenvalue + shift < 0),
    )
