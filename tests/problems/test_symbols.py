"""Symbols in the data, against exact solves at values of the symbol."""

import random

import pytest
from sage.all import AA, QQ, SR, RealSet, assuming, dumps, loads, matrix, oo, sqrt, var

from sage_svm import (
    ClassificationProblem,
    EnclosingBallProblem,
    GaussianKernel,
    NotSeparableError,
    PolynomialKernel,
    RegressionProblem,
    SizeLimitError,
    limits,
    tune,
)
from sage_svm.formulations.base import ZeroMarginError

h = var("h")
EXAM = ClassificationProblem([(0, 0), (2, 2), (h, 1), (0, 3)], [-1, -1, 1, 1], C=oo)


@pytest.fixture(scope="module")
def solution():
    return EXAM.solve_for(h, 0, 6)


def test_hard_margin_pieces_match_the_closed_form(solution):
    first, infeasible, last = solution.pieces()
    assert solution.breakpoints() == [1, 4] and solution.no_margin() == RealSet([1, 4])
    assert first.domain() == RealSet.closed_open(0, 1)
    assert last.domain() == RealSet.open_closed(4, 6)
    assert (first.margin() - (1 - h) * sqrt(2) / 4).expand() == 0 and not infeasible.has_solution()
    # Beyond 4 it is half the distance from (2, 2) to the line through (0, 3) and (h, 1).
    assert (last.margin() ** 2 - (h - 4) ** 2 / (h**2 + 4) / 4).normalize() == 0
    assert solution(5).weights() == last.weights().subs(h=5)


def test_interval_without_margin_is_reported(solution):
    assert "1 <= h <= 4  no margin exists" in repr(solution)
    with pytest.raises(NotSeparableError):
        solution(4)
    with pytest.raises(ValueError, match="no margin exists for 1 <= h <= 4"):
        solution.pieces()[1].margin()


def test_value_outside_the_range_is_rejected(solution):
    with pytest.raises(ValueError, match="outside this solution"):
        solution(7)


def generate_problem(seed):
    rng = random.Random(seed)
    rows, width = rng.randint(3, 6), rng.randint(1, 2)
    X = [[rng.randint(-2, 3) for _ in range(width)] for _ in range(rows)]
    for _ in range(rng.randint(1, 2)):
        X[rng.randrange(3)][rng.randrange(width)] = rng.choice([h, h, 1 - h, h / 2, h**2])
    y = [0, 1] + [rng.randint(0, 1) for _ in range(rows - 2)]
    C = QQ(rng.choice(["1/4", "1", "3"]))
    targets = [h * rng.randint(0, 1)] + [rng.randint(0, 3) for _ in range(rows - 1)]
    return [
        lambda: ClassificationProblem(X, y, oo),
        lambda: ClassificationProblem(X, y, C),
        lambda: ClassificationProblem(X, y, C, sample_weight=[1, 2, *range(rows - 2)]),
        lambda: ClassificationProblem(X, y, rng.choice([C, oo]), fit_bias=False),
        lambda: ClassificationProblem(X[:4], y[:4], C, loss="squared_hinge"),
        lambda: ClassificationProblem(
            [x[:1] for x in X[:3]] + [[h]], [*y[:3], 1], oo, PolynomialKernel(2)
        ),
        lambda: ClassificationProblem(X, y, nu=QQ(1) / 3),
        lambda: RegressionProblem(X[:4], targets[:4], C, epsilon=QQ(1) / 2),
        lambda: EnclosingBallProblem(X),
    ][seed % 9]()


def evaluate_piecewise(function, value):
    """Evaluate a piecewise function exactly, or return None where it is undefined."""
    try:
        result = function(h=value)
    except ValueError as error:
        assert "not in the domain" in str(error)
        return None
    return oo if result.is_infinity() else AA(result)


