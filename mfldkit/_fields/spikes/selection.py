"""Model selection: how far to follow the penalty path, and which of its relaxed fits to keep.

By default the penalty falls until it suits the noise that its own refit leaves, and stepwise selection
then settles the atoms. For a given number of atoms, it falls until it has let in some too many, and the
best fit that backward elimination makes of them is kept. A given penalty is used as it is.

Source: the relaxed fits are those of Hastie, Narasimhan and Tibshirani, "The Relaxed Lasso", a vignette
of the R package glmnet.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mfldkit._fields.spikes.elimination import eliminate_to_count, final_refit
from mfldkit._fields.spikes.image_noise import first_noise_estimate
from mfldkit._fields.spikes.penalty_path import PenaltyPath, RelaxedFit
from mfldkit._fields.spikes.regression import NO_PENALTY, SpikeRegression
from mfldkit._fields.spikes.significance import all_significant
from mfldkit._fields.spikes.stepwise import (
    backward_selection,
    is_better_model,
    stepwise_selection,
    with_photon_weights,
)
from mfldkit._inference.arguments import SelectionRule
from mfldkit._model.problem import Problem
from mfldkit._result import Result
from mfldkit._runs.facade import Atoms, Finisher, with_strength
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.progress import progress_bar
from mfldkit._support.threads import blas_threads

# The relative gap of the one penalised solution that the user sees.
FINAL_GAP = 1e-6

# Selection by noise. A solve is slow if it starts far from its answer, and a penalty that is too weak lets
# in a crowd of atoms. So the first strength is at most this many times below the strongest, more
# cautiously where it rests on an estimate, and each later one at most this many times below the last.
_FIRST_FALL_KNOWN_NOISE = 300
_FIRST_FALL_ESTIMATED_NOISE = 50
_LARGEST_FALL = 30
# The path ends when the noise calls for more than this share of the strength. Forward selection finds
# what so small a further fall would add.
_SETTLED_SHARE = 0.75
# Where a weak penalty would spread each source over a crowd, the path ends at its first strength, and forward
# selection finds up to this many further atoms.
_MOST_FORWARD_STEPS = 100

# In up to this many samples, atoms that are not yet fitted can make up most of the estimated noise.
_FEW_SAMPLES = 1000
# The path then goes on in small falls, until this many in a row have brought no better model.
_SMALL_FALL = 1.8
_PATIENCE = 3
# A better model shows less noise, and the strength may follow that by up to this factor at once.
_FALL_AFTER_SUCCESS = 15
# Many of a fit's extra atoms will be eliminated. So it is worth stepwise selection if they gain, on
# average, this share of the false-alarm level.
_PROMISING_SHARE = 0.4
# This many more atoms than the best model has are taken to be noise.
_MOST_EXTRA_ATOMS = 24

# Selection by count. Each strength starts elimination from other atoms, and this many fits are compared.
_FITS_TO_COMPARE = 3
# The strength's fall in one step. Until it has let in enough atoms it falls faster, except in an image,
# where that could let in very many.
_COUNT_FALL = 2
_FAST_COUNT_FALL = 2.5
# The path ends once the penalty has let in factor · count + margin atoms, since more only slow elimination
# down. The limit is wider while merges have left every fit short of the count.
_SURPLUS_FACTOR = 1.5
_SURPLUS_MARGIN = 4
_WIDE_SURPLUS_FACTOR = 5
_WIDE_SURPLUS_MARGIN = 20
# A later fit must lower χ² by this much, so that of equal fits the one of the strongest penalty wins.
_TIE_BREAK = 1e-4


def select_atoms(
    regression: SpikeRegression, rule: SelectionRule, rng: np.random.Generator, *, progress: bool
) -> RelaxedFit:
    """The atoms that `rule` calls for, exactly refitted, with their penalised solution.

    Past the deadline, every step ends with what it has.
    """
    with blas_threads(0), np.errstate(all="ignore"), progress_bar(progress, unit="refits") as bar:
        regression = replace(regression, on_step=bar.update)
        _require_enough_samples(regression, rule.count)
        path = PenaltyPath(regression, rng)
        if rule.penalty is not None:
            fit = backward_selection(path.fit_at(rule.penalty))
        elif not path.has_signal():
            fit = path.empty_fit()
        elif rule.count is not None:
            fit = _select_by_count(path, rule.count)
        else:
            fit = _select_by_noise(path)

        result = fit.result
        if result.gap > FINAL_GAP and not is_out_of_time():
            result = Finisher(fit.problem).solve(result, FINAL_GAP, rng)
        atoms, merged_places = final_refit(fit.regression, fit.atoms, keep_count=rule.count is not None)

    merged_places = np.concatenate([fit.merged_places, merged_places])
    return replace(fit, atoms=atoms, merged_places=merged_places, result=result)


def penalised_solution(
    regression: SpikeRegression, atoms: Atoms, rng: np.random.Generator
) -> tuple[Problem, Result]:
    """The problem whose penalty suits the noise that `atoms` leave, and its solution from them."""
    with blas_threads(0), np.errstate(all="ignore"):
        path = PenaltyPath(regression, rng)
        problem = with_strength(regression.problem, max(path.strength_for_noise(atoms), NO_PENALTY))
        return problem, Finisher(problem).solve(atoms, FINAL_GAP, rng)


def _require_enough_samples(regression: SpikeRegression, count: int | None) -> None:
    if count is None:
        wanted = "an atom"
        least_freedom = 1
    else:
        wanted = f"{count} atoms"
        least_freedom = count * regression.unknowns_per_atom
    if regression.degrees_of_freedom(regression.empty) < least_freedom:
        raise ValueError(
            f"{regression.data_name} has {regression.objective.n_samples} samples, "
            f"too few for {wanted} and the background"
        )


def _select_by_noise(path: PenaltyPath) -> RelaxedFit:
    """Lower the penalty until it suits the noise that its own refit leaves."""
    regression = path.regression
    strength = _first_strength(path)
    if regression.spreads_sources:
        strength = max(strength, path.strongest / _LARGEST_FALL)
        return stepwise_selection(path.fit_at(strength), path.rng, most_steps=_MOST_FORWARD_STEPS)
    while True:
        fit = path.fit_at(strength, screen=True)
        if is_out_of_time():
            return fit
        wanted = path.strength_for_noise(fit.atoms)
        if wanted > _SETTLED_SHARE * strength or regression.is_exact(fit.atoms) or path.is_saturated(fit):
            break
        strength = max(wanted, strength / _LARGEST_FALL)
    best = stepwise_selection(fit, path.rng)

    is_short_series = regression.blur is None and regression.objective.n_samples <= _FEW_SAMPLES
    if is_short_series and regression.noise is None:
        return _search_below_noise(path, best, min(strength, path.strongest))
    return best


def _first_strength(path: PenaltyPath) -> float:
    """The strength that suits the noise as far as it is known before any fit."""
    regression = path.regression
    noise_limit = math.inf
    if regression.blur is not None and regression.noise is None:
        noise_limit = first_noise_estimate(regression)
    # The noise of counts depends on their mean, which is still to be estimated.
    is_known = regression.noise is not None and regression.objective.is_quadratic
    fall = _FIRST_FALL_KNOWN_NOISE if is_known else _FIRST_FALL_ESTIMATED_NOISE
    return max(path.strength_for_noise(None, noise_limit), path.strongest / fall)


def _search_below_noise(path: PenaltyPath, best: RelaxedFit, strength: float) -> RelaxedFit:
    """Look for a better model than `best` under penalties below `strength`.

    In a short series, many atoms of one size pass for noise until most of them have been fitted.
    """
    regression = path.regression
    failures = 0
    while failures < _PATIENCE and strength > path.weakest and not regression.is_exact(best.atoms):
        if is_out_of_time():
            break
        strength /= _SMALL_FALL
        fit = path.fit_at(strength)
        better = _better_model(path, fit, best)
        if is_out_of_time():  # its atoms may not all have been tested
            break
        if better is None:
            failures += 1
        else:
            best = better
            failures = 0
            # The next step's fall then ends at the strength that suits the new noise.
            wanted = _SMALL_FALL * path.strength_for_noise(best.atoms)
            strength = max(min(strength, wanted), strength / _FALL_AFTER_SUCCESS)
        if path.is_saturated(fit) or len(fit.atoms.points) > len(best.atoms.points) + _MOST_EXTRA_ATOMS:
            break
    return best


def _better_model(path: PenaltyPath, fit: RelaxedFit, best: RelaxedFit) -> RelaxedFit | None:
    """What stepwise selection makes of `fit`, if that beats `best`."""
    regression = path.regression
    extra = max(len(fit.atoms.points) - len(best.atoms.points), 1)
    gained = regression.likelihood_ratio(fit.atoms, best.atoms.value - fit.atoms.value)
    if gained > _PROMISING_SHARE * extra * regression.threshold:
        selected = stepwise_selection(fit, path.rng)
        if is_better_model(regression, selected.atoms, best.atoms):
            return selected
    return None


class _Merit(NamedTuple):
    """What ranks the fits for a given count, the most important first. More is better."""

    n_atoms: int
    all_significant: bool
    negative_loss: float


def _select_by_count(path: PenaltyPath, count: int) -> RelaxedFit:
    """Lower the penalty until it has let in some atoms too many, and keep the best fit of `count` atoms."""
    regression = path.regression
    freedom = regression.degrees_of_freedom(regression.empty)
    strength = path.strongest
    fits: list[RelaxedFit] = []
    merits: list[_Merit] = []
    n_complete = 0  # fits that have `count` atoms
    while n_complete < _FITS_TO_COMPARE and strength > path.weakest:
        may_fall_fast = n_complete == 0 and regression.blur is None
        strength /= _FAST_COUNT_FALL if may_fall_fast else _COUNT_FALL
        fit = path.fit_at(strength)
        atoms, merged_places = eliminate_to_count(regression, fit.atoms, count)
        if is_out_of_time():
            if not n_complete:
                return replace(fit, atoms=atoms, merged_places=merged_places)
            break
        if regression.is_exact(atoms):  # any further atom would have no weight
            return backward_selection(replace(fit, atoms=atoms))

        handicap = 1 + _TIE_BREAK * len(fits) / freedom
        merits.append(_Merit(len(atoms.points), all_significant(regression, atoms), -atoms.value * handicap))
        fits.append(replace(fit, atoms=atoms, merged_places=merged_places))
        if len(atoms.points) == count:
            n_complete += 1
        if len(fit.result.weights) >= _most_penalised_atoms(count, has_complete_fit=n_complete > 0):
            break
    return with_photon_weights(fits[merits.index(max(merits))])


def _most_penalised_atoms(count: int, *, has_complete_fit: bool) -> float:
    if has_complete_fit:
        return _SURPLUS_FACTOR * count + _SURPLUS_MARGIN
    return _WIDE_SURPLUS_FACTOR * count + _WIDE_SURPLUS_MARGIN
