"""One small fit or design of each kind that users pickle, and the numbers that can be read from it.

The stored pickles name this module and its functions, so those must keep their names and their values.
"""

import autograd.numpy as anp
import numpy as np

import mfldkit as mk

GRID = np.linspace(0, 1, 40)
DAY = np.datetime64("2024-03-01")


def peaks(points, width=0.06):
    return anp.exp(-(((points - GRID) / width) ** 2) / 2)


def steering(points):
    return anp.exp(1j * np.pi * anp.sin(points) * np.arange(8))


def decay(x, theta):
    return theta[0] * anp.exp(-theta[1] * x[:, 0])


def line(x, theta):
    return theta[0] + theta[1] * x[:, 0]


def half_life(theta):
    return np.log(2) / theta[1]


def surface(x):
    return anp.stack([anp.ones(len(x)), x[:, 0], x[:, 1], x[:, 0] * x[:, 1], x[:, 0] ** 2], axis=1)


def below_the_diagonal(x):
    return 1 - x[:, 0] - x[:, 1]


def first_factor(x):
    return x[:, 0]


def blob(centre, side=16):
    rows, columns = np.indices((side, side))
    return np.exp(-((rows - centre[0]) ** 2 + (columns - centre[1]) ** 2) / (2 * 1.3**2))


def proven(fit):
    """The fit, after its penalised problem has been solved."""
    assert fit.result.converged
    return fit


def images(rng):
    clean = 10 + 200 * blob((4.6, 5.2)) + 120 * blob((11.3, 10.1))
    image = rng.normal(clean)
    colours = rng.normal(clean[..., None] * [1, 0.5])
    return {
        "image_local": mk.deconvolve(image, 1.3),
        "image_local_proven": proven(mk.deconvolve(image, 1.3)),
        "image_full": mk.deconvolve(image, 1.3, nonnegative=False, background="linear"),
        "image_channels": mk.deconvolve(colours, 1.3, channels=True),
        "image_smooth": proven(mk.deconvolve(image, 1.3, background="smooth")),
        "image_fitted_width": mk.deconvolve(image),
        "image_poisson": proven(mk.deconvolve(rng.poisson(clean), 1.3, loss="poisson")),
        "image_measured_blur": mk.deconvolve(image, psf=blob((6, 6), 13)),
        "image_measured_blur_proven": proven(mk.deconvolve(image, psf=blob((6, 6), 13))),
        "image_with_findings": mk.deconvolve(image, 1.0, noise=1.0, n_atoms=2),
        "stack": mk.deconvolve(rng.normal(clean, size=(2, 16, 16)), 1.3, stack=True),
    }


def spectra(rng):
    t = np.arange(48.0)
    uneven = np.sort(rng.uniform(0, 48, 48))
    wave = np.cos(0.9 * t + 1)
    overtone = np.cos(0.7 * t) + 0.5 * np.sin(1.4 * t)
    return {
        "spectrum_steady": mk.line_spectrum(t, rng.normal(wave, 0.05)),
        "spectrum_uneven": mk.line_spectrum(uneven, np.exp(0.9j * uneven) + rng.normal(0, 0.05, 48)),
        "spectrum_damped": mk.line_spectrum(t, rng.normal(wave * np.exp(-t / 30), 0.02), damped=True),
        "spectrum_dated": mk.line_spectrum(
            DAY + np.arange(48), rng.normal(wave + t / 20, 0.05), unit="D", background="linear"
        ),
        "spectrum_harmonics": mk.line_spectrum(t, rng.normal(overtone, 0.05), harmonics=2),
        "spectrum_channels": mk.line_spectrum(t, rng.normal(np.outer(wave, [1, -0.5]), 0.05)),
    }