@pytest.mark.parametrize("seed", range(36))
def test_the_formulas_equal_exact_solves(seed, monkeypatch):
    monkeypatch.setattr(limits.ALGEBRAIC, "most", 20)  # each multiplier at a cubic root counts
    problem, rng = generate_problem(seed), random.Random(seed)
    solution = problem.solve_for(h, -3, 4)
    values = [-3, 4, *solution.breakpoints(), *(QQ(rng.randint(-36, 48)) / 12 for _ in range(5))]
    has_solution = any(piece.has_solution() for piece in solution.pieces())
    formulas = {}
    if has_solution:
        formulas = {"bias": solution.bias(), "objective": solution.objective()}
        formulas |= {"margin": solution.margin()} if problem.family == "classification" else {}
        weights = solution.weights() if problem.kernel().is_linear else []
        multipliers = solution.multipliers()
    for value in values:
        substituted = problem.subs(h=value)
        try:
            model = substituted.solve(exact=True)
        except (NotSeparableError, ZeroMarginError):
            assert all(evaluate_piecewise(formula, value) is None for formula in formulas.values())
            continue
        for name, formula in formulas.items():
            expected = getattr(model, name)()
            assert evaluate_piecewise(formula, value) == (
                expected if expected is oo else AA(expected)
            ), (name, value)
        assert has_solution and [evaluate_piecewise(w, value) for w in weights] == list(
            model.weights() if weights else []
        )
        assert substituted.verify(
            [evaluate_piecewise(alpha, value) for alpha in multipliers]
        ).is_optimal()


def test_breakpoints_include_irrational_roots_and_poles():
    solution = ClassificationProblem([[0], [1 / h]], [0, 1], 1).solve_for(h, -1, 1)
    root = AA(2).sqrt() / 2
    assert solution.breakpoints() == [-root, 0, root] and solution(root).multipliers()[0] == 1
    assert "h = 0" in repr(solution) and "undefined" in repr(solution)


def test_C_may_be_the_symbol():
    problem = ClassificationProblem([[0], [1], [2], [4]], [-1, 1, -1, 1], h)
    assert problem.solve_for(h, QQ(1) / 100).breakpoints() == problem.path().breakpoints()


def test_symbol_appears_in_the_dual_and_the_gram_matrix():
    a3, a4 = var("alpha3 alpha4")
    objective = EXAM.dual(written_out=True).objective()
    assert objective.subs(h=5) == EXAM.subs(h=5).dual(written_out=True).objective()
    assert objective.expand().coefficient(a3, 2) == -(h**2 + 1) / 2 and objective.has(a4)
    X = matrix(SR, [(0, 0), (2, 2), (h, 1), (0, 3)])
    assert EXAM.gram_matrix() == X * X.T and EXAM.dual().matrices()[0][1, 2] == -2 * h - 2


def test_problem_with_a_symbol_survives_pickling():
    X = matrix(SR, [(0, 0), (2, 2), (h, 1), (0, 3)])
    assert (
        loads(dumps(EXAM)) == EXAM == ClassificationProblem(X, [-1, -1, 1, 1], oo) != EXAM.subs(h=0)
    )


def test_decimal_coefficient_of_a_symbol_is_exact():
    decimal = ClassificationProblem([[0], [0.1 * h]], [0, 1], oo)
    assert decimal.subs(h=0.3).solve(exact=True).weights()[0] == QQ(200) / 3


ALPHA = [(3 - h) / (1 - h) ** 2, (1 + h) / (1 - h) ** 2, 4 / (1 - h) ** 2, 0]
HYPERPLANE = {"weights": (-2 / (1 - h), 2 / (1 - h)), "bias": -1}


def test_symbolic_answer_is_optimal_within_its_assumptions():
    with assuming(h >= -1, h < 1):
        assert EXAM.verify(ALPHA).is_optimal() and EXAM.verify(**HYPERPLANE).is_optimal()
        assert (EXAM.verify(weights=(-1, 1), bias=(h - 1) / 2).scale() * (1 - h)).normalize() == 2


@pytest.mark.parametrize(
    ("assumptions", "failing_rows"), [([h > -QQ(101) / 100, h < 1], []), ([h < 0], [3])]
)
def test_symbolic_answer_fails_under_wider_assumptions(assumptions, failing_rows):
    with assuming(*assumptions):
        assert "row 1 is negative for some values" in repr(EXAM.verify(ALPHA))
        marked = EXAM.verify(**HYPERPLANE)
        assert not marked.is_optimal() and marked.failing_rows() == failing_rows
        assert "-1 <= h <" in repr(marked) and "It is optimal" in repr(marked)


