"""The two estimators. Stored pickles name their fitted attributes."""

from typing import Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets

from mfldkit.estimators._base import TwoLayerEstimator, guarded_fit
from mfldkit.estimators._inputs import Unchecked, require_no_nan_label
from mfldkit.estimators._samples import DistinctRows, Scaling
from mfldkit.estimators._training import probabilities
from mfldkit.interfaces import Array, real_array, require_memory

_OPTIONS = """
    Args:
        alpha: The penalty on standardised data. "auto" chooses it by quick, rough fits against held-out
            rows, and "cv" by a warm-started, cross-validated path of full fits.
        activation: "relu", "leaky_relu", "softplus", "sigmoid", "tanh", or an elementwise function.
        alphas: The penalties that "auto" and "cv" try. By default they descend until the held-out error
            stops falling.
        cv: For "cv": a number of shuffled folds, a scikit-learn splitter, or a list of (train, test).
        tol: The estimated relative duality gap at which a fit stops. With "auto", 200 rows or more and a
            tol of at least 0.05, the last fit also stops once its value has settled: see `result_.gap`.
        max_time: Seconds for the whole of `fit`, after which it keeps the best network so far.
        random_state: An integer, a Generator, a RandomState, or None for a new seed at each fit.
        progress: Whether a long fit shows a bar in a terminal.

    Attributes:
        coefs_: The matrices [(n_features, n_neurons), (n_neurons, n_outputs)], in the data's own units.
        intercepts_: The vectors [(n_neurons,), (n_outputs,)].
        n_neurons_: The width of the hidden layer.
        alpha_: The penalty used.
        alphas_: The penalties tried, largest first; empty if there was no search.
        cv_errors_: Their held-out errors, (n_alphas, n_folds).
        result_: The `mfldkit.Result` on standardised data, with its gap and history.
    """


class TwoLayerRegressor(MultiOutputMixin, RegressorMixin, TwoLayerEstimator):  # type: ignore[misc]
    __doc__ = f"""A network that minimises mean(|error|²) / 2 + (alpha / 2) (Σ |outer weights|)².

    Its width is free. Features and outputs are standardised inside. Several outputs share their neurons.
    {_OPTIONS}"""

    _classifies = False
    _alpha_powers = (-1, -7)  # from a few neurons to near interpolation

    @guarded_fit
    def fit(
        self, X: Unchecked, y: Unchecked, sample_weight: Unchecked = None, *, groups: Unchecked = None
    ) -> Self:
        """Fit to X (n, d) and y (n,) or (n, q). A weight of 2 is the same as a repeated row.

        Rows with the same label in `groups`, (n,), are held out together while `alpha` is chosen.
        """
        X, y, weights = self._validated(X, y, sample_weight, multi_output=True, y_numeric=True)
        rows = DistinctRows.of(X, real_array("y", y).reshape(len(y), -1), weights)
        scaling = Scaling.of(rows.y, rows.shares)
        varies = scaling.varies
        # A constant output needs only its offset. If all are constant, a target of 0 gives no neurons.
        targets = scaling.standardised(rows.y) if varies.any() else np.zeros((len(rows.y), 1))
        inner, biases, standardised_outer = self._train(rows, targets, X, y, groups)

        self.n_outputs_ = len(varies)
        outer = np.zeros((len(biases), self.n_outputs_))
        outer[:, varies] = standardised_outer * scaling.spread[varies]
        self.coefs_ = [inner, outer]
        self.intercepts_ = [biases, scaling.centre]
        return self

    def predict(self, X: Unchecked) -> Array:
        """Predictions, (n,) for one output and (n, q) for several."""
        outputs = self._outputs(X)
        return outputs[:, 0] if self.n_outputs_ == 1 else outputs


class TwoLayerClassifier(ClassifierMixin, TwoLayerEstimator):  # type: ignore[misc]
    __doc__ = f"""A network that minimises cross-entropy + (alpha / 2) (Σ |outer weights|)².

    Its width is free. Features are standardised inside. `classes_` holds the sorted labels. With two
    classes there is one output, the log odds of `classes_[1]`; with more, one for each class.
    {_OPTIONS}"""

    _classifies = True
    _alpha_powers = (-2, -6)  # confident scores need large weights, so the search starts lower

    @guarded_fit
    def fit(
        self, X: Unchecked, y: Unchecked, sample_weight: Unchecked = None, *, groups: Unchecked = None
    ) -> Self:
        """Fit to X (n, d) and labels y (n,). `sample_weight` and `groups` are as for the regressor."""
        require_no_nan_label(y)
        X, y, weights = self._validated(X, y, sample_weight)
        classes = _weighted_classes(y, weights)
        rows = DistinctRows.of(X, np.reshape(classes.searchsorted(y), (-1, 1)), weights)
        require_memory(f"y with {len(classes):,} classes", 8.0 * len(classes) * len(rows.y))
        one_hot = (rows.y == np.arange(len(classes))).astype(float)
        inner, biases, outer = self._train(rows, one_hot, X, y, groups)

        self.classes_ = classes
        self.coefs_ = [inner, outer]
        self.intercepts_ = [biases, np.zeros(outer.shape[1])]
        return self

    def decision_function(self, X: Unchecked) -> Array:
        """Scores, (n,) for two classes and (n, n_classes) for more."""
        scores = self._outputs(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict_proba(self, X: Unchecked) -> Array:
        """Probabilities, (n, n_classes), in the order of `classes_`."""
        return probabilities(self._outputs(X))

    def predict_log_proba(self, X: Unchecked) -> Array:
        """The logarithms of `predict_proba`, finite even where it rounds to 0."""
        scores = self._outputs(X)
        if scores.shape[1] == 1:  # log odds are the second class's score when the first has 0
            scores = np.hstack([np.zeros_like(scores), scores])
        return log_softmax(scores, axis=1)

    def predict(self, X: Unchecked) -> Array:
        """The most probable labels, (n,)."""
        likeliest = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


def _weighted_classes(y: Array, weights: Array) -> Array:
    """The sorted labels that have some positive weight."""
    try:
        check_classification_targets(y)
        classes = np.unique(y[weights > 0])
    except TypeError as error:
        raise ValueError(f"y has missing labels, or labels that do not sort: {error}") from None
    if len(classes) < 2:
        raise ValueError(f"y must have two or more classes of positive weight, got one class: {classes[0]}")
    return classes
