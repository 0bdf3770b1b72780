"""Systematic resampling: the masses are laid end to end, and evenly spaced marks choose among them."""

import numpy as np

from mfldkit._support.checks import Array


def systematic_indices(masses: Array, count: int, offset: float) -> Array:
    """Return `count` indices, in order, each within one copy of `count` times its share of the `masses`.

    The first mark is at `offset`, from 0 to 1, of the marks' spacing. A uniform one makes the draw unbiased.
    """
    ends = np.cumsum(masses)
    marks = (np.arange(count) + offset) / count * ends[-1]
    return np.searchsorted(ends[:-1], marks)
