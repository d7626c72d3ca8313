"""
Check a certificate: ``python checker.py FILE``.

This file depends only on the standard library. The argument is weak duality: if the
kernel is positive semidefinite, the optimum lies between the value of any feasible
dual point and that of any feasible primal point. Both values are computed here from
the certificate's data, and must lie within the bounds in the file.

All arithmetic is in fractions. Only the exponential of a Gaussian or Laplacian kernel is not: it
comes from ``decimal``, which rounds it correctly, and its error is counted against the bounds.

A problem is defined by constraints and losses, here under the file's keys. Its unknowns are w, some
scalar ``offsets``, and a bias b that is 0 unless ``shift`` is positive. With
f(x) = <w, phi(x)> + b, a constraint's violation is

    u = need - (output * f(x) + offsets . the offsets + diagonal * K(x, x)),

and its loss is the largest a*u - ridge * a^2/2 for a from ``least`` to ``most``. The problem is to
minimise scale * (|w|^2/2 + b^2/(2 shift) + costs . the offsets + the losses) + constant.

A rounded Gram matrix may be semidefinite only once some ``defects`` are added to its diagonal. The
optimum is then the dual's best value, and the upper bound is the most that any step could gain.
"""

import collections
import hashlib
import json
import math
import re
import sys
from collections.abc import Iterable
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from fractions import Fraction
from typing import Any, NamedTuple

Vector = list[Fraction]
Json = dict[str, Any]
ExpressionTree = list[Any]
MAX_DEGREE, MAX_DEPTH = 1000, 100  # they limit the cost of one kernel evaluation
MAX_DIGITS = 100_000  # of an exponential
DISTANCE_POWERS = {"gaussian": 2, "laplacian": 1}  # exp(-gamma * the sum of |x - y| to this power)
OPERAND_KEYS = {"sum": ["left", "right"], "product": ["left", "right"]}  # of composite kernels
OPERAND_KEYS |= {kind: ["kernel"] for kind in ("affine", "power", "columns")}
CONDITIONS = {"stationarity", "primal feasibility", "dual feasibility", "complementary slackness"}


class Refused(ValueError):
    """The certificate does not prove what it claims."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


def parse_fraction(text: object) -> Fraction:
    require(not isinstance(text, dict), "the certificate has a number that is not rational")
    is_fraction = isinstance(text, str) and re.fullmatch(r"-?\d+(/\d+)?", text)
    require(is_fraction, f"{text!r} is not a fraction")
    return Fraction(*(int(Decimal(part)) for part in str(text).split("/")))


def parse_optional_fraction(text: object) -> Fraction | None:
    return None if text is None else parse_fraction(text)


def parse_vector(texts: object, length: int) -> Vector:
    if not isinstance(texts, list) or len(texts) != length:
        raise Refused(f"expected a list of {length} fractions")
    return [parse_fraction(text) for text in texts]


def parse_integer(value: object, low: int, high: int, name: str) -> int:
    fraction = Fraction(value) if type(value) is int else parse_fraction(value)
    is_valid = fraction.denominator == 1 and low <= fraction <= high
    require(is_valid, f"{name} must be an integer from {low} to {high}, not {value!r}")
    return int(fraction)


def parse_boolean(value: object) -> bool:
    require(isinstance(value, bool), f"{value!r} is neither true nor false")
    return bool(value)


def check_expression(node: ExpressionTree, features: int, depth: int = 1) -> int:
    """Validate a kernel's expression, and return its degree, which bounds digit growth."""
    require(depth <= MAX_DEPTH, f"the kernel's formula is nested more than {MAX_DEPTH} deep")
    name, *operands = node
    if name in ("x", "y"):
        is_feature = type(operands[0]) is int and 0 <= operands[0] < features
        require(is_feature, f"no such feature: {operands[0]!r}; X has {features} columns")
    if name in ("x", "y", "number"):
        return 1
    if name == "pow":
        power = parse_integer(operands[1], -MAX_DEGREE, MAX_DEGREE, "an exponent")
        total_degree = max(abs(power), 1) * check_expression(operands[0], features, depth + 1)
    else:
        total_degree = max(check_expression(operand, features, depth + 1) for operand in operands)
    require(total_degree <= MAX_DEGREE, f"the kernel's powers multiply to more than {MAX_DEGREE}")
    return total_degree


