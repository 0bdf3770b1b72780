"""The false-alarm level: the test statistic that noise alone seldom reaches anywhere on the manifold.

Under noise alone, the statistic of one atom is a smooth χ² field over the positions. By Rice's formula,
it has about as many peaks above u² as Π (1 + extent · u / √2π) independent trials would give, with one
factor for each axis. The level is the χ² quantile for the false-alarm probability over that many trials.

Source: for one axis this is Davies' bound on a periodogram's highest peak, as in `fap_davies` of
astropy's `timeseries/periodograms/lombscargle/_statistics.py`.
"""

import math

import numpy as np
from scipy.special import chdtrc, chdtri

from mfldkit._support.checks import Array

# By default, the share of data sets of pure noise in which some atom is found.
FALSE_ALARM = 1e-3
# The level and the number of trials depend on each other, but only through a logarithm. So a few rounds
# from a typical level, four standard deviations, settle both.
_FIRST_LEVEL = 16.0
_ROUNDS = 4


def false_alarm_level(probability: float, extents: Array, n_channels: int, *, one_sided: bool) -> float:
    """The level for atoms whose weights have `n_channels` real numbers.

    Args:
        probability: That of noise alone reaching the level somewhere.
        extents: The manifold's length along each axis, in units in which atoms δ apart have
            correlation 1 − δ²/2.
        n_channels: The degrees of freedom of the χ² field.
        one_sided: Whether only positive weights count, which halves the number of peaks.
    """
    n_peaks = -math.log1p(-probability)  # their number is about Poisson's
    if one_sided:
        n_peaks *= 2
    level = _FIRST_LEVEL
    for _ in range(_ROUNDS):
        level = float(chdtri(n_channels, n_peaks / _trials(extents, np.array(level))))
    return level


def false_alarm_probabilities(statistics: Array, extents: Array, n_channels: int) -> Array:
    """For each statistic, the probability that noise alone reaches it somewhere, with either sign."""
    return np.asarray(-np.expm1(-_trials(extents, statistics) * chdtrc(n_channels, statistics)))


def _trials(extents: Array, levels: Array) -> Array:
    return np.asarray(np.prod(1 + extents * np.sqrt(levels[..., None] / (2 * math.pi)), axis=-1))
