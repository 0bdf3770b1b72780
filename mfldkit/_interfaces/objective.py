"""A convex function of a measure."""

import copy
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np

from mfldkit._derivatives.functions import PointFunction
from mfldkit._enclosures.arrays import Enclosure
from mfldkit._interfaces.feature_map import FeatureMap
from mfldkit._interfaces.manifold import Manifold
from mfldkit._interfaces.programme import Programme
from mfldkit._interfaces.restriction import Restriction
from mfldkit._interfaces.upper_bound import UpperBound
from mfldkit._interfaces.variation import Pullback, Variation
from mfldkit._support.checks import Array, real_array, real_number

# `first_variation` is tried at a measure with this many atoms. No trial batch of points has that length, so
# a mix-up of the atoms with the points shows in the shape of the result.
_TRIAL_ATOMS = 3


class IncompatibleError(ValueError):
    """Plugins that are each valid cannot be used together. The message gives the reason."""


class Objective:
    """A smooth convex function G of a measure ν = Σ weights[i] δ(points[i]), which has k atoms.

    Its first variation G'[ν] is a function on the manifold: G'[ν](w) is the rate at which G changes as
    weight is added at w. A subclass need not call `super().__init__`. If G is a loss of a linear
    prediction, `FeatureObjective` is shorter to write. Objectives can be added, and multiplied by positive
    numbers.

    Required: `value` and `first_variation`, or else `restrict`, which opens the fast paths. Where the
    defaults are untrue, also set `measures`, `amplitude_shape`, `is_smooth`, `is_convex` and
    `needs_equal_weights`.

    Helpful: `least_value`, `is_quadratic`, `resolution` and `starts` make `solve` faster or surer.
    `prepare` checks the manifold, and `example` joins the plugin matrix.

    For experts:

    - `default_tol`, `default_particles`, `exploration_steps`, `precision`, `sketch`, `approximations`
      and `workspace` tune the solver.
    - `feature_maps` lets the solver measure the features.
    - `defining_arrays` ties a checkpoint to its data.
    - `gap` and `magnitude` say how errors are measured.
    - `stand_in`, `original_bound` and `restore` solve a non-smooth G through smooth approximations, and
      `programme` by column generation.
    - `to_channels`, `from_channels` and `n_channels` convert weights that are not real, such as complex ones.
    """

    measures: tuple[str, ...] = ("signed", "probability")
    """The kinds of measure on which G is defined."""
    amplitude_shape: tuple[int, ...] = ()
    """The shape of one atom's weight, which is () for a number or (q,) for a vector."""
    is_smooth: bool = True
    """Whether G'[ν] is twice differentiable in the position, so that Newton's method applies."""
    is_convex: bool = True
    """Whether G is convex in the measure. If not, `solve` searches among local minima, and gives no bound."""
    needs_equal_weights: bool = False
    """Whether G has a meaning only for atoms of equal mass, so that `solve` needs `equal_weights`."""
    is_quadratic: bool = False
    """Whether G is quadratic in the weights."""
    least_value: float | None = None
    """A number that G never falls below, if one is known. It is a floor for the lower bound."""
    default_tol: float = 1e-7
    """The relative gap at which `solve` stops, unless it is given `tol`."""
    default_particles: int = 300
    """The number of particles with which `solve` explores, unless it is told otherwise."""
    exploration_steps: int = 40
    """The number of steps of the dynamics with which `solve` explores."""
    resolution: float | None = None
    """The width of the peaks of G'[ν], in the metric of `manifold.normalized()`. If None, it is estimated."""
    precision: float = 1e-14
    """The error in computed values of G and G', relative to their `magnitude`."""
    manifold: Manifold
    """The space of positions. `bind` sets it."""

    _is_linear = False
    _is_mapped = True
    """Whether `feature_maps`, if there are any, make up all of G'."""
    _sum_of: ClassVar[Callable[[list[tuple[float, "Objective"]]], "Objective"]]
    """The class of sums. It derives from this one, so its own module fills it in."""
    __array_ufunc__ = None  # so that NumPy's numbers and arrays leave the operators to this class

    def __add__(self, other: "Objective") -> "Objective":
        if isinstance(other, Objective):
            return Objective._sum_of([(1.0, self), (1.0, other)])
        if not isinstance(other, numbers.Real):
            return NotImplemented
        if other != 0:  # `sum` begins with 0
            raise TypeError("a number cannot be added to an objective, and would not move its minimiser")
        return self

    def __radd__(self, other: Any) -> "Objective":
        return self.__add__(other)

    def __sub__(self, other: "Objective") -> "Objective":
        return self + -other

    def __mul__(self, factor: float) -> "Objective":
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        if not real_number("an objective's factor", factor) > 0:
            raise ValueError(
                f"{type(self).__name__} times {factor:g} would not be convex; an objective's factor must "
                "be positive, unless it is a mfldkit.Integral"
            )
        return Objective._sum_of([(float(factor), self)])

    def __rmul__(self, factor: float) -> "Objective":
        return self.__mul__(factor)

    def __truediv__(self, divisor: float) -> "Objective":
        return self * (1 / divisor)

    def __neg__(self) -> "Objective":
        return self * -1

    def of(self, measure: Any) -> Any:
        """Return this objective as a term about one `Measure`, for a problem in several measures."""
        if not hasattr(measure, "_term"):
            raise TypeError(f"of takes a mfldkit.Measure, got {measure!r}")
        return measure._term(self)

    def __le__(self, limit: Any) -> Any:
        if isinstance(limit, Objective):
            return self - limit <= 0
        return UpperBound(self, float(real_array("an objective's limit", limit, ndim=(0,))))

    def __ge__(self, limit: Any) -> Any:
        raise ValueError(
            f"{type(self).__name__} cannot be bounded from below: it is convex, so the measures that met the "
            "bound would not form a convex set. Bound it from above, or state it as a mfldkit.Integral if it "
            "is linear"
        )

    def __lt__(self, other: Any) -> NoReturn:
        if isinstance(other, Objective):
            raise TypeError("objectives have no order; for the largest of several, use mfldkit.maximum")
        raise TypeError("a strict inequality may have no optimum; use <= or >=")

    __gt__ = __lt__

    def bind(self, manifold: Manifold) -> "Objective":
        """Return a shallow copy that has `manifold` set and is prepared. A `Problem` works with that copy."""
        bound = copy.copy(self)
        # Through the dictionary, so that a frozen dataclass can be an objective too.
        vars(bound)["manifold"] = manifold
        vars(bound).pop("_tried", None)
        bound.prepare()
        bound._tried  # noqa: B018 (trying the user's functions raises whatever is wrong with them)
        return bound

    def prepare(self) -> None:
        """Check `self.manifold`, raise `IncompatibleError` if it does not suit, and precompute what helps.

        It is called before any other method is tried. An override need not call `super().prepare()`.
        """

    @functools.cached_property
    def _tried(self) -> FeatureMap | None:
        """`first_variation` at a trial measure, which shows how to differentiate it and how narrow it is."""
        kind = type(self)
        if kind.restrict is not Objective.restrict:
            return None
        if kind.value is Objective.value or kind.first_variation is Objective.first_variation:
            raise TypeError(f"{kind.__name__} must define value and first_variation, or restrict")
        points = self.manifold.sample(np.random.default_rng(0), _TRIAL_ATOMS)
        # Equal weights could be the optimum for a sample from the same seed, where G' is only rounding.
        shares = np.arange(1, _TRIAL_ATOMS + 1)
        weights = np.multiply.outer(shares / shares.sum(), np.ones(self.amplitude_shape))
        at_trial = functools.partial(self.first_variation, points, weights)
        return FeatureMap(PointFunction("first_variation", at_trial, self.manifold), self.manifold)

    def feature_maps(self) -> Sequence[FeatureMap]:
        """Return the user's functions of position from which G' is built, or nothing if there are none.

        In up to three dimensions, the search then looks as densely as their measured width calls for.
        """
        return () if self._tried is None else (self._tried,)

    def value(self, points: Array, weights: Array) -> float:
        """Return G(ν), for points (k, *point_shape) and weights (k, *amplitude_shape).

        The solver passes at least one atom, here and to `first_variation`, but weights may be zero.
        """
        return self.restrict(points).value(self.to_channels(weights))

    def first_variation(self, points: Array, weights: Array, at: Array) -> Array:
        """Return G'[ν] at the M points `at`, as (M, *amplitude_shape).

        Write it in `autograd.numpy` if you can. Otherwise its gradient in `at` is differenced.
        """
        variation = self.restrict(points).variation(self.to_channels(weights))
        return self.from_channels(variation.values(at))

    def restrict(self, points: Array) -> Restriction:
        """Return G as a function of the weights on `points`, (k, *point_shape). k may be 0."""
        return _PlainRestriction(self, points)

    @property
    def n_channels(self) -> int:
        """q, the number of real numbers in one atom's weight."""
        return math.prod(self.amplitude_shape)

    def to_channels(self, weights: Any) -> Array:
        """Check weights in the form that users give, and return them as a real array, (k, q)."""
        array = real_array("weights", weights, ndim=(1, 2))
        if array.size != len(array) * self.n_channels:
            raise ValueError(f"weights must have {self.n_channels} for each atom, got shape {array.shape}")
        return array.reshape(len(array), self.n_channels)

    def from_channels(self, weights: Array) -> Array:
        """Turn real weights, (k, q), into the form that users see. This undoes `to_channels`."""
        return weights.reshape(len(weights), *self.amplitude_shape)

    def starts(self, rng: np.random.Generator, count: int) -> Array:
        """Return the positions from which `solve` explores, (count, *point_shape).

        If the objective has `feature_maps` that no set of points resolves, the search climbs from these too.
        """
        return self.manifold.probe(rng, count)

    def sketch(self, step: int) -> "Objective":
        """Return a cheaper approximation of G, such as a minibatch, for that step of the exploration."""
        return self

    def approximations(self) -> Sequence["Objective"]:
        """Return cheaper versions of G, each closer than the one before, if G is a mean over many data.

        The last must equal G to single precision, and may be G itself. With any, the finish of a signed
        problem slides by quasi-Newton steps on them, which needs no second derivatives and tolerates slight
        kinks. Their restrictions may define `value_and_slopes` and `preconditioner` to make those faster.
        """
        return ()

    def gap(self, value: float, lower_bound: float) -> float | None:
        """Return the relative gap in the objective's own terms, such as a design's loss of efficiency.

        None selects the default, which is based on the difference over the value.
        """
        return None

    def magnitude(self, value: float) -> float:
        """Return the size against which a change of `value` is judged.

        That is the value's own size, unless G is a logarithm, whose changes are already relative.
        """
        return abs(value)

    def stand_in(self, level: int) -> "Objective | None":
        """Return a smooth approximation of a G that is not smooth in the measure, or None past the last.

        `solve` minimises the approximations of levels 0, 1, ... in turn, each to its own `default_tol`,
        until the gap of G itself is small enough. Each must lie below G, be closer to it than the one
        before, and be bound to the manifold already.
        """
        return None

    def original_bound(self, points: Array, weights: Array, lower_bound: float) -> float:
        """Return a lower bound for the original problem. This is called on a smooth approximation.

        `lower_bound` is the approximation's own bound, from its first variation at the measure with these
        points and weights (k, q). It holds for the original too, so override this only to tighten it.
        """
        return lower_bound

    def restore(self, points: Array, weights: Array) -> tuple[Array, Array]:
        """Return the points and weights (k, q) to report in place of those that the solver found.

        A smooth approximation may use this to move its solution into the domain of the original G. The
        new measure is reported only if it is no worse.
        """
        return points, weights

    def programme(self, terms: Sequence["Objective"], factors: Array, limits: Array) -> Programme | None:
        """Return a solver over probabilities, if the best weights solve a linear programme.

        The t `terms` are all of a problem's that are not integrals, and this objective is the first. With
        `factors` (1 + m, t), the first row's sum of them is to be least, and the others' within `limits`,
        (m,). Without linear constraints, `solve` prefers this to `stand_in`.
        """
        return None

    def defining_arrays(self) -> Sequence[Array] | None:
        """Return the arrays of data that define G, or None if it has none at hand.

        A checkpoint stores a digest of them, and is refused by a problem whose digest differs. Without
        them, a problem is known only by its values at a few measures.
        """
        return None

    def workspace(self, n_particles: int) -> float:
        """Return about how many numbers a step with that many particles holds at once.

        BLAS is given several threads only if this is large, and Newton's method moves the atoms only if it
        is not huge.
        """
        return 0.0

    @classmethod
    def example(cls, manifold: Manifold, rng: np.random.Generator) -> "Objective | None":
        """Return a small instance for the plugin matrix, or None if `manifold` does not suit."""
        return None


