"""Input validation: accepted containers and number types, and error messages."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import sage.all as sage
from sage.all import AA, QQ, RDF, RR, ZZ, matrix, oo, sqrt, vector
from sage.rings.real_mpfr import create_RealNumber as literal
from scipy import sparse

import sage_svm
from sage_svm import (
    ClassificationProblem,
    Dataset,
    GaussianKernel,
    NoveltyProblem,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SizeLimitError,
    blobs,
    limits,
)

X, Y = [[1, 1], [2, 0], [2, 3]], [-1, -1, 1]
CONTAINERS = {
    "tuples": lambda: [*map(tuple, X)],
    "vectors": lambda: [vector(QQ, row) for row in X],
    "generator": lambda: (row for row in X),
    "frame": lambda: pd.DataFrame(X, columns=["a", "b"]),
    "mixed frame": lambda: pd.DataFrame(X).astype({0: "float32", 1: "Int64"}),
    "sparse": lambda: sparse.coo_array(X),
    "np.matrix": lambda: sparse.csr_matrix(X).todense(),
    "fortran": lambda: np.asfortranarray(X, dtype=np.int8),
    **{str(ring): lambda ring=ring: matrix(ring, X) for ring in (ZZ, QQ, RR, RDF)},
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_same_solution(container):
    problem = ClassificationProblem(CONTAINERS[container](), vector(Y), C=oo)
    assert problem.solve(exact=True).weights() == vector([2, 4]) / 5
    assert problem.solve().bias() == pytest.approx(-2.2)
    assert problem.solve().predict(CONTAINERS[container]()) == Y
    assert problem.gram_matrix() == matrix(X) * matrix(X).T
    assert problem.gram_matrix().base_ring() is QQ


@pytest.mark.parametrize(
    "labels", [(0, 1), ("ham", "spam"), (False, True), (0.5, 2.5), (ZZ(3), QQ(7) / 2)], ids=str
)
def test_larger_label_is_positive_class(labels):
    small, large = labels
    model = ClassificationProblem([[5], [0]], [large, small]).solve()
    assert model.weights()[0] > 0
    assert model.predict([[-1], [9]]) == [small, large]
    assert type(model.predict([9])) is type(large)


@pytest.mark.parametrize(
    "tenth",
    [0.1, np.float32(0.1), RR(0.1), RDF(0.1), literal("0.1"), Decimal("0.1"), Fraction(1, 10)],
    ids=repr,
)
def test_float_denotes_shortest_decimal(tenth):
    for rows in ([[tenth * 0], [tenth]], np.array([[tenth * 0], [tenth]])):
        model = ClassificationProblem(rows, [0, 1], C=tenth).solve(exact=True)
        assert model.weights() == vector([QQ(1) / 100])


def test_long_numbers_keep_their_digits():
    long = literal("0.12345678901234567890123")
    gram = ClassificationProblem([[1], [long]], [0, 1]).gram_matrix()
    assert gram[0, 1] == QQ(12345678901234567890123) / 10**23
    model = ClassificationProblem(np.array([[2**60], [2**60 + 2]]), [0, 1]).solve(exact=True)
    assert model.weights() == vector([1])


def test_rows_equal_in_float64_are_separated():
    model = ClassificationProblem([[10**20], [10**20 + 2]], [0, 1]).solve()
    assert model.weights()[0] == 1 and model.predict([[10**20], [10**20 + 2]]) == [0, 1]


def test_algebraic_data_is_solved_exactly():
    hexagon = [(sage.cos(k * sage.pi / 3), sage.sin(k * sage.pi / 3)) for k in range(6)]
    model = ClassificationProblem(hexagon, [0, 1, 1, 0, 0, 0], C=oo).solve(exact=True)
    assert model.weights() == vector(AA, [0, 4 / sqrt(ZZ(3))])
    assert model.verify().is_optimal() and model.base_ring() is AA


@pytest.mark.parametrize("root", [AA(2).sqrt(), sage.QuadraticField(2).gen(), sqrt(ZZ(2))])
def test_every_algebraic_number_type_is_accepted(root):
    problem = ClassificationProblem([[0], [root]], [0, 1], C=root, sample_weight=[root, 9])
    assert problem.solve(exact=True).weights()[0] ** 2 == 2
    assert problem.solve().verify().gap() < 1e-12


def test_rational_model_evaluates_at_algebraic_point():
    rational = ClassificationProblem([[0], [2]], [0, 1]).solve(exact=True)
    assert rational.decision_function([sqrt(ZZ(2))]) == AA(2).sqrt() - 1


def test_exact_solve_rejects_transcendental_data():
    with pytest.raises(ValueError, match="pi is neither"):
        ClassificationProblem([[0], [sage.pi]], [0, 1]).solve(exact=True)


def test_problem_copies_input():
    rows, labels = np.array(X, float), np.array(Y)
    problem = ClassificationProblem(rows, labels, C=oo)
    problem.solve()
    assert rows.tolist() == X
    rows[:], labels[:] = 0, 1
    assert problem.solve().bias() == pytest.approx(-2.2)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([[0, 1], [2, np.nan]], [0, 1]), {}, "row 1, column 1 of X is NaN"),
        (([[oo], [1]], [0, 1]), {}, r"row 0, column 0 of X is \+Infinity"),
        ((pd.DataFrame({"age": [1, None]}), [0, 1]), {}, "row 1, column 'age'"),
        ((sparse.csr_array([[0, 1], [np.inf, 0]]), [0, 1]), {}, "row 1, column 0"),
        (([[0], ["__import__('os')"]], [0, 1]), {}, "row 1, column 0 .* not a finite real"),
        (([[0], [1j]], [0, 1]), {}, "row 1, column 0"),
        ((np.ma.masked_equal([[0], [1]], 1), [0, 1]), {}, "row 1, column 0"),
        (([[0, 1], [2]], [0, 1]), {}, "row 1 of X has 1 entries, but row 0 has 2"),
        (([0, 1], [0, 1]), {}, "one row per observation"),
        (([], []), {}, "X has no rows"),
        (([[], []], [0, 1]), {}, "X has no columns"),
        ((X, [1, 1, 1]), {}, "only one class"),
        ((X, [0, 1]), {}, "y has 2 entries, but X has 3 rows"),
        ((X, [0, None, 1]), {}, "row 1 of y"),
        ((X, [0, "a", 1]), {}, "mix int and str"),
        ((X, Y), {"C": 0}, "C must be greater than 0"),
        ((X, Y), {"C": -oo}, "C must be"),
        ((X, Y), {"C": "1"}, "C must be a finite number"),
        ((X, Y), {"nu": 2}, "nu must be at most 1"),
        ((X, Y), {"nu": 0.5, "C": 2}, "C or nu, not both"),
        ((X, Y), {"loss": "l2"}, "loss must be one of"),
        ((X, Y), {"sample_weight": [1, -1, 1]}, "row 1 of sample_weight is negative"),
        ((X, Y), {"sample_weight": [1, 1, 0]}, "every row of class 1 has weight zero"),
        ((X, Y), {"class_weight": {2: 1}}, "class_weight names 2"),
        ((X, Y), {"class_weight": {1: -1}}, "class_weight must not be negative"),
        ((X, Y), {"sample_weight": [0, 0, 0]}, "every sample_weight is zero"),
        ((sparse.csr_array([[1j], [1]]), [0, 1]), {}, "not complex"),
        ((pd.DataFrame(X, columns=["a", "a"]), Y), {}, "two columns are named 'a'"),
        ((X, Y), {"kernel": PrecomputedKernel()}, "must be square"),
        (([[1, 2], [0, 1]], [0, 1]), {"kernel": PrecomputedKernel()}, "must be symmetric"),
    ],
)
def test_invalid_classification_input_is_rejected(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ClassificationProblem(*arguments, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GaussianKernel(0), "gamma must be greater than 0"),
        (lambda: PolynomialKernel(1.5), "degree must be an integer"),
        (lambda: RegressionProblem(X, Y, epsilon=-1), "epsilon must be at least 0"),
        (lambda: RegressionProblem(X, Y, epsilon=1, nu=0.5), "not both"),
        (lambda: NoveltyProblem(X, nu=0), "nu must be greater than 0"),
        (lambda: ClassificationProblem(X, Y).solve(solver="smo"), "solver must be one of"),
        (lambda: ClassificationProblem(X, Y).solve(tol=0), "tol must be greater than 0"),
        (lambda: ClassificationProblem(X, Y, sage.SR.var("C")).solve(), "C is the symbol"),
        (lambda: ClassificationProblem(X, Y).solve().predict([[1, 2, 3]]), "3 columns.*on 2"),
        (lambda: ClassificationProblem(X, Y).solve().score(X, ["a", "b", "c"]), "none of the"),
    ],
)
def test_invalid_parameters_are_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = ClassificationProblem(frame, Y, C=oo, scale="standard").solve()
    other = frame[["b", "a"]].assign(note="text")
    assert model.decision_function(other) == model.decision_function(X)
    assert model.predict(other.iloc[2]) == 1


def test_absent_column_is_named():
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = ClassificationProblem(frame, Y, C=oo, scale="standard").solve()
    with pytest.raises(ValueError, match="no column 'b'"):
        model.predict(frame.rename(columns={"b": "c"}))


@pytest.fixture
def numbered_rows():
    return Dataset(np.arange(100)[:, None], np.repeat(["a", "b", "c"], [70, 29, 1]))


def test_split_is_shuffled_partition(numbered_rows):
    train, test = numbered_rows.split(QQ(7) / 10)
    assert sorted([*train.X[:, 0], *test.X[:, 0]]) == list(range(100))
    assert all(
        (numbered_rows.y[part.X[:, 0].astype(int)] == part.y).all() for part in (train, test)
    )
    assert (np.diff(train.X[:, 0]) < 0).any()


def test_split_is_stratified(numbered_rows):
    train, _ = numbered_rows.split(QQ(7) / 10)
    assert [(train.y == label).sum() for label in "abc"] == [49, 20, 1]


def test_split_is_determined_by_seed(numbered_rows):
    train, _ = numbered_rows.split(QQ(7) / 10)
    assert np.array_equal(numbered_rows.split()[0].X, train.X)
    assert not np.array_equal(numbered_rows.split(seed=ZZ(1))[0].X, train.X)


def test_split_without_shuffle_keeps_row_order(numbered_rows):
    assert numbered_rows.split(shuffle=False)[1].X[:, 0].tolist() == list(range(70, 100))


def test_stratified_split_requires_shuffle(numbered_rows):
    with pytest.raises(ValueError, match="requires shuffle=True"):
        numbered_rows.split(shuffle=False, stratify=True)


def test_split_rejects_empty_test_set():
    with pytest.raises(ValueError, match="leaves one of the sets empty"):
        blobs().split(1)


def test_size_limit_errors_name_alternative():
    large = ClassificationProblem(*blobs(7000))
    narrow_kernel_problem = large.with_options(kernel=GaussianKernel(3000))
    for call, alternative in [
        (large.gram_matrix, "does not need the matrix"),
        (large.dual().matrices, "does not need the matrix"),
        (lambda: large.derivation(written_out=True), "textbook form"),
        (large.path, "tune"),
        (lambda: large.path(exact=True), "exact=False"),
        (lambda: narrow_kernel_problem.solve(solver="cvxopt"), "solver='auto'"),
        (lambda: narrow_kernel_problem.solve(exact=True), "floating point"),
    ]:
        with pytest.raises(SizeLimitError, match=alternative):
            call()


def test_path_piece_limit_suggests_narrower_range(monkeypatch):
    monkeypatch.setattr(limits.PATH_PIECES, "most", 5)
    with pytest.raises(SizeLimitError, match="narrower range"):
        ClassificationProblem(*blobs()).path()


def test_exports_preserve_sage_globals(tmp_path):
    assert set(sage_svm.__all__) & set(dir(sage)) == {"read_data"}
    (tmp_path / "numbers").write_text("17\n1/2\n")
    assert sage_svm.read_data(tmp_path / "numbers", QQ) == sage.read_data(tmp_path / "numbers", QQ)


def test_exports_have_their_own_names():
    assert all(getattr(sage_svm, name).__name__ == name for name in sage_svm.__all__)


@pytest.mark.parametrize(
    "labels",
    [[(1, 2), (3, 4)], [((1, 2), 3), ((4, 5), 6)], [(1, (2,)), (1, (2, 3))], [(), ((1,), 2)]],
    ids=str,
)
def test_tuples_are_labels(labels):
    model = ClassificationProblem([[0], [5]], labels).solve()
    assert model.predict([[-1], [9]]) == labels
    assert model.score([[-1], [9]], labels) == 1


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([(1, [2]), (1, [3])], r"row 0 of y is \(1, \[2\]\), which is not hashable"),
        ([((1, 2), 3), (1, (2, 3))], "cannot be sorted: .*'int' and 'tuple'"),
        ([[[1, 2], 3], [[1, 2], 4]], "y must have one entry per row"),
    ],
)
def test_invalid_nested_labels_are_rejected(labels, message):
    with pytest.raises(ValueError, match=message):
        ClassificationProblem([[0], [5]], labels)
