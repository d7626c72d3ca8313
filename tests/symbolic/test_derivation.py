"""The symbolic engine, against the solvers' matrices and on primals that are not built in."""

import numpy as np
import pytest
from lattice import FORMULATIONS, Case
from sage.all import QQ, SR, Polyhedron, latex, matrix, solve, vector

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    LaplacianKernel,
    PolynomialKernel,
    SymbolicKernel,
)
from sage_svm.symbolic import K, Primal, Sum, dot, family, i, phi, x, y
from sage_svm.symbolic.substitution import DataSubstitution

w, b, c, t, C, j = map(SR.var, ["w", "b", "c", "t", "C", "j"])
alpha = family("alpha")


def are_equal(a, b):
    return (a - b).expand().is_trivial_zero()


def build_polytope(relations, symbols):
    equations, inequalities = [], []
    for relation in relations:
        difference = relation.lhs() - relation.rhs()
        difference = -difference if relation.operator().__name__ == "le" else difference
        row = [difference.subs(dict.fromkeys(symbols, 0)), *(difference.diff(s) for s in symbols)]
        (equations if relation.operator().__name__ == "eq" else inequalities).append(
            [*map(QQ, row)]
        )
    return Polyhedron(eqns=equations, ieqs=inequalities)


@pytest.mark.parametrize("formulation", FORMULATIONS)
def test_derived_dual_matches_solver_matrices(formulation):
    for seed in range(6):
        case = Case(formulation, seed)
        rows = np.arange(len(case.X))[:4]
        case.options |= {"nu": QQ(1) / 8} if formulation == "nu" else {}
        problem = case.build_problem(rows)
        dual = problem.dual(written_out=True)
        P, q, G, h, A, totals = dual.matrices()
        names = ("alpha", "alpha_star")[: len(q) // len(rows)]
        a = vector(
            SR, [SR.var(f"{s}{r + 1}") if case.weights[r] else 0 for s in names for r in rows]
        )
        assert are_equal(dual.objective(), -(a * P * a / 2 + q * a))
        expected = [u <= v for u, v in zip(G * a, h, strict=True)]
        expected += [u == v for u, v in zip(A * a, totals, strict=True)]
        symbols = [s for s in a if s.is_symbol()]
        assert build_polytope(dual.constraints(), symbols) == build_polytope(expected, symbols)


def test_optimum_satisfies_derived_kkt_conditions():
    problem = ClassificationProblem([[0], [1], [2], [4]], [-1, 1, -1, 1])
    model, steps = problem.solve(exact=True), problem.derivation(written_out=True)
    margins = model.decision_function([[0], [1], [2], [4]]).pairwise_product(vector([-1, 1, -1, 1]))
    values = {"w1": model.weights()[0], "b": model.bias()}
    for k, (a, margin) in enumerate(zip(model.multipliers(), margins, strict=True), 1):
        values |= {f"alpha{k}": a, f"mu{k}": 1 - a, f"xi{k}": max(0, 1 - margin)}
    substituted = steps.subs(**values)
    assert all(substituted.kkt_conditions()) and len(substituted.kkt_conditions()) == 30
    assert {
        QQ(s.objective())
        for s in (substituted.primal(), substituted.lagrangian(), substituted.dual())
    } == {model.objective()}
    assert not all(steps.kkt_conditions().subs(**values | {"b": 0}))


def test_least_squares_dual_matches_closed_form():
    e = family("e")
    fit = y(i) * (dot(w, phi(i)) + b) == 1 - e(i)
    dual = Primal(dot(w, w) / 2 + C / 2 * Sum(e(i) ** 2), [fit], [b, e(i)], [w]).derivation().dual()
    quadratic = Sum(Sum(alpha(i) * alpha(j) * y(i) * y(j) * K(i, j), j))
    assert are_equal(dual.objective(), Sum(alpha(i)) - quadratic / 2 - Sum(alpha(i) ** 2) / (2 * C))
    assert [str(r) for r in dual.constraints()] == [str(Sum(alpha(i) * y(i)) == 0)]


def test_enclosing_ball_dual_gives_circumradius():
    general = Primal(t, [dot(x(i) - c, x(i) - c) <= t], [t], [c]).derivation()
    assert are_equal(general.elimination()[0].rhs(), Sum(alpha(i) * x(i)))
    points = matrix([[0, 0], [6, 0], [3, 9]])  # its circumcentre is (3, 4), at distance 5
    substitution = DataSubstitution(range(3), {}, {}, lambda r, s: points[r] * points[s], None)
    dual = substitution.expand_derivation(general).dual()
    a, multiplier = dual.constraints()[0].variables(), SR.var("multiplier")
    equations = [dual.objective().diff(s) == multiplier for s in a] + dual.constraints()[:1]
    (solution,) = solve(equations, [*a, multiplier], solution_dict=True)
    assert dual.objective().subs(solution) == 25 and all(dual.subs(solution).constraints())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Primal(-(t**2), [t >= 1], [t]), "not convex"),
        (lambda: Primal(t**4, [t >= 1], [t]), "cannot solve"),
        (lambda: Primal(t * b, [t >= 1], [t, b]), "not convex"),
        (lambda: Primal(t**2 + b**2 + 3 * t * b, [], [t, b]), "not convex"),
        (lambda: Primal(dot(w, w) ** 2, [], [], [w]), "quadratic"),
        (lambda: Primal(t**2, [t > 1], [t]), "==, >= or <="),
        (lambda: Primal(y(i) * t, [], [t]), "free index"),
    ],
)
def test_unsupported_primal_is_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build().derivation()


