"""Several objectives under the weights y that make them worst: the one form of maxima and of upper bounds.

    E(ν) = max over y of  Σ y_j (G_j(ν) + offset_j) − ½ Σ softness_j (y_j − centre_j)².

For a maximum, y is a probability. For bounds, the offsets are minus the limits, and y is any y ≥ 0. E is
convex, lies below what it stands for, and is smooth if the softness is positive. Its first variation is that
of Σ y_j G_j at the best y (Danskin's theorem). Its second has one more part, from the change of that y.

Source: Bertsekas, "Constrained Optimization and Lagrange Multiplier Methods", 1982, chapter 3.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from mfldkit._derivatives.functions import PointFunction
from mfldkit._derivatives.hessians import in_basis
from mfldkit._interfaces.feature_map import FeatureMap
from mfldkit._interfaces.objective import IncompatibleError, Objective
from mfldkit._interfaces.restriction import Restriction
from mfldkit._interfaces.sum_restriction import RestrictedTerm, SumRestriction
from mfldkit._interfaces.sums import Sum, require_one_form
from mfldkit._interfaces.variation import Variation
from mfldkit._interfaces.zero import ConstantRestriction
from mfldkit._linalg.matrices import Matrix, combination
from mfldkit._model.integral import Integral, LinearRestriction
from mfldkit._model.traits import suit
from mfldkit._support.checks import Array

SHRINKAGE = 0.1  # of the softness from one level to the next, so that each starts close to its optimum
N_LEVELS = 20  # by then no term's change is above rounding, even from a first softness that was far too high

# What an envelope has in common with the sum of its parts.
_TRAITS = (
    *("amplitude_shape", "is_smooth", "precision", "resolution", "default_tol", "default_particles"),
    *("exploration_steps", "_is_mapped"),
)


@dataclass(frozen=True)
class Softening:
    """The proximal term. Both arrays are (m,), and a maximum has the same softness throughout."""

    centre: Array
    softness: Array

    def cost(self, weights: Array) -> float:
        """½ Σ softness (y − centre)²."""
        return float(self.softness @ (weights - self.centre) ** 2) / 2


class Envelope(Objective):
    """E, for `parts` that are objectives, or integrals with any number of rows. There are m terms in all."""

    has_unit_sum: ClassVar[bool]
    softening: Softening | None = None
    """Without one, E is the largest term."""

    def __init__(self, parts: Sequence[Objective], offsets: Array) -> None:
        self.parts = [
            _IntegralRows(part.function, name=part.name) if isinstance(part, Integral) else part
            for part in parts
        ]
        self.offsets = offsets
        self._sum = Sum([(1.0, part) for part in self.parts])
        self.measures = self._sum.measures

    def prepare(self) -> None:
        self.parts = [part.bind(self.manifold) for part in self.parts]
        self._sum = Sum([(1.0, part) for part in self.parts])
        require_one_form(self.parts, f"the terms of {type(self).__name__}")
        for part in self.parts:
            if not part.is_convex or part.needs_equal_weights:
                raise IncompatibleError(
                    f"{type(part).__name__} is not convex, so it cannot be bounded or be part of a maximum"
                )
        suit(self._sum)
        vars(self).update({name: getattr(self._sum, name) for name in _TRAITS})
        counts = [
            part.feature_maps()[0].function.size if isinstance(part, _IntegralRows) else 1
            for part in self.parts
        ]
        if self.offsets.size not in (1, sum(counts)):
            raise ValueError(
                f"offsets must have one number for each of {sum(counts)} terms, got {self.offsets.size}"
            )
        self.offsets = np.broadcast_to(self.offsets.ravel(), sum(counts))
        self.ends = np.cumsum(counts)
        self.least_value = self._least_value()

    def softened(self, parts: Sequence[Objective], level: int, centre: Array | None, units: Array) -> Self:
        """The smooth envelope of the stand-ins `parts`. Its softness counts in `units`, (m,)."""
        if centre is None:
            centre = np.full(len(units), self.has_unit_sum / len(units))
        smooth = copy.copy(self)
        smooth.parts = list(parts)
        smooth.softening = Softening(centre, SHRINKAGE ** (level + 1) * units)
        smooth.least_value = smooth._least_value()
        return smooth

    def trial_points(self) -> Array:
        """Positions on which equal weights should make every term finite."""
        return self.starts(np.random.default_rng(0), self.default_particles)

    def spreads(self, mass: float = 1.0) -> Array:
        """How much each term's first variation varies over the space, at a measure of that mass, (m,)."""
        points = self.trial_points()
        weights = np.full((len(points), self.n_channels), mass / len(points))
        # A term's own starts may lie about its minimum, where its first variation is level.
        everywhere = self.manifold.sample(np.random.default_rng(0), len(points))
        restriction = self.restrict(np.concatenate([points, everywhere]))
        gradients = restriction.gradients(np.concatenate([weights, 0 * weights]))[len(points) :]
        spreads = gradients.std(axis=0).max(axis=0)
        is_known = (spreads > 0) & (spreads < math.inf)
        return np.where(is_known, spreads, spreads.max(where=is_known, initial=0.0) or 1.0)

    def worst_weights(self, terms: Array) -> Array:
        """The best y for these values of the terms, with their offsets, (m,)."""
        if self.softening is None or not terms.max() < math.inf:
            return 1.0 * (np.arange(len(terms)) == terms.argmax())
        centre, softness = self.softening.centre, self.softening.softness
        if not self.has_unit_sum:
            return np.maximum(centre + terms / softness, 0.0)
        # The projection onto the simplex, by sorting.
        wished = centre + (terms - terms.max()) / softness
        shift = np.max((np.cumsum(np.sort(wished)[::-1]) - 1) / np.arange(1, len(terms) + 1))
        return np.maximum(wished - shift, 0.0)

    def value_of(self, terms: Array) -> float:
        """E, from the values of the terms."""
        weights = self.worst_weights(terms)
        total = float(weights[weights > 0] @ terms[weights > 0])
        return total if self.softening is None else total - self.softening.cost(weights)

    def _least_value(self) -> float | None:
        """E rises with each term, so it is least where they all are."""
        known = [-math.inf if part.least_value is None else part.least_value for part in self.parts]
        terms = np.repeat(known, np.diff(self.ends, prepend=0)) + self.offsets
        has_any = terms.max() > -math.inf or (self.softening is not None and not self.has_unit_sum)
        return self.value_of(terms) if has_any else None

    def restrict(self, points: Array) -> "EnvelopeRestriction":
        return EnvelopeRestriction(self, points)

    def feature_maps(self) -> Sequence[FeatureMap]:
        return self._sum.feature_maps()

    @property
    def n_channels(self) -> int:
        return self._sum.n_channels

    def to_channels(self, weights: Any) -> Array:
        return self._sum.to_channels(weights)

    def from_channels(self, weights: Array) -> Array:
        return self._sum.from_channels(weights)

    def starts(self, rng: np.random.Generator, count: int) -> Array:
        return self._sum.starts(rng, count)

    def restore(self, points: Array, weights: Array) -> tuple[Array, Array]:
        """Only a part that has needed a stand-in may have to mend the measure."""
        if self.softening is not None and self._sum.stand_in(0) is not None:
            for part in self.parts:
                points, weights = part.restore(points, weights)
        return points, weights

    def defining_arrays(self) -> Sequence[Array]:
        return [self.offsets, *self._sum.defining_arrays()]

    def workspace(self, n_particles: int) -> float:
        return self._sum.workspace(n_particles) + n_particles * len(self.offsets)


