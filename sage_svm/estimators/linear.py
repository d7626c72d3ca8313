"""
The linear estimators, with scikit-learn's parameters and defaults.

The bias is not penalised, which in scikit-learn requires a large ``intercept_scaling``. That
parameter, ``dual``, ``max_iter`` and ``random_state`` are accepted and have no effect: a fit
either converges or raises.
"""

from __future__ import annotations

from typing import Self

import numpy as np
from numpy.random import RandomState
from scipy.sparse import csr_matrix
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from sage_svm.estimators.base import ValidatingEstimator, broadcast_sample_weight
from sage_svm.estimators.conversion import build_linear_specs
from sage_svm.formulations.prediction import KernelExpansion, Predictor
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import describe_solvers
from sage_svm.formulations.targets import DecisionRule, RegressionRule, VotingRule
from sage_svm.formulations.training import fit
from sage_svm.io.arrays import RealArray
from sage_svm.io.containers import to_dense
from sage_svm.kernels.standard import LinearKernel
from sage_svm.solvers.preprocessing import SolverOptions
from sage_svm.utils.typing import Array, Column, Label, Matrix, Number, Rows


class _BaseLinearSVM(ValidatingEstimator):
    """Predicts from ``coef_`` and ``intercept_``, which the user may modify."""

    _private_fitted_attributes = ("_extended",)

    def fit(self, X: Rows, y: Column, sample_weight: Column | None = None) -> Self:
        """
        Fit the model. If no solver converges, this raises and leaves the estimator unfitted.

        EXAMPLES::

            sage: from sage_svm.estimators import LinearSVC
            sage: LinearSVC(loss='hinge').fit([[10], [14]], [3, 7]).intercept_
            array([-6.])
        """
        with self._reset_on_failure():
            targets, rows = self._validate_targets(y), self._validate_features(X, reset=True)
            weights = broadcast_sample_weight(sample_weight, rows.shape[0])
            self._fit(*build_linear_specs(self, RealArray(rows), targets, weights))
        return self

    def _fit(self, spec: ProblemSpec, parts: list[ProblemSpec]) -> None:
        options = SolverOptions(tol=self.tol, verbose=bool(self.verbose), max_cvxopt_variables=0)
        solutions = [solution for part in parts for solution in fit(part, options)]
        self.n_iter_ = int(max(1, *(solution.iterations for solution in solutions)))
        self.solver_ = ", ".join(sorted({describe_solvers(s.solvers, False) for s in solutions}))
        expansion = KernelExpansion.from_solutions(spec.kernel, spec.points.values, solutions)
        weights, biases = to_dense(expansion.compute_linear_weights()).T, expansion.biases
        # Each extended-precision function, with its float64 weights and bias to detect changes.
        self._extended = {
            k: (function, weights[k].copy(), biases[k])
            for k, function in expansion.extended.items()
        }
        if isinstance(spec.rule, VotingRule):
            self.classes_ = spec.rule.classes[spec.metadata.present_classes]
        self.coef_: Matrix = weights if isinstance(spec.rule, VotingRule) else weights[0]
        self.intercept_ = biases if self.fit_intercept else 0.0

    def _build_rule(self) -> DecisionRule:
        raise NotImplementedError

    def _build_predictor(self) -> Predictor:
        if not hasattr(self, "coef_"):
            check_is_fitted(self)
        weights = self.coef_ if self.coef_.ndim == 2 else self.coef_[None]
        biases = np.zeros(weights.shape[0]) + self.intercept_
        extended = {
            k: function
            for k, (function, fitted_weights, fitted_bias) in getattr(self, "_extended", {}).items()
            if biases[k] == fitted_bias
            and np.array_equal(to_dense(weights[[k]])[0], fitted_weights)
        }
        expansion = KernelExpansion(LinearKernel(), biases, weights=weights.T, extended=extended)
        return Predictor(expansion, self._build_rule())

    def predict(self, X: Rows) -> Array:
        """
        Return each row's label or value.

        EXAMPLES::

            sage: from sage_svm.estimators import LinearSVC
            sage: LinearSVC().fit([[0], [4]], [3, 7]).predict([[3]])
            array([7])
        """
        return self._build_predictor().predict(self._validate_features(X, reset=False))


class LinearSVC(ClassifierMixin, _BaseLinearSVM):
    """
    Linear one-vs-rest classification, by default with the squared hinge loss.

    EXAMPLES::

        sage: from sage_svm.estimators import LinearSVC
        sage: LinearSVC(C=1/8).fit([[0], [4]], [0, 1]).coef_.round(6r)
        array([[0.333333]])
    """

    def __init__(
        self,
        penalty: str = "l2",
        loss: str = "squared_hinge",
        *,
        dual: bool | str = "auto",
        tol: Number = 1e-4,
        C: Number = 1.0,
        multi_class: str = "ovr",
        fit_intercept: bool = True,
        intercept_scaling: Number = 1,
        class_weight: dict[Label, Number] | str | None = None,
        verbose: int = 0,
        random_state: int | RandomState | None = None,
        max_iter: int = 1000,
    ) -> None:
        self._store_parameters(locals())

    def _build_rule(self) -> VotingRule:
        return VotingRule.from_classes(self.classes_, range(len(self.classes_)), against_rest=True)

    def decision_function(self, X: Rows) -> Array:
        """
        Return one value per row for two classes, and otherwise one per class.

        EXAMPLES::

            sage: from sage_svm.estimators import LinearSVC
            sage: LinearSVC(loss='hinge').fit([[0], [4]], [3, 7]).decision_function([[3]])
            array([0.5])
        """
        values = self._build_predictor().compute_values(self._validate_features(X, reset=False))
        return values[:, 0] if values.shape[1] == 1 else values

    def sparsify(self) -> Self:
        """
        Convert ``coef_`` to a sparse matrix.

        EXAMPLES::

            sage: from sage_svm.estimators import LinearSVC
            sage: LinearSVC().fit([[0, 0], [4, 0]], [3, 7]).sparsify().coef_.nnz
            1
        """
        check_is_fitted(self)
        self.coef_ = csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        """
        Undo :meth:`sparsify`.

        EXAMPLES::

            sage: from sage_svm.estimators import LinearSVC
            sage: LinearSVC(loss='hinge').fit([[0], [4]], [3, 7]).sparsify().densify().coef_
            array([[0.5]])
        """
        check_is_fitted(self)
        self.coef_ = to_dense(self.coef_)
        return self


class LinearSVR(RegressorMixin, _BaseLinearSVM):
    """
    Linear regression, by default on the absolute errors.

    EXAMPLES::

        sage: from sage_svm.estimators import LinearSVR
        sage: LinearSVR(C=10).fit([[0], [2]], [1, 5]).predict([[5]]).round(6r)
        array([11.])
    """

    def __init__(
        self,
        *,
        epsilon: Number = 0.0,
        tol: Number = 1e-4,
        C: Number = 1.0,
        loss: str = "epsilon_insensitive",
        fit_intercept: bool = True,
        intercept_scaling: Number = 1.0,
        dual: bool | str = "auto",
        verbose: int = 0,
        random_state: int | RandomState | None = None,
        max_iter: int = 1000,
    ) -> None:
        self._store_parameters(locals())

    def _build_rule(self) -> RegressionRule:
        return RegressionRule()
