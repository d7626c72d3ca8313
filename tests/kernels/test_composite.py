"""Composite kernels, compared with Gram matrices combined in NumPy."""

import pickle

import numpy as np
import pytest
from sage.all import AA, QQ, RBF, exp, sqrt
from scipy.sparse import csr_matrix
from sklearn import svm
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

from sage_svm import (
    ClassificationProblem,
    EnclosingBallProblem,
    GaussianKernel,
    LaplacianKernel,
    LinearKernel,
    MaternKernel,
    PolynomialKernel,
    PrecomputedKernel,
    SigmoidKernel,
    SymbolicKernel,
    audit,
    checker,
    load_model,
    tune,
)
from sage_svm.estimators import SVC
from sage_svm.kernels.composite import OnColumns
from sage_svm.kernels.evaluation import RowLayout, create_evaluator

G, L, P = GaussianKernel(0.5), LinearKernel(), PolynomialKernel(2)


def normalise_gram(gram):
    def compute_cosines(A, B):
        return gram(A, B) / np.sqrt(np.outer(gram(A, A).diagonal(), gram(B, B).diagonal()))

    return compute_cosines


def compute_rbf(A, B):
    return rbf_kernel(A, B, gamma=0.5)


KERNELS = {
    "sum": (G + L, lambda A, B: compute_rbf(A, B) + A @ B.T),
    "multiples": (
        G / 4 + np.float64(3) * LaplacianKernel(1) + 2,
        lambda A, B: compute_rbf(A, B) / 4 + 3 * laplacian_kernel(A, B, gamma=1) + 2,
    ),
    "product": (G * P, lambda A, B: compute_rbf(A, B) * (A @ B.T + 1) ** 2),
    "rational": ((L + 1) ** 2 * P + L, lambda A, B: (A @ B.T + 1) ** 4 + A @ B.T),
    "normalised": (P.normalised(), normalise_gram(lambda A, B: (A @ B.T + 1) ** 2)),
    "irrational": (sqrt(2) * G, lambda A, B: 2**0.5 * compute_rbf(A, B)),
}
for_each_kernel = pytest.mark.parametrize("name", KERNELS)


def make_data(row_count, feature_count=3, seed=0):
    random = np.random.default_rng(seed)
    X = (random.normal(size=(row_count, feature_count)) / feature_count**0.5).round(2)
    return X, X[:, 0] ** 2 + X[:, 1] + random.normal(size=row_count) / 9 > 0.1


@for_each_kernel
@pytest.mark.parametrize(
    ("row_count", "feature_count", "matrix_type"),
    [(60, 3, np.array), (900, 3, np.array), (700, 80, csr_matrix)],
)
def test_fit_matches_precomputed_matrix_and_is_verified(
    name, row_count, feature_count, matrix_type
):
    kernel, gram = KERNELS[name]
    X, y = make_data(row_count, feature_count)
    X_new, _ = make_data(50, feature_count, 1)
    expected = svm.SVC(kernel="precomputed", tol=1e-9).fit(gram(X, X), y)
    expected = expected.decision_function(gram(X_new, X))
    model = ClassificationProblem(matrix_type(X), y, kernel=kernel).solve(tol=1e-9)
    assert model.decision_function(matrix_type(X_new)).numpy() == pytest.approx(expected, abs=2e-4)
    estimator = pickle.loads(pickle.dumps(SVC(kernel=kernel, tol=1e-8).fit(matrix_type(X), y)))
    assert estimator.decision_function(X_new) == pytest.approx(expected, abs=2e-4)
    certificate = model.verify()
    lower, upper = certificate.decision_bounds(X_new)
    assert certificate.relative_gap() < 1e-6 and (upper - lower).max() < 0.1
    assert (lower < expected + 2e-4).all() and (expected - 2e-4 < upper).all()


