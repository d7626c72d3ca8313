"""The steps of a derivation, as objects that support printing, indexing and substitution."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import sage.all as sage
from sage.symbolic.expression import Expression

from sage_svm.symbolic.duality import DerivedDual
from sage_svm.symbolic.engine import ConvexProgram
from sage_svm.symbolic.expressions import (
    get_head,
    get_operands,
    has_negative_coefficient,
    has_variable,
    is_per_row,
)
from sage_svm.symbolic.printing import DEFAULT_STYLE, PrintStyle, format_formula
from sage_svm.utils.display import Displayable, Section, truncate_rows
from sage_svm.utils.formatting import Formula, Prose

if TYPE_CHECKING:
    from sage.matrix.matrix0 import Matrix
    from sage.modules.free_module_element import FreeModuleElement

    from sage_svm.utils.typing import Number

type Value = Expression | Number
type Substitution = Expression | list[Expression] | dict[Expression, Value]
type Matrices = tuple[Matrix | FreeModuleElement, ...]

FOR_ALL = Prose("for all ", Formula("i", "i"))
_TRUNCATION_NOTE = "Long sums and lists are cut short; whole() shows them in full."


@dataclass(frozen=True, eq=False)
class StepLine:
    """A labelled formula. If ``per_row`` is true, it applies to every i."""

    label: str | Formula
    expression: Expression
    per_row: bool = False


class Step(Displayable):
    """
    A titled list of formulas in Sage's symbolic ring, with a line of explanation.

    EXAMPLES::

        sage: from sage_svm import *
        sage: step = ClassificationProblem([[0], [2]], [-1, 1]).primal(written_out=True)
        sage: step.objective()
        1/2*w1^2 + xi1 + xi2
        sage: step.subs(w1=1, b=-1).constraints()
        [1 >= -xi1 + 1, 1 >= -xi2 + 1, xi1 >= 0, xi2 >= 0]
        sage: len(step), step[0] == step.objective()
        (5, 1/2*w1^2 + xi1 + xi2 == 1/2*w1^2 + xi1 + xi2)
    """

    def __init__(
        self,
        title: str,
        explanation: str,
        lines: Callable[[], list[StepLine]],
        style: PrintStyle = DEFAULT_STYLE,
    ) -> None:
        self.title, self.explanation = title, explanation
        self._build_lines, self._style = lines, style

    @cached_property
    def lines(self) -> list[StepLine]:
        """Return the labelled formulas."""
        return self._build_lines()

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Expression:
        return self.lines[index].expression

    def __iter__(self) -> Iterator[Expression]:
        return (line.expression for line in self.lines)

    def objective(self) -> Expression:
        """
        Return the function of the step: the objective, or the Lagrangian.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1])
            sage: P.dual(written_out=True).objective()
            -2*alpha2^2 + alpha1 + alpha2
        """
        for expression in self:
            if not expression.is_relational():
                return expression
        raise ValueError(f"the step '{self.title}' has only relations")

    def constraints(self) -> list[Expression]:
        """
        Return the step's equations and inequalities.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1])
            sage: P.primal().constraints()[-1]
            xi(i) >= 0
        """
        return [expression for expression in self if expression.is_relational()]

    def subs(self, *arguments: Substitution, **keywords: Value) -> Step:
        """
        Substitute into every formula, as Sage's ``subs`` does.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1])
            sage: P.dual().subs(C=5)[-1]
            alpha(i) <= 5
        """
        lines = [
            replace(line, expression=line.expression.subs(*arguments, **keywords))
            for line in self.lines
        ]
        return Step(self.title, self.explanation, lambda: lines, self._style)

    def whole(self) -> Step:
        """
        Return the step without truncation in print; the default up to ten rows.

        EXAMPLES::

            sage: from sage_svm import *
            sage: dual = ClassificationProblem(*blobs(12)).dual(written_out=True)
            sage: 'more terms' in str(dual), 'more terms' in str(dual.whole())
            (True, False)
        """
        style = replace(self._style, max_terms=None)
        return Step(self.title, self.explanation, lambda: self.lines, style)

    def _build_sections(self) -> list[Section]:
        rows: list[list[str | Formula]] = []
        groups: list[list[list[StepLine]]] = []  # one table of single-cell rows for each label
        for line in self.lines:
            if not groups or line.label:
                groups.append([])
            groups[-1].append([line])
        for group in groups:
            for entry, *_ in truncate_rows(group) if self._style.max_terms else group:
                if isinstance(entry, StepLine):
                    rows.append([entry.label, format_formula(entry.expression, self._style)])
                    rows[-1] += [FOR_ALL] if entry.per_row else []
                else:
                    rows.append(["", entry])
        note = _TRUNCATION_NOTE if self._style.max_terms else ""
        return [Section(self.title, self.explanation, rows, note=note)]


class Dual(Step):
    """The dual problem: a :class:`Step` that also provides its matrices."""

    def __init__(self, step: Step, matrices: Callable[[], Matrices]) -> None:
        super().__init__(step.title, step.explanation, lambda: step.lines, step._style)
        self._matrices = matrices

    def matrices(self) -> Matrices:
        r"""
        Return P, q, G, h, A, b: minimise `a^T P a / 2 + q^T a` with `G a \le h`, `A a = b`.

        For regression, `a` contains all the `\alpha_i` and then all the `\alpha^*_i`.

        EXAMPLES::

            sage: from sage_svm import *
            sage: problem = ClassificationProblem([[1], [2]], [-1, 1], C=1/2)
            sage: P, q, G, h, A, b = problem.dual().matrices()
            sage: P
            [ 1 -2]
            [-2  4]
            sage: q, h, A, b
            ((-1, -1), (0, 0, 1/2, 1/2), [-1  1], (0))
        """
        return self._matrices()


class Derivation(Displayable):
    """
    The steps from a primal to its dual and its KKT conditions.

    Steps are accessed by index or by the methods below. For a linear kernel the two duals are
    identical, and only the first is printed.

    EXAMPLES::

        sage: from sage_svm import *
        sage: D = ClassificationProblem([[0], [2]], [-1, 1]).derivation()
        sage: [step.title for step in D]
        ['Primal', 'Lagrangian', 'Stationarity', 'Elimination', 'Dual',
         'Dual with the kernel', 'KKT conditions']
        sage: D.elimination()[0]
        w == sum(alpha(i)*x(i)*y(i), i, 1, n)
    """

    def __init__(self, steps: list[Step], has_one_dual: bool = False) -> None:
        self._steps, self._has_one_dual = steps, has_one_dual

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Step:
        return self._steps[index]

    def __iter__(self) -> Iterator[Step]:
        return iter(self._steps)

    def primal(self) -> Step:
        """
        Return the primal problem.

        EXAMPLES::

            sage: from sage_svm import *
            sage: D = ClassificationProblem([[0], [2]], [-1, 1], C=oo).derivation(written_out=True)
            sage: D.primal().objective()
            1/2*w1^2
        """
        return self[0]

    def lagrangian(self) -> Step:
        """
        Return the Lagrangian.

        EXAMPLES::

            sage: from sage_svm import *
            sage: D = ClassificationProblem([[0], [2]], [-1, 1], C=oo).derivation(written_out=True)
            sage: D.lagrangian().objective().coefficient(var('alpha1'))
            b + 1
        """
        return self[1]

    def stationarity(self) -> Step:
        """
        Return the equations that make the Lagrangian stationary.

        EXAMPLES::

            sage: from sage_svm import *
            sage: D = ClassificationProblem([[0], [2]], [-1, 1], C=oo).derivation(written_out=True)
            sage: list(D.stationarity())
            [-2*alpha2 + w1 == 0, alpha1 - alpha2 == 0]
        """
        return self[2]

    def elimination(self) -> Step:
        """
        Return the stationarity equations, solved for primal variables or multipliers.

        EXAMPLES::

            sage: from sage_svm import *
            sage: D = ClassificationProblem([[0], [2]], [-1, 1], C=oo).derivation(written_out=True)
            sage: D.elimination()[0]
            w1 == 2*alpha2
        """
        return self[3]

    def dual(self, kernel: bool = True) -> Step:
        """
        Return the dual, with K or (if ``kernel`` is false) with inner products.

        EXAMPLES::

            sage: from sage_svm import *
            sage: D = ClassificationProblem([[0], [2]], [-1, 1], C=oo).derivation(written_out=True)
            sage: D.dual().objective()
            -2*alpha2^2 + alpha1 + alpha2
        """
        return self[5 if kernel else 4]

    def kkt_conditions(self) -> Step:
        """
        Return the Karush-Kuhn-Tucker optimality conditions.

        EXAMPLES::

            sage: from sage_svm import *
            sage: D = ClassificationProblem([[0], [2]], [-1, 1], C=oo).derivation(written_out=True)
            sage: all(D.kkt_conditions().subs(w1=1, b=-1, alpha1=1/2, alpha2=1/2))
            True
        """
        return self[6]

    def subs(self, *arguments: Substitution, **keywords: Value) -> Derivation:
        """
        Substitute into every step.

        EXAMPLES::

            sage: from sage_svm import *
            sage: D = ClassificationProblem([[0], [2]], [-1, 1], C=oo).derivation(written_out=True)
            sage: D.subs(w1=1).primal().objective()
            1/2
        """
        steps = [step.subs(*arguments, **keywords) for step in self._steps]
        return Derivation(steps, self._has_one_dual)

    def whole(self) -> Derivation:
        """
        Return the derivation without truncation in print; the default up to ten rows.

        EXAMPLES::

            sage: from sage_svm import *
            sage: D = ClassificationProblem(*blobs(12)).derivation(written_out=True)
            sage: 'more terms' in str(D), 'more terms' in str(D.whole())
            (True, False)
        """
        return Derivation([step.whole() for step in self._steps], self._has_one_dual)

    def _build_sections(self) -> list[Section]:
        steps = [step for step in self._steps if not (self._has_one_dual and step is self.dual())]
        *others, last = (section for step in steps for section in step._build_sections())
        return [*(replace(section, note="") for section in others), last]


_L, _K = Formula("L", "L"), Formula("K", "K")


def build_derivation(primal: ConvexProgram, has_one_dual: bool = False) -> Derivation:
    """Return the seven steps from a primal to its KKT conditions."""
    algebra, dual = primal.algebra, primal.derived_dual()
    stationarity = [algebra.differentiate_by(primal.lagrangian, v) == 0 for v in primal.variables]
    derivatives = [
        StepLine(_format_partial_derivative(variable), equation, is_per_row(equation))
        for variable, equation in zip(primal.variables, stationarity, strict=True)
    ]
    eliminated = [variable == expression for variable, expression in dual.solved]
    equations = [d == 0 for _, d in dual.equations if not d.is_trivial_zero()]
    eliminated += [_arrange_sides(equation, primal) for equation in equations]
    constraints = [_arrange_sides(derivative == 0, primal) for _, derivative in dual.equalities]
    constraints += [_arrange_sides(bound >= 0, primal) for bound in dual.inequalities]
    kernel_constraints = [
        r.operator()(*(algebra.expand_sums(side, use_kernel=True) for side in r.operands()))
        for r in constraints
    ]
    proviso = domain_note = ""
    if dual.unsettled:
        proviso = Prose(" This assumes ", _format_positivity(dual.unsettled), ".")
    if dual.domain:
        domain_note = Prose(" The formula holds where ", _format_positivity(dual.domain), ".")
    elimination_text = (
        "Each equation gives a primal variable or, where ",
        _L,
        " is linear in it, constrains the multipliers.",
    )
    slack_text = "A multiplier that only takes up slack in an equation becomes a bound."
    steps = [
        (
            "Primal",
            _describe_unknowns(primal),
            _list_program("minimise", primal.objective, primal.constraints),
        ),
        (
            "Lagrangian",
            "Each constraint gets a multiplier, which for an inequality is not negative.",
            [StepLine(Formula("L =", "L ="), primal.lagrangian)],
        ),
        (
            "Stationarity",
            Prose("Where ", _L, " is least, its derivative in each primal variable is zero."),
            derivatives,
        ),
        ("Elimination", Prose(*elimination_text, proviso), _label_lines("", eliminated)),
        (
            "Dual",
            Prose("What is left of ", _L, " is maximised. ", slack_text, proviso, domain_note),
            _list_program("maximise", dual.value_in_features, constraints),
        ),
        (
            "Dual with the kernel",
            Prose(_describe_kernel(primal, dual), proviso, domain_note),
            _list_program("maximise", dual.value, kernel_constraints),
        ),
        ("KKT conditions", _describe_optimality(dual), _list_kkt_conditions(primal, stationarity)),
    ]
    return Derivation([Step(title, text, lines.copy) for title, text, lines in steps], has_one_dual)


def _list_program(sense: str, objective: Expression, relations: list[Expression]) -> list[StepLine]:
    return [StepLine(sense, objective), *_label_lines("subject to", relations)]


def _list_kkt_conditions(primal: ConvexProgram, stationarity: list[Expression]) -> list[StepLine]:
    triples = zip(primal.multipliers, primal.constraint_functions, primal.constraints, strict=True)
    inequalities = [(m, g) for m, g, relation in triples if get_head(relation) != "eq"]
    return [
        *_label_lines("stationarity", stationarity),
        *_label_lines("primal feasibility", primal.constraints),
        *_label_lines("dual feasibility", [m >= 0 for m, _ in inequalities]),
        *_label_lines("complementary slackness", [m * g == 0 for m, g in inequalities]),
    ]


def _describe_unknowns(primal: ConvexProgram) -> str:
    names = Prose.join_parts(", ", map(format_formula, primal.variables))
    sentences = [Prose("The unknowns are ", names, ".")]
    for residual in map(format_formula, primal.residuals):
        sentences.append(Prose("A constraint names the squared residual ", residual, "."))
    for radius in primal.squared:
        symbol = sage.SR.var(str(radius))
        remark = (
            ", which is taken as an unknown of either sign; "
            "an optimum at which it is not negative solves the problem as stated."
        )
        square = format_formula(symbol**2)
        sentences.append(Prose(format_formula(symbol), " occurs only as ", square, remark))
    return Prose.join_parts(" ", sentences)


def _describe_kernel(primal: ConvexProgram, dual: DerivedDual) -> str:
    if any(primal.algebra.is_vector(variable) for variable, _ in dual.equalities):
        suffix = " stands in for inner products of rows, but an equation of vectors remains."
        return Prose("A kernel ", _K, suffix)
    prefix = "The rows appear only through inner products, so a kernel "
    return Prose(prefix, _K, " can stand in for them.")


def _describe_optimality(dual: DerivedDual) -> str:
    slater = (
        "They are also necessary if some feasible point satisfies every curved constraint "
        "strictly (Slater's condition)."
    )
    if not dual.unsettled:
        if dual.curved:
            return f"A point is optimal if all of these hold. {slater}"
        return "A point is optimal if and only if all of these hold."
    proviso = Prose("Provided that ", _format_positivity(dual.unsettled))
    if dual.curved:
        return Prose(proviso, f", a point is optimal if all of these hold. {slater}")
    return Prose(
        proviso, ", these conditions are necessary and sufficient for a point to be optimal."
    )


def _format_positivity(expressions: list[Expression]) -> str:
    above_zero = Formula(" > 0", " {}> 0")
    conditions = (
        Prose(format_formula(e), above_zero, Prose(" ", FOR_ALL) if is_per_row(e) else "")
        for e in expressions
    )
    return Prose.join_parts(" and ", conditions)


def _arrange_sides(relation: Expression, primal: ConvexProgram) -> Expression:
    """Rewrite g == 0 or g >= 0 with only the multipliers on the left, not all of them negated."""
    function, compare = relation.lhs(), relation.operator()
    terms = [t for t in get_operands(function, "add") if has_variable(t, *primal.multipliers)]
    left = sum(terms, sage.SR(0))
    right = left - function
    if terms and all(map(has_negative_coefficient, terms)):
        return (operator.le if compare is operator.ge else compare)(-left, -right)
    return compare(left, right)


def _label_lines(label: str, relations: Sequence[Expression]) -> list[StepLine]:
    return [
        StepLine("" if k else label, relation, is_per_row(relation))
        for k, relation in enumerate(relations)
    ]


def _format_partial_derivative(variable: Expression) -> Formula:
    name = format_formula(variable)
    return Formula(f"dL/d{name.text}:", rf"\frac{{\partial L}}{{\partial {name.latex}}}:")
