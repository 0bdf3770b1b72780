"""The finish that a problem needs, and the `Result` that it gives."""

import math
from typing import Any

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.columns import ColumnGeneration, programme_for
from mfldkit._finish.constraints import MethodOfMultipliers
from mfldkit._finish.continuation import Continuation
from mfldkit._finish.few import FewAtoms
from mfldkit._finish.kinds import Kind
from mfldkit._finish.loop import Finish, Goal, SlidingFrankWolfe
from mfldkit._finish.proof import obstacle
from mfldkit._model.problem import Problem, all_constraints
from mfldkit._result import History, Result

NOT_CONVEX = "the objective is not convex, so there is no bound"


def finish_for(problem: Problem, kind: Kind, goal: Goal) -> Finish[Any]:
    """The finish that suits the problem, which is of that kind."""
    rows, bounds = all_constraints(problem)
    if rows is not None:
        return MethodOfMultipliers(kind, goal, rows, bounds)
    if bounds is None and kind.objective.stand_in(0) is None:
        return SlidingFrankWolfe(kind, goal)
    programme = programme_for(kind, bounds)
    if programme is None:
        return Continuation(kind, goal, bounds)
    return ColumnGeneration(kind, goal, bounds, programme)


def result_of(
    finish: Finish[Any], atoms: Atoms, lower_bound: float, is_proven: bool, rows: list[list[float]]
) -> Result:
    """The `Result` of exactly these atoms, after its checks of itself."""
    kind, goal = finish.kind, finish.goal
    if kind.objective.is_convex or isinstance(finish, FewAtoms):
        failures = finish.failed_checks(atoms, lower_bound)
    else:
        failures = (NOT_CONVEX,)
    if failures:
        lower_bound = -math.inf
    lower_bound = min(lower_bound, atoms.value)  # the checks leave only rounding above the value
    gap = math.inf if failures else finish.gap(atoms, lower_bound)
    is_proven = bool(is_proven and not failures)
    is_estimated = not is_proven and lower_bound > -math.inf
    return Result(
        positions=atoms.points,
        weights=kind.objective.from_channels(atoms.weights),
        value=float(atoms.value),
        background=kind.objective.restrict(atoms.points).background(atoms.weights),
        lower_bound=float(lower_bound),
        gap=float(gap),
        gap_is_proven=is_proven,
        gap_basis=kind.guide.evidence.basis if is_estimated else None,
        proof_obstacle=obstacle() if is_estimated else None,
        converged=bool(not failures and (gap <= goal.tol or atoms.value <= goal.target)),
        history=History._from_rows(rows),
        failed_checks=failures,
        multipliers=finish.multipliers(),
        violations=finish.violations(atoms),
        least_favourable=finish.least_favourable(),
    )
