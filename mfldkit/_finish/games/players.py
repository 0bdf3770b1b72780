"""One side of a zero-sum game. Against a fixed strategy, a player has a linear problem."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from mfldkit._derivatives.tracing import Traced
from mfldkit._finish.kinds import Kind, kind_of
from mfldkit._interfaces.manifold import Manifold
from mfldkit._model.integral import Integral
from mfldkit._model.problem import Problem
from mfldkit._support.checks import Array


@dataclass(frozen=True)
class Strategy:
    """A probability, with what is known of the replies to it."""

    points: Array
    weights: Array
    """(k, 1)."""
    guarantee: float = -math.inf
    """The least that the other player pays, whatever the reply. The gap is minus the sum of both players'."""
    reply: Kind | None = None
    """The other player's problem, whose search gave that."""
    is_confirmed: bool = False
    is_proven: bool = False


Pair: TypeAlias = tuple[Strategy, Strategy]
Cost: TypeAlias = Callable[[Traced, Strategy], Traced]


class Player:
    """One who pays `cost(own points, the other's strategy)`, (N,), and any confinement of `space`.

    At an equilibrium the expected cost may vanish everywhere. With an `offset` of the cost's own size, what
    is left of it is seen to be rounding.
    """

    def __init__(self, cost: Cost, space: Manifold, other: Strategy, offset: float) -> None:
        self._cost = cost
        self._offset = offset
        objective = Problem(Integral(self._expected(other), name="payoff"), space).objective
        assert isinstance(objective, Integral)
        self.objective = objective
        self.kind = kind_of(objective, None)

    def facing(self, other: Strategy) -> Kind:
        """The problem of the best reply."""
        return kind_of(self.objective._like(self._expected(other)), None)

    def locally_facing(self, other: Strategy) -> Kind:
        """The same for work near given points, which needs no guide of its own."""
        return self.kind.with_objective(self.objective._like(self._expected(other)))

    def costs(self, points: Array, other: Strategy) -> Array:
        """Those of replying with each of the points, (N,)."""
        return np.asarray(self._expected(other)(points.copy())) + self.confinement(points)

    def confinement(self, points: Array) -> Array:
        """(N,)."""
        return self.objective.manifold.confinement(points)[0]

    def _expected(self, other: Strategy) -> Callable[[Traced], Traced]:
        return lambda points: self._cost(points, other) + self._offset
