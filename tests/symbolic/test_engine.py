"""Derived duals against SciPy's solutions of the primals, and the rejection of invalid input."""

import operator
import pickle

import numpy as np
import pytest
from sage.all import QQ, SR, assume, exp, forget, latex, matrix, max_symbolic, oo, pi, sqrt, vector
from scipy.optimize import minimize

from sage_svm.symbolic import K, Primal, Sum, dot, family, i, n, phi, x, y
from sage_svm.symbolic.expressions import is_per_row
from sage_svm.symbolic.printing import format_formula
from sage_svm.symbolic.steps import Derivation, Step, StepLine
from sage_svm.symbolic.substitution import DataSubstitution

w, v, a, b, t, u, C, R, j = map(SR.var, "wvabtuCRj")
tau, Cp, Cm = map(SR.var, ["tau", "Cp", "Cm"])
alpha, mu, c, e, xi = map(family, ["alpha", "mu", "c", "e", "xi"])
ROOT2, HALF = sqrt(SR(2)), QQ(1) / 2
f, regularizer = dot(w, x(i)) + b, dot(w, w) / 2
distance = dot(x(i) - w, x(i) - w)

X = matrix(QQ, [[0, 1], [2, 0], [1, 3], [3, 1]])
COLUMNS = {"y": [*map(SR, [-1, 1, 1, -1])], "c": [*map(SR, [1, 2, HALF, 3])]}
VALUES = {"C": SR(3) / 4, "tau": SR(1) / 3, "Cp": SR(2), "Cm": SR(1)}
DATA = DataSubstitution(
    range(4), COLUMNS, VALUES, lambda r, s: X[r] * X[s], [vector(SR, row) for row in X]
)


def are_equal(left, right):
    return (left - right).normalize().expand().is_trivial_zero()


def are_all_equal(actual, expected):
    return len(actual) == len(expected) and all(map(are_equal, actual, expected))


def expand_over_data(*expressions):
    """Substitute the data. An expression with a free index gives one result for each row."""
    lines = [StepLine("", expression, is_per_row(expression)) for expression in expressions]
    return list(DATA.expand_derivation(Derivation([Step("", "", lambda: lines)]))[0])


def minimize_numerically(objective, relations):
    """Minimise numerically; return the value and the point."""
    symbols = sorted({s for part in (objective, *relations) for s in part.variables()}, key=str)

    def compile_function(expression):
        return lambda z: float(expression.subs(dict(zip(symbols, map(float, z), strict=True))))

    constraints = [
        {
            "type": "eq" if r.operator() is operator.eq else "ineq",
            "fun": compile_function(
                r.rhs() - r.lhs() if r.operator() is operator.le else r.lhs() - r.rhs()
            ),
        }
        for r in relations
    ]
    options = {"ftol": 1e-10, "maxiter": 300}
    for start in (0.3, 1.0, 3.0, 0.1, 10.0):  # SLSQP can stall on a nonlinear constraint
        point = np.full(len(symbols), start)
        actual = minimize(
            compile_function(objective),
            point,
            method="SLSQP",
            constraints=constraints,
            options=options,
        )
        if actual.success:
            break
    assert actual.success, actual.message
    return actual.fun, dict(zip(symbols, map(float, actual.x), strict=True))


