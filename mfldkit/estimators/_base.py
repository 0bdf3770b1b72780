"""What the two estimators share: their parameters, the steps of a fit, and the forward pass."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import ClassVar, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.model_selection import check_cv
from sklearn.utils import Tags, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

import mfldkit as mk
from mfldkit._support.deadline import checked_max_time, seconds_left, time_limit
from mfldkit._support.warnings import warn
from mfldkit.estimators._folds import automatic_folds, group_folds
from mfldkit.estimators._inputs import (
    Seed,
    Unchecked,
    checked_groups,
    dense,
    generator,
    relative_weights,
    require_numbers,
    require_unmasked_and_small,
)
from mfldkit.estimators._samples import DistinctRows, Scaling, narrowed
from mfldkit.estimators._selection import PenaltyChoice, choose_penalty
from mfldkit.estimators._training import Fold, Trainer, activation_function, outer_weights
from mfldkit.interfaces import Array, on_host, positive_number, real_array, whole_number
from mfldkit_plugins.objectives.networks import Elementwise

# With fewer distinct rows, the rest say nothing about a held-out one, and "auto" takes a fixed penalty.
_FEWEST_TO_HOLD_OUT = 8
_SMALL_SAMPLE_ALPHA = 1e-3
# Few rows may support little more than a constant, so their search starts this many penalties higher.
_FEW_ROWS = 100
_HIGHER_PENALTIES = 2
_DEFAULT_TOL = 5e-2  # whoever asks for less wants the gap itself, and not only good predictions
_DEFAULT_FOLDS = 5  # scikit-learn's meaning of cv=None
# The distance between the penalties that are tried, in powers of ten. "auto" takes fewer, for speed.
_CV_SPACING = 1 / 2
_AUTO_SPACING = 2 / 3
_GRID_SLACK = 0.1  # less than either spacing: it keeps the last power on the grid despite rounding
_SEARCH_SHARE = 2 / 3  # of the time left, which leaves a third to the final fit

_COPIES = 6  # of X, which exist at once while its rows are sorted and standardised
_BATCH_ENTRIES = 2**22  # of the hidden layer, so that a prediction needs 32 MB however many rows it has

_Fit = TypeVar("_Fit", bound=Callable[..., object])


def guarded_fit(fit: _Fit) -> _Fit:
    """Run `fit` within `max_time`. If it fails, leave the estimator as it was, with any earlier network.

    Ctrl-C leaves the best network so far, but is raised again, or a caller would score it as a whole fit.
    """

    @functools.wraps(fit)
    def guarded(self: "TwoLayerEstimator", *arguments: object, **options: object) -> object:
        before = dict(vars(self))
        try:
            with time_limit(checked_max_time(self.max_time)):
                fitted = fit(self, *arguments, **options)
        except BaseException:
            self.__dict__ = before
            raise
        if self.result_.stopped_by == "interrupt":
            raise KeyboardInterrupt("fit was interrupted; the estimator holds the best network so far")
        return fitted

    return cast(_Fit, guarded)


class TwoLayerEstimator(BaseEstimator):  # type: ignore[misc]
    """A subclass's `fit` makes the targets, calls `_train`, and sets `coefs_` and `intercepts_`."""

    _classifies: ClassVar[bool]
    _alpha_powers: ClassVar[tuple[int, int]]
    """The first and last penalties of a search, as powers of ten."""

    def __init__(
        self,
        *,
        alpha: float | str = "auto",
        activation: str | Elementwise = "relu",
        alphas: ArrayLike | None = None,
        cv: Unchecked = _DEFAULT_FOLDS,
        tol: float = _DEFAULT_TOL,
        max_time: float | None = None,
        random_state: Seed = 0,
        progress: bool = True,
    ) -> None:
        self.alpha = alpha
        self.activation = activation
        self.alphas = alphas
        self.cv = cv
        self.tol = tol
        self.max_time = max_time
        self.random_state = random_state
        self.progress = progress

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if "coefs_" in state and "_fitted_activation" not in state:  # older pickles lack it
            self._fitted_activation = self.activation

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def _validated(
        self, X: Unchecked, y: Unchecked, sample_weight: Unchecked, **options: bool
    ) -> tuple[Array, Array, Array]:
        """Dense X, y and weights. The `options` are those of scikit-learn's `validate_data`."""
        self._check_parameters()
        require_unmasked_and_small("X", X, _COPIES)
        require_unmasked_and_small("y", y, _COPIES)
        X, y = on_host(X), on_host(y)
        require_numbers("X", X)
        if not self._classifies and y is not None:
            require_numbers("y", y)
        X, y = validate_data(self, X, y, dtype=np.float64, accept_sparse="csr", **options)
        return dense(X), dense(y), relative_weights(sample_weight, X.shape[0])

    def _check_parameters(self) -> None:
        if not isinstance(self.alpha, str):
            positive_number("alpha", self.alpha)
        elif self.alpha not in ("auto", "cv"):
            raise ValueError(f'alpha must be a positive number, "auto" or "cv", got {self.alpha!r}')
        if self.alphas is not None:
            alphas = real_array("alphas", self.alphas, ndim=1)
            if not (len(alphas) and alphas.min() > 0):
                raise ValueError(f"alphas must be one or more positive numbers, got {self.alphas!r}")
        activation_function(self.activation)  # refuses an unknown name
        if isinstance(self.cv, numbers.Real):
            whole_number("cv", self.cv, least=2)
        positive_number("tol", self.tol)

    def _train(
        self, rows: DistinctRows, targets: Array, X: Array, y: Array, groups: Unchecked
    ) -> tuple[Array, Array, Array]:
        """Fit `targets`, (len(rows), q). X, y and `groups`, as they were given, serve only to make folds.

        Return the hidden layer's weights (d, k) and biases (k,) in X's units, and the outer weights (k, q).
        """
        groups = checked_groups(groups, len(X))
        scaling = Scaling.of(rows.X, rows.shares)
        features, basis = narrowed(scaling.standardised(rows.X))
        trainer = Trainer(
            inputs=np.column_stack([features, np.ones(len(targets))]),
            targets=targets,
            classifies=self._classifies,
            activation=self.activation,
            tol=self.tol,
            rng=generator(self.random_state),
            progress=self.progress,
        )

        with time_limit(_SEARCH_SHARE * seconds_left()):
            choice = self._choose_penalty(trainer, rows, X, y, groups)
        if choice.was_interrupted:
            network = trainer.fit_at_once(choice.best, rows.shares, choice.network)
            network = dataclasses.replace(network, stopped_by="interrupt", converged=False)
        elif self.alpha == "auto" and self.tol >= _DEFAULT_TOL:
            network = trainer.fit_until_settled(choice.best, rows.shares, choice.network)
        else:
            network = trainer.fit(choice.best, rows.shares)
        if choice.ran_out_of_time:
            warn(
                f"fit reached max_time after comparing {len(choice.alphas)} values of alpha, and took "
                f"{choice.best:g}, which may be too large; raise max_time, or give alpha",
                mk.ConvergenceWarning,
            )
        if basis is not None:
            neurons = network.positions
            network = dataclasses.replace(network, positions=np.c_[neurons[:, :-1] @ basis.T, neurons[:, -1]])

        self._fitted_activation = self.activation  # `set_params` must not change a fitted network
        self.alpha_ = choice.best
        self.alphas_ = choice.alphas
        self.cv_errors_ = choice.errors
        self.result_ = network
        self.n_neurons_ = len(network.positions)
        inner, biases = _in_given_units(network.positions, scaling)
        return inner, biases, outer_weights(network)

    def _choose_penalty(
        self, trainer: Trainer, rows: DistinctRows, X: Array, y: Array, groups: Array | None
    ) -> PenaltyChoice:
        if not isinstance(self.alpha, str):
            return PenaltyChoice.fixed(float(self.alpha))
        stops_early = self.alphas is None  # the user's own penalties are all tried
        if self.alpha == "cv":
            folds = self._cv_folds(trainer, rows, X, y, groups)
            alphas = self._candidates(_CV_SPACING)
            return choose_penalty(trainer, folds, alphas, rough=False, stops_early=stops_early)

        n_rows = len(rows.shares)
        if n_rows < _FEWEST_TO_HOLD_OUT:
            return PenaltyChoice.fixed(_SMALL_SAMPLE_ALPHA)
        folds = automatic_folds(trainer, rows, groups)
        alphas = self._candidates(_AUTO_SPACING, _HIGHER_PENALTIES if n_rows < _FEW_ROWS else 0)
        return choose_penalty(trainer, folds, alphas, rough=True, stops_early=stops_early)

    def _candidates(self, spacing: float, n_higher: int = 0) -> list[float]:
        """The penalties to try, largest first: the user's, or a geometric grid rounded to two digits."""
        if self.alphas is not None:
            return np.unique(real_array("alphas", self.alphas))[::-1].tolist()
        first, last = self._alpha_powers
        powers = np.arange(first + n_higher * spacing, last - _GRID_SLACK, -spacing)
        return [float(f"{10**power:.2g}") for power in powers]

    def _cv_folds(
        self, trainer: Trainer, rows: DistinctRows, X: Array, y: Array, groups: Array | None
    ) -> list[Fold]:
        cv = _DEFAULT_FOLDS if self.cv is None else self.cv
        if isinstance(cv, numbers.Integral):
            if groups is not None:
                return group_folds(rows, groups, int(cv))
            if int(cv) > len(rows.shares):
                raise ValueError(f"cv={cv} needs as many distinct rows, got n_samples={len(rows.shares)}")
            return trainer.folds(rows.shares, int(cv))
        given_groups = () if groups is None else (groups,)  # a user's own splitter may take none
        splits = list(check_cv(cv, y, classifier=self._classifies).split(X, y, *given_groups))
        if not splits:
            raise ValueError("cv gave no folds; a generator is used up by one fit, so pass a list")
        return [(rows.shares_of(train), rows.shares_of(test)) for train, test in splits]

    def _outputs(self, X: Unchecked) -> Array:
        """The forward pass, (n, q)."""
        check_is_fitted(self)
        require_unmasked_and_small("X", X, copies=0 if issparse(X) else 1)  # sparse input stays sparse
        X = on_host(X)
        require_numbers("X", X)
        X = validate_data(self, X, dtype=np.float64, accept_sparse="csr", reset=False)
        inner, outer = self.coefs_
        biases, offsets = self.intercepts_
        activation = activation_function(self._fitted_activation)
        batches = gen_batches(X.shape[0], _BATCH_ENTRIES // max(len(biases), 1))
        return np.vstack([activation(X[batch] @ inner + biases) @ outer for batch in batches]) + offsets


def _in_given_units(neurons: Array, scaling: Scaling) -> tuple[Array, Array]:
    """Weights (d, k) and biases (k,) that act on X as `neurons` act on its standardised columns and a 1."""
    varies = scaling.varies
    inner = np.zeros((len(varies), len(neurons)))
    inner[varies] = neurons[:, :-1].T / scaling.spread[varies, None]
    biases = neurons[:, -1] - scaling.centre @ inner
    return inner, biases
