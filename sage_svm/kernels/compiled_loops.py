r"""
Compiled loops for kernel values, kernel matrix-vector products and stored kernel matrices.

ALGORITHM:

:func:`compute_kernel_sums` stores no kernel matrix. Each kernel is `K(x, z) = f(m(x, z))`, where
the metric `m` is `x \cdot z`, `\|x - z\|_2^2` or `\|x - z\|_1`. A few dozen rows `x` at a time are
transposed into a panel, one row per SIMD lane. For each kernel column `z`, the metric and then the
profile `f` are computed for the whole panel and accumulated, so that no kernel value leaves the
processor's cache.

Dense distances are summed from the differences `x_k - z_k`, which avoids cancellation far from the
origin. For a sparse `z` the sum starts from `m(x, 0)` and is corrected at the non-zero entries of
`z`; with ``use_differences`` it too is summed from differences.

:mod:`sage_svm.verification.ball_gram` counts the rounding errors of these operations, and must be
updated whenever one of them changes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numba import types

from sage_svm.kernels.compiled_forms import DOT, EXPONENTIAL, LOG_2, POWER, SQUARED, TANH
from sage_svm.kernels.simd import (
    FLOAT_TYPES,
    INDICES,
    OUTPUT_REALS,
    REALS,
    VECTOR_BYTES,
    SimdVector,
    broadcast_scalar,
    compile_loop,
    compute_abs,
    compute_exp2,
    inline,
    load_vector,
    make_input_type,
    make_output_type,
    maximum,
    store_vector,
)
from sage_svm.utils.typing import Array

if TYPE_CHECKING:
    from numba.core.typing import Signature


type _TableArrays = tuple[Array, Array, Array, Array]
"""A dense matrix and the three arrays of a CSR matrix. One of the two matrices is empty."""

_FORM = types.Tuple((types.int64, types.int64, types.float64, types.float64, types.int64))

_STRIP_COLUMNS = 32  # kernel columns per strip, so that their metrics fit in the L1 cache


@inline
def _allocate_aligned(size: int, template: Array) -> Array:
    """Return an uninitialised array, aligned to 64 bytes, with the dtype of ``template``."""
    buffer = np.empty(size + 64, template.dtype)
    padding = np.int64(-buffer.ctypes.data % 64) // buffer.itemsize
    return buffer[padding : padding + size]


@inline
def _pack_panel(
    X: _TableArrays, rows: Array, panel: Array, feature_slots: Array, features: Array, width: int
) -> int:
    """
    Transpose ``rows`` into ``panel``, one slot per feature, and return the number of slots used.

    A sparse feature is assigned a slot on first use, and appended to ``features``. Slot 0 holds
    zeros.
    """
    values, starts, indices, data = X
    if not len(starts):
        for lane in range(len(rows)):
            row = values[rows[lane]]
            for feature in range(len(row)):
                panel[np.uint64((feature + 1) * width + lane)] = row[feature]
        return values.shape[1]
    slot_count = 0
    for lane in range(len(rows)):
        for entry in range(starts[rows[lane]], starts[rows[lane] + 1]):
            feature = indices[entry]
            if not feature_slots[feature]:
                features[slot_count] = feature
                slot_count += 1
                feature_slots[feature] = slot_count
                store_vector(panel, slot_count * width, broadcast_scalar(panel, 0))
            panel[feature_slots[feature] * width + lane] = data[entry]
    return slot_count


@inline
def _add_metric_term(metric: int, total: SimdVector, x: SimdVector, z: float) -> SimdVector:
    """Add one coordinate's term to a metric."""
    if metric == DOT:
        return total + x * z
    difference = x - z
    return total + difference * difference if metric == SQUARED else total + compute_abs(difference)


@inline
def _compute_dense_metrics(
    metric: int, panel: Array, Z: Array, columns: Array, strip: Array, width: int
) -> None:
    """Fill ``strip`` with the metrics of the panel and dense ``Z[columns]``, four at a time."""
    last = len(columns) - 1
    for j in range(0, len(columns), 4):
        r0, r1 = columns[j], columns[min(j + 1, last)]
        r2, r3 = columns[min(j + 2, last)], columns[min(j + 3, last)]
        a = b = c = d = broadcast_scalar(panel, 0)
        for feature in range(Z.shape[1]):
            x = load_vector(panel, (feature + 1) * width)
            a = _add_metric_term(metric, a, x, Z[np.uint64(r0), feature])
            b = _add_metric_term(metric, b, x, Z[np.uint64(r1), feature])
            c = _add_metric_term(metric, c, x, Z[np.uint64(r2), feature])
            d = _add_metric_term(metric, d, x, Z[np.uint64(r3), feature])
        store_vector(strip, j * width, a)
        store_vector(strip, (j + 1) * width, b)
        store_vector(strip, (j + 2) * width, c)
        store_vector(strip, (j + 3) * width, d)


