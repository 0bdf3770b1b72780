"""The scikit-learn estimators."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mfldkit as mk

pytest.importorskip("sklearn")

from scipy import sparse
from sklearn import datasets
from sklearn.base import clone
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    TimeSeriesSplit,
    cross_val_score,
    train_test_split,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import RobustScaler
from sklearn.utils.estimator_checks import check_estimator

from mfldkit._support import deadline
from mfldkit.estimators import TwoLayerClassifier, TwoLayerRegressor, _folds
from mfldkit.estimators._training import Trainer


def bent(count=60, noise=0.05, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (count, 2))
    return X, np.abs(X[:, 0] - 0.2) + X[:, 1] + 3 + noise * rng.standard_normal(count)


@pytest.mark.parametrize("kind", [TwoLayerRegressor, TwoLayerClassifier])
def test_check_estimator_passes_at_the_defaults(kind):
    outcomes = check_estimator(kind(), on_skip=None)
    passed = {outcome["check_name"] for outcome in outcomes if outcome["status"] == "passed"}
    assert "check_sample_weight_equivalence_on_dense_data" in passed


def wave(return_X_y):
    x = np.linspace(1000, 1006, 200)
    return x[:, None], np.sin(3 * x)


@pytest.mark.parametrize(
    ("kind", "load", "least"),
    [
        (TwoLayerRegressor, lambda **given: datasets.load_diabetes(scaled=False, **given), 0.3),
        (TwoLayerRegressor, lambda **_: datasets.make_friedman2(300, random_state=0), 0.99),
        (TwoLayerRegressor, wave, 0.98),
        (TwoLayerClassifier, datasets.load_wine, 0.95),
        (TwoLayerClassifier, lambda **_: datasets.make_circles(200, noise=0.05, random_state=0), 0.9),
    ],
    ids=["diabetes", "friedman", "wave", "wine", "circles"],
)
def test_defaults_generalise_on_raw_data(kind, load, least):
    X, X_test, y, y_test = train_test_split(*load(return_X_y=True), random_state=0)
    assert kind().fit(X, y).score(X_test, y_test) > least


def test_the_default_does_not_fit_noise():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((200, 5)), rng.standard_normal(200)
    assert TwoLayerRegressor().fit(X, y).predict(rng.standard_normal((500, 5))).var() < 0.05


def test_few_rows_choose_their_penalty_on_repeated_folds():
    X, X_test, y, y_test = train_test_split(*datasets.load_linnerud(return_X_y=True), random_state=1)
    chosen, fixed = (TwoLayerRegressor(alpha=alpha).fit(X, y) for alpha in ("auto", 1e-3))
    assert chosen.cv_errors_.shape[1] == 8 and chosen.alpha_ >= 0.1
    assert 1 - chosen.score(X_test, y_test) < (1 - fixed.score(X_test, y_test)) / 2
    assert TwoLayerRegressor().fit(*bent(24, noise=0)).score(*bent(noise=0, seed=1)) > 0.97


def test_the_default_fit_ends_once_it_has_settled_and_says_so():
    X, X_test, y, y_test = train_test_split(
        *datasets.make_friedman3(3000, noise=0.1, random_state=0), random_state=0
    )
    model = TwoLayerRegressor().fit(X, y)
    result = model.result_
    assert model.score(X_test, y_test) > 0.88
    assert (result.stopped_by, result.converged) == ("settled", False)
    assert 0.05 < result.gap < 1 and np.isfinite(result.history.gap).sum() <= 3


def test_a_tighter_tol_is_met():
    result = TwoLayerRegressor(tol=0.01).fit(*bent()).result_
    assert result.converged and result.gap <= 0.01


def test_the_search_leaves_out_rows_that_the_last_fit_uses(monkeypatch):
    sizes, objective = [], mk.objective
    monkeypatch.setattr(_folds, "_MOST_ROWS", 40)
    monkeypatch.setattr(
        mk, "objective", lambda name, **data: sizes.append(len(data["y"])) or objective(name, **data)
    )
    assert TwoLayerRegressor().fit(*bent(200)).score(*bent(seed=1)) > 0.95
    assert sizes == [40, 40, 200]


def test_four_rows_are_enough_for_xor():
    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "differ", "differ", "same"]
    assert TwoLayerClassifier().fit(X, y).predict(X).tolist() == y


ACTIVATIONS = [
    ("relu", lambda z: z * (z > 0)),
    ("leaky_relu", lambda z: np.where(z > 0, z, z / 100)),
    ("softplus", lambda z: np.log1p(np.exp(z))),
    ("sigmoid", lambda z: 1 / (1 + np.exp(-z))),
    ("tanh", np.tanh),
    (np.sin, np.sin),
]


@pytest.mark.parametrize(("activation", "function"), ACTIVATIONS)
def test_plain_matrices_give_the_predictions_and_the_value(activation, function):
    X, y = bent()
    X, y = X * [1e3, 1e-3] + [5e3, 1], 50 * y
    model = TwoLayerRegressor(alpha=1e-2, activation=activation).fit(X, y)
    (inner, outer), (biases, offset) = model.coefs_, model.intercepts_
    predicted = (function(X @ inner + biases) @ outer + offset)[:, 0]
    assert inner.shape == (2, model.n_neurons_)
    assert_allclose(model.predict(X), predicted, rtol=1e-10)
    value = (np.mean((predicted - y) ** 2) + 1e-2 * np.abs(outer).sum() ** 2) / 2 / y.var()
    assert value == pytest.approx(model.result_.value, rel=1e-6)


def test_the_default_tol_is_within_a_percent_of_the_optimum():
    X, y = datasets.make_friedman1(100, noise=1, random_state=0)
    loose, tight = (TwoLayerRegressor(alpha=1e-3, **tol).fit(X, y).result_ for tol in ({}, {"tol": 3e-3}))
    assert loose.value < 1.01 * tight.lower_bound


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_more_features_than_rows_keep_the_optimum(activation):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((8, 20)), rng.standard_normal(8)
    inputs, targets = np.c_[(X - X.mean(0)) / X.std(0), np.ones(8)], (y - y.mean()) / y.std()
    objective = mk.objective("least_squares", X=inputs, y=targets, activation=activation)
    problem = mk.Problem(objective, mk.manifold("sphere", ambient_dim=21), mk.SquaredTV(0.1))
    result = TwoLayerRegressor(alpha=0.1, activation=activation, tol=1e-3).fit(X, y).result_
    scored = mk.certify(problem, result.positions, result.weights)
    assert scored.value == pytest.approx(mk.solve(problem, seed=0).value, rel=1e-3)


def test_several_outputs_of_different_scales():
    X, y = bent(noise=0)
    Y = np.c_[1e9 * y, np.full(60, 7.0), 1e-9 * X[:, 0]]
    predicted = TwoLayerRegressor(alpha=1e-4).fit(X, Y).predict(X)
    assert (np.abs(predicted - Y).max(axis=0) <= 0.03 * np.ptp(Y, axis=0)).all()


@pytest.mark.parametrize("level", [0.0, 0.1])
def test_a_constant_target_needs_no_neuron(level):
    model = TwoLayerRegressor().fit(bent()[0], np.full(60, level))
    assert model.n_neurons_ == 0
    assert_array_equal(model.predict([[9, 9]]), [level])


def test_constant_features_give_the_class_frequencies():
    model = TwoLayerClassifier(alpha=1e-6, tol=1e-6).fit(np.ones((10, 2)), list("aaaaabbbcc"))
    assert_allclose(model.predict_proba([[1, 1]]), [[0.5, 0.3, 0.2]], atol=1e-3)


@pytest.mark.parametrize("alpha", ["auto", "cv"])
def test_weights_are_repeated_rows_in_any_order_and_unit(alpha):
    (X, y), rng = bent(), np.random.default_rng(1)
    counts = rng.integers(0, 4, len(y))
    rows = rng.permutation(np.repeat(np.arange(len(y)), counts))
    model = TwoLayerRegressor(alpha=alpha, alphas=[1e-2, 1e-3], cv=2)
    weighted = clone(model).fit(X, y, sample_weight=counts / 7)
    assert_array_equal(weighted.predict(X), model.fit(X[rows], y[rows]).predict(X))


@pytest.mark.parametrize("unit", [1e-200, 1e-30, 1e30, 1e200])
def test_units_and_constant_columns_do_not_matter(unit):
    X, y = bent()
    model, raw = TwoLayerRegressor(alpha=1e-3), np.c_[X * [unit, 1] + [0, 273.15], np.full(60, 0.1)]
    clean = model.fit(X, y).predict(X)
    assert_allclose(model.fit(raw, y / unit).predict(raw) * unit, clean, rtol=1e-9)


def test_sparse_features_are_the_dense_ones():
    X, y = bent()
    model, stored = TwoLayerRegressor(alpha=1e-3), sparse.coo_array(X)
    assert_allclose(clone(model).fit(stored, y).predict(stored), model.fit(X, y).predict(X), rtol=1e-12)


def test_data_frames_and_string_labels():
    pd = pytest.importorskip("pandas")
    iris = datasets.load_iris(as_frame=True)
    labels = pd.Series(iris.target_names[iris.target], dtype="category")
    model = pickle.loads(pickle.dumps(TwoLayerClassifier(alpha=1e-3).fit(iris.data, labels)))
    assert model.classes_.tolist() == ["setosa", "versicolor", "virginica"]
    assert model.feature_names_in_.tolist() == iris.feature_names
    assert np.mean(model.predict(iris.data) == labels) > 0.95
    assert np.isfinite(model.predict_log_proba(iris.data * 1e6)).all()
    with pytest.raises(ValueError, match="feature names"):
        model.predict(iris.data.iloc[:, ::-1])


def test_a_class_of_one_row_survives_the_folds():
    X, y = bent()
    labels = np.where(np.arange(60) == 0, 2, y > 3.5)
    assert TwoLayerClassifier().fit(X, labels).predict_proba(X).shape == (60, 3)


def test_pipeline_and_grid_search():
    pipeline = make_pipeline(RobustScaler(), TwoLayerRegressor())
    search = GridSearchCV(pipeline, {"twolayerregressor__alpha": [10.0, 1e-3]}, cv=2).fit(*bent())
    assert search.best_params_ == {"twolayerregressor__alpha": 1e-3}
    assert search.score(*bent(noise=0, seed=1)) > 0.99


@pytest.fixture
def solves(monkeypatch):
    """The options and the result of every call of `solve`."""
    calls, solve = [], mk.solve

    def recorded(problem, **options):
        calls.append((options, solve(problem, **options)))
        return calls[-1][1]

    monkeypatch.setattr(mk, "solve", recorded)
    return calls


def test_the_path_is_warm_started_and_scored_on_held_out_rows(solves):
    X, y = bent()
    model = TwoLayerRegressor(alpha="cv", alphas=[1e-3, 1.0], cv=TimeSeriesSplit(2)).fit(X, y)
    assert (model.alphas_.tolist(), model.alpha_) == ([1.0, 1e-3], 1e-3)
    assert [options["init"] for options, _ in solves[:4]] == [None, None, solves[0][1], solves[1][1]]
    network, inputs = solves[2][1], np.c_[(X - X.mean(0)) / X.std(0), np.ones(60)]
    misfit = np.maximum(inputs @ network.positions.T, 0) @ network.weights - (y - y.mean()) / y.std()
    assert model.cv_errors_[1, 0] == pytest.approx(np.mean(misfit[20:40] ** 2), rel=1e-5)


def test_cross_validation_follows_the_noise():
    quiet, noisy = (TwoLayerRegressor(alpha="cv", cv=2).fit(*bent(noise=s)).alpha_ for s in (0.02, 2.0))
    assert quiet < noisy / 10


def test_max_time_covers_the_search(solves, monkeypatch):
    monkeypatch.setattr(deadline, "clock", lambda: 100.0 * len(solves))
    with pytest.warns(mk.ConvergenceWarning, match="max_time after comparing 2 values of alpha") as caught:
        model = TwoLayerRegressor(alpha="cv", cv=2, max_time=750).fit(*bent())
    assert caught[-1].filename == __file__
    assert [options["max_time"] for options, _ in solves] == pytest.approx([500, 400, 300, 200, 100, 250])
    assert model.score(*bent()) > 0.5


def test_every_fit_of_a_search_may_show_progress(solves):
    for shown in (True, False):
        solves.clear()
        TwoLayerRegressor(alphas=[0.1], progress=shown).fit(*bent())
        assert {options["progress"] for options, _ in solves} == {shown}


@pytest.mark.parametrize("options", [{}, {"alpha": "cv", "cv": 3}, {"alpha": "cv", "cv": GroupKFold(2)}])
@pytest.mark.parametrize("kind", [TwoLayerRegressor, TwoLayerClassifier])
def test_groups_are_held_out_whole(kind, options, monkeypatch):
    X, y = bent()
    groups = np.array(list("abc"))[np.arange(60) % 3]
    X[:, 1] = np.arange(60) % 3
    seen, objective = [], mk.objective
    monkeypatch.setattr(mk, "objective", lambda name, **data: seen.append(data) or objective(name, **data))
    kind(alphas=[0.1], **options).fit(X, y > 3.5, groups=groups)
    assert len(seen) > 2
    for data in seen[:-1]:
        trained = data["X"] if data["sample_weight"] is None else data["X"][data["sample_weight"] > 0]
        assert set(np.unique(trained[:, 1], return_counts=True)[1]) == {20}
        assert len(trained) < 60


@pytest.mark.parametrize("groups", [[0, 1], np.zeros(60), [np.nan, 1] * 30, [None, "a"] * 30])
def test_bad_groups_are_named(groups):
    with pytest.raises(ValueError, match="groups"):
        TwoLayerRegressor().fit(*bent(), groups=groups)


def clipped_in_place(z):
    z[z > 0.5] = 0.5
    return z


@pytest.mark.parametrize("activation", ["tanh", clipped_in_place])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_fitted_network_survives_pickling_and_set_params(activation, is_old):
    X, y = bent()
    model = TwoLayerRegressor(alpha=1e-3, activation=activation).fit(X, y)
    expected = model.predict(X)
    assert model.score(X, y) > 0.8
    if is_old:
        del model._fitted_activation
    restored = pickle.loads(pickle.dumps(model)).set_params(activation="relu")
    assert_array_equal(restored.predict(X), expected)
    assert_array_equal(X, bent()[0])
    assert_array_equal(restored.fit(X, y).predict(X), clone(restored).fit(X, y).predict(X))


@pytest.mark.parametrize("alpha", ["auto", "cv"])
def test_ctrl_c_ends_the_search_and_leaves_a_network(alpha, monkeypatch):
    scored, error, calls = [], Trainer.error, itertools.count(1)
    monkeypatch.setattr(Trainer, "error", lambda *given: scored.append(given) or error(*given))

    def activation(z):
        if len(scored) == 24 and next(calls) == 10:  # inside the first fit at the fourth penalty
            raise KeyboardInterrupt
        return np.tanh(z)

    model = TwoLayerRegressor(alpha=alpha, cv=4, activation=activation)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*bent())
    assert model.cv_errors_.shape == (3, 4) and model.result_.stopped_by == "interrupt"
    assert model.score(*bent()) > 0.5


@pytest.mark.parametrize("alpha", ["auto", "cv", 1e-3])
@pytest.mark.parametrize("call", [30, 300])
@pytest.mark.parametrize(
    "job",
    [
        lambda model, X, y: cross_val_score(model, X, y),
        lambda model, X, y: GridSearchCV(model, {"tol": [0.05, 0.02]}).fit(X, y),
        lambda model, X, y: cross_val_score(make_pipeline(RobustScaler(), model), X, y),
    ],
    ids=["cross_val_score", "GridSearchCV", "Pipeline"],
)
def test_ctrl_c_stops_the_job_around_a_fit(job, call, alpha):
    calls = itertools.count(1)

    def activation(z):
        if next(calls) == call:
            raise KeyboardInterrupt
        return np.tanh(z)

    with pytest.raises(KeyboardInterrupt):
        job(TwoLayerRegressor(alpha=alpha, activation=activation), *bent())


@pytest.mark.parametrize(
    "form", ["s", "ms", "us", "ns", "zoned", "durations", "text", "objects", "categories"]
)
def test_dates_and_text_are_not_read_as_numbers(form):
    pd = pytest.importorskip("pandas")
    X, y = bent()
    days = pd.Series(pd.date_range("2020-01-01", periods=60))
    text = days.dt.strftime("%Y%m%d")
    column = {
        **{unit: days.dt.as_unit(unit) for unit in ("s", "ms", "us", "ns")},
        "zoned": days.dt.tz_localize("UTC"),
        "durations": days - days[0],
        "text": text,
        "objects": text.astype(object),
        "categories": text.astype("category"),
    }[form]
    model = TwoLayerRegressor(alpha=1e-2).fit(pd.DataFrame({"day": X[:, 0]}), y)
    for call in (
        lambda X: clone(model).fit(X, y),
        lambda X: TwoLayerClassifier().fit(X, y > 3),
        model.predict,
    ):
        with pytest.raises(TypeError, match="column 'day' of X must be an array of real numbers"):
            call(pd.DataFrame({"day": column}))
        for bare in (column.to_numpy()[:, None], [[entry] for entry in column]):
            with pytest.raises(TypeError, match="X must be an array of real numbers"):
                call(bare)
    with pytest.raises(TypeError, match="y must be an array of real numbers"):
        clone(model).fit(X, column)


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0},
        {"alpha": "best"},
        {"alphas": [1, -1]},
        {"activation": "logistic"},
        {"cv": 1},
        {"cv": 61, "alpha": "cv"},
        {"cv": [], "alpha": "cv"},
        {"tol": -1},
        {"max_time": 0},
        {"random_state": "seed"},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        TwoLayerRegressor(**options).fit(*bent())


def test_bad_data_is_named():
    (X, y), model = bent(), TwoLayerRegressor()
    with pytest.raises(ValueError, match="sample_weight must be non-negative"):
        model.fit(X, y, sample_weight=y - 3.5)
    with pytest.raises(ValueError, match="X has masked entries"):
        model.fit(np.ma.masked_less(X, 0), y)
    with pytest.raises(ValueError, match="y has missing labels"):
        TwoLayerClassifier().fit(X, ["a", None] * 30)
    with pytest.raises(MemoryError, match=r"X of shape .* GB"):
        model.fit(sparse.coo_array((10**7, 10**7)), y)
    with pytest.raises(MemoryError, match=r"y of shape .* GB"):
        model.fit(X, np.broadcast_to(1.0, (60, 10**12)))


def test_a_nan_among_text_labels_is_not_a_class():
    with pytest.raises(ValueError, match="y has missing labels"):
        TwoLayerClassifier().fit(np.eye(3), ["a", "b", np.nan])


def test_weights_whose_sum_overflows():
    X, y = (np.repeat(array, 2, axis=0) for array in bent())
    huge = TwoLayerRegressor(alpha=0.01).fit(X, y, sample_weight=1e308)
    assert_array_equal(huge.predict(X), TwoLayerRegressor(alpha=0.01).fit(X, y).predict(X))


def test_a_failed_fit_keeps_the_earlier_network():
    X = np.random.default_rng(0).standard_normal((20, 3))
    model = TwoLayerRegressor().fit(X, X[:, 0])
    before = model.predict(X)
    with pytest.raises(ValueError, match="sample_weight"):
        model.fit(X[:, :2], X[:, 0], sample_weight=-np.ones(20))
    assert model.n_features_in_ == 3 and np.array_equal(model.predict(X), before)
