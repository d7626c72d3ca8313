r"""
Midpoint-radius interval arithmetic in float64, and the rounding model of every error bound.

An operation returns `x (1 + \delta) + \eta` for the true result `x`, with `|\delta| \le u` and
`|\eta| \le 2^{-1075}`, and `\eta = 0` in a sum. After `k` roundings the relative error `\theta`
therefore satisfies `|\theta| \le k u / (1 - k u)`. docs/rounding.md gives the error analysis
and its assumptions about the hardware.

The result of a :class:`FloatBall` operation contains the true result for all values in the
operands. An exact 0 stays exact, and an infinite bound is an infinite midpoint with radius 0. After
an overflow the radius is not finite, so the entry proves nothing.

A comparison either holds for all values in the balls or raises :class:`UndecidedInFloats`, so code
written for exact numbers takes the same branches on balls.

ALGORITHM:

*Exponential.* Write `x = n + r` with integer `n` and `|r| \le 1/2`; this is exact, as is the
multiplication by `2^n`. The polynomial for `2^r = \sum_k (r \log 2)^k / k!` has three sources of
error: truncation, the rounding of its coefficients, and Horner's rule, in which the term of degree
`k` is rounded at most `2k + 1` times. The compiled kernel loops evaluate the same polynomial in the
same order.

REFERENCES:

- N. J. Higham, *Accuracy and Stability of Numerical Algorithms*, 2nd edition, SIAM, 2002, chapters
  2 to 4 and section 5.1.
- S. M. Rump, Fast and parallel interval arithmetic, *BIT* 39 (1999).
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import cast

import numpy as np
from gmpy2 import mpq

from sage_svm.io.arrays import RealArray
from sage_svm.io.containers import is_sparse, to_dense
from sage_svm.io.scalars import is_ball, to_exact_array
from sage_svm.kernels.compiled_forms import DOUBLE_EXP2, get_exp2_coefficients
from sage_svm.utils.typing import Array, Matrix, Scalar

U = 2.0**-53
"""The unit roundoff."""

UNDERFLOW_BOUND = 2.0**-1000
"""An upper bound on the total absolute error of `2^{70}` underflows."""

ROUND_UP = 1 + 2.0**-48
"""The factor that covers the rounding errors of a radius computed in up to 20 operations."""

SAFETY_FACTOR = 1.001
"""The factor that covers a bound's second-order terms and own rounding, if `k u < 10^{-4}`."""

_EXP2_DEGREE, _MAX_EXPONENT = DOUBLE_EXP2
SATURATION = 2.0**-_MAX_EXPONENT
"""The least value that the exponential returns."""

_ZERO = np.float64(0)
_MAX_EXACT_INTEGER = 2**53  # every integer up to this magnitude is a float64

type BallOperand = FloatBall | Array | Scalar
type BallIndex = int | slice | Array | tuple[int | slice | Array | None, ...]


class UndecidedInFloats(Exception):
    """Float64 balls cannot decide a step of the computation; exact arithmetic is required."""


def has_ieee_rounding() -> bool:
    """Return whether this thread rounds to nearest and underflows gradually."""
    one, subnormal = np.ones(1), np.full(1, 5e-324)
    to_nearest = (one + 1.5 * U > 1) & (one + 0.5 * U == 1)
    with np.errstate(all="ignore"):
        return bool((to_nearest & (subnormal * 3 * 2.0**1000 > 0)).all())


def require_ieee() -> None:
    """Raise ``UndecidedInFloats`` if this thread uses directed rounding or flush-to-zero."""
    if not has_ieee_rounding():
        raise UndecidedInFloats


@contextlib.contextmanager
def suppress_undecided() -> Iterator[None]:
    """Suppress ``UndecidedInFloats`` and NumPy's floating-point warnings in a block."""
    with contextlib.suppress(UndecidedInFloats), np.errstate(all="ignore"):
        yield


