"""Whether a user's function has kinks or jumps, by zooming in on its sharpest bend.

The function is sampled along a few chords of the space. Where its differences are largest, the spacing is
divided by 8 again and again, until they sink into rounding. Each zoom divides the largest second difference
by 64 in the end if the function is smooth, however narrow it is. At a kink the factor is 8, and at a jump 1.

Rounding does not fall either, but it is spread over the whole window, where an edge is in one place. So it is
measured in the window itself: a function may be far noisier there than at random points, where it may vanish.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mfldkit._derivatives.functions import PointFunction
from mfldkit._derivatives.loss_noise import roughness
from mfldkit._interfaces.manifold import Manifold
from mfldkit._support.checks import Array

Line: TypeAlias = Callable[[Array], tuple[Array, Array]]
"""Maps times, (T,), to the points of a curve and to a function's values there, (T,)."""

_CHORDS = 8
_CHORD_POINTS = 48
_MOST_EVALUATED = 2e6  # outputs on all the chords: with many features, one chord meets enough of them
# As a matrix it passes over the outputs once, where `np.diff` passes four times.
_FOURTH_DIFFERENCE = np.diff(np.eye(_CHORD_POINTS), 4, axis=0)

_ZOOMED_CHORDS = 2  # the sharpest bend of all may be a smooth but narrow one
_ZOOM = 8
_WINDOW = np.arange(-2 * _ZOOM, 2 * _ZOOM + 1)  # the new points, in new spacings: two old ones each way
_MOST_ZOOMS = 11  # down to 2e-12 of a chord, where the positions' own rounding begins to show
_EDGE_FACTOR = 25  # between the factors of a kink, which are 4 to 16, and the 64 of a smooth bend
_NOISE_MARGIN = 300  # times the outputs' rounding: a smaller second difference is no evidence
_LEAST_NOISE = 1e-15
_UNDERFLOW = 1e-150  # the far tail of a bump falls to zero in jumps
_FLAT = 1e-9  # of the largest output: one that is smaller on a chord may be rounding there


def has_edges(function: PointFunction, manifold: Manifold) -> bool:
    """Whether a kink or a jump was found. One that no chord crosses, such as a cone's tip, is missed."""
    is_continuous = manifold.coordinates().scale != 0
    if not is_continuous.any():
        return False
    count = int(np.clip(_MOST_EVALUATED / (_CHORD_POINTS * function.size), 1, _CHORDS))
    rng = np.random.default_rng(0)
    starts = manifold.sample(rng, count)
    chords = (manifold.probe(rng, count) - starts) * is_continuous
    times = np.linspace(0, 1, _CHORD_POINTS)
    tables = [function(_along(manifold, *pair, times)) for pair in zip(starts, chords, strict=True)]

    # Fourth differences are blind to the gentle curvature that would hide a kink from second ones.
    bends = np.array([_largest_sizes(_FOURTH_DIFFERENCE @ table) for table in tables])
    sizes = np.array([_largest_sizes(table) for table in tables])
    sizes = np.maximum(sizes, _FLAT * sizes.max()) + np.finfo(float).tiny
    sharpness = bends / sizes
    for chord in np.argsort(-sharpness.max(axis=1))[:_ZOOMED_CHORDS]:
        output = int(sharpness[chord].argmax())
        index = np.abs(_FOURTH_DIFFERENCE @ tables[chord][:, output]).argmax()
        line = functools.partial(_output_along, function, output, manifold, starts[chord], chords[chord])
        if _has_edge_near(line, times[index + 2], times[1], float(sizes[chord, output]), function.noise):
            return True
    return False


def line_has_edge(line: Line, noise: float) -> bool:
    """Whether a kink or a jump was found between the times 0 and 1. `noise` is the values' relative error."""
    times = np.linspace(0, 1, _CHORD_POINTS)
    _, values = line(times)
    if not np.isfinite(values).all():
        return False
    sharpest = times[np.abs(np.diff(values, 4)).argmax() + 2]
    return _has_edge_near(line, sharpest, times[1], float(np.abs(values).max()), noise)


def _has_edge_near(line: Line, time: float, spacing: float, size: float, noise: float) -> bool:
    """Zoom in near `time`, and say whether the last bend above rounding still fell as an edge's does."""
    noise = max(noise, _LEAST_NOISE)
    size = max(size, _UNDERFLOW)
    last_scatter = 0.0
    bends, are_straight = [], []
    for _ in range(_MOST_ZOOMS):
        spacing /= _ZOOM
        times = time + spacing * _WINDOW
        points, values = line(times)
        bends.append(float(np.abs(np.diff(values, 2)).max()))
        # The projection onto the space may have an edge of its own, which is not the function's.
        are_straight.append(_is_straight(points, spacing))
        size = max(size, float(np.abs(values).max()))
        scatter = roughness(_WINDOW, values)
        # Rounding is small, and outlasts a zoom. Many kinks, or fast waves, scatter the values too.
        if last_scatter < _ZOOM * scatter and _NOISE_MARGIN * scatter < size:
            noise = max(noise, min(scatter, last_scatter) / size)
        last_scatter = scatter
        least_bend = _NOISE_MARGIN * noise * size
        if not bends[-1] > least_bend:
            break
        time = times[np.abs(np.diff(values, 4)).argmax() + 2]

    seen = list(itertools.takewhile(lambda bend: bend > least_bend, bends))
    if len(seen) < 2 or not are_straight[len(seen) - 1]:
        return False
    # Rounding hides the next bend, but it may still prove that the fall was a smooth one's.
    falls_smoothly = len(seen) < len(bends) and seen[-1] >= _EDGE_FACTOR * least_bend
    return seen[-2] < _EDGE_FACTOR * seen[-1] and not falls_smoothly


def _largest_sizes(table: Array) -> Array:
    """The largest absolute value in each column, without a copy of the table."""
    return np.maximum(table.max(axis=0), -table.min(axis=0))


def _output_along(
    function: PointFunction, output: int, manifold: Manifold, start: Array, chord: Array, times: Array
) -> tuple[Array, Array]:
    points = _along(manifold, start, chord, times)
    return points, function(points)[:, output]


def _along(manifold: Manifold, start: Array, chord: Array, times: Array) -> Array:
    return manifold.project(start + np.multiply.outer(times, chord))


def _is_straight(points: Array, spacing: float) -> bool:
    """Whether the points' own second differences are those of a smooth curve."""
    flat = points.reshape(len(points), -1)
    steps = np.abs(np.diff(flat, axis=0)).max(axis=0)
    rounding = _NOISE_MARGIN * _LEAST_NOISE * np.abs(flat).max(axis=0)
    return bool((np.abs(np.diff(flat, 2, axis=0)).max(axis=0) <= spacing**0.5 * steps.max() + rounding).all())
