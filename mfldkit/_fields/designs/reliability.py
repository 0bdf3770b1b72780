"""Checks of a finished design: how much of the solver's efficiency bound the model's accuracy supports.

The bound of the equivalence theorem assumes that the regressors at a point are always the same. So they are
computed again, at the design's points and at some others: in other company, and by other differences in
theta. The largest change, in the whitened parameters, is their relative error. A small error lowers the
bound, and a large one withdraws it. The theorem is also tried on the design itself, whose sensitivity must
not exceed 1 at its own points.

Source: Harman and Filová, the R package OptimalDesign, help page `effbound`, for the bound on efficiency.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mfldkit._fields.designs.model import ModelRegressors
from mfldkit._interfaces.manifold import Manifold
from mfldkit._result import Result
from mfldkit._support.checks import Array
from mfldkit_plugins.objectives.design import InformationMatrix, OptimalDesign

# The random points that join the design's: enough to change a solver's steps or a batch's statistics.
_N_COMPANIONS = 30
# The smallest batch. Some models cannot take a single row.
_N_ALONE = 2
# The bound is a ratio of two sensitivities, and each is a square of the regressors.
_LOSS_PER_ERROR = 4
# A doubt below the tightest default tolerance is rounding, and is left out of the bound.
_NEGLIGIBLE_DOUBT = 1e-7
# A few evaluations only estimate the error. So beyond this share of the efficiency, no bound is given.
_MOST_DOUBT = 1e-2
# Tidying a design at a loss of ε may raise its own sensitivity by about √ε. This allows a margin on that.
_TIDYING_MARGIN = 3
# Noise that changes from call to call shows in every comparison. So the batch takes the blame unless its
# part is below this share.
_BLAMED_SHARE = 0.01

# Of the largest among several models: the default tolerance of E, so the solver no longer sees it.
_NEGLIGIBLE_EIGENVALUE = 1e-6

_BATCH_CAUSE = "the model is noisy, or its value for a row of x depends on the other rows in the batch"
_REMEDY = (
    "Compute each row by itself, smoothly and accurately: tighten a solver's tolerances (such as rtol=1e-10, "
    "atol=1e-12), use float64, do not round, and replace random draws by fixed ones or a smooth fit"
)


class SupportedBound(NamedTuple):
    """The bound on a design's efficiency that its checks leave."""

    efficiency: float
    """0 if there is none."""
    reason: str
    """Why it is below the solver's own, in a few words, or else empty."""
    warnings: list[str]


class CheckedModel(NamedTuple):
    """One model of a design."""

    objective: OptimalDesign
    regressors: ModelRegressors
    information: InformationMatrix
    """On the design's points."""


def supported_bound(
    models: Sequence[CheckedModel], weights: Array, result: Result, tol: float | None, *, is_plain: bool
) -> SupportedBound:
    """Check the design of these `weights`, (k,), which `result` holds.

    Only a plain design, of one model and no constraints, has a sensitivity that must be level.
    """
    objective, _, information = models[0]
    with np.errstate(all="ignore"):
        error, cause = max(_largest_error(*model) for model in models)
        own_gap = _gap_at_own_points(objective, information, weights) if is_plain else 0.0
    gap = result.gap
    if not is_plain:  # the solver's gap is then a plain relative one
        gap = max(gap, 1 - information.criterion.scale.efficiency(result.value, result.lower_bound))
        gap = min(gap, 1.0)
    doubt = _LOSS_PER_ERROR * error
    finding = f"{cause}: the regressors changed by {error:.1e} of their size when they were computed again"

    has_bound = math.isfinite(result.lower_bound)
    if doubt > _MOST_DOUBT or (
        doubt >= _NEGLIGIBLE_DOUBT and not has_bound and result.stopped_by != "max_time"
    ):
        message = f"{finding}. The design may be poor, and has no efficiency bound. {_REMEDY}"
        return SupportedBound(0.0, "the model is too noisy", [message])
    if not has_bound:
        return SupportedBound(0.0, "; ".join(result.failed_checks) or "the search did not finish", [])
    if own_gap > doubt + _TIDYING_MARGIN * math.sqrt(max(result.gap, objective.default_tol)):
        message = (
            f"the design fails the equivalence theorem at its own points, by {own_gap:.1e}, so it has no "
            f"efficiency bound. Most likely {_BATCH_CAUSE}. {_REMEDY}"
        )
        return SupportedBound(0.0, "the sensitivity is not level on the design's points", [message])
    if doubt < _NEGLIGIBLE_DOUBT:
        return SupportedBound(1 - gap, "", [])

    efficiency = (1 - gap) * (1 - doubt)
    messages = []
    if tol is not None and doubt > tol:
        messages.append(f"{finding}, so tol={tol:g} cannot be met. {_REMEDY}")
    elif result.stopped_by == "stall":
        messages.append(f"{finding}, which may be why the solver stalled. {_REMEDY}")
    return SupportedBound(efficiency, "lowered for the model's noise", messages)


