"""`certify`: the value and the gap of a measure that came from anywhere."""

import dataclasses
import math
from typing import Any

import numpy as np

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.certificate import thorough_certificate
from mfldkit._finish.kinds import kind_of
from mfldkit._finish.loop import Goal, SlidingFrankWolfe
from mfldkit._finish.proof import proving
from mfldkit._interfaces.variation import Variation
from mfldkit._model import registry
from mfldkit._model.problem import Problem, checked_measure, checked_problem, presented, require_convex
from mfldkit._result import Result
from mfldkit._runs.finishes import finish_for, result_of
from mfldkit._runs.run import Run, Settings
from mfldkit._runs.solve import warn_of_failed_checks
from mfldkit._support.checks import Array, generator
from mfldkit._support.deadline import checked_max_time, time_limit
from mfldkit._support.threads import blas_threads

_TOL_SHARE = 1 / 2  # the other half is left for the given measure's own distance from the optimum


def certify(
    problem: Problem,
    positions: Any,
    weights: Any,
    *,
    seed: int | np.random.Generator | None = 0,
    max_time: float | None = None,
    prove: bool | None = None,
) -> Result:
    """Score a measure that came from anywhere: the `Result` of that very measure, unchanged.

    `converged` says whether its gap is within the objective's default `tol`. Where its first variation gives
    no useful bound, because there are constraints, or the objective is not smooth in the measure or has no
    known `least_value`, one is found by solving from here. If `max_time` seconds pass first, the bound is
    whatever is known by then. A measure that violates a constraint gets a warning, and no bound.
    `prove` is as in `solve`. For several measures, `positions` and `weights` are dictionaries by measure.
    """
    problem = checked_problem(problem)
    require_convex(problem)
    rng = generator(seed)
    points, amplitudes = checked_measure(problem, positions, weights)
    objective = problem.objective
    kind = kind_of(objective, problem.penalty, points)
    limit = time_limit(checked_max_time(max_time))
    with limit, proving(prove), blas_threads(objective.workspace(len(points))), np.errstate(all="ignore"):
        atoms = kind.atoms(points, amplitudes)
        finish = finish_for(problem, kind, Goal(objective.default_tol, -math.inf))
        must_solve = not isinstance(finish, SlidingFrankWolfe)
        failures: tuple[str, ...] = ()
        if not must_solve:
            certificate = thorough_certificate(
                kind, atoms, rng, lambda bound: kind.gap(atoms, bound) <= objective.default_tol
            )
            lower_bound = certificate.lower_bound
            is_proven = certificate.is_proven
            must_solve = (
                lower_bound == -math.inf and math.isfinite(atoms.value) and not certificate.is_cut_short
            )
        if must_solve:
            run = _run_from(problem, points, amplitudes, rng)
            best = run.complete_or_raise()
            finish.state = run.finish.state  # for its multipliers
            lower_bound = best.lower_bound
            is_proven = best.gap_is_proven
            failures = best.failed_checks
        given = Atoms(points, amplitudes, atoms.value)
        result = result_of(finish, given, lower_bound, is_proven, [])
    result = dataclasses.replace(result, failed_checks=result.failed_checks or failures)
    if result.failed_checks:
        warn_of_failed_checks(result)
    return presented(problem, result)


def certifying_variation(problem: Problem, points: Array, weights: Array) -> Variation:
    """The first variation that shows how good a measure is: its own, or a close smooth approximation's."""
    objective = problem.objective
    if objective.stand_in(0) is None and not problem.constraints:
        return objective.restrict(points).variation(weights)
    with blas_threads(objective.workspace(len(points))), np.errstate(all="ignore"):
        run = _run_from(problem, points, weights, np.random.default_rng(0))
        run.complete_or_raise()
    return run.finish.certifying_variation()


def _run_from(problem: Problem, points: Array, weights: Array, rng: np.random.Generator) -> Run:
    tol = _TOL_SHARE * problem.objective.default_tol
    return Run(
        problem, Settings(tol=tol, annealer=registry.annealer("adaptive"), init=(points, weights)), rng
    )
