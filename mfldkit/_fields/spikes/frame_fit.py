"""What either search of `deconvolve` finds in one frame."""

from dataclasses import dataclass
from typing import Any

from mfldkit._inference.outcome import Review
from mfldkit._support.checks import Array


@dataclass(frozen=True, kw_only=True)
class FrameFit:
    """The fields are those of a `SpotFit`."""

    columns: dict[str, Array]
    """Those that have a row for each spot."""
    model: Array
    background: Array | None
    noise: float
    review: Review
    penalised: dict[str, Any]
    """`penalty`, `problem` and `result`, or nothing if the search had no need of them."""
