"""Problems with a symbolic parameter: substitution, its range, and fields of rational functions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import sage.all as sage
from gmpy2 import mpq
from sage.structure.element import RingElement
from sage.symbolic.expression import Expression

from sage_svm import limits
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.io.arrays import RealArray, validate_cells
from sage_svm.io.scalars import is_infinite, is_symbolic, to_exact, to_object_array, validate_number
from sage_svm.utils.formatting import Formula, format_value
from sage_svm.utils.typing import Array, Number, Scalar
from sage_svm.verification.arithmetic import AlgebraicArithmetic, Arithmetic, map_elements

# Symbolic data


def replace_floats_by_decimals(value: Expression) -> Expression:
    """Replace each float in ``value`` by its shortest decimal, which ``QQ(x)`` need not be."""
    if sage.parent(value) is not sage.SR:
        return value
    if value.is_numeric():
        number = to_exact(value)
        return sage.SR(sage.QQ(number)) if isinstance(number, mpq) else value
    if value.operator() is None:
        return value
    return value.operator()(*map(replace_floats_by_decimals, value.operands()))


def read_symbolic_table(cells: Array, name: str, names: tuple[str, ...] | None = None) -> RealArray:
    """Validate and copy ``cells``, any of which may be a symbolic expression."""
    limits.SYMBOLIC_ROWS.check(len(cells))
    cells = cells.astype(object)
    is_expression = np.fromiter(map(is_symbolic, cells.flat), bool).reshape(cells.shape)
    for cell in cells[is_expression]:
        if cell.is_relational() or cell.has(sage.I):
            raise ValueError(f"{name} contains {cell}, which is not a real-valued expression")
    numeric = validate_cells(np.where(is_expression, 0, cells), name, names)
    if not is_expression.any():
        return replace(numeric, names=names)
    return RealArray(numeric.values, map_elements(replace_floats_by_decimals, cells), names)


def list_problem_symbols(problem: ProblemSpec) -> list[Expression]:
    """Return the symbols in the data and options of ``problem``, sorted by name."""
    expressions: list[Expression] = [
        *problem.symbolic_cells,
        *problem.formulation.get_symbolic_options().values(),
    ]
    symbols = {str(symbol): symbol for item in expressions for symbol in item.variables()}
    return [symbols[name] for name in sorted(symbols)]


def substitute_symbols(problem: ProblemSpec, values: Mapping[str, Number]) -> ProblemSpec:
    """Replace each symbol named in ``values`` by a number or an expression."""
    symbols, substitutions = {str(symbol): symbol for symbol in list_problem_symbols(problem)}, {}
    for name, value in values.items():
        if name not in symbols:
            raise ValueError(f"the problem does not contain the symbol {name}")
        if is_symbolic(value):
            number = replace_floats_by_decimals(value)
        else:
            number = validate_number(name, value)
        number = sage.QQ(number) if isinstance(number, mpq) else number
        substitutions[symbols[name]] = sage.SR(number)

    def substitute_cell(cell: RingElement) -> RingElement:
        if not is_symbolic(cell):
            return cell
        try:
            result = cell.subs(substitutions)
        except (ValueError, ArithmeticError):
            point = ", ".join(f"{name} = {value}" for name, value in values.items())
            raise ValueError(f"{cell} is undefined at {point}") from None
        return result.pyobject() if result.is_numeric() else result

    def substitute_table(table: RealArray, name: str) -> RealArray:
        if not table.find_symbolic_cells():
            return table
        assert table.source is not None
        return read_symbolic_table(map_elements(substitute_cell, table.source), name, table.names)

    target_tables = {
        k: substitute_table(v, "y") for k, v in problem.targets.get_real_fields().items()
    }
    targets = replace(problem.targets, **target_tables)
    options = {
        k: substitute_cell(value) for k, value in problem.formulation.get_symbolic_options().items()
    }
    points = substitute_table(problem.points, "X")
    return replace(problem, points=points, targets=targets).replace_options(**options)


# Parameter ranges


def is_finite_endpoint(endpoint: RingElement) -> bool:
    """Return whether ``endpoint`` is neither of Sage's infinities."""
    return endpoint is not sage.oo and endpoint is not -sage.oo


def _parse_endpoint(name: str, value: Number) -> RingElement:
    if str(value).lstrip("+-").lower() in ("inf", "infinity"):
        return -sage.oo if str(value).startswith("-") else sage.oo
    number = AlgebraicArithmetic([]).lift(validate_number(name, value))
    return sage.QQ(number) if number in sage.QQ else number


