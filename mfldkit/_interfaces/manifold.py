"""The geometry that the dynamics and the finish ask of a space."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from mfldkit._derivatives.spaces import Coordinates
from mfldkit._interfaces.atlas import Atlas
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_dot, row_scale

__all__ = ["MOST_LISTED", "Coordinates", "Manifold"]

MOST_LISTED = 2**21  # a finite space of up to this many points is enumerated, and a larger one is searched

# The default `glide` gains a factor of 1 − cos(angle turned) in each iteration, so these reach about 50°.
_GLIDE_ITERATIONS = 20
_GLIDE_TOLERANCE = 1e-9  # of the length scale
_RETURN_TOLERANCE = 1e-6  # a move that comes back further away than this has found another solution


class Manifold(ABC):
    """A space of positions.

    Every method takes all N points at once, as an array of shape (N, *point_shape), and none changes its
    arguments. Tangents are ambient arrays of the same shape, so a function changes along a tangent by the
    plain dot product of that tangent with the Euclidean gradient.

    Required: `point_shape`, `dim`, `sample`, `project` and `gradient`. For a compact submanifold of
    Euclidean space with no boundary, the defaults of all the other members are right.

    Helpful: `length_scale` if the space is far from unit size, `normalized` if its axes have different
    units, and `example` to join the plugin matrix.

    For experts:

    - A space with a boundary defines `retract`, `advance`, `tangent_basis`, `coordinates` and `probe`.
    - A space with another metric defines `inner`, `noise`, `transport`, `distance`, and either a `retract`
      of second order or `brownian_drift`.
    - An unbounded space defines `is_compact`, `lengths` and `focused`. If it brings its own confining
      potential, it also defines `is_confined`, `confinement` and `least_confinement`.
    - A space whose coordinates wrap around defines `distance` and `axis_periods`.
    - For `equilibrate`, a space with a boundary or another metric may need its own `glide`, and an
      unbounded one defines `sample_log_density`.
    - A finite space defines `all_points`, and a space with corners defines `landmarks`.
    - A space that a few boxes cover defines `atlas`, so that gaps on it can be proven.
    - A space with a counterpart in another library defines `adopt`.
    """

    point_shape: tuple[int, ...]
    """The shape of one point."""
    dim: int
    """The dimension of the tangent spaces."""
    length_scale: float = 1.0
    """A distance that is typical of the whole space."""
    is_compact: bool = True
    """Whether the space is closed and bounded. If not, it needs a `confinement` before it can be used."""
    is_confined: bool = False
    """Whether `confinement` is defined."""
    least_confinement: float = 0.0
    """The infimum of the confining potential."""

    @abstractmethod
    def sample(self, rng: np.random.Generator, count: int) -> Array:
        """Draw `count` points, (count, *point_shape). They must be uniform if the space is compact."""

    @abstractmethod
    def project(self, points: Array) -> Array:
        """Return the point of the space that is nearest to each of the ambient `points`."""

    @abstractmethod
    def gradient(self, points: Array, euclidean: Array) -> Array:
        """Turn Euclidean gradients into Riemannian ones. Both have the shape of `points`.

        For a submanifold of Euclidean space, this is the projection onto each tangent space.
        """

    def noise(self, rng: np.random.Generator, points: Array) -> Array:
        """Draw a tangent at each point, with independent standard normals in any orthonormal basis."""
        # Arithmetic on mixed memory layouts is slow. The draws are copied into that of the points, since
        # drawing straight into it would make a seed's noise depend on the layout.
        draws = np.empty_like(points, float)
        draws[...] = rng.standard_normal(points.shape)
        return self.gradient(points, draws)

    def brownian_drift(self, points: Array) -> Array | None:
        """Return the drift b, shaped like `points`, that makes dw = b dt + √2 noise a Brownian motion.

        None means that `retract` already supplies it, as a projection does.
        """
        return None

    def retract(self, points: Array, tangents: Array) -> Array:
        """Move each point along its tangent, as the dynamics do. A boundary reflects the move."""
        return self.project(points + tangents)

    def advance(self, points: Array, tangents: Array) -> Array:
        """Move each point along its tangent, as an optimiser does.

        A move that would cross a boundary ends at the nearest point of that boundary.
        """
        return self.retract(points, tangents)

    def transport(self, points: Array, moved: Array, tangents: Array) -> Array:
        """Carry the tangents at `points` into the tangent spaces at the nearby points `moved`."""
        return self.gradient(moved, tangents)

    def glide(self, points: Array, tangents: Array) -> tuple[Array, Array]:
        """Move each point freely with its tangent as velocity. Return the ends and the velocities there.

        Metropolis steps are exact only if this map keeps the volume of (point, velocity) pairs, and is
        undone by gliding from the end with the velocity reversed. Geodesics and billiard paths do both.
        A move that cannot be made returns its start, with the velocity reversed.

        The default is `retract` with `transport` if the space fills its coordinates, and otherwise the
        RATTLE step on a submanifold of Euclidean space, which costs dozens of projections.
        """
        if self.dim == math.prod(self.point_shape):
            moved = self.retract(points, tangents)
            return moved, self.transport(points, moved, tangents)
        moved, is_found = _above(self, points, tangents)
        velocities = self.gradient(moved, moved - points)
        back, is_found_back = _above(self, moved, -velocities)
        is_back = row_dot(back - points, back - points) <= (_RETURN_TOLERANCE * self.length_scale) ** 2
        is_made = row_scale(is_found & is_found_back & is_back, np.ones(points.shape, bool))
        return np.where(is_made, moved, points), np.where(is_made, velocities, -tangents)

    def sample_log_density(self, points: Array) -> tuple[Array, Array] | None:
        """Return the log-density of `sample`, (N,), and its Euclidean gradient, or None if it is unknown.

        It is relative to the uniform probability on a compact space, and to the volume on an unbounded one.
        The gradient only steers proposals, so it may be rough.
        """
        if not self.is_compact:
            return None
        return np.zeros(len(points)), np.zeros_like(points)

    def inner(self, points: Array, left: Array, right: Array) -> Array:
        """Return the inner product of the two tangents at each point, in the space's metric, (N,)."""
        return row_dot(left, right)

    def distance(self, points: Array, others: Array) -> Array:
        """Return the distance from each point to its partner, (N,). It need be exact only to first order."""
        chord = others - points
        return np.sqrt(self.inner(points, chord, chord))

    def tangent_basis(self, points: Array, euclidean: Array | None = None) -> Array:
        """Return unit tangents that span each tangent space, (N, dim, *point_shape).

        At a boundary, a short step along each of them must stay inside. If `euclidean` is given, it is
        the gradient of a function to minimise, and a direction in which the boundary blocks the descent
        is returned as zeros.
        """
        count = len(points)
        size = math.prod(self.point_shape)
        # `gradient` applies the inverse of the metric, so its values on the ambient axes form that matrix.
        axes = np.tile(np.eye(size), (count, 1)).reshape(count * size, *self.point_shape)
        inverse_metric = self.gradient(np.repeat(points, size, axis=0), axes).reshape(count, size, size)
        eigenvalues, eigenvectors = np.linalg.eigh(inverse_metric)
        # The first eigenvalues are zero, and belong to the normals.
        n_normals = size - self.dim
        basis = eigenvectors[:, :, n_normals:] * np.sqrt(eigenvalues[:, None, n_normals:])
        return basis.swapaxes(1, 2).reshape(count, self.dim, *self.point_shape)

    def probe(self, rng: np.random.Generator, count: int) -> Array:
        """Draw `count` starts for a global search, (count, *point_shape).

        Unlike the points of `sample`, they should also cover faces, corners and far tails.
        """
        return self.sample(rng, count)

    def all_points(self, most: int) -> Array | None:
        """Return every point, (N, *point_shape), if the space is finite and has at most `most` of them.

        A maximum over them is then a proof, and not an estimate.
        """
        return None

    def atlas(self, most: int) -> Atlas | None:
        """Return boxes whose images make up this space, or None if there are none for a proof to use.

        A space that would need more than `most` of them may return None too.
        """
        return None

    def landmarks(self, most: int) -> Array | None:
        """Return up to `most` points where optima often lie, such as all the corners, or else None.

        The set is whole or it is not given. With room to spare it may be finer, such as a lattice.
        """
        return self.all_points(most)

    def lengths(self, points: Array) -> Array:
        """Return the distance that counts as a long move from each point, (N,)."""
        return np.full(len(points), self.length_scale)

    def coordinates(self) -> Coordinates:
        """Return the limits and the typical size of each ambient coordinate, for finite differences."""
        unlimited = np.full(self.point_shape, np.inf)
        return Coordinates(-unlimited, unlimited, np.full(self.point_shape, self.length_scale))

    def axis_periods(self) -> Array:
        """Return the period of each ambient coordinate, or inf where it has none, of shape `point_shape`.

        A periodic coordinate runs from 0 to its period, and functions on the space must repeat with it.
        """
        return np.full(self.point_shape, np.inf)

    def confinement(self, points: Array) -> tuple[Array, Array]:
        """Return the confining potential V, (N,), and its Euclidean gradient, (N, *point_shape)."""
        return np.zeros(len(points)), np.zeros_like(points)

    def focused(self, factor: float, centre: Array | None = None) -> "Manifold":
        """Return the same space, with `sample`, `probe` and `lengths` reaching `factor` times as far.

        The reach is measured from `centre`, which is one point. An unbounded space has no size of its
        own, so each problem uses this method to find the size that suits it.
        """
        return self

    def normalized(self) -> "Manifold":
        """Return the same points under a metric that is free of the user's units. `solve` works in it."""
        return self

    @classmethod
    def adopt(cls, foreign: Any) -> "Manifold | None":
        """Wrap another library's manifold, or return None if this class does not know its type."""
        return None

    @classmethod
    def example(cls, rng: np.random.Generator) -> "Manifold | None":
        """Return a small instance for the plugin matrix of `mfldkit.testing`, or None to stay out of it."""
        return None


def shortest_chords(space: Manifold, points: Array, others: Array) -> Array:
    """`others` less `points`, the shorter way round each periodic axis."""
    periods = space.axis_periods()
    chords = others - points
    return chords - np.round(chords / periods) * np.where(np.isfinite(periods), periods, 0.0)


def _above(space: Manifold, points: Array, tangents: Array) -> tuple[Array, Array]:
    """The points of `space` whose offsets from `points` project onto `tangents`, and which were found."""
    moved = points
    missing = tangents
    for _ in range(_GLIDE_ITERATIONS):
        moved = space.project(moved + missing)
        missing = tangents - space.gradient(points, moved - points)
        is_found = row_dot(missing, missing) <= (_GLIDE_TOLERANCE * space.length_scale) ** 2
        if is_found.all():
            break
    return moved, is_found