def get_operands(kernel: Json) -> list[Json]:
    return [kernel[name] for name in OPERAND_KEYS.get(kernel["kind"], ())]


def select_columns(kernel: Json, row: Vector) -> Vector:
    """Return the columns of ``row`` that ``kernel`` passes to its operands."""
    if kernel["kind"] != "columns":
        return row
    start = parse_integer(kernel["start"], 0, len(row) - 1, "a column")
    return row[start : parse_integer(kernel["stop"], start + 1, len(row), "a column")]


def check_kernel(kernel: Json, row: Vector, depth: int = 1) -> int:
    """Validate ``kernel`` for rows of the length of ``row``, and return its degree."""
    kind = kernel["kind"]
    require(depth <= MAX_DEPTH + 1, f"the kernel is nested more than {MAX_DEPTH} deep")
    degrees = [
        check_kernel(operand, select_columns(kernel, row), depth + 1)
        for operand in get_operands(kernel)
    ]
    total_degree = sum(degrees) if kind == "product" else max(degrees, default=1)
    if kind in ("polynomial", *DISTANCE_POWERS):
        require(parse_fraction(kernel["gamma"]) > 0, "gamma must be positive")
    if kind == "polynomial":
        total_degree = parse_integer(kernel["degree"], 1, MAX_DEGREE, "the degree")
    elif kind == "power":
        total_degree *= parse_integer(kernel["exponent"], 1, MAX_DEGREE, "the exponent")
    elif kind == "affine":
        factor, constant = parse_fraction(kernel["factor"]), parse_fraction(kernel["constant"])
        require(factor > 0 and constant >= 0, "a kernel's multiple or constant is negative")
    elif kind == "symbolic":
        total_degree = check_expression(kernel["tree"], len(row))
    elif kind == "precomputed":
        require(depth == 1, "a precomputed kernel cannot be an operand of another kernel")
    else:
        require(
            kind in ("linear", *DISTANCE_POWERS, *OPERAND_KEYS),
            f"the checker does not implement kernels of kind {kind!r}; it evaluates linear, "
            "polynomial, Gaussian, Laplacian, precomputed and rational symbolic kernels",
        )
    require(total_degree <= MAX_DEGREE, f"the kernel's powers multiply to more than {MAX_DEGREE}")
    return total_degree


def sum_products(a: Iterable[Fraction], b: Iterable[Fraction]) -> Fraction:
    return sum((s * t for s, t in zip(a, b, strict=True) if s and t), Fraction(0))


def evaluate_expression(node: ExpressionTree, x: Vector, y: Vector) -> Fraction:
    name, *operands = node
    if name == "number":
        return parse_fraction(operands[0])
    if name in ("x", "y"):
        return (x if name == "x" else y)[operands[0]]
    if name == "pow":
        return evaluate_expression(operands[0], x, y) ** int(parse_fraction(str(operands[1])))
    require(name in ("add", "mul", "abs"), f"{name} is not a rational function")
    values = [evaluate_expression(operand, x, y) for operand in operands]
    if name == "abs":
        return abs(values[0])
    return Fraction(sum(values) if name == "add" else math.prod(values))


def compute_gram_entry(kernel: Json, X: list[Vector], i: int, j: int) -> Fraction:
    return X[i][j] if kernel["kind"] == "precomputed" else evaluate_kernel(kernel, X[i], X[j])


def evaluate_kernel(kernel: Json, x: Vector, y: Vector) -> Fraction:
    kind = kernel["kind"]
    values = [
        evaluate_kernel(operand, select_columns(kernel, x), select_columns(kernel, y))
        for operand in get_operands(kernel)
    ]
    if kind in DISTANCE_POWERS:
        require(x == y, "a Gaussian or Laplacian kernel can only be added to semidefinite ones")
        return Fraction(1)
    if kind == "polynomial":
        gamma, coef0 = parse_fraction(kernel["gamma"]), parse_fraction(kernel["coef0"])
        return (gamma * sum_products(x, y) + coef0) ** int(parse_fraction(str(kernel["degree"])))
    if kind == "linear":
        return sum_products(x, y)
    if kind == "symbolic":
        return evaluate_expression(kernel["tree"], x, y)
    if kind == "affine":
        return parse_fraction(kernel["factor"]) * values[0] + parse_fraction(kernel["constant"])
    if kind == "power":
        return values[0] ** int(parse_fraction(str(kernel["exponent"])))
    return Fraction(math.prod(values) if kind == "product" else sum(values))


