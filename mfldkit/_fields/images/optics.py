"""A blur as the kernels take it, cut off where it is lost in the noise, and its matched filters."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mfldkit._fields.images.blurs import Blur
from mfldkit._fields.images.stamps import VALUE, Stencil, Triple, stamped
from mfldkit._support.checks import Array

# A matched filter ends at this share of a spot's height, which leaves out under 0.1% of its energy.
_FILTER_SHARE = 0.01
# Spots are sought at depths whose normalised blurs are about this far apart.
_DEPTH_SPACING = 0.4
# In the logarithm: the most by which one step changes a size, and by which a filter misses it.
_SIZE_STEP = 0.3


class MatchedFilter(NamedTuple):
    """A spot on the pixels around it, as kernels whose correlations, one after another, are that with it."""

    factors: list[Array]
    depth: float
    """Its first coordinate, if that is a depth or a size, and otherwise 0."""


@dataclass(frozen=True)
class Optics:
    """A blur on frames of one shape. A depth is counted in the planes of the spline's table."""

    blur: Blur
    sides: tuple[int, ...]
    is_signed: bool
    _stencils: dict[tuple[int, int], Stencil] = field(default_factory=dict, init=False)

    @cached_property
    def box(self) -> Array:
        """The whole frame, with three axes."""
        return np.array([(0, 0, 0), self.shape], np.int64)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The frame's, with three axes."""
        return (1,) * (3 - len(self.sides)) + self.sides

    @cached_property
    def longest_axis(self) -> int:
        """Among the three."""
        return int(np.argmax(self.shape))

    @cached_property
    def first(self) -> int:
        """The first of a spot's three coordinates that is fitted."""
        return 3 - len(self.sides) - (self.blur.depths is not None or self.has_sizes)

    @cached_property
    def has_sizes(self) -> bool:
        """Whether that coordinate is the logarithm of the spot's size."""
        return self.blur.size_range is not None

    def sizes(self, spots: Array) -> Array:
        """Each spot's factor on the blur's widths."""
        return np.exp(spots[:, self.first]) if self.has_sizes else np.ones(len(spots))

    def positions(self, spots: Array) -> Array:
        """The coordinates of spots as the user knows them, (k, D)."""
        if self.blur.spline is None or self.blur.depths is None:
            return spots[:, 3 - len(self.sides) : 3]
        intercept, slope = self.blur.spline.depth_scale
        return np.c_[spots[:, 1:3], ((spots[:, 0] - intercept) / slope).clip(*self.blur.depths[[0, -1]])]

    def position_errors(self, errors: Array) -> Array:
        """Likewise for the standard errors of the fitted coordinates."""
        if self.blur.spline is None or self.blur.depths is None:
            return errors[:, -len(self.sides) :]
        return np.c_[errors[:, 1:], errors[:, 0] / self.blur.spline.depth_scale[1]]

    def coordinates(self, positions: Array) -> Array:
        """The inverse of `positions`, (k, 3)."""
        if self.blur.spline is None or self.blur.depths is None:
            return np.c_[np.zeros((len(positions), 3 - len(self.sides))), positions]
        intercept, slope = self.blur.spline.depth_scale
        return np.c_[intercept + slope * positions[:, 2], positions[:, :2]]

    def stencil(self, share: float, size: float = 1.0) -> Stencil:
        """The blur at that size, cut off where it is below that share of its height, or a little further."""
        exponent, eighths = key = math.floor(math.log2(share)), math.ceil(8 * size)
        if key not in self._stencils:
            sides = np.minimum(self._window(2.0**exponent, eighths / 8), self.shape).tolist()
            self._stencils[key] = self._whole._replace(sides=tuple(sides))
        return self._stencils[key]

    def overlaps(self, stencil: Stencil) -> Array:
        """The distances, (3,), at which two spots have a correlation as low as the stencil's tail."""
        is_cut = np.less(stencil.sides, self.shape)
        return np.where(is_cut, np.subtract(stencil.sides, 1) * math.sqrt(0.5), np.inf)

    @cached_property
    def _whole(self) -> Stencil:
        spline = self.blur.spline
        lower, upper = self.coordinates(np.array(self.blur.bounds(self.sides))).tolist()
        table = np.zeros((0, 0, 0))
        centre = steps = (0.0, 0.0, 0.0)
        widths = _triple(self.blur.widths, 1.0)
        if spline is not None:
            table = spline.table.reshape((1, 1, *spline.table.shape)[-3:])
            centre = _triple(spline.centre, 0.0)
            steps = _triple(spline.oversampling, -1.0)
            # The widths of the Gaussian that spreads as far as the blur does, lobes included.
            spreads = [np.average(distances**2, weights=shares**2) for distances, shares in self._envelopes]
            depth_step = (upper[0] - lower[0]) / self._n_depths if self.blur.depths is not None else 1.0
            widths = _triple(np.maximum(np.sqrt(2 * np.array(spreads)), self.blur.widths), depth_step)
        if self.blur.size_range is not None:
            lower[self.first], upper[self.first] = map(math.log, self.blur.size_range)
            widths = _triple(self.blur.widths, _SIZE_STEP)
        bounds = tuple(lower), tuple(upper)
        return Stencil(
            self.first, self.is_signed, self.has_sizes, (1, 1, 1), widths, *bounds, table, centre, steps
        )

    @cached_property
    def _envelopes(self) -> list[tuple[Array, Array]]:
        """For each axis of a measured blur, its samples' distances from the source and their top share."""
        spline = self.blur.spline
        assert spline is not None
        axes = tuple(range(1, spline.samples.ndim))
        shares = np.abs(spline.samples) / spline.samples.max(axis=axes, keepdims=True)
        envelopes = []
        for axis, factor in zip(axes, spline.oversampling, strict=True):
            side = shares.shape[axis]
            distances = np.abs(np.arange(side) - (side - 1) / 2) / factor
            envelopes.append((distances, np.moveaxis(shares, axis, 0).reshape(side, -1).max(axis=1)))
        return envelopes

    def _window(self, share: float, size: float) -> Array:
        """The odd sides, (3,), outside which a spot anywhere in the middle pixel is below that share."""
        spline = self.blur.spline
        radii = size * self.blur.widths * math.sqrt(-2 * math.log(share))
        if spline is not None:
            for axis, (distances, shares) in enumerate(self._envelopes):
                # Beyond its last sample a spline rings, and each further one is a quarter of the one before.
                ringing = math.log(max(shares[0], shares[-1], share) / share, 4)
                radii[axis] = distances[shares >= share].max() + (1 + ringing) / spline.oversampling[axis]
            radii = np.minimum(radii, spline.radii)
        return 2 * np.rint(_triple(radii, 0.0)).astype(int) + 1

    @property
    def _n_depths(self) -> int:
        return 1 if self.blur.depths is None else math.ceil(self.blur.depth_extent / _DEPTH_SPACING) or 1

    @cached_property
    def filters(self) -> list[MatchedFilter]:
        """Enough filters to match a spot at any depth or size."""
        lower, upper = self._whole.lower[self.first], self._whole.upper[self.first]
        count = math.ceil((upper - lower) / (2 * _SIZE_STEP)) if self.has_sizes else self._n_depths
        if not self.has_sizes and self.blur.depths is None:
            lower = upper = 0.0
        return [self._filter(depth) for depth in np.linspace(lower, upper, 2 * count + 1)[1::2].tolist()]

    def _filter(self, depth: float) -> MatchedFilter:
        window = self._window(_FILTER_SHARE, math.exp(depth) if self.has_sizes else 1.0)
        sides = np.minimum(window, 2 * self.box[1] - 1)
        stencil = self._whole._replace(sides=tuple(sides.tolist()))
        spot = np.array([[*(sides // 2), 1.0]])
        spot[0, self.first] += depth
        shape = stamped(stencil, np.array([(0, 0, 0), sides]), spot).shapes[0, :, VALUE].reshape(sides)
        if self.blur.spline is not None:
            return MatchedFilter([shape.copy()], depth)
        # A Gaussian's factors are its profiles along the axes.
        axes = range(3 - len(self.sides), 3)
        lines = [shape.sum(tuple({0, 1, 2} - {axis}), keepdims=True) for axis in axes]
        return MatchedFilter([line / line.max() for line in lines], depth)

    @cached_property
    def height(self) -> float:
        """That of a spot of amplitude 1, at the depth where it is lowest."""
        return min(float(spot.factors[0].max()) for spot in self.filters)

    @cached_property
    def energy(self) -> float:
        """Σ φ² over the pixels."""
        return math.prod(float(np.sum(factor**2)) for factor in self.filters[0].factors)

    @cached_property
    def spot_area(self) -> float:
        """(Σ φ)² / Σ φ²: the number of pixels in a flat spot that is as hard to tell from a background."""
        return math.prod(float(factor.sum()) for factor in self.filters[0].factors) ** 2 / self.energy


def _triple(values: Array, fill: float) -> Triple:
    """One number for each axis of the image, with `fill` for the coordinates before them."""
    first, second, third = [float(fill)] * (3 - len(values)) + values.tolist()
    return first, second, third
