"""From the chosen lines to a `LineSpectrum`: amplitudes and phases at the epoch, aliases and false alarms.

Wave h of a line with the weight w has, at a time δ after the model's origin, the complex amplitude

    A = w · exp((2πi h frequency − rate) δ).

The real part of log A gives its size and the imaginary part its phase, so the gradient of log A gives the
standard errors of both.
"""

import math
from typing import Any

import numpy as np
from scipy.special import comb

from mfldkit._fields.series.fit import SeriesFit
from mfldkit._fields.series.narrow_band import PosedSearch
from mfldkit._fields.series.record import Record
from mfldkit._fields.series.spectrum import LineSpectrum
from mfldkit._fields.series.times import TimeScale
from mfldkit._fields.series.trend import in_powers
from mfldkit._inference.dense.report import DenseErrors, flags
from mfldkit._inference.protocol import RESOLVED_WALD
from mfldkit._inference.tables import Finding
from mfldkit._inference.thresholds import false_alarm_probabilities
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

# A line this many resolution cells from an end of the band is on the border, however small its error.
_BORDER_CELLS = 0.02


def spectrum_of(
    fit: SeriesFit,
    search: PosedSearch,
    record: Record,
    scale: TimeScale,
    epoch: float,
    findings: tuple[Finding, ...],
) -> LineSpectrum:
    """The lines of `fit` that lie within the user's band, the largest first."""
    model, solution = fit.model, fit.solution
    errors = DenseErrors.of(fit)
    position_errors = errors.of_coordinates
    border = np.append(_BORDER_CELLS / record.sampling.span, np.zeros(model.manifold.dim - 1))
    table = flags(fit, position_errors, border) | _waves_at(epoch - record.origin, fit, errors)
    aliases = _close_aliases(fit)
    for index, (frequencies, statistics) in enumerate(each.T for each in aliases):
        # The alias then lies at as many standard errors as its likelihood says.
        misses = np.abs(frequencies - fit.points[index, 0]) / np.sqrt(np.maximum(statistics, 1))
        position_errors[index, 0] = misses.max(initial=position_errors[index, 0])
    table |= {
        "positions": fit.points,
        "position_errors": position_errors,
        "unresolved": table["unresolved"] | np.array([len(each) > 0 for each in aliases], bool),
        "false_alarms": _false_alarms(fit),
        "_waves": model.observations.amplitudes(solution.weights),
    }
    rows = np.argsort(-np.einsum("ckp,ckp->k", solution.weights, solution.weights), kind="stable")
    rows = rows[record.is_in_band(fit.points)[rows]][: record.rule.count]

    penalised = model.penalised(solution)
    columns: dict[str, Any] = {name: column[rows] for name, column in table.items()}
    background, trend = _background(fit, search, epoch - record.origin)
    spectrum = LineSpectrum(
        **columns,
        aliases=tuple(aliases[row] for row in rows),
        data=record.data,
        model=model.observations.in_shape(solution.prediction),
        background=background,
        noise=math.sqrt(penalised.misfit.variance) / search.noise_factor,
        findings=findings,
        t=record.times,
        epoch=epoch if scale.origin is None else scale.starting_at(epoch).origin_date(),
        band=record.band,
        harmonics=record.harmonics,
        _centre=record.origin,
        _trend=trend,
        _scale=scale,
        _deferred=penalised,
    )
    if search.is_decimated or len(rows) < len(fit):
        floor = (
            0 if search.is_decimated else model.observations.in_shape(solution.background @ model.background)
        )
        vars(spectrum)["model"] = spectrum._lines(record.elapsed) + floor
    spectrum.model[np.isnan(record.times)] = np.nan
    return spectrum


def _waves_at(delay: float, fit: SeriesFit, errors: DenseErrors) -> dict[str, Array]:
    """Amplitudes and phases after `delay`, with their errors by the delta method."""
    weights = np.ascontiguousarray(fit.solution.weights).view(complex)
    harmonics = weights.shape[2]
    orders = np.arange(1, harmonics + 1)
    turns = np.outer(fit.points[:, 0], orders) * delay % 1
    fading = np.exp(-fit.points[:, 1:].sum(axis=1, keepdims=True) * delay)

    # Those of log A, times |w|, which keeps them finite where w is 0.
    directions = np.exp(-1j * np.angle(weights))
    gradients = np.zeros((*weights.shape, errors.blocks.shape[2]), complex)
    gradients[:, :, orders - 1, 2 * orders - 2] = directions
    gradients[:, :, orders - 1, 2 * orders - 1] = 1j * directions
    gradients[..., 2 * harmonics] = np.abs(weights) * 2j * np.pi * orders * delay
    gradients[..., 2 * harmonics + 1 :] = -np.abs(weights)[..., None] * delay
    by_channel = {
        "amplitudes": np.abs(weights) * fading,
        "phases": np.angle(weights * np.exp(2j * np.pi * turns)),
        "amplitude_errors": errors.of_functions(gradients.real) * fading,
        "phase_errors": errors.of_functions(gradients.imag) / np.abs(weights),
    }
    shape = fit.model.observations.amplitudes(fit.solution.weights).shape
    return {name: values.swapaxes(0, 1).reshape(shape) for name, values in by_channel.items()}


def _close_aliases(fit: SeriesFit) -> list[Array]:
    """For each line, the frequencies within four standard deviations' worth of χ², each with that χ²."""
    tables = [np.c_[places[:, 0], fit.misfit.ratio(rises)] for places, rises in fit.aliases]
    if fit.model.record.harmonics > 1:  # a fraction of the fundamental is the same wave
        for table, own in zip(tables, fit.points[:, 0], strict=True):
            table[np.isclose(own / table[:, 0], np.rint(own / table[:, 0]), rtol=1e-12), 1] = np.inf
    return [table[table[:, 1] < RESOLVED_WALD] for table in tables]


def _false_alarms(fit: SeriesFit) -> Array:
    """For each line, the probability that noise alone gives so good a one somewhere in the band."""
    if not len(fit) or is_out_of_time():
        return np.full(len(fit), np.nan)
    pairs = fit.pairs
    rises = pairs.rises.copy()
    # Wald's statistic understates the likelihood ratio of one of a close pair.
    for index in np.flatnonzero(pairs.is_close & (rises < fit.misfit.rise_at(2 * fit.level))):
        fewer = fit.at(fit.solution.without(int(index)))
        rises[index] = (fewer.misfit.value - fit.misfit.value) / pairs.noise_ratios[index]
    n_weights = fit.model.n_channels * fit.model.n_parts
    return false_alarm_probabilities(fit.misfit.ratio(rises), fit.model.record.extents, n_weights)


def _background(fit: SeriesFit, search: PosedSearch, delay: float) -> tuple[Array | None, Array]:
    """The coefficients to report, and those of the powers of the time since the origin, if it has such."""
    model = fit.model
    channel_shape = model.observations.layout.channel_shape
    no_trend = np.zeros((0, *channel_shape))
    if search.is_decimated:
        return None, no_trend
    if model.degree:
        trend = in_powers(model, fit.solution.background).reshape(-1, *channel_shape)
    else:
        given = model.observations.background(fit.solution)
        if given is None or not isinstance(model.record.background, str):
            return given, no_trend
        trend = given
    # The binomial theorem moves the polynomial from the origin to the epoch.
    powers = np.arange(len(trend))
    shift = comb(powers, powers[:, None]) * delay ** np.maximum(powers - powers[:, None], 0)
    return shift @ trend, trend
