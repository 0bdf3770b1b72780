"""A user's function of points, checked, and with its derivatives.

The derivatives come from `tracing` if the function can be traced as a whole array and its gradient passes
a test. Otherwise they come from dual numbers, if those pass through it and agree with `differences`.
Differences serve for the rest, and wherever the other two fail or give NaN.
Many points are taken in blocks, so that the function's temporary arrays stay small.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from mfldkit._derivatives import context, tracing
from mfldkit._derivatives.batches import batch_error
from mfldkit._derivatives.differences import partial_derivatives, relative_noise
from mfldkit._derivatives.spaces import PointSpace
from mfldkit._derivatives.tracing import Traced, UserFunction
from mfldkit._derivatives.trial import LineTest, checked_output_shape, require_fine_positions
from mfldkit._enclosures.arrays import Enclosure, model_of
from mfldkit._enclosures.duals import exact_partials
from mfldkit._enclosures.following import followed, naming
from mfldkit._enclosures.models import NotCoveredError
from mfldkit._support.checks import Array
from mfldkit._support.variables import setting

Pullback: TypeAlias = Callable[[Array], Array]
"""Maps cotangents c, (N, m), to the Euclidean gradient of ⟨c_i, f⟩ at each point i, (N, *point_shape)."""

_TRIAL_POINTS = 7
# The trial points are tried again among this many others, of which some are likely to be more extreme.
_OTHER_TRIAL_POINTS = 25
# A block has about this many outputs: enough to hide the fixed cost of a call, and few enough that a trace
# of dozens of operations takes little memory.
_BLOCK_OUTPUTS = 500_000
# Outputs that are computed in many parts get longer blocks, by at most this factor, since each part has
# small temporary arrays and pays that fixed cost.
_MOST_PARTS = 16
MOST_KEPT = 3e7
"""Numbers that may be kept to spare computing them again: 240 MB."""
# Axes are differenced together until they make this many outputs, which trades calls against memory.
_NUMBERS_AT_ONCE = 2e5
# A batch error above this is more than the rounding of single precision.
_MIXED_ROWS = 1e-5
_SAME_SLOPES = 1e-5  # far above the error of a difference


class NotFiniteError(FloatingPointError, ValueError):
    """A user's function returned NaN or an infinity at a point of the space."""


UNDEFINED = (ArithmeticError, ValueError)
"""What a function raises at a round point that random ones never hit, as sin(x) / x does at 0."""


