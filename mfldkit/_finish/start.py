"""Where the finish begins if an exploration cannot pay.

A step of the exploration evaluates every feature at hundreds of particles. Where features are many, the
finish gets further with that work, and where the objective knows its own starts, noise would scatter them.
"""

import numpy as np

from mfldkit._finish import renewal
from mfldkit._finish.kinds import Kind
from mfldkit._finish.lattice_start import start_on_landmarks
from mfldkit._interfaces.sums import terms_in
from mfldkit._support.checks import Array
from mfldkit._support.logs import logger


def start_without_exploring(
    kind: Kind, starts: Array, rng: np.random.Generator
) -> tuple[Array, Array | None] | None:
    """Positions, perhaps with weights, that replace an exploration from `starts`; None if there are none."""
    guide = kind.guide
    # On one minibatch a step about pays for itself, but a sum takes one from each of its terms.
    n_minibatches = sum(bool(term.approximations()) for _, term in terms_in(kind.objective))
    if (guide.has_many_data or n_minibatches > 1) and renewal.can_renew(kind):
        logger.debug("no exploration: renewals begin with a few random atoms")
        return starts[: renewal.FEWEST_NEWCOMERS], None
    if guide.spread_points is not None:
        logger.debug(
            "no exploration: %d points of the covering resolve the features", len(guide.spread_points)
        )
        return guide.spread_points, None
    if kind.penalty is None and kind.objective.is_smooth and (guide.is_costly or len(guide.hints)):
        logger.debug("no exploration: the weights are fitted on the objective's starts")
        return starts, None
    atoms = start_on_landmarks(kind, starts, rng)
    return None if atoms is None else (atoms.points, atoms.weights)
