"""The convex problem that goes with a dense fit. It is posed only if it is needed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mfldkit._inference.convex import NO_PENALTY, ConvexProblem
from mfldkit._inference.misfit import Misfit
from mfldkit._interfaces.manifold import Manifold
from mfldkit._model.penalties import TV
from mfldkit._model.problem import Problem
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_scale
from mfldkit_plugins.objectives.blasso import Blasso


@dataclass(frozen=True, kw_only=True)
class Penalised:
    """A fit's atoms, and all that its `blasso` problem needs. That may scale the atoms to one norm."""

    objective: Blasso
    manifold: Manifold
    nonnegative: bool
    level: float
    penalty: float | None
    seed: int
    positions: Array
    amplitudes: Array
    misfit: Misfit
    check: Callable[[], None] | None = None
    """Raises if the objective is no longer the one that was fitted."""

    def _posed(self) -> tuple[ConvexProblem, Callable[[Array], Array]]:
        problem = Problem(self.objective, self.manifold, TV(NO_PENALTY, nonnegative=self.nonnegative))
        assert isinstance(problem.objective, Blasso)
        return ConvexProblem(problem, self.level, self.penalty, self.seed), problem.objective.norms

    def afresh(self) -> tuple[Array, Array]:
        """The positions and amplitudes of a rough solution, which does not start from the fit's."""
        convex, norms = self._posed()
        scaled = row_scale(norms(self.positions), self.amplitudes)
        positions, amplitudes = convex.afresh(self.positions, scaled, self.misfit)
        return positions, row_scale(1 / norms(positions), amplitudes)

    def __call__(self) -> dict[str, Any]:
        """The fit's `penalty`, `problem` and `result`."""
        if self.check is not None:
            self.check()
        convex, norms = self._posed()
        return convex.solved(self.positions, row_scale(norms(self.positions), self.amplitudes), self.misfit)
