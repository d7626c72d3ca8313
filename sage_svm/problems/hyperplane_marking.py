"""
Marking an answer that is given as a hyperplane.

ALGORITHM:

Every dual optimum satisfies the KKT conditions together with every primal optimum. So a hyperplane
is optimal if and only if it satisfies them with the multipliers of an exact solve. With a symbol,
this is checked on each critical region, where those multipliers have a single formula.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sage.all as sage

from sage_svm.errors import NotSeparableError
from sage_svm.formulations.base import ZeroMarginError
from sage_svm.io.containers import flatten_column
from sage_svm.io.scalars import to_object_array
from sage_svm.models.base import Model
from sage_svm.models.reports import format_weights
from sage_svm.models.single import SingleModel
from sage_svm.problems.derivation import SymbolicProblem
from sage_svm.problems.multiplier_marking import (
    BIAS_SYMBOL,
    format_row_indices,
    parse_exact_values,
)
from sage_svm.utils.display import Section
from sage_svm.utils.formatting import MAX_DISPLAYED_ROWS, Formula, Prose
from sage_svm.utils.typing import Array, Column, Interval, Number, Scalar
from sage_svm.verification.arithmetic import AlgebraicArithmetic
from sage_svm.verification.certificate import Certificate
from sage_svm.verification.critical_regions import UNDEFINED, CriticalRegion, CriticalRegionSolver
from sage_svm.verification.exact_subproblem import (
    ExactSubproblem,
    build_exact_subproblems,
    get_exact_subproblems,
)
from sage_svm.verification.kkt_conditions import PRIMAL_FEASIBILITY
from sage_svm.verification.parametric_fields import (
    OrderedFunctionField,
    ParameterRange,
    evaluate_rational_function,
)
from sage_svm.verification.prediction_bounds import CertifiedModel
from sage_svm.verification.primal_dual import PrimalDualPoint, PrimalPoint
from sage_svm.verification.result import VerificationResult, verify_exactly

_WEIGHTS_SYMBOL = Formula("w", "w")
_FUNCTIONAL_MARGIN_SYMBOL = Formula("y*f(x)", "y f(x)")


@dataclass(frozen=True, eq=False)
class HyperplaneComparison:
    """A hyperplane and the dual optimum ``z``, in the subproblem's field. None means no optimum."""

    subproblem: ExactSubproblem
    w: Array
    b: Scalar
    z: Array | None

    @cached_property
    def kkt_result(self) -> VerificationResult:
        qp = self.subproblem.qp
        z = qp.create_zeros() if self.z is None else self.z
        point = PrimalDualPoint.from_variables(qp, z, PrimalPoint(self.w, bias=self.b))
        return verify_exactly(self.subproblem, point)

    @property
    def is_optimal(self) -> bool:
        return self.z is not None and self.kkt_result.is_optimal

    def find_violated_rows(self) -> set[int]:
        """Return the rows that violate a constraint with no slack variable, squared or linear."""
        qp = self.subproblem.qp
        hard_rows = qp.row if qp.ridge is None else qp.row[qp.ridge == 0]
        failures = (f for f in self.kkt_result.failures if f.condition == PRIMAL_FEASIBILITY)
        return {int(row) for f in failures for row in f.indices} & set(hard_rows.tolist())

    @cached_property
    def optimal_weights(self) -> Array:
        assert self.z is not None
        gram = self.subproblem.gram
        return gram.compute_weights(self.subproblem.qp.compute_coefficients(self.z, len(gram)))

    @cached_property
    def weight_factor(self) -> Scalar | None:
        """The scalar that maps ``w`` to the optimal weights, or None."""
        nonzero_indices = np.flatnonzero(self.w != 0)
        if self.z is None or not len(nonzero_indices):
            return None
        factor = self.optimal_weights[nonzero_indices[:1]] / self.w[nonzero_indices[:1]]
        if factor[0] != 1 and self.subproblem.formulation.family == "regression":
            return None  # a multiple of a regression function is not parallel to it
        is_parallel = factor[0] != 0 and (self.w * factor == self.optimal_weights).all()
        return factor[0] if is_parallel else None

    @cached_property
    def scale(self) -> Scalar | None:
        """The scalar that maps ``w`` and ``b`` together to an optimum, or None."""
        if self.is_optimal:
            return 1
        if self.weight_factor is None or self.weight_factor == 1:
            return None
        scaled = replace(self, w=self.optimal_weights, b=self.b * self.weight_factor)
        return self.weight_factor if scaled.is_optimal else None

    def describe_deviation(self) -> str:
        """Return a sentence that relates the hyperplane to the optimum."""
        if self.z is None:
            return "The problem has no solution, since no margin exists."
        if self.is_optimal:
            return "It is optimal."
        field = self.subproblem.field
        if self.scale is not None:
            is_reversed = not field.is_possibly_positive(to_object_array([self.scale]))[0]
            deviation = "with its sides swapped" if is_reversed else "at the wrong scale"
            prefix = f"It is the right {'line' if len(self.w) == 2 else 'hyperplane'} {deviation}: "
            operands = Prose(_WEIGHTS_SYMBOL, " and ", BIAS_SYMBOL)
            return Prose(prefix, "multiply ", operands, " by ", field.to_sage(self.scale), ".")
        if (self.w == self.optimal_weights).all():
            return Prose(_WEIGHTS_SYMBOL, " is right, but ", BIAS_SYMBOL, " is not.")
        if self.weight_factor is not None:
            return "It is parallel to the optimum, but not in the right place."
        is_regression = self.subproblem.formulation.family == "regression"
        if is_regression or not (self.optimal_weights != 0).any():
            return Prose(_WEIGHTS_SYMBOL, " is not the optimum's.")
        return Prose(_WEIGHTS_SYMBOL, " is not a multiple of the optimum's.")


