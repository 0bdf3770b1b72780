"""The finishing loop as a run sees it: a state that advances by rounds, and can be concluded at any time."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from mfldkit._finish import renewal, rounds
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.audit import failed_checks
from mfldkit._finish.certificate import certificate_for
from mfldkit._finish.kinds import Kind
from mfldkit._finish.lattice_start import may_need_no_slide
from mfldkit._finish.merge import absorbed
from mfldkit._finish.rounds import RoundState
from mfldkit._finish.slide import can_slide
from mfldkit._finish.stalls import cause_of_stall
from mfldkit._finish.weights import fewest_atoms
from mfldkit._interfaces.variation import Variation
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

State = TypeVar("State")

_HURRIED_TOL = 1e-2  # for the one descent of a run that is stopped before its first round
_TIDYING_SHARE = 0.01  # of the room, so that the value hardly depends on tol
_SAME_GAP = 1.01  # a restored measure may widen an open gap by this factor


@dataclass(frozen=True)
class Goal:
    """A run is done once its gap is within `tol`, or its value is at most `target`."""

    tol: float
    target: float


class Finish(ABC, Generic[State]):
    """Rounds on one problem. `state` is None until `begin`, and is all that a checkpoint needs."""

    def __init__(self, kind: Kind, goal: Goal) -> None:
        self.kind = kind
        self.goal = goal
        self.state: State | None = None

    @property
    def smooth_kind(self) -> Kind:
        """The problem of the first round, which is also the one to explore."""
        return self.kind

    @property
    def renews(self) -> bool:
        """Whether the rounds begin with renewals, which do much of an exploration's work."""
        return False

    @property
    @abstractmethod
    def best(self) -> RoundState:
        """The best measure and bound so far, with the gap after each round."""

    @abstractmethod
    def begin(self, points: Array, weights: Array | None, rng: np.random.Generator) -> None:
        """Start from a cloud of particles, with or without their weights."""

    def begin_without_exploring(self, points: Array, rng: np.random.Generator) -> None:
        """Start from random `points` if exploring could add nothing. Otherwise `state` stays None."""

    @abstractmethod
    def resume(self, state: State) -> None:
        """Go on from a stored state, whose values have been checked. No stored proof is trusted."""

    @abstractmethod
    def advance(self, rng: np.random.Generator) -> None:
        """Make one round."""

    @abstractmethod
    def has_stalled(self) -> bool:
        """Whether more rounds are unlikely to help."""

    @abstractmethod
    def conclusion(self, rng: np.random.Generator) -> RoundState:
        """The measure to report, with a bound, however few rounds there have been."""

    @abstractmethod
    def certifying_variation(self) -> Variation:
        """The first variation behind the bound."""

    def gap(self, atoms: Atoms, lower_bound: float) -> float:
        """The relative gap to report."""
        return self.kind.gap(atoms, lower_bound)

    def failed_checks(self, atoms: Atoms, lower_bound: float) -> tuple[str, ...]:
        """The reasons to distrust a result with these atoms and this bound."""
        return failed_checks(self.kind, self.smooth_kind, atoms, lower_bound, self.goal.tol)

    def cause_of_stall(self) -> str | None:
        """What made the rounds stall, if a test can tell."""
        return cause_of_stall(self.smooth_kind, self.best.atoms)

    def multipliers(self) -> tuple[Array, ...]:
        """Those of the constraints, as a result reports them."""
        return ()

    def least_favourable(self) -> Array | None:
        """The weights on the terms of the objective's maxima that give the bound, if it has any."""
        return None

    def violations(self, atoms: Atoms) -> tuple[Array, ...]:
        """By how much `atoms` miss each constraint."""
        return ()


