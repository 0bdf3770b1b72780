"""One spot and its derivatives on the pixels of a box, and the loss of those pixels.

A Gaussian is a product of one bell for each axis. A measured blur is a tensor product of cubic B-splines,
and is summed one axis at a time. A box is an integer array (2, 3) of its first pixel and its end.

Source: the spline is that of SciPy's documentation of `ndimage.spline_filter`.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mfldkit._fields.spikes.local.compiled import compiled, compiled_instead_of, uncompiled
from mfldkit._support.checks import Array
from mfldkit_plugins.objectives.blasso.poisson import FEWEST_PHOTONS

Triple: TypeAlias = tuple[float, float, float]
"""One number for each of a spot's coordinates."""


class Stencil(NamedTuple):
    """A blur, as compiled code takes it."""

    dim: int
    """How many coordinates are fitted."""
    first_axis: int
    """The first coordinate that is an axis of the image."""
    widths: Triple
    """The distances over which a spot changes."""
    tail: float
    """The share of its height at which a spot is cut off."""
    reach: Triple
    """A spot is taken to be 0 beyond these distances."""
    overlap: Triple
    """Spots that are further apart are taken not to interact."""
    lower: Triple
    upper: Triple
    table: Array
    """The coefficients of a measured blur's spline. A Gaussian has none."""
    centre: Triple
    steps: Triple
    """Pixel x of a spot at w lies at centre + steps · (x − w) in the table."""


@compiled
def window(stencil: Stencil, spot: Array, box: Array) -> Array:
    """The part of `box` that the spot reaches."""
    reached = np.empty((2, 3), np.int64)
    for axis in range(3):
        reached[0, axis] = max(math.ceil(spot[1 + axis] - stencil.reach[axis]), box[0, axis])
        end = min(math.floor(spot[1 + axis] + stencil.reach[axis]) + 1, box[1, axis])
        reached[1, axis] = max(end, reached[0, axis])
    return reached


@compiled
def flat_index(box: Array, plane: int, row: int, column: int) -> int:
    """Where a pixel of the image lies among those of `box`."""
    line = (plane - box[0, 0]) * (box[1, 1] - box[0, 1]) + row - box[0, 1]
    return line * (box[1, 2] - box[0, 2]) + column - box[0, 2]


@compiled
def flat_indices(box: Array, part: Array) -> Array:
    """Where the pixels of a `part` of `box` lie among its own."""
    length = part[1, 2] - part[0, 2]
    indices = np.empty((part[1, 0] - part[0, 0]) * (part[1, 1] - part[0, 1]) * length, np.uint64)
    count = 0
    for plane in range(part[0, 0], part[1, 0]):
        for row in range(part[0, 1], part[1, 1]):
            first = flat_index(box, plane, row, part[0, 2])
            for column in range(length):
                indices[count + column] = first + column
            count += length
    return indices


@compiled
def is_held_back(stencil: Stencil, spot: Array, axis: int, pull: float) -> bool:
    """Whether a coordinate lies on the bound towards which the loss pulls it."""
    if pull < 0:
        return spot[1 + axis] <= stencil.lower[axis]
    return spot[1 + axis] >= stencil.upper[axis]


def _stamp_at_once(
    stencil: Stencil, spot: Array, box: Array, reached: Array, sign: float, light: Array, slopes: Array
) -> None:
    """`_stamp_gaussian` in whole arrays."""
    offsets = [np.arange(*ends) - centre for ends, centre in zip(reached.T, spot[1:], strict=True)]
    rates = np.ix_(*(offset / width**2 for offset, width in zip(offsets, stencil.widths, strict=True)))
    unit = math.prod(
        np.exp(-((rate * width) ** 2) / 2) for rate, width in zip(rates, stencil.widths, strict=True)
    )
    sides = box[1] - box[0]
    part = tuple(map(slice, *(reached - box[0])))
    light[: math.prod(sides)].reshape(sides)[part] += sign * spot[0] * unit
    for row, factor in zip(slopes, [1.0, *(spot[0] * rate for rate in rates[-stencil.dim :])], strict=False):
        row[: math.prod(sides)].reshape(sides)[part] += factor * unit


