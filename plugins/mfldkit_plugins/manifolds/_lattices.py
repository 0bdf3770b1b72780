"""Finite sets of points that several manifolds list."""

import math
from collections.abc import Sequence

import numpy as np

from mfldkit.interfaces import Array

# Beyond this many levels on an axis, a lattice holds nothing that random points would miss.
_MOST_LEVELS = 129


def cartesian_product(parts: Sequence[Array]) -> Array:
    """Every way to join one point from each of the `parts`, as flat rows. The last part varies fastest."""
    joined = np.zeros((1, 0))
    for part in reversed(parts):
        flat = part.reshape(len(part), 1, math.prod(part.shape[1:]))
        pairs = (len(part), len(joined))
        sides = [np.broadcast_to(side, (*pairs, side.shape[-1])) for side in (flat, joined)]
        joined = np.concatenate(sides, axis=2).reshape(math.prod(pairs), -1)
    return joined


def finest_levels(dim: int, most: int) -> int:
    """The most levels on each of `dim` axes, among 2, 3, 5, 9, ..., that give at most `most` points; or 0.

    Each of those lattices holds the coarser ones, so all but the first have the centres of the faces.
    """
    levels = 0
    finer = 2
    while finer <= _MOST_LEVELS and finer**dim <= most:
        levels = finer
        finer = 2 * finer - 1
    return levels
