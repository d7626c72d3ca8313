"""Marking, the row table and step-by-step SMO, compared with direct computation."""

import random

import pytest
from sage.all import AA, QQ, oo, sqrt, vector

from sage_svm import (
    ClassificationProblem,
    EnclosingBallProblem,
    GaussianKernel,
    LinearKernel,
    NotSeparableError,
    NoveltyProblem,
    PolynomialKernel,
    RegressionProblem,
    blobs,
)

THREE_ROW_PROBLEM = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo)
SEVEN_ROW_DATA = [(3, 4), (2, 2), (4, 4), (1, 4), (2, 1), (4, 3), (4, 1)], [1, 1, 1, 1, -1, -1, -1]


def generate_random_data(seed):
    generator = random.Random(seed)
    X = [
        vector(QQ, [generator.randint(-3, 4), generator.randint(-3, 4)])
        for _ in range(generator.randint(3, 8))
    ]
    return X, [-1, 1] + [generator.choice([-1, 1]) for _ in X[2:]], generator


def test_marking_reports_only_the_wrong_row():
    report = repr(ClassificationProblem(*SEVEN_ROW_DATA, C=oo).verify([1, 3, 1, 0, 2, 2, 0]))
    assert report.splitlines()[1] == "The dual needs sum_i alpha_i*y_i = 0, but the left side is 1."
    assert "Row 0 differs from the optimum" in report and "Violations" not in report
    assert "w that they imply       (1, 6)" in report and "not unique" in report


def test_marking_reports_negative_multiplier():
    lines = repr(THREE_ROW_PROBLEM.verify([-1, 2, 1])).splitlines()
    assert lines[1] == "The multiplier of row 0 is negative." and "(-1, 4)" in lines[2]


def test_marking_reports_wrong_bias():
    assert "optimal, but b is not" in repr(THREE_ROW_PROBLEM.verify([QQ("2/5"), 0, QQ("2/5")], 0))


def test_marking_reports_violated_nu_equality():
    assert "n*nu, but the left side is 2, not 3/2" in repr(
        THREE_ROW_PROBLEM.with_options(nu=0.5).verify([1, 0, 1])
    )


@pytest.mark.parametrize("seed", range(12))
def test_marking_identifies_perturbed_multiplier(seed):
    X, y, generator = generate_random_data(seed)
    problem = ClassificationProblem(X, y, 2, PolynomialKernel(2))
    model, row = problem.solve(exact=True), generator.randrange(len(X))
    alpha = list(model.multipliers())
    alpha[row] += QQ(1) / 1000
    report = repr(problem.verify(alpha))
    assert f"left side is {QQ(y[row]) / 1000}." in report and " differs from the optimum" in report
    assert f"Row {row} differs" in report or not model.has_unique_multipliers()


@pytest.mark.parametrize("seed", range(24))
def test_hyperplane_marking_matches_direct_computation(seed):
    X, y, generator = generate_random_data(seed)
    C = oo if seed % 2 else QQ(3) / 2
    if C is oo:
        y = [-1, 1] + [1 if x[0] > x[1] else -1 for x in X[2:]]
        X[:2] = vector([0, 1]), vector([1, 0])
    problem = ClassificationProblem(X, y, C)
    model = problem.solve(exact=True)
    optimal_weights, bias = model.weights(), model.bias()
    hyperplanes = [(optimal_weights * k, bias * k) for k in (1, 3, QQ(1) / 2, -1)]
    hyperplanes += [
        (optimal_weights, bias + 9),
        (vector([generator.randint(1, 3), generator.randint(-3, 3)]), 1),
    ]
    for w, b in hyperplanes if optimal_weights else hyperplanes[-1:]:
        marking = problem.verify(weights=w, bias=b)
        functional_margins = [sign * (w * x + b) for x, sign in zip(X, y, strict=True)]
        violated_rows = [
            row for row, functional_margin in enumerate(functional_margins) if functional_margin < 1
        ]
        value = w * w / 2 + (
            0 if C is oo else C * sum(1 - functional_margins[row] for row in violated_rows)
        )
        assert marking.failing_rows() == (violated_rows if C is oo else [])
        assert marking.is_optimal() == (marking.is_feasible() and value == model.objective())
        assert AA(marking.margin()) == min(functional_margins) / AA(w * w).sqrt()
        if marking.is_feasible():
            assert marking._tabulate_comparison()[-1] == ["objective", value, model.objective()]
    if optimal_weights:
        scales = [problem.verify(weights=w, bias=b).scale() for w, b in hyperplanes[:5]]
        assert scales == [1, QQ(1) / 3, 2, -1, None]


