"""An objective, a manifold and a penalty that have been checked against each other."""

import copy
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from mfldkit._interfaces.feature_map import lighten_after
from mfldkit._interfaces.manifold import Manifold
from mfldkit._interfaces.objective import IncompatibleError, Objective
from mfldkit._interfaces.penalty import Penalty
from mfldkit._interfaces.statement import ProblemStatement
from mfldkit._interfaces.sums import Sum
from mfldkit._interfaces.upper_bound import Comparison
from mfldkit._model import registry
from mfldkit._model.constraint_rows import ConstraintRows
from mfldkit._model.extent import refocused
from mfldkit._model.integral import Constraint
from mfldkit._model.penalties import TV, checked_penalty
from mfldkit._model.several.measures import Measure
from mfldkit._model.several.posing import SeveralMeasures, require_defined
from mfldkit._model.traits import suit
from mfldkit._model.upper_bounds import UpperBounds, no_objective, upper_bounds_of
from mfldkit._result import Atomic, Part
from mfldkit._support.checks import Array, real_array, require_memory, whole_number
from mfldkit._support.memory import forget_warm_starts

_Run = TypeVar("_Run", bound=Atomic)

_ARRAYS_PER_PARTICLE = 10  # positions, gradients, velocities, noise and their temporaries
_SINGLE_PRECISION = 1e-6  # a measure that was computed in float32 is still on the manifold, and of unit mass


class Problem(ProblemStatement):
    """Minimise `objective` + `penalty` over signed measures on `manifold`.

    Without a penalty the minimum is over probability measures. A confined manifold adds its
    potential to the value. `constraints` are comparisons of an `Integral` with numbers, or bounds
    such as `other_objective <= 3`. With them `objective` may be None.

    In a problem in several measures every term names its `Measure`, and there is no `manifold` or `penalty`
    to give. The attributes then describe one measure on the disjoint union of their spaces.
    """

    # A problem that was pickled before there were constraints has none.
    constraints: tuple[Comparison, ...] = ()
    _rows: ConstraintRows | None = None
    _bounds: UpperBounds | None = None
    _several: SeveralMeasures | None = None

    def __init__(
        self,
        objective: Objective | str | None,
        manifold: Any = None,
        penalty: Penalty | None = None,
        *,
        constraints: Iterable[Comparison] | Comparison = (),
    ) -> None:
        self.constraints = _checked_constraints(constraints)
        if objective is None and not self.constraints:
            raise TypeError("objective may be None only in a problem that has constraints")
        unbound = no_objective(self.constraints) if objective is None else registry.objective(objective)
        if manifold is None:
            self._several = several = SeveralMeasures(
                None if objective is None else unbound, self.constraints
            )
            if penalty is not None:
                raise TypeError(
                    "each of several measures has its own penalty: mfldkit.Measure(space, penalty)"
                )
            for measure in several.measures:
                _require_bounded(measure.space)
            unbound, manifold, penalty = several.objective, several.union, several.penalty
            self.constraints = tuple(several.constraints)
        self.manifold: Manifold = registry.manifold(manifold)
        self.penalty: Penalty | None = checked_penalty(penalty)
        require_defined(unbound, penalty)
        _require_bounded(self.manifold)
        if self.manifold.is_confined and isinstance(penalty, TV):
            raise IncompatibleError(
                "a confined manifold needs SquaredTV: its potential weighs the reduction's "
                "probability measure, which the plain penalty does not define"
            )
        self._unbound = unbound
        self._bind()
        if penalty is not None and penalty.nonnegative and self.objective.n_channels > 1:
            raise IncompatibleError("nonnegative needs scalar weights, but this objective's are vectors")
        if penalty is None and self.objective.n_channels > 1:
            raise IncompatibleError(
                f"a probability has scalar weights, but {type(unbound).__name__}'s are vectors; "
                "give it a penalty"
            )

    def _bind(self) -> None:
        """Fit the objective and the constraints to the manifold, as far out as the penalty lets atoms lie."""
        bound = self._unbound.bind(self.manifold)
        linear = [each for each in self.constraints if isinstance(each, Constraint)]
        self.objective: Objective = refocused(self._unbound, bound, self.penalty, linear)
        if linear:
            self._rows = ConstraintRows(self.constraints, self.objective, is_signed=self.penalty is not None)
        suit(self.objective, [self._rows.features] if self._rows else [])
        self._bounds = upper_bounds_of(self.constraints, self.objective, self.penalty)
        for features in (
            *self.objective.feature_maps(),
            *(self._bounds.feature_maps() if self._bounds else ()),
        ):
            lighten_after(self, features)

    def __repr__(self) -> str:
        if self._several is not None:
            stated = list(self.constraints[: self._several.n_constraints])
            return f"Problem(in {self._several.measures}{f', constraints={stated}' if stated else ''})"
        name = repr(self.objective) if isinstance(self.objective, Sum) else type(self.objective).__name__
        parts = [name, type(self.manifold).__name__]
        if self.penalty is not None:
            parts.append(repr(self.penalty))
        if self.constraints:
            parts.append(f"constraints={list(self.constraints)}")
        functions = [features.function for features in self.objective.feature_maps()]
        parts += [f"{each.name} by {each.derivatives}" for each in functions if not each.is_traced]
        return f"Problem({', '.join(parts)})"


