"""Kernels: functions that numba compiles, and that Python runs as they stand while compiling would not pay.

Machine code that is in memory or on disk (machine_code.py) is always used. Compiling it takes far longer than
one small image does without it. So that is put off inside `compiling_put_off`, and under a near deadline.
"""

import contextvars
import functools
import math
import time
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np

from mfldkit._support.deadline import seconds_left

_Function = TypeVar("_Function", bound=Callable[..., Any])

_COMPILING_SECONDS = 60  # a generous limit on what one kernel takes
_PUT_OFF_SECONDS = 5  # of work: an image that needs more is not small

_put_off_until: contextvars.ContextVar[float] = contextvars.ContextVar("put_off_until", default=-math.inf)


class Kernel:
    """A function with its machine code. Python and other kernels can both call it."""

    any_ran_uncompiled = False

    def __init__(self, function: Callable[..., Any], stand_in: Callable[..., Any] | None = None) -> None:
        from mfldkit._fields.images.machine_code import MachineCode  # numba is slow to import

        functools.update_wrapper(self, function)
        self._function = function
        self._stand_in = stand_in
        self._machine_code = MachineCode(function, may_compile=_may_compile)
        self._was_missing = False

    def __call__(self, *arguments: Any) -> Any:
        if not self._was_missing or _may_compile():
            try:
                result = self._machine_code.run(*arguments)
            except self._machine_code.Missing:
                self._was_missing = True
            else:
                self._was_missing = False
                return result
        Kernel.any_ran_uncompiled = True
        with np.errstate(all="ignore"):  # machine code warns of nothing either
            return self.uncompiled(*arguments)

    @functools.cached_property
    def uncompiled(self) -> Callable[..., Any]:
        """The kernel in plain Python. So are the kernels that it calls."""
        if self._stand_in is not None:
            return self._stand_in
        code = self._function.__code__
        names = dict(self._function.__globals__)
        for name in code.co_names:
            if isinstance(names.get(name), Kernel):
                names[name] = names[name].uncompiled
        return types.FunctionType(code, names)

    @property
    def _numba_type_(self) -> Any:
        """What numba sees when it compiles a call of this kernel."""
        return self._machine_code.numba_type


def compiled(function: _Function) -> _Function:
    """The function as a kernel. Its arguments are positional."""
    return cast(_Function, Kernel(function))


def compiled_instead_of(stand_in: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """`compiled`, for loops over pixels. Python would take too long over them, and runs `stand_in`."""
    return functools.partial(cast(Any, Kernel), stand_in=stand_in)


def uncompiled(kernel: _Function) -> _Function:
    """A kernel in plain Python, for a stand-in to call."""
    return cast(_Function, cast(Kernel, kernel).uncompiled)


@contextmanager
def compiling_put_off() -> Iterator[None]:
    """Compile nothing during the first seconds of the work inside, unless this process has done so before."""
    until = -math.inf if Kernel.any_ran_uncompiled else time.thread_time() + _PUT_OFF_SECONDS
    token = _put_off_until.set(until)
    try:
        yield
    finally:
        _put_off_until.reset(token)


def _may_compile() -> bool:
    return time.thread_time() >= _put_off_until.get() and seconds_left() > _COMPILING_SECONDS