def multiply_exponential_gram(
    kernel: Json, X: list[Vector], beta: Vector, digits: int
) -> tuple[Vector, Vector]:
    """
    Return the Gaussian or Laplacian Gram matrix times ``beta``, and a bound on each entry's error.

    The argument and its exponential are each rounded to ``digits`` digits, and the value is
    truncated to ``digits`` decimals. No value exceeds 1, so each error is below 10^(1 - digits).
    """
    context, fixed_point_scale = Context(digits, Emin=MIN_EMIN, Emax=MAX_EMAX), 10**digits
    power = DISTANCE_POWERS[kernel["kind"]]
    denominator = math.lcm(*(x.denominator for row in X for x in row))
    rows = [[int(x * denominator) for x in row] for row in X]
    gamma = parse_fraction(kernel["gamma"]) / denominator**power
    support = [(rows[j], c) for j, c in enumerate(beta) if c]
    total, values, errors = sum(abs(c) for _, c in support), [], []
    for x in rows:
        value, exact_total = Fraction(0), Fraction(0)
        for z, c in support:
            distance = sum(abs(a - b) ** power for a, b in zip(x, z, strict=True))
            argument = context.divide(-distance * gamma.numerator, gamma.denominator)
            exponential = context.exp(max(argument, Decimal(-3 * digits)))
            value += c * int(context.scaleb(exponential, digits))
            exact_total += 0 if distance else abs(c)
        values.append(value / fixed_point_scale)
        errors.append((total - exact_total) * 30 / fixed_point_scale)
    return values, errors


def multiply_gram(
    kernel: Json, X: list[Vector], beta: Vector, digits: int
) -> tuple[Vector, Vector]:
    """Return the Gram matrix times a vector, and a bound on the error of each entry."""
    if kernel["kind"] in DISTANCE_POWERS:
        return multiply_exponential_gram(kernel, X, beta, digits)
    if kernel["kind"] in ("sum", "affine", "columns"):
        rows = [select_columns(kernel, row) for row in X]
        products = [multiply_gram(part, rows, beta, digits) for part in get_operands(kernel)]
        factor, constant = Fraction(1), Fraction(0)
        if kernel["kind"] == "affine":
            factor = parse_fraction(kernel["factor"])
            constant = parse_fraction(kernel["constant"]) * sum(beta)
        return (
            [factor * sum(part[0][i] for part in products) + constant for i in range(len(X))],
            [factor * sum(part[1][i] for part in products) for i in range(len(X))],
        )
    if kernel["kind"] == "linear":
        w = [sum_products(beta, column) for column in zip(*X, strict=True)]
        values = [sum_products(w, row) for row in X]
    else:
        support = [(j, c) for j, c in enumerate(beta) if c]
        values = [
            Fraction(sum(c * compute_gram_entry(kernel, X, i, j) for j, c in support))
            for i in range(len(X))
        ]
    return values, [Fraction(0)] * len(X)


def bound_squared_norm(beta: Vector, values: Vector, errors: Vector) -> Fraction:
    return sum_products(beta, values) + sum_products(map(abs, beta), errors)


def is_semidefinite_by_theorem(kernel: Json) -> bool:
    if kernel["kind"] in OPERAND_KEYS:
        return all(map(is_semidefinite_by_theorem, get_operands(kernel)))
    if kernel["kind"] == "polynomial":
        return parse_fraction(kernel["coef0"]) >= 0
    return kernel["kind"] in ("linear", *DISTANCE_POWERS)


