"""The mixture objective against npeb for empirical Bayes, and against moving particles for rate-distortion.

pip install npeb cvxpy
python benchmarks/mixtures.py
"""

import contextlib
import io
import statistics
import time
from types import SimpleNamespace

import autograd.numpy as anp
import numpy as np
from cvxpy import SolverError
from scipy.special import logsumexp
from threadpoolctl import threadpool_limits

import mfldkit as mk

with contextlib.redirect_stdout(io.StringIO()):
    from npeb import GLMixture

NPEB_ATOMS = 100  # its default is one for each sample, which takes far longer


def gaussian(samples, precisions):
    """The log-likelihood of means, up to a constant, for independent errors. Both arrays are (n, d)."""
    pulls = precisions * samples
    constants = (pulls * samples).sum(axis=1) / 2
    return lambda means: anp.dot(means, pulls.T) - anp.dot(means**2 / 2, precisions.T) - constants


def value_of(log_likelihood, law):
    return -logsumexp(log_likelihood(law.positions), b=law.weights[:, None], axis=0).mean()


def ours(samples, precisions, seed, starts=None, **options):
    objective = mk.objective("mixture", gaussian(samples, precisions), starts=starts)
    space = mk.manifold("box", samples.min(axis=0), samples.max(axis=0))
    return mk.solve(mk.Problem(objective, space), prove=False, seed=seed, **options)


def by_npeb(samples, precisions, seed):
    """Weights on fixed atoms by a conic solver, and then its default of ten EM steps."""
    atoms = np.random.default_rng(seed).permutation(samples)[:NPEB_ATOMS]
    if samples.shape[1] == 1:
        atoms = np.linspace(samples.min(axis=0), samples.max(axis=0), NPEB_ATOMS)
    model = GLMixture(prec_type="diagonal", atoms_init=atoms)
    with contextlib.redirect_stdout(io.StringIO()):
        model.fit(samples, precisions, score_every=None, row_condition=True)
    return SimpleNamespace(positions=model.atoms, weights=model.weights)


def by_particles(samples, precisions, seed):
    """A particle from each sample, moved and reweighed by 200 EM steps."""
    log_likelihood = gaussian(samples, precisions)
    positions, weights = samples, np.full(len(samples), 1 / len(samples))
    for _ in range(200):
        logs = log_likelihood(positions) + np.log(weights)[:, None]
        shares = np.exp(np.maximum(logs - logs.max(axis=0), -300))
        shares /= shares.sum(axis=0)
        positions, weights = shares @ samples / shares.sum(axis=1)[:, None], shares.mean(axis=1)
    return SimpleNamespace(positions=positions, weights=weights)


def timed(method, *data, **options):
    """The median time of three runs, and the median value."""
    seconds, values = [], []
    for seed in range(3):
        began = time.perf_counter()
        law = method(*data, seed, **options)
        seconds.append(time.perf_counter() - began)
        values.append(value_of(gaussian(*data), law))
    return statistics.median(seconds), statistics.median(values)


def print_row(name, peer, own_time, their_time, excess):
    ratio = their_time / own_time
    print(f"| {name} | {peer} | {own_time:.2f} s | {their_time:.2f} s | {ratio:.2f} | {excess:.0e} |")


def empirical_bayes(rng, n, d):
    errors = rng.uniform(0.5, 1.5, (n, d))
    samples = rng.normal(3 * rng.standard_normal((n, d)) * (rng.random((n, 1)) < 0.3), errors)
    own_time, value = timed(ours, samples, errors**-2, tol=1e-6)
    name = f"normal means, {n:,} × {d}"
    try:
        their_time, their_value = timed(by_npeb, samples, errors**-2)
    except SolverError:
        print(f"| {name} | npeb | {own_time:.2f} s | its solver failed | | |")
        return
    print_row(name, "npeb", own_time, their_time, their_value - value)


def rate_distortion(rng, n, d, slope):
    samples = rng.standard_normal((n, 3)) @ rng.standard_normal((3, d)) / 2 + rng.normal(0, 0.2, (n, d))
    precisions = np.full((n, d), 2 * slope)
    their_time, their_value = timed(by_particles, samples, precisions)
    own_time, value = timed(ours, samples, precisions, starts=samples, target=their_value)
    print_row(f"rate-distortion, {n:,} × {d}", "particles", own_time, their_time, their_value - value)


def main():
    rng = np.random.default_rng(0)
    print("| Problem | Peer | mfldkit | Its time | Ratio | Its excess |\n|-|-|-|-|-|-|")
    for n, d in ((1000, 1), (2500, 1), (1000, 2)):
        empirical_bayes(rng, n, d)
    for d, slope in ((16, 2.0), (64, 0.5)):
        rate_distortion(rng, 600, d, slope)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
