"""`equilibrate`: argument checks, and passes of annealing with ever more particles."""

import dataclasses
import math
import time
from typing import Any

import numpy as np

from mfldkit._dynamics.gibbs.mean_field import Estimate, MeanField
from mfldkit._dynamics.gibbs.response import Allocation
from mfldkit._dynamics.gibbs.spaces import sampling_space, widening_for
from mfldkit._dynamics.gibbs.wells import missed_gain
from mfldkit._finish.constraints.rounding import drowned_rows
from mfldkit._interfaces.dynamics import Annealer
from mfldkit._interfaces.objective import IncompatibleError
from mfldkit._model import registry
from mfldkit._model.constraint_rows import CLEARLY, ConstraintRows
from mfldkit._model.problem import Problem, checked_particle_count, checked_problem, constraint_rows
from mfldkit._result import History
from mfldkit._runs.energy_search import lowest_points
from mfldkit._runs.equilibrium import Equilibrium, equilibrium_of
from mfldkit._runs.facade import Finisher
from mfldkit._runs.solve import ConvergenceWarning
from mfldkit._support.checks import Array, generator, positive_number, whole_number
from mfldkit._support.deadline import checked_max_time, is_out_of_time, time_limit
from mfldkit._support.progress import progress_bar
from mfldkit._support.threads import blas_threads
from mfldkit._support.warnings import warn

# By default a run starts with as many particles as fill the workspace, within this range.
_FEWEST_PARTICLES = 1600
_USUAL_PARTICLES = 20_000
_WORKSPACE = 6e5  # numbers, which stay in a processor's cache
_PARTICLES_OF_UNKNOWN_COST = 1000  # an objective that states no workspace may couple every pair of them
_LEAST_PARTICLES = 100  # with fewer, the step length and the error would both be guesses
_TOL_PER_DIMENSION = 0.1  # nats: the entropy, and with it the error, grows with the dimension
_LOOSEST_TOL = 1.0  # nats: beyond it, not even the density's order of magnitude is sure
_ROUGH_GAP = 1e-2  # of the solve that finds how far out the mass lies
_MOST_PASSES = 3
_GROWTH_RANGE = (2, 4)  # of the number of particles, from one pass to the next
_MARGIN = 1.5  # times the number of particles that would just meet tol
_MOST_STAGES = 2000  # in one pass, so that every run ends
_MET = 1e-6  # of a constraint's typical size

_ENDINGS = {"interrupt": "was interrupted", "max_time": "reached max_time", "stall": "stalled"}