@inline
def _compute_sparse_metrics(
    metric: int,
    panel: Array,
    feature_slots: Array,
    metric_at_zero: SimdVector,
    Z: _TableArrays,
    columns: Array,
    strip: Array,
    width: int,
) -> None:
    """Fill ``strip`` by correcting ``metric_at_zero`` at the non-zeros of ``Z[columns]``."""
    _, starts, indices, data = Z
    for j in range(len(columns)):
        total, norm = broadcast_scalar(panel, 0), 0.0
        for entry in range(np.uint64(starts[columns[j]]), np.uint64(starts[columns[j] + 1])):
            x = load_vector(panel, feature_slots[np.uint32(indices[entry])] * width)
            z = data[entry]
            if metric in (DOT, SQUARED):
                total = total + x * z
                norm += z * z
            else:
                total = total + (compute_abs(x - z) - compute_abs(x))
        if metric == SQUARED:
            total = total * -2 + norm
        store_vector(
            strip, j * width, total if metric == DOT else maximum(total + metric_at_zero, 0)
        )


@inline
def _compute_sparse_distances(
    metric: int,
    panel: Array,
    feature_slots: Array,
    z_values: Array,
    Z: _TableArrays,
    columns: Array,
    strip: Array,
    width: int,
) -> None:
    """Fill ``strip`` with distances summed from differences, for data whose norms would cancel."""
    _, starts, indices, data = Z
    for j in range(len(columns)):
        total = broadcast_scalar(panel, 0)
        for entry in range(starts[columns[j]], starts[columns[j] + 1]):
            if feature_slots[indices[entry]]:
                z_values[feature_slots[indices[entry]]] = data[entry]
            else:
                total = _add_metric_term(metric, total, broadcast_scalar(panel, 0), data[entry])
        for slot in range(1, len(z_values)):
            total = _add_metric_term(
                metric, total, load_vector(panel, slot * width), z_values[slot]
            )
            z_values[slot] = 0
        store_vector(strip, j * width, total)


@inline
def _apply_profile(
    profile_kind: int, t: SimdVector, gamma: float, coef0: float, degree: int
) -> SimdVector:
    """Map the metric ``t`` to the kernel value."""
    if profile_kind == EXPONENTIAL:
        return compute_exp2(t * (-gamma / LOG_2))
    t = t * gamma + coef0
    if profile_kind == TANH:  # tanh t = 1 - 2 / (exp(2t) + 1)
        return broadcast_scalar(t, 1) - broadcast_scalar(t, 2) / (compute_exp2(t * (2 / LOG_2)) + 1)
    value = t
    if profile_kind == POWER:
        for _ in range(degree - 1):
            value = value * t
    return value


def _make_sums_signature(dtype: types.Float) -> Signature:
    table = types.Tuple(
        (make_input_type(dtype, 2), INDICES, make_input_type(types.int32), make_input_type(dtype))
    )
    weights = types.Tuple((INDICES, INDICES, REALS))
    out = make_output_type(dtype, 2)
    return types.void(
        _FORM, types.boolean, table, INDICES, table, INDICES, weights, out, types.int64, types.int64
    )


