"""Rules with integer coefficients, compared with enumeration; and feature names."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sage.all import QQ, SR, fibonacci, latex, oo, sqrt, var

from sage_svm import (
    ClassificationProblem,
    FeatureKernel,
    GaussianKernel,
    NotSeparableError,
    PolynomialKernel,
    load_model,
)

a, b, c = var("a b c")


@pytest.mark.parametrize("decimals", [0, 2, 15])
def test_rule_ignores_irrelevant_features(decimals):
    X = np.random.default_rng(0).uniform(0, 60, (400, 8)).round(decimals)
    table = pd.DataFrame(X, columns=[*"abcdefgh"])
    rule = ClassificationProblem(table, X[:, 0] + X[:, 1] > X[:, 2] + 30).integer_rule()
    assert (rule.expression() - (a + b - c - 30)).is_trivial_zero() and rule.is_proved_smallest()
    assert rule.predict(dict.fromkeys("abcdefgh", 31)) and "a + b - c - 30" in str(latex(rule))


@pytest.mark.parametrize("seed", range(25))
def test_no_smaller_weights_separate(seed):
    random = np.random.default_rng(seed)
    X = random.integers(-9, 10, (14, 3))
    y = X @ random.integers(-5, 6, 3) + np.arange(14) / 99 > 0.5
    y[X.sum(axis=1).argmax()] |= not y.any()
    unit = int(random.choice([1, 4]))

    def is_separating(w):  # true if an integer bias separates the classes
        values = X @ w
        return -values[y].min() // unit + 1 <= -values[~y].max() // unit

    candidates = itertools.product(range(-12, 13), repeat=3)
    problem = ClassificationProblem(X / unit + 10**6, y)
    try:
        rule = problem.integer_rule()
    except NotSeparableError:
        assert not any(map(is_separating, candidates))
        return
    norm = rule.weights().norm(1)
    assert rule.is_proved_smallest() and rule.score(X / unit + 10**6, y) == 1
    assert not any(is_separating(w) for w in candidates if sum(map(abs, w)) < norm)


def test_rule_after_timeout_separates_but_is_not_proved_smallest():
    X = np.random.default_rng(1).integers(0, 1000, (300, 6))
    y = X @ [17, -23, 5, 31, -11, 2] > 10_000
    rule = ClassificationProblem(X, y).integer_rule(time_limit=0)
    assert rule.score(X, y) == 1 and not rule.is_proved_smallest() and "time ran out" in str(rule)


def test_rule_recovers_cassini_identity():
    K = FeatureKernel(lambda n: [fibonacci(n + k) for k in (-1, 0, 1)][::2], PolynomialKernel(2))
    problem = ClassificationProblem(range(1, 30), [n % 2 == 0 for n in range(1, 30)], kernel=K)
    rule = problem.integer_rule()
    assert rule.predict(range(100, 110)) == [True, False] * 5 and rule.is_proved_smallest()


XOR = ClassificationProblem([(-1, -1), (-1, 1), (1, -1), (1, 1)], [0, 1, 1, 0])


def test_rule_rejects_inseparable_data():
    with pytest.raises(NotSeparableError, match="higher degree"):
        XOR.integer_rule()


def test_rule_requires_degree_for_gaussian_kernel():
    with pytest.raises(ValueError, match="degree="):
        XOR.with_options(kernel=GaussianKernel()).integer_rule()


def test_quadratic_rule_separates_xor():
    assert XOR.integer_rule(2).weights() == {var("x1") * var("x2"): -1}


def test_rule_rejects_irrational_features():
    with pytest.raises(ValueError, match="rational"):
        ClassificationProblem([[0], [sqrt(2)]], [0, 1]).integer_rule()


@pytest.mark.parametrize("exact", [False, True])
def test_monomial_weights_reproduce_decision_function(exact, tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).integers(-4, 5, (30, 2)), columns=["a", "b"])
    problem = ClassificationProblem(X, X.a**2 > X.b + 3, kernel=PolynomialKernel(3, QQ((1, 2))))
    problem.solve(exact=exact).save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    total = sum(monomial * w for monomial, w in model.weights().items()) + model.bias()
    for formula in (total, model.expression()):
        assert float(formula(a=2, b=7)) == pytest.approx(float(model.decision_function([2, 7])))


@pytest.mark.parametrize(
    ("columns", "symbols"),
    [
        (["größe (cm)", "2nd); quit()"], ["groe_cm", "x_2nd_quit"]),
        (["lambda", "pi"], ["x_lambda", "pi"]),
        (["a b", "a-b"], ["a_b_1", "a_b_2"]),
    ],
)
def test_feature_names_are_sanitised_in_symbols_only(columns, symbols):
    model = ClassificationProblem(pd.DataFrame([[0, 0], [2, 4]], columns=columns), [0, 1]).solve()
    assert [*map(str, model.variables())] == symbols
    assert set(model.expression().variables()) == set(map(SR.var, symbols))
    assert all(f"w: {name}" in str(model) for name in columns)


def test_algebraic_solution_prints_as_radicals():
    model = ClassificationProblem([[1], [sqrt(2)]], [0, 1], C=oo).solve(exact=True)
    assert "(2*sqrt(2) + 2)" in str(model) and r"\sqrt{2}" in str(latex(model))
