"""k complex exponentials exp(s t) on one axis of time, and the sums over the samples that a fit needs.

Evenly spaced times are laid out as a table, t = head + offset, with about √n heads and √n offsets. Then
exp(s t) = exp(s head) exp(s offset), so only 2√n exponentials are computed for each wave, and a sum
against the samples is one matrix product. The inner products of waves are geometric series, which factor:

    Σ_t exp(u t) = Σ_heads exp(u head) · Σ_offsets exp(u offset),    u = conj(s_i) + s_j.

That costs k² √n in place of k² n. Unlike the quotient (1 − zⁿ) / (1 − z) and its derivatives, it loses no
digits when two waves nearly coincide.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from mfldkit.interfaces import Array

# Times within this many roundings of the largest from an even grid are that grid.
_ROUNDINGS = 8
# Below this many samples, the table's overhead outweighs what it saves.
_FEWEST_TABULATED = 400


class Waves(ABC):
    """The waves w_i(t) = exp(s_i t) at n times."""

    @property
    @abstractmethod
    def table(self) -> Array:
        """w_i(t), (k, n)."""

    @abstractmethod
    def sums(self, samples: Array) -> Array:
        """Σ_t w_i(t) samples[t], (k, m), for samples (n, m)."""

    @abstractmethod
    def synthesis(self, amplitudes: Array) -> Array:
        """Σ_i amplitudes[i] w_i(t), (m, n), for amplitudes (k, m)."""

    @abstractmethod
    def moments(self, weights: Array | float, order: int, *, conjugate: bool) -> Array:
        """Σ_t weights t^p w_i w_j for p up to `order`, (order + 1, k, k), with or without conj(w_i)."""


class TimeAxis:
    """n times, which give the waves for any exponents."""

    def __init__(self, times: Array) -> None:
        self.times = times
        count = len(times)
        step = (times[-1] - times[0]) / max(count - 1, 1)
        deviation = np.abs(times - (times[0] + step * np.arange(count))).max()
        is_even = step > 0 and deviation <= _ROUNDINGS * np.spacing(np.abs(times).max())
        self.is_tabulated = bool(is_even and count >= _FEWEST_TABULATED)
        width = math.isqrt(count)
        self.heads = times[::width]
        self.offsets = step * np.arange(width)

    def waves(self, frequencies: Array, rates: Array | None = None) -> Waves:
        """The waves exp((2πi frequency − rate) t)."""
        kind = _TabulatedWaves if self.is_tabulated else _DenseWaves
        return kind(self, frequencies, rates)


def unit_waves(turns: Array) -> Array:
    """exp(2πi turns). Whole turns are dropped first, which makes the sine and cosine faster."""
    angles = turns - np.rint(turns)
    angles *= 2 * np.pi
    waves = np.empty(turns.shape, complex)
    waves.real = np.cos(angles)
    waves.imag = np.sin(angles)
    return waves


def _sampled(frequencies: Array, rates: Array | None, times: Array) -> Array:
    waves = unit_waves(np.outer(frequencies, times))
    if rates is not None:
        waves *= np.exp(-np.outer(rates, times))
    return waves


def _moments(waves: Array, times: Array, weights: Array | float, order: int, conjugate: bool) -> Array:
    left = (waves.conj() if conjugate else waves) * weights
    return np.stack([left * times**power @ waves.T for power in range(order + 1)])


class _DenseWaves(Waves):
    def __init__(self, axis: TimeAxis, frequencies: Array, rates: Array | None) -> None:
        self._times = axis.times
        self._waves = _sampled(frequencies, rates, axis.times)

    @property
    def table(self) -> Array:
        return self._waves

    def sums(self, samples: Array) -> Array:
        return np.asarray(self._waves @ samples)

    def synthesis(self, amplitudes: Array) -> Array:
        return np.asarray(amplitudes.T @ self._waves)

    def moments(self, weights: Array | float, order: int, *, conjugate: bool) -> Array:
        return _moments(self._waves, self._times, weights, order, conjugate)


class _TabulatedWaves(Waves):
    """The table's last row may be short."""

    def __init__(self, axis: TimeAxis, frequencies: Array, rates: Array | None) -> None:
        self._axis = axis
        self._count = len(axis.times)
        self._heads = _sampled(frequencies, rates, axis.heads)
        self._offsets = _sampled(frequencies, rates, axis.offsets)
        self._size = len(axis.heads) * len(axis.offsets)

    def sums(self, samples: Array) -> Array:
        columns = samples.shape[1]
        table = np.zeros((columns, self._size), complex)
        table[:, : self._count] = samples.T
        by_head = self._offsets @ table.reshape(-1, len(self._axis.offsets)).T
        by_head = by_head.reshape(len(by_head), columns, len(self._axis.heads))
        return np.asarray((by_head @ self._heads[:, :, None])[:, :, 0])

    def synthesis(self, amplitudes: Array) -> Array:
        table = (amplitudes.T[:, None] * self._heads.T) @ self._offsets
        return np.asarray(table.reshape(len(table), self._size)[:, : self._count])

    @cached_property
    def table(self) -> Array:
        products = self._heads[:, :, None] * self._offsets[:, None]
        return products.reshape(len(products), self._size)[:, : self._count]

    def moments(self, weights: Array | float, order: int, *, conjugate: bool) -> Array:
        axis = self._axis
        if not isinstance(weights, float):
            return _moments(self.table, axis.times, weights, order, conjugate)
        n_rows, n_left = divmod(self._count, len(axis.offsets))
        of_heads = _moments(self._heads[:, :n_rows], axis.heads[:n_rows], weights, order, conjugate)
        of_offsets = _moments(self._offsets, axis.offsets, 1.0, order, conjugate)
        last_row = self._heads[:, -1:] * self._offsets[:, :n_left]
        moments = _moments(last_row, axis.times[self._count - n_left :], weights, order, conjugate)
        for power in range(order + 1):
            for part in range(power + 1):  # the binomial expansion of (head + offset)^power
                moments[power] += math.comb(power, part) * of_heads[part] * of_offsets[power - part]
        return moments
