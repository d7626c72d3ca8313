"""Solutions that are piecewise functions of a parameter, such as a symbol in the data."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import sage.all as sage
from sage.modules.free_module_element import FreeModuleElement
from sage.structure.element import RingElement
from sage.symbolic.expression import Expression

from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.io.scalars import validate_choice, validate_number
from sage_svm.kernels.symbolic_ring import to_symbolic
from sage_svm.models.base import Model
from sage_svm.utils.display import Displayable, Section, format_count, truncate_rows
from sage_svm.utils.formatting import MAX_DISPLAYED_ROWS, Formula, Prose
from sage_svm.utils.progress import track_progress
from sage_svm.utils.typing import Number
from sage_svm.verification.arithmetic import AlgebraicArithmetic, RationalArithmetic
from sage_svm.verification.critical_regions import (
    CriticalRegion,
    CriticalRegionSolver,
    RegionOptimum,
)
from sage_svm.verification.parametric_fields import (
    ParameterRange,
    RationalFunctionField,
    evaluate_rational_function,
)

if TYPE_CHECKING:
    from sage.plot.graphics import Graphics

type QuantityGetter = Callable[[RegionOptimum], Sequence[RingElement]]
type Cases = list[tuple[sage.RealSet, Expression]]
"""The intervals of a piecewise function, each with its formula."""

_QUANTITY_GETTERS: dict[str, QuantityGetter] = {
    "weights": lambda optimum: optimum.weights,
    "multipliers": lambda optimum: optimum.multipliers,
    "bias": lambda optimum: [optimum.bias],
    "objective": lambda optimum: [optimum.objective],
    # At w = 0 the margin is infinite, and its formula may change sign.
    "margin": lambda o: [o.square, o.margin_value, o.square.parent()(o.square == 0)],
}


class Piece:
    """The solution on one interval of a parameter, as formulas in that parameter."""

    _spec: ProblemSpec

    def _get_formulas(self, quantity: str) -> list[Expression]:
        """Return the entries of ``quantity``, such as ``'weights'`` or ``'bias'``."""
        raise NotImplementedError

    def _get_table_row(self) -> list[object]:
        """Return this piece's row in the table of its solution."""
        raise NotImplementedError

    def weights(self) -> FreeModuleElement:
        """
        Return w, for a linear kernel.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).path().pieces()[0].weights()
            (2*C)
            sage: h = var('h')
            sage: P = ClassificationProblem([[1], [h]], [-1, 1], C=oo)
            sage: P.solve_for(h, 2, 3).pieces()[0].weights()
            (2/(h - 1))
        """
        require_linear_kernel(self._spec)
        return sage.vector(sage.SR, self._get_formulas("weights"))

    def bias(self) -> Expression:
        """
        Return b.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).path().pieces()[0].bias()
            -2*C
            sage: h = var('h')
            sage: P = ClassificationProblem([[1], [h]], [-1, 1], C=oo)
            sage: P.solve_for(h, 2, 3).pieces()[0].bias()
            -(h + 1)/(h - 1)
        """
        return self._get_formulas("bias")[0]


