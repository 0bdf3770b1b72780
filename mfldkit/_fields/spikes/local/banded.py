"""The Gauss-Newton matrix of all spots as a band, its border for the background, and its inverse's band.

A band holds A[j + d, j] at [j, d]. Its transpose is LAPACK's lower form.

Source: SciPy's documentation of `linalg.cholesky_banded`, for that form.
"""

import itertools

import numpy as np
from scipy import sparse

from mfldkit._fields.spikes.local.columns import SparseColumns, products_with
from mfldkit._fields.spikes.local.compiled import compiled, compiled_instead_of, uncompiled
from mfldkit._fields.spikes.local.stamps import (
    Stencil,
    add_multiple,
    flat_index,
    flat_indices,
    is_held_back,
    stamp,
    window,
)
from mfldkit._support.checks import Array


def _sparse_spot_terms(
    stencil: Stencil,
    spots: Array,
    box: Array,
    pulls: Array,
    curvatures: Array,
    pairs: Array,
    columns: SparseColumns,
    band: Array,
) -> tuple[Array, Array, Array]:
    """`spot_terms` from the sparse matrix Jᵀ."""
    size = 1 + stencil.dim
    if not len(spots):
        return np.zeros(0), np.zeros((0, columns.n_columns)), np.zeros(0, bool)
    entries, pixels = [], []
    for spot in spots:
        reached = uncompiled(window)(stencil, spot, box)
        lit = uncompiled(flat_indices)(box, reached).astype(int)
        slopes = np.zeros((size, len(lit)))
        uncompiled(stamp)(stencil, spot, reached, 1.0, np.zeros(len(lit)), slopes)
        entries += list(slopes)
        pixels += [lit] * size
    starts = np.cumsum([0, *map(len, pixels)])
    rows = sparse.csr_array(
        (np.concatenate(entries), np.concatenate(pixels), starts), (len(band), len(pulls))
    )
    weighted = sparse.csr_array((rows.data * curvatures[rows.indices], rows.indices, starts), rows.shape)

    ours, theirs = (size * pairs.T[:, :, None] + np.indices((size, size)).reshape(2, 1, -1)).reshape(2, -1)
    ours, theirs = ours[ours <= theirs], theirs[ours <= theirs]
    band[ours, theirs - ours] += (weighted @ rows.T)[ours, theirs]

    gradient = rows @ pulls
    is_held = np.zeros((len(spots), size), bool)
    for index, unknown in itertools.product(range(len(spots)), range(1, size)):
        axis, pull = unknown + 2 - stencil.dim, gradient[size * index + unknown]
        is_held[index, unknown] = uncompiled(is_held_back)(stencil, spots[index], axis, pull)
    return gradient, products_with(weighted, columns), is_held.ravel()


@compiled_instead_of(_sparse_spot_terms)
def spot_terms(
    stencil: Stencil,
    spots: Array,
    box: Array,
    pulls: Array,
    curvatures: Array,
    pairs: Array,
    columns: SparseColumns,
    band: Array,
) -> tuple[Array, Array, Array]:
    """Add JᵀHJ to `band` for the `pairs` (i ≤ j) of spots.

    Return Jᵀ pulls, JᵀHB, and whether a bound holds back each unknown.
    """
    size = 1 + stencil.dim
    most_pixels = 1
    for axis in range(3):
        most_pixels *= min(int(2 * stencil.reach[axis]) + 2, box[1, axis])
    slopes = np.zeros((len(spots), size, most_pixels))
    weighted = np.empty((len(spots), size, most_pixels))
    windows = np.empty((len(spots), 2, 3), np.int64)
    light = np.zeros(most_pixels)
    gradient = np.zeros(size * len(spots))
    border = np.zeros((size * len(spots), columns.n_columns))
    is_held = np.zeros(size * len(spots), np.bool_)

    for index in range(len(spots)):
        reached = window(stencil, spots[index], box)
        for axis in range(3):
            windows[index, 0, axis] = reached[0, axis]
            windows[index, 1, axis] = reached[1, axis]
        stamp(stencil, spots[index], reached, 1.0, light, slopes[index])
        pixels = flat_indices(box, reached)
        for unknown in range(size):
            pull = 0.0
            for inside, pixel in enumerate(pixels):
                pull += slopes[index, unknown, inside] * pulls[pixel]
                weighted[index, unknown, inside] = slopes[index, unknown, inside] * curvatures[pixel]
            gradient[size * index + unknown] = pull
            _add_products(border[size * index + unknown], columns, pixels, weighted[index, unknown])
            if unknown:
                axis = unknown + 2 - stencil.dim
                is_held[size * index + unknown] = is_held_back(stencil, spots[index], axis, pull)

    for pair in range(len(pairs)):
        one = pairs[pair, 0]
        other = pairs[pair, 1]
        ours = windows[one]
        theirs = windows[other]
        left = max(ours[0, 2], theirs[0, 2])
        length = min(ours[1, 2], theirs[1, 2]) - left
        for plane in range(max(ours[0, 0], theirs[0, 0]), min(ours[1, 0], theirs[1, 0])):
            for row in range(max(ours[0, 1], theirs[0, 1]), min(ours[1, 1], theirs[1, 1])):
                # Unsigned indices need no test for counting from the end.
                in_ours = np.uint64(flat_index(ours, plane, row, left))
                in_theirs = np.uint64(flat_index(theirs, plane, row, left))
                for unknown in range(size):
                    for partner in range(unknown if one == other else 0, size):
                        total = 0.0
                        for step in range(np.uint64(max(length, 0))):
                            total += (
                                weighted[one, unknown, in_ours + step]
                                * slopes[other, partner, in_theirs + step]
                            )
                        band[size * one + unknown, size * (other - one) + partner - unknown] += total
    return gradient, border, is_held


@compiled
def _add_products(products: Array, columns: SparseColumns, pixels: Array, values: Array) -> None:
    """Add Bᵀ times the image that has those `values` at those `pixels`."""
    if columns.n_columns == 1 == columns.values.shape[1]:
        total = 0.0
        for inside, pixel in enumerate(pixels):
            total += values[inside] * columns.values[pixel, 0]
        products[0] += total
        return
    for inside, pixel in enumerate(pixels):
        for entry in range(columns.values.shape[1]):
            products[columns.indices[pixel, entry]] += values[inside] * columns.values[pixel, entry]


@compiled
def inverse_band(factor: Array) -> Array:
    """The band of Z = (L Lᵀ)⁻¹, from that of L.

    Z L is upper triangular with the diagonal 1 / L_jj. That gives each column of Z's band from later ones.
    """
    count, width = factor.shape
    inverse = np.zeros((count, width))
    for column in range(count - 1, -1, -1):
        end = min(width, count - column)
        entries = factor[column]
        sums = inverse[column]
        for below in range(1, end):
            later = inverse[column + below]
            add_multiple(sums[below:end], entries[below], later)
            further = entries[below:end]
            total = 0.0
            for step in range(1, len(further)):
                total += further[step] * later[step]
            sums[below] += total
        total = 1 / entries[0]
        for below in range(1, end):
            sums[below] /= -entries[0]
            total -= entries[below] * sums[below]
        sums[0] = total / entries[0]
    return inverse
