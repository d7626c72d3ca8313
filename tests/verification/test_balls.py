"""Float64 balls contain the exact results, and removing any term of a radius breaks that."""

import functools
import operator

import numpy as np
import pytest
from gmpy2 import mpq
from mutation import mutate_source
from rounding_oracle import (
    DISTRIBUTIONS,
    REFERENCE_BALLS,
    draw_endpoints,
    draw_floats,
    encloses_values,
    to_binary_values,
    to_decimal_values,
)
from sage.all import AA, QQ
from scipy.sparse import csr_matrix

from sage_svm import LaplacianKernel
from sage_svm.io.arrays import validate_matrix
from sage_svm.io.containers import to_dense
from sage_svm.io.scalars import to_object_array
from sage_svm.kernels.compiled_forms import LOG_2, get_exp2_coefficients
from sage_svm.kernels.evaluation import KernelEvaluator, RowLayout
from sage_svm.utils.threads import WorkerPool
from sage_svm.verification import float_ball
from sage_svm.verification.float_ball import FloatBall, U, UndecidedInFloats

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def draw_balls(random, size=6):
    mid = draw_floats(random, random.choice(DISTRIBUTIONS), size)
    return FloatBall(mid, np.abs(mid) * random.choice([0, 0, 1e-16, 1e-3, 0.9]))


def evaluate_in_arb(function, values):
    return to_object_array(function(REFERENCE_BALLS(QQ(value))) for value in values)


def is_arithmetic_enclosed(seed):
    random = np.random.default_rng(seed)
    a, b = draw_balls(random), draw_balls(random)
    x, y = draw_endpoints(random, a), draw_endpoints(random, b)
    pairs = [
        (operation(a, b), operation(x, y))
        for operation in (operator.add, operator.sub, operator.mul)
    ]
    if (np.abs(b.mid) > b.rad).all():
        pairs.append((a / b, x / y))
    pairs += [(a**3, x**3), (np.maximum(a, b), np.maximum(x, y)), (a.sum(), x.sum())]
    pairs += [(abs(a).sqrt(), evaluate_in_arb(lambda t: t.sqrt(), np.abs(x)))]
    pairs += [
        (FloatBall.from_rounded(a.mid), to_decimal_values(a.mid)),
        (FloatBall.from_value(x / 3), x / 3),
    ]
    pairs += [(FloatBall.from_value(np.tile(x / 3, 20)), np.tile(x / 3, 20))]
    long_vector = FloatBall.from_value(np.resize(a.mid, 100))
    pairs += [(long_vector.sum(), to_binary_values(long_vector.mid).sum())]
    endpoints = to_binary_values(np.nan_to_num([a.lower(), a.upper()]))
    return (
        all(encloses_values(*pair) for pair in pairs)
        and ((endpoints[0] <= x) & (x <= endpoints[1])).all()
    )


def are_functions_enclosed(seed):
    random = np.random.default_rng(seed)
    mid = random.normal(size=6) * 10.0 ** random.integers(-20, 4)
    a = FloatBall(mid, np.abs(mid) * random.choice([0, 0, 1e-16, 1e-4]))
    x = draw_endpoints(random, a)
    return encloses_values(
        float_ball.enclose_exp(a), evaluate_in_arb(lambda t: t.exp(), x)
    ) and encloses_values(float_ball.enclose_tanh(a), evaluate_in_arb(lambda t: t.tanh(), x))


def test_arithmetic_encloses_exact_results():
    assert all(map(is_arithmetic_enclosed, range(2000)))


def test_functions_enclose_exact_results():
    assert all(map(are_functions_enclosed, range(2000)))


@pytest.mark.parametrize(
    ("owner", "name", "old", "new"),
    [
        (FloatBall, "__add__", " + rounding", ""),
        (FloatBall, "__add__", " + other.rad", ""),
        (FloatBall, "__add__", " * ROUND_UP", ""),
        (FloatBall, "__mul__", "left * other.rad", "0"),
        (FloatBall, "__mul__", "self.rad * right", "0"),
        (FloatBall, "__mul__", " + rounding", ""),
        (FloatBall, "__mul__", " + underflow", ""),
        (FloatBall, "__truediv__", "self.rad / min_divisor", "0"),
        (FloatBall, "__truediv__", "(other.rad / min_divisor)", "0"),
        (FloatBall, "__truediv__", " + rounding", ""),
        (FloatBall, "__truediv__", " + underflow", ""),
        (FloatBall, "sqrt", "2 * U", "0"),
        (FloatBall, "sum", " + rounding", ""),
        (FloatBall, "sum", "self.rad.sum()", "0"),
        (FloatBall, "upper", "np.abs(self.mid) * 2 * U", "0"),
        (FloatBall, "from_rounded", "np.abs(floats) * U", "0"),
        (FloatBall, "from_rounded", "UNDERFLOW_BOUND", "0"),
        (float_ball, "_enclose_scalar", "abs(mid) * U", "0"),
        (float_ball, "_enclose_scalar", "UNDERFLOW_BOUND", "0"),
        (float_ball, "_enclose_array", "np.abs(mid) * U", "0 * mid"),
        (float_ball, "_enclose_array", "UNDERFLOW_BOUND", "0"),
    ],
)
def test_each_term_of_the_arithmetic_is_needed(owner, name, old, new, monkeypatch):
    mutate_source(monkeypatch, owner, name, old, new)
    assert not all(map(is_arithmetic_enclosed, range(2000)))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("enclose_exp", "propagated + polynomial", "propagated"),
        ("enclose_exp", "propagated + polynomial", "polynomial"),
        ("enclose_exp", " + SATURATION", ""),
        ("enclose_tanh", " + ball.rad", ""),
    ],
)
def test_each_term_of_a_function_is_needed(name, old, new, monkeypatch):
    mutate_source(monkeypatch, float_ball, name, old, new)
    assert not all(map(are_functions_enclosed, range(2000)))


