"""The regularisation path: the solution as a piecewise linear function of C, and its proof."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import sage.all as sage
from sage.modules.free_module_element import FreeModuleElement
from sage.symbolic.expression import Expression

from sage_svm import limits
from sage_svm.errors import ConvergenceError
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import Solution
from sage_svm.formulations.training import SubproblemSolver, fit
from sage_svm.io.dataset import Dataset
from sage_svm.io.scalars import (
    format_short_number,
    is_infinite,
    to_object_array,
    validate_choice,
    validate_penalty,
)
from sage_svm.models import build_model
from sage_svm.models.base import Model
from sage_svm.models.piecewise import Cases, Piece, PiecewiseSolution, require_linear_kernel
from sage_svm.solvers.base import SolverResult
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.solvers.preprocessing import PreprocessedData, RowMerge, SolverOptions
from sage_svm.utils.display import Displayable, Section, format_count
from sage_svm.utils.formatting import Formula, format_value, get_max_displayed_entries
from sage_svm.utils.progress import report_step, track_progress
from sage_svm.utils.threads import WorkerPool
from sage_svm.utils.typing import Array, Interval, Number, Scalar
from sage_svm.verification.certificate import Certificate
from sage_svm.verification.exact_gram import ExactGram
from sage_svm.verification.exact_solver import PresolvedExactSubproblem
from sage_svm.verification.exact_subproblem import get_exact_subproblems
from sage_svm.verification.kkt_conditions import Violation
from sage_svm.verification.parametric_fields import OrderedFunctionField, ParameterRange
from sage_svm.verification.primal_dual import PrimalDualPoint, PrimalPoint
from sage_svm.verification.regularization_path import (
    DenseFloatGram,
    PathSegment,
    scale_box,
    trace_path,
)
from sage_svm.verification.result import verify_exactly

if TYPE_CHECKING:
    from sage.plot.graphics import Graphics

C_SYMBOL = sage.SR.var("C")


class Path(PiecewiseSolution["PathPiece"]):
    """
    The multipliers, weights and bias as piecewise linear functions of C.

    Calling it with a value of C returns the model at that value.

    EXAMPLES::

        sage: from sage_svm import *
        sage: path = ClassificationProblem([[0], [0], [2], [2]], [-1, -1, 1, 1]).path()
        sage: path
        Exact path of Soft-margin SVM with LinearKernel() on 4 rows of 1 feature
        2 pieces, for C from 0 to +Infinity.
          C from  to         w      b
          0       1/4        (4*C)  -4*C
          1/4     +Infinity  (1)    -1
        sage: path(1/8).weights()
        (1/2)
    """

    def __init__(
        self, spec: ProblemSpec, low: Scalar, high: Scalar, exact: bool, start: Array | None
    ) -> None:
        """``spec`` has C = 1, and ``start`` is the optimum at ``low`` unless ``low`` is 0."""
        self._spec, self._symbol = spec, C_SYMBOL
        self._solver = solver = ExactPathSolver(spec) if exact else FloatPathSolver(spec)
        self._arithmetic = solver.gram.arithmetic
        low, high = self._arithmetic.lift(low), self._arithmetic.lift(high)
        z = solver.qp.create_zeros() if start is None else solver.merge.merge_point(start)
        self._segments: list[PathSegment] = []
        for count, segment in enumerate(trace_path(solver.qp, solver.gram, low, z, high), 1):
            limits.PATH_PIECES.check(count)
            report_step()
            if self._segments and self._has_same_formulas(self._segments[-1], segment):
                segment = replace(segment, left=self._segments.pop().left)
            self._segments.append(segment)
        last_C = self._segments[-1].right if self._segments else low
        if not self._segments or (last_C != high and not is_infinite(high)):
            raise ConvergenceError(
                "rounding errors violate the KKT conditions of the path at "
                f"C = {format_short_number(last_C)}; pass a smaller high, or scale the features"
            )

    def _has_same_formulas(self, a: PathSegment, b: PathSegment) -> bool:
        slope_a, slope_b = (s.get_affine_coefficients(self._solver.qp)[1] for s in (a, b))
        return a.equality_multiplier == b.equality_multiplier and np.array_equal(slope_a, slope_b)

    def pieces(self) -> list[PathPiece]:
        """
        Return the pieces, in order of C.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).path().pieces()
            [Piece of a path, for C in (0, 1/2), Piece of a path, for C in (1/2, +Infinity)]
        """
        return [PathPiece(self._solver, segment) for segment in self._segments]

    def breakpoints(self) -> list[Scalar]:
        """
        Return the values of C at which the formulas change.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).path().breakpoints()
            [1/2]
        """
        return [self._arithmetic.to_sage(segment.left) for segment in self._segments[1:]]

    def __call__(self, C: Number) -> Model:
        exact_C = validate_penalty(C)
        C = self._arithmetic.lift(exact_C)
        self._check_range(C, self._segments[0].left, self._segments[-1].right)
        segment = self._segments[bisect.bisect_left(self._segments, C, key=lambda s: s.right)]
        intercept, slope = segment.get_affine_coefficients(self._solver.qp)
        qp = scale_box(self._solver.qp, C)
        z = np.minimum(np.maximum(intercept + slope * C, qp.low), qp.high)
        spec = replace(self._spec, formulation=self._spec.formulation.replace_unchecked(C=exact_C))
        return build_model(spec, [self._solver.build_solution(spec, C, z)])

    def _check_range(self, C: Scalar, low: Scalar, high: Scalar) -> None:
        if is_infinite(C) or not low <= C <= high:
            raise ValueError(f"C = {format_short_number(C)} is outside this path, {self._domain}")

    def training_data(self) -> Dataset:
        """
        Return the rows and their labels.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).path().training_data().y.tolist()
            [-1, 1]
        """
        return Dataset(self._spec.points, self._spec.targets.to_array())

    def _iter_cases(self, quantity: str) -> Iterator[Cases]:
        pieces = self.pieces()
        limits.EXPRESSION.check(len(pieces) * len(pieces[0].lines(quantity)[0]))
        for formulas in zip(*(piece._get_formulas(quantity) for piece in pieces), strict=True):
            cases: Cases = []
            for _, run in itertools.groupby(range(len(pieces)), [*map(str, formulas)].__getitem__):
                indices = list(run)
                left, right = pieces[indices[0]].interval()[0], pieces[indices[-1]].interval()[1]
                closed = {"lower_closed": not cases and left > 0, "upper_closed": right != sage.oo}
                cases.append((sage.RealSet.interval(left, right, **closed), formulas[indices[0]]))
            yield cases

    @track_progress("verifying")
    def verify(self) -> PathCertificate:
        """
        Prove the KKT conditions on every interval, with C a symbol.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [2], [4]], [-1, 1, -1, 1])
            sage: P.path().verify().is_optimal()
            True
        """
        certificates = []
        for k, piece in enumerate(self.pieces()):
            report_step(k / len(self._segments))
            certificates.append(piece.verify())
        return PathCertificate(certificates, self._domain)

    @track_progress("drawing")
    def plot(
        self, what: str | None = None, marks: Sequence[Number] = (), **options: object
    ) -> Graphics:
        """
        Draw the ``'weights'`` with the bias, or the ``'multipliers'``, against C on a log scale.

        ``marks`` are values of C to mark on the curves.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem(*blobs(20)).path().plot(marks=[1/10, 10])
            Graphics object consisting of ... graphics primitives
        """
        from sage_svm.plotting.curves import plot_path

        what = what or ("weights" if self._spec.kernel.is_linear else "multipliers")
        validate_choice("what", what, ("weights", "multipliers"))
        endpoints = np.array([self._segments[0].left, *(s.right for s in self._segments)], float)
        marked_Cs = [float(C) for C in marks]
        for C in marked_Cs:
            validate_penalty(C)
            self._check_range(C, endpoints[0], endpoints[-1])
        get_lines = [piece.lines for piece in self.pieces()]
        return plot_path(endpoints, get_lines, self.training_data(), what, marked_Cs, options)

    @property
    def _domain(self) -> str:
        ends = self._segments[0].left, self._segments[-1].right
        low, high = (format_value(self._arithmetic.to_sage(end)).text for end in ends)
        return f"for C from {low} to {high}"

    def _build_sections(self) -> list[Section]:
        spec, is_linear = self._spec, self._spec.kernel.is_linear
        arithmetic = "Exact" if self._arithmetic.is_exact else "Floating-point"
        heading = f"{arithmetic} path of {spec.metadata.description(without=('C',))}"
        column_names = ["C from", "to", "w" if is_linear else "free multipliers", "b"]
        is_truncated = is_linear and spec.feature_count > get_max_displayed_entries(len(spec))
        return [self._tabulate_pieces(heading, self._domain, column_names, is_truncated)]


class PathPiece(Piece):
    """The solution on one interval of C, as linear formulas in the symbol ``C``."""

    def __init__(self, solver: PathSolver, segment: PathSegment) -> None:
        self._solver, self._segment, self._spec = solver, segment, solver.spec
        self._arithmetic = solver.gram.arithmetic

    def interval(self) -> Interval:
        """
        Return the two endpoints.

        EXAMPLES::

            sage: from sage_svm import *
            sage: piece = ClassificationProblem([[0], [2]], [-1, 1]).path().pieces()[0]
            sage: piece.interval()
            (0, 1/2)
        """
        to_sage = self._arithmetic.to_sage
        return to_sage(self._segment.left), to_sage(self._segment.right)

    def lines(self, what: str) -> tuple[Array, Array]:
        """
        Return the intercepts and the slopes of the ``'multipliers'``, ``'weights'`` or ``'bias'``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: piece = ClassificationProblem([[0], [2]], [-1, 1]).path().pieces()[0]
            sage: [float(line[0]) for line in piece.lines('weights')]
            [0.0, 2.0]
        """
        validate_choice("what", what, ("multipliers", "weights", "bias"))
        if what == "weights":
            require_linear_kernel(self._spec)
        variables = self._segment.get_affine_coefficients(self._solver.qp)
        pairs = zip(variables, self._segment.equality_multiplier, strict=True)
        intercepts, slopes = (self._solver.map_to_quantity(what, *pair) for pair in pairs)
        return intercepts, slopes

    def _get_formulas(self, quantity: str) -> list[Expression]:
        to_sage = self._arithmetic.to_sage
        lines = zip(*self.lines(quantity), strict=True)
        return [to_sage(intercept) + to_sage(slope) * C_SYMBOL for intercept, slope in lines]

    def multipliers(self) -> FreeModuleElement:
        """
        Return alpha(C).

        EXAMPLES::

            sage: from sage_svm import *
            sage: piece = ClassificationProblem([[0], [2]], [-1, 1]).path().pieces()[0]
            sage: piece.multipliers()
            (C, C)
        """
        return sage.vector(sage.SR, self._get_formulas("multipliers"))

    @track_progress("verifying")
    def verify(self) -> Certificate:
        """
        Prove the KKT conditions for the whole interval, with C a symbol.

        EXAMPLES::

            sage: from sage_svm import *
            sage: piece = ClassificationProblem([[0], [2]], [-1, 1]).path().pieces()[0]
            sage: piece.verify().is_optimal()
            True
        """
        if not self._arithmetic.is_exact:
            raise ValueError(
                "verify() needs an exact path; path(C).verify() bounds the duality gap at one C"
            )
        field = OrderedFunctionField(C_SYMBOL, ParameterRange.from_endpoints(*self.interval()))

        def get_polynomials(quantity: str) -> Array:
            lines = zip(*self.lines(quantity), strict=True)
            return to_object_array(field.polynomials([*map(sage.QQ, line)]) for line in lines)

        (unit_subproblem,) = get_exact_subproblems(self._spec)
        formulation = unit_subproblem.formulation.replace_unchecked(C=field.lift(C_SYMBOL))
        sample = replace(unit_subproblem.sample, weights=field.lift(unit_subproblem.sample.weights))
        subproblem = replace(unit_subproblem, formulation=formulation, sample=sample, field=field)
        qp = subproblem.qp
        z = qp.from_multipliers(get_polynomials("multipliers"))
        primal = PrimalPoint(equality_multipliers=list(get_polynomials("bias")[: len(qp.totals)]))
        point = PrimalDualPoint.from_variables(qp, z, primal)
        return Certificate([verify_exactly(subproblem, point)])

    def __repr__(self) -> str:
        return f"Piece of a path, for C in {format_value(self.interval()).text}"

    def _get_table_row(self) -> list[object]:
        summary: object = len(self._segment.slope)
        if self._spec.kernel.is_linear:
            max_entries = get_max_displayed_entries(len(self._spec))
            summary = format_value(self._format_lines("weights", max_entries + 1), max_entries)
        return [*self.interval(), summary, *self._format_lines("bias", 1)]

    def _format_lines(self, quantity: str, count: int) -> tuple[Formula, ...]:
        """Format ``count`` entries of ``quantity`` exactly if that is short, or to four digits."""
        to_sage, rounded, formulas = self._arithmetic.to_sage, sage.RealField(17), []
        for intercept, slope in itertools.islice(zip(*self.lines(quantity), strict=True), count):
            line = to_sage(intercept) + to_sage(slope) * C_SYMBOL
            if len(str(line)) > 24:
                line = rounded(float(intercept)) + rounded(float(slope)) * C_SYMBOL
            formulas.append(format_value(line))
        return tuple(formulas)


class PathCertificate(Displayable):
    """One :class:`~sage_svm.verification.certificate.Certificate` for each piece of a path."""

    def __init__(self, certificates: list[Certificate], domain: str) -> None:
        self.certificates, self._domain = certificates, domain

    def is_optimal(self) -> bool:
        """
        Return whether the formulas are proved optimal on every interval.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1])
            sage: P.path().verify().is_optimal()
            True
        """
        return all(certificate.is_optimal() for certificate in self.certificates)

    def violations(self) -> list[Violation]:
        """
        Return the conditions that fail on any interval.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1])
            sage: P.path().verify().violations()
            []
        """
        return [v for certificate in self.certificates for v in certificate.violations()]

    def _build_sections(self) -> list[Section]:
        failed = [certificate for certificate in self.certificates if not certificate.is_optimal()]
        if failed:
            return failed[0]._build_sections()
        intervals = format_count(len(self.certificates), "interval")
        prose = f"The KKT conditions hold on {intervals}, with C a symbol."
        return [Section(f"Proved optimal {self._domain}", prose)]


class PathSolver:
    """
    The dual QP of the merged rows at C = 1, and the map from its variables to a solution.

    ``row_fractions`` has each row's fraction of its merged variable.
    """

    spec: ProblemSpec
    qp: DualQP
    merge: RowMerge
    gram: ExactGram | DenseFloatGram
    row_fractions: Array

    def map_to_quantity(self, quantity: str, z: Array, equality_multiplier: Scalar) -> Array:
        """Map the merged variables ``z`` and the equality multiplier linearly to ``quantity``."""
        if quantity == "multipliers":
            return self.qp.to_multipliers(z)[self.merge.merged_index] * self.row_fractions + 0
        if not self.gram.kernel.is_linear:
            return to_object_array([equality_multiplier])
        weights, bias_shift = self._compute_weights(z)
        bias = to_object_array([equality_multiplier - bias_shift])
        return bias if quantity == "bias" else weights

    def _compute_weights(self, z: Array) -> tuple[Array, Scalar]:
        """Return a linear kernel's w, and the shift of b that centring the rows caused."""
        raise NotImplementedError

    def build_solution(self, spec: ProblemSpec, C: Scalar, z: Array) -> Solution:
        """Return the solution of ``spec`` at ``C`` from its merged variables ``z``."""
        raise NotImplementedError


