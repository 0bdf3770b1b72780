"""What a new atom would gain if all other unknowns made room for it: the score test.

With r the loss's pulls and u the new atom's signal, less the part that the other unknowns can imitate, the
loss falls by ⟨u, r⟩² / 2 u H uᵀ to second order. An atom beside a stronger one is mostly imitated, so the
scan's correlation ⟨u, r⟩ alone would miss it. Each atom's flank is therefore a candidate too.

Source: Rao, "Large sample tests of statistical hypotheses concerning several parameters", Math. Proc.
Cambridge Philos. Soc. 44 (1948).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mfldkit._inference.dense.model import ScanPeaks
from mfldkit._inference.dense.refit import Tangent
from mfldkit._inference.dense.solution import RIDGE, TINY, Solution, add_ridge
from mfldkit._inference.protocol import CLOSE_CORRELATION
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

# The scan's falls are rough, so its peaks down to this share of the highest get the full test.
_PEAK_SHARE = 0.25
# This many are tested beyond those that a round may add, or as many as hold this many numbers.
_FEWEST_PEAKS = 6
_CHEAP_NUMBERS = 20_000
# A candidate joins better ones in a round if their signals make up less than this share of its own.
_MOST_LEAKED = 0.5


@dataclass(frozen=True)
class ScoreTests:
    """M places for a new atom, the best first."""

    points: Array
    falls: Array
    """The fall of the loss, in units that allow for coloured noise."""
    sure_falls: Array
    """The same, or for a loss that is not quadratic the fall that a step has shown. It sets the order."""
    noise_ratios: Array
    is_lone: Array
    """Whether the atoms of the fit can imitate little of it."""
    _signals: Array
    """u at its best weight, (C, M, n)."""
    _weighted_signals: Array

    def apart(self, least_fall: float, most: int) -> Array:
        """The indices of up to `most` lone ones whose falls exceed `least_fall`, and echo no better one's."""
        high = np.flatnonzero(self.falls > least_fall)
        products = (self._weighted_signals[:, high] @ self._signals[:, high].swapaxes(1, 2)).sum(axis=0)
        leaked = np.zeros(len(high))
        chosen = []
        for index in range(len(high)):
            if leaked[index] < _MOST_LEAKED * products[index, index]:
                chosen.append(high[index])
                leaked += np.abs(products[index])
        return np.array([index for index in chosen if self.is_lone[index]][:most], int)


