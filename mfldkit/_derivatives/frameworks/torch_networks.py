"""The networks that a PyTorch function uses: finding them, and running them without changing them.

A lambda, a partial or a compiled wrapper hides its network, so networks are found by following references
from the function. For the length of one call they are in evaluation mode, and then all is put back.
"""

import functools
import gc
import site
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch

from mfldkit._derivatives import context

_LIBRARY_FOLDERS = (
    "<frozen",
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)

# A second thread would take the borrowed state for the user's, and put that back.
_borrowing = threading.RLock()


class Networks:
    """The modules within reach of a function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._modules: list[Any] | None = None
        self._writes_buffers = False

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Inside, the modules are in evaluation mode, and write to copies of their buffers."""
        # The solver's many batches rely on what the trial found. Before another call, much may change.
        is_routine = context.n_points.get() is not None and context.trial.get() is None
        with ExitStack() as undo:
            with _borrowing:
                if self._modules is None or not is_routine:
                    self._modules = _modules_in_reach(self._function)
                    is_routine = False
            if self._modules:
                undo.enter_context(_borrowing)
            for module in self._modules:
                _stop_training(module, undo)
                if self._writes_buffers or not is_routine:
                    self._lend_copies(module._buffers, undo)
            yield

    def _lend_copies(self, buffers: Any, undo: ExitStack) -> None:
        def put_back(name: str, original: torch.Tensor) -> None:
            used = buffers[name]
            buffers[name] = original
            self._writes_buffers |= used is None or used._version > 0 or not _are_equal(used, original)

        for name, original in list(buffers.items()):
            if original is not None:
                undo.callback(put_back, name, original)
                buffers[name] = original.clone()


def _are_equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.layout == torch.strided and torch.equal(left, right)


def _stop_training(module: Any, undo: ExitStack) -> None:
    """Set the flag alone, since a class's own `train` may do anything, such as to merge weights."""
    if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        raise ValueError(
            f"a call would create the weights of the {type(module).__name__}; call it once yourself"
        )
    if hasattr(module, "training"):  # frozen TorchScript has no mode
        undo.callback(setattr, module, "training", module.training)
        # cuDNN differentiates a recurrent layer only in training mode, which without dropout is no different.
        module.training &= isinstance(module, torch.nn.RNNBase) and not module.dropout


def _modules_in_reach(function: Callable[..., Any]) -> list[Any]:
    """Each pass may meet code that names more attributes, which the next pass follows too."""
    names = {"__call__", "forward"}
    while True:
        n_names = len(names)
        reached: dict[int, Any] = {}
        pending: list[Any] = [function]
        while pending:
            item = pending.pop()
            if id(item) not in reached:
                reached[id(item)] = item
                pending.extend(_references(item, names))
        if len(names) == n_names:
            return [item for item in reached.values() if issubclass(type(item), torch.nn.Module)]


def _references(item: Any, names: set[str]) -> Iterable[Any]:
    """What a call may get from `item`. The user's code adds the attributes that it reads to `names`."""
    kind = type(item)
    if kind is FunctionType:
        own_names = _names_in(item.__code__)
        outside = _named(item.__globals__, own_names)
        if item.__code__.co_filename.startswith(
            _LIBRARY_FOLDERS
        ):  # its helpers lead through the whole library
            outside = [value for value in outside if issubclass(type(value), torch.nn.Module)]
        else:
            names |= own_names
        return [*outside, item.__closure__, item.__defaults__, item.__kwdefaults__]
    if kind is torch.ScriptMethod:
        return [torch.jit._recursive.wrap_cpp_module(item.owner)]
    if issubclass(kind, type):
        return [value for base in item.__mro__ for value in _named(vars(base), names)]
    if issubclass(kind, torch.jit.ScriptModule):  # it keeps its layers in an object of its own
        return [*item.children(), *gc.get_referents(item)]
    if callable(item) or issubclass(kind, dict | list | tuple) or not kind.__dictoffset__:
        # Numbers, text and NumPy's arrays are not tracked, and hold no module.
        return [each for each in gc.get_referents(item) if gc.is_tracked(each) or callable(each)]
    return [kind, *_named(vars(item), names)]


def _named(namespace: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
    return [namespace[name] for name in namespace.keys() & names]


@functools.lru_cache
def _names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that `code` reads, with its text constants, which `getattr` may be given."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    texts = [constant for constant in code.co_consts if isinstance(constant, str)]
    return frozenset(code.co_names).union(texts, *inner)
