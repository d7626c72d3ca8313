"""The base classes of the estimators: their problem, input validation and fitting."""

from __future__ import annotations

import contextlib
import functools
import numbers
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeGuard

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator, ClassifierMixin, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from sage_svm.errors import require_sage
from sage_svm.formulations.base import select_formulation
from sage_svm.formulations.prediction import KernelExpansion, Predictor
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import (
    LibsvmLayout,
    Solution,
    describe_solvers,
    get_margin_scale,
    get_pair_indices,
    stack_weights,
)
from sage_svm.formulations.targets import (
    ClassificationTargets,
    DecisionRule,
    VotingRule,
)
from sage_svm.formulations.training import fit
from sage_svm.io.arrays import RealArray, validate_matrix
from sage_svm.io.containers import has_finite_sum, is_sparse, to_canonical_csr, to_dense
from sage_svm.io.scalars import to_float, validate_choice, validate_integer
from sage_svm.kernels import Kernel, create_kernel
from sage_svm.kernels.custom import CallableKernel, call_kernel_function
from sage_svm.kernels.extended import ExtendedFunction
from sage_svm.kernels.standard import PrecomputedKernel
from sage_svm.solvers.preprocessing import SolverOptions
from sage_svm.utils.typing import Array, Column, Matrix, Rows, Scalar

if TYPE_CHECKING:
    from sage_svm.models.base import Model


_FAMILY_AND_LOSS_BY_ESTIMATOR_TYPE = {
    "classifier": ("classification", "hinge"),
    "regressor": ("regression", "epsilon_insensitive"),
    "outlier_detector": ("novelty", None),
}
_PROBLEM_PARAMETERS = ("kernel", "degree", "coef0", "C", "nu", "epsilon", "class_weight")


def widen_float[T](value: T) -> T | float:
    """Convert a NumPy float to float64, as scikit-learn does. Return any other value unchanged."""
    return float(value) if isinstance(value, np.floating) else value


def has_objects(estimator: BaseEstimator) -> bool:
    """Return whether the estimator stores arbitrary objects. Its rows are then kernel values."""
    return getattr(estimator, "_objects", None) is not None


def build_kernel(
    estimator: BaseEstimator, parameters: Mapping[str, Any], gamma: Scalar | str
) -> Kernel:
    """Return the kernel that the estimator's ``parameters`` and ``gamma`` specify."""
    kernel = parameters["kernel"]
    if has_objects(estimator):
        return PrecomputedKernel()
    if isinstance(kernel, Kernel):
        return kernel.with_gamma(gamma) if kernel.needs_data() else kernel
    if callable(kernel):
        return CallableKernel(kernel)
    return create_kernel(
        kernel,
        gamma=widen_float(gamma),
        degree=parameters["degree"],
        coef0=widen_float(parameters["coef0"]),
    )


@functools.cache
def get_parameter_names(estimator_class: type[BaseEstimator]) -> list[str]:
    """Return the constructor's parameter names. Uncached, this takes a tenth of a small fit."""
    return list(estimator_class._get_param_names())


def build_spec(
    estimator: BaseEstimator,
    X: RealArray,
    y: Column | None,
    sample_weight: Column | None,
    gamma: Scalar | str,
) -> ProblemSpec:
    """Return the problem that a kernel estimator solves on ``X`` and ``y``."""
    family, loss = _FAMILY_AND_LOSS_BY_ESTIMATOR_TYPE[estimator.__sklearn_tags__().estimator_type]
    names = get_parameter_names(estimator.__class__)
    parameters: dict[str, Any] = {name: widen_float(getattr(estimator, name)) for name in names}
    options: dict[str, object] = {
        name: parameters[name] for name in ("C", "nu", "epsilon") if name in parameters
    }
    for name, value in options.items():
        if value is None:
            raise ValueError(f"{name} must be a finite number, not None")
    target_options = (
        {"class_weight": parameters["class_weight"]} if "class_weight" in parameters else {}
    )
    return ProblemSpec.from_arrays(
        select_formulation(family, loss, options),
        X,
        y,
        build_kernel(estimator, parameters, gamma),
        sample_weight,
        **target_options,
    )


def read_libsvm_layout(estimator: BaseEstimator) -> LibsvmLayout:
    """Read the fitted attributes, undoing scikit-learn's sign change for two classes."""
    counts = estimator.n_support_ if is_classifier(estimator) else [len(estimator.support_)]
    sign = -1.0 if len(counts) == 2 else 1.0
    coefficients, intercepts = sign * to_dense(estimator.dual_coef_), sign * estimator.intercept_
    return LibsvmLayout(estimator.support_, np.asarray(counts), coefficients, intercepts)


