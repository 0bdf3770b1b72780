"""Time to the final value of tuned minibatch Adam, for ReLU networks on thousands of rows or more."""

import statistics
import time
import warnings

import numpy as np
from network_cases import adam, noisy_teacher, print_header, print_row, relu_problem, relu_value, with_bias
from sklearn.datasets import make_friedman1
from sklearn.preprocessing import scale

import mfldkit as mk

# Adam's (rate, batch, share of the steps). The one with the lowest final value counts.
SETTINGS = [(0.003, 512, 1), (0.01, 512, 1), (0.01, 2048, 0.5), (0.03, 2048, 0.5)]
SHORT, LONG = 2000, 16_000
PATIENCE = 5  # times Adam's time


def friedman(n):
    X, y = make_friedman1(n, noise=1.0, random_state=1)
    return with_bias(scale(X)), scale(y)


def exact_teacher(n, d=20, width=40):
    rng = np.random.default_rng(0)
    X = with_bias(rng.normal(size=(n, d)))
    return X, np.maximum(X @ rng.normal(scale=d**-0.5, size=(d + 1, width)), 0) @ rng.normal(size=width)


CASES = {
    "noisy teacher, 5,000 × 9": (lambda: noisy_teacher(5000, 8), 1e-4),
    "noisy teacher, 50,000 × 10": (lambda: noisy_teacher(50_000, 9), 1e-4),
    "noisy teacher, 20,000 × 61": (lambda: noisy_teacher(20_000, 60), 1e-4),
    "friedman1, 30,000 × 11": (lambda: friedman(30_000), 1e-5),
    "exact teacher, 20,000 × 21": (lambda: exact_teacher(20_000), 1e-7),
    "noisy teacher, 1,000,000 × 20": (lambda: noisy_teacher(1_000_000), 1e-4),
}


def tuned_adam(X, y, lam, steps):
    runs = [
        adam(X, y, lam, width=200, rate=rate, batch=batch, steps=round(share * steps))
        for rate, batch, share in SETTINGS
    ]
    return min(runs, key=lambda run: run[1])


def seconds_to(X, y, lam, goal, limit, seed):
    """The whole call; inf if it ends above `goal`."""
    began = time.perf_counter()
    result = mk.solve(relu_problem(X, y, lam), target=goal, tol=1e-9, max_time=limit, seed=seed)
    seconds = time.perf_counter() - began
    return (
        seconds if relu_value(X, y, lam, result.positions, result.weights) <= goal * (1 + 1e-12) else np.inf
    )


def main():
    warnings.simplefilter("ignore", mk.ConvergenceWarning)
    print_header("Problem", "Adam's steps", "Adam's value", "Adam", "mfldkit", "Ratio")
    for name, (make, lam) in CASES.items():
        X, y = make()
        for steps in (SHORT, LONG):
            theirs, goal = tuned_adam(X, y, lam, steps)
            ours = statistics.median(
                seconds_to(X, y, lam, goal, PATIENCE * theirs, seed) for seed in range(3)
            )
            print_row(
                name, f"{steps:,}", f"{goal:.5g}", f"{theirs:.1f} s", f"{ours:.1f} s", f"{theirs / ours:.1f}"
            )


if __name__ == "__main__":
    main()