@compile_loop(_make_sums_signature(types.float32), _make_sums_signature(types.float64))
def compute_kernel_sums(
    form: tuple[int, int, float, float, int],
    use_differences: bool,
    X: _TableArrays,
    rows: Array,
    Z: _TableArrays,
    columns: Array,
    weights: tuple[Array, Array, Array],
    out: Array,
    offset: int,
    feature_count: int,
) -> None:
    """
    Set ``out[o, offset + i]`` to the sum over j of ``weights[j, o] K(X[rows[i]], Z[columns[j]])``.

    ``weights`` is in CSR form. Without row pointers it is a single column. Without entries it is
    the identity, and ``out`` receives the kernel values themselves.
    """
    metric, profile_kind, gamma, coef0, degree = form
    starts, outputs, coefficients = weights
    width = VECTOR_BYTES // out.itemsize
    is_x_sparse, is_z_sparse = len(X[1]) > 0, len(Z[1]) > 0
    max_slots = feature_count
    if is_x_sparse:
        max_row_entries = 0
        for row in rows:
            max_row_entries = max(max_row_entries, X[1][row + 1] - X[1][row])
        max_slots = min(feature_count, max_row_entries * min(width, len(rows)))
    feature_slots = np.zeros(feature_count if is_z_sparse else 0, np.int32)
    if not is_x_sparse:
        for feature in range(len(feature_slots)):
            feature_slots[feature] = feature + 1
    features, z_values = np.empty(max_slots, np.int32), np.zeros(max_slots + 1, out.dtype)
    panel = _allocate_aligned((max_slots + 1) * width, out)
    strip = _allocate_aligned(_STRIP_COLUMNS * width, out)
    panel[: width if is_x_sparse else len(panel)] = 0
    sums = _allocate_aligned(len(out) * width if len(coefficients) else 0, out)

    for first in range(0, len(rows), width):
        lane_count = min(width, len(rows) - first)
        slot_count = _pack_panel(
            X, rows[first : first + lane_count], panel, feature_slots, features, width
        )
        metric_at_zero = broadcast_scalar(panel, 0)
        if is_z_sparse:
            for slot in range(1, slot_count + 1):
                metric_at_zero = _add_metric_term(
                    metric, metric_at_zero, load_vector(panel, slot * width), 0.0
                )
        sums[:] = 0
        total = broadcast_scalar(panel, 0)
        for start in range(0, len(columns), _STRIP_COLUMNS):
            strip_columns = columns[start : start + _STRIP_COLUMNS]
            if use_differences:
                slot_values = z_values[: slot_count + 1]
                _compute_sparse_distances(
                    metric, panel, feature_slots, slot_values, Z, strip_columns, strip, width
                )
            elif is_z_sparse:
                _compute_sparse_metrics(
                    metric, panel, feature_slots, metric_at_zero, Z, strip_columns, strip, width
                )
            elif metric == DOT:  # constants, so that each loop is compiled without the branch
                _compute_dense_metrics(DOT, panel, Z[0], strip_columns, strip, width)
            elif metric == SQUARED:
                _compute_dense_metrics(SQUARED, panel, Z[0], strip_columns, strip, width)
            else:
                _compute_dense_metrics(metric, panel, Z[0], strip_columns, strip, width)
            for j in range(start, start + len(strip_columns)):
                value = _apply_profile(
                    profile_kind, load_vector(strip, (j - start) * width), gamma, coef0, degree
                )
                if len(starts):
                    for entry in range(starts[j], starts[j + 1]):
                        position = outputs[entry] * width
                        partial_sum = load_vector(sums, position) + value * coefficients[entry]
                        store_vector(sums, position, partial_sum)
                elif len(coefficients):
                    total = total + value * coefficients[j]
                elif lane_count == width:
                    store_vector(out, j * out.shape[1] + offset + first, value)
                else:
                    store_vector(strip, (j - start) * width, value)
                    for lane in range(lane_count):
                        out[j, offset + first + lane] = strip[(j - start) * width + lane]
        if len(coefficients):
            if not len(starts):
                store_vector(sums, 0, total)
            for output in range(len(out)):
                for lane in range(lane_count):
                    out[output, offset + first + lane] = sums[output * width + lane]
        if is_x_sparse:
            for slot in range(slot_count):
                feature_slots[features[slot]] = 0


# Loops over a stored matrix of kernel values, or a tile of one

_TRANSPOSE_TILE_ROWS = 32  # rows of a tile that is transposed within the processor's cache
SYMMETRY_BAND_ROWS = 256
"""The number of rows that one call of :func:`is_band_symmetric` checks."""


@compile_loop(
    *(
        types.void(_FORM, make_output_type(t, 2), make_input_type(t), make_input_type(t))
        for t in FLOAT_TYPES
    )
)
def convert_dot_products(
    form: tuple[int, int, float, float, int], tile: Array, row_norms: Array, column_norms: Array
) -> None:
    """
    Convert a tile of dot products to kernel values in place, given the squared norms.

    ``tile`` and ``column_norms`` are padded to a multiple of the SIMD width.
    """
    metric, profile_kind, gamma, coef0, degree = form
    width, size = VECTOR_BYTES // tile.itemsize, tile.shape[1]
    for j in range(len(row_norms)):
        for start in range(0, size, width):
            t = load_vector(tile, j * size + start)
            if metric == SQUARED:
                t = maximum(t * -2 + load_vector(column_norms, start) + row_norms[j], 0)
            store_vector(
                tile, j * size + start, _apply_profile(profile_kind, t, gamma, coef0, degree)
            )


