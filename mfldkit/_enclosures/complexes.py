"""Complex arithmetic on pairs of real and imaginary parts, which may be enclosures or plain arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Parts(NamedTuple):
    """real + i imag."""

    real: Any
    imag: Any


def product(times: Callable[[Any, Any], Any], left: Parts, right: Parts) -> Parts:
    """For any real product, such as that of matrices."""
    real = times(left.real, right.real) - times(left.imag, right.imag)
    imag = times(left.real, right.imag) + times(left.imag, right.real)
    return Parts(real, imag)


def _quotient(left: Parts, right: Parts) -> Parts:
    scaled = product(np.multiply, left, Parts(right.real, -right.imag))
    square = right.real**2 + right.imag**2
    return Parts(scaled.real / square, scaled.imag / square)


def _exp(z: Parts) -> Parts:
    size = np.exp(z.real)
    return Parts(size * np.cos(z.imag), size * np.sin(z.imag))


COMPLEX: dict[np.ufunc, Callable[..., Any]] = {
    np.positive: lambda z: z,
    np.negative: lambda z: Parts(-z.real, -z.imag),
    np.conjugate: lambda z: Parts(z.real, -z.imag),
    np.add: lambda a, b: Parts(a.real + b.real, a.imag + b.imag),
    np.subtract: lambda a, b: Parts(a.real - b.real, a.imag - b.imag),
    np.multiply: lambda a, b: product(np.multiply, a, b),
    np.square: lambda z: product(np.multiply, z, z),
    np.divide: _quotient,
    np.exp: _exp,
    np.absolute: lambda z: np.hypot(z.real, z.imag),
}
"""Each gives `Parts`, or one real array."""
