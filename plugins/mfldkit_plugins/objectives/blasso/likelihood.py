"""A sum of smooth convex terms, one for each sample, with the background fitted by Newton's method."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from mfldkit.interfaces import Array
from mfldkit_plugins.objectives.blasso.background import PartialledHessian
from mfldkit_plugins.objectives.blasso.losses import LossAtPrediction, LossWithBackground

_MOST_NEWTON_STEPS = 100  # a guard against an endless loop
# Where ℓ is all but straight, Newton's step can be too long by many orders of magnitude.
_STEP_LENGTHS = 0.25 ** np.arange(30)
_ROUNDING = 1e-13  # a step that raises the loss by less than this share has not really raised it
_CONVERGED = 1e-14  # a step that promises less than this share of the loss is the last

LEAST_CURVATURE = 1e-9
"""In the loss's own unit of length. Where ℓ is straight, this trace keeps Newton's steps finite."""


class LossTerms(NamedTuple):
    """ℓ and its first two derivatives in the model at every sample, each (n, C). ℓ'' is positive."""

    values: Array
    slopes: Array
    curvatures: Array


class LikelihoodWithBackground(LossWithBackground):
    """ℓ is a sample's negative log-likelihood."""

    edges: tuple[Array, Array] = (np.array(-np.inf), np.array(np.inf))
    """The lowest and the highest model at which ℓ is finite, for each sample or for all."""

    @abstractmethod
    def expand(self, residual: Array) -> LossTerms:
        """The terms where the model is y + `residual`."""

    def _total(self, terms: LossTerms) -> float:
        return float(np.vdot(self.weights, terms.values))

    def fit(self, prediction: Array) -> LossAtPrediction:
        """Improve the least-squares background, shortening each step until the loss does not rise.

        The core's Newton solvers find the weights and positions of atoms, under a penalty, and call G.
        This one lies inside each evaluation of G. Its few unknowns are free, and it must solve for them
        to rounding, because the dual bound holds only if the gradient is orthogonal to the background.
        For that reason it does not stop at a deadline.
        """
        residual, coefficients = self._first_background(prediction)
        terms = self.expand(residual)
        value = self._total(terms)
        for _ in range(_MOST_NEWTON_STEPS if self.least_squares.has_background else 0):
            gradient = self.weights * terms.slopes
            step = -self._hessian(terms).coefficients(gradient)
            change = np.dot(self.columns, step)
            promised_fall = -float(np.vdot(gradient, change))

            acceptable = value + _ROUNDING * abs(value)
            for length in _STEP_LENGTHS:
                trial = residual + length * change
                terms = self.expand(trial)
                value = self._total(terms)
                if value <= acceptable:
                    break
            residual = trial
            coefficients = coefficients + length * step
            if not length * promised_fall > _CONVERGED * abs(value):  # written so that NaN stops it too
                break
        return LossAtPrediction(value, self.weights * terms.slopes, residual, coefficients)

    def _first_background(self, prediction: Array) -> tuple[Array, Array]:
        """The residual and the coefficients from which Newton's method starts."""
        return self._fit_least_squares(prediction)

    def _hessian(self, terms: LossTerms) -> PartialledHessian:
        return PartialledHessian(self.weights * terms.curvatures, self.columns)

    def terms(self, residual: Array) -> Array:
        return self.weights * self.expand(residual).values

    def hessian(self, fit: LossAtPrediction) -> PartialledHessian:
        return self._hessian(self.expand(fit.residual))
