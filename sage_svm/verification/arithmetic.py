"""
The number systems over which the exact algorithms are generic.

An array holds the native elements of one arithmetic. ``lift`` converts exact values to elements,
and ``to_sage`` converts elements to Sage numbers. An infinite bound is ``float("inf")`` in every
arithmetic. The fields of rational functions are in :mod:`sage_svm.verification.parametric_fields`.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import sage.all as sage
from gmpy2 import lcm, mpq
from sage.matrix.matrix0 import Matrix as SageMatrix
from sage.modules.free_module_element import FreeModuleElement
from sage.rings.qqbar import AlgebraicReal
from sage.rings.real_arb import RealBall
from sage.structure.element import RingElement
from sage.structure.parent import Parent

from sage_svm import limits
from sage_svm.io.scalars import is_infinite, to_exact_array, to_object_array
from sage_svm.kernels.base import FUNCTIONS, Operand
from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification.float_ball import FloatBall

ARB_FUNCTIONS = types.SimpleNamespace(
    power=operator.pow,
    sqrt=np.frompyfunc(operator.methodcaller("sqrtpos"), 1, 1),
    **{name: np.frompyfunc(operator.methodcaller(name), 1, 1) for name in FUNCTIONS},
)
"""Elementary functions such as ``exp``, for Arb balls and arrays of them."""


def map_elements(function: Callable[[RingElement], object], values: Operand) -> Any:
    """Apply ``function`` to a scalar, or to every entry of an array."""
    if isinstance(values, np.ndarray):
        return to_object_array(map(function, values.flat)).reshape(values.shape)
    return function(values)


class NotAlgebraicError(ValueError):
    """A number is neither rational nor real algebraic."""


class Arithmetic:
    """The interface of a number system, implemented for an ordered field with exact comparisons."""

    ring: Parent
    name: ClassVar[str]
    is_exact = True
    precision: int | None = None
    contains_data = True
    """Whether the data are elements too. If only C is symbolic, they may stay rational."""

    def _lift_scalar(self, value: Scalar) -> Scalar:
        return self.ring(sage.QQ(value) if isinstance(value, mpq) else value)

    def lift(self, values: Operand) -> Any:
        """Convert an exact value, or an array of them, leaving infinities unchanged."""
        return map_elements(
            lambda value: value if is_infinite(value) else self._lift_scalar(value), values
        )

    def lift_finite(self, values: Array) -> Array:
        """Convert an array that contains no infinity. This is faster than :meth:`lift`."""
        return map_elements(self._lift_scalar, values)

    def lift_decimals(self, values: Array) -> Array:
        """Convert an array of exact numbers, or of floats that denote their shortest decimals."""
        return self.lift(values if values.dtype == object else to_exact_array(values))

    def create_array(self, values: Iterable[Scalar]) -> Array:
        """Return a vector of the given elements or exact numbers."""
        return self.lift(to_object_array(values))

    def create_zeros(self, size: int) -> Array:
        """Return a vector of ``size`` zeros."""
        return np.repeat(self.create_array([0]), size)

    def to_sage(self, value: Scalar) -> RingElement:
        """Convert an element to a Sage number."""
        if is_infinite(value):
            return sage.oo if value > 0 else -sage.oo
        return self.ring(sage.QQ(value) if isinstance(value, mpq) else value)

    def compute_sqrt(self, square: Scalar) -> Scalar:
        """Return the square root as a Sage number; 0 if rounding made ``square`` negative."""
        value = self.to_sage(square)
        if value.parent() is sage.QQ and len(str(value)) > 40:  # a symbolic root would factor it
            value = sage.AA(value)
        if value.parent() is sage.QQ and value > 0:  # rationalise the denominator
            return (value.numerator() * value.denominator()).sqrt() / value.denominator()
        return value.sqrt() if value > 0 else value.parent().zero()

    def describe_domain(self) -> str | None:
        """Describe the parameter range on which comparisons hold; ``None`` without a symbol."""
        return None

    def require_positive(self, name: str, expression: Scalar) -> None:
        """Raise ``ValueError`` unless a symbolic parameter is positive on the whole domain."""

    def extend_to_contain(self, values: Array) -> Arithmetic:
        """Return ``self``, or the extension field in which ``values`` were computed."""
        return self

    def to_sage_vector(self, values: Array) -> FreeModuleElement:
        """Convert an array to a Sage vector."""
        limits.DENSE_VECTOR.check(len(values))
        return sage.vector(self.ring, [self.to_sage(value) for value in values])

    def to_sage_matrix(self, values: Array) -> SageMatrix:
        """Convert an array to a Sage matrix."""
        return sage.matrix(self.ring, *values.shape, [self.to_sage(v) for v in values.flat])

    def solve(self, matrix: Array, rhs: Array) -> Array:
        """Solve the nonsingular system ``matrix @ x = rhs``."""
        if not len(rhs):
            return rhs
        A, b = self.to_sage_matrix(matrix), self.to_sage_matrix(rhs[:, None])
        return self.create_array(A.solve_right(b, check=False).list())

    def find_independent_columns(self, matrix: Array) -> list[int]:
        """Return the indices of a maximal set of linearly independent columns."""
        return list(self.to_sage_matrix(matrix).pivots())

    def apply_linear_map(self, multiply: Callable[[Array], Array], vector: Array) -> Array:
        """Apply the linear map ``multiply`` by the method that is fastest in this arithmetic."""
        return multiply(vector)

    def remove_noise(self, values: Array, like: Array | None = None) -> Array:
        """Set to 0 the ``values`` that are rounding noise relative to the terms ``like``."""
        return values

    def is_possibly_positive(self, values: Array) -> Array:
        """Return a mask of the entries that are not proved nonpositive."""
        return values > 0

    def is_certainly_positive(self, values: Array) -> Array:
        """Return a mask of the entries that are proved positive."""
        return self.is_possibly_positive(values) if self.is_exact else values > 0

    def find_support(self, values: Array) -> Array:
        """Return the indices of the entries that are not proved to be 0."""
        return np.flatnonzero(~(values == 0))

    def is_infinite_bound(self, bounds: Array) -> Array:
        """Return a mask of the infinite ``bounds``."""
        return np.fromiter(map(is_infinite, bounds), bool, len(bounds))

    def get_sort_keys(self, values: Array) -> Array:
        """Return totally ordered approximations, for heuristic choices only."""
        return values

    def bound_below(self, values: Operand) -> Any:
        """Return exact lower bounds."""
        return values

    def bound_above(self, values: Operand) -> Any:
        """Return exact upper bounds."""
        return values if self.is_exact else -self.bound_below(-values)

    def bound_maximum(self, values: Array) -> Scalar:
        """Return an upper bound on positive ``values`` that remains one after a few roundings."""
        return values.max()


class RationalArithmetic(Arithmetic):
    """QQ, with elements of type ``gmpy2.mpq``."""

    ring, name = sage.QQ, "rationals"

    _lift_scalar = staticmethod(mpq)

    def to_sage_matrix(self, values: Array) -> SageMatrix:
        return sage.matrix(self.ring, *values.shape, values.ravel().tolist())

    def extend_to_contain(self, values: Array) -> Arithmetic:
        return self if isinstance(values.flat[0], mpq) else AlgebraicArithmetic([])

    def apply_linear_map(self, multiply: Callable[[Array], Array], vector: Array) -> Array:
        denominator = mpq(compute_common_denominator(vector))  # avoids a large gcd per addition
        return multiply(vector * denominator) / denominator


def compute_common_denominator(values: Array) -> int:
    """Return the least common denominator of rational ``values``."""
    return int(lcm(1, *{value.denominator for value in values.flat}))


class AlgebraicArithmetic(Arithmetic):
    """AA. The irrational data are embedded in one number field, where arithmetic then stays."""

    ring, name = sage.AA, "algebraics"

    def __init__(self, irrationals: list[Scalar]) -> None:
        distinct = list({str(value): value for value in irrationals}.values())
        elements = [to_algebraic(value) for value in distinct]
        limits.ALGEBRAIC.check(len({_get_number_field_key(element) for element in elements}))
        self._embedded_pairs = []
        if elements:
            _, images, embedding = sage.number_field_elements_from_algebraics(
                elements, minimal=True
            )
            self._embedded_pairs = [
                (a, sage.AA(embedding(b))) for a, b in zip(elements, images, strict=True)
            ]

    def _lift_scalar(self, value: Scalar) -> Scalar:
        if isinstance(value, (mpq, int)):
            return super()._lift_scalar(value)
        element = to_algebraic(value)
        return next((b for a, b in self._embedded_pairs if a == element), element)


def to_algebraic(value: Scalar) -> AlgebraicReal:
    """Convert ``value`` to an element of AA, or raise ``NotAlgebraicError``."""
    try:
        return sage.AA(value)
    except (TypeError, ValueError, NotImplementedError):
        raise NotAlgebraicError(
            f"exact arithmetic needs rational or real algebraic numbers, and {value} is neither"
        ) from None


def _get_number_field_key(element: AlgebraicReal) -> object:
    """Return the minimal polynomial, or one key for all the elements of a quadratic field."""
    polynomial = element.minpoly()
    return polynomial.discriminant().squarefree_part() if polynomial.degree() == 2 else polynomial


class ArbArithmetic(Arithmetic):
    """Arb's real balls with ``precision`` bits. Each ball contains the exact value."""

    name, is_exact = "balls", False
    precision: int

    def __init__(self, precision: int) -> None:
        self.precision, self.ring = precision, sage.RealBallField(precision)
        self._lift_scalar = self.ring  # type: ignore[method-assign]

    def solve(self, matrix: Array, rhs: Array) -> Array:
        """Raise ``ZeroDivisionError`` unless ``matrix`` is proved nonsingular."""
        if not len(rhs):
            return rhs
        field = sage.ComplexBallField(self.precision)  # Sage wraps only Arb's complex matrices
        A = sage.matrix(field, *matrix.shape, list(matrix.flat))
        try:
            solution = A.solve_right(sage.matrix(field, len(rhs), 1, list(rhs)), check=False)
        except ValueError:
            raise ZeroDivisionError from None
        return to_object_array(entry.real() for entry in solution.list())

    def compute_sqrt(self, square: Scalar) -> Scalar:
        return self.ring(square).sqrtpos()

    def is_possibly_positive(self, values: Array) -> Array:
        return ~(values <= 0)

    def get_sort_keys(self, values: Array) -> Array:
        return map_elements(
            lambda ball: mpq(widen_ball(self.ring(ball)).mid().exact_rational()), values
        )

    def bound_below(self, values: Operand) -> Any:
        return map_elements(
            lambda ball: mpq(widen_ball(self.ring(ball)).lower().exact_rational()), values
        )


