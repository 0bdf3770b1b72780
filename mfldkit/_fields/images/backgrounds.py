"""An image's background, B · coefficients: a few columns that are images, or a spline.

A smooth background is a tensor product of cubic B-splines with evenly spaced knots, so every product with B
is taken one axis at a time. It is fitted together with the spots, so it is not raised by them, and their
errors allow for it. Each channel has its own coefficients, which are stored as (m, q).

Source: SciPy's documentation of `interpolate.BSpline.design_matrix`.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline

from mfldkit._fields.images.normal import stamp_products
from mfldkit._fields.images.stamps import Stamps, Stencil
from mfldkit._support.checks import Array, require_memory
from mfldkit_plugins.objectives.blasso import image_columns

# In widths of the blur. At the default distance between knots, the background can take up a tenth of a
# spot in an image. Along a line it takes up more, so the knots are further apart. Below the least, it could
# stand for the spots themselves.
_DEFAULT_SCALE = 12.0
_DEFAULT_LINE_SCALE = 20.0
_LEAST_SCALE = 4.0
# The default scale grows until there are no more coefficients than this, whose cost may be cubic.
_MOST_DEFAULT_COEFFICIENTS = 1500
_MOST_COEFFICIENTS = 6000
_SCALE_GROWTH = 1.1
_DEGREE = 3


@dataclass(frozen=True, eq=False)
class Columns:
    """A background whose m columns are images. The methods are those of every background."""

    images: Array
    """(m, n)."""
    to_given: Array
    """The matrix that takes the coefficients to those of the user's columns."""

    def __len__(self) -> int:
        return len(self.images)

    def image(self, coefficients: Array) -> Array:
        """B · coefficients, (q, n)."""
        return np.dot(coefficients.T, self.images)

    def products(self, image: Array) -> Array:
        """Bᵀ times each channel of an image, (m, q)."""
        return self.images @ image.T

    def gram(self, curvatures: Array) -> Array:
        """Each channel's BᵀHB as a band, (m, q, width)."""
        band = np.zeros((len(self), len(curvatures), max(len(self), 1)))
        for index, image in enumerate(self.images):
            band[index, :, : len(self) - index] = (curvatures * image) @ self.images[index:].T
        return band

    def border(
        self, stencil: Stencil, stamps: Stamps, clusters: Array, curvatures: Array
    ) -> tuple[Array, Array]:
        """Each stamp's weighted products with K columns, (k, q, K, 4), and those columns' indices, (k, K).

        They rise in the same steps for all spots, and are the same within each of the spots' `clusters`.
        """
        products = np.empty((len(clusters), len(curvatures), len(self), 4))
        for index, image in enumerate(self.images):
            products[:, :, index] = stamp_products(stamps, curvatures * image)
        return products, np.zeros((len(clusters), 1), int) + np.arange(len(self))

    def given_coefficients(self, coefficients: Array) -> Array:
        """Those that the user sees."""
        return self.to_given @ coefficients


class FlatLevel(Columns):
    """One column of ones, by which no image has to be multiplied."""

    def image(self, coefficients: Array) -> Array:
        return np.full((coefficients.shape[1], self.images.shape[1]), coefficients.T)

    def products(self, image: Array) -> Array:
        return image.sum(axis=1)[None]

    def gram(self, curvatures: Array) -> Array:
        return curvatures.sum(axis=1).reshape(1, -1, 1)

    def border(
        self, stencil: Stencil, stamps: Stamps, clusters: Array, curvatures: Array
    ) -> tuple[Array, Array]:
        return stamp_products(stamps, curvatures)[:, :, None], np.zeros((len(clusters), 1), int)


