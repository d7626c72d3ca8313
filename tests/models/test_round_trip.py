"""Every model that ``save`` accepts has equal predictions after ``load_model``."""

from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import gmpy2
import numpy as np
import pytest
from sage.all import AA, QQ, RDF, RR, SR, ZZ, Graph, RealField, RealNumber, factor, load, pi, sqrt

from sage_svm import (
    ClassificationProblem,
    FeatureKernel,
    FunctionKernel,
    GaussianKernel,
    KendallKernel,
    LaplacianKernel,
    LinearKernel,
    MaternKernel,
    NoveltyProblem,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SigmoidKernel,
    SpectrumKernel,
    SymbolicKernel,
    WeisfeilerLehmanKernel,
    load_model,
)
from sage_svm.kernels import find_kernel_classes

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"

# Each converter maps positive integers injectively to positive numbers.
NUMBER_TYPES = {
    "int": int,
    "float": lambda k: k / 3,
    "Integer": ZZ,
    "Rational": lambda k: QQ(k) / 3,
    "RR": lambda k: RR(k) / 3,
    "literal": lambda k: RealNumber(f"{k}.1"),
    "long literal": lambda k: RealNumber(f"{k}.12345678901234567890123"),
    "RealField(100)": lambda k: RealField(100)(k) / 3,
    "RealField(20)": lambda k: RealField(20)(k) / 3,
    "RDF": lambda k: RDF(k) / 3,
    "AA": lambda k: AA(2).sqrt() * k,
    "SR": lambda k: sqrt(2) * k,
    "SR integer": SR,
    "pi": lambda k: pi * k / 3,
    "Fraction": lambda k: Fraction(k, 3),
    "Decimal": lambda k: Decimal(k) / 8,
    "mpq": lambda k: gmpy2.mpq(k, 3),
    "mpz": gmpy2.mpz,
    "int8": np.int8,
    "float32": lambda k: np.float32(k) / 3,
    "longdouble": lambda k: np.longdouble(k) / 3,
}


def generate_rows(rng, convert):
    return [[convert(int(k)) for k in row] for row in rng.integers(1, 6, (10, 2))]


def generate_gram_matrix(rng, convert):
    return [[convert(9 if i == j else 1) for j in range(7)] for i in range(7)]


def generate_sequences(rng, convert):
    return [tuple(convert(int(k)) for k in row) for row in rng.integers(1, 4, (10, 5))]


def generate_numbers(rng, convert):
    return [convert(int(k)) for k in rng.permutation(10) + 1]


def generate_permutations(rng, convert):
    return [[convert(int(k) + 1) for k in rng.permutation(4)] for _ in range(10)]


def generate_graphs(rng, convert):
    graphs = [Graph([(0, 1), (1, 2), (int(rng.integers(3)), 3)]) for _ in range(10)]
    for graph in graphs:
        graph.set_vertices({v: convert(int(rng.integers(1, 4))) for v in graph})
    return graphs


def count_symbols(sequence):
    return {symbol: sequence.count(symbol) for symbol in sequence}


def get_minimum(a, b):
    return min(a, b)


CASES = {
    "linear": (lambda convert: LinearKernel(), generate_rows),
    "polynomial": (lambda convert: PolynomialKernel(2, convert(1), convert(2)), generate_rows),
    "gaussian": (lambda convert: GaussianKernel(convert(1)), generate_rows),
    "laplacian": (lambda convert: LaplacianKernel(), generate_rows),
    "matern": (lambda convert: MaternKernel(convert(1)), generate_rows),
    "sigmoid": (lambda convert: SigmoidKernel(0.01, convert(1)), generate_rows),
    "precomputed": (lambda convert: PrecomputedKernel(), generate_gram_matrix),
    "symbolic": (lambda convert: SymbolicKernel(lambda x, y: (x * y + 1) ** 2, 2), generate_rows),
    "combined": (
        lambda convert: (
            ((GaussianKernel() + LinearKernel() * 3) * LinearKernel().normalised()) ** 2
        ),
        generate_rows,
    ),
    "spectrum": (lambda convert: SpectrumKernel(ZZ(2)), generate_sequences),
    "features": (
        lambda convert: GaussianKernel().on(FeatureKernel(count_symbols)),
        generate_sequences,
    ),
    "two maps": (
        lambda convert: SpectrumKernel(1) + GaussianKernel().on(SpectrumKernel(2)),
        generate_sequences,
    ),
    "function": (lambda convert: FunctionKernel(get_minimum), generate_numbers),
    "kendall": (lambda convert: KendallKernel(), generate_permutations),
    "weisfeiler_lehman": (lambda convert: WeisfeilerLehmanKernel(ZZ(1)), generate_graphs),
}


