"""Positive definite systems with a few linear rows, by Cholesky's method and the Woodbury identity.

The matrix is factored once, dense or banded. A low-rank downdate and each linear row then cost one more
solve with that factor, so a sparse matrix never has to be filled in.

Source: Hager, "Updating the Inverse of a Matrix", SIAM Review 31 (1989).
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from mfldkit._linalg.banded import Band, Solve
from mfldkit._linalg.matrices import Matrix, in_blocks
from mfldkit._support.checks import Array

# A constraint that keeps less than this share of its pivot after the earlier ones is implied by them.
_LEAST_PIVOT = 1e-15


@dataclass(frozen=True)
class LinearRows:
    """m linear functions r_jᵀx of a step x, which add Σ (r_jᵀx)² / (2 softness_j) to a quadratic model.

    A row of softness 0 is the constraint r_jᵀx = 0. Unit mass is one such row. The squared penalty's
    curvature is one soft row, and the plain penalty has no rows.
    """

    matrix: Array
    """(m, n)."""
    softness: Array
    """(m,), finite and not negative."""

    @property
    def hard(self) -> Array:
        """The rows that are constraints."""
        return self.matrix[self.softness == 0]

    @property
    def soft(self) -> list[tuple[Array, float]]:
        """The other rows, each with its softness."""
        return [(row, softness) for row, softness in self.pairs() if softness > 0]

    def pairs(self) -> list[tuple[Array, float]]:
        """Each row with its softness."""
        return list(zip(self.matrix, self.softness.tolist(), strict=True))

    def among(self, indices: Array) -> "LinearRows":
        """The rows for steps that change those unknowns alone."""
        return LinearRows(self.matrix[:, indices], self.softness)

    def in_units(self, units: Array) -> "LinearRows":
        """The rows for the unknowns x / units. A row that vanishes constrains nothing, and is dropped."""
        matrix = self.matrix * units
        kept = matrix.any(axis=1)
        return LinearRows(matrix[kept], self.softness[kept])


@dataclass(frozen=True)
class _RowUpdate:
    """What the Sherman-Morrison formula needs to add one row to a system."""

    row: Array
    response: Array
    """The system's solution, before this row is added, with the row as its right side."""
    pivot: float


class System:
    """The minimiser x of ½ xᵀ(matrix + diag(shift)) x − bᵀx under linear `rows`, for any shift and b.

    The rows need not be independent.
    """

    def __init__(self, matrix: Matrix, rows: LinearRows) -> None:
        self._matrix: Matrix
        self._band: Band | None = None
        self._rows = [(row, softness) for row, softness in rows.pairs() if row.any()]
        """The rows that the factored matrix does not account for."""
        if not isinstance(matrix, np.ndarray):
            self._matrix = in_blocks(matrix)
            self._band = Band(self._matrix.sparse)
            return
        # A dense matrix takes the rows in, since they may be what makes it definite. A constraint
        # comes in at unit length: where it holds, any multiple of its square adds nothing.
        for row, softness in self._rows:
            matrix = matrix + np.outer(row, row / (softness or row @ row))
        self._matrix = matrix
        self._rows = [(row, softness) for row, softness in self._rows if softness == 0]

    def solver(self, shift: Array | float) -> Solve:
        """Factor the system, and return b ↦ x. Raise LinAlgError if it is not positive definite."""
        factored = self._factored(shift)
        updates: list[_RowUpdate] = []
        for row, softness in self._rows:
            free_response = factored(row)
            response = _updated(free_response, updates)
            pivot = softness + row @ response
            if pivot > _LEAST_PIVOT * (row @ free_response):
                updates.append(_RowUpdate(row, response, pivot))
        return lambda right: _updated(factored(right), updates)

    def _factored(self, shift: Array | float) -> Solve:
        if self._band is None:
            factor = cholesky(self._matrix, shift)
            return lambda right: lapack.dpotrs(factor, right)[0]
        solve = self._band.solver(shift)
        correction = downdate_factor(solve, self._matrix.columns)
        return lambda right: solve(right) + correction @ (correction.T @ right)


def cholesky(matrix: Array, shift: Array | float) -> Array:
    """The upper Cholesky factor of matrix + diag(shift); LinAlgError if that is not positive definite."""
    shifted = matrix.copy()
    shifted.flat[:: len(matrix) + 1] += shift
    factor, failed = lapack.dpotrf(shifted.T, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    return factor


def triangular_factor(rows: Array) -> Array:
    """The upper triangular R with RᵀR = rowsᵀ rows, by QR. A stack of matrices gives a stack of factors."""
    return np.asarray(np.linalg.qr(rows, mode="r"))


def downdate_factor(solve: Solve, columns: Array) -> Array:
    """The W with (S − U Uᵀ)⁻¹ = S⁻¹ + W Wᵀ, given b ↦ S⁻¹b and U (Woodbury's identity)."""
    rank = columns.shape[1]
    if not rank:
        return columns
    responses = solve(columns)
    root = np.linalg.cholesky(np.eye(rank) - columns.T @ responses)
    return responses @ np.linalg.inv(root).T


def _updated(solution: Array, updates: list[_RowUpdate]) -> Array:
    """The solution with these rows, from the solution without them."""
    for update in updates:
        solution = solution - update.response * (update.row @ solution / update.pivot)
    return solution
