"""An image's background as a sparse matrix of columns, with a row for each pixel.

A smooth background is a tensor product of cubic B-splines with evenly spaced knots. It is fitted together
with the spots, so it is not raised by them, and their errors allow for it.

Source: SciPy's documentation of `interpolate.BSpline.design_matrix`.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline

from mfldkit._support.checks import Array, require_memory
from mfldkit_plugins.objectives.blasso.arguments import background_columns, own_background
from mfldkit_plugins.objectives.blasso.background import orthonormal_columns

# In widths of the blur. At the default distance between knots, the background can take up a tenth of a
# spot in an image. Along a line it takes up more, so the knots are further apart. Below the least, it could
# stand for the spots themselves.
_DEFAULT_SCALE = 12.0
_DEFAULT_LINE_SCALE = 20.0
_LEAST_SCALE = 4.0
# The default scale grows until there are no more coefficients than this, since their cost is cubic.
_MOST_DEFAULT_COEFFICIENTS = 1500
_MOST_COEFFICIENTS = 6000
_SCALE_GROWTH = 1.1
_DEGREE = 3
_BYTES_PER_ENTRY = 32  # a value and its index, and as much again while the matrix is built


@dataclass(frozen=True, eq=False)
class Background:
    """The columns that are fitted, and how their coefficients become those that the user sees."""

    columns: sparse.csr_array
    to_given: Array | None = None

    @classmethod
    def checked(cls, given: Any, scale: float | None, shape: tuple[int, ...], widths: Array) -> "Background":
        """From the user's `background` and `background_scale`, for an image under a blur of those widths."""
        if isinstance(given, str):
            if given == "smooth":
                return cls(_spline_columns(shape, _knot_distances(scale, shape, widths)))
            if given == "constant":
                count = math.prod(shape)
                return cls(sparse.csr_array((np.ones(count), np.zeros(count, int), np.arange(count + 1))))
            if given != "linear":
                raise ValueError(
                    f'background must be "constant", "linear", "smooth", None or images, got {given!r}'
                )
        sites = np.indices(shape).reshape(len(shape), -1).T
        columns, to_given = orthonormal_columns(background_columns(own_background(given), sites, shape))
        return cls(sparse.csr_array(columns), to_given)

    def given_coefficients(self, coefficients: Array) -> Array | None:
        """The coefficients of the user's columns; None if there are none."""
        given = coefficients if self.to_given is None else self.to_given @ coefficients
        return given if len(given) else None

    def dense_columns(self) -> Array:
        """The columns as the `blasso` objective takes them."""
        require_memory(
            'background="smooth" in the full search', _BYTES_PER_ENTRY * math.prod(self.columns.shape)
        )
        return self.columns.toarray()


def _n_intervals(shape: tuple[int, ...], distances: Array) -> Array:
    return np.maximum(np.rint(shape / distances), 1).astype(int)


def _knot_distances(scale: float | None, shape: tuple[int, ...], widths: Array) -> Array:
    if scale is None:
        distances = (_DEFAULT_LINE_SCALE if len(shape) == 1 else _DEFAULT_SCALE) * widths
        while np.prod(_n_intervals(shape, distances) + _DEGREE) > _MOST_DEFAULT_COEFFICIENTS:
            distances = distances * _SCALE_GROWTH
        return distances
    least = _LEAST_SCALE * widths.max()
    if scale < least:
        raise ValueError(
            f"background_scale must be at least {least:.3g} pixels, or it would absorb the spots"
        )
    distances = np.full(len(shape), scale)
    count = np.prod(_n_intervals(shape, distances) + _DEGREE)
    if count > _MOST_COEFFICIENTS:
        raise ValueError(f"background_scale gives {count} coefficients, over {_MOST_COEFFICIENTS}; raise it")
    return distances


def _spline_columns(shape: tuple[int, ...], distances: Array) -> sparse.csr_array:
    require_memory('background="smooth"', _BYTES_PER_ENTRY * math.prod(shape) * (_DEGREE + 1) ** len(shape))
    factors = []
    for side, count, distance in zip(shape, _n_intervals(shape, distances), distances, strict=True):
        # Along an axis that is short beside the scale, a cubic would follow the spots.
        degree = min(_DEGREE, int(_DEGREE * side / distance), side - 1)
        inner = np.linspace(-0.5, side - 0.5, count + 1)
        knots = np.pad(inner, degree, "edge")
        factors.append(BSpline.design_matrix(np.arange(float(side)), knots, degree))
    return sparse.csr_array(functools.reduce(lambda left, right: sparse.kron(left, right, "csr"), factors))
