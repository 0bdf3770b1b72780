"""The first variation of an objective at one measure, as a function on the manifold."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mfldkit._derivatives.functions import Pullback
from mfldkit._enclosures.arrays import Enclosure
from mfldkit._enclosures.models import NotCoveredError
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_dot, unit_rows

__all__ = ["Follower", "Pullback", "Variation"]

Follower: TypeAlias = Callable[[Array, Array, float], tuple[Array, Array]]
"""The gradient oracle of M ascents, which `Variation.follower` returns.

It takes their present points, the sizes of their coming steps, (M,), and the fraction of all steps that
is done. It returns the heights, (M,), and their Euclidean gradients, (M, *point_shape).
"""


class Variation(ABC):
    """The first variation G'[ν] at one measure: a function on the manifold, with q values at each point.

    The solver searches it for peaks, which are where new atoms belong, and the highest peak gives the
    lower bound. The *height* of a point is |G'|, or −G' where the weights must be `nonnegative`.

    Required: `evaluate`.

    Helpful: `values` and `hessian` save work, and `dual` tightens the lower bound.

    `enclose` makes the gap proven.

    For experts: `supremum` proves it in a way of its own, and `lower_bound` tightens it over probabilities.
    `starts`, `scatter` and `peaks` guide or replace the search. `follower` and `step_shape` serve a G' that
    has kinks.
    """

    @abstractmethod
    def evaluate(self, points: Array) -> tuple[Array, Pullback]:
        """Return the values at M points, (M, q), and their pullback.

        The pullback takes cotangents c, (M, q), and returns the Euclidean gradient of ⟨c_i, G'⟩ at each
        point i, (M, *point_shape).
        """

    def values(self, points: Array) -> Array:
        """Return the values alone, (M, q)."""
        values, _ = self.evaluate(points)
        return values

    def enclose(self, points: Enclosure) -> Enclosure:
        """Return bounds on the values, (M, q), over M boxes of points.

        `points` behaves as an array, so the NumPy code of `values` usually serves.
        """
        raise NotCoveredError(f"{type(self).__name__}, which does not define enclose")

    def hessian(self, points: Array, cotangents: Array, basis: Array) -> Array | None:
        """Return the Riemannian Hessian of ⟨c_i, G'⟩ at each point i, or None to have them differenced.

        The c_i are the rows of `cotangents`, (M, q). The Hessians are written in the tangents `basis`,
        (M, dim, *point_shape), and have shape (M, dim, dim).
        """
        return None

    def dual(self, scale: float) -> float | None:
        """Return −R*(scale · ∇R(z)), or None if that is unknown.

        This applies where G is a loss R of a linear prediction z. R* is the convex conjugate of R, and
        `scale` lies between 0 and 1.
        """
        return None

    def lower_bound(self, peak: float) -> float | None:
        """Return a lower bound on the optimum over probabilities, given that sup −G' is `peak`.

        None selects the usual bound, from the linearisation of G at ν.
        """
        return None

    def supremum(self, nonnegative: bool, enough: float) -> tuple[float, Array] | None:
        """Return a proven upper bound on the height over the whole manifold, and the highest points seen.

        A bound below `enough` need not be refined further. None means that no proof is available.
        """
        return None

    def starts(self, rng: np.random.Generator, nonnegative: bool) -> Array | None:
        """Return points near every high peak, (M, *point_shape), or None to have random starts."""
        return None

    def peaks(self, nonnegative: bool) -> Array | None:
        """Return the distinct high peaks, (M, *point_shape), or None to have them searched for.

        They replace the whole search, so there must be at least one.
        """
        return None

    def scatter(self, rng: np.random.Generator, anchors: Array, count: int) -> Array | None:
        """Draw `count` starts for the search, some near the points `anchors` and some far from them.

        None leaves the drawing to the manifold.
        """
        return None

    def step_shape(self, points: Array) -> Array | None:
        """Return a positive definite matrix by which ascents from `points` multiply their gradients, or None.

        It is (D, D) for points of D coordinates, and roughly inverts the curvature that a `follower` meets.
        """
        return None

    def follower(self, points: Array, cotangents: Array) -> Follower:
        """Return a gradient oracle for M ascents of ⟨c_i, G'⟩ from `points`, for a G' that has kinks.

        The c_i are the rows of `cotangents`, (M, q). They are unit vectors, which may turn towards G' on
        the way. The oracle is called once a step, so it may keep state that lets an ascent settle on a
        kink. It may also be approximate, because the ends of the ascents are scored by `values`. It must not
        rescale the gradients, since a sum adds them to those of its other terms.
        """

        def follow(moved: Array, steps: Array, fraction: float) -> tuple[Array, Array]:
            values, pullback = self.evaluate(moved)
            directions = cotangents if values.shape[1] == 1 else unit_rows(values)
            return row_dot(values, directions), pullback(directions)

        return follow
