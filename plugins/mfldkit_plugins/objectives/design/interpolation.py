"""Costly regressors of one or two ranges and any levels, replaced by a spline whose error has been checked.

A solve evaluates the regressors hundreds of times, and each evaluation may integrate a differential equation
for every parameter and prior sample. A spline needs a few evaluations, each on a whole grid. One spline is
fitted to every other node, and tested on the nodes between. The intervals where it fails are split, until it
passes. The spline through all the nodes is then tested once more, on the points that carry most information.

Source: SciPy's documentation of `scipy.interpolate.make_interp_spline` and `scipy.interpolate.NdBSpline`.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import NdBSpline, make_interp_spline
from scipy.ndimage import maximum_filter1d

import mfldkit as mk
from mfldkit.interfaces import Array, Enclosure, PointFunction, is_out_of_time
from mfldkit_plugins.objectives.design.regressors import MaybeTraced, NamedRegressors

_DEGREE = 7  # smooth models then need few nodes, and uneven ones do not yet make the spline ring

# By the number of ranges. A grid in two is large, so it pays only if an evaluation makes many calls.
_FIRST_INTERVALS = {1: 128, 2: 24}
_FEWEST_CALLS = {1: 2, 2: 9}
_MOST_NODES = {1: 8000, 2: 40_000}
_MOST_LEVELS = 16  # combinations, each of which has a grid of its own
_TESTED_INTERVALS = 16  # a smaller hole in the space does no harm, unless the model fails there
_MOST_NUMBERS = 8e6  # in a grid's table: 64 MB
_CALLS_WORTH = 4  # under a deadline, a grid may cost this many calls of the search, which it then spares

# Whitened regressors are of order 1. The spline through all the nodes is some 200 times closer than this.
_TOLERANCE = 1e-8
_NOISE_MARGIN = 10  # no spline can follow the model's own error, which is known only roughly
_WORST_TOLERANCE = 1e-3  # a noisier model is left as it is, for the checks to find
# An integrator's output has a slight kink at each of its steps. Errors that refining cannot remove count as
# its own if they lie everywhere, so that the largest is within this factor of the median, and are small.
_ROUGHNESS_SPREAD = 3000
_WORST_ROUGHNESS = 1e-5

_MOST_ROUNDS = 5  # enough for a feature that is a millionth of the range, but not for a kink
_MOST_PIECES = 8  # of one interval, in a round
_SPLITTING_MARGIN = 1.3  # on the predicted number of pieces, so that one more round is enough
_SPLIT_TOGETHER = 5  # neighbouring intervals, since a sudden change of spacing makes a spline ring


@dataclass(frozen=True)
class SplineRegressors:
    """The spline inside the box, and the regressors themselves outside it."""

    spline: NdBSpline
    exact: PointFunction
    lower: Array
    upper: Array

    def __call__(self, points: MaybeTraced) -> MaybeTraced:
        if isinstance(points, Enclosure):
            return self.exact.enclose(points).reshape(len(points), *self.exact.output_shape)
        if not isinstance(points, np.ndarray):
            raise TypeError("a spline is differenced, not traced")
        rows = self.spline(points)
        is_outside = ((points < self.lower) | (points > self.upper)).any(axis=1)
        if is_outside.any():
            rows[is_outside] = self.exact(points[is_outside])
        return rows.reshape(len(points), *self.exact.output_shape)


def interpolated(
    exact: PointFunction, source: NamedRegressors, manifold: mk.Manifold, test_points: Array
) -> PointFunction:
    """A spline in place of `exact`, the whitened `source`; or `exact` if none would pay or is accurate."""
    if source.n_calls < _FEWEST_CALLS.get(manifold.dim, math.inf) or not _is_grid(manifold):
        return exact
    tolerance = max(_TOLERANCE, _NOISE_MARGIN * max(exact.noise, exact.batch_error, source.error))
    if tolerance > _WORST_TOLERANCE:
        return exact
    lower, upper, _ = manifold.coordinates()
    most_nodes = min(_MOST_NODES[manifold.dim], _MOST_NUMBERS / exact.size, _CALLS_WORTH * source.most_points)
    try:
        refined = _refined_spline(exact, manifold, tolerance, most_nodes)
    except (ArithmeticError, ValueError):  # a model may be undefined at a round node, as sin(x) / x is at 0
        return exact
    if refined is None:
        return exact
    spline, allowed = refined
    if not np.abs(spline(test_points) - exact(test_points)).max() <= allowed:
        return exact
    return PointFunction(exact.name, SplineRegressors(spline, exact, lower, upper), manifold)


def _is_grid(manifold: mk.Manifold) -> bool:
    """Whether the space is a product of ranges and of a few levels, judged by a coarse lattice."""
    lower, upper, scale = manifold.coordinates()
    is_bounded = np.isfinite(upper - lower).all() and (upper > lower).all()
    if not is_bounded or scale.ndim > 1 or np.count_nonzero(scale) != manifold.dim:
        return False
    if math.prod((upper - lower + 1)[scale == 0]) > _MOST_LEVELS:
        return False
    lattice = _grid(_first_edges(manifold, _TESTED_INTERVALS)).reshape(-1, len(scale))
    return bool((manifold.project(lattice) == lattice).all())


def _first_edges(manifold: mk.Manifold, n_intervals: int) -> list[Array]:
    """For each axis, the edges of equal intervals, or else its levels' indices."""
    return [
        np.linspace(lower, upper, n_intervals + 1) if scale else np.arange(lower, upper + 1)
        for lower, upper, scale in zip(*manifold.coordinates(), strict=True)
    ]


