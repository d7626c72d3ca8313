r"""
The soft-margin SVM with the hinge loss; with an infinite C, the hard-margin SVM.

.. MATH::

    \min \tfrac12 \|w\|^2 + C \sum_i s_i \xi_i, \qquad y_i f(x_i) \ge 1 - \xi_i, \quad \xi_i \ge 0.

REFERENCES:

- C. Cortes and V. Vapnik, Support-vector networks, *Machine Learning* 20 (1995).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from sage_svm.formulations.base import ClassificationFormulation, PrimalSymbols, validate_flag
from sage_svm.io.scalars import is_infinite, validate_penalty
from sage_svm.solvers.dual_qp import (
    ConjugateLoss,
    DualQP,
    RowConstraint,
    WeightedSample,
    build_dual_qp,
)
from sage_svm.utils.typing import Array, Scalar


@dataclass(frozen=True)
class Hinge(ClassificationFormulation, name="hinge"):
    """``C`` is the penalty per unit of slack."""

    C: Scalar = 1
    fit_bias: bool = True

    loss, title = "hinge", "Soft-margin SVM"

    def validate_options(self) -> Self:
        return replace(
            self, C=validate_penalty(self.C), fit_bias=validate_flag("fit_bias", self.fit_bias)
        )

    def _get_title(self) -> str:
        return "Hard-margin SVM" if self.is_hard else self.title

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        margin = sym.y * sym.f
        if self.is_hard:
            return sym.build_primal(sym.squared_norm / 2, {"alpha": margin >= 1})
        constraints = {"alpha": margin >= 1 - sym.xi, "mu": sym.xi >= 0}
        return sym.build_primal(
            sym.squared_norm / 2 + sym.C * sym.sum_weighted(sym.xi), constraints, [sym.xi]
        )

    def build_dual(self, sample: WeightedSample) -> DualQP:
        loss = (
            ConjugateLoss.create_hard(sample.weights)
            if self.is_hard
            else self._build_loss(sample.weights * self.C)
        )
        margin = RowConstraint(side=sample.target, threshold=sample.fill_rows(1), loss=loss)
        return build_dual_qp([margin], sample.get_bias_costs(self.fit_bias))

    def _build_loss(self, penalties: Array) -> ConjugateLoss:
        return ConjugateLoss.create_linear(penalties)

    @property
    def has_independent_rows(self) -> bool:
        return True

    @property
    def is_hard(self) -> bool:
        return is_infinite(self.C)

    @property
    def has_path(self) -> bool:
        return True

    @property
    def has_nearest_points(self) -> bool:
        return self.fit_bias
