"""One run of `solve`: exploration, then the finish. It can be stopped, and resumed, after every step."""

import dataclasses
import math
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfldkit._dynamics.driver import Swarm
from mfldkit._dynamics.exploration import FIRST_LEG, Explorer
from mfldkit._dynamics.flows import flow_of
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.few import Budget, FewAtoms
from mfldkit._finish.kinds import kind_of
from mfldkit._finish.loop import Finish, Goal
from mfldkit._finish.rounds import RoundState
from mfldkit._finish.start import start_without_exploring
from mfldkit._finish.unbounded import require_bounded
from mfldkit._interfaces.dynamics import Annealer, Reduction
from mfldkit._interfaces.objective import Objective
from mfldkit._model.problem import Problem, all_constraints
from mfldkit._result import History, Result
from mfldkit._runs.checkpoint import Checkpoint, Options, described
from mfldkit._runs.finishes import NOT_CONVEX, finish_for, result_of
from mfldkit._runs.schema import Snapshot
from mfldkit._support import deadline
from mfldkit._support.checks import Array
from mfldkit._support.logs import logger
from mfldkit._support.progress import progress_bar
from mfldkit._support.rows import row_norms
from mfldkit._support.threads import shared_passes

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")

# Shares of the time allowed, by which each stage must end. A step that has begun is seldom cut short, so
# the last one leaves room for that within the promised 30%.
_EXPLORING_SHARE = 0.6  # without a round of the finish, there would be neither few atoms nor a bound
_ROUNDS_SHARE = 0.9
_CONCLUDING_SHARE = 1.1
_LEAST_SECONDS = 0.2  # the conclusion may take this long whatever max_time is, so that it can give a bound


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The checked arguments of `solve`. The defaults give a silent finish with no exploration."""

    tol: float
    annealer: Annealer
    target: float = -math.inf
    max_time: float = math.inf
    budget: Budget | None = None
    n_particles: int = 1
    n_steps: int = 0
    may_explore_again: bool = False
    may_skip_exploring: bool = False
    may_loosen_tol: bool = False
    reduction: Reduction | None = None
    momentum: bool = True
    birth_death: bool = True
    progress: bool = False
    init: tuple[Array, Array | None] | None = None
    checkpoint: str | os.PathLike[str] | None = None
    callback: Callable[[Result], object] | None = None

    def to_repeat(self) -> Options:
        """What a run that resumes from a checkpoint must repeat."""
        options: Options = {
            "n_particles": self.n_particles,
            "n_steps": self.n_steps,
            "momentum": self.momentum,
            "birth_death": self.birth_death,
            "n_atoms": None if self.budget is None else self.budget.n_atoms,
            "equal_weights": self.budget is not None and self.budget.equal_weights,
        }
        return options | described("reduction", self.reduction) | described("annealer", self.annealer)


class _CallbackStop(Exception):
    """The user's callback has asked the run to end."""