class PiecewiseSolution[PieceType: Piece](Displayable):
    """
    The solution of a problem as a piecewise function of one parameter.

    Calling it with a value of the parameter returns the model at that value. It prints as a table
    of its pieces.
    """

    _spec: ProblemSpec
    _symbol: Expression

    def __call__(self, value: Number, /) -> Model:
        raise NotImplementedError

    def pieces(self) -> list[PieceType]:
        """Return the pieces, in increasing order of the parameter."""
        raise NotImplementedError

    def breakpoints(self) -> list[RingElement]:
        """Return the values of the parameter at which the formulas change."""
        raise NotImplementedError

    def _iter_cases(self, quantity: str) -> Iterator[Cases]:
        """Yield the cases of each entry of ``quantity``, with equal adjacent formulas merged."""
        raise NotImplementedError

    @track_progress("building piecewise functions")
    def _build_functions(self, quantity: str) -> list[Expression]:
        return [sage.piecewise(cases, var=self._symbol) for cases in self._iter_cases(quantity)]

    def weights(self) -> list[Expression]:
        """
        Return each weight as a piecewise function, for a linear kernel.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).path().weights()
            [piecewise(C|-->2*C on (0, 1/2], C|-->1 on (1/2, +oo); C)]
            sage: h = var('h')
            sage: ClassificationProblem([[0], [h], [2]], [0, 1, 1], C=oo).solve_for(h).weights()
            [piecewise(h|-->2/h on (0, 2], h|-->1 on (2, +oo); h)]
        """
        require_linear_kernel(self._spec)
        return self._build_functions("weights")

    def bias(self) -> Expression:
        """
        Return b as a piecewise function.

        Where b is not unique, the result of ``solve_for`` has the midpoint of its interval.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).path().bias()(C=1/8)
            -1/4
            sage: h = var('h')
            sage: ClassificationProblem([[0], [h]], [0, 1], C=oo).solve_for(h, 1, 2).bias()
            piecewise(h|-->-1 on [1, 2]; h)
        """
        return self._build_functions("bias")[0]

    def multipliers(self) -> list[Expression]:
        """
        Return each row's multiplier as a piecewise function: of one optimum, if there are several.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).path().multipliers()[0]
            piecewise(C|-->C on (0, 1/2], C|-->1/2 on (1/2, +oo); C)
            sage: h = var('h')
            sage: P = ClassificationProblem([[0], [h]], [0, 1], C=oo)
            sage: P.solve_for(h, 1, 2).multipliers()[0]
            piecewise(h|-->2/h^2 on [1, 2]; h)
        """
        return self._build_functions("multipliers")

    def _tabulate_pieces(
        self, heading: str, domain: str, column_names: list[str], is_truncated: bool = False
    ) -> Section:
        """Return the table of the pieces. ``is_truncated`` is true if its cells omit entries."""
        pieces = self.pieces()
        max_rows = len(pieces) if len(self._spec) <= MAX_DISPLAYED_ROWS else MAX_DISPLAYED_ROWS
        rows = truncate_rows(pieces, max_rows, lambda piece: piece._get_table_row())
        prose = Prose(format_count(len(pieces), "piece"), ", ", domain, ".")
        note = "pieces() has them all." if is_truncated or len(pieces) > max_rows else ""
        return Section(heading, prose, [column_names, *rows], header=True, note=note)


class SymbolicPiece(Piece, Displayable):
    """
    An interval of the symbol on which the decision function has one formula, or none exists.

    EXAMPLES::

        sage: from sage_svm import *
        sage: h = var('h')
        sage: piece = ClassificationProblem([[0], [h]], [-1, 1], C=oo).solve_for(h, 0).pieces()[1]
        sage: piece.domain(), piece.weights(), piece.bias(), piece.margin()
        ((0, +oo), (2/h), -1, 1/2*h)
    """

    def __init__(
        self,
        spec: ProblemSpec,
        field: RationalFunctionField,
        span: ParameterRange,
        region: CriticalRegion,
    ) -> None:
        self._spec, self._field, self._span, self._region = spec, field, span, region

    def domain(self) -> sage.RealSet:
        """
        Return the values of the symbol.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: solution = ClassificationProblem([[0], [h]], [-1, 1], C=oo).solve_for(h)
            sage: [piece.domain() for piece in solution.pieces()]
            [(-oo, 0), {0}, (0, +oo)]
        """
        return self._span.to_real_set()

    def has_solution(self) -> bool:
        """
        Return whether the problem has a solution on this interval.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: solution = ClassificationProblem([[0], [h]], [-1, 1], C=oo).solve_for(h)
            sage: [piece.has_solution() for piece in solution.pieces()]
            [True, False, True]
        """
        return self._region.optimum is not None

    @property
    def _optimum(self) -> RegionOptimum:
        if self._region.optimum is None:
            raise ValueError(f"{self._region.failure_reason} for {self._format_condition().text}")
        return self._region.optimum

    def _format_condition(self) -> Formula:
        return self._span.format_condition(self._field.symbol)

    def _to_expression(self, value: RingElement) -> Expression:
        return to_symbolic(value) if self._span.is_point else self._field.to_sage(value)

    def _get_formulas(self, quantity: str) -> list[Expression]:
        return [*map(self._to_expression, _QUANTITY_GETTERS[quantity](self._optimum))]

    def margin(self) -> Expression:
        """
        Return the distance from the boundary to either margin.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: P = ClassificationProblem([[1], [h]], [-1, 1], C=oo)
            sage: P.solve_for(h, 2, 3).pieces()[0].margin()
            1/2*h - 1/2
        """
        if not self._spec.formulation.has_margin:
            raise ValueError("this formulation has no margin that all its rows share")
        return _divide_by_root(self._optimum.margin_value, self._optimum.square, self._region.span)

    def _get_table_row(self) -> list[object]:
        if not self.has_solution():
            return [self._format_condition(), self._region.failure_reason]
        getters = {"w": self.weights, "b": self.bias, "margin": self.margin}
        return [self._format_condition(), *(getters[n]() for n in _get_column_names(self._spec))]

    def _build_sections(self) -> list[Section]:
        condition, *values = self._get_table_row()
        if not self.has_solution():
            return [Section(Prose("For ", condition, " ", *values))]
        rows = [*zip(_get_column_names(self._spec), values, strict=True)]
        return [Section(Prose("For ", condition), rows=rows)]


