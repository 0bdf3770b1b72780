"""Products with the background's sparse matrix B. SciPy's own would spend longer on their checks."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mfldkit._fields.spikes.local.compiled import compiled_instead_of
from mfldkit._support.checks import Array


class SparseColumns(NamedTuple):
    """A matrix with a row for each pixel, and the same number of entries, some of them 0, in every row."""

    indices: Array
    """(pixels, entries): the column of each."""
    values: Array
    n_columns: int


def sparse_columns(matrix: sparse.csr_array) -> SparseColumns:
    """The matrix as compiled code takes it."""
    counts = np.diff(matrix.indptr)
    is_entry = np.arange(counts.max()) < counts[:, None]
    indices = np.zeros(is_entry.shape, np.uint32)
    values = np.zeros(is_entry.shape)
    indices[is_entry] = matrix.indices
    values[is_entry] = matrix.data
    return SparseColumns(indices, values, int(matrix.shape[1]))


def column_sum(columns: SparseColumns, coefficients: Array) -> Array:
    """B times the coefficients."""
    if columns.n_columns == 1 == columns.values.shape[1]:
        return columns.values[:, 0] * coefficients[0]
    return _column_sum(columns, coefficients)


def column_products(columns: SparseColumns, image: Array) -> Array:
    """Bᵀ times a flat image."""
    if columns.n_columns == 1 == columns.values.shape[1]:
        return image @ columns.values
    return _column_products(columns, image)


def column_gram(columns: SparseColumns, curvatures: Array) -> Array:
    """BᵀHB."""
    if columns.n_columns == 1 == columns.values.shape[1]:
        return (columns.values.T * curvatures) @ columns.values
    return _column_gram(columns, curvatures)


def _matrix(columns: SparseColumns) -> sparse.csr_array:
    n_pixels, n_entries = columns.values.shape
    entries = columns.values.ravel(), columns.indices.ravel(), n_entries * np.arange(n_pixels + 1)
    return sparse.csr_array(entries, shape=(n_pixels, columns.n_columns))


def products_with(rows: sparse.sparray, columns: SparseColumns) -> Array:
    """The sparse `rows` times B, as a dense matrix."""
    return (rows @ _matrix(columns)).toarray()


@compiled_instead_of(lambda columns, coefficients: _matrix(columns) @ coefficients)
def _column_sum(columns: SparseColumns, coefficients: Array) -> Array:
    image = np.empty(len(columns.values))
    for pixel in range(len(image)):
        total = 0.0
        for entry in range(columns.values.shape[1]):
            total += columns.values[pixel, entry] * coefficients[columns.indices[pixel, entry]]
        image[pixel] = total
    return image


@compiled_instead_of(lambda columns, image: image @ _matrix(columns))
def _column_products(columns: SparseColumns, image: Array) -> Array:
    products = np.zeros(columns.n_columns)
    for pixel in range(len(image)):
        for entry in range(columns.values.shape[1]):
            products[columns.indices[pixel, entry]] += columns.values[pixel, entry] * image[pixel]
    return products


@compiled_instead_of(lambda columns, curvatures: products_with(_matrix(columns).T * curvatures, columns))
def _column_gram(columns: SparseColumns, curvatures: Array) -> Array:
    """Neighbouring pixels mostly share their columns, so each run of those is one dense product."""
    gram = np.zeros((columns.n_columns, columns.n_columns))
    n_pixels, n_entries = columns.values.shape
    block = np.zeros((n_entries, n_entries))
    for pixel in range(n_pixels):
        row = columns.values[pixel]
        for one in range(n_entries):
            factor = curvatures[pixel] * row[one]
            for other in range(n_entries):
                block[one, other] += factor * row[other]
        goes_on = pixel + 1 < n_pixels
        for entry in range(n_entries if goes_on else 0):
            goes_on &= columns.indices[pixel + 1, entry] == columns.indices[pixel, entry]
        if not goes_on:
            for one in range(n_entries):
                for other in range(n_entries):
                    gram[columns.indices[pixel, one], columns.indices[pixel, other]] += block[one, other]
                    block[one, other] = 0.0
    return gram
