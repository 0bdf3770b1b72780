"""The kinds of array that a network's data may come in: NumPy arrays, PyTorch tensors and Dask arrays."""

import sys
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from mfldkit.interfaces import is_dask

Namespace: TypeAlias = ModuleType
"""A module with the functions of the array API standard. It is always called `xp`."""

DeviceArray: TypeAlias = Any
"""An array of some `Namespace`: a NumPy array, or a PyTorch tensor on any device."""

UserData: TypeAlias = Any
"""Whatever a user passed as X, y or sample_weight, before it is checked."""


def namespace(array: DeviceArray) -> Namespace:
    """The namespace of a NumPy array or a PyTorch tensor."""
    if isinstance(array, np.ndarray):
        return np
    try:
        from array_api_compat import array_namespace
    except ImportError as error:
        raise ImportError(
            "tensors need the package array-api-compat: pip install 'mfldkit[torch]'"
        ) from error
    return array_namespace(array)


def unlabelled(array: UserData) -> UserData:
    """The Dask array inside an xarray that holds one, and anything else as it is."""
    return array.data if is_dask(array) and hasattr(type(array), "dims") else array


def without_autocast(tensor: DeviceArray) -> AbstractContextManager[object]:
    """Suspend a caller's `torch.autocast`, which would multiply matrices with three digits of precision."""
    torch = sys.modules["torch"]  # whoever made the tensor has imported it
    return torch.autocast(tensor.device.type, enabled=False)
