"""Frames that share a blur of unknown widths, as one `Fit` (_inference/protocol.py).

Its loss is the frames' negative log-likelihood, so fits under other widths, backgrounds and models of the
noise can be compared. The widths are unknowns of its refit, and other widths are its rivals.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from mfldkit._fields.images.blurs import Blur
from mfldkit._fields.images.frame_fit import FrameFit
from mfldkit._fields.images.joint import LEAST_DAMPING
from mfldkit._fields.images.model import ImageModel
from mfldkit._fields.images.optics import Optics
from mfldkit._fields.images.overlaps import close_pairs, wald_rises
from mfldkit._fields.images.refit import refitted
from mfldkit._fields.images.scene import Scene
from mfldkit._fields.images.start import first_scene
from mfldkit._fields.images.widths import NARROWEST, WIDEST_SHARE, WidthProfile
from mfldkit._inference.misfit import Misfit
from mfldkit._inference.protocol import AtomTests
from mfldkit._support.checks import Array

# The ratio to a rival's width, and the most by which one step changes a width.
_HOP = 1.25
CROWDED_SHARE = 0.25
"""If this share of the spots' energy lies in close pairs, those may stand for wider spots or a background."""
# Among fewer spots, one blend can set the widths.
_FEW_SPOTS = 10


@dataclass(frozen=True)
class FramePool:
    """A `Fit` of the spots of all its `members`."""

    members: tuple[FrameFit, ...]
    earlier: "FramePool | None" = None
    """The fit from before a last step, which has changed the profile by too little to matter."""

    @classmethod
    def start(cls, scenes: Iterable[Scene]) -> Self:
        """From the first spots of each frame."""
        pool = cls(tuple(map(FrameFit.of, scenes)))
        # A wrong width must not pass for photon noise.
        return refitted(pool, len(pool), exactly=False) if len(pool) else pool

    @property
    def widths(self) -> Array:
        """The blur's."""
        return self.members[0].scene.optics.blur.widths

    @property
    def model(self) -> ImageModel:
        """That from which the fit started."""
        return self.members[0].scene.frame.model

    @property
    def width_bounds(self) -> tuple[float, Array]:
        """The least and the greatest."""
        return NARROWEST, WIDEST_SHARE * np.array(self.model.sides)

    def __len__(self) -> int:
        return sum(map(len, self.members))

    @cached_property
    def misfit(self) -> Misfit:
        """Knots follow the widths, so each coefficient of a background costs 1, as in Akaike's criterion."""
        value = sum(
            negative_log_likelihood(member.scene) + member.scene.coefficients.size for member in self.members
        )
        freedom = sum(member.misfit.freedom for member in self.members)
        return Misfit(value, freedom, self.members[0].misfit.atom_unknowns, given_variance=1.0)

    def _with(self, members: Iterable[FrameFit]) -> Self:
        members = tuple(members)
        is_same = all(new is old for new, old in zip(members, self.members, strict=True))
        return self if is_same else replace(self, members=members, earlier=None)

    def _with_scenes(self, change: Callable[..., Scene], *others: Iterable[object]) -> Self:
        scenes = map(change, (member.scene for member in self.members), *others)
        return self._with(map(FrameFit.with_scene, self.members, scenes))

    def refitted(self, *, exactly: bool = False) -> Self:
        if not len(self):
            return self._with(member.refitted(exactly=exactly) for member in self.members)
        pool = refitted(self, len(self), exactly=exactly)
        if exactly or not any(map(FrameFit.has_outgrown_weights, pool.members, self.members)):
            return pool
        return refitted(pool.reweighted(), len(self), exactly=False)

    def reweighted(self) -> Self:
        return self._with(member.reweighted() for member in self.members)

    def tests(self) -> AtomTests:
        rises = [
            member.misfit.ratio(wald_rises(member.scene, member.scene.covariances[0] + added)) / 2
            for member, added in zip(self.members, self._added_covariances, strict=True)
        ]
        return AtomTests(np.concatenate(rises), np.zeros(len(self), bool))

    def with_newcomers(self, cost: float, most: int) -> Self:
        def grown(member: FrameFit) -> FrameFit:
            misfit = member.misfit
            room = 0 if misfit.is_exact else min(most, misfit.freedom // misfit.atom_unknowns)
            return member.with_newcomers(misfit.fall_at(2 * cost), room)

        return self._with(map(grown, self.members))

    def without(self, turns: Array, costs: Array) -> Self:
        members = []
        for member, added in zip(self.members, self._added_covariances, strict=True):
            own = turns[(turns >= 0) & (turns < len(member))]
            own_costs = np.full(len(member), member.misfit.rise_at(2 * costs[0]))
            members.append(member.without(own, own_costs, added[:, -1, -1]) if len(own) else member)
            turns = turns - len(member)
        return self._with(members)

    @property
    def is_carpet(self) -> bool:
        """Whether many spots cover every frame."""
        return len(self) >= _FEW_SPOTS and all(member.scene.is_carpet for member in self.members)

    def rivals(self) -> Iterator[Self]:
        if self.is_carpet:
            return
        if len(self) < _FEW_SPOTS or crowded_share(member.scene for member in self.members) > CROWDED_SHARE:
            # Clusters mimic a blur that is too narrow, and one that is too wide swallows blends.
            hop = _HOP if len(self) else 2
            for factor in (hop, 1 / hop):
                yield self._afresh(factor * self.widths)

    def doubt(self) -> str | None:
        return None

    def restarted(self, positions: Array, amplitudes: Array) -> Self:
        raise TypeError("frames that share a width have no convex problem")

    # The steps of the refit, which are those of a `Scene`.

    def brought_up_to_date(self) -> Self:
        return self._with_scenes(Scene.brought_up_to_date)

    def following(self, previous: Self) -> Self:
        pool = self._with_scenes(Scene.following, (member.scene for member in previous.members))
        return replace(pool, earlier=previous)

    def stepped(self, damping: float) -> tuple[Self, float]:
        profiles, pulls, curvature = (
            self._profile(damping) if damping > LEAST_DAMPING else self._plain_profile
        )
        curvature = curvature + damping * np.diag(curvature.diagonal())
        lower, upper = (np.log(bound / self.widths) for bound in self.width_bounds)
        is_free = np.where(pulls < 0, lower < 0, upper > 0)
        change = np.linalg.lstsq(curvature * is_free * is_free[:, None], pulls * is_free)[0]
        change /= max(abs(change).max() / math.log(_HOP), 1)
        widths = (self.widths * np.exp(change)).clip(*self.width_bounds)
        change = np.log(widths / self.widths)

        optics = Optics(Blur(widths), self.model.sides, is_signed=False)
        steps = [profile.other_steps(change) for profile in profiles]
        promise = pulls @ change
        for member, profile in zip(self.members, profiles, strict=True):
            promise += profile.step.dot(member.scene.pulls) * _precision(member)
        return self._with_scenes(lambda scene, step: scene.after(step, optics), steps), promise

    @cached_property
    def log_covariance(self) -> Array:
        """That of the widths' logarithms."""
        return np.linalg.pinv((self.earlier or self)._plain_profile[2], hermitian=True)

    @cached_property
    def _added_covariances(self) -> list[Array]:
        """What the errors of the widths add to those of each member's spots, for σ = 1."""
        profiles = (self.earlier or self)._plain_profile[0]
        return [
            profile.added_covariances(self.log_covariance) * _precision(member)
            for member, profile in zip(self.members, profiles, strict=True)
        ]

    @cached_property
    def _plain_profile(self) -> tuple[list[WidthProfile], Array, Array]:
        return self._profile(LEAST_DAMPING)

    def _profile(self, damping: float) -> tuple[list[WidthProfile], Array, Array]:
        """Each member's, and the pulls and the curvature of them all."""
        profiles = [WidthProfile.of(member.scene, damping) for member in self.members]
        precisions = np.array([_precision(member) for member in self.members])
        pulls = precisions @ [profile.pulls for profile in profiles]
        return profiles, pulls, np.tensordot(precisions, [profile.curvature for profile in profiles], 1)

    def _afresh(self, widths: Array) -> Self:
        blur = replace(self.model.blur, widths=widths.clip(*self.width_bounds))
        frames = (member.scene.frame for member in self.members)
        return self.start(first_scene(frame.under(frame.model.with_blur(blur))) for frame in frames)


def crowded_share(scenes: Iterable[Scene]) -> float:
    """The share of the spots' energy that lies in close pairs."""
    close = total = 0.0
    for scene in scenes:
        energies = (scene.spots[:, 3:] ** 2).sum(axis=1)
        close += energies[np.union1d(*close_pairs(scene))].sum()
        total += energies.sum()
    return close / total if total else 0.0


def _precision(member: FrameFit) -> float:
    """1 / σ². A flat frame shows nothing."""
    return 1 / (2 * member.misfit.unit or math.inf)


def negative_log_likelihood(scene: Scene) -> float:
    """Up to a constant that is the same for all fits of the same pixels."""
    misfit = scene.misfit
    if not misfit.unit:
        return 0.0
    fit = misfit.value / (2 * misfit.unit)
    if misfit.given_variance is None:
        variance = max(
            2 * misfit.value / scene.frame.n_present, misfit.least_variance, misfit.rounding_variance
        )
        fit = misfit.value / variance + scene.frame.n_present * math.log(variance) / 2
    return fit - scene.weighting.log_weight / 2
