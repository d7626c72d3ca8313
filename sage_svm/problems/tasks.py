"""The problem class of each task: classification, regression, novelty and the enclosing ball."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import sage.all as sage
from sage.structure.element import RingElement

from sage_svm import limits
from sage_svm.errors import NotSeparableError
from sage_svm.formulations.base import select_formulation
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.io.arrays import validate_matrix
from sage_svm.io.scalars import (
    find_irrationals,
    to_exact_array,
    validate_integer,
    validate_number,
    validate_penalty,
)
from sage_svm.kernels import Kernel
from sage_svm.kernels.standard import GaussianKernel, LinearKernel
from sage_svm.kernels.symbolic_ring import SYMBOLIC_LIBRARY
from sage_svm.models import build_model
from sage_svm.models.comparison import build_comparison_table
from sage_svm.models.integer_rule import IntegerRule, Monomial, evaluate_monomials
from sage_svm.models.path import Path
from sage_svm.models.solving import solve_exactly
from sage_svm.problems.base import Problem
from sage_svm.problems.multiplier_marking import parse_exact_multipliers
from sage_svm.problems.smo import SMO
from sage_svm.solvers.preprocessing import SolverOptions
from sage_svm.utils.progress import Progress, track_progress
from sage_svm.utils.typing import Column, Label, NewRows, Number, Rows
from sage_svm.verification.arithmetic import RationalArithmetic
from sage_svm.verification.exact_subproblem import get_exact_subproblems
from sage_svm.verification.integer_separator import IntegerSeparatorSearch

if TYPE_CHECKING:
    from sage.misc.table import table as SageTable
    from sage.plot.multigraphics import GraphicsArray
    from sage.repl.ipython_kernel.interact import sage_interactive

_MAX_DEFAULT_EXACT_PATH_ROWS = 300  # for a linear kernel; a third of this for other kernels


class SupervisedProblem(Problem):
    """A classification or regression problem."""

    def compare(
        self,
        Cs: Iterable[Number],
        X: NewRows | None = None,
        y: Column | None = None,
        **options: Any,
    ) -> SageTable:
        """
        Solve for each of ``Cs``, and return a Sage table; with ``X`` and ``y``, of test scores too.

        Other options are passed to :meth:`solve`.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [2], [4]], [-1, 1, -1, 1])
            sage: P.compare([1/10, 1], exact=True)
              C      support vectors   w        b      objective   training accuracy
            ├──────┼─────────────────┼────────┼──────┼───────────┼───────────────────┤
              1/10   4                 (3/10)   -3/5   71/200      75.0%
              1      4                 (1/2)    -1     21/8        75.0%
        """
        with Progress("comparing", options.get("progress", True)):
            models = [self.with_options(C=C).solve(**options) for C in Cs]
            return build_comparison_table(models, X, y)

    @track_progress("comparing")
    def compare_plot(self, Cs: Iterable[Number], **options: object) -> GraphicsArray:
        """
        Plot the models for ``Cs`` side by side. Options are passed to each model's ``plot``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem(*blobs()).compare_plot([1/10, 10])
            Graphics Array of size 1 x 2
        """
        from sage_svm.models.comparison import plot_comparison

        return plot_comparison([self.with_options(C=C).solve() for C in Cs], options)


class ClassificationProblem(SupervisedProblem):
    r"""
    Separate two or more classes with the maximum margin.

    .. MATH::

        \min \tfrac12 \|w\|^2 + C \sum_i s_i \xi_i, \qquad
        y_i (\langle w, \phi(x_i) \rangle + b) \ge 1 - \xi_i, \quad \xi_i \ge 0.

    INPUT:

    - ``X`` -- the rows: lists, a Sage matrix, a NumPy or SciPy array, or a data frame; or
      a list of any objects that the kernel takes. A cell may hold a symbol; see :meth:`solve_for`.
    - ``y`` -- one label per row; of two, the larger is the positive class
    - ``C`` -- the penalty on slack: positive, ``oo`` for a hard margin, or a symbol
    - ``kernel`` -- (default: linear)
    - ``nu`` -- instead of C, a bound on the fractions of margin errors and support vectors
    - ``loss`` -- ``'hinge'``, ``'squared_hinge'`` to penalise `\xi_i^2`, or
      ``'least_squares'`` for the loss `\tfrac{C}{2} (1 - y_i f(x_i))^2`
    - ``fit_bias`` -- if ``False``, b is 0
    - ``class_weight`` -- a dictionary by label, or ``'balanced'``
    - ``sample_weight`` -- one weight per row; `s_i` is the product of the two weights
    - ``multiclass`` -- ``'ovo'`` for one against one, or ``'ovr'`` for one against the rest
    - ``scale`` -- ``'standard'`` or ``'range'``, to scale these rows and all later ones

    EXAMPLES::

        sage: from sage_svm import *
        sage: P = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo)
        sage: model = P.solve(exact=True)
        sage: model.weights(), model.bias()
        ((2/5, 4/5), -11/5)
    """

    family = "classification"

    def __init__(
        self,
        X: Rows,
        y: Column,
        C: Number | None = 1,
        kernel: Kernel = LinearKernel(),
        *,
        nu: Number | None = None,
        loss: str = "hinge",
        fit_bias: bool = True,
        class_weight: dict[Label, Number] | str | None = None,
        sample_weight: Column | None = None,
        multiclass: str = "ovo",
        scale: str | None = None,
        **options: Number,
    ) -> None:
        if nu is not None and C == 1:  # nu replaces the default C
            C = None
        formulation_options = {"C": C, "nu": nu, "fit_bias": fit_bias, **options}
        formulation = select_formulation(self.family, loss, formulation_options)
        target_options = {"class_weight": class_weight, "multiclass": multiclass}
        self._initialise_spec(formulation, X, y, kernel, sample_weight, scale, **target_options)

    def _require_binary_hinge_loss(self, operation: str) -> None:
        self._require_one_function(operation)
        if not self._spec.formulation.has_path:
            raise ValueError(f"{operation} needs the hinge loss with C, not nu or another loss")

    def explore(self) -> sage_interactive:
        """
        Return an ``interact`` with sliders for C or nu and the kernel, for a notebook.

        EXAMPLES::

            sage: from sage_svm import *
            sage: sliders = ClassificationProblem(*moons()).explore()
            <CSI-2K>...44 support vectors, training accuracy 83.0%
            sage: sorted(sliders.kwargs)
            ['C', 'degree', 'gamma', 'kernel']
        """
        from sage_svm.problems.explorer import create_explorer

        return create_explorer(self)

    @track_progress("following the path")
    def path(self, low: Number = 0, high: Number = math.inf, *, exact: bool | None = None) -> Path:
        """
        Return the solutions for every C from ``low`` to ``high``. The problem's own C is ignored.

        Unless ``exact`` says otherwise, the path is exact for rational data of up to 300 rows
        with a linear kernel, or 100 with another rational one.
        With no ``high``, a floating-point path ends where rounding error stops it.

        EXAMPLES::

            sage: from sage_svm import *
            sage: path = ClassificationProblem([[0], [1], [2], [4]], [-1, 1, -1, 1]).path()
            sage: path.breakpoints()
            [1/6]
            sage: path(1).multipliers()
            (3/8, 1, 1, 3/8)
        """
        self._require_binary_hinge_loss("the path")
        spec = self._spec.replace_options(C=1)
        low, high = validate_number("low", low, 0, closed=True), validate_penalty(high)
        if not low < high:
            raise ValueError(f"the range of C is empty: low={low} must be less than high={high}")
        if exact is None:
            max_rows = _MAX_DEFAULT_EXACT_PATH_ROWS // (1 if spec.kernel.is_linear else 3)
            exact = spec.kernel.is_rational and len(spec) <= max_rows
            exact = exact and not spec.find_irrational_numbers()
        (limits.EXACT_PATH_ROWS if exact else limits.PATH_ROWS).check(len(spec))
        if exact and not isinstance(
            get_exact_subproblems(spec)[0].gram.arithmetic, RationalArithmetic
        ):
            raise ValueError("an exact path needs rational data and a rational kernel")
        warm_start = None
        if low:
            warm_start = self.with_options(C=low).solve(exact, tol=1e-9)._get_optima()[0].solution.z
        return Path(spec, low, high, exact, warm_start)

    @track_progress("looking for a rule")
    def integer_rule(self, degree: Number | None = None, time_limit: Number = 30) -> IntegerRule:
        """
        Return the separating hyperplane, or polynomial, with the smallest integer coefficients.

        It minimises the sum of the absolute values of the coefficients, excluding the constant.
        The rule is in the unscaled features. It is positive at each row of the second class, and
        at most 0 at each of the first, in exact arithmetic. The problem's other
        options are ignored.

        INPUT:

        - ``degree`` -- use every monomial up to this degree; by default, those of the kernel
        - ``time_limit`` -- (default: 30) the seconds after which the best rule so far is returned.
          They count from the exact solution for the widest margin, which gives the first rule.

        EXAMPLES::

            sage: from sage_svm import *
            sage: R.<t> = QQ[]
            sage: X = [a*t^2 + b*t + c for a in (1, 2, -1, -3) for b in (-5..5) for c in (-4..4)]
            sage: K = FeatureKernel(list, PolynomialKernel(2), names='cba')
            sage: P = ClassificationProblem(X, [len(f.roots(AA)) == 2 for f in X], kernel=K)
            sage: rule = P.integer_rule()
            sage: rule.expression(), rule.is_proved_smallest()
            (b^2 - 4*a*c, True)
        """
        self._require_one_function("an integer rule")
        seconds = float(validate_number("time_limit", time_limit, 0, closed=True))
        degree = None if degree is None else validate_integer("degree", degree, 1)
        return _find_integer_rule(self._spec, degree, seconds)

    def smo(self, alpha: Column | None = None, bias: Number | None = None) -> SMO:
        """
        Start step-by-step SMO, from zero or from the feasible multipliers ``alpha``.

        By default b starts at 0 or, if ``alpha`` is optimal, at the optimal value nearest to 0.

        EXAMPLES::

            sage: from sage_svm import *
            sage: step = ClassificationProblem([[0], [1]], [-1, 1]).smo().step()
            sage: step.pair, step.unclipped, step.bounds, step.bias
            ((0, 1), 2, (0, 1), -1/2)
        """
        self._require_binary_hinge_loss("SMO")
        spec = self._spec
        if not (spec.float_formulation.has_bias and spec.kernel.is_rational):
            raise ValueError("exact SMO needs fit_bias=True and a rational kernel")
        alpha = [0] * len(spec) if alpha is None else alpha
        return SMO(*parse_exact_multipliers(spec, alpha, bias))


class RegressionProblem(SupervisedProblem):
    r"""
    Fit a function, penalising only the residuals outside a tube around it.

    .. MATH::

        \min \tfrac12 \|w\|^2 + C \sum_i s_i (\xi_i + \xi^*_i), \qquad
        -\epsilon - \xi^*_i \le y_i - f(x_i) \le \epsilon + \xi_i.

    INPUT:

    - ``X``, ``C``, ``kernel``, ``sample_weight``, ``scale`` -- as for classification
    - ``y`` -- one number per row
    - ``epsilon`` -- (default: 1/10) half the width of the tube
    - ``nu`` -- instead of epsilon, a bound on the fraction of rows outside the tube
    - ``loss`` -- ``'epsilon_insensitive'``; ``'squared'`` to penalise `\xi_i^2`, which with
      ``epsilon=0`` is kernel ridge regression; or ``'huber'``, which is quadratic up to ``delta``
      (default: 1)
    - ``fit_bias`` -- if ``False``, b is 0

    EXAMPLES::

        sage: from sage_svm import *
        sage: P = RegressionProblem([[0], [1], [2]], [0, 1, 2], C=10, epsilon=1/2)
        sage: model = P.solve(exact=True)
        sage: model.expression()
        1/2*x1 + 1/2
        sage: P.with_options(loss='squared', epsilon=0).solve(exact=True).expression()
        40/41*x1 + 1/41
    """

    family = "regression"

    def __init__(
        self,
        X: Rows,
        y: Column,
        C: Number = 1,
        kernel: Kernel = LinearKernel(),
        *,
        epsilon: Number | None = None,
        nu: Number | None = None,
        loss: str = "epsilon_insensitive",
        fit_bias: bool = True,
        sample_weight: Column | None = None,
        scale: str | None = None,
        **options: Number,
    ) -> None:
        standard_options = {"C": C, "nu": nu, "epsilon": epsilon, "fit_bias": fit_bias}
        formulation = select_formulation(self.family, loss, standard_options | options)
        self._initialise_spec(formulation, X, y, kernel, sample_weight, scale)


class NoveltyProblem(Problem):
    r"""
    Enclose most of one class, by separating it from the origin in feature space.

    .. MATH::

        \min \tfrac12 \|w\|^2 + \sum_i s_i (\xi_i - \nu \rho), \qquad
        \langle w, \phi(x_i) \rangle \ge \rho - \xi_i, \quad \xi_i \ge 0.

    The model's bias is `-\rho`.

    INPUT:

    - ``X``, ``sample_weight``, ``scale`` -- as for classification
    - ``nu`` -- a bound on the fraction of rows outside
    - ``kernel`` -- (default: Gaussian)

    EXAMPLES::

        sage: from sage_svm import *
        sage: X, _ = blobs(200)
        sage: NoveltyProblem(X, nu=1/10).solve().score(X) >= 9/10
        True
    """

    family = "novelty"

    def __init__(
        self,
        X: Rows,
        nu: Number = 0.5,
        kernel: Kernel = GaussianKernel(),
        *,
        sample_weight: Column | None = None,
        scale: str | None = None,
    ) -> None:
        formulation = select_formulation(self.family, None, {"nu": nu})
        self._initialise_spec(formulation, X, None, kernel, sample_weight, scale)


class EnclosingBallProblem(Problem):
    r"""
    Find the smallest ball in feature space around the rows, or around most of them.

    .. MATH::

        \min R^2 + \frac{1}{\nu S} \sum_i s_i \xi_i, \qquad
        \|\phi(x_i) - c\|^2 \le R^2 + \xi_i, \quad \xi_i \ge 0.

    The decision function is `R^2 - \|\phi(x) - c\|^2`. The model has a ``radius()`` and, with a
    linear kernel, a ``centre()``. `R^2` is an unknown of either sign. Only with `\nu = 1` is a
    negative value optimal too, and the model has the largest, which is never negative.

    INPUT:

    - ``X``, ``kernel``, ``sample_weight``, ``scale`` -- as for classification
    - ``nu`` -- a bound on the fraction of rows outside; by default none is

    EXAMPLES::

        sage: from sage_svm import *
        sage: model = EnclosingBallProblem([(0, 0), (4, 0), (1, 3), (2, 2)]).solve(exact=True)
        sage: model.centre(), model.radius(), model.predict([(2, 3), (2, 4)])
        ((2, 1), sqrt(5), [1, -1])
    """

    family = "ball"

    def __init__(
        self,
        X: Rows,
        nu: Number | None = None,
        kernel: Kernel = LinearKernel(),
        *,
        sample_weight: Column | None = None,
        scale: str | None = None,
    ) -> None:
        formulation = select_formulation(self.family, None, {"nu": nu})
        self._initialise_spec(formulation, X, None, kernel, sample_weight, scale)


def _list_monomials(spec: ProblemSpec, degree: int | None) -> list[Monomial]:
    """Return the monomials up to ``degree``, by default the kernel's, in order of degree."""
    kernel, feature_count = spec.kernel, spec.feature_count
    if degree or kernel.is_linear:
        limits.RULE_TERMS.check(math.comb(feature_count + (degree or 1), feature_count) - 1)
        combine = functools.partial(itertools.combinations_with_replacement, range(feature_count))
        return [monomial for k in range(degree or 1) for monomial in combine(k + 1)]
    if kernel.dimension(feature_count) == math.inf:
        raise ValueError("the kernel is not a polynomial, so give the rule's degree=")
    limits.EXPRESSION.check(int(kernel.dimension(feature_count)))
    # Replacing each nonzero parameter by 1 prevents terms from cancelling.
    x = sage.PolynomialRing(sage.ZZ, feature_count, "x").gens()
    polynomial: RingElement = spec.fitted_kernel.formula(
        x, [1] * feature_count, lambda c: int(bool(c)), SYMBOLIC_LIBRARY
    )
    monomials = [
        tuple(np.repeat(range(feature_count), list(exponents)).tolist())
        for exponents in polynomial.exponents()
    ]
    limits.RULE_TERMS.check(len(monomials) - 1)
    return sorted(filter(None, monomials), key=lambda monomial: (len(monomial), monomial))


