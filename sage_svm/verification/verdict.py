"""
The verdict of a certificate, and the report that follows it.

Floats seldom satisfy the KKT conditions exactly, so a floating-point function is classified by
proved bounds on its own primal objective, never on that of a rescaled or repaired function.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sage.all as sage

from sage_svm.io.scalars import compute_median, is_infinite
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.utils.display import Section, format_count
from sage_svm.utils.formatting import MAX_DISPLAYED_ROWS, Formula
from sage_svm.utils.typing import Array, Interval, Scalar
from sage_svm.verification.kkt_conditions import (
    DUAL_FEASIBILITY,
    KKT_CONDITIONS,
    STATIONARITY,
    ConditionFailures,
)
from sage_svm.verification.prediction_bounds import PredictionBounds
from sage_svm.verification.result import VerificationResult

NEAR_RELATIVE_GAP = 0.01
"""A function within this relative gap is near the optimum; one proved beyond it is refuted."""

_NEGLIGIBLE_GAP = 1e-10  # relative to the dual objective's terms, where the optimum may be 0


class OptimalityStatus(enum.Enum):
    """The proved status of one floating-point function."""

    NEAR = enum.auto()  # by its relative gap or, if the optimum may be 0, by its absolute gap
    REFUTED = enum.auto()
    UNDECIDED = enum.auto()


class Verdict(NamedTuple):
    """The verdict's ``text``; ``is_near`` means that it states a proved nonzero gap."""

    text: str
    is_near: bool = False


def get_gap(lower: Scalar, upper: Scalar) -> Scalar:
    """Return the distance between two bounds."""
    return sage.oo if upper is sage.oo or lower is -sage.oo else upper - lower


def get_relative_gap(lower: Scalar, upper: Scalar) -> Scalar:
    """Return the gap divided by the least absolute value that the optimum can have."""
    gap = get_gap(lower, upper)
    if gap is sage.oo or gap == 0:
        return gap
    return sage.oo if lower <= 0 <= upper else gap / min(abs(lower), abs(upper))


def _format_upper_bound(value: Scalar) -> str:
    """Format ``value``, rounded up to two significant digits."""
    return sage.RealField(53, rnd="RNDU")(value).str(digits=2, no_sci=False) if value else "0"


def sum_bounds(results: Sequence[VerificationResult]) -> Interval:
    """Return the sums of the subproblems' lower and upper bounds, as Sage numbers."""
    lower = [result.to_sage(result.lower) for result in results]
    upper = [result.to_sage(result.upper) for result in results]
    return (
        -sage.oo if any(bound is -sage.oo for bound in lower) else sum(lower),
        sage.oo if any(bound is sage.oo for bound in upper) else sum(upper),
    )


def compute_verdict(results: Sequence[VerificationResult], is_rounded: bool) -> Verdict:
    """Return the verdict on a model's functions. ``is_rounded`` means that they are floats."""
    is_exact = all(result.evaluator.arithmetic.is_exact for result in results)
    arithmetic = f"in {'exact' if is_exact else 'ball'} arithmetic"
    is_optimal = all(result.is_optimal for result in results)
    if domain := results[0].evaluator.field.describe_domain():
        conditions = {failure.condition for result in results for failure in result.failures}
        if conditions & {DUAL_FEASIBILITY, STATIONARITY}:  # the others depend on the choice of b
            return Verdict(f"Refuted {arithmetic}: for {domain}, it is not always the optimum")
        status = "Proved" if is_optimal else "Not proved"
        return Verdict(f"{status} optimal {arithmetic}, for {domain}")
    if is_optimal:
        return Verdict(f"Proved optimal {arithmetic}")

    if is_rounded:
        statuses = set(map(classify_function, results))
        if statuses == {OptimalityStatus.NEAR}:
            return Verdict(_describe_gap(results), is_near=True)
        is_refuted = OptimalityStatus.REFUTED in statuses
    else:
        is_refuted = any(result.is_refuted for result in results)
    if is_refuted:
        return Verdict(f"Refuted {arithmetic}: this is not the optimum")
    return Verdict(f"Not proved optimal {arithmetic}")


def _describe_gap(results: Sequence[VerificationResult]) -> str:
    bounds = sum_bounds(results)
    relative_gap = get_relative_gap(*bounds)
    if relative_gap <= NEAR_RELATIVE_GAP:
        text = f"Proved optimal to a relative gap of {_format_upper_bound(relative_gap)}"
    else:
        text = f"Proved optimal to a gap of {_format_upper_bound(get_gap(*bounds))}"
    objectives = [result.objective for result in results if result.objective]
    if violation := max(objective.max_violation for objective in objectives):
        text += f", with constraints violated by at most {_format_upper_bound(violation)}"
    return text


