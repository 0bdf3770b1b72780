"""The shape of a spot, Gaussian or measured, and what the fit needs to know of it."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mfldkit._inference.tables import Finding
from mfldkit._support.checks import Array
from mfldkit_plugins.objectives.blasso import BlurSpline

# In pixels. A measured blur with finer detail than this counts as having this width.
_NARROWEST_WIDTH = 0.25
_HIGHEST_EDGE = 0.08  # of the peak: beyond it, the light that is cut off passes for spots


@dataclass(frozen=True, eq=False)
class Blur:
    """A Gaussian of these `widths`, or a `spline` whose detail is as fine as that Gaussian's."""

    widths: Array
    """One for each axis of the image, in pixels."""
    spline: BlurSpline | None = None
    log_covariance: Array | None = None
    """That of the widths' logarithms, if they were fitted."""
    size_range: tuple[float, float] | None = None
    """If each spot has its own size, the least and the greatest factor on `widths`."""

    @classmethod
    def measured(cls, spline: BlurSpline) -> "Blur":
        """For a Gaussian φ, the integral of φ² is 2σ² times that of its squared slope."""
        samples = spline.samples
        slopes = [np.diff(samples, axis=1 + axis) * spline.oversampling[axis] for axis in range(spline.dim)]
        widths = np.sqrt([np.sum(samples**2) / (2 * np.sum(slope**2) or math.inf) for slope in slopes])
        if not widths.all():
            raise ValueError("psf must fall off along every axis")
        return cls(widths.clip(_NARROWEST_WIDTH), spline)

    @property
    def sigma(self) -> Array | None:
        """The widths of a Gaussian."""
        return self.widths.copy() if self.spline is None else None

    @property
    def sigma_errors(self) -> Array | None:
        """Their standard errors, if they were fitted."""
        return None if self.log_covariance is None else self.widths * np.sqrt(self.log_covariance.diagonal())

    @property
    def is_given_gaussian(self) -> bool:
        """Whether it is exact, as no spline or fitted width is."""
        return self.spline is None and self.log_covariance is None and self.size_range is None

    @property
    def least_width(self) -> float:
        """Of any spot, along any axis."""
        return float(self.widths.min() * (1.0 if self.size_range is None else self.size_range[0]))

    @property
    def depths(self) -> Array | None:
        """Those of a measured blur's planes, in even steps."""
        return None if self.spline is None else self.spline.depths

    def findings(self) -> tuple[Finding, ...]:
        """What is wrong with a measured blur in itself, which false spots would hide from the residual."""
        if self.spline is None:
            return ()
        shares = np.abs(self.spline.samples).T / self.spline.samples.reshape(
            len(self.spline.samples), -1
        ).max(axis=1)
        edge = max(float(shares.take([0, -1], axis).max()) for axis in range(self.spline.dim))
        if edge <= _HIGHEST_EDGE:
            return ()
        symptom = f"psf is still {edge:.0%} of its peak at the edge of its array"
        cause = "it is cut too short, is not centred, or lies on a background"
        return (Finding("psf", symptom, cause, "pass a larger, centred psf, with its background taken off"),)

    def bounds(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The box of positions. Pixel centres are at the integers, so it reaches half a pixel beyond them."""
        lower = np.full(len(shape), -0.5)
        upper = np.subtract(shape, 0.5)
        if self.depths is None:
            return lower, upper
        return np.append(lower, self.depths[0]), np.append(upper, self.depths[-1])

    def extents(self, shape: tuple[int, ...]) -> Array:
        """The box's sides, in units in which spots δ apart have the correlation 1 − δ²/2."""
        extents = shape / (math.sqrt(2) * self.widths)
        if self.size_range is not None:
            # The peaks of noise thin out as the size grows. Smaller spots pay for theirs (trials.py).
            return np.append(extents, 1 / len(shape) - math.log(self.size_range[0]))
        return extents if self.depths is None else np.append(extents, self.depth_extent)

    @cached_property
    def depth_extent(self) -> float:
        """The length of the path that the normalised blur takes through its depths."""
        assert self.spline is not None
        planes = self.spline.samples.reshape(len(self.spline.samples), -1)
        units = planes / np.linalg.norm(planes, axis=1, keepdims=True)
        return float(np.linalg.norm(np.diff(units, axis=0), axis=1).sum())

    def totals(self, positions: Array) -> Array:
        """The total light of a spot of amplitude 1 at each of k positions, in an image with no edges."""
        if self.spline is not None:
            return self.spline.totals(positions)
        return np.full(len(positions), np.prod(math.sqrt(2 * math.pi) * self.widths))
