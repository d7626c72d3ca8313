"""
A user's primal, as the formulas that :mod:`sage_svm.symbolic.reduction` derived from it.

The formulas are expression trees of plain data, so that solving and loading need neither Sage nor
code from a file. Their leaves are a ``symbol``, a ``member`` of a family, a ``sum`` over the rows,
an ``offset`` (an equality multiplier), the ``total`` of the coefficients of w, and its squared norm
``square``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from sage_svm.formulations.base import (
    ClassificationFormulation,
    Formulation,
    OneClassFormulation,
    PrimalSymbols,
    RegressionFormulation,
    SampleProvider,
    ZeroMarginError,
)
from sage_svm.io.scalars import compute_median, is_ball, to_exact, to_float, validate_number
from sage_svm.kernels import base, custom
from sage_svm.kernels.base import Convert, Kernel, Tree
from sage_svm.solvers.dual_qp import (
    ConjugateLoss,
    DualQP,
    RowConstraint,
    WeightedSample,
    build_dual_qp,
)
from sage_svm.utils.typing import Array, Interval, Json, Scalar

if TYPE_CHECKING:
    from sage_svm.formulations.subproblem import Solution

_ZERO_TREE = ["number", "0"]


@dataclass(frozen=True)
class UserDefinedFormulation(Formulation):
    """
    A formulation built from a user's primal.

    ``source`` is the serialized primal and ``reduction`` the formulas of its dual QP. ``values``
    maps its symbols to numbers, ``families`` names its data columns, and ``number`` converts the
    constants of a formula to the current arithmetic.
    """

    source: Json
    reduction: Json
    values: dict[str, Scalar]
    families: tuple[str, ...]
    number: Convert = to_exact

    title, is_selectable = "Stated primal", False
    convergence_hint = "Scale the features, or lower the penalty on slack"

    def options(self) -> dict[str, Scalar | None]:
        return dict(self.values)

    @property
    def columns(self) -> Sequence[str]:
        return self.families

    def validate_options(self) -> Self:
        values = {name: validate_number(name, value) for name, value in self.values.items()}
        return replace(self, values=values)

    def with_options(self, **changes: object) -> Self:
        unknown = changes.keys() - self.values.keys()
        if unknown:
            valid_names = ", ".join(self.values) or "none"
            raise ValueError(
                f"{min(unknown)} is not an option of this primal, whose symbols are {valid_names}"
            )
        return self.replace_unchecked(**changes).validate_options()

    def replace_unchecked(self, **options: Scalar) -> Self:
        return replace(self, values=self.values | options)

    def convert_options(self, convert: Convert) -> Self:
        return replace(super().convert_options(convert), number=convert)

    def to_record(self) -> Json:
        values = [[name, value] for name, value in self.values.items()]
        return {
            "name": self.name,
            "source": self.source,
            "reduction": self.reduction,
            "values": values,
            "families": list(self.families),
        }

    @classmethod
    def from_record(cls, record: Json) -> Self:
        _check_trees([record["source"], record["reduction"]])
        values, families = dict(record["values"]), tuple(record["families"])
        return cls(record["source"], record["reduction"], values, families).validate_options()

    def _list_qualifiers(self) -> list[str]:
        return []

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        return sym.load_primal(self.source)

    def _evaluate_per_row(self, tree: Tree, sample: WeightedSample) -> Array:
        """Evaluate ``tree`` at every row. A row of weight k counts k times in a sum."""

        def evaluate_leaf(node: Tree) -> Array:
            if node[0] == "member":
                column = sample.target if node[1] == "y" else sample.columns[node[1]]
                return sample.fill_rows(0) + column
            if node[0] == "sum":
                return sample.fill_rows(self._evaluate_per_row(node[1], sample).dot(sample.weights))
            value = sample.weights.sum() if node[1] == "n" else self.values[node[1]]
            return sample.fill_rows(value)

        try:
            with np.errstate(divide="raise", invalid="raise", over="raise"):
                values = custom.evaluate_tree(
                    tree, evaluate_leaf, lambda value: sample.fill_rows(self.number(value)), np
                )
        except ArithmeticError:
            raise ValueError(
                "at these values, a formula of the dual divides by 0 or overflows"
            ) from None
        return cast("Array", values)

    def _evaluate_scalar(
        self, tree: Tree, equality_multipliers: Sequence[Scalar] = (), **leaf_values: Scalar
    ) -> Scalar:
        """Evaluate a ``tree`` that needs no data; in balls if ``equality_multipliers`` are."""
        ring = next((m.parent() for m in equality_multipliers if is_ball(m)), lambda value: value)

        def evaluate_leaf(node: Tree) -> Scalar:
            if node[0] == "offset":
                return equality_multipliers[node[1]]
            return ring(self.values[node[1]]) if node[0] == "symbol" else leaf_values[node[0]]

        return custom.evaluate_tree(tree, evaluate_leaf, lambda c: ring(self.number(c)), np)

    def _build_constraint(self, block: Json, sample: WeightedSample, scale: Array) -> RowConstraint:
        """Rescale a family of multipliers so that each is a coefficient of w, up to its sign."""
        coefficient, linear_term, diagonal, ridge = (
            self._evaluate_per_row(block[name], sample)
            for name in ("coefficient", "gain", "diagonal", "ridge")
        )
        if (coefficient == 0).any():
            raise ValueError(
                "at these values, the constraint of some row does not contain the function"
            )
        magnitude, weights = np.where(coefficient > 0, coefficient, -coefficient), sample.weights
        all_rows = np.ones(len(sample), bool)
        lower, upper = (np.where(all_rows, limit, weights) for limit in (-math.inf, math.inf))
        for bound in block["bounds"]:
            factor, constant = (self._evaluate_per_row(tree, sample) for tree in bound)
            if (constant < 0).any():
                raise ValueError(
                    "at these values, a multiplier cannot be 0: a slack has a negative penalty"
                )
            limit = -(constant * magnitude * weights)
            is_lower, is_upper = factor > 0, factor < 0
            lower[is_lower] = np.maximum(lower[is_lower], limit[is_lower] / factor[is_lower])
            upper[is_upper] = np.minimum(upper[is_upper], limit[is_upper] / factor[is_upper])
        has_ridge = (ridge != 0).any()
        scaled_ridge = ridge / (magnitude * magnitude * scale * weights) if has_ridge else None
        has_classes = len(block["cases"]) == 2
        case = (sample.target > 0).astype(int) if has_classes else np.zeros(len(sample), int)
        group, sign = np.array(block["cases"]).T[:, case]
        return RowConstraint(
            side=np.where(coefficient > 0, sign, -sign),
            threshold=linear_term / (magnitude * scale),
            loss=ConjugateLoss(lower, upper, scaled_ridge),
            group=np.ascontiguousarray(group),
            sign=np.ascontiguousarray(sign) if (sign < 0).any() else None,
            diagonal=None if block["diagonal"] == _ZERO_TREE else -diagonal / (magnitude * scale),
            unit=1 / magnitude,
        )

    def build_dual(self, sample: WeightedSample) -> DualQP:
        trees = [self.reduction["scale"], self.reduction["constant"], *self.reduction["totals"]]
        scale, constant, *totals = (self._evaluate_per_row(tree, sample) for tree in trees)
        constraints = [self._build_constraint(b, sample, scale) for b in self.reduction["blocks"]]
        right_side = sample.make_array(*(total[0] for total in totals))
        return build_dual_qp(constraints, right_side, scale[0], constant[0])

    def check_problem(self, kernel: Kernel, samples: SampleProvider) -> None:
        """Reject parameter values at which the primal is not convex, or is unbounded below."""
        float_formulation, is_nearly_infeasible = self.convert_options(to_float), False
        for sample in samples(False):
            for text, proviso in self.reduction["provisos"]:
                if not (float_formulation._evaluate_per_row(proviso, sample) > 0).all():
                    raise ValueError(
                        f"the dual is derived for a strictly convex primal, with {text} > 0; "
                        "that is false at these values"
                    )
            if not is_nearly_infeasible:
                qp = float_formulation.build_dual(sample)
                is_nearly_infeasible = not qp.has_feasible_totals(1e-9)
        if is_nearly_infeasible and not all(
            self.build_dual(sample).has_feasible_totals() for sample in samples(True)
        ):
            raise ValueError(
                "at these values the dual has no feasible point: the bounds on the multipliers "
                "exclude the sum that an equality requires; raise the penalty on slack"
            )
        super().check_problem(kernel, samples)

    @property
    def multipliers_per_row(self) -> int:
        return len(self.reduction["blocks"])

    def to_qp_variables(
        self, qp: DualQP, multipliers: Array, positive: Callable[[Array], Array]
    ) -> Array:
        directions = qp.apply_signs(qp.orientation).reshape(self.multipliers_per_row, -1)
        if self.multipliers_per_row > 2 or (
            self.multipliers_per_row == 2
            and not ((directions[0] != directions[1]).all() and (qp.get_lower_bounds() == 0).all())
        ):
            raise ValueError(f"give all {len(qp)} multipliers, in the order of dual().matrices()")
        return super().to_qp_variables(qp, multipliers, positive)

    @property
    def kernel_shift(self) -> Scalar:
        return self._evaluate_scalar(self.reduction["shift"])

    @property
    def diagonal(self) -> Scalar:
        tree = self.reduction["diagonal"]
        return 0 if tree == _ZERO_TREE else self._evaluate_scalar(tree)

    @property
    def has_bias(self) -> bool:
        return bool(self.reduction["has_bias"])

    @property
    def is_hard(self) -> bool:
        return bool(self.reduction["is_hard"])

    @property
    def is_translation_invariant(self) -> bool:
        return bool(self.reduction["is_translation_invariant"])

    @property
    def has_margin(self) -> bool:
        return self.reduction["edges"] is not None

    def compute_bias(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        return self._evaluate_scalar(self.reduction["bias"], equality_multipliers)

    def compute_margin_bounds(self, equality_multipliers: Sequence[Scalar]) -> Interval | None:
        if not self.has_margin:
            return None
        first, second = (
            self._evaluate_scalar(edge, equality_multipliers) for edge in self.reduction["edges"]
        )
        return first, second

    def compute_margin(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        edges = self.compute_margin_bounds(equality_multipliers)
        return (edges[1] - edges[0]) / 2 if edges else 0

    def list_report_methods(self) -> Sequence[str]:
        return super().list_report_methods() if self.has_margin else ()

    def compute_unknowns(
        self, equality_multipliers: Sequence[Scalar], coefficient_sum: Scalar, squared_norm: Scalar
    ) -> dict[str, Scalar]:
        """Return the primal's scalar unknowns by name, from these aggregates of a solution."""
        sums = {"total": coefficient_sum, "square": squared_norm}
        return {
            name: self._evaluate_scalar(tree, equality_multipliers, **sums)
            for name, tree in self.reduction["unknowns"]
        }


