"""Regression tests for inputs on which rounding or incorrect parsing could change a label."""

import pickle
import re
from decimal import Decimal

import numpy as np
import pytest
import sage.all as sage
from sage.all import QQ, oo
from scipy import sparse
from scipy.io import savemat
from sklearn import svm
from sklearn.datasets import load_breast_cancer, load_iris, make_moons

from sage_svm import (
    ClassificationProblem,
    ConvergenceError,
    GaussianKernel,
    LinearKernel,
    NoveltyProblem,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SigmoidKernel,
    SymbolicKernel,
    blobs,
    limits,
    load_model,
    moons,
    read_data,
    tune,
)
from sage_svm.estimators import SVC, NuSVC, OneClassSVM
from sage_svm.models.base import Model
from sage_svm.solvers.dual_qp import DualQP

MOONS = make_moons(200, noise=0.35, random_state=0)
IRIS, SPECIES = load_iris(return_X_y=True)


def to_floats(values):
    return np.array(list(values), float)


def insert_outlier(X, value):
    X = X.copy()
    X[0, 0] = value
    return X


def test_bias_ignores_multiplier_within_rounding_error_of_bound():
    y = np.array([-1, -1, 1])
    upper, lower = np.array([0, 0, 0.1 + 0.2]), np.array([-0.1, -0.2, 0])
    qp = DualQP(np.arange(3), y, -1.0 * y, lower, upper, np.zeros(3, int), np.zeros(1))
    z, gradient = np.array([-0.1, -0.2, 0.3]), np.array([1, 1.25, -0.5])
    assert qp.compute_multiplier_bounds(z, gradient) == [(0.5, 0.5)]
    assert qp.compute_multiplier_intervals(
        z, gradient, qp.compute_multiplier_bounds(z, gradient)
    ) == [(-1, 0.5)]


def test_balanced_classes_are_separated_at_small_C():
    X, y = [[0], [0], [0], [2], [3], [3]], [0, 0, 0, 1, 1, 1]
    assert SVC(C=0.01).fit(X, y).predict(X).tolist() == y


def test_estimator_classifies_iris_at_small_C():
    petals = IRIS[:, 2:]
    assert SVC(C=0.01).fit(petals, SPECIES).score(petals, SPECIES) == 0.96


def test_tune_classifies_iris_at_small_C():
    problem = ClassificationProblem(IRIS[:, 2:], SPECIES, kernel=GaussianKernel())
    assert tune(problem, C=[0.01], gamma=["scale"], scale=None).best_score() > 0.9


@pytest.mark.parametrize("seed", range(6))
def test_non_unique_bias_matches_exact_interval(seed):
    rng = np.random.default_rng(seed)
    y = np.arange(1200) % 2
    X = rng.integers(0, 6, (1200, 3)) + y[:, None]
    weights = np.repeat(rng.integers(1, 4, 600), 2)
    problem = ClassificationProblem(X, y, 1e-5, LinearKernel(), sample_weight=weights)
    exact = problem.solve(exact=True)
    assert not exact.has_unique_bias()
    for solver in ("auto", "decomposition", "newton", "cvxopt"):
        model = problem.solve(solver=solver)
        assert to_floats(model.bias_interval()) == pytest.approx(to_floats(exact.bias_interval()))
        assert model.bounded_support() == exact.bounded_support()


@pytest.mark.parametrize("outlier_value", [9999, 999999, 10**9])
def test_novelty_labels_match_exact_solution_with_outlier(outlier_value):
    X = insert_outlier(IRIS, outlier_value)
    exact = NoveltyProblem(X, nu=0.5).solve(exact=True).predict(X)
    assert exact.count(-1) in (74, 75)
    assert NoveltyProblem(X, nu=0.5).solve().predict(X) == exact
    assert np.count_nonzero(OneClassSVM().fit(X).predict(X) != exact) == 0


