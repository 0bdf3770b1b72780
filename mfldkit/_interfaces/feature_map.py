"""A user's features with what has been measured of them."""

import contextlib
import functools
import weakref

import numpy as np

from mfldkit._derivatives.functions import UNDEFINED, PointFunction, Pullback
from mfldkit._interfaces.covering import Covering, blocks_of, covering_for, update_summits
from mfldkit._interfaces.manifold import Manifold
from mfldkit._interfaces.parabolas import Parabolas
from mfldkit._interfaces.smoothness import has_edges
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import row_scale

COSTLY_FEATURES = 500  # with fewer, a call is mostly fixed cost, and all of it is cheap
_SEEN = 0.5  # of a feature's height: a point at which it is this large lies on its peak
_TABLES_KEPT = 3  # the atoms, a trial step from them, and the atoms with their candidates
_MOST_REMEMBERED = 4e6  # numbers in one such table: 32 MB


class FeatureMap:
    """The functions of position of which G' is a linear combination, on one manifold.

    An objective that returns one from `feature_maps` has its search suited to the features' width.
    """

    _parabolas: Parabolas | None = None

    def __init__(self, function: PointFunction, manifold: Manifold) -> None:
        self.function = function
        self._manifold = manifold
        self._tables: list[tuple[Array, Array]] = []

    def __getstate__(self) -> dict[str, object]:
        # What is kept to save time can be hundreds of megabytes.
        kept = {name: value for name, value in vars(self).items() if name not in ("_covering", "_parabolas")}
        return kept | {"_tables": []}

    @property
    def is_costly(self) -> bool:
        """Whether the features are so many that a call costs far more than its overhead."""
        return self.function.size >= COSTLY_FEATURES

    @functools.cached_property
    def has_edges(self) -> bool:
        """Whether the features were found to have a kink or a jump."""
        return has_edges(self.function, self._manifold)

    def table(self, points: Array) -> Array:
        """function(points), (k, m), read-only. The latest tables are kept, since the atoms recur often."""
        for earlier, table in self._tables:
            if np.array_equal(earlier, points):
                return table
        table = self._from_known_rows(points) if self.is_costly else self.function(points)
        table.flags.writeable = False
        if table.size <= _MOST_REMEMBERED:
            self._tables = [(points.copy(), table), *self._tables[: _TABLES_KEPT - 1]]
        return table

    def _from_known_rows(self, points: Array) -> Array:
        """Merging, pruning and the start from a covering mostly ask for points that have been evaluated."""
        covering = vars(self).get("_covering")
        sources = list(self._tables)
        if covering is not None and covering.table is not None and covering.dim == 1:  # others are too long
            sources.append((covering.points, covering.table))
        rows = {point.tobytes(): row for source in sources for point, row in zip(*source, strict=True)}
        missing = points[[point.tobytes() not in rows for point in points]]
        if len(missing) == len(points):
            return self.function(points)
        rows |= {point.tobytes(): row for point, row in zip(missing, self.function(missing), strict=True)}
        return np.array([rows[point.tobytes()] for point in points])

    def table_with_pullback(self, points: Array) -> tuple[Array, Pullback]:
        """function(points), (k, m), and its pullback."""
        return self.function.with_pullback(points)

    def combined(self, points: Array, coefficients: Array) -> Array:
        """function(points) @ coefficients: (M, *point_shape), (m, q) -> (M, q).

        It holds a block of the features at a time, and reuses those at the points that every search visits.
        """
        covering = vars(self).get("_covering")
        if covering is not None and points is covering.points and covering.table is not None:
            return covering.table @ coefficients
        combinations = np.empty((len(points), coefficients.shape[1]))
        for block in blocks_of(len(points), self.function.size):
            combinations[block] = self.function(points[block]) @ coefficients
        return combinations

    def combined_with_pullback(self, points: Array, coefficients: Array) -> tuple[Array, Pullback]:
        """`combined`, and the map from its cotangents, (M, q), to Euclidean gradients."""
        if parabolas := parabolas_at(self, points):
            return self.table(points) @ coefficients, functools.partial(parabolas.gradients, coefficients)
        blocks = self.function.blocks(len(points))
        if len(blocks) <= 1:
            table, pullback = self.table_with_pullback(points)
            return table @ coefficients, functools.partial(pulled_through, pullback, coefficients)
        if coefficients.shape[1] > 1:
            return self.combined(points, coefficients), lambda cotangents: np.concatenate(
                [
                    self.combined_with_pullback(points[block], coefficients)[1](cotangents[block])
                    for block in blocks
                ]
            )
        # With one channel the gradients do not wait for the cotangents, so no block's trace is kept.
        values = np.empty((len(points), 1))
        gradients = np.empty(points.shape)
        for block in blocks:
            table, pullback = self.function.with_pullback(points[block])
            values[block] = table @ coefficients
            gradients[block] = pulled_through(pullback, coefficients, np.ones((len(table), 1)))
        return values, lambda cotangents: row_scale(cotangents[:, 0], gradients)

    @functools.cached_property
    def _covering(self) -> Covering | None:
        return covering_for(self.function, self._manifold)


