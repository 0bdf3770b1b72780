"""What `deconvolve` returns."""

from dataclasses import dataclass
from typing import cast

from mfldkit._inference.fits import SpikeFit
from mfldkit._inference.tables import Finding, OnDemand, SpotTable, finding_facts
from mfldkit._support.checks import Array
from mfldkit._support.display import Table, counted

# Frames tend to fail for one reason, so a few examples say enough.
_LISTED_FAILURES = 5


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
