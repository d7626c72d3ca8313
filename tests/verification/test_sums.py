"""Enclosures of kernel products contain the 400-bit reference value, and need every error term."""

from dataclasses import dataclass

import numpy as np
import pytest
from gmpy2 import mpq
from mutation import mutate_source
from rounding_oracle import (
    DISTRIBUTIONS,
    draw_endpoints,
    draw_floats,
    encloses_values,
    to_decimal_values,
)
from sage.all import SR, exp, sqrt
from scipy.sparse import csr_matrix

from sage_svm import (
    GaussianKernel,
    LaplacianKernel,
    LinearKernel,
    MaternKernel,
    PolynomialKernel,
    SigmoidKernel,
    SymbolicKernel,
)
from sage_svm.verification import ball_gram, ball_linear_algebra
from sage_svm.verification.arithmetic import RationalArithmetic
from sage_svm.verification.ball_gram import BallKernelEvaluator, CompiledBallProduct
from sage_svm.verification.exact_gram import ExactGram, ExactTable
from sage_svm.verification.float_ball import FloatBall, U, UndecidedInFloats, suppress_undecided

s, t = SR.var("s t")
FORMULA = SymbolicKernel(exp(-abs(s - t)) * sqrt(1 + s**2 * t**2) / (2 + (s - t) ** 2), [s], [t])


@dataclass
class ProductCase:
    """``K(X, Z) @ weights``, where the exact gamma is ``1 + gamma_error`` times the kernel's."""

    kernel: object
    X: np.ndarray
    Z: np.ndarray
    weights: FloatBall
    gamma_error: float = 0.0
    is_sparse: bool = False

    def iter_enclosures(self):
        """Yield ``(enclosure, reference value)`` for each implementation."""
        kernel, reference = self.kernel, self.kernel
        if self.gamma_error:
            reference = kernel.with_gamma(kernel.gamma * (1 + mpq(self.gamma_error)))
            gamma = float(kernel.gamma)
            kernel = kernel.with_gamma(
                FloatBall(np.float64(gamma), np.float64(gamma * self.gamma_error * 1.01))
            )
        c = draw_endpoints(np.random.default_rng(0), self.weights)
        exact = ExactGram.from_table(
            reference, ExactTable.from_elements(to_decimal_values(self.Z), RationalArithmetic())
        )
        exact = exact if reference.is_rational else exact.to_arb_balls(400)
        rows, columns = np.arange(len(self.X)), np.arange(len(self.Z))
        K = exact.evaluate_cross_block(to_decimal_values(self.X), columns)
        sums = K.dot(exact.arithmetic.lift(c))
        X, Z = map(csr_matrix if self.is_sparse else np.array, (self.X, self.Z))
        with suppress_undecided():
            yield ball_gram.enclose_kernel_block(kernel, X, Z), K
            yield ball_gram.enclose_kernel_diagonal(kernel, Z), exact.compute_diagonal()
            yield (
                BallKernelEvaluator(kernel, Z).multiply_block(X, rows, columns, self.weights),
                sums,
            )
        with suppress_undecided():
            if compiled := BallKernelEvaluator(kernel, Z)._compiled_product:
                yield compiled.multiply_block(X, rows, columns, self.weights), sums
                table_sums = exact.compute_block(columns[:3], columns).dot(exact.arithmetic.lift(c))
                yield compiled.multiply_block(None, columns[:3], columns, self.weights), table_sums
            if kernel.is_linear:
                w = ball_linear_algebra.enclose_transposed_product(Z, columns, self.weights)
                yield w, to_decimal_values(self.Z).T.dot(c)
                yield (
                    ball_linear_algebra.enclose_product(
                        Z.T.copy() if not self.is_sparse else Z.T.tocsr(),
                        np.arange(Z.shape[1]),
                        self.weights,
                    ),
                    to_decimal_values(self.Z).T.dot(c),
                )
                yield ball_linear_algebra.enclose_product(X, rows, w), sums

    def is_enclosed(self):
        return all(encloses_values(*pair) for pair in list(self.iter_enclosures()))


