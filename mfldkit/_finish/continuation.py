"""Smoothing with continuation, for an objective that is not smooth in the measure, such as E-optimality.

`Smoothing` supplies smooth approximations from below, each closer than the last, also for maxima and bounds.
Each one is solved by ordinary rounds, from the last one's answer. After every round its measure and its bound
are translated for the original objective, and the best of each is kept.

Source: Nesterov, "Smooth minimization of non-smooth functions", 2005, doi:10.1007/s10107-004-0552-5.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np

from mfldkit._finish import rounds
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.certificate import Certificate, certificate_for, thorough_certificate
from mfldkit._finish.constraints.smoothing import UNCONFIRMED, Approximation, Smoothing
from mfldkit._finish.games import against_terms
from mfldkit._finish.kinds import Kind
from mfldkit._finish.loop import Finish, Goal
from mfldkit._finish.rounds import RoundState
from mfldkit._finish.weights import fewest_atoms
from mfldkit._interfaces.variation import Variation
from mfldkit._model.maximum import Maximum
from mfldkit._model.upper_bounds import UpperBounds
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.logs import logger

# Shares of tol.
_LEVEL_SHARE = 1 / 2  # to which an approximation is solved; the other half is for its distance from G
_LAST_LEVEL_SHARE = 1 / 10  # for the last one, since nothing else can narrow the gap
_CLEARLY_BETTER = 1 / 2  # within it, the later measure is kept, since it is less biased

# From this level on, closer approximations are given up after this many rounds with no narrower gap.
_FIRST_DOUBTED_LEVEL = 4
_PATIENCE = 8


@dataclass(frozen=True)
class DualPoint(Approximation):
    """A measure whose first variation, under the approximation of one level, gives a bound."""

    points: Array
    weights: Array


@dataclass(frozen=True, kw_only=True)
class ContinuationState(Approximation):
    """Everything but the Generator that the next round depends on."""

    smooth: RoundState
    """The rounds on this level's approximation."""
    original: RoundState
    """The best measure and bound for the original objective. Its gaps are the run's."""
    dual_point: DualPoint
    """Where that bound comes from."""


