"""The method of multipliers: ordinary rounds on an augmented Lagrangian, whose multipliers follow them.

After each round, its measure is moved onto the constraints, and the best such measure is kept, with the best
bound. An objective that is not smooth in the measure goes through its smooth approximations on the way. If
the objective is linear, the first rounds are those of the exchange method, and are most often the last.

Source: Rockafellar, "Augmented Lagrangians and Applications of the Proximal Point Algorithm in Convex
Programming", 1976, as summarised at cvx-learning.readthedocs.io.
"""

import dataclasses
import math

import numpy as np

from mfldkit._finish import rounds
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.constraints import exchange
from mfldkit._finish.constraints.estimates import least_squares_multipliers
from mfldkit._finish.constraints.infeasibility import require_feasible
from mfldkit._finish.constraints.lagrangian import Lagrangians
from mfldkit._finish.constraints.records import Records
from mfldkit._finish.constraints.rounding import ADVICE
from mfldkit._finish.constraints.smoothing import UNCONFIRMED, Smoothing
from mfldkit._finish.constraints.state import ConstrainedState, DualMeasure
from mfldkit._finish.constraints.steps import MOST_STIFFENINGS, MultiplierStep
from mfldkit._finish.kinds import Kind
from mfldkit._finish.loop import Finish, Goal
from mfldkit._finish.rounds import RoundState
from mfldkit._finish.saddle import first_pool
from mfldkit._finish.slide import can_slide
from mfldkit._finish.weights import fewest_atoms
from mfldkit._interfaces.variation import Variation
from mfldkit._model.constraint_rows import ConstraintRows
from mfldkit._model.upper_bounds import UpperBounds
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.logs import logger

_MOST_EXCHANGES = 4  # if Newton's method has not closed the gap by then, the optimum is degenerate
_MOST_SETTLING_ROUNDS = 6  # after the gap is met, to bring the violation down to tol as well

_NARROWER = 0.9  # a run has stalled if its gap has not fallen by this factor in so many rounds:
_PATIENCE = 25
_PATIENCE_WITHOUT_SLIDING = 60
_MOST_ROUNDS = 600  # ends a run whose gap narrows too slowly to reach tol

_SINGLE_TOL = 1e-5  # of the value: the most that moving right-hand sides in float32 may be worth


