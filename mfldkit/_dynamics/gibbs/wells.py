"""What the particles have missed: the gain in free energy from wells of the energy that none has reached.

Annealing can pass by a well that is narrow and deep. So chains are started at the lowest points that a search
finds, each with its own step length. A chain that stays below every particle is in such a well. Its mass,
beside the population's, is roughly exp(β × its extra depth) × (the ratio of step lengths)^dim. A refit with
those chains added then shows how much the free energy would fall.
"""

import dataclasses

import numpy as np
from scipy.special import logsumexp

from mfldkit._dynamics.gibbs.energy import Energy
from mfldkit._dynamics.gibbs.fit import Fitter
from mfldkit._dynamics.gibbs.mean_field import Estimate
from mfldkit._dynamics.gibbs.population import Population
from mfldkit._dynamics.gibbs.response import Allocation
from mfldkit._model.problem import Problem
from mfldkit._support.checks import Array
from mfldkit._support.resampling import systematic_indices

_MOST_CHAINS = 48
_WARMING_STEPS = 32  # a length can fall by e^24 in these
_READINGS = 6
_STEPS_PER_READING = 4


def missed_gain(problem: Problem, estimate: Estimate, minima: Array, rng: np.random.Generator) -> float:
    """The gain, in nats, from the wells around `minima`, the energy's local minima, lowest first."""
    population = estimate.population
    fit = estimate.fit
    beta = population.beta
    energy = Energy(problem, fit.anchor)
    lowest = population.energies.min()
    minima = minima[energy.values(minima) < lowest - 1 / beta][:_MOST_CHAINS]
    if not len(minima):
        return 0.0

    count = len(minima)
    typical = population.points[systematic_indices(fit.allocation.masses, _MOST_CHAINS, rng.random())]
    ends, energies, log_lengths = _warmed(population, energy, np.concatenate([minima, typical]), rng)
    log_masses = beta * (fit.allocation.masses @ population.energies - energies[:count])
    log_masses += population.manifold.dim * (log_lengths[:count] - log_lengths[count:].mean())
    is_new = energies[:count] < lowest
    if not is_new.any():
        return 0.0

    added = ends[:count][is_new]
    added_volumes = population.log_partition() + log_masses[is_new] + beta * energy.values(added)
    points = np.concatenate([population.points, added])
    slopes = energy.slopes(points)
    response = fit.allocation.response
    start = Allocation(
        response, beta, np.pad(fit.allocation.masses, (0, len(added))), response.amplitudes(slopes)
    )
    log_volumes = np.concatenate([population.log_volumes(beta), added_volumes])
    wider = Fitter(problem, points, beta, rng, rank=fit.rank).fit(
        log_volumes, start, slopes, fit.anchor.multipliers
    )
    if wider.is_solved:
        return max(estimate.nats - beta * wider.free_energy, 0.0)
    return float(np.logaddexp(0, logsumexp(log_masses[is_new])))  # the gain if the energy stayed as it is


def _warmed(
    population: Population, energy: Energy, starts: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """The ends of chains from `starts`, with each one's mean energy and mean log step length."""
    chains = Population.drawn(population.manifold, starts, energy.values(starts), population.beta)
    lengths = np.full(len(starts), population.step_length)
    chains = dataclasses.replace(chains, beta=population.beta, step_length=lengths)
    chains = chains.moved(energy, rng, _WARMING_STEPS)
    readings = []
    for _ in range(_READINGS):
        chains = chains.moved(energy, rng, _STEPS_PER_READING)
        readings.append([chains.energies, np.log(chains.step_length)])
    energies, log_lengths = np.mean(readings, axis=0)
    return chains.points, energies, log_lengths
