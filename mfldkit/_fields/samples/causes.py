"""The tests of a fit of the user's own atoms, and what may be wrong with it."""

import numpy as np

from mfldkit._fields.observations import Observations
from mfldkit._inference.arguments import SelectionRule
from mfldkit._inference.dense.fit import LONG_CHAIN, DenseFit
from mfldkit._inference.dense.report import leftover_atom
from mfldkit._inference.protocol import CLOSE_CORRELATION
from mfldkit._inference.residuals import causes
from mfldkit._inference.residuals.causes import Symptoms, Wording
from mfldkit._inference.residuals.evidence import Evidence, Survey
from mfldkit._inference.residuals.noise_tests import (
    carpet_test,
    correlation_tests,
    count_noise_test,
    given_noise_test,
    noise_tests,
)
from mfldkit._inference.residuals.residual import LEAST_FREEDOM, scaled_residual
from mfldkit._inference.residuals.sample_tests import sample_tests
from mfldkit._inference.tables import Finding

# The atoms come in clusters if this share of them is close to another.
_CLUSTERED_SHARE = 0.7
# Twice as many as make a chain stand for a background if their sum is even over this share of each axis.
_CARPET_SHARE = 0.3

_WORDS = Wording(
    sample="sample",
    atom="atom",
    part="stretches",
    count_name="n_atoms",
    outlier_cause="some samples are glitches",
    background_remedy='pass background="linear" for a steady drift, or smooth columns for a curved one',
)


def sample_findings(
    fit: DenseFit, observations: Observations, rule: SelectionRule, gain: float
) -> tuple[Finding, ...]:
    """The likely cause of what the tests see, from the most specific signs to the least."""
    if fit.misfit.freedom < LEAST_FREEDOM or not observations.target.any():
        return ()
    if fit.model.loss.is_quadratic or rule.counts_photons:
        survey = _survey(fit, observations, rule, gain)
    else:
        survey = _survey_of_pulls(fit, observations) | {"leftover": leftover_atom(fit)}
    in_order = [
        causes.gross_gain,
        causes.absorbed_background,
        causes.too_few_allowed,
        causes.smooth_residual,
        causes.unequal_channels,
        causes.unequal_parts,
        causes.wrong_noise_level,
        _wrong_shape,
        causes.correlated_noise,
        causes.leftover_atom,
        causes.extreme_samples,
    ]
    return causes.findings_from(Symptoms(survey, rule, _WORDS), in_order)


def _survey(fit: DenseFit, observations: Observations, rule: SelectionRule, gain: float) -> Survey:
    residual = observations.residual(fit, observations.target - fit.solution.prediction, is_signed=False)
    if residual.is_negligible:
        return {}
    survey = sample_tests(residual) | noise_tests(residual, atoms_are_smooth=True)
    survey["leftover"] = leftover_atom(fit)
    if rule.counts_photons:
        counts, means = observations.target / gain, fit.solution.prediction / gain
        survey["level"] = count_noise_test(counts, means, observations.weights, residual.freedom)
        if np.sum(means[counts == 0] < 1) >= survey.get("constant", Evidence()).count:
            survey.pop("constant", None)  # it is dark there, and not empty
    elif rule.noise is not None:
        survey["level"] = given_noise_test(residual, fit.misfit.value, rule.noise)
    if len(fit) >= LONG_CHAIN:
        is_clustered = fit.pairs.likeness.max(axis=1) > CLOSE_CORRELATION
        survey["clusters"] = Evidence(count=int(is_clustered.mean() > _CLUSTERED_SHARE))
    if len(fit) >= 2 * LONG_CHAIN:
        survey["carpet"] = carpet_test(residual, _CARPET_SHARE * np.array(residual.data.shape[:-1]))
    return survey


def _survey_of_pulls(fit: DenseFit, observations: Observations) -> Survey:
    """The user's loss says what its noise is like. Whatever that is, the loss's slopes are independent."""
    shape = (*observations.layout.sample_shape, -1)
    pulls = observations.free_pulls(fit.solution).T.reshape(shape)
    is_present = (observations.weights > 0).T.reshape(shape)
    nothing = np.zeros(pulls.shape)
    n_unknowns = fit.model.n_samples - fit.misfit.freedom
    data = np.where(is_present, pulls, np.nan)
    residual = scaled_residual(data, pulls, nothing, 1.0 * is_present, light=nothing, n_unknowns=n_unknowns)
    return correlation_tests(residual, atoms_are_smooth=True)


def _wrong_shape(seen: Symptoms) -> Finding | None:
    if seen["clusters"].count:
        symptom = "most atoms came out in tight clusters"
    elif seen.follows_atoms:
        symptom = "the residual has structure that follows the atoms"
    else:
        return None
    remedy = "correct features, or fit the width or rate, as a coordinate or with shared"
    return Finding("shape", symptom, "features has the wrong shape or width", remedy)
