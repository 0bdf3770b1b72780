"""Cheap tests of every atom in a refit, which say where a likelihood-ratio test is worth its own refit.

Two statistics stand in for the likelihood ratio of dropping an atom. Wald's is (size / standard error)²,
which is right if the loss is quadratic in all unknowns. The deletion statistic is that of dropping the
atom and changing nothing else, so it is an upper bound.

Each atom also has a partner, the other atom that is most correlated with it. Two close atoms can imitate
a shifted or widened one by growing large with opposite signs. Such a pair is unstable, and is merged.

Source: Wald's statistic is the square of `tStat` in MathWorks' documentation of `stepwiseglm`.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from mfldkit._fields.spikes.regression import SpikeRegression
from mfldkit._fields.spikes.standard_errors import size_variances, unit_covariances
from mfldkit._linalg.matrices import Matrix, correlations
from mfldkit._runs.facade import Atoms
from mfldkit._support.checks import Array
from mfldkit._support.rows import row_dot, row_norms, unit_rows

# Above this correlation, two atoms overlap so much that they may be one source.
CLOSE_CORRELATION = 0.5
# One of a close pair is resolved if its size is four standard errors, about the false-alarm level.
RESOLVED_WALD = 16.0
# It may be cancelling its partner if its size is under two standard errors, so that even its sign is open.
_CANCELLING_WALD = 4.0
# An atom with less than this share of its partner's signal is too small to cancel it.
_CANCELLING_SHARE = 0.3


@dataclass(frozen=True, kw_only=True)
class PairTests:
    """How well the data support each atom. Every field is (k,)."""

    wald: Array
    """Wald's statistic. For one of a close pair it understates the likelihood ratio."""
    deletion: Array
    """The statistic for dropping the atom with no refit."""
    noise_ratios: Array
    """The noise's variance at the atom over its average. Both statistics allow for it."""
    partners: Array
    """The index of the most correlated other atom."""
    correlations: Array
    """The size of that correlation."""
    substitution: Array
    """The weight at the partner that best replaces a unit weight at the atom."""
    unresolved: Array
    """Whether the two are close, and the data do not fix how they share their weight."""
    cancelling: Array
    """Whether they also largely cancel."""
    unstable: Array
    """Whether the pair is to be merged even if it fits better than one atom."""

    @property
    def is_weaker(self) -> Array:
        """Whether the atom explains less than its partner does."""
        return self.deletion < self.deletion[self.partners]


def atom_tests(regression: SpikeRegression, atoms: Atoms) -> PairTests:
    """Test a refit of at least one atom."""
    sizes = row_norms(atoms.weights)
    directions = unit_rows(atoms.weights)
    similarity, norms = correlations(regression.gram(atoms.points, atoms))
    if regression.is_spectrum:
        norms = regression.directional_norms(atoms.points, atoms, directions)
    signals = sizes * norms
    partners, correlation = _partners(similarity)

    # Each statistic is written as a rise of the loss, so that it is scaled like the likelihood ratio.
    noise_ratios = np.ones(len(atoms.points))
    variances = size_variances(atoms, unit_covariances(regression, atoms))
    wald = regression.likelihood_ratio(atoms, sizes**2 / (2 * noise_ratios * variances))
    deletion = regression.likelihood_ratio(atoms, signals**2 / (2 * noise_ratios))

    unresolved = (np.abs(correlation) > CLOSE_CORRELATION) & (wald < RESOLVED_WALD)
    is_opposed = correlation * row_dot(directions, directions[partners]) < -CLOSE_CORRELATION
    is_comparable = signals > _CANCELLING_SHARE * signals[partners]
    cancelling = is_opposed & is_comparable & (wald < _CANCELLING_WALD)
    return PairTests(
        wald=wald,
        deletion=deletion,
        noise_ratios=noise_ratios,
        partners=partners,
        correlations=np.abs(correlation),
        substitution=np.nan_to_num(correlation * norms / norms[partners]),
        unresolved=unresolved,
        cancelling=cancelling,
        # A line whose amplitude drifts fits as an unresolved pair, although it is one line.
        unstable=unresolved if regression.is_spectrum else cancelling,
    )


def _partners(similarity: Matrix) -> tuple[Array, Array]:
    """For each atom, the other one most correlated with it, and their signed correlation."""
    others = sparse.csr_array(similarity) - sparse.diags_array(similarity.diagonal())
    partners = np.ravel(abs(others).argmax(axis=1))
    return partners, np.ravel(others[np.arange(len(partners)), partners])


def all_significant(regression: SpikeRegression, atoms: Atoms) -> bool:
    """Whether every atom stands out of the noise by its deletion statistic, and no pair is unstable."""
    if not len(atoms.points):
        return True
    tests = atom_tests(regression, atoms)
    return bool((tests.deletion > regression.threshold).all() and not tests.unstable.any())
