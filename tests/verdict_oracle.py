"""
Random right and wrong models, with each one's own primal objective computed from its parameters.

The objectives are written from docs/mathematics.md and evaluated in 400-bit floats. They share no
code with the proofs. The optimum comes from ``solve(exact=True)``.
"""

import collections
import re
import warnings
from dataclasses import dataclass, replace

import numpy as np
from sage.all import QQ, RealField, oo
from sklearn import svm

from sage_svm import (
    ClassificationProblem,
    ConvergenceError,
    EnclosingBallProblem,
    GaussianKernel,
    LinearKernel,
    NoveltyProblem,
    PolynomialKernel,
    RegressionProblem,
    audit,
    estimators,
)
from sage_svm.models import build_model

REALS = RealField(400)
NOISE = REALS(10) ** -80  # of the evaluation here
EPSILON, DELTA, NU = 0.25, 0.5, 0.65


def to_real(value):
    """A float means its shortest decimal."""
    return REALS(repr(float(value)))


def to_reals(array):
    return np.vectorize(to_real, [object])(np.asarray(array, float))


def sum_positive(values, loss=lambda u: u):
    return sum((loss(u) for u in values if u > 0), REALS(0))


def compute_squared_loss(u):
    return u * u


def compute_huber_loss(u):
    delta = to_real(DELTA)
    return u * u if u <= delta else 2 * delta * u - delta**2


def compute_nu_classification_loss(f, y, _):
    nu = to_real(NU) * len(y)
    return min(sum_positive(rho - y * f) - nu * rho for rho in y * f)


def compute_nu_regression_loss(f, y, C):
    distances, nu = np.abs(y - f), to_real(NU) * len(y)
    return C * min(sum_positive(distances - width) + nu * width for width in distances)


# Each formulation: its problem, its options besides C, and its losses at the values f.
FORMULATIONS = {
    "hinge": (ClassificationProblem, {}, lambda f, y, C: C * sum_positive(1 - y * f)),
    "hard margin": (ClassificationProblem, {"C": oo}, lambda f, y, C: 0),
    "squared hinge": (
        ClassificationProblem,
        {"loss": "squared_hinge"},
        lambda f, y, C: C * sum_positive(1 - y * f, compute_squared_loss),
    ),
    "least squares": (
        ClassificationProblem,
        {"loss": "least_squares"},
        lambda f, y, C: C * compute_squared_loss(1 - y * f).sum() / 2,
    ),
    "nu": (ClassificationProblem, {"nu": NU}, compute_nu_classification_loss),
    "epsilon": (
        RegressionProblem,
        {"epsilon": EPSILON},
        lambda f, y, C: C * sum_positive(np.abs(y - f) - to_real(EPSILON)),
    ),
    "nu regression": (RegressionProblem, {"nu": NU}, compute_nu_regression_loss),
    "squared": (
        RegressionProblem,
        {"loss": "squared", "epsilon": EPSILON},
        lambda f, y, C: C * sum_positive(np.abs(y - f) - to_real(EPSILON), compute_squared_loss),
    ),
    "huber": (
        RegressionProblem,
        {"loss": "huber", "epsilon": EPSILON, "delta": DELTA},
        lambda f, y, C: C * sum_positive(np.abs(y - f) - to_real(EPSILON), compute_huber_loss),
    ),
    "one class": (NoveltyProblem, {"nu": NU}, None),
    "ball": (EnclosingBallProblem, {"nu": NU}, None),
    "smallest ball": (EnclosingBallProblem, {}, None),
}
ESTIMATORS = {
    "hinge": lambda module, C: module.SVC(C=C),
    "nu": lambda module, C: module.NuSVC(nu=NU),
    "epsilon": lambda module, C: module.SVR(C=C, epsilon=EPSILON),
    "nu regression": lambda module, C: module.NuSVR(C=C, nu=NU),
    "one class": lambda module, C: module.OneClassSVM(nu=NU),
}
LINEAR_ESTIMATORS = {
    "hinge": lambda C: svm.LinearSVC(C=C, loss="hinge"),
    "squared hinge": lambda C: svm.LinearSVC(C=C),
    "epsilon": lambda C: svm.LinearSVR(C=C, epsilon=EPSILON),
    "squared": lambda C: svm.LinearSVR(C=C, epsilon=EPSILON, loss="squared_epsilon_insensitive"),
}
KERNELS = {
    "linear": (LinearKernel(), lambda x, z: x.dot(z)),
    "poly": (PolynomialKernel(2, 0.5, 1), lambda x, z: (x.dot(z) / 2 + 1) ** 2),
    "rbf": (GaussianKernel(0.5), lambda x, z: (-(x - z).dot(x - z) / 2).exp()),
}
CHANGES = ("none", "scaled", "shifted", "negated", "stopped early", "other data")


