"""What `deconvolve` assumes of every frame: its blur, its background and its noise."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mfldkit._fields.spikes.backgrounds import Background
from mfldkit._fields.spikes.blurs import Blur, MeasuredRegression
from mfldkit._fields.spikes.regression import BlassoOptions, SpikeRegression
from mfldkit._inference.arguments import SelectionRule, checked_weights
from mfldkit._inference.thresholds import false_alarm_level
from mfldkit._interfaces.manifold import Manifold
from mfldkit._model import registry
from mfldkit._support.checks import Array

# A spot this many pixels from the image's edge is on the border, however small its error.
_BORDER_PIXELS = 0.2
MOST_POOLED_PIXELS = 2**19  # enough to show what frames share, such as the blur's widths


@dataclass(frozen=True, kw_only=True)
class ImageModel:
    """The checked arguments of `deconvolve`, for frames of one shape. It is pickled for workers."""

    shape: tuple[int, ...]
    """That of a frame, with any channels last."""
    blur: Blur
    rule: SelectionRule
    background: Any
    background_scale: float | None
    knot_share: float = 1.0
    """Without a `background_scale`, the share of the default distance between knots."""
    loss: str
    gain: float
    offset: float
    sample_weight: Any
    """A copy of the user's. It is checked against each frame, whose missing pixels may differ."""
    nonnegative: bool
    seed: int
    """Every frame starts from it, so that a frame's fit does not depend on the others."""

    @property
    def sides(self) -> tuple[int, ...]:
        """The shape without channels."""
        return self.shape[: len(self.blur.widths)]

    @property
    def is_smooth(self) -> bool:
        """Whether the background is a spline."""
        return isinstance(self.background, str) and self.background == "smooth"

    @property
    def has_bright_spots(self) -> bool:
        """Whether the spots are those that the local path can fit: bright ones, in one real channel."""
        return self.nonnegative and not np.iscomplexobj(self.background)

    @cached_property
    def manifold(self) -> Manifold:
        """The box of positions."""
        lower, upper = self.blur.bounds(self.sides)
        return registry.manifold("box", lower=lower, upper=upper)

    @property
    def border(self) -> Array:
        """For each coordinate, the distance from a bound within which a spot is on the border."""
        return np.where(np.arange(self.manifold.dim) < len(self.sides), _BORDER_PIXELS, 0.0)

    @cached_property
    def level(self) -> float:
        """The false-alarm level of a bright spot."""
        return false_alarm_level(self.rule.false_alarm, self.blur.extents(self.sides), 1, one_sided=True)

    @cached_property
    def background_columns(self) -> Background:
        """The background as a sparse matrix."""
        widths = self.knot_share * self.blur.widths
        return Background.checked(self.background, self.background_scale, self.sides, widths)

    def check(self, blank: Array) -> None:
        """Raise for an argument that suits no frame like `blank`, before any is fitted."""
        self.weights(blank)
        if np.iscomplexobj(self.background):
            self.regression(blank).problem  # noqa: B018
        else:
            self.background_columns  # noqa: B018

    def weights(self, data: Array) -> Array:
        """Each pixel's, which is 0 where it is missing."""
        if self.sample_weight is None:
            return 1.0 - np.isnan(data)
        return checked_weights(self.sample_weight, data, len(self.sides))

    def regression(self, data: Array) -> SpikeRegression:
        """One frame as the full search takes it."""
        options = BlassoOptions(
            operator="gaussian",
            sigma=self.blur.widths,
            background=self.background_columns.dense_columns() if self.is_smooth else self.background,
            loss=self.loss,
            gain=self.gain,
            offset=self.offset,
        )
        if self.sample_weight is not None:
            options["sample_weight"] = self.weights(data)
        arguments: dict[str, Any] = {
            "data": data,
            "data_name": "image",
            "options": options,
            "manifold": self.manifold,
            "nonnegative": self.nonnegative,
            "noise": self.rule.noise,
            "false_alarm": self.rule.false_alarm,
            "extents": self.blur.extents(self.sides),
            "blur": self.blur.widths,
        }
        if self.blur.spline is None:
            return SpikeRegression(**arguments)
        return MeasuredRegression(spline=self.blur.spline, **arguments)

    def columns(self, table: dict[str, Array], floor: Array) -> dict[str, Array]:
        """An `AtomTable`'s columns, with each spot's total light and the background `floor` at its pixel."""
        positions = table["positions"]
        pixels = np.rint(positions[:, : len(self.sides)]).astype(int).clip(0, np.subtract(self.sides, 1))
        totals = self.blur.totals(positions).reshape(-1, *[1] * (table["amplitudes"].ndim - 1))
        return table | {"fluxes": table["amplitudes"] * totals, "local_backgrounds": floor[tuple(pixels.T)]}

    def empty_columns(self, dtype: np.dtype[Any]) -> dict[str, Array]:
        """No rows, in columns of the right shapes, for frames of that type."""
        points = np.zeros((0, self.manifold.dim))
        channels = self.shape[len(self.sides) :]
        amplitudes = np.zeros((0, *channels), dtype)
        table = {
            "positions": points,
            "amplitudes": amplitudes,
            "position_errors": points,
            "amplitude_errors": amplitudes.real,
            "on_border": np.zeros(0, bool),
            "unresolved": np.zeros(0, bool),
        }
        return table | {"fluxes": amplitudes, "local_backgrounds": amplitudes}

    @property
    def n_pixels(self) -> int:
        """In one channel of a frame."""
        return math.prod(self.sides)