def widen_ball(ball: RealBall) -> RealBall:
    """Return a superset of ``ball`` whose midpoint and radius have denominators of bounded size."""
    if ball.is_exact():
        return ball
    min_radius = ball.parent()(2) ** -(16 * ball.parent().precision())
    if ball.above_abs() < min_radius:
        return ball.parent()(0).add_error(min_radius)
    return ball.add_error(min_radius) if ball.rad_as_ball() < min_radius else ball


def detect_arb_arithmetic(values: Array) -> ArbArithmetic | None:
    """Return the arithmetic of an array of Arb balls, or ``None`` for any other array."""
    first = values.flat[0]
    return ArbArithmetic(first.parent().precision()) if isinstance(first, RealBall) else None


class FloatBallArithmetic(Arithmetic):
    """Float64 balls. An array of them is a single :class:`FloatBall`."""

    ring, name, is_exact = sage.RBF, "float balls", False

    def lift(self, values: Operand) -> Any:
        return FloatBall.from_value(values)

    def lift_decimals(self, values: Array) -> Any:
        if values.dtype == object:
            return FloatBall.from_value(values)
        return FloatBall.from_rounded(values + 0.0)

    def create_array(self, values: Iterable[Scalar]) -> Any:
        return FloatBall.from_scalars(values)

    def create_zeros(self, size: int) -> Any:
        return FloatBall(np.zeros(size), np.zeros(size))

    def to_sage(self, value: Any) -> RingElement:
        return self.ring(float(value.mid)).add_error(float(value.rad))

    def is_possibly_positive(self, values: Any) -> Array:
        return ~(values.is_negative() | values.is_zero())

    def is_certainly_positive(self, values: Any) -> Array:
        return values.is_positive()

    def find_support(self, values: Any) -> Array:
        return np.flatnonzero(~values.is_zero())

    def is_infinite_bound(self, bounds: Any) -> Array:
        return np.isinf(bounds.mid) & (bounds.rad == 0)

    def get_sort_keys(self, values: Any) -> Array:
        return values.mid

    def bound_below(self, values: Any) -> Any:
        """Return an exact lower bound on a scalar ball."""
        bound = float(values.lower())
        return bound if np.isinf(bound) else mpq(bound)

    def bound_maximum(self, values: Any) -> Scalar:
        return -self.bound_below(FloatBall.from_value(-values.upper().max() * (1 + 2.0**-44)))


