"""Multistart maximisation of the score: climb from many points at once, and keep the distinct ends.

A smooth score is climbed by cheap gradient steps, and only the contenders among the ends get Newton's method.
A score with kinks is climbed by the subgradient method.
"""

from typing import NamedTuple

import numpy as np

from mfldkit._finish.score import Score
from mfldkit._finish.search.ascent import ascend, polish
from mfldkit._finish.search.edges import climb_to_edges
from mfldkit._finish.search.kinks import follow_kinks
from mfldkit._finish.search.peaks import Peaks, distinct
from mfldkit._finish.search.starts import guided_starts, line_starts, random_starts
from mfldkit._finish.spline import spline_score
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.logs import logger

# The ascents of a quick search: enough to make each batched call's overhead small.
_SMOOTH_ASCENTS = 200
_KINKED_ASCENTS = 300  # kinks split a peak into many
_PROBES_PER_KINKED_ASCENT = 10  # beside a covering, for peaks that no ascent stays on
_MOST_ANCHORS = 20  # times that number; only a cloud given to `certify` has more
_MOST_GUIDED = 2  # times the random ascents: the highest of a covering's local maxima
# Beside a fine covering, a quick search's random starts times the number of features is at most this.
_CHEAP_FEATURES = 20_000
_FEWEST_RANDOM = 9  # so that each sort of start is still there

# The gradient steps of an ascent. They grow with the dimension, up to a limit that bounds the cost.
_ROUGH_STEPS = 5
_FULL_STEPS = 15
_STEPS_PER_DIMENSION = 3
_MOST_DIMENSIONS = 10

# Ends this close are one peak.
_SAME_SMOOTH_PEAK = 0.05  # of its estimated width
_SAME_KINKED_PEAK = 0.03  # of a long move, since a kink has no width
_SAME_ANCHOR = 0.02  # of a fine covering's spacing: starts this close end on one peak

_CONTENDING = 0.1  # of the spread: an end this far below the level may pass it once it is polished
_FEWEST_POLISHED = 10
_MOST_ON_EDGES = 20  # peaks that climb on without gradients, which takes hundreds of points each
_CHEAP_DIMENSION = 4  # up to it, every ascent may be polished; above it, a Hessian's cost thins them out

# Gradient steps may climb an approximate score that is this close. Newton's method then uses the true one.
_SAME_SCORE = 1e-4  # of the spread
_COMPARED_POINTS = 32


class _Starts(NamedTuple):
    points: Array
    first_moves: Array
    """The limit on each one's first move."""
    n_ascents: int
    """The number of ascents that the effort allows."""
    n_independent: int = 0
    """So many of the last points owe nothing to the anchors."""


def search(
    score: Score, rng: np.random.Generator, anchors: Array, effort: int, *, roughly: bool = False
) -> Peaks:
    """The peaks that ascents reach from `anchors`, from near them, and from fresh points.

    The number of ascents is proportional to `effort`. With `roughly`, they stop just short of the top.
    """
    known = score.known_peaks()
    if known is not None:
        peaks = Peaks.ranked(known, score.values(known))
    else:
        on_spline = _climbed_on_spline(score, rng, anchors, effort, roughly)
        peaks = _climbed(score, rng, anchors, effort, roughly) if on_spline is None else on_spline
    logger.debug(
        "search at effort %d: %d peaks, the highest %.12g against a level of %.12g",
        *(effort, len(peaks.scores), peaks.highest, score.level),
    )
    return peaks


