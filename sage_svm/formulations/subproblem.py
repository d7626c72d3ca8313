"""The problem of one decision function, its solution in any arithmetic, and arrays of solutions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sage_svm.formulations.base import Formulation
from sage_svm.formulations.targets import DecisionRule, VotingRule
from sage_svm.io.scalars import is_ball, is_infinite
from sage_svm.kernels.decision_function import DecisionFunction
from sage_svm.kernels.extended import ExtendedFunction
from sage_svm.solvers.dual_qp import DualQP, WeightedSample, compute_midpoint
from sage_svm.utils.typing import Array, Interval, Matrix, Scalar


@dataclass(frozen=True, eq=False)
class Subproblem:
    """A formulation on ``rows`` of the data: all rows, or those of two classes."""

    rows: Array
    formulation: Formulation
    sample: WeightedSample

    @cached_property
    def qp(self) -> DualQP:
        """Return the dual QP."""
        return self.formulation.build_dual(self.sample)

    def compute_multipliers(self, z: Array) -> Array:
        """Return one multiplier per row. Further ones of opposite sign in w are subtracted."""
        qp = self.qp
        signs = qp.apply_signs(qp.orientation).reshape(-1, len(self.rows))
        return (qp.to_multipliers(z).reshape(signs.shape) * (signs * signs[0])).sum(axis=0) + 0

    def convert_coefficients(self, coefficients: Array) -> Array:
        """Return a point of the QP with these ``coefficients``, for a formulation in LIBSVM."""
        qp = self.qp
        multipliers = coefficients * qp.apply_signs(qp.orientation)[: len(coefficients)]
        return self.formulation.to_qp_variables(qp, multipliers, lambda values: values > 0)

    def cancel_opposite_multipliers(self, z: Array) -> Array:
        """Make a row's two floats cancel exactly if rounding would make it a support vector."""
        if len(z) != 2 * len(self.rows):
            return z
        first, second = self.qp.apply_signs(z).reshape(2, -1)
        cancels = np.abs(first + second) <= 1e-14 * np.abs(first)
        z = self.qp.apply_signs(np.concatenate([first, np.where(cancels, -first, second)]))
        return z.clip(self.qp.low, self.qp.high)

    # The PrimalRecovery protocol of the solvers

    @property
    def diagonal(self) -> float:
        """Return the coefficient of K(x, x) in the decision function."""
        return float(self.formulation.diagonal)

    @property
    def origin(self) -> float:
        """Return the value from which the magnitude of the decision function is measured."""
        return self.formulation.get_decision_origin(self.sample)

    def compute_bias(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        """Return the unpenalised constant term."""
        return self.formulation.compute_bias(equality_multipliers)

    def compute_margin(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        """Return half the difference between the function's values on its two margins."""
        return self.formulation.compute_margin(equality_multipliers)

    def compute_decision_scale(
        self, values: Array, equality_multipliers: Sequence[Scalar], is_free: Array
    ) -> float:
        """Return the function's magnitude at a typical row, given its ``values`` on a subsample."""
        return self.formulation.compute_decision_scale(
            self.sample, values, equality_multipliers, is_free
        )


@dataclass(frozen=True, eq=False)
class Solution:
    """
    A point ``z`` of a subproblem's dual QP, and the interval of each equality multiplier.

    ``solvers`` names the solvers in the order in which they ran. ``converged`` is false only if
    the user limited the steps, and ``is_stationary`` means that the kernel may be indefinite.

    The other fields are optional by-products of the solver. ``weights`` is w for a linear kernel,
    and ``constant`` its penalised bias: with a large C, the sums that define them cancel.
    ``values`` is the decision function at the rows, ``squared_norm`` is that of w, and
    ``objective`` is the QP's. If double precision was insufficient, ``extended`` is the function
    in extended precision.
    """

    subproblem: Subproblem
    z: Array
    intervals: list[Interval]
    solvers: tuple[str, ...]
    iterations: int = 0
    converged: bool = True
    is_stationary: bool = False
    weights: Array | None = None
    constant: Scalar | None = None
    values: Array | None = None
    squared_norm: Scalar | None = None
    objective: Scalar | None = None
    extended: ExtendedFunction | None = None

    @property
    def rows(self) -> Array:
        """Return the subproblem's rows of the data."""
        return self.subproblem.rows

    @cached_property
    def coefficients(self) -> Array:
        """Return each row's coefficient in the decision function."""
        terms = self.z
        if not self.subproblem.formulation.is_translation_invariant:  # else no QP need be built
            terms = self.subproblem.qp.apply_signs(terms)
        if len(terms) == len(self.rows):
            return terms
        return terms.reshape(-1, len(self.rows)).sum(axis=0)

    @cached_property
    def support(self) -> Array:
        """Return the indices into ``rows`` of the coefficients that are not exactly 0."""
        return (~(self.coefficients == 0)).nonzero()[0]

    @cached_property
    def equality_multipliers(self) -> list[Scalar]:
        """Return the multiplier of each equality constraint."""
        if self.subproblem.formulation.is_translation_invariant:  # then the QP has equalities
            return [compute_midpoint(interval) for interval in self.intervals]
        return self.subproblem.qp.compute_equality_multipliers(self.intervals)

    @cached_property
    def penalised_bias(self) -> Scalar:
        """Return the part of the bias that the objective penalises."""
        if self.constant is not None:
            return self.constant
        shift = self.subproblem.formulation.kernel_shift
        return self.coefficients.sum() * shift if shift else 0

    @cached_property
    def bias(self) -> Scalar:
        """Return the constant term of the decision function."""
        if self.extended:
            return float(self.extended.bias)
        unpenalised = self.subproblem.compute_bias(self.equality_multipliers)
        penalised = self.penalised_bias
        return penalised + (penalised.parent()(unpenalised) if is_ball(penalised) else unpenalised)

    @cached_property
    def margin(self) -> Scalar:
        """Return half the difference between the function's values on its two margins."""
        if self.extended:
            return float(self.extended.margin)
        return self.subproblem.compute_margin(self.equality_multipliers)

    def get_warm_start(self, formulation: Formulation) -> Array:
        """Return a starting point for ``formulation`` on these rows, scaled by the ratio of C."""
        new, old = (f.options().get("C") for f in (formulation, self.subproblem.formulation))
        if new is None or old is None or is_infinite(new) or is_infinite(old) or not old:
            return self.z
        return self.z * (float(new) / float(old))


def describe_solvers(solvers: Sequence[str], is_stationary: bool) -> str:
    """Return the description of the solvers that a model reports."""
    description = ", then ".join(solvers)
    return f"{description}, to a stationary point" if is_stationary else description


def stack_weights(solutions: Sequence[Solution]) -> Array | None:
    """Return a column of weights for each solution, or ``None`` if one has no weights."""
    columns = [solution.weights for solution in solutions if solution.weights is not None]
    return np.array(columns).T if len(columns) == len(solutions) else None


def get_margin_scale(margin: float) -> float:
    """Return the divisor with which LIBSVM puts a classifier's margins at -1 and 1."""
    return float(margin) if margin > 0 else 1.0  # a fit stopped early may have no margin


def get_pair_indices(rule: DecisionRule) -> tuple[list[int], int]:
    """Return each function's index among all class pairs, and the number of class pairs."""
    if not isinstance(rule, VotingRule):
        return [0], 1
    classes = len(rule.classes)
    indices = [a * (2 * classes - a - 3) // 2 + b - 1 for a, b in rule.pairs if a is not None]
    return indices, classes * (classes - 1) // 2


@dataclass(frozen=True, eq=False)
class LibsvmLayout:
    """
    Solutions in LIBSVM's array layout, which scikit-learn shares.

    Support vectors are grouped by class, and ``counts`` has each class's number of them, or one
    number without classes. A support vector has one coefficient for each other class, in order,
    and a pair's decision function is positive for its *first* class.
    """

    support: Array
    counts: Array
    coefficients: Array
    intercepts: Array

    @classmethod
    def from_solutions(
        cls, solutions: Sequence[Solution], rule: DecisionRule, codes: Array
    ) -> LibsvmLayout:
        """
        Arrange one-vs-one ``solutions``, or the one solution of a problem without classes.

        ``codes`` are the classes of the training rows. A class of zero weight loses to a constant
        function in each of its pairs.
        """
        if not isinstance(rule, VotingRule):
            (solution,) = solutions
            coefficients = solution.coefficients[None, solution.support]
            bias = np.array([float(solution.bias)])
            return cls(solution.support, np.array([len(solution.support)]), coefficients, bias)
        classes = len(rule.classes)
        # Concatenate the terms of all the functions.
        rows = np.concatenate([solution.rows for solution in solutions])
        terms = np.concatenate([solution.coefficients for solution in solutions])
        function = np.arange(len(solutions)).repeat([len(solution.rows) for solution in solutions])
        used = terms.nonzero()[0]
        rows, terms, function = rows[used], terms[used], function[used]
        support = np.bincount(rows).nonzero()[0]
        support = support[codes[support].argsort(kind="stable")]
        support_index = np.empty(len(codes), np.intp)
        support_index[support] = np.arange(len(support))

        scales = -np.array([get_margin_scale(solution.margin) for solution in solutions])
        first, second = np.array(rule.pairs)[function].T
        coefficients = np.zeros((classes - 1, len(support)))
        coefficient_rows = np.where(codes[rows] == second, first, second - 1)
        coefficients[coefficient_rows, support_index[rows]] = terms / scales[function]
        indices, pairs = get_pair_indices(rule)
        intercepts = np.ones(pairs)
        if len(indices) < pairs:
            intercepts[np.isin(np.triu_indices(classes, 1)[1], np.array(rule.pairs))] = -1
        intercepts[indices] = [solution.bias for solution in solutions] / scales
        counts = np.bincount(codes[support], minlength=classes)
        return cls(support, counts, coefficients, intercepts)

    def _iter_terms(self) -> Iterator[tuple[Array, Array, float]]:
        """Yield each function's support indices, coefficients and bias, in our sign convention."""
        if len(self.counts) == 1:
            yield np.arange(self.counts[0]), self.coefficients[0], self.intercepts[0]
        class_indices = np.split(np.arange(self.counts.sum()), np.cumsum(self.counts)[:-1])
        for k, (first, second) in enumerate(itertools.combinations(range(len(self.counts)), 2)):
            indices = np.concatenate([class_indices[first], class_indices[second]])
            first_values = self.coefficients[second - 1, class_indices[first]]
            second_values = self.coefficients[first, class_indices[second]]
            yield indices, -np.concatenate([first_values, second_values]), -self.intercepts[k]

    def list_functions(self, rows: Array, vectors: Matrix | None) -> list[DecisionFunction]:
        """
        Return each function, given the support ``vectors`` and their training ``rows``.

        ``vectors`` is ``None`` for a precomputed kernel.
        """
        vectors = rows[:, None] if vectors is None else vectors
        return [
            DecisionFunction(vectors[indices], coefficients, bias, indices=rows[indices])
            for indices, coefficients, bias in self._iter_terms()
        ]

    def to_expansion_arrays(self) -> tuple[Matrix, Array]:
        """Return the coefficients and the biases in the layout of a ``KernelExpansion``."""
        indices, values, biases = zip(*self._iter_terms(), strict=True)
        if len(biases) == 1:
            return np.ascontiguousarray(values[0]), np.array(biases)
        from scipy.sparse import csc_matrix

        starts = np.cumsum([0, *map(len, indices)])
        table = csc_matrix(
            (np.concatenate(values), np.concatenate(indices), starts),
            (self.counts.sum(), len(biases)),
        )
        table.eliminate_zeros()
        return table.tocsr(), np.array(biases)
