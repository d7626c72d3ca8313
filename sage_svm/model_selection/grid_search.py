"""
Scoring each parameter setting on each fold. Folds may run in processes that have no Sage.

Fit time grows with C, and much faster where a larger C only overfits. So the default values of C
are evaluated in increasing order, and a kernel is pruned once it is slow to fit and its
extrapolated score is below the best.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from sage_svm.errors import ConvergenceError
from sage_svm.formulations.base import Formulation
from sage_svm.formulations.prediction import Predictor
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import Solution
from sage_svm.formulations.training import SubproblemSet
from sage_svm.io.arrays import RealArray
from sage_svm.io.containers import is_sparse, to_dense
from sage_svm.io.scalars import to_float
from sage_svm.kernels.evaluation import RowLayout, create_evaluator
from sage_svm.kernels.gram import MIN_DENSE_MATRIX_COST, DenseKernelMatrix
from sage_svm.kernels.standard import PrecomputedKernel
from sage_svm.model_selection.folds import Fold, Split, build_predictor
from sage_svm.solvers.preprocessing import (
    PreprocessingOptions,
    SolverOptions,
    estimate_column_medians,
)
from sage_svm.utils.progress import Progress
from sage_svm.utils.threads import WorkerPool, defer_garbage_collection, limit_blas_threads
from sage_svm.utils.typing import Array, Matrix

type Scorer = Callable[..., float]

_MIN_UNPRUNED_C_COUNT = 3
_SLOW_ITERATIONS_PER_ROW = 2  # a fit with more SMO iterations for each training row is slow
_MAX_UNPRUNED_ROWS = 500
_MAX_PRECOMPUTED_ROWS = 6_000  # the Gram matrix and a fold's submatrices then take under 600 MB


class PredictorAdapter(BaseEstimator):
    """scikit-learn's response methods for a predictor, on rows that are already preprocessed."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor

    def __sklearn_tags__(self) -> Tags:
        return replace(
            super().__sklearn_tags__(), estimator_type=self.predictor.rule.estimator_type
        )

    @property
    def classes_(self) -> Array:
        return self.predictor.rule.classes

    def decision_function(self, X: Matrix) -> Array:
        return self.predictor.rule.get_scores(self.predictor.compute_values(X))

    def predict(self, X: Matrix) -> Array:
        return self.predictor.predict(X)

    def score(self, X: Matrix, y: Array, sample_weight: Array | None = None) -> float:
        return self.predictor.score(X, y, sample_weight)


class FoldScore(NamedTuple):
    """One setting's score and solver iterations on one fold, or the message of its failure."""

    score: float = np.nan
    iteration_count: int = 0
    error_message: str | None = None


class FoldMonitor:
    """
    Reports the progress of running folds. On exit from ``with``, cancels them and waits for them.

    It controls only threads of this process: it unpickles as a new, disconnected monitor.
    """

    def __init__(self, progress: Progress | None = None, fit_count: int = 1) -> None:
        self._progress, self._fit_count = progress, fit_count
        self._cancel_event = threading.Event()
        self._running_count, self._condition = 0, threading.Condition()

    def __reduce__(self) -> tuple[type[FoldMonitor], tuple[()]]:
        return FoldMonitor, ()

    @contextlib.contextmanager
    def register_fold(self) -> Iterator[tuple[WorkerPool, Progress]]:
        """Yield a cancellable single-thread pool and a progress stage for one fold."""
        with self._condition:
            self._running_count += 1
        try:
            progress = self._progress
            stage = progress.create_worker_stage() if progress else Progress("", enabled=False)
            with WorkerPool(1, self._cancel_event) as pool, stage:
                pool.raise_if_cancelled()
                yield pool, stage
        finally:
            with self._condition:
                self._running_count -= 1
                self._condition.notify_all()

    def record_fits(self, count: int = 1) -> None:
        """Advance the progress bar by ``count`` finished or skipped fits."""
        if self._progress:
            self._progress.completed_fraction = min(
                1, self._progress.completed_fraction + count / self._fit_count
            )

    def __enter__(self) -> FoldMonitor:
        return self

    def __exit__(self, *error: object) -> None:
        self._cancel_event.set()
        with self._condition:
            self._condition.wait_for(lambda: not self._running_count)