def _climbed(score: Score, rng: np.random.Generator, anchors: Array, effort: int, roughly: bool) -> Peaks:
    covering_scores = [score.values(covering.points) for covering in score.kind.guide.finest_coverings]
    starts = _starting_points(score, rng, anchors, covering_scores, effort, roughly)
    points = starts.points
    scores, cotangents = score.with_cotangents(points)
    spread = _spread(score, scores, covering_scores)
    if not spread > 0:  # the score is 0 everywhere
        return Peaks(points[:1], scores[:1])
    if score.objective.is_smooth:
        return _smooth_peaks(score, starts, spread, roughly)

    # Subgradient steps may go downhill, so the best start is kept beside the ends.
    ends = follow_kinks(score, points, cotangents, spread, rng)
    end_scores = score.values(ends)
    reached = Peaks.ranked(np.concatenate([ends, points]), np.append(end_scores, scores))
    points = np.concatenate([ends, points[[scores.argmax()]]])
    scores = np.append(end_scores, scores.max())
    peaks, _ = distinct(score.manifold, points, scores, _SAME_KINKED_PEAK * score.manifold.lengths(points))
    if score.kind.guide.coverings and (effort > 1 or not score.kind.guide.is_costly):
        peaks = peaks.joined(_narrow_peaks(score, rng, starts.n_ascents, spread))
    return Peaks(peaks.points, peaks.scores, reached, spread)


def _narrow_peaks(score: Score, rng: np.random.Generator, count: int, spread: float) -> Peaks:
    """Subgradient steps leap off a narrow peak. In few dimensions, probes and values alone find it."""
    probes = score.manifold.probe(rng, _PROBES_PER_KINKED_ASCENT * count)
    # Each radius holds a few probes, of which only the highest may climb.
    radii = score.manifold.lengths(probes) * count ** (-1 / score.manifold.dim)
    peaks, _ = distinct(score.manifold, probes, score.values(probes), radii)
    return Peaks.ranked(*climb_to_edges(score, peaks.points[:_MOST_ON_EDGES], spread))


def _climbed_on_spline(
    score: Score, rng: np.random.Generator, anchors: Array, effort: int, roughly: bool
) -> Peaks | None:
    """The peaks of a spline through the covering, finished on the true score; None if the two differ."""
    spline = spline_score(score)
    if spline is None:
        return None
    points = _climbed(spline, rng, anchors, effort, roughly).points
    compared = np.concatenate([points, score.manifold.sample(rng, 0 if roughly else _COMPARED_POINTS)])
    scores = score.values(compared)
    spread = score.kind.spread(spline.values(score.kind.guide.finest_coverings[0].points))
    if not np.abs(spline.values(compared) - scores).max() < _CONTENDING * spread:
        return None
    if roughly or is_out_of_time():
        return Peaks.ranked(points, scores[: len(points)])
    score.kind.guide.expand_at(points)
    return Peaks.ranked(*polish(score, points, spread))


def _spread(score: Score, start_scores: Array, covering_scores: list[Array]) -> float:
    """The height of a typical peak."""
    scores = start_scores
    if score.kind.guide.is_complete:
        # Most starts are then on a peak already, so their scores alone would show no height.
        scores = np.concatenate([start_scores, *covering_scores])
    return score.kind.spread(scores) or float(np.abs(scores).max())


def _starting_points(
    score: Score,
    rng: np.random.Generator,
    anchors: Array,
    covering_scores: list[Array],
    effort: int,
    roughly: bool,
) -> _Starts:
    quick = _SMOOTH_ASCENTS if score.objective.is_smooth else _KINKED_ASCENTS
    starts = score.variation.starts(rng, score.kind.nonnegative)
    if starts is None and len(anchors) > _MOST_ANCHORS * quick:
        anchors = anchors[np.argsort(-score.values(anchors))[: _MOST_ANCHORS * quick]]
    count = effort * max(quick, len(anchors))
    guided, spacing = guided_starts(score, covering_scores, _MOST_GUIDED * count, effort)
    is_frugal = roughly and effort == 1 and score.objective.is_smooth and score.kind.guide.replaces_chance
    if is_frugal and starts is None and len(anchors):
        points = _one_for_each_peak(score, np.concatenate([anchors, guided]), spacing)
        return _Starts(points, np.full(len(points), spacing), count)
    if len(anchors) and score.kind.guide.is_complete:
        radii = _SAME_ANCHOR * spacing * score.manifold.lengths(anchors)
        anchors = distinct(score.manifold, anchors, np.zeros(len(anchors)), radii)[0].points
    independent = anchors[:0]
    n_random = _random_count(score, anchors, effort, count)
    is_smooth_line = score.manifold.point_shape == (1,) and score.objective.is_smooth
    if starts is None and is_smooth_line and score.kind.guide.is_complete:
        guided, spacing = line_starts(score, anchors, guided, rng, n_random)
        starts = anchors[:0]
    if starts is None:
        starts, independent = random_starts(score, anchors, rng, n_random)
    points = np.concatenate([anchors, guided, starts, independent])
    if not len(points):
        points = score.manifold.probe(rng, _SMOOTH_ASCENTS)
    # An anchor or a guided start is on its peak already, and must not jump off it.
    first_moves = np.full(len(points), np.inf)
    first_moves[: len(anchors) + len(guided)] = spacing
    return _Starts(points, first_moves, count, len(independent))