@compiled_instead_of(_stamp_at_once)
def _stamp_gaussian(
    stencil: Stencil, spot: Array, box: Array, reached: Array, sign: float, light: Array, slopes: Array
) -> None:
    n_planes = reached[1, 0] - reached[0, 0]
    n_rows = reached[1, 1] - reached[0, 1]
    n_columns = reached[1, 2] - reached[0, 2]
    # For each axis, the bell and the derivative of its logarithm.
    factors = np.empty((3, 2, max(n_planes, n_rows, n_columns)))
    for axis in range(3):
        for index in range(reached[1, axis] - reached[0, axis]):
            offset = (reached[0, axis] + index - spot[1 + axis]) / stencil.widths[axis]
            factors[axis, 0, index] = math.exp(-offset * offset / 2)
            factors[axis, 1, index] = offset / stencil.widths[axis]
    # Unsigned indices need no test for counting from the end.
    columns = range(np.uint64(n_columns))
    for plane in range(n_planes):
        for row in range(n_rows):
            first = np.uint64(flat_index(box, reached[0, 0] + plane, reached[0, 1] + row, reached[0, 2]))
            unit = factors[0, 0, plane] * factors[1, 0, row]
            height = spot[0] * unit
            for column in columns:
                light[first + column] += sign * height * factors[2, 0, column]
            if not len(slopes):
                continue
            for column in columns:
                slopes[0, first + column] += unit * factors[2, 0, column]
                slopes[stencil.dim, first + column] += height * factors[2, 0, column] * factors[2, 1, column]
            for axis in range(3 - stencil.dim, 2):
                rate = height * factors[axis, 1, row if axis else plane]
                for column in columns:
                    slopes[axis + stencil.dim - 2, first + column] += rate * factors[2, 0, column]


@compiled
def _spline_taps(stencil: Stencil, spot: Array, corner: Array, count: int, axis: int) -> tuple[Array, Array]:
    """For each pixel, the first of its four coefficients, and their weights in the value and the slope."""
    firsts = np.zeros(count, np.int64)
    taps = np.zeros((count, 2, 4))
    side = stencil.table.shape[axis]
    step = stencil.steps[axis]
    for index in range(count):
        if side == 1:
            taps[index, 0, 0] = 1.0
            continue
        place = stencil.centre[axis] + step * (corner[axis] + index - spot[1 + axis])
        place = min(max(place, 1.0), side - 3.0)  # the table ends in zeros
        firsts[index] = int(place) - 1
        past = place - int(place)
        ahead = 1 - past
        taps[index, 0, 0] = ahead**3 / 6
        taps[index, 0, 1] = 2 / 3 - past**2 + past**3 / 2
        taps[index, 0, 2] = 2 / 3 - ahead**2 + ahead**3 / 2
        taps[index, 0, 3] = past**3 / 6
        taps[index, 1, 0] = step * ahead**2 / 2
        taps[index, 1, 1] = step * past * (2 - 1.5 * past)
        taps[index, 1, 2] = -step * ahead * (2 - 1.5 * ahead)
        taps[index, 1, 3] = -step * past**2 / 2
    return firsts, taps


@compiled
def add_multiple(total: Array, factor: float, term: Array) -> None:
    """total += factor · term, for as many entries as `total` has."""
    for index in range(len(total)):
        total[index] += factor * term[index]


