"""Stepwise selection: backward elimination, and then forward selection of atoms that are still missing.

The penalty's bias can hide a weak atom beside a strong one. A forward step adds atoms at the peaks of the
residual's correlation, refits, and eliminates again. It is kept if it gives the better model, where each
atom costs one false-alarm level of likelihood ratio.

Source: the forward and backward steps in MathWorks' documentation of `stepwiseglm`.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from mfldkit._fields.spikes.elimination import Elimination, eliminate
from mfldkit._fields.spikes.image_noise import photon_weights, states_noise
from mfldkit._fields.spikes.neighbours import independent_subset
from mfldkit._fields.spikes.penalty_path import RelaxedFit
from mfldkit._fields.spikes.refit import refit
from mfldkit._fields.spikes.regression import SpikeRegression
from mfldkit._linalg.matrices import correlations
from mfldkit._runs.facade import Atoms
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import row_dot

# The penalty has found nearly all atoms, so a few forward steps are enough.
_FORWARD_STEPS = 3
# A peak is tried from this share of the false-alarm level, since the refit can only raise its statistic.
_ENTRY_SHARE = 0.9
# An atom with which a peak has more than this correlation has absorbed much of what the peak would
# explain. Such a peak is tried from a share of the usual statistic.
_NEIGHBOUR_CORRELATION = 0.15
_NEIGHBOUR_SHARE = 0.25
# Between models of one size, a gain in χ² of up to this is within the noise.
_LEAST_IMPROVEMENT = 1


def backward_selection(fit: RelaxedFit) -> RelaxedFit:
    """The fit less its atoms that are not significant."""
    regression, elimination = _weighted_elimination(fit)
    return replace(
        fit, regression=regression, atoms=elimination.atoms, merged_places=elimination.merged_places
    )


def stepwise_selection(
    fit: RelaxedFit, rng: np.random.Generator, most_steps: int = _FORWARD_STEPS
) -> RelaxedFit:
    """The fit less its atoms that are not significant, and with any significant ones that it lacked."""
    regression, best = _weighted_elimination(fit)
    merged_places = best.merged_places
    for _ in range(most_steps):
        if regression.is_exact(best.atoms) or is_out_of_time():
            break
        enlarged = forward_step(regression, best.atoms, rng)
        if enlarged is None:
            break
        trial = eliminate(regression, enlarged, best.confirmed_places)
        if is_out_of_time() or not is_better_model(regression, trial.atoms, best.atoms):
            break
        best = trial
        merged_places = np.concatenate([merged_places, trial.merged_places])
    return replace(fit, regression=regression, atoms=best.atoms, merged_places=merged_places)


def is_better_model(regression: SpikeRegression, trial: Atoms, current: Atoms) -> bool:
    """Whether `trial` beats `current`, when each atom costs one false-alarm level."""
    extra = len(trial.points) - len(current.points)
    if extra < 0:
        lost = regression.likelihood_ratio(current, trial.value - current.value)
        return bool(lost < -extra * regression.threshold)
    gained = regression.likelihood_ratio(trial, current.value - trial.value)
    if extra > 0:
        return bool(gained > extra * regression.threshold)
    return bool(gained > _LEAST_IMPROVEMENT)


def with_photon_weights(fit: RelaxedFit) -> RelaxedFit:
    """The refit under weights for photon noise, if an image shows it and the user gave no model of it."""
    regression = fit.regression
    has_noise_model = states_noise(regression.sample_weight) or not regression.objective.is_quadratic
    if regression.blur is None or has_noise_model or regression.is_exact(fit.atoms) or is_out_of_time():
        return fit
    weights = photon_weights(regression, fit.atoms)
    if weights is None:
        return fit
    weighted = regression.with_options(sample_weight=weights)
    return replace(fit, regression=weighted, atoms=refit(weighted, fit.atoms.points, fit.atoms.weights))


def _weighted_elimination(fit: RelaxedFit) -> tuple[SpikeRegression, Elimination]:
    """Backward elimination under any weights for photon noise, and the regression that has those weights."""
    weighted = with_photon_weights(fit)
    elimination = eliminate(weighted.regression, weighted.atoms)
    remaining = elimination.atoms
    has_shrunk = len(remaining.points) < len(weighted.atoms.points)
    if weighted.regression is not fit.regression and has_shrunk and not is_out_of_time():
        # The atoms that have gone had absorbed some of the photon noise, so it is estimated again.
        unweighted = fit.regression.finisher.atoms(remaining.points, remaining.weights)
        weighted = with_photon_weights(replace(fit, atoms=unweighted))
        elimination = replace(elimination, atoms=weighted.atoms)
    return weighted.regression, elimination


@dataclass(frozen=True)
class PeakTests:
    """The score test of a new atom at each of the residual's M peaks, if nothing else changes."""

    peaks: Array
    weights: Array
    """The best weight at each, (M, q)."""
    falls: Array
    """The fall of the loss, in units that allow for coloured noise."""
    statistics: Array
    has_neighbour: Array
    """Whether an atom of the fit overlaps the peak."""


def peak_tests(regression: SpikeRegression, atoms: Atoms, rng: np.random.Generator) -> PeakTests:
    """Search the residual of `atoms` for peaks, and test them."""
    peaks = regression.finisher.peaks(atoms, rng)
    n_peaks = len(peaks)
    gradients = regression.objective.restrict(atoms.points).variation(atoms.weights).values(peaks)
    similarity, norms = correlations(regression.gram(np.concatenate([peaks, atoms.points]), atoms))
    if regression.is_spectrum:
        norms = regression.directional_norms(peaks, atoms, gradients)

    weights = -gradients / norms[:n_peaks, None] ** 2
    if regression.nonnegative:
        weights = np.maximum(weights, 0)
    falls = -row_dot(weights, gradients) / (2 * np.ones(len(peaks)))
    statistics = regression.likelihood_ratio(atoms, falls)

    n_neighbours = (abs(similarity[:n_peaks, n_peaks:]) > _NEIGHBOUR_CORRELATION).sum(axis=1)
    return PeakTests(peaks, weights, falls, statistics, n_neighbours > 0)


def forward_step(regression: SpikeRegression, atoms: Atoms, rng: np.random.Generator) -> Atoms | None:
    """The refit with new atoms at the residual's promising peaks, or None if it has no such peak."""
    tests = peak_tests(regression, atoms, rng)
    entry_levels = _ENTRY_SHARE * regression.threshold * np.where(tests.has_neighbour, _NEIGHBOUR_SHARE, 1.0)
    promising = np.flatnonzero(tests.statistics > entry_levels)
    if not len(promising):
        return None

    ranked = promising[np.argsort(-tests.statistics[promising])]
    entering = independent_subset(regression, tests.peaks, ranked)
    all_points = np.concatenate([atoms.points, tests.peaks[entering]])
    all_weights = np.concatenate([atoms.weights, tests.weights[entering]])
    enlarged = regression.finisher.merged(Atoms(all_points, all_weights, math.nan))
    return refit(regression, enlarged.points, enlarged.weights)
