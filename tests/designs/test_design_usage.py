"""What a user does with `optimal_design`: names, levels, run sheets, other designs, and bad input."""

import itertools

import numpy as np
import pytest
from design_models import emax, grid, linear, moment_matrix, polynomial, quadratic, variances

import mfldkit as mk

THETA = {"e0": 0, "top": 0.5, "ed50": 25}


def named_emax(x, theta):
    return theta["e0"] + theta["top"] * x["dose"] / (theta["ed50"] + x["dose"])


@pytest.fixture(scope="module")
def doses():
    return mk.optimal_design(named_emax, {"dose": (0, 150)}, theta=THETA, seed=0)


@pytest.fixture(scope="module")
def square():
    return mk.optimal_design(quadratic, [(-1, 1)] * 2, factors=["a", "<b>"], seed=0)


def d_information(points, weights):
    return np.linalg.det(moment_matrix(quadratic, points, weights)) ** (1 / 6)


def test_names_reach_the_tables(doses, square):
    assert (doses.factors, doses.parameters) == (("dose",), ("e0", "top", "ed50"))
    assert "18.75" in repr(doses) and "proven" in repr(doses)
    assert "&lt;b&gt;" in square._repr_html_() and "<b>" not in square.round(9)._repr_html_()


def test_frames_go_out_and_come_back(doses):
    pytest.importorskip("pandas")
    frame, sheet = doses.to_frame(), doses.round(10)
    assert list(frame) == ["dose", "weight"] and list(sheet.to_frame()) == ["dose", "runs"]
    assert doses.efficiency(frame) == pytest.approx(1)
    assert doses.efficiency(sheet.to_frame()) == pytest.approx((27 * 0.4 * 0.3 * 0.3) ** (1 / 3))
    assert doses.efficiency(frame["dose"]) == pytest.approx(1)


def test_a_factor_called_weight_keeps_its_column():
    design = mk.optimal_design(polynomial(1), {"weight": (50, 90)}, seed=0)
    assert "design weight" in repr(design)
    assert design.efficiency({"weight": [50, 90]}) == pytest.approx(1)


@pytest.mark.parametrize(
    "theta",
    [(0, 0.5, 25), np.array([0, 0.5, 25], ">f4"), np.array([0, 9, 0.5, 9, 25])[::2], [[0, 0.5, 25]]],
    ids=["tuple", "big-endian float32", "strided", "one sample"],
)
def test_theta_in_any_form(theta, doses):
    design = mk.optimal_design(emax, np.array([[0, 150]]), theta=theta, seed=0)
    np.testing.assert_array_equal(design.points, doses.points)


def test_prior_samples_as_a_frame_or_mapping():
    pandas = pytest.importorskip("pandas")
    prior = {**THETA, "ed50": [5, 25, 80]}
    values = [
        mk.optimal_design(model, {"dose": (0, 150)}, theta=theta, seed=0).value
        for model, theta in [
            (named_emax, prior),
            (named_emax, pandas.DataFrame(prior)),
            (emax, [[0, 0.5, 5], [0, 0.5, 25], [0, 0.5, 80]]),
        ]
    ]
    assert np.ptp(values) < 1e-9


def test_a_model_that_changes_its_arguments(doses):
    def careless(x, theta):
        mean = emax(x, theta)
        x[:], theta[:] = 0, 0
        return mean

    assert mk.optimal_design(careless, (0, 150), theta=[0, 0.5, 25], seed=0).value == pytest.approx(
        doses.value
    )


def test_interest_by_name():
    options = {"theta": THETA, "criterion": "Ds", "seed": 0}
    design = mk.optimal_design(named_emax, {"dose": (0, 150)}, interest="ed50", **options)
    np.testing.assert_allclose(design.weights, [0.25, 0.5, 0.25], rtol=1e-5)


