"""The smooth objectives that stand for one with maxima in it, and for bounds on other objectives.

Each maximum, and the bounds together, become a softened `Envelope`. Its centre moves to the last best
weights, as a multiplier does. While that gains little, its softness falls too, as in any continuation. The
two gains multiply, so a few moves are enough. Other objectives give their own stand-ins.

The bounds' centre moves a little too far, so that the measures approach the optimum from the side that
meets them. An envelope lies below what it stands for whatever its centre, so the lower bounds still hold.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.audit import failed_checks
from mfldkit._finish.certificate import certificate_for, thorough_certificate
from mfldkit._finish.constraints.infeasibility import HOPELESS, InfeasibleError, kind_of_measure
from mfldkit._finish.constraints.stiffness import own_stiffness
from mfldkit._finish.kinds import Kind, kind_of
from mfldkit._finish.rounds import RoundState
from mfldkit._interfaces.objective import Objective
from mfldkit._interfaces.sums import Sum, closest_stand_in
from mfldkit._model.envelope import N_LEVELS, SHRINKAGE, Envelope, pieces
from mfldkit._model.upper_bounds import UpperBounds
from mfldkit._support.checks import Array

UNCONFIRMED = -math.inf  # as a tol, it spares a search its confirmation: only the original's gap needs one
SLOW = 0.05  # of the last violation or gap: a move of the multipliers that leaves more makes the next stiffer


@dataclass(frozen=True)
class Approximation:
    """Which smooth objective is meant."""

    level: int
    centres: list[Array] = field(default_factory=list, kw_only=True)
    """One for each envelope, or none at first."""


class Smoothing:
    """The smooth objectives for the problem `kind` under `bounds`."""

    def __init__(self, kind: Kind, bounds: UpperBounds | None) -> None:
        self._kind = kind
        self.bounds = bounds
        self._whole = kind.objective if bounds is None else Sum([(1.0, kind.objective), (1.0, bounds)])
        self._envelopes = [each for each in pieces(self._whole) if isinstance(each, Envelope)]
        self.has_envelopes = bool(self._envelopes)
        self._size_of_value = 0.0
        self._units = [self._natural_softness(envelope) for envelope in self._envelopes]

    def has_level(self, level: int) -> bool:
        """Whether there is a smooth objective of that level."""
        return level < N_LEVELS if self._envelopes else self._whole.stand_in(level) is not None

    def only_recentres(self, best: RoundState, smooth: RoundState) -> bool:
        """Whether the last move of the centres has cut the gap so much that the softness can stay."""
        earlier = best.gaps[: -len(smooth.gaps)]
        return self.has_envelopes and bool(earlier) and best.gaps[-1] < SLOW * earlier[-1] < math.inf

    def objective(self, stage: Approximation) -> Objective:
        """The smooth objective."""
        if not self._envelopes:
            return closest_stand_in(self._whole, stage.level)
        own = self._kind.objective
        smooth = Sum([(1.0, self._softened(stage)[0])])
        smooth.is_smooth &= own.is_smooth
        smooth.precision = max(smooth.precision, own.precision)
        smooth.default_tol = SHRINKAGE ** (stage.level + 3)  # well below the softness
        return smooth

    def guided(self, objective: Objective) -> Kind:
        """The problem under a smooth `objective`, with a guide that sees all of its features."""
        kind = kind_of(objective, self._kind.penalty, self._kind.guide.given)
        kind.guide.evidence = self._kind.guide.evidence  # which the result reads
        return kind

    def atoms(self, points: Array, weights: Array) -> Atoms:
        """The measure with its true value, which is inf if it breaks a bound."""
        atoms = self._kind.atoms(points, weights)
        if self.bounds is not None and self.bounds.excesses(atoms.points, atoms.weights).any():
            return Atoms(atoms.points, atoms.weights, math.inf)
        return atoms

    def next_centres(
        self, stage: Approximation, next_level: int, found: Atoms, reported: Atoms
    ) -> list[Array]:
        """The centres after a round that `found` one measure, which gave the `reported` one."""
        centres = self._worst_weights(stage, found.points, found.weights)
        if self.bounds is None:
            return centres
        smooth = self._softened(stage)[1][-1]
        assert smooth.softening is not None
        # In these units, a change of any multiplier is worth as much as that of any other.
        units = self._units[-1] ** -0.5
        overshoot = SHRINKAGE * units * np.abs((centres[-1] - smooth.softening.centre) / units).max()
        # The measure must also lie inside by what the next stand-ins and its tidying hide, twice over.
        true_terms = self.bounds.restrict(reported.points).terms(reported.weights)
        closer = self._softened(Approximation(next_level))[1][-1]
        bias = 2 * np.abs(true_terms - closer.restrict(found.points).terms(found.weights))
        softness = self._units[-1] * SHRINKAGE ** (next_level + 1)
        affordable = np.sqrt(self._size_of_value / softness)  # more would cost the bound all of the value
        overshoot += np.minimum(np.where(np.isfinite(bias), bias, 0.0) / softness, affordable)
        return [*centres[:-1], centres[-1] + overshoot * ((centres[-1] > 0) | (true_terms > 0))]

    def least_favourable(self, stage: Approximation, points: Array, weights: Array) -> Array | None:
        """The best weights of each maximum that is a term of the objective, one after another."""
        own = self._kind.objective
        terms = [part for _, part in own.terms] if isinstance(own, Sum) else [own]
        pairs = zip(self._envelopes, self._worst_weights(stage, points, weights), strict=True)
        chosen = [worst for envelope, worst in pairs if any(envelope is term for term in terms)]
        return np.concatenate(chosen) if chosen else None

    def multipliers(
        self, stage: Approximation, points: Array, weights: Array, linear: tuple[Array, ...]
    ) -> tuple[Array, ...]:
        """Those of all the constraints, given those of the `linear` ones."""
        if self.bounds is None:
            return linear
        return self.bounds.for_user(0.0 - self._worst_weights(stage, points, weights)[-1], linear)

    def violations(self, atoms: Atoms, linear: tuple[Array, ...]) -> tuple[Array, ...]:
        """Likewise."""
        if self.bounds is None:
            return linear
        terms = self.bounds.restrict(atoms.points).terms(atoms.weights)
        return self.bounds.for_user(np.maximum(terms, 0.0), linear)

    def failed_checks(
        self, smooth_kind: Kind, atoms: Atoms, lower_bound: float, tol: float
    ) -> tuple[str, ...]:
        """A broken bound, or a fault of the objective or a bounded one, such as that it is not convex."""
        if self.bounds is not None and (excesses := self.bounds.excesses(atoms.points, atoms.weights)).any():
            broken = self.bounds.described(self.bounds.indices[excesses > 0].tolist())
            fault = f"the measure violates {broken}, by up to {excesses.max():.3g}"
            if lower_bound > atoms.value:
                fault += f"; one that does not has a value of at least {lower_bound:.3g}, if there is any"
            return (fault,)
        if not self.has_envelopes:
            return ()
        for part in [self._kind.objective, *(self.bounds.parts if self.bounds else ())]:
            leaves = (each for each in pieces(part) if not isinstance(each, Sum | Envelope))
            if any(leaf.stand_in(0) is not None for leaf in leaves):  # its own formulas need not be exact
                continue
            kind = kind_of(part, self._kind.penalty)
            kind.guide = smooth_kind.guide
            if faults := failed_checks(kind, kind, kind.atoms(atoms.points, atoms.weights), -math.inf, tol):
                return faults
        return ()

    def require_attainable(
        self,
        stage: Approximation,
        smooth: RoundState,
        posed: Callable[[Objective], Kind],
        rng: np.random.Generator,
        linear: Sequence[int] = (),
    ) -> None:
        """Raise `InfeasibleError` if the bounds are shown to conflict, or every value has been left behind.

        `posed` adds the term of the linear constraints to an objective. Those at the indices `linear` bind.
        """
        if self.bounds is None:
            return
        atoms = smooth.atoms
        is_binding = self._worst_weights(stage, atoms.points, atoms.weights)[-1] > 0
        self.require_hope(atoms, smooth.lower_bound, is_binding, linear)
        breach = posed(Sum([(1.0, self._softened(stage)[1][-1])]))
        if self.bounds.excesses(atoms.points, atoms.weights).any() and _is_always_positive(
            breach, atoms, rng
        ):
            raise self._conflict(atoms, is_binding, linear)

    def require_hope(
        self, atoms: Atoms, lower_bound: float, is_binding: Array, linear: Sequence[int] = ()
    ) -> None:
        """The same, where that needs no search. `atoms` break the bounds, and those of the mask bind."""
        if self.bounds is None:
            return
        value = self._kind.atoms(atoms.points, atoms.weights).value
        if (self.bounds.least_value or 0.0) > 0:
            raise self._conflict(None, is_binding, linear)
        if lower_bound > HOPELESS * max(abs(value), self._size_of_value):
            raise self._conflict(atoms, is_binding, linear)

    def _conflict(self, nearest: Atoms | None, is_binding: Array, linear: Sequence[int]) -> InfeasibleError:
        assert self.bounds is not None
        reason = "a limit is below its objective's least_value"
        if nearest is not None:
            excess = self.bounds.excesses(nearest.points, nearest.weights).max()
            reason = f"the nearest one found misses by {excess:.3g}"
        conflicting = sorted([*linear, *self.bounds.indices[is_binding].tolist()])
        named = self.bounds.described(conflicting) + (" together" if len(conflicting) > 1 else "")
        return InfeasibleError(
            f"no {kind_of_measure(self._kind)} on this space meets {named}; {reason}", tuple(conflicting)
        )

    def _softened(self, stage: Approximation) -> tuple[Objective, list[Envelope]]:
        """The whole objective with stand-ins for its pieces, and the softened envelopes among those."""
        envelopes: list[Envelope] = []
        return self._smoothed(self._whole, stage, envelopes), envelopes

    def _smoothed(self, piece: Objective, stage: Approximation, envelopes: list[Envelope]) -> Objective:
        """The stand-in for one piece. Its softened envelopes are appended to `envelopes`."""
        if isinstance(piece, Sum):
            return Sum([(factor, self._smoothed(part, stage, envelopes)) for factor, part in piece.terms])
        if not isinstance(piece, Envelope):
            return closest_stand_in(piece, stage.level)
        parts = [self._smoothed(part, stage, envelopes) for part in piece.parts]
        centre = stage.centres[len(envelopes)] if stage.centres else None
        envelopes.append(piece.softened(parts, stage.level, centre, self._units[len(envelopes)]))
        return envelopes[-1]

    def _worst_weights(self, stage: Approximation, points: Array, weights: Array) -> list[Array]:
        envelopes = self._softened(stage)[1] if self._envelopes else []
        return [each.worst_weights(each.restrict(points).terms(weights)) for each in envelopes]

    def _natural_softness(self, envelope: Envelope) -> Array:
        """How much each term changes, over the weight that it is likely to get, (m,)."""
        changes = envelope.spreads()
        mass = 1.0
        if self._kind.penalty is not None:  # a signed measure has no unit, but the terms' values at 0 have
            nothing = np.zeros((0, envelope.n_channels))
            terms = envelope.restrict(self._kind.manifold.sample(np.random.default_rng(0), 0)).terms(nothing)
            sizes = np.maximum(np.abs(terms - envelope.offsets), np.abs(envelope.offsets))
            if 0 < sizes.max() < math.inf:
                mass = float((sizes / envelope.spreads(mass=0.0)).max())
                changes = np.where(sizes > 0, sizes, sizes.max())
        if envelope.has_unit_sum:
            return np.full(len(changes), changes.mean())
        own = self._kind.with_objective(closest_stand_in(self._kind.objective, 0))
        self._size_of_value = own_stiffness(own, envelope.trial_points(), mass) * mass**2
        return changes**2 / self._size_of_value


def _is_always_positive(breach: Kind, near: Atoms, rng: np.random.Generator) -> bool:
    """Whether the constraints' terms, which are not positive where they hold, are so for every measure."""
    if breach.penalty is not None or not breach.has_uniform_price:  # the bound would include the cost
        return False
    atoms = breach.atoms(near.points, near.weights)

    def is_clear(bound: float) -> bool:
        return bound > atoms.value / 2 > 0

    return (
        0 < atoms.value < math.inf
        and is_clear(certificate_for(breach, atoms, atoms, rng, UNCONFIRMED).lower_bound)
        and is_clear(thorough_certificate(breach, atoms, rng, is_clear).lower_bound)
    )