@dataclass(frozen=True, eq=False)
class Spline:
    """A background whose B is the Kronecker product of one matrix for each axis. See `Columns`."""

    factors: list[sparse.csr_array]
    """Each has a row for each pixel along its axis, with as many entries in all rows."""

    def __len__(self) -> int:
        return math.prod(factor.shape[1] for factor in self.factors)

    def image(self, coefficients: Array) -> Array:
        return _along_axes(self.factors, coefficients.T, first=False)

    def products(self, image: Array) -> Array:
        return _along_axes(self._transposes, image, first=True).T

    def gram(self, curvatures: Array) -> Array:
        matrices, rows, offsets = self._pairs
        entries = _along_axes(matrices, curvatures, first=True)
        band = np.zeros((len(self), len(curvatures), offsets.max() + 1))
        band[rows[offsets >= 0], :, offsets[offsets >= 0]] = entries.T[offsets >= 0]
        return band

    def border(
        self, stencil: Stencil, stamps: Stamps, clusters: Array, curvatures: Array
    ) -> tuple[Array, Array]:
        count = len(clusters)
        products = stamps.shapes[:, None] * curvatures[:, stamps.pixels].swapaxes(0, 1)[..., None]
        columns = np.zeros((count, 1), int)
        for axis, factor in enumerate(self.factors, 3 - len(self.factors)):
            pixels = stamps.corners[:, [axis]] + np.arange(stencil.sides[axis])
            used, values = (
                each.reshape(factor.shape[0], -1)[pixels] for each in (factor.indices, factor.data)
            )
            firsts = np.full(count, factor.shape[1])
            np.minimum.at(firsts, clusters, used[:, 0, 0])
            span = (used[:, -1, -1] - firsts[clusters]).max(initial=0) + 1
            firsts = np.minimum(firsts[clusters], factor.shape[1] - span)[:, None]
            windows = np.zeros((*pixels.shape, span))
            np.put_along_axis(windows, used - firsts[..., None], values, axis=2)

            rest = 4 * math.prod(stencil.sides[axis + 1 :])
            leading = len(curvatures) * columns.shape[1]
            products = windows.swapaxes(1, 2)[:, None] @ products.reshape(
                count, leading, stencil.sides[axis], rest
            )
            columns = factor.shape[1] * columns[:, :, None] + (firsts + np.arange(span))[:, None]
            columns = columns.reshape(count, columns.shape[1] * span)
        return products.reshape(count, len(curvatures), columns.shape[1], 4), columns

    def given_coefficients(self, coefficients: Array) -> Array:
        return coefficients

    def dense_columns(self) -> Array:
        """B as the `blasso` objective takes it."""
        n_pixels = math.prod(factor.shape[0] for factor in self.factors)
        require_memory('the penalised problem under background="smooth"', 32 * n_pixels * len(self))
        return functools.reduce(np.kron, [factor.toarray() for factor in self.factors])

    @functools.cached_property
    def _transposes(self) -> list[sparse.csc_array]:
        return [factor.T for factor in self.factors]

    @functools.cached_property
    def _pairs(self) -> tuple[list[sparse.csr_array], Array, Array]:
        """For each axis, the products of its B-splines that overlap. Then each entry's place in a band."""
        matrices: list[sparse.csr_array] = []
        rows = offsets = np.zeros(1, int)
        for factor in self.factors:
            one, other = (factor.T @ factor).tocoo().coords
            if not matrices:  # the matrix is symmetric
                one, other = one[one <= other], other[one <= other]
            matrices.append((factor[:, one] * factor[:, other]).T)
            rows = np.add.outer(factor.shape[1] * rows, one).ravel()
            offsets = np.add.outer(factor.shape[1] * offsets, other - one).ravel()
        return matrices, rows, offsets


Background: TypeAlias = Columns | Spline


def checked_background(given: Any, scale: float | None, sides: tuple[int, ...], widths: Array) -> Background:
    """From the user's `background` and `background_scale`, for an image under a blur of those widths."""
    if isinstance(given, str):
        if given == "smooth":
            return Spline(list(map(_spline_factor, sides, _knot_distances(scale, sides, widths))))
        if given == "constant":
            return FlatLevel(np.ones((1, math.prod(sides))), np.ones((1, 1)))
        if given != "linear":
            raise ValueError(
                f'background must be "auto", "constant", "linear", "smooth", None or images, got {given!r}'
            )
    columns, to_given = image_columns(given, sides)
    return Columns(np.ascontiguousarray(columns.T), to_given)


def _along_axes(matrices: list[sparse.sparray], image: Array, *, first: bool) -> Array:
    """Each channel of a flat image times one matrix along each axis.

    The `first` axis needs no transposition, so it is taken while the image is at its largest.
    """
    channels = []
    for channel in image:
        array = channel.reshape([matrix.shape[1] for matrix in matrices])
        for axis in range(len(matrices))[:: 1 if first else -1]:
            lines = array.swapaxes(0, axis)
            array = (
                (matrices[axis] @ lines.reshape(len(lines), -1))
                .reshape(-1, *lines.shape[1:])
                .swapaxes(0, axis)
            )
        channels.append(array.ravel())
    return np.array(channels) if len(channels) > 1 else channels[0][None]


def _n_intervals(sides: Any, distances: Any) -> Array:
    return np.maximum(np.rint(np.divide(sides, distances)), 1).astype(int)


def _knot_distances(scale: float | None, sides: tuple[int, ...], widths: Array) -> Array:
    if scale is None:
        distances = (_DEFAULT_LINE_SCALE if len(sides) == 1 else _DEFAULT_SCALE) * widths
        while np.prod(_n_intervals(sides, distances) + _DEGREE) > _MOST_DEFAULT_COEFFICIENTS:
            distances = distances * _SCALE_GROWTH
        return distances
    least = _LEAST_SCALE * widths.max()
    if scale < least:
        raise ValueError(
            f"background_scale must be at least {least:.3g} pixels, or it would absorb the spots"
        )
    distances = np.full(len(sides), scale)
    count = np.prod(_n_intervals(sides, distances) + _DEGREE)
    if count > _MOST_COEFFICIENTS:
        raise ValueError(f"background_scale gives {count} coefficients, over {_MOST_COEFFICIENTS}; raise it")
    return distances


def _spline_factor(side: int, distance: float) -> sparse.csr_array:
    # Along an axis that is short beside the scale, a cubic would follow the spots.
    degree = min(_DEGREE, int(_DEGREE * side / distance), side - 1)
    knots = np.pad(np.linspace(-0.5, side - 0.5, int(_n_intervals(side, distance)) + 1), degree, "edge")
    return BSpline.design_matrix(np.arange(float(side)), knots, degree)
