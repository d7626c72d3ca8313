r"""
A convex quadratic primal: its reformulation, its Lagrangian, and its serialization.

ALGORITHM:

The primal is validated, reformulated if necessary, and proved convex. Two textbook forms need
reformulation. A squared residual such as `(y_i - \langle w, \phi(x_i) \rangle - b)^2` has no
stationary `w` that can be expressed with a kernel, unless the residual is an auxiliary variable.
The constraint `\|\phi(x_i) - c\|^2 \le R^2` is convex in `R^2` but not in `R`.

With each constraint written as `g \ge 0` or `g = 0`, the Lagrangian is `L = f - \sum \alpha g`. It
is minimised over one unknown `v` at a time. If `L` is linear in `v`, its derivative must vanish,
which constrains the multipliers. Otherwise `v` enters as `c v^2/2 + r v` with `c > 0`, whose
minimum is `-r^2/(2c)`, at `v = -r/c`. A multiplier `\mu \ge 0` that then occurs only in an
equation `a = \mu` is eliminated, leaving `a \ge 0`.

The KKT conditions of a convex problem are sufficient for optimality. They are necessary if
the constraints are affine, or under Slater's condition.

REFERENCES:

- S. Boyd and L. Vandenberghe, *Convex Optimization*, Cambridge University Press, 2004,
  chapter 5: the dual in 5.1 and 5.2, the KKT conditions in 5.5.3, reformulations in 5.7.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable, Mapping, Sized
from typing import NamedTuple

import sage.all as sage
from sage.symbolic.expression import Expression

from sage_svm.symbolic.duality import DerivedDual, derive_dual
from sage_svm.symbolic.expressions import (
    SQUARED_SUFFIX,
    Sum,
    VectorAlgebra,
    deserialize_expression,
    family,
    find_free_indices,
    get_head,
    get_name,
    get_operands,
    has_negative_coefficient,
    has_operator,
    has_variable,
    i,
    is_per_row,
    iter_subexpressions,
    serialize_expression,
    split_power,
    swap_index,
    to_constraint_function,
)
from sage_svm.symbolic.signs import POSITIVE, SignAnalyzer
from sage_svm.symbolic.validation import (
    MULTIPLIER_NAMES,
    PYTHON_MAX_HINT,
    RESIDUAL_NAMES,
    ExpressionValidator,
    allocate_name,
    check_consistent_notation,
    check_multiplier_names,
    check_unknowns,
    collect_names,
    normalize_constraint,
    normalize_expression,
)
from sage_svm.utils.typing import Json

type Constraints = Iterable[Expression] | Mapping[str, Expression]


class PrimalArguments(NamedTuple):
    """The arguments of a primal, with ``constraints`` keyed by multiplier name."""

    objective: Expression
    constraints: dict[str, Expression]
    scalars: list[Expression]
    vectors: list[Expression]

    def list_expressions(self) -> list[Expression]:
        """Return the objective and the constraints."""
        return [self.objective, *self.constraints.values()]

    def to_record(self) -> Json:
        """Return the arguments as plain data."""
        return {
            "objective": serialize_expression(self.objective),
            "constraints": [[k, serialize_expression(r)] for k, r in self.constraints.items()],
            "scalars": [*map(serialize_expression, self.scalars)],
            "vectors": [*map(serialize_expression, self.vectors)],
        }

    @classmethod
    def from_record(cls, record: Json) -> PrimalArguments:
        """Invert :meth:`to_record`."""
        constraints = {name: deserialize_expression(tree) for name, tree in record["constraints"]}
        unknowns = ([*map(deserialize_expression, record[key])] for key in ("scalars", "vectors"))
        return cls(deserialize_expression(record["objective"]), constraints, *unknowns)


class ConvexProgram:
    """A primal without data. :class:`sage_svm.symbolic.Primal` documents its arguments."""

    def __init__(
        self,
        objective: Expression,
        constraints: Constraints,
        scalars: Iterable[Expression] = (),
        vectors: Iterable[Expression] = (),
    ) -> None:
        self.arguments = _validate_arguments(objective, constraints, scalars, vectors)
        used_names = collect_names(self.arguments.list_expressions())
        used_names.update(self.arguments.constraints)
        reformulated, self.squared = _replace_radii(self.arguments, used_names)
        reformulated, self.residuals = _add_residual_variables(reformulated, used_names)
        self.objective, constraint_by_name, self.scalars, self.vectors = reformulated
        self.constraints = list(constraint_by_name.values())
        self.variables = [*self.vectors, *self.scalars]
        self.algebra = VectorAlgebra(self.vectors)
        self._validator = ExpressionValidator(self.scalars, self.vectors)
        for expression in reformulated.list_expressions():
            self._validator.check_products(expression)
        self.constraint_functions = [*map(to_constraint_function, self.constraints)]
        self.multipliers = [
            family(name)(i) if is_per_row(relation) else sage.SR.var(name)
            for name, relation in constraint_by_name.items()
        ]
        pairs = zip(self.multipliers, self.constraint_functions, strict=True)
        self.lagrangian = self.objective - sum(_sum_over_rows(m * g) for m, g in pairs)
        self._dual: DerivedDual | None = None

    def __getstate__(self) -> dict[str, PrimalArguments]:
        return {"arguments": self.arguments}

    def __setstate__(self, state: dict[str, PrimalArguments]) -> None:
        ConvexProgram.__init__(self, *state["arguments"])

    def rewritten(self, expression: Expression) -> Expression:
        """
        Validate another expression in the same unknowns, and reformulate it like the primal.

        EXAMPLES::

            sage: from sage_svm.symbolic import *
            sage: c, R = var('c R')
            sage: ball = Primal(R^2, [dot(phi(i) - c, phi(i) - c) <= R^2], [R], [c])
            sage: ball.rewritten(0.5*R^2 - dot(c, phi(i)))
            1/2*R_squared - dot(c, phi(i))
        """
        expression = normalize_expression(expression)
        generated_names = {get_name(symbol) for symbol in (*self.multipliers, *self.residuals)}
        if names := collect_names([expression]) & generated_names:
            raise ValueError(f"the name {min(names)} is in use in the derivation; choose another")
        expressions = [*self.arguments.list_expressions(), expression]
        collect_names(expressions)
        expression = _substitute_squares(expression, self.squared)
        for radius in self.squared:
            if expression.has(radius):
                raise ValueError(f"{radius} can occur only as {radius}^2, unlike in {expression}")
        self._validator.check_expression(expression)
        self._validator.check_products(expression)
        check_consistent_notation(expressions)
        return expression

    def derived_dual(self) -> DerivedDual:
        """
        Return the dual as a :class:`~sage_svm.symbolic.duality.DerivedDual`, computed once.

        EXAMPLES::

            sage: from sage_svm.symbolic import *
            sage: t, C = var('t C')
            sage: dual = Primal(C*t^2, [t >= 3], scalars=[t]).derived_dual()
            sage: dual.value, dual.solved, dual.provisos
            (3*alpha - 1/4*alpha^2/C, [(t, 1/2*alpha/C)], [C])
        """
        if self._dual is None:
            dual = derive_dual(
                self.objective,
                self.constraints,
                self.multipliers,
                self.lagrangian,
                self.variables,
                self.algebra,
            )
            if self.vectors and not any(has_variable(c, *self.vectors) for c in self.constraints):
                is_linear = has_operator(self.objective, "phi", "x")
                dependence = "linear in" if is_linear else "independent of"
                raise ValueError(
                    f"the loss is {dependence} {self.vectors[0]}, so the dual has no multiplier "
                    f"for it. {PYTHON_MAX_HINT}"
                )
            self._dual = dual
        return self._dual


def _validate_arguments(
    objective: Expression,
    constraints: Constraints,
    scalars: Iterable[Expression],
    vectors: Iterable[Expression],
) -> PrimalArguments:
    """Validate the arguments of a primal; make numbers exact and name the multipliers."""
    scalars, vectors = _normalize_unknowns(scalars), _normalize_unknowns(vectors)
    check_unknowns(scalars, vectors)
    objective = normalize_expression(objective)
    if isinstance(constraints, (Expression, bool)):
        constraints = [constraints]
    raw_relations = constraints.values() if isinstance(constraints, Mapping) else constraints
    relations = [normalize_constraint(relation) for relation in raw_relations]
    expressions, unknowns = [objective, *relations], [*vectors, *scalars]

    used_names = collect_names([*expressions, *unknowns])
    validator = ExpressionValidator(scalars, vectors)
    for expression in expressions:
        validator.check_expression(expression)
    check_consistent_notation(expressions)
    if objective.is_relational():
        raise ValueError(f"the objective must be a number, unlike the relation {objective}")
    if is_per_row(objective):
        raise ValueError("the objective has a free index i; put its terms in Sum(...)")
    for relation in relations:
        if not has_variable(relation, *unknowns):
            raise ValueError(f"the constraint {relation} has no unknown; declare it in scalars")
    for unknown in unknowns:
        if not any(has_variable(expression, unknown) for expression in expressions):
            raise ValueError(
                f"the unknown {unknown} appears nowhere in the primal. {PYTHON_MAX_HINT}"
            )

    if isinstance(constraints, Mapping):
        names = list(constraints)
        check_multiplier_names(names, used_names)
    else:
        names = [allocate_name(MULTIPLIER_NAMES, used_names) for _ in relations]
    return PrimalArguments(objective, dict(zip(names, relations, strict=True)), scalars, vectors)


def _normalize_unknowns(declared: Iterable[Expression]) -> list[Expression]:
    if isinstance(declared, (Expression, str)) or not isinstance(declared, (Iterable, Sized)):
        declared = [declared]
    return [normalize_expression(u) if isinstance(u, (Expression, str)) else u for u in declared]


def _sum_over_rows(term: Expression) -> Expression:
    if not is_per_row(term):
        return term
    return -Sum(-term) if has_negative_coefficient(term) else Sum(term)


def _substitute_squares(
    expression: Expression, squared: dict[Expression, Expression]
) -> Expression:
    """Replace the square of each radius by its auxiliary variable."""
    return expression.subs({radius**2: square for radius, square in squared.items()})


def _replace_radii(
    primal: PrimalArguments, used_names: set[str]
) -> tuple[PrimalArguments, dict[Expression, Expression]]:
    """Return the primal with a variable for each squared radius, and those variables by radius."""
    squared = {}
    for radius in primal.scalars:
        if not (radius.is_symbol() and _is_radius(radius, primal)):
            continue
        name = f"{radius}{SQUARED_SUFFIX}"
        if name in used_names:
            raise ValueError(f"the name {name} is needed for {radius}^2, but is in use; rename it")
        squared[radius] = sage.SR.var(name, latex_name=f"{{{sage.latex(radius**2)}}}")
    constraints = {
        name: _substitute_squares(relation, squared)
        for name, relation in primal.constraints.items()
        if not any(_is_nonnegativity_constraint(radius, relation) for radius in squared)
    }
    objective = _substitute_squares(primal.objective, squared)
    scalars = [scalar.subs(squared) for scalar in primal.scalars]
    return PrimalArguments(objective, constraints, scalars, primal.vectors), squared


def _is_nonnegativity_constraint(radius: Expression, relation: Expression) -> bool:
    scale = to_constraint_function(relation) / radius
    return get_head(relation) != "eq" and scale.is_numeric() and scale.is_positive()


def _is_radius(scalar: Expression, primal: PrimalArguments) -> bool:
    """Return whether ``scalar`` occurs only squared, as an upper bound on a squared norm."""
    relations = primal.constraints.values()
    bounds = [r for r in relations if not _is_nonnegativity_constraint(scalar, r)]
    square = {scalar: sage.SR.symbol()}
    if any(_substitute_squares(e, square).has(scalar) for e in (primal.objective, *bounds)):
        return False
    for bound in bounds:
        products = (node for node in iter_subexpressions(bound) if get_head(node) == "dot")
        has_squared_norm = any(
            all(has_variable(side, *primal.vectors) for side in p.operands()) for p in products
        )
        if has_squared_norm and get_head(bound) != "eq" and bound.has(scalar):
            function = _substitute_squares(to_constraint_function(bound), square)
            slope = VectorAlgebra(primal.vectors).differentiate_by(function, square[scalar])
            if SignAnalyzer().find_signs(slope) == POSITIVE:
                return True
    return False


def _add_residual_variables(
    primal: PrimalArguments, used_names: set[str]
) -> tuple[PrimalArguments, list[Expression]]:
    """
    Introduce a variable for each squared term of the objective that contains an unknown vector.

    Return the new primal and those variables. The degree of ``primal`` must be at most 2.
    """
    residuals: dict[Expression, Expression] = {}  # by the expression that defines each

    def replace_squares(node: Expression) -> Expression:
        if not (get_head(node) and has_variable(node, *primal.vectors)):
            return node
        if get_head(node) != "pow":
            return node.operator()(*map(replace_squares, node.operands()))
        base = split_power(node)[0]
        indices = find_free_indices(base)
        if len(indices) > 1:
            raise ValueError(f"a squared residual can have one index, but {base} has more")
        index = indices[0] if indices else i
        base = _choose_residual_sign(swap_index(base, index), primal.vectors)
        if base not in residuals:
            name = allocate_name(RESIDUAL_NAMES, used_names)
            residuals[base] = family(name)(i) if indices else sage.SR.var(name)
        return swap_index(residuals[base], index) ** 2

    objective, constraints = replace_squares(primal.objective), dict(primal.constraints)
    for base, residual in residuals.items():
        # In both cases, stationarity gives the vector as +sum_i alpha_i phi(x_i).
        definition = residual == base if get_head(base) == "add" else base == residual
        constraints[allocate_name(MULTIPLIER_NAMES, used_names)] = definition
    scalars = [*primal.scalars, *residuals.values()]
    return PrimalArguments(objective, constraints, scalars, primal.vectors), [*residuals.values()]


def _choose_residual_sign(base: Expression, vectors: list[Expression]) -> Expression:
    """Choose the sign of ``base`` so that the residual is the target minus the prediction."""
    terms = get_operands(base.expand(), "add")
    is_subtracted = any(has_variable(t, *vectors) and has_negative_coefficient(t) for t in terms)
    return -base if get_head(base) == "add" and not is_subtracted else base


def __getattr__(name: str) -> object:
    """Resolve ``Primal``, which pickles of release 0.2.0 name in this module."""
    if name != "Primal":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name("sage_svm.symbolic:Primal")