HINGE = [y(i) * f >= 1 - xi(i), xi(i) >= 0]
PRIMALS = {
    "ridge": (regularizer + C * Sum((y(i) - f) ** 2), [], [b], [w]),
    "weighted ridge": (
        regularizer + b**2 + Sum(c(j) * (y(j) - dot(w, x(j)) - b) ** 2, j),
        [],
        [b],
        [w],
    ),
    "ridge multiplied out": (regularizer + Sum(((y(i) - dot(w, x(i))) ** 2).expand()), [], [], [w]),
    "squared margins": (
        regularizer + Sum((1 - y(i) * f) ** 2) + Sum(dot(w, x(i)) ** 2),
        [],
        [b],
        [w],
    ),
    "squared mean": (regularizer + (dot(w, Sum(x(i))) / n - 1) ** 2, [], [], [w]),
    "penalised bias": (regularizer + 0.25 * b**2 + C * Sum(xi(i)), HINGE, [b, xi(i)], [w]),
    "scaled slack": (
        regularizer + C * Sum(xi(i)),
        [HINGE[0], 2 * c(i) * xi(i) >= 0],
        [b, xi(i)],
        [w],
    ),
    "pinball": (
        regularizer + C * Sum(xi(i)),
        [xi(i) >= tau * (y(i) - f), xi(i) >= (tau - 1) * (y(i) - f)],
        [b, xi(i)],
        [w],
    ),
    "class costs": (
        regularizer + Sum(((1 + y(i)) * Cp + (1 - y(i)) * Cm) * xi(i) ** 2),
        HINGE[:1],
        [b, xi(i)],
        [w],
    ),
    "two families": (
        regularizer + Sum(e(i) ** 2 + e(i) * xi(i) + (1 + c(i)) * xi(i) ** 2),
        [y(i) * f >= 1 - xi(i) + 2 * e(i)],
        [b, e(i), xi(i)],
        [w],
    ),
    "spread about a mean": (
        regularizer + Sum((e(i) - t) ** 2) + t**2,
        [y(i) * f == 1 - e(i)],
        [t, b, e(i)],
        [w],
    ),
    "cross terms": (t**2 + t * u + u**2 + u * a + a**2, [t + 2 * a >= 1, u >= 1], [t, u, a], []),
    "singular": ((C + 1) * (t - u) ** 2 + u, [t >= 2], [t, u], []),
    "nested sums": (Sum(e(i) ** 2), [e(i) + Sum(c(i) * e(i)) >= y(i)], [e(i)], []),
    "ball": (R**2, [distance <= R**2, R >= 0], [R], [w]),
    "soft ball": (R**2 + C * Sum(xi(i)), [distance <= R**2 + xi(i), xi(i) >= 0], [R, xi(i)], [w]),
    "epigraph": (
        regularizer + Sum(xi(i)),
        [e(i) ** 2 <= xi(i), e(i) == y(i) - f],
        [b, e(i), xi(i)],
        [w],
    ),
    "disc": ((t - 3) ** 2 + (u - 4) ** 2, [t**2 + u**2 <= 1], [t, u], []),
}


@pytest.mark.parametrize("name", PRIMALS)
def test_strong_duality_and_the_solved_variables(name):
    objective, constraints, *_ = PRIMALS[name]
    primal = Primal(*PRIMALS[name])
    expanded, *relations = expand_over_data(objective, *constraints)
    expected, optimum = minimize_numerically(expanded, relations)

    dual = primal.derived_dual()
    conditions = [derivative == 0 for _, derivative in dual.equalities] + [
        g >= 0 for g in dual.inequalities
    ]
    value, *relations = expand_over_data(dual.value, *conditions)
    actual, multipliers = minimize_numerically(-value, relations)
    assert -actual == pytest.approx(expected, abs=1e-6)
    printed_value, *relations = DATA.expand_derivation(primal.derivation()).dual()
    assert -minimize_numerically(-printed_value, relations)[0] == pytest.approx(expected, abs=1e-6)

    linear = {s for variable, _ in dual.equations for s in expand_over_data(variable)}
    known = {s: optimum[s] for s in linear if s in optimum} | multipliers
    for variable, expression in dual.solved:
        for equation in expand_over_data(variable == expression):
            if equation.lhs() in optimum:
                value = float(equation.rhs().subs(known))
                assert value == pytest.approx(optimum[equation.lhs()], abs=2e-3)


def test_dual_of_two_coupled_vectors_matches_closed_form():
    # With u = w + v the minimum of |w|^2 + |v|^2 + <w, v> is 3|u|^2/4, at w = v = u/2.
    dual = Primal(
        dot(w, w) + dot(v, v) + dot(w, v), [y(i) * dot(w + v, phi(i)) >= 1], [], [w, v]
    ).derived_dual()
    quadratic = Sum(Sum(alpha(i) * alpha(j) * y(i) * y(j) * K(i, j), j))
    assert are_equal(dual.value, Sum(alpha(i)) - quadratic / 3)
    assert are_all_equal([s for _, s in dual.solved], [Sum(alpha(i) * y(i) * phi(i)) / 3] * 2)


def test_derived_dual_fields():
    primal = Primal(
        regularizer + b**2 / 2 + C * Sum(xi(i)), [HINGE[0], 2 * c(i) * xi(i) >= 0], [b, xi(i)], [w]
    )
    dual = primal.derived_dual()
    assert dual is primal.derived_dual()
    assert are_all_equal(
        [part for pair in dual.solved for part in pair],
        [w, Sum(alpha(i) * y(i) * x(i)), b, Sum(alpha(i) * y(i))],
    )
    ((variable, derivative),) = dual.equations
    assert are_all_equal([variable, derivative], [xi(i), C - alpha(i) - 2 * c(i) * mu(i)])
    assert dual.equalities == [] and are_all_equal(dual.multipliers, [alpha(i)])
    assert are_all_equal(dual.inequalities, [alpha(i), C - alpha(i)])
    assert are_all_equal(dual.provisos, [c(i)]) and dual.unsettled == []


