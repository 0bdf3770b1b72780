"""What `deconvolve` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from mfldkit._inference.fits import SpikeFit
from mfldkit._inference.tables import AtomTable, Finding, OnDemand, data_frame, finding_facts, split_columns
from mfldkit._support.checks import Array, real_array
from mfldkit._support.display import Table, counted

# Frames tend to fail for one reason, so a few examples say enough.
_LISTED_FAILURES = 5


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SpotTable(AtomTable):
    """The atoms of images. Tables that version 0.1.0 stored have None for these fields."""

    fluxes: Array | None = None
    """Each spot's total light, in the shape of `amplitudes`, with any part that falls outside the image."""
    local_backgrounds: Array | None = None
    """The background at each spot's pixel, without `offset`."""
    widths: Array | None = None
    """Each object's σ in pixels, if no one width fits them all, and otherwise None."""
    width_errors: Array | None = None
    """Their standard errors."""
    sigma: Array | None = None
    """The blur's width on each axis: given, fitted or the median of `widths`. None for a measured blur."""
    sigma_errors: Array | None = None
    """Their standard errors if they were fitted, and otherwise None."""
    _n_axes: int = 0
    """The image's. A depth comes after that many coordinates."""
    _deferred: Callable[[], dict[str, Any]] | None = None
    """Gives the fields that are `OnDemand`."""

    def _columns(self) -> dict[str, Array]:
        columns = super()._columns()
        optional = {"flux": self.fluxes, "local_background": self.local_backgrounds}
        for name, values in (optional | {"width": self.widths, "width_error": self.width_errors}).items():
            if values is not None:
                columns |= split_columns(name, values)
        return columns

    def _width_facts(self) -> dict[str, str]:
        if self.sigma is None or self.sigma_errors is None:
            return {}
        pairs = zip(self.sigma, self.sigma_errors, strict=True)
        return {"fitted sigma": ", ".join(f"{width:.5g} ± {error:.2g}" for width, error in pairs)}

    def to_frame(self, pixel_size: Any = None) -> Any:
        """The table as a pandas DataFrame.

        With `pixel_size`, one length or one for each axis, positions, widths and errors are in its units.
        A depth keeps the units of `depths`.
        """
        columns = self._columns()
        if pixel_size is None:
            return data_frame(columns)
        n_axes = self._n_axes or self.positions.shape[1]
        sizes = real_array("pixel_size", pixel_size, ndim=(0, 1))
        if sizes.size not in (1, n_axes) or not (sizes > 0).all():
            raise ValueError(f"pixel_size must be one positive length or {n_axes}, got {pixel_size!r}")
        factors = np.ones(self.positions.shape[1])
        factors[:n_axes] = sizes
        columns |= split_columns("position", self.positions * factors)
        for name in {"width", "width_error"} & columns.keys():
            columns[name] = columns[name] * np.prod(factors) ** (1 / n_axes)
        return data_frame(columns | split_columns("position_error", self.position_errors * factors))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SpotFit(SpotTable, SpikeFit):
    """The spots of one image."""

    def _facts(self) -> dict[str, float | Array | str]:
        return {**self._width_facts(), **super()._facts()}

    def _gap_facts(self) -> dict[str, float | str]:
        facts = super()._gap_facts()
        if "result" in vars(self) and self.sigma_errors is not None:
            facts["gap"] = f"{facts['gap']}, conditional on sigma"
        return facts


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class StackFit(SpotTable):
    """The spots of a stack of frames, frame by frame. No image is copied into it."""

    frames: Array
    """The frame of each spot, (k,)."""
    noise: Array
    """The noise in each frame; NaN where it failed."""
    gaps: Array = cast(Array, OnDemand())  # noqa: RUF009
    """The gap of each frame's penalised problem; NaN where it failed.

    They are computed when first read, from copies of the frames, which takes far longer than the fit did.
    """
    failures: dict[int, str]
    """The frames that could not be read or fitted, or were not reached, and why."""
    findings: tuple[Finding, ...] = ()
    """What is wrong with the residuals, from the evidence of all frames together."""

    def _quantities(self) -> dict[str, Array]:
        return {"frame": self.frames, **super()._quantities()}

    def _table(self) -> Table:
        listed = list(self.failures.items())[:_LISTED_FAILURES]
        facts = self._width_facts() | {f"frame {frame} failed": reason for frame, reason in listed}
        if len(self.failures) > len(listed):
            facts["failures in all"] = str(len(self.failures))
        facts |= finding_facts(self.findings)
        title = f"{counted(len(self), 'spot')} in {counted(len(self.noise), 'frame')}"
        return Table(title, facts, self._displayed_columns())
