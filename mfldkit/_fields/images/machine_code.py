"""A kernel's machine code, which numba makes, and a cache of it on disk that can cost nothing but time.

numba's own cache looks only at the kernel's file, although the code holds that of every kernel that it calls.
It also trusts whatever it reads. Here each file starts with a digest of its content and of all that the code
was made from, so a file that is stale, damaged or foreign is passed over, and is then written anew.
"""

import contextlib
import functools
import hashlib
import inspect
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, serialize

# Sums may be reordered, which lets them use vector instructions. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}

# By name. They are read on import, because an upgrade may replace the files under a running process.
_kernel_modules: dict[str, bytes] = {}


class MachineCode:
    """`run` calls the compiled function. It raises `Missing` if it has to compile, but may not."""

    class Missing(Exception):
        """There is no machine code for these arguments."""

    def __init__(self, function: Callable[..., Any], may_compile: Callable[[], bool]) -> None:
        self.run = numba.njit(**_OPTIONS)(function)
        if not numba.config.DISABLE_JIT:
            self.run._cache = _Cache(function, may_compile)

    @property
    def numba_type(self) -> Any:
        """The type of the compiled function."""
        return numba.typeof(self.run)


class _Cache(caching.NullCache):  # type: ignore[misc,unused-ignore]
    """numba asks this before it compiles, and tells it afterwards."""

    def __init__(self, function: Callable[..., Any], may_compile: Callable[[], bool]) -> None:
        self._function = function
        self._may_compile = may_compile
        self._folder: Path | None = None
        with contextlib.suppress(OSError, RuntimeError):  # no source, or no folder to which numba may write
            _kernel_modules.setdefault(function.__module__, Path(inspect.getfile(function)).read_bytes())
            self._files = caching.CompileResultCacheImpl(function)
            self._folder = Path(self._files.locator.get_cache_path())

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(OSError):
            path, origin = self._entry(signature, context)
            digest, _, content = path.read_bytes().partition(b"\n")
            if digest == _digest(origin + content):
                context.refresh()
                return self._files.rebuild(context, pickle.loads(content))
        is_for_a_caller = len(context.typing_context.callstack) > 0  # which is being compiled, and needs it
        if not (is_for_a_caller or self._may_compile()):
            raise MachineCode.Missing
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            path, origin = self._entry(signature, result.target_context)
            content = serialize.dumps(self._files.reduce(result))
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(uuid.uuid4().hex)
            try:
                draft.write_bytes(_digest(origin + content) + b"\n" + content)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def _entry(self, signature: Any, context: Any) -> tuple[Path, bytes]:
        """The file for these types on this processor, and all that its code is made from."""
        if self._folder is None:
            raise OSError("there is no folder for the cache")
        name = f"{self._function.__module__.rpartition('.')[2]}.{self._function.__name__}"
        fields = [getattr(kind, "fields", None) for kind in signature]
        target = repr(
            (name, signature, fields, sys.implementation.cache_tag, context.codegen().magic_tuple())
        )
        origin = (target, numba.__version__, np.__version__, _sources(self._function.__module__))
        return self._folder / f"{name}-{_digest(target.encode()).decode():.16}.kernel", repr(origin).encode()


@functools.cache
def _sources(module: str) -> bytes:
    """A digest of the module, of those whose kernels it can reach, and of the constants that they import."""
    parts = [repr(_OPTIONS | {"fastmath": sorted(_OPTIONS["fastmath"])}).encode()]
    reached = [module]
    for name in reached:
        parts.append(_kernel_modules[name])
        for value in vars(sys.modules[name]).values():
            home = getattr(value, "__module__", None)
            if isinstance(value, int | float | tuple):
                parts.append(repr(value).encode())
            elif home in _kernel_modules and home not in reached:
                reached.append(home)
    return _digest(b"\n".join(parts))


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
