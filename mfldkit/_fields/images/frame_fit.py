"""The spots of one frame, as the choice of atoms sees them (_inference/protocol.py).

A scan of the whole frame costs one pass of a filter, and a spot is then tried in or out by a refit of its
neighbours alone. So one round of the selection can change thousands of spots, and a clean one costs one look.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from mfldkit._fields.images import groups, peaks
from mfldkit._fields.images.joint import LEAST_DAMPING, banded_cholesky, solve_banded
from mfldkit._fields.images.noise import SAMPLE_SIZE, SIGNIFICANT_EXCESS, Growth, median, variance_growth
from mfldkit._fields.images.posing import PosedFrame
from mfldkit._fields.images.refit import refitted
from mfldkit._fields.images.scene import Scene, Weighting, noise_share
from mfldkit._fields.images.stamps import VALUE
from mfldkit._inference.misfit import Misfit
from mfldkit._inference.protocol import CLOSE_CORRELATION, AtomTests
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

# A peak is tried from this share of the cost, since it may lie between pixels or at another depth. A spot
# that lights it by this share of the noise has absorbed much of what it would explain, so less counts.
_ENTRY_SHARE = 0.35
_NEIGHBOUR_LIGHT = 0.05
_NEIGHBOUR_SHARE = 0.08
# A change of this share calls for another look: at the weights, or at a pixel where a spot has failed.
_CHANGE = 0.1
# However flexible the background, it is taken to absorb no more than this share of a spot.
_MOST_ABSORBED = 0.5
# In a group's refit, spots are cut off at this share of the noise, or of their height.
_GROUP_TAIL = 0.2
_LARGEST_GROUP_TAIL = 5e-3
_GROUP_GAIN = 0.02  # in χ²
_TURNS_BETWEEN_DEADLINE_CHECKS = 128
# The first background is fitted to the pixels, with any light this many deviations from it cut off.
_CLIPPED_DEVIATIONS = 2.0
_CLIPPING_ROUNDS = 4
# The start takes the noise to be at least these shares of the residual: at first, and while it is smooth.
_FIRST_NOISE_SHARE = 1e-4
_LATER_NOISE_SHARE = 0.1
_START_PASSES = 3
# A spot may be cancelling a close one if its size is under two standard errors, so that its sign is open.
_CANCELLING_WALD = 4.0
# Data count as free of noise if the residual is below this share of their range.
_NOISE_FREE_SHARE = 1e-4
_SECOND_DIFFERENCE = np.array([1.0, -2.0, 1.0]) / math.sqrt(6)


@dataclass(frozen=True)
class FrameFit:
    """A `Fit` of spots."""

    scene: Scene
    tried: Array
    """For each pixel, the share of the cost that its peak had when a spot was last tried there."""
    dropped: Array
    """For each pixel, the cost that a spot on it last failed to reach, or 0."""
    is_exact: bool = False
    """Whether the scene is an exact refit."""

    @classmethod
    def empty(cls, frame: PosedFrame) -> Self:
        """The background alone, with little of the spots' light in it."""
        weighting = Weighting(frame.pixels, frame.model.basis)
        scene = Scene.empty(frame, weighting, _first_background(frame, weighting), frame.first_variance)
        return cls.of(scene)

    @classmethod
    def of(cls, scene: Scene) -> Self:
        """With nothing tried yet."""
        n_pixels = scene.frame.model.n_pixels
        return cls(scene, np.zeros(n_pixels), np.zeros(n_pixels))

    @classmethod
    def start(cls, frame: PosedFrame) -> Self:
        """The spots of a few passes under white noise, while the loss is far above the first estimate.

        The loss of a poor fit is no estimate of the noise. In a crowded frame, it would hide every spot.
        """
        fit = cls.empty(frame)
        level = frame.model.level
        noise_cost = level * frame.first_variance / 2
        share = _FIRST_NOISE_SHARE
        for _ in range(_START_PASSES):
            misfit = fit.misfit
            cost = min(level * misfit.unit, _MOST_ABSORBED * misfit.value)
            if misfit.given_variance is None:
                cost = min(max(noise_cost, share * cost), cost)
            room = 0 if misfit.is_exact else (misfit.freedom - 1) // misfit.atom_unknowns
            more = fit.with_newcomers(cost, room)
            if more is fit or not _LATER_NOISE_SHARE * level * more.misfit.unit > noise_cost:
                return more
            share = _LATER_NOISE_SHARE if is_correlated(more.scene) else 1.0
            fit = more.with_scene(refitted(more.scene, len(more), exactly=False))
        return fit

    def __len__(self) -> int:
        return len(self.scene.spots)

    @property
    def misfit(self) -> Misfit:
        return self.scene.misfit

    def with_scene(self, scene: Scene) -> Self:
        """The same search at another scene."""
        return self if scene is self.scene else type(self)(scene, self.tried, self.dropped)

    def refitted(self, *, exactly: bool = False) -> Self:
        if self.is_exact:
            return self
        fit = type(self)(refitted(self.scene, len(self), exactly=exactly), self.tried, self.dropped, exactly)
        if exactly or not fit.has_outgrown_weights(self):
            return fit
        return fit.with_scene(refitted(fit.reweighted().scene, len(self), exactly=False))

    def has_outgrown_weights(self, before: Self) -> bool:
        """Whether a refit has left so much less than `before` that the weights need another estimate."""
        return self.scene.frame.fits_photon_noise and self.misfit.value < (1 - _CHANGE) * before.misfit.value

    def reweighted(self) -> Self:
        scene = self.scene
        frame = scene.frame
        if not frame.fits_photon_noise or is_out_of_time():
            return self
        given = frame.pixels.weights
        growth = Growth()
        if len(self) and not scene.misfit.is_exact:
            light = frame.masked(noisy_light(scene))
            growth = _photon_growth(scene, light)
        if growth.rate:
            return self.with_scene(scene.with_weights(given / (1 + growth.rate * light), growth.freedom))
        return self if scene.pixels.weights is given else self.with_scene(scene.with_weights(given))

    def tests(self) -> AtomTests:
        rises = wald_rises(self.scene, self.scene.covariances[0])
        is_unstable = np.zeros(len(self), bool)
        if self.scene.stencil.is_signed:
            one, other = close_pairs(self.scene)
            amplitudes = self.scene.spots[:, 3:]
            # Two close spots can imitate a shifted or widened one by growing large with opposite signs.
            sizes = np.linalg.norm(amplitudes, axis=1)
            cancels = np.linalg.norm(amplitudes[one] + amplitudes[other], axis=1) < np.fmin(
                sizes[one], sizes[other]
            )
            is_unstable[one[cancels]] = is_unstable[other[cancels]] = True
            is_unstable &= rises < _CANCELLING_WALD * self.misfit.unit
        return AtomTests(rises, is_unstable)

    def with_newcomers(self, cost: float, most: int) -> Self:
        scene = self.scene
        # A group's refit cannot win back what the background has absorbed of a missing spot.
        absorbed = scene.optics.spot_area * scene.coefficients.size / scene.frame.n_present
        full_cost, cost = cost, cost * (1 - min(absorbed, _MOST_ABSORBED))
        if not cost < math.inf or most < 1 or is_out_of_time():
            return self
        pixels, depths, falls = _scan(scene, cost)
        shares = falls / (cost or scene.misfit.value)
        is_fresh = abs(shares - self.tried[pixels]) > _CHANGE * shares
        fresh = (is_fresh & (abs(full_cost - self.dropped[pixels]) >= _CHANGE * full_cost)).nonzero()[0]
        if not len(fresh):
            return self
        # A blend also fits as one spot that another cancels, so the peaks that add to the light go first.
        adds_light = (
            (scene.light[:, pixels] * scene.expansion[1][:, pixels]).sum(axis=0) >= 0 if len(self) else True
        )
        fresh = fresh[np.where(adds_light, -shares, 1 / shares)[fresh].argsort()]

        spots = np.zeros((len(fresh) + len(self), scene.spots.shape[1]))
        spots[len(fresh) :] = scene.spots
        spots[: len(fresh), :3] = np.transpose(np.unravel_index(pixels[fresh], scene.optics.shape))
        spots[: len(fresh), 0] += depths[fresh]
        trials, ranks = _trials(scene, spots, len(fresh), cost)
        costs = np.zeros(len(spots))
        costs[ranks[: len(fresh)]] = cost * _lit_discounts(scene, pixels[fresh], cost)
        n_tried = n_new = 0
        while n_tried < len(fresh) and n_new < most and not is_out_of_time():
            count = min(_TURNS_BETWEEN_DEADLINE_CHECKS, most - n_new, len(fresh) - n_tried)
            turns = ranks[n_tried : n_tried + count]
            groups.try_in(trials, turns, costs)
            n_new += int(trials.is_present[turns].sum())
            n_tried += count
        if not n_new:
            return self
        tried = self.tried.copy()
        tried[pixels[fresh[:n_tried]]] = shares[fresh[:n_tried]]
        return type(self)(scene.with_spots(trials.spots[trials.is_present]), tried, self.dropped)

    def without(self, turns: Array, costs: Array, added: Array | float = 0.0) -> Self:
        """See `Fit`. Shared unknowns have `added` that much to the variance of each spot's last amplitude."""
        scene = self.scene
        # A group's refit holds all but its spots still, which overstates the rise by this ratio.
        variances, by_background = (each[:, -1, -1] for each in scene.covariances)
        ratios = np.fmax((variances + added) / (variances - by_background), 1.0)
        trials, ranks = _trials(scene, scene.spots, 0, float(costs.min()))
        sorted_costs = (costs * ratios)[ranks.argsort()]
        for first in range(0, len(turns), _TURNS_BETWEEN_DEADLINE_CHECKS):
            if not is_out_of_time():
                groups.try_out(
                    trials, ranks[turns[first : first + _TURNS_BETWEEN_DEADLINE_CHECKS]], sorted_costs
                )
        trials.is_present[ranks[turns[costs[turns] == math.inf]]] = False  # even past the deadline
        gone = (~trials.is_present[ranks]).nonzero()[0]
        if not len(gone):
            return self
        _, pixels, shapes = scene.stamps
        heights = shapes[gone, :, VALUE]
        spot, inside = (heights > CLOSE_CORRELATION * heights.max(axis=1, keepdims=True)).nonzero()
        dropped = self.dropped.copy()
        dropped[pixels[gone[spot], inside]] = costs[gone[spot]]
        return type(self)(scene.with_spots(trials.spots[trials.is_present]), self.tried, dropped)

    def rivals(self) -> Iterator[Self]:
        return iter(())

    def doubt(self) -> str | None:
        # In noisy frames, however crowded, the convex problem's atoms were no better.
        misfit = self.misfit
        is_noise_free = noise_share(self.scene.frame, misfit.variance) < _NOISE_FREE_SHARE
        if is_noise_free and not (misfit.is_exact or misfit.least_variance) and is_correlated(self.scene):
            return "data that have no noise leave a residual with structure"
        return None

    def restarted(self, positions: Array, amplitudes: Array) -> Self:
        scene = self.scene
        model = scene.frame.model
        spots = np.c_[
            scene.optics.coordinates(positions), model.parts(amplitudes, len(positions)) / model.gain
        ]
        # The convex problem's amplitudes are biased, which must not pass for photon noise.
        scene = scene.with_weights(scene.frame.pixels.weights).with_spots(spots)
        return self.of(scene).refitted()

    def atoms(self) -> tuple[Array, Array]:
        """The positions and the amplitudes, as the user knows them."""
        scene = self.scene
        model = scene.frame.model
        return scene.optics.positions(scene.spots), model.joined(model.gain * scene.spots[:, 3:])