def draw_case(seed):
    random = np.random.default_rng(seed)
    distribution, d = random.choice(DISTRIBUTIONS), int(random.integers(1, 5))
    Z = draw_floats(random, distribution, (7, d))
    X, Z = np.vstack([Z[:2], Z[3:4]]), Z[2:]
    Z[-1] = Z[random.choice([0, -1])]
    spread = float(np.ptp(Z)) or 1.0
    gamma = 10.0 ** random.choice([-90, -12, -3, 0, 0, 0, 1, 3, 12, 90])
    gamma = float(np.clip(gamma / max(spread, 1e-100) ** random.integers(3), 1e-300, 1e300))
    coef0 = random.choice([0, 0.1, -1.7])
    kernels = [
        LinearKernel(),
        PolynomialKernel(int(random.integers(1, 5)), gamma, coef0),
        GaussianKernel(gamma),
        GaussianKernel(gamma),
        LaplacianKernel(gamma),
        SigmoidKernel(gamma, coef0),
        FORMULA if d == 1 else MaternKernel(gamma, random.choice([0.5, 2.5])),
    ]
    c = draw_floats(random, random.choice(DISTRIBUTIONS), len(Z))
    if random.random() < 0.5:
        c[-1] = -c[:-1].sum()
    weights = FloatBall(c, np.abs(c) * random.choice([0, 0, 0, U, 1e-9, 2], len(c)))
    kernel = kernels[random.integers(len(kernels))]
    gamma_error = 0 if kernel in (kernels[0], FORMULA) else random.choice([0, 0, 1e-11])
    return ProductCase(kernel, X, Z, weights, gamma_error, random.random() < 0.3)


def make_worst_cases():
    """Return products with hundreds of roundings of one sign, or whose bound could underflow."""
    one, absorbed = FloatBall.from_value(np.ones(1)), np.append(1, np.full(1000, 0.99 * U))
    row, spread = np.sqrt(absorbed)[None], np.random.default_rng(0).normal(size=200).round(5)
    wide = 3 + np.random.default_rng(0).normal(size=(6, 100)) / 100
    return [
        ProductCase(
            GaussianKernel(1),
            np.zeros((1, 1)),
            np.zeros((250, 1)),
            FloatBall.from_value(absorbed[:250]),
        ),
        ProductCase(
            LinearKernel(),
            np.ones((1, 1)),
            np.ones((1001, 1)),
            FloatBall.from_value(absorbed),
            is_sparse=True,
        ),
        ProductCase(GaussianKernel(1), row / 2, -row / 2, one),
        ProductCase(
            GaussianKernel(1), 90 + spread[:, None], np.array([[90.1]]), one, is_sparse=True
        ),
        ProductCase(SigmoidKernel(1), 1e-9 * spread[:, None], np.ones((1, 1)), one),
        ProductCase(
            LinearKernel(),
            spread[None],
            spread[None],
            FloatBall.from_value(np.array([1.1])),
            is_sparse=True,
        ),
        ProductCase(PolynomialKernel(2), row, row, one),
        ProductCase(GaussianKernel(1), wide[:4], wide, FloatBall.from_value(np.ones(len(wide)))),
        ProductCase(LaplacianKernel(1), absorbed[None] / 2, -absorbed[None] / 2, one),
        ProductCase(LinearKernel(), row, row, one, is_sparse=True),
        ProductCase(
            PolynomialKernel(1, 1, 0), np.array([[1.1e150]]), np.array([[1.3e-130]]), one * 1e-200
        ),
        ProductCase(PolynomialKernel(1, 1, 0), np.array([[1.1e150]]), np.array([[3e-322]]), one),
    ]


def are_all_enclosed(count):
    return all(case.is_enclosed() for case in make_worst_cases()) and all(
        draw_case(k).is_enclosed() for k in range(count)
    )


def test_worst_case_enclosures_contain_the_reference():
    assert all(case.is_enclosed() for case in make_worst_cases())


def test_random_enclosures_contain_the_reference():
    finite_count = 0
    for seed in range(3000):
        pairs = list(draw_case(seed).iter_enclosures())
        assert all(encloses_values(*pair) for pair in pairs), seed
        finite_count += len(pairs) >= 3 and all(np.isfinite(ball.rad).all() for ball, _ in pairs)
    assert finite_count > 2400


@pytest.mark.parametrize("kernel", [GaussianKernel(0.5), LaplacianKernel(0.5), PolynomialKernel(3)])
def test_the_enclosures_are_narrow(kernel):
    random = np.random.default_rng(0)
    X, Z, c = random.normal(size=(3, 300, 4))
    for ball, reference in list(
        ProductCase(kernel, X[:3], Z, FloatBall.from_value(c[:, 0])).iter_enclosures()
    )[2:]:
        assert (ball.rad < 1e-10 * np.abs(reference.astype(float)).max()).all()


