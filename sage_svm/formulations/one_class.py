r"""
The one-class SVM: the rows are separated from the origin in feature space. The bias is `-\rho`.

.. MATH::

    \min \tfrac12 \|w\|^2 + \sum_i s_i \xi_i - \nu S \rho, \qquad
    \langle w, \phi(x_i) \rangle \ge \rho - \xi_i, \quad \xi_i \ge 0.

REFERENCES:

- B. Schoelkopf, J. C. Platt, J. Shawe-Taylor, A. J. Smola and R. C. Williamson, Estimating the
  support of a high-dimensional distribution, *Neural Computation* 13 (2001).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from sage_svm.formulations.base import OneClassFormulation, PrimalSymbols, validate_nu
from sage_svm.solvers.dual_qp import (
    ConjugateLoss,
    DualQP,
    RowConstraint,
    WeightedSample,
    build_dual_qp,
)
from sage_svm.utils.typing import Scalar


@dataclass(frozen=True)
class NuOneClass(OneClassFormulation, name="one_class"):
    """``nu`` is an upper bound on the fraction of outliers among the rows."""

    nu: Scalar

    family, title = "novelty", "One-class SVM"

    def validate_options(self) -> Self:
        return replace(self, nu=validate_nu(self.nu))

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        objective = (
            sym.squared_norm / 2 + sym.sum_weighted(sym.xi) - sym.nu * sym.total_weight * sym.rho
        )
        constraints = {"alpha": sym.dot(sym.w, sym.features) >= sym.rho - sym.xi, "mu": sym.xi >= 0}
        return sym.build_primal(objective, constraints, [sym.rho, sym.xi])

    def build_dual(self, sample: WeightedSample) -> DualQP:
        separation = RowConstraint(
            sample.make_signs(1), sample.fill_rows(0), ConjugateLoss.create_linear(sample.weights)
        )
        return build_dual_qp([separation], sample.make_array(sample.weights.sum() * self.nu))

    def compute_margin(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        """Return rho; rho / |w| is the distance of the hyperplane from the origin."""
        return -equality_multipliers[0]

    def compute_margin_bounds(self, equality_multipliers: Sequence[Scalar]) -> None:
        return None
