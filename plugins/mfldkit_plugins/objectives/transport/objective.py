"""The least cost of moving a probability onto a sample.

Without entropy the cost has kinks in the weights, and with little entropy it all but has. Its smooth
approximations let the sample receive other masses than its own, at a price, and keep ε above a floor. Their
potentials are unique, and tend to those that prove the optimum, which a plan alone does not determine.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from scipy.special import entr

import mfldkit as mk
from mfldkit.interfaces import (
    Array,
    Restriction,
    real_array,
    real_number,
    require_memory,
    row_scale,
    sample_weights,
    suggest,
    warm_starts,
)
from mfldkit_plugins.objectives.transport.barycentre import BarycentreProgramme, ExactTerm
from mfldkit_plugins.objectives.transport.costs import Cost, CostFunction
from mfldkit_plugins.objectives.transport.exact import ExactPlan, exact_plan
from mfldkit_plugins.objectives.transport.rough import rough_plan
from mfldkit_plugins.objectives.transport.sinkhorn import (
    COOLING,
    MISPLACED,
    EntropicPlan,
    Shipment,
    entropic_plan,
    shares_of,
)
from mfldkit_plugins.objectives.transport.transform import CostTransform

_BLURS = 10.0 ** -np.arange(2, 11)  # about how far each approximation lies below the cost, over its spread
_SHARP_TOL = 1e-5  # with little entropy the potentials have the weights' error, 1e-10, over the blur
_TRIAL_POINTS = 64
_SCATTER = 0.02  # of the way to another point of the sample, so that no two starts coincide


def checked_options(epsilon: Any, cost: Any) -> tuple[float, CostFunction | None]:
    """The arguments `epsilon` and `cost` of a transport term."""
    if real_number("epsilon", epsilon) < 0:
        raise ValueError(f"epsilon must not be negative, got {epsilon}")
    if cost is not None and not callable(cost):
        raise TypeError(
            f"cost must be a function of N points and M targets that returns (N, M), got {cost!r}"
        )
    return float(epsilon), cost


def optimal_plan(cost: Cost, source: Any, demands: Array, epsilon: float) -> Array:
    """The masses, (k, n), that go from the atoms of `source` to the cost's targets, which have `demands`."""
    points = real_array("positions", source.positions)
    weights = real_array("weights", source.weights, ndim=1)
    if (weights < 0).any() or not weights.any():
        raise ValueError("a transport plan needs a probability, whose weights are not negative")
    require_memory("the transport plan", 3 * 8.0 * len(points) * len(demands))
    shipment = Shipment(cost, points, shares_of(weights), shares_of(demands), epsilon)
    plan = (entropic_plan if epsilon else exact_plan)(shipment, np.zeros(len(demands)))
    return row_scale(weights / weights.sum(), plan.transform().shares(points))


