r"""
The Gram matrix in float64 balls. It is stored in full only to prove semidefiniteness.

ALGORITHM:

*Products.* Small ones are enclosed entry by entry. Large ones use the compiled loop of
prediction, on a few hundred columns at a time. Its error is bounded a posteriori from the row norms
and the coefficient magnitudes, so the bound requires no kernel evaluation. Each kernel has an
*envelope* `h` with `|K(x, z)| \le h(x) h(z)`; docs/rounding.md derives the terms of the bound.
Gamma must lie between `10^{-100}` and `10^{100}`; then ``SAFETY_FACTOR`` covers the saturation of
the exponential and underflow in its argument.

*Default gamma.* With `N = d \sum_i w_i` and any number `m`, the variance of all entries is
`\sum w_i (x_{ij} - m)^2 / N - (\sum w_i (x_{ij} - m) / N)^2`. For `m` near the mean the second term
is negligible, so there is no cancellation. The standard deviation is a seminorm, so rounding the
entries changes it by at most the root mean square of the rounding errors.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from gmpy2 import mpq

from sage_svm import limits
from sage_svm.io.arrays import RealArray
from sage_svm.io.containers import compute_squared_norms, is_full_range, is_sparse, to_dense
from sage_svm.kernels.base import Kernel, Operand, compute_metric_block
from sage_svm.kernels.compiled_forms import DOT, EXPONENTIAL, MANHATTAN, SQUARED, TANH
from sage_svm.kernels.composite import Valuation
from sage_svm.kernels.evaluation import KernelEvaluator, RowLayout
from sage_svm.kernels.standard import GaussianKernel
from sage_svm.solvers.dual_qp import WeightedSample
from sage_svm.solvers.gram_matrix import GramMatrix
from sage_svm.solvers.preprocessing import RowMerge
from sage_svm.utils import progress
from sage_svm.utils.threads import WorkerPool, limit_blas_threads
from sage_svm.utils.typing import Array, Matrix, Scalar
from sage_svm.verification.arithmetic import FLOAT_BALLS
from sage_svm.verification.ball_linear_algebra import (
    NORM_FLOOR,
    VerifiedCholesky,
    compute_floored_norms,
    count_row_terms,
    enclose_product,
    enclose_transposed_product,
    iter_row_blocks,
)
from sage_svm.verification.float_ball import (
    FLOAT_BALL_FUNCTIONS,
    ROUND_UP,
    SAFETY_FACTOR,
    UNDERFLOW_BOUND,
    FloatBall,
    U,
    UndecidedInFloats,
    bound_exp2_error,
    concatenate_balls,
    require_ieee,
    round_table,
    widen_overflows,
)

_CENTRING_RATIO = 1e4  # a column is centred if |median| exceeds this multiple of the data range
_NUMPY_BLOCK_ENTRIES = 2**14
# Up to these sizes NumPy is faster than loading the compiled loop.
_MAX_NUMPY_ROWS, _MAX_NUMPY_ENTRIES = 500, 250_000
_MIN_CHUNK_COLUMNS = 256  # a chunk has max(this, sqrt(column count)) columns
_OPERATIONS_PER_CALL = 2**28  # multiplications for one batch of rows and one chunk of columns
_MIN_PARALLEL_OPERATIONS = 2**23
_MAGNITUDE_FLOOR = 2.0**-400  # added to each |coefficient|, so that the bound cannot underflow


class BallGram(GramMatrix):
    """The Gram matrix of the given ``rows`` of the table of an evaluator, in float64 balls."""

    arithmetic = FLOAT_BALLS

    def __init__(self, evaluator: BallKernelEvaluator, rows: Array, shift: Scalar = 0) -> None:
        self.evaluator, self.kernel = evaluator, evaluator.kernel
        self.rows, self.shift = rows, shift

    def __len__(self) -> int:
        return len(self.rows)

    def select_rows(self, rows: Array) -> BallGram:
        """Return the principal submatrix on ``rows``; ``self`` if they are all the rows."""
        if is_full_range(rows, len(self)):
            return self
        return BallGram(self.evaluator, self.rows[rows], self.shift)

    def compute_block(self, rows: Array, columns: Array) -> FloatBall:
        return self.evaluator.enclose_block(None, self.rows[rows], self.rows[columns])

    def compute_diagonal(self) -> FloatBall:
        """Enclose the diagonal."""
        table = self.evaluator.table
        if not self.kernel.has_coordinates:
            return enclose_entries(table.diagonal()[self.rows])
        blocks = iter_row_blocks(table, self.rows)
        parts = (enclose_kernel_diagonal(self.kernel, block) for _, block in blocks)
        return concatenate_balls([FloatBall.from_value(np.empty(0)), *parts])

    def compute_weights(self, coefficients: FloatBall) -> FloatBall:
        support, table = np.flatnonzero(~coefficients.is_zero()), self.evaluator.table
        return enclose_transposed_product(table, self.rows[support], coefficients[support])

    def multiply_by_weights(self, rows: Array, w: FloatBall) -> FloatBall:
        return enclose_product(self.evaluator.table, self.rows[rows], w)

    def _multiply_kernel_rows(self, rows: Array, coefficients: FloatBall) -> FloatBall:
        support = np.flatnonzero(~coefficients.is_zero())
        return self.evaluator.multiply_block(
            None, self.rows[rows], self.rows[support], coefficients[support]
        )

    def multiply_vector(self, coefficients: FloatBall) -> FloatBall:
        sums = self.multiply_rows(np.arange(len(self)), coefficients)
        return sums + coefficients.sum() * self.shift

    def enclose_expansion(self, points: RealArray, coefficients: FloatBall) -> FloatBall:
        """Enclose the kernel expansion with ``coefficients`` at new ``points``."""
        support = np.flatnonzero(~coefficients.is_zero())
        X = self.evaluator.round_rows(points)
        return self.evaluator.multiply_block(
            X, np.arange(len(points)), self.rows[support], coefficients[support]
        )

    @cached_property
    def factorisation(self) -> VerifiedCholesky:
        """Return a verified Cholesky factorisation."""
        limits.CHOLESKY.check(len(self))
        return VerifiedCholesky.from_blocks(self.compute_block, self.compute_diagonal().mid)


class BallKernelEvaluator:
    """
    A kernel, whose gamma may be a ball, and a ``table`` of rows rounded to float64.

    For a precomputed kernel, ``table`` is the full matrix and denotes its symmetric part. For a
    distance-based kernel, the rows may be translated by ``-origin``.
    """

    def __init__(self, kernel: Kernel, table: Matrix, origin: Array | None = None) -> None:
        if kernel.has_coordinates and not kernel.has_formula:
            raise UndecidedInFloats
        self.kernel, self.table, self._origin = kernel, table, origin

    @classmethod
    def from_exact_rows(cls, kernel: Kernel, rows: RealArray) -> BallKernelEvaluator:
        """Round ``rows``, first centring columns whose rounding error would dominate distances."""
        X, origin = rows.values, None
        if kernel.metric in (SQUARED, MANHATTAN) and not is_sparse(X):
            subsample = X[:: 1 + len(X) // 64]
            medians = np.median(subsample, axis=0)
            is_centred = np.abs(medians) > _CENTRING_RATIO * np.ptp(subsample, axis=0).max()
            if is_centred.any() and len(X) * is_centred.sum() <= limits.EXACT_ENTRIES.most:
                origin = medians * is_centred
        return cls(kernel, round_table(rows, origin), origin)

    def round_rows(self, rows: RealArray) -> Matrix:
        """Translate and round new ``rows`` in the same way as ``table``."""
        return round_table(rows, self._origin)

    @cached_property
    def _compiled_product(self) -> CompiledBallProduct | None:
        """Return the compiled product if the compiled form is known to be the rounded formula."""
        kernel, gamma = self.kernel, FloatBall.from_value(self.kernel.gamma)
        is_standard = type(kernel).compiled_form.__module__ == GaussianKernel.__module__
        if not (is_standard and 1e-100 < gamma.mid < 1e100 and gamma.rad < 1e-8 * gamma.mid):
            return None
        # The error bound allows for one rounding of coef0.
        coef0 = FloatBall.from_value(getattr(kernel, "coef0", 0))
        max_coef0_radius = (abs(coef0.mid) * U + UNDERFLOW_BOUND) * ROUND_UP**2
        kernel = kernel.with_gamma(float(gamma.mid))
        form = kernel.compiled_form()
        if not (form and form.coef0 == coef0.mid and coef0.rad <= max_coef0_radius):
            return None
        return CompiledBallProduct(kernel, float(gamma.rad / gamma.mid), self.table)

    @cached_property
    def _summands(self) -> list[tuple[Scalar, BallKernelEvaluator]]:
        """Return the weighted terms of a sum kernel, which may each be compiled; else ``[]``."""
        return [
            (weight, BallKernelEvaluator(term, self.table))
            for weight, term in self.kernel.terms()
            if term is not self.kernel
        ]

    def enclose_block(self, X: Matrix | None, rows: Array, columns: Array) -> FloatBall:
        """Enclose ``K(X[rows], table[columns])``. ``X=None`` denotes ``table``."""
        progress.report_step()
        kernel, table = self.kernel, self.table
        if kernel.has_coordinates:
            return enclose_kernel_block(kernel, (table if X is None else X)[rows], table[columns])
        if X is not None:
            return enclose_entries(to_dense(X[np.ix_(rows, columns)]))
        upper = to_dense(table[np.ix_(rows, columns)])
        lower = to_dense(table[np.ix_(columns, rows)]).T
        if np.array_equal(upper, lower):
            return enclose_entries(upper)
        return (enclose_entries(upper) + enclose_entries(lower)) * 0.5

    def multiply_block(
        self, X: Matrix | None, rows: Array, columns: Array, weights: FloatBall
    ) -> FloatBall:
        """Enclose ``enclose_block(X, rows, columns) @ weights``."""
        result = FloatBall.from_value(np.zeros(len(rows)))
        if not (len(columns) and len(rows)):
            return result
        is_large = (
            self.table.shape[0] > _MAX_NUMPY_ROWS or len(rows) * len(columns) > _MAX_NUMPY_ENTRIES
        )
        if is_large and self._summands:
            terms = (
                term.multiply_block(X, rows, columns, weights) * c for c, term in self._summands
            )
            return sum(terms, result)
        if is_large and self._compiled_product:
            return self._compiled_product.multiply_block(X, rows, columns, weights)
        step, magnitudes = max(8, _NUMPY_BLOCK_ENTRIES // len(columns)), weights.bound_magnitudes()
        for start in range(0, len(rows), step):
            K = self.enclose_block(X, rows[start : start + step], columns)
            sums = enclose_product(K.mid, np.arange(len(K)), weights)
            propagated = K.rad @ magnitudes + UNDERFLOW_BOUND
            rad = (sums.rad + propagated) * SAFETY_FACTOR
            result[start : start + step] = widen_overflows(sums.mid, rad)
        return result


# Kernel values


def enclose_kernel_block(kernel: Kernel, A: Matrix, B: Matrix) -> FloatBall:
    """Enclose the kernel value of each row of ``A`` with each row of ``B``."""
    return _evaluate_to_shape((A.shape[0], B.shape[0]), _VALUATION.compute_values, kernel, A, B)


def enclose_kernel_diagonal(kernel: Kernel, X: Matrix) -> FloatBall:
    """Enclose ``K(x, x)`` for each row of ``X``."""
    return _evaluate_to_shape((X.shape[0],), _VALUATION.compute_diagonal, kernel, X)


def enclose_entries(floats: Array) -> FloatBall:
    """Enclose the exact entries of a rounded table, in which a 0 may result from underflow."""
    return FloatBall(floats, np.abs(floats) * U + 2 * UNDERFLOW_BOUND)


def _enclose_leaf_block(kernel: Kernel, A: Matrix, B: Matrix) -> FloatBall:
    """Enclose a block of a kernel that is not composite."""
    shape, metric = (A.shape[0], B.shape[0]), kernel.metric
    if metric is None:
        x = [*map(enclose_entries, to_dense(A).T[:, :, None])]
        z = [*map(enclose_entries, to_dense(B).T[:, None, :])]
        return _evaluate_to_shape(shape, kernel.formula, x, z, *_OPERATIONS)
    a, b = (compute_floored_norms(X, metric == MANHATTAN) for X in (A, B))
    term_count = min(A.shape[1], count_row_terms(A) + count_row_terms(B))
    t = _enclose_metric(metric, compute_metric_block(metric, A, B), a[:, None], b, term_count)
    return _evaluate_to_shape(shape, kernel.profile, t, *_OPERATIONS)


def _enclose_leaf_diagonal(kernel: Kernel, X: Matrix) -> FloatBall:
    if kernel.metric is None:
        x = [*map(enclose_entries, to_dense(X).T)]
        return _evaluate_to_shape((X.shape[0],), kernel.formula, x, x, *_OPERATIONS)
    t = FloatBall.from_value(0)
    if kernel.metric == DOT:
        norms = compute_floored_norms(X)
        t = _enclose_metric(DOT, compute_squared_norms(X), norms, norms, count_row_terms(X))
    return _evaluate_to_shape((X.shape[0],), kernel.profile, t, *_OPERATIONS)


_OPERATIONS = FloatBall.from_value, FLOAT_BALL_FUNCTIONS  # a formula's `number` and `library`
_VALUATION: Valuation[Matrix] = Valuation(_enclose_leaf_block, _enclose_leaf_diagonal, *_OPERATIONS)


def _enclose_metric(metric: int, t: Array, a: Array, b: Array, term_count: int) -> FloatBall:
    """
    Enclose the metric of two exact rows, given its value ``t`` on the rounded rows.

    ``a`` and ``b`` are the norms of the rounded rows. They include ``NORM_FLOOR``, which covers
    underflow.
    """
    if metric == DOT:
        summation, input_rounding = a * b * (term_count * U), a * b * (2 * U)
    else:
        summation, displacement = t * ((term_count + 2) * U), (a + b) * U
        input_rounding = displacement
        if metric != MANHATTAN:
            input_rounding = displacement * (2 * np.sqrt(t + UNDERFLOW_BOUND) + displacement)
    return FloatBall(t, (summation + input_rounding) * SAFETY_FACTOR)


def _evaluate_to_shape(
    shape: tuple[int, ...], formula: Callable[..., Operand], *arguments: object
) -> FloatBall:
    """Evaluate ``formula(*arguments)`` in balls and broadcast the result to ``shape``."""
    try:
        values = FloatBall.from_value(formula(*arguments))
    except (AttributeError, TypeError):  # the formula uses a function that only Arb provides
        raise UndecidedInFloats from None
    if values.shape == shape:
        return values
    return FloatBall(values.mid + np.zeros(shape), values.rad + np.zeros(shape))


# The compiled product


class _NormedRows:
    """Rows in the layout of the compiled loop, with their norms in the kernel's metric."""

    def __init__(self, layout: RowLayout, metric: int) -> None:
        self.layout = layout
        self.norms = compute_floored_norms(layout.X, metric == MANHATTAN)
        self.term_count = count_row_terms(layout.X)


