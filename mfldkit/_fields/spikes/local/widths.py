"""The widths of a Gaussian blur, as parameters that the spots of several frames share (see shared.py).

The first guess fits the mean square of the second difference at each lag l. For spots of width σ under white
noise, on a smooth glow, that is

    noise + spots · (6 − 8 exp(−l² / 4σ²) + 2 exp(−l² / σ²)) + glow · l⁴.

Selection then alternates with a joint refit of the widths and the spots. A blur that is too narrow is
mimicked by clusters, which that refit hardly mends. So it starts a little wide, and other widths are tried
afresh while they give a better model.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.optimize import nnls

from mfldkit._fields.spikes.blurs import Blur
from mfldkit._fields.spikes.image_model import MOST_POOLED_PIXELS, ImageModel
from mfldkit._fields.spikes.local.columns import SparseColumns
from mfldkit._fields.spikes.local.comparison import advantage
from mfldkit._fields.spikes.local.joint import JointSystem, refitted, solve_semidefinite
from mfldkit._fields.spikes.local.posing import selected_scenes
from mfldkit._fields.spikes.local.scene import Scene
from mfldkit._fields.spikes.local.search import roughly_refitted
from mfldkit._fields.spikes.local.stencils import Optics
from mfldkit._fields.spikes.shared import LossProfile, PooledFit, SharedParameters
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.threads import blas_threads

_NARROWEST = 0.4  # in pixels: a narrower spot cannot be told from a hot pixel
_WIDEST_SHARE = 0.25  # of the frame's side
_DIFFERENCE_STEP = 1e-6  # in the logarithm of a width

_GUESSES = 60  # widths, evenly spread in the logarithm
_LAG_GROWTH = 1.3
_LONGEST_LAG_SHARE = 0.3  # of the frame's side
_CLIPPED_SHARE = 1e-4  # of the squares, so that a few hot pixels do not drown the spots

_FIRST_EXCESS = 1.15  # a width that starts too large comes down by itself
_HOP = 1.25  # the ratio to the width that is tried afresh
_MOST_HOPS = 8
_LEAST_ADVANTAGE = 2.0  # in χ²: more than two fits of the same spots differ by
_FALLBACKS = (1, 0.5, 2)  # times the first guess, until one gives any spot
# A hot pixel is this many times further above the median than all its neighbours are, which no spot is.
_HOT_RATIO = 25
_MOST_ALTERNATIONS = 8
_SETTLED_CHANGE = 0.003  # of a width: a smaller one changes no selection
_SMALLEST_SIDE = 5
# In χ², and far below what the last steps of the widths gain.
_EXACT_GAIN = 1e-8
_EXACT_STEPS = 20


@dataclass(frozen=True)
class _WidthFit(PooledFit[Scene]):
    """The widths at one place, and the scene of each frame there."""

    @property
    def widths(self) -> Array:
        return self.parameters.values(self.place)

    @property
    def has_spots(self) -> bool:
        return any(len(scene.spots) for scene in self.members)

    @property
    def log_ranges(self) -> Array:
        """The change of each width's logarithm over its whole range."""
        return np.log(self.parameters.upper / self.parameters.lower)

    def _moved(self, place: Array, exactly: bool) -> Self:
        widths = self.parameters.values(place)
        scenes = []
        for scene in self.members:
            moved = _with_widths(scene, widths)
            # A spot that keeps its total light is close to the best start.
            spots = moved.spots * np.append(math.sqrt(np.prod(self.widths / widths)), np.ones(3))
            moved = replace(moved, spots=spots)
            system = refitted(moved, _EXACT_GAIN, _EXACT_STEPS) if exactly else roughly_refitted(moved)
            scenes.append(system.scene)
        return replace(self, place=place, members=tuple(scenes))

    def _profile(self, member: Scene) -> LossProfile:
        profile = _log_profile(member)
        ranges = self.log_ranges
        curvature = profile.curvature * np.outer(ranges, ranges)
        return LossProfile(profile.slope * ranges, curvature, profile.responses * ranges)


def fitted_blur(model: ImageModel, frames: list[Array]) -> tuple[Blur, list[str]]:
    """The Gaussian that suits these frames, and the names of any widths that ended on a bound."""
    sides = np.array(model.sides)
    if sides.min() < _SMALLEST_SIDE:
        raise ValueError(f"sigma cannot be fitted along an axis of {sides.min()} pixels; give sigma")
    if not frames:
        raise ValueError("sigma cannot be fitted, because no frame that was tried is sound; give sigma")
    names = tuple(f"sigma_{axis}" for axis in range(len(sides)))
    parameters = SharedParameters(names, np.full(len(sides), _NARROWEST), _WIDEST_SHARE * sides)

    with blas_threads(0), np.errstate(all="ignore"):
        frames = [_without_hot_pixels(frame) for frame in frames]
        guess = np.array([_first_width(frames, axis, upper) for axis, upper in enumerate(parameters.upper)])
        for factor in _FALLBACKS:
            best = _settled(model, frames, parameters, factor * _FIRST_EXCESS * guess)
            if best.has_spots or is_out_of_time():
                break
        for hop in (_HOP, 1 / _HOP):
            for _ in range(_MOST_HOPS):
                if is_out_of_time():
                    break
                trial = _settled(model, frames, parameters, hop * best.widths)
                if not advantage(trial.members, best.members, model.level) > _LEAST_ADVANTAGE:
                    break
                best = trial
        if not best.has_spots and is_out_of_time():
            return Blur(guess, log_covariance=np.full((len(guess),) * 2, np.nan)), []
        if not best.has_spots:
            raise ValueError("sigma cannot be fitted, because no spot stands out of the noise; give sigma")
        best = best.refitted(exactly=True)
        log_covariance = best.covariance * np.outer(best.log_ranges, best.log_ranges)
    return Blur(best.widths, log_covariance=log_covariance), best.at_bounds