class FloatBall:
    """A ball or an array of balls. It supports NumPy's operators and a few of its functions."""

    __slots__ = ("mid", "rad")
    dtype = np.dtype(object)  # so that it can replace an array of exact numbers

    def __init__(self, mid: Array, rad: Array) -> None:
        self.mid, self.rad = mid, rad

    @staticmethod
    def from_value(value: BallOperand) -> FloatBall:
        """Enclose exact numbers or Arb balls. A float denotes its binary value."""
        if isinstance(value, FloatBall):
            return value
        return FloatBall(*_compute_midpoint_radius(value))

    @staticmethod
    def from_scalars(values: Iterable[BallOperand]) -> FloatBall:
        """Enclose a short sequence of numbers or scalar balls in a vector."""
        balls = [*map(FloatBall.from_value, values)]
        return FloatBall(
            np.array([b.mid for b in balls], float), np.array([b.rad for b in balls], float)
        )

    @staticmethod
    def from_rounded(floats: Array | np.float64) -> FloatBall:
        """Enclose the numbers that round to ``floats``, such as their shortest decimals."""
        return FloatBall(np.asarray(floats), np.abs(floats) * U + UNDERFLOW_BOUND * (floats != 0))

    @staticmethod
    def from_bounds(lower: Array, upper: Array) -> FloatBall:
        """Enclose the intervals ``[lower, upper]``."""
        mid = lower / 2 + upper / 2
        return FloatBall(mid, np.maximum(upper - mid, mid - lower) * ROUND_UP)

    # Array interface

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the array."""
        return np.shape(self.mid)

    def __len__(self) -> int:
        return len(self.mid)

    def __iter__(self) -> Iterator[FloatBall]:
        return map(FloatBall, self.mid, self.rad)

    def __getitem__(self, index: BallIndex) -> FloatBall:
        return FloatBall(self.mid[index], self.rad[index])

    def __setitem__(self, index: BallIndex, value: BallOperand) -> None:
        ball = FloatBall.from_value(value)
        self.mid[index], self.rad[index] = ball.mid, ball.rad

    def as_array(self) -> Array:
        """Return ``self`` cast to ``Array``, for functions that accept any element type."""
        return cast("Array", self)

    def copy(self) -> FloatBall:
        """Return a copy."""
        return FloatBall(self.mid.copy(), self.rad.copy())

    # Bounds and comparisons

    def bound_magnitudes(self) -> Array:
        """Return the largest absolute value in each ball, up to one rounding."""
        return np.abs(self.mid) + self.rad

    def upper(self) -> Array:
        """Return a float upper bound on each ball."""
        bound = np.where(
            self.rad == 0, self.mid, self.mid + (self.rad * ROUND_UP + np.abs(self.mid) * 2 * U)
        )
        return np.where(np.isnan(bound), np.inf, bound)

    def lower(self) -> Array:
        """Return a float lower bound on each ball."""
        return -(-self).upper()

    def is_positive(self) -> Array:
        """Return a mask of the balls that contain only positive numbers."""
        return self.mid > self.rad

    def is_negative(self) -> Array:
        """Return a mask of the balls that contain only negative numbers."""
        return -self.mid > self.rad

    def is_zero(self) -> Array:
        """Return a mask of the balls that are exactly 0."""
        return (self.mid == 0) & (self.rad == 0)

    def _compare_to(self, other: BallOperand) -> Array:
        """Return floats with the signs of ``self - other``, or raise ``UndecidedInFloats``."""
        difference = self if isinstance(other, int) and other == 0 else self - other
        if not ((np.abs(difference.mid) > difference.rad) | (difference.rad == 0)).all():
            raise UndecidedInFloats
        return difference.mid

    def __eq__(self, other: BallOperand) -> Array:  # type: ignore[override]
        return self._compare_to(other) == 0

    def __ne__(self, other: BallOperand) -> Array:  # type: ignore[override]
        return self._compare_to(other) != 0

    def __lt__(self, other: BallOperand) -> Array:
        return self._compare_to(other) < 0

    def __gt__(self, other: BallOperand) -> Array:
        return self._compare_to(other) > 0

    def __bool__(self) -> bool:
        return bool(self != 0)

    __hash__ = None  # type: ignore[assignment]

    # Arithmetic

    def __neg__(self) -> FloatBall:
        return FloatBall(-self.mid, self.rad)

    def __abs__(self) -> FloatBall:
        return FloatBall(np.abs(self.mid), self.rad)

    def __add__(self, other: BallOperand) -> FloatBall:
        other = FloatBall.from_value(other)
        mid = self.mid + other.mid
        rounding = abs(mid) * U
        return FloatBall(mid, (self.rad + other.rad + rounding) * ROUND_UP)

    def __sub__(self, other: BallOperand) -> FloatBall:
        if other is self:
            return FloatBall(np.zeros(self.shape), np.zeros(self.shape))
        return self + -FloatBall.from_value(other)

    def __mul__(self, other: BallOperand) -> FloatBall:
        if isinstance(other, int) and abs(other) <= 1:
            return FloatBall(self.mid * other, self.rad * abs(other))
        if isinstance(other, np.ndarray) and other.dtype.kind in "ib":
            magnitudes = np.abs(other)
            if magnitudes.max(initial=0) <= 1:  # multiplication by -1, 0 or 1 is exact
                return FloatBall(self.mid * other, self.rad * magnitudes)
        other = FloatBall.from_value(other)
        mid, left, right = self.mid * other.mid, abs(self.mid), abs(other.mid) + other.rad
        propagated = left * other.rad + self.rad * right
        rounding = abs(mid) * U
        underflow = UNDERFLOW_BOUND * ((left + self.rad != 0) & (right != 0))
        return FloatBall(mid, (propagated + rounding + underflow) * ROUND_UP)

    def __truediv__(self, other: BallOperand) -> FloatBall:
        other = FloatBall.from_value(other)
        min_divisor = abs(other.mid) - other.rad
        if not (min_divisor > 0).all():
            raise UndecidedInFloats
        mid = self.mid / other.mid
        propagated = self.rad / min_divisor + abs(mid) * (other.rad / min_divisor)
        rounding = abs(mid) * U
        underflow = UNDERFLOW_BOUND * (self.bound_magnitudes() != 0)
        return FloatBall(mid, (propagated + rounding + underflow) * ROUND_UP)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: BallOperand) -> FloatBall:
        return -self + other

    def __rtruediv__(self, other: BallOperand) -> FloatBall:
        return FloatBall.from_value(other) / self

    def __pow__(self, exponent: int) -> FloatBall:
        if exponent < 1:
            return 1 / self**-exponent if exponent else self * 0 + 1
        if exponent == 1:
            return self
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def sqrt(self) -> FloatBall:
        """Return the square root of the nonnegative part of each ball."""
        lower, upper = (np.sqrt(np.maximum(end, 0)) for end in (self.lower(), self.upper()))
        rounding = 2 * U
        return FloatBall.from_bounds(lower * (1 - rounding), upper * (1 + rounding))

    def maximum(self, other: BallOperand) -> FloatBall:
        """Return the elementwise maximum."""
        other = FloatBall.from_value(other)
        result = FloatBall(np.maximum(self.mid, other.mid), np.maximum(self.rad, other.rad))
        result = select_balls(other.lower() >= self.upper(), other, result)
        return select_balls(self.lower() >= other.upper(), self, result)

    def sum(self) -> FloatBall:
        """Sum a vector of length n in blocks, so that a term is rounded about 2 sqrt(n) times."""
        partial_sums, rounding_count = self.mid, len(self) - 1
        if len(self) > 64:
            block_size = math.isqrt(len(self))
            partial_sums = np.add.reduceat(partial_sums, np.arange(0, len(self), block_size))
            rounding_count = block_size + len(partial_sums)
        rounding = np.abs(self.mid).sum() * (U * max(rounding_count, 0))
        return FloatBall(partial_sums.sum(), (self.rad.sum() + rounding) * SAFETY_FACTOR)

    def dot(self, other: BallOperand) -> FloatBall:
        """Return the inner product of two vectors."""
        return (self * other).sum()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: BallOperand) -> FloatBall:
        if method != "__call__" or ufunc not in _UFUNCS:
            return NotImplemented
        return _UFUNCS[ufunc](*inputs)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        arguments: Sequence[object],
        keywords: dict[str, object],
    ) -> FloatBall:
        if function not in _ARRAY_FUNCTIONS:
            return NotImplemented
        return _ARRAY_FUNCTIONS[function](*arguments, **keywords)

    def __repr__(self) -> str:
        return f"[{self.mid} +/- {self.rad}]"


def select_balls(condition: Array, first: BallOperand, second: BallOperand) -> FloatBall:
    """Implement ``np.where`` for balls."""
    a, b = FloatBall.from_value(first), FloatBall.from_value(second)
    return FloatBall(np.where(condition, a.mid, b.mid), np.where(condition, a.rad, b.rad))


def concatenate_balls(parts: Sequence[BallOperand]) -> FloatBall:
    """Implement ``np.concatenate`` for vectors of balls."""
    balls = [FloatBall.from_value(part) for part in parts]
    return FloatBall(np.concatenate([b.mid for b in balls]), np.concatenate([b.rad for b in balls]))


def widen_overflows(mid: Array, rad: Array) -> FloatBall:
    """Return the balls ``mid +/- rad``, with the real line for each entry that overflowed."""
    has_overflowed = ~np.isfinite(mid + rad)
    if has_overflowed.any():
        mid, rad = np.where(has_overflowed, 0, mid), np.where(has_overflowed, np.inf, rad)
    return FloatBall(mid, rad)


_ARRAY_FUNCTIONS: dict[Callable[..., object], Callable[..., FloatBall]] = {
    np.where: select_balls,
    np.concatenate: concatenate_balls,
    np.repeat: lambda ball, n: FloatBall(np.repeat(ball.mid, n), np.repeat(ball.rad, n)),
}
_UFUNCS: dict[np.ufunc, Callable[..., FloatBall]] = {
    np.add: lambda a, b: FloatBall.from_value(a) + b,
    np.subtract: lambda a, b: FloatBall.from_value(a) - b,
    np.multiply: lambda a, b: a * b if isinstance(a, FloatBall) else b * a,
    np.divide: lambda a, b: FloatBall.from_value(a) / b,
    np.absolute: abs,
    np.maximum: lambda a, b: FloatBall.from_value(a).maximum(b),
    np.minimum: lambda a, b: -(-FloatBall.from_value(a)).maximum(-FloatBall.from_value(b)),
}


# Elementary functions


@functools.cache
def _enclose_log2() -> tuple[mpq, mpq]:
    r"""Enclose `\log 2 = \sum_k 1 / (k 2^k)`, whose tail after n terms is less than `2^{-n}`."""
    term_count = 128
    lower = sum(mpq(1, k * 2**k) for k in range(1, term_count + 1))
    return lower, lower + mpq(1, 2**term_count)


def bound_polynomial_error(polynomial: Sequence[float]) -> float:
    r"""Bound the relative error of Horner's rule on ``polynomial`` for `2^r`, `|r| \le 1/2`."""
    u, length, log2_bounds = mpq(U), len(polynomial), _enclose_log2()
    coefficients = horner = mpq(0)
    for k, coefficient in enumerate(map(mpq, polynomial)):
        taylor_bounds = [log**k / math.factorial(k) for log in log2_bounds]
        coefficients += max(abs(coefficient - bound) for bound in taylor_bounds) / 2**k
        horner += abs(coefficient) / 2**k * (2 * k + 1) * u / (1 - (2 * k + 1) * u)
    max_power = mpq(3, 2)  # exceeds both 2^r and 2^-r
    truncation = max_power * (log2_bounds[1] / 2) ** length / math.factorial(length)  # Lagrange
    return float((truncation + coefficients + horner) * max_power) * ROUND_UP