def _is_valid_feature_array(X: object) -> TypeGuard[Array]:
    """Return whether ``X`` can skip ``validate_data``, which takes longer than a small fit."""
    if type(X) is not np.ndarray or X.dtype not in (float, np.float32) or X.ndim != 2:
        return False
    return X.flags.c_contiguous and X.size > 0 and has_finite_sum(X)


def _is_valid_target_array(y: object, must_be_integral: bool) -> TypeGuard[Array]:
    """Return whether ``y`` can skip scikit-learn's validation."""
    if type(y) is not np.ndarray or y.ndim != 1 or y.dtype.kind not in "iuf":
        return False
    return y.dtype.kind != "f" or bool(
        np.isfinite(y).all() and not (must_be_integral and (y % 1).any())
    )


def broadcast_sample_weight(sample_weight: Column | None, row_count: int) -> Column | None:
    """Broadcast a scalar ``sample_weight`` to ``row_count`` rows."""
    if isinstance(sample_weight, numbers.Real):
        return np.full(row_count, float(sample_weight))
    return sample_weight


class ValidatingEstimator(BaseEstimator):
    """
    Parameter storage and input validation for all seven estimators.

    ``_private_fitted_attributes`` lists the fitted attributes without a trailing underscore.
    """

    _private_fitted_attributes: ClassVar[tuple[str, ...]] = ()

    def _store_parameters(self, arguments: dict[str, object]) -> None:
        for name, value in arguments.items():
            if name != "self":
                setattr(self, name, value)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @contextlib.contextmanager
    def _reset_on_failure(self) -> Iterator[None]:
        """Delete all fitted attributes if the block raises."""
        try:
            yield
        except BaseException:
            for name in [
                n for n in vars(self) if n.endswith("_") or n in self._private_fitted_attributes
            ]:
                delattr(self, name)
            raise

    def _validate_features(
        self, X: Rows, reset: bool, dtypes: Sequence[DTypeLike] = (float,)
    ) -> Matrix:
        """Validate ``X``, and convert it to ``dtypes[0]`` unless its type is in ``dtypes``."""
        if _is_valid_feature_array(X) and not hasattr(self, "feature_names_in_"):
            if reset:
                self.n_features_in_ = X.shape[1]
            if X.shape[1] == self.n_features_in_:
                return X if X.dtype in dtypes else X.astype(dtypes[0])
        X = validate_matrix(X).values if hasattr(X, "nrows") else X
        X = validate_data(self, X, accept_sparse="csr", dtype=list(dtypes), order="C", reset=reset)
        return to_canonical_csr(X) if is_sparse(X) else X

    def _validate_targets(self, y: Column | None) -> Array | None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        if _is_valid_target_array(y, isinstance(self, ClassifierMixin)):
            return y
        if isinstance(y, (list, tuple)) and any(
            isinstance(label, tuple) and len(label) > 1 for label in y
        ):
            raise ValueError(
                "y should be a 1d array, not tuples; ClassificationProblem takes tuples as labels"
            )
        targets = column_or_1d(list(y) if hasattr(y, "base_ring") else y, warn=True)
        if is_classifier(self):
            check_classification_targets(targets)
        return targets


