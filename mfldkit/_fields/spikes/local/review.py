"""The residual test of a scene, and a quick look at whether a frame needs it."""

import math

import numpy as np

from mfldkit._fields.spikes.diagnostics.spot_tests import hot_pixels, spot_tests
from mfldkit._fields.spikes.local.posing import PosedFrame
from mfldkit._fields.spikes.local.scene import Scene
from mfldkit._fields.spikes.local.search import glow
from mfldkit._inference.residuals.evidence import Survey
from mfldkit._inference.residuals.noise_tests import count_noise_test, given_noise_test, noise_tests
from mfldkit._inference.residuals.residual import scaled_residual
from mfldkit._inference.residuals.sample_tests import sample_tests
from mfldkit._support.checks import Array

# Each of these is less than what the test itself asks for.
_ODD_DEVIATIONS = 6.5
_ODD_SHARE_OF_LIGHT = 0.25  # photon noise is a far smaller share, but a hot pixel leaves more
_ODD_TIES = 3
_ODD_CORRELATION = 0.08
_ODD_SCORE = 4.0


def survey_of(scene: Scene, posed: PosedFrame) -> Survey:
    """The evidence of every test that applies."""
    model = posed.model
    given = posed.frame

    def laid_out(flat: Array) -> Array:
        return flat.reshape(*model.sides, 1)

    is_present = given.weights > 0
    light = np.abs(scene.light) + (glow(scene) if model.is_smooth else 0)
    residual = scaled_residual(
        laid_out(np.where(is_present, posed.data.ravel(), np.nan)),
        laid_out(np.where(is_present, posed.data.ravel() - model.offset - posed.unit * scene.model, 0)),
        laid_out(posed.unit * scene.light * is_present),
        laid_out(given.weights),
        light=laid_out(light),
        n_unknowns=scene.n_unknowns,
        rounding_variance=(posed.unit * given.least_noise) ** 2,
        is_exact=posed.residual_noise(scene) <= given.least_noise,
    )
    survey: Survey = {}
    if len(scene.spots):
        positions = scene.spots[:, -len(model.sides) :]
        amplitudes = posed.unit * scene.spots[:, :1]
        is_gaussian = model.blur.spline is None
        survey |= spot_tests(residual, positions, amplitudes, model.blur.widths, is_gaussian=is_gaussian)
    if residual.is_negligible:
        return survey
    survey |= sample_tests(residual, hot_pixels(residual))
    survey |= noise_tests(residual, atoms_are_smooth=True)
    if given.is_poisson:
        survey["level"] = count_noise_test(given.data, scene.model, given.weights, residual.freedom)
    elif given.noise is not None:
        survey["level"] = given_noise_test(residual, scene.value, given.noise)
    return survey


def looks_ordinary(scene: Scene, data: Array) -> bool:
    """Whether the frame shows no defect of its own: no outlier, clipping or correlated residual."""
    frame = scene.frame
    residual = frame.data - scene.model
    roots = np.sqrt(scene.expansion[2] / scene.variance)
    scaled = residual * roots
    if np.abs(scaled).max() > _ODD_DEVIATIONS or np.count_nonzero(data == np.nanmax(data)) >= _ODD_TIES:
        return False
    # A spot on a hot pixel passes its misfit off as photon noise, so the faint pixels' noise is asked too.
    large = np.flatnonzero(np.abs(residual) * roots.max() > _ODD_DEVIATIONS)
    if (np.abs(residual[large]) * (roots[large] > 0) > _ODD_SHARE_OF_LIGHT * scene.light[large]).any():
        return False
    correlation = float(scaled[1:] @ scaled[:-1]) / frame.n_present
    return correlation < max(_ODD_CORRELATION, _ODD_SCORE / math.sqrt(frame.n_present))
