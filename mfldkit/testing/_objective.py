"""The contract of an objective: each derivative is compared with differences of the one below it."""

import math
from typing import NamedTuple

import numpy as np

from mfldkit._derivatives.stencil import central_difference, second_difference
from mfldkit._interfaces.features import FeatureObjective
from mfldkit._interfaces.objective import Objective
from mfldkit._interfaces.restriction import Restriction
from mfldkit._model import registry
from mfldkit._model.penalties import SquaredTV
from mfldkit._model.problem import Problem
from mfldkit._runs.facade import Finisher
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_dot, row_scale
from mfldkit.testing._approximations import check_approximations
from mfldkit.testing._asserts import frozen, largest, require, require_close, require_gradient, require_shape
from mfldkit.testing._optima import check_optima, check_original_bounds
from mfldkit.testing._peaks import check_search

# Random weights are unequal but not near zero, where a logarithmic loss would be too steep to difference.
_WEIGHT_CONCENTRATION = 3.0
# A signed objective is also tried towards a measure of this mass, which a probability never has.
_OTHER_MASS = 1.5
# The step of all differences here: as a share of the change in weights, or of a long move in position.
_STEP = 1e-4
# Convexity is tried at these shares of the way to another measure.
_CHORD_LENGTHS = (0.1, 1.0)

# Tolerances, from the tightest. Each allows for the error of the less exact side of its comparison.
_ROUNDING = 1e-12  # in the value itself
_SAME_FORMULA = 1e-8  # one quantity by two routes
_SOLVER_TOLERANCE = 1e-7  # what `ridge` is asked for
_SOLVED = 1e-6  # one side comes from an iterative solve, or from the library's own differences
_FIRST_DIFFERENCE = 1e-4
_RIDGE_RESIDUAL = 1e-3  # a solve that stops on its value leaves about the root of that in its gradient
_SECOND_DIFFERENCE = 1e-2  # second derivatives only guide steps, so they may be rough
_NESTED_DIFFERENCE = 2e-2  # both sides are rough second derivatives

# A second derivative below this share of the gradient is compared on that scale instead of its own.
_NEGLIGIBLE_CURVATURE = 1e-3
# A step that covered less than this share of its length was stopped by a boundary.
_FULL_STEP = 0.9995
# No useful sequence of approximations is this long, so one that is has forgotten to end.
_MOST_LEVELS = 100
# A sketch may be a small minibatch, so its gradient is averaged over this many steps.
_SKETCHES = 16


class _Members(NamedTuple):
    """The code in which an author wrote each quantity, for a failure to name."""

    value: str
    variation: str
    gradient: str
    has_own_restriction: bool = False

    @classmethod
    def of(cls, objective: Objective) -> "_Members":
        name, restrict = type(objective).__name__, type(objective).restrict
        if restrict is FeatureObjective.restrict:
            return cls(f"{name}.loss", f"the gradient of {name}.loss", f"the gradient of {name}.features")
        if restrict is Objective.restrict:
            return cls(f"{name}.value", f"{name}.first_variation", f"the gradient of {name}.first_variation")
        return cls("Restriction.value", "Variation.evaluate", "the pullback of Variation.evaluate", True)


