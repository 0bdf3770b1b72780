"""Losses of a prediction, (C, n), each with its first two derivatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from mfldkit._support.checks import Array


class Expansion(NamedTuple):
    """A loss near one prediction."""

    value: float
    pulls: Array
    """Minus its gradient, (C, n)."""
    weigh: Callable[[Array], Array]
    """Multiplies changes of the prediction, (1 or C, r, n), by its Hessian H."""


def quadratic_expansion(residual: Array, weigh: Callable[[Array], Array]) -> Expansion:
    """That of residualᵀ H residual / 2, where `weigh` multiplies by H."""
    pulls = weigh(residual[:, None])[:, 0]
    return Expansion(float(np.vdot(pulls, residual)) / 2, pulls, weigh)


class DenseLoss(Protocol):
    """A convex function of the prediction."""

    @property
    def is_quadratic(self) -> bool:
        """Whether H is constant, so that one Newton step finds the best weights."""

    def expansion(self, prediction: Array) -> Expansion:
        """The value is inf outside the loss's domain."""


@dataclass(frozen=True)
class WeightedSquares:
    """Σ weights (target − prediction)² / 2."""

    target: Array
    """(C, n), and finite also where a sample is missing."""
    weights: Array | None
    """(1 or C, n); None if all are 1."""
    is_quadratic = True

    def weigh(self, changes: Array) -> Array:
        """Multiply by H."""
        return changes if self.weights is None else changes * self.weights[:, None]

    def expansion(self, prediction: Array) -> Expansion:
        return quadratic_expansion(self.target - prediction, self.weigh)


@dataclass(frozen=True)
class Likelihood:
    """Σ weights ℓ(prediction), for each sample's negative log-likelihood ℓ."""

    terms: Callable[[Array], tuple[Array, Array, Array]]
    """ℓ, ℓ' and ℓ'' at a prediction, each (C, n). ℓ'' is positive."""
    weights: Array
    """(C, n)."""
    is_quadratic = False

    def expansion(self, prediction: Array) -> Expansion:
        values, slopes, curvatures = self.terms(prediction)
        value = float(np.vdot(self.weights, values))
        diagonal = (self.weights * curvatures)[:, None]
        return Expansion(
            value if math.isfinite(value) else math.inf,
            -self.weights * slopes,
            lambda changes: changes * diagonal,
        )