def _one_for_each_peak(score: Score, points: Array, spacing: float) -> Array:
    """The highest of the `points` within each spacing of a fine covering, since they tend to share a peak.

    That is enough to find candidates. A search that confirms a bound climbs from all of them.
    """
    radii = spacing * score.manifold.lengths(points)
    return distinct(score.manifold, points, score.values(points), radii)[0].points


def _random_count(score: Score, anchors: Array, effort: int, count: int) -> int:
    """Beside a fine covering or the objective's own starts, only as many random starts as cost little."""
    guide = score.kind.guide
    if effort == 1 and guide.is_costly and len(guide.hints):  # the hints lead to most of the peaks
        return min(count, _SMOOTH_ASCENTS)
    if not (guide.is_complete and score.objective.is_smooth):
        return count
    affordable = effort * _CHEAP_FEATURES // guide.n_features
    return min(count, max(affordable, _FEWEST_RANDOM, len(anchors)))


def _smooth_peaks(score: Score, starts: _Starts, spread: float, roughly: bool) -> Peaks:
    manifold = score.manifold
    points, first_moves, count, n_independent = starts
    n_steps = _ROUGH_STEPS if roughly else _FULL_STEPS
    n_steps += _STEPS_PER_DIMENSION * min(manifold.dim, _MOST_DIMENSIONS)
    climbed = _cheaper_score(score, points, spread)
    points, scores, widths = ascend(climbed, points, spread, n_steps, first_moves)
    if climbed is not score:
        scores = score.values(points)
    ends = Peaks.ranked(points[-n_independent:], scores[-n_independent:]) if n_independent else None
    peaks, radii = distinct(manifold, points, scores, _SAME_SMOOTH_PEAK * widths)
    if score.kind.guide.has_edges:
        best = _MOST_ON_EDGES
        peaks.points[:best], peaks.scores[:best] = climb_to_edges(score, peaks.points[:best], spread)
        peaks, radii = distinct(manifold, peaks.points, peaks.scores, radii)
    if roughly or is_out_of_time():
        return peaks
    contenders = int(np.sum(peaks.scores > score.level - _CONTENDING * spread))
    affordable = _CHEAP_DIMENSION * count // max(manifold.dim, _CHEAP_DIMENSION)
    best = max(min(contenders, affordable), _FEWEST_POLISHED)
    peaks.points[:best], peaks.scores[:best] = polish(score, peaks.points[:best], spread)
    peaks, _ = distinct(manifold, peaks.points, peaks.scores, radii)
    return Peaks(peaks.points, peaks.scores, ends, spread)


def _cheaper_score(score: Score, points: Array, spread: float) -> Score:
    """The score of the objective's closest approximation, if it agrees with `score` at some of `points`."""
    kind = score.kind.approximate(-1)
    if kind is score.kind:
        return score
    cheaper = Score(kind, kind.linearised(score.linear.atoms))
    sample = points[:: max(len(points) // _COMPARED_POINTS, 1)]
    error = np.abs(cheaper.values(sample) - score.values(sample)).max()
    return cheaper if error <= _SAME_SCORE * spread else score
