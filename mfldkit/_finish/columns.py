"""Column generation, for an objective that is a linear programme in the weights, as exact transport is.

The objective's `programme` gives the best probability on the points that it has been shown, and a linear
objective below G from the programme's dual. The peaks of that one's score are shown next, and the highest
gives the lower bound. Smooth approximations would need a Newton step for each kink that they cross.

Source: Lübbecke and Desrosiers, "Selected Topics in Column Generation", Operations Research 53, 2005.
"""

import dataclasses
import math

import numpy as np
from scipy.linalg import block_diag

from mfldkit._finish import rounds
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.certificate import Certificate, certificate_for, thorough_certificate
from mfldkit._finish.constraints.smoothing import UNCONFIRMED
from mfldkit._finish.continuation import Continuation
from mfldkit._finish.few.descent import Aim, descended
from mfldkit._finish.kinds import Kind
from mfldkit._finish.loop import Goal
from mfldkit._finish.score import Score
from mfldkit._finish.search import search
from mfldkit._interfaces.programme import Programme, ProgrammeAnswer
from mfldkit._interfaces.sums import Sum, terms_in
from mfldkit._interfaces.variation import Variation
from mfldkit._interfaces.zero import Zero
from mfldkit._model.upper_bounds import UpperBounds
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.logs import logger

_MOST_PROGRAMMES = 10  # in a round, whose exact value costs about as much


def programme_for(kind: Kind, bounds: UpperBounds | None) -> Programme | None:
    """That of a problem's terms and bounds, if they have one."""
    sums = [[(factor, term) for factor, term in terms_in(kind.objective) if not term._is_linear]]
    limits = np.zeros(0)
    if bounds is not None:
        sums += map(terms_in, bounds.parts)
        limits = -bounds.offsets
    terms = [term for row in sums for _, term in row]
    factors = block_diag(*([factor for factor, _ in row] for row in sums))
    return terms[0].programme(terms, factors, limits) if terms and kind.penalty is None else None


class ColumnGeneration(Continuation):
    """Rounds on a programme, in place of those on stand-ins. A resumed run builds it again from its atoms.

    The state's `centres` hold the multipliers of any bounds.
    """

    def __init__(self, kind: Kind, goal: Goal, bounds: UpperBounds | None, programme: Programme) -> None:
        super().__init__(kind, goal, bounds)
        self._programme = programme
        self._linear_terms = [(factor, term) for factor, term in terms_in(kind.objective) if term._is_linear]
        self._below = kind
        """The problem under the latest linear objective."""

    def begin_without_exploring(self, points: Array, rng: np.random.Generator) -> None:
        self.begin(points, None, rng)

    def advance(self, rng: np.random.Generator) -> None:
        if self._below is self.kind:
            self._best_among(self._first_points(rng))
        state = self.best
        points, candidates = state.atoms.points, state.candidates
        for _ in range(_MOST_PROGRAMMES):
            answer = self._best_among(np.concatenate([points, candidates]))
            centre = self._below.atoms(answer.points, answer.weights)
            points = centre.points
            score = Score(self._below, self._below.linearised(centre))
            peaks = search(score, rng, points, 1, roughly=True)
            candidates = peaks.points
            is_level = peaks.highest - score.level <= self.kind.objective.precision * abs(score.level)
            if (is_level and answer.is_settled) or is_out_of_time():
                break
        found = self._smoothing.atoms(answer.points, answer.weights)
        state = dataclasses.replace(state, atoms=min(found, state.atoms, key=lambda each: each.value))
        self.state = dataclasses.replace(self._now, original=state, centres=[answer.multipliers])

        certificate = self._certificate(centre, answer.points, rng)
        if certificate.is_cut_short:
            certificate = rounds.earlier_bound(state, certificate)
        bound = max(certificate.lower_bound, self.kind.least_value)
        state = dataclasses.replace(
            state,
            candidates=np.concatenate([certificate.violators, candidates]),
            lower_bound=bound,
            is_proven=certificate.is_proven,
            values=[*state.values, state.atoms.value],
            gaps=[*state.gaps, self.kind.gap(state.atoms, bound)],
        )
        logger.debug(
            "columns: %d atoms, value %.15g, gap %.2e", len(points), state.values[-1], state.gaps[-1]
        )
        self.state = dataclasses.replace(self._now, original=state)
        if math.isinf(state.atoms.value):
            self._smoothing.require_hope(state.atoms, bound, answer.multipliers > 0)

    def has_stalled(self) -> bool:
        return rounds.has_stalled(self.kind, self.best, self.goal.tol)

    def certifying_variation(self) -> Variation:
        atoms = self.best.atoms
        return self._below.objective.restrict(atoms.points).variation(atoms.weights)

    def multipliers(self) -> tuple[Array, ...]:
        bounds = self._smoothing.bounds
        return () if bounds is None else bounds.for_user(0.0 - self._now.centres[0], ())

    def _certificate(self, centre: Atoms, pool: Array, rng: np.random.Generator) -> Certificate:
        """The latest linear objective's bound, by ever longer searches for as long as it closes the gap."""

        def is_enough(bound: float) -> bool:
            return self.kind.gap(self.best.atoms, bound) <= self.goal.tol

        certificate = certificate_for(self._below, centre, centre, rng, UNCONFIRMED)
        if is_enough(certificate.lower_bound):
            # The score has a narrow peak beside each point that the programme nearly uses.
            everywhere = rounds.equally_weighted(self._below, pool)
            certificate = certificate_for(self._below, everywhere, centre, rng, UNCONFIRMED)
        if is_enough(certificate.lower_bound):
            certificate = thorough_certificate(self._below, centre, rng, is_enough, certificate.violators)
        return certificate

    def _first_points(self, rng: np.random.Generator) -> Array:
        """A cloud that has descended to about the right place, which the programme is slow to find."""
        smooth = self.smooth_kind
        cloud = rounds.equally_weighted(smooth, smooth.objective.starts(rng, rounds.MOST_CANDIDATES))
        atoms, _ = descended(smooth, cloud.points, cloud.weights, Aim(rival=cloud.value))
        if self._smoothing.bounds is None:
            return atoms.points
        return np.concatenate([atoms.points, cloud.points])  # whose prices show what a limit can be worth

    def _best_among(self, points: Array) -> ProgrammeAnswer:
        """Show the programme these points, and take its linear objective."""
        linear = Sum(self._linear_terms or [(1.0, Zero().bind(self.kind.objective.manifold))])
        prices = linear.restrict(points).gradient(np.ones((len(points), 1)))[:, 0]
        answer = self._programme(points, prices + self.kind.manifold.confinement(points)[0])
        self._below = self.kind.with_objective(Sum([(1.0, answer.below), *self._linear_terms]))
        return answer
