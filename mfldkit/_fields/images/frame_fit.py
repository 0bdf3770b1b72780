"""The spots of one frame, as the choice of atoms sees them (_inference/protocol.py)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from mfldkit._fields.images import trials
from mfldkit._fields.images.joint import LEAST_DAMPING
from mfldkit._fields.images.overlaps import is_cancelling, wald_rises
from mfldkit._fields.images.refit import refitted
from mfldkit._fields.images.scene import Scene, noise_share
from mfldkit._fields.images.trials import CHANGE, Memory
from mfldkit._fields.images.weights import confusion, is_correlated, reweighted
from mfldkit._inference.misfit import Misfit
from mfldkit._inference.protocol import AtomTests
from mfldkit._support.checks import Array

# Data count as free of noise if the residual is below this share of their range. With more spots than this,
# their convex problem would take far longer than the fit.
NOISE_FREE_SHARE = 1e-3
_MOST_DOUBTED_SPOTS = 100


@dataclass(frozen=True)
class FrameFit:
    """A `Fit` of spots."""

    scene: Scene
    memory: Memory
    is_exact: bool = False
    """Whether the scene is an exact refit."""

    @classmethod
    def of(cls, scene: Scene) -> Self:
        """With nothing tried yet."""
        return cls(scene, Memory.blank(scene))

    def __len__(self) -> int:
        return len(self.scene.spots)

    @property
    def misfit(self) -> Misfit:
        return self.scene.misfit

    def with_scene(self, scene: Scene, memory: Memory | None = None) -> Self:
        """The same search at another scene."""
        return self if scene is self.scene else type(self)(scene, memory or self.memory)

    def refitted(self, *, exactly: bool = False) -> Self:
        if self.is_exact:
            return self
        if exactly:
            # Whatever misfit is left now counts as noise, so that the errors allow for it.
            scene = reweighted(self.scene, with_misfit=True) if is_correlated(self.scene) else self.scene
            return type(self)(refitted(scene, len(self), exactly=True), self.memory, is_exact=True)
        fit = self.with_scene(refitted(self.scene, len(self), exactly=False))
        if not fit.has_outgrown_weights(self):
            return fit
        return fit.with_scene(refitted(reweighted(fit.scene), len(self), exactly=False))

    def has_outgrown_weights(self, before: Self) -> bool:
        """Whether a refit has left so much less than `before` that the weights need another estimate."""
        return self.scene.frame.fits_photon_noise and self.misfit.value < (1 - CHANGE) * before.misfit.value

    def reweighted(self) -> Self:
        return self.with_scene(reweighted(self.scene))

    def tests(self) -> AtomTests:
        rises = wald_rises(self.scene, self.scene.covariances[0])
        # For spots that coincide, the matrix's damping sets the rise, and not the data.
        rises[rises < 100 * LEAST_DAMPING * rises.max(initial=0)] = 0
        return AtomTests(rises, is_cancelling(self.scene, rises))

    def with_newcomers(self, cost: float, most: int) -> Self:
        cost *= self._confusion
        fit = self.with_scene(*trials.with_newcomers(self.scene, self.memory, cost, most))
        # Spots that cost nothing fit the noise, and leave room for more only once the background has sunk.
        return fit if cost or fit is self else fit.refitted()

    def without(self, turns: Array, costs: Array, added: Array | float = 0.0) -> Self:
        return self.with_scene(
            *trials.without(self.scene, self.memory, turns, costs * self._confusion, added)
        )

    @cached_property
    def _confusion(self) -> float:
        return confusion(self.scene) if self.scene.optics.has_sizes else 1.0

    def rivals(self) -> Iterator[Self]:
        return iter(())

    def doubt(self) -> str | None:
        # In noisy frames, however crowded, the convex problem's atoms were no better.
        misfit = self.misfit
        is_noise_free = noise_share(self.scene.frame, misfit.variance) < NOISE_FREE_SHARE
        could_be_exact = is_noise_free and not (misfit.is_exact or misfit.least_variance)
        if could_be_exact and len(self) <= _MOST_DOUBTED_SPOTS and is_correlated(self.scene):
            return "data that have no noise leave a residual with structure"
        return None

    def restarted(self, positions: Array, amplitudes: Array) -> Self:
        scene = self.scene
        model = scene.frame.model
        heights = model.parts(amplitudes, len(positions)) / model.gain
        spots = np.c_[scene.optics.coordinates(positions), heights]
        # The convex problem's amplitudes are biased, which must not pass for photon noise.
        scene = scene.with_weights(scene.frame.pixels.weights).with_spots(spots)
        return self.of(scene).refitted()

    def atoms(self) -> tuple[Array, Array]:
        """The positions and the amplitudes, as the user knows them."""
        scene = self.scene
        model = scene.frame.model
        return scene.optics.positions(scene.spots), model.joined(model.gain * scene.spots[:, 3:])
