"""
Training in floating point: from a validated problem to a solution of each of its subproblems.

:func:`fit` lists the steps of a fit, and :func:`solve_subproblem` those of one decision function.
:class:`BatchSolver` solves many small subproblems together in compiled code.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from gmpy2 import mpq

from sage_svm.errors import ConvergenceError
from sage_svm.formulations.base import Formulation
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import Solution, Subproblem
from sage_svm.formulations.targets import VotingRule, mark_near_ties
from sage_svm.io.containers import to_dense
from sage_svm.io.scalars import compute_median
from sage_svm.kernels.base import Kernel
from sage_svm.solvers.base import (
    SUMMATION_ERROR,
    TIGHT_TOLERANCE,
    SolverFailure,
    SolverInput,
    SolverResult,
    ViolationCallback,
)
from sage_svm.solvers.dispatch import SolverNotConverged, solve_qp
from sage_svm.solvers.dual_qp import DualQP, WeightedSample
from sage_svm.solvers.extended_precision import ExtendedPrecisionSolver
from sage_svm.solvers.preprocessing import (
    PreprocessedData,
    PreprocessingOptions,
    RowMerge,
    SolverOptions,
)
from sage_svm.utils.progress import Progress
from sage_svm.utils.threads import WorkerPool, limit_blas_threads
from sage_svm.utils.typing import Array

_MIN_PARALLEL_ROWS = 100  # per subproblem; below this, threads only contend for the GIL
_MAX_FAST_FIT_ENTRIES = 100_000  # of X, up to which a fit is likely to finish immediately
_MAX_DIVERGENCE_CHECK_VARIABLES = 1_000  # up to which extended precision confirms a divergence
_MAX_CLASS_SIZE = 256  # beyond which the overhead of the general solver is negligible
_MAX_DENSE_PAIRS = 50  # up to which the coefficient matrix is dense
_MAX_FULL_GRAM_ROWS = 600  # up to which the whole Gram matrix is computed at once


def fit(
    spec: ProblemSpec, options: SolverOptions, starts: Sequence[Array] | None = None
) -> list[Solution]:
    """Solve each subproblem of ``spec``, which was validated when it was constructed."""
    is_fast = spec.points.values.size <= _MAX_FAST_FIT_ENTRIES
    with Progress("fitting", options.progress, is_fast) as progress, WorkerPool() as pool:
        formulation = spec.float_formulation
        # Preprocess the rows, and split them into one subproblem per decision function.
        subproblems = SubproblemSet(
            spec, spec.get_preprocessing_options(formulation), options, pool
        )
        return subproblems.solve(formulation, progress, starts)


class SubproblemSet:
    """
    The preprocessed rows of ``spec``, and the rows and sample of each of its subproblems.

    It can be reused, with its kernel cache, for any formulation with the same ``preprocessing``.
    """

    def __init__(
        self,
        spec: ProblemSpec,
        preprocessing: PreprocessingOptions,
        options: SolverOptions,
        pool: WorkerPool,
    ) -> None:
        kernel, self.rule, sample = spec.fitted_kernel, spec.rule, spec.sample
        self.data = PreprocessedData(spec.rows.values, kernel, sample, preprocessing, options, pool)
        self.original_splits = list(self.rule.split_sample(sample))

    @functools.cached_property
    def merged_splits(self) -> list[tuple[Array, WeightedSample]]:
        """Return the merged rows and sample of each subproblem. The batch solver needs none."""
        return list(self.rule.split_sample(self.data.sample))

    def solve(
        self, formulation: Formulation, progress: Progress, starts: Sequence[Array] | None = None
    ) -> list[Solution]:
        """Solve each subproblem on its original rows, then refine any one-vs-rest ties."""
        solutions = _solve_subproblems(self, formulation, progress, starts)
        return _refine_ovr_ties(self, formulation, progress, solutions)


def _solve_subproblems(
    subproblems: SubproblemSet,
    formulation: Formulation,
    progress: Progress,
    starts: Sequence[Array] | None,
) -> list[Solution]:
    """Solve small pairs of classes in one batch, and the other subproblems one by one."""
    data, rule, splits = subproblems.data, subproblems.rule, subproblems.original_splits
    gram, is_linear = data.gram, data.kernel.is_linear
    solutions: list[Solution | None] = [None] * len(splits)
    if isinstance(rule, VotingRule) and can_solve_in_batch(data, rule, formulation):
        solutions = BatchSolver(data, rule, splits).solve(formulation, progress)
    unsolved = [index for index, solution in enumerate(solutions) if solution is None]
    callbacks = _create_progress_callbacks(progress, unsolved, data.options.tol)

    def solve_index(index: int) -> Solution:
        start = None if starts is None else starts[index]
        return solve_subproblem(subproblems, index, formulation, callbacks[index], start)

    row_count = sum(len(subproblems.merged_splits[index][0]) for index in unsolved)
    is_parallel = (
        len(unsolved) > 1
        and row_count / len(unsolved) > _MIN_PARALLEL_ROWS
        and not data.options.verbose
        and gram.is_compiled
        and gram.cache is None
    )
    # If the first subproblem may compute the whole Gram matrix, it runs alone with all threads.
    serial_count = int(is_linear and gram.should_store_matrix) if is_parallel else len(unsolved)
    serial, parallel = unsolved[:serial_count], unsolved[serial_count:]
    should_limit_blas = unsolved and (is_parallel or is_linear or not gram.is_compiled)
    with limit_blas_threads() if should_limit_blas else contextlib.nullcontext():
        remaining = iter([*map(solve_index, serial), *gram.pool.map(solve_index, parallel)])
    return [solution or next(remaining) for solution in solutions]


def solve_subproblem(
    subproblems: SubproblemSet,
    index: int,
    formulation: Formulation,
    report: ViolationCallback,
    start: Array | None = None,
    tied_solution: Solution | None = None,
) -> Solution:
    """
    Solve subproblem ``index`` on its merged rows, and return the solution on its original rows.

    If ``tied_solution`` is given, refine it in extended precision instead.
    """
    data, merge = subproblems.data, subproblems.data.merge
    rows, sample = subproblems.original_splits[index]
    merged_rows, merged_sample = subproblems.merged_splits[index]
    if len(rows) < len(merge.merged_index):
        merge = merge.restrict_rows(rows, merged_rows)

    start = None if start is None else merge.merge_point(start)
    function_count = len(subproblems.original_splits)
    solver = SubproblemSolver(data, merged_rows, merged_sample, start, report, function_count)
    if tied_solution:
        failures = {
            tied_solution.solvers[
                0
            ]: "the decision values of two classes are equal within its error"
        }
        solution = solver.solve_in_extended_precision(
            Subproblem(merged_rows, formulation, merged_sample),
            SolverNotConverged(failures, merge.merge_point(tied_solution.z), False),
        )
    else:
        solution = formulation.compute_optimum(solver)
    report(0)

    if len(merged_rows) > 1000:  # preprocessing may have checked only a subsample of the rows
        data.check_convexity(merged_rows[solution.support])
    merged, original = solution.subproblem, Subproblem(rows, formulation, sample)
    assert solution.values is not None
    z, values = merge.expand_solution(
        merged.cancel_opposite_multipliers(solution.z),
        solution.values,
        merged.qp,
        lambda: original.qp,
        merge.compute_weight_fractions(sample, merged_sample),
    )
    return replace(
        solution, subproblem=original, z=z, values=values, is_stationary=data.may_be_nonconvex
    )


def _refine_ovr_ties(
    subproblems: SubproblemSet,
    formulation: Formulation,
    progress: Progress,
    solutions: list[Solution],
) -> list[Solution]:
    """For one-vs-rest, use extended precision for functions that doubles cannot rank."""
    if not subproblems.rule.is_one_vs_rest:
        return solutions
    is_tied = mark_near_ties(np.array([solution.values for solution in solutions]).T)
    for index in np.flatnonzero(is_tied.any(axis=0)).tolist():
        if solutions[index].extended:
            continue
        try:
            solutions[index] = solve_subproblem(
                subproblems, index, formulation, lambda _: progress.step(), None, solutions[index]
            )
        except ConvergenceError:
            # Many exact ties occur only with a linear kernel, where each function has w = 0.
            if not subproblems.data.kernel.is_linear and is_tied[:, index].mean() > 0.01:
                raise
    return solutions


def _create_progress_callbacks(
    progress: Progress, indices: Sequence[int], tol: float
) -> dict[int, ViolationCallback]:
    """Return a callback per subproblem, which measures progress in digits of KKT violation."""
    max_violations, fractions = dict.fromkeys(indices, 2 * tol), dict.fromkeys(indices, 0.0)

    def report_violation(index: int, violation: float) -> None:
        if math.isfinite(violation):
            largest = max_violations[index] = max(max_violations[index], violation)
            fraction = math.log(largest / max(violation, tol)) / math.log(largest / tol)
            if fraction > fractions[index]:
                progress.completed_fraction += (fraction - fractions[index]) / len(indices)
                fractions[index] = fraction
        progress.step()

    return {index: functools.partial(report_violation, index) for index in indices}


@dataclass(eq=False)
class SubproblemSolver:
    """
    The solvers on ``rows``, a subset of the merged rows of ``data``, for any formulation.

    ``function_count`` is the model's number of decision functions.
    """

    data: PreprocessedData
    rows: Array
    sample: WeightedSample
    start: Array | None
    report: ViolationCallback
    function_count: int = 1

    @property
    def kernel(self) -> Kernel:
        """Return the fitted kernel."""
        return self.data.kernel

    def group_equal_rows(self) -> Array:
        """Return an index per row, shared by rows with equal features."""
        return self.data.duplicate_groups[self.rows]

    def compute_typical_squared_norm(self) -> float:
        """Return the squared feature-space norm of a typical row."""
        gram = self.data.gram
        return compute_median(np.abs(gram.diagonal[self.rows])) or gram.max_diagonal or 1.0

    def solve(self, formulation: Formulation, warm: bool = True) -> Solution:
        """Return the optimum of ``formulation``, in extended precision if doubles fail."""
        problem, subproblem = self.build_solver_input(formulation, self.start if warm else None)
        try:
            result, solver_name = solve_qp(problem)
        except SolverNotConverged as failure:
            return self.solve_in_extended_precision(subproblem, failure)
        return self.build_solution(subproblem, result, solver_name)

    def build_solver_input(
        self, formulation: Formulation, start: Array | None
    ) -> tuple[SolverInput, Subproblem]:
        """Return the solvers' input for ``formulation``, and its subproblem."""
        data, rows = self.data, self.rows
        subproblem = Subproblem(rows, formulation, self.sample)

        def get_diagonal() -> Array:
            return data.gram.diagonal[rows] - data.kernel_shift

        qp = subproblem.qp.eliminate_diagonal(get_diagonal)
        base_multiplier = formulation.estimate_equality_multiplier(qp, self.sample)
        linear = qp.linear + base_multiplier if base_multiplier else qp.linear
        problem = SolverInput(
            replace(qp, row=rows[qp.row], linear=linear),
            data.gram,
            subproblem,
            data.options,
            start if start is not None and len(start) == len(qp) else None,
            self.report,
            data.centre,
            base_multiplier,
            get_diagonal() * subproblem.diagonal if subproblem.diagonal else None,
        )
        return problem, subproblem

    def build_solution(
        self, subproblem: Subproblem, result: SolverResult, solver_name: str
    ) -> Solution:
        """Return ``result`` as a solution in the original, uncentred features."""
        problem, data = result.problem, self.data
        # Raise the bias by the solver's error, so that f >= 0 wherever it should be 0.
        function, error = result.function, 0.0
        is_zero = function is not None and not len(function.coefficients)
        if subproblem.formulation.has_rows_on_boundary and not is_zero:
            error = result.margin_error
        shift = problem.base_multiplier + error
        intervals = [(lower + shift, upper + shift) for lower, upper in result.intervals]
        w = constant = None
        if data.should_store_weights(self.function_count):
            w = problem.compute_weights(result.z) if result.weights is None else result.weights
            w, bias_correction, penalised_bias = data.restore_weights(w)
            correction, constant = float(bias_correction), float(penalised_bias)
            intervals = [(lower - correction, upper - correction) for lower, upper in intervals]
        solution = Solution(
            subproblem,
            result.z,
            intervals,
            (solver_name,),
            result.steps,
            converged=not problem.options.max_steps or result.has_converged,
            weights=w,
            constant=constant,
            values=result.values + (subproblem.origin + error),
        )
        if function is None:
            return solution
        bias = mpq(subproblem.compute_bias(solution.equality_multipliers)) + function.bias
        indices = data.merge.representatives[function.indices]
        extended = replace(function, bias=bias, margin=mpq(solution.margin), indices=indices)
        constant = float(function.bias)
        squared_norm = 0.0 if result.weights is None else float(result.weights @ result.weights)
        if data.kernel_shift:  # the last weight is that of the constant feature
            squared_norm -= constant**2 / data.kernel_shift
        return replace(solution, constant=constant, squared_norm=squared_norm, extended=extended)

    def solve_in_extended_precision(
        self, subproblem: Subproblem, failure: SolverNotConverged
    ) -> Solution:
        """Continue in extended precision from the best point of ``failure``."""
        data, failures = self.data, failure.failures

        def check_interrupt() -> None:
            data.gram.pool.raise_if_cancelled()
            self.report(math.inf)

        if not failure.diverged or len(subproblem.qp) <= _MAX_DIVERGENCE_CHECK_VARIABLES:
            solver = ExtendedPrecisionSolver(subproblem.qp, data, self.rows, subproblem)
            try:
                result = solver.solve(failure.best_z, check_interrupt)
            except SolverFailure as error:
                failures = failures | {"pivoting in extended precision": str(error)}
            else:
                function, w = result.function, None
                if function.support_vectors is None:
                    w = function.compute_weights(data.feature_count).astype(float)
                return Solution(
                    subproblem,
                    result.z,
                    result.intervals,
                    (next(iter(failures)), "pivoting"),
                    result.pivots,
                    weights=w,
                    values=result.values,
                    squared_norm=result.squared_norm,
                    objective=result.objective,
                    extended=function,
                )
        reasons = "; ".join(f"{name}: {reason}" for name, reason in failures.items())
        raise ConvergenceError(
            f"no solver converged at tol={data.options.tol:g} ({reasons}). "
            f"{subproblem.formulation.convergence_hint}"
        )