class SlidingFrankWolfe(Finish[RoundState]):
    """Rounds on the objective itself."""

    _has_descended = False

    @property
    def renews(self) -> bool:
        return renewal.can_renew(self.kind)

    @property
    def best(self) -> RoundState:
        assert self.state is not None
        return self.state

    def begin(self, points: Array, weights: Array | None, rng: np.random.Generator) -> None:
        self.state = rounds.begin(self.kind, points, weights, rng)

    def resume(self, state: RoundState) -> None:
        self.state = state
        if not state.is_proven:
            return
        # A Generator of its own leaves the rest of the run as it would have been.
        rng = np.random.default_rng(0)
        again = certificate_for(self.kind, state.atoms, state.atoms, rng, self.goal.tol, prove=True)
        gap = self.kind.gap(state.atoms, again.lower_bound)
        if not again.is_proven or gap > max(self.goal.tol, _SAME_GAP * state.gaps[-1]):
            self.state = dataclasses.replace(
                state,
                candidates=again.violators,
                lower_bound=again.lower_bound,
                is_proven=again.is_proven,
                gaps=[*state.gaps[:-1], gap],
            )

    def advance(self, rng: np.random.Generator) -> None:
        kind, goal = self.kind, self.goal
        if not self.best.gaps and kind.objective.is_smooth and kind.guide.replaces_chance:
            self.state = rounds.sharpened(kind, self.best, rng)
        # The descent is kept first, so that it is not lost if the search is interrupted.
        if self.renews and not rounds.is_surveyed(kind, self.best):
            self.state, renews_again = rounds.renew(kind, self.best, goal.tol, goal.target, rng)
        elif not self.best.gaps and may_need_no_slide(kind, self.best.atoms):
            renews_again = False
        else:
            self.state, renews_again = rounds.descend(kind, self.best, goal.tol, goal.target), False
        self._has_descended = True
        if self.best.atoms.value <= goal.target:
            return
        if renews_again:
            self.state = rounds.without_survey(kind, self.best)
        else:
            self.state = rounds.survey(kind, self.best, goal.tol, rng)

    def has_stalled(self) -> bool:
        return rounds.has_stalled(self.kind, self.best, self.goal.tol)

    def conclusion(self, rng: np.random.Generator) -> RoundState:
        kind, goal, state = self.kind, self.goal, self.best
        if self.renews and state.atoms.value <= goal.target:
            # The whole run may have cost less than tidying and searching on all the data would.
            return dataclasses.replace(state, lower_bound=max(state.lower_bound, kind.least_value))
        if not (state.gaps or self._has_descended) and state.atoms.value > goal.target:
            state = rounds.descend(kind, state, max(goal.tol, _HURRIED_TOL))
        # Fewer atoms may cost a little of the room that the gap has left.
        room = _TIDYING_SHARE * max(goal.tol - kind.gap(state.atoms, state.lower_bound), 0.0)
        allowed = state.atoms.value + room * kind.gap_scale(state.atoms, state.lower_bound)
        if self._met_target_without_newton(state) and kind.objective.is_smooth:
            fewer = absorbed(kind, state.atoms)  # a full reduction would cost as much as the descent did
        else:
            fewer = fewest_atoms(kind, state.atoms, allowed)
        atoms = self._restored(fewer, state.lower_bound)
        if atoms.value > goal.target >= state.atoms.value:  # tidying must not lose a target that was met
            atoms = state.atoms
        state = dataclasses.replace(state, atoms=atoms)

        if not self._needs_last_search(state):
            return state
        certificate = certificate_for(kind, atoms, atoms, rng, goal.tol, prove=True)
        if certificate.is_cut_short:
            certificate = rounds.earlier_bound(state, certificate)
        return dataclasses.replace(
            state, lower_bound=certificate.lower_bound, is_proven=certificate.is_proven
        )

    def certifying_variation(self) -> Variation:
        atoms = self.best.atoms
        return self.kind.objective.restrict(atoms.points).variation(atoms.weights)

    def _met_target_without_newton(self, state: RoundState) -> bool:
        return state.atoms.value <= self.goal.target and not can_slide(self.kind, state.atoms)

    def _needs_last_search(self, state: RoundState) -> bool:
        kind = self.kind
        if not state.gaps or (self.renews and not rounds.is_surveyed(kind, state)):
            return True
        if self._met_target_without_newton(state):
            return False  # the last round's bound came from a full search, and still holds
        # A gap that is still open came from a rough search, so a smooth objective gets a better one.
        is_open = kind.gap(state.atoms, state.lower_bound) > self.goal.tol
        return is_open and not state.is_proven and kind.objective.is_smooth

    def _restored(self, atoms: Atoms, lower_bound: float) -> Atoms:
        """The measure that the objective prefers to report in place of `atoms`, if it is as good."""
        if is_out_of_time():
            return atoms
        points, weights = self.kind.objective.restore(atoms.points, atoms.weights)
        if points is atoms.points and weights is atoms.weights:
            return atoms
        restored = self.kind.atoms(points, weights)
        allowed = max(self.goal.tol, _SAME_GAP * self.kind.gap(atoms, lower_bound))
        return restored if self.kind.gap(restored, lower_bound) <= allowed else atoms