def test_multiplier_with_indefinite_coefficient_is_not_eliminated():
    dual = Primal(
        regularizer + Sum(xi(i)), [HINGE[0], y(i) * xi(i) >= 0], [b, xi(i)], [w]
    ).derived_dual()
    assert are_all_equal(dual.inequalities, [alpha(i), mu(i)]) and len(dual.equalities) == 2


def test_dual_reports_domain_of_divisor():
    primal = Primal(t, [t**2 <= 1], [t])
    multiplier = primal.multipliers[0]
    assert are_equal(primal.derived_dual().value, -multiplier - 1 / (4 * multiplier))
    assert "holds where alpha > 0" in primal.derivation().dual().explanation


def test_single_constraint_and_unknown_need_no_list():
    assert str(Primal(t**2, t >= 1, t).derivation()) == str(
        Primal(t**2, [t >= 1], [t]).derivation()
    )


def test_constructor_rejects_string():
    with pytest.raises(TypeError, match="not the string 't'"):
        Primal("t", [], [t])


def test_repeated_squared_residual_gets_one_variable():
    objective = regularizer + Sum((y(i) - f) ** 2) + Sum(c(i) * (y(i) - f) ** 2)
    assert len(Primal(objective, [], [b], [w]).residuals) == 1


def test_floats_convert_to_exact_decimals():
    primal = Primal(0.25 * t**2, [t >= 0.123456789], [t])
    (m,) = primal.multipliers
    assert are_equal(primal.derived_dual().value, QQ(123456789) / 10**9 * m - m**2)
    assert str(primal.arguments.objective) == "1/4*t^2"


def test_default_multiplier_names_avoid_only_exact_conflicts():
    assert str(Primal(SR.var("alphabet") * t**2, [t >= 1], [t]).multipliers) == "[alpha]"
    assert str(Primal(Sum(alpha(i)) * t, [t >= SR.var("mu")], [t]).multipliers) == "[beta]"
    assert len({*map(str, Primal(t**2, [t >= k for k in range(12)], [t]).multipliers)}) == 12


@pytest.mark.parametrize("name", ["weighted ridge", "soft ball"])
def test_primal_is_rebuilt_from_pickled_arguments(name):
    primal = Primal(*PRIMALS[name])
    rebuilt = Primal(*pickle.loads(pickle.dumps(primal.arguments)))
    assert are_equal(rebuilt.derived_dual().value, primal.derived_dual().value)
    assert str(rebuilt.derivation()) == str(primal.derivation())


def test_squared_radius_is_printed_as_square():
    primal = Primal(*PRIMALS["ball"])
    step, square = primal.derivation().primal(), primal.squared[R]
    assert "minimise    R^2" in str(step) and r"\leq R^{2}" in latex(step)
    assert "R occurs only as R^2" in step.explanation and len(primal.constraints) == 1
    assert "squared" not in str(primal.derivation()) + latex(primal.derivation())
    assert are_equal(primal.rewritten(0.1 * R**2 - distance), square / 10 - distance)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (R - distance, "only as R"),
        (dot(w, phi(i)), "mixed"),
        (dot(w, a), "not a vector"),
        (alpha(i), "in use"),
    ],
)
def test_rewritten_rejects_invalid_expression(expression, message):
    with pytest.raises(ValueError, match=message):
        Primal(*PRIMALS["ball"]).rewritten(expression)


def test_convex_square_is_not_reformulated():
    assert Primal(R**2, [dot(w, w) + R**2 <= 1], [R], [w]).squared == {}