def _generate_uniform_noise(X: Matrix, row_count: int) -> Matrix:
    """Sample X's bounding box, padded by 10% on each side. Empty sparse columns stay empty."""
    columns = np.unique(X.indices) if is_sparse(X) else np.arange(X.shape[1])
    submatrix = X[:, columns]
    low, high = to_dense(submatrix.min(axis=0)).ravel(), to_dense(submatrix.max(axis=0)).ravel()
    padding = (high - low) / 10
    noise = np.random.default_rng(0).uniform(low - padding, high + padding, (row_count, len(low)))
    if not is_sparse(X):
        return noise
    row_pointers = np.arange(row_count + 1) * len(low)
    csr_arrays = noise.ravel(), np.tile(columns, row_count), row_pointers
    return sparse.csr_matrix(csr_arrays, (row_count, X.shape[1]))


def _build_test_set(fold: Fold) -> tuple[Matrix, Array, Array]:
    """
    Return the preprocessed test rows, their targets and their sample weights.

    In a one-class problem the test rows are the inliers, and equally many rows of uniform noise
    are the outliers: see Tax and Duin, Uniform object generation for optimizing one-class
    classifiers, *Journal of Machine Learning Research* 2 (2001).
    """
    points, y = fold.get_test_points(), fold.spec.targets.select_rows(fold.test_indices).to_array()
    weights = fold.spec.sample_weight.values[fold.test_indices]
    if y is None:
        noise = _generate_uniform_noise(fold.train.imputed_points.values, len(points))
        stack = sparse.vstack if is_sparse(noise) else np.vstack
        points, y = RealArray(stack([points.values, noise])), np.repeat([1, -1], len(points))
        weights = np.append(weights, np.full(len(weights), weights.mean()))
    return fold.train.metadata.preprocess_rows(points).values, y, weights


class _FoldGramKernel(PrecomputedKernel):
    """A precomputed kernel with the semidefiniteness of the kernel that it was computed from."""

    def __init__(self, is_semidefinite: bool) -> None:
        self._is_semidefinite = is_semidefinite

    def is_semidefinite(self) -> bool:
        return self._is_semidefinite


class FoldGramCache:
    """
    The Gram matrix of a problem's rows under one kernel, computed once for all values of C.

    Folds share it unless each fits its own imputation, scaling or gamma. It unpickles empty, so a
    fold in another process computes its own.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shared_matrix: Array | None = None

    def __reduce__(self) -> tuple[type[FoldGramCache], tuple[()]]:
        return FoldGramCache, ()

    def precompute_fold(self, fold: Fold, pool: WorkerPool) -> Fold | None:
        """Return ``fold`` with a precomputed kernel, or None if that is invalid or no faster."""
        spec, train = fold.spec, fold.train
        kernel, row_cost = train.fitted_kernel, RowLayout(spec.points.values).cost
        is_expensive = row_cost >= MIN_DENSE_MATRIX_COST or kernel.compiled_form() is None
        has_targets = spec.targets.to_array() is not None  # otherwise scoring generates new rows
        if not (kernel.has_coordinates and is_expensive and has_targets):
            return None
        if len(spec) > _MAX_PRECOMPUTED_ROWS:
            return None
        if kernel.is_linear and not train.formulation.is_translation_invariant:
            return None  # the rows cannot be centred, and may be far from the origin
        if train.has_fitted_preprocessing:
            K = _compute_gram_matrix(fold, pool)
        else:
            with self._lock:
                if self._shared_matrix is None:
                    self._shared_matrix = _compute_gram_matrix(fold, pool)
                K = self._shared_matrix
        precomputed_kernel = _FoldGramKernel(kernel.is_semidefinite())
        precomputed = replace(spec, points=RealArray(K), kernel=precomputed_kernel, scale=None)
        return Fold(precomputed, (fold.train_indices, fold.test_indices))


def _compute_gram_matrix(fold: Fold, pool: WorkerPool) -> Array:
    """Return the Gram matrix of all rows, under the fold's preprocessing and fitted kernel."""
    X = fold.train.metadata.preprocess_rows(fold.spec.points).values
    if fold.train.kernel.is_linear and not is_sparse(X):
        X = X - estimate_column_medians(X)
    evaluator = create_evaluator(fold.train.fitted_kernel, RowLayout.from_compacted(X))
    return DenseKernelMatrix.from_evaluator(evaluator, pool).K