def solve_random_problem(rng, case, convert):
    build_kernel, generate_samples = CASES[case]
    X, convert_label = generate_samples(rng, convert), NUMBER_TYPES[rng.choice(list(NUMBER_TYPES))]
    options = {"kernel": build_kernel(convert)}
    y = [convert_label(1 + row % int(rng.choice([2, 3]))) for row in range(len(X))]
    task = rng.choice(["classification", "classification", "regression", "novelty"])
    if task == "classification":
        problem = ClassificationProblem(X, y, C=convert(2), **options)
    elif task == "regression":
        problem = RegressionProblem(X, y, C=convert(2), **options)
    else:
        problem = NoveltyProblem(X, **options)
    return X, problem.solve(allow_indefinite=case == "sigmoid"), problem


def test_cases_cover_every_kernel():
    kernels = [build(int) for build, _ in CASES.values()]
    covered_names = {piece.name for kernel in kernels for piece in kernel.pieces()}
    # The "columns" kernel is created by combining two feature maps.
    assert covered_names == set(find_kernel_classes()) - {"columns"}


@pytest.mark.parametrize("case", CASES)
def test_saved_model_loads_with_equal_predictions(case, tmp_path):
    path, saved_count = tmp_path / "model", 0
    for seed, (type_name, convert) in enumerate(NUMBER_TYPES.items()):
        rng = np.random.default_rng([seed, list(CASES).index(case)])
        X, model, problem = solve_random_problem(rng, case, convert)
        if type_name in ("Integer", "Rational", "RR") and seed % 2 and case != "sigmoid":
            model = try_exact_solve(problem) or model
        try:
            model.save(path, data=bool(rng.integers(2)))
        except ValueError as error:
            assert "a file can hold only" in str(error) or "saved as labels" in str(error)
            continue
        kernel_function = {"function": get_minimum, "features": count_symbols}.get(case)
        loaded = load_model(path, kernel_function, X if case == "function" else None)
        saved_count += 1
        assert list(loaded.predict(X)) == list(model.predict(X)), type_name
        values = [
            np.array(candidate.decision_function(X).list(), float) for candidate in (loaded, model)
        ]
        assert np.array_equal(*values), type_name
    assert saved_count >= 7


def try_exact_solve(problem):
    try:
        return problem.solve(exact=True)
    except (ValueError, RuntimeError):  # transcendental target, or undecidable ball comparison
        return None


@pytest.mark.parametrize("type_name", ["Integer", "Rational", "RR", "literal", "RDF", "Fraction"])
def test_function_kernel_file_stores_numeric_objects(type_name, tmp_path):
    X = generate_numbers(np.random.default_rng(0), NUMBER_TYPES[type_name])
    model = ClassificationProblem(X, [0, 1] * 5, kernel=FunctionKernel(min)).solve()
    model.save(tmp_path / "model")
    loaded = load_model(tmp_path / "model", min)
    assert loaded.decision_function(X) == model.decision_function(X)


def get_factors(n):
    return dict(factor(n))


@pytest.mark.parametrize(
    ("name", "function", "X"),
    [
        ("integer-keys-2.svm", get_factors, [8, 27]),
        ("integer-objects-2.svm", min, [ZZ(9), ZZ(1)]),
        ("integer-letters-2.svm", None, [(ZZ(1), ZZ(1)), (ZZ(2), ZZ(2))]),
    ],
)
def test_released_files_with_sage_integers_load(name, function, X):
    assert load_model(STORED_DIRECTORY / name, function).predict(X) == [1, 0]


def test_float32_labels_score_after_loading(tmp_path):
    X, y = [[0], [3]], np.float32([0.1, 0.7])
    model = ClassificationProblem(X, y).solve()
    model.save(tmp_path / "model")
    assert load_model(tmp_path / "model").score(X, y) == model.score(X, model.predict(X)) == 1


def test_sobj_preserves_labels_that_model_file_rejects(tmp_path):
    y = [RealField(100)(1) / 3, RealField(100)(2) / 3]
    model = ClassificationProblem([[0], [3]], y).solve()
    with pytest.raises(ValueError, match=r"ends in \.sobj"):
        model.save(tmp_path / "model")
    model.save(tmp_path / "model.sobj")
    assert [*map(str, load(tmp_path / "model.sobj").predict([[0], [3]]))] == [*map(str, y)]


@pytest.mark.parametrize("function", [min, lambda a, b: a.item() * b.item()])
def test_load_model_requires_objects_without_lossless_encoding(function, tmp_path):
    X = [np.float32(k / 3) for k in (1, 2, 7, 8)]
    model = ClassificationProblem(X, [1, 1, 0, 0], 10, FunctionKernel(function)).solve()
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="objects=X"):
        load_model(tmp_path / "model", function)
    assert load_model(tmp_path / "model", function, X).predict(X) == [1, 1, 0, 0]
