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
from mfldkit._fields.images.posing import PosedFrame
from mfldkit._fields.images.scene import Scene
from mfldkit._fields.images.stamps import VALUE
from mfldkit._fields.images.trials import Memory
from mfldkit._inference.residuals.residual import LEAST_FREEDOM, least_step
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

_MEASURED_PIXELS = 2**14  # so many give the skewness to about 0.03
_CLEAR_LEVELS = 4  # a spot's brightest pixel may have only part of its height


def with_sparse_spots(fit: FrameFit, level: float) -> FrameFit:
    """The exact refit with the spots that failed only by their own photon noise.

    Below one photon a pixel, that is far more than the background's noise, by which a spot is to be tested.
    """
    scene = fit.scene
    if scene.frame.model.is_uneven or not (fit.memory.costs.any() and skewness(scene) > 1):
        return fit
    misfit = fit.misfit
    cost = misfit.fall_at(level)
    # Only the background's noise is known that well, so the pixels of other spots count as tried.
    blank = FrameFit(scene, Memory.blank(scene)._replace(costs=np.where(scene.light.any(axis=0), cost, 0.0)))
    more = blank.with_newcomers(cost, (misfit.freedom - 1) // misfit.atom_unknowns)
    return fit if more is blank else more.reweighted().refitted(exactly=True)


def without_photon_spikes(fit: FrameFit, level: float) -> FrameFit:
    """The exact refit without the spots that the skewness of the noise explains."""
    while len(fit) and not is_out_of_time():
        ratios = count_ratios(fit.scene, level)
        weak = np.flatnonzero(ratios < level)
        if not len(weak):
            break
        fit = fit.without(weak[ratios[weak].argsort()], np.full(len(fit), np.inf))
        fit = fit.reweighted().refitted(exactly=True)
    return fit


def count_ratios(scene: Scene, level: float) -> Array:
    """Each spot's likelihood ratio, or inf where the skewness has no say in whether it reaches `level`."""
    skew = skewness(scene)
    ratios = np.full(len(scene.spots), np.inf)
    if not skew:
        return ratios
    # Skewness divides a ratio by less than 1 + γ · height, so most spots need no closer look.
    heights = abs(scene.spots[:, 3:]).max(axis=1) * scene.optics.height
    heights *= math.sqrt(scene.pixels.weights.max() / (2 * scene.misfit.unit))
    is_faint = heights**2 < _CLEAR_LEVELS * level * (1 + skew * heights)
    if not is_faint.any():
        return ratios
    windows = scene.stamps.pixels[is_faint]
    weights = scene.pixels.weights[:, windows]
    # Without the spot, its pixels would have no more noise than the darkest of them.
    scales = np.sqrt(weights.max(axis=2, keepdims=True) / (2 * scene.misfit.unit)) * (weights > 0)
    light = scene.spots[is_faint, 3:].T[..., None] * scene.stamps.shapes[is_faint, :, VALUE]
    residual = scene.pixels.data[:, windows] - scene.model[:, windows]
    # The last refit may have counted a misfit as noise. That is no reason for a spot to go, but the stray
    # photons of a dark frame are, once they are back in the residual.
    is_tested = count_gains(scales * light, scales * residual, 0.0).sum(axis=(0, 2)) >= level
    photon = _plain_photon_size(scene.frame)
    if photon:
        # The fit may have made spots of all stray photons, so the background counts as having one more.
        others = (scene.light[:, windows] - light).clip(0) + photon / scene.frame.n_present
        scales /= np.sqrt(1 + scales**2 * photon * others)
    gains = count_gains(scales * light, scales * residual, photon * scales if photon else skew)
    ratios[is_faint] = np.where(is_tested | (skew > 1), gains.sum(axis=(0, 2)), np.inf)
    return ratios


def count_gains(light: Array, residual: Array, skew: Array | float) -> Array:
    """Each pixel's term of the ratio. The lower tail is the shorter one, so there the Gaussian's is safe."""
    gaussian = light * (light + 2 * residual)
    if not np.any(skew):
        return gaussian
    counted = 2 / skew * ((1 / skew + residual + light) * np.log1p(skew * light.clip(0)) - light)
    return np.where(light > 0, counted, gaussian)


def skewness(scene: Scene) -> float:
    """That of the noise off the spots, or 0 if it is not positive, or the user has described the noise.

    Each pixel less its neighbours' mean leaves out any smooth misfit.
    """
    frame = scene.frame
    if not frame.fits_photon_noise or frame.model.is_complex or scene.misfit.is_exact:
        return 0.0
    if photon := _plain_photon_size(frame):
        return photon * math.sqrt(scene.pixels.weights.max() / (2 * scene.misfit.unit))
    _, pulls, curvatures = (np.ravel(each) for each in scene.expansion)
    sides = frame.model.sides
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
    skew = float(third / second**1.5)
    return skew if skew > 1 / len(sharp) else 0.0


def _plain_photon_size(frame: PosedFrame) -> float:
    """One count in the image's units, if most pixels have none. Otherwise 0."""
    present = frame.present
    return least_step(present) if 2 * np.count_nonzero(present == present.min()) > len(present) else 0.0
