r"""
The compiled loops of the solvers: SMO, batches of small problems, and sparse linear updates.

ALGORITHM:

Let `g` be the gradient of the dual objective. Among the variables of one equality constraint, `z`
is optimal when `g_j \le g_i` for every `z_i` that can increase and every `z_j` that can decrease.
:func:`select_working_set` takes the variables with the smallest such `g_i` and the largest such
`g_j`.

:func:`run_smo` runs sequential minimal optimisation (SMO) on them, with the second-order pair
selection of [FCL2005]_. It takes the `i` with the smallest `g_i`, then the `j` with `g_j > g_i`
that maximises `(g_j - g_i)^2 / a_{ij}`, where `a_{ij} = Q_{ii} + Q_{jj} - 2 Q_{ij}`. It increases
`z_i` and decreases `z_j` by `(g_j - g_i) / a_{ij}`, or as far as their bounds allow.

:func:`solve_class_pairs` solves many small one-versus-one problems in one call. It accepts a
solution only if the problem is well conditioned and the solution meets a stricter criterion than
any in :mod:`sage_svm.solvers.base`. The rest are left to the general solvers.

REFERENCES:

.. [FCL2005] \R.-E. Fan, P.-H. Chen and C.-J. Lin, *Working set selection using second order
   information for training support vector machines*, Journal of Machine Learning
   Research 6 (2005), 1889-1918.

.. [HCLKS2008] \C.-J. Hsieh, K.-W. Chang, C.-J. Lin, S. S. Keerthi and S. Sundararajan,
   *A dual coordinate descent method for large-scale linear SVM*, ICML 2008, 408-415.
"""

from __future__ import annotations

import numpy as np
from numba import types

from sage_svm.kernels.simd import (
    CSR,
    DOUBLES_PER_VECTOR,
    FLOAT_TYPES,
    INDICES,
    OUTPUT_REALS,
    REALS,
    broadcast_scalar,
    compile_loop,
    embed_indices,
    inline,
    load_doubles,
    load_vector,
    make_input_type,
    make_output_type,
    maximum,
    reduce_argmax,
    store_vector,
)
from sage_svm.utils.typing import Array

# Subtracted from the score of a variable at its bound, so that it is never the maximum.
# It is finite because an index written into the low bits of infinity would make it NaN.
_BOUND_PENALTY = 1e300
_STATE_TYPES = (REALS, REALS, REALS, INDICES, types.int64)


@inline
def _replace_heap_minimum(keys: Array, indices: Array, key: float, index: int) -> None:
    """Replace the root of the min-heap ``keys``, with payload ``indices``, and sift it down."""
    node = 0
    while 2 * node + 1 < len(keys):
        child = 2 * node + 1
        if child + 1 < len(keys):
            child += keys[child + 1] < keys[child]
        if keys[child] >= key:
            break
        keys[node], indices[node] = keys[child], indices[child]
        node = child
    keys[node], indices[node] = key, index


@compile_loop(
    types.int64(
        REALS,
        *_STATE_TYPES,
        make_output_type(types.int64),
        types.int64,
        make_output_type(types.float64, 2),
        types.int64,
    )
)
def select_working_set(
    z: Array,
    gradient: Array,
    low: Array,
    high: Array,
    group: Array,
    group_count: int,
    working_set: Array,
    previous_size: int,
    multiplier_bounds: Array,
    max_retained: int,
) -> int:
    """
    Refill ``working_set`` with the largest KKT violators, and return its size.

    Up to ``max_retained`` of its most recent free variables are kept after them.
    ``multiplier_bounds[g]`` receives the lower and upper bound that the variables of equality g
    impose on its multiplier.
    """
    previous_set = working_set[:previous_size].copy()
    is_free = (z[previous_set] > low[previous_set]) & (z[previous_set] < high[previous_set])
    free = previous_set[is_free][:max_retained]
    heap_count = 2 * max(group_count, 1)
    heap_size = (len(working_set) - len(free)) // heap_count
    keys, indices = np.full((heap_count, heap_size), -np.inf), np.full((heap_count, heap_size), -1)
    for k in range(len(z)):
        heap = 2 * group[k]
        up_score = -gradient[k] if z[k] < high[k] else -np.inf
        down_score = gradient[k] if z[k] > low[k] else -np.inf
        if up_score > keys[heap, 0]:
            _replace_heap_minimum(keys[heap], indices[heap], up_score, k)
        if down_score > keys[heap + 1, 0]:
            _replace_heap_minimum(keys[heap + 1], indices[heap + 1], down_score, k)
    for g in range(len(multiplier_bounds)):
        multiplier_bounds[g, 0], multiplier_bounds[g, 1] = keys[2 * g].max(), -keys[2 * g + 1].max()
    if len(z) <= len(working_set):
        working_set[: len(z)] = np.arange(len(z))
        return len(z)
    is_selected, count = np.zeros(len(z), np.bool_), 0
    for k in np.concatenate((indices.ravel(), free)):
        if k >= 0 and not is_selected[k]:
            is_selected[k], working_set[count] = True, k
            count += 1
    return count


