"""The maximum KKT violation of a fitted estimator of any library, computed in float64 NumPy."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np
from common import TOLERANCE
from sklearn.metrics.pairwise import pairwise_kernels

from sage_svm.io.containers import to_dense

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

    from sage_svm.utils.typing import Array, Matrix

_BLOCK_SIZE = 2000


def _compute_kernel_sums(
    model: BaseEstimator, X: Matrix, row_indices: Array, support_indices: Array, coefficients: Array
) -> Array:
    """Return ``K[row_indices, support_indices] @ coefficients``."""
    if model.kernel == "precomputed":
        return X[np.ix_(row_indices, support_indices)].astype(float) @ coefficients
    options = {"gamma": model._gamma, "degree": model.degree, "coef0": model.coef0}
    support_vectors = X[support_indices].astype(float)
    sums = []
    for start in range(0, len(row_indices), _BLOCK_SIZE):
        rows = X[row_indices[start : start + _BLOCK_SIZE]].astype(float)
        block = pairwise_kernels(rows, support_vectors, model.kernel, filter_params=True, **options)
        sums.append(block @ coefficients)
    return np.concatenate(sums)


def _compute_group_violation(
    implied_biases: Array, variables: Array, lower: Array | float, upper: Array | float
) -> float:
    """Return max(bias of variables that can increase) - min(bias of those that can decrease)."""
    tolerance = 1e-6 * (upper - lower)  # a float32 solver rounds the variables at their bounds
    assert (variables >= lower - tolerance).all() and (variables <= upper + tolerance).all()
    can_increase, can_decrease = variables < upper - tolerance, variables > lower + tolerance
    return float(
        implied_biases[can_increase].max(initial=-np.inf)
        - implied_biases[can_decrease].min(initial=np.inf)
    )


def _compute_max_violation(
    implied_biases: Array, variables: Array, lower: Array, C: float, group_masks: list[Array]
) -> float:
    """Return the maximum violation over the groups, each of which has one equality constraint."""
    return max(
        _compute_group_violation(
            implied_biases[mask], variables[mask], lower[mask], lower[mask] + C
        )
        for mask in group_masks
    )


def compute_kkt_violation(model: BaseEstimator, X: Matrix, y: Array) -> float:
    """Return LIBSVM's stopping criterion; for a classifier, its maximum over the class pairs."""
    dual_coefficients = to_dense(model.dual_coef_).astype(float)
    support, estimator_name = model.support_, type(model).__name__
    beta = np.zeros(len(y))
    if not estimator_name.endswith("C"):
        beta[support] = dual_coefficients[0]
        sums = _compute_kernel_sums(model, X, np.arange(len(y)), support, dual_coefficients[0])
        if estimator_name == "OneClassSVM":
            return _compute_group_violation(-sums, beta, 0, 1)
        variables = np.concatenate([beta.clip(min=0), beta.clip(max=0)])
        lower = np.repeat([0, -model.C], len(y))
        epsilon = model.epsilon if estimator_name == "SVR" else 0
        implied_biases = np.concatenate([y - sums - epsilon, y - sums + epsilon])
        group_masks = [lower == 0, lower < 0] if estimator_name == "NuSVR" else [lower <= 0]
        return _compute_max_violation(implied_biases, variables, lower, model.C, group_masks)

    max_violation, class_indices = 0.0, np.searchsorted(model.classes_, y)
    for negative, positive in itertools.combinations(range(len(model.classes_)), 2):
        beta[:] = 0
        for class_index, row, sign in ((negative, positive - 1, -1), (positive, negative, 1)):
            is_in_class = class_indices[support] == class_index
            beta[support[is_in_class]] = sign * np.abs(dual_coefficients[row, is_in_class])
        indices = np.flatnonzero((class_indices == negative) | (class_indices == positive))
        variables, signs = beta[indices], np.where(class_indices[indices] == positive, 1, -1)
        if estimator_name == "NuSVC":  # undo the division by rho
            variables = variables * model.nu * len(indices) / np.abs(variables).sum()
            C, group_masks = 1, [signs > 0, signs < 0]
        else:
            C, group_masks = model.C, [signs != 0]
        is_support = variables != 0
        sums = _compute_kernel_sums(model, X, indices, indices[is_support], variables[is_support])
        lower = np.where(signs > 0, 0, -C)
        violation = _compute_max_violation(signs - sums, variables, lower, C, group_masks)
        max_violation = max(max_violation, violation)
    return max_violation


def check_kkt_violation(
    title: str, model: BaseEstimator, baseline: BaseEstimator, X: Matrix, y: Array
) -> float:
    """Return the KKT violation of ``model``; raise if it exceeds 2 tol and that of ``baseline``."""
    violation = compute_kkt_violation(model, X, y)
    if violation > 2 * TOLERANCE and violation > compute_kkt_violation(baseline, X, y):
        raise AssertionError(
            f"{title}: KKT violation {violation} exceeds {2 * TOLERANCE} and the baseline's"
        )
    return violation
