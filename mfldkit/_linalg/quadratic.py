"""Convex quadratic programmes over non-negative unknowns, with linear rows.

A small dense programme becomes a non-negative least-squares problem, which SciPy solves by the active-set
method of Lawson and Hanson. A large or sparse one goes to Mehrotra's predictor-corrector interior-point
method. Both work in variables of unit curvature, with a slight pull towards the start that makes a singular
programme well posed.

Sources: Lawson and Hanson, "Solving Least Squares Problems", 1974. Mehrotra, "On the Implementation of a
Primal-Dual Interior Point Method", 1992.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from mfldkit._linalg.matrices import Matrix, rescaled
from mfldkit._linalg.systems import LinearRows, System, cholesky
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import unit_rows

# Above this size, factorisations at matrix-product speed beat an active set's one change at a time.
_LARGEST_ACTIVE_SET = 400
# The pulls to try in turn. The later ones are for a differenced Gram matrix, which can be indefinite.
_PULLS = (1e-11, 1e-8, 1e-5, 1e-2)

# Floors under an unknown's curvature, so that a flat direction still gets a finite unit.
_FLOOR_OF_TYPICAL_CURVATURE = 1e-14  # rounding
_FLOOR_OF_SLOPE_PER_MASS = 1e-3  # where nothing curves
_FLOOR_OF_TYPICAL_SLOPE = 1e-6  # under a constraint, which bounds the step whatever the curvature

_LEAST_CURVATURE = 1e-200  # a feature's far tail can give less, and its unit would overflow
_STEEPEST_SLOPE = 1e30  # in unit variables; an unknown that costs more goes to zero just the same

# Least squares meets a row of this weight to 1e-10, and its square still leaves the other rows six digits.
_CONSTRAINT_WEIGHT = 1e5
_ACTIVE_SET_CHANGES_PER_UNKNOWN = 20  # SciPy's default of 3 is too few at degenerate vertices

_USUAL_INTERIOR_STEPS = 25  # an iteration that needs more is probably cycling
_MOST_INTERIOR_STEPS = 60  # leaves as many again for it to recover
_PLAIN_REDUCTION = 0.2  # of μ at each of those steps: mild, yet enough to reach rounding in time
_START_INSIDE = 0.1  # of the mean unknown, added to each so that the start is strictly positive
_LEAST_FIRST_MULTIPLIER = 1e-3  # likewise for the multipliers
_CONVERGED = 1e-15  # the mean complementarity x z at which only rounding is left
_MOST_MISS = 1e-6  # a relative miss of a constraint beyond this is failure, not rounding
_TO_BOUNDARY = 0.995  # the customary share of the longest step that stays positive


@dataclass(frozen=True)
class _Programme:
    """Minimise slopeᵀd + ½ dᵀ gram d under `rows`, over d = x − start with x ≥ 0."""

    gram: Matrix
    slope: Array
    start: Array
    rows: LinearRows


def nonnegative_minimiser(gram: Matrix, slope: Array, start: Array, rows: LinearRows) -> Array:
    """The x ≥ 0 that minimises slopeᵀd + ½ dᵀ gram d under linear `rows` on d = x − start.

    `gram` is (n, n) and positive semidefinite, and `start` is not negative. The rows need not be
    independent. The active set meets a constraint by weighting it heavily, which leaves a relative miss of
    about 1e-10, or 1e-7 where nothing curves. If no method succeeds, the result is `start`.
    """
    units = _units(_Programme(gram, slope, start, rows))
    slope = slope * units
    start = start / units
    size = max(start.max(), -slope.min())
    if not size > 0:  # the start is 0, and no unknown gains by rising
        return np.zeros_like(start)
    slope = np.minimum(slope, _STEEPEST_SLOPE * size) / size
    programme = _Programme(rescaled(gram, units), slope, start / size, rows.in_units(units))
    is_small = isinstance(gram, np.ndarray) and len(start) <= _LARGEST_ACTIVE_SET
    method = _active_set if is_small else _interior_point
    for pull in _PULLS:
        try:
            return method(programme, pull) * size * units
        except (np.linalg.LinAlgError, RuntimeError):
            continue
    return start * units


def _units(programme: _Programme) -> Array:
    """The change of each unknown over which its curvature is 1."""
    curvature = np.maximum(programme.gram.diagonal(), 0)
    steepness = np.abs(programme.slope)
    if curvature.any():
        floor = _FLOOR_OF_TYPICAL_CURVATURE * np.median(curvature[curvature > 0])
    elif programme.start.any() and steepness.any():
        # Weights that have all but underflowed would make the quotient overflow.
        mass = max(programme.start.sum(), _LEAST_CURVATURE * steepness.max())
        floor = _FLOOR_OF_SLOPE_PER_MASS * (steepness.max() / mass)
    else:
        floor = 1.0
    if len(programme.rows.hard):
        floor = max(floor, _FLOOR_OF_TYPICAL_SLOPE * np.median(steepness))
    for row, softness in programme.rows.soft:
        curvature = curvature + row**2 / softness
    return np.maximum(curvature, max(floor, _LEAST_CURVATURE)) ** -0.5


def _active_set(programme: _Programme, pull: float) -> Array:
    """With gram = RᵀR, the programme is to minimise |R x − (R start − R⁻ᵀ slope)|² over x ≥ 0."""
    gram = programme.gram
    for row, softness in programme.rows.soft:
        gram = gram + np.outer(row, row / softness)
    factor = cholesky(gram, pull)
    shift = solve_triangular(factor, programme.slope, trans="T", check_finite=False)
    target = factor @ programme.start - shift
    for row in programme.rows.hard:
        weight = _CONSTRAINT_WEIGHT * math.sqrt(max(1.0, np.abs(programme.slope).max()))
        heavy_row = row * (weight / np.median(np.abs(row[row != 0])))
        factor = np.vstack([heavy_row, factor])
        target = np.append(heavy_row @ programme.start, target)
    return nnls(factor, target, maxiter=_ACTIVE_SET_CHANGES_PER_UNKNOWN * len(programme.start))[0]


def _interior_point(programme: _Programme, pull: float) -> Array:
    """Follow the central path x z = μ towards μ = 0, where z are the multipliers of x ≥ 0.

    The first x is positive but may miss the constraints, since they may leave no positive x at all. A step
    of length t removes the share t of that miss.
    """
    system = System(programme.gram, programme.rows)
    x = programme.start + _START_INSIDE * (programme.start.mean() or 1.0)
    z = np.full(len(x), max(np.abs(programme.slope).mean(), _LEAST_FIRST_MULTIPLIER))
    for step in range(_MOST_INTERIOR_STEPS):
        complementarity = x @ z / len(x)
        if complementarity < _CONVERGED:
            break
        if is_out_of_time():  # an iterate is not yet feasible, and none of its unknowns is zero
            return programme.start
        repair, gradient = _repair_and_gradient(programme, x, z, pull)
        solve = system.solver(pull + z / x)

        aim: Array | float
        if step < _USUAL_INTERIOR_STEPS:
            aim = _corrected_aim(x, z, repair + solve(-gradient))
        else:  # Mehrotra's rule can cycle, so plain path following takes over
            aim = _PLAIN_REDUCTION * complementarity
        dx = repair + solve(aim / x - gradient)
        dz = aim / x - z - z / x * dx
        length = _TO_BOUNDARY * min(_longest_step(x, dx), _longest_step(z, dz))
        x = x + length * dx
        z = z + length * dz
    # Of an unknown and its multiplier, the smaller is on its way to zero.
    x = np.where(x > z, x, 0.0)
    constraints = programme.rows.hard
    miss = np.abs(constraints @ (x - programme.start))
    if not (miss <= _MOST_MISS * np.abs(constraints).max(axis=1) * (x + programme.start).sum()).all():
        raise np.linalg.LinAlgError("the iteration did not reach the constraints")
    return x


def _corrected_aim(x: Array, z: Array, dx: Array) -> Array:
    """Mehrotra's target for x z, from the predictor dx, which aims straight at μ = 0.

    The further the predictor gets, the lower the target. The predictor's second-order error is taken off.
    """
    dz = -z - z / x * dx
    length = min(_longest_step(x, dx), _longest_step(z, dz))
    complementarity = x @ z / len(x)
    predicted = (x + length * dx) @ (z + length * dz) / len(x)
    return complementarity * (predicted / complementarity) ** 3 - dx * dz


def _repair_and_gradient(programme: _Programme, x: Array, z: Array, pull: float) -> tuple[Array, Array]:
    """A step from x back onto the constraints, and the gradient of Newton's model after that step."""
    change = x - programme.start
    if not len(programme.rows.hard):
        return np.zeros_like(x), _gradient(programme, change, pull)
    # Unknowns that are on their way to zero should hardly move.
    freedom = np.sqrt(x / (x + z))
    constraints = unit_rows(programme.rows.hard)
    weighted = constraints * freedom
    repair = -freedom * np.linalg.lstsq(weighted, constraints @ change)[0]
    gradient = _gradient(programme, change + repair, pull) + z / x * repair
    # The part of the gradient that the constraints balance does not change the step. It is taken out here,
    # since a nearly singular system would magnify it first, and then lose the step in cancelling it.
    multipliers = np.linalg.lstsq(weighted.T, freedom * (gradient - z))[0]
    return repair, gradient - multipliers @ constraints


def _gradient(programme: _Programme, change: Array, pull: float) -> Array:
    gradient = programme.slope + programme.gram @ change + pull * change
    for row, softness in programme.rows.soft:
        gradient = gradient + 1 / softness * (row @ change) * row
    return gradient


def _longest_step(values: Array, change: Array) -> float:
    """The longest step up to 1 that keeps `values` non-negative."""
    return 1 / max(1.0, float((-change / values).max()))
