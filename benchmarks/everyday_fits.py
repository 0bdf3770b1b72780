"""Time and accuracy of `line_spectrum` and `recover`, beside what one would write with SciPy and astropy.

    pip install astropy
    python benchmarks/everyday_fits.py [SEEDS]

Every peer but the grid is told the number of atoms, and mfldkit is not. Each method returns its number of
atoms and its fitted curve. The error is that curve's distance from the one without noise, in standard
deviations of the noise. The best that a fit can expect is the square root of its number of unknowns.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from astropy.timeseries import LombScargle
from scipy.linalg import hankel, lstsq, svd
from scipy.optimize import least_squares, nnls
from scipy.special import kl_div
from threadpoolctl import threadpool_limits

import mfldkit as mk

SEEDS = 5
BAND = (0.05, 5.0)
# The points along each coordinate of the peers' grids.
SCAN_POINTS = 40
NNLS_POINTS = 100


class Sample(NamedTuple):
    t: np.ndarray
    y: np.ndarray
    truth: np.ndarray
    """y without its noise."""
    noise: float | np.ndarray
    count: int
    """The true number of atoms."""


class Family(NamedTuple):
    atoms: Callable
    """From the times, (n,), and points, (N, d), to atoms (N, n)."""
    lower: list
    upper: list

    def grid(self, size):
        axes = np.linspace(self.lower, self.upper, size).T
        return np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))


def peaks(t, points):
    """A point is a centre and a width."""
    return np.exp(-(((t - points[:, :1]) / points[:, 1:]) ** 2) / 2)


def decays(t, points):
    """A point is the decimal logarithm of a lifetime."""
    return np.exp(-t / 10**points)


def emission_lines(t, points):
    return 1 / (1 + ((t - points) / 2.5) ** 2)


PEAKS = Family(peaks, [0, 1], [100, 12])
DECAYS = Family(decays, [-3], [1])
EMISSION_LINES = Family(emission_lines, [0], [100])


def uneven_series(rng, length, count):
    t = np.sort(rng.uniform(0, length / 5, length))
    frequencies = rng.uniform(0.2, 4.8, count)
    truth = np.cos(2 * np.pi * (np.outer(t, frequencies) + rng.random(count))) @ np.geomspace(1, 0.2, count)
    return Sample(t, rng.normal(truth, 0.1), truth, 0.1, count)


def decaying_series(rng, length, count):
    t = np.arange(float(length))
    exponents = 2j * np.pi * rng.uniform(-0.45, 0.45, count) - rng.uniform(2, 8, count) / length
    truth = np.exp(np.outer(t, exponents)) @ np.geomspace(1, 0.2, count)
    return Sample(t, truth + rng.normal(0, 0.05, (length, 2)) @ [1, 1j], truth, 0.05, count)


def three_peaks(rng, centres):
    t = np.linspace(0, 100, 200)
    points = np.c_[rng.normal(centres), rng.uniform(2.5, 5, 3)]
    truth = rng.uniform(1, 3, 3) @ peaks(t, points)
    return Sample(t, rng.normal(truth, 0.04), truth, 0.04, 3)


def three_decays(rng, t):
    truth = rng.uniform(0.5, 1.5, 3) @ decays(t, rng.normal([[-1.8], [-0.9], [0]], 0.1))
    return Sample(t, rng.normal(truth, 0.01), truth, 0.01, 3)


def counted_lines(rng):
    t = np.linspace(0, 100, 300)
    truth = 2 + rng.uniform(10, 40, 3) @ emission_lines(t, rng.normal([[25], [55], [68]]))
    return Sample(t, rng.poisson(truth), truth, np.sqrt(truth), 3)


def projected(y, columns):
    return columns @ lstsq(columns, y)[0]


def by_lomb_scargle(sample, *, refit):
    """Prewhitening: take the highest peak, subtract all the lines so far, and look again."""

    def residual_of(frequencies):
        angles = 2 * np.pi * np.outer(sample.t, frequencies)
        return sample.y - projected(sample.y, np.c_[np.ones(len(angles)), np.cos(angles), np.sin(angles)])

    found, residual = [], sample.y
    for _ in range(sample.count):
        periodogram = LombScargle(sample.t, residual)
        grid, power = periodogram.autopower(minimum_frequency=BAND[0], maximum_frequency=BAND[1])
        found = [*found, grid[power.argmax()]]
        if refit:
            found = least_squares(residual_of, found, method="lm").x
        residual = residual_of(found)
    return len(found), sample.y - residual


def by_pencil(sample):
    """The shift between the leading left singular vectors of the samples' Hankel matrix."""
    rows = len(sample.y) // 3
    signal = svd(hankel(sample.y[:rows], sample.y[rows - 1 :]), full_matrices=False)[0][:, : sample.count]
    poles = np.linalg.eigvals(lstsq(signal[:-1], signal[1:])[0])
    return len(poles), projected(sample.y, poles ** np.arange(len(sample.y))[:, None])


def scanner(family, t):
    """A function that gives the grid's point whose atom is most like a residual."""
    grid = family.grid(SCAN_POINTS)
    table = family.atoms(t, grid)
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    return lambda residual: grid[np.abs(table @ residual).argmax()]