@functools.cache
def bound_exp2_error() -> float:
    """Bound the relative error of `2^x` where it does not saturate."""
    return bound_polynomial_error(get_exp2_coefficients(_EXP2_DEGREE))


def evaluate_exp2(
    x: Array, polynomial: Sequence[float] = get_exp2_coefficients(_EXP2_DEGREE)
) -> Array:
    """Return `2^x` for arguments whose results are normal floats."""
    exponent = np.rint(x)
    remainder, value = x - exponent, polynomial[-1]
    for coefficient in polynomial[-2::-1]:
        value = value * remainder + coefficient
    return np.ldexp(value, exponent.astype(np.int32))


def enclose_exp(ball: FloatBall) -> FloatBall:
    r"""Enclose the exponential, using `|2^s - 1| \le |s|` for `|s| \le 1`."""
    x = ball * FloatBall.from_rounded(np.float64(float(1 / _enclose_log2()[0])))
    mid = evaluate_exp2(np.clip(np.nan_to_num(x.mid), -_MAX_EXPONENT, _MAX_EXPONENT))
    is_narrow = (x.rad <= 1) & (x.mid <= _MAX_EXPONENT)
    propagated = np.where(is_narrow, x.rad, np.where(x.upper() <= -_MAX_EXPONENT, 0, np.inf))
    polynomial = bound_exp2_error()
    rad = (mid * (propagated + polynomial) + SATURATION) * (1 + 2 * polynomial) * ROUND_UP
    return FloatBall(mid, rad)


