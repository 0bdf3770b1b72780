"""A checked series with the kind of line that is sought in it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mfldkit._fields.series.clock import Sampling
from mfldkit._inference.arguments import SelectionRule
from mfldkit._interfaces.manifold import Manifold
from mfldkit._support.checks import Array
from mfldkit_plugins.manifolds import Box
from mfldkit_plugins.objectives.blasso import Blasso

# The fastest decay, for each cycle of a band that holds all frequencies: it lasts about two samples.
_FASTEST_RATE = 0.5
# Faster decays resolve fewer frequencies, so all rates together count for only this extent.
_RATE_EXTENT = 1.0


@dataclass(frozen=True, kw_only=True)
class Record:
    """The arguments of `line_spectrum`, as numbers."""

    times: Array
    """(n,), with NaN where they are missing."""
    data: Array
    weights: Array | None
    """1 / errors², in the shape of `data`."""
    sampling: Sampling
    band: tuple[float, float]
    is_band_given: bool
    background: Any
    damped: bool
    harmonics: int
    rule: SelectionRule
    has_free_trend: bool = False
    """Whether the background is a polynomial whose degree the data are to choose."""

    @cached_property
    def sample_weights(self) -> Array:
        """(n, channels), and 0 where a sample is missing."""
        weights = 1.0 * np.isfinite(self.data) if self.weights is None else self.weights
        return weights.reshape(len(self.times), -1)

    @cached_property
    def row_weights(self) -> Array:
        """Their mean over the channels."""
        return np.asarray(self.sample_weights.mean(axis=1))

    @cached_property
    def n_numbers(self) -> int:
        """The real numbers among the samples that count."""
        return int(np.count_nonzero(self.sample_weights)) * (2 if np.iscomplexobj(self.data) else 1)

    @cached_property
    def is_used(self) -> Array:
        """Whether each row has a sample that counts."""
        return self.row_weights > 0

    @cached_property
    def used_in_order(self) -> Array:
        """The indices of those rows, in the order of their times."""
        return np.arange(len(self.times))[self.order][self.is_used[self.order]]

    @cached_property
    def origin(self) -> float:
        """The time from which the model's times count: the first for a decay, and otherwise the mean.

        About the mean, phase and frequency are nearly independent.
        """
        return self.sampling.start + self._shift

    @cached_property
    def _shift(self) -> float:
        used = self.sampling.elapsed(self.times[self.is_used])
        return float(used.min() if self.damped else used.mean())

    @cached_property
    def elapsed(self) -> Array:
        """Each row's time since `origin`. Rows that do not count may have a stand-in."""
        elapsed = np.nan_to_num(self.sampling.elapsed(self.times) - self._shift)
        return np.maximum(elapsed, 0) if self.damped else elapsed

    def is_in_band(self, points: Array) -> Array:
        """Whether each line lies within the user's band."""
        return (self.band[0] <= points[:, 0]) & (points[:, 0] <= self.band[1])

    @cached_property
    def order(self) -> Array | slice:
        """Puts all rows in the order of their times. If they are in order already, it copies nothing."""
        return slice(None) if (np.diff(self.elapsed) >= 0).all() else np.argsort(self.elapsed, kind="stable")

    @cached_property
    def ranks(self) -> Array | slice:
        """Undoes `order`."""
        return self.order if isinstance(self.order, slice) else np.argsort(self.order)

    def box(self, band: tuple[float, float]) -> Manifold:
        """The positions of lines within `band`."""
        if not self.damped:
            return Box(*band)
        return Box([band[0], 0.0], [band[1], _FASTEST_RATE / self.sampling.cadence])

    def objective(self, background: Any) -> Blasso:
        """The loss of lines on that background."""
        return Blasso(
            self.data,
            operator="fourier",
            t=self.elapsed,
            harmonics=self.harmonics,
            damped=self.damped,
            sample_weight=self.weights,
            background=background,
        )

    @property
    def extents(self) -> Array:
        """Those of the user's band. Lines δ apart have the correlation 1 − (2π δ std(t))² / 2."""
        lower, upper = self.band
        typical_order = np.sqrt(np.mean(np.arange(1, self.harmonics + 1) ** 2))
        extent = 2 * np.pi * (upper - lower) * typical_order * np.std(self.elapsed[self.is_used])
        return np.array([extent, _RATE_EXTENT] if self.damped else [extent])
