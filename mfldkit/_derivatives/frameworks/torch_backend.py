"""A function or module of PyTorch, with its derivatives by `torch.autograd.grad`.

That function leaves the parameters' `.grad` alone. J v is the derivative of Jᵀ c in c, so every derivative
comes from the graph of one forward pass.

Source: PyTorch's documentation of `torch.autograd.grad`, and of `torch.autograd.functional.jvp` for J v.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from mfldkit._derivatives.frameworks.backend import Call, Tensor, call_with_names
from mfldkit._derivatives.frameworks.torch_networks import Networks
from mfldkit._support.checks import Array, on_host

# How PyTorch's errors speak of a float64 tensor that meets a float32 one, or a device without float64.
_REFUSES_DOUBLE = re.compile("double|float64|dtype", re.IGNORECASE)


class TorchBackend:
    """Gives a module tensors like its parameters. A function gets double precision if it takes that."""

    title = "torch"

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._networks = Networks(function)
        self._dtype = torch.float64

    def evaluate(self, call: Call) -> "_TorchEvaluation":
        # Copies of buffers that are made in inference mode could not enter a graph.
        with _recording(bool(call.varied)), self._networks.borrowed():
            return self._evaluation(call)

    def _evaluation(self, call: Call) -> "_TorchEvaluation":
        function = self._function
        owner = getattr(function, "__self__", function)
        if isinstance(owner, torch.nn.Module):
            for tensor in itertools.chain(owner.parameters(), owner.buffers()):
                if tensor.is_floating_point():
                    return _TorchEvaluation(function, call, tensor.dtype, tensor.device)

        device = torch.get_default_device()
        try:
            return _TorchEvaluation(function, call, self._dtype, device)
        except (RuntimeError, TypeError, ValueError) as error:
            if self._dtype == torch.float32 or not _REFUSES_DOUBLE.search(str(error)):
                raise
        evaluation = _TorchEvaluation(function, call, torch.float32, device)
        self._dtype = torch.float32
        return evaluation


@contextmanager
def _recording(is_on: bool) -> Iterator[None]:
    """Record a graph or not, whatever mode the caller is in, and without the caller's `torch.autocast`."""
    # The public switch for autocast serves one kind of device, but a function may use any.
    with torch.inference_mode(False), torch.set_grad_enabled(is_on), torch._C._DisableAutocast():
        yield


class _TorchEvaluation:
    def __init__(self, function: Callable[..., Any], call: Call, dtype: Any, device: Any) -> None:
        tensors = [_tensor(array, dtype, device) for array in call.arrays]
        self._inputs = [tensors[position].requires_grad_() for position in call.varied]
        for position in call.varied:  # so that the function may edit its argument
            tensors[position] = tensors[position].clone()
        output = call_with_names(function, tensors, call.names)
        if not isinstance(output, torch.Tensor):
            raise TypeError(f"a function in from_torch must return a tensor, got {type(output).__name__}")
        self.is_complex: bool = output.is_complex()
        if self.is_complex:
            output = torch.view_as_real(output.resolve_conj())
        self._output = output
        self.values = _array(output)
        dtypes = [dtype, output.dtype] if output.is_floating_point() else [dtype]
        self.rounding: float = max(torch.finfo(each).eps for each in dtypes) / 2

    def pull(self, cotangent: Array) -> list[Array]:
        with _recording(False):
            gradients = _gradients([self._output], self._inputs, [_like(self._output, cotangent)])
        return [_array(gradient) for gradient in gradients]

    def push(self, tangents: list[Array]) -> Array:
        with _recording(True):
            cotangent = torch.ones_like(self._output).requires_grad_()
            (slopes,) = self._through_gradients(cotangent, tangents, [cotangent])
        return slopes

    def curve(self, cotangent: Array, tangents: list[Array]) -> list[Array]:
        with _recording(True):
            return self._through_gradients(_like(self._output, cotangent), tangents, self._inputs)

    def _through_gradients(
        self, cotangent: Tensor, tangents: list[Array], inputs: list[Tensor]
    ) -> list[Array]:
        """The gradients of ⟨Jᵀ c, v⟩ in `inputs`."""
        gradients = _gradients([self._output], self._inputs, [cotangent], create_graph=True)
        vectors = [_like(gradient, tangent) for gradient, tangent in zip(gradients, tangents, strict=True)]
        return [_array(response) for response in _gradients(gradients, inputs, vectors)]


def _gradients(
    outputs: list[Tensor], inputs: list[Tensor], cotangents: list[Tensor], create_graph: bool = False
) -> list[Tensor]:
    """The gradients of Σ ⟨cotangent, output⟩, which are zero where nothing depends on an input."""
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [torch.zeros_like(tensor) for tensor in inputs]
    used, vectors = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(
        used, inputs, vectors, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return list(gradients)


def _tensor(array: Array, dtype: Any, device: Any) -> Tensor:
    """A copy of `array`, with its real or complex numbers in the precision of `dtype`."""
    tensor = torch.from_numpy(np.array(array, order="C"))
    # It is converted before it moves, since Apple's GPU has no float64.
    if tensor.is_complex():
        tensor = tensor.to(torch.promote_types(dtype, torch.complex64))
    elif tensor.is_floating_point():
        tensor = tensor.to(dtype)
    return tensor.to(device)


def _like(tensor: Tensor, array: Array) -> Tensor:
    return _tensor(array, tensor.dtype, tensor.device)


def _array(tensor: Tensor) -> Array:
    return np.array(on_host(tensor), dtype=float)