class ParametricSolution(PiecewiseSolution[SymbolicPiece]):
    """
    The exact solution as a piecewise function of a symbol in the data.

    Calling it with a value gives the model there.

    EXAMPLES::

        sage: from sage_svm import *
        sage: h = var('h')
        sage: P = ClassificationProblem([(0, 0), (2, 2), (h, 1), (0, 3)], [-1, -1, 1, 1], C=oo)
        sage: solution = P.solve_for(h, 0, 6)
        sage: solution(1/2).margin()
        1/8*sqrt(2)
        sage: solution(2)
        Traceback (most recent call last):
        ...
        NotSeparableError: no hard margin exists: ...
    """

    def __init__(
        self,
        spec: ProblemSpec,
        symbol: Expression,
        span: ParameterRange,
        solve: Callable[[Number], Model],
    ) -> None:
        self._spec, self._symbol, self._span, self._solve = spec, symbol, span, solve
        self._field = RationalFunctionField(symbol)
        self._regions = CriticalRegionSolver(spec, symbol).find_regions(span)

    def __call__(self, value: Number) -> Model:
        name = str(self._symbol)
        if AlgebraicArithmetic([]).lift(validate_number(name, value)) not in self._span:
            raise ValueError(f"{name} = {value} is outside this solution, which is {self._domain}")
        return self._solve(value)

    @property
    def _domain(self) -> Prose:
        return Prose("for ", self._span.format_condition(self._symbol))

    def _merge_regions(self, get_quantities: QuantityGetter) -> list[SymbolicPiece]:
        """Return a piece for each run of regions on which the quantities have equal formulas."""
        runs = [(self._regions[0].span, self._regions[0])]
        for region in self._regions[1:]:
            span, representative = runs[-1]
            if _can_merge(representative, region, get_quantities):
                representative = region if representative.span.is_point else representative
                runs[-1] = span.extend_through(region.span), representative
            else:
                runs.append((region.span, region))
        return [SymbolicPiece(self._spec, self._field, *run) for run in runs]

    def pieces(self) -> list[SymbolicPiece]:
        """
        Return the ranges on which the decision function has one formula, or none, in order.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: P = ClassificationProblem([[0], [h], [2]], [-1, 1, 1], C=oo)
            sage: [piece.domain() for piece in P.solve_for(h).pieces()]
            [(-oo, 0], (0, 2], (2, +oo)]
        """

        def get_quantities(optimum: RegionOptimum) -> list[RingElement]:
            margin = _QUANTITY_GETTERS["margin"](optimum) if _is_classifier(self._spec) else []
            return [*optimum.sums, optimum.bias, optimum.square, optimum.margin_value, *margin]

        return self._merge_regions(get_quantities)

    def breakpoints(self) -> list[RingElement]:
        """
        Return the values, in ``QQ`` or ``AA``, at which one piece ends and another starts.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: ClassificationProblem([[0], [h]], [-1, 1], C=1).solve_for(h, 0).breakpoints()
            [0, 1.414213562373095?]
        """
        return [t for t, _ in itertools.groupby(piece._span.left for piece in self.pieces()[1:])]

    def no_margin(self) -> sage.RealSet:
        """
        Return the values at which there is no model.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: P = ClassificationProblem([(0, 0), (2, 2), (h, 1), (0, 3)], [0, 0, 1, 1], C=oo)
            sage: P.solve_for(h).no_margin()
            [1, 4]
        """
        return sage.RealSet(*(p.domain() for p in self.pieces() if not p.has_solution()))

    def _iter_cases(self, quantity: str) -> Iterator[Cases]:
        if all(region.optimum is None for region in self._regions):
            raise ValueError(f"no margin exists {self._domain}")
        get_entries = _QUANTITY_GETTERS[quantity]
        if quantity == "margin":
            pieces = self._merge_regions(get_entries)
            yield [(p.domain(), p.margin()) for p in pieces if p.has_solution()]
            return
        entry_counts = {"weights": self._spec.feature_count, "multipliers": len(self._spec)}
        for index in range(entry_counts.get(quantity, 1)):
            pieces = self._merge_regions(lambda o: [get_entries(o)[index]])  # noqa: B023
            yield [
                (piece.domain(), piece._to_expression(get_entries(piece._optimum)[index]))
                for piece in pieces
                if piece.has_solution()
            ]

    def margin(self) -> Expression:
        """
        Return the margin as a piecewise function, which is undefined where there is none.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: P = ClassificationProblem([(0, 0), (2, 2), (h, 1), (0, 3)], [0, 0, 1, 1], C=oo)
            sage: P.solve_for(h, 0, 4).margin()
            piecewise(h|-->-1/4*sqrt(2)*(h - 1) on [0, 1); h)
        """
        return self._build_functions("margin")[0]

    def objective(self) -> Expression:
        """
        Return the optimal primal objective as a piecewise function.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: ClassificationProblem([[0], [h]], [0, 1], C=oo).solve_for(h, 1, 2).objective()
            piecewise(h|-->2/h^2 on [1, 2]; h)
        """
        return self._build_functions("objective")[0]

    @track_progress("drawing")
    def plot(self, what: str | None = None, **options: object) -> Graphics:
        """
        Draw the ``'margin'``, ``'weights'`` with b, ``'multipliers'`` or ``'objective'``.

        The ranges with no model are shaded. ``xmin`` and ``xmax`` choose the part that is drawn.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: P = ClassificationProblem([(0, 0), (2, 2), (h, 1), (0, 3)], [0, 0, 1, 1], C=oo)
            sage: P.solve_for(h, 0, 6).plot()
            Graphics object consisting of ... graphics primitives
        """
        from sage_svm.plotting.curves import get_weight_labels, plot_piecewise_functions

        what = what or ("margin" if _is_classifier(self._spec) else "objective")
        validate_choice("what", what, ("margin", "weights", "multipliers", "objective"))
        if what == "weights":
            labels = get_weight_labels(self._spec.points.names, self._spec.feature_count)
            functions = dict(zip(labels, [*self.weights(), self.bias()], strict=True))
        elif what == "multipliers":
            functions = {f"row {row}": alpha for row, alpha in enumerate(self.multipliers())}
        else:
            functions = {what: self._build_functions(what)[0]}
        endpoints = [self._span.left, *self.breakpoints(), self._span.right]
        return plot_piecewise_functions(
            functions, self._symbol, endpoints, self.no_margin(), what, options
        )

    def _build_sections(self) -> list[Section]:
        heading = f"Exact solution of {self._spec.metadata.description()}"
        column_names = ["for", *_get_column_names(self._spec)]
        return [self._tabulate_pieces(heading, self._domain, column_names)]


