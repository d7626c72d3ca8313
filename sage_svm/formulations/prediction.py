"""Prediction in floating point: a model's decision functions, and their decision rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sage_svm.formulations.subproblem import Solution, stack_weights
from sage_svm.formulations.targets import DecisionRule, mark_near_ties
from sage_svm.io.containers import is_sparse, to_dense
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.decision_function import DecisionFunction
from sage_svm.kernels.evaluation import KernelEvaluator, RowLayout, create_evaluator
from sage_svm.kernels.extended import ExtendedFunction
from sage_svm.kernels.monomials import MonomialMap
from sage_svm.kernels.standard import LinearKernel
from sage_svm.solvers.base import SUMMATION_ERROR
from sage_svm.utils.progress import Progress
from sage_svm.utils.threads import WorkerPool
from sage_svm.utils.typing import Array, Column, Matrix

_MAX_NUMPY_WORK = 5_000_000  # kernel values below which NumPy beats loading the compiled loop
_MIN_PROGRESS_WORK = 50_000_000
_SAMPLE_SIZE = 32
_SERIAL_POOL = WorkerPool(1)
_TIE_TOLERANCE = 1e-11  # relative to its terms, a smaller value is 0 within the solver's error
_MIN_VALUE_TO_ERROR_RATIO = 1e6  # below this, recompute in extended precision


class _NonFiniteValueError(ValueError):
    """A decision value is infinite or NaN. The argument is the index of its row."""

    def __str__(self) -> str:
        return f"the decision function overflows or is undefined at row {self.args[0]} of X"


@dataclass(eq=False, repr=False)
class KernelExpansion:
    """
    A model's decision functions f_k(x) = sum_i c_ik K(s_i, x) + b_k + ``diagonal`` K(x, x).

    ``coefficients`` is the matrix c, or a vector if there is one function. A linear kernel may give
    ``weights`` instead, and ``support_vectors`` is then only a sample of the s_i. ``extended`` maps
    the index of each function that needs more precision than float64 to its extended-precision
    form. ``stored_magnitudes``, if given, is the value of :attr:`typical_magnitudes`.
    """

    kernel: Kernel
    biases: Array
    support_vectors: Matrix = field(default_factory=lambda: np.empty((0, 0)))
    coefficients: Matrix = field(default_factory=lambda: np.empty(0))
    weights: Matrix | None = None
    diagonal: float = 0.0
    extended: Mapping[int, ExtendedFunction] = field(default_factory=dict)
    is_compiled: bool = False
    stored_magnitudes: Array | None = None

    def __post_init__(self) -> None:
        self._evaluators: dict[bool, KernelEvaluator] = {}
        terms = abs(self.coefficients if self.weights is None else self.weights).sum(axis=0)
        # Only a value below its threshold is tested for a tie.
        self._tie_thresholds = 1e-10 * (np.asarray(terms).ravel() + np.abs(self.biases))
        self._max_tie_threshold = float(self._tie_thresholds.max())

    @classmethod
    def from_solutions(
        cls, kernel: Kernel, X: Matrix, solutions: Sequence[Solution]
    ) -> KernelExpansion:
        """Return the expansion of subproblem ``solutions`` on the training rows ``X``."""
        biases = np.array([solution.bias for solution in solutions], float)
        weights, diagonal = stack_weights(solutions), solutions[0].subproblem.diagonal
        extended = {k: s.extended for k, s in enumerate(solutions) if s.extended}
        if weights is None:
            support, coefficients = _gather_coefficients(solutions)
            vectors = kernel.centres(X, support)
        else:
            sample_rows = np.concatenate([s.rows[s.support[:_SAMPLE_SIZE]] for s in solutions[:2]])
            vectors, coefficients = X[sample_rows], np.empty(0)
        is_compiled = weights is None and "decomposition" in solutions[0].solvers
        return cls(kernel, biases, vectors, coefficients, weights, diagonal, extended, is_compiled)

    def select_function(self, k: int) -> KernelExpansion:
        """Return the expansion of function ``k`` alone."""
        if len(self.biases) == 1:
            return self
        vectors, coefficients = self.support_vectors, self.coefficients
        if self.weights is None:
            column = to_dense(coefficients[:, [k]]).ravel()
            vectors, coefficients = vectors[column != 0], column[column != 0]
        return replace(
            self,
            support_vectors=vectors,
            coefficients=coefficients,
            weights=None if self.weights is None else to_dense(self.weights[:, [k]]),
            biases=self.biases[[k]],
            extended={0: self.extended[k]} if k in self.extended else {},
            stored_magnitudes=self.typical_magnitudes[[k]],
        )

    def get_function(self, k: int) -> DecisionFunction:
        """Return the terms of function ``k``, in extended precision if it has that form."""
        if k in self.extended:
            return self.extended[k]
        bias, single = float(self.biases[k]), self.select_function(k)
        if self.kernel.is_linear:
            weights = np.asarray(to_dense(single.compute_linear_weights()))[:, 0]
            return DecisionFunction(None, weights, bias)
        return DecisionFunction(single.support_vectors, single.coefficients, bias)

    def compute_linear_weights(self) -> Matrix:
        """Return w for a linear kernel, with a column for each function."""
        if self.weights is not None:
            return self.weights
        weights = self.support_vectors.T @ self.coefficients
        return weights[:, None] if weights.ndim == 1 else weights

    def drop_training_rows(self) -> KernelExpansion:
        """Return the same functions without the rows that a linear kernel does not need."""
        if not self.kernel.is_linear:
            return self
        return KernelExpansion(
            self.kernel,
            self.biases,
            weights=self.compute_linear_weights(),
            diagonal=self.diagonal,
            extended=self.extended,
            stored_magnitudes=self.typical_magnitudes,
        )

    @cached_property
    def _layout(self) -> RowLayout:
        return RowLayout.from_compacted(self.support_vectors)

    @cached_property
    def _weights_by_feature(self) -> Matrix:
        """Return the weights in C order, which a product with sparse rows would copy them into."""
        return self.weights if is_sparse(self.weights) else np.ascontiguousarray(self.weights)

    @cached_property
    def typical_magnitudes(self) -> Array:
        """Return each function's median magnitude on some support vectors, or 0 if unknown."""
        if self.stored_magnitudes is not None:
            return self.stored_magnitudes
        count = self.support_vectors.shape[0]
        if not (count and self.kernel.has_coordinates):
            return np.zeros(len(self.biases))
        sample = self.support_vectors[:: 1 + count // _SAMPLE_SIZE].copy()
        return np.median(np.abs(self._evaluate_float64(sample, _SERIAL_POOL)), axis=0)

    def compute_values(self, X: Matrix, pool: WorkerPool | None = None) -> Array:
        """
        Return the decision values, with a column for each function.

        A value within its rounding error of 0 is returned as 0, so that all solvers agree on ties.
        A function with an extended-precision form is evaluated through that form.
        """
        if pool is None and self.weights is not None and not self.extended:
            pool = _SERIAL_POOL  # BLAS has threads of its own
        if pool is None:
            with WorkerPool() as pool:
                return self.compute_values(X, pool)
        if self.extended or self._estimate_work(X) > _MIN_PROGRESS_WORK:
            with Progress("predicting", quick=self._estimate_work(X) < _MIN_PROGRESS_WORK):
                return self._evaluate_with_ties(X, pool)
        return self._evaluate_with_ties(X, pool)

    def _evaluate_float64(self, X: Matrix, pool: WorkerPool) -> Array:
        if self.weights is not None:
            values = to_dense(X @ (self._weights_by_feature if is_sparse(X) else self.weights))
            values += self.biases
        else:
            rows, columns = np.arange(X.shape[0]), np.arange(self.support_vectors.shape[0])
            sums = self._get_evaluator(X).compute_sums(
                RowLayout(X), rows, columns, self.coefficients, pool
            )
            sums += self.biases[:, None]
            values = sums.T
        return (
            values + self.diagonal * self.kernel.diagonal(X)[:, None] if self.diagonal else values
        )

    def _compute_tie_widths(self, X: Matrix, pool: WorkerPool) -> Array:
        """Return the rounding error, plus the solver's unless terms cancel at support vectors."""
        rounding = self._estimate_rounding_error(X, pool)
        solver_error = np.minimum(
            rounding * (_TIE_TOLERANCE / SUMMATION_ERROR),
            100 * _TIE_TOLERANCE * self.typical_magnitudes,
        )
        return np.maximum(rounding, solver_error)

    def _evaluate_with_ties(self, X: Matrix, pool: WorkerPool) -> Array:
        values = self._evaluate_float64(X, pool)
        magnitudes = np.abs(values)
        if not magnitudes.max(initial=0) < np.inf:
            raise _NonFiniteValueError(int(np.argwhere(~np.isfinite(values))[0, 0]))
        if magnitudes.min(initial=np.inf) <= self._max_tie_threshold:
            rows = np.flatnonzero((magnitudes <= self._tie_thresholds).any(axis=1))
            values[rows] = np.where(
                magnitudes[rows] > self._compute_tie_widths(X[rows], pool), values[rows], 0
            )
        for k in self.extended:
            values[:, k] = self._evaluate_extended(k, X, pool)
        return values

    @cached_property
    def _monomials(self) -> MonomialMap | None:
        feature_count = self.support_vectors.shape[1]
        return None if self.diagonal else MonomialMap.from_kernel(self.kernel, feature_count)

    @cached_property
    def _rounded_functions(self) -> dict[int, KernelExpansion]:
        return {k: self._round_extended(k) for k in self.extended}

    def _round_extended(self, k: int) -> KernelExpansion:
        """Return function ``k`` in float64; for a polynomial kernel, as weights on monomials."""
        function, kernel, vectors = self.extended[k], self.kernel, self.support_vectors
        weights = None
        if function.support_vectors is None:
            weights = self.compute_linear_weights()[:, [k]]
        elif self._monomials:
            kernel = LinearKernel()
            weights = self._monomials.collect_terms(function, function.bits)[:, None]
        else:
            vectors = function.support_vectors
        return KernelExpansion(
            kernel,
            np.array([float(function.bias)]),
            vectors,
            function.coefficients.astype(float),
            weights,
            self.diagonal,
            is_compiled=self.is_compiled,
            stored_magnitudes=self.typical_magnitudes[[k]],
        )

    def _evaluate_extended(self, k: int, X: Matrix, pool: WorkerPool) -> Array:
        """Evaluate function ``k`` in float64; recompute the rows with too few correct digits."""
        function, rounded = self.extended[k], self._rounded_functions[k]
        values, rounding = np.empty((2, X.shape[0]))
        step = 2**20 // len(self._monomials) if self._monomials else max(X.shape[0], 1)
        for start in range(0, X.shape[0], step):
            batch = slice(start, start + step)
            inputs = self._monomials.evaluate_monomials(X[batch]) if self._monomials else X
            values[batch] = rounded.compute_values(inputs, pool)[:, 0]
            rounding[batch] = rounded._estimate_rounding_error(inputs, pool)[:, 0]
        rows = np.flatnonzero(np.abs(values) <= _MIN_VALUE_TO_ERROR_RATIO * rounding)
        if len(rows):
            values[rows] = function.compute_values(
                self.kernel, X[rows], pool.raise_if_cancelled, self.diagonal
            )
        return values

    def _estimate_rounding_error(self, X: Matrix, pool: WorkerPool) -> Array:
        """Estimate the rounding error of each decision value from the magnitudes of its terms."""
        if self.weights is not None:
            return SUMMATION_ERROR * (to_dense(abs(X) @ abs(self.weights)) + np.abs(self.biases))
        table, columns = RowLayout(X), np.arange(self.support_vectors.shape[0])
        terms, step = np.zeros((X.shape[0], len(self.biases))), 1 + 2**20 // (len(columns) + 1)
        for start in range(0, X.shape[0] if len(columns) else 0, step):
            rows = np.arange(start, min(start + step, X.shape[0]))
            block = np.empty((len(columns), len(rows)))
            self._get_evaluator(X).fill_values(table, rows, columns, block, pool)
            terms[rows] = (abs(self.coefficients).T @ np.abs(block)).T.reshape(len(rows), -1)
        return SUMMATION_ERROR * (terms + np.abs(self.biases))

    def _estimate_work(self, X: Matrix) -> float:
        if self.weights is not None:
            return X.size * len(self.biases) / 16
        return X.shape[0] * self.support_vectors.shape[0] * (1 + X.shape[1] / 16)

    def _get_evaluator(self, X: Matrix) -> KernelEvaluator:
        is_compiled = self.is_compiled or self._estimate_work(X) > _MAX_NUMPY_WORK
        if is_compiled not in self._evaluators:
            self._evaluators[is_compiled] = create_evaluator(self.kernel, self._layout, is_compiled)
        return self._evaluators[is_compiled]


def _gather_coefficients(solutions: Sequence[Solution]) -> tuple[Array, Matrix]:
    """Return the union of the solutions' support rows, and the coefficients on those rows."""
    rows = np.concatenate([s.rows[s.support] for s in solutions])
    values = np.concatenate([s.coefficients[s.support] for s in solutions])
    if len(solutions) == 1:
        return rows, values
    from scipy.sparse import csr_matrix

    support, row_indices = np.unique(rows, return_inverse=True)
    columns = np.repeat(np.arange(len(solutions)), [len(s.support) for s in solutions])
    return support, csr_matrix((values, (row_indices, columns)), (len(support), len(solutions)))


@dataclass(frozen=True, eq=False)
class Predictor:
    """Floating-point decision functions with their rule. Input rows must be preprocessed."""

    expansion: KernelExpansion
    rule: DecisionRule
    pool: WorkerPool | None = None

    def compute_values(self, X: Matrix) -> Array:
        """Return the decision values, with a column for each function."""
        return self.expansion.compute_values(X, self.pool)

    def predict_outcomes(self, X: Matrix) -> Array:
        """Return each row's class code, predicted value, or 1 (inlier) or -1 (outlier)."""
        step = max(1024, 2**22 // self.rule.function_count)  # rows whose values are held at once
        if X.shape[0] <= step:
            return self.rule.compute_outcomes(self._compute_relative_values(X))
        with Progress("predicting") as progress:
            chunks = []
            for start in range(0, X.shape[0], step):
                progress.completed_fraction = start / X.shape[0]
                try:
                    chunks.append(self.predict_outcomes(X[start : start + step]))
                except _NonFiniteValueError as error:
                    raise _NonFiniteValueError(start + error.args[0]) from None
        return np.concatenate(chunks)

    def _compute_relative_values(self, X: Matrix) -> Array:
        """Return the values; for one-vs-rest, each minus the row maximum, without cancellation."""
        values, expansion = self.compute_values(X), self.expansion
        if not self.rule.is_one_vs_rest:
            return values
        maximum = values.max(axis=1, keepdims=True)
        is_near_tie, differences = mark_near_ties(values), values - maximum
        differences[differences >= -_TIE_TOLERANCE * np.abs(maximum)] = 0
        check_interrupt = (self.pool or _SERIAL_POOL).raise_if_cancelled
        for k, function in expansion.extended.items():
            rows = np.flatnonzero(is_near_tie[:, k])
            if len(rows):
                differences[rows, k] = function.compute_values(
                    expansion.kernel, X[rows], check_interrupt, expansion.diagonal, maximum[rows, 0]
                )
        return differences

    def predict(self, X: Matrix) -> Array:
        """Return each row's prediction."""
        return self.rule.decode_outcomes(self.predict_outcomes(X))

    def score(self, X: Matrix, y: Column, sample_weight: Array | None = None) -> float:
        """Return the accuracy, or for regression `R^2`."""
        truth = self.rule.encode_targets(y, X.shape[0])
        return float(self.rule.score(self.predict_outcomes(X), truth, sample_weight))
