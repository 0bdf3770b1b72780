"""Activation functions and their derivatives, for any array namespace.

A user's own function is probed once. If it is linear on each side of zero, it takes the fast path of ReLU.
Otherwise it is called as given, and two grids of its slopes tell whether it has a kink.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias, cast

import numpy as np

import mfldkit as mk
from mfldkit.interfaces import Array, Enclosure, PointFunction
from mfldkit_plugins.objectives.networks.arrays import DeviceArray, Namespace

Elementwise: TypeAlias = Callable[[Array], Array]
"""A user's own activation."""

_LEAK = 0.01  # the documented slope of "leaky_relu" below zero

# Kinks are looked for in this range, which is lopsided so that no grid point falls on a round number.
_KINK_RANGE = (-8, 8.001)
# The finer grid shrinks the steps of a smooth slope eightfold, and leaves a jump as it is.
_COARSE_GRID = 1001
_FINE_GRID = 8001
_SMOOTH_SHRINKAGE = 0.3  # between those two outcomes, 1/8 and 1
_SLOPE_NOISE = 1e-7  # allows for the error of a differenced slope

# A function has two slopes if f(z) / z is the same at all these sizes of z, on each side of zero.
_NEAR_SIZES = np.logspace(-6, 1, 30)
_FAR_SIZES = np.logspace(1, 30, 30)  # ReLU6 and its like bend far from zero
_SAME_SLOPE_RTOL = 1e-13  # rounding only, since the two slopes then replace the function


class Activation(ABC):
    """A function that acts on each entry of the pre-activations z = X Wᵀ, (n, k)."""

    is_smooth = True
    needs_numpy = False
    slope_change = 1.0
    """How much the slope changes around zero. It scales the steps of a search."""

    @abstractmethod
    def __call__(self, xp: Namespace, z: DeviceArray) -> DeviceArray:
        """The outputs. `z` may be overwritten."""

    @abstractmethod
    def slope(self, xp: Namespace, outputs: DeviceArray, inputs: Callable[[], DeviceArray]) -> DeviceArray:
        """The derivative, as a new array. `inputs()` computes z again, where the outputs do not suffice."""

    def enclose(self, z: Enclosure) -> Enclosure:
        """Bounds on the outputs."""
        outputs: Enclosure = self(np, z)
        return outputs


class TwoSlopes(Activation):
    """left · z below zero, and right · z above."""

    is_smooth = False

    def __init__(self, left: float, right: float) -> None:
        self.left = left
        self.right = right
        self.is_relu = left == 0 and right == 1
        self.slope_change = abs(right - left) or 1.0

    def __call__(self, xp: Namespace, z: DeviceArray) -> DeviceArray:
        if self.is_relu:
            return xp.clip(z, 0, math.inf, out=z)  # faster than maximum against a scalar
        return self.left * z + (self.right - self.left) * xp.clip(z, 0, None)

    def slope(self, xp: Namespace, outputs: DeviceArray, inputs: Callable[[], DeviceArray]) -> DeviceArray:
        keeps_sign = self.left >= 0 and self.right > 0
        return self.gates(xp, outputs if keeps_sign else inputs())

    def gates(self, xp: Namespace, signed: DeviceArray) -> DeviceArray:
        """The slope at inputs that have the signs of `signed`, as a new array."""
        gates = xp.astype(signed > 0, signed.dtype)
        if self.is_relu:
            return gates
        return self.left + (self.right - self.left) * gates


class Tanh(Activation):
    """tanh z."""

    def __call__(self, xp: Namespace, z: DeviceArray) -> DeviceArray:
        return xp.tanh(z, out=z)

    def slope(self, xp: Namespace, outputs: DeviceArray, inputs: Callable[[], DeviceArray]) -> DeviceArray:
        return 1 - outputs * outputs


class Sigmoid(Activation):
    """1 / (1 + exp −z), written with tanh so that nothing overflows."""

    def __call__(self, xp: Namespace, z: DeviceArray) -> DeviceArray:
        return 0.5 + 0.5 * xp.tanh(0.5 * z)

    def slope(self, xp: Namespace, outputs: DeviceArray, inputs: Callable[[], DeviceArray]) -> DeviceArray:
        return outputs * (1 - outputs)