@pytest.mark.parametrize(
    ("owner", "name", "old", "new"),
    [
        (CompiledBallProduct, "_enclose_product", "summation + ", ""),
        (CompiledBallProduct, "_enclose_product", " + weights.rad", ""),
        (CompiledBallProduct, "_enclose_product", " + omitted", ""),
        (CompiledBallProduct, "_enclose_product", " + _MAGNITUDE_FLOOR", ""),
        (CompiledBallProduct, "_enclose_product", " + UNDERFLOW_BOUND", ""),
        (ball_gram, "_sum_by_group", " + rounding", ""),
        (ball_gram, "_sum_by_group", "np.bincount(groups, weights.rad)", "0"),
        (CompiledBallProduct, "_bound_kernel_errors", "rounding + self", "self"),
        (CompiledBallProduct, "_bound_kernel_errors", " + self._gamma_error", ""),
        (CompiledBallProduct, "_bound_kernel_errors", "argument_error * argument_bound + ", ""),
        (CompiledBallProduct, "_bound_kernel_errors", " + quotient_error * total", ""),
        (CompiledBallProduct, "_bound_exponential_errors", "(rounding + self", "(self"),
        (CompiledBallProduct, "_bound_exponential_errors", " + self._gamma_error", ""),
        (CompiledBallProduct, "_bound_exponential_errors", " + input_rounding", " + 0 * x"),
        (CompiledBallProduct, "_bound_exponential_errors", " + cancellation", ""),
        (
            ball_linear_algebra,
            "_bound_product_errors",
            "summation + input_rounding",
            "input_rounding",
        ),
        (ball_linear_algebra, "_bound_product_errors", "summation + input_rounding", "summation"),
        (ball_linear_algebra, "_bound_product_errors", " + vector.rad", ""),
        (ball_linear_algebra, "_bound_product_errors", " + UNDERFLOW_BOUND * is_nonzero", ""),
        (
            ball_linear_algebra,
            "_bound_product_errors",
            "UNDERFLOW_BOUND * (1 + vector.bound_magnitudes().sum())",
            "UNDERFLOW_BOUND",
        ),
        (
            ball_linear_algebra,
            "_bound_product_errors",
            "UNDERFLOW_BOUND * (1 + vector.bound_magnitudes().sum())",
            "UNDERFLOW_BOUND * vector.bound_magnitudes().sum()",
        ),
        (ball_linear_algebra, "compute_floored_norms", " + NORM_FLOOR", ""),
        (ball_gram, "_enclose_metric", "a * b * (term_count * U)", "0"),
        (ball_gram, "_enclose_metric", "a * b * (2 * U)", "0"),
        (ball_gram, "_enclose_metric", "t * ((term_count + 2) * U)", "0"),
        (ball_gram, "_enclose_metric", "(a + b) * U", "0"),
        (ball_gram, "enclose_entries", "np.abs(floats) * U", "0 * floats"),
        (BallKernelEvaluator, "multiply_block", " + propagated", ""),
    ],
)
def test_each_term_is_needed(owner, name, old, new, monkeypatch):
    mutate_source(monkeypatch, owner, name, old, new)
    assert not are_all_enclosed(3000)


def is_gamma_enclosed(seed):
    random = np.random.default_rng(seed)
    X = draw_floats(
        random, random.choice(["normal", "translated", "mixed", "sparse", "integer"]), (6, 3)
    )
    weights = random.choice([0, 0.1, 1, 3], 6) + [1, 1, 0, 0, 0, 0]
    kernel = random.choice([GaussianKernel(), MaternKernel()])
    try:
        gamma = ball_gram.fit_gamma_enclosure(
            kernel, csr_matrix(X) if seed % 3 else X, FloatBall.from_rounded(weights)
        ).gamma
    except UndecidedInFloats:
        return None
    return encloses_values(
        gamma, np.array([kernel.fitted(to_decimal_values(X), to_decimal_values(weights)).gamma])
    )


def test_the_default_gamma_is_enclosed():
    results = [is_gamma_enclosed(seed) for seed in range(600)]
    assert False not in results and results.count(True) > 400


def test_default_gamma_needs_the_input_rounding_term(monkeypatch):
    mutate_source(monkeypatch, ball_gram, "_enclose_standard_deviation", " + input_rounding", "")
    assert False in map(is_gamma_enclosed, range(600))
