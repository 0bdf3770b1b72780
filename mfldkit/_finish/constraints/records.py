"""The best feasible measure and the best bound of a constrained run, and the gap between them.

Each method `with_...` returns the state with one of those improved, or the same state.
"""

import dataclasses
import math

import numpy as np

from mfldkit._finish import rounds
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.audit import failed_checks
from mfldkit._finish.certificate import Certificate, certificate_for, thorough_certificate
from mfldkit._finish.constraints.estimates import least_squares_multipliers
from mfldkit._finish.constraints.lagrangian import Augmentation, Lagrangians
from mfldkit._finish.constraints.restoration import restored
from mfldkit._finish.constraints.rounding import ADVICE, drowned_rows
from mfldkit._finish.constraints.smoothing import UNCONFIRMED
from mfldkit._finish.constraints.state import ConstrainedState, DualMeasure
from mfldkit._finish.kinds import Kind
from mfldkit._finish.support import independent_atoms
from mfldkit._finish.weights import fewest_atoms
from mfldkit._model.constraint_rows import ConstraintRows
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import row_dot, unit_rows

_SOFTER = 100  # times the first root: a residual's rounding then hardly changes the multipliers
_EQUAL_SHARE = 1 / 100  # of tol: values that are closer count as equal
_CANCELLING_FLOOR = 1e-6  # of the multipliers' terms in the bound: the least scale of a gap
_GIVEN_VIOLATION = 1e-7  # relative: a measure that came from elsewhere may miss its rows by this much