def check_objective(
    objective: Objective | str, manifold: object, *, n_atoms: int = 30, seed: int = 0
) -> None:
    """Check an objective's derivatives against differences, its convexity, and its optional members.

    `manifold` is anything that `mfldkit.manifold` accepts. The objective is tried at random measures of
    `n_atoms` atoms and about unit mass, where it must be finite.
    """
    rng = np.random.default_rng(seed)
    unbound = registry.objective(objective)
    require(
        bool(unbound.measures) and set(unbound.measures) <= set(Objective.measures),
        f"{type(unbound).__name__}.measures must be a tuple of some of {Objective.measures}",
    )
    is_signed = "signed" in unbound.measures
    penalty = SquaredTV(1.0) if is_signed else None
    problem = Problem(unbound, registry.manifold(manifold), penalty)
    bound = problem.objective
    points = frozen(bound.manifold.sample(rng, n_atoms))
    concentrations = np.full(n_atoms, _WEIGHT_CONCENTRATION)
    weights = frozen(rng.dirichlet(concentrations, bound.n_channels).T)
    others = frozen(rng.dirichlet(concentrations, bound.n_channels).T)

    restriction = bound.restrict(points)
    require(
        math.isfinite(restriction.value(weights)),
        f"{_Members.of(bound).value} is not finite at {n_atoms} random atoms; wider features or more atoms "
        "would keep a logarithm away from zero",
    )
    stand_ins = _stand_ins(bound)
    if stand_ins:  # G has kinks, so the solver takes second derivatives only of these
        _check_first_order(bound, restriction, weights, others - weights, rng)
    else:
        _check_derivatives(bound, restriction, weights, others, rng)
    check_optima(bound, restriction, weights, rng)
    check_search(bound, restriction, weights, rng)
    _check_remainder(bound, restriction, weights)
    _check_sketch(bound, restriction, weights)
    check_approximations(bound, restriction, weights, others - weights, rng)
    if stand_ins:
        check_original_bounds(bound, stand_ins, points, weights)
        # The later ones are too close to a kink to be differenced.
        smoothest = stand_ins[0]
        try:
            _check_derivatives(smoothest, smoothest.restrict(points), weights, others, rng)
            check_search(smoothest, smoothest.restrict(points), weights, rng)
        except AssertionError as error:
            raise AssertionError(f"in stand_in(0), {error}") from None
    _check_sparse_gram_alone(problem, restriction, weights, rng)


def _check_derivatives(
    objective: Objective, restriction: Restriction, weights: Array, others: Array, rng: np.random.Generator
) -> None:
    """Every derivative at `weights`, on the way to the weights `others`."""
    _check_first_order(objective, restriction, weights, others - weights, rng)
    if "signed" in objective.measures:
        _check_first_order(objective, restriction, weights, _OTHER_MASS * others - weights, rng)
        _check_ridge(restriction, weights)
    _check_weight_hessian(objective, restriction, weights, others - weights)
    if objective.is_quadratic:
        halfway = restriction.gradient((weights + others) / 2)
        mean = (restriction.gradient(weights) + restriction.gradient(others)) / 2
        require_close("with is_quadratic, G' must be linear in the weights", halfway, mean, _SOLVED)
    if objective.is_smooth:
        _check_position_hessians(objective, restriction, weights, others - weights, rng)


def _check_first_order(
    objective: Objective, restriction: Restriction, weights: Array, change: Array, rng: np.random.Generator
) -> None:
    """The first variation along a `change` of the weights, convexity, and the variation's gradient."""
    points = restriction.points
    members = _Members.of(objective)
    variation = restriction.variation(weights)
    gradient = restriction.gradient(weights)
    values, pullback = variation.evaluate(points)
    require_shape(members.variation, values, weights.shape)
    require_close("Restriction.gradient must be the first variation", gradient, values, _SAME_FORMULA)
    require_close(
        "Variation.values must agree with evaluate", variation.values(points), values, _SAME_FORMULA
    )

    def value_after(length: float) -> Array:
        return np.asarray(restriction.value(weights + length * change))

    value = restriction.value(weights)
    slope = float(np.vdot(gradient, change))
    size = float(np.linalg.norm(gradient * change))
    difference = central_difference(value_after, 0.0, _STEP)
    if not abs(slope - difference) <= _FIRST_DIFFERENCE * max(abs(slope), largest(difference), size):
        # Atom by atom, the error shows its pattern.
        promise = f"{members.variation} must be the derivative of {members.value} in the weights"
        cause = f"a term may be missing, or {members.value} may have kinks or noise"
        each = _differenced_gradient(restriction, weights)
        require_close(promise, gradient, each, _FIRST_DIFFERENCE, cause=cause)
        require_close(promise, slope, difference, _FIRST_DIFFERENCE, size=size, cause=cause)
    allowed = _SOLVED * size + _ROUNDING * abs(value)
    for length in _CHORD_LENGTHS:
        above_tangent = float(value_after(length)) - value - length * slope
        require(
            above_tangent >= -allowed,
            f"{members.value} must be convex in the measure, but it falls below its tangent; a sign may be "
            "wrong, or a loss may level off for large errors",
        )

    space = objective.manifold.normalized()
    cotangents = frozen(rng.standard_normal(weights.shape))
    slopes = pullback(cotangents)
    name = members.gradient
    require_gradient(name, lambda w: row_dot(variation.values(w), cotangents), slopes, space, points, rng)
    # Euclidean gradients may differ in directions that leave the manifold, so Riemannian ones are compared.
    own = space.gradient(points, restriction.pullback(weights, cotangents))
    wanted = space.gradient(points, slopes)
    require_close("Restriction.pullback must agree with the variation's", own, wanted, _SOLVED)


