"""The user's features as the atoms of a dense fit.

Their derivatives are central differences, all from one call. For a few atoms that is several times faster
than tracing, and it serves any code. A fit needs them only for its direction and its errors.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mfldkit._fields.observations import Observations
from mfldkit._fields.samples.scan import AtomScan
from mfldkit._inference.dense.losses import Expansion
from mfldkit._inference.dense.model import DenseModel, Layout, ScanPeaks
from mfldkit._inference.dense.solution import TINY
from mfldkit._inference.shared import SharedParameters
from mfldkit._support.checks import Array

# Of an atom's width. The differences then err by 2e-8, or by 3e-4 for features in single precision.
_DIFFERENCE_STEP = 3e-4
# If they err by more, the features are noisy or this atom is narrow, and other steps are tried.
_LARGEST_ERROR = 0.01
_OTHER_STRETCHES = (1 / 30, 10, 100)
# The atoms change little within one of this many parts of a shared parameter's range, so one scan serves it.
_SCANNED_PLACES = 8
# In standard errors of a correlation. One clean fit in a thousand then asks the convex problem in vain.
_STRUCTURE_SCORE = 3.0


@dataclass(frozen=True, kw_only=True)
class FeatureModel(DenseModel):
    """Atoms features(position, **shared)."""

    features: Callable[..., Any]
    parameters: SharedParameters
    observations: Observations
    _scans: dict[tuple[float, ...], AtomScan] = field(default_factory=dict)

    def features_at(self, place: Array) -> Callable[[Array], Any]:
        """The user's function of points alone."""
        if not len(place):
            return self.features
        return functools.partial(self.features, **self.parameters.named(self.parameters.values(place)))

    def atoms(self, layout: Layout) -> Array:
        points, place = layout
        count, length = len(points), math.prod(self.observations.layout.sample_shape)
        if not count:
            return np.zeros((0, self.n_parts, self.background.shape[1]))
        atoms = np.asarray(self.features_at(place)(points.copy()))
        if atoms.size != count * length:
            raise ValueError(
                f"features changed the shape of its output: for {count} points it returned {atoms.shape}, "
                f"where its first calls promised {length} samples for each"
            )
        # This is a copy, since the function may return the same array each time.
        return self.observations.parts(atoms.astype(np.result_type(atoms, float)).reshape(count, 1, length))

    def jacobian(self, layout: Layout, atoms: Array, weights: Array) -> Array:
        points, place = layout
        channels, count, _ = weights.shape
        length = atoms.shape[2]
        if not count:
            return np.zeros((channels, len(place), length))
        slopes, error = self._slopes(layout, atoms, 1.0)
        for stretch in _OTHER_STRETCHES if error > _LARGEST_ERROR else ():
            slopes, error = min(
                (slopes, error), self._slopes(layout, atoms, stretch), key=lambda each: each[1]
            )
        jacobian = (weights[:, :, None, None] @ slopes).reshape(channels, points.size, length)
        if len(place):
            jacobian = np.concatenate([jacobian, self._shared_slopes(layout, weights)], axis=1)
        # Where a step leaves the function's domain, the axis offers no way to move.
        return jacobian if math.isfinite(jacobian.sum()) else np.nan_to_num(jacobian, posinf=0, neginf=0)

    def _slopes(self, layout: Layout, atoms: Array, stretch: float) -> tuple[Array, float]:
        """The derivatives, (k, D, P, n), and their relative error, which the second difference shows."""
        lower, upper, steps = self._steps
        count, parts, length = atoms.shape
        wanted = layout.points.reshape(count, 1, 1, -1) + stretch * steps
        moved = np.minimum(np.maximum(wanted, lower), upper)
        around = self.atoms(layout.at(moved.reshape(-1, *layout.points.shape[1:])))
        ahead, behind = around.reshape(count, 2, -1, parts, length).swapaxes(0, 1)
        changes = ahead - behind
        is_central = (moved == wanted).all(axis=(1, 3))
        bends = (ahead + behind - 2 * atoms[:, None])[is_central]
        distances = np.einsum("kdd->kd", moved[:, 0] - moved[:, 1])
        slopes = changes / np.where(distances > 0, distances, np.inf)[..., None, None]
        return slopes, math.sqrt((np.vdot(bends, bends) + TINY) / (np.vdot(changes, changes) + TINY))

    @cached_property
    def _steps(self) -> tuple[Array, Array, Array]:
        """The flat limits, (D,), and a step forwards and one backwards along each axis, (2, D, D)."""
        lower, upper, scale = (each.ravel() for each in self.manifold.coordinates())
        steps = np.diag(_DIFFERENCE_STEP * scale / self.extents.max(initial=1.0))
        return lower, upper, np.array([steps, -steps])

    def _shared_slopes(self, layout: Layout, weights: Array) -> Array:
        """(C, p, n)."""
        slopes = []
        for step in _DIFFERENCE_STEP / _SCANNED_PLACES * np.eye(len(layout.place)):
            ahead, behind = np.minimum(layout.place + step, 1), np.maximum(layout.place - step, 0)
            change = self.atoms(Layout(layout.points, ahead)) - self.atoms(Layout(layout.points, behind))
            slopes.append(np.tensordot(weights, change, 2) / np.sum(ahead - behind))
        return np.stack(slopes, axis=1)

    def scan_at(self, place: Array) -> AtomScan:
        """The table for shared parameters near `place`. Only the latest is kept."""
        key = tuple(np.rint(place * _SCANNED_PLACES) / _SCANNED_PLACES)
        if key not in self._scans:
            self._scans.clear()
            self._scans[key] = AtomScan(
                lambda points: self.atoms(Layout(points, np.array(key))),
                self.manifold,
                self.background,
                self.observations.weights.mean(axis=0),
            )
        return self._scans[key]

    @cached_property
    def extents(self) -> Array:
        """The search's length in atoms' widths along each axis, in the middle of the shared ranges."""
        return self.scan_at(np.full(len(self.parameters.names), 0.5)).extents

    def scan(self, layout: Layout, expansion: Expansion) -> ScanPeaks:
        return self.scan_at(layout.place).peaks(expansion, nonnegative=self.nonnegative)

    def doubt(self, layout: Layout, expansion: Expansion) -> str | None:
        if self.scan_at(layout.place).has_holes:
            return "the scan is too coarse for these atoms"
        products = np.multiply(*self._neighbours(expansion.pulls))
        if len(layout.points) and products.sum() > _STRUCTURE_SCORE * np.linalg.norm(products):
            return "neighbours in the residual are alike"
        return None

    def white_share(self, expansion: Expansion) -> float:
        """The share of the residual's variance that is white, to which missed atoms add little."""
        earlier, later = self._neighbours(expansion.pulls)
        return min(float(np.sum((later - earlier) ** 2) / np.sum(later**2 + earlier**2 + TINY)), 1.0)

    def _neighbours(self, rows: Array) -> tuple[Array, Array]:
        stride = 2 if self.observations.layout.is_complex else 1
        return rows[:, :-stride], rows[:, stride:]
