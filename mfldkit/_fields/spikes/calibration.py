"""What all frames share and the user has left open: the blur's widths, and a smooth background's scale."""

from dataclasses import replace

import numpy as np

from mfldkit._fields.spikes.image_model import MOST_POOLED_PIXELS, ImageModel
from mfldkit._fields.spikes.movies import Movie
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time, seconds_left, time_limit

# They are fitted to at most this many frames of a stack, and to `MOST_POOLED_PIXELS`,
# which are all in memory at once.
_MOST_POOLED_FRAMES = 64
_SCALE_FRAMES = 4  # of those: each has a background of its own, so more add little
_TIME_SHARE = 0.5  # of max_time, which leaves the rest to the spots


def calibrated(
    model: ImageModel, images: Array | Movie, *, fits_widths: bool
) -> tuple[ImageModel, list[str]]:
    """The model with those that suit `images`, and each way in which their fit fell short."""
    if fits_widths and not model.has_bright_spots:
        raise ValueError(
            "sigma can be fitted only to bright spots in a real image of one channel; give sigma"
        )
    fits_scale = model.is_smooth and model.background_scale is None and model.has_bright_spots
    if not (fits_widths or fits_scale):
        return model, []
    from mfldkit._fields.spikes.local.smoothness import with_suitable_knots
    from mfldkit._fields.spikes.local.widths import fitted_blur

    frames = _pool(images, model)
    at_bounds: list[str] = []
    with time_limit(_TIME_SHARE * seconds_left()):
        if fits_widths:
            blur, at_bounds = fitted_blur(model, frames)
            model = replace(model, blur=blur)
        if fits_scale:
            model = with_suitable_knots(model, frames[:: max(len(frames) // _SCALE_FRAMES, 1)])
        if fits_widths and model.knot_share != 1:  # the first background may have biased them
            blur, at_bounds = fitted_blur(model, frames)
            model = replace(model, blur=blur)
        is_hurried = is_out_of_time()

    shortfalls = []
    if at_bounds:
        widths = ", ".join(f"{width:.3g}" for width in model.blur.widths)
        shortfalls.append(
            f"the fitted sigma ({widths}) is at the limit of what the image can show; give sigma"
        )
    if is_hurried:
        shortfalls.append(f"max_time cut the fit of {'sigma' if fits_widths else 'background_scale'} short")
    return model, shortfalls


def _pool(images: Array | Movie, model: ImageModel) -> list[Array]:
    if not isinstance(images, Movie):
        return [images]
    count = int(np.clip(MOST_POOLED_PIXELS // model.n_pixels, 1, _MOST_POOLED_FRAMES))
    return [frame.reshape(model.shape) for frame in images.sample(count)]