def require_linear_kernel(spec: ProblemSpec) -> None:
    """Raise ``ValueError`` unless the kernel of ``spec`` is linear."""
    if not spec.kernel.is_linear:
        raise ValueError("only a linear kernel has weights; see multipliers()")


def _is_classifier(spec: ProblemSpec) -> bool:
    return spec.formulation.family == "classification"


def _get_column_names(spec: ProblemSpec) -> list[str]:
    weights = ["w"] if spec.kernel.is_linear else []
    return [*weights, "b", *(["margin"] if _is_classifier(spec) else [])]


def _divide_by_root(level: RingElement, square: RingElement, span: ParameterRange) -> Expression:
    """Return ``level / sqrt(square)``, extracting square factors by their signs on ``span``."""
    if square == 0:
        return sage.SR(sage.oo)
    if square.parent() is sage.AA:
        return to_symbolic(level / square.sqrt())
    if square.parent() is sage.QQ:
        return sage.SR(level * RationalArithmetic().compute_sqrt(1 / square))
    constant, outside, inside = 1 / square, level, sage.SR(1)
    for factor, power in constant.factor():
        sign = -1 if factor(span.get_sample_point()) < 0 else 1
        integer_factor = factor * factor.denominator() * sign
        half = int(power / 2)
        constant, outside = constant / integer_factor**power, outside * integer_factor**half
        inside *= sage.SR(integer_factor).sqrt() ** (power - 2 * half)
    outside = sage.SR(outside)
    outside = outside.factor() if outside.variables() else outside
    return RationalArithmetic().compute_sqrt(sage.QQ(constant)) * outside * inside


def _can_merge(
    first: CriticalRegion, second: CriticalRegion, get_quantities: QuantityGetter
) -> bool:
    """Return whether the quantities have the same formulas on ``first`` and ``second``."""
    if first.optimum is None or second.optimum is None:
        return first.optimum is second.optimum and first.failure_reason == second.failure_reason
    if first.span.is_point:
        first, second = second, first
    assert first.optimum and second.optimum
    pairs = zip(get_quantities(first.optimum), get_quantities(second.optimum), strict=True)
    if not second.span.is_point:
        return all(a == b for a, b in pairs)
    t = second.span.left
    return all(evaluate_rational_function(f, t) == value for f, value in pairs)