class BaseSVM(ValidatingEstimator):
    """Fitting, decision values and conversion to a Sage model, for the five kernel estimators."""

    _private_fitted_attributes = (
        "_gamma",
        "_ends",
        "_weights",
        "_extended",
        "_kernel_parameters",
        "_objects",
        "_prepared",
    )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = getattr(self.kernel, "name", self.kernel) == "precomputed"
        return tags

    def __getstate__(self) -> dict[str, object]:
        return {
            name: value for name, value in super().__getstate__().items() if name != "_prepared"
        }

    def _validate_rows(self, X: Rows, reset: bool) -> Matrix:
        """
        Return ``X`` validated, or its kernel values against the stored training objects.

        A callable kernel receives a float64 array in blocks, and any other input unsplit.
        """
        kernel = self.kernel if reset else self._kernel_parameters["kernel"]
        if getattr(kernel, "takes_objects", False):
            raise TypeError(f"{kernel!r} is for Sage's problems, such as ClassificationProblem")
        if reset:
            is_function = callable(kernel) and not isinstance(kernel, Kernel)
            is_float_array = (isinstance(X, np.ndarray) or is_sparse(X)) and X.dtype == float
            self._objects = X if is_function and not is_float_array else None
        if not has_objects(self):
            is_precomputed = getattr(kernel, "name", kernel) == "precomputed"  # avoid a copy
            return self._validate_features(
                X, reset, (float, np.float32) if is_precomputed else (float,)
            )
        return call_kernel_function(kernel, X, self._objects)

    def _build_rule(self) -> DecisionRule:
        raise NotImplementedError

    def fit(self, X: Rows, y: Column | None = None, sample_weight: Column | None = None) -> Self:
        """
        Fit the model. If no solver converges, this raises and leaves the estimator unfitted.

        If ``max_iter`` stops the solver, this warns instead and keeps the last iterate.

        EXAMPLES::

            sage: from sage_svm.estimators import *
            sage: fitted = SVC(kernel='linear').fit([[0], [4]], [3, 7])
            sage: fitted.intercept_
            array([-1.])
        """
        with self._reset_on_failure():
            self._fit(X, y, sample_weight)
        if self.fit_status_:
            warnings.warn(
                f"Solver terminated early (max_iter={self.max_iter}), so the model is not the "
                "optimum. Raise max_iter, or set it to -1.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _fit(self, X: Rows, y: Column | None, sample_weight: Column | None) -> None:
        if getattr(self, "probability", False) is True:
            raise ValueError("for probabilities, wrap the estimator in CalibratedClassifierCV")
        y, X = self._validate_targets(y), self._validate_rows(X, reset=True)
        sample_weight = broadcast_sample_weight(sample_weight, X.shape[0])
        gamma = "scale" if isinstance(self.kernel, Kernel) else self.gamma
        if isinstance(gamma, str) and gamma == "auto":
            gamma = 1 / X.shape[1]
        spec = build_spec(self, RealArray(X), y, sample_weight, gamma)
        kernel, max_iter = spec.fitted_kernel, self.max_iter
        if not (type(max_iter) is int and max_iter == -1):
            max_iter = validate_integer("max_iter", max_iter, -1)
        options = SolverOptions(
            tol=self.tol,
            cache_size=self.cache_size,
            verbose=bool(self.verbose),
            allow_indefinite=not kernel.is_semidefinite(),
            max_cvxopt_variables=0,
            max_steps=None if max_iter < 0 else max(max_iter, 1),
        )
        self._store_solutions(spec, fit(spec, options))

    def _store_solutions(self, spec: ProblemSpec, solutions: list[Solution]) -> None:
        """Set the fitted attributes, in scikit-learn's layout."""
        X, kernel = spec.points.values, spec.fitted_kernel
        layout = LibsvmLayout.from_solutions(solutions, spec.rule, spec.sample.target)
        pair_indices, pair_count = get_pair_indices(spec.rule)
        sign = -1 if len(layout.counts) == 2 else 1
        self.support_ = layout.support.astype(np.int32)
        self.n_support_ = layout.counts.astype(np.int32)
        self.support_vectors_ = X[layout.support] if kernel.has_coordinates else np.empty((0, 0))
        self.dual_coef_, self.intercept_ = sign * layout.coefficients, sign * layout.intercepts
        if is_sparse(X):
            self.dual_coef_ = csr_matrix(self.dual_coef_)
        iterations = np.ones(pair_count, int)
        iterations[pair_indices] = [max(solution.iterations, 1) for solution in solutions]
        self.fit_status_ = int(not all(solution.converged for solution in solutions))
        self.shape_fit_ = X.shape
        self.solver_ = ", ".join(sorted({describe_solvers(s.solvers, False) for s in solutions}))
        self._gamma = to_float(kernel.gamma)
        self._ends = [
            [[float(lower), float(upper)] for lower, upper in s.intervals] for s in solutions
        ]
        normalisers = self._store_task_attributes(spec, solutions, iterations)
        self._weights = weights = stack_weights(solutions)
        if weights is not None:
            weights /= normalisers
            if len(pair_indices) < pair_count:
                self._weights = np.zeros((X.shape[1], pair_count))
                self._weights[:, pair_indices] = weights
        self._extended = {
            k: s.extended for k, s in zip(pair_indices, solutions, strict=True) if s.extended
        }
        self._kernel_parameters = {
            name: value for name, value in vars(self).items() if name in _PROBLEM_PARAMETERS
        }
        # Filled on first use, in place, because predicting must not rebind an attribute.
        self._prepared: list[Predictor] = []

    def _store_task_attributes(
        self, spec: ProblemSpec, solutions: list[Solution], iterations: Array
    ) -> list[float]:
        """Set the task-specific fitted attributes, and return each function's divisor."""
        self.n_iter_: Array | int = int(iterations[0])
        return [1.0]

    def _normalise_function(self, function: ExtendedFunction) -> ExtendedFunction:
        return function

    @property
    def _predictor(self) -> Predictor:
        if not getattr(self, "_prepared", None):
            check_is_fitted(self)
            kernel = build_kernel(self, self._kernel_parameters, self._gamma)
            vectors = self.support_vectors_ if kernel.has_coordinates else self.support_[:, None]
            extended = getattr(self, "_extended", {})
            coefficients, biases = read_libsvm_layout(self).to_expansion_arrays()
            expansion = KernelExpansion(
                kernel,
                biases,
                vectors,
                coefficients,
                self._weights,
                extended={k: self._normalise_function(f) for k, f in extended.items()},
                is_compiled=True,
            )
            self._prepared = getattr(self, "_prepared", [])
            self._prepared.append(Predictor(expansion, self._build_rule()))
        return self._prepared[0]

    def _compute_decision_values(self, X: Rows) -> Array:
        return self._predictor.compute_values(self._validate_rows(X, reset=False))

    def predict(self, X: Rows) -> Array:
        """Return each row's predicted target; for one class, 1 for an inlier and -1 otherwise."""
        return self._predictor.predict(self._validate_rows(X, reset=False))

    @property
    def coef_(self) -> Matrix:
        """Return the weights of a linear kernel, with a row for each decision function."""
        if not hasattr(self, "_weights") or not self._predictor.expansion.kernel.is_linear:
            raise AttributeError("coef_ is only available after fitting with a linear kernel")
        weights = self._predictor.expansion.compute_linear_weights().T
        weights = weights * (1 if weights.shape[0] == 1 else -1)
        if is_sparse(self.support_vectors_):
            return csr_matrix(weights)
        weights = to_dense(weights)
        weights.flags.writeable = False  # a change to it would change no prediction
        return weights

    def to_sage(
        self, X: Rows, y: Column | None = None, sample_weight: Column | None = None
    ) -> Model:
        """
        Return the same solution as a Sage model, for plotting or verification.

        The estimator stores only its support vectors, so pass the training data again.

        EXAMPLES::

            sage: from sage_svm.estimators import SVC
            sage: X, y = [[0], [4]], ['a', 'b']
            sage: SVC(kernel='linear').fit(X, y).to_sage(X, y).weights()
            (0.5)
        """
        require_sage()
        from sage_svm.estimators.conversion import recover_solutions
        from sage_svm.models import build_model

        return build_model(*recover_solutions(self, X, y, sample_weight))


class BaseSVC(ClassifierMixin, BaseSVM):
    """One-vs-one classification, with both of scikit-learn's ``decision_function_shape`` values."""

    def _build_rule(self) -> VotingRule:
        return VotingRule.from_classes(self.classes_, range(len(self.classes_)))

    def _store_task_attributes(
        self, spec: ProblemSpec, solutions: list[Solution], iterations: Array
    ) -> list[float]:
        targets = spec.targets
        assert isinstance(targets, ClassificationTargets)
        factors = targets.compute_class_weights(
            spec.sample_weight.values, lambda column: column.values
        )
        self.classes_, self.n_iter_ = targets.labels.classes, iterations
        self.class_weight_ = np.ones(len(self.classes_)) if factors is None else factors
        return [get_margin_scale(solution.margin) for solution in solutions]

    def _normalise_function(self, function: ExtendedFunction) -> ExtendedFunction:
        return function.divide_by(function.margin)

    def decision_function(self, X: Rows) -> Array:
        """
        Return one value per row for two classes; else one per class, or per pair.

        EXAMPLES::

            sage: from sage_svm.estimators import *
            sage: fitted = SVC(kernel='linear').fit([[0], [4]], [3, 7])
            sage: fitted.decision_function([[3]])
            array([0.5])
        """
        shape = validate_choice(
            "decision_function_shape", self.decision_function_shape, ("ovr", "ovo")
        )
        values = self._compute_decision_values(X)
        if len(self.classes_) == 2:
            return values[:, 0]
        return -values if shape == "ovo" else self._build_rule().compute_class_scores(values)

    def predict(self, X: Rows) -> Array:
        """
        Return each row's label.

        EXAMPLES::

            sage: from sage_svm.estimators import *
            sage: fitted = SVC(kernel='linear').fit([[0], [4]], [3, 7])
            sage: fitted.predict([[3]])
            array([7])
        """
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        if self.break_ties and len(self._predictor.expansion.biases) > 1:
            return self.classes_[self.decision_function(X).argmax(axis=1)]
        return super().predict(X)