def require_semidefinite(kernel: Json, X: list[Vector], rows: list[int], defects: Vector) -> None:
    if is_semidefinite_by_theorem(kernel):
        return
    K = [[compute_gram_entry(kernel, X, i, j) + (i == j) * defects[i] for j in rows] for i in rows]
    require([list(column) for column in zip(*K, strict=True)] == K, "the kernel is not symmetric")
    while K:
        (pivot, *top), *K = K
        require(pivot > 0 or not (pivot or any(top)), "the kernel is not positive semidefinite")
        K = [[a - (r[0] and r[0] * b / pivot) for a, b in zip(r[1:], top, strict=True)] for r in K]


class LossConstraint(NamedTuple):
    """``threshold`` includes the term in K(x, x). A bound that is None is infinite."""

    row: int
    output: Fraction
    offsets: Vector
    threshold: Fraction
    low: Fraction | None
    high: Fraction | None
    ridge: Fraction

    def is_in_box(self, a: Fraction) -> bool:
        return (self.low is None or self.low <= a) and (self.high is None or a <= self.high)

    def compute_loss(self, u: Fraction) -> Fraction:
        a = self.high if u > 0 else self.low
        if not u or (self.ridge and self.is_in_box(u / self.ridge)):
            a = u / self.ridge if u else u
        if a is None:
            raise Refused("a row violates the hard margin")
        return a * u - self.ridge * a * a / 2

    def bound_gain(self, a: Fraction, u: Fraction, ridge_reduction: Fraction) -> Fraction:
        """Return the largest gain of the dual from changing ``a``, with a reduced ridge."""
        descent_rate, ridge = u - self.ridge * a, self.ridge - ridge_reduction
        low, high = (None if bound is None else bound - a for bound in (self.low, self.high))
        if ridge >= 0:
            return self._replace(low=low, high=high, ridge=ridge).compute_loss(descent_rate)
        if low is None or high is None:
            raise Refused("a multiplier has no bound, and the kernel is not positive semidefinite")
        return max(step * descent_rate - ridge * step * step / 2 for step in (low, high))

    def compute_violation(self, value: Fraction, offsets: Vector) -> Fraction:
        return self.threshold - self.output * value - sum_products(self.offsets, offsets)


def read_constraint(fields: Json, kernel: Json, X: list[Vector], cost_count: int) -> LossConstraint:
    row = parse_integer(fields["row"], 0, len(X) - 1, "a row")
    threshold, ridge = parse_fraction(fields["need"]), parse_fraction(fields["ridge"])
    if diagonal := parse_fraction(fields["diagonal"]):
        threshold -= diagonal * compute_gram_entry(kernel, X, row, row)
    low, high = parse_optional_fraction(fields["least"]), parse_optional_fraction(fields["most"])
    factors = parse_fraction(fields["output"]), parse_vector(fields["offsets"], cost_count)
    constraint = LossConstraint(row, *factors, threshold, low, high, ridge)
    require(
        constraint.is_in_box(Fraction(0)) and ridge >= 0,
        f"the loss of row {row} needs least <= 0 <= most and ridge >= 0",
    )
    return constraint