def classify_function(result: VerificationResult) -> OptimalityStatus:
    """Compare the proved bounds on a function's primal objective with those on the optimum."""
    objective, reference = result.objective, result.reference or result
    if objective is None or result.is_indefinite or result.has_other_values:
        return OptimalityStatus.UNDECIDED
    # Subtract the objective's constant term, which would reduce the relative gap.
    constant = float(_get_float_qp(result).constant)
    lower, upper = (float(bound) - constant for bound in (reference.lower, reference.optimum_upper))
    gap = float(get_gap(*sum_bounds([result])))
    bounds = [float(bound) - constant for bound in (result.lower, result.upper)]
    magnitude = 0.0 if bounds[0] <= 0 <= bounds[1] else min(map(abs, bounds))
    allowed_violation = 0.0
    if objective.max_violation:
        allowed_violation = NEAR_RELATIVE_GAP * _get_constraint_scale(result)
    negligible_gap = 0.0
    if gap > NEAR_RELATIVE_GAP * magnitude and result.reference and lower <= 0 <= upper:
        negligible_gap = _NEGLIGIBLE_GAP * _estimate_objective_terms(reference)

    is_small = gap < math.inf and (gap <= NEAR_RELATIVE_GAP * magnitude or gap <= negligible_gap)
    if is_small and objective.max_violation <= allowed_violation:
        return OptimalityStatus.NEAR
    shortfall = float(reference.lower) - float(objective.upper)
    if objective.min_violation and (
        objective.min_violation > allowed_violation or shortfall > NEAR_RELATIVE_GAP * abs(lower)
    ):
        return OptimalityStatus.REFUTED
    if is_infinite(objective.lower) or is_infinite(reference.optimum_upper):
        return OptimalityStatus.UNDECIDED
    excess = result.to_sage(objective.lower) - reference.to_sage(reference.optimum_upper)
    is_refuted = float(excess) > max(NEAR_RELATIVE_GAP * abs(upper), negligible_gap)
    return OptimalityStatus.REFUTED if is_refuted else OptimalityStatus.UNDECIDED


def _get_float_qp(result: VerificationResult) -> DualQP:
    return result.evaluator.spec.float_subproblems[result.evaluator.subproblem.index].qp


def _get_constraint_scale(result: VerificationResult) -> float:
    """Return a translation-invariant scale for constraint violations."""
    qp, formulation = _get_float_qp(result), result.evaluator.spec.float_formulation
    linear = qp.eliminate_diagonal(result.evaluator.get_float_diagonal).linear
    scales = [np.abs(linear).max(), np.ptp(linear)]
    if formulation.has_margin:
        multipliers = [*map(float, result.evaluator.equality_multipliers)]
        scales.append(formulation.compute_margin(multipliers))
    if formulation.diagonal:  # a ball's constraints are in the units of its squared radius
        scales.append(abs(float(result.lower) - qp.constant))
    return float(min((scale for scale in scales if scale > 0), default=1))


def _estimate_objective_terms(result: VerificationResult) -> float:
    r"""
    Return `\sum |c_k z_k| + (\sum |z_k| \|\phi_k\|)^2` for the dual objective.

    If the bias absorbs a translation, the targets and the features are centred on the data.
    """
    evaluator, qp = result.evaluator, _get_float_qp(result)
    z, linear = np.abs(evaluator.point.z.astype(float)), qp.linear
    if evaluator.spec.formulation.is_translation_invariant:
        linear, squared_norms = linear - compute_median(linear), _get_squared_distances(result)
    else:
        squared_norms = evaluator.get_float_diagonal()
    norms = np.sqrt(np.abs(squared_norms))[qp.row]
    return float((np.abs(linear) @ z + (z @ norms) ** 2) * qp.scale)


def _get_squared_distances(result: VerificationResult) -> Array:
    """Return each row's squared distance in feature space from row 0, minus rounding error."""
    spec, rows = result.evaluator.spec, result.evaluator.subproblem.rows
    kernel, X = spec.fitted_kernel, spec.rows.values
    diagonal = result.evaluator.get_float_diagonal()
    products = kernel.block(X[rows], kernel.centres(X, rows[:1]))[:, 0]
    return (diagonal + diagonal[0] - 2 * products - 1e-14 * np.abs(diagonal)).clip(0)


def build_report(
    results: Sequence[VerificationResult],
    is_rounded: bool,
    predictions: PredictionBounds | None,
    notes: Sequence[str],
) -> list[Section]:
    """Return the sections of a certificate. ``is_rounded`` means that the model is in floats."""
    verdict, bounds = compute_verdict(results, is_rounded), sum_bounds(results)
    is_symbolic = bool(results[0].evaluator.field.describe_domain())
    notes = [*notes, *dict.fromkeys(note for result in results for note in result.notes)]
    defect = max(result.defect for result in results)
    table = [*_tabulate_convexity(defect, verdict), *_tabulate_bounds(*bounds, is_symbolic)]
    if verdict.is_near:
        if predictions:
            table += _tabulate_predictions(predictions)
            notes += filter(None, [predictions.describe_unsupported_kernel()])
        return [Section(verdict.text, " ".join(notes), table)]
    failures = [failure for result in results for failure in result.failures]
    conditions = [_describe_condition(name, failures, is_symbolic) for name in KKT_CONDITIONS]
    if not all(result.is_optimal for result in results):
        if is_rounded:
            notes = [*_explain_refutation(results), *notes]
        if bounds[1] is not sage.oo:
            notes.insert(0, "The bounds on the optimum are proved.")
    sections = [Section(verdict.text, " ".join(notes), [*conditions, *table])]
    if failures:
        sections.append(_tabulate_violations(failures, len(results[0].evaluator.spec), is_symbolic))
    return sections


