"""Backward elimination: remove the least needed atom, refit, and repeat.

An atom stays if the likelihood ratio between the refits with it and without it reaches the false-alarm
level. An unstable pair is merged whatever that test says, and its place is kept so that the report can
mark it as unresolved. Refits are costly, so the cheap tests of significance.py settle the clear cases.

Source: the backward steps of stepwise regression, in MathWorks' documentation of `stepwiseglm`.
"""

from dataclasses import dataclass

import numpy as np

from mfldkit._fields.spikes.neighbours import independent_subset, is_nearest, local_rises
from mfldkit._fields.spikes.refit import refit
from mfldkit._fields.spikes.regression import SpikeRegression
from mfldkit._fields.spikes.removal import refit_without
from mfldkit._fields.spikes.significance import CLOSE_CORRELATION, PairTests, atom_tests
from mfldkit._runs.facade import Atoms
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import row_norms

# Wald's statistic only approximates the likelihood ratio, so atoms up to this multiple of the false-alarm
# level get the full test.
_DOUBTFUL_MULTIPLE = 1.5
# Below this correlation with its partner, an atom's test hardly depends on whether the partner stays.
_WEAK_CORRELATION = 0.3
# An atom may be tested again after a neighbour has gone. This limit ends any cycle.
_ROUNDS_PER_ATOM = 3
# More unstable pairs than this are merged all at once, which saves a refit for each.
_FEW_PAIRS = 3
# They then get no likelihood-ratio test. A pair counts as having fitted better than one atom if the
# deletion statistic, which is an upper bound, is this multiple of the false-alarm level.
_CLEAR_MULTIPLE = 3

# With more atoms in excess of a count than this, an image loses many of them in each refit.
_FEW_IN_EXCESS = 3
# The last few removals decide which atoms remain, so each tries more than one candidate: beside the atom
# of the least deletion statistic, those of the least Wald statistics.
_CAREFUL_REMOVALS = 5
_WALD_CANDIDATES = 2

# Each merge after the exact refit needs another exact refit, which may bring out another pair.
_FINAL_ROUNDS = 4


@dataclass(frozen=True)
class Elimination:
    """The atoms that remain, and places of note, each (m, *point_shape)."""

    atoms: Atoms
    merged_places: Array
    """Where a pair was merged although it fitted better than one atom."""
    confirmed_places: Array
    """Where a doubtful atom passed the likelihood-ratio test."""


def eliminate(
    regression: SpikeRegression, atoms: Atoms, confirmed_places: Array | None = None
) -> Elimination:
    """Drop or merge atoms until each is significant and no pair is unstable.

    The atoms nearest to `confirmed_places` passed their tests earlier, and are not tested again.
    """
    no_places = atoms.points[:0]
    state = Elimination(atoms, no_places, no_places if confirmed_places is None else confirmed_places)
    for _ in range(_ROUNDS_PER_ATOM * len(atoms.points)):
        if not len(state.atoms.points) or is_out_of_time():
            break
        tests = atom_tests(regression, state.atoms)
        candidates = _ranked_candidates(regression, state, tests)
        if not len(candidates) or is_out_of_time():
            break
        state = (
            _drop_insignificant(regression, state, tests)
            or _merge_many_pairs(regression, state, tests)
            or _test_candidates(regression, state, tests, candidates)
        )
    return state


def _ranked_candidates(regression: SpikeRegression, state: Elimination, tests: PairTests) -> Array:
    """The indices of the atoms that may go: unstable ones, then doubtful ones, each the weakest first."""
    is_doubtful = tests.wald < _DOUBTFUL_MULTIPLE * regression.threshold
    is_doubtful &= ~is_nearest(regression, state.atoms, state.confirmed_places)
    order = np.lexsort([tests.deletion, ~tests.unstable])  # the last key comes first
    is_candidate = is_doubtful | tests.unstable
    return order[is_candidate[order]]


def _drop_insignificant(
    regression: SpikeRegression, state: Elimination, tests: PairTests
) -> Elimination | None:
    """Drop at once all atoms that fail even by their upper bound. Return None if that does not apply."""
    atoms = state.atoms
    # The bound holds only for the squared loss, and needs enough freedom for a fair estimate of the noise.
    if not regression.objective.is_quadratic or regression.degrees_of_freedom(atoms) <= atoms.weights.size:
        return None
    # Two halves of one true source may each fail alone, so they must not go together.
    may_go = tests.correlations < _WEAK_CORRELATION
    if regression.is_spectrum:
        may_go |= tests.is_weaker
    leaving = np.flatnonzero(may_go & (tests.deletion < regression.threshold))
    if not len(leaving):
        return None
    fewer = refit_without(regression, atoms, tests, leaving)
    return Elimination(fewer, state.merged_places, state.confirmed_places)


def _merge_many_pairs(
    regression: SpikeRegression, state: Elimination, tests: PairTests
) -> Elimination | None:
    """Merge the weaker atom of every unstable pair into its partner. Return None if there are only a few."""
    is_giver = tests.unstable & tests.is_weaker
    if is_giver.sum() <= _FEW_PAIRS:
        return None
    fitted_better = is_giver & (tests.deletion > _CLEAR_MULTIPLE * regression.threshold)
    merged_places = np.concatenate([state.merged_places, state.atoms.points[fitted_better]])
    # An atom whose partner is leaving too waits for the next round.
    leaving = np.flatnonzero(is_giver & ~is_giver[tests.partners])
    fewer = refit_without(regression, state.atoms, tests, leaving)
    return Elimination(fewer, merged_places, state.confirmed_places)