def check_part(part: Json) -> tuple[Fraction, Fraction | None]:
    """Return the bounds of one subproblem, after checking them against both objectives."""
    problem, primal = part["problem"], part["primal"]
    kernel, n = problem["kernel"], len(problem["X"])
    X = [parse_vector(row, len(problem["X"][0])) for row in problem["X"]]
    check_kernel(kernel, X[0])
    if kernel["kind"] == "precomputed":
        require(len(X[0]) == n, "a precomputed matrix must be square")
    scale, constant, shift = parse_vector([problem[k] for k in ("scale", "constant", "shift")], 3)
    require(scale > 0 and shift >= 0, "the objective is not convex")
    costs = parse_vector(problem["costs"], len(problem["costs"]))
    constraints = [read_constraint(c, kernel, X, len(costs)) for c in problem["constraints"]]

    alpha, beta = parse_vector(part["multipliers"], len(constraints)), [Fraction(0)] * n
    pairs = list(zip(alpha, constraints, strict=True))
    for a, c in pairs:
        require(c.is_in_box(a), "a multiplier is outside its box")
        beta[c.row] += a * c.output
    for g, cost in enumerate(costs):
        require(
            sum(a * c.offsets[g] for a, c in pairs) == cost,
            f"the multipliers violate equality {g} of the dual",
        )
    separable_terms = sum(a * c.threshold - c.ridge * a * a / 2 for a, c in pairs)
    lower, upper = parse_fraction(part["lower"]), parse_optional_fraction(part["upper"])
    digits = min(40 + len(part["lower"]), MAX_DIGITS)  # far more than the file's bounds have
    f, errors = multiply_gram(kernel, X, beta, digits)
    dual = separable_terms - (bound_squared_norm(beta, f, errors) + shift * sum(beta) ** 2) / 2
    require(lower <= scale * dual + constant, "the lower bound is above the dual value")

    require((upper is None) == (primal is None), "upper and primal must both be given or be null")
    defects = parse_vector(part.get("defects", ["0"] * n), n)
    if upper is not None and any(defects):
        require(
            min(defects) >= 0 and not any(errors),
            "defects must be nonnegative, with a rational kernel",
        )
        offsets, bias = parse_vector(primal["offsets"], len(costs)), shift * sum(beta)
        counts = collections.Counter(c.row for c in constraints)
        for a, c in pairs:
            # The square of a sum of k steps is at most k times the sum of their squares.
            ridge_reduction = counts[c.row] * c.output**2 * defects[c.row]
            dual += c.bound_gain(a, c.compute_violation(f[c.row] + bias, offsets), ridge_reduction)
        require(
            scale * dual + constant <= upper,
            "the upper bound is below the bound on the dual's maximum",
        )
    elif upper is not None:
        if "w" in primal:
            require(kernel["kind"] == "linear", "only a linear kernel has weights")
            w = parse_vector(primal["w"], len(X[0]))
            f, errors = [sum_products(w, row) for row in X], [Fraction(0)] * n
            square = sum_products(w, w)
        else:
            beta = parse_vector(primal["coefficients"], n)
            f, errors = multiply_gram(kernel, X, beta, digits)
            square = bound_squared_norm(beta, f, errors)
        bias, offsets = parse_fraction(primal["bias"]), parse_vector(primal["offsets"], len(costs))
        require(shift or not bias, "the problem has no bias")
        value = (square + (bias and bias * bias / shift)) / 2 + sum_products(costs, offsets)
        for c in constraints:  # a loss is convex, so it is largest at an endpoint
            u, error = c.compute_violation(f[c.row] + bias, offsets), c.output * errors[c.row]
            value += max(map(c.compute_loss, [u - error, u + error] if error else [u]))
        require(scale * value + constant <= upper, "the upper bound is below the primal value")
    weighted_rows = {c.row for c in constraints if c.low != 0 or c.high != 0}
    require_semidefinite(kernel, X, [i for i in range(n) if i in weighted_rows or beta[i]], defects)
    # The points above prove the bounds. They may be repairs of a point that violated a condition.
    violated = part.get("violated", [])
    require(
        isinstance(violated, list) and set(violated) <= CONDITIONS,
        f"violated={violated!r} has an unknown condition",
    )
    require(
        parse_boolean(part["optimal"]) is (lower == upper and not violated and not any(defects)),
        "the flag optimal contradicts the bounds, violated or defects",
    )
    return lower, upper


