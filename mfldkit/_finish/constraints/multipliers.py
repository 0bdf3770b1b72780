"""The method of multipliers: ordinary rounds on an augmented Lagrangian, whose multipliers follow them.

After each round, its measure is moved onto the constraints, and the best such measure is kept, with the best
bound. The multipliers move once the round's own gap is small beside the gain that moving them promises.
An objective that is not smooth in the measure goes through its smooth approximations on the way.

Source: Rockafellar, "Augmented Lagrangians and Applications of the Proximal Point Algorithm in Convex
Programming", 1976, as summarised at cvx-learning.readthedocs.io.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfldkit._finish import rounds
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.audit import failed_checks
from mfldkit._finish.certificate import certificate_for, thorough_certificate
from mfldkit._finish.constraints.estimates import least_squares_multipliers
from mfldkit._finish.constraints.infeasibility import require_feasible
from mfldkit._finish.constraints.lagrangian import Augmentation, Augmented
from mfldkit._finish.constraints.restoration import restored
from mfldkit._finish.constraints.rounding import ADVICE, drowned_rows
from mfldkit._finish.constraints.stiffness import first_root, stiffened
from mfldkit._finish.kinds import Kind, kind_of
from mfldkit._finish.loop import Finish, Goal
from mfldkit._finish.rounds import RoundState
from mfldkit._finish.slide import can_slide
from mfldkit._finish.support import independent_atoms
from mfldkit._finish.weights import fewest_atoms
from mfldkit._interfaces.sums import closest_stand_in
from mfldkit._interfaces.variation import Variation
from mfldkit._model.constraint_rows import ConstraintRows
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.logs import logger
from mfldkit._support.rows import row_dot, unit_rows

_UNCONFIRMED = -math.inf  # as a tol, it spares a search its confirmation: only the original's gap needs one

_INEXACTNESS = 1.0  # times the proximal term: a round with a smaller gap moves the multipliers
_SOLVED_SHARE = 1 / 10  # of tol: so does one with this gap
_SLOW = 0.05  # of the last violation: a step that leaves more stiffens the metric
_MOST_STIFFENINGS = 14  # together they make the metric some 1e10 times stiffer
_STIFFENINGS_BEFORE_DOUBT = 2  # with no feasible measure by then, a conflict is looked for

_SOFTER = 100  # times the first root: a residual's rounding then hardly changes the multipliers

_MOST_SETTLING_ROUNDS = 6  # after the gap is met, to bring the violation down to tol as well
_EQUAL_SHARE = 1 / 100  # of tol: values that are closer count as equal

_NARROWER = 0.9  # a run has stalled if its gap has not fallen by this factor in so many rounds:
_PATIENCE = 25
_PATIENCE_WITHOUT_SLIDING = 60
_MOST_ROUNDS = 600  # ends a run whose gap narrows too slowly to reach tol

_CANCELLING_FLOOR = 1e-6  # of the multipliers' terms in the bound: the least scale of a gap
_GIVEN_VIOLATION = 1e-7  # relative: a measure that came from elsewhere may miss its rows by this much
_SINGLE_TOL = 1e-5  # of the value: the most that moving right-hand sides in float32 may be worth


@dataclass(frozen=True)
class DualMeasure:
    """A measure whose first variation, under one augmented Lagrangian, gives a bound."""

    augmentation: Augmentation
    points: Array
    weights: Array


@dataclass(frozen=True, kw_only=True)
class ConstrainedState:
    """Everything but the Generator that the next round depends on."""

    augmentation: Augmentation
    smooth: RoundState
    """The rounds on this augmented Lagrangian."""
    original: RoundState
    """The best feasible measure and the best bound. Until there is such a measure, its value is inf."""
    dual_measure: DualMeasure
    """Where that bound comes from."""
    stiffness: float
    n_stiffenings: int = 0
    violation: float = math.inf
    """The relative violation when the multipliers last moved."""

    def with_original(self, **changes: Any) -> "ConstrainedState":
        """This state, with those changes to `original`."""
        return dataclasses.replace(self, original=dataclasses.replace(self.original, **changes))

    def with_bound(self, lower_bound: float, source: DualMeasure) -> "ConstrainedState":
        """This state, with another best bound, which comes from a quick search."""
        state = self.with_original(lower_bound=lower_bound, is_proven=False)
        return dataclasses.replace(state, dual_measure=source)


class MethodOfMultipliers(Finish[ConstrainedState]):
    """Rounds on a problem with constraints.

    Of the private methods, only `_round` and `_move_multipliers` change the state. The others read it, and
    some return the next one.
    """

    def __init__(self, kind: Kind, goal: Goal, rows: ConstraintRows) -> None:
        super().__init__(kind, goal)
        self._known_multipliers: tuple[DualMeasure, Array] | None = None
        self._stated_rows = rows
        self.rows = rows
        """As stated, unless right-hand sides in float32 have been moved so that they can be met."""
        root, self._first_stiffness = first_root(self._unconstrained(0), rows)
        self._first = Augmentation(0, np.zeros_like(rows.limits), root)
        first = Augmented(closest_stand_in(kind.objective, 0), rows, self._first)
        self._first_kind = kind_of(first, kind.penalty, kind.guide.given)

    @property
    def smooth_kind(self) -> Kind:
        return self._first_kind

    @property
    def best(self) -> RoundState:
        return self._now.original

    def begin(self, points: Array, weights: Array | None, rng: np.random.Generator) -> None:
        smooth = rounds.begin(self._first_kind, points, weights, rng)
        atoms = dataclasses.replace(smooth.atoms, value=math.inf)
        if weights is not None and self.rows.are_met(points, weights):
            atoms = self.kind.atoms(points, weights)
        self.state = self._fresh_state(smooth, atoms)

    def resume(self, state: ConstrainedState) -> None:
        self.state = state
        measure = self.best.atoms.points, self.best.atoms.weights
        if math.isfinite(self.best.atoms.value) and not self.rows.are_met(*measure):
            self.rows = self.rows.moved_to(*measure)

    def advance(self, rng: np.random.Generator) -> None:
        tol = self.goal.tol
        earlier_gap = self._best_gap()
        kind = self._augmented(self._now.augmentation)
        self._round(kind, rng)

        is_gap_lagging = max(_NARROWER * earlier_gap, tol) < self._best_gap() < math.inf
        if is_gap_lagging:
            self.state = self._with_least_squares_bound(rng)

        # The value's error is of second order in the violation, but that of G' and the multipliers is not.
        n_settling_rounds = _MOST_SETTLING_ROUNDS if can_slide(kind, self._now.smooth.atoms) else 0
        for _ in range(n_settling_rounds):
            if self._best_gap() > tol or self._violation(kind) <= tol or is_out_of_time():
                break
            self._move_multipliers(kind, rng)
            kind = self._augmented(self._now.augmentation)
            self._round(kind, rng)

        is_bound_beaten = self.best.lower_bound > self.best.atoms.value + self._doubt(self.best.atoms)
        if self._best_gap() <= tol or is_bound_beaten:
            self.state = self._with_confirmed_bound(rng)

        gap = self._best_gap()
        logger.debug("constraints: best feasible value %.15g, gap %.2e", self.best.atoms.value, gap)
        self.state = self._now.with_original(gaps=[*self.best.gaps, gap])
        if gap > tol and self._is_solved(kind):
            self._move_multipliers(kind, rng)

    def _round(self, kind: Kind, rng: np.random.Generator) -> None:
        """One round on the augmented problem `kind`. Keep what it improves."""
        smooth = rounds.descend(kind, self._now.smooth, self.goal.tol)
        smooth = rounds.survey(kind, smooth, _UNCONFIRMED, rng)
        self.state = dataclasses.replace(self._now, smooth=smooth)
        # The bound comes first, because its multipliers say what a measure's violations are worth.
        self.state = self._with_rounds_bound(kind)
        self.state = self._with_rounds_measure(kind)

    def _move_multipliers(self, kind: Kind, rng: np.random.Generator) -> None:
        """Go on from `kind` to the next augmented problem, or begin again with limits that can be met."""
        is_slow = self._is_slow(kind)
        found = self._within_leeway(kind) if is_slow else None
        if found is not None:
            self.rows = self.rows.moved_to(found.points, found.weights)
            self.state = self._begun_again(found)
        else:
            self.state = self._stepped(kind, rng, is_slow=is_slow)

    def has_stalled(self) -> bool:
        gaps = self.best.gaps
        if self._is_limited_by_rounding():
            return True
        patience = _PATIENCE_WITHOUT_SLIDING if self._now.smooth.recent_points else _PATIENCE
        if len(gaps) <= patience:
            return False
        # With no feasible measure yet there is no gap, and only the stiffening can show progress.
        is_seeking = math.isinf(gaps[-1]) and self._now.n_stiffenings < _MOST_STIFFENINGS
        is_narrowing = min(gaps[-patience:]) < _NARROWER * min(gaps[:-patience])
        return len(gaps) >= _MOST_ROUNDS or not (is_seeking or is_narrowing)

    def conclusion(self, rng: np.random.Generator) -> RoundState:
        if not self.best.gaps:
            self.advance(rng)
        best = self.best
        if math.isfinite(best.atoms.value):
            return dataclasses.replace(best, atoms=self._on_fewest_atoms(best.atoms))
        nearest = self._now.smooth.atoms
        if self.has_stalled():
            require_feasible(self._first_kind, self.rows, nearest.points, rng)
        return dataclasses.replace(best, atoms=self.kind.atoms(nearest.points, nearest.weights))

    def certifying_variation(self) -> Variation:
        dual = self._now.dual_measure
        return self._augmented(dual.augmentation).objective.restrict(dual.points).variation(dual.weights)

    def gap(self, atoms: Atoms, lower_bound: float) -> float:
        """As the kind's, widened by what the violations and their rounding could do to the value."""
        lower_bound = max(min(lower_bound, atoms.value) - self._doubt(atoms), self.kind.least_value)
        gap = self.kind.gap(atoms, lower_bound)
        # The multipliers' terms may cancel in the bound, which then has their size and not the value's.
        terms = self._multiplier_terms(self.rows.term_sizes(atoms.points, atoms.weights))
        floor = min(_CANCELLING_FLOOR * terms, self.kind.near_zero(atoms))
        if math.isfinite(gap) and floor > abs(atoms.value):
            return min(gap, max(atoms.value - lower_bound, 0.0) / floor)
        return gap

    def failed_checks(self, atoms: Atoms, lower_bound: float) -> tuple[str, ...]:
        rows, measure = self._stated_rows, (atoms.points, atoms.weights)
        violations = np.abs(rows.violations(rows.residuals(*measure)))
        allowed = rows.tolerances(*measure) + rows.leeway
        # The gap answers for a larger violation, once a feasible measure has shown what the rows are worth.
        if self.state is not None and math.isfinite(self.best.atoms.value):
            allowed = allowed + _GIVEN_VIOLATION * rows.term_sizes(*measure)
        is_broken = (violations > allowed).any(axis=1)
        if is_broken.any():
            broken = np.unique(rows.owners[is_broken]).tolist()
            worst = max(float(self.violations(atoms)[index].max()) for index in broken)
            return (f"the measure violates {rows.described(broken)}, by up to {worst:.3g}",)
        if drowned := np.unique(rows.owners[drowned_rows(rows)]).tolist():
            return (f"rounding hides what {rows.described(drowned)} adds to the other rows; {ADVICE}",)
        slack = self._multiplier_terms(violations + rows.roundings(*measure))
        smooth_kind = self._first_kind.with_objective(closest_stand_in(self.kind.objective, 0))
        return failed_checks(
            self.kind, smooth_kind, atoms, lower_bound - slack, self.goal.tol, may_reweigh=False
        )

    def cause_of_stall(self) -> str | None:
        atoms = self.best.atoms
        if math.isfinite(atoms.value) and self.gap(atoms, atoms.value) > self.goal.tol:
            return f"the constraints' rounding could move the value by {self._doubt(atoms):.1g}; {ADVICE}"
        return super().cause_of_stall()

    def multipliers(self) -> tuple[Array, ...]:
        return self.rows.multipliers_for_user(self._best_multipliers())

    def violations(self, atoms: Atoms) -> tuple[Array, ...]:
        return self._stated_rows.violations_for_user(atoms.points, atoms.weights)

    def _best_multipliers(self) -> Array:
        """Those of the best bound, (m, q)."""
        if self.state is None:
            return self._first.multipliers
        dual = self._now.dual_measure
        if self._known_multipliers is None or self._known_multipliers[0] is not dual:
            kind = self._augmented(dual.augmentation)
            self._known_multipliers = dual, self._multipliers_at(kind, dual.points, dual.weights)
        return self._known_multipliers[1]

    @property
    def _now(self) -> ConstrainedState:
        assert self.state is not None
        return self.state

    def _fresh_state(self, smooth: RoundState, best: Atoms) -> ConstrainedState:
        return ConstrainedState(
            augmentation=self._first,
            smooth=smooth,
            original=dataclasses.replace(smooth, atoms=best),
            dual_measure=DualMeasure(self._first, smooth.atoms.points, smooth.atoms.weights),
            stiffness=self._first_stiffness,
        )

    def _unconstrained(self, level: int) -> Kind:
        """The problem without its constraints, under G's smooth approximation of that level."""
        return self.kind.with_objective(closest_stand_in(self.kind.objective, level))

    def _augmented(self, augmentation: Augmentation) -> Kind:
        objective = closest_stand_in(self.kind.objective, augmentation.level)
        augmented = Augmented(objective, self.rows, augmentation)
        # Multipliers that cancel one another magnify the rows' rounding.
        atoms = self._now.smooth.atoms
        rounding = np.sum(np.abs(augmentation.multipliers) * self.rows.roundings(atoms.points, atoms.weights))
        size = self._size_of_value(atoms)
        if rounding < size:
            augmented.precision = max(objective.precision, rounding / size)
        return self._first_kind.with_objective(augmented)

    def _size_of_value(self, atoms: Atoms) -> float:
        """The value's own size or, if that is larger, its distance from the baseline."""
        return max(self.kind.objective.magnitude(atoms.value), abs(self.kind.baseline - atoms.value))

    def _multipliers_at(self, kind: Kind, points: Array, weights: Array) -> Array:
        assert isinstance(kind.objective, Augmented)
        return -kind.objective.term.loss.gradient(self.rows.features.table(points).T @ weights)

    def _multiplier_terms(self, sizes: Array) -> float:
        return float(np.sum(np.abs(self._best_multipliers()) * sizes))

    def _doubt(self, atoms: Atoms) -> float:
        """How far the violations of `atoms`, and the rounding in them, could move the value."""
        violations = np.abs(self.rows.violations(self.rows.residuals(atoms.points, atoms.weights)))
        excess = np.maximum(violations - self.rows.leeway, 0.0)
        return self._multiplier_terms(excess + self.rows.roundings(atoms.points, atoms.weights))

    def _best_gap(self) -> float:
        return self.gap(self.best.atoms, self.best.lower_bound)

    def _is_limited_by_rounding(self) -> bool:
        """Whether the rounding alone keeps the gap above tol, and is most of the gap."""
        atoms = self.best.atoms
        if not (self.best.gaps and math.isfinite(atoms.value)):
            return False
        rounding = self._multiplier_terms(self.rows.roundings(atoms.points, atoms.weights))
        rest = abs(atoms.value - self.best.lower_bound) + self._doubt(atoms) - rounding
        return rest <= rounding and self.gap(atoms, atoms.value) > self.goal.tol

    def _margin(self, atoms: Atoms) -> float:
        """Values this close to that of `atoms` count as equal. The later of two is then the more exact."""
        return _EQUAL_SHARE * self.goal.tol * self.kind.objective.magnitude(atoms.value)

    def _with_rounds_bound(self, kind: Kind) -> ConstrainedState:
        """The state with the last round's bound, unless that is worse than the best."""
        state = self._now
        if not state.smooth.lower_bound >= self.best.lower_bound - self._margin(state.smooth.atoms):
            return state
        centre = rounds.centre_of(kind, state.smooth)
        source = DualMeasure(state.augmentation, centre.points, centre.weights)
        return state.with_bound(state.smooth.lower_bound, source)

    def _with_rounds_measure(self, kind: Kind) -> ConstrainedState:
        """The state with the last round's measure, moved onto the rows, unless the best is better."""
        state = self._now
        found = self._feasible_near(kind, state.smooth.atoms)
        if found is None or not math.isfinite(found.value):
            return state
        to_beat = self.best.atoms.value + self._doubt(self.best.atoms) + self._margin(state.smooth.atoms)
        return state.with_original(atoms=found) if found.value + self._doubt(found) <= to_beat else state

    def _with_least_squares_bound(self, rng: np.random.Generator) -> ConstrainedState:
        """The state with the bound from the multipliers that suit the best measure, if that is better."""
        state = self._now
        points, weights = self.best.atoms.points, self.best.atoms.weights
        if not len(points) or is_out_of_time():
            return state
        soft = Augmentation(state.augmentation.level, self._best_multipliers(), _SOFTER * self._first.root)
        kind = self._augmented(soft)
        is_binding = self.rows.binding(soft.multipliers)
        fitted = least_squares_multipliers(
            kind, self.rows, kind.atoms(points, weights), soft.multipliers, is_binding
        )
        soft = dataclasses.replace(soft, multipliers=fitted)
        kind = self._augmented(soft)
        atoms = kind.atoms(points, weights)
        certificate = certificate_for(kind, atoms, atoms, rng, _UNCONFIRMED)
        if certificate.lower_bound > self.best.lower_bound:
            return state.with_bound(certificate.lower_bound, DualMeasure(soft, points, weights))
        return state

    def _with_confirmed_bound(self, rng: np.random.Generator) -> ConstrainedState:
        """The state with the best bound found again, by the longest search."""
        dual = self._now.dual_measure
        kind = self._augmented(dual.augmentation)
        # The bound may be older than the best measure, whose atoms may sit on a peak that it missed.
        atoms = kind.atoms(dual.points, dual.weights)
        best = self.best.atoms
        confirmed = thorough_certificate(
            kind, atoms, rng, lambda bound: self.gap(best, bound) <= self.goal.tol, anchors=best.points
        )
        if confirmed.is_cut_short:
            return self._now
        state = self._now.with_original(lower_bound=confirmed.lower_bound, is_proven=confirmed.is_proven)
        candidates = confirmed.violators[: rounds.MOST_CANDIDATES]
        return dataclasses.replace(state, smooth=dataclasses.replace(state.smooth, candidates=candidates))

    def _feasible_near(self, kind: Kind, atoms: Atoms) -> Atoms | None:
        """A measure of few atoms that meets the constraints, from the augmented problem's."""
        atoms = fewest_atoms(kind, atoms)
        multipliers = self._multipliers_at(kind, atoms.points, atoms.weights)
        tidy = kind.atoms(*kind.objective.restore(atoms.points, atoms.weights))
        found = self._moved_onto_rows(kind, tidy, multipliers)
        # The objective tidies a measure with no regard for the constraints, which can undo the round's work.
        margin = self._margin(atoms)
        if tidy.value <= atoms.value + margin:
            return found
        plain = self._moved_onto_rows(kind, atoms, multipliers)
        if found is None or (plain is not None and plain.value < found.value - margin):
            return plain
        return found

    def _moved_onto_rows(
        self, kind: Kind, atoms: Atoms, multipliers: Array, leeway: Array | float = 0.0
    ) -> Atoms | None:
        for may_move in (kind.objective.is_smooth, not kind.objective.is_smooth):
            measure = restored(kind, self.rows, atoms, multipliers, may_move=may_move, leeway=leeway)
            if measure is not None:
                return self.kind.atoms(*measure)
        return None

    def _on_fewest_atoms(self, atoms: Atoms) -> Atoms:
        """The same prediction and integrals from as few atoms as Carathéodory allows, if that is no worse."""
        if len(atoms.points) < 2 or is_out_of_time():
            return atoms
        augmentation = self._now.dual_measure.augmentation
        smooth_kind = self._unconstrained(augmentation.level)
        directions = unit_rows(atoms.weights)
        slopes = row_dot(smooth_kind.objective.restrict(atoms.points).gradient(atoms.weights), directions)
        prices = self.kind.price(atoms).at(atoms.points)[0]
        integrands = self.rows.features.table(atoms.points)[:, :, None] * directions[:, None]
        also_kept = np.column_stack([slopes + prices, integrands.reshape(len(slopes), -1)])
        fewer = independent_atoms(smooth_kind, atoms, also_kept)
        if fewer is atoms:
            return atoms
        kind = self._augmented(augmentation)
        measure = restored(kind, self.rows, fewer, self._best_multipliers(), may_move=False)
        if measure is None:
            return atoms
        fewer = self.kind.atoms(*measure)
        margin = _EQUAL_SHARE * self.goal.tol * self.kind.gap_scale(atoms, self.best.lower_bound)
        return fewer if fewer.value <= atoms.value + margin else atoms

    def _is_solved(self, kind: Kind) -> bool:
        """Whether the augmented problem is solved well enough for its multipliers to move."""
        assert isinstance(kind.objective, Augmented)
        smooth = self._now.smooth
        multipliers = self._multipliers_at(kind, smooth.atoms.points, smooth.atoms.weights)
        promised = kind.objective.term.loss.proximal_term(multipliers)
        enough = _SOLVED_SHARE * self.goal.tol
        if smooth.atoms.value - smooth.lower_bound <= _INEXACTNESS * promised or smooth.gaps[-1] <= enough:
            return True
        # Where the rounding is above tol, a round that gains no more than that is the last that helps.
        precision = kind.objective.precision
        gain = smooth.values[-2] - smooth.values[-1] if len(smooth.values) > 1 else math.inf
        if precision > enough and gain <= precision * kind.objective.magnitude(smooth.atoms.value):
            return True
        return rounds.has_stalled(kind, smooth, enough)

    def _misses(self, kind: Kind) -> Array:
        """The round's residuals of the equalities, and of the inequalities that have a multiplier, (m, q)."""
        atoms = self._now.smooth.atoms
        augmentation = self._now.augmentation
        step = self._multipliers_at(kind, atoms.points, atoms.weights) - augmentation.multipliers
        return augmentation.root.T @ (augmentation.root @ step)

    def _violation(self, kind: Kind) -> float:
        """The largest of those misses, over the size of its terms."""
        atoms = self._now.smooth.atoms
        sizes = self.rows.term_sizes(atoms.points, atoms.weights)
        return float(np.abs(self._misses(kind) / np.where(sizes > 0, sizes, 1.0)).max())

    def _is_slow(self, kind: Kind) -> bool:
        """Whether the last move of the multipliers has left much of the violation."""
        atoms = self._now.smooth.atoms
        # A stiffer metric would only magnify misses that are rounding.
        is_met = (np.abs(self._misses(kind)) <= self.rows.tolerances(atoms.points, atoms.weights)).all()
        return self._violation(kind) > _SLOW * self._now.violation and not is_met

    def _stepped(self, kind: Kind, rng: np.random.Generator, *, is_slow: bool) -> ConstrainedState:
        """The state with the multipliers moved, and a stiffer metric or a closer G if that is due."""
        state = self._now
        atoms = state.smooth.atoms
        root = state.augmentation.root
        candidates = state.smooth.candidates
        if is_slow and state.n_stiffenings < _MOST_STIFFENINGS:
            root, stiffness = stiffened(kind, root, state.stiffness, self.rows, atoms, self._misses(kind))
            if state.n_stiffenings == _STIFFENINGS_BEFORE_DOUBT and math.isinf(self.best.atoms.value):
                scouted = require_feasible(kind, self.rows, atoms.points, rng)
                candidates = np.concatenate([scouted, candidates])
            state = dataclasses.replace(state, stiffness=stiffness, n_stiffenings=state.n_stiffenings + 1)

        violation = self._violation(kind)
        level = state.augmentation.level + self._needs_closer_approximation()
        logger.debug(
            "constraints: violation %.2e, stiffness %.2e, level %d", violation, state.stiffness, level
        )
        augmentation = Augmentation(level, self._multipliers_at(kind, atoms.points, atoms.weights), root)
        revalued = self._augmented(augmentation).atoms(atoms.points, atoms.weights)
        smooth = dataclasses.replace(
            state.smooth, atoms=revalued, candidates=candidates, lower_bound=-math.inf, values=[], gaps=[]
        )
        return dataclasses.replace(state, augmentation=augmentation, smooth=smooth, violation=violation)

    def _within_leeway(self, kind: Kind) -> Atoms | None:
        """A measure that misses the rows only by the rounding of float32 limits, if that is worth little.

        Such numbers can conflict in their last digits, as shares that add up to 1 + 1e-8 do.
        """
        leeway = self.rows.leeway
        if self.rows is not self._stated_rows or not leeway.any():
            return None
        misses = self._misses(kind)
        if math.isfinite(self.best.atoms.value) and np.linalg.norm(misses) > np.linalg.norm(leeway):
            return None
        state = self._now
        atoms = fewest_atoms(kind, state.smooth.atoms)
        multipliers = self._multipliers_at(kind, atoms.points, atoms.weights)
        found = self._moved_onto_rows(kind, atoms, multipliers, leeway)
        if found is None or not math.isfinite(found.value):
            return None
        moved = self.rows.moved_to(found.points, found.weights)
        # The round's multipliers have been chasing the conflict, so they say nothing of the move's worth.
        smooth_kind = self._unconstrained(state.augmentation.level)
        is_binding = self.rows.binding(multipliers)
        prices = least_squares_multipliers(smooth_kind, moved, found, np.zeros_like(leeway), is_binding)
        worth = np.sum(np.abs(prices * (moved.limits - self.rows.limits)))
        return None if worth > _SINGLE_TOL * self._size_of_value(found) else found

    def _begun_again(self, feasible: Atoms) -> ConstrainedState:
        """A first state at a `feasible` measure, which keeps only the record of the gaps."""
        revalued = self._augmented(self._first).atoms(feasible.points, feasible.weights)
        smooth = RoundState(atoms=revalued, candidates=feasible.points[:0])
        return self._fresh_state(smooth, feasible).with_original(gaps=self.best.gaps)

    def _needs_closer_approximation(self) -> bool:
        """Whether most of the gap is the distance from G to its smooth approximation."""
        level = self._now.augmentation.level
        if self.kind.objective.stand_in(level + 1) is None:
            return False
        atoms = self.best.atoms
        smooth_kind = self._unconstrained(level)
        smooth_value = smooth_kind.atoms(atoms.points, atoms.weights).value
        return bool(atoms.value - smooth_value > smooth_value - self.best.lower_bound)
