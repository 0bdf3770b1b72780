"""Samples as a dense fit takes them, and the way back to the user's terms. Series and own atoms share it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfldkit._inference.dense.fit import DenseFit
from mfldkit._inference.dense.losses import DenseLoss, Likelihood, WeightedSquares
from mfldkit._inference.dense.solution import Solution
from mfldkit._inference.misfit import rounding_variance
from mfldkit._inference.residuals.residual import Residual, scaled_residual
from mfldkit._support.checks import Array
from mfldkit_plugins.objectives.blasso import Blasso, LikelihoodWithBackground, SampleLayout


class Observations:
    """The data of an `objective` that is not yet bound, as C channels of n real rows."""

    def __init__(
        self,
        objective: Blasso,
        sample_axes: int,
        sites: Array,
        *,
        complex_amplitudes: bool,
        offset: float = 0,
    ) -> None:
        """`sites` say where each sample was taken, (samples, d), for a linear background."""
        self.data = objective.data
        is_complex = np.iscomplexobj(self.data)
        self.layout = SampleLayout(
            self.data.shape,
            sample_axes,
            is_complex,
            in_rows=True,
            has_real_background=is_complex and not complex_amplitudes,
        )
        self.complex_amplitudes = complex_amplitudes
        self._offset = offset
        self._loss = objective.loss_at(self.layout, sites)
        self.target = np.ascontiguousarray(self._loss.y.T)
        """y less the offset, and 0 where it is missing, (C, n)."""
        self.weights = np.ascontiguousarray(self._loss.weights.T)
        """(C, n)."""
        self._without_atoms = self._loss.fit(np.zeros(self._loss.y.shape))
        self.first_background = self._loss.coefficients(self._without_atoms).T
        """The best coefficients with no atoms, (C, m)."""

    def model_fields(self) -> dict[str, Any]:
        """The fields of a `DenseModel` that follow from the data."""
        rounding = 0.0
        loss = self.dense_loss()
        if loss.is_quadratic:
            signal = np.max(self._without_atoms.gradient * self._without_atoms.residual)
            rounding = rounding_variance(float(signal), float(np.max(self.weights * self.target**2)))
        return {
            "loss": loss,
            "background": np.ascontiguousarray(self._loss.columns.T),
            "n_samples": int(np.count_nonzero(self.weights)),
            "n_channels": len(self.target),
            "rounding_variance": rounding,
        }

    def dense_loss(self) -> DenseLoss:
        """The objective's loss, of rows."""
        if isinstance(self._loss, LikelihoodWithBackground):
            return Likelihood(_Transposed(self._loss), self.weights)
        if (self.weights == 1).all():
            return WeightedSquares(self.target, None)
        is_shared = (self.weights == self.weights[0]).all()
        return WeightedSquares(self.target, self.weights[:1] if is_shared else self.weights)

    def parts(self, atoms: Array) -> Array:
        """Real or complex atoms, (k, H, samples), as the real rows that their weights multiply, (k, P, n)."""
        if self.complex_amplitudes:
            pairs = np.empty((*atoms.shape[:2], 2, atoms.shape[2]), self.data.dtype)
            is_complex = self.layout.is_complex
            pairs[:, :, 0] = atoms if is_complex else atoms.real
            pairs[:, :, 1] = 1j * atoms if is_complex else -atoms.imag
            atoms = pairs.reshape(len(atoms), 2 * atoms.shape[1], atoms.shape[2])
        if self.layout.is_complex:
            return np.ascontiguousarray(atoms, complex).view(float)
        return atoms.real

    def amplitudes(self, weights: Array) -> Array:
        """Weights, (C, k, P), as real or complex amplitudes: (k,), then any channels, then any overtones."""
        amplitudes = np.ascontiguousarray(weights.swapaxes(0, 1))
        if self.complex_amplitudes:
            amplitudes = amplitudes.view(complex)
        overtones = amplitudes.shape[2:] if amplitudes.shape[2] > 1 else ()
        return amplitudes.reshape(len(amplitudes), *self.layout.channel_shape, *overtones)

    def in_shape(self, prediction: Array) -> Array:
        """Rows, (C, n), as a model of y."""
        return self.layout.unfold(prediction.T) + self._offset

    def background(self, solution: Solution) -> Array | None:
        """The coefficients of the user's columns, (m,) or (m, channels); None if there are none."""
        coefficients = self.layout.unfold_coefficients(self._loss.given(solution.background.T))
        return coefficients.reshape(-1, *self.layout.channel_shape) if len(coefficients) else None

    def free_pulls(self, solution: Solution) -> Array:
        """A likelihood's pulls, (C, n), made smaller where the edge of its domain leaves less than 1 to gain.

        Counts of 0 all pull alike, which says nothing about a model that is 0 there already.
        """
        assert isinstance(self._loss, LikelihoodWithBackground)
        pulls = solution.expansion.pulls
        lower, upper = (edge.T for edge in self._loss.edges)
        gains = pulls * (np.where(pulls < 0, lower, upper) - solution.prediction)
        return np.asarray(pulls * np.sqrt(np.fmin(gains, 1).clip(0)))

    def residual(
        self, fit: DenseFit, values: Array, order: Array | slice = slice(None), *, is_signed: bool
    ) -> Residual:
        """What the tests look at, from the residual's `values`, (C, n), with the samples in that `order`.

        The noise may grow with the atoms' sum if that `is_signed`, and otherwise with its size.
        """

        def laid_out(rows: Array) -> Array:
            by_sample = rows.reshape(len(rows), math.prod(self.layout.sample_shape), -1).swapaxes(0, 1)
            return by_sample[order].reshape(*self.layout.sample_shape, -1)

        solution = fit.solution
        is_present = self.weights > 0
        floor = solution.background @ fit.model.background
        prediction = solution.prediction
        signal = laid_out(np.where(is_present & bool(len(fit)), prediction - floor, 0))
        data = self.layout.fold(self.data).T
        return scaled_residual(
            laid_out(np.where(is_present, data, np.nan)),
            laid_out(np.where(is_present, values, 0)),
            signal,
            laid_out(self.weights),
            light=signal if is_signed else np.abs(signal),
            n_unknowns=fit.model.n_samples - fit.misfit.freedom,
            n_channels=fit.model.n_channels,
            rounding_variance=fit.misfit.rounding_variance,
            is_exact=fit.misfit.is_exact,
        )


@dataclass(frozen=True)
class _Transposed:
    """The plugin's terms, which take residuals (n, C), for predictions (C, n)."""

    loss: LikelihoodWithBackground

    def __call__(self, prediction: Array) -> tuple[Array, Array, Array]:
        values, slopes, curvatures = self.loss.expand(prediction.T - self.loss.y)
        return values.T, slopes.T, curvatures.T
