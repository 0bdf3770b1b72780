"""The likelihood-ratio test of one spot, by Levenberg-Marquardt refits of its neighbours with and without it.

A group is a spot and those near it. All other spots and the background stay as they are, so a refit sees a
few hundred pixels and a few unknowns, however large the frame is.

Source: the forward and backward steps in MathWorks' documentation of `stepwiseglm`.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from mfldkit._fields.spikes.local.compiled import compiled, compiled_instead_of
from mfldkit._fields.spikes.local.stamps import (
    Stencil,
    expand_loss,
    flat_indices,
    is_held_back,
    paint,
    stamp,
    window,
)
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

# Distances are in widths. Beyond the first, two Gaussians have a correlation under 0.002.
_GROUP_RADIUS = 5.0
# Spots move after they have been sorted, so the look-up of neighbours goes this much further.
_SORTING_SLACK = 2.0
# A leaving spot hands its light to a neighbour this close.
_MERGING_RADIUS = 2.5
_MOST_NEIGHBOURS = 9

_MOST_STEPS = 30
_FIRST_DAMPING = 1e-3
_LEAST_DAMPING = 1e-7
_MOST_DAMPING = 1e4
_DAMPING_FACTOR = 6.0
# One step leaves an amplitude at least this share, which keeps it positive.
_LEAST_AMPLITUDE_SHARE = 0.2
# A trial is given up if this many times the gain that a lightly damped step promises would not be enough.
_OPTIMISM = 3.0
_LIGHT_DAMPING = 2e-3
_TINY = 1e-300


class Pixels(NamedTuple):
    """The pixels of a box, flat."""

    box: Array
    data: Array
    weights: Array
    is_poisson: bool
    model: Array


@compiled
def _neighbours(stencil: Stencil, spots: Array, keys: Array, own: int) -> tuple[Array, float]:
    """The indices of the spots near one, the nearest first, and that one's distance in widths."""
    found = np.empty(_MOST_NEIGHBOURS + 1, np.int64)
    distances = np.empty(_MOST_NEIGHBOURS + 1)
    distances[0] = math.inf
    count = 0
    limit = (_GROUP_RADIUS + _SORTING_SLACK) * stencil.widths[2]
    first = own
    while first > 0 and keys[own] - keys[first - 1] < limit:
        first -= 1
    for other in range(first, len(spots)):
        if keys[other] - keys[own] > limit:
            break
        square = 0.0
        for axis in range(stencil.first_axis, 3):
            square += ((spots[other, 1 + axis] - spots[own, 1 + axis]) / stencil.widths[axis]) ** 2
        if other == own or spots[other, 0] == 0 or square > _GROUP_RADIUS**2:
            continue
        rank = count
        while rank > 0 and distances[rank - 1] > square:
            found[rank] = found[rank - 1]
            distances[rank] = distances[rank - 1]
            rank -= 1
        found[rank] = other
        distances[rank] = square
        count = min(count + 1, _MOST_NEIGHBOURS)
    found[count] = own
    return found[: count + 1], math.sqrt(distances[0])


@compiled
def _surroundings(stencil: Stencil, frame: Pixels, group: Array) -> Pixels:
    """The pixels that a group reaches, and one more on each side. Their model lacks the group."""
    box = window(stencil, group[0], frame.box)
    for index in range(len(group)):
        reached = window(stencil, group[index], frame.box)
        for axis in range(3):
            box[0, axis] = max(min(box[0, axis], reached[0, axis] - 1), 0)
            box[1, axis] = min(max(box[1, axis], reached[1, axis] + 1), frame.box[1, axis])
    sources = flat_indices(frame.box, box)
    copies = np.empty((3, len(sources)))
    for target, source in enumerate(sources):
        copies[0, target] = frame.data[source]
        copies[1, target] = frame.weights[source]
        copies[2, target] = frame.model[source]
    paint(stencil, group, box, -1.0, copies[2])
    return Pixels(box, copies[0], copies[1], frame.is_poisson, copies[2])


@compiled
def _linearise(stencil: Stencil, pixels: Pixels, group: Array) -> tuple[float, Array]:
    """The loss, and the Gauss-Newton matrix with minus the gradient as a last row."""
    size = 1 + stencil.dim
    model = pixels.model.copy()
    slopes = np.zeros((size * len(group) + 1, len(model)))
    for index in range(len(group)):
        stamp(stencil, group[index], pixels.box, 1.0, model, slopes[size * index : size * (index + 1)])
    value, pulls, curvatures = expand_loss(pixels.data, pixels.weights, pixels.is_poisson, model)
    weighted = np.empty_like(slopes)
    for pixel in range(len(model)):
        weighted[-1, pixel] = pulls[pixel]
    for unknown in range(len(slopes) - 1):
        for pixel in range(len(model)):
            weighted[unknown, pixel] = slopes[unknown, pixel] * curvatures[pixel]
    return value, np.dot(weighted, slopes.T)