def _test_candidates(
    regression: SpikeRegression, state: Elimination, tests: PairTests, candidates: Array
) -> Elimination:
    """Give the likelihood-ratio test to the first candidate, and to any that are independent of it."""
    atoms = state.atoms
    tested = independent_subset(regression, atoms.points, candidates)
    trial = refit_without(regression, atoms, tests, tested)
    if is_out_of_time():  # an unfinished refit would overstate the rises
        return state
    rises = local_rises(regression, atoms, trial, atoms.points[tested])
    statistics = regression.likelihood_ratio(atoms, rises / tests.noise_ratios[tested])
    is_significant = statistics >= regression.threshold

    is_unstable = tests.unstable[tested]
    merged = tested[is_significant & is_unstable]
    stays = is_significant & ~is_unstable
    confirmed = np.concatenate([tested[stays], _mutual_partners(tests, tested[stays])])

    if stays.all():
        remaining = atoms
    elif stays.any():
        remaining = refit_without(regression, atoms, tests, tested[~stays])
    else:
        remaining = trial
    return Elimination(
        remaining,
        np.concatenate([state.merged_places, atoms.points[merged]]),
        np.concatenate([state.confirmed_places, atoms.points[confirmed]]),
    )


def _mutual_partners(tests: PairTests, indices: Array) -> Array:
    """The close partners of those atoms whose own partners are among them. Their test would be the same."""
    is_close = tests.correlations[indices] > CLOSE_CORRELATION
    partners = tests.partners[indices[is_close]]
    return partners[np.isin(tests.partners[partners], indices)]


def eliminate_to_count(regression: SpikeRegression, atoms: Atoms, count: int) -> tuple[Atoms, Array]:
    """Drop or merge the least needed atoms, unstable ones first, until `count` are left.

    Lines that cancel are merged even if that leaves fewer. Also return the places of the pairs that were
    merged although they fitted better.
    """
    merged_places = atoms.points[:0]
    while True:
        excess = len(atoms.points) - count
        may_cancel = regression.is_spectrum and len(atoms.points) > 1
        if excess <= 0 and not may_cancel:
            break
        if is_out_of_time():
            largest = np.argsort(-row_norms(atoms.weights))[:count]
            return regression.finisher.atoms(atoms.points[largest], atoms.weights[largest]), merged_places
        tests = atom_tests(regression, atoms)
        must_merge = tests.unstable if excess > 0 else tests.cancelling
        if must_merge.any():
            weakest = np.array([np.where(must_merge, tests.deletion, np.inf).argmin()])
            fewer = refit_without(regression, atoms, tests, weakest)
            if regression.likelihood_ratio(atoms, fewer.value - atoms.value) > regression.threshold:
                merged_places = np.concatenate([merged_places, atoms.points[weakest]])
            atoms = fewer
        elif excess > 0:
            atoms = _without_least_needed(regression, atoms, tests, excess)
        else:
            break
    return atoms, merged_places


def _without_least_needed(regression: SpikeRegression, atoms: Atoms, tests: PairTests, excess: int) -> Atoms:
    """The refit with one atom fewer, or in an image with up to half of the `excess` gone."""
    if regression.blur is not None and excess > _FEW_IN_EXCESS:
        weakest = np.argsort(tests.deletion)[: excess // 2]
        return refit_without(regression, atoms, tests, independent_subset(regression, atoms.points, weakest))
    candidates = [tests.deletion.argmin()]
    if excess <= _CAREFUL_REMOVALS:
        candidates.extend(np.argsort(tests.wald)[:_WALD_CANDIDATES])
    trials = [refit_without(regression, atoms, tests, np.array([index])) for index in np.unique(candidates)]
    return min(trials, key=lambda trial: trial.value)


def final_refit(regression: SpikeRegression, atoms: Atoms, *, keep_count: bool) -> tuple[Atoms, Array]:
    """The exact refit, and the places of any pairs that were merged because it made them cancel.

    With `keep_count` nothing is merged. If only the exact refit has such a pair, `atoms` is returned.
    """
    merged_places = atoms.points[:0]
    for _ in range(_FINAL_ROUNDS):
        exact = refit(regression, atoms.points, atoms.weights, exactly=True)
        if regression.nonnegative or is_out_of_time() or not _has_cancelling_pair(regression, exact):
            return exact, merged_places
        if keep_count:
            if _has_cancelling_pair(regression, atoms):
                return exact, merged_places
            return atoms, merged_places
        elimination = eliminate(regression, exact)
        atoms = elimination.atoms
        merged_places = np.concatenate([merged_places, elimination.merged_places])
    return atoms, merged_places


def _has_cancelling_pair(regression: SpikeRegression, atoms: Atoms) -> bool:
    return len(atoms.points) > 1 and bool(atom_tests(regression, atoms).cancelling.any())
