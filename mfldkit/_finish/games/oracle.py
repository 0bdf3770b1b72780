"""Rounds on a zero-sum game: the double oracle method, with Newton's method for both players at once.

Each round solves the matrix game on two pools of points, and takes that answer off the pools. Against a fixed
strategy the other player has a linear problem, whose certificate bounds what any reply could gain. The peaks
that it finds join the pools.

Source: Adam, Horčík, Kasl and Kroupa, "Double Oracle Algorithm for Computing Equilibria in Continuous Games",
AAAI 2021.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from mfldkit._derivatives.tracing import Traced
from mfldkit._finish.audit import failed_checks
from mfldkit._finish.certificate import Certificate, certificate_for, thorough_certificate
from mfldkit._finish.constraints.smoothing import UNCONFIRMED
from mfldkit._finish.games.players import Pair, Player, Strategy
from mfldkit._finish.kinds import Kind
from mfldkit._finish.merge import gathered
from mfldkit._finish.rounds import MOST_CANDIDATES
from mfldkit._finish.saddle import SideModel, first_pool, newton_limit, newton_step
from mfldkit._interfaces.manifold import Manifold
from mfldkit._linalg.linear import LINEAR_NOISE, linear_minimiser
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_scale

Payoff: TypeAlias = Callable[[Traced, Traced], Traced]

_TRIAL_ATOMS = 3  # of the strategy against which a payoff is tried: the jumps of many would pass for noise
SAMPLINGS = 4  # in a round
_RADII = np.geomspace(1e-4, 0.2, 32)  # of a long move: how far from each atom the sampled replies lie
_POOL = 80  # points beside the atoms and the latest replies: the programme's cost grows as the cube
_LARGEST_POOL = 400  # two pools of this size lose their worst points in any case


class DoubleOracle:
    """The best strategy so far of the first player, who minimises `payoff`, and of the second."""

    def __init__(self, payoff: Payoff, spaces: tuple[Manifold, Manifold], rng: np.random.Generator) -> None:
        self._payoff = payoff
        self._rng = rng
        first, second = (_uniform(space.sample(rng, _POOL + side)) for side, space in enumerate(spaces))
        table = self._table(first.points, second.points)  # not square, so that a transposed one is refused
        self._offset = 2 * float(np.abs(table).max())
        first, second = (_uniform(each.points[:_TRIAL_ATOMS]) for each in (first, second))
        self._players = (
            Player(self._paid, spaces[0], second, self._offset),
            Player(self._forgone, spaces[1], first, self._offset),
        )
        objectives = [player.objective for player in self._players]
        self._pools = [first_pool(player.kind, rng) for player in self._players]
        self.best = [first, second]
        self._least_sampled_gap = math.inf
        self._is_gaining = True
        self._rounding = max(each.precision for each in objectives) * self._offset
        self.default_tol = max(each.default_tol for each in objectives) * min(float(table.std()), 1.0)
        self.default_tol += _POOL * self._rounding

    @property
    def gap(self) -> float:
        """What the best replies to both strategies could gain together."""
        return max(-self.best[0].guarantee - self.best[1].guarantee, 0.0)

    @property
    def value(self) -> float:
        """The expected payoff under both strategies."""
        first, second = self.best
        return float(
            first.weights[:, 0] @ self._confined_table(first.points, second.points) @ second.weights[:, 0]
        )

    def advance(self, tol: float) -> None:
        """Make one round, and confirm a gap that is within `tol`."""
        pairs, is_solved = self.refined(tol)
        for pair in pairs:
            self._judge(pair, tol, is_solved=is_solved and pair is pairs[0])
            if self.gap <= tol:
                self.confirm(tol)
            if self.gap <= tol:
                return

    def refined(self, tol: float) -> tuple[list[Pair], bool]:
        """The equilibrium off the pools, if found, and that on them; and whether the first seems solved.

        A sample of replies costs a tenth of a search, and often brings Newton's method within reach.
        """
        pairs: list[Pair] = []
        for _ in range(SAMPLINGS):
            on_pools = self._on_the_pools()
            if on_pools is None:  # the same programme would fail again, so the pools must change
                self._sampled_gap((self.best[0], self.best[1]))
                break
            off_pools = self._off_the_pools(on_pools, tol)
            pairs = [on_pools] if off_pools is None else [off_pools, on_pools]
            if off_pools is not None and self._sampled_gap(off_pools) <= tol:
                return pairs, True
            gap = self._sampled_gap(on_pools)
            self._is_gaining = gap < self._least_sampled_gap
            self._least_sampled_gap = min(gap, self._least_sampled_gap)
            if gap <= tol:
                return [on_pools], True
        return pairs, False

    def confirm(self, tol: float) -> None:
        """Find both guarantees again, by a proof or else by the longest search."""
        for side in (0, 1):
            if not self.best[side].is_confirmed:
                self.best[side] = self._confirmed(side, tol)

    def failed_checks(self) -> tuple[str, ...]:
        """The reasons to distrust the searches for the best replies. A proof needs no search."""
        for own, other in zip(self.best, reversed(self.best), strict=True):
            kind = other.reply
            if kind is None or other.is_proven:
                continue
            atoms = kind.atoms(own.points, own.weights)
            if faults := failed_checks(kind, kind, atoms, -math.inf, kind.objective.default_tol):
                return faults
        return ()

    def _paid(self, points: Traced, other: Strategy) -> Traced:
        return self._payoff(points, other.points.copy()) @ other.weights[:, 0]

    def _forgone(self, points: Traced, other: Strategy) -> Traced:
        return -other.weights[:, 0] @ self._payoff(other.points.copy(), points)

    def _on_the_pools(self) -> Pair | None:
        """The equilibrium of the matrix game, after which the pools may lose their worst points."""
        table = self._confined_table(*self._pools)
        weights = _matrix_game(table)
        if weights is None:
            return None
        first, second = (
            Strategy(pool[own > 0], own[own > 0, None])
            for pool, own in zip(self._pools, weights, strict=True)
        )
        # Pools that lose points while the gap grows may cycle, and those that never do become too slow.
        if not self._is_gaining and min(table.shape) < _LARGEST_POOL:
            return first, second
        for side, regrets in enumerate([table @ weights[1], -weights[0] @ table]):
            n_kept = _POOL + 2 * np.count_nonzero(weights[side])
            self._pools[side] = self._pools[side][np.argsort(regrets)[:n_kept]]
        return first, second

    def _sampled_gap(self, pair: Pair) -> float:
        """What the best of some random replies gain. The best near each atom join the pools."""
        gap = 0.0
        for side, own in enumerate(pair):
            player = self._players[side]
            manifold = player.objective.manifold.normalized()
            starts = np.repeat(own.points, len(_RADII), axis=0)
            radii = np.tile(_RADII, len(own.points)) * manifold.lengths(starts)
            nearby = manifold.advance(starts, row_scale(radii, manifold.noise(self._rng, starts)))
            points = np.concatenate([nearby, manifold.probe(self._rng, len(nearby))])
            costs = player.costs(points, pair[1 - side]).reshape(-1, len(_RADII))
            self._add_to_pool(side, points[costs.argmin(axis=1) + np.arange(0, len(points), len(_RADII))])
            gap += own.weights[:, 0] @ player.costs(own.points, pair[1 - side]) - costs.min()
        return gap

    def _judge(self, pair: Pair, tol: float, *, is_solved: bool) -> None:
        """Keep each strategy that is its player's best. If the pair `is_solved`, confirm it at once."""
        for side, own in enumerate(pair):
            other = pair[1 - side]
            kind = self._players[1 - side].facing(own)
            atoms = kind.atoms(other.points, other.weights)
            if is_solved:
                certificate = thorough_certificate(
                    kind,
                    atoms,
                    self._rng,
                    functools.partial(operator.le, atoms.value - tol / 2),
                    are_peaks=True,
                )
            else:
                certificate = certificate_for(kind, atoms, atoms, self._rng, UNCONFIRMED)
            own = replace(self._judged(side, own, kind, certificate), is_confirmed=is_solved)
            if own.guarantee >= self.best[side].guarantee + self._rounding:  # also if neither has any
                self.best[side] = own

    def _confirmed(self, side: int, tol: float) -> Strategy:
        own, other = self.best[side], self.best[1 - side]
        kind = own.reply or self._players[1 - side].facing(own)
        enough = self._surcharge(side, own) - other.guarantee - tol
        atoms = kind.atoms(other.points, other.weights)
        certificate = thorough_certificate(kind, atoms, self._rng, lambda bound: bound >= enough)
        if certificate.is_cut_short:
            return own
        return replace(self._judged(side, own, kind, certificate), is_confirmed=True)

    def _add_to_pool(self, side: int, points: Array) -> None:
        self._pools[side] = np.unique(np.concatenate([self._pools[side], points]), axis=0)

    def _judged(self, side: int, strategy: Strategy, reply: Kind, certificate: Certificate) -> Strategy:
        """That player's `strategy` with its guarantee. Its atoms and the replies to it join the pools."""
        self._add_to_pool(side, strategy.points)
        self._add_to_pool(1 - side, certificate.violators[:MOST_CANDIDATES])
        guarantee = certificate.lower_bound - self._surcharge(side, strategy)
        return replace(strategy, guarantee=guarantee, reply=reply, is_proven=certificate.is_proven)

    def _off_the_pools(self, start: Pair, tol: float) -> Pair | None:
        """Where Newton's method ends, or None if it does not converge."""
        first, second = (
            Strategy(*gathered(player.locally_facing(other), own.points, own.weights))
            for player, own, other in zip(self._players, start, reversed(start), strict=True)
        )
        precision = self._players[0].objective.precision
        return newton_limit(self._newton_step, (first, second), precision, tol / (self._offset or 1.0))

    def _newton_step(self, pair: Pair) -> tuple[Pair, float]:
        first, second = (
            SideModel(player.locally_facing(other), own.points, own.weights)
            for player, own, other in zip(self._players, pair, reversed(pair), strict=True)
        )
        coupling = first.rates(second.rates(self._table(first.stencil, second.stencil).T).T)
        changes = newton_step(first, coupling, -second.hessian, -second.slope)
        moves = [model.moved(change) for model, change in zip((first, second), changes, strict=True)]
        low, high = (Strategy(points, weights / weights.sum()) for points, weights, _ in moves)
        return (low, high), max(size for _, _, size in moves)

    def _surcharge(self, side: int, strategy: Strategy) -> float:
        """By how much the cost of a reply to that player's `strategy` exceeds its guarantee."""
        return self._offset + float(self._players[side].confinement(strategy.points) @ strategy.weights[:, 0])

    def _confined_table(self, rows: Array, columns: Array) -> Array:
        first, second = self._players
        return self._table(rows, columns) + first.confinement(rows)[:, None] - second.confinement(columns)

    def _table(self, rows: Array, columns: Array) -> Array:
        wanted = (
            f"payoff must return one number for each pair of points: for shapes {rows.shape} and "
            f"{columns.shape}, that is ({len(rows)}, {len(columns)})"
        )
        try:
            table = np.asarray(self._payoff(rows.copy(), columns.copy()))
        except ValueError as error:  # most often from a payoff that pairs the points off
            raise ValueError(f"{wanted}, but it raised {error!r}") from error
        if table.shape != (len(rows), len(columns)):
            raise ValueError(f"{wanted}, but it returned {table.shape}")
        if not np.isfinite(table).all():
            row, column = np.argwhere(~np.isfinite(table))[0]
            raise ValueError(
                f"payoff returned {table[row, column]} at {rows[row].tolist()} and {columns[column].tolist()}"
            )
        return np.array(table, float)


def _uniform(points: Array) -> Strategy:
    return Strategy(points, np.full((len(points), 1), 1 / len(points)))


def _matrix_game(table: Array) -> tuple[Array, Array] | None:
    """The optimal probabilities on the rows, which minimise, and on the columns; None if time runs out."""
    positive = 1 + (table - table.min()) / (np.ptp(table) or 1.0)
    n_rows, n_columns = table.shape
    answer = linear_minimiser(-np.ones(n_rows), positive.T, np.ones(n_columns), -np.ones(n_columns))
    if answer is None:
        return None
    # An atom that only the programme's tolerance has left need not be a best reply, and would mislead Newton.
    first, second = (np.where(np.abs(each) > LINEAR_NOISE, each, 0.0) for each in answer)
    return first / first.sum(), second / second.sum()
