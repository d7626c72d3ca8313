"""Marking an answer that is given as multipliers, and the helpers that all marking shares."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import sage.all as sage
from sage.symbolic.expression import Expression

from sage_svm.errors import (
    ConvergenceError,
    IndefiniteKernelError,
    NotSeparableError,
    SizeLimitError,
    UndecidedTieError,
)
from sage_svm.formulations.base import ZeroMarginError
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.io.arrays import validate_column
from sage_svm.io.containers import check_length, flatten_column
from sage_svm.io.scalars import (
    is_infinite,
    is_symbolic,
    join_truncated,
    to_exact,
    to_exact_array,
    to_object_array,
)
from sage_svm.kernels.symbolic_ring import make_feature_symbols, to_symbolic
from sage_svm.models.base import Model
from sage_svm.models.reports import format_weights
from sage_svm.models.single import SingleModel
from sage_svm.problems.derivation import SymbolicProblem
from sage_svm.solvers.gram_matrix import build_kkt_matrix
from sage_svm.symbolic.expressions import get_head, get_name, has_operator, is_per_row
from sage_svm.symbolic.printing import format_formula
from sage_svm.symbolic.substitution import evaluate_on_data
from sage_svm.utils.display import Section
from sage_svm.utils.formatting import MAX_DISPLAYED_ROWS, Formula, Prose, format_value
from sage_svm.utils.typing import Array, Column, Number, Scalar
from sage_svm.verification.arithmetic import RationalArithmetic
from sage_svm.verification.certificate import Certificate
from sage_svm.verification.exact_subproblem import ExactSubproblem, get_exact_subproblems
from sage_svm.verification.kkt_conditions import DUAL_FEASIBILITY, STATIONARITY
from sage_svm.verification.prediction_bounds import CertifiedModel
from sage_svm.verification.primal_dual import PrimalDualPoint, PrimalPoint
from sage_svm.verification.result import VerificationResult, verify_multipliers

BIAS_SYMBOL = Formula("b", "b")
_MAX_COMPARISON_ROWS = 100  # a larger problem is not solved for comparison with the answer


def parse_exact_values(name: str, cells: Array, bias: Number | None) -> tuple[Array, Scalar | None]:
    """Validate ``cells`` and ``bias``, which are numbers or formulas, and convert them exactly."""
    validate_column([0 if is_symbolic(cell) else cell for cell in cells], name, len(cells))
    if bias is not None and not is_symbolic(bias):
        validate_column([bias], "bias", 1)
    return to_exact_array(cells), None if bias is None else to_exact(bias)


def parse_exact_multipliers(
    spec: ProblemSpec, alpha: Column, bias: Number | None
) -> tuple[ExactSubproblem, Array, Scalar | None]:
    """Return the subproblem, ``alpha`` and ``bias``, in one exact field that contains them all."""
    cells = flatten_column(alpha, "alpha")
    if len(cells) != len(spec) * spec.formulation.multipliers_per_row:
        check_length("alpha", len(cells), len(spec))
    values, bias = parse_exact_values("alpha", cells, bias)
    (subproblem,) = get_exact_subproblems(spec, values, to_object_array([bias]))
    lift = subproblem.field.lift
    return subproblem, lift(values), None if bias is None else lift(bias)


def format_row_indices(rows: Sequence[int]) -> str:
    """Format row indices as a noun phrase, such as "rows 1 and 2"."""
    if len(rows) == 1:
        return f"row {rows[0]}"
    if len(rows) > MAX_DISPLAYED_ROWS:
        return f"{len(rows):,} rows ({join_truncated(rows, MAX_DISPLAYED_ROWS)})"
    return f"rows {join_truncated(rows[:-1])} and {rows[-1]}"


def _find_nearest_optimum(subproblem: ExactSubproblem, optimum: Array, point: Array) -> Array:
    r"""
    Return the optimum nearest to ``point`` in the 1-norm, which leaves most entries unchanged.

    The optima of a convex QP are the feasible points with the same `H z` and `c^T z`, so this is a
    linear programme. It is solved over the rationals.
    """
    qp, QQ = subproblem.qp.eliminate_diagonal(subproblem.gram.compute_diagonal), sage.QQ
    programme = sage.MixedIntegerLinearProgram(maximization=False, solver="PPL")
    increase, decrease = (programme.new_variable(nonnegative=True) for _ in range(2))
    displacements = [increase[k] - decrease[k] for k in range(len(qp))]
    equations = np.vstack([build_kkt_matrix(qp, subproblem.gram)[:, : len(qp)], qp.linear])
    for equation in sage.matrix(QQ, equations.tolist()).row_space().basis():
        right_side = equation * sage.vector(QQ, list(optimum - point))
        terms = (a * step for a, step in zip(equation, displacements, strict=True))
        programme.add_constraint(programme.sum(terms) == right_side)
    for displacement, start, low, high in zip(displacements, point, qp.low, qp.high, strict=True):
        if not is_infinite(low):
            programme.add_constraint(displacement >= QQ(low - start))
        if not is_infinite(high):
            programme.add_constraint(displacement <= QQ(high - start))
    programme.set_objective(programme.sum(increase[k] + decrease[k] for k in range(len(qp))))
    programme.solve()
    optimal_displacements = (
        programme.get_values(increase[k]) - programme.get_values(decrease[k])
        for k in range(len(qp))
    )
    return point + subproblem.field.lift(to_object_array(optimal_displacements))


class MultiplierMarking(Certificate):
    """
    A certificate that first reports the cause of any violation, then compares with the optimum.

    EXAMPLES::

        sage: from sage_svm import *
        sage: P = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo)
        sage: P.verify([1/5, 0, 2/5])
        Refuted in exact arithmetic: this is not the optimum
        The dual needs sum_i alpha_i*y_i = 0, but the left side is 1/5.
        ...
        Row 0 differs from the optimum
          row  given  optimum
          0    1/5    2/5
        ...
    """

    def __init__(
        self,
        problem: SymbolicProblem,
        solve: Callable[..., Model],
        alpha: Column,
        bias: Number | None,
    ) -> None:
        self._problem, self._solve, self._spec = problem, solve, problem._symbolic_spec
        self._subproblem, values, self._bias = parse_exact_multipliers(self._spec, alpha, bias)
        subproblem, qp = self._subproblem, self._subproblem.qp
        if len(values) == len(qp):
            self._z = qp.from_multipliers(values)
        else:
            self._z = subproblem.formulation.to_qp_variables(
                qp, values, subproblem.field.is_possibly_positive
            )
        self._coefficients = qp.compute_coefficients(self._z, len(self._spec))
        result = self._check_with_bias(self._bias)
        super().__init__([result], CertifiedModel.from_metadata(self._spec.metadata))

    def _check_with_bias(self, bias: Scalar | None) -> VerificationResult:
        point = PrimalDualPoint.from_variables(self._subproblem.qp, self._z, PrimalPoint(bias=bias))
        return verify_multipliers(self._subproblem, point)

    @cached_property
    def _result_with_best_bias(self) -> VerificationResult:
        return self._results[0] if self._bias is None else self._check_with_bias(None)

    def _compute_implied_bias(self) -> Scalar:
        field, formulation = self._subproblem.field, self._subproblem.formulation
        evaluator = self._result_with_best_bias.evaluator
        bias = formulation.compute_bias([*map(field.lift, evaluator.equality_multipliers)])
        penalised_bias = self._coefficients.sum() * formulation.kernel_shift
        bias = field.to_sage(field.lift(bias) + penalised_bias)
        return bias if evaluator.arithmetic.is_exact else round(float(bias), 12)

    def _compute_implied_weights(self) -> Array:
        gram, field = self._subproblem.gram, self._subproblem.field
        if field.contains_data:
            return gram.compute_weights(self._coefficients)
        return field.apply_linear_map(gram.X.T.dot, self._coefficients)

    def _tabulate_implied_function(self) -> list[list[object]]:
        """Return table rows for the decision function that the multipliers define."""
        spec, field, kernel = self._spec, self._subproblem.field, self._spec.kernel
        table_rows: list[list[object]] = []
        if kernel.is_linear:
            with contextlib.suppress(SizeLimitError):
                weights = format_weights(field, self._compute_implied_weights(), len(spec))
                table_rows.append(["w that they imply", weights])
        elif (
            len(spec) <= MAX_DISPLAYED_ROWS
            and kernel.dimension(spec.feature_count) <= 3 * MAX_DISPLAYED_ROWS
        ):
            x, kernel = make_feature_symbols(spec.feature_count, None), self._subproblem.gram.kernel
            pairs = zip(self._coefficients, spec.rows.to_exact_array(), strict=True)
            terms = (to_symbolic(field.to_sage(c)) * kernel(list(row), x) for c, row in pairs)
            name = Formula("<w, phi(x)>", r"\langle w, \phi(x) \rangle")
            table_rows.append([Prose(name, " that they imply"), sum(terms, sage.SR(0)).expand()])
        table_rows.append(["b that suits them best", self._compute_implied_bias()])
        if self._bias is not None:
            table_rows.append(["b as given", field.to_sage(self._bias)])
        return table_rows

    def _describe_infeasibility(self) -> list[str]:
        """Return one sentence for each reason why the multipliers are not dual feasible."""
        causes, failures = [], [f for f in self._results[0].failures if f.is_proved().any()]
        for failure in failures:
            if failure.condition == DUAL_FEASIBILITY:
                rows = format_row_indices(np.unique(failure.indices[failure.is_proved()]).tolist())
                detail = failure.detail.removeprefix("the multiplier is ")
                qualifier = " for some values" if self._domain else ""
                causes.append(f"The multiplier of {rows} is {detail}{qualifier}.")
        if any(failure.condition == STATIONARITY for failure in failures):
            causes += self._describe_violated_equalities()
        return causes

    def _describe_violated_equalities(self) -> list[str]:
        """Describe the equalities of the derived dual that the multipliers violate."""
        qp, field, spec = self._subproblem.qp, self._subproblem.field, self._spec
        values = qp.to_multipliers(self._z).reshape(-1, len(spec))
        names = map(get_name, self._problem._primal.derived_dual().multipliers)
        families = {
            name: to_object_array(map(field.to_sage, family))
            for name, family in zip(names, values, strict=False)
        }
        causes: list[str] = []
        for relation in self._problem.dual().constraints():
            if get_head(relation) != "eq" or is_per_row(relation) or has_operator(relation, "K"):
                continue
            left, right = (evaluate_on_data(side, spec, families) for side in relation.operands())
            if not bool((left - right).normalize() == 0):
                expected = [] if relation.rhs().is_numeric() else [", not ", _format_value(right)]
                requirement = Prose(
                    "The dual needs ", format_formula(relation), ", but the left side is "
                )
                causes.append(Prose(requirement, _format_value(left), *expected, "."))
        return causes

    def _describe_suboptimality(self) -> str:
        negation, result = "not always" if self._domain else "not", self._result_with_best_bias
        if self._bias is not None and result.is_optimal:
            return Prose("The multipliers are optimal, but ", BIAS_SYMBOL, f" is {negation}.")
        if result.is_refuted and not (result.defect or self._domain):
            return "The multipliers are feasible, but they do not maximise the dual."
        return ""

    def _choose_reference_multipliers(self, model: SingleModel) -> tuple[Array, str]:
        """Return the optimal multipliers to compare with, and a remark if they are not unique."""
        subproblem, optimum = self._subproblem, model._get_optimum("marking")
        z, arithmetic = optimum.solution.z, optimum.arithmetic
        if model.has_unique_multipliers():
            return to_object_array(model.multipliers()), ""
        if all(isinstance(field, RationalArithmetic) for field in (subproblem.field, arithmetic)):
            z = _find_nearest_optimum(subproblem, z, self._z)
            remark = "The optimal multipliers are not unique; these are the nearest to those given."
        else:
            remark = "The optimal multipliers are not unique; these are one choice."
        return to_object_array(map(arithmetic.to_sage, subproblem.compute_multipliers(z))), remark

    @cached_property
    def _comparison_section(self) -> Section | None:
        is_too_large = len(self._spec) > _MAX_COMPARISON_ROWS
        if self._domain or is_too_large or self._result_with_best_bias.is_optimal:
            return None
        try:
            model = self._solve(exact=True)
        except (NotSeparableError, ZeroMarginError):
            return Section("The problem has no solution, since no margin exists")
        except (ConvergenceError, IndefiniteKernelError, UndecidedTieError):
            return None
        assert isinstance(model, SingleModel)
        optimal, remark = self._choose_reference_multipliers(model)
        subproblem = self._subproblem
        submitted = map(subproblem.field.to_sage, subproblem.compute_multipliers(self._z))
        pairs = enumerate(zip(submitted, optimal, strict=True))
        differences = [[row, a, b] for row, (a, b) in pairs if a != b]
        if not differences:
            return None
        rows = format_row_indices([row for row, _, _ in differences])
        verb = "differs" if len(differences) == 1 else "differ"
        heading = f"{rows[0].upper()}{rows[1:]} {verb} from the optimum"
        table_rows: list[list[object]] = [["row", "given", "optimum"]]
        table_rows += differences[:MAX_DISPLAYED_ROWS]
        is_truncated = len(differences) > MAX_DISPLAYED_ROWS
        note = "solve(exact=True).multipliers() has the rest." if is_truncated else ""
        return Section(heading, remark, table_rows, True, note)

    def _build_sections(self) -> list[Section]:
        conditions, *violations = super()._build_sections()
        function_rows = self._tabulate_implied_function()
        if self.is_optimal():
            return [replace(conditions, rows=[*conditions.rows, *function_rows])]
        causes = self._describe_infeasibility()
        prose = Prose.join_parts(" ", causes) if causes else self._describe_suboptimality()
        sections = [Section(conditions.heading, prose, function_rows)]
        sections += [self._comparison_section] if self._comparison_section else []
        conditions = replace(conditions, heading="KKT conditions")
        if causes:  # the other violations are consequences of these
            return [*sections, replace(conditions, note="violations() lists the places.")]
        return [*sections, conditions, *violations]


def _format_value(value: Expression) -> Formula:
    return format_value(value.pyobject() if value.is_numeric() else value.normalize())