FLOAT_BALLS = FloatBallArithmetic()


class Float64Arithmetic(Arithmetic):
    """RDF, for the regularisation path and for displaying float models. It is not rigorous."""

    ring, name, is_exact = sage.RDF, "floats", False

    def lift(self, values: Operand) -> Any:
        return values.astype(float) if isinstance(values, np.ndarray) else float(values)

    def is_infinite_bound(self, bounds: Array) -> Array:
        return np.isinf(bounds)

    def bound_maximum(self, values: Array) -> Scalar:
        return values.max() * (1 + 2.0**-50)

    def to_sage_vector(self, values: Array) -> FreeModuleElement:
        limits.DENSE_VECTOR.check(len(values))
        return sage.vector(np.array(values, float))

    def to_sage_matrix(self, values: Array) -> SageMatrix:
        return sage.matrix(sage.RDF, np.array(values, float, order="C"))

    def solve(self, matrix: Array, rhs: Array) -> Array:
        return np.linalg.solve(matrix, rhs)

    def find_independent_columns(self, matrix: Array) -> list[int]:
        """Use pivoted Cholesky, so ``matrix`` must be positive semidefinite."""
        from scipy.linalg import lapack

        if not matrix.any():
            return []
        _, pivots, rank, _ = lapack.dpstrf(matrix, tol=1e-13 * matrix.diagonal().max())
        return sorted(pivots[:rank] - 1)

    def remove_noise(self, values: Array, like: Array | None = None) -> Array:
        magnitude = np.abs(values if like is None else like).max(initial=0)
        return values * (np.abs(values) > 1e-12 * magnitude)


def restore_arithmetic(name: str, precision: int | None) -> Arithmetic:
    """Return the arithmetic with the ``name`` and ``precision`` stored in a model file."""
    if name == ArbArithmetic.name:
        bits = int(precision or 0)
        limits.PRECISION.check(bits // 16)  # the working precision may be 16 times the limit
        return ArbArithmetic(bits)
    fields = (RationalArithmetic(), AlgebraicArithmetic([]))
    return {field.name: field for field in fields}[name]