@dataclass
class Case:
    """A problem, and the perturbation that is applied to its optimum."""

    formulation: str
    kernel: str
    X: np.ndarray
    y: np.ndarray | None
    C: float
    fit_bias: bool
    change: str
    amount: float

    @property
    def factor(self):
        return {"scaled": self.amount, "negated": -1.0}.get(self.change, 1.0)

    @property
    def shift(self):
        return self.amount - 1 if self.change == "shifted" and self.fit_bias else 0.0

    def build_problem(self, y):
        kind, options, _ = FORMULATIONS[self.formulation]
        options = options | {"kernel": KERNELS[self.kernel][0]}
        if y is None:
            return kind(self.X, **options)
        if self.formulation != "nu":
            options = {"C": self.C} | options
        return kind(self.X, y, fit_bias=self.fit_bias, **options)

    def get_training_targets(self):
        if self.change != "other data" or self.y is None:
            return self.y
        return -self.y if self.amount > 1 else np.roll(self.y, 1)


def draw_case(seed):
    random = np.random.default_rng(seed)
    formulation, kernel = random.choice(list(FORMULATIONS)), random.choice(list(KERNELS))
    row_count, kind = 2 * int(random.integers(3, 7)), FORMULATIONS[formulation][0]
    X, y = random.normal(size=(row_count, random.integers(1, 4))).round(2), None
    if kind is ClassificationProblem:
        y = np.arange(row_count) % 2 * 2.0 - 1
        X[:, 0] += y * (4 if formulation == "hard margin" else random.choice([1, 1, 4]))
    elif kind is RegressionProblem:
        y = (X[:, 0] * random.choice([0, 2, 2]) + random.normal(size=row_count) / 2).round(2)
        y = (y * random.choice([0.01, 1, 1]) + random.choice([0, 0, 1e6])).round(4)
    X = (X + random.choice([0, 0, 30] if kernel == "poly" else [0, 0, 1e3, 1e6])).round(2)
    amount = random.choice([0.1, 0.5, 0.999, 1 + 1e-7, 1.001, 1.02, 1.5, 10, 100])
    C, fit_bias = 10.0 ** random.choice([-2, 0, 0, 1, 3, 8]), y is None or random.random() < 0.85
    return Case(formulation, kernel, X, y, C, fit_bias, random.choice(CHANGES), amount)


def certify_own_model(case, uses_audit):
    problem = case.build_problem(case.get_training_targets())
    if case.change == "stopped early":
        model = problem.solve(solver="decomposition", tol=min(case.amount, 1.5))
    else:
        model = problem.solve()
    solution = model._get_optima()[0].solution
    if solution.extended:
        return None
    solution = replace(
        solution,
        z=solution.z * case.factor,
        intervals=[
            tuple(sorted(end * case.factor + case.shift for end in interval))
            for interval in solution.intervals
        ],
        weights=None if solution.weights is None else solution.weights * case.factor,
        values=None,
    )
    model = build_model(problem._spec, [solution])
    function = case.X, solution.coefficients, solution.bias
    if solution.weights is not None:
        function = solution.weights[None], [1], solution.bias
    if uses_audit or case.change == "other data":
        model = type(model).__reduce__(model)[0](model._to_record(False) | {"version": 2})
        return audit(model, case.X, case.y), function
    return model.verify(), function


def certify_estimator(case, module):
    estimator = ESTIMATORS[case.formulation](module, case.C)
    estimator.set_params(kernel=case.kernel, gamma=0.5, degree=2, coef0=1, tol=1e-8)
    estimator.set_params(max_iter=2 if case.change == "stopped early" else 10**5)
    estimator.fit(case.X, case.get_training_targets())
    if module is svm:
        sign = -1 if hasattr(estimator, "classes_") else 1
        estimator.dual_coef_ = estimator.dual_coef_ * case.factor
        estimator.intercept_ = estimator.intercept_ * case.factor + case.shift
        estimator._dual_coef_ = sign * estimator.dual_coef_
        estimator._intercept_ = sign * estimator.intercept_
    function = estimator.support_vectors_, estimator.dual_coef_[0], estimator.intercept_[0]
    if module is estimators and estimator._extended:
        return None
    if module is estimators and case.kernel == "linear":
        function = estimator.coef_, [1], estimator.intercept_[0]
    certificate = audit(estimator, case.X, case.y)
    if case.formulation == "nu" and estimator.dual_coef_[0] @ case.y[estimator.support_] > 0:
        return certificate, function, np.abs(estimator.dual_coef_[0])
    return certificate, function


def certify_linear_estimator(case):
    estimator = LINEAR_ESTIMATORS[case.formulation](case.C)
    max_iter = 1 if case.change == "stopped early" else 10**4
    estimator.set_params(fit_intercept=False, tol=1e-9, max_iter=max_iter, random_state=0)
    estimator.fit(case.X, case.get_training_targets())
    estimator.coef_ = estimator.coef_ * case.factor
    return audit(estimator, case.X, case.y), (np.atleast_2d(estimator.coef_), [1], 0)


