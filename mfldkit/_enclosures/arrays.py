"""`Enclosure`: bounds that pass through a user's NumPy code in place of an array of points.

NumPy hands its functions over to such an object (NEP 13 and NEP 18), and so do `autograd.numpy` and the
ufuncs of `scipy.special`. Whatever is not listed here raises `NotCoveredError`, so it gives no proof.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mfldkit._enclosures import complexes, kinks
from mfldkit._enclosures.complexes import COMPLEX, Parts
from mfldkit._enclosures.models import Model, NotCoveredError, contracted, rearranged, summed
from mfldkit._enclosures.operations import ARITHMETIC, COMPARISONS, LOGIC
from mfldkit._support.checks import Array


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments, **options: function(self, *arguments, **options)


class Enclosure(NDArrayOperatorsMixin):
    """An array whose entries are known only by bounds over some boxes. Treat it as any NumPy array."""

    def __init__(self, model: Model, imaginary: Model | None = None, *, is_condition: bool = False) -> None:
        self.model = model
        self.imaginary = imaginary
        self.is_condition = is_condition
        self.is_shared = False
        """Whether NumPy might have made it a view of another array, or another a view of it."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's."""
        return tuple(self.model.centre.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """bool, float64 or complex128."""
        return np.dtype(bool if self.is_condition else float if self.imaginary is None else complex)

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    T = property(np.transpose)
    real = property(np.real)
    imag = property(np.imag)
    sum, mean, prod, cumsum = map(_method, [np.sum, np.mean, np.prod, np.cumsum])
    max, min, clip, dot, conj = map(_method, [np.max, np.min, np.clip, np.dot, np.conjugate])
    all, any = map(_method, [np.all, np.any])
    ravel, squeeze, swapaxes, repeat = map(_method, [np.ravel, np.squeeze, np.swapaxes, np.repeat])

    def __len__(self) -> int:
        return len(self.model.centre)

    def __iter__(self) -> Iterator["Enclosure"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Enclosure":
        return _moved(lambda array: array[index], self)

    def reshape(self, *shape: Any) -> "Enclosure":
        """As an array's."""
        return _moved(lambda array: array.reshape(*shape), self)

    def transpose(self, *axes: Any) -> "Enclosure":
        """As an array's."""
        return _moved(lambda array: array.transpose(*axes), self)

    def flatten(self) -> "Enclosure":
        """As an array's."""
        return self.reshape(-1)

    def copy(self) -> "Enclosure":
        """As an array's."""
        return Enclosure(self.model, self.imaginary, is_condition=self.is_condition)

    def view(self, kind: type) -> "Enclosure":
        """`autograd.numpy.concatenate` ends with a view as a plain array."""
        return self if kind is np.ndarray else _refuse("a view of another type")

    def astype(self, dtype: Any) -> "Enclosure | Array":
        """Any type but float64 needs entries that do not vary, such as levels."""
        return Enclosure(model_of(self)) if np.dtype(dtype) == float else np.asarray(self, dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not np.all(model_of(self).low == self.model.high):
            _refuse("a conversion to a plain array, as by np.array, np.asarray or an assignment to entries")
        return np.full(self.shape, self.model.low, dtype or self.dtype)

    def __bool__(self) -> NoReturn:
        _refuse("an `if` on the position")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse("an assignment to entries")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (target,) = options.pop("out", [None])
        if method != "__call__" or options:
            _refuse(f"{ufunc.__name__}.{method} with these arguments")
        result = _applied(ufunc, inputs)
        if target is None:
            return result
        if not isinstance(target, Enclosure) or target.is_shared or target.dtype != result.dtype:
            _refuse("an operation in place, such as +=, on a plain array or a view")
        target.model, target.imaginary = result.model, result.imaginary
        return target

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            _refuse(f"{function.__module__}.{function.__name__}")
        if options.get("out") is not None:
            _refuse(f"{function.__name__} with out")
        return _FUNCTIONS[function](*arguments, **options)


def _refuse(operation: str) -> NoReturn:
    raise NotCoveredError(operation)


def model_of(operand: Any) -> Model:
    """The bounds of an `Enclosure`, or plain numbers as a model."""
    if isinstance(operand, Enclosure):
        return operand.model if operand.imaginary is None else _refuse("this use of complex numbers")
    array = np.asarray(operand)
    if array.dtype.kind not in "fiub" or np.ma.isMaskedArray(operand) or isinstance(operand, np.matrix):
        _refuse(f"arithmetic with {type(operand).__name__} of type {array.dtype}")
    return Model.exact(array.astype(float, copy=True))  # the user's code may change the array later


def _is_condition(operand: Any) -> bool:
    return bool(np.dtype(getattr(operand, "dtype", type(operand))) == np.bool_)


def _parts(operand: Any) -> Parts:
    return Parts(np.real(operand), np.imag(operand))


def _joined(result: Parts | Enclosure) -> Enclosure:
    if not isinstance(result, Parts):
        return result
    shape = np.broadcast_shapes(*map(np.shape, result))
    return Enclosure(*(model_of(np.broadcast_to(part, shape)) for part in result))


def _real(array: Enclosure) -> Enclosure:
    if array.imaginary is None:
        return array
    return _view(array, Enclosure(array.model))


def _imag(array: Enclosure) -> Enclosure | Array:
    if array.imaginary is None:
        return np.zeros(array.shape)
    return _view(array, Enclosure(array.imaginary))


def _view(base: Enclosure, view: Enclosure) -> Enclosure:
    base.is_shared = view.is_shared = True
    return view


def _applied(ufunc: np.ufunc, inputs: Sequence[Any]) -> Enclosure:
    if ufunc is np.matmul:
        return _contraction(np.matmul, *inputs)
    if ufunc in COMPLEX and any(map(np.iscomplexobj, inputs)):
        return _joined(COMPLEX[ufunc](*map(_parts, inputs)))
    is_logic = all(map(_is_condition, inputs))
    table = COMPARISONS if ufunc in COMPARISONS else LOGIC if is_logic else ARITHMETIC
    if ufunc not in table:
        _refuse(f"the function {ufunc.__name__}")
    return Enclosure(table[ufunc](*map(model_of, inputs)), is_condition=table is not ARITHMETIC)


def _moved(function: Callable[..., Array], *operands: Any) -> Enclosure:
    groups = zip(*map(_parts, operands), strict=True) if any(map(np.iscomplexobj, operands)) else [operands]
    models = [rearranged(function, [model_of(operand) for operand in group]) for group in groups]
    result = Enclosure(*models, is_condition=all(map(_is_condition, operands)))
    return _view(operands[0], result) if len(operands) == 1 and isinstance(operands[0], Enclosure) else result


def _moving(function: Callable[..., Array]) -> Callable[..., Enclosure]:
    return lambda array, *rest, **options: _moved(lambda plane: function(plane, *rest, **options), array)


def _joining(function: Callable[..., Array]) -> Callable[..., Enclosure]:
    def join(arrays: Sequence[Any], *rest: Any, **options: Any) -> Enclosure:
        if np.dtype(options.get("dtype", float)) != float:
            _refuse(f"{function.__name__} with a dtype")
        return _moved(lambda *planes: function(planes, *rest, **options), *arrays)

    return join


def _contraction(
    function: Callable[..., Array], left: Any, right: Any, *rest: Any, **options: Any
) -> Enclosure:
    def product(first: Any, second: Any) -> Any:
        return function(first, second, *rest, **options)

    if _is_condition(left) and _is_condition(right):
        _refuse("a matrix product of conditions")
    if np.iscomplexobj(left) or np.iscomplexobj(right):
        return _joined(complexes.product(product, _parts(left), _parts(right)))
    return Enclosure(contracted(model_of(left), product, model_of(right)))


def _einsum(subscripts: str, *operands: Any) -> Any:
    if not isinstance(subscripts, str) or len(operands) != 2:
        _refuse("einsum of other than two arrays")
    return _contraction(functools.partial(np.einsum, subscripts), *operands)


def _sum(array: Any, axis: Any = None, *, keepdims: bool = False) -> Enclosure:
    return _total(array, lambda plane: plane.sum(axis, keepdims=keepdims))


def _cumsum(array: Any, axis: int | None = None) -> Enclosure:
    return _total(array, lambda plane: plane.cumsum(axis))


def _total(array: Enclosure, total: Callable[[Array], Array]) -> Enclosure:
    return Enclosure(*(summed(part, total) for part in (array.model, array.imaginary) if part is not None))


def _mean(array: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    total = _sum(array, axis, keepdims=keepdims)
    return total / (array.size // total.size)


def _folded(ufunc: np.ufunc, array: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """Reduce an axis by halves, so that a long one takes few operations."""
    rest = np.ravel(array) if axis is None else np.moveaxis(array, axis, 0)
    while len(rest) > 1:
        half = len(rest) // 2
        rest = np.concatenate([ufunc(rest[:half], rest[half : 2 * half]), rest[2 * half :]])
    return rest.reshape(np.sum(np.zeros(array.shape), axis, keepdims=keepdims).shape)


def _norm(array: Any, ord: int | None = None, axis: int | None = None, keepdims: bool = False) -> Any:
    if ord is not None and not (ord == 2 and isinstance(axis, int)):
        _refuse("a norm other than the Euclidean one")
    return np.sqrt(_sum(sum(part**2 for part in _parts(array)), axis, keepdims=keepdims))


def _clip(array: Any, a_min: Any = None, a_max: Any = None) -> Any:
    raised = array if a_min is None else np.maximum(array, a_min)
    return raised if a_max is None else np.minimum(raised, a_max)


def _where(condition: Any, first: Any, second: Any) -> Enclosure:
    condition = condition if _is_condition(condition) else np.not_equal(condition, 0)
    model = kinks.chosen(*map(model_of, (condition, first, second)))
    return Enclosure(model, is_condition=_is_condition(first) and _is_condition(second))


def _polyval(coefficients: Any, x: Any) -> Any:
    return functools.reduce(lambda total, each: total * x + each, coefficients, np.zeros(np.shape(x)))


def _of_layout(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that looks only at an array's shape and type."""
    return lambda array, *rest: function(np.broadcast_to(array.dtype.type(), array.shape), *rest)


def _filled_like(value: float, array: Enclosure) -> Enclosure:
    """Unlike a plain array, it can take a sum in place."""
    return Enclosure(
        Model.exact(np.full_like(model_of(array).centre, value)), is_condition=array.is_condition
    )


_MOVES = [np.reshape, np.ravel, np.transpose, np.swapaxes, np.moveaxis, np.squeeze, np.expand_dims, np.flip]
_MOVES += [np.broadcast_to, np.repeat, np.tile, np.roll, np.take, np.diagonal, np.atleast_1d, np.atleast_2d]
_JOINS = [np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack, np.dstack]
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{function: _moving(function) for function in _MOVES},
    **{function: _joining(function) for function in _JOINS},
    **{each: functools.partial(_contraction, each) for each in [np.dot, np.inner, np.outer, np.tensordot]},
    **{each: _of_layout(each) for each in [np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj]},
    **dict.fromkeys([np.max, np.amax], functools.partial(_folded, np.maximum)),
    **dict.fromkeys([np.min, np.amin], functools.partial(_folded, np.minimum)),
    np.prod: functools.partial(_folded, np.multiply),
    np.all: lambda array, *rest, **options: _folded(np.logical_and, array != 0, *rest, **options),
    np.any: lambda array, *rest, **options: _folded(np.logical_or, array != 0, *rest, **options),
    np.einsum: _einsum,
    np.sum: _sum,
    np.cumsum: _cumsum,
    np.mean: _mean,
    np.linalg.norm: _norm,
    np.clip: _clip,
    np.where: _where,
    np.polyval: _polyval,
    np.copy: Enclosure.copy,
    np.real: _real,
    np.imag: _imag,
    np.zeros_like: functools.partial(_filled_like, 0.0),
    np.ones_like: functools.partial(_filled_like, 1.0),
}
