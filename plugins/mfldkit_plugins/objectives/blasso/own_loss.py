"""The user's own negative log-likelihood of each sample, with its derivatives by differences.

Each term depends on one number, so a single call moves all of them, whatever code the loss is written in.
A log-likelihood also has a natural length, the move that changes it by about 1, and that sets the steps:

- A *wide* step is about a third of that length. Its second difference is the curvature of a loss with a kink.
- A *narrow* step gives the slope, and the curvature wherever the two steps agree on it.

A loss such as μ − y log μ ends somewhere. Just inside that edge it goes on as a parabola of the same value
and slope, so that every measure has a finite loss, as for `loss="poisson"`.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from mfldkit.interfaces import Array, ignoring_warnings
from mfldkit_plugins.objectives.blasso.likelihood import LEAST_CURVATURE, LikelihoodWithBackground, LossTerms
from mfldkit_plugins.objectives.blasso.losses import LossAtPrediction

UserLoss: TypeAlias = Callable[[Any, Any], Any]
"""From the prediction and y, both in the shape of y, to each sample's loss."""

_WIDE_BEND = 0.1  # the mean second difference at the wide step is at most this
_NARROW_SHARE = 2.0**-8
_MOST_DOUBLINGS = 300  # of the wide step: enough for any units
# The parabola starts this share of the way from the edge to a typical value.
_EDGE_MARGIN = 1e-6
_BISECTIONS = 60
# A second difference that is this far below 0 is no rounding, even in single precision.
_CONCAVE_BEND = -0.01 * _WIDE_BEND


class OwnLossWithBackground(LikelihoodWithBackground):
    """ℓ = `function`(model, y), where `shape` is that of the user's y."""

    least_value = None

    def __init__(
        self, y: Array, weights: Array, columns: Array, function: UserLoss, shape: tuple[int, ...]
    ) -> None:
        super().__init__(y, weights, columns)
        self._function = function
        self._shape = shape
        self._is_present = weights > 0
        # A missing sample has no weight, but the function must be able to take its place.
        self._given = np.where(self._is_present, y, y[self._is_present][0]).reshape(shape)
        self._inside = self._point_inside()
        self.edges = (self._edge(-1.0), self._edge(1.0))
        self._wide_step = 1.0

    def _call(self, model: Array) -> Array:
        with np.errstate(all="ignore"), ignoring_warnings(RuntimeWarning):
            values = np.asarray(self._function(model.reshape(self._shape).copy(), self._given.copy()))
        if values.shape != self._shape or values.dtype.kind not in "fiub":
            raise ValueError(
                f"loss must return a real number for each sample, in the shape {self._shape} of y, "
                f"but returned {values.dtype} of shape {values.shape}"
            )
        return np.where(self._is_present, values.astype(float).reshape(model.shape), 0.0)

    def _point_inside(self) -> Array:
        """A model for each sample, such as 0 for a logit or y for a mean, at which its loss is low."""
        present = self.y[self._is_present]
        size = float(np.abs(present).mean()) or 1.0
        models = [np.full(self.y.shape, level) for level in (0.0, size, -size, 0.5)]
        values = np.array([self._call(model) for model in models])
        values[~np.isfinite(values)] = np.inf
        if np.isinf(values.min(axis=0)).any():
            raise ValueError(f"loss is not finite at any of the predictions 0, 0.5 and ±{size:.3g}")
        return np.choose(values.argmin(axis=0), models)

    def _edge(self, side: float) -> Array:
        """The last model on that side of `_inside` at which each loss is finite; ±inf if that is far off."""
        inner = self._inside
        outer = inner + side * 2 * (np.abs(inner) + np.abs(self.y).max() + 1)
        has_edge = ~np.isfinite(self._call(outer))
        for _ in range(_BISECTIONS if has_edge.any() else 0):
            middle = (inner + outer) / 2
            is_finite = np.isfinite(self._call(middle))
            inner = np.where(is_finite, middle, inner)
            outer = np.where(is_finite, outer, middle)
        # A loss that is finite on the edge itself gave no room to measure, so the data's size stands in.
        room = np.maximum(np.abs(self._inside - inner), np.abs(self.y).mean())
        self._margins = _EDGE_MARGIN * room
        return np.where(has_edge, inner, side * np.inf)

    def expand(self, residual: Array) -> LossTerms:
        lower, upper = self.edges
        model = self.y + residual
        anchor = model.clip(lower + self._margins, upper - self._margins)
        values = self._call(anchor)
        room = np.minimum(anchor - lower, upper - anchor) / 2

        wide, wide_bends = self._wide_differences(anchor, values, room)
        narrow = _NARROW_SHARE * wide
        ahead, behind = self._call(anchor + narrow), self._call(anchor - narrow)
        slopes = (ahead - behind) / (2 * narrow)
        sharp = (ahead + behind - 2 * values) / narrow**2
        smoothed = wide_bends / wide**2
        curvatures = np.where((sharp < 2 * smoothed) & (smoothed < 2 * sharp), sharp, smoothed)
        curvatures = np.fmax(curvatures, LEAST_CURVATURE / self._wide_step**2)

        beyond = model - anchor
        curvatures = np.where(beyond != 0, np.maximum(curvatures, np.abs(slopes) / self._margins), curvatures)
        return LossTerms(
            values + beyond * (slopes + curvatures * beyond / 2), slopes + curvatures * beyond, curvatures
        )

    def _wide_differences(self, model: Array, values: Array, room: Array) -> tuple[Array, Array]:
        """The steps and second differences at the longest power of 2 that keeps to `_WIDE_BEND`."""
        count = np.count_nonzero(self._is_present)

        def differences(step: float) -> tuple[Array, Array]:
            steps = np.minimum(step, room)
            return steps, self._call(model + steps) + self._call(model - steps) - 2 * values

        # It grows with the step, so the answer does not depend on where the last call left off.
        def is_short(bends: Array) -> bool:
            return bool(np.abs(bends).sum() <= _WIDE_BEND * count)

        found = differences(self._wide_step)
        if not math.isfinite(values.sum()):
            return found
        factor = 2.0 if is_short(found[1]) else 0.5
        for _ in range(_MOST_DOUBLINGS):
            trial = differences(factor * self._wide_step)
            if factor > 1 and not (is_short(trial[1]) and (trial[0] > found[0]).any()):
                break
            found = trial
            self._wide_step *= factor
            if factor < 1 and is_short(trial[1]):
                break
        if (found[1] < _CONCAVE_BEND - _EDGE_MARGIN * np.abs(values)).any():
            raise ValueError("loss must be convex in the prediction, but it bends downwards for some samples")
        return found

    def _first_background(self, prediction: Array) -> tuple[Array, Array]:
        """The model need not be in the units of y, so it is fitted to values that suit the loss."""
        residual, coefficients = self._fit_least_squares(prediction + self.y - self._inside)
        return residual - self.y + self._inside, coefficients

    def dual(self, fit: LossAtPrediction, scale: float) -> None:
        return None
