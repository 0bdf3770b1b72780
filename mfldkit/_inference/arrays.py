"""Data from any container as one NumPy array, with NaN for whatever that container calls missing."""

import math
import sys
from typing import Any

import numpy as np

from mfldkit._support.checks import Array, on_host, require_memory

# Room for twenty working arrays of the data's size, so that too large a fit is refused before it starts.
_BYTES_PER_SAMPLE = 160
# NumPy's codes for texts, dates, durations and records, which it would turn into numbers.
_NOT_NUMBERS = "USTMmV"


def numeric_array(name: str, value: Any, missing: float = np.nan) -> Array:
    """`value` as a new float64 or complex128 array, with `missing` for masked entries and pandas.NA."""
    try:
        if hasattr(value, "shape"):
            require_memory(name, _BYTES_PER_SAMPLE * math.prod(value.shape))  # NaN passes
        return np.array(_filled(name, value, missing), order="C")
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None


def _filled(name: str, value: Any, missing: float) -> Array:
    if value is None:
        raise TypeError("got None")
    if hasattr(value, "to_delayed"):  # a Dask array keeps its masks only if it is computed
        value = value.compute()
    value = on_host(value)
    if isinstance(value, list | tuple) and any(map(_may_hide_gaps, value)):
        return np.array([_filled(name, np.nan if row is None else row, missing) for row in value])

    given = np.asarray(value)
    if given.dtype.kind in _NOT_NUMBERS:
        raise TypeError(f"got dtype {given.dtype}")
    require_memory(name, _BYTES_PER_SAMPLE * given.size)
    is_missing = np.ma.getmaskarray(value) if np.ma.isMaskedArray(value) else np.zeros(given.shape, bool)
    is_complex = np.iscomplexobj(given)
    if given.dtype == object:
        if "pandas" in sys.modules:
            is_missing = is_missing | sys.modules["pandas"].isna(given)
        given = np.where(is_missing, 0, given)
        kinds = set(map(type, given.flat))
        if any(issubclass(kind, str | bytes | np.datetime64 | np.timedelta64) for kind in kinds):
            raise TypeError(
                "got text, dates or durations; convert text with pandas.to_numeric or to_datetime"
            )
        is_complex = any(issubclass(kind, complex | np.complexfloating) for kind in kinds)
    return np.where(is_missing, missing, given.astype(complex if is_complex else float))


def _may_hide_gaps(row: Any) -> bool:
    """Whether NumPy's conversion of a list that holds `row` could drop a mask, or fail on a tensor."""
    is_nested = isinstance(row, list | tuple | np.ma.MaskedArray)
    return is_nested or hasattr(row, "detach") or hasattr(row, "to_delayed")
