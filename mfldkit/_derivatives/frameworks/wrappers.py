"""`from_torch` and `from_jax`."""

import importlib.util
from collections.abc import Callable
from typing import Any

from mfldkit._derivatives.frameworks import operation
from mfldkit._derivatives.frameworks.backend import Backend


def from_torch(function_or_module: Callable[..., Any]) -> Callable[..., Any]:
    """Use a PyTorch function or module wherever mfldkit takes a function, with exact derivatives.

    The result maps NumPy arrays to a NumPy array, and may be called inside `autograd.numpy` code.

    A module gets tensors with the dtype and device of its parameters. A function gets float64 tensors, or
    float32 ones if it refuses those. Every network in use runs in evaluation mode, and is left unchanged.

    Args:
        function_or_module: From one or more tensors to one tensor, which may be complex.
    """
    _require("torch", function_or_module)
    from mfldkit._derivatives.frameworks.torch_backend import TorchBackend

    return _Wrapped(from_torch, function_or_module, TorchBackend(function_or_module))


def from_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """Use a JAX function wherever mfldkit takes a function, with exact derivatives.

    The result maps NumPy arrays to a NumPy array, and may be called inside `autograd.numpy` code.

    The function is compiled if it can be, and then runs in double precision. It keeps the precision that
    JAX is set to if it refuses doubles, or draws random numbers, which would be others in double precision.

    Args:
        function: From one or more arrays to one array, which may be complex.
    """
    _require("jax", function)
    from mfldkit._derivatives.frameworks.jax_backend import JaxBackend

    return _Wrapped(from_jax, function, JaxBackend(function))


def _require(package: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"from_{package} takes a function, got {function!r}")
    if isinstance(function, _Wrapped):
        raise TypeError(f"from_{package} got a function that is already wrapped: {function!r}")
    if importlib.util.find_spec(package) is None:
        raise ImportError(f"from_{package} needs {package}: pip install 'mfldkit[{package}]'")


class _Wrapped:
    """A framework's function as a function of NumPy arrays."""

    def __init__(self, wrapper: Callable[..., Any], function: Callable[..., Any], backend: Backend) -> None:
        self._wrapper = wrapper
        self._function = function
        self._backend = backend

    def __call__(self, *arguments: Any) -> Any:
        return operation.apply(self._backend, arguments)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Callable[..., Any]]]:
        return self._wrapper, (self._function,)

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        return f"{self._wrapper.__name__}({name})"