def _differenced_gradient(restriction: Restriction, weights: Array) -> Array:
    """The value's derivative in each weight, (k, q)."""

    def along(change: Array) -> Array:
        return central_difference(lambda t: np.asarray(restriction.value(weights + t * change)), 0.0, _STEP)

    changes = np.diag(weights.ravel()).reshape(-1, *weights.shape)
    return np.reshape([along(change) for change in changes], weights.shape) / weights


def _check_weight_hessian(
    objective: Objective, restriction: Restriction, weights: Array, change: Array
) -> None:
    """`hessian_product` and `gram` must give the gradient's response to a `change` of the weights."""
    response = central_difference(lambda length: restriction.gradient(weights + length * change), 0.0, _STEP)
    product = restriction.hessian_product(weights)(change)
    size = _NEGLIGIBLE_CURVATURE * largest(restriction.gradient(weights))
    promise = "hessian_product must be the gradient's derivative"
    members = _Members.of(objective)
    if not members.has_own_restriction:  # the library's own product keeps only the convex part
        promise = f"{members.value} must be convex and twice differentiable"
    cause = "a loss that levels off for large errors is not convex, and one with a kink is not smooth"
    require_close(promise, product, response, _SECOND_DIFFERENCE, size=size, cause=cause)
    row_sums = _gram_row_sums(restriction, weights, change)
    promise = "gram must agree with the gradient's derivative"
    require_close(
        promise, row_sums, row_dot(change, response), _SECOND_DIFFERENCE, size=size * largest(change)
    )


def _gram_row_sums(restriction: Restriction, weights: Array, change: Array) -> Array:
    """Each atom's part of G''(change, change), (N,)."""
    count = len(weights)
    return restriction.gram(weights, np.arange(count), change) @ np.ones(count)


def _check_position_hessians(
    objective: Objective, restriction: Restriction, weights: Array, change: Array, rng: np.random.Generator
) -> None:
    """`curvature` and `Variation.hessian`, where they are given, along a random move of the atoms."""
    points = restriction.points
    count, channels = weights.shape
    space = objective.manifold.normalized()
    basis = space.tangent_basis(points)
    moves = rng.standard_normal((count, space.dim))
    tangents = np.einsum("md...,md->m...", basis, moves)
    step = _STEP * (objective.resolution or float(space.lengths(points).min()))
    ahead = space.advance(points, step * tangents)
    behind = space.advance(points, -step * tangents)

    curvature = restriction.curvature(weights, basis)
    if curvature is not None:
        matrix = curvature if isinstance(curvature, np.ndarray) else curvature.toarray()
        n_unknowns = count * (channels + space.dim)
        require_shape("curvature", matrix, (n_unknowns, n_unknowns))
        vector = np.hstack([change, moves]).ravel()
        # To first order, moving an atom adds weight ahead of it and takes as much from behind it.
        with_neighbours = objective.restrict(np.concatenate([points, ahead, behind]))
        dipoles = weights / (2 * step)
        padded_weights = np.pad(weights, ((0, 2 * count), (0, 0)))
        wanted = _gram_row_sums(with_neighbours, padded_weights, np.concatenate([change, dipoles, -dipoles]))
        size = _NEGLIGIBLE_CURVATURE * largest(restriction.gradient(weights)) * largest(change)
        promise = "curvature must agree with gram"
        require_close(promise, vector @ matrix @ vector, wanted.sum(), _NESTED_DIFFERENCE, size=size)

    variation = restriction.variation(weights)
    hessians = variation.hessian(points, np.ones_like(weights), basis)
    if hessians is not None:
        claimed = np.einsum("md,mde,me->m", moves, hessians, moves)
        heights = [variation.values(where).sum(axis=1) for where in (behind, points, ahead)]
        differences = second_difference(*heights) / step**2
        planned = 2 * step * np.sqrt(space.inner(points, tangents, tangents))
        inside = space.distance(ahead, behind) > _FULL_STEP * planned
        promise = "Variation.hessian must match differences"
        require_close(promise, claimed[inside], differences[inside], _SECOND_DIFFERENCE)