def added_variances(scene: Scene) -> Array | float:
    """What the errors of fitted widths add to the variances of each spot's unknowns, (k, 1 + dim)."""
    covariance = scene.optics.blur.log_covariance
    if covariance is None or not len(scene.spots):
        return 0.0
    responses = _log_profile(scene).responses
    return np.asarray(np.sum(responses @ covariance * responses, axis=2))


def _without_hot_pixels(frame: Array) -> Array:
    """The narrowest blur would fit them best. They stay in the final fit, which reports them."""
    excess = np.nan_to_num(np.abs(frame - np.nanmedian(frame)))
    around = np.ones((3,) * frame.ndim, bool)
    around[(1,) * frame.ndim] = False
    neighbours = ndimage.maximum_filter(excess, footprint=around, mode="constant")
    return np.where(excess > _HOT_RATIO * np.maximum(neighbours, excess.mean()), np.nan, frame)


def _first_width(frames: list[Array], axis: int, widest: float) -> float:
    longest = max(_LONGEST_LAG_SHARE * frames[0].shape[axis], 2)
    lags = np.unique(np.rint(_LAG_GROWTH ** np.arange(math.log(longest, _LAG_GROWTH) + 1))).astype(int)
    lags = lags[2 * lags < frames[0].shape[axis]]
    lines = np.concatenate(
        [np.moveaxis(frame, axis, 0).reshape(frame.shape[axis], -1) for frame in frames], 1
    )
    if lines.size > MOST_POOLED_PIXELS:  # the brightest lines show the spots best
        lines = lines[:, np.argsort(-np.fmax.reduce(lines))[: math.ceil(MOST_POOLED_PIXELS / len(lines))]]
    ceiling = np.nanquantile(lines, 1 - _CLIPPED_SHARE)
    lines = np.minimum(lines, ceiling)
    means = np.array([np.nanmean((lines[2 * n :] - 2 * lines[n:-n] + lines[: -2 * n]) ** 2) for n in lags])
    lags, means = lags[means > 0], means[means > 0]

    def misfit(width: float) -> float:
        shares = np.exp(-((lags / width) ** 2) / 4)
        columns = np.c_[np.ones(len(lags)), 6 - 8 * shares + 2 * shares**4, (lags / lags[-1]) ** 4]
        return float(nnls(columns * (means.mean() / means)[:, None], np.ones(len(lags)))[1])

    guesses = np.geomspace(2 * _NARROWEST, max(widest / 2, 2 * _NARROWEST), _GUESSES)
    return float(min(guesses, key=misfit)) if len(lags) else float(guesses[0])


def _selected(
    model: ImageModel, frames: list[Array], parameters: SharedParameters, widths: Array
) -> _WidthFit:
    """The significant spots of every frame, under those widths."""
    widths = widths.clip(parameters.lower, parameters.upper)
    scenes = selected_scenes(replace(model, blur=Blur(widths)), frames)
    place = np.log(widths / parameters.lower) / np.log(parameters.upper / parameters.lower)
    return _WidthFit(parameters, place, scenes)


def _settled(
    model: ImageModel, frames: list[Array], parameters: SharedParameters, widths: Array
) -> _WidthFit:
    """Alternate selection and the joint refit, until the widths stay where they are."""
    for _ in range(_MOST_ALTERNATIONS):
        fit = _selected(model, frames, parameters, widths)
        if not fit.has_spots:
            break
        fit = fit.refitted()
        if np.abs(fit.widths / widths - 1).max() < _SETTLED_CHANGE or is_out_of_time():
            break
        widths = fit.widths
    return fit


def _with_widths(scene: Scene, widths: Array) -> Scene:
    optics = Optics(Blur(widths), scene.optics.shape)
    return replace(scene, optics=optics, stencil=optics.stencil(scene.stencil.tail))


def _log_profile(scene: Scene) -> LossProfile:
    """The loss of a scene in the logarithms of the widths, with all else refitted."""
    widths = scene.optics.blur.widths
    size = len(widths)
    if not len(scene.spots):
        return LossProfile(np.zeros(size), np.zeros((size, size)), np.zeros((0, 1 + size, size)))
    derivatives = []
    for step in _DIFFERENCE_STEP * np.eye(size):
        # The spots keep their windows, so that the difference does not see where they are cut off.
        wider = _with_widths(scene, widths * np.exp(step)).stencil._replace(reach=scene.stencil.reach)
        derivatives.append((replace(scene, stencil=wider).light - scene.light) / _DIFFERENCE_STEP)

    # The widths join the background as further columns, and the background is then eliminated in turn.
    background = scene.frame.columns
    first = background.n_columns
    own_indices = np.broadcast_to(np.arange(first, first + size, dtype=np.uint32), (len(scene.light), size))
    indices = np.ascontiguousarray(np.hstack([background.indices, own_indices]))
    values = np.ascontiguousarray(np.column_stack([background.values, *derivatives]))
    system = JointSystem(scene, SparseColumns(indices, values, first + size))
    factors = system.factors(with_bounds=True)
    pulls = system.reduced_pulls(factors)
    shifts = solve_semidefinite(factors.schur[:first, :first], factors.schur[:first, first:])
    responses = factors.responses[:, first:] - factors.responses[:, :first] @ shifts
    return LossProfile(
        slope=pulls[:first] @ shifts - pulls[first:],
        curvature=factors.schur[first:, first:] - factors.schur[first:, :first] @ shifts,
        responses=responses.reshape(len(scene.spots), -1, size)[np.argsort(system.order)],
    )