class MethodOfMultipliers(Finish[ConstrainedState]):
    """Rounds on a problem with linear constraints. Each stage takes a state, and returns the next."""

    def __init__(
        self, kind: Kind, goal: Goal, rows: ConstraintRows, bounds: UpperBounds | None = None
    ) -> None:
        super().__init__(kind, goal)
        self._stated_rows = rows
        self._smoothing = Smoothing(kind, bounds)
        self._may_exchange = bounds is None and exchange.applies(kind, rows)
        self._lagrangians = Lagrangians(kind, rows, self._smoothing)
        self._records = Records(self._lagrangians, goal.tol)

    @property
    def smooth_kind(self) -> Kind:
        return self._lagrangians.first_kind

    @property
    def best(self) -> RoundState:
        return self._now.original

    def begin(self, points: Array, weights: Array | None, rng: np.random.Generator) -> None:
        smooth = rounds.begin(self.smooth_kind, points, weights, rng)
        atoms = dataclasses.replace(smooth.atoms, value=math.inf)
        if weights is not None and self._stated_rows.are_met(points, weights):
            atoms = self._smoothing.atoms(points, weights)
        self.state = self._fresh_state(smooth, atoms)

    def begin_without_exploring(self, points: Array, rng: np.random.Generator) -> None:
        if not self._may_exchange:
            return
        nothing = Atoms(points[:0], np.zeros((0, 1)), math.inf)
        for pool in (first_pool(self.smooth_kind, rng), points):
            state = self._exchanged(self._fresh_state(RoundState(atoms=nothing, candidates=pool), nothing))
            # Newton's method fails until a search has found the edges, and for good at a degenerate optimum.
            is_promising = state.smooth.atoms.is_stationary or self.smooth_kind.guide.has_edges
            if is_promising and math.isfinite(state.original.atoms.value):
                self.state = state
                return

    def resume(self, state: ConstrainedState) -> None:
        self.state = state
        best = state.original.atoms
        if math.isfinite(best.value) and not self._stated_rows.are_met(best.points, best.weights):
            self._move_limits_to(best)

    def advance(self, rng: np.random.Generator) -> None:
        state = self._now
        is_augmenting = (
            bool(state.smooth.gaps) or state.violation < math.inf or math.isinf(self.best.atoms.value)
        )
        if self._may_exchange and not is_augmenting and len(self.best.gaps) < _MOST_EXCHANGES:
            self.state = self._after_exchange(state, rng)
        else:
            self.state = self._after_augmented_round(state, rng)

    def has_stalled(self) -> bool:
        gaps = self.best.gaps
        if self._records.is_limited_by_rounding(self._now):
            return True
        patience = _PATIENCE_WITHOUT_SLIDING if self._now.smooth.recent_points else _PATIENCE
        if len(gaps) <= patience:
            return False
        # With no feasible measure yet there is no gap, and only the stiffening can show progress.
        is_seeking = math.isinf(gaps[-1]) and self._now.n_stiffenings < MOST_STIFFENINGS
        is_narrowing = min(gaps[-patience:]) < _NARROWER * min(gaps[:-patience])
        return len(gaps) >= _MOST_ROUNDS or not (is_seeking or is_narrowing)

    def conclusion(self, rng: np.random.Generator) -> RoundState:
        if not self.best.gaps:
            self.advance(rng)
        best = self.best
        if math.isfinite(best.atoms.value):
            return dataclasses.replace(best, atoms=self._records.on_fewest_atoms(self._now))
        nearest = self._now.smooth.atoms
        if self.has_stalled():
            require_feasible(self.smooth_kind, self._lagrangians.rows, nearest.points, rng)
        return dataclasses.replace(best, atoms=self.kind.atoms(nearest.points, nearest.weights))

    def certifying_variation(self) -> Variation:
        dual = self._now.dual_measure
        kind = self._lagrangians.augmented(dual.augmentation, self._now.smooth.atoms)
        return kind.objective.restrict(dual.points).variation(dual.weights)

    def gap(self, atoms: Atoms, lower_bound: float) -> float:
        return self._records.gap(self.state, atoms, lower_bound)

    def failed_checks(self, atoms: Atoms, lower_bound: float) -> tuple[str, ...]:
        return self._records.failed_checks(self.state, self._stated_rows, atoms, lower_bound)

    def cause_of_stall(self) -> str | None:
        atoms = self.best.atoms
        if math.isfinite(atoms.value) and self.gap(atoms, atoms.value) > self.goal.tol:
            doubt = self._records.doubt(self.state, atoms)
            return f"the constraints' rounding could move the value by {doubt:.1g}; {ADVICE}"
        # The best bound may be older than the multipliers that show what the rounding is worth.
        rounding = self._lagrangians.rounding(self._now.augmentation, self._now.smooth.atoms)
        if rounding > max(self.goal.tol, self.kind.objective.precision):
            return f"the constraints' rounding is {rounding:.1g} of the value; {ADVICE}"
        return super().cause_of_stall()

    def multipliers(self) -> tuple[Array, ...]:
        dual = self._now.dual_measure
        linear = self._stated_rows.multipliers_for_user(self._records.multipliers(self.state))
        return self._smoothing.multipliers(dual.augmentation, dual.points, dual.weights, linear)

    def least_favourable(self) -> Array | None:
        dual = self._now.dual_measure
        return self._smoothing.least_favourable(dual.augmentation, dual.points, dual.weights)

    def violations(self, atoms: Atoms) -> tuple[Array, ...]:
        return self._smoothing.violations(
            atoms, self._stated_rows.violations_for_user(atoms.points, atoms.weights)
        )

    @property
    def _now(self) -> ConstrainedState:
        assert self.state is not None
        return self.state

    def _fresh_state(self, smooth: RoundState, best: Atoms) -> ConstrainedState:
        first = self._lagrangians.first
        return ConstrainedState(
            augmentation=first,
            smooth=smooth,
            original=dataclasses.replace(smooth, atoms=best),
            dual_measure=DualMeasure(first, smooth.atoms.points, smooth.atoms.weights),
            stiffness=self._lagrangians.first_stiffness,
        )

    def _with_gap_recorded(self, state: ConstrainedState) -> ConstrainedState:
        gap = self._records.best_gap(state)
        logger.debug("constraints: best feasible value %.15g, gap %.2e", state.original.atoms.value, gap)
        return state.with_original(gaps=[*state.original.gaps, gap])

    def _with_claim_confirmed(self, state: ConstrainedState, rng: np.random.Generator) -> ConstrainedState:
        """The longest search must repeat a bound that closes the gap, or that a measure has beaten."""
        best = state.original
        is_beaten = best.lower_bound > best.atoms.value + self._records.doubt(state, best.atoms)
        if is_beaten or self._records.best_gap(state) <= self.goal.tol:
            return self._records.with_confirmed_bound(state, rng)
        return state

    # The exchange method.

    def _after_exchange(self, state: ConstrainedState, rng: np.random.Generator) -> ConstrainedState:
        if state.original.gaps:
            probes = self.kind.objective.starts(rng, self.kind.objective.default_particles)
            state = self._exchanged(
                state.with_smooth(candidates=np.concatenate([state.smooth.candidates, probes]))
            )
        points, weights = state.smooth.atoms.points, state.smooth.atoms.weights
        soft = self._records.softened(state.augmentation, state.augmentation.multipliers)
        source = DualMeasure(soft, points, weights)
        if state.smooth.atoms.is_stationary:  # most likely the optimum, so a quick search would be wasted
            tried = self._records.with_confirmed_bound(
                state.with_bound(-math.inf, source), rng, are_peaks=True
            )
        else:
            tried = self._with_claim_confirmed(self._records.with_searched_bound(state, source, rng), rng)
        is_closed = self._records.best_gap(tried) <= self.goal.tol
        if is_closed or tried.original.lower_bound > state.original.lower_bound:
            return self._with_gap_recorded(tried)
        return self._with_gap_recorded(
            self._with_claim_confirmed(dataclasses.replace(state, smooth=tried.smooth), rng)
        )

    def _exchanged(self, state: ConstrainedState) -> ConstrainedState:
        """The state at the best measure on its atoms and candidates, or off them if Newton's is as good."""
        rows = self._lagrangians.rows
        kind = self.smooth_kind.with_objective(self.kind.objective)
        pool = np.concatenate(
            [state.original.atoms.points, state.smooth.atoms.points, state.smooth.candidates]
        )
        on_pool = exchange.best_on_pool(kind, rows, pool)
        if on_pool is None:
            return state
        to_beat = self.kind.atoms(on_pool.points, on_pool.weights)
        for solution in filter(None, [exchange.off_the_pool(kind, rows, on_pool), on_pool]):
            augmentation = dataclasses.replace(state.augmentation, multipliers=solution.multipliers)
            augmented = self._lagrangians.augmented(augmentation, to_beat)
            atoms = augmented.atoms(solution.points, solution.weights)
            if rows.are_met(atoms.points, atoms.weights):
                found: Atoms | None = self.kind.atoms(atoms.points, atoms.weights)
            else:
                found = self._records.feasible(augmented, atoms, solution.multipliers)
            if found is not None and found.value <= to_beat.value + self._records.margin(to_beat):
                break
        atoms = dataclasses.replace(atoms, is_stationary=solution is not on_pool)
        # The pool's atoms stay, or the next multipliers could return to where those had cut them off.
        smooth = RoundState(atoms=atoms, candidates=on_pool.points)
        return self._records.with_measure(
            dataclasses.replace(state, augmentation=augmentation, smooth=smooth), found
        )

    # The augmented Lagrangian.

    def _after_augmented_round(self, state: ConstrainedState, rng: np.random.Generator) -> ConstrainedState:
        tol = self.goal.tol
        earlier_gap = self._records.best_gap(state)
        state = self._descended(state, rng)
        is_gap_lagging = max(_NARROWER * earlier_gap, tol) < self._records.best_gap(state) < math.inf
        if is_gap_lagging:
            state = self._records.with_least_squares_bound(state, rng)
        state = self._settled(state, rng)
        state = self._with_gap_recorded(self._with_claim_confirmed(state, rng))
        if state.original.gaps[-1] > tol and MultiplierStep(self._lagrangians, state).is_due(tol):
            return self._stepped(state, rng)
        return state

    def _descended(self, state: ConstrainedState, rng: np.random.Generator) -> ConstrainedState:
        """The state after one ordinary round on its augmented problem."""
        kind = self._lagrangians.augmented(state.augmentation, state.smooth.atoms)
        smooth = rounds.descend(kind, state.smooth, self.goal.tol)
        state = dataclasses.replace(state, smooth=rounds.survey(kind, smooth, UNCONFIRMED, rng))
        # The bound comes first, because its multipliers say what a measure's violations are worth.
        return self._records.with_rounds_measure(self._records.with_rounds_bound(state, kind), kind)

    def _settled(self, state: ConstrainedState, rng: np.random.Generator) -> ConstrainedState:
        """The value's error is of second order in the violation, but not that of G' or the multipliers."""
        tol = self.goal.tol
        for _ in range(_MOST_SETTLING_ROUNDS if can_slide(self.smooth_kind, state.smooth.atoms) else 0):
            is_open = self._records.best_gap(state) > tol
            if is_open or MultiplierStep(self._lagrangians, state).violation <= tol or is_out_of_time():
                break
            state = self._descended(self._stepped(state, rng), rng)
        return state

    def _stepped(self, state: ConstrainedState, rng: np.random.Generator) -> ConstrainedState:
        """The state on the next augmented problem, or a first state under limits that can be met."""
        step = MultiplierStep(self._lagrangians, state)
        found = self._within_leeway(state, step)
        if found is None:
            has_bounds = self._smoothing.bounds is not None
            reported = self._records.feasible_near(state, step.kind) if has_bounds else None
            return step.taken(reported or state.smooth.atoms, rng)
        self._move_limits_to(found)
        revalued = self._lagrangians.augmented(self._lagrangians.first, found).atoms(
            found.points, found.weights
        )
        smooth = RoundState(atoms=revalued, candidates=found.points[:0])
        return self._fresh_state(smooth, found).with_original(gaps=state.original.gaps)

    def _within_leeway(self, state: ConstrainedState, step: MultiplierStep) -> Atoms | None:
        """A measure that misses the rows only by the rounding of float32 limits, if that is worth little.

        Such numbers can conflict in their last digits, as shares that add up to 1 + 1e-8 do.
        """
        rows = self._lagrangians.rows
        if rows is not self._stated_rows or not rows.leeway.any() or not step.is_slow():
            return None
        is_beyond_leeway = np.linalg.norm(step.misses) > np.linalg.norm(rows.leeway)
        if math.isfinite(state.original.atoms.value) and is_beyond_leeway:
            return None
        atoms = fewest_atoms(step.kind, state.smooth.atoms)
        multipliers = self._lagrangians.multipliers_at(state.augmentation, atoms.points, atoms.weights)
        found = self._records.feasible(step.kind, atoms, multipliers, rows.leeway)
        if found is None or not math.isfinite(found.value):
            return None
        moved = rows.moved_to(found.points, found.weights)
        # The round's multipliers have been chasing the conflict, so they say nothing of the move's worth.
        smooth_kind = self._lagrangians.unconstrained(state.augmentation)
        none = np.zeros_like(multipliers)
        prices = least_squares_multipliers(smooth_kind, moved, found, none, rows.binding(multipliers))
        worth = np.sum(np.abs(prices * (moved.limits - rows.limits)))
        return None if worth > _SINGLE_TOL * self._lagrangians.size_of_value(found) else found

    def _move_limits_to(self, feasible: Atoms) -> None:
        """From now on, solve the problem whose right-hand sides this measure meets. A run does so once."""
        self._lagrangians = self._lagrangians.with_rows(
            self._stated_rows.moved_to(feasible.points, feasible.weights)
        )
        self._records = Records(self._lagrangians, self.goal.tol)