@inline
def _find_maximal_violating_pair(
    gradient: Array, up_penalty: Array, down_penalty: Array, start: int
) -> tuple[int, int]:
    """
    Return argmin g over variables that can increase, and argmax g over those that can decrease.
    """
    up_score = down_score = broadcast_scalar(gradient, -np.inf)
    for k in range(0, len(gradient), DOUBLES_PER_VECTOR):
        derivative = load_vector(gradient, k)
        up_score = maximum(
            up_score, embed_indices(load_vector(up_penalty, start + k) - derivative, k)
        )
        down_score = maximum(
            down_score, embed_indices(load_vector(down_penalty, start + k) + derivative, k)
        )
    return reduce_argmax(up_score), reduce_argmax(down_score)


@inline
def _select_second_variable(
    Q: Array,
    diagonal: Array,
    gradient: Array,
    down_penalty: Array,
    start: int,
    i: int,
    min_curvature: float,
) -> int:
    """Return the j that can decrease and maximises (g_j - g_i)^2 / (Q_ii + Q_jj - 2 Q_ij)."""
    best = broadcast_scalar(gradient, -np.inf)
    for k in range(0, len(gradient), DOUBLES_PER_VECTOR):
        gradient_gap = maximum(
            load_vector(gradient, k) - gradient[i] + load_vector(down_penalty, start + k), 0
        )
        curvature = load_vector(diagonal, k) + diagonal[i] - load_doubles(Q, i * Q.shape[1] + k) * 2
        gain = gradient_gap * gradient_gap / maximum(curvature, min_curvature) + 1e-300
        best = maximum(best, embed_indices(gain, k))
    return reduce_argmax(best)


@inline
def _step_with_snapping(value: float, step: float, bound: float) -> float:
    """Return ``value + step``, or ``bound`` if the sum is within rounding error of it."""
    return bound if abs(bound - value) - abs(step) <= 1e-14 * abs(value) else value + step


