"""Reference solutions, which bound the distance of a verified function from the optimum."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from sage_svm.errors import ConvergenceError
from sage_svm.formulations.training import fit
from sage_svm.models.functions import SubproblemOptimum
from sage_svm.solvers.preprocessing import SolverOptions
from sage_svm.verification.result import VerificationResult, verify_in_floats
from sage_svm.verification.verdict import OptimalityStatus, classify_function


def add_references(
    results: Sequence[VerificationResult], optima: Sequence[SubproblemOptimum] | None = None
) -> list[VerificationResult]:
    """
    Add a ``reference`` to each result whose multipliers do not prove it near the optimum.

    A large duality gap may be due to the multipliers, and only a function with a lower objective
    can refute this one. ``optima`` are new solutions whose multipliers ``results`` already use; if
    it is ``None``, the problem is solved here.
    """
    updated = list(results)
    indices = [index for index, result in enumerate(results) if _should_add_reference(result)]
    if indices and optima is not None:
        for index in indices:
            updated[index] = replace(updated[index], reference=optima[index].verify_solution())
    elif indices:
        spec = results[0].evaluator.spec
        with contextlib.suppress(ConvergenceError, ValueError):  # it may have no optimum
            solutions = fit(spec, SolverOptions())
            for index in indices:
                number = results[index].evaluator.subproblem.index
                optimum = SubproblemOptimum.from_solution(spec, solutions[number], number)
                updated[index] = _compare_with_optimum(results[index], optimum)
    return updated


def _should_add_reference(result: VerificationResult) -> bool:
    if result.objective is None or result.is_indefinite or result.has_other_values:
        return False
    status = classify_function(result)
    if status is OptimalityStatus.REFUTED:
        # Inaccurate multipliers may imply a suboptimal rho or epsilon.
        return result.reference is None
    distance = abs(float(result.objective.upper) - float(result.lower))
    is_only_infeasible = result.objective.max_violation and distance <= 1e-3 * abs(result.lower)
    return status is OptimalityStatus.UNDECIDED and not is_only_infeasible


def _compare_with_optimum(
    result: VerificationResult, optimum: SubproblemOptimum
) -> VerificationResult:
    """Verify the function with the optimal multipliers; keep them if they prove it near-optimal."""
    reference, candidate = optimum.verify_solution(), result.evaluator.point.primal_point
    if candidate.weights is None and candidate.coefficients is None:  # it is w(z) for its own z
        return replace(result, reference=reference)
    point = optimum.build_primal_dual_point(candidate)
    rechecked = replace(verify_in_floats(optimum.spec, optimum.index, point), reference=reference)
    if classify_function(rechecked) is OptimalityStatus.NEAR:
        return rechecked
    return replace(result, reference=reference, objective=rechecked.objective)