class Softplus(Activation):
    """log(1 + exp z), written as log(1 + exp −|z|) + max(z, 0) so that nothing overflows."""

    def __call__(self, xp: Namespace, z: DeviceArray) -> DeviceArray:
        size = xp.abs(z)
        return xp.log1p(xp.exp(-size)) + 0.5 * (z + size)

    def slope(self, xp: Namespace, outputs: DeviceArray, inputs: Callable[[], DeviceArray]) -> DeviceArray:
        return -xp.expm1(-outputs)

    def enclose(self, z: Enclosure) -> Enclosure:
        return cast(Enclosure, np.logaddexp(0, z))  # the kinks of the other form would not cancel


class _UserActivation(Activation):
    """A user's elementwise function, differentiated as a function of points on a line."""

    needs_numpy = True

    def __init__(self, function: PointFunction) -> None:
        self._function = function
        coarse = self._largest_change_of_slope(_COARSE_GRID)
        fine = self._largest_change_of_slope(_FINE_GRID)
        self.is_smooth = fine <= _SMOOTH_SHRINKAGE * coarse + _SLOPE_NOISE

    def __call__(self, xp: Namespace, z: Array) -> Array:
        outputs = self._function(z.reshape(-1, 1).astype(float))
        return outputs.reshape(z.shape).astype(z.dtype)

    def slope(self, xp: Namespace, outputs: Array, inputs: Callable[[], Array]) -> Array:
        return self._slopes(inputs()).astype(outputs.dtype)

    def enclose(self, z: Enclosure) -> Enclosure:
        return self._function.enclose(z.reshape(-1, 1)).reshape(z.shape)

    def _slopes(self, z: Array) -> Array:
        values, pullback = self._function.with_pullback(z.reshape(-1, 1).astype(float))
        return pullback(np.ones_like(values)).reshape(z.shape)

    def _largest_change_of_slope(self, grid_size: int) -> float:
        slopes = self._slopes(np.linspace(*_KINK_RANGE, grid_size))
        return float(np.abs(np.diff(slopes)).max())


class _RealLine(mk.Manifold):
    """The domain of an activation, which `PointFunction` needs as a manifold."""

    point_shape = (1,)
    dim = 1
    is_compact = False

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        return rng.standard_normal((count, 1))

    def project(self, points: Array) -> Array:
        return points

    def gradient(self, points: Array, euclidean: Array) -> Array:
        return euclidean


_NAMED: dict[str, Activation] = {
    "relu": TwoSlopes(0, 1),
    "leaky_relu": TwoSlopes(_LEAK, 1),
    "softplus": Softplus(),
    "sigmoid": Sigmoid(),
    "tanh": Tanh(),
}


def named_activation(name: object) -> Activation:
    """The activation that is called `name`."""
    if not (isinstance(name, str) and name in _NAMED):
        raise ValueError(f"activation must be a function or one of {', '.join(_NAMED)}, got {name!r}")
    return _NAMED[name]


def checked_activation(activation: str | Elementwise) -> Activation:
    """A named activation, or the user's own."""
    if not callable(activation):
        return named_activation(activation)
    function = PointFunction("activation", activation, _RealLine())
    if function.output_shape != (1,):
        raise ValueError("activation must act on each entry of an array, and keep its shape")
    return _as_two_slopes(function) or _UserActivation(function)


def _as_two_slopes(function: PointFunction) -> TwoSlopes | None:
    """The function's two slopes, or None unless it is linear on each side of zero."""
    near = np.append(_NEAR_SIZES, 1.0)[:, None]
    far = _FAR_SIZES[:, None]
    slopes = []
    for side in (-1, 1):
        ratios = function(side * near) / (side * near)
        slope = float(ratios[-1, 0])  # at |z| = 1, where the division is exact
        if not np.allclose(ratios, slope, rtol=_SAME_SLOPE_RTOL, atol=0):
            return None
        slopes.append(slope)
    left, right = slopes
    if np.allclose(function(far), right * far) and np.allclose(function(-far), -left * far):
        return TwoSlopes(left, right)
    return None
