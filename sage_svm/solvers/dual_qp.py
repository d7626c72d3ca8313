r"""
The quadratic program that every formulation reduces to, and its construction from a primal.

The primal unknowns are `w` and at most two scalars `\lambda_g`, such as the bias, each with a cost
`t_g`:

.. MATH::

    \min \tfrac12 \|w\|^2 + \sum_g t_g \lambda_g + \sum_k L_k(u_k),

where `u_k` is the violation of constraint k. Each loss is stored as its convex conjugate:

.. MATH::

    L(u) = \max \{ a u - \tfrac12 r a^2 : \text{lower} \le a \le \text{upper} \}.

In the dual, each variable `z_k` belongs to a row `x_k` of the data. It is a Lagrange multiplier or
its negative, whichever gives the equality constraints coefficients of 1:

.. MATH::

    \min \tfrac12 \sum_{k,l} s_k s_l K_{kl} z_k z_l
    + \sum_k \bigl(\tfrac12 r_k z_k^2 + (c_k + d_k K_{kk}) z_k\bigr),
    \qquad l \le z \le h, \qquad \sum_{k \in g} z_k = t_g.

The box contains 0, and any bound may be infinite. There are at most two groups `g`, and the
`\lambda_g` are their *equality multipliers*. With `G` the gradient, `z` is optimal if each group
has a `\lambda` with `G_k + \lambda \ge 0` wherever `z_k < h_k` and `G_k + \lambda \le 0` wherever
`z_k > l_k`. The arrays may hold floats or exact numbers.

REFERENCES:

- R. T. Rockafellar, *Convex Analysis*, Princeton, 1970, section 31: Fenchel's duality theorem.
- C.-C. Chang and C.-J. Lin, LIBSVM: a library for support vector machines, *ACM Transactions on
  Intelligent Systems and Technology* 2 (2011), section 4.1, has the form with `r = d = 0`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sage_svm.io.scalars import compute_median, is_ball, is_infinite, to_object_array
from sage_svm.utils.typing import Array, Interval, Scalar

_TIE_TOLERANCE = 1e-11  # relative difference below which two sums of weights are equal
_EQUALITY_TOLERANCE = 1e-9  # relative to the sum of the variables' magnitudes
_REQUIRED_ARRAYS = ("row", "orientation", "linear", "low", "high", "group")
_OPTIONAL_ARRAYS = ("ridge", "sign", "diagonal", "unit")


@dataclass(frozen=True, eq=False)
class WeightedSample:
    """
    The data that a formulation reads: each row's target, weight and extra ``columns``.

    The arrays hold floats or exact numbers. A weight of k is equivalent to k copies of the row.
    Put arrays to the left of scalars, so that NumPy and not Sage does the arithmetic.
    """

    target: Array
    weights: Array
    columns: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def create_unweighted(cls, row_count: int) -> WeightedSample:
        """Return a sample with targets of 0 and weights of 1."""
        return cls(np.zeros(row_count, np.int64), np.ones(row_count))

    def __len__(self) -> int:
        return len(self.target)

    def select_rows(self, rows: Array, weights: Array | None = None) -> WeightedSample:
        """Return the sample on ``rows``, with ``weights`` instead of theirs if given."""
        weights = self.weights[rows] if weights is None else weights
        columns = {name: column[rows] for name, column in self.columns.items()}
        return WeightedSample(self.target[rows], weights, columns)

    def drop_targets(self) -> WeightedSample:
        """Return a sample with the same weights, targets of 0 and no columns."""
        return WeightedSample(np.zeros(len(self), np.int64), self.weights)

    def make_array(self, *values: Scalar) -> Array:
        """Return ``values`` as an array with the dtype of the weights."""
        return np.fromiter(values, self.weights.dtype)

    def fill_rows(self, value: Scalar) -> Array:
        """Return ``value``, which may be a Python integer, once for each row."""
        if self.weights.dtype != object:
            return np.full(len(self.target), float(value))
        return np.repeat(self.weights[:1] * 0 + self.make_array(value), len(self))

    def get_bias_costs(self, has_bias: bool) -> Array:
        """Return the equality multipliers' costs: one 0 for an unpenalised bias, or none."""
        return self.weights[: int(has_bias)] * 0

    def make_signs(self, side: int) -> Array:
        """Return ``side``, which is 1 or -1, once for each row."""
        return np.full(len(self), side)

    @cached_property
    def target_median(self) -> float:
        """Return the median target."""
        return compute_median(self.target)

    @cached_property
    def spread(self) -> float:
        """Return the median of the targets' nonzero absolute deviations from their median."""
        deviations = np.abs(self.target - self.target_median)
        return compute_median(deviations[deviations > 0]) if deviations.any() else 1.0