class RememberingFeatureMap(FeatureMap):
    """Features that are costly to call, and so keep their latest trace, which a slide asks for again."""

    _trace: tuple[Array, tuple[Array, Pullback]] | None = None

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_trace": None}

    def table_with_pullback(self, points: Array) -> tuple[Array, Pullback]:
        trace = self._trace
        if trace is None or not np.array_equal(trace[0], points):
            points = points.copy()
            trace = self._trace = points, self.function.with_pullback(points)
        return trace[1]


def pulled_through(pullback: Pullback, coefficients: Array, cotangents: Array) -> Array:
    """The gradients of ⟨cotangents[i], features @ coefficients⟩, from the features' own `pullback`."""
    if coefficients.shape[1] > 1:
        return pullback(cotangents @ coefficients.T)
    # With one channel a cotangent only scales the gradient, so no table of them is needed.
    shared = np.broadcast_to(coefficients.T, (len(cotangents), len(coefficients)))
    return row_scale(cotangents[:, 0], pullback(shared))


def covering_of(features: FeatureMap) -> Covering | None:
    """The features' covering, which is made on first use."""
    return features._covering


def lighten_after(owner: object, features: FeatureMap) -> None:
    """Free the features' tables as soon as `owner` is gone.

    An objective and its own bound method hold each other, and Python may take many solves to collect that.
    """
    reference = weakref.ref(features)

    def lighten() -> None:
        if (alive := reference()) is not None:
            alive.__dict__ = alive.__getstate__()

    weakref.finalize(owner, lighten)


def expand(features: FeatureMap, points: Array) -> None:
    """Fit `Parabolas` at `points`, if the features' width is known. They then give the derivatives there."""
    covering = features._covering
    if covering is None or not covering.is_fine or covering.dim < points[0].size or features.has_edges:
        return
    limits = features._manifold.coordinates()
    widths = covering.width * limits.scale.ravel()
    features._parabolas = None  # so that two are never in memory
    with contextlib.suppress(*UNDEFINED):  # a node may lie just outside a region
        features._parabolas = Parabolas(features.function, limits, points, features.table(points), widths)


def parabolas_at(features: FeatureMap, points: Array) -> Parabolas | None:
    """Those that `expand` has fitted at exactly these points, if it has."""
    parabolas = features._parabolas
    return parabolas if parabolas is not None and np.array_equal(parabolas.points, points) else None


def ledges(features: FeatureMap) -> Array:
    """On a line, points that part the features' jumps, since no slope leads to a narrow ledge between two."""
    covering, manifold, function = features._covering, features._manifold, features.function
    found = np.zeros((0, *manifold.point_shape))
    is_affordable = function.size**2 <= _MOST_REMEMBERED  # each feature adds about one ledge for each jump
    if covering is None or manifold.point_shape != (1,) or not (is_affordable and features.has_edges):
        return found
    nodes = np.unique(covering.points, axis=0)
    lows, highs = nodes[:-1], nodes[1:]
    for _ in range(np.finfo(float).bits):
        # Gaps that multiply beyond this hold noise, or a peak that is far above the known heights.
        if not 0 < len(lows) < len(nodes) + function.size or is_out_of_time():
            break
        middles = manifold.project((lows + highs) / 2)
        is_halved = ((lows < middles) & (middles < highs))[:, 0]
        for block in blocks_of(len(lows), function.size):
            have_jumped = np.abs(function(highs[block]) - function(lows[block])) > _SEEN * covering.heights
            is_halved[block] &= have_jumped.sum(axis=1) > 1
        found = np.concatenate([found, middles[is_halved]])
        lows = np.concatenate([lows[is_halved], middles[is_halved]])
        highs = np.concatenate([middles[is_halved], highs[is_halved]])
    return found


def highest_points(features: FeatureMap, points: Array) -> tuple[Array, Array]:
    """The largest size of each feature on `points`, (m,), and the index of the point that has it."""
    heights = np.zeros(features.function.size)
    summits = np.zeros(features.function.size, np.intp)
    for block in blocks_of(len(points), features.function.size):
        sizes = np.abs(features.function(points[block]))
        update_summits(heights, summits, sizes, block)
    return heights, summits


def are_all_reached(features: FeatureMap, hints: Array) -> bool:
    """Whether each feature that the covering cannot resolve is at its peak at one of the `hints`."""
    covering = features._covering
    if covering is None or not len(covering.unresolved):
        return True
    reached = highest_points(features, hints)[0][covering.unresolved]
    return bool(reached.any() and (reached >= _SEEN * covering.heights[covering.unresolved]).all())