@pytest.mark.parametrize("outlier_value", [999, 10**6, 10**9])
@pytest.mark.parametrize("gamma", [1, "scale"])
def test_cubic_kernel_matches_exact_solution_with_outlier(outlier_value, gamma, tmp_path):
    X, y = insert_outlier(IRIS[50:], outlier_value), SPECIES[50:]
    problem = ClassificationProblem(X, y, nu=0.5, kernel=PolynomialKernel(3, gamma))
    exact = problem.solve(exact=True)
    expected = to_floats(exact.decision_function(X) / exact.rho())
    problem.solve().save(tmp_path / "m")
    model = load_model(tmp_path / "m")
    fitted = pickle.loads(pickle.dumps(NuSVC(kernel="poly", gamma=gamma, coef0=1).fit(X, y)))
    for candidate in (model, fitted.to_sage(X, y)):
        assert to_floats(candidate.decision_function(X) / candidate.rho()) == pytest.approx(
            expected, 5e-3, 5e-3
        )
    assert fitted.decision_function(X) == pytest.approx(expected, 5e-3, 5e-3)
    assert model.confusion_matrix(X, y) == exact.confusion_matrix()


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
def test_large_linear_fit_matches_exact_solution_with_outlier(container):
    X, y = blobs(5000)
    for label in (0, 1):  # the outlier is correctly classified, or constrains w
        X, y[0] = insert_outlier(X, 1e9), label
        exact = ClassificationProblem(X, y).solve(exact=True)
        fitted = SVC(kernel="linear").fit(container(X), y)
        expected = to_floats(exact.decision_function(X))
        assert fitted.decision_function(container(X)) == pytest.approx(expected, 1e-3, 3e-3)


def test_libsvm_export_rejects_linear_model_far_from_origin(tmp_path):
    X = np.array(blobs(40).X) + 1.7e9
    model = ClassificationProblem(X, blobs(40).y).solve()
    with pytest.raises(ValueError, match="centre and scale"):
        model.save(tmp_path / "m", format="libsvm")


@pytest.mark.parametrize("row_count", [200, 3000])
def test_zero_margin_error_reports_minimum_nu(row_count):
    X, y = make_moons(row_count, noise=0.35, random_state=0)
    problem = ClassificationProblem(X, y, nu=0.1)
    for solve in (problem.solve, lambda: NuSVC(nu=0.1, kernel="linear").fit(X, y)):
        with pytest.raises(ValueError, match="w is 0") as exception_info:
            solve()
        min_nu = float(re.search(r"above ([\d.]+\d)", str(exception_info.value))[1])
    assert problem.with_options(nu=min_nu).solve(exact=True).margin() > 0
    with pytest.raises(ValueError, match="w is 0"):
        problem.with_options(nu=min_nu - 0.001).solve(exact=True)


def test_duplicate_rows_with_opposite_labels_determine_minimum_nu():
    X, y = [[0], [0], [1], [2], [3], [4], [5], [6]], [0, 1, 0, 1, 0, 1, 0, 1]
    problem = ClassificationProblem(X, y, nu=0.25, kernel=GaussianKernel(1))
    for exact in (False, True):
        with pytest.raises(ValueError, match=r"above 0\.25,"):
            problem.solve(exact)
    assert problem.with_options(nu=0.26).solve().predict(X)[2:] == y[2:]


@pytest.mark.parametrize(
    ("data", "nu"), [(MOONS, 0.1), (load_breast_cancer(return_X_y=True), 0.02)]
)
def test_nu_svc_matches_exact_solution_with_tiny_margin(data, nu):
    exact = ClassificationProblem(*data, nu=nu, kernel=GaussianKernel()).solve(exact=True)
    assert 0 < float(exact.rho()) < 1e-7
    expected = to_floats(exact.decision_function(data[0])) / float(exact.rho())
    assert NuSVC(nu=nu).fit(*data).decision_function(data[0]) == pytest.approx(expected, 5e-3, 5e-3)


@pytest.mark.parametrize(
    ("X", "nu", "gamma"),
    [([[0], [1], [2]], 0.1, 0.1), (blobs(80).X, 0.02, 2), (blobs(700).X, 1e-3, 1)],
)
def test_all_interfaces_label_one_class_boundary_as_inlier(X, nu, gamma, tmp_path):
    problem = NoveltyProblem(X, nu, GaussianKernel(gamma))
    problem.solve().save(tmp_path / "m", format="libsvm")
    fitted = OneClassSVM(nu=nu, gamma=gamma).fit(X)
    expected = problem.solve(exact=True).predict(X)
    for model in (problem.solve(), load_model(tmp_path / "m"), fitted, fitted.to_sage(X)):
        assert list(model.predict(X)) == expected
        assert ((to_floats(model.decision_function(X)) >= 0) == np.equal(expected, 1)).all()


