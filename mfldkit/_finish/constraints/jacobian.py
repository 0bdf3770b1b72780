"""How the constraints' rows change with the atoms' weights and positions.

The unknowns are scaled so that their squares add up to the χ² distance between two measures. A step of
least length then changes light atoms less.
"""

from dataclasses import dataclass

import numpy as np

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.kinds import Kind
from mfldkit._finish.score import Score
from mfldkit._finish.slide.freedom import free_basis
from mfldkit._model.constraint_rows import ConstraintRows
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_norms

_MOVE_PER_WEIGHT = 0.1  # of a long move: as costly as doubling the atom's weight


@dataclass(frozen=True)
class RowJacobian:
    """Each of k atoms has u unknowns: its q weights and then, if it may move, its dim moves."""

    matrix: Array
    """(m, q, k, u)."""
    units: Array
    """What a change of 1 in each unknown means in weight or length, (k, u)."""
    basis: Array | None
    """The tangents along which the moves go, (k, dim, *point_shape)."""

    def among(self, is_binding: Array, sizes: Array, *, has_unit_mass: bool) -> Array:
        """The binding rows over their `sizes`, flat, and then the row of the total mass if that is fixed."""
        matrix = (self.matrix / sizes[:, :, None, None])[is_binding].reshape(-1, self.units.size)
        if not has_unit_mass:
            return matrix
        total_mass = np.zeros_like(self.units)
        total_mass[:, 0] = self.units[:, 0]
        # It is as long as the others, so that it does not make them look like rounding.
        length = row_norms(matrix).max(initial=0.0) or 1.0
        return np.vstack([matrix, length * total_mass.ravel()])


def row_jacobian(
    kind: Kind, rows: ConstraintRows, points: Array, weights: Array, is_free: Array | None
) -> RowJacobian:
    """The Jacobian at a measure. `is_free` comes from `free_directions`; with None, no atom moves."""
    count, channels = weights.shape
    roots = np.sqrt(row_norms(weights))
    weight_units = np.tile(roots[:, None], channels)
    by_weight = np.einsum("km,k,cd->mckd", rows.features.table(points), roots, np.eye(channels))
    if is_free is None:
        return RowJacobian(by_weight, weight_units, None)

    basis = kind.manifold.tangent_basis(points)
    reach = np.minimum(_MOVE_PER_WEIGHT * kind.manifold.lengths(points), kind.objective.resolution or np.inf)
    move_units = is_free * np.divide(reach, roots, out=np.zeros(count), where=roots > 0)[:, None]
    slopes = rows.features.function.along(points, basis)
    by_move = np.einsum("kdm,kc,kd->mckd", slopes, weights, move_units)
    return RowJacobian(
        np.concatenate([by_weight, by_move], axis=3), np.hstack([weight_units, move_units]), basis
    )


def free_directions(kind: Kind, atoms: Atoms) -> Array:
    """A mask of the tangents along which each atom may move, (k, dim)."""
    if not len(atoms.points):
        return np.zeros((0, kind.manifold.dim), bool)
    _, gradients = Score(kind, kind.linearised(atoms)).with_gradients(atoms.points)
    basis = free_basis(kind, kind.objective.restrict(atoms.points), atoms, -gradients)
    return np.asarray(basis.any(axis=tuple(range(2, basis.ndim))))