class _PlainRestriction(Restriction):
    """The restriction of an objective that defines only `value` and `first_variation`."""

    def __init__(self, objective: Objective, points: Array) -> None:
        super().__init__(points)
        self._objective = objective

    def value(self, weights: Array) -> float:
        return float(self._objective.value(*self._measure(weights)))

    def variation(self, weights: Array) -> Variation:
        objective = self._objective
        points, amplitudes = self._measure(weights)

        def first_variation(at: Array) -> Array:
            return objective.first_variation(points, amplitudes, at)

        assert objective._tried is not None
        return _PlainVariation(objective._tried.function.like(first_variation))

    def _measure(self, weights: Array) -> tuple[Array, Array]:
        """The zero measure is one atom of no weight, since `reshape` and `max` refuse empty arrays."""
        points = self.points
        if not len(points):
            points = self._objective.manifold.sample(np.random.default_rng(0), 1)
            weights = np.zeros((1, self._objective.n_channels))
        return points, self._objective.from_channels(weights)


class _PlainVariation(Variation):
    """A user's `first_variation` at one measure."""

    def __init__(self, function: PointFunction) -> None:
        self._function = function

    def evaluate(self, points: Array) -> tuple[Array, Pullback]:
        return self._function.with_pullback(points)

    def values(self, points: Array) -> Array:
        return self._function(points)

    def enclose(self, points: Enclosure) -> Enclosure:
        return self._function.enclose(points)
