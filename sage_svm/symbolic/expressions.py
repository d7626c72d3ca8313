"""
The symbols of a derivation, and algebra with sums over a symbolic number of rows.

The symbols are ordinary elements of Sage's symbolic ring. A *family* is a symbolic function of
the row index, such as ``xi``, and ``xi(i)`` is a *member* of it.

Sage cannot differentiate or expand symbolic sums, so they are *flattened*: each sum gets a
unique index and becomes a factor ``over(index)``, and an inner product becomes an ordinary
product. The result is a polynomial. This is sound if no term has more than two vector factors,
which :meth:`VectorAlgebra.restore_sums` checks.

For storage, and for evaluation without Sage, an expression is serialized as a tree of
:mod:`sage_svm.kernels.custom`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping

import sage.all as sage
from sage.functions.other import symbolic_sum as SUM
from sage.symbolic.expression import Expression
from sage.symbolic.function import SymbolicFunction
from sage.symbolic.function_factory import function

from sage_svm.kernels.base import Tree
from sage_svm.kernels.custom import evaluate_tree
from sage_svm.kernels.symbolic_ring import SYMBOLIC_LIBRARY, to_symbolic, to_tree

i, n = sage.SR.var("i"), sage.SR.var("n")
INDICES = [i, *map(sage.SR.var, "jkl")]
SQUARED_SUFFIX = "_squared"
"""A symbol named ``R_squared`` is printed as the square of R."""

_RELATION_OPERATORS = {"eq": operator.eq, "ge": operator.ge, "le": operator.le}


def typeset_name(name: str) -> str:
    """Return the LaTeX of ``name``; the suffix ``_star`` becomes a superscript asterisk."""
    stem = name.removesuffix("_star")
    latex = str(sage.latex(sage.SR.var(stem)))
    return latex if stem == name else f"{latex}^*"


@functools.cache
def family(name: str) -> SymbolicFunction:
    r"""
    Return a symbol with one value per row, to be called on an index.

    EXAMPLES::

        sage: from sage_svm.symbolic import *
        sage: latex(family('xi')(i))
        \xi_{i}
    """

    def typeset_member(_: SymbolicFunction, index: Expression) -> str:
        return f"{typeset_name(name)}_{{{sage.latex(index)}}}"

    return function(name, nargs=1, print_latex_func=typeset_member)


def _make_latex_printer(template: str) -> Callable[..., str]:
    return lambda _, *arguments: template % tuple(map(sage.latex, arguments))


x, y = family("x"), family("y")
phi = function("phi", nargs=1, print_latex_func=_make_latex_printer(r"\phi(x_{%s})"))
K = function("K", nargs=2, print_latex_func=_make_latex_printer("K(x_{%s}, x_{%s})"))
DOT = function("dot", nargs=2, print_latex_func=_make_latex_printer(r"\langle %s, %s \rangle"))


def get_function(name: str) -> SymbolicFunction:
    """Return ``dot``, ``phi``, ``K``, or otherwise the family called ``name``."""
    return {"dot": DOT, "phi": phi, "K": K}.get(name) or family(name)


def dot(u: Expression, v: Expression) -> Expression:
    """
    Return the inner product of two vectors in feature space.

    EXAMPLES::

        sage: from sage_svm.symbolic import *
        sage: dot(var('w'), phi(i))
        dot(w, phi(i))
    """
    return DOT(u, v)


def Sum(summand: Expression, index: Expression = i) -> Expression:
    """
    Return the sum over all rows, unevaluated.

    EXAMPLES::

        sage: from sage_svm.symbolic import *
        sage: Sum(y(i)^2)
        sum(y(i)^2, i, 1, n)
    """
    return SUM(summand, index, 1, n)


def get_head(expression: Expression) -> str:
    """Return the head (the name of the outermost operator), or ``""`` for a symbol or a number."""
    operation = expression.operator()
    if operation is None:
        return ""
    return str(getattr(operation, "__name__", operation)).removesuffix("_vararg")


def get_name(atom: Expression) -> str:
    """Return the name of a symbol, or of a member's family."""
    return get_head(atom) or str(atom)


