"""Moving a sheet's runs as little as possible, until it meets the constraints, by Gauss-Newton steps.

A slide whose every step ends with this follows a limit in place of stopping at it. The first steps keep runs
on the space's boundary, since the criterion most likely presses them there.
"""

import numpy as np

from mfldkit._derivatives.functions import PointFunction
from mfldkit._derivatives.hessians import from_basis
from mfldkit._fields.designs.limits import MET, Limits
from mfldkit._interfaces.manifold import Manifold
from mfldkit._model.problem import Problem, constraint_rows
from mfldkit._support.checks import Array

_STEPS_ALONG_BOUNDARY = 4  # enough for quadratic convergence from a slide's small violation
_MOST_STEPS = 12
_TOWARDS_LIMIT = 0.8  # of the way: runs that all reached a limit would coincide, and never part again
_ROUNDING = MET / 100  # aimed at, so that a sheet is well within what counts as met
_DEPENDENT = 1e-7  # of the largest singular value: differenced slopes are no more exact


def onto_limits(problem: Problem, sheets: Array) -> Array:
    """The sheets, (B, n, *point_shape), after the move. Some may still break a row, such as a count."""
    rows = constraint_rows(problem)
    space = problem.manifold.normalized()
    if rows is None or not space.dim:
        return sheets
    function = rows.features.function
    sheets = sheets.copy()
    active = np.arange(len(sheets))
    is_held = np.tile(rows.signs == 0, (len(sheets), 1))
    for step in range(_MOST_STEPS):
        runs = np.concatenate(sheets[active])
        limits = Limits.at(problem, runs)
        means = limits.table.reshape(len(active), sheets.shape[1], -1).mean(axis=1)
        is_broken = np.abs(limits.broken_parts(means)) > _ROUNDING
        is_held[active] |= is_broken
        is_pending = is_broken.any(axis=1)
        active, means = active[is_pending], means[is_pending]
        if not len(active):
            break
        may_leave = step >= _STEPS_ALONG_BOUNDARY
        sheets[active] = _stepped(function, space, sheets[active], means, is_held[active], may_leave)
    return sheets


def _stepped(
    function: PointFunction, space: Manifold, sheets: Array, means: Array, is_held: Array, may_leave: bool
) -> Array:
    """The shortest move that takes the means, (B, m), of the held rows to 0, to first order."""
    n_sheets, n_runs = sheets.shape[:2]
    runs = np.concatenate(sheets)
    misses = means * is_held
    _, pullback = function.with_pullback(runs)
    uphill = pullback(np.repeat(misses, n_runs, axis=0))
    basis = space.tangent_basis(runs, uphill)
    if not may_leave:
        coordinate_axes = tuple(range(2, basis.ndim))
        basis = basis * space.tangent_basis(runs, -uphill).any(axis=coordinate_axes, keepdims=True)

    slopes = function.along(runs, basis).reshape(n_sheets, n_runs * space.dim, -1) / n_runs
    jacobians = slopes.mT * is_held[:, :, None]
    moves = -np.linalg.pinv(jacobians, rtol=_DEPENDENT) @ misses[:, :, None]
    ends = space.advance(runs, from_basis(basis, moves.reshape(len(runs), space.dim)))
    lower, upper, _ = space.coordinates()
    is_on_limit = (ends <= lower) | (ends >= upper)
    ends = np.where(is_on_limit, runs + _TOWARDS_LIMIT * (ends - runs), ends)
    return space.project(ends).reshape(sheets.shape)