def _find_integer_rule(spec: ProblemSpec, degree: int | None, seconds: float) -> IntegerRule:
    """See :meth:`~sage_svm.problems.tasks.ClassificationProblem.integer_rule`."""
    if not spec.kernel.has_coordinates:
        raise ValueError("an integer rule needs features, but this kernel has no coordinates")
    monomials = _list_monomials(spec, degree)
    ((_, sample),) = spec.rule.split_sample(spec.sample)
    rows = np.flatnonzero(sample.weights)
    limits.EXACT_ENTRIES.check(len(rows) * len(monomials))
    X, is_positive = spec.imputed_points.select_rows(rows).to_exact_array(), sample.target[rows] > 0
    if find_irrationals(X):
        raise ValueError("an integer rule needs rational features")
    values = evaluate_monomials(X, monomials)

    # The hard-margin solution proves that a rule exists, and gives the first incumbent.
    hard_margin = select_formulation("classification", "hinge", {"C": math.inf})
    features = validate_matrix(values)
    margin_spec = ProblemSpec.from_arrays(hard_margin, features, is_positive, LinearKernel())
    try:
        solutions = solve_exactly(margin_spec, SolverOptions(), None, 53)
    except NotSeparableError as error:
        error.add_note(
            "So no rule of these monomials fits; try more features, or a higher degree=."
        )
        raise
    search = IntegerSeparatorSearch(values, is_positive, seconds)
    weights = build_model(margin_spec, solutions)._functions[0].weights()
    search.initialize_incumbent(to_exact_array(weights))
    search.run_milp_heuristic()
    is_smallest = search.prove_smallest()
    assert search.best
    unscaled_metadata = replace(spec.metadata, scaling=None, kernel=LinearKernel())
    return IntegerRule(unscaled_metadata, monomials, search.best, is_smallest, len(rows))
