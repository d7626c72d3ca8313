"""The base class of problems: solving, cross-validation, verification and plotting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import sage.all  # noqa: F401  (it must precede any other module of Sage)
from sage.symbolic.expression import Expression

from sage_svm import limits
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.io.scalars import validate_integer
from sage_svm.model_selection.cross_validation import Validation, cross_validate_splits
from sage_svm.model_selection.folds import CrossValidator, generate_splits
from sage_svm.models import build_model, serialization
from sage_svm.models.archive import add_format_version, load_record, translate_load_errors
from sage_svm.models.base import Model
from sage_svm.models.piecewise import ParametricSolution
from sage_svm.models.solving import solve_exactly, solve_to_feasibility
from sage_svm.problems.derivation import SymbolicProblem
from sage_svm.problems.hyperplane_marking import HyperplaneMarking
from sage_svm.problems.multiplier_marking import MultiplierMarking
from sage_svm.solvers.preprocessing import SolverOptions
from sage_svm.utils.display import Section
from sage_svm.utils.files import PathLike
from sage_svm.utils.progress import track_progress
from sage_svm.utils.typing import Array, Column, Json, Number
from sage_svm.verification.certificate import Certificate
from sage_svm.verification.parametric_fields import ParameterRange, list_problem_symbols

if TYPE_CHECKING:
    from sage_svm.plotting.pictures import Picture

_CLASS_BY_FAMILY: dict[str, type[Problem]] = {}


class Problem(SymbolicProblem):
    """
    Data, a kernel and a formulation. The problem holds a copy of the data.

    EXAMPLES::

        sage: from sage_svm import *
        sage: P = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo); P
        Hard-margin SVM with LinearKernel() on 3 rows of 2 features
          minimise    1/2*|w|^2
          subject to  y_i*(<w, x_i> + b) >= 1  for all i
        sage: TestSuite(P).run()
    """

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "family" in vars(cls):
            _CLASS_BY_FAMILY.setdefault(cls.family, cls)

    def solve(
        self,
        exact: bool = False,
        solver: str = "auto",
        tol: float = 1e-6,
        *,
        precision: int = 53,
        warm_start: Model | None = None,
        allow_indefinite: bool = False,
        cache_size: float = 1024,
        verbose: bool = False,
        progress: bool = True,
    ) -> Model:
        """
        Return the optimal model. Raises an exception if the solver does not converge.

        INPUT:

        - ``exact`` -- find the true optimum, over ``QQ`` or ``AA``; for a kernel such as
          the Gaussian, prove the support set and enclose the numbers in balls
        - ``solver`` -- ``'auto'``, ``'cvxopt'``, ``'decomposition'``, ``'newton'``,
          ``'coordinate'`` or ``'conjugate'``. Where double precision does not determine the
          labels, pivoting in extended precision continues from the solver's last iterate.
        - ``tol`` -- the largest KKT violation; it shrinks where the decision values are small
        - ``precision`` -- the number of correct bits in each ball
        - ``warm_start`` -- a model of the same rows to start from
        - ``allow_indefinite`` -- with an indefinite kernel, stop at a stationary point
        - ``cache_size`` -- the maximum size of the kernel cache, in MB
        - ``verbose`` -- show cvxopt's iteration log
        - ``progress`` -- show a progress bar during a long call

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo)
            sage: P.solve().weights()  # abs tol 1e-12
            (0.4, 0.8)
            sage: P.solve(exact=True).bias()
            -11/5
            sage: P.with_options(kernel=GaussianKernel(1)).solve(exact=True, precision=200).bias()
            [-0.27698124372307113313925623501878619774971975108946654780780...]
        """
        spec = self._spec
        options = SolverOptions(solver, tol, cache_size, verbose, progress, allow_indefinite)
        spec.require_numbers()
        warm_starts = None if warm_start is None else self._get_warm_starts(warm_start)
        if exact:
            precision = validate_integer("precision", precision, 1)
            solutions = solve_exactly(spec, options, warm_starts, precision)
        else:
            solutions = solve_to_feasibility(spec, options, warm_starts)
        return build_model(spec, solutions)

    @track_progress("solving in a symbol")
    def solve_for(
        self, symbol: Expression, low: Number | None = None, high: Number = math.inf
    ) -> ParametricSolution:
        """
        Return the exact solution for every value of a symbol, from ``low`` to ``high``.

        The data, and C, may be rational functions of that one symbol over ``QQ``. The kernel must
        be linear or polynomial, or made of those. By default the range is the whole line or, for a
        symbol in C, its positive half.

        EXAMPLES::

            sage: from sage_svm import *
            sage: h = var('h')
            sage: P = ClassificationProblem([(0, 0), (2, 2), (h, 1), (0, 3)], [0, 0, 1, 1], C=oo)
            sage: solution = P.solve_for(h, 0, 6)
            sage: solution.breakpoints(), solution.no_margin()
            ([1, 4], [1, 4])
            sage: solution.margin()(h=0)
            1/4*sqrt(2)
        """
        self._require_one_function("solve_for()")
        spec = self._symbolic_spec
        limits.SYMBOLIC_ROWS.check(len(spec))
        symbols = {str(variable): variable for variable in list_problem_symbols(spec)}
        if str(symbol) not in symbols:
            raise ValueError(f"the problem does not contain the symbol {symbol}")
        if len(symbols) > 1:
            other_names = ", ".join(name for name in symbols if name != str(symbol))
            raise ValueError(f"only one symbol can vary; give {other_names} a value with subs()")
        if low is None:
            low = 0 if spec.formulation.get_symbolic_options() else -math.inf

        def solve_at_value(value: Number) -> Model:
            return self.subs({symbol: value}).solve(exact=True)

        domain = ParameterRange.from_user_bounds(low, high)
        return ParametricSolution(spec, symbols[str(symbol)], domain, solve_at_value)

    def _get_warm_starts(self, model: Model) -> list[Array]:
        """Convert the solutions of ``model`` to starting points for this problem's subproblems."""
        spec = self._spec
        optima = model._get_optima("warm_start") if isinstance(model, Model) else []
        solutions = [optimum.float_solution for optimum in optima]
        if [len(s.rows) for s in solutions] != [len(s.rows) for s in spec.float_subproblems]:
            raise ValueError("warm_start must be a model of the same rows and classes")
        return [solution.get_warm_start(spec.float_formulation) for solution in solutions]

    @track_progress("cross-validating")
    def cross_validate(
        self, cv: CrossValidator = 5, *, groups: Column | None = None, tol: float = 1e-6
    ) -> Validation:
        """
        Predict each fold with the model fitted on the other folds.

        Imputation, scaling and ``gamma='scale'`` are fitted inside each fold.

        INPUT:

        - ``cv`` -- a number of shuffled, stratified folds, or a scikit-learn splitter that holds
          each row out once
        - ``groups`` -- for a splitter that needs them

        EXAMPLES::

            sage: from sage_svm import *
            sage: result = ClassificationProblem(*moons(), kernel=GaussianKernel()).cross_validate()
            sage: result.score() > 0.9, len(result.predictions())
            (True, 100)
        """
        splits = generate_splits(self._spec, cv, groups)
        out_of_fold = cross_validate_splits(self._spec, splits, tol)
        description = f"Each of {len(splits):,} folds was predicted from the others."
        return Validation(out_of_fold, [test_indices for _, test_indices in splits], description)

    @track_progress("leaving one out")
    def leave_one_out(self, *, tol: float = 1e-6) -> Validation:
        """
        Predict each row with the model fitted on all other rows.

        Only a row whose removal can change the model needs a new solve, warm-started from the
        optimum on all rows. Those are the support vectors, unless every row affects the problem
        data: with ``nu``, balanced classes, missing values, ``scale='standard'`` or
        ``gamma='scale'``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [2], [7], [9]], list('aabbb'), C=oo)
            sage: P.leave_one_out().score()
            0.8
        """
        from sage_svm.model_selection.leave_one_out import LeaveOneOutRunner

        runner = LeaveOneOutRunner(self._spec, tol)
        solve_count = runner.is_solved.sum()
        description = f"Each row was left out in turn; {solve_count:,} needed a new solve."
        return Validation(runner.out_of_fold, np.arange(len(self._spec))[:, None], description)

    @track_progress("verifying")
    def verify(
        self,
        alpha: Column | None = None,
        bias: Number | None = None,
        *,
        weights: Column | None = None,
    ) -> Certificate:
        """
        Mark an answer: some multipliers, one per row, or the ``weights`` and bias of a hyperplane.

        Where a row has several multipliers, give their difference, or all of them as in
        ``dual().matrices()``. Without a ``bias``, they get the most favourable one.

        The data, C and the answer may be rational functions of one symbol, within any bounds that
        ``assume`` has put on it. A symbol that is not in the data is positive.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2], [3]], [-1, 1, 1], C=oo)
            sage: P.verify([1/2, 1/4, 1/4], -1).violations()[0][:3]
            (1, 'complementary slackness', 1/8)
            sage: P.verify(weights=[3], bias=-3).scale()
            1/3

            sage: C = var('C')
            sage: P = P.with_options(C=C)
            sage: P.verify([C, C, 0]).is_optimal()
            False
            sage: with assuming(C >= 1/2):
            ....:     P.verify([1/2, 1/2, 0]).is_optimal()
            True
        """
        self._require_one_function("verify()")
        if (alpha is None) == (weights is None):
            raise ValueError("give either the multipliers, or weights= and bias=")
        if weights is not None:
            return HyperplaneMarking(self, self.solve, weights, bias)
        assert alpha is not None
        return MultiplierMarking(self, self.solve, alpha, bias)

    @track_progress("drawing")
    def plot(
        self, features: Sequence[int | str] | int | str | None = None, **options: object
    ) -> Picture:
        """
        Plot the data. ``features``, ``labels``, ``legend`` and ``max_points`` are as for a model.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1]).plot(labels=True)
            Graphics object consisting of ... graphics primitives
        """
        from sage_svm.plotting.pictures import plot_training_data

        return plot_training_data(self._spec, features, **options)  # type: ignore[arg-type]

    @track_progress("writing the sheet")
    def solution_sheet(self, path: PathLike, title: str = "A support vector machine") -> None:
        """
        Write a LaTeX document: the question, the derivation, the solution and the KKT check.

        Its two figures are written to its directory, as ``NAME-question.pdf`` and
        ``NAME-solution.pdf``. Its rows are numbered from 1, like the multipliers.

        EXAMPLES::

            sage: from sage_svm import *
            sage: directory = tmp_dir()
            sage: P = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo)
            sage: P.solution_sheet(os.path.join(directory, 'three.tex'))
            sage: sorted(os.listdir(directory))
            ['three-question.pdf', 'three-solution.pdf', 'three.tex']
        """
        from sage_svm.problems.solution_sheet import write_solution_sheet

        self._require_one_function("a solution sheet")
        write_solution_sheet(self, self.solve, self.plot, path, title)

    def _build_sections(self) -> list[Section]:
        heading = self._symbolic_spec.metadata.description()
        return [replace(self.primal()._build_sections()[0], heading=heading, prose="")]

    def _serialize_spec(self) -> Json:
        return serialization.serialize_problem(self._symbolic_spec)

    def __reduce__(self) -> tuple[Callable[..., Problem], tuple[Json]]:
        return restore, (add_format_version({"problem": self._serialize_spec()}),)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Problem):
            return False
        return serialization.are_records_equal(self._serialize_spec(), other._serialize_spec())

    def __hash__(self) -> int:
        return hash((self._symbolic_spec.formulation.name, len(self._symbolic_spec)))


def create_problem(spec: ProblemSpec) -> Problem:
    """Wrap ``spec`` in the problem class of its formulation's family."""
    return _CLASS_BY_FAMILY[spec.formulation.family]._from_spec(spec)


def restore(stored: bytes | Json, C: Number | None = None) -> Problem:
    """
    Return a pickled problem.

    Pickles refer to this function by name. Those of format version 1 pass a symbolic C separately.
    """
    with translate_load_errors("the data"):
        spec = serialization.deserialize_problem(load_record(stored, "the data")["problem"])
    return create_problem(spec if C is None else spec.replace_options(C=C))


restore.__module__ = "sage_svm.problems"  # the path that pickles store