class Continuation(Finish[ContinuationState]):
    """Rounds on an objective's smooth approximations."""

    def __init__(self, kind: Kind, goal: Goal, bounds: UpperBounds | None = None) -> None:
        super().__init__(kind, goal)
        self._smoothing = Smoothing(kind, bounds)
        self._first = self._smoothing.guided(self._smoothing.objective(Approximation(0)))

    @property
    def smooth_kind(self) -> Kind:
        return self._first

    @property
    def best(self) -> RoundState:
        return self._now.original

    def begin(self, points: Array, weights: Array | None, rng: np.random.Generator) -> None:
        smooth = rounds.begin(self._first, points, weights, rng)
        start = smooth.atoms
        value = self._smoothing.atoms(start.points, start.weights).value
        self.state = ContinuationState(
            level=0,
            smooth=smooth,
            original=dataclasses.replace(smooth, atoms=dataclasses.replace(start, value=value)),
            dual_point=DualPoint(0, start.points, start.weights),
        )

    def begin_without_exploring(self, points: Array, rng: np.random.Generator) -> None:
        objective = self.kind.objective
        if not isinstance(objective, Maximum) or self.kind.penalty or self._smoothing.bounds:
            return
        equilibrium = against_terms(objective, rng)
        if equilibrium is not None:
            points, weights, worst = equilibrium
            self.begin(points, weights, rng)
            state = dataclasses.replace(self._now, level=1, centres=[worst])
            self.state = dataclasses.replace(
                state, smooth=rounds.begin(self._kind_at(state), points, weights, rng)
            )

    def resume(self, state: ContinuationState) -> None:
        self.state = dataclasses.replace(state, original=dataclasses.replace(state.original, is_proven=False))

    def advance(self, rng: np.random.Generator) -> None:
        self.state = self._round(
            self._next_level(self._now, rng) if self._level_is_solved() else self._now, rng
        )

    def has_stalled(self) -> bool:
        if not self._level_is_solved():
            return False
        level, gaps = self._now.level, self.best.gaps
        is_narrowing = min(gaps[-_PATIENCE:]) < min(gaps[:-_PATIENCE], default=math.inf)
        is_seeking = self._smoothing.bounds is not None and math.isinf(self.best.atoms.value)
        return self._is_last(level) or (level >= _FIRST_DOUBTED_LEVEL and not (is_narrowing or is_seeking))

    def conclusion(self, rng: np.random.Generator) -> RoundState:
        if not self.best.gaps:
            self.advance(rng)
        # A measure that breaks a bound has its value again, and fails its check.
        atoms = self.best.atoms
        return dataclasses.replace(self.best, atoms=self.kind.atoms(atoms.points, atoms.weights))

    def certifying_variation(self) -> Variation:
        dual = self._now.dual_point
        return self._smoothing.objective(dual).restrict(dual.points).variation(dual.weights)

    def failed_checks(self, atoms: Atoms, lower_bound: float) -> tuple[str, ...]:
        faults = self._smoothing.failed_checks(self._first, atoms, lower_bound, self.goal.tol)
        return faults or super().failed_checks(atoms, lower_bound)

    def multipliers(self) -> tuple[Array, ...]:
        dual = self._now.dual_point
        return self._smoothing.multipliers(dual, dual.points, dual.weights, ())

    def least_favourable(self) -> Array | None:
        dual = self._now.dual_point
        return self._smoothing.least_favourable(dual, dual.points, dual.weights)

    def violations(self, atoms: Atoms) -> tuple[Array, ...]:
        return self._smoothing.violations(atoms, ())

    @property
    def _now(self) -> ContinuationState:
        assert self.state is not None
        return self.state

    def _kind_at(self, level: Approximation) -> Kind:
        return self._first.with_objective(self._smoothing.objective(level))

    def _next_level(self, state: ContinuationState, rng: np.random.Generator) -> ContinuationState:
        found = state.smooth.atoms
        if math.isinf(state.original.atoms.value):
            self._smoothing.require_attainable(state, state.smooth, self._first.with_objective, rng)
        reported = found if self._smoothing.bounds is None else self._reported(self._kind_at(state), found)
        level = state.level + (not self._smoothing.only_recentres(state.original, state.smooth))
        centres = self._smoothing.next_centres(state, level, found, reported)
        state = dataclasses.replace(state, level=level, centres=centres)
        logger.debug("continuation: on to smooth approximation %d", state.level + 1)
        return dataclasses.replace(
            state, smooth=rounds.begin(self._kind_at(state), found.points, found.weights, rng)
        )

    def _round(self, state: ContinuationState, rng: np.random.Generator) -> ContinuationState:
        level, kind = state.level, self._kind_at(state)
        smooth = rounds.descend(kind, state.smooth, self.goal.tol)
        smooth = rounds.survey(kind, smooth, UNCONFIRMED, rng)

        atoms = self._better_measure(kind, smooth.atoms, state.original.atoms)
        bound = _translated_bound(kind, smooth, rng)
        dual_point = DualPoint(level, smooth.atoms.points, smooth.atoms.weights, centres=state.centres)
        if state.original.lower_bound > bound:
            bound = state.original.lower_bound
            dual_point = state.dual_point

        is_proven = False
        if self.kind.gap(atoms, bound) <= self.goal.tol:
            # The first approximation's bias shows in the weights long after it has left the value.
            if level == 0 and not self._is_last(level):
                return self._round(self._next_level(dataclasses.replace(state, smooth=smooth), rng), rng)
            confirmed = self._confirmed(dual_point, atoms, rng)
            bound = confirmed.lower_bound
            is_proven = confirmed.is_proven
            smooth = dataclasses.replace(smooth, candidates=confirmed.violators[: rounds.MOST_CANDIDATES])

        gaps = [*state.original.gaps, self.kind.gap(atoms, bound)]
        logger.debug("continuation: the original's value is %.15g, and its gap %.2e", atoms.value, gaps[-1])
        original = dataclasses.replace(
            state.original, atoms=atoms, lower_bound=bound, is_proven=is_proven, gaps=gaps
        )
        return dataclasses.replace(state, smooth=smooth, original=original, dual_point=dual_point)

    def _better_measure(self, kind: Kind, found: Atoms, earlier: Atoms) -> Atoms:
        """An approximation's measure as one for the original, unless the earlier one is clearly better."""
        atoms = self._reported(kind, found)
        if (
            earlier.value < atoms.value
            and self.kind.gap(atoms, earlier.value) > _CLEARLY_BETTER * self.goal.tol
        ):
            return earlier
        return atoms

    def _reported(self, kind: Kind, found: Atoms) -> Atoms:
        """The measure as the objective would tidy it, unless that spoils the other terms or the bounds."""
        found = fewest_atoms(kind, found)
        tidy = self._smoothing.atoms(*kind.objective.restore(found.points, found.weights))
        if not self._smoothing.has_envelopes:
            return tidy
        plain = self._smoothing.atoms(found.points, found.weights)
        is_spoilt = (
            plain.value < tidy.value and self.kind.gap(tidy, plain.value) > _LAST_LEVEL_SHARE * self.goal.tol
        )
        is_defined = math.isfinite(self.kind.atoms(found.points, found.weights).value)
        return plain if is_spoilt or (is_defined and math.isinf(tidy.value)) else tidy

    def _confirmed(self, dual_point: DualPoint, best: Atoms, rng: np.random.Generator) -> Certificate:
        """The original's bound again, by the longest search."""
        kind = self._kind_at(dual_point)
        atoms = kind.atoms(dual_point.points, dual_point.weights)
        translated = functools.partial(kind.objective.original_bound, atoms.points, atoms.weights)
        certificate = thorough_certificate(
            kind, atoms, rng, lambda bound: self.kind.gap(best, translated(bound)) <= self.goal.tol
        )
        if certificate.is_cut_short:
            return certificate
        return dataclasses.replace(certificate, lower_bound=translated(certificate.lower_bound))

    def _level_is_solved(self) -> bool:
        kind, smooth = self._kind_at(self._now), self._now.smooth
        if not smooth.gaps:
            return False
        enough = max(kind.objective.default_tol, _LEVEL_SHARE * self.goal.tol)
        if self._is_last(self._now.level):
            enough = _LAST_LEVEL_SHARE * self.goal.tol
        return smooth.gaps[-1] <= enough or rounds.has_stalled(kind, smooth, enough)

    def _is_last(self, level: int) -> bool:
        return not self._smoothing.has_level(level + 1)


def _translated_bound(kind: Kind, smooth: RoundState, rng: np.random.Generator) -> float:
    """The bound for the original that the first variation at the round's own measure gives."""
    atoms = smooth.atoms
    bound = smooth.lower_bound
    if is_out_of_time():  # the bound may be an earlier round's, which this measure does not translate
        return smooth.lower_bound
    if len(smooth.recent_points) > 1:  # that bound came from an average of measures
        bound = certificate_for(kind, atoms, atoms, rng, UNCONFIRMED).lower_bound
    return kind.objective.original_bound(atoms.points, atoms.weights, bound)
