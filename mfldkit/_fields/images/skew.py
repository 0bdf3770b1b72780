"""The false-alarm rate under photon noise, whose upper tail is longer than a Gaussian's.

Noise of variance 1 and skewness γ is taken to be γ (N − 1/γ²), for a Poisson count N of mean 1/γ². That holds
for photons under any gain and offset, and matches three moments of photons with read noise. A spot s, over a
residual r, must also reach the level by that noise's likelihood ratio,

    (2/γ) Σ ((1/γ + r + s) log(1 + γ s) − s).

As γ goes to 0 this becomes the Gaussian ratio, which the spot has passed. So symmetric noise loses no spot.

Source: Cash, "Parameter estimation in astronomy through application of the likelihood ratio",
Astrophys. J. 228 (1979).
"""

import math

import numpy as np

from mfldkit._fields.images.frame_fit import FrameFit
from mfldkit._fields.images.scene import Scene
from mfldkit._fields.images.stamps import VALUE
from mfldkit._inference.residuals.residual import LEAST_FREEDOM
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

_MEASURED_PIXELS = 2**14  # so many give the skewness to about 0.03


def without_photon_spikes(fit: FrameFit, level: float) -> FrameFit:
    """The exact refit without the spots that the skewness of the noise explains."""
    while len(fit) and not is_out_of_time():
        ratios = count_ratios(fit.scene)
        weak = np.flatnonzero(ratios < level)
        if not len(weak):
            break
        fit = fit.without(weak[ratios[weak].argsort()], np.full(len(fit), np.inf))
        fit = fit.reweighted().refitted(exactly=True)
    return fit


def count_ratios(scene: Scene) -> Array:
    """Each spot's likelihood ratio, or inf where the loss's own one holds."""
    frame = scene.frame
    is_open = frame.fits_photon_noise and not (frame.model.is_complex or scene.misfit.is_exact)
    skewness = _skewness(scene) if is_open else 0.0
    if not skewness > 1 / frame.n_present:
        return np.full(len(scene.spots), np.inf)
    _, windows, shapes = scene.stamps
    weights = scene.pixels.weights[:, windows]
    # Without the spot, its pixels would have no more noise than the darkest of them.
    scales = np.sqrt(weights.max(axis=2, keepdims=True) / (2 * scene.misfit.unit)) * (weights > 0)
    light = scales * scene.spots[:, 3:].T[..., None] * shapes[..., VALUE]
    heights = scales * (scene.pixels.data[:, windows] - scene.model[:, windows]) + light
    bright = light.clip(0)
    dark = light - bright  # that tail is the shorter one
    terms = ((1 / skewness + heights) * np.log1p(skewness * bright) - bright) / skewness
    return np.asarray((2 * terms + dark * (2 * heights - dark)).sum(axis=(0, 2)))


def _skewness(scene: Scene) -> float:
    """That of the noise off the spots. Each pixel less its neighbours' mean leaves out any smooth misfit."""
    _, pulls, curvatures = (np.ravel(each) for each in scene.expansion)
    sides = scene.frame.model.sides
    strides = [math.prod(sides[axis + 1 :]) for axis, side in enumerate(sides) if side > 1]
    margin = max(strides, default=len(pulls))
    middle = slice(margin, len(pulls) - margin, (1 + len(pulls) // _MEASURED_PIXELS) | 1)
    weights = curvatures[middle]
    is_dark = (weights > 0) & (weights * scene.light.ravel()[middle] ** 2 < 2 * scene.misfit.unit)
    if np.count_nonzero(is_dark) < LEAST_FREEDOM:
        return 0.0
    shifts = [margin + sign * stride for stride in strides for sign in (1, -1)]
    around = sum(pulls[shift :: middle.step][: len(weights)] for shift in shifts)
    sharp = (pulls[middle] - around / len(shifts))[is_dark] / np.sqrt(weights[is_dark])
    squares = sharp * sharp
    second = squares.mean() / (1 + 1 / len(shifts))
    third = (squares @ sharp) / len(sharp) / (1 - 1 / len(shifts) ** 2)
    return float(third / second**1.5)
