"""The operations that need no solution: options, the Gram matrix, the dual and its matrices."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import sage.all as sage
from gmpy2 import mpq
from sage.matrix.matrix0 import Matrix as SageMatrix
from sage.symbolic.expression import Expression

from sage_svm import limits
from sage_svm.errors import SymbolInDataError
from sage_svm.formulations.base import Formulation
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.targets import RegressionTargets
from sage_svm.io.containers import flatten_column, get_column_names, to_cell_array
from sage_svm.io.scalars import is_infinite, to_exact, to_object_array
from sage_svm.kernels import Kernel
from sage_svm.kernels.gram import TrainingGram
from sage_svm.kernels.monomials import MonomialMap
from sage_svm.kernels.standard import LinearKernel, PolynomialKernel
from sage_svm.symbolic.engine import ConvexProgram, PrimalArguments
from sage_svm.symbolic.expressions import Sum, dot, family, i, n, phi, x
from sage_svm.symbolic.steps import Derivation, Dual, Matrices, Step, build_derivation
from sage_svm.symbolic.substitution import build_substitution
from sage_svm.utils.display import Displayable
from sage_svm.utils.progress import track_progress
from sage_svm.utils.threads import WorkerPool
from sage_svm.utils.typing import Array, Column, Json, Number, Rows
from sage_svm.verification.arithmetic import Arithmetic, Float64Arithmetic
from sage_svm.verification.exact_gram import ExactGram
from sage_svm.verification.exact_subproblem import get_exact_subproblems
from sage_svm.verification.parametric_fields import read_symbolic_table, substitute_symbols

_MAX_MONOMIALS_PER_DEGREE = 25  # up to which one product of matrices beats an entrywise power


def compute_gram_array(spec: ProblemSpec) -> tuple[Array, Arithmetic]:
    """Return the Gram matrix and its arithmetic: exact for a rational kernel, otherwise float64."""
    limits.DENSE_MATRIX.check(len(spec))
    rows = np.arange(len(spec))
    if spec.symbolic_cells:
        X = spec.rows.to_exact_array()
        entries = (sage.SR(spec.kernel(list(a), list(b))) for a in X for b in X)
        return to_object_array(entries).reshape(len(X), len(X)), _SymbolicRingArithmetic()
    if spec.kernel.is_rational:
        exact_gram = get_exact_subproblems(spec.substitute_symbols())[0].full_gram
        return exact_gram.compute_block(rows, rows), exact_gram.arithmetic
    gram = TrainingGram(spec.fitted_kernel, spec.rows.values, WorkerPool(1), is_compiled=False)
    return gram.compute_block(rows, rows), Float64Arithmetic()


def _has_factored_gram(spec: ProblemSpec) -> bool:
    """Return whether the Gram matrix is an exact matrix product, or an entrywise power of one."""
    return type(spec.kernel) in (LinearKernel, PolynomialKernel) and not spec.symbolic_cells


def _multiply_gram_factors(gram: ExactGram, rows: Array, left: Array, right: Array) -> SageMatrix:
    """Return the matrix of ``left[i] * K[rows[i], rows[j]] * right[j]``, in Sage's arithmetic."""
    kernel, lift, to_matrix = gram.kernel, gram.arithmetic.lift, gram.arithmetic.to_sage_matrix
    X, weights, degree = gram.X[rows], lift(np.ones(1, object)), 1
    monomials = MonomialMap.from_kernel(kernel, X.shape[1])
    if monomials and len(monomials) <= _MAX_MONOMIALS_PER_DEGREE * kernel.degree:
        X = monomials.evaluate_monomials(X)
        weights = monomials.compute_coefficients(lambda value: lift(to_exact(value)))
    elif isinstance(kernel, PolynomialKernel):
        parameters = [kernel.gamma] * X.shape[1] + [kernel.coef0]
        weights, degree = gram.arithmetic.create_array(map(to_exact, parameters)), kernel.degree
        X = np.hstack([X, np.ones((len(X), 1), object)])
    matrix = to_matrix(X * weights * left[:, None]) * to_matrix((X * right[:, None]).T)
    if degree > 1:
        base = to_matrix(X * weights) * to_matrix(X.T)
        matrix = functools.reduce(type(base).elementwise_product, [base] * (degree - 1), matrix)
    return matrix


