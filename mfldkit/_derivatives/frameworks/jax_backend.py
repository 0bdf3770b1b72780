"""A function of JAX, compiled, with its derivatives by `jax.vjp`.

JAX compiles anew for each shape, even outside `jit`, and the solver asks for many numbers of points. So
the points are padded to a power of two by repeating the last. A function that cannot be compiled, such as
one that branches on its argument, runs operation by operation.

Source: JAX's documentation of `jax.vjp`, `jax.jit` and `jax.make_jaxpr`.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from mfldkit._derivatives import context
from mfldkit._derivatives.frameworks.backend import Call, ColumnNames, Tensor, call_with_names
from mfldkit._support.checks import Array

# Small batches share one compilation: they are padded up to this many points, or to this many outputs.
_SMALL_BATCH = 64
_SMALL_OUTPUTS = 20_000

_NOT_COMPILABLE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)

# It sets the precision for one thread, inside a `with` block. JAX 0.8 moved it.
_enable_x64 = (vars(jax.experimental) | vars(jax))["enable_x64"]


class _Form(NamedTuple):
    """The part of a call that is fixed in compiled code."""

    names: tuple[ColumnNames, ...]
    varied: tuple[int, ...]


class _Program:
    """The function and its derivatives, each of which is compiled when it is first used."""

    def __init__(self, function: Callable[..., Any], is_compiled: bool, is_double: bool) -> None:
        def real(form: _Form, arrays: list[Tensor], varied: list[Tensor]) -> tuple[Tensor, tuple[()] | None]:
            tensors = [jnp.asarray(array) for array in arrays]
            for position, tensor in zip(form.varied, varied, strict=True):
                tensors[position] = jnp.asarray(tensor)
            output = jnp.asarray(call_with_names(function, tensors, form.names))
            # An empty tuple marks a complex output, since it passes through `jit` as it is.
            if jnp.iscomplexobj(output):
                return jnp.stack([output.real, output.imag], axis=-1), ()
            return output.astype(jnp.result_type(output, float)), None

        def linearised(form: _Form, arrays: list[Tensor], varied: list[Tensor]) -> Any:
            return jax.vjp(functools.partial(real, form, arrays), varied, has_aux=True)

        def pull(pullback: Any, cotangent: Tensor) -> list[Tensor]:
            return pullback(cotangent)[0]

        def push(pullback: Any, cotangent: Tensor, tangents: list[Tensor]) -> Tensor:
            return jax.vjp(functools.partial(pull, pullback), cotangent)[1](tangents)[0]

        def curve(form: _Form, arrays: list[Tensor], cotangent: Tensor, tangents: list[Tensor]) -> Any:
            def gradients(varied: list[Tensor]) -> list[Tensor]:
                return pull(linearised(form, arrays, varied)[1], cotangent)

            return jax.vjp(gradients, [arrays[position] for position in form.varied])[1](tangents)[0]

        def compiled(step: Callable[..., Any], *static: int) -> Callable[..., Any]:
            run = jax.jit(step, static_argnums=static) if is_compiled else step

            def in_own_precision(*arguments: Any) -> Any:
                with _enable_x64(is_double):
                    return run(*arguments)

            return in_own_precision

        self.is_compiled = is_compiled
        self.dtype = np.float64 if is_double else np.float32
        self.real = compiled(real, 0)
        self.linearised = compiled(linearised, 0)
        self.pull = compiled(pull)
        self.push = compiled(push)
        self.curve = compiled(curve, 0)


class JaxBackend:
    """Runs the function in double precision if that is the same function, and else as JAX is set to."""

    title = "JAX"

    _is_double: bool
    _program: _Program

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._digests: dict[object, bytes] = {}
        self._first_batches: dict[object, tuple[int, int]] = {}

    def evaluate(self, call: Call) -> "_JaxEvaluation":
        if not hasattr(self, "_program"):
            self._is_double = jax.config.read("jax_enable_x64") or self._takes_doubles(call)
            self._program = _Program(self._function, is_compiled=True, is_double=self._is_double)
        if self._program.is_compiled:
            try:
                if context.trial.get() is not None:
                    self._forget_stale_code(call)
                return self._padded_evaluation(call)
            except _NOT_COMPILABLE:
                self._program = _Program(self._function, is_compiled=False, is_double=self._is_double)
        return self._padded_evaluation(call)

    def _takes_doubles(self, call: Call) -> bool:
        """Single precision would round the function's data too, and a Julian date to a quarter of a day."""
        function = self._of_tensors(call)
        try:
            with _enable_x64(True):
                program = jax.make_jaxpr(function)(*call.arrays)
                jax.jit(function).lower(*call.arrays)  # old versions of JAX notice mixed types only here
        except (TypeError, ValueError, IndexError):  # an error that has another cause comes again
            return False
        return "random_bits" not in str(program)  # a key gives other numbers in another precision

    def _of_tensors(self, call: Call) -> Callable[..., Any]:
        return lambda *tensors: call_with_names(self._function, list(tensors), call.names)

    def _forget_stale_code(self, call: Call) -> None:
        """Compiled code holds the data that the function read then, which may have changed since."""
        with _enable_x64(self._is_double):
            program = jax.make_jaxpr(self._of_tensors(call))(*call.arrays)
        digest = hashlib.sha256(str(program).encode())
        for constant in program.consts:
            digest.update(_bytes_of(constant))
        shapes = (call.names, *(array.shape for array in call.arrays))
        if self._digests.get(shapes) != digest.digest():
            # With no digest to compare, code that was compiled outside any trial cannot be trusted either.
            if shapes in self._digests or not self._digests:
                self._program = _Program(self._function, is_compiled=True, is_double=self._is_double)
                self._digests.clear()
            self._digests[shapes] = digest.digest()

    def _padded_evaluation(self, call: Call) -> "_JaxEvaluation":
        """Pad only the arguments that have had a row for each point, as the output had, in two batches."""
        count = context.n_points.get()
        if not count:
            return _JaxEvaluation(self._program, call)
        shapes = [array.shape for array in call.arrays]
        batched = tuple(position for position, shape in enumerate(shapes) if shape[:1] == (count,))
        kind = (batched, *(shape[1:] if shape[:1] == (count,) else shape for shape in shapes))
        first_count, row_size = self._first_batches.get(kind, (count, 0))
        if first_count != count:
            least = min(_SMALL_BATCH, _SMALL_OUTPUTS // max(row_size, 1))
            length = 1 << (max(count, least) - 1).bit_length()
            evaluation = _JaxEvaluation(self._program, call, _Padding(batched, count, length))
            if evaluation.has_a_row_for_each_point:
                return evaluation
        evaluation = _JaxEvaluation(self._program, call)
        if batched and evaluation.values.shape[:1] == (count,):
            self._first_batches.setdefault(kind, (count, evaluation.values[0].size))
        return evaluation


class _Padding(NamedTuple):
    """The arguments at `positions`, and the output, have `n_rows` rows that are padded to `length`."""

    positions: tuple[int, ...] = ()
    n_rows: int | None = None
    length: int = 0

    def padded(self, array: Array, filler: Array | float) -> Array:
        result = np.empty((self.length, *array.shape[1:]), array.dtype)
        result[: self.n_rows] = array
        result[self.n_rows :] = filler
        return result


_NO_PADDING = _Padding()


class _JaxEvaluation:
    def __init__(self, program: _Program, call: Call, padding: _Padding = _NO_PADDING) -> None:
        self._program = program
        self._padding = padding
        self._form = _Form(call.names, call.varied)
        # JAX may read an array in place, and later, so each is a copy.
        self._arrays = [
            padding.padded(array, array[-1]) if position in padding.positions else array.copy()
            for position, array in enumerate(call.arrays)
        ]
        varied = [self._arrays[position] for position in call.varied]
        if varied:
            output, self._pullback, complex_mark = program.linearised(self._form, self._arrays, varied)
        else:
            output, complex_mark = program.real(self._form, self._arrays, varied)
        self._shape = output.shape
        self._dtype = output.dtype
        self.has_a_row_for_each_point = output.shape[:1] == (padding.length,)
        self.is_complex = complex_mark is not None
        self.values = _array(output, is_padded=self.has_a_row_for_each_point, count=padding.n_rows)
        self.rounding = max(float(jnp.finfo(each).eps) for each in (output.dtype, program.dtype)) / 2

    def pull(self, cotangent: Array) -> list[Array]:
        return self._gradients(self._program.pull(self._pullback, self._cotangent(cotangent)))

    def push(self, tangents: list[Array]) -> Array:
        slopes = self._program.push(
            self._pullback, np.ones(self._shape, self._dtype), self._tangents(tangents)
        )
        return _array(slopes, is_padded=bool(self._padding.positions), count=self._padding.n_rows)

    def curve(self, cotangent: Array, tangents: list[Array]) -> list[Array]:
        arguments = (self._arrays, self._cotangent(cotangent), self._tangents(tangents))
        return self._gradients(self._program.curve(self._form, *arguments))

    def _cotangent(self, cotangent: Array) -> Array:
        if self._padding.positions:
            cotangent = self._padding.padded(cotangent, 0.0)
        return cotangent.astype(self._dtype)

    def _tangents(self, tangents: list[Array]) -> list[Array]:
        padding = self._padding
        pairs = zip(self._form.varied, tangents, strict=True)
        padded = [
            padding.padded(each, 0.0) if position in padding.positions else each for position, each in pairs
        ]
        return [tangent.astype(self._program.dtype) for tangent in padded]

    def _gradients(self, tensors: list[Tensor]) -> list[Array]:
        padding = self._padding
        pairs = zip(self._form.varied, tensors, strict=True)
        return [
            _array(each, is_padded=position in padding.positions, count=padding.n_rows)
            for position, each in pairs
        ]


def _bytes_of(constant: Tensor) -> bytes:
    if jnp.issubdtype(jax.dtypes.result_type(constant), jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    return np.asarray(constant).tobytes()


def _array(tensor: Tensor, *, is_padded: bool, count: int | None) -> Array:
    array = np.asarray(tensor)
    if is_padded:
        array = array[:count]
    return array.astype(float)
