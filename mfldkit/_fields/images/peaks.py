"""The scan: the pixels at which a new spot would gain the most.

With r minus the loss's slope and h its curvature, a spot φ lowers the loss by about ⟨φ, r⟩² / 2⟨φ², h⟩ in
each channel, if nothing else changes. That is half the statistic of the score test.

Source: the filter is SciPy's `ndimage.correlate` with the mode "constant", as its documentation defines it.
"""

import numpy as np
from scipy import ndimage

from mfldkit._fields.images.compiled import compiled_instead_of
from mfldkit._support.checks import Array


@compiled_instead_of(lambda image, kernel: ndimage.correlate(image, kernel[None], mode="constant"))
def correlate(image: Array, kernel: Array) -> Array:
    """Each channel's correlation with a kernel of three odd sides. The image is 0 outside."""
    n_channels, n_planes, n_rows, n_columns = image.shape
    deep, down, across = kernel.shape
    result = np.zeros(image.shape)
    for channel in range(n_channels):
        for plane in range(n_planes):
            for row in range(n_rows):
                targets = result[channel, plane, row]
                for i in range(max(deep // 2 - plane, 0), min(deep, n_planes + deep // 2 - plane)):
                    for j in range(max(down // 2 - row, 0), min(down, n_rows + down // 2 - row)):
                        sources = image[channel, plane + i - deep // 2, row + j - down // 2]
                        for k in range(across):
                            shift = k - across // 2
                            factor = kernel[i, j, k]
                            # Unsigned indices need no test for counting from the end.
                            target = np.uint64(max(-shift, 0))
                            source = np.uint64(max(shift, 0))
                            for step in range(np.uint64(max(n_columns - abs(shift), 0))):
                                targets[target + step] += factor * sources[source + step]
    return result


def _falls_at_once(products: Array, energies: Array, is_signed: bool) -> Array:
    seen = products if is_signed else products.clip(0)
    return np.where(energies > 0, seen**2 / (2 * energies), 0).sum(axis=0)


@compiled_instead_of(_falls_at_once)
def falls(products: Array, energies: Array, is_signed: bool) -> Array:
    """The loss's fall at each pixel, (n,), from ⟨φ, r⟩ and ⟨φ², h⟩, (q, n)."""
    total = np.zeros(products.shape[1])
    for channel in range(len(products)):
        for pixel in range(len(total)):
            product = products[channel, pixel]
            energy = energies[channel, pixel]
            is_seen = (energy > 0) & (is_signed | (product > 0))
            total[pixel] += product * product / (2 * energy) if is_seen else 0.0
    return total


def _maxima_at_once(heights: Array, least: float) -> Array:
    highest = ndimage.maximum_filter(heights, footprint=ndimage.generate_binary_structure(3, 1))
    return np.flatnonzero((heights > least) & (heights >= highest))


@compiled_instead_of(_maxima_at_once)
def local_maxima(heights: Array, least: float) -> Array:
    """The flat indices of those above `least`. Diagonals are not asked, so a ridge keeps its peaks."""
    n_planes, n_rows, n_columns = heights.shape
    pixels = np.empty(heights.size, np.int64)
    count = 0
    for plane in range(n_planes):
        for row in range(n_rows):
            for column in range(n_columns):
                if not heights[plane, row, column] > least:
                    continue
                highest = max(
                    heights[max(plane - 1, 0), row, column],
                    heights[min(plane + 1, n_planes - 1), row, column],
                    heights[plane, max(row - 1, 0), column],
                    heights[plane, min(row + 1, n_rows - 1), column],
                    heights[plane, row, max(column - 1, 0)],
                    heights[plane, row, min(column + 1, n_columns - 1)],
                )
                pixels[count] = (plane * n_rows + row) * n_columns + column
                count += heights[plane, row, column] >= highest
    return pixels[:count]
