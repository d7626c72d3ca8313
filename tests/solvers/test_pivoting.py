"""The active-set method on degenerate QPs of every structure, against the KKT conditions."""

import math

import numpy as np
import pytest
from gmpy2 import mpfr, mpq

from sage_svm import LinearKernel, PolynomialKernel
from sage_svm.io.scalars import to_exact_array
from sage_svm.kernels.extended import MPFRArithmetic
from sage_svm.solvers.active_set import ActiveSetSolver, UnboundedQPError
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.solvers.extended_precision import ExtendedGram, OperationBudget
from sage_svm.verification.arithmetic import RationalArithmetic
from sage_svm.verification.exact_gram import ExactGram, ExactTable


def is_feasible(qp, z):
    sums = [z[mask].sum() for mask in qp.get_group_masks()]
    return ((qp.low <= z) & (z <= qp.high)).all() and sums == list(qp.totals)


def generate_qp(seed):
    """Return a low-rank QP with many ties, in which any bound may be infinite."""
    random = np.random.default_rng(seed)
    size, group_count = random.integers(3, 9), random.integers(3)

    def draw_choices(*options):
        return np.array([options[k] for k in random.integers(len(options), size=size)], object)

    X, zero, one = random.integers(-1, 2, (size, 2)), mpq(0), mpq(1)
    qp = DualQP(
        np.arange(size),
        np.ones(size, int),
        linear=draw_choices(-one, zero, one),
        low=draw_choices(zero, -one, -math.inf),
        high=draw_choices(one, one, math.inf),
        group=np.arange(size) % max(group_count, 1),
        totals=np.array([one, zero][:group_count], object),
        ridge=draw_choices(zero, one) if seed % 3 == 0 else None,
        sign=random.choice([-1, 1], size) if seed % 2 else None,
    )
    return qp, X, mpq(seed % 5 == 0)


def build_exact_gram(X, shift):
    table = ExactTable.from_elements(to_exact_array(X), RationalArithmetic())
    return ExactGram.from_table(LinearKernel(), table, shift)


def compute_hessian(qp, X, shift):
    return qp.build_hessian(to_exact_array(X @ X.T) + shift)


@pytest.mark.parametrize("first_seed", range(0, 600, 200))
def test_active_set_returns_an_optimum_or_an_unbounded_ray(first_seed):
    ray_count = 0
    for seed in range(first_seed, first_seed + 200):
        qp, X, shift = generate_qp(seed)
        H, gram = compute_hessian(qp, X, shift), build_exact_gram(X, shift)
        start = qp.find_feasible_point(
            to_exact_array(np.random.default_rng(seed).normal(size=len(qp)))
        )
        try:
            z = ActiveSetSolver(qp, gram, start).run(to_vertex=True)
        except UnboundedQPError as unbounded:
            ray, ray_count = unbounded.ray, ray_count + 1
            assert not H.dot(ray).any() and qp.linear.dot(ray) < 0, seed
            assert is_feasible(qp, start + ray * 10**9), seed
        else:
            assert is_feasible(qp, z), seed
            bounds = qp.compute_multiplier_bounds(z, H.dot(z) + qp.linear)
            assert qp.compute_violation(bounds) == 0, seed
    assert 10 < ray_count < 100


def test_extended_precision_objective_matches_exact_objective():
    arithmetic = MPFRArithmetic(320)
    for seed in range(200):
        qp, X, shift = generate_qp(seed)
        exact = ActiveSetSolver(qp, build_exact_gram(X, shift), qp.find_feasible_point())
        with arithmetic.context():
            mpfr_qp = qp.convert_arithmetic(arithmetic.lift)
            budget = OperationBudget(math.inf, lambda: None)
            gram = ExtendedGram(LinearKernel(), X * 1.0, X * 1.0, mpfr(shift), arithmetic, budget)
            rounded = ActiveSetSolver(mpfr_qp, gram, mpfr_qp.find_feasible_point())
            try:
                expected = qp.compute_objective(exact.run(), exact.gradient)
            except UnboundedQPError:
                with pytest.raises(UnboundedQPError):
                    rounded.run()
            else:
                objective = mpfr_qp.compute_objective(rounded.run(), rounded.gradient)
                assert abs(objective - expected) < 1e-60, seed


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("kernel", [LinearKernel(), PolynomialKernel(2, 1, 1)])
def test_mpfr_products_match_exact_products(kernel, shift):
    X, rows = np.array([[1.0, 2], [0, -1], [3, 1]]), np.array([2, 0])
    coefficients, arithmetic = to_exact_array(np.array([0.5, 0, -2])), MPFRArithmetic(320)
    table = ExactTable.from_elements(to_exact_array(X), RationalArithmetic())
    expected = (to_exact_array(kernel.block(X, X)) + shift).dot(coefficients)
    with arithmetic.context():
        budget = OperationBudget(math.inf, lambda: None)
        mpfr_gram = ExtendedGram(kernel, X, X, mpfr(shift), arithmetic, budget)
        for gram in (ExactGram.from_table(kernel, table, mpq(shift)), mpfr_gram):
            vector = gram.arithmetic.lift(coefficients)
            assert (gram.multiply_vector(vector) == expected).all()
            assert (gram.multiply_shifted_rows(rows, vector) == expected[rows]).all()