@compiled
def _fill_spline(stencil: Stencil, spot: Array, corner: Array, shapes: Array) -> None:
    _, n_planes, n_rows, n_columns = shapes.shape
    table = stencil.table
    axes = np.arange(3)  # typed as any integers, so that one compiled function serves them all
    planes, plane_taps = _spline_taps(stencil, spot, corner, n_planes, axes[0])
    rows, row_taps = _spline_taps(stencil, spot, corner, n_rows, axes[1])
    columns, column_taps = _spline_taps(stencil, spot, corner, n_columns, axes[2])
    taps_deep = min(table.shape[0], 4)
    taps_down = min(table.shape[1], 4)
    top = rows[0]
    left = columns[0]
    height = rows[-1] + taps_down - top
    length = columns[-1] + 4 - left

    for plane in range(n_planes):
        # The table between its planes: the value and its slope. A single plane is used as it stands.
        sheets = np.zeros((2, height if taps_deep > 1 else 0, length))
        for line in range(sheets.shape[1]):
            for tap in range(taps_deep):
                source = table[planes[plane] + tap, top + line][left:]
                add_multiple(sheets[0, line], plane_taps[plane, 0, tap], source)
                add_multiple(sheets[1, line], plane_taps[plane, 1, tap], source)
        lines = np.zeros((n_rows, 3, length))
        for row in range(n_rows):
            for tap in range(taps_down):
                line = rows[row] + tap - top
                if taps_deep > 1:
                    source = sheets[0, line]
                    add_multiple(lines[row, 1], row_taps[row, 0, tap], sheets[1, line])
                else:
                    source = table[0, top + line][left:]
                add_multiple(lines[row, 0], row_taps[row, 0, tap], source)
                add_multiple(lines[row, 2], row_taps[row, 1, tap], source)
            for column in range(n_columns):
                first = columns[column] - left
                for part in range(4):
                    total = 0.0
                    for tap in range(4):  # the last part is the slope of the first along the line
                        total += column_taps[column, part // 3, tap] * lines[row, part % 3, first + tap]
                    shapes[part, plane, row, column] = total


@compiled
def stamp(stencil: Stencil, spot: Array, box: Array, sign: float, light: Array, slopes: Array) -> None:
    """Add sign · the spot to the `light` of a box, (n,).

    If `slopes` has rows, (1 + dim, n), add the derivatives in the amplitude and the coordinates to them.
    """
    reached = window(stencil, spot, box)
    n_planes = reached[1, 0] - reached[0, 0]
    n_rows = reached[1, 1] - reached[0, 1]
    n_columns = reached[1, 2] - reached[0, 2]
    if n_planes * n_rows * n_columns == 0:
        return
    if not stencil.table.size:
        _stamp_gaussian(stencil, spot, box, reached, sign, light, slopes)
        return

    shapes = np.empty((4, n_planes, n_rows, n_columns))
    _fill_spline(stencil, spot, reached[0], shapes)
    for plane in range(n_planes):
        for row in range(n_rows):
            first = flat_index(box, reached[0, 0] + plane, reached[0, 1] + row, reached[0, 2])
            for column in range(n_columns):
                light[first + column] += sign * spot[0] * shapes[0, plane, row, column]
            for unknown in range(len(slopes)):
                part = unknown + 3 - stencil.dim if unknown else 0
                factor = spot[0] if unknown else 1.0
                for column in range(n_columns):
                    slopes[unknown, first + column] += factor * shapes[part, plane, row, column]


@compiled
def paint(stencil: Stencil, spots: Array, box: Array, sign: float, light: Array) -> None:
    """Add sign · all the spots to the `light` of a box."""
    no_slopes = np.empty((0, 0))
    for index in range(len(spots)):
        stamp(stencil, spots[index], box, sign, light, no_slopes)


@compiled
def _poisson_terms(count: Any, model: Any) -> tuple[Any, Any, Any]:
    """Poisson's loss, minus its slope and its expected curvature, for one pixel or an array of them."""
    is_dark = count <= 0  # adding this keeps a ratio finite that is then multiplied by 0
    floor = FEWEST_PHOTONS * np.minimum(count, 1.0)
    mean = np.maximum(model, floor)
    below = model - mean
    term = mean - count - count * np.log((mean + is_dark) / (count + is_dark))
    slope = 1 - count / (mean + is_dark)
    floor_curvature = count / (floor + is_dark) ** 2 + is_dark / FEWEST_PHOTONS
    # With under half of the observed curvature, a step would overshoot.
    curvature = np.maximum(1.0, (1 - slope) / 2) / np.maximum(mean, FEWEST_PHOTONS)
    value = term + below * (slope + floor_curvature * below / 2)
    return value, -slope - floor_curvature * below, (below < 0) * floor_curvature + (below >= 0) * curvature


def _expand_at_once(
    data: Array, weights: Array, is_poisson: bool, model: Array
) -> tuple[float, Array, Array]:
    """`expand_loss` in whole arrays."""
    if not is_poisson:
        pulls = weights * (data - model)
        return pulls @ (data - model) / 2, pulls, weights
    values, pulls, curvatures = uncompiled(_poisson_terms)(data, model)
    return weights @ values, weights * pulls, weights * curvatures


@compiled_instead_of(_expand_at_once)
def expand_loss(data: Array, weights: Array, is_poisson: bool, model: Array) -> tuple[float, Array, Array]:
    """The loss, and at each pixel minus its slope and its expected curvature in the model.

    The two losses are those of the `blasso` objective. For Poisson's, the data are counts.
    """
    pulls = np.empty(len(data))
    value = 0.0
    if not is_poisson:
        for index in range(len(data)):
            residual = data[index] - model[index]
            pulls[index] = weights[index] * residual
            value += pulls[index] * residual
        return value / 2, pulls, weights

    curvatures = np.empty(len(data))
    for index in range(len(data)):
        term, pull, curvature = _poisson_terms(data[index], model[index])
        value += weights[index] * term
        pulls[index] = weights[index] * pull
        curvatures[index] = weights[index] * curvature
    return value, pulls, curvatures
