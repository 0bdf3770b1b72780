"""Why an objective does not suit a manifold, to explain a case of the matrix that has failed."""

import numpy as np

from mfldkit._interfaces.manifold import Manifold
from mfldkit._interfaces.objective import Objective
from mfldkit._interfaces.variation import Variation
from mfldkit._support.checks import Array
from mfldkit.testing._asserts import largest

_ATOMS = 30
_PROBES = 1000
# Values are compared across a seam at up to this share of the period beyond it, and to this relative error.
_SEAM_WIDTH = 1e-2
_SEAM_TOLERANCE = 1e-6
# An unbounded space is probed this many times further out, where even linear growth exceeds the limit.
_FAR = 1e4
_MOST_GROWTH = 100.0


def unsuitability(objective: Objective, space: Manifold) -> str | None:
    """What is wrong with an unbound objective on `space`, or None if nothing is found."""
    rng = np.random.default_rng(0)
    atoms = space.sample(rng, _ATOMS)
    bound = objective.bind(space)
    variation = bound.restrict(atoms).variation(np.full((_ATOMS, bound.n_channels), 1 / _ATOMS))
    size = largest(variation.values(atoms))

    for axis, period in np.ndenumerate(space.axis_periods()):
        if np.isfinite(period):
            before = atoms.copy()
            before[:, *axis] = _SEAM_WIDTH * period * rng.random(_ATOMS)
            after = before.copy()
            after[:, *axis] += period
            if largest(variation.values(after) - variation.values(before)) > _SEAM_TOLERANCE * size:
                return (
                    f"is not periodic: coordinate {', '.join(map(str, axis))} has the period {period:g}. "
                    "It can read the periods from manifold.axis_periods()"
                )

    if _largest_value(variation, space.focused(_FAR).probe(rng, _PROBES)) <= _MOST_GROWTH * size:
        return None
    if space.is_compact:
        return "is not bounded near the boundary. It can read the limits from manifold.coordinates()"
    return "is not bounded far from the centre. It can ask manifold.is_compact"


def _largest_value(variation: Variation, points: Array) -> float:
    """The largest |G'| at the points, or inf if it cannot be computed at all of them."""
    try:
        with np.errstate(all="ignore"):
            values = variation.values(points)
    except (ArithmeticError, ValueError):
        return np.inf
    return largest(values) if np.isfinite(values).all() else np.inf
