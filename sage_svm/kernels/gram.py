"""
The Gram matrix of the training rows, as the floating-point solvers use it.

:class:`TrainingGram` computes values on demand. For expensive kernels it keeps recently used
columns in a :class:`KernelColumnCache`, which all the subproblems of a data set share. If the
matrix is precomputed, or small enough to store, it reads from a :class:`DenseKernelMatrix`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from sage_svm.errors import ConvergenceError
from sage_svm.io.containers import is_full_range, is_sparse, to_dense
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.compiled_forms import DOT
from sage_svm.kernels.evaluation import KernelEvaluator, RowLayout, create_evaluator
from sage_svm.utils.threads import WorkerPool
from sage_svm.utils.typing import Array, Matrix

CACHE_BATCH_COLUMNS = 256
"""The maximum number of columns fetched at once, and so the minimum capacity of a cache."""

type FillFunction = Callable[[Array, Array, Array], None]

_MIN_PARALLEL_VALUES = 2**20  # smaller sums run on one thread
_MAX_TASK_COLUMNS = 512  # columns per parallel task, at most
_STRIP_ROWS = 32  # rows in a strip are a multiple of this, and at most eight times it

# Thresholds on RowLayout.cost. From the first, reading a cached value is faster than computing it.
# From the second, storing the full matrix can be, since each pair is then computed only once.
_MIN_CACHED_COST = 128
MIN_DENSE_MATRIX_COST = 64
_MAX_ROWS_PER_FEATURE = 16
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_PANEL_ROWS = 256
_PIVOT_RATIO = 0.01  # of the largest residual; smaller pivots would magnify rounding


class _CacheSegment:
    """An LRU cache of kernel columns, restricted to the rows ``start:stop`` of one class."""

    def __init__(self, start: int, stop: int, size: int, capacity: int, dtype: DTypeLike) -> None:
        self.start, self.stop = start, stop
        self.lines = np.empty((capacity, stop - start), dtype)  # pages are committed on use
        self.slots = np.full(size + 1, -1, np.int32)
        self.slot_owners, self.last_used = np.full(capacity, size), np.zeros(capacity, np.int64)
        self.clock = 0

    def compute_sums(
        self, rows: Array, columns: Array, weights: Array, fill: FillFunction
    ) -> Array:
        """Return the weighted sums at ``rows`` of this class, caching missing lines if useful."""
        from sage_svm.kernels.compiled_loops import add_weighted_rows, store_transposed

        self.clock += 1
        slots = self.slots[columns].astype(np.int64)
        is_cached, size = slots >= 0, self.stop - self.start
        self.last_used[slots[is_cached]] = self.clock
        missing, inverse = np.unique(columns[~is_cached], return_inverse=True)
        total, uncached_sums = np.zeros(size), 0.0
        if len(missing):
            # After shrinking, too few rows may remain to justify computing a full cache line.
            should_cache = 3 * len(rows) > size
            target_rows = np.arange(self.start, self.stop) if should_cache else rows
            new_values = np.empty((len(target_rows), len(missing)), self.lines.dtype)
            fill(missing, target_rows, new_values)
            if should_cache:
                evicted = np.argsort(self.last_used, kind="stable")[: len(missing)]
                self.slots[self.slot_owners[evicted]] = -1
                store_transposed(self.lines, evicted, new_values)
                self.slots[missing] = evicted
                self.slot_owners[evicted], self.last_used[evicted] = missing, self.clock
                slots[~is_cached] = evicted[inverse]
            else:
                missing_weights = np.bincount(inverse, weights[~is_cached])
                uncached_sums = np.einsum("ij,j->i", new_values, missing_weights)
                slots, weights = slots[is_cached], weights[is_cached]
        add_weighted_rows(self.lines, slots, weights, total)
        return total[rows - self.start] + uncached_sums


def compute_cache_capacity(max_bytes: int, bounds: Array, dtype: DTypeLike) -> int:
    """Return the number of columns that ``max_bytes`` can cache, or 0 if one batch does not fit."""
    row_count = int(bounds[-1])
    overhead = 4 * row_count * (len(bounds) + 2 * CACHE_BATCH_COLUMNS)  # indices and fill buffers
    line_bytes = row_count * np.dtype(dtype).itemsize + 16 * len(bounds)
    capacity = min(row_count, (max_bytes - overhead) // line_bytes)
    return capacity if capacity >= min(row_count, CACHE_BATCH_COLUMNS) else 0


class KernelColumnCache:
    """
    An LRU cache of columns of the Gram matrix, split into segments at the class boundaries.

    A pair of classes computes only its own two segments of a column, and reuses a segment that an
    earlier pair has computed. ``blas_limit`` is held while the segments call ``fill`` in parallel.
    """

    def __init__(
        self,
        capacity: int,
        bounds: Array,
        dtype: DTypeLike,
        fill: FillFunction,
        pool: WorkerPool,
        blas_limit: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.bounds, self.dtype, self._fill, self._pool = bounds, dtype, fill, pool
        self._blas_limit = blas_limit
        self.segments = [
            _CacheSegment(start, stop, bounds[-1], capacity, dtype)
            for start, stop in itertools.pairwise(bounds)
        ]

    def compute_sums(self, rows: Array, columns: Array, weights: Array) -> Array:
        """Return the submatrix at ``rows`` and ``columns``, times ``weights``."""
        out = np.empty(len(rows))
        segment_indices = np.searchsorted(self.bounds, rows, side="right") - 1

        def sum_segment(segment_index: int) -> None:
            positions = np.flatnonzero(segment_indices == segment_index)
            segment = self.segments[segment_index]
            total = np.zeros(len(positions))
            for start in range(0, len(columns), CACHE_BATCH_COLUMNS):
                self._pool.raise_if_cancelled()
                batch = slice(start, start + CACHE_BATCH_COLUMNS)
                total += segment.compute_sums(
                    rows[positions], columns[batch], weights[batch], self._fill
                )
            out[positions] = total

        with self._blas_limit():
            self._pool.map(sum_segment, np.flatnonzero(np.bincount(segment_indices)).tolist())
        return out


class DenseKernelMatrix:
    """The submatrix of a stored symmetric ``K`` at the rows and columns ``index``."""

    def __init__(self, K: Array, index: Array) -> None:
        self.K, self.index = K, index

    @classmethod
    def from_evaluator(cls, evaluator: KernelEvaluator, pool: WorkerPool) -> DenseKernelMatrix:
        """Compute the lower triangle for the evaluator's points in strips, and mirror it."""
        from sage_svm.kernels.compiled_loops import copy_lower_to_upper

        layout = evaluator.column_layout
        size = layout.X.shape[0]
        K, all_rows = np.empty((size, size)), np.arange(size)
        step = _STRIP_ROWS * min(1 + size // (16 * _STRIP_ROWS), 8)

        def fill_strip(left: int) -> None:
            right = min(left + step, size)
            evaluator.fill_values(
                layout, all_rows[left:right], all_rows[left:], K[left:], workers, left
            )
            copy_lower_to_upper(K, left, right)

        workers = pool if pool.should_parallelize(size * size * layout.cost / 2) else WorkerPool(1)
        with evaluator.acquire_blas_limit():
            workers.map(fill_strip, range(0, size, step))
        return cls(K, all_rows)

    def fill_block(self, rows: Array, columns: Array, out: Array) -> None:
        """Fill ``out[j, i]`` with the value at ``columns[j]`` and ``rows[i]``."""
        from sage_svm.kernels.compiled_loops import gather_submatrix

        gather_submatrix(self.K, self.index[columns], self.index[rows], out)

    def compute_sums(self, rows: Array, columns: Array, weights: Array, pool: WorkerPool) -> Array:
        """Return the submatrix at ``rows`` and ``columns``, times ``weights``."""
        from sage_svm.kernels.compiled_loops import add_weighted_rows, add_weighted_submatrix

        K, rows, columns = self.K, self.index[rows], self.index[columns]
        use_full_rows = 3 * len(rows) > len(K)  # then adding full rows of the symmetric K is faster

        def sum_batch(batch: slice) -> Array:
            total = np.zeros(len(K) if use_full_rows else len(rows))
            if use_full_rows:
                add_weighted_rows(K, columns[batch], weights[batch], total)
                return total[rows]
            add_weighted_submatrix(K, columns[batch], rows, weights[batch], total)
            return total

        if len(rows) * len(columns) < _MIN_PARALLEL_VALUES:
            return sum_batch(slice(None))
        step = min(_MAX_TASK_COLUMNS, -(-len(columns) // 2))
        batches = [slice(start, start + step) for start in range(0, len(columns), step)]
        return np.sum(pool.map(sum_batch, batches), axis=0)


class TrainingGram:
    """
    The kernel values among the training rows ``X``, plus the constant ``shift``.

    With a precomputed kernel, ``X`` is the full matrix and ``columns`` holds the indices of the
    training rows in it. ``segments`` holds the row indices of the class boundaries.
    """

    def __init__(
        self,
        kernel: Kernel,
        X: Matrix,
        pool: WorkerPool,
        *,
        is_compiled: bool = True,
        columns: Array | None = None,
        segments: Array | None = None,
        cache_bytes: int = 0,
        shift: float = 0.0,
    ) -> None:
        self.kernel, self.X, self.pool, self._precomputed_indices = kernel, X, pool, columns
        self.is_compiled, self.cache_bytes, self.shift = is_compiled, cache_bytes, shift
        diagonal = kernel.diagonal(X)
        if columns is not None:
            diagonal = diagonal[columns]
        self.diagonal = diagonal + shift if shift else diagonal
        self.size = len(self.diagonal)
        self.segments = np.array([0, self.size]) if segments is None else segments
        self.max_diagonal = float(np.abs(self.diagonal).max())
        if not self.max_diagonal < 1e150:
            raise ConvergenceError(
                "the kernel's values overflow double precision; scale the features, "
                "or use solve(exact=True)"
            )

    @cached_property
    def should_store_matrix(self) -> bool:
        """Return whether the full matrix fits in the cache and a solver would need most of it."""
        # With few rows per feature most rows are support vectors, and each pair of classes has
        # different ones.
        (row_count, feature_count), class_count = self.X.shape, len(self.segments) - 1
        max_rows = _MAX_ROWS_PER_FEATURE * feature_count * class_count
        if self.kernel.compiled_form() is None:  # then there is no fast float32 alternative
            max_rows *= 3
        if row_count > max_rows or 8 * row_count**2 > self.cache_bytes:
            return False
        layout, evaluator = self._evaluators
        return evaluator.is_compiled and layout.cost >= MIN_DENSE_MATRIX_COST

    @cached_property
    def dense_matrix(self) -> DenseKernelMatrix | None:
        """Return the full matrix if it is precomputed or should be stored, else ``None``."""
        if self._precomputed_indices is not None:
            is_readable = self.is_compiled and not is_sparse(self.X)
            return DenseKernelMatrix(self.X, self._precomputed_indices) if is_readable else None
        if not self.should_store_matrix:
            return None
        return DenseKernelMatrix.from_evaluator(self._evaluators[1], self.pool)

    @cached_property
    def _evaluators(self) -> tuple[RowLayout, KernelEvaluator]:
        if self._precomputed_indices is not None:
            column_layout = RowLayout(self._precomputed_indices[:, None])
            return RowLayout(self.X), KernelEvaluator(self.kernel, column_layout)
        layout = RowLayout.from_compacted(self.X) if self.is_compiled else RowLayout(self.X)
        return layout, create_evaluator(self.kernel, layout, self.is_compiled)

    @cached_property
    def _float32_evaluators(self) -> tuple[RowLayout, KernelEvaluator]:
        """Return the float32 layout and evaluator; centred if the kernel is shift-invariant."""
        layout, evaluator = self._evaluators
        if self.kernel.metric == DOT or layout.sparse:
            return layout, evaluator
        X, centred = self.X, np.empty(self.X.shape, np.float32)
        mean, step = X[:: 1 + len(X) // 512].mean(axis=0), 1 + 2**21 // X.shape[1]

        def centre_batch(start: int) -> None:
            with np.errstate(over="ignore"):
                batch = slice(start, start + step)
                np.subtract(X[batch], mean, out=centred[batch], casting="same_kind")

        self.pool.map(centre_batch, range(0, len(X), step))
        return RowLayout(centred), KernelEvaluator(self.kernel, RowLayout(centred))

    @cached_property
    def float32_error(self) -> float:
        """Estimate the absolute error of a float32 value; infinity if float32 is unavailable."""
        if (
            self.dense_matrix
            or not self._evaluators[1].form
            or not 1e-15 < self.max_diagonal < 1e15
        ):
            return np.inf
        layout, gamma = self._float32_evaluators[0], float(self.kernel.gamma)
        entries = layout.X.data if is_sparse(layout.X) else layout.X
        max_entry = float(max(entries.max(initial=0), -entries.min(initial=0)))
        if not (1e-9 < max_entry < 1e9 and 1e-18 < gamma < 1e18):
            return np.inf
        if self.kernel.metric == DOT:
            return _FLOAT32_EPSILON * self.max_diagonal * self.kernel.degree
        return _FLOAT32_EPSILON * (self.max_diagonal + max_entry * max(gamma, gamma**0.5))

    @cached_property
    def is_costly(self) -> bool:
        """Return whether computing a value is slower than reading a cached one."""
        if self.dense_matrix:
            return False
        layout, evaluator = self._evaluators
        is_cheap = evaluator.is_compiled and layout.cost < _MIN_CACHED_COST
        return not is_cheap and self._precomputed_indices is None

    @cached_property
    def cache(self) -> KernelColumnCache | None:
        """Return the column cache if the kernel is expensive enough to need one, else ``None``."""
        if self.kernel.is_linear or not self.is_costly:  # a linear kernel uses w instead
            return None
        evaluator = self._evaluators[1]
        dtype = np.float32 if evaluator.form else np.float64
        capacity = compute_cache_capacity(self.cache_bytes, self.segments, dtype)
        if not capacity:
            return None
        fill, blas_limit = self._fill_block, evaluator.acquire_blas_limit
        return KernelColumnCache(capacity, self.segments, dtype, fill, self.pool, blas_limit)

    def _select_evaluators(self, dtype: DTypeLike) -> tuple[RowLayout, KernelEvaluator]:
        return self._float32_evaluators if dtype == np.float32 else self._evaluators

    def _map_rows(self, rows: Array) -> Array:
        return rows if self._precomputed_indices is None else self._precomputed_indices[rows]

    def _fill_block(self, rows: Array, columns: Array, out: Array) -> None:
        if self.dense_matrix:
            self.dense_matrix.fill_block(rows, columns, out)
        else:
            layout, evaluator = self._select_evaluators(out.dtype)
            evaluator.fill_values(layout, self._map_rows(rows), columns, out, self.pool)
        if self.shift:
            out[:, : len(rows)] += self.shift

    def get_cache(self, dtype: DTypeLike) -> KernelColumnCache | None:
        """Return the column cache if there is one with this ``dtype``, else ``None``."""
        return self.cache if self.cache and self.cache.dtype == dtype else None

    def compute_block(
        self, rows: Array, columns: Array, dtype: DTypeLike = float, multiple: int = 1
    ) -> Array:
        """Return the transposed block, with ``rows`` zero-padded to a multiple of ``multiple``."""
        out = np.empty((len(columns), -(-len(rows) // multiple) * multiple), dtype)
        out[:, len(rows) :] = 0
        self._fill_block(rows, columns, out)
        return out

    def compute_sums(
        self, rows: Array, columns: Array, weights: Array, dtype: DTypeLike = float
    ) -> Array:
        """Return the submatrix at ``rows`` and ``columns``, times ``weights``."""
        if self.dense_matrix:
            sums = self.dense_matrix.compute_sums(rows, columns, weights, self.pool)
        elif self.kernel.is_linear and self.is_costly:
            X, w = self.X, self.X[columns].T @ weights
            sums = (X @ w)[rows] if 4 * len(rows) > self.size else X[rows] @ w
        else:
            layout, evaluator = self._select_evaluators(dtype)
            rows = self._map_rows(rows)
            sums = evaluator.compute_sums(layout, rows, columns, weights, self.pool, dtype)[0]
        return sums + self.shift * weights.sum() if self.shift else sums

    def factor_low_rank(self, rows: Array, max_rank: int) -> Array | None:
        """
        Return ``L`` with ``L @ L.T`` the Gram matrix of ``rows``; ``None`` above ``max_rank``.

        This is pivoted Cholesky factorisation. The pivots are chosen a panel at a time, among the
        rows with the largest residuals, so that the other rows are updated by matrix products.
        """
        from scipy.linalg import lapack, solve_triangular

        if max_rank >= len(rows):
            return _factor_dense(self.compute_block(rows, rows))
        sample_size = max_rank + _PANEL_ROWS
        sample = rows[:: max(1, len(rows) // sample_size)][:sample_size].copy()
        if _factor_dense(self.compute_block(sample, sample)).shape[1] > max_rank:
            return None
        residuals, L, rank = self.diagonal[rows].copy(), np.empty((max_rank, len(rows))), 0
        noise_floor = 4 * np.finfo(float).eps * self.diagonal[rows]
        while True:
            self.pool.raise_if_cancelled()
            noise = noise_floor * (1 + rank) ** 0.5
            significant_residuals = np.where(residuals > noise, residuals, 0)
            min_pivot = significant_residuals.max() * _PIVOT_RATIO
            if min_pivot == 0:
                return L[:rank].T
            if rank == max_rank:
                return None
            panel = np.argsort(-significant_residuals, kind="stable")[:_PANEL_ROWS]
            panel = panel[significant_residuals[panel] > min_pivot]
            schur = self.compute_block(rows[panel], rows[panel])
            schur -= L[:rank, panel].T @ L[:rank, panel]
            np.fill_diagonal(schur, residuals[panel])
            tolerance = max(min_pivot, noise[panel].min())
            R, order, count, _ = lapack.dpstrf(schur, tol=tolerance, lower=True)
            count = min(count, max_rank - rank)
            pivots = panel[order[:count] - 1]
            columns = self.compute_block(rows[pivots], rows).T - L[:rank, pivots].T @ L[:rank]
            new_columns = solve_triangular(
                R[:count, :count], columns, lower=True, check_finite=False
            )
            L[rank : rank + count], rank = new_columns, rank + count
            residuals -= np.einsum("ij,ij->j", new_columns, new_columns)
            residuals[pivots] = 0

    def get_feature_rows(self, rows: Array) -> Matrix:
        """Return ``X[rows]`` for a linear kernel, converted to dense if it is small."""
        X = self.X if is_full_range(rows, self.size) else self.X[rows]
        return to_dense(X) if is_sparse(X) and X.shape[0] * X.shape[1] < 2**16 else X


def _factor_dense(K: Array) -> Array:
    """Factor ``K`` with LAPACK, scaled to a unit diagonal so that all rows are equally accurate."""
    from scipy.linalg import lapack

    norms = np.sqrt(np.where(K.diagonal() > 0, K.diagonal(), 1))
    K /= np.outer(norms, norms)
    noise_floor = 4 * np.finfo(float).eps * len(K) ** 0.5
    L, order, rank, _ = lapack.dpstrf(K.T, tol=noise_floor, lower=True, overwrite_a=True)
    return np.tril(L[:, :rank])[np.argsort(order)] * norms[:, None]