def enclose_tanh(ball: FloatBall) -> FloatBall:
    """Enclose the hyperbolic tangent, which is odd and 1-Lipschitz."""
    decay = enclose_exp(FloatBall.from_value(np.abs(ball.mid) * -2))
    value = (1 - decay) / (1 + decay)
    return FloatBall(value.mid * np.sign(ball.mid), (value.rad + ball.rad) * ROUND_UP)


def _enclose_power(base: FloatBall, exponent: FloatBall) -> FloatBall:
    """Enclose a power whose exponent is a multiple of 1/2."""
    doubled_exponent = 2 * float(exponent.mid)
    if exponent.rad or doubled_exponent % 1 or base.is_negative().any():
        raise UndecidedInFloats
    if doubled_exponent % 2 == 0:  # defined for a negative base too, which `sqrt` would discard
        return base ** int(exponent.mid)
    return base.sqrt() ** int(doubled_exponent)


FLOAT_BALL_FUNCTIONS = SimpleNamespace(
    exp=enclose_exp,
    tanh=enclose_tanh,
    sinh=lambda ball: (enclose_exp(ball) - enclose_exp(-ball)) / 2,
    cosh=lambda ball: (enclose_exp(ball) + enclose_exp(-ball)) / 2,
    sqrt=FloatBall.sqrt,
    power=_enclose_power,
    abs=abs,
)
"""The functions available to a kernel formula in float64. Arb evaluates any other formula."""


