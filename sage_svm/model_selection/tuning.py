"""Parameter grids, :func:`tune` and its result."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np
import sage.all as sage

from sage_svm import limits
from sage_svm.errors import ConvergenceError
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.io.containers import ensure_list, is_sparse
from sage_svm.io.scalars import format_short_number, to_exact, validate_integer
from sage_svm.kernels import Kernel
from sage_svm.model_selection.folds import CrossValidator, generate_splits
from sage_svm.models.base import Model
from sage_svm.utils.display import Displayable, Section, format_count
from sage_svm.utils.progress import track_progress
from sage_svm.utils.typing import Array, Column, Number

if TYPE_CHECKING:
    from sage.misc.table import table as SageTable
    from sage.plot.graphics import Graphics

    from sage_svm.model_selection.grid_search import GridSearch, Scorer

type Grid = dict[str, list[Number | Kernel]]
type Setting = dict[str, Number | Kernel]

_FORMULATION_SELECTORS = ("C", "nu", "epsilon")  # each of these can select another formulation


def list_settings(grid: Grid) -> list[Setting]:
    """Return the Cartesian product of the values in ``grid``."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _build_grids(
    spec: ProblemSpec,
    arguments: Mapping[str, Iterable[Number] | Number],
    kernels: Iterable[Kernel] | Kernel | None,
) -> tuple[Grid, Grid, list[ProblemSpec]]:
    """
    Validate the grid ``arguments`` and ``kernels`` of :func:`tune`, and add the defaults.

    Return the formulation's grid, in which any C is the first key, the kernel's grid, and the
    problem for each setting of the latter.
    """
    explicit_grid: Grid = {name: ensure_list(values) for name, values in arguments.items()}
    candidates = [spec]
    if kernels is not None:
        candidates = [spec.replace_options(kernel=kernel) for kernel in ensure_list(kernels)]
    for name, values in {"kernel": candidates, **explicit_grid}.items():
        if not values:
            raise ValueError(f"{name} is an empty list; give at least one value")
    numeric_options = spec.formulation.get_numeric_options()
    first_parameters = candidates[0].kernel.parameters()
    selectors = [name for name in _FORMULATION_SELECTORS if name not in first_parameters]
    option_names = list(dict.fromkeys([*selectors, *numeric_options]))
    kernel_parameters = [
        name
        for candidate in candidates
        for name in _list_kernel_parameters(candidate)
        if name not in option_names
    ]
    if unknown := explicit_grid.keys() - {*option_names, *kernel_parameters}:
        choices = ", ".join(dict.fromkeys([*numeric_options, *kernel_parameters, "kernel"]))
        raise TypeError(f"{min(unknown)} cannot be tuned here; the choices are {choices}")
    option_grid = _build_formulation_grid(candidates, _select_keys(explicit_grid, option_names))
    formulation_grid = _select_keys(option_grid, option_names)
    explicit_grid = _select_keys(explicit_grid, kernel_parameters)

    specs, kernel_grid = [], {}
    for candidate in candidates:
        varies_gamma = kernels is None or candidate.kernel.needs_data()
        kernel_grid = _build_kernel_grid(candidate, explicit_grid, varies_gamma)
        for setting in list_settings(kernel_grid):
            kernel = candidate.kernel.with_parameters(**setting)
            is_unchanged = kernel == candidate.kernel
            specs.append(candidate if is_unchanged else candidate.replace_options(kernel=kernel))
    if kernels is not None:
        kernel_grid = {"kernel": [s.metadata.get_input_kernel(s.kernel) for s in specs]}
    if not (formulation_grid or kernel_grid):
        raise ValueError(f"the grid is empty; give values for any of {', '.join(numeric_options)}")
    return formulation_grid, kernel_grid, specs


def _select_keys(grid: Grid, names: Iterable[str]) -> Grid:
    """Return the entries of ``grid`` for ``names``, in the order of ``names``."""
    return {name: grid[name] for name in names if name in grid}