def compute_gram_matrix(spec: ProblemSpec) -> SageMatrix:
    """Return :func:`compute_gram_array` as a Sage matrix."""
    if not _has_factored_gram(spec):
        values, arithmetic = compute_gram_array(spec)
        return arithmetic.to_sage_matrix(values)
    limits.DENSE_MATRIX.check(len(spec))
    gram = get_exact_subproblems(spec.substitute_symbols())[0].full_gram
    ones = np.ones(len(spec), int)
    return _multiply_gram_factors(gram, np.arange(len(spec)), ones, ones)


@track_progress("the dual's matrices")
def build_dual_matrices(spec: ProblemSpec) -> Matrices:
    """Return cvxopt's P, q, G, h, A and b in the multipliers, from the QP that the solvers get."""
    limits.DENSE_MATRIX.check(len(spec) * spec.formulation.multipliers_per_row)
    is_symbolic = spec.formulation.get_symbolic_options() or spec.symbolic_cells
    if _has_factored_gram(spec) and not (is_symbolic or spec.formulation.kernel_shift):
        (exact,) = get_exact_subproblems(spec)
        gram, arithmetic = exact.full_gram, exact.field
        qp = exact.qp.eliminate_diagonal(gram.compute_diagonal)
        factors = qp.apply_signs(qp.from_multipliers(np.ones(len(qp), object)))
        P = _multiply_gram_factors(gram, qp.row, factors * qp.scale, factors)
    else:
        K, arithmetic = compute_gram_array(spec)
        if is_symbolic:
            is_exact, arithmetic = arithmetic.is_exact, _SymbolicRingArithmetic()
            (subproblem,) = spec.build_subproblems(arithmetic.lift)
            K = arithmetic.lift(K) if is_exact else K.astype(object)
        elif arithmetic.is_exact:
            (subproblem,) = get_exact_subproblems(spec)
        else:
            (subproblem,) = spec.build_subproblems()
        qp = subproblem.qp.eliminate_diagonal(K.diagonal)
        factors = qp.apply_signs(qp.from_multipliers(np.ones(len(qp), int)))
        block, shift = K[np.ix_(qp.row, qp.row)], subproblem.formulation.kernel_shift
        block = block + shift if shift else block
        block *= np.outer(factors if qp.unit is None else factors * qp.scale, factors)
        P = arithmetic.to_sage_matrix(block)
    if qp.ridge is not None:
        for k, ridge in enumerate(qp.ridge * factors * factors * qp.scale):
            P[k, k] += arithmetic.to_sage(ridge)
    orientation = qp.orientation
    q = qp.linear * orientation
    A = np.array([orientation * mask for mask in qp.get_group_masks()], object).reshape(-1, len(qp))
    b = qp.totals
    bounds = [(k, -1, -lower) for k, lower in enumerate(qp.get_lower_bounds())]
    bounds += [(k, 1, upper) for k, upper in enumerate(qp.get_upper_bounds())]
    bounds = [(k, sign, bound) for k, sign, bound in bounds if not is_infinite(bound)]
    if qp.unit is not None:  # rescale from the QP's variables to the primal's multipliers
        q = q / qp.unit * qp.scale
        bounds = [(k, sign, bound * qp.unit[k]) for k, sign, bound in bounds]
        A = A / qp.unit
        leading_coefficients = np.array([np.abs(row[row != 0][0]) for row in A], A.dtype)
        A, b = A / leading_coefficients[:, None], b / leading_coefficients
    entries = {(row, k): sign for row, (k, sign, _) in enumerate(bounds)}
    G = sage.matrix(arithmetic.ring, len(bounds), len(qp), entries, sparse=True)
    h = np.fromiter((bound + 0 for _, _, bound in bounds), q.dtype)
    to_matrix, to_vector = arithmetic.to_sage_matrix, arithmetic.to_sage_vector
    return P, to_vector(q), G, to_vector(h), to_matrix(A), to_vector(b)


class _SymbolicRingArithmetic(Arithmetic):
    ring = sage.SR