def atoms(rng):
    signal = rng.normal([1, 0.6] @ peaks(np.array([[0.3], [0.7]])), 0.01)
    waves = steering(np.array([[-0.4], [0.5]])).T @ np.exp(2j * np.pi * rng.random((2, 30)))
    snapshots = waves + rng.normal(0, 0.05, (8, 30)) + 1j * rng.normal(0, 0.05, (8, 30))
    unit = mk.manifold("box", 0, 1)
    return {
        "atoms": mk.recover(signal, peaks, unit, names=["centre"]),
        "atoms_shared": mk.recover(signal, peaks, unit, shared={"width": (0.03, 0.1)}),
        "atoms_snapshots": mk.recover(snapshots, steering, mk.manifold("box", -1.2, 1.2)),
    }


def designs():
    square = {"a": (-1, 1), "b": (-1, 1)}
    plain = mk.optimal_design(decay, {"time": (0, 10)}, theta={"size": 1, "rate": 0.5}, seed=0)
    region = mk.optimal_design(surface, square, where=below_the_diagonal, seed=0)
    budget = mk.Integral(first_factor) <= 0.6
    return {
        "design": plain,
        "design_prior": mk.optimal_design(line, (-4, 4), theta=[[0, 1], [1, 2]], family="binomial", seed=0),
        "design_c": mk.optimal_design(decay, (0, 10), theta=[1, 0.5], criterion="c", c=half_life, seed=0),
        "design_levels": mk.optimal_design(surface, [(-1, 1), [0, 1, 2]], criterion="A", seed=0),
        "design_region": region,
        "design_budget": mk.optimal_design(decay, (0, 10), theta=[1, 0.5], constraints=budget, seed=0),
        "design_models": mk.optimal_design([decay, line], (0, 10), theta=[[1, 0.5], [0, 1]], seed=0),
        "design_augmented": plain.augment([1, 5], 4),
        "sheet_rounded": region.round(12),
        "sheet_blocked": plain.exact(6, blocks=[3, 3], seed=0),
    }


def everything():
    """{name: object}."""
    rng = np.random.default_rng(0)
    objective = mk.objective("blasso", y=peaks(np.array([[0.4]]))[0], features=peaks)
    problem = mk.Problem(objective, mk.manifold("box", 0, 1), mk.SquaredTV(0.1))
    equilibrium = mk.equilibrate(problem, beta=20, n_particles=200, tol=1, seed=0)
    return images(rng) | spectra(rng) | atoms(rng) | designs() | {"equilibrium": equilibrium}


def readings(item):
    """{name: array} of its table, and of every method that needs its stored problem."""
    if isinstance(item, mk.Equilibrium):
        return {
            "free_energy": item.free_energy,
            "log_density": item.log_density([[0.2], [0.4]]),
            "samples": len(item.sample(5, seed=0)),
        }
    found = {f"column {name}": column.to_numpy() for name, column in item.to_frame().items()}
    if isinstance(item, mk.RunSheet):
        found["efficiency"] = item.efficiency
    if isinstance(item, mk.Design):
        found["value"] = item.result.value
        found["efficiency"] = item.efficiency(item.points, 1 + np.arange(len(item.points)))
        found["sensitivity"] = item.sensitivity(item.points)
        found["rounded"] = item.round(4 if len(item.points) <= 4 else 12).efficiency
        found["exact"] = item.exact(4 if len(item.points) <= 4 else 6, seed=0).efficiency
    if isinstance(item, mk.StackFit):
        found |= {"noise": item.noise, "is_certified": item.gaps < 1e-3}
    if isinstance(item, mk.SpikeFit):
        found |= {"noise": item.noise, "residual": np.abs(item.residual).sum(), "value": item.result.value}
        found["certificate"] = item.certificate(item.positions)
        found["loss"] = item.problem.objective.value(item.result.positions, item.result.weights)
        found["findings"] = len(item.findings)
    if isinstance(item, mk.LineSpectrum):
        found["prediction"] = item.predict([DAY + 50] if isinstance(item.epoch, np.datetime64) else [50.0])
    return found
