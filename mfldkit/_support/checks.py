"""Argument checks whose errors name the argument and its fault."""

import functools
import math
import numbers
import os
import sys
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_FLOAT_BYTES = 8
# Text, records, dates and durations, which NumPy would turn into numbers.
_NOT_NUMBERS = (str, bytes, np.void, np.datetime64, np.timedelta64)
# An integer up to this size can still be raised to a small power, as a float, in an estimate of memory.
_LARGEST_INTEGER = 1e50
# Where the system does not tell its memory, only sizes beyond any workstation are refused.
_ASSUMED_MEMORY = 2**40
_CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")


def real_array(name: str, value: Any, *, ndim: int | tuple[int, ...] | None = None) -> Array:
    """Return `value` as a finite, contiguous float64 array, which may share its memory.

    `ndim` gives the numbers of dimensions that are allowed. Errors call the value `name`.
    """
    array = _float_array(name, value)
    if isinstance(ndim, int):
        ndim = (ndim,)
    if ndim is not None:
        array = _with_dimensions(name, array, ndim)
    finite = np.isfinite(array)
    if not finite.all():
        first = tuple(int(i) for i in np.unravel_index(finite.argmin(), array.shape))
        hint = f". If {name} has missing entries, fill or drop them" if np.isnan(array[first]) else ""
        raise ValueError(f"{name} must be finite, but holds {array[first]} at index {first}{hint}")
    return array


# PyTorch and Dask are optional and slow to import, so their arrays are recognised by a method.
def is_tensor(value: Any) -> bool:
    """Return whether `value` is a PyTorch tensor."""
    return hasattr(type(value), "detach")


def is_dask(value: Any) -> bool:
    """Return whether `value` has yet to be computed by Dask. An xarray has the method whatever it holds."""
    return hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None


def on_host(value: Any) -> Any:
    """Return a PyTorch tensor as a NumPy array, which may share its memory, and anything else as it is.

    The tensor may be on any device and in a graph. Floats become doubles, since NumPy lacks some short ones.
    """
    if not is_tensor(value):
        return value
    tensor = value.detach().cpu()  # before it is converted, since Apple's GPU has no float64
    if tensor.is_complex():
        tensor = tensor.cdouble()
    elif tensor.is_floating_point():
        tensor = tensor.double()
    return tensor.numpy(force=True)  # which also carries out a pending conjugation


def in_double_precision(
    name: str, value: Any, *, missing: float = np.nan, bytes_per_entry: int = _FLOAT_BYTES
) -> Array:
    """Return `value` as a contiguous float64 or complex128 array, which may share its memory.

    Masked entries and `pandas.NA` become `missing`. Text, dates and durations raise a TypeError. Data that
    the memory cannot hold at `bytes_per_entry` is refused, by its `name`, before it is converted.
    """
    if value is None:
        raise TypeError("got None")
    array = np.asarray(on_host(value))
    require_memory(name, bytes_per_entry * array.size)
    if issubclass(array.dtype.type, _NOT_NUMBERS):
        raise TypeError(f"got dtype {array.dtype}")
    if np.ma.isMaskedArray(value):
        array = np.where(np.ma.getmaskarray(value), np.float64(missing), array)
    if array.dtype == object and "pandas" in sys.modules:  # without pandas there is no pandas.NA
        array = np.where(sys.modules["pandas"].isna(array), missing, array)
    # pandas holds text as objects, whose kind shows only in the entries.
    kinds = set(map(type, array.flat)) if array.dtype == object else {array.dtype.type}
    if any(issubclass(kind, _NOT_NUMBERS) for kind in kinds):
        raise TypeError("got text, dates or durations; convert text with pandas.to_numeric or to_datetime")
    is_complex = any(issubclass(kind, complex | np.complexfloating) for kind in kinds)
    return np.asarray(array, dtype=complex if is_complex else float, order="C")


