"""Substitution of a problem's data into a derivation, whose sums and families are expanded."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import sage.all as sage
from sage.modules.free_module_element import FreeModuleElement
from sage.symbolic.expression import Expression

from sage_svm import limits
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.kernels.symbolic_ring import make_coordinate_symbols, sum_pairwise, to_symbolic
from sage_svm.symbolic.engine import ConvexProgram
from sage_svm.symbolic.expressions import K, dot, get_head, get_name, is_indexed
from sage_svm.symbolic.printing import PrintStyle
from sage_svm.symbolic.steps import Derivation, Step, StepLine
from sage_svm.utils.formatting import MAX_DISPLAYED_ROWS
from sage_svm.utils.typing import Array
from sage_svm.verification.exact_subproblem import get_exact_subproblems
from sage_svm.verification.parametric_fields import list_problem_symbols

_MAX_PRINTED_TERMS = 12  # printed terms of a sum, for more than ten rows

type IndexBindings = dict[str, int]
type ScalarOrVector = Expression | FreeModuleElement
type Evaluator = Callable[[IndexBindings], ScalarOrVector]


class DataSubstitution:
    """
    The values of the symbols of a derivation.

    ``columns`` maps families to their values and ``constants`` maps symbols to theirs.
    ``kernel_entry(a, b)`` is called with row indices a <= b. If ``features`` is given, the
    ``vectors`` are expanded in coordinates. Member names number the rows from 1.
    """

    def __init__(
        self,
        rows: Sequence[int],
        columns: dict[str, list[Expression]],
        constants: dict[str, Expression],
        kernel_entry: Callable[[int, int], Expression],
        features: Sequence[FreeModuleElement] | None,
        vectors: Sequence[str] = ("w",),
    ) -> None:
        self.rows, self.columns = rows, columns
        self.kernel_entry, self.features = kernel_entry, features
        self.constants = {**constants, "n": sage.SR(len(rows))}
        if features is not None:
            for name in vectors:
                self.constants[name] = sage.vector(make_coordinate_symbols(len(features[0]), name))

    def expand_derivation(
        self,
        general: Derivation,
        unknowns: Sequence[Expression] = (),
        multipliers: Sequence[Expression] = (),
    ) -> Derivation:
        """Expand every step lazily. ``unknowns`` and ``multipliers`` determine the term order."""
        max_terms = None if len(self.rows) <= MAX_DISPLAYED_ROWS else _MAX_PRINTED_TERMS
        style = PrintStyle([*map(get_name, unknowns)], [*map(get_name, multipliers)], max_terms)
        steps = [
            Step(step.title, step.explanation, functools.partial(self._expand_lines, step), style)
            for step in general
        ]
        return Derivation(steps, has_one_dual=self.features is not None)

    def _expand_lines(self, step: Step) -> list[StepLine]:
        lines = []
        for line in step.lines:
            evaluator, expressions = self.compile_expression(line.expression), []
            for row in self.rows if line.per_row else [0]:
                result = evaluator({"i": row})
                expressions += result if isinstance(result, list) else [sage.SR(result)]
            lines += [StepLine("" if k else line.label, e) for k, e in enumerate(expressions)]
        return lines

    def compile_expression(self, expression: Expression) -> Evaluator:
        """Return a function that evaluates ``expression``, given the row of each free index."""
        operation, operands = get_head(expression), expression.operands()
        if not operation:
            constant = self.constants.get(str(expression), expression)
            return lambda _: constant
        if operation == "sum":
            summand, index = self.compile_expression(operands[0]), str(operands[1])
            return lambda bindings: _add_terms(
                [summand({**bindings, index: row}) for row in self.rows]
            )
        is_row_product = operation == "dot" and {*map(get_head, operands)} <= {"x", "phi"}
        if operation == "K" or is_row_product:
            a, b = (str(node.operands()[0] if is_row_product else node) for node in operands)
            if is_row_product and self.features is None:
                name = get_head(operands[0])
                return lambda bindings: dot(
                    *(self._get_member(name, k) for k in sorted([bindings[a], bindings[b]]))
                )
            return lambda bindings: self.kernel_entry(*sorted([bindings[a], bindings[b]]))
        if is_indexed(expression):
            members = {row: self._get_member(operation, row) for row in self.rows}
            index = str(operands[0])
            return lambda bindings: members[bindings[index]]
        evaluators = [self.compile_expression(node) for node in operands]
        combiners = {"add": _add_terms, "mul": sage.prod, "dot": self._compute_inner_product}
        combine = combiners.get(operation)
        if expression.is_relational():
            combine = functools.partial(_apply_relation, expression.operator())
        apply = combine or (lambda values: expression.operator()(*values))
        return lambda bindings: apply([evaluate(bindings) for evaluate in evaluators])

    def _get_member(self, name: str, row: int) -> ScalarOrVector:
        if name in self.columns:
            return self.columns[name][row]
        if name in ("x", "phi") and self.features is not None:
            return self.features[row]
        return sage.SR.var(f"{name}{row + 1}")

    def _compute_inner_product(self, pair: list[ScalarOrVector]) -> ScalarOrVector:
        return dot(*pair) if self.features is None else pair[0] * pair[1]


def _add_terms(terms: list[ScalarOrVector]) -> ScalarOrVector:
    if hasattr(terms[0], "dot_product"):
        return sage.vector([sum_pairwise(column) for column in zip(*terms, strict=True)])
    return sum_pairwise(terms)


def _apply_relation(
    relation: Callable[[Expression, Expression], Expression], sides: list[ScalarOrVector]
) -> list[Expression]:
    """Apply ``relation`` to the two ``sides``, coordinate by coordinate if they are vectors."""
    left, right = sides
    if not hasattr(left, "dot_product"):
        return [relation(sage.SR(left), sage.SR(right))]
    right = right if hasattr(right, "dot_product") else [right] * len(left)
    return [relation(sage.SR(a), sage.SR(b)) for a, b in zip(left, right, strict=True)]


def build_substitution(spec: ProblemSpec, primal: ConvexProgram) -> DataSubstitution:
    """Return the exact value in ``spec`` of each symbol of ``primal``."""
    kernel, multiplier_count = spec.kernel, len(spec) * spec.formulation.multipliers_per_row
    limits.WRITTEN_OUT.check(max(multiplier_count, spec.feature_count if kernel.is_linear else 0))
    used_names = {"phi", *map(get_name, [*primal.variables, *primal.multipliers])}
    for name in map(str, list_problem_symbols(spec)):
        if name.rstrip(string.digits) in used_names:
            raise ValueError(
                f"the derivation has its own {name.rstrip(string.digits)}; rename the symbol "
                f"{name}, as in subs({name}=var('h'))"
            )
    X = [sage.vector(sage.SR, [*map(to_symbolic, row)]) for row in spec.rows.to_exact_array()]
    if kernel.needs_data():
        kernel = get_exact_subproblems(spec.substitute_symbols())[0].gram.kernel

    @functools.cache
    def compute_kernel_entry(a: int, b: int) -> Expression:
        return kernel(X[a], X[b]) if kernel.has_coordinates else (X[a][b] + X[b][a]) / 2

    features = X if kernel.is_linear else None
    vectors = [*map(str, primal.vectors)]
    return DataSubstitution(*_collect_values(spec, {}), compute_kernel_entry, features, vectors)


def evaluate_on_data(
    expression: Expression, spec: ProblemSpec, families: Mapping[str, Array]
) -> Expression:
    """Evaluate sums over the rows that need no features, with ``families`` as additional data."""
    substitution = DataSubstitution(*_collect_values(spec, families), K, None)
    return sage.SR(substitution.compile_expression(expression)({}))


def _collect_values(
    spec: ProblemSpec, families: Mapping[str, Array]
) -> tuple[list[int], dict[str, list[Expression]], dict[str, Expression]]:
    """Return the indices of rows with nonzero weight, and the values of families and symbols."""
    ((_, sample),) = spec.rule.split_sample(spec.build_exact_sample())
    arrays = {"y": sample.target, "s": sample.weights, **sample.columns, **families}
    columns = {name: [*map(to_symbolic, array)] for name, array in arrays.items()}
    options = spec.formulation.get_numeric_options()
    constants = {name: to_symbolic(value) for name, value in options.items()}
    if spec.formulation.is_selectable:  # in a user-defined primal, S is an ordinary parameter
        constants["S"] = to_symbolic(sample.weights.sum())
    return np.flatnonzero(sample.weights != 0).tolist(), columns, constants
