"""Losses of a predicted field, with an unpenalised background minimised out.

    R(z) = min over b of Σ weights · ℓ(z + columns b, y)

R is convex because ℓ is. Its gradient is that of the sum at the best b, and is orthogonal to the columns.
A missing sample has weight 0. For the squared loss, the best b is a weighted least-squares fit.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from mfldkit.interfaces import Array
from mfldkit_plugins.objectives.blasso.background import PartialledHessian, orthonormal_columns


@dataclass(frozen=True)
class LossAtPrediction:
    """A loss, evaluated at one prediction."""

    value: float
    gradient: Array
    """∇R, (n, C)."""
    residual: Array
    """The prediction plus the best background, less the data, (n, C)."""
    coefficients: Array
    """The best background in the loss's orthonormal columns, less that of the data alone, (m, C)."""


class LossWithBackground(ABC):
    """R for the data `y` and `weights`, both (n, C), and the background's `columns`, (n, m)."""

    least_value: float | None = 0.0
    """A lower bound on R, if one is known."""
    columns: Array
    """An orthonormal basis of the given columns."""
    least_squares: PartialledHessian
    """The Hessian of the squared loss with these weights and columns."""

    def __init__(self, y: Array, weights: Array, columns: Array) -> None:
        self.y = y
        self.weights = weights
        self.columns, self._to_given = orthonormal_columns(columns)
        self.least_squares = PartialledHessian(weights, self.columns)
        # Taking the data's own background out once keeps its rounding out of every residual.
        self._data_coefficients = self.least_squares.coefficients(weights * y)
        self._centred = y - self.columns @ self._data_coefficients

    def background(self, fit: LossAtPrediction) -> Array:
        """The best coefficients of the columns as they were given, (m, C)."""
        return self.given(self.coefficients(fit))

    def coefficients(self, fit: LossAtPrediction) -> Array:
        """The best coefficients of `columns`."""
        return self._data_coefficients + fit.coefficients

    def given(self, coefficients: Array) -> Array:
        """Coefficients of `columns` as those of the columns that were given."""
        return self._to_given @ coefficients

    def background_model(self, fit: LossAtPrediction) -> Array:
        """The best background at every sample, (n, C)."""
        return self.columns @ self.coefficients(fit)

    def _fit_least_squares(self, prediction: Array) -> tuple[Array, Array]:
        """The residual and the coefficients of the background that is best in least squares."""
        residual = prediction - self._centred
        if not self.least_squares.has_background:
            return residual, self._data_coefficients  # which is empty
        coefficients = -self.least_squares.coefficients(self.weights * residual)
        return residual + np.dot(self.columns, coefficients), coefficients

    @abstractmethod
    def fit(self, prediction: Array) -> LossAtPrediction:
        """Find the best background for `prediction`, (n, C), and evaluate the loss there."""

    @abstractmethod
    def terms(self, residual: Array) -> Array:
        """Each sample's share of the loss, (n, C)."""

    @abstractmethod
    def hessian(self, fit: LossAtPrediction) -> PartialledHessian:
        """∇²R."""

    @abstractmethod
    def dual(self, fit: LossAtPrediction, scale: float) -> float | None:
        """−R*(scale · ∇R), where R* is the convex conjugate, or None if that is unknown.

        R* is finite only on fields that are orthogonal to the background, as ∇R is. On those it is
        the conjugate of the loss with no background.
        """


class SquaredLossWithBackground(LossWithBackground):
    """ℓ = (model − y)² / 2.

    It is separate from the networks' squared loss, which is a plain sum over rows. Here the background
    couples all the samples, so the Hessian is not diagonal, and each channel of each sample has its own
    weight, so that one channel can be missing where the others are not.
    """

    def fit(self, prediction: Array) -> LossAtPrediction:
        residual, coefficients = self._fit_least_squares(prediction)
        gradient = self.weights * residual
        value = float(np.vdot(gradient, residual)) / 2
        return LossAtPrediction(value, gradient, residual, coefficients)

    def terms(self, residual: Array) -> Array:
        return self.weights * residual**2 / 2

    def hessian(self, fit: LossAtPrediction) -> PartialledHessian:
        return self.least_squares

    def dual(self, fit: LossAtPrediction, scale: float) -> float:
        # R*(u) = ⟨u, y⟩ + Σ u² / (2 weights), and at u = ∇R that sum is R itself.
        return -scale * float(np.vdot(fit.gradient, self._centred)) - scale**2 * fit.value
