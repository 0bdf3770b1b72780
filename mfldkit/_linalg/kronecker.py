"""The inverse of a Gauss-Newton matrix that is modelled as (a matrix between atoms) ⊗ (one between axes).

Source: Martens and Grosse, "Optimizing Neural Networks with Kronecker-factored Approximate Curvature", 2015,
arXiv:1503.05671.
"""

from collections.abc import Callable

import numpy as np

from mfldkit._support.checks import Array

_INDEPENDENCE = 0.1  # of the diagonal, which is added: atoms are less alike than one factor says
_DAMPING = 20.0  # times the cost's own curvature: residuals and kinks add some that Gauss-Newton leaves out


def kronecker_inverse(moment: Array, variances: Array, stiffness: Array) -> Callable[[Array], Array]:
    """Return a map that roughly solves (variances[j] · moment + diag(stiffness)) x = b[:, j] for each j.

    `moment`, (k, k), is semidefinite and `stiffness`, (k,), is positive. b is (k, m), and `variances` (m,).
    """
    units = (_DAMPING * stiffness[:, None]) ** -0.5
    scaled = (moment + _INDEPENDENCE * np.diag(moment.diagonal())) * units * units.T
    eigenvalues, vectors = np.linalg.eigh(scaled)
    basis = units * vectors
    divisors = np.outer(np.maximum(eigenvalues, 0), variances) + 1
    return lambda right: basis @ (basis.T @ right / divisors)