def can_solve_in_batch(data: PreprocessedData, rule: VotingRule, formulation: Formulation) -> bool:
    """Return whether the subproblems are soft margins on pairs of small classes."""
    options = data.options
    is_soft_margin = formulation.has_path and formulation.has_bias and not formulation.is_hard
    has_default_options = options.solver == "auto" and not (options.max_steps or options.verbose)
    if not (
        is_soft_margin
        and has_default_options
        and rule.one_vs_one_class_count
        and data.gram.is_compiled
    ):
        return False
    return int(np.bincount(data.sample.target).max()) <= _MAX_CLASS_SIZE


class BatchSolver:
    """
    The solver for the pairs of ``rule``. ``splits`` has each pair's original rows and sample.

    The variables of all pairs are concatenated. Merged rows are sorted by class, so the rows of a
    pair are two contiguous segments.
    """

    def __init__(
        self,
        data: PreprocessedData,
        rule: VotingRule,
        splits: Sequence[tuple[Array, WeightedSample]],
    ) -> None:
        self._data, self._splits, self._pairs = data, splits, np.array(rule.pairs)
        self._class_starts = data.sample.target.searchsorted(np.arange(len(rule.classes) + 1))
        sizes = np.diff(self._class_starts)[self._pairs].ravel()
        stops = sizes.cumsum()
        self._pair_starts = np.concatenate([[0], stops[1::2]])
        # In each segment, a variable's merged row is its index plus the segment's shift.
        self._segment_shifts = self._class_starts[self._pairs].ravel() - (stops - sizes)
        self._rows = np.arange(stops[-1]) + self._segment_shifts.repeat(sizes)
        labels = (np.arange(len(sizes)) % 2 * 2 - 1).repeat(sizes)
        self._sample = WeightedSample(labels, data.sample.weights[self._rows])

    def solve(self, formulation: Formulation, progress: Progress) -> list[Solution | None]:
        """Return the solution of each pair, or None for one that needs the general solvers."""
        qp, data = formulation.build_dual(self._sample), self._data
        z, values, intervals, step_counts = self._run_compiled_solver(qp, progress)
        weights = None
        if data.should_store_weights(len(intervals)):
            weights, bias_corrections, _ = data.restore_weights(self._compute_weights(z))
            intervals -= bias_corrections[:, None]
        merge, sample = self._build_merge()
        z, values = merge.expand_solution(
            z,
            values,
            qp,
            lambda: formulation.build_dual(sample),
            merge.compute_weight_fractions(sample, self._sample),
        )
        # The bias and the margin are affine in the equality multipliers, so they vectorise.
        equality_multipliers = [(intervals[:, 0] + intervals[:, 1]) / 2]
        biases = np.asarray(formulation.compute_bias(equality_multipliers)).tolist()
        margins = np.broadcast_to(
            formulation.compute_margin(equality_multipliers), len(intervals)
        ).tolist()
        solutions: list[Solution | None] = []
        stop, is_stationary = 0, data.may_be_nonconvex
        results = zip(self._splits, intervals.tolist(), step_counts.tolist(), strict=True)
        for index, ((rows, pair_sample), interval, steps) in enumerate(results):
            start, stop = stop, stop + len(rows)
            solution = Solution(
                Subproblem(rows, formulation, pair_sample),
                z[start:stop],
                [tuple(interval)],
                ("decomposition",),
                iterations=steps,
                is_stationary=is_stationary,
                weights=None if weights is None else weights[index],
                values=values[start:stop],
            )
            # Fill the cached properties.
            vars(solution).update(
                bias=biases[index], margin=margins[index], coefficients=solution.z
            )
            solutions.append(None if steps < 0 else solution)
        return solutions

    def _run_compiled_solver(
        self, qp: DualQP, progress: Progress
    ) -> tuple[Array, Array, Array, Array]:
        """Return z, the decision values, and each pair's bias interval and step count."""
        from sage_svm.solvers.compiled_smo import solve_class_pairs

        data, class_starts, pairs = self._data, self._class_starts.tolist(), self._pairs
        gram, rows = data.gram, np.arange(data.gram.size)
        full_gram = gram.compute_block(rows, rows) if gram.size <= _MAX_FULL_GRAM_ROWS else None

        def compute_block(start: int, row_stop: int, column_stop: int) -> Array:
            if full_gram is None:
                return gram.compute_block(rows[start:column_stop], rows[start:row_stop])
            return np.ascontiguousarray(full_gram[start:row_stop, start:column_stop])

        diagonal_blocks = np.empty((gram.size, np.diff(self._class_starts).max()))
        for start, stop in itertools.pairwise(class_starts):
            if stop > start:
                diagonal_blocks[start:stop, : stop - start] = compute_block(start, stop, stop)
        z, values = np.zeros((2, len(qp)))
        intervals, step_counts = np.zeros((len(pairs), 2)), np.zeros(len(pairs), int)
        centre_norm = 0.0 if data.centre is None else float(np.linalg.norm(data.centre))
        tolerance = min(data.options.tol, TIGHT_TOLERANCE)
        error_factors = SUMMATION_ERROR * gram.kernel.degree, 2 * centre_norm
        first_pairs = pairs[:, 0].searchsorted(np.arange(len(class_starts))).tolist()

        def solve_pairs_of_class(code: int) -> None:
            """Solve the pairs whose first class is ``code``."""
            batch = slice(first_pairs[code], first_pairs[code + 1])
            solve_class_pairs(
                diagonal_blocks,
                compute_block(class_starts[code], class_starts[code + 1], gram.size),
                self._class_starts[code : code + 2],
                self._class_starts[pairs[batch, 1]],
                self._pair_starts[batch.start :],
                (qp.linear, qp.low, qp.high),
                tolerance,
                error_factors,
                (z, values, intervals[batch], step_counts[batch]),
            )
            progress.completed_fraction = batch.stop / len(pairs)
            progress.step()

        codes = np.flatnonzero(np.diff(first_pairs)).tolist()
        (gram.pool if full_gram is None else WorkerPool(1)).map(solve_pairs_of_class, codes)
        return z, values, intervals, step_counts

    def _compute_weights(self, z: Array) -> Array:
        """Return a matrix whose rows are the w of each pair."""
        gram, pair_count = self._data.gram, len(self._pairs)
        if pair_count <= _MAX_DENSE_PAIRS:
            coefficients = np.zeros((pair_count, gram.size))
            coefficients[np.arange(pair_count).repeat(np.diff(self._pair_starts)), self._rows] = z
            return coefficients @ gram.X
        from scipy.sparse import csr_matrix

        shape = (pair_count, gram.size)
        return to_dense(csr_matrix((z, self._rows, self._pair_starts), shape) @ gram.X)

    def _build_merge(self) -> tuple[RowMerge, WeightedSample]:
        """Return the map from all pairs' original rows to the variables, and those rows' sample."""
        arrays = ((rows, sample.target, sample.weights) for rows, sample in self._splits)
        rows, labels, weights = map(np.concatenate, zip(*arrays, strict=True))
        pair_sizes = [len(pair_rows) for pair_rows, _ in self._splits]
        segments = np.arange(0, len(self._segment_shifts), 2).repeat(pair_sizes) + (labels > 0)
        merged_rows = self._data.merge.merged_index[rows]
        variables = np.where(merged_rows < 0, -1, merged_rows - self._segment_shifts[segments])
        return RowMerge(self._rows, variables), WeightedSample(labels, weights)
