"""A design's factors: translation between points of the manifold and the user's names, levels and tables."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from mfldkit._fields.designs.names import checked_names, named
from mfldkit._fields.designs.spaces import SpaceLike, design_space, region_of
from mfldkit._fields.designs.tables import DataFrame, is_frame
from mfldkit._support.checks import Array, real_array
from mfldkit._support.pickling import StoredFunction

SettingsLike: TypeAlias = Any
"""Unchecked settings of the factors: rows, a frame, or a mapping of columns."""

# Points are sorted by their coordinates to this many decimals of the range, so that rounding errors in the
# first factor do not decide the order.
_SORTING_DECIMALS = 5


class Factors:
    """A manifold with a name for each coordinate.

    A level has three forms. On the manifold it is its index. In an array for the user it is its own value
    if the levels are numbers, and otherwise still its index. In a table it is always its label.
    """

    def __init__(
        self, space: SpaceLike, names: Sequence[str] | None, where: Callable[..., Any] | None = None
    ) -> None:
        argument = "factors"
        if is_frame(space) and names is None:
            argument = "the columns of space"
            names = list(space.columns)
            checked_names(argument, names, len(names))
        if isinstance(space, Mapping):
            if names is not None:
                raise ValueError("factors must be None when space is a mapping, whose keys name them")
            argument = "the keys of space"
            names = _names_in_keys(space)
        self.manifold, self._numeric_levels, self._labels = design_space(space)
        # A point that is a matrix has no columns for a model to read by name.
        self._is_named = names is not None and len(self.manifold.point_shape) == 1
        count = math.prod(self.manifold.point_shape)
        if names is None:
            names = _default_names(count)
        self.names = checked_names(argument, names, count)
        if where is not None:
            self.manifold = region_of(self.manifold, OfSettings("where", where, self))

    def shown(self, points: Array) -> Array:
        """Points of the manifold as an array for the user."""
        if not self._numeric_levels:
            return points
        columns = list(points.T)
        for column, levels in self._numeric_levels.items():
            columns[column] = levels[columns[column].astype(int)].astype(float)
        return np.stack(columns, axis=1)

    def model_input(self, points: Any) -> Any:
        """Points of the manifold as the x that a model gets."""
        if not self._is_named:
            return self.shown(points)
        return named(self.shown(points), self.names, self.indexed_labels)

    @property
    def indexed_labels(self) -> dict[int, Array]:
        """The levels of each column that a model's x holds as an index."""
        return {
            column: levels for column, levels in self._labels.items() if column not in self._numeric_levels
        }

    def table(self, points: Array, extra: Mapping[str, Array]) -> dict[str, Array]:
        """A column for each factor, with levels as their labels, and then the `extra` columns."""
        flat = points.reshape(len(points), -1)
        columns: dict[str, Array] = {}
        for index, name in enumerate(self.names):
            if index in self._labels:
                columns[name] = self._labels[index][flat[:, index].astype(int)]
            else:
                columns[name] = flat[:, index].copy()
        for name, column in extra.items():
            columns[_unused_heading(name, columns)] = column.copy()
        return columns

    def reading_order(self, points: Array) -> Array:
        """The indices that sort points by their first factor, then by their second, and so on."""
        flat = points.reshape(len(points), -1)
        scale = self.manifold.coordinates().scale.ravel()
        rounded = np.round(flat / np.where(scale > 0, scale, 1), _SORTING_DECIMALS)
        keys = np.concatenate([rounded, flat], axis=1)
        return np.lexsort(keys.T[::-1])  # lexsort's last key comes first

    def read(self, argument: str, given: SettingsLike) -> Array:
        """A user's settings as points in the manifold's coordinates. They may lie outside its limits."""
        shape = self.manifold.point_shape
        count = len(self.names)
        if _has_columns(given):
            given = self._rows_of_table(argument, given)
        if self._labels:
            rows = np.array(given, dtype=object, ndmin=1)
        else:
            rows = np.atleast_1d(real_array(argument, given))

        is_one_point = rows.shape == shape
        is_one_factor = rows.ndim == 1 and count == 1
        if not (rows.shape[1:] == shape or is_one_point or is_one_factor or len(rows) == 0):
            raise ValueError(
                f"{argument} must have a row of {count} factors for each point, got shape {rows.shape}"
            )
        rows = rows.reshape(-1, count).copy()
        for column in self._labels:
            rows[:, column] = [self._level_index(argument, column, entry) for entry in rows[:, column]]
        return real_array(argument, rows).reshape(len(rows), *shape)

    def read_repeats(self, given: SettingsLike) -> Array | None:
        """The column of counts or shares that `to_frame` adds, if the user's settings have one."""
        if not _has_columns(given):
            return None
        for name in ("runs", "weight"):
            heading = _unused_heading(name, self.names)
            if heading in given:
                return real_array(heading, given[heading]).ravel()
        return None

    def _rows_of_table(self, argument: str, table: SettingsLike) -> SettingsLike:
        """The factors' columns side by side. A frame is read by position if the factors have no names."""
        headings = {str(key): key for key in table.keys()}  # noqa: SIM118 (a frame need not iterate so)
        missing = [name for name in self.names if name not in headings]
        if missing and (self._is_named or isinstance(table, Mapping)):
            raise ValueError(f"{argument} has no column {missing[0]!r}")
        if missing:
            return table
        columns = []
        for index, name in enumerate(self.names):
            column = table[headings[name]]
            if index not in self._labels:  # as objects, dates in nanoseconds would become integers
                column = real_array(f"{argument}[{name!r}]", column)
            columns.append(np.array(column, dtype=object, ndmin=1))
        if len({column.shape for column in columns}) > 1:
            raise ValueError(f"{argument} has columns of different lengths")
        return np.stack(columns, axis=1).reshape(-1, *self.manifold.point_shape)

    def _level_index(self, argument: str, column: int, entry: SettingsLike) -> int:
        """The index of a level that is given by its label, or by its index where arrays show it so."""
        levels = self._labels[column].tolist()
        is_index = column not in self._numeric_levels and entry in range(len(levels))
        # A float comes from an array such as `Design.points`, so it is an index even if it equals a label.
        if is_index and isinstance(entry, float):
            return int(entry)
        if entry in levels:
            return levels.index(entry)
        if is_index:
            return int(entry)
        raise ValueError(f"{argument} has {entry!r} for {self.names[column]}, whose levels are {levels}")