def _list_kernel_parameters(spec: ProblemSpec) -> list[str]:
    return [*spec.kernel.parameters()] if spec.kernel.metric is not None else []


def _build_formulation_grid(specs: list[ProblemSpec], explicit_grid: Grid) -> Grid:
    """Return ``explicit_grid``, and for other options the union of the kernels' default grids."""
    first_setting = {name: values[0] for name, values in explicit_grid.items()}
    formulation = specs[0].formulation.with_options(**first_setting)
    default_grid: Grid = {}
    for candidate in specs:
        candidate_grid = formulation.build_default_grid(candidate.sample, candidate.kernel)
        for name, values in candidate_grid.items():
            default_grid[name] = sorted({*default_grid.get(name, ()), *values})
    return default_grid | explicit_grid


def _build_kernel_grid(spec: ProblemSpec, explicit_grid: Grid, varies_gamma: bool) -> Grid:
    """Return the kernel's part of ``explicit_grid``, with default gammas if ``varies_gamma``."""
    kernel, names, grid = spec.kernel, _list_kernel_parameters(spec), dict(explicit_grid)
    if "gamma" in names and varies_gamma and "gamma" not in explicit_grid:
        fitted_kernel = spec.replace_options(kernel=kernel.with_gamma("scale")).fitted_kernel
        is_polynomial = kernel.dimension(spec.feature_count) < np.inf
        exponents = range(-2, 1 if is_polynomial else 3)
        grid["gamma"] = [float(f"{float(fitted_kernel.gamma) * 4.0**k:.2g}") for k in exponents]
    return _select_keys(grid, names)


class TunableProblem(Protocol):
    """The part of ``sage_svm.problems.base.Problem`` that :func:`tune` uses."""

    @property
    def _spec(self) -> ProblemSpec: ...

    @classmethod
    def _from_spec(cls, spec: ProblemSpec) -> Self: ...

    def solve(self) -> Model: ...


def _format_parameter(value: Number | Kernel | str) -> str:
    if isinstance(value, (str, Kernel)):
        return str(value)
    if hasattr(value, "denominator"):
        return format_short_number(to_exact(value))
    return f"{float(value):g}"


