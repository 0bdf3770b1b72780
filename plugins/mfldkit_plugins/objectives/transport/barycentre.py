"""A sum of exact transport costs as one linear programme.

A column is a point, with one target of each sample, to which all its mass goes. The rows ask that every
target gets its demand. A row may be missed at a price, which keeps the potentials within a box around the
last ones, so that they do not swing from one extreme to another. The box grows while they keep their course.
A limit on some costs is one more row, whose multiplier is likewise kept within a factor of the last one.

Sources: Altschuler and Boix-Adserà, "Wasserstein barycenters can be computed in polynomial time in fixed
dimension", JMLR 22, 2021. Marsten, Hogan and Blankenship, "The Boxstep Method for Large-Scale Optimization",
Operations Research 23, 1975.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

import mfldkit as mk
from mfldkit.interfaces import Array, ProgrammeAnswer, Restriction
from mfldkit_plugins.objectives.transport.costs import Cost
from mfldkit_plugins.objectives.transport.exact import cheapest_amounts
from mfldkit_plugins.objectives.transport.sinkhorn import MISPLACED, ROUGH, Shipment, entropic_plan
from mfldkit_plugins.objectives.transport.transform import CostTransform

_BOX = 0.03  # of the costs' spread
_COLUMNS_PER_ROW = 6  # the dearest are dropped beyond that


class ExactTerm(NamedTuple):
    """The cost to one sample."""

    cost: Cost
    demands: Array
    spread: float


class BarycentreProgramme:
    """Sums of the costs to some samples, with `factors` and `limits` as in `Objective.programme`.

    Each cost counts at its *rate*: its factor in the objective, plus its factors in the limits times their
    multipliers.
    """

    def __init__(
        self, manifold: mk.Manifold, terms: Sequence[ExactTerm], factors: Array, limits: Array
    ) -> None:
        self._manifold = manifold
        self._terms = terms
        self._spreads = np.array([term.spread for term in terms])
        self._factors = factors[0]
        # Each limit is counted in the spread of its costs.
        self._limit_units = factors[1:] @ self._spreads
        self._limited = factors[1:] / self._limit_units[:, None]
        self._limits = limits / self._limit_units
        self._multipliers = np.zeros(len(limits))
        self._worth = 1.0
        self._demands = np.concatenate([term.demands for term in terms])
        self._ends = np.cumsum([0, *(len(term.demands) for term in terms)])
        self._potentials = np.zeros(len(self._demands))
        self._box = _BOX
        self._changes = np.zeros(len(self._demands))
        self._points = np.zeros((0, *manifold.point_shape))
        self._prices = np.zeros(0)
        self._targets = np.zeros((0, len(terms)), np.intp)
        self._costs = np.zeros((0, len(terms)))

    def __call__(self, points: Array, prices: Array) -> ProgrammeAnswer:
        if not len(self._prices):
            self._worth = (prices.std() + self._factors @ self._spreads) or 1.0
            self._multipliers[:] = self._worth
            self._potentials = self._first_potentials(points)
        self._add(points, prices)
        weights, slacks, overruns = self._solve()
        distinct, owners = np.unique(self._points, axis=0, return_inverse=True)
        merged = np.bincount(owners.ravel(), weights)

        self._keep(np.lexsort([self._excesses(), weights == 0])[: _COLUMNS_PER_ROW * len(self._demands)])
        binding = np.where(slacks > 0, 0.0, self._multipliers / self._limit_units)
        is_settled = not (slacks.any() or overruns.any())
        return ProgrammeAnswer(
            distinct, merged[:, None] / merged.sum(), self._minorant(), binding, is_settled
        )

    @property
    def _rates(self) -> Array:
        return self._factors + self._multipliers @ self._limited

    def _net_costs(self) -> Array:
        """What each column costs each term beyond its target's potential, (columns, t)."""
        return self._costs - self._potentials[self._targets]

    def _excesses(self) -> Array:
        return self._prices + self._net_costs() @ self._rates

    def _levels(self) -> Array:
        """Each term's mean potential, (t,)."""
        return np.add.reduceat(self._demands * self._potentials, self._ends[:-1])

    def _minorant(self) -> mk.Objective:
        """The linear objective that the potentials and the multipliers give."""
        levels = self._levels() - self._multipliers @ self._limits / self._rates.sum()
        potentials = np.split(self._potentials, self._ends[1:-1])
        minorants = [
            rate * _Minorant(self._manifold, CostTransform(term.cost, own, 0.0, float(level)))
            for term, rate, own, level in zip(self._terms, self._rates, potentials, levels, strict=True)
        ]
        return sum(minorants[1:], start=minorants[0])

    def _first_potentials(self, points: Array) -> Array:
        """Those of blurred plans from equal masses on `points`."""
        masses = np.full(len(points), 1 / len(points))
        potentials = []
        for term in self._terms:
            shipment = Shipment(term.cost, points, masses, term.demands, _BOX * term.spread)
            potentials.append(entropic_plan(shipment, np.zeros(len(term.demands)), ROUGH).potentials)
        return np.concatenate(potentials)

    def _add(self, points: Array, prices: Array) -> None:
        """Add each point's cheapest column. Of those that do the same for every row, the cheapest stays."""
        targets = np.empty((len(points), len(self._terms)), np.intp)
        costs = np.empty(targets.shape)
        for index, term in enumerate(self._terms):
            table = term.cost.table(points)
            nearest = (table - self._potentials[self._ends[index] : self._ends[index + 1]]).argmin(axis=1)
            costs[:, index] = table[np.arange(len(points)), nearest]
            targets[:, index] = self._ends[index] + nearest
        self._points = np.concatenate([self._points, points])
        self._prices = np.concatenate([self._prices, prices])
        self._targets = np.concatenate([self._targets, targets])
        self._costs = np.concatenate([self._costs, costs])
        order = np.argsort(self._excesses(), kind="stable")
        entries = np.hstack([self._targets, self._costs @ self._limited.T])
        self._keep(order[np.unique(entries[order], axis=0, return_index=True)[1]])

    def _keep(self, columns: Array) -> None:
        self._points = self._points[columns]
        self._prices = self._prices[columns]
        self._targets = self._targets[columns]
        self._costs = self._costs[columns]

    def _solve(self) -> tuple[Array, Array, Array]:
        """The columns' weights, and by how much they stay below and go over each limit. The duals move on."""
        unit = self._rates @ self._spreads
        excesses = self._excesses()
        costs = np.append((excesses - excesses.min()) / unit, self._prices_of_misses(unit))
        amounts, duals = cheapest_amounts(costs, *self._equations())
        self._move_duals(duals[:-1], unit)
        weights, misses = np.split(amounts, [len(excesses)])
        slacks, overruns = misses.reshape(2, -1)[:, len(self._demands) :]
        return weights, slacks, overruns

    def _equations(self) -> tuple[sparse.sparray, Array]:
        """The matrix and the right side, with a row for each target, for each limit, and for the mass.

        The unknowns are the columns' weights, then each row's shortfall, and then its surplus. Costs count
        net of the potentials, so the duals are changes to the present ones.
        """
        count = len(self._prices)
        places = self._targets.ravel(), np.repeat(np.arange(count), len(self._terms))
        deliveries = sparse.csr_array((np.ones(self._targets.size), places), (len(self._demands), count))
        rows = sparse.vstack([deliveries, sparse.csr_array(self._limited @ self._net_costs().T)])
        misses = sparse.eye_array(rows.shape[0])
        matrix = sparse.block_array([[rows, misses, -misses], [np.ones((1, count)), None, None]])
        # The aim is a little inside each limit, since plans misplace a trace of the mass.
        net_limits = self._limits - self._limited @ self._levels() - MISPLACED
        return matrix, np.concatenate([self._demands, net_limits, [1.0]])

    def _prices_of_misses(self, unit: float) -> Array:
        """Those of the shortfalls and then of the surpluses. Each is as far as its row's dual may move."""
        boxes = np.full(len(self._demands), self._box)
        # A multiplier may halve or double, until the objective is lost beside it.
        falls = self._multipliers / 2 / unit
        rises = np.minimum(self._multipliers, self._worth / MISPLACED - self._multipliers).clip(0) / unit
        return np.concatenate([boxes, falls, boxes, rises])

    def _move_duals(self, duals: Array, unit: float) -> None:
        """Change the potentials and the multipliers by `duals`, and resize the box."""
        earlier = self._changes
        self._changes, by_limit = np.split(duals, [len(self._demands)])
        self._multipliers -= unit * by_limit
        self._potentials = self._potentials + unit * self._changes / self._rates.repeat(np.diff(self._ends))
        is_heading_on = 2 * earlier @ self._changes > np.linalg.norm(earlier) * np.linalg.norm(self._changes)
        self._box = 2 * self._box if is_heading_on else max(self._box / 2, _BOX)


class _Minorant(mk.Objective):
    """The integral of a transform, which lies below the cost whatever the potentials are."""

    def __init__(self, manifold: mk.Manifold, transform: CostTransform) -> None:
        self.manifold = manifold
        self._transform = transform

    def restrict(self, points: Array) -> Restriction:
        return _MinorantRestriction(points, self._transform)


class _MinorantRestriction(Restriction):
    def __init__(self, points: Array, transform: CostTransform) -> None:
        super().__init__(points)
        self._transform = transform

    def value(self, weights: Array) -> float:
        return float(np.vdot(self.gradient(weights), weights))

    def variation(self, weights: Array) -> CostTransform:
        return self._transform

    def gram(self, weights: Array, among: Array, directions: Array) -> Array:
        return np.zeros((len(among), len(among)))