def constraint_rows(problem: Problem) -> ConstraintRows | None:
    """The problem's constraints as rows, if it has any, for a caller that can keep to linear ones alone."""
    if problem._bounds is not None:
        raise IncompatibleError(
            f"{problem._bounds.described(problem._bounds.indices[:1].tolist())} is not linear, "
            "and only solve, certify and path can keep to such a constraint"
        )
    return problem._rows


def all_constraints(problem: Problem) -> tuple[ConstraintRows | None, UpperBounds | None]:
    """The problem's linear constraints and its bounds on objectives, each if it has any."""
    return problem._rows, problem._bounds


def several_measures(problem: Problem) -> SeveralMeasures | None:
    """The problem's measures, if its terms name them."""
    return problem._several


def require_one_measure(problem: Problem, name: str) -> None:
    """Refuse a problem in several measures, on behalf of the function or the option `name`."""
    if problem._several is not None:
        raise IncompatibleError(f"{name} cannot be used with a problem in several measures")


def require_convex(problem: Problem) -> None:
    """Refuse a problem in several measures that is not convex, or that only their entropies make so."""
    if problem._several is None:
        return
    if not problem.objective.is_convex:
        raise IncompatibleError(
            "a term is not convex, and a search among local minima cannot be used with several measures"
        )
    if (most := problem._several.most_convex_beta) < math.inf:
        raise IncompatibleError(
            "Transport with epsilon > 0 is not convex in its two measures together, so there would be no "
            f"bound; use epsilon=0, or equilibrate with beta <= {most:g}, where entropy makes it convex"
        )


def presented(problem: Problem, run: _Run) -> _Run:
    """A result or a state as users see it: it knows its measures, and not the constraints on their masses."""
    several = problem._several
    if several is None:
        return run
    names = {"multipliers", "violations"} & vars(run).keys()
    stated = {name: getattr(run, name)[: several.n_constraints] for name in names}
    return dataclasses.replace(run, _layout=several.layout, **stated)


def _require_bounded(manifold: Manifold) -> None:
    if not (manifold.is_compact or manifold.is_confined):
        raise IncompatibleError(
            "manifold is not compact, so the noise would carry particles away; "
            'wrap it in mfldkit.manifold("confined", base=..., potential=...)'
        )


def _checked_constraints(constraints: Any) -> tuple[Comparison, ...]:
    listed = tuple(constraints) if isinstance(constraints, Iterable) else (constraints,)
    for index, constraint in enumerate(listed):
        if not isinstance(constraint, Comparison):
            raise TypeError(
                f"constraints[{index}] must compare a mfldkit.Integral with numbers, as in "
                "mfldkit.Integral(f) <= 1, or bound another objective above (== would not be convex), "
                f"got {constraint!r}"
            )
    return listed


def with_strength(problem: Problem, strength: float) -> Problem:
    """The same problem under another strength of its penalty."""
    assert problem.penalty is not None
    changed = copy.copy(problem)
    changed.penalty = dataclasses.replace(problem.penalty, strength=strength)
    # A weaker penalty lets atoms lie further out, so an unbounded space must be sized again.
    if not problem.manifold.is_compact:
        changed._bind()
    return changed