class SampleTransport(mk.Objective):
    """F(μ) = the least ∫ cost dγ + epsilon · KL(γ | μ ⊗ ν), over the plans γ that move μ onto a sample ν.

    A sum of these, for several samples, is least at their barycentre.

    Args:
        sample: The n points of ν, (n, *point_shape). With a `cost` they may have any shape.
        epsilon: The weight of the entropy, in the cost's units. With 0 the cost is exact.
        sample_weight: Their masses, (n,), up to a factor. By default they are equal.
        cost: A function of N points and M of the sample's that returns (N, M). By default it is the squared
            length of the straight move, and a periodic coordinate goes the shorter way round.
    """

    measures = ("probability",)
    _cost: Cost
    _slack = 0.0
    _shift = 0.0
    _is_rough = False

    def __init__(
        self,
        sample: ArrayLike,
        epsilon: float = 0.0,
        *,
        sample_weight: ArrayLike | None = None,
        cost: CostFunction | None = None,
    ) -> None:
        self.sample = real_array("sample", sample).copy()
        if not (self.sample.ndim and self.sample.size):
            raise ValueError(f"sample must hold at least one point, got shape {self.sample.shape}")
        if self.sample.ndim == 1:
            self.sample = self.sample[:, None]
        weights = sample_weights(sample_weight, np.ones(len(self.sample), bool))
        self.sample_weight = weights / weights.sum()
        self.epsilon, self.cost = checked_options(epsilon, cost)

    def prepare(self) -> None:
        if self.cost is None and self.sample.shape[1:] != self.manifold.point_shape:
            raise mk.IncompatibleError(
                f"the sample's points have shape {self.sample.shape[1:]}, but the manifold's have "
                f"{self.manifold.point_shape}; between unlike spaces, give a cost"
            )
        self._demands = self.sample_weight[self.sample_weight > 0]
        self._cost = Cost(self.cost, self.manifold, self.sample[self.sample_weight > 0])
        table = self._cost.table(self.starts(np.random.default_rng(0), _TRIAL_POINTS))
        self._spread = float(np.mean(np.abs(table - (table @ self._demands)[:, None]) @ self._demands)) or 1.0
        suggest(self, least_value=0.0 if self.cost is None else None)
        suggest(self, default_tol=_SHARP_TOL if self._is_sharp else mk.Objective.default_tol)

    def plan(self, source: Any, manifold: Any) -> Array:
        """The masses, (k, n), that go from the k atoms of `source`, such as a result, to the sample."""
        space = mk.manifold(manifold)
        if (shape := np.shape(source.positions)[1:]) != space.point_shape:
            raise ValueError(
                f"source has points of shape {shape}, but the manifold's have {space.point_shape}"
            )
        cost = Cost(self.cost, space, self.sample)
        return optimal_plan(cost, source, self.sample_weight, self.epsilon)

    def restrict(self, points: Array) -> Restriction:
        return (_RoughRestriction if self._is_rough else _TransportRestriction)(self, points)

    def starts(self, rng: np.random.Generator, count: int) -> Array:
        probes = self.manifold.probe(rng, count)
        if self.sample.shape[1:] != self.manifold.point_shape:
            return probes
        # Even steps along a k-d tree's order leave fewer clumps than chance, for a descent to undo.
        targets = self._cost.targets
        order = KDTree(targets.reshape(len(targets), -1)).indices
        shares = (rng.permutation(count) + rng.random()) / count
        chosen = order[np.searchsorted(np.cumsum(self._demands[order])[:-1], shares)]
        others = chosen + rng.integers(1, max(len(targets), 2), count)
        near, far = targets[chosen], targets[others % len(targets)]
        with np.errstate(all="ignore"):  # no point of a sphere is nearest to its centre
            starts = self.manifold.project(near + row_scale(_SCATTER * rng.random(count), far - near))
        return np.where(np.isfinite(starts), starts, probes)

    def stand_in(self, level: int) -> "SampleTransport | None":
        if self._slack or level >= len(_BLURS):
            return None
        blur = float(_BLURS[level])
        smooth = copy.copy(self)
        smooth.epsilon = max(self.epsilon, blur * self._spread)
        smooth._slack = blur / self._spread
        # No plan diverges from independence by more than the sample's entropy.
        smooth._shift = (self.epsilon - smooth.epsilon) * float(entr(self._demands).sum())
        smooth.least_value = None if self.least_value is None else self.least_value + smooth._shift
        smooth.default_tol = blur
        return smooth

    def approximations(self) -> Sequence[mk.Objective]:
        if self._slack or self._is_sharp or not self._cost.is_euclidean:
            return ()
        rough = copy.copy(self)
        rough._is_rough = True
        return (rough,)

    def programme(
        self, terms: Sequence[mk.Objective], factors: Array, limits: Array
    ) -> BarycentreProgramme | None:
        exact = [
            ExactTerm(term._cost, term._demands, term._spread)
            for term in terms
            if isinstance(term, SampleTransport) and not term.epsilon
        ]
        return (
            BarycentreProgramme(self.manifold, exact, factors, limits) if len(exact) == len(terms) else None
        )

    def magnitude(self, value: float) -> float:
        """Plans misplace a trace of the mass, so a value below this floor has too few digits to judge by."""
        return abs(value) + self._spread * MISPLACED / _SHARP_TOL

    def gap(self, value: float, lower_bound: float) -> float | None:
        """The default would infer the value's rounding from G'', which is 0 or vast beside a kink."""
        return max(value - lower_bound, 0.0) / self.magnitude(value) if value < math.inf else None

    def defining_arrays(self) -> Sequence[Array]:
        return [self.sample, self.sample_weight, np.array(self.epsilon)]

    def workspace(self, n_particles: int) -> float:
        return float(n_particles * len(self.sample))

    @classmethod
    def example(cls, manifold: mk.Manifold, rng: np.random.Generator) -> "SampleTransport":
        sample = manifold.sample(rng, 6)
        return cls(sample, epsilon=float(np.var(sample, axis=0).sum()))

    @property
    def _is_sharp(self) -> bool:
        """Whether there is less entropy than in the first smooth approximation."""
        return bool(self.epsilon < _BLURS[0] * self._spread)

    def _guess(self) -> Array:
        return np.asarray(warm_starts(self._cost).get("latest", np.zeros(len(self._demands))))


