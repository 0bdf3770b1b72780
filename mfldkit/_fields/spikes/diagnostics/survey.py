"""Run every test that applies to one fit."""

import math

import numpy as np

from mfldkit._fields.spikes.diagnostics.spot_tests import hot_pixels, spot_tests
from mfldkit._fields.spikes.penalty_path import PATH_GAP, RelaxedFit
from mfldkit._fields.spikes.regression import SpikeRegression
from mfldkit._fields.spikes.stepwise import peak_tests
from mfldkit._inference.arguments import SelectionRule
from mfldkit._inference.outcome import OUT_OF_TIME, Review
from mfldkit._inference.residuals.evidence import Evidence, Survey
from mfldkit._inference.residuals.noise_tests import count_noise_test, given_noise_test, noise_tests
from mfldkit._inference.residuals.residual import Residual, scaled_residual
from mfldkit._inference.residuals.sample_tests import sample_tests
from mfldkit._runs.facade import Atoms
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.threads import blas_threads

# A residual with fewer degrees of freedom shows nothing.
_LEAST_FREEDOM = 12
# An atom is left over if it reaches this many false-alarm levels, well clear of those at the threshold.
_LEFTOVER_LEVELS = 2


def survey_residual(selected: RelaxedFit, rule: SelectionRule, given_weights: Array | float) -> Survey:
    """The evidence of one fit. `given_weights` are the user's, without any that the fit has estimated."""
    regression = selected.regression
    atoms = selected.atoms
    if regression.degrees_of_freedom(atoms) < _LEAST_FREEDOM:
        return {}
    with blas_threads(0), np.errstate(all="ignore"):
        residual = residual_of(regression, atoms, given_weights)
        survey: Survey = {}
        if regression.blur is not None and len(atoms.points):
            is_gaussian = regression.is_gaussian
            survey |= spot_tests(
                residual, atoms.points, atoms.weights, regression.blur, is_gaussian=is_gaussian
            )
        if residual.is_negligible:
            return survey

        survey |= sample_tests(residual, hot_pixels(residual))
        survey |= noise_tests(residual, atoms_are_smooth=True)
        if regression.noise is not None:
            survey["level"] = level_test(regression, atoms, residual)
        # Selection by noise has just made this search, and in an image it takes every atom that it finds.
        if rule.count is not None or rule.penalty is not None:
            survey["leftover"] = _leftover_atom(regression, atoms)
    return survey


def _leftover_atom(regression: SpikeRegression, atoms: Atoms) -> Evidence:
    """Whether the residual holds a clear atom. The effect is the share of the loss that it would remove."""
    tests = peak_tests(regression, atoms, np.random.default_rng(0))
    if not (tests.statistics > _LEFTOVER_LEVELS * regression.threshold).any():
        return Evidence()
    return Evidence(weighted_effects=float(np.nanmax(tests.falls)) / atoms.value, weight=1.0, count=1)


def reviewed(selected: RelaxedFit, regression: SpikeRegression, rule: SelectionRule) -> Review:
    """Check the atoms `selected` for the user's `regression`."""
    result = selected.result
    failed_checks = tuple(getattr(result, "failed_checks", ()))
    if is_out_of_time():  # the residual of an unfinished fit says nothing about the data
        return Review({}, (OUT_OF_TIME, *failed_checks))
    survey = survey_residual(selected, rule, regression.sample_weight)
    if result.gap > PATH_GAP:
        return Review(
            survey, (f"the penalised problem stalled with a gap of {result.gap:.2g}", *failed_checks)
        )
    return Review(survey, failed_checks)


def residual_of(regression: SpikeRegression, atoms: Atoms, given_weights: Array | float) -> Residual:
    """The residual of `atoms`. `given_weights` are the user's, without any that the fit has estimated."""
    objective = regression.objective
    amplitudes = objective.from_channels(atoms.weights)
    n_channels = math.prod(amplitudes.shape[1:]) // regression.options.get("harmonics", 1)
    shape = regression.data.shape
    if regression.blur is not None:
        shape = shape[: len(regression.blur)]
    elif n_channels > 1:
        shape = shape[:-1]

    def laid_out(array: Array) -> Array:
        parts = np.ascontiguousarray(array).reshape(*shape, -1).view(float)
        return parts

    ones = np.full(regression.data.shape, 1 + 1j if np.iscomplexobj(regression.data) else 1.0)
    weights = laid_out(ones * np.where(np.isnan(regression.data), 0, given_weights))
    is_present = weights > 0
    data = np.where(is_present, laid_out(regression.data), np.nan)
    model = laid_out(regression.prediction(atoms))
    values = np.where(is_present, data - model, 0)
    signal = np.where(is_present, model - laid_out(objective.background_model(atoms.points, amplitudes)), 0)
    signal -= is_present * regression.options.get("offset", 0.0)
    if not len(atoms.points):
        signal[:] = 0  # it is only rounding

    return scaled_residual(
        data,
        values,
        signal,
        weights,
        light=np.abs(signal),
        n_unknowns=objective.n_samples - regression.degrees_of_freedom(atoms),
        n_channels=n_channels,
        rounding_variance=regression.rounding_variance,
        is_exact=regression.is_exact(atoms),
    )


def level_test(regression: SpikeRegression, atoms: Atoms, residual: Residual) -> Evidence:
    """The effect is the logarithm of the residual's variance over the one that was given."""
    if regression.objective.is_quadratic:
        assert regression.noise is not None
        return given_noise_test(residual, atoms.value, regression.noise)
    gain = regression.options["gain"]
    offset = regression.options["offset"]
    weights = np.where(np.isnan(regression.data), 0, regression.sample_weight)
    means = (regression.prediction(atoms) - offset) / gain
    return count_noise_test((regression.data - offset) / gain, means, weights, residual.freedom)
