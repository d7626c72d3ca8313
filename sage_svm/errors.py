"""The exceptions of the package. One that rejects a problem carries a witness."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy import ndarray
    from sage.modules.free_module_element import FreeModuleElement


def require_sage() -> None:
    """Raise ``ImportError`` with installation advice if Sage is missing."""
    try:
        importlib.import_module("sage.all")
    except ImportError:
        raise ImportError(
            "this needs SageMath: run `make install` in a clone of sage_svm, which finds your Sage "
            "or installs one. sage_svm.estimators works without it."
        ) from None


class _WitnessError(Exception):
    def __init__(self, message: str, witness: object = None) -> None:
        super().__init__(message)
        self.witness = witness


class NotSeparableError(_WitnessError, ValueError):
    """
    The problem has a hard margin, and its classes are not separable.

    ``witness`` is a point in the convex hulls of both classes, and ``combination``
    holds one weight per row: each class's weights average its rows to that point.
    With a kernel the point lies in feature space, and ``witness`` is the
    combination. Without a bias, the point is in both cones instead.

    EXAMPLES::

        sage: from sage_svm import *
        sage: try:
        ....:     ClassificationProblem([[0], [1], [2]], [1, -1, 1], C=oo).solve()
        ....: except NotSeparableError as error:
        ....:     print(error.witness, error.combination)
        (1) (1/2, 1, 1/2)
    """

    witness: ndarray | FreeModuleElement
    combination: ndarray | FreeModuleElement | None = None


class IndefiniteKernelError(_WitnessError, ValueError):
    """
    The Gram matrix `K` is not positive semidefinite: ``witness`` has `v K v < 0`.

    EXAMPLES::

        sage: from sage_svm import *
        sage: P = ClassificationProblem([[1], [2]], [-1, 1], kernel=SigmoidKernel(1, 0))
        sage: try:
        ....:     P.solve()
        ....: except IndefiniteKernelError as error:
        ....:     print(error.witness * P.gram_matrix() * error.witness < 0)
        True
    """

    witness: ndarray | FreeModuleElement


class ConvergenceError(RuntimeError):
    """
    No solver reached the tolerance, so there is no model.

    EXAMPLES::

        sage: from sage_svm import *
        sage: ClassificationProblem([[0], [1e200]], [0, 1]).solve()
        Traceback (most recent call last):
        ...
        sage_svm.errors.ConvergenceError: the kernel's values overflow ...
    """


class UndecidedTieError(_WitnessError, ConvergenceError):
    """
    Ball arithmetic cannot tell whether the rows in ``witness`` are support vectors.

    EXAMPLES::

        sage: from sage_svm import *
        sage: issubclass(UndecidedTieError, ConvergenceError)
        True
    """

    witness: list[int]


class SizeLimitError(ValueError):
    """
    The input of a call exceeds a limit in :mod:`sage_svm.limits`.

    EXAMPLES::

        sage: from sage_svm import *
        sage: ClassificationProblem(*blobs(5000)).gram_matrix()
        Traceback (most recent call last):
        ...
        sage_svm.errors.SizeLimitError: 5,000 rows in a dense Sage matrix: the limit is 2,000...
    """


class UnclearTableError(ValueError):
    """A table is ambiguous. ``options`` are the reader arguments that would resolve it."""

    def __init__(self, message: str, options: Mapping[str, object] | None = None) -> None:
        super().__init__(message)
        self.options = options or {}


class NewCategoryWarning(UserWarning):
    """
    A row to predict has a category that no training row had.

    EXAMPLES::

        sage: from sage_svm import *
        sage: import pandas
        sage: X = pandas.DataFrame({'colour': ['red', 'blue']})
        sage: ClassificationProblem(X, [1, 0]).solve().decision_function({'colour': 'green'})
        doctest:warning...NewCategoryWarning: column 'colour' has 'green' in 1 row, which no...
        0.0
    """


class SymbolInDataError(ValueError):
    """A cell is symbolic where a number is required."""
