"""The penalty path: the Beurling-LASSO under falling penalties, each solved from the last solution.

The path starts at the least strength that gives no atoms. An atom enters where the residual's correlation
with it, G', reaches the strength. Under noise alone G' has the standard deviation σ |atom|, so the
strength that suits the noise is about σ |atom| sqrt(false-alarm level).

Source: the path and its relaxed fits are those of Hastie, Narasimhan and Tibshirani, "The Relaxed
Lasso", a vignette of the R package glmnet.
"""

import logging
import math
from dataclasses import dataclass

import numpy as np

from mfldkit._fields.spikes.refit import refit
from mfldkit._fields.spikes.regression import NO_PENALTY, SpikeRegression
from mfldkit._model.problem import Problem
from mfldkit._result import Result
from mfldkit._runs.facade import Atoms, Finisher, with_strength
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import row_norms

_log = logging.getLogger(__name__)

# The relative gap of a solution on the path. It only has to find the atoms, since they are refitted.
PATH_GAP = 1e-3
# Below this share of the strongest penalty, rounding spoils the dual bound.
_WEAKEST_SHARE = 1e-7
# The penalty is this share of what the false-alarm level calls for. That lets in a few atoms of noise,
# which elimination removes, so that no true atom is lost before the refit.
_NOISE_SHARE = 0.8
# A refit of up to this many lines is cheap, so they are not screened for coloured noise first.
_FEW_LINES = 15
# Where all atoms overlap, a step costs the cube of their number. So the path ends beyond this many.
_MOST_OVERLAPPING_ATOMS = 100
# Once the atoms use this share of the degrees of freedom, the residual says little about the noise.
_MOST_FREEDOM_USED = 0.6
# An atom's typical norm is this quantile over random atoms. It passes over those that a border cuts short.
_NORM_PROBES = 24
_NORM_QUANTILE = 0.8


@dataclass(frozen=True, kw_only=True)
class RelaxedFit:
    """Atoms fitted with no penalty, and the penalised solution from which they came."""

    regression: SpikeRegression
    """The regression that the atoms fit. Unlike `problem`, it may have weights for photon noise."""
    atoms: Atoms
    merged_places: Array
    """Where a pair was merged although it fitted better than one atom, (m, *point_shape)."""
    problem: Problem
    result: Result


class PenaltyPath:
    """Solves one regression under each strength of the penalty that it is asked for."""

    def __init__(self, regression: SpikeRegression, rng: np.random.Generator) -> None:
        self.regression = regression
        self.rng = rng
        self.strongest = regression.finisher.emptying_strength(rng)
        """The least strength that gives no atoms."""
        self.weakest = _WEAKEST_SHARE * self.strongest
        """The strength at which the path must end."""
        self._latest: Result | None = None

    def has_signal(self) -> bool:
        """Whether the data differ from the background by more than rounding."""
        return self.strongest > math.sqrt(self.regression.rounding_variance) * self._typical_norm(None)

    def empty_fit(self) -> RelaxedFit:
        """The background alone, under a penalty that is safely too strong for any atom."""
        problem, result = self._solve(max(2 * self.strongest, NO_PENALTY))
        return self._relaxed_fit(self.regression.empty, problem, result)

    def fit_at(self, strength: float, *, screen: bool = False) -> RelaxedFit:
        """The refit of the solution at `strength`. With `screen`, lines of coloured noise go first."""
        regression = self.regression
        problem, result = self._solve(strength)
        atoms = regression.finisher.atoms(result.positions, regression.objective.to_channels(result.weights))
        if screen and len(atoms.points) > _FEW_LINES and not is_out_of_time():
            atoms = self._without_coloured_noise(atoms, strength)
        return self._relaxed_fit(refit(regression, atoms.points, atoms.weights), problem, result)

    def strength_for_noise(self, atoms: Atoms | None, noise_limit: float = math.inf) -> float:
        """The strength that suits the noise that `atoms` leave (None before any fit), up to that limit."""
        regression = self.regression
        variance = regression.noise_variance(regression.empty if atoms is None else atoms)
        variance = np.minimum(variance, noise_limit**2)
        variance = np.fmax(variance, regression.rounding_variance)  # this also replaces NaN
        # With many channels the level is little above the mean of χ², which noise reaches everywhere.
        halfway = (regression.unknowns_per_weight + regression.threshold) / 2
        level = max(_NOISE_SHARE**2 * regression.threshold, halfway)
        strength = math.sqrt(level * variance) * self._typical_norm(atoms)
        return max(strength, self.weakest)

    def is_saturated(self, fit: RelaxedFit) -> bool:
        """Whether the penalty has let in so many atoms that it should fall no further."""
        regression = self.regression
        count = len(fit.result.weights)
        if regression.blur is None and count > _MOST_OVERLAPPING_ATOMS:
            return True
        freedom = regression.degrees_of_freedom(regression.empty)
        return count * regression.unknowns_per_atom > _MOST_FREEDOM_USED * freedom

    def _solve(self, strength: float) -> tuple[Problem, Result]:
        problem = with_strength(self.regression.problem, strength)
        result = Finisher(problem).solve(self._latest, PATH_GAP, self.rng)
        _log.debug(
            "penalty %.3g gives %d atoms, with a gap of %.2g", strength, len(result.weights), result.gap
        )
        self._latest = result
        return problem, result

    def _relaxed_fit(self, atoms: Atoms, problem: Problem, result: Result) -> RelaxedFit:
        return RelaxedFit(
            regression=self.regression,
            atoms=atoms,
            merged_places=atoms.points[:0],
            problem=problem,
            result=result,
        )

    def _without_coloured_noise(self, atoms: Atoms, strength: float) -> Atoms:
        """A penalised solution less the lines that lie in coloured noise and do not stand out of it."""
        regression = self.regression
        noise_ratios = np.ones(len(atoms.points))
        is_white = noise_ratios == 1
        if is_white.all():
            return atoms
        squared_norms = regression.gram(atoms.points).diagonal()
        sizes = row_norms(atoms.weights) + strength / squared_norms  # with the penalty's shrinkage undone
        rises = sizes**2 * squared_norms / (2 * noise_ratios)
        kept = is_white | (regression.likelihood_ratio(atoms, rises) > regression.threshold)
        return regression.finisher.atoms(atoms.points[kept], atoms.weights[kept])

    def _typical_norm(self, atoms: Atoms | None) -> float:
        """|atom| in the metric of the loss, which is the standard deviation of G' under unit noise."""
        regression = self.regression
        if not regression.objective.is_quadratic:
            regression = _gaussian_approximation(regression, atoms)
        points = regression.manifold.sample(np.random.default_rng(0), _NORM_PROBES)
        squared_norm = np.quantile(regression.gram(points).diagonal(), _NORM_QUANTILE)
        return math.sqrt(max(squared_norm, 0.0))


def _gaussian_approximation(regression: SpikeRegression, atoms: Atoms | None) -> SpikeRegression:
    """Least squares in place of the Poisson loss, at the median level of the fit or else of the data."""
    gain = regression.options["gain"]
    levels = regression.data if atoms is None else regression.prediction(atoms)
    # The variance of gain · counts is gain times its mean, which is taken to be at least one count.
    mean = max(np.nanmedian(levels) - regression.options["offset"], gain)
    weights = np.broadcast_to(regression.sample_weight / (gain * mean), levels.shape)
    return regression.with_options(loss="squared", gain=1.0, offset=0.0, sample_weight=weights)
