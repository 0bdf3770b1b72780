"""Exact derivatives in a few parameters, by the chain rule, of code that also handles enclosures.

A design's regressors are a model's derivatives in theta. Differences would magnify the bounds' errors, so
the parameters pass through the model as dual numbers, whose values and slopes may be enclosures. With
plain values, they also differentiate NumPy code that autograd cannot trace.

Source: Griewank and Walther, "Evaluating Derivatives" (SIAM, 2008), chapter 3.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from mfldkit._enclosures.models import uncaught
from mfldkit._enclosures.operations import COMPARISONS
from mfldkit._enclosures.proxy import CONTRACTIONS, JOINS, ArrayProxy, refuse
from mfldkit._support.checks import Array


def _power_in_exponent(result: Any, base: Any, exponent: Any) -> Any:
    """y log a = y log y / b. That form stays bounded at a dose of 0, but loses its digits near b = 0."""
    if not isinstance(result, ArrayProxy):
        return special.xlogy(result, base)
    if isinstance(exponent, ArrayProxy) or not np.all(exponent):
        return result * np.log(base)
    return special.xlogy(result, result) / exponent


# For each argument, the derivative as a function of the result y and of all the arguments.
_PARTIALS: dict[Any, Sequence[Callable[..., Any]]] = {
    np.positive: [lambda y, x: 1.0],
    np.negative: [lambda y, x: -1.0],
    np.add: [lambda y, a, b: 1.0, lambda y, a, b: 1.0],
    np.subtract: [lambda y, a, b: 1.0, lambda y, a, b: -1.0],
    np.multiply: [lambda y, a, b: b, lambda y, a, b: a],
    np.divide: [lambda y, a, b: 1 / b, lambda y, a, b: -y / b],
    np.power: [lambda y, a, b: b * a ** (b - 1), _power_in_exponent],
    np.square: [lambda y, x: 2 * x],
    np.sqrt: [lambda y, x: 0.5 / y],
    np.exp: [lambda y, x: y],
    np.expm1: [lambda y, x: np.exp(x)],
    np.log: [lambda y, x: 1 / x],
    np.log10: [lambda y, x: 1 / (math.log(10) * x)],
    np.log1p: [lambda y, x: 1 / (1 + x)],
    np.logaddexp: [lambda y, a, b: special.expit(a - b), lambda y, a, b: special.expit(b - a)],
    np.sin: [lambda y, x: np.cos(x)],
    np.cos: [lambda y, x: -np.sin(x)],
    np.arctan: [lambda y, x: 1 / (1 + x * x)],
    np.sinh: [lambda y, x: np.cosh(x)],
    np.cosh: [lambda y, x: np.sinh(x)],
    np.tanh: [lambda y, x: 1 - y * y],
    np.absolute: [lambda y, x: np.sign(x)],
    np.maximum: [lambda y, a, b: 1.0 * (a >= b), lambda y, a, b: 1.0 * (a < b)],
    np.minimum: [lambda y, a, b: 1.0 * (a <= b), lambda y, a, b: 1.0 * (a > b)],
    special.expit: [lambda y, x: y * special.expit(-x)],
    special.ndtr: [lambda y, x: np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)],
}
_TOTALS = [np.sum, np.mean, np.cumsum]


class Dual(ArrayProxy):
    """A `value`, and its `slopes` in those parameters on which it depends. All have one shape."""

    rank = 1

    def __init__(self, value: Any, slopes: dict[int, Any]) -> None:
        self.value = value
        self._shape = tuple(np.shape(value))
        self.slopes = {index: _broadcast(slope, self._shape) for index, slope in slopes.items()}

    @classmethod
    def of_parameters(cls, theta: Array) -> "Dual":
        """The p parameters themselves."""
        return cls(theta, dict(enumerate(np.eye(len(theta)))))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(float)

    def slope(self, index: int) -> Any:
        """That in one parameter."""
        return self.slopes[index] if index in self.slopes else np.zeros(self._shape)

    def _moved(self, function: Callable[[Any], Any]) -> "Dual":
        slopes = {index: function(slope) for index, slope in self.slopes.items()}
        kept = {
            index: slope for index, slope in slopes.items() if isinstance(slope, ArrayProxy) or slope.any()
        }
        return Dual(function(self.value), kept)

    def _applied(
        self, function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        if function is np.real:
            return self
        if function in _TOTALS and "initial" not in options:
            return self._moved(lambda array: function(array, *arguments[1:], **options))
        if function in JOINS:
            return _linear(lambda *arrays: function(arrays, *arguments[1:], **options), arguments[0])
        if function is np.where and not isinstance(arguments[0], Dual):
            return _linear(lambda first, second: np.where(arguments[0], first, second), arguments[1:])
        values = [_value(argument) for argument in arguments]
        if function in COMPARISONS:
            return function(*values)
        if function not in _PARTIALS and function not in CONTRACTIONS:
            refuse(f"the derivative of {function.__name__}")

        result = function(*values, **options)
        if np.iscomplexobj(result):
            refuse("the derivative of complex numbers")
        if function in _PARTIALS:  # 1 / b would keep the single precision of a user's data
            values = [each if isinstance(each, ArrayProxy) else np.asanyarray(each, float) for each in values]
        slopes: dict[int, Any] = {}
        for place, argument in enumerate(arguments):
            if not isinstance(argument, Dual):
                continue
            factor = _PARTIALS[function][place](result, *values) if function in _PARTIALS else None
            for index, slope in argument.slopes.items():
                others = *values[:place], slope, *values[place + 1 :]
                part = function(*others, **options) if factor is None else _scaled(slope, factor)
                slopes[index] = slopes[index] + part if index in slopes else part
        return Dual(result, slopes)


def as_dual(operand: Any) -> Dual:
    """Anything else does not depend on the parameters."""
    return operand if isinstance(operand, Dual) else Dual(operand, {})


def exact_partials(function: Callable[[Any], Any], points: Array, axes: Array) -> Array:
    """The derivatives of a function of N plain points along some of their flat axes, (N, len(axes), m)."""
    directions = (axes[:, None] == np.arange(points[0].size)).reshape(len(axes), *points.shape[1:])
    with uncaught():
        outputs = function(Dual(points.copy(), dict(enumerate(1.0 * directions))))
    return np.stack([outputs.slope(index).reshape(len(points), -1) for index in range(len(axes))], axis=1)


def _value(operand: Any) -> Any:
    return operand.value if isinstance(operand, Dual) else operand


def _broadcast(array: Any, shape: tuple[int, ...]) -> Any:
    return array if getattr(array, "shape", None) == shape else np.broadcast_to(array, shape)


def _scaled(slope: Any, factor: Any) -> Any:
    return slope if isinstance(factor, float) and factor == 1 else slope * factor


def _linear(function: Callable[..., Any], operands: Sequence[Any]) -> Dual:
    duals = [as_dual(operand) for operand in operands]
    indices = {index for dual in duals for index in dual.slopes}
    slopes = {index: function(*(dual.slope(index) for dual in duals)) for index in sorted(indices)}
    return Dual(function(*(dual.value for dual in duals)), slopes)