@for_each_kernel
def test_exact_model_is_verified_and_saved(name, tmp_path):
    (kernel, gram), (X, y) = KERNELS[name], make_data(25)
    problem = ClassificationProblem(X, y, C=10, kernel=kernel)
    assert problem.gram_matrix().numpy(float) == pytest.approx(gram(X, X))
    model = problem.solve(exact=True)
    assert (model.base_ring() is QQ) == (name == "rational") and model.verify().is_optimal()
    lower, upper = problem.solve().verify().bounds()
    assert lower <= RBF(model.objective()).upper() and RBF(model.objective()).lower() <= upper
    model.save(tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert loaded == model and loaded.kernel() == kernel and audit(loaded, X, y).is_optimal()


@pytest.mark.parametrize("name", ["sum", "multiples", "rational"])
def test_checker_accepts_sums_and_rational_kernels(name, tmp_path):
    problem = ClassificationProblem(*make_data(15), kernel=KERNELS[name][0])
    certificate = problem.solve(exact=name == "rational").verify()
    certificate.save(tmp_path / "proof.json")
    ((lower, upper),) = checker.check_file(tmp_path / "proof.json")
    assert upper - lower < 1e-6 and float(lower) == pytest.approx(float(certificate.bounds()[0]))


def test_checker_rejects_irrational_product_kernel(tmp_path):
    ClassificationProblem(*make_data(15), kernel=G * P).solve().verify().save(
        tmp_path / "proof.json"
    )
    with pytest.raises(checker.Refused, match="can only be added"):
        checker.check_file(tmp_path / "proof.json")


def test_parts_share_one_default_gamma(tmp_path):
    X, y = make_data(30)
    kernel = GaussianKernel() + MaternKernel() + L
    problem = ClassificationProblem(X, y, kernel=kernel, scale="range")
    model, scaling = problem.solve(exact=True), problem.solve().scaling()
    gamma = 1 / (3 * ((X - scaling.shift) / scaling.unit).var())
    gaussian, matern = problem.kernel().left.parts
    assert [float(gaussian.gamma), float(matern.gamma)] == pytest.approx([gamma, gamma**0.5], 1e-5)
    model.save(tmp_path / "model")
    assert load_model(tmp_path / "model").kernel() == model.kernel() == problem.kernel()
    assert model.verify().is_optimal() and tune(problem, C=[1, 10]).model().score(X, y) > 0.8


def test_semidefiniteness_follows_from_parts():
    assert all(kernel.is_semidefinite() for kernel, _ in KERNELS.values())
    assert not (G + SigmoidKernel(1)).is_semidefinite()


@pytest.mark.parametrize("kernel", [G + L, G * G, 2 * G + 1, G**2, G.normalised()], ids=repr)
def test_composition_preserves_strict_definiteness(kernel):
    assert kernel.is_strictly_definite


@pytest.mark.parametrize(
    "kernel",
    [L + P, G + SigmoidKernel(1), G * L, 2 * L, L**2, P.normalised(), OnColumns(G, 0, 1)],
    ids=repr,
)
def test_composition_is_not_declared_strictly_definite(kernel):
    assert not kernel.is_strictly_definite


def test_builtin_sum_adds_kernels():
    assert sum([G, 2 * L])([1], [3]) == exp(-2) + 6


def test_evaluator_is_compiled_only_if_all_parts_are():
    layout = RowLayout(np.ones((2, 2)))
    assert create_evaluator(G + L, layout).is_compiled
    assert not create_evaluator(MaternKernel(1) + L, layout).is_compiled


def test_enclosing_ball_with_symbolic_kernel_in_sum():
    cauchy = SymbolicKernel(lambda x, y: 1 / (1 + (x - y) * (x - y)), 1)
    model = EnclosingBallProblem([[0], [2]], kernel=cauchy + L).solve(exact=True)
    assert AA(model.radius()) ** 2 == QQ((2 + 4, 4)) - QQ((2, 5 * 4))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: -1 * G, "greater than 0"),
        (lambda: G + (-1), "at least 0"),
        (lambda: G**0.5, "exponent must be"),
        (lambda: P**600, "nested powers"),
        (lambda: G + PrecomputedKernel(), "combine the matrices"),
        (lambda: ClassificationProblem([[1], [0]], [0, 1], kernel=L.normalised()), "0 at row 1"),
        (
            lambda: (
                ClassificationProblem([[1], [-2]], [0, 1], kernel=L.normalised())
                .solve()
                .predict([[0]])
            ),
            "0 at row 0",
        ),
    ],
)
def test_invalid_composition_is_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()
