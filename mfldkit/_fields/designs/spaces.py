"""From the `space` argument, in any of its forms, to a manifold."""

import math
import numbers
from collections.abc import Callable, Mapping, Set, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mfldkit._derivatives.functions import PointFunction
from mfldkit._fields.designs.tables import is_frame, read_candidates
from mfldkit._interfaces.manifold import MOST_LISTED, Manifold
from mfldkit._model import registry
from mfldkit._support.checks import Array, real_array
from mfldkit_plugins.manifolds import Box, Candidates, Categorical, Product, Region

SpaceLike: TypeAlias = Any
"""Unchecked: a (lower, upper) pair, some levels, a manifold, a list or mapping of those, or a frame."""

RUNS_HINT = "if the rows of space are candidate runs, pass pandas.DataFrame(space)"


class DesignSpace(NamedTuple):
    """A bounded manifold, on which a level is held as its index."""

    manifold: Manifold
    numeric_levels: dict[int, Array]
    """The levels of each column that the user gave as plain numbers."""
    labels: dict[int, Array]
    """The levels of every categorical column."""


def design_space(space: SpaceLike) -> DesignSpace:
    """The product of the parts of `space`. Errors name the part at fault as the user wrote it."""
    if is_frame(space):
        table = read_candidates(space)
        return DesignSpace(Candidates(table.points), {}, table.labels)
    if _looks_like_runs(space):
        raise ValueError(
            f"space is an array of shape {space.shape}, but its rows do not all rise, as each factor's "
            f"range or levels would; {RUNS_HINT}, and if they are factors, a list"
        )
    parts = _named_parts(space)
    if not parts:
        raise ValueError("space must have at least one factor")
    if all(_is_interval(part) for part in parts.values()):
        lower, upper = np.transpose([_checked_interval(name, part) for name, part in parts.items()])
        return DesignSpace(Box(lower, upper), {}, {})

    manifolds: list[Manifold] = []
    numeric_levels: dict[int, Array] = {}
    for name, part in parts.items():
        if is_frame(part):
            raise TypeError(f"{name} is a table, which must be the whole space; cross it with the rest first")
        if _is_interval(part):
            manifolds.append(Box(*_checked_interval(name, part)))
        elif _is_collection(part):
            levels = sorted(part) if isinstance(part, Set) else list(part)
            if all(isinstance(level, numbers.Real) for level in levels):
                column = sum(math.prod(earlier.point_shape) for earlier in manifolds)
                numeric_levels[column] = real_array(name, levels).copy()
            manifolds.append(_categorical(name, levels))
        else:
            manifolds.append(_adopted(name, part))

    manifold = manifolds[0] if len(manifolds) == 1 else Product(manifolds)
    if manifold.is_confined or not manifold.is_compact:
        raise ValueError("space must be bounded: without limits, no design is optimal")
    return DesignSpace(manifold, numeric_levels, level_labels(manifold))


def columns_as_runs(space: SpaceLike) -> int:
    """The common length of the rows of a list or an array, which could then be a table of runs; else 0."""
    if not isinstance(space, list | tuple | np.ndarray) or not np.iterable(space):
        return 0
    lengths = {len(row) if isinstance(row, list | tuple | np.ndarray) else 0 for row in space}
    return lengths.pop() if len(lengths) == 1 else 0


def region_of(manifold: Manifold, where: Callable[[Array], Array]) -> Manifold:
    """The part of a space where the margins are at least 0. That of a finite space is a list again."""
    listed = manifold.all_points(MOST_LISTED)
    if listed is None:
        return Region(manifold, where)
    margins = PointFunction("where", where, manifold)(listed)
    is_yes_or_no = np.isin(margins, (0, 1)).all(axis=0)
    if np.asarray(where(listed[:2].copy())).dtype != bool:
        is_yes_or_no &= margins.any(axis=0)
    margins = margins - is_yes_or_no  # False is outside
    is_inside = (margins >= 0).all(axis=1)
    if not is_inside.any():
        raise ValueError(
            f"where leaves an empty region: none of the {len(listed):,} points of space passes. It must be "
            "True or at least 0 for the points to keep; check its sign, or loosen it"
        )
    return Candidates(listed[is_inside])


def level_labels(manifold: Manifold) -> dict[int, Array]:
    """The levels of each categorical column of a manifold's points."""
    if isinstance(manifold, Categorical):
        if all(isinstance(level, numbers.Real) for level in manifold.levels):
            return {0: np.array(manifold.levels)}
        return {0: np.fromiter(manifold.levels, dtype=object)}
    labels: dict[int, Array] = {}
    if isinstance(manifold, Product):
        first_column = 0
        for factor in manifold.factors:
            for column, levels in level_labels(factor).items():
                labels[first_column + column] = levels
            first_column += math.prod(factor.point_shape)
    return labels


def _named_parts(space: SpaceLike) -> dict[str, SpaceLike]:
    """The intervals, lists of levels and manifolds in `space`, by the names that errors give them."""
    if isinstance(space, Mapping):
        return {f"space[{key!r}]": part for key, part in space.items()}
    if _is_interval(space) or not _is_collection(space):
        return {"space": space}
    if not isinstance(space, Set):
        space = list(space)
    if _is_one_factors_levels(space):
        return {"the levels in space": space}
    return {f"space[{index}]": part for index, part in enumerate(space)}


def _looks_like_runs(space: SpaceLike) -> bool:
    """Whether `space` is a tall array of numbers whose rows do not all rise, as ranges and levels would."""
    if not (isinstance(space, np.ndarray) and space.ndim == 2 and space.dtype.kind in "iuf"):
        return False
    n_rows, n_columns = space.shape
    rows_rise = n_columns > 1 and (space[:, 1:] > space[:, :-1]).all()
    return n_rows > n_columns and not rows_rise


def _is_collection(part: SpaceLike) -> bool:
    return np.iterable(part) and not isinstance(part, str)


def _is_interval(part: SpaceLike) -> bool:
    """Whether `part` is two numbers in order. A factor with two numeric levels needs a set."""
    if not np.iterable(part) or isinstance(part, Set | Mapping):
        return False
    return isinstance(part, Sized) and len(part) == 2 and all(isinstance(end, numbers.Real) for end in part)


def _is_one_factors_levels(space: Set[object] | list[object]) -> bool:
    """Whether a whole space is a set, or a list of numbers or of labels."""
    if not space:
        return False
    return isinstance(space, Set) or all(isinstance(level, numbers.Real | str) for level in space)


def _checked_interval(name: str, part: SpaceLike) -> Array:
    ends = real_array(name, part)
    if not ends[0] < ends[1]:
        raise ValueError(f"{name} must be (lower, upper) with lower below upper, got {ends.tolist()}")
    return ends


def _categorical(name: str, levels: list[object]) -> Categorical:
    try:
        n_distinct = len(set(levels))
    except TypeError:
        raise TypeError(f"{name} must have numbers or labels as its levels, got {levels}") from None
    if not levels or n_distinct < len(levels):
        raise ValueError(f"{name} must have one or more distinct levels, got {levels}")
    return Categorical(levels)


def _adopted(name: str, part: SpaceLike) -> Manifold:
    """A manifold of ours or of pymanopt's, or one given by its name."""
    try:
        return registry.manifold(part)
    except TypeError:
        kinds = "a (lower, upper) pair, a list of levels or a manifold"
        raise TypeError(f"{name} must give each factor {kinds}, got {part!r}") from None
