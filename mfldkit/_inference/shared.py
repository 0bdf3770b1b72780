"""Parameters that all atoms share, such as a peak's or a blur's width."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfldkit._support.checks import Array, real_array

SHARED_EXTENT = 2.0
"""A range's length in atoms' widths. It is about that of a peak's width over a range of 1 to 20."""

_HOP = 0.25  # of a range


@dataclass(frozen=True)
class SharedParameters:
    """p named parameters, each within bounds. A *place* in [0, 1]^p stands for their values.

    A parameter with positive bounds is taken for a scale, and is spread evenly in its logarithm.
    """

    names: tuple[str, ...]
    lower: Array
    upper: Array

    @classmethod
    def checked(cls, shared: Any) -> "SharedParameters":
        """From the user's {name: (lowest, highest)}."""
        if not isinstance(shared, Mapping) or not all(isinstance(name, str) for name in shared):
            raise TypeError(f'shared must map names to bounds, as in {{"width": (1, 5)}}, got {shared!r}')
        bounds = [real_array(f"shared[{name!r}]", pair) for name, pair in shared.items()]
        for name, pair in zip(shared, bounds, strict=True):
            if pair.shape != (2,) or not pair[0] < pair[1]:
                raise ValueError(f"shared[{name!r}] must be (lowest, highest), got {shared[name]!r}")
        lower, upper = np.reshape(bounds, (-1, 2)).T
        return cls(tuple(shared), lower, upper)

    def named(self, numbers: Array) -> dict[str, float]:
        """One number for each parameter, by its name."""
        return dict(zip(self.names, numbers.tolist(), strict=True))

    def values(self, place: Array) -> Array:
        """The parameters at `place`, (p,)."""
        linear = self.lower + place * (self.upper - self.lower)
        geometric = self.lower * np.exp(place * self._log_ranges)
        return np.where(self.lower > 0, geometric, linear).clip(self.lower, self.upper)

    def slopes(self, place: Array) -> Array:
        """The derivative of each value in its own coordinate of `place`."""
        return np.where(self.lower > 0, self.values(place) * self._log_ranges, self.upper - self.lower)

    @property
    def _log_ranges(self) -> Array:
        return np.log(np.divide(self.upper, self.lower, out=np.ones(len(self.names)), where=self.lower > 0))


def hops_from(place: Array) -> Array:
    """Other places from which to search: on either side in each parameter, as far as its range allows."""
    offsets = _HOP * np.eye(len(place))
    hops = (place + np.concatenate([-offsets, offsets])).clip(0, 1)
    return np.asarray(hops[(hops != place).any(axis=1)])