def convert_version_1(part: Json) -> Json:
    """Convert a version 1 part, which names one of three problems, to constraints and losses."""
    problem, primal = part["problem"], part["primal"]
    kind, n = problem["type"], len(problem["X"])
    require(kind in ("classification", "regression", "novelty"), "the problem's type is unknown")
    weights = parse_vector(problem["weights"], n)
    nu = parse_optional_fraction(problem["nu"])
    C = 1 if kind == "novelty" else parse_optional_fraction(problem["C"])
    is_squared = parse_boolean(problem.get("squared", False))
    has_bias = parse_boolean(problem.get("fit_bias", True))
    require(min(weights) >= 0 and (C is None or C > 0), "C or a weight is negative")
    require(nu is None or (C and not is_squared), "nu needs a finite C and the hinge loss")
    require(nu is None or 0 < nu <= 1, "nu must be above 0 and at most 1")
    require(kind != "novelty" or nu, "type 'novelty' needs nu")
    if kind != "classification":
        require(has_bias and not is_squared, f"type {kind!r} needs fit_bias=true and squared=false")

    signs, thresholds = [Fraction(1)] * n, [Fraction(0)] * n
    if kind == "classification":
        signs, thresholds = parse_vector(problem["y"], n), [Fraction(nu is None)] * n
        require(set(signs) <= {-1, 1}, "the labels must be -1 and 1")
    elif kind == "regression":
        y = parse_vector(problem["y"], n)
        epsilon = parse_fraction(problem["epsilon"]) if nu is None else 0
        require(C is not None and epsilon >= 0, "regression needs a finite C and epsilon >= 0")
        signs = signs + [-s for s in signs]
        thresholds = [t - epsilon for t in y] + [-t - epsilon for t in y]
    multiplier_sum = 0 if nu is None else nu * (C or 1) * sum(weights)
    offsets = {"bias": (signs, multiplier_sum if kind == "novelty" else 0)} if has_bias else {}
    if nu is not None and kind != "novelty":  # rho is subtracted, and epsilon is added
        sign = -1 if kind == "classification" else 1
        offsets["width"] = ([Fraction(sign)] * len(signs), sign * multiplier_sum)

    def format_fraction(value: Fraction | int) -> str:
        return f"{Decimal(value.numerator):f}/{Decimal(value.denominator):f}"

    constraints = []
    for k in range(len(signs)):
        penalty = (C or 1) * weights[k % n]
        is_unbounded = penalty and (C is None or is_squared)
        constraint = {
            "row": k % n,
            "output": format_fraction(signs[k]),
            "need": format_fraction(thresholds[k]),
            "diagonal": "0",
            "offsets": [format_fraction(factors[k]) for factors, _ in offsets.values()],
            "least": "0",
            "most": None if is_unbounded else format_fraction(penalty),
            "ridge": format_fraction(1 / (2 * penalty) if penalty and C and is_squared else 0),
        }
        constraints.append(constraint)
    if primal is not None:
        require(has_bias or not parse_fraction(primal["bias"]), "the problem has no bias")
        primal = primal | {"offsets": [primal[name] for name in offsets], "bias": "0"}
    problem = problem | {"scale": "1", "constant": "0", "shift": "0", "constraints": constraints}
    problem["costs"] = [format_fraction(cost) for _, cost in offsets.values()]
    if problem["kernel"]["kind"] in DISTANCE_POWERS and part["lower"] != part["upper"]:
        part = part | {"optimal": False}  # the flag referred to a nearby optimum
    return part | {"problem": problem, "primal": primal}


def read_parts(path: str) -> list[Json]:
    with open(path, "rb") as file:
        document = json.load(file)
    require(document["format"] == "sage_svm certificate", "this is not a certificate")
    require(document["version"] in (1, 2), f"version {document['version']} needs a newer checker")
    digest = hashlib.sha256(json.dumps(document["parts"], sort_keys=True).encode()).hexdigest()
    require(document["parts"] and digest == document["sha256"], "the checksum does not match")
    parts = document["parts"]
    return [*map(convert_version_1, parts)] if document["version"] == 1 else parts


def check_file(path: str) -> list[tuple[Fraction, Fraction | None]]:
    """Return the proved bounds of each part, or raise ``Refused``."""
    try:
        return [check_part(part) for part in read_parts(path)]
    except Refused:
        raise
    except RecursionError:
        raise Refused("the certificate is nested too deeply to read") from None
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise Refused(f"the certificate is malformed ({error!r})") from None


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: checker.py CERTIFICATE.json")
    try:
        proved = check_file(sys.argv[1])
    except (Refused, OSError) as reason:
        sys.exit(f"refused: {reason}")
    sys.set_int_max_str_digits(0)
    for (low, high), part in zip(proved, read_parts(sys.argv[1]), strict=True):
        bounds = f"{low} <= optimum <= {'oo' if high is None else high}"
        if part["optimal"]:
            print(f"optimal, with value {low}")
        elif part.get("violated"):
            violated = " and ".join(part["violated"])
            print(f"{bounds}; unchecked: the file says that the point given fails {violated}")
        else:
            print(bounds)
