"""Arrays that a user's model can index by name as well as by position."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mfldkit._enclosures.arrays import Enclosure
from mfldkit._enclosures.duals import Dual
from mfldkit._support.checks import Array


class _ByName:
    """An array whose last axis has names. Whatever is computed from it has none."""

    _names: Sequence[str] = ()
    _labels: Mapping[int, Array] = {}

    def _plain(self) -> Any:
        raise NotImplementedError

    def keys(self) -> Sequence[str]:
        """The names, so that `**theta` works."""
        return self._names

    def __getitem__(self, key: Any) -> Any:
        plain = self._plain()
        if not isinstance(key, str):
            return plain[key]
        if key not in self._names:
            raise KeyError(f"{key!r} is not among {', '.join(self._names)}")
        column = self._names.index(key)
        if column in self._labels:
            return self._labels[column][plain[:, column].astype(int)]
        return plain.T[column]


class _NamedEnclosure(_ByName, Enclosure):
    def _plain(self) -> Enclosure:
        self.is_shared = True
        return Enclosure(self.model)


class _NamedDual(_ByName, Dual):
    def _plain(self) -> Dual:
        self.is_shared = True
        return Dual(self.value, self.slopes)


class NamedArray(_ByName, np.ndarray):
    """A plain array with names."""

    def _plain(self) -> Array:
        return self.view(np.ndarray)

    def __array_wrap__(self, array: Array, context: object = None, return_scalar: bool = False) -> Any:
        if return_scalar:
            return array[()]
        return array.view(np.ndarray)


def named(array: Any, names: Sequence[str], labels: Mapping[int, Array] | None = None) -> Any:
    """A view of `array`. By name, a column that has `labels` gives those in place of their indices."""
    if isinstance(array, Enclosure):
        view: _ByName = _NamedEnclosure(array.model)
    elif isinstance(array, Dual):
        view = _NamedDual(array.value, array.slopes)
    else:
        view = array.view(NamedArray)
    view._names = names
    view._labels = labels or {}
    return view


def checked_names(argument: str, names: object, count: int) -> tuple[str, ...]:
    """`names` as `count` different strings. One name may be given alone."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        listed = [str(names)]
    else:
        listed = [str(name) for name in names]
    if len(listed) != count or len(set(listed)) < count:
        raise ValueError(f"{argument} must give {count} different names, got {listed}")
    return tuple(listed)