def checked_problem(problem: Any) -> Problem:
    """Return `problem` if it is one. Every run begins here, so the last run's warm starts are dropped."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a mfldkit.Problem, got {problem!r}")
    forget_warm_starts()
    return problem


def checked_particle_count(problem: Problem, n_particles: Any) -> int:
    """Return `n_particles` if it is a count that fits in memory."""
    count = whole_number("n_particles", n_particles)
    own = (
        _ARRAYS_PER_PARTICLE
        * count
        * (float(np.prod(problem.manifold.point_shape)) + problem.objective.n_channels)
    )
    require_memory(f"n_particles={count}", 8 * (own + problem.objective.workspace(count)))
    return count


def checked_positions(problem: Problem, positions: Any, name: str = "positions") -> Array:
    """A copy of `positions`, (k, *point_shape), which must lie on the manifold to single precision."""
    return checked_points(problem.manifold, positions, name)


def checked_points(manifold: Manifold, positions: Any, name: str) -> Array:
    """As `checked_positions`, on any manifold."""
    points = real_array(name, positions)
    if points.shape == (0,) or (points.ndim == 1 and manifold.point_shape == (1,)):
        points = points.reshape(len(points), *manifold.point_shape)
    if points.ndim == 0 or points.shape[1:] != manifold.point_shape:
        wanted = ", ".join(map(str, ("k", *manifold.point_shape)))
        raise ValueError(f"{name} must have shape ({wanted}), got {points.shape}")
    if len(points):
        metric = manifold.normalized()
        with np.errstate(all="ignore"):
            nearest = manifold.project(points)
            outside = ~(metric.distance(nearest, points) <= _SINGLE_PRECISION * metric.lengths(nearest))
        if outside.any():
            row = int(outside.argmax())
            raise ValueError(f"{name} must lie on the manifold, but row {row} is {points[row].tolist()}")
    return points.copy()


def checked_measure(problem: Problem, positions: Any, weights: Any) -> tuple[Array, Array]:
    """Copies of a user's measure, as positions and (k, q) weights that are feasible for `problem`."""
    if problem._several is not None and not isinstance(positions, np.ndarray):
        return problem._several.on_union(_checked_parts(problem, positions, weights))
    points = checked_positions(problem, positions)
    return points, _checked_weights(problem.objective, problem.penalty, points, weights)


def _checked_parts(problem: Problem, positions: Any, weights: Any) -> dict[Measure, Part]:
    """Each measure, from two dictionaries."""
    assert problem._several is not None
    parts = {}
    for measure in problem._several.measures:
        if not (isinstance(weights, Mapping) and measure in positions and measure in weights):
            raise ValueError(f"positions and weights must be dictionaries that both hold {measure!r}")
        points = checked_points(measure.space, positions[measure], "positions")
        own = _checked_weights(problem.objective, measure.penalty, points, weights[measure])[:, 0]
        parts[measure] = Part(positions=points, weights=own if measure.penalty else own / own.sum())
    return parts


def _checked_weights(objective: Objective, penalty: Penalty | None, points: Array, weights: Any) -> Array:
    amplitudes = objective.to_channels(weights).copy()
    if len(amplitudes) != len(points):
        raise ValueError(f"weights has {len(amplitudes)} rows, but there are {len(points)} positions")
    if (penalty is None or penalty.nonnegative) and (amplitudes < 0).any():
        raise ValueError(f"weights must not be negative in this problem, got {amplitudes.min()}")
    if penalty is None and abs(amplitudes.sum() - 1) > _SINGLE_PRECISION:
        raise ValueError(f"weights of a probability measure must sum to 1, got {amplitudes.sum()}")
    return amplitudes


def checked_init(problem: Problem, init: Any) -> tuple[Array, Array | None]:
    """The positions and, if it has them, the weights of an `init` argument."""
    if hasattr(init, "result"):  # a field's fit or design, whose own attributes are in that field's terms
        init = init.result
    if problem._several is not None and getattr(init, "_layout", None) is not None:
        # Another problem may have laid the same measures out in another way.
        parts = {measure: init[measure] for measure in problem._several.measures}
        init = tuple(
            {each: getattr(parts[each], name) for each in parts} for name in ("positions", "weights")
        )
    if problem._several is not None and isinstance(init, Mapping):
        init = init, {each: np.ones(len(points)) / len(points) for each, points in init.items()}
    if hasattr(init, "positions"):
        return checked_measure(problem, init.positions, init.weights)
    if isinstance(init, tuple):
        if len(init) != 2:
            raise ValueError(f"init as a tuple must be (positions, weights), got {len(init)} items")
        return checked_measure(problem, *init)
    return checked_positions(problem, init, "init"), None
