"""A Kronecker-factored model of a network's Gauss-Newton matrix, which preconditions the quasi-Newton slide.

Neuron i, whose weight has the direction c_i, changes sample s's prediction by c_i g_si ⟨x_s, u_i⟩ when it
moves by u_i / |a_i|. The g_si are the activation's slopes. If they were independent of the inputs, the matrix
for the moves would be S ⊗ C, for S_ij = ⟨c_i, c_j⟩ mean_s h_s g_si g_sj and C = XᵀX / n, where h_s is the
loss's curvature. A sample of the rows gives both, for far less than the solver would spend on measuring them.

An activation with two slopes is homogeneous, so a change of a neuron's size is one more move: along the
neuron itself. Any other change of the weights has the matrix mean_s h_s A_si A_sj of its own.
"""

import numpy as np

from mfldkit.interfaces import Array, kronecker_inverse, row_dot, row_scale, unit_rows
from mfldkit_plugins.objectives.networks.activations import Activation, TwoSlopes
from mfldkit_plugins.objectives.networks.anisotropy import PrincipalAxes
from mfldkit_plugins.objectives.networks.arrays import DeviceArray, Namespace
from mfldkit_plugins.objectives.networks.losses import Loss
from mfldkit_plugins.objectives.networks.rows import Block, Rows

_SAMPLES = 2048  # the model is too rough to gain from more


class KroneckerSolver:
    """The model's inverse at one network. `rows` hold (X, y, w), and `weights` are in the network's unit."""

    def __init__(
        self,
        rows: Rows,
        axes: PrincipalAxes,
        activation: Activation,
        loss: Loss,
        points: Array,
        weights: Array,
        stiffness: Array,
    ) -> None:
        self._points = points
        self._directions = unit_rows(weights)
        self._axes = axes.vectors
        self._is_homogeneous = isinstance(activation, TwoSlopes)
        has_other_changes = weights.shape[1] > 1 or not self._is_homogeneous

        sample = rows.every(max(rows.count // _SAMPLES, 1), 0)
        sums = sample.sum(_moments, activation, loss, points, weights, has_other_changes)
        slope_moment = sums[0] / sample.count * (self._directions @ self._directions.T)
        self._by_move = kronecker_inverse(slope_moment, axes.variances, stiffness)
        self._by_weight = None
        if has_other_changes:
            self._by_weight = kronecker_inverse(sums[1] / sample.count, np.ones(1), stiffness)

    def __call__(self, by_weight: Array, by_move: Array) -> tuple[Array, Array]:
        if not self._is_homogeneous:
            assert self._by_weight is not None
            return self._by_weight(by_weight), self._moves(by_move)

        by_size = row_dot(by_weight, self._directions)
        moves = self._moves(by_move + row_scale(by_size, self._points))
        growth = row_dot(moves, self._points)
        changes = row_scale(growth, self._directions)
        if self._by_weight is not None:
            changes += self._across(self._by_weight(self._across(by_weight)))
        return changes, moves - row_scale(growth, self._points)

    def _moves(self, by_move: Array) -> Array:
        return self._by_move(by_move @ self._axes) @ self._axes.T

    def _across(self, changes: Array) -> Array:
        """The part of each weight's change that turns it."""
        return changes - row_scale(row_dot(changes, self._directions), self._directions)


def _moments(
    xp: Namespace,
    block: Block,
    activation: Activation,
    loss: Loss,
    points: DeviceArray,
    weights: DeviceArray,
    with_features: bool,
) -> Block:
    """Σ_s h_s g_s g_sᵀ and, if it is asked for, Σ_s h_s A_s A_sᵀ. Both are (k, k)."""
    X, _, w = block
    A = activation(xp, X @ points.T)
    tables = [activation.slope(xp, A, lambda: X @ points.T), *([A] if with_features else [])]
    if not loss.has_unit_hessian:
        curvatures = loss.mean_curvatures(xp, A @ weights)
        w = curvatures if w is None else w * curvatures
    if w is not None:
        tables = [xp.sqrt(w) * table for table in tables]
    return tuple(table.T @ table for table in tables)
