"""Uniform access to lists, data frames and matrices, and statistics of dense or sparse rows."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from sage_svm.io.scalars import to_object_array
from sage_svm.utils.threads import WorkerPool
from sage_svm.utils.typing import Array, Matrix, Scalar

if TYPE_CHECKING:
    from pandas import DataFrame, Series
    from scipy.sparse import csr_matrix, spmatrix

    from sage_svm.utils.typing import SageMatrix


def is_frame(X: object) -> TypeGuard[DataFrame]:
    """Return whether ``X`` is a data frame, without importing pandas."""
    return hasattr(X, "iloc") and getattr(X, "ndim", None) == 2


def is_series(X: object) -> TypeGuard[Series]:
    """Return whether ``X`` is a pandas series, without importing pandas."""
    return hasattr(X, "to_frame")


def is_sparse(X: object) -> TypeGuard[spmatrix]:
    """Return whether ``X`` is a SciPy sparse matrix, without importing SciPy."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(X))


def _is_sage_matrix(X: object) -> TypeGuard[SageMatrix]:
    return hasattr(X, "nrows")


def _has_entries(item: object) -> bool:
    if not hasattr(item, "__len__") or isinstance(item, (str, bytes, numbers.Number)):
        return False  # gmpy2's integers have a length
    return getattr(item, "ndim", None) != 0 and not hasattr(item, "is_numeric")


def _is_row(item: object) -> TypeGuard[Sequence[object]]:
    """Return whether ``item`` is an ordered sequence, unlike a graph, a set or a dictionary."""
    ordered = any(hasattr(item, name) for name in ("index", "__array__", "dot_product", "tolist"))
    return _has_entries(item) and ordered


def _is_collection(X: object) -> TypeGuard[Iterable[Any]]:
    return np.iterable(X) and not isinstance(X, (str, Mapping, set, frozenset))


def is_one_row(X: object) -> bool:
    """Return whether ``X`` is a sequence or a dictionary of scalars, rather than a table."""
    if hasattr(X, "ndim"):
        return bool(X.ndim == 1)
    if isinstance(X, Mapping):
        return not any(map(_has_entries, X.values()))
    if _is_sage_matrix(X) or not _is_row(X):
        return False
    return len(X) > 0 and not _has_entries(X[0])


def ensure_list(value: object) -> list[Any]:
    """Return the entries of a list, an array or a Sage vector, and ``[value]`` for a scalar."""
    return list(value) if np.iterable(value) and not isinstance(value, str) else [value]


def get_column_names(X: object) -> tuple[str, ...] | None:
    """Return the column names of a data frame if all are strings, else ``None``."""
    names = tuple(X.columns) if is_frame(X) else ()
    if not names or not all(isinstance(name, str) for name in names):
        return None
    if len(set(names)) < len(names):
        raise ValueError(f"two columns are named {max(names, key=names.count)!r}")
    return names


def check_length(name: str, length: int, row_count: int) -> None:
    """Raise ``ValueError`` unless the argument ``name`` has one entry per row."""
    if length != row_count:
        raise ValueError(f"{name} has {length} entries, but X has {row_count} rows")


def to_cell_array(X: object, name: str) -> Array:
    """Return the entries of any container as an array, without converting them."""
    if _is_sage_matrix(X):
        if str(X.base_ring()) == "Real Double Field":
            return X.numpy()
        return to_object_array(X.list()).reshape(X.nrows(), X.ncols())
    if is_frame(X) and X.dtypes.nunique() > 1:
        columns = [to_object_array(X.iloc[:, j].to_numpy()) for j in range(X.shape[1])]
        return np.column_stack(columns)
    if isinstance(X, np.ma.MaskedArray) and np.ma.is_masked(X):
        return np.ma.filled(X.astype(object), np.nan)
    if hasattr(X, "__array__"):
        return np.asarray(X)
    if not _is_collection(X):
        raise TypeError(f"{name} must be a sequence or an array, not {type(X).__name__}")
    rows = list(X)
    if not any(map(_has_entries, rows)):
        return to_object_array(rows)
    widths = [len(row) if _is_row(row) else None for row in rows]
    for i, width in enumerate(widths):
        if width is None:
            actual = f"a {type(rows[i]).__name__}" if _has_entries(rows[i]) else repr(rows[i])
            raise ValueError(f"row {i} of {name} is {actual}, which is not a row of numbers")
        if width != widths[0]:
            raise ValueError(f"row {i} of {name} has {width} entries, but row 0 has {widths[0]}")
    return to_object_array(cell for row in rows for cell in row).reshape(len(rows), len(rows[0]))


def flatten_column(values: object, name: str) -> Array:
    """Return a sequence, or a table of one column or one row, as a one-dimensional array."""
    cells = to_cell_array(values, name)
    if cells.ndim == 2 and 1 in cells.shape:
        return cells.ravel()
    if cells.ndim != 1:
        raise ValueError(f"{name} must have one entry per row, but its shape is {cells.shape}")
    return cells


def _has_one_cell(item: Any) -> bool:
    """Return whether ``numpy.size(item)`` is 1. That function rejects unevenly nested sequences."""
    if isinstance(item, (list, tuple)):
        return len(item) == 1 and _has_one_cell(item[0])
    return bool(np.size(item) == 1)