def equilibrate(
    problem: Problem,
    *,
    beta: float,
    tol: float | None = None,
    n_particles: int | None = None,
    annealer: Annealer | str = "adaptive",
    max_time: float | None = None,
    seed: int | np.random.Generator | None = None,
    progress: bool = True,
) -> Equilibrium:
    """Find the probability η that minimises F(η) + ∫ log η dη / beta, by population annealing.

    F is the objective or, under `SquaredTV`, its bilevel reduction J. A run that ends short of `tol`
    gives a `ConvergenceWarning`. If it ends before it has reached `beta`, the result's own `beta` says
    how far it came.

    Args:
        problem: What to minimise. With constraints and no objective, the result has maximum entropy.
        beta: The inverse temperature, where 1 / beta is in the objective's units.
        tol: The error to reach, in nats: beta times the free energy's standard error. By default it is
            0.1 for each dimension of the manifold, and at most 1.
        n_particles: A fixed number of particles. By default there are 1,000 to 20,000 at first, and more
            if `tol` needs them.
        annealer: A schedule that β does not exceed in the first 100 stages of a pass. β also never
            rises faster than the particles can follow.
        max_time: A deadline in seconds.
        seed: Makes the run repeatable. Global random state is never used.
        progress: Whether a long run shows a bar in a terminal.

    Raises:
        IncompatibleError: Under the plain `TV` penalty, or on a manifold that cannot be sampled exactly.
        InfeasibleError: If no measure meets the problem's constraints.
    """
    problem = checked_problem(problem)
    beta = positive_number("beta", beta)
    if tol is None:
        tol = min(_TOL_PER_DIMENSION * max(problem.manifold.dim, 1), _LOOSEST_TOL)
    tol = positive_number("tol", tol, infinite=True)
    schedule = registry.annealer(annealer)
    seconds = checked_max_time(max_time)
    rng = generator(seed)
    if problem.penalty is not None and problem.penalty.power != 2:
        raise IncompatibleError(
            "equilibrate needs SquaredTV, since the bilevel reduction of TV is not convex; TV(κ) has the "
            "same optimum ν as SquaredTV(κ / ‖ν‖)"
        )
    if n_particles is None:
        count = _first_count(problem)
    else:
        count = whole_number("n_particles", n_particles, least=_LEAST_PARTICLES)
    checked_particle_count(problem, count)

    with (
        time_limit(seconds),
        blas_threads(problem.objective.workspace(count)),
        np.errstate(all="ignore"),
        progress_bar(progress, unit="stages") as bar,
    ):
        widening = _widening(problem, beta, rng)
        passes = MeanField(problem, sampling_space(problem, widening), beta, schedule, rng)
        run = _EquilibriumRun(problem, passes, tol, bar, rng)
        cause = run.complete(count, may_grow=n_particles is None)
        state = equilibrium_of(problem, run.best, History._from_rows(run.rows), cause, widening)
    if not state.converged:
        warn(f"equilibrate {_ENDINGS[cause]} {run.shortfall(beta)}", ConvergenceWarning)
    return state


class _Stop(Exception):
    """The run must end, for the cause given."""


class _EquilibriumRun:
    """Anneal, and again with more particles until the error is within tol."""

    best: Estimate
    """The end of the latest pass or, before there is one, the coldest state so far."""

    def __init__(
        self, problem: Problem, passes: MeanField, tol: float, bar: Any, rng: np.random.Generator
    ) -> None:
        self.rows: list[list[float]] = []
        self._problem = problem
        self._passes = passes
        self._tol = tol
        self._bar = bar
        self._rng = rng
        self._began = time.perf_counter()
        self._has_finished_a_pass = False

    def complete(self, count: int, *, may_grow: bool) -> str:
        """Run to the end, and return what ended the run."""
        try:
            for _ in range(_MOST_PASSES):
                self.best = self._checked(self._annealed(count))
                self._has_finished_a_pass = True
                if self.best.error <= self._tol and self._meets_constraints():
                    return "tol"
                count = int(count * np.clip(_MARGIN * (self.best.error / self._tol) ** 2, *_GROWTH_RANGE))
                if not may_grow or math.isinf(self.best.missed) or not _fits_in_memory(self._problem, count):
                    break
        except _Stop as stop:
            return str(stop)
        except KeyboardInterrupt:
            if not self.rows:
                raise
            return "interrupt"
        return "stall"

    def shortfall(self, beta: float) -> str:
        """What the best state lacks, to end a warning."""
        best = self.best
        if best.population.beta < beta:
            return f"at beta={best.population.beta:.3g}, short of {beta:g}; the result is the law there"
        if not self._has_finished_a_pass:
            return "before it had checked the law, whose error is therefore unknown"
        if math.isinf(best.missed):
            return "because some features are too narrow to be sure of finding; use a smaller space"
        if not self._meets_constraints():
            return (
                "with its constraints unmet; they may leave no room for a law that has a density, or be "
                "moments about a far origin, which should be centred"
            )
        if math.isinf(best.distance):
            return "with a law that is not its own Gibbs law; the objective may be noisy, or not convex"
        if best.missed > best.sampling_error:
            return (
                f"with about {best.missed:.2g} nats to gain in a deep, narrow well that no particle reached; "
                "raise n_particles, or use a smaller space"
            )
        return f"with an error of {best.error:.2g} nats, above tol={self._tol:g}; raise n_particles"

    def _annealed(self, count: int) -> Estimate:
        """Record each state of a pass, and return the last."""
        for stage, state in enumerate(self._passes.anneal(count)):
            population = state.population
            beta = population.beta
            if not self._has_finished_a_pass:
                self.best = dataclasses.replace(state, missed=math.inf)
            mean_energy = float(state.fit.allocation.masses @ population.energies)
            seconds = time.perf_counter() - self._began
            self.rows.append(
                [state.nats / beta if beta else math.nan, mean_energy, beta, state.distance, seconds]
            )
            self._bar.set_postfix_str(f"{count:,} particles, beta {beta:.3g}", refresh=False)
            self._bar.update()
            if is_out_of_time():
                raise _Stop("max_time")
            if stage >= _MOST_STAGES:
                raise _Stop("stall")
        return state

    def _checked(self, state: Estimate) -> Estimate:
        """`state`, with what a search shows it to have missed."""
        minima = lowest_points(self._problem, state.fit.anchor, self._rng)
        missed = math.inf if minima is None else missed_gain(self._problem, state, minima, self._rng)
        if is_out_of_time():
            raise _Stop("max_time")
        return dataclasses.replace(state, missed=missed)

    def _meets_constraints(self) -> bool:
        rows = constraint_rows(self._problem)
        if rows is None:
            return True
        points, allocation = self.best.population.points, self.best.fit.allocation
        violations = rows.violations(rows.residuals(points, allocation.weights))
        if np.abs(violations).max() > _MET * np.abs(allocation.weights).sum() or drowned_rows(rows).any():
            return False
        # Where rows nearly repeat each other, a tiny violation can be worth many nats.
        worth = allocation.beta * np.sum(np.abs(violations * self.best.fit.anchor.multipliers))
        return bool(worth <= self._tol and _is_within_chance(rows, points, allocation, violations))