@compile_loop(
    *(
        types.int64(
            make_input_type(dtype, 2),
            INDICES,
            OUTPUT_REALS,
            *_STATE_TYPES,
            types.float64,
            types.int64,
        )
        for dtype in FLOAT_TYPES
    )
)
def run_smo(
    Q: Array,
    working_set: Array,
    z: Array,
    full_gradient: Array,
    low: Array,
    high: Array,
    group: Array,
    group_count: int,
    tolerance: float,
    max_iterations: int,
) -> int:
    """
    Run SMO on ``working_set``, whose Hessian is ``Q``, and return the number of iterations.

    The rows of ``Q`` are zero-padded to a multiple of the SIMD width. Without an equality
    constraint, a step updates one variable. The result is -1 if the objective is unbounded below.
    """
    padded_size = Q.shape[1]
    gradient, diagonal = np.zeros(padded_size), np.zeros(padded_size)
    up_penalty = np.full(2 * padded_size, -_BOUND_PENALTY)
    down_penalty = np.full(2 * padded_size, -_BOUND_PENALTY)
    for k, v in enumerate(working_set):
        gradient[k], diagonal[k] = full_gradient[v], Q[k, k]
        up_penalty[group[v] * padded_size + k] = 0 if z[v] < high[v] else -_BOUND_PENALTY
        down_penalty[group[v] * padded_size + k] = 0 if z[v] > low[v] else -_BOUND_PENALTY
    # A step depends only on differences g_j - g_i within an equality. Embedding indices in
    # the low bits causes a relative error, so shift each equality's gradient to be near 0.
    for g in range(group_count):
        i, _ = _find_maximal_violating_pair(gradient, up_penalty, down_penalty, g * padded_size)
        shift = gradient[i]
        for k, v in enumerate(working_set):
            gradient[k] -= shift * (group[v] == g)

    for iteration in range(max_iterations):
        max_violation, i, j, start = -np.inf, 0, 0, 0
        for group_start in range(0, max(group_count, 1) * padded_size, padded_size):
            a, b = _find_maximal_violating_pair(gradient, up_penalty, down_penalty, group_start)
            up_score = up_penalty[group_start + a] - gradient[a]
            down_score = down_penalty[group_start + b] + gradient[b]
            violation = up_score + down_score if group_count else max(up_score, down_score)
            if violation > max_violation:
                max_violation, i, j, start = violation, a, b, group_start
                if not group_count:
                    i = j = a if up_score > down_score else b
        if not max_violation > tolerance:
            return iteration
        min_curvature = abs(diagonal[i]) * 1e-14 + 1e-150
        if group_count:
            partner = _select_second_variable(
                Q, diagonal, gradient, down_penalty, start, i, min_curvature
            )
            if down_penalty[start + partner] == 0 and gradient[partner] > gradient[i]:
                j = partner
        u, v = working_set[i], working_set[j]
        if group_count:
            curvature = max(diagonal[i] + diagonal[j] - 2 * Q[i, j], min_curvature)
            step = (gradient[j] - gradient[i]) / curvature
            step_i = min(step, high[u] - z[u], z[v] - low[v])
            step_j = -step_i
        else:
            step_i = min(
                max(-gradient[i] / max(diagonal[i], min_curvature), low[u] - z[u]), high[u] - z[u]
            )
            step_j = 0
        if not abs(step_i) < 1e140:
            return -1
        z[u] = _step_with_snapping(z[u], step_i, high[u] if step_i > 0 else low[u])
        if group_count:
            z[v] = _step_with_snapping(z[v], step_j, low[v])
        for k, w in ((i, u), (j, v)):
            up_penalty[start + k] = 0 if z[w] < high[w] else -_BOUND_PENALTY
            down_penalty[start + k] = 0 if z[w] > low[w] else -_BOUND_PENALTY
        for k in range(0, padded_size, DOUBLES_PER_VECTOR):
            change = (
                load_doubles(Q, i * padded_size + k) * step_i
                + load_doubles(Q, j * padded_size + k) * step_j
            )
            store_vector(gradient, k, load_vector(gradient, k) + change)
    return max_iterations


# Batches of small one-versus-one problems

_MAX_REFINEMENTS = 4
_MAX_ITERATIONS_PER_VARIABLE = 60
_OUTLIER_RATIO = 50.0  # a squared norm above this multiple of the median marks an outlier
# A variable is strictly interior if its distance to both bounds exceeds this fraction of the
# smaller of its box's width and the largest variable.
_INTERIOR_FRACTION = 1e-4
_MATRIX = make_input_type(types.float64, 2)


