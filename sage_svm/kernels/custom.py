"""
User-defined kernels: symbolic formulas, and scikit-learn's kernel callables.

A formula is stored as a tree of nested lists, which a file can hold without containing code. A node
is ``["number", "p/q"]``, ``["add", ...]``, ``["mul", ...]``, ``["pow", base, "p/q"]``, or one of
``FUNCTIONS`` with its argument. Any other node is a leaf, which the caller interprets.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import TYPE_CHECKING, Self

import numpy as np
from gmpy2 import mpq

from sage_svm import limits
from sage_svm.io.containers import to_dense
from sage_svm.io.scalars import parse_fraction
from sage_svm.kernels.base import FUNCTIONS, Convert, Kernel, Library, Operand, Tree
from sage_svm.utils.typing import Array, Json, Matrix

if TYPE_CHECKING:
    from sage.symbolic.expression import Expression

    from sage_svm.kernels.symbolic_ring import VectorPairFunction


def evaluate_tree(
    tree: Tree, leaf: Callable[[Tree], Operand], number: Convert, library: Library
) -> Operand:
    """Evaluate ``tree``; ``leaf`` evaluates the leaves and ``number`` converts the constants."""
    name, *operands = tree
    if name == "number":
        return number(mpq(operands[0]))
    if name == "pow":
        base, exponent = evaluate_tree(operands[0], leaf, number, library), mpq(operands[1])
        if exponent.denominator == 1:
            return base ** int(exponent)
        return library.power(base, number(exponent))
    if name not in ("add", "mul", *FUNCTIONS):
        return leaf(tree)
    values = [evaluate_tree(operand, leaf, number, library) for operand in operands]
    if name in ("add", "mul"):
        values.sort(key=lambda value: not hasattr(value, "shape"))  # arrays first, for NumPy
        return functools.reduce(getattr(operator, name), values)
    return abs(values[0]) if name == "abs" else getattr(library, name)(values[0])


def validate_tree(tree: Tree, check_leaf: Callable[[Tree], None], depth: int = 1) -> int:
    """Check the depth and degree limits of ``tree``; return the product of its nested powers."""
    limits.KERNEL_DEPTH.check(depth)
    name, *operands = tree
    if name == "pow":
        power = max(1, math.ceil(abs(parse_fraction(operands[1]))))
        degree = int(power) * validate_tree(operands[0], check_leaf, depth + 1)
        limits.KERNEL_DEGREE.check(degree)
        return degree
    if name in ("add", "mul", *FUNCTIONS):
        return max(validate_tree(operand, check_leaf, depth + 1) for operand in operands)
    if name == "number":
        parse_fraction(operands[0])
    else:
        check_leaf(tree)
    return 1


def iter_nodes(tree: Tree) -> Iterator[Tree]:
    """Yield ``tree`` and all its subtrees, in preorder."""
    yield tree
    for operand in tree[1:]:
        if isinstance(operand, list):
            yield from iter_nodes(operand)


def is_rational_tree(tree: Tree) -> bool:
    """Return whether ``tree`` maps rational arguments to rational values."""
    return not any(
        node[0] in FUNCTIONS[1:] or (node[0] == "pow" and "/" in node[2])
        for node in iter_nodes(tree)
    )


class SymbolicKernel(Kernel, name="symbolic"):
    """
    A kernel given by a symmetric formula.

    The formula may use arithmetic, powers, ``abs``, ``exp``, ``log``, ``sin``, ``cos``,
    ``sinh``, ``cosh``, ``tanh`` and ``arctan``. It is stored as plain data, so a saved
    model contains no code. A function must be one such formula: it is rejected if it compares
    its arguments, or calls a function such as ``gcd`` that treats symbols unlike numbers.

    INPUT: one of

    - an expression, the symbols of one row, and those of the other
    - a function of two vectors, and the number of features
    - a callable expression whose arguments are one row and then the other

    EXAMPLES::

        sage: from sage_svm import *
        sage: K = SymbolicKernel(lambda x, y: 1 / (1 + (x - y) * (x - y)), 2)
        sage: K((0, 0), (1, 2))
        1/6
        sage: s, t = var('s t')
        sage: SymbolicKernel(cos(s - t), [s], [t])((1,), (3,))
        cos(2)
        sage: SymbolicKernel(s * t^2, [s], [t])
        Traceback (most recent call last):
        ...
        ValueError: a kernel must be symmetric, but K(x, y) - K(y, x) = -s^2*t + s*t^2
    """

    def __init__(
        self,
        formula: Expression | VectorPairFunction,
        x: Sequence[Expression] | int | None = None,
        y: Sequence[Expression] | None = None,
    ) -> None:
        from sage_svm.kernels.symbolic_ring import build_kernel_tree

        self.tree, self.features = build_kernel_tree(formula, x, y, _validate_kernel_tree)

    @classmethod
    def from_parameters(cls, parameters: Json) -> Self:
        if "tree" not in parameters:
            raise ValueError("a symbolic kernel needs its formula: pass SymbolicKernel(...) itself")
        kernel = cls.__new__(cls)
        kernel.tree, kernel.features = parameters["tree"], int(parameters["features"])
        _validate_kernel_tree(kernel.tree, kernel.features)
        return kernel

    @property
    def is_rational(self) -> bool:  # type: ignore[override]
        return is_rational_tree(self.tree)

    def check_width(self, feature_count: int) -> None:
        if feature_count != self.features:
            raise ValueError(f"the kernel needs {self.features} features; X has {feature_count}")

    def formula(
        self,
        x: Sequence[Operand] | Array,
        y: Sequence[Operand] | Array,
        number: Convert,
        library: Library,
    ) -> Operand:
        rows = {"x": x, "y": y}
        return evaluate_tree(self.tree, lambda leaf: rows[leaf[0]][leaf[1]], number, library)

    def __repr__(self) -> str:
        from sage_svm.kernels.symbolic_ring import make_coordinate_symbols

        x, y = (make_coordinate_symbols(self.features, letter) for letter in "xy")
        return f"SymbolicKernel({self(x, y)})"


def _validate_kernel_tree(tree: Tree, feature_count: int) -> None:
    """Raise ``ValueError`` if a kernel's ``tree`` has an unknown leaf or exceeds a limit."""

    def check_leaf(leaf: Tree) -> None:
        if leaf[0] not in ("x", "y"):
            raise ValueError(f"a symbolic kernel cannot use {leaf[0]!r}")
        if leaf[1] not in range(feature_count):
            raise ValueError(f"feature index {leaf[1]!r} is not in range({feature_count})")

    validate_tree(tree, check_leaf)


def call_kernel_function(
    function: Callable[..., Matrix], A: Sized | Matrix, B: Sized | Matrix
) -> Array:
    """Return ``function(A, B)`` as a float array, after checking its shape and finiteness."""
    values = np.array(to_dense(function(A, B)), float, order="C")
    shape = tuple(X.shape[0] if hasattr(X, "shape") else len(X) for X in (A, B))
    if values.shape != shape:
        raise ValueError(
            f"the kernel function returned an array of shape {values.shape}, not {shape}"
        )
    if not np.isfinite(values).all():
        raise ValueError("the kernel function returned a value that is not finite")
    return values


class CallableKernel(Kernel):
    """A scikit-learn kernel callable, which maps two matrices to their kernel matrix."""

    def __init__(self, function: Callable[[Matrix, Matrix], Matrix]) -> None:
        self.function = function

    def block(self, A: Matrix, B: Matrix) -> Array:
        return call_kernel_function(self.function, A, B)

    def __repr__(self) -> str:
        return "a kernel function"