class CompiledBallProduct:
    """Compiled kernel matrix-vector products. ``gamma_error`` bounds gamma's relative error."""

    def __init__(self, kernel: Kernel, gamma_error: float, table: Matrix) -> None:
        self._evaluator = KernelEvaluator(kernel, RowLayout.from_compacted(table))
        assert self._evaluator.form
        self._form, self._gamma_error = self._evaluator.form, gamma_error

    @cached_property
    def _table(self) -> _NormedRows:
        return _NormedRows(self._evaluator.column_layout, self._form.metric)

    @cached_property
    def _representatives(self) -> Array | None:
        """Return the index of the first equal row for each row, if over 5% are duplicates."""
        X = self._evaluator.column_layout.X
        merge = RowMerge.from_float_rows(X, WeightedSample.create_unweighted(X.shape[0]))
        return (
            merge.representatives[merge.merged_index]
            if len(merge.representatives) < 0.95 * X.shape[0]
            else None
        )

    def multiply_block(
        self, X: Matrix | None, rows: Array, columns: Array, weights: FloatBall
    ) -> FloatBall:
        """Enclose ``K(X[rows], table[columns]) @ weights``. ``X=None`` denotes the table."""
        if X is None and (representatives := self._representatives) is not None:
            rows, row_inverse = _find_unique(representatives[rows], len(representatives))
            columns, column_inverse = _find_unique(representatives[columns], len(representatives))
            weights = _sum_by_group(weights, column_inverse)
            return self._enclose_product(self._table, rows, columns, weights)[row_inverse]
        points = self._table if X is None else _NormedRows(RowLayout(X), self._form.metric)
        return self._enclose_product(points, rows, columns, weights)

    def _enclose_product(
        self, points: _NormedRows, rows: Array, columns: Array, weights: FloatBall
    ) -> FloatBall:
        is_summed = np.abs(weights.mid) > weights.rad  # the others contribute only to the radius
        mid, rounding_count = self._compute_product(
            points.layout, rows, columns[is_summed], weights.mid[is_summed]
        )

        magnitudes = np.abs(weights.mid) * is_summed + _MAGNITUDE_FLOOR
        x, z = points.norms[rows], self._table.norms[columns]
        summation = magnitudes * (rounding_count * U)
        omitted = np.abs(weights.mid) * ~is_summed
        weight_errors = self._compute_envelope(x) * (
            self._compute_envelope(z) @ (summation + weights.rad + omitted)
        )
        kernel_errors = self._bound_kernel_errors(x, z, magnitudes, points.term_count)
        rad = (weight_errors + kernel_errors + UNDERFLOW_BOUND) * SAFETY_FACTOR
        return widen_overflows(mid, rad)

    def _compute_product(
        self, layout: RowLayout, rows: Array, columns: Array, weights: Array
    ) -> tuple[Array, int]:
        """Return the float64 product, and the maximum number of roundings of a term in it."""
        sums, chunk_size = np.zeros(len(rows)), max(_MIN_CHUNK_COLUMNS, math.isqrt(len(columns)))
        chunks = [slice(start, start + chunk_size) for start in range(0, len(columns), chunk_size)]
        if not chunks:
            return sums, 0
        entry_cost = self._evaluator.column_layout.entries + 12
        is_parallel = len(rows) * len(columns) * entry_cost > _MIN_PARALLEL_OPERATIONS
        with (
            WorkerPool(None if is_parallel else 1) as pool,
            limit_blas_threads() if self._evaluator.uses_blas else contextlib.nullcontext(),
        ):
            max_batch_rows = int(_OPERATIONS_PER_CALL / (chunk_size * entry_cost))
            step = min(max_batch_rows, len(rows) // pool.size) // 64 * 64 + 64

            def accumulate_batch(start: int) -> None:
                require_ieee()
                batch = slice(start, start + step)
                for chunk in chunks:
                    pool.raise_if_cancelled()
                    progress.report_step(start / len(rows))
                    partial_sums = self._evaluator.compute_sums(
                        layout, rows[batch], columns[chunk], weights[chunk], pool
                    )
                    with np.errstate(all="ignore"):
                        sums[batch] += partial_sums[0]

            pool.map(accumulate_batch, range(0, len(rows), step))
        return sums, min(chunk_size, len(columns)) + len(chunks) - 1

    def _compute_envelope(self, norms: Array) -> Array:
        """Return h: the Cauchy-Schwarz bound for a polynomial kernel, and 1 for the others."""
        form = self._form
        if form.profile in (EXPONENTIAL, TANH):
            return np.ones(len(norms))
        base = np.sqrt(form.gamma * norms * norms + abs(form.coef0)) + NORM_FLOOR
        return (FloatBall.from_value(base) ** form.degree).upper() + NORM_FLOOR

    def _bound_kernel_errors(self, x: Array, z: Array, magnitudes: Array, term_count: int) -> Array:
        """Bound ``abs(error of K) @ magnitudes``, given row norms ``x`` and column norms ``z``."""
        form, total = self._form, magnitudes.sum()
        if form.profile == EXPONENTIAL:
            return self._bound_exponential_errors(x, z, magnitudes, term_count)
        # Relative to the magnitudes of its terms, gamma * x.z + coef0 has the roundings of the sum,
        # two for the input rows, three for the parameters, and up to three in the profile.
        rounding = (self._table.term_count + 8) * U
        argument_error = rounding + self._gamma_error
        if form.profile != TANH:
            row_errors = form.degree * argument_error * self._compute_envelope(x)
            return row_errors * (self._compute_envelope(z) @ magnitudes)
        argument_bound = form.gamma * x * (z @ magnitudes) + abs(form.coef0) * total
        quotient_error = bound_exp2_error() + 5 * U
        return argument_error * argument_bound + quotient_error * total

    def _bound_exponential_errors(
        self, x: Array, z: Array, magnitudes: Array, term_count: int
    ) -> Array:
        """Use that a relative error e in the exponent changes the value by less than e / 2."""
        gamma, total, is_squared = self._form.gamma, magnitudes.sum(), self._form.metric == SQUARED
        if self._evaluator.column_layout.sparse:
            term_count += self._table.term_count
        else:  # a sparse row is densified, so every feature adds a term
            term_count = self._table.term_count
        # Roundings: the sum, three for a squared difference, two for the input rows, and three for
        # gamma / log 2.
        rounding = (term_count + 8) * U
        exponent = (rounding + self._gamma_error) / 2 * total
        polynomial = bound_exp2_error() * total
        # Rounding the rows perturbs their distance, of which the kernel is a Lipschitz function.
        lipschitz = math.sqrt(gamma) if is_squared else gamma
        input_rounding = lipschitz * 2 * U * np.minimum(x * total, z @ magnitudes)
        cancellation = 0.0
        if self._evaluator.uses_norm_expansion():
            power = 2 if is_squared else 1
            cancellation = gamma * rounding * 2 * (x**power * total + z**power @ magnitudes)
        return exponent + polynomial + input_rounding + cancellation


def _find_unique(indices: Array, size: int) -> tuple[Array, Array]:
    """Return ``np.unique(indices, return_inverse=True)`` in linear time, for indices < size."""
    is_present = np.zeros(size, bool)
    is_present[indices] = True
    return np.flatnonzero(is_present), np.cumsum(is_present)[indices] - 1


def _sum_by_group(weights: FloatBall, groups: Array) -> FloatBall:
    """Enclose the sum of ``weights`` for each value in ``groups``."""
    counts, magnitudes = np.bincount(groups), np.bincount(groups, np.abs(weights.mid))
    rounding = magnitudes * ((counts - 1) * U)
    rad = (np.bincount(groups, weights.rad) + rounding) * SAFETY_FACTOR
    return FloatBall(np.bincount(groups, weights.mid), rad)


# gamma='scale'


def fit_gamma_enclosure(kernel: Kernel, X: Matrix, weights: FloatBall) -> Kernel:
    """Return ``kernel`` with ``gamma='scale'`` replaced by a ball around its exact value."""
    if type(kernel).fitted is not Kernel.fitted:
        raise UndecidedInFloats
    total_variance = _enclose_standard_deviation(X, weights) ** 2 * X.shape[1]
    if not 0 < total_variance.rad < 1e-9 * total_variance.mid:
        raise UndecidedInFloats
    lower, upper = (
        FloatBall.from_value(kernel.gamma_for(mpq(float(bound))))
        for bound in (total_variance.upper(), total_variance.lower())
    )
    return kernel.with_gamma(FloatBall.from_bounds(lower.lower(), upper.upper()))


def _enclose_standard_deviation(X: Matrix, weights: FloatBall) -> FloatBall:
    n, d = X.shape
    m = 0.0 if is_sparse(X) else float(weights.mid @ (X @ np.ones(d)) / (weights.mid.sum() * d))
    squares, sums = np.empty((2, n))
    for batch, block in iter_row_blocks(X, np.arange(n)):
        centred = block - m if m else block
        squares[batch], sums[batch] = compute_squared_norms(centred), centred @ np.ones(d)
    term_count = count_row_terms(X)
    error, total_weight = (term_count + 2) * U * SAFETY_FACTOR, weights.sum() * d
    row_squares = FloatBall(squares, squares * error + UNDERFLOW_BOUND)
    row_sums = FloatBall(sums, (np.sqrt(term_count * squares) + term_count * NORM_FLOOR) * error)
    second_moment = row_squares.dot(weights) / total_weight
    deviation = (second_moment - (row_sums.dot(weights) / total_weight) ** 2).sqrt()
    input_rounding = (second_moment.sqrt().upper() + abs(m)) * U + UNDERFLOW_BOUND
    return FloatBall(deviation.mid, (deviation.rad + input_rounding) * SAFETY_FACTOR)
