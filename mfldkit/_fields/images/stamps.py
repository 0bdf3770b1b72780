"""Spots and their derivatives on the pixels around them, and the loss of a box of pixels.

A Gaussian is a product of one bell for each axis. A measured blur is a tensor product of cubic B-splines,
and is summed one axis at a time. A box is an integer array (2, 3) of its first pixel and its sides.

Source: the spline is that of SciPy's documentation of `ndimage.spline_filter`.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mfldkit._fields.images.compiled import compiled, compiled_instead_of, uncompiled
from mfldkit._support.checks import Array
from mfldkit_plugins.objectives.blasso import FEWEST_PHOTONS

Triple: TypeAlias = tuple[float, float, float]
"""One number for each of a spot's coordinates."""

VALUE = 3
"""In a stamp, the blur's value comes after its derivatives in the three coordinates."""


class Stencil(NamedTuple):
    """A blur, as compiled code takes it."""

    first: int
    """The first coordinate that is fitted."""
    is_signed: bool
    """Whether an amplitude may be negative."""
    has_sizes: bool
    """Whether the first fitted coordinate is the logarithm of a factor on a Gaussian's `widths`."""
    sides: tuple[int, int, int]
    """Those of a spot's window. It is taken to be 0 outside."""
    widths: Triple
    """The distances over which a spot changes."""
    lower: Triple
    upper: Triple
    table: Array
    """The coefficients of a measured blur's spline. A Gaussian has none."""
    centre: Triple
    steps: Triple
    """Pixel x of a spot at w lies at centre + steps · (x − w) in the table."""


class Stamps(NamedTuple):
    """k spots of amplitude 1, each on the pixels of its window."""

    corners: Array
    """(k, 3): the first pixel of each window."""
    pixels: Array
    """(k, window): their places in a flat image of the box."""
    shapes: Array
    """(k, window, 4): the derivatives in the three coordinates, and the value."""


class Pixels(NamedTuple):
    """The pixels of a box. Images are flat, (q, n). Under Poisson's loss they are in counts."""

    box: Array
    data: Array
    weights: Array
    is_poisson: bool


@compiled
def window_corner(stencil: Stencil, box: Array, spot: Array, axis: int) -> int:
    """Where the spot's window starts. At an edge it is shifted, so that all windows have one shape."""
    centred = math.floor(spot[axis] + 0.5) - stencil.sides[axis] // 2
    return int(max(min(centred, box[0, axis] + box[1, axis] - stencil.sides[axis]), box[0, axis]))


def _listed_at_once(box: Array, corner: Array, sides: tuple[int, int, int], pixels: Array) -> None:
    places = np.indices(sides).reshape(3, -1) + (corner - box[0])[:, None]
    pixels[:] = np.ravel_multi_index(tuple(places), box[1])


@compiled_instead_of(_listed_at_once)
def list_pixels(box: Array, corner: Array, sides: tuple[int, int, int], pixels: Array) -> None:
    """Fill `pixels` with the places in `box` of a part of it."""
    count = np.uint64(0)  # unsigned indices need no test for counting from the end
    for plane in range(corner[0] - box[0, 0], corner[0] - box[0, 0] + sides[0]):
        for row in range(corner[1] - box[0, 1], corner[1] - box[0, 1] + sides[1]):
            first = (plane * box[1, 1] + row) * box[1, 2] + corner[2] - box[0, 2]
            for column in range(sides[2]):
                pixels[count] = first + column
                count += np.uint64(1)


@compiled
def size_of(stencil: Stencil, spot: Array) -> float:
    """The factor on the blur's widths."""
    return math.exp(spot[stencil.first]) if stencil.has_sizes else 1.0


def _gaussian_at_once(stencil: Stencil, spot: Array, corner: Array, shapes: Array) -> None:
    widths = np.multiply(stencil.widths, uncompiled(size_of)(stencil, spot))
    offsets = (np.indices(stencil.sides).reshape(3, -1).T + corner - spot[:3]) / widths
    offsets[:, : stencil.first + stencil.has_sizes] = 0
    squares = (offsets**2).sum(axis=1)
    shapes[:, VALUE] = np.exp(-squares / 2)
    shapes[:, :VALUE] = shapes[:, VALUE:] * offsets / widths
    if stencil.has_sizes:
        shapes[:, stencil.first] = shapes[:, VALUE] * squares


