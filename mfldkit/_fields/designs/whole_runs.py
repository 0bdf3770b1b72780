"""Whole runs on a design's own points, under its criterion and its constraints."""

import contextlib
from typing import NamedTuple

import numpy as np

from mfldkit._fields.designs.limits import Limits
from mfldkit._fields.designs.rounding import apportion
from mfldkit._fields.designs.statement import JointInformation
from mfldkit._support.checks import Array

# A number of runs that meets the constraints is sought this far above the one that did not.
_MOST_FURTHER_RUNS = 100
_GAIN_SHARE = 1e-3  # beside a constraint of unit size, a gain only breaks ties


class Rounding(NamedTuple):
    """What rounding needs of a design. It holds only numbers, so it outlasts the model."""

    weights: Array
    value: float
    information: JointInformation
    limits: Limits

    def counts(self, n_runs: int) -> Array:
        """The number of runs at each point, (k,)."""
        return apportion(self.weights, n_runs, self._merit, self._sensitivity)

    def efficiency(self, counts: Array) -> float:
        """That of these counts against the design, but at most 1."""
        value = self.information.value(counts / counts.sum())
        return min(self.information.scale.efficiency(value, self.value), 1.0)

    def is_feasible(self, counts: Array) -> bool:
        """Whether these counts meet the constraints."""
        return not self.limits.violation(counts / counts.sum())

    def advice_on_constraints(self, n_runs: int) -> str:
        """What would work, where no sheet of `n_runs` met the constraints."""
        for more in range(n_runs + 1, n_runs + _MOST_FURTHER_RUNS):
            with contextlib.suppress(ValueError), np.errstate(all="ignore"):  # too few to round to
                if self.is_feasible(self.counts(more)):
                    return f"{more} runs can meet them"
        if self.limits.signs.all():
            return "loosen them, or ask for many more runs"
        return "whole runs seldom meet an equality on a count, so give it as two limits"

    def _merit(self, counts: Array) -> float:
        return self.limits.discounted(self.efficiency(counts), counts / counts.sum())

    def _sensitivity(self, counts: Array) -> Array:
        """Each point's gain, after its help in mending any broken constraint."""
        shares = counts / counts.sum()
        gains = self.information.gains(shares)
        if self.is_feasible(counts):
            return gains
        harms = self.limits.table @ np.sign(self.limits.broken_parts(shares @ self.limits.table))
        return _GAIN_SHARE * gains / np.abs(gains).max() - harms