class SagePrimalSymbols:
    """The implementation of :class:`~sage_svm.formulations.base.PrimalSymbols` for one problem."""

    dot = staticmethod(dot)

    def __init__(self, is_linear: bool, is_weighted: bool, has_bias: bool) -> None:
        self.w, self.b, self.C = map(self.create_symbol, ("w", "b", "C"))
        self.nu, self.rho, self.epsilon = map(self.create_symbol, ("nu", "rho", "epsilon"))
        self.y, self.e, self.xi, self.xi_star = map(self.create_member, ("y", "e", "xi", "xi_star"))
        self.features = x(i) if is_linear else phi(i)
        self.squared_norm = self.dot(self.w, self.w)
        self.f = self.dot(self.w, self.features) + (self.b if has_bias else 0)
        self._weight = self.create_member("s") if is_weighted else 1
        self.total_weight = Sum(self._weight) if is_weighted else n
        self.S = self.create_symbol("S") if is_weighted else n  # total_weight, as a valid divisor

    @staticmethod
    def create_symbol(name: str) -> Expression:
        """Return the symbolic variable called ``name``."""
        return sage.SR.var(name)

    @staticmethod
    def create_member(name: str) -> Expression:
        """Return member i of the family ``name``."""
        return family(name)(i)

    def sum_weighted(self, summand: Expression) -> Expression:
        """Return the sum of ``summand`` over the rows, with the sample weights."""
        return Sum(self._weight * summand)

    def build_primal(
        self,
        objective: Expression,
        constraints: Mapping[str, Expression],
        scalars: Sequence[Expression] = (),
        vectors: Sequence[Expression] | None = None,
    ) -> ConvexProgram:
        """Return a primal in ``scalars``, in b if it occurs, and in ``vectors`` (by default, w)."""
        bias = [self.b] if any(relation.has(self.b) for relation in constraints.values()) else []
        return ConvexProgram(objective, constraints, [*bias, *scalars], vectors or [self.w])

    def load_primal(self, record: Json) -> ConvexProgram:
        """Return a user's primal from its serialized ``record``."""
        return ConvexProgram(*PrimalArguments.from_record(record))


