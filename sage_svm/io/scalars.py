"""Scalars: exact and float conversion, parameter validation and formatting."""

from __future__ import annotations

import math
import numbers
import re
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, SupportsFloat, SupportsIndex, TypeGuard

import numpy as np
from gmpy2 import mpq, mpz

from sage_svm import limits
from sage_svm.utils.typing import Array, Exact, Number, Scalar

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from sage.rings.real_arb import RealBall

    from sage_svm.utils.typing import RingElement


UNDERFLOW_MESSAGE = "nonzero but underflows to 0 in float64"


def parse_fraction(text: str) -> mpq:
    """Parse a decimal or a quotient of integers, subject to ``limits.EXPONENT``."""
    try:
        if "/" in text:
            numerator, denominator = text.split("/")
            return mpq(mpz(numerator), mpz(denominator))
        decimal = Decimal(text)
        if decimal.is_finite():
            limits.EXPONENT.check(abs(decimal.adjusted()) if decimal else 0)
            return mpq(decimal)
    except ArithmeticError:
        pass
    raise ValueError(f"{text!r} is not a finite number")


def is_underflow(cell: object) -> bool:
    """Return whether ``cell``, which converts to the float 0, is a nonzero decimal."""
    if isinstance(cell, str):
        return re.match(r"[^eE]*[1-9]", cell) is not None
    decimal = isinstance(cell, (Decimal, np.floating)) or hasattr(cell, "sign_mantissa_exponent")
    return decimal and bool(cell)


def to_exact(value: object) -> Exact:
    """
    Convert ``value`` to a ``gmpy2.mpq``; return it unchanged if it is irrational or symbolic.

    A float denotes its shortest round-trip decimal, and a Sage literal all of its digits.
    Exact arrays hold ``mpq`` because NumPy converts Sage's rationals to floats in any
    operation with an array.
    """
    if isinstance(value, mpq):
        return value
    if isinstance(value, (numbers.Integral, np.bool_)):
        return mpq(int(value))
    if isinstance(value, numbers.Rational):
        return mpq(str(value))
    if hasattr(value, "literal"):
        return parse_fraction(value.literal)
    if isinstance(value, np.floating):  # its str depends on NumPy's print options
        is_double = isinstance(value, float)
        text = repr(float(value)) if is_double else np.format_float_scientific(value)
        return parse_fraction(text)
    if isinstance(value, (str, Decimal)):
        return parse_fraction(str(value))
    if isinstance(value, numbers.Real) and not hasattr(value, "minpoly"):
        is_multiprecision = hasattr(value, "prec") and value.prec() > 53
        return parse_fraction(str(value) if is_multiprecision else repr(float(value)))
    if _is_expression(value) and value.is_numeric():
        return to_exact(value.pyobject())
    return value


def to_float(value: Number | Scalar | SupportsIndex) -> float:
    """Return the double nearest to ``value``. ``float`` of a Sage expression can cancel."""
    is_constant = _is_expression(value) and not (value.is_numeric() or value.variables())
    if not (is_constant or hasattr(value, "exactify")):  # an algebraic number
        return float(value)
    from sage.all import RealBallField

    for precision in (128, 1024, 8192):
        try:
            ball = RealBallField(precision)(value)
        except (TypeError, ValueError):  # not real, or uses a function that Arb lacks
            break
        if ball.accuracy() >= 64 or ball.above_abs() < ball.parent()(2) ** -1100:
            return float(ball.mid())
    return float(value)


def to_float_or_nan(cell: SupportsFloat | str) -> float:
    """Return ``cell`` as a float, or NaN if it is not a real number."""
    try:
        if isinstance(cell, (float, int, str)):
            return float(cell)
        return math.nan if isinstance(cell, np.complexfloating) else to_float(cell)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def to_exact_array(values: ArrayLike) -> Array:
    """Apply :func:`to_exact` to every entry."""
    values = np.asarray(values)
    if values.dtype == object:
        return to_object_array([to_exact(value) for value in values.flat]).reshape(values.shape)
    distinct, inverse = np.unique(values, return_inverse=True)
    return to_object_array([to_exact(value) for value in distinct])[inverse].reshape(values.shape)


