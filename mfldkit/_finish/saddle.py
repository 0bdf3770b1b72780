"""From a linear programme's answer on a pool of points to the saddle point on the whole space.

The programme brackets each true atom by several of its points, which are gathered into one. Newton's method
then solves the conditions of optimality for both sides at once: the score is level on the atoms, and flat at
each of them. The other side is the multipliers of some constraints, or a second player's measure.

Source: Hettich and Kortanek, "Semi-Infinite Programming: Theory, Methods, and Applications", SIAM Review 35,
1993, for this pairing of a discretisation with a local method.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from scipy.linalg import lstsq

from mfldkit._derivatives.hessians import absolute, from_basis, in_basis
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.kinds import Kind
from mfldkit._finish.lattice_start import FINE_LATTICE
from mfldkit._finish.slide.freedom import free_basis
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import row_scale

State = TypeVar("State")

_MOST_STEPS = 20  # three or four do, if the atoms are the right ones and far apart


def first_pool(kind: Kind, rng: np.random.Generator) -> Array:
    """About a hundred points, as evenly spread as the space allows."""
    lattice = kind.manifold.landmarks(FINE_LATTICE)
    if lattice is not None and 2 * len(lattice) > FINE_LATTICE:
        return lattice
    for covering in kind.guide.finest_coverings:
        inner, boundary = np.split(covering.points, [len(covering.points) - covering.n_boundary])
        return np.concatenate([inner[:: math.ceil(len(inner) / FINE_LATTICE)], boundary[:FINE_LATTICE]])
    return np.unique(kind.objective.starts(rng, FINE_LATTICE), axis=0)


class SideModel:
    """The quadratic model of a linear objective around a measure with scalar `weights`, (k, 1).

    Each atom has 1 + dim unknowns: the change of its weight, and its move times its weight. A probability has
    one more at the end, the multiplier of its unit mass.
    """

    def __init__(self, kind: Kind, points: Array, weights: Array) -> None:
        self._manifold = manifold = kind.manifold
        self._points = points
        self._weights = weights
        self._lengths = manifold.lengths(points)
        self._nudges = math.cbrt(kind.objective.precision) * self._lengths  # suits a second difference
        self._basis = manifold.tangent_basis(points)
        stride = 1 + manifold.dim
        starts = np.repeat(points, stride, axis=0)
        nudges = row_scale(self._nudges, np.insert(self._basis, 0, 0.0, axis=1))
        self.stencil = manifold.advance(starts, nudges.reshape(starts.shape))
        """Each atom, followed by its nudges along its tangents, (k (1 + dim), *point_shape)."""

        # One call on the stencil gives the slopes and the curvatures.
        atoms = Atoms(points, weights, 0.0)
        restriction = kind.objective.restrict(points)
        values, pullback = restriction.variation(weights).evaluate(self.stencil)
        prices, price_gradients = kind.price(atoms).at(self.stencil)
        repeated = np.repeat(weights, stride, axis=0)
        by_position = pullback(repeated)
        if price_gradients is not None:
            by_position = by_position + row_scale(np.abs(repeated[:, 0]), price_gradients)
        free = free_basis(kind, restriction, atoms, by_position[::stride])
        self._is_free = np.asarray(free.any(axis=tuple(range(2, free.ndim))))

        sizes = np.abs(weights[:, 0])
        by_weight = kind.reduced_slopes(values[::stride] + prices[::stride, None] * np.sign(weights), sizes)
        by_move = self._is_free * in_basis(self._basis, by_position[::stride]) / weights
        self.slope = np.hstack([by_weight, by_move]).ravel()
        unknowns = np.arange(len(self.slope)).reshape(len(points), -1)
        if kind.penalty is None:
            self.slope = np.append(self.slope, weights.sum() - 1)
        hessians = self._hessians(starts, manifold.gradient(self.stencil, by_position))
        self.hessian = np.zeros((len(self.slope), len(self.slope)))
        self.hessian[unknowns[:, 1:, None], unknowns[:, None, 1:]] = row_scale(sizes**-2, hessians)
        self.hessian[unknowns.size :, unknowns[:, 0]] = self.hessian[unknowns[:, 0], unknowns.size :] = 1.0

    def rates(self, table: Array) -> Array:
        """How the integrals of m functions change with each unknown, from their `table` on the stencil."""
        by_atom = table.reshape(len(self._points), 1 + self._manifold.dim, table.shape[1])
        rates = np.hstack([by_atom[:, :1], self._differences(by_atom)]).reshape(table.shape)
        return np.vstack([rates, np.zeros((len(self.slope) - len(rates), table.shape[1]))])

    def moved(self, change: Array) -> tuple[Array, Array, float]:
        """The points and weights after a change of the unknowns, and its size, as a share of the mass.

        An atom whose weight passes through zero is dropped.
        """
        by_atom = change[: len(self._points) * (1 + self._manifold.dim)].reshape(len(self._points), -1)
        weights = self._weights + by_atom[:, :1]
        moves = self._is_free * by_atom[:, 1:] / self._weights
        distances = np.linalg.norm(moves, axis=1) / self._lengths
        tangents = from_basis(self._basis, row_scale(1 / np.maximum(distances, 1), moves))
        is_kept = (weights * self._weights)[:, 0] > 0
        sizes = np.abs(self._weights[:, 0])
        size = (sizes @ distances + np.abs(by_atom[:, 0]).sum()) / sizes.sum()
        return self._manifold.advance(self._points, tangents)[is_kept], weights[is_kept], float(size)

    def _differences(self, by_atom: Array) -> Array:
        """Slopes along the free tangents, (k, dim, m), from numbers on the stencil, (k, 1 + dim, m)."""
        return (by_atom[:, 1:] - by_atom[:, :1]) * (self._is_free / self._nudges[:, None])[:, :, None]

    def _hessians(self, starts: Array, gradients: Array) -> Array:
        """(k, dim, dim), from the Riemannian gradients on the stencil, and the atom that each one is near."""
        count, dim = self._is_free.shape
        components = np.empty((count, 1 + dim, dim))
        for axis in range(dim):
            tangents = np.repeat(self._basis[:, axis], 1 + dim, axis=0)
            components[:, :, axis] = self._manifold.inner(starts, gradients, tangents).reshape(count, -1)
        hessians = self._differences(components) * self._is_free[:, None]
        # The other side's error can bend the score the wrong way, and the atom would then climb out of it.
        return absolute((hessians + hessians.swapaxes(1, 2)) / 2)


def newton_limit(
    step: Callable[[State], tuple[State, float]], state: State, precision: float, accuracy: float = math.inf
) -> State | None:
    """Where Newton's method ends, or None if it does not converge. A `step` also returns its size.

    It ends once the error is within `accuracy`, and below what the objective's `precision` lets it show.
    """
    size = 1.0
    for _ in range(_MOST_STEPS):
        last_size = size
        state, size = step(state)
        if not size < 1 or is_out_of_time():
            break
        # The differenced slopes limit each step's gain.
        error = size * max((size / last_size) ** 2, math.cbrt(precision))
        is_rounding = last_size <= size < math.sqrt(precision)
        if is_rounding or error < min(accuracy, precision ** (2 / 3)):
            return state
    return None


def newton_step(side: SideModel, coupling: Array, hessian: Array, slope: Array) -> tuple[Array, Array]:
    """The changes of the unknowns of `side` and of the other side, which has this `hessian` and `slope`.

    The first minimises and the second maximises. `coupling` holds the mixed second derivatives. Where the
    saddle point is not unique, the step is a shortest one.
    """
    matrix = np.block([[side.hessian, coupling], [coupling.T, hessian]])
    largest = np.abs(matrix).max(axis=1)
    units = np.where(largest > 0, largest, np.inf) ** -0.5
    right = -units * np.append(side.slope, slope)
    scaled = matrix * units * units[:, None]
    change = units * lstsq(scaled, right, len(right) * np.finfo(float).eps, lapack_driver="gelsy")[0]
    return change[: len(side.slope)], change[len(side.slope) :]