# Conversion from exact numbers


def _compute_midpoint_radius(value: Array | Scalar) -> tuple[Array, Array]:
    """Enclose an exact number, a ball, or an array of them. A float denotes its binary value."""
    try:
        return _enclose_array(value) if isinstance(value, np.ndarray) else _enclose_scalar(value)  # type: ignore[return-value]
    except (OverflowError, RuntimeError, TypeError, ValueError):  # out of range, or symbolic
        raise UndecidedInFloats from None


def _enclose_scalar(value: Scalar) -> tuple[float, float]:
    if isinstance(value, float):
        return np.float64(value), _ZERO
    if isinstance(value, (int, mpq, np.integer)):
        mid = float(value)
        is_exact = mid == (value if isinstance(value, mpq) else int(value))  # an exact comparison
        return np.float64(mid), np.float64(0 if is_exact else abs(mid) * U + UNDERFLOW_BOUND)
    if hasattr(value, "mid") and not is_ball(value):  # a FloatBall
        return value.mid, value.rad
    if not is_ball(value):
        from sage.all import RealBallField

        value = RealBallField(256)(value)
    if value.is_zero():
        return _ZERO, _ZERO
    if value.above_abs() < value.parent()(UNDERFLOW_BOUND):  # the exponent may be out of range
        return _ZERO, np.float64(UNDERFLOW_BOUND)
    mid, rad = np.float64(float(value.mid())), float(value.add_error(UNDERFLOW_BOUND).rad())
    return mid, (rad + abs(mid) * U) * ROUND_UP


def _enclose_array(values: Array) -> tuple[Array, Array]:
    if values.dtype == object and (
        values.size < 64 or not set(map(type, values.flat)) <= {mpq, int}
    ):
        pairs = np.array([_enclose_scalar(value) for value in values.flat], float)
        mid, rad = pairs.reshape(-1, 2).T
        return mid.reshape(values.shape), rad.reshape(values.shape)
    mid = values.astype(float)
    if values.dtype.kind == "f":
        return mid, np.zeros(mid.shape)
    if values.dtype != object:
        return mid, np.abs(mid) * U * (np.abs(mid) >= _MAX_EXACT_INTEGER)
    rad, is_zero = np.abs(mid) * U + UNDERFLOW_BOUND, mid == 0
    rad[is_zero] *= values[is_zero] != 0
    return mid, rad


def round_table(table: RealArray, origin: Array | None = None) -> Matrix:
    """
    Return the float64 nearest to each exact entry of ``table - origin``.

    The columns in which ``origin`` is nonzero are translated in exact arithmetic.
    """
    if origin is not None:
        X, columns = np.array(to_dense(round_table(table))), np.flatnonzero(origin)
        X[:, columns] = round_exact(
            table.select_columns(columns).to_exact_array() - to_exact_array(origin[columns])
        )
        return X
    if table.has_nearest_floats():
        return table.values
    source = table.source
    assert source is not None
    if is_sparse(source):
        from scipy.sparse import csr_matrix

        return csr_matrix((_round_cells(source.data), source.indices, source.indptr), source.shape)
    return _round_cells(source)


def _round_cells(cells: Array) -> Array:
    if cells.dtype.kind == "f":  # a float32 denotes its shortest decimal, not its binary value
        with np.printoptions(legacy=False):
            return cells.astype("S40").astype(float)
    return round_exact(to_exact_array(cells))


def round_exact(numbers: Array) -> Array:
    """Return a float64 within one rounding error of each exact number."""
    mid, rad = _compute_midpoint_radius(numbers)
    if not (rad <= (np.abs(mid) * U + UNDERFLOW_BOUND) * ROUND_UP**2).all():
        raise UndecidedInFloats
    return mid