class _FoldScorer:
    """Fits successive formulations on one fold, with one kernel cache and warm starts."""

    def __init__(self, fold: Fold, options: SolverOptions, pool: WorkerPool) -> None:
        self._train, self._options, self._pool = fold.train, options, pool
        self._preprocessing: PreprocessingOptions | None = None
        self._solutions: list[Solution] = []
        spec = fold.spec
        self._X, self._y, weights = _build_test_set(fold)
        has_sample_weights = spec.metadata.has_sample_weights
        self._scorer_options = {"sample_weight": weights} if has_sample_weights else {}
        self._combined_weights = None  # the products of sample weights and class weights
        if spec.targets.has_weights:
            targets = spec.targets.select_rows(fold.test_indices)
            _, self._combined_weights = targets.apply_class_weights(
                weights, lambda column: column.values
            )

    def fit(self, formulation: Formulation, progress: Progress) -> None:
        """Solve the subproblems, starting from the solutions of the previous call."""
        preprocessing = self._train.get_preprocessing_options(formulation)
        if preprocessing != self._preprocessing:
            self._subproblems = SubproblemSet(self._train, preprocessing, self._options, self._pool)
            self._preprocessing = preprocessing
        warm_starts = [solution.get_warm_start(formulation) for solution in self._solutions]
        self._solutions = self._subproblems.solve(formulation, progress, warm_starts or None)

    def try_float64_fit(self, formulation: Formulation, progress: Progress) -> bool:
        """Fit, and return whether that succeeded without extended precision."""
        try:
            self.fit(formulation, progress)
        except (ConvergenceError, ValueError):
            return False
        return not any(solution.extended for solution in self._solutions)

    def score_last_fit(self, scorer: Scorer | None) -> FoldScore:
        """Apply ``scorer``, or by default accuracy or `R^2`, to the most recent fit."""
        estimator = PredictorAdapter(build_predictor(self._train, self._solutions, self._pool))
        if scorer is None and self._combined_weights is not None:
            score = estimator.score(self._X, self._y, self._combined_weights)
        else:
            scorer = scorer or PredictorAdapter.score
            score = scorer(estimator, self._X, self._y, **self._scorer_options)
        return FoldScore(float(score), max(solution.iterations for solution in self._solutions))


@limit_blas_threads()
@defer_garbage_collection()
def score_fold(
    spec: ProblemSpec,
    split: Split,
    gram_cache: FoldGramCache,
    formulations: Sequence[Formulation],
    scorer: Scorer | None,
    options: SolverOptions,
    monitor: FoldMonitor,
) -> list[FoldScore]:
    """
    Fit and score each of ``formulations`` on one split.

    A precomputed Gram matrix is rounded, so a fit that needs extended precision uses the features.
    """
    with monitor.register_fold() as (pool, progress):
        spec = replace(spec, formulation=formulations[0])
        try:
            fold = Fold(spec, split)
            feature_scorer = _FoldScorer(fold, options, pool)
            gram_fold = gram_cache.precompute_fold(fold, pool)
            gram_scorer = _FoldScorer(gram_fold, options, pool) if gram_fold else None
        except (ConvergenceError, ValueError) as error:  # for example, too few classes in the fold
            return [FoldScore(error_message=str(error))] * len(formulations)
        results = []
        for formulation in formulations:
            try:
                fold.train.check_formulation(formulation)
                float_formulation = formulation.convert_options(to_float)
                if gram_scorer and gram_scorer.try_float64_fit(float_formulation, progress):
                    fitted = gram_scorer
                else:
                    fitted = feature_scorer
                    fitted.fit(float_formulation, progress)
            except (ConvergenceError, ValueError) as error:
                results.append(FoldScore(error_message=str(error)))
            else:
                results.append(fitted.score_last_fit(scorer))
            monitor.record_fits()
    return results


