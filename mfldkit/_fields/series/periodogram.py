"""The periodogram of weighted samples, |Σ weight · sample · exp(−2πi f t)|², summed over the channels."""

import math
from dataclasses import dataclass

import numpy as np

from mfldkit._fields.series.record import Record
from mfldkit._support.checks import Array
from mfldkit_plugins.objectives.blasso import fourier_sums

# A node then has at least 95% of the power of the nearest peak.
NODES_PER_CELL = 4


@dataclass(frozen=True)
class WeightedSeries:
    """The samples that have weight, in the order of their times."""

    times: Array
    values: Array
    """(n, channels), and 0 where a channel is missing."""
    weights: Array
    """(n, channels)."""

    @classmethod
    def of(cls, record: Record, values: Array) -> "WeightedSeries":
        """From `values` in the shape of the record's data."""
        values = values.reshape(len(record.times), -1)
        weights, rows = record.sample_weights, record.used_in_order
        return cls(record.elapsed[rows], np.where(weights > 0, values, 0)[rows], weights[rows])

    @property
    def span(self) -> float:
        """The length in time."""
        return float(self.times[-1] - self.times[0])

    @property
    def flat_power(self) -> float:
        """The mean of the periodogram over all frequencies."""
        return float(np.sum(np.abs(self.weights * self.values) ** 2))

    @property
    def sum_of_squares(self) -> float:
        """The weighted one."""
        return float(np.sum(self.weights * np.abs(self.values) ** 2))

    def without_wave(self, frequency: float) -> "WeightedSeries":
        """What is left once a wave of that frequency and a constant are fitted to each channel."""
        wave = np.exp(2j * np.pi * frequency * self.times)
        waves = [wave] if np.iscomplexobj(self.values) else [wave.real, wave.imag]
        columns = np.column_stack([*waves, np.ones(len(wave))])
        fitted = [
            columns @ np.linalg.lstsq(roots[:, None] * columns, roots * values)[0]
            for values, roots in zip(self.values.T, np.sqrt(self.weights.T), strict=True)
        ]
        return WeightedSeries(self.times, self.values - np.transpose(fitted), self.weights)

    def periodogram(self, lower: float, upper: float) -> tuple[Array, Array]:
        """Frequencies from `lower` to `upper`, and the power at each."""
        frequencies = nodes_between(lower, upper, self.span)
        return frequencies, power_at(self.times, self.weights * self.values, frequencies)


def nodes_between(lower: float, upper: float, span: float) -> Array:
    """Even frequencies that resolve the periodogram of a series of that length."""
    return np.linspace(lower, upper, math.ceil(NODES_PER_CELL * (upper - lower) * span) + 2)


def power_at(times: Array, weighted: Array, nodes: Array) -> Array:
    """The periodogram of `weighted` samples, (n, channels), at even frequencies."""
    parts = np.ascontiguousarray(fourier_sums(times, weighted, nodes)).view(float)
    return np.einsum("fc,fc->f", parts, parts)


def summits(nodes: Array, power: Array) -> tuple[Array, Array]:
    """The local maxima's frequencies and heights, highest first, by parabolas through three nodes."""
    padded = np.concatenate([power[1:2], power, power[-2:-1]])  # mirrored, so that an end may be a summit
    found = np.flatnonzero((power > padded[:-2]) & (power >= padded[2:]))
    below, here, above = padded[found], power[found], padded[found + 2]
    offsets = (above - below) / (2 * (2 * here - below - above))
    heights = here + offsets * (above - below) / 4
    order = np.argsort(-heights)
    return (nodes[found] + offsets * (nodes[1] - nodes[0]))[order], heights[order]