class _TransportRestriction(Restriction):
    """Weights of any total m count as m times their probability, which keeps the cost convex."""

    def __init__(self, objective: SampleTransport, points: Array) -> None:
        super().__init__(points)
        self._objective = objective
        self._latest: EntropicPlan | ExactPlan | None = None
        self._tol = MISPLACED

    def _shipment(self, weights: Array) -> Shipment:
        own = self._objective
        masses = shares_of(weights[:, 0])
        return Shipment(own._cost, self.points, masses, own._demands, own.epsilon, own._slack)

    def _plan(self, weights: Array, tol: float = MISPLACED) -> EntropicPlan | ExactPlan:
        shipment, plan = self._shipment(weights), self._latest
        if plan is not None and tol >= self._tol and np.array_equal(plan.shipment.masses, shipment.masses):
            return plan
        if isinstance(plan, ExactPlan) or not shipment.epsilon:
            plan = exact_plan(shipment, self._objective._guess())
        else:
            plan = entropic_plan(shipment, self._objective._guess(), tol, earlier=plan)
        warm_starts(shipment.cost)["latest"] = plan.potentials
        self._latest, self._tol = plan, tol
        return plan

    def value(self, weights: Array) -> float:
        mass = float(weights.sum())
        if not 0 < mass < math.inf:
            return math.inf
        # The value's error is of second order in the misplaced mass.
        return mass * (self._plan(weights, self._objective.precision**0.5).value + self._objective._shift)

    def variation(self, weights: Array) -> CostTransform:
        return self._plan(weights).transform(self._objective._shift)

    def value_and_slopes(self, weights: Array, cotangents: Array) -> tuple[float, Array, Array]:
        """A descent needs no more digits of the slopes than the value has required."""
        transform = self._plan(weights, self._objective.precision**0.5).transform(self._objective._shift)
        values, pullback = transform.evaluate(self.points)
        return float(np.vdot(values, weights)), values, pullback(cotangents)

    def hessian_product(self, weights: Array) -> Callable[[Array], Array]:
        def product(change: Array) -> Array:
            shifted = change[:, 0] - weights[:, 0] * (change.sum() / weights.sum())
            if not shifted.any() or isinstance(plan := self._plan(weights), ExactPlan):
                return np.zeros_like(change)
            response = plan.response(plan.delivered(shifted))
            return (plan.expected(response) - plan.received @ response)[:, None] / weights.sum()

        return product

    def gram(self, weights: Array, among: Array, directions: Array) -> Array:
        plan = self._plan(weights)
        if isinstance(plan, ExactPlan):
            return np.zeros((len(among), len(among)))
        surpluses = directions * (plan.transform().shares(self.points[among]) - plan.received)
        matrix = surpluses @ self._damped(plan).responses(surpluses.T)
        return np.asarray((matrix + matrix.T) / (2 * weights.sum()))

    def _damped(self, plan: EntropicPlan) -> EntropicPlan:
        """The plan whose curvature Newton's steps should use.

        Under little entropy, an atom that two targets share has no more to give to either once their
        potentials have parted by a few ε, and the steps would overshoot by far. So the curvature is then
        that of an ε as large as the potentials' last move, which becomes the true one as they settle.
        """
        shipment = plan.shipment
        if not (shipment.slack and self._objective._is_sharp):
            return plan
        memory = warm_starts(shipment.cost)
        potentials, blur = memory.get("bent", (plan.potentials, 0.0))
        blur = max(shipment.epsilon, float(np.ptp(plan.potentials - potentials)), blur / COOLING)
        memory["bent"] = plan.potentials, blur
        return plan.blurred(blur)


class _RoughRestriction(_TransportRestriction):
    """Its value and its slopes are in single precision, wherever that works."""

    def value(self, weights: Array) -> float:
        return self.value_and_slopes(weights, weights)[0]

    def value_and_slopes(self, weights: Array, cotangents: Array) -> tuple[float, Array, Array]:
        with np.errstate(all="ignore"):
            plan = rough_plan(self._shipment(weights), self._objective._guess())
        if plan is None:
            return super().value_and_slopes(weights, cotangents)
        warm_starts(self._objective._cost)["latest"] = plan.potentials
        value = float(plan.at_points @ weights[:, 0])
        return value, plan.at_points[:, None], row_scale(cotangents[:, 0], plan.gradients)
