"""The order of spots that makes their matrix a narrow band, and the sums over such bands.

Spots that overlap are joined into clusters by union-find. The clusters follow one another, and each is sorted
along the frame's longest axis, so the band is as wide as the most spots in one strip of one cluster.

Source: the inverse's band is that of Erisman and Tinney, "On computing certain elements of the inverse of a
sparse matrix", Comm. ACM 18 (1975).
"""

import numpy as np

from mfldkit._fields.images.compiled import compiled, compiled_instead_of
from mfldkit._support.checks import Array


def band_order(places: Array, reaches: Array, axis: int) -> tuple[Array, Array, Array]:
    """That order, the pairs (i ≤ j) of ranks in it that overlap, and each rank's cluster.

    Two `places` overlap within the root mean square of their `reaches`, which are at most 1.
    """
    by_axis = places[:, axis].argsort(kind="stable")
    pairs, clusters = _overlaps(places[by_axis], reaches[by_axis] ** 2, axis)
    by_cluster = clusters.argsort(kind="stable")
    return by_axis[by_cluster], by_cluster.argsort()[pairs], clusters[by_cluster]


@compiled
def _root(parents: Array, index: int) -> int:
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index


@compiled
def _overlaps(places: Array, squares: Array, axis: int) -> tuple[Array, Array]:
    parents = np.arange(len(places))
    pairs = np.empty((0, 2), np.int64)
    for _ in range(2):  # the first pass only counts them
        count = 0
        for one in range(len(places)):
            for other in range(one, len(places)):
                if places[other, axis] - places[one, axis] > 1:
                    break
                square = 0.0
                for each in range(3):
                    square += (places[other, each] - places[one, each]) ** 2
                if 2 * square > squares[one] + squares[other]:
                    continue
                if len(pairs):
                    pairs[count, 0] = one
                    pairs[count, 1] = other
                    parents[_root(parents, other)] = _root(parents, one)
                count += 1
        if not len(pairs):
            pairs = np.empty((count, 2), np.int64)
    for index in range(len(places)):
        parents[index] = _root(parents, index)
    return pairs, parents


def _inverse_band_by_columns(factor: Array) -> Array:
    inverse = np.empty_like(factor)
    block = np.zeros((factor.shape[1],) * 2)  # Z, from the present column on
    for entries, column in zip(factor[::-1], inverse[::-1], strict=True):
        block[1:, 1:] = block[:-1, :-1].copy()
        column[1:] = -block[1:, 1:] @ entries[1:] / entries[0]
        column[0] = (1 / entries[0] - entries[1:] @ column[1:]) / entries[0]
        block[0] = block[:, 0] = column
    return inverse


@compiled_instead_of(_inverse_band_by_columns)
def inverse_band(factor: Array) -> Array:
    """The band of Z = (L Lᵀ)⁻¹, from that of L.

    Z L is upper triangular with the diagonal 1 / L_jj. That gives each column of Z's band from later ones.
    """
    count, width = factor.shape
    # Below its envelope L is 0, and Z is not needed.
    ends = np.empty(count, np.uint64)
    end = 0
    for column in range(count):
        last = min(width, count - column)
        while last > max(end - 1, 1) and factor[column, last - 1] == 0:
            last -= 1
        end = last
        ends[column] = end

    inverse = np.zeros((count, width))
    sums = np.empty(width)
    one = np.uint64(1)
    for column in range(count - 1, -1, -1):
        entries = factor[column]
        sums[:] = 0.0
        for below in range(one, ends[column]):
            later = np.uint64(column) + below
            entry = entries[below]
            total = entry * inverse[later, 0]
            for step in range(one, ends[column] - below):
                total += entries[below + step] * inverse[later, step]
                sums[below + step] += entry * inverse[later, step]
            sums[below] += total
        total = 1 / entries[0]
        for below in range(one, ends[column]):
            inverse[column, below] = -sums[below] / entries[0]
            total -= entries[below] * inverse[column, below]
        inverse[column, 0] = total / entries[0]
    return inverse


@compiled
def _run_end(columns: Array, first: int) -> int:
    """The end of the run of spots that have the same `columns` as the `first`."""
    end = first + 1
    while end < len(columns) and columns[end, 0] == columns[first, 0]:
        end += 1
    return end


@compiled
def subtract_products(band: Array, left: Array, right: Array, columns: Array) -> None:
    """band −= leftᵀ right. Both are (k · unknowns, K), and hold only each spot's `columns`, (k, K)."""
    size = len(left) // max(len(columns), 1)
    first = 0
    while first < len(columns):
        end = _run_end(columns, first)
        block = np.dot(left[size * first : size * end].T, right[size * first : size * end])
        for one in range(len(block)):
            for other in range(one, len(block)):
                band[columns[first, one], columns[first, other] - columns[first, one]] -= block[one, other]
        first = end


@compiled
def times_band(rows: Array, band: Array, columns: Array) -> Array:
    """Such `rows` times a symmetric band, at their own `columns`."""
    size = len(rows) // max(len(columns), 1)
    product = np.empty(rows.shape)
    block = np.empty((rows.shape[1], rows.shape[1]))
    first = 0
    while first < len(columns):
        end = _run_end(columns, first)
        for one in range(len(block)):
            for other in range(one, len(block)):
                block[one, other] = band[columns[first, one], columns[first, other] - columns[first, one]]
                block[other, one] = block[one, other]
        np.dot(rows[size * first : size * end], block, product[size * first : size * end])
        first = end
    return product
