"""The residual test of a frame, and a quick look at whether a frame of a stack needs it."""

import math

import numpy as np

from mfldkit._fields.images.frame_fit import FrameFit, noisy_light
from mfldkit._fields.images.scene import Scene
from mfldkit._fields.images.spot_tests import hot_pixels, spot_tests
from mfldkit._inference.outcome import OUT_OF_TIME, Review
from mfldkit._inference.residuals.evidence import Evidence, Survey
from mfldkit._inference.residuals.noise_tests import count_noise_test, given_noise_test, noise_tests
from mfldkit._inference.residuals.residual import LEAST_FREEDOM, scaled_residual
from mfldkit._inference.residuals.sample_tests import sample_tests
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

# Testing a residual costs more than the fit. So in a stack, the frames that look ordinary are tested only
# until they hold this many pixels, and then at this interval.
_TESTED_PIXELS = 2**14
_TESTING_INTERVAL = 64
# A spot is left over if it reaches this many false-alarm levels, well clear of those at the threshold.
_LEFTOVER_LEVELS = 2

# Each of these is less than what the test itself asks for.
_ODD_DEVIATIONS = 6.5
_ODD_SHARE_OF_LIGHT = 0.25  # photon noise is a far smaller share, but a hot pixel leaves more
_ODD_TIES = 3
_ODD_CORRELATION = 0.08
_ODD_SCORE = 4.0


def reviewed(fit: FrameFit, index: int = 0) -> Review:
    """The self-checks of frame number `index`."""
    if is_out_of_time():  # the residual of an unfinished fit says nothing about the data
        return Review({}, (OUT_OF_TIME,))
    is_due = index * fit.scene.frame.model.n_pixels < _TESTED_PIXELS or index % _TESTING_INTERVAL == 0
    if fit.misfit.freedom < LEAST_FREEDOM or (not is_due and _looks_ordinary(fit.scene)):
        return Review({}, ())
    return Review(_survey(fit), ())


def _survey(fit: FrameFit) -> Survey:
    """The evidence of every test that applies."""
    scene = fit.scene
    frame = scene.frame
    model = frame.model
    misfit = fit.misfit
    _, counts, weights, is_poisson = frame.pixels

    def laid_out(image: Array) -> Array:
        return image.T.reshape(*model.sides, -1)

    is_present = weights > 0
    data = model.parts(frame.data, model.n_pixels).T
    residual = scaled_residual(
        laid_out(np.where(is_present, data, np.nan)),
        laid_out(np.where(is_present, data - model.offset - model.gain * scene.model, 0)),
        laid_out(model.gain * scene.light * is_present),
        laid_out(weights),
        light=laid_out(noisy_light(scene)),
        n_unknowns=frame.n_present - misfit.freedom,
        n_channels=math.prod(model.shape) // model.n_pixels,
        rounding_variance=model.gain**2 * max(frame.least_variance, frame.rounding_variance),
        is_exact=misfit.is_exact or 2 * misfit.value <= frame.least_variance * misfit.freedom,
    )
    survey: Survey = {}
    if len(fit):
        positions = scene.spots[:, 3 - len(model.sides) : 3]
        blur = scene.optics.blur
        amplitudes = model.gain * scene.spots[:, 3:]
        survey |= spot_tests(residual, positions, amplitudes, blur.widths, is_gaussian=blur.spline is None)
    if residual.is_negligible:
        return survey
    survey |= sample_tests(residual, hot_pixels(residual))
    survey |= noise_tests(residual, atoms_are_smooth=True)
    if is_poisson:
        survey["level"] = count_noise_test(counts, scene.model, weights, residual.freedom)
    elif model.rule.noise is not None:
        survey["level"] = given_noise_test(residual, misfit.value, model.rule.noise)
    if model.rule.count is not None or model.rule.penalty is not None:
        more = FrameFit.of(scene).with_newcomers(misfit.fall_at(_LEFTOVER_LEVELS * model.level), 1)
        survey["leftover"] = Evidence(count=len(more) - len(fit))
    return survey


def _looks_ordinary(scene: Scene) -> bool:
    """Whether the frame shows no defect of its own: no outlier, clipping or correlated residual."""
    data = scene.pixels.data.ravel()
    value, pulls, curvatures = scene.expansion
    residual = data - scene.model.ravel()
    # A spot on a hot pixel passes its misfit off as photon noise, so the faint pixels' noise is asked too.
    limit = _ODD_DEVIATIONS**2 * scene.misfit.variance
    large = np.flatnonzero(residual * residual > limit / curvatures.max())
    sizes, curvatures = abs(residual[large]), curvatures.ravel()[large]
    is_outlier = (sizes**2 * curvatures > limit) | (
        sizes > _ODD_SHARE_OF_LIGHT * abs(scene.light.ravel()[large])
    )
    if (is_outlier & (curvatures > 0)).any() or np.count_nonzero(data == data.max()) >= _ODD_TIES:
        return False
    if scene.frame.n_present < len(data):
        residual *= scene.pixels.weights.ravel() > 0
    least = max(_ODD_CORRELATION, _ODD_SCORE / math.sqrt(scene.frame.n_present))
    return bool(pulls.ravel()[1:] @ residual[:-1] < least * 2 * value)
