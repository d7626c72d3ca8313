"""
Validation of a primal's expressions and names against what the algebra handles soundly.

An expression must be a polynomial of degree at most 2 in the unknowns. Its coefficients are real
functions of parameters and data families, and polynomials in sums over the rows. Vectors occur
only in ``dot``, whose arguments are linear combinations of them. Each name denotes one object, so
that it can be printed and assigned a value.
"""

from __future__ import annotations

import itertools
import keyword
from collections.abc import Iterable

import sage.all as sage
from sage.symbolic.expression import Expression
from sage.symbolic.function import SymbolicFunction

from sage_svm.symbolic.expressions import (
    INDICES,
    SUM,
    VectorAlgebra,
    find_free_indices,
    get_function,
    get_head,
    get_name,
    get_operands,
    has_operator,
    has_variable,
    i,
    is_indexed,
    is_member_of,
    iter_subexpressions,
    n,
)
from sage_svm.verification.parametric_fields import replace_floats_by_decimals

PYTHON_MAX_HINT = (
    "If you wrote Python's max(u, 0), it returned one of its arguments before Sage saw it; "
    "replace it by a slack xi(i), declare it in scalars, and require xi(i) >= u and xi(i) >= 0"
)
_RESIDUAL_HINT = (
    "use an unexpanded square in the objective, as in Sum((y(i) - dot(w, phi(i)) - b)^2), or give "
    "the residual a family: e(i) == y(i) - dot(w, phi(i)) - b, with e(i) among the scalars"
)


def normalize_expression(value: Expression) -> Expression:
    """
    Convert floats to exact decimals, and symbolic functions to this package's instances.

    Sage treats an unpickled family as a new function, so families are identified by name.
    """
    if isinstance(value, str):
        raise TypeError(f"a primal takes Sage expressions, not the string {value!r}")
    return replace_floats_by_decimals(_resolve_functions(sage.SR(value)))


def _resolve_functions(expression: Expression) -> Expression:
    operation, name = expression.operator(), get_head(expression)
    if operation is None:
        if not expression.is_symbol():
            _check_number(expression)
        return expression
    operands = [_resolve_functions(node) for node in expression.operands()]
    if isinstance(operation, SymbolicFunction):
        if len(operands) != (2 if name in ("dot", "K") else 1):
            raise ValueError(f"a family takes one index, unlike {expression}")
        operation = get_function(name)
    elif name == "sum":
        operation = SUM
    elif not (expression.variables() or expression.is_relational()) and not any(
        isinstance(node.operator(), SymbolicFunction) for node in iter_subexpressions(expression)
    ):
        _check_number(expression)
    return operation(*operands)


def _check_number(number: Expression) -> None:
    try:
        is_real = sage.RealBallField(256)(number).is_finite()
    except (TypeError, ValueError):
        is_real = False
    if not is_real:
        raise ValueError(f"the numbers in a primal must be real and finite, unlike {number}")


def normalize_constraint(relation: Expression) -> Expression:
    """Apply :func:`normalize_expression` to an equation or a weak inequality; reject the rest."""
    if not isinstance(relation, (Expression, str)) and relation in (True, False):
        raise ValueError(
            f"a constraint is {relation}: Python has already evaluated it; make one side symbolic"
        )
    relation = normalize_expression(relation)
    if get_head(relation) in ("lt", "gt"):
        weak_operator = "<=" if get_head(relation) == "lt" else ">="
        raise ValueError(
            f"a constraint must use ==, >= or <=, unlike {relation}; "
            f"write {relation.lhs()} {weak_operator} {relation.rhs()}"
        )
    if get_head(relation) not in ("eq", "ge", "le"):
        raise ValueError(f"a constraint must use ==, >= or <=, unlike {relation}")
    return relation


def check_consistent_notation(expressions: Iterable[Expression]) -> None:
    """Reject a mixture of ``x`` with ``phi`` or ``K``, and an index that is used as a number."""
    nodes = [node for expression in expressions for node in iter_subexpressions(expression)]
    operators = {get_head(node) for node in nodes}
    if "x" in operators and operators & {"phi", "K"}:
        raise ValueError(
            "x(i) cannot be mixed with phi(i) or K(i, j), as there is one kernel; "
            "write phi(i) throughout"
        )
    indices = [*INDICES[:2], *(node.operands()[1] for node in nodes if get_head(node) == "sum")]
    for node in nodes:
        arguments = node.operands()[:1] if get_head(node) == "sum" else node.operands()
        if not is_indexed(node) and any(is_member_of(argument, indices) for argument in arguments):
            raise ValueError(
                f"an index is used as a number in {node}; use a data family, or another letter"
            )


