"""User-defined primals, against dense cvxopt on the same primal."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from primals import solve_primal_directly
from sage.all import QQ, SR, oo, sqrt, vector

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    LinearKernel,
    NotSeparableError,
    PolynomialKernel,
    audit,
    blobs,
    load_model,
    tune,
)
from sage_svm.checker import check_file
from sage_svm.symbolic import Primal, Sum, dot, family, i, n, phi, x, y

w, v, c, b, C, D, R, t, nu, rho, tau, eps = SR.var("w v c b C D R t nu rho tau eps")
xi, eta, e, cost = (family(name)(i) for name in ("xi", "eta", "e", "cost"))
g, regularizer = dot(w, phi(i)), dot(w, w) / 2
f, distance = g + b, dot(phi(i) - c, phi(i) - c)
SOFT = [y(i) * f >= 1 - xi, xi >= 0]
TUBE = [y(i) - f <= eps + xi, f - y(i) <= eps + eta, xi >= 0, eta >= 0]


def build_primal(objective, constraints, *scalars):
    return Primal(
        objective, constraints, scalars, [c if objective.has(R) or objective.has(t) else w]
    )


# (primal, decision function, target type, parameter values)
PRIMALS = {
    "soft margin": (build_primal(regularizer + C * Sum(xi), SOFT, b, xi), f, "classes", {"C": 10}),
    "penalised bias": (
        build_primal(regularizer + b**2 / 2 + C * Sum(xi), SOFT, b, xi),
        f,
        "classes",
        {"C": 2},
    ),
    "heavily penalised bias": (
        build_primal(D * regularizer + 3 * b**2 + Sum(xi**2), SOFT[:1], b, xi),
        f,
        "classes",
        {"D": 0.5},
    ),
    "two costs": (
        build_primal(regularizer + Sum((C * (1 + y(i)) + D * (1 - y(i))) / 2 * xi), SOFT, b, xi),
        f,
        "classes",
        {"C": 5, "D": 0.25},
    ),
    "costs by label": (
        build_primal(regularizer + Sum(cost * xi), SOFT, b, xi),
        f,
        "classes",
        {"cost": {True: 3, False: 1}},
    ),
    "mean loss": (
        build_primal(D * dot(w, w) + Sum(xi) / n, SOFT, b, xi),
        f,
        "classes",
        {"D": 0.05},
    ),
    "uneven margins": (
        build_primal(regularizer + Sum(xi), [y(i) * f >= 2 + y(i) - xi, xi >= 0], b, xi),
        f,
        "classes",
        {},
    ),
    "nu": (
        build_primal(
            regularizer - nu * rho + Sum(xi) / n, [y(i) * f >= rho - xi, xi >= 0], b, rho, xi
        ),
        f,
        "classes",
        {"nu": 0.85},
    ),
    "nu with a penalised bias": (
        build_primal(
            regularizer + b**2 / 2 - nu * rho + Sum(xi) / n,
            [y(i) * f >= rho - xi, xi >= 0],
            b,
            rho,
            xi,
        ),
        f,
        "classes",
        {"nu": 0.85},
    ),
    "proximal": (
        build_primal(regularizer + b**2 / 2 + Sum(e**2), [y(i) * (g - b) == 1 - e], b, e),
        g - b,
        "classes",
        {},
    ),
    "pinball classes": (
        build_primal(
            regularizer + Sum(xi + tau * eta),
            [y(i) * f == 1 - xi + eta, xi >= 0, eta >= 0],
            b,
            xi,
            eta,
        ),
        f,
        "classes",
        {"tau": 0.3},
    ),
    "quantile": (
        build_primal(regularizer + C * Sum(tau * xi + (1 - tau) * eta), TUBE, b, xi, eta),
        f,
        "numbers",
        {"C": 3, "tau": 0.77, "eps": 0},
    ),
    "quantile by an equality": (
        build_primal(
            regularizer + C * Sum(tau * xi + (1 - tau) * eta),
            [y(i) - f == xi - eta, *TUBE[2:]],
            b,
            xi,
            eta,
        ),
        f,
        "numbers",
        {"C": 3, "tau": 0.77},
    ),
    "nu regression": (
        build_primal(regularizer + Sum(xi + eta) + nu * n * eps, TUBE, b, eps, xi, eta),
        f,
        "numbers",
        {"nu": 0.45},
    ),
    "hinge above, square below": (
        build_primal(regularizer + Sum(xi + eta**2), TUBE[:3], b, xi, eta),
        f,
        "numbers",
        {"eps": 0.2},
    ),
    "ridge": (build_primal(D * dot(w, w) + Sum((y(i) - f) ** 2), [], b), f, "numbers", {"D": 0.5}),
    "one class": (
        build_primal(regularizer + Sum(xi) / (nu * n) - rho, [g >= rho - xi, xi >= 0], rho, xi),
        g - rho,
        None,
        {"nu": 0.45},
    ),
    "smallest ball": (build_primal(R**2, [distance <= R**2], R), R**2 - distance, None, {}),
    "ball": (
        build_primal(t + C * Sum(xi), [distance <= t + xi, xi >= 0], t, xi),
        t - distance,
        None,
        {"C": 0.3},
    ),
}


def build_problem(name, rows, kernel, seed=0):
    primal, decision, target_type, values = PRIMALS[name]
    random = np.random.default_rng(seed)
    X = np.round(random.normal(size=(rows, 2)) + 1, 2)
    target = np.round(2 * X[:, 0] - X[:, 1] + random.normal(size=rows), 3)
    X[1], target[1] = X[0], target[0]
    targets = {
        "classes": np.argsort(np.argsort(target)) >= rows // 2,
        "numbers": target,
        None: None,
    }[target_type]
    return primal.problem(X, targets, decision=decision, kernel=kernel, **values), X, targets


@pytest.fixture(scope="module", params=PRIMALS)
def case(request):
    """A problem of ten rows for each primal, with its exact solution."""
    problem, X, targets = build_problem(request.param, 10, LinearKernel())
    model = problem.solve(exact=True)
    return SimpleNamespace(name=request.param, problem=problem, X=X, targets=targets, model=model)


def test_objective_matches_direct_solution_of_primal(case):
    expected = solve_primal_directly(case.problem)
    assert float(case.model.objective()) == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_exact_solution_is_proved_optimal(case, tmp_path):
    certificate, path = case.model.verify(), tmp_path / "certificate"
    assert certificate.is_optimal()
    assert case.problem.verify(case.model.multipliers()).is_optimal()
    certificate.save(path)
    assert [tuple(map(QQ, pair)) for pair in check_file(path)] == [(case.model.objective(),) * 2]


def test_model_evaluates_given_decision_function(case):
    expanded, model = case.problem.primal(written_out=True), case.model
    if "ball" not in case.name:
        point = {f"w{j + 1}": value for j, value in enumerate(model.weights())} | model.unknowns()
        decision = PRIMALS[case.name][1].subs({g: model.weights() * vector([2, 3])})
        assert decision.subs(**model.unknowns()) == model.decision_function([2, 3])
        assert not expanded.subs(**point).objective().has(b)


def test_dual_hessian_is_symmetric(case):
    P, q, *_ = case.problem.dual().matrices()
    assert P.is_symmetric() and len(q) in (10, 20)


def test_problem_survives_pickling(case):
    copy = pickle.loads(pickle.dumps(case.problem))
    assert copy == case.problem and hash(copy) == hash(case.problem)
    assert str(copy.derivation()) == str(case.problem.derivation())


@pytest.mark.parametrize("exact", [True, False])
def test_saved_model_loads_and_passes_audit(case, exact, tmp_path):
    model, path = case.model if exact else case.problem.solve(), tmp_path / "model"
    model.save(path)
    assert load_model(path).decision_function(case.X) == model.decision_function(case.X)
    assert load_model(path).unknowns() == model.unknowns()
    columns = {name: value for name, value in PRIMALS[case.name][3].items() if name == "cost"}
    certificate = audit(path, case.X, case.targets, **columns)
    assert certificate.is_optimal() if exact else certificate.gap() < 1e-6
    assert repr(model) and len(model.plot()) > 1


@pytest.mark.parametrize("name", PRIMALS)
@pytest.mark.parametrize(
    "kernel", [LinearKernel(), PolynomialKernel(2), GaussianKernel(1)], ids=repr
)
def test_every_solver_finds_the_exact_solution(name, kernel):
    problem, X, _ = build_problem(name, 30, kernel, 1)
    exact = problem.solve(exact=True)
    assert exact.verify().is_optimal()
    expected = [float(value) for value in exact.decision_function(X)]
    for solver in (
        "cvxopt",
        "decomposition",
        "newton",
        *(["coordinate"] if kernel.is_linear else []),
    ):
        model = problem.solve(solver=solver)
        assert list(model.decision_function(X)) == pytest.approx(
            expected, abs=1e-4 * max(map(abs, expected))
        )
    assert model.verify().gap() < 1e-4 and model.objective() == pytest.approx(
        float(exact.objective()), 1e-5
    )


def test_user_defined_soft_margin_matches_built_in():
    X, labels = blobs(900, 3)
    problem = PRIMALS["soft margin"][0].problem(
        X, labels, decision=f, kernel=GaussianKernel(), C=10
    )
    built_in = ClassificationProblem(X, labels, 10, GaussianKernel())
    assert problem.solve().predict(X) == built_in.solve().predict(X)
    actual, expected = (
        tune(p, C=[0.01, 1], gamma=[1], n_jobs=1).scores() for p in (problem, built_in)
    )
    assert actual == pytest.approx(expected, abs=0.01)


def test_parameter_values_may_be_algebraic():
    soft, rows = PRIMALS["soft margin"][0], ([[0], [1]], [0, 1])
    assert soft.problem(*rows, decision=f, C=sqrt(QQ(2))).solve(True).weights()[0] ** 2 == 2


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("soft margin", {}, "C needs a value"),
        ("soft margin", {"C": 1, "D": 1}, "D is not in"),
        ("soft margin", {"C": -1}, "negative penalty"),
        ("soft margin", {"C": oo}, "finite"),
        ("ridge", {"D": -1}, "convex"),
        ("nu", {"nu": 1.5}, "no feasible point"),
    ],
)
def test_invalid_parameter_values_are_rejected(name, values, message):
    with pytest.raises(ValueError, match=message):
        PRIMALS[name][0].problem([[0], [1]], [0, 1], decision=f, **values)


def test_with_options_rejects_symbol_that_is_not_in_primal():
    problem = PRIMALS["soft margin"][0].problem([[0], [1]], [0, 1], decision=f, C=1)
    with pytest.raises(ValueError, match="not an option"):
        problem.with_options(nu=0.5)


@pytest.mark.parametrize(
    ("name", "targets", "message"),
    [("uneven margins", None, "y is required"), ("smallest ball", [0, 1], "y must be None")],
)
def test_targets_are_required_only_if_primal_contains_y(name, targets, message):
    primal, decision, *_ = PRIMALS[name]
    with pytest.raises(ValueError, match=message):
        primal.problem([[0], [1]], targets, decision=decision)


def test_sum_of_data_may_be_coefficient():
    primal = build_primal(regularizer + Sum(cost) * Sum(xi), SOFT, b, xi)
    X, labels = [[0], [1], [2], [4]], [0, 1, 0, 1]
    model = primal.problem(X, labels, decision=f, cost=[1, 2, 1, 1]).solve(exact=True)
    assert model.objective() == ClassificationProblem(X, labels, 5).solve(exact=True).objective()


def test_parameter_named_like_an_index_is_substituted():
    primal = build_primal(regularizer + abs(SR.var("k")) * Sum(xi), SOFT, b, xi)
    problem = primal.problem([[0], [1]], [0, 1], decision=f, k=2)
    assert problem.primal(written_out=True).objective().coefficient(SR.var("xi1")) == 2


def test_solution_sheet_lists_squared_radius(tmp_path):
    primal, decision, *_ = PRIMALS["smallest ball"]
    primal.problem([[1], [7]], decision=decision).solution_sheet(tmp_path / "ball.tex")
    solution = (tmp_path / "ball.tex").read_text().split("{Solution}")[1]
    assert "R^{2}" in solution


@pytest.mark.parametrize("kernel", [LinearKernel(), GaussianKernel(1)], ids=repr)
@pytest.mark.parametrize("exact", [False, True])
def test_infeasible_constraints_raise_not_separable(kernel, exact):
    interpolation = build_primal(regularizer, [f == y(i)], b)
    model = interpolation.problem([[0], [1], [1]], [1, 3, 3], decision=f, kernel=kernel).solve(
        exact
    )
    assert [float(value) for value in model.predict([[0], [1]])] == pytest.approx([1, 3])
    with pytest.raises(NotSeparableError, match="no function meets"):
        interpolation.problem([[0], [1], [1]], [1, 3, 4], decision=f, kernel=kernel).solve(exact)


@pytest.mark.parametrize(
    ("primal", "decision", "reason"),
    [
        (
            build_primal(regularizer + Sum(xi), [y(i) - f <= xi, f - y(i) <= xi, xi >= 0], b, xi),
            f,
            "share a slack variable",
        ),
        (
            build_primal(regularizer + Sum(xi**2), [y(i) - f <= xi, f - y(i) <= xi], b, xi),
            f,
            "share a slack variable",
        ),
        (
            build_primal(
                regularizer - rho + Sum(xi), [y(i) * f >= rho - xi, xi >= 0, rho >= 0], b, rho, xi
            ),
            f,
            "omit it",
        ),
        (build_primal(Sum(xi), SOFT, b, xi), f, "objective"),
        (build_primal(regularizer + Sum(e**2), [g + b * y(i) ** 2 + e == 1], b, e), g, "groups"),
        (build_primal(regularizer + Sum(xi), SOFT, b, xi), f + xi, "new row"),
        (build_primal(regularizer + Sum(xi), SOFT, b, xi), b, "must contain dot"),
        (build_primal(regularizer + b**2 + Sum(xi), SOFT, b, xi), g, "proportions"),
        (
            Primal(regularizer + dot(v, v), [y(i) * (g + dot(v, phi(i))) >= 1], [], [w, v]),
            g,
            "one unknown vector",
        ),
    ],
)
def test_unsupported_dual_is_rejected_with_reason(primal, decision, reason):
    with pytest.raises(ValueError, match=reason):
        primal.problem([[0], [1], [2]], [0.5, 1.5, 3.5], decision=decision, task="regression")


def test_x_is_rejected_with_nonlinear_kernel():
    decision = dot(w, x(i))
    with pytest.raises(ValueError, match="write phi"):
        Primal(regularizer, [y(i) * decision >= 1], [], [w]).problem(
            [[1], [-1]], [0, 1], decision=decision, kernel=GaussianKernel(1)
        )


def test_integer_targets_in_denominator_select_regression():
    relative = build_primal(regularizer + Sum(e**2), [f / y(i) == 1 - e], b, e)
    problem = relative.problem([[0], [1], [2]], [1, 2, 5], decision=f)
    model = problem.solve(exact=True)
    assert model.predict([[1]])[0] == model.weights()[0] + model.bias()
    assert float(model.objective()) == pytest.approx(solve_primal_directly(problem))


@pytest.mark.parametrize("kernel", [LinearKernel(), PolynomialKernel(2)], ids=repr)
@pytest.mark.parametrize("bias_penalty", [0, 1])
def test_symbolic_multipliers_get_the_verdict_of_the_exact_solution(kernel, bias_penalty):
    primal = Primal((dot(w, w) + bias_penalty * b**2) / 2, [y(i) * f >= 1], [b], [w])
    problem = primal.problem([[0], [2]], [-1, 1], decision=f, kernel=kernel)
    model, h = problem.solve(exact=True), SR.var("h")
    optimum = model.multipliers()
    assert not problem.verify([optimum[0] + h, optimum[1] + h]).is_optimal()
    # Every violation of a multiple of the optimum vanishes at h = 0.
    violations = problem.verify(optimum * (1 + h)).violations()
    assert violations and all(SR(v.amount).subs(h=0) == 0 for v in violations)