class SymbolicProblem(Displayable):
    """A problem whose data may contain symbols, with the methods that accept such data."""

    family: ClassVar[str]
    _symbolic_spec: ProblemSpec

    @classmethod
    def _from_spec(cls, spec: ProblemSpec) -> Self:
        problem = cls.__new__(cls)
        problem._symbolic_spec = spec
        return problem

    def _initialise_spec(
        self,
        formulation: Formulation,
        X: Rows,
        y: Column | None,
        kernel: Kernel,
        sample_weight: Column | None,
        scale: str | None,
        **options: object,
    ) -> None:
        """Validate and store the data. ``X``, and a regression's ``y``, may contain symbols."""
        try:
            self._symbolic_spec = ProblemSpec.from_arrays(
                formulation, X, y, kernel, sample_weight, scale, **options
            )
        except SymbolInDataError:
            rows = read_symbolic_table(to_cell_array(X, "X"), "X", get_column_names(X))
            if formulation.targets is RegressionTargets:
                y = read_symbolic_table(flatten_column(y, "y"), "y")
            self._symbolic_spec = ProblemSpec.from_arrays(
                formulation, rows, y, kernel, sample_weight, scale, **options
            )

    @property
    def _spec(self) -> ProblemSpec:
        """The specification, for operations on numeric data. Raises if the data have a symbol."""
        if self._symbolic_spec.symbolic_cells:
            symbol = self._symbolic_spec.symbolic_cells[0].variables()[0]
            raise ValueError(
                f"the data contain the symbol {symbol}: give it a value, as in subs({symbol}=1), "
                f"or use solve_for({symbol}, low, high)"
            )
        return self._symbolic_spec

    @cached_property
    def _primal(self) -> ConvexProgram:
        spec = self._symbolic_spec
        has_weights = spec.metadata.has_sample_weights or spec.targets.has_weights
        symbols = SagePrimalSymbols(spec.kernel.is_linear, has_weights, spec.formulation.has_bias)
        return spec.formulation.build_primal(symbols)

    def options(self) -> dict[str, object]:
        """
        Return the current values of the options that :meth:`with_options` can change.

        EXAMPLES::

            sage: from sage_svm import *
            sage: NoveltyProblem([[0], [1]], nu=1/2).options()['nu'] == 1/2
            True
        """
        spec, formulation = self._symbolic_spec, self._symbolic_spec.formulation
        options = formulation.options() | ({"loss": formulation.loss} if formulation.loss else {})
        options = {name: sage.QQ(v) if isinstance(v, mpq) else v for name, v in options.items()}
        kernel = (spec.object_encoder or spec).kernel
        return options | spec.targets.options() | {"kernel": kernel, "scale": spec.scale}

    def with_options(self, **options: object) -> Self:
        """
        Return the problem on the same data with another ``C``, ``kernel``, ``nu`` or other option.

        An option that the formulation does not have raises an error.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1]], [0, 1])
            sage: P.with_options(C=oo).solve(exact=True).weights()
            (2)
        """
        return self._from_spec(self._symbolic_spec.replace_options(**options))

    def subs(self, values: Mapping[Expression, Number] | None = None, /, **named: Number) -> Self:
        """
        Return the problem with values for some of the symbols in its data or its C.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: P = ClassificationProblem([[0], [h]], [-1, 1], C=oo)
            sage: P.subs(h=4).solve(exact=True).weights(), P.subs({h: 4}) == P.subs(h=4)
            ((1/2), True)
        """
        if not isinstance(values, Mapping | None):
            raise TypeError("give the values as keywords or in a dictionary, as in subs(h=1)")
        named |= {str(symbol): value for symbol, value in (values or {}).items()}
        return self._from_spec(substitute_symbols(self._symbolic_spec, named))

    def kernel(self) -> Kernel:
        """
        Return the kernel, with ``gamma='scale'`` evaluated in floating point.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [4]], [0, 1], kernel=GaussianKernel()).kernel()
            GaussianKernel(gamma=0.25)
        """
        return self._symbolic_spec.metadata.get_input_kernel(self._symbolic_spec.fitted_kernel)

    @track_progress("the Gram matrix")
    def gram_matrix(self) -> SageMatrix:
        """
        Return the Gram matrix: exact for a rational kernel, and otherwise over ``RDF``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0.1], [2]], [0, 1]).gram_matrix()
            [1/100   1/5]
            [  1/5     4]
        """
        return compute_gram_matrix(self._symbolic_spec)

    @cached_property
    def _general_derivation(self) -> Derivation:
        return build_derivation(self._primal, self._symbolic_spec.kernel.is_linear)

    def _require_one_function(self, operation: str) -> None:
        if self._symbolic_spec.rule.function_count > 1:
            raise ValueError(
                f"{operation} needs two classes; create a problem on the rows of one pair"
            )

    def derivation(self, written_out: bool = False) -> Derivation:
        """
        Derive the dual and the KKT conditions from the primal.

        INPUT:

        - ``written_out`` -- substitute the data, instead of summing over a symbolic n. The
          multiplier of row 0 is then ``alpha1``, and rows of weight zero are omitted.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1], C=var('C'))
            sage: P.derivation(written_out=True).dual()
            Dual with the kernel
            The rows appear only through inner products, so a kernel K can stand in for them.
              maximise    alpha1 + alpha2 - 2*alpha2^2
              subject to  -alpha1 + alpha2 = 0
                          alpha1 >= 0
                          alpha2 >= 0
                          alpha1 <= C
                          alpha2 <= C
        """
        if not written_out:
            return self._general_derivation
        self._require_one_function("a written-out derivation")
        primal, general = self._primal, self._general_derivation
        substitution = build_substitution(self._symbolic_spec, primal)
        return substitution.expand_derivation(general, primal.variables, primal.multipliers)

    def primal(self, written_out: bool = False) -> Step:
        """
        Return the primal problem.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).primal().objective()
            C*sum(xi(i), i, 1, n) + 1/2*dot(w, w)
        """
        return self.derivation(written_out).primal()

    def lagrangian(self, written_out: bool = False) -> Step:
        """
        Return the Lagrangian.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1], C=oo).lagrangian()
            Lagrangian
            Each constraint gets a multiplier, which for an inequality is not negative.
              L =  1/2*|w|^2 - sum_i alpha_i*(y_i*(<w, x_i> + b) - 1)
        """
        return self.derivation(written_out).lagrangian()

    def dual(self, written_out: bool = False) -> Dual:
        """
        Return the dual problem, which also has :meth:`~sage_svm.symbolic.steps.Dual.matrices`.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).dual().constraints()
            [sum(alpha(i)*y(i), i, 1, n) == 0, alpha(i) >= 0, alpha(i) <= C]
        """

        def build_matrices() -> Matrices:
            self._require_one_function("matrices()")
            return build_dual_matrices(self._symbolic_spec)

        return Dual(self.derivation(written_out).dual(), build_matrices)

    def kkt_conditions(self, written_out: bool = False) -> Step:
        """
        Return the KKT conditions.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).kkt_conditions()[-1]
            mu(i)*xi(i) == 0
        """
        return self.derivation(written_out).kkt_conditions()
