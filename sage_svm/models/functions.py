"""The fitted subproblems of a model: loaded without training data, or with their solutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from sage_svm.errors import UndecidedTieError
from sage_svm.formulations.base import Formulation
from sage_svm.formulations.prediction import KernelExpansion
from sage_svm.formulations.problem_spec import ModelMetadata, ProblemSpec
from sage_svm.formulations.subproblem import Solution
from sage_svm.io.scalars import is_infinite, to_exact, to_exact_array, to_object_array
from sage_svm.kernels import Kernel
from sage_svm.kernels.decision_function import DecisionFunction
from sage_svm.solvers.dual_qp import DualQP, compute_midpoint
from sage_svm.utils.typing import Array, Interval, Scalar
from sage_svm.verification import exact_solver
from sage_svm.verification.arithmetic import (
    ArbArithmetic,
    Arithmetic,
    Float64Arithmetic,
    detect_arb_arithmetic,
    map_elements,
)
from sage_svm.verification.exact_function import ExactFunction
from sage_svm.verification.exact_gram import ExactGram
from sage_svm.verification.exact_subproblem import ExactSubproblem, get_exact_subproblems
from sage_svm.verification.kkt_conditions import COMPLEMENTARY_SLACKNESS, ConditionFailures
from sage_svm.verification.optimum_bounds import GradientBounds
from sage_svm.verification.primal_dual import DualPoint, PrimalDualPoint, PrimalPoint
from sage_svm.verification.result import VerificationResult, verify_exactly, verify_in_floats


class FittedSubproblem:
    """
    The decision function of subproblem ``index``, and the aggregates that a model file
    stores.

    None of those identifies a training row. ``coefficient_sum`` is the sum of the coefficients, and
    ``support_count`` counts the nonzero ones. A model's functions share one ``expansion``, of which
    this is function ``column``.
    """

    index: int
    intervals: list[Interval]
    margin: Scalar
    squared_norm: Scalar
    objective: Scalar
    coefficient_sum: Scalar
    solvers: Sequence[str]
    is_stationary: bool
    row_count: int
    support_count: int
    exact: ExactFunction | None = None
    """The function in exact arithmetic, or ``None`` if it was solved in floats."""

    def __init__(
        self,
        metadata: ModelMetadata,
        expansion: KernelExpansion,
        column: int,
        exact: ExactFunction | None,
        **aggregates: object,
    ) -> None:
        self.metadata, self.exact = metadata, exact
        self._shared_expansion, self._column = expansion, column
        vars(self).update(aggregates)
        if exact:  # a file writes any rational as a fraction, whatever field it was in
            lift = exact.arithmetic.lift
            for name in ("margin", "squared_norm", "objective", "coefficient_sum"):
                setattr(self, name, lift(aggregates[name]))
            self.intervals = [(lift(lower), lift(upper)) for lower, upper in self.intervals]

    @cached_property
    def expansion(self) -> KernelExpansion:
        """Return the function in floating point."""
        return self._shared_expansion.select_function(self._column)

    @cached_property
    def decision_function(self) -> DecisionFunction:
        """Return the terms of the function, in the highest precision that the model has."""
        return self.exact or self.expansion.get_function(0)

    @property
    def kernel(self) -> Kernel:
        """Return the kernel, with ``gamma='scale'`` resolved in the function's arithmetic."""
        return (self.exact or self.expansion).kernel

    @cached_property
    def bias(self) -> Scalar:
        """Return the constant term."""
        return self.decision_function.bias

    @cached_property
    def arithmetic(self) -> Arithmetic:
        """Return the arithmetic of the function's numbers."""
        return self.exact.arithmetic if self.exact else Float64Arithmetic()

    @cached_property
    def formulation(self) -> Formulation:
        """Return the formulation in that arithmetic."""
        lift = self.arithmetic.lift
        return self.metadata.formulation.convert_options(lambda value: lift(to_exact(value)))

    @property
    def equality_multipliers(self) -> list[Scalar]:
        """Return the midpoint of each of ``intervals``."""
        return [self.arithmetic.lift(compute_midpoint(interval)) for interval in self.intervals]

    def weights(self) -> Array:
        """Return w."""
        if not self.metadata.kernel.is_linear:
            raise ValueError(
                "only a linear or a polynomial kernel has weights; see multipliers() and "
                "expression()"
            )
        w = self.decision_function.compute_weights(self.metadata.feature_count)
        return w if self.exact else w.astype(float, copy=False)


