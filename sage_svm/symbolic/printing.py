"""Formatting of symbolic expressions as text and LaTeX, in textbook notation."""

from __future__ import annotations

import heapq
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass

import sage.all as sage
from sage.symbolic.expression import Expression

from sage_svm.symbolic.expressions import (
    SQUARED_SUFFIX,
    get_head,
    get_operands,
    has_negative_coefficient,
    is_indexed,
    multiply_factors,
    split_power,
    typeset_name,
)
from sage_svm.utils.formatting import Formula, format_value

_RELATIONS = {"eq": ("=", "="), "ge": (">=", r"\geq"), "le": ("<=", r"\leq")}
_DIGIT_FIRST = re.compile(r"{?(\d|\\frac|\\approx)")
_STARRED_NAME = re.compile(r"(\w+_star)(\d*)")


@dataclass(frozen=True)
class PrintStyle:
    """
    Term order and truncation for a derivation with its data substituted.

    Terms are ordered by the names in ``unknowns``, then by those in ``multipliers``, and within one
    name by row. A sum is truncated after ``max_terms`` terms.
    """

    unknowns: Sequence[str] = ()
    multipliers: Sequence[str] = ()
    max_terms: int | None = None

    def locate_variables(self, expression: Expression) -> list[tuple[int, int]]:
        """Return (name index, row number) for each unknown or multiplier in ``expression``."""
        names, indices = [*self.unknowns, *self.multipliers], []
        for symbol in map(str, expression.variables()):
            name = symbol if symbol in names else symbol.rstrip(string.digits)
            if name in names:
                indices.append((names.index(name), int(symbol.removeprefix(name) or 0)))
        return sorted(indices)

    def get_sort_key(self, term: Expression) -> tuple[int, list[tuple[int, int]], list[str]]:
        """Order terms without multipliers first, then the others by degree, then constants."""
        indices, multiplier_indices = self.locate_variables(term), []
        unknown_count = len(self.unknowns)
        for factor in get_operands(term, "mul"):
            is_square = split_power(factor)[1].is_trivially_equal(2)
            factor_indices = [k for k in self.locate_variables(factor) if k[0] >= unknown_count]
            multiplier_indices += factor_indices * 2 if is_square else factor_indices
        degree = len(multiplier_indices) if indices else 3
        return degree, sorted(multiplier_indices) or indices, _get_natural_key(str(term))


DEFAULT_STYLE = PrintStyle()


def format_formula(expression: Expression, style: PrintStyle = DEFAULT_STYLE) -> Formula:
    """Return the text and the LaTeX of an expression or a relation."""
    formatters = (_ExpressionFormatter(latex, style) for latex in (False, True))
    return Formula(*(formatter.format_expression(expression) for formatter in formatters))


def format_text(expression: Expression) -> str:
    """Return the plain text of an expression or a relation, as used in error messages."""
    return _ExpressionFormatter(False, DEFAULT_STYLE).format_expression(expression)


def _get_natural_key(text: str) -> list[str]:
    return [token.zfill(6) if token.isdigit() else token for token in re.split(r"(\d+)", text)]


def _get_term_key(term: Expression) -> tuple[bool, bool, int, bool, bool, list[str]]:
    """Order positive terms before negative ones, simple before compound, and numbers last."""
    text = str(term)
    name = re.sub(r"^-?[\d/.]*\*?", "", text)
    is_compound = "*" in name or "^" in name
    return (
        has_negative_coefficient(term),
        term.is_numeric(),
        text.count("sum("),
        "dot(" not in text,
        is_compound,
        _get_natural_key(name),
    )


def _get_factor_key(factor: Expression) -> tuple[int, list[str]]:
    operation = get_head(split_power(factor)[0])
    ranks = {"": 0, "x": 2, "phi": 2, "dot": 2, "K": 2, "add": 3, "sum": 4}
    return ranks.get(operation, 1), _get_natural_key(str(factor))


def _is_reciprocal(factor: Expression) -> bool:
    return get_head(factor) == "pow" and has_negative_coefficient(factor.operands()[1])


def _is_squared_symbol(expression: Expression) -> bool:
    return expression.is_symbol() and str(expression).endswith(SQUARED_SUFFIX)


