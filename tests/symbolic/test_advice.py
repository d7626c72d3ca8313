"""A derivation reports its assumptions, and the advice in errors preserves the problem."""

import pytest
from sage.all import SR, max_symbolic

from sage_svm import ClassificationProblem
from sage_svm.symbolic import Primal, Sum, dot, family, i, phi, y

w, b = SR.var("w b")
xi, f, norm = family("xi")(i), dot(w, phi(i)) + b, dot(w, w) / 2
X, LABELS = [[0], [1], [2], [4]], [-1, 1, -1, 1]


def test_dual_reports_positivity_condition():
    derivation = Primal(norm + Sum((1 + y(i)) / 2 * f**2), [], [b], [w]).derivation()
    assert "assumes y_i + 1 > 0" in " ".join(repr(derivation.dual()).split())


@pytest.mark.parametrize("loss", [max(1 - y(i) * f, 0), max(0, 1 - y(i) * f)], ids=str)
@pytest.mark.parametrize("has_bias", [True, False])
def test_builtin_max_in_objective_is_reported(loss, has_bias):
    with pytest.raises(ValueError, match="Python's max"):
        Primal(
            norm + Sum(loss if has_bias else SR(loss).subs(b=0)), [], [b] * has_bias, [w]
        ).derivation()


@pytest.mark.parametrize("loss", [max(1 - y(i) * f, 0), max(0, 1 - y(i) * f)], ids=str)
def test_builtin_max_in_constraint_is_reported(loss):
    with pytest.raises(ValueError, match="Python's max"):
        Primal(norm + Sum(xi), [xi >= loss], [b, xi], [w]).problem(X, LABELS, decision=f)


def test_slack_that_replaces_max_gives_hinge_loss():
    with pytest.raises(ValueError, match="replace it by a slack"):
        Primal(norm + Sum(max_symbolic(1 - y(i) * f, 0)), [], [b], [w])
    primal = Primal(norm + Sum(xi), [xi >= 1 - y(i) * f, xi >= 0], [b, xi], [w])
    model = primal.problem(X, LABELS, decision=f).solve(exact=True)
    assert model.objective() == ClassificationProblem(X, LABELS).solve(exact=True).objective()


@pytest.mark.parametrize("penalty", [xi, xi**2])
def test_shared_slack_gets_no_advice_to_split_it(penalty):
    constraints = [xi >= 1 - y(i) * f, xi >= 1 - 3 * y(i) * f, xi >= 0][: 3 - penalty.has(xi**2)]
    with pytest.raises(ValueError, match="share a slack") as caught:
        Primal(norm + Sum(penalty), constraints, [b, xi], [w]).problem(X, LABELS, decision=f)
    assert "of its own" not in str(caught.value)


def test_sign_constraint_can_be_omitted_as_advised():
    rho = SR.var("rho")
    objective, constraints = norm - 3 * rho + Sum(xi), [y(i) * f >= rho - xi, xi >= 0]
    with pytest.raises(ValueError, match="omit it"):
        Primal(objective, [*constraints, rho >= 0], [b, rho, xi], [w]).problem(
            X, LABELS, decision=f
        )
    problem = Primal(objective, constraints, [b, rho, xi], [w]).problem(X, LABELS, decision=f)
    model, expected = (p.solve(True) for p in (problem, ClassificationProblem(X, LABELS, nu=0.75)))
    assert model.unknowns()["rho"] >= 0 and model.objective() == expected.objective()


def test_unknown_for_squared_radius_solves_as_advised():
    c, R, t = SR.var("c R t")
    distance = dot(phi(i) - c, phi(i) - c)
    with pytest.raises(ValueError, match="Write a new unknown t"):
        Primal(R**2 + Sum(xi**2), [distance <= R**2 + xi], [R, xi], [c]).problem(
            [[-2], [2]], decision=R**2 - distance
        )
    primal = Primal(t + Sum(xi**2), [distance <= t + xi], [t, xi], [c])
    model = primal.problem([[-2], [2]], decision=t - distance).solve(exact=True)
    assert 4 * model.unknowns()["t"] == 15  # t + 2 (4 - t)^2 is minimal there
