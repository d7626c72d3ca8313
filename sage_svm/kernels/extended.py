"""Kernel evaluation in MPFR floating point, for problems too ill-conditioned for float64."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from types import SimpleNamespace

import gmpy2
import numpy as np
from gmpy2 import mpfr, mpq

from sage_svm import limits
from sage_svm.io.containers import is_sparse, to_dense
from sage_svm.io.scalars import is_infinite, to_exact, to_exact_array, to_object_array
from sage_svm.kernels.base import FUNCTIONS, Kernel
from sage_svm.kernels.decision_function import DecisionFunction
from sage_svm.utils import progress
from sage_svm.utils.typing import Array, Json, Matrix

_MPFR_LIBRARY = SimpleNamespace(
    power=operator.pow,
    **{
        name: np.frompyfunc(getattr(gmpy2, name.replace("arc", "a")), 1, 1)
        for name in ("sqrt", *FUNCTIONS[1:])
    },
)
_TO_MPFR = np.frompyfunc(mpfr, 1, 1)
_RECORD_KEYS = {
    "places": "indices",
    "centres": "support_vectors",
    "coefficients": "coefficients",
    "bias": "bias",
    "margin": "margin",
    "bits": "bits",
}


class MPFRArithmetic:
    """
    MPFR arithmetic with ``bits`` of precision and no error bounds. Use it inside :meth:`context`.

    The last third of the bits are guard bits: a result below ``noise`` times its terms is treated
    as 0. As in exact arithmetic, a double is interpreted as its shortest decimal representation.
    """

    is_exact = False

    def __init__(self, bits: int) -> None:
        self.bits, self.noise = bits, mpfr(2) ** (-2 * bits // 3)

    def context(self) -> AbstractContextManager[object]:
        """Return a context manager that sets the current thread's precision."""
        return gmpy2.context(precision=self.bits)

    def lift(self, values: Array) -> Array:
        """Convert an array of doubles or of exact numbers."""
        if values.dtype == object:
            return np.frompyfunc(self.number, 1, 1)(values)
        return _TO_MPFR(to_exact_array(values))

    def number(self, value: object) -> mpfr | float:
        """Convert one number. An infinite bound stays a float."""
        if is_infinite(value):
            return value
        value = value if isinstance(value, mpfr) else to_exact(value)
        if hasattr(value, "numerical_approx"):  # one of Sage's irrational numbers
            value = to_exact(value.numerical_approx(self.bits))
        return mpfr(value)

    def remove_noise(self, values: Array, like: Array | None = None) -> Array:
        """
        Zero the ``values`` that are rounding noise relative to ``like`` (default: ``values``).
        """
        threshold = self.noise * np.max(np.abs(values if like is None else like), initial=0)
        return np.where(np.abs(values) > threshold, values, mpfr(0))


class MPFRKernelColumns:
    """Computes the kernel values between the rows of ``X`` and one support vector, in MPFR."""

    def __init__(self, kernel: Kernel, X: Matrix, arithmetic: MPFRArithmetic) -> None:
        self.kernel, self.X, self.arithmetic = kernel, X, arithmetic
        if kernel.has_formula:
            self.coordinates = arithmetic.lift(to_dense(X).T)

    def compute_column(self, support_vector: Matrix) -> Array:
        """Return the value of each row with ``support_vector``, a matrix of one row."""
        if not self.kernel.has_formula:  # its float64 values define the kernel
            return self.arithmetic.lift(self.kernel.block(self.X, support_vector).ravel())
        return self._evaluate_formula(self.arithmetic.lift(to_dense(support_vector)[0]))

    def compute_diagonal(self) -> Array:
        """Return `K(x, x)` for each row. The kernel must not be precomputed."""
        if not self.kernel.has_formula:
            return self.arithmetic.lift(self.kernel.diagonal(self.X))
        return self._evaluate_formula(self.coordinates)

    def _evaluate_formula(self, coordinates: Array) -> Array:
        """Return the values at the MPFR ``coordinates`` of one point, or of one point per row."""
        values = self.kernel.formula(
            self.coordinates, coordinates, self.arithmetic.number, _MPFR_LIBRARY
        )
        return np.broadcast_to(np.asarray(values, object), self.X.shape[0])


def estimate_kernel_cost(kernel: Kernel, X: Matrix) -> int:
    """Estimate the number of MPFR operations in one kernel value."""
    if not kernel.has_formula:
        return 20
    return 3 * X.shape[1] + (3 if kernel.is_rational else 30)


@dataclass(frozen=True, eq=False)
class ExtendedFunction(DecisionFunction):
    """
    A decision function with rational terms, which is evaluated in floats of ``bits`` bits.

    ``margin`` is a classifier's decision value on the margin. The kernel is not a field, because
    pickles of estimators store this class without one.
    """

    margin: mpq
    bits: int

    def __getstate__(self) -> Json:
        """Return the record that model files and pickles store."""
        return {key: getattr(self, name) for key, name in _RECORD_KEYS.items()}

    def __setstate__(self, record: Json) -> None:
        vars(self).update({name: record[key] for key, name in _RECORD_KEYS.items()})

    @classmethod
    def from_record(cls, record: Json) -> ExtendedFunction:
        """Invert ``__getstate__``."""
        limits.PRECISION.check(record["bits"])
        return cls(**{_RECORD_KEYS[key]: value for key, value in record.items()})

    def divide_by(self, divisor: mpq) -> ExtendedFunction:
        """Return the function divided by the positive ``divisor``."""
        scalars = {"bias": self.bias / divisor, "margin": self.margin / divisor}
        return replace(self, coefficients=self.coefficients / divisor, **scalars)

    def _iter_basis_values(
        self, kernel: Kernel, X: Matrix, arithmetic: MPFRArithmetic
    ) -> Iterator[Array]:
        """Yield, for each coefficient, the values at ``X`` of the basis function it multiplies."""
        support_vectors = self.support_vectors
        if support_vectors is None:
            yield from arithmetic.lift(to_dense(X[:, self.indices]).T)
            return
        if is_sparse(X) and kernel.metric is not None and X.nnz:
            used = np.union1d(X.indices, support_vectors.nonzero()[1])
            X, support_vectors = X[:, used], support_vectors[:, used]
        columns = MPFRKernelColumns(kernel, X, arithmetic)
        for j in range(support_vectors.shape[0]):
            yield columns.compute_column(support_vectors[j : j + 1])

    def compute_values(
        self,
        kernel: Kernel,
        X: Matrix,
        check_interrupt: Callable[[], None],
        diagonal: float = 0,
        subtrahends: Array | None = None,
    ) -> Array:
        """Return ``f(x) + diagonal * K(x, x) - subtrahends``, rounded to float64 once."""
        arithmetic = MPFRArithmetic(self.bits)
        with arithmetic.context():
            total = to_object_array([mpfr(self.bias)] * X.shape[0])
            magnitude = np.abs(total)
            if diagonal:
                squared_norms = MPFRKernelColumns(kernel, X, arithmetic).compute_diagonal()
                total = total + squared_norms * arithmetic.number(diagonal)
            if subtrahends is not None:
                total = total - _TO_MPFR(subtrahends)
            columns = self._iter_basis_values(kernel, X, arithmetic)
            for column, coefficient in zip(columns, self.coefficients, strict=True):
                check_interrupt()
                progress.report_step()
                terms = column * mpfr(coefficient)
                total, magnitude = total + terms, magnitude + np.abs(terms)
            return np.where(np.abs(total) > magnitude * arithmetic.noise, total, 0).astype(float)
