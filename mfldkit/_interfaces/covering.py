"""A covering: fixed points on a space of few dimensions, as close together as its features are narrow.

Random starts miss a peak of G' that is much narrower than the gaps between them. G' is a combination of
the features, so their width says how many points are needed. It is measured by each feature's *roughness*:
half its mean squared difference between neighbouring points, over its variance. That is 1 minus the
correlation of neighbours (a variogram), and about h² / 4σ² for a Gaussian of width σ at a spacing h.
Points are added until the roughest feature is resolved, or until the budget is spent.

A search then climbs only from the points that are higher than all their neighbours.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from mfldkit._derivatives.functions import MOST_KEPT, PointFunction
from mfldkit._interfaces.manifold import Manifold
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.logs import logger

_MOST_DIMENSIONS = 3  # beyond it, no affordable number of points is dense

# Roughness. For a Gaussian these are spacings of 0.8, 0.9, 1.7 and 2.5 widths.
_FINE = 0.15  # every peak shows as a local maximum, so random starts add little
_THINNED = 0.2  # about one point for each width, on which the weights alone come close to the optimum
_ADEQUATE = 0.5  # every peak has a point on its slope
_UNRESOLVED = 0.8  # peaks fall between the points

_FIRST_COUNT = 256
_FEWEST_THINNED = 32  # very smooth features can still need several atoms
_BLIND_GROWTH = 4  # of the count, while the roughness is too near 1 to predict how many points are needed
_MARGIN = 1.3  # on a predicted count, so that one more step is enough
_MOST_FOR_FINE = 24_000  # a confirming search without a fine covering evaluates more than that
_MOST_POINTS = 1 << 16
_MOST_EVALUATED = 1e8  # features at all the points: about a second
_LEAST_BUDGET = 2048  # points, however many features there are
_BLOCK = 1 << 17  # numbers in one call of the features, which then work in the cache

_OVERSAMPLING = 8  # of this many neighbouring draws one is kept, which evens out the gaps
_LONG_GAP = 2.5  # times the median: consecutive points further apart are not neighbours
_NEIGHBOURS_PER_DIMENSION = 5  # enough to lie on all sides of nearly every point
_INNER_SHARE = 0.8  # of the points on an unbounded space: the others are its tails
_BOUNDARY_PROBES = 128
_MOST_SCOUTED = 2_000_000  # features at the points that look for a vanished one: a few hundredths of a second
_UNDERFLOW = 1e-150  # a smaller number has no square
# In heights of a feature. A lone peak that adds up to more has several points on it, whatever its roughness,
# which so few pairs of neighbours measure poorly. One that adds up to much more is not a lone peak.
_LONE_PEAK_SUMS = (2.1, 30)
_ROUNDING = 1e-12  # of the largest feature: one that varies less is flat, as far as the points show


@dataclass(frozen=True)
class Covering:
    """The points, with what they showed of the features."""

    points: Array
    coordinates: Array
    """The points as flat rows in units of each axis's scale, in which neighbours are sought."""
    dim: int
    table: Array | None
    """The features at the points, (N, m), if that is small enough to keep."""
    roughness: float
    """That of the roughest feature."""
    n_boundary: int
    """How many of the points, which come last, lie on the boundary."""
    is_fine: bool
    """Whether the local maxima on the points can take the place of random starts."""
    unresolved: Array
    """The indices of the features whose peaks fall between the points."""
    has_vanished_features: bool
    """Whether some feature is as good as zero at every point. It may be zero everywhere, or very narrow."""
    heights: Array
    """The largest size that each feature reached, (m,)."""
    summits: Array
    """The index of the point at which it did, (m,)."""

    @property
    def spacing(self) -> float:
        """About the distance between neighbours, over the size of the space."""
        return len(self.points) ** (-1 / self.dim)

    @property
    def width(self) -> float:
        """About that of the narrowest feature, over the size of the space, if the points resolve it."""
        return self.spacing / math.sqrt(4 * self.roughness + self.spacing**2)

    def thinned(self) -> Array:
        """Fewer of the points, evenly chosen, which still leave no peak without one on its slope."""
        n_inner = len(self.points) - self.n_boundary
        share = min((self.roughness / _THINNED) ** (1 / 2), 1.0)  # of the points along one axis
        inner = _evenly_chosen(self.points[:n_inner], share**self.dim)
        boundary = _evenly_chosen(self.points[n_inner:], share ** (self.dim - 1))
        return np.concatenate([inner, boundary])

    def local_maxima(self, scores: Array) -> Array:
        """The points that score no lower than any neighbour and higher than some, highest first."""
        around = scores[self._neighbours]
        found = np.flatnonzero((scores >= around.max(axis=1)) & (scores > around.min(axis=1)))
        return self.points[found[np.argsort(-scores[found], kind="stable")]]

    @functools.cached_property
    def _neighbours(self) -> Array:
        count = min(_NEIGHBOURS_PER_DIMENSION * self.dim + 1, len(self.points))
        return KDTree(self.coordinates).query(self.coordinates, count)[1]