def test_symbolic_C_and_transcendental_kernel_expand_exactly():
    problem = ClassificationProblem([[0], [1]], [0, 1], C, GaussianKernel(QQ(1) / 2))
    a1, a2 = SR.var("alpha1"), SR.var("alpha2")
    dual = problem.dual(written_out=True)
    assert are_equal(
        dual.objective(), a1 + a2 - (a1**2 + a2**2) / 2 + a1 * a2 * SR(-QQ(1) / 2).exp()
    )
    assert list(dual.matrices()[3]) == [0, 0, C, C]
    assert r"\alpha_{2} \leq C" in latex(dual)


def test_feature_map_reproduces_kernel():
    kernel = PolynomialKernel(3, QQ(1) / 2, 2)
    u, v = (vector([SR.var(f"{s}{k}") for k in range(3)]) for s in "uv")
    assert are_equal(kernel.feature_map(u) * kernel.feature_map(v), kernel(u, v))


def test_symbolic_kernel_matches_standard_kernel():
    case = Case("hinge", 3)
    d = case.X.shape[1]
    for formula, standard in [
        (lambda u, v: (1 + u * v) ** 2, PolynomialKernel(2)),
        (
            lambda u, v: (-sum((difference**2).sqrt() for difference in u - v)).exp(),
            LaplacianKernel(1),
        ),
        (lambda u, v: (-(u - v) * (u - v) / 3).exp(), GaussianKernel(QQ(1) / 3)),
    ]:
        problem = ClassificationProblem(case.X / 10, case.y, kernel=SymbolicKernel(formula, d))
        expected = float(problem.with_options(kernel=standard).solve().objective())
        for options in ({}, {"solver": "decomposition"}, {"exact": True}):
            assert float(problem.solve(**options).objective()) == pytest.approx(expected)


@pytest.mark.parametrize("kernel", [PolynomialKernel(2), GaussianKernel()], ids=repr)
@pytest.mark.parametrize("exact", [False, True])
def test_expression_matches_decision_function(kernel, exact):
    X = [[0, 10], [1, 30], [3, 20], [4, 70]]
    model = ClassificationProblem(X, [0, 1, 0, 1], 5, kernel, scale="standard").solve(exact)
    value = model.expression().subs(x1=2, x2=35)
    assert float(value) == pytest.approx(float(model.decision_function([2, 35])))
