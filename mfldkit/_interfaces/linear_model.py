"""G(ν) = R(∫ φ dν), from a feature map φ and a loss R that both have derivatives.

With the prediction z = ∫ φ dν, the chain rule gives everything else. The first variation is
G'[ν](w) = ⟨φ(w), ∇R(z)⟩, and the second variation is ∇²R(z) between two changes of z.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mfldkit._enclosures.arrays import Enclosure
from mfldkit._interfaces.feature_map import FeatureMap, parabolas_at, pulled_through
from mfldkit._interfaces.restriction import Restriction
from mfldkit._interfaces.variation import Pullback, Variation
from mfldkit._support.checks import Array


class SmoothLoss(Protocol):
    """What is asked of R. Its members are those of `LossFunction`."""

    def __call__(self, prediction: Array, /) -> float: ...

    def gradient(self, prediction: Array, /) -> Array: ...

    def hessian(self, prediction: Array, /) -> Callable[[Array], Array]: ...

    def hessian_diagonal(self, prediction: Array, /) -> Array | None: ...


@dataclass(frozen=True)
class LinearModel:
    """n features and a loss of their integrals, which have shape (n, *amplitude_shape).

    It is what a `FeatureObjective` builds. Use it in `restrict` if the loss has derivatives in closed form.
    """

    features: FeatureMap
    loss: SmoothLoss
    """Has `gradient`, `hessian` (a map on stacks of changes) and `hessian_diagonal` (None if it is not)."""
    dual: Callable[[Array], float | None] | None = None
    """slope ↦ −R*(slope), or None where that is unknown."""
    amplitude_shape: tuple[int, ...] = ()

    def restrict(self, points: Array) -> Restriction:
        """G as a function of the weights on `points`."""
        return _FeatureRestriction(self, points)

    def workspace(self, n_particles: int) -> float:
        """The features of every particle, and as many cotangents."""
        return 2.0 * n_particles * self.features.function.size

    def shaped(self, channels: Array) -> Array:
        """A prediction or a slope, (n, q), in the shape that the loss takes."""
        return channels.reshape(len(channels), *self.amplitude_shape)


class _FeatureRestriction(Restriction):
    """The table of the k positions' features, (k, n), and what the latest weights gave."""

    def __init__(self, model: LinearModel, points: Array) -> None:
        super().__init__(points)
        self._model = model
        self._loss = model.loss
        self._weights: Array | None = None
        self._prediction: Array
        self._variation: _FeatureVariation | None = None

    @functools.cached_property
    def _table(self) -> Array:
        return self._model.features.table(self.points)

    def value(self, weights: Array) -> float:
        return self._loss(self._predict(weights))

    def variation(self, weights: Array) -> "_FeatureVariation":
        prediction = self._predict(weights)
        if self._variation is None:
            self._variation = _FeatureVariation(self._model, self._loss.gradient(prediction))
        return self._variation

    def gradient(self, weights: Array) -> Array:
        return self._table @ self.variation(weights).slope

    def value_and_slopes(self, weights: Array, cotangents: Array) -> tuple[float, Array, Array]:
        self._table, pullback = self._model.features.table_with_pullback(self.points)
        by_position = pulled_through(pullback, self.variation(weights).slope, cotangents)
        return self.value(weights), self.gradient(weights), by_position

    def hessian_product(self, weights: Array) -> Callable[[Array], Array]:
        loss_hessian = self._loss.hessian(self._predict(weights))
        n_features = self._table.shape[1]

        def product(change: Array) -> Array:
            response = loss_hessian(self._model.shaped(self._table.T @ change)[None])
            return self._table @ response.reshape(n_features, -1)

        return product

    def gram(self, weights: Array, among: Array, directions: Array) -> Array:
        if directions.shape[1] == 1:  # the signs are applied to the small matrix
            return self._hessian_between(weights, self._table[among, :, None]) * directions * directions.T
        return self._hessian_between(weights, self._table[among, :, None] * directions[:, None])

    def curvature(self, weights: Array, basis: Array) -> Array:
        # How the prediction, (n, q), changes with each of an atom's q weights and dim moves.
        count, channels = weights.shape
        changes = np.empty((count, channels + basis.shape[1], self._table.shape[1], channels))
        np.multiply(self._table[:, None, :, None], np.eye(channels)[:, None], out=changes[:, :channels])
        features = self._model.features
        parabolas = parabolas_at(features, self.points)
        feature_slopes = parabolas.along(basis) if parabolas else features.function.along(self.points, basis)
        np.multiply(feature_slopes[..., None], weights[:, None, None], out=changes[:, channels:])
        return self._hessian_between(weights, changes.reshape(-1, *changes.shape[2:]))

    def _predict(self, weights: Array) -> Array:
        if self._weights is None or not np.array_equal(self._weights, weights):
            self._prediction = self._model.shaped(self._table.T @ weights)
            self._weights, self._variation = weights.copy(), None
        return self._prediction

    def _hessian_between(self, weights: Array, changes: Array) -> Array:
        """∇²R between each pair of m changes of the prediction, (m, n, q) -> (m, m). It overwrites them."""
        prediction = self._predict(weights)
        count, n_features, n_channels = changes.shape
        flat = changes.reshape(count, n_features * n_channels)
        diagonal = self._loss.hessian_diagonal(prediction)
        if diagonal is not None:
            flat *= np.sqrt(diagonal).ravel()
            return flat @ flat.T
        responses = self._loss.hessian(prediction)(changes.reshape(count, *prediction.shape))
        matrix = flat @ responses.reshape(flat.shape).T
        return (matrix + matrix.T) / 2


class _FeatureVariation(Variation):
    """w ↦ ⟨φ(w), slope⟩, where `slope`, (n, q), is the gradient of the loss."""

    def __init__(self, model: LinearModel, slope: Array) -> None:
        self._model = model
        self.slope = slope.reshape(len(slope), -1)

    def evaluate(self, points: Array) -> tuple[Array, Pullback]:
        return self._model.features.combined_with_pullback(points, self.slope)

    def values(self, points: Array) -> Array:
        return self._model.features.combined(points, self.slope)

    def enclose(self, points: Enclosure) -> Enclosure:
        return self._model.features.function.enclose(points) @ self.slope

    def hessian(self, points: Array, cotangents: Array, basis: Array) -> Array | None:
        parabolas = parabolas_at(self._model.features, points)
        return None if parabolas is None else parabolas.hessians(self.slope, cotangents, basis)

    def dual(self, scale: float) -> float | None:
        dual = self._model.dual
        return None if dual is None else dual(self._model.shaped(scale * self.slope))