def flatten_labels(y: object, row_count: int) -> Array:
    """Return ``y`` as a one-dimensional array. A label may be a hashable sequence, e.g. a tuple."""
    if hasattr(y, "__array__") or _is_sage_matrix(y) or not _is_collection(y):
        return flatten_column(y, "y")
    items = list(y)
    if items and all(isinstance(i, (list, tuple)) or hasattr(i, "__array__") for i in items):
        is_row = len(items) == 1 and row_count > 1  # [[a, b, c]]
        if is_row or all(map(_has_one_cell, items)):  # [[a], [b], [c]]
            return flatten_column(items, "y")
    are_hashable = all(isinstance(item, Hashable) for item in items)
    return to_object_array(items) if are_hashable else flatten_column(items, "y")


def to_dense(X: Matrix) -> Array:
    """Return ``X`` as a NumPy array. A dense ``X`` is not copied."""
    return X.toarray() if is_sparse(X) else X


def to_canonical_csr(X: Array | spmatrix, dtype: DTypeLike = float) -> csr_matrix:
    """Return a CSR copy of ``X`` with sorted indices, no duplicates and no explicit zeros."""
    from scipy.sparse import csr_matrix

    copy = csr_matrix(X, dtype=dtype, copy=True)
    copy.sum_duplicates()
    copy.eliminate_zeros()
    return copy


def compress_if_sparse(X: Matrix) -> Matrix:
    """Convert ``X`` to CSR if it has at least 32 columns and a sampled density of at most 1/5."""
    if is_sparse(X) or X.shape[1] < 32 or not len(X):
        return X
    sample = X[:: 1 + len(X) // min(256, 4 + 2**15 // X.shape[1])]
    if 5 * np.count_nonzero(sample) > sample.size:
        return X
    from scipy.sparse import csr_matrix

    flat_indices = np.flatnonzero(X != 0)
    indptr = np.searchsorted(flat_indices, np.arange(len(X) + 1) * X.shape[1])
    return csr_matrix((X.take(flat_indices), flat_indices % X.shape[1], indptr), X.shape)


def has_finite_sum(X: Array) -> bool:
    """Return whether the sum of ``X`` is finite, which implies that every entry is. One pass."""
    with WorkerPool.from_entry_count(X.size) as pool, np.errstate(all="ignore"):
        blocks = np.array_split(X, pool.size) if pool.size > 1 else [X]
        return math.isfinite(sum(pool.map(lambda block: float(np.einsum("ij->", block)), blocks)))


def compute_squared_norms(X: Matrix) -> Array:
    """Return the squared Euclidean norm of each row."""
    if is_sparse(X):
        return type(X)((X.data**2, X.indices, X.indptr), X.shape) @ np.ones(X.shape[1])
    return np.einsum("ij,ij->i", X, X)


def get_csr_arrays(X: csr_matrix) -> tuple[Array, Array, Array]:
    """Return ``indptr``, ``indices`` and ``data`` in the dtypes that the compiled loops take."""
    return X.indptr.astype(np.int64), X.indices.astype(np.int32, copy=False), X.data


def is_full_range(indices: Array, size: int) -> bool:
    """Return whether ``indices``, which lie in ``range(size)``, equal that range."""
    return len(indices) == size and bool((indices[1:] > indices[:-1]).all())


def append_constant_column(X: Matrix, value: float) -> Matrix:
    """Append a constant feature, which adds ``value**2`` to the linear kernel."""
    column = np.full((X.shape[0], 1), value)
    if not is_sparse(X):
        return np.hstack([X, column])
    from scipy.sparse import hstack

    return hstack([X, column], format="csr")


def compute_total_variance(X: Matrix, weights: Array) -> Scalar:
    """Return the number of columns times the weighted variance of all entries of ``X``."""
    if X.dtype == float:  # the one-pass formula, used unless it cancels or overflows
        unit_weights = weights / weights.sum()
        row_sums = X @ np.ones(X.shape[1]) if is_sparse(X) else np.einsum("ij->i", X)
        mean_term = (unit_weights * row_sums).sum() ** 2 / X.shape[1]
        variance = (unit_weights * compute_squared_norms(X)).sum() - mean_term
        if mean_term < 8 * variance < np.inf:
            return variance
    means, variances = compute_moments(X, weights)
    return (variances + (means - means.sum() / len(means)) ** 2).sum()


def compute_moments(X: Matrix, weights: Array) -> tuple[Array, Array]:
    """Return the weighted mean and variance of each column, for floats or exact numbers."""
    weights = weights / weights.sum()
    mean = X.T @ weights
    if is_sparse(X):
        entry_weights = np.repeat(weights, np.diff(X.indptr))
        stored = np.bincount(X.indices, entry_weights * (X.data - mean[X.indices]) ** 2, len(mean))
        zero_weights = np.maximum(1 - np.bincount(X.indices, entry_weights, len(mean)), 0)
        is_full = np.bincount(X.indices, minlength=len(mean)) == X.shape[0]
        return mean, stored + np.where(is_full, 0, zero_weights) * mean**2
    step = max(1, 2**16 // X.shape[1])
    sums = (weights[i : i + step] @ (X[i : i + step] - mean) ** 2 for i in range(0, len(X), step))
    return mean, np.asarray(sum(sums))
