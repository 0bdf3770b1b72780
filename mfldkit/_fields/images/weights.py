"""The pixels' weights that a scene's residual calls for. noise.py has the model of photon noise."""

import math

import numpy as np

from mfldkit._fields.images import peaks
from mfldkit._fields.images.noise import SIGNIFICANT_EXCESS, Growth, variance_growth
from mfldkit._fields.images.scene import Scene
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

_SECOND_DIFFERENCE = np.array([1.0, -2.0, 1.0]) / math.sqrt(6)


def reweighted(scene: Scene, *, with_misfit: bool = False) -> Scene:
    """The scene under weights for any photon noise that it shows. Smooth misfit counts only `with_misfit`."""
    frame = scene.frame
    if not frame.fits_photon_noise or is_out_of_time():
        return scene
    given = frame.pixels.weights
    if (len(scene.spots) or frame.model.is_uneven) and not scene.misfit.is_exact:
        light = frame.masked(noisy_light(scene))
        growth = _photon_growth(scene, light, with_misfit=with_misfit)
        if growth.rate:
            return scene.with_weights(given / (1 + growth.rate * light), growth.freedom)
    return scene if scene.pixels.weights is given else scene.with_weights(given)


def noisy_light(scene: Scene) -> Array:
    """The light whose photons may add noise: the spots', and an uneven background's above its least."""
    light = abs(scene.light) if scene.stencil.is_signed or scene.stencil.table.size else scene.light
    if not scene.frame.model.is_uneven:
        return light
    floor = scene.model - scene.light
    darkest = floor.min(axis=1, keepdims=True, where=scene.pixels.weights > 0, initial=np.inf)
    return light + np.maximum(floor - darkest, 0)


def is_correlated(scene: Scene) -> bool:
    """Whether neighbours in the residual are, as they are where spots are missing or blends unresolved."""
    pulls = scene.expansion[1]
    links = pulls[:, 1:] * pulls[:, :-1]
    return bool(links.sum() > SIGNIFICANT_EXCESS * math.sqrt(np.vdot(links, links)))


def _photon_growth(scene: Scene, light: Array, *, with_misfit: bool) -> Growth:
    """See noise.py. The `light` is 0 where a pixel is missing."""
    frame = scene.frame
    residual = frame.masked(frame.pixels.data - scene.model)
    growth = variance_growth(light, residual, frame.n_present, frame.n_present - scene.misfit.freedom)
    if with_misfit or not (growth.rate and is_correlated(scene)):
        return growth
    # The smooth misfit of blends must not pass for photon noise, and differences leave it out.
    image = residual.reshape(-1, *scene.optics.shape)
    for axis, side in enumerate(scene.optics.shape):
        if side > len(_SECOND_DIFFERENCE):
            image = peaks.correlate(image, _SECOND_DIFFERENCE.reshape(np.roll([-1, 1, 1], axis)))
    return min(growth, variance_growth(light, frame.masked(image.reshape(light.shape)), frame.n_present, 0))
