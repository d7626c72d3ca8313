"""The worked cases of cases.json, and the public data in ../shared."""

import json
from pathlib import Path

import numpy as np
import pytest
from sage.all import QQ, SR, RealBallField, oo, vector

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    IndefiniteKernelError,
    LinearKernel,
    NotSeparableError,
    PolynomialKernel,
    SigmoidKernel,
    read_data,
)
from sage_svm.problems.derivation import compute_gram_array

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())
KERNELS = {"linear": LinearKernel, "polynomial": PolynomialKernel, "sigmoid": SigmoidKernel}


def parse_rationals(texts):
    return vector(QQ, texts)


def build_problem(case):
    kernel = dict(case.get("kernel", {"kind": "linear"}))
    options = {"kernel": KERNELS[kernel.pop("kind")](**{k: QQ(v) for k, v in kernel.items()})}
    options |= {k: oo if case[k] == "oo" else QQ(case[k]) for k in ("C", "nu") if k in case}
    if "sample_weight" in case:
        options["sample_weight"] = parse_rationals(case["sample_weight"])
    return ClassificationProblem([parse_rationals(row) for row in case["X"]], case["y"], **options)


def assert_rejected(case, solve):
    error_name = case["error"].split()[0].rstrip(",")
    errors = (NotSeparableError, IndefiniteKernelError, ValueError)
    with pytest.raises({error.__name__: error for error in errors}[error_name]) as caught:
        solve(build_problem(case))
    if error_name == "NotSeparableError":
        assert caught.value.witness == vector([1])
        assert caught.value.combination == parse_rationals(["1/2", "1", "1/2"])
    elif error_name == "IndefiniteKernelError":
        v, (a, b) = caught.value.witness, (RealBallField(99)(row[0]) for row in case["X"])
        cross = 2 * v[0] * v[1] * (a * b).tanh()
        assert v[0] ** 2 * (a * a).tanh() + cross + v[1] ** 2 * (b * b).tanh() < 0
    else:
        assert "largest feasible nu is 1/2" in str(caught.value)


