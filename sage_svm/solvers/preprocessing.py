"""
The options of a fit, the preprocessing of its rows, and the inverse maps for its solution.

Duplicate rows are merged into one row with their total weight. In floating point the merged rows
are sorted by target and hash, so the solution does not depend on the order of the data, and a
weight is equivalent to repetition. For a linear kernel the rows are also centred.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sage_svm.errors import IndefiniteKernelError
from sage_svm.io.containers import append_constant_column, compress_if_sparse, is_sparse, to_dense
from sage_svm.io.scalars import validate_choice, validate_number
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.gram import TrainingGram
from sage_svm.solvers.dual_qp import DualQP, WeightedSample
from sage_svm.utils.threads import WorkerPool
from sage_svm.utils.typing import Array, Matrix

SOLVERS = ("auto", "cvxopt", "decomposition", "newton", "coordinate", "conjugate")

_MAX_DENSIFIED_FEATURES = 300  # for a small sparse problem with a nonlinear kernel
_MAX_DENSIFIED_ENTRIES = 2**14  # for any problem
_MAX_CONVEXITY_ROWS = 1_500
_ROUNDED_KERNEL_ERROR = 1e-6  # of a matrix computed in float32, or printed to seven digits
_HASHED_COLUMNS = 128
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class SolverOptions:
    """
    The options of the floating-point solvers.

    ``max_cvxopt_variables`` is the number of variables up to which cvxopt is tried first: it needs
    no compiled code, and is accurate to rounding error. ``max_steps`` limits the SMO steps, and
    disables the fallback to other solvers.
    """

    solver: str = "auto"
    tol: float = 1e-6
    cache_size: float = 1024
    verbose: bool = False
    progress: bool = True
    allow_indefinite: bool = False
    max_cvxopt_variables: int = 500
    max_steps: int | None = None

    def __post_init__(self) -> None:
        validate_choice("solver", self.solver, SOLVERS)
        for name in ("tol", "cache_size"):
            object.__setattr__(self, name, float(validate_number(name, getattr(self, name), 0)))


@dataclass(frozen=True)
class PreprocessingOptions:
    """
    The properties of a formulation that preprocessing depends on.

    ``kernel_shift`` is added to the kernel. ``classes`` is the number of classes for one-vs-one,
    and otherwise 0.
    """

    variables_per_row: int
    kernel_shift: float
    is_translation_invariant: bool
    classes: int


class PreprocessedData:
    """
    The training rows, merged and centred where the optimum allows, and their Gram matrix.

    They can be reused for any formulation with the same :class:`PreprocessingOptions`.
    """

    def __init__(
        self,
        X: Matrix,
        kernel: Kernel,
        sample: WeightedSample,
        preprocessing: PreprocessingOptions,
        options: SolverOptions,
        pool: WorkerPool,
    ) -> None:
        if X.shape[0] * X.shape[1] <= _MAX_DENSIFIED_ENTRIES:
            X = to_dense(X)  # so that sparse and dense input give identical models
        if kernel.metric is not None and X.shape[0] > options.max_cvxopt_variables:
            X = compress_if_sparse(X)
        self.X, self.kernel, self.options = X, kernel, options
        self.kernel_shift, self.feature_count = preprocessing.kernel_shift, X.shape[1]
        # A precomputed Gram matrix is merged only for one class, where duplicates tie at f = 0.
        should_merge = kernel.has_coordinates or not sample.target.any()
        self.merge = RowMerge.from_float_rows(X if should_merge else None, sample)
        representatives, self.sample = self.merge.representatives, self.merge.merge_sample(sample)
        self.centre: Array | None = None
        self.nonzero_columns: Array | None = None
        if kernel.has_coordinates:
            X = X[representatives] if is_sparse(X) else X.take(representatives, axis=0)
        if kernel.is_linear:
            X = self._transform_features(X, preprocessing.is_translation_invariant)
            X = append_constant_column(X, self.kernel_shift**0.5) if self.kernel_shift else X
        class_starts = None
        if preprocessing.classes > 2:
            class_starts = np.searchsorted(self.sample.target, np.arange(preprocessing.classes + 1))
        is_small = (
            len(representatives) * preprocessing.variables_per_row <= options.max_cvxopt_variables
        )
        is_small = is_small and options.solver in ("auto", "cvxopt", "newton")
        if is_sparse(X) and not kernel.is_linear:  # NumPy would need dense rows
            is_small = is_small and X.shape[1] <= _MAX_DENSIFIED_FEATURES
        self.gram = TrainingGram(
            kernel,
            X,
            pool,
            is_compiled=not is_small or options.allow_indefinite,
            columns=None if kernel.has_coordinates else representatives,
            segments=class_starts,
            cache_bytes=int(options.cache_size * 2**20),
            shift=0.0 if kernel.is_linear else self.kernel_shift,
        )
        self.check_convexity(np.arange(len(representatives)))

    def _transform_features(self, X: Matrix, should_centre: bool) -> Matrix:
        """Centre ``X`` if ``should_centre``, and drop the zero columns of a sparse ``X``."""
        if not is_sparse(X):
            if should_centre:
                self.centre = estimate_column_medians(X)
                X -= self.centre
            return X
        if X.shape[1] > X.nnz > 0:
            self.nonzero_columns, indices = np.unique(X.indices, return_inverse=True)
            X = type(X)((X.data, indices, X.indptr), (X.shape[0], len(self.nonzero_columns)))
        is_dense_column = np.bincount(X.indices, minlength=X.shape[1]) == X.shape[0]
        if should_centre and is_dense_column.any():
            self.centre = np.zeros(X.shape[1])
            self.centre[is_dense_column] = estimate_column_medians(X[:, is_dense_column])
            X.data -= self.centre[X.indices]
        return X

    def check_convexity(self, rows: Array) -> None:
        """Raise if the kernel is indefinite on the merged ``rows``, unless the options allow it."""
        if self.kernel.is_semidefinite() or self.options.allow_indefinite:
            return
        negative_curvature = _find_negative_curvature(self.gram, rows)
        if negative_curvature:
            support, direction = negative_curvature
            witness = np.zeros(len(self.merge.merged_index))
            witness[self.merge.representatives[support]] = direction
            raise build_indefinite_kernel_error(witness)

    @property
    def may_be_nonconvex(self) -> bool:
        """Return whether a solution may be only a stationary point."""
        return self.options.allow_indefinite and not self.kernel.is_semidefinite()

    @functools.cached_property
    def duplicate_groups(self) -> Array:
        """Return an index per merged row, shared by rows with equal features in any class."""
        return RowMerge.from_float_rows(self.gram.X, self.sample.drop_targets()).merged_index

    def should_store_weights(self, function_count: int) -> bool:
        """Return whether to store each w. Many dense ones would be larger than sparse rows."""
        X = self.gram.X
        is_too_large = is_sparse(X) and function_count * self.feature_count > 10 * X.nnz + 2**22
        return self.kernel.is_linear and not (is_too_large and self.centre is None)

    def restore_weights(self, w: Array) -> tuple[Array, Array, Array]:
        """
        Map a linear kernel's ``w``, or a matrix with one per row, to the original features.

        Also return the correction to subtract from the equality multipliers, and the
        penalised bias.
        """
        bias_correction = penalised_bias = np.zeros(w.shape[:-1])
        if self.kernel_shift:
            w, penalised_bias = w[..., :-1], w[..., -1] * self.kernel_shift**0.5
        if self.centre is not None:
            bias_correction = w @ self.centre
        if self.nonzero_columns is not None:
            compact, w = w, np.zeros((*w.shape[:-1], self.feature_count))
            w[..., self.nonzero_columns] = compact
        return w, bias_correction, penalised_bias


def estimate_column_medians(X: Matrix) -> Array:
    """Return each column's median over a subsample of rows, a centre that is robust to outliers."""
    count = min(32, 6 + 2**14 // X.shape[1])
    rows = to_dense(X[:: 1 + X.shape[0] // count])
    return np.sort(rows, axis=0)[len(rows) // 2]


def _find_negative_curvature(gram: TrainingGram, rows: Array) -> tuple[Array, Array] | None:
    """Return a subset of ``rows`` and a vector v on it with v*K*v < 0 beyond rounding error."""
    from scipy.linalg import lapack

    rows = rows[:: -(-len(rows) // _MAX_CONVEXITY_ROWS) or 1].copy()
    K = gram.compute_block(rows, rows) - gram.shift
    if not np.isfinite(K).all():
        raise ValueError("the kernel has an infinite or NaN value on the training rows")
    # Scale to a unit diagonal, so that one row of large norm does not set the tolerance.
    norms = np.sqrt(np.abs(K.diagonal()))
    norms[norms == 0] = np.sqrt(np.abs(K[norms == 0]).max(axis=1, initial=0)) + 1e-150
    K /= np.outer(norms, norms)
    relative_error = _ROUNDED_KERNEL_ERROR if gram.kernel.is_rounded else 1e-13
    jitter = relative_error * np.abs(K).max(initial=0) * len(K) ** 0.5 + 1e-300
    order = lapack.dpotrf(K + jitter * np.eye(len(K)))[1] if len(K) else 0
    if not order:
        return None
    order = min(len(K), 2 * order + 8)
    return rows[:order], np.linalg.eigh(K[:order, :order])[1][:, 0] / norms[:order]


def build_indefinite_kernel_error(witness: object) -> IndefiniteKernelError:
    """Return the error for a kernel with negative curvature along the vector ``witness``."""
    return IndefiniteKernelError(
        "the kernel is not positive semidefinite on these rows, so the problem is not convex: "
        "this error's witness v has v*K*v < 0. "
        "solve(allow_indefinite=True) finds a stationary point, as LIBSVM does",
        witness,
    )


@dataclass(frozen=True, eq=False)
class RowMerge:
    """
    A map between original rows and merged rows.

    ``representatives`` has a representative original row for each merged row. ``merged_index`` has
    the merged row of each original row, or -1 if its weight is 0.
    """

    representatives: Array
    merged_index: Array

    @classmethod
    def from_float_rows(cls, X: Matrix | None, sample: WeightedSample) -> RowMerge:
        """Merge equal rows with equal targets. If ``X`` is None, only sort by class."""
        rows = sample.weights.nonzero()[0]
        is_first = np.ones(len(rows), bool)
        if X is None:  # a precomputed Gram matrix is read fastest in its own order
            has_classes = sample.target.dtype.kind != "f"
            rows = rows[sample.target[rows].argsort(kind="stable")] if has_classes else rows
        else:
            rows, is_tied = _sort_by_hash(X, sample, rows)
            ties = is_tied.nonzero()[0]
            if len(ties):
                left, right = rows[ties], rows[ties + 1]
                is_first[ties + 1] = _are_rows_different(X, left, right)
                for column in (sample.target, *sample.columns.values()):
                    is_first[ties + 1] |= column[left] != column[right]
        merged_index = np.full(len(sample), -1)
        merged_index[rows] = is_first.cumsum() - 1
        return cls(rows[is_first], merged_index)

    @classmethod
    def from_exact_rows(cls, X: Array, sample: WeightedSample) -> RowMerge:
        """Merge exactly equal rows with equal targets, keeping their order."""
        index_by_key: dict[tuple[object, ...], int] = {}
        merged_index = np.full(len(X), -1)
        columns = (sample.target, *sample.columns.values())
        for row in np.flatnonzero(sample.weights != 0):
            key = (*(column[row] for column in columns), *X[row])
            merged_index[row] = index_by_key.setdefault(key, len(index_by_key))
        indices, first = np.unique(merged_index, return_index=True)
        return cls(first[indices >= 0], merged_index)

    def _sum_duplicates(self, values: Array) -> Array:
        """Sum one value per original row over each merged row."""
        if values.dtype != object:
            return np.bincount(self.merged_index + 1, values, len(self.representatives) + 1)[1:]
        totals = np.zeros(len(self.representatives) + 1, object)
        np.add.at(totals, self.merged_index, values)
        return totals[:-1]

    def merge_sample(self, sample: WeightedSample) -> WeightedSample:
        """Return ``sample`` on the merged rows."""
        return sample.select_rows(self.representatives, self._sum_duplicates(sample.weights))

    def restrict_rows(self, rows: Array, merged_rows: Array) -> RowMerge:
        """Return the map of one subproblem, given its original ``rows`` and ``merged_rows``."""
        local_index = np.full(len(self.representatives) + 1, -1)
        local_index[merged_rows] = np.arange(len(merged_rows))
        return RowMerge(self.representatives[merged_rows], local_index[self.merged_index[rows]])

    def merge_point(self, z: Array) -> Array:
        """Map a point of the original QP to the merged QP."""
        blocks = z.reshape(-1, len(self.merged_index))
        return np.concatenate([self._sum_duplicates(block) for block in blocks])

    def expand_point(
        self, z: Array, merged_qp: DualQP, get_original_qp: Callable[[], DualQP], fractions: Array
    ) -> Array:
        """Split a point of ``merged_qp`` by weight ``fractions``, keeping active bounds exact."""
        variables_per_row = len(z) // len(self.representatives)
        source = self.merged_index
        if variables_per_row > 1:
            source = (
                source + len(self.representatives) * np.arange(variables_per_row)[:, None]
            ).ravel()
            fractions = np.tile(fractions, variables_per_row)
        result = z[source] * fractions
        if z.dtype != object and len(self.representatives) < len(self.merged_index):
            qp = get_original_qp()
            result = qp.clip_to_bounds(result)
            np.copyto(result, qp.high, where=(z == merged_qp.high)[source])
            np.copyto(result, qp.low, where=(z == merged_qp.low)[source])
        return result

    def compute_weight_fractions(
        self, sample: WeightedSample, merged_sample: WeightedSample
    ) -> Array:
        """Return each original row's fraction of its merged row's weight."""
        return sample.weights / merged_sample.weights[self.merged_index]

    def expand_solution(
        self,
        z: Array,
        values: Array,
        merged_qp: DualQP,
        get_original_qp: Callable[[], DualQP],
        fractions: Array,
    ) -> tuple[Array, Array]:
        """Map ``z`` and the decision ``values`` to the original rows; weight 0 gives NaN values."""
        values = values[self.merged_index]
        values[self.merged_index < 0] = np.nan
        return self.expand_point(z, merged_qp, get_original_qp, fractions), values


def _shuffle_bits(bits: Array) -> Array:
    bits = (bits ^ (bits >> np.uint64(32))) * _HASH_MULTIPLIER
    return bits ^ (bits >> np.uint64(29))


@functools.lru_cache(maxsize=4)
def _get_column_keys(feature_count: int) -> Array:
    return _hash_column_indices(np.arange(feature_count))


def _hash_column_indices(columns: Array) -> Array:
    return _shuffle_bits(_shuffle_bits(columns.astype(np.uint64) + _HASH_MULTIPLIER)) | np.uint64(1)


def _hash_floats(values: Array) -> Array:
    bits = np.add(values, 0.0, dtype=float).view(np.uint64)  # adding 0 converts -0 to 0
    bits ^= bits >> np.uint64(32)
    return bits


def _hash_rows(X: Matrix, stride: int = 1) -> Array:
    """Hash every ``stride``-th column of each row. Zeros add nothing, so sparse equals dense."""
    if is_sparse(X):
        if X.shape[1] < X.nnz:
            keys = _get_column_keys(X.shape[1])[X.indices]
        else:
            keys = _hash_column_indices(X.indices)
        terms = _hash_floats(X.data) * keys
        if stride > 1:
            terms *= X.indices % stride == 0
        prefix_sums = np.concatenate([np.zeros(1, np.uint64), terms.cumsum()])
        return np.diff(prefix_sums[X.indptr])
    X, keys = X[:, ::stride], _get_column_keys(X.shape[1])[::stride]
    chunk_size = max(1, 2**15 // X.shape[1])
    chunks = (X[start : start + chunk_size] for start in range(0, len(X), chunk_size))
    return np.concatenate([_hash_floats(chunk) @ keys for chunk in chunks])


def _compute_sort_keys(hashes: Array, sample: WeightedSample, rows: Array) -> Array:
    """Mix the targets and extra columns into ``hashes``. A class code becomes the leading bits."""
    keys, target = _shuffle_bits(hashes), sample.target[rows]
    for column in sample.columns.values():
        keys = _shuffle_bits(keys + _hash_floats(column[rows]))
    if target.dtype.kind == "f":
        return _shuffle_bits(keys + _hash_floats(target))
    return (keys >> np.uint64(16)) | (target.astype(np.uint64) << np.uint64(48))


def _sort_by_hash(X: Matrix, sample: WeightedSample, rows: Array) -> tuple[Array, Array]:
    """
    Return ``rows`` sorted by key, and a mask of those whose key equals the next row's.

    Wide rows are hashed on a subset of columns, and in full only where those hashes collide.
    """
    stride = 1 + X.shape[1] // _HASHED_COLUMNS
    keys = _compute_sort_keys(_hash_rows(X, stride)[rows], sample, rows)
    order = keys.argsort()
    rows, keys = rows[order], keys[order]
    is_tied = keys[1:] == keys[:-1]
    if stride > 1 and is_tied.any():
        ties = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))
        chunks = np.array_split(rows[ties], 1 + len(ties) * (X.size // X.shape[0]) // 2**20)
        full_hashes = np.concatenate([_hash_rows(X[chunk]) for chunk in chunks if len(chunk)])
        order = np.lexsort((full_hashes, keys[ties]))
        rows[ties], full_hashes = rows[ties[order]], full_hashes[order]
        is_tied[ties[:-1]] &= full_hashes[1:] == full_hashes[:-1]
    return rows, is_tied


def _are_rows_different(X: Matrix, left: Array, right: Array) -> Array:
    if is_sparse(X):
        return np.diff((X[left] - X[right]).indptr) > 0
    unequal = np.flatnonzero(X.take(left, axis=0) != X.take(right, axis=0)) // X.shape[1]
    return np.bincount(unequal, minlength=len(left)) > 0