def test_squared_sum_is_parenthesised():
    assert format_formula(Sum(c(i)) ** 2).text == "(sum_i c_i)^2"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Sum(e(i) ** 2), [e(1) >= 1], [e(i)]), "plain i"),
        ((Sum(e(i) ** 2), [e(i + 1) >= e(i)], [e(i)]), "plain i"),
        ((Sum(e(i) ** 2), [e(n) >= 1], [e(i)]), "plain i"),
        ((Sum(e(i) ** 2), [e(j) >= 1], [e(i)]), "only i can be a free index"),
        ((Sum(i * e(i) ** 2), [], [e(i)]), "used as a number"),
        ((Sum(e(i) ** 2).subs(n=3), [], [e(i)]), "from 1 to n"),
        ((dot(w, w) + dot(v, v), [dot(w, phi(i)) + dot(v, x(i)) >= 1], [], [w, v]), "mixed"),
        ((regularizer + dot(w, a) ** 2, [], [], [w]), "not a vector"),
        ((regularizer, [dot(w + 1, x(i)) >= 1], [], [w]), "not a vector"),
        ((regularizer, [dot(w, b) >= 1], [b], [w]), "scalar unknown inside"),
        ((regularizer, [dot(w, b * x(i)) >= 1], [b], [w]), "scalar unknown inside"),
        ((regularizer, [dot(w, x(i) ** 2) >= 1], [], [w]), "linear in vectors"),
        ((regularizer, [dot(w * x(i), x(i)) >= 1], [], [w]), "linear in vectors"),
        ((regularizer, [w >= 0], [], [w]), "outside dot"),
        ((w**2, [], [], [w]), "outside dot"),
        ((t**2, [t * x(i) >= 1], [t]), "outside dot"),
        ((t**3, [], [t]), "degree 3"),
        ((t * regularizer, [], [t], [w]), "degree 3"),
        ((1 / t, [], [t]), "not a polynomial"),
        ((exp(t), [], [t]), "not a polynomial"),
        ((sqrt(dot(w, w)), [], [], [w]), "not a polynomial"),
        ((Sum(e(i) ** 2) / Sum(c(i)), [], [e(i)]), "name it as a parameter"),
        (
            (regularizer + Sum(max_symbolic(0, 1 - f)), [], [b], [w]),
            r"xi\(i\) >= 0 and xi\(i\) >= -b",
        ),
        ((abs(t), [], [t]), "xi >= t and xi >= -t"),
        ((regularizer + Sum(((y(i) - f) ** 2).expand()), [], [b], [w]), "use an unexpanded square"),
        ((regularizer, [(y(i) - f) ** 2 <= 1], [b], [w]), "give the residual a family"),
        ((regularizer + Sum(Sum(dot(w, x(i) - x(j)) ** 2, j)), [], [], [w]), "one index"),
        (
            (regularizer, [dot(w, x(i)) * dot(x(i), x(i)) >= 1], [], [w]),
            "multiplies inner products",
        ),
        ((t**2, {"t": t >= 1}, [t]), "already in use"),
        ((C * t**2, {"C": t >= 1}, [t]), "already in use"),
        ((t**2, {"y": t >= 1}, [t]), "already in use"),
        ((t**2, {"a b": t >= 1}, [t]), "name each multiplier"),
        ((t**2, [], [t, t]), "declared twice"),
        ((regularizer, [], [w], [w]), "declared twice"),
        ((SR.var("c") * Sum(c(i)) * t, [], [t]), "both a symbol and the family"),
        ((Sum(e(i) ** 2), [], [e]), r"as e\(i\)"),
        ((Sum(e(i) ** 2), [], [e(j)]), r"as e\(i\)"),
        ((Sum(y(i) ** 2), [], [y(i)]), "denotes the data"),
        ((t**2, [], [2 * t]), "must be a symbol"),
        ((t**2, [], [t], [e(i)]), "must be a symbol"),
        ((t**2, [], [t, b]), "appears nowhere"),
        ((t**2, [xi(i) >= 0], [t]), "has no unknown"),
        ((t**2, [True], [t]), "already evaluated"),
        ((t**2, [t < 1], [t]), "write t <= 1"),
        ((t**2, [t != 1], [t]), "==, >= or <="),
        ((t**2 >= 1, [], [t]), "must be a number"),
        ((n**2, [], [n]), "cannot be an unknown"),
        ((t**2, [t <= oo], [t]), "real and finite"),
        ((t**2, [t <= float("nan")], [t]), "real and finite"),
        ((t**2 + sqrt(SR(-2)) * t, [], [t]), "real and finite"),
    ],
)
def test_constructor_rejects_invalid_primal(arguments, message):
    with pytest.raises(ValueError, match=message):
        Primal(*arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        (-(C + 1) * t**2, [], [t]),
        ((1 - ROOT2) * t**2, [], [t]),
        ((1 - ROOT2) * C * t**2, [], [t]),
        ((3 - pi) * t**2, [], [t]),
        ((C - C**2 - 1) * t**2, [], [t]),
        (t**2, [t**2 >= 4], [t]),
        (t**2, [t**2 == 1], [t]),
        (t**2 + u**2, [t * u <= 1], [t, u]),
        (t * u, [], [t, u]),
        (t**2 + 3 * t * u + u**2, [], [t, u]),
        (-Sum(y(i) ** 2 * e(i) ** 2), [], [e(i)]),
        (Sum(e(i) ** 2 + 3 * e(i) * t + t**2), [], [t, e(i)]),
        (Sum(xi(i)), [e(i) ** 2 >= xi(i)], [e(i), xi(i)]),
        (dot(w, v), [], [], [w, v]),
        (regularizer, [dot(w, w) >= 1], [], [w]),
        (regularizer - Sum(dot(w, x(i)) ** 2), [], [], [w]),
        (R, [distance <= R**2], [R], [w]),
    ],
)
def test_nonconvex_primal_is_rejected(arguments):
    primal = Primal(*arguments)
    with pytest.raises(ValueError, match="not convex"):
        primal.derivation()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((Sum(e(i)) ** 2, [e(i) >= 1], [e(i)]), "different rows"),
        ((Sum(Sum(e(i) * e(j) * K(i, j), j)), [], [e(i)]), "different rows"),
        ((Sum(c(i) * (y(i) - t) ** 2), [], [t]), "dividing by a sum"),
        ((-t, [distance <= t], [t], [w]), "no minimum"),
    ],
)
def test_failed_elimination_reports_reason(arguments, message):
    with pytest.raises(ValueError, match=message):
        Primal(*arguments).derivation()


