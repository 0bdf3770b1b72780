"""A rough inverse of the Hessian for the quasi-Newton slide: the objective's own, or else a measured one.

With a penalty to damp it and many features, that is a Kronecker product. Its factor between the atoms is G''
as they all move the same way, and that between the axes is G'' as a few atoms move every way. Otherwise it is
diagonal: an unknown's curvature is a constant for its axis over its atom's size, as in the EM method.

Source: Chizat, "Sparse Optimization on Measures with Over-parameterized Gradient Descent", arXiv:1907.10300.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.dipoles import dipole_matrix
from mfldkit._finish.slide.descent import MOST_UNKNOWNS
from mfldkit._finish.slide.unknowns import Evaluated, SlideUnknowns, joined, parted
from mfldkit._interfaces.restriction import Preconditioner
from mfldkit._linalg.kronecker import kronecker_inverse
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_norms, row_scale

FlatMap: TypeAlias = Callable[[Array], Array]
"""From a slope to a step, both in the unknowns over their `roots`."""


def current_preconditioner(unknowns: SlideUnknowns, at: Evaluated) -> FlatMap | None:
    """One that suits these atoms alone, if there is the curvature of a penalty to damp it."""
    stiffness = unknowns.kind.price(at.atoms).at(at.atoms.points)[0] / row_norms(at.atoms.weights)
    if not stiffness.all():
        return None
    solve = at.restriction.preconditioner(at.atoms.weights, stiffness)
    if solve is None and unknowns.kind.guide.is_costly:
        solve = _kronecker(unknowns, at.atoms, stiffness)
    return None if solve is None else _flat(solve, at)


def lasting_preconditioner(unknowns: SlideUnknowns, at: Evaluated) -> FlatMap:
    """One that serves any objective, for a whole slide."""
    return _flat(_diagonal(unknowns, at), at)


def _flat(solve: Preconditioner, at: Evaluated) -> FlatMap:
    return lambda slope: joined(*solve(*parted(slope / at.roots, at.atoms))) / at.roots


def _kronecker(unknowns: SlideUnknowns, atoms: Atoms, stiffness: Array) -> Preconditioner | None:
    kind, manifold = unknowns.kind, unknowns.kind.manifold
    count, channels = atoms.weights.shape
    if not manifold.dim or max(count * (channels + 1), atoms.points[0].size) > MOST_UNKNOWNS:
        return None
    units = np.sqrt(unknowns.metric)
    curvatures, axes = kind.guide.axes
    way = units * np.random.default_rng(0).standard_normal(units.shape)
    tangents = manifold.gradient(atoms.points, np.broadcast_to(way, atoms.points.shape))
    along_way = np.mean(((units * tangents).reshape(count, -1) @ axes) ** 2 @ curvatures)
    matrix = dipole_matrix(kind.objective, atoms, tangents[:, None])
    if not (along_way > 0 and np.isfinite(matrix).all()):
        return None

    sizes = row_norms(atoms.weights)
    between = matrix.reshape(count, channels + 1, count, channels + 1)
    between_moves = between[:, -1, :, -1] / np.outer(sizes, sizes)
    of_weights = kronecker_inverse(between[:, 0, :, 0], np.ones(1), stiffness)
    of_moves = kronecker_inverse(between_moves, curvatures / along_way, stiffness)

    def solve(by_weight: Array, by_move: Array) -> tuple[Array, Array]:
        moves = of_moves((by_move / units).reshape(count, -1) @ axes) @ axes.T
        return of_weights(by_weight), manifold.gradient(atoms.points, units * moves.reshape(by_move.shape))

    return solve


def _diagonal(unknowns: SlideUnknowns, at: Evaluated) -> Preconditioner:
    """The constants come from two small random steps, one in the weights and one in the moves."""
    manifold, atoms = unknowns.kind.manifold, at.atoms
    sizes = row_norms(atoms.weights)
    rng = np.random.default_rng(0)
    share = np.cbrt(unknowns.kind.objective.precision)
    changes = row_scale(share * sizes, rng.standard_normal(atoms.weights.shape))
    moves = row_scale(share * sizes * manifold.lengths(atoms.points), manifold.noise(rng, atoms.points))

    def softness(part: int, step: Array) -> Array:
        points, weights, taken = unknowns.moved(at, step)
        response = parted(unknowns.evaluated(points, weights).slope - at.slope, atoms)[part]
        travelled = np.tensordot(1 / sizes, parted(taken, atoms)[part] ** 2, 1)
        responded = np.tensordot(sizes, response**2, 1)
        return np.multiply.outer(sizes, np.sqrt(travelled / np.where(responded > 0, responded, np.inf)))

    of_weights = softness(0, joined(changes, 0 * moves))
    of_moves = softness(1, joined(0 * changes, moves))
    return lambda by_weight, by_move: (of_weights * by_weight, of_moves * by_move)
