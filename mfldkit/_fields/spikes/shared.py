"""Parameters that all atoms share, such as a peak's or a blur's width, fitted by variable projection.

For given values θ, the atoms of each data set are refitted, which leaves a loss in θ alone. Let J and D
be the model's derivatives in the atoms and in θ, and H the loss's Hessian. The Gauss-Newton matrix of
that remaining loss is the Schur complement

    S = DᵀHD − DᵀHJ R,    with the response R = (JᵀHJ)⁻¹ JᵀHD.

Data sets that share θ, such as the frames of a stack, add their S / σ². The inverse of the sum is the
covariance of θ. A change δ of θ moves the atoms by −R δ, so their covariance grows by R cov(θ) Rᵀ.

Source: Wikipedia, "Schur complement", for the elimination of one block of unknowns.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from mfldkit._inference.shared import SharedParameters
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

# Lengths in θ are shares of each parameter's range. The step of the difference that gives D balances its
# rounding against its truncation, and the longest move keeps the atoms near their peaks.
_DIFFERENCE_STEP = 1e-7
_LONGEST_MOVE = 0.25
_MOST_STEPS = 30
_MOST_HALVINGS = 5
# The steps end when one is predicted to lower χ² by less than this.
_ROUGH_GAIN = 0.05
_EXACT_GAIN = 1e-7
# Added to a unit diagonal. A direction that the data do not see then gets a huge error, and no failure.
_SHIFT = 1e-11
_TINY = 1e-200


@dataclass(frozen=True)
class LossProfile:
    """One data set's loss as a function of the place alone, to second order."""

    slope: Array
    """(p,)."""
    curvature: Array
    """S, (p, p)."""
    responses: Array
    """R, in each atom's q weights and D coordinates, (k, q + D, p)."""


class FittedData(Protocol):
    """What a pool asks of one data set's fit."""

    @property
    def value(self) -> float: ...

    @property
    def variance(self) -> float: ...


_Member = TypeVar("_Member", bound=FittedData)


@dataclass(frozen=True)
class PooledFit(ABC, Generic[_Member]):
    """The shared parameters at one `place`, and the fit of every data set there."""

    parameters: SharedParameters
    place: Array
    members: tuple[_Member, ...]

    @property
    def values(self) -> dict[str, float]:
        """The value of each parameter."""
        return self.parameters.named(self.parameters.values(self.place))

    @property
    def errors(self) -> dict[str, float]:
        """The standard error of each parameter."""
        return self.parameters.named(np.sqrt(self.covariance.diagonal()) * self.parameters.slopes(self.place))

    @property
    def at_bounds(self) -> list[str]:
        """The names of the parameters that a bound holds back."""
        return [name for name, at in zip(self.parameters.names, self.place, strict=True) if at in (0, 1)]

    @cached_property
    def covariance(self) -> Array:
        """That of the place, (p, p)."""
        return _inverse(self._pooled[1])

    def added_covariances(self, member: _Member, covariance: Array | None = None) -> Array:
        """What the place's `covariance` adds to those of that member's atoms, (k, q + D, q + D)."""
        covariance = self.covariance if covariance is None else covariance
        responses = self._profile(member).responses
        return np.asarray(responses @ covariance @ responses.swapaxes(1, 2))

    def refitted(self, *, exactly: bool = False) -> Self:
        """Minimise the pooled loss over the parameters and all atoms, by Gauss-Newton steps."""
        fit = self
        for _ in range(_MOST_STEPS):
            if is_out_of_time():
                break
            better = fit._stepped(exactly)
            if better is None:
                break
            fit = better
        return fit

    def _stepped(self, exactly: bool) -> Self | None:
        """The fit after one step, which is halved until it gains. None if no step is worth taking."""
        slope, curvature = self._pooled
        is_held = ((self.place == 0) & (slope > 0)) | ((self.place == 1) & (slope < 0))
        is_free = ~is_held & (curvature.diagonal() > 0)
        step = np.zeros_like(slope)
        step[is_free] = -_inverse(curvature[np.ix_(is_free, is_free)]) @ slope[is_free]
        if not -slope @ step > (_EXACT_GAIN if exactly else _ROUGH_GAIN):
            return None

        step /= max(np.abs(step).max() / _LONGEST_MOVE, 1)
        for _ in range(_MOST_HALVINGS):
            trial = self._moved((self.place + step).clip(0, 1), exactly)
            pairs = zip(self.members, trial.members, strict=True)
            if sum((new.value - old.value) / old.variance for old, new in pairs) < 0:
                return trial
            step /= 2
        return None

    @cached_property
    def _profiles(self) -> list[LossProfile]:
        return [self._profile(member) for member in self.members]

    @cached_property
    def _pooled(self) -> tuple[Array, Array]:
        """The slope and the curvature of half the pooled χ²."""
        precisions = [1 / member.variance for member in self.members]
        slope = np.tensordot(precisions, [profile.slope for profile in self._profiles], 1)
        curvature = np.tensordot(precisions, [profile.curvature for profile in self._profiles], 1)
        return slope, curvature

    @abstractmethod
    def _moved(self, place: Array, exactly: bool) -> Self:
        """Every member refitted at `place`, from where its response predicts its atoms."""

    @abstractmethod
    def _profile(self, member: _Member) -> LossProfile:
        """That member's loss as a function of the place."""


def _inverse(curvature: Array) -> Array:
    """The inverse of a small positive semidefinite matrix, with huge entries where it is singular."""
    scales = np.maximum(curvature.diagonal(), _TINY) ** -0.5
    eigenvalues, eigenvectors = np.linalg.eigh(curvature * scales * scales[:, None])
    root = scales[:, None] * eigenvectors / np.sqrt(np.maximum(eigenvalues, _SHIFT))
    return np.asarray(root @ root.T)