def by_greedy_squares(sample, family):
    """Add the best atom of a grid, and move all the points, with the amplitudes projected out."""

    def residual_of(coordinates):
        atoms = family.atoms(sample.t, coordinates.reshape(-1, len(family.lower)))
        return sample.y - projected(sample.y, atoms.T)

    best_point = scanner(family, sample.t)
    coordinates, residual = [], sample.y
    for count in range(1, sample.count + 1):
        bounds = np.tile([family.lower, family.upper], count)
        refit = least_squares(residual_of, np.r_[coordinates, best_point(residual)], bounds=bounds)
        coordinates, residual = refit.x, refit.fun
    return sample.count, sample.y - residual


def by_greedy_deviance(sample, family):
    """The same for counts. The unknowns are the background, then each atom's amplitude and point."""

    def means_of(unknowns):
        rows = unknowns[1:].reshape(-1, 1 + len(family.lower))
        return unknowns[0] + rows[:, 0] @ family.atoms(sample.t, rows[:, 1:])

    def deviances_of(unknowns):
        means = means_of(unknowns)
        return np.sign(sample.y - means) * np.sqrt(2 * np.abs(kl_div(sample.y, means)))

    best_point = scanner(family, sample.t)
    unknowns, lower, upper = np.array([sample.y.mean()]), [0], [np.inf]
    for _ in range(sample.count):
        residual = sample.y - means_of(unknowns)
        start = np.r_[unknowns, residual.max(), best_point(residual.clip(0))]
        lower, upper = [*lower, 0, *family.lower], [*upper, np.inf, *family.upper]
        unknowns = least_squares(deviances_of, start, bounds=(lower, upper)).x
    return sample.count, means_of(unknowns)


def by_nnls(sample, family):
    table = family.atoms(sample.t, family.grid(NNLS_POINTS))
    amplitudes = nnls(table.T, sample.y)[0]
    return np.count_nonzero(amplitudes), amplitudes @ table


def by_line_spectrum(sample, **options):
    fit = mk.line_spectrum(sample.t, sample.y, **options)
    return len(fit), fit.model


def by_recover(sample, family, **options):
    space = mk.manifold("box", family.lower, family.upper)
    fit = mk.recover(sample.y, partial(family.atoms, sample.t), space, **options)
    return len(fit), fit.model


def poisson_loss(means, counts):
    return means - counts * np.log(means)


def against_greedy(family):
    return {
        "mfldkit": partial(by_recover, family=family),
        "greedy": partial(by_greedy_squares, family=family),
    }


UNEVEN = {
    "mfldkit": partial(by_line_spectrum, band=BAND),
    "LombScargle": partial(by_lomb_scargle, refit=False),
    "LombScargle, refitted": partial(by_lomb_scargle, refit=True),
}
DECAYING = {"mfldkit": partial(by_line_spectrum, damped=True), "matrix pencil": by_pencil}
RELAXATION = {
    "mfldkit": partial(by_recover, family=DECAYS, nonnegative=True),
    "nnls": partial(by_nnls, family=DECAYS),
}
COUNTS = {
    "mfldkit": partial(by_recover, family=EMISSION_LINES, loss=poisson_loss, background="constant"),
    "greedy": partial(by_greedy_deviance, family=EMISSION_LINES),
}
CASES = [
    ("3 lines, 300 uneven samples", partial(uneven_series, length=300, count=3), UNEVEN),
    ("10 lines, 10,000 uneven samples", partial(uneven_series, length=10_000, count=10), UNEVEN),
    ("5 damped lines, 512 samples", partial(decaying_series, length=512, count=5), DECAYING),
    ("10 damped lines, 4,096 samples", partial(decaying_series, length=4096, count=10), DECAYING),
    ("3 separate peaks, 200 samples", partial(three_peaks, centres=[20, 50, 80]), against_greedy(PEAKS)),
    ("3 overlapping peaks, 200 samples", partial(three_peaks, centres=[40, 50, 60]), against_greedy(PEAKS)),
    ("3 decays, 400 samples", partial(three_decays, t=np.geomspace(1e-3, 5, 400)), against_greedy(DECAYS)),
    ("3 decays, 20,000 echoes", partial(three_decays, t=2e-4 * np.arange(1, 20_001)), RELAXATION),
    ("3 peaks, 300 counts, own loss", counted_lines, COUNTS),
]


def measured(method, sample):
    """The time, the number of atoms and the error."""
    began = time.perf_counter()
    count, curve = method(sample)
    elapsed = time.perf_counter() - began
    return elapsed, count, np.linalg.norm((curve - sample.truth) / sample.noise)


def main(seeds):
    print("| Data | Method | Atoms | Worst error | Time | Times mfldkit's |\n|-|-|-|-|-|-|")
    for case, draw, methods in CASES:
        samples = [draw(np.random.default_rng(seed)) for seed in range(seeds)]
        medians = {}
        for name, method in methods.items():
            times, counts, errors = zip(*(measured(method, sample) for sample in samples), strict=True)
            medians[name] = np.median(times)
            atoms = " to ".join(map(str, sorted({min(counts), max(counts)})))
            speed = f"{1e3 * medians[name]:,.1f} ms | {medians[name] / medians['mfldkit']:.2f}"
            label = case if name == "mfldkit" else ""
            print(f"| {label} | {name} | {atoms} | {max(errors):.1f} | {speed} |", flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main(int(sys.argv[1]) if len(sys.argv) > 1 else SEEDS)
