"""Taking atoms out of a fit. A close partner takes over an atom's weight, so the refit starts well."""

import numpy as np

from mfldkit._fields.spikes.refit import refit
from mfldkit._fields.spikes.regression import SpikeRegression
from mfldkit._fields.spikes.significance import CLOSE_CORRELATION, PairTests
from mfldkit._linalg.matrices import correlations
from mfldkit._runs.facade import Atoms
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_norms, row_scale


def refit_without(regression: SpikeRegression, atoms: Atoms, tests: PairTests, leaving: Array) -> Atoms:
    """The refit after the atoms with the indices `leaving` have been dropped, or merged into partners."""
    points = atoms.points.copy()
    weights = atoms.weights.copy()

    givers = leaving[tests.correlations[leaving] > CLOSE_CORRELATION]
    if len(givers):
        takers = tests.partners[givers]
        centres, is_between = _merged_positions(regression, atoms, tests, givers)
        points[takers[is_between]] = centres[is_between]
        # The signal of a cancelling pair is the difference of two large ones, so the giver's counts in full.
        factors = np.where(tests.cancelling[givers], 1 / tests.correlations[givers], 1)
        shares = row_scale(factors * tests.substitution[givers], weights[givers])
        np.add.at(weights, takers, shares)  # two givers may have one taker
    if regression.nonnegative:
        weights = np.where(weights > 0, weights, atoms.weights)
    weights[leaving] = 0

    lost_partner = np.isin(np.arange(len(points)), tests.partners[leaving])
    remains = weights.any(axis=1)
    return refit(regression, points, weights, near=lost_partner[remains])


def _merged_positions(
    regression: SpikeRegression, atoms: Atoms, tests: PairTests, givers: Array
) -> tuple[Array, Array]:
    """The centre of mass of each giver and its partner, and whether that point truly lies between them."""
    takers = tests.partners[givers]
    giver_points = atoms.points[givers]
    taker_points = atoms.points[takers]
    sizes = row_norms(atoms.weights)
    given = np.abs(tests.substitution[givers]) * sizes[givers]
    centres = regression.finisher.centres_of_mass(taker_points, giver_points, given / (given + sizes[takers]))

    # Across the seam of a periodic space, the mean of the coordinates is far from both.
    distance = regression.finisher.manifold.distance
    is_between = distance(centres, giver_points) <= distance(taker_points, giver_points)
    if regression.blur is None:
        # An alias is similar but far away, and nothing between the two resembles them.
        is_between &= _pair_correlations(regression, centres, taker_points) >= tests.correlations[givers]
    return centres, is_between


def _pair_correlations(regression: SpikeRegression, first: Array, second: Array) -> Array:
    """The size of the correlation between the atoms at first[i] and second[i]."""
    similarity, _ = correlations(regression.gram(np.concatenate([first, second])))
    return np.abs(similarity.diagonal(len(first)))
