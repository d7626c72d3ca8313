"""The subproblems of a problem with their Gram matrices, in exact numbers or in float64 balls."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import sage.all as sage

from sage_svm.formulations.problem_spec import ModelMetadata, ProblemSpec
from sage_svm.formulations.subproblem import Subproblem
from sage_svm.io.arrays import RealArray
from sage_svm.io.scalars import find_irrationals, is_symbolic
from sage_svm.kernels.base import Kernel
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification.arithmetic import (
    FLOAT_BALLS,
    AlgebraicArithmetic,
    Arithmetic,
    RationalArithmetic,
)
from sage_svm.verification.ball_gram import BallGram, BallKernelEvaluator, fit_gamma_enclosure
from sage_svm.verification.exact_gram import ExactGram, ExactTable
from sage_svm.verification.float_ball import (
    FloatBall,
    UndecidedInFloats,
    require_ieee,
    round_table,
    suppress_undecided,
)
from sage_svm.verification.parametric_fields import OrderedFunctionField

MAX_UNSCREENED_OPERATIONS = 2_000
"""The number of products or kernel values up to which exact arithmetic is as fast as balls."""


class _SharedExactData:
    """The problem and its full Gram matrix, which its subproblems share and build on demand."""

    def __init__(self, problem: ProblemSpec, field: Arithmetic, shift: Scalar) -> None:
        self._metadata = problem.metadata  # keeps the key of _BALL_CACHE alive
        self.spec = copy.copy(problem)  # a value in _EXACT_CACHE must not reference its key
        self._field, self._shift = field, shift

    @cached_property
    def gram(self) -> ExactGram:
        problem, field = self.spec, self._field
        kernel = problem.kernel if problem.kernel.has_exact_scale else problem.fitted_kernel
        table = ExactTable(problem.rows, field, not kernel.has_coordinates)
        if kernel.needs_data():
            X = ExactTable(problem.rows_for_gamma, field).get_rows(np.arange(len(table)))
            kernel = kernel.fitted(X, field.lift(problem.sample_weight.to_exact_array()))
            kernel = kernel.with_gamma(field.lift(kernel.gamma))
        return ExactGram.from_table(kernel, table, self._shift)


@dataclass(frozen=True, eq=False)
class ExactSubproblem(Subproblem):
    """The subproblem at ``index``, with its data in ``field``."""

    field: Arithmetic
    index: int
    shared: _SharedExactData

    @property
    def spec(self) -> ProblemSpec:
        """Return the specification of the full problem."""
        return self.shared.spec

    @property
    def full_gram(self) -> ExactGram:
        """Return the Gram matrix of all rows of the full problem."""
        return self.shared.gram

    @cached_property
    def gram(self) -> ExactGram:
        """Return the Gram matrix of the rows of this subproblem."""
        return self.full_gram.select_rows(self.rows)

    def to_arb_balls(self, precision: int) -> ExactSubproblem:
        """Return a copy whose kernel values are Arb balls with ``precision`` bits."""
        subproblem = replace(self)
        vars(subproblem).update(qp=self.qp, gram=self.gram.to_arb_balls(precision))
        return subproblem

    def to_float_balls(self) -> BallSubproblem:
        """Return this subproblem in float64 balls, or raise ``UndecidedInFloats``."""
        if self.field.describe_domain():
            raise UndecidedInFloats
        return get_ball_subproblems(self.spec)[self.index]

    def is_large(self, z: Array) -> bool:
        """Return whether screening in float64 balls would save time at the dual point ``z``."""
        problem = self.spec
        term_count = problem.feature_count if problem.kernel.is_linear else int(np.count_nonzero(z))
        return len(self.rows) * term_count > MAX_UNSCREENED_OPERATIONS


@dataclass(frozen=True, eq=False)
class BallSubproblem(Subproblem):
    """A subproblem whose data and Gram matrix are float64 balls around the exact values."""

    index: int
    gram: BallGram

    @cached_property
    def qp(self) -> DualQP:
        return self.formulation.build_dual(self.sample).convert_arithmetic(FLOAT_BALLS.lift)


_EXACT_CACHE = WeakKeyDictionary[ProblemSpec, list[ExactSubproblem]]()
_BALL_CACHE = WeakKeyDictionary[ModelMetadata, list[BallSubproblem]]()


def select_exact_field(non_rationals: list[Scalar], has_symbolic_data: bool = False) -> Arithmetic:
    """Return the smallest supported field that contains QQ and ``non_rationals``."""
    if expressions := [value for value in non_rationals if is_symbolic(value)]:
        return OrderedFunctionField.from_assumptions(expressions, has_symbolic_data)
    return AlgebraicArithmetic(non_rationals) if non_rationals else RationalArithmetic()


def get_exact_subproblems(problem: ProblemSpec, *extra_values: Array) -> list[ExactSubproblem]:
    """Return the subproblems of ``problem``, in a field that also contains ``extra_values``."""
    extra_irrationals = find_irrationals(*extra_values)
    is_cacheable = not (
        problem.formulation.get_symbolic_options() or problem.symbolic_cells or extra_irrationals
    )
    if is_cacheable and problem in _EXACT_CACHE:
        return _EXACT_CACHE[problem]
    field = select_exact_field(
        problem.find_irrational_numbers() + extra_irrationals, bool(problem.symbolic_cells)
    )
    subproblems = build_exact_subproblems(problem, field)
    if is_cacheable:
        _EXACT_CACHE[problem] = subproblems
    return subproblems


def build_exact_subproblems(problem: ProblemSpec, field: Arithmetic) -> list[ExactSubproblem]:
    """Return the subproblems in ``field``, which must contain the problem's numbers and symbols."""
    if field.ring is sage.SR:
        field.create_array(problem.find_irrational_numbers())  # raises for a non-rational function
    if field.describe_domain():
        if not problem.kernel.is_rational:
            raise ValueError("a symbol can only be checked with a rational kernel")
        for name, symbol in problem.formulation.get_symbolic_options().items():
            field.require_positive(name, symbol)
    data_field = field if field.contains_data else RationalArithmetic()
    subproblems = problem.build_subproblems(field.lift)
    shared = _SharedExactData(problem, data_field, subproblems[0].formulation.kernel_shift)
    return [
        ExactSubproblem(s.rows, s.formulation, s.sample, field, index, shared)
        for index, s in enumerate(subproblems)
    ]