def find_irrationals(*groups: Array | Scalar | str | None) -> list[RingElement]:
    """Return the exact values in ``groups``, arrays or scalars, that are not rational."""
    return [
        value
        for group in groups
        for value in (group.flat if isinstance(group, np.ndarray) else [group])
        if not (value is None or isinstance(value, (mpq, int, float, str)))
    ]


def to_object_array(items: Iterable[object]) -> Array:
    """Return a one-dimensional array of dtype ``object`` that holds ``items`` unconverted."""
    return np.fromiter(items, dtype=object)


def compute_median(values: Array) -> float:
    """Return the lower median of ``values``, with far less overhead than ``numpy.median``."""
    middle, values = (len(values) - 1) // 2, values.copy()
    values.partition(middle)
    return float(values[middle])


def is_infinite(value: object) -> bool:
    """Return whether ``value`` is an absent bound: the float infinity, in every arithmetic."""
    return isinstance(value, float) and math.isinf(value)


def _is_expression(value: object) -> TypeGuard[RingElement]:
    """Return whether ``value`` is in Sage's symbolic ring, without importing Sage."""
    return hasattr(value, "is_numeric")


def is_ball(value: object) -> TypeGuard[RealBall]:
    """Return whether ``value`` is an Arb real ball, without importing Sage."""
    module = sys.modules.get("sage.rings.real_arb")
    return module is not None and isinstance(value, module.RealBall)


def is_symbolic(value: object) -> bool:
    """Return whether ``value`` is a Sage expression that contains a variable."""
    return _is_expression(value) and bool(value.variables())


def validate_number(
    name: str,
    value: Number | SupportsIndex,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    closed: bool = False,
) -> Exact:
    """Return the exact value of a finite parameter in (low, high], or [low, high] if ``closed``."""
    try:
        rounded = math.nan if isinstance(value, (str, bool)) else to_float(value)
    except (TypeError, ValueError, OverflowError):
        rounded = math.nan
    if not math.isfinite(rounded):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    if rounded < low or (rounded == low and not closed):
        raise ValueError(
            f"{name} must be {'at least' if closed else 'greater than'} {low:g}, not {value}"
        )
    if rounded > high:
        raise ValueError(f"{name} must be at most {high:g}, not {value}")
    return to_exact(value)


def validate_integer(name: str, value: Number | SupportsIndex, minimum: int) -> int:
    """Return a parameter that must be an integer of at least ``minimum``."""
    number = validate_number(name, value, minimum, closed=True)
    if not isinstance(number, mpq) or number.denominator != 1:
        raise ValueError(f"{name} must be an integer, not {value}")
    return int(number)


def validate_penalty(value: Number) -> Scalar:
    """Return C as an exact positive number, ``math.inf`` or a symbolic expression."""
    if is_symbolic(value):
        return value
    if str(value) in ("inf", "+Infinity", "+infinity"):
        return math.inf
    return validate_number("C", value, 0)


def validate_choice[T](name: str, value: T, options: Iterable[object]) -> T:
    """Return a parameter that must be one of ``options``."""
    if value not in tuple(options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def format_short_number(value: Number | Scalar) -> str:
    """Format ``value`` in full if it is symbolic or fits six characters, else to six digits."""
    text = "oo" if isinstance(value, float) and value == math.inf else str(value)
    return text if len(text) <= 6 or is_symbolic(value) else f"{to_float(value):.6g}"


def join_truncated(items: Sequence[object], max_count: int = 20) -> str:
    """Join the first ``max_count`` items with commas, and append an ellipsis if there are more."""
    return ", ".join([*map(str, items[:max_count]), *(["..."] if len(items) > max_count else [])])
