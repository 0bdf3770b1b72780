"""The finish as the top layer sees it: fields, plots and contract checks use no other part of it."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from mfldkit._finish.atoms import Atoms
from mfldkit._finish.kinds import kind_of
from mfldkit._finish.renewal import can_renew, founders, renewal
from mfldkit._finish.score import Score
from mfldkit._interfaces.variation import Variation
from mfldkit._model import registry
from mfldkit._model.problem import Problem, with_strength
from mfldkit._result import Result
from mfldkit._runs.certify import certifying_variation
from mfldkit._runs.path import emptying_strength
from mfldkit._runs.run import Run, Settings
from mfldkit._support.checks import Array
from mfldkit._support.threads import blas_threads, shared_passes

__all__ = ["Atoms", "Finisher", "with_strength"]


class Finisher:
    """The steps of the finish on one problem, one at a time. Weights are (k, q)."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._kind = kind_of(problem.objective, problem.penalty)
        self.manifold = self._kind.manifold
        """The problem's manifold, under the metric free of units in which the finish works."""

    def atoms(self, points: Array, weights: Array) -> Atoms:
        """The measure with its penalised value, less its atoms of zero weight."""
        return self._kind.atoms(points, weights)

    def cost(self, points: Array, weights: Array) -> float:
        """The penalty and any confinement: the value less G."""
        return self._kind.cost(points, weights)

    def scale(self, atoms: Atoms) -> float:
        """The size of the value, or that of its rounding if it is about zero."""
        return self._kind.gap_scale(atoms, math.inf)

    def renewed(self, start: Atoms | None, rng: np.random.Generator, n_steps: int) -> Atoms:
        """A rough optimum of a signed problem, with no search and no bound: one renewal, of `n_steps`.

        `start` may come from a related problem. Without atoms, random ones with the best weights stand in.
        """
        kind = self._kind.approximate(-1)
        threads = shared_passes() if can_renew(self._kind) else blas_threads(workspace=0.0)
        with threads, np.errstate(all="ignore"):
            atoms = founders(kind, rng) if start is None or not len(start.points) else start
            if not len(atoms.points):
                return atoms
            return renewal(kind, kind.atoms(atoms.points, atoms.weights), rng, n_steps=n_steps).atoms

    def emptying_strength(self, rng: np.random.Generator) -> float:
        """sup |G'[0]|, by a search: under a plain penalty this strong or more, the optimum has no atoms."""
        return emptying_strength(self.problem, rng)

    def solve(self, start: Result | Atoms | None, tol: float, rng: np.random.Generator) -> Result:
        """`solve`, from `start` if that has atoms. It gives no warning, and lets Ctrl-C through."""
        objective = self.problem.objective
        settings = Settings(tol=tol, annealer=registry.annealer("adaptive"))
        if isinstance(start, Result):
            start = Atoms(start.positions, objective.to_channels(start.weights), start.value)
        if start is not None and len(start.weights):
            settings = dataclasses.replace(settings, init=(start.points, start.weights))
        else:
            settings = dataclasses.replace(
                settings, n_particles=objective.default_particles, n_steps=objective.exploration_steps
            )
        return Run(self.problem, settings, rng).complete_or_raise()

    def certifying_variation(self, points: Array, weights: Array) -> Variation:
        """The first variation that shows how good a measure is: its own, unless G is not smooth there."""
        return certifying_variation(self.problem, points, weights)

    def certificate(self, atoms: Atoms) -> tuple[Callable[[Array], Array], float]:
        """The dual certificate of `atoms` as a function of points, and its largest value at an optimum."""
        linear = self._kind.linearised(atoms)
        if self.problem.penalty is None or self.problem.constraints:
            variation = self.certifying_variation(atoms.points, atoms.weights)
            linear = dataclasses.replace(linear, variation=variation)
        score = Score(self._kind, linear)
        if self.problem.penalty is None:
            mean = atoms.weights[:, 0] @ score.values(atoms.points)
            return lambda points: score.values(points) - mean, 0.0
        if score.level == 0:  # the empty measure under the squared penalty
            return score.values, 0.0
        return lambda points: score.values(points) / score.level, 1.0
