"""A start without exploring: the best probability on a space's landmarks.

Nothing moves, so no derivatives in the positions are needed. Where the optimum lies on the landmarks, as that
of a response surface does, this finds it. A few landmarks are fitted all at once. Many first share the mass
by the multiplicative algorithm, and a sample of them is fitted. Column generation then adds those that still
ask for weight. Alone, it would crawl wherever thousands of landmarks are equally good.
"""

import math

import numpy as np

from mfldkit._derivatives.functions import UNDEFINED
from mfldkit._finish import rounds
from mfldkit._finish.atoms import Atoms
from mfldkit._finish.kinds import Kind
from mfldkit._finish.multiplicative import multiplied, score_ratios
from mfldkit._finish.score import Score
from mfldkit._finish.weights import fit_weights, with_candidates
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.logs import logger

# In few dimensions, a lattice of this many points is fine enough for a slide to do the rest. In more, it has
# each axis's ends and middle, as long as they fit in memory.
FINE_LATTICE = 130
_COARSE_LEVELS = 3
_LARGEST_LATTICE = 60_000
_LARGEST_WORKSPACE = 3e7  # numbers: 240 MB

_FIRST_STARTS = 16  # enough for a finite value if the problem is small, whose fit more would slow down

_POWER = 0.7  # of each step's factors: with 1, the weights of some criteria swing to and fro
_DRAWS_PER_START = 5  # the objective's number of particles says how many atoms it may need

_MOST_PASSES = 8  # the rounds go on from there
_ACCURACY = 1e-6  # of each fit of the weights: Newton's last step leaves far less
_NEGLIGIBLE_EXCESS = 1e-8  # of a landmark's score over the level, as a gap

_COSTLY_SLIDE = 1000  # coordinates: one step of Newton's method then costs more than a quick search
_SETTLED = 1e-6  # the same measure at the atoms, which only fitted weights meet


def start_on_landmarks(kind: Kind, starts: Array, rng: np.random.Generator) -> Atoms | None:
    """A measure on the landmarks and on `starts`, or None if the multiplicative algorithm does not apply."""
    if kind.penalty is not None or kind.objective.is_quadratic:
        return None
    coarse = min(_COARSE_LEVELS ** math.prod(kind.manifold.point_shape), _LARGEST_LATTICE)
    landmarks = kind.manifold.landmarks(max(coarse, FINE_LATTICE))
    # An objective that states no workspace may couple every pair of landmarks.
    if landmarks is None or not 0 < kind.objective.workspace(len(landmarks)) <= _LARGEST_WORKSPACE:
        return None
    atoms = rounds.equally_weighted(kind, starts[:_FIRST_STARTS])
    if not math.isfinite(atoms.value):
        atoms = rounds.begin(kind, starts, None, rng).atoms
    if score_ratios(kind, kind.objective.restrict(atoms.points), atoms.weights) is None:
        return None
    try:
        return _fitted_on(kind, atoms, landmarks, _DRAWS_PER_START * len(starts), rng)
    except UNDEFINED:
        return None


def _fitted_on(kind: Kind, atoms: Atoms, landmarks: Array, n_draws: int, rng: np.random.Generator) -> Atoms:
    if len(landmarks) <= rounds.MOST_CANDIDATES:
        return _fitted_with(kind, atoms, landmarks)

    points = np.concatenate([atoms.points, landmarks])
    shared = multiplied(
        kind, kind.objective.restrict(points), np.full((len(points), 1), 1 / len(points)), _POWER
    )
    counts = rng.multinomial(n_draws, shared.weights[:, 0])
    sample = kind.atoms(shared.points, counts[:, None] / counts.sum())
    atoms = _fitted_with(kind, min(atoms, sample, key=lambda each: each.value), landmarks[:0])
    for _ in range(_MOST_PASSES):
        candidates = _violators(kind, atoms, landmarks)
        if not len(candidates) or is_out_of_time():
            break
        atoms = _fitted_with(kind, atoms, candidates)
    return atoms


def may_need_no_slide(kind: Kind, atoms: Atoms) -> bool:
    """Whether a start is so large, and so settled, that a search should judge it before any slide."""
    if kind.penalty is not None or atoms.points.size < _COSTLY_SLIDE:
        return False
    if not math.isfinite(atoms.value):
        return False
    score = Score(kind, kind.linearised(atoms))
    excess = np.abs(score.values(atoms.points) - score.level).max()
    return bool(excess < _SETTLED * kind.score_per_gap(atoms, score.level))


def _violators(kind: Kind, atoms: Atoms, landmarks: Array) -> Array:
    """The highest of the landmarks that score above the level."""
    score = Score(kind, kind.linearised(atoms))
    scores = score.values(landmarks)
    threshold = score.level + _NEGLIGIBLE_EXCESS * kind.score_per_gap(atoms, score.level)
    highest = np.argsort(-scores, kind="stable")[: max(rounds.MOST_CANDIDATES, len(atoms.points))]
    return landmarks[highest[scores[highest] > threshold]]


def _fitted_with(kind: Kind, atoms: Atoms, candidates: Array) -> Atoms:
    atoms = fit_weights(kind, *with_candidates(atoms, candidates), _ACCURACY)
    logger.debug("landmarks: %d atoms, value %.15g", len(atoms.points), atoms.value)
    return atoms
