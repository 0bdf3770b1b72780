"""The dual of the entropic problem on fixed particles, for a quadratic model of G, by Newton's method.

The slopes at the particles are u = base + Σ_j c_j columns_j. The dual function

    ψ(c) = −log Σ_i exp(log_prior_i − β e(u_i)) / β − targets · c − |c|² / 2

is concave, and has only as many unknowns as there are columns. At its maximum, the masses are the terms of
that sum, normalised. The columns of inequality constraints bound their c on one side.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, solve_triangular
from scipy.optimize import lsq_linear

from mfldkit._dynamics.gibbs.response import Allocation, Response
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

_MOST_STEPS = 40
_MOST_HALVINGS = 40
_SUFFICIENT_GAIN = 0.1  # of the gain that the slope predicts
# In an allocation's `unit`. Below the first, a step is too short to curve, and its gain may be rounding.
_FULL_STEP_BELOW = 1e-4
_SOLVED_BELOW = 1e-7
_SAME_MATRIX_BELOW = 1e-3  # a shorter step hardly changes the masses, and so the matrix, which is costly
_LAST_DECREMENT = 1e-22  # the square of what rounding leaves of the masses
_STILL_SHRINKING = 0.25  # of the last decrement
_JITTER = 1e-13  # of the diagonal, which keeps repeated constraints from making the matrix singular


def normalised(log_masses: Array) -> tuple[Array, float]:
    """exp(log_masses) over its sum, and the logarithm of that sum."""
    largest = log_masses.max()
    masses = np.exp(log_masses - largest)
    total = masses.sum()
    return masses / total, float(largest + np.log(total))


class EntropicPoint(NamedTuple):
    """Coefficients c, with ψ(c) and the masses and amplitudes that go with them."""

    coefficients: Array
    value: float
    allocation: Allocation


@dataclass(frozen=True, kw_only=True)
class EntropicDual:
    """ψ. With β = 0 the masses stay those of the prior."""

    response: Response
    beta: float
    log_prior: Array
    base: Array
    """(N, q)."""
    columns: Array
    """(k, N, q). The first `n_curved` are the objective's, and the others the constraints'."""
    n_curved: int
    targets: Array
    signs: Array
    """The sign that each c must have, (k,), or 0 for any."""

    def at(self, coefficients: Array) -> EntropicPoint:
        """ψ at `coefficients`."""
        slopes = self.base + np.tensordot(coefficients, self.columns, 1)
        energies = self.response.energies(slopes)
        masses, log_sum = normalised(self.log_prior - self.beta * energies)
        soft_minimum = -log_sum / self.beta if self.beta else masses @ energies
        value = soft_minimum - (self.targets + coefficients / 2) @ coefficients
        allocation = Allocation(self.response, self.beta, masses, self.response.amplitudes(slopes))
        return EntropicPoint(coefficients, float(value), allocation)

    def maximised(self, coefficients: Array) -> tuple[EntropicPoint, bool]:
        """The maximiser, from a start that has the right signs, and whether it was reached."""
        here = self.at(coefficients)
        if not len(coefficients):
            return here, True
        susceptibility = here.allocation.susceptibility(self.columns)
        last_decrement = np.inf
        for _ in range(_MOST_STEPS):
            if not np.isfinite(susceptibility).all() or is_out_of_time():
                break
            integrals = np.tensordot(self.columns, here.allocation.weights, 2)
            gradient = integrals - self.targets - here.coefficients
            step = self._newton_step(susceptibility, gradient, here.coefficients)
            moved = self._line_search(here, gradient, step)
            if moved is None:
                break

            decrement = float(gradient @ step)
            is_slow = decrement > _STILL_SHRINKING * last_decrement
            if self._is_solved(here, gradient, susceptibility, decrement, is_slow=is_slow):
                return moved, True
            here = moved
            last_decrement = decrement
            if is_slow or decrement > _SAME_MATRIX_BELOW * here.allocation.unit:
                susceptibility = here.allocation.susceptibility(self.columns)
        return here, False

    def _line_search(self, here: EntropicPoint, gradient: Array, step: Array) -> EntropicPoint | None:
        """The end of the first halving of `step` that gains enough, by Armijo's rule, or None."""
        if gradient @ step <= _FULL_STEP_BELOW * here.allocation.unit:
            return self.at(here.coefficients + step)
        for _ in range(_MOST_HALVINGS):
            moved = self.at(here.coefficients + step)
            if moved.value - here.value >= _SUFFICIENT_GAIN * gradient @ step:
                return moved
            step = step / 2
        return None

    def _is_solved(
        self, here: EntropicPoint, gradient: Array, susceptibility: Array, decrement: float, *, is_slow: bool
    ) -> bool:
        """Whether the step from `here`, which promises `decrement`, is the last that is worth taking."""
        unit = here.allocation.unit
        if decrement <= _LAST_DECREMENT * unit:
            return True
        has_constraints = len(gradient) > self.n_curved
        if has_constraints and not is_slow:  # they are worth meeting to rounding, where the steps slow down
            return False
        # The gradient is also how far G' of the new weights is from u, which stiffness magnifies.
        curved = slice(self.n_curved)
        mismatch = gradient[curved] @ susceptibility[curved, curved] @ gradient[curved]
        return bool(max(decrement, mismatch) <= _SOLVED_BELOW * unit)

    def _newton_step(self, susceptibility: Array, gradient: Array, coefficients: Array) -> Array:
        """The step that maximises ψ's quadratic model within the bounds."""
        sizes = np.sqrt(1 + susceptibility.diagonal())
        matrix = susceptibility / sizes / sizes[:, None]
        matrix[np.diag_indices(len(sizes))] = 1 + _JITTER * len(sizes)
        root = np.linalg.cholesky(matrix)
        step = cho_solve((root, True), gradient / sizes) / sizes
        if (self.signs * (coefficients + step) >= 0).all():
            return step
        lower = np.where(self.signs > 0, -coefficients * sizes, -np.inf)
        upper = np.where(self.signs < 0, -coefficients * sizes, np.inf)
        right = solve_triangular(root, gradient / sizes, lower=True)
        scale = np.linalg.norm(right) or 1.0
        step = (
            lsq_linear(root.T, right / scale, (lower / scale, upper / scale), method="bvls").x * scale / sizes
        )
        return np.where(self.signs * (coefficients + step) < 0, -coefficients, step)
