"""What every model's regressors provide, and those of a model that is linear in its parameters."""

import abc
import copy
import math
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mfldkit._fields.designs.factors import Factors
from mfldkit._fields.designs.progress import count_model_call
from mfldkit._fields.designs.responses import decorrelating_matrix
from mfldkit._support.checks import Array
from mfldkit._support.pickling import StoredFunction
from mfldkit_plugins.objectives.design import MaybeTraced, NamedRegressors

UserModel: TypeAlias = Callable[..., Any]
"""Unchecked: `model(x, theta)`, or `model(x)` for a model that is linear in its parameters."""

# Regressors count as rounded if they are all multiples of one of these, and take too many values to be
# indicators. Whole numbers are more often exact counts, so they are left alone.
_ROUNDING_UNITS = 10.0 ** -np.arange(1, 7)
_FEWEST_ROUNDED_VALUES = 8
_MULTIPLE_TOLERANCE = 1e-8


class ModelRegressors(NamedRegressors):
    """The regressors of a user's model, with what the checks and the deadline need to know of them."""

    samples: Array
    """A row for each prior sample, which says how alike the samples are."""
    second_opinion_cause: str
    """What is wrong with the model if `second_opinion` disagrees."""
    is_called_by_sample: bool
    """Whether fewer prior samples mean fewer calls of the model."""
    has_guessed_samples = False
    """Whether an axis was read as prior samples, which the user may have meant as responses."""
    n_responses: int | None
    """R, if the regressors have an axis of responses before that of the parameters."""
    _decorrelating: Array | None

    def intercepts(self, points: Array) -> Array:
        """The regressors of a constant that is added to each response, (N, S, R, R)."""
        size = self.n_responses or 1
        columns = np.eye(size) if self._decorrelating is None else self._decorrelating
        return np.broadcast_to(columns, (len(points), len(self.samples), size, size))

    @abc.abstractmethod
    def second_opinion(self, points: Array) -> Array:
        """The regressors again, as they could equally well have been computed."""

    @abc.abstractmethod
    def of_samples(self, chosen: Array) -> Self:
        """The regressors of the prior samples with these indices."""

    @abc.abstractmethod
    def require_functions(self) -> None:
        """Raise an error if a function of the user's was lost in a pickle."""


class LinearModelRegressors(ModelRegressors):
    """f(x) = model(x), for a model that gives its own regressors."""

    name = "model"
    is_called_by_sample = False
    second_opinion_cause = "the model's output is rounded, which acts as noise"

    def __init__(
        self, model: UserModel, factors: Factors, responses: int | None, covariance: ArrayLike | None
    ) -> None:
        self._model = StoredFunction("model", model)
        self._factors = factors
        self._chosen: Array | None = None
        self._decorrelating = None
        try:
            with np.errstate(all="ignore"):
                rows = self(factors.manifold.sample(np.random.default_rng(0), 2))
        except TypeError as error:
            error.add_note(
                "without theta, model is called as model(x) and must return the regressors, (N, p)"
            )
            raise
        if np.ndim(rows) == 1:  # most likely a mean response, whose theta was forgotten
            raise ValueError("without theta, model must return shape (N, p) or (N, samples, p), got (N)")
        self.n_responses = responses
        if responses is None and covariance is not None:
            self.n_responses = np.shape(rows)[-2] if np.ndim(rows) > 2 else None
        self._decorrelating = decorrelating_matrix(covariance, self.n_responses or 1)
        self.samples = np.zeros((1, 1))
        if np.ndim(rows) == (3 if self.n_responses is None else 4):
            first = np.array(rows)[0]
            self.has_guessed_samples = self.n_responses is None and len(first) > 1
            self.samples = first.reshape(len(first), math.prod(first.shape[1:]))

    def __call__(self, points: MaybeTraced) -> MaybeTraced:
        count_model_call()
        rows = self._model(self._factors.model_input(points))
        if self._chosen is not None:
            rows = (np.asarray(rows) if isinstance(rows, list) else rows)[:, self._chosen]
        if self._decorrelating is None:
            return rows
        if self.n_responses is None:
            return self._decorrelating[0, 0] * np.asarray(rows)
        return self._decorrelating @ rows

    def second_opinion(self, points: Array) -> Array:
        """The regressors, moved by as much as rounding may have moved them."""
        rows = np.array(self(points.copy()), dtype=float)
        if not self._factors.manifold.coordinates().scale.all():  # levels are often round numbers
            return rows
        shifts = np.random.default_rng(0).uniform(-1 / 2, 1 / 2, rows.shape)
        return rows + shifts * _rounding_units(rows)

    def of_samples(self, chosen: Array) -> Self:
        fewer = copy.copy(self)
        if len(self.samples) > 1:
            fewer._chosen = chosen
            fewer.samples = self.samples[chosen]
        return fewer

    def require_functions(self) -> None:
        self._model.require()


def _rounding_units(rows: Array) -> Array:
    """For each output, the power of ten to which its N values in `rows` seem to be rounded, or else 0."""
    n_values = 1 + np.count_nonzero(np.diff(np.sort(rows, axis=0), axis=0), axis=0)
    units = np.zeros(rows.shape[1:])
    # Numbers that are huge beside the unit are its multiples for want of digits, and then it does no harm.
    for unit in _ROUNDING_UNITS[::-1]:
        remainders = np.abs(rows / unit - np.round(rows / unit))
        is_multiple = (remainders < _MULTIPLE_TOLERANCE).all(axis=0)
        units[is_multiple & (np.ptp(rows, axis=0) > unit)] = unit
    return np.where(n_values >= _FEWEST_ROUNDED_VALUES, units, 0.0)
