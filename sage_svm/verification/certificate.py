"""The certificate of a solution, and its JSON file for :mod:`sage_svm.checker`."""

from __future__ import annotations

import functools
import hashlib
import json
import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from sage_svm.io.scalars import is_infinite, to_exact_array, to_object_array
from sage_svm.utils.display import Displayable, Section
from sage_svm.utils.files import PathLike, write_atomically
from sage_svm.utils.progress import track_progress
from sage_svm.utils.typing import Array, Interval, Json, NewRows, Scalar
from sage_svm.verification.exact_encoding import (
    encode_exact_array,
    serialize_kernel,
)
from sage_svm.verification.exact_subproblem import ExactSubproblem
from sage_svm.verification.float_ball import has_ieee_rounding
from sage_svm.verification.kkt_conditions import Violation
from sage_svm.verification.kkt_evaluator import KKTEvaluator
from sage_svm.verification.prediction_bounds import CertifiedModel, PredictionBounds
from sage_svm.verification.result import VerificationResult
from sage_svm.verification.verdict import (
    build_report,
    compute_verdict,
    get_gap,
    get_relative_gap,
    sum_bounds,
)

_FORMAT, _VERSION = "sage_svm certificate", 2


class Certificate(Displayable):
    """
    The KKT conditions, each proved or refuted, and proved bounds on the optimum.

    EXAMPLES::

        sage: from sage_svm import *
        sage: P = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo)
        sage: P.verify([2/5, 0, 2/5])
        Proved optimal in exact arithmetic
          stationarity             holds
          primal feasibility       holds
          dual feasibility         holds
          complementary slackness  holds
          optimum                  2/5
          w that they imply        (2/5, 4/5)
          b that suits them best   -11/5
    """

    def __init__(
        self,
        results: list[VerificationResult],
        model: CertifiedModel | None = None,
        notes: Sequence[str] = (),
        is_rounded: bool = False,
    ) -> None:
        self._results, self._certified_model, self._notes = results, model, notes
        self._is_rounded, self._domain = is_rounded, results[0].evaluator.field.describe_domain()

    def is_optimal(self) -> bool:
        """
        Return whether the solution is proved to be exactly optimal.

        A floating-point model seldom is; :meth:`bounds` bounds its suboptimality.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [3]], [-1, 1])
            sage: P.solve(exact=True).verify().is_optimal(), P.solve().verify().is_optimal()
            (True, False)
        """
        return all(result.is_optimal for result in self._results)

    def bounds(self) -> Interval:
        """
        Return a proved lower and upper bound on the primal optimum.

        For a model or a hyperplane, the upper one is at least its own objective. With more than two
        classes they bound the sum of the optima of all subproblems.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).verify([1/4, 1/4]).bounds()
            (3/8, 1/2)
        """
        return sum_bounds(self._results)

    def gap(self) -> Scalar:
        """
        Return the distance between the bounds. It bounds ``|objective - optimum|`` for a model.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem(*blobs()).solve().verify().gap() < 1e-9
            True
        """
        return get_gap(*self.bounds())

    def violations(self) -> list[Violation]:
        """
        Return the conditions that fail, each with its ``row``, ``condition`` and ``amount``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1]], [-1, 1])
            sage: [(v.row, v.condition, v.amount) for v in P.verify([2, 2]).violations()]
            [(0, 'dual feasibility', 1), (1, 'dual feasibility', 1)]
        """
        failures = (failure for result in self._results for failure in result.failures)
        return [violation for failure in failures for violation in failure.iter_violations()]

    def relative_gap(self) -> Scalar:
        """
        Return an upper bound on the gap divided by the absolute value of the optimum.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).verify([1/4, 1/4]).relative_gap()
            1/3
        """
        self._require_numbers("relative gap")
        return get_relative_gap(*self.bounds())

    def verdict(self) -> str:
        """
        Return the first line of the report.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [2]], [-1, 1]).verify([1/4, 1/4]).verdict()
            'Refuted in exact arithmetic: this is not the optimum'
        """
        return compute_verdict(self._results, self._is_rounded).text

    def _require_numbers(self, quantity: str) -> None:
        if self._domain:
            raise ValueError(f"with a symbol there is no {quantity}; give the symbol a value")

    @property
    def _predictions(self) -> PredictionBounds:
        self._require_numbers("one optimum to compare with")
        if not has_ieee_rounding():
            raise FloatingPointError(
                "bounds on predictions need floats that round to nearest and underflow gradually, "
                "and this thread's floating-point mode was changed; restore it, as with fesetround"
            )
        return self._cached_predictions

    @cached_property
    def _cached_predictions(self) -> PredictionBounds:
        assert self._certified_model
        return PredictionBounds(self._results, self._certified_model)

    def _warn_if_kernel_is_unsupported(self) -> None:
        if message := self._predictions.describe_unsupported_kernel():
            warnings.warn(message, stacklevel=4)  # skips the method and its progress wrapper

    @track_progress("bounding")
    def decision_bounds(self, X: NewRows) -> tuple[Array, Array]:
        """
        Return two arrays of floats that enclose the exact optimum's decision value at each row.

        The optimum is the model of ``solve(exact=True)``, bias included. With more than two classes
        there is a column for each of the model's ``pairs()``. Where nothing is proved, the bounds
        are infinite.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem(*blobs(), kernel=GaussianKernel(1))
            sage: lower, upper = P.solve().verify().decision_bounds([(0, 0), (1, 2)])
            sage: value = P.solve(exact=True).decision_function((1, 2))
            sage: RBF(lower[1]) < value < RBF(upper[1]) < RBF(lower[1]) + 1/1000
            True
        """
        lower, upper = self._predictions.bound_decision_values(X)
        self._warn_if_kernel_is_unsupported()
        if lower.shape[1] == 1:
            lower, upper = lower[:, 0], upper[:, 0]
        is_single_row = len(lower) == 1 and self._predictions.model.is_single_row(X)
        return (lower[0], upper[0]) if is_single_row else (lower, upper)

    @track_progress("bounding")
    def label_is_proved(self, X: NewRows) -> Array | bool:
        """
        Return, for each row, whether the model's label is proved to be the exact optimum's.

        EXAMPLES::

            sage: from sage_svm import *
            sage: certificate = ClassificationProblem([[0], [3]], [-1, 1]).solve().verify()
            sage: certificate.label_is_proved([[1], [3/2], [2]])
            array([ True, False,  True])
        """
        if not self._predictions.has_labels:
            raise ValueError("a regression has no labels; decision_bounds(X) encloses its values")
        proved = self._predictions.prove_labels(X)
        self._warn_if_kernel_is_unsupported()
        is_single_row = len(proved) == 1 and self._predictions.model.is_single_row(X)
        return bool(proved[0]) if is_single_row else proved

    @track_progress("bounding")
    def proved_support(self) -> tuple[list[int], list[int]]:
        """
        Return the rows proved to be support vectors of every optimum, and those proved not to be.

        A row on the margin is in neither list. ``solve(exact=True).support()`` decides those too.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [2], [3], [9]], [0, 1, 0, 1, 1])
            sage: P.solve().verify().proved_support()
            ([1, 2], [4])
        """
        support, nonsupport, _ = self._predictions.support_partition
        return support.tolist(), nonsupport.tolist()

    def _build_sections(self) -> list[Section]:
        has_predictions = not self._domain and has_ieee_rounding()
        predictions = self._predictions if has_predictions else None
        return build_report(self._results, self._is_rounded, predictions, self._notes)

    @track_progress("saving")
    def save(self, path: PathLike) -> None:  # type: ignore[override]
        """
        Write the data, the kernel and the points that prove the bounds, as JSON.

        ``python -m sage_svm.checker FILE`` checks it again without Sage, if the numbers are
        rational and the kernel is linear, polynomial, Gaussian, Laplacian, precomputed or a
        rational ``SymbolicKernel``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: from sage_svm.checker import check_file
            sage: path = tmp_filename(ext='.json')
            sage: ClassificationProblem([[0], [3]], [-1, 1]).solve(exact=True).verify().save(path)
            sage: check_file(path)
            [(Fraction(2, 9), Fraction(2, 9))]
        """
        if self._domain:
            raise ValueError("a certificate with a symbol cannot be saved; give the symbol a value")
        if any(result.bounds is None for result in self._results):
            raise ValueError(
                "no feasible point of the dual was found, so there is no proof to save"
            )
        parts = [_encode_result(result) for result in self._results]
        digest = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
        document = {"format": _FORMAT, "version": _VERSION, "sha256": digest, "parts": parts}
        with write_atomically(path) as file:
            file.write(json.dumps(document).encode() + b"\n")


