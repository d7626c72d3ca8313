"""Models with one decision function, and that function as a symbolic expression."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import sage.all as sage
from sage.modules.free_module_element import FreeModuleElement
from sage.rings.real_arb import RealBall
from sage.symbolic.expression import Expression

from sage_svm import limits
from sage_svm.formulations.base import Formulation
from sage_svm.formulations.user_defined import UserDefinedFormulation
from sage_svm.io.containers import to_dense
from sage_svm.io.scalars import is_infinite, to_exact, validate_integer
from sage_svm.kernels.extended import ExtendedFunction
from sage_svm.kernels.symbolic_ring import (
    SYMBOLIC_LIBRARY,
    make_feature_symbols,
    sum_pairwise,
    to_symbolic,
)
from sage_svm.models.base import Model
from sage_svm.models.functions import FittedSubproblem, SubproblemOptimum
from sage_svm.models.reports import MarginStatus, RowTable, format_weights
from sage_svm.utils.display import Section
from sage_svm.utils.formatting import MAX_DISPLAYED_ROWS, Formula, get_max_displayed_entries
from sage_svm.utils.progress import track_progress
from sage_svm.utils.typing import Interval, Scalar
from sage_svm.verification.exact_solver import has_unique_multipliers

if TYPE_CHECKING:
    from sage_svm.plotting.view import FunctionPlotData

_GREEK_LABELS = {name: Formula(name, f"\\{name}") for name in ("epsilon", "rho")}


class SingleModel(Model):
    r"""A model of the form `f(x) = \sum_i \beta_i K(x_i, x) + b`."""

    @property
    def _function(self) -> FittedSubproblem:
        return self._functions[0]

    def _get_optimum(self, operation: str) -> SubproblemOptimum:
        return self._get_optima(operation)[0]

    def _to_sage(self, value: Scalar) -> Scalar:
        return self._function.arithmetic.to_sage(value)

    def _require_formulation[F: Formulation](self, cls: type[F], method: str, source: str) -> F:
        """Return the formulation if it is the ``cls`` of ``source``, which ``method`` needs."""
        formulation = self._function.formulation
        if not isinstance(formulation, cls):
            raise AttributeError(
                f"{type(self).__name__!r} object has no attribute {method!r}; "
                f"it belongs to the models of {source}"
            )
        return formulation

    def unknowns(self) -> dict[str, Scalar]:
        """
        Return the optimal values of a user-defined primal's scalar variables, by name.

        EXAMPLES::

            sage: from sage_svm.symbolic import *
            sage: c, R = var('c R'); distance = dot(x(i) - c, x(i) - c)
            sage: ball = Primal(R^2, [distance <= R^2], scalars=[R], vectors=[c])
            sage: ball.problem([[1], [7]], decision=R^2 - distance).solve(exact=True).unknowns()
            {'R^2': 9}
        """
        formulation = self._require_formulation(
            UserDefinedFormulation, "unknowns", "Primal.problem()"
        )
        function, lift = self._function, self._function.arithmetic.lift
        sums = lift(function.coefficient_sum), lift(function.squared_norm)
        values = formulation.compute_unknowns(function.equality_multipliers, *sums)
        return {name: self._to_sage(value) for name, value in values.items()}

    def multipliers(self) -> FreeModuleElement:
        r"""
        Return one multiplier per row: `\alpha_i`, or for regression `\alpha_i - \alpha^*_i`.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [2], [4]], [-1, 1, -1, 1])
            sage: P.solve(exact=True).multipliers()
            (3/8, 1, 1, 3/8)
        """
        solution = self._get_optimum("multipliers()").solution
        values = np.zeros(self._metadata.row_count, solution.z.dtype)
        values[solution.rows] = solution.subproblem.compute_multipliers(solution.z)
        return self._function.arithmetic.to_sage_vector(values)

    def slacks(self) -> FreeModuleElement:
        r"""
        Return each row's constraint violation: `\xi_i`, or its distance from the tube.

        For least squares it is the absolute residual.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [2], [4]], [-1, 1, -1, 1])
            sage: P.solve(exact=True).slacks()
            (0, 3/2, 1, 0)
        """
        optimum = self._get_optimum("slacks()")
        values = np.zeros(self._metadata.row_count, optimum.solution.z.dtype)
        values[optimum.solution.rows] = MarginStatus(optimum).slacks
        return self._function.arithmetic.to_sage_vector(values)

    def table(self, start: int = 0) -> RowTable:
        """
        Return a table of the training rows. With ``start=1``, row 1 is that of ``alpha1``.

        In floating point, a row is on the margin if it is within about 1e-7 of it.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [2], [4], [6]], [-1, 1, -1, 1, 1])
            sage: P.solve(exact=True).table()
              row  x  y   alpha  f(x)  slack  role
              0    0  -1  3/8    -1    0      support vector, on the margin
              1    1  1   1      -1/2  3/2    support vector, on the wrong side
              2    2  -1  1      0     1      support vector, on the boundary
              3    4  1   3/8    1     0      support vector, on the margin
              4    6  1   0      2     0      outside the margin
        """
        optimum, start = self._get_optimum("table()"), validate_integer("start", start, 0)
        return RowTable(optimum, MarginStatus(optimum), range(optimum.row_count), start)

    def _build_sections(self) -> list[Section]:
        is_small = self._has_training_data and self._function.row_count <= MAX_DISPLAYED_ROWS
        table = [replace(self.table().build_section(), heading="Training rows")] if is_small else []
        return super()._build_sections() + table

    def bounded_support(self) -> list[int]:
        """
        Return the support vectors whose multipliers are at their upper bounds.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [2], [4]], [-1, 1, -1, 1])
            sage: P.solve().bounded_support()
            [1, 2]
        """
        optimum = self._get_optimum("bounded_support()")
        support = optimum.solution.support
        return optimum.solution.rows[support[optimum.get_bounded_mask()[support]]].tolist()

    def weights(self) -> FreeModuleElement | dict[Expression, Scalar]:
        """
        Return w: a vector for a linear kernel, and a dictionary by monomial for a polynomial one.

        With ``scale=``, it applies to scaled rows.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo)
            sage: P.solve(exact=True).weights()
            (2/5, 4/5)
            sage: XOR = [(-1, -1), (-1, 1), (1, -1), (1, 1)], [-1, 1, 1, -1]
            sage: P = ClassificationProblem(*XOR, kernel=PolynomialKernel(2))
            sage: P.solve(exact=True).weights()
            {x1*x2: -1}
        """
        kernel = self._metadata.kernel
        if not kernel.is_linear and kernel.dimension(self._metadata.feature_count) < np.inf:
            return _compute_monomial_weights(self._function)
        return self._function.arithmetic.to_sage_vector(self._function.weights())

    def variables(self) -> list[Expression]:
        """
        Return the symbol that stands for each feature in :meth:`expression` and :meth:`weights`.

        It is the feature's name in letters, digits and underscores, with its column's number if
        that is needed to tell it apart. Features without names are x1, x2, and so on.

        EXAMPLES::

            sage: from sage_svm import *
            sage: import pandas
            sage: X = pandas.DataFrame({'age': [20r, 60r], 'dose (mg)': [5r, 1r]})
            sage: ClassificationProblem(X, [0, 1]).solve().variables()
            [age, dose_mg]
        """
        limits.EXPRESSION.check(self._metadata.feature_count)
        return make_feature_symbols(self._metadata.feature_count, self._metadata.names)

    def bias(self) -> Scalar:
        """
        Return b: the midpoint of :meth:`bias_interval`, or its only finite endpoint.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [1]], [-1, 1], C=1/2).solve(exact=True).bias()
            -1/4
        """
        return self._to_sage(self._function.bias)

    def bias_interval(self) -> Interval:
        """
        Return the least and the greatest optimal b.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1]], [-1, 1], C=1/2)
            sage: P.solve(exact=True).bias_interval()
            (-1, 1/2)
        """
        function, lift = self._function, self._function.arithmetic.lift
        compute_bias, multipliers = function.formulation.compute_bias, function.equality_multipliers
        ends = [function.bias, function.bias]
        for g, interval in enumerate(function.intervals if function.formulation.has_bias else ()):
            # The bias is affine in the equality multipliers, so each of their intervals shifts
            # it by a multiple of the interval's length.
            unit_vector = [lift(int(other == g)) for other in range(len(multipliers))]
            slope = compute_bias(unit_vector) - compute_bias([lift(0)] * len(multipliers))
            if not (_is_nondegenerate(*interval) and (slope > 0 or slope < 0)):
                continue
            for side, end in enumerate(interval if slope > 0 else interval[::-1]):
                if is_infinite(end):
                    ends[side] = (2 * side - 1) * np.inf
                elif not is_infinite(ends[side]):
                    ends[side] = ends[side] + (lift(end) - multipliers[g]) * slope
        return self._to_sage(ends[0]), self._to_sage(ends[1])

    def has_unique_bias(self) -> bool:
        """
        Return whether every optimum has this b. The model must be exact.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1]], [-1, 1], C=1/2)
            sage: P.solve(exact=True).has_unique_bias()
            False
        """
        self._require_exact("has_unique_bias")
        lower, upper = self.bias_interval()
        return not lower < upper

    @track_progress("deciding uniqueness")
    def has_unique_multipliers(self) -> bool:
        """
        Return whether every optimum has these multipliers. The model must be exact.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [0], [2]], [-1, -1, 1])
            sage: P.solve(exact=True).has_unique_multipliers()
            False
        """
        self._require_exact("has_unique_multipliers")
        optimum = self._get_optimum("has_unique_multipliers()")
        return has_unique_multipliers(optimum.exact_subproblem, optimum.solution)

    def _require_exact(self, method: str) -> None:
        if not self._is_exact:
            raise ValueError(f"{method}() needs an exact model: use solve(exact=True)")

    def objective(self) -> Scalar:
        """
        Return the optimal value of the primal objective.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [2], [4]], [-1, 1, -1, 1])
            sage: P.solve(exact=True).objective()
            21/8
        """
        return self._to_sage(self._function.objective)

    def duality_gap(self) -> Scalar:
        """
        Return the computed primal objective minus the dual objective. :meth:`verify` proves a
        bound.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem(*blobs()).solve().duality_gap() < 1e-9
            True
        """
        return self._to_sage(self._get_optimum("duality_gap()").compute_gap())

    def margin_levels(self) -> Interval | None:
        """
        Return f on the two margins, or y - f on the two edges of a regression's tube.

        A model of one class has none.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [4]], [0, 1], nu=1/2)
            sage: P.solve(exact=True).margin_levels()
            (-4, 4)
        """
        function = self._function
        edges = function.formulation.compute_margin_bounds(function.equality_multipliers)
        return edges and (self._to_sage(edges[0]), self._to_sage(edges[1]))

    def _get_margin_level(self) -> Scalar:
        if not self._metadata.formulation.has_margin:
            raise ValueError("this formulation has no margin that all its rows share")
        return self._to_sage(self._function.margin)

    def margin(self) -> Scalar:
        r"""
        Return the distance in feature space from the boundary to either margin, `1 / \|w\|`.

        With ``nu`` the margins are where `f = \pm\rho`, and this is `\rho / \|w\|`.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo)
            sage: P.solve(exact=True).margin()
            1/2*sqrt(5)
        """
        function, level = self._function, self._get_margin_level()
        squared_norm = function.arithmetic.lift(function.squared_norm)
        if not squared_norm > 0:
            return sage.oo
        return level * function.arithmetic.compute_sqrt(1 / squared_norm)

    @track_progress("writing out the function")
    def expression(self) -> Expression:
        """
        Return the decision function in the :meth:`variables`, which are unscaled.

        EXAMPLES::

            sage: from sage_svm import *
            sage: XOR = [(-1, -1), (-1, 1), (1, -1), (1, 1)], [-1, 1, 1, -1]
            sage: P = ClassificationProblem(*XOR, C=oo, kernel=PolynomialKernel(2))
            sage: P.solve(exact=True).expression()
            -x1*x2
        """
        return _build_expression(self._function)

    def _get_function_plot_data(self) -> FunctionPlotData:
        levels = [float(level) for level in self.margin_levels() or ()]
        return replace(super()._get_function_plot_data(), margin_levels=levels)

    def _get_weight_rows(self, label: str) -> list[list[object]]:
        """Return the report rows for w: one for each named feature, or for the largest of many."""
        w = self._function.weights()
        names = self._metadata.names
        max_entries = get_max_displayed_entries(self._function.row_count)
        if not names:
            note = ["weights() has them all"] if len(w) > max_entries else []
            return [
                [
                    label,
                    format_weights(self._function.arithmetic, w, self._function.row_count),
                    *note,
                ]
            ]
        indices = np.argsort(-np.abs(w.astype(float)), kind="stable")[:max_entries]
        indices = indices if len(w) > max_entries else np.sort(indices)
        rows: list[list[object]] = [[f"{label}: {names[j]}", self._to_sage(w[j])] for j in indices]
        if len(w) > len(indices):
            rows.append(
                [f"({len(w) - len(indices):,} more, none larger)", "weights() has them all"]
            )
        return rows

    def _get_parameter_rows(self) -> list[list[object]]:
        rows: list[list[object]] = [["support vectors", self._format_support_count()]]
        if self._metadata.kernel.is_linear:
            rows += self._get_weight_rows("w (scaled rows)" if self._metadata.scaling else "w")
        rows.append(["b", self.bias()])
        if self._is_exact and not self.has_unique_bias():
            rows.append(["b is not unique", self.bias_interval()])
        return rows

    def _get_formulation_rows(self) -> list[list[object]]:
        names = self._metadata.formulation.list_report_methods()
        return [[_GREEK_LABELS.get(name, name), getattr(self, name)()] for name in names]

    def _get_report_rows(self) -> list[list[object]]:
        return [
            *self._get_parameter_rows(),
            ["objective", self.objective()],
            *self._get_formulation_rows(),
        ]

    def _get_full_report_rows(self) -> list[list[object]]:
        rows = self._get_parameter_rows()
        rows[0][1] = f"{rows[0][1]}, {len(self.bounded_support()):,} at their bound"
        if self._is_exact:
            rows.append(
                ["multipliers", "unique" if self.has_unique_multipliers() else "not unique"]
            )
        rows += [["objective", self.objective()], ["duality gap", self.duality_gap()]]
        return rows + self._get_formulation_rows()


def _is_nondegenerate(lower: Scalar, upper: Scalar) -> bool:
    """Return whether the interval from ``lower`` to ``upper`` has more than one point."""
    return is_infinite(lower) or is_infinite(upper) or bool(lower < upper)


def _build_expression(function: FittedSubproblem) -> Expression:
    """Return ``function`` in the unscaled features, expanded if it is a short polynomial."""
    metadata, exact, source = function.metadata, function.exact, function.decision_function
    kernel, scaling = function.kernel, metadata.scaling
    if metadata.object_encoder and not kernel.has_formula:
        raise ValueError(
            f"{metadata.object_encoder.kernel!r} has no features to write a formula in"
        )
    kernel.require_formula()
    term_count = 1 if kernel.is_linear else len(source.coefficients)
    limits.EXPRESSION.check(metadata.feature_count * term_count)

    def convert_number(value: Scalar) -> Expression:
        if isinstance(source, ExtendedFunction):  # its terms cancel in doubles
            return sage.SR(sage.RealField(2 * source.bits // 3)(to_symbolic(to_exact(value))))
        if not exact:
            return sage.SR(sage.RDF(float(value)))
        return sage.SR(value) if isinstance(value, RealBall) else to_symbolic(value)

    x = make_feature_symbols(metadata.feature_count, metadata.names)
    if scaling:
        columns = zip(x, scaling.shift, scaling.unit, strict=True)
        x = [
            (symbol - convert_number(shift)) / convert_number(unit)
            for symbol, shift, unit in columns
        ]

    def evaluate_kernel(point: list[Expression]) -> Expression:
        return kernel.formula(point, x, convert_number, SYMBOLIC_LIBRARY)

    if kernel.is_linear:
        coefficients, factors = source.compute_weights(metadata.feature_count), x
    else:
        coefficients, vectors = source.coefficients, to_dense(source.support_vectors)
        factors = [evaluate_kernel([*map(convert_number, vector)]) for vector in vectors]
    terms = [convert_number(c) * factor for c, factor in zip(coefficients, factors, strict=True)]
    if diagonal := function.formulation.diagonal:
        terms.append(convert_number(diagonal) * evaluate_kernel(x))
    total = sum_pairwise([*terms, convert_number(function.bias)])
    is_short = kernel.dimension(metadata.feature_count) * len(terms) <= limits.EXPRESSION.most
    return total.expand() if is_short and not kernel.is_linear else total


def _compute_monomial_weights(function: FittedSubproblem) -> dict[Expression, Scalar]:
    """Return the coefficients of a polynomial kernel expansion, by monomial in order of degree."""
    metadata, arithmetic = function.metadata, function.arithmetic
    kernel, source = function.kernel, function.decision_function
    limits.EXPRESSION.check(int(kernel.dimension(metadata.feature_count)))
    # In floats the sum would cancel, so it is taken exactly and rounded at the end.
    field = arithmetic.ring if function.exact else sage.QQ
    ring = sage.PolynomialRing(field, metadata.feature_count, "x", order="deglex")

    def to_field(value: Scalar) -> Scalar:
        return arithmetic.to_sage(value) if function.exact else sage.QQ(to_exact(value))

    total = ring.sum(
        kernel.formula([*map(to_field, row)], ring.gens(), to_field, SYMBOLIC_LIBRARY) * to_field(c)
        for c, row in zip(source.coefficients, to_dense(source.support_vectors), strict=True)
    )
    x = make_feature_symbols(metadata.feature_count, metadata.names)
    terms = sorted(total.dict().items(), key=lambda term: (sum(term[0]), [-e for e in term[0]]))
    return {
        sage.prod(map(pow, x, exponents), sage.SR.one()): arithmetic.ring(coefficient)
        for exponents, coefficient in terms
    }
