"""Coloured noise in a series, by median smoothing of the residual's periodogram.

A line must stand out of the noise at its own frequency. The median of the periodogram over up to a hundred
resolution cells measures that noise, and is not raised by a few lines among them. It follows any colour, such
as the humps around tidal lines, where memory.py knows only noise that rises towards the frequency 0.

The median is itself uncertain. If it is worth m independent cells, noise exceeds u times it with the
probability (1 + u / 2m)^−m in place of exp(−u / 2), and the noise is raised to allow for that.

Source: Mann and Lees, "Robust estimation of background noise and signal detection in climatic time series",
Climatic Change 33 (1996).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from mfldkit._fields.series.periodogram import power_at
from mfldkit._fields.series.record import Record
from mfldkit._support.checks import Array

# Half of the median's window, in cells. A wider one is steadier, and a narrower one follows the colour
# better. So it narrows towards the frequency 0, where red noise rises steeply, and in a short series.
_WIDEST = 50
_NARROWEST = 8
_SAMPLES_PER_CELL = 10
# A median of oversampled powers is as steady as a mean of this share of them.
_MEDIAN_EFFICIENCY = 0.7
# A median counts only beyond this ratio, and beyond this many of its own standard errors.
_LEAST_COLOUR = 2
_MEDIAN_SCORE = 3
# Each fitted line has taken a high cell out of the residual, so the median is sought further up, to here.
_HIGHEST_QUANTILE = 0.9
_NODES_PER_CELL = 2

COLOUR_SCORE = 2.5
"""The noise is coloured if the correlation of neighbouring residuals reaches this many standard errors."""


class NoiseColour(NamedTuple):
    """The noise's variance over its average, at some rising frequencies. It is never put below 1."""

    frequencies: Array
    ratios: Array

    def at(self, frequencies: Array) -> Array:
        """The same between them."""
        return np.interp(frequencies, self.frequencies, self.ratios)


def colour_of(
    record: Record,
    pulls: Array,
    band: tuple[float, float],
    lines: Array,
    level: float,
    response: Callable[[Array], Array] | None,
) -> NoiseColour | None:
    """The colour at the waves of lines in `band`, or None if the series is too short to show any.

    Args:
        record: The series.
        pulls: Its weighted residual, (samples, C), beside the `lines` at those frequencies.
        band: The lowest and highest fundamental.
        lines: (k,).
        level: The false-alarm level.
        response: Under a model of memory, the power that it expects of the pulls at each frequency.
    """
    # Gaps add fringes to the periodogram, but no independent cells.
    span = min(record.sampling.span, record.sampling.count * record.sampling.cadence)
    widest = min(_WIDEST, record.sampling.count / _SAMPLES_PER_CELL)
    if widest < _NARROWEST or not pulls.any():
        return None
    is_complex = np.iscomplexobj(pulls)
    ends = np.outer(band, [1, record.harmonics]) * span
    centres = _window_centres(ends.min(), ends.max(), widest)
    half_widths = np.abs(centres).clip(_NARROWEST, widest)
    starts = centres - half_widths if is_complex else np.maximum(centres - half_widths, 0)
    stops = centres + half_widths

    cells = np.arange(starts.min(), stops.max() + 1, 1 / _NODES_PER_CELL)
    power = power_at(record.elapsed, pulls, cells / span)
    if response is None:
        power /= np.vdot(pulls, pulls).real
    else:
        power /= response(cells / span)
        power /= power.mean()

    freedom = 2 * pulls.shape[1]  # of the χ² variable that the power of white noise is
    power *= freedom / chdtri(freedom, 0.5)
    firsts, lasts = np.searchsorted(cells, [starts, stops])
    ratios = _quantiles(power, firsts, lasts, np.full(len(centres), 0.5))
    independent = _MEDIAN_EFFICIENCY * (stops - starts)
    is_raised = ratios > np.maximum(_LEAST_COLOUR, np.exp(_MEDIAN_SCORE / np.sqrt(independent)))
    # A memory has explained why neighbours are alike, so then only the medians can show more colour.
    is_coloured = abs(neighbour_score(record, pulls)) > COLOUR_SCORE if response is None else is_raised.any()
    if not is_coloured:
        return NoiseColour(centres / span, np.where(is_raised, ratios, 1))

    n_lines = np.diff(np.searchsorted(np.sort(lines) * span, [starts, stops]), axis=0)[0]
    ratios = _quantiles(power, firsts, lasts, np.minimum(0.5 + n_lines / (stops - starts), _HIGHEST_QUANTILE))
    exponents = level / (2 * independent)
    return NoiseColour(centres / span, np.maximum(ratios * np.expm1(exponents) / exponents, 1))


def _window_centres(lowest: float, highest: float, widest: float) -> Array:
    """Cells that are at most half of a window's half-width apart."""
    even = np.linspace(lowest, highest, math.ceil(2 * (highest - lowest) / widest) + 1)
    near_zero = np.arange(-widest, widest, _NARROWEST / 2)
    return np.union1d(even, near_zero[(lowest < near_zero) & (near_zero < highest)])


def _quantiles(values: Array, firsts: Array, lasts: Array, shares: Array) -> Array:
    """That of values[first:last] for each window."""
    indices = firsts[:, None] + np.arange((lasts - firsts).max())
    windows = np.sort(np.where(indices < lasts[:, None], values.take(indices, mode="clip"), np.inf), axis=1)
    return windows[np.arange(len(firsts)), (shares * (lasts - firsts)).astype(int)]


def neighbour_score(record: Record, weighted: Array) -> float:
    """The correlation between successive residuals, (samples, C), in standard errors."""
    in_order = weighted[record.used_in_order]
    products = (in_order[1:] * in_order[:-1].conj()).real.sum(axis=1)
    return float(products.sum() / (np.linalg.norm(products) or 1))
