"""Many local ascents of a smooth score at once, each with a step size of its own.

`ascend` is projected gradient ascent with Barzilai-Borwein steps: the step size is the inverse of the
curvature that the last move showed. `polish` is saddle-free Newton: the Hessian's eigenvalues are replaced
by their sizes, so that every step climbs. In both, a move that does not raise the score is not kept.
`spread` is the height of a typical peak, which makes all the thresholds free of units.

Sources: Barzilai and Borwein, "Two-Point Step Size Gradient Methods", 1988. Dauphin and others, 2014, as
quoted at stats.stackexchange.com/questions/319440.
"""

import numpy as np

from mfldkit._derivatives.hessians import absolute, differenced_hessians, from_basis, in_basis
from mfldkit._finish.score import Score
from mfldkit._interfaces.manifold import Manifold
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import row_scale

_LONGEST_MOVE = 10  # in widths of a peak, where the objective knows them
_FIRST_MOVE = 0.03  # of the longest: short, so that an ascent stays on the peak where it starts
# Limits on the ratio of a step size to the last one.
_LEAST_RATIO = 0.1
_MOST_AFTER_RISE = 4.0
_MOST_AFTER_FALL = 0.4
_WRAPPED = 1.001  # a chord this much longer than its move has crossed the seam of a periodic axis
_ARRIVED = 1e-8  # of the spread: an ascent ends once a move promises less
_NEAR_ENOUGH = 1e-3  # of the highest excess over the level: so does a costly one while the gap is open
_WIDEST_PEAK = 0.2  # of the longest move: flat ground must not pass for one wide peak

_MOST_NEWTON_STEPS = 30  # a peak that is flat to fourth order gains only a constant factor a step
_FIRST_DAMPING = 1e-4
_DAMPING_FACTOR = 10
_LEAST_DAMPING = 1e-10  # keeps a singular Hessian solvable
_SURVIVES_ROUNDING = 1e-13  # of a matrix's largest entry
_LEAST_AFTER_FALL = 0.1  # less would repeat the failed step
_MOST_DAMPING = 1e5  # beyond it, the point is at a kink or at the limit of rounding
_FLAT = 1e-12  # of the spread, over a long move: the least curvature that counts as any
_HOPE = 30  # times the predicted gain: the most that a peak is expected to rise still
_ROUNDING = 10  # times the objective's precision
_EXCESS_ACCURACY = 1e-7  # relative accuracy of the highest peak's excess over the level


def ascend(
    score: Score, points: Array, spread: float, n_steps: int, first_moves: Array
) -> tuple[Array, Array, Array]:
    """Climb for at most `n_steps`. Return the ends, their scores, and estimates of their peaks' widths.

    `first_moves`, (M,), limits the first move of each ascent, as a share of a long move.
    """
    manifold = score.manifold
    points = points.copy()
    scores, euclidean = score.with_gradients(points)
    gradients = manifold.gradient(points, euclidean)
    longest = np.minimum(manifold.lengths(points), _LONGEST_MOVE * (score.objective.resolution or np.inf))
    steepness = np.sqrt(manifold.inner(points, gradients, gradients))
    # On flat ground, a typical peak's steepness keeps the first step size finite.
    step_sizes = np.minimum(first_moves, _FIRST_MOVE) * longest / np.maximum(steepness, spread / longest)
    active = np.flatnonzero(steepness > 0)
    is_costly = score.kind.guide.is_costly and not score.kind.guide.coverings  # a covering needs few ascents
    for _ in range(n_steps):
        if not len(active) or is_out_of_time():
            break
        here = points[active]
        gradient = gradients[active]
        steepness = np.sqrt(manifold.inner(here, gradient, gradient))
        step_size = np.minimum(step_sizes[active], longest[active] / steepness)
        move = row_scale(step_size, gradient)
        moved = manifold.advance(here, move)
        moved_scores, euclidean = score.with_gradients(moved)
        moved_gradient = manifold.gradient(moved, euclidean)

        # A boundary shortens a move, so the chord is the true one, unless a period makes it useless.
        chord = moved - here
        is_wrapped = manifold.inner(here, chord, chord) > (_WRAPPED * step_size * steepness) ** 2
        chord[is_wrapped] = move[is_wrapped]

        rose = moved_scores > scores[active]
        secant = _secant_step_sizes(manifold, here, chord, gradient - moved_gradient)
        most = np.where(rose, _MOST_AFTER_RISE, _MOST_AFTER_FALL) * step_size
        step_sizes[active] = np.clip(secant, _LEAST_RATIO * step_size, most)

        climbed = active[rose]
        points[climbed] = moved[rose]
        scores[climbed] = moved_scores[rose]
        gradients[climbed] = moved_gradient[rose]
        promised = manifold.inner(here, gradient, chord)
        has_slope = manifold.inner(points[active], gradients[active], gradients[active]) > 0
        excess = min(scores.max() - score.level, spread) if is_costly else 0.0
        active = active[(promised > max(_ARRIVED * spread, _NEAR_ENOUGH * excess)) & has_slope]
    # A step size is 1 / curvature, and a peak of that curvature falls by `spread` over about this width.
    return points, scores, np.minimum(np.sqrt(step_sizes * spread), _WIDEST_PEAK * longest)