def _compare_by_region(
    global_comparison: HyperplaneComparison, field: OrderedFunctionField
) -> list[tuple[ParameterRange, HyperplaneComparison]]:
    """Partition the symbol's range so that the comparison has one result on each interval."""
    spec, symbol = global_comparison.subproblem.spec, field.symbol
    region_solver, regions = CriticalRegionSolver(spec, symbol), []
    for region in region_solver.find_regions(field.span):
        if region.span.is_point or region.optimum is None:
            regions.append(region)
        else:
            functions = _list_sign_functions(global_comparison, region)
            regions += region_solver.split_region(region, functions)
    comparisons = []
    for region in regions:
        span, w, b = region.span, global_comparison.w, to_object_array([global_comparison.b])
        if region.failure_reason == UNDEFINED:
            condition = span.format_condition(symbol).text
            raise ValueError(f"{UNDEFINED} at {condition}; bound the symbol with assume()")
        if span.is_point:
            instance = region_solver.instantiate_problem(span.left)
            (subproblem,) = build_exact_subproblems(instance, AlgebraicArithmetic([]))
            w, b = (to_object_array(f(span.left) for f in part) for part in (w, b))
        else:
            (subproblem,) = build_exact_subproblems(spec, OrderedFunctionField(symbol, span, True))
        lift = subproblem.field.lift
        z = lift(region.optimum.z) if region.optimum else None
        comparisons.append((span, HyperplaneComparison(subproblem, lift(w), lift(b)[0], z)))
    return comparisons


def _list_sign_functions(comparison: HyperplaneComparison, region: CriticalRegion) -> list[Scalar]:
    """Return the functions whose signs determine whether (w, b), or a multiple, is optimal."""
    assert region.optimum
    optimal_weights, biases = region.optimum.weights, region.optimum.biases
    pairs = list(zip(comparison.w, optimal_weights, strict=True))
    functions = [
        *comparison.w,
        *optimal_weights,
        *(weight - optimal_weight for weight, optimal_weight in pairs),
        *(comparison.b - endpoint for endpoint in biases),
    ]
    for weight, optimal_weight in [pair for pair in pairs if pair[0] != 0][:1]:
        functions += [
            weight * other_optimal_weight - optimal_weight * other_weight
            for other_weight, other_optimal_weight in pairs
        ]
        functions += [weight * endpoint - optimal_weight * comparison.b for endpoint in biases]
    return functions


