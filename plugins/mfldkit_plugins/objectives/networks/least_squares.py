"""Regression by a two-layer network, or on any features."""

import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence

import autograd.numpy as anp
import numpy as np

import mfldkit as mk
from mfldkit.interfaces import (
    Array,
    FeatureMap,
    PointFunction,
    Restriction,
    real_array,
    sample_weights,
    suggest,
)
from mfldkit_plugins.objectives.networks.activations import Elementwise, checked_activation
from mfldkit_plugins.objectives.networks.arrays import Namespace, UserData
from mfldkit_plugins.objectives.networks.losses import Squared
from mfldkit_plugins.objectives.networks.network import Network
from mfldkit_plugins.objectives.networks.rows import Block
from mfldkit_plugins.objectives.networks.samples import checked_samples

_SQUARED = Squared()
_HINTS = [name for name in inspect.get_annotations(mk.Objective) if name != "manifold"]


class LeastSquares(mk.Objective):
    """G(ν) = the weighted mean over samples of |∫ φ dν − y|² / 2.

    Args:
        X: Inputs (n, d), used as given, for φ(w) = activation(X w): an array, a Dask array or a tensor.
        y: Targets, (n,) or (n, q).
        activation: "relu" (the default), "leaky_relu" (slope 0.01), "softplus", "sigmoid", "tanh", or
            an elementwise function.
        features: In place of X, a function from points (N, *point_shape) to φ, (N, n).
        sample_weight: Non-negative, (n,).
    """

    measures = ("signed",)

    def __init__(
        self,
        X: UserData = None,
        y: UserData = None,
        activation: str | Elementwise | None = None,
        *,
        features: Callable[[Array], Array] | None = None,
        sample_weight: UserData = None,
    ) -> None:
        if (X is None) == (features is None):
            raise ValueError("least_squares needs either X or features, and not both")
        self._form: mk.Objective
        if features is None:
            self._form = _regression_network(X, y, activation or "relu", sample_weight)
        elif activation is None:
            self._form = _FeatureRegression(features, y, sample_weight)
        else:
            raise ValueError("activation goes with X; with features, apply it inside that function")

    def bind(self, manifold: mk.Manifold) -> mk.Objective:
        """Return the network or the regression on features, or a copy of this if it has been customised."""
        form = self._form.bind(manifold)
        if type(self) is LeastSquares and vars(self).keys() == {"_form"}:
            return form
        custom = self._around(form)
        suggest(custom, **{name: getattr(form, name) for name in _HINTS})
        return super(LeastSquares, custom).bind(manifold)

    def _around(self, form: mk.Objective) -> "LeastSquares":
        twin = copy.copy(self)
        twin._form = form
        return twin

    def restrict(self, points: Array) -> Restriction:
        return self._form.restrict(points)

    def feature_maps(self) -> Sequence[FeatureMap]:
        return self._form.feature_maps()

    def starts(self, rng: np.random.Generator, count: int) -> Array:
        return self._form.starts(rng, count)

    def sketch(self, step: int) -> mk.Objective:
        sketch = self._form.sketch(step)
        return self if sketch is self._form else self._around(sketch)

    def approximations(self) -> Sequence[mk.Objective]:
        return [self._around(form) for form in self._form.approximations()]

    def workspace(self, n_particles: int) -> float:
        return self._form.workspace(n_particles)

    def defining_arrays(self) -> Sequence[Array] | None:
        return self._form.defining_arrays()

    @classmethod
    def example(cls, manifold: mk.Manifold, rng: np.random.Generator) -> "LeastSquares":
        n_samples = 12
        y = rng.standard_normal(n_samples)
        scale = manifold.coordinates().scale.ravel()
        if len(manifold.point_shape) == 1 and manifold.dim < len(scale):
            return cls(rng.standard_normal((n_samples, len(scale))), y, "tanh")

        # Whole multiples of π / scale keep the features periodic on a torus.
        fundamentals = np.pi / np.where(scale > 0, scale, 4.0)
        frequencies = rng.integers(-1, 2, (len(scale), n_samples)) * fundamentals[:, None]
        phases = rng.uniform(0, 2 * np.pi, n_samples)

        def waves(points: Array) -> Array:
            flat = anp.reshape(points, (len(points), -1))
            return anp.cos(anp.dot(flat, frequencies) + phases)

        return cls(y=y, features=waves)


def _regression_network(
    X: UserData, y: UserData, activation: str | Elementwise, sample_weight: UserData
) -> Network:
    chosen = checked_activation(activation)
    samples = checked_samples(X, y, sample_weight)
    _, exponent = math.frexp(samples.output_size)
    unit = 2.0**exponent  # a power of two divides exactly
    samples = dataclasses.replace(samples, rows=samples.rows.map(_in_unit, unit))
    return Network(samples, chosen, _SQUARED, unit)


def _in_unit(xp: Namespace, block: Block, unit: float) -> Block:
    X, y, w = block
    return X, y / unit, w


class _FeatureRegression(mk.FeatureObjective):
    """The same loss on a user's features, which the core differentiates."""

    measures = ("signed",)
    is_quadratic = True
    least_value = 0.0

    def __init__(self, features: Callable[[Array], Array], y: UserData, sample_weight: UserData) -> None:
        targets = real_array("y", y, ndim=(1, 2))
        if not targets.size:
            raise ValueError(f"y is empty: it has shape {targets.shape}")
        if targets.shape[1:] == (1,):
            targets = targets[:, 0]
        self._features = features
        self._y = targets.copy()
        self.amplitude_shape = targets.shape[1:]

        weights = sample_weights(sample_weight, np.ones(len(targets), bool))
        with np.errstate(over="ignore"):
            total = weights.sum()
        if not math.isfinite(total):
            raise ValueError("sample_weight is too large to add up; scale it down")
        self._shares = weights / total
        if self.amplitude_shape:
            self._shares = self._shares[:, None]

    def prepare(self) -> None:
        shape = PointFunction("features", self._features, self.manifold).output_shape
        if shape != self._y.shape[:1]:
            raise ValueError(
                f"features must return one column for each of y's {len(self._y)} rows, got {shape}"
            )
        super().prepare()

    def defining_arrays(self) -> list[Array]:
        return [self._y, self._shares]

    def features(self, points: Array) -> Array:
        return self._features(points)

    def loss(self, prediction: Array) -> float:
        terms, _ = _SQUARED.evaluate(anp, prediction, self._y)
        return anp.sum(self._shares * terms)

    def dual(self, slope: Array) -> float:
        # `slope` includes the shares, so a sample whose share is 0 has a slope of 0.
        unweighted = slope / np.where(self._shares > 0, self._shares, 1)
        return float(np.sum(self._shares * _SQUARED.dual(np, unweighted, self._y)))