class ExactPathSolver(PathSolver):
    """The path in rational arithmetic."""

    gram: ExactGram

    def __init__(self, spec: ProblemSpec) -> None:
        (subproblem,) = get_exact_subproblems(spec)
        reduced = PresolvedExactSubproblem(subproblem)
        reduced.require_convex()
        self.spec, self.qp, self.merge, self.gram = spec, reduced.qp, reduced.merge, reduced.gram
        self.row_fractions = self.merge.compute_weight_fractions(subproblem.sample, reduced.sample)
        self._unit_subproblem = subproblem

    def _compute_weights(self, z: Array) -> tuple[Array, Scalar]:
        return self.gram.compute_weights(z), 0

    def build_solution(self, spec: ProblemSpec, C: Scalar, z: Array) -> Solution:
        qp = scale_box(self.qp, C)
        gradient = qp.compute_gradient(z, self.gram.multiply_vector(z))
        formulation = self._unit_subproblem.formulation.replace_unchecked(C=C)
        full = replace(self._unit_subproblem, formulation=formulation)
        full_z = self.merge.expand_point(z, qp, lambda: full.qp, self.row_fractions)
        return Solution(full, full_z, qp.compute_multiplier_bounds(z, gradient), ("exact",))


class FloatPathSolver(PathSolver):
    """The path in floating point."""

    def __init__(self, spec: ProblemSpec) -> None:
        (subproblem,), kernel = spec.build_subproblems(), spec.fitted_kernel
        preprocessing = replace(spec.get_preprocessing_options(subproblem.formulation), classes=0)
        options = SolverOptions(max_cvxopt_variables=len(spec))
        prepared = PreprocessedData(
            spec.rows.values, kernel, subproblem.sample, preprocessing, options, WorkerPool(1)
        )
        self.spec, self.merge, self.gram = spec, prepared.merge, DenseFloatGram(prepared.gram)
        self.qp = subproblem.formulation.build_dual(prepared.sample)
        self.row_fractions = self.merge.compute_weight_fractions(subproblem.sample, prepared.sample)
        rows = np.arange(len(prepared.sample))
        self._solver = SubproblemSolver(
            prepared, rows, prepared.sample, None, lambda violation: None
        )

    def _compute_weights(self, z: Array) -> tuple[Array, Scalar]:
        prepared = self._solver.data
        weights, bias_shift, _ = prepared.restore_weights(prepared.gram.X.T @ z)
        return weights, float(bias_shift)

    def build_solution(self, spec: ProblemSpec, C: Scalar, z: Array) -> Solution:
        (full,) = spec.build_subproblems()
        solver_input, merged = self._solver.build_solver_input(spec.float_formulation, None)
        gradient = solver_input.qp.compute_gradient(z, self.gram.multiply_vector(z))
        result = SolverResult(solver_input, z, gradient)
        full_z = self.merge.expand_point(z, merged.qp, lambda: full.qp, self.row_fractions)
        if not result.has_converged:  # the piece is right, but float64 is too inaccurate at this C
            return fit(spec, SolverOptions(), [full_z])[0]
        solution = self._solver.build_solution(merged, result, "path")
        return replace(solution, subproblem=full, z=full_z, values=None)