def get_ball_subproblems(problem: ProblemSpec) -> list[BallSubproblem]:
    """Return the subproblems in float64 balls, or raise ``UndecidedInFloats``."""
    require_ieee()
    if problem.metadata not in _BALL_CACHE:  # only unmodified copies of a problem share this key
        _BALL_CACHE[problem.metadata] = _build_ball_subproblems(problem)
    return _BALL_CACHE[problem.metadata]


def _build_ball_subproblems(problem: ProblemSpec) -> list[BallSubproblem]:
    if problem.formulation.get_symbolic_options():
        raise UndecidedInFloats
    subproblems = problem.convert_subproblems(FLOAT_BALLS.lift, _enclose_column)
    evaluator = BallKernelEvaluator.from_exact_rows(_fit_ball_kernel(problem), problem.rows)
    shift = subproblems[0].formulation.kernel_shift
    return [
        BallSubproblem(s.rows, s.formulation, s.sample, index, BallGram(evaluator, s.rows, shift))
        for index, s in enumerate(subproblems)
    ]


def _enclose_column(column: RealArray) -> Any:
    source = column.lazy_source
    if isinstance(source, np.ndarray) and source.dtype == object:
        return FloatBall.from_value(column.to_exact_array())
    return FloatBall.from_rounded(round_table(column))


def _fit_ball_kernel(problem: ProblemSpec) -> Kernel:
    """Evaluate ``gamma='scale'`` as a ball, or exactly if that ball would be too wide."""
    kernel, rows, weights = problem.kernel, problem.rows_for_gamma, problem.sample_weight
    if not (kernel.needs_data() and kernel.has_exact_scale):
        return problem.fitted_kernel
    with suppress_undecided():
        return fit_gamma_enclosure(kernel, round_table(rows), _enclose_column(weights))
    if find_irrationals(X := rows.to_exact_array(), exact_weights := weights.to_exact_array()):
        raise UndecidedInFloats
    return kernel.fitted(X, exact_weights)