def _format_bound(bound: Scalar, rounding: str, digits: int) -> str:
    return str(sage.RealField(80, rnd=rounding)(bound).str(digits=digits))


def _format_short_bound(bound: Scalar, rounding: str, digits: int = 12) -> Scalar | Formula:
    """Return ``bound`` if it prints short, or else a decimal rounded in the mode ``rounding``."""
    if len(str(bound)) <= 16:
        return bound
    text = _format_bound(bound, rounding, digits)
    mantissa, _, exponent = text.partition("e")
    return Formula(text, rf"{mantissa} \times 10^{{{exponent}}}" if exponent else text)


def _explain_refutation(results: Sequence[VerificationResult]) -> list[str]:
    """Return the evidence against the first refuted function, if there is one."""
    statuses = list(map(classify_function, results))
    if OptimalityStatus.REFUTED not in statuses:
        return []
    index = statuses.index(OptimalityStatus.REFUTED)
    result, subject = results[index], f"Function {index}" if statuses[1:] else "It"
    objective, reference = result.objective, result.reference or result
    assert objective
    if objective.min_violation:
        amount = _format_bound(objective.min_violation, "RNDD", 2)
        sentences = [f"{subject} violates a constraint by at least {amount}."]
    else:
        lower = _format_bound(result.to_sage(objective.lower), "RNDD", 6)
        upper = _format_bound(reference.to_sage(reference.optimum_upper), "RNDU", 6)
        sentences = [
            f"{subject} has an objective of at least {lower}; the optimum is at most {upper}."
        ]
    gap = get_relative_gap(result.to_sage(result.lower), result.to_sage(result.optimum_upper))
    factor = f"{float(result.gap.scale):.8g}" if result.gap else "1"
    if factor != "1" and gap <= NEAR_RELATIVE_GAP:
        sentences.append(
            f"Multiplied by about {factor}, it would be optimal to a "
            f"relative gap of {_format_upper_bound(gap)}."
        )
    return sentences


def _describe_condition(
    name: str, failures: Sequence[ConditionFailures], is_symbolic: bool
) -> list[object]:
    """Return the table row for the KKT condition ``name``."""
    failures = [failure for failure in failures if failure.condition == name]
    proved_count = sum(int(failure.is_proved().sum()) for failure in failures)
    if not proved_count:
        count = sum(len(failure.indices) for failure in failures)
        return [name, f"undecided in {format_count(count, 'place')}" if failures else "holds"]
    cells: list[object] = [name, f"fails in {format_count(proved_count, 'place')}"]
    if is_symbolic:
        return cells
    amounts = (v.amount for failure in failures for v in failure.iter_largest_violations(1))
    return [*cells, "by at most", max(amounts, key=float)]


def _tabulate_violations(
    failures: Sequence[ConditionFailures], row_count: int, is_symbolic: bool
) -> Section:
    count = sum(len(failure.indices) for failure in failures)
    limit = count if row_count <= MAX_DISPLAYED_ROWS else 5
    if is_symbolic:
        violations = [v for failure in failures for v in failure.iter_violations()]
    else:
        violations = [v for failure in failures for v in failure.iter_largest_violations(limit)]
        violations.sort(key=lambda violation: -float(violation.amount))
    table: list[list[object]] = [["row", "condition", "amount", ""]]
    table += [["all" if row is None else row, *cells] for row, *cells in violations[:limit]]
    note = f"violations() lists all {count:,}." if count > limit else ""
    return Section("Violations", rows=table, header=True, note=note)


def _tabulate_convexity(defect: Scalar, verdict: Verdict) -> list[list[object]]:
    if not defect:
        return []
    if verdict.is_near:
        text = f"the bounds allow for eigenvalues down to -{_format_upper_bound(defect)}"
        return [["convexity", text]]
    return [["convexity", "not proved, so the point may be only stationary"]]


def _tabulate_bounds(lower: Scalar, upper: Scalar, is_symbolic: bool) -> list[list[object]]:
    gap = get_gap(lower, upper)
    if is_symbolic and gap is sage.oo:
        return []
    if gap is not sage.oo and gap == 0:
        return [["optimum", lower]]
    return [
        ["lower bound", _format_short_bound(lower, "RNDD")],
        ["upper bound", _format_short_bound(upper, "RNDU")],
        ["duality gap", _format_short_bound(gap, "RNDU", 2)],
    ]


def _tabulate_predictions(predictions: PredictionBounds) -> list[list[object]]:
    support, nonsupport, undecided = map(len, predictions.support_partition)
    text = (
        f"{support:,} rows proved to be, {nonsupport:,} proved not to be, {undecided:,} left open"
    )
    table: list[list[object]] = [["support vectors", text]]
    if predictions.has_labels:
        proved_count, row_count = predictions.training_label_counts
        text = f"{proved_count:,} of {row_count:,} proved to be the optimum's"
        table.insert(0, ["training labels", text])
    return table
