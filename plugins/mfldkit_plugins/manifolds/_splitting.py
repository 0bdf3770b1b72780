"""Uniform points in a set that is too small a part of its space for rejection, by multilevel splitting.

Walkers are uniform on the set where a function is above some level. The level rises to their median, those
below it are replaced by copies of the others, and a random walk that may not fall below it parts the copies.
"""

from collections.abc import Callable

import numpy as np

import mfldkit as mk
from mfldkit.interfaces import Array

_MOST_LEVELS = 200  # each halves the volume
_STEPS = 20  # of one walk


def risen_to_zero(
    space: mk.Manifold, height: Callable[[Array], Array], walkers: Array, rng: np.random.Generator
) -> tuple[Array, float]:
    """The uniform `walkers` once all have `height` ≥ 0, or as high as they came; and their step."""
    step = space.normalized().length_scale
    for _ in range(_MOST_LEVELS):
        heights = height(walkers)
        level = min(float(np.median(heights)), 0.0)
        if level <= heights.min():
            break
        survivors = walkers[heights >= level]
        walkers = survivors[np.arange(len(walkers)) % len(survivors)]
        walkers, share_taken = walked(space, height, walkers, level, step, rng)
        step *= (1 + 2 * share_taken) / 2  # so that about half the moves are taken
    return walkers, step


def walked(
    space: mk.Manifold,
    height: Callable[[Array], Array],
    points: Array,
    level: float,
    step: float,
    rng: np.random.Generator,
) -> tuple[Array, float]:
    """The points after Metropolis moves that keep `height` ≥ `level`, and the share of moves taken."""
    metric = space.normalized()
    points = points.copy()
    n_taken = 0
    for _ in range(_STEPS):
        moved = metric.retract(points, step * metric.noise(rng, points))
        is_taken = height(moved) >= level
        points[is_taken] = moved[is_taken]
        n_taken += int(is_taken.sum())
    return points, n_taken / (_STEPS * len(points) or 1)
