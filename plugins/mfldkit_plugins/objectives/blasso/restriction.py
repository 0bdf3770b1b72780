"""The objective on fixed positions, with its Gauss-Newton matrices.

With the atoms' samples as the columns of Φ, G is R(Φ a) in the weights a. Its Hessian is Φᵀ H Φ, where H
is the loss's. For the Gauss-Newton matrix of weights and positions together, the atoms' derivatives join
the columns. H is a diagonal matrix less a low-rank part for the background, so each of these matrices
is a weighted Gram matrix less a low-rank part.
"""

import math
from collections.abc import Callable

import numpy as np

import mfldkit as mk
from mfldkit.interfaces import Array, Matrix, Restriction, is_out_of_time
from mfldkit_plugins.objectives.blasso.background import PartialledHessian
from mfldkit_plugins.objectives.blasso.losses import LossAtPrediction, SquaredLossWithBackground
from mfldkit_plugins.objectives.blasso.model import MeasurementModel
from mfldkit_plugins.objectives.blasso.operator import LARGEST_DENSE, SampledAtoms
from mfldkit_plugins.objectives.blasso.variation import Correlation, correlation_kind

# A tolerance above this marks exploration. There each step starts from the last one's answer, so a few
# iterations keep up with the particles.
_EXPLORING_RTOL = 1e-4
_EXPLORING_ITERATIONS = 4