POINTS = np.append(np.random.default_rng(0).uniform(0, 40, 3000), [0.5, 1.5, 899.5, 900])


@functools.cache
def compute_powers():
    return evaluate_in_arb(lambda t: REFERENCE_BALLS(2) ** -t, to_binary_values(POINTS))


def is_polynomial_enclosed(polynomial):
    values = float_ball.evaluate_exp2(-POINTS, polynomial)
    error = float_ball.bound_polynomial_error(polynomial)
    return encloses_values(FloatBall(values, values * error * (1 + 2 * error)), compute_powers())


def test_the_compiled_exponential_is_within_the_derived_bound():
    # With this gamma the compiled loop's exponent is exactly the distance, so only 2^x is rounded.
    evaluator = KernelEvaluator(LaplacianKernel(LOG_2), RowLayout(np.zeros((1, 1))))
    values, rows = np.empty((1, len(POINTS))), np.arange(len(POINTS))
    evaluator.fill_values(RowLayout(POINTS[:, None]), rows, rows[:1], values, WorkerPool(1))
    assert encloses_values(
        FloatBall(values, values * float_ball.bound_exp2_error()), compute_powers()
    )
    assert not encloses_values(FloatBall(values, values * U / 2), compute_powers())
    assert float_ball.bound_exp2_error() < 5 * U


TRUNCATED_POLYNOMIAL, FULL_POLYNOMIAL = get_exp2_coefficients(7), get_exp2_coefficients(13)
FLOAT32_POLYNOMIAL = np.float32(FULL_POLYNOMIAL).astype(float).tolist()


@pytest.mark.parametrize(
    ("polynomial", "term"),
    [
        (TRUNCATED_POLYNOMIAL, "truncation + "),
        (FLOAT32_POLYNOMIAL, "coefficients + "),
        (FULL_POLYNOMIAL, " + horner"),
    ],
)
def test_each_term_of_the_polynomial_is_needed(polynomial, term, monkeypatch):
    assert is_polynomial_enclosed(polynomial)
    mutate_source(monkeypatch, float_ball, "bound_polynomial_error", term, "")
    assert not is_polynomial_enclosed(polynomial)


THIRD = FloatBall.from_value(mpq(1, 3))


def test_comparison_of_disjoint_balls_is_decided():
    assert THIRD > 0 and THIRD < 1


def test_exact_zero_stays_exact():
    assert THIRD - THIRD == 0 and not THIRD * 0


def test_comparison_of_overlapping_balls_raises():
    with pytest.raises(UndecidedInFloats):
        assert THIRD * 3 == 1


def test_division_by_a_ball_around_zero_raises():
    with pytest.raises(UndecidedInFloats):
        1 / (THIRD * 3 - 1)


def test_overflowed_ball_contains_every_number():
    overflowed = FloatBall.from_value(1e300) * 1e300
    for ball in (overflowed, -overflowed, overflowed + -overflowed, overflowed * mpq(0)):
        assert not (ball.is_positive() or ball.is_negative() or ball.is_zero())
        assert (ball.lower(), ball.upper()) == (-np.inf, np.inf)


@pytest.mark.parametrize(
    "X",
    [
        np.float32([[0.1, 1e-40, 16777216, -1.1754944e-38]]),
        np.array([[0.1, 1 / 3]], np.longdouble) / 3,
        np.array([[2**60 + 1, 3]]),
        [[QQ(1) / 3, QQ(1) / 10**400, "0.12345678901234567890123"]],
    ],
    ids=["single", "long", "large", "exact"],
)
def test_round_table_rounds_the_exact_values(X):
    points = validate_matrix(X)
    expected = [[float(value) for value in row] for row in points.to_exact_array()]
    assert float_ball.round_table(points).tolist() == expected


def test_round_table_reads_sparse_float32_as_decimals():
    points = validate_matrix(csr_matrix(np.float32([[0.1, 0], [0, 0.3]])))
    assert to_dense(float_ball.round_table(points)).tolist() == [[0.1, 0], [0, 0.3]]


def test_an_irrational_number_is_enclosed():
    assert encloses_values(
        FloatBall.from_value(AA(2).sqrt()), to_object_array([REFERENCE_BALLS(2).sqrt()])
    )


@pytest.mark.parametrize("exponent", [1, 2, 3])
def test_integer_power_encloses_the_negative_part_of_its_base(exponent):
    base = FloatBall(np.array([-1.0]), np.array([1.5]))
    power = float_ball.FLOAT_BALL_FUNCTIONS.power(base, FloatBall.from_value(exponent))
    assert encloses_values(power, to_object_array([mpq(-5, 2) ** exponent]))
