"""A fit of a `DenseModel`, as the loop that chooses atoms asks for it."""

import copy
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import chdtrc, chdtri

from mfldkit._inference.dense.candidates import ScoreTests, candidates
from mfldkit._inference.dense.model import DenseModel, Layout, ScanPeaks
from mfldkit._inference.dense.pairs import AtomPairs, atom_pairs
from mfldkit._inference.dense.refit import Tangent, refitted
from mfldkit._inference.dense.solution import Solution, solved
from mfldkit._inference.protocol import CLOSE_CORRELATION, AtomTests
from mfldkit._inference.shared import hops_from
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

# A refit ends when a step would lower χ² by less than this. The tests compare χ² with levels of ten or
# more, so a rough refit serves them. The exact one is what the user sees.
ROUGH_GAIN = 0.1
_EXACT_GAIN = 1e-9
# A refit can only add to what the score test promises, so a place is tried from this share of what it needs.
_ENTRY_SHARE = 0.5
# A gain of this share of the whole residual shows that the noise is still overestimated.
_MAJOR_SHARE = 0.1
_UNTESTED_ROUNDS = 4

LONG_CHAIN = 6
"""This many overlapping atoms can stand for something else. A few decays or wide peaks are always alike."""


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
        return type(self)(refitted(Tangent(solution), ROUGH_GAIN, target), self.level, self.merged_places)

    def refitted(self, *, exactly: bool = False) -> Self:
        tangent = refitted(self.tangent, _EXACT_GAIN if exactly else ROUGH_GAIN)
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

    def noise_ratios(self, points: Array) -> Array:
        """The noise's variance at each of M `points` over its average, (M,)."""
        return self.model.noise_ratios(self.solution.layout, self.solution.expansion, points)

    @cached_property
    def peaks(self) -> ScanPeaks:
        """The scan of the residual."""
        return self.model.scan(self.solution.layout, self.solution.expansion)

    @cached_property
    def candidates(self) -> ScoreTests:
        """The score tests of the best places for a new atom."""
        return candidates(self.tangent, self.peaks, len(self), self.noise_ratios)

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
        return fit._with_cause_of_colour(cost, most)

    def _with_cause_of_colour(self, cost: float, most: int) -> Self:
        """Atoms that are still missing can pass for coloured noise. So they are judged by what they leave."""
        points, falls = self.peaks
        if not len(falls) or falls[0] < cost or self.noise_ratios(points[:1])[0] == 1 or is_out_of_time():
            return self
        found = self._white_candidates(0)
        points = found.points[found.apart(cost, most)]
        if not len(points):
            return self
        trial = self.at(self.solution.with_more(points))
        is_new = len(trial) > len(self)
        return trial if is_new and (trial.tests().rises[len(self) :] > cost).all() else self

    def _white_candidates(self, n_wanted: int) -> ScoreTests:
        return candidates(self.tangent, self.peaks, n_wanted, lambda points: np.ones(len(points)))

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
        """A crowd of atoms that pass for noise. If there is doubt, also two kinds of fresh start."""
        if self.misfit.given_variance is None and (crowd := self._crowd()) is not None:
            yield crowd
        if self.doubt() is None:
            return
        for hop in hops_from(self.solution.layout.place):
            yield self._afresh_at(hop)
        if len(self.model.background) and self.model.n_parts == 1:
            # A carpet of atoms of one sign can make up for a wrong background.
            is_positive = self.solution.weights[0, :, 0] > 0
            for leaving in (is_positive, ~is_positive) if 0 < is_positive.sum() < len(self) else ():
                yield self.at(self.solution.without(np.flatnonzero(leaving)))

    def _afresh_at(self, place: Array) -> Self:
        """Atoms that suit those shared parameters. They are free only once most atoms are in."""
        solution = solved(self.model, Layout(self.points[:0], place), self.solution.background)
        for _ in range(_UNTESTED_ROUNDS):
            if is_out_of_time():
                break
            peaks = self.model.scan(solution.layout, solution.expansion)
            is_high = peaks.falls > _MAJOR_SHARE * peaks.falls.max(initial=0.0)
            solution = solution.with_more(peaks.points[is_high][: len(self) + 1])
        return self.at(solution)

    def _crowd(self) -> Self | None:
        """Equal atoms hide one another until most are fitted, if there are more than ν / level of them.

        So if that many peaks are high, they are added untested, and then the next, until they earn their
        place.
        """
        size = math.ceil(self.misfit.freedom / self.level)
        is_short = size <= 2  # then the peaks of noise are as high as those of a few equal atoms
        if not (is_short or self._has_high_peaks(size)):
            return None
        fit = self
        has_earned = False
        for _ in range(_UNTESTED_ROUNDS):
            misfit = fit.misfit
            found = fit._white_candidates(size)
            # Beyond half of the degrees of freedom, the residual would say little about the noise.
            chosen = found.apart(0.0, min(size, misfit.freedom // (2 * misfit.atom_unknowns)))
            if (
                is_out_of_time()
                or misfit.is_exact
                or not found.falls[chosen].sum() > _MAJOR_SHARE * misfit.value
            ):
                break
            larger = fit.at(fit.solution.with_more(found.points[chosen]))
            has_earned |= misfit.advantage_of(larger.misfit) > self.level * (len(larger) - len(fit))
            fit = larger
        return fit if has_earned and fit.misfit.value < self.misfit.value / 2 else None

    def _has_high_peaks(self, count: int) -> bool:
        """Whether that many of the scan's peaks are higher than noise would make them."""
        falls = self.peaks.falls
        if self.misfit.is_exact or not 0 < count <= len(falls):
            return False
        height = np.sort(falls / self.noise_ratios(self.peaks.points))[-count:].mean()
        # The level says how many chances noise has, and so how high its best few peaks are.
        n_weights = self.model.n_channels * self.model.n_parts
        n_chances = self.model.false_alarm / chdtrc(n_weights, self.level)
        expected = chdtri(n_weights, np.minimum((np.arange(count) + 0.5) / n_chances, 1)).mean()
        return bool(self.misfit.ratio(height) > expected)

    def doubt(self) -> str | None:
        if self.misfit.is_exact:
            return None
        if len(self) > 1 and self.pairs.is_unresolved.any():
            return "atoms overlap so much that their sizes are open"
        if len(self) >= LONG_CHAIN and np.median(self.pairs.likeness.max(axis=1)) > CLOSE_CORRELATION**2:
            return "the atoms overlap in a long chain"
        if len(self) >= LONG_CHAIN and not self.model.loss.is_quadratic and self._imitate_background():
            return "the atoms cover the background, so they may stand for the gaps between others"
        return self.model.doubt(self.solution.layout, self.solution.expansion)

    def _imitate_background(self) -> bool:
        """Whether some sum of the atoms is close to a row of the background."""
        gram = self.solution.gram[0]
        first = len(self) * self.model.n_parts
        kept_shares = 1 / (gram.diagonal() * np.linalg.inv(gram).diagonal())[first:]
        return bool((kept_shares < CLOSE_CORRELATION**2).any())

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
