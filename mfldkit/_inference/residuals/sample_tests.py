"""Samples that measure nothing: outliers, clipped values, and regions that were filled with a constant.

A fit bends its atoms to absorb such samples, so these tests rest on the data as far as they can.

Source: the tail probabilities are those of SciPy's documentation of `special.stdtrit` and `special.pdtrc`.
"""

import math

import numpy as np
from scipy import ndimage
from scipy.special import pdtrc, stdtrit

from mfldkit._inference.residuals.evidence import Evidence, Survey
from mfldkit._inference.residuals.residual import Residual, is_isolated
from mfldkit._support.checks import Array

# The chance that noise makes one sample an outlier. It is small enough for the pixels of a long movie.
_OUTLIER_PROBABILITY = 1e-12
TAIL_QUANTA = 8
"""Small counts have a longer tail than Gaussian noise, so an outlier must be larger by this many quanta."""

# This many distinct values below the highest show how often a value is expected to repeat.
_VALUES_BELOW = 8
# A wave lingers at its crest, so its highest value may be this many times more common than those.
_PILE_UP = 3
FEWEST_TIES = 3
_TIE_DIGITS = 11
# The chance of so many ties that counts as clipping. Less proof is needed at a converter's full scale.
_TIE_PROBABILITY = 1e-7
_FULL_SCALE_TIE_PROBABILITY = 0.05
_FULL_SCALES = frozenset(2.0**bits - 1 for bits in range(8, 17))
# Data whose quantum is under this share of the noise are not counts, which pile up at zero by nature.
_CONTINUOUS_SHARE = 1e-2

# A constant region holds this many equal samples in a row.
_SHORTEST_RUN = 4
# Rounded noise has short runs too, so a region must be so large that its chance is below this.
REGION_PROBABILITY = 1e-20
# Dark counts have such runs too, but those end in steps of one count. Tails of spots end in tiny steps.
EDGE_QUANTA = 2.5
EDGE_SHARE = 0.3


def sample_tests(residual: Residual) -> Survey:
    """The numbers of clipped, constant and outlying samples."""
    sizes = (np.abs(residual.values) - TAIL_QUANTA * residual.quantum) * residual.precisions
    is_extreme = sizes > outlier_deviations(residual.freedom)
    is_outlier = is_extreme & is_isolated(residual.values) if is_extreme.any() else is_extreme
    survey = {"extremes": Evidence(count=int(is_extreme.sum()))}
    if not residual.has_ties:  # so nothing is clipped or constant
        return survey | {"outliers": Evidence(count=int(is_outlier.sum()))}

    data = np.where(is_outlier, np.nan, residual.data)
    is_clipped = is_at_ceiling(data, residual.quantum)
    is_constant = _is_in_constant_region(np.where(is_clipped, np.nan, data), residual)
    is_continuous = residual.quantum < _CONTINUOUS_SHARE * residual.faint_noise
    if is_continuous or np.nanmin(data) < 0:
        is_at_floor = is_at_ceiling(-data, residual.quantum)
        # A wave that is clipped at both ends has runs at its lower end too.
        if is_clipped.any() or not is_constant.any():
            is_clipped |= is_at_floor
            is_constant &= ~is_at_floor

    is_outlier &= ~ndimage.maximum_filter(is_clipped | is_constant, size=3)
    return survey | {
        "clipped": Evidence(count=int(is_clipped.sum())),
        "constant": Evidence(count=int(is_constant.sum())),
        "outliers": Evidence(count=int(is_outlier.sum())),
    }


def outlier_deviations(freedom: int) -> float:
    """More deviations than Gaussian noise ever reaches, if they are estimated with that `freedom`."""
    return -float(stdtrit(freedom, _OUTLIER_PROBABILITY))


def is_at_ceiling(data: Array, quantum: float) -> Array:
    """The samples at the highest value, if far more of them share it than share the values just below."""
    # Exact periodic data repeat every value, but only up to rounding.
    rounded = np.round(data / (np.nanmax(data) - np.nanmin(data)), _TIE_DIGITS)
    _, firsts, counts = np.unique(rounded[~np.isnan(rounded)], return_index=True, return_counts=True)
    levels = data[~np.isnan(rounded)][firsts]
    nowhere = np.zeros(data.shape, bool)
    if len(levels) <= _VALUES_BELOW:
        return nowhere
    ties = counts[-1]
    below = counts[-1 - _VALUES_BELOW : -1]
    if ties < FEWEST_TIES or ties < _PILE_UP * np.median(below):
        return nowhere
    possible_values = (levels[-1] - levels[-1 - _VALUES_BELOW]) / quantum
    # One sample has the highest value in any case. This is the chance of at least ties − 1 more.
    chance = pdtrc(ties - 2, _PILE_UP * below.sum() / possible_values)
    limit = _FULL_SCALE_TIE_PROBABILITY if levels[-1] in _FULL_SCALES else _TIE_PROBABILITY
    return np.asarray(data >= levels[-1]) if chance < limit else nowhere


def _is_in_constant_region(data: Array, residual: Residual) -> Array:
    """The samples of `constant_regions`, if those end abruptly."""
    is_constant, edge_steps = constant_regions(data)
    deviation = math.sqrt(np.mean(residual.values[residual.is_present] ** 2))
    least_step = max(EDGE_QUANTA * residual.quantum, EDGE_SHARE * deviation)
    return is_constant & bool(len(edge_steps) and np.median(edge_steps) > least_step)


def constant_regions(data: Array) -> tuple[Array, Array]:
    """The samples in improbable runs of one value along any axis, and the steps in which those runs end."""
    is_constant = np.zeros(data.shape, bool)
    for axis in range(data.ndim - 1):
        steps = np.abs(np.diff(data, axis=axis, append=np.nan))
        run = np.ones(_SHORTEST_RUN - 1, bool).reshape(
            [-1 if other == axis else 1 for other in range(data.ndim)]
        )
        in_run = ndimage.binary_opening(steps == 0, run)
        is_constant |= in_run | np.roll(in_run, 1, axis)
    is_constant = _improbable_regions(data, is_constant)

    edges = []
    for axis in range(data.ndim - 1):
        steps = np.abs(np.diff(data, axis=axis))
        edges.append(steps[np.diff(is_constant, axis=axis) & (steps > 0)])
    return is_constant, np.concatenate(edges)


def _improbable_regions(data: Array, is_constant: Array) -> Array:
    """Those connected regions that are too large for chance, given how often other neighbours are equal."""
    steps = np.diff(np.where(is_constant, np.nan, data), axis=0)
    tie_probability = (np.sum(steps == 0) + 1) / (np.isfinite(steps).sum() + 2)
    labels, _ = ndimage.label(is_constant)
    sizes = np.bincount(labels.ravel())
    return np.asarray(is_constant & (tie_probability**sizes < REGION_PROBABILITY)[labels])
