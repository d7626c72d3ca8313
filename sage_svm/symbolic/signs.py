"""
Sign analysis of expressions in parameters and data, and the positivity conditions of a derivation.

Parameters and data families are positive, unless Sage's ``assume`` bounds them otherwise; the
target `y_i` is any real number. The result is a superset: it may contain a sign that never
occurs, but it omits none.

ALGORITHM:

The range of each symbol is partitioned into points and open intervals, and each interval is the
image of `s > 0` under `a + s`, `b - s` or `(a + b s)/(1 + s)`. On each cell of the partition the
expression is a quotient of polynomials in positive symbols. Their signs follow from their real
roots if there is one symbol, and otherwise from their coefficients, which are compared with zero
as algebraic numbers or in ball arithmetic.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import sage.all as sage
from sage.symbolic.expression import Expression

from sage_svm.symbolic.expressions import (
    find_free_indices,
    get_head,
    get_operands,
    has_variable,
    is_indexed,
    is_member_of,
    is_zero,
    iter_subexpressions,
    make_pattern,
    n,
    partition_factors,
    to_constraint_function,
)
from sage_svm.symbolic.validation import normalize_expression

type SignSet = frozenset[int]
POSITIVE, ZERO, NEGATIVE = frozenset({1}), frozenset({0}), frozenset({-1})
ALL_SIGNS = POSITIVE | ZERO | NEGATIVE

type Endpoint = tuple[Expression, bool] | None
"""An endpoint of an interval and whether it is included, or ``None`` if unbounded."""


class SignAnalyzer:
    """
    Sign analysis, given the ``nonnegative`` multipliers and the ``free`` (unconstrained) ones.

    EXAMPLES::

        sage: from sage_svm.symbolic import *
        sage: from sage_svm.symbolic.signs import SignAnalyzer
        sage: C = var('C')
        sage: expressions = (1 - sqrt(2))*C, C^2 - C + 1, y(i)^2, 1 - C
        sage: [sorted(SignAnalyzer().find_signs(e)) for e in expressions]
        [[-1], [1], [0, 1], [-1, 0, 1]]
    """

    def __init__(
        self, nonnegative: Sequence[Expression] = (), free: Sequence[Expression] = ()
    ) -> None:
        self._nonnegative, self._free = nonnegative, free

    def find_signs(self, expression: Expression) -> SignSet:
        """Return a superset of the signs that ``expression`` takes."""
        symbols: dict[Expression, Expression] = {}
        abstracted = _replace_atoms(expression, symbols)
        signs: SignSet = frozenset()
        for values in itertools.product(*map(self._partition_range, symbols)):
            try:
                restricted = abstracted.subs(dict(zip(symbols.values(), values, strict=True)))
            except (ValueError, ZeroDivisionError):  # a pole
                return ALL_SIGNS
            signs |= _find_structural_signs(restricted) & _find_quotient_signs(restricted)
            if signs == ALL_SIGNS:
                break
        return signs

    def _partition_range(self, atom: Expression) -> list[Expression]:
        """Partition the range of ``atom`` into numbers and functions of a new positive symbol."""
        s, zero = sage.SR.symbol(), sage.SR(0)
        if get_head(atom) == "sum":
            signs = self.find_signs(atom.operands()[0])
            return [sign * s for sign in (ALL_SIGNS if {1, -1} <= signs else signs)]
        if get_head(atom) in ("dot", "K", "x", "phi") or has_variable(atom, *self._free):
            return [s, zero, -s]
        if has_variable(atom, *self._nonnegative):
            return [s, zero]
        if is_member_of(atom, [n]):
            return [1 + s, sage.SR(1)]
        lower, upper = _find_assumed_range(atom)
        endpoints = [bound[0] for bound in (lower, upper) if bound and bound[1]]
        if lower and upper:
            return [(lower[0] + upper[0] * s) / (1 + s), *endpoints]
        if lower:
            return [lower[0] + s, *endpoints]
        return [upper[0] - s, *endpoints] if upper else [s, zero, -s]


def _replace_atoms(node: Expression, symbols: dict[Expression, Expression]) -> Expression:
    """Replace each symbol, member, sum and inner product by a new symbol, added to ``symbols``."""
    if node.is_symbol() or is_indexed(node) or get_head(node) in ("sum", "dot"):
        if node not in symbols:
            symbols[node] = sage.SR.symbol()
        return symbols[node]
    if not get_head(node):
        return node
    return node.operator()(*(_replace_atoms(operand, symbols) for operand in node.operands()))


def _find_assumed_range(atom: Expression) -> tuple[Endpoint, Endpoint]:
    """Return the lower and upper bounds that ``assume`` gives a parameter or a data family."""
    lower: Endpoint = None
    upper: Endpoint = None
    is_positive, s = get_head(atom) != "y", sage.SR.symbol()
    for assumption in sage.assumptions():
        if not (isinstance(assumption, Expression) and has_variable(assumption, atom)):
            continue
        relation = get_head(assumption)
        if relation == "ne" or any(side.is_infinity() for side in assumption.operands()):
            continue
        if get_head(atom) and not _is_universal_assumption(assumption):
            continue
        function = to_constraint_function(normalize_expression(assumption))
        function = function.subs({make_pattern(atom): s})
        is_closed = relation in ("eq", "ge", "le")
        slope, intercept = function.diff(s), function.coefficient(s, 0)
        if slope.variables() or intercept.variables():  # not a bound, but may exclude positivity
            is_positive = is_positive and _find_structural_signs(function) != NEGATIVE
            continue
        endpoint, is_increasing = -intercept / slope, _find_number_signs(slope) == POSITIVE
        if is_increasing or relation == "eq":
            lower = _select_tighter_bound(lower, endpoint, is_closed, POSITIVE)
        if not is_increasing or relation == "eq":
            upper = _select_tighter_bound(upper, endpoint, is_closed, NEGATIVE)
    if is_positive and not lower and (not upper or _find_number_signs(upper[0]) == POSITIVE):
        lower = (sage.SR(0), False)
    return lower, upper


def _is_universal_assumption(assumption: Expression) -> bool:
    """Return whether ``assumption`` is about member i, not a specific row, a pair or a sum."""
    indices = [
        k for node in iter_subexpressions(assumption) if is_indexed(node) for k in node.operands()
    ]
    has_one_index = indices[0].is_symbol() and all(is_member_of(k, indices[:1]) for k in indices)
    return has_one_index and bool(find_free_indices(assumption))


def _select_tighter_bound(
    bound: Endpoint, endpoint: Expression, is_closed: bool, tightening_sign: SignSet
) -> Endpoint:
    if bound is None:
        return endpoint, is_closed
    difference_sign = _find_number_signs(endpoint - bound[0])
    if difference_sign == ZERO:
        return endpoint, is_closed and bound[1]
    return (endpoint, is_closed) if difference_sign == tightening_sign else bound


def _find_number_signs(number: Expression) -> SignSet:
    if number.is_trivial_zero():
        return ZERO
    try:
        ball = sage.RealBallField(256)(number)
        if ball > 0 or ball < 0:
            return POSITIVE if ball > 0 else NEGATIVE
        return frozenset({int(sage.AA(number).sign())})
    except (TypeError, ValueError, NotImplementedError):
        return ALL_SIGNS


def _multiply_signs(factors: Iterable[SignSet]) -> SignSet:
    return frozenset(map(sage.prod, itertools.product(*factors)))


def _add_signs(terms: Iterable[SignSet]) -> SignSet:
    terms = list(terms)
    signs = ZERO.union(*terms)
    if signs == ALL_SIGNS or all(0 in term for term in terms):
        return signs
    return signs - ZERO


def _find_structural_signs(expression: Expression) -> SignSet:
    """Propagate signs through the expression tree, with every symbol positive."""
    operation, operands = get_head(expression), expression.operands()
    if not expression.variables():
        return _find_number_signs(expression)
    if expression.is_symbol() or operation == "exp":
        return POSITIVE
    if operation == "add":
        return _add_signs(map(_find_structural_signs, operands))
    if operation == "mul":
        return _multiply_signs(map(_find_structural_signs, operands))
    if operation == "abs":
        return frozenset(map(abs, _find_structural_signs(operands[0])))
    if operation == "pow":
        base = _find_structural_signs(operands[0])
        if operands[1].is_integer():
            return frozenset(sign ** abs(int(operands[1])) for sign in base)
        return ALL_SIGNS if -1 in base else base
    return ALL_SIGNS


def _find_quotient_signs(expression: Expression) -> SignSet:
    if not expression.variables():
        return ALL_SIGNS
    parts = expression.numerator_denominator()
    return _multiply_signs(_find_polynomial_signs(part.expand()) for part in parts)


def _find_polynomial_signs(polynomial: Expression) -> SignSet:
    """Return the signs for positive symbols; functions of them count as additional symbols."""
    collected: dict[str, list[Expression]] = {}
    for term in get_operands(polynomial, "add"):
        monomial, number = partition_factors(term, Expression.variables)
        collected.setdefault(str(monomial), [monomial, 0])[1] += number
    signs = _add_signs(
        _multiply_signs(map(_find_structural_signs, pair)) for pair in collected.values()
    )
    symbols = polynomial.variables()
    if signs == ALL_SIGNS and len(symbols) == 1 and polynomial.is_polynomial(symbols[0]):
        return _find_univariate_signs(polynomial.list(symbols[0]))
    return signs


def _find_univariate_signs(coefficients: list[Expression]) -> SignSet:
    """Return the signs of a polynomial in one positive variable, from its real roots."""
    try:
        polynomial = sage.AA["s"]([sage.AA(coefficient) for coefficient in coefficients])
    except (TypeError, ValueError, NotImplementedError):
        return ALL_SIGNS
    multiplicities = [multiplicity for root, multiplicity in polynomial.roots() if root > 0]
    if any(multiplicity % 2 for multiplicity in multiplicities):
        return ALL_SIGNS
    sign = frozenset({int(polynomial.leading_coefficient().sign())})
    return sign | ZERO if multiplicities else sign


class PositivityConditions:
    """
    The expressions that a derivation assumes to be positive.

    ``required`` lists all of them, and ``unproved`` those that follow neither from the positivity
    of parameters and data families nor from ``assume``.
    """

    def __init__(self) -> None:
        self.required: list[Expression] = []
        self.unproved: list[Expression] = []

    def require_positive(self, expression: Expression) -> None:
        """Record that ``expression`` must be positive, unless it is for all real values."""
        is_proved = SignAnalyzer().find_signs(expression) == POSITIVE
        if is_proved and all(is_member_of(symbol, [n]) for symbol in expression.variables()):
            return
        expression = to_primitive_part(expression)
        if any(is_zero(expression - recorded) for recorded in self.required):
            return
        self.required.append(expression)
        if not is_proved:
            self.unproved.append(expression)


def to_primitive_part(expression: Expression) -> Expression:
    """Divide by the positive rational that makes the coefficients coprime integers."""
    terms = get_operands(expression, "add")
    coefficients = [partition_factors(term, _is_rational_number)[0] for term in terms]
    return expression / abs(sage.gcd([sage.QQ(c.pyobject()) for c in coefficients]))


def _is_rational_number(factor: Expression) -> bool:
    return factor.is_numeric() and sage.parent(factor.pyobject()) in (sage.ZZ, sage.QQ, int)