@dataclass(frozen=True)
class ParameterRange:
    """A real interval. Each endpoint is rational, algebraic or infinite, and open or closed."""

    left: RingElement
    right: RingElement
    includes_left: bool = False
    includes_right: bool = False

    @classmethod
    def from_endpoints(cls, left: RingElement, right: RingElement) -> ParameterRange:
        """Return the interval that includes its finite endpoints."""
        return cls(left, right, is_finite_endpoint(left), is_finite_endpoint(right))

    @classmethod
    def from_user_bounds(cls, low: Number, high: Number) -> ParameterRange:
        """Validate the user's ``low`` and ``high``, and return the closed interval."""
        left, right = _parse_endpoint("low", low), _parse_endpoint("high", high)
        if not left < right:
            raise ValueError(f"the range is empty: low={low} must be less than high={high}")
        return cls.from_endpoints(left, right)

    @classmethod
    def from_assumptions(cls, symbol: Expression, is_positive: bool) -> ParameterRange:
        """Return the range of ``symbol`` under Sage's ``assume``."""
        lower_bounds = [(sage.QQ(0) if is_positive else -sage.oo, True)]  # (bound, is_open)
        upper_bounds = [(sage.oo, False)]  # (bound, is_closed)
        for assumption in sage.assumptions(symbol):
            if not hasattr(assumption, "lhs") or assumption.operator() is operator.ne:
                continue
            try:
                lhs, rhs = map(replace_floats_by_decimals, (assumption.lhs(), assumption.rhs()))
                constant, slope = sage.QQ[str(symbol)](lhs - rhs)
            except (TypeError, ValueError):
                message = f"assume only rational bounds on {symbol}, not {assumption}"
                raise ValueError(message) from None
            bound, relation = -constant / slope, assumption.operator()
            is_greater = relation in (operator.gt, operator.ge)
            is_strict = relation in (operator.gt, operator.lt)
            if relation is operator.eq or is_greater == (slope > 0):
                lower_bounds.append((bound, is_strict))
            if relation is operator.eq or is_greater != (slope > 0):
                upper_bounds.append((bound, not is_strict))
        (left, is_open), (right, is_closed) = max(lower_bounds), min(upper_bounds)
        interval = cls(left, right, not is_open, is_closed)
        if not (left < right or left in interval):
            sign = "positive " if is_positive else ""
            raise ValueError(f"the assumptions leave no {sign}value for {symbol}")
        return interval

    @property
    def is_point(self) -> bool:
        """Return whether the interval is a single point."""
        return bool(self.left == self.right)

    def __contains__(self, value: RingElement) -> bool:
        above = self.left <= value if self.includes_left else self.left < value
        return bool(above and (value <= self.right if self.includes_right else value < self.right))

    def get_sample_point(self) -> RingElement:
        """Return an interior rational with a small denominator, or the only point."""
        left, right = self.left, self.right
        if self.is_point:
            return left
        if not is_finite_endpoint(left):
            return sage.QQ(right.floor() - 1 if is_finite_endpoint(right) else 0)
        if not is_finite_endpoint(right):
            return sage.QQ(left.floor() + 1)
        spacing = sage.QQ(1)
        while 4 * spacing > right - left:
            spacing /= 2
        return ((left + right) / (2 * spacing)).floor() * spacing

    def extend_through(self, other: ParameterRange) -> ParameterRange:
        """Return the interval from the left endpoint of ``self`` to the right one of ``other``."""
        return ParameterRange(self.left, other.right, self.includes_left, other.includes_right)

    def to_real_set(self) -> sage.RealSet:
        """Convert to a Sage ``RealSet``."""
        closed = {"lower_closed": self.includes_left, "upper_closed": self.includes_right}
        return sage.RealSet.interval(self.left, self.right, **closed)

    def format_condition(self, symbol: Expression) -> Formula:
        """Format the interval as inequalities in ``symbol``."""
        name, left, right = map(format_value, (symbol, self.left, self.right))
        less = {False: Formula("<", "<"), True: Formula("<=", r"\leq")}
        greater = {False: Formula(">", ">"), True: Formula(">=", r"\geq")}
        if self.is_point:
            parts = [name, Formula("=", "="), left]
        elif is_finite_endpoint(self.left) and is_finite_endpoint(self.right):
            parts = [left, less[self.includes_left], name, less[self.includes_right], right]
        elif is_finite_endpoint(self.left):
            parts = [name, greater[self.includes_left], left]
        elif is_finite_endpoint(self.right):
            parts = [name, less[self.includes_right], right]
        else:
            parts = [Formula("every", r"\text{every }"), name]
        return Formula(" ".join(p.text for p in parts), " ".join(p.latex for p in parts))


# Rational functions


class RationalFunctionField(Arithmetic):
    """The field QQ(h) for a symbol h, without an order."""

    ring = sage.SR

    def __init__(self, symbol: Expression) -> None:
        self.symbol, self.polynomials = symbol, sage.PolynomialRing(sage.QQ, str(symbol))
        self.fractions = self.polynomials.fraction_field()

    def _lift_scalar(self, value: Scalar) -> RingElement:
        value = sage.QQ(value) if isinstance(value, mpq) else replace_floats_by_decimals(value)
        for ring in (self.polynomials, self.fractions):
            try:
                return ring(value)
            except (TypeError, ValueError, ArithmeticError):
                continue
        raise ValueError(f"{value} is not a rational function of {self.symbol} over QQ")

    def to_sage(self, value: RingElement) -> RingElement:
        """Convert an element to a symbolic expression, factored unless it is a polynomial."""
        expression = super().to_sage(value)
        is_quotient = sage.parent(value) is self.fractions and value.denominator().degree() > 0
        return expression.factor() if is_quotient else expression

    def solve(self, matrix: Array, rhs: Array) -> Array:
        """Return a solution of ``matrix @ x = rhs``, or raise ``ValueError`` if there is none."""
        A = sage.matrix(self.fractions, *matrix.shape, [*map(self._lift_scalar, matrix.flat)])
        return to_object_array(
            A.solve_right(sage.vector(self.fractions, [*map(self._lift_scalar, rhs)]))
        )


