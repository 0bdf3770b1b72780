"""What `deconvolve`, `line_spectrum` and `recover` return."""

from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from mfldkit._fields.spikes.series.times import TimeScale
from mfldkit._fields.spikes.tables import AtomTable, Finding, OnDemand, SpotTable, finding_facts
from mfldkit._model.problem import Problem, checked_positions
from mfldkit._result import Result
from mfldkit._support.checks import Array
from mfldkit._support.display import Table, counted
from mfldkit._support.pickling import Stored
from mfldkit._support.rows import row_norms

# Frames tend to fail for one reason, so a few examples say enough.
_LISTED_FAILURES = 5


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SpikeFit(AtomTable):
    """The atoms found in one data set, largest first, and the penalised solution that they came from."""

    data: Array
    """The samples, with NaN where they are missing."""
    model: Array
    """The atoms and the background at every sample."""
    background: Array | None
    """The background's coefficients."""
    noise: float
    """The standard deviation of a sample of weight 1 (in an image, of one off the spots).

    For complex data it is that of the real part, and equally of the imaginary part.
    """
    penalty: float
    """The strength of `problem`'s penalty."""
    problem: Problem
    """The penalised problem."""
    result: Result
    """Its solution, with the duality gap."""
    findings: tuple[Finding, ...] = ()
    """What is wrong with the residual, each with its `kind`, `symptom`, `cause` and `remedy`."""
    shared: dict[str, float] = field(default_factory=dict)
    """The parameters that all atoms share. `problem`, `result` and the gap are conditional on them."""
    shared_errors: dict[str, float] = field(default_factory=dict)
    """Their standard errors."""
    names: tuple[str, ...] = ()
    """The names of the coordinates of a position, if they were given."""

    _noun = "atom"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"problem": Stored("problem", self.problem)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"shared": {}, "shared_errors": {}} | state)  # version 0.1.0 had neither
        if isinstance(state["problem"], Stored):  # older pickles give the problem itself
            vars(self)["problem"] = state["problem"].part

    @property
    def residual(self) -> Array:
        """data − model."""
        return self.data - self.model

    def certificate(self, points: Any) -> Array:
        """The dual certificate of `result` at M points, (M,): at most 1, and 1 at its atoms."""
        objective = self.problem.objective
        weights = objective.to_channels(self.result.weights)
        variation = objective.restrict(self.result.positions).variation(weights)
        values = variation.values(checked_positions(self.problem, points, "points"))
        if self.problem.penalty is not None and self.problem.penalty.nonnegative:
            return -values[:, 0] / self.penalty
        return row_norms(values) / self.penalty

    def _quantities(self) -> dict[str, Array]:
        if not self.names:
            return super()._quantities()
        shape = (len(self), len(self.names))
        positions = dict(zip(self.names, self.positions.reshape(shape).T, strict=True))
        errors = zip(self.names, self.position_errors.reshape(shape).T, strict=True)
        return {
            **positions,
            "amplitude": self.amplitudes,
            **{f"{name}_error": column for name, column in errors},
            "amplitude_error": self.amplitude_errors,
        }

    def _facts(self) -> dict[str, float | Array | str]:
        facts: dict[str, float | Array | str] = {
            f"shared {name}": f"{value:.6g} ± {self.shared_errors[name]:.2g}"
            for name, value in self.shared.items()
        }
        facts["noise"] = self.noise
        if self.background is not None:
            facts["background"] = self.background
        return facts | self._gap_facts() | finding_facts(self.findings)

    def _gap_facts(self) -> dict[str, float | str]:
        status = "proven" if self.result.gap_is_proven else "estimated"
        if self.shared:
            status += ", conditional on the shared parameters"
        return {"penalty": self.penalty, "gap": f"{self.result.gap:.1e} ({status})"}

    def _table(self) -> Table:
        return Table(counted(len(self), self._noun), self._facts(), self._displayed_columns())


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SpotFit(SpotTable, SpikeFit):
    """The spots of one image. `penalty`, `problem` and `result` may be computed only when first read."""

    penalty: float = cast(float, OnDemand())
    problem: Problem = cast(Problem, OnDemand())  # noqa: RUF009
    result: Result = cast(Result, OnDemand())  # noqa: RUF009

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() if "problem" in vars(self) else vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "problem" in state:
            super().__setstate__(state)
        else:
            vars(self).update(state)

    def _facts(self) -> dict[str, float | Array | str]:
        return {**self._width_facts(), **super()._facts()}

    def _gap_facts(self) -> dict[str, float | str]:
        if "result" not in vars(self):
            return {"gap": "computed when result is first read"}
        facts = super()._gap_facts()
        if self.sigma_errors is not None:
            facts["gap"] = f"{facts['gap']}, conditional on sigma"
        return facts


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LineSpectrum(SpikeFit):
    """Lines amplitude · cos(2π frequency (t − epoch) + phase); for complex data, exp(i …) in place of cos.

    A damped line is also multiplied by exp(−rate (t − epoch)), and its rate is its second coordinate. With
    harmonics, `amplitudes`, `phases` and their errors have a last axis for the waves of a line.
    """

    t: Array
    """The times of `data` as numbers. Dates count from the first, in the unit that was given."""
    epoch: Any
    """The time or date to which phases, damped amplitudes and a linear background's constant refer."""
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

    _centre: float
    """The time to which `_waves` and `_trend` refer."""
    _waves: Array
    """The complex amplitudes, in the shape of `amplitudes`."""
    _trend: Array
    """The background's constant and then its slope, as far as it has them."""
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
        """The lines and a constant or linear background at any times or dates, without background columns."""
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
        if self.positions.shape[1] > 1:
            columns |= {"decay_rate": self.decay_rates, "decay_rate_error": self.decay_rate_errors}
            columns |= {"width": self.widths, "width_error": self.width_errors}
        return columns

    def _facts(self) -> dict[str, float | Array | str]:
        if self.band is None:
            return super()._facts()
        unit = "" if self._scale.unit is None else f" cycles per {self._scale.unit}"
        return {"band": f"{self.band[0]:.6g} to {self.band[1]:.6g}{unit}", **super()._facts()}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class StackFit(SpotTable):
    """The spots of a stack of frames, frame by frame. No image is copied into it."""

    frames: Array
    """The frame of each spot, (k,)."""
    noise: Array
    """The noise in each frame; NaN where it failed."""
    gaps: Array = cast(Array, OnDemand())  # noqa: RUF009
    """The gap of each frame's penalised problem; NaN where it failed.

    They are computed when first read, from copies of the frames, which takes far longer than the fit did.
    """
    failures: dict[int, str]
    """The frames that could not be read or fitted, or were not reached, and why."""
    findings: tuple[Finding, ...] = ()
    """What is wrong with the residuals, from the evidence of all frames together."""

    def _quantities(self) -> dict[str, Array]:
        return {"frame": self.frames, **super()._quantities()}

    def _table(self) -> Table:
        listed = list(self.failures.items())[:_LISTED_FAILURES]
        facts = self._width_facts() | {f"frame {frame} failed": reason for frame, reason in listed}
        if len(self.failures) > len(listed):
            facts["failures in all"] = str(len(self.failures))
        facts |= finding_facts(self.findings)
        title = f"{counted(len(self), 'spot')} in {counted(len(self.noise), 'frame')}"
        return Table(title, facts, self._displayed_columns())
