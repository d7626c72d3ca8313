"""An exact decision function, which stores no training rows except its support vectors."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sage_svm.errors import SizeLimitError
from sage_svm.formulations.prediction import KernelExpansion
from sage_svm.io.arrays import RealArray
from sage_svm.io.scalars import compute_median, find_irrationals, to_object_array
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.decision_function import DecisionFunction
from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification.arithmetic import (
    AlgebraicArithmetic,
    ArbArithmetic,
    Arithmetic,
    RationalArithmetic,
)
from sage_svm.verification.ball_gram import BallKernelEvaluator, enclose_kernel_diagonal
from sage_svm.verification.exact_gram import ExactGram, ExactTable
from sage_svm.verification.float_ball import (
    FloatBall,
    require_ieee,
    round_exact,
    round_table,
    suppress_undecided,
)

_MAX_RELATIVE_RADIUS = 1e-6  # a wider ball is recomputed exactly


@dataclass(frozen=True, eq=False)
class ExactFunction(DecisionFunction):
    """
    A decision function in ``arithmetic``, with the further term ``diagonal`` K(x, x).

    For a linear kernel, ``support_vectors`` has the single row w. ``on_boundary`` is a mask of the
    support vectors at which the function is known to be 0, which ball arithmetic cannot prove.
    """

    support_vectors: Array
    kernel: Kernel
    arithmetic: Arithmetic
    diagonal: Scalar
    on_boundary: Array

    def compute_values(self, rows: RealArray, with_bias: bool = True) -> Array:
        """Evaluate at preprocessed ``rows``, in a field that also contains their entries."""
        X, arithmetic = rows.to_exact_array(), self.arithmetic
        support_vectors, irrationals = self.support_vectors.astype(object), find_irrationals(X)
        is_algebraic = irrationals or find_irrationals(support_vectors)
        field = AlgebraicArithmetic(irrationals) if is_algebraic else RationalArithmetic()
        if not isinstance(arithmetic, ArbArithmetic) and (
            irrationals or isinstance(arithmetic, AlgebraicArithmetic)
        ):
            field = arithmetic = AlgebraicArithmetic(irrationals)
        X, lift = field.lift(X), arithmetic.lift
        indices = (
            np.arange(len(support_vectors))
            if self.kernel.has_coordinates
            else self.support_vectors[:, 0]
        )
        table = ExactTable.from_elements(field.lift(support_vectors), field)
        gram = ExactGram(self.kernel, table, arithmetic, indices)
        values = gram.evaluate_expansion(X, lift(self.coefficients))
        if self.diagonal:
            values = values + gram.compute_diagonal(X) * lift(to_object_array([self.diagonal]))
        return values + lift(to_object_array([self.bias])) if with_bias else values

    @cached_property
    def _ball_expansion(self) -> tuple[BallKernelEvaluator, Array, FloatBall]:
        """Return an evaluator, the support vectors' indices in it, and the coefficients."""
        kernel, coefficients = self.kernel, FloatBall.from_value(self.coefficients)
        if not kernel.has_coordinates:
            return (
                BallKernelEvaluator(kernel, np.empty((0, 0))),
                self.support_vectors[:, 0],
                coefficients,
            )
        table = round_exact(self.support_vectors.astype(object))
        return BallKernelEvaluator(kernel, table), np.arange(len(table)), coefficients

    def enclose_in_float64(self, rows: RealArray) -> FloatBall:
        """Evaluate at preprocessed ``rows`` in float64 balls. On failure every radius is inf."""
        with suppress_undecided():
            require_ieee()
            (evaluator, columns, coefficients), X = self._ball_expansion, round_table(rows)
            sums = evaluator.multiply_block(X, np.arange(len(rows)), columns, coefficients)
            values = sums + self.bias
            if self.diagonal:
                values = values + enclose_kernel_diagonal(self.kernel, X) * self.diagonal
            return values
        return FloatBall(np.zeros(len(rows)), np.full(len(rows), np.inf))

    def enclose_values(self, rows: RealArray, tolerance: Array | float = 0.0) -> FloatBall:
        """
        Evaluate in float64 balls; recompute exactly where the radius exceeds ``tolerance``.

        A radius within ``_MAX_RELATIVE_RADIUS`` of the value, or of the median value, is accepted.
        """
        values = self.enclose_in_float64(rows)
        magnitudes = np.maximum(np.abs(values.mid), compute_median(np.abs(values.mid)))
        max_radii = np.maximum(tolerance, _MAX_RELATIVE_RADIUS * magnitudes)
        wide = np.flatnonzero(~(values.rad <= max_radii))
        if len(wide):
            with contextlib.suppress(SizeLimitError), suppress_undecided():
                values[wide] = FloatBall.from_value(self.compute_values(rows.select_rows(wide)))
        return values

    def is_known_zero(self, rows: RealArray) -> Array:
        """Return a mask of the ``rows`` that equal a support vector on the decision boundary."""
        boundary_points = set(map(tuple, self.support_vectors[self.on_boundary]))
        return np.array([tuple(row) in boundary_points for row in rows.to_exact_array()], bool)


def round_exact_functions(functions: Sequence[ExactFunction]) -> KernelExpansion:
    """Round ``functions``, which share one kernel, to a float64 kernel expansion."""
    from scipy.sparse import block_diag, csr_matrix

    first = functions[0]
    kernel, diagonal = first.kernel, float(first.diagonal)
    biases = np.array([float(function.bias) for function in functions])
    support_vectors = np.vstack([function.support_vectors for function in functions])
    support_vectors = support_vectors.astype(float if kernel.has_coordinates else int)
    columns = [function.coefficients.astype(float)[:, None] for function in functions]
    coefficients = (
        columns[0][:, 0] if len(columns) == 1 else block_diag([*map(csr_matrix, columns)], "csr")
    )
    weights = support_vectors.T * np.concatenate(columns).T if kernel.is_linear else None
    return KernelExpansion(kernel, biases, support_vectors, coefficients, weights, diagonal)
