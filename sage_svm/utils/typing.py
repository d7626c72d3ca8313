"""
Type aliases shared by the package's annotations.

A ``type`` alias is evaluated lazily, so naming one imports neither Sage nor SciPy.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:
    from collections.abc import Hashable, Iterable, Mapping
    from decimal import Decimal
    from fractions import Fraction

    from gmpy2 import mpfr, mpq
    from pandas import DataFrame, Series
    from sage.matrix.matrix0 import Matrix as SageMatrix
    from sage.modules.free_module_element import FreeModuleElement
    from sage.structure.element import RingElement
    from scipy.sparse import csr_matrix, spmatrix

type Array = NDArray[Any]
"""A NumPy array. The same code takes floats and, as objects, exact numbers or balls."""

type Matrix = Array | csr_matrix
"""A dense or sparse matrix of floats."""

type Scalar = float | mpq | mpfr | RingElement
"""A number of any arithmetic. An absent bound is the float infinity in all of them."""

type Interval = tuple[Scalar, Scalar]

type Number = float | Fraction | Decimal | RingElement
"""A number in any type that the public API accepts."""

type Label = Hashable

type Column = Iterable[Label] | Array | Series | FreeModuleElement
"""One number or label per row, in any container that the public API accepts."""

type Rows = Iterable[Column] | Array | spmatrix | DataFrame | SageMatrix
"""A feature table, in any container that the public API accepts."""

type NewRows = Rows | Column | Mapping[str, Number | Column]
"""The input of a prediction: a table or one row, with columns by position or by name."""

type Json = dict[str, Any]
"""A JSON object."""

type Exact = mpq | RingElement
"""A rational as an ``mpq``, or an irrational or symbolic number as Sage holds it."""

type Selection = Array | list[int] | slice
"""A subset of rows or columns: indices, a mask or a slice."""
