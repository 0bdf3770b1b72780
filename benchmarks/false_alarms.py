"""How often pure noise gives an atom, against the probability that `false_alarm` promises.

    python benchmarks/false_alarms.py [TRIALS]

The promise is ten times the default one, so that some hundreds of trials can test it. The other settings are
the defaults.
"""

import sys
import warnings
from functools import partial

import numpy as np
from scipy.signal import lfilter
from scipy.stats import binomtest
from threadpoolctl import threadpool_limits

import mfldkit as mk

FALSE_ALARM = 0.01
TRIALS = 400
LENGTH = 200
FRAME = (48, 48)
BLUR = 1.3
# An autoregression forgets its start at 0 within this many samples.
BURN_IN = 200
AXIS = np.linspace(0, 100, LENGTH)


def white(rng, shape):
    return rng.standard_normal(shape)


def autoregression(rng, coefficients, length):
    shocks = rng.standard_normal(BURN_IN + length)
    return lfilter([1], np.r_[1, np.negative(coefficients)], shocks)[BURN_IN:]


def random_walk(rng, step=1.0):
    return np.cumsum(rng.normal(0, step, LENGTH))


def buried_walk(rng):
    """The walk strays about as far as the white noise does."""
    return random_walk(rng, step=0.2) + white(rng, LENGTH)


def resonance(rng, radius, frequency=0.15):
    """The spectrum has a peak, whose full width at half height is about −log(radius) / π."""
    return autoregression(rng, [2 * radius * np.cos(2 * np.pi * frequency), -(radius**2)], LENGTH)


def counts(rng, mean, shape):
    return rng.poisson(mean, shape)


def peaks(points):
    """A point is a centre and a width."""
    return np.exp(-(((AXIS - points[:, :1]) / points[:, 1:]) ** 2) / 2)


def lines_in(y):
    return mk.line_spectrum(np.arange(len(y)), y, false_alarm=FALSE_ALARM)


def peaks_in(y, **options):
    return mk.recover(y, peaks, mk.manifold("box", [0, 1], [100, 12]), false_alarm=FALSE_ALARM, **options)


def spots_in(image):
    return mk.deconvolve(image, sigma=BLUR, false_alarm=FALSE_ALARM)


CASES = [
    ("line_spectrum", "white", lines_in, partial(white, shape=LENGTH)),
    (
        "line_spectrum",
        "AR(0.8), 60 samples",
        lines_in,
        partial(autoregression, coefficients=[0.8], length=60),
    ),
    ("line_spectrum", "random walk", lines_in, random_walk),
    ("line_spectrum", "random walk under white noise", lines_in, buried_walk),
    ("line_spectrum", "AR(2) resonance, 30 cells wide", lines_in, partial(resonance, radius=0.6)),
    ("line_spectrum", "AR(2) resonance, 7 cells wide", lines_in, partial(resonance, radius=0.9)),
    ("recover", "Gaussian", peaks_in, partial(white, shape=LENGTH)),
    (
        "recover",
        "Poisson, 5 counts a sample",
        partial(peaks_in, loss="poisson", background="constant"),
        partial(counts, mean=5, shape=LENGTH),
    ),
    ("deconvolve", "Gaussian", spots_in, partial(white, shape=FRAME)),
    ("deconvolve", "2 photons a pixel", spots_in, partial(counts, mean=2, shape=FRAME)),
    ("deconvolve", "20 photons a pixel", spots_in, partial(counts, mean=20, shape=FRAME)),
]


def has_warning(fit):
    return not all(finding.is_mended for finding in fit.findings)


def main(trials):
    print("| Function | Noise | With a false atom | Share | 95% interval | Of those, warned |\n|-|-|-|-|-|-|")
    for index, (function, noise, fitted, draw) in enumerate(CASES):
        rng = np.random.default_rng(index)
        fits = (fitted(draw(rng)) for _ in range(trials))
        alarms = [fit for fit in fits if len(fit)]
        low, high = binomtest(len(alarms), trials).proportion_ci()
        share = f"{len(alarms)} of {trials:,} | {len(alarms) / trials:.1%} | {low:.1%} to {high:.1%}"
        print(f"| `{function}` | {noise} | {share} | {sum(map(has_warning, alarms))} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", mk.ResidualWarning)  # the table counts them
    with threadpool_limits(1):
        main(int(sys.argv[1]) if len(sys.argv) > 1 else TRIALS)
