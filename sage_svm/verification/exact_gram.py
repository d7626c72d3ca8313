"""The Gram matrix in exact arithmetic or in Arb balls, over lazily converted rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from types import SimpleNamespace

import numpy as np
import sage.all as sage
from gmpy2 import mpfr, mpq

from sage_svm import limits
from sage_svm.io.arrays import RealArray
from sage_svm.io.containers import is_sparse, to_dense
from sage_svm.io.scalars import find_irrationals, to_exact_array, to_object_array
from sage_svm.kernels.base import Kernel, compute_metric_term
from sage_svm.kernels.compiled_forms import DOT, SQUARED
from sage_svm.kernels.composite import Valuation
from sage_svm.solvers.dual_qp import DualQP, WeightedSample
from sage_svm.solvers.gram_matrix import GramMatrix
from sage_svm.solvers.preprocessing import RowMerge
from sage_svm.utils import progress
from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification.arithmetic import (
    ARB_FUNCTIONS,
    ArbArithmetic,
    Arithmetic,
    RationalArithmetic,
    compute_common_denominator,
    map_elements,
)

_DEFAULT_BALL_PRECISION = 128
_MAX_EAGER_GRAM_ROWS = 300  # a precomputed matrix up to this size is converted by whole rows
_MAX_EAGER_ENTRIES = 5_000  # a data matrix up to this size is converted in full
_CONVERSION_BATCH_ENTRIES = 2**16  # converted between two progress steps
_BLOCK_ENTRIES = 50_000
_MAX_CACHED_ENTRIES = 1_000_000
_QUADRATIC_FORM_BLOCK_ROWS = 32


class ExactTable:
    """A table converted to ``field`` on demand. A Gram matrix denotes its symmetric part."""

    def __init__(self, table: RealArray, field: Arithmetic, is_gram_matrix: bool = False) -> None:
        self._table, self.field, self._is_gram_matrix = table, field, is_gram_matrix
        self._row_cache: dict[int, Array] = {}
        self.column_count = int(table.values.shape[1])

    @classmethod
    def from_elements(cls, X: Array, field: Arithmetic) -> ExactTable:
        """Wrap a matrix ``X`` whose entries are already elements of ``field``."""
        table = cls(RealArray(np.empty((len(X), 0))), field)
        table._row_cache = dict(enumerate(X))
        table.column_count = X.shape[1]
        return table

    def __len__(self) -> int:
        return len(self._table)

    def _convert_entries(self, index: Array | tuple[Array, ...]) -> Array:
        progress.report_step()
        source = self._table.source
        cells = to_exact_array(to_dense((self._table.values if source is None else source)[index]))
        return cells if isinstance(self.field, RationalArithmetic) else self.field.lift(cells)

    def _convert_symmetric_part(self, rows: Array, columns: Array) -> Array:
        block = self._convert_entries(np.ix_(rows, columns))
        return (block + self._convert_entries(np.ix_(columns, rows)).T) / 2

    def get_rows(self, rows: Array) -> Array:
        """Return the full ``rows``, converting those that are not cached."""
        limits.EXACT_ENTRIES.check(len(rows) * self.column_count)
        missing = np.array(sorted(set(rows.tolist()) - self._row_cache.keys()), int)
        step = 1 + _CONVERSION_BATCH_ENTRIES // self.column_count
        for batch in (missing[start : start + step] for start in range(0, len(missing), step)):
            converted = (
                self._convert_symmetric_part(batch, np.arange(self.column_count))
                if self._is_gram_matrix
                else self._convert_entries(batch)
            )
            self._row_cache.update(zip(batch.tolist(), converted, strict=True))
        if not len(rows):
            return np.empty((0, self.column_count), object)
        return np.stack([self._row_cache[row] for row in rows.tolist()])

    def get_gram_block(self, rows: Array, columns: Array) -> Array:
        """Return a submatrix of a precomputed Gram matrix."""
        is_cached = self._row_cache.keys() >= set(rows.tolist())
        if is_cached or self.column_count <= _MAX_EAGER_GRAM_ROWS:
            return self.get_rows(rows)[:, columns]
        return self._convert_symmetric_part(rows, columns)

    def label_duplicates(self, rows: Array) -> Array:
        """Label ``rows`` so that equal labels imply equal rows; the converse usually holds."""
        values, source = self._table.values, self._table.source
        can_compare_floats = source is None or source.dtype == np.float32
        if self._is_gram_matrix:
            if len(rows) <= _MAX_EAGER_GRAM_ROWS:
                can_compare_floats = False
            elif is_sparse(values) or not (can_compare_floats and np.array_equal(values, values.T)):
                return np.arange(len(rows))  # converting the rows would be too expensive
        sample = WeightedSample.create_unweighted(len(rows))
        if can_compare_floats and values.shape[1]:
            return RowMerge.from_float_rows(values[rows], sample).merged_index
        return RowMerge.from_exact_rows(self.get_rows(rows), sample).merged_index


@dataclass(frozen=True, eq=False)
class ExactGram(GramMatrix):
    """The Gram matrix of the given ``rows`` of ``table``, in exact numbers or in Arb balls."""

    kernel: Kernel
    table: ExactTable
    arithmetic: Arithmetic
    rows: Array
    shift: Scalar = 0

    @classmethod
    def from_table(cls, kernel: Kernel, table: ExactTable, shift: Scalar = 0) -> ExactGram:
        """Return the matrix in the field of ``table`` for a rational kernel, else in Arb balls."""
        if kernel.has_coordinates:
            kernel.require_formula()
        arithmetic = table.field if kernel.is_rational else ArbArithmetic(_DEFAULT_BALL_PRECISION)
        return cls(kernel, table, arithmetic, np.arange(len(table)), shift)

    def __len__(self) -> int:
        return len(self.rows)

    def select_rows(self, rows: Array) -> ExactGram:
        """Return the principal submatrix on ``rows``."""
        return replace(self, rows=self.rows[rows])

    def to_arb_balls(self, precision: int) -> ExactGram:
        """Return the same matrix, evaluated in Arb balls with ``precision`` bits."""
        return replace(self, arithmetic=ArbArithmetic(precision))

    # Data rows

    @cached_property
    def X(self) -> Array:
        """Return all data rows. For a precomputed kernel they have every column of the table."""
        return self.table.get_rows(self.rows)

    def _get_points(self, rows: Array) -> Array:
        """Return ``X[rows]`` without converting the other rows, unless ``X`` is small."""
        if len(self) * self.table.column_count <= _MAX_EAGER_ENTRIES or "X" in vars(self):
            return self.X[rows]
        return self.table.get_rows(self.rows[rows])

    def get_support_vectors(self, rows: Array) -> Array:
        """Return ``rows`` as support vectors: coordinates, or indices for a precomputed kernel."""
        return self._get_points(rows) if self.kernel.has_coordinates else self.rows[rows, None]

    def find_representatives(self) -> Array:
        """Return, for each row, the index of the first row that equals it."""
        _, first, inverse = np.unique(self.table.label_duplicates(self.rows), True, True)
        return first[inverse]

    # Kernel values

    def compute_block(self, rows: Array, columns: Array) -> Array:
        if self.kernel.has_coordinates:
            return self.evaluate_cross_block(self._get_points(rows), columns)
        limits.EXACT_KERNEL.check(len(rows) * len(columns))
        return self.arithmetic.lift(self.table.get_gram_block(self.rows[rows], self.rows[columns]))

    def evaluate_cross_block(self, A: Array, columns: Array) -> Array:
        """Return the kernel values between the exact points ``A`` and ``X[columns]``."""
        limits.EXACT_KERNEL.check(len(A) * len(columns))
        progress.report_step()
        kernel, B = self.kernel, self.get_support_vectors(columns)
        if not kernel.has_coordinates:
            return self.arithmetic.lift(kernel.block(A, B))
        return np.asarray(self._make_valuation().compute_values(kernel, A, B))

    def compute_diagonal(self, A: Array | None = None) -> Array:
        """Return ``K(x, x)`` for each row of ``A``, which defaults to ``X``."""
        kernel = self.kernel
        if not kernel.has_coordinates:
            return to_object_array(
                self.compute_block(row, row)[0, 0] for row in np.arange(len(self))[:, None]
            )
        if A is None:  # a distance-based kernel needs only the row count
            A = self.X if kernel.metric in (None, DOT) else np.empty((len(self), 0))
        return np.asarray(self._make_valuation().compute_diagonal(kernel, A))

    def _make_valuation(self) -> Valuation[Array]:
        return Valuation(
            self._evaluate_leaf_block,
            self._evaluate_leaf_diagonal,
            self.arithmetic.lift,
            ARB_FUNCTIONS,
        )

    def _evaluate_leaf_block(self, kernel: Kernel, A: Array, B: Array) -> Array:
        """Evaluate a block of a kernel that is not composite."""
        lift = self.arithmetic.lift
        if kernel.metric is None:
            return self._evaluate_formula(kernel, A, B)
        nonzero_columns = np.flatnonzero((A != 0).any(axis=0) | (B != 0).any(axis=0))
        if 0 < len(nonzero_columns) < A.shape[1]:  # encoded objects have mostly zero features
            A, B = A[:, nonzero_columns], B[:, nonzero_columns]
        if all(isinstance(value, mpq) for rows in (A, B) for value in rows.flat):
            denominator = compute_common_denominator(np.concatenate([A, B]))
            numerators = (map_elements(int, rows * denominator) for rows in (A, B))
            metric = _compute_metric(kernel.metric, *numerators)
            scale = lift(mpq(1, denominator**2 if kernel.metric in (DOT, SQUARED) else denominator))
            metric = self.arithmetic.lift_finite(metric) * scale
        else:
            metric = _compute_metric(kernel.metric, lift(A), lift(B))
        return self._evaluate_profile(kernel, metric)

    def _evaluate_leaf_diagonal(self, kernel: Kernel, A: Array) -> Array:
        lift = self.arithmetic.lift
        if kernel.metric is None:
            return to_object_array(
                self._evaluate_formula(kernel, row[None], row[None])[0, 0] for row in A
            )
        if kernel.metric != DOT:
            return np.repeat(self._evaluate_profile(kernel, lift(np.zeros(1, object))), len(A))
        return self._evaluate_profile(kernel, lift((A * A).sum(axis=1)))

    def _evaluate_profile(self, kernel: Kernel, metric: Array) -> Array:
        values = np.asarray(kernel.profile(metric, self.arithmetic.lift, ARB_FUNCTIONS))
        if mpfr not in set(map(type, values.flat)):
            return values
        # gmpy2 rounds `mpq ** mpq` to a float, even for an integer exponent. Sage does not.
        exact_values = (kernel.profile(sage.QQ(t), sage.QQ, ARB_FUNCTIONS) for t in metric.flat)
        return self._lift_kernel_values(kernel, exact_values).reshape(metric.shape)

    def _lift_kernel_values(self, kernel: Kernel, values: Iterable[Scalar]) -> Array:
        """Convert Sage numbers to the arithmetic, or reject a false ``kernel.is_rational``."""
        entries = to_object_array(values)
        try:
            return self.arithmetic.lift_finite(entries)
        except TypeError as error:
            if not kernel.is_rational:
                raise
            raise ValueError(
                f"{type(kernel).__name__} has is_rational=True, but returned a value that is not "
                "an exact rational; set is_rational=False"
            ) from error

    def _evaluate_formula(self, kernel: Kernel, A: Array, B: Array) -> Array:
        """Convert to balls as late as possible, since a ball around 0 has no square root."""
        exact, ring = Arithmetic(), self.arithmetic.ring
        exact.ring = sage.AA if find_irrationals(A, B) else sage.QQ
        library = SimpleNamespace(
            **{name: lambda *t, f=f: f(*map(ring, t)) for name, f in vars(ARB_FUNCTIONS).items()}
        )
        left, right = exact.lift(A), exact.lift(B)
        values = (kernel.formula(a, b, exact.lift, library) for a in left for b in right)
        return self._lift_kernel_values(kernel, values).reshape(len(A), len(B))

    # Products

    def evaluate_expansion(self, A: Array, coefficients: Array) -> Array:
        """Return the decision function without its bias at the exact points ``A``."""
        if self.kernel.is_linear and len(A):
            return self._apply_linear_map(A.dot, self.compute_weights(coefficients))
        return self._multiply_blockwise(self.evaluate_cross_block, A, coefficients)

    def _apply_linear_map(self, multiply: Callable[[Array], Array], vector: Array) -> Array:
        return self.arithmetic.apply_linear_map(multiply, vector)

    def _multiply_kernel_rows(self, rows: Array, coefficients: Array) -> Array:
        return self._multiply_blockwise(self.compute_block, rows, coefficients)

    def multiply_vector(self, coefficients: Array) -> Array:
        if 0 < len(self) * np.count_nonzero(coefficients != 0) <= _MAX_CACHED_ENTRIES:
            return super().multiply_vector(coefficients)
        return self.multiply_shifted_rows(np.arange(len(self)), coefficients)

    def _multiply_blockwise(
        self, evaluate_block: Callable[[Array, Array], Array], rows: Array, coefficients: Array
    ) -> Array:
        support = np.flatnonzero(~(coefficients == 0))
        if not len(support) or not len(rows):
            return self.arithmetic.create_zeros(len(rows))
        limits.EXACT_KERNEL.check(len(rows) * len(support))
        step = max(8, _BLOCK_ENTRIES // len(support))

        def multiply_vector(vector: Array) -> Array:
            batches = (rows[start : start + step] for start in range(0, len(rows), step))
            return np.concatenate([evaluate_block(batch, support).dot(vector) for batch in batches])

        return self._apply_linear_map(multiply_vector, self.arithmetic.lift(coefficients[support]))

    def compute_squared_norm(self, coefficients: Array) -> Scalar:
        """Return the squared norm of w. By symmetry, only half of K is evaluated."""
        if self.kernel.is_linear:
            w = self.compute_weights(coefficients)
            return w.dot(w)
        support, total = np.flatnonzero(~(coefficients == 0)), self.arithmetic.lift(0)
        limits.EXACT_KERNEL.check(len(support) ** 2)
        submatrix, c = self.select_rows(support), self.arithmetic.lift(coefficients[support])
        for start in range(0, len(c), _QUADRATIC_FORM_BLOCK_ROWS):
            rows = np.arange(start, min(start + _QUADRATIC_FORM_BLOCK_ROWS, len(c)))
            triangle_coefficients = np.concatenate([c[:start] * 2, c[rows]])
            total = total + c[rows].dot(submatrix.multiply_rows(rows, triangle_coefficients))
        return total

    def find_independent_variables(self, qp: DualQP) -> list[int]:
        if not len(qp):
            return []
        if self.kernel.is_linear and qp.ridge is None:
            features = self._get_points(qp.row).T
            if self.shift:
                features = np.vstack([features, np.ones(len(qp), object)])
            borders = np.array(qp.get_group_masks(), int).reshape(-1, len(qp)).astype(object)
            return self.arithmetic.find_independent_columns(
                np.vstack([qp.apply_signs(features), borders])
            )
        limits.EXACT_FREE.check(len(qp))
        if qp.ridge is not None and (qp.ridge != 0).all():
            return list(range(len(qp)))
        return super().find_independent_variables(qp)


def _compute_metric(metric: int, A: Array, B: Array) -> Array:
    if metric == DOT:
        return A.dot(B.T)
    if metric == SQUARED:
        return (A * A).sum(axis=1)[:, None] + (B * B).sum(axis=1) + A.dot(B.T * -2)
    return np.asarray(
        sum(compute_metric_term(metric, a[:, None], b) for a, b in zip(A.T, B.T, strict=True))
    )
