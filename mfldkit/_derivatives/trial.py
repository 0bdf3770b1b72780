"""The first calls of a user's function of points: its shape, its precision, and its traced derivatives."""

from collections.abc import Callable

import numpy as np

from mfldkit._derivatives import tracing, verification
from mfldkit._derivatives.frameworks.unwrapped import call_refusing_unwrapped
from mfldkit._derivatives.spaces import Coordinates
from mfldkit._derivatives.tracing import UserFunction
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_dot
from mfldkit._support.warnings import ignoring

# A function is tried on two numbers of points, to tell the points' axis from any other of equal length.
FEW_POINTS = 2
# Outputs count alike in a test, whatever their units, down to this share of the largest. Smaller ones may
# be nothing but rounding.
_LEAST_OUTPUT_SHARE = 1e-6
# Forward and reverse derivatives agree to this share, even in single precision, unless a rule is wrong.
_MODES_AGREEMENT = 1e-4
_TINY = np.finfo(float).tiny


def checked_output_shape(name: str, function: UserFunction, points: Array) -> tuple[int, ...]:
    """The shape of one point's output, after checking that each point gets one row of real numbers."""
    batches = (points[:FEW_POINTS], points)
    try:
        with np.errstate(all="ignore"):
            outputs = [np.array(call_refusing_unwrapped(name, function, batch.copy())) for batch in batches]
    except Exception as error:
        shape = ", ".join(map(str, ("N", *points.shape[1:])))
        error.add_note(f"{name} is called with N points at once, as a NumPy array of shape ({shape})")
        raise
    output_shape = outputs[0].shape[1:]
    for batch, output in zip(batches, outputs, strict=True):
        if output.shape != (len(batch), *output_shape):
            raise ValueError(
                f"{name} must return one row for each point, but points of shape "
                f"{batch.shape} gave shape {output.shape}"
            )
        if output.dtype.kind not in "fiub":
            raise TypeError(f"{name} must return real numbers, got dtype {output.dtype}")
    return output_shape


def require_fine_positions(
    name: str, function: Callable[[Array], Array], points: Array, coordinates: Coordinates
) -> None:
    """Refuse a function that rounds its points to single precision, and so loses most of its digits.

    It is constant near a number of that type, and jumps on the way to the next. `function` returns (N, m).
    """
    rounded = points.astype(np.float32).astype(float)
    inward = np.where(points - coordinates.lower <= coordinates.upper - points, 1.0, -1.0)
    steps = inward * np.abs(np.spacing(points.astype(np.float32))) * (coordinates.scale != 0)
    here, nearby, beyond = (function(rounded + share * steps) for share in (0, 1 / 4, 1))
    jump = np.median(np.abs(beyond - here).max(axis=1, initial=0.0))
    allowed = np.cbrt(np.finfo(np.float32).eps) * np.abs(here).max(initial=0.0)
    if jump > allowed and np.array_equal(nearby, here):
        raise ValueError(
            f"{name} computes in float32, which rounds a position near {np.abs(points).max():.7g} to a "
            f"multiple of {np.abs(steps).max():.2g}; subtract an offset from the positions or the data, "
            "or use float64 (module.double() in PyTorch, jax_enable_x64 in JAX)"
        )


class LineTest:
    """A function at a few points, (N, *point_shape), each with a random line and a random sum of outputs."""

    traced_numbers = np.inf
    """The most that autograd's trace holds for each point, once `reverse_fault` has made one."""

    def __init__(
        self, function: UserFunction, points: Array, values: Array, coordinates: Coordinates
    ) -> None:
        self._function = function
        self._points = points
        self._values = values
        rng = np.random.default_rng(0)
        room = np.minimum(points - coordinates.lower, coordinates.upper - points).clip(min=0)
        reaches = np.minimum(coordinates.scale, room / verification.LONGEST_STEP)
        self._directions = reaches * rng.uniform(-1, 1, points.shape)
        self._sizes = np.abs(values).max(axis=0)
        least_size = _LEAST_OUTPUT_SHARE * (self._sizes.max(initial=0.0) or 1.0) + _TINY
        self._cotangents = rng.uniform(-1, 1, values.shape) / (self._sizes + least_size)

    def reverse_fault(self, noise: Callable[[], float], framework: str) -> str | None:
        """Why reverse-mode derivatives cannot be used, or None if they can."""
        for_few = tracing.operation_sizes(self._function, self._points[:FEW_POINTS])
        for_all = None if for_few is None else tracing.operation_sizes(self._function, self._points)
        if for_few is None or for_all is None:
            return tracing.UNTRACEABLE
        if len(for_few) != len(for_all):
            return tracing.ENTRY_BY_ENTRY
        self.traced_numbers = sum(for_all) / len(self._points)

        with ignoring(), np.errstate(all="ignore"):
            traced_values, gradients = self._reverse()
            if tracing.values_differ(traced_values, self._values, noise):
                return tracing.CHANGES_VALUES
            if gradients.shape != self._points.shape or self._is_refuted(gradients, noise):
                return tracing.wrong_gradient(framework)
        return None

    def forward_agrees(self) -> bool:
        """Whether forward mode, which has rules of its own, works and agrees with reverse mode."""
        try:
            with ignoring(), np.errstate(all="ignore"):
                _, slopes = tracing.values_and_slopes(self._function, self._points, self._directions)
                terms = self._cotangents * np.reshape(slopes, self._values.shape)
                _, gradients = self._reverse()
        except Exception:  # many operations have no forward rule
            return False
        errors = np.abs(terms.sum(axis=1) - row_dot(gradients, self._directions))
        return bool(errors.max() <= _MODES_AGREEMENT * np.abs(terms).sum(axis=1).max())

    def _reverse(self) -> tuple[Array, Array]:
        """The traced values, (N, m), and the gradients of the random sums."""
        outputs, pullback = tracing.values_and_pullback(self._function, self._points)
        gradients = pullback(self._cotangents.reshape(np.shape(outputs)))
        return np.reshape(outputs, self._values.shape), np.asarray(gradients)

    def _is_refuted(self, gradients: Array, noise: Callable[[], float]) -> bool:
        def curve(distance: float) -> Array:
            outputs = self._function(self._points + distance * self._directions)
            return row_dot(self._cotangents, np.reshape(outputs, self._values.shape))

        # Both the outputs and the points are rounded.
        sizes = np.abs(self._cotangents) @ self._sizes + row_dot(np.abs(gradients), np.abs(self._points))
        return verification.is_refuted(curve, row_dot(gradients, self._directions), sizes, noise)
