"""Over probabilities, the largest of some integrals is a game against the choice of a term."""

import numpy as np
from autograd.tracer import getval

from mfldkit._derivatives.columns import side_by_side
from mfldkit._derivatives.tracing import Traced
from mfldkit._finish.games.oracle import SAMPLINGS, DoubleOracle
from mfldkit._model import registry
from mfldkit._model.integral import Integral
from mfldkit._model.maximum import Maximum
from mfldkit._support.checks import Array


def against_terms(objective: Maximum, rng: np.random.Generator) -> tuple[Array, Array, Array] | None:
    """Points, weights and the terms' weights, (m,), near the optimum, if every term is an integral."""
    functions = [part.function for part in objective.parts if isinstance(part, Integral)]
    if len(functions) < len(objective.parts):
        return None

    def payoff(points: Traced, terms: Array) -> Traced:
        return (side_by_side(functions, points) + objective.offsets)[:, getval(terms)[:, 0].astype(int)]

    terms = registry.manifold("candidates", np.arange(len(objective.offsets))[:, None])
    game = DoubleOracle(payoff, (objective.manifold, terms), rng)
    for _ in range(SAMPLINGS):
        pairs, is_solved = game.refined(game.default_tol)
        if is_solved:
            break
    if not pairs:
        return None
    first, second = pairs[0]
    worst = np.bincount(second.points[:, 0].astype(int), second.weights[:, 0], len(objective.offsets))
    return first.points, first.weights, worst
