"""Warnings that point at the user's own line, and filters that hold for one thread and leave nothing behind.

`warnings.catch_warnings` swaps the process's whole list of filters, so threads that overlap restore each
other's lists. Here a block adds one entry, which matches in its own thread alone, and takes it out again.
"""

import contextlib
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Literal

_OWN_PACKAGES = ("mfldkit", "mfldkit_plugins")
_NO_MESSAGE = re.compile("(?!)")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the innermost line that is not this library's or its built-in plugins'."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _OWN_PACKAGES:
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def ignoring(category: type[Warning] = Warning, *, message: str = "") -> AbstractContextManager[None]:
    """Ignore the calling thread's warnings of `category` inside a `with` block.

    Only those are ignored whose start matches the regular expression `message`.
    Unlike `warnings.catch_warnings`, this is safe when several threads use it at once.
    """
    return _filtering("ignore", category, message)


def raising(category: type[Warning]) -> AbstractContextManager[None]:
    """Turn the calling thread's warnings of `category` into errors inside a `with` block."""
    return _filtering("error", category, "")


class _ThreadPattern(threading.local):
    """Stands for a filter's pattern. It matches nothing, except in a thread that has set its `match`."""

    # Python code here would let another thread shift the list of filters while it is being read.
    match: Callable[[str], object] = _NO_MESSAGE.match
    # Libraries that hand the filters to their workers read this, or pickle the entry.
    pattern = _NO_MESSAGE.pattern

    def __reduce__(self) -> tuple[Callable[[str], re.Pattern[str]], tuple[str]]:
        return re.compile, (self.pattern,)


@contextlib.contextmanager
def _filtering(action: Literal["ignore", "error"], category: type[Warning], message: str) -> Iterator[None]:
    if getattr(sys.flags, "context_aware_warnings", False):  # each thread then has its own filters
        with warnings.catch_warnings():
            warnings.filterwarnings(action, message, category)
            yield
        return

    pattern = _ThreadPattern()
    pattern.match = re.compile(message).match
    entry = (action, pattern, category, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    if action == "error":
        # A warning that was shown once is otherwise dropped before any filter sees it.
        warnings._filters_mutated()  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del pattern.match
        # Another thread's `catch_warnings` may have put a copy of the list in its place.
        holders: list[Any] = [filters, warnings.filters]
        for holder in holders:
            with contextlib.suppress(ValueError):
                holder.remove(entry)