def neglected_models(models: Sequence[CheckedModel], weights: Array) -> list[str]:
    """A warning for each of several models that E gives up, as it may: a singular M then costs only 0."""
    if len(models) < 2 or models[0].objective.criterion != "E":
        return []
    eigenvalues = np.array([-model.information.value(weights[:, None]) for model in models])
    return [
        f"the design can hardly fit model[{index}], if at all: E averages the models' least eigenvalues, and "
        'this one is negligible beside the others. Use criterion "D", or "A" with parameters of like sizes'
        for index in np.flatnonzero(eigenvalues < _NEGLIGIBLE_EIGENVALUE * eigenvalues.max())
    ]


def batch_dependence(regressors: ModelRegressors, manifold: Manifold) -> str:
    """The cause and the remedy if the rows change grossly with their batch, or else nothing.

    This explains a failure, such as the NaN that a model which divides by its batch's spread gives one row.
    """
    points = manifold.sample(np.random.default_rng(0), _N_COMPANIONS)
    with np.errstate(all="ignore"):
        together = np.array(regressors(points.copy()), dtype=float)[:_N_ALONE]
        alone = np.array(regressors(points[:_N_ALONE].copy()), dtype=float)
    if np.allclose(alone, together, rtol=_MOST_DOUBT, atol=0, equal_nan=True):
        return ""
    return f"{_BATCH_CAUSE}. {_REMEDY}"


def _largest_error(
    objective: OptimalDesign, regressors: ModelRegressors, information: InformationMatrix
) -> tuple[float, str]:
    """The relative error of the whitened regressors, and its likely cause."""
    criterion = information.criterion
    layout = criterion.layout._replace(n_parameters=criterion.transform.shape[1])

    def whitened(rows: Array) -> Array:
        return layout.by_sample(np.asarray(rows, dtype=float)) @ criterion.transform

    def size(rows: Array) -> float:
        """The longest of the rows, (S, N, r), in the mean square over the prior; inf if any is NaN."""
        squares = criterion.prior @ (rows**2).sum(axis=2)
        return math.sqrt(np.where(np.isnan(squares), np.inf, squares).max())

    companions = objective.manifold.sample(np.random.default_rng(0), _N_COMPANIONS)
    points = np.concatenate([companions, information.points])
    together = whitened(regressors(points.copy()))
    alone = whitened(regressors(points[:_N_ALONE].copy()))
    again = whitened(regressors.second_opinion(points))

    scale = size(together)
    if not 0 < scale < math.inf:
        return math.inf, _BATCH_CAUSE
    at_design = together[:, _N_COMPANIONS * layout.n_responses :]
    # The solver's own rows differ too if they come from a spline.
    by_batch = max(size(alone - together[:, : alone.shape[1]]), size(criterion.rows(points) - together))
    by_batch = max(by_batch, size(information.rows - at_design))
    by_method = size(again - together)
    cause = _BATCH_CAUSE if by_batch > _BLAMED_SHARE * by_method else regressors.second_opinion_cause
    return max(by_batch, by_method) / scale, cause


def _gap_at_own_points(objective: OptimalDesign, information: InformationMatrix, weights: Array) -> float:
    """The loss of efficiency that the sensitivity at the design's own points leaves open.

    It is 0 for a criterion that is not smooth, since another design's sensitivity certifies that.
    """
    if objective.stand_in(0) is not None:
        return 0.0
    column = weights[:, None]
    peak = float(-information.gradient(column).min())
    lower_bound = information.variation(column).lower_bound(peak)
    return 1 - information.criterion.scale.efficiency(information.value(column), lower_bound)
