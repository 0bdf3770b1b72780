"""A positive combination of objectives on fixed positions: every quantity is that combination of the terms'.

A fast path is kept where all the terms have it. One that cannot be added up, such as a proof of the highest
peak, is kept only for a multiple of a single objective.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import cho_solve

from mfldkit._derivatives.hessians import differenced_hessians
from mfldkit._enclosures.arrays import Enclosure
from mfldkit._interfaces.manifold import Manifold
from mfldkit._interfaces.penalty import Penalty
from mfldkit._interfaces.restriction import Preconditioner, Restriction
from mfldkit._interfaces.variation import Follower, Pullback, Variation
from mfldkit._linalg.matrices import Matrix, combination
from mfldkit._linalg.systems import cholesky
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_norms

# A term's own starts miss the peaks that only the sum has, so the best of some probes join them.
_PROBES = 2000
_BEST_PROBES = 100
_LARGEST_DIRECT = 400  # atoms: with more, a few conjugate gradient steps cost less than their matrix


@dataclass(frozen=True)
class RestrictedTerm:
    """One term of a sum."""

    factor: float
    restriction: Restriction
    is_linear: bool
    is_quadratic: bool = False


class SumRestriction(Restriction):
    """Σ factor · restriction. `summed` builds the objective of a sum from its (factor, objective) pairs."""

    def __init__(
        self,
        terms: Sequence[RestrictedTerm],
        manifold: Manifold,
        summed: Callable[[list[Any]], Any],
        precision: float = 0.0,
    ) -> None:
        super().__init__(terms[0].restriction.points)
        self._terms = terms
        self._manifold = manifold
        self._summed = summed
        self._precision = precision
        # A linear term has no second variation. One of them stands for all if there is no other.
        self._curved = [term for term in terms if not term.is_linear] or terms[:1]

    def value(self, weights: Array) -> float:
        return sum(term.factor * term.restriction.value(weights) for term in self._terms)

    def variation(self, weights: Array) -> Variation:
        parts = [(term.factor, term.restriction.variation(weights)) for term in self._terms]
        if len(parts) == 1:
            return _ScaledVariation(parts, self._manifold, self._precision)
        return _SumVariation(parts, self._manifold, self._precision)

    def gradient(self, weights: Array) -> Array:
        return _total([term.factor * term.restriction.gradient(weights) for term in self._terms])

    def pullback(self, weights: Array, cotangents: Array) -> Array:
        return _total([term.factor * term.restriction.pullback(weights, cotangents) for term in self._terms])

    def value_and_slopes(self, weights: Array, cotangents: Array) -> tuple[float, Array, Array]:
        answers = [
            (term.factor, *term.restriction.value_and_slopes(weights, cotangents)) for term in self._terms
        ]
        value = sum(factor * own for factor, own, _, _ in answers)
        by_weight = _total([factor * own for factor, _, own, _ in answers])
        return value, by_weight, _total([factor * own for factor, _, _, own in answers])

    def preconditioner(self, weights: Array, stiffness: Array) -> Preconditioner | None:
        """That of the term that curves most along the weights, scaled up to the curvature of all."""
        leader = self._curved[0]
        scale = leader.factor
        if len(self._curved) > 1:
            responses = [term.restriction.hessian_product(weights)(weights) for term in self._curved]
            bends = np.array([term.factor for term in self._curved]) * np.tensordot(responses, weights)
            if not bends.max() > 0:
                return None
            leader = self._curved[bends.argmax()]
            scale = leader.factor * bends.sum() / bends.max()
        own = leader.restriction.preconditioner(weights, stiffness / scale)
        return None if own is None else lambda by_weight, by_move: own(by_weight / scale, by_move / scale)

    def hessian_product(self, weights: Array) -> Callable[[Array], Array]:
        products = [(term.factor, term.restriction.hessian_product(weights)) for term in self._curved]
        return lambda change: _total([factor * product(change) for factor, product in products])

    def gram(self, weights: Array, among: Array, directions: Array) -> Matrix:
        grams = [term.restriction.gram(weights, among, directions) for term in self._curved]
        return combination([term.factor for term in self._curved], grams)

    def curvature(self, weights: Array, basis: Array) -> Matrix | None:
        matrices = [term.restriction.curvature(weights, basis) for term in self._curved]
        if any(matrix is None for matrix in matrices):
            return None
        return combination([term.factor for term in self._curved], matrices)

    def ridge(
        self, masses: Array, lam: float, *, start: Array, nonnegative: bool, rtol: float
    ) -> tuple[Array, float]:
        if len(self._terms) > 1:
            density = None if nonnegative else self._direct_ridge(masses, lam, start)
            if density is None:
                return super().ridge(masses, lam, start=start, nonnegative=nonnegative, rtol=rtol)
            return density, self.value(masses[:, None] * density)
        only = self._terms[0]
        density, loss = only.restriction.ridge(
            masses, lam / only.factor, start=start, nonnegative=nonnegative, rtol=rtol
        )
        return density, only.factor * loss

    def _direct_ridge(self, masses: Array, lam: float, start: Array) -> Array | None:
        """One Newton step, which is exact for quadratic terms. None unless their matrices are cheap."""
        are_cheap = all(type(term.restriction).gram is not Restriction.gram for term in self._curved)
        are_quadratic = all(term.is_quadratic for term in self._terms)
        if not (are_cheap and are_quadratic and start.shape[1] == 1 and len(start) <= _LARGEST_DIRECT):
            return None
        weights = masses[:, None] * start
        gram = self.gram(weights, np.arange(len(masses)), np.ones_like(weights))
        if not isinstance(gram, np.ndarray):
            return None
        roots = np.sqrt(masses)[:, None]
        try:
            factor = cholesky(roots * gram * roots.T, lam)
        except np.linalg.LinAlgError:  # λ is below the rounding of a matrix in single precision
            return None
        return start - cho_solve((factor, False), roots * (self.gradient(weights) + lam * start)) / roots

    def best_weights(self, weights: Array, penalty: Penalty | None) -> Array | None:
        if len(self._terms) > 1:
            return None
        only = self._terms[0]
        if penalty is not None:
            penalty = dataclasses.replace(penalty, strength=penalty.strength / only.factor)
        return only.restriction.best_weights(weights, penalty)

    def background(self, weights: Array) -> Array | None:
        fitted = [term.restriction.background(weights) for term in self._terms]
        present = [background for background in fitted if background is not None]
        if len(present) < 2:
            return present[0] if present else None
        return np.concatenate([np.ravel(background) for background in present])

    def remainder(self, weights: Array) -> Any:
        terms = [(term.factor, term.restriction.remainder(weights)) for term in self._terms]
        if any(remainder is None for _, remainder in terms):
            return None
        return self._summed(terms)


class _SumVariation(Variation):
    """Σ factor · variation."""

    def __init__(
        self, parts: list[tuple[float, Variation]], manifold: Manifold, precision: float = 0.0
    ) -> None:
        self._parts = parts
        self._manifold = manifold
        self._precision = precision

    def evaluate(self, points: Array) -> tuple[Array, Pullback]:
        evaluated = [(factor, *part.evaluate(points)) for factor, part in self._parts]

        def pullback(cotangents: Array) -> Array:
            return _total([factor * own(cotangents) for factor, _, own in evaluated])

        return _total([factor * values for factor, values, _ in evaluated]), pullback

    def values(self, points: Array) -> Array:
        return _total([factor * part.values(points) for factor, part in self._parts])

    def enclose(self, points: Enclosure) -> Enclosure:
        first, *others = (factor * part.enclose(points) for factor, part in self._parts)
        total: Enclosure = sum(others, start=first)
        return total

    def hessian(self, points: Array, cotangents: Array, basis: Array) -> Array | None:
        """The terms' own, with differences for those that have none, unless that is all of them."""
        offered = [(factor, part, part.hessian(points, cotangents, basis)) for factor, part in self._parts]
        hessians = [factor * own for factor, _, own in offered if own is not None]
        others = [(factor, part) for factor, part, own in offered if own is None]
        if not (hessians and others):
            return _total(hessians) if hessians else None
        rest = _SumVariation(others, self._manifold, self._precision)

        def slopes_at(moved: Array, owners: Array) -> tuple[Array, Array]:
            values, pullback = rest.evaluate(moved)
            return values, pullback(cotangents[owners])

        sizes = row_norms(cotangents) * row_norms(rest.values(points))
        space = self._manifold.normalized()
        return (
            _total(hessians)
            + differenced_hessians(slopes_at, space, points, basis, sizes, self._precision)[0]
        )

    def dual(self, scale: float) -> float | None:
        total = 0.0
        for factor, part in self._parts:
            dual = part.dual(scale)
            if dual is None:
                return None
            total += factor * dual
        return total

    def starts(self, rng: np.random.Generator, nonnegative: bool) -> Array | None:
        offered = [part.starts(rng, nonnegative) for _, part in self._parts]
        own = [starts for starts in offered if starts is not None]
        if not own:
            return None
        probes = self._manifold.probe(rng, _PROBES)
        values = self.values(probes)
        heights = -values[:, 0] if nonnegative else row_norms(values)
        return np.concatenate([*own, probes[np.argsort(-heights)[:_BEST_PROBES]]])

    def scatter(self, rng: np.random.Generator, anchors: Array, count: int) -> Array | None:
        for _, part in self._parts:
            starts = part.scatter(rng, anchors, count)
            if starts is not None:
                return starts
        return None

    def step_shape(self, points: Array) -> Array | None:
        offered = [part.step_shape(points) for _, part in self._parts]
        shapes = [shape for shape in offered if shape is not None]
        return _total(shapes) / len(shapes) if shapes else None

    def follower(self, points: Array, cotangents: Array) -> Follower:
        if cotangents.shape[1] > 1:  # each term would turn the cotangents towards itself
            return super().follower(points, cotangents)
        followers = [(factor, part.follower(points, cotangents)) for factor, part in self._parts]

        def follow(moved: Array, steps: Array, fraction: float) -> tuple[Array, Array]:
            answers = [(factor, *own(moved, factor * steps, fraction)) for factor, own in followers]
            heights = _total([factor * height for factor, height, _ in answers])
            return heights, _total([factor * gradient for factor, _, gradient in answers])

        return follow


class _ScaledVariation(_SumVariation):
    """A multiple of one variation, whose peaks stay where they are."""

    def __init__(self, parts: list[tuple[float, Variation]], manifold: Manifold, precision: float) -> None:
        super().__init__(parts, manifold, precision)
        self._factor, self._only = parts[0]

    def lower_bound(self, peak: float) -> float | None:
        bound = self._only.lower_bound(peak / self._factor)
        return None if bound is None else self._factor * bound

    def supremum(self, nonnegative: bool, enough: float) -> tuple[float, Array] | None:
        proof = self._only.supremum(nonnegative, enough / self._factor)
        if proof is None:
            return None
        ceiling, seen = proof
        return self._factor * ceiling, seen

    def starts(self, rng: np.random.Generator, nonnegative: bool) -> Array | None:
        return self._only.starts(rng, nonnegative)

    def peaks(self, nonnegative: bool) -> Array | None:
        return self._only.peaks(nonnegative)


def _total(arrays: list[Array]) -> Array:
    return sum(arrays[1:], start=arrays[0])