def noisy_light(scene: Scene) -> Array:
    """The light whose photons may add noise: the spots', and a smooth background's above its least."""
    light = abs(scene.light) if scene.stencil.is_signed or scene.stencil.table.size else scene.light
    if not scene.frame.model.is_smooth:
        return light
    floor = scene.model - scene.light
    darkest = floor.min(axis=1, keepdims=True, where=scene.pixels.weights > 0, initial=np.inf)
    return light + np.maximum(floor - darkest, 0)


def wald_rises(scene: Scene, covariances: Array) -> Array:
    """The rise of the loss if each spot went, to second order, from its `covariances` for σ = 1."""
    amplitudes = scene.spots[:, 3:]
    n_parts = amplitudes.shape[1]
    if n_parts == 1:
        return amplitudes[:, 0] ** 2 / (2 * covariances[:, -1, -1])
    scaled = np.linalg.pinv(covariances[:, -n_parts:, -n_parts:], hermitian=True) @ amplitudes[..., None]
    return np.asarray((amplitudes * scaled[..., 0]).sum(axis=1) / 2)


def close_pairs(scene: Scene) -> tuple[Array, Array]:
    """The indices of the spots that overlap so much that they may be one, as two columns."""
    pairs = scene.layout.pairs
    widths = scene.optics.blur.widths
    places = scene.spots[:, 3 - len(widths) : 3] / widths
    one, other = pairs[pairs[:, 0] != pairs[:, 1]].T
    # Two Gaussians δ apart have the correlation exp(−δ² / 4).
    is_close = ((places[one] - places[other]) ** 2).sum(axis=1) < -4 * math.log(CLOSE_CORRELATION)
    return one[is_close], other[is_close]


