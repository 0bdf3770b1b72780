"""What a field supplies so that its atoms can be chosen, and the unknowns that are then fitted."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mfldkit._inference.dense.losses import DenseLoss, Expansion
from mfldkit._inference.misfit import Misfit
from mfldkit._interfaces.manifold import Manifold
from mfldkit._support.checks import Array


class Layout(NamedTuple):
    """The unknowns that are not linear."""

    points: Array
    """The atoms' positions, (k, *point_shape)."""
    place: Array
    """The shared parameters, each as a share of its range, (p,)."""

    def at(self, points: Array) -> "Layout":
        """Other atoms under the same parameters."""
        return Layout(points, self.place)


class ScanPeaks(NamedTuple):
    """What a scan of the residual found: the places where a new atom would gain most, the best first."""

    points: Array
    falls: Array
    """About how far each would lower the loss, if nothing else changed."""


@dataclass(frozen=True, kw_only=True)
class DenseModel(ABC):
    """Data, their background and noise, and the atoms that may explain them."""

    loss: DenseLoss
    background: Array
    """Independent rows, (m, n)."""
    n_samples: int
    """How many real numbers were measured and have weight."""
    n_channels: int
    n_parts: int
    manifold: Manifold
    false_alarm: float
    """The probability that pure noise may give some atom."""
    nonnegative: bool = False
    """Whether the weights are. There is then one for each atom."""
    given_variance: float | None = None
    least_variance: float = 0.0
    rounding_variance: float = 0.0
    charge: float = 0.0
    """These four are as in `Misfit`."""

    @abstractmethod
    def atoms(self, layout: Layout) -> Array:
        """The parts of each atom, (k, P, n)."""

    @abstractmethod
    def jacobian(self, layout: Layout, atoms: Array, weights: Array) -> Array:
        """The prediction's derivatives in each atom's D coordinates and then in the place, (C, K, n).

        `atoms` are those of `layout`, and `weights` are (C, k, P).
        """

    @abstractmethod
    def scan(self, layout: Layout, expansion: Expansion) -> ScanPeaks:
        """The local maxima of the atoms' correlation with the loss's pulls."""

    def noise_ratios(self, layout: Layout, expansion: Expansion, points: Array) -> Array:
        """The noise's variance at each of M `points` over its average, (M,), beside the atoms of `layout`."""
        return np.ones(len(points))

    def must_merge(self, is_unresolved: Array, is_cancelling: Array) -> Array:
        """Which atoms are to merge with their close neighbours, even if the pair fits better."""
        return is_cancelling

    def doubt(self, layout: Layout, expansion: Expansion) -> str | None:
        """Any evidence, from the residual or the scan, that atoms have been missed."""
        return None

    def misfit(self, layout: Layout, value: float) -> Misfit:
        """What a fit of that layout and that loss leaves."""
        atom_unknowns = self.n_channels * self.n_parts + self.manifold.dim
        n_unknowns = len(layout.points) * atom_unknowns + len(layout.place)
        freedom = self.n_samples - self.n_channels * len(self.background) - n_unknowns
        variances = self.given_variance, self.least_variance, self.rounding_variance
        return Misfit(value, freedom, atom_unknowns, *variances, self.charge)