@pytest.mark.parametrize(
    "kernel", [LinearKernel(), GaussianKernel(0.3), PolynomialKernel(3)], ids=repr
)
@pytest.mark.parametrize(
    ("X", "y"),
    [([[-0.3], [0.3]], [7, 3]), ([[-0.3], [0.3]], [3, 7]), ([[-1], [1], [9]], [5, 3, 7])],
)
def test_all_interfaces_break_ties_towards_smaller_label(X, y, kernel, tmp_path):
    problem = ClassificationProblem(X, y, 10, kernel)
    problem.solve().save(tmp_path / "m", format="libsvm")
    fitted = SVC(C=10, kernel=problem.kernel()).fit(X, y)
    for model in (problem.solve(), problem.solve(True), load_model(tmp_path / "m"), fitted):
        assert list(model.predict([[0]])) == [3]


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_ties_on_integer_data_match_the_exact_solution(multiclass, tmp_path):
    rows = np.arange(13)[:, None] / 2
    for seed in range(120):
        rng = np.random.default_rng(seed)
        X, y = rng.integers(1, 6, (6, 1)), rng.permutation(6) % (2 + seed % 2)
        problem = ClassificationProblem(X, y, multiclass=multiclass)
        model, exact = problem.solve(), problem.solve(exact=True)
        assert model.predict(rows) == exact.predict(rows), seed
        assert model.confusion_matrix() == exact.confusion_matrix()
        if multiclass == "ovo":
            model.save(tmp_path / "m", format="libsvm")
            assert load_model(tmp_path / "m").predict(rows) == exact.predict(rows), seed


def test_one_vs_rest_ranking_matches_exact_solution_with_outlier():
    X = insert_outlier(IRIS[::5], 1e9)
    problem = ClassificationProblem(X, SPECIES[::5], 1, GaussianKernel(), multiclass="ovr")
    assert problem.solve().predict(X) == problem.solve(exact=True).predict(X)


@pytest.mark.parametrize(
    ("kernel", "outlier_value"),
    [(PolynomialKernel(), 999), (PolynomialKernel(2), 9999), (LinearKernel(), 1e7)],
)
def test_float_path_matches_exact_solution_or_raises(kernel, outlier_value):
    X, y = insert_outlier(MOONS[0].round(2), outlier_value), MOONS[1]
    problem = ClassificationProblem(X, y, kernel=kernel)
    for C_range in ((), (0.1, 10)):
        try:
            path = problem.path(*C_range, exact=False)
        except ConvergenceError as error:
            assert "KKT conditions of the path" in str(error)
            continue
        for piece in path.pieces()[::5]:
            left, right = piece.interval()
            C = float(min((left + right) / 2, left + 1))
            exact = problem.with_options(C=C).solve(exact=True)
            assert float(piece.bias().subs(C=C)) == pytest.approx(float(exact.bias()), abs=1e-4)
            assert path(C).predict(X) == exact.predict(X)


def test_ball_precision_increases_until_sign_is_determined():
    model = ClassificationProblem([[0], [3]], [-1, 1], oo, GaussianKernel(1)).solve(exact=True)
    rows = [[20], [-20], [1000], [-1000], [QQ(3) / 2], [QQ(3) / 2 + QQ(1) / 10**60]]
    assert model.predict(rows) == [1, -1, 1, -1, -1, 1]