def _with_dimensions(name: str, array: Array, allowed: tuple[int, ...]) -> Array:
    """`array`, if its number of dimensions is allowed. One column is accepted in place of a vector."""
    if array.ndim in allowed:
        return array
    if 1 in allowed and array.shape[1:] == (1,):
        return array[:, 0]
    wanted = " or ".join(map(str, allowed))
    raise ValueError(f"{name} must have {wanted} dimensions, got shape {array.shape}")


def _float_array(name: str, value: Any) -> Array:
    """`value` as a contiguous float64 array, finite or not. `pandas.NA` becomes NaN."""
    value = _without_masks(name, value)
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray()")
    if isinstance(value, range):
        require_memory(name, _FLOAT_BYTES * len(value))
    try:
        array = in_double_precision(name, value)
        if np.iscomplexobj(array):
            raise TypeError(f"got dtype {array.dtype}")
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from None
    return array


def _without_masks(name: str, value: Any) -> Any:
    """`value` with its Dask arrays computed, after refusing masked entries, which NumPy would unmask."""
    if is_dask(value):
        if isinstance(getattr(value, "size", None), int):
            require_memory(name, _FLOAT_BYTES * value.size)
        value = value.compute()
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill or drop them")
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {float, int}:
        return [_without_masks(name, item) for item in value]
    return value


def sample_weights(sample_weight: Any, present: Array) -> Array:
    """Return `sample_weight` in the shape of the mask `present`, with 0 for each sample that is absent.

    None means equal weights. Otherwise it is one number, one for each sample, or one for each row of
    the leading axes. No weight may be negative, and some present sample must have a positive one. The
    weight of an absent sample may be missing too.
    """
    if sample_weight is None:
        return present.astype(float)
    weights = _float_array("sample_weight", sample_weight)
    if weights.squeeze().shape == present.squeeze().shape:
        weights = weights.reshape(present.shape)
    elif weights.shape == present.shape[: weights.ndim]:
        weights = weights.reshape(weights.shape + (1,) * (present.ndim - weights.ndim))
    else:
        raise ValueError(f"sample_weight has shape {weights.shape}, but the samples have {present.shape}")
    weights = real_array("sample_weight", np.where(present, weights, 0.0))
    if (weights < 0).any():
        raise ValueError(f"sample_weight must be non-negative, got {weights.min()}")
    if not weights.any():
        raise ValueError("sample_weight must be non-negative, and not all zero")
    return weights


def real_number(name: str, value: Any, *, infinite: bool = False) -> float:
    """Return `value` as a float that is not NaN, and finite unless `infinite`."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is too large for a float")
    if math.isnan(value) or (math.isinf(value) and not infinite):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def positive_number(name: str, value: Any, *, infinite: bool = False) -> float:
    """Return `value` as a float above zero."""
    number = real_number(name, value, infinite=infinite)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return number


def whole_number(name: str, value: Any, *, least: int = 1) -> int:
    """Return `value` as an int of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if int(value) > _LARGEST_INTEGER:
        raise ValueError(f"{name} is too large: it exceeds 1e50")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. A number or a text is refused, since its meaning would be lost."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def generator(seed: Any) -> np.random.Generator:
    """Return the Generator for a `seed` argument."""
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ValueError(f"seed must be None, an integer from 0 or a Generator, got {seed!r}") from None


def require_memory(name: str, n_bytes: float) -> None:
    """Refuse, before anything is allocated, a size that the machine's memory cannot hold."""
    total = _memory_limit()
    if n_bytes > total:
        raise MemoryError(
            f"{name} needs about {n_bytes / 1e9:,.1f} GB, but this machine has {total / 1e9:,.1f} GB"
        )


@functools.cache
def _memory_limit() -> int:
    """The machine's memory in bytes, or a container's share of it if that is less."""
    limit = _ASSUMED_MEMORY
    if hasattr(os, "sysconf"):  # Windows has none
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if _CONTAINER_MEMORY.exists():
        share = _CONTAINER_MEMORY.read_text().strip()
        if share.isdigit():  # "max" means no limit
            limit = min(limit, int(share))
    return limit