COSTS = (1 + y(i)) * Cp + (1 - y(i)) * Cm


@pytest.mark.parametrize(
    ("objective", "unknowns", "provisos", "condition_text"),
    [
        ((ROOT2 - 1) * t**2, [t], [], None),
        ((t - ROOT2 * u) ** 2 + (sqrt(SR(6)) - ROOT2 * sqrt(SR(3))) * u**2, [t, u], [], None),
        (Sum((e(i) - t) ** 2), [t, e(i)], [], None),
        (C * Sum(c(i) * e(i) ** 2), [e(i)], [C * c(i)], None),
        ((C**2 - C + 1) * t**2, [t], [C**2 - C + 1], None),
        ((1 - tau) * t**2, [t], [1 - tau], "1 - tau > 0"),
        (t**2 + 2 * t * u + C * u**2, [t, u], [C - 1], "C - 1 > 0"),
        (Sum(e(i) ** 2 + e(i) * t) + t**2, [t, e(i)], [4 - n], "4 - n > 0"),
        (Sum(y(i) * e(i) ** 2), [e(i)], [y(i)], "y_i > 0 for all i"),
        (Sum(COSTS * e(i) ** 2), [e(i)], [COSTS], "> 0 for all i"),
    ],
)
def test_positivity_conditions_are_recorded_and_reported(
    objective, unknowns, provisos, condition_text
):
    primal = Primal(objective, [], unknowns)
    explanation = primal.derivation().kkt_conditions().explanation
    assert are_all_equal(primal.derived_dual().provisos, provisos)
    assert ("if and only if" in explanation) == (condition_text is None)
    assert condition_text is None or condition_text in explanation


@pytest.mark.parametrize(
    ("assumptions", "coefficient", "outcome"),
    [
        ([tau < 1], tau * (1 - tau), "if and only if"),
        ([tau <= 1], 1 - tau, "Provided"),
        ([tau < 0], -tau, "if and only if"),
        ([tau > -1], tau, "Provided"),
        ([tau + C < 0], tau, "Provided"),
        ([y(i) > 0], y(i), "if and only if"),
        ([y(1) > 0], y(i), "Provided"),
        ([tau < 2, tau < 1], 1 - tau, "if and only if"),
        ([tau < 0], tau, "not convex"),
        ([tau > 1.5], 1 - tau, "not convex"),
        ([c(i) < 0], c(i), "not convex"),
    ],
)
def test_assumptions_determine_signs(assumptions, coefficient, outcome):
    assume(*assumptions)
    try:
        primal = Primal(Sum(coefficient * e(i) ** 2), [e(i) >= 1], [e(i)])
        message = primal.derivation().kkt_conditions().explanation
    except ValueError as error:
        message = str(error)
    finally:
        forget(*assumptions)
    assert outcome in message


def test_nonlinear_constraint_requires_slater_condition():
    # The optimum is t = 0, where no multiplier makes 1 + 2 alpha t vanish.
    explanation = Primal(t, [t**2 <= 0], [t]).derivation().kkt_conditions().explanation
    assert "Slater" in explanation and "if and only if" not in explanation