def test_ball_precision_increases_until_one_vs_rest_maximum_is_determined():
    problem = ClassificationProblem(
        [[-3], [3], [0]], [0, 1, 2], oo, GaussianKernel(1), multiclass="ovr"
    )
    assert problem.solve(exact=True).predict([[-20], [20]]) == [0, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: sage.gcd(x[0], y[0]),
        lambda x, y: sage.lcm(x[0], y[0]),
        lambda x, y: 1 if x[0] == y[0] else 0,
        lambda x, y: x * y + (1 if x[0] == 37 == y[0] else 0),
        lambda x, y: x * y if x * y < 10**9 else 0,
        lambda x, y: max(x[0], y[0]),
        lambda x, y: min(x[0], y[0]),
        lambda x, y: sum(a == b for a, b in zip(x, y, strict=True)),
        lambda x, y: len({*x} & {*y}),
        lambda x, y: x[0].denominator() * y[0].denominator(),
    ],
)
def test_symbolic_kernel_rejects_function_without_closed_form(function):
    with pytest.raises(ValueError, match=r"no one formula|no formula|cannot use"):
        SymbolicKernel(function, 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: sage.exp(-((x - y).norm() ** 2) / 2),
        lambda x, y: sage.sqrt(1 + (x - y) * (x - y)) ** -1,
        lambda x, y: (sage.ZZ(1) + QQ(1) / 2 * x.dot_product(y)) ** sage.ZZ(2),
        lambda x, y: sage.ZZ(2) ** (x * y),
        lambda x, y: x * sage.matrix([[2, 1], [1, 2]]) * y,
        lambda x, y: sage.prod(1 + a * b for a, b in zip(x, y, strict=True)),
        lambda x, y: sum(x[j] * y[j] for j in range(2) if j != 1),
        lambda x, y: sage.vector([x[0], 1]) * sage.vector([y[0], 1]),
        lambda x, y: sage.tanh(0.5 * (x * y)) + sage.cos(x[0] - y[0]) + sage.log(2 + (x * y) ** 2),
        lambda x, y: sum(a + b - abs(a - b) for a, b in zip(x, y, strict=True)) / 2,
        lambda x, y: sage.e ** (x * y) + sage.pi * sage.arctan(x * y) + sage.RR(0.5) * (x * y),
    ],
)
def test_symbolic_kernel_matches_its_function(function):
    x, y = sage.vector([1, 2]), sage.vector([3, QQ(1) / 2])
    assert float(SymbolicKernel(function, 2)(x, y)) == pytest.approx(float(function(x, y)))


@pytest.mark.parametrize(
    "rows",
    [
        [sage.graphs.PathGraph(4), sage.graphs.CompleteGraph(4)],
        [{0: 5, 1: 6}, {0: 7, 1: 8}],
        [{1, 2}, {3, 4}],
        [sage.Set([1, 2]), sage.Set([3, 4])],
    ],
)
def test_numeric_kernel_rejects_objects_as_rows(rows):
    with pytest.raises(ValueError, match="not a row of numbers"):
        ClassificationProblem(rows, [0, 1])
    with pytest.raises(ValueError, match=r"not a row of numbers|no names"):
        ClassificationProblem([[0, 0], [1, 1]], [0, 1]).solve().predict(rows)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": PolynomialKernel(2, coef0=0), "C": 3},
        {"kernel": GaussianKernel(), "nu": 0.437},
        {"kernel": GaussianKernel(3), "C": oo},
        {"kernel": SymbolicKernel(lambda x, y: 1 / (1 + (x - y) * (x - y)), 2), "fit_bias": False},
        {"kernel": SigmoidKernel(1e-3, 0), "C": 1e-2},
    ],
    ids=str,
)
def test_explore_initialises_sliders_from_problem_options(options, monkeypatch, capsys):
    plotted_models = []
    monkeypatch.setattr(
        Model, "plot", lambda model: plotted_models.append(model) or sage.Graphics()
    )
    monkeypatch.setattr(sage.Graphics, "show", lambda self: None)
    X, y = moons(40)
    problem = ClassificationProblem(X, y, **options)
    problem.explore().update()
    if isinstance(options["kernel"], SigmoidKernel):
        assert not plotted_models and "not positive semidefinite" in capsys.readouterr().out
    else:
        assert (
            plotted_models[0].decision_function(X) - problem.solve().decision_function(X)
        ).norm() < 1e-9


def test_matlab_vector_without_labels_is_one_row(tmp_path):
    savemat(tmp_path / "row.mat", {"X": [[3.0, 4.0]]})
    assert read_data(tmp_path / "row.mat", False).X.tolist() == [[3, 4]]


def test_matlab_vector_with_one_label_is_one_row(tmp_path):
    savemat(tmp_path / "row.mat", {"X": [[3.0, 4.0]], "y": [[1]]})
    assert [array.tolist() for array in read_data(tmp_path / "row.mat")] == [[[3, 4]], [1]]


def test_matlab_vector_with_one_label_per_entry_is_one_column(tmp_path):
    savemat(tmp_path / "lists.mat", {"X": [3.0, 4.0], "y": [0, 1]})
    assert read_data(tmp_path / "lists.mat").X.tolist() == [[3], [4]]


def test_matlab_vector_with_label_file_is_one_column(tmp_path):
    savemat(tmp_path / "list.mat", {"X": [3.0, 4.0]})
    (tmp_path / "y.txt").write_text("0\n1\n")
    assert read_data(tmp_path / "list.mat", tmp_path / "y.txt").X.tolist() == [[3], [4]]


