"""Automatic differentiation of a user's function, by autograd.

autograd calls the function on a traced array, records each operation, and runs back through the record.
Plain NumPy and SciPy code either fails on such an array or works on it one scalar at a time, so callers
first ask `operation_sizes` whether tracing pays.

Source: autograd's `tracer.trace` and `core.make_vjp`. They number nested traces by one counter that all
threads move up and down, so threads can confuse their derivatives. This module numbers its own.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from autograd.core import JVPNode, VJPNode, backward_pass
from autograd.tracer import getval, isbox, new_box, notrace_primitives

from mfldkit._derivatives.separability import SeparabilityNode
from mfldkit._support.checks import Array
from mfldkit._support.logs import logger
from mfldkit._support.warnings import ignoring

Traced: TypeAlias = Any
"""An array, or the untyped box in which autograd traces one."""
UserFunction: TypeAlias = Callable[[Any], Any]
"""A user's function of one array. It may be given a traced array, and what it returns is unchecked."""
_Node: TypeAlias = Any

# Code that records this many operations works scalar by scalar, and tracing it to the end could take long.
_MOST_OPERATIONS = 20_000

# Traced and plain values may differ by this share, or by this many times the noise, through rounding.
_SAME_VALUES = 1e-12
_NOISE_MARGIN = 100

DIFFERENCES = "finite differences"
# The reasons why a function is not traced.
UNTRACEABLE = "autograd cannot trace it"
ENTRY_BY_ENTRY = "autograd would trace it entry by entry"
CHANGES_VALUES = "tracing changes its values"

_trace_numbers = itertools.count(2)


def wrong_gradient(framework: str) -> str:
    """One more such reason."""
    return f"{framework}'s gradient is wrong"


def announced(name: str, framework: str, fault: str | None, otherwise: str = DIFFERENCES) -> str:
    """Log and return the source of a function's derivatives. `fault` is why they are not traced."""
    source = framework if fault is None else f"{otherwise} ({fault})"
    logger.debug("%s is differentiated by %s", name, source)
    return source


def values_differ(traced: Array, plain: Array, noise: Callable[[], float]) -> bool:
    """Whether tracing changed the values. `x -= 1` edits a plain array, but only renames a traced one."""
    difference = np.abs(traced - plain).max(initial=0.0)
    size = np.abs(plain).max(initial=0.0)
    return bool(difference > _SAME_VALUES * size and difference > _NOISE_MARGIN * noise() * size)


def values_and_pullback(function: UserFunction, argument: Traced) -> tuple[Traced, Callable[[Array], Traced]]:
    """f(x), and the map from a cotangent c, shaped like f(x), to the gradient of ⟨c, f⟩ at x."""
    values, last_node = _trace(_GatingNode.new_root(), function, argument)
    if last_node is None:
        return values, lambda _: np.zeros(argument.shape)
    return values, lambda cotangent: backward_pass(cotangent, last_node)


def gradient(function: UserFunction, argument: Traced) -> Traced:
    """∇f(x), shaped like x, for a function that returns one number."""
    gradient, _ = _gradient_and_node(VJPNode.new_root(), function, argument)
    return gradient


def values_and_slopes(function: UserFunction, argument: Array, tangent: Array) -> tuple[Array, Array]:
    """f(x), and its derivative along `tangent`, by forward mode."""
    values, last_node = _trace(JVPNode.new_root(tangent), function, argument)
    if last_node is None:
        return values, np.zeros(np.shape(values))
    return values, last_node.g


def hessian_product(function: UserFunction, argument: Array) -> tuple[Callable[[Array], Array], bool]:
    """The map v ↦ ∇²f(x) v for a function that returns one number, and whether it is proven diagonal."""
    is_separable = True

    def traced_gradient(traced: Traced) -> Traced:
        nonlocal is_separable
        gradient, last_node = _gradient_and_node(SeparabilityNode.new_root(), function, traced)
        is_separable = last_node is None or last_node.is_separable
        return gradient

    _, product = values_and_pullback(traced_gradient, argument)
    return product, is_separable


def operation_sizes(function: UserFunction, argument: Array) -> list[int] | None:
    """The size of each recorded operation's output, or None if tracing gives no finite gradient.

    Plain `np.dot` on a traced array works one scalar at a time, which shows in their number.
    """
    sizes: list[int] = []
    root = _CountingNode.new_root()
    root.sizes = sizes
    try:
        with ignoring(), np.errstate(all="ignore"):
            result, last_node = _trace(root, function, argument)
            if last_node is None:
                return None
            if not np.isfinite(backward_pass(np.ones_like(result), last_node)).all():
                return None
    except Exception:  # plain NumPy and SciPy fail on traced arrays in many ways
        return None
    return sizes


def _gradient_and_node(root: _Node, function: UserFunction, argument: Traced) -> tuple[Traced, _Node | None]:
    value, last_node = _trace(root, function, argument)
    if np.ndim(getval(value)) != 0:
        raise ValueError("only a function that returns one number has a gradient")
    if last_node is None:
        return np.zeros(argument.shape), None
    return backward_pass(np.array(1.0), last_node), last_node


def _trace(root: _Node, function: UserFunction, argument: Traced) -> tuple[Traced, _Node | None]:
    """f(x), and the node of its last operation, which is None if f does not depend on x."""
    # An inner trace needs a higher level than those around it. These levels rise from −1/2 towards 0, where
    # autograd's own begin, so the function may itself call `autograd.grad`.
    level = -1 / next(_trace_numbers)
    if not isbox(argument):
        argument = argument.copy()
    result = function(new_box(argument, level, root))
    if np.asarray(getval(result)).dtype == object:
        raise TypeError("NumPy has taken the traced array apart into objects")
    if isbox(result) and result._trace == level:
        return result._value, result._node
    return result, None


class _CountingNode(VJPNode):  # type: ignore[misc]
    """A real node, since where building one fails, as in `np.clip`, NumPy goes on with objects."""

    def __init__(self, value: Any, *others: Any) -> None:
        parents = others[-1]
        self.sizes: list[int] = parents[0].sizes
        if len(self.sizes) >= _MOST_OPERATIONS:
            raise OverflowError
        self.sizes.append(getattr(value, "size", 1))
        super().__init__(value, *others)


class _GatingNode(VJPNode):  # type: ignore[misc]
    """A maximum or minimum with a constant is pulled back by a mask, which is three times as fast.

    autograd's own rule divides every entry, so that it can halve the ties.
    """

    def __init__(
        self, value: Any, primitive: Any, arguments: Any, options: Any, traced: Any, parents: Any
    ) -> None:
        super().__init__(value, primitive, arguments, options, traced, parents)
        if getattr(primitive, "fun", None) not in (np.maximum, np.minimum) or len(traced) > 1:
            return
        own, constant = arguments[traced[0]], arguments[1 - traced[0]]
        is_plain = type(own) is type(value) is np.ndarray and own.shape == value.shape
        if is_plain and not (own == constant).any():
            is_open = own == value
            self.vjp = lambda cotangent: (cotangent * is_open,)


# autograd lists, for each type of node, the operations that have no derivative, such as comparisons.
notrace_primitives[_CountingNode] = notrace_primitives[_GatingNode] = notrace_primitives[VJPNode]