def compute_objective(case, function, multipliers=None):
    """Return the function's objective without any hard constraint, and their largest violation."""
    kernel, X = KERNELS[case.kernel][1], to_reals(case.X)
    support_vectors, coefficients, bias = (
        to_reals(part) if np.size(part) else np.array(part) for part in function
    )
    bias, C, y = bias[()], to_real(case.C), None if case.y is None else to_reals(case.y)

    def compute_kernel_sums(rows):
        terms = list(zip(support_vectors, coefficients, strict=True))
        return np.array([sum((c * kernel(x, z) for z, c in terms), REALS(0)) for x in rows], object)

    norm, f = (
        sum(coefficients * compute_kernel_sums(support_vectors), REALS(0)),
        compute_kernel_sums(X) + bias,
    )
    nu = to_real(NU) * len(X)
    if case.formulation == "one class":
        return norm / 2 + sum_positive(-f) + nu * bias, 0
    if y is None:
        f, squared_radius = f - np.array([kernel(x, x) for x in X], object), bias + norm / 4
        if case.formulation == "ball":
            return squared_radius + sum_positive(-f) / nu, 0
        return squared_radius, max(*-f, 0)
    if multipliers is not None:  # LIBSVM divided f and the multipliers by rho
        rho = nu / to_reals(multipliers).sum()
        return rho**2 * norm / 2 + rho * (sum_positive(1 - y * f) - nu), 0
    violation = max(*(1 - y * f), 0) if case.formulation == "hard margin" else 0
    return norm / 2 + FORMULATIONS[case.formulation][2](f, y, C), violation


def check_verdict(certificate, objective, violation, optimum):
    """Assert that the verdict and the bounds are true, and return the kind of verdict."""
    verdict, (lower, upper) = certificate.verdict(), certificate.bounds()
    noise = NOISE * (1 + abs(optimum)) + abs(optimum) * 1e-40
    distance = abs(objective - optimum) - noise
    assert lower - noise <= optimum <= upper + noise
    assert distance <= certificate.gap()
    numbers = [REALS(text) for text in re.findall(r"\d\.\d+e-?\d+", verdict)]
    if verdict.startswith("Refuted"):
        assert objective > optimum + noise or violation > noise
        return "refuted"
    if verdict.startswith("Not proved"):
        return "not proved"
    assert violation <= noise + (numbers[1] if "violated" in verdict else 0)
    if verdict.startswith("Proved optimal to a relative gap"):
        assert distance <= numbers[0] * abs(optimum) and numbers[0] <= 0.0101
        return "proved to a relative gap"
    if verdict.startswith("Proved optimal to a gap"):
        assert distance <= numbers[0] and abs(optimum) <= numbers[0] + noise
        return "proved to a gap"
    assert distance <= 0
    return "proved exactly"


def run_case(seed):
    """Return the change that was made and the kind of verdict, or ``None`` if there is no model."""
    case, route = draw_case(seed), seed % 5
    if route == 4 and case.formulation in LINEAR_ESTIMATORS:
        case = replace(case, kernel="linear", fit_bias=False)
    elif route >= 2 and case.formulation in ESTIMATORS:
        case, route = replace(case, fit_bias=True), min(route, 3)
    else:
        route %= 2
    if route == 3 and case.change in ("scaled", "shifted", "negated"):
        route = 2
    if case.change == "other data" and case.y is None:
        case = replace(case, change="none")
    try:
        optimum = case.build_problem(case.y).solve(exact=True, precision=200).objective()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if route == 4:
                result = certify_linear_estimator(case)
            elif route >= 2:
                result = certify_estimator(case, svm if route == 2 else estimators)
            else:
                result = certify_own_model(case, route == 1)
    except (ConvergenceError, ValueError) as error:
        if isinstance(error, ConvergenceError) or re.search(EXPECTED_ERROR_PATTERN, str(error)):
            return None
        raise
    if result is None:
        return None
    certificate, *function = result
    objective, violation = compute_objective(case, *function)
    optimum = REALS(optimum if optimum in QQ else optimum.mid())
    kind = check_verdict(certificate, objective, violation, optimum)
    # In a regression, so large a C times the rounding of f can exceed the optimum.
    is_rounding_costly = case.C >= 1e8 and FORMULATIONS[case.formulation][0] is RegressionProblem
    if route < 2 and case.change == "none" and not is_rounding_costly:
        assert kind != "refuted", "our own solution is refuted"
    if kind == "not proved" and abs(objective - optimum) > abs(optimum) / 10 > 0:
        kind = "not proved, though 10% off"
    return case.change, kind


EXPECTED_ERROR_PATTERN = (
    "too small|not the model's data|no hard margin|not finite|own decision values"
)


def count_verdicts(seeds):
    counts = collections.Counter()
    for seed in seeds:
        try:
            counts[run_case(seed)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {draw_case(seed)}")
            raise
    return counts