@pytest.mark.parametrize(
    ("value", "expected"), [(np.float32(0.1), QQ(1) / 10), (np.int64(2**60 + 1), 2**60 + 1)]
)
def test_sparse_entries_convert_to_exact_numbers_like_dense_ones(value, expected):
    problem = ClassificationProblem(sparse.csr_array(np.array([[1], [value]], type(value))), [0, 1])
    unpickled = pickle.loads(pickle.dumps(problem))
    assert problem.gram_matrix()[0, 1] == unpickled.gram_matrix()[0, 1] == expected


UNDERFLOWING_NUMBERS = ["1e-3000000", "-2.5E-400", "1.2345678901234567890123e-999999999"]


@pytest.mark.parametrize("number", UNDERFLOWING_NUMBERS)
@pytest.mark.parametrize(
    ("file_name", "template"), [("t.csv", "x,class\n1,a\n{},b\n"), ("t.svm", "1 1:1\n2 1:{}\n")]
)
def test_read_data_rejects_number_that_underflows(file_name, template, number, tmp_path):
    (tmp_path / file_name).write_text(template.format(number))
    with pytest.raises(ValueError, match=r"line [23].*underflows"):
        read_data(tmp_path / file_name)


@pytest.mark.parametrize("number", UNDERFLOWING_NUMBERS)
@pytest.mark.parametrize("number_type", [str, Decimal, sage.RR], ids=["str", "Decimal", "RR"])
def test_problem_rejects_number_that_underflows(number_type, number):
    value = number_type(number)
    with pytest.raises(ValueError, match=r"row 1.*underflows"):
        RegressionProblem([[1], [value]], [0, 1])


def test_read_data_accepts_tiny_float_and_zero_with_large_exponent(tmp_path):
    (tmp_path / "t.csv").write_text("x,class\n1e-300,a\n0e-400,b\n")
    assert read_data(tmp_path / "t.csv").X.tolist() == [[1e-300], [0]]


def test_zero_decision_function_gives_constant_labels():
    X, y = [[0.1, 0.1], [0.3, 0.3], [0.1, 0.3], [0.3, 0.1]], [0, 0, 1, 1]
    assert SVC(kernel="linear").fit(X, y).decision_function(X).tolist() == [0] * 4
    assert ClassificationProblem(X, y).solve().predict(X) == [0] * 4


def test_polynomial_kernel_fits_unscaled_features():
    X, y = load_breast_cancer(return_X_y=True)
    assert ClassificationProblem(X, y, kernel=PolynomialKernel()).solve().predict(X) == y.tolist()


def test_float32_gram_matrix_gives_sklearn_labels():
    X, y = load_breast_cancer(return_X_y=True)
    for rows in (X[:150], X, np.array(blobs(300).X)):
        X_float32, labels = rows.astype(np.float32), y[: len(rows)]
        gram = X_float32 @ X_float32.T
        model = ClassificationProblem(gram, labels, kernel=PrecomputedKernel()).solve()
        reference = svm.SVC(kernel="precomputed").fit(gram, labels)
        assert np.mean(model.predict(gram) == reference.predict(gram)) > 0.98


@pytest.mark.parametrize("seed", range(4))
def test_pivoting_terminates_on_gram_matrix_indefinite_from_rounding(seed):
    X, y = load_breast_cancer(return_X_y=True)
    X_float32 = X.astype(np.float32)[:, np.random.default_rng(seed).permutation(30)]
    K = X_float32 @ X_float32.T
    assert np.linalg.eigvalsh(K.astype(float))[0] < 0
    model = ClassificationProblem(K, y, kernel=PrecomputedKernel()).solve()
    unrounded = ClassificationProblem(X, y).solve()
    assert np.mean(np.equal(model.predict(K), unrounded.predict(X))) > 0.96


def test_gaussian_hard_margin_separates_distinct_rows():
    X, y = [[k] for k in range(11)] + [[10**5]], [k % 2 for k in range(12)]
    for data in ((X, y), MOONS):
        for exact in (False, True):
            model = ClassificationProblem(*data, oo, GaussianKernel()).solve(exact)
            assert model.predict(data[0]) == list(data[1])


def test_exceeding_operation_limit_raises_convergence_error(monkeypatch):
    monkeypatch.setattr(limits.EXTENDED_WORK, "most", 100_000)
    X, y = make_moons(300, noise=0.35, random_state=0)
    with pytest.raises(ConvergenceError, match="Scale the features"):
        ClassificationProblem(X, y, oo, GaussianKernel()).solve()
