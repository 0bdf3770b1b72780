"""The matched filter: the pixels at which the residual's correlation with a spot has a peak.

With r minus the loss's slope and h its curvature, a spot φ lowers the loss by about ⟨φ, r⟩² / 2⟨φ², h⟩ if
nothing else changes. That is half the statistic of the score test.

Source: the filter is SciPy's `ndimage.correlate` with the mode "constant", as its documentation defines it.
"""

import numpy as np
from scipy import fft, ndimage

from mfldkit._fields.spikes.local.compiled import compiled, compiled_instead_of
from mfldkit._support.checks import Array

# A pixel is passed over at once if it would fail with only this share of a spot seen, as at the frame's edge.
_LEAST_SEEN_SHARE = 0.5


def _correlate_by_fft(image: Array, kernel: Array) -> Array:
    """`ndimage.correlate` would need memory as the square of the kernel's size."""
    shape = [fft.next_fast_len(side, real=True) for side in np.add(image.shape, kernel.shape) - 1]
    full = fft.irfftn(fft.rfftn(image, shape) * fft.rfftn(np.flip(kernel), shape), shape)
    first = np.array(kernel.shape) // 2
    return full[tuple(map(slice, first, first + image.shape))].copy()


@compiled_instead_of(_correlate_by_fft)
def correlate(image: Array, kernel: Array) -> Array:
    """The correlation with a kernel of odd sides. Both have three axes, and the image is 0 outside."""
    n_planes, n_rows, n_columns = image.shape
    deep, down, across = kernel.shape
    result = np.zeros(image.shape)
    for plane in range(n_planes):
        for row in range(n_rows):
            for i in range(max(deep // 2 - plane, 0), min(deep, n_planes + deep // 2 - plane)):
                for j in range(max(down // 2 - row, 0), min(down, n_rows + down // 2 - row)):
                    depth = plane + i - deep // 2
                    height = row + j - down // 2
                    for k in range(across):
                        shift = k - across // 2
                        factor = kernel[i, j, k]
                        # Unsigned indices need no test for counting from the end.
                        target = np.uint64(max(-shift, 0))
                        source = np.uint64(max(shift, 0))
                        for step in range(np.uint64(max(n_columns - abs(shift), 0))):
                            result[plane, row, target + step] += factor * image[depth, height, source + step]
    return result


@compiled
def _curvature(curvatures: Array, squares: Array, plane: int, row: int, column: int) -> float:
    """⟨φ², h⟩ for a spot on that pixel."""
    n_planes, n_rows, n_columns = curvatures.shape
    deep, down, across = squares.shape
    total = 0.0
    for i in range(max(deep // 2 - plane, 0), min(deep, n_planes + deep // 2 - plane)):
        for j in range(max(down // 2 - row, 0), min(down, n_rows + down // 2 - row)):
            for k in range(max(across // 2 - column, 0), min(across, n_columns + across // 2 - column)):
                total += (
                    squares[i, j, k]
                    * curvatures[plane + i - deep // 2, row + j - down // 2, column + k - across // 2]
                )
    return total


def _filtered_peak_falls(
    filtered: Array, curvatures: Array, squares: Array, is_lit: Array, least_falls: tuple[float, float]
) -> tuple[Array, Array]:
    """`peak_falls` by SciPy's filters."""
    least = np.where(is_lit, least_falls[1], least_falls[0])
    highest = ndimage.maximum_filter(filtered, footprint=ndimage.generate_binary_structure(3, 1))
    is_high = filtered * np.abs(filtered) > 2 * least * _LEAST_SEEN_SHARE * squares.sum() * curvatures
    energies = _correlate_by_fft(curvatures, squares)
    falls = filtered**2 / (2 * energies)
    is_peak = is_high & (filtered >= highest) & (energies > 0) & (falls > least)
    return np.flatnonzero(is_peak), falls[is_peak]


@compiled_instead_of(_filtered_peak_falls)
def peak_falls(
    filtered: Array, curvatures: Array, squares: Array, is_lit: Array, least_falls: tuple[float, float]
) -> tuple[Array, Array]:
    """The flat indices of the positive local maxima of ⟨φ, r⟩, and the fall at each. `squares` is φ².

    A fall must exceed the first of `least_falls`, or the second where the pixel `is_lit`.
    """
    n_planes, n_rows, n_columns = filtered.shape
    least_energy = _LEAST_SEEN_SHARE * squares.sum()
    pixels = np.empty(filtered.size, np.int64)
    falls = np.empty(filtered.size)
    count = 0
    for plane in range(n_planes):
        for row in range(n_rows):
            for column in range(n_columns):
                height = filtered[plane, row, column]
                least = least_falls[1] if is_lit[plane, row, column] else least_falls[0]
                if not height * abs(height) > 2 * least * least_energy * curvatures[plane, row, column]:
                    continue
                # Diagonal neighbours are not asked, so that a narrow ridge keeps its peaks.
                highest = max(
                    filtered[max(plane - 1, 0), row, column],
                    filtered[min(plane + 1, n_planes - 1), row, column],
                    filtered[plane, max(row - 1, 0), column],
                    filtered[plane, min(row + 1, n_rows - 1), column],
                    filtered[plane, row, max(column - 1, 0)],
                    filtered[plane, row, min(column + 1, n_columns - 1)],
                )
                if height < highest:
                    continue
                curvature = _curvature(curvatures, squares, plane, row, column)
                if curvature > 0 and height * height > 2 * least * curvature:
                    pixels[count] = (plane * n_rows + row) * n_columns + column
                    falls[count] = height * height / (2 * curvature)
                    count += 1
    return pixels[:count], falls[:count]