@pytest.mark.parametrize("mode", ["exact", "auto", "cvxopt"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_solution_matches_worked_case(case, mode):
    def solve(problem):
        return problem.solve(exact=True) if mode == "exact" else problem.solve(solver=mode)

    if "error" in case:
        return assert_rejected(case, solve)
    problem = build_problem(case)
    model = solve(problem)
    assert model.solver() == ("exact" if mode == "exact" else "cvxopt")

    def is_equal(actual, texts):
        if mode == "exact":
            return list(actual) == list(parse_rationals(texts))
        expected = [float(QQ(text)) for text in texts]
        return [float(v) for v in actual] == pytest.approx(
            expected, rel=1e-6, abs=0 if any(expected) else 1e-6
        )

    assert is_equal([model.bias()], [case["b"]])
    for key, method in (("w", "weights"), ("alpha", "multipliers"), ("bias_interval",) * 2):
        assert key not in case or is_equal(getattr(model, method)(), case[key])
    assert "support" not in case or model.support() == case["support"]
    if mode == "exact":
        assert model.verify().is_optimal()
        assert model.has_unique_multipliers() == ("some_alpha" not in case)
        assert model.has_unique_bias() == ("bias_interval" not in case)
        assert problem.verify(parse_rationals(case.get("alpha") or case["some_alpha"])).is_optimal()
        if "decision_function" in case:
            assert (model.expression() - SR(case["decision_function"])).is_trivial_zero()
        if "path" in case:
            (w,) = problem.path().weights()
            assert all(w(C=QQ(k) / 16) == min(QQ(k) / 4, 1) for k in range(1, 9))


BLOG_POST_OPTIMA = [
    (
        "1/10",
        0.83051,
        12,
        ["9902594049/16620552500", "989350723/1662055250"],
        "-1787332179201/831027625000",
        19,
    ),
    ("10", 35.788, 5, ["5050/5267", "40000/47403"], "-151274/47403", 16),
    ("100", 343.90, 4, ["54475/26934", "16250/13467"], "-376369/53868", 13),
]


@pytest.mark.parametrize(
    ("C", "optimum", "support_count", "w", "b", "correct_count"), BLOG_POST_OPTIMA
)
def test_blog_post_data_give_known_optimum(post, C, optimum, support_count, w, b, correct_count):
    train, test = post
    assert (len(train), len(test)) == (69, 30)
    problem = ClassificationProblem(*train, C=QQ(C))
    float_model, exact, on_path = problem.solve(), problem.solve(exact=True), problem.path()(QQ(C))
    for model in (float_model, exact, on_path):
        assert float(model.objective()) == pytest.approx(optimum, rel=2e-5)
        assert len(model.support()) == support_count
        assert float(model.score(*test)) == pytest.approx(correct_count / 30)
    for model in (exact, on_path):
        assert (model.weights(), model.bias()) == (parse_rationals(w), QQ(b))
    assert (float_model.weights() - parse_rationals(w)).norm() < 1e-9
    assert abs(float_model.bias() - QQ(b)) < 1e-9


@pytest.mark.parametrize("mode", [{}, {"solver": "decomposition"}, {"exact": True}], ids=str)
def test_heart_scale_gives_known_optimum(public, mode):
    data = public("heart_scale")
    model = ClassificationProblem(*data, kernel=GaussianKernel(QQ(1) / 13)).solve(**mode)
    assert float(model.objective()) == pytest.approx(100.87729, abs=1e-5)
    assert float(model.bias()) == pytest.approx(-0.424508, abs=2e-6)
    assert (len(model.support()), len(model.bounded_support())) == (132, 107)
    assert sum(alpha == 1 for alpha in model.multipliers()) == 107
    assert model.confusion_matrix().trace() == 234
    lower, upper = model.verify().bounds()
    assert 100.87728 < lower <= upper < lower * (1 + 1e-6)


@pytest.mark.parametrize(
    ("scale", "C", "gamma", "accuracy"),
    [(None, 1, 0.25, 0.66925), ("range", 1, 0.25, 0.9615), ("range", 2, 2, 0.96875)],
)
def test_svmguide1_gives_published_accuracy(public, scale, C, gamma, accuracy):
    problem = ClassificationProblem(*public("svmguide1"), C, GaussianKernel(gamma), scale=scale)
    assert problem.solve().score(*public("svmguide1.t")) == pytest.approx(accuracy, abs=3e-4)


def test_magic_is_solved_exactly(public):
    problem = ClassificationProblem(*public("magic"))
    exact = problem.solve(exact=True)
    assert exact.verify().is_optimal()
    assert float(problem.solve().objective()) == pytest.approx(float(exact.objective()), rel=1e-9)


@pytest.mark.parametrize("C", [1e-6, 1, 1e9])
def test_unscaled_magic_has_small_duality_gap(public, C):
    lower, upper = ClassificationProblem(*public("magic"), C).solve().verify().bounds()
    assert 0 < lower <= upper < lower * (1 + 1e-6)


def test_course_data_in_paired_files_load(shared):
    X_path, y_path = shared / "data" / "q1x.dat", shared / "data" / "q1y.dat"
    dataset = read_data(X_path, y_path)
    assert np.array_equal(dataset.X, np.loadtxt(X_path))
    assert np.array_equal(dataset.y, np.loadtxt(y_path))


def test_course_data_in_matlab_files_load(shared):
    directory = shared / "data"
    assert read_data(directory / "ex6data1.mat").X.shape == (51, 2)
    dataset = read_data(directory / "ex6data3.mat")
    assert len(dataset) == 211 and "Xval" in dataset.notes[0]
    assert len(read_data(directory / "ex6data3.mat", label="yval")) == 200


def test_course_spam_data_give_known_accuracy(shared):
    model = ClassificationProblem(*read_data(shared / "data" / "spamTrain.mat"), C=0.1).solve()
    assert model.score(*read_data(shared / "data" / "spamTest.mat")) > 0.98


def test_a9a_gives_known_accuracy(public):
    train, test = public("a9a"), public("a9a.t")
    assert ClassificationProblem(*train).solve().score(*test) == pytest.approx(0.8498, abs=1e-3)


def test_gram_matrix_entries_are_exact():
    X = [(QQ(k) / 3, 0.1 * (k % 7)) for k in range(70)]
    problem = ClassificationProblem(X, [0, 1] * 35)
    K, entries = problem.gram_matrix(), compute_gram_array(problem._spec)[0]
    assert K.base_ring() is QQ and K.list() == [QQ(entry) for entry in entries.flat]
