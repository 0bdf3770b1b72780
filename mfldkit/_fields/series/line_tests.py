"""What the lines of a spectrum have left or absorbed: decay, modulation or a trend.

A line that is not steady leaves a residual at its own frequency, which a score test of a polynomial
envelope finds. If the fit has absorbed that into a cluster of lines, one decaying line is fitted in their
place.

Source: the score test by an auxiliary regression of the residual, as in the documentation of
`acorr_breusch_godfrey` in statsmodels.
"""

import numpy as np
from scipy.optimize import minimize

from mfldkit._fields.series.band_tests import band_tests
from mfldkit._fields.series.fit import SeriesFit
from mfldkit._fields.series.model import SLOW_CYCLES
from mfldkit._inference.dense.fit import LONG_CHAIN
from mfldkit._inference.residuals.evidence import Evidence, Survey
from mfldkit._inference.residuals.residual import Residual
from mfldkit._support.checks import Array

# Frequencies are in resolution cells, that is, in cycles over the series. Lines this close form a cluster.
_LINK = 2.0
# The strongest clusters hold most of the evidence, and this limit bounds the cost.
_MOST_CLUSTERS = 4
# A real line below this frequency is a trend, and so is a chain that starts among the slow ones.
_TREND_CELLS = 0.25
# An envelope of this many terms, a cubic, follows a decay and a drift of the frequency.
_ENVELOPE_TERMS = 4
# A decaying line is sought from these rates, in units of one over the series' length, and in so many trials.
_FIRST_RATES = (1.0, 4.0, 16.0)
_MOST_TRIALS = 60
# The data fade if their first fifth is this many times larger than their last. A beat of a few lines may too.
_FADING_PARTS = 5
_FADING = 3
_MOST_BEATING_LINES = 3


def line_tests(fit: SeriesFit, residual: Residual) -> Survey:
    """The evidence of a series. Channels are tested for decay where the lines are strongest."""
    record = fit.model.record
    times = record.elapsed[record.order]
    span = record.sampling.span
    survey = {} if residual.is_negligible else band_tests(fit)
    if record.damped:
        return survey
    survey["fading"] = Evidence(count=int(_is_fading(residual)))
    if not len(fit) or record.harmonics > 1:
        return survey

    order = np.argsort(fit.points[:, 0])
    cells = fit.points[order, 0] * span
    waves = fit.model.observations.amplitudes(fit.solution.weights).reshape(len(cells), -1)[order]
    is_complex = np.iscomplexobj(record.data)
    channel = int(np.abs(waves).sum(axis=0).argmax())
    series = _Channel(residual, channel, times / span, is_complex=is_complex)
    clusters = np.split(np.arange(len(cells)), np.flatnonzero(np.diff(cells) > _LINK) + 1)
    clusters.sort(key=lambda members: -np.abs(waves[members, channel]).max())

    n_trends = 0 if is_complex else int(np.sum(cells < _TREND_CELLS))
    n_unsteady = 0
    if survey["fading"].count and len(cells) > _MOST_BEATING_LINES:
        n_unsteady += 1
    envelopes = [Evidence()]
    for members in clusters[:_MOST_CLUSTERS]:
        is_slow = not is_complex and cells[members[0]] < SLOW_CYCLES
        if len(members) >= LONG_CHAIN and is_slow:
            n_trends += 1
        elif len(members) >= LONG_CHAIN:
            n_unsteady += 1
        elif not is_slow:
            envelopes.append(series.envelope_test(cells[members], waves[members, channel]))
            if len(members) > 1 and series.is_one_decay(cells[members], waves[members, channel], fit.level):
                n_unsteady += 1
    return survey | {
        "carpet": Evidence(count=n_trends),
        "unsteady": Evidence(count=n_unsteady),
        "envelope": max(envelopes, key=lambda evidence: evidence.weighted_scores),
    }


class _Channel:
    """One channel's residual, at `times` in units of the series' length."""

    def __init__(self, residual: Residual, channel: int, times: Array, *, is_complex: bool) -> None:
        parts = [2 * channel, 2 * channel + 1] if is_complex else [channel]
        is_used = residual.is_present[:, parts[0]]
        self._is_complex = is_complex
        self._times = times[is_used]
        self._precisions = residual.precisions[is_used][:, parts].T.ravel()
        self._left = residual.scaled[is_used][:, parts].T.ravel()

    def envelope_test(self, cells: Array, waves: Array) -> Evidence:
        """The effect is the size of the change in the cluster's strongest line, over that of the line."""
        strongest = np.abs(waves).argmax()
        line = np.exp(2j * np.pi * cells[strongest] * self._times)[:, None]
        statistic = self._explained(line * np.vander(self._times, _ENVELOPE_TERMS), self._left)
        size = np.linalg.norm(self._scaled(line * waves[strongest]))
        return Evidence.from_chi_square(statistic, 2 * _ENVELOPE_TERMS, np.sqrt(statistic) / size)

    def is_one_decay(self, cells: Array, waves: Array, level: float) -> bool:
        """Whether one decaying line fits as well as the cluster, given the cluster's further unknowns."""
        cluster = np.exp(2j * np.pi * np.outer(self._times, cells)) @ waves[:, None]
        target = self._left + self._scaled(cluster)[:, 0]
        elapsed = self._times - self._times[0]

        def misfit(guess: Array) -> float:
            frequency, rate = guess
            line = np.exp((2j * np.pi * frequency - abs(rate)) * elapsed)
            return float(target @ target) - self._explained(line[:, None], target)

        centre = np.average(cells, weights=np.abs(waves) ** 2)
        start = min((np.array([centre, rate]) for rate in _FIRST_RATES), key=misfit)
        simplex = start + np.array([[0, 0], [0.1, 0], [0, 0.5]])
        options = {"initial_simplex": simplex, "maxfev": _MOST_TRIALS}
        rise = minimize(misfit, start, method="Nelder-Mead", options=options).fun - self._left @ self._left
        return bool(rise < (len(cells) - 2) * level / 2)

    def _scaled(self, columns: Array) -> Array:
        """Complex columns as the real samples that they give, in standard deviations."""
        rows = np.vstack([columns.real, columns.imag]) if self._is_complex else columns.real
        return np.asarray(rows * self._precisions[:, None])

    def _explained(self, columns: Array, target: Array) -> float:
        """The part of the target's sum of squares that complex multiples of the columns explain."""
        design = self._scaled(np.hstack([columns, 1j * columns]))
        products = design.T @ target
        return float(products @ np.linalg.lstsq(design.T @ design, products)[0])


def _is_fading(residual: Residual) -> bool:
    """Whether the data vary far more at the start of the series than at its end."""
    varying = (residual.values + residual.signal) * residual.faint_precisions
    rows = varying[residual.is_present.any(axis=1)]
    length = max(len(rows) // _FADING_PARTS, 2)
    return bool(rows[:length].var(axis=0).sum() > _FADING**2 * rows[-length:].var(axis=0).sum())
