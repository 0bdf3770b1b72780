"""Many functions of the same points as the columns of one table, with as little tracing as possible.

Each traced operation costs more than a short function's own arithmetic. autograd's `concatenate` also takes
time that grows with the square of its parts, so the table is one operation of its own.
"""

from collections.abc import Callable, Sequence

import numpy as np
from autograd.extend import defjvp_argnums, defvjp_argnums, primitive
from autograd.tracer import isbox

from mfldkit._derivatives.tracing import Traced, UserFunction
from mfldkit._enclosures.arrays import Enclosure
from mfldkit._support.checks import Array


def own_copy(array: Traced) -> Traced:
    """An array that is safe from a function that edits its argument or reuses its output."""
    if isinstance(array, Enclosure):
        return array.copy()
    return array if isbox(array) else np.array(array)  # a traced array cannot be edited


def side_by_side(functions: Sequence[UserFunction], points: Traced) -> Traced:
    """Each function's outputs, flat, one after another: (N, m)."""
    return _joined(len(points), *(own_copy(function(own_copy(points))) for function in functions))


@primitive  # type: ignore[untyped-decorator]
def _joined(count: int, *outputs: Array) -> Array:
    return np.concatenate([np.reshape(output, (count, -1)) for output in outputs], axis=1, dtype=float)


def _pullback(
    traced: Sequence[int], table: Array, arguments: Sequence[Array], _: object
) -> Callable[[Array], list[Array]]:
    ends = np.cumsum([0, *(np.size(output) // len(table) for output in arguments[1:])])
    return lambda cotangents: [
        cotangents[:, ends[place - 1] : ends[place]].reshape(np.shape(arguments[place])) for place in traced
    ]


def _slopes(
    traced: Sequence[int], tangents: Sequence[Array], table: Array, arguments: Sequence[Array], _: object
) -> Traced:
    slopes = [np.zeros(np.shape(output)) for output in arguments[1:]]
    for place, tangent in zip(traced, tangents, strict=True):
        slopes[place - 1] = tangent
    return _joined(len(table), *slopes)


defvjp_argnums(_joined, _pullback)
defjvp_argnums(_joined, _slopes)
