"""The band of frequencies to search, cut so that it holds no line together with its alias.

Samples taken at a steady rate cannot tell a frequency f from f + rate. Real samples cannot tell it from
rate − f either, so their spectrum is mirrored at each multiple of Nyquist's frequency, rate / 2.

Source: the layout of a transform about Nyquist's frequency, in NumPy's documentation of `numpy.fft`.
"""

import math
from typing import Any

from mfldkit._fields.series.clock import Sampling
from mfldkit._support.checks import real_array
from mfldkit._support.warnings import warn

# A clock sets the default band if the cadence is at most this many ticks. A faster one is more likely the
# precision of the stamps.
_MOST_TICKS_IN_CADENCE = 30
# A few close samples can make the cadence tiny. So beyond this many cycles for each sample, the default band
# holds at most this many resolution cells.
_CYCLES_PER_SAMPLE = 5
_MOST_DEFAULT_CELLS = 1e5
# A real wave of fewer cycles over the whole series cannot be told from a constant and a slope.
_FEWEST_CYCLES = 0.1
# The limit on the band's width times the series' length. It bounds the scan's memory, and a band beyond it
# is more likely in the wrong unit.
_MOST_CELLS = 2e6
# A band that starts within this many mirror spacings below a mirror starts on it, up to rounding.
_MIRROR_ROUNDING = 1e-6
# Cutting the band is worth a warning if frequencies over this share of the rate are lost with no alias left.
_NOTABLE_LOSS = 0.1


def default_highest(sampling: Sampling) -> float:
    """Half the rate of the clock, or else of the cadence."""
    step = sampling.cadence
    if sampling.clock is not None and step <= _MOST_TICKS_IN_CADENCE * sampling.clock.tick:
        step = sampling.clock.tick
    most_cells = max(_CYCLES_PER_SAMPLE * sampling.count, _MOST_DEFAULT_CELLS)
    return min(0.5 / step, most_cells / sampling.span)


def checked_band(band: Any, sampling: Sampling, *, is_complex: bool, damped: bool) -> tuple[float, float]:
    """The lowest and highest frequency to search, from the user's `band`."""
    span = sampling.span
    if band is None:
        upper = default_highest(sampling)
        lower = -upper if is_complex else 0.0
    else:
        lower, upper = _given_band(band, is_complex=is_complex)

    if sampling.clock is not None and is_complex:
        upper = min(upper, lower + 1 / sampling.clock.tick)
    elif sampling.clock is not None:
        upper = _cut_at_mirror(lower, upper, 1 / sampling.clock.tick)
    if not is_complex and not damped:  # a decay needs no oscillation
        slowest = min(_FEWEST_CYCLES / span, upper / 2)
        lower = max(lower, slowest)

    cells = (upper - lower) * span
    if cells > _MOST_CELLS:
        raise ValueError(
            f"band spans {cells:.2g} resolution cells, and the limit is {_MOST_CELLS:.0g}; "
            "it is in cycles per unit of t"
        )
    return lower, upper


def _given_band(band: Any, *, is_complex: bool) -> tuple[float, float]:
    limits = real_array("band", band)
    if limits.shape != (2,) or not limits[0] < limits[1]:
        raise ValueError(f"band must be (lowest, highest), got {band!r}")
    lower, upper = limits.tolist()
    if lower < 0 and not is_complex:
        raise ValueError(f"band must not be negative for real y, got {band!r}")
    return lower, upper


def _cut_at_mirror(lower: float, upper: float, rate: float) -> float:
    """The end of a real series' band, which is at most the first multiple of rate / 2 above `lower`."""
    mirrors_below = math.floor(2 * lower / rate + _MIRROR_ROUNDING)
    mirror = (mirrors_below + 1) * rate / 2
    width_cut = min(upper - mirror, rate / 2)
    width_kept = mirror - lower
    if width_cut - width_kept > _NOTABLE_LOSS * rate:
        warn(
            f"band is cut at {mirror:.6g}, since evenly spaced times cannot tell the frequencies above "
            "it from those below; search the rest in a second call"
        )
    return min(upper, mirror)
