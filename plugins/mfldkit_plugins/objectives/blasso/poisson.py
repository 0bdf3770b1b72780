"""Half the Poisson deviance, for photon counts.

For a count c = y / gain and a mean μ = model / gain, the loss of one sample is

    ℓ(μ) = μ − c − c log(μ / c),    ℓ' = 1 − c / μ,    ℓ'' = c / μ²,

which is just μ where c = 0. Below a small floor on μ it goes on as a parabola with the same value and
slope, so that every measure has a finite loss, even one that predicts negative light.

Source: the documentation of scikit-learn's `mean_poisson_deviance`.
"""

import numpy as np

from mfldkit.interfaces import Array
from mfldkit_plugins.objectives.blasso.likelihood import LEAST_CURVATURE, LikelihoodWithBackground, LossTerms
from mfldkit_plugins.objectives.blasso.losses import LossAtPrediction

# The floor on the mean of a sample that counted a photon or more. No plausible fit comes near it.
FEWEST_PHOTONS = 1e-3
_TINY = 1e-300  # keeps a quotient finite where its result is not used


class PoissonLossWithBackground(LikelihoodWithBackground):
    """ℓ = μ − c − c log(μ / c). Negative data count as 0."""

    def __init__(self, y: Array, weights: Array, columns: Array, gain: float) -> None:
        super().__init__(np.maximum(y, 0), weights, columns)
        self._gain = gain
        self._counts = self.y / gain
        self._lit = self._counts > 0
        self._divisor = np.where(self._lit, self._counts, 1.0)

        # The floor shrinks with a count below 1, so that it stays below ℓ's minimum at μ = c.
        self._floor = FEWEST_PHOTONS * np.minimum(self._counts, 1)
        # The parabola has ℓ's own curvature at the floor. A dark sample's floor is 0, and its parabola
        # is μ + μ² / (2 FEWEST_PHOTONS), whose least value is −FEWEST_PHOTONS / 2.
        counts = np.where(self._lit, self._counts, FEWEST_PHOTONS)
        floors = np.where(self._lit, self._floor, FEWEST_PHOTONS)
        self._floor_curvature = counts / floors**2
        self.least_value = -FEWEST_PHOTONS / 2 * float(weights[~self._lit].sum())

    def expand(self, residual: Array) -> LossTerms:
        """They are written in μ − c, which keeps their digits at high counts."""
        surplus = residual / self._gain
        below_floor = np.minimum(surplus + self._counts - self._floor, 0)

        # First the deviance itself, at μ or at the floor, whichever is higher.
        surplus = np.maximum(surplus, self._floor - self._counts)
        relative = np.where(self._lit, surplus / self._divisor, 0.0)
        values = surplus - self._counts * np.log1p(relative)
        slopes = np.where(self._lit, relative / (1 + relative), 1.0)
        curvatures = np.where(self._lit, 1 / (self._divisor * (1 + relative) ** 2), LEAST_CURVATURE)

        # Then the parabola, for the rest of the way down.
        slope_changes = self._floor_curvature * below_floor
        return LossTerms(
            values=values + below_floor * (slopes + slope_changes / 2),
            slopes=(slopes + slope_changes) / self._gain,
            curvatures=np.where(below_floor < 0, self._floor_curvature, curvatures) / self._gain**2,
        )

    def dual(self, fit: LossAtPrediction, scale: float) -> float:
        # −ℓ*(s) = ℓ(μ) − s μ at the mean where ℓ'(μ) = s, which is on the deviance or on the parabola.
        slopes = scale * self._gain * self.expand(fit.residual).slopes
        floor_slopes = 1 - self._counts / np.where(self._lit, self._floor, 1.0)
        on_deviance = self._counts / np.maximum(1 - slopes, _TINY)
        on_parabola = self._floor + (slopes - floor_slopes) / self._floor_curvature
        means = np.where(slopes > floor_slopes, on_deviance, on_parabola)
        values = self.expand((means - self._counts) * self._gain).values
        return float(np.vdot(self.weights, values - slopes * means))
