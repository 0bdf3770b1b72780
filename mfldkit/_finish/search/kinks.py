"""Many ascents at once of a score with kinks, by the subgradient method with diminishing steps.

Line searches and Newton's method jam on a kink. These steps never look at the score, so they cross small
ridges while they are long, and settle on sharp ones as they shrink.

Source: Shor, "Minimization Methods for Non-Differentiable Functions", 1985.
"""

import numpy as np

from mfldkit._finish.score import Score
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import row_scale

# A step size is a rate times (a long move)² / spread. The best rate depends on the data, so each ascent
# draws its own, uniformly in the logarithm.
_RATE = 0.3
_LOG_RATE_RANGE = (-1.5, 0.3)
# The rate is multiplied by _LAST_SHARE ** (fraction done ** _DELAY): it stays high for most of the run.
_LAST_SHARE = 0.02
_DELAY = 3

# The further the peaks stand above the level, the less their exact places matter, and the fewer the steps.
_FEWEST_STEPS = 25
_MOST_STEPS = 130
_USUAL_STEPS = 80
_USUAL_EXCESS = 0.01  # of the spread
_STEPS_EXPONENT = 0.35  # ten times the excess about halves the steps
_LEAST_EXCESS = 1e-6  # keeps the formula finite when no peak is above the level
_PLANNING_STEP = _FEWEST_STEPS // 2  # by then the best ascents show the excess
_LEADERS = 32  # the ascents that are scored exactly for that


def follow_kinks(
    score: Score, points: Array, cotangents: Array, spread: float, rng: np.random.Generator
) -> Array:
    """The ends of ascents from `points`, where the gains are ⟨cotangents, G'⟩ and peaks are `spread` high."""
    manifold = score.manifold
    price = score.linear.price
    points = np.asfortranarray(points)  # arithmetic along short rows is several times slower
    follow = score.variation.follower(points, cotangents)
    step_shape = score.variation.step_shape(points)
    rates = _RATE * np.exp(rng.uniform(*_LOG_RATE_RANGE, len(points))) / spread
    planned = float(_MOST_STEPS)
    taken = 0
    done = 0.0
    while done < 1 and not is_out_of_time():
        step_sizes = rates * _LAST_SHARE**done**_DELAY * manifold.lengths(points) ** 2
        # The objective's follower sees the gain, so it is told the step sizes in those units.
        gains, gain_gradients = follow(points, step_sizes / price.gain_per_score(points), done)
        scores, euclidean = price.scores(points, gains, gain_gradients)
        gradients = manifold.gradient(points, euclidean)
        if step_shape is not None:
            shaped = (step_shape @ gradients.reshape(len(points), -1).T).T  # column-major, like the points
            gradients = manifold.gradient(points, shaped.reshape(points.shape))
        if not manifold.is_compact:  # far out the confinement is steep, and overshoots would grow for ever
            steepness = np.sqrt(manifold.inner(points, gradients, gradients))
            step_sizes = np.fmin(step_sizes, manifold.lengths(points) / steepness)
        points = manifold.advance(points, row_scale(step_sizes, gradients))
        if taken == _PLANNING_STEP:
            planned = _planned_steps(score, points[np.argsort(-scores)[:_LEADERS]], spread)
        done += (1 - done) / max(planned - taken, 1)
        taken += 1
    return np.ascontiguousarray(points)


def _planned_steps(score: Score, leaders: Array, spread: float) -> float:
    excess = max((float(score.values(leaders).max()) - score.level) / spread, _LEAST_EXCESS)
    steps = _USUAL_STEPS * (_USUAL_EXCESS / excess) ** _STEPS_EXPONENT
    return min(max(steps, _FEWEST_STEPS), _MOST_STEPS)