def test_labels_and_numeric_levels():
    def regressors(x):
        return np.column_stack([x["resin"] == "old", x["resin"] == "new", x["rpm"], x["rpm"] ** 2])

    design = mk.optimal_design(regressors, {"resin": ["old", "new"], "rpm": [100, 200, 450, 500]}, seed=0)
    assert set(design.points[:, 1]) <= {100, 200, 450, 500} and "new" in repr(design)
    table = np.array([[old, 1 - old, rpm, rpm**2] for old in (1, 0) for rpm in (100, 200, 450, 500)], float)
    weights = np.full(8, 1 / 8)
    for _ in range(3000):
        weights *= variances(lambda rows: rows, table, table.T @ (weights[:, None] * table)) / 4
    runs = list(itertools.product(["old", "new"], [100, 200, 450, 500]))
    assert design.efficiency(runs, weights) == pytest.approx(1, abs=1e-6)
    assert design.efficiency(design.points, design.weights) == pytest.approx(1)
    with pytest.raises(ValueError, match="'wax' for resin"):
        design.efficiency([("wax", 100)])


def test_a_mixture_with_a_process_factor():
    space = {("a", "b", "c"): mk.manifold("simplex", components=3), "heat": (20, 80)}
    design = mk.optimal_design(lambda x: np.hstack([x[:, :3], x[:, :3] * x[:, 3:]]), space, seed=0)
    assert design.points.tolist() == sorted(
        [*corner, heat] for corner in np.eye(3).tolist() for heat in (20, 80)
    )


@pytest.mark.parametrize("n_runs", [6, 7, 9, 10, 13, 40, 1001, 10**9])
def test_rounding_reports_its_true_loss(square, n_runs):
    sheet = square.round(n_runs)
    assert sheet.counts.sum() == n_runs and sheet.counts.min() >= 1
    efficiency = d_information(sheet.points, sheet.counts) / d_information(square.points, square.weights)
    assert sheet.efficiency_lost == pytest.approx(1 - efficiency, abs=1e-10)
    assert efficiency >= 1 - 9 / (2 * n_runs)


def test_rounding_finds_the_best_counts_of_a_small_case():
    design = mk.optimal_design(polynomial(3), (0, 2), criterion="A", seed=0)
    counts = [row for row in itertools.product(range(1, 9), repeat=4) if sum(row) == 11]
    best = min(
        counts, key=lambda row: np.linalg.inv(moment_matrix(polynomial(3), design.points, row)).trace()
    )
    assert design.round(11).counts.tolist() == list(best)


def test_efficiency_of_the_users_own_design(square):
    own = grid([(-1, 1)] * 2, 4)
    expected = d_information(own, np.ones(16)) / d_information(square.points, square.weights)
    assert square.efficiency(own) == pytest.approx(expected, rel=1e-10)
    assert square.efficiency(2 * square.points, square.weights) == pytest.approx(2 ** (16 / 6))


def test_sensitivity_of_d_is_the_scaled_variance(square):
    points = grid([(-1, 1)] * 2, 11)
    expected = variances(quadratic, points, moment_matrix(quadratic, square.points, square.weights)) / 6
    np.testing.assert_allclose(square.sensitivity(points), expected, rtol=1e-10)


@pytest.mark.parametrize("options", [{"criterion": "E"}, {"criterion": "c", "c": [1, 0.5, 0.25]}])
def test_sensitivity_certifies_an_optimum_that_is_not_smooth(options):
    design = mk.optimal_design(polynomial(2), (-3, 3), seed=0, **options)
    assert design.sensitivity(np.linspace(-3, 3, 2001)).max() <= 1 + 1e-5
    np.testing.assert_allclose(design.sensitivity(design.points), 1, atol=1e-5)


def test_augmenting_fills_in_what_is_missing():
    design = mk.optimal_design(polynomial(2), (-1, 1), seed=0)
    more = design.augment([-1, -1, -1, -1, 1, 1], 6)
    assert more.points.tolist() == [[0], [1]]
    assert more.round(6).counts.tolist() == [4, 2]
    assert more.value == pytest.approx(design.value)
    assert design.augment([-1, 1], 1).round(1).runs.tolist() == [[0]]
    with pytest.raises(ValueError, match="n_runs must be 6"):
        more.round(7)


