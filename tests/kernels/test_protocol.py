"""The ``Kernel`` subclassing protocol, and the Matern kernel, which has no compiled form."""

import copy
import pickle

import numpy as np
import pytest
from sage.all import SR, cos
from sklearn.gaussian_process.kernels import Matern

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    LinearKernel,
    MaternKernel,
    PolynomialKernel,
    PrecomputedKernel,
    SymbolicKernel,
    load_model,
    moons,
    tune,
)
from sage_svm.estimators import SVC
from sage_svm.kernels import create_kernel, find_kernel_classes
from sage_svm.kernels.evaluation import KernelEvaluator, RowLayout
from sage_svm.utils.threads import WorkerPool

X, Y = moons(600)
ROWS = np.array(X)


def compute_cauchy_gram(A, B):
    return 1 / (1 + ((A[:, None] - B) ** 2).sum(axis=2))


class ByProfile(GaussianKernel):
    def profile(self, t, number, library):
        return 1 / (t + 1)


class Mixin:
    profile = ByProfile.profile


class ByMixin(Mixin, GaussianKernel):
    pass


class ByFormula(LinearKernel):
    def formula(self, x, y, number, library):
        return 1 / (sum((a - b) ** 2 for a, b in zip(x, y, strict=True)) + 1)


class ByBlock(PolynomialKernel):
    def block(self, A, B):
        return compute_cauchy_gram(A, B)


class Renamed(GaussianKernel):
    pass


for_each_subclass = pytest.mark.parametrize(
    "kernel", [ByProfile(1), ByMixin(1), ByFormula(), ByBlock()], ids=repr
)


@pytest.fixture(scope="module")
def cauchy_values():
    gram = compute_cauchy_gram(ROWS, ROWS)
    model = ClassificationProblem(gram, Y, kernel=PrecomputedKernel()).solve()
    return list(model.decision_function(gram))


@for_each_subclass
def test_subclass_that_redefines_values_inherits_no_properties(kernel):
    assert not (kernel.compiled_form() or kernel.is_semidefinite() or kernel.is_linear)


@for_each_subclass
def test_model_and_its_copies_use_subclass_values(kernel, cauchy_values):
    model = ClassificationProblem(ROWS, Y, kernel=kernel).solve()
    for restored in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert type(restored.kernel()) is type(kernel)
        assert list(restored.decision_function(ROWS)) == pytest.approx(cauchy_values, abs=1e-4)


@for_each_subclass
def test_estimator_uses_subclass_values(kernel, cauchy_values):
    values = SVC(kernel=kernel).fit(ROWS, Y).decision_function(ROWS)
    assert values == pytest.approx(cauchy_values, abs=1e-2)


@for_each_subclass
def test_unnamed_subclass_cannot_be_saved(kernel, tmp_path):
    model = ClassificationProblem(ROWS[::61], Y[::61], kernel=kernel).solve()
    with pytest.raises(ValueError, match="Python code"):
        model.save(tmp_path / "m")


@pytest.mark.parametrize("kernel", [ByProfile(1), ByMixin(1), ByFormula()], ids=repr)
def test_subclass_with_formula_is_solved_exactly(kernel):
    problem = ClassificationProblem(ROWS[::61], Y[::61], kernel=kernel)
    assert float(problem.solve(exact=True).bias()) == pytest.approx(problem.solve().bias())


def test_exact_solve_rejects_subclass_without_formula():
    with pytest.raises(ValueError, match="no formula"):
        ClassificationProblem(ROWS[::61], Y[::61], kernel=ByBlock()).solve(exact=True)


def test_subclass_cannot_override_call():
    with pytest.raises(TypeError, match="__call__"):
        type("ByCall", (GaussianKernel,), {"__call__": lambda self, x, y: 1})


def test_subclass_that_keeps_values_inherits_properties():
    assert Renamed(1).compiled_form() == GaussianKernel(1).compiled_form()
    assert Renamed(1).is_semidefinite() and Renamed.name is None


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, kernel_class in find_kernel_classes().items()
        if kernel_class.metric is not None
    ],
)
def test_symbolic_block_and_compiled_values_agree(name):
    kernel, rows = create_kernel(name, gamma=0.5), np.round(np.array(X[:5]), 2)
    expected = np.array([[float(kernel(a, b)) for b in rows] for a in rows])
    evaluated, layout, all_rows = np.empty((5, 5)), RowLayout(rows), np.arange(5)
    KernelEvaluator(kernel, layout).fill_values(
        layout, all_rows, all_rows, evaluated, WorkerPool(1)
    )
    assert kernel.block(rows, rows) == pytest.approx(expected)
    assert evaluated == pytest.approx(expected)
    assert kernel.diagonal(rows) == pytest.approx(expected.diagonal())


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, 4.5])
def test_matern_matches_scikit_learn(nu):
    rows = np.array(X[:50])
    assert MaternKernel(2, nu).block(rows, rows) == pytest.approx(Matern(1 / 2, nu=nu)(rows))


def test_matern_model_is_verified_and_saved(tmp_path):
    problem = ClassificationProblem(X[::21], Y[::21], 10, MaternKernel())
    exact, model = problem.solve(exact=True), problem.solve()
    assert exact.verify().is_optimal() and model.verify().gap() < 1e-8
    assert exact.predict(X[:90]) == model.predict(X[:90])
    model.save(tmp_path / "m")
    assert load_model(tmp_path / "m") == model


def test_matern_parameters_are_tunable():
    problem = ClassificationProblem(X[::21], Y[::21], 10, MaternKernel())
    assert tune(problem, C=[10], gamma=[1, 1e4], n_jobs=1).best()["gamma"] == 1
    result = tune(problem, C=[10], gamma=[1], nu=[0.5, 2.5], n_jobs=1)
    assert list(result.grid()) == ["C", "gamma", "nu"]


def test_estimator_accepts_matern_by_name():
    assert SVC(kernel="matern", C=10).fit(X, Y).score(X, Y) > 0.9


def test_matern_rejects_integer_nu():
    with pytest.raises(ValueError, match="1/2, 3/2"):
        MaternKernel(1, 2)


def test_symbolic_kernel_accepts_callable_expression():
    s, t = SR.var("s t")
    assert SymbolicKernel(cos(s - t).function(s, t))([1], [3]) == cos(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: GaussianKernel()([1], [2]), ValueError, "depends on the data"),
        (lambda: LinearKernel()([1], [2, 3]), ValueError, "1 and 2"),
        (lambda: GaussianKernel(1).feature_map(2), ValueError, "no known feature map"),
        (lambda: PolynomialKernel(coef0=-1).feature_map(2), ValueError, "no real feature map"),
        (lambda: GaussianKernel(1).on(LinearKernel()), TypeError, "not LinearKernel"),
        (lambda: SymbolicKernel("x * y", 1), TypeError, "Sage expression"),
        (lambda: SymbolicKernel(lambda x, y: x * y), TypeError, "number of features"),
        (lambda: SymbolicKernel(lambda x, y: SR.var("c"), 1), ValueError, "free symbol c"),
        (lambda: SymbolicKernel(lambda x, y: x * y, 2)([1], [2]), ValueError, "X has 1"),
        (lambda: create_kernel("symbolic"), ValueError, "needs its formula"),
    ],
)
def test_invalid_kernel_call_is_rejected(call, error, message):
    with pytest.raises(error, match=message):
        call()