class Tuning[ProblemType: TunableProblem](Displayable):
    """
    The result of :func:`~sage_svm.model_selection.tuning.tune`.

    It unpacks as its table, its heat map and its model.
    """

    def __init__(
        self, grid: Grid, search: GridSearch, best: Setting, problem: ProblemType, score_name: str
    ) -> None:
        self._grid, self._best, self._problem, self._score_name = grid, best, problem, score_name
        shape = [*map(len, grid.values())]
        self._scores = search.scores.reshape(*shape, -1)
        self._is_skipped = search.is_skipped.reshape(shape)
        self._error_messages = sorted(search.error_messages)
        self._model = problem.solve()

    def best(self) -> Setting:
        """
        Return the setting with the highest mean score; the first such, if there is a tie.

        EXAMPLES::

            sage: from sage_svm import *
            sage: result = tune(ClassificationProblem(*blobs()), C=[1/10, 1], cv=4)
            sage: list(result.best())
            ['C']
        """
        return dict(self._best)

    def best_score(self) -> float:
        """
        Return the highest mean score. Selection biases it upwards, so test on other rows.

        EXAMPLES::

            sage: from sage_svm import *
            sage: result = tune(ClassificationProblem(*blobs()), C=[1/10, 1], cv=4)
            sage: result.best_score() > 0.9
            True
        """
        return float(np.nanmax(self._scores.mean(axis=-1)))

    def grid(self) -> Grid:
        """
        Return the values of each parameter in the search.

        EXAMPLES::

            sage: from sage_svm import *
            sage: result = tune(ClassificationProblem(*blobs()), C=[1/10, 1], cv=4)
            sage: result.grid()
            {'C': [1/10, 1]}
        """
        return dict(self._grid)

    def scores(self) -> Array:
        """
        Return an array with an axis per parameter of :meth:`grid`, then one for the folds.

        A setting that failed or was skipped has NaN.

        EXAMPLES::

            sage: from sage_svm import *
            sage: result = tune(ClassificationProblem(*blobs()), C=[1/10, 1], cv=4)
            sage: result.scores().shape
            (2, 4)
        """
        return self._scores.copy()

    def problem(self) -> ProblemType:
        """
        Return the problem with the best setting and the scaling.

        EXAMPLES::

            sage: from sage_svm import *
            sage: result = tune(ClassificationProblem(*blobs()), C=[1/10, 1], cv=4)
            sage: result.problem().solve() == result.model()
            True
        """
        return self._problem

    def model(self) -> Model:
        """
        Return the best setting's model, fitted on all the rows. It takes unscaled rows.

        EXAMPLES::

            sage: from sage_svm import *
            sage: result = tune(ClassificationProblem(*blobs()), C=[1/10, 1], cv=4)
            sage: result.model().predict([3, 3])
            1
        """
        return self._model

    def _build_table_rows(self) -> list[list[str]]:
        """Return the header, and one row for each setting in decreasing order of mean score."""
        scores = self._scores.reshape(-1, self._scores.shape[-1])
        rows = []
        for setting, fold_scores, is_skipped in zip(
            list_settings(self._grid), scores, self._is_skipped.flat, strict=True
        ):
            statistics = [f"{fold_scores.mean():.4f}", f"{fold_scores.std():.4f}"]
            if np.isnan(fold_scores).any():
                statistics = ["skipped" if is_skipped else "failed", ""]
            rows.append([*map(_format_parameter, setting.values()), *statistics])
        return [
            [*self._grid, f"mean {self._score_name}", "deviation"],
            *(rows[k] for k in np.argsort(-scores.mean(axis=1), kind="stable")),
        ]

    def table(self) -> SageTable:
        """
        Return a Sage table of the settings, best first.

        EXAMPLES::

            sage: from sage_svm import *
            sage: result = tune(ClassificationProblem(*blobs()), C=[1/10, 1], cv=4)
            sage: result.table()
              C      mean accuracy   deviation
            ...
        """
        return sage.table(self._build_table_rows(), header_row=True)

    def plot(self, **options: object) -> Graphics:
        """
        Return the heat map of the first two parameters that vary, at the best of any others.

        EXAMPLES::

            sage: from sage_svm import *
            sage: result = tune(ClassificationProblem(*blobs()), C=[1/10, 1], cv=4)
            sage: result.plot()
            Graphics object consisting of 5 graphics primitives
        """
        from sage_svm.plotting.curves import plot_heat_map

        axes = {name: [*map(_format_parameter, values)] for name, values in self._grid.items()}
        means = self._scores.mean(axis=-1)
        return plot_heat_map(axes, means, self._is_skipped, f"mean {self._score_name}", options)

    def __iter__(self) -> Iterator[SageTable | Graphics | Model]:
        return iter((self.table(), self.plot(), self.model()))

    def _build_sections(self) -> list[Section]:
        rows = self._build_table_rows()
        settings = format_count(len(rows) - 1, "setting")
        folds = format_count(self._scores.shape[-1], "fold")
        heading = f"The best of {settings} in {folds}"
        if self._is_skipped.any():
            heading += f"; {self._is_skipped.sum():,} were skipped as slow and far behind"
        return [
            Section(heading, rows=rows[:6], header=True),
            *(Section("Failed:", message) for message in self._error_messages[:3]),
        ]


