"""Rows that state the same constraints but no longer nearly repeat each other, by Gram-Schmidt.

A penalty on each row hardly sees the part of x² that is not a multiple of x, if both are taken about a far
origin. So each row loses its projection on the equalities before it, and is scaled back to its size. Nothing
is projected on an inequality, since that would change what the rows allow.
"""

import numpy as np
from scipy.linalg import solve_triangular

from mfldkit._linalg.systems import triangular_factor
from mfldkit._model.constraint_rows import CLEARLY, ConstraintRows
from mfldkit._support.checks import Array


def whitening(rows: ConstraintRows, *, is_signed: bool) -> Array:
    """The upper triangular T, (m, m), for which φ T are those rows."""
    points = rows.probes()
    table = rows.features.function(points) / len(points) ** 0.5
    shares = np.full((len(points), 1), 1 / len(points))
    noise = CLEARLY * (rows.roundings(points, shares)[:, 0] + rows.leeway.max(axis=1))
    # An equality that only repeats earlier ones, or unit mass, stays as it is.
    varying = table if is_signed else table - table.mean(axis=0)
    own_parts = np.abs(triangular_factor(varying).diagonal())
    is_pivot = (rows.signs == 0) & (own_parts > noise)
    pivots = np.flatnonzero(is_pivot)
    others = np.flatnonzero(~is_pivot)

    basis, root = np.linalg.qr(table[:, pivots])
    projections = basis.T @ table[:, others]
    is_clear = np.linalg.norm(table[:, others] - basis @ projections, axis=0) > noise[others]
    is_clear &= rows.signs[others] != 0
    factor = np.eye(len(is_pivot))
    factor[np.ix_(pivots, pivots)] = root
    factor[np.ix_(pivots, others)] = projections * is_clear
    change = solve_triangular(factor, np.eye(len(factor)))  # the equalities come first

    sizes = np.linalg.norm(table @ change, axis=0)
    scales = np.divide(np.linalg.norm(table, axis=0), sizes, out=np.ones_like(sizes), where=sizes > 0)
    return np.asarray(change * scales * np.sign(change.diagonal()))
