"""Branch and bound: a proven ceiling on a function over some boxes, and the highest points seen on the way.

The open boxes and the closed ones always cover the domain, so the highest of their ceilings is a bound at any
time. A box is closed once its ceiling is within a slack of the highest value known. The open boxes of highest
ceiling are halved first, which makes the proof a global search as well.

Source: Moore, Kearfott and Cloud, "Introduction to Interval Analysis" (SIAM, 2009), chapter 11.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mfldkit._enclosures.ceilings import ceilings
from mfldkit._enclosures.models import EPSILON, GivenUpError, Ledger, Model, NotCoveredError
from mfldkit._support.checks import Array

# An operation on an array has a fixed cost, which is that of about this many numbers.
NUMBERS_PER_ARRAY = 1500
# The arrays of a batch of boxes hold up to this many numbers, so that they stay in the processor's cache.
_BATCH_NUMBERS = 16 * NUMBERS_PER_ARRAY
_MOST_OPEN_BOXES = 2**22  # under 1 GB
_INACCURACY = 1e-6  # of values that come from differences, splines or single precision
_WITNESSES = 16  # the boxes of a batch at whose summits the function itself is called


def require_same_function(excesses: Array, values: Array, slack: float) -> None:
    """Refuse bounds that a function's own `values` exceed by more than their inaccuracy."""
    if (excesses > slack + _INACCURACY * np.abs(values)).any():
        raise NotCoveredError("code that treats bounds and numbers differently")


class Bounded(NamedTuple):
    """The outcome."""

    ceiling: float
    is_complete: bool
    """Whether every box was closed. If not, the ceiling still holds, but it may be far too high."""
    points: Array
    """Where values above those known at the start were seen, the highest first."""


class _Boxes(NamedTuple):
    lower: Array
    upper: Array
    ceilings: Array
    is_far: Array
    """Whether its halves would stay open too, so that it pays to skip them."""

    def only(self, chosen: Array) -> "_Boxes":
        return _Boxes(*(column[chosen] for column in self))

    def joined(self, other: "_Boxes") -> "_Boxes":
        return _Boxes(*map(np.concatenate, zip(self, other, strict=True)))

    def halved(self, units: Array) -> "_Boxes":
        """Each is cut across its longest side."""
        rows = np.arange(len(self.lower))
        axes = ((self.upper - self.lower) / units).argmax(axis=1)
        upper, lower = self.upper.copy(), self.lower.copy()
        upper[rows, axes] = lower[rows, axes] = (self.lower[rows, axes] + self.upper[rows, axes]) / 2
        return self._replace(upper=upper).joined(self._replace(lower=lower))


@dataclass(frozen=True)
class BranchAndBound:
    """For a function of d coordinates that is the largest of a few branches, such as f and −f."""

    enclose: Callable[[Model], Sequence[Model]]
    """From N boxes, (N, d), to the branches on them, each (N,)."""
    evaluate: Callable[[Array], Array]
    """The function at N points, (N, d) -> (N,)."""
    numbers_per_box: int
    """The entries for one box in the largest array that `enclose` makes."""
    most_work: float
    """In numbers. The proof is given up as soon as the open boxes alone would cost more."""

    def bound(self, lower: Array, upper: Array, known: float, slack: float) -> Bounded:
        """Bound it over the boxes between `lower` and `upper`, (C, d), given that it reaches `known`."""
        units = np.ptp(np.concatenate([lower, upper]), axis=0)
        units[units == 0] = 1.0
        finest = 4 * EPSILON * np.maximum(np.abs(lower), np.abs(upper)).max(axis=0)
        batch_size = max(_BATCH_NUMBERS // self.numbers_per_box, 2)
        waiting = _Boxes(lower, upper, np.full(len(lower), np.inf), np.ones(len(lower), bool))
        highest, highest_closed = known, -np.inf
        points, values = lower[:0], np.zeros(0)
        account = Ledger()
        n_examined = 0
        is_stuck = False

        while len(waiting.lower) and not is_stuck:
            batch, others = self._next_batch(waiting, batch_size, units)
            try:
                with account.open():
                    batch, summits = self._examined(batch, highest + slack)
            except GivenUpError:
                break
            seen, heights = self._witnesses(batch, summits, highest + slack, slack)
            is_new = heights > known + slack
            points, values = np.concatenate([points, seen[is_new]]), np.append(values, heights[is_new])
            highest = heights.max(initial=highest)

            is_open = batch.ceilings > highest + slack
            highest_closed = batch.ceilings.max(initial=highest_closed, where=~is_open)
            waiting = others.joined(batch.only(is_open))
            n_examined += len(is_open)
            work = account.numbers + NUMBERS_PER_ARRAY * account.arrays
            is_too_costly = work + 2 * len(waiting.lower) * account.numbers / n_examined > self.most_work
            is_point = (batch.upper - batch.lower <= finest).all(axis=1)
            is_stuck = is_too_costly or (is_open & is_point).any() or len(waiting.lower) > _MOST_OPEN_BOXES

        ceiling = float(waiting.ceilings.max(initial=max(highest_closed, highest)))
        return Bounded(ceiling, ceiling <= highest + slack, points[np.argsort(-values)])

    def _next_batch(self, waiting: _Boxes, batch_size: int, units: Array) -> tuple[_Boxes, _Boxes]:
        """The halves of the highest boxes, and the other boxes. A few are cut further, at no extra cost."""
        count = min(batch_size // 2, len(waiting.lower))
        is_taken = np.zeros(len(waiting.lower), bool)
        is_taken[np.argpartition(-waiting.ceilings, count - 1)[:count]] = True
        halves = waiting.only(is_taken).halved(units)
        batch = halves.only(~halves.is_far).joined(halves.only(halves.is_far).halved(units))
        while len(batch.lower) * self.numbers_per_box < NUMBERS_PER_ARRAY:
            batch = batch.halved(units)
        return batch, waiting.only(~is_taken)

    def _examined(self, batch: _Boxes, enough: float) -> tuple[_Boxes, Array]:
        """The boxes with their own ceilings, and a point in each that its model takes for the highest."""
        branches = self.enclose(Model.of_boxes(batch.lower, batch.upper))
        bounds, places = zip(
            *(ceilings(each, batch.lower.shape[1], enough) for each in branches), strict=True
        )
        top = np.argmax(bounds, axis=0), np.arange(len(batch.lower))
        shares = (np.array(places)[top] + 1) / 2
        summits = np.minimum(batch.lower + shares * (batch.upper - batch.lower), batch.upper)
        own = np.array(bounds)[top]
        # The error falls as the cube of the width, and one cut halves one of d sides.
        errors = np.array([np.broadcast_to(each.error, len(own)) for each in branches])[top]
        is_far = own - errors * (1 - 8 ** (-1 / batch.lower.shape[1])) > enough
        return batch._replace(ceilings=np.minimum(batch.ceilings, own), is_far=is_far), summits

    def _witnesses(self, batch: _Boxes, summits: Array, enough: float, slack: float) -> tuple[Array, Array]:
        """Some summits with the function's values, which also check that the bounds are of that function."""
        n_open = np.count_nonzero(batch.ceilings > enough)
        chosen = np.argsort(-batch.ceilings)[: max(_WITNESSES, n_open // 4)]
        heights = self.evaluate(summits[chosen])
        require_same_function(heights - batch.ceilings[chosen], heights, slack)
        return summits[chosen], heights
