"""
Lagrange duality: the convexity check, the minimisation of the Lagrangian, and the resulting dual.

ALGORITHM:

Convexity, for every number of rows, is decided by symmetric Gaussian elimination on the Hessian. A
symmetric matrix with a positive pivot is positive semidefinite if and only if the Schur complement
of that pivot is. If a pivot is zero, its whole row must be zero.

The Hessian has one row for each unknown. The blocks of a vector are multiples of the identity. The
blocks of a family are diagonal, so one elimination step with `i` free handles all its members; the
update to the entries of scalars is summed over `i`. Families are therefore eliminated first.

The sign of each pivot is decided exactly, by :mod:`~sage_svm.symbolic.signs`. A pivot that can be
positive is required to be positive, and is recorded as a positivity condition.

REFERENCES:

- S. Boyd and L. Vandenberghe, *Convex Optimization*, Cambridge University Press, 2004,
  section 3.1.4 and appendix A.5.5.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass

import sage.all as sage
from sage.symbolic.expression import Expression

from sage_svm.symbolic.expressions import (
    SUM_MARKER,
    Sum,
    VectorAlgebra,
    flatten_sums,
    get_head,
    get_operands,
    has_operator,
    has_variable,
    i,
    is_member_of,
    is_per_row,
    is_zero,
    iter_monomials,
    multiply_factors,
    partition_factors,
    split_power,
    to_constraint_function,
)
from sage_svm.symbolic.printing import format_text
from sage_svm.symbolic.signs import (
    NEGATIVE,
    POSITIVE,
    ZERO,
    PositivityConditions,
    SignAnalyzer,
    to_primitive_part,
)

type Hessian = defaultdict[tuple[int, int], Expression]
type ExpressionPairs = list[tuple[Expression, Expression]]


def sort_families_first(variables: list[Expression]) -> list[Expression]:
    """Return ``variables`` in elimination order: families, then symbols."""
    return sorted(variables, key=lambda variable: not get_head(variable))


class ConvexityChecker:
    """
    Rejects functions that are not convex in ``variables``; adds assumptions to ``conditions``.

    EXAMPLES::

        sage: from sage_svm.symbolic.duality import ConvexityChecker
        sage: from sage_svm.symbolic.expressions import VectorAlgebra
        sage: from sage_svm.symbolic.signs import PositivityConditions
        sage: t, u, C = var('t u C'); conditions = PositivityConditions()
        sage: checker = ConvexityChecker([t, u], VectorAlgebra([]), conditions)
        sage: checker.check_objective(t^2 + 2*t*u + C*u^2)
        sage: conditions.unproved
        [C - 1]
        sage: checker.check_constraint(t^2 >= 4)
        Traceback (most recent call last):
        ...
        ValueError: the constraint t^2 >= 4 is not convex in t
    """

    def __init__(
        self, variables: list[Expression], algebra: VectorAlgebra, conditions: PositivityConditions
    ) -> None:
        self._variables = sort_families_first(variables)
        self._algebra, self._conditions = algebra, conditions

    def check_objective(self, objective: Expression) -> None:
        """Raise ``ValueError`` if ``objective`` is not convex."""
        self._check_semidefinite(self._compute_hessian(objective, False), False, "the objective")

    def check_constraint(self, relation: Expression) -> bool:
        """Raise ``ValueError`` if ``relation`` is not convex; return whether it is nonlinear."""
        per_row = is_per_row(relation)
        hessian = self._compute_hessian(-to_constraint_function(relation), per_row)
        if all(map(_is_zero_entry, hessian.values())):
            return False
        description = f"the constraint {format_text(relation)}"
        if get_head(relation) == "eq":
            raise ValueError(
                f"{description} is not convex: an equality must be affine in the unknowns"
            )
        self._check_semidefinite(hessian, per_row, description)
        return True

    def _compute_hessian(self, function: Expression, per_row: bool) -> Hessian:
        """Return the second derivatives, keyed by pairs of variable indices."""
        flattened: Hessian = defaultdict(sage.SR.zero)
        for indices, monomial in iter_monomials(flatten_sums(function)):
            factors = get_operands(monomial, "mul")
            powers = [split_power(f) for f in factors if has_variable(f, *self._variables)]
            unknowns = [base for base, exponent in powers for _ in range(int(exponent))]
            if len(unknowns) < 2:
                continue
            rows = [unknown.operands()[0] for unknown in unknowns if get_head(unknown)]
            row = rows[0] if rows else i
            if not all(is_member_of(other, [i if per_row else row]) for other in rows):
                raise ValueError(
                    f"cannot solve a primal that couples the unknowns of different rows, as "
                    f"{format_text(function)} does; name a sum of unknowns as a scalar, "
                    "with an equality constraint"
                )
            _, coefficient = partition_factors(
                monomial, lambda f: has_variable(f, *self._variables)
            )
            sums = multiply_factors(SUM_MARKER(k) for k in indices if not is_member_of(k, [row]))
            first, second = (
                [has_variable(unknown, v) for v in self._variables].index(True)
                for unknown in unknowns
            )
            flattened[first, second] += coefficient.subs({row: i}) * sums
            flattened[second, first] += coefficient.subs({row: i}) * sums
        entries = {key: self._algebra.restore_sums(entry) for key, entry in flattened.items()}
        return defaultdict(sage.SR.zero, entries)

    def _check_semidefinite(self, hessian: Hessian, per_row: bool, description: str) -> None:
        variables = self._variables
        for k, variable in enumerate(variables):
            pivot = hessian[k, k]
            coupled = [p for p in range(k + 1, len(variables)) if not _is_zero_entry(hessian[k, p])]
            if _is_zero_entry(pivot) and not coupled:
                continue
            if _is_zero_entry(pivot) or 1 not in SignAnalyzer().find_signs(pivot):
                earlier = [p for p in range(k) if not _is_zero_entry(hessian[p, k])]
                names = (format_text(variables[p]) for p in (*earlier, k, *coupled))
                raise ValueError(f"{description} is not convex in {', '.join(names)}")
            self._conditions.require_positive(pivot)
            for p, q in itertools.product(coupled, repeat=2):
                update = (hessian[k, p] * hessian[k, q] / pivot).normalize()
                is_indexed_entry = per_row or get_head(variables[p]) or get_head(variables[q])
                if get_head(variable) and not is_indexed_entry:
                    update = self._algebra.expand_sums(Sum(update))
                hessian[p, q] = (hessian[p, q] - update).normalize()


def _is_zero_entry(entry: Expression) -> bool:
    return is_zero(entry) or SignAnalyzer().find_signs(entry) == ZERO


class LagrangianMinimizer:
    """
    Minimises a convex Lagrangian over its primal variables, one variable at a time.

    ``nonnegative`` lists the multipliers of inequalities and ``free`` those of equalities. The
    results are ``value``, ``solved``, ``equations`` and ``domain``, as in :class:`DerivedDual`
    but with inner products instead of K.
    """

    def __init__(
        self,
        lagrangian: Expression,
        variables: list[Expression],
        nonnegative: list[Expression],
        free: list[Expression],
        algebra: VectorAlgebra,
        conditions: PositivityConditions,
    ) -> None:
        self._variables, self._multipliers = variables, [*nonnegative, *free]
        self._algebra, self._conditions = algebra, conditions
        self._sign_analyzer = SignAnalyzer(nonnegative, free)
        self.value = algebra.expand_sums(lagrangian)
        self.solved: ExpressionPairs = []
        self.equations: ExpressionPairs = []
        self.domain: list[Expression] = []
        remaining = list(variables)
        while remaining:
            variable, derivative = self._select_variable(remaining)
            remaining = [other for other in remaining if other is not variable]
            self.value = algebra.substitute_zero(self.value, variable)
            if has_variable(derivative, *variables):
                self._minimize_quadratic(variable, derivative)
            else:
                self.equations.append((variable, derivative))
        self.solved = [pair for v in variables for pair in self.solved if pair[0] is v]

    def _select_variable(self, remaining: list[Expression]) -> tuple[Expression, Expression]:
        """Return a variable and its derivative. Linear variables come first, as they simplify L."""
        for variable in remaining:
            derivative = self._compute_derivative(variable)
            if not has_variable(derivative, *remaining):
                return variable, derivative
        variable = sort_families_first(remaining)[0]
        return variable, self._compute_derivative(variable)

    def _compute_derivative(self, variable: Expression) -> Expression:
        """Differentiate, and drop the variables whose coefficients cancel as rational functions."""
        derivative = self._algebra.differentiate_by(self.value, variable)
        for other in self._variables:
            if has_variable(derivative, other):
                remainder = self._algebra.substitute_zero(derivative, other)
                if is_zero(derivative - remainder):
                    derivative = remainder
        return sage.SR(0) if is_zero(derivative) else derivative

    def _minimize_quadratic(self, variable: Expression, derivative: Expression) -> None:
        """Minimise over v = ``variable``, where ``derivative`` is curvature * v + constant."""
        algebra = self._algebra
        constant = algebra.substitute_zero(derivative, variable)
        curvature = algebra.differentiate_by(derivative, variable)
        remainder = algebra.restore_sums(
            flatten_sums(derivative - constant) - flatten_sums(curvature) * variable
        )
        curvature = self._simplify_curvature(curvature)
        message = f"cannot solve {format_text(derivative)} = 0 for {format_text(variable)}"
        if not is_zero(remainder):
            raise ValueError(f"{message} alone")
        signs = self._sign_analyzer.find_signs(curvature)
        if signs == ZERO and not has_variable(constant, *self._variables):
            self.equations.append((variable, constant))
            return
        if 1 not in signs:
            raise ValueError(
                f"{message}: the other equations leave its coefficient no positive value, "
                "so the primal may have no minimum"
            )
        if has_operator(curvature, "sum", "dot"):
            raise ValueError(
                f"{message} without dividing by a sum or an inner product; "
                "if that contains only data, name it as a parameter"
            )
        self._require_positive_curvature(curvature)
        minimizer = algebra.restore_sums(-flatten_sums(constant) / curvature)
        self.solved = [
            (v, algebra.substitute_variable(e, variable, minimizer)) for v, e in self.solved
        ]
        self.solved.append((variable, minimizer))
        minimum = constant * minimizer / 2  # minimum of curvature * v^2 / 2 + constant * v
        minimum = Sum(minimum) if get_head(variable) else minimum
        self.value = algebra.expand_sums(self.value + minimum)

    def _require_positive_curvature(self, curvature: Expression) -> None:
        """Record the condition for ``curvature`` > 0; convexity implies only >= 0."""
        if not has_variable(curvature, *self._multipliers):
            self._conditions.require_positive(curvature)
        elif self._sign_analyzer.find_signs(curvature) == POSITIVE:
            constant = self._algebra.substitute_zero(curvature, *self._multipliers)
            self._conditions.require_positive(constant)
        else:
            self.domain.append(to_primitive_part(curvature))

    def _simplify_curvature(self, curvature: Expression) -> Expression:
        """Replace each multiplier, or sum of multipliers, whose value an equation determines."""
        for _, equation in self.equations:
            for term in get_operands(equation, "add"):
                atom, _ = partition_factors(term, lambda f: has_variable(f, *self._multipliers))
                is_sum = get_head(atom) == "sum"
                if not (is_sum or is_member_of(atom, self._multipliers)) or not curvature.has(atom):
                    continue
                scale, other_terms = term / atom, equation - term
                is_simpler = not has_variable(other_terms, *self._multipliers) or (
                    is_sum and not has_operator(other_terms, "sum")
                )
                if not is_simpler or is_per_row(atom) != is_per_row(equation):
                    continue
                signs = self._sign_analyzer.find_signs(scale)
                if signs in (POSITIVE, NEGATIVE) and not has_operator(scale, "sum"):
                    self._conditions.require_positive(scale if signs == POSITIVE else -scale)
                    curvature = curvature.subs({atom: -other_terms / scale})
                    curvature = self._algebra.expand_sums(curvature)
        return curvature

    def convert_to_bound(self, derivative: Expression, multiplier: Expression) -> Expression | None:
        """
        Return g such that g >= 0 if and only if some ``multiplier`` >= 0 zeroes ``derivative``.

        Return ``None`` if no such g is found.
        """
        if is_per_row(derivative) != is_per_row(multiplier):
            return None
        factor = self._algebra.differentiate_by(derivative, multiplier)
        constant = self._algebra.substitute_zero(derivative, multiplier)
        if has_variable(factor, *self._multipliers):
            return None
        signs = SignAnalyzer().find_signs(factor)
        if signs not in (POSITIVE, NEGATIVE):
            return None
        if not is_zero(self._algebra.expand_sums(derivative - constant - factor * multiplier)):
            return None
        self._conditions.require_positive(factor if signs == POSITIVE else -factor)
        return -constant if signs == POSITIVE else constant


@dataclass(frozen=True, eq=False)
class DerivedDual:
    """
    Maximise ``value`` over ``multipliers``, subject to ``equalities`` and ``inequalities``.

    An expression with a free index i applies to every row.

    - ``value`` -- the dual objective, with K for the inner products of rows
    - ``solved`` -- (variable, expression) for each variable that stationarity determines, in
      terms of multipliers and of the variables in ``equations``
    - ``equations`` -- (variable, derivative) for each other variable: L is linear in it after
      substituting ``solved``, and the derivative must be 0
    - ``equalities`` -- the ``equations`` that remain after eliminating the multipliers that act
      only as slack variables, except those whose derivative is identically 0
    - ``inequalities`` -- nonnegative expressions: multipliers, then bounds
    - ``multipliers`` -- the multipliers that were not eliminated
    - ``provisos`` -- expressions in parameters and data that must be positive
    - ``unsettled`` -- the provisos that follow neither from the positivity of parameters
      and data families nor from ``assume``
    - ``domain`` -- divisors that contain multipliers; ``value`` and ``solved`` are valid where
      these are positive
    - ``curved`` -- the constraints of the primal that are not affine
    - ``value_in_features`` -- ``value``, with inner products instead of K

    EXAMPLES::

        sage: from sage_svm.symbolic import *
        sage: w, b, C = var('w b C'); xi = family('xi')
        sage: margins = [y(i) * (dot(w, phi(i)) + b) >= 1 - xi(i), xi(i) >= 0]
        sage: dual = Primal(dot(w, w)/2 + C*Sum(xi(i)), margins, [b, xi(i)], [w]).derived_dual()
        sage: dual.equations
        [(b, -sum(alpha(i)*y(i), i, 1, n)), (xi(i), C - alpha(i) - mu(i))]
        sage: dual.multipliers, dual.inequalities
        ([alpha(i)], [alpha(i), C - alpha(i)])
    """

    value: Expression
    solved: ExpressionPairs
    equations: ExpressionPairs
    equalities: ExpressionPairs
    inequalities: list[Expression]
    multipliers: list[Expression]
    provisos: list[Expression]
    unsettled: list[Expression]
    domain: list[Expression]
    curved: list[Expression]
    value_in_features: Expression


def derive_dual(
    objective: Expression,
    constraints: list[Expression],
    multipliers: list[Expression],
    lagrangian: Expression,
    variables: list[Expression],
    algebra: VectorAlgebra,
) -> DerivedDual:
    """Check convexity, minimise the Lagrangian, and eliminate the slack multipliers."""
    conditions = PositivityConditions()
    checker = ConvexityChecker(variables, algebra, conditions)
    checker.check_objective(objective)
    nonlinear = [relation for relation in constraints if checker.check_constraint(relation)]
    nonnegative = [m for m, r in zip(multipliers, constraints, strict=True) if get_head(r) != "eq"]
    free = [m for m in multipliers if not is_member_of(m, nonnegative)]
    minimizer = LagrangianMinimizer(lagrangian, variables, nonnegative, free, algebra, conditions)

    equalities = [pair for pair in minimizer.equations if not pair[1].is_trivial_zero()]
    other_uses = [minimizer.value, *minimizer.domain, *(value for _, value in minimizer.solved)]
    bounds: list[Expression] = []
    eliminated: list[Expression] = []
    for multiplier in reversed(nonnegative):
        occurrences = [pair for pair in equalities if has_variable(pair[1], multiplier)]
        is_used = any(has_variable(e, multiplier) for e in (*other_uses, *bounds))
        if len(occurrences) != 1 or is_used:
            continue
        bound = minimizer.convert_to_bound(occurrences[0][1], multiplier)
        if bound is not None:
            equalities = [pair for pair in equalities if pair is not occurrences[0]]
            bounds.insert(0, bound)
            eliminated.append(multiplier)

    return DerivedDual(
        value=algebra.expand_sums(minimizer.value, use_kernel=True),
        solved=minimizer.solved,
        equations=minimizer.equations,
        equalities=equalities,
        inequalities=[*(m for m in nonnegative if not is_member_of(m, eliminated)), *bounds],
        multipliers=[m for m in multipliers if not is_member_of(m, eliminated)],
        provisos=conditions.required,
        unsettled=conditions.unproved,
        domain=minimizer.domain,
        curved=nonlinear,
        value_in_features=minimizer.value,
    )