def _is_within_chance(rows: ConstraintRows, points: Array, allocation: Allocation, violations: Array) -> bool:
    """Whether no combination of the violated rows is missed by more than the standard error of its mean.

    That holds if a change of the masses whose χ² distance is at most 1 / N cancels the `violations`.
    """
    row, channel = np.nonzero(violations)
    integrands = rows.features.function(points)[:, row] * allocation.amplitudes[:, channel]
    effects = np.sqrt(allocation.masses)[:, None] * (integrands - allocation.masses @ integrands)
    # What is not clearly above a row's rounding costs next to nothing.
    noise = rows.tolerances(points, allocation.weights) + rows.leeway
    matrix = np.c_[effects.T, np.diag(CLEARLY * noise[row, channel])]
    change = np.linalg.lstsq(matrix, violations[row, channel], rcond=0)[0]
    return bool(change @ change <= 1 / len(points))


def _first_count(problem: Problem) -> int:
    if not (problem.objective.workspace(1) or problem.objective._is_linear):
        return _PARTICLES_OF_UNKNOWN_COST
    each = problem.objective.workspace(_FEWEST_PARTICLES) / _FEWEST_PARTICLES
    each += math.prod(problem.manifold.point_shape)
    return int(np.clip(_WORKSPACE / each, _FEWEST_PARTICLES, _USUAL_PARTICLES))


def _fits_in_memory(problem: Problem, count: int) -> bool:
    try:
        checked_particle_count(problem, count)
    except MemoryError:
        return False
    return True


def _widening(problem: Problem, beta: float, rng: np.random.Generator) -> float:
    """How far to spread the first particles, from a rough solve, which also refuses conflicting rows."""
    manifold = problem.objective.manifold
    if manifold.is_compact and not problem.constraints:
        return 1.0
    optimum = Finisher(problem).solve(None, _ROUGH_GAP, rng)
    return 1.0 if manifold.is_compact else widening_for(manifold, beta, optimum.positions)
