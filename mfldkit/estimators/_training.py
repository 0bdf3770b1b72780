"""Fits and errors of networks, on weighted subsets of one standardised data set."""

import dataclasses
import functools
import math
import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from scipy.special import expit, softmax

import mfldkit as mk
from mfldkit._runs.facade import Atoms, Finisher, with_strength
from mfldkit._support.deadline import seconds_left
from mfldkit._support.warnings import ignoring
from mfldkit.interfaces import Array
from mfldkit_plugins.objectives.networks import Elementwise, named_activation

Fold: TypeAlias = tuple[Array, Array]
"""Each distinct row's share of the training part, and of the held-out part."""

# A rough fit is one short renewal of the last penalty's network. Its held-out error follows that of the
# converged network closely, which is all that the choice of a penalty needs.
_ROUGH_STEPS = 20
_FEW_ROWS = 200  # they keep few neurons, which need fewer steps, and their gap is cheap to close
_ROUGH_STEPS_ON_FEW_ROWS = 12

# Held-out scores stop changing long before the gap closes, since the later rounds mostly fit noise.
_SETTLED_SHARE = 0.2  # of tol: the gain of a round after which the fit may end
_MOST_ROUNDS_ON_MANY_ROWS = 3  # each of which slides the neurons far
_MOST_REGRESSION_ROUNDS = 8
_MOST_CLASSIFICATION_ROUNDS = 1  # more only widen margins that are wide already

_ANY_VALUE = sys.float_info.max  # a target that every measure meets
_LEAST_SECONDS = 1e-9  # `solve` needs a positive max_time, even after the deadline


def probabilities(scores: Array) -> Array:
    """Class probabilities from scores (n, q), where a single column is the log odds of class 1."""
    if scores.shape[1] == 1:
        return expit(np.hstack([-scores, scores]))
    return softmax(scores, axis=1)


def activation_function(activation: str | Elementwise) -> Elementwise:
    """The user's function, or the named one. It may overwrite its argument."""
    if callable(activation):
        return activation
    return functools.partial(named_activation(activation), np)


def outer_weights(network: mk.Result) -> Array:
    """The network's weights as a matrix, (n_neurons, n_outputs)."""
    weights = network.weights
    return weights[:, None] if weights.ndim == 1 else weights


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """The data and the options that all fits of one estimator share. `shares`, (n,), weight the rows."""

    inputs: Array
    """(n, d), with the bias's column of ones."""
    targets: Array
    """(n, q): standardised outputs, or one-hot labels."""
    classifies: bool
    activation: str | Elementwise
    tol: float
    rng: np.random.Generator
    progress: bool

    def fit(self, alpha: float, shares: Array, init: mk.Result | None = None) -> mk.Result:
        """The network of least weighted loss plus (alpha / 2) ‖ν‖², to within `tol`."""
        return self._solve(self.problem(alpha, shares), init=init)

    def fit_roughly(self, problem: mk.Problem, alpha: float, start: Atoms | None) -> Atoms:
        """A quick approximation of the optimum of `problem` under the penalty `alpha`."""
        n_steps = _ROUGH_STEPS_ON_FEW_ROWS if len(self.inputs) < _FEW_ROWS else _ROUGH_STEPS
        return Finisher(with_strength(problem, alpha)).renewed(start, self.rng, n_steps)

    def fit_until_settled(self, alpha: float, shares: Array, start: Atoms | None) -> mk.Result:
        """`fit` from a rough network. Unless rows are few, it also ends once more rounds would not show."""
        problem = self.problem(alpha, shares)
        if problem.objective.approximations():
            most_rounds = _MOST_ROUNDS_ON_MANY_ROWS
        else:
            most_rounds = _MOST_CLASSIFICATION_ROUNDS if self.classifies else _MOST_REGRESSION_ROUNDS
            start = self.fit_roughly(problem, alpha, start)  # since the rounds will not slide
        if len(self.inputs) < _FEW_ROWS:
            return self._solve(problem, init=_as_init(problem, start))

        def has_settled(now: mk.Result) -> bool:
            values = now.history.value[np.isfinite(now.history.gap)]
            gain = values[-2] - values[-1] if len(values) > 1 else math.inf
            return len(values) >= most_rounds or gain < _SETTLED_SHARE * self.tol * now.value

        network = self._solve(problem, init=_as_init(problem, start), callback=has_settled)
        is_settled = network.stopped_by == "callback"
        return dataclasses.replace(network, stopped_by="settled") if is_settled else network

    def fit_at_once(self, alpha: float, shares: Array, start: Atoms | None) -> mk.Result:
        """One rough fit, as a result with a bound."""
        problem = self.problem(alpha, shares)
        rough = self.fit_roughly(problem, alpha, start)
        return self._solve(problem, init=_as_init(problem, rough), target=_ANY_VALUE)

    def error(self, network: Atoms, shares: Array) -> float:
        """The weighted mean squared error of the outputs, or of the probabilities (the Brier score)."""
        rows = shares > 0
        hidden = activation_function(self.activation)(self.inputs[rows] @ network.points.T)
        predictions = hidden @ network.weights
        if self.classifies:
            predictions = probabilities(predictions)
        squares = np.sum((predictions - self.targets[rows]) ** 2, axis=1)
        return float(np.average(squares, weights=shares[rows]))

    def folds(self, shares: Array, count: int) -> list[Fold]:
        """Stratified random folds: of equal size, each with the same mix of classes or of first outputs."""
        strata = self.targets.argmax(axis=1) if self.classifies else self.targets[:, 0]
        tie_breaks = self.rng.random(len(strata))
        ranks = np.argsort(np.lexsort((tie_breaks, strata)))
        # Each run of `count` similar rows is dealt to the folds in a new order.
        n_runs = len(strata) // count + 1
        deals = self.rng.permuted(np.tile(np.arange(count), (n_runs, 1)), axis=1)
        fold_of_row = deals.ravel()[ranks]
        held_out = (fold_of_row == fold for fold in range(count))
        return [(np.where(held, 0.0, shares), np.where(held, shares, 0.0)) for held in held_out]

    def problem(self, alpha: float, shares: Array) -> mk.Problem:
        """The problem on the rows that have a share."""
        rows = self._used_rows(shares)
        if self.classifies:
            name = "classification"
            y = self.targets[rows].argmax(axis=1)
        else:
            name = "least_squares"
            y = self.targets[rows]
        weights = shares[rows] if np.ptp(shares[rows]) else None  # equal weights need no products
        objective = mk.objective(
            name, X=self.inputs[rows], y=y, activation=self.activation, sample_weight=weights
        )
        sphere = mk.manifold("sphere", ambient_dim=self.inputs.shape[1])
        return mk.Problem(objective, sphere, mk.SquaredTV(alpha))

    def _solve(self, problem: mk.Problem, **options: Any) -> mk.Result:
        max_time = max(seconds_left(), _LEAST_SECONDS)
        # `fit` raises the interrupt again. Turned into an error, this warning would fail only one fold.
        with ignoring(mk.ConvergenceWarning, message="solve was interrupted"):
            return mk.solve(
                problem, tol=self.tol, max_time=max_time, seed=self.rng, progress=self.progress, **options
            )

    def _used_rows(self, shares: Array) -> Array:
        rows = shares > 0
        if self.classifies:
            # One row of each class stays, if only with a weight of 0, so that every class has an output.
            rows[self.targets.argmax(axis=0)] = True
        return rows


def _as_init(problem: mk.Problem, start: Atoms | None) -> tuple[Array, Array] | None:
    if start is None or not len(start.points):
        return None
    return start.points, problem.objective.from_channels(start.weights)