def _grid(nodes: list[Array]) -> Array:
    return np.stack(np.meshgrid(*nodes, indexing="ij"), axis=-1)


def _refined_spline(
    exact: PointFunction, manifold: mk.Manifold, tolerance: float, most_nodes: float
) -> tuple[NdBSpline, float] | None:
    """The spline and the error to allow it, which is larger for a model that is rough everywhere."""
    ranges = np.flatnonzero(manifold.coordinates().scale).tolist()
    edges = _first_edges(manifold, _FIRST_INTERVALS[manifold.dim])
    for _ in range(_MOST_ROUNDS):
        nodes = [_halved(own) if axis in ranges else own for axis, own in enumerate(edges)]
        if math.prod(map(len, nodes)) > most_nodes or is_out_of_time():
            return None
        grid = _grid(nodes)
        table = exact(grid.reshape(-1, len(nodes))).reshape(*grid.shape[:-1], exact.size)
        errors = [_errors(nodes[axis], np.moveaxis(table, axis, 0)) for axis in ranges]
        every_error = np.concatenate(errors)
        if every_error.max() <= tolerance:
            break
        for axis, error in zip(ranges, errors, strict=True):
            edges[axis] = _split(edges[axis], _pieces(error / tolerance))
    roughness = min(_ROUGHNESS_SPREAD * float(np.median(every_error)), _WORST_ROUGHNESS)
    allowed = max(tolerance, roughness)
    if every_error.max() > allowed:
        return None
    return _tensor_spline(nodes, table, ranges), allowed


def _errors(nodes: Array, table: Array) -> Array:
    """For each interval between the even nodes, the largest error of their spline at its middle."""
    coarse = make_interp_spline(nodes[::2], table[::2], k=_DEGREE)
    misses = np.abs(coarse(nodes[1::2]) - table[1::2])
    return misses.reshape(len(misses), -1).max(axis=1)


def _pieces(excesses: Array) -> Array:
    """How many pieces bring each interval's error within the tolerance. It goes as length^(degree + 1)."""
    nearby = maximum_filter1d(excesses, _SPLIT_TOGETHER)
    wanted = np.ceil(_SPLITTING_MARGIN * nearby ** (1 / (_DEGREE + 1)))
    return np.where(nearby > 1, np.minimum(wanted, _MOST_PIECES), 1).astype(int)


def _split(edges: Array, pieces: Array) -> Array:
    """The edges after each interval is cut into its number of equal pieces."""
    places = np.append(0, pieces.cumsum())
    return np.interp(np.arange(places[-1] + 1), places, edges)


def _halved(edges: Array) -> Array:
    return _split(edges, np.full(len(edges) - 1, 2))


def _tensor_spline(nodes: list[Array], table: Array, ranges: list[int]) -> NdBSpline:
    """Between levels it is linear, which keeps each level's values apart from the others'."""
    degrees = tuple(_DEGREE if axis in ranges else 1 for axis in range(len(nodes)))
    knots = []
    for axis, (own, degree) in enumerate(zip(nodes, degrees, strict=True)):
        along_axis = make_interp_spline(own, table, k=degree, axis=axis)
        table = np.moveaxis(along_axis.c, 0, axis)
        knots.append(along_axis.t)
    return NdBSpline(tuple(knots), table, degrees)