def test_marking_reports_wrong_scale():
    report = repr(THREE_ROW_PROBLEM.verify(weights=(QQ("1/5"), QQ("2/5")), bias=QQ("-11/10")))
    assert "violates the constraint of rows 0, 1 and 2" in report
    assert "right line at the wrong scale: multiply w and b by 2." in report


def test_nonparallel_hyperplane_has_no_scale():
    assert THREE_ROW_PROBLEM.verify(weights=(1, sqrt(2)), bias=-4).scale() is None


def test_marking_reports_inseparable_problem():
    marking = ClassificationProblem([[0], [1], [2]], [0, 1, 0], oo).verify(weights=[0], bias=0)
    assert not marking.is_optimal() and "no margin exists" in repr(marking)


def test_marking_of_regression_hyperplane():
    regression = RegressionProblem([[0], [2]], [0, 4], 10, epsilon=1)
    assert regression.verify(weights=[1], bias=1).is_optimal()
    assert not regression.verify(weights=[2], bias=0).is_optimal()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either the multipliers"),
        ({"alpha": [0, 0, 0], "weights": (1, 1)}, "either the multipliers"),
        ({"weights": (1, 1)}, "bias="),
        ({"weights": [1], "bias": 0}, "has 1 entries, but X has 2"),
        ({"weights": [1, "a"], "bias": 0}, "not a finite real number"),
    ],
)
def test_verify_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        THREE_ROW_PROBLEM.verify(**arguments)


def test_verify_rejects_weights_for_nonlinear_kernel():
    with pytest.raises(ValueError, match="linear"):
        THREE_ROW_PROBLEM.with_options(kernel=GaussianKernel(1)).verify(weights=(1, 1), bias=0)


def test_verify_rejects_bias_for_problem_without_bias():
    with pytest.raises(ValueError, match="has no bias"):
        ClassificationProblem([[-1], [1]], [-1, 1], fit_bias=False).verify([1, 0], 1)


def compute_hinge_slack(model, y, f):
    return max(0, float(model.rho()) - y * f)


def compute_tube_slack(model, y, f):
    return max(0, abs(y - f) - model.epsilon())


SLACKS = {
    "hinge": (lambda X, y: ClassificationProblem(X, y, 2), compute_hinge_slack),
    "gaussian": (
        lambda X, y: ClassificationProblem(X, y, 1, GaussianKernel(0.1)),
        compute_hinge_slack,
    ),
    "weights": (
        lambda X, y: ClassificationProblem(X, y, sample_weight=[1, 2, 0, 1, 1, 1, 3]),
        compute_hinge_slack,
    ),
    "squared": (
        lambda X, y: ClassificationProblem(X, y, loss="squared_hinge", fit_bias=False),
        compute_hinge_slack,
    ),
    "nu": (lambda X, y: ClassificationProblem(X, y, nu=0.8), compute_hinge_slack),
    "least": (
        lambda X, y: ClassificationProblem(X, y, loss="least_squares"),
        lambda _, y, f: abs(y - f),
    ),
    "tube": (lambda X, y: RegressionProblem(X, y), compute_tube_slack),
    "nu tube": (lambda X, y: RegressionProblem(X, y, nu=0.5), compute_tube_slack),
    "huber": (lambda X, y: RegressionProblem(X, y, loss="huber", delta=0.25), compute_tube_slack),
    "one class": (
        lambda X, _: NoveltyProblem(X, 0.5, PolynomialKernel(2)),
        lambda _, y, f: max(0, -f),
    ),
    "ball": (lambda X, _: EnclosingBallProblem(X, 0.5), lambda _, y, f: max(0, -f)),
}


