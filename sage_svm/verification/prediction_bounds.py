"""Bounds on the optimum's decision values, and the labels and support vectors that they prove."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sage_svm.errors import SizeLimitError
from sage_svm.formulations.problem_spec import ModelMetadata
from sage_svm.formulations.targets import DecisionRule
from sage_svm.io.arrays import RealArray
from sage_svm.io.containers import is_one_row
from sage_svm.utils import progress
from sage_svm.utils.typing import Array, NewRows
from sage_svm.verification.ball_gram import enclose_kernel_diagonal
from sage_svm.verification.float_ball import round_table, suppress_undecided
from sage_svm.verification.optimum_enclosure import OptimumEnclosure, enclose_primal_values
from sage_svm.verification.result import VerificationResult

_MAX_BATCH_VALUES = 2**21  # decision values in memory at once, over all of a model's functions
_UNSUPPORTED_KERNEL_MESSAGE = (
    "No label or decision value is proved, because float64 ball arithmetic cannot evaluate the "
    "kernel: it has no log, sin, cos or arctan, and only exponents that are multiples of 1/2. The "
    "certificate of solve(exact=True) proves its own predictions."
)


@dataclass(frozen=True, eq=False)
class CertifiedModel:
    """
    The model of a certificate: its decision ``rule`` and its training ``row_count``.

    ``preprocess`` converts a user's rows to kernel inputs. ``predict_outcomes`` returns the model's
    own predictions for a user's rows; if it is ``None``, the model is the verified function.
    """

    rule: DecisionRule
    row_count: int
    preprocess: Callable[[NewRows], RealArray]
    predict_outcomes: Callable[[NewRows], Array] | None = None
    is_single_row: Callable[[NewRows], bool] = is_one_row

    @classmethod
    def from_metadata(cls, metadata: ModelMetadata) -> CertifiedModel:
        """Return the model that is the verified function of a problem."""
        return cls(
            metadata.rule, metadata.row_count, metadata.prepare_input, None, metadata.is_single_row
        )


class _FunctionBounds:
    """Bounds for one subproblem, infinite where undecided. ``rows=None`` means its own rows."""

    def __init__(self, result: VerificationResult) -> None:
        self._result, self.rows = result, result.evaluator.subproblem.rows
        self.targets = result.evaluator.subproblem.sample.target

    @cached_property
    def optimum_enclosure(self) -> OptimumEnclosure | None:
        with suppress_undecided(), contextlib.suppress(SizeLimitError):
            return OptimumEnclosure(self._result)
        return None

    def _get_infinite_bounds(self, rows: RealArray | None) -> tuple[Array, Array]:
        row_count = len(self.rows if rows is None else rows)
        return np.full(row_count, -np.inf), np.full(row_count, np.inf)

    def bound_optimal_values(self, rows: RealArray | None) -> tuple[Array, Array]:
        function, all_rows = self._result.optimum, self._result.evaluator.spec.rows
        with suppress_undecided():
            if function:
                points = all_rows.select_rows(self.rows) if rows is None else rows
                balls = function.enclose_values(points)
                return balls.lower(), balls.upper()
            if self.optimum_enclosure:
                balls = self.optimum_enclosure.enclose_values(rows)
                return balls.lower(), balls.upper()
        return self._get_infinite_bounds(rows)

    def bound_primal_values(self, rows: RealArray | None) -> tuple[Array, Array]:
        with suppress_undecided():
            balls = enclose_primal_values(self._result.evaluator, rows)
            return balls.lower(), balls.upper()
        return self._get_infinite_bounds(rows)

    def get_support_masks(self) -> tuple[Array, Array]:
        with suppress_undecided():
            if self.optimum_enclosure:
                return self.optimum_enclosure.get_support_masks()
        return np.zeros(len(self.rows), bool), np.zeros(len(self.rows), bool)


class PredictionBounds:
    """The predictions that ``results``, one for each function of ``model``, prove."""

    def __init__(self, results: Sequence[VerificationResult], model: CertifiedModel) -> None:
        self._functions, self.model = [*map(_FunctionBounds, results)], model
        self._rows, self._kernel = results[0].evaluator.spec.rows, results[0].evaluator.gram.kernel
        self.has_labels = model.rule.has_labels
        self._is_optimum = all(result.optimum for result in results)

    def describe_unsupported_kernel(self) -> str | None:
        """Return an explanation if the kernel's formula prevents all bounds on predictions."""
        if self._is_optimum or not self._kernel.has_coordinates:
            return None
        if any(function.optimum_enclosure for function in self._functions):
            return None
        with suppress_undecided():
            enclose_kernel_diagonal(self._kernel, round_table(self._rows.select_rows(slice(0, 1))))
            return None
        return _UNSUPPORTED_KERNEL_MESSAGE

    def _stack_bounds(
        self,
        bound_values: Callable[[_FunctionBounds, RealArray | None], tuple[Array, Array]],
        rows: RealArray | None,
    ) -> tuple[Array, Array]:
        """Return the lower and upper bounds from ``bound_values``, as rows x functions."""
        columns = []
        for index, function in enumerate(self._functions):
            progress.report_step(index / len(self._functions))
            columns.append(bound_values(function, rows))
        lower, upper = np.array(columns).transpose(1, 2, 0)
        return lower, upper

    def bound_decision_values(self, X: NewRows) -> tuple[Array, Array]:
        """Return lower and upper bounds on the optimal decision values, as rows x functions."""
        return self._stack_bounds(_FunctionBounds.bound_optimal_values, self.model.preprocess(X))

    def prove_labels(self, X: NewRows) -> Array:
        """Return a mask of the rows at which the model's label is proved to be the optimum's."""
        model = self.model
        rows = model.preprocess(X)
        if self._is_optimum:
            return np.ones(len(rows), bool)
        return self._prove_in_batches(rows, model.predict_outcomes and model.predict_outcomes(X))

    def _prove_in_batches(self, rows: RealArray, outcomes: Array | None) -> Array:
        """Prove ``outcomes``, or the verified function's outcomes if that is ``None``."""
        size = max(64, _MAX_BATCH_VALUES // len(self._functions))
        batches = [slice(start, start + size) for start in range(0, len(rows), size)]
        masks = []
        for batch in batches:
            batch_rows = rows.select_rows(batch) if len(batches) > 1 else rows
            if outcomes is None:
                primal_outcomes, is_certain = self._predict_primal_outcomes(batch_rows)
                masks.append(is_certain & self._prove_outcomes(batch_rows, primal_outcomes))
            else:
                masks.append(self._prove_outcomes(batch_rows, outcomes[batch]))
        return np.concatenate(masks)

    def _predict_primal_outcomes(self, rows: RealArray | None) -> tuple[Array, Array]:
        """Return the verified function's outcomes, and a mask of those its bounds determine."""
        lower, upper = self._stack_bounds(_FunctionBounds.bound_primal_values, rows)
        outcomes = self.model.rule.compute_outcomes(lower)
        return outcomes, self.model.rule.mark_certain_outcomes(outcomes, lower, upper)

    def _prove_outcomes(self, rows: RealArray, outcomes: Array) -> Array:
        """
        Return a mask of the ``outcomes`` that are proved to be the optimum's.

        The first pass evaluates only the functions of each predicted class, which usually suffice.
        """
        rule, shape = self.model.rule, (len(rows), len(self._functions))
        lower, upper = np.full(shape, -np.inf), np.full(shape, np.inf)
        is_proved = np.zeros(len(rows), bool)
        for is_first_pass in (True, False):
            for k, function in enumerate(self._functions):
                progress.report_step(k / len(self._functions))
                is_in_pass = rule.mark_dependent_rows(k, outcomes) == is_first_pass
                pending = np.flatnonzero(~is_proved & is_in_pass)
                if len(pending):
                    subset = rows if len(pending) == len(rows) else rows.select_rows(pending)
                    lower[pending, k], upper[pending, k] = function.bound_optimal_values(subset)
            is_proved = rule.mark_certain_outcomes(outcomes, lower, upper)
        return is_proved

    @cached_property
    def _is_training(self) -> Array:
        mask = np.zeros(len(self._rows), bool)
        for function in self._functions:
            mask[function.rows] = True
        mask[self.model.row_count :] = False
        return mask

    @cached_property
    def training_label_counts(self) -> tuple[int, int]:
        """Return the number of training rows whose label is proved, and the total."""
        rule, is_proved = self.model.rule, np.zeros(len(self._rows), bool)
        if len(self._functions) == 1 or rule.is_one_vs_rest:
            outcomes, is_certain = self._predict_primal_outcomes(None)
            bounds = self._stack_bounds(_FunctionBounds.bound_optimal_values, None)
            is_certain = is_certain & rule.mark_certain_outcomes(outcomes, *bounds)
            is_proved[self._functions[0].rows] = is_certain
        else:
            is_proved = self._is_training.copy()
            for function in self._functions:  # a class that wins all its pairs wins the vote
                progress.report_step()
                primal_bounds = function.bound_primal_values(None)
                endpoints = np.array([*primal_bounds, *function.bound_optimal_values(None)])
                is_proved[function.rows] &= (endpoints * function.targets > 0).all(axis=0)
            remaining = np.flatnonzero(self._is_training & ~is_proved)
            if len(remaining):
                remaining_rows = self._rows.select_rows(remaining)
                is_proved[remaining] = self._prove_in_batches(remaining_rows, None)
        return int(np.count_nonzero(is_proved & self._is_training)), int(self._is_training.sum())

    @cached_property
    def support_partition(self) -> tuple[Array, Array, Array]:
        """Return the rows proved to be support vectors, those proved not to be, and the rest."""
        is_support, is_nonsupport = np.zeros(len(self._rows), bool), self._is_training.copy()
        for function in self._functions:
            progress.report_step()
            is_nonzero, is_zero = function.get_support_masks()
            is_support[function.rows] |= is_nonzero
            is_nonsupport[function.rows] &= is_zero
        undecided = np.flatnonzero(self._is_training & ~is_support & ~is_nonsupport)
        return np.flatnonzero(is_support), np.flatnonzero(is_nonsupport), undecided
