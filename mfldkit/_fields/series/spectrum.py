"""What `line_spectrum` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mfldkit._fields.series.times import TimeScale
from mfldkit._inference.fits import SpikeFit
from mfldkit._support.checks import Array


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LineSpectrum(SpikeFit):
    """Lines amplitude · cos(2π frequency (t − epoch) + phase); for complex data, exp(i …) in place of cos.

    A damped line is also multiplied by exp(−rate (t − epoch)), and its rate is its second coordinate. With
    harmonics, `amplitudes`, `phases` and their errors have a last axis for the waves of a line.
    """

    t: Array
    """The times of `data` as numbers. Dates count from the first, in the unit that was given."""
    epoch: Any
    """The time or date to which phases, damped amplitudes and the background's polynomial refer."""
    phases: Array
    """In radians, from −π to π, in the shape of `amplitudes`."""
    phase_errors: Array
    """Their standard errors. They grow with the distance from `epoch` to the samples."""
    band: tuple[float, float] | None = None
    """The lowest and the highest frequency that was searched. Version 0.1.0 did not store it."""
    false_alarms: Array | None = None
    """For each line, the probability that noise alone gives so good a one somewhere in the band, (k,)."""
    harmonics: int = 1
    """The number of waves in a line."""
    aliases: tuple[Array, ...] | None = None
    """For each line, the other frequencies at which it fits about as well, (a, 2), the best first.

    Each comes with the χ² by which it fits worse. A line that has any is `unresolved`.
    """

    _centre: float
    """The time to which `_waves` and `_trend` refer."""
    _waves: Array
    """The complex amplitudes, in the shape of `amplitudes`."""
    _trend: Array
    """The background's coefficients of the powers of the time, as far as it has them."""
    _scale: TimeScale = TimeScale()  # noqa: RUF009

    _noun = "spectral line"

    @property
    def frequencies(self) -> Array:
        """In cycles per unit of time, (k,). With harmonics, they are the fundamentals."""
        return self.positions[:, 0]

    @property
    def frequency_errors(self) -> Array:
        """Their standard errors."""
        return self.position_errors[:, 0]

    @property
    def periods(self) -> Array:
        """1 / |frequencies|, which is inf for a plain decay."""
        with np.errstate(divide="ignore"):
            return 1 / np.abs(self.frequencies)

    @property
    def period_errors(self) -> Array:
        """Their standard errors."""
        return self.frequency_errors * self.periods**2

    @property
    def decay_rates(self) -> Array:
        """For each unit of time, (k,). They are 0 unless the lines are damped."""
        return self.positions[:, 1:].sum(axis=1)

    @property
    def decay_rate_errors(self) -> Array:
        """Their standard errors."""
        return self.position_errors[:, 1:].sum(axis=1)

    @property
    def widths(self) -> Array:
        """Each line's full width at half height, as a frequency: its rate over π."""
        return self.decay_rates / np.pi

    @property
    def width_errors(self) -> Array:
        """Their standard errors."""
        return self.decay_rate_errors / np.pi

    def predict(self, t: Any) -> Array:
        """The lines and the constant or trend at any times or dates, without background columns."""
        elapsed = self._scale.numbers("t", t) - self._centre
        trend = elapsed[..., None] ** np.arange(len(self._trend)) @ self._trend
        return self._lines(elapsed) + (trend if np.iscomplexobj(self.data) else trend.real)

    def _lines(self, elapsed: Array) -> Array:
        waves = self._waves if self.harmonics > 1 else self._waves[..., None]
        total = 0j
        for order in range(1, self.harmonics + 1):
            exponents = 2j * np.pi * order * self.frequencies - self.decay_rates
            total = total + np.exp(elapsed[..., None] * exponents) @ waves[..., order - 1]
        return np.asarray(total if np.iscomplexobj(self.data) else total.real)

    def _quantities(self) -> dict[str, Array]:
        return {
            "frequency": self.frequencies,
            "amplitude": self.amplitudes,
            "phase": self.phases,
            "frequency_error": self.frequency_errors,
            "amplitude_error": self.amplitude_errors,
            "phase_error": self.phase_errors,
        }

    def _columns(self) -> dict[str, Array]:
        columns = super()._columns() | {"period": self.periods}
        if self.false_alarms is not None:
            columns["false_alarm"] = self.false_alarms
        if self.aliases is not None and any(map(len, self.aliases)):
            columns["best_alias"] = np.array([each[0, 0] if len(each) else np.nan for each in self.aliases])
        if self.positions.shape[1] > 1:
            columns |= {"decay_rate": self.decay_rates, "decay_rate_error": self.decay_rate_errors}
            columns |= {"width": self.widths, "width_error": self.width_errors}
        return columns

    def _facts(self) -> dict[str, float | Array | str]:
        if self.band is None:
            return super()._facts()
        unit = "" if self._scale.unit is None else f" cycles per {self._scale.unit}"
        return {"band": f"{self.band[0]:.6g} to {self.band[1]:.6g}{unit}", **super()._facts()}