class OrderedFunctionField(RationalFunctionField):
    """QQ(h) for h in ``span``. An element counts as positive if it is positive for some such h."""

    def __init__(
        self, symbol: Expression, span: ParameterRange, contains_data: bool = False
    ) -> None:
        super().__init__(symbol)
        self.span = span
        self._sample_point = span.get_sample_point()
        self.contains_data = contains_data

    @classmethod
    def from_assumptions(
        cls, expressions: list[Expression], is_in_data: bool
    ) -> OrderedFunctionField:
        """Take the range of the only symbol from ``assume``; positive unless ``is_in_data``."""
        symbols = {str(s): s for expression in expressions for s in expression.variables()}
        if len(symbols) > 1:
            raise ValueError(f"only one symbol can be checked, not {', '.join(sorted(symbols))}")
        (symbol,) = symbols.values()
        return cls(symbol, ParameterRange.from_assumptions(symbol, not is_in_data), is_in_data)

    def _lift_scalar(self, value: Scalar) -> RingElement:
        element = super()._lift_scalar(value)
        if element.parent() is self.fractions:
            for pole in element.denominator().roots(sage.AA, multiplicities=False):
                if pole in self.span:
                    raise ValueError(
                        f"{value} is undefined at {self.symbol} = {pole}; "
                        "bound the symbol with assume()"
                    )
        return element

    def _has_positive_value(self, value: RingElement) -> bool:
        """Test a polynomial with the sign of ``value`` at the endpoints and critical points."""
        if is_infinite(value) or isinstance(value, int):
            return bool(value > 0)
        if sage.parent(value) is not self.polynomials:
            value = value.numerator() * value.denominator()
        p, left, right = self.polynomials(value), self.span.left, self.span.right
        if p.degree() < 1:
            return bool(p[0] > 0)
        for endpoint, sign in ((right, 1), (left, -1)):
            sign_at_infinity = p.leading_coefficient() * sign ** p.degree()
            if not is_finite_endpoint(endpoint) and sign_at_infinity > 0:
                return True
        points = [*filter(is_finite_endpoint, (left, right))]
        if p.degree() > 1:
            slope = p.derivative()
            critical = [-slope[0] / slope[1]] if p.degree() == 2 else slope.roots(sage.AA, False)
            points += [point for point in critical if left < point < right]
        return any(p(point) > 0 for point in points)

    def require_positive(self, name: str, expression: Scalar) -> None:
        """Raise ``ValueError`` if ``expression`` is negative in the range or 0 in its interior."""
        value, span, sample = self._lift_scalar(expression), self.span, self._sample_point
        numerator = value if sage.parent(value) is self.polynomials else value.numerator()
        zeros = numerator.roots(sage.AA, multiplicities=False) if numerator else [sample]
        has_interior_zero = any(span.left < zero < span.right or zero == sample for zero in zeros)
        if has_interior_zero or self._has_positive_value(-value):
            raise ValueError(
                f"{name} = {expression} is not positive throughout {self.describe_domain()}; "
                "bound the symbol with assume()"
            )

    def is_possibly_positive(self, values: Array) -> Array:
        return np.fromiter(map(self._has_positive_value, values), bool, len(values))

    def get_sort_keys(self, values: Array) -> Array:
        return map_elements(lambda value: mpq(self._lift_scalar(value)(self._sample_point)), values)

    def apply_linear_map(self, multiply: Callable[[Array], Array], vector: Array) -> Array:
        """Apply a map on rational vectors to the coefficients of each power of the symbol."""
        if self.contains_data:
            return multiply(vector)
        denominators = [f.denominator() for f in vector if sage.parent(f) is not self.polynomials]
        denominator = sage.lcm([self.polynomials(1), *denominators])
        numerators = [self.polynomials(entry * denominator) for entry in vector]
        powers = range(max(0, *(p.degree() for p in numerators)) + 1)
        images = [multiply(to_object_array(mpq(p[power]) for p in numerators)) for power in powers]
        result = to_object_array(
            self.polynomials([*map(sage.QQ, c)]) for c in zip(*images, strict=True)
        )
        return result if denominator == 1 else map_elements(lambda p: p / denominator, result)

    def describe_domain(self) -> str:
        """Describe the range of the symbol."""
        return self.span.format_condition(self.symbol).text


def evaluate_rational_function(function: RingElement, t: Scalar) -> Scalar | None:
    """Return ``function(t)``, or ``None`` if ``t`` is a pole."""
    return function(t) if function.denominator()(t) != 0 else None
