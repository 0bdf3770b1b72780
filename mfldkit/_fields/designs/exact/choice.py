"""The sheet to report: the best finalist with no ridge, with its settings tidied."""

import math

import numpy as np
from scipy.spatial import KDTree

from mfldkit._fields.designs.exact.criterion import SheetCriterion
from mfldkit._support.checks import Array

# Runs this near to a round setting or to each other, as a share of each range, are joined. The widest reach
# is used that loses no more log-efficiency than this.
_REACHES = (2e-2, 2e-3, 1e-4)
_TIDYING_LOSS = 2e-6


def fewest_runs(criterion: SheetCriterion) -> tuple[int, int]:
    """A number of runs that is needed, and one that is enough to estimate every parameter as a rule."""
    needed = enough = 1
    for model in criterion.models:
        size = model.criterion.target.shape[1] + model.n_effects
        n_responses = model.criterion.layout.n_responses
        known = int(np.linalg.matrix_rank(model.criterion.made).min()) if model.criterion.made.size else 0
        rank = int(np.linalg.matrix_rank(model.criterion.target).max()) + model.n_effects
        needed = max(needed, math.ceil((rank - known) / n_responses))
        enough = max(enough, size - known)
    return needed, enough


def chosen_sheet(criterion: SheetCriterion, finalists: Array, round_points: Array) -> Array:
    """The best of the finalists, with its runs moved to any of the `round_points` that are as good."""
    # The ridge only flatters a sheet, so most need no strict merit to be ruled out.
    flattered = criterion.merits(finalists)
    best, least = finalists[0], math.inf
    for index in np.argsort(flattered, kind="stable"):
        if flattered[index] < least and (merit := _strict_merit(criterion, finalists[index])) < least:
            best, least = finalists[index], merit
    space = criterion.problem.manifold
    for reach in _REACHES if space.dim else ():
        reaches = reach * space.coordinates().scale.ravel()
        # A worst case loses to first order by any move but one that keeps the runs' mean.
        anchors = space.project(_local_means(best, reaches)) if criterion.is_maximin else round_points
        tidy = _joined(best, anchors, reaches)
        if _strict_merit(criterion, tidy) <= least + _TIDYING_LOSS:
            return tidy
    return np.asarray(best)


def _strict_merit(criterion: SheetCriterion, sheet: Array) -> float:
    loss = criterion.losses(np.array(criterion.strict_value(sheet)))
    return float(loss + criterion.sheet_penalties(sheet[None])[0])


def _local_means(sheet: Array, reaches: Array) -> Array:
    """For each run, the mean of those within reach."""
    runs = sheet.reshape(len(sheet), -1)
    means = [run + (runs - run)[(np.abs(runs - run) <= reaches).all(axis=1)].mean(axis=0) for run in runs]
    return np.reshape(means, sheet.shape)


def _joined(sheet: Array, round_points: Array, reaches: Array) -> Array:
    """Each run moves to the nearest round point within reach, and then joins the first run that is near."""
    units = np.where(reaches > 0, reaches, np.finfo(np.float32).eps)  # a level has no neighbours
    runs = sheet.reshape(len(sheet), -1) / units
    distances, nearest = KDTree(round_points.reshape(len(round_points), -1) / units).query(runs, p=np.inf)
    first = [min(near) for near in KDTree(runs).query_ball_point(runs, 1.0, p=np.inf)]
    rounded = sheet.copy()
    rounded[distances < 1] = round_points[nearest[distances < 1]]
    return rounded[first]
