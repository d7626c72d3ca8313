"""The tables of a model's report: prediction metrics, and the status of each training row."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np

from sage_svm.formulations.targets import RegressionRule, VotingRule
from sage_svm.io.containers import to_dense
from sage_svm.io.scalars import to_object_array
from sage_svm.kernels.symbolic_ring import to_symbolic
from sage_svm.models.functions import SubproblemOptimum
from sage_svm.utils.display import Displayable, Section, truncate_rows
from sage_svm.utils.formatting import (
    Formula,
    format_data_value,
    format_value,
    get_max_displayed_entries,
)
from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification.arithmetic import Arithmetic

_MAX_MATRIX_CLASSES = 12  # with more, the report omits the confusion matrix
_CONSTANT_TOLERANCE = 1e-9
_ACTIVE_TOLERANCE = 1e-7  # in floats, a constraint within this fraction of f's scale is active
_ROUNDING_ERROR = 1e-15
_MAX_PRINTED_ROWS = 50
_MAX_CELL_LENGTH = 40

_COLUMN_TITLES = {
    "x": Formula("x", "x"),
    "y": Formula("y", "y"),
    "alpha": Formula("alpha", r"\alpha"),
    "value": Formula("f(x)", "f(x)"),
}
_STATUS_TEXTS = {
    "margin": ("inside the margin", "on the margin", "outside the margin"),
    "tube": ("outside the tube", "on the tube", "inside the tube"),
    "function": ("off the function", "on the function", "off the function"),
    "boundary": ("outside", "on the boundary", "inside"),
    "constraint": ("misses its constraint", "tight", "not tight"),
}
"""A row's status if its constraint, without slack, is violated, active or inactive."""


def compute_confusion_matrix(rule: VotingRule, outcomes: Array, truth: Array) -> Array:
    """Count rows by true class (down) and predicted class (across)."""
    class_count = len(rule.classes)
    counts = np.bincount(truth * class_count + outcomes, minlength=class_count**2)
    return counts.reshape(class_count, class_count)


def _is_constant(values: Array) -> bool:
    """Return whether the decision ``values`` differ only by rounding, as they do if w is 0."""
    return bool(np.ptp(values) <= _CONSTANT_TOLERANCE * np.abs(values).max())


def _compute_roc_auc(rule: VotingRule, values: Array, truth: Array) -> float | None:
    """
    Return the probability that a positive row outranks a negative one; a tie counts half.

    For several functions it is the mean, as in Hand and Till, *Machine Learning* 45 (2001).
    """
    areas = []
    for k, f in enumerate(values.T):
        negative, positive = (f[side & np.isfinite(f)] for side in rule.get_class_masks(k, truth))
        if not (len(negative) and len(positive)):
            continue
        if _is_constant(np.append(negative, positive)):
            areas.append(0.5)
        else:
            negative.sort()
            below = negative.searchsorted(positive) + negative.searchsorted(positive, "right")
            areas.append(below.mean() / (2 * len(negative)))
    return float(np.mean(areas)) if areas else None


def _format_percentage(count: int, total: int) -> str:
    return f"{count / total:.1%}" if total else "-"


