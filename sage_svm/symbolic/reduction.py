r"""
Reduction of a user's primal and decision function to the formulas of the dual QP.

:mod:`sage_svm.formulations.user_defined` evaluates those formulas. A primal whose dual has another
form is rejected with the reason.

ALGORITHM:

Stationarity gives `w = \sum_i \beta_i \phi(x_i)`, with `\beta_i` linear in the multipliers of
row i. The dual's terms in two rows must then be a multiple of `\beta_i \beta_j (K_{ij} + \kappa)`,
and its terms in one row give the linear and ridge coefficients of each multiplier. Divided by its
coefficient in `\beta`, a multiplier's coefficients in the equalities must form one of at most two
vectors, up to sign; these define the groups. Every step is an identity, checked symbolically.

The Lagrangian is linear in an unknown `v` such as b, so `v` is the multiplier of an equality of
the dual, and hence a linear function of the QP's equality multipliers. If the constraints contain
`\|w\|^2`, as those of a ball do, that multiplier is `v` plus a multiple of `\|w\|^2`. A penalised
unknown is a multiple of the sum of the coefficients of w. These values are substituted into the
decision function.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import sage.all as sage
from sage.symbolic.expression import Expression

from sage_svm.kernels import custom
from sage_svm.kernels.base import Tree
from sage_svm.symbolic.engine import ConvexProgram
from sage_svm.symbolic.expressions import (
    INDICES,
    SUM_MARKER,
    K,
    find_free_indices,
    flatten_sums,
    get_head,
    has_operator,
    has_variable,
    i,
    is_per_row,
    is_zero,
    iter_monomials,
    multiply_factors,
    n,
    phi,
    serialize_expression,
    x,
    y,
)
from sage_svm.symbolic.printing import format_text
from sage_svm.symbolic.validation import PYTHON_MAX_HINT
from sage_svm.utils.typing import Json

_j = INDICES[1]

# Placeholders for the solution of the QP, and the tree leaves that replace them in a record.
_EQUALITY_MULTIPLIERS = [sage.SR.symbol(), sage.SR.symbol()]
_COEFFICIENT_SUM, _SQUARED_NORM = sage.SR.symbol(), sage.SR.symbol()
_LEAF_TREES: dict[str, Tree] = {str(m): ["offset", g] for g, m in enumerate(_EQUALITY_MULTIPLIERS)}
_LEAF_TREES |= {str(_COEFFICIENT_SUM): ["total"], str(_SQUARED_NORM): ["square"]}


def _make_form_error(reason: str) -> ValueError:
    """Return the error for a primal whose dual is not of the form of the dual QP."""
    return ValueError(f"the dual of this primal is not supported by the solvers: {reason}")


def _are_zero(*expressions: Expression) -> bool:
    return all(map(is_zero, expressions))


@dataclass(eq=False)
class MultiplierBlock:
    r"""
    One family of multipliers `\alpha_i`, whose formulas may depend on row i.

    It adds ``coefficient`` times `\alpha_i` to `\beta_i`, and
    `(l + d K_{ii}) \alpha_i - \tfrac12 r \alpha_i^2` to the dual objective, where `l` is
    ``linear_term``, `d` is ``diagonal`` and `r` is ``ridge``. Each of its ``bounds`` is `(a, b)`
    for `a \alpha_i + b \ge 0`. ``cases`` lists its (group, sign): one pair for each of the labels
    -1 and 1, or one for all rows.
    """

    multiplier: Expression
    coefficient: Expression
    linear_term: Expression = 0
    diagonal: Expression = 0
    ridge: Expression = 0
    bounds: list[tuple[Expression, Expression]] = field(default_factory=list)
    cases: list[tuple[int, int]] = field(default_factory=list)


class SymbolicDualQP:
    """
    The dual QP of a primal, as formulas. The QP's w is ``factor`` times the primal's vector.

    In the formulas each sum over the data is a symbol, which ``sum_trees`` maps to its tree.
    :meth:`find_groups` sets the other attributes: ``label_cases``, the substitutions for y(i) under
    which a formula must not depend on the row; ``directions``, each group's coefficients in the
    equalities; and ``totals``, each group's sum.
    """

    def __init__(self, primal: ConvexProgram, factor: Expression) -> None:
        self.primal, self.dual, self.algebra = primal, primal.derived_dual(), primal.algebra
        self.sum_trees: dict[str, Tree] = {}
        self._sum_symbols: dict[str, Expression] = {}
        self._check_multipliers()
        self.blocks = [
            MultiplierBlock(m, factor * self._extract_vector_coefficient(m))
            for m in self.dual.multipliers
        ]
        self._parse_objective()
        self._parse_bounds()
        self.label_cases: list[dict[Expression, int]] = []
        self.directions: list[list[Expression]] = []
        self.totals: list[Expression] = []

    def replace_data_sums(self, expression: Expression) -> Expression:
        """Return ``expression`` as a single fraction, with a symbol for each sum over the data."""
        expression = sage.SR(expression)
        if get_head(expression) != "sum":
            if not has_operator(expression, "sum"):
                return expression.normalize()
            operands = map(self.replace_data_sums, expression.operands())
            return expression.operator()(*operands).normalize()
        summand, index = expression.operands()[:2]
        if len(find_free_indices(summand)) > 1 or has_operator(summand, "K", "dot"):
            raise _make_form_error(f"{format_text(expression)} couples different rows of the data")
        tree = ["sum", serialize_expression(summand.subs({index: i})), "i"]
        symbol = self._sum_symbols.setdefault(str(tree), sage.SR.symbol())
        self.sum_trees[str(symbol)] = tree
        return symbol

    def has_data_dependence(self, expression: Expression) -> bool:
        """Return whether ``expression`` depends on a row, the row count, or a sum over the rows."""
        return has_variable(sage.SR(expression), i, n, *self._sum_symbols.values())

    def extract_coefficient(self, expression: Expression, multiplier: Expression) -> Expression:
        """Return the coefficient of ``multiplier`` in an expression linear in the multipliers."""
        derivative = self.algebra.differentiate_by(expression, multiplier)
        derivative = derivative.subs({phi(i): 1, x(i): 1})
        if has_variable(derivative, *self.dual.multipliers):
            raise _make_form_error(f"{format_text(expression)} is not linear in the multipliers")
        return self.replace_data_sums(derivative)

    def extract_constant_term(self, expression: Expression) -> Expression:
        """Return ``expression`` with every multiplier set to 0."""
        constant = self.algebra.substitute_zero(expression, *self.dual.multipliers)
        return self.replace_data_sums(constant)

    def _check_multipliers(self) -> None:
        dual, primal = self.dual, self.primal
        for multiplier, relation in zip(primal.multipliers, primal.constraints, strict=True):
            if not is_per_row(multiplier):
                raise _make_form_error(
                    f"the constraint {format_text(relation)} has no free index i. If it only "
                    "bounds a sign, as of rho or epsilon, omit it: an optimum whose unknowns() "
                    "have that sign is also optimal with the constraint"
                )
        if dual.domain:
            raise _make_form_error(
                f"it divides by {format_text(dual.domain[0])}, so it is not quadratic"
            )
        if not dual.multipliers:
            raise _make_form_error(
                "it has no multipliers, as no row has a constraint or a squared residual"
            )

    def _extract_vector_coefficient(self, multiplier: Expression) -> Expression:
        (vector,) = self.primal.vectors
        solution = dict(self.dual.solved).get(vector)
        if solution is None:
            raise _make_form_error(
                f"{vector} is not a sum over the rows: the objective lacks dot({vector}, {vector})"
            )
        if not is_zero(self.algebra.substitute_zero(solution, *self.dual.multipliers)):
            raise _make_form_error(
                f"{vector} = {format_text(solution)} has a term with no multiplier"
            )
        coefficient = self.extract_coefficient(solution, multiplier)
        if is_zero(coefficient):
            raise _make_form_error(
                f"the multiplier {format_text(multiplier)} does not occur in {vector}, and cannot "
                "be eliminated as a slack variable"
            )
        return coefficient

    def _split_objective(self) -> list[Expression]:
        """Return the dual objective's terms in the multipliers of no row, one row and two rows."""
        multipliers, terms = self.dual.multipliers, [sage.SR(0)] * 3
        for indices, monomial in iter_monomials(flatten_sums(self.dual.value)):
            rows = [k for k in indices if any(monomial.has(m.subs({i: k})) for m in multipliers)]
            data_indices = [k for k in indices if not any(k is row for row in rows)]
            data_sums = multiply_factors(map(SUM_MARKER, data_indices))
            permutations = list(itertools.permutations([i, _j][: len(rows)]))
            for permutation in permutations:
                renamed = monomial.subs(dict(zip(rows, permutation, strict=True)))
                terms[len(rows)] += renamed * data_sums / len(permutations)
        return [self.algebra.restore_sums(term) for term in terms]

    def _parse_objective(self) -> None:
        constant, one_row, two_rows = self._split_objective()
        k_ii, k_ij = sage.SR.symbol(), sage.SR.symbol()
        one_row = self.replace_data_sums(one_row.subs({K(i, i): k_ii}))
        two_rows = self.replace_data_sums(two_rows.subs({K(i, _j): k_ij, K(_j, i): k_ij}))
        if has_operator(one_row + two_rows + constant, "K"):
            raise _make_form_error(
                "it has kernel values that do not come from |w|^2 or from K(x, x)"
            )
        beta = sage.SR(sum(block.coefficient * block.multiplier for block in self.blocks))
        self.constant = self.replace_data_sums(constant)
        self.scale = (-2 * two_rows.diff(k_ij) / (beta * beta.subs({i: _j}))).normalize()
        self.shift = (two_rows.subs({k_ij: 0}) / two_rows.diff(k_ij)).normalize()
        if has_variable(self.scale, i, _j) or has_variable(self.shift, i, _j):
            raise _make_form_error(
                "its terms in two rows are not those of |w|^2 and a penalised bias; only b can "
                "have its square in the objective"
            )
        alphas = [sage.SR.symbol() for _ in self.blocks]
        one_row = one_row.subs(dict(zip(self.dual.multipliers, alphas, strict=True)))
        for block, alpha in zip(self.blocks, alphas, strict=True):
            derivative = one_row.diff(alpha)
            block.ridge = -derivative.diff(alpha).normalize()
            linear = (derivative + block.ridge * alpha).normalize()
            if has_variable(linear, *alphas) or has_variable(block.ridge, k_ii, *alphas):
                raise _make_form_error(
                    f"it multiplies {format_text(block.multiplier)} by another multiplier of its "
                    "row, or its square by K(x, x), as when two constraints share a slack variable"
                )
            block.linear_term = linear.subs({k_ii: 0})
            block.diagonal = linear.diff(k_ii).normalize()

    def _parse_bounds(self) -> None:
        row_equalities = [equality for _, equality in self.dual.equalities if is_per_row(equality)]
        for condition in [*self.dual.inequalities, *row_equalities]:
            blocks = [block for block in self.blocks if has_variable(condition, block.multiplier)]
            is_equality = any(condition is equality for equality in row_equalities)
            if len(blocks) != 1 or is_equality:
                relation = condition == 0 if is_equality else condition >= 0
                raise _make_form_error(
                    f"{format_text(relation)} is not a bound on one multiplier. That happens when "
                    "two constraints share a slack variable, and when a slack has no lower bound"
                    + (f". {PYTHON_MAX_HINT}" if len(blocks) == 1 else "")
                )
            constant = self.extract_constant_term(condition)
            coefficient = self.extract_coefficient(condition, blocks[0].multiplier)
            blocks[0].bounds.append((coefficient, constant))

    def find_groups(self, has_classes: bool) -> None:
        """Partition the multipliers into the groups whose sums the equalities determine."""
        self.label_cases = [{y(i): -1}, {y(i): 1}] if has_classes else [{}]
        equalities = [equality for _, equality in self.dual.equalities]
        for block in self.blocks:
            for case in reversed(self.label_cases):
                coefficient = block.coefficient.subs(case)
                if is_zero(coefficient):
                    raise _make_form_error(
                        f"the constraint of {format_text(block.multiplier)} omits one class"
                    )
                column = (self.extract_coefficient(e, block.multiplier) for e in equalities)
                ratios = [(entry.subs(case) / coefficient).normalize() for entry in column]
                block.cases.insert(0, self._assign_group(ratios) if equalities else (0, 1))
        if not equalities:
            return
        is_supported = len(self.directions) == len(equalities) <= 2
        if not is_supported or is_zero(_compute_determinant(self.directions)):
            raise self._make_grouping_error()
        columns = [*map(list, zip(*self.directions, strict=True))]
        self.totals = _solve_cramer(columns, [-self.extract_constant_term(e) for e in equalities])

    def _assign_group(self, ratios: list[Expression]) -> tuple[int, int]:
        if any(ratio.has(i) for ratio in ratios):
            raise self._make_grouping_error()
        for (group, direction), sign in itertools.product(enumerate(self.directions), (1, -1)):
            if all(is_zero(a - sign * b) for a, b in zip(ratios, direction, strict=True)):
                return group, sign
        self.directions.append(ratios)
        return len(self.directions) - 1, 1

    def _make_grouping_error(self) -> ValueError:
        equalities = " and ".join(format_text(e == 0) for _, e in self.dual.equalities)
        return _make_form_error(
            f"the conditions {equalities} are not equalities on the sums of w's coefficients over "
            "one or two groups of multipliers. At most two unknowns, such as b and rho, can be "
            "added to the function, each equally for all rows or for all of a class"
        )


