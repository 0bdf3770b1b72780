"""Data from any container as one NumPy array, with NaN for whatever that container calls missing."""

import math
from typing import Any

import numpy as np

from mfldkit._support.checks import Array, in_double_precision, is_dask, is_tensor, require_memory

# Room for twenty working arrays of the data's size, so that too large a fit is refused before it starts.
_BYTES_PER_SAMPLE = 160


def numeric_array(name: str, value: Any, missing: float = np.nan) -> Array:
    """`value` as a new float64 or complex128 array, with `missing` for masked entries and pandas.NA."""
    try:
        if hasattr(value, "shape"):
            require_memory(name, _BYTES_PER_SAMPLE * math.prod(value.shape))  # NaN passes
        return np.array(_filled(name, value, missing), order="C")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None


def _filled(name: str, value: Any, missing: float) -> Array:
    if is_dask(value):  # a Dask array keeps its masks only if it is computed
        value = value.compute()
    if isinstance(value, list | tuple) and any(map(_may_hide_gaps, value)):
        return np.array([_filled(name, np.nan if row is None else row, missing) for row in value])
    return in_double_precision(name, value, missing=missing, bytes_per_entry=_BYTES_PER_SAMPLE)


def _may_hide_gaps(row: Any) -> bool:
    """Whether NumPy's conversion of a list that holds `row` could drop a mask, or fail on a tensor."""
    is_nested = isinstance(row, list | tuple | np.ma.MaskedArray)
    return is_nested or is_tensor(row) or is_dask(row)
