r"""
Kernel values and kernel matrix-vector products, computed by the fastest accurate backend.

:func:`create_evaluator` is the entry point. The backends are the compiled loop of
:mod:`sage_svm.kernels.compiled_loops`, BLAS for wide dense rows, and NumPy for kernels without a
compiled form. A composite kernel combines the compiled values of its parts.

The kernel matrix has a row for each point x at which a function is evaluated, and a column for each
point z, such as a support vector, at which it has a term. Blocks are stored column by column.

ALGORITHM:

The BLAS backend expands a squared distance as `\|x\|^2 + \|z\|^2 - 2 x \cdot z`. The rounding error
of that grows with the norms, so it is used only where gamma times the squared norms is small. Tiles
have a fixed size and BLAS runs on one thread in each, so that no value depends on the number of
threads.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from sage_svm.io.containers import (
    compress_if_sparse,
    compute_squared_norms,
    get_csr_arrays,
    is_sparse,
    to_dense,
)
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.compiled_forms import AFFINE, DOT, SQUARED, CompiledForm
from sage_svm.kernels.composite import Composite, Valuation
from sage_svm.utils.threads import WorkerPool, limit_blas_threads
from sage_svm.utils.typing import Array, Matrix

_MIN_BLAS_FEATURES = 64
_BLAS_TILE_ROWS = 384
_TILE_PADDING = 64  # a multiple of every SIMD width

type _RowArrays = tuple[Array, Array, Array, Array]

_NO_INDICES, _NO_REALS = np.empty(0, np.int64), np.empty(0)
_MAX_WORK_PER_CALL = 2**31  # multiplications per compiled call; this bounds the latency of Ctrl-C
_PROFILE_WORK = 12  # the cost of the profile, in multiplications
_MAX_DENSE_OUTPUTS = 128  # up to this many, sparse weights multiply faster as a dense matrix
_MIN_BLAS_ROWS = 2  # with fewer rows or columns, BLAS gains nothing
_COMPOSITE_BATCH_VALUES = 2**17  # few enough to stay in the processor's cache

type _RowSubset = tuple[RowLayout, Array]
"""A layout and the indices of a subset of its rows."""


def _is_blas_faster(layout: RowLayout) -> bool:
    """
    Return whether BLAS is faster than the compiled loop on the rows of ``layout``.

    With AVX-512 it never is: the compiled loop then multiplies as fast, and copies no rows.
    """
    if layout.sparse or layout.X.shape[1] < _MIN_BLAS_FEATURES:
        return False
    from sage_svm.kernels import simd

    return not simd.HAS_AVX512


def _is_blas_accurate(form: CompiledForm, max_squared_norm: float, itemsize: int) -> bool:
    """Return whether kernel values from dot products are accurate, for floats of ``itemsize``."""
    if form.metric == DOT:
        return True
    limit = 30 if itemsize == 4 else 1000
    return form.metric == SQUARED and form.gamma * max_squared_norm <= limit


def _take_rows(X: Array, rows: Array) -> Array:
    """Return ``X[rows]``, as a view if the indices are consecutive."""
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all():
        return X[rows[0] : rows[-1] + 1]
    return X.take(rows, axis=0)


def _split_range(size: int, step: int) -> list[slice]:
    """Split ``range(size)`` into slices of ``step`` indices; the last may be shorter."""
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _split_into_tiles(size: int) -> list[slice]:
    """Split ``range(size)`` into equal slices of at most ``_BLAS_TILE_ROWS``."""
    tile_count = -(-size // _BLAS_TILE_ROWS)
    return _split_range(size, -(-size // tile_count))


def _compute_tile(form: CompiledForm, Z: Array, z_norms: Array, X: Array, x_norms: Array) -> Array:
    """Return the kernel values between the rows of ``Z`` and the rows of ``X``."""
    from sage_svm.kernels.compiled_loops import convert_dot_products

    if form.profile == AFFINE:
        return Z @ X.T
    tile = np.empty((len(Z), -(-len(X) // _TILE_PADDING) * _TILE_PADDING), X.dtype)
    np.matmul(Z, X.T, out=tile[:, : len(X)])
    padded_norms = np.zeros(tile.shape[1], X.dtype)
    tile[:, len(X) :], padded_norms[: len(X)] = 0, x_norms
    convert_dot_products(tuple(form), tile, z_norms.astype(X.dtype), padded_norms)
    return tile[:, : len(X)]


class RowLayout:
    """A matrix of rows, with cached arrays for the compiled loop in either precision."""

    def __init__(self, X: Matrix) -> None:
        self.X, self.sparse = X, is_sparse(X)
        self.entries = X.nnz / max(X.shape[0], 1) if is_sparse(X) else X.shape[1]
        self.cost = self.entries * (3 if self.sparse else 1)  # per kernel value, in dense entries
        self._arrays: dict[DTypeLike, _RowArrays] = {}
        self._feature_slices: dict[tuple[int, int], RowLayout] = {}
        self._diagonals: dict[Kernel, Array] = {}

    @classmethod
    def from_compacted(cls, X: Matrix) -> RowLayout:
        """Return the layout of rows that are read many times, as CSR if that is faster."""
        return cls(compress_if_sparse(X))

    def take_rows(self, rows: Array) -> Matrix:
        """Return ``X[rows]``."""
        return self.X[rows] if self.sparse else _take_rows(self.X, rows)

    def slice_features(self, span: slice) -> RowLayout:
        """Return the layout of ``X[:, span]``."""
        key = span.start, span.stop
        if key not in self._feature_slices:
            self._feature_slices[key] = RowLayout(self.X[:, span])
        return self._feature_slices[key]

    def get_diagonal(self, kernel: Kernel) -> Array:
        """Return `K(x, x)` for each row."""
        if kernel not in self._diagonals:
            self._diagonals[kernel] = kernel.diagonal(self.X)
        return self._diagonals[kernel]

    def get_arrays(self, dtype: DTypeLike) -> _RowArrays:
        """Return the dense matrix and the three CSR arrays; the unused ones are empty."""
        if dtype not in self._arrays:
            if self.sparse:
                dense = np.empty((0, 0), dtype)
                starts, indices, values = get_csr_arrays(self.X)
                values = values.astype(dtype, copy=False)
            else:
                dense = np.ascontiguousarray(self.X, dtype)
                starts, indices, values = _NO_INDICES, np.empty(0, np.int32), np.empty(0, dtype)
            self._arrays[dtype] = dense, starts, indices, values
        return self._arrays[dtype]

    @cached_property
    def squared_norms(self) -> Array:
        """Return the squared Euclidean norm of each row."""
        return compute_squared_norms(self.X)

    @cached_property
    def max_norms(self) -> tuple[float, float]:
        """Return the largest squared Euclidean norm and the largest 1-norm of the sparse rows."""
        magnitudes = abs(self.X)
        return compute_squared_norms(magnitudes).max(), magnitudes.sum(axis=1).max()

    def __reduce__(self) -> tuple[type[RowLayout], tuple[Matrix]]:
        return RowLayout, (self.X,)


class KernelEvaluator:
    """
    Evaluates a kernel matrix whose columns are the points of ``column_layout``.

    With ``is_compiled=False``, Numba is never loaded.
    """

    def __init__(self, kernel: Kernel, column_layout: RowLayout, is_compiled: bool = True) -> None:
        self.kernel, self.column_layout = kernel, column_layout
        self.form = kernel.compiled_form() if is_compiled else None
        self.is_compiled = self.form is not None
        self.uses_blas = self.is_compiled and _is_blas_faster(column_layout)
        self._cancellation = 0.0  # amplification of the exponent's error by sparse columns
        if self.form and column_layout.sparse and column_layout.entries and kernel.metric != DOT:
            self._cancellation = self.form.gamma * column_layout.max_norms[kernel.metric != SQUARED]

    def acquire_blas_limit(self) -> AbstractContextManager[None]:
        """
        Return a context to hold around calls from several threads, if they may use BLAS.

        Otherwise the first thread to finish restores BLAS's thread count while the others are
        still multiplying, which changes their rounding errors from run to run.
        """
        return limit_blas_threads() if self.uses_blas else nullcontext()

    def _should_use_differences(self, itemsize: int) -> bool:
        return self._cancellation > (30 if itemsize == 4 else 1e4)

    def uses_norm_expansion(self) -> bool:
        """Return whether float64 distances may be computed from norms instead of differences."""
        if self.form and self.uses_blas:
            return _is_blas_accurate(self.form, self.column_layout.squared_norms.max(), 8)
        return self.column_layout.sparse and not self._should_use_differences(8)

    def fill_values(
        self,
        layout: RowLayout,
        rows: Array,
        columns: Array,
        out: Array,
        pool: WorkerPool,
        offset: int = 0,
    ) -> None:
        """Fill ``out[j, offset + i]`` with the value at ``columns[j]`` and ``rows[i]``."""
        self._run_backend(layout, rows, columns, None, out, offset, pool)

    def compute_sums(
        self,
        layout: RowLayout,
        rows: Array,
        columns: Array,
        weights: Matrix,
        pool: WorkerPool,
        dtype: DTypeLike = float,
    ) -> Array:
        """
        Return the weighted sums over ``columns`` of the kernel values at ``rows`` of ``layout``.

        ``weights`` is a vector or a CSR matrix. The result has one row for each of its columns.
        """
        out = np.zeros((1 if weights.ndim == 1 else weights.shape[1], len(rows)), dtype)
        if weights.size:
            self._run_backend(layout, rows, columns, weights, out, 0, pool)
        return out

    def _run_backend(
        self,
        layout: RowLayout,
        rows: Array,
        columns: Array,
        weights: Matrix | None,
        out: Array,
        offset: int,
        pool: WorkerPool,
    ) -> None:
        """Write the weighted sums to ``out[:, offset:]``, or the values if ``weights`` is None."""
        if not self.is_compiled:
            self._run_numpy(layout, rows, columns, weights, out[:, offset:], pool)
        elif self._should_use_blas(layout, min(len(rows), len(columns)), out.itemsize):
            self._run_blas(layout, rows, columns, weights, out[:, offset:], pool)
        elif layout.sparse and not self.column_layout.sparse:
            for batch in _split_range(len(rows), max(64, 2**20 // layout.X.shape[1])):
                dense = RowLayout(to_dense(layout.X[rows[batch]]))
                all_rows, start = np.arange(len(dense.X)), offset + batch.start
                self._run_compiled(dense, all_rows, columns, weights, out, start, pool)
        else:
            self._run_compiled(layout, rows, columns, weights, out, offset, pool)

    def _run_numpy(
        self,
        layout: RowLayout,
        rows: Array,
        columns: Array,
        weights: Matrix | None,
        out: Array,
        pool: WorkerPool,
    ) -> None:
        """Call ``Kernel.block``. User code may not be thread-safe, so only lookups are parallel."""
        is_precomputed, Z = not self.kernel.has_coordinates, self.column_layout.X[columns]
        step = max(1, 2 ** (18 if is_precomputed else 20) // max(len(columns), Z.shape[1], 1))
        if is_sparse(weights) and weights.shape[1] <= _MAX_DENSE_OUTPUTS:
            weights = to_dense(weights)

        def run_batch(start: int) -> None:
            pool.raise_if_cancelled()
            block = self.kernel.block(layout.take_rows(rows[start : start + step]), Z)
            out[:, start : start + len(block)] = (block if weights is None else block @ weights).T

        starts = range(0, len(rows), step)
        if is_precomputed and pool.should_parallelize(32 * len(rows) * len(columns)):
            with limit_blas_threads():
                pool.map(run_batch, starts)
        else:
            for start in starts:
                run_batch(start)

    def _should_use_blas(self, layout: RowLayout, min_side: int, itemsize: int) -> bool:
        """Return whether BLAS is both faster than the compiled loop and accurate."""
        if not (self.form and self.uses_blas and min_side >= _MIN_BLAS_ROWS) or layout.sparse:
            return False
        max_squared_norm = max(layout.squared_norms.max(), self.column_layout.squared_norms.max())
        return _is_blas_accurate(self.form, max_squared_norm, itemsize)

    def _run_blas(
        self,
        layout: RowLayout,
        rows: Array,
        columns: Array,
        weights: Matrix | None,
        out: Array,
        pool: WorkerPool,
    ) -> None:
        """Compute tiles of dot products. Each task writes its own rows or columns of ``out``."""
        form = self.form
        assert form
        X, x_norms = layout.get_arrays(out.dtype)[0], layout.squared_norms
        Z, z_norms = self.column_layout.get_arrays(out.dtype)[0], self.column_layout.squared_norms
        row_spans, column_spans = _split_into_tiles(len(rows)), _split_into_tiles(len(columns))

        def take_x(span: slice) -> tuple[Array, Array]:
            return _take_rows(X, rows[span]), x_norms[rows[span]]

        def take_z(span: slice) -> tuple[Array, Array]:
            return _take_rows(Z, columns[span]), z_norms[columns[span]]

        if weights is None:
            task_spans, x_tiles = column_spans, [(span, take_x(span)) for span in row_spans]

            def run_task(task_span: slice) -> None:
                z_tile = take_z(task_span)
                for span, x_tile in x_tiles:
                    pool.raise_if_cancelled()
                    out[task_span, span] = _compute_tile(form, *z_tile, *x_tile)
        else:
            task_spans = row_spans
            z_tiles = [(take_z(span), weights[span].T.astype(out.dtype)) for span in column_spans]

            def run_task(task_span: slice) -> None:
                x_tile = take_x(task_span)
                for z_tile, tile_weights in z_tiles:
                    pool.raise_if_cancelled()
                    out[:, task_span] += tile_weights @ _compute_tile(form, *z_tile, *x_tile)

        with limit_blas_threads():
            pool.map(run_task, task_spans)

    def _run_compiled(
        self,
        layout: RowLayout,
        rows: Array,
        columns: Array,
        weights: Matrix | None,
        out: Array,
        offset: int,
        pool: WorkerPool,
    ) -> None:
        """Split the work into short calls of the compiled loop, distributed over ``pool``."""
        from sage_svm.kernels.compiled_loops import compute_kernel_sums

        X, Z = layout.get_arrays(out.dtype), self.column_layout.get_arrays(out.dtype)
        form, feature_count = tuple(self.form or ()), layout.X.shape[1]
        use_differences = self._should_use_differences(out.itemsize)
        if weights is None or isinstance(weights, np.ndarray):
            packed = _NO_INDICES, _NO_INDICES, _NO_REALS if weights is None else weights
        else:
            packed = weights.indptr.astype(np.int64), weights.indices.astype(np.int64), weights.data

        def run_loop(rows: Array, columns: Array, out: Array, offset: int) -> None:
            compute_kernel_sums(
                form, use_differences, X, rows, Z, columns, packed, out, offset, feature_count
            )

        entries = self.column_layout.entries
        if use_differences:
            entries = min(feature_count, 64 * layout.entries)
        work = len(rows) * len(columns) * (entries + _PROFILE_WORK)
        if not pool.should_parallelize(work):
            run_loop(rows, columns, out, offset)
            return
        call_count = pool.size * (1 + int(work // (_MAX_WORK_PER_CALL * pool.size)))
        if weights is None and len(rows) <= 256 < len(columns):  # too few rows to split
            spans = _split_range(len(columns), -(-len(columns) // call_count))
            pool.map(lambda span: run_loop(rows, columns[span], out[span], offset), spans)
        else:
            spans = _split_range(len(rows), 64 * -(-len(rows) // (64 * call_count)))
            pool.map(lambda span: run_loop(rows[span], columns, out, offset + span.start), spans)


def create_evaluator(
    kernel: Kernel, column_layout: RowLayout, is_compiled: bool = True
) -> KernelEvaluator:
    """Return the fastest evaluator for ``kernel``, which may be composite."""
    if is_compiled and isinstance(kernel, Composite):
        leaves = (part for part in kernel.pieces() if not isinstance(part, Composite))
        if all(leaf.compiled_form() for leaf in leaves):
            return _CompositeEvaluator(kernel, column_layout)
    return KernelEvaluator(kernel, column_layout, is_compiled)


class _CompositeEvaluator(KernelEvaluator):
    """Combines the compiled values of a composite kernel's parts, in float64 only."""

    def __init__(self, kernel: Kernel, column_layout: RowLayout) -> None:
        super().__init__(kernel, column_layout, is_compiled=False)
        self.is_compiled, self.uses_blas = True, _is_blas_faster(column_layout)

    def fill_values(
        self,
        layout: RowLayout,
        rows: Array,
        columns: Array,
        out: Array,
        pool: WorkerPool,
        offset: int = 0,
    ) -> None:
        def fill_batch(batch: slice) -> None:
            block = self._compute_block(layout, rows, columns[batch])
            out[batch, offset : offset + len(rows)] = block

        with self.acquire_blas_limit():
            pool.map(fill_batch, _split_into_batches(len(columns), len(rows)))

    def compute_sums(
        self,
        layout: RowLayout,
        rows: Array,
        columns: Array,
        weights: Matrix,
        pool: WorkerPool,
        dtype: DTypeLike = float,
    ) -> Array:
        out = np.zeros((1 if weights.ndim == 1 else weights.shape[1], len(rows)))

        def sum_batch(batch: slice) -> None:
            block = self._compute_block(layout, rows[batch], columns)
            is_vector = weights.ndim == 1  # then avoid BLAS, which starts its own threads
            out[:, batch] = np.einsum("j,ji->i", weights, block) if is_vector else weights.T @ block

        terms = self.kernel.terms()
        if terms[0][1] is not self.kernel:  # a linear combination needs no stored values
            for factor, part in terms:
                evaluator = create_evaluator(part, self.column_layout)
                out += evaluator.compute_sums(layout, rows, columns, weights, pool) * float(factor)
        elif len(columns):
            with self.acquire_blas_limit():
                pool.map(sum_batch, _split_into_batches(len(rows), len(columns)))
        return out

    def _compute_block(self, layout: RowLayout, rows: Array, columns: Array) -> Array:
        """Return the kernel values, with the shape ``(len(columns), len(rows))``."""

        def compute_part_block(part: Kernel, left: _RowSubset, right: _RowSubset) -> Array:
            out = np.empty((len(left[1]), len(right[1])))
            KernelEvaluator(part, left[0]).fill_values(*right, left[1], out, WorkerPool(1))
            return out

        valuation: Valuation[_RowSubset] = Valuation(
            compute_part_block,
            lambda part, subset: subset[0].get_diagonal(part)[subset[1]],
            float,
            np,
            lambda subset, span: (subset[0].slice_features(span), subset[1]),
        )
        column_subset, row_subset = (self.column_layout, columns), (layout, rows)
        with np.errstate(all="ignore"):
            return np.asarray(valuation.compute_values(self.kernel, column_subset, row_subset))


def _split_into_batches(size: int, other_size: int) -> list[slice]:
    """Split ``range(size)`` into batches whose blocks of ``other_size`` columns fit in cache."""
    return _split_range(size, 32 * max(2, _COMPOSITE_BATCH_VALUES // (32 * max(other_size, 1))))