class HyperplaneMarking(Certificate):
    """
    A certificate that reports whether a hyperplane is feasible, and compares it with the optimum.

    EXAMPLES::

        sage: from sage_svm import *
        sage: P = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo)
        sage: P.verify(weights=(1, 2), bias=-11/2)
        Refuted in exact arithmetic: this is not the optimum
        It is feasible. It is the right line at the wrong scale: multiply w and b by 2/5.
        ...
    """

    def __init__(
        self,
        problem: SymbolicProblem,
        solve: Callable[..., Model],
        weights: Column,
        bias: Number | None,
    ) -> None:
        self._solve, self._spec = solve, problem._symbolic_spec
        spec, formulation = self._spec, self._spec.formulation
        if not spec.kernel.is_linear or formulation.diagonal:
            raise ValueError(
                "weights= needs a linear decision function; give the multipliers alpha"
            )
        cells = flatten_column(weights, "weights")
        if len(cells) != spec.feature_count:
            raise ValueError(
                f"weights has {len(cells)} entries, but X has {spec.feature_count} columns"
            )
        if bias is None and formulation.has_bias:
            raise ValueError("weights= also needs bias=, because this problem has a bias")
        w, b = parse_exact_values("weights", cells, 0 if bias is None else bias)
        (subproblem,) = get_exact_subproblems(spec, w, to_object_array([b]))
        field = subproblem.field
        if isinstance(field, OrderedFunctionField):
            field = OrderedFunctionField(field.symbol, field.span, contains_data=True)
            (subproblem,) = build_exact_subproblems(spec, field)
        w, b = field.lift(w), field.lift(b)
        self._global_comparison = HyperplaneComparison(subproblem, w, b, None)
        self._model: SingleModel | None = None
        self._intervals: list[ParameterRange] = []
        if isinstance(field, OrderedFunctionField):
            parts = _compare_by_region(self._global_comparison, field)
            self._intervals = [span for span, _ in parts]
            self._comparisons = [comparison for _, comparison in parts]
        else:
            self._comparisons = [replace(self._global_comparison, z=self._solve_dual())]
        results = [comparison.kkt_result for comparison in self._comparisons]
        super().__init__(results, CertifiedModel.from_metadata(spec.metadata))
        self._domain = field.describe_domain()

    def _solve_dual(self) -> Array | None:
        """Return an exact dual optimum and store its model, or return None if no margin exists."""
        try:
            model = self._solve(exact=True)
        except (NotSeparableError, ZeroMarginError):
            return None
        assert isinstance(model, SingleModel)
        self._model = model
        z = model._get_optimum("marking").solution.z
        return self._global_comparison.subproblem.field.lift(z)

    def is_optimal(self) -> bool:
        """
        Return whether the hyperplane is proved optimal; with a symbol, for all its values.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: P = ClassificationProblem([[0], [h], [2]], [-1, 1, 1], C=oo)
            sage: with assuming(h > 0, h <= 2):
            ....:     P.verify(weights=[2/h], bias=-1).is_optimal()
            True
            sage: with assuming(h > 0):
            ....:     P.verify(weights=[2/h], bias=-1).is_optimal()
            False
        """
        return all(comparison.is_optimal for comparison in self._comparisons)

    def failing_rows(self) -> list[int]:
        """
        Return the rows whose constraint it violates. Where slack is allowed, there are none.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2], [3]], [-1, 1, 1], C=oo)
            sage: P.verify(weights=[1], bias=-3/2).failing_rows()
            [1]
        """
        return sorted({row for part in self._comparisons for row in part.find_violated_rows()})

    def is_feasible(self) -> bool:
        """
        Return whether the hyperplane satisfies every constraint.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1], C=oo)
            sage: P.verify(weights=[3], bias=-2).is_feasible()
            True
        """
        return not self.failing_rows()

    def scale(self) -> Scalar | None:
        """
        Return the number by which w and b must be multiplied to be optimal, if there is one.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1], C=oo)
            sage: P.verify(weights=[4], bias=-4).scale(), P.verify(weights=[4], bias=-3).scale()
            (1/4, None)
        """
        if any(part.scale is None for part in self._comparisons):
            return None
        symbolic = [part for part in self._comparisons if part.subproblem.field.describe_domain()]
        first, *others = symbolic or self._comparisons
        is_constant = not any(part.scale != first.scale for part in others)
        return first.subproblem.field.to_sage(first.scale) if is_constant else None

    @cached_property
    def _functional_margins(self) -> Array:
        """y f(x) at each row of a classification problem."""
        comparison, rows = self._global_comparison, np.arange(len(self._spec))
        products = comparison.subproblem.gram.multiply_by_weights(rows, comparison.w)
        values = products + to_object_array([comparison.b])
        return values * comparison.subproblem.sample.target.astype(object)

    def margin(self) -> Scalar:
        """
        Return the distance to the nearest row, which is negative if any is on the wrong side.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1], C=oo)
            sage: P.verify(weights=[4], bias=-2).margin()
            1/2
        """
        self._require_numbers("one nearest row")
        subproblem, w = self._global_comparison.subproblem, self._global_comparison.w
        if self._spec.formulation.family != "classification" or not (w != 0).any():
            raise ValueError("a margin needs two classes, and weights that are not all 0")
        nearest = self._functional_margins[subproblem.sample.weights != 0].min()
        return subproblem.field.to_sage(nearest) * subproblem.field.compute_sqrt(1 / w.dot(w))

    def bounds(self) -> Interval:
        """
        Return a proved lower and upper bound on the primal optimum. With a symbol there are none.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).verify(weights=[1], bias=-1).bounds()
            (1/2, 1/2)
        """
        return (-sage.oo, sage.oo) if self._domain else super().bounds()

    def verdict(self) -> str:
        """
        Return the first line of the report.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).verify(weights=[1], bias=-1).verdict()
            'Proved optimal in exact arithmetic'
        """
        if self.is_optimal():
            qualifier = f", for {self._domain}" if self._domain else ""
            return f"Proved optimal in exact arithmetic{qualifier}"
        if self._domain:
            return f"Refuted in exact arithmetic: for {self._domain}, it is not always the optimum"
        return "Refuted in exact arithmetic: this is not the optimum"

    def _describe_feasibility(self) -> str:
        if not self._spec.formulation.is_hard:
            return "It is feasible, since slack is allowed."
        if self.is_feasible():
            return "It is feasible."
        qualifier = ", for some values" if self._domain else ""
        rows = format_row_indices(self.failing_rows())
        return f"It is not feasible: it violates the constraint of {rows}{qualifier}."

    def _tabulate_comparison(self) -> list[list[object]]:
        """Return table rows with the hyperplane's quantities beside those of the optimum."""
        model, formulation = self._model, self._spec.formulation
        if model is None:
            return []
        (comparison,) = self._comparisons
        w, field, result = comparison.w, comparison.subproblem.field, comparison.kkt_result
        weights = (
            format_weights(field, v, len(self._spec)) for v in (w, comparison.optimal_weights)
        )
        table_rows: list[list[object]] = [
            ["", "given", "optimum"],
            [_WEIGHTS_SYMBOL, *weights],
            [BIAS_SYMBOL, field.to_sage(comparison.b), model.bias()],
        ]
        has_boundary = formulation.family == "classification" and (w != 0).any()
        if has_boundary and formulation.is_hard:
            table_rows.append(["margin, to the nearest row", self.margin(), model.margin()])
        elif has_boundary and formulation.has_margin:
            multipliers = result.evaluator.equality_multipliers
            functional_margin = formulation.convert_options(field.lift).compute_margin(multipliers)
            margin = field.to_sage(functional_margin) * field.compute_sqrt(1 / w.dot(w))
            table_rows.append(["margin", margin, model.margin()])
        if self.is_feasible() and result.bounds:
            gap = result.bounds.unscaled_gap.compute_total() * comparison.subproblem.qp.scale
            optimum = model.objective()
            table_rows.append(["objective", optimum + field.to_sage(gap), optimum])
        return table_rows

    def _tabulate_margin_violations(self) -> list[Section]:
        """List the rows of a classification problem with y f(x) < 1."""
        subproblem, formulation = self._global_comparison.subproblem, self._spec.formulation
        if formulation.family != "classification" or "C" not in formulation.options():
            return []
        is_violated = subproblem.field.is_possibly_positive(-self._functional_margins + 1)
        rows = np.flatnonzero(is_violated & (subproblem.sample.weights != 0)).tolist()
        if not rows:
            return []
        table_rows: list[list[object]] = [["row", _FUNCTIONAL_MARGIN_SYMBOL, ""]]
        for row in rows[:MAX_DISPLAYED_ROWS]:
            value = self._functional_margins[row]
            side = "on the wrong side" if value < 0 else "inside the margin"
            position = "on the boundary" if value == 0 else side
            table_rows.append([row, subproblem.field.to_sage(value), position])
        heading = "Rows that fail" if formulation.is_hard else "Rows that fall short of the margin"
        remark = "failing_rows() has them all" if formulation.is_hard else "they have y*f(x) < 1"
        note = f"There are {len(rows):,}; {remark}." if len(rows) > MAX_DISPLAYED_ROWS else ""
        return [Section(heading, "", table_rows, True, note)]

    def _tabulate_intervals(self) -> list[list[object]]:
        """Return a table row for each maximal interval with one description."""
        field = self._global_comparison.subproblem.field
        assert isinstance(field, OrderedFunctionField)
        descriptions = [comparison.describe_deviation() for comparison in self._comparisons]
        for k, comparison in enumerate(self._comparisons):
            span = self._intervals[k]
            if not span.is_point or comparison.scale is None or comparison.is_optimal:
                continue
            for j in {max(k - 1, 0), min(k + 1, len(descriptions) - 1)} - {k}:
                if (scale := self._comparisons[j].scale) in (None, 1):
                    continue
                if (
                    evaluate_rational_function(field.fractions(scale), span.left)
                    == comparison.scale
                ):
                    descriptions[k] = descriptions[j]  # the adjacent factor holds at this point too
        table_rows: list[list[object]] = []
        pairs = zip(descriptions, self._intervals, strict=True)
        for description, group in itertools.groupby(pairs, lambda pair: pair[0]):
            spans = [span for _, span in group]
            condition = spans[0].extend_through(spans[-1]).format_condition(field.symbol)
            table_rows.append([condition, description])
        return table_rows

    def _build_sections(self) -> list[Section]:
        if self._domain:
            table_rows = [] if self.is_optimal() else self._tabulate_intervals()
            return [Section(self.verdict(), self._describe_feasibility(), table_rows)]
        diagnosis = "" if self.is_optimal() else self._comparisons[0].describe_deviation()
        prose = Prose.join_parts(" ", [self._describe_feasibility(), diagnosis])
        return [
            Section(self.verdict(), prose, self._tabulate_comparison(), True),
            *self._tabulate_margin_violations(),
        ]
