"""The widths of a Gaussian blur as unknowns: a first guess, and the loss's profile in them.

The guess fits the mean square of the second difference at each lag l. For spots of width σ under white noise,
on a smooth glow, that is

    noise + spots · (6 − 8 exp(−l² / 4σ²) + 2 exp(−l² / σ²)) + glow · l⁴.

Source: the profile is that of Golub and Pereyra, "Separable nonlinear least squares: the variable projection
method and its applications", Inverse Problems 19 (2003).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from mfldkit._fields.images.joint import LEAST_DAMPING, JointVector
from mfldkit._fields.images.scene import Scene
from mfldkit._fields.images.stamps import VALUE, paint
from mfldkit._support.checks import Array

NARROWEST = 0.4
"""In pixels. A narrower spot cannot be told from a hot pixel."""
WIDEST_SHARE = 0.25
"""Of the frame's side."""

_GUESS_PIXELS = 2**15
_LAG_GROWTH = 1.3
_GUESS_GROWTH = 1.1


class WidthProfile(NamedTuple):
    """A scene's loss in the logarithms of the D widths, to second order, with all else refitted."""

    pulls: Array
    """Minus the slope, (D,)."""
    curvature: Array
    step: JointVector
    """That of the other unknowns, at the present widths."""
    responses: list[JointVector]
    """By how much it falls short for each unit that a logarithm rises."""

    @classmethod
    def of(cls, scene: Scene, damping: float = LEAST_DAMPING) -> "WidthProfile":
        """Under that damping of the spots' unknowns."""
        _, pulls, curvatures = scene.expansion
        slopes = _width_slopes(scene)
        weighted = slopes * curvatures
        solve = scene.system.solver(damping)
        products = [scene.products(image[None]) for image in weighted]
        responses = [solve(each) for each in products]
        taken = [[ours.dot(theirs) for theirs in responses] for ours in products]
        own_pulls = slopes @ pulls[0] - [response.dot(scene.pulls) for response in responses]
        return cls(own_pulls, weighted @ slopes.T - taken, solve(scene.pulls), responses)

    def other_steps(self, change: Array) -> JointVector:
        """The step of the other unknowns that goes with a `change` of the logarithms."""
        spots, background = self.step
        for size, response in zip(change, self.responses, strict=True):
            spots = spots - size * response.spots
            background = background - size * response.background
        return JointVector(spots, background)

    def added_covariances(self, covariance: Array) -> Array:
        """What that `covariance` of the logarithms adds to that of each spot's unknowns."""
        responses = np.stack([response.spots for response in self.responses], axis=2)
        return np.asarray(responses @ covariance @ responses.swapaxes(1, 2))


def _width_slopes(scene: Scene) -> Array:
    """The model's derivative in the logarithm of each width, (D, n)."""
    corners, _, shapes = stamps = scene.stamps
    slopes = np.zeros((3 - scene.optics.first, scene.model.shape[1]))
    derivatives = np.empty_like(shapes)  # only their last part is painted
    places = np.indices(scene.stencil.sides).reshape(3, -1)
    for axis, image in enumerate(slopes, scene.optics.first):
        offsets = places[axis] + (corners[:, [axis]] - scene.spots[:, [axis]])
        np.multiply(shapes[..., axis], offsets, out=derivatives[..., VALUE])
        paint(stamps._replace(shapes=derivatives), scene.spots, 1.0, image[None])
    return slopes


def first_width(frames: list[Array], axis: int) -> float:
    """The guess along one axis of at least five pixels."""
    side = frames[0].shape[axis]
    longest = max(WIDEST_SHARE * side, 2)
    lags = np.unique(np.rint(_LAG_GROWTH ** np.arange(math.log(longest, _LAG_GROWTH) + 1))).astype(int)
    lags = lags[2 * lags < side]
    lines = np.concatenate([frame.swapaxes(0, axis).reshape(side, -1).T for frame in frames], dtype=float)
    # The brightest lines show the spots best.
    lines = lines[np.argsort(-np.fmax.reduce(lines, axis=1))[: math.ceil(_GUESS_PIXELS / side)]]
    squares = ((lines[:, 2 * n :] - 2 * lines[:, n:-n] + lines[:, : -2 * n]) ** 2 for n in lags)
    means = np.array([np.nansum(each) / max(np.count_nonzero(each >= 0), 1) for each in squares])
    lags, means = lags[means > 0], means[means > 0]

    def misfit(width: float) -> float:
        shares = np.exp(-((lags / width) ** 2) / 4)
        columns = np.column_stack(
            [np.ones(len(lags)), 6 - 8 * shares + 2 * shares**4, (lags / lags[-1]) ** 4]
        )
        return float(nnls(columns * (means.mean() / means)[:, None], np.ones(len(lags)))[1])

    guesses = 2 * NARROWEST * _GUESS_GROWTH ** np.arange(math.log(longest / (4 * NARROWEST), _GUESS_GROWTH))
    return float(min(guesses, key=misfit)) if len(lags) else float(guesses[0])
