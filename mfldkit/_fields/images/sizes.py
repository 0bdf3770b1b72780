"""Objects of different sizes, or with wings: each spot may then have a width of its own.

Such spots are a rival to those of one fitted width, and win if they describe the frames more briefly. A
bright star or a galaxy takes several, which objects.py joins again.
A volume has no coordinate to spare for a size.

Source: the criterion is that of Rissanen, "Modeling by shortest data description", Automatica 14 (1978).
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree
from scipy.special import pdtrc

from mfldkit._fields.images.blurs import Blur
from mfldkit._fields.images.flexibility import background_charge, criterion, fit_on_best_background
from mfldkit._fields.images.frame_fit import FrameFit
from mfldkit._fields.images.joint import LEAST_DAMPING
from mfldkit._fields.images.model import ImageModel
from mfldkit._fields.images.noise import SIGNIFICANT_EXCESS
from mfldkit._fields.images.pool import FramePool
from mfldkit._fields.images.widths import WIDEST_SHARE, first_width
from mfldkit._inference.thresholds import FALSE_ALARM
from mfldkit._support.deadline import is_out_of_time

# Widths range this many times either way from the typical one, and at least over these pixels.
_LARGEST_SIZE = 4.0
_LEAST_WIDTH = 0.6
_GREATEST_WIDTH = 8.0
_CLUSTER_RADIUS = 3.0  # in widths
# Unresolved blends look like spots of other sizes, so a sign must be this many times what chance gives.
_LEAST_EXCESS = 1.4
_SIZE_COST = 3.0  # in χ², of which noise gains 1


def fits_of_own_sizes(model: ImageModel, pool: FramePool, on_round: Callable[[], object]) -> list[FrameFit]:
    """A fit with such spots for each frame of the `pool`, or none if its one width is as good."""
    if len(model.sides) > 2 or not len(pool) or pool.is_carpet or is_out_of_time():
        return []
    if not (_are_clustered(pool) or _would_gain(pool)):
        return []
    model = model.with_blur(_sized_blur(pool))
    fits = [fit_on_best_background(member.scene.frame.under(model), on_round) for member in pool.members]
    count = sum(map(len, fits))
    if not count or is_out_of_time():
        return []

    # Either all sizes are paid for, or those that differ from the typical one are, and the rest gain nothing.
    level = pool.model.level
    logarithms = np.concatenate([fit.scene.spots[:, model.optics.first] for fit in fits])
    variances = np.concatenate([fit.scene.covariances[0][:, 0, 0] * fit.misfit.variance for fit in fits])
    differences = np.nan_to_num((logarithms - np.median(logarithms)) ** 2 / variances)
    if not _exceeds_noise(differences.sum() - level, count):  # they may have won by a better background
        return []
    charge = (
        min(_SIZE_COST * count, np.minimum(differences, level / 2).sum() + level)
        - (model.level - level) * count
    )
    return fits if sum(map(_advantage, fits, pool.members)) > charge + level else []


def _advantage(sized: FrameFit, plain: FrameFit) -> float:
    """In χ². A stiffer background earns nothing, since the plain fit may not have had its choice."""
    saving = background_charge(plain.scene.frame.model) - background_charge(sized.scene.frame.model)
    return criterion(plain) - criterion(sized) - max(saving, 0)


def _sized_blur(pool: FramePool) -> Blur:
    """The one width may have grown to fit the brightest objects, so the first guess is asked too."""
    sides = pool.model.sides
    frames = [member.scene.frame.data for member in pool.members]
    guess = [first_width(frames, axis) for axis in range(len(sides))]
    width = max(math.exp(min(np.log(guess).mean(), np.log(pool.widths).mean())), _LEAST_WIDTH)
    least = max(_LEAST_WIDTH / width, 1 / _LARGEST_SIZE)
    greatest = min(max(_GREATEST_WIDTH / width, _LARGEST_SIZE), max(WIDEST_SHARE * min(sides) / width, 2))
    return Blur(np.full(len(sides), width), size_range=(least, greatest))


def _are_clustered(pool: FramePool) -> bool:
    """Whether spots have close neighbours more often than by chance, as parts of a large one do."""
    found = expected = 0.0
    for member in pool.members:
        places = member.scene.optics.positions(member.scene.spots) / pool.widths
        counts = KDTree(places).query_ball_point(places, _CLUSTER_RADIUS, np.inf, return_length=True) - 1
        mean = (len(places) - 1) * np.minimum(2 * _CLUSTER_RADIUS * pool.widths / pool.model.sides, 1).prod()
        if counts.any() and pdtrc(counts.max() - 1, mean) < FALSE_ALARM / len(pool):
            return True
        found += counts.sum() / 2
        expected += len(places) * mean / 2
    return found > _LEAST_EXCESS * expected + 1


def _would_gain(pool: FramePool) -> bool:
    """Whether the spots would gain more from sizes than they do in noise, by the score test."""
    gain = 0.0
    for member in pool.members:
        scene = member.scene
        optics = replace(scene.optics, blur=Blur(pool.widths, size_range=(1 / _LARGEST_SIZE, _LARGEST_SIZE)))
        stencil = optics.stencil(1.0)._replace(sides=scene.stencil.sides)
        sized = replace(scene, optics=optics, stencil=stencil, earlier=None)
        gain += sized.system.solver(LEAST_DAMPING)(sized.pulls).dot(sized.pulls) / (
            2 * member.misfit.unit or math.inf
        )
    return _exceeds_noise(gain / _LEAST_EXCESS, len(pool))


def _exceeds_noise(chi_square: float, freedom: int) -> bool:
    return bool(chi_square > freedom + SIGNIFICANT_EXCESS * math.sqrt(2 * freedom))