def get_operands(expression: Expression, operation: str) -> list[Expression]:
    """Return the operands if the outermost operator is ``operation``, else ``[expression]``."""
    return list(expression.operands()) if get_head(expression) == operation else [expression]


def iter_subexpressions(expression: Expression) -> Iterator[Expression]:
    """Yield ``expression`` and all its subexpressions in preorder."""
    yield expression
    for node in expression.operands():
        yield from iter_subexpressions(node)


def has_operator(expression: Expression, *operations: str) -> bool:
    """Return whether any of ``operations``, such as ``"sum"``, occurs in ``expression``."""
    return any(get_head(node) in operations for node in iter_subexpressions(expression))


def is_indexed(expression: Expression) -> bool:
    """Return whether ``expression`` is a member of a family, a feature vector or an entry of K."""
    return isinstance(expression.operator(), SymbolicFunction) and get_head(expression) != "dot"


def is_member_of(expression: Expression, candidates: Iterable[Expression]) -> bool:
    """Test membership by structural equality; the operator ``in`` would try to prove equations."""
    return any(expression.is_trivially_equal(candidate) for candidate in candidates)


def find_free_indices(expression: Expression) -> list[Expression]:
    """Return the indices that no sum binds."""
    operands = expression.operands()
    if get_head(expression) == "sum":
        return [k for k in find_free_indices(operands[0]) if not k.is_trivially_equal(operands[1])]
    is_leaf = is_indexed(expression)
    indices = operands if is_leaf else [k for node in operands for k in find_free_indices(node)]
    return [index for index in INDICES if is_member_of(index, indices)]


def is_per_row(expression: Expression) -> bool:
    """Return whether the index i is free in ``expression``."""
    return is_member_of(i, find_free_indices(expression))


def make_pattern(variable: Expression) -> Expression:
    """Return the pattern that matches a symbol, or every member of a family."""
    return variable.operator()(sage.SR.wild(0)) if get_head(variable) else variable


def has_variable(expression: Expression, *variables: Expression) -> bool:
    """Return whether any of ``variables``, or any member of their families, occurs."""
    return any(expression.has(make_pattern(variable)) for variable in variables)


def has_negative_coefficient(term: Expression) -> bool:
    """Return whether the numerical coefficient of ``term`` is negative."""
    return any(factor.is_numeric() and factor.is_negative() for factor in get_operands(term, "mul"))


def to_constraint_function(relation: Expression) -> Expression:
    r"""Return `g` such that ``relation`` is equivalent to `g = 0` or `g \ge 0`."""
    difference = relation.lhs() - relation.rhs()
    return -difference if get_head(relation) in ("le", "lt") else difference


SUM_MARKER = function("over", nargs=1)


def flatten_sums(expression: Expression) -> Expression:
    """Return ``expression`` as a polynomial in which no two sums share an index."""
    operation, operands = get_head(expression), expression.operands()
    if operation == "sum":
        index = sage.SR.symbol()
        return flatten_sums(operands[0]).subs({operands[1]: index}) * SUM_MARKER(index)
    if operation == "add":
        return sum(map(flatten_sums, operands))
    if operation in ("mul", "dot"):
        return sage.prod(map(flatten_sums, operands))
    if operation == "pow" and operands[1].is_integer() and int(operands[1]) > 0:
        return sage.prod(flatten_sums(operands[0]) for _ in range(int(operands[1])))
    if has_operator(expression, "sum", "dot"):
        raise ValueError(f"{expression} is not a polynomial in its sums and inner products")
    return expression


