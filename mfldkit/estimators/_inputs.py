"""Checks of an estimator's arguments, beyond those that scikit-learn makes."""

import math
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import issparse

from mfldkit.interfaces import Array, on_host, real_array, require_memory, sample_weights

Unchecked: TypeAlias = Any
"""Whatever a user passed, such as a list, a data frame, a sparse matrix or a splitter."""

Seed: TypeAlias = int | np.random.Generator | np.random.RandomState | None


def require_unmasked_and_small(name: str, data: Unchecked, copies: int) -> None:
    """Refuse what scikit-learn would unmask in silence, and data whose dense copies exceed the memory."""
    if np.ma.is_masked(data):
        raise ValueError(f"{name} has masked entries; fill or drop them")
    if shape := getattr(data, "shape", None):
        require_memory(f"{name} of shape {tuple(shape)}", 8.0 * copies * math.prod(shape))


def require_numbers(name: str, data: Unchecked) -> None:
    """Refuse text and dates, which scikit-learn would parse, or count in whatever unit they have."""
    if issparse(data):
        return
    parts = {name: data}
    if hasattr(data, "dtypes") and hasattr(data, "columns"):  # a frame of pandas or polars
        parts = {f"column {heading!r} of {name}": data[heading] for heading in data.columns}
    for label, part in parts.items():
        if np.asarray(part).dtype.kind in "OUSTMm":
            real_array(label, part)


def require_no_nan_label(y: Unchecked) -> None:
    """Beside texts in a list, NumPy would turn a NaN into the text "nan", which looks like a class."""
    if not isinstance(y, list | tuple):
        return
    if any(isinstance(label, float) and math.isnan(label) for label in np.array(y, object).flat):
        raise ValueError("y has missing labels (NaN)")


def relative_weights(sample_weight: Unchecked, count: int) -> Array:
    """`sample_weight` as `count` non-negative numbers below 1."""
    weights = sample_weights(sample_weight, present=np.ones(count, bool))
    # Only ratios matter. Dividing by a power of two keeps them exact, and their sums finite.
    _, exponent = np.frexp(weights.max())
    return np.ldexp(weights, -exponent)


def checked_groups(groups: Unchecked, count: int) -> Array | None:
    """The label of each row's group, (count,), or None without groups."""
    if groups is None:
        return None
    labels = np.asarray(on_host(groups))
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"groups must hold one label for each of {count} rows, got shape {labels.shape}")
    try:
        np.unique(labels)
        has_missing = np.ma.is_masked(groups) or (labels != labels).any()
    except TypeError as error:
        raise ValueError(f"groups has missing labels, or labels that do not sort: {error}") from None
    if has_missing:
        raise ValueError("groups has missing labels")
    return labels.ravel()


def dense(array: Unchecked) -> Array:
    return array.toarray() if issparse(array) else array


def generator(random_state: Seed) -> np.random.Generator:
    """A Generator from any of scikit-learn's or NumPy's kinds of seed."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(np.iinfo(np.int32).max)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError):
        raise ValueError(
            f"random_state must be None, a seed from 0, a Generator or a RandomState, got {random_state!r}"
        ) from None
