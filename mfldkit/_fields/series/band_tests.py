"""Whether the band is too narrow: the residual has a line beyond it, or has little of its power within it."""

import numpy as np
from scipy.special import chdtri

from mfldkit._fields.series.fit import SeriesFit
from mfldkit._fields.series.model import SLOW_CYCLES
from mfldkit._fields.series.periodogram import WeightedSeries, summits
from mfldkit._inference.residuals.evidence import Evidence, Survey
from mfldkit._inference.thresholds import false_alarm_level
from mfldkit._support.checks import Array

# Frequencies are in resolution cells. The wider band reaches this many for each sample, which is four times
# the mean Nyquist frequency. Uneven times have no such limit, so one channel of them is scanned further.
_WIDE_BAND = 2
_UNEVEN_CELLS = 1e5
_BANDS_BEYOND = 10
# A line stands out of the median power within this many cells, by the level of the wider search.
_MEDIAN_CELLS = 25
_LEFTOVER_SHARE = 0.05  # of the residual's variance, below which it does no harm
_LEAST_COLOUR = 2  # a median of white noise is seldom this many times too high
# The scan's nodes miss the top of a peak, so its aliases may seem this much lower.
_ALIAS_SHARE = 0.9
# A line that was found is an alias if one of this many peaks outside fits the data better, by this much χ².
_RIVAL_PEAKS = 5
_RIVAL_STATISTIC = 9
_RIVAL_SHARE = 0.5

# A band whose power is under this share of the residual's average has most of the residual outside it.
_QUIET_SHARE = 0.1
# A band of about six cells may be quiet by chance, and each fitted line takes up the noise of two more.
_FEW_CELLS = 6
_CELLS_PER_LINE = 2


def band_tests(fit: SeriesFit) -> Survey:
    """The effect of "outside band" is that line's frequency."""
    residual = WeightedSeries.of(fit.model.record, fit.model.samples(fit.unforeseen))
    (lower, *_), (upper, *_), _ = fit.model.manifold.coordinates()
    is_quiet = False
    if (upper - lower) * residual.span >= _FEW_CELLS + _CELLS_PER_LINE * len(fit) and not fit.has_memory:
        is_quiet = residual.periodogram(lower, upper)[1].mean() < _QUIET_SHARE * residual.flat_power
    survey = {"quiet band": Evidence(count=int(is_quiet))}
    frequency = _WiderSearch(fit, residual, (lower, upper)).line_outside()
    if frequency is not None:
        survey["outside band"] = Evidence(weighted_effects=frequency, weight=1.0, count=1)
    return survey


class _WiderSearch:
    """Periodograms over more than the band."""

    def __init__(self, fit: SeriesFit, residual: WeightedSeries, band: tuple[float, float]) -> None:
        self._fit = fit
        self._residual = residual
        self._band = band
        self._n_channels = residual.values.shape[1]
        self._clock = fit.model.record.sampling.clock
        self._is_even = self._clock is not None
        cells = _WIDE_BAND * len(residual.times)
        if not self._is_even:
            # A user who gives a band knows the order of the frequencies.
            beyond = _UNEVEN_CELLS / self._n_channels
            if fit.model.record.is_band_given:
                beyond = min(beyond, _BANDS_BEYOND * np.abs(band).max() * residual.span)
            cells = max(cells, beyond)
        self._highest = cells / residual.span
        is_complex = np.iscomplexobj(residual.values)
        self._lowest = -self._highest if is_complex else SLOW_CYCLES / residual.span
        self._freedom = max(
            np.count_nonzero(residual.weights) * (1 + is_complex) - 2 * self._n_channels - 2, 0
        )

    def line_outside(self) -> float | None:
        """The frequency of a line that was missed, or of which the strongest that was found is an alias."""
        lower, upper = self._band
        if not self._lowest < self._highest or (lower <= self._lowest and self._highest <= upper):
            return None
        if not (self._is_even or self._fit.has_memory):
            model = self._fit.model
            floor = self._fit.solution.without(np.arange(len(self._fit))).prediction
            data = WeightedSeries.of(model.record, model.samples(model.observations.target - floor))
            frequency = self._better_line(data)
            if frequency is not None or not len(self._fit):
                return frequency
        return self._leftover_line()

    def _leftover_line(self) -> float | None:
        frequencies, power = self._residual.periodogram(self._lowest, self._highest)
        # Of a peak and its aliases, the slowest is taken.
        aliases = frequencies[power >= _ALIAS_SHARE * power.max()]
        if not len(aliases) or not self._is_outside(aliases).all():
            return None
        frequency = float(aliases[np.abs(aliases).argmin()])
        return frequency if self._is_line(self._residual, frequency) else None

    def _better_line(self, data: WeightedSeries) -> float | None:
        # Only a peak that is about as high as the lines within the band can fit better than they do.
        frequencies, heights = summits(*data.periodogram(self._lowest, self._highest))
        is_rival = self._is_outside(frequencies) & (heights > _RIVAL_SHARE * heights.max(initial=0.0))
        if not is_rival.any():
            return None
        rivals = frequencies[is_rival][:_RIVAL_PEAKS].tolist()
        share, frequency = max((_explained_share(data, each), each) for each in rivals)
        found = max((_explained_share(data, each) for each in self._fit.points[:, 0]), default=0.0)
        is_better = self._statistic(share) - self._statistic(found) > _RIVAL_STATISTIC
        return frequency if is_better and self._is_line(data, frequency) else None

    def _is_outside(self, frequencies: Array) -> Array:
        slowest = frequencies
        if self._clock is not None:  # a trend has aliases at every multiple of the rate
            slowest = frequencies - np.rint(frequencies * self._clock.tick) / self._clock.tick
        is_trend = np.abs(slowest) * self._residual.span < 2 * SLOW_CYCLES
        return ~is_trend & ((frequencies < self._band[0]) | (frequencies > self._band[1]))

    def _statistic(self, share: float) -> float:
        return float(-self._freedom * np.log1p(-min(share, 1.0)))

    def _is_line(self, series: WeightedSeries, frequency: float) -> bool:
        """Whether that frequency stands out of the noise around it, in a search as wide as this one."""
        parts = 2 * self._n_channels
        # On uneven times a line's own sidelobes would pass for that noise.
        rest = series.without_wave(frequency)
        reach = _MEDIAN_CELLS / series.span
        _, power = rest.periodogram(frequency - reach, frequency + reach)
        colour = np.median(power) / (rest.flat_power * chdtri(parts, 0.5) / parts)
        share = _explained_share(series, frequency)
        statistic = self._statistic(share) / (colour if colour > _LEAST_COLOUR else 1.0)
        extent = 2 * np.pi * (self._highest - self._lowest) * series.times.std()
        level = false_alarm_level(
            self._fit.model.record.rule.false_alarm, np.array([extent]), parts, one_sided=False
        )
        return bool(statistic > level and share > _LEFTOVER_SHARE)


def _explained_share(series: WeightedSeries, frequency: float) -> float:
    return 1 - series.without_wave(frequency).sum_of_squares / series.sum_of_squares