def build_primal_point(function: DecisionFunction, spec: ProblemSpec, rows: Array) -> PrimalPoint:
    """Return ``function`` as a primal point of the subproblem on these ``rows`` of ``spec``."""
    bias = to_exact(function.bias)
    if function.support_vectors is None:
        return PrimalPoint(function.compute_weights(spec.feature_count), bias=bias)
    return PrimalPoint(None, function.scatter_coefficients(len(spec))[rows], bias=bias)


class SubproblemOptimum(FittedSubproblem):
    """
    The float solution of subproblem ``index`` of ``spec``; all else is computed lazily.
    """

    def __init__(self, spec: ProblemSpec, solution: Solution, index: int) -> None:
        self.spec, self.solution, self.index = spec, solution, index
        self.metadata = spec.metadata
        self.intervals = solution.intervals
        self.row_count = len(solution.rows)
        self.solvers, self.is_stationary = solution.solvers, solution.is_stationary

    @staticmethod
    def from_solution(spec: ProblemSpec, solution: Solution, index: int) -> SubproblemOptimum:
        """Return an ``ExactOptimum`` if ``solution`` is exact, and otherwise a float optimum."""
        optimum_class = ExactOptimum if solution.z.dtype == object else SubproblemOptimum
        return optimum_class(spec, solution, index)

    @property
    def exact_subproblem(self) -> ExactSubproblem:
        """Return the subproblem in exact numbers."""
        return get_exact_subproblems(self.spec)[self.index]

    @property
    def float_solution(self) -> Solution:
        """Return the solution in floating point."""
        return self.solution

    @cached_property
    def expansion(self) -> KernelExpansion:
        spec = self.spec
        return KernelExpansion.from_solutions(
            spec.fitted_kernel, spec.rows.values, [self.float_solution]
        )

    @cached_property
    def bias(self) -> Scalar:
        return (self.solution.extended or self.solution).bias

    @cached_property
    def margin(self) -> Scalar:  # type: ignore[override]
        return self.solution.margin

    @cached_property
    def coefficient_sum(self) -> Scalar:  # type: ignore[override]
        return self.solution.coefficients.sum()

    @cached_property
    def support_count(self) -> int:  # type: ignore[override]
        return len(self.solution.support)

    def evaluate_rows(self, rows: Array) -> Array:
        """Return the decision values at the training rows with indices ``rows``."""
        return self.expansion.compute_values(self.spec.rows.values[rows])[:, 0]

    @cached_property
    def training_values(self) -> Array:
        """The decision values at the subproblem's rows, reusing those that the solver computed."""
        solution = self.solution
        if solution.values is None:
            return self.evaluate_rows(solution.rows)
        values = solution.values.copy()
        missing = np.flatnonzero(np.isnan(values))
        if len(missing):
            values[missing] = self.evaluate_rows(solution.rows[missing])
        return values

    @cached_property
    def _diagonal(self) -> Array:
        return self.spec.fitted_kernel.diagonal(self.spec.rows.values[self.solution.rows])

    @cached_property
    def _qp(self) -> DualQP:
        """The dual QP, with its term in K(x, x) evaluated."""
        return self.solution.subproblem.qp.eliminate_diagonal(lambda: self._diagonal)

    def _compute_kernel_sums(self) -> Array:
        """Return <w, phi(x)> at the subproblem's rows."""
        sums = self.training_values - self.solution.bias
        diagonal = self.solution.subproblem.formulation.diagonal
        return sums - self._diagonal * diagonal if diagonal else sums

    @cached_property
    def squared_norm(self) -> Scalar:  # type: ignore[override]
        if self.solution.squared_norm is not None:
            return self.solution.squared_norm
        if self.metadata.kernel.is_linear:
            return self.weights().dot(self.weights())
        return self.solution.coefficients.dot(self._compute_kernel_sums())

    def _compute_penalised_squared_norm(self) -> Scalar:
        """Return the squared norm of w, counting a penalised bias as one more coordinate."""
        constant = self.solution.penalised_bias
        shift = self.solution.subproblem.formulation.kernel_shift
        return (
            self.squared_norm + constant**2 / self.arithmetic.lift(shift)
            if shift
            else self.squared_norm
        )

    def _compute_dual_objective(self) -> Scalar:
        if self.solution.objective is not None:
            return self.solution.objective
        qp, z, lift = self._qp, self.solution.z, self.arithmetic.lift
        ridge = 0 if qp.ridge is None else lift(qp.ridge).dot(z * z)
        return -(self._compute_penalised_squared_norm() + ridge) / 2 - lift(qp.linear).dot(z)

    @cached_property
    def objective(self) -> Scalar:  # type: ignore[override]
        """The dual objective, which in floats is more accurate than the primal objective."""
        qp, lift = self.solution.subproblem.qp, self.arithmetic.lift
        return lift(self._compute_dual_objective()) * lift(qp.scale) + lift(qp.constant)

    def compute_gap(self) -> Scalar:
        """Return the duality gap, from the solver's decision values."""
        solution, qp = self.solution, self._qp
        sums = self._compute_kernel_sums() + solution.penalised_bias
        outputs = qp.add_equality_terms(qp.apply_signs(sums[qp.row]), solution.equality_multipliers)
        point = DualPoint(
            qp, Float64Arithmetic(), solution.z, solution.z == qp.low, solution.z == qp.high
        )
        bounds = GradientBounds(
            point, dict.fromkeys((1, -1), outputs), dict.fromkeys((1, -1), qp.linear)
        )
        gap = bounds.compute_slackness()
        # If rounding violates a hard constraint, rescale w until it is feasible.
        if is_infinite(gap) and (scale := bounds.find_feasible_scale()):
            squared_norm = float(self._compute_penalised_squared_norm())
            gap = bounds.compute_slackness(scale) + (scale - 1) ** 2 * squared_norm / 2
        return max(gap, 0) * qp.scale

    def get_kernel_diagonal(self) -> Array:
        """Return K(x, x) at each of the subproblem's rows."""
        return self._diagonal

    def get_dual_variables(self) -> Array:
        """Return the dual variables, with each active bound attained exactly."""
        return self.solution.z

    def get_bounded_mask(self) -> Array:
        """Return a mask of the rows that have a multiplier at a nonzero bound."""
        qp, z = self.solution.subproblem.qp, self.get_dual_variables()
        return ((z != 0) & ((z == qp.high) | (z == qp.low))).reshape(-1, self.row_count).any(axis=0)

    def build_primal_dual_point(self, candidate: PrimalPoint) -> PrimalDualPoint:
        """Return the primal-dual point of ``candidate`` and this solution's multipliers."""
        return PrimalDualPoint.from_variables(
            self.solution.subproblem.qp, self.solution.z, candidate
        )

    def _build_candidate(self) -> PrimalPoint:
        solution = self.solution
        if solution.extended:
            return build_primal_point(solution.extended, self.spec, solution.rows)
        constant = None if solution.constant is None else to_exact(solution.constant)
        equality_multipliers = [*map(to_exact, solution.equality_multipliers)]
        # A row's two multipliers may cancel, so that their decimals do not sum to the coefficient.
        cancels = np.count_nonzero(solution.z) > len(solution.support) and solution.weights is None
        coefficients = solution.coefficients if cancels else None
        return PrimalPoint(
            solution.weights, coefficients, constant, equality_multipliers, to_exact(solution.bias)
        )

    def verify_solution(self) -> VerificationResult:
        """Verify the solution, interpreting each float as its shortest decimal."""
        point = self.build_primal_dual_point(self._build_candidate())
        if self.solution.extended and point.primal_point.coefficients is not None:
            point = replace(point, z=self._extend_precision(point.primal_point.coefficients))
        return verify_in_floats(self.spec, self.index, point)

    def _extend_precision(self, coefficients: Array) -> Array:
        """Replace each dual variable by its row's extended coefficient if they agree to 1e-14."""
        qp, z = self.solution.subproblem.qp, self.solution.z
        precise = qp.apply_signs(coefficients[qp.row])
        is_same = np.abs(precise.astype(float) - z) <= 1e-14 * np.abs(z)
        return np.where(is_same, precise, to_exact_array(z))


