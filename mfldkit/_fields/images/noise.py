"""The noise of an image: a first estimate of its level, and its growth with the light.

The first estimate is the median absolute deviation of fourth differences, of which a blurred spot leaves
little. Photon noise grows with the light, and would pass for extra spots in bright ones. So where the
residual is significantly larger on the spots than off them, the variance is taken to be proportional to
1 + growth · light, with the growth that makes the weighted residual equally large on both.

Source: for the first estimate, SciPy's documentation of `stats.median_abs_deviation`.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from mfldkit._support.checks import Array

_DIFFERENCE_ORDER = 4
SAMPLE_SIZE = 4096
"""So many pixels give a median to about 2%."""

# Pixels count as on the spots from this share of their typical light. The faint tails beyond have little
# photon noise, and would only dilute the contrast.
_BRIGHT_SHARE = 0.06
# With fewer degrees of freedom on the spots or off them, a variance is too uncertain to compare.
_LEAST_FREEDOM = 5
SIGNIFICANT_EXCESS = 3
"""White noise is given up only on evidence of this many standard errors."""
# No squared residual counts for more than the first of these many variances. Noise seldom reaches that, so if
# more than this share of the pixels do, blends are unresolved. Their misfit could pass for so much photon
# noise that no spot stood out of it, and the second limit is used.
_LARGEST_SQUARES = (12.0, 3.0)
_MISFIT_SHARE = 0.02
# The most by which the brightest pixel's variance exceeds a dark one's. Dark pixels may have no noise at all.
_HIGHEST_RATIO = 1e5


class Growth(NamedTuple):
    """That of the variance with the light. The default is white noise."""

    rate: float = 0.0
    freedom: float = math.inf
    """The degrees of freedom on the spots, from which it was estimated."""


def median(values: Array) -> float:
    """The middle one of at least one value."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def difference_variance(data: Array, weights: Array, blur: Array) -> float:
    """The variance of a pixel of weight 1 in an image (q, *sides), or inf if it is too small to show it."""
    # The spots are smoothest along the axis of the widest blur. Differences use up half of a short one.
    sides = data.shape[1:]
    axis = 1 + max(range(len(sides)), key=lambda axis: (min(sides[axis], 2 * _DIFFERENCE_ORDER), blur[axis]))
    chosen = slice(None, None, max(data.size // SAMPLE_SIZE, 1))
    lines, weights = (
        each.swapaxes(0, axis).reshape(data.shape[axis], -1)[:, chosen] for each in (data, weights)
    )
    squares = np.diff(np.where(weights > 0, lines, np.nan), _DIFFERENCE_ORDER, axis=0) ** 2
    squares *= weights[_DIFFERENCE_ORDER // 2 :][: len(squares)]
    squares = squares[squares >= 0]
    if not len(squares):
        return math.inf
    # Most differences of dark counts are 0, and yet they are noisy.
    typical = median(squares) / ndtri(0.75) ** 2 or squares.mean()
    return float(typical / math.comb(2 * _DIFFERENCE_ORDER, _DIFFERENCE_ORDER))


def variance_growth(light: Array, squares: Array, n_pixels: int, n_unknowns: int) -> Growth:
    """It is 0 if it may well be 0. The `light` and squared residuals are 0 where missing."""
    lit = (light.ravel() > 0).nonzero()[0]
    light, lit_squares = light.take(lit), squares.take(lit)
    total = float(light.sum())
    if not total:
        return Growth()
    is_bright = light > max(_BRIGHT_SHARE * (light @ light) / total, total / n_pixels)
    bright, dim = is_bright.nonzero()[0], (~is_bright).nonzero()[0]
    bright_light, bright_squares = light[bright], lit_squares[bright]
    dim_light, dim_squares = light[dim], lit_squares[dim]
    unlit_squares = max(float(squares.sum() - lit_squares.sum()), 0.0)

    # The fitted unknowns take their degrees of freedom from the pixels in proportion to their light.
    bright_freedom = len(bright) - n_unknowns * float(bright_light.sum()) / total
    dark_freedom = n_pixels - n_unknowns - bright_freedom
    if min(bright_freedom, dark_freedom) < _LEAST_FREEDOM:
        return Growth()
    brightest = float(bright_light.max())

    def weighted_squares(log_ratio: float) -> Array:
        """Those on the spots, in units of the variance off them."""
        growth = math.expm1(log_ratio) / brightest
        off_spots = ((dim_squares / (1 + growth * dim_light)).sum() + unlit_squares) / dark_freedom
        return bright_squares / (off_spots + (growth * off_spots) * bright_light)

    def excess(log_ratio: float, largest: float) -> float:
        return float(np.log(np.minimum(weighted_squares(log_ratio), largest).sum() / bright_freedom))

    # A variance estimated with ν degrees of freedom has the relative error sqrt(2/ν).
    least_excess = math.log1p(SIGNIFICANT_EXCESS * math.sqrt(2 / bright_freedom + 2 / dark_freedom))
    if excess(0, _LARGEST_SQUARES[0]) <= least_excess or not bright_squares.any():
        return Growth()
    highest = math.log(_HIGHEST_RATIO)
    for largest in _LARGEST_SQUARES:
        if excess(0, largest) <= 0:
            return Growth()
        root = brentq(excess, 0, highest, (largest,), xtol=1e-2) if excess(highest, largest) < 0 else highest
        if np.count_nonzero(weighted_squares(root) > largest) <= 1 + _MISFIT_SHARE * len(bright):
            break
    return Growth(math.expm1(root) / brightest, bright_freedom)