class ExpressionValidator:
    """The checks that depend on which symbols are unknowns."""

    def __init__(self, scalars: list[Expression], vectors: list[Expression]) -> None:
        self._scalars, self._vectors = scalars, vectors
        self._unknowns = [*scalars, *vectors]
        self._is_vector = VectorAlgebra(vectors).is_vector

    def check_expression(self, expression: Expression) -> None:
        """Require a real quadratic, or a relation of two, with no free index other than i."""
        for node in iter_subexpressions(expression):
            _check_indices(node)
        for index in find_free_indices(expression):
            if not is_member_of(index, [i]):
                raise ValueError(f"only i can be a free index, but {index} is free in {expression}")
        for side in expression.operands() if expression.is_relational() else [expression]:
            self._compute_degree(side)

    def check_products(self, expression: Expression) -> None:
        """Reject an inner product that is multiplied by another one, or by an unknown."""
        for node in iter_subexpressions(expression):
            if get_head(node) not in ("mul", "pow") or not has_operator(node, "dot"):
                continue
            factors = node.operands() if get_head(node) == "mul" else [node.operands()[0]] * 2
            unknown_count = sum(has_variable(factor, *self._unknowns) for factor in factors)
            if unknown_count > 1 and has_variable(node, *self._vectors):
                raise ValueError(
                    f"{node} multiplies an inner product by an unknown; {_RESIDUAL_HINT}"
                )
            if sum(has_operator(factor, "dot") for factor in factors) > 1:
                raise ValueError(
                    f"{node} multiplies inner products; write K(i, j) for dot(phi(i), phi(j))"
                )

    def _compute_degree(self, expression: Expression) -> int:
        """Return the degree in the unknowns; raise ``ValueError`` unless it is a real quadratic."""
        operation, operands = get_head(expression), expression.operands()
        if self._is_vector(expression):
            raise ValueError(
                f"the vector {expression} occurs outside dot(...); objectives and constraints are "
                "numbers, so write dot(u, v) for a product of vectors"
            )
        if expression.is_relational():
            raise ValueError(f"expected a number, not the relation {expression}")
        if not operation or is_indexed(expression):
            return int(has_variable(expression, *self._scalars))
        if operation == "sum":
            return self._compute_degree(operands[0])
        if operation == "add":
            return max(map(self._compute_degree, operands))
        if operation == "mul":
            degree = sum(map(self._compute_degree, operands))
        elif operation == "dot":
            degree = sum(map(self._compute_vector_degree, operands))
        elif operation == "pow" and operands[1].is_integer() and int(operands[1]) > 0:
            degree = self._compute_degree(operands[0]) * int(operands[1])
        else:
            self._check_coefficient(expression)
            return 0
        if degree > 2:
            raise ValueError(
                "cannot solve a primal that is more than quadratic in its unknowns: "
                f"{expression} has degree {degree}"
            )
        return degree

    def _compute_vector_degree(self, expression: Expression) -> int:
        """Return the degree of an argument of ``dot``."""
        operation, operands = get_head(expression), expression.operands()
        if self._is_vector(expression):
            return int(not operation)
        if operation == "sum":
            return self._compute_vector_degree(operands[0])
        if operation == "add":
            return max(map(self._compute_vector_degree, operands))
        if has_variable(expression, *self._scalars):
            raise ValueError(f"{expression} puts a scalar unknown inside dot(...); move it outside")
        factors = get_operands(expression, "mul")
        vectors = [f for f in factors if any(map(self._is_vector, iter_subexpressions(f)))]
        if not vectors:
            raise ValueError(
                f"{expression} is inside dot(...) but is not a vector; the vectors are x(i), "
                "phi(i) and the symbols declared in vectors=[...]"
            )
        if operation != "mul" or len(vectors) > 1:
            raise ValueError(f"an argument of dot must be linear in vectors, unlike {expression}")
        for factor in factors:
            if factor is not vectors[0]:
                self._compute_degree(factor)
        return self._compute_vector_degree(vectors[0])

    def _check_coefficient(self, call: Expression) -> None:
        """Check that a quotient, a root or a function call contains only parameters and data."""
        if has_variable(call, *self._unknowns):
            raise ValueError(
                f"{call} is not a polynomial in the unknowns{_format_slack_hint(call)}"
            )
        if has_operator(call, "sum", "dot"):
            raise ValueError(
                f"{call} is not a polynomial in its sums and inner products; "
                "name it as a parameter or a data family"
            )
        for node in call.operands():
            self._compute_degree(node)


