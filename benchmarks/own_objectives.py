"""Objectives as a newcomer writes them, with no fast path, against each field's method on a grid.

python benchmarks/own_objectives.py
"""

import statistics
import time
import warnings

import autograd.numpy as anp
import cvxpy as cp
import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import nnls
from threadpoolctl import threadpool_limits

import mfldkit as mk

TOL = 1e-6


class Mixture(mk.FeatureObjective):
    def __init__(self, samples):
        self.samples = samples

    def features(self, points):
        return anp.exp(-anp.sum((points[:, None] - self.samples) ** 2, axis=2) / 2)

    def loss(self, prediction):
        return -anp.mean(anp.log(prediction))


class Channel(mk.FeatureObjective):
    outputs = np.arange(-14, 14, 0.1)

    def features(self, points):
        return anp.exp(-((self.outputs - points) ** 2) / 2) / np.sqrt(2 * np.pi)

    def loss(self, prediction):
        return 0.1 * anp.sum(prediction * anp.log(prediction))


class RobustDecays(mk.FeatureObjective):
    times = np.linspace(0, 6, 400)
    data = (
        2 * np.exp(-0.5 * times) + np.exp(-5 * times) + 0.01 * np.random.default_rng(0).standard_cauchy(400)
    )

    def features(self, points):
        return anp.exp(-anp.exp(points) * self.times)

    def loss(self, prediction):
        return anp.sum(anp.sqrt(1e-4 + (prediction - self.data) ** 2))


def mixture_sqp(table):
    """Newton's method on −mean log(x @ table) + Σ x over x ≥ 0, whose minimiser sums to 1, as in mix-SQP."""

    def relaxed(x):
        return x.sum() - np.log(x @ table).mean()

    x = np.full(len(table), 1 / len(table))
    for _ in range(10):  # EM steps first, as mix-SQP takes
        x *= (table / (x @ table)).mean(axis=1)
    for _ in range(200):
        inverse = 1 / (x @ table)
        pull = table @ inverse / table.shape[1]
        if pull.max() < 1 + TOL:
            break
        free = (x > 0) | (pull > 1)
        ratios = table[free] * inverse
        upper = cholesky(ratios @ ratios.T / table.shape[1] + 1e-9 * np.eye(free.sum()))
        step = -x
        step[free] += nnls(upper, solve_triangular(upper, 2 * pull[free] - 1, trans="T"), maxiter=10**5)[0]
        while (step @ table * inverse).min() < -0.99 or relaxed(x + step) > relaxed(x) + 1e-14:
            step *= 0.75
        x += step
    return -np.log(x @ table / x.sum()).mean()


def blahut_arimoto(table):
    inputs = np.full(len(table), 1 / len(table))
    for _ in range(100_000):
        surprises = -0.1 * table @ np.log(inputs @ table)
        if surprises.max() - inputs @ surprises < 1e-5:
            break
        inputs *= np.exp(surprises - surprises.max())
        inputs /= inputs.sum()
    return -inputs @ surprises


def conic_decays(table):
    weights = cp.Variable(len(table), nonneg=True)
    residuals = cp.vstack([weights @ table - RobustDecays.data, np.full(table.shape[1], 1e-2)])
    return cp.Problem(cp.Minimize(cp.sum(cp.norm(residuals, axis=0)) + 0.01 * cp.sum(weights))).solve()


def timed(function, repeats=3):
    """The median time, and the last value."""
    seconds = []
    for seed in range(repeats):
        began = time.perf_counter()
        value = function(seed)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), value


def against_grid(name, objective, lower, upper, penalty, peer, count):
    axes = np.linspace(np.atleast_1d(lower), np.atleast_1d(upper), count).T
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))
    space = mk.manifold("box", lower, upper)
    ours, result = timed(
        lambda seed: mk.solve(mk.Problem(objective, space, penalty), tol=TOL, prove=False, seed=seed)
    )
    theirs, value = timed(lambda seed: peer(objective.features(grid)))
    excess = value - result.value
    print(f"| {name} | {ours:.2f} s | {len(grid)} | {theirs:.2f} s | {theirs / ours:.2f} | {excess:.0e} |")


def relu_both_ways():
    X = np.random.default_rng(0).standard_normal((100, 6))
    y = np.abs(X[:, 0]) - np.maximum(X[:, 1] + X[:, 2], 0)
    own = mk.objective("least_squares", y=y, features=lambda w: anp.maximum(anp.dot(w, X.T), 0))
    built_in = mk.objective("least_squares", X=X, y=y, activation="relu")
    problems = [mk.Problem(each, mk.manifold("sphere", 6), mk.SquaredTV(1e-3)) for each in (own, built_in)]
    for name, problem in zip(("features=", "activation="), problems, strict=True):
        seconds, result = timed(
            lambda seed, problem=problem: mk.solve(problem, tol=1e-3, prove=False, seed=seed)
        )
        print(f"ReLU by {name} {seconds:.2f} s, value {result.value:.7g}")


def relu_on_many_samples():
    """The time to come within 0.5% of the value that the built-in network reaches in three seconds."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.standard_normal((8000, 7)), np.ones(8000)])
    y = np.abs(X[:, 0]) - np.maximum(X[:, 1] + X[:, 2], 0) + rng.normal(0, 0.1, 8000)

    def solved(objective, **options):
        with warnings.catch_warnings(action="ignore", category=mk.ConvergenceWarning):
            return mk.solve(mk.Problem(objective, mk.manifold("sphere", 8), mk.SquaredTV(1e-4)), **options)

    built_in = mk.objective("least_squares", X=X, y=y)
    first, second = (mk.objective("least_squares", X=X[half::2], y=y[half::2]) for half in (0, 1))
    own = mk.objective("least_squares", y=y, features=lambda w: anp.maximum(anp.dot(w, X.T), 0))
    target = 1.005 * solved(built_in, max_time=3, seed=0).value
    for name, each in (
        ("activation=", built_in),
        ("a sum of halves", (first + second) / 2),
        ("features=", own),
    ):
        seconds, _ = timed(lambda seed, each=each: solved(each, target=target, seed=seed))
        print(f"ReLU on 8,000 samples by {name} {seconds:.2f} s")


def main():
    rng = np.random.default_rng(0)
    print("| Problem | mfldkit | Grid | Peer | Ratio | Peer's excess |\n|-|-|-|-|-|-|")
    for name, shape, count in (("mixture, 1-D", (10_000, 1), 300), ("mixture, 2-D", (2000, 2), 30)):
        samples = rng.normal(rng.choice([0.0, 3.0], shape, p=[0.7, 0.3]))
        against_grid(
            name, Mixture(samples), samples.min(axis=0), samples.max(axis=0), None, mixture_sqp, count
        )
    samples = rng.normal(3 * rng.standard_t(4, (10_000, 1)) * (rng.random((10_000, 1)) < 0.3))
    against_grid(
        "mixture, 1-D, heavy tails", Mixture(samples), samples.min(), samples.max(), None, mixture_sqp, 300
    )
    against_grid("capacity", Channel(), -5, 5, None, blahut_arimoto, 101)
    against_grid("robust decays", RobustDecays(), -3, 3, mk.TV(0.01, nonnegative=True), conic_decays, 200)
    relu_both_ways()
    relu_on_many_samples()


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
