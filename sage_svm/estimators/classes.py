"""
The kernel estimators, with scikit-learn's parameters and defaults.

``kernel`` may also be a kernel of this package, or its name. ``shrinking`` and
``random_state`` are accepted and have no effect.
"""

from __future__ import annotations

from collections.abc import Callable

from numpy.random import RandomState
from sklearn.base import OutlierMixin, RegressorMixin

from sage_svm.estimators.base import BaseSVC, BaseSVM
from sage_svm.formulations.targets import NoveltyRule, RegressionRule
from sage_svm.kernels import Kernel
from sage_svm.utils.typing import Array, Column, Label, Matrix, Number, Rows

type KernelChoice = str | Kernel | Callable[[Matrix, Matrix], Matrix]


class _BaseSVR(RegressorMixin, BaseSVM):
    def _build_rule(self) -> RegressionRule:
        return RegressionRule()


class SVC(BaseSVC):
    """
    C-support vector classification.

    EXAMPLES::

        sage: from sage_svm.estimators import SVC
        sage: SVC(kernel='linear', C=oo).fit([[0], [4]], [0, 1]).coef_
        array([[0.5]])
    """

    def __init__(
        self,
        *,
        C: Number = 1.0,
        kernel: KernelChoice = "rbf",
        degree: int = 3,
        gamma: Number | str = "scale",
        coef0: Number = 0.0,
        shrinking: bool = True,
        tol: Number = 1e-3,
        cache_size: Number = 200,
        verbose: bool | int = False,
        max_iter: int = -1,
        probability: bool = False,
        class_weight: dict[Label, Number] | str | None = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: int | RandomState | None = None,
    ) -> None:
        self._store_parameters(locals())


class NuSVC(BaseSVC):
    """
    nu-support vector classification, scaled so that the margins are at -1 and 1.

    EXAMPLES::

        sage: from sage_svm.estimators import NuSVC
        sage: NuSVC(kernel='linear', nu=1/2).fit([[0], [4]], [0, 1]).decision_function([[4]])
        array([1.])
    """

    def __init__(
        self,
        *,
        nu: Number = 0.5,
        kernel: KernelChoice = "rbf",
        degree: int = 3,
        gamma: Number | str = "scale",
        coef0: Number = 0.0,
        shrinking: bool = True,
        tol: Number = 1e-3,
        cache_size: Number = 200,
        verbose: bool | int = False,
        max_iter: int = -1,
        probability: bool = False,
        class_weight: dict[Label, Number] | str | None = None,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: int | RandomState | None = None,
    ) -> None:
        self._store_parameters(locals())


class SVR(_BaseSVR):
    """
    epsilon-support vector regression.

    EXAMPLES::

        sage: from sage_svm.estimators import SVR
        sage: SVR(kernel='linear', C=10, epsilon=1).fit([[0], [2]], [0, 4]).predict([[5]])
        array([6.])
    """

    def __init__(
        self,
        *,
        C: Number = 1.0,
        epsilon: Number = 0.1,
        kernel: KernelChoice = "rbf",
        degree: int = 3,
        gamma: Number | str = "scale",
        coef0: Number = 0.0,
        shrinking: bool = True,
        tol: Number = 1e-3,
        cache_size: Number = 200,
        verbose: bool | int = False,
        max_iter: int = -1,
    ) -> None:
        self._store_parameters(locals())


class NuSVR(_BaseSVR):
    """
    nu-support vector regression.

    EXAMPLES::

        sage: from sage_svm.estimators import NuSVR
        sage: NuSVR(kernel='linear', C=10).fit([[0], [2]], [0, 4]).predict([[5]])
        array([10.])
    """

    def __init__(
        self,
        *,
        nu: Number = 0.5,
        C: Number = 1.0,
        kernel: KernelChoice = "rbf",
        degree: int = 3,
        gamma: Number | str = "scale",
        coef0: Number = 0.0,
        shrinking: bool = True,
        tol: Number = 1e-3,
        cache_size: Number = 200,
        verbose: bool | int = False,
        max_iter: int = -1,
    ) -> None:
        self._store_parameters(locals())


class OneClassSVM(OutlierMixin, BaseSVM):
    """
    Novelty detection.

    EXAMPLES::

        sage: from sage_svm.estimators import OneClassSVM
        sage: OneClassSVM(gamma=1/9).fit([[0], [1], [2]]).predict([[1], [9]])
        array([ 1, -1])
    """

    def __init__(
        self,
        *,
        nu: Number = 0.5,
        kernel: KernelChoice = "rbf",
        degree: int = 3,
        gamma: Number | str = "scale",
        coef0: Number = 0.0,
        shrinking: bool = True,
        tol: Number = 1e-3,
        cache_size: Number = 200,
        verbose: bool | int = False,
        max_iter: int = -1,
    ) -> None:
        self._store_parameters(locals())

    def _validate_targets(self, y: Column | None) -> None:
        return None

    def _build_rule(self) -> NoveltyRule:
        return NoveltyRule()

    @property
    def offset_(self) -> Array:
        """Return the threshold on :meth:`score_samples`."""
        return -self.intercept_

    def decision_function(self, X: Rows) -> Array:
        """
        Return the decision values, which are negative for outliers.

        EXAMPLES::

            sage: from sage_svm.estimators import *
            sage: fitted = OneClassSVM(kernel='linear').fit([[1], [2], [3]])
            sage: fitted.decision_function([[3]])
            array([2.])
        """
        return self._compute_decision_values(X)[:, 0]

    def score_samples(self, X: Rows) -> Array:
        """
        Return the decision values without the threshold.

        EXAMPLES::

            sage: from sage_svm.estimators import *
            sage: fitted = OneClassSVM(kernel='linear').fit([[1], [2], [3]])
            sage: fitted.score_samples([[3]])
            array([6.])
        """
        return self.decision_function(X) + self.offset_

    def predict(self, X: Rows) -> Array:
        """
        Return 1 for an inlier and -1 for an outlier.

        EXAMPLES::

            sage: from sage_svm.estimators import *
            sage: fitted = OneClassSVM(kernel='linear').fit([[1], [2], [3]])
            sage: fitted.predict([[0], [3]])
            array([-1,  1])
        """
        return super().predict(X)
