"""`solve_game`: the mixed equilibrium of a zero-sum game between two spaces."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from mfldkit._finish.games import DoubleOracle, Payoff, Strategy
from mfldkit._finish.proof import obstacle, proving
from mfldkit._model import registry
from mfldkit._result import GapBasis, Part
from mfldkit._runs.solve import ConvergenceWarning
from mfldkit._support.checks import generator, positive_number
from mfldkit._support.deadline import checked_max_time, is_out_of_time, time_limit
from mfldkit._support.display import Displayed, Table
from mfldkit._support.logs import logger
from mfldkit._support.storage import write_archive
from mfldkit._support.threads import blas_threads
from mfldkit._support.warnings import warn

_PATIENCE = 12  # rounds in which the gap must halve, or the run has stalled
_MOST_ATOMS = 300  # more suggest an equilibrium with a density, which each round approaches more slowly


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Game(Displayed):
    """A mixed strategy for each player, with a bound on what either could gain by another."""

    minimiser: Part
    """The strategy on the first space: its `positions`, its `weights`, and `integrate`."""
    maximiser: Part
    """The strategy on the second space."""
    value: float
    """The expected payoff under both strategies."""
    lower_bound: float
    """No reply to the maximiser's strategy pays less, so the game's true value is at least this."""
    upper_bound: float
    """No reply to the minimiser's strategy wins more."""
    gap: float
    """upper_bound − lower_bound, in the payoff's units: what both players' best replies could gain."""
    gap_is_proven: bool
    """False where a bound rests on a search, which may have missed the best reply."""
    gap_basis: GapBasis | None
    """What an unproven gap rests on, as in a `Result`."""
    proof_obstacle: str | None
    """Why there is no proof, if one was wanted."""
    converged: bool
    """Whether the gap is within `tol`."""
    stopped_by: str
    """What ended the run: "tol", "max_time", "interrupt" or "stall"."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned .npz file, with no pickle, to exactly `path`."""
        write_archive(path, "game", dataclasses.asdict(self))

    def _table(self) -> Table:
        status = "proven" if self.gap_is_proven else f"estimated by a {self.gap_basis or 'search'}"
        facts = {
            "value": self.value,
            "gap": f"{self.gap:.2g} ({status})" if self.gap < math.inf else "unknown",
            "converged": self.converged,
        }
        if self.proof_obstacle is not None:
            facts["no proof since"] = self.proof_obstacle
        parts = {"minimiser": self.minimiser, "maximiser": self.maximiser}
        atoms = {
            "player": [name for name, part in parts.items() for _ in part.weights],
            "weight": [*self.minimiser.weights, *self.maximiser.weights],
            "position": [*self.minimiser.positions, *self.maximiser.positions],
        }
        return Table(
            f"Game with {len(self.minimiser.weights)} and {len(self.maximiser.weights)} atoms", facts, atoms
        )


def solve_game(
    payoff: Payoff,
    minimiser_space: Any,
    maximiser_space: Any,
    *,
    tol: float | None = None,
    max_time: float | None = None,
    prove: bool | None = None,
    seed: int | np.random.Generator | None = None,
) -> Game:
    """Find probabilities μ and ν for which μ minimises ∬ payoff dμ dν and ν maximises it.

    A run that ends short of `tol` gives a `ConvergenceWarning`, and returns each player's best strategy.

    Args:
        payoff: From N points of the first space and M of the second to (N, M).
        minimiser_space: Any manifold. If it is confined, its player pays the potential too.
        maximiser_space: Likewise.
        tol: The gap at which to stop, in the payoff's units. By default it is 1e-7, or that share of the
            payoff's standard deviation if that is below 1, and never less than the payoff's rounding.
        max_time: As in `solve`.
        prove: As in `solve`.
        seed: As in `solve`.
    """
    if not callable(payoff):
        raise TypeError(f"payoff must be callable, got {payoff!r}")
    spaces = registry.manifold(minimiser_space), registry.manifold(maximiser_space)
    tol = None if tol is None else positive_number("tol", tol)
    with time_limit(checked_max_time(max_time)), proving(prove), blas_threads(0.0), np.errstate(all="ignore"):
        rounds = DoubleOracle(payoff, spaces, generator(seed))
        tol = tol or rounds.default_tol
        try:
            stopped_by = _make_rounds(rounds, tol)
        except KeyboardInterrupt:
            stopped_by = "interrupt"
        failures = rounds.failed_checks()
        game = _game_of(rounds, stopped_by, is_refuted=bool(failures))
    if failures:
        warn(f"the game failed its own check, so it has no gap: {failures[0]}", ConvergenceWarning)
    elif not game.converged:
        message = (
            f"solve_game was stopped by {stopped_by!r} with a gap of {game.gap:.2g}, above tol={tol:.2g}"
        )
        warn(f"{message}; the result holds the best strategies found", ConvergenceWarning)
    return game


def _make_rounds(rounds: DoubleOracle, tol: float) -> str:
    """Make rounds until one of the causes of `Game.stopped_by`, and return that."""
    gaps: list[float] = []
    while not is_out_of_time():
        rounds.advance(tol)
        gaps.append(rounds.gap)
        counts = [len(strategy.points) for strategy in rounds.best]
        logger.debug("game: %d and %d atoms, gap %.2e", *counts, rounds.gap)
        if rounds.gap <= tol and all(strategy.is_confirmed for strategy in rounds.best):
            return "tol"
        has_narrowed = min(gaps[-_PATIENCE:]) < min(gaps[:-_PATIENCE], default=math.inf) / 2
        if not is_out_of_time() and (not has_narrowed or max(counts) > _MOST_ATOMS):
            rounds.confirm(math.inf)
            return "stall"
    return "max_time"


def _game_of(rounds: DoubleOracle, stopped_by: str, *, is_refuted: bool) -> Game:
    first, second = rounds.best
    value = rounds.value
    lower_bound = -math.inf if is_refuted else min(second.guarantee, value)
    upper_bound = math.inf if is_refuted else max(-first.guarantee, value)
    is_proven = first.is_proven and second.is_proven and not is_refuted
    is_estimated = not is_proven and upper_bound - lower_bound < math.inf
    bases = [each.reply.guide.evidence.basis for each in rounds.best if each.reply and not each.is_proven]
    return Game(
        minimiser=_part_of(first),
        maximiser=_part_of(second),
        value=value,
        lower_bound=float(lower_bound),
        upper_bound=float(upper_bound),
        gap=abs(float(upper_bound - lower_bound)),
        gap_is_proven=is_proven,
        gap_basis=max(bases, key=get_args(GapBasis).index) if is_estimated else None,
        proof_obstacle=obstacle() if is_estimated else None,
        converged=stopped_by == "tol" and not is_refuted,
        stopped_by=stopped_by,
    )


def _part_of(strategy: Strategy) -> Part:
    order = np.argsort(-strategy.weights[:, 0], kind="stable")
    return Part(positions=strategy.points[order], weights=strategy.weights[order, 0])