class _IntegralRows(Integral):
    """An integral that may have many rows. Only an envelope restricts it."""

    def prepare(self) -> None:
        self._integrand = FeatureMap(PointFunction(self.name, self.function, self.manifold), self.manifold)


class _RowsAt:
    """The m terms of an integral on k fixed positions."""

    def __init__(self, rows: _IntegralRows, points: Array) -> None:
        self._features = rows.feature_maps()[0]
        self._points = points
        self._table = self._features.table(points)

    def values(self, weights: Array) -> Array:
        """(m,)."""
        return weights[:, 0] @ self._table

    def gradients(self, weights: Array) -> Array:
        """In the weights, (k, q, m)."""
        return self._table[:, None]

    def slopes(self, weights: Array, basis: Array) -> Array:
        """In the moves along `basis`, (k, dim, m)."""
        return self._features.function.along(self._points, basis) * weights[:, None]

    def weighted(self, factors: Array) -> RestrictedTerm:
        """Their sum under `factors`, (m,)."""
        return RestrictedTerm(
            1.0, LinearRestriction(self._features, factors[:, None], self._points), True, True
        )


class _ObjectiveAt:
    """The same for the one term of any other objective."""

    def __init__(self, objective: Objective, points: Array) -> None:
        self._restriction = objective.restrict(points)

    def values(self, weights: Array) -> Array:
        return np.array([self._restriction.value(weights)])

    def gradients(self, weights: Array) -> Array:
        return self._restriction.gradient(weights)[:, :, None]

    def slopes(self, weights: Array, basis: Array) -> Array:
        return in_basis(basis, self._restriction.pullback(weights, weights))[:, :, None]

    def weighted(self, factors: Array) -> RestrictedTerm:
        return RestrictedTerm(float(factors[0]), self._restriction, False, False)