_encode_numbers = functools.partial(encode_exact_array, infinity_as_null=True)


def _encode_problem(subproblem: ExactSubproblem) -> Json:
    """Encode the formulation as constraints and losses, recovered from its dual QP."""
    qp, gram = subproblem.qp, subproblem.gram
    orientation, zeros = qp.orientation, qp.create_zeros()
    equality_rows = np.array([orientation * in_group for in_group in qp.get_group_masks()], int)
    columns = {
        "output": qp.apply_signs(orientation),
        "offsets": equality_rows.reshape(-1, len(qp)).T,
        "diagonal": zeros if qp.diagonal is None else qp.diagonal * orientation,
        "need": -qp.linear * orientation,
        "least": qp.get_lower_bounds(),
        "most": qp.get_upper_bounds(),
        "ridge": zeros if qp.ridge is None else qp.ridge,
    }
    return {
        "description": subproblem.formulation.description(),
        "kernel": serialize_kernel(gram.kernel),
        "X": _encode_numbers(gram.X if gram.kernel.has_coordinates else gram.X[:, gram.rows]),
        "scale": _encode_numbers(qp.scale),
        "constant": _encode_numbers(qp.constant),
        "shift": _encode_numbers(gram.shift),
        "costs": _encode_numbers(qp.totals),
        "constraints": [
            {"row": int(row)}
            | {name: _encode_numbers(column[k]) for name, column in columns.items()}
            for k, row in enumerate(qp.row)
        ],
    }


