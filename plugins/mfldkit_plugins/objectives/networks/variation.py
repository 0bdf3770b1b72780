"""A network's first variation: G'(v) = the weighted mean over samples of slope · act(⟨x, v⟩).

The slope is the loss's gradient at the sample's present prediction. The search climbs |G'| to find the next
neurons, and its highest peak enters the lower bound.

Source: Wang, Mousavi-Hosseini and Chizat, "Mean-Field Langevin Dynamics for Signed Measures via a Bilevel
Approach", NeurIPS 2024.
"""

import math
from collections.abc import Callable

import numpy as np

from mfldkit.interfaces import Array, Enclosure, Follower, NotCoveredError, Pullback, Variation, row_norms
from mfldkit_plugins.objectives.networks import kernels
from mfldkit_plugins.objectives.networks.activations import Activation, TwoSlopes
from mfldkit_plugins.objectives.networks.anisotropy import Anisotropy
from mfldkit_plugins.objectives.networks.arrays import Namespace
from mfldkit_plugins.objectives.networks.followers import BatchFollower, GateFollower
from mfldkit_plugins.objectives.networks.losses import Loss
from mfldkit_plugins.objectives.networks.rows import Block, Kernel, LocalRows, Rows

_MOST_GATED_SAMPLES = 10_000  # more samples blur the kinks, and minibatches are cheaper
_MOST_GATES = 2**25  # one for each sample and ascent: 128 MB in single precision
_HEIGHT_PROBES = 16  # |G'| is level on the atoms, so a few of them give its height


class NetworkVariation(Variation):
    """`rows` hold (X, y, w, slope), in the network's `unit`. `in_single` puts rows in single precision."""

    def __init__(
        self,
        rows: Rows,
        activation: Activation,
        loss: Loss,
        unit: float,
        in_single: Callable[[Rows], Rows],
        anisotropy: Anisotropy | None,
    ) -> None:
        self._rows = rows
        self._activation = activation
        self._loss = loss
        self._unit = unit
        self._in_single = in_single
        self._anisotropy = anisotropy
        self._known_height = 0.0

    def values(self, points: Array) -> Array:
        return self._mean(kernels.variation_values, points)[0]

    def evaluate(self, points: Array) -> tuple[Array, Pullback]:
        values, gradients = self._mean(kernels.variation_gradients, points, None)
        if values.shape[1] == 1:
            return values, lambda cotangents: gradients * cotangents
        # With several outputs the gradients take a second pass, once the cotangents are known.
        return values, lambda cotangents: self._mean(kernels.variation_gradients, points, cotangents)[1]

    def enclose(self, points: Enclosure) -> Enclosure:
        if not self._activation.is_smooth:
            raise NotCoveredError("a network whose activation has a kink")
        if not isinstance(self._rows, LocalRows) or not isinstance(self._rows.block[0], np.ndarray):
            raise NotCoveredError("a network whose data are not NumPy arrays")
        X, _, w, slope = self._rows.block
        outputs = self._activation.enclose(points @ X.T)
        return outputs @ (kernels.weighted(w, slope) * (self._unit / self._rows.count))

    def dual(self, scale: float) -> float:
        (total,) = self._rows.sum(_dual, self._loss, float(scale))
        return float(total) * self._unit**2 / self._rows.count

    def scatter(self, rng: np.random.Generator, anchors: Array, count: int) -> Array | None:
        if self._anisotropy is None:
            return None
        return self._anisotropy.scatter(rng, anchors, count, self._height(anchors))

    def step_shape(self, points: Array) -> Array | None:
        if self._anisotropy is None:
            return None
        return self._anisotropy.preconditioner(points, self._height(points) / self._activation.slope_change)

    def follower(self, points: Array, cotangents: Array) -> Follower:
        rows = self._in_single(self._rows)
        activation = self._activation
        has_few_samples = rows.count <= min(_MOST_GATED_SAMPLES, _MOST_GATES / len(points))
        if has_few_samples and isinstance(activation, TwoSlopes):
            return GateFollower(rows, activation, self._unit, points, cotangents, self.step_shape(points))
        return BatchFollower(rows, activation, self._unit, cotangents)

    def _height(self, points: Array) -> float:
        """The peak of |G'| over the slope's root mean square, from a search's first points: the atoms."""
        if self._known_height:
            return self._known_height
        sizes = row_norms(self.values(points[:_HEIGHT_PROBES]))
        peak = float(sizes.max(initial=0.0)) / self._unit
        if peak:
            (squares,) = self._rows.sum(_squared_slopes)
            self._known_height = peak / math.sqrt(squares / self._rows.count)
        return self._known_height

    def _mean(self, kernel: Kernel, points: Array, *rest: object) -> list[Array]:
        sums = self._rows.sum(kernel, self._activation, points, *rest, width=len(points))
        return [total * (self._unit / self._rows.count) for total in sums]


def _dual(xp: Namespace, block: Block, loss: Loss, scale: float) -> Block:
    _, y, w, slope = block
    return (xp.sum(kernels.weighted(w, loss.dual(xp, scale * slope, y))),)


def _squared_slopes(xp: Namespace, block: Block) -> Block:
    _, _, w, slope = block
    return (xp.sum(kernels.weighted(w, slope) ** 2),)
