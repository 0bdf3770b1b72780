"""A linear objective under linear constraints: a linear programme on a pool of points, then Newton's method.

The peaks of the score join the next pool, which makes this the exchange method of semi-infinite programming.
"""

from typing import NamedTuple

import numpy as np

from mfldkit._finish.constraints.infeasibility import Demand
from mfldkit._finish.kinds import Kind
from mfldkit._finish.merge import gathered
from mfldkit._finish.saddle import SideModel, newton_limit, newton_step
from mfldkit._interfaces.sums import Sum
from mfldkit._interfaces.zero import Zero
from mfldkit._linalg.linear import linear_minimiser
from mfldkit._model.constraint_rows import ConstraintRows
from mfldkit._support.checks import Array

_MOST_ROWS = 30  # with more, the dense programmes cost more than the augmented Lagrangian's rounds


class Stationary(NamedTuple):
    """A measure, and the multipliers under which it is stationary, (m, 1)."""

    points: Array
    weights: Array
    multipliers: Array


def applies(kind: Kind, rows: ConstraintRows) -> bool:
    """Whether the value is linear in the atoms' sizes once their signs are fixed, and the rows are few.

    Without an objective, as in basis pursuit, the optimum tends to have too few atoms to fix the multipliers.
    """
    has_linear_cost = kind.penalty is None or kind.penalty.power == 1
    is_linear = kind.objective._is_linear and kind.objective.n_channels == 1 and has_linear_cost
    return is_linear and not isinstance(kind.objective, Zero) and len(rows.signs) <= _MOST_ROWS


def best_on_pool(kind: Kind, rows: ConstraintRows, pool: Array) -> Stationary | None:
    """The best measure on the points `pool`, or None if they cannot meet the rows or bound the value."""
    signs = np.ones(len(pool))
    if not kind.nonnegative:
        signs = np.append(signs, -signs)
        pool = np.concatenate([pool, pool])
    costs = signs * kind.objective.restrict(pool).gradient(signs[:, None])[:, 0]
    costs += kind.price(kind.atoms(pool[:1], np.ones((1, 1)))).at(pool)[0]
    table = signs * rows.features.function(pool).T
    limits, relations = rows.limits[:, 0], rows.signs
    if kind.penalty is None:
        costs -= costs.min()
        table = np.vstack([table, signs])
        limits, relations = np.append(limits, 1.0), np.append(relations, 0)
    unit_cost = np.abs(costs).mean() or 1.0
    unit_mass = np.abs(limits).max() or 1.0
    answer = linear_minimiser(costs / unit_cost, table, limits / unit_mass, relations)
    if answer is None or not answer[0].any():
        return None
    sizes, multipliers = answer
    weights = unit_mass * (signs * sizes)[:, None]
    return Stationary(pool[sizes > 0], weights[sizes > 0], unit_cost * multipliers[: len(rows.signs), None])


def off_the_pool(kind: Kind, rows: ConstraintRows, start: Stationary) -> Stationary | None:
    """Where Newton's method ends, with the same rows binding, or None if it does not converge."""

    def lagrangian(multipliers: Array) -> Kind:
        demand = Demand(kind.objective, rows.features, multipliers[:, 0])
        return kind.with_objective(Sum([(1.0, kind.objective), (1.0, demand)]))

    is_binding = rows.binding(start.multipliers)[:, 0]
    no_curvature = np.zeros((is_binding.sum(), is_binding.sum()))

    def step(at: Stationary) -> tuple[Stationary, float]:
        side = SideModel(lagrangian(at.multipliers), at.points, at.weights)
        rates = side.rates(rows.features.function(side.stencil)[:, is_binding])
        residuals = rows.residuals(at.points, at.weights)[is_binding, 0]
        change, by_row = newton_step(side, -rates, no_curvature, -residuals)
        points, weights, size = side.moved(change)
        if size < precision ** (1 / 3):
            # The same step, corrected for what it has left of the residuals, meets the rows to rounding.
            residuals += rows.residuals(points, weights)[is_binding, 0]
            points, weights, _ = side.moved(newton_step(side, -rates, no_curvature, -residuals)[0])
        multipliers = at.multipliers.copy()
        multipliers[is_binding, 0] += by_row
        return Stationary(points, weights, multipliers), size

    precision = kind.objective.precision
    points, weights = gathered(lagrangian(start.multipliers), start.points, start.weights)
    found = newton_limit(step, Stationary(points, weights, start.multipliers), precision)
    if found is not None:
        found.multipliers[rows.signs[:, None] * found.multipliers < 0] = 0.0
    return found
