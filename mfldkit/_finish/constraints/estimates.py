"""Least-squares multipliers: those that make the Lagrangian stationary at a feasible measure.

The augmented Lagrangian's own multipliers carry the rounding of its residuals times its stiffness, which can
keep the bound from closing. These need no stiffness, but are right only at the optimal measure.
"""

import numpy as np

from mfldkit._derivatives.hessians import in_basis
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.constraints.jacobian import free_directions, row_jacobian
from mfldkit._finish.kinds import Kind
from mfldkit._model.constraint_rows import ConstraintRows
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_norms, row_scale, unit_rows


def least_squares_multipliers(
    kind: Kind, rows: ConstraintRows, atoms: Atoms, multipliers: Array, is_binding: Array
) -> Array:
    """The least change of `multipliers`, (m, q), that levels the score on `atoms` and makes them its peaks.

    `kind` is an augmented problem that has those multipliers at `atoms`. Only the binding rows' change.
    """
    points, weights = atoms.points, atoms.weights
    is_free = free_directions(kind, atoms) if kind.objective.is_smooth else None
    jacobian = row_jacobian(kind, rows, points, weights, is_free)

    restriction = kind.objective.restrict(points)
    prices, price_gradients = kind.price(atoms).at(points)
    slopes = restriction.gradient(weights) + prices[:, None] * unit_rows(weights)
    if jacobian.basis is not None:
        by_position = restriction.pullback(weights, weights)
        if price_gradients is not None:
            by_position = by_position + row_scale(row_norms(weights), price_gradients)
        slopes = np.hstack([slopes, in_basis(jacobian.basis, by_position)])

    sizes = rows.tolerances(points, weights)
    matrix = jacobian.among(is_binding, sizes, has_unit_mass=kind.penalty is None)
    fitted = np.linalg.lstsq(matrix.T, (slopes * jacobian.units).ravel())[0]
    change = np.zeros_like(multipliers)
    change[is_binding] = fitted[: is_binding.sum()]
    changed = multipliers + change / sizes
    return np.where(rows.signs[:, None] * changed < 0, 0.0, changed)
