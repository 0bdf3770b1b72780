"""The measurements as users give them, and as fields: real (n, C) arrays."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mfldkit.interfaces import Array, in_double_precision

_BYTES_PER_SAMPLE = 160  # a solve holds about twenty arrays of the data's size
# Between these sizes, even the data's fourth powers neither overflow nor underflow.
_SMALLEST_DATA = 1e-70
_LARGEST_DATA = 1e70


def measurements(y: ArrayLike) -> Array:
    """A float64 or complex128 copy of `y`, with NaN wherever it is missing."""
    try:
        array = in_double_precision("y", y, bytes_per_entry=_BYTES_PER_SAMPLE).copy()
    except (TypeError, ValueError) as error:
        raise TypeError(f"y must be an array of numbers: {error}") from None
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"y must hold at least one sample, got shape {array.shape}")
    if np.isinf(array).any():
        raise ValueError("y holds an infinite value; mark a missing sample with NaN")
    if np.isnan(array).all():
        raise ValueError("y has no samples left: all are NaN or masked")
    size = np.nanmax(np.abs(array))
    if size > 0 and not _SMALLEST_DATA < size < _LARGEST_DATA:
        raise ValueError(f"y reaches {size:.1e}; rescale it to between 1e-70 and 1e70")
    return array


@dataclass(frozen=True)
class SampleLayout:
    """How arrays in the shape of y map to fields."""

    shape: tuple[int, ...]
    """The shape of y."""
    sample_axes: int
    """How many of its leading axes count samples. One more axis, if there is one, counts channels."""
    is_complex: bool
    """Whether y is complex."""
    in_rows: bool
    """Whether a complex number becomes two consecutive rows. Otherwise it becomes two channels."""
    has_real_background: bool = False
    """Whether the background's coefficients are real although y is complex."""

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one channel."""
        return self.shape[: self.sample_axes]

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """() or (channels,); a single column counts as a vector."""
        return tuple(size for size in self.shape[self.sample_axes :] if size > 1)

    def fold(self, array: Array) -> Array:
        """An array in the shape of y, as a field."""
        flat = array.reshape(-1, math.prod(self.channel_shape))
        if not self.is_complex:
            return flat
        if self.in_rows:
            return np.stack([flat.real, flat.imag], axis=1).reshape(-1, flat.shape[1])
        return np.stack([flat.real, flat.imag], axis=2).reshape(len(flat), -1)

    def join(self, folded: Array) -> Array:
        """Real and imaginary parts made into complex numbers again, for any number of rows."""
        if not self.is_complex:
            return folded
        if self.in_rows:
            return folded[::2] + 1j * folded[1::2]
        return folded[:, ::2] + 1j * folded[:, 1::2]

    def unfold_coefficients(self, folded: Array) -> Array:
        """Those of the background's own columns, from those of `fold_columns`."""
        return folded if self.has_real_background else self.join(folded)

    def unfold(self, field: Array) -> Array:
        """The inverse of `fold`."""
        return self.join(field).reshape(self.shape)

    def fold_weights(self, weights: Array) -> Array:
        """Sample weights as a field. Both parts of a complex sample get its weight."""
        if self.is_complex:
            return self.fold(weights * (1 + 1j))
        return self.fold(weights)

    def fold_columns(self, columns: Array) -> Array:
        """The background's columns for a field, such that a complex coefficient becomes two real ones."""
        if self.has_real_background:
            return np.kron(columns.real, [[1], [0]]) + np.kron(columns.imag, [[0], [1]])
        if self.is_complex and self.in_rows:
            return np.kron(columns.real, np.eye(2)) + np.kron(columns.imag, [[0, -1], [1, 0]])
        if np.iscomplexobj(columns):
            raise TypeError("background must be real numbers for these atoms and this y")
        return columns
