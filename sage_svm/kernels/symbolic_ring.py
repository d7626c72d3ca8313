"""
Kernels in Sage's symbolic ring: exact values, feature maps and formulas of user functions.

Importing this module starts Sage.
"""

from __future__ import annotations

import contextlib
import functools
import keyword
import numbers
import operator
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import sage.all as sage
from gmpy2 import mpq
from sage.modules.free_module_element import FreeModuleElement
from sage.structure.element import RingElement
from sage.symbolic.expression import Expression

from sage_svm import limits
from sage_svm.io.features import FeatureVocabulary
from sage_svm.io.scalars import find_irrationals, to_exact, to_object_array
from sage_svm.kernels.base import FUNCTIONS, Kernel, Tree
from sage_svm.kernels.composite import create_pointwise_valuation
from sage_svm.kernels.objects import ExplicitKernel, FunctionKernel, lift_to_objects
from sage_svm.utils.typing import Array, Number, Scalar

SYMBOLIC_LIBRARY = SimpleNamespace(
    power=operator.pow, **{name: getattr(sage, name) for name in ("sqrt", *FUNCTIONS[1:])}
)


def to_symbolic(value: Number) -> Expression:
    """Convert a number, exactly, or an expression to the symbolic ring."""
    value = to_exact(value)
    if isinstance(value, mpq):
        return sage.SR(sage.QQ(value))
    if sage.parent(value) in (sage.AA, sage.QQbar):
        value = value.radical_expression()
    return sage.SR(value)


def make_coordinate_symbols(feature_count: int, letter: str = "x") -> list[Expression]:
    """Return the symbols x1, x2, and so on."""
    return [sage.SR.var(f"{letter}{j + 1}") for j in range(feature_count)]


def make_feature_symbols(feature_count: int, names: Sequence[str] | None) -> list[Expression]:
    """
    Return one symbol per feature: its name in letters, digits and underscores, or x1, x2, ...

    No other characters are safe in the programs to which Sage passes expressions as text. Names
    that become equal or empty are suffixed with their 1-based column number.
    """
    if not names:
        return make_coordinate_symbols(feature_count)
    identifiers = [*map(_to_identifier, names)]
    counts, used = Counter(identifiers), set(identifiers)
    for index, identifier in enumerate(identifiers):
        if counts[identifier] > 1 or identifier == "x_":
            identifiers[index] = f"{identifier.rstrip('_')}_{index + 1}"
            while identifiers[index] in used:
                identifiers[index] += "_"
            used.add(identifiers[index])
    return [sage.SR.var(identifier) for identifier in identifiers]


def _to_identifier(name: str) -> str:
    """Strip accents and punctuation from ``name``, and transliterate Greek letters."""

    def get_letter_name(letter: re.Match[str]) -> str:
        identifier = unicodedata.name(letter[0], "").split(" ")[-1].replace("LAMDA", "LAMBDA")
        return identifier.lower() if letter[0].islower() else identifier.title()

    text = re.sub("[\u0391-\u03c9]", get_letter_name, unicodedata.normalize("NFKD", name))
    identifier = re.sub(r"[\W_]+", "_", text.encode("ascii", "ignore").decode()).strip("_")
    is_valid = identifier[:1].isalpha() and not keyword.iskeyword(identifier)
    return identifier if is_valid else f"x_{identifier}"


