"""Primal and dual points: as they are submitted for verification, and in a given arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sage_svm.solvers.dual_qp import DualQP
from sage_svm.solvers.gram_matrix import GramMatrix
from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification.arithmetic import Arithmetic
from sage_svm.verification.exact_gram import ExactGram


@dataclass(frozen=True, eq=False)
class PrimalPoint:
    """
    A primal point. Omitted parts are derived from the dual variables so as to minimise the gap.

    w is given by its ``weights`` or its ``coefficients``, which may be floats. The other values are
    exact: ``constant`` is the penalised bias, ``equality_multipliers`` are the multipliers of the
    dual's equality constraints, and ``bias`` is the entire constant term of the decision function.
    """

    weights: Array | None = None
    coefficients: Array | None = None
    constant: Scalar | None = None
    equality_multipliers: list[Scalar] | None = None
    bias: Scalar | None = None


@dataclass(frozen=True, eq=False)
class PrimalDualPoint:
    """
    Dual variables ``z`` and a primal point. A float denotes its shortest decimal.

    A variable in the mask ``at_low`` or ``at_high`` denotes exactly that bound. With
    ``allows_rescaling`` only the multipliers are being verified, so any multiple of the primal
    point may be used to bound the optimum.
    """

    z: Array
    at_low: Array
    at_high: Array
    primal_point: PrimalPoint
    allows_rescaling: bool = False

    @classmethod
    def from_variables(
        cls, qp: DualQP, z: Array, primal_point: PrimalPoint | None = None
    ) -> PrimalDualPoint:
        """Create a point, comparing ``z`` with the bounds of ``qp`` in their own arithmetic."""
        with np.errstate(invalid="ignore"):  # AA sets this flag on an infinite bound
            return cls(z, z == qp.low, z == qp.high, primal_point or PrimalPoint())


@dataclass(frozen=True, eq=False)
class DualPoint:
    """
    The variables of ``qp`` in ``field``, with masks of those on their bounds.

    A ``direction`` is 1 towards the upper bound and -1 towards the lower bound.
    """

    qp: DualQP
    field: Arithmetic
    z: Array
    at_low: Array
    at_high: Array

    @classmethod
    def from_point(cls, qp: DualQP, field: Arithmetic, point: PrimalDualPoint) -> DualPoint:
        """Convert the dual variables of ``point`` to ``field``."""
        z = np.where(point.at_high, qp.high, qp.low)
        free = np.flatnonzero(~(point.at_low | point.at_high))
        z[free] = field.lift_decimals(point.z[free])
        return cls(qp, field, z, point.at_low, point.at_high)

    def select_variables(self, variables: Array) -> DualPoint:
        """Return the point restricted to the indices ``variables``."""
        masks = self.at_low[variables], self.at_high[variables]
        return DualPoint(self.qp.select_variables(variables), self.field, self.z[variables], *masks)

    @cached_property
    def bound_distances(self) -> dict[int, tuple[Array, Array]]:
        """Map each direction to a mask of the finite bounds and the distances to them."""
        return {sign: self._compute_bound_distances(slice(None), sign) for sign in (1, -1)}

    def _compute_bound_distances(
        self, variables: Array | slice, direction: int
    ) -> tuple[Array, Array]:
        bounds = (self.qp.high if direction > 0 else self.qp.low)[variables]
        at_bound, z = (self.at_high if direction > 0 else self.at_low)[variables], self.z[variables]
        is_bounded = ~self.field.is_infinite_bound(bounds)
        distances = self.field.create_zeros(len(z))
        indices = np.flatnonzero(is_bounded & ~at_bound)
        if len(indices):
            distances[indices] = (
                bounds[indices] - z[indices] if direction > 0 else z[indices] - bounds[indices]
            )
        return is_bounded, distances

    def restore_feasibility(
        self, get_exact_qp: Callable[[], DualQP | None]
    ) -> tuple[DualPoint, Array] | None:
        """
        Return a nearby feasible point and the change in z, or ``None`` if none is proved to exist.

        Each variable is clipped to its box. Each equality is then satisfied by moving variables
        to their bounds in turn, the free ones first. In ball arithmetic the result encloses the
        point that exact arithmetic would give. Balls cannot decide whether bounds sum exactly to
        a right-hand side, so that is decided with ``get_exact_qp()``.
        """
        field, is_moved = self.field, np.zeros(len(self.qp), bool)
        free = np.flatnonzero(~(self.at_low | self.at_high))
        is_fixed = self.at_low & self.at_high
        change = self._compute_clipping_step(free)
        clipped = replace(self, z=self.z.copy())
        clipped.z[free] = self.z[free] + change[free]
        z = clipped.z.copy()
        for group, in_group in enumerate(self.qp.get_group_masks()):
            residual = field.create_array([self.qp.totals[group] - clipped.z[in_group].sum()])
            directions = [
                sign for sign in (1, -1) if field.is_possibly_positive(residual * sign)[0]
            ]
            if (
                len(directions) == 2
                and not in_group[free].any()
                and self._is_equality_met_by_bounds(get_exact_qp(), group)
            ):
                continue
            for direction in directions:
                can_move = (self.at_low if direction > 0 else self.at_high) & ~is_fixed
                order = np.concatenate([free[in_group[free]], np.flatnonzero(in_group & can_move)])
                deficit = np.maximum(residual * direction, field.create_zeros(1))
                steps, is_sufficient = clipped._allocate_steps(order, direction, deficit)
                if not (is_sufficient or ((qp := get_exact_qp()) and qp.has_feasible_totals())):
                    return None
                moved = order[: len(steps)]
                change[moved] = change[moved] + steps * direction
                z[moved] = z[moved] + steps * direction
                is_moved[moved] = True
        at_low, at_high = self.at_low & ~is_moved, self.at_high & ~is_moved
        return DualPoint(self.qp, field, z, at_low, at_high), change

    def _compute_clipping_step(self, variables: Array) -> Array:
        """Return the change in z that clips ``variables`` to their box."""
        change = self.field.create_zeros(len(self.qp))
        for direction in (1, -1):
            is_bounded, distances = self._compute_bound_distances(variables, direction)
            outside = np.flatnonzero(is_bounded & self.field.is_possibly_positive(-distances))
            if len(outside):
                step = np.minimum(distances[outside], self.field.create_zeros(len(outside)))
                change[variables[outside]] = change[variables[outside]] + step * direction
        return change

    def _is_equality_met_by_bounds(self, qp: DualQP | None, group: int) -> bool:
        """Return whether ``group``, whose variables are all on bounds, satisfies its equality."""
        if qp is None:
            return False
        z = np.where(self.at_high, qp.high, qp.low)
        return bool(z[qp.group == group].sum() == qp.totals[group])

    def _allocate_steps(self, order: Array, direction: int, deficit: Array) -> tuple[Array, bool]:
        """Return steps for a prefix of ``order``, and whether they provably cover ``deficit``."""
        steps, zero = [self.field.create_zeros(0)], self.field.create_zeros(1)
        for start in range(0, len(order), 16):
            batch = order[start : start + 16]
            is_bounded, distances = self._compute_bound_distances(batch, direction)
            for k in range(len(is_bounded)):
                distance = distances[k : k + 1]
                if not (is_bounded[k] and self.field.is_possibly_positive(deficit - distance)[0]):
                    return np.concatenate([*steps, deficit]), True
                steps.append(np.minimum(deficit, distance))
                deficit = np.maximum(deficit - distance, zero)
        return np.concatenate(steps), False


@dataclass(frozen=True, eq=False)
class FeatureVector:
    """
    A vector w of the feature space. Its inner products with the rows are computed lazily.

    With ``is_explicit``, ``coordinates`` is the weight vector of a linear kernel. Otherwise w is
    the sum of ``coordinates[i] * phi(x_i)``. The coordinates are in ``field``, and values that
    depend on the kernel are in ``arithmetic``. If ``base`` is given, w is that vector plus an
    expansion with those sparse coefficients, and its cached inner products are reused.
    """

    gram: GramMatrix
    field: Arithmetic
    arithmetic: Arithmetic
    coordinates: Array
    is_explicit: bool
    base: tuple[FeatureVector, Array] | None = None

    @cached_property
    def _cache(self) -> tuple[Array, Array]:
        """Return the inner products with the rows, and a mask of those not yet computed."""
        return self.arithmetic.create_zeros(len(self.gram)), np.ones(len(self.gram), bool)

    def get_products(self, rows: Array) -> Array:
        """Return ``<w, phi(x_i)>`` for the indices ``rows``, computing those not yet cached."""
        products, is_missing = self._cache
        is_requested = np.zeros(len(is_missing), bool)
        is_requested[rows] = True
        missing = np.flatnonzero(is_requested & is_missing)
        if len(missing):
            products[missing] = self._compute_products(missing)
            is_missing[missing] = False
        return products[rows]

    def _compute_products(self, rows: Array) -> Array:
        if self.is_explicit:
            return self.gram.multiply_by_weights(rows, self.coordinates)
        if self.base is None:
            return self._multiply_gram_rows(rows, self.coordinates)
        base, change = self.base
        return base.get_products(rows) + self._multiply_gram_rows(rows, change)

    def _multiply_gram_rows(self, rows: Array, coefficients: Array) -> Array:
        gram, field = self.gram, self.field
        if isinstance(gram, ExactGram) and field.describe_domain():
            unshifted = replace(gram, shift=0) if gram.shift else gram
            return field.apply_linear_map(unshifted.multiply_vector, coefficients)[rows]
        return gram.multiply_rows(rows, coefficients)

    def add_expansion(self, coefficients: Array) -> FeatureVector:
        """Return w plus the sum of ``coefficients[i] * phi(x_i)``; most coefficients are 0."""
        if not len(self.field.find_support(coefficients)):
            return self
        if self.is_explicit:
            weights = self.coordinates + self.gram.compute_weights(coefficients)
            return replace(self, coordinates=weights)
        return replace(self, coordinates=self.coordinates + coefficients, base=(self, coefficients))

    def compute_squared_norm(self) -> Scalar:
        """Return ``|w|^2``."""
        if self.is_explicit:
            return self.coordinates.dot(self.coordinates)
        rows, lift = self.field.find_support(self.coordinates), self.arithmetic.lift
        return lift(lift(self.coordinates[rows]).dot(self.get_products(rows)))

    def compute_squared_distance(self, scale: Scalar, other: FeatureVector) -> Scalar:
        """Return ``|scale * w - other|^2``, where ``other`` has the same representation."""
        assert self.is_explicit == other.is_explicit
        difference = self.coordinates * self.field.create_array([scale]) - other.coordinates
        if self.is_explicit:
            return difference.dot(difference)
        rows, lift = self.field.find_support(difference), self.arithmetic.lift
        scaled_products = self.get_products(rows) * self.arithmetic.create_array([scale])
        return lift(lift(difference[rows]).dot(scaled_products - other.get_products(rows)))