def _secant_step_sizes(manifold: Manifold, points: Array, chords: Array, gradient_losses: Array) -> Array:
    """Barzilai and Borwein's |s|² / ⟨s, y⟩, or inf where the score does not curve down along the chord s."""
    bend = manifold.inner(points, gradient_losses, chords)
    return np.where(bend > 0, manifold.inner(points, chords, chords) / bend, np.inf)


def polish(score: Score, points: Array, spread: float, *, all_matter: bool = False) -> tuple[Array, Array]:
    """Climb to machine precision, and return the ends and their scores.

    Unless `all_matter`, an ascent stops once it cannot change the bound.
    """
    manifold = score.manifold
    points = points.copy()
    scores, gradients = score.with_gradients(points)
    if not manifold.dim:
        return points, scores
    damping = np.full(len(points), _FIRST_DAMPING)
    active = np.arange(len(points))
    rounding = _ROUNDING * score.objective.precision * spread
    for _ in range(_MOST_NEWTON_STEPS):
        moves, gains = _newton_moves(score, points[active], gradients[active], damping[active], spread)
        is_rising = gains > rounding
        active, moves, gains = active[is_rising], moves[is_rising], gains[is_rising]
        if not len(active):
            break
        moved = manifold.advance(points[active], moves)
        moved_scores, moved_gradients = score.with_gradients(moved)

        rose = moved_scores > scores[active]
        climbed = active[rose]
        points[climbed] = moved[rose]
        scores[climbed] = moved_scores[rose]
        gradients[climbed] = moved_gradients[rose]
        gentler = damping[active] / _DAMPING_FACTOR + _LEAST_DAMPING
        firmer = np.maximum(damping[active] * _DAMPING_FACTOR, _LEAST_AFTER_FALL)
        damping[active] = np.where(rose, gentler, firmer)

        # A peak matters only if it may reach the level, or the highest peak if that is below the level.
        excess = float(scores.max()) - score.level
        may_matter = all_matter | (scores[active] + _HOPE * gains >= score.level + min(excess, 0.0))
        still_gains = gains > _EXCESS_ACCURACY * excess
        active = active[may_matter & still_gains & (damping[active] < _MOST_DAMPING)]
        if not len(active) or is_out_of_time():
            break
    return points, scores


def _newton_moves(
    score: Score, points: Array, gradients: Array, damping: Array, spread: float
) -> tuple[Array, Array]:
    """Each point's damped Newton move, as a tangent of limited length, and its first-order gain."""
    manifold = score.manifold
    lengths = manifold.lengths(points)
    basis = manifold.tangent_basis(points, -gradients)
    slopes = in_basis(basis, gradients)
    hessians = score.hessians(points, basis)
    if hessians is None:
        hessians = _differenced_score_hessians(score, points, basis, spread)

    # In units of unit curvature. Where nothing curves, the slope over a long move takes its place.
    floors = np.abs(slopes) / lengths[:, None] + _FLAT * spread / lengths[:, None] ** 2
    units = np.maximum(np.abs(np.einsum("mdd->md", hessians)), floors) ** -0.5
    systems = absolute(hessians * units[:, :, None] * units[:, None])
    # A saddle with no curvature along the axes has huge entries here, beside which the damping would vanish.
    damping = np.maximum(damping, _SURVIVES_ROUNDING * systems.max(axis=(1, 2)))
    systems += damping[:, None, None] * np.eye(basis.shape[1])
    steps = units * np.linalg.solve(systems, (units * slopes)[:, :, None])[:, :, 0]
    gains = (steps * slopes).sum(axis=1)
    steps /= np.maximum(np.linalg.norm(steps, axis=1) / lengths, 1)[:, None]
    return from_basis(basis, steps), gains


def _differenced_score_hessians(score: Score, points: Array, basis: Array, spread: float) -> Array:
    def evaluate(moved: Array, owners: Array) -> tuple[Array, Array]:
        scores, euclidean = score.with_gradients(moved)
        return scores[:, None], euclidean

    magnitudes = np.full(len(points), spread)
    precision = score.objective.precision
    return differenced_hessians(evaluate, score.manifold, points, basis, magnitudes, precision)[0]
