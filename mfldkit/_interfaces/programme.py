"""What passes between the solver and an objective whose best weights solve a linear programme."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from mfldkit._support.checks import Array


class ProgrammeAnswer(NamedTuple):
    """The best probability on all the points that a programme has been shown."""

    points: Array
    weights: Array
    """(k, 1). Points that nearly qualify have weight 0."""
    below: Any
    """A bound linear `Objective` that lies below the sum wherever the limits are met."""
    multipliers: Array
    """Those of the limits, (m,), which are not negative."""
    is_settled: bool
    """False if the same points could give a better answer, because the duals were held back."""


Programme: TypeAlias = Callable[[Array, Array], ProgrammeAnswer]
"""It takes k new points, and the prices of unit mass there, (k,)."""
