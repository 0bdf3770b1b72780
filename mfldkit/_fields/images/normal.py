"""The Gauss-Newton equations of some spots, JᵀHJ step = Jᵀ pulls, and the step within their bounds.

A spot's unknowns are the entries of its row from the first fitted coordinate on. A band holds A[j + d, j] at
[j, d], so its transpose is LAPACK's lower form.

Source: SciPy's documentation of `linalg.cholesky_banded`, for that form.
"""

from typing import TypeAlias

import numpy as np

from mfldkit._fields.images.compiled import compiled, compiled_instead_of
from mfldkit._fields.images.stamps import VALUE, Stamps, Stencil
from mfldkit._support.checks import Array

# One step leaves a bright spot at least this share of its amplitude, which keeps that positive.
_LEAST_AMPLITUDE_SHARE = 0.2

_Sums: TypeAlias = tuple[float, float, float, float]
"""One for each part of a stamp. As a tuple they stay in the processor's registers."""


@compiled
def _plus(sums: _Sums, factor: float, terms: _Sums) -> _Sums:
    return (
        sums[0] + factor * terms[0],
        sums[1] + factor * terms[1],
        sums[2] + factor * terms[2],
        sums[3] + factor * terms[3],
    )


@compiled_instead_of(lambda stamps, image: np.einsum("kwp,ckw->kcp", stamps.shapes, image[:, stamps.pixels]))
def stamp_products(stamps: Stamps, image: Array) -> Array:
    """The product of each part of each stamp with each channel of an image, (k, q, 4)."""
    _, pixels, shapes = stamps
    products = np.empty((len(shapes), len(image), 4))
    for index in range(len(shapes)):
        for channel in range(len(image)):
            sums = (0.0, 0.0, 0.0, 0.0)
            for at in range(pixels.shape[1]):
                terms = shapes[index, at, 0], shapes[index, at, 1], shapes[index, at, 2], shapes[index, at, 3]
                sums = _plus(sums, image[channel, pixels[index, at]], terms)
            for part in range(4):
                products[index, channel, part] = sums[part]
    return products


@compiled
def spot_pulls(stencil: Stencil, stamps: Stamps, spots: Array, image: Array) -> Array:
    """Jᵀ times an image, (k, unknowns)."""
    products = stamp_products(stamps, image)
    pulls = np.zeros((len(spots), spots.shape[1] - stencil.first))
    for index in range(len(spots)):
        for channel in range(len(image)):
            for axis in range(stencil.first, 3):
                pulls[index, axis - stencil.first] += (
                    spots[index, 3 + channel] * products[index, channel, axis]
                )
            pulls[index, 3 + channel - stencil.first] = products[index, channel, VALUE]
    return pulls


def _blocks_at_once(stencil: Stencil, stamps: Stamps, pairs: Array, curvatures: Array, blocks: Array) -> None:
    for block, (one, other) in zip(blocks, pairs, strict=True):
        shared, ours, theirs = np.intersect1d(stamps.pixels[one], stamps.pixels[other], return_indices=True)
        block[:] = stamps.shapes[one, ours].T * curvatures[shared] @ stamps.shapes[other, theirs]


@compiled_instead_of(_blocks_at_once)
def _fill_blocks(stencil: Stencil, stamps: Stamps, pairs: Array, curvatures: Array, blocks: Array) -> None:
    """For each pair, the weighted products of the parts of its two stamps, (4, 4), where those overlap."""
    corners, pixels, shapes = stamps
    n_planes, n_rows, n_columns = stencil.sides
    for pair in range(len(pairs)):
        one = np.uint64(pairs[pair, 0])
        other = np.uint64(pairs[pair, 1])
        deep = corners[other, 0] - corners[one, 0]
        down = corners[other, 1] - corners[one, 1]
        across = corners[other, 2] - corners[one, 2]
        shift = (deep * n_rows + down) * n_columns + across
        first = second = third = fourth = (0.0, 0.0, 0.0, 0.0)
        for plane in range(max(deep, 0), n_planes + min(deep, 0)):
            for row in range(max(down, 0), n_rows + min(down, 0)):
                for column in range(max(across, 0), n_columns + min(across, 0)):
                    place = (plane * n_rows + row) * n_columns + column
                    ours = np.uint64(place)
                    at = np.uint64(place - shift)
                    terms = (
                        shapes[other, at, 0],
                        shapes[other, at, 1],
                        shapes[other, at, 2],
                        shapes[other, at, 3],
                    )
                    weighted = _plus((0.0, 0.0, 0.0, 0.0), curvatures[pixels[one, ours]], terms)
                    first = _plus(first, shapes[one, ours, 0], weighted)
                    second = _plus(second, shapes[one, ours, 1], weighted)
                    third = _plus(third, shapes[one, ours, 2], weighted)
                    fourth = _plus(fourth, shapes[one, ours, 3], weighted)
        for part in range(4):
            blocks[pair, 0, part] = first[part]
            blocks[pair, 1, part] = second[part]
            blocks[pair, 2, part] = third[part]
            blocks[pair, 3, part] = fourth[part]


@compiled
def add_normal_matrix(
    stencil: Stencil, stamps: Stamps, spots: Array, pairs: Array, curvatures: Array, band: Array
) -> None:
    """Add JᵀHJ to `band`, for the `pairs` (i ≤ j) of spots. H holds the pixels' `curvatures`."""
    size = spots.shape[1] - stencil.first
    blocks = np.empty((len(pairs), 4, 4))
    for channel in range(len(curvatures)):
        _fill_blocks(stencil, stamps, pairs, curvatures[channel], blocks)
        for pair in range(len(pairs)):
            one = pairs[pair, 0]
            other = pairs[pair, 1]
            for ours in range(stencil.first, 4):
                row = size * one + ours - stencil.first + channel * (ours == VALUE)
                our_factor = 1.0 if ours == VALUE else spots[one, 3 + channel]
                for theirs in range(ours if one == other else stencil.first, 4):
                    column = size * other + theirs - stencil.first + channel * (theirs == VALUE)
                    their_factor = 1.0 if theirs == VALUE else spots[other, 3 + channel]
                    band[row, column - row] += our_factor * their_factor * blocks[pair, ours, theirs]


@compiled
def held_back(stencil: Stencil, spots: Array, pulls: Array) -> Array:
    """Whether each unknown lies on the bound towards which the loss pulls it, (k · unknowns,)."""
    is_held = np.zeros(pulls.size, np.bool_)
    for index in range(len(spots)):
        for axis in range(stencil.first, 3):
            if pulls[index, axis - stencil.first] < 0:
                is_on_bound = spots[index, axis] <= stencil.lower[axis]
            else:
                is_on_bound = spots[index, axis] >= stencil.upper[axis]
            is_held[index * pulls.shape[1] + axis - stencil.first] = is_on_bound
    return is_held


@compiled
def moved(stencil: Stencil, spots: Array, step: Array) -> Array:
    """The spots after a step, (k, unknowns), which is cut to one width and to the bounds."""
    result = spots.copy()
    for index in range(len(spots)):
        for axis in range(stencil.first, 3):
            move = min(max(step[index, axis - stencil.first], -stencil.widths[axis]), stencil.widths[axis])
            result[index, axis] = min(
                max(spots[index, axis] + move, stencil.lower[axis]), stencil.upper[axis]
            )
        for part in range(3, spots.shape[1]):
            result[index, part] += step[index, part - stencil.first]
            if not stencil.is_signed:
                result[index, part] = max(result[index, part], _LEAST_AMPLITUDE_SHARE * spots[index, part])
    return result
