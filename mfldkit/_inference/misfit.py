"""What a fit leaves unexplained, and the likelihood-ratio test that follows from it.

The loss is half a weighted sum of squares, or a negative log-likelihood, for which σ is 1. If leaving
something out of a fit raises the loss by Δ, the test's statistic is 2Δ / σ². If σ² is estimated from a
residual with ν degrees of freedom, it is ν log(1 + 2Δ / νσ²), which allows for the error of that estimate.
Under noise alone, either is about χ².

Source: Wilks, "The large-sample distribution of the likelihood ratio for testing composite hypotheses",
Ann. Math. Statist. 9 (1938).
"""

import math
from typing import NamedTuple, TypeVar

import numpy as np

from mfldkit._support.checks import Array

# Squared relative errors that are taken for rounding: single precision's in the signal, since data are
# often stored so, and some ten times double precision's in the samples, whose background may be large.
_SIGNAL_ROUNDING = 1e-15
_SAMPLE_ROUNDING = 1e-29

_Rise = TypeVar("_Rise", float, Array)


def rounding_variance(signal_square: float, sample_square: float) -> float:
    """The variance of the data's rounding, from the largest weighted squares of the signal and a sample."""
    return _SIGNAL_ROUNDING * signal_square + _SAMPLE_ROUNDING * sample_square


class Misfit(NamedTuple):
    """A fit's loss, with what is known of the noise."""

    value: float
    freedom: int
    """ν: the number of samples less that of fitted unknowns."""
    atom_unknowns: int
    """The real numbers in one atom's weight and position."""
    given_variance: float | None = None
    """σ², if it is not to be estimated from the loss."""
    least_variance: float = 0.0
    """A level below which its estimate may not fall."""
    rounding_variance: float = 0.0
    """Detail this fine is never taken for an atom."""
    charge: float = 0.0
    """In χ²: what the model's own choices of background, noise and shape must earn."""

    @property
    def variance(self) -> float:
        """σ², as given or as the residual shows it. It is NaN if there is nothing to estimate it from."""
        if self.given_variance is not None:
            return self.given_variance
        if self.freedom < 1:
            return self.least_variance or math.nan
        return max(2 * self.value / self.freedom, self.least_variance)

    @property
    def unit(self) -> float:
        """The change of the loss that is worth 1 in χ²."""
        variance = self.variance
        return (variance if variance > self.rounding_variance else self.rounding_variance) / 2

    @property
    def is_exact(self) -> bool:
        """Whether the residual is no more than rounding."""
        return 0 <= 2 * self.value <= self.rounding_variance * max(self.freedom, 1)

    @property
    def _is_estimated(self) -> bool:
        return self.given_variance is None and not self.variance <= max(
            self.least_variance, self.rounding_variance
        )

    def ratio(self, rise: _Rise) -> _Rise:
        """Twice the log-likelihood ratio of this fit over each smaller one whose loss is higher by `rise`."""
        statistic = np.maximum(rise, 0) / (self.unit or math.inf)  # data that are all 0 show nothing
        if not self._is_estimated:
            return statistic
        if self.freedom < 1:
            return 0 * statistic
        return self.freedom * np.log1p(statistic / self.freedom)

    def advantage_of(self, other: "Misfit") -> float:
        """The χ² by which `other` beats this fit of the same data, once both have paid their charges."""
        fall = self.value - other.value
        gain = other.ratio(fall) if fall > 0 else -self.ratio(-fall)
        return float(gain + self.charge - other.charge)

    def rise_at(self, level: float) -> float:
        """The rise of the loss, once an atom has gone, at which that atom's `ratio` reaches `level`."""
        if not self._is_estimated:
            return level * self.unit
        if self.freedom < 1:
            return math.inf
        return self.value * float(np.expm1(level / self.freedom))

    def fall_at(self, level: float) -> float:
        """The fall of the loss, once an atom has come, at which that atom's `ratio` reaches `level`."""
        if not self._is_estimated:
            return level * self.unit
        freedom = self.freedom - self.atom_unknowns
        if freedom < 1:
            return math.inf
        least_unit = max(self.least_variance, self.rounding_variance) / 2
        return max(-self.value * math.expm1(-level / freedom), level * least_unit)