def sum_pairwise(terms: Sequence[Expression]) -> Expression:
    """Add ``terms`` by pairwise summation; sequential addition takes quadratic time."""
    if len(terms) <= 8:
        return sum(terms, sage.SR.zero())
    return sum_pairwise(terms[: len(terms) // 2]) + sum_pairwise(terms[len(terms) // 2 :])


def _require_fitted_gamma(kernel: Kernel) -> None:
    if kernel.needs_data():
        raise ValueError("gamma='scale' depends on the data: use problem.kernel(), or give gamma")


def evaluate_kernel(kernel: Kernel, x: Sequence[Number], y: Sequence[Number]) -> Scalar:
    """Evaluate ``kernel`` exactly on two rows of numbers or symbols, or on two objects."""
    if kernel.takes_objects:
        valuation = create_pointwise_valuation(_evaluate_on_objects, to_symbolic, SYMBOLIC_LIBRARY)
        value = valuation.compute_values(lift_to_objects(kernel), x, y)
    else:
        _require_fitted_gamma(kernel)
        if len(x) != len(y):
            raise ValueError(f"x and y must have the same length, not {len(x)} and {len(y)}")
        kernel.require_formula()
        kernel.check_width(len(x))
        x, y = [*map(to_symbolic, x)], [*map(to_symbolic, y)]
        value = kernel.formula(x, y, to_symbolic, SYMBOLIC_LIBRARY)
    expression = sage.SR(value)
    return expression.pyobject() if expression.is_numeric() else expression


def _evaluate_on_objects(kernel: Kernel, a: object, b: object) -> Expression:
    if isinstance(kernel, FunctionKernel):
        return to_symbolic(kernel.k(a, b))
    assert isinstance(kernel, ExplicitKernel)
    x, y = kernel.features([a, b], FeatureVocabulary()).rows.pad_columns(0, 1).to_exact_array()
    return to_symbolic(evaluate_kernel(kernel.get_vector_kernel(len(x)), x, y))


def compute_feature_map(kernel: Kernel, x: Sequence[Number] | int) -> FreeModuleElement:
    """Return a polynomial kernel's feature map, from its expansion in the products x_j y_j."""
    _require_fitted_gamma(kernel)
    if not kernel.is_semidefinite():
        raise ValueError("with a negative coef0 the kernel has no real feature map")
    row = (
        make_coordinate_symbols(int(x))
        if isinstance(x, (int, numbers.Integral))
        else [*map(to_symbolic, x)]
    )
    limits.EXPRESSION.check(int(kernel.dimension(len(row))))
    products = sage.PolynomialRing(sage.SR, len(row), "p", order="deglex")
    expanded: RingElement = kernel.profile(sum(products.gens()), to_symbolic, SYMBOLIC_LIBRARY)
    return sage.vector(
        sage.SR, [sage.sqrt(c) * sage.prod(map(pow, row, m.degrees())) for c, m in expanded]
    )


def to_tree(
    expression: Expression, leaf: Callable[[Expression], Tree | None], depth: int = 1
) -> Tree:
    """Convert ``expression`` to a formula tree. ``leaf`` converts the nodes that it recognises."""
    limits.KERNEL_DEPTH.check(depth)
    convert_operand = functools.partial(to_tree, leaf=leaf, depth=depth + 1)
    leaf_node = leaf(expression)
    if leaf_node:
        return leaf_node
    if expression.is_symbol():
        raise ValueError(f"the formula has the free symbol {expression}; give it a value")
    if expression.is_numeric():
        return ["number", str(to_exact(expression))]
    if expression.operator() is None and str(expression) == "pi":
        return ["mul", ["number", "4"], ["arctan", ["number", "1"]]]
    head = expression.operator()
    name = getattr(head, "__name__", str(head)).removesuffix("_vararg")
    if head is operator.pow:
        base, exponent = expression.operands()
        if not exponent.is_numeric():
            return convert_operand(sage.exp(exponent * sage.log(base), hold=True))
        return ["pow", convert_operand(base), str(to_exact(exponent))]
    if name not in ("add", "mul", *FUNCTIONS):
        raise ValueError(f"a formula cannot use {name}; it can use {', '.join(FUNCTIONS)}")
    return [name, *map(convert_operand, expression.operands())]


def build_kernel_tree(
    formula: Expression | VectorPairFunction,
    x: Sequence[Expression] | int | None,
    y: Sequence[Expression] | None,
    validate_tree: Callable[[Tree, int], None],
) -> tuple[Tree, int]:
    """
    Check that ``formula`` is symmetric; return its tree and its number of features.

    ``validate_tree`` receives both first, since expanding a formula of high degree is expensive.
    """
    if isinstance(formula, str):
        raise TypeError("formula must be a Sage expression or a function, not a string")
    function = None
    if isinstance(x, numbers.Integral):
        function = formula
        x, y = make_coordinate_symbols(int(x)), make_coordinate_symbols(int(x), "y")
        formula = _trace_function(function, x, y)
    elif x is None and isinstance(formula, Expression) and formula.is_callable():
        arguments = formula.arguments()
        x, y = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
    elif x is None or y is None:
        raise TypeError(
            "x and y must be the symbols of the two rows; or, if formula is a function, "
            "x must be the number of features"
        )
    x, y = ([row] if isinstance(row, (int, Expression)) else list(row) for row in (x, y))
    if len(x) != len(y) or len(set(map(str, x + y))) < 2 * len(x):
        raise ValueError(f"x and y must be distinct symbols of equal number, not {x} and {y}")
    formula = sage.SR(formula)
    leaves = {str(s): [side, j] for side, row in (("x", x), ("y", y)) for j, s in enumerate(row)}
    tree = to_tree(formula, lambda part: leaves.get(str(part)) if part.is_symbol() else None)
    validate_tree(tree, len(x))
    if function:
        _check_traced_formula(function, formula, x, y)
    asymmetry = formula - formula.subs(dict(zip(x + y, y + x, strict=True)))
    if not (asymmetry.expand().is_trivial_zero() or asymmetry.simplify_full().is_trivial_zero()):
        raise ValueError(f"a kernel must be symmetric, but K(x, y) - K(y, x) = {asymmetry}")
    return tree, len(x)


def compress_to_four_entries(values: Array, is_manhattan: bool) -> Array:
    """Return four exact numbers with the same norm as ``values``; rational if ``values`` are."""
    if find_irrationals(values):
        values = to_object_array(sage.SR(sage.QQ(v) if isinstance(v, mpq) else v) for v in values)
    if is_manhattan:
        return to_object_array([abs(values).sum(), 0, 0, 0])
    squared_norm: Scalar = values.dot(values)
    if not isinstance(squared_norm, mpq):
        return to_object_array([sage.sqrt(squared_norm), 0, 0, 0])
    roots = sage.four_squares(int(squared_norm.numerator * squared_norm.denominator))
    return to_object_array(
        int(a) if squared_norm.denominator == 1 else int(a) / mpq(squared_norm.denominator)
        for a in roots
    )


# Tracing: calling a Python function on symbols gives its formula only if it treats symbols like
# numbers. A comparison of symbols is always false and their gcd is 1, so both branching and
# differing values are detected.

type VectorPairFunction = Callable[[FreeModuleElement, FreeModuleElement], object]

_TRACING_ADVICE = (
    "Write it with arithmetic, powers and abs (max(a, b) is (a + b + abs(a - b))/2), "
    "or give its Gram matrix to PrecomputedKernel()"
)


class _BranchDetected(BaseException):
    """The traced function converted a value derived from its arguments to ``bool``."""


class _TracingProxy:
    """A proxy for a number or a row. It supports all arithmetic, but raises on ``bool``."""

    def __init__(self, feature_count: int) -> None:
        self._feature_count = feature_count

    def _get_self(self, *arguments: object, **keywords: object) -> _TracingProxy:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __pos__ = _get_self
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __abs__ = __getitem__ = _get_self
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _get_self  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Callable[..., _TracingProxy]:
        if name.startswith("_") or name == "parent":
            raise AttributeError(name)
        return self._get_self

    def __hash__(self) -> int:
        return 0

    def __len__(self) -> int:
        return self._feature_count

    def __iter__(self) -> Iterator[_TracingProxy]:
        return (_TracingProxy(self._feature_count) for _ in range(self._feature_count))

    def __bool__(self) -> bool:
        raise _BranchDetected


def _iter_test_rows(feature_count: int) -> Iterator[tuple[list[object], list[object]]]:
    """Yield equal and unequal pairs of rows, of integers and fractions of both signs."""
    choose_entry = random.Random(0).choice
    for entries in ([4, 6, 12, 18], [0, 1], [-9, -2, 0, 3, 6], ["1/2", "-7/3", "5/4", 1000]):
        rows = [[sage.QQ(choose_entry(entries)) for _ in range(feature_count)] for _ in range(4)]
        yield from ((rows[0], rows[0]), (rows[0], rows[1]), (rows[2], rows[3]))


def _trace_function(
    function: VectorPairFunction, x: Sequence[Expression], y: Sequence[Expression]
) -> Expression:
    """Return the value of ``function`` on symbols; raise ``ValueError`` if it branches on them."""
    try:
        with contextlib.suppress(Exception):  # the proxy supports only part of Sage's API
            function(_TracingProxy(len(x)), _TracingProxy(len(x)))
    except _BranchDetected:
        raise ValueError(
            f"the kernel's function compares its arguments (with ==, <, if, max or min), so it "
            f"has no formula. {_TRACING_ADVICE}"
        ) from None
    return sage.SR(function(sage.vector(x), sage.vector(y)))


def _check_traced_formula(
    function: VectorPairFunction,
    formula: Expression,
    x: Sequence[Expression],
    y: Sequence[Expression],
) -> None:
    """Raise ``ValueError`` if ``formula`` differs from ``function`` on the test rows."""
    field = sage.ComplexField(100)
    for a, b in _iter_test_rows(len(x)):
        for ring in (sage.QQ, sage.ZZ):  # gcd and % mean different things in the two
            try:
                expected = field(function(sage.vector(ring, a), sage.vector(ring, b)))
                value = field(formula.subs(dict(zip([*x, *y], [*a, *b], strict=True))))
            except Exception:  # a pole, or a method that only symbols have
                continue
            if abs(expected - value) > 1e-9 * (abs(expected) + abs(value)) + 1e-12:
                raise ValueError(
                    f"the kernel's function has no formula: on symbols it gives {formula}, which "
                    f"is not its value at {tuple(a)} and {tuple(b)}. {_TRACING_ADVICE}"
                )