@compiled_instead_of(_gaussian_at_once)
def _fill_gaussian(stencil: Stencil, spot: Array, corner: Array, shapes: Array) -> None:
    n_planes, n_rows, n_columns = stencil.sides
    size = size_of(stencil, spot)
    # For each axis, the bell, its derivative, and the squared offset.
    factors = np.empty((3, max(n_planes, n_rows, n_columns), 3))
    for axis in range(3):
        precision = (axis >= stencil.first + stencil.has_sizes) / (size * stencil.widths[axis])
        for index in range(stencil.sides[axis]):
            offset = (corner[axis] + index - spot[axis]) * precision
            factors[axis, index, 0] = math.exp(-offset * offset / 2)
            factors[axis, index, 1] = factors[axis, index, 0] * offset * precision
            factors[axis, index, 2] = offset * offset
    pixel = np.uint64(0)
    for plane in range(n_planes):
        for row in range(n_rows):
            height = factors[0, plane, 0] * factors[1, row, 0]
            slope_deep = factors[0, plane, 1] * factors[1, row, 0]
            slope_down = factors[0, plane, 0] * factors[1, row, 1]
            for column in range(n_columns):
                bell = factors[2, column, 0]
                shapes[pixel, 2] = height * factors[2, column, 1]
                shapes[pixel, 0] = slope_deep * bell
                shapes[pixel, 1] = slope_down * bell
                shapes[pixel, VALUE] = height * bell
                pixel += np.uint64(1)
    for row in range(n_rows if stencil.has_sizes else 0):  # a volume has no coordinate to spare for sizes
        for column in range(n_columns):
            square = factors[1, row, 2] + factors[2, column, 2]
            shapes[row * n_columns + column, stencil.first] = shapes[row * n_columns + column, VALUE] * square


@compiled
def _spline_taps(stencil: Stencil, spot: Array, corner: Array) -> tuple[Array, Array]:
    """For each axis and pixel, the first of its four coefficients, and their weights in value and slope."""
    longest = max(stencil.sides[0], stencil.sides[1], stencil.sides[2])
    firsts = np.zeros((3, longest), np.int64)
    taps = np.zeros((3, longest, 2, 4))
    for axis in range(3):
        side = stencil.table.shape[axis]
        step = stencil.steps[axis]
        if side == 1:
            taps[axis, 0, 0, 0] = 1.0
            continue
        for index in range(stencil.sides[axis]):
            place = stencil.centre[axis] + step * (corner[axis] + index - spot[axis])
            place = min(max(place, 1.0), side - 3.0)  # the table ends in zeros
            firsts[axis, index] = int(place) - 1
            past = place - int(place)
            ahead = 1 - past
            taps[axis, index, 0, 0] = ahead * ahead * ahead / 6
            taps[axis, index, 0, 1] = 2 / 3 - past * past * (1 - past / 2)
            taps[axis, index, 0, 2] = 2 / 3 - ahead * ahead * (1 - ahead / 2)
            taps[axis, index, 0, 3] = past * past * past / 6
            taps[axis, index, 1, 0] = step * ahead * ahead / 2
            taps[axis, index, 1, 1] = step * past * (2 - 1.5 * past)
            taps[axis, index, 1, 2] = -step * ahead * (2 - 1.5 * ahead)
            taps[axis, index, 1, 3] = -step * past * past / 2
    return firsts, taps


def _spline_at_once(stencil: Stencil, spot: Array, corner: Array, shapes: Array) -> None:
    firsts, taps = uncompiled(_spline_taps)(stencil, spot, corner)
    for part in range(4):
        values = stencil.table
        for axis, side in enumerate(stencil.sides):
            used = values.take(firsts[axis, :side, None] + np.arange(4), axis=0, mode="clip")
            values = np.einsum("it,itjk->jki", taps[axis, :side, int(part == axis)], used)
        shapes[:, part] = values.ravel()


@compiled
def add_multiple(total: Array, factor: float, term: Array) -> None:
    """total += factor · term, for as many entries as `total` has."""
    for index in range(len(total)):
        total[index] += factor * term[index]