def _encode_primal_point(evaluator: KKTEvaluator, scale: Scalar) -> Json:
    """Encode ``scale`` times the primal point of an exact ``evaluator``."""
    given, read = evaluator.point.primal_point, evaluator.field.lift_decimals
    factor = evaluator.field.create_array([scale])
    primal = {
        "offsets": _encode_numbers(to_object_array(evaluator.equality_multipliers) * factor),
        "bias": _encode_numbers(evaluator.constant * factor[0]),
    }
    if given.weights is not None:
        return primal | {"w": _encode_numbers(read(given.weights) * factor)}
    coefficients = (
        evaluator.coefficients if given.coefficients is None else read(given.coefficients)
    )
    return primal | {"coefficients": _encode_numbers(coefficients * factor)}


def _encode_result(result: VerificationResult) -> Json:
    """Encode exactly the points that ``result`` enclosed. This evaluates no kernel."""
    evaluator, primal, defects = result.evaluator, None, {}
    subproblem = evaluator.exact_subproblem
    if evaluator.is_float64:
        evaluator = KKTEvaluator(subproblem.spec, subproblem, evaluator.get_completed_point())
    feasible = evaluator.dual_point.restore_feasibility(evaluator.get_exact_qp)
    assert feasible
    gap = None if is_infinite(result.upper) else result.upper_gap
    if gap and result.bounds and result.bounds.defects is not None:
        # The gap is that of w(z), so the equality multipliers determine the primal point.
        primal = {"offsets": _encode_numbers(to_object_array(evaluator.equality_multipliers))}
        midpoints = result.evaluator.field.get_sort_keys(result.bounds.defects)
        defects = {"defects": _encode_numbers(to_exact_array(midpoints))}
    elif gap:
        primal = _encode_primal_point(evaluator, gap.scale)
    return defects | {
        "problem": _encode_problem(subproblem),
        "multipliers": _encode_numbers(feasible[0].z * evaluator.qp.orientation),
        "primal": primal,
        "lower": _encode_numbers(result.lower),
        "upper": _encode_numbers(result.upper),
        "optimal": bool(result.is_optimal and result.lower == result.upper),
        "violated": sorted(
            {failure.condition for failure in result.failures if failure.is_proved().any()}
        ),
    }
