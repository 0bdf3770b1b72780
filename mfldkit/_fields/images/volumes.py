"""Whether an array of three axes can be a volume, or must be a movie that came without stack=True.

Under a blur of width σ, the spots in two planes l apart have the correlation exp(−l² / 4σ²). A movie's spots
blink, and leave none between neighbouring frames, or they stay, and keep it over many. Second differences
within each plane leave out the background, and a shift by one pixel leaves out the noise.
"""

import math

import numpy as np

from mfldkit._fields.images.widths import NARROWEST
from mfldkit._inference.residuals.evidence import SIGNIFICANT_SCORE
from mfldkit._support.checks import Array

_LAG = 3  # of the differences, in pixels
# Planes this many widths apart, or two thirds of the side if those are not given, share next to no light.
_FAR_WIDTHS = 6
_LASTING_CORRELATION = 0.6
_NO_SPREAD = "no spot spreads from one plane to the next"


def require_volume(data: Array, width: float | None) -> None:
    """Raise if no blur of about that `width`, or of any that can be fitted, gives the first axis."""
    if len(data) < 2 or data.shape[2] < 2 * _LAG + 2:
        return
    detail = np.nan_to_num(2 * data[:, :, _LAG:-_LAG] - data[:, :, 2 * _LAG :] - data[:, :, : -2 * _LAG])

    def covariance(lag: int) -> tuple[float, float]:
        """That of planes so far apart, and its margin of error."""
        products = np.real(detail[lag:, :, 1:] * detail[: len(data) - lag, :, :-1].conj())
        noise = np.median(abs(products)) * math.pi  # over the standard deviation for Gaussian noise
        return float(products.mean()), SIGNIFICANT_SCORE * noise / math.sqrt(products.size)

    own, margin = covariance(0)
    if not own > margin:
        return
    share = math.exp(-0.5 / (NARROWEST if width is None else width / 2) ** 2)
    # The least correlation is that of a spot in the middle of a plane. Its neighbours get that share.
    if sum(covariance(1)) < 2 * share / (1 + 2 * share**2) * own:
        raise ValueError(_message(_NO_SPREAD))
    far = 2 * len(data) // 3 if width is None else min(math.ceil(_FAR_WIDTHS * width), len(data) - 1)
    if far >= _FAR_WIDTHS * (width or NARROWEST) / 2:
        lasting, margin = covariance(far)
        if lasting - margin > _LASTING_CORRELATION * own:
            raise ValueError(_message(f"its spots do not fade over {far} planes"))


def require_depth(widths: Array) -> None:
    """Raise if the fitted `widths` show that spots do not spread along the first axis alone."""
    if widths[0] <= NARROWEST < widths[1:].min():
        raise ValueError(_message(_NO_SPREAD))


def _message(symptom: str) -> str:
    return (
        f"image cannot be a volume, because along its first axis {symptom}; for a movie, pass stack=True, "
        "or to fit it as a volume all the same, stack=False"
    )
