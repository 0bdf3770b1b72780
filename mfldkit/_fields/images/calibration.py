"""What all frames share and the user has left open: the blur's widths, and a smooth background's scale."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mfldkit._fields.images.blurs import Blur
from mfldkit._fields.images.frame_fit import FrameFit
from mfldkit._fields.images.model import ImageModel
from mfldkit._fields.images.movies import Movie
from mfldkit._fields.images.pool import FramePool
from mfldkit._fields.images.widths import NARROWEST, WIDEST_SHARE, first_width, without_hot_pixels
from mfldkit._inference.selection import Selection
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time, seconds_left, time_limit

# They are fitted to at most this many frames and pixels of a stack, which are all in memory at once.
_MOST_POOLED_FRAMES = 64
_MOST_POOLED_PIXELS = 2**19
_SCALE_FRAMES = 4  # for the scale alone: each frame has a background of its own, so more add little
_FIRST_EXCESS = 1.15  # a width that starts too large comes down by itself
_SMALLEST_SIDE = 5

# Shares of the default distance between knots. With the last, a spline takes up a third of a spot.
_FINER_SHARES = (2 / 3, math.sqrt(1 / 5))
# With fewer of the background's photons for each coefficient, the likeliest spline dips to 0 in places. Any
# stray photon there passes for a spot.
_LEAST_PHOTONS = 100
_BACKGROUND_QUANTILE = 0.9  # brighter pixels, by more than a count, are taken to lie on spots


class Calibration(NamedTuple):
    """The model with the shared parameters that suit the data."""

    model: ImageModel
    shortfalls: list[str]
    """Each way in which their fit fell short."""
    fit: FrameFit | None = None
    """That of a single image, if it needs no other."""


def calibrated(
    model: ImageModel, images: Array | Movie, on_round: Callable[[], object], *, fits_widths: bool
) -> Calibration:
    """Choose the spots of some frames together with those parameters."""
    if fits_widths and not model.nonnegative:
        raise ValueError(
            "sigma can be fitted only to bright spots in a real image of one channel; give sigma"
        )
    fits_scale = model.is_smooth and model.background_scale is None
    if not (fits_widths or fits_scale):
        return Calibration(model, [])
    frames = _pooled_frames(images, model, _MOST_POOLED_FRAMES if fits_widths else _SCALE_FRAMES)
    level = model.level
    if fits_widths:
        frames = [without_hot_pixels(frame) for frame in frames]  # the final fit has them, and reports them
        guess = _first_widths(model, frames)
        level = model.with_blur(Blur(guess)).level
        widths = np.minimum(_FIRST_EXCESS * guess, WIDEST_SHARE * np.array(model.sides))
        model = model.with_blur(Blur(widths, log_covariance=np.full((len(guess),) * 2, np.nan)))
    finer_shares: tuple[float, ...] = ()
    if fits_scale and frames:
        model, finer_shares = _knot_shares(model, frames)
    if not (fits_widths or finer_shares):
        return Calibration(model, [])

    is_final = frames[0] is images and model.rule.count is None and model.rule.penalty is None
    with time_limit(seconds_left() / (1 if is_final else 2)):
        selection = Selection[FramePool](level, convex_solution=_no_convex_problem, on_round=on_round)
        pool = selection.chosen(FramePool.start(model, frames, fits_widths, finer_shares))
        shortfalls = []
        if is_out_of_time():
            shortfalls.append(
                f"max_time cut the fit of {'sigma' if fits_widths else 'background_scale'} short"
            )
        model = pool.model
        if fits_widths:
            model = model.with_blur(_fitted_blur(pool, shortfalls))
    return Calibration(model, shortfalls, pool.members[0] if is_final else None)


def _no_convex_problem(pool: FramePool) -> tuple[Array, Array]:
    raise TypeError("frames that share a width have no convex problem")


def _pooled_frames(images: Array | Movie, model: ImageModel, most: int) -> list[Array]:
    if not isinstance(images, Movie):
        return [images]
    count = int(np.clip(_MOST_POOLED_PIXELS // model.n_pixels, 1, most))
    return [frame.reshape(model.shape) for frame in images.sample(count)]


def _first_widths(model: ImageModel, frames: list[Array]) -> Array:
    if min(model.sides) < _SMALLEST_SIDE:
        raise ValueError(f"sigma cannot be fitted along an axis of {min(model.sides)} pixels; give sigma")
    if not frames:
        raise ValueError("sigma cannot be fitted, because no frame that was tried is sound; give sigma")
    return np.array([first_width(frames, axis) for axis in range(len(model.sides))])


def _fitted_blur(pool: FramePool, shortfalls: list[str]) -> Blur:
    widths = pool.widths
    if is_out_of_time():
        return replace(pool.model.blur, widths=widths)
    if not len(pool):
        raise ValueError("sigma cannot be fitted, because no spot stands out of the noise; give sigma")
    if (widths <= NARROWEST).any() or (widths >= pool.width_bounds[1]).any():
        listed = ", ".join(f"{width:.3g}" for width in widths)
        shortfalls.append(
            f"the fitted sigma ({listed}) is at the limit of what the image can show; give sigma"
        )
    return Blur(widths, log_covariance=pool.log_covariance)


def _knot_shares(model: ImageModel, frames: list[Array]) -> tuple[ImageModel, tuple[float, ...]]:
    """The model with the knots to start from, and the shares that would give more of them."""

    def n_coefficients(share: float) -> int:
        return len(replace(model, knot_share=share).basis)

    most = math.inf
    if model.loss == "poisson":
        counts = np.maximum(np.array(frames) - model.offset, 0) / model.gain
        photons = np.minimum(counts, np.nanquantile(counts, _BACKGROUND_QUANTILE) + 1)
        most = max(model.n_pixels * np.nanmean(photons) / _LEAST_PHOTONS, 1)
    while len(model.basis) > most:
        model = replace(model, knot_share=model.knot_share / _FINER_SHARES[0])
    return model, tuple(share for share in _FINER_SHARES if len(model.basis) < n_coefficients(share) <= most)