def test_augmenting_by_the_equivalence_theorem(square):
    made = np.random.default_rng(0).uniform(-1.2, 1.2, (7, 2))
    more = square.augment(made, 5)
    matrix = moment_matrix(quadratic, np.vstack([made, more.points]), np.append(np.ones(7), 5 * more.weights))
    level = more.weights @ variances(quadratic, more.points, matrix)
    assert np.abs(more.points).max() <= 1
    assert variances(quadratic, grid([(-1, 1)] * 2, 101), matrix).max() <= level * (1 + 1e-6)
    assert more.value == pytest.approx(-np.linalg.slogdet(matrix)[1])


def test_smoothing_leaves_no_dust_in_the_table():
    more = mk.optimal_design(polynomial(2), (-1, 1), criterion="E", seed=0).augment([1, 1], 8)
    assert more.points.tolist() == [[-1], [0]]
    np.testing.assert_allclose(more.weights, [0.25, 0.75], rtol=1e-5)


def test_augmenting_twice_counts_every_run():
    first = mk.optimal_design(polynomial(2), (-1, 1), seed=0).augment([-1, -1], 2)
    assert first.augment([0, 1], 2).round(2).runs.tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": [1, 2]}, "model must be a function"),
        ({"model": lambda x, t: t[0]}, "model must return one number for each row"),
        ({"model": lambda x, t: 1j * emax(x, t)}, "model must return real numbers"),
        ({"model": lambda x, t: t[0] + t[1] * x}, r"theta\[2\] has no effect"),
        ({"space": (150, 0)}, "lower below upper"),
        ({"space": {"dose": (0, np.inf)}}, r"space\['dose'\] must be finite"),
        ({"space": []}, "at least one factor"),
        ({"space": 3}, "space must give each factor"),
        ({"space": {"dose": [[0], [1]]}}, r"space\['dose'\] must have numbers or labels"),
        ({"theta": [0, np.nan, 1]}, "theta must be finite"),
        ({"theta": []}, "at least one parameter"),
        ({"theta": {"a": [1, 2], "b": [1, 2, 3]}}, "same number of prior samples"),
        ({"theta": None, "family": "poisson"}, "family needs theta"),
        ({"family": "cauchy"}, "family must be one of"),
        ({"criterion": "Z"}, "criterion must be one of"),
        ({"criterion": "c"}, "needs c"),
        ({"c": [1, 0, 0], "criterion": "I"}, "c does not apply to criterion 'I'"),
        ({"criterion": "c", "c": [1, 0]}, "c must have an entry for each of 3"),
        ({"criterion": "c", "c": [0, 0, 0]}, "c must not be zero"),
        ({"criterion": "Ds", "interest": [3]}, "interest must hold indices below 3"),
        ({"criterion": "Ds", "interest": [1, 1]}, "only once"),
        ({"criterion": "Phi_p", "power": -1}, "power must be positive"),
        ({"criterion": "L", "moments": -np.eye(3)}, "positive semi-definite"),
        ({"criterion": "L", "moments": np.tri(3)}, "symmetric"),
        ({"criterion": "L", "moments": np.eye(2)}, r"moments must have shape \(3, 3\)"),
        ({"prior_weights": [1, 2]}, "prior_weights has 2 entries"),
        ({"prior_weights": [-1]}, "non-negative"),
        ({"parameters": ["a", "a", "b"]}, "parameters must give 3 different names"),
        ({"factors": ["a", "b"]}, "factors must give 1"),
        ({"tol": 0}, "tol must be positive"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mk.optimal_design(**{"model": emax, "space": (0, 150), "theta": [0, 0.5, 25], **arguments})


def test_too_many_parameters_are_refused():
    with pytest.raises(ValueError, match="at most 300"):
        mk.optimal_design(linear, [(0, 1)] * 400)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda design: design.round(2.5), "n_runs must be an integer"),
        (lambda design: design.efficiency([[1, 2], [3, 4]]), "points must have a row of 1"),
        (lambda design: design.efficiency([1, 2], [1]), "weights has 1 entries"),
        (lambda design: design.efficiency([]), "at least one point"),
        (lambda design: design.efficiency({"time": [1]}), "no column 'dose'"),
        (lambda design: design.augment([1, np.nan], 3), "runs must be finite"),
        (lambda design: design.augment([1], 0), "n_runs must be at least 1"),
    ],
)
def test_bad_arguments_of_methods_are_named(doses, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(doses)


@pytest.mark.parametrize("levels", [[0, 1, 2, 5, 10], {0, 1, 2, 5, 10}, np.array([0, 1, 2, 5, 10])])
def test_levels_alone_are_a_space(levels):
    design = mk.optimal_design(lambda x: x ** [0, 1, 2], levels, seed=0)
    assert design.points[:, 0].tolist() == [0, 5, 10]
    assert design.weights == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": lambda mean: -mean}, r"^family must give a finite weight.*at the point"),
        ({"family": lambda mean: mean[:1].ravel()}, r"^family must give a weight for each"),
        ({"space": {("a", "b"): (0, 1)}}, r"^the keys of space"),
        ({"space": {"a": ["x", "x"]}}, r"^space\['a'\] must have one or more distinct levels"),
        ({"space": {"a": []}}, r"^space\['a'\] must have one or more distinct levels"),
        ({"model": lambda x: np.log(x - 0.5), "theta": None}, r"^model returned nan at the point"),
        ({"model": lambda x: np.ones((1, 2)), "theta": None}, r"^model must return one row for each point"),
        ({"model": lambda x: x[:, 0], "theta": None}, r"^without theta, model must return shape"),
    ],
)
def test_errors_name_the_argument_at_fault(options, message):
    given = {"model": lambda x, p: p[0] + p[1] * x[:, 0], "space": (0, 1), "theta": [1, 2]}
    with pytest.raises(ValueError, match=message):
        mk.optimal_design(**given | options)