@dataclass(frozen=True)
class _ExpressionFormatter:
    latex: bool
    style: PrintStyle

    def _format_operand(self, expression: Expression) -> str:
        text = self.format_expression(expression)
        return self._add_parentheses(text) if get_head(expression) == "add" else text

    def _add_parentheses(self, text: str) -> str:
        return rf"\left({text}\right)" if self.latex else f"({text})"

    def _format_power(self, base: Expression, exponent: Expression) -> str:
        text = self.format_expression(base)
        if get_head(base) in ("add", "sum") or _is_squared_symbol(base):
            text = self._add_parentheses(text)
        if not self.latex:
            return f"{text}^{exponent}"
        return f"{{{text}}}^{{{exponent}}}" if "^" in text else f"{text}^{{{exponent}}}"

    def _sort_terms(self, terms: list[Expression]) -> list[Expression]:
        style, count = self.style, self.style.max_terms or len(terms)
        if not style.unknowns:
            return heapq.nsmallest(count, terms, key=_get_term_key)
        if not any(map(style.locate_variables, terms)):
            return terms  # a coefficient, such as a polynomial in the data
        *others, last = ordered = heapq.nsmallest(count, terms, key=style.get_sort_key)
        is_positive_constant = not (style.locate_variables(last) or has_negative_coefficient(last))
        if is_positive_constant and all(map(has_negative_coefficient, others)):
            return [last, *others]  # as in 1 - xi
        return ordered

    def _format_sum(self, terms: list[Expression]) -> str:
        visible_terms = self._sort_terms(terms)
        text, *others = map(self.format_expression, visible_terms)
        text += "".join(
            f" - {term[1:]}" if term.startswith("-") else f" + {term}" for term in others
        )
        if len(visible_terms) < len(terms):
            omitted = f"({len(terms) - len(visible_terms):,} more terms)"
            text += rf" + \cdots \text{{ {omitted}}}" if self.latex else f" + ... {omitted}"
        return text

    def _join_factors(self, factors: list[str]) -> str:
        if not self.latex:
            return "*".join(factors)
        first, *others = factors
        return " ".join([first, *(rf"\cdot {f}" if _DIGIT_FIRST.match(f) else f for f in others)])

    def _format_number(self, number: Expression) -> str:
        """Format a long fraction as a decimal, and an algebraic number in radicals if possible."""
        is_negative = has_negative_coefficient(number)
        magnitude = format_value((-number if is_negative else number).pyobject())
        text = magnitude.latex if self.latex else magnitude.text
        text = self._add_parentheses(text) if " + " in text or " - " in text else text
        return f"-{text}" if is_negative else text

    def _expand_coefficient(self, factors: list[Expression]) -> list[Expression]:
        """Distribute over a constraint the number that Sage factors out, except for its sign."""
        sums = [f for f in factors if get_head(f) == "add" and self.style.locate_variables(f)]
        others = [f for f in factors if get_head(f) != "add" and not f.is_numeric()]
        numbers = [f for f in factors if f.is_numeric()]
        if len(sums) != 1 or len(others) + len(numbers) + 1 < len(factors):
            return factors
        number, terms = multiply_factors(numbers), sums[0].operands()
        first = min(terms, key=self.style.get_sort_key)
        is_negated = has_negative_coefficient(first) != has_negative_coefficient(number)
        sign = sage.SR(-1 if is_negated else 1)
        return [sign, *others, sum(term * number * sign for term in terms)]

    def _format_product(self, factors: list[Expression]) -> str:
        factors = self._expand_coefficient(factors)
        number = multiply_factors(f for f in factors if f.is_numeric())
        factors = sorted((f for f in factors if not f.is_numeric()), key=_get_factor_key)
        if self.style.unknowns:
            locate = self.style.locate_variables
            factors.sort(key=lambda f: 1 if locate(f) else 2 * ("phi" in str(f)))
        multiplicands = [self._format_operand(f) for f in factors if not _is_reciprocal(f)]
        divisors = [self._format_operand(1 / f) for f in factors if _is_reciprocal(f)]
        sign, number = ("-", -number) if has_negative_coefficient(number) else ("", number)
        if divisors:
            numerator, denominator = map(str, number.numerator_denominator())
            divisors = divisors if denominator == "1" else [denominator, *divisors]
            divisor = self._join_factors(divisors)
            latex = rf"\frac{{{numerator}}}{{{divisor}}}"
            multiplicands.insert(0, latex if self.latex else f"{numerator}/({divisor})")
        elif str(number) != "1" or not multiplicands:
            multiplicands.insert(0, self.format_expression(number))
        return sign + self._join_factors(multiplicands)

    def _format_relation(self, operation: str, left: Expression, right: Expression) -> str:
        sides = [self.format_expression(left), self.format_expression(right)]
        is_product = operation == "eq" and right.is_trivial_zero() and get_head(left) == "mul"
        sides[0] = sides[0].removeprefix("-") if is_product else sides[0]
        return f" {_RELATIONS[operation][self.latex]} ".join(sides)

    def format_expression(self, expression: Expression) -> str:
        operation, operands, latex = get_head(expression), expression.operands(), self.latex
        if operation in _RELATIONS:
            return self._format_relation(operation, *operands)
        if expression.is_numeric():
            return self._format_number(expression)
        if operation == "add":
            return self._format_sum(operands)
        if operation == "mul" or _is_reciprocal(expression):
            return self._format_product(get_operands(expression, "mul"))
        if operation == "sum":
            sign = rf"\sum_{{{operands[1]}=1}}^n" if latex else f"sum_{operands[1]}"
            return f"{sign} {self._format_operand(operands[0])}"
        if operation == "dot":
            u, v = map(self.format_expression, operands)
            if u == v:
                return rf"\|{u}\|^2" if latex else f"|{u}|^2"
            return rf"\langle {u}, {v} \rangle" if latex else f"<{u}, {v}>"
        if operation == "pow" and operands[1].is_integer():
            return self._format_power(operands[0], operands[1])
        if _is_squared_symbol(expression):
            radius = sage.SR.var(str(expression).removesuffix(SQUARED_SUFFIX))
            return self._format_power(radius, sage.SR(2))
        if latex:
            if expression.is_symbol() and (match := _STARRED_NAME.fullmatch(str(expression))):
                return f"{typeset_name(match[1])}_{{{match[2]}}}"
            return str(sage.latex(expression))
        if operation in ("phi", "K"):
            return f"{operation}({', '.join(f'x_{node}' for node in operands)})"
        if is_indexed(expression) and len(operands) == 1:
            return f"{operation}_{operands[0]}"
        return str(expression)