@pytest.mark.parametrize(
    "solve_options", [{"exact": True}, {}, {"solver": "decomposition"}], ids=str
)
@pytest.mark.parametrize("kind", SLACKS)
def test_row_table_matches_model(kind, solve_options):
    X, y = [(0, 0), (1, 2), (2, 1), (4, 1), (3, 3), (5, 4), (2, 2)], [-1, -1, 1, -1, 1, 1, -1]
    build, slack = SLACKS[kind]
    model = build(X, y).solve(**solve_options)
    table, values = model.table(), model.decision_function(X)
    assert [line.row for line in model.table(start=1)] == [*range(1, 8)]
    assert [line.row for line in table if "support vector" in line.role] == model.support()
    for line, x, target, f, xi in zip(table, X, y, values, model.slacks(), strict=True):
        assert line.x == x and line.y in (target, None) and float(line.slack) == float(xi)
        assert float(line.alpha) == float(model.multipliers()[line.row])
        assert float(line.value) == pytest.approx(float(f), abs=1e-6)
        assert float(xi) == pytest.approx(float(slack(model, target, float(f))), abs=1e-5)
        if slack is compute_hinge_slack:
            residual = target * float(f) - float(model.rho())
            assert ("on the margin" in line.role) == (abs(residual) < 1e-5)
            assert ("outside the margin" in line.role) == (residual > 1e-5)
            assert ("wrong side" in line.role) == (target * float(f) < -1e-9)
    assert repr(table) in repr(model)


def test_large_table_is_truncated_with_slice_hint():
    model = ClassificationProblem(*blobs(300)).solve()
    assert "table[:50]" in repr(model.table()) and "role" not in repr(model)
    assert len(repr(model.table()[100:150]).splitlines()) == 51


def test_smo_reports_changes_and_asymptotic_convergence():
    converging_count = 0
    for seed in range(30):
        X, y, _ = generate_random_data(seed)
        problem = ClassificationProblem(X, y, oo if seed % 3 == 0 else 3)
        smo = problem.smo()
        for _ in range(60):
            if smo.is_optimal():
                break
            before = smo.multipliers()
            try:
                step = smo.step()
            except ValueError as error:
                assert "no hard margin" in str(error)
                break
            assert step.before == tuple(before[k] for k in step.pair)
        assert all(f"multiplier of row {k}" in repr(smo) for k in step.pair)
        try:
            problem.solve(exact=True)
        except NotSeparableError:
            assert not smo.is_converging() and "only converging" not in repr(smo)
            continue
        assert (smo.is_converging() or "creeping" in repr(smo)) != smo.is_optimal()
        assert (
            ("only converging" in repr(step))
            == ("only converging" in repr(smo))
            == smo.is_converging()
        )
        converging_count += smo.is_converging()
    assert converging_count > 3


def test_smo_approaching_bound_is_not_reported_as_converging():
    smo = ClassificationProblem([(0, 0), (1, 1), (0, 1), (1, 0)], [-1, -1, 1, 1], 100).smo()
    remarks = []
    while not smo.is_optimal():
        remarks.append(smo.step().remark)
    assert any("creeping" in text for text in remarks) and "converging" not in "".join(remarks)


@pytest.mark.parametrize(("loss", "value"), [("squared_hinge", 1.5), ("least_squares", 5.5)])
def test_squared_loss_makes_any_hyperplane_feasible(loss, value):
    problem = ClassificationProblem([[0], [1], [2], [5]], [-1, 1, 1, 1], loss=loss)
    marking = problem.verify(weights=[1], bias=-1)
    assert marking.is_feasible() and marking._tabulate_comparison()[-1][:2] == ["objective", value]


def test_float_row_roles_match_exact_roles():
    for problem in [
        ClassificationProblem([[0, 3], [3, 2], [2, -2], [2, -2], [-1, 0]], [-1, 1, 1, -1, -1], 0.1),
        NoveltyProblem([[-1, -2], [2, 0], [-2, 2], [3, -1], [-1, -1]], kernel=LinearKernel()),
    ]:
        tables = (problem.solve(exact).table() for exact in (True, False))
        exact, rounded = ([line.role.split(", ")[-1] for line in table] for table in tables)
        assert exact == rounded


def test_zero_weight_row_has_slack():
    problem = ClassificationProblem(
        [[0], [2], [5]], [-1, 1, 1], loss="least_squares", sample_weight=[1, 1, 0]
    )
    assert problem.solve(exact=True).slacks()[2] == QQ(5) / 3
