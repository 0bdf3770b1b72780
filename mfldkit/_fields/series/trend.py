"""A polynomial background, of the degree that the residual calls for."""

import numpy as np
from numpy.polynomial import legendre

from mfldkit._fields.series.model import LineModel
from mfldkit._fields.series.record import Record
from mfldkit._inference.dense.solution import RIDGE, TINY, Solution
from mfldkit._support.checks import Array

# A polynomial of this degree follows nearly three cycles. A rougher drift is left to the noise's memory.
HIGHEST_DEGREE = 8


def _reach(record: Record) -> tuple[float, float]:
    used = record.elapsed[record.is_used]
    return float(used.min()), float(used.max())


def trend_rows(model: LineModel, degree: int) -> Array:
    """Legendre's polynomials up to that degree over the series, as background rows, (m, n)."""
    first, last = _reach(model.record)
    scaled = (2 * model.record.elapsed - first - last) / (last - first)
    return np.ascontiguousarray(model.observations.layout.fold_columns(legendre.legvander(scaled, degree)).T)


def in_powers(model: LineModel, coefficients: Array) -> Array:
    """The coefficients of `trend_rows`, (C, m), as those of the powers of the time, (degree + 1, C)."""
    reach = _reach(model.record)
    degree = model.degree
    powers = [
        legendre.Legendre.basis(order, reach).convert(kind=np.polynomial.Polynomial)
        for order in range(degree + 1)
    ]
    change = np.array([np.pad(each.coef, (0, degree + 1 - len(each.coef))) for each in powers])
    return np.asarray(change.T @ model.samples(coefficients))


def falls_by_degree(constant: Solution, rows: Array) -> Array:
    """How far a trend of each degree from 0 lowers the loss of a solution on a `constant` background.

    `rows` are those of the highest degree. The lines' weights make room, but their frequencies stay.
    """
    per_degree = len(constant.model.background)
    rows = rows[per_degree:]
    rest = (
        rows - np.linalg.solve(constant.gram, constant.weighted_rows @ rows.T).swapaxes(1, 2) @ constant.rows
    )
    gram = constant.expansion.weigh(rest) @ rest.swapaxes(1, 2)
    # In Cholesky's order, each polynomial counts only for what the lower ones have left.
    ridge = np.sqrt(RIDGE) * np.einsum("gii->g", gram) + TINY
    factor = np.linalg.cholesky(gram + ridge[:, None, None] * np.eye(len(rows)))
    scores = np.linalg.solve(factor, rest @ constant.expansion.pulls[:, :, None])
    return np.append(0, np.cumsum((scores**2).sum(axis=(0, 2)) / 2)[per_degree - 1 :: per_degree])
