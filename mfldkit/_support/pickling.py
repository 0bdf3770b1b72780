"""Pickling the part of a result that holds a user's code, so that a failure there loses none of the numbers.

The part is pickled apart from its owner, in two ways. cloudpickle writes out the code of a lambda, a closure
or a script's function, which is what another process needs, but only the same version of Python can run that
code. `pickle` writes a function's name, which serves any Python that can import it.
"""

import contextlib
import pickle
import sys
from collections.abc import Callable
from typing import Any, Generic, NoReturn, Self, TypeVar

import cloudpickle

Part = TypeVar("Part")

_THIS_PYTHON = sys.implementation.cache_tag


class Lost:
    """Stands in for a part that did not survive pickling, and says so when it is used."""

    _name = "problem"  # older pickles hold no name

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return (
            f"this needs the {self._name}, which was lost in pickling: its code could not be stored, or "
            "cannot be loaded here. Define functions at the top level of a module that can be imported"
        )

    def __call__(self) -> NoReturn:
        raise ValueError(repr(self))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # pickle, copy and notebooks probe for such names
            raise AttributeError(name)
        raise ValueError(repr(self))


class Stored(Generic[Part]):
    """A part that goes into a pickle if it can, and else comes back as `Lost`. Copies share it."""

    def __init__(self, name: str, part: Part) -> None:
        self._name = name
        self.part: Part | Lost = part

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        by_name = _pickled(pickle.dumps, self.part)
        by_value = _pickled(cloudpickle.dumps, self.part)
        if by_value == by_name:
            return self._name, by_name
        return self._name, by_name, by_value, _THIS_PYTHON

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._name, *pickles = state
        part = unpickled(*pickles)
        self.part = Lost(self._name) if part is None or isinstance(part, Lost) else part


class StoredFunction(Stored[Callable[..., Any]]):
    """A user's function, whose arguments and output are unchecked. If it was lost, only calling it fails."""

    def __call__(self, *arguments: Any) -> Any:
        return self.require()(*arguments)

    def require(self) -> Callable[..., Any]:
        """The function, or an error if it was lost."""
        if isinstance(self.part, Lost):
            raise ValueError(repr(self.part))
        return self.part


def unpickled(by_name: bytes | None, by_value: bytes | None = None, python: str | None = None) -> Any:
    """The part in the first of its pickles that loads here, or else `Lost`."""
    # The code comes first, because in another script the name may stand for another function.
    usable = [by_value, by_name] if python == _THIS_PYTHON else [by_name]
    for content in filter(None, usable):
        with contextlib.suppress(Exception):  # an import can fail in any way
            return pickle.loads(content)
    return Lost("problem")


def can_be_stored(part: object) -> bool:
    """Whether `Stored` would keep the part."""
    return _pickled(cloudpickle.dumps, part) is not None


def _pickled(dumps: Callable[..., bytes], part: object) -> bytes | None:
    try:
        return dumps(part, protocol=pickle.HIGHEST_PROTOCOL)
    except Exception:  # a user's object can refuse in any way
        return None