class PointFunction:
    """A user's map from all points at once, (N, *point_shape), to real outputs, (N, *output_shape).

    The constructor tries `function` on a few points of `manifold`, to check it and to learn how to
    differentiate it. `name` is what errors call it. The methods return the outputs flat, as (N, m).
    """

    output_shape: tuple[int, ...]
    """The shape of the output for one point."""
    size: int
    """m, the number of outputs for one point."""
    is_traced: bool
    """Whether the derivatives come from a trace, so that a gradient costs about as much as one call."""
    derivatives: str
    """Their source: "autograd", "torch", "JAX", or with a reason "dual numbers" or "finite differences"."""
    _takes_duals = False
    _traced_numbers = math.inf

    def __init__(self, name: str, function: UserFunction, manifold: PointSpace) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be callable, got {function!r}")
        self.name = name
        self._function = function
        self._manifold = manifold
        self._coordinates = manifold.coordinates()
        self._trial = manifold.sample(np.random.default_rng(0), _TRIAL_POINTS)
        self._traits = context.Traits()
        with setting(context.trial, self._traits):
            self.output_shape = checked_output_shape(name, self._call, self._trial)
        self.size = math.prod(self.output_shape)
        if self._traits.rounding > np.finfo(float).eps:
            require_fine_positions(name, self._unchecked, self._trial, self._coordinates)

        line_test = self._line_test()
        fault = line_test.reverse_fault(lambda: self.noise, self._traits.framework)
        if self._traits.framework == context.Traits.framework:  # another's trace is hidden in one operation
            self._traced_numbers = line_test.traced_numbers
        if fault == tracing.wrong_gradient(self._traits.framework) and self.batch_error > _MIXED_ROWS:
            fault = "its rows depend on each other"
        self.is_traced = fault is None
        self._takes_duals = not self.is_traced and self._duals_agree()
        otherwise = "dual numbers" if self._takes_duals else tracing.DIFFERENCES
        self.derivatives = tracing.announced(name, self._traits.framework, fault, otherwise)

    @functools.cached_property
    def noise(self) -> float:
        """The outputs' relative rounding error, which cancellation or single precision can make large."""
        measured = relative_noise(self._at_flat_points, self._flat(self._trial), self._coordinates)
        return max(measured, self._traits.rounding)

    @functools.cached_property
    def batch_error(self) -> float:
        """How much a point's outputs change with the other points in the call, or between equal calls.

        It is relative to the outputs' size, and is 0 for an ordinary function. An adaptive solver that
        works on all points at once, a normalisation over the batch, or random numbers make it positive.
        """
        others = self._manifold.sample(np.random.default_rng(1), _OTHER_TRIAL_POINTS)
        with np.errstate(all="ignore"):
            return batch_error(self._unchecked, self._trial, others)

    def like(self, function: UserFunction) -> "PointFunction":
        """Wrap another function that is built in the same way, without trying it again."""
        twin = copy.copy(self)
        twin._function = function
        twin.noise = self.noise
        return twin

    def blocks(self, count: int) -> list[slice]:
        """Split `count` points into runs whose outputs are few enough to hold at once.

        Every method works in these blocks. A caller that reduces each block's outputs before it takes the
        next never holds all N × m of them, and `with_pullback` then evaluates each point only once.
        """
        n_outputs = _BLOCK_OUTPUTS * min(self._traits.n_parts, _MOST_PARTS)
        length = max(1, n_outputs // max(self.size, 1))
        return [slice(first, min(first + length, count)) for first in range(0, count, length)]

    def __call__(self, points: Array) -> Array:
        """The outputs, (N, m). One that is not finite raises an error that gives the point."""
        values = self._unchecked(points)
        self._require_finite(points, values)
        return values

    def enclose(self, points: Enclosure) -> Enclosure:
        """Bounds on the outputs, (N, m), over N boxes of points, which may be flattened."""
        if self.batch_error > _MIXED_ROWS:
            raise NotCoveredError(f"{self.name}, whose rows depend on each other or on chance")
        shaped = points.reshape(len(points), *self._trial.shape[1:])
        with naming(self.name):
            return Enclosure(model_of(followed(self._call, shaped))).reshape(len(points), self.size)

    def with_pullback(self, points: Array) -> tuple[Array, Pullback]:
        """The outputs, (N, m), and the map from cotangents (N, m) to Euclidean gradients."""
        blocks = self.blocks(len(points))
        if self.is_traced and len(blocks) == 1:
            values, own_pullback = self._traced(points)
            return values.copy(), own_pullback
        if self.is_traced and len(points) * self._traced_numbers <= MOST_KEPT:
            values = np.empty((len(points), self.size))
            pullbacks = []
            for block in blocks:
                values[block], own_pullback = self._traced(points[block])
                pullbacks.append(own_pullback)
        else:
            values = self(points)
            pullbacks = [functools.partial(self._gradients, points[block], values[block]) for block in blocks]

        def pullback(cotangents: Array) -> Array:
            cotangents = cotangents.reshape(values.shape)
            gradients = np.empty(points.shape)
            for block, own in zip(blocks, pullbacks, strict=True):
                gradients[block] = own(cotangents[block])
            return gradients

        return values, pullback

    def along(self, points: Array, basis: Array) -> Array:
        """Derivatives along the tangents `basis`, (N, dim, *point_shape), as (N, dim, m)."""
        count, dim = basis.shape[:2]
        flat_basis = basis.reshape(count, dim, self._coordinates.scale.size)
        if self._has_forward_mode:
            derivatives = self._traced_along(points, flat_basis)
            pending = np.flatnonzero(~np.isfinite(derivatives).all(axis=(1, 2)))
            derivatives[pending] = 0.0
        else:
            derivatives = np.zeros((count, dim, self.size))
            pending = np.arange(count)
        for block in self.blocks(len(pending)):
            rows = pending[block]
            for axes, partials in self._partials(points[rows], self(points[rows])):
                derivatives[rows] += flat_basis[rows[:, None], :, axes].swapaxes(1, 2) @ partials
        return derivatives

    @functools.cached_property
    def _has_forward_mode(self) -> bool:
        return self.is_traced and self._line_test().forward_agrees()

    def _duals_agree(self) -> bool:
        values = self(self._trial)
        axes = next(self._axis_groups(values), np.zeros(0, int))
        exact = self._exact_partials(self._trial, axes)
        if exact is None or self.batch_error > _MIXED_ROWS:
            return False
        errors = exact - self._differenced_partials(self._trial, values, axes)
        return bool((np.abs(errors).max(axis=(0, 2)) <= _SAME_SLOPES * np.abs(exact).max(axis=(0, 2))).all())

    def _line_test(self) -> LineTest:
        def checked(points: Traced) -> Traced:
            outputs = self._call(points)
            if hasattr(outputs, "shape"):  # a list of traced entries has none
                self._require_shape(outputs.shape, len(points))
            return outputs

        return LineTest(checked, self._trial, self(self._trial), self._coordinates)

    def _traced_along(self, points: Array, flat_basis: Array) -> Array:
        """`along` by forward mode, with NaN wherever that fails."""
        count, dim, _ = flat_basis.shape
        is_continuous = self._coordinates.scale.ravel() != 0
        tangents = (flat_basis * is_continuous).reshape(count * dim, *points.shape[1:])
        starts = np.repeat(points, dim, axis=0)
        slopes = np.full((count * dim, self.size), np.nan)
        for block in self.blocks(count * dim):
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                outputs, traced_slopes = tracing.values_and_slopes(self._call, starts[block], tangents[block])
                if np.isfinite(outputs).all():
                    slopes[block] = self._as_rows(traced_slopes, len(starts[block]))
        return slopes.reshape(count, dim, self.size)

    def _gradients(self, points: Array, values: Array, cotangents: Array) -> Array:
        """The pullback for one block, whose trace is made now, since all of them would not fit in memory."""
        if not self.is_traced:
            return self._differenced_gradients(points, values, cotangents)
        _, pullback = self._traced(points)
        return pullback(cotangents)

    def _traced(self, points: Array) -> tuple[Array, Pullback]:
        count = len(points)
        try:
            with np.errstate(all="ignore"):
                outputs, traced_pullback = tracing.values_and_pullback(self._call, points)
        except Exception:  # a branch that the trial never took may be plain NumPy; a real error comes again
            values = self(points)
            return values, functools.partial(self._differenced_gradients, points, values)
        values = self._as_rows(outputs, count)
        self._require_finite(points, values)

        def pullback(cotangents: Array) -> Array:
            gradients = np.full(points.shape, np.nan)
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                traced_gradients = traced_pullback(cotangents.reshape(np.shape(outputs)))
                gradients[...] = np.reshape(traced_gradients, points.shape)
            # Tracing gives NaN for a norm at 0 or an unselected branch, where differences work.
            broken = ~np.isfinite(gradients).reshape(count, -1).all(axis=1)
            if broken.any():
                gradients[broken] = self._differenced_gradients(
                    points[broken], values[broken], cotangents[broken]
                )
            return gradients

        return values, pullback

    def _differenced_gradients(self, points: Array, values: Array, cotangents: Array) -> Array:
        gradients = np.zeros((len(points), self._coordinates.scale.size))
        for axes, partials in self._partials(points, values, cotangents):
            gradients[:, axes] = partials[:, :, 0]
        return gradients.reshape(points.shape)

    def _partials(
        self, points: Array, values: Array, cotangents: Array | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Groups of the continuous axes, each with its partial derivatives, (N, len(axes), m)."""
        for axes in self._axis_groups(values):
            exact = self._exact_partials(points, axes) if self._takes_duals else None
            if exact is None:
                yield axes, self._differenced_partials(points, values, axes, cotangents)
            else:
                yield axes, exact if cotangents is None else exact @ cotangents[:, :, None]

    def _axis_groups(self, values: Array) -> Iterator[Array]:
        continuous = np.flatnonzero(self._coordinates.scale)
        group_size = max(1, int(_NUMBERS_AT_ONCE / max(values.size, 1)))
        return (continuous[first : first + group_size] for first in range(0, len(continuous), group_size))

    def _exact_partials(self, points: Array, axes: Array) -> Array | None:
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # as for a trace
            partials = exact_partials(self._call, points, axes)
            if np.isfinite(partials).all():
                return partials.reshape(len(points), len(axes), self.size)
        return None

    def _differenced_partials(
        self, points: Array, values: Array, axes: Array, cotangents: Array | None = None
    ) -> Array:
        with np.errstate(all="ignore"):
            partials = partial_derivatives(
                self._at_flat_points,
                self._flat(points),
                values,
                axes,
                self._coordinates,
                self.noise,
                cotangents,
            )
        # Even the shortest step left the function's domain here, so the axis offers no way to move.
        partials[~np.isfinite(partials)] = 0.0
        return partials

    def _call(self, points: Traced) -> Traced:
        with setting(context.n_points, len(points)):
            return self._function(points)

    def _unchecked(self, points: Array) -> Array:
        """The outputs are copied, since the function may reuse its array."""
        values = np.empty((len(points), self.size))
        with np.errstate(all="ignore"):
            for block in self.blocks(len(points)):
                values[block] = self._as_rows(self._call(points[block].copy()), len(values[block]))
        return values

    def _as_rows(self, outputs: Traced, count: int) -> Array:
        """The outputs for `count` points as (count, m)."""
        array = np.asarray(outputs)
        self._require_shape(array.shape, count)
        if array.dtype.kind == "c":
            raise TypeError(f"{self.name} must return real numbers, got dtype {array.dtype}")
        return array.astype(float, copy=False).reshape(count, self.size)

    def _require_shape(self, shape: tuple[int, ...], count: int) -> None:
        expected = (count, *self.output_shape)
        # Axes of length 1 may be missing, as after a `squeeze` of a lone point's outputs.
        if shape != expected and [n for n in shape if n != 1] != [n for n in expected if n != 1]:
            raise ValueError(
                f"{self.name} changed the shape of its output: for {count} points it returned "
                f"{shape}, where its first calls promised {expected}"
            )

    def _require_finite(self, points: Array, values: Array) -> None:
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0]
            raise NotFiniteError(
                f"{self.name} returned {values[row, column]} at the point {points[row].tolist()}"
                + (f", in column {column}" if self.size > 1 else "")
            )

    def _flat(self, points: Array) -> Array:
        return points.reshape(len(points), self._coordinates.scale.size)

    def _at_flat_points(self, flat: Array) -> Array:
        return self._unchecked(flat.reshape(len(flat), *self._trial.shape[1:]))
