"""A frame's pixels as the local path takes them, and what it knows of their noise before any fit."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from mfldkit._fields.spikes.backgrounds import Background
from mfldkit._fields.spikes.image_model import ImageModel
from mfldkit._fields.spikes.image_noise import difference_noise, states_noise
from mfldkit._fields.spikes.local.columns import SparseColumns, sparse_columns
from mfldkit._fields.spikes.local.joint import JointSystem
from mfldkit._fields.spikes.local.scene import Scene, WeightedFrame
from mfldkit._fields.spikes.local.search import SpotRule, selected_spots
from mfldkit._fields.spikes.local.stencils import optics_of
from mfldkit._support.checks import Array

# Data with less noise than this share of their range count as exact. Only the full search resolves those
# down to their rounding, so the local path takes this for the least noise.
_EXACT_SHARE = 1e-5
_ROUNDING_DEVIATION = 1 / math.sqrt(12)  # of a value that is rounded to a step of 1
_FEWEST_FREE_PIXELS = 30  # beside the background's coefficients


@functools.lru_cache(maxsize=1)
def _compiled_columns(background: Background) -> SparseColumns:
    """They are made once for all frames of a stack."""
    return sparse_columns(background.columns)


@dataclass(frozen=True, kw_only=True)
class PosedFrame:
    """One frame under the user's model."""

    model: ImageModel
    data: Array
    """As the user gave it."""
    frame: WeightedFrame
    first_noise: float
    """The standard deviation of a pixel of weight 1, from differences; inf if there are too few."""

    @classmethod
    def of(cls, model: ImageModel, data: Array) -> Self:
        """From a checked image of real numbers."""
        weights = model.weights(data)
        is_present = weights > 0
        values = data
        if model.loss == "poisson":
            values = np.maximum(data - model.offset, 0) / model.gain
        present = values[is_present]
        least_noise = _EXACT_SHARE * float(np.ptp(present)) * math.sqrt(weights.max())

        noise = difference_noise(values, weights, model.blur.widths)
        if noise <= least_noise:
            # Most differences of dark counts are 0, and yet they are noisy.
            steps = np.diff(np.unique(present))
            noise = max(noise, _ROUNDING_DEVIATION * steps.min(initial=math.inf) * math.sqrt(weights.max()))
        frame = WeightedFrame(
            data=np.where(is_present, values, 0).ravel(),
            weights=np.ascontiguousarray(weights).ravel(),
            columns=_compiled_columns(model.background_columns),
            has_glow=model.is_smooth,
            is_poisson=model.loss == "poisson",
            noise=model.rule.noise,
            least_noise=least_noise,
            n_present=len(present),
        )
        return cls(model=model, data=data, frame=frame, first_noise=noise)

    @property
    def unit(self) -> float:
        """The image's units for one of the frame's."""
        return self.model.gain

    def needs_full_search(self, noise: float) -> bool:
        """Whether the frame is tiny or flat, or has so little `noise` that it should be fitted exactly."""
        n_free = self.frame.n_present - self.frame.columns.n_columns
        if n_free < _FEWEST_FREE_PIXELS or not math.isfinite(noise):
            return True
        # A spline or a fitted width is itself not exact.
        blur = self.model.blur
        can_be_exact = blur.spline is None and blur.log_covariance is None and not self.model.is_smooth
        return can_be_exact and noise <= self.frame.least_noise

    def residual_noise(self, scene: Scene) -> float:
        """The root mean square of the weighted residual."""
        residual = self.frame.data - scene.model
        return math.sqrt(float(self.frame.weights * residual @ residual) / scene.freedom)

    def selected(self, on_step: Callable[[], object] = lambda: None) -> JointSystem:
        """The significant spots, with their Gauss-Newton matrix."""
        model = self.model
        has_noise_model = self.frame.is_poisson
        if model.sample_weight is not None:
            has_noise_model |= states_noise(self.frame.weights)
        selection = SpotRule(model.level, fits_photon_noise=not has_noise_model, on_step=on_step)
        noise = max(self.first_noise, self.frame.least_noise)
        return selected_spots(self.frame, optics_of(model.blur, model.sides), noise, selection)


def selected_scenes(model: ImageModel, frames: list[Array]) -> tuple[Scene, ...]:
    """The significant spots of each of the frames that is neither tiny nor flat."""
    posed = (PosedFrame.of(model, frame) for frame in frames)
    return tuple(each.selected().scene for each in posed if math.isfinite(each.first_noise))