@dataclass(frozen=True)
class _Survey:
    """What one set of points shows of each of the m features."""

    roughness: Array
    """0 for a feature that is flat on them."""
    is_flat: Array
    heights: Array
    totals: Array
    summits: Array
    table: Array | None


def covering_for(features: PointFunction, manifold: Manifold) -> Covering | None:
    """The covering that `features` need, or None if the space has many dimensions or a discrete axis."""
    scale = manifold.coordinates().scale.ravel()
    if not (0 < manifold.dim <= _MOST_DIMENSIONS and scale.all()):
        return None
    rng = np.random.default_rng(0)
    edge = _boundary_points(manifold, rng)
    edge_table = features(edge)
    edge_heights = np.abs(edge_table).max(axis=0, initial=0.0)
    budget = int(np.clip(_MOST_EVALUATED / features.size, _LEAST_BUDGET, _MOST_POINTS))

    @functools.cache
    def scouted_heights() -> Array:
        scouts = manifold.sample(np.random.default_rng(1), min(_MOST_SCOUTED // features.size + 1, budget))
        blocks = blocks_of(len(scouts), features.size)
        return functools.reduce(np.maximum, (np.abs(features(scouts[rows])).max(axis=0) for rows in blocks))

    count = _FIRST_COUNT
    while True:
        points = _evenly_spread(manifold, scale, rng, count)
        survey = _surveyed(features, points, scale, edge_table)
        # A feature that peaks on the boundary is found from there, however steeply it falls away.
        inner_roughness = np.where(edge_heights > survey.heights, 0.0, survey.roughness)
        if not manifold.is_compact:
            inner_roughness[_are_seen_once(survey, manifold, points)] = 1.0
        inner_roughness[_are_missed(survey, edge_heights, scouted_heights)] = 1.0
        wanted = _wanted_count(count, manifold, float(survey.roughness.max()), float(inner_roughness.max()))
        if count >= min(wanted, budget) or is_out_of_time():
            break
        count = min(wanted, budget)

    roughness = max(float(survey.roughness.max()), float(inner_roughness.max()))
    logger.debug("covering: %d points, on which the roughest feature has %.2f", count, roughness)
    points = np.concatenate([points, edge])
    return Covering(
        points=points,
        coordinates=points.reshape(len(points), -1) / scale,
        dim=manifold.dim,
        table=survey.table,
        roughness=roughness,
        n_boundary=len(edge),
        # The tails of an unbounded space, and features that no point has met, still need random starts.
        is_fine=manifold.is_compact and roughness <= _FINE and not survey.is_flat.all(),
        unresolved=np.flatnonzero(inner_roughness > _UNRESOLVED),
        has_vanished_features=bool(_have_vanished(survey, edge_heights)[0].any()),
        heights=survey.heights,
        summits=survey.summits,
    )


def blocks_of(count: int, width: int) -> list[slice]:
    """Slices of `count` rows of `width` numbers, each small enough to be worked on in the cache."""
    step = max(_BLOCK // max(width, 1), 1)
    return [slice(first, first + step) for first in range(0, count, step)]


def update_summits(heights: Array, summits: Array, sizes: Array, block: slice) -> None:
    """Raise each feature's height and its point's index, both (m,), by the `sizes` on one block of points."""
    block_heights = sizes.max(axis=0)
    higher = np.flatnonzero(block_heights > heights)
    summits[higher] = block.start + sizes[:, higher].argmax(axis=0)
    heights[higher] = block_heights[higher]


def _are_seen_once(survey: _Survey, manifold: Manifold, points: Array) -> Array:
    """Which features one point alone has met, (m,). Where points are sparse, no neighbour shows that."""
    confinement = manifold.confinement(points)[0]
    # A feature that grows without bound has one outstanding point too, but far out.
    is_inner = confinement[survey.summits] < np.quantile(confinement, _INNER_SHARE)
    return is_inner & ~survey.is_flat & (survey.totals < _LONE_PEAK_SUMS[0] * survey.heights)


def _have_vanished(survey: _Survey, edge_heights: Array) -> tuple[Array, float]:
    """Which features are negligible at all the points, (m,), and the size below which they are."""
    negligible = max(_ROUNDING * survey.heights.max(), _UNDERFLOW)
    return np.maximum(survey.heights, edge_heights) < negligible, negligible


def _are_missed(survey: _Survey, edge_heights: Array, scouted_heights: Callable[[], Array]) -> Array:
    """Which features have all but vanished on the points, although they should not, (m,)."""
    have_vanished, negligible = _have_vanished(survey, edge_heights)
    if not have_vanished.any() or (have_vanished.all() and len(have_vanished) > 1):
        return have_vanished
    # Some may be zero everywhere, such as a sine of frequency 0. Other points show which are not.
    return have_vanished & (scouted_heights() > negligible)


def _wanted_count(count: int, manifold: Manifold, roughness: float, inner_roughness: float) -> int:
    """The number of points to try next; `count` if these will do."""
    if inner_roughness > _ADEQUATE:
        return _BLIND_GROWTH * count
    if roughness <= _FINE or roughness > _ADEQUATE or not manifold.is_compact:
        return count
    # Roughness goes as the square of the spacing.
    for_fine = math.ceil(_MARGIN * count * (roughness / _FINE) ** (manifold.dim / 2))
    return for_fine if for_fine <= _MOST_FOR_FINE else count


def _evenly_spread(manifold: Manifold, scale: Array, rng: np.random.Generator, count: int) -> Array:
    """A stratified sample, in the order of a k-d tree's leaves, so that consecutive points are close."""
    draws = manifold.sample(rng, _OVERSAMPLING * count)
    order = KDTree(draws.reshape(len(draws), -1) / scale, leafsize=_OVERSAMPLING).indices
    return draws[order[_OVERSAMPLING // 2 :: _OVERSAMPLING]]


def _evenly_chosen(points: Array, share: float) -> Array:
    count = min(max(math.ceil(share * len(points)), _FEWEST_THINNED), len(points))
    return points[np.linspace(0, len(points) - 1, count).astype(int)]


def _boundary_points(manifold: Manifold, rng: np.random.Generator) -> Array:
    """The distinct probes that lie on a limit of some coordinate."""
    limits = manifold.coordinates()
    if not manifold.is_compact:
        return np.zeros((0, *manifold.point_shape))
    probes = manifold.probe(rng, _BOUNDARY_PROBES * manifold.dim)
    on_limit = (probes <= limits.lower) | (probes >= limits.upper)
    return np.unique(probes[on_limit.reshape(len(probes), -1).any(axis=1)], axis=0)


def _surveyed(features: PointFunction, points: Array, scale: Array, edge_table: Array) -> _Survey:
    """One pass over the points, a block at a time. A table that is kept ends with `edge_table`."""
    count, size = len(points), features.size
    gaps = np.linalg.norm(np.diff(points.reshape(count, -1) / scale, axis=0), axis=1)
    follows_neighbour = np.append(False, gaps <= _LONG_GAP * np.median(gaps))
    table = None
    if (count + len(edge_table)) * size <= MOST_KEPT:
        table = np.empty((count + len(edge_table), size))
        table[count:] = edge_table

    # Sums count from the first point's values, so that a large constant does not swamp the variance.
    origin = previous = features(points[:1])
    sums, squares, steps, heights, totals = np.zeros((5, size))
    summits = np.zeros(size, np.intp)
    for block in blocks_of(count, size):
        values = features(points[block])
        if table is not None:
            table[:count][block] = values
        work = np.concatenate([previous, values[:-1]])  # reused, so that all of a block stays in the cache
        work -= values
        work[~follows_neighbour[block]] = 0
        steps += np.einsum("ij,ij->j", work, work)
        centred = np.subtract(values, origin, out=work)
        sums += centred.sum(axis=0)
        squares += np.einsum("ij,ij->j", centred, centred)
        sizes = np.abs(values, out=work)
        totals += sizes.sum(axis=0)
        update_summits(heights, summits, sizes, block)
        previous = values[-1:]

    variances = squares / count - (sums / count) ** 2
    is_flat = ~(variances > (_ROUNDING * heights.max()) ** 2)
    roughness = steps / follows_neighbour.sum() / (2 * np.where(is_flat, np.inf, variances))
    is_on_lone_peak = (_LONE_PEAK_SUMS[0] * heights < totals) & (totals < _LONE_PEAK_SUMS[1] * heights)
    roughness[is_on_lone_peak] = np.minimum(roughness[is_on_lone_peak], _UNRESOLVED)
    return _Survey(np.nan_to_num(roughness), is_flat, heights, totals, summits, table)