def _first_background(frame: PosedFrame, weighting: Weighting) -> Array:
    _, data, weights, _ = frame.pixels
    basis = weighting.basis
    stride = (1 + data.shape[1] // SAMPLE_SIZE) | 1  # an even one could see only every other column
    samples = (row[::stride][used[::stride] > 0] for row, used in zip(data, weights, strict=True))
    floor = np.array([[median(sample) if len(sample) else 0.0] for sample in samples])
    margin = _CLIPPED_DEVIATIONS * math.sqrt(frame.first_variance * frame.n_present / weights.sum())
    factor = banded_cholesky(weighting.gram, LEAST_DAMPING)
    for remaining in range(_CLIPPING_ROUNDS if len(basis) > 1 else 0, -1, -1):
        clipped = np.minimum(data, floor + margin)
        if not frame.model.nonnegative:
            clipped = np.maximum(clipped, floor - margin)
        products = basis.products(weights * clipped)
        coefficients = solve_banded(factor, products.ravel()).reshape(products.shape)
        if remaining:
            floor = basis.image(coefficients)
    return coefficients


def is_correlated(scene: Scene) -> bool:
    """Whether neighbours in the residual are, as they are where spots are missing or blends unresolved."""
    pulls = scene.expansion[1]
    links = pulls[:, 1:] * pulls[:, :-1]
    return bool(links.sum() > SIGNIFICANT_EXCESS * math.sqrt(np.vdot(links, links)))


def _photon_growth(scene: Scene, light: Array) -> Growth:
    """See noise.py. The `light` is 0 where a pixel is missing."""
    frame = scene.frame
    residual = frame.masked(frame.pixels.data - scene.model)
    growth = variance_growth(light, residual**2, frame.n_present, frame.n_present - scene.misfit.freedom)
    if not (growth.rate and is_correlated(scene)):
        return growth
    # The smooth misfit of blends must not pass for photon noise, and differences leave it out.
    image = residual.reshape(-1, *scene.optics.shape)
    for axis, side in enumerate(scene.optics.shape):
        if side > len(_SECOND_DIFFERENCE):
            image = peaks.correlate(image, _SECOND_DIFFERENCE.reshape(np.roll([-1, 1, 1], axis)))
    return min(
        growth, variance_growth(light, frame.masked(image.reshape(light.shape)) ** 2, frame.n_present, 0)
    )


def _scan(scene: Scene, cost: float) -> tuple[Array, Array, Array]:
    """The flat indices of the residual's promising peaks, and the best depth and the loss's fall at each."""
    shape = scene.optics.shape
    _, pulls, curvatures = scene.expansion
    falls = []
    for spot in scene.optics.filters:
        products = functools.reduce(peaks.correlate, spot.factors, pulls.reshape(-1, *shape))
        squares = (factor**2 for factor in spot.factors)
        energies = functools.reduce(peaks.correlate, squares, curvatures.reshape(-1, *shape))
        falls.append(
            peaks.falls(products.reshape(pulls.shape), energies.reshape(pulls.shape), scene.stencil.is_signed)
        )
    best = functools.reduce(np.maximum, falls)
    pixels = peaks.local_maxima(
        best.reshape(shape), cost * (_NEIGHBOUR_SHARE if len(scene.spots) else _ENTRY_SHARE)
    )
    if len(scene.spots):
        light = (scene.light[:, pixels] ** 2 * curvatures[:, pixels]).sum(axis=0)
        is_lit = light > 2 * _NEIGHBOUR_LIGHT**2 * scene.misfit.unit
        pixels = pixels[is_lit | (best[pixels] > _ENTRY_SHARE * cost)]
    depths = np.array([spot.depth for spot in scene.optics.filters]) * (scene.optics.blur.depths is not None)
    return pixels, depths[np.argmax([each[pixels] for each in falls], axis=0)], best[pixels]


def _lit_discounts(scene: Scene, pixels: Array, cost: float) -> Array | float:
    """The share of the `cost` that a new spot on each pixel has to gain.

    The noise on bright spots is estimated from their own few pixels, and so holds any blend's misfit. The
    likelihood ratio allows for that as it does for any estimated noise (misfit.py).
    """
    exponent = cost / (scene.misfit.unit * scene.weighting.lit_freedom)
    if not exponent:
        return 1.0
    kept = (scene.pixels.weights[0, pixels] / scene.frame.pixels.weights[0].max()).clip(max=1)
    return kept + (1 - kept) * -math.expm1(-exponent) / exponent


def _trials(scene: Scene, spots: Array, n_absent: int, cost: float) -> tuple[groups.Trials, Array]:
    """A copy of the scene for tests of `spots`, of which the first are absent, and each one's index in it."""
    optics = scene.optics
    unit = min(scene.misfit.unit, cost or math.inf)
    share = _GROUP_TAIL * noise_share(scene.frame, min(2 * unit, scene.frame.first_variance))
    stencil = optics.stencil(min(share, _LARGEST_GROUP_TAIL))
    keys = spots[:, optics.longest_axis] / stencil.widths[optics.longest_axis]
    order = keys.argsort(kind="stable")
    trials = groups.Trials(
        stencil,
        scene.pixels,
        scene.model.copy(),
        spots[order],
        order >= n_absent,
        keys[order],
        _GROUP_GAIN * unit,
    )
    return trials, order.argsort()