@track_progress("tuning")
def tune[ProblemType: TunableProblem](
    problem: ProblemType,
    *,
    kernel: Iterable[Kernel] | Kernel | None = None,
    cv: CrossValidator = 5,
    groups: Column | None = None,
    scoring: str | Scorer | None = None,
    scale: str | None = "auto",
    n_jobs: int = -1,
    tol: float = 1e-3,
    **grid: Iterable[Number] | Number,
) -> Tuning[ProblemType]:
    """
    Cross-validate a problem over a grid of parameters, and refit the best.

    INPUT:

    - ``C``, ``nu``, ``epsilon``, ``gamma``, ``degree``, ``coef0``, or any other number of the
      formulation or the kernel -- lists of values to try. C and gamma get a default grid around
      the scale of the data. On the default grid, a kernel skips the larger values of C once its
      fits are slow and its extrapolated score is below the best.
    - ``kernel`` -- a list of kernels to try. Each takes those of the lists above that it has a
      parameter for, and one with ``gamma='scale'`` takes the default grid.
    - ``cv`` -- a number of shuffled, stratified folds, or a scikit-learn splitter
    - ``groups`` -- for a splitter that needs them
    - ``scoring`` -- a scikit-learn scorer or its name; by default accuracy or `R^2`. With
      ``class_weight``, that accuracy is weighted by it. A one-class model is scored on
      separating the held-out rows from uniform noise.
    - ``scale`` -- ``'standard'``, ``'range'`` or ``None``, fitted inside each fold; by
      default the problem's own scaling, or else ``'standard'`` for rows of numbers
    - ``n_jobs`` -- joblib's number of workers; they are threads unless a backend is set
    - ``tol`` -- the tolerance within the folds

    EXAMPLES::

        sage: from sage_svm import *
        sage: P = ClassificationProblem(*moons(), kernel=GaussianKernel())
        sage: result = tune(P, C=[1/100, 10], gamma=[1])
        sage: result.best()
        {'C': 10, 'gamma': 1}
        sage: table, heat_map, model = result
        sage: model.predict([(-0.5, 0.75), (0.5, -0.75)])
        [0, 1]
    """
    from sklearn.metrics import get_scorer

    from sage_svm.model_selection.grid_search import GridSearch

    spec = problem._spec.substitute_symbols()
    is_one_class = spec.targets.to_array() is None
    if is_one_class and not spec.kernel.has_coordinates:
        raise ValueError(
            "tune() scores a one-class model on generated rows, so its kernel cannot be precomputed"
        )
    if scale == "auto":
        has_numeric_features = spec.kernel.has_coordinates and not spec.object_encoder
        scale = spec.scale or ("standard" if has_numeric_features else None)
    option_grid, kernel_grid, specs = _build_grids(spec.replace_options(scale=scale), grid, kernel)
    scorer, worker_count = get_scorer(scoring), validate_integer("n_jobs", n_jobs, -64)
    splits, X = generate_splits(spec, cv, groups), spec.points.values
    if is_one_class and is_sparse(X):
        max_test_size = max(len(test_indices) for _, test_indices in splits)
        limits.NOISE_ENTRIES.check(max_test_size * len(np.unique(X.indices)))
    settings = list_settings(option_grid)
    formulations = [specs[0].formulation.with_options(**setting) for setting in settings]
    C_count = len(option_grid["C"]) if "C" in option_grid and "C" not in grid else 1
    search = GridSearch(specs, formulations, C_count, splits, scorer, tol, worker_count)
    search.compute_scores()
    means = search.scores.mean(axis=-1)
    if np.isnan(means).all():
        reasons = "; ".join(sorted(search.error_messages))
        raise ConvergenceError(f"no setting could be fitted and scored on every fold: {reasons}")
    formulation_index, kernel_index = divmod(int(np.nanargmax(means)), means.shape[1])
    setting = settings[formulation_index]
    best_problem = problem._from_spec(specs[kernel_index].replace_options(**setting))
    best = setting | list_settings(kernel_grid)[kernel_index]
    score_name = spec.score_name if scoring is None else scoring
    score_name = score_name if isinstance(score_name, str) else "score"
    return Tuning(option_grid | kernel_grid, search, best, best_problem, score_name)