def _check_ridge(restriction: Restriction, weights: Array) -> None:
    masses = weights[:, 0]
    lam = largest(restriction.gradient(weights)) or 1.0  # makes the density about 1
    density, loss = restriction.ridge(
        masses, lam, start=np.ones_like(weights), nonnegative=False, rtol=_SOLVER_TOLERANCE
    )
    best = row_scale(masses, density)
    require_close("ridge must return G at its solution", loss, restriction.value(best), _SOLVED)
    gradient = restriction.gradient(best)
    require_close("ridge must solve lam f = -G'", lam * density, -gradient, _RIDGE_RESIDUAL, size=lam)


def _check_remainder(objective: Objective, restriction: Restriction, weights: Array) -> None:
    """With half of the atoms held, the remainder must give the whole measure's G and G' from the others."""
    points = restriction.points
    n_held = len(points) // 2
    remainder = objective.restrict(points[:n_held]).remainder(weights[:n_held])
    if remainder is None:
        return
    require(hasattr(remainder, "manifold"), "remainder must be bound to the manifold")
    rest = remainder.restrict(points[n_held:])
    promise = "remainder must give the value of both measures together"
    require_close(promise, rest.value(weights[n_held:]), restriction.value(weights), _SOLVED)
    promise = "remainder must give the first variation of both measures together"
    gradient = restriction.gradient(weights)
    require_close(promise, rest.variation(weights[n_held:]).values(points), gradient, _SOLVED)
    require_close(promise, rest.gradient(weights[n_held:]), gradient[n_held:], _SOLVED)


def _check_sketch(objective: Objective, restriction: Restriction, weights: Array) -> None:
    """A sketch only guides the exploration, so it may be rough. But it must not replace G."""
    points = restriction.points
    value = restriction.value(weights)
    gradient = restriction.gradient(weights)
    total = np.zeros_like(gradient)
    for step in range(_SKETCHES):
        sketched = objective.sketch(step).restrict(points).gradient(weights)
        require_shape("the gradient of a sketch", sketched, weights.shape)
        total += sketched
    afterwards = objective.restrict(points).value(weights)
    require_close("sketch must leave the objective itself unchanged", afterwards, value, _SAME_FORMULA)
    require(np.vdot(total, gradient) >= 0, "a sketch's gradient must point the same way as G's on average")


def _stand_ins(objective: Objective) -> list[Objective]:
    """Every level of `stand_in`."""
    levels: list[Objective] = []
    while (approximation := objective.stand_in(len(levels))) is not None:
        require(hasattr(approximation, "manifold"), "each stand_in must be bound to the manifold")
        levels.append(approximation)
        require(len(levels) < _MOST_LEVELS, "stand_in must return None after its last level")
    return levels


def _check_sparse_gram_alone(
    problem: Problem, restriction: Restriction, weights: Array, rng: np.random.Generator
) -> None:
    """With no `curvature`, the solver builds its own from `gram`, so one that is not dense is tried there."""
    gram = restriction.gram(weights, np.arange(len(weights)), weights)
    basis = problem.manifold.normalized().tangent_basis(restriction.points)
    if isinstance(gram, np.ndarray) or restriction.curvature(weights, basis) is not None:
        return
    try:
        with np.errstate(all="ignore"):
            Finisher(problem).solve(None, problem.objective.default_tol, rng)
    except Exception as error:
        raise AssertionError(f"a solve with a sparse gram and no curvature failed: {error!r}") from error