@dataclass(frozen=True, eq=False)
class DualQP:
    """
    The dual QP without its kernel. Variable k belongs to row k modulo the number of rows.

    The public multipliers are ``unit * orientation * z``. The public objective is ``scale`` times
    the negative of this program's, plus ``constant``.
    """

    row: Array
    orientation: Array
    linear: Array
    low: Array
    high: Array
    group: Array
    totals: Array
    ridge: Array | None = None
    sign: Array | None = None
    diagonal: Array | None = None
    unit: Array | None = None
    scale: Scalar = 1
    constant: Scalar = 0

    def __len__(self) -> int:
        return len(self.row)

    def select_variables(self, variables: Array) -> DualQP:
        """Return the QP restricted to ``variables``, with the same totals."""
        arrays = {name: getattr(self, name) for name in (*_REQUIRED_ARRAYS, *_OPTIONAL_ARRAYS)}
        subsets = {name: array[variables] for name, array in arrays.items() if array is not None}
        return DualQP(**subsets, totals=self.totals, scale=self.scale, constant=self.constant)

    def convert_arithmetic(self, lift: Callable[[Array], Array]) -> DualQP:
        """Return the QP with ``lift`` applied to the numeric arrays that solvers read."""
        names = ("linear", "low", "high", "totals", "ridge", "diagonal")
        arrays = {name: getattr(self, name) for name in names}
        return replace(self, **{k: lift(array) for k, array in arrays.items() if array is not None})

    def eliminate_diagonal(self, get_diagonal: Callable[[], Array]) -> DualQP:
        """Add the term in K(x, x) to the linear term, as the methods below require."""
        if self.diagonal is None:
            return self
        linear = self.linear + get_diagonal()[self.row] * self.diagonal
        return replace(self, linear=linear, diagonal=None)

    def create_zeros(self) -> Array:
        """Return the zero vector, in the arithmetic of the QP."""
        return self.linear - self.linear

    def to_multipliers(self, z: Array) -> Array:
        """Return the public multipliers at ``z``."""
        if self.unit is None:
            return z * self.orientation
        unit = to_object_array(map(z[0].parent(), self.unit)) if is_ball(z[0]) else self.unit
        return z * self.orientation * unit

    def from_multipliers(self, multipliers: Array) -> Array:
        """Invert :meth:`to_multipliers`."""
        z = multipliers * self.orientation
        return z if self.unit is None else z / self.unit

    def apply_signs(self, values: Array) -> Array:
        """Multiply one value per variable by the signs `s`."""
        return values if self.sign is None else values * self.sign

    def compute_coefficients(self, z: Array, row_count: int) -> Array:
        """Return each row's coefficient in the decision function."""
        terms = self.apply_signs(z)
        if terms.dtype != object:
            return np.bincount(self.row, terms, row_count)
        coefficients = np.zeros(row_count, object)
        np.add.at(coefficients, self.row, terms)
        return coefficients

    def sum_by_row(self, values: Array, row_count: int) -> Array:
        """Sum one value per variable over each row. The QP must have all its variables."""
        starts = range(row_count, len(self), row_count)
        return sum((values[start : start + row_count] for start in starts), values[:row_count])

    def sum_by_group(self, values: Array) -> Array:
        """Sum one value per variable over each equality constraint."""
        return np.array([values[mask].sum() for mask in self._group_masks])

    def compute_gradient(self, z: Array, kernel_sums: Array) -> Array:
        """Return `G`, given the decision function without its bias at each row."""
        gradient = self.apply_signs(kernel_sums[self.row]) + self.linear
        return gradient if self.ridge is None else gradient + self.ridge * z

    def build_hessian(self, block: Array) -> Array:
        """Convert ``block``, the kernel matrix of the variables' rows, to the Hessian in place."""
        size = len(self)
        if self.sign is not None:
            block[:, :size] *= np.outer(self.sign, self.sign)
        if self.ridge is not None:
            block[range(size), range(size)] += self.ridge
        return block

    def compute_objective(self, z: Array, gradient: Array) -> Scalar:
        """Return the value of the dual as a maximisation, before ``scale`` and ``constant``."""
        return -(z * (gradient + self.linear)).sum() / 2

    def clip_to_bounds(self, z: Array) -> Array:
        """Return the projection of ``z`` on the box."""
        return np.minimum(np.maximum(z, self.low), self.high)

    def get_free_mask(self, z: Array) -> Array:
        """Return a mask of the variables that are strictly between their bounds."""
        return (z > self.low) & (z < self.high)

    def get_lower_bounds(self) -> Array:
        """Return the lower bounds of ``orientation * z``."""
        return np.where(self.orientation > 0, self.low, -self.high)

    def get_upper_bounds(self) -> Array:
        """Return the upper bounds of ``orientation * z``."""
        return np.where(self.orientation > 0, self.high, -self.low)

    @cached_property
    def magnitudes(self) -> Array:
        """Return, in floats, each variable's magnitude when its constraint is violated by 1."""
        magnitudes = np.maximum(self.high, -self.low)
        if self.ridge is not None:
            with np.errstate(divide="ignore"):
                magnitudes = np.minimum(magnitudes, 1 / self.ridge)
        return magnitudes

    @cached_property
    def has_finite_bounds(self) -> bool:
        """Return whether both bounds of every variable are finite."""
        return bool(self.high.max() < math.inf and self.low.min() > -math.inf)

    def can_be_unbounded(self) -> bool:
        """Return whether the feasible set has a ray along which only the kernel adds curvature."""
        if self.has_finite_bounds:
            return False
        no_ridge = True if self.ridge is None else self.ridge == 0
        no_upper, no_lower = no_ridge & (self.high == math.inf), no_ridge & (self.low == -math.inf)
        if not len(self.totals):
            return bool((no_upper | no_lower).any())
        return any(no_upper[mask].any() and no_lower[mask].any() for mask in self._group_masks)

    def add_equality_terms(
        self, gradient: Array, equality_multipliers: Sequence[Scalar] | Array
    ) -> Array:
        """Return the Lagrangian's gradient: ``gradient`` plus each group's multiplier."""
        if not len(equality_multipliers):
            return gradient
        return gradient + np.array(equality_multipliers, gradient.dtype)[self.group]

    def get_group_masks(self) -> list[Array]:
        """Return a mask of the variables of each equality constraint."""
        return self._group_masks

    @cached_property
    def _group_masks(self) -> list[Array]:
        return [self.group == group for group in range(len(self.totals))]

    def compute_multiplier_bounds(self, z: Array, gradient: Array) -> list[Interval]:
        """Return the KKT bounds on each group's multiplier. They cross unless ``z`` is optimal."""
        can_increase, can_decrease = z < self.high, z > self.low
        return [
            (
                -gradient[can_increase & mask].min(initial=math.inf),
                -gradient[can_decrease & mask].max(initial=-math.inf),
            )
            for mask in self._group_masks or [np.ones(len(self), bool)]
        ]

    def compute_violation(self, multiplier_bounds: Sequence[Interval] | Array) -> Scalar:
        """Return LIBSVM's KKT violation: the largest crossing of the ``multiplier_bounds``."""
        if not len(self.totals):
            gaps = [multiplier_bounds[0][0], -multiplier_bounds[0][1]]
        else:
            gaps = [lower - upper for lower, upper in multiplier_bounds]
        return max(*gaps, 0) if all(gap == gap for gap in gaps) else math.nan

    def compute_multiplier_intervals(
        self, z: Array, gradient: Array, multiplier_bounds: list[Interval]
    ) -> list[Interval]:
        r"""
        Return the equality multipliers that minimise the primal at the `w` of ``z``, in floats.

        For a multiplier `\lambda`, set `z_k` to its upper bound where `-G_k > \lambda` and to its
        lower bound elsewhere. The primal is minimal where these sum to the group's total: at a
        weighted quantile of `-G`, or between two of them. A variable within rounding error of
        its bound therefore does not fix `\lambda`, as it does in ``multiplier_bounds``.
        """
        if not len(self.totals):
            return multiplier_bounds
        if not self.has_finite_bounds:
            if ((self.high == math.inf) | (self.low == -math.inf)).all():
                return multiplier_bounds  # the only finite bound is 0, which has no rounding error
            radius = 2 * np.abs(z).sum() + np.abs(self.totals).sum() or 1.0
            low, high = np.maximum(self.low, -radius), np.minimum(self.high, radius)
            bounded_qp = replace(self, low=low, high=high)
            return bounded_qp.compute_multiplier_intervals(z, gradient, multiplier_bounds)
        candidates = -gradient
        return [
            self._find_quantile(z, candidates, mask, total, *sorted(bounds))
            for mask, total, bounds in zip(
                self._group_masks, self.totals, multiplier_bounds, strict=True
            )
        ]

    def _find_quantile(
        self, z: Array, candidates: Array, mask: Array, total: Scalar, lower: Scalar, upper: Scalar
    ) -> Interval:
        """Sort only the candidates in [lower, upper]; other variables are at the correct bound."""
        below, above = mask & (candidates < lower), mask & (candidates > upper)
        outside = below | above
        (inside,), fixed = (mask ^ outside).nonzero(), z[outside]
        inside = inside[candidates[inside].argsort()]
        lows, highs = np.zeros((2, len(inside) + 1), z.dtype)
        lows[1:], highs[-2::-1] = self.low[inside].cumsum(), self.high[inside[::-1]].cumsum()
        excess = lows + highs + (fixed.sum() - total)  # with lambda above 0, 1, ... candidates
        tolerance = _TIE_TOLERANCE * (highs - lows + np.abs(fixed).sum())
        first = min(int(np.count_nonzero(excess > tolerance)), len(inside))
        last = max(int(np.count_nonzero(excess >= -tolerance)), 1)
        start = candidates[inside[first - 1]] if first else candidates[below].max(initial=-math.inf)
        if last <= len(inside):
            return start, candidates[inside[last - 1]]
        return start, candidates[above].min(initial=math.inf)

    def compute_equality_multipliers(self, intervals: Sequence[Interval]) -> list[Scalar]:
        """Return the multiplier of each group: the midpoint of its interval."""
        return [compute_midpoint(interval) for interval in intervals[: len(self.totals)]]

    def has_feasible_totals(self, relative_margin: float = 0) -> bool:
        """Return whether each total is attainable with bounds shrunk by ``relative_margin``."""
        for mask, total in zip(self._group_masks, self.totals, strict=True):
            bounds = self.high[mask] if total > 0 else -self.low[mask]
            if not (bounds == math.inf).any():
                capacity = bounds.sum()
                if abs(total) > (capacity * (1 - relative_margin) if relative_margin else capacity):
                    return False
        return True

    def satisfies_equalities(self, z: Array) -> bool:
        """Return whether the float point ``z`` satisfies each equality, to within its rounding."""
        residuals = np.abs(self.sum_by_group(z) - self.totals)
        return bool((residuals <= _EQUALITY_TOLERANCE * np.abs(z).sum()).all())

    def find_feasible_point(self, z: Array | None = None) -> Array:
        """Return a feasible point, if one exists, by changing few entries of z, free ones first."""
        if z is None and not np.count_nonzero(self.totals):
            return self.create_zeros()  # the box contains 0
        z = self.clip_to_bounds(self.create_zeros() if z is None else z)
        for mask, total in zip(self._group_masks, self.totals, strict=True):
            residual = total - z[mask].sum()
            if residual == 0:
                continue
            if z.dtype != object and abs(residual) <= 1e-15 * np.abs(z[mask]).sum():
                continue
            bound = self.high if residual > 0 else self.low
            movable = np.flatnonzero(mask & (z != bound))
            is_free = (z[movable] > self.low[movable]) & (z[movable] < self.high[movable])
            for k in np.concatenate([movable[is_free], movable[~is_free]]):
                if abs(bound[k] - z[k]) >= abs(residual):
                    z[k] += residual
                    break
                residual, z[k] = residual - (bound[k] - z[k]), bound[k]
                if z.dtype != object and abs(residual) <= 1e-12 * abs(bound[k]):
                    break
        return z


