"""The Gram matrix in any arithmetic, as the active-set method and the proofs use it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from sage_svm.io.scalars import to_object_array
from sage_svm.kernels.base import Kernel
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.utils.typing import Array, Scalar

type Elements = Any
"""An array in the arithmetic of a Gram matrix: a NumPy array or, in float64 balls, a FloatBall."""


class GramMatrix(ABC):
    """
    The Gram matrix K of ``kernel``, and the ``shift`` that a penalised bias adds to every entry.

    A subclass supplies the entries and the data rows. The products are implemented here on object
    arrays; the subclasses on float64 numbers and balls override them.

    Pivoting needs ``is_exact``, ``lift`` and ``remove_noise`` of ``arithmetic`` and, except in
    MPFR, ``solve`` and ``find_independent_columns``.
    """

    kernel: Kernel
    arithmetic: Any
    shift: Scalar

    max_diagonal: Scalar = 0
    """The magnitude of the largest entry, by which an inexact arithmetic detects rounding noise."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def compute_block(self, rows: Array, columns: Array) -> Elements:
        """Return a new array of the entries of K on ``rows`` and ``columns``."""

    def _get_points(self, rows: Array) -> Array:
        """Return the data rows ``X[rows]``, for the products of a linear kernel."""
        raise NotImplementedError

    def _compute_columns(self, columns: Array) -> list[Array]:
        """Evaluate full ``columns`` of K."""
        return list(self.compute_block(np.arange(len(self)), columns).T)

    def _apply_linear_map(self, multiply: Callable[[Array], Array], vector: Array) -> Array:
        """Return ``multiply(vector)``. An exact arithmetic clears the denominators first."""
        return multiply(vector)

    # Products with K

    def compute_weights(self, coefficients: Elements) -> Elements:
        """Return the weight vector w of a linear kernel."""
        support = np.flatnonzero(~(coefficients == 0))
        w = self._apply_linear_map(self._get_points(support).T.dot, coefficients[support])
        return self.arithmetic.lift(w)

    def multiply_by_weights(self, rows: Array, w: Elements) -> Elements:
        """Return ``X[rows] @ w``."""
        return self._apply_linear_map(self._get_points(rows).dot, w)

    def multiply_rows(self, rows: Array, coefficients: Elements) -> Elements:
        """Return ``K[rows] @ coefficients``."""
        if self.kernel.is_linear:
            return self.multiply_by_weights(rows, self.compute_weights(coefficients))
        return self._multiply_kernel_rows(rows, coefficients)

    def _multiply_kernel_rows(self, rows: Array, coefficients: Elements) -> Elements:
        """Return ``K[rows] @ coefficients`` from the entries of K."""
        support = np.flatnonzero(~(coefficients == 0))
        return self.compute_block(rows, support).dot(coefficients[support])

    # Products with K + shift

    def _lift_shift(self) -> Array:
        """Return the shift in an array of length 1, since NumPy would unpack a bare polynomial."""
        return self.arithmetic.lift(to_object_array([self.shift]))

    def compute_shifted_block(self, rows: Array, columns: Array) -> Elements:
        """Return a new array of the entries of ``K + shift`` on ``rows`` and ``columns``."""
        values = self.compute_block(rows, columns)
        return values + self._lift_shift() if self.shift else values

    def multiply_shifted_rows(self, rows: Array, coefficients: Elements) -> Elements:
        """Return ``(K + shift)[rows] @ coefficients``."""
        sums = self.multiply_rows(rows, coefficients)
        if not self.shift:
            return sums
        total = self.arithmetic.lift(coefficients[~(coefficients == 0)]).sum(keepdims=True)
        return sums + total * self._lift_shift()

    @cached_property
    def _column_cache(self) -> dict[int, Array]:
        return {}

    def _get_columns(self, columns: Array) -> list[Array]:
        """Return full ``columns`` of K, evaluating only those that are not cached."""
        cache, indices = self._column_cache, columns.tolist()
        if missing := [j for j in dict.fromkeys(indices) if j not in cache]:
            cache.update(zip(missing, self._compute_columns(np.array(missing)), strict=True))
        return [cache[j] for j in indices]

    def multiply_vector(self, coefficients: Elements) -> Elements:
        """Return ``(K + shift) @ coefficients``, caching the columns that it needs."""
        support = np.flatnonzero(coefficients != 0)
        if self.kernel.is_linear:
            return self.multiply_shifted_rows(np.arange(len(self)), coefficients)

        def multiply_columns(vector: Array) -> Array:
            columns = self._get_columns(support)
            if self.shift or not columns:
                columns.insert(0, np.repeat(self._lift_shift(), len(self)))
                vector = np.concatenate([vector.sum(keepdims=True), vector])
            return np.stack(columns).T.dot(vector)

        return self._apply_linear_map(multiply_columns, coefficients[support])

    # The dual QP on this matrix

    def compute_gradient(self, qp: DualQP, z: Array) -> Array:
        """Return the gradient of ``qp`` at ``z``."""
        return qp.compute_gradient(z, self.multiply_vector(qp.compute_coefficients(z, len(self))))

    def find_independent_variables(self, qp: DualQP) -> list[int]:
        """Return a maximal set of variables of ``qp`` on which the KKT system is nonsingular."""
        matrix = build_kkt_matrix(qp, self)
        hessian, border = matrix[: len(qp), : len(qp)], matrix[len(qp) :, : len(qp)]
        augmented = hessian + border.T.dot(border) * (max(hessian.diagonal()) or 1)
        return self.arithmetic.find_independent_columns(augmented)


def build_kkt_matrix(qp: DualQP, gram: GramMatrix) -> Array:
    """Return the Hessian of ``qp``, bordered by its equality constraints."""
    size, group_count = len(qp), len(qp.totals)
    hessian = qp.build_hessian(gram.compute_shifted_block(qp.row, qp.row))
    matrix = np.zeros((size + group_count, size + group_count), hessian.dtype)
    matrix[:size, :size] = hessian
    for group, mask in enumerate(qp.get_group_masks()):
        matrix[size + group, :size] = matrix[:size, size + group] = mask.astype(int).tolist()
    return matrix