@compile_loop(types.void(make_output_type(types.float64, 2), types.int64, types.int64))
def copy_lower_to_upper(K: Array, left: int, right: int) -> None:
    """Copy columns ``left:right`` of the lower triangle of ``K`` into the upper triangle."""
    for top in range(left, len(K), _TRANSPOSE_TILE_ROWS):
        for j in range(left, right):
            for i in range(
                np.uint64(max(top, j)), np.uint64(min(top + _TRANSPOSE_TILE_ROWS, len(K)))
            ):
                K[np.uint64(j), i] = K[i, np.uint64(j)]


@compile_loop(*(types.boolean(make_input_type(t, 2), types.int64, REALS) for t in FLOAT_TYPES))
def is_band_symmetric(K: Array, top: int, tolerances: Array) -> bool:
    """
    Test ``|K[i, j] - K[j, i]| <= tolerances[i] * tolerances[j]`` in the band of rows from ``top``.

    Only ``j >= top`` is tested, and a non-finite value fails. Each tile below the diagonal is first
    transposed into a buffer, so that all of ``K`` is read in row order.
    """
    mismatch_count, bottom = 0, min(top + SYMMETRY_BAND_ROWS, len(K))
    transposed = np.empty((SYMMETRY_BAND_ROWS, SYMMETRY_BAND_ROWS + 8), K.dtype)
    for left in range(top, len(K), SYMMETRY_BAND_ROWS):
        right = min(left + SYMMETRY_BAND_ROWS, len(K))
        for j in range(right - left):
            row = K[left + j, top:bottom]
            for i in range(len(row)):
                transposed[i, j] = row[i]
        column_tolerances = tolerances[left:right]
        for i in range(bottom - top):
            upper, lower, row_tolerance = K[top + i, left:right], transposed[i], tolerances[top + i]
            for j in range(len(upper)):
                mismatch_count += (
                    not abs(upper[j] - lower[j]) <= row_tolerance * column_tolerances[j]
                )
    return mismatch_count == 0


@compile_loop(
    *(
        types.void(make_input_type(s, 2), INDICES, INDICES, make_output_type(t, 2))
        for s in FLOAT_TYPES
        for t in FLOAT_TYPES
    )
)
def gather_submatrix(K: Array, rows: Array, columns: Array, out: Array) -> None:
    """Set ``out[j, i] = K[rows[j], columns[i]]``."""
    for j in range(len(rows)):
        row, target = K[rows[j]], out[j]
        for i in range(len(columns)):
            target[i] = row[np.uint64(columns[i])]


@compile_loop(
    *(types.void(make_input_type(t, 2), INDICES, INDICES, REALS, OUTPUT_REALS) for t in FLOAT_TYPES)
)
def add_weighted_submatrix(
    K: Array, rows: Array, columns: Array, weights: Array, total: Array
) -> None:
    """Add ``weights @ K[rows][:, columns]`` to ``total``."""
    for j in range(len(rows)):
        row, weight = K[rows[j]], weights[j]
        for i in range(len(columns)):
            total[i] += weight * row[np.uint64(columns[i])]


@compile_loop(
    *(types.void(make_output_type(t, 2), INDICES, make_input_type(t, 2)) for t in FLOAT_TYPES)
)
def store_transposed(matrix: Array, rows: Array, values: Array) -> None:
    """Set ``matrix[rows] = values.T``, in blocks that keep both arrays in cache."""
    for first in range(0, len(values), 64):
        for j, row in enumerate(rows):
            for k in range(np.uint64(first), np.uint64(min(first + 64, len(values)))):
                matrix[np.uint64(row), k] = values[k, j]


@compile_loop(
    *(types.void(make_input_type(t, 2), INDICES, REALS, OUTPUT_REALS) for t in FLOAT_TYPES)
)
def add_weighted_rows(matrix: Array, rows: Array, weights: Array, total: Array) -> None:
    """Add ``weights @ matrix[rows]`` to ``total``."""
    for j, row in enumerate(rows):
        values, weight = matrix[row], weights[j]
        for k in range(len(total)):
            total[k] += weight * values[k]