def test_a_familys_weight_may_be_negative_just_outside_the_space():
    triangle = mk.manifold("polytope", [0, 0], [1, 1], [[-1, 1]], [0])
    design = mk.optimal_design(
        lambda x, p: x @ p, triangle, theta=[1, -1], family=lambda m: m + 1e-12, seed=0
    )
    # On the edge x = 1, det M is in proportion to (1 − y) y².
    assert design.points == pytest.approx(np.array([[1, 0], [1, 2 / 3]]), abs=1e-4)


def test_a_users_own_error_keeps_its_text():
    def model(x):
        if len(x) > 10:
            raise ValueError("regressors are only tabulated for ten points")
        return linear(x)

    with pytest.raises(ValueError, match=r"^regressors are only tabulated for ten points"):
        mk.optimal_design(model, (0, 1))


def test_a_designs_methods_name_the_model_too(doses):
    with pytest.raises(ValueError, match=r"^model or its derivative in theta returned .* \[-25\.0\]"):
        doses.efficiency([-25, 0, 150])


def test_an_unrelated_levels_attribute_does_not_make_a_space_categorical():
    class Contoured(type(mk.manifold("box", 0, 1))):
        levels = ("low", "high")

    design = mk.optimal_design(polynomial(2), Contoured(0, 3), seed=0)
    assert design.points[:, 0].tolist() == [0, 1.5, 3] and "low" not in repr(design)


@pytest.mark.parametrize(
    ("model", "theta"),
    [
        (lambda x: np.column_stack([linear(x), 2 * x]), None),
        (lambda x: np.column_stack([0 * x, x, linear(x), 1 - x]), None),
        (lambda x, theta: theta[0] + theta[1] * theta[2] * x[:, 0], [1, 2, 3]),
    ],
)
def test_predictions_are_estimable_with_redundant_parameters(model, theta):
    design = mk.optimal_design(model, (0, 1), theta=theta, criterion="I", seed=0)
    assert design.points[:, 0].tolist() == [0, 1]
    assert design.value == pytest.approx(4 / 3)