class GridSearch:
    """
    Fills ``scores``, with axes for ``formulations``, ``specs`` (the kernels) and ``splits``.

    ``formulations`` consists of ``C_count`` equal blocks, in increasing order of C. Only later
    blocks are pruned, so ``C_count=1`` disables pruning.
    """

    def __init__(
        self,
        specs: Sequence[ProblemSpec],
        formulations: Sequence[Formulation],
        C_count: int,
        splits: Sequence[Split],
        scorer: Scorer | None,
        tol: float,
        n_jobs: int,
    ) -> None:
        self._specs, self._formulations, self._C_count = specs, formulations, C_count
        self._splits, self._scorer, self._n_jobs = splits, scorer, n_jobs
        self._options = SolverOptions(
            tol=tol, cache_size=512, progress=False, max_cvxopt_variables=0
        )
        self._portable_specs = [spec.to_portable() for spec in specs]
        shape = len(formulations), len(specs)
        self.scores = np.full((*shape, len(splits)), np.nan)
        self._iteration_counts = np.zeros(self.scores.shape)
        self.is_skipped = np.zeros(shape, bool)
        self.error_messages: set[str] = set()

    def compute_scores(self) -> None:
        """Fill ``scores``, ``is_skipped`` and ``error_messages``."""
        blocks = np.arange(len(self._formulations)).reshape(self._C_count, -1)
        kernel_indices = np.arange(len(self._specs))
        is_small = len(self._specs[0]) <= _MAX_UNPRUNED_ROWS
        unpruned_count = len(blocks) if is_small else max(_MIN_UNPRUNED_C_COUNT, len(blocks) - 2)
        with Progress("folds") as progress, FoldMonitor(progress, self.scores.size) as monitor:
            self._score_settings(blocks[:unpruned_count].ravel(), kernel_indices, monitor)
            for k in range(unpruned_count, len(blocks)):
                is_pruned = self._get_prunable_mask(blocks[k - 2], blocks[k - 1])[kernel_indices]
                self.is_skipped[np.ix_(blocks[k:].ravel(), kernel_indices[is_pruned])] = True
                monitor.record_fits(blocks[k:].size * int(is_pruned.sum()) * len(self._splits))
                kernel_indices = kernel_indices[~is_pruned]
                self._score_settings(blocks[k], kernel_indices, monitor)

    def _get_prunable_mask(self, previous_block: Array, current_block: Array) -> Array:
        """Return a mask of the slow kernels whose linearly extrapolated score is below the best."""
        means = np.nan_to_num(self.scores.mean(axis=-1), nan=-np.inf)
        previous, current = means[previous_block].max(axis=0), means[current_block].max(axis=0)
        with np.errstate(invalid="ignore"):
            is_below_best = current + (current - previous) < means.max()
        row_count = np.mean([len(train_indices) for train_indices, _ in self._splits])
        iteration_counts = self._iteration_counts[current_block].mean(axis=(0, 2))
        return is_below_best & (iteration_counts > _SLOW_ITERATIONS_PER_ROW * row_count)

    def _generate_fold_data(
        self, kernel_index: int
    ) -> Iterator[tuple[ProblemSpec, Split, FoldGramCache]]:
        """Yield the first three arguments of :func:`score_fold` for each split."""
        spec, shared_cache = self._specs[kernel_index], FoldGramCache()
        for split in self._splits:
            if spec.has_encoded_gamma:
                yield spec.refit_gamma(split[0]).to_portable(), split, FoldGramCache()
            else:
                yield self._portable_specs[kernel_index], split, shared_cache

    def _score_settings(
        self, formulation_indices: Array, kernel_indices: Array, monitor: FoldMonitor
    ) -> None:
        """Run one job for each kernel and split, and store the results."""
        formulations = [self._formulations[k] for k in formulation_indices]
        jobs = (
            delayed(score_fold)(*fold_data, formulations, self._scorer, self._options, monitor)
            for kernel_index in kernel_indices
            for fold_data in self._generate_fold_data(kernel_index)
        )
        # Without this outer limit, the first fold to finish would restore the BLAS thread count.
        with limit_blas_threads():
            job_results = Parallel(n_jobs=self._n_jobs, prefer="threads")(jobs)
        for job_index, results in enumerate(job_results):
            position, split_index = divmod(job_index, len(self._splits))
            index = formulation_indices, kernel_indices[position], split_index
            self.scores[index], self._iteration_counts[index], messages = zip(*results, strict=True)
            self.error_messages.update(filter(None, messages))