def build_classification_section(
    dataset_name: str, rule: VotingRule, outcomes: Array, truth: Array, values: Array | None
) -> Section:
    """Report the accuracy, each class's precision and recall, and the ROC AUC of any ``values``."""
    counts = compute_confusion_matrix(rule, outcomes, truth)
    names = [*map(str, rule.classes.tolist())]
    correct, total = int(counts.trace()), int(counts.sum())
    heading = f"{dataset_name} accuracy {correct / total:.1%} ({correct:,} of {total:,})"
    area = None if values is None else _compute_roc_auc(rule, values, truth)
    prose = "" if area is None else f"Area under the ROC curve {area:.4f}"
    if prose and len(rule.pairs) > 1:
        prose += f", as a mean over {'classes' if rule.is_one_vs_rest else 'pairs of classes'}"
    elif prose:
        prose += f", with {names[rule.pairs[0][1]]} as the positive class"
    if len(set(truth.tolist())) > 1 and (outcomes == outcomes[0]).all():
        is_constant = values is not None and all(map(_is_constant, values.T))
        remark = f"{'The model is constant: it' if is_constant else 'The model'} predicts"
        prose = f"{prose}{'. ' if prose else ''}{remark} {names[outcomes[0]]} for every row."
    has_matrix = len(names) <= _MAX_MATRIX_CLASSES
    rows = []
    for k, name in enumerate(names):
        precision = _format_percentage(counts[k, k], counts[:, k].sum())
        recall = _format_percentage(counts[k, k], counts[k].sum())
        row_counts = counts[k] if has_matrix else [counts[k].sum()]
        rows.append([name, *map(str, row_counts), precision, recall])
    header = ["true / predicted", *names] if has_matrix else ["class", "rows"]
    is_truncated = not has_matrix and values is None
    table = [[*header, "precision", "recall"], *(truncate_rows(rows) if is_truncated else rows)]
    note = "confusion_matrix() has every class." if is_truncated else ""
    return Section(heading, prose, table, header=True, note=note)


def compute_rmse(errors: Array, weights: Array | None = None) -> float:
    """Return the root mean square of ``errors``, with optional sample ``weights``."""
    return float(np.sqrt(np.average(np.square(errors.astype(float)), weights=weights)))


def build_regression_section(dataset_name: str, predicted: Array, truth: Array) -> Section:
    """Report `R^2`, the RMSE and the mean absolute error."""
    errors, score = predicted - truth, RegressionRule().score(predicted, truth)
    rows = [("RMSE", compute_rmse(errors)), ("mean absolute error", float(np.abs(errors).mean()))]
    return Section(f"{dataset_name} R^2 {score:.4f} ({len(truth):,} rows)", rows=rows)


def format_weights(arithmetic: Arithmetic, weights: Array, row_count: int) -> Formula:
    """Format ``weights``, truncated to the length printed for a problem of ``row_count`` rows."""
    max_entries = get_max_displayed_entries(row_count)
    return format_value(arithmetic.to_sage_vector(weights[: max_entries + 1]), max_entries)


class Row(NamedTuple):
    """One row of a :class:`RowTable`. ``value`` is f(x)."""

    row: int
    x: object
    y: object
    alpha: Scalar
    value: Scalar
    slack: Scalar
    role: str


