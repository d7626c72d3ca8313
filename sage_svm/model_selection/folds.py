"""
Splitting a problem into folds, for cross-validation, leave-one-out, calibration and grid search.

This module imports neither Sage, which worker processes may lack, nor, until rows are split,
scikit-learn, which is slow to import.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from sage_svm.formulations.prediction import KernelExpansion, Predictor
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import Solution
from sage_svm.io.arrays import RealArray
from sage_svm.io.scalars import validate_integer
from sage_svm.utils.threads import WorkerPool
from sage_svm.utils.typing import Array, Column

if TYPE_CHECKING:
    from sklearn.model_selection import BaseCrossValidator

type Split = tuple[Array, Array]
"""The indices of the training rows and of the test rows."""

type CrossValidator = int | BaseCrossValidator | Iterable[Split]
"""A ``cv`` argument: a fold count, a scikit-learn splitter, or explicit splits."""


def choose_fold_count(spec: ProblemSpec, max_count: int) -> int:
    """Return ``max_count``, limited by the largest class size or the row count; at least 2."""
    strata = spec.targets.get_strata()
    row_count = len(spec) if strata is None else int(np.bincount(strata).max())
    return max(2, min(max_count, row_count))


def generate_splits(spec: ProblemSpec, cv: CrossValidator, groups: Column | None) -> list[Split]:
    """Return the splits of ``cv``. An integer gives shuffled folds, stratified by class."""
    from sklearn.model_selection import KFold, StratifiedKFold, check_cv

    strata, y = spec.targets.get_strata(), spec.targets.to_array()
    if not hasattr(cv, "split") and not isinstance(cv, Iterable):
        if groups is not None:
            raise ValueError(f"groups needs a splitter such as cv=GroupKFold(5), not cv={cv!r}")
        splitter = KFold if strata is None else StratifiedKFold
        cv = splitter(validate_integer("cv", cv, 2), shuffle=True, random_state=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        placeholder_rows = np.zeros(len(spec))
        return list(check_cv(cv).split(placeholder_rows, y if strata is None else strata, groups))


class Fold:
    """
    One split of a problem.

    ``train`` is the problem on the training rows. Its imputation, scaling and ``gamma='scale'`` are
    fitted to those rows only.
    """

    def __init__(self, spec: ProblemSpec, split: Split) -> None:
        self.spec = spec
        self.train_indices, self.test_indices = map(np.asarray, split)
        self.train = train = spec.select_rows(self.train_indices)
        strata = train.targets.get_strata()
        if strata is not None and len(np.unique(strata[train.sample.weights > 0])) < 2:
            raise ValueError(
                "the training rows of a fold have only one class; each class needs more rows"
            )

    def get_test_points(self) -> RealArray:
        """Return the raw test rows; of a precomputed kernel, only the training columns."""
        return self.spec.select_test_points(self.test_indices, self.train_indices)


def build_predictor(
    spec: ProblemSpec, solutions: Sequence[Solution], pool: WorkerPool | None = None
) -> Predictor:
    """Return the predictor of the float ``solutions`` of ``spec``. It takes preprocessed rows."""
    expansion = KernelExpansion.from_solutions(spec.fitted_kernel, spec.rows.values, solutions)
    return Predictor(expansion, spec.rule, pool)
