"""A user's loss with its first two derivatives: traced where that works well, and else differenced.

The traced gradient and Hessian are each tested once against differences, as `verification` describes.

Most losses are a sum over the entries, and then the Hessian is diagonal. Where the trace proves that, one
product with a vector of ones gives the diagonal. Otherwise a second product, along a random direction,
tests for it. Any other Hessian is applied as a product, and is never formed.

Source: autograd's `differential_operators.make_hvp`, for the product as the pullback of the gradient.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from mfldkit._derivatives import context, tracing, verification
from mfldkit._derivatives.frameworks.unwrapped import call_refusing_unwrapped
from mfldkit._derivatives.loss_differences import LossDifferences, LossHessian
from mfldkit._derivatives.loss_noise import entry_scales, loss_noise, random_shares
from mfldkit._derivatives.tracing import UserFunction
from mfldkit._support.checks import Array
from mfldkit._support.variables import setting
from mfldkit._support.warnings import ignoring

HessianProduct: TypeAlias = Callable[[Array], Array]
"""Maps a stack of changes of the prediction, (m, *prediction.shape), to the changes of the gradient."""

# A trace with an operation for each entry goes scalar by scalar. One shorter than this is cheap anyway.
_CHEAP_OPERATIONS = 50
# Derivatives are tested at a prediction whose entries are moved by up to this share, since equal entries
# can hide a wrong rule.
_JITTER = 0.1
# A traced Hessian counts as diagonal if the test agrees to this share, or to this many times the rounding.
_TRACED_COUPLING = 1e-6
_ROUNDING_MARGIN = 100


class _RememberedHessian(NamedTuple):
    prediction: Array
    hessian: LossHessian


class LossFunction:
    """A user's convex map R from a prediction to a number.

    The constructor tries it at `prediction`, to check it and to learn how to differentiate it.
    """

    is_traced: bool
    """Whether the derivatives are automatic, and so exact. If not, they are finite differences."""
    derivatives: str
    """Their source: "autograd", "torch", "JAX", or "finite differences" with the reason in brackets."""

    def __init__(self, function: UserFunction, prediction: Array) -> None:
        self._function = function
        self._first = prediction.copy()
        self._traits = context.Traits()
        self._latest: _RememberedHessian | None = None
        with np.errstate(all="ignore"), setting(context.trial, self._traits):
            value = _one_number(call_refusing_unwrapped("loss", function, prediction.copy()))
        if np.isnan(value):
            raise ValueError("loss returned nan for the mean of a few points' features")

        self._trial = prediction * (1 + _JITTER * random_shares(prediction.shape, seed=1))
        if not np.isfinite(self(self._trial)):
            self._trial = self._first
        with ignoring(), np.errstate(all="ignore"):
            fault = self._gradient_fault()
            self.is_traced = fault is None
            self._is_hessian_traced = self.is_traced and not self._is_hessian_refuted()
        self.derivatives = tracing.announced("loss", self._traits.framework, fault)
        self._made_differences: LossDifferences | None = None
        if not self.is_traced:
            self._differences()
        elif not self._is_hessian_traced:
            fault = f"{self._traits.framework}'s Hessian is wrong or missing"
            self.derivatives += ", with a Hessian by " + tracing.announced("loss's Hessian", "", fault)

    def __getstate__(self) -> dict[str, object]:
        # A remembered Hessian holds a trace, which does not pickle.
        return {**vars(self), "_latest": None}

    @functools.cached_property
    def noise(self) -> float:
        """The loss's relative rounding error, which cancellation or single precision can make large."""
        return max(loss_noise(self, self._trial), self._traits.rounding)

    def __call__(self, prediction: Array) -> float:
        """The loss, or inf outside its domain."""
        with np.errstate(all="ignore"):
            value = self._evaluate(prediction.copy())
        return np.inf if np.isnan(value) else value

    def gradient(self, prediction: Array) -> Array:
        """∇R, in the shape of `prediction`."""
        if self.is_traced:
            # A branch that the trial never took may be plain NumPy. A real error comes again below.
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                gradient = tracing.gradient(self._function, prediction)
                if np.isfinite(gradient).all():
                    return gradient
        return self._differences().gradient(prediction)

    def hessian(self, prediction: Array) -> HessianProduct:
        """∇²R, as a map on stacks of changes, (m, *prediction.shape)."""
        hessian = self._remembered_hessian(prediction)
        if isinstance(hessian, np.ndarray):
            return lambda changes: hessian * changes
        return lambda changes: np.array([hessian(change) for change in changes]).reshape(changes.shape)

    def hessian_diagonal(self, prediction: Array) -> Array | None:
        """The diagonal of ∇²R, in the shape of `prediction`, or None unless ∇²R is diagonal there."""
        hessian = self._remembered_hessian(prediction)
        return hessian.copy() if isinstance(hessian, np.ndarray) else None

    def _differences(self) -> LossDifferences:
        """Making these costs calls for each entry, which a traced loss seldom needs."""
        if self._made_differences is None:
            self._made_differences = LossDifferences(self._evaluate, self._first, self.noise)
        return self._made_differences

    def _evaluate(self, prediction: Array) -> float:
        return _one_number(self._function(prediction))

    def _remembered_hessian(self, prediction: Array) -> LossHessian:
        """The solver often asks several times at one prediction."""
        latest = self._latest
        if latest is not None and np.array_equal(latest.prediction, prediction):
            return latest.hessian
        hessian = self._traced_hessian(prediction) if self._is_hessian_traced else None
        if hessian is None:
            hessian = self._differences().hessian(prediction)
        if isinstance(hessian, np.ndarray):
            hessian = np.maximum(hessian, 0.0)  # the loss is convex, so a negative entry is rounding
        self._latest = _RememberedHessian(prediction.copy(), hessian)
        return hessian

    def _traced_hessian(self, prediction: Array) -> LossHessian | None:
        # An operation may have a first derivative and no second, which fails in many ways.
        with contextlib.suppress(Exception), np.errstate(all="ignore"), ignoring():
            product, is_separable = tracing.hessian_product(self._function, prediction)
            row_sums = np.array(product(np.ones_like(prediction)))
            if not np.isfinite(row_sums).all():
                return None
            if is_separable:
                return row_sums
            direction = random_shares(prediction.shape)
            tolerance = max(_TRACED_COUPLING, _ROUNDING_MARGIN * self._traits.rounding)
            if np.allclose(product(direction), row_sums * direction, rtol=tolerance, atol=0):
                return row_sums
            return product
        return None

    def _gradient_fault(self) -> str | None:
        """Why the traced gradient cannot be used, or None if it can."""
        trial = self._trial
        operations = tracing.operation_sizes(self._function, trial)
        if operations is None:
            return tracing.UNTRACEABLE
        if len(operations) >= max(trial.size, _CHEAP_OPERATIONS):
            return tracing.ENTRY_BY_ENTRY
        value = self(trial)
        traced_value, pullback = tracing.values_and_pullback(self._function, trial)
        if tracing.values_differ(np.asarray(traced_value), np.asarray(value), lambda: self.noise):
            return tracing.CHANGES_VALUES
        if self._is_refuted(self, pullback(np.array(1.0)), abs(value)):
            return tracing.wrong_gradient(self._traits.framework)
        return None

    def _is_hessian_refuted(self) -> bool:
        """Test the Hessian's product with a random vector, which is the gradient of one slope of the loss."""
        cotangent = entry_scales(self._trial) * random_shares(self._trial.shape, seed=2)

        def slope(prediction: Array) -> float:
            return float(np.vdot(tracing.gradient(self._function, prediction), cotangent))

        try:
            product, _ = tracing.hessian_product(self._function, self._trial)
            size = np.vdot(np.abs(tracing.gradient(self._function, self._trial)), cotangent)
            return self._is_refuted(slope, product(cotangent), float(size))
        except Exception:  # as for `_traced_hessian`
            return True

    def _is_refuted(self, function: Callable[[Array], float], gradient: Array, size: float) -> bool:
        """Whether `gradient` is wrong for `function`, whose terms have that size, at the trial prediction."""
        trial = self._trial
        if np.shape(gradient) != trial.shape:
            return True
        direction = entry_scales(trial) * np.random.default_rng(0).uniform(-1, 1, trial.shape)
        return verification.is_refuted(
            lambda distance: np.array([function(trial + distance * direction)]),
            claimed=np.array([np.vdot(gradient, direction)]),
            sizes=np.array([size + np.vdot(np.abs(gradient), np.abs(trial))]),
            noise=lambda: self.noise,
        )


def _one_number(value: object) -> float:
    if isinstance(value, float):
        return float(value)
    array = np.asarray(value)
    if array.ndim != 0:
        raise ValueError(f"loss must return one number, got shape {array.shape}")
    if array.dtype.kind == "c" or value is None:
        raise TypeError(f"loss must return a real number, got {value!r}")
    return float(array)
