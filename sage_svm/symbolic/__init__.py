r"""
Symbolic derivation of Lagrange duals.

State a convex primal with :class:`Primal`, and Sage derives its dual. Rows are
indexed by ``i`` from 1 to ``n``; ``x(i)`` or ``phi(i)`` is a row's feature vector
and ``y(i)`` its target. Here is the smallest ball around the rows, with squared
radius `t`::

    sage: from sage_svm.symbolic import *
    sage: c, t = var('c t')
    sage: ball = Primal(t, [dot(phi(i) - c, phi(i) - c) <= t], scalars=[t], vectors=[c])
    sage: ball.derivation().dual()
    Dual with the kernel
    The rows appear only through inner products, so a kernel K can stand in for them.
      maximise    sum_i alpha_i*K(x_i, x_i) - sum_i sum_j alpha_i*alpha_j*K(x_i, x_j)
      subject to  sum_i alpha_i = 1
                  alpha_i >= 0       for all i
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import sage.all  # noqa: F401  (it must precede any other module of Sage)
from sage.symbolic.expression import Expression

from sage_svm.kernels import Kernel
from sage_svm.kernels.standard import LinearKernel
from sage_svm.symbolic.engine import ConvexProgram
from sage_svm.symbolic.expressions import K, Sum, dot, family, i, n, phi, x, y
from sage_svm.symbolic.steps import Derivation, build_derivation
from sage_svm.utils.typing import Column, Number, Rows

if TYPE_CHECKING:
    from sage_svm.problems.base import Problem

__all__ = ["K", "Primal", "Sum", "dot", "family", "i", "n", "phi", "x", "y"]


class Primal(ConvexProgram):
    """
    A convex minimisation problem, at most quadratic in its variables.

    INPUT:

    - ``objective`` -- an expression, built with :func:`Sum` and :func:`dot`
    - ``constraints`` -- relations, or a dictionary of them by the names of their
      multipliers; one with a free ``i`` applies to every row
    - ``scalars`` -- the scalar variables; ``e(i)`` declares a whole family
    - ``vectors`` -- the variables that are vectors in feature space

    Other symbols are parameters, and other families are data. Except for ``y(i)`` they are
    assumed positive, unless ``assume`` states otherwise. A float denotes its shortest decimal.
    Write ``0 <= t <= 1`` as two constraints, since Python evaluates it to only one of them.

    The attribute ``arguments`` contains the four arguments, with every multiplier named. The
    attributes ``objective``, ``constraints`` and ``scalars`` are those of the reformulated
    problem, which has an auxiliary variable for each squared residual (``residuals``) and for the
    square of each radius (``squared``).

    EXAMPLES:

    The least-squares SVM::

        sage: from sage_svm.symbolic import *
        sage: w, b, C = var('w b C'); e = family('e')
        sage: fit = y(i) * (dot(w, phi(i)) + b) == 1 - e(i)
        sage: lssvm = Primal(dot(w, w)/2 + C/2 * Sum(e(i)^2), [fit], scalars=[b, e(i)], vectors=[w])
        sage: lssvm.derivation().elimination()
        Elimination
        ...
          w = sum_i alpha_i*y_i*phi(x_i)
          e_i = 1/(C)*alpha_i    for all i
          sum_i alpha_i*y_i = 0

    Ridge regression, in its textbook form::

        sage: ridge = Primal(dot(w, w) + C * Sum((y(i) - dot(w, phi(i)))^2), [], vectors=[w])
        sage: ridge.derivation().primal()
        Primal
        The unknowns are w, e_i. A constraint names the squared residual e_i.
          minimise    |w|^2 + C*sum_i e_i^2
          subject to  e_i = y_i - <w, phi(x_i)>  for all i
    """

    def derivation(self) -> Derivation:
        """
        Compute every step to the dual and the KKT conditions.

        EXAMPLES::

            sage: from sage_svm.symbolic import *
            sage: t = var('t')
            sage: Primal(t^2, [t >= 3], scalars=[t]).derivation().dual().objective()
            -1/4*alpha^2 + 3*alpha
        """
        return build_derivation(self)

    def problem(
        self,
        X: Rows,
        y: Column | None = None,
        *,
        decision: Expression,
        kernel: Kernel = LinearKernel(),
        scale: str | None = None,
        task: str | None = None,
        **values: Number | Column,
    ) -> Problem:
        """
        Bind the primal to data, and return a problem with the usual interface.

        Its dual must be a QP with bounds on the multipliers and at most two equalities. Otherwise
        a ``ValueError`` gives the reason.

        INPUT:

        - ``X``, ``y``, ``kernel``, ``scale`` -- as for the other problems. With no y, the model
          classifies a row as an inlier where its decision function is nonnegative.
        - ``decision`` -- the decision function at row i, such as ``dot(w, phi(i)) + b``
        - ``task`` -- ``'classification'``, for which y(i) is -1 or 1, or ``'regression'``. By
          default y has classes if it is not numeric, or is integral and multiplies the function.
        - other keywords -- a number for each symbol; for each family of data, a number for each
          row or a dictionary by label

        EXAMPLES:

        Quantile regression::

            sage: from sage_svm.symbolic import *
            sage: w, b, C, tau = var('w b C tau'); u, v = family('u')(i), family('v')(i)
            sage: f = dot(w, phi(i)) + b
            sage: loss = Sum(tau * u + (1 - tau) * v)
            sage: quantile = Primal(dot(w, w)/2 + C * loss, [y(i) - f == u - v, u >= 0, v >= 0],
            ....:                   scalars=[b, u, v], vectors=[w])
            sage: data = [[0], [0], [1], [1]], [0, 2, 1, 5]
            sage: P = quantile.problem(*data, decision=f, C=10, tau=9/10)
            sage: model = P.solve(exact=True)
            sage: model.expression(), model.verify().is_optimal()
            (2*x1 + 3, True)
        """
        from sage_svm.problems import create_problem_from_primal

        return create_problem_from_primal(self, X, y, decision, kernel, scale, task, dict(values))
