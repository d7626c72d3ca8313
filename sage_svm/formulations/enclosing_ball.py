r"""
The minimum enclosing ball in feature space: support vector data description.

.. MATH::

    \min R^2 + \frac{1}{\nu S} \sum_i s_i \xi_i, \qquad
    \|\phi(x_i) - c\|^2 \le R^2 + \xi_i, \quad \xi_i \ge 0,

and with no `\nu` there is no slack. The decision function is `R^2 - \|\phi(x) - c\|^2`.

With `w = 2c` and `b = R^2 - \|c\|^2`, that is `\langle w, \phi(x) \rangle + b - K(x, x)`, so the
constraints are linear, and twice the objective is `\tfrac12 \|w\|^2 + 2b` plus twice the
penalty on slack.

REFERENCES:

- D. M. J. Tax and R. P. W. Duin, Support vector data description, *Machine Learning* 54 (2004).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from sage_svm.formulations.base import (
    OneClassFormulation,
    PrimalSymbols,
    validate_nu,
)
from sage_svm.solvers.dual_qp import (
    ConjugateLoss,
    DualQP,
    RowConstraint,
    WeightedSample,
    build_dual_qp,
)
from sage_svm.utils.typing import Scalar


@dataclass(frozen=True)
class EnclosingBall(OneClassFormulation, name="enclosing_ball"):
    """``nu`` is an upper bound on the fraction of rows outside the ball."""

    nu: Scalar | None = None

    family, title = "ball", "Enclosing ball"

    def validate_options(self) -> Self:
        return self if self.nu is None else replace(self, nu=validate_nu(self.nu))

    def build_primal[P](self, sym: PrimalSymbols[P]) -> P:
        c, R = sym.create_symbol("c"), sym.create_symbol("R")
        distance = sym.dot(sym.features - c, sym.features - c)
        if self.nu is None:
            return sym.build_primal(R**2, {"alpha": distance <= R**2}, [R], [c])
        objective = R**2 + sym.sum_weighted(sym.xi) / (sym.nu * sym.S)
        return sym.build_primal(
            objective, {"alpha": distance <= R**2 + sym.xi, "mu": sym.xi >= 0}, [R, sym.xi], [c]
        )

    def build_dual(self, sample: WeightedSample) -> DualQP:
        weights, one = sample.weights, sample.fill_rows(1)
        loss = ConjugateLoss.create_hard(weights)
        if self.nu is not None:
            loss = ConjugateLoss.create_linear(weights * (2 / (weights.sum() * self.nu)))
        containment = RowConstraint(
            sample.make_signs(1), one - one, loss, diagonal=-one, unit=one / 2
        )
        return build_dual_qp([containment], one[:1] * 2, scale=one[0] / 2)

    @property
    def diagonal(self) -> Scalar:
        return -1

    def compute_margin_bounds(self, equality_multipliers: Sequence[Scalar]) -> None:
        return None

    def list_report_methods(self) -> Sequence[str]:
        return ("radius",)