def _compute_determinant(rows: list[list[Expression]]) -> Expression:
    """Return the determinant of a 1 x 1 or 2 x 2 matrix."""
    return rows[0][0] if len(rows) == 1 else rows[0][0] * rows[1][1] - rows[0][1] * rows[1][0]


def _solve_cramer(rows: list[list[Expression]], right_side: list[Expression]) -> list[Expression]:
    """Solve a 1 x 1 or 2 x 2 linear system by Cramer's rule."""
    solution = []
    for k in range(len(rows)):
        replaced = [[*r[:k], b, *r[k + 1 :]] for r, b in zip(rows, right_side, strict=True)]
        solution.append((_compute_determinant(replaced) / _compute_determinant(rows)).normalize())
    return solution


class QuadraticCoefficients(NamedTuple):
    """``linear * <w, phi> + square * |w|^2 + diagonal * K(x, x) + constant``."""

    linear: Expression
    square: Expression
    diagonal: Expression
    constant: Expression

    @classmethod
    def from_expression(cls, expression: Expression, vector: Expression) -> QuadraticCoefficients:
        """Extract the coefficients of an expression in row i."""
        row = sage.SR.symbol()
        flattened = flatten_sums(expression).subs({phi(i): row, x(i): row, K(i, i): row**2})
        return cls(
            flattened.diff(vector).diff(row).normalize(),
            flattened.diff(vector, 2).normalize() / 2,
            flattened.diff(row, 2).normalize() / 2,
            flattened.subs({vector: 0, row: 0}),
        )