def _check_trees(value: object) -> None:
    """Reject any formula nested in ``value`` that exceeds the limits on stored formulas."""
    operations = ("add", "mul", "pow", "number", *base.FUNCTIONS)
    if isinstance(value, list) and value and value[0] in operations:
        custom.validate_tree(value, lambda leaf: _check_trees(leaf[1:]))
    elif isinstance(value, (list, dict)):
        for entry in value.values() if isinstance(value, dict) else value:
            _check_trees(entry)


class UserDefinedClassifier(
    UserDefinedFormulation, ClassificationFormulation, name="stated_classifier"
):
    """A user's primal for classification: y is -1 or 1 in each binary subproblem."""

    def compute_decision_scale(
        self,
        sample: WeightedSample,
        values: Array,
        equality_multipliers: Sequence[Scalar],
        is_free: Array,
    ) -> float:
        margin = float(self.compute_margin(equality_multipliers))
        typical = 1.5 * compute_median(np.abs(values))
        nodes = (node for e in self.reduction["edges"] or () for node in custom.iter_nodes(e))
        is_margin_variable = any(node[0] == "offset" for node in nodes)
        return min(margin, typical) if margin > 0 or is_margin_variable else typical

    def check_optimum(self, solution: Solution) -> None:
        if solution.squared_norm == 0 and self.has_margin and solution.margin <= 0:
            raise ZeroMarginError(
                "at these values the optimum has w = 0 and no margin, so it is no classifier"
            )


class UserDefinedRegressor(UserDefinedFormulation, RegressionFormulation, name="stated_regressor"):
    """A user's primal for regression: y is a real number."""

    def compute_margin_bounds(self, equality_multipliers: Sequence[Scalar]) -> Interval | None:
        edges = super().compute_margin_bounds(equality_multipliers)
        return edges and (min(edges), max(edges))


class UserDefinedOneClass(UserDefinedFormulation, OneClassFormulation, name="stated_one_class"):
    """A user's primal without y. A row is an inlier if its decision value is nonnegative."""

    family = "novelty"

    @property
    def has_rows_on_boundary(self) -> bool:
        return bool(self.reduction["has_rows_on_boundary"])