class MarginStatus:
    """The multiplier, slack and constraint status of each training row of an optimum."""

    def __init__(self, optimum: SubproblemOptimum) -> None:
        self._optimum, self._arithmetic = optimum, optimum.arithmetic
        self._solution, self._subproblem = optimum.solution, optimum.solution.subproblem

    @cached_property
    def constraint_values(self) -> Array:
        """
        The value of each constraint without slack, with an array row for each side.

        It is the dual gradient, which is 0 at a free multiplier unless the slack is squared.
        """
        optimum, solution, arithmetic = self._optimum, self._solution, self._arithmetic
        original, z = self._subproblem.qp, optimum.get_dual_variables()
        qp = original.convert_arithmetic(lambda values: np.asarray(arithmetic.lift(values)))
        qp = qp.eliminate_diagonal(optimum.get_kernel_diagonal)
        bias = arithmetic.create_array([solution.bias - solution.penalised_bias])
        sums = optimum.training_values - bias
        if diagonal := self._subproblem.formulation.diagonal:
            sums = sums - optimum.get_kernel_diagonal() * arithmetic.create_array([diagonal])
        equality_multipliers = arithmetic.create_array(solution.equality_multipliers)
        gradient = qp.apply_signs(sums[qp.row]) + qp.linear
        gradient = qp.add_equality_terms(gradient, equality_multipliers)
        is_active = (z > original.low) & (z < original.high)
        if original.ridge is not None:
            is_active &= original.ridge == 0
        if self._tolerance:
            is_active |= np.abs(gradient) <= self._tolerance
        if original.unit is not None:
            gradient = gradient * arithmetic.lift(to_object_array([original.scale]) / original.unit)
        gradient = np.where(is_active, arithmetic.create_zeros(1), gradient * original.orientation)
        return gradient.reshape(-1, optimum.row_count)

    @cached_property
    def _tolerance(self) -> float:
        """The magnitude below which a float value counts as 0."""
        optimum, solution, qp = self._optimum, self._solution, self._subproblem.qp
        if optimum.exact:
            return 0.0
        is_free = (solution.z > qp.low) & (solution.z < qp.high)
        size = self._subproblem.compute_decision_scale(
            optimum.training_values, solution.equality_multipliers, is_free
        )
        terms = np.abs(solution.coefficients) @ np.abs(optimum.get_kernel_diagonal())
        rounding_error = min(_ROUNDING_ERROR * terms, _ACTIVE_TOLERANCE)  # dominates if f is 0
        return float(max(_ACTIVE_TOLERANCE * size, rounding_error))

    @cached_property
    def is_equality(self) -> Array:
        """A mask of the constraints with sign-free multipliers, with an array row for each side."""
        is_free = (self._subproblem.qp.get_lower_bounds() < 0).reshape(-1, self._optimum.row_count)
        return is_free | is_free.any(axis=1, keepdims=True)

    @cached_property
    def slacks(self) -> Array:
        """Each row's constraint violation. An equality can be violated in both directions."""
        values, zero = self.constraint_values, self._arithmetic.create_zeros(1)
        excess = np.where(self.is_equality, values, zero)
        return np.where(values < 0, -values, excess).sum(axis=0)

    @cached_property
    def multipliers(self) -> Array:
        """One multiplier for each row."""
        return self._subproblem.compute_multipliers(self._solution.z)

    @cached_property
    def _constraint_kind(self) -> str:
        formulation, optimum = self._optimum.formulation, self._optimum
        if formulation.is_selectable and formulation.family not in ("classification", "regression"):
            return "boundary"
        if not formulation.has_margin or optimum.spec.targets.to_array() is None:
            return "constraint"
        if formulation.family == "classification":
            return "margin"
        return "tube" if optimum.margin > 0 else "function"

    def _describe_role(self, index: int) -> str:
        """Describe the status of the subproblem's row ``index``."""
        sample, values = self._subproblem.sample, self.constraint_values[:, index]
        violated, active, inactive = _STATUS_TEXTS[self._constraint_kind]
        status = violated if (values < 0).any() else inactive if (values > 0).all() else active
        if self._constraint_kind == "margin" and status == violated:
            output = self._optimum.training_values[index] * int(sample.target[index])
            output = 0 if self._tolerance and abs(output) <= self._tolerance else output
            if not output > 0:
                status = "on the wrong side" if output < 0 else "on the boundary"
        if sample.weights[index] == 0:
            return f"weight 0, {status}"
        return status if self.multipliers[index] == 0 else f"support vector, {status}"

    @cached_property
    def _targets(self) -> list[object]:
        spec = self._optimum.spec
        if (table := spec.targets.get_real_fields().get("values")) is not None:
            values = table.to_exact_array() if self._optimum.exact else table.values
            return [*map(self._to_sage, values)]
        y = spec.targets.to_array()
        return [None] * len(spec) if y is None else y.tolist()

    def _to_sage(self, value: Scalar) -> Scalar:
        if self._optimum.exact is None:
            return self._arithmetic.to_sage(value)
        number = to_symbolic(value)
        return number.pyobject() if number.is_numeric() else number

    def _get_features(self, row: int) -> object:
        spec = self._optimum.spec
        if spec.object_encoder and spec.object_encoder.objects is not None:
            return spec.object_encoder.objects[row]
        if not spec.kernel.has_coordinates:
            return None
        point = spec.imputed_points.select_rows(np.array([row]))
        cells = point.to_exact_array() if self._optimum.exact else to_dense(point.values)
        return tuple(map(self._to_sage, cells[0]))

    def get_row(self, index: int, start: int) -> Row:
        """Return the subproblem's row ``index``, with row numbers counted from ``start``."""
        row = int(self._solution.rows[index])
        quantities = self.multipliers, self._optimum.training_values, self.slacks
        alpha, value, slack = (self._arithmetic.to_sage(values[index]) for values in quantities)
        x, y = self._get_features(row), self._targets[row]
        return Row(row + start, x, y, alpha, value, slack, self._describe_role(index))


