"""Whitened starts and preconditioned steps, for the search of a network's first variation on the sphere.

A neuron w sees the data only through X w, so the shape of G' follows the inputs' second moment C = XᵀX / n.
With raw units, collinear columns or a small penalty, its peaks are sharp along C's strong directions and lie
mostly in its weak ones. Uniform starts and plain gradient steps seldom get there.

Both remedies are a regularised PCA whitening: go to the basis of C's eigenvectors, and rescale each
coordinate by its eigenvalue plus a floor. Starts are drawn in the whitened coordinates. Gradients are
multiplied by (I + ρ C)⁻¹, a model of the inverse curvature. These are heuristics: they decide where the
search looks, and never the score of what it finds.

Source: the `whiten` option in scikit-learn's documentation of `sklearn.decomposition.PCA`. The floors and the
model of the curvature are this library's own.
"""

from dataclasses import dataclass

import numpy as np

from mfldkit.interfaces import Array, unit_rows
from mfldkit_plugins.objectives.networks.arrays import Namespace
from mfldkit_plugins.objectives.networks.rows import Block, Rows

# With its largest eigenvalue below this multiple of the median, C is round enough for the generic search.
_MARKED_RATIO = 30
# Ascents with a small rms(X w) meet the sharpest peaks, so a low quantile of it sets the steps for all.
_SHARP_QUANTILE = 0.2
# The preconditioner lengthens steps along flat directions, but only so far that they do not overshoot.
_STEP_GAIN = 2.4
_MOST_STEP_GAIN = 2.0

# Eigenvalues are relative to the largest here. Below this floor, whitening would amplify their rounding.
_LEAST_FLOOR = 1e-14
# Draws are damped in directions whose root eigenvalue is this many times below the whitening's scale.
_UNSEEN_RATIO = 3
_LEAST_EIGENVALUE = 1e-20  # keeps a draw from vanishing where X is 0
# The logarithm of a nearby start's distance from its anchor: from the next peak to most of a quadrant.
_LOG_DISTANCES = (-1.3, 0.2)


@dataclass(frozen=True)
class PrincipalAxes:
    """The eigenvalues of C in ascending order, (d,), and its eigenvectors as columns, (d, d)."""

    variances: Array
    vectors: Array

    @classmethod
    def of(cls, rows: Rows, n_inputs: int) -> "PrincipalAxes":
        (moment,) = rows.sum(_second_moment, width=n_inputs)
        eigenvalues, vectors = np.linalg.eigh(moment / rows.count)
        return cls(np.abs(eigenvalues), vectors)  # rounding can leave a zero slightly negative

    @property
    def elongation(self) -> float:
        """The largest eigenvalue over the median of those that are more than rounding."""
        largest = self.variances[-1]
        seen = self.variances[self.variances > _LEAST_FLOOR * largest]
        return float(largest / np.median(seen)) if len(seen) else 1.0


class Anisotropy:
    """The search's use of C.

    The methods take a `height`: the peak of |G'|, divided by the root mean square of the loss's slope.
    """

    def __init__(self, axes: PrincipalAxes, n_samples: int) -> None:
        self._axes = axes.vectors
        self._eigenvalues = axes.variances
        self._n_samples = n_samples
        self.is_marked = bool(self._eigenvalues[-1] > _MARKED_RATIO * np.median(self._eigenvalues))

    def preconditioner(self, points: Array, height: float) -> Array:
        """A multiple of (I + ρ C)⁻¹ with capped eigenvalues, (d, d), for ascents from `points`.

        Blurred over a few kinks, the curvature of G' is about its peak times I + ρ C, where
        ρ = 1 / (height · √n · rms(X w)).
        """
        mean_squares = (points @ self._axes) ** 2 @ self._eigenvalues
        typical = np.quantile(mean_squares, _SHARP_QUANTILE)
        rho = 0.0
        if height > 0 and typical > 0:
            rho = 1 / (height * np.sqrt(self._n_samples * typical))
        gains = np.minimum(_STEP_GAIN / (1 + rho * self._eigenvalues), _MOST_STEP_GAIN)
        return (self._axes * gains) @ self._axes.T

    def scatter(self, rng: np.random.Generator, anchors: Array, count: int, height: float) -> Array:
        """`count` starts, (count, d). Two thirds lie near `anchors`, and the rest anywhere.

        Each start has its own floor on C's eigenvalues, log-uniform between full whitening and none.
        By Cauchy-Schwarz no peak lies where rms(X w) is below about `height`, which gives the least floor.
        """
        largest = self._eigenvalues[-1] or 1.0
        relative = self._eigenvalues / largest
        least_floor = 1.0
        if height:
            least_floor = np.clip(height**2 / largest, _LEAST_FLOOR, 1.0)
        floors = least_floor ** rng.random((count, 1))
        scales = np.sqrt(relative + floors)  # a point's whitened coordinates are its own times these

        # Directions that X does not see only waste a neuron's length, and wide data has many.
        seen = np.minimum(_UNSEEN_RATIO * np.sqrt(relative + _LEAST_EIGENVALUE) / scales, 1.0)
        whitened = unit_rows(rng.standard_normal(scales.shape) * seen)
        if len(anchors):
            n_nearby = 2 * count // 3
            parents = anchors[rng.integers(len(anchors), size=n_nearby)] @ self._axes
            whitened[:n_nearby] *= np.exp(rng.uniform(*_LOG_DISTANCES, (n_nearby, 1)))
            whitened[:n_nearby] += unit_rows(parents * scales[:n_nearby])
        return unit_rows((whitened / scales) @ self._axes.T)


def _second_moment(xp: Namespace, block: Block) -> Block:
    X = block[0]
    return (X.T @ X,)
