"""A reference solver for a problem's expanded primal, independent of the derived dual."""

import numpy as np
from cvxopt import matrix, solvers
from scipy.optimize import minimize


def extract_quadratic_form(expression, unknowns):
    zero = dict.fromkeys(unknowns, 0)
    gradient = [expression.diff(u) for u in unknowns]
    hessian = [[float(derivative.diff(u)) for u in unknowns] for derivative in gradient]
    return (
        np.array(hessian),
        np.array([float(d.subs(zero)) for d in gradient]),
        float(expression.subs(zero)),
    )


def solve_primal_directly(problem):
    """Return the optimal value for a linear kernel, by cvxopt or, if nonlinear, by SciPy."""
    primal = problem.primal(written_out=True)
    unknowns = sorted({v for line in primal for v in line.variables()}, key=str)
    P, q, constant = extract_quadratic_form(primal.objective(), unknowns)
    forms = {"eq": [], "ineq": []}  # each form is = 0 or >= 0
    for relation in primal.constraints():
        name, difference = relation.operator().__name__, relation.lhs() - relation.rhs()
        forms["eq" if name == "eq" else "ineq"].append(
            extract_quadratic_form(-difference if name == "le" else difference, unknowns)
        )
    if any(H.any() for H, _, _ in forms["ineq"]):
        nonlinear = [
            {"type": "ineq", "fun": lambda u, H=H, g=g, c=c: u @ H @ u / 2 + g @ u + c}
            for H, g, c in forms["ineq"]
        ]
        result = minimize(
            lambda u: u @ P @ u / 2 + q @ u, np.ones(len(q)), constraints=nonlinear, tol=1e-12
        )
        return result.fun + constant
    G, h, A, b = (
        matrix(np.array([sign * line[k] for line in forms[kind]]).reshape(len(forms[kind]), width))
        for kind in ("ineq", "eq")
        for sign, k, width in ((-1, 1, len(q)), (1, 2, 1))
    )
    options = {"show_progress": False, "abstol": 1e-9, "reltol": 1e-9}
    result = solvers.qp(matrix(P), matrix(q), G, h, A, b, kktsolver="ldl", options=options)
    return result["primal objective"] + constant