class RowTable(Displayable):
    """
    A sequence of named tuples ``(row, x, y, alpha, value, slack, role)``, which prints as a table.

    EXAMPLES::

        sage: from sage_svm import *
        sage: table = ClassificationProblem(*blobs(200)).solve().table()
        sage: len(table), len(table[60:80]), table[5].row
        (200, 20, 5)
        sage: import pandas
        sage: pandas.DataFrame(list(table)).shape
        (200, 7)
    """

    def __init__(
        self, optimum: SubproblemOptimum, status: MarginStatus, indices: Sequence[int], start: int
    ) -> None:
        self._optimum, self._status, self._indices, self._start = optimum, status, indices, start

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> RowTable: ...

    def __getitem__(self, index: int | slice) -> Row | RowTable:
        if isinstance(index, slice):
            return RowTable(self._optimum, self._status, self._indices[index], self._start)
        return self._status.get_row(self._indices[index], self._start)

    def __iter__(self) -> Iterator[Row]:
        return (self[k] for k in range(len(self)))

    def support(self) -> RowTable:
        """
        Return the table of the support vectors.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem(*blobs(200)).solve()
            sage: [line.row for line in model.table().support()] == model.support()
            True
        """
        support = set(self._optimum.solution.support.tolist())
        indices = [k for k in self._indices if k in support]
        return RowTable(self._optimum, self._status, indices, self._start)

    def build_section(
        self,
        columns: Sequence[str] = Row._fields,
        max_rows: int = _MAX_PRINTED_ROWS,
        min_features: int = 0,
    ) -> Section:
        """Format the ``columns`` that apply, printing at least ``min_features`` features."""
        spec = self._optimum.spec
        max_entries = max(get_max_displayed_entries(self._optimum.row_count), min_features)
        titles = dict(_COLUMN_TITLES)
        if self._optimum.formulation.multipliers_per_row == 2:
            titles["alpha"] = Formula("alpha - alpha*", r"\alpha - \alpha^*")
        columns = [name for name in columns if not len(self) or getattr(self[0], name) is not None]

        def format_row(index: int) -> list[object]:
            row = self[index]
            return [self._format_cell(name, getattr(row, name), max_entries) for name in columns]

        header = [titles.get(name, name) for name in columns]
        rows = truncate_rows(range(len(self)), max_rows, format_row)
        notes = []
        if len(self) > max_rows:
            notes.append(f"A slice, such as table[:{max_rows}], prints in full.")
        if "x" in columns and not spec.object_encoder and spec.feature_count > max_entries:
            notes.append("table[k].x has all of a row's features.")
        return Section(rows=[header, *rows], header=True, note=" ".join(notes))

    def _format_cell(self, name: str, cell: Any, max_entries: int) -> object:
        """Format the ``cell`` of column ``name``. Labels and non-numeric objects become text."""
        spec = self._optimum.spec
        if name == "x" and spec.object_encoder:
            text = " ".join(str(cell).split())
            return text if len(text) <= _MAX_CELL_LENGTH else f"{text[: _MAX_CELL_LENGTH - 3]}..."
        if name == "x":
            entries = tuple(map(format_data_value, cell[: max_entries + 1]))
            return entries[0] if len(cell) == 1 else format_value(entries, max_entries)
        if name == "y" and not spec.rule.has_labels:
            return format_data_value(cell)
        is_label = name == "y" and not isinstance(cell, numbers.Integral)
        return str(cell) if is_label or isinstance(cell, bool) else cell

    def _build_sections(self) -> list[Section]:
        return [self.build_section()]