def iter_monomials(polynomial: Expression) -> Iterator[tuple[list[Expression], Expression]]:
    """Yield the summation indices and the summand of each term of a flattened polynomial."""
    for term in get_operands(sage.SR(polynomial).expand(), "add"):
        factors = get_operands(term, "mul")
        indices = [factor.operands()[0] for factor in factors if get_head(factor) == "over"]
        yield indices, multiply_factors(factor for factor in factors if get_head(factor) != "over")


def multiply_factors(factors: Iterable[Expression]) -> Expression:
    """Return the product in the symbolic ring, even if ``factors`` is empty."""
    return sage.prod(factors, sage.SR(1))


def partition_factors(
    term: Expression, predicate: Callable[[Expression], object]
) -> tuple[Expression, Expression]:
    """Return the product of the factors that satisfy ``predicate``, and that of the others."""
    factors = get_operands(term, "mul")
    others = itertools.filterfalse(predicate, factors)
    return multiply_factors(filter(predicate, factors)), multiply_factors(others)


def split_power(factor: Expression) -> tuple[Expression, Expression]:
    """Return a factor's base and exponent."""
    base, exponent = factor.operands() if get_head(factor) == "pow" else (factor, sage.SR(1))
    return base, exponent


def is_zero(expression: Expression) -> bool:
    """Return whether ``expression`` is identically zero as a rational function of its atoms."""
    return bool(expression.is_trivial_zero() or expression.normalize().expand().is_trivial_zero())


class VectorAlgebra:
    """Differentiation and substitution under sums, with the symbols in ``vectors`` as vectors."""

    def __init__(self, vectors: list[Expression]) -> None:
        self._vectors = list(vectors)

    def is_vector(self, atom: Expression) -> bool:
        """Return whether ``atom`` is a feature vector or a vector variable."""
        return get_head(atom) in ("x", "phi") or is_member_of(atom, self._vectors)

    def restore_sums(self, polynomial: Expression, use_kernel: bool = False) -> Expression:
        """
        Invert :func:`flatten_sums` and collect like terms.

        With ``use_kernel``, inner products of feature vectors become entries of K.
        """
        collected: dict[str, list[Expression]] = {}
        for indices, monomial in iter_monomials(polynomial):
            bound_indices = [index for index in indices if monomial.has(index)]
            new_indices = [k for k in INDICES if not monomial.has(k)][: len(bound_indices)]
            if len(new_indices) < len(bound_indices):
                raise ValueError("a term has too many sums; name a sum of data as a parameter")
            inner, coefficient = sage.SR(1), n ** (len(indices) - len(bound_indices))
            for factor in get_operands(monomial, "mul"):
                if any(map(factor.has, bound_indices)) or self.is_vector(split_power(factor)[0]):
                    inner *= factor
                else:
                    coefficient *= factor
            candidates = []
            for order in itertools.permutations(new_indices):
                renamed = inner.subs(dict(zip(bound_indices, order, strict=True)))
                candidates.append(self._restore_inner_product(renamed, use_kernel))
            summand = min(candidates, key=lambda term: sorted(map(str, get_operands(term, "mul"))))
            for new_index in reversed(new_indices):
                summand = Sum(summand, new_index)
            collected.setdefault(str(summand), [summand, 0])[1] += coefficient
        return sage.SR(sum(summand * coefficient for summand, coefficient in collected.values()))

    def expand_sums(self, expression: Expression, use_kernel: bool = False) -> Expression:
        """Multiply out the sums and inner products in ``expression``, and collect like terms."""
        return self.restore_sums(flatten_sums(expression), use_kernel)

    def _restore_inner_product(self, term: Expression, use_kernel: bool) -> Expression:
        vectors, coefficient = [], sage.SR(1)
        for factor in get_operands(term, "mul"):
            base, power = split_power(factor)
            if self.is_vector(base):
                vectors += [base] * int(power)
            else:
                coefficient *= factor
        if len(vectors) > 2:
            raise ValueError(
                "each term must be at most quadratic in vectors, but inner products get "
                "multiplied together; write K(i, j) for dot(phi(i), phi(j))"
            )
        if len(vectors) < 2:
            return coefficient * sage.prod(vectors)
        u, v = sorted(vectors, key=lambda vector: (bool(get_head(vector)), str(vector)))
        is_kernel_entry = use_kernel and get_head(u)
        return coefficient * (K(*u.operands(), *v.operands()) if is_kernel_entry else dot(u, v))

    def differentiate_by(self, expression: Expression, variable: Expression) -> Expression:
        """Differentiate with respect to a scalar, a vector, or member i of a family."""
        if not get_head(variable):
            return self.restore_sums(flatten_sums(expression).diff(variable))
        member, placeholder, total = variable.operator(), sage.SR.symbol(), sage.SR(0)
        for indices, monomial in iter_monomials(flatten_sums(expression)):
            for index in [*indices, i]:  # only the summand with index == i depends on member i
                partial = monomial.subs({member(index): placeholder}).diff(placeholder)
                other_sums = multiply_factors(SUM_MARKER(k) for k in indices if k is not index)
                total += partial.subs({placeholder: variable}).subs({index: i}) * other_sums
        return self.restore_sums(total)

    def substitute_zero(self, expression: Expression, *variables: Expression) -> Expression:
        """Substitute zero for each of ``variables``, and for every member of their families."""
        for pattern in map(make_pattern, variables):
            expression = self.restore_sums(flatten_sums(expression).subs({pattern: 0}))
        return expression

    def substitute_variable(
        self, expression: Expression, variable: Expression, value: Expression
    ) -> Expression:
        """Substitute ``value`` for a variable, or for every member of a family."""
        return self.expand_sums(_replace_variable(expression, variable, value))