class PrimalReduction:
    """The dual QP of a primal, and its decision function in terms of the QP's solution."""

    def __init__(self, primal: ConvexProgram, decision: Expression) -> None:
        if len(primal.vectors) != 1:
            raise _make_form_error(f"it needs one unknown vector, not {len(primal.vectors)}")
        self.primal, self.decision = primal, primal.rewritten(decision)
        self.coefficients = QuadraticCoefficients.from_expression(self.decision, primal.vectors[0])
        is_row_dependent = any(has_variable(c, i, n) for c in self.coefficients)
        if has_operator(self.decision, "sum") or is_row_dependent:
            raise ValueError(
                f"the decision function {format_text(self.decision)} must be computable for a "
                "new row: it can contain phi(i), the parameters, and the unknowns that are not "
                "families"
            )
        if is_zero(self.coefficients.linear):
            raise ValueError(f"the decision function must contain dot({primal.vectors[0]}, phi(i))")
        self.qp = SymbolicDualQP(primal, self.coefficients.linear)

    def has_target_factor(self) -> bool:
        """Return whether the constraints multiply the function by y, as in classification."""
        fractions = [block.coefficient.numerator_denominator() for block in self.qp.blocks]
        return any(p.has(y(i)) and not q.has(y(i)) for p, q in fractions)

    def _decompose_constraint(self, block: MultiplierBlock) -> QuadraticCoefficients:
        functions = zip(self.primal.multipliers, self.primal.constraint_functions, strict=True)
        function = dict(functions)[block.multiplier]
        return QuadraticCoefficients.from_expression(function, self.primal.vectors[0])

    def _solve_scalar_unknowns(self) -> dict[Expression, Expression]:
        """Express the scalar unknowns in equality multipliers, the coefficient sum and |w|^2."""
        qp, solutions = self.qp, {}
        if qp.directions:
            curvatures = {}
            for block in qp.blocks:
                square = self._decompose_constraint(block).square
                ratio = qp.replace_data_sums(-square) / block.coefficient
                for case, (group, sign) in zip(qp.label_cases, block.cases, strict=True):
                    curvatures[group] = sign * ratio.subs(case)
            squared_norm = _SQUARED_NORM / self.coefficients.linear**2
            right_side = [
                -qp.scale * _EQUALITY_MULTIPLIERS[g] - curvatures[g] * squared_norm
                for g in range(len(curvatures))
            ]
            variables = (variable for variable, _ in qp.dual.equalities)
            solutions = dict(zip(variables, _solve_cramer(qp.directions, right_side), strict=True))
        for variable, value in qp.dual.solved:
            if is_per_row(variable) or qp.algebra.is_vector(variable):
                continue
            first, *others = (
                qp.extract_coefficient(value, b.multiplier) / b.coefficient for b in qp.blocks
            )
            if not first.normalize().has(i) and all(is_zero(first - other) for other in others):
                constant = qp.extract_constant_term(value).subs(solutions)
                solutions[variable] = (first * _COEFFICIENT_SUM + constant).normalize()
        return solutions

    def _compute_bias(self, unknowns: dict[Expression, Expression]) -> Expression:
        """Return the constant term of the decision function, excluding a penalised bias."""
        coefficients, qp = self.coefficients, self.qp
        norm_term = coefficients.square * _SQUARED_NORM / coefficients.linear**2
        bias = coefficients.constant.subs(unknowns) + norm_term
        bias = (bias - qp.shift * _COEFFICIENT_SUM).normalize()
        slopes = (bias.diff(multiplier).normalize() for multiplier in _EQUALITY_MULTIPLIERS)
        is_nonlinear = any(has_variable(slope, *_EQUALITY_MULTIPLIERS) for slope in slopes)
        other_unknowns = [_COEFFICIENT_SUM, _SQUARED_NORM, *self.primal.variables]
        if is_nonlinear or has_variable(bias, *other_unknowns):
            raise ValueError(
                f"the decision function {format_text(self.decision)} must contain the unknowns "
                "in the same proportions as the constraints, as dot(w, phi(i)) + b does"
            )
        if qp.has_data_dependence(bias + qp.shift):
            raise _make_form_error(
                "the penalty on its bias depends on the rows; make it a parameter"
            )
        return bias

    def _compute_active_levels(self, bias: Expression) -> list[Expression | None]:
        """
        Return the decision value at which each constraint is active, for each label case.

        An entry is ``None`` if that value depends on K(x, x).
        """
        qp, levels = self.qp, []
        for block in qp.blocks:
            for case, (group, sign) in zip(qp.label_cases, block.cases, strict=True):
                unit = block.coefficient * qp.scale
                multiplier = sign * _EQUALITY_MULTIPLIERS[group] if qp.totals else 0
                level = bias + block.linear_term / unit - multiplier
                diagonal = (block.diagonal / unit + self.coefficients.diagonal).subs(case)
                levels.append(level.subs(case).normalize() if is_zero(diagonal) else None)
        return levels

    def _check_radii(self) -> None:
        """
        Require that each R^2 is nonnegative at the optimum, so that it can be unconstrained.

        If each row has a constraint R^2 + slack >= a square, a negative R^2 makes every slack
        positive. Raising R^2 to 0 and reducing all slacks equally then does not increase the
        objective, provided that the penalty on slack is linear.
        """
        for radius, unknown in self.primal.squared.items():
            block, *others = self.qp.blocks
            linear, square, diagonal, _ = self._decompose_constraint(block)
            is_ball = _are_zero(linear**2 - 4 * square * diagonal, block.linear_term, block.ridge)
            linear_variables = [str(variable) for variable, _ in self.qp.dual.equalities]
            if others or not is_ball or linear_variables != [str(unknown)]:
                raise _make_form_error(
                    f"{radius}^2 might be negative at the optimum. Write a new unknown t for it: "
                    "an optimum whose unknowns() have t >= 0 is the optimum of this primal"
                )

    def _is_translation_invariant(self, bias: Expression) -> bool:
        """Return whether translating the rows changes only ``bias``."""
        qp = self.qp
        bias_derivative = sum(bias.diff(multiplier) for multiplier in _EQUALITY_MULTIPLIERS)
        return (
            bool(qp.totals)
            and all(sign == 1 for block in qp.blocks for _, sign in block.cases)
            and _are_zero(self.coefficients.diagonal, *(block.diagonal for block in qp.blocks))
            and _are_zero(sum(qp.totals), qp.shift, bias_derivative - 1)
        )

    def to_record(self, has_classes: bool) -> Json:
        """Return every formula as a tree, for :mod:`sage_svm.formulations.user_defined`."""
        qp = self.qp
        qp.find_groups(has_classes)
        self._check_radii()
        unknowns = self._solve_scalar_unknowns()
        bias = self._compute_bias(unknowns)
        levels = self._compute_active_levels(bias)

        def to_tree(expression: Expression) -> Tree:
            tree = serialize_expression(expression, _LEAF_TREES | qp.sum_trees)
            if not custom.is_rational_tree(tree):
                raise ValueError(
                    f"{format_text(sage.SR(expression))} is not a rational function; make what is "
                    "irrational in it a symbol or a family, and give its value as a keyword"
                )
            return tree

        if has_classes:
            edges = levels[:2]
        else:
            edges = [None if e is None else (y(i) - e).normalize() for e in (levels[0], levels[-1])]
        has_edges = all(edge is not None and not qp.has_data_dependence(edge) for edge in edges)
        blocks = qp.blocks
        names = {str(unknown): f"{radius}^2" for radius, unknown in self.primal.squared.items()}
        return {
            "blocks": [
                {
                    "coefficient": to_tree(block.coefficient),
                    "gain": to_tree(block.linear_term),
                    "diagonal": to_tree(block.diagonal),
                    "ridge": to_tree(block.ridge),
                    "bounds": [[to_tree(a), to_tree(b)] for a, b in block.bounds],
                    "cases": [*map(list, block.cases)],
                }
                for block in blocks
            ],
            "totals": [*map(to_tree, qp.totals)],
            "scale": to_tree(qp.scale),
            "constant": to_tree(qp.constant),
            "shift": to_tree(qp.shift),
            "provisos": [
                [format_text(p), to_tree(qp.replace_data_sums(p))] for p in qp.dual.provisos
            ],
            "bias": to_tree(bias),
            "diagonal": to_tree(self.coefficients.diagonal),
            "edges": [*map(to_tree, edges)] if has_edges else None,
            "unknowns": [
                [names.get(str(variable), str(variable)), to_tree(value)]
                for variable, value in unknowns.items()
                if not qp.has_data_dependence(value)
            ],
            "has_bias": not _are_zero(bias, qp.shift),
            "is_hard": any(len(block.bounds) < 2 and is_zero(block.ridge) for block in blocks),
            "is_translation_invariant": self._is_translation_invariant(bias),
            "has_rows_on_boundary": len(qp.totals) == len(levels) == 1
            and levels[0] is not None
            and _are_zero(levels[0], blocks[0].ridge),
        }