@compiled_instead_of(_spline_at_once)
def _fill_spline(stencil: Stencil, spot: Array, corner: Array, shapes: Array) -> None:
    n_planes, n_rows, n_columns = stencil.sides
    table = stencil.table
    firsts, taps = _spline_taps(stencil, spot, corner)
    taps_deep = min(table.shape[0], 4)
    taps_down = min(table.shape[1], 4)
    top = firsts[1, 0]
    left = firsts[2, 0]
    height = firsts[1, n_rows - 1] + taps_down - top
    length = firsts[2, n_columns - 1] + 4 - left

    for plane in range(n_planes):
        # The table between its planes: the value and its slope. A single plane is used as it stands.
        sheets = np.zeros((2, height if taps_deep > 1 else 0, length))
        for line in range(sheets.shape[1]):
            for tap in range(taps_deep):
                source = table[firsts[0, plane] + tap, top + line][left:]
                add_multiple(sheets[0, line], taps[0, plane, 0, tap], source)
                add_multiple(sheets[1, line], taps[0, plane, 1, tap], source)
        # Those between their rows: the slopes in the first two coordinates, and the value.
        lines = np.zeros((n_rows, 3, length))
        for row in range(n_rows):
            for tap in range(taps_down):
                line = firsts[1, row] + tap - top
                if taps_deep > 1:
                    source = sheets[0, line]
                    add_multiple(lines[row, 0], taps[1, row, 0, tap], sheets[1, line])
                else:
                    source = table[0, top + line][left:]
                add_multiple(lines[row, 1], taps[1, row, 1, tap], source)
                add_multiple(lines[row, 2], taps[1, row, 0, tap], source)
            for column in range(n_columns):
                first = firsts[2, column] - left
                for part in range(4):
                    total = 0.0
                    for tap in range(4):
                        total += taps[2, column, int(part == 2), tap] * lines[row, min(part, 2), first + tap]
                    shapes[(plane * n_rows + row) * n_columns + column, part] = total


@compiled
def stamped(stencil: Stencil, box: Array, spots: Array) -> Stamps:
    """The stamps of `spots`, (k, 3 + q), in a box that is no smaller than a window."""
    size = stencil.sides[0] * stencil.sides[1] * stencil.sides[2]
    corners = np.empty((len(spots), 3), np.int64)
    pixels = np.empty((len(spots), size), np.uint32)
    shapes = np.empty((len(spots), size, 4))
    for index in range(len(spots)):
        for axis in range(3):
            corners[index, axis] = window_corner(stencil, box, spots[index], axis)
        list_pixels(box, corners[index], stencil.sides, pixels[index])
        if stencil.table.size:
            _fill_spline(stencil, spots[index], corners[index], shapes[index])
        else:
            _fill_gaussian(stencil, spots[index], corners[index], shapes[index])
    return Stamps(corners, pixels, shapes)


def _paint_at_once(stamps: Stamps, spots: Array, sign: float, image: Array) -> None:
    for channel, amplitudes in zip(image, spots[:, 3:].T, strict=True):
        np.add.at(channel, stamps.pixels, sign * amplitudes[:, None] * stamps.shapes[..., VALUE])


@compiled_instead_of(_paint_at_once)
def paint(stamps: Stamps, spots: Array, sign: float, image: Array) -> None:
    """Add sign · the spots to an image of their box."""
    _, pixels, shapes = stamps
    for channel in range(len(image)):
        for index in range(len(spots)):
            amplitude = sign * spots[index, 3 + channel]
            for inside in range(pixels.shape[1]):
                image[channel, pixels[index, inside]] += amplitude * shapes[index, inside, VALUE]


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


def _expand_at_once(pixels: Pixels, model: Array) -> tuple[float, Array, Array]:
    _, data, weights, is_poisson = pixels
    if not is_poisson:
        pulls = weights * (data - model)
        return np.vdot(pulls, data - model) / 2, pulls, weights
    values, pulls, curvatures = uncompiled(_poisson_terms)(data, model)
    return np.vdot(weights, values), weights * pulls, weights * curvatures


@compiled_instead_of(_expand_at_once)
def expand_loss(pixels: Pixels, model: Array) -> tuple[float, Array, Array]:
    """The `blasso` objective's loss, and at each pixel minus its slope and its expected curvature."""
    _, data, weights, is_poisson = pixels
    pulls = np.empty(data.shape)
    value = 0.0
    if not is_poisson:
        for channel in range(len(data)):
            for index in range(data.shape[1]):
                residual = data[channel, index] - model[channel, index]
                pull = weights[channel, index] * residual
                pulls[channel, index] = pull
                value += pull * residual
        return value / 2, pulls, weights

    curvatures = np.empty(data.shape)
    for channel in range(len(data)):
        for index in range(data.shape[1]):
            term, pull, curvature = _poisson_terms(data[channel, index], model[channel, index])
            value += weights[channel, index] * term
            pulls[channel, index] = weights[channel, index] * pull
            curvatures[channel, index] = weights[channel, index] * curvature
    return value, pulls, curvatures
