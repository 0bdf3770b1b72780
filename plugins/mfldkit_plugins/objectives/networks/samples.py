"""A user's X, y and sample weights, checked and placed in `Rows`.

Data in Dask arrays or on a GPU must stay there, so its values are checked through a few sums and extremes.
"""

import math
from dataclasses import dataclass

import numpy as np

from mfldkit.interfaces import is_dask, is_tensor, real_array, sample_weights
from mfldkit_plugins.objectives.networks.arrays import (
    DeviceArray,
    Namespace,
    UserData,
    namespace,
    unlabelled,
)
from mfldkit_plugins.objectives.networks.rows import Block, LocalRows, Rows

# A copy keeps a problem's answer from changing with the user's array. Large arrays are shared to save memory.
_LEAST_SHARED_ENTRIES = 1e6
_LEAST_MEAN_SQUARE = 1e-290  # of y: below this, the square of a small residual underflows
_LEAST_MEAN_WEIGHT = 1e-300  # below this, the factor that brings the mean to 1 may overflow


@dataclass(frozen=True)
class Samples:
    """Blocks (X, y, w), all two-dimensional. The weights w have mean 1, or are None."""

    rows: Rows
    n_inputs: int
    n_outputs: int
    input_size: float
    """The root mean square of X's entries."""
    output_size: float
    """The root mean square of y's entries."""


def checked_samples(X: UserData, y: UserData, sample_weight: UserData) -> Samples:
    """X decides where the samples live; y and the weights follow it there."""
    if is_tensor(X) and X.device.type == "mps":  # Apple's GPU has no float64
        X = X.cpu()
    inputs = _matrix("X", X, like=X)
    targets = _matrix("y", y, like=X)
    count, n_inputs = inputs.shape
    n_outputs = targets.shape[1]
    _require_rows("X", inputs, count)
    _require_rows("y", targets, count)
    weights = None
    if sample_weight is not None:
        weights = _matrix("sample_weight", sample_weight, like=X)
        _require_rows("sample_weight", weights, count)
        if weights.shape[1] != 1:
            shape = tuple(weights.shape)
            raise ValueError(f"sample_weight must hold one number for each row, got shape {shape}")

    rows = _as_rows(inputs, targets, weights)
    input_squares, target_squares, n_nonzero, total_weight = map(float, rows.sum(_totals, width=n_inputs))
    _require_finite("X", input_squares)
    _require_finite("y", target_squares)
    if n_nonzero and target_squares < _LEAST_MEAN_SQUARE * count:
        raise ValueError("y is too small to square; scale it up")
    if weights is not None:
        rows = _with_mean_weight_one(rows, total_weight)
    input_size = math.sqrt(input_squares / count / n_inputs)
    output_size = math.sqrt(target_squares / count / n_outputs)
    return Samples(rows, n_inputs, n_outputs, input_size, output_size)


def _matrix(name: str, array: UserData, like: UserData) -> DeviceArray:
    """`array` with two dimensions, where `like` lives."""
    array = unlabelled(array)
    if is_dask(array) and not (hasattr(array, "chunks") and all(map(math.isfinite, array.shape))):
        raise ValueError(
            f"{name} must be a Dask array of known shape; see compute_chunk_sizes and to_dask_array"
        )
    if is_tensor(array) and is_tensor(like):
        array = _tensor(name, array, like)
    elif is_dask(array) and is_dask(like):
        if array.dtype.kind not in "fiub":
            raise TypeError(f"{name} must be an array of real numbers: got dtype {array.dtype}")
    elif is_tensor(like):
        array = namespace(like).asarray(real_array(name, array).copy(), device=like.device)
    else:
        array = real_array(name, array)
        if array.size < _LEAST_SHARED_ENTRIES:
            array = array.copy()

    if array.ndim == 2:
        return array
    if name == "X":
        raise ValueError(f"X must have shape (n, d), got {tuple(array.shape)}")
    if array.ndim != 1:
        raise ValueError(f"{name} must have shape (n,) or (n, q), got {tuple(array.shape)}")
    return array[:, None]


def _tensor(name: str, tensor: DeviceArray, like: DeviceArray) -> DeviceArray:
    """`tensor` in double precision on the device of `like`, outside any autograd graph."""
    if tensor.is_complex():
        raise TypeError(f"{name} must be an array of real numbers: got dtype {tensor.dtype}")
    if tensor.is_sparse or tensor.is_sparse_csr:
        raise TypeError(f"{name} is a sparse tensor; pass {name}.to_dense()")
    tensor = tensor.detach().to(like.device).double()
    if tensor.numel() < _LEAST_SHARED_ENTRIES:
        return tensor.clone()
    return tensor


def _require_rows(name: str, matrix: DeviceArray, count: int) -> None:
    if matrix.shape[0] != count:
        raise ValueError(f"{name} has {matrix.shape[0]} rows, but X has {count}")
    if 0 in matrix.shape:
        raise ValueError(f"{name} is empty: it has shape {tuple(matrix.shape)}")


def _require_finite(name: str, total: float) -> None:
    if not math.isfinite(total):
        raise ValueError(f"{name} must be finite, and small enough to square, but holds NaN or huge values")


def _as_rows(inputs: DeviceArray, targets: DeviceArray, weights: DeviceArray | None) -> Rows:
    if not is_dask(inputs):
        return LocalRows((inputs, targets, weights))
    from mfldkit_plugins.objectives.networks.dask_rows import DaskRows  # Dask is optional

    return DaskRows.from_arrays([inputs, targets, weights])


def _with_mean_weight_one(rows: Rows, total_weight: float) -> Rows:
    _require_finite("sample_weight", total_weight)
    # The weights are valid exactly if their least and their greatest are.
    sample_weights(rows.extremes(2), present=np.ones(2, bool))
    if total_weight <= _LEAST_MEAN_WEIGHT * rows.count:
        raise ValueError("sample_weight is too small to divide by; scale it up")
    return rows.map(_reweighted, rows.count / total_weight)


def _totals(xp: Namespace, block: Block) -> Block:
    """Σ X², Σ y², the number of y's entries that are not 0, and Σ w."""
    X, y, w = block
    if w is None:
        w = xp.ones_like(y[:, :1])
    with np.errstate(over="ignore"):
        return xp.sum(X * X), xp.sum(y * y), xp.sum(y != 0), xp.sum(w)


def _reweighted(xp: Namespace, block: Block, factor: float) -> Block:
    X, y, w = block
    return X, y, w * factor