def test_symbolic_answer_with_a_pole_is_rejected():
    with assuming(h >= 0, h <= 1), pytest.raises(ValueError, match="undefined at h = 1"):
        EXAM.verify(ALPHA)


@pytest.mark.parametrize(
    "call",
    [
        lambda P: P.solve(),
        lambda P: P.solve(exact=True),
        lambda P: P.path(),
        lambda P: P.smo(),
        lambda P: P.plot(),
        lambda P: P.explore(),
        lambda P: P.integer_rule(),
        lambda P: P.leave_one_out(),
        lambda P: P.cross_validate(2),
        lambda P: P.compare([1]),
        lambda P: P.solution_sheet("never.tex"),
        lambda P: tune(P, cv=2),
    ],
)
def test_numeric_methods_reject_an_unsubstituted_symbol(call):
    with pytest.raises(
        ValueError, match=r"contain the symbol h: give it a value, as in subs\(h=1\)"
    ):
        call(EXAM.with_options(C=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EXAM.solve_for(var("t")), "does not contain the symbol t"),
        (lambda: EXAM.subs(t=1), "does not contain the symbol t"),
        (lambda: EXAM.solve_for(h, 2, 1), "range is empty"),
        (lambda: EXAM.with_options(C=var("C")).solve_for(h), "give C a value"),
        (lambda: EXAM.with_options(scale="standard"), "scale must be None"),
        (lambda: EXAM.with_options(kernel=GaussianKernel()), "and gamma a number"),
        (
            lambda: EXAM.with_options(kernel=GaussianKernel(1)).solve_for(h),
            "linear or a polynomial",
        ),
        (lambda: EXAM.subs(h=sqrt(h)).solve_for(h, 0, 1), "not a rational function"),
        (lambda: ClassificationProblem([[sqrt(2)], [h]], [0, 1]).solve_for(h), "not a rational"),
        (lambda: EXAM.subs(h=var("b")).dual(written_out=True), "has its own b"),
        (lambda: EXAM.subs(h=1 / h).subs(h=0), "undefined at h = 0"),
    ],
)
def test_invalid_symbolic_input_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_row_limit_applies_to_symbolic_data():
    with pytest.raises(SizeLimitError, match="hold a symbol"):
        ClassificationProblem([[h]] + [[k] for k in range(101)], [0, 1] * 51)


@pytest.mark.parametrize("seed", range(10))
def test_interval_diagnosis_matches_the_diagnosis_at_an_interior_value(seed):
    rng = random.Random(seed)
    problem = [EXAM, EXAM.with_options(C=1), EXAM.subs(h=0).with_options(C=h), EXAM.subs(h=0)][
        seed % 4
    ]
    w, b = rng.choice([(-2, 2), (-h, h), (h - 2, 1), (-1, 1)]), rng.choice([-1, -h / 2, h - 1])
    with assuming(h > 0):
        marked = problem.verify(weights=w, bias=b + h - h * (seed % 4 < 3))
    for span, mark in zip(marked._intervals, marked._comparisons, strict=True):
        t = span.get_sample_point()
        substituted = problem.subs(h=t) if seed % 4 < 3 else problem
        coefficients = [SR(part).subs(h=SR(t)) for part in (*w, b + h - h * (seed % 4 < 3))]
        report = repr(substituted.verify(weights=coefficients[:2], bias=coefficients[2]))
        assert mark.describe_deviation().split(":")[0] in report or (
            mark.is_optimal and "Proved" in report
        )


def test_verify_reports_the_subinterval_of_optimality():
    problem = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], h)
    report = " ".join(repr(problem.verify(weights=[h, 2 * h], bias=-11 * h / 2)).split())
    assert "2/7 <= h <= 2/5 It is optimal." in report


def test_squared_loss_regression_has_no_breakpoints():
    regression = RegressionProblem([[0], [1], [2]], [0, 0, h], loss="squared", epsilon=0)
    assert regression.solve_for(h).breakpoints() == []