@inline
def _assemble_pair_hessian(
    within_class: Array, cross_class: Array, first: int, second: int, m: int, size: int
) -> Array:
    """Return the padded Hessian of ``m`` rows from ``first`` and ``size - m`` from ``second``."""
    Q = np.zeros((size, -(-size // DOUBLES_PER_VECTOR) * DOUBLES_PER_VECTOR))
    for i in range(m):
        for j in range(m):
            Q[i, j] = within_class[first + i, j]
        for j in range(m, size):
            Q[i, j] = Q[j, i] = cross_class[i, second - first + j - m]
    for i in range(m, size):
        for j in range(m, size):
            Q[i, j] = within_class[second + i - m, j - m]
    return Q


@inline
def _compute_bias_interval(
    z: Array, gradient: Array, low: Array, high: Array
) -> tuple[float, float, bool]:
    """
    Return the bounds that the KKT conditions put on the bias, and whether they are stable.

    They are unstable if there are free variables but all of them are close to a bound.
    """
    bias_lower, bias_upper, has_free, has_interior = -np.inf, np.inf, False, False
    largest = np.abs(z).max()
    for k in range(len(z)):
        if z[k] < high[k]:
            bias_lower = max(bias_lower, -gradient[k])
        if z[k] > low[k]:
            bias_upper = min(bias_upper, -gradient[k])
        distance_to_bound = min(high[k] - z[k], z[k] - low[k])
        has_free |= distance_to_bound > 0
        has_interior |= distance_to_bound > _INTERIOR_FRACTION * min(high[k] - low[k], largest)
    return bias_lower, bias_upper, has_interior or not has_free


@inline
def _estimate_decision_scale(values: Array) -> float:
    """Return the minimum of 1, the median magnitude and the trimmed range of ``values``."""
    ordered, tail = np.sort(values), (len(values) + 16) // 20
    typical = np.sort(np.abs(values))[(len(values) - 1) // 2]
    return min(1.0, typical, ordered[-1 - tail] - ordered[tail])


@inline
def _solve_pair(
    Q: Array,
    terms: tuple[Array, Array, Array],
    z: Array,
    values: Array,
    bias_bounds: Array,
    tol: float,
    rounding: tuple[float, float],
) -> int:
    """Solve one pair; return the number of iterations, or -1 if the solution is not accepted."""
    (linear, low, high), size = terms, len(z)
    squared_norms = np.sort(np.array([abs(Q[k, k]) for k in range(size)]))
    if not squared_norms[-1] <= _OUTLIER_RATIO * squared_norms[(size - 1) // 2]:
        return -1
    all_indices, group, gradient = np.arange(size), np.zeros(size, np.int64), linear.copy()
    smo_tolerance, iterations = tol / 4, 0
    max_iterations = _MAX_ITERATIONS_PER_VARIABLE * size
    for _ in range(_MAX_REFINEMENTS):
        round_iterations = run_smo(
            Q, all_indices, z, gradient, low, high, group, 1, smo_tolerance, max_iterations
        )
        if not 0 <= round_iterations < max_iterations:
            return -1
        iterations += round_iterations
        values[:] = 0
        for j in range(size):
            if z[j]:
                for i in range(size):
                    values[i] += z[j] * Q[j, i]
        gradient = values + linear
        bias_lower, bias_upper, is_bias_stable = _compute_bias_interval(z, gradient, low, high)
        bias = (bias_lower + bias_upper) / 2
        values += bias
        target_violation = tol * _estimate_decision_scale(values)
        max_norm = np.sqrt(squared_norms[-1])
        rounding_error = rounding[0] * (
            np.abs(z).sum() * max_norm * (max_norm + rounding[1]) + 1 + abs(bias)
        )
        if not (rounding_error < target_violation / 10 and abs(z.sum()) <= 1e-9 * np.abs(z).sum()):
            return -1
        if bias_lower - bias_upper <= target_violation:
            bias_bounds[0], bias_bounds[1] = min(bias_lower, bias), max(bias_upper, bias)
            return iterations if is_bias_stable else -1
        smo_tolerance = target_violation / 2
    return -1


@compile_loop(
    types.void(
        _MATRIX,
        _MATRIX,
        INDICES,
        INDICES,
        INDICES,
        types.UniTuple(REALS, 3),
        types.float64,
        types.UniTuple(types.float64, 2),
        types.Tuple(
            (
                OUTPUT_REALS,
                OUTPUT_REALS,
                make_output_type(types.float64, 2),
                make_output_type(types.int64),
            )
        ),
    )
)
def solve_class_pairs(
    within_class: Array,
    cross_class: Array,
    first: Array,
    second_starts: Array,
    starts: Array,
    terms: tuple[Array, Array, Array],
    tol: float,
    rounding: tuple[float, float],
    results: tuple[Array, Array, Array, Array],
) -> None:
    """
    Solve the problems of the class in rows ``first[0]:first[1]`` against several later classes.

    ``within_class`` holds each row's kernel values with its own class, and ``cross_class`` those of
    the first class with all rows from ``first[0]`` on. The other classes begin at the rows
    ``second_starts``. The variables of pair p begin at ``starts[p]``, and ``terms`` holds their
    linear terms and bounds. ``rounding`` holds the relative error of a sum, and twice the norm of
    the vector that was subtracted from the rows.

    ``results`` receives z, the decision values, and each pair's bias interval and iteration count
    (-1 if the solution is not accepted).
    """
    z, values, bias_bounds, iterations = results
    for pair, second in enumerate(second_starts):
        start, stop = starts[pair], starts[pair + 1]
        Q = _assemble_pair_hessian(
            within_class, cross_class, first[0], second, first[1] - first[0], stop - start
        )
        pair_terms = terms[0][start:stop], terms[1][start:stop], terms[2][start:stop]
        iterations[pair] = _solve_pair(
            Q, pair_terms, z[start:stop], values[start:stop], bias_bounds[pair], tol, rounding
        )


# Sparse rows under the linear kernel


@compile_loop(types.void(*CSR, INDICES, REALS, make_output_type(types.float64, 2)))
def add_outer_products(
    starts: Array, indices: Array, data: Array, rows: Array, weights: Array, out: Array
) -> None:
    """
    Add the weighted outer product of each CSR row with itself to the lower triangle of ``out``.

    The column indices of each row must be sorted.
    """
    for k, row in enumerate(rows):
        first = np.uint64(starts[row])
        for a in range(first, np.uint64(starts[row + 1])):
            out_row, factor = out[np.uint32(indices[a])], weights[k] * data[a]
            for b in range(first, a + np.uint64(1)):
                out_row[np.uint32(indices[b])] += factor * data[b]


@compile_loop(
    types.float64(
        *CSR,
        INDICES,
        INDICES,
        make_input_type(types.float64, 2),
        INDICES,
        REALS,
        types.float64,
        *[OUTPUT_REALS] * 4,
    )
)
def run_coordinate_descent(
    starts: Array,
    indices: Array,
    data: Array,
    order: Array,
    variable_rows: Array,
    terms: Array,
    group: Array,
    multipliers: Array,
    penalty: float,
    z: Array,
    w: Array,
    residuals: Array,
    gradient: Array,
) -> float:
    r"""
    Run one pass of dual coordinate descent for the linear kernel; return the largest violation.

    Each row of ``terms`` holds a variable's linear term, bounds, ridge, sign and squared norm.

    ALGORITHM:

    Following [HCLKS2008]_, maintain `w = \sum_k s_k z_k x_k`, so that the partial derivative `g_k`
    costs one sparse dot product. The exact minimiser in that variable is `z_k - g_k / h_k`, clipped
    to its bounds, where `h_k` is the second derivative.

    An equality constraint would prevent single-variable steps. So each one enters the objective as
    the augmented Lagrangian term `b e + \rho e^2 / 2`, with `e` in ``residuals``, `b` in
    ``multipliers`` and `\rho` the ``penalty``. The caller updates `b` between passes.
    """
    max_violation = 0.0
    for k in order:
        linear, low, high, ridge, sign, norm = terms[k]
        first = np.uint64(starts[variable_rows[k]])
        stop = np.uint64(starts[variable_rows[k] + 1])
        g = group[k]
        even = odd = 0.0
        one = np.uint64(1)
        for entry in range(first + one, stop, np.uint64(2)):  # two independent accumulators
            even += w[np.uint32(indices[entry - one])] * data[entry - one]
            odd += w[np.uint32(indices[entry])] * data[entry]
        if (stop - first) & one:
            even += w[indices[stop - one]] * data[stop - one]
        derivative = (
            sign * (even + odd) + linear + ridge * z[k] + multipliers[g] + penalty * residuals[g]
        )
        gradient[k] = derivative
        if (derivative > 0 and z[k] > low) or (derivative < 0 and z[k] < high):
            max_violation = max(max_violation, abs(derivative))
            updated = min(max(z[k] - derivative / max(norm + ridge + penalty, 1e-100), low), high)
            step, z[k] = updated - z[k], updated
            residuals[g] += step
            step *= sign
            for entry in range(first, stop):
                w[np.uint32(indices[entry])] += step * data[entry]
    return max_violation