def compute_midpoint(interval: Interval) -> Scalar:
    """Return the midpoint of ``interval``, its only finite endpoint, or 0 if it has none."""
    finite = [endpoint for endpoint in interval if not is_infinite(endpoint)]
    return sum(finite) / len(finite) if finite else 0


@dataclass(frozen=True, eq=False)
class ConjugateLoss:
    """A loss per row, with ``lower <= 0 <= upper``. A row with a penalty of 0 has no loss."""

    lower: Array
    upper: Array
    ridge: Array | None = None

    @classmethod
    def create_linear(cls, penalty: Array) -> ConjugateLoss:
        """Return the loss ``penalty * max(u, 0)``."""
        return cls(penalty - penalty, penalty)

    @classmethod
    def create_hard(cls, weights: Array) -> ConjugateLoss:
        """Return the loss that is infinite for ``u > 0``, on rows of nonzero weight."""
        zero = weights - weights
        return cls(zero, np.where(weights != 0, math.inf, zero))

    @classmethod
    def create_squared(cls, penalty: Array) -> ConjugateLoss:
        """Return the loss ``penalty * max(u, 0)^2``."""
        ridge, is_penalised = penalty - penalty, penalty != 0
        ridge[is_penalised] = 1 / (penalty[is_penalised] * 2)
        return replace(cls.create_hard(penalty), ridge=ridge)

    def make_symmetric(self) -> ConjugateLoss:
        """Return the loss of ``abs(u)``, whose multiplier may have either sign."""
        return replace(self, lower=-self.upper)


