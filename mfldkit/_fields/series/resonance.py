"""Noise with a resonance, in an evenly sampled series: an autoregression of a low order p.

Each sample less its best prediction from up to p earlier ones is an *innovation*. With A the matrix that
gives the innovations in their standard deviations, the inverse covariance is H = AᵀA. As for a memory, it is
scaled to the determinant of the samples' weights.

Source: Burg's method and Levinson's recursion, in Percival and Walden, Spectral Analysis for Physical
Applications (1993), sections 9.4 and 9.5.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import chdtri

from mfldkit._fields.series.memory import ColouredLoss
from mfldkit._fields.series.record import Record
from mfldkit._inference.dense.fit import ROUGH_GAIN
from mfldkit._inference.thresholds import FALSE_ALARM
from mfldkit._support.checks import Array

_HIGHEST_ORDER = 4  # two resonances


def _partial_correlations(residual: Array, count: int) -> Array:
    """The first `count` of series (C, n), by Burg's method."""
    ahead = behind = residual
    partials = np.zeros(count)
    for order in range(count):
        ahead, behind = ahead[:, 1:], behind[:, :-1]
        partials[order] = 2 * np.vdot(ahead, behind) / (np.vdot(ahead, ahead) + np.vdot(behind, behind))
        ahead, behind = ahead - partials[order] * behind, behind - partials[order] * ahead
    return partials


def has_burst(series: Array) -> bool:
    """Whether some sample is larger than steady noise and steady lines allow, as a fast decay's first are."""
    squares = series**2
    return bool(squares.max() > chdtri(1, FALSE_ALARM / series.size) * squares.mean())


def is_autoregression(residual: Array, order: int) -> bool:
    """Whether higher orders gain nothing. They do for a decay, a chirp or a line in white noise."""
    further = _partial_correlations(residual, min(_HIGHEST_ORDER**2, residual.shape[1] // 2))[order:]
    return bool(residual.size * further @ further < chdtri(len(further), FALSE_ALARM))


def best_autoregression(residual: Array, charge: float) -> tuple[Array, float]:
    """The partial correlations, (p,), that suit series (C, n) best, and their gain in χ².

    Each order after the first costs `charge`. The gain is 0 unless p is at least 2.
    """
    partials = _partial_correlations(residual, _HIGHEST_ORDER)
    gains = -residual.size * np.log1p(-(partials**2)).cumsum() - charge * np.arange(_HIGHEST_ORDER)
    best = int(gains.argmax())
    is_found = best > 0 and 0 < gains[best] < math.inf
    return partials[: best + 1], float(gains[best]) if is_found else 0.0


@dataclass(frozen=True)
class ResonanceLoss(ColouredLoss):
    """That of the autoregression with these partial correlations."""

    partials: Array

    @staticmethod
    def suits(record: Record) -> bool:
        """Whether the samples are real, of one weight, and evenly spaced with no gap."""
        steps = np.diff(record.elapsed[record.order]) / record.sampling.cadence
        is_even = np.ptp(record.sample_weights) == 0 and (np.abs(steps - 1) < 1 / 2).all()
        return bool(is_even) and not np.iscomplexobj(record.data)

    @property
    def n_charged(self) -> int:
        return len(self.partials) - 1

    @property
    def description(self) -> str:
        return f"an autoregression of order {len(self.partials)}"

    @cached_property
    def _filters(self) -> list[Array]:
        """Those that give an innovation from a sample and the 0, 1, …, p before it."""
        count = self.target.shape[1]
        deviations = np.sqrt(np.cumprod(np.append(1, 1 - self.partials**2)))
        log_determinant = np.log(deviations[:-1]).sum() + (count - len(self.partials)) * np.log(
            deviations[-1]
        )
        scale = math.exp(log_determinant / count) * math.sqrt(self.record.sample_weights[0, 0])
        filters = [np.ones(1)]
        for partial in self.partials:
            padded = np.append(filters[-1], 0)
            filters.append(padded - partial * padded[::-1])
        return [scale * each / deviation for each, deviation in zip(filters, deviations, strict=True)]

    @cached_property
    def _inverse_covariance(self) -> sparse.csr_array:
        count, order = self.target.shape[1], len(self.partials)
        entries = np.tile(self._filters[-1], (count, 1))
        entries[:order] = [np.pad(each, (0, order + 1 - len(each))) for each in self._filters[:-1]]
        diagonals = [entries[lag:, lag] for lag in range(order + 1)]
        innovations = sparse.diags_array(diagonals, offsets=-np.arange(order + 1))
        return sparse.csr_array(innovations.T @ innovations)

    def weigh(self, changes: Array) -> Array:
        rows = changes.reshape(-1, changes.shape[2])[:, self.record.order]
        return np.asarray((self._inverse_covariance @ rows.T).T[:, self.record.ranks]).reshape(changes.shape)

    def response(self, frequencies: Array) -> Array:
        delays = np.exp(-2j * np.pi * self.record.sampling.cadence * frequencies)
        return np.asarray(self.target.shape[1] * np.abs(np.polyval(self._filters[-1], delays)) ** 2)

    def suited_to(self, prediction: Array, charge: float) -> Self | None:
        """The likeliest autoregression for that prediction; None if none earns its charge."""
        partials, gain = best_autoregression((self.target - prediction)[:, self.record.order], charge)
        if not gain:
            return None
        other = replace(self, partials=partials)
        rise = self._gain(other.expansion(prediction).value, self.expansion(prediction).value)
        return other if rise + charge * (self.n_charged - other.n_charged) > ROUGH_GAIN else self
