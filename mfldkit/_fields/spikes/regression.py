"""One data set with its model of atoms, and the likelihood-ratio test between two fits of it.

The loss is half the weighted sum of squares, or half the Poisson deviance. If leaving something out of a
fit raises the loss by Δ, the test's statistic is 2Δ / σ², for noise of variance σ². If σ² is estimated
from a residual with ν degrees of freedom, it is ν log(1 + 2Δ / νσ²), which allows for the error of that
estimate. Under noise alone, either is about χ².

Source: the test of the difference in deviance in MathWorks' documentation of `stepwiseglm`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict, TypeVar, Unpack

import numpy as np

from mfldkit._inference.thresholds import FALSE_ALARM, false_alarm_level, sampled_extents
from mfldkit._interfaces.manifold import Manifold
from mfldkit._linalg.matrices import Matrix, correlations
from mfldkit._model.penalties import TV
from mfldkit._model.problem import Problem
from mfldkit._runs.facade import Atoms, Finisher
from mfldkit._support.checks import Array
from mfldkit._support.rows import unit_rows
from mfldkit_plugins.objectives.blasso import Blasso

# A penalty's strength must be positive. This one changes no digit of the loss.
NO_PENALTY = 1e-300
# Squared relative errors that are taken for rounding: single precision's in the signal, since data are
# often stored so, and some ten times double precision's in the samples, whose background may be large.
_SIGNAL_ROUNDING = 1e-15
_SAMPLE_ROUNDING = 1e-29
# The extent of a shared parameter. It is about that of a peak's width over a range of 1 to 20.
_SHARED_EXTENT = 2.0

_Rise = TypeVar("_Rise", float, Array)


class BlassoOptions(TypedDict, total=False):
    """The arguments of `Blasso` beside the data. It checks those that come straight from the user."""

    features: Callable[[Any], Any]
    operator: str
    sigma: Array
    t: Array
    harmonics: int
    damped: bool
    amplitudes: str | None
    normalize: bool
    sample_weight: Array
    background: Any
    loss: str
    gain: float
    offset: float


@dataclass(frozen=True, kw_only=True)
class SpikeRegression:
    """The regression of `data` on a background and on atoms that may lie anywhere on `manifold`."""

    data: Array
    """The samples, with NaN where they are missing."""
    data_name: str
    """What the user calls them, for errors."""
    options: BlassoOptions
    manifold: Manifold
    nonnegative: bool
    noise: float | None = None
    """The standard deviation of a sample of weight 1, if it is known."""
    least_noise: float = 0.0
    """A level below which its estimate may not fall."""
    false_alarm: float = FALSE_ALARM
    """The probability that pure noise gives some atom."""
    n_shared: int = 0
    """The number of parameters that the atoms share, and that are fitted to these data too."""
    channel_ratio: float = 1.0
    """The user's channels over those of `data`, if they have been reduced (snapshots.py)."""
    extents: Array | None = None
    """The manifold's length along each axis, in units in which atoms δ apart have correlation 1 − δ²/2."""
    blur: Array | None = None
    """For an image, the blur's width along each axis. Atoms much further apart do not affect each other."""
    is_gaussian: bool = True
    """Whether the spots of an image have that shape, and not a measured one."""
    is_spectrum: bool = False
    """Whether positions are frequencies. Noise may then be coloured, and a modulated line fits as a pair."""
    spreads_sources: bool = False
    """Whether a weak penalty prefers a crowd of other atoms to each true one, as it does for damped lines."""
    on_step: Callable[[], object] = lambda: None
    """Called after each refit, to show progress."""

    def with_options(self, **changes: Unpack[BlassoOptions]) -> "SpikeRegression":
        """The same regression with other arguments of the objective."""
        return replace(self, options=self.options | changes)

    @cached_property
    def problem(self) -> Problem:
        """The problem of minimising the loss alone. Building it checks `options`."""
        penalty = TV(NO_PENALTY, nonnegative=self.nonnegative)
        return Problem(Blasso(self.data, **self.options), self.manifold, penalty)

    @cached_property
    def finisher(self) -> Finisher:
        """The finish on `problem`. The value of each `Atoms` that it gives is the loss."""
        return Finisher(self.problem)

    @property
    def objective(self) -> Blasso:
        """The objective, bound to the manifold."""
        objective = self.problem.objective
        assert isinstance(objective, Blasso)
        return objective

    @property
    def sample_weight(self) -> Array | float:
        """The samples' weights in the shape of the data, or 1 if they have none."""
        return self.options.get("sample_weight", 1.0)

    @cached_property
    def empty(self) -> Atoms:
        """The fit of the background alone."""
        points = np.zeros((0, *self.manifold.point_shape))
        weights = np.zeros((0, self.objective.n_channels))
        return self.finisher.atoms(points, weights)

    def prediction(self, atoms: Atoms) -> Array:
        """The atoms and the best background, in the shape of the data."""
        return self.objective.predict(atoms.points, self.objective.from_channels(atoms.weights))

    def sample_losses(self, atoms: Atoms) -> Array:
        """Each sample's share of the loss, in the shape of the data."""
        return self.objective.misfit(atoms.points, self.objective.from_channels(atoms.weights))

    @property
    def unknowns_per_weight(self) -> int:
        """The real numbers in one atom's weight."""
        return round(self.channel_ratio * self.objective.n_channels)

    @property
    def unknowns_per_atom(self) -> int:
        """The real numbers in one atom's weight and position."""
        return self.unknowns_per_weight + self.manifold.dim

    def degrees_of_freedom(self, atoms: Atoms) -> int:
        """The residual's: the number of samples less that of fitted unknowns."""
        beside_background = round(
            self.channel_ratio * (self.objective.n_samples - self.objective.n_background)
        )
        return beside_background - len(atoms.points) * self.unknowns_per_atom - self.n_shared

    def noise_variance(self, atoms: Atoms) -> float:
        """σ², as given or as the residual shows it. It is NaN if there is nothing to estimate it from."""
        if self.noise is not None:
            return self.noise**2
        freedom = self.degrees_of_freedom(atoms)
        if freedom < 1:
            return self.least_noise**2 or math.nan
        return max(2 * atoms.value / freedom, self.least_noise**2)

    @cached_property
    def rounding_variance(self) -> float:
        """The variance of the data's rounding. Detail this fine is never taken for an atom."""
        if not self.objective.is_quadratic:
            return 0.0
        sample_squares = np.abs(self.data) ** 2 * self.sample_weight
        signal_square = 2 * float(self.sample_losses(self.empty).max())
        return _SIGNAL_ROUNDING * signal_square + _SAMPLE_ROUNDING * float(np.nanmax(sample_squares))

    def is_exact(self, atoms: Atoms) -> bool:
        """Whether the residual is no more than rounding."""
        return 2 * atoms.value <= self.rounding_variance * max(self.degrees_of_freedom(atoms), 1)

    def likelihood_ratio(self, atoms: Atoms, rise: _Rise) -> _Rise:
        """Twice the log-likelihood ratio of `atoms` over each smaller fit whose loss is higher by `rise`."""
        variance = self.noise_variance(atoms)
        divisor = np.fmax(variance, self.rounding_variance) or np.inf  # data that are all 0 show nothing
        statistic = 2 * np.maximum(rise, 0) / divisor
        is_at_floor = variance <= max(self.rounding_variance, self.least_noise**2)
        if self.noise is not None or is_at_floor:
            return statistic
        freedom = self.degrees_of_freedom(atoms)
        if freedom < 1:
            return 0 * statistic
        return freedom * np.log1p(statistic / freedom)

    @cached_property
    def threshold(self) -> float:
        """The false-alarm level: an atom is significant if its `likelihood_ratio` exceeds this."""
        return false_alarm_level(
            self.false_alarm, self.searched_extents, self.unknowns_per_weight, one_sided=self.nonnegative
        )

    @cached_property
    def searched_extents(self) -> Array:
        """`extents`, or an estimate of them if they were not given."""
        if self.extents is not None:
            return self.extents
        extents = sampled_extents(self.manifold, self.gram, self.objective.n_samples)
        return np.append(extents, np.full(self.n_shared, _SHARED_EXTENT))

    def gram(self, points: Array, atoms: Atoms | None = None, directions: Array | None = None) -> Matrix:
        """The loss's second derivative G'' between unit atoms at M `points`, (M, M).

        Args:
            points: Where the unit atoms lie.
            atoms: The fit at which G'' is taken, by default `empty`. The squared loss ignores it.
            directions: The directions of their weights, (M, q); by default the first channel.
        """
        if atoms is None:
            atoms = self.empty
        zeros = np.zeros((len(points), self.objective.n_channels))
        directions = unit_rows(zeros if directions is None else directions)
        among = np.arange(len(points))
        if points is atoms.points:
            return self.objective.restrict(points).gram(atoms.weights, among, directions)
        if self.objective.is_quadratic:
            return self.objective.restrict(points).gram(zeros, among, directions)
        joint = self.objective.restrict(np.concatenate([points, atoms.points]))
        return joint.gram(np.concatenate([zeros, atoms.weights]), among, directions)

    def directional_norms(self, points: Array, atoms: Atoms, directions: Array) -> Array:
        """The norms in G'' of unit atoms, (M,). Near Nyquist's frequency they depend on the phase."""
        _, norms = correlations(self.gram(points, atoms, directions))
        return norms
