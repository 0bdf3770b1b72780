"""Stepwise selection of the spots in one frame, in rounds.

1. The peaks of the matched filter become spots, the brightest first.
2. Each later round refits everything together, estimates the noise again, tries the doubtful spots out, and
   tries a new spot in at each peak of the residual. A clean spot costs one look, and only a cluster whose
   residual has peaks is searched further.
3. The first of those rounds use a lower level, as the penalty does in the full search, so that no true spot
   is lost. The last ones use the false-alarm level itself, and end with an exact refit.

Source: the forward and backward steps in MathWorks' documentation of `stepwiseglm`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mfldkit._fields.spikes.image_noise import variance_growth
from mfldkit._fields.spikes.local.columns import column_products, column_sum
from mfldkit._fields.spikes.local.groups import Pixels, try_spots
from mfldkit._fields.spikes.local.joint import JointSystem, polished, refitted, solve_semidefinite
from mfldkit._fields.spikes.local.peaks import correlate, peak_falls
from mfldkit._fields.spikes.local.scene import Scene, WeightedFrame
from mfldkit._fields.spikes.local.stamps import Stencil
from mfldkit._fields.spikes.local.stencils import Optics
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

# The share of the false-alarm level in the early rounds.
_LENIENCE = 0.8
_MOST_EARLY_ROUNDS = 12
_MOST_LATE_ROUNDS = 4
# The early rounds end when one changes under this share of the spots.
_SETTLED_SHARE = 0.03
# The late ones end under this share, since among thousands of spots some are always at the threshold.
_DONE_SHARE = 0.002
# Once the spots use this share of the pixels' degrees of freedom, the residual says little about the noise.
_MOST_FREEDOM_USED = 0.6

# A peak is tried from this share of the level, since it may lie between pixels or at another depth. A spot
# that lights it by this share of the noise has absorbed much of what it would explain, so less counts.
_ENTRY_SHARE = 0.35
_NEIGHBOUR_LIGHT = 0.05
_NEIGHBOUR_SHARE = 0.08
# A pixel is tried again only if its statistic has changed by this share.
_RETRY_CHANGE = 0.1
# Wald's statistic only approximates the likelihood ratio, so spots up to this multiple get the full test.
_DOUBTFUL_MULTIPLE = 1.5
# However flexible the background, it is taken to absorb no more than this share of a spot.
_MOST_ABSORBED = 0.5
_TURNS_BETWEEN_DEADLINE_CHECKS = 128

# Gains in χ² at which refits end, and their most steps. A frame's χ² is a sum over spots that are tested
# one by one, so its rough gain is for each spot.
_GROUP_GAIN = 0.02
_ROUGH_GAIN = 0.01
_EXACT_GAIN = 1e-6  # times the square of their number, since a small frame's steps are cheap
_LARGEST_EXACT_GAIN = 1e-2  # which leaves no unknown a tenth of its standard error out, before a last step
_ROUGH_STEPS = 2
_LATE_STEPS = 5
_EXACT_STEPS = 40
# The brightest spot is cut off where it falls to these shares of the noise.
_ROUGH_TAIL = 0.2
_EXACT_TAIL = 2e-3
_LARGEST_TAIL_SHARE = 5e-3

# The first background is fitted to the pixels, with any light this many deviations above it cut off.
_CLIPPED_DEVIATIONS = 2.0
_CLIPPING_ROUNDS = 5
# A median of this many pixels is precise enough to start from.
_MEDIAN_SAMPLE = 4096
_SECOND_DIFFERENCE = np.array([1.0, -2.0, 1.0]) / math.sqrt(6)
_SECOND_DIFFERENCES = [_SECOND_DIFFERENCE.reshape(shape) for shape in [(3, 1, 1), (1, 3, 1), (1, 1, 3)]]


@dataclass(frozen=True)
class SpotRule:
    """What a search goes by."""

    level: float
    """The false-alarm level."""
    fits_photon_noise: bool
    on_step: Callable[[], object] = lambda: None


def selected_spots(
    frame: WeightedFrame, optics: Optics, first_noise: float, selection: SpotRule
) -> JointSystem:
    """The significant spots, exactly refitted. Past the deadline, it is the best fit so far."""
    coefficients = _first_background(frame, first_noise)
    heights = np.abs(frame.data - column_sum(frame.columns, coefficients)) * np.sqrt(frame.weights)
    noise_share = first_noise / max(float(heights.max()), first_noise)
    rough = optics.stencil(min(_ROUGH_TAIL * noise_share, _LARGEST_TAIL_SHARE))
    scene = Scene(
        frame=frame, optics=optics, stencil=rough, spots=np.zeros((0, 4)), coefficients=coefficients
    )
    search = _Search(frame, selection, rough)

    variance = min(scene.variance, first_noise**2) if frame.noise is None else scene.variance
    scene, _ = search.with_newcomers(scene, _LENIENCE * selection.level * variance / 2)
    n_rounds = 0
    while n_rounds < _MOST_EARLY_ROUNDS and not is_out_of_time():
        system = roughly_refitted(search.reweighted(scene, is_early=True))
        scene, n_changes = search.after_tests(system, _LENIENCE * selection.level)
        n_rounds += 1
        if n_changes <= _SETTLED_SHARE * len(scene.spots):
            break

    noise_share *= min(math.sqrt(scene.variance) / first_noise, 1.0) or 1.0
    exact = optics.stencil(_EXACT_TAIL * noise_share)
    # An easy frame's first late round is most likely its last, so that round's refit is the exact one.
    is_easy = n_rounds == 1
    scene = replace(scene, stencil=exact if is_easy else rough)
    for remaining in range(_MOST_LATE_ROUNDS, -1, -1):
        if is_out_of_time():
            break
        scene = search.reweighted(scene, is_early=False)
        system = _exactly_refitted(scene, _LATE_STEPS) if is_easy else roughly_refitted(scene)
        scene, n_changes = search.after_tests(system, selection.level, may_add=remaining > 0)
        if not n_changes and is_easy and system.last_step is not None:
            return polished(system)
        if n_changes <= _DONE_SHARE * len(scene.spots):
            break
    if not len(scene.spots):
        scene = scene.with_weights(frame.weights)
    return polished(_exactly_refitted(replace(scene, stencil=exact), _EXACT_STEPS))


def _exactly_refitted(scene: Scene, most_steps: int) -> JointSystem:
    gain = min(_EXACT_GAIN * max(len(scene.spots), 1) ** 2, _LARGEST_EXACT_GAIN)
    return refitted(scene, gain, most_steps)


def roughly_refitted(scene: Scene) -> JointSystem:
    """A refit that is good enough for tests."""
    return refitted(scene, _ROUGH_GAIN * (1 + len(scene.spots)), _ROUGH_STEPS)


def _first_background(frame: WeightedFrame, noise: float) -> Array:
    stride = (1 + frame.n_present // _MEDIAN_SAMPLE) | 1  # an even one could see only every other column
    sample = frame.data[::stride][frame.weights[::stride] > 0]
    floor: Array | float = (
        float(np.partition(sample, len(sample) // 2)[len(sample) // 2]) if len(sample) else 0.0
    )
    ceiling = _CLIPPED_DEVIATIONS * noise / math.sqrt(frame.weights.sum() / frame.n_present)
    for remaining in range(_CLIPPING_ROUNDS if frame.columns.n_columns > 1 else 0, -1, -1):
        clipped = np.minimum(frame.data, floor + ceiling)
        products = column_products(frame.columns, frame.weights * clipped)
        coefficients = solve_semidefinite(frame.background_gram, products)
        if remaining:
            floor = column_sum(frame.columns, coefficients)
    return coefficients


class _Search:
    """The steps of the search in one frame, which remember the pixels that they have tried."""

    def __init__(self, frame: WeightedFrame, selection: SpotRule, stencil: Stencil) -> None:
        """`stencil` is short, for the refits of groups."""
        self._frame = frame
        self._selection = selection
        self._stencil = stencil
        self._tried = np.zeros(len(frame.data))
        self._is_white = True

    def after_tests(self, system: JointSystem, level: float, *, may_add: bool = True) -> tuple[Scene, int]:
        """The scene once its doubtful spots are tried out and new ones in, and how many came or went."""
        self._selection.on_step()
        scene, n_gone = self._without_doubtful(system, level)
        n_new = 0
        if may_add and scene.n_unknowns < _MOST_FREEDOM_USED * scene.frame.n_present:
            scene, n_new = self.with_newcomers(scene, scene.cost(level, of_newcomer=True))
        return scene, n_gone + n_new

    def reweighted(self, scene: Scene, *, is_early: bool) -> Scene:
        """The scene under weights for photon noise, if its residual shows any."""
        frame = self._frame
        if not self._selection.fits_photon_noise:
            return scene
        light = np.abs(scene.light)
        if frame.has_glow:
            light += glow(scene)
        residual = (frame.data - scene.model) * frame.weights
        if is_early:
            # Blends that are not yet resolved leave a smooth misfit, which must not pass for photon noise.
            image = residual.reshape(scene.optics.full_shape)
            for side, kernel in zip(image.shape, _SECOND_DIFFERENCES, strict=True):
                if side > kernel.size:
                    image = correlate(image, kernel)
            residual = image.ravel()
        present = frame.weights > 0 if frame.n_present < len(light) else slice(None)
        growth = variance_growth(light[present], residual[present] ** 2, 0 if is_early else scene.n_unknowns)
        if not growth and self._is_white:
            return scene
        self._is_white = not growth
        return scene.with_weights(frame.weights / (1 + growth * light))

    def _without_doubtful(self, system: JointSystem, level: float) -> tuple[Scene, int]:
        scene = system.scene
        if not len(scene.spots) or is_out_of_time():
            return scene, 0
        variances, own_variances = (each[:, 0] for each in system.variances)
        rises = scene.spots[:, 0] ** 2 / (2 * variances)
        cost = scene.cost(level, of_newcomer=False)
        doubtful = np.flatnonzero(~(rises > _DOUBTFUL_MULTIPLE * cost))
        if not len(doubtful):
            return scene, 0
        # A group's refit holds the background still, which overstates the rise by this ratio.
        costs = cost * np.fmax(variances / own_variances, 1.0)
        return self._tested(scene, scene.spots, doubtful[np.argsort(rises[doubtful])], costs)

    def with_newcomers(self, scene: Scene, cost: float) -> tuple[Scene, int]:
        """The scene with a new spot at each of the residual's peaks where one lowers the loss by `cost`."""
        optics = scene.optics
        # A group's refit cannot win back what the background has absorbed of a missing spot.
        absorbed = optics.spot_area * len(scene.coefficients) / scene.frame.n_present
        cost *= 1 - min(absorbed, _MOST_ABSORBED)
        if not cost > 0 or is_out_of_time():
            return scene, 0

        pixels, falls = _peaks(scene, cost)
        shares = falls / cost
        is_fresh = np.abs(shares - self._tried[pixels]) > _RETRY_CHANGE * shares
        pixels, shares = pixels[is_fresh], shares[is_fresh]
        if not len(pixels):
            return scene, 0
        self._tried[pixels] = shares

        spots = np.zeros((len(pixels) + len(scene.spots), 4))
        spots[: len(pixels), 1:] = np.transpose(np.unravel_index(pixels, optics.full_shape))
        spots[len(pixels) :] = scene.spots
        if len(optics.depths):
            spots[: len(pixels), 1] = optics.depths[0]
        return self._tested(scene, spots, np.argsort(-shares), np.full(len(spots), cost))

    def _tested(self, scene: Scene, spots: Array, turns: Array, costs: Array) -> tuple[Scene, int]:
        """The scene after `try_spots` on its spots and any newcomers, and how many came or went."""
        order = np.argsort(spots[:, 3], kind="stable")
        spots = spots[order]
        keys = spots[:, 3].copy()
        turns = np.argsort(order)[turns]
        costs = costs[order]
        frame = scene.frame
        pixels = Pixels(scene.optics.box, frame.data, frame.weights, frame.is_poisson, scene.model.copy())
        gain = _GROUP_GAIN * min(scene.variance / 2, float(costs.min()))
        n_changes = 0
        for first in range(0, len(turns), _TURNS_BETWEEN_DEADLINE_CHECKS):
            if is_out_of_time():
                break
            batch = turns[first : first + _TURNS_BETWEEN_DEADLINE_CHECKS]
            n_changes += try_spots(
                self._stencil, pixels, spots, keys, batch, costs, gain, scene.optics.depths
            )
        if not n_changes:
            return scene, 0
        return scene.with_spots(spots[spots[:, 0] > 0], scene.coefficients), n_changes


def glow(scene: Scene) -> Array:
    """The background's light above its darkest measured pixel."""
    return np.maximum(scene.floor - scene.floor.min(where=scene.frame.weights > 0, initial=np.inf), 0)


def _peaks(scene: Scene, cost: float) -> tuple[Array, Array]:
    """The flat indices of the residual's promising peaks under every filter, and the loss's fall at each."""
    shape = scene.optics.full_shape
    pulls, curvatures = (image.reshape(shape) for image in scene.expansion[1:])
    is_lit = scene.light.reshape(shape) ** 2 * curvatures > _NEIGHBOUR_LIGHT**2 * scene.variance
    least_falls = _ENTRY_SHARE * cost, _NEIGHBOUR_SHARE * cost
    found = [
        peak_falls(
            functools.reduce(correlate, spot.factors, pulls), curvatures, spot.squares, is_lit, least_falls
        )
        for spot in scene.optics.filters
    ]
    if len(found) == 1:
        return found[0]
    pixels, falls = (np.concatenate(each) for each in zip(*found, strict=True))
    order = np.argsort(-falls)
    pixels, highest = np.unique(pixels[order], return_index=True)
    return pixels, falls[order][highest]