class Run:
    """The order of a run's stages, with its clock, its history and its checkpoint."""

    def __init__(self, problem: Problem, settings: Settings, rng: np.random.Generator) -> None:
        self._began = time.perf_counter()
        self._clock_at_start = deadline.clock()
        self._allowed_seconds = min(settings.max_time, deadline.seconds_left())
        self._earlier_seconds = 0.0
        self._settings = settings
        self._rng = rng
        self._constraint_rows, self._bounds = all_constraints(problem)
        self._rows: list[list[float]] = []
        self._is_hurried = False
        """Whether the deadline has cut a stage short. A checkpoint keeps only what a full run would do."""

        kind = kind_of(problem.objective, problem.penalty, settings.init[0] if settings.init else None)
        self.finish = finish_for(problem, kind, Goal(settings.tol, settings.target))
        if settings.budget is not None:
            self.finish = FewAtoms(self.finish, settings.budget, self._constraint_rows, self._bounds)
        self._explorer = Explorer(
            objective=self.finish.smooth_kind.objective,
            flow=flow_of(problem, settings.reduction, kind.manifold, exact=False),
            annealer=settings.annealer,
            momentum=settings.momentum,
            birth_death=settings.birth_death,
        )
        self._swarm: Swarm | None = None
        self._cloud = settings.init or (problem.objective.starts(rng, settings.n_particles), None)
        """The positions and the weights that exploration has reached."""

        self.checkpoint: Checkpoint | None = None
        if settings.checkpoint is not None:
            self.checkpoint = Checkpoint(
                settings.checkpoint, kind, (self._constraint_rows, self._bounds), settings.to_repeat()
            )
            snapshot = self.checkpoint.read()
            if snapshot is not None:
                self._resume(snapshot)

    def complete(self) -> Result:
        """Run to the end, or until time is up or Ctrl-C is pressed."""
        with progress_bar(self._settings.progress) as self._bar:
            try:
                with self._time_limit(_EXPLORING_SHARE):
                    self._explore()
                shares_passes = self.finish.renews or self.finish.kind.objective.approximations()
                with shared_passes() if shares_passes else nullcontext():
                    with self._time_limit(_ROUNDS_SHARE):
                        cause = self._make_rounds()
                    result = self._result()
            except (KeyboardInterrupt, _CallbackStop) as stop:
                cause = "callback" if isinstance(stop, _CallbackStop) else "interrupt"
                # Ctrl-C can stop NumPy from leaving its own errstate, which makes any NaN a LinAlgError.
                with np.errstate(all="ignore"):
                    result = self._result()
        if cause is None:
            cause = (
                "target"
                if result.gap > self.finish.goal.tol and result.value <= self._settings.target
                else "tol"
            )
        logger.debug("stopped by %s, with a gap of %.2e after %.3g s", cause, result.gap, self._seconds())
        return dataclasses.replace(result, stopped_by=cause, caveat=self._caveat(result))

    def complete_or_raise(self) -> Result:
        """`complete`, for a run that is one part of a larger job, which Ctrl-C must stop too."""
        result = self.complete()
        if result.stopped_by == "interrupt":
            raise KeyboardInterrupt
        return result

    def cause_of_stall(self) -> str | None:
        """What made the rounds stall, if a test can tell."""
        with self._time_limit(_CONCLUDING_SHARE):
            if deadline.is_out_of_time():
                return None
            return self.finish.cause_of_stall()

    def _caveat(self, result: Result) -> str | None:
        """What a run under a budget of atoms has not shown."""
        budget = self._settings.budget
        if budget is None or result.gap <= self.finish.goal.tol:
            return None
        atoms = f"{budget.n_atoms} equal atoms" if budget.equal_weights else f"at most {budget.n_atoms} atoms"
        bound = "the bound is for any number" if self.finish.kind.objective.is_convex else NOT_CONVEX
        return f"the best measure found of {atoms}, which may not be the best there is; {bound}"

    def _explore(self) -> None:
        """Explore, unless that is over or not wanted."""
        settings = self._settings
        positions, weights = self._cloud
        if self.finish.state is not None or not (settings.n_steps and len(positions)):
            return
        if self._swarm is None and settings.may_skip_exploring:
            self.finish.begin_without_exploring(positions, self._rng)
            if self.finish.state is not None:
                return
            start = start_without_exploring(self.finish.smooth_kind, positions, self._rng)
            if start is not None:
                self._cloud = start
                return
        if self._swarm is None:
            particles = self._explorer.flow.particles(self._rng, positions, weights)
            n_steps = min(FIRST_LEG, settings.n_steps) if self._goes_by_legs else settings.n_steps
            self._swarm = Swarm.of_equal_masses(particles, n_steps)
        self._anneal(self._swarm)
        while not self._is_hurried and (further := self._further_swarm(self._swarm)):
            self._swarm = further
            self._anneal(further)

    @property
    def _goes_by_legs(self) -> bool:
        """Whether `n_steps` is only a limit, within which the exploration goes on for as long as it pays."""
        return self._settings.may_explore_again and self.finish.renews

    def _further_swarm(self, swarm: Swarm) -> Swarm | None:
        """The run that should follow the one that `swarm` has ended, if any should."""
        settings = self._settings
        if self._goes_by_legs:
            return self._explorer.next_leg(swarm, settings.n_steps)
        if settings.may_explore_again and swarm.n_steps == settings.n_steps:
            return self._explorer.longer_run(swarm, *self._cloud)
        return None

    def _anneal(self, swarm: Swarm) -> None:
        for field, beta in self._explorer.states(swarm, self._rng):
            value = field.loss + self.finish.kind.cost(field.positions, field.weights)
            logger.debug("step %d of %d: value %.9g, beta %.3g", swarm.step, swarm.n_steps, value, beta)
            if not (math.isfinite(value) and np.isfinite(field.gradient).all()):
                break  # the finish needs no more than the last sound state
            self._cloud = field.positions, field.weights
            self._save()
            self._record(value, reduced=field.reduced, beta=beta)
            self._call_back(
                RoundState(atoms=Atoms(field.positions, field.weights, value), candidates=field.positions)
            )
            if deadline.is_out_of_time():
                self._is_hurried = True
                break
            if not field.scale > 0:  # F' is flat, so nothing would move
                break

    def _make_rounds(self) -> str | None:
        """Make rounds until the goal is met. Return the cause if they stop short of it."""
        finish = self._begun_finish()
        while not self._is_within_tol():
            if deadline.is_out_of_time():
                return "max_time"
            if finish.has_stalled():
                return "stall" if self._settings.budget is None else "settled"
            self._loosen_near_zero()
            finish.advance(self._rng)
            self._is_hurried |= deadline.is_out_of_time()
            if self._bounds is None:  # a bound may hold what the penalty cannot
                require_bounded(finish.kind, self._constraint_rows, finish.best.atoms)
            value = finish.best.atoms.value
            if value <= finish.goal.target:
                self._record(value)
                break
            self._record(value, gap=finish.best.gaps[-1])
            self._save(force=self._is_within_tol())
            self._call_back(finish.best)
        return None

    def _loosen_near_zero(self) -> None:
        """Change a default tol once two rounds have left a value near 0 as it was.

        No bound comes within a share of 0. Its error is also about the root of the value's, so where the
        optimum has a density, the last digits would cost many more atoms and change nothing.
        """
        finish, best = self.finish, self.finish.best
        if not self._settings.may_loosen_tol or finish.kind.counts_against_terms or not best.gaps:
            return
        gain = self._rows[-3][0] - best.atoms.value if len(best.gaps) > 2 else math.inf
        if best.atoms.value < math.inf and finish.kind.has_settled_near_zero(
            best.atoms, best.lower_bound, gain
        ):
            finish.kind.counts_against_terms = True
            finish.goal = Goal(max(finish.goal.tol, math.sqrt(Objective.default_tol)), finish.goal.target)

    def _begun_finish(self) -> Finish[Any]:
        if self.finish.state is None:
            self.finish.begin(*self._cloud, self._rng)
        return self.finish

    def _is_within_tol(self) -> bool:
        gaps = self.finish.best.gaps
        return bool(gaps) and gaps[-1] <= self.finish.goal.tol

    def _result(self) -> Result:
        """The best measure so far, with its heaviest atom first."""
        with self._time_limit(_CONCLUDING_SHARE, at_least=_LEAST_SECONDS):
            finish = self._begun_finish()
            state = finish.conclusion(self._rng)
            order = np.argsort(-row_norms(state.atoms.weights), kind="stable")
            atoms = Atoms(state.atoms.points[order], state.atoms.weights[order], state.atoms.value)
            return result_of(finish, atoms, state.lower_bound, state.is_proven, self._rows)

    def _time_limit(self, share: float, *, at_least: float = 0.0) -> AbstractContextManager[None]:
        used = deadline.clock() - self._clock_at_start
        return deadline.time_limit(max(share * self._allowed_seconds, at_least) - used)

    def _seconds(self) -> float:
        return self._earlier_seconds + time.perf_counter() - self._began

    def _record(
        self, value: float, *, reduced: float = math.nan, beta: float = math.nan, gap: float = math.nan
    ) -> None:
        self._rows.append([value, reduced, beta, gap, self._seconds()])
        if self._bar.disable:
            return
        stage = "exploring" if self.finish.state is None else f"gap {gap:.1e} (tol {self.finish.goal.tol:g})"
        self._bar.set_postfix_str(f"value {value:.6g}, {stage}", refresh=False)
        self._bar.update()

    def _call_back(self, state: RoundState) -> None:
        """Show the callback a copy of the present measure, which has not been through a result's checks."""
        if self._settings.callback is None:
            return
        snapshot = Result(
            positions=state.atoms.points.copy(),
            weights=self.finish.kind.objective.from_channels(state.atoms.weights.copy()),
            value=float(state.atoms.value),
            background=None,
            lower_bound=float(min(state.lower_bound, state.atoms.value)),
            gap=float(state.gaps[-1]) if state.gaps else math.inf,
            gap_is_proven=False,
            converged=False,
            history=History._from_rows(self._rows),
        )
        if self._settings.callback(snapshot) and snapshot.gap > self.finish.goal.tol:
            raise _CallbackStop

    def _save(self, *, force: bool = False) -> None:
        if self.checkpoint is None or self._is_hurried:
            return
        stage = self.finish.state or self._swarm
        assert stage is not None
        rng = self._rng.bit_generator.state
        self.checkpoint.write(
            Snapshot(stage=stage, rng=rng, rows=self._rows, seconds=self._seconds()), force=force
        )

    def _resume(self, snapshot: Snapshot) -> None:
        if isinstance(snapshot.stage, Swarm):
            self._swarm = snapshot.stage
        else:
            self.finish.resume(snapshot.stage)
        name = snapshot.rng["bit_generator"]
        if name != self._rng.bit_generator.state["bit_generator"]:
            if name not in _BIT_GENERATORS:
                raise ValueError(f"checkpoint was written with a {name}, so seed must be a Generator of one")
            self._rng = np.random.Generator(getattr(np.random, name)())
        self._rng.bit_generator.state = snapshot.rng
        self._rows = snapshot.rows
        if self.finish.state is not None:
            self._loosen_near_zero()
        self._earlier_seconds = snapshot.seconds
