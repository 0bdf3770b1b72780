"""A fit's convex problem: the same loss, plus a penalty on the atoms' total size (the Beurling-LASSO).

An atom enters its solution where the residual's correlation with that atom, G', reaches the penalty's
strength. Under noise alone G' has the standard deviation σ |atom|. So the strength that suits the noise is
about σ |atom| sqrt(level), for the false-alarm level.

Source: Duval and Peyré, "Exact support recovery for sparse spikes deconvolution", Found. Comput. Math. 15
(2015).
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfldkit._inference.misfit import Misfit
from mfldkit._inference.outcome import warn_caller
from mfldkit._model.problem import Problem, with_strength
from mfldkit._result import Result
from mfldkit._runs.facade import Atoms, Finisher
from mfldkit._support.checks import Array
from mfldkit._support.rows import unit_rows
from mfldkit._support.threads import blas_threads

NO_PENALTY = 1e-300
"""A penalty's strength must be positive. This one changes no digit of the loss."""

# Relative gaps: of a solution that only has to find the atoms, and of the one that the user sees.
_ROUGH_GAP = 1e-3
_FINAL_GAP = 1e-6
# The penalty is this share of what the false-alarm level calls for. That lets in a few atoms of noise,
# which the tests remove, so that no true atom is lost.
_NOISE_SHARE = 0.8
# Below this share of the strength that gives no atoms, rounding spoils the dual bound.
_WEAKEST_SHARE = 1e-7
# A solve is slow if it starts far from its answer, so the strength falls by at most this factor at once.
_LARGEST_FALL = 30
# An atom's typical norm is this quantile over random atoms. It passes over those that a border cuts short.
_NORM_PROBES = 24
_NORM_QUANTILE = 0.8
_STALLED = (
    "the penalised problem stalled with a gap of {:.2g}. One cause is features in single precision, which "
    "JAX uses unless jax_enable_x64 is set"
)


@dataclass(frozen=True)
class ConvexProblem:
    """The penalised problem of one data set."""

    unpenalised: Problem
    """The problem under `NO_PENALTY`."""
    level: float
    """The false-alarm level."""
    penalty: float | None
    """The user's strength, if there is one."""
    seed: int
    norm: float | None = None
    """An atom's typical norm, if the loss's curvature would mislead, as it does for counts in the dark."""

    def afresh(self, positions: Array, amplitudes: Array, misfit: Misfit) -> tuple[Array, Array]:
        """A rough solution's positions and amplitudes. The fit that is given only sets the penalty."""
        rng = np.random.default_rng(self.seed)
        with blas_threads(0), np.errstate(all="ignore"):
            strongest = Finisher(self.unpenalised).emptying_strength(rng)
            wanted = self._strength(self._atoms(positions, amplitudes), misfit, strongest)
            result = None
            strength = math.inf
            while strength > wanted:
                strength = max(min(strength, strongest) / _LARGEST_FALL, wanted)
                result = Finisher(with_strength(self.unpenalised, strength)).solve(result, _ROUGH_GAP, rng)
        assert result is not None
        return result.positions, result.weights

    def solved(self, positions: Array, amplitudes: Array, misfit: Misfit) -> dict[str, Any]:
        """A fit's `penalty`, `problem` and `result`, which is solved from that fit's atoms."""
        rng = np.random.default_rng(self.seed)
        with blas_threads(0), np.errstate(all="ignore"):
            atoms = self._atoms(positions, amplitudes)
            strength = self._strength(atoms, misfit, Finisher(self.unpenalised).emptying_strength(rng))
            problem = with_strength(self.unpenalised, strength)
            result: Result = Finisher(problem).solve(atoms, _FINAL_GAP, rng)
        shortfalls = list(result.failed_checks)
        if not (result.converged or shortfalls):
            shortfalls.append(_STALLED.format(result.gap))
        warn_caller(shortfalls, ())
        return {"penalty": strength, "problem": problem, "result": result}

    def _atoms(self, positions: Array, amplitudes: Array) -> Atoms:
        weights = self.unpenalised.objective.to_channels(amplitudes)
        return Finisher(self.unpenalised).atoms(positions, weights)

    def _strength(self, atoms: Atoms, misfit: Misfit, strongest: float) -> float:
        if self.penalty is not None:
            return self.penalty
        # With many channels the level is little above the mean of χ², which noise reaches everywhere.
        halfway = (atoms.weights.shape[1] + self.level) / 2
        level = max(_NOISE_SHARE**2 * self.level, halfway)
        strength = math.sqrt(level * 2 * misfit.unit) * (self.norm or self._typical_norm(atoms))
        return max(strength, _WEAKEST_SHARE * strongest, NO_PENALTY)

    def _typical_norm(self, atoms: Atoms) -> float:
        """|atom| in the loss's curvature at `atoms`: the standard deviation of G' under unit noise."""
        probes = self.unpenalised.manifold.sample(np.random.default_rng(0), _NORM_PROBES)
        zeros = np.zeros((len(probes), atoms.weights.shape[1]))
        together = self.unpenalised.objective.restrict(np.concatenate([probes, atoms.points]))
        gram = together.gram(np.concatenate([zeros, atoms.weights]), np.arange(len(probes)), unit_rows(zeros))
        return math.sqrt(max(np.quantile(gram.diagonal(), _NORM_QUANTILE), 0.0))