def _replace_variable(
    expression: Expression, variable: Expression, value: Expression
) -> Expression:
    """Substitute ``value``, renaming its indices so that its sums capture no free index."""
    if not expression.has(make_pattern(variable)):
        return expression
    if expression.is_symbol():
        return value
    operands = expression.operands()
    if get_head(expression) == get_head(variable):
        return swap_index(value, operands[0])
    return expression.operator()(*(_replace_variable(node, variable, value) for node in operands))


def swap_index(expression: Expression, index: Expression) -> Expression:
    """Exchange ``index`` and i throughout ``expression``."""
    return expression if is_member_of(index, [i]) else expression.subs({i: index, index: i})


def serialize_expression(
    expression: Expression, substitutions: Mapping[str, Tree] | None = None
) -> Tree:
    """
    Convert an expression or a relation to a tree.

    A symbol whose name is in ``substitutions`` is replaced by the corresponding tree.
    """

    def serialize_leaf(node: Expression) -> Tree | None:
        operation, operands = get_head(node), node.operands()
        if node.is_symbol():
            return (substitutions or {}).get(str(node), ["symbol", str(node)])
        if is_indexed(node):
            return ["member", operation, *map(str, operands)]
        if operation == "sum":
            return ["sum", serialize_expression(operands[0], substitutions), str(operands[1])]
        if operation == "dot" or operation in _RELATION_OPERATORS:
            return [operation, *(serialize_expression(side, substitutions) for side in operands)]
        return None

    return to_tree(sage.SR(expression), serialize_leaf)


def deserialize_expression(tree: Tree) -> Expression:
    """Invert :func:`serialize_expression`."""

    def deserialize_leaf(node: Tree) -> Expression:
        operation, *arguments = node
        if operation == "symbol":
            return sage.SR.var(arguments[0])
        if operation == "member":
            symbol, *indices = map(sage.SR.var, arguments)  # rejects a name that is no identifier
            return get_function(str(symbol))(*indices)
        if operation == "sum":
            return Sum(deserialize_expression(arguments[0]), sage.SR.var(arguments[1]))
        operands = map(deserialize_expression, arguments)
        return ({"dot": dot} | _RELATION_OPERATORS)[operation](*operands)

    return evaluate_tree(tree, deserialize_leaf, to_symbolic, SYMBOLIC_LIBRARY)