class OfSettings:
    """A user's function of x, as a function of the manifold's points."""

    def __init__(self, name: str, function: Callable[..., Any], factors: Factors) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function of x, got {type(function).__name__}")
        self._function = StoredFunction(name, function)
        self._factors = factors

    def __call__(self, points: Array) -> Any:
        return self._function(self._factors.model_input(points))


def as_frame(columns: dict[str, Array]) -> DataFrame:
    """A table as a pandas frame."""
    try:
        import pandas
    except ImportError:
        raise ImportError("to_frame needs pandas: pip install 'mfldkit[pandas]'") from None
    return pandas.DataFrame(columns)


def _names_in_keys(space: Mapping[str | tuple[str, ...], SpaceLike]) -> list[str]:
    """A key is one factor's name, or a tuple with a name for each coordinate of a manifold."""
    names: list[str] = []
    for key in space:
        if isinstance(key, tuple):
            names.extend(key)
        else:
            names.append(key)
    return names


def _default_names(count: int) -> list[str]:
    if count == 1:
        return ["x"]
    return [f"x[{index}]" for index in range(count)]


def _unused_heading(name: str, taken: Container[str]) -> str:
    """`name`, with a prefix if a factor has it already: body weight is a common factor."""
    while name in taken:
        name = f"design {name}"
    return name


def _has_columns(given: SettingsLike) -> bool:
    """Whether `given` is a mapping or a frame. A pandas series has keys too, but one dimension."""
    return hasattr(given, "keys") and getattr(given, "ndim", 2) == 2
