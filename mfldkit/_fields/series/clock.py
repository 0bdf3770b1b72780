"""The structure of a series' times: their cadence, and the steady clock on whose ticks they may lie.

Samples may be missing, come in campaigns, or carry stamps that were rounded. None of that changes the
highest frequency that they can tell from its aliases, which is half the clock's rate.
"""

from dataclasses import dataclass

import numpy as np

from mfldkit._support.checks import Array

# Times closer than this share of a typical step are one time, written in two ways.
_SAME_TIME = 1e-4
_TYPICAL_QUANTILE = 0.75
# A cadence is a step that this share of all steps, and at least so many, repeat within this factor. Random
# times put at most 7% of their steps into any such range.
_CADENCE_SHARE = 0.1
_FEWEST_REPEATS = 5
_CADENCE_FACTOR = 1.2
# A step under this multiple of the shortest is nearer to one tick than to two.
_ONE_TICK = 1.5
# The tick is refined on ever longer steps, so that its error never miscounts the ticks in a gap.
_TICK_LADDER = 8.0 ** np.arange(1, 9)
# The shortest step may itself be up to this many ticks.
_MOST_TICKS_IN_STEP = 3
# How far from a tick a time may lie, in ticks. More jitter than this tells aliases apart.
_MOST_JITTER = 0.02
# Rounding may explain a larger one, if the stamps' last digit is worth no more than this many ticks.
_COARSEST_ROUNDING = 0.35
# A rounded stamp is half a digit off, and the fitted clock a little more. Fewer times fit that by chance.
_ROUNDING_REACH = 0.65
_FEWEST_ROUNDED = 12
# Errors of this many units in the last place come from arithmetic alone.
_ARITHMETIC = 4


@dataclass(frozen=True)
class Clock:
    """Ticks at start + k · tick, for whole k."""

    start: float
    tick: float
    explains_jitter: bool
    """Whether the stamps differ from the ticks by their rounding alone, so that the ticks are truer."""

    def nearest_ticks(self, times: Array) -> Array:
        """k for each time."""
        return np.rint((times - self.start) / self.tick)


@dataclass(frozen=True)
class Sampling:
    """What the times of the samples can show."""

    first: float
    span: float
    count: int
    """The number of different times."""
    cadence: float
    """The shortest step that is common, or else the median step."""
    clock: Clock | None

    @classmethod
    def of(cls, times: Array, stamp_unit: float = 1.0) -> "Sampling":
        """For at least two different `times`, whose stamps were written as times · `stamp_unit`."""
        distinct = np.unique(times)
        steps = np.diff(distinct)
        distinct = distinct[np.r_[True, steps > _SAME_TIME * np.quantile(steps, _TYPICAL_QUANTILE)]]
        span = float(np.ptp(times))
        return cls(
            float(distinct[0]), span, len(distinct), _cadence(np.diff(distinct)), _clock(distinct, stamp_unit)
        )

    def elapsed(self, times: Array) -> Array:
        """The time since the first sample, free of any rounding of the stamps."""
        clock = self.clock
        if clock is None or not clock.explains_jitter:
            return times - self.first
        ticks = clock.nearest_ticks(times)
        is_on_tick = np.abs(times - clock.start - ticks * clock.tick) < _COARSEST_ROUNDING * clock.tick
        return np.where(is_on_tick, ticks * clock.tick, times - self.first)

    @property
    def start(self) -> float:
        """The time from which `elapsed` counts."""
        return self.clock.start if self.clock is not None and self.clock.explains_jitter else self.first


def _cadence(steps: Array) -> float:
    ordered = np.sort(steps)
    median = float(np.median(ordered))
    repeats = np.searchsorted(ordered, _CADENCE_FACTOR * ordered) - np.arange(len(ordered))
    common = ordered[repeats >= max(_CADENCE_SHARE * len(ordered), _FEWEST_REPEATS)]
    if not len(common) or common[0] > median:
        return median
    return float(ordered[(ordered >= common[0]) & (ordered < _ONE_TICK * common[0])].mean())


def _clock(times: Array, stamp_unit: float) -> Clock | None:
    """The slowest clock that fits the distinct sorted `times`, by least squares."""
    elapsed = times - times[0]
    steps = np.diff(times)
    shortest = steps[steps <= _ONE_TICK * steps.min()].mean()
    digit = _last_digit(times, stamp_unit)
    for ticks_in_step in range(1, _MOST_TICKS_IN_STEP + 1):
        ticks = _counted_ticks(steps, shortest / ticks_in_step)
        tick = float(elapsed[-1] / ticks[-1])
        if np.abs(elapsed - ticks * tick).max() <= _ARITHMETIC * np.spacing(elapsed[-1]):
            return Clock(float(times[0]), tick, explains_jitter=True)
        offset, tick = np.polynomial.polynomial.polyfit(ticks, elapsed, 1)
        jitter = np.abs(elapsed - offset - ticks * tick).max()
        reach = _ROUNDING_REACH * digit + _ARITHMETIC * np.spacing(np.abs(times).max())
        is_rounded = jitter <= reach and digit <= _COARSEST_ROUNDING * tick and len(times) >= _FEWEST_ROUNDED
        if is_rounded or jitter < _MOST_JITTER * tick:
            return Clock(float(times[0] + offset), float(tick), bool(is_rounded))
    return None


def _counted_ticks(steps: Array, tick: float) -> Array:
    """Each time's number of ticks since the first."""
    counts = np.rint(steps / tick)
    for most in _TICK_LADDER:
        is_counted = counts <= most
        tick = steps[is_counted].sum() / counts[is_counted].sum()
        counts = np.rint(steps / tick)
        if is_counted.all():
            break
    return np.r_[0, np.cumsum(counts)]


def _last_digit(times: Array, stamp_unit: float) -> float:
    """The worth of the stamps' last decimal digit, or of their last bit in single precision, or else 0."""
    largest = np.abs(times).max()
    with np.errstate(over="ignore"):
        is_single_precision = (times.astype(np.float32) == times).all()
    last_bit = float(np.spacing(np.float32(largest))) if is_single_precision else 0.0
    stamps = times * stamp_unit
    noise = _ARITHMETIC * np.spacing(largest * stamp_unit)
    digit = 10.0 ** np.floor(np.log10(np.diff(stamps).min() + noise))
    while digit > 10 * noise:
        if np.abs(stamps - digit * np.rint(stamps / digit)).max() <= noise:
            return max(float(digit / stamp_unit), last_bit)
        digit /= 10
    return last_bit
