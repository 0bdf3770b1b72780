"""Where the ascents of a multistart search begin.

A missing atom is most often beside an existing one, so some starts are *anchors* moved at random, over many
scales. The others come from *probes*, points spread over the whole manifold, which are much cheaper to
score than to climb from. In few dimensions, the objective's covering adds the starts that chance would miss.
"""

import numpy as np

from mfldkit._finish.score import Score
from mfldkit._finish.search.kinks import follow_kinks
from mfldkit._finish.search.landmarks import best_landmarks
from mfldkit._interfaces.manifold import Manifold
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_scale

_PROBES_PER_START = 10  # scoring ten costs less than one ascent
# In few dimensions the probes lie so close together that fewer of them need to climb.
_FULL_DIMENSION = 4
_LEAST_SHARE = 0.4

# A moved anchor goes between exp(−depth) of a long move and a whole one, uniformly in the logarithm.
_KINKED_DEPTH = 1.5  # far enough to cross many kinks
_NEAR_DEPTH = 5
_VERY_NEAR_DEPTH = 15  # for peaks a million times narrower than the space

_SWAPPED_COORDINATES = 1.5  # on average, in a crossover
_FEWEST_CROSSED_COORDINATES = 3  # with fewer, the probes reach every corner anyway


def guided_starts(score: Score, covering_scores: list[Array], most: int, effort: int) -> tuple[Array, float]:
    """Up to `most` local maxima on each covering, and as many hints. Also the finest covering's spacing."""
    guide = score.kind.guide
    starts = [guide.hints]
    if len(guide.hints) > most:
        starts = [guide.hints[np.argsort(-score.values(guide.hints))[:most]]]
    for covering, scores in zip(guide.finest_coverings, covering_scores, strict=True):
        starts.append(covering.local_maxima(scores)[:most])
    if not guide.coverings:
        starts.append(best_landmarks(score, effort))
    return np.concatenate(starts), min((covering.spacing for covering in guide.coverings), default=np.inf)


def random_starts(score: Score, anchors: Array, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
    """About `count` starts: those near the anchors, and those that are independent of them."""
    is_smooth = score.objective.is_smooth
    own = score.variation.scatter(rng, anchors, count)
    if own is not None:
        return own[:0], _preconditioned(score, anchors, own, rng) if is_smooth else own
    if is_smooth:
        return _smooth_starts(score, anchors, rng, count)
    # Among kinks a probe's own score says little of where it will end, so the probes are not sifted.
    nearby = 2 * count // 3 if len(anchors) else 0
    fresh = score.manifold.probe(rng, count - nearby)
    return _perturbed(score.manifold, anchors, rng, nearby, _KINKED_DEPTH), fresh


def line_starts(
    score: Score, anchors: Array, guided: Array, rng: np.random.Generator, count: int
) -> tuple[Array, float]:
    """On a line, up to `count` probes that are higher than both their neighbours. Also their spacing.

    An ascent from any other probe would pass one of these.
    """
    manifold = score.manifold
    probes = manifold.probe(rng, 2 * count // 3 * _PROBES_PER_START)
    near = _perturbed(manifold, anchors, rng, count // 3, _VERY_NEAR_DEPTH)
    points = np.unique(np.concatenate([anchors, guided, near, probes]))[:, None]
    scores = score.values(points)
    is_rising = np.diff(scores, prepend=-np.inf, append=-np.inf) > 0
    summits = np.flatnonzero(is_rising[:-1] & ~is_rising[1:])
    return points[summits[np.argsort(-scores[summits])[:count]]], 1 / len(points)


def _smooth_starts(score: Score, anchors: Array, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
    """A third near the anchors, a third the best probes, and a third random probes, for narrow peaks."""
    manifold = score.manifold
    probes = manifold.probe(rng, 2 * count // 3 * _PROBES_PER_START)
    n_fresh = len(probes)
    probes = np.concatenate([probes, _crossed(manifold, anchors, probes[: len(probes) // 2], rng)])
    third = int(count / 3 * np.clip(manifold.dim / _FULL_DIMENSION, _LEAST_SHARE, 1.0))
    order = np.argpartition(-score.values(probes), third)
    best = order[:third]
    others = rng.choice(order[third:], third, replace=False)
    near = _perturbed(manifold, anchors, rng, third, _NEAR_DEPTH)
    very_near = _perturbed(manifold, anchors, rng, third // 3, _VERY_NEAR_DEPTH)
    chosen = np.append(best, others)
    crossed = probes[chosen[chosen >= n_fresh]]
    return np.concatenate([near, very_near, crossed]), probes[chosen[chosen < n_fresh]]


def _preconditioned(score: Score, anchors: Array, starts: Array, rng: np.random.Generator) -> Array:
    """An objective that needs its own starts is ill conditioned, so its own ascent goes first."""
    scores, cotangents = score.with_cotangents(np.concatenate([anchors, starts]))
    spread = score.kind.spread(scores)
    if not spread > 0:
        return starts
    return follow_kinks(score, starts, cotangents[len(anchors) :], spread, rng)


def _perturbed(
    manifold: Manifold, anchors: Array, rng: np.random.Generator, count: int, depth: float
) -> Array:
    """`count` random anchors, each moved in a random direction."""
    if not (count and len(anchors)):
        return anchors[:0]
    parents = anchors[rng.integers(len(anchors), size=count)]
    radii = np.exp(rng.uniform(-depth, 0, count)) * manifold.lengths(parents)
    moves = row_scale(radii / np.sqrt(max(manifold.dim, 1)), manifold.noise(rng, parents))
    return manifold.advance(parents, moves)


def _crossed(manifold: Manifold, anchors: Array, donors: Array, rng: np.random.Generator) -> Array:
    """Anchors with a coordinate or two from a donor, since no ascent leads to the next corner or level."""
    size = donors[0].size
    limits = manifold.coordinates()
    has_corners = np.isfinite(limits.upper).any() and np.count_nonzero(limits.scale) == manifold.dim
    if size < _FEWEST_CROSSED_COORDINATES or not (len(anchors) and has_corners):
        return anchors[:0]
    parents = anchors[rng.integers(len(anchors), size=len(donors))]
    is_swapped = rng.random(donors.shape) < _SWAPPED_COORDINATES / size
    return manifold.project(np.where(is_swapped, donors, parents))
