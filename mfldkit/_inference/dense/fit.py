"""A fit of a `DenseModel`, as the loop that chooses atoms asks for it."""

import copy
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np

from mfldkit._inference.dense.candidates import ScoreTests, candidates
from mfldkit._inference.dense.model import DenseModel, Layout, ScanPeaks
from mfldkit._inference.dense.pairs import AtomPairs, atom_pairs
from mfldkit._inference.dense.refit import Tangent, refitted
from mfldkit._inference.dense.solution import Solution, solved
from mfldkit._inference.protocol import CLOSE_CORRELATION, AtomTests
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

# A refit ends when a step would lower χ² by less than this. The tests compare χ² with levels of ten or
# more, so a rough refit serves them. The exact one is what the user sees.
_ROUGH_GAIN = 0.1
_EXACT_GAIN = 1e-9
# A refit can only add to what the score test promises, so a place is tried from this share of what it needs.
_ENTRY_SHARE = 0.5
# A gain of this share of the whole residual shows that the noise is still overestimated.
_MAJOR_SHARE = 0.1


class DenseFit:
    """It meets the protocol `Fit`. `level` is the false-alarm level, by which it judges rivals."""

    def __init__(self, tangent: Tangent, level: float, merged_places: Array | None = None) -> None:
        self.tangent = tangent
        self.solution = tangent.solution
        self.model = self.solution.model
        self.points = self.solution.layout.points
        self.level = level
        self.misfit = self.model.misfit(self.solution.layout, self.solution.value)
        self.merged_places = self.points[:0] if merged_places is None else merged_places
        """Where a pair was merged although it fitted better than one atom."""

    @classmethod
    def empty(cls, model: DenseModel, level: float, place: Array, background: Array) -> Self:
        """The background alone, from a start of those coefficients, (C, m)."""
        layout = Layout(np.zeros((0, *model.manifold.point_shape)), place)
        return cls(Tangent(solved(model, layout, background)), level)

    def __len__(self) -> int:
        return len(self.points)

    def at(self, solution: Solution, target: float = math.inf) -> Self:
        """The rough refit of another start. It is given up if its loss cannot reach `target`."""
        return type(self)(refitted(Tangent(solution), _ROUGH_GAIN, target), self.level, self.merged_places)

    def refitted(self, *, exactly: bool = False) -> Self:
        tangent = refitted(self.tangent, _EXACT_GAIN if exactly else _ROUGH_GAIN)
        return self if tangent is self.tangent else type(self)(tangent, self.level, self.merged_places)

    def reweighted(self) -> Self:
        return self

    def restarted(self, positions: Array, amplitudes: Array) -> Self:
        shape = (len(positions), self.model.n_channels, self.model.n_parts)
        weights = np.ascontiguousarray(amplitudes).view(float).reshape(shape).swapaxes(0, 1)
        return type(self)(Tangent(self.solution.with_atoms(positions, weights)), self.level)

    @cached_property
    def pairs(self) -> AtomPairs:
        """Wald's test of each atom, and of each close pair."""
        return atom_pairs(self.tangent, self.misfit)

    def tests(self) -> AtomTests:
        pairs = self.pairs
        return AtomTests(pairs.rises, self.model.must_merge(pairs.is_unresolved, pairs.is_cancelling))

    @cached_property
    def peaks(self) -> ScanPeaks:
        """The scan of the residual."""
        return self.model.scan(self.solution.layout, self.solution.expansion)

    @cached_property
    def candidates(self) -> ScoreTests:
        """The score tests of the best places for a new atom."""
        return candidates(self.tangent, self.peaks)

    def with_newcomers(self, cost: float, most: int) -> Self:
        """Try the clear, lone candidates together. If that fails, try each promising one by itself."""
        if not cost:  # atoms that are only there to be counted stay on their peaks, so that none can cancel
            return self._with_highest_peak()
        found = self.candidates
        together = found.apart(cost, most)
        promising = np.flatnonzero(found.falls > _ENTRY_SHARE * cost)
        fit = self
        for indices in ([together] if len(together) > 1 else []) + list(promising[:, None]):
            if is_out_of_time():
                break
            points = found.points[indices]
            target = self.misfit.value - cost * found.noise_ratios[indices].sum()
            is_major = found.falls[indices].sum() > _MAJOR_SHARE * self.misfit.freedom * self.misfit.unit
            if len(points) == 1 and not is_major and fit._was_merged_at(points[0]):
                continue
            trial = fit.at(self.solution.with_more(points), target)
            if not trial.misfit.value < target:
                continue
            # While much is unexplained, a pair that is unstable may be the way to a cluster that is not.
            if len(points) > 1 or is_major or trial._n_unstable <= self._n_unstable:
                return trial
            fit = fit._marked(points)
        return fit

    @property
    def _n_unstable(self) -> int:
        return int(self.tests().is_unstable.sum()) if len(self) > 1 else 0

    def _marked(self, places: Array) -> Self:
        """The same fit, which remembers that a further atom at those places was unstable."""
        marked = copy.copy(self)
        marked.merged_places = np.concatenate([self.merged_places, places])
        return marked

    def _was_merged_at(self, point: Array) -> bool:
        """Whether one of `merged_places` lies within a width of the point."""
        places = self.merged_places
        if not len(places) or not len(self):
            return False
        distances = self.model.manifold.distance(places, np.broadcast_to(point, places.shape))
        return bool(distances.min() < self.tangent.widths.min())

    def _with_highest_peak(self) -> Self:
        for point in self.peaks.points:
            trial = type(self)(Tangent(self.solution.with_more(point[None])), self.level, self.merged_places)
            if len(trial) > len(self) and not trial.tests().is_unstable[-1]:
                return trial
        return self

    def without(self, turns: Array, costs: Array) -> Self:
        """Drop at once those that clearly fail. Otherwise refit without each in turn, until one goes."""
        pairs = self.pairs
        # For a lone atom under a quadratic loss, Wald's test is the likelihood ratio.
        is_known = np.isinf(costs) | (~pairs.is_close & self.model.loss.is_quadratic)
        failing = turns[is_known[turns] & (pairs.rises[turns] < costs[turns])]
        if len(failing):
            # Two halves of one source may each fail alone, so they must not go together.
            has_earlier_partner = np.tril(pairs.likeness[np.ix_(failing, failing)] > CLOSE_CORRELATION).any(1)
            return self._refit_without(failing[~has_earlier_partner], math.inf)
        for index in turns[~is_known[turns]]:
            if is_out_of_time():
                break
            target = self.misfit.value + costs[index] * pairs.noise_ratios[index]
            trial = self._refit_without(np.array([index]), target)
            if trial.misfit.value < target:
                return trial
        return self

    def _refit_without(self, leaving: Array, target: float) -> Self:
        fewer = self.at(self.solution.without(leaving), target)
        merged = leaving[self.tests().is_unstable[leaving]]
        if self.misfit.ratio(fewer.misfit.value - self.misfit.value) < self.level:
            return fewer
        return fewer._marked(self.points[merged])

    def rivals(self) -> Iterator[Self]:
        """A crowd of atoms that pass for noise."""
        if self.misfit.is_exact:
            return
        if (crowd := self._crowd()) is not None:
            yield crowd

    def _crowd(self) -> Self | None:
        """The scan's highest peaks as atoms, if each stands out of the noise that all together leave."""
        misfit = self.misfit
        if misfit.given_variance is not None:
            return None
        # Beyond half of the degrees of freedom, the residual would say little about the noise.
        falls = self.peaks.falls[: misfit.freedom // (2 * misfit.atom_unknowns)]
        counts = np.arange(1, len(falls) + 1)
        left = misfit.value - np.cumsum(falls)
        stands_out = falls * (misfit.freedom - counts * misfit.atom_unknowns) > self.level * left
        if not stands_out[1:].any():
            return None
        count = int(counts[stands_out][-1])
        # Aliases of one another promise the same gain many times over. A few peaks show that at little cost.
        for size in sorted({math.isqrt(count), math.isqrt(count) * 4, count}):
            crowd = self.solution.with_more(self.peaks.points[: min(size, count)])
            if (
                is_out_of_time()
                or misfit.value - crowd.value < _ENTRY_SHARE * falls[: min(size, count)].sum()
            ):
                return None
        gain = self.model.misfit(crowd.layout, crowd.value).ratio(misfit.value - crowd.value)
        return self.at(crowd) if gain > _ENTRY_SHARE * count * self.level else None

    def doubt(self) -> str | None:
        if self.misfit.is_exact:
            return None
        if len(self) > 1 and self.pairs.is_unresolved.any():
            return "atoms overlap so much that their sizes are open"
        return self.model.doubt(self.solution.layout, self.solution.expansion)

    @property
    def is_unresolved(self) -> Array:
        """Whether the data cannot tell each atom from a close neighbour, or it stands for a merged pair."""
        if not len(self):
            return np.zeros(0, bool)
        marked = self.pairs.is_unresolved.copy()
        for place in self.merged_places:
            distances = self.model.manifold.distance(self.points, np.broadcast_to(place, self.points.shape))
            marked[distances.argmin()] = True
        return marked