def _check_indices(node: Expression) -> None:
    if is_indexed(node) and not all(is_member_of(index, INDICES) for index in node.operands()):
        raise ValueError(
            f"an index must be a plain i, j, k or l, unlike that of {node}; "
            "select rows with a data family, as in Sum(c(i)*e(i))"
        )
    if get_head(node) == "sum":
        _, index, first, last = node.operands()
        is_over_rows = first.is_trivially_equal(1) and last.is_trivially_equal(n)
        if not (is_over_rows and is_member_of(index, INDICES)):
            raise ValueError(f"sums must run over i, j, k or l from 1 to n, unlike {node}")


def _format_slack_hint(call: Expression) -> str:
    """Return the hint to replace ``max`` or ``abs`` by its epigraph; ``""`` for other calls."""
    if get_head(call) not in ("max", "abs"):
        return ""
    operands = call.operands()
    indices = find_free_indices(call)
    slack = f"xi({indices[0]})" if indices else "xi"
    lower_bounds = operands if get_head(call) == "max" else [operands[0], -operands[0]]
    constraints = " and ".join(f"{slack} >= {bound}" for bound in lower_bounds)
    return (
        f"; where it is minimised or bounded above, replace it by a slack {slack}, declare it "
        f"in scalars, and require {constraints}"
    )


MULTIPLIER_NAMES = ("alpha", "mu", "beta", "eta", "theta", "kappa", "sigma", "tau")
RESIDUAL_NAMES = ("e", "r", "z")
_OPERATOR_NAMES = {"add", "mul", "pow", "sum", "over", "eq", "ge", "le"}
_RESERVED_NAMES = {"i", "j", "k", "l", "n", "x", "y", "phi", "K", "dot", *_OPERATOR_NAMES}


def collect_names(expressions: Iterable[Expression]) -> set[str]:
    """Return the names of all symbols and families; reject ambiguous and reserved names."""
    nodes = [node for expression in expressions for node in iter_subexpressions(expression)]
    symbols = {get_name(node) for node in nodes if node.is_symbol()}
    families = {get_name(node) for node in nodes if is_indexed(node)}
    if names := symbols & families:
        name = min(names)
        raise ValueError(f"{name} names both a symbol and the family {name}(i); rename one")
    if names := families & _OPERATOR_NAMES:
        raise ValueError(f"the name {min(names)} is reserved; rename that family")
    return symbols | families


def allocate_name(preferred: tuple[str, ...], used_names: set[str]) -> str:
    """
    Return an unused name and add it to ``used_names``.

    The name never ends in a digit, because a trailing number denotes the row of a member.
    """
    fallbacks = (f"m{number}m" for number in itertools.count(1))
    name = next(name for name in itertools.chain(preferred, fallbacks) if name not in used_names)
    used_names.add(name)
    return name


def check_multiplier_names(names: Iterable[str], used_names: set[str]) -> None:
    """Reject a multiplier name that is not an identifier, is reserved, or is in ``used_names``."""
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()) or keyword.iskeyword(name):
            raise ValueError(f"name each multiplier with a string such as 'alpha', not {name!r}")
        if name in used_names or name in _RESERVED_NAMES:
            raise ValueError(f"the multiplier's name {name} is already in use; choose another")


def check_unknowns(scalars: list[Expression], vectors: list[Expression]) -> None:
    """Require distinct symbols or, in ``scalars`` only, members of families with the index i."""
    for vector in vectors:
        if not (isinstance(vector, Expression) and vector.is_symbol()):
            raise ValueError(f"each of the vectors must be a symbol, unlike {vector}")
    for scalar in scalars:
        if isinstance(scalar, SymbolicFunction):
            raise ValueError(f"declare the family {scalar} as {scalar}(i)")
        if not (isinstance(scalar, Expression) and (scalar.is_symbol() or is_indexed(scalar))):
            raise ValueError(f"each of the scalars must be a symbol or a family, unlike {scalar}")
        name = get_head(scalar)
        if name in ("x", "y", "phi", "K"):
            raise ValueError(f"{scalar} denotes the data, so it cannot be an unknown")
        if is_indexed(scalar) and not is_member_of(scalar, [scalar.operator()(i)]):
            raise ValueError(f"declare the family {name} as {name}(i), not {scalar}")
    names = [get_name(unknown) for unknown in (*vectors, *scalars)]
    for name in names:
        if name in ("i", "j", "n"):
            raise ValueError(f"{name} indexes or counts the rows, so it cannot be an unknown")
        if names.count(name) > 1:
            raise ValueError(f"the unknown {name} is declared twice")
