"""Partialling out an unpenalised background, as in the Frisch-Waugh-Lovell theorem.

Let B hold the background's columns, and let W be a diagonal matrix of weights. The best coefficients
for a field x are b = (BᵀWB)⁺ BᵀW x, and what remains of the weighted squares is

    min over b of (x − B b)ᵀ W (x − B b) = xᵀ H x,    with H = W − W B (BᵀWB)⁺ BᵀW.

So the background never needs to be an unknown of the problem: it is enough to use H in place of W. The
same holds for the Hessian of any loss, with the loss's second derivatives in W. Each channel has its own
weights and its own coefficients.

Source: Lovell, "Seasonal Adjustment of Economic Time Series and Multiple Regression Analysis", 1963.
"""

import numpy as np

from mfldkit.interfaces import Array

# A singular value or eigenvalue below this share of the largest is rounding, and its direction is dropped.
_RANK_TOLERANCE = 1e-13


def orthonormal_columns(given: Array) -> tuple[Array, Array]:
    """An orthonormal basis of the `given` columns, and the matrix that takes its coefficients to theirs.

    Without this, a trend in large units would spoil the normal equations.
    """
    sizes = np.abs(given).max(axis=0, initial=0.0) + np.finfo(float).tiny
    left, singular, right = np.linalg.svd(given / sizes, full_matrices=False)
    kept = singular > _RANK_TOLERANCE * singular.max(initial=0.0)
    to_given = (right[kept].T / singular[kept]) / sizes[:, None]
    return left[:, kept], to_given


class PartialledHessian:
    """H, for the diagonal `weights`, (n, C), and the `columns`, (n, m). Call it to multiply a field."""

    roots: Array
    """(C, m, m): for each channel, R with R Rᵀ = (BᵀWB)⁺. The columns B R are orthonormal under W."""
    is_uniform: bool
    """Whether each channel weighs all its samples alike."""

    def __init__(self, weights: Array, columns: Array) -> None:
        self.weights = weights
        self.columns = columns
        self.is_uniform = bool((weights == weights[0]).all())
        grams = np.stack([columns.T @ (channel[:, None] * columns) for channel in weights.T])
        eigenvalues, eigenvectors = np.linalg.eigh(grams)
        kept = eigenvalues > _RANK_TOLERANCE * eigenvalues.max(axis=1, keepdims=True, initial=0.0)
        inverse_roots = np.where(kept, eigenvalues, np.inf) ** -0.5
        self.roots = eigenvectors * inverse_roots[:, None]

    @property
    def has_background(self) -> bool:
        return self.columns.shape[1] > 0

    @property
    def background_rank(self) -> int:
        """How many coefficients, over all channels, the samples that have weight determine."""
        return int(self.roots.any(axis=1).sum())

    def coefficients(self, weighted: Array) -> Array:
        """The best coefficients b, (m, C), for a field x, given `weighted` = W x."""
        moments = (weighted.T @ self.columns)[:, None]
        return (moments @ self.roots @ self.roots.swapaxes(1, 2))[:, 0].T

    def __call__(self, field: Array) -> Array:
        if self.has_background:
            field = field - np.dot(self.columns, self.coefficients(self.weights * field))
        return self.weights * field