class _WorstSum:
    """An envelope at one measure: the sum of its terms under the best y, which lies below it everywhere."""

    def __init__(self, envelope: Envelope, restriction: "EnvelopeRestriction", weights: Array) -> None:
        self.weights = weights.copy()
        self._envelope = envelope
        worst = envelope.worst_weights(restriction.terms(weights))
        blocks = np.split(worst, envelope.ends[:-1])
        self.active = list(itertools.compress(restriction.parts, map(np.any, blocks)))
        self._blocks = list(filter(np.any, blocks))
        self._is_positive = worst > 0
        constant = worst @ envelope.offsets - (envelope.softening.cost(worst) if envelope.softening else 0.0)
        terms = [part.weighted(block) for part, block in zip(self.active, self._blocks, strict=True)]
        terms.append(
            RestrictedTerm(
                1.0, ConstantRestriction(restriction.points, envelope.n_channels, constant), True, True
            )
        )
        self.sum = SumRestriction(terms, envelope.manifold, Sum)

    def whitened(self, rates: list[Array], shape: tuple[int, int]) -> Array:
        """W, (*shape, r), for which W Wᵀ is the part of the second variation that the change of y adds.

        `rates` holds each active part's derivatives in some unknowns, (*shape, its terms).
        """
        softening = self._envelope.softening
        if softening is None or not rates:
            return np.zeros((*shape, 0))
        joined = np.concatenate(
            [each[..., block > 0] for each, block in zip(rates, self._blocks, strict=True)], axis=2
        )
        if self._envelope.has_unit_sum:
            joined -= joined.mean(axis=2, keepdims=True)
        return joined / np.sqrt(softening.softness[self._is_positive])


class EnvelopeRestriction(Restriction):
    """An envelope on fixed positions. It keeps its tangent at the latest weights."""

    def __init__(self, envelope: Envelope, points: Array) -> None:
        super().__init__(points)
        self._envelope = envelope
        self.parts = [
            _RowsAt(part, points) if isinstance(part, _IntegralRows) else _ObjectiveAt(part, points)
            for part in envelope.parts
        ]
        self._latest: _WorstSum | None = None

    def terms(self, weights: Array) -> Array:
        """Each term's value with its offset, (m,); inf where that is undefined."""
        values = np.concatenate([part.values(weights) for part in self.parts])
        return np.where(np.isnan(values), math.inf, values) + self._envelope.offsets

    def gradients(self, weights: Array) -> Array:
        """Each term's first variation at the positions, (k, q, m)."""
        return np.concatenate([part.gradients(weights) for part in self.parts], axis=2)

    def value(self, weights: Array) -> float:
        return self._envelope.value_of(self.terms(weights))

    def variation(self, weights: Array) -> Variation:
        return self._tangent(weights).sum.variation(weights)

    def gradient(self, weights: Array) -> Array:
        return self._tangent(weights).sum.gradient(weights)

    def pullback(self, weights: Array, cotangents: Array) -> Array:
        return self._tangent(weights).sum.pullback(weights, cotangents)

    def hessian_product(self, weights: Array) -> Callable[[Array], Array]:
        own = self._tangent(weights).sum.hessian_product(weights)
        root = self._root(weights)
        return lambda change: own(change) + root @ np.tensordot(change, root)

    def gram(self, weights: Array, among: Array, directions: Array) -> Matrix:
        own = self._tangent(weights).sum.gram(weights, among, directions)
        return _with_square(own, np.einsum("mq,mqr->mr", directions, self._root(weights)[among]))

    def curvature(self, weights: Array, basis: Array) -> Matrix | None:
        tangent = self._tangent(weights)
        own = tangent.sum.curvature(weights, basis)
        if own is None:
            return None
        by_move = tangent.whitened([part.slopes(weights, basis) for part in tangent.active], basis.shape[:2])
        return _with_square(
            own, np.hstack([self._root(weights), by_move]).reshape(own.shape[0], by_move.shape[2])
        )

    def _root(self, weights: Array) -> Array:
        tangent = self._tangent(weights)
        return tangent.whitened([part.gradients(weights) for part in tangent.active], weights.shape)

    def _tangent(self, weights: Array) -> _WorstSum:
        if self._latest is None or not np.array_equal(self._latest.weights, weights):
            self._latest = _WorstSum(self._envelope, self, weights)
        return self._latest


def pieces(objective: Objective) -> Iterator[Objective]:
    """All that is inside the objective's sums and envelopes, from the inside out, and then itself."""
    if isinstance(objective, Sum):
        for _, part in objective.terms:
            yield from pieces(part)
    elif isinstance(objective, Envelope):
        for part in objective.parts:
            yield from pieces(part)
    yield objective


def _with_square(matrix: Matrix, root: Array) -> Matrix:
    return combination([1.0, 1.0], [matrix, root @ root.T]) if root.any() else matrix