class ExactOptimum(SubproblemOptimum):
    """The solution of a subproblem in an exact field or in ball arithmetic."""

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return detect_arb_arithmetic(self.solution.z) or self.exact_subproblem.field

    @cached_property
    def exact(self) -> ExactFunction:  # type: ignore[override]
        subproblem, solution, lift = self.exact_subproblem, self.solution, self.arithmetic.lift
        gram, kernel = subproblem.gram, subproblem.gram.kernel
        if kernel.is_linear:
            support_vectors = gram.compute_weights(solution.coefficients)[None]
            coefficients = lift(np.ones(1, object))
        else:
            support_vectors = gram.get_support_vectors(solution.support)
            coefficients = solution.coefficients[solution.support]
        on_boundary = np.zeros(len(support_vectors), bool)
        if subproblem.formulation.has_rows_on_boundary and isinstance(
            self.arithmetic, ArbArithmetic
        ):
            qp, z = subproblem.qp, self.get_dual_variables()
            on_boundary = np.isin(solution.support, qp.row[(z > qp.low) & (z < qp.high)])
        diagonal = subproblem.formulation.diagonal
        return ExactFunction(
            support_vectors, coefficients, self.bias, kernel, self.arithmetic, diagonal, on_boundary
        )

    @cached_property
    def float_solution(self) -> Solution:
        solution = self.solution
        return Solution(
            self.spec.float_subproblems[self.index],
            solution.z.astype(float),
            [(float(lower), float(upper)) for lower, upper in solution.intervals],
            solution.solvers,
            weights=self.weights().astype(float) if self.metadata.kernel.is_linear else None,
            constant=float(solution.penalised_bias),
        )

    def evaluate_rows(self, rows: Array) -> Array:
        return self.exact.compute_values(self.spec.rows.select_rows(rows))

    @cached_property
    def _gram(self) -> ExactGram:
        gram, bits = self.exact_subproblem.gram, self.arithmetic.precision
        return gram.to_arb_balls(bits) if bits else gram

    @cached_property
    def squared_norm(self) -> Scalar:  # type: ignore[override]
        if self.solution.squared_norm is not None:
            return self.solution.squared_norm
        return self.arithmetic.lift(self._gram.compute_squared_norm(self.solution.coefficients))

    @cached_property
    def _diagonal(self) -> Array:
        """K(x, x) at the support vectors, and 0 at the rows whose multiplier is 0."""
        diagonal, support = self.arithmetic.create_zeros(self.row_count), self.solution.support
        diagonal[support] = self.arithmetic.lift(self._gram.select_rows(support).compute_diagonal())
        return diagonal

    @cached_property
    def _qp(self) -> DualQP:
        qp = self.solution.subproblem.qp
        return (
            qp
            if qp.diagonal is None
            else qp.convert_arithmetic(self.arithmetic.lift).eliminate_diagonal(
                lambda: self._diagonal
            )
        )

    def get_kernel_diagonal(self) -> Array:
        return self.arithmetic.lift(self._gram.compute_diagonal())

    def refine_function(self, precision: int) -> ExactFunction:
        """Return the function in balls with at least ``precision`` accurate bits."""
        if precision not in self._refinements:
            solution = exact_solver.solve_exactly(self.exact_subproblem, self.solution, precision)
            self._refinements[precision] = ExactOptimum(self.spec, solution, self.index).exact
        return self._refinements[precision]

    @cached_property
    def _refinements(self) -> dict[int, ExactFunction]:
        return {}

    def compute_gap(self) -> Scalar:
        if not self.arithmetic.is_exact:  # the enclosure holds the optimum
            return 0
        result = self.verify_solution()
        return result.upper - result.lower

    def get_dual_variables(self) -> Array:
        return exact_solver.snap_to_exact(self.solution, self.exact_subproblem)

    def build_primal_dual_point(self, candidate: PrimalPoint) -> PrimalDualPoint:
        return PrimalDualPoint.from_variables(
            self.exact_subproblem.qp, self.get_dual_variables(), candidate
        )

    def verify_solution(self) -> VerificationResult:
        if isinstance(self.arithmetic, ArbArithmetic):
            result = self._verify_in_balls()
        else:
            primal = PrimalPoint(equality_multipliers=self.solution.equality_multipliers)
            result = verify_exactly(self.exact_subproblem, self.build_primal_dual_point(primal))
        return replace(result, optimum=self.exact) if result.is_optimal else result

    def _verify_in_balls(self) -> VerificationResult:
        subproblem, solution, arithmetic = self.exact_subproblem, self.solution, self.arithmetic
        assert arithmetic.precision
        equality_multipliers = arithmetic.get_sort_keys(
            to_object_array(solution.equality_multipliers)
        ).tolist()
        point = replace(
            self.build_primal_dual_point(PrimalPoint(equality_multipliers=equality_multipliers)),
            allows_rescaling=True,
        )
        result = verify_exactly(subproblem, point, arithmetic.precision)
        try:
            proved = exact_solver.solve_exactly(
                subproblem, solution, max(arithmetic.precision - 96, 1)
            )
        except UndecidedTieError as tie:
            rows = np.array(tie.witness)
            failures = ConditionFailures(
                COMPLEMENTARY_SLACKNESS,
                "a tie",
                rows,
                arithmetic.create_zeros(len(rows)),
                arithmetic,
            )
            return replace(result, known_failures=[failures])
        current, recomputed = (
            arithmetic.lift(to_object_array([*s.z, *s.equality_multipliers]))
            for s in (solution, proved)
        )
        agree = map_elements(lambda gap: gap.contains_zero(), current - recomputed).all()
        return replace(result, known_failures=[]) if agree else result
