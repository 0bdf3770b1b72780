"""The unknowns of the quasi-Newton slide, as one flat vector: the weights' first, and then the moves'.

An atom's unknowns are the change of its weight a, and its move times |a|. In those, the objective's curvature
does not depend on the sizes, and the cost's is price / |a|, so light atoms travel as fast as heavy ones.
"""

import functools
from dataclasses import dataclass

import numpy as np

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.dipoles import diagonal_metric
from mfldkit._finish.kinds import Kind
from mfldkit._interfaces.restriction import Restriction
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_dot, row_norms, row_scale, unit_rows

_MOST_SHRINKAGE = 0.4  # of a size in one step: an atom that an overshoot has emptied does not recover


@dataclass(frozen=True)
class Evaluated:
    """A measure, with the value's gradient in the unknowns."""

    restriction: Restriction
    atoms: Atoms
    slope: Array
    outward: Array
    """The unit normal of the boundary that holds each atom, or 0 for a free atom."""

    @functools.cached_property
    def roots(self) -> Array:
        """For each unknown, the root of its atom's size."""
        roots = np.sqrt(row_norms(self.atoms.weights))
        return joined(*(np.repeat(roots, part[0].size) for part in (self.atoms.weights, self.atoms.points)))


class SlideUnknowns:
    """Those of one problem. The manifold's metric is taken to be diagonal, and as it is at `points[0]`."""

    def __init__(self, kind: Kind, points: Array) -> None:
        self.kind = kind
        self.metric = diagonal_metric(kind.manifold, points[0])

    def evaluated(self, points: Array, weights: Array) -> Evaluated:
        """The value and its slopes, from one pass over the data."""
        kind = self.kind
        restriction = kind.objective.restrict(points)
        directions = unit_rows(weights)
        loss, by_weight, by_position = restriction.value_and_slopes(weights, directions)
        atoms = Atoms(points, weights, loss + kind.cost(points, weights))
        prices = kind.price(atoms).at(points)[0]
        by_weight = kind.reduced_slopes(by_weight + row_scale(prices, directions), row_norms(weights))
        gradients = kind.manifold.gradient(points, by_position)
        free = self._unblocked(points, gradients)
        pressures = self._norms(points, free - gradients)
        outward = row_scale(1 / np.where(pressures > 0, pressures, np.inf), free - gradients)
        return Evaluated(restriction, atoms, joined(by_weight, self.metric * free), outward)

    def moved(self, at: Evaluated, step: Array) -> tuple[Array, Array, Array]:
        """The points and weights after `step`, and the step as it was taken."""
        manifold, atoms = self.kind.manifold, at.atoms
        changes, moves = parted(step, atoms)
        directions = unit_rows(atoms.weights)
        growth = row_dot(changes, directions)
        turns = changes - row_scale(growth, directions)
        growth = np.maximum(growth, -_MOST_SHRINKAGE * row_norms(atoms.weights))
        weights = self.kind.feasible(atoms.weights + row_scale(growth, directions) + turns)

        moves = manifold.gradient(atoms.points, self.metric * moves)
        distances = self._norms(atoms.points, moves)
        # An atom that is too light for its move makes one long move.
        divisors = np.maximum(row_norms(weights), distances / manifold.lengths(atoms.points))
        # A held atom is pressed on its boundary, since its slope does not show the cost of leaving it.
        pressed = moves + row_scale(distances * np.sqrt(manifold.dim), at.outward)
        points = manifold.advance(atoms.points, row_scale(1 / divisors, pressed))
        return points, weights, joined(weights - atoms.weights, moves)

    def _unblocked(self, points: Array, gradients: Array) -> Array:
        """The gradients, less the part of each that a boundary keeps its atom from descending."""
        manifold = self.kind.manifold
        steepness = self._norms(points, gradients)
        reach = np.cbrt(np.finfo(float).eps)
        steps = reach * manifold.lengths(points) / np.where(steepness > 0, steepness, 1.0)
        taken = row_scale(1 / steps, points - manifold.advance(points, row_scale(-steps, gradients)))
        is_blocked = self._norms(points, taken) < (1 - reach) * steepness
        taken[~is_blocked] = gradients[~is_blocked]
        return taken

    def _norms(self, points: Array, tangents: Array) -> Array:
        return np.sqrt(self.kind.manifold.inner(points, tangents, tangents))


def joined(by_weight: Array, by_move: Array) -> Array:
    """One vector from its two parts."""
    return np.concatenate([by_weight.ravel(), by_move.ravel()])


def parted(unknowns: Array, atoms: Atoms) -> tuple[Array, Array]:
    """The two parts, in the shapes of the atoms' weights and points."""
    n_weights = atoms.weights.size
    return unknowns[:n_weights].reshape(atoms.weights.shape), unknowns[n_weights:].reshape(atoms.points.shape)