@compiled
def _damped_step(stencil: Stencil, group: Array, normal: Array, damping: float) -> tuple[Array, float]:
    """The step by Cholesky's method, and the fall of the loss that it promises. Bounds hold spots back."""
    size = 1 + stencil.dim
    count = len(normal) - 1
    factor = normal.copy()
    promise = 0.0
    for column in range(count):
        pivot = normal[column, column] * (1 + damping)
        for inner in range(column):
            pivot -= factor[column, inner] ** 2
        is_held = not pivot > _TINY
        if column % size:
            axis = column % size + 2 - stencil.dim
            is_held |= is_held_back(stencil, group[column // size], axis, normal[count, column])
        factor[column, column] = 0.0 if is_held else 1 / math.sqrt(pivot)  # the diagonal holds inverses
        for row in range(column + 1, count + 1):
            total = normal[row, column]
            for inner in range(column):
                total -= factor[row, inner] * factor[column, inner]
            factor[row, column] = total * factor[column, column]
        promise += factor[count, column] ** 2 / 2
    step = factor[count]
    for row in range(count - 1, -1, -1):
        step[row] *= factor[row, row]
        for column in range(row):
            step[column] -= factor[row, column] * step[row]
    return step, promise


@compiled
def moved(stencil: Stencil, spots: Array, step: Array) -> Array:
    """The spots after a step in their unknowns, which is cut to one width and to the bounds."""
    size = 1 + stencil.dim
    result = spots.copy()
    for index in range(len(spots)):
        result[index, 0] = max(spots[index, 0] + step[size * index], _LEAST_AMPLITUDE_SHARE * spots[index, 0])
        for axis in range(3 - stencil.dim, 3):
            move = step[size * (index + 1) + axis - 3]
            place = spots[index, 1 + axis] + min(max(move, -stencil.widths[axis]), stencil.widths[axis])
            result[index, 1 + axis] = min(max(place, stencil.lower[axis]), stencil.upper[axis])
    return result


@compiled
def _refit(stencil: Stencil, pixels: Pixels, group: Array, gain: float, target: float) -> tuple[float, Array]:
    """The loss and the group once a step promises under `gain`, or once `target` is out of reach."""
    value, normal = _linearise(stencil, pixels, group)
    damping = _FIRST_DAMPING
    for _ in range(_MOST_STEPS):
        step, promise = _damped_step(stencil, group, normal, damping)
        is_hopeless = damping < _LIGHT_DAMPING and value - _OPTIMISM * promise > target
        if not promise > gain or is_hopeless or damping > _MOST_DAMPING:
            break
        trial = moved(stencil, group, step)
        trial_value, trial_normal = _linearise(stencil, pixels, trial)
        if trial_value < value:
            value, normal, group = trial_value, trial_normal, trial
            damping = max(damping / _DAMPING_FACTOR, _LEAST_DAMPING)
        else:
            damping = _DAMPING_FACTOR * max(damping, _FIRST_DAMPING)
    return value, group


@compiled
def _start_newcomer(stencil: Stencil, pixels: Pixels, group: Array, depths: Array) -> None:
    """Give the group's last spot the depth and the amplitude that suit the others' residual, or else 0."""
    model = pixels.model.copy()
    paint(stencil, group[:-1], pixels.box, 1.0, model)
    _, pulls, curvatures = expand_loss(pixels.data, pixels.weights, pixels.is_poisson, model)
    unit = group[-1:].copy()
    unit[0, 0] = 1.0
    best = 0.0
    for index in range(max(len(depths), 1)):
        if len(depths):
            unit[0, 1] = depths[index]
        shape = np.zeros(len(model))
        paint(stencil, unit, pixels.box, 1.0, shape)
        pull = 0.0
        curvature = _TINY
        for pixel in range(len(shape)):
            pull += shape[pixel] * pulls[pixel]
            curvature += shape[pixel] ** 2 * curvatures[pixel]
        if pull / math.sqrt(curvature) > best:
            best = pull / math.sqrt(curvature)
            group[-1, 0] = pull / curvature
            group[-1, 1] = unit[0, 1]


@compiled_instead_of(lambda turns: itertools.takewhile(lambda _: not is_out_of_time(), turns))
def _until_deadline(turns: Array) -> Array:
    """Machine code is quick enough to leave the deadline to its caller. Python is not."""
    return turns


@compiled
def try_spots(
    stencil: Stencil,
    frame: Pixels,
    spots: Array,
    keys: Array,
    turns: Array,
    costs: Array,
    gain: float,
    depths: Array,
) -> int:
    """Test spots in turn, change `spots` and the frame's model in place, and count those that came or went.

    Args:
        stencil: The blur.
        frame: The whole image.
        spots: (k, 4). One of amplitude 0 is absent, and is tried as a newcomer.
        keys: Their last coordinates when they were sorted, in rising order.
        turns: The indices of those to test.
        costs: For each spot, the fall of the loss that it must bring.
        gain: A refit ends when a step promises less than this.
        depths: Those from which a newcomer may start, if the blur has any.
    """
    n_changes = 0
    for own in _until_deadline(turns):
        members, nearest = _neighbours(stencil, spots, keys, own)
        old = np.empty((len(members), 4))
        for index in range(len(members)):
            for part in range(4):
                old[index, part] = spots[members[index], part]
        pixels = _surroundings(stencil, frame, old)

        if old[-1, 0] == 0:
            value, new = _refit(stencil, pixels, old[:-1], gain, math.inf)
            trial = old.copy()
            for index in range(len(new)):
                for part in range(4):
                    trial[index, part] = new[index, part]
            _start_newcomer(stencil, pixels, trial, depths)
            if trial[-1, 0] == 0:
                continue
            target = value - costs[own]
        else:
            value, new = _refit(stencil, pixels, old, gain, math.inf)
            trial = new[:-1].copy()
            if nearest < _MERGING_RADIUS:
                trial[0, 0] += new[-1, 0]
                for part in range(1, 4):
                    trial[0, part] += (new[-1, part] - trial[0, part]) * new[-1, 0] / trial[0, 0]
            target = value + costs[own]
        value, trial = _refit(stencil, pixels, trial, gain, target)
        if value < target:
            new = trial
            n_changes += 1

        paint(stencil, old, frame.box, -1.0, frame.model)
        paint(stencil, new, frame.box, 1.0, frame.model)
        spots[own, 0] = 0.0
        for index in range(len(new)):
            for part in range(4):
                spots[members[index], part] = new[index, part]
    return n_changes