@dataclass(frozen=True, eq=False)
class RowConstraint:
    r"""
    For each row: ``side * (sign * <w, phi(x)> + lambda) + diagonal * K(x, x) >= threshold - u``.

    ``side`` and ``sign`` are 1 or -1, and ``group`` is the index of ``lambda`` among the equality
    multipliers. The public multiplier is ``unit`` times that of the constraint in this form.
    """

    side: Array
    threshold: Array
    loss: ConjugateLoss
    group: Array | None = None
    sign: Array | None = None
    diagonal: Array | None = None
    unit: Array | None = None


def build_dual_qp(
    constraints: Sequence[RowConstraint], costs: Array, scale: Scalar = 1, constant: Scalar = 0
) -> DualQP:
    """Return the dual QP of ``constraints``; ``costs`` has one entry per equality multiplier."""
    blocks = [_build_variable_arrays(constraint) for constraint in constraints]
    arrays = {name: array for block in blocks for name, array in block.items()}
    if len(blocks) > 1:
        for name, array in arrays.items():
            default = 1 if name in ("sign", "unit") else 0
            parts = [block[name] if name in block else array - array + default for block in blocks]
            arrays[name] = np.concatenate(parts)
    return DualQP(**arrays, totals=costs, scale=scale, constant=constant)


def _build_variable_arrays(constraint: RowConstraint) -> dict[str, Array]:
    """Return the QP's arrays for ``constraint``; a variable is ``side`` times a multiplier."""
    loss, is_positive = constraint.loss, constraint.side > 0
    side = constraint.side if constraint.side.dtype.kind == "i" else np.where(is_positive, 1, -1)
    arrays = {
        "row": np.arange(len(side)),
        "orientation": side,
        "linear": constraint.threshold * -side,
        "low": np.where(is_positive, loss.lower, -loss.upper),
        "high": np.where(is_positive, loss.upper, -loss.lower),
        "group": np.zeros(len(side), np.int64) if constraint.group is None else constraint.group,
        "ridge": loss.ridge,
        "sign": constraint.sign,
        "diagonal": None if constraint.diagonal is None else constraint.diagonal * side,
        "unit": constraint.unit,
    }
    return {name: array for name, array in arrays.items() if array is not None}