class Records:
    """Judges measures and bounds for one problem, to the relative gap `tol`."""

    def __init__(self, lagrangians: Lagrangians, tol: float) -> None:
        self._lagrangians = lagrangians
        self._kind = lagrangians.kind
        self._rows = lagrangians.rows
        self._tol = tol
        self._known_multipliers: tuple[DualMeasure, Array] | None = None

    def multipliers(self, state: ConstrainedState | None) -> Array:
        """Those of the best bound, (m, q)."""
        if state is None:
            return self._lagrangians.first.multipliers
        dual = state.dual_measure
        if self._known_multipliers is None or self._known_multipliers[0] is not dual:
            multipliers = self._lagrangians.multipliers_at(dual.augmentation, dual.points, dual.weights)
            self._known_multipliers = dual, multipliers
        return self._known_multipliers[1]

    def doubt(self, state: ConstrainedState | None, atoms: Atoms) -> float:
        """How far the violations of `atoms`, and the rounding in them, could move the value."""
        rows = self._rows
        violations = np.abs(rows.violations(rows.residuals(atoms.points, atoms.weights)))
        excess = np.maximum(violations - rows.leeway, 0.0)
        return self._worth(state, excess + rows.roundings(atoms.points, atoms.weights))

    def gap(self, state: ConstrainedState | None, atoms: Atoms, lower_bound: float) -> float:
        """As the kind's, widened by what the violations and their rounding could do to the value."""
        lower_bound = max(min(lower_bound, atoms.value) - self.doubt(state, atoms), self._kind.least_value)
        gap = self._kind.gap(atoms, lower_bound)
        # The multipliers' terms may cancel in the bound, which then has their size and not the value's.
        terms = self._worth(state, self._rows.term_sizes(atoms.points, atoms.weights))
        floor = min(_CANCELLING_FLOOR * terms, self._kind.near_zero(atoms))
        if math.isfinite(gap) and floor > abs(atoms.value):
            return min(gap, max(atoms.value - lower_bound, 0.0) / floor)
        return gap

    def best_gap(self, state: ConstrainedState) -> float:
        """That between the best measure and the best bound."""
        return self.gap(state, state.original.atoms, state.original.lower_bound)

    def is_limited_by_rounding(self, state: ConstrainedState) -> bool:
        """Whether the rounding alone keeps the gap above tol, and is most of the gap."""
        atoms = state.original.atoms
        if not (state.original.gaps and math.isfinite(atoms.value)):
            return False
        rounding = self._worth(state, self._rows.roundings(atoms.points, atoms.weights))
        rest = abs(atoms.value - state.original.lower_bound) + self.doubt(state, atoms) - rounding
        return rest <= rounding and self.gap(state, atoms, atoms.value) > self._tol

    def failed_checks(
        self, state: ConstrainedState | None, stated: ConstraintRows, atoms: Atoms, lower_bound: float
    ) -> tuple[str, ...]:
        """The reasons to distrust a result with these atoms and this bound, under the `stated` rows."""
        measure = atoms.points, atoms.weights
        violations = np.abs(stated.violations(stated.residuals(*measure)))
        allowed = stated.tolerances(*measure) + stated.leeway
        # The gap answers for a larger violation, once a feasible measure has shown what the rows are worth.
        if state is not None and math.isfinite(state.original.atoms.value):
            allowed = allowed + _GIVEN_VIOLATION * stated.term_sizes(*measure)
        is_broken = (violations > allowed).any(axis=1)
        if is_broken.any():
            broken = np.unique(stated.owners[is_broken]).tolist()
            worst = max(float(stated.violations_for_user(*measure)[index].max()) for index in broken)
            return (f"the measure violates {stated.described(broken)}, by up to {worst:.3g}",)
        if drowned := np.unique(stated.owners[drowned_rows(stated)]).tolist():
            return (f"rounding hides what {stated.described(drowned)} adds to the other rows; {ADVICE}",)
        slack = self._worth(state, violations + stated.roundings(*measure))
        smooth_kind = self._lagrangians.unconstrained(self._lagrangians.first)
        faults = self._lagrangians.smoothing.failed_checks(smooth_kind, atoms, lower_bound, self._tol)
        return faults or failed_checks(
            self._kind, smooth_kind, atoms, lower_bound - slack, self._tol, may_reweigh=False
        )

    def with_rounds_bound(self, state: ConstrainedState, kind: Kind) -> ConstrainedState:
        """The bound of the last round, which was on the augmented problem `kind`."""
        if not state.smooth.lower_bound >= state.original.lower_bound - self.margin(state.smooth.atoms):
            return state
        centre = rounds.centre_of(kind, state.smooth)
        source = DualMeasure(state.augmentation, centre.points, centre.weights)
        return state.with_bound(state.smooth.lower_bound, source)

    def with_rounds_measure(self, state: ConstrainedState, kind: Kind) -> ConstrainedState:
        """The measure of that round, moved onto the rows."""
        return self.with_measure(state, self.feasible_near(state, kind))

    def with_measure(self, state: ConstrainedState, found: Atoms | None) -> ConstrainedState:
        """A measure that meets the rows, if one was `found`."""
        if found is None or not math.isfinite(found.value):
            return state
        best = state.original.atoms
        to_beat = best.value + self.doubt(state, best) + self.margin(state.smooth.atoms)
        is_better = found.value + self.doubt(state, found) <= to_beat
        return state.with_original(atoms=found) if is_better else state

    def with_least_squares_bound(self, state: ConstrainedState, rng: np.random.Generator) -> ConstrainedState:
        """The bound from the multipliers that suit the best measure."""
        points, weights = state.original.atoms.points, state.original.atoms.weights
        if not len(points) or is_out_of_time():
            return state
        soft = self.softened(state.augmentation, self.multipliers(state))
        kind = self._lagrangians.augmented(soft, state.smooth.atoms)
        is_binding = self._rows.binding(soft.multipliers)
        fitted = least_squares_multipliers(
            kind, self._rows, kind.atoms(points, weights), soft.multipliers, is_binding
        )
        soft = self.softened(soft, fitted)
        tried = self.with_searched_bound(state, DualMeasure(soft, points, weights), rng)
        is_better = tried.original.lower_bound > state.original.lower_bound
        return dataclasses.replace(tried, smooth=state.smooth) if is_better else state

    def with_searched_bound(
        self, state: ConstrainedState, source: DualMeasure, rng: np.random.Generator
    ) -> ConstrainedState:
        """The bound of a quick search from `source`, even if that is lower. Its peaks join the candidates."""
        kind = self._lagrangians.augmented(source.augmentation, state.smooth.atoms)
        atoms = kind.atoms(source.points, source.weights)
        certificate = certificate_for(kind, atoms, atoms, rng, UNCONFIRMED)
        return _with_peaks(state, certificate).with_bound(certificate.lower_bound, source)

    def with_confirmed_bound(
        self, state: ConstrainedState, rng: np.random.Generator, *, are_peaks: bool = False
    ) -> ConstrainedState:
        """The best bound found again, by the longest search. It may come out lower."""
        dual = state.dual_measure
        kind = self._lagrangians.augmented(dual.augmentation, state.smooth.atoms)
        # The bound may be older than the best measure, whose atoms may sit on a peak that it missed.
        atoms = kind.atoms(dual.points, dual.weights)
        best = state.original.atoms
        confirmed = thorough_certificate(
            kind,
            atoms,
            rng,
            lambda bound: self.gap(state, best, bound) <= self._tol,
            anchors=best.points,
            are_peaks=are_peaks,
        )
        if confirmed.is_cut_short:
            return state
        state = state.with_original(lower_bound=confirmed.lower_bound, is_proven=confirmed.is_proven)
        return _with_peaks(state, confirmed)

    def on_fewest_atoms(self, state: ConstrainedState) -> Atoms:
        """The best measure's prediction and integrals from as few atoms as Carathéodory allows."""
        atoms = state.original.atoms
        if len(atoms.points) < 2 or is_out_of_time():
            return atoms
        augmentation = state.dual_measure.augmentation
        smooth_kind = self._lagrangians.unconstrained(augmentation)
        directions = unit_rows(atoms.weights)
        slopes = row_dot(smooth_kind.objective.restrict(atoms.points).gradient(atoms.weights), directions)
        prices = self._kind.price(atoms).at(atoms.points)[0]
        integrands = self._rows.features.table(atoms.points)[:, :, None] * directions[:, None]
        also_kept = np.column_stack([slopes + prices, integrands.reshape(len(slopes), -1)])
        fewer = independent_atoms(smooth_kind, atoms, also_kept)
        if fewer is atoms:
            return atoms
        kind = self._lagrangians.augmented(augmentation, state.smooth.atoms)
        measure = restored(kind, self._rows, fewer, self.multipliers(state), may_move=False)
        if measure is None:
            return atoms
        fewer = self._lagrangians.smoothing.atoms(*measure)
        margin = _EQUAL_SHARE * self._tol * self._kind.gap_scale(atoms, state.original.lower_bound)
        return fewer if fewer.value <= atoms.value + margin else atoms

    def softened(self, augmentation: Augmentation, multipliers: Array) -> Augmentation:
        """An augmentation under which any measure that meets the rows has these `multipliers`."""
        root = _SOFTER * self._lagrangians.first.root
        return dataclasses.replace(augmentation, multipliers=multipliers, root=root)

    def margin(self, atoms: Atoms) -> float:
        """Values this close to that of `atoms` count as equal. The later of two is then the more exact."""
        return _EQUAL_SHARE * self._tol * self._kind.objective.magnitude(atoms.value)

    def feasible(
        self, kind: Kind, atoms: Atoms, multipliers: Array, leeway: Array | float = 0.0
    ) -> Atoms | None:
        """`atoms` of the augmented problem `kind`, moved onto the rows and valued without them."""
        for may_move in (kind.objective.is_smooth, not kind.objective.is_smooth):
            measure = restored(kind, self._rows, atoms, multipliers, may_move=may_move, leeway=leeway)
            if measure is not None:
                return self._lagrangians.smoothing.atoms(*measure)
        return None

    def _worth(self, state: ConstrainedState | None, changes: Array) -> float:
        """The most by which such `changes` of the rows, (m, q), move the value."""
        return float(np.sum(np.abs(self.multipliers(state)) * changes))

    def feasible_near(self, state: ConstrainedState, kind: Kind) -> Atoms | None:
        """A measure of few atoms that meets the rows, from that of the last round."""
        atoms = fewest_atoms(kind, state.smooth.atoms)
        multipliers = self._lagrangians.multipliers_at(state.augmentation, atoms.points, atoms.weights)
        tidy = kind.atoms(*kind.objective.restore(atoms.points, atoms.weights))
        found = self.feasible(kind, tidy, multipliers)
        # The objective tidies a measure with no regard for the constraints, which can undo the round's work.
        margin = self.margin(atoms)
        if tidy.value <= atoms.value + margin:
            return found
        plain = self.feasible(kind, atoms, multipliers)
        if found is None or (plain is not None and plain.value < found.value - margin):
            return plain
        return found


def _with_peaks(state: ConstrainedState, certificate: Certificate) -> ConstrainedState:
    candidates = np.concatenate([certificate.violators, state.smooth.candidates])
    return state.with_smooth(candidates=candidates[: rounds.MOST_CANDIDATES])
