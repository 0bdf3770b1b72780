"""From the selected atoms to the `SpikeFit` that the user sees."""

import math
from collections.abc import Callable

import numpy as np

from mfldkit._fields.spikes.neighbours import is_nearest
from mfldkit._fields.spikes.penalty_path import RelaxedFit
from mfldkit._fields.spikes.regression import SpikeRegression
from mfldkit._fields.spikes.significance import atom_tests
from mfldkit._fields.spikes.standard_errors import amplitude_errors, position_errors, unit_covariances
from mfldkit._inference.fits import SpikeFit
from mfldkit._inference.tables import is_near_bounds
from mfldkit._runs.facade import Atoms
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time
from mfldkit._support.rows import row_norms

# Past the deadline, standard errors are still found if samples × unknowns² is under this, which is quick.
_QUICK_WORK = 1e8


def reported_fit(
    selected: RelaxedFit,
    *,
    border: Array | float,
    unnormalised: SpikeRegression | None = None,
    added_covariances: Callable[[Atoms], Array] | None = None,
) -> tuple[SpikeFit, Array]:
    """The fit, and the covariance of each of its atoms' weights and coordinates, (k, q + D, q + D).

    Args:
        selected: The atoms, and the penalised solution from which they came.
        border: An atom this near to a bound is on the border, however small its error.
        unnormalised: If the selection normalised the atoms, the same regression with the user's own.
            The amplitudes then refer to those.
        added_covariances: From the reported atoms to what shared parameters add to their covariances.
    """
    regression = selected.regression
    atoms = selected.atoms
    variance = regression.noise_variance(atoms)
    unresolved = is_nearest(regression, atoms, selected.merged_places)
    penalty = selected.problem.penalty
    assert penalty is not None

    unknowns = len(atoms.points) * (atoms.weights.shape[1] + regression.manifold.dim)
    has_time = regression.objective.n_samples * unknowns**2 < _QUICK_WORK or not is_out_of_time()

    with np.errstate(all="ignore"):
        weights = atoms.weights
        if len(atoms.points):
            if has_time:
                unresolved |= atom_tests(regression, atoms).unresolved
            if unnormalised is not None:
                regression = unnormalised
                weights = weights / regression.objective.norms(atoms.points)[:, None]
        order = np.argsort(-row_norms(weights), kind="stable")
        atoms = Atoms(atoms.points[order], weights[order], atoms.value)

        if has_time:
            covariances = variance * unit_covariances(regression, atoms)
            if added_covariances is not None:
                covariances += added_covariances(atoms)
        else:
            size = atoms.weights.shape[1] + atoms.points[0].size
            covariances = np.full((len(atoms.points), size, size), np.nan)
        errors = position_errors(atoms, covariances)
        amplitudes = regression.objective.from_channels(atoms.weights)
        fit = SpikeFit(
            positions=atoms.points,
            amplitudes=amplitudes,
            position_errors=errors,
            amplitude_errors=amplitude_errors(amplitudes, covariances),
            on_border=_on_border(regression, atoms, errors, border),
            unresolved=unresolved[order],
            data=regression.objective.data,
            model=regression.prediction(atoms),
            background=regression.objective.restrict(atoms.points).background(atoms.weights),
            noise=math.sqrt(variance),
            penalty=penalty.strength,
            problem=selected.problem,
            result=selected.result,
        )
    return fit, covariances


def _on_border(regression: SpikeRegression, atoms: Atoms, errors: Array, border: Array | float) -> Array:
    """Whether each atom is near a bound of its coordinates, or is held back by the manifold's boundary."""
    count = len(atoms.points)
    if not count:
        return np.zeros(0, bool)
    manifold = regression.finisher.manifold

    is_near = is_near_bounds(manifold, atoms.points, errors, border)

    # Given the loss's gradient, a tangent basis has zeros for the directions that a boundary blocks.
    gradient = regression.objective.restrict(atoms.points).pullback(atoms.weights, atoms.weights)
    is_direction = _nonzero_tangents(manifold.tangent_basis(atoms.points))
    is_free = _nonzero_tangents(manifold.tangent_basis(atoms.points, gradient))
    is_blocked = is_direction & ~is_free
    return np.asarray(is_near.reshape(count, -1).any(axis=1) | is_blocked.any(axis=1))


def _nonzero_tangents(basis: Array) -> Array:
    """(k, dim, *point_shape) -> (k, dim)."""
    return np.asarray(basis.any(axis=tuple(range(2, basis.ndim))))
