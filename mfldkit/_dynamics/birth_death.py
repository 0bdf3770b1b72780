"""Birth and death: mass moves to the particles where F'[η] is low, without their having to travel.

Each step multiplies the masses by growth factors. Once they are too unequal, systematic resampling replaces
light particles by copies of heavy ones.

Sources: Lu, Lu and Nolen, "Accelerating Langevin Sampling with Birth-death", 2019, arXiv:1905.09863. Douc,
Cappé and Moulines, "Comparison of Resampling Schemes for Particle Filtering", 2005.
"""

import numpy as np

from mfldkit._dynamics.driver import Swarm
from mfldkit._interfaces.dynamics import Field
from mfldkit._support.resampling import systematic_indices

# The default growth is exp(−rate · excess), where the excess of F' over its mean is in units of its scale.
_GROWTH_RATE = 0.5
_MOST_EXCESS = 2  # so that one outlier cannot take all the mass in one step
_LEAST_MASS = 1e-6  # of an equal share, so that a particle can recover and a ridge solve stays well scaled
_RESAMPLE_BELOW = 0.85  # the effective sample size, over the number of particles
_STEPS_TO_PART = 3  # copies need a few noisy steps before the finish can tell them apart


def grow(swarm: Swarm, field: Field, rate: float, rng: np.random.Generator) -> None:
    """Multiply the masses by the field's growth factors to the power `rate`, and resample if need be."""
    growth = field.growth
    if growth is None:
        excess = (field.potential - swarm.masses @ field.potential) / field.scale
        growth = np.exp(-_GROWTH_RATE * excess.clip(-_MOST_EXCESS, _MOST_EXCESS))
    count = len(growth)
    masses = swarm.masses * growth**rate
    masses = np.maximum(masses / masses.sum(), _LEAST_MASS / count)
    swarm.masses = masses / masses.sum()
    effective_count = 1 / (masses @ masses)
    if swarm.step < swarm.n_steps - _STEPS_TO_PART and effective_count < _RESAMPLE_BELOW * count:
        _resample(swarm, rng)


def _resample(swarm: Swarm, rng: np.random.Generator) -> None:
    """Give the particles equal masses."""
    count = len(swarm.masses)
    parents = systematic_indices(swarm.masses, count, rng.random())
    swarm.particles = swarm.particles[parents]
    swarm.masses = np.full(count, 1 / count)
    if swarm.velocity is not None:
        swarm.velocity = swarm.velocity[parents]
    if swarm.memory is not None:
        swarm.memory = swarm.memory[parents]