def candidates(
    tangent: Tangent, peaks: ScanPeaks, n_wanted: int, noise_ratios: Callable[[Array], Array]
) -> ScoreTests:
    """Test the highest of the scan's `peaks`, and a place beside each atom."""
    solution = tangent.solution
    model = solution.model
    ratios = noise_ratios(peaks.points)
    heights = peaks.falls / ratios
    most = max(_FEWEST_PEAKS + n_wanted, _CHEAP_NUMBERS // (model.n_samples * model.n_parts))
    highest = np.argsort(-heights)[:most]
    least_height = _PEAK_SHARE * heights.max(initial=0.0) if model.loss.is_quadratic else 0.0
    points = peaks.points[highest[heights[highest] >= least_height]]
    if solution.count:
        points = np.concatenate([points, _flanks(tangent)])

    signals, kept_shares = _signals(solution, model.atoms(solution.layout.at(points)))
    if solution.count:
        overlaps = (signals @ tangent.weighted_changes.swapaxes(1, 2)).sum(axis=0)
        signals -= _imitations(tangent, overlaps) @ tangent.changes
    weighted = solution.expansion.weigh(signals)
    pulls = (signals @ solution.expansion.pulls[:, :, None]).sum(axis=0)[:, 0]
    factors = pulls / (np.einsum("cmn,cmn->m", weighted, signals) + TINY)
    ratios = noise_ratios(points)
    falls = np.maximum(factors, 0) * pulls / (2 * ratios)

    sure_falls = (
        falls if model.loss.is_quadratic else _sure_falls(solution, signals * factors[:, None], falls)
    )
    order = np.argsort(-sure_falls)
    is_lone = kept_shares > 1 - CLOSE_CORRELATION**2
    scales = factors[order, None]
    return ScoreTests(
        points[order],
        falls[order],
        sure_falls[order],
        ratios[order],
        is_lone[order],
        signals[:, order] * scales,
        weighted[:, order] * scales,
    )


def _sure_falls(solution: Solution, signals: Array, promises: Array) -> Array:
    """The falls along M `signals`, (C, M, n), by backtracking.

    Where a likelihood is nearly straight, as at a count of 0, its expansion promises far too much.
    """
    falls = promises.copy()
    for index in np.flatnonzero(promises > 1):
        step = 1.0
        while step * promises[index] > 1 and not is_out_of_time():
            moved = solution.model.loss.expansion(solution.prediction + step * signals[:, index])
            falls[index] = solution.value - moved.value
            if falls[index] > step * promises[index] / 2:
                break
            step /= 4
    return falls


def lone_falls(solution: Solution, points: Array) -> Array:
    """The fall of the loss for an atom at each of M `points`, (M,), if only the weights make room for it."""
    signals, _ = _signals(solution, solution.model.atoms(solution.layout.at(points)))
    return np.einsum("cmn,cn->m", signals, solution.expansion.pulls) / 2


def _flanks(tangent: Tangent) -> Array:
    """For each atom and each of its free directions, the place one width away, as far as there is room."""
    points = tangent.solution.layout.points
    manifold = tangent.solution.model.manifold
    count, dim = len(points), manifold.dim
    directions = tangent.free_directions[: count * dim, : points.size]
    moves = np.einsum("iaib->iab", directions.reshape(count, dim, count, points[0].size))
    widths = np.minimum(tangent.widths[: count * dim], manifold.length_scale).reshape(count, dim, 1)
    steps = (moves * widths).reshape(count * dim, *points.shape[1:])
    return manifold.advance(points.repeat(dim, axis=0), steps)


def _signals(solution: Solution, atoms: Array) -> tuple[Array, Array]:
    """M `atoms`, (M, P, n), less their imitations by the weights, at their best weights: (C, M, n).

    Also returns the share of each atom's energy that the imitation leaves, (M,).
    """
    count, parts, length = atoms.shape
    flat = atoms.reshape(count * parts, length)
    imitations = np.linalg.solve(solution.gram, solution.weighted_rows @ flat.T)
    rest = flat - imitations.swapaxes(1, 2) @ solution.rows
    weighted = solution.expansion.weigh(rest).reshape(len(rest), count, parts, length)
    rest = rest.reshape(weighted.shape)

    grams = weighted @ rest.swapaxes(2, 3)
    imitated = (imitations * (solution.gram @ imitations)).sum(axis=1).reshape(rest.shape[:3])
    diagonals = np.einsum("gmpp->gmp", grams)
    energies = (diagonals + imitated).sum(axis=2, keepdims=True) + TINY
    kept_shares = diagonals.sum(axis=2, keepdims=True) / energies
    is_seen = kept_shares > RIDGE  # else what is left of the atom is rounding
    diagonals += RIDGE * energies + TINY
    pulls = rest @ solution.expansion.pulls[:, None, :, None]
    weights = np.linalg.solve(grams, pulls)[..., 0] * is_seen
    if solution.model.nonnegative:
        weights = np.maximum(weights, 0)
    return (weights[:, :, None] @ rest)[:, :, 0], kept_shares[0, :, 0]


def _imitations(tangent: Tangent, overlaps: Array) -> Array:
    """The free moves, (M, K), that best imitate signals whose products with J⊥ are `overlaps`, (M, K)."""
    directions = tangent.free_directions
    matrix = tangent.free_curvature.copy()
    add_ridge(matrix)
    return np.linalg.solve(matrix, directions @ overlaps.T).T @ directions
