"""The mass of one well, measured by particles of its own, which a funnel leads there.

The funnel f has the well's shape, and lies below the energy E all over the well. The law ∝ exp(−β max(E, f))
is then the Gibbs law within the well, and falls away outside it, so annealing does not miss it. Its
particles, the *island*, take over the share exp(−β max(f − E, 0)) of the Gibbs law at each point, and the old
particles keep the rest. The shares sum to 1, so the sum of the two has no bias.
"""

import dataclasses

import numpy as np

from mfldkit._dynamics.gibbs.dual import normalised
from mfldkit._dynamics.gibbs.energy import Energy
from mfldkit._dynamics.gibbs.population import Population, annealed
from mfldkit._interfaces.manifold import Manifold, shortest_chords
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import row_dot, row_scale

FEWEST_ISLANDERS = 400
_MOST_FUNNELS = 4
_MOST_ERROR = 0.5  # nats. With so few families, a mass that came out too low would hide its own error.


def distances_from(manifold: Manifold, centre: Array, points: Array) -> Array:
    """The distance of each of the `points` from one `centre`, (N,)."""
    return manifold.distance(np.broadcast_to(centre, points.shape), points)


def with_island(
    population: Population, energy: Energy, centre: Array, chains: Population, rng: np.random.Generator
) -> tuple[Population, "Funnel", float] | None:
    """The population with an island for the well at `centre`, of as many particles as it has `chains`.

    Also return its funnel, and the share of the mass that may lie just beyond it, where no particle counts
    it. None means that the island has missed the well too, or all but, or that no funnel can be made.
    """
    if _has_aliases(population.manifold, centre, rng):
        return None
    beta = population.beta
    distances = distances_from(population.manifold, centre, chains.points)
    inside = chains.points[distances <= 2 * np.median(distances)]  # some may have left the well
    for _ in range(_MOST_FUNNELS):
        funnel = Funnel(energy, population.manifold, beta, centre, inside)
        island = annealed(funnel.with_gradients, population.manifold, beta, len(distances), rng)
        island = dataclasses.replace(island, energies=energy.values(island.points))
        is_above = np.quantile(island.energies, 1 / 4) > np.quantile(chains.energies, 3 / 4)
        if is_above or island.log_partition_error() > _MOST_ERROR or is_out_of_time():
            return None
        taken = np.exp(beta * np.minimum(population.energies - funnel.walls(population.points)[0], 0))
        log_weights = population.log_weights + np.log(np.maximum(1 - taken, np.finfo(float).tiny))
        joined = dataclasses.replace(population, log_weights=log_weights).joined(island)

        # Both sets of particles estimate the mass that lies on the walls. If only the island finds any, the
        # well goes on beyond them.
        old_mass, new_mass = (
            np.exp(each.log_partition() - joined.log_partition()) for each in (population, island)
        )
        leak = new_mass * np.mean(~funnel.holds(island.points))
        leak -= old_mass * normalised(population.log_weights)[0] @ np.where(taken < 1, taken, 0)
        if leak < joined.log_partition_error() / 4:
            break
        inside = island.points
    return joined, funnel, max(float(leak), 0.0)


class Funnel:
    """max(E, f), where f starts a nat below the well's bottom, and is the higher of two quadratics.

    One is the squared distance from the centre. The other is the mean square of the chord's products with the
    gradients at the points `inside`, which in a Gaussian well is E itself. Each is scaled so that it rises at
    most half as far as E does to any of those points.
    """

    def __init__(self, energy: Energy, manifold: Manifold, beta: float, centre: Array, inside: Array) -> None:
        self._energy = energy
        self._manifold = manifold
        inside = np.concatenate([centre[None], inside])
        energies, gradients = energy.with_gradients(inside)
        self._centre = inside[energies.argmin()]
        self._floor = energies.min() - 1 / beta

        # Through the metric and back, which removes the parts that are normal to the manifold.
        tangents = manifold.gradient(inside, gradients)
        axes = np.eye(centre.size).reshape(-1, *centre.shape)
        slopes = np.array(
            [manifold.inner(inside, tangents, np.broadcast_to(axis, inside.shape)) for axis in axes]
        )
        self._bends = slopes @ slopes.T
        shares = np.max(self._quadratics(inside)[0] / (energies - self._floor), axis=1)
        self._factors = np.where(shares > 0, 1 / (2 * shares), 0)

    def holds(self, points: Array) -> Array:
        """Which of the points lie where its island has all the mass, (N,)."""
        return self.walls(points)[0] <= self._energy.values(points)

    def walls(self, points: Array) -> tuple[Array, Array]:
        """f, (N,), and its Euclidean gradients."""
        heights, gradients = self._quadratics(points)
        higher = np.argmax(self._factors[:, None] * heights, axis=0)
        chosen = higher, np.arange(len(points))
        factors = self._factors[higher]
        return self._floor + factors * heights[chosen], row_scale(factors, gradients[chosen])

    def with_gradients(self, points: Array) -> tuple[Array, Array]:
        energies, gradients = self._energy.with_gradients(points)
        walls, slopes = self.walls(points)
        is_walled = row_scale(walls > energies, np.ones(points.shape, bool))
        return np.maximum(energies, walls), np.where(is_walled, slopes, gradients)

    def _quadratics(self, points: Array) -> tuple[Array, Array]:
        """Their values, (2, N), and their gradients, (2, N, *point_shape)."""
        chords = shortest_chords(self._manifold, self._centre, points)
        pulls = (chords.reshape(len(points), -1) @ self._bends).reshape(points.shape)
        squares = distances_from(self._manifold, self._centre, points) ** 2
        # This gradient only steers proposals, so it may suppose that each axis counts in its own scale.
        scale = self._manifold.coordinates().scale
        directions = np.where(scale > 0, chords / scale**2, 0)
        outwards = row_scale(np.nan_to_num(squares / row_dot(directions, chords), posinf=0), directions)
        return np.array([squares, row_dot(chords, pulls)]), 2 * np.array([outwards, pulls])


def _has_aliases(manifold: Manifold, centre: Array, rng: np.random.Generator) -> bool:
    """Whether unlike coordinates can stand for one point, as bases do for a subspace. Chords then mislead."""
    points = manifold.sample(rng, FEWEST_ISLANDERS)
    chords = shortest_chords(manifold, centre, points)
    is_far_off = manifold.inner(points, chords, chords) > (2 * distances_from(manifold, centre, points)) ** 2
    return manifold.is_compact and bool(is_far_off.any())