class Spikes(Restriction):
    """G on the atoms at `points`. It keeps their samples, and the variation at the latest weights.

    `on_top_of` takes a prediction, and returns the objective of further atoms that add to it.
    """

    def __init__(
        self, model: MeasurementModel, points: Array, on_top_of: Callable[[Array], mk.Objective]
    ) -> None:
        super().__init__(points)
        self._model = model
        self._on_top_of = on_top_of
        self._atoms = model.operator.atoms_at(points)
        self._latest: tuple[Array, Correlation] | None = None

    def _by_parts(self, weights: Array) -> Array:
        """Weights (k, q) as (k, C, P)."""
        return weights.reshape(len(weights), *self._model.weight_shape)

    def _predict(self, weights: Array) -> Array:
        return self._atoms.predict(self._by_parts(weights)) + self._model.held

    def variation(self, weights: Array) -> Correlation:
        """G'[ν]. For a built-in operator on a box or a torus, it finds its own peaks."""
        if self._latest is not None:
            latest_weights, variation = self._latest
            if np.array_equal(latest_weights, weights):
                return variation
        fit = self._model.loss.fit(self._predict(weights))
        variation = correlation_kind(self._model)(self._model, fit, self.points, self._atoms)
        self._latest = (weights.copy(), variation)
        return variation

    def fit(self, weights: Array) -> LossAtPrediction:
        """The loss at these weights."""
        return self.variation(weights).fit

    def value(self, weights: Array) -> float:
        return self.fit(weights).value

    def remainder(self, weights: Array) -> mk.Objective:
        return self._on_top_of(self._predict(weights))

    def background(self, weights: Array) -> Array | None:
        """The best coefficients of the background's m columns, (m,) or (m, channels); None if m = 0."""
        layout = self._model.layout
        coefficients = layout.unfold_coefficients(self._model.loss.background(self.fit(weights)))
        if len(coefficients) == 0:
            return None
        return coefficients.reshape(-1, *layout.channel_shape)

    def pullback(self, weights: Array, cotangents: Array) -> Array:
        if self._model.domain is not None:  # that variation keeps its derivatives at the atoms
            return super().pullback(weights, cotangents)
        return self._atoms.pullback(self.fit(weights).gradient, cotangents).reshape(self.points.shape)

    def hessian_product(self, weights: Array) -> Callable[[Array], Array]:
        hessian = self._model.loss.hessian(self.fit(weights))

        def product(change: Array) -> Array:
            field = self._atoms.predict(self._by_parts(change))
            return self._atoms.correlate(hessian(field), 0)[0]

        return product

    def gram(self, weights: Array, among: Array, directions: Array) -> Matrix:
        atoms = self._atoms
        if not np.array_equal(among, np.arange(len(self.points))):
            atoms = self._model.operator.atoms_at(self.points[among])
        return self._gram_of(atoms, weights, mix=self._by_parts(directions)[:, None, None])

    def curvature(self, weights: Array, basis: Array) -> Matrix:
        count, channels = weights.shape
        n_moves = basis.shape[1]
        n_coordinates = math.prod(self.points.shape[1:])
        moves = basis.reshape(count, n_moves, n_coordinates)
        mix = np.zeros((count, channels + n_moves, 1 + n_coordinates, channels))
        # A change of a weight adds the atom itself. A move adds its derivative, times its weight.
        mix[:, :channels, 0] = np.eye(channels)
        mix[:, channels:, 1:] = moves[..., None] * weights[:, None, None]
        return self._gram_of(self._atoms, weights, mix.reshape(*mix.shape[:3], *self._model.weight_shape))

    def _gram_of(self, atoms: SampledAtoms, weights: Array, mix: Array) -> Matrix:
        """G'' at `weights` between the combinations `mix`, (k, r, S, C, P), of atoms and derivatives."""
        hessian = self._model.loss.hessian(self.fit(weights))
        size = mix.shape[0] * mix.shape[1]
        gram: Matrix | None = None
        absorbed = [np.zeros((size, 0))]
        involved = np.flatnonzero(mix.any(axis=(0, 1, 2, 4))).tolist()
        for channel in involved or [0]:
            diagonal = hessian.weights[:, channel]
            channel_mix = mix[:, :, :, channel]
            # One number in place of equal weights opens the operators' fast paths.
            term = atoms.gram(float(diagonal[0]) if hessian.is_uniform else diagonal, channel_mix)
            gram = term if gram is None else gram + term
            if hessian.has_background:
                absorbed.append(_background_products(atoms, channel_mix, hessian, channel))
        return self._less_low_rank(gram, np.hstack(absorbed))

    def _less_low_rank(self, gram: Matrix, columns: Array) -> Matrix:
        """gram − columns columnsᵀ. It is left unformed if `gram` is sparse and large."""
        if not isinstance(gram, np.ndarray):
            if len(columns) > LARGEST_DENSE:
                return self.downdated(gram, columns)
            gram = gram.toarray()
        if columns.size == 0:
            return gram
        return gram - columns @ columns.T

    def ridge(
        self, masses: Array, lam: float, *, start: Array, nonnegative: bool, rtol: float
    ) -> tuple[Array, float]:
        if rtol <= _EXPLORING_RTOL or not isinstance(self._model.loss, SquaredLossWithBackground):
            return super().ridge(masses, lam, start=start, nonnegative=nonnegative, rtol=rtol)
        density = self._rough_ridge(masses[:, None], lam, start, nonnegative)
        return density, self.value(masses[:, None] * density)

    def _rough_ridge(self, masses: Array, lam: float, start: Array, nonnegative: bool) -> Array:
        """A few conjugate gradient steps on the ridge problem, in the inner product that `masses` weight.

        The core's solver wraps such steps in Newton's method with a line search, for any loss. The
        squared loss needs neither, and each of their evaluations would be a pass over the whole image.
        """
        product = self.hessian_product(masses * start)
        gradient = self.gradient(masses * start) + lam * start
        is_free = np.ones(start.shape, bool)
        if nonnegative:
            is_free = (start > 0) | (gradient < 0)

        density = start
        direction = np.zeros_like(start)
        previous_square = np.inf
        for _ in range(_EXPLORING_ITERATIONS):
            free_gradient = np.where(is_free, gradient, 0.0)
            square = float(np.vdot(masses * gradient, free_gradient))
            if not square > 0:
                break
            direction = square / previous_square * direction - free_gradient
            response = product(masses * direction) + lam * direction
            length = square / float(np.vdot(masses * direction, response))
            density = density + length * direction
            gradient = gradient + length * response
            previous_square = square
            if is_out_of_time():
                break
        if nonnegative:
            return np.maximum(density, 0)
        return density


def _background_products(atoms: SampledAtoms, mix: Array, hessian: PartialledHessian, channel: int) -> Array:
    """Inner products, (k r, m), of the combinations `mix`, (k, r, S, P), with one channel's background.

    The background's columns are made orthonormal under that channel's weights first.
    """
    count, combinations, terms, parts = mix.shape
    n_columns = hessian.columns.shape[1]
    field = hessian.weights[:, channel, None] * (hessian.columns @ hessian.roots[channel])
    values, *gradients = atoms.correlate(field, order=1 if terms > 1 else 0)
    jet = np.concatenate([values[:, None], *gradients], axis=1).reshape(count, terms, n_columns, parts)
    return np.einsum("krsp,ksmp->krm", mix, jet).reshape(count * combinations, n_columns)
